"""Standing in for a module's whole forward, where lbd can do the same with less work.

The method gets a first statement that offers the call to the module's ``Block``. If that declines,
or the module has none, the method goes on as it was written.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modes import lock
from lbd._conversion import bytecode, routes
from lbd._conversion.sites import Recipe
from lbd._conversion.source import Source
from lbd._conversion.tree import Tree
from lbd_kernels import choose_backend

BLOCK = "_lbd_block"


def forward_of(cls: Any) -> FunctionType:
    return inspect.unwrap(cls.forward)


def _key(method: FunctionType) -> str:
    return f"{method.__module__}.{method.__qualname__}"


def with_code(method: FunctionType, code: CodeType) -> FunctionType:
    copy = FunctionType(code, method.__globals__, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy


@bytecode.cached
def opened(method: FunctionType) -> tuple[FunctionType, Source]:
    """Give a method its first statement. Return it as it was, and that source.

    Raises ``LookupError`` if it has no source.
    """
    before = routes.rerouted(method)
    source, own = before.copy(), before.definition.args
    first, *names = (part.arg for part in (*own.posonlyargs, *own.args))
    names += [f"*{own.vararg.arg}"] if own.vararg else []
    names += [f"{part.arg}={part.arg}" for part in own.kwonlyargs]
    names += [f"**{own.kwarg.arg}"] if own.kwarg else []
    offer = f"{first}.{BLOCK}.offer({_key(method)!r}, {', '.join([first, *names])})"
    text = f"if {BLOCK!r} in {first}.__dict__ and ({BLOCK} := {offer}) is not None: return {BLOCK}"
    source.definition.body.insert(0, source.parse(text, source.definition.body[0]))
    routes.install(method, source)
    return with_code(method, before.compile()), before


class Block:
    """It holds no tensors or modules, so copies of a model may share it. Pickles name its class."""

    def __init__(self, cls: type) -> None:
        self.__setstate__({"cls": cls})

    def __getstate__(self) -> dict[str, Any]:
        return {"cls": self.cls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.cls, self.key = state["cls"], None
        with lock:
            if has_source(self.cls):
                self.key = _key(forward_of(self.cls))

    def offer(self, key: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block, or return None to leave the call to the model's own forward.

        It declines under torch.compile, which does better on the model's own operations. It also
        declines the call from a base class's forward, which has another key.
        """
        if torch.compiler.is_compiling() or key != self.key:
            return None
        return self.run(module, *args, **kwargs)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of forward, or None to decline. Defaults have been filled in."""
        raise NotImplementedError


def has_source(cls: type) -> bool:
    try:
        return bool(opened(forward_of(cls)))
    except LookupError:
        return False


def agrees(block: Block, build: Callable[[], tuple[nn.Module, Sequence[Any]]]) -> bool:
    """Whether a block takes a call, and gives the stock output and gradients under the same masks.

    ``build`` makes a small module of the block's class on the CPU, with lbd's layers, and inputs.
    """

    def results(forward: Callable[..., Any]) -> list[Tensor]:
        torch.default_generator.manual_seed(0)
        y = forward(module, *args)
        leaves = [x for x in (*args, *module.parameters()) if getattr(x, "requires_grad", False)]
        weights = torch.linspace(-1, 2, y.numel()).view_as(y)
        return [y, *torch.autograd.grad(y, leaves, weights, materialize_grads=True)]

    if block.key is None:
        return False
    with lock, torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False):
        chosen = choose_backend("reference")  # The user's choice may not run on a CPU.
        try:
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                torch.default_generator.manual_seed(0)
                module, args = build()
                stock, ours = results(opened(forward_of(block.cls))[0]), results(block.run)
                torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)
        except Exception:  # Another library's code, which may raise anything.
            return False
        finally:
            choose_backend(chosen)
    return True


class Blocks(Recipe):
    """A recipe that acts once the layers are in."""

    def block_for(self, tree: Tree, name: str, module: Any) -> tuple[Block | None, dict[str, str]]:
        """Return the module's block, if it is to have one, and notes for the report by site."""
        raise NotImplementedError

    def finish(self, tree: Tree) -> Iterator[tuple[str, str]]:
        for module, (name, *_) in tree.names.items():
            block, notes = self.block_for(tree, name, module)
            if block is not None:
                vars(module)[BLOCK] = block
            yield from notes.items()

    def remove(self, module: nn.Module) -> None:
        vars(module).pop(BLOCK, None)
