"""What head motion does to the networks (Ciric et al. 2017), and whether the groups differ in it."""

from __future__ import annotations

import numpy as np
from scipy import stats

from bids_m2gi.science.inference import ALPHA
from bids_m2gi.science.inference.edges import false_discovery_rate
from bids_m2gi.science.inference.model import Design, LinearModel

FEWEST_FOR_QCFC = 4


def qc_fc(edges: np.ndarray, motion: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Pearson's r of each edge with mean FD across subjects, and its summaries.

    Args:
        edges: `(subjects, edges)`, NaN where missing.
        motion: `(subjects,)`.
        distance: `(edges,)`, between the regions' centres; NaN where unknown.

    Returns:
        `(edges,)` correlations, and the summaries, which are empty where no edge has one.
    """
    model = LinearModel(Design.unadjusted(motion), edges)
    r = np.where(model.n[0] >= FEWEST_FOR_QCFC, model.r[0], np.nan)
    tested = ~np.isnan(r)
    if not tested.any():
        return r, {}
    p, df = model.p[0, tested], np.median(model.df[0, tested])
    typical_t = stats.t.ppf(0.75, df)
    placed = tested & np.isfinite(distance)
    varies = placed.sum() > 2 and np.ptp(distance[placed]) > 0 and np.ptp(r[placed]) > 0
    return r, {
        "n_edges": int(tested.sum()),
        "median_abs_r": float(np.median(np.abs(r[tested]))),
        "median_abs_r_by_chance": float(typical_t / np.sqrt(typical_t**2 + df)),
        "share_significant": float(np.mean(p < ALPHA)),
        "share_significant_fdr": float(np.mean(false_discovery_rate(p) < ALPHA)),
        "distance_dependence": float(stats.spearmanr(distance[placed], r[placed]).statistic) if varies else np.nan,
    }


def motion_difference(group: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Two groups' mean FD, and Mann and Whitney's test of it, since FD is skewed."""
    return {
        "n_group": len(group),
        "mean_group": group.mean(),
        "sd_group": group.std(ddof=1),
        "n_reference": len(reference),
        "mean_reference": reference.mean(),
        "sd_reference": reference.std(ddof=1),
        "p": float(np.nan_to_num(stats.mannwhitneyu(group, reference).pvalue, nan=1.0)),
    }
