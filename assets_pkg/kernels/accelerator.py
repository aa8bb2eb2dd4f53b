"""The operations of a GPU that the array API lacks: asynchronous uploads and tensor-core products.

On CPU tensors, the same code runs without pinned memory and streams.
"""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import map_in_threads, split_range

# Pinning memory is slow, so the buffers are small, and torch's host allocator reuses each once its copy has finished.
STAGING_BUFFER_BYTES = 2**24


class Accelerator:
    """One torch device, and the stream that copies to it."""

    def __init__(self, torch_device: Any) -> None:
        self._device = torch_device
        self._is_gpu = torch_device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(torch_device) if self._is_gpu else None

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether to multiply in float16. Opt-in, since the rounding of tensor cores is undocumented."""
        return os.environ.get("LORA_ATLAS_TENSOR_CORES") == "1"

    def upload_factors(
        self,
        lora_a_shape: tuple[int, ...],
        lora_b_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        fill_factors: Callable[[slice, Array, Array], None],
    ) -> tuple[Any, Any]:
        """Return lora_A and lora_B on the device. The copies overlap with the reads, and with other threads' kernels.

        Args:
            lora_a_shape: (n, rank, d_in).
            lora_b_shape: (n, d_out, rank).
            dtype: The dtype of both, on the host and on the device.
            fill_factors: Called in the thread pool with a slice of the n adapters, and host arrays to fill with their
                lora_A and lora_B. The arrays are invalid once it returns.
        """
        torch_dtype = getattr(torch, dtype.name)
        with self._select_copy_stream():
            lora_a = torch.empty(lora_a_shape, dtype=torch_dtype, device=self._device)
            lora_b = torch.empty(lora_b_shape, dtype=torch_dtype, device=self._device)

        def upload_part(positions: slice) -> None:
            targets = (lora_a[positions], lora_b[positions])
            buffers = [torch.empty(target.shape, dtype=torch_dtype, pin_memory=self._is_gpu) for target in targets]
            # torch cannot export bfloat16 to NumPy, hence the bytes.
            fill_factors(positions, *(buffer.view(torch.uint8).numpy().view(dtype) for buffer in buffers))
            with self._select_copy_stream():
                for target, buffer in zip(targets, buffers, strict=True):
                    target.copy_(buffer, non_blocking=True)

        adapter_bytes = dtype.itemsize * max(math.prod(lora_a_shape[1:]), math.prod(lora_b_shape[1:]))
        parts = split_range(len(lora_a), STAGING_BUFFER_BYTES // adapter_bytes)
        map_in_threads(upload_part, parts, parallel=len(parts) > 1)
        if self._copy_stream is not None:
            compute_stream = torch.cuda.current_stream(self._device)
            compute_stream.wait_stream(self._copy_stream)
            # Otherwise the next upload could reuse this memory while kernels that read it are still queued.
            lora_a.record_stream(compute_stream)
            lora_b.record_stream(compute_stream)
        return lora_a, lora_b

    def add_product(self, total: Any | None, left: Any, right: Any) -> Any:
        """Add a product of float16 or float32 matrices to the float32 `total` in place, and return it. None is 0."""
        if left.dtype == torch.float32 or not self._is_gpu:  # `out_dtype` is implemented only for CUDA
            # Not `addmm`, for which a CPU's BLAS may accumulate each term directly into `total`.
            product = left.float() @ right.float()
            return product if total is None else total.add_(product)
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    def _select_copy_stream(self) -> Any:
        return nullcontext() if self._copy_stream is None else torch.cuda.stream(self._copy_stream)
