from dataclasses import replace

import numpy as np
import pytest

from assets_pkg.kernels.device import get_device
from assets_pkg.kernels.exact import compute_gram_factored, compute_gram_tiled
from tests.helpers.factor_batches import generate_factor_batches


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("algorithm", [compute_gram_factored, compute_gram_tiled])
def test_torch_precision_is_set_and_restored(torch, algorithm):
    precisions = []

    def record_precision(tensor):
        precisions.append(torch.get_float32_matmul_precision())
        return tensor.numpy()

    torch.set_float32_matmul_precision("medium")
    device = replace(get_device("torch-cpu"), to_numpy=record_precision)
    batches, _ = generate_factor_batches(np.random.default_rng(0), [2, 4], 30, 20)
    batches = device.transfer_batches(batches)
    algorithm(batches, batches, device)
    assert set(precisions) == {"highest"}
    assert torch.get_float32_matmul_precision() == "medium"


def test_last_user_restores_per_backend_precision(torch):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    device = get_device("torch-cpu")
    with device.full_precision:
        with device.full_precision:
            pass
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
