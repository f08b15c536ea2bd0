"""Ward's clustering from squared distances, with one tree for every k."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor

from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.science.parcellation.sizes import ROUNDS_BYTES

ROUNDS_BUDGET = 1000  # passes over the whole matrix, after which SciPy's one merge at a time is the quicker


def ward_labels(distances: Tensor, ks: Sequence[int], compute: Compute) -> np.ndarray:
    """(len(ks), voxels) labels from 0, of the tree cut into each k. `distances` are squared, (voxels, voxels).

    SciPy is the quicker on a CPU, and parallel rounds on a card that has room for them.
    """
    has_room = compute.device.type != "cuda" or compute.free_bytes() > ROUNDS_BYTES * distances.numel()
    merges = merges_in_rounds(distances) if has_room and not compute.on_cpu else None
    return cut(merges_by_scipy(distances) if merges is None else merges, ks)


def merges_by_scipy(distances: Tensor) -> np.ndarray:
    """(voxels − 1, 2): for each merge, cheapest first, one voxel of each of the two clusters."""
    condensed = squareform(distances.cpu().numpy(), checks=False).astype(np.float64)
    children = linkage(np.sqrt(condensed, out=condensed), "ward")[:, :2].astype(np.int64)
    voxel = list(range(len(distances)))
    for first in children[:, 0].tolist():
        voxel.append(voxel[first])
    return np.array(voxel)[children]


def merges_in_rounds(distances: Tensor) -> np.ndarray | None:
    """The same merges, found in parallel: each round joins all clusters that are each other's nearest.

    Ward's cost `‖μ_a − μ_b‖² / (1/n_a + 1/n_b)` never falls through a merge elsewhere, so the order does not matter.
    Gives None where so few pairs are mutual that the rounds outrun their budget.
    """
    between = distances.double()  # squared distances of the clusters' centres
    sizes, voxel = between.new_ones(len(between)), torch.arange(len(between), device=between.device)
    pairs, costs, budget = [], [], ROUNDS_BUDGET * len(between) ** 2
    while len(between) > 1:
        budget -= len(between) ** 2
        cost, nearest = (1 / sizes[:, None] + 1 / sizes).reciprocal_().mul_(between).fill_diagonal_(np.inf).min(dim=1)
        index = torch.arange(len(between), device=between.device)
        kept = ((nearest[nearest] == index) & (index < nearest)).nonzero()[:, 0]
        if budget < 0 or not len(kept):
            return None
        joined = nearest[kept]
        pairs.append(torch.stack([voxel[kept], voxel[joined]], dim=1))
        costs.append(cost[kept])
        _join(between, sizes, kept, joined)
        alive = torch.ones_like(index).index_fill_(0, joined, 0).nonzero()[:, 0]
        between, sizes, voxel = between[alive[:, None], alive], sizes[alive], voxel[alive]
    return torch.cat(pairs)[torch.cat(costs).argsort(stable=True)].cpu().numpy()


def _join(between: Tensor, sizes: Tensor, kept: Tensor, joined: Tensor) -> None:
    """Move each kept centre to the pair's: `d²(c, x) = (1−s) d²(a, x) + s d²(b, x) − s(1−s) d²(a, b)`."""
    share = sizes[joined] / (sizes[kept] + sizes[joined])
    spread = share * (1 - share) * between[kept, joined]
    rows = between[kept].lerp_(between[joined], share[:, None]).sub_(spread[:, None])
    among = rows[:, kept].lerp_(rows[:, joined], share).sub_(spread)
    rows[:, kept] = torch.minimum(among, among.T)
    between[kept], between[:, kept] = rows, rows.T
    sizes[kept] += sizes[joined]


def cut(merges: np.ndarray, ks: Sequence[int]) -> np.ndarray:
    """The clusters after all but the last k − 1 merges."""
    n = len(merges) + 1
    forests = (coo_array((np.ones(n - k), tuple(merges[: n - k].T)), shape=(n, n)) for k in ks)
    return np.stack([connected_components(forest, directed=False)[1] for forest in forests]).astype(np.int64)
