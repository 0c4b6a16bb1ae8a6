"""The variational dropout layers."""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from lbd._common.modules import NARROW, check_number, forgive_missing, refuse_narrowed
from lbd._layers.loading import StartsAfterMeta
from lbd._layers.symbolic import record_call
from lbd_kernels import group_norms, sample, torch_private, variational_linear

# For each layer, the models that hold a deep copy of it. A Sparsifier looks for averages there.
copies: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]"
copies = weakref.WeakKeyDictionary()


def check_threshold(value: Any) -> float:
    threshold = check_number("threshold", value)
    if math.isnan(threshold):
        raise ValueError("threshold is NaN. Pass a number such as 5, or math.inf to prune nothing.")
    return threshold


def in_format_of(old: Tensor, new: Tensor) -> Tensor:
    """Return a weight, channels-last if the one that it came from is.

    That decides a convolution's speed, and with one input channel any arithmetic loses it.
    """
    if old.dim() == 4 and old.stride(1) == 1 and old.stride(3) == old.shape[1]:
        return new.to(memory_format=torch.channels_last)
    return new


class VariationalLayer(StartsAfterMeta):
    """The noise and its parameter. Subclasses give the linear map, and the stock parameters."""

    weight: Tensor
    bias: Any  # A tensor or None. The stock layers annotate it in different ways.
    log_sigma2: nn.Parameter
    _rate_name = "log_sigma2"
    _output_dim: ClassVar[int] = 0  # Of the weight.
    _stock_class: type[nn.Module] | None = None  # What it was before convert.
    _share_to_keep: float | None = None  # What a Sparsifier is to leave of it. prune checks that.

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _add_noise(
        self,
        threshold: float,
        init_log_sigma2: float,
        group_sparsity: bool,
        prune_in_training: bool,
    ) -> None:
        self.threshold = threshold
        self.group_sparsity = group_sparsity
        self.prune_in_training = prune_in_training
        self._init_log_sigma2 = check_number("init_log_sigma2", init_log_sigma2)
        if not abs(self._init_log_sigma2) <= 80:
            raise ValueError(
                f"init_log_sigma2 must lie between -80 and 80, where float32 can hold the "
                f"variance, but got {init_log_sigma2}. Try -10."
            )
        if not self.weight.is_floating_point():
            raise TypeError(
                f"{type(self).__name__} needs real weights, but got dtype={self.weight.dtype}. "
                "Use a floating-point dtype."
            )
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        start = torch.full_like(self.weight, self._init_log_sigma2, dtype=dtype)
        self.log_sigma2 = nn.Parameter(start)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        # deepcopy starts with the outermost module, so that is the first one in the memo.
        model = next(x for x in memo.values() if isinstance(x, nn.Module))
        copies.setdefault(self, weakref.WeakSet()).add(model)
        twin.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if hasattr(self, "log_sigma2"):  # The stock constructor calls this before it exists.
            nn.init.constant_(self.log_sigma2, self._init_log_sigma2)

    def _start(self, is_blank: Callable[[Tensor], bool]) -> None:
        if is_blank(self.log_sigma2) and is_blank(self.weight):
            self.log_sigma2.detach().fill_(self._init_log_sigma2)
        elif is_blank(self.log_sigma2):
            self._start_unpruned()

    def _start_unpruned(self) -> None:
        """Give the weights their starting variance, or less where that would prune one."""
        weight, start = self.weight.detach().to(self.log_sigma2.dtype), self._init_log_sigma2
        size = weight.abs()
        if self.group_sparsity:  # A group's weights start with one variance.
            size = torch.empty_like(size).copy_(
                size.square().mean(self._within(size), keepdim=True).sqrt()
            )
        log_sigma2 = (2 * size.log() + min(self._threshold - 1, 200)).clamp(-80, start)
        # Pruning a zero changes nothing, so it keeps the usual variance.
        if not self.group_sparsity:
            log_sigma2 = log_sigma2.masked_fill(weight == 0, start)
        if self.log_sigma2.is_meta and not weight.is_meta:
            self._parameters["log_sigma2"] = nn.Parameter(log_sigma2, self.log_sigma2.requires_grad)
        else:
            self.log_sigma2.detach().copy_(log_sigma2)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        state, prefix, _, _, missing_keys, *_ = args
        converted = self._stock_class is not None and prefix + "weight" in state
        if converted and forgive_missing([prefix + "log_sigma2"], missing_keys):
            self._start_unpruned()

    @property
    def threshold(self) -> float:
        """Weights whose ``log_alpha`` is above this are zero in ``eval()``."""
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        self._threshold = check_threshold(threshold)

    def _signal_and_log_noise(self, weight: Tensor, log_sigma2: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm of each weight or group, and the log of its summed variance."""
        if not self.group_sparsity:
            return self._signal(weight), log_sigma2
        within = self._within(weight)
        if not weight.numel():
            return self._signal(weight), log_sigma2.logsumexp(within, keepdim=True)
        # This is logsumexp, whose own backward would compute the exponentials again.
        most = log_sigma2.detach().amax(within, keepdim=True).nan_to_num()
        total = (log_sigma2 - most).exp_().sum(within, keepdim=True)
        return self._signal(weight), total.log() + most

    def _signal(self, weight: Tensor) -> Tensor:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        return group_norms(weight, self._within(weight)) if self.group_sparsity else weight.abs()

    def _within(self, weight: Tensor) -> tuple[int, ...]:
        """Return the dimensions along which a group's weights lie."""
        return tuple(d for d in range(weight.dim()) if d != self._output_dim)

    def _mean_log_sigma2(self, log_sigma2: Tensor) -> Tensor:
        """Return each group's mean. The backward of mean() would write a weight-sized tensor."""
        within = self._within(log_sigma2)
        size = math.prod([log_sigma2.shape[d] for d in within])
        return log_sigma2.sum(within, keepdim=True) / max(size, 1)

    def _log_alpha(self, weight: Tensor, log_sigma2: Tensor) -> Tensor:
        signal, log_noise = self._signal_and_log_noise(weight, log_sigma2)
        return torch.sub(log_noise, signal.clamp(min=torch.finfo(signal.dtype).tiny).log(), alpha=2)

    @property
    def log_alpha(self) -> Tensor:
        """The log of each weight's variance over its square. Large, but finite, for a zero."""
        return self._log_alpha(self.weight, self.log_sigma2)

    def _pruned(self, threshold: float | None = None) -> Tensor:
        """Return which weights go, in a shape that broadcasts against them."""
        log_alpha = self._log_alpha(self.weight.detach(), self.log_sigma2.detach())
        return log_alpha > (self._threshold if threshold is None else threshold)

    def _kept(self, threshold: float | None = None) -> int:
        """Return how many weights are not zero in ``eval()``."""
        return int((~self._pruned(threshold) & (self.weight != 0)).sum())

    def _mean_weight(self, prune: bool) -> Tensor:
        weight = self.weight
        if not prune or self._threshold == math.inf:
            return weight
        # As _pruned(), but in floats: on a CPU, masks of booleans are far slower.
        pruned = self._log_alpha(weight.detach(), self.log_sigma2.detach()).gt_(self._threshold)
        return weight * (1 - pruned).to(weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_call(self, VariationalLayer.forward, input)
        if self.training:
            return self._sample(input, self._mean_weight(self.prune_in_training))
        return self._map(input, self._mean_weight(True), self.bias)

    _own_forward = forward

    def _sample(self, input: Tensor, weight: Tensor) -> Tensor:
        if self.log_sigma2.dtype in NARROW:
            refuse_narrowed("log_sigma2", self.log_sigma2)
        mean = self._map(input, weight, self.bias)
        # In float16 the square of 256 overflows, and a variance of exp(-18) is zero.
        narrow = mean.dtype == torch.float16
        dtype = torch.float32 if narrow else mean.dtype
        autocast = narrow and not mean.is_meta
        with torch.autocast(mean.device.type, enabled=False) if autocast else nullcontext():
            x = input.to(dtype)  # Autocast would take x.square() in float32.
            if self.group_sparsity:
                variance = self._group_variance(x * x, mean)
            else:
                variance = self._map(x * x, self.log_sigma2.exp().to(dtype), None)
        return sample(mean, variance)

    def _group_variance(self, squares: Tensor, mean: Tensor) -> Tensor:
        """A group's weights share one variance, so its noise needs only the input's norm."""
        shared = self._mean_log_sigma2(self.log_sigma2).exp().to(squares.dtype)
        summed, channel = self._summed(squares, mean), 1 - shared.dim()
        if mean.stride(channel) == 1:  # In the mean's order in memory, it needs no copy.
            return (summed.movedim(channel, -1) * shared.view(-1)).movedim(-1, channel)
        return summed * shared.view(-1, *[1] * (shared.dim() - 2))

    def _summed(self, squares: Tensor, mean: Tensor) -> Tensor:
        """Return the sum of what each output reads, in a shape that broadcasts against it."""
        return squares.sum(-1, keepdim=True, dtype=squares.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # log_sigma2 never follows the model below float32: in bfloat16, -10 + 0.02 is -10.
        own = self.log_sigma2, self.log_sigma2.grad

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.element_size() < 4 and any(tensor is other for other in own):
                return torch.empty_like(moved, dtype=torch.float32).copy_(tensor)
            return moved

        return super()._apply(move, recurse)

    def extra_repr(self) -> str:
        flags = [name for name in ("group_sparsity", "prune_in_training") if getattr(self, name)]
        options = [f"threshold={self._threshold}", *(f"{name}=True" for name in flags)]
        return ", ".join([super().extra_repr(), *options])


class VariationalLinear(VariationalLayer, nn.Linear):
    """A linear layer with Gaussian noise on each weight, which prunes those that do not matter.

    In training the output is ``x W^T + b + eps * sqrt(x^2 exp(log_sigma2)^T)``, with a fresh
    standard normal for each element. In ``eval()`` there is no noise, and the pruned weights are
    zero. Add :func:`kl_divergence` to the loss: that is what prunes.

    It takes the arguments of ``nn.Linear``, and these:

    Args:
        threshold: Weights whose ``log_alpha`` is above this are pruned. The default is the
            paper's, a drop probability above 0.99. It can be assigned at any time.
        init_log_sigma2: The log of every weight's starting variance.
        group_sparsity: Give each output neuron one relevance, so that its weights stay or go
            together. :func:`prune` can then remove it. Their noise has one variance, from the mean
            of their ``log_sigma2``, and so needs no second matrix product.
        prune_in_training: Zero the pruned weights' means in training too. The data can then no
            longer pull them back, so more go.

    Attributes:
        log_sigma2: The log of each weight's variance, a parameter. It stays float32 when the model
            is cast to 16 bits.
        log_alpha: ``log_sigma2 - log(weight^2)``. With ``group_sparsity`` both variances and
            squares are summed over each output first, and the shape is ``(out_features, 1)``.

    Example:
        >>> layer = VariationalLinear(2, 1, bias=False).eval()
        >>> layer.weight.data = torch.tensor([[0.5, 1e-4]])
        >>> layer.log_alpha.detach()
        tensor([[-8.6137,  8.4207]])
        >>> layer(torch.ones(2)).item()
        0.5
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        threshold: float = 5.0,
        init_log_sigma2: float = -10.0,
        group_sparsity: bool = False,
        prune_in_training: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._add_noise(threshold, init_log_sigma2, group_sparsity, prune_in_training)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def _sample(self, input: Tensor, weight: Tensor) -> Tensor:
        y = None
        if not self.group_sparsity:
            y = variational_linear(input, weight, self.log_sigma2, self.bias)
        return super()._sample(input, weight) if y is None else y


class TransposedVariationalLinear(VariationalLayer):
    """What convert makes of GPT-2's ``Conv1D``: linear, with weights ``(inputs, outputs)``."""

    _output_dim = 1

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        nn.init.constant_(self.log_sigma2, self._init_log_sigma2)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.t(), bias)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}{super().extra_repr()}"


class _VariationalConv(VariationalLayer):
    _conv_forward: Callable[..., Tensor]
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: torch_private.Size1d | torch_private.Size2d,
        stride: torch_private.Size1d | torch_private.Size2d = 1,
        padding: str | torch_private.Size1d | torch_private.Size2d = 0,
        dilation: torch_private.Size1d | torch_private.Size2d = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        threshold: float = 5.0,
        init_log_sigma2: float = -10.0,
        group_sparsity: bool = False,
        prune_in_training: bool = False,
    ) -> None:
        geometry = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*geometry, bias, padding_mode, device, dtype)
        self._add_noise(threshold, init_log_sigma2, group_sparsity, prune_in_training)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, in_format_of(self.log_sigma2, weight), bias)

    def _summed(self, squares: Tensor, mean: Tensor) -> Tensor:
        kernel, groups = self.log_sigma2.shape[2:], self.groups
        channel = -1 - len(kernel)
        sums = squares.unflatten(channel, (groups, -1)).sum(channel, dtype=squares.dtype)
        sums = self._conv_forward(sums, sums.new_ones(groups, 1, *kernel), None)
        return (
            sums if groups == 1 else sums.repeat_interleave(mean.shape[channel] // groups, channel)
        )


class VariationalConv1d(_VariationalConv, nn.Conv1d):
    """``nn.Conv1d`` with the noise, options and attributes of :class:`VariationalLinear`.

    Each output position draws its own noise. A group is an output channel.
    """


class VariationalConv2d(_VariationalConv, nn.Conv2d):
    """``nn.Conv2d`` with the noise, options and attributes of :class:`VariationalLinear`.

    Each output position draws its own noise. A group is an output channel.
    """


def variational_layers(
    model: nn.Module, modules: Sequence[nn.Module] = ()
) -> list[VariationalLayer]:
    """Return the model's variational layers. Of those that share both parameters, the first.

    A caller that has listed the model's modules can pass them, to save a second walk.
    """
    found: dict[tuple[int, ...], VariationalLayer] = {}
    for module in modules or model.modules():
        if isinstance(module, VariationalLayer):
            # Reading a parametrised weight would run its code, so it is taken to be unshared.
            stored = module._parameters
            key = id(stored.get("weight", module)), id(stored.get("log_sigma2", module))
            found.setdefault(key, module)
    return list(found.values())
