"""Each person's fit to every atlas that they are scored on: learnt, held out, reference and floor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.science.parcellation.design import atlas_label
from bids_m2gi.science.parcellation.homogeneity import fit_scores
from bids_m2gi.science.parcellation.normalising import unit_rows
from bids_m2gi.science.parcellation.results import Results
from bids_m2gi.science.parcellation.series import Person
from bids_m2gi.science.parcellation.tables import FIT_METRICS

_KEYS = ["atlas", "method", "k", "heldout"]


class _Candidate(NamedTuple):
    atlas: str
    method: str
    k: int
    heldout: bool
    labels: np.ndarray
    audience: np.ndarray
    """Boolean (subjects,): who is scored on it."""


def _candidates(results: Results) -> Iterator[_Candidate]:
    design, published = results.design, results.published
    everyone = np.ones(len(design.subjects), dtype=bool)
    inside = dict(zip(design.cohorts, design.members(design.cohorts.values()), strict=True))
    sampled = design.members(sample.members for sample in design.resamples)
    others = {sample.name: inside[sample.cohort] & ~own for sample, own in zip(design.resamples, sampled, strict=True)}
    for cohort, method, k in design.atlases():
        label, place = atlas_label(cohort, method, k), results.place(cohort, method, k)
        yield _Candidate(label, method, k, False, published.labels[place], everyone)
        for draw in published.random:
            yield _Candidate(f"{label}Random", "random", k, False, draw[place], inside[cohort])
        for half in design.resamples_of(cohort, "first", "second"):
            found = results.resampled[half.name]
            yield _Candidate(label, method, k, True, found.labels[place[1:]], others[half.name])
            yield _Candidate(f"{label}Random", "random", k, True, found.random[place[1:]], others[half.name])
    for k, labels in zip(design.ks, published.coordinates, strict=True):
        yield _Candidate(f"Coordinates{k}", "coordinates", k, False, labels, everyone)
    for label, labels in results.references.items():
        yield _Candidate(label, "reference", int(labels.max()) + 1, False, labels, everyone)


def score_people(
    people: Sequence[Person], positions: Sequence[int], seeds: np.ndarray, results: Results, compute: Compute
) -> pd.DataFrame:
    """A row for each of the people at these positions and each atlas, with the FIT_METRICS.

    A held-out row is the mean over the splits, on the atlas of the half that the person was not in.
    """
    candidates = sorted(_candidates(results), key=lambda candidate: candidate.k)
    names = pd.DataFrame([candidate[: len(_KEYS)] for candidate in candidates], columns=_KEYS)
    labels = compute.tensor(np.stack([candidate.labels for candidate in candidates]))
    ks = names["k"].to_numpy()

    def score(position: int) -> pd.DataFrame:
        rows = np.flatnonzero([candidate.audience[position] for candidate in candidates])
        person = unit_rows(people[position], seeds, compute)
        by_k = [(labels[compute.tensor(rows[ks[rows] == k])], int(k)) for k in np.unique(ks[rows])]
        scores = np.concatenate([fit_scores(person, own, k, compute) for own, k in by_k]).astype(float)
        table = names.iloc[rows].assign(**dict(zip(FIT_METRICS, scores.T, strict=True)))
        return table.groupby(_KEYS, sort=False).mean()

    tables = dict(zip((results.design.subjects[i] for i in positions), compute.blocks(score, positions), strict=True))
    return pd.concat(tables, names=["participant_id"]).reset_index()
