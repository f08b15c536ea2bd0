"""K-means from many starts at once, on points with few dimensions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_m2gi.science.parcellation.compute import inner

MOST_STEPS = 100
TOLERANCE = 1e-5  # of the total variance


@dataclass(frozen=True)
class Effort:
    """How hard K-means tries."""

    starts: int
    """In each batch."""
    rounds: int = 0
    """Further batches, which vary the best solution so far."""
    refined: int = 1
    """The solutions that go on to the exact steps."""
    from_ward: bool = False
    """Whether Ward's labels go with them."""


def search(points: Tensor, k: int, effort: Effort, rng: np.random.Generator) -> Tensor:
    """The best distinct solutions found, as labels (at most `effort.refined`, n), of centred float32 (n, d) points.

    The first batch starts from greedy k-means++. Each later one moves one centre of the best solution so far.
    """
    centres, explained = _lloyd(points, _kmeans_plus_plus(points, k, effort.starts, rng))
    for _ in range(effort.rounds):
        more = _lloyd(points, _relocated(points, centres[explained.argmax()], effort.starts, rng))
        centres, explained = torch.cat([centres, more[0]]), torch.cat([explained, more[1]])
    ranked, order = explained.sort(descending=True, stable=True)
    distinct = torch.cat([order[:1], order[1:][ranked[:-1] - ranked[1:] > TOLERANCE]])
    return _closeness(_with_ones(points), centres[distinct[: effort.refined]]).max(dim=1).indices


def _lloyd(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Lloyd's steps on (starts, k, d) centres. Also gives the share of the variance that each start explains."""
    rows = _with_ones(points)
    columns, variance = rows.T.contiguous(), points.square().sum().clamp(min=1e-30)
    explained = points.new_full((len(centres),), -np.inf)
    active = torch.arange(len(centres), device=points.device)
    for _ in range(MOST_STEPS):
        current = centres[active]
        closeness = _closeness(rows, current)
        closest = closeness.amax(dim=1, keepdim=True)
        totals = inner(closeness.eq_(closest).flatten(0, 1), columns).view(len(active), -1, rows.shape[1])
        counts = totals[..., -1:]
        centres[active] = torch.where(counts > 0, totals[..., :-1] / counts, current)
        share = 2 * closest.sum(dim=(1, 2)) / variance
        moving = share - explained[active] > TOLERANCE
        explained[active] = share
        active = active[moving]
        if not len(active):
            break
    return centres, explained


def _with_ones(points: Tensor) -> Tensor:
    return torch.cat([points, points.new_ones(len(points), 1)], dim=1)


def _closeness(rows: Tensor, centres: Tensor) -> Tensor:
    """`x·c − ‖c‖²/2`, (starts, k, n), which is largest for the nearest centre. `rows` end in a column of ones."""
    planes = torch.cat([centres, -0.5 * centres.square().sum(dim=2, keepdim=True)], dim=2)
    return inner(planes.flatten(0, 1), rows).view(*centres.shape[:2], -1)


def _kmeans_plus_plus(points: Tensor, k: int, starts: int, rng: np.random.Generator) -> Tensor:
    """(starts, k, d): each centre is the best of a few points drawn in proportion to their squared distance."""
    rows, lengths = _with_ones(points), points.square().sum(dim=1)
    each = torch.arange(starts, device=points.device)
    uniform = torch.as_tensor(rng.random((k, starts, 2 + int(np.log(k)))), device=points.device)
    chosen = [(uniform[0, :, 0] * len(points)).long()]
    closest = _closeness(rows, points[chosen[0]][:, None])[:, 0]
    for draws in uniform[1:]:
        drawn = _draw(lengths - 2 * closest, draws)
        trials = _closeness(rows, points[drawn]).clamp_(min=closest[:, None])
        best = trials.sum(dim=2).argmax(dim=1)
        chosen.append(drawn[each, best])
        closest = trials[each, best]
    return points[torch.stack(chosen, dim=1)]


def _relocated(points: Tensor, centres: Tensor, starts: int, rng: np.random.Generator) -> Tensor:
    """Copies of (k, d) centres, each with one of them moved to a point that is poorly served."""
    closest = _closeness(_with_ones(points), centres[None]).amax(dim=1)
    uniform = torch.as_tensor(rng.random((1, starts)), device=points.device)
    moved = torch.as_tensor(np.resize(rng.permutation(len(centres)), starts), device=points.device)
    copies = centres.repeat(starts, 1, 1)
    drawn = _draw(points.square().sum(dim=1) - 2 * closest, uniform)[0]
    copies[torch.arange(starts, device=points.device), moved] = points[drawn]
    return copies


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Indices (rows, draws) in proportion to each row of weights."""
    running = weights.clamp(min=0).cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(running, uniform * running[:, -1:]).clamp_(max=weights.shape[1] - 1)
