"""Rigid and affine registration that maximises local correlation, which shading and signal loss hardly affect.

A *pattern* is what the image should look like, and a *region* says where on the pattern's grid that is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from bids_m2gi.science.preprocessing.transforms import about, moved, rigid
from bids_m2gi.science.preprocessing.volume import Volume

LEVER = 60.0  # mm: puts turns and stretches on the scale of shifts
FLAT = 0.05  # a block with this share of the typical variance counts half


@dataclass(frozen=True)
class Scale:
    """One level of detail, in millimetres."""

    voxel: float
    block: float


class Comparison:
    """A pattern and an image at one scale. The score is the mean over cubic blocks of the correlation within each."""

    def __init__(self, pattern: Volume, region: np.ndarray, image: Volume, scale: Scale) -> None:
        coarse = pattern.coarsened(scale.voxel)
        inside = pattern.holding(region).at(coarse.points(), order=0) > 0
        self.points, self.expected = coarse.points(inside), coarse.data[inside].astype(np.float64)
        self.image = image.blurred_to(scale.voxel)
        cells = ((self.points - self.points.min(axis=1, keepdims=True)) // scale.block).astype(int)
        self.blocks = np.ravel_multi_index(tuple(cells), cells.max(axis=1) + 1)

    def seen(self, matrix: np.ndarray) -> np.ndarray:
        """Which points fall inside the image's field of view."""
        return self.image.inset(moved(matrix, self.points)) >= 0.5

    def score(self, matrix: np.ndarray) -> float:
        seen = self.seen(matrix)
        if not seen.any():
            return 0.0
        values = self.image.at(moved(matrix, self.points[:, seen]))
        return _BlockCorrelation(self.expected[seen], self.blocks[seen], values)(values)[0]

    def best(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """The transform with most evidence: a small overlap correlates well by chance, so score × sqrt(overlap)."""
        return max(matrices, key=lambda matrix: self.score(matrix) * np.sqrt(self.seen(matrix).mean()))

    def refine(self, matrix: np.ndarray, stretch: bool) -> np.ndarray:
        """The nearest optimum by L-BFGS, over 12 parameters if `stretch` and else over 6."""
        seen = self.seen(matrix)
        if not seen.any():
            return matrix
        points = moved(matrix, self.points[:, seen])
        centre = points.mean(axis=1)
        arms = np.vstack([points, np.ones(points.shape[1])])
        correlation = _BlockCorrelation(self.expected[seen], self.blocks[seen], self.image.at(points))
        to_indices = np.linalg.inv(self.image.affine)

        def change(x: np.ndarray) -> np.ndarray:
            if stretch:
                return to_indices @ about(centre, np.eye(3) + x[3:].reshape(3, 3) / LEVER, x[:3])
            return to_indices @ rigid(np.concatenate([x[:3], x[3:] / LEVER]), centre)

        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            values, slopes = _trilinear(self.image.data, moved(change(x), points))
            score, by_value = correlation(values)
            by_entry = (slopes * by_value) @ arms.T
            by_x = [np.sum(by_entry * (change(x + d) - change(x - d))[:3]) / 2e-3 for d in 1e-3 * np.eye(x.size)]
            return -score, -np.array(by_x)

        start = np.zeros(12 if stretch else 6)
        options = {"maxfun": 60, "ftol": 1e-6, "gtol": 1e-5}
        found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-25, 25)] * start.size, options=options)
        return self.image.affine @ change(found.x) @ matrix


class _BlockCorrelation:
    """Σ_b w_b · cov_b(x, y) / sqrt(var_b x · (var_b y + floor)), with its derivative by y.

    A block's weight w_b grows with its points, and falls to 0 where the pattern x is flat.
    """

    def __init__(self, expected: np.ndarray, blocks: np.ndarray, first_values: np.ndarray) -> None:
        _, self.blocks, self.counts = np.unique(blocks, return_inverse=True, return_counts=True)
        expected = self._centred(expected)
        variance = self._mean(expected**2) + 1e-12
        self.expected = expected / np.sqrt(variance)[self.blocks]
        weights = self.counts * variance / (variance + FLAT * np.median(variance[self.blocks]))
        self.weights = weights / weights.sum()
        self.floor = FLAT * np.median(self._mean(self._centred(first_values) ** 2)[self.blocks]) + 1e-12

    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        values = self._centred(values)
        spread = np.sqrt(self._mean(values**2) + self.floor)
        r = self._mean(values * self.expected) / spread
        factor = self.weights / (self.counts * spread)
        return float(self.weights @ r), factor[self.blocks] * (self.expected - (r / spread)[self.blocks] * values)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.blocks, values) / self.counts

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - self._mean(values)[self.blocks]


def _trilinear(data: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values (n,) and their exact derivatives (3, n) by the indices, which SciPy's interpolators do not give."""
    last = np.array(data.shape)[:, None] - 1
    clipped = np.clip(indices, 0, last)
    corner = np.minimum(clipped.astype(int), last - 1)
    fx, fy, fz = (clipped - corner).astype(np.float32)
    offsets = np.ravel_multi_index(tuple(np.indices((2, 2, 2))), data.shape)
    cube = data.ravel().take(np.ravel_multi_index(tuple(corner), data.shape) + offsets[..., None])

    def between(pair: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        return pair[0] + fraction * (pair[1] - pair[0])

    face = between(cube, fx)
    edge = between(face, fy)
    slopes = [between(between(cube[1] - cube[0], fy), fz), between(face[1] - face[0], fz), edge[1] - edge[0]]
    return between(edge, fz), np.array(slopes) * (clipped == indices)
