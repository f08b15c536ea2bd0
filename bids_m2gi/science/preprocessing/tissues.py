"""Brain images with their tissue maps, and the segmentation that makes the maps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.special import softmax

from bids_m2gi.science.preprocessing.volume import Volume

TISSUES = ("GM", "WM", "CSF")
PRIOR_FLOOR = 0.1  # lets the image overrule the template
NEIGHBOUR_WEIGHT = 1.5
N_ROUNDS = 8
BIAS_FWHM = 30.0  # mm


@dataclass(frozen=True)
class Brain:
    """A T1-weighted image, the subject's or the template's, with what is known of it."""

    t1w: Volume
    mask: Volume
    tissues: tuple[Volume, ...]  # probabilities in the order of TISSUES, which sum to 1 inside the mask

    @classmethod
    def of_template(cls, t1w: Volume, mask: np.ndarray, grey: np.ndarray, white: np.ndarray) -> "Brain":
        """Whatever in the mask is neither grey nor white matter counts as fluid."""
        maps = (grey, white, np.clip(1 - grey - white, 0, 1))
        return cls(t1w, t1w.holding(mask), tuple(t1w.holding((p * mask).astype(np.float32)) for p in maps))

    def coarsened(self, size: float, margin: float = 10.0) -> "Brain":
        """With larger voxels, in a box that fits the brain."""
        extent = self.mask.points(self.mask.data)

        def reduced(volume: Volume) -> Volume:
            return volume.cropped(extent, margin).coarsened(size)

        mask = reduced(self.mask)
        return Brain(reduced(self.t1w), mask.holding(mask.data > 0.5), tuple(map(reduced, self.tissues)))

    @cached_property
    def interior(self) -> np.ndarray:
        """The mask without its outer 6 mm, where the edge would outweigh the anatomy."""
        return self.mask.eroded(6.0).data

    def pulled(self, grid: Volume, transform: Callable[[np.ndarray], np.ndarray], blur: float = 0.0) -> "Brain":
        """On another grid, given the transform from its space to this one's; no sharper than its voxels or `blur`."""
        points, size = transform(grid.points()), max(float(grid.spacing.min()), blur)
        t1w, mask, *tissues = (
            grid.holding(v.blurred_to(size).at(points)) for v in (self.t1w, self.mask, *self.tissues)
        )
        return Brain(t1w, mask.holding(mask.data > 0.5), tuple(tissues))


def tissue_levels(values: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Each tissue's typical intensity, from (n,) values and (3, n) priors: the median where the prior is confident."""
    return np.array([np.median(values[prior >= 0.8 * prior.max()]) for prior in priors])


def segment(t1w: Volume, mask: np.ndarray, priors: np.ndarray) -> tuple[Volume, ...]:
    """Tissue probabilities by expectation-maximisation, from the template's (3, n) priors at the mask's voxels.

    p_k ∝ (prior_k + 0.1) · exp(−(y − μ_k)² / 2σ² + 1.5 · mean of p_k over the 27 nearest voxels).
    The classes share σ, so a brighter voxel is never more likely to be a darker tissue. Each round also takes
    out the shading that is left in y.
    """
    observed, gain = t1w.data[mask], np.ones(1, np.float32)
    levels = tissue_levels(observed, priors).astype(np.float32)
    variance = (np.ptp(levels) / 6) ** 2
    log_priors, neighbours = np.log(priors + PRIOR_FLOOR), np.zeros_like(priors)
    maps = np.zeros((3, *mask.shape), np.float32)
    for _ in range(N_ROUNDS):
        values = np.minimum(observed / gain, 2 * levels[1] - levels[0])  # vessels and fat are clipped
        misfit = (values - levels[:, None]) ** 2
        posterior = softmax(log_priors - misfit / (2 * variance) + NEIGHBOUR_WEIGHT * neighbours, axis=0)
        levels = (posterior * values).sum(axis=1) / posterior.sum(axis=1)
        variance = (posterior * misfit).sum() / values.size
        maps[:, mask] = posterior
        neighbours = ndimage.uniform_filter(maps, (1, 3, 3, 3))[:, mask]
        gain = _residual_bias(t1w, maps, levels, mask)
    return tuple(t1w.holding(p) for p in maps)


def _residual_bias(t1w: Volume, maps: np.ndarray, levels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """At the mask's voxels: how much brighter the grey and white matter nearby are than their tissues' levels."""
    step = t1w.steps_of(3.0)
    grey, white = (t1w.holding(p).thinned(step).data for p in maps[:2])
    solid, sample = grey + white > 0.9, t1w.thinned(step)
    ratio = sample.data / np.where(solid, levels[0] * grey + levels[1] * white, 1)
    return sample.holding(sample.holding(ratio).local_mean(solid, BIAS_FWHM)).extended_at(t1w.points(mask))
