"""What both pages share: saving figures, linking tables to their files, and naming things."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bids_m2gi.dataset.derivative import read_description
from bids_m2gi.dataset.naming import sidecar_of, stem, view_entities, without
from bids_m2gi.dataset.records import Record, Records
from bids_m2gi.dataset.stored import read_stored_table
from bids_m2gi.dataset.subjects import StoredRun
from bids_m2gi.job import Run
from bids_m2gi.report.blocks import Figure, Notice, Table

MAX_WARNINGS = 12
_STATS = {
    "pearsoncorrelation": "Pearson",
    "partialcorrelation": "partial",
    "streamlinecount": "streamlines",
    "greymatterdifference": "grey matter",
}
_LABELS = ("cohort", "group", "view", "atlas", "node", "node_1", "node_2", "region", "source", "target", "name")
_TEXT = (*_LABELS, "network", "contrast", "density", "note", "participant_id")


@dataclass(frozen=True)
class Shelf:
    """The output folder, as one page uses it."""

    run: Run
    prefix: str
    """What the paths of the page's figures start with."""

    @property
    def root(self) -> Path:
        return self.run.out.root

    def read(self, file: Path | str) -> pd.DataFrame:
        """A table whose labels stay text, even where a group is called `1`."""
        return read_stored_table(self.root / file, _TEXT)

    def figure(self, name: str, svg: str, title: str, reading: str) -> Figure:
        """Save a figure, with its caption in its sidecar."""
        file = f"{self.prefix}{name}.svg"
        self.run.out.data(file, svg, {"Title": title, "Description": reading})
        return Figure(title, reading, svg, file)


def table(
    title: str, reading: str, rows: pd.DataFrame, columns: Mapping[str, str], *files: Path | str, **options: Any
) -> Table:
    """Those of the `columns` that hold something, under their headings."""
    shown = rows.reindex(columns=list(columns)).dropna(axis=1, how="all").infer_objects()
    if "view" in shown:
        shown["view"] = shown["view"].map(view_name, na_action="ignore")
    if "note" in shown:
        shown["note"] = shown["note"].fillna("")
    sources = [(Path(file).as_posix(), sidecar_of(Path(file)).as_posix()) for file in files]
    return Table(title, reading, shown.rename(columns=dict(columns)), sources, **options)


def view_name(view: str) -> str:
    """`Power264_pearsoncorrelation` as `Power264, Pearson`."""
    atlas, stat = view_entities(view).values()
    return f"{atlas}, {_STATS.get(stat, stat.removesuffix('difference'))}" if atlas else view.replace("cbt", "CBT")


def run_name(stored: StoredRun) -> str:
    return stem(without(stored.source, "sub", "space", "res", "cohort")) or "run"


def subject_records(records: Records, subject: str) -> list[Record]:
    """The jobs that made a subject's present networks, in the order in which they ran."""
    networks = records.get(f"{subject}/networks")
    if networks is None:
        return []
    runs = [record for name in networks.after if (record := records.get(name))]
    labels = {name.rpartition("/")[2] for name in networks.after} | {"anat"}
    raw = [record for record in records.under(f"{subject}/preprocess") if record.name.rpartition("/")[2] in labels]
    return [*raw, *runs, networks]


def group_of(contrast: str) -> str:
    """The label of the first group in `POAG - HC`."""
    return contrast.partition(" - ")[0]


def words(name: str) -> str:
    """`small_world` as `Small world`."""
    return name.replace("_", " ").capitalize()


def sentence(text: str, capital: bool = False) -> str:
    """With one full stop at its end."""
    text = text[:1].upper() + text[1:] if capital else text
    return text and text.rstrip(".") + "."


def input_description(run: Run) -> dict[str, Any]:
    return read_description(run.place.links["input"]) if "input" in run.place.links else {}


def provenance(run: Run, synthetic: bool) -> list[Notice]:
    """The notice that the subjects are not people, where they are not."""
    if synthetic or input_description(run).get("Simulated"):
        made = "synthetic: a model generated them" if synthetic else "simulated"
        return [Notice(f"These data are {made}. Nothing on this page is a finding about people.", "warning")]
    return []


def warnings(records: Iterable[Record]) -> list[Notice]:
    """Each distinct warning once."""
    texts = list(dict.fromkeys(text for record in records for text in record.warnings))
    if len(texts) > MAX_WARNINGS:
        texts[MAX_WARNINGS:] = [f"{len(texts) - MAX_WARNINGS:,} more warnings are in logs/m2gi.log."]
    return [Notice(f"Warning: {text}", "warning") for text in texts]
