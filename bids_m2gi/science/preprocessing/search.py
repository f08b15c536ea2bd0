"""Finding a brain anywhere in a field of view, without trusting the origin in its header."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import fft

from bids_m2gi.science.preprocessing.linear import Comparison, Scale
from bids_m2gi.science.preprocessing.transforms import about, moved, rigid
from bids_m2gi.science.preprocessing.volume import Volume, box_around

COARSE = Scale(voxel=8.0, block=64.0)
TURNS = np.radians(list(product((-40, -20, 0, 20, 40), (-20, 0, 20), (-20, 0, 20))))  # pitch, roll, yaw
N_CANDIDATES = 4
RIM = 5.0  # mm of fluid and bone around the brain, which are dark like a stripped pattern's background


def locate(
    pattern: Volume, region: np.ndarray, image: Volume, sizes: Sequence[float] = (1.0,), stretch: bool = False
) -> np.ndarray:
    """A rough transform from pattern to image.

    Every shift is tried at each of 45 turns and each size. The best few poses and the headers' own are refined, and
    compete.
    """
    image = image.coarsened(COARSE.voxel / 2)
    coarse = pattern.coarsened(COARSE.voxel)
    known = pattern.holding(region).coarsened(COARSE.voxel)
    shifts = _ShiftSearch(image.coarsened(COARSE.voxel).evened(), known.points(known.data > 0.5), max(sizes))
    poses = [
        shifts.best(coarse, known, size * rigid(np.r_[0, 0, 0, turn], np.zeros(3))[:3, :3])
        for size, turn in product(sizes, TURNS)
    ]
    starts = [matrix for _, matrix in sorted(poses, key=lambda pose: -pose[0])[:N_CANDIDATES]]
    comparison = Comparison(pattern, region, image, COARSE)
    refined = [comparison.refine(matrix, stretch=False) for matrix in [np.eye(4), *starts]]
    return comparison.best([comparison.refine(matrix, stretch) for matrix in refined])


class _ShiftSearch:
    """The correlation of pattern and image over their overlap, for all shifts at once, as products of spectra."""

    def __init__(self, image: Volume, region_points: np.ndarray, largest_size: float) -> None:
        self.grid = box_around(image.points(), COARSE.voxel)
        self.centre = region_points.mean(axis=1)
        radius = largest_size * np.linalg.norm(region_points - self.centre[:, None], axis=0).max()
        self.window = box_around(np.outer(np.ones(3), [-radius, radius]), COARSE.voxel).points()
        self.shape = [fft.next_fast_len(n + self.window.shape[1], real=True) for n in self.grid.data.shape]
        values = np.clip(image.at(self.grid.points()), 0, 1.5)  # fat and vessels would outweigh the brain
        seen = image.inset(self.grid.points()) >= 0
        self.seen, self.values, self.squares = (self._spectrum(part) for part in (seen, values, values**2))

    def best(self, pattern: Volume, region: Volume, linear: np.ndarray) -> tuple[float, np.ndarray]:
        """The highest correlation × sqrt(overlap) for the pattern turned and scaled by `linear`, and its transform."""
        to_window = about(self.centre, linear, -self.centre)
        points = moved(np.linalg.inv(to_window), self.window)
        known = region.at(points) > 0.5
        expected = pattern.at(points) * known
        mask, first, second = (self._spectrum(part).conj() for part in (known, expected, expected**2))
        n = np.maximum(self._sums(mask, self.seen), 1)
        x, y = self._sums(first, self.seen), self._sums(mask, self.values)
        floor = 1e-3 * n  # in units of the brain's mean, squared: air has no correlation
        xx = np.maximum(self._sums(second, self.seen) - x * x / n, floor)
        yy = np.maximum(self._sums(mask, self.squares) - y * y / n, floor)
        score = (self._sums(first, self.values) - x * y / n) * np.sqrt(n / (known.sum() * xx * yy))
        peak = np.array(np.unravel_index(np.argmax(score), score.shape))
        corner = np.where(peak < self.grid.data.shape, peak, peak - self.shape)  # negative shifts wrap around
        to_window[:3, 3] += moved(self.grid.affine, corner) - self.window[:, 0, 0, 0]
        return float(score.max()), to_window

    def _spectrum(self, data: np.ndarray) -> np.ndarray:
        return fft.rfftn(data.astype(np.float32), self.shape)

    def _sums(self, of_pattern: np.ndarray, of_image: np.ndarray) -> np.ndarray:
        return fft.irfftn(of_pattern * of_image, self.shape)
