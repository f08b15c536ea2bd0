"""The default generator: CBTs are drawn around a group's template and decoded, and what decoding loses is restored.

A synthetic subject has a real *donor* in its group, whose style s (a few numbers that sum up its profiles) it shares.
Its CBT z and each view's residual e_v are drawn from one Gaussian,

    (z, e_1, e_2, …) = s B + w F + fresh noise,        w ~ N(0, I).

The factors F span the training subjects' deviations, and one w serves all the views of a modality, so that they vary
together as real ones do. The modalities' w are as correlated as the data warrant. Fresh noise takes the place of what
belongs to single people, so that a draw is no blend of a few of them. A view's coordinates are then
`slope ∘ linear(decode(z)) + e_v`, which its form turns into a valid network with about the donor's profile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bids_m2gi.science.augment.forms import Form, Profile, Target
from bids_m2gi.science.augment.noise import Noise, balanced_rows
from bids_m2gi.science.augment.views import Decoder, View

BLEND = 0.5
"""A profile moves up to this far towards a similar subject's, or as far away, which keeps the profiles' variance."""
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Block:
    """The d columns of the Gaussian that belong to a layer of the CBT, or to one view's residual."""

    coefficients: np.ndarray
    """B, (styles, d)."""
    factors: np.ndarray
    """F, (n, d)."""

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

    layer: int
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
    coupling: np.ndarray
    """(layers, layers): the root of the correlation between the layers' w."""
    layers: list[Block]
    noise: Noise
    restorers: dict[str, Restorer]

    def order(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random order of donors, of which any first few range evenly from typical to extreme."""
        ranked = members[np.argsort(self.extremes[members], kind="stable")]
        return ranked[np.argsort((rng.random() + GOLDEN * np.arange(len(ranked))) % 1)]

    def draws(
        self, views: Sequence[View], decode: Decoder, batches: Iterable[np.ndarray], rng: np.random.Generator
    ) -> Iterator[dict[str, np.ndarray]]:
        """For each batch of donors, a subject for each donor: {view: (donors, kept, kept)}."""
        streams = [balanced_rows(len(self.styles), rng) for _ in self.layers]
        for donors in batches:
            styles = self.styles[donors]
            weights = np.tensordot(self.coupling, [list(islice(rows, len(donors))) for rows in streams], 1)
            cbts = np.stack([layer.draw(styles, own) for layer, own in zip(self.layers, weights, strict=True)], axis=1)
            fresh = self.noise.draw(rng, len(donors))
            decoded = decode(cbts.reshape(fresh.shape) + fresh)
            yield {view.name: self._restore(view, decoded[view.name], donors, weights, rng) for view in views}

    def _restore(
        self, view: View, decoded: np.ndarray, donors: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        restorer, form = self.restorers[view.name], view.form
        coordinates = restorer.slope * form.linear(view.narrow(decoded))
        coordinates += restorer.residual.draw(self.styles[donors], weights[restorer.layer])
        coordinates += form.from_noise(restorer.noise.draw(rng, len(donors)))
        targets = [restorer.donors.target(form, donor, self.groups[donor], rng) for donor in donors]
        return np.stack(list(map(form.realise, coordinates.astype(np.float64), targets)))
