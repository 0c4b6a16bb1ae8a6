"""The layers, and what a dropout call does inside ``arm_loss``.

Pickled models of format 1 look for the classes below in this module.
"""

from lbd._layers.bernoulli import (
    LearnableDropout,
    LearnableDropout1d,
    LearnableDropout2d,
    LearnableDropout3d,
)

__all__ = ["LearnableDropout", "LearnableDropout1d", "LearnableDropout2d", "LearnableDropout3d"]
