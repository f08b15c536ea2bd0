"""Whole studies through the command line: the demo, a cohort with sessions and, with M2GI_TEST_DATA, real ones."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from _measure import m2gi, measure, print_table

from bids_m2gi.simulate.cohort import Simulation


def cell(run):
    return f"{run.seconds:.1f} s, {run.peak_mb:,.0f} MB"


def study(name, dataset, out, *options):
    """Each level, and then both again with nothing to do."""
    runs = [m2gi(dataset, out, level, *options) for level in ("participant", "group") * 2]
    return [name, cell(runs[0]), cell(runs[1]), f"{runs[2].seconds + runs[3].seconds:.1f} s"]


def with_sessions(raw):
    """A raw folder whose subjects have all been through fMRIPrep."""
    derivative = Simulation({"POAG": 6, "HC": 6}, resolution=6, sessions=2, seed=1).write(raw / "derivatives/fmriprep")
    (derivative / "participants.tsv").rename(raw / "participants.tsv")
    (raw / "dataset_description.json").write_text('{"Name": "Two sessions", "BIDSVersion": "1.11.0"}')
    for subject in derivative.glob("sub-*"):
        (raw / subject.name).mkdir()
    return raw


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        first, again = (measure(sys.executable, "-m", "bids_m2gi.simulate.demo", root / "demo") for _ in range(2))
        print(f"The demo: {cell(first)}; again: {again.seconds:.1f} s\n")
        rows = [study("Simulated, with sessions", with_sessions(root / "raw"), root / "out", "--resolution", 6)]
        if data := os.environ.get("M2GI_TEST_DATA"):
            for name, options in {"abide": ["--covariates", "age", "sex", "--site-column", "site"], "hcp": []}.items():
                measure(sys.executable, Path(data, "lay_out.py"), Path(data, name), root / name)
                rows.append(study(name.upper(), root / name, root / f"{name}-out", *options))
        print_table(["Study", "Participant level", "Group level", "Both again"], rows)


if __name__ == "__main__":
    main()
