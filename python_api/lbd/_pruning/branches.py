"""Code that a run has not shown, and the units that it could use."""

import dis
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in


class Branches:
    """Notes the labels that each module's own code holds: its own, and its children's results."""

    def __init__(self, model: nn.Module, labels_of: Callable[[Any], list[Tensor]]) -> None:
        self._model, self._labels_of = model, labels_of
        self._held: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self._doubts: dict[nn.Module, str] = {}
        self._stack = [model]
        self.used: set[int] = set()  # The ids of the model's tensors that some run has used.

    @contextmanager
    def watching(self) -> Iterator[None]:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            self._stack.append(module)
            self.hold([args, kwargs], 2)

        def leave(module: nn.Module, args: Any, outputs: Any) -> None:
            self.hold(outputs, 2)
            self._stack.pop()

        self._stack = [self._model]
        with ExitStack() as hooks:
            for m in self._model.modules():
                if not isinstance(m, torch.jit.ScriptModule):
                    hooks.enter_context(m.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(m.register_forward_hook(leave))
            yield

    def hold(self, value: Any, depth: int = 1) -> None:
        labels = self._labels_of(value)
        for module in self._stack[-depth:]:
            self._held[module] += labels

    def read_in_python(self, caller: FrameType) -> None:
        """The running module has turned a tensor into a number. A test that only raises is safe."""
        later = [i.opname for i in dis.Bytecode(caller.f_code) if i.offset >= caller.f_lasti]
        turns = [op for op in later if "JUMP" in op or "RETURN" in op or "RAISE" in op]
        if turns[1:2] != ["RAISE_VARARGS"] or "_IF_" not in turns[0]:
            where = name_in(self._model, self._stack[-1])
            self._doubts.setdefault(self._stack[-1], f"{where} may branch on a tensor's value")

    def pins(self) -> Iterator[tuple[Tensor, str]]:
        """Yield the labels that must stay because of code that has not run, and the reason.

        A tensor that no run has used may be used by any module above it.
        """
        for path, module in self._model.named_modules():
            ours = hasattr(type(module), "_rate_name")  # eval() uses none of lbd's own tensors.
            for name, x in (*module._parameters.items(), *module._buffers.items()):
                if x is None or id(x) in self.used or (ours and name != "weight"):
                    continue
                if x.is_floating_point() and x.numel() > 1:
                    parts = [*filter(None, path.split(".")), name]
                    why = f"no example used {'.'.join(parts)!r}, and its branch may need them"
                    for depth in range(len(parts)):
                        above = self._model.get_submodule(".".join(parts[:depth]))
                        if type(above) is not nn.Sequential:
                            self._doubts.setdefault(above, why)
        for module, why in self._doubts.items():
            yield from ((labels, why) for labels in self._held[module])


def attributes_read(module: nn.Module) -> set[str]:
    """Return the attributes that a module's forward, or a method that it names, may read."""
    found: set[str] = set()
    todo, seen = [getattr(module.forward, "__func__", None)], set[object]()
    while todo:
        code: Any = todo.pop()
        if isinstance(code, FunctionType) and code not in seen:
            seen.add(code)
            todo += [code.__code__, getattr(code, "__wrapped__", None)]
        elif isinstance(code, CodeType):
            for step, after in itertools.pairwise(dis.get_instructions(code)):
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    if after.argval not in ("device", "dtype"):
                        found.add(step.argval)
                    todo += [vars(module).get(step.argval), getattr(type(module), step.argval, 0)]
            todo += code.co_consts
    return found
