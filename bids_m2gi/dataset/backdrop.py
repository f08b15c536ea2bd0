"""The template and the cortical surface that come with nilearn, read without the time that importing nilearn takes."""

from functools import cache
from typing import Any, Literal

import nibabel as nib
import numpy as np
from isal import igzip

from bids_m2gi.dataset.files import nilearn_file
from bids_m2gi.dataset.grids import Volume
from bids_m2gi.dataset.images import grid_of


def _bundled(name: str) -> bytes:
    return igzip.decompress(nilearn_file(name).read_bytes())


@cache
def template(kind: Literal["t1", "gm", "wm"] = "t1") -> Volume:
    """ICBM152 2009a at 1 mm, as bytes: the brain's T1w image, or a tissue's probability out of 255."""
    image: Any = nib.Nifti1Image.from_bytes(_bundled(f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"))
    return Volume(image.dataobj.get_unscaled(), grid_of(image))


def hemisphere(side: Literal["left", "right"]) -> dict[str, np.ndarray]:
    """fsaverage5: its `faces`, each vertex's `inflated`, `white` and `pial` position, and its sulcal `depth`."""
    inflated, white, pial, depth = (
        nib.GiftiImage.from_bytes(_bundled(f"fsaverage5/{name}_{side}.gii.gz")).darrays
        for name in ("infl", "white", "pial", "sulc")
    )
    arrays = {"faces": inflated[1], "inflated": inflated[0], "white": white[0], "pial": pial[0], "depth": depth[0]}
    return {name: np.asarray(array.data) for name, array in arrays.items()}
