"""How often the group comparison finds a difference where there is none, and whether it finds a planted one.

Each study is a draw of subjects and labels from a pool whose networks and graph metrics are computed once.
The ABIDE rows need M2GI_TEST_DATA.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from _measure import parser_of
from scipy import special, stats

from bids_m2gi.science.graphs.metrics import graph_metrics
from bids_m2gi.science.inference.design import adjusted_comparison
from bids_m2gi.science.inference.edges import compare_edges, edge_outcomes, false_discovery_rate
from bids_m2gi.science.inference.model import LinearModel
from bids_m2gi.science.inference.permutation import correct, draw_permutations, permutation_test

PERMUTATIONS = 199  # 0.05 · (199 + 1) is whole, so the test's level is exactly 5%
THRESHOLD, ALPHA, NULLS, PLANTED = 3.1, 0.05, 5, 8
ABIDE_MODEL = (["age", "sex"], "site")
PLAIN, WITH_AGE = ([], None), (["age"], None)


@dataclass
class Pool:
    people: pd.DataFrame
    labels: pd.DataFrame
    metrics: np.ndarray
    edges: dict[int, np.ndarray]
    """By the number of regions. The atlases under 20 regions stand for learnt ones, and have metrics only."""


def pool_of(people, views):
    values, labels = [], []
    for matrices in views:
        n = matrices.shape[-1]
        tables = [graph_metrics(m, "correlation", range(n), [0.2], NULLS, seed) for seed, m in enumerate(matrices)]
        values.append([table["value"] for table in tables])
        part = np.where(tables[0]["node"].isna(), "global", "learnt" if n < 20 else "nodal")
        labels.append(tables[0].assign(part=part, size=n))
    edges = {view.shape[-1]: edge_outcomes(view, "correlation") for view in views if view.shape[-1] >= 20}
    return Pool(people.reset_index(drop=True), pd.concat(labels, ignore_index=True), np.hstack(values), edges)


def abide_pool():
    folder = Path(os.environ["M2GI_TEST_DATA"]) / "abide"
    people = pd.read_csv(folder / "participants.tsv", sep="\t").query("not flawed")
    packs = [np.load(file) for file in sorted(folder.glob("atlas-*.npz"))]
    return pool_of(people, [np.array([np.corrcoef(pack[s].T) for s in people["participant_id"]]) for pack in packs])


def simulated_pool(size, rng):
    """60 regions in four modules, whose coupling grows with age. In carriers, the first eight share some noise."""
    people = pd.DataFrame({"participant_id": range(size), "age": rng.normal(size=size)})
    people["carrier"] = np.arange(size) % 5 == 0
    series = rng.normal(size=(size, 60, 150))
    carriers = people["carrier"].to_numpy()
    shared = rng.normal(size=(carriers.sum(), 1, 150))
    series[carriers, :PLANTED] = np.sqrt(0.7) * series[carriers, :PLANTED] + np.sqrt(0.3) * shared
    coupling = 0.7 + 0.08 * people["age"].to_numpy()[:, None, None] + 0.1 * rng.normal(size=(size, 60, 1))
    series += coupling * rng.normal(size=(size, 4, 150))[:, np.arange(60) % 4]
    atlases = [series, *(series[:, 12:].reshape(size, -1, k, 150).mean(axis=1) for k in (6, 8))]
    return pool_of(people, [np.array([np.corrcoef(subject) for subject in atlas]) for atlas in atlases])


def analyse(pool, groups, model, seed):
    """Corrected p-values for the metrics, and for each view's edges by component and by false discovery rate."""
    comparison = adjusted_comparison(pool.people.assign(group=groups), "a", *model)
    design, rows = comparison.design, comparison.rows
    permutations = draw_permutations(design.sites, PERMUTATIONS, seed)
    metrics = permutation_test(LinearModel(design, pool.metrics[rows]), permutations, pool.labels["part"].to_numpy())[1]
    tests = [compare_edges(LinearModel(design, e[rows]), n, permutations, THRESHOLD) for n, e in pool.edges.items()]
    components = correct([test.sizes for test in tests], [test.null_sizes for test in tests])
    by_edge = [np.append(p, 1)[test.component] for test, p in zip(tests, components, strict=True)]
    return metrics, np.hstack(by_edge), false_discovery_rate(tests[0].p)


def of_sizes(eligible, *sizes):
    def draw(rng):
        groups = np.full(len(eligible), None)
        groups[rng.choice(np.flatnonzero(eligible), sum(sizes), replace=False)] = np.repeat(
            [*"abc"][: len(sizes)], sizes
        )
        return groups

    return draw


def following(eligible, n, covariate):
    """The odds of group b grow by e^1.5 with each standard deviation of the covariate."""
    chance = special.expit(1.5 * stats.zscore(np.asarray(covariate)) - 0.5)
    chosen = of_sizes(eligible, n)
    return lambda rng: np.where(chosen(rng) == "a", np.where(rng.random(len(chance)) < chance, "b", "a"), None)


def print_errors(name, pool, draw, model, studies):
    rng = np.random.default_rng(list(name.encode()))
    alarms = [[(p <= ALPHA).any() for p in analyse(pool, draw(rng), model, seed)] for seed in range(studies)]
    low, high = np.array(stats.binom.interval(0.95, studies, ALPHA)) / studies
    rates = " | ".join(f"{rate:.1%}" for rate in np.mean(alarms, axis=0))
    print(f"| {name} | {studies} | {low:.1%} to {high:.1%} | {rates} |", flush=True)


def print_planted(pool, studies):
    rng, carrier = np.random.default_rng(0), pool.people["carrier"]
    controls, patients = of_sizes(~carrier, 20), of_sizes(carrier, 0, 36)
    strength = ((pool.labels["metric"] == "strength") & (pool.labels["size"] == 60)).to_numpy()
    found = []
    for seed in range(studies):
        metrics, *edges = analyse(pool, np.where(carrier, patients(rng), controls(rng)), WITH_AGE, seed)
        found.append([p[0] <= ALPHA for p in (metrics[:, strength], *edges)])
    inside = np.triu_indices(60, 1)[1] < PLANTED
    print(
        f"\n| Planted in {PLANTED} of 60 regions, 36 against 20 | Studies with a find | Share found | Finds in place |"
    )
    print("|---|---|---|---|")
    names = ["Nodal strength", "Network-based statistic", "Edges by FDR"]
    for name, truth, hits in zip(
        names, [np.arange(60) < PLANTED, inside, inside], zip(*found, strict=True), strict=True
    ):
        hits = np.array(hits)
        shares = hits[:, truth].any(axis=1).mean(), hits[:, truth].mean(), hits[:, truth].sum() / hits.sum()
        print(f"| {name} | " + " | ".join(f"{share:.0%}" for share in shares) + " |")


def print_agreement(pool):
    comparison = adjusted_comparison(pool.people, pool.people["group"].max(), *ABIDE_MODEL)
    model = LinearModel(comparison.design, pool.metrics)
    columns = np.flatnonzero(np.isfinite(model.t[0]))[::10]
    gaps = []
    for column in columns:
        data = pool.people.assign(y=pool.metrics[:, column], x=1.0 * comparison.design.tested)
        fit = smf.ols("y ~ x + age + sex + mean_fd + C(site)", data.dropna(subset="y")).fit()
        gaps.append([model.effect[0, column] / fit.params["x"] - 1, model.t[0, column] / fit.tvalues["x"] - 1])
    print(f"\nOn {len(columns)} ABIDE metrics, effects and t are statsmodels' to a relative {np.abs(gaps).max():.0e}.")


def main():
    quick = parser_of(__doc__).parse_args().quick
    many = 100 if quick else 1000
    print("| No true difference | Studies | 95% range of a 5% rate | Metrics | Components | Edges by FDR, first view |")
    print("|---|---|---|---|---|---|")
    pool = simulated_pool(400 if quick else 1500, np.random.default_rng(0))
    alike = ~pool.people["carrier"]
    by_age = following(alike, 60, pool.people["age"])
    print_errors("Simulated, 36 against 20", pool, of_sizes(alike, 20, 36), PLAIN, many)
    print_errors("Simulated, 8 against 50", pool, of_sizes(alike, 50, 8), PLAIN, many)
    print_errors("Simulated, 12 and 30 against 20", pool, of_sizes(alike, 20, 12, 30), PLAIN, many)
    print_errors("Simulated, 60, group follows age", pool, by_age, WITH_AGE, many)
    print_errors("The same, with age left out of the model", pool, by_age, PLAIN, many // 10)
    print_errors("Simulated, 18, group follows age", pool, following(alike, 18, pool.people["age"]), WITH_AGE, many)
    if real := abide_pool() if "M2GI_TEST_DATA" in os.environ and not quick else None:
        everyone = np.ones(len(real.people), bool)
        by_motion = following(everyone, len(everyone), real.people["mean_fd"])
        print_errors(
            "ABIDE, relabelled", real, of_sizes(everyone, *real.people["group"].value_counts()), ABIDE_MODEL, 300
        )
        print_errors("ABIDE, 36 against 20", real, of_sizes(everyone, 20, 36), PLAIN, 300)
        print_errors("ABIDE, 5 against 5", real, of_sizes(everyone, 5, 5), PLAIN, 1000)
        print_errors("ABIDE, group follows mean FD", real, by_motion, ABIDE_MODEL, 1000)
    print_planted(pool, many // 5)
    if real:
        print_agreement(real)


if __name__ == "__main__":
    main()
