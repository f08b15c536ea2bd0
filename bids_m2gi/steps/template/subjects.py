"""Who enters the template step."""

from dataclasses import replace

import numpy as np

from bids_m2gi.cohort import Cohort
from bids_m2gi.dataset.study import Study
from bids_m2gi.errors import listing
from bids_m2gi.job import Run
from bids_m2gi.science.cbt.template import Template


def load_subjects(run: Run, views: list[str]) -> Cohort:
    """The subjects who have any of these views. The others, and who lacks what, go on record."""
    study = run.study
    has_any = np.ones(len(study.subjects), bool)
    for row, subject in enumerate(study.subjects):
        lacking = [view for view in views if subject not in study.networks[view]]
        if len(lacking) == len(views):
            run.left_out(subject, f"it has none of the template's views ({listing(views)})")
            has_any[row] = False
        else:
            run.used([subject], f"lacks {listing(lacking)}" if lacking else "")
    people = study.participants[has_any].reset_index(drop=True)
    return Study(study.root, replace(study.roster, participants=people)).load(views)


def in_order_of(template: Template, cohort: Cohort) -> Cohort:
    """The cohort with the template's order of regions, where it has the same ones or lacks only some."""
    views, regions = dict(cohort.views), dict(cohort.regions)
    for view in cohort.views:
        ours, theirs = template.regions[view], cohort.regions[view]
        numbered = all(name.isdigit() for name in theirs)  # fewer numbers are another atlas, not missing regions
        if theirs != ours and set(theirs) <= set(ours) and (len(theirs) == len(ours) or not numbered):
            places = np.array([ours.index(name) for name in theirs])
            views[view] = np.full((len(cohort), len(ours), len(ours)), np.nan, np.float32)
            views[view][:, places[:, None], places], regions[view] = cohort.views[view], ours
    return replace(cohort, views=views, regions=regions)
