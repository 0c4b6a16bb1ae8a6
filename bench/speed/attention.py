"""Attention alone, forward and backward, beside torch's with dropout and without."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import lbd
from bench import report
from bench.speed import memory, timing

P = 0.1
WITH, WITHOUT, OURS, LEARNED = "torch", "torch, no dropout", "lbd", "lbd, learned rate"


class Case(NamedTuple):
    shape: tuple[int, int, int, int]  # Batch, heads, length, width.
    causal: bool = False
    mask: str | None = None
    dtype: torch.dtype = torch.float32


CASES = {
    "2 x 4 x 8 x 16": Case((2, 4, 8, 16)),
    "16 x 12 x 32 x 32": Case((16, 12, 32, 32)),
    "8 x 12 x 128 x 64": Case((8, 12, 128, 64)),
    "8 x 12 x 128 x 64, padded": Case((8, 12, 128, 64), mask="padding"),
    "8 x 8 x 128 x 64, a bias that trains": Case((8, 8, 128, 64), mask="bias"),
    "8 x 12 x 128 x 64, causal": Case((8, 12, 128, 64), causal=True),
    "8 x 12 x 128 x 64, bfloat16": Case((8, 12, 128, 64), dtype=torch.bfloat16),
    "4 x 6 x 197 x 64": Case((4, 6, 197, 64)),
    "8 x 8 x 256 x 16": Case((8, 8, 256, 16)),
    "2 x 4 x 256 x 128": Case((2, 4, 256, 128)),
    "2 x 12 x 512 x 64": Case((2, 12, 512, 64)),
    "1 x 8 x 1024 x 64, causal": Case((1, 8, 1024, 64), causal=True),
}
_LENGTHS = (512, 5120)


def contenders(case: Case, device: torch.device, p: float = P) -> timing.Contenders:
    batch, heads, length, width = case.shape
    options: Any = {"dtype": case.dtype, "device": device}
    # The heads are split off by a view, as a model's are.
    *leaves, upstream = (
        torch.randn(batch, length, heads, width, **options).transpose(1, 2) for _ in range(4)
    )
    mask, operands = None, [leaf.requires_grad_() for leaf in leaves]
    if case.mask == "padding":
        lengths = torch.linspace(length // 2, length, batch, device=device).view(-1, 1, 1, 1)
        mask = (torch.arange(length, device=device) < lengths).repeat(1, 1, length, 1)
    elif case.mask == "bias":
        leaves.append(mask := torch.randn(1, heads, length, length, requires_grad=True, **options))
    logit = torch.tensor(1 - p, device=device).logit().requires_grad_()

    def both_ways(function: Callable[..., Tensor], *rates: Tensor, **rate: Any) -> Any:
        forward = partial(function, *operands, mask, is_causal=case.causal, **rate)
        return lambda: torch.autograd.grad(forward(), [*leaves, *rates], upstream)

    ours = lbd.functional.scaled_dot_product_attention
    return {
        WITH: both_ways(F.scaled_dot_product_attention, dropout_p=p),
        WITHOUT: both_ways(F.scaled_dot_product_attention),
        OURS: both_ways(ours, dropout_p=p),
        LEARNED: both_ways(ours, logit, keep_logit=logit),
    }


def _measure(name: str, threads: int, device: torch.device, preset: str) -> dict[str, Any]:
    rounds = timing.measure_rounds(contenders(CASES[name], device), device, preset)
    pairs = (OURS, WITH), (OURS, WITHOUT), (LEARNED, OURS)
    return {
        "case": name,
        "threads": threads,
        "microseconds": {who: asdict(timing.Time.of(own)) for who, own in rounds.items()},
        "ratios": {f"{a} / {b}": asdict(timing.Ratio.of(rounds[a], rounds[b])) for a, b in pairs},
    }


def _times_table(rows: list[dict[str, Any]]) -> str:
    cells = [
        [row["case"], f"{row['microseconds'][WITH]['median'] / 1000:,.2f}"]
        + [timing.Ratio(**ratio) for ratio in row["ratios"].values()]
        for row in rows
    ]
    return report.table(
        ["Batch x heads x length x width", f"{WITH}, ms", *rows[0]["ratios"]], cells
    )


def _peaks(length: int, device: torch.device) -> dict[str, int]:
    calls = contenders(Case((1, 2, length, 64)), device)
    return {who: memory.peak_bytes(calls[who], device) for who in (WITH, WITHOUT, OURS)}


def run(arguments: Namespace) -> None:
    device, smoke = timing.pick_device(arguments), arguments.preset == "smoke"
    names = report.select(CASES, arguments.only or (["x 8 x 16"] if smoke else None))
    report.make_folder(arguments.out)
    peaks = {n: _peaks(n, device) for n in ((16, 160) if smoke else _LENGTHS)}
    rows = [
        _measure(name, threads, device, arguments.preset)
        for threads, name in timing.settings(names, device, arguments.threads)
    ]
    sections = [
        "# Attention, forward and backward",
        "Ratios of times, with 95% intervals: under 1 is faster.",
    ]
    for threads in dict.fromkeys(row["threads"] for row in rows):
        heading = f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else device
        sections += [f"## {heading}", _times_table([r for r in rows if r["threads"] == threads])]
    cells = [[f"{n:,}", *(f"{b / 1e6:,.1f}" for b in own.values())] for n, own in peaks.items()]
    sections += [
        "## Peak MB of tensors, for two heads of width 64",
        report.table(["Length", WITH, WITHOUT, OURS], cells),
    ]
    machine = report.environment(device)
    text = "\n\n".join([*sections, report.stamp(machine)])
    report.write_text(
        arguments.out, "attention", machine, text, {"rows": rows, "peak_bytes": peaks}
    )
