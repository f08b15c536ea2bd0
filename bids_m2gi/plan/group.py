"""The group level: the roster, then each step that was asked for, then the report."""

import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module

from pandas.api.types import is_numeric_dtype

from bids_m2gi.config import GROUP_STEPS, Config
from bids_m2gi.dataset.derivative import subjects_in
from bids_m2gi.dataset.participants import find_participants
from bids_m2gi.dataset.records import PLANNING, Records
from bids_m2gi.dataset.roster import draw_up
from bids_m2gi.dataset.study import Study, open_study
from bids_m2gi.dataset.subjects import index_file
from bids_m2gi.errors import EmptySelectionError, M2giError, Skipped, listing
from bids_m2gi.job import Job, Stage, refusal
from bids_m2gi.messages import log
from bids_m2gi.plan import template
from bids_m2gi.plan.settled import check_settled, inherited_networks

ROSTER_JOB = "group/subjects"
MEMBERS_JOB = "group/members"
"""Stands for the roster without its covariates, so that a new column does not undo the atlases."""
_READ_COVARIATES = ("compare", "template", "augment")
_BUILDS_ON = {"compare": "atlas", "template": "atlas", "augment": "template"}


def stages(config: Config) -> Iterator[Stage]:
    study = _draw_up(config)
    _check_options(config, study)
    config = replace(config, networks=inherited_networks(config, study))
    indexes = [config.output_dir / index_file(subject) for subject in study.subjects]
    members = replace(study.roster, participants=study.participants.filter(["participant_id", "group"]), absent={})
    jobs = [
        Job(MEMBERS_JOB, "outcome.mark", {"roster": members, "indexes": indexes}),
        Job(ROSTER_JOB, "roster.write", {"roster": study.roster}, (MEMBERS_JOB,)),
    ]
    yield Stage("Subjects", jobs)
    records = Records(config.output_dir)
    for step in GROUP_STEPS:
        if step in config.groups.steps:
            yield from _step(step, config, records)
        elif len(records.current(names := records.names(f"group/{step}"))) < len(names):
            log.warning("The results of %s are out of date, and are not used. Add it to --steps to renew them.", step)
    done = tuple(name for step in GROUP_STEPS for name in records.names(f"group/{step}"))
    summary = Job("group/summary", "roster.summarise", after=(ROSTER_JOB, *done), regardless=True)
    report = Job("group/report", "reports.group_page.write", after=(summary.name, *summary.after), regardless=True)
    yield Stage("Report", [summary, report])


def _draw_up(config: Config) -> Study:
    root, selection = config.output_dir, config.selection
    subjects = subjects_in(config.bids_dir) or subjects_in(root)
    if selection.participant_label:
        wanted = [f"sub-{label}" for label in selection.participant_label]
        if unknown := sorted(set(wanted) - {*subjects, *subjects_in(root)}):
            raise EmptySelectionError(f"--participant-label: {config.bids_dir} has no {listing(unknown)}. Correct it.")
        subjects = wanted
    table = find_participants(config.bids_dir, config.inputs.participants_file)
    return Study(root, draw_up(root, table, config.groups.group_column, subjects, selection.task_id))


def _check_options(config: Config, study: Study) -> None:
    """Refuse at the start what a later step would, and what only the participant level can change."""
    groups = config.groups
    study.reference_group(groups.reference_group)
    for name in study.adjustment(groups)[0]:
        if re.match(r"site|scanner|cent(re|er)", name) and is_numeric_dtype(study.participants[name]):
            log.warning("--covariates fits %s as a straight line. If it codes sites, use --site-column.", name)
    check_settled(config, study)
    if "template" in groups.steps:
        template.check(config, study)
    if groups.group_column is None and "group" not in study.participants and len(study.subjects) > 1:
        log.info("There is no column 'group', so there is one cohort, all. --group-column names another column.")


def _step(step: str, config: Config, records: Records) -> Iterator[Stage]:
    """A step's stages, from `plan/<step>.py`. Its jobs, named `group/<step>/…`, replace those of earlier runs."""
    earlier = records.current(records.names(f"group/{_BUILDS_ON[step]}")) if step in _BUILDS_ON else {}
    roster, planning = ROSTER_JOB if step in _READ_COVARIATES else MEMBERS_JOB, f"group/{step}/{PLANNING}"
    if not records.current([planning]):
        records.retire([planning], [])
    names: list[str] = []
    try:
        for stage in import_module(f"bids_m2gi.plan.{step}").stages(config, open_study(config.output_dir)):
            yield Stage(stage.title, [replace(job, after=(roster, *earlier, *job.after)) for job in stage.jobs])
            names += [job.name for job in stage.jobs]
            states = {record.state for job in stage.jobs if (record := records.get(job.name))}
            if "failed" in states:
                return
            if states == {"skipped"}:
                break
    except M2giError as error:
        job = replace(refusal(planning, error), after=(roster,))
        yield Stage(step.capitalize(), [job])
        if not isinstance(error, Skipped):
            return
        names.append(job.name)
    records.retire(sorted(set(records.names(f"group/{step}")) - set(names)), names)
