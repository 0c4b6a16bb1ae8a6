"""The compact saved form: a pruned model's ``state_dict``, compressed.

The file is gzip around ``torch.save({"format": 2, "state_dict": ..., "numbers": ...})``. A run of
zeros compresses to a few bytes, so its size follows the number of weights that are left. "numbers"
has each module's attributes that are counts, such as ``num_heads``.
"""

import gzip
import io
import os
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common import files
from lbd._common.libraries import size_caches_lazily
from lbd._formats import upgrades
from lbd._pruning import surgery, widths
from lbd._pruning.inputs import is_gathering
from lbd._pruning.stock import require_stock, stock_copy
from lbd._pruning.surgery import is_product

_FORMAT = 2
_HINT = " Note that prune returns a pair: small, report = lbd.prune(model)."


def save_pruned(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model from :func:`prune` to a file in which its zeros take almost no room.

    Nothing is rounded. An existing file is replaced only once the new one is whole, and is known
    to load.
    """
    files.check_arguments("save_pruned", model, path, _HINT)
    require_stock("save_pruned", model)
    if any(map(is_gathering, model.modules())):
        raise ValueError(
            "save_pruned cannot save a model from skip_unused_inputs. Save the one that "
            "lbd.prune returned, and call skip_unused_inputs after loading it."
        )
    numbers = {name: own for name, m in model.named_modules() if (own := widths.stored(m))}
    packed = files.pack({"format": _FORMAT, "state_dict": model.state_dict(), "numbers": numbers})
    try:
        _parse(io.BytesIO(packed), model)
    except Exception as error:  # zip, pickle and torch each have errors of their own.
        raise files.unloadable("load_pruned", error) from error
    files.write_whole(path, gzip.compress(packed, compresslevel=6, mtime=0))


def _check(state: dict[str, Any], model: nn.Module) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, saved in state.items():
        own, bias = parameters.get(name), state.get(name.removesuffix("weight") + "bias")
        if own is None or own.layout != torch.strided:
            continue
        if saved.is_meta or saved.is_floating_point() != own.is_floating_point():
            raise ValueError(f"{name} has no numbers of the right type")
        if saved.numel() <= own.numel() and saved.isnan().any():
            raise ValueError(f"{name} has NaN")
        layer = model.get_submodule(name.rpartition(".")[0])
        plain = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if plain and bias is not None and bias.shape != saved.shape[:1]:
            raise ValueError(f"{name} and its bias differ in width")


def _parse(file: io.BufferedIOBase, model: nn.Module) -> dict[str, Any]:
    limit = files.size_limit(model.state_dict().values())
    contents = upgrades.pruned_model(dict(files.unpack(files.read_at_most(file, limit))))
    if type(contents["format"]) is int and contents["format"] == _FORMAT:
        _check(contents["state_dict"], model)
        counts = [n for own in contents["numbers"].values() for n in own.values()]
        if not all(type(n) is int and n >= 0 for n in counts):
            raise ValueError("a width is not a count")
    return contents


def _read(path: str | os.PathLike[str], model: nn.Module) -> tuple[dict[str, Any], Any]:
    with gzip.open(path) as file:
        try:
            contents = _parse(file, model)
        except Exception as error:  # gzip, zip and pickle each have errors of their own.
            cure = "use torch.load for an ordinary checkpoint"
            raise files.damaged(path, "save_pruned", repr(error), cure) from error
    if type(version := contents["format"]) is not int or version != _FORMAT:
        raise ValueError(f"{path} has format {version!r:.20}, which is new. Upgrade lbd-kernels.")
    return contents["state_dict"], contents["numbers"]


def _narrow_to(model: nn.Module, state: dict[str, Any]) -> None:
    """Make the changes of shape that pruning may have made. Loading reports any other."""
    for prefix, module in model.named_modules():
        for name, own in [*module._parameters.items(), *module._buffers.items()]:
            saved = state.get(f"{prefix}.{name}" if prefix else name)
            if not isinstance(saved, Tensor):
                continue
            if own is None:
                fits = name == "bias" and is_product(module) and saved.dim() == 1
            else:
                is_weight = is_product(module) and saved.shape[2:] == own.shape[2:]
                smaller = saved.shape != own.shape and all(map(int.__le__, saved.shape, own.shape))
                fits = (is_weight or own.numel() in own.shape) and saved.dim() == own.dim()
                fits = fits and smaller
            if fits:
                surgery.replace(module, name, saved)


def _place(model: nn.Module, state: dict[str, Any], homes: dict[str, torch.device]) -> None:
    """Move each saved tensor to its device. Those that were one parameter become one again."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    placed: dict[object, Tensor] = {}
    for name, saved in list(state.items()):  # The list keeps each address in use.
        if isinstance(saved, Tensor) and name in homes and saved.layout == torch.strided:
            key = saved.data_ptr(), saved.shape, saved.stride(), saved.dtype, name in parameters
            if key not in placed:
                moved = saved if homes[name].type == "meta" else saved.to(homes[name])
                placed[key] = nn.Parameter(moved, False) if name in parameters else moved
            state[name] = placed[key]


def load_pruned(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Return the model that :func:`save_pruned` wrote, in ``eval()``. The file runs no code.

    Args:
        model: The architecture at its full width, with variational or stock layers, trained or
            not. It is copied, and gives the devices and whatever a ``state_dict`` lacks.
        path: The file, which gives the widths, the values and their dtypes.

    Example:
        >>> import lbd, tempfile
        >>> def build():
        ...     return nn.Sequential(lbd.VariationalLinear(8, 4), nn.ReLU(), nn.Linear(4, 2))
        >>> small, _ = lbd.prune(build())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_pruned(small, f"{folder}/model.pt.gz")
        ...     loaded = load_pruned(build(), f"{folder}/model.pt.gz")
        >>> torch.equal(loaded[0].weight, small[0].weight)
        True
    """
    files.check_arguments("load_pruned", model, path, _HINT)
    with torch.inference_mode(False):
        state, numbers = _read(path, model)
        small = stock_copy(model)
        homes = {n: x.device for n, x in small.state_dict().items() if isinstance(x, Tensor)}
        for name in [name for name in homes if name.endswith("weight")]:  # Pruning can add a bias.
            homes.setdefault(name.removesuffix("weight") + "bias", homes[name])
        _narrow_to(small, state)
        _place(small, state, homes)
        try:
            small.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(
                f"{path} was not pruned from this {type(model).__name__}. Pass the architecture "
                f"that it was, at its full width. {error}"
            ) from error
        for name, module in small.named_modules():
            for attribute in widths.stored(module).keys() & numbers.get(name, {}).keys():
                setattr(module, attribute, numbers[name][attribute])
    size_caches_lazily(small)
    return small
