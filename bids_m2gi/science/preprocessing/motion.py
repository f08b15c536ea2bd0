"""Rigid head motion, by inverse-compositional Gauss-Newton steps on the squared difference from one volume."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_m2gi.science.preprocessing.transforms import moved, rigid, rigid_parameters
from bids_m2gi.science.preprocessing.volume import Volume, foreground, inset

HEAD_RADIUS = 50.0  # mm: turns an angle into a distance
MOST_STEPS = 30
OUTLIER_SCALE = 5.0  # in median absolute residuals


@dataclass(frozen=True)
class Level:
    fwhm: float
    n_points: int
    order: int
    tolerance: float  # mm


LEVELS = (Level(12.0, 3_000, 1, 0.05), Level(5.0, 20_000, 3, 0.003))


@dataclass(frozen=True)
class Motion:
    reference_to_volume: np.ndarray  # (t, 4, 4)
    centre: np.ndarray  # (3,): the head's centre in the reference volume

    @property
    def parameters(self) -> np.ndarray:
        """(t, 6): how far the head has moved from the reference, in the order and units of `rigid`."""
        return np.array([rigid_parameters(matrix, self.centre) for matrix in self.reference_to_volume])


def estimate_motion(series: np.ndarray, affine: np.ndarray, n_non_steady: int = 0) -> Motion:
    """The motion of an (x, y, z, t) series from its most typical steady volume.

    Every volume starts from no motion, so a corrupt volume cannot mislead the next.
    """
    reference = Volume(series[..., n_non_steady + _most_typical(series[..., n_non_steady:])], affine)
    head = reference.holding(foreground(reference.data))
    centre = head.points(head.data).mean(axis=1)
    targets = [_Target(reference, head.dilated(6.0).data, centre, level) for level in LEVELS]
    matrices = np.tile(np.eye(4), (series.shape[3], 1, 1))
    for index, matrix in enumerate(matrices):
        for target in targets:
            matrix[...] = target.match(reference.holding(series[..., index]), matrix)
    return Motion(matrices, centre)


def _most_typical(series: np.ndarray) -> int:
    """The volume nearest to the voxel-wise median."""
    thinned = series[::3, ::3, ::2]
    return int(np.argmin(np.abs(thinned - np.median(thinned, axis=3, keepdims=True)).mean(axis=(0, 1, 2))))


class _Target:
    """The smoothed reference at fixed points, with its derivatives by the six parameters."""

    def __init__(self, reference: Volume, region: np.ndarray, centre: np.ndarray, level: Level) -> None:
        self.centre, self.level = centre, level
        voxels = np.array(np.nonzero(region))
        voxels = voxels[:, np.linspace(0, voxels.shape[1] - 1, level.n_points).astype(int)]
        # Points between the voxels, from a low-discrepancy sequence: on the grid itself, interpolation would smooth
        # the noise at every pose but the reference's, and so push the estimates away from zero.
        indices = voxels + np.outer(1.2207440846 ** -np.arange(1.0, 4.0), np.arange(level.n_points)) % 1 - 0.5
        self.points = moved(reference.affine, indices)
        self.weights = self._trust(indices, reference)
        spline = self._spline(reference)
        values = self._sample(spline, indices)
        nudges = 0.25 * np.linalg.inv(reference.affine)[:3, :3].T[..., None]  # a quarter of a mm along each world axis
        slope = np.array([self._sample(spline, indices + d) - self._sample(spline, indices - d) for d in nudges]) / 0.5
        turn = np.cross(self.points - centre[:, None], slope, axis=0)
        self.design = np.vstack([slope, turn, values, np.ones_like(values)])  # (8, n): motion, gain and offset

    def match(self, volume: Volume, matrix: np.ndarray) -> np.ndarray:
        """Improve `matrix`. Cauchy weights keep activation and artefacts from passing for motion."""
        spline, robust = self._spline(volume), 1.0
        for _ in range(MOST_STEPS):
            indices = volume.indices(moved(matrix, self.points))
            values = self._sample(spline, indices)
            weighted = self.design * (self.weights * self._trust(indices, volume) * robust)
            fit = np.linalg.lstsq(weighted @ self.design.T, weighted @ values, rcond=1e-14)[0]
            if fit[6] < 0.05:  # a blank volume: there is nothing to align
                break
            step = fit[:6] / fit[6]
            matrix = matrix @ np.linalg.inv(rigid(step, self.centre))
            if max(np.abs(step[:3]).max(), HEAD_RADIUS * np.abs(step[3:]).max()) < self.level.tolerance:
                break
            residual = np.abs(values - fit @ self.design)
            robust = 1 / (1 + (residual / (OUTLIER_SCALE * np.median(residual) + 1e-12)) ** 2)
        return matrix

    def _spline(self, volume: Volume) -> np.ndarray:
        data = volume.smoothed(self.level.fwhm).data
        return ndimage.spline_filter(data, output=np.float32) if self.level.order == 3 else data

    def _sample(self, spline: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(spline, indices, np.float64, self.level.order, mode="mirror", prefilter=False)

    @staticmethod
    def _trust(indices: np.ndarray, volume: Volume) -> np.ndarray:
        """Fades to 0 at the outermost slices, whose smoothed values depend on what lies outside the field of view."""
        return np.clip(inset(indices, volume.data.shape) - 1, 0, 1)
