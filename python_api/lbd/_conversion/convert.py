"""``convert``: choosing the sites, and the layer for each."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lbd._common.libraries import adapter_owner
from lbd._common.modules import check_number
from lbd._conversion import edits, recipes
from lbd._conversion.features import Input, default_width, per_feature_options
from lbd._conversion.proof import prove, warm_up
from lbd._conversion.report import ConversionReport
from lbd._conversion.sites import FAMILIES, Site, open_sites
from lbd._conversion.tree import Selector, Tree, join, place_of, selectors
from lbd._formats import pretrained
from lbd._layers.variational import VariationalLinear

_LAYER_OPTIONS: dict[str, dict[str, Any]] = {
    "learnable": {"prior": None},
    "frozen": {},
    "variational": dict(VariationalLinear.__init__.__kwdefaults__ or {}),
}
_FOR_FROZEN = {"adapters", "insert", "p", "batch_dim"}
_AUTOMATIC: Any = "auto"
_ADAPTER_RATE = 0.1  # The starting rate for an adapter that is to learn, if its own rate is 0.


def _check_options(to: str, given: dict[str, bool], layer_options: Mapping[str, Any]) -> None:
    if not isinstance(to, str) or to not in _LAYER_OPTIONS:
        raise ValueError(f'to must be "learnable", "frozen" or "variational", but got {to!r}.')
    allowed = {"learnable": set(given), "frozen": _FOR_FROZEN}.get(to, set())
    for name in given:
        if given[name] and name not in allowed:
            raise ValueError(f"{name} does not apply to {to} layers. Leave it out.")
    for name in layer_options:
        if name not in _LAYER_OPTIONS[to]:
            raise ValueError(
                f"layer_options has {name!r}, but for {to} layers it takes "
                f"{', '.join(_LAYER_OPTIONS[to]) or 'nothing'}. Leave it out."
            )


def _select(tree: Tree, sites: list[Site], include: Any, exclude: Any) -> None:
    names = [site.name for site in sites]
    for option, value, reason in (
        ("include", include, "include does not name it"),
        ("exclude", exclude, "exclude names it"),
    ):
        if value is not None:
            named = tree.assign(option, dict.fromkeys(selectors(option, value)), names)
            for site in sites:
                if (site.name in named) == (option == "exclude"):
                    site.obstacle, site.present = reason, False


def _dims(tree: Tree, option: str, value: Any, sites: list[Site]) -> dict[str, int | None]:
    if value == _AUTOMATIC:
        return {}
    values = value if isinstance(value, Mapping) else {nn.Module: value}
    for dim in values.values():
        if dim is not None and type(dim) is not int:
            raise TypeError(
                f"{option} must be an integer, None, or a dict from module names to those, but "
                f"has {dim!r}."
            )
    return tree.assign(option, values, [site.name for site in sites])


def _wanted(sites: list[Site], to: str, learn: Any) -> set[str]:
    """Return the names of the sites whose rates are to train, if they can."""
    if learn is None:
        plain = (site for site in sites if site.family == "dropout" and not site.on_request)
        return {site.name for site in plain if to == "learnable"}
    known = ["dropout", *FAMILIES.values()]
    words = list(learn) if isinstance(learn, Iterable) and not isinstance(learn, str) else [learn]
    if not words or any(word not in (*known, "all") for word in words):
        raise ValueError(
            f"learn must be {', '.join(map(repr, known))}, a list of those, or 'all', but got "
            f"{learn!r}."
        )
    return {site.name for site in sites if site.family in words or "all" in words}


def _set_rates(sites: list[Site], p: float | None, wanted: set[str]) -> None:
    for site in open_sites(sites):
        takes_p = site.name in wanted or (site.family == "dropout" and not site.on_request)
        if takes_p and site.p is None and site.given is not None:
            site.p = p
        if site.rate == 0 and site.recipe.origin == "adapter" and site.name in wanted:
            site.p = _ADAPTER_RATE
        if site.rate == 0:
            cure = "p" if takes_p else f'p and learn="{site.family}"'
            site.obstacle = f"its rate is 0. Pass {cure} to start it from another"
        elif site.rate == 1:
            site.fixed = "its rate is 1"


def _settle_doubts(sites: list[Site]) -> None:
    """Without example inputs, a dropout that may never be called is frozen at its own rate."""
    for site in sites:
        if site.doubt and not site.obstacle:
            doubt = f"{site.doubt}. Pass example_inputs to find out"
            if site.present or (site.given and not site.unlisted):
                site.fixed, site.p = doubt, None
            else:
                site.obstacle = doubt


def _describe(layer: nn.Module, *notes: str | None) -> str:
    return "; ".join(filter(None, [f"{type(layer).__name__}({layer.extra_repr()})", *notes]))


def _sort_out_present(tree: Tree, sites: list[Site], wanted: set[str]) -> dict[str, str]:
    """Return the layers that already are what was asked for, and block the other lbd layers."""
    done = {}
    for site in sites:
        if site.present:
            layer, wants = tree.modules[site.name], site.name in wanted
            learns = getattr(layer, "keep_logit", None) is not None
            if learns == wants or (wants and (site.fixed or site.doubt or site.rate == 1)):
                done[site.name] = _describe(layer, "it was already")
            else:
                site.obstacle = "it is an lbd layer of the other kind. Call lbd.revert first"
    return done


def _convert_dropout(
    tree: Tree,
    site: Site,
    inputs: list[Input],
    options: dict[str, Any],
    batch_dim: int | None,
    feature_dim: Any,
) -> tuple[nn.Module, str]:
    features, note = (
        ({}, "") if feature_dim is None else per_feature_options(site, inputs, feature_dim)
    )
    # Every other kind of layer knows its own batch dimension.
    if batch_dim is not None and site.kind is not nn.Dropout:
        batch_dim = tree.default_batch_dim(site.name) if site.family == "recurrent" else 0
    own = {"p": 0.5 if site.rate is None else site.rate, "batch_dim": batch_dim}
    device = {"device": inputs[0].device} if inputs else {}
    layer = site.install(tree, options | features | own | device)
    if inputs and options["learn"] and not features and site.family in ("dropout", "drop_path"):
        # Set the width now, since a training step may skip the layer and still need its KL.
        layer._set_width(max(default_width(site, x) for x in inputs))
    return layer, note


def _unexplained(sites: list[Site], ran: dict[str, str]) -> dict[str, str]:
    """Return the stock dropout that ran in modules where no site was skipped."""
    skipped = [site.name for site in sites if site.obstacle and site.given != 0]
    known = {*skipped, *(place_of(name)[0] for name in skipped)}
    return {
        join(name, f"{function}()"): "it ran on the example inputs, in code that lbd cannot reach"
        for name, function in ran.items()
        if name not in known
    }


def _report_nothing_learns(model: nn.Module, learn: Any, sites: list[Site]) -> None:
    there = sorted({site.family for site in sites if not site.obstacle})
    cure = (
        f"Pass learn={there}, for the kinds of site that it has, or give p if the others' rates "
        "are 0."
    )
    if (reachable := [s for s in sites if not s.obstacle]) and all(s.fixed for s in reachable):
        cure = f'{reachable[0].name} cannot learn, since {reachable[0].fixed}. Pass "frozen".'
    message = (
        f"convert found no rate to learn in this {type(model).__name__}"
        f"{'' if learn is None else f' for learn={learn!r}'}. {cure}"
    )
    if learn is not None:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)


def _nothing_found(model: nn.Module, to: str, skipped: dict[str, str]) -> ValueError:
    cure = (
        "It needs an nn.Linear, nn.Conv1d or nn.Conv2d."
        if to == "variational"
        else 'To add dropout, pass insert={"name.of.a.module": 0.1}.'
    )
    reasons = list(skipped.values())
    lines = [
        f"\n  {reasons.count(why)} skipped, such as {name!r}, because {why}."
        for why, name in {why: name for name, why in reversed(skipped.items())}.items()
    ]
    return ValueError(
        f"convert found nothing to make {to} in this {type(model).__name__}. {cure}{''.join(lines)}"
    )


def _wait_for_adapters(
    model: nn.Module, to: str, options: dict[str, Any], choices: list[Any]
) -> ConversionReport:
    if any(choice is not None for choice in choices):
        raise ValueError(
            f"This {type(model).__name__} has no adapters yet, for example_inputs, include or "
            "exclude to choose among. Call convert after get_peft_model."
        )

    recipes.peft.when_adapted(model, lambda peft: convert(peft, to, adapters=True, **options))
    return ConversionReport({}, {}, ("The adapters will be converted when peft wraps this model.",))


def convert(
    model: nn.Module,
    to: str,
    *,
    learn: str | Iterable[str] | None = None,
    adapters: bool = False,
    example_inputs: Any = None,
    include: Selector | Iterable[Selector] | None = None,
    exclude: Selector | Iterable[Selector] | None = None,
    insert: Mapping[Selector, float | nn.Module] | None = None,
    p: float | None = None,
    per_feature: bool = False,
    batch_dim: int | Mapping[Selector, int | None] | None = _AUTOMATIC,
    feature_dim: int | Mapping[Selector, int | None] | None = _AUTOMATIC,
    layer_options: Mapping[str, Any] | None = None,
) -> ConversionReport:
    """Swap lbd's layers into a model, in place, and return a printable report of every site.

    The model keeps its classes, checkpoint keys, ``eval()`` outputs, devices, hooks and tied
    weights, and a plain checkpoint still loads into it. If anything fails, or no site is found, the
    model is left as it was. Build the optimiser, and wrap the model for DDP or FSDP2, afterwards.

    Modules are selected by class, or by name: ``*`` matches within one part of a dotted name, and
    ``**`` any number of parts. Except in ``insert``, a module stands for all that is inside it.

    Args:
        model: Any module.
        to: ``"learnable"`` or ``"frozen"`` converts dropout layers, the ``F.dropout`` calls in
            modules' methods, stochastic depth, and the dropout inside attention and recurrent
            layers. ``"variational"`` converts linear and convolution layers.
        learn: With ``"learnable"``, the kinds of site whose rates train: ``"dropout"``,
            ``"attention"``, ``"drop_path"``, ``"recurrent"``, a list of them, or ``"all"``. The
            rest are frozen. The default is dropout, except in calls that take their rate from a
            list, lie in a plain function, or are on in ``eval()``.
        adapters: Convert only the dropout of peft's adapters. A learnable one at 0 starts from 0.1.
            Before ``get_peft_model``, the conversion waits for that call.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments to run the
            model on, leaving no trace. They show which sites are called, and any block that gives
            another result once converted stays stock. Without them, a site is frozen if the model's
            code suggests that it is not called.
        include: Convert only these modules.
        exclude: Leave these modules alone.
        insert: Adds dropout after modules. It maps each to a rate, or to a stock layer such as
            ``nn.Dropout2d(0.1)``.
        p: The rate to start existing dropout from, and any other kind that is in ``learn``. By
            default each site keeps its own, and those at 0 are skipped.
        per_feature: Learn a rate for each feature, and not one per site. Needs ``example_inputs``.
        batch_dim: The layers' ``batch_dim``, or a dict from modules to theirs. By default it is 1
            in torch's sequence-first layers and 0 elsewhere.
        feature_dim: With ``per_feature``, the layers' ``dim``, or a dict from modules to theirs;
            None gives one rate. By default it follows the layer that produced the input.
        layer_options: For the new layers: ``prior``, or those of :class:`VariationalLinear`.

    Returns:
        A report, whose ``converted`` maps names to what they now are, and whose ``skipped`` maps
        names to reasons.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2), nn.Dropout(0))
        >>> convert(model, "learnable")
        Sites: 1 converted, 1 skipped.
          1: LearnableDropout(p=0.2)
        Skipped, because its rate is 0. Pass p to start it from another:
          3
    """
    edits.check_model("convert", model)
    given = {
        "learn": learn is not None,
        "adapters": bool(adapters),
        "insert": insert is not None,
        "p": p is not None,
        "per_feature": bool(per_feature),
        "batch_dim": batch_dim != _AUTOMATIC,
        "feature_dim": feature_dim != _AUTOMATIC,
    }
    for name, value, key in (("insert", insert, "fc1"), ("layer_options", layer_options, "prior")):
        if value is not None and not isinstance(value, Mapping):
            raise TypeError(f'{name} must be a dict, such as {{"{key}": 0.1}}, but got {value!r}.')
    _check_options(to, given, layer_options or {})
    if per_feature and example_inputs is None:
        raise ValueError("per_feature needs to see each site's width. Pass example_inputs too.")
    if given["feature_dim"] and not per_feature:
        raise ValueError("feature_dim applies to a rate per feature. Pass per_feature=True too.")
    if p is not None and not 0 < (p := check_number("p", p)) < 1:
        raise ValueError(f"p must be strictly between 0 and 1, but got {p}. Try 0.1.")

    tree, options = Tree(model), {**_LAYER_OPTIONS[to], **(layer_options or {})}
    if adapters and insert is not None:
        raise ValueError("adapters=True converts nothing else. Pass insert in a call of its own.")
    sites = recipes.find(tree, (recipes.VARIATIONAL,) if to == "variational" else recipes.DROPOUT)
    if adapters:
        sites = [site for site in sites if site.recipe.origin == "adapter"]
        if not sites and adapter_owner(model) is None:
            later = {"learn": learn, "p": p, "batch_dim": batch_dim, "layer_options": layer_options}
            return _wait_for_adapters(model, to, later, [example_inputs, include, exclude])
    else:  # peft has an Identity for a rate of 0.
        sites = [site for site in sites if type(tree.modules.get(site.name)) is not nn.Identity]
    sites += recipes.INSERTED.asked_for(tree, insert or {})
    _select(tree, sites, include, exclude)
    batch_dims = _dims(tree, "batch_dim", batch_dim, sites)
    feature_dims = _dims(tree, "feature_dim", feature_dim, sites)
    wanted = _wanted(sites, to, learn)
    if to != "variational":
        _set_rates(sites, p, wanted)
    seen: dict[str, list[Input]] = {}

    def install(site: Site) -> tuple[nn.Module, str]:
        if to == "variational":
            return site.install(tree, options), ""
        learns = site.name in wanted and not site.fixed
        layer, note = _convert_dropout(
            tree,
            site,
            seen.get(site.name, []),
            {**options, "learn": True} if learns else {"learn": False},
            batch_dims.get(site.name, tree.default_batch_dim(site.name)),
            feature_dims.get(site.name, _AUTOMATIC) if per_feature and learns and seen else None,
        )
        if site.name in wanted and not learns:
            note = f"frozen, because {site.fixed}"
        elif to == "learnable" and learn is None and site.on_request and not site.fixed:
            note = f'pass learn="{site.family}" to learn it'
        return layer, note

    unreached = {}
    if example_inputs is None:
        _settle_doubts(sites)
    else:
        run = prove(tree, sites, example_inputs, lambda site: install(site)[0])
        seen = run.inputs
        if not adapters and to != "variational":
            unreached = _unexplained(sites, run.stock)
    if to == "variational":
        recipes.VARIATIONAL.block_split_ties(tree, sites)
    converted, chosen = _sort_out_present(tree, sites, wanted), open_sites(sites)
    skipped = {s.name: s.obstacle for s in sites if s.obstacle and not s.unlisted} | unreached
    if not chosen and not converted:
        raise _nothing_found(model, to, skipped)
    learning = (s for s in sites if not s.obstacle and (s.present or not s.fixed))
    if to == "learnable" and wanted.isdisjoint(site.name for site in learning):
        _report_nothing_learns(model, learn, sites)

    with edits.all_or_nothing(model):
        converted |= {site.name: _describe(*install(site)) for site in chosen}
        notes = recipes.finish(model)
        if example_inputs is not None:
            warm_up(model, example_inputs)
            notes = recipes.finish(model)
        for name, note in notes.items():
            converted |= {name: f"{converted[name]}; {note}"} if name in converted else {}
        pretrained.wrap_methods(model)
    return ConversionReport(converted, skipped)
