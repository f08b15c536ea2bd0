"""What a page is made of. Every string is plain text, which the templates escape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

Tone = Literal["plain", "good", "warning", "bad"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Notice:
    """A line that stands out: a warning, or why something is absent."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Fact:
    """One answer at the top of a page."""

    question: str
    answer: str
    detail: str = ""
    tone: Tone = "plain"
    section: str | None = None
    """The anchor of the section that has more."""


@dataclass(frozen=True)
class Facts:
    facts: Sequence[Fact]


@dataclass(frozen=True)
class Figure:
    title: str
    reading: str
    """How to read it."""
    svg: str
    file: str
    """Where it is saved, from the page's folder."""


@dataclass(frozen=True)
class Table:
    title: str
    reading: str
    rows: pd.DataFrame
    files: Sequence[tuple[str, str]] = ()
    """The files that hold it in full, each with its JSON dictionary."""
    most: int = 30
    """The rows that the page shows."""
    folded: bool = False
    links: Mapping[str, str] = field(default_factory=dict)
    """The file that a cell of the first column leads to, by the cell's text."""


@dataclass(frozen=True)
class Choice:
    """Alternatives, of which a control shows one at a time."""

    label: str
    options: Mapping[str, Sequence[Block]]


@dataclass(frozen=True)
class Explorer:
    """The atlases, which the browser draws from `data`: see `explorer.py`."""

    data: Mapping[str, Any]


@dataclass(frozen=True)
class Bibliography:
    entries: Sequence[str]
    files: Sequence[str] = ()


Block = Text | Heading | Notice | Facts | Figure | Table | Choice | Explorer | Bibliography


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    notices: Sequence[Notice]
    sections: Sequence[Section]
