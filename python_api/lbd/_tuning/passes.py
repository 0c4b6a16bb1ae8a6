"""The tuner's passes over held-out and training data, which leave the model as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.losses import check_type
from lbd._common.modes import eagerly, modes, no_cudnn, no_fast_path
from lbd._common.modules import all_modules
from lbd._common.sampling import eval_flags, is_noisy
from lbd._tuning import ranks
from lbd._tuning.batches import Cycle, cloned
from lbd._tuning.rates import TunedRates
from lbd._tuning.survey import Inputs, Meter, kind_of

_INDEPENDENT = (
    "nll's result does not depend on the model's drop rates. It must run the model that RateTuner "
    "was given, without eval(), no_grad() or detach(). If the model calls its dropout only under "
    "`if self.training`, remove that test."
)


@contextmanager
def _stand_ins(rates: TunedRates) -> Iterator[list[Tensor]]:
    """Yield scalars that receive the logits' gradients, which FSDP2 would otherwise withhold."""
    shifts = [torch.zeros((), device=x.device, requires_grad=True) for x in rates.logits]
    index: dict[nn.Module, int] = {
        layer: i for i, owners in enumerate(rates.owners) for layer in owners
    }
    gathered: dict[nn.Module, Any] = {}

    def swap(layer: nn.Module, args: object) -> None:
        logit: Any = layer._parameters["keep_logit"]
        gathered[layer] = logit
        layer._parameters["keep_logit"] = logit.detach() + shifts[index[layer]]

    def restore(layer: nn.Module, *_: object) -> None:
        if layer in gathered:
            layer._parameters["keep_logit"] = gathered.pop(layer)

    with ExitStack() as stack:
        for layer in index:
            stack.enter_context(layer.register_forward_pre_hook(swap))
            stack.enter_context(
                layer.register_forward_hook(restore, prepend=True, always_call=True)
            )
        yield shifts


def _count(losses: Tensor) -> Tensor:
    """Among an example's tokens or pixels, an exact 0 is padding."""
    return losses.count_nonzero().float() if losses.dim() > 1 else losses.new_full((), len(losses))


class Passes:
    def __init__(
        self, rates: TunedRates, nll: Callable[[Any], Tensor], cycle: Cycle, train: Cycle | None
    ) -> None:
        self._rates, self._nll, self.cycle, self.train = rates, nll, cycle, train
        self._overwrites = False  # An in-place dropout may act on the batch itself.

    @contextmanager
    def _evaluating(self) -> Iterator[list[nn.Module]]:
        """Put the model in ``eval()``, and yield its modules."""
        modules = all_modules(self._rates.model)
        self._overwrites = any(is_noisy(m) and vars(m).get("inplace") for m in modules)
        with (
            modes(eval_flags(modules)),
            no_fast_path(modules),
            eagerly(),  # A compiled model would otherwise compile again, for these modes.
            ranks.unsynchronised(modules, self._rates.layers),
        ):
            # In an open autocast, casts from before the optimiser's step would be reused.
            torch.clear_autocast_cache()
            try:
                yield modules
            finally:
                torch.clear_autocast_cache()  # Casts made under no_grad would stop gradients.
                self._rates.reshard()

    @contextmanager
    def surveyed(self, kinds: list[str]) -> Iterator[Meter]:
        """Count the elements of the passes inside, and then write each logit's kind."""
        rates = self._rates
        with (
            closing(Meter(rates.layers)) as meter,
            closing(Inputs(rates.model, rates.layers)) as it,
        ):
            yield meter
        if not meter.elements:
            raise RuntimeError(_INDEPENDENT)
        for i, owners in enumerate(rates.owners):
            if kind_of(owners[0]) == "hidden" and all(map(it.is_input.get, owners)):
                kinds[i] = "input"

    def _losses(self, batch: Any, rows: int | None = None) -> Tensor:
        losses = check_type("RateTuner", self._nll(cloned(batch) if self._overwrites else batch))
        if not losses.dim() or rows not in (None, len(losses)):
            raise ValueError(
                f"nll must return a loss for each example, shape ({rows or 'batch'},), but gave "
                f'{tuple(losses.shape)}. Pass reduction="none" to the loss function, and compute '
                "it from the batch that nll is given."
            )
        return losses.float()

    def compare(self, examples: int | None, only: Sequence[nn.Module] | None) -> tuple[Tensor, int]:
        """Run a held-out batch without noise and with it, or with only these layers'.

        Return its number of predictions, and the sums of the clean losses, the noisy ones and their
        distances. With ``train``, the number and the sum for a clean training batch follow. The
        second result is the number of held-out examples.
        """
        batch = self.cycle.part(examples)
        trained = [] if self.train is None else [self.train.part(examples)]
        with torch.no_grad(), self._evaluating() as modules:
            clean, *others = map(self._losses, [batch, *trained])
            if any(layer.training for layer in self._rates.layers):
                raise RuntimeError("nll turned the model's dropout on. Take train() out of it.")
            with modes(dict.fromkeys(only or filter(is_noisy, modules), True)):
                noisy = self._losses(batch)
            sums = [_count(clean), clean.sum(), noisy.sum(), noisy.dist(clean, 1)]
            sums += [part for losses in others for part in (_count(losses), losses.sum())]
            return torch.stack(sums), len(clean)

    def noisy(self, examples: int | None) -> Tensor:
        """Return the number of a held-out batch's losses under noise, their sum and squares'."""
        batch = self.cycle.part(examples)
        with torch.no_grad(), self._evaluating() as modules:
            with modes(dict.fromkeys(filter(is_noisy, modules), True)):
                losses = self._losses(batch)
            return torch.stack([_count(losses), losses.sum(), losses.square().sum()])

    def _masked(self, masks: int, examples: int | None) -> Iterator[Tensor]:
        """Yield an update's losses, shaped (masks, examples, ...)."""
        if examples is None:
            batch = self.cycle.whole()
            yield torch.stack([self._losses(batch) for _ in range(masks)])
        else:
            for batch, count in self.cycle.take(examples, masks):
                yield self._losses(batch, count * masks).unflatten(0, (masks, count))

    def gradients(self, masks: int, examples: int | None) -> Tensor:
        """Return each logit's gradient of the likelihood averaged over masks."""
        rates = self._rates
        with torch.enable_grad(), self._evaluating() as modules, ExitStack() as stack:
            stack.enter_context(modes(dict.fromkeys(filter(is_noisy, modules), True)))
            leaves = stack.enter_context(
                _stand_ins(rates) if rates.sharded else rates.block.lifted()
            )
            if any(isinstance(module, nn.RNNBase) for module in modules):
                # cuDNN's recurrent layers have no backward in eval().
                stack.enter_context(no_cudnn)
            parts = [_gradient(losses, leaves) for losses in self._masked(masks, examples)]
        return torch.stack(parts).sum(0)


def _gradient(losses: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    # A sum, since the rule is blind to scale, and a mean's gradient could underflow float16.
    objective = -(-losses).logsumexp(0).sum()
    found: Any = [None]
    if objective.requires_grad:
        found = torch.autograd.grad(objective, leaves, allow_unused=True)
    if all(g is None for g in found):
        raise RuntimeError(_INDEPENDENT)
    pairs = zip(found, leaves, strict=True)
    return torch.stack([x.new_zeros(()) if g is None else g.sum() for g, x in pairs])
