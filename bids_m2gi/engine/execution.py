"""Running one job and recording it, unless its record shows that it would only write again what is there."""

import hashlib
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import orjson

from bids_m2gi.dataset.records import Record, Records
from bids_m2gi.errors import M2giError, Skipped, explained_os_errors
from bids_m2gi.job import Job, Run, Workplace
from bids_m2gi.messages import log
from bids_m2gi.release import code_digest
from bids_m2gi.resources import thread_limit


def _identity(value: Any) -> Any:
    """What stands for an argument in a fingerprint. A file is known by its name, size and time, wherever it lies."""
    if isinstance(value, Path):
        status = value.stat() if value.is_file() else None
        return [value.name, status.st_size, status.st_mtime_ns] if status else value.name
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "to_csv"):
        return value.to_csv()
    return value.tolist()


def _digest(content: object) -> str:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
    return hashlib.sha256(orjson.dumps(content, default=_identity, option=options)).hexdigest()


def _expected(job: Job, place: Workplace) -> tuple[Record, list[Record]]:
    """The record that a job would start with, and those of the jobs that it follows."""
    records = Records(place.output_dir)
    earlier = [records.get(name) or Record(name) for name in job.after]
    outcomes = [(record.fingerprint, record.state) for record in earlier]
    fingerprint = _digest([place.seed, job.step, dict(job.arguments), outcomes])
    code = _digest([code_digest(), *(record.code for record in earlier)])
    return Record(
        job.name, job.step, fingerprint, code, after={record.name: record.fingerprint for record in earlier}
    ), earlier


def is_fresh(job: Job, place: Workplace) -> bool:
    """Whether running a job would only write again what is there."""
    records = Records(place.output_dir)
    found = records.get(job.name)
    if found is None or found.state == "failed":
        return False
    expected, _ = _expected(job, place)
    return (found.fingerprint, found.code) == (expected.fingerprint, expected.code) and records.is_whole(found)


def _call(job: Job, run: Run) -> None:
    module, _, function = job.step.rpartition(".")
    step = getattr(import_module(f"bids_m2gi.steps.{module}"), function)
    with explained_os_errors(run.place.output_dir), thread_limit(run.threads):
        step(run, **job.arguments)


def execute(job: Job, place: Workplace, threads: int, mem_mb: int) -> None:
    """Run a job unless it is fresh, and store its record. A step's failure goes in the record, and is not raised."""
    if is_fresh(job, place):
        return
    started, (record, earlier) = time.perf_counter(), _expected(job, place)
    failed = [other for other in earlier if other.state == "failed"]
    if failed and not job.regardless:
        record.message = failed[0].message  # with status 0: it has been reported
    else:
        try:
            _call(job, Run(place, record, threads, mem_mb))
            record.state = "done"
        except Skipped as reason:
            record.state, record.message = "skipped", str(reason)
        except M2giError as error:
            log.debug("%s failed:", job.name, exc_info=True)
            record.message, record.status = str(error), error.status
        except Exception as error:
            log.exception("%s met a fault in m2gi. Please report it, with these lines:", job.name)
            record.message, record.status = f"{type(error).__name__}: {error}", 1
    Records(place.output_dir).finish(record)
    log.debug("%s took %.2f s.", job.name, time.perf_counter() - started)
