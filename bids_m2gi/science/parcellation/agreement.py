"""How far two atlases of the same voxels agree, and which of their parcels correspond. Labels run from 0."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def contingency(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`n_ij`: the voxels in parcel i of the first atlas and parcel j of the second."""
    shape = int(first.max()) + 1, int(second.max()) + 1
    return np.bincount(first.astype(np.int64) * shape[1] + second, minlength=shape[0] * shape[1]).reshape(shape)


def agreement(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """The adjusted Rand index and both Dice coefficients.

    `dice_pairs` is `2 Σ C(n_ij, 2) / (Σ C(a_i, 2) + Σ C(b_j, 2))`, with a and b the parcels' sizes.
    `dice_matched` is the mean of `2 n_ij / (a_i + b_j)` over the pairing of parcels that makes it largest.
    """
    table = contingency(first, second)
    both, in_first, in_second, possible = (_pairs(n) for n in (table, table.sum(1), table.sum(0), table.sum()))
    mean, chance = (in_first + in_second) / 2, in_first * in_second / possible
    overlap = _overlap(table)
    return {
        "ari": (both - chance) / (mean - chance) if mean != chance else 1.0,
        "dice_pairs": both / mean if mean else 1.0,
        "dice_matched": float(overlap[linear_sum_assignment(overlap, maximize=True)].mean()),
    }


def _pairs(counts: np.ndarray) -> float:
    return float(np.sum(counts * (counts - 1) // 2))


def _overlap(table: np.ndarray) -> np.ndarray:
    return 2 * table / np.maximum(table.sum(1, keepdims=True) + table.sum(0), 1)


def renumbered(labels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`labels` with each parcel given the number of its partner in `like`, which has no more parcels.

    Parcels without a partner take the next numbers, in the order of their first voxels.
    """
    overlap = _overlap(contingency(labels, like))
    paired, partners = linear_sum_assignment(overlap, maximize=True)
    numbers = np.full(len(overlap), -1, dtype=labels.dtype)
    numbers[paired] = partners
    others = np.flatnonzero(numbers < 0)
    first_voxels = np.unique(labels, return_index=True)[1]
    numbers[others[np.argsort(first_voxels[others])]] = np.arange(len(paired), len(overlap))
    return numbers[labels]


def corresponding(labels: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Renumber (atlases, ks, voxels) labels, k ascending, so that a number means the same place in all of them.

    The first atlas leads: its coarsest parcels are numbered from back to front, and each finer k follows the one
    before. Every other atlas follows the leader at the same k.
    """
    coarsest = labels[0, 0]
    depth = np.bincount(coarsest, coordinates[:, 1]) / np.bincount(coarsest)
    leader = [np.argsort(np.argsort(depth, kind="stable")).astype(labels.dtype)[coarsest]]
    for finer in labels[0, 1:]:
        leader.append(renumbered(finer, leader[-1]))
    return np.array([[renumbered(own, like) for own, like in zip(atlas, leader, strict=True)] for atlas in labels])


def stability(labels: np.ndarray, resampled: np.ndarray) -> np.ndarray:
    """For each voxel, the share of the (n, voxels) resampled atlases that put it in the partner of its own parcel."""
    agrees = np.stack([renumbered(other, labels) == labels for other in resampled])
    return agrees.mean(axis=0).astype(np.float32)
