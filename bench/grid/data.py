"""Each task's examples. A seed has its own to train and validate on, and all share a test set."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench import pretrained, texts
from bench.papers import cifar10_data, mnist, uci_data

Examples = tuple[Tensor, Tensor]
_QUESTION, _PASSAGE = 24, 32  # Tokens.


class Data(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples
    unit: float = 1.0  # What a standardised target's 1 is worth.


class Sizes(NamedTuple):
    train: int | None  # None for all that validation leaves.
    validation: int
    test: int


def _split(train: Examples, test: Examples, sizes: Sizes, seed: int) -> Data:
    order = torch.randperm(len(train[1]), generator=torch.Generator().manual_seed(seed))
    count = min(len(order) // 5, sizes.validation)
    tested = torch.randperm(len(test[1]), generator=torch.Generator().manual_seed(0))[: sizes.test]
    parts = (train, order[count:][: sizes.train]), (train, order[:count]), (test, tested)
    a, b, c = ((x[rows], y[rows]) for (x, y), rows in parts)
    return Data(a, b, c)


def _tensors(split: tuple[np.ndarray, ...]) -> tuple[Examples, Examples]:
    x, y, test_x, test_y = (torch.from_numpy(np.require(a, requirements="W")) for a in split)
    return (x, y), (test_x, test_y)


@cache
def _all_images(source: str, folder: Path) -> tuple[Examples, Examples]:
    if source == "CIFAR-10":
        return _tensors(cifar10_data.load(folder))
    x, y, test_x, test_y = mnist.load(folder)
    return _tensors((x.reshape(-1, 1, 28, 28), y, test_x.reshape(-1, 1, 28, 28), test_y))


def images(source: str, folder: Path, sizes: Sizes, seed: int, smoke: bool) -> Data:
    parts = _split(*_all_images(source, folder), sizes, seed)[:3]
    a, b, c = (((x / 255 - 0.45) / 0.25, y) for x, y in parts)
    return Data(a, b, c)


def mislabelled(source: str, folder: Path, sizes: Sizes, seed: int, smoke: bool) -> Data:
    """In each of the three parts, 30% of the images get a label at random."""
    generator = torch.Generator().manual_seed(seed)

    def spoil(x: Tensor, y: Tensor) -> Examples:
        chosen = torch.rand(len(y), generator=generator) < 0.3
        return x, torch.randint(10, y.shape, generator=generator).where(chosen, y)

    a, b, c = (spoil(*part) for part in images(source, folder, sizes, seed, smoke)[:3])
    return Data(a, b, c)


def uci(name: str, folder: Path, sizes: Sizes, seed: int, smoke: bool) -> Data:
    """Each seed has its own standard split, and so its own test rows."""
    parts = _split(*_tensors(uci_data.load(folder, name, seed + 1)[seed]), sizes, seed)

    def standard(values: Tensor, trained: Tensor) -> Tensor:
        return ((values - trained.mean(0)) / trained.std(0).clamp(min=1e-9)).float()

    x, y = parts.train
    a, b, c = ((standard(own, x), standard(targets, y)) for own, targets in parts[:3])
    return Data(a, b, c, y.std().item())


def questions(
    tokenizer: str | None,
    folder: Path,
    sizes: Sizes,
    seed: int,
    smoke: bool,
    read: Callable[[Path], tuple[texts.Questions, texts.Questions]] = texts.trec,
    length: int = _QUESTION,
) -> Data:
    """Rows of tokens, padded with 0. Without a tokenizer, each word that occurs twice is one."""
    parts = read(folder)
    counts = Counter(word for text in parts[0].texts for word in text.lower().split())
    words = {word: i for i, word in enumerate((w for w, n in counts.items() if n > 1), 2)}

    def encode(part: texts.Questions) -> Examples:
        if tokenizer is None:
            rows = [[words.get(word, 1) for word in text.lower().split()] for text in part.texts]
        else:
            rows = pretrained.tokens(tokenizer, part.texts, smoke)
        padded = [(row + [0] * length)[:length] for row in rows]
        return torch.tensor(padded), torch.tensor(part.labels)

    return _split(encode(parts[0]), encode(parts[1]), sizes, seed)


@cache
def _all_passages(tokenizer: str | None, folder: Path, smoke: bool) -> Examples:
    text = texts.shakespeare(folder)
    if tokenizer is None:
        ids = torch.from_numpy(np.unique([*map(ord, text)], return_inverse=True)[1])
    else:
        ids = torch.tensor(pretrained.tokens(tokenizer, [text], smoke)[0])
    rows = ids.unfold(0, _PASSAGE + 1, _PASSAGE + 1)
    return rows[:, :-1], rows[:, 1:]


def passages(tokenizer: str | None, folder: Path, sizes: Sizes, seed: int, smoke: bool) -> Data:
    """Tokens, or characters without a tokenizer, and the next of each. Every tenth is tested on."""
    x, y = _all_passages(tokenizer, folder, smoke)
    tested = torch.arange(len(x)) % 10 == 0
    return _split((x[~tested], y[~tested]), (x[tested], y[tested]), sizes, seed)
