"""The residual blocks of timm, torchvision and transformers, whose branches skip dropped examples.

A block's forward is compiled again, with each branch started on the kept examples. The source only
suggests where a branch starts. ``_layers/skipping.py`` proves that on the first call.
"""

import ast
from types import FunctionType
from typing import Any

from torch import nn

from lbd._common.modules import all_modules
from lbd._conversion import bytecode
from lbd._conversion.blocks import Block, Blocks, forward_of, has_source, opened, with_code
from lbd._conversion.source import Source, dotted
from lbd._conversion.tree import Tree, join
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.skipping import Paths, can_skip, is_worth_skipping, rate_to_skip_at
from lbd_kernels import torch_private

_LIBRARIES = "timm.", "torchvision.", "transformers."
_PATHS = "_lbd_paths"
_SIMPLE = ast.Assign | ast.AugAssign | ast.Return


def _names(node: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is context}


def _reads(statement: ast.AST) -> set[str]:
    augmented = (n.target for n in ast.walk(statement) if isinstance(n, ast.AugAssign))
    return _names(statement, ast.Load) | {dotted(target)[0] for target in augmented}


def _from_the_batch(definition: ast.FunctionDef, line: int) -> set[str]:
    """Return the variables that have been worked out from forward's first input, before a line."""
    found = {part.arg for part in definition.args.args[1:2]}
    earlier = [n for n in ast.walk(definition) if isinstance(n, ast.Assign) and n.lineno < line]
    for node in sorted(earlier, key=lambda node: node.lineno):
        found |= _names(node, ast.Store) if _reads(node) & found else set()
    return found


def _start(definition: Any, body: list[Any], end: int, floor: int) -> tuple[int, str] | None:
    """Find where a branch starts: the statement from which it reads one batch variable only."""
    needed: set[str] = set()
    for i in range(end, floor - 1, -1) if end < len(body) else ():
        certain = _names(body[i], ast.Store) if isinstance(body[i], ast.Assign) else set()
        needed = (needed - certain) | _reads(body[i])
        if len(own := needed & _from_the_batch(definition, body[i].lineno)) == 1:
            return i, min(own)
    return None


def _calls(node: ast.AST, layers: set[tuple[str, ...]]) -> list[Any]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Call) and dotted(n.func) in layers]


def _edit(definition: Any, body: list[Any], layers: set[tuple[str, ...]]) -> None:
    """Rewrite the branches among these statements."""
    floor = 0
    for statement in list(body):
        for inner in (statement.body, statement.orelse) if isinstance(statement, ast.If) else ():
            _edit(definition, inner, layers)
        calls, simple = _calls(statement, layers), isinstance(statement, _SIMPLE)
        if not simple or [len(call.args) for call in calls] != [1]:
            continue
        call, sums = calls[0], (n for n in ast.walk(statement) if isinstance(n, ast.BinOp))
        total = next((n for n in sums if call in (n.left, n.right)), None)
        # If this statement has no sum, the next one may add the shortcut.
        end = body.index(statement) + (total is None)
        if start := _start(definition, body, end, floor):
            layer, (at, x), first = ast.unparse(call.func), start, not total or total.left is call
            if total and not first and isinstance(total.op, ast.Add):
                total.left, total.right = total.right, total.left
            new = Source.parse(f"{_PATHS}.drop({layer}, 0, {first})", call).value
            call.func, call.args = new.func, [new.args[0], call.args[0], new.args[2]]
            body.insert(at, Source.parse(f"{x} = {_PATHS}.enter({layer}, {x})", body[at]))
            floor = end + 2


@bytecode.cached
def _skipping(method: FunctionType, names: tuple[str, ...]) -> tuple[FunctionType, set[str]]:
    """Return a forward that also takes ``Paths``, and the drop paths whose branches it skips."""
    source = opened(method)[1].copy()
    definition = source.definition
    layers: Any = {(bytecode.self_name(method), name) for name in names}
    called = {call.func.attr for call in _calls(definition, layers)}
    _edit(definition, definition.body, layers)
    definition.args.kwonlyargs.append(ast.arg(_PATHS))
    definition.args.kw_defaults.append(None)
    left = {call.func.attr for call in _calls(definition, layers)}
    return with_code(method, source.compile()), called - left


def _drop_paths(module: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in module._modules.items() if isinstance(m, LearnableDropPath)}


class SkipsDroppedPaths(Block):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (module.training and args and is_worth_skipping(args[0])):
            return None
        layers = _drop_paths(module)
        layer = next(filter(rate_to_skip_at, layers.values()), None)
        if layer is None:
            return None
        forward = _skipping(forward_of(self.cls), tuple(layers))[0]

        def run(paths: Paths, x: Any) -> Any:
            return forward(module, x, *args[1:], **kwargs, _lbd_paths=paths)

        modules, given = all_modules(module), (args[1:], kwargs)
        skips = can_skip(layer, run, args[0], modules, given, watched=modules[1:])
        return run(Paths(), args[0]) if skips else None


def _objection(module: nn.Module, name: str, layers: dict[str, Any]) -> str | None:
    method = forward_of(type(module))
    if not str(method.__module__).startswith(_LIBRARIES):
        return "its block is your own: call its residual() there"
    if not has_source(type(module)) or name not in _skipping(method, tuple(layers))[1]:
        return "lbd cannot tell where it starts"
    if any(isinstance(m, torch_private.AnyBatchNorm) for m in module.modules()):
        return "BatchNorm mixes its examples in training"
    return next((why for layer in layers.values() for why in layer._verdicts.values() if why), None)


class Residuals(Blocks):
    def block_for(self, tree: Tree, name: str, module: Any) -> tuple[Block | None, dict[str, str]]:
        layers, notes, skips = _drop_paths(module), {}, False
        for own, layer in layers.items() if not isinstance(module, nn.Sequential) else ():
            if why := _objection(module, own, layers):
                note = f"its branch is computed whole, because {why}"
            else:
                skips, note = True, "its branch skips dropped examples"
                if layer.keep_logit is not None:
                    note += " while a tuner has the rate"
                if not any(other._verdicts for other in layers.values()):
                    note += ", if it passes a check at its first call"
            notes[join(name, own)] = note
        return SkipsDroppedPaths(type(module)) if skips else None, notes
