"""The coil's shading of a T1w."""

import numpy as np
from numpy.polynomial.legendre import legvander3d

from bids_m2gi.science.preprocessing.antspy import n4_field
from bids_m2gi.science.preprocessing.tissues import Brain
from bids_m2gi.science.preprocessing.volume import Volume

SAMPLING = 5.0  # mm
DEGREE = 2


def without_bias(head: Volume, guess: Brain) -> Volume:
    """The head divided by a smooth field, given the template warped to its grid.

    N4 alone removes only part of the steep shading of a many-channel coil, so a quadratic trend against the template
    is taken out before it.
    """
    # Thinned, not blurred: N4 sharpens the histogram, which needs voxels of pure tissue.
    step = head.steps_of(SAMPLING)
    sample = head.blurred_to(1.5).thinned(step)
    inside = guess.mask.thinned(step).data & (sample.data > 0)
    solid = inside & (guess.tissues[2].thinned(step).data < 0.2)
    field = _trend(sample.data, guess.t1w.thinned(step).data, solid)
    field *= n4_field(sample.holding(sample.data / field), inside)
    field = np.clip(field, field[inside].min(), field[inside].max())  # both fits run wild away from their data
    return head.holding(head.data / sample.holding(field / np.median(field[inside])).extended_at(head.points()))


def _trend(image: np.ndarray, expected: np.ndarray, where: np.ndarray) -> np.ndarray:
    """exp(polynomial) ≈ image / expected, by least absolute deviation, so that sulci and lesions do not count."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in image.shape), indexing="ij")
    terms = legvander3d(x, y, z, [DEGREE] * 3)[..., np.indices([DEGREE + 1] * 3).sum(axis=0).ravel() <= DEGREE]
    design, ratio = terms[where], np.log(image[where] / expected[where])
    weights = np.ones_like(ratio)
    for _ in range(10):
        fit = np.linalg.lstsq(design * weights[:, None], ratio * weights)[0]
        weights = np.maximum(np.abs(ratio - design @ fit), 0.02) ** -0.5
    return np.exp(terms @ fit)
