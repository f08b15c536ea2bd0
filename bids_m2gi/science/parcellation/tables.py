"""A study's evaluation: every score in one long table, the stability maps, and the recommendations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_m2gi.science.parcellation.agreement import agreement, stability
from bids_m2gi.science.parcellation.choice import evidence, recommendation
from bids_m2gi.science.parcellation.design import atlas_label
from bids_m2gi.science.parcellation.layout import Layout, shape_scores
from bids_m2gi.science.parcellation.results import Results

FIT_METRICS = ("homogeneity", "weighted_homogeneity", "silhouette")
SCORE_COLUMNS = ("cohort", "atlas", "method", "k", "metric", "value", "sd", "note", "n")
Row = dict[str, Any]
_NO_MIRROR = "The seed mask has no voxels that mirror each other."
_NO_PAIRS = "The parcels have too few voxels."


@dataclass(frozen=True)
class Evaluation:
    scores: pd.DataFrame
    evidence: pd.DataFrame | None
    recommended: dict[str, dict[str, Any]]
    stability: dict[str, np.ndarray]
    """(seeds,) by the atlas's label, for the cohorts that were split."""


def evaluate(results: Results, layout: Layout, subject_scores: pd.DataFrame, absent: Mapping[str, str]) -> Evaluation:
    """`subject_scores` are those of `score_people`. `absent` says why each missing reference atlas is missing."""
    design, rows, maps = results.design, [], {}
    for cohort, method, k in design.atlases():
        label, labels = atlas_label(cohort, method, k), results.atlas(cohort, method, k)
        own = list(_atlas_rows(results, layout, cohort, method, k))
        if halves := design.resamples_of(cohort, "first", "second"):
            maps[label] = stability(labels, np.stack(results.of_resamples(halves, method, k)))
            own.append({"metric": "stability", "value": float(maps[label].mean()), "n": len(halves)})
        rows += [{"cohort": cohort, "atlas": label, "method": method, "k": k} | row for row in own]
    split = [cohort for cohort in design.cohorts if design.resamples_of(cohort, "first")]
    evidences = {cohort: evidence(design, cohort, subject_scores) for cohort in split}
    recommended = {cohort: recommendation(design, cohort, evidences.get(cohort)) for cohort in design.cohorts}
    for cohort, best in recommended.items():
        own = [*_fit_rows(results, cohort, subject_scores, cohort in split), *_absent_rows(absent)]
        own.append(best | {"metric": "recommended_k", "value": best["k"], "note": best["reason"]})
        rows += [{"cohort": cohort} | row for row in own]
    scores = pd.DataFrame(rows, columns=list(SCORE_COLUMNS)).astype({"k": "Int64", "n": "Int64", "value": float})
    scores = scores.sort_values(["cohort", "metric", "method", "k"], kind="stable", ignore_index=True)
    ari = scores[scores["metric"] == "ari"].set_index("atlas")["value"]
    table = pd.concat(evidences, ignore_index=True).assign(ari=lambda own: own["atlas"].map(ari)) if split else None
    return Evaluation(scores, table, recommended, maps)


def _summary(metric: str, values: Any, note: str | None = None, undefined: str = _NO_PAIRS) -> Row:
    known = np.asarray(values, dtype=float)
    known = known[~np.isnan(known)]
    if not len(known):
        return {"metric": metric, "note": undefined}
    sd = known.std(ddof=1) if len(known) > 1 else np.nan
    return {"metric": metric, "value": known.mean(), "sd": sd, "note": note, "n": len(known)}


def _summaries(draws: list[dict[str, float]], prefix: str = "", note: str | None = None) -> Iterator[Row]:
    return (_summary(prefix + metric, [draw[metric] for draw in draws], note, _NO_MIRROR) for metric in draws[0])


def _atlas_rows(results: Results, layout: Layout, cohort: str, method: str, k: int) -> Iterator[Row]:
    """What needs only labels: the shape of an atlas, and the agreement and shapes of its resamples."""
    design = results.design
    yield from _summaries([shape_scores(results.atlas(cohort, method, k), layout)])
    firsts, seconds = (design.resamples_of(cohort, part) for part in ("first", "second"))
    if not firsts:
        return
    pairs = zip(results.of_resamples(firsts, method, k), results.of_resamples(seconds, method, k), strict=True)
    yield from _summaries([agreement(*pair) for pair in pairs])
    if cohort in design.groups and sum(len(design.cohorts[group]) > 1 for group in design.groups) > 1:
        equal = design.resamples_of(cohort, "equal") or firsts
        shapes = [shape_scores(labels, layout) for labels in results.of_resamples(equal, method, k)]
        yield from _summaries(shapes, "equal_size_", f"Atlases of {len(equal[0].members)} subjects each.")


def _fit_rows(results: Results, cohort: str, subject_scores: pd.DataFrame, is_split: bool) -> Iterator[Row]:
    """The spread of a cohort's subjects' scores. Atlases that were not learnt from anyone are held out too."""
    design = results.design
    learnt_from = {atlas_label(*atlas) + end: atlas[0] for atlas in design.atlases() for end in ("", "Random")}
    own = subject_scores[subject_scores["participant_id"].isin([design.subjects[i] for i in design.cohorts[cohort]])]
    for (atlas, method, k, heldout), scores in own.groupby(["atlas", "method", "k", "heldout"]):
        source, note = learnt_from.get(atlas), None
        if source is None:
            prefixes = ["", "heldout_"] if is_split else [""]
        elif source == cohort:
            prefixes = ["heldout_" if heldout else ""]
        elif source in design.groups and cohort in design.groups:
            prefixes, note = ["transfer_"], f"Learnt from {source}, and scored on {cohort}."
        else:
            continue
        names = {"atlas": atlas, "method": method, "k": k}
        yield from (names | _summary(prefix + name, scores[name], note) for prefix in prefixes for name in FIT_METRICS)


def _absent_rows(absent: Mapping[str, str]) -> Iterator[Row]:
    for atlas, why in absent.items():
        yield from ({"atlas": atlas, "method": "reference", "metric": name, "note": why} for name in FIT_METRICS)
