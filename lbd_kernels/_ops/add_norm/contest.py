"""The race against the unfused form, which says where a GPU takes the kernels."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lbd_kernels._ops.add_norm.autograd import apply
from lbd_kernels._ops.add_norm.form import Form
from lbd_kernels._ops.add_norm.plan import Plan, stock_norm
from lbd_kernels._ops.dropout.form import Fused
from lbd_kernels._ops.dropout.prepare import prepare
from lbd_kernels._ops.dropout.stock import stock_dropout
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name, size_class


@dataclass(frozen=True)
class AddNormContest(Contest):
    """torch has no learned rate, so for one its entrant is lbd's dropout and then torch's norm."""

    form: Form

    def __str__(self) -> str:
        form = self.form
        parts = [
            f"dropout and {'LayerNorm' if form.centred else 'RMSNorm'}",
            f"{short_name(form.dtype)} to {short_name(form.output_dtype)}",
            f"from {form.rows:,} rows of {form.width:,}",
            not form.frozen and "a learned rate",
            form.bias and f"{short_name(form.bias_dtype)} bias",
            form.residual and f"{short_name(form.sum_dtype)} residual",
            form.weight and f"{short_name(form.norm_dtype)} weight",
            form.shift and f"{short_name(form.norm_dtype)} shift",
        ]
        return ", ".join(map(str, filter(None, parts)))

    def entrants(self) -> dict[str, Step]:
        form, shape = self.form, (self.form.rows, self.form.width)
        plan, x = Plan(form, shape, None), self.ones(*shape)
        logit = math.log(9) if form.frozen else self.ones(1, dtype=torch.float32)
        bias = self.ones(form.width, dtype=form.bias_dtype) if form.bias else None
        residual = self.ones(*shape, dtype=form.sum_dtype) if form.residual else None
        vectors = [
            self.ones(form.width, dtype=form.norm_dtype) if on else None
            for on in (form.weight, form.shift)
        ]
        operands = x, logit, bias, residual, *vectors
        leaves = [t for t in operands if isinstance(t, Tensor)]
        fused = Fused(None, bias, 1, residual)
        upstream = torch.ones_like(x, dtype=form.output_dtype)

        def unfused() -> Tensor:
            if form.frozen:
                total = stock_dropout(x, 0.1, False, fused)
            else:
                total = prepare(x, logit, (), False, fused).masked()
            wide = form.output_dtype  # As autocast casts them.
            weight, shift = (None if t is None else t.to(wide) for t in vectors)
            return stock_norm(total.to(wide), shape[1:], (form.centred, form.eps, weight, shift))

        return {
            TORCH: lambda: torch.autograd.grad(unfused(), leaves, upstream),
            "lbd": lambda: torch.autograd.grad(apply(operands, plan), leaves, upstream),
        }


@functools.lru_cache(maxsize=4096)
def contest_of(form: Form) -> AddNormContest:
    rows = size_class(form.rows, size_class(2**27 // form.width, 2**27))
    return AddNormContest(form.device, form.dtype, form._replace(rows=rows, eps=1e-5, outer=1))
