"""The paper's method as it is written, in float64: what the fast one is held to."""

import numpy as np

from bids_m2gi.science.parcellation.series import Series


def fisher_z(run, seeds, targets):
    """NaN wherever a voxel is constant or not finite."""
    with np.errstate(invalid="ignore"):
        rows = run - run.mean(axis=1, keepdims=True, dtype=float)
        rows /= np.where(np.ptp(run, axis=1) > 0, np.linalg.norm(rows, axis=1), np.nan)[:, None]
    return np.arctanh(np.clip(rows[seeds] @ rows[targets].T, -1 + 1e-6, 1 - 1e-6))


def fisher_mean(runs, seeds, targets):
    return np.tanh(np.ma.masked_invalid([fisher_z(run, seeds, targets) for run in runs]).mean(axis=0).filled(np.nan))


def with_coordinates(matrix, coordinates, weight):
    scale = np.sqrt(weight / (1 - weight) * matrix.var(axis=0).sum() / coordinates.var(axis=0).sum())
    return np.hstack([matrix, scale * coordinates])


def inertia(rows, labels):
    return sum(np.square(rows[labels == own] - rows[labels == own].mean(axis=0)).sum() for own in np.unique(labels))


def series(run, weight=1.0):
    return Series(lambda voxels: run[voxels].astype(np.float32), weight)
