"""Nuisance signals under fMRIPrep's names and units. Series are (voxels, t); a value that does not exist is NaN."""

from itertools import pairwise

import numpy as np

from bids_m2gi.science.preprocessing.motion import HEAD_RADIUS, Motion
from bids_m2gi.science.preprocessing.transforms import moved

Columns = dict[str, np.ndarray]

MOTION_NAMES = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
DRIFT_PERIOD = 128.0  # s
RMSD_RADIUS = 80.0  # mm
COMPCOR_VARIANCE = 0.5
FEWEST_COMPONENTS = 6
CHUNK = 10_000  # voxels

COMPONENT = "A principal component of the signals in the tissue that Mask names."
MEANINGS = {
    "global_signal": "The mean signal of the brain mask",
    "csf_wm": "The mean signal of the purest fluid and white matter together",
    "csf": "The mean signal of the purest cerebrospinal fluid",
    "white_matter": "The mean signal of the purest white matter",
    "dvars": "The root mean square change from the last volume, where the median intensity is 1000",
    "std_dvars": "DVARS over its expected value",
    "framewise_displacement": "The summed change in the motion parameters from the last volume, in mm",
    "rmsd": "The root mean square movement of an 80 mm ball from the last volume, in mm",
    "cosine": "A slow drift, removed before CompCor",
    "non_steady_state": "1 for a volume before the steady state",
    "trans": "The head's shift to the right (x), front (y) or top (z), in mm",
    "rot": "The head's right-handed turn about that axis, in radians",
}


def confounds(
    series: np.ndarray, white: np.ndarray, fluid: np.ndarray, motion: Motion, repetition_time: float, n_non_steady: int
) -> tuple[Columns, dict[str, dict]]:
    """The table's columns, and the CompCor ones' sidecar entries. `white` and `fluid` mark rows of `series`."""
    parameters = motion.parameters
    columns: Columns = {}
    for name, voxels in {"global_signal": series, "csf": series[fluid], "white_matter": series[white]}.items():
        columns |= expansions(name, voxels.mean(axis=0, dtype=np.float64))
    columns["csf_wm"] = series[white | fluid].mean(axis=0, dtype=np.float64)
    columns["dvars"], columns["std_dvars"] = dvars(series)
    columns["framewise_displacement"] = framewise_displacement(parameters)
    columns["rmsd"] = rmsd(motion)

    def padded(column: np.ndarray) -> np.ndarray:
        return np.pad(column, (n_non_steady, 0))

    drifts, entries = cosines(series.shape[1] - n_non_steady, repetition_time), {}
    for letter, mask, rows in (("c", "CSF", fluid), ("w", "WM", white), ("a", "combined", white | fluid)):
        for index, (component, entry) in enumerate(compcor(series[rows, n_non_steady:], drifts)):
            name = f"{letter}_comp_cor_{index:02d}"
            columns[name], entries[name] = (
                padded(component),
                {"Description": COMPONENT, "Method": "aCompCor", "Mask": mask, **entry},
            )
    columns |= {f"cosine{index:02d}": padded(drift) for index, drift in enumerate(drifts)}
    columns |= {f"non_steady_state_outlier{i:02d}": np.eye(1, series.shape[1], i)[0] for i in range(n_non_steady)}
    for name, values in zip(MOTION_NAMES, parameters.T, strict=True):
        columns |= expansions(name, values)
    return columns, entries


def meaning(column: str) -> str:
    """A column's description. CompCor's come from `confounds`."""
    base = next(text for start, text in MEANINGS.items() if column.startswith(start))
    return (
        base
        + "; its change from the last volume" * ("_derivative1" in column)
        + "; squared" * ("_power2" in column)
        + "."
    )


def expansions(name: str, values: np.ndarray) -> Columns:
    change = np.r_[np.nan, np.diff(values)]
    return {
        name: values,
        f"{name}_derivative1": change,
        f"{name}_power2": values**2,
        f"{name}_derivative1_power2": change**2,
    }


def framewise_displacement(parameters: np.ndarray) -> np.ndarray:
    """Σ |Δ shift| + 50 mm · Σ |Δ angle| (Power et al. 2012)."""
    return np.r_[np.nan, np.abs(np.diff(parameters, axis=0)) @ np.repeat([1, HEAD_RADIUS], 3)]


def rmsd(motion: Motion) -> np.ndarray:
    """The root mean square movement of a ball of radius R = 80 mm (Jenkinson 1999).

    With Δ the difference of consecutive transforms and A its linear part: sqrt(R² / 5 · tr(AᵀA) + |Δ(centre)|²).
    """
    changes = [after - before for before, after in pairwise(motion.reference_to_volume)]
    squares = [RMSD_RADIUS**2 / 5 * np.sum(d[:3, :3] ** 2) + np.sum(moved(d, motion.centre) ** 2) for d in changes]
    return np.r_[np.nan, np.sqrt(squares)]


def dvars(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The RMS change between volumes, scaled to a median intensity of 1000; and its standardised form (Nichols 2017).

    The latter is divided by the voxels' mean of σ · sqrt(2 (1 − ρ)), with σ = IQR / 1.349 and ρ the lag-1 correlation.
    """
    squares, expected = np.zeros(series.shape[1] - 1), 0.0
    for start in range(0, len(series), CHUNK):
        part = series[start : start + CHUNK].astype(np.float64)
        part -= part.mean(axis=1, keepdims=True)
        low, high = np.percentile(part, [25, 75], axis=1, method="lower")
        lagged = np.sum(part[:, 1:] * part[:, :-1], axis=1) / np.maximum(np.sum(part**2, axis=1), 1e-300)
        expected += np.sum((high - low) / 1.349 * np.sqrt(2 * (1 - lagged))) / len(series)
        squares += np.sum(np.diff(part) ** 2, axis=0) / len(series)
    change = np.r_[np.nan, np.sqrt(squares)]
    return change * 1000 / np.median(series), change / expected


def cosines(n_volumes: int, repetition_time: float) -> np.ndarray:
    """(k, t): the orthonormal cosines slower than one cycle in 128 s. A short run has none."""
    orders = np.arange(1, int(2 * n_volumes * repetition_time / DRIFT_PERIOD))
    return np.sqrt(2 / n_volumes) * np.cos(np.pi / n_volumes * np.outer(orders, np.arange(n_volumes) + 0.5))


def compcor(series: np.ndarray, drifts: np.ndarray) -> list[tuple[np.ndarray, dict]]:
    """Principal components in time of the high-passed, standardised voxels (Behzadi et al. 2007), with their shares.

    As many are kept as explain half the variance, and at least six where that many exist.
    """
    series = series - series.mean(axis=1, keepdims=True, dtype=np.float64)
    series -= series @ drifts.T @ drifts
    series /= np.maximum(series.std(axis=1, keepdims=True), 1e-12)
    variances, components = np.linalg.eigh(series.T @ series)
    variances, components = variances[::-1], components.T[::-1]
    shares = variances / variances.sum()
    wanted = max(int(np.searchsorted(np.cumsum(shares), COMPCOR_VARIANCE)) + 1, FEWEST_COMPONENTS)
    return [
        (
            component * np.sign(component[np.argmax(np.abs(component))]),
            {
                "Retained": True,
                "SingularValue": float(np.sqrt(variances[index])),
                "VarianceExplained": float(shares[index]),
                "CumulativeVarianceExplained": float(shares[: index + 1].sum()),
            },
        )
        for index, component in enumerate(components[: min(wanted, np.count_nonzero(shares > 1e-10))])
    ]
