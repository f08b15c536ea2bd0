"""The jobs of the Fisher averages."""

from collections.abc import Iterator

from bids_m2gi.config import Config
from bids_m2gi.dataset.study import Study
from bids_m2gi.job import Job, Stage


def stages(config: Config, study: Study) -> Iterator[Stage]:
    yield Stage("Averages", [Job("group/average/views", "averages.write", {"views": study.views("brain")})])
