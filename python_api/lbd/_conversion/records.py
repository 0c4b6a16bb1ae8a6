"""A file of all that lbd adds to a model: where its layers are, their options and their tensors.

It is ``torch.save({"format": 2, "layers": {name: record}})``. A record has the layer's ``kind``,
``origin``, ``options`` and own ``state``. One for an ``F.dropout`` call also has the source of the
call's ``rate``, to show that the model's code is the same. One for a subclass has its ``class``,
and one for a layer that has been off has ``p_before_off``. Format 1 lacks those two and the
activation, and has only the four kinds of stock dropout and variational layers.
"""

import io
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lbd._common import files
from lbd._common.sharding import is_sharded
from lbd._conversion import calls, finding, swap
from lbd._conversion.install import install_dropout, install_variational
from lbd._conversion.sites import FAMILIES, Site
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import BernoulliDropout, LearnableDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import (
    TransposedVariationalLinear,
    VariationalLayer,
    VariationalLinear,
)

_FORMAT = 2
_DROPOUTS = {stock.__name__: stock for stock in (*swap.DROPOUTS, *FAMILIES)}
_VARIATIONAL = "variational"
_OURS = BernoulliDropout | VariationalLayer
_Path = str | os.PathLike[str]
Records = dict[str, dict[str, Any]]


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
    own = {"num_features": layer.num_features, "activation": layer.activation}
    return {
        "p": layer.p,
        **({} if isinstance(layer, LearnableDropPath) else own),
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


def _subclass_name(layer: nn.Module) -> str | None:
    """Return the name of a class that convert cannot make, such as ConcreteDropout."""
    cls = parametrize.type_before_parametrizations(layer)
    return None if cls in (*swap.STOCK, *FAMILIES, TransposedVariationalLinear) else cls.__name__


def gather(model: nn.Module, state: Mapping[str, Any]) -> Records:
    """``state`` may hold whole copies of the tensors of a sharded model."""
    tree, records = Tree(model), {}
    for layer, (name, *_) in tree.names.items():
        if isinstance(layer, _OURS):
            tensors = {key: state.get(join(name, key), x) for key, x in _tensors(layer).items()}
            if any(is_sharded(x) or x.is_meta for x in tensors.values()):
                raise ValueError(
                    f"save_conversion needs all of the rates of {name!r}, but they are sharded or "
                    "on the meta device. Load the model's full state into a plain copy first."
                )
            origin = getattr(layer, "_origin", None) or "module"
            extras = {
                "rate": _rate_source(tree, name) if origin == "call" else None,
                "class": _subclass_name(layer),
                "p_before_off": getattr(layer, "_p_before_off", None),
            }
            records[name] = {
                "kind": _kind(layer),
                "origin": origin,
                "options": _options(layer),
                # A copy, since torch.save would write all of a storage that a view is part of.
                "state": {key: x.detach().to("cpu", copy=True) for key, x in tensors.items()},
                **{key: value for key, value in extras.items() if value},
            }
    return records


def write(records: Records, path: _Path) -> None:
    contents = io.BytesIO()
    torch.save({"format": _FORMAT, "layers": records}, contents)
    files.write_whole(path, contents.getbuffer())


def _check(record: dict[str, Any]) -> None:
    """Raise unless a layer can be built from the record and take its tensors, using no memory."""
    kind, options, state = record["kind"], record["options"], record["state"]
    if record["origin"] not in ("module", "adapter", "call", "inserted"):
        raise ValueError(f"a layer's origin is {record['origin']!r}")
    layer: Any
    if kind == _VARIATIONAL:
        layer = VariationalLinear(1, 1, device="meta", **options)
        shapes = {"log_sigma2": state["log_sigma2"].shape}
    else:
        layer = swap.DROPOUTS.get(_DROPOUTS[kind], _DROPOUTS[kind])(
            **{**options, "p": record.get("p_before_off", 0.5)}, device="meta"
        )
        layer.p = options["p"]
        shapes = {key: x.shape for key, x in _tensors(layer).items()}
    unmatched = options.keys() ^ _options(layer).keys()
    if unmatched - {"activation"} or type(options.get("dim", 0)) is not int:
        raise ValueError(f"a layer's options are {options}")
    if {key: x.shape for key, x in state.items()} != shapes:
        raise ValueError("a layer's tensors do not match its options")
    for key, x in state.items():
        if type(x) is not Tensor or x.is_meta or x.untyped_storage().nbytes() < x.nbytes:
            raise ValueError(f"a layer's {key} lacks its data")
        if key == "feature_count":
            sound = x.dtype == torch.int64 and x >= 0
        else:  # A variance of 0 has a log of minus infinity.
            sound = (
                x.is_floating_point() and (x.clamp(min=0) if "sigma" in key else x).isfinite().all()
            )
        if not sound:
            raise ValueError(f"a layer's {key} is not a number that it could hold")


def read(path: _Path, model: nn.Module) -> Records:
    with open(path, "rb") as file:
        try:
            limit = files.size_limit(model.parameters()) + 2**16 * len([*model.modules()])
            contents = dict(files.unpack(files.read_at_most(file, limit)))
            version = contents["format"]
            known = type(version) is int and version in (1, _FORMAT)
            records = dict(contents["layers"]) if known else {}
            for name, record in records.items():
                if not isinstance(name, str):
                    raise ValueError(f"a layer's name is {name!r}")
                _check(record)
            if known and not records:
                raise ValueError("it has no layers")
        except Exception as error:  # zip, pickle and torch each have errors of their own.
            cure = "use load_state_dict for an ordinary checkpoint"
            raise files.damaged(path, "save_conversion", repr(error), cure) from error
    if not known:
        raise ValueError(f"{path} has format {version!r:.20}, which is new. Upgrade lbd-kernels.")
    return records


def _misfit(tree: Tree, name: str, record: dict[str, Any]) -> str | None:
    """Return why a record does not fit the model."""
    module, origin, kind = tree.modules.get(name), record["origin"], record["kind"]
    if module is None:
        absent = origin in ("module", "adapter") or kind == _VARIATIONAL
        if absent or _place(name)[0] not in tree.modules:
            return "there is no such module"
        if origin == "inserted" and name.rpartition(".")[2] != swap.INSERTED:
            return "there is no such module"
        if origin == "call" and (_rate_source(tree, name) or False) != record.get("rate"):
            return f"its module has no such dropout call on {record.get('rate')}"
        return None
    blank = origin == "adapter" and type(module) is nn.Identity
    if ("Dropout" if blank else _kind(module)) != kind:
        return f"that is a {type(module).__name__}"
    if "class" in record and (not isinstance(module, _OURS) or _subclass_name(module) is None):
        return f"that is a {type(module).__name__}, and not a {record['class']}"
    saved = record["state"].get("log_sigma2")
    if saved is not None and saved.shape != module.weight.shape:
        return f"its weight is not shaped {tuple(saved.shape)}"
    if isinstance(module, _OURS):
        own, options = _options(module), record["options"]
        fixed = own.keys() & options.keys() - {"p", "threshold"}
        if different := [key for key in sorted(fixed) if own[key] != options[key]]:
            return f"that is an lbd layer with another {different[0]}"
    return None


def apply(model: nn.Module, records: Records, path: _Path) -> None:
    """Convert the model by records that :func:`read` gave, or leave it as it was."""
    tree = Tree(model)
    for name, record in records.items():
        if reason := _misfit(tree, name, record):
            raise ValueError(
                f"{path} does not fit this {type(model).__name__}: it has a layer at {name!r}, but "
                f"{reason}. Pass the architecture that it was saved from, unconverted."
            )
    new = {n: r for n, r in records.items() if not isinstance(tree.modules.get(n), _OURS)}
    with swap.all_or_nothing(model), torch.no_grad():
        install_variational(
            tree, {n: r["options"] for n, r in new.items() if r["kind"] == _VARIATIONAL}
        )
        for name, record in new.items():
            if record["kind"] != _VARIATIONAL:
                kind, listed = _DROPOUTS[record["kind"]], _place(name)[2] is not None
                site = Site(name, record["origin"], kind, listed=listed)
                # A learnable layer cannot be built turned off.
                install_dropout(tree, site, {**record["options"], "p": 0.5})
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in records}
        for name, layer in layers.items():
            if any(x.is_meta for x in _tensors(layer).values()):
                raise ValueError(
                    f"{name!r} is on the meta device, which cannot hold its rates. "
                    "Load the model's weights first."
                )
        for name, layer in layers.items():  # Nothing can fail from here on.
            _fill(layer, records[name])


def _fill(layer: Any, record: dict[str, Any]) -> None:
    options = record["options"]
    if record["kind"] == _VARIATIONAL:
        layer.threshold = options["threshold"]
    else:
        layer.p = record.get("p_before_off", layer.p)
        layer.p = options["p"]
    for key, saved in record["state"].items():
        if key == "feature_count":
            layer._set_width(saved)
        else:
            getattr(layer, key).copy_(saved)
