"""The numbers from which a model's own code takes its drop rates, for ``revert`` to write to."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lbd._common.libraries import adapter_dropouts, adapter_owner, is_config, is_pretrained
from lbd._conversion import bytecode, calls
from lbd._conversion.sites import dropout_sites
from lbd._conversion.swap import mean_rate
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import BernoulliDropout


@dataclasses.dataclass(frozen=True)
class _Use:
    """A site's rate is ``factor`` times an attribute of ``holder``, or an entry of that."""

    site: str
    title: str
    holder: Any
    attribute: str
    before: float  # The site's rate by the present value.
    index: int | None = None
    factor: float = 1.0


@dataclasses.dataclass(frozen=True)
class Setting:
    use: _Use
    value: float

    def write(self) -> None:
        holder, attribute, index = self.use.holder, self.use.attribute, self.use.index
        value: Any = self.value
        if index is not None:  # A new list: the old one may be the caller's.
            old = getattr(holder, attribute)
            value = type(old)(self.value if i == index else p for i, p in enumerate(old))
        setattr(holder, attribute, value)


def _can_set(holder: object, attribute: str) -> bool:
    frozen = getattr(getattr(holder, "__dataclass_params__", None), "frozen", False)
    computed = isinstance(getattr(type(holder), attribute, None), property)
    return hasattr(holder, "__dict__") and not (frozen or computed or isinstance(holder, tuple))


def _call_uses(name: str, module: nn.Module) -> Iterator[_Use]:
    for attribute in sorted(calls.routed(module)):
        call = calls.dropout_calls(module)[attribute][0]
        root, *path = call.rate.removeprefix("float(").removesuffix(")").split(".")
        if root != bytecode.self_name(call.method.body) or not path:
            continue
        holder: Any = module
        for part in path[:-1]:
            holder = getattr(holder, part)
        if _can_set(holder, path[-1]) and not isinstance(holder, BernoulliDropout):
            site, title = join(name, attribute), join(name, ".".join(path))
            value = getattr(holder, path[-1])
            if not call.listed:
                yield _Use(site, title, holder, path[-1], value)
            for i, rate in enumerate(value if call.listed else ()):
                yield _Use(f"{site}.{i}", f"{title}[{i}]", holder, path[-1], rate, i)


def _may_be_rate(value: object) -> bool:
    is_number = isinstance(value, float | int) and not isinstance(value, bool)
    return value is None or (is_number and 0 <= value < 1)  # type: ignore[operator]


def _rate_fields(config: Any, title: str = "config") -> Iterator[tuple[str, Any, str]]:
    for key, value in vars(config).items():
        if is_config(value):
            yield from _rate_fields(value, f"{title}.{key}")
        elif "drop" in key and "layerdrop" not in key and _may_be_rate(value):
            yield f"{title}.{key}", config, key


def _rates_with(model: Any, values: list[Any]) -> dict[str, float]:
    """Build the model anew, without memory, with these values in its config's rates."""
    config = copy.deepcopy(model.config)
    for (_, holder, key), value in zip(list(_rate_fields(config)), values, strict=True):
        setattr(holder, key, value)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        twin = calls.stock_class(model)(config)
    return {site.name: site.p for site in dropout_sites(Tree(twin), {})}


def _config_uses(name: str, model: Any) -> Iterator[_Use]:
    """Find which config field sets which rate, by building the model twice.

    In the second build each field is scaled by a different factor, so a rate's change shows its
    field.
    """
    fields = list(_rate_fields(model.config))
    growths = [1.5 + i / len(fields) for i in range(len(fields))]
    present = _rates_with(model, [getattr(holder, key) for _, holder, key in fields])
    first = _rates_with(model, [0.125] * len(fields))
    second = _rates_with(model, [0.125 * growth for growth in growths])
    for site, rate in first.items():
        for (title, holder, key), growth in zip(fields, growths, strict=True):
            if rate and math.isclose(second.get(site, 0) / rate, growth, rel_tol=1e-4):
                place = join(name, site), join(name, title), holder, key
                yield _Use(*place, present.get(site, 0), factor=rate / 0.125)


def _adapter_uses(name: str, module: nn.Module, owner: Any) -> Iterator[_Use]:
    for attribute, adapter, _ in adapter_dropouts(module):
        config = owner.peft_config[adapter]
        if hasattr(config, attribute):
            title = f"peft_config[{adapter!r}].{attribute}"
            site = join(name, f"{attribute}.{adapter}")
            yield _Use(site, title, config, attribute, getattr(config, attribute))


def _published_uses(tree: Tree, layers: dict[str, Any]) -> Iterator[_Use]:
    """Return the uses of the config fields that ``save_pretrained`` writes."""
    owner = adapter_owner(tree.modules[""])
    for module, (name, *_) in tree.names.items():
        if owner is not None:
            yield from _adapter_uses(name, module, owner)
        inside = [m for site, m in layers.items() if site.startswith(join(name, ""))]
        outermost = is_pretrained(module) and not any(map(is_pretrained, tree.ancestors(name)))
        if outermost and any(layer._origin != "adapter" for layer in inside):
            try:
                yield from _config_uses(name, module)
            except Exception as error:  # The model's own code, which may raise anything.
                warnings.warn(
                    f"revert could not write the rates into the config: {type(module).__name__}"
                    f"(config) raised {error!r:.200}. Set them yourself, from the report.",
                    stacklevel=4,
                )


def _is_idle(layer: BernoulliDropout) -> bool:
    return layer.keep_logit is not None and layer.num_features is None and not layer._has_run()


def _differ(uses: list[_Use], layers: dict[str, Any]) -> bool:
    return not all(math.isclose(u.before, mean_rate(layers[u.site]), rel_tol=1e-5) for u in uses)


def _is_none(use: _Use) -> bool:
    return getattr(use.holder, use.attribute) is None


def _settle(uses: list[_Use], layers: dict[str, Any]) -> tuple[Setting, str]:
    """Return the value that gives the sites their mean rate, and a note of it."""
    uses = [use for use in uses if not _is_idle(layers[use.site])] or uses
    rates = [mean_rate(layers[use.site]) for use in uses]
    value = float(f"{min(sum(rates) / sum(use.factor for use in uses), 1):.6g}")
    spread = f", for {len(uses)} sites from {min(rates):.3g} to {max(rates):.3g}" * (len(uses) > 1)
    return Setting(uses[0], value), f"Set {uses[0].title} to {value:.3g}{spread}."


def plan_settings(model: nn.Module) -> tuple[list[Setting], list[str]]:
    """Return what to write once the layers are gone, and the notes for the report."""
    tree = Tree(model)
    layers = {name: m for name, m in tree.modules.items() if isinstance(m, BernoulliDropout)}
    in_code = [use for m, (name, *_) in tree.names.items() for use in _call_uses(name, m)]
    published = list(_published_uses(tree, layers))
    groups: dict[object, dict[nn.Module, _Use]] = {}
    for use in (*published, *in_code):
        if use.site in layers:
            place = id(use.holder), use.attribute, use.index
            groups.setdefault(place, {}).setdefault(layers[use.site], use)
    every = [list(uses.values()) for uses in groups.values()]
    chosen = [uses for uses in every if _differ(uses, layers)]
    if chosen:  # A field that is None follows another, which may now change.
        chosen += [uses for uses in every if _is_none(uses[0]) and not _differ(uses, layers)]
    settled = [_settle(uses, layers) for uses in chosen]
    notes = [note for _, note in settled]

    saved = any(map(is_pretrained, tree.names)) or adapter_owner(model) is not None
    placed = {layers.get(use.site) for use in (published if saved else in_code)}
    for layer in dict.fromkeys(layers.values()):
        has_a_module = not saved and layer._origin not in ("call", "inserted")
        if layer not in placed and not has_a_module and layer.keep_logit is not None:
            where = "No config has a field" if saved else "The model has no attribute"
            notes.append(f"{where} for the rate of {tree.names[layer][0]}, {mean_rate(layer):.3g}.")
    return [setting for setting, _ in settled], notes
