"""Small tools that lbd's layers, and the functions that take a model, have in common."""

import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import records_nothing
from lbd_kernels import torch_private

NARROW = (torch.bfloat16, torch.float16)
# The attribute in which a converted module maps its dropout calls to layers.
ROUTES = "_lbd_routes"


class PassingHook:
    """A forward pre-hook that is there only for a while, and must not travel with the model."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle gets ``{}.get`` instead, which as a hook leaves the arguments alone."""
        return operator.attrgetter("get"), ({},)


def kept_aside(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers at a module's calls that have no parameter, and so are not its children."""
    own = vars(module)
    return {name: own[name] for name in own[ROUTES].names if name in own} if ROUTES in own else {}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return ``model.modules()`` in another order, with those kept aside. It builds no names."""
    modules, seen = [model], {id(model)}
    for module in modules:
        children: Any = module._modules
        if ROUTES in module.__dict__:
            children = {**children, **kept_aside(module)}
        for child in children.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def check_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be one number, but got {type(value).__name__}. "
            "For a different value per feature, edit the layer's tensors after building it."
        )
    return float(value)


def check_count(name: str, value: Any, least: int = 1, cure: str = "Leave it out.") -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}. {cure}")
    return int(value)


def name_in(model: nn.Module, module: nn.Module) -> str:
    """Name a module for an error message."""
    path = next((name for name, other in model.named_modules() if other is module), "")
    return f"{type(module).__name__} {path!r}" if path else type(module).__name__


def refuse_narrowed(name: str, parameter: Tensor) -> None:
    raise TypeError(
        f"An lbd layer's {name} has been cast to {parameter.dtype}, which rounds its rates and "
        "keeps them from learning. Call .float() on lbd's layers, and cast a model with .to() "
        "rather than each parameter. Under FSDP2, call lbd.integrations.keep_float32(model) after "
        "fully_shard."
    )


def forgive_missing(keys: list[str], missing_keys: list[str]) -> bool:
    """Drop a layer's keys from ``missing`` if all are there, as with a plain model's checkpoint."""
    plain = all(key in missing_keys for key in keys)
    if plain:
        missing_keys[:] = [key for key in missing_keys if key not in keys]
    return plain


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether a hook, or a replaced forward, would miss a call or be shown other tensors."""
    for module in modules:
        own = module.__dict__
        if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return True
        hooks = own["_forward_hooks"]
        if "forward" in own or (
            hooks and not all(records_nothing(module, h) for h in hooks.values())
        ):
            return True
    return False


def must_be_called(modules: Iterable[nn.Module]) -> bool:
    """As :func:`is_watched`, but the hooks that torch runs for every module count too."""
    return is_watched(modules) or bool(torch_private.has_global_hooks())


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return [x for part in parts for x in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
