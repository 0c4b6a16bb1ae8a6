"""A classifier on a BERT-style encoder (Devlin et al. 2019), with one rate at each of its sites."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.base import MakeDropout, Net, Spot

_SPOT = Spot(0.1)


class _Layer(nn.Module):
    def __init__(self, dropout: MakeDropout, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropouts = nn.ModuleList(dropout(_SPOT) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = self.dropouts[0](torch.softmax(q / q.shape[-1] ** 0.5 @ k.mT, -1))
        mixed = self.mix((attention @ v).transpose(1, 2).flatten(2))
        x = self.norms[0](self.dropouts[1](mixed, residual=x))
        return self.norms[1](self.dropouts[2](self.narrow(F.gelu(self.widen(x))), residual=x))


class Encoder(Net):
    """The defaults are the sizes of BERT-Mini (Turc et al. 2019)."""

    def __init__(
        self,
        dropout: MakeDropout,
        *,
        layers: int = 4,
        width: int = 256,
        vocabulary: int = 30522,
        classes: int = 2,
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        blocks = (_Layer(dropout, width, max(width // 64, 1)) for _ in range(layers))
        self.blocks = nn.Sequential(dropout(_SPOT), *blocks)
        pooler = nn.Linear(width, width), nn.Tanh()
        self.head = nn.Sequential(*pooler, dropout(_SPOT), nn.Linear(width, classes))

    def prefix(self, x: Tensor) -> list[Tensor]:
        return [self.norm(self.words(x) + self.positions.weight[: x.shape[1]])]

    def rest(self, features: list[Tensor]) -> Tensor:
        return self.head(self.blocks(features[0])[:, 0])
