"""Compare with PEFT itself. The expected update is the merged weights minus the base weights, in float64."""

import copy
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from tests.helpers.cli import get_error_message, run_gram_command
from tests.helpers.exports import export_combination
from tests.helpers.zoos import CONFIG_FILE, compute_cosine_error, flatten_updates, read_updates

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

MODEL_DIMENSIONS = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
}
CAUSAL_LM_CONFIGS = {
    "llama": transformers.LlamaConfig(**MODEL_DIMENSIONS),
    "tied": transformers.LlamaConfig(**MODEL_DIMENSIONS, tie_word_embeddings=True),
    "gpt2": transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2),
    "moe": transformers.Qwen3MoeConfig(
        **MODEL_DIMENSIONS, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=10
    ),
}
TARGET_MODULES = {
    "mixed": ["embed", "conv1", "conv2", "conv3", "q_proj", "attention"],
    "llama": ["embed_tokens", "lm_head", "q_proj", "v_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj", "c_fc", "wpe"],
    "moe": ["q_proj", "v_proj"],
}
EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERN_KEYS = [
    "q_proj",
    "proj",
    r"1\.q_proj",
    r"^blocks\.1\..*",
    "^q_proj",
    ".*_proj",
    "conv2",
    "c_attn",
    "down_proj",
    "attention",
]


class MixedLayerModel(nn.Module):
    """Has embedding, convolution, linear and multi-head attention layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 8)
        self.conv1 = nn.Conv1d(3, 6, 3)
        self.conv2 = nn.Conv2d(4, 6, (3, 2))
        self.conv3 = nn.Conv3d(2, 5, 2)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"q_proj": nn.Linear(8, 12), "proj": nn.Linear(12, 8)}) for _ in range(12)
        )
        self.attention = nn.MultiheadAttention(8, 2)


def create_base_model(model_type):
    torch.manual_seed(0)
    if model_type == "mixed":
        return MixedLayerModel()
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CAUSAL_LM_CONFIGS[model_type]))


def compute_merged_update(base_model, peft_model):
    """Return {parameter name: ΔW} for every parameter except the biases."""
    if head := getattr(peft_model.get_base_model(), "lm_head", None):
        # Merging would add a tied update to the shared matrix twice; the forward pass applies it once.
        head = getattr(head, "base_layer", head)
        head.weight = nn.Parameter(head.weight.clone())
    base_parameters = copy.deepcopy(base_model).double().named_parameters()
    base_weights = {name: weight for name, weight in base_parameters if "bias" not in name}
    merged_weights = peft_model.double().merge_and_unload().state_dict()
    assert base_weights.keys() <= merged_weights.keys()
    return {name: (merged_weights[name] - weight).detach().numpy() for name, weight in base_weights.items()}


def save_random_adapter(base_model, directory, seed, *, safe_serialization=True, **config):
    """Save an adapter with random factors, and return its update."""
    peft_model = get_peft_model(copy.deepcopy(base_model), LoraConfig(**config))
    torch.manual_seed(seed)
    for name, parameter in peft_model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_()
    peft_model.save_pretrained(directory, safe_serialization=safe_serialization)
    return compute_merged_update(base_model, peft_model)


def save_adapter_pair(model_type, zoo_directory, config):
    return [
        save_random_adapter(create_base_model(model_type), zoo_directory / str(seed), seed, **config)
        for seed in range(2)
    ]


def assert_gram_matches_updates(zoo_directory, updates):
    vectors = flatten_updates(updates)
    assert compute_cosine_error(run_gram_command(zoo_directory, zoo_directory)["G"], vectors @ vectors.T) < 1e-5


def assert_export_matches_updates(base_model, zoo_directory, updates):
    """Export a combination of the zoo, and compare the update that PEFT loads with the combination of `updates`."""
    coefficients = [0.7, -1.3, 0.4][: len(updates)]
    with tempfile.TemporaryDirectory() as directory:
        export_directory = export_combination(zoo_directory, coefficients, Path(directory, "export"))
        config = json.loads((export_directory / CONFIG_FILE).read_text())
        *vectors, exported = flatten_updates([*updates, load_update(base_model, export_directory)])
    expected = np.dot(coefficients, vectors)
    assert np.linalg.norm(exported - expected) < 1e-5 * np.linalg.norm(expected)
    # The rank of gate_up_proj may be that of its two projections together.
    assert all(rank <= config["r"] for key, rank in config["rank_pattern"].items() if "gate_up_proj" not in key)


@st.composite
def draw_lora_config(draw, model_type):
    target_modules = TARGET_MODULES[model_type]
    config = {
        "r": draw(st.integers(1, 9)),
        "lora_alpha": draw(st.sampled_from([0.5, 1, 7, 32])),
        "use_rslora": draw(st.booleans()),
        "rank_pattern": draw(st.dictionaries(st.sampled_from(PATTERN_KEYS), st.integers(1, 5), max_size=3)),
        "alpha_pattern": draw(st.dictionaries(st.sampled_from(PATTERN_KEYS), st.integers(1, 20), max_size=3)),
        # One fixed target ensures that the adapters share a module.
        "target_modules": [target_modules[-2], *draw(st.sets(st.sampled_from(target_modules)))],
        "fan_in_fan_out": model_type == "gpt2",
    }
    if model_type == "moe":
        config["target_parameters"] = draw(st.lists(st.sampled_from(EXPERT_PARAMETERS), min_size=1, unique=True))
    if model_type == "llama" and draw(st.booleans()):
        config["target_modules"] = "all-linear"
    return config


@pytest.mark.parametrize("model_type", TARGET_MODULES)
@settings(max_examples=max(25, settings().max_examples // 2))
@given(data_source=st.data())
def test_random_configs_match_merged_updates(model_type, data_source):
    base_model = create_base_model(model_type)
    with tempfile.TemporaryDirectory() as directory:
        updates = []
        for seed in range(3):
            safe_serialization = data_source.draw(st.booleans())
            config = data_source.draw(draw_lora_config(model_type))
            update = save_random_adapter(
                base_model, Path(directory, str(seed)), seed, safe_serialization=safe_serialization, **config
            )
            updates.append(update)
        assert_export_matches_updates(base_model, Path(directory), updates)
        assert_gram_matches_updates(Path(directory), updates)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("moe", {"target_modules": "all-linear"}),
        ("moe", {"target_modules": [], "target_parameters": [*EXPERT_PARAMETERS, "mlp.gate.weight"]}),
        ("llama", {"target_modules": ["q_proj"], "lora_bias": False, "bias": "all", "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "lora_bias": True}),
    ],
)
def test_fused_experts_and_extra_tensors(model_type, config, tmp_path):
    assert_gram_matches_updates(tmp_path, save_adapter_pair(model_type, tmp_path, config))


def test_tied_embedding_counts_once(tmp_path):
    config = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    assert_gram_matches_updates(tmp_path, save_adapter_pair("tied", tmp_path, config))


def test_converted_pissa_matches_merged_updates(tmp_path):
    base_model = create_base_model("llama")
    initial_directory = tmp_path / "initial"
    updates = []
    for seed in range(2):
        config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
        peft_model = get_peft_model(copy.deepcopy(base_model), config)
        peft_model.peft_config["default"].init_lora_weights = True
        peft_model.save_pretrained(initial_directory)
        peft_model.peft_config["default"].init_lora_weights = "pissa"
        torch.manual_seed(seed)
        for parameter in peft_model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        peft_model.save_pretrained(
            tmp_path / f"zoo/{seed}", path_initial_model_for_weight_conversion=str(initial_directory)
        )
        updates.append(compute_merged_update(base_model, peft_model))
    assert_gram_matches_updates(tmp_path / "zoo", updates)


def test_attention_output_scale_follows_peft_version(tmp_path):
    base_model = create_base_model("mixed")
    updates = []
    for seed, version in enumerate([None, "0.19.1", "0.21.1", "0.21.1.dev0@abc", "0.22.0"]):
        directory = tmp_path / str(seed)
        save_random_adapter(base_model, directory, seed, target_modules=["attention"])
        config = json.loads((directory / CONFIG_FILE).read_text())
        del config["peft_version"]
        if version:
            config["peft_version"] = version
        (directory / CONFIG_FILE).write_text(json.dumps(config))
        peft_model = PeftModel.from_pretrained(copy.deepcopy(base_model), directory)
        updates.append(compute_merged_update(base_model, peft_model))
    assert_gram_matches_updates(tmp_path, updates)


def test_reference_bin_zoo_gives_expected_gram(data, tmp_path):
    source = data / "formats/legacy_bin"
    expected = np.array(json.loads((source / "expected.json").read_text())["gram"])
    assert compute_cosine_error(run_gram_command(source, tmp_path)["G"], expected) < 1e-5


def test_unsafe_pickle_is_rejected(tmp_path):
    sentinel_path = tmp_path / "sentinel"

    class SentinelCreator:
        def __reduce__(self):
            return open, (str(sentinel_path), "w")

    base_model = create_base_model("llama")
    save_random_adapter(base_model, tmp_path / "a", 0, safe_serialization=False, target_modules=["q_proj"])
    torch.save({"x": SentinelCreator()}, tmp_path / "a/adapter_model.bin")
    assert "unsafe to unpickle" in get_error_message(tmp_path, tmp_path)
    assert not sentinel_path.exists()


def load_update(base_model, directory):
    """Load an adapter with PEFT, failing on any missing or unexpected key, and return its update."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|[Uu]nexpected)")
        peft_model = PeftModel.from_pretrained(copy.deepcopy(base_model), directory)
    assert not peft_model.load_adapter(directory, "default").unexpected_keys
    return compute_merged_update(base_model, peft_model)


def query_coefficients(home, direction):
    return home.fetch_column("SELECT coefficient FROM directions WHERE direction = ? ORDER BY adapter", direction)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        (
            "mixed",
            {"target_modules": TARGET_MODULES["mixed"], "rank_pattern": {"conv2": 1, r"1\.q_proj": 5, "attention": 2}},
        ),
        ("llama", {"target_modules": TARGET_MODULES["llama"], "use_rslora": True}),
        ("tied", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("moe", {"target_modules": "all-linear"}),
        ("moe", {"target_modules": [], "target_parameters": EXPERT_PARAMETERS[1:]}),
    ],
)
def test_export_loads_in_peft(model_type, config, home, tmp_path):
    base_model = create_base_model(model_type)
    updates = [
        save_random_adapter(base_model, tmp_path / f"zoo/{seed}", seed, r=2 + seed, **copy.deepcopy(config))
        for seed in range(3)
    ]
    vectors = flatten_updates(updates)
    home.run("build", tmp_path / "zoo")

    home.run("export", "pc1", "-o", tmp_path / "exact", "--strength", -1.5)
    expected = -1.5 * np.linalg.norm(vectors, axis=1).mean() * (query_coefficients(home, "pc1") @ vectors)
    exact_vector = flatten_updates([load_update(base_model, tmp_path / "exact")])
    assert np.linalg.norm(exact_vector - expected) < 1e-5 * np.linalg.norm(expected)

    home.run("export", "pc1", "-o", tmp_path / "truncated", "--rank", 2)
    provenance = json.loads((tmp_path / "truncated/provenance.json").read_text())
    truncated_vector = flatten_updates([load_update(base_model, tmp_path / "truncated")])
    assert np.linalg.norm(truncated_vector) == pytest.approx(provenance["norm"] * provenance["share_kept"], rel=1e-4)


def test_trained_zoo_export_loads_on_distilgpt2(data, home, tmp_path):
    zoo_directory = data / "trained_zoo/adapters"
    home.run("build", zoo_directory, "--labels", data / "trained_zoo/traits.csv")
    home.run("export", "centred_k5/1", "-o", tmp_path / "export")
    coefficients = query_coefficients(home, "centred_k5/1")
    names = home.fetch_column("SELECT adapter FROM adapters ORDER BY 1")
    mean_norm = home.fetch_value("SELECT avg(norm) FROM adapters")
    base_model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    residuals = load_update(base_model, tmp_path / "export")
    for coefficient, name in zip(coefficients, names, strict=True):
        for module, update in read_updates(zoo_directory / name).items():
            residuals[f"{module}.weight"] -= mean_norm * coefficient * update.T
    assert sum((residual**2).sum() for residual in residuals.values()) ** 0.5 < 1e-5 * mean_norm
