"""Finding the modules that hide their dropout in ``eval()``, as most attention does.

``p = self.rate if self.training else 0`` needs its module in training mode, but that mode may do
more than drop. Names only suggest the modules. Runs without noise, in both modes, decide.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._common.sampling import is_noisy
from lbd._conversion import bytecode
from lbd._conversion.finding import may_drop
from lbd._prediction.noise import attend, sample_layer, scale
from lbd._prediction.operations import Traits, is_drawing, tensors_of
from lbd._prediction.runs import Runs
from lbd._prediction.sites import path_rate
from lbd_kernels import torch_private

# For each model, what the last verdict depended on, and the classes that need training mode.
_verdicts: WeakKeyDictionary[nn.Module, tuple[object, frozenset[type]]] = WeakKeyDictionary()


@functools.cache
def _reads_mode(cls: type) -> tuple[bool, bool]:
    """Return whether the class reads ``training``, and whether it mentions dropout there."""
    own = (m for m in bytecode.methods(cls) if not m.__module__.startswith(("torch.nn.", "lbd.")))
    reading = [m for m in own if "training" in bytecode.names_in(m)]
    names = [cls.__name__, *(name for m in reading for name in bytecode.names_in(m))]
    mentions = any("drop" in name.lower() for name in names) or any(map(may_drop, reading))
    return bool(reading), mentions


def _is_candidate(module: nn.Module) -> bool:
    reads, mentions = _reads_mode(type(module))
    if not reads or is_noisy(module) or path_rate(module) is not None:
        return False
    return mentions or any(map(is_noisy, module.children()))


def _rates(modules: Sequence[nn.Module]) -> list[object]:
    """Return all that may be a rate, since a rate of 0 hides its dropout in both modes."""
    configs = {id(own): own for m in modules if hasattr(own := vars(m).get("config"), "__dict__")}
    values = (value for own in (*modules, *configs.values()) for value in vars(own).values())
    children = (child for module in modules for child in module._modules.values())
    rates = [child.p > 0 for child in children if isinstance(child, torch_private.AnyDropout)]
    return [*rates, *(value for value in values if type(value) is float)]


class _Quiet:
    """A listener that counts the dropouts, and leaves their noise out."""

    sites = masks = coins = (
        0  # The last two count the model's own draws: arrays, and single numbers.
    )

    def __call__(self, function: Any, traits: Traits, args: Any, kwargs: Any, targets: Any) -> Any:
        if function is scale:
            self.sites += 1
            return args[0].clone()
        if function is attend:
            self.sites += 1
            causal, options = args[5]
            options = {name: value for name, value in options.items() if name != "merged"}
            return F.scaled_dot_product_attention(*args[:4], 0.0, causal, **options).contiguous()
        if function is sample_layer:
            x, layer = args
            return layer._map(x, layer._mean_weight(layer.prune_in_training), layer.bias)
        if not is_drawing(traits, kwargs):
            return function(*args, **kwargs)
        # A seed must give the same samples whether or not the verdict is known already.
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            result = function(*args, **kwargs)
        if any(x.dim() for x in tensors_of([result])):
            self.masks += 1
        else:
            self.coins += 1
        return result


class _Trial(NamedTuple):
    output: Tensor
    counts: _Quiet


def _try(runs: Runs, modules: Sequence[nn.Module]) -> _Trial:
    runs.gated, counts = modules, _Quiet()
    return _Trial(runs.run(counts), counts)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """In another mode, attention may take another kernel."""
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    found, expected = (x.float().nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _needing_training(runs: Runs, candidates: list[nn.Module]) -> frozenset[type]:
    usual, classes = _try(runs, []), frozenset(map(type, candidates))

    def reveals(chosen: frozenset[type]) -> bool | None:
        """Return whether training mode adds noise to these, or None if it does something else."""
        modules = [module for module in candidates if type(module) in chosen]
        try:
            output, counts = _try(runs, modules)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # It may want targets, or return more.
            return None
        more_sites, alone = counts.sites > usual.counts.sites, len(chosen) == 1
        if output.shape != usual.output.shape:
            return None
        if counts.masks > usual.counts.masks:  # Its own dropout, which cannot be left out.
            return alone or None
        if counts.coins == usual.counts.coins and _is_close(output, usual.output):
            return more_sites
        if more_sites and alone:
            raise RuntimeError(
                f"{name_in(runs.model, modules[0])} drops only in training mode, where it also "
                "computes something else. Have it call its dropout in eval() too: a dropout module, "
                "or F.dropout with training=self.training, does nothing there."
            )
        return None

    together = reveals(classes)
    if together is None and len(classes) > 1:
        return frozenset(cls for cls in classes if reveals(frozenset([cls])))
    return classes if together else frozenset()


def gated_modules(runs: Runs) -> list[nn.Module]:
    """Return the modules that must run in training mode. A model's first call costs two runs."""
    candidates = [] if runs.unseen else [*filter(_is_candidate, runs.modules)]
    if not candidates:
        return []
    question = [*map(type, candidates)], _rates(candidates), len(runs.args), [*runs.kwargs]
    known, classes = _verdicts.get(runs.model, (None, frozenset()))
    if known != question:
        classes = _needing_training(runs, candidates)
        _verdicts[runs.model] = question, classes
    return [module for module in candidates if type(module) in classes]
