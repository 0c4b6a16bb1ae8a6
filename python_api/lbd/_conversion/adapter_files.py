"""Keeping the rates beside a saved adapter, and not inside it, where stock peft would meet them.

peft has no hook for that, so a converted model gets its own ``save_pretrained`` and
``load_adapter``. Pickled models name the two functions below.
"""

import functools
import os
from pathlib import Path
from typing import Any

from torch import nn

from lbd._conversion import records
from lbd._layers.bernoulli import BernoulliDropout

FILE = "lbd.pt"


def _layer_names(model: nn.Module) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {name for name, m in modules if getattr(m, "_origin", None) == "adapter"}


def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    stock, names = type(model).save_pretrained, _layer_names(model)
    if not names:  # The adapters have been merged.
        return stock(model, save_directory, *args, **kwargs)
    state = kwargs.get("state_dict") or model.state_dict()
    kwargs["state_dict"] = {k: x for k, x in state.items() if k.rpartition(".")[0] not in names}
    layers = records.gather(model, state)
    result = stock(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        records.write(layers, os.path.join(save_directory, FILE))
    return result


def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("model_id", "adapter_name"), args, strict=False)) | kwargs
    source = given.get("model_id") or given.get("peft_model_id") or os.devnull
    folder = Path(source, given.get("subfolder") or "")
    # peft saves its default adapter in the folder, and each other one in a folder of its own.
    places = [(folder / FILE, "default"), (folder.parent / FILE, folder.name)]
    found = {}
    for path, saved_name in [place for place in places if place[0].is_file()][:1]:
        for name, record in records.read(path, model).items():
            holder, _, adapter = name.rpartition(".")
            if record["origin"] == "adapter" and adapter == saved_name:
                found[f"{holder}.{given.get('adapter_name') or 'default'}"] = record
    result = type(model).load_adapter(model, *args, **kwargs)
    if found:
        records.apply(model, found, folder / FILE)
    return result


def keep_rates_apart(owner: nn.Module | None) -> None:
    for function in (save_pretrained, load_adapter):
        if hasattr(type(owner), function.__name__):
            vars(owner)[function.__name__] = functools.partial(function, owner)


def restore_methods(model: nn.Module) -> None:
    for module in model.modules():
        for function in (save_pretrained, load_adapter):
            if getattr(vars(module).get(function.__name__), "func", None) is function:
                del vars(module)[function.__name__]


def has_adapter_layers(model: nn.Module) -> bool:
    return any(isinstance(m, BernoulliDropout) and m._origin == "adapter" for m in model.modules())
