"""The Bernoulli dropout layers."""

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lbd import _neighbours, _passes
from lbd_kernels import _shortcut
from lbd_kernels._call import check_input
from lbd_kernels._options import Fused

# A rate has collapsed when it is under this, and under a tenth of the rate last set.
_COLLAPSED = 0.01
NARROW = (torch.bfloat16, torch.float16)


def _keep_logit(p: float) -> float:
    return math.log((1 - p) / p)


def check_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be one number, but got {type(value).__name__}. "
            "For a different value per feature, edit the layer's tensors after building it."
        )
    return float(value)


def name_in(model: nn.Module, module: nn.Module) -> str:
    """Name a module for an error message."""
    path = next((name for name, other in model.named_modules() if other is module), "")
    return f"{type(module).__name__} {path!r}" if path else type(module).__name__


def warn_narrowed(name: str, parameter: Tensor) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"An lbd layer's {name} has been cast to {parameter.dtype}, which rounds its rates. "
            "Under FSDP2, call lbd.integrations.keep_float32(model) after fully_shard.",
            stacklevel=1,
        )


def forgive_missing(keys: list[str], missing_keys: list[str]) -> bool:
    """Take a layer's own keys off the list if all are on it, as with a plain model's checkpoint."""
    plain = all(key in missing_keys for key in keys)
    if plain:
        missing_keys[:] = [key for key in missing_keys if key not in keys]
    return plain


class BernoulliDropout(nn.Module):
    """The rate and its state. Subclasses say where the features of an input are."""

    keep_logit: nn.Parameter | None
    prior_logit: Tensor
    feature_count: Tensor
    _channel_masks: ClassVar[bool]
    _batch_dim: int | None = 0
    _origin: str | None = None  # How convert put it here: "module", "call" or "inserted".
    _activation: str | None = None
    _takes_operands = False  # It has been called with a bias or a residual.

    def __init__(
        self,
        p: float = 0.5,
        *,
        num_features: int | None = None,
        batch_dim: int | None = 0,
        learn: bool = True,
        prior: float | None = None,
        activation: str | None = None,
        inplace: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # Not the stock layer's, which would assign p too early.
        p = check_number("p", p)
        if num_features is not None and (
            not isinstance(num_features, numbers.Integral) or num_features < 1
        ):
            raise ValueError(
                f"num_features must be a positive integer, but got {num_features!r}. "
                "Leave it out for one shared rate."
            )
        self.num_features = None if num_features is None else int(num_features)
        self.batch_dim = batch_dim
        _neighbours.check_activation(activation)
        self._activation = activation
        self.inplace = inplace
        self._collapse_reported = False
        self._widest = 0  # Mirrors feature_count, which would cost a GPU a wait to read.

        if not learn:
            if prior is not None:
                raise ValueError("A frozen rate has no prior. Drop prior=, or pass learn=True.")
            self.register_parameter("keep_logit", None)
            self.p = p
            return

        self._prior = p if prior is None else check_number("prior", prior)
        for name, rate in (("A learnable p", p), ("prior", self._prior)):
            if not 0 < rate < 1:
                raise ValueError(
                    f"{name} must be strictly between 0 and 1, but got {rate}. Use a value such "
                    "as 0.1, or pass learn=False for a fixed rate, which may be 0 or 1."
                )
        logits = torch.empty(self.num_features or 1, dtype=torch.float32, device=device)
        self.keep_logit = nn.Parameter(logits)
        self.register_buffer("prior_logit", torch.empty_like(logits))
        self.register_buffer("feature_count", logits.new_empty((), dtype=torch.int64))
        self._p = p
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the rates back to ``p``, and the prior to the one that the layer was built with."""
        if self.keep_logit is not None:
            nn.init.constant_(self.keep_logit, _keep_logit(self._p or self._prior))
            self.prior_logit.fill_(_keep_logit(self._prior))
            self._cover(self.num_features or 0)

    def _cover(self, width: int) -> None:
        self.feature_count.fill_(width)
        self._widest = int(width)

    @property
    def p(self) -> float:
        """The drop rate last set. Assigning it resets every rate; 0 turns the layer off."""
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        p = check_number("p", p)
        if self.keep_logit is None:
            if not 0 <= p <= 1:
                raise ValueError(f"p is the chance of dropping: it must be in [0, 1], not {p}.")
        elif not 0 <= p < 1:
            raise ValueError(
                f"A learnable p must be strictly between 0 and 1, or 0 to turn the layer off, "
                f"but got {p}. To drop everything, use a layer with learn=False."
            )
        elif p > 0:
            nn.init.constant_(self.keep_logit, _keep_logit(p))
        self._p = p

    @property
    def batch_dim(self) -> int | None:
        """The dimension of the input that holds the examples, or None if none does."""
        return self._batch_dim

    @batch_dim.setter
    def batch_dim(self, dim: int | None) -> None:
        if dim is not None and (type(dim) is not int or (dim and self._channel_masks)):
            allowed = "0" if self._channel_masks else "an integer"
            raise ValueError(
                f"The batch_dim of a {type(self).__name__} must be {allowed} or None, but got "
                f"{dim!r}. Pass None if no dimension is the batch."
            )
        self._batch_dim = dim

    @property
    def activation(self) -> str | None:
        """What the layer applies before its mask, also in ``eval()``: "relu", "gelu" or None."""
        return self._activation

    @property
    def drop_prob(self) -> Tensor:
        """The current drop rates, shape ``(1,)`` or ``(num_features,)``, without a gradient."""
        if self.keep_logit is None:
            return torch.full((self.num_features or 1,), self._p, dtype=torch.float32)
        return torch.sigmoid(-self.keep_logit.detach()) * (self._p > 0)

    @staticmethod
    def _divergence(logit: Tensor, prior: Tensor) -> Tensor:
        """Return each feature's KL divergence from its prior."""
        # The Bregman divergence of softplus. It takes no log of a probability, so it stays finite.
        return torch.sigmoid(logit) * (logit - prior) + F.softplus(prior) - F.softplus(logit)

    def _feature_dim(self, x: Tensor) -> int:
        """Return the dimension that holds the features, counted from the end."""
        raise NotImplementedError

    def _fuse(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Fused:
        check_input(x)
        dim = -1 if bias is None else self._feature_dim(x)
        return _neighbours.gather(x, self._activation, bias, dim, residual)

    def forward(
        self, input: Tensor, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Return ``activation(input + bias) * mask + residual``, from one kernel.

        Args:
            input: A floating-point tensor.
            bias: One value for each feature.
            residual: Shaped as ``input``. The result has the wider of their dtypes.
        """
        fused = None
        if bias is not None or residual is not None:
            fused = self._fuse(input, bias, residual)
            if not self._takes_operands:
                self._takes_operands = True
        elif self._activation is not None:
            fused = Fused(self._activation, None, 0, None)
        if not self.training or self._p == 0:
            return input if fused is None else _neighbours.without_noise(input, fused)
        check_input(input)
        return self._drop(input, fused)

    def _drop(self, x: Tensor, fused: Fused | None) -> Tensor:
        sizes, dim = x.shape, self._feature_dim(x)
        width = sizes[dim] if sizes else 1
        if self.num_features is not None and width != self.num_features:
            raise ValueError(
                f"{type(self).__name__} has num_features={self.num_features}, but dimension "
                f"{x.dim() + dim} of its input {tuple(x.shape)} has size {width}. "
                f"Pass num_features={width}" + ("." if self._channel_masks else ", or another dim.")
            )
        stored = "keep_logit" in self._parameters  # If so, skip the slower attribute.
        keep_logit = self._parameters["keep_logit"] if stored else self.keep_logit
        if keep_logit is None:
            if self._p == 1:
                return x * 0 if fused is None else _neighbours.without_noise(x, fused, 0)
            return self._mask(x, _keep_logit(self._p), (), fused)
        shape = (width,) + (1,) * (-1 - dim) if self.num_features and sizes else ()
        if keep_logit.dtype in NARROW:
            warn_narrowed("keep_logit", keep_logit)
        y = self._mask(x, keep_logit, shape, fused)
        if not _passes.is_extra() and width > self._widest:
            self._cover(width)
        return y

    def _mask(
        self, x: Tensor, keep_logit: Tensor | float, shape: tuple[int, ...], fused: Fused | None
    ) -> Tensor:
        """Mask ``x``, with the logits read as if they had ``shape``."""
        channels = self._channel_masks
        return _passes.dropout(self, x, keep_logit, shape, channels, self._batch_dim, fused)

    def train(self, mode: bool = True) -> Any:
        was_training = self.training
        super().train(mode)
        if was_training and not mode and not self._collapse_reported:
            self._report_collapse()
        return self

    def _report_collapse(self) -> None:
        # A sharded or fake parameter cannot simply be read.
        if type(self.keep_logit) is not nn.Parameter or self.keep_logit.is_meta:
            return
        rate = self.drop_prob.mean().item()
        if rate < min(_COLLAPSED, self._p / 10):
            self._collapse_reported = True
            warnings.warn(
                f"The drop rate of {self} has collapsed to {rate:.2g}, so the layer hardly "
                "regularises. Training loss pulls rates towards zero: add lbd.kl_divergence to "
                "the loss or give it more weight, lower the rates' learning rate, or fix the rate "
                "with learn=False.",
                stacklevel=1,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Follow the model to its device, but never to its dtype: a bfloat16 logit cannot move.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.keep_logit is None:
            return
        self._widest = self._count_features()
        if self._origin and not self.keep_logit.is_meta:
            _, prefix, _, _, missing_keys, *_ = args
            forgive_missing(
                [prefix + name for name in ("keep_logit", *self._buffers)], missing_keys
            )

    def _count_features(self) -> int:
        return 0 if self.feature_count.is_meta else int(self.feature_count)

    def extra_repr(self) -> str:
        parts = [f"p={self._p}"]
        if self.num_features is not None:
            parts.append(f"num_features={self.num_features}")
        if self._batch_dim != 0:
            parts.append(f"batch_dim={self._batch_dim}")
        if self._activation is not None:
            parts.append(f"activation={self._activation!r}")
        if self.keep_logit is None:
            parts.append("learn=False")
        elif self._prior != self._p:
            parts.append(f"prior={self._prior}")
        return ", ".join(parts)


class LearnableDropout(BernoulliDropout, nn.Dropout):
    """Dropout with binary masks and a rate that trains. The identity in ``eval()``.

    Inside :func:`arm_loss` the rate gets an unbiased gradient. Under a plain ``backward()``
    it gets the one-pass gradient, which is cheaper, far less noisy, and somewhat biased.

    Args:
        p: The starting chance of dropping an element, as in ``nn.Dropout``.
        num_features: Learn one rate for each of this many features. By default they share one.
        dim: The dimension of the input that holds the features.
        batch_dim: The dimension that holds the examples, for :func:`arm_loss`'s per-example
            losses: 1 for sequence-first tensors. It may hold an equal run of rows for each. With
            None, each mask entry answers for the whole batch's loss: always right, but noisier.
        learn: If False the layer is a faster ``nn.Dropout``: ``p`` may be 0 or 1, there is no
            parameter, and backward needs only an 8-byte key.
        prior: The drop rate that :func:`kl_divergence` pulls towards. It defaults to ``p``;
            0.5 gives the paper's entropy term.
        activation: ``"relu"`` or ``"gelu"``, to apply before the mask in the same kernel, and on
            its own in ``eval()``. A call can add a ``bias`` before it, and a ``residual`` last.
        inplace: Accepted as ``nn.Dropout`` accepts it, but the input is never overwritten.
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

    def forward(
        self, input: Tensor, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if bias is residual is None and not is_dynamo_compiling():
            own = self.__dict__  # A module's attributes are several times slower to read.
            p, keep_logit = own["_p"], own["_parameters"].get("keep_logit", "parametrised")
            plain = own["training"] and 0 < p < 1 and own.get("_activation") is None
            if plain and (keep_logit is None or _passes.state.current is None):
                keep_logit = _keep_logit(p) if keep_logit is None else keep_logit
                y = _shortcut.dropout(
                    input, keep_logit, own["num_features"], own["dim"], own["_widest"]
                )
                if y is not None:
                    return y
        return super().forward(input, bias=bias, residual=residual)

    forward.__doc__ = BernoulliDropout.forward.__doc__

    def _feature_dim(self, x: Tensor) -> int:
        rank = x.dim() or 1
        if not -rank <= self.dim < rank:
            raise ValueError(
                f"{type(self).__name__} has dim={self.dim}, but its input has shape "
                f"{tuple(x.shape)}. Pass the dimension that holds the features as dim."
            )
        return self.dim % rank - rank

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", dim={self.dim}" if self.dim != -1 else "")


class _ChannelDropout(BernoulliDropout):
    _channel_masks = True
    _ranks: ClassVar[dict[int, str]]  # The accepted inputs. Those without N get a batch of one.

    def _feature_dim(self, x: Tensor) -> int:
        form = self._ranks.get(x.dim())
        if form is None:
            raise ValueError(
                f"{type(self).__name__} needs an input shaped {' or '.join(self._ranks.values())}, "
                f"but got {tuple(x.shape)}. Reshape it, or use the layer for its rank."
            )
        return ("N" in form) - x.dim()

    def _drop(self, x: Tensor, fused: Fused | None) -> Tensor:
        if self._feature_dim(x) > -x.dim():
            return super()._drop(x, fused)
        if fused is not None:
            residual = None if fused.residual is None else fused.residual.unsqueeze(0)
            fused = Fused(fused.activation, fused.bias, 1, residual)
        return super()._drop(x.unsqueeze(0), fused).squeeze(0)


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
