"""Edges between regions' centres, seen through the brain from three sides."""

from __future__ import annotations

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from bids_m2gi.report.drawing import BLUE, INK, RED, WIDTH, drawn, legend, place

_VIEWS = {"From the side": (1, 2), "From behind": (0, 2), "From above": (0, 1)}
_LIMITS = np.array([[-82, 82], [-114, 82], [-76, 90]])


@drawn
def edges_on_brain(
    ends: np.ndarray, t: np.ndarray, centres: np.ndarray, brain: np.ndarray, affine: np.ndarray
) -> Figure:
    """`ends` (edges, 2, 3) and all regions' `centres` (regions, 3) are in mm; `brain` is the template's image."""
    spans, figure, left = np.ptp(_LIMITS, axis=1), Figure((WIDTH, 2.95)), 0.5
    scale = (WIDTH - 1.6) / spans[[1, 0, 0]].sum()
    widths = (np.abs(t) / np.abs(t).max()) ** 2 * (2.5 if len(t) < 20 else 1.5)
    for title, (across, up) in _VIEWS.items():
        axes = place(figure, left, 2.55 - scale * spans[up], scale * spans[across], scale * spans[up])
        left += scale * spans[across] + 0.52
        shadow = brain.mean(axis=3 - across - up).T
        along = [affine[axis, 3] + affine[axis, axis] * np.arange(brain.shape[axis]) for axis in (across, up)]
        levels = shadow.max() * np.array([0.03, 0.45, 0.7, 1.01])
        axes.contourf(*along, shadow, levels, colors=["#eef0f3", "#e5e8ec", "#dde1e6"])
        axes.contour(*along, shadow, levels[:1], colors=["#9aa3ad"], linewidths=0.6)
        axes.plot(*centres[:, [across, up]].T, ".", color="#aab1ba", markersize=1.8)
        colours = np.where(t > 0, RED, BLUE).tolist()
        axes.add_collection(
            LineCollection(list(ends[..., [across, up]]), colors=colours, linewidths=widths, alpha=0.75)
        )
        axes.plot(*np.unique(ends.reshape(-1, 3), axis=0)[:, [across, up]].T, "o", color=INK, markersize=2.2)
        names = ("x (mm; left to right)", "y (mm; back to front)", "z (mm)")
        axes.set(title=title, xlim=_LIMITS[across], ylim=_LIMITS[up], xlabel=names[across])
        axes.set_ylabel("xyz"[up] + " (mm)", labelpad=0)
        axes.locator_params(nbins=4)
    legend(figure, {"Higher in the group": {"color": RED}, "Lower in the group": {"color": BLUE}})
    return figure
