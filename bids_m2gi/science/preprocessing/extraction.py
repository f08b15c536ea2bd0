"""The brain's mask: the template says roughly where its surface is, and the image says exactly."""

import numpy as np
from scipy import ndimage

from bids_m2gi.science.preprocessing.tissues import Brain, tissue_levels
from bids_m2gi.science.preprocessing.volume import Volume, largest_part

REACH = 3.0  # mm: how far outside the template's surface the brain may lie
CORE_DEPTH = 10.0  # mm: deeper than this is brain, however dark
BRIDGE_RADIUS = 2.5  # mm: thinner links (meninges, nerves) are cut
SULCUS_RADIUS = 3.0  # mm: narrower clefts are filled


def extract_brain(t1w: Volume, guess: Brain) -> Volume:
    """The mask on the grid of the bias-corrected `t1w`, given the template warped to that grid."""
    inside = guess.mask.data
    grey, white, fluid = tissue_levels(t1w.data[inside], np.array([p.data[inside] for p in guess.tissues]))
    values = t1w.blurred_to(1.5).data
    tissue = (values > (fluid + 2 * grey) / 3) & (values < white + (white - grey)) & guess.mask.dilated(REACH).data
    depth = guess.mask.depth()
    solid = t1w.holding(tissue | (depth > CORE_DEPTH)).eroded(BRIDGE_RADIUS).data & inside
    solid = t1w.holding(largest_part(solid | (depth > CORE_DEPTH))).dilated(BRIDGE_RADIUS).data
    # The opening also takes thin gyri and folia, which come back where the template has brain.
    brain = t1w.holding(largest_part(solid | (tissue & (depth > 1))))
    rim = max(1.0, float(t1w.spacing.min()) / 2)  # the voxels that are part cortex and part fluid
    closed = brain.dilated(SULCUS_RADIUS + rim).eroded(SULCUS_RADIUS)
    return t1w.holding(ndimage.binary_fill_holes(closed.data))
