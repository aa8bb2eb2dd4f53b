"""Products of float32 accuracy from float16 operands, and the check that this accuracy suffices."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from assets_pkg._utils.threads import split_range
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.factor_batch import FactorBatch

if TYPE_CHECKING:
    from assets_pkg.kernels.accelerator import Accelerator

# A GPU accumulates sequentially, and tensor cores truncate, so the error can grow linearly with the length of a sum.
MAX_ACCUMULATION_LENGTH = 256
MAX_SEGMENTS_PER_SUM = 48  # likewise for adding the segments' products
MAX_CANCELLATION_RATIO = 2.0


@dataclass(frozen=True)
class SplitMatrix:
    """A matrix as the sum of two float16 matrices, which together hold 22 significant bits.

    Attributes:
        high: The matrix, rounded to float16. Without tensor cores, it is the float32 matrix itself.
        low: The rounding error, or None if there is none.
        accelerator: Multiplies the parts.
    """

    high: Any
    low: Any | None
    accelerator: "Accelerator"

    @property
    def T(self) -> Self:
        """The transpose."""
        return replace(self, high=self.high.T, low=None if self.low is None else self.low.T)

    def __matmul__(self, other: Self) -> Any:
        """Return the float32 product. That of the two low parts is below float32's resolution, and is omitted."""
        # A product with a low part is 2^-11 of the result, so its truncation is negligible at any length.
        operand_pairs = [
            (left, right)
            for left, right in ((self.low, other.high), (self.high, other.low))
            if left is not None and right is not None
        ]
        operand_pairs += zip(
            self.high.split(MAX_ACCUMULATION_LENGTH, dim=1),
            other.high.split(MAX_ACCUMULATION_LENGTH, dim=0),
            strict=True,
        )
        total = None
        for pair_range in split_range(len(operand_pairs), MAX_SEGMENTS_PER_SUM):
            partial_sum = None
            for left, right in operand_pairs[pair_range]:
                partial_sum = self.accelerator.add_product(partial_sum, left, right)
            total = partial_sum if total is None else total.add_(partial_sum)
        return total


def split_matrix(matrix: Any, accelerator: "Accelerator", *, has_low_part: bool) -> SplitMatrix:
    """Split a float32 matrix of factors from `normalize_batch`. Those stored in 16 bits have no low part."""
    if not accelerator.uses_tensor_cores:
        return SplitMatrix(matrix, None, accelerator)
    high = matrix.half()
    return SplitMatrix(high, (matrix - high).half() if has_low_part else None, accelerator)


def has_cancellation(batch: FactorBatch, device: Device) -> bool:
    """Return whether the rank-one components of an update cancel, as in converted PiSSA, or an update is not finite.

    Rounding errors are proportional to the components' squared norms, so cancellation amplifies them by the ratio of
    their sum to the update's squared norm.

    Args:
        batch: The float32 result of `normalize_batch`.
        device: The device that holds it.
    """
    xp = device.namespace
    with device.full_precision:
        terms = (batch.lora_a @ batch.lora_a.mT) * (batch.lora_b.mT @ batch.lora_b)
    squared_norms = xp.sum(terms, axis=(1, 2))
    return not xp.all(xp.isfinite(squared_norms) & (xp.linalg.trace(terms) <= MAX_CANCELLATION_RATIO * squared_norms))
