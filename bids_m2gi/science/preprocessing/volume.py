"""A 3D image with its place in the world, and operations on it whose sizes are in millimetres."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from bids_m2gi.science.preprocessing.transforms import moved

FWHM_PER_SIGMA = float(np.sqrt(8 * np.log(2)))


@dataclass(frozen=True)
class Volume:
    data: np.ndarray  # (x, y, z)
    affine: np.ndarray  # (4, 4): voxel indices to world millimetres

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def holding(self, data: np.ndarray) -> "Volume":
        """Other values on the same grid."""
        return Volume(data, self.affine)

    def points(self, where: np.ndarray | None = None) -> np.ndarray:
        """The voxels' centres: (3, x, y, z), or (3, n) for those that a boolean array marks."""
        indices = np.indices(self.data.shape) if where is None else np.array(np.nonzero(where))
        return moved(self.affine, indices)

    def indices(self, points: np.ndarray) -> np.ndarray:
        return moved(np.linalg.inv(self.affine), points)

    def inset(self, points: np.ndarray) -> np.ndarray:
        """How many voxels inside the field of view each point lies; negative outside."""
        return inset(self.indices(points), self.data.shape)

    def at(self, points: np.ndarray, order: int = 1) -> np.ndarray:
        """Spline-interpolated values; 0 outside the field of view, which ends half a voxel past the last centre."""
        return self.extended_at(points, order) * (self.inset(points) >= 0)

    def extended_at(self, points: np.ndarray, order: int = 1) -> np.ndarray:
        """Spline-interpolated values; outside the field of view, those at its nearest point."""
        data = self.data.astype(np.float32, copy=False)
        return ndimage.map_coordinates(data, self.indices(points), order=order, mode="nearest")

    def smoothed(self, fwhm: ArrayLike) -> "Volume":
        sigma = np.asarray(fwhm) / FWHM_PER_SIGMA / self.spacing
        return self.holding(ndimage.gaussian_filter(self.data.astype(np.float32, copy=False), sigma, mode="nearest"))

    def blurred_to(self, size: float) -> "Volume":
        """As a scan with voxels of `size` would see it, on the same grid: FWHM = sqrt(size² − spacing²)."""
        return self.smoothed(np.sqrt(np.maximum(size**2 - self.spacing**2, 0)))

    def coarsened(self, size: float) -> "Volume":
        """Blurred and resampled to voxels of `size`, along those of its own axes that are finer."""
        step = np.where(self.spacing < 0.95 * size, size / self.spacing, 1.0)
        if (step == 1).all():
            return self.holding(self.data.astype(np.float32, copy=False))
        extent = np.array(self.data.shape) - 1
        shape = (extent / step + 1e-6).astype(int) + 1
        to_old = np.diag([*step, 1.0])
        to_old[:3, 3] = (extent - (shape - 1) * step) / 2  # centred, so that the order of storage has no effect
        data = ndimage.affine_transform(self.blurred_to(size).data, to_old, output_shape=shape, order=1, mode="nearest")
        return Volume(data, self.affine @ to_old)

    def steps_of(self, size: float) -> np.ndarray:
        """The whole number of voxels nearest to `size` along each axis, and at least one."""
        return np.maximum(np.round(size / self.spacing), 1).astype(int)

    def thinned(self, step: ArrayLike) -> "Volume":
        """Every `step`-th voxel, from the first."""
        steps = np.broadcast_to(step, 3)
        return Volume(self.data[tuple(slice(None, None, n) for n in steps)], self.affine @ np.diag([*steps, 1]))

    def cropped(self, points: np.ndarray, margin: float) -> "Volume":
        """The part of the image within `margin` of the box around the (3, n) points."""
        indices, reach = self.indices(points), margin / self.spacing
        last = np.array(self.data.shape) - 1
        start = np.clip(np.floor(indices.min(axis=1) - reach), 0, last).astype(int)
        stop = np.clip(np.ceil(indices.max(axis=1) + reach), 0, last).astype(int) + 1
        affine = self.affine.copy()
        affine[:3, 3] = moved(self.affine, start)
        return Volume(self.data[tuple(map(slice, start, stop))], affine)

    def depth(self) -> np.ndarray:
        """For a mask, each voxel's distance to the nearest one outside it."""
        return ndimage.distance_transform_edt(self.data, sampling=self.spacing)

    def eroded(self, radius: float) -> "Volume":
        return self.holding(self.depth() > radius)

    def dilated(self, radius: float) -> "Volume":
        return self.holding(self.holding(~self.data).depth() <= radius)

    def local_mean(self, where: np.ndarray, fwhm: float) -> np.ndarray:
        """The Gaussian-weighted mean of the marked voxels around each voxel; far from them, their overall mean."""
        weight, floor = self.holding(where).smoothed(fwhm).data, 1e-4
        total = self.holding(self.data * where).smoothed(fwhm).data
        return (total + floor * self.data[where].mean()) / (weight + floor)

    def evened(self) -> "Volume":
        """Divided by the local mean of the head, which takes out most of a coil's shading and leaves tissue near 1."""
        return self.holding(self.data / self.local_mean(foreground(self.data), fwhm=60.0))


def inset(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The distance in voxels from (3, ...) indices to the nearest face of an array."""
    return np.minimum.reduce(
        [size / 2 - np.abs(axis - (size - 1) / 2) for axis, size in zip(indices, shape, strict=True)]
    )


def box_around(points: np.ndarray, size: float) -> Volume:
    """An empty grid along the world's axes that holds the (3, ...) points."""
    low, high = points.reshape(3, -1).min(axis=1), points.reshape(3, -1).max(axis=1)
    affine = np.diag([size, size, size, 1.0])
    affine[:3, 3] = low
    return Volume(np.zeros(np.ceil((high - low) / size).astype(int) + 1, np.float32), affine)


def foreground(data: np.ndarray) -> np.ndarray:
    """What is brighter than air: above half the median of the voxels so marked, found by iteration."""
    level = data.mean()
    for _ in range(5):
        level = np.median(data[data >= level]) / 2
    return data > level


def largest_part(mask: np.ndarray) -> np.ndarray:
    labels, count = ndimage.label(mask)
    return labels == 1 + np.argmax(np.bincount(labels.ravel())[1:]) if count else mask
