"""The figures' common style, their layout in inches, and their SVG.

Layouts are fixed and pyplot is not used: either would cost more than the drawing.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

Arguments = ParamSpec("Arguments")

WIDTH = 7.2
"""Inches: two columns of a journal."""
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442"),
)
"""Okabe and Ito's colours, which stay apart under each kind of colour blindness."""
INK, GREY, MISSING = "#1d2733", "#76808c", "#b9bec5"
MARKERS = "osD^vPX<>p*h"

_STYLE = {key: value for key, value in mpl.rcParamsDefault.items() if not key.startswith(("backend", "interactive"))}
_STYLE |= {
    "font.size": 7.5,
    "text.parse_math": False,  # a $ in a user's label is a $
    "svg.fonttype": "none",
    "svg.hashsalt": "m2gi",
    "image.interpolation": "none",
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2.5),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), 7),
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def drawn(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Make a function draw in m2gi's style, whatever the user's matplotlibrc says, and return its figure as SVG."""

    @wraps(draw)
    def as_svg(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # text stays text, in the reader's own fonts
            stream = io.StringIO()
            metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            draw(*arguments, **keywords).savefig(stream, format="svg", metadata=metadata)
        svg = stream.getvalue()
        svg = svg[svg.index("<svg") :]
        return _NOT_XML.sub(" ", re.sub(r"'DejaVu Sans',[^;\"]*", "Arial, Helvetica, sans-serif", svg))

    return as_svg


def place(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Axes at a position in inches from the figure's upper left corner."""
    across, down = figure.get_size_inches()
    return figure.add_axes((left / across, 1 - (top + height) / down, width / across, height / down))


def panels(
    count: int,
    columns: int,
    height: float | None = 1.5,
    margins: tuple[float, float, float, float] = (0.6, 0.3, 0.15, 0.45),
    head: float = 0.0,
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` equal panels, each square if `height` is None.

    Each has its `margins` (left, top, right, bottom), and `head` inches are kept at the top for a legend.
    """
    left, top, right, bottom = margins
    width = WIDTH / columns - left - right
    height = height or width
    pitch = top + height + bottom
    figure = Figure((WIDTH, head + pitch * -(-count // columns)))
    start = left + WIDTH / columns * max(columns - count, 0) / 2
    corners = [(start + WIDTH / columns * (i % columns), head + top + pitch * (i // columns)) for i in range(count)]
    axes = [place(figure, *corner, width, height) for corner in corners]
    for panel in axes:
        panel.locator_params(nbins=5)
    return figure, axes


def legend_height(entries: int) -> float:
    return 0.1 + 0.17 * -(-entries // 4)


def legend(figure: Figure, entries: Mapping[str, Mapping[str, Any]]) -> None:
    """A key across the top, from each entry's line properties."""
    handles = [Line2D([], [], **style) for style in entries.values()]
    figure.legend(handles, [short(label, 30) for label in entries], loc="upper center", ncols=4, borderaxespad=0.2)


def styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each label, so that neither alone has to tell them apart."""
    return {
        label: {"color": PALETTE[i % (len(PALETTE) - 1)], "marker": MARKERS[i % len(MARKERS)]}
        for i, label in enumerate(labels)
    }


def colours(name: str) -> Colormap:
    return mpl.colormaps[name].with_extremes(bad=MISSING)


def colour_bar(axes: Axes, name: str, limits: tuple[float, float], label: str, below: float = 0.42) -> None:
    """A scale, `below` inches under the axes. It is an image and three texts: a real one takes a second Axes."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    box, (across, down) = axes.get_position(), figure.get_size_inches()
    middle, half, top = (box.x0 + box.x1) / 2, min(0.3 * box.width, 0.7 / across), box.y0 - below / down
    strip = mpl.image.BboxImage(
        mpl.transforms.TransformedBbox(
            mpl.transforms.Bbox.from_extents(middle - half, top - 0.07 / down, middle + half, top), figure.transFigure
        ),
        cmap=name,
        interpolation="nearest",
    )
    strip.set_data(np.linspace(0, 1, 256)[None])
    figure.add_artist(strip)
    for side, limit, alignment in zip((-1, 1), limits, ("right", "left"), strict=True):
        text = f"{limit:.3g}".replace("-", "−") if abs(limit) < 1000 else f"{limit:,.0f}"
        figure.text(middle + side * (half + 0.04 / across), top - 0.07 / down, text, ha=alignment, size=7)
    figure.text(middle, top - 0.2 / down, label, ha="center", size=7)


def nothing(axes: Axes, text: str = "n/a") -> None:
    """Say in a panel why it is empty."""
    axes.text(0.5, 0.5, text, color=GREY, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def short(text: object, most: int = 24) -> str:
    text = str(text)
    return text if len(text) <= most else text[: most - 1] + "…"
