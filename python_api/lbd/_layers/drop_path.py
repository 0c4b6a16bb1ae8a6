"""Stochastic depth (Huang et al. 2016)."""

import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import all_modules
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.skipping import Paths, Verdicts, can_skip, is_worth_skipping, rate_to_skip_at
from lbd_kernels import Fused, chosen_backend, is_accelerated, torch_drops_examples, torch_private


def _reach_of(function: Any) -> tuple[str, list[Any]]:
    """Return a name for a function's code, and the values that it has besides its arguments."""
    if isinstance(function, functools.partial):
        name, values = _reach_of(function.func)
        return name, [*values, *function.args, *function.keywords.values()]
    if not isinstance(function, FunctionType | MethodType):
        return "", [function]
    code, scope = function.__code__, getattr(function, "__globals__", {})
    values = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    values += [scope[name] for name in code.co_names if name in scope]
    values += [*(function.__defaults__ or ()), getattr(function, "__self__", None)]
    return f"{code.co_filename}:{code.co_firstlineno}:{hash(code)}", values


class LearnableDropPath(BernoulliDropout, torch_private.AnyDropout):
    """Drops a residual branch for whole examples, which lie along dimension 0.

    It takes the arguments of :class:`LearnableDropout` that make sense for one rate. A call can add
    the ``residual`` in the same kernel.

    Example:
        >>> x = torch.ones(1000, 3, 2)
        >>> LearnableDropPath(0.5)(x, residual=x).flatten(1).unique(dim=0)
        tensor([[1., 1., 1., 1., 1., 1.],
                [3., 3., 3., 3., 3., 3.]], grad_fn=<UniqueDimBackward0>)
    """

    _channel_masks = True
    _stock: tuple[type, dict[str, Any]] | None = None  # The class and attributes that it replaced.

    def __init__(
        self,
        p: float = 0.1,
        *,
        batch_dim: int | None = 0,
        learn: bool = True,
        prior: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(p, batch_dim=batch_dim, learn=learn, prior=prior, device=device)
        self._verdicts = Verdicts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_verdicts": Verdicts()})

    def residual(self, branch: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return ``x + self(branch(x))``, with ``branch`` run on the kept examples alone.

        The first call tries the branch on a few examples, leaving no trace in its modules. It is
        computed whole if it mixes examples, as BatchNorm does, or reads another tensor that has a
        row for each. So it is under ``torch.compile``, if its modules have hooks, and while the
        rate needs a gradient.

        Example:
            >>> block, x = torch.nn.Linear(4, 4), torch.randn(8, 4)
            >>> LearnableDropPath(0.3, learn=False).residual(block, x).shape
            torch.Size([8, 4])
        """
        if not callable(branch):
            raise TypeError(
                f"residual needs a module or a function, but got {type(branch).__name__}. Call it "
                "as residual(branch, x). For an output that you have, call layer(y, residual=x)."
            )

        def run(paths: Paths, x: Tensor) -> Tensor:
            x = paths.enter(self, x)
            return paths.drop(self, branch(x), False) + x

        if not torch.compiler.is_compiling() and is_worth_skipping(x) and rate_to_skip_at(self):
            code, values = _reach_of(branch)
            roots = [value for value in values if isinstance(value, nn.Module)]
            parts = [all_modules(root) for root in roots]
            # The block that holds this layer is running already, with any hooks that it has.
            inner = [self, *(m for part in parts for m in part[self in part[1:] :])]
            given = code, *(str(id(v)) if isinstance(v, nn.Module) else v for v in values)
            if can_skip(self, run, x, [*inner, *roots], given, watched=inner, held=values):
                return run(Paths(), x)
        return x + self(branch(x))

    @property
    def drop_prob(self) -> Tensor:
        """The current drop rate, shape ``(1,)``. Assigning it sets ``p``, as timm's users do."""
        return super().drop_prob

    @drop_prob.setter
    def drop_prob(self, p: Any) -> None:
        self.p = p

    def _feature_dim(self, sizes: torch.Size) -> int:
        return 1 - len(sizes)

    def _fuse(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Fused:
        if bias is not None:
            raise TypeError("LearnableDropPath takes no bias. Add it beforehand.")
        return super()._fuse(x, None, residual)

    def _by_torch(self, x: Tensor, p: float) -> Tensor | None:
        """As other libraries have it. Channel masks would add two views to the graph."""
        if p == 1 or self._parameters.get("keep_logit", self) is not None:
            return None
        return x * x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - p).div_(1 - p)

    def _drop(self, x: Tensor, p: float, fused: Fused | None) -> Tensor:
        if not x.dim():
            raise ValueError("LearnableDropPath needs a batch, but got a scalar. Add a dimension.")
        # A CPU's time goes on the product, which is the same in torch.
        plain = fused is None and self._own_logit() is None
        lost = plain and (torch_drops_examples(x) if is_accelerated(x) else not chosen_backend())
        if lost and (y := self._by_torch(x, p)) is not None:
            return y
        if fused is not None and fused.residual is not None:
            fused = Fused(None, None, 0, fused.residual.unsqueeze(1))
        return super()._drop(x.unsqueeze(1), p, fused).squeeze(1)


@functools.cache
def in_place_of(stock: Any) -> type[LearnableDropPath]:
    """Return the layer's class for another library's drop path, of which it stays an instance."""

    def reduce(layer: LearnableDropPath, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), layer.__getstate__()

    names = {"__module__": __name__, "__reduce_ex__": reduce}
    return type(LearnableDropPath.__name__, (LearnableDropPath, stock), names)


def _blank(stock: type) -> LearnableDropPath:
    return object.__new__(in_place_of(stock))
