"""Fine-tuning a pretrained DINOv2 on CIFAR-10 with drop path, stock and converted, side by side."""

import copy
import time
from argparse import Namespace
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench import pretrained, report
from bench.papers import cifar10_data
from bench.speed import memory, timing

# Chosen with the stock model, on training images that it did not train on.
_RATE, _BATCH, _SIDE, _LEARNING_RATE = 0.1, 32, 84, 1e-5


class _Length(NamedTuple):
    seeds: int
    steps: int
    tested: int  # Images.


_LENGTHS = {
    "smoke": _Length(2, 2, 8),
    "reduced": _Length(2, 20, 500),
    "paper": _Length(3, 60, 2000),
}


def _pixels(images: Any, device: torch.device) -> Tensor:
    x = F.interpolate(torch.tensor(images, device=device) / 255, _SIDE, mode="bicubic")
    return (x - 0.45) / 0.225


@torch.no_grad()
def _score(model: nn.Module, images: Any, labels: Any, device: torch.device) -> dict[str, float]:
    parts = (_pixels(images[i : i + 100], device) for i in range(0, len(images), 100))
    logits, y = (
        torch.cat([model.eval()(x).logits.cpu() for x in parts]),
        torch.tensor(labels).long(),
    )
    accuracy = (logits.argmax(1) == y).float().mean().item()
    return {"accuracy": accuracy, "nll": F.cross_entropy(logits, y).item()}


def _train(seed: int, data: Any, preset: str, device: torch.device) -> dict[str, dict[str, float]]:
    """The two start alike, and take turns on the same batches."""
    torch.manual_seed(seed)
    options = {"num_labels": 10, "drop_path_rate": _RATE}
    auto, length = "AutoModelForImageClassification", _LENGTHS[preset]
    stock = pretrained.model(auto, pretrained.DINOV2, preset == "smoke", **options).to(device)
    nn.init.zeros_(stock.classifier.weight)
    blocks = stock.dinov2.encoder.layer
    for i, block in enumerate(blocks):  # The config gives every block the same rate.
        block.drop_path.drop_prob = _RATE * (i + 1) / len(blocks)
    models = {"stock": stock, "lbd": copy.deepcopy(stock)}
    lbd.convert(models["lbd"], "frozen")
    seconds, optimizers = dict.fromkeys(models, 0.0), {}
    for name, model in models.items():
        head = {"params": model.classifier.parameters(), "lr": 200 * _LEARNING_RATE}
        optimizers[name] = torch.optim.AdamW(
            [{"params": model.dinov2.parameters()}, head], fused=True, lr=_LEARNING_RATE
        )
    shares = lambda step: min((step + 1) / 8, 1 - step / length.steps)  # noqa: E731
    schedules = {n: torch.optim.lr_scheduler.LambdaLR(o, shares) for n, o in optimizers.items()}
    for step, rows in enumerate(torch.randint(len(data.train_y), (length.steps, _BATCH)).numpy()):
        x, y = _pixels(data.train_x[rows], device), torch.tensor(data.train_y[rows]).long()
        for name in list(models)[:: (-1) ** step]:
            start = time.perf_counter()
            F.cross_entropy(models[name](x).logits, y.to(device)).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            schedules[name].step()
            torch.get_device_module(device).synchronize()
            seconds[name] += time.perf_counter() - start
    test = data.test_x[: length.tested], data.test_y[: length.tested], device
    return {name: _score(m, *test) | {"seconds": seconds[name]} for name, m in models.items()}


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"finetune needs --data. {cifar10_data.SOURCE}")
    device, length = timing.pick_device(arguments), _LENGTHS[arguments.preset]
    data = cifar10_data.load(arguments.data)
    report.make_folder(arguments.out)
    if arguments.preset != "smoke":
        memory.keep_freed_memory()
    seeds = timing.settings([*map(str, range(length.seeds))], device, arguments.threads[-1:])
    runs = [_train(int(seed), data, arguments.preset, device) for _, seed in seeds]
    rows = []
    for name in ("stock", "lbd"):
        accuracy, nll, seconds = ([run[name][key] for run in runs] for key in runs[0][name])
        ratio = sum(seconds) / sum(run["stock"]["seconds"] for run in runs)
        each, mean = (
            ", ".join(f"{a:.1%}" for a in accuracy),
            f"{fmean(accuracy):.1%} ± {stdev(accuracy):.1%}",
        )
        rows.append(
            [name, each, mean, f"{fmean(nll):.3f}", f"{fmean(seconds):.0f}", f"{ratio:.2f}"]
        )
    text = (
        f"# Fine-tuning DINOv2-small\n\nCIFAR-10 at {_SIDE} pixels, with drop path rising to "
        f"{_RATE}: {length.steps} steps of {_BATCH} images, on {arguments.threads[-1]} threads, "
        f"and {length.tested:,} test images. Times include the optimiser and lbd's first checks."
        "\n\n"
    ) + report.table(["", "Accuracy by seed", "Mean ± sd", "NLL", "Seconds", "Ratio"], rows)
    result = {"preset": arguments.preset, "runs": runs}
    machine = report.environment(device)
    report.write_text(
        arguments.out, "finetune", machine, f"{text}\n\n{report.stamp(machine)}", result
    )
