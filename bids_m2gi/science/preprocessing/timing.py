"""When the signal settles, and when each slice was taken."""

import numpy as np
from scipy.interpolate import make_interp_spline

OPENING_VOLUMES = 50
OUTLIER_SCORE = 3.5
SMALLEST_CHANGE = 0.002


def count_non_steady(series: np.ndarray) -> int:
    """How many leading volumes of an (x, y, z, t) series precede the steady state.

    A volume's mean m is an outlier among the first 50 where 0.6745 |m − median| / MAD > 3.5. It must also differ from
    the median by 0.2%, or a very quiet run would lose volumes to noise.
    """
    means = series[..., :OPENING_VOLUMES].mean(axis=(0, 1, 2), dtype=np.float64)
    level = np.median(means)
    distance = np.abs(means - level)
    outlying = (0.6745 * distance > OUTLIER_SCORE * np.median(distance)) & (distance > SMALLEST_CHANGE * abs(level))
    return int(np.argmin(outlying))


def correct_slice_timing(series: np.ndarray, onsets: np.ndarray, axis: int, repetition_time: float) -> float:
    """Move each slice of an (x, y, z, t) series, in place, to the middle of the acquisition; return that time.

    The cubic spline is local, so a spike does not ring through the run as it does under a Fourier shift. Nothing is
    extrapolated: the first and last values are held.
    """
    middle = float(onsets.min() + onsets.max()) / 2
    frames = np.arange(series.shape[3], dtype=np.float64)
    for slab, onset in zip(np.moveaxis(series, axis, 0), onsets, strict=True):
        wanted = np.clip(frames + (middle - onset) / repetition_time, 0, frames[-1])
        slab[...] = make_interp_spline(frames, slab, k=3, axis=-1)(wanted)
    return middle
