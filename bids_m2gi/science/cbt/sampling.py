"""The subjects whose embeddings a CBT is drawn towards: a few each epoch, from clusters or at random."""

from __future__ import annotations

import numpy as np
import torch
from scipy.cluster.hierarchy import cut_tree, ward
from scipy.cluster.vq import kmeans, vq

from bids_m2gi.science.cbt.gram import inner_products
from bids_m2gi.science.cbt.sizes import MOST_CLUSTERED
from bids_m2gi.science.cbt.views import Networks

SAMPLINGS = ("kmeans", "hierarchical", "random")
CLUSTERS = 2
DRAWN = 10


def clusters(subjects: Networks, sampling: str, rng: np.random.Generator) -> np.ndarray:
    """The cluster of each subject, or of the first `MOST_CLUSTERED`. `random` has one cluster.

    They are clustered by all edges, with each view in units of its spread.
    """
    if sampling == "random":
        return np.zeros(len(subjects), dtype=int)
    rows, views = subjects.rows[:MOST_CLUSTERED], subjects.cohort.views
    grams = (inner_products(view, views[view.name], rows, len(rows)) / view.spread**2 for view in subjects.views)
    values, vectors = torch.linalg.eigh(torch.as_tensor(sum(grams)))
    points = (vectors * values.clamp(min=0).sqrt()).cpu().numpy()  # as far apart as the subjects' edges
    if sampling == "hierarchical":
        return cut_tree(ward(points), CLUSTERS).ravel()
    return vq(points, kmeans(points, CLUSTERS, iter=10, rng=rng)[0])[0]


def draw(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`DRAWN` different subjects, taken from the clusters in turn for as long as each has any left."""
    order = rng.permutation(len(labels))
    turn = np.empty(len(labels), dtype=int)
    for label in np.unique(labels):
        members = labels[order] == label
        turn[members] = np.arange(members.sum())
    return order[np.argsort(turn, kind="stable")[:DRAWN]]
