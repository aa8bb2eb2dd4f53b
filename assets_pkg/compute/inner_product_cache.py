"""Assemble a zoo's inner products from cached blocks, and compute only the pairs of content hashes that are missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from assets_pkg._utils.arrays import Array, promote_array
from assets_pkg.analysis.gram import Gram
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.gram import build_gram
from assets_pkg.compute.gram_blocks import GramBlock, compute_gram_block, load_gram_blocks, load_module_products
from assets_pkg.compute.tasks import ShardProducts
from assets_pkg.compute.zoo import Zoo
from assets_pkg.metrics import Metric


@dataclass(frozen=True)
class InnerProducts:
    """A zoo's inner products, summed over modules.

    Attributes:
        matrix: (n, n), unsymmetrized: where a block has both [i, j] and [j, i], each comes from its own cell.
        error_bounds: (n, n) bounds on the errors of `matrix`.
        computed_pair_count: The number of unordered pairs of content hashes that were not cached.
    """

    matrix: Array
    error_bounds: Array
    computed_pair_count: int


@dataclass(frozen=True)
class _BlockSelection:
    """The p unordered pairs that one block supplies. All arrays have shape (p,)."""

    block: GramBlock
    cells: Array  # flat indices into the block, on or above its diagonal
    transposed_cells: Array  # of the same pairs in reverse order where the block has those, and otherwise `cells`
    row_indices: Array  # into the distinct adapters
    column_indices: Array


class InnerProductCache:
    """The inner products of one zoo. Its `compute_` methods read the weights for whatever the cache lacks.

    Args:
        executor: Provides the cache, and computes the missing blocks.
        zoo: The n adapters. Those with equal content hashes are computed once. Every module is computed and cached,
            whatever its `module_filter`, so that another part of the network needs no weights.
        metric: The inner product. For `activation`, `zoo` must have `input_roots`.
        tolerance: The maximum error of a cosine. A block with a larger tolerance is not reused.
    """

    def __init__(self, executor: ShardExecutor, zoo: Zoo, *, tolerance: float, metric: Metric = "frobenius") -> None:
        self._executor = executor
        self._zoo = zoo
        self._metric = metric
        self._tolerance = tolerance if metric == "frobenius" else 0.0

    def compute_totals(self, is_requested: Array | None = None) -> InnerProducts:
        """Return the products of the pairs in the (n, n) mask `is_requested`, by default all. Others may be 0."""
        is_filtered = self._zoo.module_filter.is_active
        selections, computed_pair_count = self._cover_pairs(is_requested, needs_shards=is_filtered)
        matrix = np.zeros(self._distinct_shape)
        error_bounds = np.zeros(self._distinct_shape)
        for selection in selections:
            _copy_cells(selection, self._sum_modules(selection.block) if is_filtered else selection.block.total, matrix)
            if selection.block.error_bounds is not None:
                _copy_cells(selection, selection.block.error_bounds, error_bounds)
        if is_filtered:
            # The bounds are those of all modules together. Each module is also within the tolerance by itself.
            norms = np.sqrt(np.diag(matrix).clip(min=0))
            error_bounds = np.minimum(error_bounds, self._tolerance * np.outer(norms, norms))
        return InnerProducts(self._expand_matrix(matrix), self._expand_matrix(error_bounds), computed_pair_count)

    def compute_module_sums(self, unit_assignments: Sequence[Mapping[str, int]]) -> tuple[Array, list[Array]]:
        """Reduce the per-module products, loading each cached shard once.

        Args:
            unit_assignments: Each maps module names to unit indices from 0 up. A module may be omitted.

        Returns:
            The trace of each module's centred Gram matrix, of shape (module_count,) in the order of `zoo.modules`;
            and for each assignment, the Gram matrix of each unit, as (unit_count, n, n) in the widest dtype of the
            per-module products.
        """
        selections, _ = self._cover_pairs(None, needs_shards=True)
        variances = dict.fromkeys(self._zoo.modules, 0.0)
        unit_sums: list[Array] = [
            np.zeros((max(assignment.values()) + 1, *self._distinct_shape), np.float32)
            for assignment in unit_assignments
        ]
        for selection in selections:
            variance_weights = self._compute_variance_weights(selection)
            upper_rows = np.minimum(selection.row_indices, selection.column_indices)
            upper_columns = np.maximum(selection.row_indices, selection.column_indices)
            for module_name, module_products in load_module_products(self._executor.cache, selection.block):
                if module_name not in variances:
                    continue  # it is filtered out, or only adapters outside this zoo have it
                products = module_products.ravel()[selection.cells]
                unit_sums = [promote_array(sums, products.dtype) for sums in unit_sums]
                variances[module_name] += float(variance_weights @ products)
                for assignment, sums in zip(unit_assignments, unit_sums, strict=True):
                    if module_name in assignment:
                        sums[assignment[module_name], upper_rows, upper_columns] += products
        return np.array(list(variances.values())), [self._expand_upper_triangles(sums) for sums in unit_sums]

    def contract_modules(self, weights: Array) -> Array:
        """Return the inner product of each module's Gram with each of the symmetric (c, n, n) `weights`.

        The result has the shape (module_count, c), in the order of `zoo.modules`. Each cached shard is loaded once.
        """
        selections, _ = self._cover_pairs(None, needs_shards=True)
        order = np.argsort(self._distinct_indices, kind="stable")
        starts = np.searchsorted(self._distinct_indices[order], np.arange(self._distinct_shape[0]))
        for axis in (1, 2):  # sums the weights of duplicates
            weights = np.add.reduceat(weights.take(order, axis), starts, axis)
        index_by_module = {name: index for index, name in enumerate(self._zoo.modules)}
        contractions = np.zeros((len(index_by_module), len(weights)))
        for selection in selections:
            rows, columns = selection.row_indices, selection.column_indices
            pair_weights = weights[:, rows, columns] * np.where(rows == columns, 1.0, 2.0)
            for module_name, module_products in load_module_products(self._executor.cache, selection.block):
                if module_name in index_by_module:
                    contractions[index_by_module[module_name]] += (
                        pair_weights @ module_products.ravel()[selection.cells]
                    )
        return contractions

    def _sum_modules(self, block: GramBlock) -> Array:
        """Return the part of `block.total` that is due to the zoo's selected modules."""
        selected_modules = set(self._zoo.modules)
        total = np.zeros_like(block.total)
        for module_name, module_products in load_module_products(self._executor.cache, block):
            if module_name in selected_modules:
                total += module_products
        return total

    @cached_property
    def _distinct_zoo(self) -> Zoo:
        """The first adapter with each content hash, sorted by hash."""
        _, first_indices = np.unique(self._zoo.content_hashes, return_index=True)
        return self._zoo.select(first_indices.tolist())

    @cached_property
    def _distinct_index_by_hash(self) -> dict[str, int]:
        return {content_hash: index for index, content_hash in enumerate(self._distinct_zoo.content_hashes)}

    @cached_property
    def _distinct_indices(self) -> Array:
        """(n,) The index of each adapter's content in `_distinct_zoo`."""
        return np.array([self._distinct_index_by_hash[content_hash] for content_hash in self._zoo.content_hashes])

    @property
    def _distinct_shape(self) -> tuple[int, int]:
        return len(self._distinct_zoo.adapters), len(self._distinct_zoo.adapters)

    def _cover_pairs(self, is_requested: Array | None, *, needs_shards: bool) -> tuple[list[_BlockSelection], int]:
        """Select or compute blocks that supply each requested pair once. Also return the number of computed pairs."""
        cache = self._executor.cache
        is_missing = np.full(self._distinct_shape, is_requested is None)
        if is_requested is not None:
            rows, columns = np.nonzero(is_requested)
            is_missing[self._distinct_indices[rows], self._distinct_indices[columns]] = True
            is_missing |= is_missing.T
        selections = []

        def accept_selection(selection: _BlockSelection) -> None:
            selections.append(selection)
            is_missing[selection.row_indices, selection.column_indices] = False
            is_missing[selection.column_indices, selection.row_indices] = False

        roots_digest = self._zoo.get_roots_digest(self._metric)
        usable_blocks = [
            block
            for _, block in load_gram_blocks(cache)
            if block.metric == self._metric
            and block.roots_digest == roots_digest
            and block.tolerance <= self._tolerance
        ]
        for block in sorted(usable_blocks, key=lambda block: (block.tolerance, -block.total.size)):
            selection = self._select_missing_pairs(block, is_missing)
            if not len(selection.cells):
                continue
            if not needs_shards or all(cache.contains(key, ShardProducts) for key in block.shard_keys):
                accept_selection(selection)

        computed_pair_count = 0
        while is_missing.any():
            selection = self._select_missing_pairs(self._compute_next_block(is_missing), is_missing)
            accept_selection(selection)
            computed_pair_count += len(selection.cells)
        return selections, computed_pair_count

    def _select_missing_pairs(self, block: GramBlock, is_missing: Array) -> _BlockSelection:
        row_count, column_count = block.total.shape
        indices = np.array([self._distinct_index_by_hash.get(content_hash, -1) for content_hash in block.column_hashes])
        is_in_zoo = indices >= 0
        is_available = np.triu(np.outer(is_in_zoo[:row_count], is_in_zoo))
        is_available[:, :row_count] &= block.is_square
        rows, columns = np.nonzero(is_available & is_missing[np.ix_(indices[:row_count], indices)])
        cells = rows * column_count + columns
        transposed_cells = np.where(columns < row_count, columns * column_count + rows, cells)
        return _BlockSelection(block, cells, transposed_cells, indices[rows], indices[columns])

    def _compute_next_block(self, is_missing: Array) -> GramBlock:
        """Compute the longest missing row, together with all rows that lack exactly the same columns."""
        is_column = is_missing[is_missing.sum(axis=1).argmax()]
        is_row = (is_missing == is_column).all(axis=1)
        rows = self._distinct_zoo.select(np.flatnonzero(is_row).tolist())
        other_columns = self._distinct_zoo.select(np.flatnonzero(is_column & ~is_row).tolist())
        is_square = bool((is_row & is_column).any())
        return compute_gram_block(
            self._executor, rows, other_columns, is_square=is_square, metric=self._metric, tolerance=self._tolerance
        )

    def _compute_variance_weights(self, selection: _BlockSelection) -> Array:
        """Return each pair's coefficient in tr(HGH) = tr(G) − ΣG/n, where G has a row for every duplicate."""
        copy_counts = np.bincount(self._distinct_indices)
        row_copies = copy_counts[selection.row_indices]
        mean_weights = row_copies * copy_counts[selection.column_indices] / copy_counts.sum()
        is_diagonal = selection.row_indices == selection.column_indices
        return np.where(is_diagonal, row_copies - mean_weights, -2 * mean_weights)

    def _expand_matrix(self, distinct_matrix: Array) -> Array:
        """Return the (n, n) matrix in the zoo's order, with a row and a column for every duplicate."""
        return np.asarray(distinct_matrix[np.ix_(self._distinct_indices, self._distinct_indices)])

    def _expand_upper_triangles(self, upper_triangles: Array) -> Array:
        """Mirror and expand each matrix of a stack. Without duplicates, the stack is overwritten to save memory."""
        shape = (len(upper_triangles), len(self._zoo.adapters), len(self._zoo.adapters))
        output = upper_triangles if upper_triangles.shape == shape else np.empty(shape, upper_triangles.dtype)
        for index, upper in enumerate(upper_triangles):
            output[index] = self._expand_matrix(upper + np.triu(upper, 1).T)
        return output


def _copy_cells(selection: _BlockSelection, block_values: Array, output: Array) -> None:
    flat_values = block_values.ravel()
    output[selection.row_indices, selection.column_indices] = flat_values[selection.cells]
    output[selection.column_indices, selection.row_indices] = flat_values[selection.transposed_cells]


def compute_cached_gram(
    executor: ShardExecutor, zoo: Zoo, *, tolerance: float = 0.0, metric: Metric = "frobenius"
) -> tuple[Gram, int]:
    """Return the zoo's Gram matrix, and the number of pairs that this call computed.

    The matrix is not symmetrized, so that `check_gram` can detect an asymmetry. Call `symmetrize` after the check.
    """
    products = InnerProductCache(executor, zoo, tolerance=tolerance, metric=metric).compute_totals()
    gram = build_gram(zoo.adapters, products.matrix, products.error_bounds, metric)
    gram = replace(gram, modules=tuple(zoo.module_filter.include), exclude_modules=tuple(zoo.module_filter.exclude))
    return gram, products.computed_pair_count


def compute_cross_products(
    executor: ShardExecutor, row_zoo: Zoo, column_zoo: Zoo, *, metric: Metric = "frobenius"
) -> Array:
    """Return the (row_count, column_count) inner products between two zoos with aligned module names.

    They are always exact, since products across initializations of lora_A can be smaller than any useful tolerance.
    They cover the modules that the filter of `row_zoo` selects. For `activation`, either zoo must have `input_roots`.
    """
    row_count = len(row_zoo.adapters)
    combined_zoo = row_zoo.concatenate(column_zoo)
    is_requested = np.zeros((len(combined_zoo.adapters), len(combined_zoo.adapters)), bool)
    is_requested[:row_count, row_count:] = True
    products = InnerProductCache(executor, combined_zoo, tolerance=0.0, metric=metric).compute_totals(is_requested)
    return products.matrix[:row_count, row_count:]
