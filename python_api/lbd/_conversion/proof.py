"""Running example inputs through the stock model and the converted one, under the same masks.

That shows which sites are called and on what, which dropout no recipe has found, and which blocks
would change by being converted.
"""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lbd._common.modes import eagerly, modes
from lbd._common.modules import all_modules, tensors_in
from lbd._common.replay import refuse_lazy, traceless
from lbd._conversion import edits
from lbd._conversion.features import Input, input_feature_dim, output_feature_dim
from lbd._conversion.finding import FUNCTIONS
from lbd._conversion.sites import Site, open_sites
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private

_Install = Callable[[Site], nn.Module]
# BatchNorm would refuse to train on one example, and lbd's layers would count features.
_STILL = torch_private.AnyBatchNorm, BernoulliDropout, VariationalLayer


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _arguments(example: Any) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    args = args if isinstance(args, tuple) else (args,)
    return [*map(_copy, args)], {key: _copy(x) for key, x in kwargs.items()}


def _undone(model: nn.Module) -> ExitStack:
    stack = ExitStack()
    stack.callback(edits.snapshot(model))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    return stack


class _Run(TorchFunctionMode):
    """Watches a model in training, which can take other branches or skip layers, and in eval()."""

    def __init__(self, tree: Tree, example: Any, sites: list[Site], install: _Install) -> None:
        """The model is left as it was, and so are the generators and the example."""
        super().__init__()
        # The block whose code has just run, and the shapes and sizes of what it gave.
        self.events: list[tuple[str, list[torch.Size], list[float]]] = []
        self.inputs: dict[str, list[Input]] = {}  # By the name of each site that was called.
        self.stock: dict[str, str] = {}  # The functions that dropped elsewhere, by module.
        self.error: Exception | None = None
        self._blocks, self._sites, self._outputs = [""], list[str](), list[Any]()
        with _undone(tree.modules[""]):
            with edits.all_or_nothing(tree.modules[""]):
                layers = {self._rehearse(tree, site, install) for site in sites}
            for module, (name, *_) in tree.names.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    module.register_forward_pre_hook(partial(self._enter, name))
                    module.register_forward_hook(self._leave)
            try:
                self._run(tree.modules[""], example, layers)
            except Exception as error:  # The model's own code, which may raise anything.
                self.error = error

    def _rehearse(self, tree: Tree, site: Site, install: _Install) -> nn.Module:
        forward, layer = site.recipe.stock_forward(tree, site), install(site)
        vars(layer)["forward"] = partial(self._at_site, site.name, forward)
        if site.given is not None:  # The model's code may read it.
            vars(layer)["_p"] = site.given
        return layer

    def _run(self, model: nn.Module, example: Any, layers: set[nn.Module]) -> None:
        moving = {m: m in layers or not isinstance(m, _STILL) for m in all_modules(model)}
        for flags in (moving, dict.fromkeys(moving, False)):
            args, kwargs = _arguments(example)
            with traceless(list(flags)), modes(flags), eagerly(), self:
                model(*args, **kwargs)

    def _note_input(self, x: Any) -> None:
        if isinstance(x, Tensor) and not x.is_nested:
            dim = input_feature_dim(tuple(x.shape), self._outputs)
            self.inputs[self._sites[-1]].append(Input(tuple(x.shape), x.device, dim))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (known := FUNCTIONS.get(id(func))) and self._sites:
            self._note_input((*args, None)[0])
        elif known:
            given = dict(enumerate(args)) | (kwargs or {})
            p, on = (given.get(a[0], given.get(a[1])) if a else 1 for a in known[1:3])
            if p and on is not False:
                self.stock[self._blocks[-1]] = func.__name__
        return func(*args, **kwargs or {})

    def _at_site(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._sites.append(name)
        self.inputs.setdefault(name, [])
        self._note_input((*args, *kwargs.values())[0])
        result = forward(*args, **kwargs)
        self._sites.pop()
        return result

    def _note(self, values: Any) -> None:
        own = [x for x in tensors_in(values) if x.layout is torch.strided and not x.is_nested]
        sizes = [float(x.abs().float().sum()) for x in own if x.is_floating_point() > x.is_meta]
        self.events.append((self._blocks[-1], [x.shape for x in own], sizes))

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._note(args)
        self._blocks.append(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._note(output)
        self._blocks.pop()
        if (dim := output_feature_dim(module)) is not None and isinstance(output, Tensor):
            self._outputs.append((tuple(output.shape), dim))

    def first_difference(self, other: "_Run") -> str | None:
        """Return the name of the block whose code first gave something else in this run."""
        for own, theirs in zip(self.events, other.events, strict=False):
            if own[:2] != theirs[:2] or not np.allclose(own[2], theirs[2], 1e-4, equal_nan=True):
                return own[0]
        return None if len(self.events) == len(other.events) else self._blocks[-1]


def _block_nearest(tree: Tree, sites: list[Site], cls: type) -> None:
    """Of the sites inside modules of this class, leave the least deeply nested ones stock."""
    above = [[*map(type, tree.ancestors(site.name))] for site in sites]
    depths = [own.index(cls) if cls in own else math.inf for own in above]
    for site, depth in zip(sites, depths, strict=True):
        if depth == min(depths):
            site.obstacle = f"with it converted, a {cls.__name__} differed on the example inputs"


def prove(tree: Tree, sites: list[Site], example: Any, install: _Install) -> _Run:
    """Block the sites that would change the model, or that it never calls. Return the last run."""
    refuse_lazy("With example_inputs, convert", tree.modules[""], tree.names)
    stock = _Run(tree, example, [], install)
    if stock.error is not None:
        raise ValueError(
            f"The model failed on example_inputs ({type(stock.error).__name__}: {stock.error}). "
            "Pass a tensor, a tuple of its arguments, or a dict of its keyword arguments, as in a "
            "training step."
        ) from stock.error
    ours = _Run(tree, example, open_sites(sites), install)
    while (block := ours.first_difference(stock)) is not None and open_sites(sites):
        if _Run(tree, example, [], install).first_difference(stock) is not None:
            break  # A model that does not repeat itself cannot be compared with anything.
        _block_nearest(tree, open_sites(sites), type(tree.modules[block]))
        ours = _Run(tree, example, open_sites(sites), install)
    for site in open_sites(sites):
        site.doubt, site.unlisted = None, site.unlisted and site.name not in ours.inputs
        if site.name not in ours.inputs:
            site.obstacle = "the model did not call it on the example inputs"
    return ours


def warm_up(model: nn.Module, example: Any) -> None:
    """Run the converted model once, so that the blocks which prove themselves at a call do so."""
    modules, (args, kwargs) = all_modules(model), _arguments(example)
    if paths := {m for m in modules if isinstance(m, LearnableDropPath) and m.keep_logit is None}:
        flags = {m: m in paths or not isinstance(m, _STILL) for m in modules}
        with _undone(model), traceless(modules), modes(flags), eagerly():
            model(*args, **kwargs)
