"""A function's source, checked against the code that runs, and compiled again after an edit."""

import ast
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from lbd._conversion import bytecode


def dotted(node: ast.AST | None) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return *dotted(node.value), node.attr
    return (node.id,) if isinstance(node, ast.Name) else ("",)


def walk(node: ast.AST, above: tuple[ast.AST, ...] = ()) -> Iterator[tuple[ast.AST, tuple]]:
    """Yield each node below this one, with its ancestors. A nested class has another ``self``."""
    for child in ast.iter_child_nodes(node):
        yield child, (*above, node)
        if not isinstance(child, ast.ClassDef):
            yield from walk(child, (*above, node))


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    by_name = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[position] if 0 <= position < len(call.args) else next(by_name, None)


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(8)
def _definitions(text: str) -> list[range]:
    """Return the lines of each class and function at the top of a file, counted from 0."""
    nodes = (n for n in ast.parse(text).body if isinstance(n, ast.ClassDef | ast.FunctionDef))
    return [range(_first_line(node) - 1, node.end_lineno or 0) for node in nodes]


class Source:
    """Raises ``LookupError`` unless the function's file still compiles to the function."""

    def __init__(self, function: FunctionType) -> None:
        self.function, code = function, function.__code__
        line, text = code.co_firstlineno, linecache.getlines(code.co_filename, function.__globals__)
        try:
            # The method's class and the file's imports stay. Neither is run, but both affect the
            # bytecode.
            gone = {i for own in _definitions("".join(text)) if line - 1 not in own for i in own}
            self._tree = ast.parse("".join("\n" if i in gone else x for i, x in enumerate(text)))
            self.definition: ast.FunctionDef = next(
                node
                for node in ast.walk(self._tree)
                if isinstance(node, ast.FunctionDef) and _first_line(node) == line
            )
            if bytecode.fingerprint(self.compile()) != bytecode.fingerprint(code):
                raise LookupError
        except (SyntaxError, ValueError, StopIteration) as error:
            raise LookupError from error

    def copy(self) -> "Source":
        """Return one that can be edited apart from this."""
        twin = copy.copy(self)
        twin._tree, twin.definition = copy.deepcopy((self._tree, self.definition))
        return twin

    @staticmethod
    def parse(text: str, at: ast.AST) -> Any:
        """Return a new statement, which tracebacks will show at the place of another node."""
        statement = ast.parse(text).body[0]
        for node in ast.walk(statement):
            ast.copy_location(node, at)
        return statement

    def compile(self) -> CodeType:
        """Return the function's code, with any edits that ``definition`` has had."""
        like, tree = self.function.__code__, ast.fix_missing_locations(self._tree)
        codes = bytecode.codes(compile(tree, like.co_filename, "exec", dont_inherit=True))
        place = like.co_name, like.co_firstlineno
        return next(code for code in codes if (code.co_name, code.co_firstlineno) == place)

    def stores(self, name: str) -> list[ast.AST]:
        """Return the places that give a local variable a value, as an argument or otherwise."""
        return [
            node
            for node in ast.walk(self.definition)
            if (isinstance(node, ast.Name) and type(node.ctx) is ast.Store and node.id == name)
            or (isinstance(node, ast.arg) and node.arg == name)
        ]

    def assigned(self, node: ast.expr) -> ast.expr:
        """Follow a local variable that is assigned once."""
        stores = self.stores(node.id) if isinstance(node, ast.Name) else None
        statements = ast.walk(self.definition) if stores else ()
        own = (n.value for n in statements if isinstance(n, ast.Assign) and n.targets == stores)
        return next(own, node)

    def resolve(self, node: ast.expr) -> object:
        """Return the function or constant that a name refers to, or None."""
        chain = dotted(self.assigned(node))
        names = {} if self.stores(chain[0]) else bytecode.outer_names(self.function)
        return bytecode.resolve(chain, names)


def called_by(function: FunctionType) -> list[object]:
    """Return what the function calls by name, or without its source all that it may refer to."""
    try:
        source = Source(function)
    except LookupError:
        return bytecode.may_refer_to(function)
    return [source.resolve(n.func) for n in ast.walk(source.definition) if isinstance(n, ast.Call)]
