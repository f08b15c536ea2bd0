"""The data from which `explorer.js` draws every atlas in the browser.

An atlas takes about a byte for each seed voxel, where a picture of it would take a hundred kilobytes.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_m2gi.report.atlases import Sheet, palette, stability_palette
from bids_m2gi.report.blocks import Explorer

METHODS = {"kmeans": "K-means", "ward": "Ward"}


@dataclass(frozen=True)
class Atlas:
    cohort: str
    method: str
    k: int
    labels: np.ndarray
    """Each seed voxel's parcel, from 1."""
    stability: np.ndarray | None
    """As `stability_values` gives it."""
    parcels: pd.DataFrame
    """Its `dseg.tsv`."""
    file: str
    """Where that lies."""

    @property
    def palette(self) -> np.ndarray:
        return palette(self.parcels["color"].tolist())


def _packed(values: np.ndarray) -> dict[str, Any]:
    kind = np.min_scalar_type(int(values.max(initial=0))).newbyteorder("<")
    data = zlib.compress(np.ascontiguousarray(values, kind).tobytes(), 6)
    return {"bytes": kind.itemsize, "data": base64.b64encode(data).decode()}


def _volume(values: np.ndarray, affine: np.ndarray) -> dict[str, Any]:
    """Of a grid of cubic voxels along the RAS axes."""
    return {"shape": values.shape, "origin": affine[:3, 3].tolist(), "step": affine[0, 0], "values": _packed(values)}


def _sheet(sheet: Sheet) -> dict[str, Any]:
    arrays = {"voxel": sheet.voxel, "grey": sheet.grey, "light": sheet.light * (sheet.voxel > 0)}
    labels = [(float(column), float(row), text) for column, row, text in sheet.labels]
    return {"shape": sheet.grey.shape, "labels": labels, **{name: _packed(array) for name, array in arrays.items()}}


def _atlas(atlas: Atlas) -> dict[str, Any]:
    parcels = atlas.parcels[["name", "volume", "x", "y", "z", "side", "brodmann"]].astype(object)
    return {
        "cohort": atlas.cohort,
        "method": atlas.method,
        "k": atlas.k,
        "file": atlas.file,
        "labels": _packed(atlas.labels),
        "stability": None if atlas.stability is None else _packed(atlas.stability),
        "parcels": parcels.where(parcels.notna(), "n/a").to_numpy().tolist(),
    }


def explorer(
    atlases: Mapping[str, Atlas],
    first: str,
    sheets: Sequence[Sheet],
    seeds: tuple[np.ndarray, np.ndarray],
    background: tuple[np.ndarray, np.ndarray],
) -> Explorer:
    """The atlas `first` is shown first. The seed mask and the `background` (bytes) each come with their affine."""
    return Explorer(
        {
            "first": first,
            "cohorts": list(dict.fromkeys(atlas.cohort for atlas in atlases.values())),
            "methods": METHODS,
            "ks": sorted({atlas.k for atlas in atlases.values()}),
            "has_stability": any(atlas.stability is not None for atlas in atlases.values()),
            "palettes": {
                "labels": max(atlases.values(), key=lambda atlas: atlas.k).palette.tolist(),
                "stability": stability_palette().tolist(),
            },
            "atlases": {label: _atlas(atlas) for label, atlas in atlases.items()},
            "sheets": [_sheet(sheet) for sheet in sheets],
            "seeds": _volume(*seeds),
            "background": _volume(*background),
        }
    )
