"""The ARM objective: two passes of a closure under antithetic masks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lbd import _batch_norm, _passes
from lbd._credit import check_dimensions, check_sizes, site_name
from lbd._losses import check_type
from lbd._passes import Pass, Site
from lbd._replay import refuse_lazy, traceless
from lbd_kernels._autograd import attach_gap


def arm_loss(model: nn.Module, closure: Callable[[], Tensor]) -> Tensor:
    """Return the closure's mean loss, whose backward gives the drop rates an unbiased gradient.

    The closure runs twice: without gradients under the antithetic masks, then as usual. The loss
    value, weight gradients, buffers and torch's RNG state end as they would after the second run
    alone. If the first run raises, they are as they were before the call. With gradients off, as
    in validation, the closure runs once.

    Every loss term that depends on a mask belongs inside the closure. Work before the first
    dropout does not: do it beforehand, and it is not repeated.

    Args:
        model: The module that holds every buffer that the closure may update.
        closure: Returns one loss per example, shape ``(batch,)``, or a scalar. Per-example losses
            give a far less noisy gradient, but need each layer's ``batch_dim`` to be right, and
            examples that do not interact after a mask. If shapes alone cannot confirm a layer's
            ``batch_dim``, its first step runs the closure four more times to test it.

    Example:
        >>> import lbd
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.2), nn.Linear(8, 3))
        >>> x, y = torch.randn(16, 4), torch.randint(3, (16,))
        >>> criterion = nn.CrossEntropyLoss(reduction="none")
        >>> arm_loss(model, lambda: criterion(model(x), y)).backward()
        >>> model[1].keep_logit.grad.shape
        torch.Size([1])
    """
    if not isinstance(model, nn.Module) or not callable(closure):
        raise TypeError(
            f"arm_loss needs a module and a function, but got {type(model).__name__} and "
            f"{type(closure).__name__}. Call it as arm_loss(model, lambda: loss_fn(model(x), y))."
        )
    if _passes.state.current is not None:
        raise RuntimeError("arm_loss was called inside its own closure. Keep only the outer call.")
    if not torch.is_grad_enabled():
        return check_type("arm_loss", closure()).mean()

    modules = list(model.modules())
    refuse_lazy("arm_loss", model, modules)

    with traceless(modules), Pass(antithetic=True).keep_turns(modules) as first:
        result = closure()
    first_sites = first.sites
    # Copies, because a CUDA graph reuses the memory of its outputs.
    antithetic_losses = _losses_of(model, first_sites, result).clone()
    first_keys = _stack_keys(first_sites) if _any_compiled(first_sites) else None
    check_dimensions(model, modules, closure, first_sites, antithetic_losses)

    watched = modules if antithetic_losses.numel() > 1 else ()
    with Pass(antithetic=False) as second, _batch_norm.watch(model, watched, first_sites, second):
        result = closure()
    sites = second.sites
    _check_same_calls(model, first_sites, sites)
    _check_same_keys(first_sites, first_keys, sites)
    losses = _losses_of(model, sites, result)
    if losses.shape != antithetic_losses.shape:
        raise ValueError(
            f"The closure returned shape {tuple(antithetic_losses.shape)} in its first pass and "
            f"{tuple(losses.shape)} in its second. Make it compute the same thing each time."
        )
    tokens = [site.token for site in sites if site.token is not None]
    return attach_gap(losses, antithetic_losses, tokens)


def _losses_of(model: nn.Module, sites: Sequence[Site], result: object) -> Tensor:
    if not sites:
        raise RuntimeError(
            "The closure called no learnable dropout. Run the model's forward inside the closure, "
            "after model.train(). A model whose rates are all frozen (learn=False) or off (p=0) "
            "needs only an ordinary loss."
        )
    losses = check_type("arm_loss", result)
    check_sizes(model, sites, losses)
    return losses


def _any_compiled(sites: Sequence[Site]) -> bool:
    return any(site.rng_position is None for site in sites)


def _stack_keys(sites: Sequence[Site]) -> Tensor:
    return torch.stack([site.call.key.to(sites[0].call.key.device) for site in sites])


def _check_same_keys(first: Sequence[Site], keys: Tensor | None, second: Sequence[Site]) -> None:
    """Compiled calls have no ``rng_position`` to compare, so their keys must do."""
    if keys is not None or _any_compiled(second):
        torch._assert_async(  # On a GPU, comparing them here would wait for it.
            _stack_keys(second).eq(_stack_keys(first) if keys is None else keys).all(),
            "The compiled model drew different random numbers in the closure's two passes. Set "
            "torch._inductor.config.fallback_random = True, or run a step uncompiled to see why.",
        )


def _check_same_calls(model: nn.Module, first: Sequence[Site], second: Sequence[Site]) -> None:
    """Raise unless the second pass's masks are the antitheses of the first's."""

    def describe(sites: Sequence[Site], i: int) -> str:
        return f"{site_name(model, sites[i])} on {sites[i].shape}" if i < len(sites) else "missing"

    for i in range(max(len(first), len(second))):
        if (
            i >= min(len(first), len(second))
            or first[i].layer is not second[i].layer
            or first[i].shape != second[i].shape
        ):
            raise RuntimeError(
                f"The closure called different dropout layers in its two passes: call {i + 1} was "
                f"{describe(first, i)}, then {describe(second, i)}. Fetch the batch and make any "
                "random choice of layers before arm_loss, and do not branch on masked values."
            )

    for a, b in zip(first, second, strict=True):
        if a.rng_position != b.rng_position and None not in (a.rng_position, b.rng_position):
            raise RuntimeError(
                "The closure's two passes drew different random numbers before "
                f"{site_name(model, a)}. Something draws an amount that depends on the masks, as "
                "nn.RReLU does, or only on its first call. Replace it, or move it before arm_loss."
            )
        if a.call.layout != b.call.layout:
            raise RuntimeError(
                f"The input of {site_name(model, a)} lay differently in memory in the closure's "
                "two passes, so their masks do not pair up. Call .contiguous() on it."
            )
        if a.layer is None and not _same_logits(a.call.keep_logit, b.call.keep_logit):
            raise RuntimeError(
                "An lbd.functional call got different logits in the closure's two passes, which "
                "biases ARM. Compute them from values that no learnable dropout has masked."
            )


def _same_logits(a: Tensor | float, b: Tensor | float) -> bool:
    assert isinstance(a, Tensor)
    assert isinstance(b, Tensor)
    # Not exactly equal: torch may pick other kernels when gradients are off.
    return a is b or torch.allclose(a, b.detach(), rtol=1e-2, atol=1e-3, equal_nan=True)
