"""Reading parcel time series and square matrices: other tools' and, more quickly, m2gi's own."""

import csv
from pathlib import Path

import numpy as np
import orjson

from bids_m2gi.dataset.files import read_text
from bids_m2gi.dataset.tables import Block, is_missing, is_number, to_numbers, unique_names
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
    rows = Block.read(path).rows
    height, width, corner = len(rows), len(rows[0]), rows[0][0]
    check_size(min(width, height), path)
    if height == width + 1:
        return unique_names(rows[0], path, "region"), symmetric(to_numbers(rows[1:], path), path)
    if height != width:
        raise DataError(
            f"{path} is not a square matrix: it has {height} rows of {width} cells. "
            "Give one row and one column for each region."
        )
    if is_number(corner) or (corner and is_missing(corner)):
        return None, symmetric(to_numbers(rows, path), path)
    regions = unique_names(rows[0][1:], path, "region")
    by_name = dict(zip(unique_names([row[0] for row in rows[1:]], path, "region"), rows[1:], strict=True))
    if by_name.keys() != set(regions):
        raise DataError(f"{path} names other regions in its first column than in its header. Make them the same.")
    return regions, symmetric(to_numbers([by_name[region][1:] for region in regions], path), path)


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


def read_stored_matrix(path: Path) -> tuple[list[str], np.ndarray]:
    """A matrix that m2gi wrote, as float32. Parsing it as JSON is several times as fast as any table reader."""
    header, *lines = read_text(path).splitlines() or [""]
    regions = next(csv.reader([header], delimiter="\t"))[1:]
    numbers = "],[".join(line.partition("\t")[2] for line in lines).replace("\t", ",").replace("n/a", "null")
    try:
        return regions, np.array(orjson.loads(f"[[{numbers}]]"), np.float32).reshape(len(regions), len(regions))
    except (ValueError, TypeError):
        raise DataError(f"{path} is damaged or was edited. Delete it, and run the level that made it again.") from None
