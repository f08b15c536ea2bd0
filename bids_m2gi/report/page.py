"""A page as one HTML file that needs no other, and no network."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache
from numbers import Real
from urllib.parse import quote

import jinja2
import pandas as pd

from bids_m2gi.release import __version__
from bids_m2gi.report.blocks import Block, Choice, Figure, Page

MAX_BYTES = 14_500_000
_URI_ESCAPES = (("%", "%25"), ("#", "%23"), ("'", "%27"), ('"', "'"), ("&", "%26"), ("<", "%3C"), (">", "%3E"))


def number(value: object) -> str:
    """A cell's text: counts in full, other numbers to three significant digits."""
    if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
        return "n/a"
    if not isinstance(value, Real) or isinstance(value, bool):
        return str(value)
    size = float(value)
    text = (
        f"{size:,.0f}" if size.is_integer() or abs(size) >= 100 else f"{size:{'#' * (abs(size) >= 0.1)}.3g}".rstrip(".")
    )
    return text.replace("-", "−", text.startswith("-"))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _data_uri(svg: str) -> str:
    """Percent-encoding is a quarter smaller than Base64. As an image, an SVG can run no script."""
    for sign, escaped in _URI_ESCAPES:
        svg = svg.replace(sign, escaped)
    return "data:image/svg+xml;charset=utf-8," + svg.replace("\n", " ")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bids_m2gi.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "data_uri": _data_uri, "url": quote}
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["is_numeric"] = pd.api.types.is_numeric_dtype
    return environment


def _figures(blocks: Iterable[Block], depth: int = 0) -> Iterator[tuple[int, Figure]]:
    """Each figure, after how far down its controls' lists it lies."""
    for block in blocks:
        if isinstance(block, Figure):
            yield depth, block
        elif isinstance(block, Choice):
            for place, option in enumerate(block.options.values()):
                yield from _figures(option, depth + place)


def render(page: Page, max_bytes: int = MAX_BYTES) -> str:
    """The HTML. Past `max_bytes`, the figures that lie deepest in the controls give way to links to their files."""
    template = _environment().get_template("page.html")
    html = template.render(page=page, version=__version__, linked=())
    excess, linked = len(html.encode()) - max_bytes, set()
    figures = _figures(block for section in page.sections for block in section.blocks)
    for _, figure in sorted(figures, key=lambda pair: (pair[0], len(pair[1].svg)), reverse=True):
        if excess > 0:
            linked.add(figure.file)
            excess -= len(figure.svg)
    return template.render(page=page, version=__version__, linked=linked) if linked else html
