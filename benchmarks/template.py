"""The template's accuracy, speed and memory, beside its baselines. Real data is found through M2GI_TEST_DATA."""

import argparse
import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from _measure import m2gi, measure, print_table

from bids_m2gi.cohort import Cohort
from bids_m2gi.science.cbt import paper
from bids_m2gi.science.cbt.ablations import ablate
from bids_m2gi.science.cbt.differences import Compared, separating
from bids_m2gi.science.cbt.evaluation import evaluate, summarise
from bids_m2gi.science.cbt.fit import Recipe, fit_model
from bids_m2gi.science.cbt.template import train_template
from bids_m2gi.science.cbt.validation import cross_validate, make_folds
from bids_m2gi.science.inference.design import comparison_of

DATA = Path(os.environ.get("M2GI_TEST_DATA", "."))
SCHEDULE = paper.PaperModel.schedule


def show(title, table):
    cells = table.map(lambda x: "n/a" if pd.isna(x) else f"{x:.4g}" if isinstance(x, float) else str(x))
    print(f"\n{title}\n")
    print_table(table.columns, cells.to_numpy())


def real_cohort(name, atlases=("CC200", "HarvardOxford")):
    people = pd.read_csv(DATA / name / "participants.tsv", sep="\t")
    people = people[~people["flawed"]].reset_index(drop=True) if "flawed" in people else people
    subjects, views = people["participant_id"], {}
    for atlas in atlases:
        series = np.load(DATA / name / f"atlas-{atlas}.npz")
        views[f"{atlas}_pearsoncorrelation"] = [np.corrcoef(series[s].T.astype(float)) for s in subjects]
    if name == "hcp":
        counts = np.load(DATA / name / "streamlines.npz")
        views["DK68_streamlinecount"] = [np.triu(counts[s], 1) + np.triu(counts[s], 1).T for s in subjects]
    else:
        table = pd.read_csv(DATA / name / "aparc.tsv", sep="\t", index_col=0).loc[subjects].filter(like="_thickness")
        thickness = (table.filter(like="lh_").to_numpy() + table.filter(like="rh_").to_numpy()) / 2
        views["DK34_thicknessdifference"] = np.abs(thickness[:, :, None] - thickness[:, None])
    return Cohort(people, {view: np.array(matrices, np.float32) for view, matrices in views.items()})


def by_view(scores):
    own = scores[(scores["cohort"] == "all") & scores["view"].notna()]
    own = own.assign(column=own["metric"] + np.where(own["method"] == "pca", " of PCA", ""))
    wanted = ["r2", "r2 of PCA", "variance_kept", "distance_ratio", "centeredness"]
    table = own[own["column"].isin(wanted)].pivot(index="view", columns="column", values="value")[wanted].reset_index()
    return table.assign(**scores.head(2).set_index("metric")["value"])


def accuracy(args):
    """Five-fold scores of the default model."""
    abide = real_cohort("abide")
    few = {f"ABIDE, 45 (draw {i})": abide.subset(np.random.default_rng(i).permutation(279)[:45]) for i in range(3)}
    cohorts = {"ABIDE, 279": abide, **few, "HCP, 50": real_cohort("hcp", ["DK68"])}
    for title, cohort in list(cohorts.items())[-2 * args.quick :]:
        template = train_template(cohort, Recipe(device=args.device))
        show(title, by_view(cross_validate(template, cohort, make_folds(cohort, 5, 0))[0]))


def planted(args):
    """On ABIDE with shuffled groups: a difference of 0.1 in five regions' edges; and each view's effect on a CBT."""
    cohort, view, rng = real_cohort("abide"), "HarvardOxford_pearsoncorrelation", np.random.default_rng(0)
    cohort.participants["group"] = rng.permutation(cohort.participants["group"])
    chosen = np.isin(np.arange(110), rng.choice(110, 5, replace=False))
    cohort.views[view][cohort.groups["ASD"]] -= 0.1 * ((chosen[:, None] | chosen) & ~np.eye(110, dtype=bool))
    template = train_template(cohort, Recipe(device=args.device))
    compared = Compared(cohort.views[view], chosen, {group: own[view] for group, own in template.decoded.items()})
    comparison, training = comparison_of(cohort.participants, "control"), [f.training for f in make_folds(cohort, 5, 0)]
    regions = separating({view: compared}, comparison.rows, comparison, training, 1000, 0)[0]
    table = regions.rename(columns={"region": "planted"})[["rank", "planted", "score", "p_corrected", "stability"]]
    show("The leading regions", table.head(8))
    cbts, rows = template.encode(cohort).mean(axis=1), []
    for name, matrices in cohort.views.items():
        swapped = template.encode(replace(cohort, views=cohort.views | {name: np.roll(matrices, 1, 0)})).mean(axis=1)
        rows.append((name, float(np.linalg.norm(swapped - cbts) / np.linalg.norm(cbts))))
    show("A CBT's relative change when one view is another subject's", pd.DataFrame(rows, columns=["view", "change"]))


class Plain(paper.PaperModel):
    """The paper's model with the libraries' random weights, and with inputs in (0, 1) that are not centred."""

    def start(self, subjects, aside, seed):
        self.random = torch.Generator(self.device).manual_seed(seed)
        for view, encoder in zip(self.views, self.encoders, strict=True):
            shift = self._scaled_mean(view) - 0.5
            encoder.register_forward_pre_hook(lambda _, inputs, shift=shift: (inputs[0] + shift, *inputs[1:]))
        for layer in self.modules():
            if isinstance(layer, paper.GCNConv | torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.5, *inputs[1:]))


def paper_recipe(args):
    schedule = replace(SCHEDULE, epochs=1, autoencoder_epochs=1) if args.quick else SCHEDULE
    return Recipe("paper", device=args.device, schedule=schedule)


def published(args):
    """The paper's model at full size; with --plain, without m2gi's start."""
    torch.manual_seed(0)
    cohort = real_cohort("abide", args.atlases).subset(np.arange(20 if args.quick else 279))
    scores, epochs = [], []
    with patch.object(paper, "PaperModel", Plain if args.plain else paper.PaperModel):
        for fold in make_folds(cohort, 5, 0)[: args.folds]:
            template = train_template(cohort, paper_recipe(args), rows=fold.training)
            scores.append(evaluate(template, cohort, fold.held, fold.training))
            epochs.append(template.history[-1]["epoch"])
    title = f"The paper's model{' (plain)' * args.plain}, joint epochs {epochs}"
    show(title, by_view(summarise(scores, template, len(fold.training))))


def _in_worker(function, item):
    torch.set_num_threads(1)
    result = function(item)
    print(item[1], item[0].held[0], {name: float(x) for name, x in result.items()}, file=sys.stderr, flush=True)
    return result


def ablations(args):
    """The six variants of --model."""
    from joblib import Parallel, delayed

    def mapper(function, items):
        return Parallel(args.workers)(delayed(_in_worker)(function, item) for item in items)

    cohort = real_cohort("abide", args.atlases).subset(np.arange(20 if args.quick else 279))
    recipe = paper_recipe(args) if args.model == "paper" else Recipe(device=args.device)
    table = ablate(cohort, recipe, make_folds(cohort, 5, 0)[: args.folds], mapper)
    table["cell"] = [f"{row.value:.5g}" + (f" (p {row.p:.2g})" if row.p >= 0 else "") for row in table.itertuples()]
    wide = table.pivot(index="variant", columns="metric", values="cell")
    show(f"Ablations of {args.model}", wide.loc[table["variant"].unique(), table["metric"].unique()].reset_index())


def timed_fit(cohort, recipe):
    start = time.perf_counter()
    fit_model(cohort, recipe)
    return time.perf_counter() - start


def ratio(args):
    """A whole fit of the default model, and a few epochs of the paper's, multiplied up."""
    cohort = real_cohort("abide").subset(np.arange(20 if args.quick else 279))
    ours = min(timed_fit(cohort, Recipe(device=args.device)) for _ in range(2))
    schedules = [replace(SCHEDULE, autoencoder_epochs=n, epochs=n) for n in (0, 0, 2)]  # the first warms up
    _, setup, short = (timed_fit(cohort, Recipe("paper", device=args.device, schedule=one)) for one in schedules)
    each = (short - setup) / 4
    fewest, most = (setup + each * (SCHEDULE.autoencoder_epochs + n) for n in (SCHEDULE.patience, SCHEDULE.epochs))
    rows = [("pooling, whole fit", ours), ("paper, one epoch", each), ("paper, fewest epochs", fewest)]
    table = pd.DataFrame([*rows, ("paper, most epochs", most)], columns=["fit", "seconds"])
    show("One fit on ABIDE", table.assign(**{"times pooling": table["seconds"] / ours}))


def command(args):
    """The whole step on ABIDE through the command line, five folds, all outputs and the report included."""
    with tempfile.TemporaryDirectory() as folder:
        measure(sys.executable, DATA / "lay_out.py", DATA / "abide", f"{folder}/in")
        first = pd.read_csv(f"{folder}/in/participants.tsv", sep="\t")["participant_id"][:20]
        chosen = ["--participant-label", *first] if args.quick else []
        m2gi(f"{folder}/in", f"{folder}/out", "participant", "--n-nulls", 0, *chosen)
        run = m2gi(f"{folder}/in", f"{folder}/out", "group", "--steps", "template", "--device", args.device, *chosen)
    show("m2gi group --steps template, on ABIDE", pd.DataFrame([{"seconds": run.seconds, "peak MB": run.peak_mb}]))


def large(args):
    """A simulated 1,000-node view of 1,000 subjects, with thickness or --alone: the fit, a fold and the generator."""
    n, size, rng = *((40, 200) if args.quick else (1000, 1000)), np.random.default_rng(0)
    loadings, matrices = rng.standard_normal((size, 30), np.float32) / 4, np.empty((n, size, size), np.float32)
    for matrix in matrices:
        series = loadings @ rng.standard_normal((30, 200), np.float32) + rng.standard_normal((size, 200), np.float32)
        matrix[:] = np.corrcoef(series, dtype=np.float32)
    views, thickness = {"Large_pearsoncorrelation": matrices}, rng.normal(2.5, 0.2, (n, 34, 1)).astype(np.float32)
    views |= {} if args.alone else {"DK34_thicknessdifference": np.abs(thickness - thickness.transpose(0, 2, 1))}
    cohort = Cohort(pd.DataFrame({"participant_id": [f"sub-{i:04d}" for i in range(n)]}), views)
    rows, start = [], time.perf_counter()

    def note(what):
        rows.append((what, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
        print(rows[-1], file=sys.stderr, flush=True)

    template = train_template(cohort, Recipe(device=args.device))
    note("the fit")
    cross_validate(template, cohort, make_folds(cohort, 5, 0)[:1])
    note("and one fold")
    template.sample(1)
    note("and the generator")
    show(f"{size} nodes, {n} subjects, views {[*views]}", pd.DataFrame(rows, columns=["after", "seconds", "peak MB"]))


def main():
    parts = {part.__name__: part for part in (accuracy, planted, command, ratio, large, published, ablations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["command", "ratio"], help=f"Any of: {', '.join(parts)}.")
    parser.add_argument("--quick", action="store_true", help="Small sizes, to see that it runs.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="pooling")
    parser.add_argument("--atlases", nargs="+", default=["CC200", "HarvardOxford"])
    parser.add_argument("--folds", type=int, default=5, help="How many of the five folds to run.")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--alone", action="store_true")
    args = parser.parse_args()
    for part in args.parts:
        if part == "large" or os.environ.get("M2GI_TEST_DATA"):
            parts[part](args)
        else:
            print(f"{part}: skipped, since M2GI_TEST_DATA does not name a folder of real data.")


if __name__ == "__main__":
    main()
