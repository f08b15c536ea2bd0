"""From the participants table to a design: who is compared with whom, and what is adjusted for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_m2gi.errors import DataError, Skipped, listing
from bids_m2gi.science.inference.model import FEWEST_PER_GROUP, Design, LinearModel, Nuisance

MOTION = "mean_fd"
LOG_MOTION = "log(mean_fd)"
CURVED = 0.1
"""The p-value under which log FD is added. It is lenient: a needless term costs little, and a missed one a bias."""

CONFOUNDED = 0.99
"""The share of the group variable's variance that the other terms may explain before there is no comparison."""

ENTANGLED = 0.8
"""The share above which the user is warned: the effect's variance is then five times what it could be."""


@dataclass(frozen=True)
class Comparison:
    """Each of several groups against one reference group.

    Attributes:
        rows: `(n,)`, the row numbers in the participants table of those who enter.
        groups: The groups other than the reference, one for each of the design's samples.
        covariates: The columns that are adjusted for, besides the site.
        left_out: The reason for each participant who does not enter.
    """

    design: Design
    rows: np.ndarray
    reference: str
    groups: list[str]
    covariates: list[str]
    site: str | None
    left_out: dict[str, str]
    warnings: list[str]

    @property
    def contrasts(self) -> list[str]:
        return [f"{group} - {self.reference}" for group in self.groups]

    def sides(self, contrast: int) -> dict[str, np.ndarray]:
        """Who, of `rows`, is on each side of a contrast: `group` and `reference`."""
        sample = self.design.samples[contrast]
        return {"group": sample & self.design.tested, "reference": sample & ~self.design.tested}


def comparison_of(
    participants: pd.DataFrame, reference: str, covariates: Sequence[str] = (), site: str | None = None
) -> Comparison:
    """The design for a table with `participant_id` and `group`, adjusted for these columns.

    Raises:
        Skipped: Where there are too few subjects.
        DataError: Where a column cannot be told from the group.
    """
    covariates = [name for name in dict.fromkeys(covariates) if name != site]
    reasons = _reasons_to_leave_out(participants, covariates + ([site] if site else []))
    rows = np.flatnonzero(reasons.isna())
    people = participants.iloc[rows]
    labels = people["group"].to_numpy(str)
    groups = sorted(set(labels.tolist()) - {reference})
    if reference not in labels or not groups:
        raise Skipped(
            f"the comparison needs the reference group ({reference}) and another, each with at least "
            f"{FEWEST_PER_GROUP} subjects who have all the covariates"
        )
    terms = {name: _encode(people[name]) for name in covariates}
    design = Design(
        tested=labels != reference,
        covariates=np.hstack([np.empty((len(rows), 0)), *terms.values()]),
        sites=pd.factorize(people[site])[0] if site else np.zeros(len(rows), int),
        samples=np.array([np.isin(labels, [group, reference]) for group in groups]),
    )
    if site:
        terms[site] = np.eye(design.sites.max() + 1)[design.sites]
    warnings = [
        _check_overlap(design, np.flatnonzero(sample), terms, f"{group} against {reference}")
        for group, sample in zip(groups, design.samples, strict=True)
    ]
    left_out = dict(zip(participants["participant_id"][reasons.notna()], reasons.dropna(), strict=True))
    return Comparison(design, rows, reference, groups, covariates, site, left_out, list(filter(None, warnings)))


def adjusted_comparison(
    participants: pd.DataFrame, reference: str, covariates: Sequence[str], site: str | None
) -> Comparison:
    """`comparison_of`, also adjusted for mean FD if most of the subjects in every group have one.

    FD is skewed and its effect is curved. Where the groups differ along that curve, a straight line would leave part
    of it in the group effect, so log FD is added. That choice does not look at the networks.
    """
    motion = motion_of(participants)
    participants = participants.assign(**{MOTION: motion, LOG_MOTION: np.log(motion.clip(lower=0.01))})
    known = participants[MOTION].notna().groupby(participants["group"]).mean()
    if MOTION in covariates or (known > 0.5).all():
        linear = comparison_of(participants, reference, [*covariates, MOTION], site)
        curved = LinearModel(linear.design, participants[[LOG_MOTION]].to_numpy()[linear.rows]).p < CURVED
        if curved.any():
            with suppress(Skipped, DataError):  # a few subjects cannot carry another term
                return comparison_of(participants, reference, [*linear.covariates, LOG_MOTION], site)
        return linear
    found = comparison_of(participants, reference, covariates, site)
    who = f"half or more of {listing(known.index[known <= 0.5])} have" if known.any() else "the subjects have"
    warning = (
        f"The comparison is not adjusted for head motion: {who} no framewise displacement, either from confounds "
        f"or in a {MOTION} column of the participants table."
    )
    return replace(found, warnings=[*found.warnings, warning])


def motion_of(participants: pd.DataFrame) -> pd.Series:
    """Each participant's mean framewise displacement, or NaN."""
    if MOTION not in participants:
        return pd.Series(np.nan, participants.index)
    return pd.to_numeric(participants[MOTION], errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)


def _reasons_to_leave_out(participants: pd.DataFrame, needed: list[str]) -> pd.Series:
    reasons = pd.Series(None, participants.index, object).mask(participants["group"].isna(), "no group")
    for name in needed:
        reasons = reasons.mask(reasons.isna() & participants[name].isna(), f"no value for {name}")
    groups = participants["group"].where(reasons.isna())
    too_small = groups.map(groups.value_counts()) < FEWEST_PER_GROUP
    return reasons.mask(too_small, f"their group has fewer than {FEWEST_PER_GROUP} subjects to compare")


def _encode(column: pd.Series) -> np.ndarray:
    """A column of numbers as `(n, 1)`, and one of categories as `(n, categories)` indicators."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float)[:, None]
    return pd.get_dummies(column.astype(str)).to_numpy(float)


def _explained(tested: np.ndarray, terms: list[np.ndarray]) -> float:
    """The share of the tested variable's variance that the terms explain."""
    design = replace(Design.unadjusted(tested), covariates=np.hstack([np.empty((len(tested), 0)), *terms]))
    return float(1 - Nuisance(design, np.arange(len(tested))).remove(tested).var() / tested.var())


def _check_overlap(design: Design, rows: np.ndarray, terms: dict[str, np.ndarray], contrast: str) -> str | None:
    """Refuse terms that stand in for the group, and return a warning for terms that nearly do."""
    tested = design.tested[rows].astype(float)

    def share(names: list[str]) -> float:
        return _explained(tested, [terms[name][rows] for name in names])

    def culprits(level: float) -> str:
        names = sorted(terms, key=lambda name: share([name]))
        for name in list(names):
            if share(others := [other for other in names if other != name]) > level:
                names = others
        return " together with ".join(f"'{name}'" for name in reversed(names))

    rank, explained = Nuisance(design, rows).rank, share(list(terms))
    if len(rows) < rank + 2 and not any(share([name]) > CONFOUNDED for name in terms):
        raise Skipped(f"{len(rows)} subjects are too few for a model of {contrast} with {rank + 1} terms")
    if explained > CONFOUNDED:
        raise DataError(
            f"In the participants table, {culprits(CONFOUNDED)} is confounded with the group: it explains "
            f"{explained:.0%} of who is in which ({contrast}), so no group effect can be told from it. "
            f"Choose subjects in whom the groups overlap, or drop it from --covariates or --site-column ({MOTION} "
            "always enters where it is known)."
        )
    if explained > ENTANGLED:
        return (
            f"{culprits(ENTANGLED)} explains most of who is in which group ({contrast}; {explained:.0%} with all the "
            "terms). The effects rest on few subjects or on extrapolation."
        )
    return None
