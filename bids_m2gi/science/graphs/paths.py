"""Shortest paths, and the metrics made of them. An edge of weight w has the length 1/w."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CACHED_VALUES = 200_000
"""How many matrix entries to work on at once: few enough for a core's cache, enough to hide the cost of a call."""

TIE = 1e-12
"""Paths whose lengths differ by less than this share are equally short."""


def edge_lengths(weights: np.ndarray) -> np.ndarray:
    """`1 / w` for `(..., n, n)` weights: infinite where there is no edge, as on the diagonal."""
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / weights


def distances(weights: np.ndarray) -> np.ndarray:
    """The shortest distances in symmetric `(..., n, n)` graphs, by Floyd and Warshall. Infinite where there is no path.

    Each pair is held once, node i and node i + j (mod n) at `[j, i]`, with the graphs along the last axis. That halves
    the work, and makes both terms of a detour long contiguous runs.
    """
    n = weights.shape[-1]
    nodes, offsets = np.arange(n), np.arange(n // 2 + 1)[:, None]
    others = (nodes + offsets) % n
    place = np.empty((n, n), np.intp)
    place[nodes, others] = place[others, nodes] = offsets * n + nodes
    pairs = edge_lengths(weights.reshape(-1, n * n).T[(nodes * n + others).ravel()].copy())
    pairs[:n] = 0
    found, to_via = pairs.reshape(len(offsets), -1), np.empty_like(pairs, shape=(n + n // 2, pairs.shape[1]))
    shifted, detour = sliding_window_view(to_via.ravel(), found.shape[1])[:: pairs.shape[1]], np.empty_like(found)
    for via in np.hstack([place, place[:, : n // 2]]):
        pairs.take(via, axis=0, out=to_via, mode="clip")
        np.minimum(found, np.add(shifted, shifted[0], out=detour), out=found)
    return pairs.T.take(place, axis=1).reshape(weights.shape)


def summed_closeness(distance: np.ndarray) -> np.ndarray:
    """`Σ_j 1/d_ij` over the other nodes: `(..., n)` from `(..., n, n)`. An unreachable node adds 0."""
    return np.divide(1, distance, out=np.zeros_like(distance), where=distance > 0).sum(axis=-1, dtype=float)


def nodal_efficiency(distance: np.ndarray) -> np.ndarray:
    """The mean of `1/d_ij` over the other nodes: `(..., n)` from `(..., n, n)`."""
    return summed_closeness(distance) / (distance.shape[-1] - 1)


def local_efficiency(weights: np.ndarray) -> np.ndarray:
    """The global efficiency of the graph among each node's neighbours (Latora and Marchiori 2001): `(n,)`.

    It is 0 for a node with fewer than two neighbours. Neighbourhoods of like size are padded and solved together.
    """
    n = len(weights)
    degree = np.count_nonzero(weights, axis=1)
    neighbours = np.sort(np.where(weights > 0, np.arange(n), n), axis=1)
    padded = np.pad(weights, (0, 1))
    efficiency = np.zeros(n)
    waiting = np.argsort(-degree, kind="stable")[: np.count_nonzero(degree > 1)]
    while len(waiting):
        size = degree[waiting[0]]
        nodes, waiting = np.split(waiting, [max(1, CACHED_VALUES // (2 * size**2))])
        members = neighbours[nodes, :size]
        closeness = summed_closeness(distances(padded[members[:, :, None], members[:, None, :]]))
        efficiency[nodes] = closeness.sum(axis=1) / (degree[nodes] * (degree[nodes] - 1))
    return efficiency


def betweenness(weights: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The shortest paths through each node, over ordered pairs of other nodes; tied paths share one: `(n,)`.

    Brandes' (2001) two passes, for many sources at once. With A the last steps of the shortest paths, the numbers of
    paths are `σ = e + A σ`, and `g = 1/σ + Aᵀ g` gives each node's dependency as `σ g − 1`.
    """
    n = len(weights)
    total = np.zeros(n)
    for sources in np.array_split(np.arange(n), -(-n * n // CACHED_VALUES)):
        before, after = _last_steps(weights, np.ascontiguousarray(distance[:, sources]))
        start = (np.arange(n)[:, None] == sources).ravel()
        paths = _accumulate(start.astype(float), before, after)
        reached = (paths > 0) & ~start
        share = np.divide(1, paths, out=np.zeros_like(paths), where=reached)
        onward = _accumulate(share, after, before) - share
        total += (paths * onward * reached).reshape(n, -1).sum(axis=1)
    return total


def _last_steps(weights: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both ends of each edge that ends a shortest path, as flat indices into the `(n, sources)` distances."""
    n_sources = distance.shape[1]
    before, after = [], []
    for node, row in enumerate(weights):
        neighbours = np.flatnonzero(row)
        so_far = distance[neighbours]
        shortest = so_far + 1 / row[neighbours, None] <= distance[node] * (1 + TIE)
        which, source = np.divmod(np.flatnonzero(shortest & (so_far < distance[node])), n_sources)
        before.append(neighbours[which] * n_sources + source)
        after.append(node * n_sources + source)
    return np.concatenate(before), np.concatenate(after)


def _accumulate(values: np.ndarray, origin: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`x + A x + A² x + …` for the acyclic steps A from `origin` to `target`."""
    total = values.copy()
    while values.any():
        values = np.bincount(target, values[origin], len(values))
        total += values
    return total
