"""One interpolation from the acquired volumes to any points."""

import numpy as np

from bids_m2gi.science.preprocessing.motion import Motion
from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume, inset

MOST_AVERAGED = 30
SEEN_SHARE = 0.9


def resample(series: np.ndarray, affine: np.ndarray, motion: Motion, points: np.ndarray) -> np.ndarray:
    """(n, t): an (x, y, z, t) series interpolated trilinearly at (3, n) points that move with the head."""
    values = np.empty((series.shape[3], points.shape[1]), np.float32)
    for index, matrix in enumerate(motion.reference_to_volume):
        values[index] = Volume(series[..., index], affine).extended_at(moved(matrix, points))
    return values.T


def mostly_seen(grid: Volume, motion: Motion, points: np.ndarray) -> np.ndarray:
    """Which points stay inside the field of view for nine volumes in ten."""
    to_indices = np.linalg.inv(grid.affine) @ motion.reference_to_volume
    count = sum(inset(moved(matrix, points), grid.data.shape) >= 0 for matrix in to_indices)
    return np.asarray(count) >= SEEN_SHARE * len(to_indices)


def mean_volume(series: np.ndarray, affine: np.ndarray, motion: Motion, n_non_steady: int) -> Volume:
    """The mean of up to 30 realigned steady volumes, spread through the run."""
    chosen = np.unique(np.linspace(n_non_steady, series.shape[3] - 1, MOST_AVERAGED).astype(int))
    grid = Volume(series[..., 0], affine)
    subset = Motion(motion.reference_to_volume[chosen], motion.centre)
    values = resample(series[..., chosen], affine, subset, grid.points().reshape(3, -1))
    return grid.holding(values.mean(axis=1).reshape(grid.data.shape))
