"""The recommended atlas of a cohort, and the evidence for it."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from bids_m2gi.science.inference import ALPHA
from bids_m2gi.science.parcellation.design import METHODS, Design, atlas_label

MARGIN = 0.02  # of a floor's homogeneity: the parcels' shapes alone can move it by about this much
PLATEAU = 0.9  # of the largest gain
TIE = 0.02
FEW = 6


def evidence(design: Design, cohort: str, subject_scores: pd.DataFrame) -> pd.DataFrame:
    """For each requested atlas, its held-out weighted homogeneity beside both floors'.

    It beats the floors if its lead over each, less the margin, is above 0 by a one-sided paired t-test over the
    subjects, with Bonferroni's correction. `gain` is its lead over the random parcels: that rises while a further
    parcel divides a real one from its neighbour, and levels off once parcels only get smaller.
    """
    subjects = [design.subjects[position] for position in design.cohorts[cohort]]
    wide = subject_scores.pivot(index="participant_id", columns=["atlas", "heldout"]).loc[subjects]
    scores, silhouettes = wide["weighted_homogeneity"], wide["silhouette"]
    rows = []
    for method in METHODS:
        for k in design.requested:
            label = atlas_label(cohort, method, k)
            own, random = scores[label, True], scores[f"{label}Random", True]
            floors = {"random": random, "coordinates": scores[f"Coordinates{k}", False]}
            p = np.max([_one_sided_p(own - floor - MARGIN * floor.abs()) for floor in floors.values()])
            means = {name: values.mean() for name, values in {"heldout": own, **floors, "gain": own - random}.items()}
            names = {"cohort": cohort, "atlas": label, "method": method, "k": k}
            more = {"gain_se": (own - random).sem(), "silhouette": silhouettes[label, True].mean(), "p": p}
            rows.append(names | means | more)
    table = pd.DataFrame(rows)
    table["p"] = (table["p"] * len(table)).clip(upper=1)
    table["beats_floors"] = table["p"] <= ALPHA
    table["recommended"] = table.index.isin(_best(table[table["beats_floors"]]))
    return table


def _best(passed: pd.DataFrame) -> pd.Index:
    """Of the atlases on the plateau of the gain, the one with the highest silhouette. K-means wins a near tie."""
    level = passed[passed["gain"] >= PLATEAU * passed["gain"].max()]
    return (level["silhouette"] - TIE * level["silhouette"].abs() * (level["method"] != "kmeans")).nlargest(1).index


def _one_sided_p(leads: pd.Series) -> float:
    leads = leads.dropna()
    return float(stdtr(len(leads) - 1, -leads.mean() / leads.sem())) if leads.sem() > 0 else np.nan


def recommendation(design: Design, cohort: str, table: pd.DataFrame | None) -> dict[str, Any]:
    """The recommended `atlas`, `method` and `k`, which may be None, and the `reason`."""
    nothing, n = dict.fromkeys(("atlas", "method", "k")), len(design.cohorts[cohort])
    if table is None:
        cause = "a split into halves needs two subjects" if n < 2 else "the splits into halves were turned off"
        return nothing | {"reason": f"No k is recommended: {cause}."}
    if not table["recommended"].any():
        few = f" With {n} subjects the test has little power." if n < FEW else ""
        reason = "No k is recommended: on held-out subjects, no atlas beats both random and coordinates-only parcels."
        return nothing | {"reason": reason + few}
    best = table[table["recommended"]].iloc[0]
    reason = (
        f"{best.atlas} is recommended: on held-out subjects its weighted homogeneity is {best.heldout:.3f}, against "
        f"{best.random:.3f} for random parcels and {best.coordinates:.3f} for coordinates alone (corrected "
        f"p = {best.p:.1g}). Of the atlases with about the largest lead, it has the best silhouette."
    )
    if best.k == max(design.requested) > min(design.requested):
        reason += " It has the largest k that was asked for, so a larger one may be better."
    return {"atlas": best.atlas, "method": best.method, "k": int(best.k), "reason": reason}
