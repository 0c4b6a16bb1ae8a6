"""The rates that a tuner or a schedule has taken over: finding, reading and moving them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lbd._common.sharding import is_sharded
from lbd._common.stalls import THAW, check_frozen
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.gradient_block import GradientBlock
from lbd._tuning import ranks
from lbd_kernels import torch_private


def _learnable(model: nn.Module) -> dict[str, BernoulliDropout]:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BernoulliDropout)
        and isinstance(layer.keep_logit, nn.Parameter)
        and layer._rate_moves()
        and layer.p > 0
    }
    if not layers:
        raise ValueError(
            f"This {type(model).__name__} has no learnable drop rate: it has no lbd dropout, or "
            'each is frozen or off. Call lbd.convert(model, "learnable") first, or build it with '
            f"lbd.LearnableDropout. If get_peft_model has frozen the rates, run: {THAW}"
        )
    check_frozen(model)
    return layers


def _plain_name(model: nn.Module, name: str) -> str:
    """Leave out the wrappers of DDP, compilation and checkpointing."""
    parts, module = [], model
    for part in filter(None, name.split(".")):
        if not (ranks.is_ddp(module) or part in torch_private.WRAPPED_CHILDREN):
            parts.append(part)
        module = module._modules[part]  # type: ignore[assignment]
    return ".".join(parts)


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class TunedRates:
    """Layers may share a logit. Each list here but ``layers`` has one entry for each logit."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sharded = [m for m in model.modules() if torch_private.is_fsdp_module(m)]
        self.reshard()
        named = _learnable(model)
        self.layers = list(named.values())
        owners: dict[nn.Parameter, list[str]] = {}
        for name, layer in named.items():
            owners.setdefault(layer.get_parameter("keep_logit"), []).append(name)
        self.logits = list(owners)
        self.names = [_plain_name(model, names[0]) for names in owners.values()]
        self.owners = [[named[name] for name in names] for names in owners.values()]

    def take_over(self) -> None:
        """Freeze the rates. Call it after all checks, so that a refusal changes nothing."""
        self.block = GradientBlock(self.logits)
        for layer in self.layers:
            layer._hand_to_tuner()

    def reshard(self) -> None:
        """Drop the copies that FSDP2 keeps after a forward pass. They hold the old rate."""
        for module in self.sharded:
            module.reshard()  # type: ignore[operator]

    def read(self) -> list[float]:
        """Return each logit's mean. Under FSDP2 every rank must call it."""
        device = self.logits[0].device
        parts = [*map(_local, self.logits)]
        sums = torch.stack([part.sum().to(device) for part in parts])
        sizes: Sequence[float] = [part.numel() for part in parts]
        if self.sharded:
            sums, sizes = ranks.mean_over_ranks(sums), ranks.means(sizes, device)
        return [total / size for total, size in zip(sums.tolist(), sizes, strict=True)]

    def move(self, before: Sequence[float], after: Sequence[float]) -> None:
        for logit, old, new in zip(self.logits, before, after, strict=True):
            if logit.numel() == 1:
                logit.detach().fill_(new)
            else:  # Rates for each feature keep their differences.
                logit.detach().add_(new - old)


class Weights:
    """Tells whether the optimiser is changing anything but the rates."""

    def __init__(self, rates: TunedRates) -> None:
        own = set(rates.logits)
        self._all = [p for p in rates.model.parameters() if p not in own and not p.is_meta]
        self._seen = self._norms(self._all)
        self._mover: list[nn.Parameter] = []  # One that changed last time. Reading all is slow.

    @staticmethod
    def _norms(weights: Sequence[nn.Parameter]) -> dict[nn.Parameter, float]:
        live = [p for p in weights if p.requires_grad and not nn.parameter.is_lazy(p)]
        norms = [torch.linalg.vector_norm(_local(p), dtype=_wide(p.dtype)) for p in live]
        values = torch.stack([x.to(norms[0].device) for x in norms]).tolist() if norms else []
        return dict(zip(live, values, strict=True))

    def changed(self) -> bool:
        """Since the last call. Just after the weights stop, it may say so once too often."""
        for weights in (self._mover, self._all):
            now = self._norms(weights)
            self._mover = [p for p, norm in now.items() if norm != self._seen.get(p)][-1:]
            self._seen.update(now)
            if self._mover:
                return True
        return False

    def trained_share(self) -> float:
        sizes = [(p.numel(), p.requires_grad) for p in self._all if not nn.parameter.is_lazy(p)]
        return sum(n for n, trains in sizes if trains) / max(sum(n for n, _ in sizes), 1)
