"""Nonlinear transforms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume


@dataclass(frozen=True)
class Warp:
    """x ↦ x + d(x), with d interpolated linearly from a grid, and held at its last value beyond it."""

    displacement: np.ndarray  # (3, x, y, z), world millimetres
    affine: np.ndarray  # the grid's

    @classmethod
    def of(cls, transform: Callable[[np.ndarray], np.ndarray], grid: Volume) -> "Warp":
        points = grid.points()
        return cls((transform(points) - points).astype(np.float32), grid.affine)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return points + np.array([Volume(axis, self.affine).extended_at(points) for axis in self.displacement])


@dataclass(frozen=True)
class Normalisation:
    """Template to subject and back: a warp within the template's space, and an affine transform."""

    linear: np.ndarray  # template to subject
    forward: Warp
    inverse: Warp

    def to_subject(self, points: np.ndarray) -> np.ndarray:
        return moved(self.linear, self.forward(points))

    def to_template(self, points: np.ndarray) -> np.ndarray:
        return self.inverse(moved(np.linalg.inv(self.linear), points))
