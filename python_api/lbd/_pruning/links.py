"""Which layers read each layer's units, where all that lies between treats the units apart."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from lbd._pruning import operations
from lbd._pruning.operations import FLAT, LAYERS, NORMS, Step
from lbd._pruning.tracing import Trace


class Reader(NamedTuple):
    layer: Any
    steps: tuple[Step, ...]  # From the layer that it reads.


@dataclass
class Link:
    """Everything that has to lose a unit when ``layer`` does."""

    layer: Any
    readers: list[Reader] = field(default_factory=list)
    per_unit: list[nn.Module] = field(default_factory=list)  # Normalisations and PReLUs.
    route: list[str] = field(default_factory=list)  # Equal for equal links from other traces.
    forks: bool = False
    overwrites: bool = False


class _Blocked(Exception):
    """The message says why a layer's width must stay, as a clause for the report."""


def _describe(node: fx.Node, modules: dict[str, nn.Module]) -> str:
    if node.op == "call_module":
        return f"{type(modules[str(node.target)]).__name__} {node.target!r}"
    return f"{getattr(node.target, '__name__', node.target)}()"


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def pinned_modules(model: nn.Module, trace: Trace) -> dict[nn.Module, str]:
    """Return the modules that something besides one plain call may depend on, each with why."""
    modules = dict(model.named_modules(remove_duplicate=False))
    nodes = list(trace.graph.nodes)
    calls = Counter(modules[node.target] for node in nodes if node.op == "call_module")
    read = {node.target for node in nodes if node.op == "get_attr"}
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    read_tensors = {id(tensors[name]) for name in read if name in tensors}

    pinned = dict.fromkeys(modules.values(), "is not called by the model's forward")
    for module, count in calls.items():
        if count > 1:
            pinned[module] = "is called more than once"
        elif _has_hooks(module):
            pinned[module] = "has hooks"
        elif read_tensors & set(map(id, [*module.parameters(), *module.buffers()])):
            pinned[module] = "has tensors that are read outside it"
        elif getattr(module, "groups", 1) != 1:
            pinned[module] = "is a grouped convolution"
        else:
            del pinned[module]
    for name, module in modules.items():
        if module in calls or name in read:
            why = f"torch.fx cannot trace ({trace.opaque[name]})" if name in trace.opaque else None
            for inner in module.modules():
                if inner is not module or name in read:
                    pinned[inner] = f"is inside {name!r}, which {why or 'is used as a whole'}"
    return pinned


class _Walk:
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.pinned = pinned_modules(model, trace)
        self.calls = {self.modules[n.target]: n for n in trace.graph.nodes if n.op == "call_module"}

    def link(self, layer: nn.Module) -> Link:
        if layer in self.pinned:
            raise _Blocked(f"it {self.pinned[layer]}")
        link = Link(layer)
        self._follow(link, self.calls[layer], LAYERS[type(layer)], ())
        return link

    def _follow(self, link: Link, value: fx.Node, form: int, steps: tuple[Step, ...]) -> None:
        users = [user for user in value.users if not operations.reads_only_batch_size(user)]
        link.forks |= len(users) > 1
        for user in users:
            if user.op == "output":
                raise _Blocked("its outputs are the model's")
            module = self.modules[str(user.target)] if user.op == "call_module" else None
            name = _describe(user, self.modules)
            settings = fx.node.map_arg((user.args, user.kwargs), lambda _: None)
            link.route.append(f"{len(steps)} {name} {settings}")
            units = len(link.layer.weight)
            if module is not None and (_is_resized(module) or _has_hooks(module)):
                if module in self.pinned:
                    raise _Blocked(f"its outputs reach {name}, which {self.pinned[module]}")
                if _reads(module, form, units):
                    link.readers.append(Reader(module, steps))
                    continue
            step = operations.step(user, value, form, self.modules)
            if module is not None and _is_resized(module) and step:
                if getattr(module, "num_features", getattr(module, "num_parameters", 0)) != units:
                    step = None
                link.per_unit.append(module)
            if step is None:
                raise _Blocked(f"its outputs reach {name}, which may depend on their number")
            link.overwrites |= operations.overwrites(user, self.modules)
            self._follow(link, user, step.form, (*steps, step))


def _is_resized(module: nn.Module) -> bool:
    if type(module) is nn.PReLU:
        return module.num_parameters > 1
    return type(module) in LAYERS or type(module) in NORMS


def _reads(module: Any, form: int, units: int) -> bool:
    if type(module) is nn.Linear and form == FLAT:
        return module.in_features % units == 0
    return LAYERS.get(type(module)) == form and module.weight.shape[1] == units


def find_links(model: nn.Module, traces: list[Trace]) -> dict[str, Link | str]:
    """Return the link of each linear or convolution layer, or the reason that it has none."""
    walks = [_Walk(model, trace) for trace in traces]
    found: dict[str, Link | str] = {}
    for name, layer in model.named_modules():
        if type(layer) in LAYERS and layer.weight.numel():  # type: ignore[operator]
            try:
                first, *others = [walk.link(layer) for walk in walks]
                if any(other.route != first.route for other in others):
                    raise _Blocked("where its outputs go depends on an optional argument")
                found[name] = first
            except _Blocked as reason:
                found[name] = str(reason)
    return found
