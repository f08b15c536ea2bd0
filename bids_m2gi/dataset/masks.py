"""The analysis grid, and the seed and target masks on it."""

from pathlib import Path

import numpy as np

from bids_m2gi.dataset.atlases import BRODMANN
from bids_m2gi.dataset.grids import Grid
from bids_m2gi.dataset.images import grid_of, open_image, read_mask, read_volume
from bids_m2gi.dataset.naming import is_mni

VISUAL_AREAS = (17, 18, 19)


def analysis_grid(space: str, resolution: int, target: Path | None) -> Grid | None:
    """The template's grid in MNI152 space. Elsewhere it spans the user's target mask, without which there is none."""
    if is_mni(space):
        return Grid.mni(resolution)
    if target is None:
        return None
    corners = grid_of(open_image(target)).corners
    return Grid.box(corners.min(axis=0), np.ptp(corners, axis=0), resolution)


def seed_mask(path: Path | None, grid: Grid) -> np.ndarray:
    """The user's mask, or else Brodmann areas 17 to 19."""
    return read_mask(path, grid) if path else np.isin(read_volume(BRODMANN).on(grid), VISUAL_AREAS)


def target_mask(path: Path | None, grid: Grid) -> np.ndarray:
    """The user's mask, or else nilearn's grey-matter mask of the template, for `Grid.mni`."""
    if path:
        return read_mask(path, grid)
    from nilearn.datasets import load_mni152_gm_mask

    return np.asarray(load_mni152_gm_mask(round(grid.zooms[0])).dataobj) > 0
