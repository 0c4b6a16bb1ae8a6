"""Finding the modules that hide their dropout in ``eval()``, as most attention does.

``p = self.rate if self.training else 0`` needs its module in training mode, but that mode may do
more than drop. Names only suggest the modules. Runs without noise, in both modes, decide.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.modules import name_in, tensors_in
from lbd._common.sampling import is_noisy
from lbd._conversion import bytecode
from lbd._conversion.finding import may_drop
from lbd._prediction.noise import attend, sample_layer, scale
from lbd._prediction.operations import Traits, is_drawing, replaced, storage_of, tensors_of
from lbd._prediction.own_masks import OwnMasks
from lbd._prediction.runs import Runs
from lbd._prediction.sites import path_rate
from lbd_kernels import torch_private

_OWN_DROPOUT = re.compile("drop_?(path|connect|block)|stochastic_depth")
_MAY_DROP = re.compile("drop|attention|bernoulli|rand|uniform")
# For each model, what the last verdict depended on, and the classes that need training mode.
_verdicts: WeakKeyDictionary[nn.Module, tuple[object, frozenset[type]]] = WeakKeyDictionary()


class _Mentions(NamedTuple):
    """What a class's name, and its methods that read ``training``, suggest."""

    mode: bool
    dropout: bool
    # The module draws dropout masks itself. Other noise, such as a VAE's, does not count.
    own_dropout: bool


@bytecode.cached
def _mentions(cls: type) -> _Mentions:
    ours = "torch.nn.", "lbd."
    own = (m for m in bytecode.methods(cls) if not str(m.__module__).startswith(ours))
    reading = [m for m in own if "training" in bytecode.names_in(m)]
    names = " ".join(name for m in reading for name in bytecode.names_in(m)).lower()
    is_own = "drop" in cls.__name__.lower() or bool(_OWN_DROPOUT.search(names))
    return _Mentions(
        bool(reading),
        is_own or bool(_MAY_DROP.search(names)) or any(map(may_drop, reading)),
        is_own,
    )


def _is_candidate(module: nn.Module) -> bool:
    reads, mentions, _ = _mentions(type(module))
    if not reads or is_noisy(module) or path_rate(module) is not None:
        return False
    is_norm = isinstance(module, torch_private.AnyBatchNorm)  # timm's have a dropout as a child.
    return not is_norm and (mentions or any(map(is_noisy, module.children())))


def _rates(modules: Sequence[nn.Module]) -> list[object]:
    """Return all that may be a rate, since a rate of 0 hides its dropout in both modes."""
    configs = {id(own): own for m in modules if hasattr(own := vars(m).get("config"), "__dict__")}
    values = (value for own in (*modules, *configs.values()) for value in vars(own).values())
    children = (child for module in modules for child in module._modules.values())
    rates = [child.p > 0 for child in children if isinstance(child, torch_private.AnyDropout)]
    return [*rates, *(value for value in values if type(value) is float)]


class _Quiet:
    """A listener that counts the dropouts, and leaves their noise out.

    Training mode may update statistics or weights, and none of that may last.
    """

    def __init__(self, runs: Runs) -> None:
        self.sites = self.attention = self.plain_attention = self.updates = 0
        self.has_foreign_draw = False
        self.masks = self.coins = 0  # The model's own draws: of arrays, and of single numbers.
        self.by_hand = OwnMasks()
        own = (x for m in runs.modules for x in (*m._parameters.values(), *m._buffers.values()))
        held = [x for x in own if x is not None] if runs.gated else []
        self._state, self._held = runs.state, {*map(storage_of, held)} - {None}

    def __call__(self, function: Any, traits: Traits, args: Any, kwargs: Any, targets: Any) -> Any:
        for target in targets:
            if storage_of(target) in self._held and not self._state.covers(target):
                self._state.keep(target)
                self.updates += 1
        # These functions write to the running statistics.
        if traits.name.endswith(("batch_norm", "instance_norm")):
            self.updates += bool(kwargs.get("training"))
            args, kwargs = (replaced(own, Tensor, self._shielded) for own in (args, kwargs))
        self.plain_attention += function is F.scaled_dot_product_attention
        if function is scale:
            self.sites += 1
            return args[0].clone()
        if function is attend:
            self.sites += 1
            self.attention += 1
            causal, options = args[5]
            options = {name: value for name, value in options.items() if name != "merged"}
            options |= {"attn_mask": args[3], "is_causal": causal}
            return F.scaled_dot_product_attention(*args[:3], **options).contiguous()
        if function is sample_layer:
            x, layer = args
            return layer._map(x, layer._mean_weight(layer.prune_in_training), layer.bias)
        draws = is_drawing(traits, kwargs)
        result = self._draw(function, args, kwargs) if draws else function(*args, **kwargs)
        self.by_hand.note(traits.name, (*args, *kwargs.values()), result, draws)
        return result

    def _draw(self, function: Any, args: Any, kwargs: Any) -> Any:
        # A seed must give the same samples whether or not the verdict is known already.
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):
            result = function(*args, **kwargs)
        if any(x.dim() for x in tensors_of([result])):
            self.masks += 1
        else:
            self.coins += 1
        return result

    def _shielded(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if storage_of(tensor) in self._held else tensor


class _Trial(NamedTuple):
    outputs: list[Tensor] | None  # All that the model returned, or None if it raised.
    counts: _Quiet


def _try(runs: Runs, modules: Sequence[nn.Module]) -> _Trial:
    runs.gated = modules
    counts = _Quiet(runs)
    try:
        result = runs.whole_result(counts)
        counts.has_foreign_draw = runs.foreign_draw is not None
        return _Trial(tensors_in(result) or tensors_in(getattr(result, "__dict__", ())), counts)
    except Exception as error:  # In training mode it may want targets, for instance.
        if not modules or isinstance(error, torch.OutOfMemoryError):
            raise
        return _Trial(None, counts)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """In another mode, attention may take another kernel."""
    if not expected.is_floating_point():
        return True  # Integers, such as an argmax, may differ by rounding alone.
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    found, expected = (x.float().nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _reveals(runs: Runs, modules: list[nn.Module], usual: _Trial) -> bool | None:
    """Return whether training mode adds dropout to these, or None if it does something else."""
    (outputs, counts), before = _try(runs, modules), usual.counts
    expected, alone = usual.outputs or [], len({*map(type, modules)}) == 1
    if outputs is None or [x.shape for x in outputs] != [x.shape for x in expected]:
        # An auxiliary head's dropout does not count, but that of attention in the trunk does.
        is_hiding = counts.attention > before.attention and before.plain_attention > 0
    else:
        by_hand = counts.by_hand.applied > before.by_hand.applied
        is_hiding = counts.sites > before.sites or by_hand
        if counts.updates == before.updates:
            # If the module draws its own masks, they cannot be turned off, so the outputs cannot be
            # compared.
            is_own = counts.masks > before.masks and _mentions(type(modules[0])).own_dropout
            is_own |= by_hand and counts.by_hand.other_draws == before.by_hand.other_draws
            if alone and (is_own or counts.has_foreign_draw > before.has_foreign_draw):
                return True
            same_draws = (counts.masks, counts.coins) == (before.masks, before.coins)
            if same_draws and all(map(_is_close, outputs, expected)):
                return is_hiding
    if is_hiding and alone:
        raise RuntimeError(
            f"{name_in(runs.model, modules[0])} drops only in training mode, where it also "
            "computes something else. Move one of the two into a module of its own."
        )
    return None


def _needing_training(runs: Runs, candidates: list[nn.Module]) -> frozenset[type]:
    usual, classes = _try(runs, []), dict.fromkeys(map(type, candidates))
    together = _reveals(runs, candidates, usual)
    if together is not None or len(classes) == 1:
        return frozenset(classes if together else ())
    groups = {cls: [module for module in candidates if type(module) is cls] for cls in classes}
    return frozenset(cls for cls, own in groups.items() if _reveals(runs, own, usual))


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
