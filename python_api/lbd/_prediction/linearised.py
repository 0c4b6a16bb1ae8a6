"""``mc_predict(linearise=True)``: a normal distribution for the outputs, and its summaries.

Probabilities are not normal, so for those it is the logits behind them that are taken to be.
"""

import dataclasses
import functools
import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

from lbd._common.modes import no_cudnn
from lbd._prediction.gradients import CUT_OFF, MOST_PASSES, Lineariser, own_noise
from lbd._prediction.heads import Makers
from lbd._prediction.runs import Runs
from lbd._prediction.summary import Accumulator, Prediction, across_classes, class_dim_of

# The most elements in one batch of the points that the summaries average over.
_MOST_AT_ONCE = 2**22


@functools.cache
def _points(count: int) -> Tensor:
    """Return evenly spread points in that many dimensions, with a standard normal's moments."""
    with torch.device("cpu"):
        if count == 1:
            uniform = (torch.arange(64, dtype=torch.float64)[:, None] + 0.5) / 128
        else:
            uniform = torch.quasirandom.SobolEngine(count, True, 0).draw(256, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    root = torch.linalg.cholesky(half.T @ half / len(half))
    half = torch.linalg.solve_triangular(root, half.T, upper=False).T
    return torch.cat([half, -half])


def _root(covariance: Tensor) -> Tensor:
    """Return R, such that R R^T is the covariance. That may be singular, or hold NaN."""
    if covariance.shape[-1] == 1:
        return covariance.sqrt()
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0))
    return vectors * values.clamp(min=0).sqrt()[:, None] + 0 * covariance


class _Link:
    """Takes outputs of one kind to the values that are normal, and back."""

    def __init__(self, kind: str | None, dim: int | None) -> None:
        self.dim = None if kind is None or kind.startswith("binary_") else dim
        self.is_log = kind == "log_probs"
        self.is_identity = kind is None or not kind.endswith("probs")

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normal values, and the slope of each with respect to its output."""
        if self.is_identity or (self.is_log and self.dim is not None):
            return y, torch.ones_like(y)
        least = math.sqrt(torch.finfo(y.dtype).tiny)
        p = (y.exp() if self.is_log else y).clamp(min=least)
        if self.dim is not None:
            return p.log(), 1 / p
        rest = (-y.expm1() if self.is_log else 1 - y).clamp(min=least)
        # A sigmoid that has rounded to 1 has no gradient left, but a logsigmoid does.
        return p.log() - rest.log(), 1 / rest if self.is_log else 1 / (p * rest)

    def back(self, z: Tensor) -> Tensor:
        if self.is_identity:
            return z
        if self.dim is None:
            logs = nn.functional.logsigmoid(z)
        else:
            logs = across_classes(torch.log_softmax, z, self.dim)
        return logs if self.is_log else logs.exp()


def _root_of_the_gap(root: Tensor) -> Tensor:
    """Two classes' probabilities depend only on the gap between them, so move the first alone."""
    gap = (root[:, :1] - root[:, 1:]).norm(dim=2, keepdim=True)
    return nn.functional.pad(gap, (0, 0, 0, 1))


def _refuse_many(output: Tensor, count: int) -> None:
    if count > MOST_PASSES:
        raise ValueError(
            f"linearise=True needs a backward pass for each of an example's outputs, and takes at "
            f"most {MOST_PASSES}, but the output has shape {tuple(output.shape)}. Pick a few, as "
            "with output=lambda y: y.topk(5).values, or leave out linearise=True."
        )


def linearised(runs: Runs, keep: int, class_dim: int | None, kind: str | None) -> Prediction:
    runs.need_to_see("linearise")
    listener, makers = Lineariser(), Makers()
    recurrent = any(isinstance(module, nn.RNNBase) for module in runs.modules)
    # cuDNN's recurrent layers have no backward in eval().
    cudnn = no_cudnn if recurrent else nullcontext()
    with torch.enable_grad(), cudnn, disable_saved_tensors_hooks(CUT_OFF):
        output = runs.run(listener, makers)
        listener.refuse_draws([output])
        dim = class_dim_of(output, class_dim)
        batch = len(output) if output.dim() and dim != -output.dim() else 1
        rows = output.reshape(batch, output.numel() // max(batch, 1))
    if runs.foreign_draw:
        raise own_noise(runs.foreign_draw)
    if not runs.has_met_noise:
        raise runs.nothing_random()
    _refuse_many(output, count := rows.shape[1])
    centre = output.detach().to(torch.promote_types(output.dtype, torch.float32))
    reading = Accumulator(0, class_dim, kind)
    reading.add(output.detach()[None])
    if not output.numel():
        return dataclasses.replace(
            reading.result(kind or "logits"), _samples=output.detach().expand(keep, *output.shape)
        )
    kind = reading.kind or makers.kind_of(output)
    link = _Link(kind, dim if dim is not None and output.shape[dim] > 1 else None)
    centre, slopes = link.forward(centre)

    slopes = slopes.reshape(rows.shape).clamp(max=torch.finfo(rows.dtype).max / 8)  # For float16.
    directions = torch.eye(count, device=rows.device)[:, None] * slopes
    with torch.autocast(rows.device.type, enabled=False):
        covariance = listener.covariance(runs.model, rows, directions)
        root = _root(covariance)

        def outputs_at(root: Tensor, points: Tensor) -> Tensor:
            """``points`` is shaped [points, examples or 1, columns of the root]."""
            shifts = torch.einsum("bkl,nbl->nbk", root, points)
            return link.back(centre + shifts.reshape(len(points), *centre.shape))

        totals = Accumulator(0, class_dim, kind or "regression")
        needed = _root_of_the_gap(root) if count == 2 and link.dim is not None else root
        width = needed.shape[2]
        # With no probabilities to average, one point will do.
        points = root.new_zeros(1, width) if kind in (None, "regression") else _points(width)
        for part in points.to(root).split(max(_MOST_AT_ONCE // rows.numel(), 1)):
            totals.add(outputs_at(needed, part[:, None]))
        samples = None
        if keep:
            draws = root.new_empty(keep, *rows.shape).normal_()
            samples = outputs_at(root, draws).to(output.dtype).contiguous()
    result = dataclasses.replace(totals.result(kind), _samples=samples)
    if not link.is_identity:
        return result
    variance = covariance.diagonal(dim1=1, dim2=2).reshape(centre.shape).clone()
    return dataclasses.replace(result, mean=centre.clone(), variance=variance, _is_gaussian=True)
