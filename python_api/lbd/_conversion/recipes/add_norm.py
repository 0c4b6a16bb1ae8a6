"""Dropout, a residual and a norm in one kernel: in BERT's family, and torch's post-norm layers."""

import ast
import copy
import itertools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lbd._conversion import blocks, bytecode, routes
from lbd._conversion.source import dotted
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import LearnableDropout
from lbd._layers.fusion import NORMS

_FUSED = "in one kernel with the residual and the norm"
_DIFFERS = "not in one kernel with its norm, because that gave another result in a trial"


def _is_ready(layer: Any, norm: Any) -> bool:
    return (
        type(layer) is LearnableDropout and type(norm) in NORMS and layer.training and layer._p > 0
    )


def _is_private(layer: LearnableDropout, source: nn.Module) -> bool:
    """Whether no other code can edit what the layer saves of its input, or see it overwritten."""
    return type(source) is nn.Linear or (not layer.inplace and layer._own_logit() is None)


def _call(module: nn.Module, x: Tensor) -> Tensor:
    """Run a module that has no hooks.

    Skipping ``__call__`` saves about what our checks cost when torch's kernels are the faster.
    """
    return module.forward(x) if type(module) in (nn.Linear, LearnableDropout) else module(x)


def _add_norm(layer: LearnableDropout, norm: Any, x: Tensor, residual: Tensor) -> Tensor:
    y = layer._add_norm(x, None, residual, norm)
    return norm.forward(residual + layer.forward(x)) if y is None else y


class _Fusing(blocks.Block):
    def pairs(self) -> Sequence[tuple[str, str]]:
        """Return the names of each dropout and its norm."""
        raise NotImplementedError

    def twin(self) -> tuple[nn.Module, Sequence[Any]]:
        """Return a small module of the class, whose ``pairs`` are yet to be set, and its inputs."""
        raise NotImplementedError


class _Inline(ast.NodeTransformer):
    def __init__(self) -> None:
        self.values: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node)


def _as_expression(definition: ast.FunctionDef) -> ast.expr | None:
    """Return a function's result as one expression, if its other statements only assign names."""
    inline, docstring = _Inline(), ast.get_docstring(definition) is not None
    *steps, last = copy.deepcopy(definition.body[docstring:] or definition.body)
    for step in steps:
        match step:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                inline.values[name] = inline.visit(value)
            case _:
                return None
    return inline.visit(last.value) if isinstance(last, ast.Return) and last.value else None


@bytecode.cached
def _children_in(forward: FunctionType) -> tuple[str, ...]:
    """Name the children of a forward that is ``norm(dropout(dense(x)) + residual)`` and no more."""
    try:
        definition = routes.rerouted(forward).definition
    except LookupError:
        return ()
    given, result = definition.args, _as_expression(definition)
    parts = [node for statement in definition.body for node in ast.walk(statement)]
    calls = [dotted(node.func)[-1] for node in parts if isinstance(node, ast.Call)]
    others = given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg
    if result is None or len(calls) != 3 or len(given.args) != 3 or others:
        return ()
    own, x, residual = (part.arg for part in given.args)
    for dense, dropout, norm in itertools.permutations(calls):
        terms = f"{own}.{dropout}({own}.{dense}({x}))", residual
        sums = " + ".join(terms), " + ".join(reversed(terms))
        if ast.unparse(result) in [f"{own}.{norm}({total})" for total in sums]:
            return dense, dropout, norm
    return ()


def _children_of(cls: Any) -> tuple[str, ...]:
    forward = blocks.forward_of(cls)
    return _children_in(forward) if isinstance(forward, FunctionType) else ()


class DenseAddNorm(_Fusing):
    """A module such as ``BertOutput``."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Read this first, since the next line edits the class's forward.
        self.names = _children_of(state["cls"])
        super().__setstate__(state)
        if not self.names:  # The pickle was made with another version of the class.
            self.key = None

    def pairs(self) -> Sequence[tuple[str, str]]:
        return [(self.names[1], self.names[2])]

    def twin(self) -> tuple[nn.Module, Sequence[Any]]:
        module: nn.Module = object.__new__(self.cls)
        nn.Module.__init__(module)
        module.add_module(self.names[0], nn.Linear(4, 8))
        return module, [torch.randn(2, 3, width, requires_grad=True) for width in (4, 8)]

    def run(self, module: Any, /, x: Tensor, residual: Tensor) -> Tensor | None:  # type: ignore[override]
        dense, layer, norm = parts = [*map(module._modules.get, self.names)]
        if dense is None or not (module.training and _is_ready(layer, norm)):
            return None
        if layer._is_watched(parts) or not _is_private(layer, dense):
            return None
        return _add_norm(layer, norm, _call(dense, x), residual)


_PAIRS = ("dropout1", "norm1"), ("dropout2", "norm2"), ("dropout3", "norm3")
_PARTS = "_sa_block", "_mha_block", "_ff_block"  # The methods that end in each dropout.


class _TorchLayer(_Fusing):
    attentions: tuple[str, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.methods = [name for name in _PARTS if hasattr(self.cls, name)]
        # The children in the order of their calls: each branch's, then its dropout and its norm.
        branches = *([name] for name in self.attentions), ["linear1", "dropout", "linear2"]
        both = zip(branches, self.pairs(), strict=True)
        self.parts = [name for branch, pair in both for name in (*branch, *pair)]

    def pairs(self) -> Sequence[tuple[str, str]]:
        return _PAIRS[: len(self.methods)]

    def _small(self, *lengths: int) -> tuple[nn.Module, list[Tensor]]:
        module = self.cls(8, 2, 8, batch_first=True)
        return module, [torch.randn(2, length, 8, requires_grad=True) for length in lengths]

    def through(self, module: Any, x: Tensor, *attending: tuple[Any, ...]) -> Tensor | None:
        """Each attention has its keys, or None for ``x``, and then its two masks and is_causal."""
        children, cls = module._modules, type(module)
        if not module.training or module.norm_first:
            return None
        for name in self.methods:
            if name in module.__dict__ or getattr(cls, name).__module__ != self.cls.__module__:
                return None
        parts = [*map(children.get, self.parts)]
        first, inner, last, layer, norm = parts[-5:]
        if None in parts or not _is_ready(layer, norm) or layer._is_watched(parts):
            return None
        sites = [parts[i : i + 3] for i in range(0, 3 * len(attending), 3)]
        for attention, *site in sites:
            if type(attention) is not nn.MultiheadAttention or not _is_ready(*site):
                return None
        if not _is_private(layer, last):
            return None
        for (attention, *site), (keys, mask, padding, causal) in zip(sites, attending, strict=True):
            keys = x if keys is None else keys
            h = attention.forward(x, keys, keys, padding, False, mask, is_causal=causal)[0]
            x = _add_norm(site[0], site[1], h, x)
        h = _call(inner, module.activation(_call(first, x)))
        return _add_norm(layer, norm, _call(last, h), x)


def _masks(queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """For a twin: an attention mask and a padding mask."""
    return torch.randn(queries, keys), torch.randn(2, keys)


class EncoderLayer(_TorchLayer):
    attentions = ("self_attn",)

    def twin(self) -> tuple[nn.Module, Sequence[Any]]:
        module, inputs = self._small(3)
        return module, [*inputs, *_masks(3, 3), False]

    def run(self, module: Any, /, x: Tensor, *options: Any) -> Tensor | None:  # type: ignore[override]
        return self.through(module, x, (None, *options))


class DecoderLayer(_TorchLayer):
    attentions = "self_attn", "multihead_attn"

    def twin(self) -> tuple[nn.Module, Sequence[Any]]:
        (module, inputs), own, other = self._small(3, 4), _masks(3, 3), _masks(3, 4)
        return module, [*inputs, own[0], other[0], own[1], other[1], False, False]

    def run(self, module: Any, /, x: Tensor, memory: Tensor, *options: Any) -> Tensor | None:  # type: ignore[override]
        if memory is None:
            return None
        return self.through(module, x, (None, *options[::2]), (memory, *options[1::2]))


_TORCH_LAYERS: dict[type, type[_Fusing]] = {
    nn.TransformerEncoderLayer: EncoderLayer,
    nn.TransformerDecoderLayer: DecoderLayer,
}


@bytecode.cached
def _block(cls: type) -> _Fusing:
    return _TORCH_LAYERS.get(cls, DenseAddNorm)(cls)


@bytecode.cached
def _is_proved(cls: type, kinds: tuple[type, ...]) -> bool:
    """``kinds`` are the classes of the norms."""

    def build() -> tuple[nn.Module, Sequence[Any]]:
        module, inputs = block.twin()
        for (dropout, norm), kind in zip(block.pairs(), kinds, strict=True):
            module.add_module(dropout, LearnableDropout(0.25))
            module.add_module(norm, kind(8))
            for parameter in module.get_submodule(norm).parameters():
                parameter.detach().normal_()
        return module, inputs

    block = _block(cls)
    return blocks.agrees(block, build)


class AddNorms(blocks.Blocks):
    def block_for(
        self, tree: Tree, name: str, module: Any
    ) -> tuple[blocks.Block | None, dict[str, str]]:
        cls, children = type(module), module._modules
        there = {type(child) for child in children.values()}
        if LearnableDropout not in there or there.isdisjoint(NORMS):
            return None, {}
        if module.norm_first if cls in _TORCH_LAYERS else not _children_of(cls):
            return None, {}
        pairs = _block(cls).pairs()
        layers, norms = ([children.get(pair[i]) for pair in pairs] for i in range(2))
        kinds = tuple(map(type, norms))
        if not all(type(layer) is LearnableDropout and layer._can_add_norm() for layer in layers):
            return None, {}
        if not set(kinds) <= set(NORMS):
            return None, {}
        proved = _is_proved(cls, kinds)
        notes = {join(name, dropout): _FUSED if proved else _DIFFERS for dropout, _ in pairs}
        return _block(cls) if proved else None, notes
