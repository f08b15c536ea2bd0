"""The group level's outputs that are current, and why the others are absent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_m2gi.cohort import EVERYONE, modality_of
from bids_m2gi.config import GROUP_STEPS
from bids_m2gi.dataset.files import read_json
from bids_m2gi.dataset.naming import group_file
from bids_m2gi.dataset.records import Record
from bids_m2gi.dataset.stored import read_stored_matrix
from bids_m2gi.dataset.study import Study
from bids_m2gi.errors import listing
from bids_m2gi.report.blocks import Fact, Notice
from bids_m2gi.report.drawing import styles
from bids_m2gi.report.matrices import Matrix, Order, Scale, modules, order_of, signed_scale
from bids_m2gi.steps.averages import average_file
from bids_m2gi.steps.reports.shelf import Shelf, sentence

MAX_GROUPS = 6
MAX_VIEWS = 8
_MANY_REGIONS = 50


class Findings(Shelf):
    """A file counts only if a job that is still current wrote it."""

    @property
    def study(self) -> Study:
        return self.run.study

    @cached_property
    def records(self) -> dict[str, list[Record]]:
        return {step: self.run.records.under(f"group/{step}") for step in GROUP_STEPS}

    @cached_property
    def current(self) -> dict[str, list[Record]]:
        names = self.run.records.current(record.name for records in self.records.values() for record in records)
        return {step: [record for record in records if record.name in names] for step, records in self.records.items()}

    @cached_property
    def _files(self) -> set[str]:
        return {file for records in self.current.values() for record in records for file in record.files}

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return {}

    @cached_property
    def _regions(self) -> dict[str, pd.DataFrame | None]:
        return {}

    def has(self, file: Path | str) -> bool:
        return Path(file).as_posix() in self._files

    def table(self, name: str) -> pd.DataFrame | None:
        """`group/<name>.tsv`."""
        file = group_file(f"{name}.tsv")
        if name not in self._tables and self.has(file):
            self._tables[name] = self.read(file)
        return self._tables.get(name)

    def sidecar(self, name: str) -> dict[str, Any]:
        file = group_file(f"{name}.json")
        return read_json(self.root / file) if self.has(file) else {}

    def absence(self, step: str) -> Notice | None:
        """Why a step, or a part of it, has no results."""
        records = self.records[step]
        if not records:
            return Notice(f"The step {step} was not run: it was not among --steps.")
        if failed := [record for record in records if record.state == "failed"]:
            return Notice(f"The step {step} failed: {sentence(failed[0].message)}", "bad")
        if len(self.current[step]) < len(records):
            remedy = f"Run the group level with --steps {step}."
            return Notice(f"The step {step} is out of date: its inputs have changed since it ran. {remedy}", "warning")
        if skipped := [record for record in records if record.state == "skipped"]:
            whole = "The step" if len(skipped) == len(records) else "Part of the step"
            return Notice(f"{whole} {step} was skipped: {sentence(skipped[0].message)}")
        return None

    def unanswered(self, question: str, step: str, section: str) -> Fact:
        """The summary's answer where a step has none."""
        notice = self.absence(step) or Notice("")
        answer = {"bad": "Failed", "warning": "Out of date"}.get(
            notice.tone, "Skipped" if self.records[step] else "Not run"
        )
        cause = notice.text.partition(": ")[2] if notice.tone == "plain" else "the reason is at the top of the page"
        return Fact(question, answer, sentence(cause, capital=True), notice.tone, section)

    def notes(self, step: str) -> Iterator[Notice]:
        """What a step remarked on, other than the machine that it ran on."""
        texts = dict.fromkeys(note for record in self.current[step] for note in record.notes)
        return (Notice(text) for text in texts if not text.startswith("--device"))

    @cached_property
    def reference(self) -> str | None:
        stated = (self.sidecar(name).get("ReferenceGroup") for name in ("comparison", "deviation"))
        groups = [name for name in self.study.cohorts if name != EVERYONE]
        found = next((name for name in stated if name in groups), None)
        return found or (usual[0] if len(groups) > 1 and (usual := self.study.reference_group(None)) else None)

    @cached_property
    def groups(self) -> list[str]:
        """Those that figures show, with the reference last; or `all` where there are no groups to set side by side."""
        others = [name for name in self.study.cohorts if name not in (EVERYONE, self.reference)]
        return [*others[: MAX_GROUPS - 1], self.reference] if self.reference else [EVERYONE]

    @property
    def cohorts(self) -> list[str]:
        """Those of a control: everyone first."""
        return list(dict.fromkeys([EVERYONE, *self.groups]))

    @property
    def key(self) -> dict[str, dict[str, Any]]:
        """Each cohort's colour and marker, the same in every figure."""
        return styles(list(self.study.cohorts) if self.reference else [EVERYONE])

    def pages(self, subjects: Iterable[str]) -> dict[str, str]:
        """The pages of those of these subjects who have one."""
        return {subject: f"{subject}.html" for subject in subjects if (self.root / f"{subject}.html").exists()}

    def order(self, view: str, names: Sequence[str]) -> Order:
        """By the atlas's networks; or else, for a large functional view, by the modules of everyone's average."""
        if view not in self._regions:
            regions = self.study.regions(view) if view in self.study.networks else None
            unnamed = regions is None or "network" not in regions or regions["network"].isna().all()
            if unnamed and len(names) >= _MANY_REGIONS and modality_of(view) == "functional":
                stored, mean = self.matrices({EVERYONE: average_file(EVERYONE, view)})
                regions = modules(stored, mean[EVERYONE]) if mean else None
            self._regions[view] = regions
        return order_of(names, self._regions[view])

    def matrices(self, files: Mapping[str, Path]) -> tuple[list[str], dict[str, np.ndarray]]:
        """The regions, and the matrices of those of these files that are current."""
        stored = {name: read_stored_matrix(self.root / file) for name, file in files.items() if self.has(file)}
        return next((names for names, _ in stored.values()), []), {name: pair[1] for name, pair in stored.items()}

    def side_by_side(
        self, own: Mapping[str, np.ndarray], order: Order, scale: Scale, diagonal: bool = False
    ) -> list[Matrix]:
        """The groups' matrices, and then each one's difference from the reference."""
        shown = [Matrix(name, values, order, scale, diagonal) for name, values in own.items()]
        if (base := self.reference) and base in own and len(own) > 1:
            differences = {f"{name} − {base}": own[name] - own[base] for name in own if name != base}
            signed = signed_scale(list(differences.values()), "Difference")
            shown += [Matrix(name, values, order, signed, diagonal) for name, values in differences.items()]
        return shown


def first_views(views: list[str]) -> tuple[list[str], list[Notice]]:
    """The views that get figures, and a line about any others."""
    others = views[MAX_VIEWS:]
    return views[:MAX_VIEWS], [Notice(f"These views are only in the files: {listing(others)}.")] if others else []


def evenly(items: Sequence[Any], most: int, keep: Sequence[Any] = ()) -> list[Any]:
    """At most `most` of the items, spread from the first to the last, and also those to `keep`."""
    places = set(np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int).tolist())
    return [item for place, item in enumerate(items) if place in places or item in keep]
