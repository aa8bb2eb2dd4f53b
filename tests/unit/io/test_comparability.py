import pytest

from tests.helpers.cli import get_error_message, run_gram_command
from tests.helpers.zoos import MODULE_SHAPES, generate_factors, write_adapter


def write_adapter_pair(directory, shapes=MODULE_SHAPES, **config):
    """Write a default adapter `a`, and an adapter `b` with the given module shapes and config."""
    write_adapter(directory / "a", generate_factors(0))
    write_adapter(directory / "b", generate_factors(0, shapes=shapes), **config)
    return directory


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"shapes": {"model.layers.0.q": (12, 11)}}, "model.layers.0.q is 10 × 12 in a; 11 × 12 in b"),
        ({"shapes": {"model.layers.0.k": (12, 10)}}, "share no module"),
        ({"base_model_name_or_path": "org/other"}, "org/base in a; org/other in b"),
        ({"base_model_name_or_path": "other_org/base"}, "different base models"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
    ],
)
def test_incomparable_adapters_are_rejected(overrides, expected_message, tmp_path):
    assert expected_message in get_error_message(write_adapter_pair(tmp_path, **overrides), tmp_path)


@pytest.mark.parametrize("base_model", ["/data/models/Base/", "./base", "/hub/models--org--base/snapshots/0a1b", None])
def test_local_path_matches_hub_name(base_model, tmp_path):
    write_adapter_pair(tmp_path, base_model_name_or_path=base_model)
    assert len(run_gram_command(tmp_path, tmp_path)["names"]) == 2


def test_same_base_models_setting_allows_different_names(tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text('same_base_models = ["org/base", "mirror/base-4bit"]')
    write_adapter_pair(tmp_path, base_model_name_or_path="mirror/base-4bit")
    assert len(run_gram_command(tmp_path, tmp_path, "--settings", settings_path)["names"]) == 2


@pytest.mark.parametrize("prefix", ["model.", "backbone.llm."])
def test_prefixed_module_names_are_aligned(prefix, tmp_path):
    write_adapter_pair(tmp_path, {prefix + name: shape for name, shape in MODULE_SHAPES.items()})
    matrix = run_gram_command(tmp_path, tmp_path)["G"]
    assert matrix[0, 1] == pytest.approx(matrix[0, 0])
