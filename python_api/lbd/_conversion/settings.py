"""Writing the layers' rates where the model's own code, and its config, look for them."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lbd._conversion import edits, recipes
from lbd._conversion.sites import Field
from lbd._conversion.tree import Tree, join, place_of
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.calls import AtCall, follow


def _set_item(holder: Any, attribute: str, index: int, value: float) -> None:
    old = getattr(holder, attribute)  # It may be the caller's own list, so it is replaced.
    setattr(holder, attribute, type(old)(value if i == index else p for i, p in enumerate(old)))


def _can_set(holder: object, attribute: str) -> bool:
    frozen = getattr(getattr(holder, "__dataclass_params__", None), "frozen", False)
    computed = isinstance(getattr(type(holder), attribute, None), property)
    return hasattr(holder, "__dict__") and not (frozen or computed or isinstance(holder, tuple))


def _owner(tree: Tree, name: str) -> tuple[str, Any]:
    path = place_of(name)[0]
    return path, tree.modules[path]


def _attributes(tree: Tree) -> Iterator[Field]:
    """Yield the attributes from which calls read their rates, unless they have been set to 0."""
    fields: dict[object, Field] = {}
    for layer, (name, *_) in tree.names.items():
        if isinstance(layer, AtCall) and layer._path:
            (path, owner), index = _owner(tree, name), layer._path[-1]
            steps: Any = layer._path[:-1] if isinstance(index, int) else layer._path
            holder, rate = follow(owner, steps[:-1]), layer._kept_rate(owner)
            title, write = join(path, ".".join(steps)), partial(setattr, holder, steps[-1])
            if isinstance(index, int):
                title, write = f"{title}[{index}]", partial(_set_item, holder, steps[-1], index)
            settable = isinstance(holder, BernoulliDropout) or _can_set(holder, steps[-1])
            if settable and (rate or rate == layer._given):
                field = Field(title, rate, write, {})
                fields.setdefault((id(holder), steps[-1], index), field).sites[name] = rate, 1.0
    return iter(fields.values())


def rates_of(tree: Tree, state: Mapping[str, Any]) -> dict[str, float]:
    """Return each layer's mean rate. One that is switched off counts with the rate that it had."""
    rates: dict[str, float] = {}
    for layer, names in tree.names.items():
        if not isinstance(layer, BernoulliDropout) or (
            layer._origin == "call" and layer._given is None
        ):
            continue
        logit = state.get(join(names[0], "keep_logit"), layer.keep_logit)
        rate = layer.p or layer._p_before_off
        if logit is not None and not logit.is_meta:
            rate = edits.rounded(logit.detach().float().neg().sigmoid().mean())
        if isinstance(
            layer, AtCall
        ):  # The model's attribute may have been set since the last call.
            kept = layer._kept_rate(_owner(tree, names[0])[1])
            rate = kept if kept and kept != layer._given else rate
        rates |= dict.fromkeys(names, rate)
    return rates


def _is_idle(layer: Any) -> bool:
    return layer.keep_logit is not None and layer.num_features is None and not layer._has_run()


def _same(one: float | None, other: float) -> bool:
    return one is not None and math.isclose(one, other, rel_tol=1e-5)


def _settle(tree: Tree, field: Field, rates: Mapping[str, float]) -> tuple[float, str]:
    """Return the field's value that gives its sites their mean rate, and a note.

    If some of the sites learn, only their rates count.
    """
    names = list({tree.modules[name]: name for name in field.sites}.values())
    names = [name for name in names if tree.modules[name].keep_logit is not None] or names
    names = [name for name in names if not _is_idle(tree.modules[name])] or names
    own = [rates[name] for name in names]
    value = edits.rounded(min(sum(own) / sum(field.sites[name][1] for name in names), 1))
    spread = f", for {len(own)} sites from {min(own):.3g} to {max(own):.3g}" * (len(own) > 1)
    return value, f"Set {field.title} to {value:.3g}{spread}."


def plan(
    tree: Tree, rates: Mapping[str, float], *, attributes: bool
) -> tuple[list[tuple[Field, float]], list[str]]:
    """Return what to write into the configs, and perhaps the attributes, and notes of it."""
    layers: dict[str, Any] = {name: tree.modules[name] for name in rates}
    if all(_same(layer._given, rates[name]) for name, layer in layers.items()):
        return [], []
    published = [field for recipe in recipes.ALL for field in recipe.fields(tree, recipes.find)]
    fields = [
        field._replace(sites={name: it for name, it in field.sites.items() if name in rates})
        for field in (*(_attributes(tree) if attributes else ()), *published)
    ]
    moved = [any(not _same(it[0], rates[name]) for name, it in f.sites.items()) for f in fields]
    # A field that is None follows another, which may now change.
    chosen = [
        field
        for field, it in zip(fields, moved, strict=True)
        if it or (any(moved) and field.value is None and field.sites)
    ]
    settled = [_settle(tree, field, rates) for field in chosen]
    notes = list(dict.fromkeys(note for _, note in settled))

    saved = any(True for recipe in recipes.ALL for _ in recipe.savers(tree))
    placed = {
        layers.get(name) for field in (published if saved else fields) for name in field.sites
    }
    for layer in dict.fromkeys(layers.values()):
        name, has_a_module = tree.names[layer][0], layer._origin not in ("call", "inserted")
        if layer not in placed and (saved or not has_a_module) and layer.keep_logit is not None:
            where = "No config has a field" if saved else "The model has no attribute"
            notes.append(f"{where} for the rate of {name}, {rates[name]:.3g}.")
    return [(field, value) for field, (value, _) in zip(chosen, settled, strict=True)], notes
