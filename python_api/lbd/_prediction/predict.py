"""``mc_predict``: a model's outputs with its noise on, and their uncertainty."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._prediction.batches import batches
from lbd._prediction.gated import gated_modules
from lbd._prediction.heads import Makers, declared_kind
from lbd._prediction.linearised import linearised
from lbd._prediction.narrowing import narrowed
from lbd._prediction.runs import Runs
from lbd._prediction.summary import KINDS, Accumulator, Prediction
from lbd._prediction.tape import Recorder


def _check_batch_sizes(model: nn.Module, sizes: Mapping[nn.Module, int], sample: Tensor) -> None:
    for layer, size in sizes.items():
        if size not in (1, *sample.shape):
            raise ValueError(
                f"{name_in(model, layer)} has {size} in its batch dimension, but the output has "
                f"shape {tuple(sample.shape)}. Convert the model with the right batch_dim, or "
                "leave out share_masks."
            )


def _sampled(runs: Runs, count: int, totals: Accumulator) -> Prediction:
    """The first sample is a run of the model. The rest come from its tape, if it gave one."""
    recorder, makers = Recorder(runs), Makers()
    with recorder.generators.watching():
        first = runs.run(recorder, makers)
    tape, made, device = recorder.tape(first), makers.kind_of(first), first.device
    _check_batch_sizes(runs.model, runs.sites.batch_sizes, first)
    totals.add(first[None])
    del first, recorder
    for batch in () if tape is None else batches(narrowed(tape), count - 1, device):
        totals.add(batch)
        del batch  # Otherwise two batches would be in memory at once.
    while totals.count < count:
        totals.add(runs.run()[None])
    if not (runs.has_met_noise or totals.has_varied):
        raise runs.nothing_random()
    return totals.result(totals.kind or made)


def mc_predict(
    model: nn.Module,
    /,
    *args: Any,
    samples: int = 30,
    linearise: bool = False,
    output: str | int | Callable[[Any], Tensor] | None = None,
    output_kind: str | None = None,
    class_dim: int | None = None,
    share_masks: bool = False,
    keep_samples: bool = True,
    model_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Prediction:
    """Run ``model(*args, **kwargs)`` with its noise on, and summarise the outputs.

    The noise is that of dropout in any form, converted or not, and of variational layers. All else
    runs as in ``eval()``, so BatchNorm is frozen. The model, its gradients and the arguments are
    left as they were, also after an error. Other threads may go on using a model that is in
    ``eval()``: they get no noise. It raises if nothing random ran.

    The model's Python usually runs once. Its operations that depend on the noise are then repeated
    for the other samples, in batches.

    Args:
        model: Any module.
        samples: The number of samples.
        linearise: Take the outputs to be normal, with the covariance that their gradients give to
            first order. That costs a backward pass for each of an example's outputs, of which there
            may be 128. The summaries are then not random, and ``samples`` are drawn from that
            normal distribution. If the outputs are probabilities, their logits are what is normal.
        output: Picks the tensor from the model's result: a key, an index or a function. By default
            the result itself, or its ``logits``, ``out`` or ``last_hidden_state``.
        output_kind: What that tensor holds. For one class of several: ``"logits"``, ``"probs"`` or
            ``"log_probs"``. For independent labels: ``"binary_logits"``, or ``"binary_probs"``
            after a sigmoid. Or ``"regression"``. By default a Hugging Face config's
            ``problem_type`` decides. Failing that, probabilities are recognised, and anything else
            is taken as class logits.
        class_dim: The output's dimension of classes. By default the last, or 1 if there are four
            or more dimensions, as in segmentation.
        share_masks: Give all examples the same masks or weights in a run, so that each sample is
            one function of the input.
        keep_samples: If False, keep only the summaries, so that memory does not grow with
            ``samples``.
        model_kwargs: Arguments for the model whose names are taken here.

    Returns:
        A result with ``samples``, shaped ``[samples, batch, ...]``, and their ``mean`` and
        ``variance``. For regression, ``interval(noise_std=..., level=0.95)`` gives lower and upper
        bounds. For classes it has the mean ``probs``, their ``predictive_entropy`` and the
        ``mutual_information``, both in nats. A single output is binary. Those three raise if the
        outputs could be either logits or probabilities.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        >>> result = mc_predict(model, torch.randn(5, 4), samples=20)
        >>> result.samples.shape, result.probs.shape, result.mutual_information.shape
        (torch.Size([20, 5, 3]), torch.Size([5, 3]), torch.Size([5]))
        >>> mc_predict(nn.Dropout(0.5), torch.tensor([[1.0, 3.0]]), linearise=True).variance
        tensor([[1., 9.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"mc_predict needs a module, but got {type(model).__name__}. "
            "Call it as mc_predict(model, x)."
        )
    if not isinstance(samples, numbers.Integral) or samples < 2:
        raise ValueError(f"samples must be an integer of 2 or more, but got {samples!r}. Try 30.")
    if output_kind is not None and output_kind not in KINDS:
        raise ValueError(f"Unknown output_kind {output_kind!r}. Pass one of {KINDS}.")
    kwargs.update(model_kwargs or {})
    kind = output_kind or (declared_kind(model) if output in (None, "logits") else None)
    if linearise and share_masks:
        raise ValueError(
            "linearise=True draws no masks, so it cannot share them. Pass one of the two."
        )
    runs, keep = Runs(model, args, kwargs, output, share_masks), samples if keep_samples else 0
    with runs.noise_on():
        runs.gated = gated_modules(runs)
        if linearise:
            return linearised(runs, keep, class_dim, kind)
        return _sampled(runs, samples, Accumulator(keep, class_dim, kind))
