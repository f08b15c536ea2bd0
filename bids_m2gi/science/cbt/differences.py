"""The regions and edges that separate two groups' templates.

The size of a difference is read from the templates. Its test is made on the subjects' own networks, because decoding
spreads a difference over all the regions of a CBT node, and a test of decoded networks would find it in all of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bids_m2gi.science.cbt.gram import read_edges
from bids_m2gi.science.cbt.sizes import BATCH_VALUES
from bids_m2gi.science.inference.design import Comparison
from bids_m2gi.science.inference.model import LinearModel
from bids_m2gi.science.inference.permutation import correct, draw_permutations, null_scores, observed_scores

LEADING_REGIONS = 0.1
LEADING_EDGES = 0.01
"""The shares of a view's regions and edges that count as leading, for the stability; at least two do."""
EDGES_LISTED = 100
BLOCK_EDGES = 2048


@dataclass(frozen=True)
class Compared:
    """One kind of network to compare."""

    matrices: np.ndarray
    """(subjects, r, r)."""
    regions: Sequence[str]
    templates: Mapping[str, np.ndarray]
    """Each group's (r, r) template."""


@dataclass
class Tests:
    """One statistic, a squared z-score, for each contrast and item."""

    observed: np.ndarray
    """(contrasts, items); NaN where there is no test."""
    reached: np.ndarray
    """(contrasts, items): how many permutations reach it."""
    maxima: np.ndarray
    """(permutations,): the largest of all."""
    in_folds: np.ndarray
    """(folds, contrasts, items): the statistic among each fold's training subjects."""


def _by_region(squares: np.ndarray, first: np.ndarray, second: np.ndarray, size: int) -> np.ndarray:
    """Sums over each region's edges: (..., edges) to (..., size)."""
    edges = np.tile(np.arange(len(first)), 2)
    incidence = csr_array((np.ones(len(edges), np.float32), (edges, np.r_[first, second])), shape=(len(first), size))
    return (squares.reshape(-1, len(first)) @ incidence).reshape(*squares.shape[:-1], size)


def _tests(
    matrices: np.ndarray, rows: np.ndarray, comparison: Comparison, permutations: np.ndarray, folds: np.ndarray
) -> tuple[Tests, Tests, np.ndarray]:
    """The tests of the regions (the mean of their edges' z²) and of the edges, and the edges' t."""
    size, design = matrices.shape[-1], comparison.design
    first, second = np.tril_indices(size, -1)
    shape = (len(design.samples), len(first))
    edges = Tests(np.empty(shape), np.zeros(shape), np.zeros(len(permutations)), np.empty((len(folds), *shape)))
    t, null = np.empty(shape), np.zeros((len(permutations), shape[0], size))
    width = max(1, min(BLOCK_EDGES, BATCH_VALUES // len(rows)))
    for start in range(0, len(first), width):
        block, done = slice(start, start + width), 0
        values = read_edges(matrices, rows, first[block], second[block])
        model = LinearModel(design, values)
        t[:, block], edges.observed[:, block] = model.t, observed_scores(model)
        for number, training in enumerate(folds):
            part = LinearModel(replace(design, samples=design.samples & training), values)
            edges.in_folds[number, :, block] = observed_scores(part)
        for scores in null_scores(model, permutations):
            batch, done, scores = slice(done, done + len(scores)), done + len(scores), np.abs(scores)
            edges.reached[:, block] += (scores >= edges.observed[:, block].astype(np.float32)).sum(axis=0)
            edges.maxima[batch] = np.maximum(edges.maxima[batch], scores.max(axis=(1, 2)))
            null[batch] += _by_region(scores, first[block], second[block], size)

    def counts(scores: np.ndarray) -> np.ndarray:
        found = _by_region(np.isfinite(scores).astype(float), first, second, size)
        return np.where(found > 0, found, np.nan)

    def mean(scores: np.ndarray) -> np.ndarray:
        return _by_region(np.nan_to_num(scores), first, second, size) / counts(scores)

    observed, null = mean(edges.observed), np.nan_to_num(null / counts(edges.observed))
    return Tests(observed, (null >= observed).sum(axis=0), null.max(axis=(1, 2)), mean(edges.in_folds)), edges, t


def _columns(tests: Tests, corrected: np.ndarray, contrast: int, leading: float) -> dict[str, np.ndarray]:
    observed, in_folds = tests.observed[contrast], tests.in_folds[:, contrast]
    ranks = (-in_folds).argsort(axis=1, kind="stable").argsort(axis=1)
    leads = (ranks < max(2, leading * np.isfinite(observed).sum())) & np.isfinite(in_folds)
    untested = np.where(np.isnan(observed), np.nan, 0)
    return {
        "score": np.sqrt(observed),
        "p": (1 + tests.reached[contrast]) / (1 + len(tests.maxima)) + untested,
        "p_corrected": corrected[contrast],
        "stability": (leads.mean(axis=0) if len(in_folds) else np.nan) + untested,
    }


def _ranked(table: dict[str, object]) -> pd.DataFrame:
    ordered = pd.DataFrame(table).sort_values("score", ascending=False, kind="stable")
    return ordered.assign(rank=ordered["score"].rank(method="first", ascending=False).astype("Int64"))


def separating(
    networks: Mapping[str, Compared],
    rows: np.ndarray,
    comparison: Comparison,
    training: Sequence[np.ndarray],
    count: int,
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every region, and each view's `EDGES_LISTED` leading edges, by view and contrast and best first.

    Args:
        rows: The rows of the networks that the `comparison`'s subjects have.
        training: The rows of each fold's training subjects.
        count: The number of permutations. The regions of all views are one family, and their edges another.
    """
    permutations = draw_permutations(comparison.design.sites, count, seed)
    folds = np.array([np.isin(rows, subjects) for subjects in training], bool).reshape(-1, len(rows))
    of_regions, of_edges, ts = zip(
        *(_tests(n.matrices, rows, comparison, permutations, folds) for n in networks.values()), strict=True
    )
    region_p, edge_p = (
        correct([x.observed for x in family], [x.maxima for x in family]) for family in (of_regions, of_edges)
    )
    regions, edges = [], []
    for number, (view, network) in enumerate(networks.items()):
        names = np.array(network.regions, dtype=object)
        first, second = np.tril_indices(len(names), -1)
        for i, (group, contrast) in enumerate(zip(comparison.groups, comparison.contrasts, strict=True)):
            gap = network.templates[group] - network.templates[comparison.reference]
            rows_of_gap = np.ma.masked_array(gap, np.isnan(gap) | np.eye(len(gap), dtype=bool))
            regions.append(_ranked({
                "view": view, "contrast": contrast, "region": names,
                "difference": rows_of_gap.mean(axis=1).filled(np.nan),
                "rms_difference": np.sqrt((rows_of_gap**2).mean(axis=1).filled(np.nan)),
                **_columns(of_regions[number], region_p[number], i, LEADING_REGIONS),
            }))  # fmt: skip
            edges.append(_ranked({
                "view": view, "contrast": contrast, "source": names[second], "target": names[first],
                "difference": gap[first, second], "t": ts[number][i],
                **_columns(of_edges[number], edge_p[number], i, LEADING_EDGES),
            }).dropna(subset="score").head(EDGES_LISTED))  # fmt: skip
    return pd.concat(regions, ignore_index=True), pd.concat(edges, ignore_index=True)
