"""A subject's index: the one file through which the group level finds what the participant level made."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from bids_m2gi.dataset.files import read_json
from bids_m2gi.dataset.naming import Entities, person_file
from bids_m2gi.dataset.writing import Writer
from bids_m2gi.errors import DataError

FORMAT_VERSION = 1
Scope = Literal["brain", "learnt", "seed"]
"""Where a network's regions come from: a whole-brain atlas, a learnt one, or a reference one inside the seed mask."""


@dataclass(frozen=True)
class StoredNetwork:
    """A person's network of one view: their one run's, or the combination. Paths start at the output folder."""

    view: str
    matrix: str
    metrics: str | None = None
    regions: str | None = None
    """A table of the regions' `name`, and of `x`, `y`, `z` and `network` where those are known."""
    task: str | None = None
    """Of a functional network. Tasks that were pooled on request are joined by `+`."""
    scope: Scope = "brain"
    missing: list[str] = field(default_factory=list)
    """The regions that are n/a."""
    positions: int | None = None
    """The number of regions, if they are only numbered from 0: where one was dropped, all after it have shifted."""


SHIFTED = "their regions are only numbered and some are gone, so that nobody can tell which is which"


def shifted_networks(networks: Collection[StoredNetwork]) -> list[StoredNetwork]:
    """Of networks of one view, those whose regions cannot be matched with the others'."""
    most = max((network.positions or 0 for network in networks), default=0)
    return [network for network in networks if (network.positions or most) < most]


@dataclass(frozen=True)
class StoredRun:
    """A functional run, whether it was used or left out."""

    source: Entities
    task: str
    quality: dict[str, Any]
    """The columns of `qc.tsv`."""
    left_out: str | None = None
    weight: float = 1.0
    """Its share in the person's combination: the seconds kept, or the volumes where the TR is unknown."""
    voxels: str | None = None
    """The denoised series: float32 (the mask's voxels in C order, kept volumes)."""
    mask: str | None = None


@dataclass(frozen=True)
class SubjectIndex:
    subject: str
    """With `sub-`."""
    networks: list[StoredNetwork]
    runs: list[StoredRun] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """What must be the same in subjects who are pooled, by option name; also `space` and `preprocessing`."""
    synthetic: bool = False
    job: str | None = None
    """The job that wrote it, whose record says whether it is still current."""


def index_file(subject: str, desc: str | None = None) -> Path:
    return person_file(subject, "index.json", desc=desc)


def write_index(out: Writer, index: SubjectIndex, desc: str | None = None) -> None:
    """The group level's networks of a subject go in a second index, with `desc="learnt"`."""
    out.json(index_file(index.subject, desc), {"format_version": FORMAT_VERSION, **asdict(index)})


def read_index(path: Path) -> SubjectIndex:
    content = read_json(path)
    version = content.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(f"{path} has format {version}, and this m2gi reads up to {FORMAT_VERSION}. Upgrade m2gi.")
    try:
        networks = [StoredNetwork(**network) for network in content.pop("networks")]
        return SubjectIndex(networks=networks, runs=[StoredRun(**run) for run in content.pop("runs")], **content)
    except (KeyError, TypeError):
        raise DataError(f"{path} is damaged. Delete it, and run the level that made it again.") from None
