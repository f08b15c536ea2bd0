"""The jobs of the synthetic subjects."""

from collections.abc import Iterator

from bids_m2gi.config import Config
from bids_m2gi.dataset.records import Records
from bids_m2gi.dataset.study import Study
from bids_m2gi.dataset.template_file import ARRAYS, read_model_description
from bids_m2gi.errors import Skipped
from bids_m2gi.job import Job, Stage
from bids_m2gi.plan.template import JOB as TEMPLATE_JOB
from bids_m2gi.plan.template import TRAINING
from bids_m2gi.science.cbt.sizes import LIBRARIES_MB, cohort_mb, fit_mb

SCORED_ENTRIES = 2**25
SCORED_SUBJECTS = (40, 400)
"""As many subjects are scored as hold `SCORED_ENTRIES` matrix entries, within these limits."""
COPIES = 8
"""Scoring holds about this many times the subjects' networks."""


def stages(config: Config, study: Study) -> Iterator[Stage]:
    wanted = config.template.n_augmented
    if wanted == 0:
        raise Skipped("--n-augmented is 0")
    record = Records(study.root).current([TEMPLATE_JOB]).get(TEMPLATE_JOB)
    if record is None or record.state != "done":
        raise Skipped("synthetic subjects are drawn from the template, and the template step has made none")
    description = read_model_description(study.root)
    sizes = {view["Name"]: len(view["Regions"]) for view in description["Views"]}
    least, most = SCORED_SUBJECTS
    scored = min(max(SCORED_ENTRIES // sum(size**2 for size in sizes.values()), least), most, len(study.subjects))
    stored_mb = LIBRARIES_MB + 2 * (study.root / ARRAYS).stat().st_size // 2**20
    model, refit = description["Recipe"]["model"], record.step == TRAINING
    trains_paper = refit and model == "paper"
    weights = model if refit and config.running.device != "cuda" else "pooling"
    scores = Job(
        "group/augment/scores",
        "augment.scores.write",
        {"most": scored, "refit": refit},
        mem_mb=int(stored_mb + COPIES * cohort_mb(sizes, scored) + fit_mb(weights, sizes, scored // 2)),
        threaded=trains_paper,
        gpu=trains_paper,
    )
    count = wanted or len(study.subjects)
    subjects = Job("group/augment/subjects", "augment.subjects.write", {"count": count}, mem_mb=stored_mb)
    yield Stage("Synthetic subjects", [scores, subjects])
