"""Symmetric matrices as the entries above their diagonal, and back."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=16)
def _places(size: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size, 1)
    return rows * size + columns, columns * size + rows


def edges(matrices: np.ndarray) -> np.ndarray:
    """The entries above the diagonal: (…, r, r) to (…, r(r−1)/2)."""
    size = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], size * size).take(_places(size)[0], axis=-1)


def from_edges(weights: np.ndarray, size: int, diagonal: float = 0.0) -> np.ndarray:
    """The inverse of `edges`."""
    flat = np.full((*weights.shape[:-1], size * size), diagonal, weights.dtype)
    for half in _places(size):
        flat[..., half] = weights
    return flat.reshape(*weights.shape[:-1], size, size)
