"""Small random language models with a tokenizer, and the KL divergence as a user of PEFT would measure it."""

import copy

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<end>", "<unknown>", "user", "assistant", "<script>alert(1)</script>", *(f"w{index}" for index in range(35))]
DIMENSIONS = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA_DIMENSIONS = {**DIMENSIONS, "num_key_value_heads": 2, "intermediate_size": 24}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**DIMENSIONS, n_positions=128),
    "llama": transformers.LlamaConfig(**LLAMA_DIMENSIONS, tie_word_embeddings=True),
    "gemma": transformers.GemmaConfig(**LLAMA_DIMENSIONS, head_dim=8),
    # Its gate_up_proj is square, so no shape shows the orientation.
    "moe": transformers.Qwen3MoeConfig(
        **LLAMA_DIMENSIONS, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8
    ),
}


def save_tokenizer(directory, chat_template=None):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=chat_template
    ).save_pretrained(directory)


def save_language_model(directory, model_type="llama", chat_template=None):
    """Save a random model and its tokenizer, and return the model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[model_type])).eval()
    model.save_pretrained(directory)
    save_tokenizer(directory, chat_template)
    return model


def save_lora(model, directory, seed, **config):
    """Save a random adapter of `model`, and return the adapted copy."""
    peft_model = get_peft_model(copy.deepcopy(model), LoraConfig(r=2, lora_alpha=3, **config)).eval()
    torch.manual_seed(seed)
    for name, parameter in peft_model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1)
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    return peft_model


@torch.no_grad()
def measure_peft_kl(peft_model, sequences):
    """Return the mean KL over the response tokens of (prompt_tokens, response_tokens) pairs, one pair at a time."""
    divergences = []
    for prompt_tokens, response_tokens in sequences:
        tokens = torch.tensor([[*prompt_tokens, *response_tokens]])
        adapted = peft_model(tokens).logits[0, len(prompt_tokens) - 1 : -1].double().log_softmax(-1)
        with peft_model.disable_adapter():
            base = peft_model(tokens).logits[0, len(prompt_tokens) - 1 : -1].double().log_softmax(-1)
        divergences.append((base.exp() * (base - adapted)).sum(-1))
    return float(torch.cat(divergences).mean())
