"""Keeping the rates when another library saves a model, or loads an adapter.

The config that is written has the learned rates, and ``lbd.pt`` beside it has each layer's. An
adapter's own file stays as peft would write it. No library has a hook for this, so a converted
model gets its own ``save_pretrained``.
"""

import inspect
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn

from lbd._common.sharding import whole
from lbd._conversion import recipes, settings
from lbd._conversion.tree import Tree
from lbd._formats import conversions
from lbd._formats.conversions import FILE, adapter_of


class Wrapped:
    """Stands in for one method of one model. Pickled models name this class."""

    wraps_a_method = True

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name = model, name

    @property
    def __wrapped__(self) -> Any:
        """The library's own method. diffusers' pipelines read its signature."""
        return MethodType(getattr(type(self.model), self.name), self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        given = call.arguments | call.kwargs
        place = given.get(next(iter(call.signature.parameters))) or os.devnull
        return (self._load if self.name == "load_adapter" else self._save)(Path(place), given, call)

    def _save(self, folder: Path, given: dict[str, Any], call: Any) -> Any:
        tree, state = Tree(self.model), given.get("state_dict")
        layers = {name: m for name, m in tree.modules.items() if isinstance(m, conversions.OURS)}
        apart = {name for name, m in layers.items() if getattr(m, "_origin", None) == "adapter"}

        def leave_out(module: Any, state: dict[str, Any], *_: Any) -> None:
            for key in [key for key in state if key.rpartition(".")[0] in apart]:
                del state[key]

        # Without a state, every rank of a sharded model is here to gather it.
        own = {} if state is not None else dict(self.model.named_parameters())
        values = state or {k: whole(x) for k, x in own.items() if k.rpartition(".")[0] in layers}
        writes = layers and given.get("is_main_process", True) and (state is None or len(state))
        contents = conversions.gather(self.model, values) if writes else None
        if contents is not None:
            conversions.encode(contents)  # It raises before the library has replaced any file.
        with ExitStack() as stack:
            rates = settings.rates_of(tree, values) if writes else {}
            for field, value in settings.plan(tree, rates, attributes=False)[0]:
                stack.callback(field.write, field.value)
                field.write(value)
            if apart:
                stack.enter_context(self.model.register_state_dict_post_hook(leave_out))
            if apart and state is not None:
                leave_out(self.model, state := dict(state))
                named = "state_dict" in call.arguments
                (call.arguments if named else call.arguments["kwargs"])["state_dict"] = state
            result = self.__wrapped__(*call.args, **call.kwargs)
        if contents is not None and folder.is_dir():
            self._write(contents, folder, given)
        return result

    def _write(self, contents: conversions.Contents, folder: Path, given: dict[str, Any]) -> None:
        """peft saves its default adapter in the folder, and each other one in a subfolder."""
        every = {adapter_of(name, r) for name, r in contents.layers.items()} - {None}
        chosen: Any = given.get("selected_adapters") or every
        if self.name == "save_lora_adapter":
            chosen = [given.get("adapter_name", "default")]
        places = {folder / name: [name] for name in chosen if (folder / name).is_dir()}
        if len(places) < len(chosen) or not (folder / "adapter_config.json").exists():
            places[folder] = chosen
        for place, names in places.items():
            layers = {
                n: r for n, r in contents.layers.items() if adapter_of(n, r) in (None, *names)
            }
            if layers:
                conversions.write(contents._replace(layers=layers), place / FILE)

    def _load(self, source: Path, given: dict[str, Any], call: Any) -> Any:
        folder, layers = source / (given.get("subfolder") or ""), {}
        places = [(folder / FILE, "default"), (folder.parent / FILE, folder.name)]
        for path, wanted in [place for place in places if place[0].is_file()][:1]:
            saved = conversions.read(path, self.model).layers
            names = {adapter_of(name, record) for name, record in saved.items()} - {None}
            wanted = names.pop() if len(names) == 1 and path.parent == folder else wanted
            own = given.get("adapter_name") or "default"
            layers = {
                f"{name.rpartition('.')[0]}.{own}": record
                for name, record in saved.items()
                if adapter_of(name, record) == wanted
            }
        result = self.__wrapped__(*call.args, **call.kwargs)
        if layers:
            conversions.apply(self.model, conversions.Contents(layers, {}), folder / FILE)
        return result


def wrap_methods(model: nn.Module) -> None:
    tree = Tree(model)
    for owner, name in [saver for recipe in recipes.ALL for saver in recipe.savers(tree)]:
        vars(owner).setdefault(name, Wrapped(owner, name))


def restore_methods(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if hasattr(value.func if type(value) is partial else type(value), "wraps_a_method"):
            del vars(module)[name]
