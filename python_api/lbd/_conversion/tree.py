"""A model's modules by name, and the patterns that select them."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lbd._common.libraries import execution_device
from lbd._common.modules import kept_aside

Selector = str | type[nn.Module]
T = TypeVar("T")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def place_of(name: str) -> tuple[str, str, int | None]:
    """Return a call's module, its layer's attribute, and its index if its rates are in a list."""
    path, _, last = name.rpartition(".")
    return (*place_of(path)[:2], int(last)) if last.isdigit() else (path, last, None)


def _regex(pattern: str) -> re.Pattern[str]:
    """Match a name with a dot in front: ``*`` stays within one of its parts, ``**`` spans any."""
    parts = [
        r"(\.[^.]+)*" if part == "**" else r"\." + "[^.]*".join(map(re.escape, part.split("*")))
        for part in pattern.split(".")
    ]
    return re.compile("".join(parts))


def selectors(option: str, value: Any) -> list[Selector]:
    many = isinstance(value, Iterable) and not isinstance(value, str | nn.Module)
    found = list(value) if many else [value]
    for one in found:
        if not isinstance(one, str) and not (isinstance(one, type) and issubclass(one, nn.Module)):
            raise TypeError(
                f"{option} selects modules by name or by class, but got {one!r}. "
                'Pass a name such as "encoder.layers.*", or a class such as nn.ReLU.'
            )
    return found


class Tree:
    """The modules of a model, under every name that reaches them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self.modules[name] = module
            for attribute, held in kept_aside(module).items():
                self.modules.update(held.named_modules(prefix=join(name, attribute)))
        self._devices: dict[nn.Module, torch.device | None] = {}
        self.names: dict[nn.Module, list[str]] = {}
        for name, module in self.modules.items():
            self.names.setdefault(module, []).append(name)

    @functools.cached_property
    def holders(self) -> dict[nn.Parameter, list[nn.Module]]:
        """The modules that hold each parameter."""
        found: dict[nn.Parameter, list[nn.Module]] = {}
        for module in self.names:
            for parameter in module.parameters(recurse=False):
                found.setdefault(parameter, []).append(module)
        return found

    def aliases(self, name: str) -> list[str]:
        """Return all names of a module, or of one that is yet to be added."""
        if name in self.modules:
            return self.names[self.modules[name]]
        parent, _, last = name.rpartition(".")
        return [join(alias, last) for alias in self.aliases(parent)]

    def ancestors(self, name: str) -> list[nn.Module]:
        """Return the modules above a name, nearest first."""
        parts = name.split(".") if name else []
        paths = [".".join(parts[:i]) for i in reversed(range(len(parts)))]
        return [self.modules[path] for path in paths if path in self.modules]

    def device(self, name: str) -> torch.device | None:
        """Return the device of the parameters nearest to a name."""
        for module in self.ancestors(name):
            if module not in self._devices:
                device = next((p.device for p in module.parameters()), None)
                offloaded = (
                    device is not None and device.type == "meta" and execution_device(module)
                )
                self._devices[module] = offloaded or device
            if self._devices[module] is not None:
                return self._devices[module]
        return None

    def default_batch_dim(self, name: str) -> int:
        """Return 1 within torch's own sequence-first layers, and otherwise 0."""
        for module in self.ancestors(name):
            if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder) and module.layers:
                module = module.layers[0]
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module = module.self_attn
            if isinstance(module, nn.Transformer | nn.MultiheadAttention | nn.RNNBase):
                return 0 if module.batch_first else 1
        return 0

    def matching(self, option: str, selector: Selector, future: Iterable[str] = ()) -> list[str]:
        """Return the names, among the modules' and the ``future`` ones, that a selector matches."""
        if isinstance(selector, str):
            names = {**self.modules, **{a: None for name in future for a in self.aliases(name)}}
            regex = _regex(selector)
            found = [
                name for name in names if regex.fullmatch(f".{name}") and (name or not selector)
            ]
        else:
            found = [name for name, module in self.modules.items() if isinstance(module, selector)]
        if not found:
            raise ValueError(
                f"{option} has {selector!r}, which matches no module. Use names from "
                'model.named_modules(), where "*" matches within one part and "**" spans several.'
            )
        return found

    def assign(self, option: str, values: Mapping[Any, T], names: list[str]) -> dict[str, T]:
        """Give each name the value of the last selector that matches it or a module above it."""
        found = {}
        for selector in selectors(option, values):
            roots = set(self.matching(option, selector, names))
            for name in names:
                paths = (alias.split(".") for alias in self.aliases(name))
                if any(".".join(p[:i]) in roots for p in paths for i in range(len(p) + 1)):
                    found[name] = values[selector]
        return found
