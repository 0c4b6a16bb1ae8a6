"""Running a residual branch on the examples that its drop path keeps, and on no others.

The mask is drawn first, by the CPU's generator, so nothing waits for a device and checkpointing
draws it again. Whether a call skips depends on nothing that differs when it is recomputed.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modes import modes
from lbd._common.modules import is_watched, tensors_in
from lbd._common.replay import keeping_attributes, rng_states, traceless
from lbd._layers import passes
from lbd._layers.gradient_block import is_blocked
from lbd._layers.host_rates import rate_on_host
from lbd._layers.kept_rows import Rows, rows_of
from lbd_kernels import is_accelerated, is_capturing, torch_private

# The most kinds of call to try for each layer. Any further kind skips no examples.
_MOST_KINDS = 256
_SIZES = 8  # How many batch sizes cuDNN gets to tune for.
# With fewer elements than this, a fast GPU already waits for Python, and gathering rows adds more
# Python. The figure is modelled, not timed.
_LEAST_ON_A_GPU = 2**20
_PLAIN = (type(None), bool, str, torch.dtype, torch.device)
Run = Callable[["Paths", Tensor], Any]


class Verdicts(dict[object, str | None]):
    """For each kind of call, why its branch cannot skip. A copy or a pickle finds out again."""

    met_arm = False
    # Whether the last forward pass had hooks. They may be removed before it is recomputed.
    was_watched = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Verdicts, ()


def rate_to_skip_at(layer: Any) -> float:
    """Return 0 unless this is a drop path that is on, and whose rate needs no gradient."""
    if not ("_verdicts" in layer.__dict__ and layer.training and 0 < layer._p < 1):
        return 0.0
    if (logit := layer._own_logit()) is None:
        return layer._p
    if (logit.requires_grad and not is_blocked(logit)) or type(logit) not in (Tensor, nn.Parameter):
        return 0.0
    layer._set_width(1)
    return float(logit.detach().neg().sigmoid()) if logit.is_cpu else rate_on_host(logit)[0]


class _Dropped:
    """A drop path's output for the kept examples. All that it allows is adding the shortcut."""

    def __init__(self, paths: "Paths", branch: Tensor, first: bool) -> None:
        self.paths, self.branch, self.first = paths, branch, first

    def __add__(self, shortcut: Tensor) -> Tensor:
        return self.paths.add(self.branch, shortcut, self.first, None)

    def __iadd__(self, shortcut: Tensor) -> Tensor:  # type: ignore[misc]
        return self.paths.add(self.branch, shortcut, True, self.branch.dtype)


class Paths:
    """One call of a block. Each branch goes ``x = enter(layer, x)``, ``drop(layer, f(x)) + x``."""

    _part = torch.empty(0)
    _rows: Rows | None = None  # None if all are kept.
    _logit: Tensor | None = None
    _scale = 0.0
    _version: int | None = None

    def _choose(self, x: Tensor, p: float) -> tuple[list[int], int]:
        """Return the rows to run on, and how many of them are kept."""
        mask = torch.empty(len(x), dtype=torch.float32, device="cpu").bernoulli_(1 - p).tolist()
        kept = [i for i, bit in enumerate(mask) if bit]
        step = math.ceil(len(x) / _SIZES) if x.is_cuda and torch.backends.cudnn.benchmark else 1
        # With none kept, the weights still need their gradients of zero.
        spare = max(math.ceil(len(kept) / step), 1) * step - len(kept)
        return kept + [i for i, bit in enumerate(mask) if not bit][:spare], len(kept)

    def _narrow(self, rows: Rows) -> Tensor:
        return rows.take()

    def enter(self, layer: Any, x: Tensor) -> Tensor:
        self._scale = 0.0
        if not 0 < (p := rate_to_skip_at(layer)) < 1:
            return x
        (indices, live), self._scale = self._choose(x, p), 1 / (1 - p)
        self._logit = layer._own_logit()
        self._rows = None if live == len(x) else rows_of(indices, live, x)
        self._part = x if self._rows is None else self._narrow(self._rows)
        self._version = None if x.is_inference() else torch_private.version_of(self._part)
        return self._part

    def drop(self, layer: Any, branch: Tensor, first: bool = True) -> Any:
        """``first`` says that the model's code has this on the left of the sum."""
        return _Dropped(self, branch, first) if self._scale else layer(branch)

    def add(self, branch: Tensor, shortcut: Tensor, first: bool, dtype: Any) -> Tensor:
        edited = self._version is not None and self._version != torch_private.version_of(self._part)
        if edited or shortcut is not self._part or branch.shape != shortcut.shape:
            raise ValueError(
                f"A residual branch must keep its input's shape, {tuple(self._part.shape)}, and be "
                f"added to that input unchanged, but it gave {tuple(branch.shape)}. Call the layer "
                "itself."
            )
        if self._logit is not None and self._logit.requires_grad:
            # DDP waits for every gradient, even that of a tuned rate.
            branch = branch + 0 * self._logit.to(branch.dtype)
        like, dtype = branch if first else shortcut, dtype or torch.result_type(branch, shortcut)
        if self._rows is not None:
            return self._rows.put(branch, self._scale, like, dtype)
        # A sum takes its first term's layout in memory.
        if first and branch.stride() != shortcut.stride():
            return (branch * self._scale + shortcut).to(dtype)
        return torch.add(shortcut, branch, alpha=self._scale).to(dtype)


class _Trial(Paths):
    """Keeps every other example. Given the whole batch, it fills the others with NaN."""

    def __init__(self, whole: bool) -> None:
        self.whole, self.branches = whole, list[Tensor]()

    def _choose(self, x: Tensor, p: float) -> tuple[list[int], int]:
        return [*range(0, len(x), 2)], (len(x) + 1) // 2

    def _narrow(self, rows: Rows) -> Tensor:
        if not self.whole:
            return rows.take()
        poisoned = rows.whole.clone()
        poisoned[1::2] = torch.nan
        return poisoned

    def add(self, branch: Tensor, shortcut: Tensor, first: bool, dtype: Any) -> Tensor:
        if self.whole and shortcut is self._part:
            branch = branch[::2]
            shortcut = self._part = shortcut[::2]
        self.branches.append(branch)
        return super().add(branch, shortcut, first, dtype)


def _try(run: Run, x: Tensor, modules: Sequence[nn.Module], whole: bool) -> tuple[Any, Any, bool]:
    """Return the results of a run that leaves no trace, what it stored, and if it drew noise."""
    with traceless(modules), keeping_attributes(modules):
        before, trial = rng_states(modules), _Trial(whole)
        old = {id(value) for m in modules for value in vars(m).values()}
        results = [*tensors_in(run(trial, x.clone())), *trial.branches]
        stored = [value for m in modules for value in vars(m).values() if id(value) not in old]
        stored += [value for m in modules for value in m._buffers.values()]
        after = rng_states(modules)
        return (
            results,
            tensors_in(stored),
            not all(map(torch.equal, before.values(), after.values())),
        )


def _objection(run: Run, x: Tensor, modules: Sequence[nn.Module], containers: Any) -> str | None:
    """Return why the branches cannot skip examples, from three runs on a few of them."""
    results, stored, _ = _try(run, x, modules, True)
    if any(y.isnan().any() for y in (*results, *stored, *tensors_in(containers))):
        return "it mixes examples, or keeps something of each"
    with modes({m: m.training and "_verdicts" in vars(m) for m in modules}):
        (expected, _, noisy), (found, *_) = (
            _try(run, x, modules, whole) for whole in (True, False)
        )
    for want, got in zip(expected, found, strict=True):
        if want.shape != got.shape:
            return "its block returns something for each example besides"
        if not noisy and (got.float() - want.float()).norm() > 0.03 * want.float().norm():
            return "its result depends on the batch"
    return None


def _prove(run: Run, x: Tensor, modules: Sequence[nn.Module], held: Iterable[Any]) -> str | None:
    with ExitStack() as stack:
        stack.enter_context(torch_private.no_dispatch_modes())
        # Logs and caches, which the runs would fill.
        own = (value for m in modules for key, value in vars(m).items() if key[0] != "_")
        containers = [value for value in (*held, *own) if type(value) in (list, dict, set)]
        for container in containers:
            stack.callback(
                getattr(container, "update", None) or container.extend, copy.copy(container)
            )
            stack.callback(container.clear)
        stack.callback(setattr, passes.state, "current", passes.state.current)
        passes.state.current = None
        try:
            return _objection(run, x.detach()[:5], modules, containers)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's own code, which may raise anything.
            return f"it fails on a part of the batch ({error!r:.100})"


def _kind(value: Any, batch: int) -> object:
    """Return what about an argument could change the verdict."""
    if isinstance(value, Tensor):
        return value.dim(), value.dim() and value.shape[0] == batch
    if type(value) is dict:
        return tuple((key, _kind(part, batch)) for key, part in value.items())
    if isinstance(value, tuple):
        return tuple(_kind(part, batch) for part in value)
    # A small integer may select a layer, so it matters. A large one is just a size.
    if type(value) is int:
        return min(value, 64)
    if isinstance(value, _PLAIN):
        return value
    if callable(value) or isinstance(value, float | list | set | ModuleType):
        return type(value)
    raise LookupError  # Such as a cache, which a trial could spoil.


def _is_recorded() -> bool:
    """Whether this call's mask would be fixed for ever, in a graph."""
    traced = torch_private.count_dispatch_modes() and torch_private.is_making_graph()
    return traced or torch_private.is_transforming() or torch.jit.is_tracing() or is_capturing()


def is_worth_skipping(x: Any) -> bool:
    """Whether this is a batch, and one whose rows take longer than gathering them would."""
    if type(x) is not Tensor or x.is_nested or not x.dim() or x.shape[0] < 2:
        return False
    if is_accelerated(x) and x.numel() < _LEAST_ON_A_GPU:
        return False
    return x.layout is torch.strided and x.is_floating_point() and not x.is_meta


def can_skip(
    layer: Any,
    run: Run,
    x: Any,
    modules: Sequence[nn.Module],
    given: Any,
    *,
    watched: Sequence[nn.Module],
    held: Iterable[Any] = (),
) -> bool:
    """Whether ``run`` may get ``Paths``. A new kind of call is proved first.

    Args:
        layer: A drop path that is on.
        run: Runs the branches on a batch.
        x: The batch, which has passed :func:`is_worth_skipping`.
        modules: All that the branches may call.
        given: The call's other inputs.
        watched: Those on which a hook would see a part of the batch.
        held: Containers that the run may add to.
    """
    if _is_recorded():
        return False
    verdicts = layer._verdicts
    if passes.state.current is not None and not verdicts.met_arm:
        # arm_loss credits each example's loss to the rows of a learned mask.
        logits = (m._parameters.get("keep_logit") for m in modules)
        verdicts.met_arm = any(logit is not None and logit.requires_grad for logit in logits)
    if not torch_private.in_backward():
        verdicts.was_watched = is_watched(watched)
    if verdicts.met_arm or verdicts.was_watched:
        return False
    try:
        kind = x.dim(), _kind(given, len(x)), *[(type(m), m.training) for m in modules]
    except LookupError:
        return False
    if kind not in verdicts:
        if len(verdicts) >= _MOST_KINDS or any(isinstance(m, nn.SyncBatchNorm) for m in modules):
            return False
        verdicts[kind] = _prove(run, x, modules, held)
    return verdicts[kind] is None
