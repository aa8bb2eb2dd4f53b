"""Read one LoRA module of many adapters into factor batches."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.errors import SourceChangedError
from assets_pkg.io.adapter import Adapter, AdapterLayout, LoraModule, TensorInfo
from assets_pkg.io.tensors import decode_tensor_into, get_item_size, get_numpy_dtype, read_bytes_into, read_tensor_into
from assets_pkg.kernels.buffers import BufferPool
from assets_pkg.kernels.factor_batch import FactorBatch, FactorBatches

if TYPE_CHECKING:
    from assets_pkg.kernels.accelerator import Accelerator

STREAMING_CHUNK_BYTES = 2**24  # data that is used once is read in chunks that stay in the CPU cache
MIN_PARALLEL_ELEMENTS = 2**16  # in one adapter's module
MAX_PREFETCHED_MODULE_ELEMENTS = 2**13  # up to this size, a system call costs more than the copy
MAX_PREFETCHED_ELEMENTS = 2**22  # over all adapters

# The name of a weight matrix, and the adapters' updates to it. A module has one matrix, or one per fused expert.
NamedBatches = tuple[str, FactorBatches]


class FactorReader:
    """Reads the factors for one pass over some modules. Consecutive small modules are prefetched, one read per file.

    An adapter whose module is a `DenseModule` counts as one that lacks it.

    Args:
        adapters: The adapters to which all indices refer.
        module_names: The modules, in the order in which they will be read.
        buffer_pool: Supplies the memory of the batches.
    """

    def __init__(self, adapters: Sequence[Adapter], module_names: Sequence[str], buffer_pool: BufferPool) -> None:
        self.adapters = adapters
        self._buffer_pool = buffer_pool
        self._modules_by_layout = {
            layout: {name: module for name, module in layout.modules.items() if isinstance(module, LoraModule)}
            for layout in dict.fromkeys(adapter.layout for adapter in adapters)
        }
        lora_module_names = set().union(*self._modules_by_layout.values())
        self._module_names = [name for name in module_names if name in lora_module_names]
        self._prefetched_modules: set[str] = set()
        self._prefetched_bytes: dict[
            int, tuple[int, Array]
        ] = {}  # by adapter index: a file offset, and the bytes there

    def get_example_module(self, module_name: str) -> LoraModule:
        """Return the module of the first adapter that has it. Its dimensions and expert count hold for all adapters."""
        return next(modules[module_name] for modules in self._modules_by_layout.values() if module_name in modules)

    def group_adapters(self, module_name: str, max_bytes: float, indices: range | None = None) -> list[list[int]]:
        """Group the adapters that have the module, so that a group is one adapter or at most `max_bytes` as float32.

        Args:
            module_name: The module to read.
            max_bytes: The memory limit of one group.
            indices: The adapters to consider. By default, all.
        """
        byte_counts = {layout: 4 * count for layout, count in self._count_elements(module_name).items()}
        groups: list[list[int]] = []
        remaining_bytes = 0.0
        for index in range(len(self.adapters)) if indices is None else indices:
            if byte_count := byte_counts.get(self.adapters[index].layout):
                if byte_count > remaining_bytes:
                    groups.append([])
                    remaining_bytes = max_bytes
                groups[-1].append(index)
                remaining_bytes -= byte_count
        return groups

    @contextmanager
    def read_matrices(
        self,
        module_name: str,
        indices: Sequence[int],
        accelerator: "Accelerator | None" = None,
        inspect_upload: Callable[[FactorBatch], None] | None = None,
    ) -> Iterator[Iterator[NamedBatches]]:
        """Read a module of the adapters at `indices`, and yield an iterator over its weight matrices.

        The batches are views of leased buffers, so they and the iterator are invalid once the block exits.

        Args:
            module_name: The module to read.
            indices: The adapters, all of which have the module.
            accelerator: If given, the factors are uploaded to it, in their stored dtype if that has 16 bits.
            inspect_upload: Called in the reading threads with each part of the upload while it is on the host.
                It receives an adapter's weight matrices in order, and must not keep them.

        Raises:
            SourceChangedError: If a file is missing, or shorter than its header said.
        """
        if module_name not in self._prefetched_modules:
            self._prefetch_modules(module_name)
        indices_by_rank = defaultdict(list)
        for index in indices:
            indices_by_rank[self._get_module(index, module_name).lora_a.shape[0]].append(index)
        with ExitStack() as leases:
            batches = [
                self._upload_batch(module_name, group, accelerator, inspect_upload)
                if accelerator
                else leases.enter_context(self._read_batch(module_name, group))
                for group in indices_by_rank.values()
            ]
            yield _iterate_matrices(module_name, batches, self.get_example_module(module_name).expert_count)

    @contextmanager
    def read_matrix_list(
        self, module_name: str, indices: Sequence[int], accelerator: "Accelerator | None" = None
    ) -> Iterator[list[NamedBatches]]:
        """Like `read_matrices`, but yield a list, for a caller that iterates more than once."""
        with ExitStack() as lease:
            matrices = list(lease.enter_context(self.read_matrices(module_name, indices, accelerator)))
            if len(matrices) > 1:
                lease.close()  # each expert is a copy, so the fused buffers can serve the next read
            yield matrices

    def _get_module(self, adapter_index: int, module_name: str) -> LoraModule:
        return self._modules_by_layout[self.adapters[adapter_index].layout][module_name]

    def _count_elements(self, module_name: str) -> dict[AdapterLayout, int]:
        return {
            layout: modules[module_name].element_count
            for layout, modules in self._modules_by_layout.items()
            if module_name in modules
        }

    @contextmanager
    def _read_batch(self, module_name: str, indices: list[int]) -> Iterator[FactorBatch]:
        modules = [self._get_module(index, module_name) for index in indices]
        adapter_count = len(indices)
        fused_rank = modules[0].lora_a.shape[0]
        element_count = modules[0].element_count
        lora_b_offset = adapter_count * fused_rank * modules[0].d_in

        with self._buffer_pool.lease_buffer(adapter_count * element_count) as buffer:
            lora_a = buffer[:lora_b_offset].reshape(adapter_count, fused_rank, -1)
            lora_b = buffer[lora_b_offset:].reshape(adapter_count, -1, fused_rank)

            def read_factors(position: int) -> None:
                self._read_module(indices[position], modules[position], lora_a[position], lora_b[position])

            map_in_threads(read_factors, range(adapter_count), parallel=element_count > MIN_PARALLEL_ELEMENTS)
            yield FactorBatch(np.array(indices), np.array([module.scale for module in modules]), lora_a, lora_b)

    def _upload_batch(
        self,
        module_name: str,
        indices: list[int],
        accelerator: "Accelerator",
        inspect_upload: Callable[[FactorBatch], None] | None,
    ) -> FactorBatch:
        modules = [self._get_module(index, module_name) for index in indices]
        index_array, scales = np.array(indices), np.array([module.scale for module in modules])
        example = modules[0]
        fused_rank = example.lora_a.shape[0]

        def fill_factors(positions: slice, lora_a: Array, lora_b: Array) -> None:
            for arguments in zip(indices[positions], modules[positions], lora_a, lora_b, strict=True):
                self._read_module(*arguments)
            if inspect_upload:
                part = FactorBatch(index_array[positions], scales[positions], lora_a, lora_b)
                for _, (matrix,) in _iterate_matrices(module_name, [part], example.expert_count):
                    inspect_upload(matrix)

        lora_a, lora_b = accelerator.upload_factors(
            (len(indices), fused_rank, example.d_in),
            (len(indices), example.d_out, fused_rank),
            _select_upload_dtype(modules),
            fill_factors,
        )
        return FactorBatch(index_array, scales, lora_a, lora_b)

    def _read_module(self, adapter_index: int, module: LoraModule, lora_a: Array, lora_b: Array) -> None:
        if not module.blocks:
            self._read_tensor(adapter_index, module.lora_a, lora_a)
            self._read_tensor(adapter_index, module.lora_b, lora_b)
            if module.diagonal:
                diagonal = np.empty((module.rank, 1), np.float32)
                self._read_tensor(adapter_index, module.diagonal, diagonal)
                lora_a *= diagonal
            return
        lora_a.fill(0)
        lora_b.fill(0)
        for block in module.blocks:
            block_b = np.empty(block.lora_b.shape[:2], np.float32)
            output_rows = slice(block.output_offset, block.output_offset + block_b.shape[0])
            rank_slice = slice(block.rank_offset, block.rank_offset + block_b.shape[1])
            self._read_tensor(adapter_index, block.lora_a, lora_a[block.expert_index * module.rank :][rank_slice])
            self._read_tensor(adapter_index, block.lora_b, block_b)
            expert_b = lora_b[:, block.expert_index :: module.expert_count]
            expert_b[output_rows, rank_slice] = block.relative_scale * block_b

    def _read_tensor(self, adapter_index: int, tensor: TensorInfo, output: Array) -> None:
        if adapter_index in self._prefetched_bytes:
            file_offset, content = self._prefetched_bytes[adapter_index]
            raw_values = np.frombuffer(content, get_numpy_dtype(tensor.dtype), output.size, tensor.offset - file_offset)
            decode_tensor_into(raw_values, tensor, output)
        else:
            with _open_file(self.adapters[adapter_index].get_path(tensor.file_index)) as file_descriptor:
                read_tensor_into(file_descriptor, tensor, output)

    def _prefetch_modules(self, first_module_name: str) -> None:
        self._prefetched_modules = self._select_prefetched_modules(first_module_name)
        self._prefetched_bytes = {}
        if len(self._prefetched_modules) == 1:
            return
        byte_ranges = {
            layout: _find_byte_range(modules, self._prefetched_modules)
            for layout, modules in self._modules_by_layout.items()
        }
        for index, adapter in enumerate(self.adapters):
            if byte_range := byte_ranges[adapter.layout]:
                with _open_file(adapter.get_path()) as file_descriptor:
                    content = read_bytes_into(file_descriptor, byte_range.start, np.empty(len(byte_range), np.uint8))
                self._prefetched_bytes[index] = (byte_range.start, content)

    def _select_prefetched_modules(self, first_module_name: str) -> set[str]:
        """Return `first_module_name` and its successors, for as long as they are small and adjacent in the file."""
        selected_names = {first_module_name}
        first_offset = self.get_example_module(first_module_name).lora_a.offset
        total_element_count = 0
        for module_name in self._module_names[self._module_names.index(first_module_name) :]:
            element_count = max(self._count_elements(module_name).values())
            total_element_count += element_count
            distance = abs(self.get_example_module(module_name).lora_a.offset - first_offset)
            if (
                element_count > MAX_PREFETCHED_MODULE_ELEMENTS
                or total_element_count * len(self.adapters) > MAX_PREFETCHED_ELEMENTS
                or distance > 8 * total_element_count  # twice their size as float32
            ):
                break
            selected_names.add(module_name)
        return selected_names


def _select_upload_dtype(modules: Sequence[LoraModule]) -> np.dtype[Any]:
    """Return the 16-bit dtype that all factors share, unless reading multiplies them. Otherwise return float32."""
    dtypes = {tensor.dtype for module in modules for tensor in module.stored_tensors}
    is_multiplied = any(
        module.diagonal or any(block.relative_scale != 1 for block in module.blocks) for module in modules
    )
    return get_numpy_dtype(dtypes.pop() if dtypes in ({"F16"}, {"BF16"}) and not is_multiplied else "F32")


def _find_byte_range(modules: dict[str, LoraModule], module_names: set[str]) -> range | None:
    """Return the byte range that contains the modules, if it is in the first file and they fill at least half of it."""
    tensors = [tensor for name in module_names & modules.keys() for tensor in modules[name].stored_tensors]
    if not tensors or any(tensor.file_index for tensor in tensors):
        return None
    byte_counts = [math.prod(tensor.shape) * get_item_size(tensor) for tensor in tensors]
    start = min(tensor.offset for tensor in tensors)
    stop = max(tensor.offset + byte_count for tensor, byte_count in zip(tensors, byte_counts, strict=True))
    return range(start, stop) if stop - start <= 2 * sum(byte_counts) else None


@contextmanager
def _open_file(path: str) -> Iterator[int]:
    """Open a file for a single read, since a zoo can have more files than the limit on file descriptors."""
    try:
        file_descriptor = os.open(path, os.O_RDONLY)
        try:
            yield file_descriptor
        finally:
            os.close(file_descriptor)
    except (OSError, EOFError) as error:
        raise SourceChangedError(
            f"{path} changed or disappeared while being read ({error}). Run again once it is completely written."
        ) from None


def _iterate_matrices(module_name: str, batches: FactorBatches, expert_count: int) -> Iterator[NamedBatches]:
    if expert_count == 1:
        yield module_name, batches
        return
    for expert_index in range(expert_count):
        yield (
            f"{module_name}[{expert_index}]",
            [_extract_expert(batch, expert_index, expert_count) for batch in batches],
        )


def _extract_expert(batch: FactorBatch, expert_index: int, expert_count: int) -> FactorBatch:
    rank = batch.rank // expert_count
    lora_a = batch.lora_a[:, expert_index * rank : (expert_index + 1) * rank]
    lora_b = batch.lora_b[:, :, expert_index::expert_count]
    if batch.is_on_host:  # the kernels of a torch device make their own copies
        lora_a, lora_b = lora_a.copy(), lora_b.copy()
    return FactorBatch(batch.indices, batch.scales, lora_a, lora_b)
