"""Where a site's features lie, and how many there are."""

from typing import NamedTuple

import torch
from torch import nn

from lbd._common.libraries import is_transposed_linear
from lbd._conversion.sites import Site
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private


class Input(NamedTuple):
    shape: tuple[int, ...]
    device: torch.device | None
    feature_dim: int | None  # None if nothing shows it


def output_feature_dim(module: nn.Module) -> int | None:
    if isinstance(module, torch_private.AnyConv | torch_private.AnyBatchNorm | nn.GroupNorm):
        return 1
    linear = isinstance(module, nn.Linear | nn.Embedding | VariationalLayer)
    return -1 if linear or is_transposed_linear(module) else None


def input_feature_dim(
    shape: tuple[int, ...], outputs: list[tuple[tuple[int, ...], int]]
) -> int | None:
    """Return the feature dimension of the latest layer whose output had this shape.

    Failing that, use the latest one whose output had this rank and width.
    """
    alike = [(s, dim) for s, dim in reversed(outputs) if len(s) == len(shape) > 2]
    dims = [dim for s, dim in alike if s == shape] or [d for s, d in alike if s[d] == shape[d]]
    return dims[0] if dims else -1 if 0 < len(shape) < 4 else None


def default_width(site: Site, x: Input) -> int:
    """Return the number of features that a layer with the default options would count."""
    if site.family == "drop_path":
        return 1
    if issubclass(site.kind, nn.Dropout):
        return x.shape[-1] if x.shape else 1
    unbatched = (site.kind, len(x.shape)) in ((nn.Dropout1d, 2), (nn.Dropout3d, 4))
    return x.shape[0 if unbatched else 1]


def per_feature_options(
    site: Site, inputs: list[Input], chosen: int | str
) -> tuple[dict[str, int], str]:
    """Return the options for a rate per feature, or none and a note on why.

    ``chosen`` is the features' dimension, or "auto".
    """
    if site.family != "dropout":
        return {}, "one rate, as for every site of its kind"
    if site.kind is not nn.Dropout:
        widths, options = {default_width(site, x) for x in inputs}, {}
    else:
        dims = {chosen if isinstance(chosen, int) else x.feature_dim for x in inputs}
        dim = dims.pop()
        if dims or dim is None:
            return {}, "one rate, as nothing shows where its features are: pass feature_dim"
        for x in inputs:
            if not -len(x.shape) <= dim < len(x.shape):
                raise ValueError(
                    f"feature_dim is {dim} for {site.name!r}, whose input has shape {x.shape}. "
                    "Pass a dict, to give sites different dimensions."
                )
        widths, options = {x.shape[dim] for x in inputs}, {"dim": dim}
    if len(widths) > 1:
        return {}, "one rate, as it is called on several widths"
    return {"num_features": widths.pop(), **options}, ""
