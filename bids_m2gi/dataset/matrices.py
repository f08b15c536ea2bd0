"""Reading the parcel time series and square matrices that users bring."""

from pathlib import Path

import numpy as np

from bids_m2gi.dataset.tables import Block, Row, is_missing, is_number, refuse_thousands, tidy, to_numbers, unique_names
from bids_m2gi.errors import DataError

MAX_REGIONS = 2500


def check_size(n_regions: int, path: Path) -> None:
    if not 2 <= n_regions <= MAX_REGIONS:
        raise DataError(f"{path} has {n_regions} regions, and a network takes 2 to {MAX_REGIONS:,}. Use another atlas.")


def read_series(path: Path) -> tuple[list[str], np.ndarray]:
    """Region names, and their series (volumes, regions)."""
    regions, values = Block.read(path).columns()
    check_size(len(regions), path)
    return regions, values


def read_matrix(path: Path) -> tuple[list[str] | None, np.ndarray]:
    """Region names, if the file has them, and a symmetric matrix. The diagonal is as the file has it."""
    regions, rows = _named_rows(Block.read(path).rows, path)
    check_size(len(rows), path)
    refuse_thousands((cell for row in rows for cell in row), ".", path)
    return regions, symmetric(to_numbers(rows, path), path)


def _named_rows(rows: list[Row], path: Path) -> tuple[list[str] | None, list[Row]]:
    """The names in a header, if there is one, and the rows of numbers in their order."""
    header, *body = rows
    has_column = (titled := [tidy(cell) for cell in header]).count("node") == 1
    if len(body) == len(header) and not has_column:
        return unique_names(header, path, "region"), body
    if len(rows) != len(header):
        raise DataError(
            f"{path} is not a square matrix: it has {len(rows)} rows of {len(header)} cells. "
            "Give one row and one column for each region."
        )
    corner = header[0] or ("node" if rows[-1][-1] else "")  # an empty corner is a number only on an empty diagonal
    if not has_column and (is_number(corner) or is_missing(corner)):
        return None, rows
    column = titled.index("node") if has_column else 0
    names = [row.pop(column) for row in rows][1:]
    regions = unique_names(header, path, "region")
    spelled = str if set(regions) == set(names) else tidy
    by_name = dict(zip(map(spelled, unique_names(names, path, "region")), body, strict=True))
    if sorted(by_name) != sorted(map(spelled, regions)):
        raise DataError(f"{path} names other regions in its column of names than in its header. Make them the same.")
    return regions, [by_name[spelled(region)] for region in regions]


def symmetric(matrix: np.ndarray, path: Path) -> np.ndarray:
    """A symmetric matrix from one that is full or holds one triangle."""
    upper = np.triu(np.ones(matrix.shape, bool), 1)
    filled = np.nan_to_num(matrix) != 0
    for triangle in (upper, upper.T):
        if filled[triangle].any() and not filled[triangle.T].any():
            return np.where(triangle.T, matrix.T, matrix)
    uneven = ~np.isclose(matrix, matrix.T, rtol=1e-4, atol=1e-5, equal_nan=True)
    if uneven.any():
        row, column = np.argwhere(uneven)[0]
        raise DataError(
            f"{path} is not symmetric: row {row + 1}, column {column + 1} holds {matrix[row, column]:g}, and its "
            f"mirror {matrix[column, row]:g}. Networks are undirected here: give a symmetric matrix, or one triangle."
        )
    return matrix / 2 + matrix.T / 2
