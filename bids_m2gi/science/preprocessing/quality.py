"""The measures that catch a failed registration."""

from dataclasses import dataclass

import numpy as np

from bids_m2gi.errors import DataError


class RegistrationError(DataError):
    """An image could not be aligned. The message gives the measure, but not the file."""


@dataclass(frozen=True)
class Limit:
    description: str
    lowest: float
    highest: float = np.inf


LIMITS = {
    "T1wCoverage": Limit("share of the brain inside the T1w's field of view", 0.8),
    "AffineCorrelation": Limit("local correlation with the template inside the unwarped brain", 0.35),
    "BrainSize": Limit("brain's volume over the template's", 0.35, 1.4),
    "TemplateDice": Limit("Dice overlap of the warped brain mask with the template's", 0.9),
    "BoldCoverage": Limit("share of the brain inside the BOLD's field of view", 0.2),
    "BoldDice": Limit("Dice overlap of the bright BOLD voxels in and around the brain with its mask", 0.7),
    "TissueCorrelation": Limit("local correlation of the mean BOLD with the tissue maps inside the brain", 0.2),
    "TemplateCorrelation": Limit("local correlation of the mean BOLD with the template's unwarped tissues", 0.15),
    "MirrorAdvantage": Limit("gain in fit to the tissue maps from swapping the BOLD's left and right", -np.inf, 0.1),
}


def checked(**measures: float) -> dict[str, float]:
    """The measures, rounded, if each lies within its limits."""
    for name, value in measures.items():
        limit = LIMITS[name]
        if not limit.lowest <= value <= limit.highest:
            bound = f"at most {limit.highest}" if value > limit.highest else f"at least {limit.lowest}"
            raise RegistrationError(f"the {limit.description} is {value:.2f}, and must be {bound}")
    return {name: round(float(value), 4) for name, value in measures.items()}


def described(measures: dict[str, float]) -> dict[str, dict]:
    """The measures with their meanings and limits, for a sidecar."""
    return {
        name: {
            "Value": measures[name],
            "Description": limit.description,
            "Lowest": limit.lowest,
            "Highest": limit.highest,
        }
        for name, limit in LIMITS.items()
        if name in measures
    }


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * np.sum(first & second) / max(first.sum() + second.sum(), 1))
