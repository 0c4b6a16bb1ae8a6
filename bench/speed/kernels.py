"""The layer alone: one forward and one backward."""

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import lbd
from bench import report
from bench.speed import memory, results, timing
from bench.speed.eager import EagerDropout

P = 0.1


class Case(NamedTuple):
    shape: tuple[int, ...]
    dim: int | None = None  # Of the features, if each has its own rate.
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    channel_masks: bool = False


CASES = {
    "256 x 4096": Case((256, 4096)),
    "256 x 4096, rate per feature": Case((256, 4096), 1),
    "256 x 4096, bfloat16": Case((256, 4096), dtype=torch.bfloat16),
    "256 x 4096, float16": Case((256, 4096), dtype=torch.float16),
    "tokens 8 x 128 x 768": Case((8, 128, 768)),
    "tokens 16 x 512 x 768, rate per feature": Case((16, 512, 768), 2),
    "attention 8 x 12 x 128 x 128": Case((8, 12, 128, 128)),
    "conv 32 x 64 x 32 x 32": Case((32, 64, 32, 32)),
    "conv 32 x 64 x 32 x 32, rate per channel": Case((32, 64, 32, 32), 1),
    "conv 32 x 64 x 32 x 32, same, channels-last": Case((32, 64, 32, 32), 1, channels_last=True),
    "conv 64 x 512 x 7 x 7, rate per channel": Case((64, 512, 7, 7), 1),
    "narrow 65536 x 10, rate per feature": Case((65536, 10), 1),
    "small 64 x 50": Case((64, 50)),
    "small 64 x 50, rate per feature": Case((64, 50), 1),
    "large 4096 x 4096 (64 MB)": Case((4096, 4096)),
    "Dropout2d 32 x 64 x 32 x 32": Case((32, 64, 32, 32), 1, channel_masks=True),
    "Dropout2d 32 x 64 x 32 x 32, channels-last": Case(
        (32, 64, 32, 32), 1, channels_last=True, channel_masks=True
    ),
    "Dropout2d 64 x 512 x 7 x 7": Case((64, 512, 7, 7), 1, channel_masks=True),
}


def contenders(case: Case, device: torch.device, compiled: bool) -> timing.Contenders:
    memory_format = torch.channels_last if case.channels_last else torch.contiguous_format
    x, upstream = (
        torch.randn(case.shape, dtype=case.dtype, device=device).to(memory_format=memory_format)
        for _ in range(2)
    )
    x.requires_grad_()
    gap = torch.randn(len(x), device=device)
    width = None if case.dim is None else case.shape[case.dim]
    logit_shape = (width or 1,) + (1,) * (0 if case.dim is None else x.dim() - case.dim - 1)

    def ours(learn: bool) -> nn.Module:
        if case.channel_masks:
            return lbd.LearnableDropout2d(P, num_features=width, learn=learn, device=device)
        dim = case.dim or -1
        return lbd.LearnableDropout(P, num_features=width, dim=dim, learn=learn, device=device)

    def both_ways(forward: Callable[[Tensor], Tensor], *logits: Tensor) -> Callable[[], None]:
        def call() -> None:
            forward(x).backward(upstream)
            for leaf in (x, *logits):
                leaf.grad = None

        return call

    eager = EagerDropout(P, logit_shape, case.channel_masks).to(device)
    eager.gap = gap

    def eager_pair(x: Tensor) -> Tensor:
        eager.antithetic = True
        eager(x)
        eager.antithetic = False
        return eager(x)

    logit = eager.keep_logit.detach().clone()
    logit = (logit.flatten() if case.channel_masks else logit).requires_grad_()

    def arm() -> None:
        y, _, token = lbd.functional.dropout_pair(x, logit, channels=case.channel_masks)
        torch.autograd.backward([y, token], [upstream, gap])  # As pair_loss's backward would.
        x.grad = logit.grad = None

    stock, learned = nn.Dropout2d(P) if case.channel_masks else nn.Dropout(P), ours(learn=True)
    plain = x.detach()
    calls: timing.Contenders = {
        results.STOCK: both_ways(stock),
        "lbd frozen": both_ways(ours(learn=False)),
        "lbd learned": both_ways(learned, *learned.parameters()),
        "lbd ARM pair": arm,
        "eager ARM pair": both_ways(eager_pair, eager.keep_logit),
        "two copies": lambda: (plain.clone(), upstream.clone()),
    }
    if compiled:
        calls["compiled dropout"] = both_ways(torch.compile(stock, dynamic=False))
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
        saved = {
            who: memory.saved_bytes(call) for who, call in calls.items() if who != "two copies"
        }
        rows.append(results.Row(name, threads, times, saved))
    results.write(arguments, "kernels", "The layer, forward and backward", device, rows)
