"""From a connectivity matrix to the weights of a graph."""

from __future__ import annotations

import math

import numpy as np

from bids_m2gi.cohort import CORRELATIONS, Kind
from bids_m2gi.science.connectivity import fisher_z


def edge_values(values: np.ndarray, kind: Kind) -> np.ndarray:
    """Connectivity on the scale on which it is analysed: Fisher's z for correlations, anything else as it is."""
    if kind in CORRELATIONS:
        return fisher_z(values)
    return values


def regions_present(matrix: np.ndarray) -> np.ndarray:
    """Which regions `(r,)` have a value with at least one other region."""
    known = np.isfinite(matrix)
    np.fill_diagonal(known, False)
    return known.any(axis=1)


def graph_weights(matrix: np.ndarray, kind: Kind, density: float) -> np.ndarray:
    """The strongest `ceil(density · N(N−1)/2)` positive edges among the N regions present, with their weights.

    A correlation's weight is its Fisher z, and a count's is the count. A difference d is a dissimilarity, so its
    weight is `exp(−d / mean d)`. Of edges that tie at the threshold, those first in the matrix's order are kept.

    Args:
        matrix: `(r, r)`, symmetric, NaN where a region is missing.

    Returns:
        `(r, r)`, symmetric, zero on the diagonal and where there is no edge.
    """
    rows, columns = np.nonzero(np.triu(np.isfinite(matrix), 1))
    values = edge_values(matrix[rows, columns].astype(float), kind)
    if kind == "difference":
        values = np.exp(-np.abs(values) / np.abs(values).mean()) if values.any() else np.ones_like(values)
    n = int(regions_present(matrix).sum())
    wanted = math.ceil(round(density * n * (n - 1) / 2, 6))  # 0.2 · 15 is a hair over 3 in floating point
    kept = np.argsort(-values, kind="stable")[: min(wanted, np.count_nonzero(values > 0))]
    weights = np.zeros(matrix.shape)
    weights[rows[kept], columns[kept]] = values[kept]
    return weights + weights.T
