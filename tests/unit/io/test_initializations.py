import numpy as np
import pytest

from assets_pkg.io.discovery import AdapterCandidate
from assets_pkg.io.headers import read_adapter_header
from assets_pkg.io.validation import group_by_initialization
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, generate_factors, write_adapter

MODULE_TYPES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def create_shapes(module_types, layers=range(32)):
    return {f"model.layers.{layer}.{module_type}": (64, 64) for layer in layers for module_type in module_types}


def read_samples(directory, factors, **config):
    write_adapter(directory, factors, **config)
    candidate = AdapterCandidate("x", (WEIGHTS_FILE,), CONFIG_FILE)
    return read_adapter_header(str(directory), candidate).initialization_samples


@pytest.mark.parametrize(
    "shapes", [*(create_shapes([name]) for name in MODULE_TYPES), create_shapes(MODULE_TYPES, range(28, 32))]
)
def test_different_targets_are_compared(shapes, tmp_path):
    # As in PEFT, one seed gives the first module the same values under both targets, and all later ones other values.
    all_factors = generate_factors(0, shapes=create_shapes(MODULE_TYPES))
    all_linear = read_samples(tmp_path, all_factors)
    redrawn = read_samples(tmp_path, generate_factors(0, shapes=shapes))
    copied = read_samples(tmp_path, {name: all_factors[name] for name in shapes})
    assert group_by_initialization([redrawn, all_linear, copied, all_linear, redrawn]) == [[1, 2, 3], [0, 4]]


def test_mica_adapters_share_initialization_at_any_rank(tmp_path):
    shapes = create_shapes(["q_proj"], range(2))
    singular_vectors = generate_factors(0, 8, shapes)
    samples = []
    for seed, rank in enumerate((2, 2, 4, 8), 1):
        learned = generate_factors(seed, rank, shapes)
        factors = {name: (learned[name][0], singular_vectors[name][1][:, -rank:]) for name in shapes}
        samples.append(read_samples(tmp_path, factors, init_lora_weights="mica"))
    samples.append(read_samples(tmp_path, generate_factors(9, shapes=shapes)))
    assert group_by_initialization(samples) == [[0, 1, 2, 3], [4]]


def test_adapters_without_common_module_are_not_called_different():
    q, v = np.eye(2)
    assert group_by_initialization([{"q": q}, {"q": q}, {"v": v}, {"q": 0 * q}, {}]) == [[0, 1]]
    assert group_by_initialization([{"q": q}, {"v": v}, {"q": q, "v": v}]) == [[0, 1, 2]]


def test_drifted_samples_share_an_initialization():
    rng = np.random.default_rng(0)
    initializations = rng.standard_normal((2, 4, 256))[[0, 0, 0, 1]]
    drifted = initializations + 1.2 * rng.standard_normal(initializations.shape)  # a cosine of 0.41 within a group
    assert group_by_initialization([dict(zip("abcd", rows, strict=True)) for rows in drifted]) == [[0, 1, 2], [3]]
