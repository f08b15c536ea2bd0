"""Cross-validation over people, with everything fitted inside the fold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_m2gi.cohort import Cohort
from bids_m2gi.science.cbt.evaluation import evaluate, summarise
from bids_m2gi.science.cbt.template import Template, train_template
from bids_m2gi.science.ordering import by_label

Mapper = Callable[..., Iterable]
"""`map`, or one that spreads the calls over threads."""


@dataclass(frozen=True)
class Fold:
    """Row numbers, sorted by label."""

    training: np.ndarray
    held: np.ndarray


def make_folds(cohort: Cohort, count: int, seed: int) -> list[Fold]:
    """Folds that hold each subject out once, and each group in its proportion."""
    rows, count = by_label(cohort), min(count, len(cohort))
    stratum = np.zeros(len(cohort), int)
    for number, members in enumerate(cohort.groups.values(), 1):
        stratum[members] = number
    shuffled = np.random.default_rng(seed).permutation(len(rows))
    fold = np.empty(len(rows), int)
    fold[shuffled[np.argsort(stratum[rows][shuffled], kind="stable")]] = np.arange(len(rows)) % max(count, 1)
    return [Fold(rows[fold != number], rows[fold == number]) for number in range(count)]


def cross_validate(
    template: Template, cohort: Cohort, folds: list[Fold], mapper: Mapper = map
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores of `template`'s recipe, and each subject's deviation under the model that did not see it."""

    def run(fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        refitted = train_template(cohort, template.recipe, template.reference, fold.training)
        deviation = refitted.deviation(cohort, fold.held).set_axis(fold.held)
        if refitted.reference != template.reference:  # no reference subject was left to train on
            deviation = deviation.filter(["participant_id", "group"])
        return evaluate(refitted, cohort, fold.held, fold.training), deviation

    scores, deviations = zip(*mapper(run, folds), strict=True)
    columns = template.deviation(cohort, np.arange(0)).columns
    deviation = pd.concat(deviations).sort_index().reindex(columns=columns).reset_index(drop=True)
    return summarise(list(scores), template, min(len(fold.training) for fold in folds)), deviation
