"""The device that runs the exact kernels: NumPy on all cores, or torch on one device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import SharedOverride
from assets_pkg.errors import InputError
from assets_pkg.kernels.buffers import BufferPool
from assets_pkg.kernels.factor_batch import FactorBatches

if TYPE_CHECKING:
    from assets_pkg.kernels.accelerator import Accelerator


@dataclass(frozen=True)
class Device:
    """An array library, and the block sizes that suit its hardware.

    Attributes:
        namespace: An array API namespace.
        from_numpy: Transfers a NumPy array to the device.
        to_numpy: Transfers an array from the device.
        lease_buffer: Returns a context manager that yields an uninitialized float32 array with that many elements.
        block_row_count: The number of stacked factor rows in one product of the factored algorithm.
        tile_element_count: The number of elements in one tile of the tiled algorithm, over all adapters.
        is_threaded: Whether the kernels distribute their blocks over threads.
        full_precision: A re-entrant context manager inside which float32 products use full precision.
        out_of_memory_errors: The exceptions that mean that the device's own memory is exhausted.
        accelerator: The uploads and the tensor cores of a torch device. None for NumPy.
    """

    namespace: Any
    from_numpy: Callable[[Array], Any]
    to_numpy: Callable[[Any], Array]
    lease_buffer: Callable[[int], AbstractContextManager[Any]]
    block_row_count: int
    tile_element_count: int
    is_threaded: bool
    full_precision: AbstractContextManager[None]
    out_of_memory_errors: tuple[type[Exception], ...] = ()
    accelerator: "Accelerator | None" = None

    def transfer_batches(self, batches: FactorBatches) -> FactorBatches:
        """Return the batches with their factors on this device."""
        return [
            replace(batch, lora_a=self.from_numpy(batch.lora_a), lora_b=self.from_numpy(batch.lora_b))
            if batch.is_on_host
            else batch
            for batch in batches
        ]

    @contextmanager
    def translate_memory_errors(self) -> Iterator[None]:
        """Raise InputError if the block exhausts the device's own memory."""
        try:
            yield
        except self.out_of_memory_errors:
            raise InputError(
                'The GPU ran out of memory. Free GPU memory, lower `memory_gb`, or set device = "cpu".'
            ) from None


CPU = Device(
    namespace=np,
    from_numpy=np.asarray,
    to_numpy=np.asarray,
    lease_buffer=lambda element_count: nullcontext(np.empty(element_count, np.float32)),
    block_row_count=1024,
    tile_element_count=2**21,
    is_threaded=True,
    full_precision=nullcontext(),
)


def get_device(name: str, buffer_pool: BufferPool | None = None) -> Device:
    """Return the device called `name`.

    Args:
        name: `cpu`, `cuda`, `cuda:N`, or `torch-cpu`, which runs the GPU code path without a GPU.
        buffer_pool: Supplies the scratch buffers of `cpu`. Torch has a caching allocator of its own.

    Raises:
        InputError: If torch or the GPU is not available.
    """
    if name != "cpu":
        return _create_torch_device(name)
    return CPU if buffer_pool is None else replace(CPU, lease_buffer=buffer_pool.lease_buffer)


class _TorchFullPrecision(SharedOverride):
    """Disables TF32 and bfloat16 products and float16 accumulation, which keep three of the Gram's five digits."""

    def __init__(self) -> None:
        super().__init__()
        self._original_precision: str | None = None
        self._original_backend_precisions: list[tuple[Any, str]] = []
        self._original_fp16_accumulation = False

    def apply_override(self) -> None:
        import torch

        if self._original_precision is not None:
            return
        # set_float32_matmul_precision also overwrites these per-backend settings.
        backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
        self._original_backend_precisions = [(backend, backend.fp32_precision) for backend in backends]
        try:
            self._original_precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller has used the per-backend settings instead
            self._original_precision = "highest"
        torch.set_float32_matmul_precision("highest")
        self._original_fp16_accumulation = torch.backends.cuda.matmul.allow_fp16_accumulation
        torch.backends.cuda.matmul.allow_fp16_accumulation = False

    def restore_original(self) -> None:
        import torch

        torch.set_float32_matmul_precision(self._original_precision)
        for backend, precision in self._original_backend_precisions:
            backend.fp32_precision = precision
        torch.backends.cuda.matmul.allow_fp16_accumulation = self._original_fp16_accumulation
        self._original_precision = None


_torch_full_precision = _TorchFullPrecision()


@cache
def _create_torch_device(name: str) -> Device:
    try:
        import torch
    except ImportError:
        raise InputError(f'device = "{name}" needs torch, which is not installed. Install the `torch` extra.') from None
    from array_api_compat import torch as torch_namespace

    from assets_pkg.kernels.accelerator import Accelerator

    torch_device = torch.device(name.removeprefix("torch-"))
    is_gpu = torch_device.type == "cuda"
    if is_gpu and (torch_device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f'device = "{name}" is not available: torch sees {torch.cuda.device_count()} GPUs. Set device = "cpu".'
        )

    def lease_buffer(element_count: int) -> AbstractContextManager[Any]:
        return nullcontext(torch.empty(element_count, dtype=torch.float32, device=torch_device))

    return Device(
        namespace=torch_namespace,
        from_numpy=lambda array: torch.from_numpy(array).to(torch_device),
        to_numpy=lambda tensor: tensor.cpu().numpy(),
        lease_buffer=lease_buffer,
        block_row_count=4096,
        tile_element_count=2**26 if is_gpu else 2**22,
        is_threaded=False,
        full_precision=_torch_full_precision,
        out_of_memory_errors=(torch.OutOfMemoryError,),
        accelerator=Accelerator(torch_device),
    )
