"""Optimiser settings for the rates."""

from typing import Any

from torch import nn

from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import variational_layers


def param_groups(model: nn.Module, *, rate_lr: float | None = None) -> list[dict[str, Any]]:
    """Return two optimiser groups: the model's other parameters, then its rates.

    The rates are the dropout logits and the variational layers' ``log_sigma2``. They get no weight
    decay, which would drag every drop rate towards 0.5 and every variance towards 1.

    Args:
        model: Any module.
        rate_lr: The rates' learning rate. By default they take the optimiser's, which is often
            too small: Adam moves a logit by about that much in a step, and it is 1.35 from a drop
            rate of 0.1 to one of 0.3.

    Example:
        >>> import lbd, torch
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.1))
        >>> optimizer = torch.optim.AdamW(param_groups(model, rate_lr=0.03), lr=1e-3)
        >>> [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
        [(0.001, 0.01), (0.03, 0.0)]
    """
    layers = (module for module in model.modules() if isinstance(module, BernoulliDropout))
    own = {parameter for layer in layers for parameter in layer.parameters()}
    own |= {layer.log_sigma2 for layer in variational_layers(model)}
    parameters = list(model.parameters())
    rates: dict[str, Any] = {"params": [p for p in parameters if p in own], "weight_decay": 0.0}
    if rate_lr is not None:
        if not rate_lr >= 0:
            raise ValueError(f"rate_lr must not be negative, but got {rate_lr}. Try 0.01.")
        rates["lr"] = rate_lr
    return [{"params": [p for p in parameters if p not in own]}, rates]
