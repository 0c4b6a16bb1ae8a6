"""Finding the places that could be converted, and what stands in the way of each."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from lbd._common.modules import check_number
from lbd._conversion import bytecode, calls, finding, usage
from lbd._conversion.swap import DROPOUTS, INSERTED, drop_path_rate, variational_class
from lbd._conversion.tree import Tree, join, selectors
from lbd._layers.attention import AttentionDropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.recurrent import RecurrentDropout
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private

FAMILIES = {
    AttentionDropout: "attention",
    LearnableDropPath: "drop_path",
    RecurrentDropout: "recurrent",
}
_RUNS_CHILDREN = "its module runs all of its children, and would run a new one too"


@dataclasses.dataclass
class Site:
    name: str
    origin: str  # "module", "adapter", "call" or "inserted"
    kind: type = nn.Module  # The stock class that is there, or that would be put there.
    p: float = 0.0
    obstacle: str | None = None
    doubt: str | None = None  # An obstacle, unless example inputs show that the site is called.
    present: bool = False  # It is an lbd layer already.
    note: str = ""  # For the report.
    listed: bool = False  # Its rate is one of a list, and its name ends with the index.

    @property
    def family(self) -> str:
        """The word for it in ``convert``'s ``learn``."""
        return next(
            (word for cls, word in FAMILIES.items() if issubclass(self.kind, cls)), "dropout"
        )

    @property
    def learns_by_default(self) -> bool:
        """Whether the site learns when ``learn`` is not given.

        Only the kinds that have always been converted do. Any other would add a parameter, and the
        optimiser state of an earlier run would no longer load.
        """
        return self.family == "dropout" and not self.listed


def open_sites(sites: list[Site]) -> list[Site]:
    """Return those that are still to be converted."""
    return [site for site in sites if not site.obstacle and not site.present]


def _altered(module: nn.Module, convertible: bool) -> str | None:
    if parametrize.is_parametrized(module):
        return "its weight is parametrised"
    if not convertible:
        return f"lbd has no counterpart of {type(module).__name__}"
    return "its forward has been replaced" if "forward" in vars(module) else None


def _scripted_site(name: str, module: nn.Module, *kinds: str) -> Iterator[Site]:
    if str(getattr(module, "original_name", "")).startswith(kinds):
        yield Site(name, "module", obstacle="it is TorchScript. Convert the original module")


def module_site(tree: Tree, name: str, module: torch_private.AnyDropout) -> Site:
    if isinstance(module, BernoulliDropout):
        listed = module._origin == "call" and name.rpartition(".")[2].isdigit()
        return Site(name, "module", type(module), present=True, listed=listed)
    site = Site(name, "module", type(module), module.p)
    site.obstacle = _altered(module, type(module) in DROPOUTS)
    if "p" in usage.read_by_parents(tree, name):
        site.doubt = "its parent reads its .p, as for fused attention, and may never call it"
    elif usage.is_unmentioned(tree, name):
        site.doubt = "no module above it refers to it"
    return site


def _drop_path_site(name: str, module: nn.Module, rate: float) -> Site:
    site = Site(name, "module", LearnableDropPath, rate, _altered(module, True))
    if not getattr(module, "scale_by_keep", True):
        site.obstacle = "it does not scale the examples that it keeps"
    elif getattr(module, "mode", "row") != "row":
        site.obstacle = "it drops the whole batch at once"
    return site


def _call_obstacle(module: nn.Module, attribute: str, own: list[finding.DropoutCall]) -> str | None:
    call = own[0]
    if finding.rates_of(module, call) is None:
        return f"its rate, {call.rate}{'[...]' * call.listed}, is known only at run time"
    if hasattr(module, attribute) and attribute not in calls.routed(module):
        return "its module has an attribute of that name"
    if replaced := [each.method.name for each in own if each.method.name in vars(module)]:
        return f"its module's {replaced[0]} has been replaced"
    if call.layer is AttentionDropout and all(finding.is_switched_off(module, c) for c in own):
        return "its module has been set to take another branch"
    if call.layer is RecurrentDropout and module.num_layers == 1:
        return "it has one layer, so nothing lies between its layers"
    return _RUNS_CHILDREN if usage.runs_children(module) else None


def _call_sites(name: str, module: nn.Module) -> Iterator[Site]:
    for attribute, own in calls.dropout_calls(module).items():
        call, path, held = own[0], join(name, attribute), module._modules.get(attribute)
        if isinstance(held, BernoulliDropout):
            continue
        if obstacle := call.obstacle or _call_obstacle(module, attribute, own):
            yield Site(path, "call", call.layer, obstacle=obstacle)
            continue
        for i, rate in enumerate(finding.rates_of(module, call) or ()):
            site = Site(join(path, str(i)) if call.listed else path, "call", call.layer, rate)
            site.listed = call.listed
            if finding.is_reassigned(type(module), call):
                site.note = f"its module may change {call.rate}, which now has no effect"
            if rate == 0 and call.conditional and site.learns_by_default:
                site.doubt = f"{call.rate} is 0, and the call is under an if"
            if not isinstance(getattr(held, str(i), None), BernoulliDropout):
                yield site


def rate_holders(tree: Tree) -> set[str]:
    """Return the names of the stock layers from whose ``p`` an attention layer got its rate."""
    found = set()
    for module, (name, *_) in tree.names.items():
        for attribute, (call, *_) in calls.dropout_calls(module).items():
            if attribute in module._modules and call.layer is AttentionDropout:
                found.add(join(name, call.rate.partition(".")[2].removesuffix(".p")))
    return found


def _number_sites(name: str, module: nn.Module) -> Iterator[Site]:
    """Rates that are not converted, but that the report should not pass over."""
    rates = " ".join(own[0].rate for own in calls.dropout_calls(module).values())
    for attribute, value in vars(module).items():
        is_rate = "drop" in attribute and isinstance(value, float) and 0 < value < 1
        if is_rate and attribute in bytecode.uses(type(module)) and f".{attribute}" not in rates:
            obstacle = "it is a number that the module applies in its own way"
            yield Site(join(name, attribute), "call", p=value, obstacle=obstacle)


def _template(value: Any) -> tuple[type, float]:
    if type(value) in DROPOUTS:
        return type(value), value.p
    if isinstance(value, nn.Module):
        raise TypeError(
            f"The values of insert must be rates or stock dropout layers, but got {value!r}. "
            "Pass a number such as 0.1, or a layer such as nn.Dropout2d(0.1)."
        )
    p = check_number("A rate in insert", value)
    if not 0 < p < 1:
        raise ValueError(f"A rate in insert must be strictly between 0 and 1, but got {p}.")
    return nn.Dropout, p


def _inserted_site(tree: Tree, name: str, kind: type, p: float) -> Site:
    target, obstacle = tree.modules[name], None
    while type(target).forward is nn.Sequential.forward and list(target.children()):
        calls_before = len(tree.names[target])
        layers = [key for key, layer in target._modules.items() if layer is not None]
        name = join(name, layers[-1])  # Its last layer gives its output.
        target = tree.modules[name]
        if len(tree.names[target]) > calls_before:
            obstacle = "the last layer of that Sequential is used elsewhere too"
    if type(target).forward is nn.Module.forward:
        obstacle = f"a {type(target).__name__} is never called. Name the modules in it"
    elif usage.runs_children(target):
        obstacle = _RUNS_CHILDREN
    elif hasattr(target, INSERTED):
        obstacle = "its module has an attribute of that name"
    name = tree.names[target][0]
    return Site(join(name, INSERTED), "inserted", kind, p, obstacle, usage.only_read(tree, name))


def dropout_sites(tree: Tree, insert: Mapping[Any, Any]) -> list[Site]:
    sites: dict[str, Site] = {}
    for module, (name, *_) in tree.names.items():
        if isinstance(module, torch_private.AnyDropout):
            found = [module_site(tree, name, module)]
            if name in sites:  # It holds a place in a list of rates.
                continue
        elif (rate := drop_path_rate(module)) is not None:
            found = [_drop_path_site(name, module, rate)]
        elif isinstance(module, torch.jit.ScriptModule):
            found = list(_scripted_site(name, module, "Dropout"))
        else:
            found = [*_call_sites(name, module), *_number_sites(name, module)]
        sites.update((site.name, site) for site in found)
    for selector in selectors("insert", insert):
        kind, p = _template(insert[selector])
        for name in tree.matching("insert", selector):
            if not isinstance(tree.modules[name], torch_private.AnyDropout):
                site = _inserted_site(tree, name, kind, p)
                if site.name not in tree.modules:
                    sites[site.name] = site
    return list(sites.values())


def variational_sites(tree: Tree) -> list[Site]:
    sites = []
    for module, (name, *_) in tree.names.items():
        convertible = variational_class(type(module)) is not None
        if isinstance(module, VariationalLayer):
            sites.append(Site(name, "module", type(module), present=True))
        elif isinstance(module, torch.jit.ScriptModule):
            sites += _scripted_site(name, module, "Linear", "Conv")
        elif isinstance(module, nn.MultiheadAttention):
            reason = "nn.MultiheadAttention applies its projections without calling a layer"
            sites.append(Site(name, "module", type(module), obstacle=reason))
        elif convertible or isinstance(module, nn.Linear | torch_private.AnyConv):
            doubt = usage.only_read(tree, name)
            obstacle = _altered(module, convertible)
            weight = module._parameters.get("weight")
            if obstacle:
                obstacle = doubt or obstacle
            elif weight is None:
                obstacle = "a hook computes its weight"
            elif type(weight) is not nn.Parameter or not weight.is_floating_point():
                obstacle = "its weight is not an ordinary floating-point parameter"
            sites.append(Site(name, "module", type(module), obstacle=obstacle, doubt=doubt))
    return sites


def block_split_ties(tree: Tree, sites: list[Site]) -> None:
    """Block each layer whose weight also serves a module that will not share its noise."""
    chosen = {tree.modules[site.name]: site for site in open_sites(sites)}
    holders: dict[nn.Parameter, list[nn.Module]] = {}
    for module in tree.names:
        for parameter in module.parameters(recurse=False):
            holders.setdefault(parameter, []).append(module)
    for module, site in chosen.items():
        for other in holders[module.get_parameter("weight")]:
            if other not in chosen or type(other) is not type(module):
                site.obstacle = (
                    f"its weight is tied to {tree.names[other][0]!r}, which stays as it is"
                )
