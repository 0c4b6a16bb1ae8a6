"""The regulariser of the variational objective."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import all_modules, name_in
from lbd._common.sharding import is_sharded, shard_like, split_dims, sum_over_ranks, whole
from lbd._common.stalls import watch_optimiser
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import VariationalLayer, variational_layers
from lbd_kernels import KL_CONSTANTS, Constants, torch_private, variational_kl

# A term of the KL. If it covers only this rank's shard of a parameter, that parameter follows.
_Part = tuple[Tensor, Any]


def kl_divergence(
    model: nn.Module,
    *,
    weights: Mapping[Any, nn.Module | Tensor] | None = None,
    approximation: str = "2016",
) -> Tensor:
    """Return the KL divergence from the priors, in nats, summed over the model's lbd layers.

    Each feature of a learnable dropout adds ``KL(Bernoulli(k) || Bernoulli(prior))``, where ``k``
    is its keep probability. A shared rate counts once for each feature of the widest input that
    it has masked. Layers that are frozen, off or never called add nothing.

    Each weight of a variational layer adds its divergence from the log-uniform prior. With
    ``group_sparsity``, an output's weights share a zero-mean Gaussian prior of the variance that
    fits them best.

    Divide the result by the size of the training set, and add it to the mean loss. Under FSDP2 each
    rank works on its own shards and gets the whole sum, so every rank must make the call.

    Args:
        model: A module with at least one lbd layer.
        weights: Adds the paper's weight term, ``||W_j||^2 / (2 k_j)`` over the weights ``W_j``
            that read feature ``j``. It maps a dropout to what consumes its output: a linear or
            convolution layer, or a weight tensor shaped ``(outputs, features, ...)``.
        approximation: The log-uniform prior's KL has no closed form. ``"2016"`` is the VD-ARD
            paper's approximation, and ``"2017"`` its authors' refinement.

    Example:
        >>> import lbd
        >>> drop, linear = lbd.LearnableDropout(0.5, num_features=2), nn.Linear(2, 1)
        >>> model = nn.Sequential(drop, linear)
        >>> kl_divergence(model).item()
        0.0
        >>> _ = nn.init.ones_(linear.weight)
        >>> kl_divergence(model, weights={drop: linear}).item()
        2.0
    """
    if weights is not None and not isinstance(weights, Mapping):
        raise TypeError(
            f"weights must say which layer reads each dropout's output, but got {weights!r}. "
            "Write weights={dropout: the_layer_after_it}."
        )
    if approximation not in KL_CONSTANTS:
        raise ValueError(f'Unknown approximation {approximation!r}. Pass "2016" or "2017".')
    modules = all_modules(model)
    variational = variational_layers(model, modules)
    layers = [module for module in modules if isinstance(module, BernoulliDropout)]
    if not layers and not variational:
        raise ValueError(
            f"kl_divergence found no lbd layer in this {type(model).__name__}. "
            "Replace its nn.Dropout layers with lbd.LearnableDropout, or its nn.Linear layers "
            "with lbd.VariationalLinear."
        )
    parts = _rate_terms(model, layers)
    watch_optimiser(model, modules)
    parts += _variational_terms(variational, KL_CONSTANTS[approximation])
    terms = _terms(parts)
    for layer, consumer in (weights or {}).items():
        if layer not in layers:
            raise ValueError(
                f"The keys of weights must be the model's own lbd layers, but {layer!r} is not "
                "one. Write weights={dropout: the_layer_after_it}."
            )
        terms.append(_weight_term(model, layer, consumer))
    if not terms:
        return torch.zeros((), device=next((p.device for p in model.parameters()), None))
    return _total(terms)


def partial_kl(model: nn.Module, *, of_weights: bool, tied: bool = False) -> Tensor | float:
    """Return only the variational layers' share of the KL, or only the drop rates'.

    ``tied`` takes each group's variances to be equal, as its noise does. That is quicker, and
    gives the same result unless a checkpoint has made them unequal.
    """
    modules = all_modules(model)
    watch_optimiser(model, modules)
    if of_weights:
        parts = _variational_terms(variational_layers(model, modules), KL_CONSTANTS["2016"], tied)
    else:
        parts = _rate_terms(model, [m for m in modules if isinstance(m, BernoulliDropout)])
    terms = _terms(parts)
    return _total(terms) if terms else 0.0


def _terms(parts: Sequence[_Part]) -> list[Tensor]:
    terms = [term for term, sharded in parts if sharded is None]
    return terms + sum_over_ranks([part for part in parts if part[1] is not None])


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def _own_part(layer: VariationalLayer) -> tuple[Tensor, Tensor, Any]:
    """Return the weights and variances that this rank sums, and what they are a shard of."""
    weight: Any = layer.weight
    log_sigma2: Any = layer.log_sigma2
    if not (is_sharded(weight) or is_sharded(log_sigma2)):
        return weight, log_sigma2, None
    alike = getattr(weight, "placements", None) == getattr(log_sigma2, "placements", None)
    if alike and (not layer.group_sparsity or split_dims(weight) <= {layer._output_dim}):
        return weight.to_local(), log_sigma2.to_local(), weight
    return whole(weight), whole(log_sigma2), None


def _variational_terms(
    layers: Sequence[VariationalLayer], constants: Constants, tied: bool = False
) -> list[_Part]:
    """Weights that are sharded alike go to the kernel together, which takes a few launches."""
    parts: list[_Part] = []
    batches: dict[object, tuple[list[tuple[Tensor, Tensor]], Any]] = {}
    for layer in layers:
        weight, log_sigma2, sharded = _own_part(layer)
        if layer.group_sparsity:
            parts.append((_group_term(layer, weight, log_sigma2, constants, tied), sharded))
        else:
            kind = None if sharded is None else (sharded.device_mesh, sharded.placements)
            batches.setdefault(kind, ([], sharded))[0].append((weight, log_sigma2))
    for pairs, sharded in batches.values():
        parts += [(term, sharded) for term in variational_kl(pairs, constants)]
    return parts


def _group_term(
    layer: VariationalLayer, weight: Tensor, log_sigma2: Tensor, constants: Constants, tied: bool
) -> Tensor:
    # From a prior of variance mean(weight^2 + sigma^2), a group's n weights diverge by
    # n / 2 * (log(1 + 1 / alpha) + log mean sigma^2 - mean log sigma^2).
    n = math.prod([weight.shape[d] for d in layer._within(weight)])
    if_even = layer._mean_log_sigma2(log_sigma2) + math.log(max(n, 1))
    signal, log_noise = (
        (layer._signal(weight), if_even)
        if tied
        else layer._signal_and_log_noise(weight, log_sigma2)
    )
    kl = variational_kl([(signal, log_noise)], (0.0, *constants[1:]))[0]
    return n * (kl if tied else kl + (log_noise - if_even).sum() / 2)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).float()


def _any_has_run(layers: Sequence[BernoulliDropout]) -> bool:
    return any(layer._has_run() for layer in layers)


def _rate_terms(model: nn.Module, layers: Sequence[BernoulliDropout]) -> list[_Part]:
    """Compute similar layers' KL in one batch, since its cost is in the number of operators."""
    groups: dict[object, list[Any]] = {}
    for layer in layers:
        logit = layer.keep_logit
        if logit is None or not layer.p:
            continue
        shared = layer.num_features is None
        if shared and not layer._count_features() and not _any_has_run(layers):
            raise RuntimeError(
                f"{name_in(model, layer)} shares one rate among its features, and has not yet seen "
                "how many there are. Call kl_divergence after a forward pass in training mode. "
                "If the model never calls this layer, set its p to 0."
            )
        kind = id(layer) if is_sharded(logit) else (type(layer), logit.device, shared)
        groups.setdefault(kind, []).append(layer)
    return [_rate_term(group) for group in groups.values()]


def _rate_term(layers: Sequence[Any]) -> _Part:
    # A shared rate counts once for each feature. Layers of one count go side by side, so that the
    # counts can stay numbers: a tensor of them would have to be copied to a GPU.
    by_count: dict[int, list[Any]] = {}
    for layer in layers:
        by_count.setdefault(1 if layer.num_features else layer._count_features(), []).append(layer)
    layers = [layer for alike in by_count.values() for layer in alike]
    logit, sharded = layers[0].keep_logit, None
    prior = _joined([layer.prior_logit for layer in layers]).to(logit.device)
    if is_sharded(logit):
        sharded, logit, prior = logit, logit.to_local().float(), shard_like(prior, logit)
    else:
        logit = _joined([layer.keep_logit for layer in layers])
    kl = layers[0]._divergence(logit, prior)
    runs = [kl] if len(by_count) == 1 else kl.split([len(alike) for alike in by_count.values()])
    totals = [run.sum() if n == 1 else run.sum() * n for n, run in zip(by_count, runs, strict=True)]
    return sum(totals[1:], totals[0]), sharded


def _squared_norms(consumer: nn.Module | Tensor) -> Tensor:
    """Return, for each input feature, the squared norm of the weights that read it."""
    if isinstance(consumer, nn.Linear | torch_private.AnyConv):
        weight = consumer.weight
    elif isinstance(consumer, Tensor) and consumer.dim() >= 2:
        weight = consumer
    else:
        raise TypeError(
            "The values of weights must be linear or convolution layers, or weight tensors shaped "
            f"(outputs, features, ...), but got {type(consumer).__name__}. Pass one of those."
        )
    squares = whole(weight).to(torch.promote_types(weight.dtype, torch.float32)).square()
    if not isinstance(consumer, torch_private.AnyConv):
        return squares.sum((0, *range(2, squares.dim())))
    if consumer.transposed:
        return squares.flatten(1).sum(1)
    return squares.flatten(2).unflatten(0, (consumer.groups, -1)).sum((1, 3)).flatten()


def _weight_term(model: nn.Module, layer: BernoulliDropout, consumer: nn.Module | Tensor) -> Tensor:
    norms = _squared_norms(consumer)
    if layer.num_features not in (None, len(norms)):
        raise ValueError(
            f"{name_in(model, layer)} has {layer.num_features} features, but the weights paired "
            f"with it read {len(norms)}. Pair it with the layer that takes its output."
        )
    if layer.keep_logit is None or layer.p == 0:
        return norms.sum() * (0.5 / (1 - layer.p) if layer.p < 1 else math.inf)
    return (norms * (1 + torch.exp(-whole(layer.keep_logit).float()))).sum() / 2
