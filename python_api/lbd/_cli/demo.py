"""``python -m lbd demo``: a small network learns its drop rates on DIGITS."""

import gzip
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import resources

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import lbd

TRAIN_SIZE, BATCH, EPOCHS, WIDTH, START = 1280, 128, 60, 512, 0.5


def load_digits() -> tuple[Tensor, Tensor]:
    """Return the images, flat and scaled to [0, 1], and their digits."""
    text = gzip.decompress(resources.files("lbd._data").joinpath("digits.csv.gz").read_bytes())
    table = torch.from_numpy(np.loadtxt(text.decode().splitlines(), delimiter=",", dtype=np.int64))
    return table[:, :-1] / 16, table[:, -1]


def _network(dropout: Callable[..., nn.Module], device: torch.device) -> nn.Sequential:
    """Our dropout has a rate for each pixel, and one for each hidden layer."""
    model = nn.Sequential(
        dropout(START) if dropout is nn.Dropout else dropout(START, num_features=64)
    )
    for inputs in (64, WIDTH):
        model.extend([nn.Linear(inputs, WIDTH), nn.ReLU(), dropout(START)])
    return model.append(nn.Linear(WIDTH, 10)).to(device)


def _stepper(model: nn.Sequential, arm: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that takes one training step on a batch."""
    optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.03), lr=1e-3)
    learns = bool(optimizer.param_groups[1]["params"])

    def step(x: Tensor, y: Tensor) -> Tensor:
        if arm:
            loss = lbd.arm_loss(model, lambda: F.cross_entropy(model(x), y, reduction="none"))
        else:
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        (loss + lbd.kl_divergence(model) / TRAIN_SIZE if learns else loss).backward()
        optimizer.step()
        return loss.detach()

    return step


def _time(calls: dict[str, Callable[[], object]], device: torch.device, rounds: int) -> None:
    """Print median times, taken in turns so that a busy machine slows all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(2):  # The first call warms the caches.
                start = time.perf_counter()
                call()
                torch.get_device_module(device).synchronize()
            samples[name].append(time.perf_counter() - start)
    times = {name: statistics.median(values) for name, values in samples.items()}
    for name, seconds in times.items():
        ratio = seconds / times["nn.Dropout"]
        print(f"  {name:28}{seconds * 1e3:7.2f} ms   {ratio:.2f} x nn.Dropout's time")


def _compare_speed(x: Tensor, y: Tensor, device: torch.device) -> None:
    stock, learned = nn.Dropout, lbd.LearnableDropout
    settings: dict[str, tuple[Callable[..., nn.Module], bool]] = {
        "nn.Dropout": (stock, False),
        "lbd, frozen rates": (partial(learned, learn=False), False),
        "lbd, learned in one pass": (learned, False),
        "lbd, learned by ARM": (learned, True),
    }
    print(f"Step time (batch {BATCH}, optimiser and KL included)")
    steps = {name: _stepper(_network(make, device), arm) for name, (make, arm) in settings.items()}
    _time({name: partial(step, x, y) for name, step in steps.items()}, device, rounds=30)

    print("The layer alone (256 x 4096, forward and backward)")
    big = torch.randn(256, 4096, device=device, requires_grad=True)
    upstream = torch.randn_like(big)

    def both_ways(layer: nn.Module) -> None:
        torch.autograd.grad(layer(big), [big, *layer.parameters()], upstream)

    layers = {
        "nn.Dropout": stock(START),
        "lbd, with the rate gradient": learned(START, device=device),
    }
    _time({name: partial(both_ways, layer) for name, layer in layers.items()}, device, rounds=10)


def run(device: torch.device) -> None:
    torch.manual_seed(0)
    print(f"Backend: {lbd.backend(device)} (device {device}, torch {torch.__version__})")
    images, digits = (tensor.to(device) for tensor in load_digits())
    order = torch.randperm(len(images))
    train, test = order[:TRAIN_SIZE], order[TRAIN_SIZE:]
    print(f"DIGITS (Alpaydin and Kaynak): {len(train)} training and {len(test)} test images")

    model = _network(lbd.LearnableDropout, device)
    layers = [module for module in model if isinstance(module, lbd.LearnableDropout)]
    step = _stepper(model, arm=True)
    with tqdm(range(EPOCHS), "Training by ARM", unit="epoch") as progress:
        for _ in progress:
            batches = train[torch.randperm(TRAIN_SIZE)].split(BATCH)
            loss = torch.stack([step(images[rows], digits[rows]) for rows in batches]).mean()
            rates = " ".join(f"{layer.drop_prob.mean():.3f}" for layer in layers)
            progress.set_postfix_str(f"loss {loss:.3f}, drop rates {rates}", refresh=False)

    with torch.no_grad():
        logits = model.eval()(images[test])
    accuracy = (logits.argmax(1) == digits[test]).float().mean()
    print(f"Test accuracy: {accuracy:.1%}, NLL {F.cross_entropy(logits, digits[test]):.3f}")
    print(f"Learned drop rates, all from {START}")
    for i, layer in enumerate(layers[1:], 1):
        print(f"  hidden layer {i}: {layer.drop_prob.item():.3f}")
    print("  input pixels (the middle holds the digit; the blank margins only drift):")
    for row in layers[0].drop_prob.view(8, 8).tolist():
        print("   ", *(f"{rate:.2f}" for rate in row))
    _compare_speed(images[train[:BATCH]], digits[train[:BATCH]], device)
