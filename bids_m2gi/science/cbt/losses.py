"""The three losses of Cinar et al. (2022), for each subject of a batch. Missing edges count in none of them."""

from __future__ import annotations

import torch
from torch import Tensor

TOPOLOGY_WEIGHT = 2.0
CENTEREDNESS_WEIGHT = 0.5


def reconstruction(networks: Tensor, decoded: Tensor, mask: Tensor) -> Tensor:
    """‖X − X̂‖_F over the observed edges: (b, r, r) to (b,)."""
    return torch.linalg.vector_norm((decoded - networks) * mask, dim=(1, 2))


def strengths(networks: Tensor, mask: Tensor) -> Tensor:
    """P_i = Σ_j |X_ij| / Σ_ij |X_ij|, over the observed edges: (b, r, r) to (b, r)."""
    totals = (networks.abs() * mask).sum(-1)
    return totals / totals.sum(-1, keepdim=True).clamp(min=1e-20)


def topology(networks: Tensor, decoded: Tensor, mask: Tensor) -> Tensor:
    """‖P − P̂‖₁ between normalised node strengths: (b, r, r) to (b,)."""
    return (strengths(networks, mask) - strengths(decoded, mask)).abs().sum(-1)


def centeredness(cbts: Tensor, embeddings: list[Tensor]) -> Tensor:
    """Σ_v mean_n ‖C − Z_nv‖_F, from (b, r1, r1) CBTs and each view's (n, r1, r1) embeddings of sampled subjects."""
    distances = [
        torch.cdist(cbts.flatten(1), view.flatten(1), compute_mode="donot_use_mm_for_euclid_dist").mean(1)
        for view in embeddings
        if len(view)
    ]
    return torch.stack(distances).sum(0) if distances else cbts.new_zeros(len(cbts))
