"""Where log lines go: the terminal, above any progress bar, and the output folder's log."""

import logging
import sys
from pathlib import Path

log = logging.getLogger("m2gi")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(f"m2gi: {level}{self.format(record)}", sys.stderr)


def start_logging(verbose: bool = False, file: Path | None = None) -> None:
    """Send m2gi's lines to standard error, and add them to `file`."""
    for handler in log.handlers:
        handler.close()
    log.handlers = [_Console()]
    log.propagate = False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.raiseExceptions = False  # a full disk is reported by the job that meets it
    if file is not None:
        handler = logging.FileHandler(file, encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(levelname)s %(message)s"))
        log.addHandler(handler)
