"""All that conversion knows of other libraries, in a file for each. It imports none but torch."""

from torch import nn

from lbd._conversion.recipes import diffusers, peft, timm, torch_nn, torchvision, transformers
from lbd._conversion.recipes.add_norm import AddNorms
from lbd._conversion.recipes.residuals import Residuals
from lbd._conversion.recipes.torch_calls import Calls
from lbd._conversion.sites import Recipe, Site
from lbd._conversion.tree import Tree

INSERTED, CALLS = torch_nn.Inserted(), Calls()
VARIATIONAL = torch_nn.Variational({**torch_nn.PRODUCTS, **transformers.PRODUCTS})
DROPOUT = peft.Adapters(), torch_nn.Layers(), timm.DropPaths(), torchvision.Depths(), CALLS
BLOCKS: tuple[Recipe, ...] = Residuals(), AddNorms(), peft.LoraLayers()
ALL = *DROPOUT, *BLOCKS, INSERTED, VARIATIONAL, transformers.Models(), diffusers.Models()


def find(tree: Tree, recipes: tuple[Recipe, ...] = DROPOUT) -> list[Site]:
    """A module that is a site for one recipe is shown to no other."""
    sites: dict[str, Site] = {}
    for module, (name, *_) in tree.names.items():
        for recipe in recipes:
            if name not in sites:
                sites |= {site.name: site for site in recipe.find(tree, name, module)}
    return list(sites.values())


def finish(model: nn.Module) -> dict[str, str]:
    tree = Tree(model)
    return dict(note for recipe in BLOCKS for note in recipe.finish(tree))
