import json
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from assets_pkg.errors import InputError
from assets_pkg.io.discovery import AdapterCandidate
from assets_pkg.io.headers import read_adapter_header
from tests.helpers.cli import get_error_message
from tests.helpers.paths import PROGRAM
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, edit_config, generate_factors, write_adapter

KEY_A = "base_model.model.model.layers.0.q.lora_A.weight"
KEY_B = "base_model.model.model.layers.0.q.lora_B.weight"


def make_tensor_edit(replacements):
    """Return a function that replaces tensors in an adapter's directory. A value of None deletes the tensor."""

    def edit_tensors(directory):
        tensors = load_file(directory / WEIGHTS_FILE) | replacements
        save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, directory / WEIGHTS_FILE)

    return edit_tensors


def make_config_edit(**changes):
    return lambda directory: edit_config(directory, **changes)


def make_byte_edit(file_name, transform):
    return lambda directory: (directory / file_name).write_bytes(transform((directory / file_name).read_bytes()))


# Maps part of the expected error message to a function that corrupts an adapter's directory.
CORRUPTIONS = {
    "truncated or corrupt": make_byte_edit(WEIGHTS_FILE, lambda content: content[:-9]),
    "is empty": make_byte_edit(WEIGHTS_FILE, lambda content: b""),
    "invalid header length": make_byte_edit(WEIGHTS_FILE, lambda content: (2**60).to_bytes(8, "little") + content[8:]),
    "git lfs pull": make_byte_edit(WEIGHTS_FILE, lambda content: b"version https://git-lfs.example/spec/v1\n"),
    "not valid JSON": make_byte_edit(CONFIG_FILE, lambda content: content[:-3]),
    "not a JSON object": make_byte_edit(CONFIG_FILE, lambda content: b"[]"),
    "no LoRA tensors": lambda directory: save_file({}, directory / WEIGHTS_FILE),
    "weights are missing": lambda directory: (directory / WEIGHTS_FILE).unlink(),
    "the scale is unknown": lambda directory: (directory / CONFIG_FILE).unlink(),
    "NaN or infinite": make_tensor_edit({KEY_B: np.full((10, 2), np.nan, "f4")}),
    "or infinite values": make_tensor_edit({KEY_A: np.full((2, 12), np.inf, "f4")}),
    "lora_B is missing": make_tensor_edit({KEY_B: None}),
    "rank mismatch": make_tensor_edit({KEY_B: np.ones((10, 3), "f4")}),
    "grouped convolution": make_tensor_edit({KEY_A: np.ones((2, 12, 1, 1), "f4"), KEY_B: np.ones((10, 1, 1, 1), "f4")}),
    "not quantised": make_tensor_edit({KEY_A: np.ones((2, 12), np.int8)}),
    "unknown tensors": make_tensor_edit({"unexpected": np.ones(3, "f4")}),
    "its weights have rank 2": make_config_edit(r=4),
    "expected a finite number": make_config_edit(lora_alpha="16"),
    "of magnitude below": make_config_edit(lora_alpha=1e30),
    "invalid regular expression": make_config_edit(alpha_pattern={"(": 1}),
    "DoRA": make_config_edit(use_dora=True),
    "path_initial_model_for_weight_conversion": make_config_edit(init_lora_weights="olora"),
    "loftq": make_config_edit(init_lora_weights="loftq"),
    "aLoRA": make_config_edit(alora_invocation_tokens=[1]),
    "ADALORA": make_config_edit(peft_type="ADALORA"),
    "use_novelty": make_config_edit(use_novelty=True),
}


def test_all_invalid_adapters_are_reported_together(tmp_path):
    write_adapter(tmp_path / "zoo/valid", generate_factors(0))
    for index, corrupt_adapter in enumerate(CORRUPTIONS.values()):
        corrupt_adapter(write_adapter(tmp_path / f"zoo/invalid{index:02}", generate_factors(index)))
    heading, *lines = get_error_message(tmp_path / "zoo", tmp_path).splitlines()
    assert f"{len(CORRUPTIONS)} of the adapters" in heading
    for index, (expected_message, line) in enumerate(zip(CORRUPTIONS, lines, strict=True)):
        assert line.startswith(f"  invalid{index:02}/adapter_")
        assert expected_message in line
    assert not (tmp_path / "gram.npz").exists()


def test_nan_error_names_file_and_module(tmp_path):
    write_adapter(tmp_path / "zoo/valid", generate_factors(0))
    CORRUPTIONS["NaN or infinite"](write_adapter(tmp_path / "zoo/invalid", generate_factors(1)))
    assert f"invalid/{WEIGHTS_FILE}: model.layers.0.q contains NaN" in get_error_message(tmp_path / "zoo", tmp_path)


def test_backtracking_pattern_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr("assets_pkg.io.formats.peft_config.PATTERN_TIMEOUT_SECONDS", 0.2)
    factors = generate_factors(0, shapes={"a" * 60 + "!": (3, 3)})
    write_adapter(tmp_path / "a", factors, alpha_pattern={"(a|aa|a)+$": 1})
    assert "backtracks" in get_error_message(tmp_path, tmp_path)


def test_adapter_limit_is_checked_before_reading(tmp_path):
    for index in range(5001):
        (tmp_path / f"{index}.safetensors").touch()
    assert "5,001 adapters, and the limit is 5,000" in get_error_message(tmp_path, tmp_path)


def test_adapter_count_may_exceed_open_file_limit(tmp_path):
    for index in range(2000):
        write_adapter(tmp_path / f"{index:04}", {"m": (np.full((1, 2), index + 1), np.ones((2, 1)))})
    subprocess.run(
        [PROGRAM, "gram", tmp_path, "-o", tmp_path / "gram.npz"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        check=True,
        capture_output=True,
    )
    assert np.load(tmp_path / "gram.npz")["norms"] == pytest.approx(4 * np.arange(1, 2001))


JSON_STRINGS = st.sampled_from(["", "q", "m.q", "(", "LORA", "0.19", "²"])
JSON_KEYS = st.sampled_from(["q", "rank", "scale", "*"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | JSON_STRINGS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(JSON_KEYS, children),
    max_leaves=4,
)
CONFIG_OPTIONS = [
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "modules_to_save",
    "use_rslora",
    "peft_type",
    "init_lora_weights",
    "base_model_name_or_path",
    "layer_replication",
    "peft_version",
    "ensure_weight_tying",
    "lora_parameters",
    "model",
]
KEY_SUFFIXES = ["lora_{}.weight", "base_layer.lora_{}.weight", "lora_embedding_{}", "lora_{}", "lora_{}.bias", "alpha"]
TENSOR_SHAPES = st.just([2, 2]) | st.lists(st.integers(0, 3), max_size=4)


def overwrite_byte(path, offset, value):
    content = bytearray(path.read_bytes())
    if offset < len(content):
        content[offset] = value
        path.write_bytes(content)


@settings(max_examples=max(300, settings().max_examples))
@given(
    options=st.none() | st.dictionaries(st.sampled_from(CONFIG_OPTIONS), JSON_VALUES, max_size=3),
    modules=st.lists(st.tuples(st.sampled_from(KEY_SUFFIXES), TENSOR_SHAPES, TENSOR_SHAPES), max_size=3),
    factor_names=st.sampled_from(["AB", "ab", ("down", "up")]),
    header_rank=JSON_VALUES,
    byte_edit=st.none() | st.tuples(st.integers(0, 200), st.integers(0, 255)),
)
def test_fuzzed_adapter_is_parsed_or_rejected(options, modules, factor_names, header_rank, byte_edit):
    tensors = {}
    for key_suffix, *shapes in modules:
        for factor_name, shape in zip(factor_names, shapes, strict=True):
            tensors[f"m.q.{key_suffix.format(factor_name)}"] = np.ones(shape, "f4")
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory, "x.safetensors")
        save_file(tensors, weights_path, {"lora_adapter_metadata": json.dumps({"m.r": header_rank, "m.lora_alpha": 2})})
        if byte_edit:
            overwrite_byte(weights_path, *byte_edit)
        Path(directory, CONFIG_FILE).write_text(json.dumps({"r": 2, "lora_alpha": 2} | (options or {})))
        candidate = AdapterCandidate("x", (weights_path.name,), None if options is None else CONFIG_FILE)
        try:
            header = read_adapter_header(directory, candidate)
        except InputError as error:
            assert str(error).startswith((weights_path.name, CONFIG_FILE))
        else:
            assert all(module.rank > 0 and np.isfinite(module.scale) for module in header.layout.modules.values())
