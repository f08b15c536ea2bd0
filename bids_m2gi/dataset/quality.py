"""A run's quality measures, and the files that hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bids_m2gi.dataset.naming import Entities, subject_file
from bids_m2gi.dataset.stored import read_stored_table
from bids_m2gi.dataset.writing import Writer

COLUMNS = {
    "repetition_time": "Seconds between volumes.",
    "volumes": "The volumes of the input.",
    "dummy_volumes": "Volumes dropped from the start.",
    "censored_volumes": "Later volumes censored for motion.",
    "kept_volumes": "The volumes that are left.",
    "kept_seconds": "The time that is left.",
    "mean_fd": "Mean framewise displacement in mm, after the dummy volumes and before censoring.",
    "regressors": "The number of confounds that were regressed out.",
    "degrees_of_freedom": "The pass band's share of the kept volumes, less the regressors.",
    "tsnr": "The median over the brain of mean / SD, in the kept volumes before denoising.",
    "unusable_voxels": "Voxels in the brain mask that are flat or not finite, and were taken out of it.",
    "seed_coverage": "The share of the seed mask that has data.",
    "left_out": "Why the run was left out; n/a if it was used.",
}
VOLUME_COLUMNS = {
    "framewise_displacement": "In mm; n/a for the first volume.",
    "state": "kept, dummy or censored.",
}


def quality_file(source: Entities, desc: str | None = None) -> Path:
    """A run's `qc.tsv`; with `desc="volumes"`, the table of its volumes."""
    return subject_file(source, "func", "qc.tsv", desc=desc)


def write_quality(out: Writer, source: Entities, quality: Mapping[str, Any], sidecar: Mapping[str, Any]) -> None:
    out.table(quality_file(source), pd.DataFrame([{name: quality.get(name) for name in COLUMNS}]), COLUMNS, sidecar)


def read_quality(root: Path, source: Entities) -> dict[str, Any]:
    row = read_stored_table(root / quality_file(source), ["left_out"]).to_dict("records")[0]
    return {name: None if pd.isna(value) else value for name, value in row.items()}


def too_short(seconds: float, min_time: float) -> str | None:
    """The reason to leave out a run that keeps too little time."""
    return f"it keeps {seconds:g} s, less than --min-time ({min_time:g} s)." if seconds < min_time else None
