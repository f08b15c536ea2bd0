"""The fixed sizes of the tiles, and the memory that follows from them. Planning reads this without torch."""

TILE = 2048  # targets whose Fisher averages are held at once
PANEL = 512  # rows of a Gram matrix that are updated at once
PEOPLE_AT_ONCE = 8


def gram_entries(n_seeds: int) -> int:
    """The values in the panels on and below the diagonal."""
    return sum(min(PANEL, n_seeds - start) * min(start + PANEL, n_seeds) for start in range(0, n_seeds, PANEL))
