"""Freedman and Lane's permutation test, and its correction over a family of tests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bids_m2gi.science.inference.model import Block, Design, LinearModel, normal_score

BATCH_VALUES = 4_000_000
FEWEST_FOR_RESIDUALS = 20
"""In fewer subjects, permuted residuals are too unlike real data: a count stops being a whole number, for one."""
TIE = 1e-5
"""A permutation whose partial correlation is this close to the observed one equals it, but for rounding."""


def draw_permutations(sites: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`(count, n)` random permutations that keep every subject within their site."""
    rng = np.random.default_rng(seed)
    permutations = np.empty((count, len(sites)), np.int32)
    for site in np.unique(sites):
        members = np.flatnonzero(sites == site)
        permutations[:, members] = rng.permuted(np.tile(members, (count, 1)), axis=1)
    return permutations


def restrict(permutations: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Permutations of `rows` alone, as `(count, len(rows))` positions in it: each cycle skips the other subjects.

    They are uniform if the given ones are, and differ little from them, which keeps the dependence between tests.
    """
    n = permutations.shape[1]
    if len(rows) == n:
        return permutations
    position = np.full(n, -1)
    position[rows] = np.arange(len(rows))
    targets = permutations.take(rows, axis=1).ravel()
    found = position.take(targets)
    pending = np.flatnonzero(found < 0)
    targets = targets[pending]
    while len(pending):
        targets = permutations[pending // len(rows), targets]
        found[pending] = position[targets]
        outside = position[targets] < 0
        pending, targets = pending[outside], targets[outside]
    return found.reshape(-1, len(rows))


def observed_scores(model: LinearModel) -> np.ndarray:
    """The `(contrasts, outcomes)` scores that a permutation must reach. NaN where there is no test."""
    return normal_score(np.maximum(np.abs(model.r) - TIE, 0) ** 2, model.df)


def null_scores(model: LinearModel, permutations: np.ndarray) -> Iterator[np.ndarray]:
    """Batches `(permutations, contrasts, outcomes)` of scores with the effect's sign; 0 where there is no test."""
    size = model.effect.size
    step = max(32, BATCH_VALUES // max(size, permutations.shape[1]))
    order = np.concatenate([np.empty(0, int), *(block.tests for block in model.blocks)])
    place = np.full(size, len(order))
    place[order] = np.arange(len(order))
    score = _relabelled_scores if is_small(model.design) else _block_scores
    for start in range(0, len(permutations), step):
        batch = permutations[start : start + step]
        scores = [score(block, restrict(batch, block.rows)) for block in model.blocks]
        untested = np.zeros((len(batch), 1), np.float32)
        yield np.hstack([*scores, untested]).take(place, axis=1).reshape(len(batch), *model.shape)


def _block_scores(block: Block, permutations: np.ndarray) -> np.ndarray:
    """Refit the whole model to permuted residuals e, of length 1: `r² = (xᵀe)² / (1 − ‖Zᵀe‖²)`.

    Permuting the few basis vectors does the same as permuting the many residuals. The sites are not among them,
    since residuals that are permuted within sites still sum to zero in each.
    """
    permuted = block.basis.take(permutations, axis=1).reshape(-1, len(block.rows))
    fits = (permuted @ block.residuals).reshape(len(block.basis), len(permutations), -1)
    unexplained = np.maximum(1 - np.einsum("kpc,kpc->pc", fits[1:], fits[1:]), 1e-6)
    return np.copysign(normal_score(fits[0] ** 2 / unexplained, block.df), fits[0])


def is_small(design: Design) -> bool:
    """Whether the groups' labels are permuted, and not the residuals."""
    return bool(design.samples.sum(axis=1).min() < FEWEST_FOR_RESIDUALS)


def _relabelled_scores(block: Block, permutations: np.ndarray) -> np.ndarray:
    """Refit the whole model to the permuted tested variable x, of length 1: `r² = (xᵀe)² / (1 − ‖Zᵀx‖²)`."""
    permuted = block.tested.take(permutations)
    fits = permuted @ block.residuals
    unexplained = np.maximum(1 - np.square(permuted @ block.basis[1:].T).sum(axis=1, keepdims=True), 1e-6)
    return np.copysign(normal_score(fits**2 / unexplained, block.df), fits)


def correct(observed: Sequence[np.ndarray], maxima: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Family-wise p-values for a family made of parts, which share the error rate however many tests each holds.

    A statistic is first ranked among its part's maxima. That rank is then compared with the best rank that any part
    reaches in each permutation (Westfall and Young's min-P). The unpermuted data count as one permutation, so p is
    at least `1 / (permutations + 1)`. With one part this is the usual maximum-statistic test.

    Args:
        observed: Each part's statistics, not negative; NaN where there is no test.
        maxima: Each part's `(permutations,)` largest statistics, under the same permutations.
    """
    ranks, best = [], np.inf
    for values, null in zip(observed, maxima, strict=True):
        null = np.append(null, np.nanmax(values, initial=0)).astype(float)
        ranks.append(_rank(values, null))
        best = np.minimum(best, _rank(null, null))
    ordered = np.sort(best)
    return [np.where(np.isnan(rank), np.nan, ordered.searchsorted(rank, "right") / len(ordered)) for rank in ranks]


def _rank(values: np.ndarray, null: np.ndarray) -> np.ndarray:
    """How many of `null` reach each value, plus a fraction that lets the larger value win a tie between parts."""
    return len(null) - np.sort(null).searchsorted(values) + 1 / (2 + values)


def permutation_test(model: LinearModel, permutations: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two-sided `(contrasts, outcomes)` p-values: for each test alone, and corrected over all of them.

    Args:
        parts: `(outcomes,)`, the label of each outcome's part of the family.
    """
    observed = observed_scores(model)
    members = [np.flatnonzero(parts == part) for part in np.unique(parts)]
    reached, maxima = np.ones(model.shape), []
    for batch in null_scores(model, permutations):
        scores = np.abs(batch)
        reached += (scores >= observed).sum(axis=0)
        maxima.append([scores.take(columns, axis=2).max(axis=(1, 2)) for columns in members])
    corrected = np.empty(model.shape)
    by_part = correct([observed[:, columns] for columns in members], list(np.concatenate(maxima, axis=1)))
    corrected[:, np.concatenate(members)] = np.hstack(by_part)
    return np.where(np.isnan(observed), np.nan, reached / (len(permutations) + 1)), corrected
