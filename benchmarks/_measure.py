"""What the benchmarks share: running a command, and measuring it with all its workers."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    seconds: float
    peak_mb: float
    """The most that the process and its descendants held at once."""
    log: str


def resident_mb(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return sum(each.memory_info().rss for each in [parent, *parent.children(recursive=True)]) / 2**20
    return 0


def measure(*command):
    """Run a command to its end; exit with its log if it fails."""
    start, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            peak = max(peak, resident_mb(process.pid))
            time.sleep(0.03)
        seconds = time.perf_counter() - start
        log.seek(0)
        text = log.read()
    if process.returncode:
        sys.exit(text[-3000:])
    return Measured(seconds, peak, text)


M2GI = (sys.executable, "-m", "bids_m2gi")


def m2gi(*arguments):
    return measure(*M2GI, *arguments)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
