"""Fits the default generator to training subjects and their CBTs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from bids_m2gi.science.augment.forms import Form
from bids_m2gi.science.augment.networks import edges
from bids_m2gi.science.augment.noise import fit_noise
from bids_m2gi.science.augment.sampler import Block, Donors, Restorer, Sampler
from bids_m2gi.science.augment.views import Decoder, View

PRIOR_SUBJECTS = 60
"""The fresh noise's share is α = 60 / (n + 60): the fewer the subjects, the less their own deviations are trusted."""
SUBJECTS_PER_STYLE = 15
MOST_STYLES = 6
PARTNERS = 4
BATCH = 16


class Training(NamedTuple):
    """The n subjects that a sampler is fitted to."""

    matrices: Mapping[str, np.ndarray]
    """A whole cohort's views, of which `rows` are read."""
    rows: np.ndarray
    cbts: np.ndarray
    groups: np.ndarray
    """(n,): each subject's group number."""
    pools: np.ndarray
    """(groups, n): who stands for each group."""


class Measured(NamedTuple):
    coordinates: np.ndarray
    style: np.ndarray
    donors: Donors


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Centred, with a mean squared length of 1."""
    centred = rows - rows.mean(axis=0)
    return centred / (np.sqrt(np.square(centred).sum() / len(rows)) + 1e-20)


def _stand_ins(view: View, training: Training) -> np.ndarray:
    """Each subject's row or, if it lacks the view, that of the most similar CBT, in its own group first."""
    has = np.array([np.isfinite(edges(training.matrices[view.name][row])).any() for row in training.rows])
    cbts = _standardised(training.cbts.reshape(len(has), -1))
    unlike = np.nan_to_num(cdist(cbts[~has], cbts[has], "cosine"))
    unlike += 2 * (training.groups[~has, None] != training.groups[has])
    rows = training.rows.copy()
    rows[~has] = rows[has][unlike.argmin(axis=1)]
    return rows


def _partners(style: np.ndarray) -> np.ndarray:
    distances = cdist(style, style)
    np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, axis=1, kind="stable")[:, : min(PARTNERS, len(style) - 1)].copy()


def _measure(view: View, training: Training) -> Measured:
    """One view's coordinates and profiles."""
    form, each, weights, placed = view.form, [], [], []
    for row in _stand_ins(view, training):
        matrix = form.complete(view.narrow(training.matrices[view.name][row]).astype(np.float64))
        each.append(form.profile(matrix))
        weights.append(edges(matrix).astype(np.float32))
        placed.append(form.coordinates(matrix).astype(np.float32))
    profiles = {part: np.array([profile[part] for profile in each], np.float32) for part in each[0]}
    sizes = training.pools.sum(axis=1)
    shares = (training.pools / sizes[:, None]).astype(np.float32)
    coordinates, means = np.array(placed), shares @ np.array(weights)
    distances = np.array([np.linalg.norm(own - means[g]) for own, g in zip(weights, training.groups, strict=True)])
    distances = distances * np.sqrt(sizes / (sizes - 1))[training.groups]
    style = _standardised(form.style(profiles).astype(np.float64))
    return Measured(coordinates, style, Donors(profiles, distances, _partners(style), means, shares @ coordinates))


def _design(training: Training, styles: Sequence[np.ndarray]) -> np.ndarray:
    """Orthonormal columns that span the groups' means, and the leading components of the profiles within groups."""
    own = [pool for pool in training.pools if not pool.all()]
    indicators = np.array([np.ones(len(training.rows)), *own]).T
    pooled = training.pools.all(axis=1)[training.groups]
    if own:
        indicators[pooled] = indicators[~pooled].mean(axis=0)
    basis, sizes, _ = np.linalg.svd(indicators, full_matrices=False)
    basis = basis[:, sizes > 1e-6]
    profiles = np.hstack(styles)
    components, sizes, _ = np.linalg.svd(profiles - basis @ (basis.T @ profiles), full_matrices=False)
    count = min(MOST_STYLES, len(basis) // SUBJECTS_PER_STYLE, np.count_nonzero(sizes > 1e-6))
    return np.hstack([basis, components[:, :count]]).astype(np.float32)


@dataclass(frozen=True)
class Regression:
    """Splits any columns of the subjects' values into what their styles predict, factors, and fresh variance."""

    design: np.ndarray
    mixing: np.ndarray
    """(n, n): from deviations to factors."""
    fresh: float
    """α over the degrees of freedom."""

    def split(self, values: np.ndarray) -> tuple[Block, np.ndarray, np.ndarray]:
        """The block for (n, d) values, their deviations, and the (d,) variances that are left to fresh noise."""
        coefficients = self.design.T @ values
        deviations = values - self.design @ coefficients
        variances = self.fresh * np.einsum("nd,nd->d", deviations, deviations)
        return Block(coefficients, self.mixing @ deviations), deviations, variances


def _regression(design: np.ndarray, extremes: np.ndarray, rng: np.random.Generator) -> Regression:
    """Each deviation is scaled to the same length, so that no outlier dominates. A rotation then mixes the people."""
    count = len(design)
    share, freedom = PRIOR_SUBJECTS / (count + PRIOR_SUBJECTS), max(count - design.shape[1], 1)
    lengths = extremes.clip(min=extremes.mean() / 2 + 1e-20)
    rotation = np.linalg.qr(rng.standard_normal((count, count)))[0]
    mixing = rotation * np.sqrt((1 - share) / freedom * np.square(lengths).mean()) / lengths
    return Regression(design, mixing.astype(np.float32), share / freedom)


def _decoded(views: Sequence[View], decode: Decoder, cbts: np.ndarray) -> dict[str, np.ndarray]:
    """What each view's coordinates are predicted from: {view: (n, d)}."""
    parts: dict[str, list[np.ndarray]] = {view.name: [] for view in views}
    for start in range(0, len(cbts), BATCH):
        decoded = decode(cbts[start : start + BATCH])
        for view in views:
            parts[view.name].append(view.form.linear(view.narrow(decoded[view.name])).astype(np.float32))
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def _restorer(form: Form, measured: Measured, decoded: np.ndarray, pilot: np.ndarray, fit: Regression) -> Restorer:
    """One view's residual model. `pilot` holds decodings of the CBT's fresh noise: the view adds what that lacks."""
    _, predictors, variances = fit.split(decoded)
    squares = np.square(predictors).sum(axis=0)
    slope = (predictors * measured.coordinates).sum(axis=0) / (squares + 1e-4 * squares.mean() + 1e-20)
    slope = slope.clip(min=0)
    block, deviations, left = fit.split(measured.coordinates - slope * decoded)
    explained = slope**2 * variances
    carried = (slope**2 * pilot.var(axis=0, ddof=1)).sum() / (explained.sum() + 1e-20)
    noise = fit_noise(form.to_noise(deviations), form.to_noise(left + max(1 - carried, 0) * explained))
    return Restorer(slope, block, noise, measured.donors)


def fit_sampler(views: Sequence[View], training: Training, decode: Decoder) -> Sampler:
    """The default generator's parameters, in closed form."""
    rng = np.random.default_rng(0)
    measured = {view.name: _measure(view, training) for view in views}
    squares = [np.square(part.donors.distances) for part in measured.values()]
    extremes = np.sqrt(np.mean([square / (square.mean() + 1e-20) for square in squares], axis=0))
    fit = _regression(_design(training, [part.style for part in measured.values()]), extremes, rng)

    cbts = training.cbts
    block, deviations, variances = fit.split(cbts.reshape(len(cbts), -1))
    noise = fit_noise(deviations.reshape(cbts.shape), variances.reshape(cbts.shape[1:]))
    decoded = _decoded(views, decode, cbts)
    pilot = _decoded(views, decode, cbts.mean(axis=0) + noise.draw(rng, 2 * BATCH))
    restorers = {
        view.name: _restorer(view.form, measured.pop(view.name), decoded.pop(view.name), pilot[view.name], fit)
        for view in views
    }
    return Sampler(fit.design, training.groups, extremes, block, noise, restorers)
