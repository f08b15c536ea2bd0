"""The jobs that compare the groups and check the networks for motion."""

import re
from collections.abc import Iterator

from bids_m2gi.cohort import EVERYONE, modality_of
from bids_m2gi.config import Config, Groups
from bids_m2gi.dataset.naming import view_entities
from bids_m2gi.dataset.study import Study
from bids_m2gi.errors import Skipped
from bids_m2gi.job import Job, Stage, refusal
from bids_m2gi.science.inference.design import Comparison, adjusted_comparison, motion_of

LEARNT = "learnt atlases"


def stages(config: Config, study: Study) -> Iterator[Stage]:
    families = {view: view for view in study.views("brain")}
    families |= dict.fromkeys(_learnt_views(study, EVERYONE, "Kmeans|Ward"), LEARNT)
    try:
        comparison, reason = _comparison(config.groups, study)
    except Skipped as skipped:
        comparison = None
        jobs = [refusal("group/compare/groups", skipped), Job("group/compare/metrics", "compare.metrics.describe")]
    else:
        jobs = _tests(config.groups, study, comparison, reason, families)
    if motion_of(study.participants).notna().sum() > 1:
        functional = [view for view in study.views("brain") if modality_of(view) == "functional"]
        jobs.append(Job("group/compare/motion", "compare.motion.check", {"views": functional, "compared": comparison}))
    yield Stage("Comparison", jobs)


def _comparison(settings: Groups, study: Study) -> tuple[Comparison, str]:
    """The design, and the reason for its reference group."""
    reference = study.reference_group(settings.reference_group)
    if reference is None:
        raise Skipped("there are no groups to compare")
    covariates = [study.column(name, "--covariates") for name in settings.covariates]
    site = settings.site_column and study.column(settings.site_column, "--site-column", numbers_expected=False)
    return adjusted_comparison(study.participants, reference[0], covariates, site), reference[1]


def _tests(settings: Groups, study: Study, comparison: Comparison, reason: str, families: dict[str, str]) -> list[Job]:
    shared = {"comparison": comparison, "families": families, "n_permutations": settings.n_permutations}
    paper = {group: _learnt_views(study, group, "Kmeans") + study.views("seed") for group in comparison.groups}
    metrics = {**shared, "paper_views": paper, "reference_reason": reason}
    edges = {**shared, "threshold": settings.nbs_threshold}
    return [
        Job("group/compare/metrics", "compare.metrics.compare", metrics),
        Job("group/compare/edges", "compare.edges.compare", edges, threaded=True),
    ]


def _learnt_views(study: Study, cohort: str, methods: str) -> list[str]:
    """The views of a cohort's learnt atlases, by rising k."""
    label = re.compile(rf"{re.escape(cohort)}({methods})\d+")
    return sorted((view for view in study.views("learnt") if label.fullmatch(view_entities(view)["atlas"])), key=len)
