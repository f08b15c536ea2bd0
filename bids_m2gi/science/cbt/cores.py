"""The least-squares core that the views of one modality share, and the closed-form fit of their poolings.

With x_v a subject's centred and weighted network in view v, and U_v that view's (r_v, r1) pooling, the core K
minimises Σ_v ‖x_v − U_v K U_vᵀ‖², so that

    Σ_v G_v K G_v = Σ_v U_vᵀ x_v U_v,        G_v = U_vᵀ U_v.

For one view with an orthonormal pooling that is K = Uᵀ x U.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor

from bids_m2gi.science.cbt.views import Batch

RIDGE = 1e-3
"""Keeps the entries that no view observes at the mean. The equations' largest eigenvalue is at most 1."""
MISSING_WEIGHT = 0.1
"""A missing edge counts as the training mean with this weight, so that little evidence is not extrapolated far."""
SOLVER_STEPS = 12
ALIGNMENT_STEPS = 10
ALTERNATIONS = 12
START_BATCHES = 4

Operator = Callable[[Tensor], Tensor]


def orthonormal(poolings: Sequence[Tensor]) -> list[Tensor]:
    """Poolings with the same span and Σ_v G_v = I."""
    gram = torch.stack([pooling.T @ pooling for pooling in poolings]).sum(0)
    factor = torch.linalg.cholesky(gram + 1e-6 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device))
    return [torch.linalg.solve_triangular(factor.T, pooling, upper=True, left=False) for pooling in poolings]


def normal_operator(poolings: Sequence[Tensor], batch: Batch | None = None) -> Operator:
    """K ↦ Σ_v G_v K G_v, where each subject's G_v is summed over the regions that the subject has."""
    grams = []
    for number, pooling in enumerate(poolings):
        whole = pooling.T @ pooling
        if batch is None or batch[number].complete:
            grams.append(whole)
        else:
            observed = (pooling.T * batch[number].seen[:, None, :]) @ pooling
            grams += [MISSING_WEIGHT**0.5 * whole, (1 - MISSING_WEIGHT) ** 0.5 * observed]
    return lambda cores: sum(((cores @ gram).mT @ gram for gram in grams), RIDGE * cores)


@torch.no_grad()
def conjugate_gradients(operator: Operator, target: Tensor) -> Tensor:
    """The symmetric K, (b, r1, r1), with operator(K) = target, for each subject apart."""
    residual = direction = (target + target.mT) / 2
    solution = torch.zeros_like(residual)
    error = residual.square().sum((1, 2), keepdim=True)
    floor = 1e-12 * error + 1e-30
    for _ in range(SOLVER_STEPS):
        image = operator(direction)
        step = error / ((direction * image).sum((1, 2), keepdim=True) + floor)
        solution = solution.addcmul_(step, direction)
        residual = residual.addcmul(step, image, value=-1)
        previous, error = error, residual.square().sum((1, 2), keepdim=True)
        direction = residual.addcmul(error / (previous + floor), direction)
    return (solution + solution.mT) / 2


def solve(operator: Operator, target: Tensor) -> Tensor:
    """As `conjugate_gradients`, with the gradient of the exact solution (by implicit differentiation)."""
    solution = conjugate_gradients(operator, target)
    if not target.requires_grad:
        return solution
    residual = target - operator(solution)
    residual.register_hook(lambda gradient: conjugate_gradients(operator, gradient))
    return solution + (residual - residual.detach())


def pool(pooling: Tensor, networks: Tensor) -> Tensor:
    """Uᵀ X U for symmetric X: (b, r, r) to (b, r1, r1)."""
    return (networks @ pooling).mT @ pooling


def polar(matrix: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns, or rows if those are fewer."""
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def summed_products(left: Tensor, right: Tensor) -> Tensor:
    """Σ_s left_s right_s over the first axis."""
    return left.mT.flatten(0, 1).T @ right.flatten(0, 1)


def eigen_start(batches: Iterable[Batch], size: int) -> list[Tensor]:
    """Each view's leading eigenvectors of Σ_s x_s², turned so that its cores agree with the largest view's."""
    views = list(zip(*islice(batches, START_BATCHES), strict=True))
    bases, cores = [], []
    for parts in views:
        scatter = torch.stack([summed_products(part.values, part.values) for part in parts]).sum(0)
        bases.append(torch.linalg.eigh(scatter).eigenvectors.flip(1)[:, :size])
        cores.append(torch.cat([pool(bases[-1], part.values) for part in parts]))
    largest = max(range(len(bases)), key=lambda number: len(bases[number]))
    for number in set(range(len(bases))) - {largest}:
        turn = cores[number][:, :, 0].T @ cores[largest][:, :, 0]  # the leading components are taken to agree
        for _ in range(ALIGNMENT_STEPS):
            turn = summed_products(cores[number] @ (turn / turn.norm().clamp(min=1e-30)), cores[largest])
            turn = polar(turn)
        bases[number] = bases[number] @ turn
    return orthonormal(bases)


def alternate(poolings: list[Tensor], batches: Iterable[Batch], weights: Sequence[Tensor]) -> list[Tensor]:
    """One round of alternating least squares: the cores, then U_v ← (Σ x U K)(Σ K G K)⁻¹, taken half way."""
    crossed = [torch.zeros_like(pooling) for pooling in poolings]
    squared = [torch.zeros_like(pooling.T @ pooling) for pooling in poolings]
    for batch in batches:
        halves = [part.values @ (weight * u) for part, weight, u in zip(batch, weights, poolings, strict=True)]
        target = torch.stack([half.mT @ u for half, u in zip(halves, poolings, strict=True)]).sum(0)
        cores = conjugate_gradients(normal_operator(poolings, batch), target)
        for number, (part, u) in enumerate(zip(batch, poolings, strict=True)):
            spread = cores @ u.T
            if not part.complete:  # a missing edge is filled with its reconstruction
                masked = spread * part.seen[:, None, :]
                halves[number] += spread.mT @ (u.T @ u) - masked.mT @ ((u.T * part.seen[:, None, :]) @ u)
            crossed[number] += summed_products(halves[number], cores)
            squared[number] += summed_products(cores @ (u.T @ u), cores)
    moved = []
    for u, cross, square in zip(poolings, crossed, squared, strict=True):
        damping = 1e-5 * square.diagonal().mean() + 1e-20
        square = square + damping * torch.eye(len(square), device=square.device)
        moved.append((u + torch.linalg.solve(square, cross + damping * u, left=False)) / 2)
    return orthonormal(moved)
