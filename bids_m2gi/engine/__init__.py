"""Runs stages of jobs, and reports their outcomes."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from bids_m2gi.config import Running
from bids_m2gi.dataset.records import Records
from bids_m2gi.engine.execution import is_fresh
from bids_m2gi.errors import UsageError, WriteError
from bids_m2gi.job import Job, Stage, Workplace
from bids_m2gi.messages import log
from bids_m2gi.resources import available_cpus, available_mb

if TYPE_CHECKING:
    from bids_m2gi.engine.scheduler import Scheduler


class Engine(ExitStack):
    """Use it as a context: its workers end with the block."""

    def __init__(self, place: Workplace, running: Running, log_file: Path | None = None) -> None:
        super().__init__()
        self.place, self.running, self.log_file = place, running, log_file
        self.cpus = min(running.nprocs or available_cpus(), available_cpus() if not running.plugin else 10**6)
        self.mem_mb = running.mem_mb or available_mb()
        self.failures: dict[str, int] = {}
        """The exit status of each job that failed."""
        self._scheduler: Scheduler | None = None
        self._said: set[str] = set()

    def run(self, stage: Stage) -> None:
        """Run those of a stage's jobs that are not fresh. A job must come after those that it follows."""
        stale: dict[str, Job] = {}
        for job in stage.jobs:
            if any(name in stale for name in job.after) or not is_fresh(job, self.place):
                stale[job.name] = job
            else:
                self._report(job.name)
        if not stale:
            log.debug("%s: up to date.", stage.title)
            return
        self._check_memory(max(stale.values(), key=lambda job: job.mem_mb))
        with tqdm(desc=stage.title, total=len(stale), unit="job", disable=None) as bar:
            if bar.disable:
                log.info("%s: %d to run, %d up to date.", stage.title, len(stale), len(stage.jobs) - len(stale))
            done: list[str] = []

            def finished(name: str) -> None:
                done.append(name)
                bar.update()
                log.log(logging.INFO if bar.disable else logging.DEBUG, "[%d/%d] %s", len(done), len(stale), name)
                self._report(name)

            self._get_scheduler().run(list(stale.values()), finished)

    def _get_scheduler(self) -> Scheduler:
        from bids_m2gi.engine.scheduler import Scheduler  # a rerun with nothing to do never imports nipype

        if self._scheduler is None:
            scheduler = Scheduler(self.place, self.running, self.cpus, self.mem_mb, self.log_file)
            self._scheduler = self.enter_context(scheduler)
        return self._scheduler

    def _check_memory(self, job: Job) -> None:
        if job.mem_mb > self.running.most_mb:
            raise UsageError(
                f"{job.name} needs about {job.mem_mb} MB of memory, and {self.mem_mb} MB are allowed. "
                f"Run it with --mem-mb {job.mem_mb} or more, on a machine that has that."
            )

    def _report(self, name: str) -> None:
        record = Records(self.place.output_dir).get(name)
        assert record is not None
        parts = name.split("/")
        who = parts[1] if parts[0] == "group" else parts[0]
        for note in record.notes:
            self._say(logging.INFO, f"{who}: {note}")
        for warning in record.warnings:
            self._say(logging.WARNING, f"{who}: {warning}")
        if record.state == "skipped":
            self._say(logging.INFO, f"{who}: skipped: {record.message}")
        elif record.status == WriteError.status:
            raise WriteError(record.message)  # the jobs to come would meet the same
        elif record.status:
            self._say(logging.ERROR, f"{who}: {record.message}")
            self.failures[name] = record.status

    def _say(self, level: int, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.log(level, "%s", line)
