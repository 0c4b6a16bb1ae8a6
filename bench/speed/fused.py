"""The layer with its neighbours, forward and backward: in one kernel, and between stock ops."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench import report
from bench.speed import kernels, memory, results, timing


class Case(NamedTuple):
    activation: str | None
    bias: bool = False
    residual: bool = False
    shape: tuple[int, ...] = (256, 4096)
    dtype: torch.dtype = torch.float32
    norm: type[nn.LayerNorm | nn.RMSNorm] | None = None


CASES = {
    "GELU, residual, 256 x 4096": Case("gelu", residual=True),
    "bias, GELU, residual, 256 x 4096": Case("gelu", True, True),
    "bias, GELU, residual, 256 x 4096, bfloat16": Case("gelu", True, True, dtype=torch.bfloat16),
    "ReLU, 256 x 4096": Case("relu"),
    "bias, residual, 8 x 128 x 768": Case(None, True, True, (8, 128, 768)),
    "GELU, residual, 16 x 512 x 768": Case("gelu", False, True, (16, 512, 768)),
    "GELU, residual, small 64 x 50": Case("gelu", False, True, (64, 50)),
    "residual, LayerNorm, 8 x 128 x 768": Case(None, False, True, (8, 128, 768), norm=nn.LayerNorm),
    "residual, RMSNorm, 8 x 128 x 768": Case(None, False, True, (8, 128, 768), norm=nn.RMSNorm),
}


def _around(
    layer: nn.Module,
    activation: str | None,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: nn.Module | None,
) -> Tensor:
    x = x if bias is None else x + bias
    y = layer(x if activation is None else getattr(F, activation)(x))
    y = y if residual is None else y + residual
    return y if norm is None else norm(y)


def contenders(case: Case, device: torch.device, compiled: bool) -> timing.Contenders:
    x, residual, upstream = (
        torch.randn(case.shape, dtype=case.dtype, device=device, requires_grad=True)
        for _ in range(3)
    )
    bias = torch.randn(case.shape[-1], dtype=case.dtype, device=device, requires_grad=True)
    given = {"bias": bias if case.bias else None, "residual": residual if case.residual else None}
    leaves = [x, *(tensor for tensor in given.values() if tensor is not None)]
    norm = case.norm(case.shape[-1], dtype=case.dtype, device=device) if case.norm else None
    leaves += norm.parameters() if norm else ()

    def both_ways(forward: Callable[..., Tensor], *logits: Tensor) -> Callable[[], object]:
        wanted = *leaves, *logits
        return lambda: torch.autograd.grad(forward(x, **given, norm=norm), wanted, upstream)

    plain = lbd.LearnableDropout(kernels.P, device=device)
    fused = lbd.LearnableDropout(kernels.P, activation=case.activation, device=device)
    stock = partial(_around, nn.Dropout(kernels.P), case.activation)
    calls: timing.Contenders = {
        "lbd between stock ops": both_ways(
            partial(_around, plain, case.activation), *plain.parameters()
        ),
        "lbd fused": both_ways(fused, *fused.parameters()),
        "all stock": both_ways(stock),
    }
    if compiled:
        calls["all stock, compiled"] = both_ways(torch.compile(stock, dynamic=False))
    return calls


def run(arguments: Namespace) -> None:
    device = timing.pick_device(arguments)
    smoke = arguments.preset == "smoke"
    names = report.select(CASES, arguments.only or (["small"] if smoke else None))
    report.make_folder(arguments.out)
    rows = []
    for threads, name in timing.settings(names, device, arguments.threads):
        calls = contenders(CASES[name], device, compiled=not smoke)
        times = timing.measure(calls, device, arguments.preset)
        saved = {who: memory.saved_bytes(call) for who, call in calls.items()}
        rows.append(results.Row(name, threads, times, saved))
    results.write(arguments, "fused", "The layer with its neighbours", device, rows)
