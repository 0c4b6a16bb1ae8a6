"""timm's ``DropPath``, and the copies of it in transformers and in users' own code."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lbd._conversion import edits
from lbd._conversion.recipes.torch_nn import altered
from lbd._conversion.sites import Recipe, Site
from lbd._conversion.tree import Tree
from lbd._layers.drop_path import LearnableDropPath, in_place_of

_verdicts: dict[object, str | None] = {}


def _trial(module: nn.Module, rate: str) -> str | None:
    """Run a copy, and return how it differs from lbd's layer under the mask that it drew."""
    twin = copy.copy(module)
    vars(twin)[rate] = 0.25
    for shape in ((256, 3), (256, 3, 2), (256, 3, 2, 2)):
        x = torch.rand(shape, dtype=torch.float32) + 1
        twin.training = False
        if not torch.equal(type(twin).forward(twin, x.clone()), x):
            return "it is not the identity in eval()"
        twin.training = True
        y = type(twin).forward(twin, same := x.clone())
        kept = y.flatten(1).any(1).view(-1, *[1] * (x.dim() - 1))
        if not 0.6 < kept.float().mean() < 0.9:
            return "it does not drop each example on its own, at its rate"
        if y.shape != x.shape or not torch.allclose(y, x * kept / 0.75) or not torch.equal(same, x):
            return "it does not scale the examples that it keeps as lbd's layer would"
    return None


class DropPaths(Recipe):
    """The name only makes a module a candidate. A trial decides."""

    suffix, rate = "DropPath", "drop_prob"

    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        if type(module).__name__.endswith(self.suffix) and self.rate in vars(module):
            site = Site(name, self, LearnableDropPath, float(vars(module)[self.rate] or 0))
            bare = not (module._modules or module._parameters or module._buffers)
            site.obstacle = altered(module, bare) or self._verdict(module)
            yield site

    def _verdict(self, module: nn.Module) -> str | None:
        options = edits.own_attributes(module) | {self.rate: None}
        key = type(module), *(it for it in options.items() if isinstance(it[1], str | int | float))
        if key not in _verdicts:
            with torch.random.fork_rng([]), torch.device("cpu"):
                torch.default_generator.manual_seed(0)
                try:
                    _verdicts[key] = _trial(module, self.rate)
                except Exception as error:  # The module's own code may raise anything.
                    _verdicts[key] = f"it failed a trial on a plain tensor ({error!r:.80})"
        return _verdicts[key]

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        module: Any = tree.modules[site.name]
        fresh = LearnableDropPath(**options)
        plain = edits.own_attributes(module).items()
        fresh._stock = type(module), {k: v for k, v in plain if not callable(v)}
        del vars(module)[self.rate]
        return edits.become(module, fresh, in_place_of(module.__class__))
