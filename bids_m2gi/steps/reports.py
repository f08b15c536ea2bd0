"""The subject's page and the group's."""

from bids_m2gi.errors import Skipped
from bids_m2gi.job import Run


def subject(run: Run, subject: str) -> None:
    raise Skipped("The report is not written yet.")


def group(run: Run) -> None:
    raise Skipped("The report is not written yet.")
