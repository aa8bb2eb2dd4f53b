"""Experts stored one by one, fused or stacked give the Gram of their dense updates."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers.cli import get_error_message, run_gram_command
from tests.helpers.zoos import (
    CONFIG_FILE,
    compute_cosine_error,
    edit_config,
    flatten_updates,
    generate_factors,
    write_adapter,
)

MLP = "model.layers.0.mlp"
ATTENTION = "model.layers.0.self_attn.q_proj"
EXPERT_COUNT = 3
PROJECTION_SHAPES = {"gate_proj": (8, 6), "up_proj": (8, 6), "down_proj": (6, 8)}  # (d_in, d_out)
EXPERT_SHAPES = {
    f"{MLP}.experts.{index}.{projection}": shape
    for index in range(EXPERT_COUNT)
    for projection, shape in PROJECTION_SHAPES.items()
}
ATTENTION_SHAPES = {ATTENTION: (8, 8)}


def compute_updates(factors):
    return {name: 2 * lora_b @ lora_a for name, (lora_a, lora_b) in factors.items()}


def write_per_expert_adapter(directory, seed):
    """Write an adapter that lacks one projection, and has another rank in one and another alpha in one."""
    factors = generate_factors(seed, 2, ATTENTION_SHAPES | EXPERT_SHAPES)
    del factors[f"{MLP}.experts.0.gate_proj"]
    factors |= generate_factors(seed + 1, 4, {f"{MLP}.experts.1.gate_proj": (8, 6)})
    write_adapter(
        directory, factors, rank_pattern={"1.gate_proj": 4}, alpha_pattern={"1.gate_proj": 8, "2.up_proj": 12}
    )
    updates = compute_updates(factors)
    updates[f"{MLP}.experts.2.up_proj"] *= 3
    return updates


def write_fused_adapter(directory, seed):
    factors = generate_factors(seed, 2, ATTENTION_SHAPES)
    updates = compute_updates(factors)
    factors |= generate_factors(
        seed, 2 * EXPERT_COUNT, {f"{MLP}.experts.base_layer": (8, 12), f"{MLP}.experts": (6, 8)}
    )
    for suffix, projections in ((".base_layer", ["gate_proj", "up_proj"]), ("", ["down_proj"])):
        lora_a, lora_b = factors[f"{MLP}.experts{suffix}"]
        for index, expert_a in enumerate(np.split(lora_a, EXPERT_COUNT)):
            parts = np.split(2 * lora_b[:, index::EXPERT_COUNT] @ expert_a, len(projections))
            updates |= {f"{MLP}.experts.{index}.{name}": part for name, part in zip(projections, parts, strict=True)}
    parameters = ["gate_up_proj", "down_proj"]
    write_adapter(directory, factors, target_modules=["q_proj"], target_parameters=parameters, peft_version="0.22.0")
    return updates


def write_tinker_adapter(directory, seed, projections=(("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj"))):
    rng = np.random.default_rng(seed)
    factors = generate_factors(seed, 2, ATTENTION_SHAPES)
    updates = compute_updates(factors)
    factors[f"{MLP}.experts.w3"] = (np.empty(0), np.empty(0))
    for stored_name, projection in projections:
        d_in, d_out = PROJECTION_SHAPES[projection]
        count_a, count_b = (EXPERT_COUNT, 1) if stored_name == "w2" else (1, EXPERT_COUNT)
        lora_a = rng.standard_normal((count_a, 2, d_in))
        lora_b = rng.standard_normal((count_b, d_out, 2))
        factors[f"{MLP}.experts.{stored_name}"] = (lora_a, lora_b)
        updates |= {f"{MLP}.experts.{index}.{projection}": update for index, update in enumerate(2 * lora_b @ lora_a)}
    write_adapter(directory, factors)
    return updates


def write_ungated_tinker_adapter(directory, seed):
    return write_tinker_adapter(directory, seed, (("w1", "up_proj"), ("w2", "down_proj")))


def write_mlx_adapter(directory, seed):
    factors = generate_factors(seed, 2, ATTENTION_SHAPES | EXPERT_SHAPES)
    tensors = {}
    for position, letter in enumerate("ab"):
        tensors[f"{ATTENTION}.lora_{letter}"] = factors[ATTENTION][position].T.copy()
        for projection in PROJECTION_SHAPES:
            matrices = [factors[f"{MLP}.experts.{index}.{projection}"][position] for index in range(EXPERT_COUNT)]
            tensors[f"{MLP}.switch_mlp.{projection}.lora_{letter}"] = np.stack(matrices)
    directory.mkdir()
    save_file(tensors, directory / "adapters.safetensors")
    (directory / CONFIG_FILE).write_text(json.dumps({"lora_parameters": {"rank": 2, "scale": 2}}))
    return compute_updates(factors)


@pytest.mark.parametrize("has_fused_adapter", [False, True])
def test_expert_layouts_match_dense_gram(has_fused_adapter, tmp_path):
    writers = [write_per_expert_adapter, write_tinker_adapter, write_ungated_tinker_adapter, write_mlx_adapter]
    if has_fused_adapter:
        writers.append(write_fused_adapter)
    vectors = flatten_updates([write(tmp_path / f"a{seed}", seed) for seed, write in enumerate(writers)])
    assert compute_cosine_error(run_gram_command(tmp_path, tmp_path)["G"], vectors @ vectors.T) < 1e-6


@pytest.mark.parametrize("config", [{"peft_version": "0.18.1"}, {"base_model_name_or_path": "openai/gpt-oss-20b"}])
def test_transposed_or_interleaved_experts_are_rejected(config, tmp_path):
    write_tinker_adapter(tmp_path / "a", 0)
    write_fused_adapter(tmp_path / "b", 1)
    for name in "ab":
        edit_config(tmp_path / name, **config)
    message = get_error_message(tmp_path, tmp_path)
    assert "experts.0.gate_proj" in message
    assert "experts.gate_up_proj" in message


@pytest.mark.parametrize(
    ("shape_a", "shape_b", "expected_message"),
    [
        ((0,), (0,), "Gather sharded"),
        ((2, 2, 8), (3, 6, 2), "number of experts"),
        ((1, 2, 8), (3, 6, 4), "rank mismatch"),
    ],
)
def test_invalid_stacked_experts_are_rejected(shape_a, shape_b, expected_message, tmp_path):
    factors = generate_factors(0, 2, ATTENTION_SHAPES) | {f"{MLP}.experts.w1": (np.ones(shape_a), np.ones(shape_b))}
    write_adapter(tmp_path / "a", factors)
    assert expected_message in get_error_message(tmp_path, tmp_path)
