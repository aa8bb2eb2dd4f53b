"""Compare the updates of every kind of fine-tune with the weights that PEFT merges and that LyCORIS applies."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lycoris.modules import LoConModule, LohaModule, LokrModule
from peft import AdaLoraConfig, LoHaConfig, LoKrConfig, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from torch import nn

from tests.helpers.bound_adapters import form_updates, read_bound_adapters
from tests.helpers.cli import run_gram_command
from tests.helpers.zoos import compute_cosine_error, flatten_updates
from tests.interop.test_peft import create_base_model

pytestmark = [pytest.mark.filterwarnings("ignore:::peft"), pytest.mark.filterwarnings("ignore:::lycoris")]

LINEAR_TARGETS = {
    "llama": ["q_proj", "down_proj"],
    "tied": ["q_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj"],
    "mixed": ["q_proj", "conv1", "conv2"],
}
EMBEDDINGS = {"llama": "embed_tokens", "tied": "embed_tokens", "gpt2": "wte", "mixed": "embed"}
KINDS = {
    "llama": ["lora", "dora", "pissa", "pissa_dora", "adalora", "loha", "lokr", "head", "bias", "tokens", "full"],
    "tied": ["lora", "dora", "head", "tied_head", "tokens", "full", "full_both_names", "full_head_name"],
    "gpt2": ["lora", "dora", "pissa", "adalora", "head", "bias", "tokens", "full", "full_both_names"],
    "mixed": ["lora", "dora", "loha", "lokr", "bias", "full"],
}


def save_base_model(base_model, directory):
    """Save the model as it is published: GPT-2 without its wrapper prefix, and with its causal masks."""
    tensors = {name: weight.detach().clone() for name, weight in base_model.named_parameters()}
    if "transformer.wte.weight" in tensors:
        tensors = {name.removeprefix("transformer."): weight for name, weight in tensors.items()}
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    directory.mkdir(parents=True)
    save_file(tensors, directory / "model.safetensors")


def perturb_parameters(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def create_config(kind, model_type, rank=2, alpha=3, flag=True):
    """Return the config of one kind. `flag` selects rsLoRA, Tucker forms or a factorized w1."""
    targets = LINEAR_TARGETS[model_type]
    embedding = EMBEDDINGS[model_type]
    lycoris_options = {"r": rank, "alpha": alpha, "target_modules": targets, "use_effective_conv2d": flag}
    lycoris_options |= {"alpha_pattern": {"q_proj": 5}, "rank_pattern": {"q_proj": 1}}
    if kind == "loha":
        return LoHaConfig(**lycoris_options)
    if kind == "lokr":
        return LoKrConfig(**lycoris_options, decompose_both=flag)
    options = {"lora_alpha": alpha, "target_modules": targets, "fan_in_fan_out": model_type == "gpt2"}
    if kind == "adalora":
        return AdaLoraConfig(**options, init_r=rank + 1, target_r=1, total_step=10)
    options |= {
        "lora": {},
        "dora": {"use_dora": True, "target_modules": [*targets, embedding]},
        "pissa": {"init_lora_weights": "pissa", "target_modules": [*targets, embedding]},
        "pissa_dora": {"init_lora_weights": "pissa", "use_dora": True},
        "head": {"modules_to_save": ["lm_head", "ln_f", "norm"]},
        "tied_head": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "bias": {"bias": "all", "lora_bias": model_type != "llama"},
        "tokens": {"trainable_token_indices": [7, 1, 30]},
    }[kind]
    return LoraConfig(**options, r=rank, use_rslora=flag)


def save_fine_tune(base_model, model_type, kind, directory, seed, **options):
    """Save a random fine-tune, and return {parameter name: merged − base}, with a tied weight once."""
    model = copy.deepcopy(base_model)
    if kind.startswith("full"):
        perturb_parameters(model, seed)
        tensors = dict(model.named_parameters(remove_duplicate=kind == "full"))
        if kind == "full_head_name":
            del tensors["model.embed_tokens.weight"]
        directory.mkdir(parents=True)
        for index in range(2):
            shard = {name: weight.detach().clone() for name, weight in list(tensors.items())[index::2]}
            save_file(shard, directory / f"model-0000{index + 1}-of-00002.safetensors")
    else:
        peft_model = get_peft_model(model, create_config(kind, model_type, **options))
        perturb_parameters(peft_model, seed)
        peft_model.save_pretrained(directory)
        model = peft_model.double().merge_and_unload()
    base_weights = base_model.state_dict()
    updates = {
        name: weight.detach().double() - base_weights[name].double() for name, weight in model.named_parameters()
    }
    if kind in ("tied_head", "tokens") and model_type != "llama":
        updates.pop("lm_head.weight", None)  # merging unties it
    return {name: update.numpy() for name, update in updates.items()}


def assert_zoo_matches(zoo_directory, base_directory, expected_updates):
    vectors = flatten_updates(expected_updates)
    adapters = read_bound_adapters(zoo_directory, base_directory)
    assert [adapter.layout.ignored_tensor_keys for adapter in adapters] == [()] * len(expected_updates)
    actual = flatten_updates(list(map(form_updates, adapters)))
    assert compute_cosine_error(actual @ actual.T, vectors @ vectors.T) < 1e-5
    options = ("--base-model", base_directory) if base_directory else ()
    gram = run_gram_command(zoo_directory, zoo_directory, *options)["G"]
    assert compute_cosine_error(gram, vectors @ vectors.T) < 1e-5


def assert_kinds_match(model_type, options_by_kind, directory):
    base_model = create_base_model(model_type)
    save_base_model(base_model, directory / "base")  # inside the source
    updates = [
        save_fine_tune(base_model, model_type, kind, directory / kind, seed, **options)
        for seed, (kind, options) in enumerate(sorted(options_by_kind.items()))
    ]
    assert_zoo_matches(directory, directory / "base", updates)


@pytest.mark.parametrize("model_type", KINDS)
def test_all_kinds_match_merged_weights(model_type, tmp_path):
    assert_kinds_match(model_type, {kind: {} for kind in KINDS[model_type]}, tmp_path)


@settings(max_examples=8, deadline=None)
@given(data=st.data(), model_type=st.sampled_from(list(KINDS)))
def test_random_kinds_match_merged_weights(data, model_type):
    options = st.fixed_dictionaries(
        {"rank": st.integers(1, 5), "alpha": st.sampled_from([0.5, 1, 7]), "flag": st.booleans()}
    )
    options_by_kind = data.draw(st.dictionaries(st.sampled_from(KINDS[model_type]), options, min_size=2, max_size=4))
    with tempfile.TemporaryDirectory() as directory:
        assert_kinds_match(model_type, options_by_kind, Path(directory))


def test_pruned_adalora_matches_reloaded_adapter(tmp_path):
    base_model = create_base_model("llama")
    peft_model = get_peft_model(copy.deepcopy(base_model), create_config("adalora", "llama"))
    perturb_parameters(peft_model, 0)
    names = [name for name, _ in peft_model.base_model.model.named_parameters() if "lora_E" in name]
    masks = [[True, False, True], [False, False, False], [False, True, False], [True, True, True]]
    peft_model.peft_config["default"].rank_pattern = dict(zip(names, masks, strict=True))
    peft_model.save_pretrained(tmp_path / "a")
    merged = PeftModel.from_pretrained(copy.deepcopy(base_model), tmp_path / "a").double().merge_and_unload()
    weights = merged.state_dict()
    update = {name: (weights[name] - weight).numpy() for name, weight in base_model.state_dict().items()}
    other_update = save_fine_tune(base_model, "llama", "lora", tmp_path / "b", 1)
    assert_zoo_matches(tmp_path, None, [update, other_update])


def measure_weight(layer):
    """Return the weight that the layer's forward pass applies, from its outputs for the standard basis."""
    input_shape = layer.weight.shape[1:]
    basis = torch.eye(input_shape.numel()).reshape(-1, *input_shape)
    return layer(basis).flatten(1).T.detach().double().numpy()


@pytest.mark.parametrize("has_dora", [False, True])
def test_lycoris_files_match_forward_pass(has_dora, tmp_path):
    torch.manual_seed(0)
    base_model = nn.ModuleDict(
        {"to_q": nn.Linear(36, 48, bias=False), "conv_in": nn.Conv2d(36, 30, (3, 2), bias=False)}
    )
    save_base_model(base_model, tmp_path / "base")
    variants = [
        (LoConModule, {}),
        (LohaModule, {"rs_lora": True}),
        (LohaModule, {"use_tucker": True, "use_scalar": True, "wd_on_out": False}),
        (LokrModule, {"wd_on_out": False}),
        (LokrModule, {"decompose_both": True, "use_tucker": True, "rs_lora": True}),
        (LokrModule, {"decompose_both": True, "factor": 12, "unbalanced_factorization": True}),
        (LokrModule, {"full_matrix": True}),
    ]
    (tmp_path / "zoo").mkdir()
    updates = []
    for index, (module_class, options) in enumerate(variants):
        tensors = {}
        updates.append({})
        for name, layer in copy.deepcopy(base_model).items():
            module = module_class(name, layer, lora_dim=2, alpha=3, weight_decompose=has_dora, **options)
            perturb_parameters(module, index)
            module.apply_to()
            updates[-1][name] = measure_weight(layer) - measure_weight(base_model[name])
            tensors |= {f"lycoris_{name}.{key}": value.contiguous() for key, value in module.state_dict().items()}
        save_file(tensors, tmp_path / f"zoo/{index}.safetensors")
    assert_zoo_matches(tmp_path / "zoo", tmp_path / "base" if has_dora else None, updates)
