"""Exports of zoos that were saved before transformers renamed their modules or fused their experts."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from assets_pkg.errors import InputError
from tests.helpers.exports import export_combination
from tests.helpers.zoos import CONFIG_FILE, flatten_updates, generate_factors, read_updates, write_adapter
from tests.interop.test_peft import MODEL_DIMENSIONS, assert_export_matches_updates, create_base_model, load_update

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EXPERT_SHAPES = {"gate_proj": (16, 10), "up_proj": (16, 10), "down_proj": (10, 16)}
MIXTRAL_EXPERT_SHAPES = {"w1": (16, 24), "w3": (16, 24), "w2": (24, 16)}


def create_mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**MODEL_DIMENSIONS, num_local_experts=3))


def create_qwen2_moe():
    sizes = {"moe_intermediate_size": 10, "shared_expert_intermediate_size": 10}
    config = transformers.Qwen2MoeConfig(**MODEL_DIMENSIONS, **sizes, num_experts=3, num_experts_per_tok=2)
    return transformers.Qwen2MoeForCausalLM(config)


def create_gemma3():
    vision_config = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**MODEL_DIMENSIONS, "head_dim": 8},
        vision_config={**vision_config, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def list_attention_shapes(prefix):
    return {f"{prefix}.layers.{layer}.self_attn.q_proj": (16, 16) for layer in range(2)}


def list_expert_shapes(block_name, shapes):
    return {
        f"model.layers.{layer}.{block_name}.experts.{expert}.{projection}": shape
        for layer in range(2)
        for expert in range(3)
        for projection, shape in shapes.items()
    }


# For each model, the groups of modules that an adapter can target, with the targets that its trainer would save.
MODULE_GROUPS = {
    "qwen3_moe": (
        lambda: create_base_model("moe"),
        [
            (list_attention_shapes("model"), ["q_proj"]),
            (list_expert_shapes("mlp", EXPERT_SHAPES), list(EXPERT_SHAPES)),
            ({f"model.layers.{layer}.mlp.gate": (16, 3) for layer in range(2)}, ["gate"]),
        ],
    ),
    "qwen2_moe": (
        create_qwen2_moe,
        [
            (list_attention_shapes("model"), ["q_proj"]),
            (list_expert_shapes("mlp", EXPERT_SHAPES), [f"experts.{name}" for name in EXPERT_SHAPES]),
            (
                {f"model.layers.{layer}.mlp.shared_expert.up_proj": (16, 10) for layer in range(2)},
                ["shared_expert.up_proj"],
            ),
        ],
    ),
    "mixtral": (
        create_mixtral,
        [
            (list_attention_shapes("model"), ["q_proj"]),
            (list_expert_shapes("block_sparse_moe", MIXTRAL_EXPERT_SHAPES), list(MIXTRAL_EXPERT_SHAPES)),
        ],
    ),
    "gemma3": (
        create_gemma3,
        [
            (
                list_attention_shapes("language_model.model"),
                [f"language_model.layers.{i}.self_attn.q_proj" for i in "01"],
            ),
            (
                list_attention_shapes("vision_tower.vision_model.encoder"),
                [f"encoder.layers.{i}.self_attn.q_proj" for i in "01"],
            ),
        ],
    ),
}


@pytest.mark.parametrize("model_type", MODULE_GROUPS)
@settings(max_examples=max(6, settings().max_examples // 10))
@given(data_source=st.data())
def test_export_of_transformers_4_zoo_loads(model_type, tmp_path_factory, data_source):
    create_model, (shared_group, *optional_groups) = MODULE_GROUPS[model_type]
    torch.manual_seed(0)
    base_model = create_model()
    zoo_directory = tmp_path_factory.mktemp("zoo")
    updates = []
    for seed in range(2):
        # The first adapter has every group unless one is drawn out, so the simplest example has uneven ranks.
        groups = [shared_group, *(group for group in optional_groups if data_source.draw(st.booleans()) == bool(seed))]
        shapes = {name: shape for group_shapes, _ in groups for name, shape in group_shapes.items()}
        factors = generate_factors(seed, data_source.draw(st.integers(1, 4)), shapes)
        targets = [target for _, group_targets in groups for target in group_targets]
        updates.append(
            load_update(base_model, write_adapter(zoo_directory / str(seed), factors, target_modules=targets))
        )
    assert_export_matches_updates(base_model, zoo_directory, updates)


def test_uneven_expert_ranks_are_padded(tmp_path):
    base_model = create_base_model("moe")
    expert_shapes = list_expert_shapes("mlp", EXPERT_SHAPES)
    factors = generate_factors(0, 2, expert_shapes)
    write_adapter(tmp_path / "zoo/0", factors, target_modules=list(EXPERT_SHAPES))
    single_name = "model.layers.1.mlp.experts.2.down_proj"
    write_adapter(tmp_path / "zoo/1", generate_factors(1, 3, {single_name: (10, 16)}))
    expected = load_update(base_model, tmp_path / "zoo/0")
    expected["model.layers.1.mlp.experts.down_proj"][2] += read_updates(tmp_path / "zoo/1")[single_name]
    directory = export_combination(tmp_path / "zoo", [1.0, 1.0], tmp_path / "export")
    assert json.loads((directory / CONFIG_FILE).read_text())["r"] == 5
    np.testing.assert_allclose(*flatten_updates([load_update(base_model, directory), expected]), atol=1e-4)


def write_tinker_adapter(directory, **config):
    """Write an adapter whose w1 and w3 share lora_A, and whose w2 shares lora_B. Return its update in transformers."""
    rng = np.random.default_rng(0)
    factors = generate_factors(0, 2, {"model.unembed_tokens": (16, 40)})
    [(lora_a, lora_b)] = factors.values()
    update = {"lm_head.weight": 2 * lora_b @ lora_a}
    shapes = {"w1": ((1, 2, 16), (3, 10, 2)), "w3": ((1, 2, 16), (3, 10, 2)), "w2": ((3, 2, 10), (1, 16, 2))}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        products = {}
        for projection, (shape_a, shape_b) in shapes.items():
            lora_a, lora_b = rng.standard_normal(shape_a), rng.standard_normal(shape_b)
            factors[f"{prefix}.{projection}"] = (lora_a, lora_b)
            products[projection] = 2 * lora_b @ lora_a
        update[f"{prefix}.gate_up_proj"] = np.concatenate([products["w1"], products["w3"]], axis=1)
        update[f"{prefix}.down_proj"] = products["w2"]
    write_adapter(directory, factors, target_modules="all-linear", **config)
    return update


def test_tinker_export_loads(tmp_path):
    expected = write_tinker_adapter(tmp_path / "zoo/0")
    directory = export_combination(tmp_path / "zoo", [1.0], tmp_path / "export")
    np.testing.assert_allclose(
        *flatten_updates([load_update(create_base_model("moe"), directory), expected]), atol=1e-4
    )


def write_sparse_expert_adapter(directory, experts_by_layer, projections):
    shapes = {
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}": EXPERT_SHAPES[projection]
        for layer, experts in enumerate(experts_by_layer)
        for expert in experts
        for projection in projections
    }
    return read_updates(write_adapter(directory, generate_factors(0, 2, shapes)))


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("projections", [list(EXPERT_SHAPES), ["gate_proj"], ["down_proj"]])
def test_missing_experts_are_exported_as_zeros(tmp_path, projections, rank):
    updates = write_sparse_expert_adapter(tmp_path / "zoo/0", [(0, 2), (1,)], projections)
    expected = {}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        stacks = {
            projection: np.array(
                [updates.get(f"{prefix}.{expert}.{projection}", np.zeros(shape[::-1])) for expert in range(3)]
            )
            for projection, shape in EXPERT_SHAPES.items()
        }
        expected[f"{prefix}.gate_up_proj"] = np.concatenate([stacks["gate_proj"], stacks["up_proj"]], axis=1)
        expected[f"{prefix}.down_proj"] = stacks["down_proj"]
    directory = export_combination(tmp_path / "zoo", [1.0], tmp_path / "export", rank)
    np.testing.assert_allclose(
        *flatten_updates([load_update(create_base_model("moe"), directory), expected]), atol=1e-4
    )


def test_unknown_expert_count_is_rejected(tmp_path):
    write_sparse_expert_adapter(tmp_path / "zoo/0", [(1,), (1,)], EXPERT_SHAPES)
    with pytest.raises(InputError, match="adapts only the experts 1 of"):
        export_combination(tmp_path / "zoo", [1.0], tmp_path / "export")


def test_separate_experts_of_interleaved_model_are_rejected(tmp_path):
    write_tinker_adapter(tmp_path / "zoo/0", base_model_name_or_path="openai/gpt-oss-20b")
    with pytest.raises(InputError, match="PEFT cannot load separately stored experts"):
        export_combination(tmp_path / "zoo", [1.0], tmp_path / "export")
