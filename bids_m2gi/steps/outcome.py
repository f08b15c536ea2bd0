"""A step that only records what planning found: that a job cannot run, or is skipped."""

from bids_m2gi.errors import M2giError
from bids_m2gi.job import Run


def refuse(run: Run, status: int, message: str) -> None:
    raise M2giError.with_status(status, message)
