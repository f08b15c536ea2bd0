"""What the template shows of the groups and of each subject: the regions that differ, and the deviations."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from bids_m2gi.cohort import EVERYONE
from bids_m2gi.dataset.naming import group_file, view_entities
from bids_m2gi.dataset.stored import read_stored_table
from bids_m2gi.report.blocks import Block, Choice, Heading
from bids_m2gi.report.charts import Panel, dots, strips
from bids_m2gi.report.drawing import styles
from bids_m2gi.steps.reports.comparison_section import stars
from bids_m2gi.steps.reports.findings import MAX_GROUPS, Findings
from bids_m2gi.steps.reports.shelf import group_of, table, view_name

_REGIONS = {
    "view": "View",
    "contrast": "Contrast",
    "region": "Region",
    "difference": "Mean difference",
    "score": "Score",
    "p": "p",
    "p_corrected": "Corrected p",
    "stability": "Stability",
}
_TOP = 10


def separating_regions(found: Findings) -> Iterator[Block]:
    regions = found.table("template_regions")
    if regions is None or (regions := regions.dropna(subset="score")).empty:
        return
    yield Heading("What separates the groups")
    regions = regions.sort_values(["p_corrected", "score"], ascending=[True, False], kind="stable")
    contrasts = sorted(regions["contrast"].unique())[: MAX_GROUPS - 1]
    yield Choice(
        "Contrast", {name: [_region_figure(found, regions[regions["contrast"] == name], name)] for name in contrasts}
    )
    reading, files = (
        "Of all views, strongest first.",
        [group_file(f"template_{name}.tsv") for name in ("regions", "edges")],
    )
    yield table("Regions in which the templates differ", reading, regions, _REGIONS, *files, most=50, folded=True)


def _region_figure(found: Findings, regions: pd.DataFrame, contrast: str) -> Block:
    rows = regions.head(2 * _TOP)
    atlases = [view_entities(view)["atlas"] or "CBT" for view in rows["view"]]
    rows = rows.assign(series=rows["view"].map(view_name), at=rows["region"] + " (" + atlases + ")")
    shown = [
        Panel(
            "Evidence",
            rows.assign(value=rows["score"], mark=stars(rows["p_corrected"])),
            "RMS z of the region's edges",
            line=1,
        ),
        Panel("Stability", rows.assign(value=rows["stability"]), "Share of folds in the top 10%", empty="No folds"),
    ]
    reading = (
        "The regions whose edges differ most; a score of 1 is chance. Only those with a star (corrected p of at most "
        "0.05, 0.01 or 0.001) are findings: some regions top the list in any two groups."
    )
    name = f"cohort-{group_of(contrast)}_desc-regions"
    svg = dots(shown, styles(list(rows["series"].unique())), staggered=False)
    return found.figure(name, svg, f"Regions that separate the groups, {contrast}", reading)


def deviations(found: Findings, views: list[str]) -> Iterator[Block]:
    file = group_file("deviation.tsv")
    text = ("participant_id", "group")
    wanted = {*text, "deviation", *views}  # the regions' thousands of columns are not read
    rows = read_stored_table(found.root / file, text, usecols=wanted.__contains__)
    if rows["deviation"].isna().all():
        return
    rows["series"] = rows["group"].fillna("no group") if "group" in rows else EVERYONE
    titles = {"deviation": "All views"} | {view: view_name(view) for view in views if view in rows and len(views) > 1}
    shown = [Panel(title, rows.assign(value=rows[name]), "Deviation (z)", line=0) for name, title in titles.items()]
    sidecar = found.sidecar("deviation")
    reading = (
        f"Each dot is a subject's distance from the template of {sidecar['ReferenceGroup']}, as a z-score among that "
        f"cohort ({sidecar['Scored']}); lines are quartiles. Motion, site and a short scan raise it too. "
        "It is not a diagnosis."
    )
    yield Heading("Each subject's deviation")
    yield found.figure("desc-deviation", strips(shown, 2 if len(shown) in (1, 2, 4) else 3), "Deviations", reading)
    rows = rows.sort_values("deviation", ascending=False, kind="stable")
    columns = {"participant_id": "Subject", "group": "Group", **titles}
    reading, links = "As z-scores. The file also has each region's.", found.pages(rows["participant_id"].head(_TOP))
    yield table("The subjects who deviate most", reading, rows, columns, file, most=_TOP, folded=True, links=links)
