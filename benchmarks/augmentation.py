"""How real the synthetic subjects are, and how fast they come. Real data is found through M2GI_TEST_DATA."""

import argparse
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from template import real_cohort, show

from bids_m2gi.cohort import Cohort
from bids_m2gi.dataset.writing import Writer
from bids_m2gi.science.augment import scores
from bids_m2gi.science.augment.evaluation import FEWEST, compare, score_half, tabulate
from bids_m2gi.science.augment.generator import fit_generator
from bids_m2gi.science.cbt.template import train_template
from bids_m2gi.science.connectivity import correlation
from bids_m2gi.science.ordering import shuffled
from bids_m2gi.science.triangle import edges
from bids_m2gi.steps.augment.subjects import write_subject


def by_source(table):
    own = table[table["metric"].isin([*FEWEST, "passed"])]
    return own.pivot_table("value", ["view", "source"], "metric")[[*scores.TARGETS, "passed", *list(FEWEST)[:2]]]


def accuracy(args):
    """The step's own evaluation, over several random splits: the means, and the worst split of the synthetic ones."""
    cohorts = {"HCP": real_cohort("hcp", ["DK68"])}
    if not args.quick:
        abide = real_cohort("abide")
        cohorts |= {"ABIDE": abide, "40 of ABIDE": abide.subset(shuffled(abide, np.random.default_rng(100))[:40])}
    for title, cohort in cohorts.items():
        table = pd.concat([evaluate(cohort, train_template, seed) for seed in range(100, 100 + args.splits)])
        show(f"{title}, mean of {args.splits} splits", by_source(table).reset_index())
        own = table[(table["source"] == "synthetic") & table["metric"].isin(scores.TARGETS)]
        ranges = own.groupby(["view", "metric"])["value"].agg(lambda x: f"{x.min():.2f} to {x.max():.2f}")
        show(f"{title}, range of the synthetic scores", ranges.unstack().reset_index())
        rest = table[~table["metric"].isin([*FEWEST, "passed"])]
        rest = rest.pivot_table("value", ["metric", "view", "other_view"], "source")
        show(f"{title}, agreement and utility", rest.reset_index())


def halves(cohort):
    return map(cohort.subset, np.array_split(shuffled(cohort, np.random.default_rng(100)), 2))


def scored(title, drawn, held_out, training):
    for view, matrices in drawn.views.items():
        yield from compare(view, title, matrices, held_out.views[view], training.views[view])


def cases(args):
    """One split each: the paper's way of drawing, through the default's decoders; gaps; partials."""
    cohort = real_cohort("abide", ["HarvardOxford"]) if args.quick else real_cohort("abide")
    training, held_out = halves(cohort)
    template = train_template(training)
    generator = fit_generator(training, template.encode(training), template.decode, "paper")
    found = list(scored("the paper's way", generator.sample(len(held_out), template.decode), held_out, training))
    found += scored("default", template.sample(len(held_out)), held_out, training)

    view, rng = "HarvardOxford_pearsoncorrelation", np.random.default_rng(0)
    gaps = Cohort(training.participants, {view: training.views[view].copy()})
    for matrix in gaps.views[view][::2]:
        missing = rng.choice(len(matrix), 4, replace=False)
        matrix[missing] = matrix[:, missing] = np.nan
    found += scored("half lack 4 regions", train_template(gaps).sample(len(held_out)), held_out, training)

    series = np.load(Path(os.environ["M2GI_TEST_DATA"], "abide", "atlas-HarvardOxford.npz"))
    partials = [correlation(series[s].astype(float), partial=True) for s in cohort.participants["participant_id"]]
    views = {"HarvardOxford_partialcorrelation": np.array(partials, np.float32)}
    training, held_out = halves(Cohort(cohort.participants, views))
    found += scored("partial correlations", train_template(training).sample(len(held_out)), held_out, training)
    show("ABIDE, one half held out", by_source(tabulate(found)).reset_index())


def groups(args):
    """How much of the real groups' difference in mean edges the synthetic groups have."""
    cohort = real_cohort("abide", ["HarvardOxford"]) if args.quick else real_cohort("abide")
    drawn, rows = train_template(cohort).sample(len(cohort)), []
    for view in cohort.views:
        real, ours = (
            np.subtract(*(edges(part.views[view][members]).mean(axis=0) for members in part.groups.values()))
            for part in (cohort, drawn)
        )
        rows.append((view, np.corrcoef(real, ours)[0, 1], real @ ours / (real @ real)))
    show("Autism minus controls, synthetic against real", pd.DataFrame(rows, columns=["view", "correlation", "slope"]))


def speed(args):
    """Sampling beside writing, in batches as the step does them; and the peak of the memory that sampling takes."""
    template, count = train_template(real_cohort("abide")), 100 if args.quick else 1000
    started = time.perf_counter()
    generator = template.generator
    fitting, writing, started = time.perf_counter() - started, 0.0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for batch in generator.batches(count, template.decode):
            began = time.perf_counter()
            for row, subject in enumerate(batch.participants["participant_id"]):
                write_subject(Writer(Path(folder)), subject, batch, row, {"Synthetic": True})
            writing += time.perf_counter() - began
        sampling = time.perf_counter() - started - writing
    row = {"subjects": count, "fitting s": fitting, "sampling s": sampling, "writing s": writing}
    for n in (100, count):
        tracemalloc.start()
        sum(map(len, generator.batches(n, template.decode)))
        row[f"peak MB for {n}"] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    show("ABIDE's three views", pd.DataFrame([row | {"writing / sampling": writing / sampling}]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, cases, groups, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="?", default="speed")
    parser.add_argument("--splits", type=int, default=3, help="random splits into halves, for accuracy")
    parser.add_argument("--quick", action="store_true", help="smaller data")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
