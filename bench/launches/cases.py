"""The calls that are counted and timed. Their tensors are tiny, so that only the host's work shows.

As a script, it measures them over the stand-in GPU and writes the rows to a file.
"""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import lbd
from bench.launches import stand_in
from bench.speed import timing
from bench.vision import import_torchvision
from lbd._layers.passes import Pass

_SHAPE = (3, 8, 16)


class Case(NamedTuple):
    call: Callable[[], object]
    most_launches: int | None = None
    most_time: float | None = None  # Over the first of its group.


class _OneOp(nn.Module):
    """``nn.Dropout`` as a GPU runs it: one operator each way. On a CPU it is several."""

    def __init__(self) -> None:
        super().__init__()
        self.mask = torch.ones(())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask


def _sites() -> dict[str, Case]:
    x, upstream = torch.ones(_SHAPE, requires_grad=True), torch.ones(_SHAPE)
    rows, mask = len(x), torch.ones(_SHAPE)

    def one_pass(layer: Callable[[Tensor], Tensor], *logits: Tensor) -> Callable[[], object]:
        leaves = x, *logits
        return lambda: torch.autograd.grad(layer(x), leaves, upstream)

    def learned(layer: nn.Module) -> Callable[[], object]:
        return one_pass(layer, *layer.parameters())

    def two_passes(estimator: str) -> Callable[[], object]:
        """The site's share of an ``arm_loss`` step. What all sites share is made beforehand."""
        layer, flip = lbd.LearnableDropout(0.1), estimator == "flip"
        leaves, draws = (x, *layer.parameters()), [torch.ones(rows, 3, dtype=torch.int64)] * flip
        gradients = upstream, torch.ones(4, rows) if flip else torch.ones(rows)

        def call() -> object:
            with torch.no_grad(), Pass(estimator, extra=True, draws=draws):
                layer(x)
            with Pass(estimator) as ordinary:
                y = layer(x)
            return torch.autograd.grad((y, ordinary.last.item.token), leaves, gradients)

        return call

    return {
        "one torch op each way": Case(one_pass(mask.mul)),
        "nn.Dropout's stand-in": Case(one_pass(_OneOp())),
        "frozen": Case(learned(lbd.LearnableDropout(0.1, learn=False)), 2, 2),
        "one learned rate": Case(learned(lbd.LearnableDropout(0.1)), 2, 2),
        "a rate per feature": Case(learned(lbd.LearnableDropout(0.1, num_features=16)), 3, 3),
        "channel masks": Case(learned(lbd.LearnableDropout1d(0.1, num_features=8)), 3, 3),
        "ARM's two passes": Case(two_passes("arm"), 4, 5),
        "flip's two passes": Case(two_passes("flip"), 10, 12),
    }


def _bert(to: str | None) -> Any:
    """BERT-base's depth. A GPU does attention's dropout inside its attention kernel."""
    import_torchvision()
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(
        **sizes, max_position_embeddings=8, attention_probs_dropout_prob=0.0
    )
    model = transformers.BertForSequenceClassification(config).train()
    if to in ("frozen", "learnable", "variational"):
        lbd.convert(model, to)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout and child.p:
                setattr(parent, name, _OneOp() if to else nn.Identity())
    return model


def _steps() -> dict[str, Case]:
    tokens, labels = torch.ones(3, 4, dtype=torch.int64), torch.ones(3, dtype=torch.int64)

    def step(to: str | None, estimator: str | None = None) -> Callable[[], object]:
        model = _bert(to)
        leaves = list(model.parameters())

        def losses() -> Tensor:
            return F.cross_entropy(model(tokens).logits, labels, reduction="none")

        def call() -> object:
            loss = (
                lbd.arm_loss(model, losses, estimator=estimator) if estimator else losses().mean()
            )
            return torch.autograd.grad(loss, leaves)

        return call

    return {
        "nn.Dropout's stand-in": Case(step("stock")),
        "no dropout": Case(step(None)),
        "frozen": Case(step("frozen"), most_time=1.15),
        "one pass": Case(step("learnable"), most_time=1.15),
        "ARM": Case(step("learnable", "arm")),
        "flip": Case(step("learnable", "flip")),
    }


def _kl() -> dict[str, Case]:
    model = _bert("variational")
    layers = [m for m in model.modules() if isinstance(m, lbd.VariationalLinear)]
    leaves = [tensor for layer in layers for tensor in (layer.weight, layer.log_sigma2)]

    def both_ways(kl: Callable[[], Any]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(kl(), leaves)

    return {
        "a call for each layer": Case(both_ways(lambda: sum(map(lbd.kl_divergence, layers)))),
        "one call": Case(both_ways(partial(lbd.kl_divergence, model)), 7),
    }


GROUPS = {"one site": _sites, "BERT-base step": _steps, "BERT-base KL": _kl}


def measure(group: str, preset: str) -> list[dict[str, Any]]:
    cases = GROUPS[group]()
    counts = {name: stand_in.count_launches(case.call) for name, case in cases.items()}
    calls = {name: case.call for name, case in cases.items()}
    rounds = timing.measure_rounds(calls, torch.device("cpu"), preset)
    baseline = next(iter(rounds.values()))
    return [
        {
            "group": group,
            "case": name,
            "launches": counts[name],
            "most_launches": case.most_launches,
            "microseconds": round(float(np.median(rounds[name])), 1),
            "ratio": asdict(timing.Ratio.of(rounds[name], baseline)),
            "most_time": case.most_time,
        }
        for name, case in cases.items()
    ]


def main(path: str, preset: str, *groups: str) -> None:
    stand_in.install()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The outputs hold whatever their memory did.
    warnings.filterwarnings("ignore", "Run again under the same masks")
    rows = [row for group in groups for row in measure(group, preset)]
    Path(path).write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
