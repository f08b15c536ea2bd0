"""Splits the training subjects' values into what their styles predict, factors, and a share left to fresh noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.networks import clipped_correlation, square_root, with_spectrum
from bids_m2gi.science.augment.sampler import Block

PRIOR_SUBJECTS = 100
"""α = 100 / (n + 100) of the chance variance is replaced: the fewer the subjects, the less it is trusted."""
CHANCE = 3
"""Chance alone gives a principal component up to about this many times the mean variance."""


@dataclass(frozen=True)
class Regression:
    """The operators of one modality, which act on (n, d) values of any of its columns."""

    design: np.ndarray
    """(n, styles), orthonormal."""
    kept: np.ndarray
    """(n, n): from deviations to factors."""
    replaced: np.ndarray
    """(n, n): from deviations to rows whose summed squares are the fresh noise's variances."""
    gram: np.ndarray
    """(n, n): the deviations' inner products, over the degrees of freedom."""

    def deviations(self, values: np.ndarray) -> np.ndarray:
        return values - self.design @ (self.design.T @ values)

    def split(self, values: np.ndarray) -> tuple[Block, np.ndarray]:
        """The Gaussian's block for these columns, and the rows that fresh noise replaces."""
        deviations = self.deviations(values)
        return Block(self.design.T @ values, self.kept @ deviations), self.replaced @ deviations


def fit_regression(design: np.ndarray, views: Sequence[np.ndarray], rotation: np.ndarray) -> Regression:
    """For a modality with these coordinates, (n, d) for each view.

    Each deviation is first brought to a common length, so that no outlier dominates. A principal component of variance
    λ then gives up α · min(λ, 3 λ̄), where λ̄ is the mean variance. So strong components
    stay, and those that belong to single people fade. The `rotation` mixes the factors, so that none is a person.
    """
    count = len(design)
    freedom = max(count - design.shape[1], 1)
    residuals = (values - design @ (design.T @ values) for values in views)
    grams = [(rows @ rows.T).astype(np.float64) for rows in residuals]
    gram = np.mean([part / (part.trace() + 1e-30) for part in grams], axis=0)
    lengths = np.sqrt(count * gram.diagonal()).clip(min=0.5)
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    fresh = PRIOR_SUBJECTS / (count + PRIOR_SUBJECTS) / np.maximum(1, freedom * values / CHANCE)
    kept, replaced = (with_spectrum(vectors, np.sqrt(share / freedom)) / lengths for share in (1 - fresh, fresh))
    return Regression(design, (rotation @ kept).astype(np.float32), replaced.astype(np.float32), gram / freedom)


def coupling(modalities: Sequence[Regression]) -> np.ndarray:
    """The root of the correlation, (modalities, modalities), between the modalities' weights on their factors.

    With one set of weights, modalities would vary together by the chance of a small sample. The correlation is chosen
    so that their cross-covariance has the squared norm tr(K₁K₂) − tr K₁ tr K₂ / f, which is 0 under independence.
    """
    count, styles = modalities[0].design.shape
    freedom = max(count - styles, 1)
    grams = np.array([one.gram for one in modalities])
    factors = np.array([freedom * one.kept @ one.gram @ one.kept.T for one in modalities])
    traces = np.einsum("aii->a", grams)
    wanted = np.einsum("aij,bij->ab", grams, grams) - np.outer(traces, traces) / freedom
    correlation = np.sqrt((wanted / (np.einsum("aij,bij->ab", factors, factors) + 1e-30)).clip(0, 1))
    np.fill_diagonal(correlation, 1)
    return square_root(clipped_correlation(correlation)).astype(np.float32)
