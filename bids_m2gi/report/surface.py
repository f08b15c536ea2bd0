"""The inflated cortex from the side, drawn once as the point and the light of each pixel.

Any number of atlases are then painted by look-up, where a 3D plot would take seconds for each.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from bids_m2gi.report.slices import NOWHERE, Mosaic

Hemisphere = Mapping[str, np.ndarray]
"""`faces`, and each vertex's `inflated`, `white` and `pial` position and sulcal `depth`."""
_THINNEST = 0.5  # mm; the medial wall is no cortex, and has no thickness
_LIGHT = np.array([0.9, -0.15, 0.41])  # towards the viewer, to the right, up


def _normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first, second, third = vertices[faces.T]
    normals = np.zeros_like(vertices)
    np.add.at(normals, faces, np.cross(second - first, third - first)[:, None])
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def _visible(vertices: np.ndarray, flat: np.ndarray, faces: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The face that each pixel shows, or −1: the near ones are painted over the far ones."""
    first, second, third = vertices[faces.T]
    facing = np.flatnonzero(np.cross(second - first, third - first)[:, 0] > 1e-6)
    facing = facing[np.argsort(first[facing, 0], kind="stable")]
    image = Image.new("I", size, -1)
    pen = ImageDraw.Draw(image)
    for face, corners in zip(facing.tolist(), flat[faces[facing]].round().reshape(-1, 6).tolist(), strict=True):
        pen.polygon(corners, fill=face)
    return np.asarray(image)


def _view(mesh: Hemisphere, side: int, size: tuple[int, int]) -> np.ndarray:
    """(rows, columns, 5) from the right (`side` 1) or the left (−1): the mid-thickness point, light and depth."""
    vertices = mesh["inflated"].astype(float) * [side, side, 1]
    vertices -= (vertices.min(axis=0) + vertices.max(axis=0)) / 2
    scale = 0.95 * min(np.array(size) / np.ptp(vertices[:, 1:], axis=0))
    flat = vertices[:, 1:] * [scale, -scale] + np.array(size) / 2
    shown = _visible(vertices, flat, mesh["faces"], size)
    rows, columns = np.nonzero(shown >= 0)
    corners = mesh["faces"][shown[rows, columns]]
    rays = flat[corners] - np.column_stack([columns, rows])[:, None]
    after, before = np.roll(rays, -1, axis=1), np.roll(rays, 1, axis=1)
    weights = (before[..., 0] * after[..., 1] - before[..., 1] * after[..., 0]).clip(1e-9)  # the opposite areas
    light = 0.5 + 0.5 * (_normals(vertices, mesh["faces"]) @ _LIGHT).clip(0)
    is_cortex = np.linalg.norm(mesh["pial"] - mesh["white"], axis=1, keepdims=True) > _THINNEST
    middle = np.where(is_cortex, (mesh["white"] + mesh["pial"]) / 2, NOWHERE)
    values = np.column_stack([middle, light, mesh["depth"]])
    view = np.full((*shown.shape, 5), [NOWHERE, NOWHERE, NOWHERE, 1, np.nan], np.float32)
    view[rows, columns] = np.einsum("pc,pcv->pv", weights / weights.sum(axis=1, keepdims=True), values[corners])
    return view


def cortex(left: Hemisphere, right: Hemisphere, width: int) -> tuple[Mosaic, np.ndarray, np.ndarray]:
    """Lateral views above medial ones: the pixels' points, their grey without a parcel, and the light on a parcel."""
    size = (width // 2, width // 3)
    rows = [[_view(left, -1, size), _view(right, 1, size)], [_view(left, 1, size), _view(right, -1, size)]]
    views = np.concatenate([np.concatenate(row, axis=1) for row in rows])
    light, depth = views[..., 3], views[..., 4]
    folds = np.nan_to_num(0.5 + 0.5 * np.tanh(4 * depth))
    grey = np.where(np.isnan(depth), 1, light * (0.93 - 0.2 * folds))
    labels = [(width * share, width / 25, name) for share, name in ((0.03, "L"), (0.97, "R"))]
    return Mosaic(views[..., :3], labels), grey, light * (1 - 0.1 * folds)
