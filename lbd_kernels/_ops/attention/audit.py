"""The calls whose machine code is audited."""

from typing import Any

import torch

from lbd_kernels._ops.attention.form import BY_ROWS, TILINGS, Form
from lbd_kernels._ops.attention.kernels import ATTENTION
from lbd_kernels._ops.attention.memory import new_gradients, new_outputs
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.ops import Product, hollow
from lbd_kernels._runtime.proof import KEY

# Instructions for each score in the clean loops at a width of 64, by a plain kernel that has one
# length, one layout, no ragged edges and only right padding: 627 for 64, and 328 and 409 for 32.
_BUDGETS = {"forward": 627 / 64, "queries": 328 / 32, "keys": 409 / 32}


def _call(
    tiling: str,
    width: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    mask: torch.dtype | None = None,
    causal: bool = False,
    learned: bool = False,
    grouped: bool = False,
    trains: bool = False,
) -> Product:
    options = not learned, causal, 0.125, BY_ROWS, tiling, None
    form = Form(torch.device("meta"), dtype, width, width, grouped, mask, *options)
    query, key = (
        hollow(8, 512, n, width, dtype=dtype).transpose(1, 2) for n in (12, 4 if grouped else 12)
    )
    bias = None if mask is None else hollow(8, 1, 512, 512, dtype=mask)
    saved = [query, key, key, bias, *new_outputs(form, query, key, bias)]

    def both_ways(backend: Backend) -> None:
        kernels, logit = backend.bind(ATTENTION, form, None), hollow(1) if learned else 2.0
        kernels.forward(KEY, logit, saved)
        kernels.backward(KEY, logit, saved, query, new_gradients(form, query, key, key), trains)

    return Product(both_ways)


def audits() -> dict[str, Product]:
    half, single, padded = torch.float16, torch.float32, torch.bool
    kinds: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "padded": {"mask": padded},
        "padded, learned": {"mask": padded, "learned": True},
        "a bias that trains": {"mask": torch.bfloat16, "trains": True},
    }
    cases = {f"{w} wide, {n}": {"width": w, **kinds[n]} for w in (32, 64, 96, 128) for n in kinds}
    cases |= {
        "64 wide": {},
        "16 wide, padded": {"width": 16, "mask": padded},
        "80 wide, causal": {"width": 80, "causal": True},
        "64 wide, float16, grouped, causal, padded": {
            "dtype": half, "grouped": True, "causal": True, "mask": padded
        },
    }  # fmt: skip
    for width in (64, 128):
        cases[f"{width} wide, float32, causal"] = {"width": width, "dtype": single, "causal": True}
        biased = {"mask": single, "trains": True, "learned": True}
        cases[f"{width} wide, float32, a bias, learned"] = {
            "width": width,
            "dtype": single,
            **biased,
        }
    large, small = TILINGS
    found = {f"{n}, {tiling}": _call(tiling, **cases[n]) for n in cases for tiling in TILINGS}
    for name in (f"64 wide{kind}, {large}" for kind in ("", ", padded", ", causal")):
        found[name] = found[name]._replace(budgets=_BUDGETS)
    for name in (
        f"64 wide, padded, {large}",
        f"64 wide, padded, learned, {small}",
        f"96 wide, a bias that trains, {large}",
        f"128 wide, causal, {large}",
        f"128 wide, float32, causal, {small}",
    ):
        found[name] = found[name]._replace(always=True)
    return found
