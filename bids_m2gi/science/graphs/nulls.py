"""Degree-preserving null graphs, and the metrics that are normalised by them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.graphs.paths import CACHED_VALUES, distances, nodal_efficiency
from bids_m2gi.science.graphs.structure import clustering, rich_club_curve

SWAPS_PER_EDGE = 15
"""The usual number is 10. Swaps that are made at once block each other most between hubs, which need the rest."""

MOST_TRIES_PER_EDGE = 100
EDGES_PER_PROPOSAL = 12
"""A round proposes one swap for so many edges. More at once would mostly block each other."""

TABLE_SLOTS = 1_000_000
"""The node pairs of all the null graphs that are rewired together."""


@dataclass(frozen=True)
class Measures:
    """What is compared between a graph and its nulls, for several graphs.

    Attributes:
        clustering: `(graphs,)`, the mean over the nodes.
        path_length: `(graphs,)`, the harmonic mean of the distances.
        rich_club: `(graphs, largest degree)`, the curve over k.
    """

    clustering: np.ndarray
    path_length: np.ndarray
    rich_club: np.ndarray


def edge_list(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends `(2, m)` and the weights `(m,)` of a graph's edges."""
    edges = np.array(np.nonzero(np.triu(weights)))
    return edges, weights[edges[0], edges[1]]


def can_be_rewired(degree: np.ndarray) -> bool:
    """Whether another graph has these degrees.

    None has if the graph can be taken apart by removing isolated nodes and nodes linked to all the rest.
    """
    ordered = np.sort(degree).tolist()
    low, high, removed_hubs = 0, len(ordered) - 1, 0
    while low < high:
        if ordered[low] == removed_hubs:
            low += 1
        elif ordered[high] - removed_hubs == high - low:
            high, removed_hubs = high - 1, removed_hubs + 1
        else:
            return True
    return False


def rewire(edges: np.ndarray, n: int, n_nulls: int, rng: np.random.Generator) -> np.ndarray:
    """Random graphs with the same degrees, by Maslov and Sneppen's swaps: a–b and c–d become a–d and c–b.

    Args:
        edges: `(2, m)`, with m ≥ 2, among n nodes.

    Returns:
        `(2, n_nulls, m)`: where each edge, and so its weight, has gone in each null graph.
    """
    batches = np.array_split(np.arange(n_nulls), min(n_nulls, -(-n_nulls * n * n // TABLE_SLOTS)))
    return np.concatenate([_rewire_together(edges, n, len(batch), rng) for batch in batches], axis=1)


def _rewire_together(edges: np.ndarray, n: int, n_nulls: int, rng: np.random.Generator) -> np.ndarray:
    """Sweep over the edges in random pairs until they have been swapped enough, or the tries run out.

    The nulls share the pairing of list positions, but each has its own order of edges and its own coin for each swap.
    """
    m = edges.shape[1]
    order = rng.permuted(np.tile(np.arange(m)[:, None], n_nulls), axis=0)
    ends = edges.astype(np.int32)[:, order]
    table = _PairTable(ends, n)
    per_round = max(1, m // EDGES_PER_PROPOSAL)
    n_rounds = m // (2 * per_round)
    swaps = tries = 0
    while swaps < SWAPS_PER_EDGE * m * n_nulls and tries < MOST_TRIES_PER_EDGE * m:
        shuffle = rng.permutation(m)
        ends, order = ends.take(shuffle, axis=1), order.take(shuffle, axis=0)
        ends ^= (ends[0] ^ ends[1]) * rng.integers(2, size=order.shape, dtype=bool)  # turn half of the edges round
        rounds = ends[:, : 2 * per_round * n_rounds].reshape(2, n_rounds, 2, per_round, n_nulls)
        swaps += sum(table.swap(first, second) for first, second in zip(*rounds, strict=True))
        tries += per_round * n_rounds
    rewired = np.empty((2, n_nulls, m), np.int32)
    rewired[:, np.arange(n_nulls), order] = ends
    return rewired


class _PairTable:
    """For each pair of nodes in several graphs, how many edges hold or claim it. A node's loop is always held."""

    ONE = np.int32(1)

    def __init__(self, ends: np.ndarray, n: int) -> None:
        self.n = n
        self.offsets = np.arange(ends.shape[-1], dtype=np.int32) * n * n
        self.load = np.tile(np.eye(n, dtype=np.int32).ravel(), ends.shape[-1])
        self.load[self.slots(*ends)] = 1

    def slots(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.minimum(first, second) * self.n + np.maximum(first, second) + self.offsets

    def swap(self, first: np.ndarray, second: np.ndarray) -> int:
        """Exchange, in place, the second ends of `(2, proposals, graphs)` paired edges. Returns how many were swapped.

        A swap is made only if nothing else holds or claims any of its four node pairs. A round is then its own
        inverse, so the chain is symmetric, and all graphs with these degrees are equally likely in the long run.
        """
        old, new = self.slots(first, second), self.slots(first, second[::-1])
        claimed = new.ravel().astype(np.intp)
        np.add.at(self.load, claimed, self.ONE)
        load = self.load.take(old) + self.load.take(claimed).reshape(new.shape)
        free = load[0] + load[1] == 4
        np.subtract.at(self.load, (new + (old - new) * free).ravel(), self.ONE)
        second ^= (second[0] ^ second[1]) * free
        return int(np.count_nonzero(free))


def measure(edges: np.ndarray, weights: np.ndarray, degree: np.ndarray) -> Measures:
    """The measures of graphs given as `(2, graphs, m)` edges, which share their `(m,)` weights and `(n,)` degrees."""
    n, scale = len(degree), weights.max()
    parts = []
    step = max(1, CACHED_VALUES // n**2)
    for start in range(0, edges.shape[1], step):
        first, second = batch = edges[:, start : start + step]
        graphs = np.zeros((len(first), n, n), np.float32)
        which = np.arange(len(first))[:, None]
        graphs[which, first, second] = graphs[which, second, first] = weights / scale
        efficiency = scale * nodal_efficiency(distances(graphs)).mean(axis=1)
        parts.append((clustering(graphs).mean(axis=1), 1 / efficiency, rich_club_curve(batch, weights, degree)))
    return Measures(*map(np.concatenate, zip(*parts, strict=True)))


def normalised_rich_club(curve: np.ndarray, null_curves: np.ndarray, degree: np.ndarray) -> float:
    """The mean, over the distinct clubs, of the curve `(k,)` divided by the mean of the nulls' `(nulls, k)`.

    A club counts if it leaves out some node that has an edge, and holds an edge in the graph and in some null.
    NaN where there is no such club.
    """
    levels = np.unique(degree[degree > 0])[:-1]
    levels = levels[np.isfinite(curve[levels]) & np.isfinite(null_curves[:, levels]).any(axis=0)]
    return float(np.mean(curve[levels] / np.nanmean(null_curves[:, levels], axis=0))) if len(levels) else np.nan
