"""How far subjects lie from the reference group's template, in units of how far that group's own members lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri, stdtr

from bids_m2gi.cohort import Cohort
from bids_m2gi.science.cbt.model import CbtModel
from bids_m2gi.science.cbt.views import regions_seen

FEWEST_REFERENCES = 3


@dataclass(frozen=True)
class Norms:
    """The count, mean and standard deviation of the reference subjects' values, column by column: (3, columns)."""

    statistics: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Norms:
        known = np.ma.masked_invalid(values)
        count, spread = known.count(axis=0), known.std(axis=0, ddof=1).filled(np.nan)
        spread = np.where((count >= FEWEST_REFERENCES) & (spread > 1e-6), spread, np.nan)
        return cls(np.stack([count, known.mean(axis=0).filled(np.nan), spread]))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return (values - self.statistics[1]) / self.statistics[2]

    def z(self, values: np.ndarray) -> np.ndarray:
        """The normal score with the tail of t = (x − mean) / (sd √(1 + 1/n)) on n − 1 degrees of freedom.

        A plain z-score would find too many outliers where the reference group is small.
        """
        count = np.maximum(self.statistics[0], 2)
        t = self.standardise(values) / np.sqrt(1 + 1 / count)
        return -np.sign(t) * ndtri(np.maximum(stdtr(count - 1, -np.abs(t)), 1e-300))


@torch.no_grad()
def log_distances(
    model: CbtModel,
    template: Mapping[str, np.ndarray],
    cohort: Cohort,
    rows: np.ndarray,
    trained: np.ndarray | None = None,
) -> np.ndarray:
    """The log RMS of `network − template`: in each view, then along each view's regions. (rows, columns).

    Where `rows` are the n subjects that the template T is the median of, among N `trained` on, each has drawn T
    towards itself. To first order, T without the subject X (reconstructed as X̂) is further by
    (X̂ − T) / (n − 1) + (X − X̂) / (N − 1), which is added.
    """
    targets = [view.centre(template[view.name][None], np.arange(1)) for view in model.views]
    if trained is not None:
        counts = [
            [max(2, regions_seen(cohort.views[v.name], who).any(1).sum()) for who in (rows, trained)]
            for v in model.views
        ]
    batches = []
    for batch in model.read(cohort, rows):
        decoded = [] if trained is None else model.expand(model.integrate(batch))
        overall, regional = [], []
        for number, (part, target) in enumerate(zip(batch, targets, strict=True)):
            gap, mask = part.values - target.values, part.mask() * target.mask()
            if decoded:
                few, many = (int(count) - 1 for count in counts[number])
                gap += (decoded[number] - target.values) / few + (part.values - decoded[number]) / many
            squares, edges = (gap.square_() * mask).sum(2), mask.sum(2)
            overall.append(squares.sum(1, keepdim=True) / edges.sum(1, keepdim=True))
            regional.append(squares / edges)
        batches.append(torch.cat(overall + regional, dim=1).cpu().numpy())
    columns = len(targets) + sum(view.size for view in model.views)
    return np.log(np.maximum(np.concatenate([np.empty((0, columns)), *batches]), 1e-30)) / 2


@dataclass(frozen=True)
class Reference:
    """What the reference group says of `log_distances`, and of their standardised mean over the views."""

    distances: Norms
    overall: Norms

    @classmethod
    def of(cls, distances: np.ndarray, views: int) -> Reference:
        norms = Norms.of(distances)
        return cls(norms, Norms.of(_mean_of_views(norms, distances, views)))

    def table(self, model: CbtModel, distances: np.ndarray) -> pd.DataFrame:
        """z-scores in the columns `deviation`, each `<view>`, and each `<view>:<region>`."""
        views = model.views
        scores = self.distances.z(distances)
        parts = [self.overall.z(_mean_of_views(self.distances, distances, len(views))), scores[:, : len(views)]]
        names, done = ["deviation", *(view.name for view in views)], len(views)
        for view in views:
            parts.append(np.full((len(scores), len(view.regions)), np.nan))
            parts[-1][:, view.kept], done = scores[:, done : done + view.size], done + view.size
            names += [f"{view.name}:{region}" for region in view.regions]
        return pd.DataFrame(np.hstack(parts), columns=names)


def _mean_of_views(norms: Norms, distances: np.ndarray, views: int) -> np.ndarray:
    return np.ma.masked_invalid(norms.standardise(distances)[:, :views]).mean(axis=1, keepdims=True).filled(np.nan)
