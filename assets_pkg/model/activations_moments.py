"""Accumulate Σ xxᵀ over a stream of inputs, without forming that (d_in, d_in) matrix."""

from typing import Any

import numpy as np

from assets_pkg._utils.arrays import Array

MIN_RETAINED_RANK = 64
MIN_ONE_HOT_RANK = 64  # each column covers one token, so a lower rank would ignore most of the text


class DenseMoment:
    """An incremental truncated SVD of the inputs, which holds about 2 · `retained_rank` rows of them.

    It retains more directions than the root has, so that one that grows slowly is not discarded early. The root is
    exact if `rank` is at least d_in or the number of rows.
    """

    def __init__(self, d_in: int, rank: int) -> None:
        self.row_count = 0
        self.rank = min(rank, d_in)
        self.retained_rank = max(2 * self.rank, MIN_RETAINED_RANK)
        self._blocks: list[Any] = []

    def add_rows(self, rows: Any) -> None:
        """Add a torch tensor of shape (row_count, d_in)."""
        self.row_count += len(rows)
        self._blocks.append(rows.clone())  # the model may overwrite its activations
        if sum(map(len, self._blocks)) >= 2 * self.retained_rank:
            self._blocks = [self._project_rows(self.retained_rank)]

    def compute_root(self) -> Array:
        """Return L of shape (d_in, k), k ≤ `rank`, with LLᵀ ≈ Σ xxᵀ."""
        return np.asarray(self._project_rows(self.rank).T.cpu().numpy())

    def _project_rows(self, rank: int) -> Any:
        """Return the leading `rank` right singular vectors of the held rows, each times its singular value."""
        import torch

        rows = torch.cat(self._blocks).double()
        if len(rows) > rows.shape[1]:
            rows = torch.linalg.qr(rows, mode="r").R
        _, eigenvectors = torch.linalg.eigh(rows @ rows.T)
        return (eigenvectors[:, -rank:].T @ rows).float()


class OneHotMoment:
    """The counts of one-hot inputs. Their moment is diagonal, so its best root selects the most frequent indices."""

    def __init__(self, d_in: int, rank: int) -> None:
        self.row_count = 0
        self.rank = max(rank, MIN_ONE_HOT_RANK)
        self._counts = np.zeros(d_in, int)

    def add_indices(self, indices: Array) -> None:
        """Add the inputs whose non-zero entries are at `indices`, shape (row_count,)."""
        self.row_count += len(indices)
        np.add.at(self._counts, indices, 1)

    def compute_root(self) -> Array:
        """Return L of shape (d_in, k), k ≤ `rank`, with LLᵀ ≈ Σ xxᵀ."""
        indices = np.argsort(-self._counts, kind="stable")[: min(self.rank, np.count_nonzero(self._counts))]
        root = np.zeros((len(self._counts), len(indices)), np.float32)
        root[indices, np.arange(len(indices))] = self._counts[indices] ** 0.5
        return root
