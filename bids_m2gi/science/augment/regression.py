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
SUBJECTS_PER_STYLE = 15
MOST_STYLES = 6
RELEVANT = 2.5
"""Another modality's style counts if it explains this many times the variance that chance would."""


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
    """K, (n, n): the deviations' inner products, with a trace of 1."""

    def deviations(self, values: np.ndarray) -> np.ndarray:
        return values - self.design @ (self.design.T @ values)

    def split(self, values: np.ndarray) -> tuple[Block, np.ndarray]:
        """The Gaussian's block for these columns, and the rows that fresh noise replaces."""
        deviations = self.deviations(values)
        return Block(self.design.T @ values, self.kept @ deviations), self.replaced @ deviations


def inner_products(views: Sequence[np.ndarray]) -> np.ndarray:
    """(n, n) between the subjects' centred coordinates, with equal weight for each view's (n, d)."""
    grams = [(rows @ rows.T).astype(np.float64) for rows in (values - values.mean(axis=0) for values in views)]
    return np.mean([gram / (gram.trace() + 1e-30) for gram in grams], axis=0)


def _beyond(basis: np.ndarray) -> np.ndarray:
    """The projection, (n, n), on what orthonormal columns do not span."""
    return np.eye(len(basis)) - basis @ basis.T


def _leading(columns: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` leading left singular vectors."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-5][:, :most]


def group_basis(groups: np.ndarray, pools: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the groups' means. A group whose pool is everyone gets the others' mean."""
    own = [pool for pool in pools if not pool.all()]
    indicators = np.array([np.ones(len(groups)), *own]).T
    if own:
        pooled = pools[groups].all(axis=1)
        indicators[pooled] = indicators[~pooled].mean(axis=0)
    return _leading(indicators, len(groups))


def _extended(design: np.ndarray, gram: np.ndarray, styles: np.ndarray) -> np.ndarray:
    """The design with those of these styles, as columns, that bear on a modality."""
    for style in styles.T:
        rest = _beyond(design)
        new = _leading(rest @ style[:, None], 1)
        if (new.T @ gram @ new).sum() * rest.trace() > RELEVANT * np.sum(rest * gram) + 1e-12:
            design = np.hstack([design, new])
    return design


def _fit(design: np.ndarray, gram: np.ndarray, rotation: np.ndarray) -> Regression:
    """Each deviation is first brought to a common length, so that no outlier dominates.

    A principal component of variance λ then gives up α · min(λ, 3 λ̄), where λ̄ is the mean variance. So strong
    components stay, and those that belong to single people fade. The rotation mixes the factors: none is a person.
    """
    count, freedom = len(design), max(len(design) - design.shape[1], 1)
    gram = _beyond(design) @ gram @ _beyond(design)
    gram /= gram.trace() + 1e-12
    lengths = np.sqrt((count * gram.diagonal()).clip(min=0.25))
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    fresh = PRIOR_SUBJECTS / (count + PRIOR_SUBJECTS) / np.maximum(1, freedom * values / CHANCE)
    kept, replaced = (with_spectrum(vectors, np.sqrt(share / freedom)) / lengths for share in (1 - fresh, fresh))
    return Regression(*(matrix.astype(np.float32) for matrix in (design, rotation @ kept, replaced, gram)))


def fit_regressions(
    groups: np.ndarray, profiles: Sequence[np.ndarray], grams: Sequence[np.ndarray], rng: np.random.Generator
) -> list[Regression]:
    """One for each modality, from the `group_basis`, and each modality's (n, p) profiles and `inner_products`.

    A modality's styles are the leading principal components of its profiles within groups.
    """
    count = len(groups)
    styles = [_leading(_beyond(groups) @ rows, min(MOST_STYLES, count // SUBJECTS_PER_STYLE)) for rows in profiles]
    rotation = np.linalg.qr(rng.standard_normal((count, count)))[0]
    return [
        _fit(_extended(np.hstack([groups, own]), gram, np.hstack(styles)), gram, rotation)
        for own, gram in zip(styles, grams, strict=True)
    ]


def coupling(modalities: Sequence[Regression]) -> np.ndarray:
    """The root of the correlation, (modalities, modalities), between the modalities' weights on their factors.

    With one set of weights, modalities would vary together by the chance of a small sample. The correlation is chosen
    so that their cross-covariance has the squared norm tr(K₁K₂), less the value that this has under independence.
    """

    def products(matrices: Sequence[np.ndarray]) -> np.ndarray:
        return np.einsum("aij,bij->ab", matrices, matrices)

    rests = [_beyond(one.design) for one in modalities]
    freedoms = np.array([max(rest.trace(), 1) for rest in rests])
    wanted = products([one.gram for one in modalities]) - products(rests) / np.outer(freedoms, freedoms)
    shared = products([one.kept @ one.gram @ one.kept.T for one in modalities]) * np.outer(freedoms, freedoms)
    correlation = np.sqrt((wanted / (shared + 1e-30)).clip(0, 1))
    np.fill_diagonal(correlation, 1)
    return square_root(clipped_correlation(correlation)).astype(np.float32)
