"""Noise that no training subject has, with as much structure as ten subjects can teach."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.networks import square_root, unit_diagonal

FEWEST_TO_CENTRE = 5


def centred(draws: np.ndarray) -> np.ndarray:
    """Independent draws, (count, …), made to sum to 0 with their variance kept, unless they are few."""
    count = len(draws)
    return (draws - draws.mean(axis=0)) * (count / (count - 1)) ** 0.5 if count >= FEWEST_TO_CENTRE else draws


def balanced_weights(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row of n weights of variance 1 for each of n subjects: nearly orthogonal, and summing to 0 in each group.

    Independent rows would add their own sampling error to that of the training subjects. With these, a synthetic cohort
    of the training size has the fitted means and covariance, and is no further from the population than the real one.
    """
    rotation, triangle = np.linalg.qr(rng.standard_normal((len(groups), len(groups))))
    rotation *= np.sign(triangle.diagonal()) * np.sqrt(len(groups))
    for group in np.unique(groups):
        rotation[groups == group] = centred(rotation[groups == group])
    return rotation.astype(np.float32)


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
        """(count, …, r, r)."""
        shaped = self.root @ centred(rng.standard_normal((count, *self.root.shape), np.float32)) @ self.root
        return self.scale * (shaped + shaped.swapaxes(-1, -2))


def fit_noise(rows: np.ndarray, more: np.ndarray | float = 0.0) -> Noise:
    """Noise that is structured like `rows`, (n, …, r, r). Its variances are their summed squares, plus `more`."""
    variances = np.einsum("n...,n...->...", rows, rows)
    spread = np.sqrt(variances / len(rows)) + 1e-20
    correlation = unit_diagonal(np.eye(rows.shape[-1]) + sum(np.linalg.matrix_power(row / spread, 2) for row in rows))
    scale = np.sqrt((variances + more) / (2 + 2 * correlation**2))
    return Noise(scale.astype(np.float32), square_root(correlation).astype(np.float32))
