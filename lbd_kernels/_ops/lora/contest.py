"""The race against a LoRA layer in torch's own products."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd_kernels._ops.dropout.prepare import prepare
from lbd_kernels._ops.lora.autograd import Adapter
from lbd_kernels._ops.lora.form import Form
from lbd_kernels._ops.lora.plan import Plan
from lbd_kernels._runtime import choice
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name, size_class
from lbd_kernels._runtime.tiling import GROUP


@dataclass(frozen=True)
class LoraContest(Contest):
    rows: int
    inputs: int
    outputs: int
    rank: int
    adapter_dtype: torch.dtype
    product_dtype: torch.dtype
    frozen: bool = True

    def __str__(self) -> str:
        return (
            f"LoRA, {short_name(self.dtype)}, from {self.rows:,} rows of {self.inputs:,} to "
            f"{self.outputs:,} at rank {self.rank}, {short_name(self.adapter_dtype)} adapter, "
            f"{short_name(self.product_dtype)} products{'' if self.frozen else ', learned rate'}"
        )

    def entrants(self) -> dict[str, Step]:
        """With a learned rate, torch's products follow lbd's dropout."""
        sizes, narrow = (self.rows, self.inputs, self.outputs, self.rank), self.product_dtype
        form = Form(*sizes, self.device, self.dtype, self.adapter_dtype, narrow, self.frozen)
        plan = Plan(form, (self.rows,), choice.chosen)
        x, weight = self.ones(*plan.x.shape), self.ones(self.outputs, self.inputs).detach()
        a, b = (self.ones(*slot.shape, dtype=slot.dtype) for slot in (plan.a, plan.b))
        logit = self.ones(1, dtype=torch.float32)
        leaves = [x, a, b] if self.frozen else [x, a, b, logit]
        rate = (math.log(9), None) if self.frozen else (logit, ())
        upstream = self.ones(*plan.y.shape).detach()

        def stock() -> Tensor:
            wide = x.to(a.dtype)
            masked = F.dropout(wide, 0.1) if self.frozen else prepare(wide, *rate).masked()
            update = F.linear(F.linear(masked.to(narrow), a.to(narrow)), b.to(narrow))
            return (F.linear(x, weight) + update * 2.0).to(x.dtype)

        def ours() -> Tensor:
            return Adapter(plan, x, (weight, None, a, b), 2.0).around(prepare(x, *rate)).masked()

        return {
            TORCH: lambda: torch.autograd.grad(stock(), leaves, upstream),
            "lbd": lambda: torch.autograd.grad(ours(), leaves, upstream),
        }


def _width_class(size: int) -> int:
    """Rows that are no multiple of 8 take slower code, and so have classes of their own."""
    return size_class(size, 2**13) | (size % GROUP != 0)


def contest_of(form: Form) -> LoraContest:
    widths = _width_class(form.inputs), _width_class(form.outputs)
    sizes = size_class(form.rows, 2**14), *widths, size_class(form.rank, 2**10)
    dtypes = form.adapter_dtype, form.product_dtype
    return LoraContest(form.device, form.dtype, *sizes, *dtypes, form.frozen)
