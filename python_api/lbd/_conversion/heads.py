"""Whether a method only merges the heads of attention's output.

torch's function promises an order in memory, and a ``view`` may rely on it. Where the output is at
once transposed and then reshaped, any order gives the same result, and the right one saves a copy.
"""

import ast

_TRANSPOSES, _COPIES = ("transpose", "permute"), ("reshape", "contiguous", "flatten")
_Parents = dict[ast.AST, ast.AST]


def _is_merged(node: ast.AST, parents: _Parents) -> bool:
    for methods in (_TRANSPOSES, _COPIES):
        attribute = parents[node]
        if not isinstance(attribute, ast.Attribute) or attribute.attr not in methods:
            return False
        node = parents[attribute]
    return True


def _statements_after(statement: ast.AST, parents: _Parents) -> list[ast.stmt] | None:
    """Return those that run next, in order. In a loop or a ``try`` that is not known."""
    parent = parents[statement]
    if not isinstance(parent, ast.If | ast.With | ast.FunctionDef):
        return None
    block = parent.body if statement in parent.body else parent.orelse  # type: ignore[union-attr]
    later = [] if isinstance(parent, ast.FunctionDef) else _statements_after(parent, parents)
    return None if later is None else block[block.index(statement) + 1 :] + later  # type: ignore[arg-type]


def _assigned_name(statement: ast.AST) -> str | None:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return getattr(statement.targets[0], "id", None)
    return None


def only_merges(call: ast.Call, definition: ast.FunctionDef) -> bool:
    parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}
    name = _assigned_name(parents[call])
    if name is None:
        return _is_merged(call, parents)
    # Code in one of these scopes could read the output later, in another layout.
    scopes = ast.Lambda | ast.FunctionDef | ast.Global | ast.Nonlocal
    later = _statements_after(parents[call], parents)
    if later is None or any(isinstance(node, scopes) for node in parents):
        return False
    reads: list[ast.Name] = []
    for statement in later:
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        reads += [node for node in names if node.id == name]
        if _assigned_name(statement) == name:
            reads.remove(statement.targets[0])  # type: ignore[attr-defined]
            break
    return bool(reads) and all(_is_merged(node, parents) for node in reads)
