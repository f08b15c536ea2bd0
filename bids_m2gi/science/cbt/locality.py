"""Turning and ordering the CBT's nodes, which changes no reconstruction, so that they can be read."""

from __future__ import annotations

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment, quadratic_assignment
from torch import Tensor

from bids_m2gi.science.cbt.closed_form import polar

ROTATION_STEPS = 100


def local_rotation(stacked: Tensor) -> Tensor:
    """The rotation R, (r1, r1), that maximises Σ (U R)⁴ (quartimax), with each node's weights summing above 0.

    For an orthonormal U this is also varimax: each node gathers its weight on few regions.
    """
    rotation = torch.eye(stacked.shape[1], device=stacked.device)
    for _ in range(ROTATION_STEPS):
        rotation = polar(stacked.T @ (stacked @ rotation) ** 3)
    return rotation * torch.where((stacked @ rotation).sum(0) < 0, -1.0, 1.0)


def order_by_regions(pooling: Tensor) -> np.ndarray:
    """The order of nodes that gives node i the most weight on region i, for a square pooling."""
    return linear_sum_assignment(pooling.abs().cpu().numpy(), maximize=True)[1]


def order_by_pattern(network: Tensor, anchor: Tensor) -> np.ndarray:
    """The order of a network's nodes that brings it nearest to `anchor` (graph matching by the FAQ method)."""
    first, second = (matrix.double().cpu().numpy() for matrix in (anchor, network))
    options = {"maximize": True, "rng": np.random.default_rng(0)}
    return quadratic_assignment(first, second, options=options).col_ind
