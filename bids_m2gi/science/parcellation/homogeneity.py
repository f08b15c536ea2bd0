"""How well parcels fit one person's time series: homogeneity and silhouette, from the parcels' sums alone."""

import numpy as np
import torch
from torch import Tensor

from bids_m2gi.science.parcellation.compute import Compute, inner, membership
from bids_m2gi.science.parcellation.normalising import UnitRows
from bids_m2gi.science.parcellation.sizes import spans

CPU_BLOCK, GPU_BLOCK = 2**20, 2**26  # values


def fit_scores(person: UnitRows, labels: Tensor, k: int, compute: Compute) -> np.ndarray:
    """Homogeneity, weighted homogeneity and silhouette, (atlases, 3), of labels (atlases, voxels) below k.

    Voxels labelled −1, and those that the person lacks, are left out. The runs' scores are averaged by their weights.
    """
    step = max(1, (CPU_BLOCK if compute.on_cpu else GPU_BLOCK) // (k * labels.shape[1]))
    columns = [run.T.contiguous() for run in person.runs]
    scores = []
    for span in spans(len(labels), step):
        own = labels[span].long().masked_fill(~person.present, -1)
        runs = [_run_scores(run, turned, own, k) for run, turned in zip(person.runs, columns, strict=True)]
        scores.append(sum(weight * run for weight, run in zip(person.weights, runs, strict=True)))
    return torch.cat(scores).cpu().numpy()  # type: ignore[arg-type]


def _run_scores(rows: Tensor, columns: Tensor, labels: Tensor, k: int) -> Tensor:
    """For n unit rows with sum P, the mean r of their pairs is `(‖P‖² − n) / (n (n − 1))`.

    Homogeneity averages that over the parcels of two voxels or more; the weighted one counts each by its voxels.
    """
    members = membership(labels, k)
    sizes = members.sum(dim=2)
    sums = inner(members.flatten(0, 1), columns)
    mean_r = torch.where(sizes > 1, (sums.square().sum(dim=1).view_as(sizes) - sizes) / (sizes * (sizes - 1)), np.nan)
    weighted = (mean_r * sizes).nansum(dim=1) / (sizes * (sizes > 1)).sum(dim=1)
    to_parcels = inner(sums / sizes.view(-1, 1).clamp(min=1), rows).view_as(members)
    return torch.stack([mean_r.nanmean(dim=1), weighted, _silhouette(to_parcels, labels, sizes)], dim=1)


def _silhouette(to_parcels: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    """The voxels' mean `(b − a) / max(a, b)`, from their mean r to each parcel, (atlases, k, voxels).

    a is the mean of `1 − r` to the rest of the voxel's parcel, and b to the nearest other. A lone voxel scores 0.
    """
    own = labels.clamp(min=0)
    size = sizes.gather(1, own)
    a = (1 - to_parcels.gather(1, own[:, None])[:, 0]) * size / (size - 1)
    to_parcels.add_(torch.where(sizes > 0, 0, -np.inf)[:, :, None]).scatter_(1, own[:, None], -np.inf)
    b = 1 - to_parcels.amax(dim=1)
    each = torch.where(size > 1, (b - a) / torch.maximum(a, b), 0)
    return each.masked_fill_(labels < 0, np.nan).nanmean(dim=1)
