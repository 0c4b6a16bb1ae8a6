"""Collaborative filtering with a semi-implicit VAE (Boluki et al. 2020), beside its peers."""

import statistics
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bench import report
from bench.papers import comparison, ranking, ratings, runs, sivae_runs
from bench.papers.methods import MC
from bench.papers.sivae_runs import EASE, MULT_VAE, POPULARITY, SIVAES, Recipe
from bench.papers.training import Schedule
from bench.speed import timing

PRESETS = {
    "paper": Recipe(Schedule(100, 1000, 1e-3, 1e-3), 1, held_out=10_000, ramp=50_000, rates=(0.5,)),
    "reduced": Recipe(
        Schedule(40, 100, 1e-3, 0.01), folds=5, held_out=100, ramp=100, rates=(0.3, 0.5, 0.7)
    ),
    "smoke": Recipe(
        Schedule(2, 20, 1e-3, 0.01, most_steps=4),
        folds=2,
        held_out=20,
        ramp=2,
        rates=(0.3, 0.5),
        penalties=(10, 100),
        hidden=8,
        latent=4,
    ),
}
Results = dict[str, list[dict[str, Any]]]  # For each recommender, its run on each fold.


def _by_user(own: list[dict[str, Any]], metric: str = "ndcg_100") -> list[float]:
    return [value for fold in own for value in fold["test"][metric]]


def _gain(results: Results, name: str) -> list[float]:
    return np.subtract(_by_user(results[name]), _by_user(results[MULT_VAE])).tolist()


def _table(results: Results, chosen: dict[str, float], timed: dict[str, comparison.Cost]) -> str:
    rows = []
    for name, own in results.items():
        rates = [run["rates"][np.argmax(run["validation"])] for run in own if run.get("rates")]
        compared = MULT_VAE in results and name != MULT_VAE
        rows.append(
            [
                name,
                *(report.cell(_by_user(own, metric), ".3f") for metric in ranking.METRICS),
                report.cell(_gain(results, name), ".3f") if compared else "",
                f"{chosen[name]:g}" if name != POPULARITY else "",
                f"{statistics.fmean(rates):.3f}" if rates else "",
                *comparison.cost_cells(timed.get(name)),
            ]
        )
    headers = [
        "NDCG - Mult-VAE's, paired",
        "Setting",
        "Mean learned rate",
        *comparison.COST_HEADERS,
    ]
    return report.table(["Model", *ranking.METRICS.values(), *headers], rows)


def _draw(results: Results) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    curves, rates, test = figure.subplots(1, 3)
    for i, (name, own) in enumerate(results.items()):
        scores, colour = np.mean([run["validation"] for run in own], axis=0), f"C{i}"
        if name in (POPULARITY, EASE):
            curves.axhline(scores[0], color=colour, linestyle=":")
        else:
            curves.plot(range(1, len(scores) + 1), scores, color=colour)
        if own[0].get("rates"):
            mean = np.mean([run["rates"] for run in own], axis=0)
            rates.plot(range(1, len(mean) + 1), mean, color=colour)
        middle, error = report.mean_and_error(_by_user(own))
        test.errorbar(middle, name, xerr=error, fmt="o", color=colour)
    curves.set(xlabel="Epoch", ylabel="NDCG@100", title="Validation, mean of the folds")
    rates.set(xlabel="Epoch", ylabel="Mean drop rate", title="Learned rates")
    test.set(xlabel="NDCG@100", title="Test, with its standard error")
    test.invert_yaxis()
    return figure


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"sivae needs --data. {ratings.SOURCE}")
    device, recipe = timing.pick_device(arguments), PRESETS[arguments.preset]
    if arguments.trial:
        recipe = replace(recipe, schedule=replace(recipe.schedule, most_steps=arguments.trial))
    names = report.select([*SIVAES, MULT_VAE, EASE, POPULARITY], arguments.only)
    table = ratings.read(ratings.find(arguments.data))
    matrix = ratings.interactions(table)
    folds, machine = (
        ratings.folds(matrix, recipe.folds, recipe.held_out),
        report.environment(device),
    )

    def complete(plan: list[tuple[str, float, int]]) -> list[dict[str, Any]]:
        jobs = [
            runs.Job(
                f"{name.replace(', ', '-')}-{setting:g}-{fold}",
                sivae_runs.run,
                (folds[fold], recipe, name, setting, device),
                recipe,
                [matrix.indptr, matrix.indices],
                checkpoints=True,
            )
            for name, setting, fold in plan
        ]
        return runs.complete(jobs, arguments.out / "sivae-runs", arguments.jobs)

    plan = [(name, setting, 0) for name in names for setting in recipe.settings(name)]
    tried: dict[str, dict[float, float]] = {name: {} for name in names}
    for (name, setting, _), result in zip(plan, complete(plan), strict=True):
        tried[name][setting] = max(result["validation"])
    chosen = {name: max(own, key=own.__getitem__) for name, own in tried.items()}
    done = iter(complete([(n, chosen[n], fold) for n in names for fold in range(recipe.folds)]))
    results = {name: [next(done) for _ in folds] for name in names}

    timed = {}
    if f"SIVAE, {MC}" in names and not arguments.trial:
        trained = (name for name in names if name not in (POPULARITY, EASE))
        trainings = {n: sivae_runs.prepare(folds[0], recipe, n, chosen[n], device) for n in trained}
        timed = comparison.costs(trainings, f"SIVAE, {MC}", arguments.preset)
    introduction = (
        f"# Collaborative filtering\n\nOf {len(table):,} ratings, {matrix.nnz:,} by "
        f"{matrix.shape[0]:,} users count. The {arguments.preset} preset: means over "
        f"{len(_by_user(results[names[0]])):,} test users, with their standard errors. The "
        "setting, which is the fixed or starting rate or EASE's penalty, and the epoch are picked "
        f"by NDCG@100 on other users. {comparison.COST_NOTE}"
    ) + (f" This is a trial of {arguments.trial} steps." if arguments.trial else "")
    document = {
        "preset": arguments.preset,
        "recipe": asdict(recipe),
        "validation": tried,
        "scores": {
            name: {m: report.mean_and_error(_by_user(own, m)) for m in ranking.METRICS}
            for name, own in results.items()
        },
        "costs": comparison.cost_document(timed),
    }
    text = f"{introduction}\n\n{_table(results, chosen, timed)}"
    report.write(arguments.out, "sivae", machine, text, document, _draw(results))
