"""The paper's generator: noise with the template's distribution is averaged with the template, and decoded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.networks import edges, from_edges
from bids_m2gi.science.augment.views import Decoder, View


@dataclass(frozen=True)
class PaperSampler:
    """Draws around each group's universal CBT."""

    templates: np.ndarray
    """(groups, layers, r1, r1): each group's median CBT."""
    groups: np.ndarray
    """(n,): each training subject's group."""

    def order(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A donor lends nothing but its group, so any order will do."""
        return members

    def draw(
        self, views: Sequence[View], decode: Decoder, donors: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A subject in each donor's group. The noise is Gaussian, with the mean and SD of the layer's edges."""
        templates = self.templates[self.groups[donors]]
        weights = edges(templates)
        noise = rng.normal(weights.mean(axis=-1, keepdims=True), weights.std(axis=-1, keepdims=True), weights.shape)
        size = templates.shape[-1]
        cbts = from_edges((weights + noise) / 2, size) + templates * np.eye(size)
        decoded = decode(cbts.astype(np.float32))
        return {
            view.name: np.stack([view.form.nearest(matrix) for matrix in view.narrow(decoded[view.name]).astype(float)])
            for view in views
        }


def fit_paper(cbts: np.ndarray, groups: np.ndarray, pools: np.ndarray) -> PaperSampler:
    """`pools`, (groups, n), marks the subjects whose median is each group's template."""
    return PaperSampler(np.stack([np.median(cbts[pool], axis=0) for pool in pools]), groups)
