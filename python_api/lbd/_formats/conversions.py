"""A file of all that lbd adds to a model: where its layers are, their options and their tensors.

It is ``torch.save({"format": 3, "layers": {name: record}, "stock": {name: rate}})``. A record has
the layer's ``kind``, its recipe's ``origin``, its ``options`` and its own ``state``. One for a call
has the number of such ``calls`` in its class, to show that its name still means the same call. One
for a subclass has its ``class``, and one for a layer that has been off has ``p_before_off``.
"stock" has the rates of the dropout layers that were not converted, which a config may have moved.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lbd._common import files
from lbd._common.sharding import is_sharded
from lbd._conversion import edits, recipes
from lbd._conversion.recipes.torch_nn import DROPOUTS, INSERTED
from lbd._conversion.routes import calls_of
from lbd._conversion.sites import FAMILIES, Site
from lbd._conversion.tree import Tree, join, place_of
from lbd._formats import upgrades
from lbd._layers.bernoulli import BernoulliDropout, LearnableDropout
from lbd._layers.calls import AtCall
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import VariationalLayer, VariationalLinear

FILE = "lbd.pt"
OURS = BernoulliDropout | VariationalLayer
_FORMAT = 3
_KINDS = {cls.__name__: cls for cls in (*DROPOUTS, *FAMILIES)} | {"variational": VariationalLayer}
_Path = str | os.PathLike[str]


class Contents(NamedTuple):
    layers: dict[str, dict[str, Any]]
    stock: dict[str, float]


def adapter_of(name: str, record: Mapping[str, Any]) -> Any:
    return name.rpartition(".")[2] if record["origin"] == "adapter" else None


def _kind(layer: nn.Module) -> str:
    return next((name for name, cls in reversed(_KINDS.items()) if isinstance(layer, cls)), "")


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


def _calls_like(tree: Tree, name: str) -> int:
    path, attribute, _ = place_of(name)
    return sum(other[:7] == attribute[:7] for other in calls_of(type(tree.modules[path])))


def foreign_class(layer: nn.Module) -> str | None:
    """Return the name of a class that convert cannot make, such as ConcreteDropout."""
    cls = parametrize.type_before_parametrizations(layer)
    return None if cls.__module__.startswith("lbd._layers.") else cls.__name__


def gather(model: nn.Module, state: Mapping[str, Any]) -> Contents:
    """``state`` may hold whole copies of the tensors of a sharded model."""
    tree, records = Tree(model), {}
    for layer, (name, *_) in tree.names.items():
        if isinstance(layer, OURS):
            tensors = {key: state.get(join(name, key), x) for key, x in _tensors(layer).items()}
            if any(is_sharded(x) or x.is_meta for x in tensors.values()):
                raise ValueError(
                    f"lbd needs all of the rates of {name!r} to save them, but they are sharded or "
                    "on the meta device. Load the model's full state into a plain copy first."
                )
            extras = {
                "calls": isinstance(layer, AtCall) and _calls_like(tree, name),
                "class": foreign_class(layer),
                "p_before_off": getattr(layer, "_p_before_off", None),
            }
            records[name] = {
                "kind": _kind(layer),
                "origin": getattr(layer, "_origin", None) or "module",
                "options": _options(layer),
                # A copy, since torch.save would write all of a storage that a view is part of.
                "state": {key: x.detach().to("cpu", copy=True) for key, x in tensors.items()},
                **{key: value for key, value in extras.items() if value},
            }
    stock: Any = {name: m for name, m in tree.modules.items() if type(m) in DROPOUTS}
    return Contents(records, {name: float(m.p) for name, m in stock.items()})


def encode(contents: Contents) -> bytes:
    """Return a file's bytes, which are known to load."""
    packed = files.pack({"format": _FORMAT, **contents._asdict()})
    try:
        _checked(files.unpack(packed))
    except Exception as error:  # pickle and torch each have errors of their own.
        raise files.unloadable("load_conversion", error) from error
    return packed


def write(contents: Contents, path: _Path) -> None:
    files.write_whole(path, encode(contents))


def _check(record: dict[str, Any]) -> None:
    """Raise unless a layer can be built from the record and take its tensors, using no memory."""
    kind, options, state = record["kind"], record["options"], record["state"]
    if record["origin"] not in ("module", "adapter", "call", "inserted"):
        raise ValueError(f"a layer's origin is {record['origin']!r}")
    layer: Any
    if kind == "variational":
        layer = VariationalLinear(1, 1, device="meta", **options)
        shapes = {"log_sigma2": state["log_sigma2"].shape}
    else:
        layer = DROPOUTS.get(_KINDS[kind], _KINDS[kind])(
            **{**options, "p": record.get("p_before_off", 0.5)}, device="meta"
        )
        layer.p = options["p"]
        shapes = {key: x.shape for key, x in _tensors(layer).items()}
    if options.keys() != _options(layer).keys() or type(options.get("dim", 0)) is not int:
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


def _checked(saved: Mapping[str, Any]) -> Contents:
    contents = Contents(dict(saved["layers"]), dict(saved["stock"]))
    if not contents.layers or {*map(type, contents.layers)} != {str}:
        raise ValueError("its layers lack names")
    if not all(type(p) is float and 0 <= p <= 1 for p in contents.stock.values()):
        raise ValueError("a stock layer's rate is not a chance")
    for record in contents.layers.values():
        _check(record)
    return contents


def read(path: _Path, model: nn.Module) -> Contents:
    with open(path, "rb") as file:
        try:
            limit = files.size_limit(model.parameters()) + 2**16 * len([*model.modules()])
            saved = upgrades.conversion(dict(files.unpack(files.read_at_most(file, limit))))
            if type(version := saved["format"]) is int and version == _FORMAT:
                return _checked(saved)
        except Exception as error:  # zip, pickle and torch each have errors of their own.
            cure = "use load_state_dict for an ordinary checkpoint"
            raise files.damaged(path, "save_conversion", repr(error), cure) from error
    raise ValueError(f"{path} has format {version!r:.20}, which is new. Upgrade lbd-kernels.")


def _misfit(tree: Tree, name: str, site: Site | None, record: dict[str, Any]) -> str | None:
    """Return why a record does not fit the model."""
    module: Any = tree.modules.get(name)
    if site is None and module is None:
        return "there is no such module or call"
    if site is not None and site.obstacle and (module is not None or site.kind is nn.Module):
        return site.obstacle
    kind = _KINDS.get(_kind(module)) if isinstance(module, OURS) else site and site.kind
    if kind is not _KINDS[record["kind"]]:
        return f"that is a {'different call' if module is None else type(module).__name__}"
    if "calls" in record and record["calls"] != _calls_like(tree, name):
        return "its module's code has other dropout calls now"
    if "class" in record and (not isinstance(module, OURS) or foreign_class(module) is None):
        return f"that is a {type(module).__name__}, and not a {record['class']}"
    saved = record["state"].get("log_sigma2")
    if saved is not None and saved.shape != module.weight.shape:
        return f"its weight is not shaped {tuple(saved.shape)}"
    if isinstance(module, OURS):
        own, options = _options(module), record["options"]
        fixed = own.keys() & options.keys() - {"p", "prior", "threshold"}
        if different := [key for key in sorted(fixed) if own[key] != options[key]]:
            return f"that is an lbd layer with another {different[0]}"
    return None


def _for_adapters(layers: dict[str, Any], sites: Mapping[str, Site]) -> dict[str, Any]:
    """Leave out the saved adapters that the model lacks.

    If the file and the model have one adapter each, the two match whatever their names.
    """
    saved = {adapter_of(name, record) for name, record in layers.items()} - {None}
    own = {n.rpartition(".")[2] for n, site in sites.items() if site.recipe.origin == "adapter"}
    if saved & own:
        return {n: r for n, r in layers.items() if adapter_of(n, r) in (None, *own)}
    if len(saved) == len(own) == 1:
        return {
            f"{n.rpartition('.')[0]}.{min(own)}" if adapter_of(n, r) else n: r
            for n, r in layers.items()
        }
    return layers


def apply(model: nn.Module, contents: Contents, path: _Path) -> None:
    """Convert the model by what :func:`read` gave, or leave it as it was."""
    tree = Tree(model)
    every = *recipes.DROPOUT, recipes.VARIATIONAL
    sites = {site.name: site for site in recipes.find(tree, every)}
    records = _for_adapters(contents.layers, sites)
    for name, record in records.items():
        owner, _, last = name.rpartition(".")
        if (record["origin"], last) == ("inserted", INSERTED) and owner in tree.modules:
            sites.setdefault(name, Site(name, recipes.INSERTED, _KINDS[record["kind"]], 0.0))
        if reason := _misfit(tree, name, sites.get(name), record):
            raise ValueError(
                f"{path} does not fit this {type(model).__name__}: it has a layer at {name!r}, but "
                f"{reason}. Pass the architecture that it was saved from, unconverted."
            )
    with edits.all_or_nothing(model), torch.no_grad():
        layers: dict[str, Any] = {name: tree.modules.get(name) for name in records}
        for name, record in records.items():
            if not isinstance(layers[name], OURS):
                # A learnable layer cannot be built turned off.
                options = record["options"] | ({"p": 0.5} if "p" in record["options"] else {})
                layers[name] = sites[name].install(tree, options)
            if any(x.is_meta for x in _tensors(layers[name]).values()):
                raise ValueError(
                    f"{name!r} is on the meta device, which cannot hold its rates. "
                    "Load the model's weights first."
                )
        for name, layer in layers.items():  # Nothing can fail from here on.
            _fill(layer, records[name])
        for name, p in contents.stock.items():
            if p and type(tree.modules.get(name)) in DROPOUTS:
                tree.modules[name].p = p  # type: ignore[assignment]
        recipes.finish(model)
        # The rates set above are not the user's edits, so they must not restart a learned rate.
        for name, layer in layers.items():
            if isinstance(layer, AtCall):
                layer._given = layer._kept_rate(tree.modules[place_of(name)[0]]) or layer._given


def _fill(layer: Any, record: dict[str, Any]) -> None:
    options = record["options"]
    if record["kind"] == "variational":
        layer.threshold = options["threshold"]
    else:
        layer.p = record.get("p_before_off", layer.p)
        layer.p = options["p"]
        if options["learn"]:
            layer._prior = options["prior"]
    for key, saved in record["state"].items():
        if key == "feature_count":
            layer._set_width(saved)
        else:
            getattr(layer, key).copy_(saved)
