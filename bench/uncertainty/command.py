"""The uncertainty from mc_predict, beside the largest probability and temperature scaling."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import spearmanr
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from torch import Tensor
from tqdm import tqdm

import lbd
from bench import report
from bench.uncertainty.tasks import MOST_WORDS, TASKS, Examples, Task
from bench.vision import allow_torchvision

# From each test set: the texts that are scored, and those of them that also get 100 samples.
_SIZES = {"smoke": (8, 4), "reduced": (100, 20), "paper": (320, 80)}
_PLAIN, _SCALED = "Largest probability", "Temperature scaling"
_SAMPLED, _LINEARISED = "30 samples", "Linearised"
_RESAMPLES = 200


class Guess(NamedTuple):
    probs: Tensor
    information: Tensor | None = None
    # The logits' standard deviation, after each sample's logits are centred.
    deviation: Tensor | None = None


def _over_batches(task: Task, examples: Examples, function: Callable[[Any], Any]) -> list[Tensor]:
    batches = [*task.batches(examples)]
    results = [function(inputs) for _, inputs in tqdm(batches, leave=False, disable=None)]
    order = torch.tensor([i for places, _ in batches for i in places]).argsort()
    return [torch.cat(column)[order].double() for column in zip(*results, strict=True)]


@torch.no_grad()
def _logits(task: Task, examples: Examples) -> Tensor:
    return _over_batches(task, examples, lambda inputs: [task.logits(task.model(**inputs))])[0]


def _predict(task: Task, examples: Examples, **options: Any) -> Guess:
    def predict(inputs: Any) -> list[Tensor]:
        result = lbd.mc_predict(task.model, **inputs, output=task.logits, **options)
        centred = result.samples - result.samples.mean(-1, keepdim=True)
        return [result.probs, result.mutual_information, centred.var(0).sum(-1).sqrt()]

    probs, *rest = _over_batches(task, examples, predict)
    return Guess(probs / probs.sum(1, keepdim=True), *rest)


def _labels(examples: Examples) -> Tensor:
    return torch.tensor([label for _, label in examples])


def _nll(labels: Tensor, probs: Tensor) -> float:
    return log_loss(labels, probs, labels=range(probs.shape[1]))


def _temperature(task: Task, examples: Examples) -> float:
    logits, labels = _logits(task, examples), _labels(examples)
    best = minimize_scalar(lambda t: _nll(labels, (logits / np.exp(t)).softmax(1)), bounds=(-3, 3))
    return float(np.exp(best.x))


def _auroc(positive: Tensor, score: Tensor | None) -> list[float] | None:
    """Return the area, and its bootstrap standard error."""
    if score is None or positive.all() or not positive.any():
        return None
    draws = np.random.default_rng(0).integers(len(score), size=(_RESAMPLES, len(score)))
    mixed = (rows for rows in draws if 0 < positive[rows].sum() < len(rows))
    spread = np.std([roc_auc_score(positive[rows], score[rows]) for rows in mixed])
    return [roc_auc_score(positive, score), float(spread)]


def _doubt(guess: Guess) -> Tensor:
    return 1 - guess.probs.amax(1)


def _scores(guess: Guess, labels: Tensor) -> dict[str, Any]:
    allow_torchvision()
    from torchmetrics.functional.classification import multiclass_calibration_error

    predicted, classes = guess.probs.argmax(1), guess.probs.shape[1]
    return {
        "accuracy": accuracy_score(labels, predicted),
        "nll": _nll(labels, guess.probs),
        "ece": multiclass_calibration_error(guess.probs, labels, classes, n_bins=10).item(),
        "errors_by_probability": _auroc(predicted != labels, _doubt(guess)),
        "errors_by_information": _auroc(predicted != labels, guess.information),
    }


def _separation(inside: Guess, outside: Guess) -> dict[str, Any]:
    is_outside = torch.arange(len(inside.probs) + len(outside.probs)) >= len(inside.probs)
    columns: Any = zip(inside, outside, strict=True)
    both = Guess._make(None if pair[0] is None else torch.cat(pair) for pair in columns)
    return {
        "by_probability": _auroc(is_outside, _doubt(both)),
        "by_information": _auroc(is_outside, both.information),
    }


def _agreement(guess: Any, many: Any) -> dict[str, float]:
    count = len(many.probs)
    return {
        "rank_correlation": spearmanr(guess.information[:count], many.information).statistic,
        "deviation_ratio": (guess.deviation[:count] / many.deviation).median().item(),
    }


def _measure(name: str, arguments: Namespace) -> dict[str, Any]:
    (load, *set_names), (count, compared) = TASKS[name], _SIZES[arguments.preset]
    torch.manual_seed(0)
    task = load(arguments.data, arguments.preset == "smoke")
    task.model.eval()
    temperature, sets, guesses = _temperature(task, task.validation[:count]), {}, []
    for set_name, whole in zip(set_names, (task.inside, task.outside), strict=True):
        logits = _logits(task, examples := whole[:count])
        own = {
            _PLAIN: Guess(logits.softmax(1)),
            _SCALED: Guess((logits / temperature).softmax(1)),
            _SAMPLED: _predict(task, examples, samples=30),
            _LINEARISED: _predict(task, examples, linearise=True, samples=1000),
        }
        many = _predict(task, examples[:compared], samples=100)
        guesses.append(own)
        sets[set_name] = {
            "texts": len(examples),
            "compared": len(many.probs),
            "scores": {method: _scores(guess, _labels(examples)) for method, guess in own.items()},
            "agreement": {m: _agreement(own[m], many) for m in (_SAMPLED, _LINEARISED)},
        }
    separation = {method: _separation(*(own[method] for own in guesses)) for method in guesses[0]}
    return {"temperature": temperature, "sets": sets, "separation": separation}


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "{:.3f} ± {:.3f}".format(*value)
    return "" if value is None else f"{value:.3f}"


def _text(results: dict[str, Any], preset: str) -> str:
    def rows(part: str) -> list[list[str]]:
        return [
            [name, set_name, method, *map(_cell, values.values())]
            for name, result in results.items()
            for set_name, own in result["sets"].items()
            for method, values in own[part].items()
        ]

    separation = [
        [name, method, *map(_cell, values.values())]
        for name, result in results.items()
        for method, values in result["separation"].items()
    ]
    first, (count, compared) = ["Model", "Texts", "Method"], _SIZES[preset]
    by = ["by probability", "by mutual information"]
    parts = [
        "# What the uncertainty is worth",
        f"Each test set has up to {count} texts, and reviews have at most {MOST_WORDS} words. "
        "A model's first set is in its domain. ECE has 10 bins. Each AUROC has its bootstrap "
        "standard error.",
        report.table(
            [*first, "Accuracy", "NLL", "ECE", *(f"AUROC for errors, {way}" for way in by)],
            rows("scores"),
        ),
        "## Telling the second set from the first",
        report.table(["Model", "Method", *(f"AUROC, {way}" for way in by)], separation),
        "## Agreement with 100 other samples",
        f"On {compared} texts of each set. The last column is the median, over texts, of the "
        "logits' standard deviation divided by that in the 100 samples.",
        report.table(
            [*first, "Rank correlation of mutual information", "Deviation ratio"], rows("agreement")
        ),
    ]
    return "\n\n".join(parts)


def run(arguments: Namespace) -> None:
    names = report.select(TASKS, arguments.only)
    if arguments.data is None:
        raise report.BenchError("uncertainty needs --data, with the folders sentiment and trec.")
    report.make_folder(arguments.out)
    results = {name: _measure(name, arguments) for name in tqdm(names, unit="model", disable=None)}
    machine = report.environment(torch.device("cpu"))
    text = f"{_text(results, arguments.preset)}\n\n{report.stamp(machine)}"
    data = {"preset": arguments.preset, "models": results}
    report.write_text(arguments.out, "uncertainty", machine, text, data)
