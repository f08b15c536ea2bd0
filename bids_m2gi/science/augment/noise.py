"""Noise that no training subject has, with as much structure as ten subjects can teach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.networks import square_root, unit_diagonal

FEWEST_TO_CENTRE = 8


def balanced_rows(size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Random rows of `size` weights of variance 1, without end. Each `size` of them sum to 0 and are nearly orthogonal.

    Independent rows would add their own sampling error to that of the training subjects. With these, a synthetic cohort
    of the training size has the fitted mean and covariance, and is no further from the population than the real one.
    """
    while True:
        rotation, triangle = np.linalg.qr(rng.standard_normal((size, size)))
        rotation *= np.sign(triangle.diagonal())
        yield from ((rotation - rotation.mean(axis=0)) * size / np.sqrt(size - 1)).astype(np.float32)


@dataclass(frozen=True)
class Noise:
    """Symmetric matrix-normal noise S ∘ A (G + Gᵀ) A with G white, for one matrix or for a stack of them.

    A² is the correlation between the nodes' rows. Each subject gives r examples of it, so that, unlike the covariance
    between edges, it is not confined to the span of the subjects.
    """

    scale: np.ndarray
    """S, (…, r, r): each entry's standard deviation, over that of A (G + Gᵀ) A."""
    root: np.ndarray
    """A, (…, r, r)."""

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, …, r, r). Unless they are few, the draws sum to 0, for the reason given in `balanced_rows`."""
        white = rng.standard_normal((count, *self.root.shape), np.float32)
        if count >= FEWEST_TO_CENTRE:
            white = (white - white.mean(axis=0)) * (count / (count - 1)) ** 0.5
        shaped = self.root @ white @ self.root
        return self.scale * (shaped + shaped.swapaxes(-1, -2))


def fit_noise(rows: np.ndarray, more: np.ndarray | float = 0.0) -> Noise:
    """Noise that is structured like `rows`, (n, …, r, r). Its variances are their summed squares, plus `more`."""
    variances = np.einsum("n...,n...->...", rows, rows)
    spread = np.sqrt(variances / len(rows)) + 1e-20
    correlation = unit_diagonal(np.eye(rows.shape[-1]) + sum(np.linalg.matrix_power(row / spread, 2) for row in rows))
    scale = np.sqrt((variances + more) / (2 + 2 * correlation**2))
    return Noise(scale.astype(np.float32), square_root(correlation).astype(np.float32))
