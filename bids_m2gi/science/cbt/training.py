"""The trainer that both models share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from bids_m2gi.science.cbt import losses
from bids_m2gi.science.cbt.model import CbtModel
from bids_m2gi.science.cbt.sampling import clusters, draw
from bids_m2gi.science.cbt.views import Batch, Networks

TERMS = ("reconstruction", "topology", "centeredness")
IMPROVEMENT = 1e-4
"""The share by which the loss of the subjects set aside must fall for an epoch to count as better."""

History = list[dict[str, Any]]


class Adam:
    """torch's fused Adam, without `torch.optim.Optimizer`, whose first use imports the compiler for seconds."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        self.weights, self.learning_rate = list(weights), learning_rate
        self.state = [(torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self.weights]

    def descend(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.weights, allow_unused=True)
        used = [
            (w, g.contiguous(), *s)
            for w, g, s in zip(self.weights, gradients, self.state, strict=True)
            if g is not None
        ]
        weights, gradients_used, first, second, steps = map(list, zip(*used, strict=True))
        with torch.no_grad():
            adam(
                weights, gradients_used, first, second, [], steps, fused=True, amsgrad=False, maximize=False,
                beta1=0.9, beta2=0.999, lr=self.learning_rate, weight_decay=0.0, eps=1e-8,
            )  # fmt: skip


def batch_losses(model: CbtModel, batch: Batch, sampled: list[Tensor] | None) -> Tensor:
    """The three `TERMS` for each subject, (3, b). With no sampled embeddings, only the autoencoders run."""
    result = model(batch, autoencoders=sampled is None)
    terms = []
    for number, decoded in result.decoded:
        view, part, mask = model.views[number], batch[number], batch[number].mask()
        distance = losses.reconstruction(part.values, decoded, mask) / model.unit(view)
        terms.append(torch.stack([distance, losses.topology(part.values + view.mean, decoded + view.mean, mask)]))
    summed = torch.stack(terms).sum(0)
    central = torch.zeros_like(summed[0]) if sampled is None else losses.centeredness(result.cbts.mean(1), sampled)
    return torch.cat([summed, central[None]])


@torch.no_grad()
def sampled_embeddings(model: CbtModel, batch: Batch) -> list[Tensor]:
    """Each view's embeddings of the subjects who have that view."""
    return [z[part.seen.any(1)] for z, part in zip(model.eval().embed(batch), batch, strict=True)]


def train(
    model: CbtModel, subjects: Networks, aside: Networks, sampling: str, topology: bool, rng: np.random.Generator
) -> History:
    """Minimise reconstruction + 2 topology + 0.5 centeredness, and keep the best weights.

    The best are those with the lowest loss on the subjects set aside, whose centeredness is always measured against
    the same draw. It has a say only where the embeddings' scale is fixed: elsewhere, collapsing would win.

    Returns:
        A row for each epoch and set of subjects, with the mean of each loss; epoch 0 is the start.
    """
    schedule, history = model.schedule, []
    weights = torch.tensor([1, losses.TOPOLOGY_WEIGHT * topology, losses.CENTEREDNESS_WEIGHT], device=model.device)
    optimiser = Adam(model.parameters(), schedule.learning_rate)
    if not optimiser.weights:
        return []

    def run(epoch: int, which: str, sampled: list[Tensor] | None) -> Tensor:
        learning = which == "training"
        model.train(learning)
        means = torch.zeros_like(weights)
        for batch in subjects.batches(rng.permutation(len(subjects)), schedule.batch_size) if learning else aside:
            with torch.set_grad_enabled(learning):
                terms = batch_losses(model, batch, sampled)
            if learning:
                optimiser.descend(weights @ terms.mean(1))
            means += terms.detach().sum(1) / len(subjects if learning else aside)
        row = {"phase": "autoencoders" if sampled is None else "joint", "epoch": epoch, "subjects": which}
        history.append({**row, **dict(zip(TERMS, means.tolist(), strict=True)), "total": float(weights @ means)})
        return weights @ means if model.fixed_scale else weights[:2] @ means[:2]

    for epoch in range(1, schedule.autoencoder_epochs + 1):
        run(epoch, "training", None)
    labels = clusters(subjects, sampling, rng)
    yardstick = subjects.take(draw(labels, rng))
    best, best_epoch, kept = np.inf, 0, [w.detach().clone() for w in optimiser.weights]
    for epoch in range(schedule.epochs + 1):
        if epoch:
            run(epoch, "training", sampled_embeddings(model, subjects.take(draw(labels, rng))))
        loss = float(run(epoch, "validation", sampled_embeddings(model, yardstick)))
        if loss < best * (1 - IMPROVEMENT):
            best, best_epoch = loss, epoch
            _copy(optimiser.weights, kept)
        elif epoch - best_epoch >= schedule.patience:
            break
    _copy(kept, optimiser.weights)
    return [{**row, "kept": row["phase"] == "joint" and row["epoch"] == best_epoch} for row in history]


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
