"""The subject's page and the group's. Each imports only what it draws with."""

from bids_m2gi.job import Run


def subject(run: Run, subject: str) -> None:
    from bids_m2gi.steps.reports.subject_page import write

    write(run, subject)


def group(run: Run) -> None:
    from bids_m2gi.steps.reports.group_page import write

    write(run)
