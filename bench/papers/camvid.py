"""FC-DenseNet-103 on CamVid, with learned channel masks in its bottleneck (Boluki et al. 2020)."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench import report
from bench.models.densenet import FcDenseNet
from bench.papers import camvid_data, camvid_figure, comparison, scores
from bench.papers.camvid_data import VOID
from bench.papers.methods import Method
from bench.papers.training import Schedule, Training

Data = dict[str, camvid_data.Part]


@dataclass(frozen=True)
class Recipe(comparison.Recipe):
    size: tuple[int, int] = (360, 480)
    rows: int = 352  # A training image is cropped to this many.
    flips: tuple[int, ...] = (-1, -2)  # Each of these dimensions is reversed half of the time.
    first: int = 48
    growth: int = 16
    depths: tuple[int, ...] = (4, 5, 7, 10, 12)


PRESETS = {
    "paper": Recipe(Schedule(700, 1, 1e-3, 1e-3, "RMSProp"), seeds=1),
    "reduced": Recipe(
        Schedule(10, 1, 2e-3, 0.01, "RMSProp", cosine=True),
        seeds=2,
        size=(72, 96),
        rows=72,
        flips=(-1,),
        first=32,
        growth=12,
        depths=(2, 2, 3),
    ),
    "smoke": Recipe(
        Schedule(1, 1, 1e-3, 0.01, "RMSProp", most_steps=2),
        seeds=1,
        size=(18, 24),
        rows=16,
        first=4,
        growth=2,
        depths=(1,),
    ),
}


def _inputs(pixels: Tensor, device: torch.device) -> Tensor:
    """Standardise each image, since some were taken at dusk."""
    x = F.instance_norm(pixels.to(device).float())
    return x.contiguous(memory_format=torch.channels_last)


def prepare(data: Data, recipe: Recipe, method: Method, device: torch.device) -> Training:
    model = FcDenseNet(
        method.dropout, first=recipe.first, growth=recipe.growth, depths=recipe.depths
    )
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        # A net trained on one image at a time expects each image's own statistics, in tests too.
        if isinstance(module, nn.BatchNorm2d):
            module.track_running_stats = False
            module.running_mean = module.running_var = module.num_batches_tracked = None
    pixels, labels = map(torch.from_numpy, data["train"])
    observations = int((labels != VOID).sum())

    def loss(indices: Tensor, step: int) -> Tensor:
        top = int(torch.randint(recipe.size[0] - recipe.rows + 1, ()))
        flips = [dim for dim in recipe.flips if torch.rand(()) < 0.5]
        x, y = (t[indices].narrow(-2, top, recipe.rows).flip(flips) for t in (pixels, labels))
        return method.loss(model, _inputs(x, device), y.to(device).long(), observations)

    return Training(model, loss, len(labels), recipe.schedule)


def _predict(part: camvid_data.Part, recipe: Recipe, training: Training) -> list[Tensor]:
    """Return the predicted classes, the labels and the entropies."""
    pixels, labels = (torch.from_numpy(array[: recipe.schedule.most_steps]) for array in part)
    classes, entropy = torch.empty_like(labels), torch.empty(labels.shape)
    for i, image in enumerate(pixels.split(1)):
        x = _inputs(image, training.device)
        result = lbd.mc_predict(training.model, x, samples=comparison.MASKS, keep_samples=False)
        classes[i], entropy[i] = result.probs[0].max(0).indices, result.predictive_entropy[0]
    return [classes, labels, entropy]


def score(data: Data, recipe: Recipe, training: Training) -> dict[str, Any]:
    _, labels, entropy = _predict(data["val"], recipe, training)
    threshold = entropy[labels != VOID].mean().item()
    classes, labels, entropy = _predict(data["test"], recipe, training)
    right, shown = classes == labels, camvid_figure.shown(len(labels))
    return {
        **scores.segmentation(classes, labels, VOID),
        **comparison.pavpu(classes, labels, entropy, threshold, patch_size=4, ignore_index=VOID),
        "entropy_right": entropy[right].mean().item(),
        "entropy_wrong": entropy[~right & (labels != VOID)].mean().item(),
        "_classes": classes[shown].tolist(),
        "_entropy": np.round(entropy[shown].double().numpy(), 2).tolist(),
    }


_COLUMNS = {
    "accuracy": ("Pixel accuracy", ".2%"),
    "iou": ("Mean IoU", ".2%"),
    "pavpu": ("PAvPU", ".2%"),
    "entropy_right": ("Entropy where right", ".3f"),
    "entropy_wrong": ("Entropy where wrong", ".3f"),
}


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"camvid needs --data. {camvid_data.SOURCE}")
    recipe = PRESETS[arguments.preset]
    data = camvid_data.load(arguments.data, recipe.size)
    introduction = (
        f"# FC-DenseNet on CamVid\n\nThere are {len(data['train'][1]):,} training images and "
        f"{len(data['test'][1]):,} test images, at {recipe.size[0]} x {recipe.size[1]}. MC's fixed "
        "rate is 0.2, where the others start."
    )
    experiment = comparison.Experiment("camvid", prepare, score, _COLUMNS, camvid_figure.draw)
    arrays = [array for part in data.values() for array in part]
    comparison.compare(experiment, arguments, recipe, data, arrays, introduction)
    tested = len(data["test"][1][: arguments.trial or recipe.schedule.most_steps])
    camvid_figure.draw_truth(data["test"], tested).savefig(arguments.out / "camvid-truth.png")
