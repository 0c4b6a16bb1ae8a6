"""The semi-implicit VAE of Boluki et al. (2020), for collaborative filtering.

Dropout on the input, with a rate for each item, makes the posterior a mixture: one Gaussian for
each mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.base import MakeDropout, Net, Spot


class Sivae(Net):
    """Takes a row of interactions for each user. ``masks`` and ``beta`` may change in training."""

    def __init__(
        self,
        dropout: MakeDropout,
        items: int,
        *,
        hidden: int = 600,
        latent: int = 200,
        p: float = 0.5,
    ) -> None:
        super().__init__()
        self.masks, self.beta = 3, 0.25
        self.dropout = dropout(Spot(p, items))
        self.encoder = nn.Sequential(
            nn.Linear(items, hidden), nn.Tanh(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.Tanh(), nn.Linear(hidden, items))

    def prefix(self, x: Tensor) -> list[Tensor]:
        return [F.normalize(x)[:, None].repeat(1, self.masks, 1)]

    def _posterior(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the means and the logs of the deviations: [users, masks, latent]."""
        return self.encoder(self.dropout(features[0])).chunk(2, -1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the items' logits under one mask."""
        return self.rest([F.normalize(x)])

    def rest(self, features: list[Tensor]) -> Tensor:
        """Return the items' logits under each mask."""
        return self.decoder(self._posterior(features)[0])

    def losses(self, features: list[Tensor], target: Tensor) -> Tensor:
        mean, log_std = (half.float() for half in self._posterior(features))
        h = mean + log_std.exp() * torch.randn_like(mean)
        nll = -torch.einsum("umi,ui->um", self.decoder(h).float().log_softmax(-1), target)
        # Each sample under each component. The constants cancel against the prior's.
        scores = (h[:, :, None] - mean[:, None]) * torch.exp(-log_std[:, None])
        components = -(scores.square() / 2 + log_std[:, None]).sum(-1)
        log_ratio = components.logsumexp(-1) - math.log(self.masks) + h.square().sum(-1) / 2
        return (nll + self.beta * log_ratio).mean(1)


class MultVae(Sivae):
    """Mult-VAE (Liang et al. 2018): one mask, and so a Gaussian posterior whose KL is exact."""

    def prefix(self, x: Tensor) -> list[Tensor]:
        return [F.normalize(x)]

    def losses(self, features: list[Tensor], target: Tensor) -> Tensor:
        mean, log_std = self._posterior(features)
        logits = self.decoder(mean + log_std.exp() * torch.randn_like(mean))
        kl = ((mean.square() + torch.expm1(2 * log_std)) / 2 - log_std).sum(1)
        return self.beta * kl - (logits.log_softmax(1) * target).sum(1)
