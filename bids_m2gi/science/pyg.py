"""A cohort as torch-geometric graphs."""

from __future__ import annotations

import numpy as np
import torch
from torch_geometric.data import Data

from bids_m2gi.cohort import Cohort, kind_of, modality_of
from bids_m2gi.errors import UsageError, suggest
from bids_m2gi.science.graphs.weights import graph_weights, regions_present

UNLABELLED = -1


def default_view(cohort: Cohort) -> str:
    """The functional view with the most regions; failing that, any view with the most."""
    if not cohort.views:
        raise UsageError("The cohort has no views, so it has no graphs. Load it with at least one.")
    return max(sorted(cohort.views), key=lambda view: (modality_of(view) == "functional", len(cohort.regions[view])))


def to_graphs(cohort: Cohort, view: str | None = None, density: float = 0.2) -> list[Data]:
    """One graph for each subject, in the cohort's order, from one view.

    Each graph has:
        x: (r, r), each region's row of the whole matrix, with 0 where it is missing.
        edge_index, edge_weight: the strongest `density` of the edges, both ways, as in the subjects' GraphML files.
        edge_attr: `edge_weight` as a column.
        present: (r,), False for a missing region, and throughout for a subject who lacks the view.
        y: (1,), the group's place among the sorted groups, or −1 without a group.
        participant_id, group, view_name, synthetic.
    """
    view = default_view(cohort) if view is None else view
    if view not in cohort.views:
        raise UsageError(f"The cohort has no view '{view}'. {suggest(view, cohort.views)}")
    if not 0 < density <= 1:
        raise UsageError(f"The density is {density}. Give the share of edges to keep, above 0 and up to 1.")
    numbers = {label: number for number, label in enumerate(_all_groups(cohort))}
    graphs = []
    for person, matrix in zip(cohort.participants.to_dict("records"), cohort.views[view], strict=True):
        weights = torch.as_tensor(graph_weights(matrix, kind_of(view), density), dtype=torch.float32)
        index = weights.nonzero().T.contiguous()
        kept = weights[index[0], index[1]]
        group = str(person.get("group"))
        graph = Data(torch.as_tensor(np.nan_to_num(matrix), dtype=torch.float32), index, kept[:, None])
        graph.update(
            {
                "edge_weight": kept,
                "present": torch.as_tensor(regions_present(matrix)),
                "y": torch.tensor([numbers.get(group, UNLABELLED)]),
                "participant_id": person.get("participant_id", "n/a"),
                "group": group if group in numbers else "n/a",
                "view_name": view,
                "synthetic": str(person.get("synthetic")).lower() == "true",
            }
        )
        graphs.append(graph)
    return graphs


def _all_groups(cohort: Cohort) -> list[str]:
    """A categorical column also names the groups that have no member here, so that every subset is labelled alike."""
    column = cohort.participants.get("group")
    if column is not None and column.dtype == "category":
        return sorted(map(str, column.cat.categories))
    return list(cohort.groups)
