"""The default generator: CBTs are drawn around a group's template and decoded, and what decoding loses is restored.

A synthetic subject has a real *donor* in its group, whose style s (a few numbers that sum up its profiles) it shares.
Its CBT z and each view's residual e_v are drawn from one Gaussian,

    (z, e_1, e_2, …) = s B + √(1 − α) w F + √α fresh noise,        w ~ N(0, I).

The factors F span the training subjects' deviations, and one w serves every view, so the views vary together as real
ones do. The fresh noise keeps a draw from being a blend of a few people. A view's coordinates are then
`slope ∘ linear(decode(z)) + e_v`, which its form turns into a valid network with about the donor's profile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.augment.forms import Form, Profile, Target
from bids_m2gi.science.augment.noise import Noise
from bids_m2gi.science.augment.views import Decoder, View

BLEND = 0.5
"""A profile moves up to this far towards a similar subject's, or as far away, which keeps the profiles' variance."""
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Block:
    """The d columns of the Gaussian that belong to the CBT, or to one view's residual."""

    coefficients: np.ndarray
    """B, (styles, d)."""
    factors: np.ndarray
    """√(1 − α) F, (m, d)."""

    def draw(self, styles: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return styles @ self.coefficients + weights @ self.factors


@dataclass(frozen=True)
class Donors:
    """What the n training subjects lend to one view."""

    profiles: Profile
    distances: np.ndarray
    """(n,): from the group's mean edges."""
    partners: np.ndarray
    """(n, k): the subjects with the most similar profiles."""
    means: np.ndarray
    """(groups, edges)."""
    centres: np.ndarray
    """(groups, coordinates)."""

    def target(self, form: Form, donor: int, group: int, rng: np.random.Generator) -> Target:
        partner, step = rng.choice(self.partners[donor]), rng.uniform(-BLEND, BLEND)

        def blend(values: np.ndarray, bounded: bool) -> np.ndarray:
            own, change = values[donor].astype(np.float64), values[partner] - values[donor]
            return own + step * (change.clip(-abs(own), abs(own)) if bounded else change)

        profile = {part: blend(values, part in form.magnitudes) for part, values in self.profiles.items()}
        return Target(profile, self.means[group], self.centres[group], float(blend(self.distances, True)))


@dataclass(frozen=True)
class Restorer:
    """From one view's decoded networks to whole ones."""

    slope: np.ndarray
    """(coordinates,)."""
    residual: Block
    noise: Noise
    donors: Donors


@dataclass(frozen=True)
class Sampler:
    """The fitted Gaussian, and each view's way back from it."""

    styles: np.ndarray
    """(n, styles): each donor's group indicators and style."""
    groups: np.ndarray
    """(n,): each donor's group."""
    extremes: np.ndarray
    """(n,): how far each donor is from its group's mean, over all views."""
    cbt: Block
    noise: Noise
    restorers: dict[str, Restorer]

    def order(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random order of donors, of which any first few range evenly from typical to extreme."""
        ranked = members[np.argsort(self.extremes[members], kind="stable")]
        return ranked[np.argsort((rng.random() + GOLDEN * np.arange(len(ranked))) % 1)]

    def draw(
        self, views: Sequence[View], decode: Decoder, donors: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """One subject for each donor: {view: (donors, kept, kept)}."""
        styles = self.styles[donors]
        weights = rng.standard_normal((len(donors), len(self.cbt.factors)), np.float32)
        fresh = self.noise.draw(rng, len(donors))
        decoded = decode(self.cbt.draw(styles, weights).reshape(fresh.shape) + fresh)
        drawn = {}
        for view in views:
            restorer, form = self.restorers[view.name], view.form
            coordinates = restorer.slope * form.linear(view.narrow(decoded[view.name]))
            coordinates += restorer.residual.draw(styles, weights)
            coordinates += form.from_noise(restorer.noise.draw(rng, len(donors)))
            targets = [restorer.donors.target(form, donor, self.groups[donor], rng) for donor in donors]
            drawn[view.name] = np.stack(list(map(form.realise, coordinates.astype(np.float64), targets)))
        return drawn
