"""The failures that m2gi explains, each with its exit status.

A message names the file, the cause and the remedy. Any other exception is a fault in m2gi.
"""

from collections.abc import Iterable
from difflib import get_close_matches


class M2giError(Exception):
    """A failure whose message is meant for the user."""

    status = 1


class InvalidDatasetError(M2giError):
    status = 16


class EmptySelectionError(M2giError):
    status = 18


class UsageError(M2giError, ValueError):
    status = 64


class DataError(M2giError, ValueError):
    status = 65


class MissingInputError(M2giError):
    status = 66


class WriteError(M2giError):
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
