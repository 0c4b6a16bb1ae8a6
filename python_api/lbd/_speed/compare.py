"""``compare_speed``."""

import copy
import itertools
import math
import numbers
import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from lbd._common import replay
from lbd._common.modules import all_modules
from lbd._conversion.convert import convert
from lbd._conversion.edits import check_model
from lbd._conversion.revert import revert_layers
from lbd._layers.bernoulli import BernoulliDropout
from lbd._speed.report import SpeedReport, Timing
from lbd_kernels import torch_private, watch_races

_Loss = Callable[[nn.Module], Tensor]
_SAMPLE_SECONDS = 0.02  # A quicker step is repeated within a sample.


def _twin(model: nn.Module) -> nn.Module:
    """Return a copy that shares the weights, so that memory placement favours no contender."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _contenders(model: nn.Module) -> tuple[dict[str, nn.Module], int]:
    stock = _twin(model).train()
    revert_layers(stock, BernoulliDropout)
    models = {
        "stock": stock,
        **{name: _twin(stock) for name in ("no dropout", "frozen", "learnable")},
    }
    sites = len(convert(models["frozen"], "frozen").converted)
    convert(models["learnable"], "learnable", learn="all")
    # Converting gives a module to each dropout call, so that its rate can be set to 0.
    convert(models["no dropout"], "frozen")
    for module in all_modules(models["no dropout"]):
        if isinstance(module, torch_private.AnyDropout):
            module.p = 0.0
    return models, sites


def _step(model: nn.Module, loss: _Loss) -> Callable[[], None]:
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step() -> None:
        value = loss(model)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise TypeError(
                "compare_speed's loss must return a tensor that depends on the trainable weights, "
                "as lambda model: model(**batch).loss does."
            )
        torch.autograd.grad(value.mean(), leaves, allow_unused=True)

    return step


def _saved_bytes(model: nn.Module, loss: _Loss) -> int:
    """Return the bytes that backward keeps. What checkpointing recomputes is not counted."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss(model)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.layout is torch.strided:
            storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _seconds(step: Callable[[], None], repeats: int, devices: set[torch.device]) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    for device in devices:
        torch.get_device_module(device).synchronize(device)
    return (time.perf_counter() - start) / repeats


def _timing(seconds: list[float], stock: list[float], saved_bytes: int) -> Timing:
    ratios = np.divide(seconds, stock)
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975]).tolist()
    return Timing(float(np.median(seconds)), float(np.median(ratios)), (low, high), saved_bytes)


def compare_speed(model: nn.Module, loss: _Loss, *, rounds: int = 15) -> SpeedReport:
    """Time your own model's step with stock dropout, with none, and with lbd's. Print the result.

    Four copies of the model share its weights and take turns: ``"stock"``, ``"no dropout"``,
    ``"frozen"``, and ``"learnable"``, in which every rate gets the one-pass gradient. A step is a
    forward and a backward in training mode, without an optimiser. The model, its gradients and
    torch's generators are left as they were.

    Args:
        model: A module with dropout, on the device that you train on. It may be converted already.
        loss: Takes a copy of the model, runs it on a batch of your usual size, and returns the
            loss. Put any ``autocast`` inside it.
        rounds: How many turns each copy gets. More give narrower intervals.

    Returns:
        A printable report. Its ``timings`` maps each of those names to its ``seconds``, its
        ``ratio`` to stock, that ratio's 95% ``interval``, and the ``saved_bytes`` of its backward.
        On a GPU, its ``races`` says for each kind of call whether lbd's kernels or torch's won.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1)), torch.randn(32, 64)
        >>> report = compare_speed(model, lambda model: model(x).square().mean(), rounds=5)
        >>> list(report.timings)
        ['stock', 'no dropout', 'frozen', 'learnable']
    """
    return compare(model, loss, rounds, {})


def compare(
    model: nn.Module, loss: _Loss, rounds: int, peers: Mapping[str, Callable[[nn.Module], None]]
) -> SpeedReport:
    """Each peer changes a copy of the stock model, which then takes its turns too."""
    check_model("compare_speed", model)
    if not callable(loss):
        raise TypeError(
            f"compare_speed needs a function of the model, but got {type(loss).__name__}. "
            "Call it as compare_speed(model, lambda model: model(**batch).loss)."
        )
    if not isinstance(rounds, numbers.Integral) or rounds < 5:
        raise ValueError(f"An interval needs 5 rounds or more, but got {rounds!r}. Leave it out.")
    modules = list(model.modules())
    replay.refuse_lazy("compare_speed", model, modules)
    with replay.traceless(modules), torch.enable_grad():
        models, sites = _contenders(model)
        for name, change in peers.items():
            change(models.setdefault(name, _twin(models["stock"])))
        _require_the_copy(model, models["stock"], loss)
        steps = {name: _step(own, loss) for name, own in models.items()}
        devices = {parameter.device for parameter in model.parameters()}
        races: dict[str, str] = {}
        for name, step in steps.items():  # The first call of each compiles, races and allocates.
            with watch_races() as seen:
                step()
            if name in ("frozen", "learnable"):
                races |= {str(contest): str(result) for contest, result in seen.items()}
        repeats = math.ceil(_SAMPLE_SECONDS / _seconds(steps["stock"], 1, devices))
        samples, order = {name: list[float]() for name in steps}, random.Random(0)
        for _ in range(rounds):
            for name in order.sample(list(steps), len(steps)):
                samples[name].append(_seconds(steps[name], repeats, devices))
        saved = {name: _saved_bytes(own, loss) for name, own in models.items()}
    timings = {name: _timing(samples[name], samples["stock"], saved[name]) for name in steps}
    return SpeedReport(timings, int(rounds), sites, races)


def _require_the_copy(model: nn.Module, twin: nn.Module, loss: _Loss) -> None:
    """Raise if the loss runs the original model: all four timings would then be alike."""

    def refuse(*_: object) -> None:
        raise ValueError(
            "compare_speed's loss ran the original model. Run the one that it is given, as "
            "lambda model: model(**batch).loss does."
        )

    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(refuse))
        loss(twin)
