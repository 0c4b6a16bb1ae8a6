"""Variational dropout, forward and backward: its two kernels, and whole LeNets."""

import functools
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench import report
from bench.lenets import NETS, Layer
from bench.speed import eager_variational as eager
from bench.speed import results, timing
from lbd_kernels import sample

EAGER = "eager PyTorch"
PEERS = {"cplxmodule": "cplxmodule", "pytorch-ard": "torch_ard"}  # Distribution: module.


class Package(NamedTuple):
    linear: Layer
    conv: Layer
    kl: Callable[[nn.Module], Tensor]


def _packages() -> dict[str, Package]:
    packages = {
        EAGER: Package(eager.Linear, eager.Conv2d, eager.model_kl),
        "lbd": Package(lbd.VariationalLinear, lbd.VariationalConv2d, lbd.kl_divergence),
    }
    if importlib.util.find_spec("cplxmodule"):
        from cplxmodule.nn import relevance

        packages["cplxmodule"] = Package(
            relevance.LinearVD,
            relevance.Conv2dVD,
            lambda m: torch.stack([*relevance.penalties(m)]).sum(),
        )
    if importlib.util.find_spec("torch_ard"):
        import torch_ard

        packages["pytorch-ard"] = Package(
            torch_ard.LinearARD, torch_ard.Conv2dARD, torch_ard.get_ard_reg
        )
    return packages


def _both_ways(
    forward: Callable[[], Tensor], leaves: Iterable[Tensor], upstream: Tensor | None = None
) -> Callable[[], object]:
    leaves = list(leaves)
    return lambda: torch.autograd.grad(forward(), leaves, upstream, allow_unused=True)


def _sampling(shape: tuple[int, ...], device: torch.device, compiled: bool) -> timing.Contenders:
    """The peers have no such function apart from their layers."""
    mean, variance, upstream = (torch.rand(shape, device=device) for _ in range(3))
    leaves = mean.requires_grad_(), variance.requires_grad_()
    functions: dict[str, Callable[..., Tensor]] = {EAGER: eager.sample, "lbd": sample}
    if compiled:
        functions["compiled"] = torch.compile(eager.sample, dynamic=False)
    return {
        name: _both_ways(functools.partial(function, *leaves), leaves, upstream)
        for name, function in functions.items()
    }


def _models(
    build: Callable[[Package], nn.Module],
    loss: Callable[[nn.Module, Package], Tensor],
    device: torch.device,
    compiled: bool,
) -> timing.Contenders:
    packages = _packages()
    if compiled:
        packages["compiled"] = packages[EAGER]
    contenders: timing.Contenders = {}
    for name, package in packages.items():
        model = build(package).to(device)
        function = torch.compile(loss, dynamic=False) if name == "compiled" else loss
        contenders[name] = _both_ways(
            functools.partial(function, model, package), model.parameters()
        )
    return contenders


def _kl(shape: tuple[int, int], device: torch.device, compiled: bool) -> timing.Contenders:
    return _models(lambda p: p.linear(*shape), lambda m, p: p.kl(m) / 60000, device, compiled)


def _net(name: str, batch: int, device: torch.device, compiled: bool) -> timing.Contenders:
    x, y = torch.randn(batch, 784, device=device), torch.randint(10, (batch,), device=device)
    return _models(
        lambda package: NETS[name](package.linear, package.conv),
        lambda model, package: F.cross_entropy(model(x), y) + package.kl(model) / 60000,
        device,
        compiled,
    )


CASES: dict[str, Callable[[torch.device, bool], timing.Contenders]] = {
    "sampling 256 x 4096": functools.partial(_sampling, (256, 4096)),
    "sampling 100 x 300": functools.partial(_sampling, (100, 300)),
    "KL 1024 x 1024": functools.partial(_kl, (1024, 1024)),
    "KL 784 x 300": functools.partial(_kl, (784, 300)),
    "KL 100 x 10": functools.partial(_kl, (100, 10)),
    "LeNet-300-100, batch 100": functools.partial(_net, "LeNet-300-100", 100),
    "LeNet-300-100, batch 256": functools.partial(_net, "LeNet-300-100", 256),
    "LeNet-5, batch 100": functools.partial(_net, "LeNet-5", 100),
}


def run(arguments: Namespace) -> None:
    device = timing.pick_device(arguments)
    smoke = arguments.preset == "smoke"
    names = report.select(CASES, arguments.only or (["100 x", "LeNet-5"] if smoke else None))
    report.make_folder(arguments.out)
    if absent := [name for name, module in PEERS.items() if not importlib.util.find_spec(module)]:
        cure = f"pip install --no-deps {' '.join(absent)}"
        print(f"Not timing {' or '.join(absent)}. For that, run: {cure}", file=sys.stderr)
    rows = [
        results.Row(
            name, threads, timing.measure(CASES[name](device, not smoke), device, arguments.preset)
        )
        for threads, name in timing.settings(names, device, arguments.threads)
    ]
    title = "Variational dropout, forward and backward"
    results.write(arguments, "variational", title, device, rows)
