"""The four kinds of dropout that Boluki et al. (2020) compare, and how each is trained."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

import lbd
from bench.models import dropouts
from bench.models.base import MakeDropout, Net

TEMPERATURE = 0.67  # Concrete's, in the authors' code.


class Method(NamedTuple):
    dropout: MakeDropout
    learns: bool = True
    arm: bool = False

    def loss(self, model: Net, x: Tensor, y: Tensor, observations: int | None = None) -> Tensor:
        """Return the mean loss. Given the training set's size, learned rates add their KL."""
        closure = partial(model.losses, model.prefix(x), y)
        loss = lbd.arm_loss(model, closure) if self.arm else closure().mean()
        if self.learns and observations:
            loss = loss + lbd.kl_divergence(model) / observations
        return loss


MC, LBD = "MC", "LBD"
METHODS = {
    MC: Method(dropouts.stock, learns=False),
    "Gaussian": Method(dropouts.gaussian),
    "Concrete": Method(dropouts.concrete_at(TEMPERATURE)),
    LBD: Method(dropouts.learned, arm=True),
}
