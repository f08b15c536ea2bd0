"""Denoising as one matrix.

Interpolation, detrending, filtering, censoring and regression are all linear in time, so they make one matrix M of
(kept, kept) volumes. `M @ x` denoises any series, and a parcel's mean may be taken before it as well as after.
"""

from dataclasses import dataclass

import numpy as np

FILTER_ORDER = 5
MIN_DEGREES_OF_FREEDOM = 15


@dataclass(frozen=True)
class Band:
    """The frequencies that pass, as shares of the Nyquist frequency. An edge at 0 or 1 is open."""

    low: float = 0.0
    high: float = 1.0

    @classmethod
    def from_hertz(cls, low: float, high: float, repetition_time: float) -> "Band":
        """An upper edge of 0, or one that the sampling cannot reach, is open."""
        return cls(min(2 * repetition_time * low, 1.0), min(2 * repetition_time * high, 1.0) or 1.0)

    def degrees_of_freedom(self, n_kept: int, n_regressors: int, detrend: bool) -> float:
        """The band's share of the kept volumes, less one for each regressor.

        The mean and the trend count too, unless they lie below the band.
        """
        return n_kept * (self.high - self.low) - n_regressors - (0 if self.low else 1 + detrend)

    def filtered(self, series: np.ndarray) -> np.ndarray:
        """A Butterworth filter run forwards and backwards along the first axis."""
        edges = [edge for edge in (self.low, self.high) if 0 < edge < 1]
        if not edges:
            return series
        from scipy import signal

        kind = "bandpass" if len(edges) == 2 else "highpass" if self.low else "lowpass"
        sections = signal.butter(FILTER_ORDER, np.squeeze(edges), kind, output="sos")
        is_short = len(series) <= 3 * (2 * len(sections) + 1)  # than SciPy's padding
        return signal.sosfiltfilt(sections, series, axis=0, padlen=len(series) - 1 if is_short else None)


def kept_volumes(n_volumes: int, n_dummy: int, displacement: np.ndarray | None, threshold: float) -> np.ndarray:
    """The indices of the volumes after the dummy ones whose displacement is not above a threshold; 0 is none."""
    volumes = np.arange(n_dummy, n_volumes)
    return volumes if displacement is None or not threshold else volumes[~(displacement[volumes] > threshold)]


def denoising_matrix(kept: np.ndarray, confounds: np.ndarray, band: Band, detrend: bool) -> np.ndarray:
    """The matrix (kept, kept) that denoises series sampled at the volumes `kept`.

    Gaps are bridged by straight lines, and nothing is extrapolated before the first kept volume or after the last.
    Data and `confounds` (kept, n) are detrended and filtered alike (Lindquist et al. 2019); the regression is fitted
    on the kept volumes alone. No censored value enters, so none can leak through the filter.
    """
    times = np.arange(kept[0], kept[-1] + 1)
    bridged = np.column_stack([np.interp(times, kept, impulse) for impulse in np.eye(len(kept))])
    trends = np.vander(times - times.mean(), 1 + detrend)
    matrix = band.filtered(_without(trends, bridged))[kept - kept[0]]
    matrix -= matrix.mean(axis=0)
    scale = np.abs(confounds).max(axis=0)
    cleaned = matrix @ (confounds / np.where(scale, scale, 1))
    return _without(cleaned[:, np.linalg.norm(cleaned, axis=0) > 1e-10], matrix)


def _without(regressors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The residuals of `values` on regressors that may be collinear."""
    if not regressors.shape[1]:
        return values
    basis, sizes, _ = np.linalg.svd(regressors / np.linalg.norm(regressors, axis=0), full_matrices=False)
    basis = basis[:, sizes > 1e-10 * sizes[0]]
    return values - basis @ (basis.T @ values)
