"""A site is a place that could be converted. A recipe knows one pattern of site."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from lbd._conversion import bytecode
from lbd._conversion.tree import Tree
from lbd._layers.attention import AttentionDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.recurrent import RecurrentDropout
from lbd._layers.variational import VariationalLayer

FAMILIES = {
    AttentionDropout: "attention",
    LearnableDropPath: "drop_path",
    RecurrentDropout: "recurrent",
}


@dataclasses.dataclass
class Site:
    name: str
    recipe: "Recipe"
    kind: Any = nn.Module  # The stock class that does the same, or else lbd's.
    given: float | None = None  # The model's own rate, if it is known before the call.
    p: float | None = None  # The layer's rate, where that is to be another.
    obstacle: str | None = None  # Why it stays stock.
    doubt: str | None = None  # Why it may never be called. Example inputs settle that.
    fixed: str | None = None  # Why its rate cannot be learned.
    on_request: bool = False  # It learns only if convert's ``learn`` names its family.
    always_on: bool = False  # Its code may drop in eval() too.
    unlisted: bool = False  # It counts as one of the model's dropouts only if it is seen to run.
    present: bool = False  # It is an lbd layer already.

    @property
    def family(self) -> str:
        """The word for it in ``convert``'s ``learn``."""
        return next((w for cls, w in FAMILIES.items() if issubclass(self.kind, cls)), "dropout")

    @property
    def rate(self) -> float | None:
        return self.given if self.p is None else self.p

    def install(self, tree: Tree, options: dict[str, Any]) -> Any:
        if self.kind is VariationalLayer:
            return self.recipe.install(tree, self, options)
        layer = self.recipe.install(tree, self, {"device": tree.device(self.name), **options})
        layer._origin, layer._given = self.recipe.origin, self.given
        if self.family in ("dropout", "drop_path"):
            above = tree.ancestors(self.name)
            layer._expect_edits([bytecode.edits_in_place(type(module)) for module in above])
        return layer


def open_sites(sites: Iterable[Site]) -> list[Site]:
    """Return those that are still to be converted."""
    return [site for site in sites if not site.obstacle and not site.present]


class Field(NamedTuple):
    """A number from which a model takes drop rates: an attribute, or a field of a config."""

    title: str
    value: Any
    write: Callable[[Any], None]
    # For each site: the rate that the field gives it now, and the rate for each unit of the field.
    sites: dict[str, tuple[float, float]]


class Recipe:
    """How to find, install, rehearse and remove one pattern. A recipe may change a whole block."""

    origin = "module"  # Its layers carry this, and files store it.

    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        """Yield the sites at this module, converted or not."""
        return iter(())

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        """Return the layer, in its place. If this or a later one raises, all edits are undone."""
        raise NotImplementedError

    def stock_forward(self, tree: Tree, site: Site) -> Callable[..., Any]:
        """Before ``install``, return a forward for the layer that draws the stock model's masks."""
        twin = copy.copy(module := tree.modules[site.name])

        def forward(*args: Any, **kwargs: Any) -> Any:
            twin.training = module.training
            return type(twin).forward(twin, *args, **kwargs)

        return forward

    def finish(self, tree: Tree) -> Iterator[tuple[str, str]]:
        """Act on the converted model. Yield names of sites, each with a note for the report."""
        return iter(())

    def remove(self, module: nn.Module) -> None:
        """Take from one module whatever this recipe has put there."""

    def fields(self, tree: Tree, find: Callable[[Tree], list[Site]]) -> Iterator[Field]:
        """Yield the fields of this library's configs, from which a loaded model takes its rates."""
        return iter(())

    def savers(self, tree: Tree) -> Iterator[tuple[nn.Module, str]]:
        """Yield the modules that write or read this library's files, each with such a method."""
        return iter(())
