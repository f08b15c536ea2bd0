"""Smoothing a volume inside its mask and moving it to the analysis grid, in three small matrix products."""

import numpy as np


def is_aligned(mapping: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether a 4 × 4 mapping of a grid of this shape only scales and shifts each axis, to a twentieth of a voxel."""
    shear = mapping[:3, :3] - np.diag(mapping.diagonal()[:3])
    return bool((np.abs(shear) @ shape).max() < 0.05)


def _axis_weights(positions: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """(positions, size): a Gaussian of `sigma` voxels, cut at 4 sigma, and then linear interpolation."""
    voxels = np.arange(size)
    weights = np.maximum(1 - np.abs(positions[:, None] - voxels), 0)
    if sigma:
        distances = np.abs(voxels[:, None] - voxels)
        weights = weights @ np.where(distances <= int(4 * sigma + 0.5), np.exp(-0.5 * (distances / sigma) ** 2), 0)
    return weights.astype(np.float32)


class Regridding:
    """Each new voxel is `Σ w x / Σ w` over the old voxels in the mask, so that nothing outside the brain enters.

    Args:
        mask: The old voxels that hold data.
        new_mask: The new voxels to compute. Each must have its nearest old voxel in `mask`.
        mapping: From new voxel indices to old ones, 4 × 4; see `is_aligned`.
        fwhm: Of the Gaussian along each axis, in old voxels.
    """

    def __init__(self, mask: np.ndarray, new_mask: np.ndarray, mapping: np.ndarray, fwhm: np.ndarray) -> None:
        old, new = (np.ix_(*(np.arange(at.min(), at.max() + 1) for at in np.nonzero(m))) for m in (mask, new_mask))
        sigmas = fwhm / np.sqrt(8 * np.log(2))
        self._weights = [
            _axis_weights(mapping[axis, axis] * to.ravel() + mapping[axis, 3] - of.min(), of.size, sigmas[axis])
            for axis, (of, to) in enumerate(zip(old, new, strict=True))
        ]
        self._box = mask[old]
        self._places = np.flatnonzero(new_mask[new])
        self._total = self._weighted(np.ones(mask.sum(), np.float32))

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        box = np.zeros(self._box.shape, np.float32)
        box[self._box] = values
        x, y, z = self._weights
        box = y @ (x @ box.reshape(len(box), -1)).reshape(len(x), *box.shape[1:])
        return (box.reshape(-1, box.shape[2]) @ z.T).take(self._places)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """One volume's values in `mask` to its values in `new_mask`, both in C order."""
        return self._weighted(values) / self._total
