"""Triangles, rich clubs and modules of weighted graphs."""

from __future__ import annotations

import bct
import numpy as np

LOUVAIN_STARTS = 5


def clustering(weights: np.ndarray) -> np.ndarray:
    """Onnela's coefficient `Σ_jh (w_ij w_jh w_hi)^⅓ / (k_i (k_i − 1))`, on weights divided by the largest.

    `(..., n)` from `(..., n, n)`. It is 0 for a node with fewer than two neighbours.
    """
    linked = weights > 0
    roots = np.zeros(weights.shape)
    roots[linked] = np.cbrt(weights[linked] / weights.max())
    degree = linked.sum(axis=-1)
    return ((roots @ roots) * roots).sum(axis=-1) / np.maximum(degree * (degree - 1), 1)


def rich_club_curve(edges: np.ndarray, weights: np.ndarray, degree: np.ndarray) -> np.ndarray:
    """For each k, the weight among the nodes of degree > k over that of as many strongest edges (Opsahl et al. 2008).

    Args:
        edges: `(2, graphs, m)`, both ends of each edge, in graphs with the same degrees and weights.
        weights: `(m,)`.
        degree: `(n,)`.

    Returns:
        `(graphs, largest degree)`, for k = 0, 1, …; NaN where the club holds no edge.
    """
    n_graphs, top = edges.shape[1], degree.max()
    last_club = np.minimum(*degree[edges]) - 1 + top * np.arange(n_graphs)[:, None]

    def within_clubs(values: np.ndarray | None) -> np.ndarray:
        leaving = np.bincount(last_club.ravel(), values, n_graphs * top).reshape(n_graphs, top)
        return leaving[:, ::-1].cumsum(axis=1)[:, ::-1]

    strongest = np.concatenate([[np.nan], np.sort(weights)[::-1].cumsum()])
    return within_clubs(np.tile(weights, n_graphs)) / strongest[within_clubs(None)]


def modules(weights: np.ndarray, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """Newman's Q for the best of several Louvain partitions, and each node's participation coefficient `(n,)` in it.

    Participation is `1 − Σ_modules (s_im / s_i)²`, and NaN for a node with no edge. The graph needs an edge.
    """
    linked = np.flatnonzero(weights.any(axis=1))
    core = weights[np.ix_(linked, linked)] / weights.max()  # bctpy's stopping rule is not scale-free
    state = np.random.RandomState(rng.bit_generator)
    partitions = [bct.community_louvain(core, seed=state) for _ in range(LOUVAIN_STARTS)]
    labels, quality = max(partitions, key=lambda partition: partition[1])
    participation = np.full(len(weights), np.nan)
    participation[linked] = np.round(bct.participation_coef(core, labels), 12) + 0.0  # one module gives 0, not 2e-16
    return float(quality), participation
