"""N4 and SyN from ANTs: the only module that imports it, and the only one here to touch (temporary) files.

Both see arrays on one grid, with spacing but no orientation, so ITK's left-posterior-superior frame never enters.
"""

import os
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.science.preprocessing.warp import Normalisation, Warp

BIAS_SPLINE_DISTANCE = 200
COARSEST_WARP = 12.0  # mm
COARSE_STEPS = 25


def _ants() -> Any:
    # ITK reads this once, at its first use. Its sums depend on the number of threads, and SyN amplifies the difference.
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    import ants

    return ants


def _image(data: np.ndarray, grid: Volume) -> Any:
    return _ants().from_numpy(np.ascontiguousarray(data, np.float32), spacing=tuple(grid.spacing.tolist()))


def n4_field(image: Volume, mask: np.ndarray) -> np.ndarray:
    """The multiplicative bias that N4 (Tustison et al. 2010) finds within the mask."""
    field = _ants().n4_bias_field_correction(
        _image(image.data, image),
        mask=_image(mask, image),
        shrink_factor=1,
        convergence={"iters": [30, 30, 20], "tol": 1e-6},
        spline_param=BIAS_SPLINE_DISTANCE,
        return_bias_field=True,
    )
    return field.numpy()


def syn(
    pattern: Volume,
    region: np.ndarray,
    image: Volume,
    linear: np.ndarray,
    fine_steps: int,
    stiffness: float = 0.0,
) -> Normalisation:
    """SyN (Avants et al. 2008) on local correlation within `region`, after the `linear` transform pattern to image.

    It runs on the pattern's grid, which lies along the world's axes. The `fine_steps` there come after more, and
    cheaper, ones on coarser grids. `stiffness` is the variance, in voxels², of the smoothing of the whole field.
    """
    ants = _ants()
    size, points = float(pattern.spacing.min()), moved(linear, pattern.points())
    moving = image.blurred_to(size).extended_at(points)  # zeros past the last slice would pass for the brain's edge
    n_coarser = max(int(np.log2(COARSEST_WARP / size)), 0)
    with TemporaryDirectory(prefix="m2gi-") as folder:
        found = ants.registration(
            _image(pattern.data / pattern.data.max(), pattern),
            _image(moving / moving.max(), pattern),
            type_of_transform="SyNOnly",
            mask=_image(region & (image.inset(points) >= 0), pattern),
            syn_metric="CC",
            syn_sampling=2,
            reg_iterations=(*[COARSE_STEPS] * n_coarser, fine_steps),
            total_sigma=stiffness,
            outprefix=folder + os.sep,
        )
        forward, inverse = (
            Warp(np.moveaxis(ants.image_read(path).numpy(), -1, 0).copy(), pattern.affine)
            for path in found["fwdtransforms"] + found["invtransforms"]
            if path.endswith("Warp.nii.gz")
        )
    return Normalisation(linear, forward, inverse)
