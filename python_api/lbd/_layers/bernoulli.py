"""The Bernoulli dropout layers."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from lbd._common.modules import NARROW, must_be_called, refuse_narrowed
from lbd._layers import fusion, habits, passes
from lbd._layers.rates import Rates, collapse_checks, keep_logit_of
from lbd._layers.symbolic import record_call
from lbd_kernels import (
    Fused,
    add_norm,
    check_input,
    is_left_to_torch,
    stock_dropout,
    torch_drops,
    torch_private,
    without_noise,
)


class BernoulliDropout(Rates):
    """The forward pass. Subclasses say where the features of an input are."""

    _takes_operands = False  # It has been called with a bias, a residual or a norm.
    _copies_input = False  # convert sets it, and habits.py clears it.
    _was_watched = False
    _input_is_edited: bool | None = None

    def _feature_dim(self, sizes: torch.Size) -> int:
        """Return the dimension that holds the features, counted from the end."""
        raise NotImplementedError

    def _own_logit(self) -> Tensor | None:
        """The attribute is slower to read, but a parametrisation leaves nothing else."""
        parameters = self._parameters
        return parameters["keep_logit"] if "keep_logit" in parameters else self.keep_logit  # noqa: SIM401

    def _expect_edits(self, hints: list[bool]) -> None:
        """``hints`` says which of the modules above, nearest first, edit some tensor in place."""
        self._copies_input = self._own_logit() is not None
        # If the parent edits in place, assume that it edits our input: the first step may not show
        # it.
        self._input_is_edited = any(hints[:1]) or None

    def _saves_input(self) -> bool:
        logit = self._own_logit()
        return logit is not None and logit.requires_grad and torch.is_grad_enabled()

    def _by_torch(self, x: Tensor, p: float) -> Tensor | None:
        """Return the output from torch's own operations, if they do all that this layer would."""
        return None

    def _fuse(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Fused:
        check_input(x)
        dim = -1 if bias is None else self._feature_dim(x.shape)
        return fusion.gather(x, self._activation, bias, dim, residual)

    def _is_watched(self, modules: Iterable[Any]) -> bool:
        """Whether these modules must be called, because they have hooks.

        A checkpoint's recomputation gets the answer that its forward pass got.
        """
        if not torch_private.in_backward() and must_be_called(modules) != self._was_watched:
            self._was_watched = not self._was_watched
        return self._was_watched

    def _can_add_norm(self) -> bool:
        """Whether the layer's options allow its norm in the same kernel."""
        return False

    def _add_norm(self, x: Tensor, bias: Any, residual: Any, norm: Any) -> Tensor | None:
        """Return the output from one kernel, or None. The norm is stock, and has no hooks."""
        p, logit = self._p, self._own_logit()
        if logit is not None and passes.has_met(self):
            return None
        if not (self.training and 0 < p < 1 and self._can_add_norm()):
            return None
        if type(x) is not Tensor or x.is_nested or x.shape[-1:] != norm.normalized_shape:
            return None
        if logit is None:
            return add_norm(x, keep_logit_of(p), p, bias, residual, fusion.read_norm(norm))
        if logit.dtype is not torch.float32:
            return None
        y = add_norm(x, logit, p, bias, residual, fusion.read_norm(norm))
        if y is not None and x.shape[-1] > self._width[0]:
            self._set_width(x.shape[-1])
        return y

    def _normed(self, x: Tensor, bias: Any, residual: Any, norm: nn.Module) -> Tensor:
        if not self._takes_operands:
            self._takes_operands = True
        if not torch.compiler.is_compiling() and type(norm) in fusion.NORMS:
            # With no bias or residual, a converted layer must act as the stock one does. See
            # habits.py.
            careful = self._origin and bias is None and residual is None
            declines = careful or self._is_watched((norm,))
            if not declines and (y := self._add_norm(x, bias, residual, norm)) is not None:
                return y
        total = BernoulliDropout.forward(self, x, bias=bias, residual=residual)
        fusion.check_norm(norm, total)
        return norm(total)

    def forward(
        self,
        input: Tensor,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        norm: nn.LayerNorm | nn.RMSNorm | None = None,
    ) -> Tensor:
        """Return ``norm(activation(input + bias) * mask + residual)``, from one kernel.

        Args:
            input: A floating-point tensor.
            bias: One value for each feature.
            residual: Shaped as ``input``. The result has the wider of their dtypes.
            norm: Applied last. Where the kernel cannot include it, the layer calls it.
        """
        if norm is not None:
            return self._normed(input, bias, residual, norm)
        if type(input) is not Tensor and isinstance(input, Proxy):
            return record_call(self, BernoulliDropout.forward, input, bias=bias, residual=residual)
        fused, p = None, self._p
        if bias is not None or residual is not None:
            fused = self._fuse(input, bias, residual)
            if not self._takes_operands:
                self._takes_operands = True
        elif self._activation is not None:
            fused = Fused(self._activation, None, 0, None)
        if not self.training or p == 0:
            if not torch.compiler.is_compiling() and collapse_checks.pending:
                collapse_checks.poll()
            return input if fused is None else without_noise(input, fused)
        careful = self._origin and (
            self.inplace
            or (not is_dynamo_compiling() and self._copies_input and self._saves_input())
        )
        if careful and fused is None:
            check_input(input)
            return habits.like_stock(self, input, p, self.inplace)
        lost = fused is None and is_left_to_torch(input, self._channel_masks)
        if lost and (y := self._by_torch(input, p)) is not None:
            return y
        try:
            check_input(input)
        except TypeError:
            # The stock layer took nested and complex tensors, and so does one that stands for it.
            if not (self._origin and isinstance(input, Tensor)) or self._channel_masks or fused:
                raise
            if (y := self._by_torch(input, p)) is None:
                raise
            return y
        return self._drop(input, p, fused)

    _own_forward = forward

    def _drop(self, x: Tensor, p: float, fused: Fused | None) -> Tensor:
        sizes, features = x.shape, self.num_features
        dim = self._feature_dim(sizes)
        width = sizes[dim] if sizes else 1
        if features is not None and width != features:
            raise ValueError(
                f"{type(self).__name__} has num_features={features}, but dimension "
                f"{x.dim() + dim} of its input {tuple(x.shape)} has size {width}. "
                f"Pass num_features={width}" + ("." if self._channel_masks else ", or another dim.")
            )
        keep_logit = self._own_logit()
        if keep_logit is None:
            if p == 1:
                return x * 0 if fused is None else without_noise(x, fused, 0)
            channels = self._channel_masks
            if torch_drops(x, channels, fused):
                return stock_dropout(x, p, channels, fused)
            return self._mask(x, keep_logit_of(p), None, channels, None, fused)
        shape = (width,) + (1,) * (-1 - dim) if features and sizes else ()
        if keep_logit.dtype in NARROW:
            refuse_narrowed("keep_logit", keep_logit)
        y = self._mask(x, keep_logit, shape, self._channel_masks, self._batch_dim, fused)
        if width > self._width[0] and not passes.is_extra():
            self._set_width(width)
        return y

    _mask: Callable[..., Tensor] = passes.dropout


class LearnableDropout(BernoulliDropout, nn.Dropout):
    """Dropout with binary masks and a rate that trains. The identity in ``eval()``.

    Inside :func:`arm_loss` the rate gets an unbiased gradient. Under a plain ``backward()``
    it gets the one-pass gradient, which is cheaper, far less noisy, and biased.

    Args:
        p: The starting chance of dropping an element, as in ``nn.Dropout``.
        num_features: Learn one rate for each of this many features. By default they share one.
        dim: The dimension of the input that holds the features.
        batch_dim: The dimension that holds the examples, for :func:`arm_loss`'s per-example
            losses: 1 for sequence-first tensors. It may hold an equal run of rows for each. With
            None, each mask entry answers for the whole batch's loss: always right, but noisier.
        learn: If False the layer is a faster ``nn.Dropout``: ``p`` may be 0 or 1, there is no
            parameter, and lbd's kernels save no tensor for backward.
        prior: The drop rate that :func:`kl_divergence` pulls towards. It defaults to ``p``;
            0.5 gives the paper's entropy term.
        activation: ``"relu"`` or ``"gelu"``, to apply before the mask in the same kernel, and on
            its own in ``eval()``. A call can add a ``bias`` before it, and a ``residual`` and a
            ``norm`` after.
        inplace: Accepted as ``nn.Dropout`` accepts it, but the input is overwritten only by
            a layer that :func:`convert` made.
        device: Where to create the parameter.

    Attributes:
        keep_logit: The parameter, ``log((1 - p) / p)``: shape ``(1,)`` or ``(num_features,)``,
            and float32 whatever the model is cast to. None if ``learn`` is False.

    Example:
        >>> drop = LearnableDropout(0.25, num_features=3)
        >>> drop.drop_prob
        tensor([0.2500, 0.2500, 0.2500])
        >>> drop(torch.randn(8, 3)).sum().backward()
        >>> drop.keep_logit.grad.shape
        torch.Size([3])
    """

    _channel_masks = False

    def __init__(
        self,
        p: float = 0.5,
        *,
        num_features: int | None = None,
        dim: int = -1,
        batch_dim: int | None = 0,
        learn: bool = True,
        prior: float | None = None,
        activation: str | None = None,
        inplace: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(
            p,
            num_features=num_features,
            batch_dim=batch_dim,
            learn=learn,
            prior=prior,
            activation=activation,
            inplace=inplace,
            device=device,
        )
        self.dim = dim

    def _feature_dim(self, sizes: torch.Size) -> int:
        if (dim := self.dim) == -1:
            return dim
        rank = len(sizes) or 1
        if not -rank <= dim < rank:
            raise ValueError(
                f"{type(self).__name__} has dim={dim}, but its input has shape "
                f"{tuple(sizes)}. Pass the dimension that holds the features as dim."
            )
        return dim % rank - rank

    def _can_add_norm(self) -> bool:
        plain = self.num_features is None and self._activation is None and self.dim == -1
        return plain and type(self) is LearnableDropout  # A subclass may have other noise.

    def _by_torch(self, x: Tensor, p: float) -> Tensor | None:
        frozen = self._parameters.get("keep_logit", self) is None
        plain = frozen and self.dim == -1 and self.num_features is None
        return torch.dropout(x, p, True) if plain else None  # F.dropout would check p again.

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", dim={self.dim}" if self.dim != -1 else "")


class _ChannelDropout(BernoulliDropout):
    _channel_masks = True
    _ranks: ClassVar[dict[int, str]]  # The accepted inputs. Those without N get a batch of one.

    def _feature_dim(self, sizes: torch.Size) -> int:
        form = self._ranks.get(len(sizes))
        if form is None:
            raise ValueError(
                f"{type(self).__name__} needs an input shaped {' or '.join(self._ranks.values())}, "
                f"but got {tuple(sizes)}. Reshape it, or use the layer for its rank."
            )
        return ("N" in form) - len(sizes)

    def _drop(self, x: Tensor, p: float, fused: Fused | None) -> Tensor:
        if "N" in self._ranks.get(x.dim(), "N"):
            return super()._drop(x, p, fused)
        if fused is not None:
            residual = None if fused.residual is None else fused.residual.unsqueeze(0)
            fused = Fused(fused.activation, fused.bias, 1, residual)
        return super()._drop(x.unsqueeze(0), p, fused).squeeze(0)


class LearnableDropout1d(_ChannelDropout, nn.Dropout1d):
    """Drops whole channels of an ``(N, C, L)`` or ``(C, L)`` input.

    It takes the arguments of :class:`LearnableDropout` except ``dim``; ``num_features`` is ``C``.
    """

    _ranks: ClassVar = {3: "(N, C, L)", 2: "(C, L)"}


class LearnableDropout2d(_ChannelDropout, nn.Dropout2d):
    """Drops whole channels of an ``(N, C, H, W)`` input.

    As ``nn.Dropout2d`` does, it reads three dimensions as ``(N, C, L)`` and two as ``(N, C)``.
    It takes the arguments of :class:`LearnableDropout` except ``dim``; ``num_features`` is ``C``.
    """

    _ranks: ClassVar = {4: "(N, C, H, W)", 3: "(N, C, L)", 2: "(N, C)"}


class LearnableDropout3d(_ChannelDropout, nn.Dropout3d):
    """Drops whole channels of an ``(N, C, D, H, W)`` or ``(C, D, H, W)`` input.

    It takes the arguments of :class:`LearnableDropout` except ``dim``; ``num_features`` is ``C``.
    """

    _ranks: ClassVar = {5: "(N, C, D, H, W)", 4: "(C, D, H, W)"}
