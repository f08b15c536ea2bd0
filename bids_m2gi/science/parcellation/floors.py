"""Atlases that know nothing of connectivity. A learnt atlas has to beat them."""

import numpy as np
import torch

from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.science.parcellation.layout import Layout
from bids_m2gi.science.parcellation.search import Effort, search


def coordinates_atlas(layout: Layout, k: int, seed: int, compute: Compute) -> np.ndarray:
    """K-means on the voxels' coordinates alone: labels from 0."""
    points = compute.tensor(layout.coordinates - layout.coordinates.mean(axis=0), torch.float32)
    return search(points, k, Effort(starts=10), np.random.default_rng([seed, k]))[0].cpu().numpy().astype(np.int16)


def random_atlas(layout: Layout, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random contiguous parcels with the given sizes: labels from 0.

    The mask is cut in two again and again, by planes that tend to cross each part's longer axes, so that parcels are
    compact. A scrap that a cut severs joins a parcel that it touches, which changes the sizes a little.
    """
    labels = np.empty(len(layout.coordinates), dtype=np.int16)
    parts = [(np.arange(len(labels)), rng.permutation(len(sizes)))]
    while parts:
        voxels, parcels = parts.pop()
        if len(parcels) == 1:
            labels[voxels] = parcels[0]
            continue
        near, far = np.array_split(parcels, 2)
        points = layout.coordinates.take(voxels, axis=0)
        points -= np.ones(len(points)) @ points / len(points)
        count = sizes[near].sum()
        order = voxels[np.argpartition(points @ (points.T @ points @ rng.standard_normal(3)), count)]
        parts += [(order[:count], near), (order[count:], far)]
    return _absorb_strays(labels, layout)


def _absorb_strays(labels: np.ndarray, layout: Layout) -> np.ndarray:
    """Grow the parcels' largest pieces over the others. A part of the mask that none of them reaches stays as it is."""
    stray = layout.strays(labels)
    near = layout.edges[:, stray[layout.edges[0]] | stray[layout.edges[1]]]
    source, target = np.concatenate([near, near[::-1]], axis=1)
    while (front := stray[target] & ~stray[source]).any():
        labels[target[front]] = labels[source[front]]
        stray[target[front]] = False
    return labels
