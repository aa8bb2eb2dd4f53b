"""How much of the variance in a part of the network a column of the labels explains.

The explained and the total variance are both linear in the Gram, so a layer's are the sums of its modules'.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.metadata_tests import encode_column


@dataclass(frozen=True)
class ColumnDesign:
    """The linear model of one metadata column of n adapters.

    Attributes:
        column_name: The column.
        weights: Shape (2, n, n). Their inner products with a Gram are the explained and the total variance.
        chance_share: The mean share of the variance that the column explains when it is shuffled.
    """

    column_name: str
    weights: Array
    chance_share: float

    def compute_scores(self, variances: Array) -> tuple[Array, Array]:
        """Return R² and adjusted R², given the explained and total `variances` of m parts, shape (m, 2).

        Both have shape (m,), and are NaN where nothing varies.
        """
        explained, total = variances.T
        shares = (explained / np.where(total > 0, total, np.nan)).clip(0, 1)
        return shares, (shares - self.chance_share) / (1 - self.chance_share)


def iterate_column_designs(metadata: AdapterMetadata) -> Iterator[ColumnDesign]:
    """Yield the design of each column of the labels file that varies and leaves a residual degree of freedom."""
    for column in metadata.columns:
        # The keying is part of the design of the factor column.
        if not column.is_from_labels or column.name in metadata.keyed_columns[1:]:
            continue
        kind, indices, labels = encode_column(metadata, column)
        value_count = len(np.unique(labels))
        degrees_of_freedom = 1 if kind == "quantity" else value_count - 1
        if value_count < 2 or degrees_of_freedom >= len(indices) - 1:
            continue
        if kind == "quantity":
            deviations = labels - labels.mean()
            projection = np.outer(deviations, deviations) / (deviations @ deviations)
        else:
            projection = (labels[:, None] == labels) / np.bincount(labels)[labels] - 1 / len(indices)
        weights = np.zeros((2, len(metadata.names), len(metadata.names)))
        weights[0][np.ix_(indices, indices)] = projection
        weights[1][np.ix_(indices, indices)] = np.eye(len(indices)) - 1 / len(indices)
        yield ColumnDesign(column.name, weights, degrees_of_freedom / (len(indices) - 1))
