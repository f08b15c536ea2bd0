"""The inner products of a voxel matrix's rows, which are all that K-means and Ward need of it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from bids_m2gi.science.parcellation.compute import Compute, inner
from bids_m2gi.science.parcellation.sizes import PANEL, TILE, gram_entries, spans


class Gram:
    """`X Xᵀ` of a (seeds, targets) matrix with centred columns, summed over tiles of targets.

    Only the panels on and below the diagonal are kept, end to end in `values`. Those of disjoint sets of targets
    add up. With `precise`, float32 tiles are summed in float64, so that the order of summation does not show.
    """

    def __init__(self, n_seeds: int, compute: Compute, precise: bool) -> None:
        self.compute = compute
        self.values = compute.zeros(gram_entries(n_seeds), dtype=torch.float64 if precise else torch.float32)
        self.rows = spans(n_seeds, PANEL)
        pieces = self.values.split([(rows.stop - rows.start) * rows.stop for rows in self.rows])
        self.panels = [piece.view(-1, rows.stop) for piece, rows in zip(pieces, self.rows, strict=True)]

    def add(self, columns: Tensor, scales: Tensor | None = None) -> None:
        """Add (seeds, n) columns, each multiplied by its scale. They are overwritten. NaN becomes the column's mean."""
        for span in spans(columns.shape[1], TILE):
            tile = _centred(columns[:, span].contiguous())
            if scales is not None:
                tile.mul_(scales[span])
            self.compute.blocks(partial(self._add_panel, tile), reversed(range(len(self.rows))))

    def _add_panel(self, tile: Tensor, index: int) -> None:
        rows = self.rows[index]
        for columns in spans(rows.stop, 2 * PANEL if self.compute.on_cpu else rows.stop):
            self.panels[index][:, columns].add_(inner(tile[rows], tile[columns]))

    def diagonal(self) -> Tensor:
        return torch.cat([panel.diagonal(rows.start) for panel, rows in zip(self.panels, self.rows, strict=True)])

    def add_coordinates(self, coordinates: np.ndarray, weight: float) -> float:
        """Append (seeds, 3) coordinates so that they hold the share `weight` of the total variance.

        Returns their multiplier, `√(weight / (1 − weight) · ‖X‖² / ‖centred coordinates‖²)`.
        """
        centred = coordinates - coordinates.mean(axis=0)
        scale = float(np.sqrt(weight / (1 - weight) * float(self.diagonal().sum()) / np.square(centred).sum()))
        scaled = self.compute.tensor(centred * scale, self.values.dtype)
        for panel, rows in zip(self.panels, self.rows, strict=True):
            panel.addmm_(scaled[rows], scaled[: rows.stop].T)
        return scale

    def into_distances(self) -> Tensor:
        """The rows' squared distances `G_ii + G_jj − 2 G_ij`: float32 (seeds, seeds). This uses the Gram matrix up."""
        lengths = self.diagonal()
        distances = self.compute.zeros(len(lengths), len(lengths))
        for panel, rows in zip(self.panels, self.rows, strict=True):
            panel.mul_(-2).add_(lengths[rows, None]).add_(lengths[: rows.stop]).clamp_(min=0)
            panel[:, rows] = panel[:, rows].tril(-1) + panel[:, rows].tril(-1).T
            distances[rows, : rows.stop] = panel
            for columns in spans(rows.start, PANEL if self.compute.on_cpu else len(lengths)):
                distances[columns, rows] = panel[:, columns].T
        self.release()
        return distances

    def release(self) -> Tensor:
        """Hand over `values`, so that their memory is freed with the last use of them."""
        values, self.values, self.panels = self.values, self.values.new_empty(0), []
        return values


def _centred(tile: Tensor) -> Tensor:
    means = tile.mean(dim=0)
    if not means.isnan().any():
        return tile.sub_(means)
    return tile.sub_(tile.nanmean(dim=0)).nan_to_num_(0)
