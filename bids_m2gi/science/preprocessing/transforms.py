"""Rigid and affine transforms as (4, 4) matrices."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation


def moved(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The (3, ...) points after the transform."""
    return (matrix[:3, :3] @ points.reshape(3, -1) + matrix[:3, 3:]).reshape(points.shape)


def about(centre: ArrayLike, linear: np.ndarray, shift: ArrayLike = 0.0) -> np.ndarray:
    """x ↦ linear (x − centre) + centre + shift."""
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = np.asarray(centre) - linear @ np.asarray(centre) + np.asarray(shift)
    return matrix


def rigid(parameters: np.ndarray, centre: ArrayLike) -> np.ndarray:
    """Right-handed turns about x, y and z through `centre` (parameters 3 to 5, radians), then a shift (0 to 2)."""
    return about(centre, Rotation.from_euler("xyz", parameters[3:]).as_matrix(), parameters[:3])


def rigid_parameters(matrix: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The inverse of `rigid`."""
    return np.concatenate([moved(matrix, centre) - centre, Rotation.from_matrix(matrix[:3, :3]).as_euler("xyz")])
