"""What the code of the modules above one suggests about whether, and how, it is called.

These are hints. They decide only which rates learn, and example inputs overrule them.
"""

from torch import nn

from lbd._conversion import bytecode
from lbd._conversion.tree import Tree

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LISTS = "children", "named_children", "_modules"


def read_by_parents(tree: Tree, name: str) -> set[str]:
    """Return what the modules that hold this one read from it. "" stands for a call."""
    found: set[str] = set()
    for alias in filter(None, tree.aliases(name)):
        found |= bytecode.uses(type(tree.ancestors(alias)[0]), alias.rpartition(".")[2]) or {""}
    return found


def only_read(tree: Tree, name: str) -> str | None:
    uses = read_by_parents(tree, name)
    if "weight" in uses and "" not in uses:
        return "its parent reads its weight and does not call it"
    return None


@bytecode.cached
def forward_uses(cls: type, names: tuple[str, ...]) -> bool:
    """Whether forward, or a method that it leads to, has any of these names."""
    wanted, methods = ["forward"], bytecode.methods(cls)
    for name in wanted:
        own = {n for body in methods if body.__name__ == name for n in bytecode.names_in(body)}
        wanted += own - {*wanted}
    return any(name in wanted for name in names)


def runs_children(tree: Tree, name: str) -> bool:
    """Whether a module's code or its parent's goes through its children, and would meet another."""
    module = tree.modules[name]
    listed = not read_by_parents(tree, name).isdisjoint(_LISTS)
    own = any(bytecode.uses(type(module), each) for each in _LISTS)
    return isinstance(module, _CONTAINERS) or listed or (own and forward_uses(type(module), _LISTS))


def is_unmentioned(tree: Tree, name: str) -> bool:
    """Whether nothing above a module names it, or looks up children by a name that it computes."""
    for alias in tree.aliases(name):
        path, _, attribute = alias.rpartition(".")
        above = [type(module) for module in tree.ancestors(alias)]
        if not above or above[0].forward is nn.Module.forward or runs_children(tree, path):
            return False
        forwards = (body for body in bytecode.methods(above[0]) if body.__name__ == "forward")
        if any("getattr" in bytecode.names_in(body) for body in forwards):
            return False
        # In a class above the parent, self.dropout would name another module.
        higher = (chain[:2] for cls in above[1:] for chain in bytecode.mentions(cls, attribute))
        if bytecode.mentions(above[0], attribute) or {*higher} - {("self", attribute)}:
            return False
    return True
