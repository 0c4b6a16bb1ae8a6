"""torchvision's ``StochasticDepth``, which is a drop path by another name."""

from lbd._conversion.recipes.timm import DropPaths


class Depths(DropPaths):
    suffix, rate = "StochasticDepth", "p"
