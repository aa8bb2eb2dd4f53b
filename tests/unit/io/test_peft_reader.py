"""What the PEFT reader does with tensors that are no factors, and with the base model's revision."""

import pytest

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import TensorInfo
from assets_pkg.io.formats.peft import parse_layout

FACTOR_SHAPES = {"layers.0.q.lora_A.weight": (2, 8), "layers.0.q.lora_B.weight": (8, 2)}


def parse_keys(*extra_keys, **config):
    shapes = FACTOR_SHAPES | dict.fromkeys(extra_keys, (8, 8))
    tensors = tuple(TensorInfo(f"base_model.model.{key}", 0, 0, "F32", shape) for key, shape in shapes.items())
    return parse_layout(tensors, {"r": 2, "lora_alpha": 4} | config, None)


@pytest.mark.parametrize(
    "key",
    [
        "proj_out.weight",
        "v_head.summary.weight",
        "layers.0.q.lora_B.bias",
        "embed.token_adapter.trainable_tokens_delta",
    ],
)
def test_whole_tensor_is_left_out_and_named(key):
    assert parse_keys(key).ignored_tensor_keys == (key,)


@pytest.mark.parametrize(
    "key", ["layers.0.q.lora_C.weight", "layers.0.q.router.weight", "layers.0.q.lora_magnitude_vector"]
)
def test_unknown_factor_is_rejected(key):
    with pytest.raises(InputError, match=key):
        parse_keys(key)


def test_revision_is_read():
    assert parse_keys(revision="step1000").base_model_revision == "step1000"
    assert parse_keys(revision=None).base_model_revision == ""
