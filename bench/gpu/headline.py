"""The GPU command's first timings: attention beside each of torch's kernels, and whole steps."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lbd
from bench.speed import attention
from bench.speed.attention import Case
from bench.speed.models import EVERY
from bench.speed.real_models import Size
from bench.speed.vision_models import CASES, drop_a_fixed_count
from bench.speed.vision_models import PEER as FIXED_COUNT
from bench.vision import allow_torchvision

Calls = dict[str, Callable[[], object]]
_NARROW = torch.bfloat16
_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
PEER = "torch's "  # These may refuse a case.

# Batch x heads x length x width, in bfloat16. The kinds that the first phase has compiled go first.
ATTENTION_CASES = {
    "attention, 32 x 12 x 512 x 64": Case((32, 12, 512, 64)),
    "attention, 32 x 12 x 512 x 64, padded": Case((32, 12, 512, 64), mask="padding"),
    "attention, 16 x 12 x 1024 x 64, causal": Case((16, 12, 1024, 64), causal=True),
    "attention, 128 x 12 x 128 x 64": Case((128, 12, 128, 64)),
    "attention, 64 x 12 x 197 x 64": Case((64, 12, 197, 64)),
    "attention, 4 x 16 x 4096 x 64, causal": Case((4, 16, 4096, 64), causal=True),
    "attention, 4 x 16 x 2048 x 128, causal": Case((4, 16, 2048, 128), causal=True),
}
STEP_CASES = (
    *("BERT-base, 512 tokens", "BERT-base, 128 tokens", "LoRA on SmolLM2, a Llama, 256 tokens"),
    *[*CASES][:3],
    "GPT-2, 512 tokens",
)


def _under(kernel: SDPBackend, call: Callable[[], object]) -> None:
    with sdpa_kernel(kernel):
        call()


def attention_calls(case: Case, device: torch.device, smoke: bool) -> Calls:
    """cuDNN takes only rates that are multiples of 1/16, so it is also offered 1/8."""
    case = case._replace(dtype=_NARROW, shape=(2, 2, 16, 16) if smoke else case.shape)
    calls = attention.contenders(case, device)
    rates = {"": calls[attention.WITH], ", no dropout": calls[attention.WITHOUT]}
    for name, kernel in _KERNELS.items():
        calls |= {f"{PEER}{name}{rate}": partial(_under, kernel, rates[rate]) for rate in rates}
    eighth = attention.contenders(case, device, 1 / 8)[attention.WITH]
    calls[f"{PEER}cuDNN, a rate of 1/8"] = partial(_under, _KERNELS["cuDNN"], eighth)
    if case.mask is None:  # Each kind is compiled anew, and time is short.
        del calls[attention.LEARNED]
    return calls


def step_calls(name: str, compiled: bool, device: torch.device, smoke: bool) -> Calls:
    """A forward and backward under autocast. Each block is compiled, so that twelve cost one."""
    allow_torchvision()
    with device:
        stock, loss = EVERY[name](Size(device, smoke))
    names = "no dropout", "lbd frozen", "lbd learnable"
    models = {"stock": stock.train(), **{name: copy.deepcopy(stock) for name in names}}
    for own in names:
        learns = {"learn": "all"} if own.endswith("learnable") else {}
        lbd.convert(models[own], "learnable" if learns else "frozen", **learns)  # type: ignore[arg-type]
    for module in models["no dropout"].modules():
        if isinstance(module, nn.Dropout | lbd.LearnableDropPath):
            module.p = 0.0
    lbd.revert(models["no dropout"])
    if name in CASES:
        drop_a_fixed_count(models.setdefault(FIXED_COUNT, copy.deepcopy(stock)))

    def step(model: Any) -> None:
        with torch.autocast(device.type, _NARROW):
            value = loss(model)
        value.backward()
        model.zero_grad()

    if compiled:
        step(models["lbd frozen"])  # The compiler runs no race, and uses the stored winners.
        torch.compiler.reset()
        for model in models.values():
            blocks = max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len)
            for block in blocks:
                block.compile(backend="eager" if smoke else "inductor")
    return {name: partial(step, model) for name, model in models.items()}
