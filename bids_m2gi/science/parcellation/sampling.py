"""The sample of targets that the atlases of resampled people are learnt from."""

import numpy as np

SEED_EMPHASIS = 3  # a target inside the seed mask sets its neighbours apart, so it is sampled this much more often


def sample_targets(indices: np.ndarray, is_seed: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """About `size` targets spread evenly through space, as positions in `indices`, (targets, 3), and their scales.

    A target that is drawn with probability p has the scale `p^(−1/2)`, which keeps squared distances unbiased.
    The draw is systematic along a Z-order curve, so that every neighbourhood has its share.
    """
    if size >= len(indices):
        return np.arange(len(indices)), np.ones(len(indices))
    chance = np.where(is_seed, SEED_EMPHASIS, 1.0)
    chance = np.minimum(chance * size / chance.sum(), 1)
    code = sum(((indices[:, axis] >> bit) & 1) << (3 * bit + axis) for bit in range(12) for axis in range(3))
    order = np.argsort(code)
    drawn = np.sort(order[np.diff(np.floor(np.cumsum(chance[order]) + 0.5), prepend=0) > 0])
    return drawn, chance[drawn] ** -0.5
