"""Recording the part of one run that depends on the noise, so that it alone can be run again.

All else, such as the layers before the first dropout, enters the tape as constants. A run that a
tape cannot stand for gives none: one in which Python reads a noisy value, for instance.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lbd._layers.drop_path import _reach_of
from lbd._prediction.generators import Generators
from lbd._prediction.noise import NOISE
from lbd._prediction.operations import (
    Traits,
    is_drawing,
    replaced,
    storage_of,
    tensors_of,
    traits_of,
)
from lbd._prediction.runs import Runs
from lbd_kernels import torch_private

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# A tape keeps constants that a forward pass would free one by one, such as dequantised weights.
# They may take this much, or four times the largest noisy tensor.
_MOST_LATE_BYTES = 2**28
_MAYBE_VIEWS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "einsum"}


class Slot:
    """Stands for a tensor. A noisy one has no ``constant``, and a new value in each sample."""

    __slots__ = "constant", "dtype", "shape", "size", "version"

    def __init__(self, tensor: Tensor, is_constant: bool) -> None:
        self.constant = tensor if is_constant else None
        self.version = _version(tensor) if is_constant else 0
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.size = tensor.numel() * tensor.itemsize


@dataclass(slots=True)
class Step:
    function: Any
    args: Any  # With slots in place of tensors.
    kwargs: dict[str, Any]
    inputs: list[Slot]  # The noisy ones, each once.
    outputs: list[Slot]
    draws: bool
    autocast: tuple[str, torch.dtype, bool] | None
    # For reshape and its like, which copy or not by how their input lies in memory.
    is_view: bool = False
    is_written_through: bool = False  # A later step writes to the input or the output.
    last_reads: list[Slot] = field(default_factory=list)


@dataclass
class Tape:
    steps: list[Step]
    output: Slot
    constant_bytes: int

    def __post_init__(self) -> None:
        needed = {self.output}
        for step in reversed(self.steps):
            step.last_reads = [s for s in (*step.inputs, *step.outputs) if s not in needed]
            needed.update(step.inputs)


def own_copy(constant: Tensor) -> Tensor:
    """The step that gives each sample a tensor to write to."""
    return constant.clone()


def is_view(results: list[Tensor], inputs: Iterable[Any]) -> bool:
    return storage_of(results[0]) in map(storage_of, inputs)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


def _autocast(device: str) -> tuple[str, torch.dtype, bool] | None:
    if not torch.amp.is_autocast_available(device):
        return None
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def _runs_elsewhere(module: nn.Module) -> bool:
    """Whether calls happen out of a mode's sight, or its weights are there only during its call."""
    offloaded = "_hf_hook" in vars(module)
    parallel = isinstance(module, nn.DataParallel) and module.device_ids
    sharded = torch_private.has_process_group() and torch_private.is_fsdp_module(module)
    return bool(offloaded or parallel or sharded or isinstance(module, torch.jit.ScriptModule))


class Recorder:
    """A listener for one run."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._steps = runs, list[Step]()
        self.generators = Generators(runs)
        self._is_sound = not any(map(_runs_elsewhere, runs.modules))
        # By id, each tensor that the run has met, and its slot if it has one.
        self._met: dict[int, tuple[weakref.ref[Tensor], Slot | None]] = {}
        self._constants: dict[Any, list[Slot]] = {}  # The constants' slots, by their storage.
        self._reshapes: weakref.WeakKeyDictionary[Any, list[Step]] = weakref.WeakKeyDictionary()
        self._spoiled: set[Any] = set()  # The memory of constants that noise has been written to.
        self._blanks: list[Tensor] = []
        # The storages of the constants that were made after the first noise.
        self._late: weakref.WeakSet[Any] = weakref.WeakSet()
        self._late_bytes = self._largest = 0
        self._usual = {d: _autocast(d) for d in ("cpu", "cuda", "mps", "xpu")}

    def _is_given(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._runs.state.tensors:
            return True
        held = self._runs.copies.values(), _reach_of(self._runs.output)[1]
        return any(tensor is part for own in held for part in own)

    def _noisy_slot(self, tensor: Tensor) -> Slot | None:
        reference, slot = self._met.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor:
            # Code that no mode sees, such as an extension, may have made it from a noisy tensor.
            self._is_sound &= not self._steps or self._is_given(tensor)
            self._met[id(tensor)], slot = (weakref.ref(tensor), None), None
        if slot is not None and slot.constant is None:
            return slot
        if self._spoiled and storage_of(tensor) in self._spoiled:
            self._is_sound = False
        return None

    def _slot(self, tensor: Tensor) -> Slot:
        reference, slot = self._met[id(tensor)]
        if slot is None:
            storage = storage_of(tensor)
            if storage is not None and storage in self._late and storage not in self._constants:
                self._late_bytes += storage.nbytes()
                self._is_sound &= self._late_bytes <= max(_MOST_LATE_BYTES, 4 * self._largest)
            self._constants.setdefault(storage, []).append(slot := Slot(tensor, True))
            self._met[id(tensor)] = reference, slot
        return slot

    def _new_slot(self, tensor: Tensor) -> Slot:
        slot = Slot(tensor, False)
        self._largest = max(self._largest, slot.size)
        self._met[id(tensor)] = weakref.ref(tensor), slot
        return slot

    def _make_noisy(self, target: Tensor) -> None:
        """Noise is about to be written to a constant, as in ``h += branch(dropout(h))``."""
        slot = self._slot(target)
        self._is_sound &= self._constants[storage_of(target)] == [slot]
        self._is_sound &= slot.version == _version(target)
        slot.constant = target.clone()
        slot.version = _version(slot.constant)
        self._steps.append(Step(own_copy, (slot,), {}, [], [self._new_slot(target)], False, None))
        self._spoiled.add(storage_of(target))

    def __call__(self, function: Any, traits: Traits, args: Any, kwargs: Any, targets: Any) -> Any:
        if not self._is_sound:
            return function(*args, **kwargs)
        tensors = tensors_of((*args, *kwargs.values()) if kwargs else args)
        noisy = [slot for tensor in tensors if (slot := self._noisy_slot(tensor)) is not None]
        draws = traits.is_unknown or (function not in NOISE and is_drawing(traits, kwargs))
        if not (noisy or draws or function in NOISE):
            self._is_sound &= not any(storage_of(target) in self._constants for target in targets)
            result = function(*args, **kwargs)
            for tensor in tensors_of([result]):
                if not any(tensor is other for other in tensors):
                    self._met[id(tensor)] = weakref.ref(tensor), None
                if (
                    self._steps
                    and not is_view([tensor], tensors)
                    and storage_of(tensor) is not None
                ):
                    self._late.add(storage_of(tensor))
        elif torch.is_grad_enabled() or any(tensor.is_nested for tensor in tensors):
            self._is_sound, result = False, function(*args, **kwargs)
        else:
            for target in targets:
                if self._noisy_slot(target) is None:
                    self._make_noisy(target)
                    noisy.append(self._slot(target))
                storage = storage_of(target)
                for step in () if storage is None else self._reshapes.pop(storage, ()):
                    step.is_written_through = True
            result = self._record(function, args, kwargs, tensors, noisy, draws, bool(targets))
        if traits.name in _UNINITIALISED and self._steps:
            self._blanks.append(result)
        # An empty tensor that no torch call fills must be filled by an extension, unseen.
        if self._blanks:
            filled = {storage_of(target) for target in targets}
            self._blanks = [blank for blank in self._blanks if storage_of(blank) not in filled]
        return result

    def _record(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Tensor],
        noisy: list[Slot],
        draws: bool,
        writes: bool,
    ) -> Any:
        held = replaced(args, Tensor, self._slot), replaced(kwargs, Tensor, self._slot)
        result = function(*args, **kwargs)
        results = tensors_of([result])
        if not (results or writes) or any(tensor.is_nested for tensor in results):
            self._is_sound = False  # Such as item() or bool(), on which Python may branch.
        elif not (len(results) == 1 and self._is_constant_among(results[0], tensors)):
            device = (results or tensors)[0].device.type
            autocast = _autocast(device)
            changed = None if autocast == self._usual.get(device) else autocast
            outputs = [*map(self._new_slot, results)]
            step = Step(function, *held, [*dict.fromkeys(noisy)], outputs, draws, changed)
            self._steps.append(step)
            if traits_of(function).name in _MAYBE_VIEWS:
                step.is_view = is_view(results, tensors)
                for storage in {*map(storage_of, (*tensors, *results))} - {None}:
                    self._reshapes.setdefault(storage, []).append(step)
        return result

    def _is_constant_among(self, result: Tensor, tensors: list[Tensor]) -> bool:
        """Whether a call has handed back a constant, as ``weight.to(x)`` may."""
        return any(result is x for x in tensors) and self._slot(result).constant is not None

    def tape(self, output: Tensor) -> Tape | None:
        last = self._noisy_slot(output)
        constants: Any = [slot for own in self._constants.values() for slot in own]
        edited = any(slot.version != _version(slot.constant) for slot in constants)
        if last is None or not self._is_sound or edited or self._blanks:
            return None
        if self._runs.foreign_draw or self.generators.may_have_drawn():
            return None
        return Tape(self._steps, last, sum(slot.size for slot in constants))
