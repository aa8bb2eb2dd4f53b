"""Tokenize prompts, and sample seeded responses to them."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

from assets_pkg.errors import InputError
from assets_pkg.model.loading import LanguageModel

MAX_BATCH_SIZE = 16


class Sample(NamedTuple):
    """A prompt and the response that was sampled for it.

    Attributes:
        prompt_tokens: The token ids of the prompt, with any chat template.
        response_tokens: The sampled token ids, up to and including the first stop token.
        is_cut_off: Whether the token limit was reached before a stop token.
    """

    prompt_tokens: list[int]
    response_tokens: list[int]
    is_cut_off: bool

    @property
    def tokens(self) -> list[int]:
        """The whole sequence."""
        return [*self.prompt_tokens, *self.response_tokens]


def encode_prompts(language_model: LanguageModel, prompts: Sequence[str], max_token_count: int) -> list[list[int]]:
    """Return each prompt's token ids: as a user's turn if the tokenizer has a chat template, and otherwise as it is.

    Raises:
        InputError: If a prompt has no token, or leaves fewer than `max_token_count` tokens of the model's context.
    """
    encoded_prompts = [_encode_prompt(language_model, prompt) for prompt in prompts]
    context_length = language_model.context_length
    for number, tokens in enumerate(encoded_prompts, start=1):
        if not tokens or max(tokens) >= language_model.vocabulary_size:
            raise InputError(
                f"Prompt {number} has {len(tokens):,} tokens with a largest id of {max(tokens, default=None)}; "
                f"expected one or more ids below vocab_size={language_model.vocabulary_size}. "
                f"Check the prompt, and the tokenizer of {language_model.name}."
            )
        if context_length and len(tokens) + max_token_count > context_length:
            raise InputError(
                f"Prompt {number} has {len(tokens):,} tokens and its response up to {max_token_count:,}; expected at "
                f"most {context_length:,} in all, the context of {language_model.name}. Shorten the prompt, or lower "
                "--max-tokens."
            )
    return encoded_prompts


def sample_responses(
    language_model: LanguageModel,
    prompts: Sequence[list[int]],
    max_token_count: int,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    advance_progress: Callable[[float], None] | None = None,
) -> list[Sample]:
    """Sample one response per prompt from the whole vocabulary, whatever the model's generation config says.

    Equal seeds give equal random numbers, so the responses of two models differ only as their distributions do.
    torch's global random state is not used.

    Args:
        language_model: The model, with any update that is applied to it.
        prompts: Non-empty lists of token ids, which with `max_token_count` more must fit the context.
        max_token_count: The limit on the tokens in a response.
        seed: Seeds the sampling.
        temperature: Divides the logits.
        advance_progress: Is called with the number of prompts in each finished batch.
    """
    import torch

    samples = []
    stop_tokens = _get_stop_tokens(language_model)
    for batch_index, batch in enumerate(batched(prompts, MAX_BATCH_SIZE, strict=False)):
        generator = torch.Generator().manual_seed(seed * len(prompts) + batch_index)
        with language_model.enter_inference():
            rows = _generate_batch(language_model, batch, max_token_count, stop_tokens, generator, temperature)
        for prompt, row in zip(batch, rows, strict=True):
            stop_index = next((index for index, token in enumerate(row) if token in stop_tokens), None)
            response = row if stop_index is None else row[: stop_index + 1]
            samples.append(Sample(list(prompt), response, is_cut_off=stop_index is None))
        if advance_progress:
            advance_progress(len(batch))
    return samples


def _encode_prompt(language_model: LanguageModel, prompt: str) -> list[int]:
    from jinja2 import TemplateError

    # JSON can hold half of a surrogate pair, which tokenizers reject.
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError(f"The prompt {prompt[:60]!a} has an unpaired surrogate; expected Unicode text. Remove it.")
    tokenizer = language_model.tokenizer
    if not tokenizer.chat_template:
        return list(tokenizer(prompt, verbose=False)["input_ids"])
    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, ValueError) as error:
        raise InputError(
            f"The chat template of the base model {language_model.name} rejects a single user message: {error}. "
            "Correct or remove the template in a copy of the model."
        ) from None
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _get_stop_tokens(language_model: LanguageModel) -> list[int]:
    configured = language_model.model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), language_model.tokenizer.eos_token_id]
    return sorted({token for token in tokens if token is not None and token < language_model.vocabulary_size})


def _generate_batch(
    language_model: LanguageModel,
    prompts: Sequence[list[int]],
    max_token_count: int,
    stop_tokens: list[int],
    generator: Any,
    temperature: float,
) -> list[list[int]]:
    import torch
    from transformers import GenerationConfig, LogitsProcessorList

    def add_gumbel_noise(_: Any, logits: Any) -> Any:
        """The argmax of the result is a sample. The noise is drawn on the CPU, so that it is equal on all devices."""
        uniform = torch.rand(logits.shape, generator=generator).to(logits.device)
        return logits / temperature - (-uniform.log()).log()

    model = language_model.model
    width = max(map(len, prompts))
    pad_token = stop_tokens[0] if stop_tokens else 0
    tokens = [[pad_token] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # `generate` takes every value that is left unset, such as a repetition penalty, from the model's own config.
    original_config = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=max_token_count, eos_token_id=stop_tokens or None, pad_token_id=pad_token
    )
    try:
        sequences = model.generate(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
            logits_processor=LogitsProcessorList([add_gumbel_noise]),
        )
    finally:
        model.generation_config = original_config
    return list(sequences[:, width:].tolist())
