"""Files shaped after other trainers' output and public bug reports, each with its right answer."""

import json

import numpy as np
import pytest

from tests.helpers.cli import get_error_message, run_gram_command
from tests.helpers.zoos import compute_cosine_error

CASES = [
    "alpha_in_header",
    "base_name_modelscope",
    "diffusers_save_lora_adapter",
    "experts_two_layouts",
    "inner_prefix",
    "kohya_beside_dotted",
    "matrix_lower_triangle",
    "matrix_no_header_row",
    "mlx_alpha_ignored",
    "peft_prefix_no_config",
    "run_checkpoints",
    "saved_whole_layer",
    "side_tensors",
    "tinker_experts_3d",
    "trl_ref_adapter",
    "xlabs_keys",
]
# The text that each refusal must contain. For a layer with two names, that is a part of each spelling.
REJECTED_CASES = {
    "kohya_base_by_hash": ["base model"],
    "matrix_no_names": ["names"],
    "module_alias": ["unembed_tokens", "lm_head"],
    "names_flux_fused_qkv": ["qkv", "to_"],
    "names_sdxl_two_dialects": ["input_blocks", "down_blocks"],
}


def load_case(data, name):
    """Return the case's source and its expected.json."""
    directory = data / "reported" / name
    expected = json.loads((directory / "expected.json").read_text())
    return directory / expected.get("source", ""), expected


def test_every_case_is_listed(data):
    assert sorted(path.name for path in (data / "reported").iterdir()) == sorted([*CASES, *REJECTED_CASES])


@pytest.mark.parametrize("name", CASES)
def test_gram_matches_reference(name, data, tmp_path):
    source, expected = load_case(data, name)
    arrays = run_gram_command(source, tmp_path)
    assert list(arrays["names"]) == expected["names"]
    assert compute_cosine_error(arrays["G"], np.array(expected["gram"])) < 1e-5


@pytest.mark.parametrize("name", REJECTED_CASES)
def test_rejection_names_the_cause(name, data, tmp_path):
    source, expected = load_case(data, name)
    assert expected.get("refuse") or expected.get("or_refuse")
    message = get_error_message(source, tmp_path).lower()
    assert [text for text in REJECTED_CASES[name] if text not in message] == []
