"""From people's time series to K-means and Ward labels, through Gram matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.science.parcellation.fisher import fisher_tiles
from bids_m2gi.science.parcellation.gram import Gram
from bids_m2gi.science.parcellation.kmeans import brisk, kmeans_labels, thorough
from bids_m2gi.science.parcellation.series import Person
from bids_m2gi.science.parcellation.ward import ward_labels


@dataclass(frozen=True)
class Clustering:
    """What is asked of the seed voxels, whose (seeds, 3) coordinates are in millimetres."""

    coordinates: np.ndarray
    ks: Sequence[int]
    spatial_weight: float
    seed: int


def gram_matrices(
    people: Sequence[Person],
    members: np.ndarray,
    seeds: np.ndarray,
    targets: np.ndarray,
    compute: Compute,
    *,
    precise: bool = True,
    scales: np.ndarray | None = None,
    keep: Callable[[slice, np.ndarray], None] | None = None,
) -> list[Gram]:
    """One Gram matrix for each row of `members`, boolean (averages, people).

    `scales` multiply the targets' columns. `keep` is shown each (averages, seeds, span) tile of the averages.
    """
    grams = [Gram(len(seeds), compute, precise) for _ in members]
    for span, tiles in fisher_tiles(people, members, seeds, targets, compute):
        if keep:
            keep(span, tiles.cpu().numpy())
        for gram, tile in zip(grams, tiles, strict=True):
            gram.add(tile, None if scales is None else compute.tensor(scales[span], torch.float32))
    return grams


def cluster(gram: Gram, clustering: Clustering, published: bool = True) -> tuple[np.ndarray, float]:
    """Labels from 0, (2, len(ks), seeds), by K-means and by Ward; and the coordinates' multiplier. Uses `gram` up."""
    scale = gram.add_coordinates(clustering.coordinates, clustering.spatial_weight)
    distances = gram.into_distances()
    ward = ward_labels(distances, clustering.ks, gram.compute)
    effort = thorough if published else brisk
    kmeans = kmeans_labels(distances, clustering.ks, ward, effort, clustering.seed, gram.compute)
    return np.stack([kmeans, ward]).astype(np.int16), scale
