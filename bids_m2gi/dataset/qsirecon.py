"""QSIRecon's `connectivity.mat`.

Its keys are `[atlas_]<atlas>_region_ids`, `…_region_labels` and `…_<measure>_connectivity`.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bids_m2gi.dataset.files import require
from bids_m2gi.dataset.matrices import check_size, symmetric
from bids_m2gi.dataset.naming import as_label
from bids_m2gi.dataset.tables import unique_names
from bids_m2gi.errors import DataError

COUNTS = ("sift_radius2_count", "radius2_count", "count_end", "count_pass", "sift_invnodevol_radius2_count")
"""MRtrix's and DSI Studio's measures of the number of streamlines. The first that a file has is used."""


def read_connectivity(path: Path) -> Iterator[tuple[str, str, list[str], np.ndarray]]:
    """For each atlas: its label, the measure that was taken, the regions and the matrix."""
    from scipy.io import loadmat

    require(path)
    try:
        content = loadmat(path, squeeze_me=True)
    except Exception as error:  # SciPy's reader raises whatever the damage leads it to
        raise DataError(f"{path} is no readable MATLAB file ({error}). Copy or make it again.") from None
    prefixes = sorted(key.removesuffix("region_ids") for key in content if key.endswith("_region_ids"))
    if not prefixes:
        raise DataError(f"{path} has no <atlas>_region_ids, so QSIRecon did not write it. Give MRtrix's CSV instead.")
    for prefix in prefixes:
        measure = next((measure for measure in COUNTS if f"{prefix}{measure}_connectivity" in content), None)
        if measure is None:
            raise DataError(f"{path} has no count of streamlines for {prefix[:-1]}. Add one of: {', '.join(COUNTS)}.")
        matrix = np.atleast_2d(content[f"{prefix}{measure}_connectivity"])
        names = np.atleast_1d(content.get(f"{prefix}region_labels", content[f"{prefix}region_ids"]))
        check_size(len(names), path)
        if matrix.shape != (len(names), len(names)):
            raise DataError(
                f"{path} has {len(names)} regions of {prefix[:-1]} and a matrix of {matrix.shape}. Make it again."
            )
        regions = unique_names([str(name) for name in names], path, "region")
        yield as_label(prefix.removeprefix("atlas_")), measure, regions, symmetric(matrix.astype(float), path)
