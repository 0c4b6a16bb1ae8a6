"""A method's source, and new functions from an edited copy of it."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from lbd._conversion import bytecode


def dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return *dotted(node.value), node.attr
    return (node.id,) if isinstance(node, ast.Name) else ("",)


def walk(node: ast.AST, above: tuple[ast.AST, ...] = ()) -> Iterator[tuple[ast.Call, Any]]:
    """Yield each call below a node, with its ancestors. A nested class has another ``self``."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child, (*above, node)
        if not isinstance(child, ast.ClassDef):
            yield from walk(child, (*above, node))


def _code_in(parent: CodeType, like: CodeType) -> CodeType | None:
    for code in parent.co_consts:
        if isinstance(code, CodeType):
            if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
                return code
            if found := _code_in(code, like):
                return found
    return None


def compile_like(tree: ast.Module, like: CodeType) -> CodeType | None:
    # The whole file, though none of it is run, so that closures and private names come out alike.
    return _code_in(compile(tree, like.co_filename, "exec", dont_inherit=True), like)


def definition_in(tree: ast.Module, code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return node
    return None


@functools.cache
def text_of(function: FunctionType) -> str | None:
    """Return the text of the function's file, if that is still what the function came from."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree = ast.parse(text)
        again = compile_like(tree, code)
    except (SyntaxError, ValueError):
        return None
    same = again and bytecode.fingerprint(again) == bytecode.fingerprint(code)
    return text if same and definition_in(tree, code) else None


def copy_function(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    return copy


def decorate_like(function: Any, body: FunctionType) -> FunctionType | None:
    """Return ``body`` wrapped in copies of the function's decorators, or None if that fails."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return body
    inner = decorate_like(wrapped, body)
    cells = getattr(function, "__closure__", None) or ()
    held = [cell != CellType() and cell.cell_contents is wrapped for cell in cells]  # Not empty.
    if inner is None or not any(held):
        return None
    closure = tuple(CellType(inner) if it else cell for cell, it in zip(cells, held, strict=True))
    copy = copy_function(function, function.__code__, closure)
    vars(copy)["__wrapped__"] = inner
    return copy
