"""Variational dropout in as few eager PyTorch operations as we could write it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sample(mean: Tensor, variance: Tensor) -> Tensor:
    # randn_like takes a far slower path for a channels-last tensor.
    eps = torch.randn(mean.numel(), device=mean.device).as_strided(mean.shape, mean.stride())
    return mean + eps * (variance + 1e-8).sqrt_()


def kl(weight: Tensor, log_sigma2: Tensor) -> Tensor:
    t = weight.square().add_(1e-16).log().sub_(log_sigma2)
    return 0.64 * (1.5 * t).sub_(1.95).sigmoid_().sum() + 0.5 * F.softplus(t).sum()


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.log_sigma2 = nn.Parameter(torch.full_like(self.weight, -10))

    def forward(self, input: Tensor) -> Tensor:
        own = self.log_sigma2  # On a CPU, exp() can be the slower.
        sigma2 = own.mul(math.log2(math.e)).exp2_() if own.is_cpu else own.exp()
        return sample(super().forward(input), F.linear(input.square(), sigma2))


class Conv2d(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.log_sigma2 = nn.Parameter(torch.full_like(self.weight, -10))

    def forward(self, input: Tensor) -> Tensor:
        sigma2 = self.log_sigma2.exp().to(memory_format=torch.channels_last)
        return sample(super().forward(input), F.conv2d(input.square(), sigma2))


def model_kl(model: nn.Module) -> Tensor:
    layers = [m for m in model.modules() if isinstance(m, Linear | Conv2d)]
    return torch.stack([kl(m.weight, m.log_sigma2) for m in layers]).sum()
