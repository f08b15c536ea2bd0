"""The failures that m2gi explains, each with its exit status.

A message names the file, the cause and the remedy. Any other exception is a fault in m2gi.
"""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class M2giError(Exception):
    """Any other failure."""

    status = 1

    @staticmethod
    def with_status(status: int, message: str) -> "M2giError":
        """The error that a job's record stands for."""
        return {kind.status: kind for kind in M2giError.__subclasses__()}.get(status, M2giError)(message)


class InvalidDatasetError(M2giError):
    """The input is not a valid dataset."""

    status = 16


class EmptySelectionError(M2giError):
    """The selection matched nothing."""

    status = 18


class UsageError(M2giError, ValueError):
    """An option or an argument is wrong."""

    status = 64


class DataError(M2giError, ValueError):
    """An input file holds bad data."""

    status = 65


class MissingInputError(M2giError):
    """An input is missing."""

    status = 66


class WriteError(M2giError):
    """An output cannot be written."""

    status = 73


class Skipped(M2giError):
    """A step lacks the subjects or the data that it needs. The run goes on, and the message says why."""

    status = 0


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a mistyped `word`: the nearest choice, or else all of them."""
    by_case = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_case, n=1)
    if nearest:
        return f"Did you mean '{by_case[nearest[0]]}'?"
    return f"Choose from: {listing(by_case.values(), most=20) or 'nothing was found'}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short where they are many."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


@contextmanager
def explained_os_errors(output_dir: Path) -> Iterator[None]:
    """Turn what the system refuses (room, rights, memory) into errors for the user."""
    try:
        yield
    except MemoryError as error:
        raise M2giError("It ran out of memory. Give it more, or set --mem-mb to what there is.") from error
    except PermissionError as error:
        kind = WriteError if Path(str(error.filename)).is_relative_to(output_dir) else MissingInputError
        raise kind(f"This user may not use {error.filename}. Change its permissions, or give another path.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise WriteError(f"{error.filename or output_dir}: {error.strerror}. Make room, and run again.") from error
        raise
