"""Finding the masks that reach other examples' losses through a BatchNorm's statistics."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from lbd._layers.passes import Pass
from lbd_kernels import torch_private


def using_batch_statistics(modules: Sequence[nn.Module]) -> list[nn.Module]:
    norms = (module for module in modules if isinstance(module, torch_private.AnyBatchNorm))
    return [norm for norm in norms if norm.training or norm.running_mean is None]


@contextmanager
def layers_before_a_norm(
    model: nn.Module, norms: Sequence[nn.Module], current: Pass
) -> Iterator[set[nn.Module | None]]:
    """Yield a set, which afterwards has the layers that the pass called before one of the norms.

    A norm that did not run may do so in another step. It counts from its place in the model.
    """
    found: set[nn.Module | None] = set()
    idle = set(norms)

    def note(norm: nn.Module, args: object) -> None:
        idle.discard(norm)
        found.update(site.layer for site in current.sites)

    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(note))
        yield found
    if idle:
        order = list(model.modules())
        found.update(order[: max(map(order.index, idle))])
