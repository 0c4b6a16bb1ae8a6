"""The unbiased objective: two passes of a closure, under masks that differ in a known way."""

import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lbd._common import replay
from lbd._common.losses import check_type
from lbd._common.modules import all_modules
from lbd._common.stalls import check_frozen, watch_optimiser
from lbd._layers import passes
from lbd._layers.passes import Pass, Site
from lbd._objective import flips
from lbd._objective.batch_dims import check_dimensions, check_sizes
from lbd._objective.pairing import FirstPass, check_repeat, must_show_that_it_repeats
from lbd_kernels import Recipient, attach_gap, is_capturing

UNBIASED = ("arm", "disarm", "flip")
_Closure = Callable[[], Tensor]


def arm_loss(
    model: nn.Module,
    closure: _Closure,
    *,
    estimator: str = "arm",
    every: int = 1,
    step: int | None = None,
) -> Tensor:
    """Return the closure's mean loss, whose backward gives the drop rates an unbiased gradient.

    The closure runs as usual, and once more without gradients under other masks. The loss value,
    weight gradients, buffers and random state end as they would after the ordinary run alone,
    also if the other raises. Both runs get the same draws from the default generators of torch,
    NumPy and Python.
    With gradients off, as in validation, the closure runs once.

    Every loss term that depends on a mask belongs inside the closure. Work before the first
    dropout does not: do it beforehand, and it is not repeated.

    Args:
        model: The module that holds every buffer that the closure may update.
        closure: Returns one loss per example, shape ``(batch,)``, or a scalar. Per-example losses
            give a far less noisy gradient, but need each layer's ``batch_dim`` to be right, and
            examples that do not interact after a mask. The first step runs the closure four
            more times, to test both. A mask before a BatchNorm is judged by the mean loss.
        estimator: ``"arm"`` and ``"disarm"`` make the extra run first, under antithetic masks.
            ``"flip"`` inverts one mask entry for each example. It is far less noisy in float32,
            but its extra run comes last: what the closure stores outside the model's attributes
            is then from that run, and has no gradient. Its first step runs the closure once more,
            to test that it repeats.
        every: Make the extra run on only one step in this many, and weight it accordingly. The
            gradient stays unbiased over those steps. That suits flip, and makes ARM much noisier.
        step: With ``every``, your count of steps. The extra run is made when it is a multiple.

    Example:
        >>> import lbd
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.2), nn.Linear(8, 3))
        >>> x, y = torch.randn(16, 4), torch.randint(3, (16,))
        >>> criterion = nn.CrossEntropyLoss(reduction="none")
        >>> arm_loss(model, lambda: criterion(model(x), y)).backward()
        >>> model[1].keep_logit.grad.shape
        torch.Size([1])
        >>> for step in range(8):
        ...     closure = lambda: criterion(model(x), y)
        ...     arm_loss(model, closure, estimator="flip", every=8, step=step).backward()
    """
    if not isinstance(model, nn.Module) or not callable(closure):
        raise TypeError(
            f"arm_loss needs a module and a function, but got {type(model).__name__} and "
            f"{type(closure).__name__}. Call it as arm_loss(model, lambda: loss_fn(model(x), y))."
        )
    if estimator not in UNBIASED:
        raise ValueError(
            f'Unknown estimator {estimator!r}. Pass "arm", "disarm" or "flip". '
            "The one-pass gradient needs no arm_loss: call backward() on an ordinary loss."
        )
    paired = _is_paired(every, step)
    if passes.state.current is not None:
        raise RuntimeError("arm_loss was called inside its own closure. Keep only the outer call.")
    if not torch.is_grad_enabled():
        return check_type("arm_loss", closure()).mean()
    if not paired:
        return _single_step(model, closure, estimator)

    modules = all_modules(model)
    replay.refuse_lazy("arm_loss", model, modules)
    check_frozen(model)
    watch_optimiser(model, modules)
    replay.restart_generators(modules)
    if estimator == "flip":
        if is_capturing():
            raise RuntimeError(
                "A CUDA graph would flip the same entries in every replay, which biases the rates' "
                "gradient. Run the steps that have a second pass outside the graph, or pass "
                'estimator="disarm".'
            )
        return _flip_step(model, modules, closure, int(every))
    return _antithetic_step(model, modules, closure, estimator, int(every))


def check_every(every: object) -> None:
    if not isinstance(every, numbers.Integral) or isinstance(every, bool) or int(every) < 1:
        raise ValueError(f"every must be a whole number from 1 up, but got {every!r}. Try 8.")


def _is_paired(every: int, step: int | None) -> bool:
    check_every(every)
    if every == 1:
        return True
    if not isinstance(step, numbers.Integral):
        raise TypeError(
            f"With every={every}, arm_loss needs to know which step this is, but got {step!r}. "
            "Pass step= an integer that goes up by one with each optimiser step."
        )
    return step % every == 0


def _losses_of(model: nn.Module, sites: Sequence[Site], result: object) -> Tensor:
    if not sites:
        raise RuntimeError(
            "The closure called no learnable dropout. Run the model's forward inside the closure, "
            "after model.train(). A model whose rates are all frozen (learn=False) or off (p=0) "
            "needs only an ordinary loss, as does one that learns attention's rates alone."
        )
    losses = check_type("arm_loss", result)
    check_sizes(model, sites, losses)
    return losses


def _recipients(sites: Sequence[Site]) -> list[Recipient]:
    return [Recipient(s.token, s.batch_dim is None) for s in sites if s.token is not None]


def _credited(sites: Sequence[Site], to_the_batch: set[nn.Module | None]) -> list[Site]:
    """Credit these layers' masks with the whole batch's loss."""
    return [s._replace(batch_dim=None) if s.layer in to_the_batch else s for s in sites]


def _single_step(model: nn.Module, closure: _Closure, estimator: str) -> Tensor:
    with Pass(estimator, paired=False) as only:
        result = closure()
    sites = only.sites
    losses = _losses_of(model, sites, result)
    compiled = _recipients(sites)
    return attach_gap(losses, losses, compiled) if compiled else losses.mean()


def _antithetic_step(
    model: nn.Module, modules: list[nn.Module], closure: _Closure, estimator: str, every: int
) -> Tensor:
    with replay.traceless(modules), Pass(estimator, extra=True).keep_turns(modules) as extra:
        result = closure()
        ending = replay.Ending(model)
    sites = extra.sites
    other_losses = _losses_of(model, sites, result).clone()  # A CUDA graph reuses its outputs.
    first = FirstPass(model, sites, other_losses)
    mixed = check_dimensions(model, modules, closure, sites, other_losses)

    with Pass(estimator) as ordinary:
        result = closure()
    sites = ordinary.sites
    first.check_calls(sites, ending)
    losses = _losses_of(model, sites, result)
    first.check_losses(losses)
    return attach_gap(losses, other_losses, _recipients(_credited(sites, mixed)), every)


def _flip_step(model: nn.Module, modules: list[nn.Module], closure: _Closure, every: int) -> Tensor:
    """The ordinary pass goes first, to show which entries there are to choose from."""
    start = replay.State(modules).with_copies()
    with Pass("flip").keep_turns(modules) as ordinary:
        result = closure()
    sites, ending = ordinary.sites, replay.Ending(model)
    losses = _losses_of(model, sites, result).clone()  # The closure may write to it again.
    first = FirstPass(model, sites, losses)

    def run_again(state: replay.State, draws: list[Tensor]) -> tuple[list[Site], Tensor]:
        extra = Pass("flip", extra=True, draws=draws)
        with replay.traceless(modules, state), extra.repeat_turns(ordinary):
            result = closure()
            sites = extra.sites
            first.check_calls(sites, ending)
        other_losses = _losses_of(model, sites, result)
        first.check_losses(other_losses)
        return sites, other_losses

    repeated = None
    with replay.keeping_attributes(modules):
        mixed = check_dimensions(model, modules, closure, sites, losses)
        learning = [site for site in _credited(sites, mixed) if site.token is not None]
        draws = flips.choose(learning, losses.numel(), start.rngs.values(), every)
        if must_show_that_it_repeats(model):
            no_flips = [torch.full_like(item, -1) for item in draws]
            repeated = run_again(start.with_copies(), no_flips)[1].clone()
        sites, other_losses = run_again(start, draws)
    if repeated is not None:
        check_repeat(model, losses, repeated, other_losses)
    picks = [site.flips for site in sites if site.flips is not None]
    return attach_gap(losses, other_losses, _recipients(learning), picks=picks)
