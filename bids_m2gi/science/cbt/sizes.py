"""How large the models are, known from the views' sizes before anything is allocated."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import pairwise

from bids_m2gi.errors import UsageError

FEWEST_SUBJECTS = 10
HIDDEN_WIDTH = 1000
BYTES_A_WEIGHT = 20
"""Five float32 values: the weight, its gradient, Adam's two moments, and the best weight so far."""
WORKING_MB = 500
"""The libraries and the batches."""


def is_whole_brain(view: str) -> bool:
    """False for the atlases that cover only the seed mask: learnt ones, and reference ones cut to it."""
    return not re.search(r"((Kmeans|Ward)\d+|Seed)$", view.rpartition("_")[0])


def smallest(sizes: Mapping[str, int]) -> str:
    """The view that sets the CBT's size: the smallest of the whole-brain ones, if there are any."""
    return min([view for view in sizes if is_whole_brain(view)] or sizes, key=lambda view: sizes[view])


def triangle(size: int) -> int:
    """The number of edges between `size` nodes."""
    return size * (size - 1) // 2


def paper_widths(regions: int, size: int) -> list[int]:
    """The widths from a view's edges to its embedding: the self-mapper's one block, or an encoder's three."""
    edges = triangle(size)
    return [edges, edges] if regions == size else [triangle(regions), HIDDEN_WIDTH, edges, edges]


def paper_weights(sizes: Mapping[str, int]) -> int:
    """The weights of the paper's encoders, decoders and integrator, biases aside."""
    size = sizes[smallest(sizes)]
    coders = sum(a * b for regions in sizes.values() for a, b in pairwise(paper_widths(regions, size)))
    return 2 * coders + len(sizes) * triangle(size) ** 2


def check_paper_fits(sizes: Mapping[str, int], free_mb: float) -> None:
    """Refuse a paper's model that cannot be trained in `free_mb`."""
    weights = paper_weights(sizes)
    need = weights * BYTES_A_WEIGHT / 2**20 + WORKING_MB
    if need > free_mb:
        raise UsageError(
            f"The paper's model has {weights:,} weights for these views, and training it needs {need:,.0f} MB where "
            f"{free_mb:,.0f} MB are free. Use --cbt-model pooling, choose smaller views with --cbt-views, or give "
            "it more memory."
        )
