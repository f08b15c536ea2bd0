"""A person's voxel time series on the device, centred and scaled to unit length."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.science.parcellation.series import Person


@dataclass(frozen=True)
class UnitRows:
    """A person's runs at some voxels: `(v − mean v) / ‖v − mean v‖`, with zero rows where `present` is false."""

    runs: list[Tensor]
    weights: list[float]
    present: Tensor


def unit_rows(person: Person, voxels: np.ndarray, compute: Compute) -> UnitRows:
    """A person has a voxel if it is finite and varies in every run. The runs' weights are scaled to sum to 1."""
    runs = [compute.tensor(series.read(voxels)) for series in person]
    lengths = []
    for run in runs:
        run.sub_(run[:, :1].clone())  # exact zeros for a constant row, which its rounded mean would not give
        run.sub_(run.mean(dim=1, keepdim=True))
        lengths.append(torch.linalg.vector_norm(run, dim=1, keepdim=True))
    stacked = torch.cat(lengths, dim=1)
    present = ((stacked > 0) & stacked.isfinite()).all(dim=1)
    for run, length in zip(runs, lengths, strict=True):
        run.mul_(torch.where(present[:, None], 1 / length, 0)).nan_to_num_(0, 0, 0)
    total = sum(series.weight for series in person)
    return UnitRows(runs, [series.weight / total for series in person], present)
