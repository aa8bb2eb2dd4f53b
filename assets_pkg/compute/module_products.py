"""Divide one module's inner products into blocks that fit in memory, and compute those between LoRA modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.io.factor_reader import STREAMING_CHUNK_BYTES, FactorReader
from assets_pkg.kernels.activation import multiply_inputs
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.factor_batch import FactorBatches
from assets_pkg.kernels.inner_products import compute_inner_products
from assets_pkg.metrics import Metric

if TYPE_CHECKING:
    from assets_pkg.kernels.accelerator import Accelerator

MAX_STREAMING_ROW_COUNT = 4  # against so few rows, reading the columns is most of the work


class ProductBlock(NamedTuple):
    """One weight matrix's inner products of some adapters with others, or with themselves.

    Attributes:
        row_indices: (m,) Indices of row adapters.
        column_indices: (n,) `row_indices` itself for a Gram matrix. Otherwise all or none are row adapters.
        products: (m, n) float64.
        error_bounds: (m, n) bounds on their errors.
    """

    row_indices: Array
    column_indices: Array
    products: Array
    error_bounds: Array


@dataclass(frozen=True)
class ProductRequest:
    """The inner products, in one module, of the first `row_count` adapters with all adapters.

    Attributes:
        module_name: The module.
        row_count: The number of row adapters.
        is_square: Whether the products of the rows with each other are needed.
        metric: The inner product.
        input_root: For `activation`, the (d_in, k) matrix by which every update is multiplied. Otherwise None.
        tolerance: The maximum error of a cosine between two LoRA modules. Every other product is exact.
        device: Runs the exact products.
        memory_bytes: The memory budget.
        add_block: Receives each block. Of two blocks that are each other's transposes, only one is computed.
        observe_rows: If given, receives each weight matrix's name and factors, once for every row adapter.
    """

    module_name: str
    row_count: int
    is_square: bool
    metric: Metric
    input_root: Array | None
    tolerance: float
    device: Device
    memory_bytes: float
    add_block: Callable[[ProductBlock], None]
    observe_rows: Callable[[str, FactorBatches], None] | None = None

    @property
    def _upload_target(self) -> "Accelerator | None":
        """The accelerator to which the factors are read, or None if the host reads them, as it does to reduce them."""
        return self.device.accelerator if self.metric == "frobenius" and not self.tolerance else None

    def compute_lora_blocks(self, reader: FactorReader) -> None:
        """Compute the products of the LoRA modules with each other, from their factors."""
        row_groups, column_groups = self._group_rows_and_columns(reader)
        for group_index, row_group in enumerate(row_groups):
            later_row_groups = row_groups[group_index + 1 :] if self.is_square else []
            self._multiply_groups(reader, row_group, later_row_groups + column_groups)

    def apply_input_root(self, batches: FactorBatches) -> FactorBatches:
        """Return the updates multiplied by `input_root`, or `batches` itself if there is none."""
        root = self.input_root
        return batches if root is None else [multiply_inputs(batch, root) for batch in batches]

    def _group_rows_and_columns(self, reader: FactorReader) -> tuple[list[list[int]], list[list[int]]]:
        """Group the row adapters and the other adapters, so that any two groups fit in `memory_bytes` together."""
        group_bytes = self.memory_bytes / 2  # the kernels repack their input
        row_indices, column_indices = range(self.row_count), range(self.row_count, len(reader.adapters))
        row_groups = reader.group_adapters(self.module_name, group_bytes, row_indices)
        if not row_groups:
            return [], []
        if reader.get_example_module(self.module_name).expert_count > 1:
            group_bytes /= 2  # each expert is copied
            row_groups = reader.group_adapters(self.module_name, group_bytes, row_indices)
        if len(row_groups) > 1 or column_indices:
            group_bytes /= 2
            row_groups = reader.group_adapters(self.module_name, group_bytes, row_indices)
        if self.row_count <= MAX_STREAMING_ROW_COUNT and not self._upload_target:
            group_bytes = min(group_bytes, STREAMING_CHUNK_BYTES)
        return row_groups, reader.group_adapters(self.module_name, group_bytes, column_indices)

    def _multiply_groups(self, reader: FactorReader, row_group: list[int], column_groups: Sequence[list[int]]) -> None:
        """Multiply `row_group` with itself, if `is_square`, and with each of `column_groups` in turn."""
        with reader.read_matrix_list(self.module_name, row_group, self._upload_target) as stored_matrices:
            if self.observe_rows:
                for matrix_name, rows in stored_matrices:
                    self.observe_rows(matrix_name, rows)
            row_matrices = [(matrix_name, self.apply_input_root(rows)) for matrix_name, rows in stored_matrices]
            if self.is_square:
                for matrix_name, rows in row_matrices:
                    self._multiply_factors(matrix_name, rows, rows)
            for column_group in column_groups:
                with reader.read_matrices(self.module_name, column_group, self._upload_target) as column_matrices:
                    for (matrix_name, rows), (_, columns) in zip(row_matrices, column_matrices, strict=True):
                        self._multiply_factors(matrix_name, rows, self.apply_input_root(columns))

    def _multiply_factors(self, matrix_name: str, rows: FactorBatches, columns: FactorBatches) -> None:
        products, error_bounds = compute_inner_products(
            rows, columns, matrix_name=matrix_name, metric=self.metric, tolerance=self.tolerance, device=self.device
        )
        row_indices = np.concatenate([batch.indices for batch in rows])
        column_indices = row_indices if columns is rows else np.concatenate([batch.indices for batch in columns])
        self.add_block(ProductBlock(row_indices, column_indices, products, error_bounds))
