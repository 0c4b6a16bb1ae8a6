"""Learnable Bernoulli Dropout as functions, for logits that you hold or compute yourself.

``keep_logit`` is ``log((1 - p) / p)`` for a drop rate ``p``. It may be any floating-point tensor
that broadcasts to the input: one value, one per feature, or the output of a network with one per
example. For an unbiased gradient it must not depend on an earlier learnable mask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from lbd._common.losses import check_type, misfit
from lbd._common.modules import check_number
from lbd._common.uncompiled import uncompiled
from lbd._layers import fusion, passes
from lbd_kernels import (
    Fused,
    Recipient,
    attach_gap,
    attention,
    check_input,
    is_token,
    prepare_dropout,
    torch_private,
    without_noise,
)

__all__ = ["dropout", "dropout_pair", "pair_loss", "scaled_dot_product_attention"]


def _is_watched() -> bool:
    """Whether a torch function mode, such as that of ``mc_predict``, is to see the call whole."""
    return not torch.compiler.is_compiling() and torch_private.in_function_mode()


def _check_logit(keep_logit: object) -> None:
    if not isinstance(keep_logit, Tensor) or not keep_logit.is_floating_point():
        kind = keep_logit.dtype if isinstance(keep_logit, Tensor) else type(keep_logit).__name__
        raise TypeError(
            f"keep_logit must be a floating-point tensor, but got {kind}. "
            "For a drop rate p, pass torch.logit(torch.tensor(1 - p))."
        )


def _logit_shape(x: Tensor, keep_logit: Tensor, channels: bool) -> tuple[int, ...]:
    """Check the arguments, and return the logits' shape as it broadcasts against ``x``."""
    check_input(x)
    _check_logit(keep_logit)
    if channels and x.dim() < 2:
        raise ValueError(
            f"Channel masks need an input shaped (N, C, ...), but got {tuple(x.shape)}. "
            "Add the missing dimensions, or leave out channels=True."
        )
    shape, masks = tuple(keep_logit.shape), tuple(x.shape[:2] if channels else x.shape)
    fits = len(shape) <= len(masks)
    for i, n in enumerate(shape if fits else (), -len(shape)):
        fits = fits and (n == 1 or n == masks[i])
    if not fits:
        raise ValueError(
            f"keep_logit has shape {shape}, which does not broadcast to the mask's {masks}. "
            "Give it one value, or line its dimensions up with the mask's last ones."
        )
    return shape + (1,) * (x.dim() - len(masks))


def _gather(
    x: Tensor, channels: bool, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Fused:
    check_input(x)
    fusion.check_activation(activation)
    dim = min(1 - x.dim(), -1) if channels else -1
    if isinstance(bias, Tensor) and bias.dim() > 1 and bias.numel() == bias.shape[0]:
        dim = dim if channels else -bias.dim()
        bias = bias.flatten() if bias.dim() == -dim else bias
    return fusion.gather(x, activation, bias, dim, residual)


def dropout(
    input: Tensor,
    keep_logit: Tensor,
    *,
    channels: bool = False,
    training: bool = True,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return ``input * z / k``, with ``k = sigmoid(keep_logit)`` and ``z`` drawn from Bernoulli(k).

    With the last three arguments, one kernel gives ``activation(input + bias) * z / k + residual``.
    As with the layers, the logits get an unbiased gradient inside :func:`lbd.arm_loss`, and the
    one-pass gradient outside it.

    Args:
        input: A floating-point tensor.
        keep_logit: Logits that broadcast to ``input``, or with ``channels`` to ``(N, C)``.
        channels: Drop whole channels of an ``(N, C, ...)`` input.
        training: If False, leave out the mask.
        bias: A value for each index of the last dimension, or with ``channels`` for each channel.
            Trailing ones, as in ``(C, 1, 1)``, line it up with an earlier dimension.
        activation: ``"relu"`` or ``"gelu"``.
        residual: Shaped as ``input``. The result has the wider of their dtypes.

    Example:
        >>> sorted(set(dropout(torch.ones(1000), torch.zeros(1)).tolist()))
        [0.0, 2.0]
    """
    for operand in (input, keep_logit):
        if isinstance(operand, Proxy):  # torch.fx is tracing.
            options = {"channels": channels, "training": training, "activation": activation}
            keywords = {**options, "bias": bias, "residual": residual}
            return operand.tracer.create_proxy(
                "call_function", dropout, (input, keep_logit), keywords
            )  # type: ignore[return-value]
    if _is_watched():
        around: Any = {"bias": bias, "activation": activation, "residual": residual}
        return handle_torch_function(
            dropout, (), input, keep_logit, channels=channels, training=training, **around
        )
    fused = None
    if bias is not None or activation is not None or residual is not None:
        fused = _gather(input, channels, bias, activation, residual)
    if not training:
        return input if fused is None else without_noise(input, fused)
    shape = _logit_shape(input, keep_logit, channels)
    return passes.dropout(None, input, keep_logit, shape, channels, 0, fused)


@uncompiled
def dropout_pair(
    input: Tensor,
    keep_logit: Tensor,
    *,
    antithetic_input: Tensor | None = None,
    channels: bool = False,
    estimator: str = "arm",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input under a mask and under its antithesis, and a token for :func:`pair_loss`.

    This is for writing ARM's two branches yourself, in place of :func:`lbd.arm_loss`. Only the
    first output carries a gradient. Logits whose token does not reach :func:`pair_loss` get the
    one-pass gradient.

    Args:
        input: A floating-point tensor. Both outputs come from one read of it.
        keep_logit: As for :func:`dropout`.
        antithetic_input: From the second dropout on, the branches have different inputs. Pass
            the antithetic branch's here.
        channels: As for :func:`dropout`.
        estimator: ``"arm"`` or ``"disarm"``.

    Example:
        >>> x, keep_logit = torch.randn(16, 8), torch.zeros(8, requires_grad=True)
        >>> h, antithetic_h, token = dropout_pair(x, keep_logit)
        >>> torch.equal(h + antithetic_h, 2 * x)  # At k = 0.5 the masks are complements.
        True
        >>> pair_loss(h.square().sum(1), antithetic_h.square().sum(1), [token]).backward()
    """
    shape = _logit_shape(input, keep_logit, channels)
    if estimator not in ("arm", "disarm"):
        raise ValueError(
            f'dropout_pair takes the estimator "arm" or "disarm", but got {estimator!r}. '
            "For flip, use lbd.arm_loss."
        )
    if passes.state.current is not None:
        raise RuntimeError(
            "dropout_pair was called inside arm_loss, which runs both branches itself. "
            "Use lbd.functional.dropout there."
        )
    if antithetic_input is not None:
        check_input(antithetic_input)
        a, b = ((tuple(x.shape), x.dtype, x.device) for x in (input, antithetic_input))
        if a != b:
            raise ValueError(
                f"antithetic_input must have the input's shape, dtype and device, {a}, but has "
                f"{b}. Pass the same layer's input from the antithetic branch."
            )
    call = prepare_dropout(input, keep_logit, shape, channels, None, estimator)
    if antithetic_input is None:
        return call.pair()
    output, token = call.with_token()
    other = antithetic_input.detach()
    if other.stride() != output.stride():  # The noise follows the order in memory.
        other = torch.empty_like(output).copy_(other)
    return (
        output,
        prepare_dropout(other, keep_logit, shape, channels, key=call.key).antithetic(),
        token,
    )


@uncompiled
def pair_loss(losses: Tensor, antithetic_losses: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """Return ``losses.mean()``, whose backward gives the tokens' logits an unbiased gradient.

    Args:
        losses: The ordinary branch's loss per example, shape ``(batch,)``, or a scalar.
        antithetic_losses: The same from the antithetic branch. Its gradient is not used.
        tokens: The token from each :func:`dropout_pair` call that the losses depend on.
    """
    if (
        isinstance(tokens, Tensor)
        or not (tokens := list(tokens))
        or not all(map(is_token, tokens))
        or len(set(tokens)) != len(tokens)
    ):
        raise ValueError(
            "pair_loss needs a list with the third result of each dropout_pair call, once each. "
            "Write pair_loss(losses, antithetic_losses, [token, ...])."
        )
    for branch in (losses, antithetic_losses):
        check_type("pair_loss", branch)
        for token in tokens:
            if branch.dim() > 1 or (branch.dim() and len(token) not in (1, len(branch))):
                hint = "If dimension 0 of a dropout's input is not the batch, pass the mean loss."
                raise misfit("pair_loss", branch, len(token), hint)
    if losses.shape != antithetic_losses.shape:
        raise ValueError(
            f"pair_loss got losses of shape {tuple(losses.shape)} from one branch and "
            f"{tuple(antithetic_losses.shape)} from the other. Reduce both in the same way."
        )
    return attach_gap(losses, antithetic_losses, [*map(Recipient, tokens)])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    keep_logit: Tensor | None = None,
) -> Tensor:
    """As torch's function of this name, with dropout that costs little and can be learned.

    The kernels never store the attention weights. On a GPU they run a fixed rate only where they
    have beaten torch's own function. That function also runs with no dropout, and in float64. As
    there, dropout applies whenever a rate is given, so give none in ``eval()``.

    Args:
        query: Shaped ``(..., heads, L, E)``.
        key: Shaped ``(..., heads, S, E)``.
        value: Shaped ``(..., heads, S, V)``.
        attn_mask: Broadcasts to ``(..., heads, L, S)``. Booleans say which keys a query sees.
            Floats are added to the scores, and may train. A query that sees none gets zeros.
        dropout_p: A fixed chance of dropping each weight.
        is_causal: Query ``i`` sees no key after key ``i``.
        scale: The factor of the scores. The default is ``1 / sqrt(E)``.
        enable_gqa: The key and value may have fewer heads, which divide the query's.
        keep_logit: In place of ``dropout_p``, one logit for a rate that trains. It gets the
            one-pass gradient, inside :func:`lbd.arm_loss` too.

    Example:
        >>> x, keep_logit = torch.randn(2, 4, 10, 8), torch.tensor(2.0, requires_grad=True)
        >>> output = scaled_dot_product_attention(x, x, x, is_causal=True, keep_logit=keep_logit)
        >>> output.square().mean().backward()
        >>> output.shape, keep_logit.grad.shape
        (torch.Size([2, 4, 10, 8]), torch.Size([]))
    """
    operands = query, key, value, attn_mask
    for operand in (*operands, keep_logit):
        if isinstance(operand, Proxy):
            options = {"scale": scale, "enable_gqa": enable_gqa, "keep_logit": keep_logit}
            call = scaled_dot_product_attention, (*operands, dropout_p, is_causal), options
            return operand.tracer.create_proxy("call_function", *call)  # type: ignore[return-value]
    for name, operand in zip(("query", "key", "value", "attn_mask"), operands, strict=True):
        if not isinstance(operand, Tensor) and (operand is not None or name != "attn_mask"):
            raise TypeError(f"{name} must be a tensor, but got {type(operand).__name__}. Pass one.")
    if type(dropout_p) is not float:
        dropout_p = check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is a chance: it must be in [0, 1], not {dropout_p}.")
    if keep_logit is not None:
        _check_logit(keep_logit)
        if dropout_p or keep_logit.numel() != 1:
            raise ValueError(
                f"Attention has one rate, but got dropout_p={dropout_p} and a keep_logit of shape "
                f"{tuple(keep_logit.shape)}. Pass dropout_p alone, or a keep_logit with one "
                "element."
            )
    if _is_watched():
        keywords: Any = {"scale": scale, "enable_gqa": enable_gqa, "keep_logit": keep_logit}
        return handle_torch_function(
            scaled_dot_product_attention, (), *operands, dropout_p, is_causal, **keywords
        )
    rate = dropout_p if keep_logit is None else keep_logit
    return attention(operands, rate, is_causal, scale, enable_gqa)
