"""The labels that learning gives. They run from 0, over the seed voxels in C order."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.parcellation.design import METHODS, Design, Resample


@dataclass(frozen=True)
class Published:
    labels: np.ndarray
    """(cohorts, methods, ks, seeds)."""
    random: np.ndarray
    """(draws, cohorts, methods, ks, seeds): random contiguous parcels of the same sizes."""
    coordinates: np.ndarray
    """(ks, seeds): K-means on the coordinates alone."""
    scales: np.ndarray
    """(cohorts,): what the centred coordinates in mm were multiplied by."""


@dataclass(frozen=True)
class Resampled:
    labels: np.ndarray
    """(methods, ks, seeds)."""
    random: np.ndarray


@dataclass(frozen=True)
class Results:
    """All of a study's labels."""

    design: Design
    published: Published
    resampled: Mapping[str, Resampled]
    """By the resample's name."""
    references: Mapping[str, np.ndarray]
    """(seeds,), with −1 outside the atlas."""

    def place(self, cohort: str, method: str, k: int) -> tuple[int, int, int]:
        return list(self.design.cohorts).index(cohort), METHODS.index(method), self.design.ks.index(k)

    def atlas(self, cohort: str, method: str, k: int) -> np.ndarray:
        return self.published.labels[self.place(cohort, method, k)]

    def of_resamples(self, resamples: list[Resample], method: str, k: int) -> list[np.ndarray]:
        return [self.resampled[sample.name].labels[self.place(sample.cohort, method, k)[1:]] for sample in resamples]
