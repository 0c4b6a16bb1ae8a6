"""A file of all that lbd adds to a model: where its layers are, their options and their tensors.

It is ``torch.save({"format": 2, "layers": {name: record}})``. A record has the layer's ``kind``,
``origin``, ``options`` and own ``state``. One for an ``F.dropout`` call also has the source of the
call's ``rate``, to show that the model's code is the same. Format 1 is alike, but has only the four
kinds of stock dropout and variational layers, and no rates from a list.
"""

import io
import os
from typing import Any

import torch
from torch import nn

from lbd._common.files import check_arguments, write_whole
from lbd._common.sharding import is_sharded
from lbd._conversion import calls, finding, swap
from lbd._conversion.install import check_model, install_dropout, install_variational
from lbd._conversion.sites import FAMILIES, Site
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout, LearnableDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private

_FORMAT = 2
_DROPOUTS = {stock.__name__: stock for stock in (*swap.DROPOUTS, *FAMILIES)}
_VARIATIONAL = "variational"


def _unwrapped(model: nn.Module) -> nn.Module:
    """Take off DDP and torch.compile, whose names would not fit a plain model."""
    while (
        isinstance(model, nn.parallel.DistributedDataParallel)
        or torch_private.COMPILED_CHILD in model._modules
    ):
        model = next(model.children())
    return model


def _kind(module: nn.Module) -> str | None:
    if isinstance(module, VariationalLayer) or swap.variational_class(type(module)):
        return _VARIATIONAL
    if isinstance(module, LearnableDropPath) or swap.drop_path_rate(module) is not None:
        return LearnableDropPath.__name__
    if type(module) in FAMILIES:
        return type(module).__name__
    ours = (stock for stock, cls in swap.DROPOUTS.items() if isinstance(module, cls))
    stock = next(ours, type(module))
    return stock.__name__ if stock in swap.DROPOUTS else None


def _options(layer: Any) -> dict[str, Any]:
    if isinstance(layer, VariationalLayer):
        return {
            "threshold": layer.threshold,
            "init_log_sigma2": layer._init_log_sigma2,
            "group_sparsity": layer.group_sparsity,
            "prune_in_training": layer.prune_in_training,
        }
    learn = layer.keep_logit is not None
    return {
        "p": layer.p,
        **({} if isinstance(layer, LearnableDropPath) else {"num_features": layer.num_features}),
        "batch_dim": layer.batch_dim,
        "learn": learn,
        "prior": layer._prior if learn else None,
        **({"dim": layer.dim} if isinstance(layer, LearnableDropout) else {}),
    }


def _tensors(layer: nn.Module) -> dict[str, Any]:
    names = "keep_logit", "prior_logit", "feature_count", "log_sigma2"
    return {n: getattr(layer, n) for n in names if getattr(layer, n, None) is not None}


def _place(name: str) -> tuple[str, str, int | None]:
    """Return a call's module, its layer's attribute, and its index if its rates are in a list."""
    owner, _, attribute = name.rpartition(".")
    if not attribute.isdigit():
        return owner, attribute, None
    return *_place(owner)[:2], int(attribute)


def _rate_source(tree: Tree, name: str) -> str | None:
    path, attribute, index = _place(name)
    owner = tree.modules[path]
    for call in calls.dropout_calls(owner).get(attribute, ()):
        if call.obstacle or call.listed != (index is not None):
            return None
        return (
            call.rate if index is None or index < len(finding.rates_of(owner, call) or ()) else None
        )
    return None


def save_conversion(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write what lbd adds to a model: its layers' places, options and learned rates.

    Save the weights as you always have, with ``save_pretrained`` for instance, and this beside
    them. An existing file is replaced only once the new one is whole.
    """
    check_arguments("save_conversion", model, path)
    tree, records = Tree(_unwrapped(model)), {}
    for layer, (name, *_) in tree.names.items():
        if isinstance(layer, BernoulliDropout | VariationalLayer):
            tensors = _tensors(layer)
            if any(is_sharded(x) or x.is_meta for x in tensors.values()):
                raise ValueError(
                    f"save_conversion needs all of the rates of {name!r}, but they are sharded or "
                    "on the meta device. Load the model's full state into a plain copy first."
                )
            origin = getattr(layer, "_origin", None) or "module"
            records[name] = {
                "kind": _kind(layer),
                "origin": origin,
                "options": _options(layer),
                "state": {key: x.detach().cpu() for key, x in tensors.items()},
                **({"rate": _rate_source(tree, name)} if origin == "call" else {}),
            }
    if not records:
        raise ValueError(
            f"save_conversion found no lbd layer in this {type(model).__name__}. "
            "Pass the model that lbd.convert changed."
        )
    contents = io.BytesIO()
    torch.save({"format": _FORMAT, "layers": records}, contents)
    write_whole(path, contents.getbuffer())


def _read(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    with open(path, "rb") as file:
        try:
            contents = dict(torch.load(file, map_location="cpu", weights_only=True))
            version = contents["format"]
            records = dict(contents["layers"]) if version in (1, _FORMAT) else {}
        except Exception as error:  # zip and pickle each have errors of their own.
            raise ValueError(
                f"{path} is damaged, or did not come from lbd.save_conversion. Copy it again, or "
                "use load_state_dict for an ordinary checkpoint."
            ) from error
    if version not in (1, _FORMAT):
        raise ValueError(f"{path} has format {version!r}, which is new. Upgrade lbd-kernels.")
    return records


def _misfit(tree: Tree, name: str, record: dict[str, Any]) -> str | None:
    """Return why a record does not fit the model."""
    module = tree.modules.get(name)
    if module is None:
        if record["origin"] == "module" or _place(name)[0] not in tree.modules:
            return "there is no such module"
        if record["origin"] == "call" and _rate_source(tree, name) != record["rate"]:
            return f"its module has no such dropout call on {record['rate']}"
        return None
    if _kind(module) != record["kind"]:
        return f"that is a {type(module).__name__}"
    saved = record["state"].get("log_sigma2")
    if saved is not None and saved.shape != module.weight.shape:
        return f"its weight is not shaped {tuple(saved.shape)}"
    if isinstance(module, BernoulliDropout | VariationalLayer):
        own = _options(module)
        fixed = own.keys() - {"p", "threshold"}
        if different := [key for key in sorted(fixed) if own[key] != record["options"][key]]:
            return f"that is an lbd layer with another {different[0]}"
    return None


def load_conversion(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Convert a model in place as the saved one was, and give it that one's rates.

    If the file does not fit, the model is left as it was. The file runs no code.

    Args:
        model: The same architecture, with its weights loaded. It may be converted already.
        path: The file that :func:`save_conversion` wrote.

    Example:
        >>> import lbd, tempfile
        >>> trained, fresh = (nn.Sequential(nn.Linear(4, 2), nn.ReLU()) for _ in range(2))
        >>> _ = lbd.convert(trained, "learnable", insert={nn.ReLU: 0.25})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_conversion(trained, f"{folder}/lbd.pt")
        ...     load_conversion(fresh, f"{folder}/lbd.pt")
        >>> fresh[1].inserted_dropout.drop_prob
        tensor([0.2500])
    """
    check_arguments("load_conversion", model, path)
    check_model("load_conversion", model)
    model = _unwrapped(model)
    tree, records = Tree(model), _read(path)
    for name, record in records.items():
        if reason := _misfit(tree, name, record):
            raise ValueError(
                f"{path} does not fit this {type(model).__name__}: it has a layer at {name!r}, but "
                f"{reason}. Pass the architecture that it was saved from, unconverted."
            )
    ours = BernoulliDropout | VariationalLayer
    new = {n: r for n, r in records.items() if not isinstance(tree.modules.get(n), ours)}
    with swap.all_or_nothing(model), torch.no_grad():
        install_variational(
            tree, {n: r["options"] for n, r in new.items() if r["kind"] == _VARIATIONAL}
        )
        for name, record in new.items():
            if record["kind"] != _VARIATIONAL:
                options = record["options"]  # A learnable layer cannot be built turned off.
                site = Site(
                    name,
                    record["origin"],
                    _DROPOUTS[record["kind"]],
                    listed=_place(name)[2] is not None,
                )
                install_dropout(tree, site, {**options, "p": options["p"] or 0.5})
        for name, record in records.items():
            layer: Any = model.get_submodule(name)
            setting = "threshold" if record["kind"] == _VARIATIONAL else "p"
            setattr(layer, setting, record["options"][setting])
            for key, saved in record["state"].items():
                if key == "feature_count":
                    layer._set_width(saved)
                else:
                    getattr(layer, key).copy_(saved)
