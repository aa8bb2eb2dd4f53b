"""Find exact, recast, rescaled and truncated copies from the Frobenius Gram.

A truncated copy W_j is an orthogonal projection of its original W_i, so ⟨W_i, W_j⟩ = ‖W_j‖²: the cosine equals the
ratio of the norms. Among n² pairs that also happens by coincidence, so each such pair needs further evidence.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.neighbours import compute_sorted_cosines, select_largest

if TYPE_CHECKING:
    import pandas as pd

# Rounding both factors to float8_e5m2, the coarsest format, gives about 0.997.
MIN_COPY_COSINE = 0.995
# Rounding changes the norm as well as the direction, and more so if many weights have one magnitude, as after Adam.
MAX_NORM_CHANGE_PER_RADIAN = 3
MIN_TRUNCATION_COSINE = 0.1
# The cosine of a copy with what was dropped. It is not 0 for rank-one terms, which are only roughly orthogonal.
MAX_REMAINDER_COSINE = 0.5
MAX_CANDIDATES_PER_ADAPTER = 8
COINCIDENCE_WINDOW = 0.05
MAX_EXPECTED_COINCIDENCES = 1e-3
# In one unit, |cosine − norm ratio| of a projection that was then rounded to bfloat16.
MAX_UNIT_RESIDUAL = 5e-4
MIN_CONFIRMING_UNITS = 6

# From the names of an original and of a candidate, whether the latter is a truncated copy.
type TruncationTest = Callable[[str, str], bool]


@dataclass(frozen=True)
class NearDuplicates:
    """p pairs of adapters of which one is a copy of the other. Each attribute has shape (p,).

    Attributes:
        adapter_a: The original of a truncated copy, and otherwise the first of the pair by name.
        adapter_b: The other adapter.
        kind: "exact", "recast", "rescaled" or "truncated".
        cosine: Their Frobenius cosine, which is −1 for a negated copy.
        norm_ratio: The norm of `adapter_b` divided by that of `adapter_a`.
    """

    adapter_a: Array
    adapter_b: Array
    kind: Array
    cosine: Array
    norm_ratio: Array

    def __len__(self) -> int:
        return len(self.kind)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per pair, as in the view `near_duplicates`."""
        import pandas as pd

        return pd.DataFrame(vars(self))


def find_near_duplicates(
    gram: Gram, *, is_truncation: TruncationTest | None = None, content_hashes: Mapping[str, str] | None = None
) -> NearDuplicates:
    """Return the pairs of copies, sorted by name.

    Args:
        gram: The Frobenius Gram.
        is_truncation: Confirms a candidate from evidence outside the Gram. Without it, a projection is reported only
            if it is too precise to be a coincidence in this zoo.
        content_hashes: By name. They tell an exact copy from a float16 one, which differs by less than the precision.
    """
    gram, cosines = compute_sorted_cosines(gram)
    names = np.array(gram.names, object)
    error = gram.max_cosine_error
    is_parallel = np.abs(cosines) >= MIN_COPY_COSINE - min(error, 1 - MIN_COPY_COSINE)
    originals, copies = _list_truncation_candidates(cosines, gram.norms, error)
    if is_truncation:
        is_confirmed = np.array(
            [is_truncation(*pair) for pair in zip(names[originals], names[copies], strict=True)], bool
        )
    else:
        is_confirmed = _exclude_coincidences(cosines, gram.norms, is_parallel, error)[originals, copies]
    originals, copies = originals[is_confirmed], copies[is_confirmed]
    is_parallel[originals, copies] = is_parallel[copies, originals] = False

    rows, columns = np.nonzero(np.triu(is_parallel, 1))
    kinds = _classify_parallel_pairs(cosines[rows, columns], gram.norms[columns] / gram.norms[rows], error)
    if content_hashes:
        _, contents = np.unique([content_hashes[name] for name in gram.names], return_inverse=True)
        kinds[(kinds == "exact") & (contents[rows] != contents[columns])] = "recast"
    kinds = np.concatenate([kinds, np.full(len(copies), "truncated", object)])
    rows, columns = np.concatenate([rows, originals]), np.concatenate([columns, copies])
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    norm_ratios = gram.norms[columns] / gram.norms[rows]
    return NearDuplicates(names[rows], names[columns], kinds[order], cosines[rows, columns], norm_ratios)


def is_projection_in_every_unit(unit_grams: Array, original: int, copy: int) -> bool:
    """Return whether the adapter `copy` is a projection of `original` in each Gram of shape (unit_count, n, n).

    Dropping singular values or modules is a projection under the `output` metric too, so either metric serves.
    """
    products, original_squares, copy_squares = unit_grams[:, [original, original, copy], [copy, original, copy]].T
    scales = np.sqrt((original_squares.astype(float) * copy_squares).clip(min=0))
    is_projection = np.abs(products - copy_squares) <= MAX_UNIT_RESIDUAL * scales
    return bool(is_projection.all() and np.count_nonzero(scales) >= MIN_CONFIRMING_UNITS)


def _list_truncation_candidates(cosines: Array, norms: Array, error: float) -> tuple[Array, Array]:
    """Return the indices of possible originals and of their copies: for each copy, the most similar few."""
    # Row j and column i hold ‖W_j‖ / ‖W_i‖.
    ratios = norms[:, None] / norms
    remainder_norms = np.sqrt((1 - 2 * cosines * ratios + ratios**2).clip(min=0))
    is_candidate = np.abs(cosines - ratios) <= MAX_REMAINDER_COSINE * remainder_norms + 2 * error
    is_candidate &= (ratios < 1) & (cosines >= MIN_TRUNCATION_COSINE)
    copies = np.flatnonzero(is_candidate.any(axis=1))
    scores = np.where(is_candidate[copies], cosines[copies], 0)
    originals = select_largest(scores, min(MAX_CANDIDATES_PER_ADAPTER, len(norms)))
    rows, ranks = np.nonzero(np.take_along_axis(scores, originals, axis=1))
    return originals[rows, ranks], copies[rows]


def _exclude_coincidences(cosines: Array, norms: Array, is_parallel: Array, error: float) -> Array:
    """Return whether column j is a projection of row i more precisely than the zoo's near misses explain: (n, n)."""
    residuals = np.abs(cosines - norms / norms[:, None])
    residuals[is_parallel] = np.inf
    density = np.count_nonzero(residuals <= COINCIDENCE_WINDOW) / COINCIDENCE_WINDOW
    return np.asarray(residuals.clip(min=error) <= MAX_EXPECTED_COINCIDENCES / max(density, 1))


def _classify_parallel_pairs(cosines: Array, norm_ratios: Array, error: float) -> Array:
    norm_differences = np.abs(np.log(norm_ratios))
    angles = np.arccos((cosines - error).clip(-1, 1))
    kinds = np.full(len(cosines), "rescaled", object)
    kinds[(cosines > 0) & (norm_differences <= MAX_NORM_CHANGE_PER_RADIAN * angles)] = "recast"
    kinds[(cosines >= 1 - error) & (norm_differences <= error)] = "exact"
    return kinds
