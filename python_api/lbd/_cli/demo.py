"""``python -m lbd demo``: a small transformer gets faster, and its drop rates are tuned."""

import copy
import gzip
from importlib import resources

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import lbd

TRAIN_SIZE, HELD_OUT_SIZE, BATCH, STEPS, WIDTH, START = 300, 300, 20, 600, 64, 0.1
Batch = tuple[Tensor, Tensor]


def load_digits() -> Batch:
    """Return the images, flat and scaled to [0, 1], and their digits."""
    text = gzip.decompress(resources.files("lbd._data").joinpath("digits.csv.gz").read_bytes())
    table = torch.from_numpy(np.loadtxt(text.decode().splitlines(), delimiter=",", dtype=np.int64))
    return table[:, :-1] / 16, table[:, -1]


class PixelTransformer(nn.Module):
    """Stock PyTorch. Each of an image's 64 pixels is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.ink, self.place = (nn.Parameter(torch.randn(64, WIDTH) * s) for s in (1, 0.1))
        self.drop, self.head = nn.Dropout(START), nn.Linear(WIDTH, 10)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, START, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, images: Tensor) -> Tensor:
        tokens = (2 * images[..., None] - 0.6) * self.ink + self.place
        return self.head(self.encoder(self.drop(tokens)).mean(1))


def _nll(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def _train(model: nn.Module, data: Batch, title: str, tuner: lbd.RateTuner | None = None) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    order = torch.Generator().manual_seed(0)
    for _ in trange(STEPS, desc=title, unit="step", leave=False, disable=None):
        rows = torch.randperm(TRAIN_SIZE, generator=order)[:BATCH]
        optimizer.zero_grad()
        _nll(model, (data[0][rows], data[1][rows])).mean().backward()
        optimizer.step()
        schedule.step()
        if tuner is not None:
            tuner.step()


@torch.no_grad()
def _print_score(model: nn.Module, data: Batch, title: str) -> None:
    logits = model.eval()(data[0])
    accuracy, nll = (logits.argmax(1) == data[1]).float().mean(), F.cross_entropy(logits, data[1])
    print(f"{title:22}test accuracy {accuracy:.1%}, NLL {nll:.3f}")


def run(device: torch.device) -> None:
    torch.manual_seed(0)
    print(f"Backend: {lbd.backend(device)} (device {device}, torch {torch.__version__})")
    images, digits = (tensor.to(device) for tensor in load_digits())
    parts = torch.randperm(len(images)).tensor_split([TRAIN_SIZE, TRAIN_SIZE + HELD_OUT_SIZE])
    train, held_out, test = ((images[rows], digits[rows]) for rows in parts)
    print(f"A two-layer transformer learns {TRAIN_SIZE} images of DIGITS (Alpaydin and Kaynak).")
    model = PixelTransformer().to(device)

    print("\n1. lbd.compare_speed(model, loss)")
    batch = train[0][:BATCH], train[1][:BATCH]
    print(lbd.compare_speed(model, lambda model: _nll(model, batch)), flush=True)

    print(f"\n2. lbd.RateTuner(model, nll, held_out, train=train), on {HELD_OUT_SIZE} more images")
    fixed = copy.deepcopy(model)
    lbd.convert(fixed, "frozen")
    _train(fixed, train, f"Training at {START}")
    lbd.convert(model, "learnable", learn="all")
    new, seen = ([*zip(x.split(BATCH), y.split(BATCH), strict=True)] for x, y in (held_out, train))
    tuner = lbd.RateTuner(model, lambda batch: _nll(model, batch), new, train=seen)
    _train(model, train, "Training with the tuner", tuner)
    print(tuner.report(), end="\n\n")
    _print_score(fixed, test, f"At a fixed {START}:")
    _print_score(model, test, "Tuned, in one run:")
