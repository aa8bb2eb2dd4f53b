"""`lora-atlas merge`, against dense float64 algebra."""

import json
import tracemalloc

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (a lazy import would count as the memory of a pass)
from safetensors.numpy import load_file, save_file

from assets_pkg.api.merge import merge_adapters
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.errors import InputError
from assets_pkg.operations import merge
from tests.helpers.cli import run_cli
from tests.helpers.zoos import CONFIG_FILE, MODULE_SHAPES, WEIGHTS_FILE, generate_factors, read_updates, write_adapter


def read_merged_updates(directory):
    """Return {module: ΔW}. The result of a merge has a scale of 1 in every module."""
    tensors = load_file(directory / WEIGHTS_FILE)
    return {
        key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): (
            tensors[key.replace("lora_A", "lora_B")].astype(float) @ lora_a
        )
        for key, lora_a in tensors.items()
        if "lora_A" in key
    }


def sum_updates(*weighted_updates):
    names = {name for _, updates in weighted_updates for name in updates}
    return {name: sum(weight * updates.get(name, 0) for weight, updates in weighted_updates) for name in names}


def truncate_update(update, rank):
    u, singular_values, vt = np.linalg.svd(update, full_matrices=False)
    return u[:, :rank] * singular_values[:rank] @ vt[:rank]


def compute_norm(updates):
    return np.linalg.norm([np.linalg.norm(update) for update in updates.values()])


def assert_updates_equal(directory, expected):
    actual = read_merged_updates(directory)
    assert actual.keys() == expected.keys()
    assert compute_norm(sum_updates((1, actual), (-1, expected))) < 1e-5 * compute_norm(expected)


def write_fine_tune(directory, shapes):
    """Write `base` and `tuned`, and return their difference by parameter name without `.weight`."""
    rng = np.random.default_rng(0)
    base = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    tuned = {key: value + rng.standard_normal(value.shape, np.float32) for key, value in base.items()}
    for name, tensors in (("base", base), ("tuned", tuned)):
        (directory / name).mkdir()
        save_file(tensors, directory / name / "model.safetensors")
        (directory / name / "config.json").write_text('{"model_type": "llama"}')
    return {key.removesuffix(".weight"): tuned[key].astype(float) - base[key] for key in base}


def test_weights_ranks_scales_and_spellings(tmp_path):
    first = write_adapter(tmp_path / "run:2", generate_factors(0, 3), lora_alpha=7)
    second = write_adapter(tmp_path / "b:c", generate_factors(1, 1, dict(list(MODULE_SHAPES.items())[2:])))
    respelled = {name.replace("model.", "model.language_model."): pair for name, pair in generate_factors(2).items()}
    third = write_adapter(tmp_path / "respelled", respelled)
    third_updates = {name.replace("language_model.", ""): update for name, update in read_updates(third).items()}
    output = tmp_path / "sum"
    stdout = run_cli("merge", first, f"{second}:-0.5", f"{first}:1e-1", f"{third}:2", "-o", output).stdout
    expected = sum_updates((1.1, read_updates(first)), (-0.5, read_updates(second)), (2, third_updates))
    assert_updates_equal(output, expected)
    assert f"rank 6, exact, with norm {compute_norm(expected):.4g}" in stdout
    terms = json.loads((output / "provenance.json").read_text())["adapters"]
    assert [(term["adapter"], term["coefficient"]) for term in terms] == [
        ("run:2", 1),
        ("b:c", -0.5),
        ("run:2", 0.1),
        ("respelled", 2),
    ]


def test_directory_of_adapters_and_disjoint_modules(tmp_path):
    shapes = [{name: shape for name, shape in MODULE_SHAPES.items() if name.endswith(kind)} for kind in ("q", "up")]
    members = [write_adapter(tmp_path / f"zoo/a{seed}", generate_factors(seed, 2, shapes[0])) for seed in range(2)]
    other = write_adapter(tmp_path / "other", generate_factors(2, 2, shapes[1]))
    result = merge_adapters({tmp_path / "zoo": 0.5, other: 1}, output_directory=tmp_path / "sum", rank=3)
    total = sum_updates(*((0.5, read_updates(member)) for member in members), (1, read_updates(other)))
    expected = {name: truncate_update(update, 3) for name, update in total.items()}
    assert_updates_equal(tmp_path / "sum", expected)
    assert result.retained_norm_share == pytest.approx(compute_norm(expected) / compute_norm(total))


@pytest.mark.parametrize("weight", [1, -1e-20])
def test_extraction_counts_biases_and_norms_as_lost(weight, tmp_path):
    matrices = {"model.layers.0.up.weight": (90, 70), "model.layers.0.down.weight": (70, 90)}
    updates = write_fine_tune(tmp_path, matrices | {"model.layers.0.up.bias": (90,), "model.norm.weight": (70,)})
    arguments = [f"{tmp_path / 'tuned'}:{weight}", "-o", tmp_path / "lora"]
    assert "--base-model" in run_cli("merge", *arguments, expect_failure=True).stderr
    stdout = run_cli("merge", *arguments, "--base-model", tmp_path / "base").stdout
    expected = {name: truncate_update(update, 64) for name, update in updates.items() if update.ndim == 2}
    assert_updates_equal(tmp_path / "lora", sum_updates((weight, expected)))
    assert f"{compute_norm(expected) / compute_norm(updates):.2%} of its norm" in stdout
    assert "approximation of rank 64" in stdout
    assert "model.layers.0.up.bias" in stdout
    omitted_norms = json.loads((tmp_path / "lora/provenance.json").read_text())["omitted_norms"]
    expected_norms = {
        name: abs(weight) * np.linalg.norm(update) for name, update in updates.items() if update.ndim == 1
    }
    assert omitted_norms == pytest.approx(expected_norms, rel=1e-5, abs=0)
    assert json.loads((tmp_path / "lora" / CONFIG_FILE).read_text())["base_model_name_or_path"] == str(
        tmp_path / "base"
    )


@pytest.mark.parametrize("shape", [(20_000, 24), (24, 20_000)])
def test_dense_sum_streams_in_tiles(shape, tmp_path, monkeypatch):
    name = "model.layers.0.up"
    updates = write_fine_tune(tmp_path, {f"{name}.weight": shape})
    factors = generate_factors(0, 1, {name: shape[::-1]})
    lora = write_adapter(tmp_path / "lora", factors, base_model_name_or_path=None)
    write_merged_adapter = merge.write_merged_adapter
    peak_sizes = []

    def write_within_budget(*arguments, **options):
        monkeypatch.setattr(ShardExecutor, "memory_bytes", 4e6)
        tracemalloc.start()
        try:
            return write_merged_adapter(*arguments, **options)
        finally:
            peak_sizes.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(merge, "write_merged_adapter", write_within_budget)
    terms = [(tmp_path / "tuned", 2), (lora, -0.5)]
    merge_adapters(terms, output_directory=tmp_path / "sum", rank=1, base_model=tmp_path / "base")
    total = 2 * updates[name] - 0.5 * read_updates(lora)[name]
    assert_updates_equal(tmp_path / "sum", {name: truncate_update(total, 1)})
    assert peak_sizes[0] < 4 * total.size


def test_extraction_of_head_that_was_untied_from_embedding(tmp_path):
    updates = write_fine_tune(tmp_path, {"model.embed_tokens.weight": (12, 5)})
    (tmp_path / "base/config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    base = load_file(tmp_path / "base/model.safetensors")
    head = load_file(tmp_path / "tuned/model.safetensors")["model.embed_tokens.weight"]
    save_file(base | {"lm_head.weight": head}, tmp_path / "tuned/model.safetensors")
    merge_adapters([tmp_path / "tuned"], output_directory=tmp_path / "lora", base_model=tmp_path / "base")
    assert_updates_equal(tmp_path / "lora", {"lm_head": updates["model.embed_tokens"]})


def test_extraction_omits_frozen_layers(tmp_path):
    trained_key = "model.layers.0.up.weight"
    shapes = {"model.embed_tokens.weight": (12, 5), trained_key: (7, 5), "model.layers.0.down.weight": (5, 7)}
    updates = write_fine_tune(tmp_path, shapes)
    (tmp_path / "base/config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    trained = {trained_key: load_file(tmp_path / "tuned/model.safetensors")[trained_key]}
    save_file(load_file(tmp_path / "base/model.safetensors") | trained, tmp_path / "tuned/model.safetensors")
    result = merge_adapters([tmp_path / "tuned"], output_directory=tmp_path / "lora", base_model=tmp_path / "base")
    assert_updates_equal(tmp_path / "lora", {"model.layers.0.up": updates["model.layers.0.up"]})
    assert len(load_file(tmp_path / "lora" / WEIGHTS_FILE)) == 2
    assert "tied" not in " ".join(result.caveats)


def test_loha_convolution_takes_kernel_size_from_base(tmp_path):
    write_fine_tune(tmp_path, {"block.conv1.weight": (6, 4, 3, 2)})
    rng = np.random.default_rng(0)
    shapes = {"w1_a": (6, 2), "w1_b": (2, 24), "w2_a": (6, 2), "w2_b": (2, 24)}
    factors = {role: rng.standard_normal(shape, np.float32) for role, shape in shapes.items()}
    loha = tmp_path / "loha"
    loha.mkdir()
    save_file({f"base_model.model.block.conv1.hada_{role}": factors[role] for role in factors}, loha / WEIGHTS_FILE)
    (loha / CONFIG_FILE).write_text('{"peft_type": "LOHA", "r": 2, "alpha": 2}')
    assert "PEFT cannot load" in " ".join(merge_adapters([loha], output_directory=tmp_path / "flat").caveats)
    result = merge_adapters([loha], output_directory=tmp_path / "lora", base_model=tmp_path / "base")
    assert "PEFT cannot load" not in " ".join(result.caveats)
    _, (lora_a, lora_b) = zip(*sorted(load_file(tmp_path / "lora" / WEIGHTS_FILE).items()), strict=True)
    assert (lora_a.shape, lora_b.shape) == ((6, 4, 3, 2), (6, 6, 1, 1))
    expected = (factors["w1_a"] @ factors["w1_b"]) * (factors["w2_a"] @ factors["w2_b"])
    np.testing.assert_allclose(lora_b.reshape(6, 6) @ lora_a.reshape(6, 24), expected, atol=1e-4)


def test_rejected_merge_writes_nothing(tmp_path):
    adapter = write_adapter(tmp_path / "a", generate_factors(0))
    other_base = write_adapter(tmp_path / "b", generate_factors(1), base_model_name_or_path="org/other")
    for arguments, expected in [
        ([f"{adapter}:half"], "expected a number"),
        ([f"{adapter}:nan"], "expected a number"),
        ([adapter, f"{adapter}:-1"], "add up to 0"),
        ([adapter, other_base], "org/other"),
        ([tmp_path / "missing:2"], "missing does not exist"),
    ]:
        assert expected in run_cli("merge", *arguments, "-o", tmp_path / "sum", expect_failure=True).stderr
    with pytest.raises(InputError, match="is empty"):
        merge_adapters([], output_directory=tmp_path / "sum")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
