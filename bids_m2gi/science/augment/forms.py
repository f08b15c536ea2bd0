"""For each kind of network: coordinates in which it is roughly Gaussian, and the way back to a valid network.

A network's *profile* is what remains of it once its regions' names are forgotten: its sorted weights, strengths and
eigenvalues. These carry the scan's length, its global signal and its sparsity, which no Gaussian reproduces. A
synthetic network takes its arrangement from a Gaussian draw and its profile from near a real subject's.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import numpy as np
from scipy.linalg import eigh

from bids_m2gi.cohort import kind_of
from bids_m2gi.science.augment import networks
from bids_m2gi.science.augment.networks import edges, from_edges, restrict
from bids_m2gi.science.graphs.weights import regions_present

Profile = dict[str, np.ndarray]

KNOTS = 512
"""Sorted weights are kept at this many ranks, which crowd towards both ends."""
PASSES = 4
"""Rounds of alternating projection, or of the search for the right distance."""
OVERSHOOT = 2.0
"""Restoring the eigenvalues undoes about half of each other correction, so later rounds double them."""


class Target(NamedTuple):
    """What one synthetic network must come close to."""

    profile: Profile
    mean: np.ndarray
    """The group's mean edges."""
    centre: np.ndarray
    """The group's mean coordinates."""
    distance: float
    """From the mean edges."""


def _knots(count: int) -> np.ndarray:
    if count <= KNOTS:
        return np.arange(count)
    return np.unique(np.rint((count - 1) * np.sin(np.linspace(0, np.pi / 2, KNOTS)) ** 2).astype(int))


def _sorted_weights(weights: np.ndarray) -> np.ndarray:
    return np.sort(weights)[_knots(len(weights))]


def _all_weights(knotted: np.ndarray, count: int) -> np.ndarray:
    return np.interp(np.arange(count), _knots(count), np.sort(knotted))


def by_rank(order: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """The `ascending` values, placed so that they rank as `order` does."""
    placed = np.empty_like(ascending)
    placed[np.argsort(order)] = ascending
    return placed


def _gain(weights: np.ndarray, target: Target) -> float:
    """What a network's deviation must be multiplied by to have the target's distance, within reason."""
    return float(np.clip(target.distance / (np.linalg.norm(weights - target.mean) + 1e-30), 0.5, 2))


class Form:
    """The rules of one view. Every method takes one subject's (r, r) matrix, or its coordinates.

    Attributes:
        mean: The training subjects' mean network.
        precision: The floating-point type of their networks, and so of synthetic ones.
    """

    diagonal: ClassVar[float] = 0.0
    magnitudes: ClassVar[tuple[str, ...]] = ()
    """The parts of the profile in which 0 is special, and must stay 0."""

    def __init__(self, mean: np.ndarray) -> None:
        self.mean, self.size, self.precision = mean.astype(np.float64), len(mean), mean.dtype

    def complete(self, matrix: np.ndarray) -> np.ndarray:
        """The network with what it lacks filled in."""
        return np.where(np.isfinite(matrix), matrix, self.mean)

    def coordinates(self, matrix: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def linear(self, decoded: np.ndarray) -> np.ndarray:
        """For each coordinate, the linear function of decoded networks, (…, r, r), that predicts it."""
        return edges(decoded)

    def to_noise(self, coordinates: np.ndarray) -> np.ndarray:
        """Coordinates, (…, d), as the symmetric matrices in which their noise is modelled."""
        return from_edges(coordinates, self.size)

    def from_noise(self, matrices: np.ndarray) -> np.ndarray:
        return edges(matrices)

    def profile(self, matrix: np.ndarray) -> Profile:
        raise NotImplementedError

    def style(self, profiles: Profile) -> np.ndarray:
        """Subjects' stacked profiles as rows that can be compared by distance."""
        raise NotImplementedError

    def nearest(self, matrix: np.ndarray) -> np.ndarray:
        """A valid network close to any symmetric matrix."""
        raise NotImplementedError

    def arrange(self, coordinates: np.ndarray, profile: Profile) -> np.ndarray:
        """The valid network for these coordinates and this profile."""
        raise NotImplementedError

    def realise(self, coordinates: np.ndarray, target: Target) -> np.ndarray:
        """The valid network in the direction of these coordinates that meets the target."""
        deviation = coordinates - target.centre
        for _ in range(PASSES):
            matrix = self.arrange(target.centre + deviation, target.profile)
            deviation = deviation * _gain(edges(matrix), target)
        return matrix


class Counts(Form):
    """Non-negative weights. Coordinates are their cube roots; the profile is the sorted weights, zeros included."""

    magnitudes = ("weights",)

    def __init__(self, mean: np.ndarray, whole: bool) -> None:
        super().__init__(mean)
        self.whole = whole

    def coordinates(self, matrix: np.ndarray) -> np.ndarray:
        return np.cbrt(edges(matrix))

    def profile(self, matrix: np.ndarray) -> Profile:
        return {"weights": _sorted_weights(edges(matrix))}

    def style(self, profiles: Profile) -> np.ndarray:
        return np.cbrt(profiles["weights"])

    def nearest(self, matrix: np.ndarray) -> np.ndarray:
        return (np.rint(matrix) if self.whole else matrix).clip(min=0)

    def complete(self, matrix: np.ndarray) -> np.ndarray:
        return self.nearest(super().complete(matrix))

    def arrange(self, coordinates: np.ndarray, profile: Profile) -> np.ndarray:
        weights = by_rank(coordinates, _all_weights(profile["weights"], len(coordinates)))
        return self.nearest(from_edges(weights, self.size))


class Differences(Form):
    """|v_i − v_j|. Coordinates are the centred values v, which are Gaussian enough: the profile only sets the style."""

    def __init__(self, mean: np.ndarray) -> None:
        super().__init__(mean)
        values = networks.regional_values(mean)
        self.typical = values * np.sign(values[np.abs(values).argmax()])

    def coordinates(self, matrix: np.ndarray) -> np.ndarray:
        """A network leaves the values' sign open: take the one that agrees with the mean network's."""
        seen = regions_present(matrix)
        values = networks.regional_values(restrict(super().complete(matrix), seen))
        filled = self.typical.copy()
        filled[seen] = np.copysign(1, values @ filled[seen]) * values + filled[seen].mean()
        return filled

    def complete(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if np.isfinite(matrix).all() else self.nearest(matrix)

    def linear(self, decoded: np.ndarray) -> np.ndarray:
        """mean_j sign(v_i − v_j) D_ij is v_i, where the values rank as the typical ones do."""
        return (decoded * np.sign(self.typical[:, None] - self.typical)).mean(axis=-1)

    def to_noise(self, coordinates: np.ndarray) -> np.ndarray:
        """A stack of 1 × 1 matrices: each region's noise is its own."""
        return coordinates[..., None, None]

    def from_noise(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[..., 0, 0]

    def profile(self, matrix: np.ndarray) -> Profile:
        return {"values": np.sort(self.coordinates(matrix))}

    def style(self, profiles: Profile) -> np.ndarray:
        return profiles["values"]

    def nearest(self, matrix: np.ndarray) -> np.ndarray:
        return networks.differences(self.coordinates(matrix))

    def arrange(self, coordinates: np.ndarray, profile: Profile) -> np.ndarray:
        return networks.differences(coordinates)


class Correlations(Form):
    """Coordinates are Fisher's z; the profile is the sorted weights, strengths and eigenvalues.

    For partial correlations P, the rules hold for 2I − P, and the eigenvalues are that matrix's.
    """

    diagonal = 1.0
    magnitudes = ("eigenvalues",)

    def __init__(self, mean: np.ndarray, partial: bool) -> None:
        super().__init__(mean)
        self.partial = partial

    def _definite(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix that has no negative eigenvalue, from the network; and the reverse."""
        return networks.negate_edges(matrix) if self.partial else matrix

    def complete(self, matrix: np.ndarray) -> np.ndarray:
        """A missing region's signal is taken to follow the others' as it does in the mean network M.

        With x_m = B x_o + e and B = M_mo M_oo⁻¹: C_mo = B C_oo and C_mm = B C_oo Bᵀ + M_mm − B M_om. Filling in mean
        edges instead would leave negative eigenvalues.
        """
        seen = regions_present(matrix)
        filled = super().complete(matrix)
        if seen.all() or self.partial:
            return filled
        mean = networks.clipped_correlation(self.mean, floor=0.01)
        mixing = np.eye(self.size)[:, seen]
        mixing[~seen] = np.linalg.solve(restrict(mean, seen), mean[seen][:, ~seen]).T
        return networks.unit_diagonal(mean + mixing @ restrict(filled - mean, seen) @ mixing.T)

    def coordinates(self, matrix: np.ndarray) -> np.ndarray:
        return np.arctanh(edges(matrix).clip(-0.999, 0.999))

    def profile(self, matrix: np.ndarray) -> Profile:
        return {
            "weights": _sorted_weights(edges(matrix)),
            "strengths": np.sort(matrix.sum(axis=1)),
            "eigenvalues": self._unrounded(np.linalg.eigvalsh(self._definite(matrix)), matrix),
        }

    def _unrounded(self, spectrum: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The eigenvalues less the effect of rounding, which a synthetic network will undergo in its turn.

        Errors of variance σ² in the entries add m σ² to the variance of the m eigenvalues near 0. Rounded twice, a
        network could be told from a real one by those alone.
        """
        error = np.square(np.spacing(edges(matrix).astype(self.precision)), dtype=float).mean() / 12
        near = np.abs(spectrum) < 4 * np.sqrt(self.size * error)
        if near.sum() > 1:
            tail = spectrum[near]
            kept = max(1 - len(tail) * error / (tail.var() + 1e-300), 0)
            spectrum[near] = tail.mean() + np.sqrt(kept) * (tail - tail.mean())
        return spectrum.clip(min=-networks.TOLERANCE / 4)

    def style(self, profiles: Profile) -> np.ndarray:
        return np.hstack([np.sqrt(profiles["eigenvalues"].clip(min=0)), profiles["strengths"] / self.size])

    def nearest(self, matrix: np.ndarray) -> np.ndarray:
        return self._definite(networks.clipped_correlation(self._definite(matrix)))

    def realise(self, coordinates: np.ndarray, target: Target) -> np.ndarray:
        """Impose in turn the distance, the weights, the strengths and the eigenvalues, which come last.

        The regions' order of strength is the draw's own. Taken anew in each round, it drifts towards a random one.
        """
        weights = np.tanh(coordinates)
        ascending = _all_weights(target.profile["weights"], len(weights))
        strengths = by_rank(from_edges(weights, self.size).sum(axis=1), np.sort(target.profile["strengths"]))
        spectrum = np.sort(target.profile["eigenvalues"]).astype(np.float64)
        for step in [1.0] + [OVERSHOOT] * (PASSES - 1):
            weights = target.mean + (weights - target.mean) * _gain(weights, target) ** step
            weights += step * (by_rank(weights, ascending) - weights)
            matrix = from_edges(weights, self.size, 1.0)
            shift = step * (strengths - matrix.sum(axis=1)) / self.size
            matrix += shift[:, None] + (shift - shift.mean())
            np.fill_diagonal(matrix, 1)
            vectors = eigh(self._definite(matrix).astype(np.float32), driver="evd", check_finite=False)[1]
            matrix = self._definite(networks.unit_diagonal(networks.with_spectrum(vectors, spectrum)))
            weights = edges(matrix)
        return matrix


def form_of(view: str, mean: np.ndarray, whole: bool) -> Form:
    """The rules of a view, from its mean network and whether its weights are all whole numbers."""
    kind = kind_of(view)
    if kind == "count":
        return Counts(mean, whole)
    return Differences(mean) if kind == "difference" else Correlations(mean, kind == "partial")
