"""What is said of each parcel of an atlas, and a person's series on it."""

import colorsys

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bids_m2gi.science.parcellation.layout import Layout

# Okabe and Ito's colours, then some of Tol's: both sets stay apart under colour blindness.
_FIRST_COLOURS = "0072b2 e69f00 009e73 cc79a7 56b4e9 d55e00 f0e442 332288 882255 999933 44aa99 aa4499".split()  # noqa: SIM905
ONE_SIDED = 0.8


def colour(index: int) -> str:
    """The colour of the parcel numbered `index`, from 1, in every atlas."""
    if index <= len(_FIRST_COLOURS):
        return f"#{_FIRST_COLOURS[index - 1]}"
    rgb = colorsys.hls_to_rgb(index * 0.618034 % 1, (0.35, 0.5, 0.68)[index % 3], 0.65)
    return "#" + bytes(round(255 * value) for value in rgb).hex()


def parcel_names(k: int) -> list[str]:
    return [f"parcel{index}" for index in range(1, k + 1)]


def describe(labels: np.ndarray, layout: Layout, areas: np.ndarray | None) -> pd.DataFrame:
    """A row for each parcel of labels from 0. `areas` holds each voxel's Brodmann area or 0, where those are known."""
    k, sizes = int(labels.max()) + 1, np.bincount(labels)
    coordinates, voxel_volume = layout.coordinates, abs(np.linalg.det(layout.affine))
    table = pd.DataFrame({"index": range(1, k + 1), "name": parcel_names(k)})
    table = table.assign(color=table["index"].map(colour), n_voxels=sizes, volume=(sizes * voxel_volume).round(1))
    table[["x", "y", "z"]] = np.transpose([np.bincount(labels, axis) / sizes for axis in coordinates.T]).round(1)
    left = np.bincount(labels, (1 - np.sign(coordinates[:, 0])) / 2) / sizes
    table["side"] = np.select([left >= ONE_SIDED, left <= 1 - ONE_SIDED], ["left", "right"], "bilateral")
    table["left_share"] = left.round(3)
    table["brodmann"] = None if areas is None else [_make_up(areas[labels == parcel]) for parcel in range(k)]
    return table


def _make_up(areas: np.ndarray) -> str:
    """As in `BA17 62%, BA18 38%`, without the areas under half a percent."""
    shares = np.bincount(areas) / len(areas)
    order = np.argsort(-shares, kind="stable")
    return ", ".join(f"{f'BA{area}' if area else 'none'} {shares[area]:.0%}" for area in order if shares[area] > 0.005)


def parcel_series(
    rows: np.ndarray, present: np.ndarray, labels: np.ndarray, min_coverage: float
) -> tuple[np.ndarray, np.ndarray]:
    """The parcels' mean series (volumes, k) of (voxels, volumes) rows, and the share of each parcel that is present.

    −1 is outside the atlas. A parcel below `min_coverage` is NaN.
    """
    sizes = np.bincount(labels[labels >= 0])
    used = np.flatnonzero(present & (labels >= 0))
    counts = np.bincount(labels[used], minlength=len(sizes))
    means = csr_array((1 / counts[labels[used]], (labels[used], used)), shape=(len(sizes), len(labels))) @ rows
    means[(counts == 0) | (counts < min_coverage * sizes)] = np.nan
    return means.T, counts / sizes
