"""``mc_predict``: running a model many times with its noise on."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lbd._common.modes import eagerly
from lbd._common.modules import name_in
from lbd._common.sampling import ONLY_IN_TRAINING
from lbd._prediction.heads import Makers, declared_kind
from lbd._prediction.sampling import Noise
from lbd._prediction.summary import KINDS, Accumulator, Prediction

_USUAL_OUTPUTS = ("logits", "out", "last_hidden_state")


def _pick(result: Any, output: str | int | Callable[[Any], Tensor] | None) -> Tensor:
    picked = result
    if callable(output):
        picked = output(result)
    elif output is not None or not isinstance(result, Tensor):
        for key in _USUAL_OUTPUTS if output is None else [output]:
            if isinstance(result, Mapping) and key in result:
                picked = result[key]
            elif isinstance(key, str):
                picked = None if isinstance(result, Tensor) else getattr(result, key, None)
            else:
                items = list(result.values()) if isinstance(result, Mapping) else result
                fits = isinstance(items, Sequence) and -len(items) <= key < len(items)
                picked = items[key] if fits else None
            if picked is not None:
                break
    if not isinstance(picked, Tensor) or not picked.is_floating_point():
        kind = f"{result.dtype} tensor" if isinstance(result, Tensor) else type(result).__name__
        keys = f" with {', '.join(map(repr, result))}" if isinstance(result, Mapping) else ""
        raise TypeError(
            f"mc_predict needs one floating-point tensor, but the model returned a {kind}{keys}"
            f"{'' if output is None else f', and output={output!r} did not give one'}. "
            "Pass output= a key, an index, or a function of the result."
        )
    return picked


def _copy(value: Any) -> Any:
    """A model may edit its input in place, as a first nn.Dropout(inplace=True) does."""
    return value.clone() if isinstance(value, Tensor) else value


def _check_batch_sizes(model: nn.Module, sizes: Mapping[nn.Module, int], sample: Tensor) -> None:
    for layer, size in sizes.items():
        if size not in (1, *sample.shape):
            raise ValueError(
                f"{name_in(model, layer)} has {size} in its batch dimension, but the output has "
                f"shape {tuple(sample.shape)}. Convert the model with the right batch_dim, or "
                "leave out share_masks."
            )


def _nothing_random(model: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"Nothing random ran in this {type(model).__name__}, so its uncertainty would be zero. "
        "mc_predict samples dropout modules and variational layers. If the model calls F.dropout, "
        'run lbd.convert(model, "frozen") first; if its rates are 0, give that p; if it has no '
        f"dropout, give it insert. {ONLY_IN_TRAINING}"
    )


def mc_predict(
    model: nn.Module,
    /,
    *args: Any,
    samples: int = 30,
    output: str | int | Callable[[Any], Tensor] | None = None,
    output_kind: str | None = None,
    class_dim: int | None = None,
    share_masks: bool = False,
    keep_samples: bool = True,
    model_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Prediction:
    """Run ``model(*args, **kwargs)`` many times with its noise on, and summarise the outputs.

    Dropout modules, lbd's and stock ones, and variational layers are sampled. All else runs as in
    ``eval()``, so BatchNorm is frozen. Gradients are off, and every flag is put back afterwards,
    also after an error. Other threads may go on using a model that is in ``eval()``: they get no
    noise. It raises if nothing random ran.

    Args:
        model: Any module.
        samples: The number of runs.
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
    totals = Accumulator(samples if keep_samples else 0, class_dim, kind)

    def run() -> Tensor:
        keywords = {name: _copy(value) for name, value in kwargs.items()}
        return _pick(model(*map(_copy, args), **keywords), output)

    with Noise(model, share_masks) as noise:
        for _ in range(samples):
            sample = run()
            totals.add(sample)
            _check_batch_sizes(model, noise.batch_sizes, sample)
        if not (noise.has_run or totals.has_varied):
            raise _nothing_random(model)
        if (kind := totals.kind) is None:
            with eagerly(), Makers() as makers:
                sample = run()
            kind = makers.kind_of(sample)
    return totals.result(kind)
