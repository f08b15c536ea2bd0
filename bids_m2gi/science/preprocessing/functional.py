"""From a raw BOLD series to the analysis grid."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_m2gi.science.preprocessing.coregistration import bold_to_t1w, bold_to_template
from bids_m2gi.science.preprocessing.motion import Motion
from bids_m2gi.science.preprocessing.resampling import mostly_seen, resample
from bids_m2gi.science.preprocessing.tissues import Brain
from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.science.preprocessing.warp import Warp

LOST_SIGNAL = 1 / 3  # of the brain's median
PURITY = 0.9
FEWEST_VOXELS = 12


@dataclass(frozen=True)
class Placement:
    """Where the analysis grid lies in one run."""

    points: np.ndarray  # (3, x, y, z): the grid's voxels in the BOLD reference
    brain: Brain  # on the grid, as sharp as the BOLD
    measures: dict[str, float]


@dataclass(frozen=True)
class GridSeries:
    mask: np.ndarray  # (x, y, z)
    series: np.ndarray  # (voxels of the mask, t)
    white: np.ndarray  # (voxels,): the purest white matter
    fluid: np.ndarray  # (voxels,): the purest fluid


def place_by_t1w(reference: Volume, brain: Brain, template_to_t1w: Warp, grid: Volume) -> tuple[Placement, np.ndarray]:
    """The placement, and the transform from the T1w to the reference."""
    brain = brain.coarsened(2.0)
    matrix, measures = bold_to_t1w(reference.evened(), brain)
    on_grid = brain.pulled(grid, template_to_t1w, _blur(reference))
    return Placement(moved(matrix, template_to_t1w(grid.points())), on_grid, measures), matrix


def place_directly(reference: Volume, template: Brain, grid: Volume) -> Placement:
    template = template.coarsened(2.0)
    normalisation, measures = bold_to_template(reference.evened(), template)
    on_grid = template.pulled(grid, np.asarray, _blur(reference))
    return Placement(normalisation.to_subject(grid.points()), on_grid, measures)


def on_grid(series: np.ndarray, reference: Volume, motion: Motion, placement: Placement) -> GridSeries:
    """The brain voxels that the run saw and that have signal, and their series."""
    mask = placement.brain.mask.data.copy()
    mask[mask] = mostly_seen(reference, motion, placement.points[:, mask])
    level = reference.evened().at(placement.points)
    mask &= ndimage.binary_fill_holes(level > LOST_SIGNAL * np.median(level[mask]))
    deep = placement.brain.interior
    white, fluid = (_purest((tissue.data * deep)[mask]) for tissue in placement.brain.tissues[1:])
    return GridSeries(mask, resample(series, reference.affine, motion, placement.points[:, mask]), white, fluid)


def _blur(reference: Volume) -> float:
    """The width of what one interpolated BOLD value averages over: its voxel, and the interpolation's kernel."""
    return float(np.sqrt(2) * reference.spacing.mean())


def _purest(shares: np.ndarray) -> np.ndarray:
    """The voxels that are nine tenths one tissue; where those are few, as in narrow ventricles, the best twelve."""
    return shares >= min(PURITY, np.sort(shares)[-FEWEST_VOXELS])
