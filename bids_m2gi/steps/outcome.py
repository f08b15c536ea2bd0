"""Steps that only put on record what planning found."""

from bids_m2gi.errors import M2giError
from bids_m2gi.job import Run


def refuse(run: Run, status: int, message: str) -> None:
    raise M2giError.with_status(status, message)


def mark(run: Run, **inputs: object) -> None:
    """Does nothing. The jobs that follow it are redone when these inputs change."""
