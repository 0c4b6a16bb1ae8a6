"""One input, two hidden ReLU units and one output: few enough masks to sum over."""

from itertools import product

import torch
from torch import Tensor

import lbd
from bench.models.base import MakeDropout
from bench.models.mlp import Mlp

EXAMPLES = 100


class Toy(Mlp):
    """Both units are active for most inputs, so that each one's mask matters to the other."""

    def __init__(self, dropout: MakeDropout, keep_probs: tuple[float, float]) -> None:
        super().__init__(dropout, (1, 2, 1))
        start = [[[1.0], [-0.5]], [0.5, 1.0], [[0.8, 0.6]], [0.0]]
        with torch.no_grad():
            self.keep_logit.copy_(torch.tensor(keep_probs).logit())
            for parameter, value in zip(lbd.param_groups(self)[0]["params"], start, strict=True):
                parameter.copy_(torch.tensor(value))

    @property
    def keep_logit(self) -> Tensor:
        return self.get_parameter("others.0.dropout.keep_logit")

    def losses(self, features: list[Tensor], target: Tensor) -> Tensor:
        return (self.rest(features)[:, 0] - target).square()

    def exact_gradient(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the gradient of the expected loss under binary masks, for the two logits."""
        logits = self.keep_logit.detach().double().requires_grad_()
        weight, bias = (p.detach().double() for p in self.others[1].parameters())
        k, hidden = logits.sigmoid(), self.first(x).detach().relu().double()
        masks = torch.tensor(list(product((0, 1), repeat=2)))
        chances = torch.where(masks == 1, k, 1 - k).prod(1)
        outputs = (hidden * (masks / k)[:, None]) @ weight[0] + bias
        return torch.autograd.grad(chances @ (outputs - y).square().mean(1), logits)[0]


def data() -> tuple[Tensor, Tensor]:
    """A noisy bend, which the net can fit."""
    x, noise = torch.randn(2, EXAMPLES, generator=torch.Generator().manual_seed(0))
    return x[:, None], 1.2 * (x + 0.3).relu() + 0.7 * (0.8 - x).relu() + 0.1 * noise
