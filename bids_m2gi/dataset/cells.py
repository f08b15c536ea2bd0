"""A text file as rows of cells, whatever its separator, comments and stray spaces."""

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from bids_m2gi.dataset.files import read_text, require
from bids_m2gi.errors import DataError

MAX_TABLE_MB = 1000
_COMMENT = re.compile(r"#(?!N/A|[;,])[^\t]*")
_SEPARATORS = "\t;, "

Row = list[str]


def _separator(lines: list[str]) -> str:
    """The first separator that most of the lines hold; a title may hold another."""
    sample = lines[-40:]
    return next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in sample) > len(sample)), "\t")


def read_cells(path: Path, widest: float = math.inf) -> list[Row]:
    """The stripped cells of each line after any leading `#` comments. A table wider than `widest` is not parsed."""
    if require(path).stat().st_size > MAX_TABLE_MB * 2**20:
        raise DataError(f"{path} is larger than the limit of {MAX_TABLE_MB} MB for a table. Split it.")
    lines = list(dropwhile(_COMMENT.fullmatch, filter(None, (line.strip(" ") for line in read_text(path).split("\n")))))
    separator = _separator([line for line in lines if line.strip()])
    if (width := max((sum(map(bool, line.split(separator))) for line in lines[-3:]), default=0)) > widest:
        raise DataError(f"{path} has {width:,} columns, past the limit of {widest:,}. Use an atlas of fewer regions.")
    try:
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True, strict=False)
        rows = [list(map(str.strip, cells)) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path} cannot be read as a table ({error}). Check its quotation marks.") from None
    if len(rows) < len(lines):
        _check_quotes(rows, separator, sum(line.count('"') for line in lines) % 2 == 1, path)
    if _has_row_names(rows, all(line.startswith('"') for line in lines), separator):
        rows[0].insert(0, "")
    return rows


def _check_quotes(rows: list[Row], separator: str, is_odd: bool, path: Path) -> None:
    """A cell may have several lines, but not swallow the rest of the file or whole rows."""
    for row in rows:
        for cell in (cell for cell in row if "\n" in cell):
            if (is_odd and cell is rows[-1][-1]) or cell.count(separator) >= max(len(row) - 1, 1):
                opened = cell.split()[0][:40]
                raise DataError(
                    f"{path} opens a quotation mark before '{opened}', and does not close it in that row. "
                    "Close or remove it."
                )


def _has_row_names(rows: list[Row], is_quoted: bool, separator: str) -> bool:
    """R's `write.table` puts a name or a number before each row, and nothing above them."""
    if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) + 1 for row in rows[1:]):
        return False
    return is_quoted or (separator != "," and any(row[-1] for row in rows[1:]) and counts_up([r[0] for r in rows[1:]]))


def counts_up(cells: Sequence[str]) -> bool:
    """Whether cells only number their rows or columns, from 0 or 1."""
    return any(list(cells) == [str(start + place) for place in range(len(cells))] for start in (0, 1))
