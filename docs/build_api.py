"""Writes api.md from the docstrings of the public names. Run it with ``make api``."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import DocstringStyle, parse

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "lbd",
    "lbd.functional",
    "lbd.metrics",
    "lbd.plot",
    "lbd.baselines",
    "lbd.sklearn",
    "lbd.integrations",
    "lbd.integrations.huggingface",
    "lbd_kernels.reference",
]


def _markdown(text: str | None) -> str:
    return re.sub(r":\w+:`", "`", text or "").replace("``", "`")


def _signature(value: Any) -> str:
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _describe(docstring: str | None) -> Iterator[str]:
    parsed = parse(docstring or "", DocstringStyle.GOOGLE)
    yield _markdown(parsed.description).strip()
    for kind, heading in (("param", "Argument"), ("attribute", "Attribute")):
        rows = [
            f"| `{p.arg_name}` | {' '.join(_markdown(p.description).split())} |"
            for p in parsed.params
            if p.args[0] == kind
        ]
        if rows:
            yield "\n".join([f"| {heading} | Meaning |", "| --- | --- |", *rows])
    if parsed.returns:
        yield f"**Returns.** {_markdown(parsed.returns.description)}"
    for example in parsed.examples:
        yield f"```pycon\n{example.description}\n```"


def _members(cls: type, seen: set[str]) -> Iterator[str]:
    """Describe our own methods and properties, each under the first class that has it."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lbd")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        member = inspect.getattr_static(cls, name)
        function = member.fget if isinstance(member, property) else member
        if not inspect.isfunction(function) or not function.__module__.startswith("lbd"):
            continue
        if function.__doc__ and function.__doc__ not in seen:
            seen.add(function.__doc__)
            yield f"#### `.{name}{_signature(member) if member is function else ''}`"
            yield from _describe(function.__doc__)


def _in_order(module: Any) -> list[tuple[str, Any]]:
    """A class comes after the public one that it extends."""
    public = {name: getattr(module, name) for name in module.__all__}

    def extends(item: tuple[str, Any]) -> bool:
        return any(base in public.values() for base in getattr(item[1], "__bases__", ()))

    return sorted(public.items(), key=extends)


def _blocks() -> Iterator[str]:
    yield "# API reference"
    yield "`make api` builds this page from the docstrings. Later releases keep every name."
    yield ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    seen: set[str] = set()
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        yield from _describe(module.__doc__)
        for name, value in _in_order(module):
            if callable(value):
                yield f"### {name}"
                yield f"`{module.__name__}.{name}{_signature(value)}`"
                yield from _describe(value.__doc__)
            if inspect.isclass(value):
                yield from _members(value, seen)


def build() -> str:
    return "\n\n".join(filter(None, _blocks())) + "\n"


if __name__ == "__main__":
    # transformers would import it, and PyPI's build does not load beside a CPU build of torch.
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    PAGE.write_text(build(), encoding="utf-8")
