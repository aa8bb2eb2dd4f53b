"""The updates of several adapters to one weight matrix, stored as low-rank factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import split_range

CPU_CACHE_ELEMENTS = 2**19  # the size of a working set that stays in one core's cache


@dataclass(frozen=True)
class FactorBatch:
    """n updates of equal rank. Update i is `scales[i] * lora_b[i] @ lora_a[i]`.

    Attributes:
        indices: (n,) The index of each adapter in the caller's list.
        scales: (n,) float64.
        lora_a: (n, rank, d_in) A float32 NumPy array, or a torch tensor of float32, float16 or bfloat16.
        lora_b: (n, d_out, rank), likewise.
    """

    indices: Array
    scales: Array
    lora_a: Any
    lora_b: Any

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def rank(self) -> int:
        """The rank of every update in the batch."""
        return int(self.lora_a.shape[1])

    @property
    def is_on_host(self) -> bool:
        """Whether the factors are NumPy arrays."""
        return isinstance(self.lora_a, np.ndarray)

    def split(self, max_size: int) -> list[Self]:
        """Split into views of near-equal size, with at most `max_size` adapters, and at least one, each."""
        return [
            type(self)(self.indices[part], self.scales[part], self.lora_a[part], self.lora_b[part])
            for part in split_range(len(self), max_size)
        ]

    def split_for_cpu_cache(self) -> list[Self]:
        """Split into views of at most CPU_CACHE_ELEMENTS elements, or one adapter, each."""
        d_in, d_out = get_dimensions([self])
        return self.split(CPU_CACHE_ELEMENTS // (self.rank * (d_in + d_out)))


# The rows or the columns of one block of a Gram matrix, with one batch per rank.
FactorBatches = Sequence[FactorBatch]


def get_dimensions(batches: FactorBatches) -> tuple[int, int]:
    """Return (d_in, d_out) of the weight matrix that the batches update."""
    return batches[0].lora_a.shape[2], batches[0].lora_b.shape[1]


def count_adapters(batches: FactorBatches) -> int:
    """Return the number of adapters in all batches."""
    return sum(len(batch) for batch in batches)


def sum_ranks(batches: FactorBatches) -> int:
    """Return the sum of the ranks of all adapters."""
    return sum(len(batch) * batch.rank for batch in batches)


def concatenate_scales(batches: FactorBatches) -> Array:
    """Return the scales of all adapters, in the order of the batches."""
    return np.concatenate([batch.scales for batch in batches])
