"""Finding which field of a model's config sets which rate, by building the model again."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from lbd._conversion.sites import Field, Recipe, Site
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import BernoulliDropout


def _may_be_rate(field: str, value: object) -> bool:
    named = "drop" in field.rpartition(".")[2] and "layerdrop" not in field
    return named and (value is None or (type(value) in (float, int) and 0 <= value < 1))  # type: ignore[operator]


class Configured(Recipe):
    """A library whose models are built from a config, which ``save_pretrained`` writes."""

    owns: Callable[[nn.Module], bool]

    def values(self, model: Any) -> dict[str, Any]:
        raise NotImplementedError

    def write(self, model: Any, field: str, value: Any) -> None:
        raise NotImplementedError

    def build(self, model: Any, values: dict[str, Any]) -> Any:
        """Return a new model of the same class, with these changes to its config."""
        raise NotImplementedError

    def _converted(self, tree: Tree) -> list[nn.Module]:
        """Return the library's models that hold layers other than adapters', outermost first."""
        ours = (n for n, m in tree.modules.items() if hasattr(type(m), "_rate_name"))
        ours = (n for n in ours if getattr(tree.modules[n], "_origin", None) != "adapter")
        above = {module for name in ours for module in tree.ancestors(name)}
        return [module for module in tree.names if module in above and self.owns(module)]

    def savers(self, tree: Tree) -> Iterator[tuple[nn.Module, str]]:
        return ((model, "save_pretrained") for model in self._converted(tree))

    def fields(self, tree: Tree, find: Callable[[Tree], list[Site]]) -> Iterator[Field]:
        done: set[nn.Module] = set()
        for model in self._converted(tree):
            name = tree.names[model][0]
            if done.isdisjoint(tree.ancestors(name)) and any(
                isinstance(m, BernoulliDropout) for m in Tree(model).names
            ):
                try:
                    yield from list(self._fields(name, model, find))
                    done.add(model)
                except Exception as error:  # The model's own code, which may raise anything.
                    warnings.warn(
                        f"lbd could not write the rates into the config: {type(model).__name__}"
                        f"(config) raised {error!r:.200}. save_conversion keeps them.",
                        stacklevel=2,
                    )

    def _fields(self, name: str, model: Any, find: Callable[..., list[Site]]) -> Iterator[Field]:
        """Yield the config's fields that set drop rates, by building the model with other values.

        The last build scales each field by a different factor. The factor by which a site's rate
        grows then identifies its field.
        """

        def build(values: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
            with torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                twin = self.build(model, values)
            return {s.name: s for s in find(Tree(twin)) if s.given}, set(twin.state_dict())

        now = {k: value for k, value in self.values(model).items() if _may_be_rate(k, value)}
        (present, keys), (first, other_keys) = build({}), build(dict.fromkeys(now, 0.125))
        if keys != other_keys:  # A rate above 0 adds a layer, and the weights would no longer load.
            now = {field: value for field, value in now.items() if value}
            first = build(dict.fromkeys(now, 0.125))[0]
        growths = {field: 1.5 + i / len(now) for i, field in enumerate(now)}
        second = build({field: 0.125 * growth for field, growth in growths.items()})[0]
        for field, growth in growths.items():
            grown = ((s, second[s.name].given / growth) for s in first.values() if s.name in second)
            own = [site for site, rate in grown if math.isclose(rate, site.given, rel_tol=1e-4)]
            rates = {s.name: getattr(present.get(s.name), "given", 0.0) for s in own}
            # Otherwise a loaded model would start to drop in eval().
            if not any(site.always_on and not rates[site.name] for site in own):
                sites = {join(name, s.name): (rates[s.name], s.given / 0.125) for s in own}
                write = partial(self.write, model, field)
                yield Field(join(name, f"config.{field}"), now[field], write, sites)
