"""Noise that no training subject has, with as much structure as ten subjects can teach."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.networks import unit_diagonal, with_spectrum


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
        shaped = self.root @ rng.standard_normal((count, *self.root.shape), np.float32) @ self.root
        return self.scale * (shaped + shaped.swapaxes(-1, -2))


def fit_noise(deviations: np.ndarray, variances: np.ndarray) -> Noise:
    """Noise with these variances, (…, r, r), whose rows correlate as those of `deviations`, (n, …, r, r), do."""
    spread = np.sqrt(np.einsum("n...,n...->...", deviations, deviations) / len(deviations)) + 1e-20
    scatter = np.eye(deviations.shape[-1]) + sum(np.linalg.matrix_power(one / spread, 2) for one in deviations)
    correlation = unit_diagonal(scatter)
    values, vectors = np.linalg.eigh(correlation)
    root = with_spectrum(vectors, np.sqrt(values.clip(min=0)))
    return Noise(np.sqrt(variances / (2 + 2 * correlation**2)).astype(np.float32), root.astype(np.float32))
