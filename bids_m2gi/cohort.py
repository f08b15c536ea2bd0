"""Subjects' networks in memory, and what a view's name says about its networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bids_m2gi.errors import DataError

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
        regions = {}
        for view, matrices in self.views.items():
            names = self.regions.get(view) or [str(i + 1) for i in range(matrices.shape[-1])]
            expected = (len(self), len(names), len(names))
            if matrices.shape != expected:
                raise DataError(
                    f"The view {view} has the shape {matrices.shape}, where {expected} is expected. "
                    "Give one square matrix for each participant."
                )
            regions[view] = names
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
        rows = np.arange(len(self))[np.asarray(rows)] if len(rows) else np.arange(0)
        views = {view: matrices[rows] for view, matrices in self.views.items()}
        people = self.participants.astype({"group": "category"}) if "group" in self.participants else self.participants
        return replace(self, participants=people.iloc[rows].reset_index(drop=True), views=views)

    def to_pyg(self, view: str | None = None, density: float = 0.2) -> list[Any]:
        """One labelled torch-geometric graph for each subject."""
        from bids_m2gi.science.pyg import to_graphs

        return to_graphs(self, view, density)
