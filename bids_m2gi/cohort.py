"""Subjects' networks in memory, and what a view's name says about its networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bids_m2gi.errors import DataError, UsageError

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["correlation", "partial", "difference", "count"]
Modality = Literal["functional", "morphological", "structural"]

CORRELATIONS: tuple[Kind, ...] = ("correlation", "partial")
"""The kinds whose weights lie within ±1, with a diagonal of 1."""

EVERYONE = "all"
"""The label of the cohort that holds every subject."""


def kind_of(view: str) -> Kind:
    """What the weights of the view `<atlas>_<stat>` are. A `count` is any non-negative structural weight."""
    stat = view.rpartition("_")[2]
    if stat == "partialcorrelation":
        return "partial"
    if stat.endswith("correlation"):
        return "correlation"
    return "difference" if stat.endswith("difference") else "count"


def modality_of(view: str) -> Modality:
    """The kind of scan that a view comes from."""
    modalities: dict[Kind, Modality] = {"difference": "morphological", "count": "structural"}
    return modalities.get(kind_of(view), "functional")


def _stacked(view: str, matrices: Any, count: int) -> np.ndarray:
    try:
        stack = np.asarray(matrices)
    except ValueError:
        raise DataError(f"The matrices of the view {view} differ in size. Give a missing region as NaN.") from None
    if stack.ndim != 3 or stack.shape[:2] != (count, stack.shape[2]):
        raise DataError(
            f"The view {view} has the shape {stack.shape}, where ({count}, r, r) is expected. "
            "Give one square matrix for each participant."
        )
    return stack


def misfit(view: str, matrices: np.ndarray) -> str | None:
    """What is wrong, if a view's weights are not of the kind that its name says."""
    low, high = np.fmin.reduce(matrices, None, initial=0), np.fmax.reduce(matrices, None, initial=0)
    if kind_of(view) in CORRELATIONS:
        problem = f"The view {view} holds {max(low, high, key=abs):g}, which is no correlation. Give r, not Fisher's z."
        return problem if max(-low, high) > 1.001 else None
    return (
        f"The view {view} has negative weights. For correlations, end its name in 'correlation'." if low < 0 else None
    )


@dataclass(frozen=True)
class Cohort:
    """People and their networks.

    Attributes:
        participants: One row a person, with `participant_id`, and `group` where there are groups.
        views: `{<atlas>_<stat>: (subjects, r, r)}` symmetric matrices, in the order of `participants`. The diagonal
            is 1 for correlations and 0 otherwise. A missing region is NaN along its row and column, and a subject
            who lacks the view is NaN throughout.
        regions: The region names of each view; `1` to `r` where they are not given.
    """

    participants: pd.DataFrame
    views: dict[str, np.ndarray]
    regions: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.views, Mapping) or not hasattr(self.participants, "iloc"):
            raise UsageError("A Cohort takes a DataFrame of participants, and a dict of {<atlas>_<stat>: matrices}.")
        views = {view: _stacked(view, matrices, len(self)) for view, matrices in self.views.items()}
        regions = {view: list(map(str, self.regions.get(view, ()))) for view in views}
        for view, matrices in views.items():
            regions[view] = regions[view] or [str(i + 1) for i in range(matrices.shape[-1])]
            if len(regions[view]) != matrices.shape[-1]:
                raise DataError(f"The view {view} has {matrices.shape[-1]} regions, and {len(regions[view])} names.")
        object.__setattr__(self, "views", views)
        object.__setattr__(self, "regions", regions)

    def __len__(self) -> int:
        return len(self.participants)

    @property
    def groups(self) -> dict[str, np.ndarray]:
        """The row numbers of each group's members, by sorted label. Empty where there are no groups."""
        if "group" not in self.participants:
            return {}
        column = self.participants["group"]
        return {str(label): np.flatnonzero(column.isin([label])) for label in sorted(column.dropna().unique(), key=str)}

    @property
    def cohorts(self) -> dict[str, np.ndarray]:
        """The groups, and then everyone under `all`."""
        return {**self.groups, EVERYONE: np.arange(len(self))}

    def subset(self, rows: Sequence[int] | np.ndarray) -> Cohort:
        """The subjects at these row numbers, or under this Boolean mask. `group` keeps the whole's categories."""
        rows = self._row_numbers(rows)
        views = {view: matrices[rows] for view, matrices in self.views.items()}
        people = self.participants.astype({"group": "category"}) if "group" in self.participants else self.participants
        return replace(self, participants=people.iloc[rows].reset_index(drop=True), views=views)

    def _row_numbers(self, rows: Any) -> np.ndarray:
        index = self.participants.index
        if hasattr(rows, "reindex") and rows.dtype == bool and index.is_unique and set(rows.index) == set(index):
            rows = rows.reindex(index)  # as pandas would: the mask of a sorted table still means the same people
        chosen = np.asarray(rows)
        if chosen.dtype != bool and chosen.shape == (len(self),) and len(self) > 5 and set(chosen.tolist()) == {0, 1}:
            raise UsageError("subset was given a 0 or a 1 for each subject. For a mask, use .astype(bool).")
        try:
            return np.arange(len(self))[chosen].reshape(-1) if chosen.size else np.arange(0)
        except IndexError:
            raise UsageError(
                f"subset takes row numbers below {len(self)}, such as cohort.groups['HC'], or a Boolean mask of that "
                "length, such as cohort.participants['participant_id'].isin(ids)."
            ) from None

    def to_pyg(self, view: str | None = None, density: float = 0.2) -> list[Any]:
        """One labelled torch-geometric graph for each subject."""
        from bids_m2gi.science.pyg import to_graphs

        return to_graphs(self, view, density)


def as_cohort(given: object) -> Cohort:
    if not isinstance(given, Cohort):
        raise UsageError(f"A {type(given).__name__} is no Cohort. Use load_cohort(folder), or Cohort(table, views).")
    return given
