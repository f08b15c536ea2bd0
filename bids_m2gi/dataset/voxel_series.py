"""Reading chosen voxels of a stored series, without holding the run in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bids_m2gi.dataset.files import require
from bids_m2gi.dataset.grids import Grid
from bids_m2gi.dataset.images import read_mask
from bids_m2gi.errors import DataError


@dataclass(frozen=True, eq=False)
class VoxelSeries:
    """A float32 `.npy` file of (the mask's voxels in C order, volumes), and that mask."""

    file: Path
    mask_file: Path
    grid: Grid

    @cached_property
    def _bits(self) -> np.ndarray:
        return np.packbits(read_mask(self.mask_file, self.grid))

    @property
    def mask(self) -> np.ndarray:
        return np.unpackbits(self._bits, count=math.prod(self.grid.shape)).view(bool).reshape(self.grid.shape)

    @property
    def n_volumes(self) -> int:
        return self._mapped(int(np.bitwise_count(self._bits).sum())).shape[1]

    def read(self, voxels: np.ndarray) -> np.ndarray:
        """The rows at flat grid indices. Those outside the mask are constant."""
        held = np.flatnonzero(self.mask)
        places = np.searchsorted(held, voxels).clip(max=len(held) - 1)
        rows = np.asarray(self._mapped(len(held))).take(places, axis=0)
        rows[held[places] != voxels] = 0
        return rows

    def _mapped(self, n_voxels: int) -> np.ndarray:
        remedy = "Delete it, and run the participant level again."
        try:
            series = np.load(require(self.file), mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise DataError(f"{self.file} is damaged or cut short ({error}). {remedy}") from None
        if series.ndim != 2 or len(series) != n_voxels or series.dtype != np.float32:
            raise DataError(f"{self.file} does not hold a float32 row for each voxel of {self.mask_file}. {remedy}")
        return series


def shared_mask(runs: Iterable[VoxelSeries]) -> np.ndarray:
    """The voxels that all of a person's runs have."""
    return np.all([run.mask for run in runs], axis=0)
