"""What the code of the modules above one suggests about whether, and how, it is called."""

from torch import nn

from lbd._conversion import bytecode
from lbd._conversion.tree import Tree

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def read_by_parents(tree: Tree, name: str) -> set[str]:
    """Return what the modules that hold this one read from it. "" stands for a call."""
    found: set[str] = set()
    for alias in filter(None, tree.aliases(name)):
        parent, attribute = tree.ancestors(alias)[0], alias.rpartition(".")[2]
        found |= bytecode.uses(type(parent)).get(attribute, {""})
    return found


def only_read(tree: Tree, name: str) -> str | None:
    uses = read_by_parents(tree, name)
    if "weight" in uses and "" not in uses:
        return "its parent reads its weight and does not call it"
    return None


def runs_children(module: nn.Module) -> bool:
    forward = (m.body for m in bytecode.methods(type(module)) if m.name == "forward")
    return isinstance(module, _CONTAINERS) or any(
        chain[0] == bytecode.self_name(body) and chain[1] in ("children", "named_children")
        for body in forward
        for chain in bytecode.chains(body)
        if len(chain) > 1
    )


def is_unmentioned(tree: Tree, name: str) -> bool:
    """Whether nothing above a module names it, or looks up children by a name that it computes."""
    for alias in tree.aliases(name):
        above = tree.ancestors(alias)
        if not above or type(above[0]).forward is nn.Module.forward or runs_children(above[0]):
            return False
        own = (m.body for m in bytecode.methods(type(above[0])) if m.name == "forward")
        if any({"getattr", "_modules"} & {*body.__code__.co_names} for body in own):
            return False
        attribute = alias.rpartition(".")[2]
        for module in above:
            for method in bytecode.methods(type(module)):
                # Above the parent, self.dropout is another module.
                other = (
                    (bytecode.self_name(method.body), attribute) if module is not above[0] else ()
                )
                if any(attribute in c[1:] and c[:2] != other for c in bytecode.chains(method.body)):
                    return False
    return True
