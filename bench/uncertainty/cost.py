"""The time of mc_predict in forward passes, and its peak memory, beside a plain loop of samples."""

import copy
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import lbd
from bench import pretrained, report
from bench.speed import memory, timing
from bench.uncertainty.tasks import DISTILBERT

_SAMPLES = 30
_FORWARD, _LOOP = "One forward pass", "Plain loop"
_OURS = {"`mc_predict`": {}, "Linearised": {"linearise": True}}
Case = tuple[nn.Module, dict[str, Any]]


def _text(name: str, examples: int, tokens: int, **config: Any) -> Callable[[bool], Case]:
    def build(smoke: bool) -> Case:
        auto, own = "AutoModelForSequenceClassification", pretrained.MINILM if smoke else name
        model = pretrained.model(auto, own, smoke, **{} if smoke else config)
        return model, {"input_ids": torch.randint(5, 250, (examples, tokens))}

    return build


def _cnn(smoke: bool) -> Case:
    """All of its dropout is in its head."""
    layers: list[nn.Module] = []
    for channels in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(1024, 2))
    return model, {"input": torch.randn(1 if smoke else 16, 3, 32, 32)}


class _Branch(nn.Module):
    """Python reads a noisy value here, so the whole model must run for each sample."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / 2 if x.max() > 1 else x


def _mlp(rows: int, *after_dropout: nn.Module) -> Callable[[bool], Case]:
    def build(smoke: bool) -> Case:
        hidden = nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.2)
        model = nn.Sequential(*hidden, *after_dropout, nn.Linear(64, 2))
        return model, {"input": torch.randn(min(rows, 10) if smoke else rows, 20)}

    return build


_TWO_LAYERS = {"num_hidden_layers": 2}
CASES = {
    "DistilBERT, 1 x 8 tokens": _text(DISTILBERT, 1, 8),
    "DistilBERT, 1 x 24 tokens": _text(DISTILBERT, 1, 24),
    "MiniLM, 1 x 8 tokens": _text(pretrained.MINILM, 1, 8),
    "MiniLM, 1 x 24 tokens": _text(pretrained.MINILM, 1, 24),
    "MiniLM, 4 x 24 tokens": _text(pretrained.MINILM, 4, 24),
    "CNN, 16 images": _cnn,
    "MLP, 1 row": _mlp(1),
    "MLP, 10,000 rows": _mlp(10_000),
    "MLP that branches on its noise, 1 row": _mlp(1, _Branch()),
}
# The usual batch, and ten times it.
MEMORY = {
    f"MiniLM's first two layers, {n} x 24 tokens": _text(pretrained.MINILM, n, 24, **_TWO_LAYERS)
    for n in (16, 160)
}


def _contenders(case: Case) -> timing.Contenders:
    model, inputs = case
    noisy = copy.deepcopy(model.eval()).train()

    def loop() -> torch.Tensor:
        results = (noisy(**inputs) for _ in range(_SAMPLES))
        return torch.stack([getattr(own, "logits", own) for own in results]).softmax(-1).mean(0)

    def ours(options: dict[str, Any]) -> Callable[[], object]:
        return lambda: lbd.mc_predict(model, **inputs, samples=_SAMPLES, **options)

    stock = {_FORWARD: torch.no_grad()(lambda: model(**inputs)), _LOOP: torch.no_grad()(loop)}
    return stock | {name: ours(options) for name, options in _OURS.items()}


def run(arguments: Namespace) -> None:
    names = report.select([*CASES, *MEMORY], arguments.only)
    device, smoke = torch.device("cpu"), arguments.preset == "smoke"
    report.make_folder(arguments.out)
    times, peaks, methods = {}, {}, [_LOOP, *_OURS]
    for _, name in timing.settings(names, device, arguments.threads[:1]):
        contenders = _contenders((CASES | MEMORY)[name](smoke))
        if name in MEMORY:
            peaks[name] = {key: memory.peak_bytes(call, device) for key, call in contenders.items()}
            continue
        rounds = timing.measure_rounds(contenders, device, "smoke" if smoke else "reduced")
        ratios = {method: timing.Ratio.of(rounds[method], rounds[_FORWARD]) for method in methods}
        times[name] = timing.Time.of(rounds[_FORWARD]), ratios

    def passes(ratio: timing.Ratio) -> str:
        return f"{ratio.median:.1f} ({ratio.low:.1f}-{ratio.high:.1f})"

    machine, threads = report.environment(device), arguments.threads[0]
    time_rows = (
        [n, f"{t.median / 1e3:.2f}", *map(passes, own.values())] for n, (t, own) in times.items()
    )
    peak_rows = ([n, *(f"{size / 2**20:.0f}" for size in own.values())] for n, own in peaks.items())
    parts = [
        "# What uncertainty costs",
        f"Time in forward passes, on {threads} CPU thread{'s' * (threads > 1)}, with 95% "
        "intervals. Each model is stock and has two logits. The loop and `mc_predict` take "
        f"{_SAMPLES} samples, and the loop calls the model in `train()`. First calls are left out.",
        report.table(["Model and input", f"{_FORWARD}, ms", *methods], time_rows),
        "## Peak memory of tensors, in MiB",
        report.table(["Model and input", _FORWARD, *methods], peak_rows),
        report.stamp(machine),
    ]
    rows = {
        name: {"forward_us": asdict(time), "passes": {k: asdict(v) for k, v in ratios.items()}}
        for name, (time, ratios) in times.items()
    }
    data = {"threads": threads, "times": rows, "peak_bytes": peaks}
    report.write_text(arguments.out, "predict", machine, "\n\n".join(parts), data)
