"""The fixed sizes of the tiles, and the memory that follows from them. Planning reads this without torch."""

import math
from dataclasses import dataclass

TILE = 2048  # targets whose Fisher averages are held at once
PANEL = 512  # rows of a Gram matrix that are updated at once
PEOPLE_AT_ONCE = 8
LIBRARIES_MB = 550
ROUNDS_BYTES = 26  # for each distance, what Ward's parallel rounds take on a card


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `range(length)`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def gram_entries(n_seeds: int) -> int:
    """The values in the panels on and below the diagonal."""
    return sum(min(PANEL, n_seeds - start) * min(start + PANEL, n_seeds) for start in range(0, n_seeds, PANEL))


def default_split_targets(n_seeds: int, n_targets: int) -> int:
    """As many as cost what 4,096 do for the visual cortex at 3 mm, and no fewer. All, if that is half of them."""
    size = TILE * max(2, round(2 * (7000 / n_seeds) ** 2))
    return size if 2 * size < n_targets else n_targets


@dataclass(frozen=True)
class Footprint:
    """The memory that learning takes. It does not grow with the number of people or of targets."""

    n_seeds: int
    n_volumes: int
    """The most that one person has, over all runs."""
    largest_k: int

    def peak_mb(self, averages: int, precise: bool, threads: int = 1, on_card: bool = False) -> int:
        """With this many Gram matrices at once: the most of summing them, of Ward and of K-means on the first."""
        seeds, gram = self.n_seeds, gram_entries(self.n_seeds) * (8 if precise else 4)
        series = 4 * (seeds + TILE) * self.n_volumes * (PEOPLE_AT_ONCE + 2 * threads)
        summing = averages * (gram + 4 * seeds * TILE) + series + threads * 2**24
        ward = seeds**2 * (4 + (ROUNDS_BYTES if on_card else 9))  # the distances, and the copies that Ward works on
        search = 4 * seeds**2 + threads * 4 * seeds * (2000 + 40 * self.largest_k)
        return LIBRARIES_MB + math.ceil(max(summing, (averages - 1) * gram + max(ward, search)) / 2**20)

    def averages_within(self, mem_mb: int, wanted: int, precise: bool, threads: int, on_card: bool) -> int:
        """How many of the wanted Gram matrices to hold at once, in passes of equal size. At least one."""
        fitting = (n for n in range(wanted, 1, -1) if self.peak_mb(n, precise, threads, on_card) <= mem_mb)
        return math.ceil(wanted / math.ceil(wanted / next(fitting, 1)))

    def threads_within(self, mem_mb: int, wanted: int) -> int:
        return next((n for n in range(wanted, 1, -1) if self.peak_mb(1, True, n) <= mem_mb), 1)
