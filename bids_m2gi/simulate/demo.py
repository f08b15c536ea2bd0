"""`python -m bids_m2gi.simulate.demo FOLDER` simulates a cohort there, and runs both levels on it."""

import argparse
from pathlib import Path

from bids_m2gi import cli
from bids_m2gi.simulate.cohort import Simulation

OPTIONS = ("--resolution", str(Simulation.resolution), "--n-nulls", "10")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    simulation, cohort, outputs = Simulation(), folder / "fmriprep", folder / "m2gi"
    if not (cohort / "dataset_description.json").exists():
        print(f"Simulating {sum(simulation.groups.values())} subjects in {cohort}", flush=True)
        simulation.write(cohort)
    for level in ("participant", "group"):
        arguments = [str(cohort), str(outputs), level, *OPTIONS]
        print("$ m2gi", *arguments, flush=True)
        if status := cli.main(arguments):
            return status
    print(f"The report is {outputs / 'group.html'}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
