"""Raw BIDS images: what their names, headers and sidecars must say before they are preprocessed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from bids_m2gi.dataset.files import File
from bids_m2gi.dataset.grids import Grid, Volume
from bids_m2gi.dataset.images import open_bold, open_image, ras_grid, read_volume, read_voxels
from bids_m2gi.errors import DataError

FEWEST_VOLUMES = 10
FEWEST_SLICES = 8
VOXEL_SIZES = (0.2, 10.0)  # mm
WIDEST_VIEW = 600.0  # mm
LONGEST_TR = 30.0  # s


@dataclass(frozen=True)
class Acquisition:
    """A run's timing, for its array in RAS order."""

    repetition_time: float
    slice_axis: int
    slice_onsets: tuple[float, ...]
    """In seconds, by rising index along `slice_axis`; empty where they are unknown, or all the same."""


def open_raw(path: Path, is_series: bool) -> Any:
    """The header of an image that can be registered."""
    image = open_bold(path) if is_series else open_image(path)
    grid = ras_grid(image)
    if not (image.header["sform_code"] or image.header["qform_code"]):
        raise DataError(
            f"{path} has neither an sform nor a qform, so left cannot be told from right. "
            "Convert it from DICOM again, with dcm2niix."
        )
    too_wide = max(grid.zooms * grid.shape) > WIDEST_VIEW
    if too_wide or min(grid.zooms) < VOXEL_SIZES[0] or max(grid.zooms) > VOXEL_SIZES[1]:
        raise DataError(
            f"{path} has {grid.shape} voxels of {grid.zooms.round(4).tolist()} mm, which is no scan of a human head. "
            "Repair the header's voxel sizes, which must be in millimetres."
        )
    if min(grid.shape) < FEWEST_SLICES or (is_series and image.shape[3] < FEWEST_VOLUMES):
        raise DataError(
            f"{path} has the shape {image.shape}; preprocessing needs {FEWEST_SLICES} slices, and of a run "
            f"{FEWEST_VOLUMES} volumes. Leave it out with --bids-filter-file."
        )
    return image


def acquisition_of(scan: File) -> Acquisition:
    """The timing in a run's sidecar, checked against its header."""
    image, tr = open_raw(scan.path, is_series=True), scan.metadata.get("RepetitionTime")
    if tr is None or not _is_time(tr, LONGEST_TR) or tr == 0:
        raise DataError(
            f"The sidecar of {scan.path} gives {tr!r} as RepetitionTime. Set it to the time between volumes, in "
            "seconds. Runs with uneven VolumeTiming cannot be used."
        )
    onsets = scan.metadata.get("SliceTiming")
    if onsets is None:
        return Acquisition(float(tr), 2, ())
    in_header = image.header.get_dim_info()[2]
    direction = scan.metadata.get("SliceEncodingDirection", "k" if in_header is None else "ijk"[in_header])
    if direction not in ("i", "j", "k", "i-", "j-", "k-"):
        raise DataError(f"The sidecar of {scan.path} gives {direction!r} as SliceEncodingDirection. Use i, j, k or k-.")
    stored_axis = "ijk".index(direction[0])
    n_slices = image.shape[stored_axis]
    if not (isinstance(onsets, list) and len(onsets) == n_slices and all(_is_time(t, tr) for t in onsets)):
        raise DataError(
            f"SliceTiming in the sidecar of {scan.path} must list {n_slices} times, one for each slice along "
            f"{direction[0]}, in seconds from 0 to the RepetitionTime of {tr}. Correct it, or remove it."
        )
    axis, sense = nib.io_orientation(image.affine)[stored_axis].astype(int).tolist()
    ordered = onsets[:: -sense if direction.endswith("-") else sense]
    return Acquisition(float(tr), axis, tuple(ordered) if len(set(ordered)) > 1 else ())


def read_head(path: Path) -> Volume:
    """A 3D image as float32 in RAS order."""
    image = open_raw(path, is_series=False)
    data = nib.apply_orientation(read_volume(path).data, nib.io_orientation(image.affine))
    return Volume(_with_signal(np.array(data, np.float32, order="C"), path), ras_grid(image))


def read_series(path: Path) -> tuple[np.ndarray, Grid]:
    """A run as (x, y, z, t) float32 in RAS order, each volume contiguous."""
    image = open_raw(path, is_series=True)
    grid = ras_grid(image)
    rows = read_voxels(path, np.ones(grid.shape, bool), np.arange(image.shape[3]))
    return np.moveaxis(_with_signal(rows, path).reshape(-1, *grid.shape), 0, -1), grid


def _with_signal(data: np.ndarray, path: Path) -> np.ndarray:
    """`data`, with what is not a number set to the 0 of air."""
    for part in data:
        np.nan_to_num(part, copy=False, posinf=0, neginf=0)
    if data.min() == data.max() or data.mean() <= 0:
        raise DataError(f"{path} is blank, or is not a magnitude image. Give the image as the scanner made it.")
    return data


def _is_time(value: object, longest: float) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= longest
