"""How start-up and the two levels grow with the number of subjects, on simulated parcel series."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from _measure import m2gi, print_table

from bids_m2gi.dataset.writing import Writer


def simulate(root, n_subjects, n_with_data):
    """Two atlases, of 50 and 100 regions. The subjects after the first `n_with_data` have empty files."""
    rng, out = np.random.default_rng(0), Writer(root)
    subjects = [f"sub-{number:05d}" for number in range(n_subjects)]
    loadings = {size: rng.normal(size=(8, size)) for size in (50, 100)}
    for number, subject in enumerate(subjects):
        latent = rng.normal(size=(150, 8)) * rng.uniform(0.5, 1.5, 8)
        for size, loading in loadings.items():
            file = f"{subject}/func/{subject}_task-rest_atlas-Toy{size}_stat-mean_timeseries.tsv"
            if number < n_with_data:
                out.series(
                    file, latent @ loading + 2 * rng.normal(size=(150, size)), [f"r{i}" for i in range(size)], None
                )
            else:
                out.data(file, "")
    out.table(
        "participants.tsv",
        pd.DataFrame({"participant_id": subjects, "group": rng.choice(["HC", "patient"], n_subjects)}),
        {},
    )
    out.json("dataset_description.json", {"Name": "Scale", "BIDSVersion": "1.11.0", "DatasetType": "derivative"})
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        print_table(
            ["Command", "Seconds"],
            [[f"`m2gi {flag}`", f"{m2gi(flag).seconds:.2f}"] for flag in ("--help", "--version")],
        )
        rows = []
        for size in (10, 1000) if quick else (10, 1000, 10_000):
            tree = simulate(root / f"tree{size}", size, 1)
            job = m2gi(tree, root / f"one{size}", "participant", "--participant-label", "00000", "--n-nulls", 0)
            rows.append([f"{size:,}", f"{job.seconds:.1f}", f"{job.peak_mb:.0f}"])
        print()
        print_table(["Subjects in the tree", "One subject's whole job, seconds", "Peak MB"], rows)
        rows = []
        for size in (20, 40) if quick else (40, 400):
            folders = simulate(root / f"study{size}", size, size), root / f"out{size}"
            runs = [m2gi(*folders, level) for level in ("participant", "participant", "group", "group")]
            rows.append([size, *(f"{run.seconds:.1f} s, {run.peak_mb:.0f} MB" for run in runs)])
        print()
        print_table(["Subjects", "Participant level", "Its rerun", "Group level", "Its rerun"], rows)


if __name__ == "__main__":
    main()
