"""Running example inputs, to see which sites are called and on what."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lbd._common.modes import eagerly, modes, no_fast_path
from lbd._common.replay import refuse_lazy, traceless
from lbd._conversion import swap
from lbd._conversion.features import Input, input_feature_dim, output_feature_dim
from lbd._conversion.sites import Site
from lbd._conversion.tree import Tree
from lbd._layers.inner import InnerDropout
from lbd_kernels import torch_private


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), example_inputs
    return (example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)), {}


def observe(model: nn.Module, sites: list[Site], example_inputs: Any) -> dict[str, list[Input]]:
    """Return what each site was called on. The model is left as it was."""
    refuse_lazy("With example_inputs, convert", model, model.modules())
    seen: dict[str, list[Input]] = {site.name: [] for site in sites}
    outputs: list[tuple[tuple[int, ...], int]] = []

    def note_input(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[0]
        if isinstance(x, Tensor):
            shape = tuple(x.shape)
            seen[name].append(Input(shape, x.device, input_feature_dim(shape, outputs)))

    def note_output(dim: int, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs.append((tuple(output.shape), dim))

    inner: dict[str, InnerDropout] = {}  # These note for themselves what they have masked.
    restore, tree = swap.snapshot(model), Tree(model)
    try:
        for module in tree.names:
            if (dim := output_feature_dim(module)) is not None:
                module.register_forward_hook(functools.partial(note_output, dim))
        for site in sites:
            if site.origin in ("call", "inserted"):
                swap.attach_site(model, site.name, site.kind, site.listed)
            layer = model.get_submodule(site.name)
            if isinstance(layer, InnerDropout):
                layer.p, inner[site.name] = 0.5, layer
            else:
                hook = functools.partial(note_input, site.name)
                layer.register_forward_pre_hook(hook, with_kwargs=True)
        args, kwargs = _arguments(example_inputs)
        # Training can take other branches than eval(), but can also skip layers at random.
        # BatchNorm would refuse to train on one example, and lbd's layers would count features.
        for training in (True, False):
            still = torch_private.AnyBatchNorm, *swap.DROPOUTS
            flags = {m: training and not isinstance(m, still) for m in model.modules()}
            flags |= dict.fromkeys(inner.values(), training)
            with traceless(list(flags)), modes(flags), no_fast_path(flags), eagerly():
                model(*args, **kwargs)
    except Exception as error:
        raise ValueError(
            f"The model failed on example_inputs ({type(error).__name__}: {error}). Pass a tensor, "
            "a tuple of its arguments, or a dict of its keyword arguments, as in a training step."
        ) from error
    finally:
        restore()
    for name, layer in inner.items():
        if layer._width[0]:
            seen[name].append(Input((layer._width[0],), tree.device(name), None))
    return seen
