"""K-means from squared distances: a wide search on the leading components, then exact steps on all of them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bids_m2gi.science.parcellation.compute import Compute, inner, membership
from bids_m2gi.science.parcellation.search import MOST_STEPS, Effort, search
from bids_m2gi.science.parcellation.sizes import spans


def thorough(k: int) -> Effort:
    """For an atlas that is published."""
    starts, rounds, refined = (30, 2, 6) if k <= 12 else (20, 3, 4) if k <= 50 else (10, 2, 2)
    return Effort(starts, rounds, refined, from_ward=True)


def brisk(k: int) -> Effort:
    """For one of the many atlases of resampled people."""
    return Effort(starts=10, rounds=1) if k <= 12 else Effort(starts=max(1, 100 // k))


def kmeans_labels(
    distances: Tensor, ks: Sequence[int], ward: np.ndarray, effort: Callable[[int], Effort], seed: int, compute: Compute
) -> np.ndarray:
    """(len(ks), voxels) labels from 0. `ward` holds Ward's, which also stand in if every start left a parcel empty."""
    components = {size: _components(distances, size, seed, compute) for size in {_dimensions(k) for k in ks}}

    def solve(index: int) -> np.ndarray:
        k = ks[index]
        found = search(components[_dimensions(k)], k, effort(k), np.random.default_rng([seed, k]))
        if effort(k).from_ward:
            found = torch.cat([found, compute.tensor(ward[index : index + 1])])
        labels, inertia = refine(distances, found, k)
        return labels[inertia.argmin()].cpu().numpy() if inertia.min().isfinite() else ward[index]

    return np.stack(compute.blocks(solve, range(len(ks))))


def _dimensions(k: int) -> int:
    """Depends on k alone, so that an atlas does not change with the other values of k that were asked for."""
    return 31 if k <= 12 else 95 if k <= 50 else 383


def _components(distances: Tensor, size: int, seed: int, compute: Compute) -> Tensor:
    """(voxels, size) points whose inner products approach the centred Gram matrix `G = −J D J / 2`.

    Two steps of subspace iteration give a basis Q; the points are Nyström's, `G Q (Qᵀ G Q)^(−1/2)`.
    """
    n = len(distances)
    image = compute.tensor(np.random.default_rng(seed).standard_normal((n, min(size, n - 1)), dtype=np.float32))
    for _ in range(3):
        basis = torch.linalg.qr(image - image.mean(dim=0)).Q
        basis -= basis.mean(dim=0)
        image = -0.5 * inner(distances, basis.T)
        image -= image.mean(dim=0)
    values, vectors = torch.linalg.eigh(basis.double().T @ image.double())
    return (image.double() @ (vectors * torch.where(values > 1e-5 * values[-1], values.rsqrt(), 0))).float()


def refine(distances: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Improve (starts, voxels) labels until no voxel moves. Gives each start's best labels and their inertia.

    With `S_ci` the sum of voxel i's squared distances to parcel c, the parcel's inertia is `W_c = Σ_{i∈c} S_ci / 2n_c`
    and the voxel lies `(S_ci − W_c) / n_c` from its centre. S is updated only for the voxels that moved.
    Steps allow for a voxel's own pull on a centre (Hartigan's rule) for as long as that helps, and are Lloyd's after.
    """
    members = membership(labels, k)
    sums = inner(distances, members.flatten(0, 1)).T.contiguous().view_as(members)
    best, least = labels, sums.new_full((len(labels),), np.inf, dtype=torch.float64)
    hartigan = torch.ones_like(least, dtype=torch.bool)
    for _ in range(MOST_STEPS):
        sizes = members.sum(dim=2, keepdim=True)
        within = (sums * members).sum(dim=2, keepdim=True) / (2 * sizes)
        inertia = within.sum(dim=(1, 2), dtype=torch.float64)  # NaN, and so never the best, with an empty parcel
        better = inertia < least
        best, least = torch.where(better[:, None], labels, best), torch.where(better, inertia, least)
        hartigan &= better
        divisor = sizes + hartigan[:, None, None] * (1 - 2 * members)
        moved_to = ((sums - within) / divisor).nan_to_num_(0, 0, 0).min(dim=1).indices
        moved_to = torch.where(inertia.isnan()[:, None], labels, moved_to)
        moved = (moved_to != labels).any(dim=0).nonzero()[:, 0]
        if not len(moved):
            break
        change = membership(moved_to[:, moved], k) - members[:, :, moved]
        members[:, :, moved] += change
        for span in spans(len(moved), 512):
            sums.flatten(0, 1).addmm_(change[:, :, span].flatten(0, 1), distances[moved[span]])
        labels = moved_to
    return best, least
