"""What the participant level has settled, and the group level can only accept."""

from dataclasses import asdict
from typing import Any

from bids_m2gi.cohort import modality_of
from bids_m2gi.config import Config, Networks, flag
from bids_m2gi.dataset.confounds import strategy_mark
from bids_m2gi.dataset.naming import as_label, view_entities
from bids_m2gi.dataset.study import Study
from bids_m2gi.errors import UsageError, listing
from bids_m2gi.messages import log


def check_settled(config: Config, study: Study) -> None:
    """An option that was given again must be what the participant level used."""
    asked = asdict(config.denoising) | {"space": config.selection.space, "resolution": config.atlas.resolution}
    for name in sorted(config.given & asked.keys() & study.settings.keys()):
        if not _agrees(name, asked[name], study.settings[name]):
            raise UsageError(
                f"{flag(name)} is {asked[name]}, but the subjects in {study.root} were made with "
                f"{study.settings[name]}. Run the participant level with that option first."
            )
    held = {view_entities(view)["atlas"].casefold() for view in study.views("brain")}
    for name in config.parcels.atlases:
        if ".nii" not in name and as_label(name).casefold() not in held:
            raise UsageError(
                f"--atlases: no subject in {study.root} has {name}. Run the participant level with it first."
            )
    functional = {view_entities(view)["atlas"] for view in study.views("brain") if modality_of(view) == "functional"}
    if 0 < len(config.parcels.atlases) < len(functional):
        log.warning("--atlases chooses at the participant level. The group level uses %s.", listing(sorted(functional)))
    sessions = {run.source["ses"] for subject in study.subjects for run in study.runs(subject) if "ses" in run.source}
    if config.selection.session_label and (others := sessions - set(config.selection.session_label)):
        raise UsageError(
            f"The subjects' networks in {study.root} also hold the sessions {listing(sorted(others))}. "
            "Run the participant level with this --session-label first: it reuses the runs that are done."
        )


def _agrees(name: str, asked: Any, made: Any) -> bool:
    if name == "space":  # which may be stored with its cohort
        return asked.partition("+")[0].casefold() == made.partition("+")[0].casefold()
    return (strategy_mark(asked) if name == "denoise_strategy" else asked) == made


def inherited_networks(config: Config, study: Study) -> Networks:
    """The networks of learnt atlases are made as the participant level made its own, but for options given now."""
    chosen = asdict(config.networks)
    for name in sorted(chosen.keys() & study.settings.keys()):
        made = tuple(study.settings[name]) if isinstance(chosen[name], tuple) else study.settings[name]
        if name not in config.given:
            chosen[name] = made
        elif chosen[name] != made:
            log.warning("%s applies only to learnt atlases: the participant level set it for the others.", flag(name))
    return Networks(**chosen)
