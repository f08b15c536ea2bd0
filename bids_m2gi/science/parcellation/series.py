"""A person's voxel time series, read piece by piece."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Series:
    """One run. `read` takes flat grid indices and gives a new float32 (voxels, volumes) array.

    A voxel that the run lacks has a constant row.
    """

    read: Callable[[np.ndarray], np.ndarray]
    weight: float = 1.0


Person = Sequence[Series]
