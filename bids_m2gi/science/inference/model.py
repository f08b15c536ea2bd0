"""One linear model for many outcomes, each fitted to the subjects who have it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

BLOCK_COLUMNS = 2048
ROUNDING = 1e-9
"""What is left of a variable after a regression is nothing if it is less than this share of its length."""

LARGEST_R2 = 1 - 1e-6
FEWEST_PER_GROUP = 2
EXACT_FIT = "the model leaves no variation to judge the effect by"


@dataclass(frozen=True)
class Design:
    """`outcome = effect · tested + covariates + an intercept for each site`, fitted to each of several samples.

    Attributes:
        tested: `(n,)`. Boolean for a comparison of groups, where False is the reference.
        covariates: `(n, p)`, of any rank.
        sites: `(n,)` integer codes from 0.
        samples: `(contrasts, n)`, who enters each contrast.
    """

    tested: np.ndarray
    covariates: np.ndarray
    sites: np.ndarray
    samples: np.ndarray

    @classmethod
    def unadjusted(cls, tested: np.ndarray, samples: np.ndarray | None = None) -> Design:
        """Student's two-sample t-test for a Boolean variable, and the test of Pearson's r for a number."""
        n = len(tested)
        return cls(tested, np.empty((n, 0)), np.zeros(n, int), np.ones((1, n), bool) if samples is None else samples)


class Nuisance:
    """The span of the site intercepts and the covariates, among some of the subjects.

    Attributes:
        basis: `(rows, rank)`, orthonormal: what the covariates add to the sites.
        rank: Of the sites and the covariates together.
    """

    def __init__(self, design: Design, rows: np.ndarray) -> None:
        sites = design.sites[rows]
        members = sites[:, None] == np.unique(sites)
        self._sites = members / np.sqrt(members.sum(axis=0))
        covariates = design.covariates[rows]
        scaled = covariates / np.maximum(np.linalg.norm(covariates, axis=0), np.finfo(float).tiny)
        left, sizes, _ = np.linalg.svd(_without(self._sites, scaled), full_matrices=False)
        self.basis = left[:, sizes > ROUNDING]
        self._span = np.hstack([self._sites, self.basis])
        self.rank = self._span.shape[1]

    def remove(self, values: np.ndarray) -> np.ndarray:
        return _without(self._span, values)


def _without(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


@dataclass(frozen=True)
class Block:
    """Tests that share their subjects, reduced to what a permutation needs.

    Attributes:
        rows: `(s,)`, the subjects.
        tests: `(c,)`, flat indices into `(contrasts, outcomes)`.
        basis: `(1 + rank, s)`, orthonormal: the tested variable's own part, then the covariates.
        tested: `(s,)`, the tested variable less its sites' means, scaled to length 1.
        residuals: `(s, c)`, of the model without the tested variable, scaled to length 1.
    """

    rows: np.ndarray
    tests: np.ndarray
    basis: np.ndarray
    tested: np.ndarray
    residuals: np.ndarray
    df: int


class LinearModel:
    """Least squares for `(n, outcomes)` values, with NaN for a missing one.

    Every attribute is `(contrasts, outcomes)`, and NaN where `why` says that a test cannot be made.

    Attributes:
        n: The subjects who have the outcome.
        effect: The tested variable's coefficient.
        error: Its standard error.
        spread: The residual standard deviation.
        df: The residual degrees of freedom.
        why: None, or the reason why there is no test.
    """

    def __init__(self, design: Design, outcomes: np.ndarray) -> None:
        self.design = design
        self.shape = (len(design.samples), outcomes.shape[1])
        self.effect, self.error, self.spread, self.df = np.full((4, *self.shape), np.nan)
        self.n = np.zeros(self.shape, int)
        self.why = np.full(self.shape, None)
        self.blocks: list[Block] = []
        known = np.isfinite(outcomes)
        for contrast, sample in enumerate(design.samples):
            for rows, columns in _shared_subjects(known & sample[:, None]):
                self._fit(rows, contrast * self.shape[1] + columns, outcomes[np.ix_(rows, columns)].astype(float))

    def _fit(self, rows: np.ndarray, tests: np.ndarray, values: np.ndarray) -> None:
        self.n.flat[tests] = len(rows)
        tested = self.design.tested[rows]
        if tested.dtype == bool and min(tested.sum(), (~tested).sum()) < FEWEST_PER_GROUP:
            self.why.flat[tests] = f"fewer than {FEWEST_PER_GROUP} subjects of a group have a value"
            return
        nuisance = Nuisance(self.design, rows)
        own = nuisance.remove(tested.astype(float))
        reach, df = np.linalg.norm(own), len(rows) - nuisance.rank - 1
        if df < 1 or reach <= ROUNDING * np.linalg.norm(tested):
            self.why.flat[tests] = "the subjects who have a value cannot tell the effect from the covariates"
            return
        residuals = nuisance.remove(values)
        size = np.linalg.norm(residuals, axis=0)
        varies = size > ROUNDING * np.linalg.norm(values, axis=0)
        self.why.flat[tests[~varies]] = "the value does not vary between subjects"
        tests, size, residuals = tests[varies], size[varies], residuals[:, varies] / size[varies]
        r = own @ residuals / reach
        is_exact = 1 - r**2 < ROUNDING  # as a count can be in a few subjects; t would be infinite
        self.why.flat[tests[is_exact]] = EXACT_FIT
        tests, size, residuals, r = tests[~is_exact], size[~is_exact], residuals[:, ~is_exact], r[~is_exact]
        spread = size * np.sqrt((1 - r**2) / df)
        self.effect.flat[tests], self.error.flat[tests] = r * size / reach, spread / reach
        self.spread.flat[tests], self.df.flat[tests] = spread, df
        basis = np.vstack([own / reach, nuisance.basis.T])
        centred = basis.T @ (basis @ tested)
        arrays = (basis, centred / np.linalg.norm(centred), residuals)
        basis, centred, residuals = (array.astype(np.float32, order="C") for array in arrays)
        self.blocks.append(Block(rows, tests, basis, centred, residuals, df))

    @property
    def t(self) -> np.ndarray:
        return self.effect / self.error

    @property
    def r(self) -> np.ndarray:
        """The partial correlation of the outcome and the tested variable."""
        return self.t / np.sqrt(self.t**2 + self.df)

    @property
    def p(self) -> np.ndarray:
        """Two-sided, from Student's t."""
        return np.maximum(2 * special.stdtr(self.df, -np.abs(self.t)), np.finfo(float).tiny)

    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The effect's 95% confidence interval."""
        distinct, which = np.unique(self.df, return_inverse=True)
        margin = special.stdtrit(distinct, 0.975)[which].reshape(self.shape) * self.error
        return self.effect - margin, self.effect + margin

    def hedges_g(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The effect in residual standard deviations, times `1 − 3/(4 df − 1)`, and its approximate 95% interval.

        Its variance is `(error / spread)² + g² / (2 df)`, which is Hedges and Olkin's for two plain groups.
        """
        g = self.effect / self.spread * (1 - 3 / (4 * self.df - 1))
        margin = special.ndtri(0.975) * np.sqrt((self.error / self.spread) ** 2 + g**2 / (2 * self.df))
        return g, g - margin, g + margin


def _shared_subjects(known: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and the columns of each block of `(n, outcomes)` in which the same subjects have a value."""
    packed = np.ascontiguousarray(np.packbits(known, axis=0).T)
    _, patterns, counts = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True, return_counts=True)
    for columns in np.split(np.argsort(patterns, kind="stable"), counts.cumsum()[:-1]):
        for start in range(0, len(columns), BLOCK_COLUMNS):
            yield np.flatnonzero(known[:, columns[0]]), columns[start : start + BLOCK_COLUMNS]


def normal_score(r2: np.ndarray, df: np.ndarray | int) -> np.ndarray:
    """`z² ≈ −(df − ½) log(1 − r²)` for a partial correlation r: one scale for tests with different subjects."""
    return (0.5 - df) * np.log1p(-np.minimum(r2, LARGEST_R2))
