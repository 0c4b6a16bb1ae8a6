"""The calls that are counted and timed. Their tensors are tiny, so that only the host's work shows.

As a script, it measures them over the stand-in GPU and writes the rows to a file.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import lbd
from bench.launches import stand_in
from bench.speed import timing
from bench.vision import allow_torchvision
from lbd._layers.passes import Pass

_SHAPE = (3, 8, 16)


class Case(NamedTuple):
    call: Callable[[], object]
    most_launches: int | None = None
    most_time: float | None = None  # Over the first of its group.


def _sites() -> dict[str, Case]:
    x, upstream = torch.ones(_SHAPE, requires_grad=True), torch.ones(_SHAPE)
    rows, mask = len(x), torch.ones(_SHAPE)

    def one_pass(layer: Callable[[Tensor], Tensor], *logits: Tensor) -> Callable[[], object]:
        leaves = x, *logits
        return lambda: torch.autograd.grad(layer(x), leaves, upstream)

    def learned(layer: nn.Module) -> Callable[[], object]:
        return one_pass(layer, *layer.parameters())

    def two_passes(estimator: str) -> Callable[[], object]:
        """The site's share of an ``arm_loss`` step. What all sites share is made beforehand."""
        layer, flip = lbd.LearnableDropout(0.1), estimator == "flip"
        leaves, draws = (x, *layer.parameters()), [torch.ones(rows, 3, dtype=torch.int64)] * flip
        gradients = upstream, torch.ones(4, rows) if flip else torch.ones(rows)

        def call() -> object:
            with torch.no_grad(), Pass(estimator, extra=True, draws=draws):
                layer(x)
            with Pass(estimator) as ordinary:
                y = layer(x)
            return torch.autograd.grad((y, ordinary.last.item.token), leaves, gradients)

        return call

    return {
        "one torch op each way": Case(one_pass(mask.mul)),
        "nn.Dropout's stand-in": Case(one_pass(nn.Dropout(0.1))),
        "frozen": Case(learned(lbd.LearnableDropout(0.1, learn=False)), 2, 2),
        "one learned rate": Case(learned(lbd.LearnableDropout(0.1)), 2, 2),
        "a rate per feature": Case(learned(lbd.LearnableDropout(0.1, num_features=16)), 3, 3),
        "channel masks": Case(learned(lbd.LearnableDropout1d(0.1, num_features=8)), 3, 3),
        "ARM's two passes": Case(two_passes("arm"), 4, 5),
        "flip's two passes": Case(two_passes("flip"), 10, 12),
    }


def _add_norm() -> dict[str, Case]:
    x, residual = (torch.ones(_SHAPE, requires_grad=True) for _ in range(2))
    norm, stock, upstream = nn.LayerNorm(_SHAPE[-1]), nn.Dropout(0.1), torch.ones(_SHAPE)

    def both_ways(forward: Callable[[], Tensor], *logits: Tensor) -> Callable[[], object]:
        leaves = x, residual, *norm.parameters(), *logits
        return lambda: torch.autograd.grad(forward(), leaves, upstream)

    def fused(learn: bool) -> Case:
        layer = lbd.LearnableDropout(0.1, learn=learn)
        forward = partial(layer, x, residual=residual, norm=norm)
        return Case(both_ways(forward, *layer.parameters()), 3)

    return {
        "torch's three ops": Case(both_ways(lambda: norm(stock(x) + residual))),
        "frozen": fused(False),
        "one learned rate": fused(True),
    }


def _attention() -> dict[str, Case]:
    leaves = [torch.ones(3, 4, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3)]
    logit, padding = torch.ones(1, requires_grad=True), torch.ones(3, 1, 4, 4, dtype=torch.bool)
    upstream, ours = leaves[0].detach(), lbd.functional.scaled_dot_product_attention

    def both_ways(attend: Any, *rates: Tensor, **options: Any) -> Callable[[], object]:
        return lambda: torch.autograd.grad(attend(*leaves, **options), [*leaves, *rates], upstream)

    return {
        "torch's stand-in": Case(both_ways(F.scaled_dot_product_attention, dropout_p=0.1)),
        "frozen": Case(both_ways(ours, dropout_p=0.1), 4),
        "a learned rate": Case(both_ways(ours, logit, keep_logit=logit), 5),
        "frozen, with a mask of unaligned rows": Case(
            both_ways(ours, attn_mask=padding, dropout_p=0.1), 7
        ),
    }


def _bert(to: str | None) -> Any:
    """BERT-base's depth."""
    allow_torchvision()
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    rates = {} if to else {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **rates, max_position_embeddings=8)
    model = transformers.BertForSequenceClassification(config).train()
    if to in ("frozen", "learnable", "variational"):
        lbd.convert(model, to)
    return model


def _encoder(to: str) -> Any:
    layer = nn.TransformerEncoderLayer(8, 1, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    if to != "stock":
        lbd.convert(model, to)
    return model


def _vit(to: str) -> Any:
    allow_torchvision()
    import timm

    rates: Any = {"attn_drop_rate": 0.1, "proj_drop_rate": 0.1, "drop_path_rate": 0.1}
    model = timm.create_model("vit_base_patch16_224", img_size=32, embed_dim=12, **rates)
    if to != "stock":
        lbd.convert(model, to)
    return model


def _lora(to: str, rate: float = 0.1) -> Any:
    """A Llama of 4 layers, with an adapter on each of its 28 products."""
    allow_torchvision()
    import peft

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)
    adapters = peft.LoraConfig(r=8, lora_dropout=rate, target_modules="all-linear")
    model = peft.get_peft_model(transformers.LlamaModel(config), adapters).train()
    if to != "stock":
        lbd.convert(model, to, adapters=True)
    return model


def _lora_output(model: Any) -> Tensor:
    """It has enough rows that the adapters' gradients are added up from parts, as at real sizes."""
    return model(torch.ones(130, 4, dtype=torch.int64)).last_hidden_state


def _lora_steps() -> dict[str, Case]:
    return {
        "stock": Case(_step(_lora("stock"), _lora_output)),
        "no dropout": Case(_step(_lora("stock", 0.0), _lora_output)),
        "frozen": Case(_step(_lora("frozen"), _lora_output)),
        "one pass": Case(_step(_lora("learnable"), _lora_output)),
    }


def _step(model: Any, run: Callable[[Any], Tensor]) -> Callable[[], object]:
    leaves = [tensor for tensor in model.parameters() if tensor.requires_grad]
    return lambda: torch.autograd.grad(run(model).sum(), leaves)


def _lost(build: Callable[[str], Any], run: Callable[[Any], Tensor]) -> dict[str, Case]:
    stock, frozen = (_step(build(to), run) for to in ("stock", "frozen"))
    return {"stock": Case(stock), "frozen": Case(frozen, most_time=1.05)}


def _steps() -> dict[str, Case]:
    tokens, labels = torch.ones(3, 4, dtype=torch.int64), torch.ones(3, dtype=torch.int64)

    def step(to: str | None, estimator: str | None = None) -> Callable[[], object]:
        model = _bert(to)
        leaves = list(model.parameters())

        def losses() -> Tensor:
            return F.cross_entropy(model(tokens).logits, labels, reduction="none")

        def call() -> object:
            loss = (
                lbd.arm_loss(model, losses, estimator=estimator) if estimator else losses().mean()
            )
            return torch.autograd.grad(loss, leaves)

        return call

    return {
        "stock": Case(step("stock")),
        "no dropout": Case(step(None)),
        "frozen": Case(step("frozen")),
        "one pass": Case(step("learnable")),
        "ARM": Case(step("learnable", "arm")),
        "flip": Case(step("learnable", "flip")),
    }


def _kl() -> dict[str, Case]:
    model = _bert("variational")
    layers = [m for m in model.modules() if isinstance(m, lbd.VariationalLinear)]
    leaves = [tensor for layer in layers for tensor in (layer.weight, layer.log_sigma2)]

    def both_ways(kl: Callable[[], Any]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(kl(), leaves)

    return {
        "a call for each layer": Case(both_ways(lambda: sum(map(lbd.kl_divergence, layers)))),
        "one call": Case(both_ways(partial(lbd.kl_divergence, model)), 7),
    }


_LOST = ", where torch wins every race"
GROUPS: dict[str, Callable[[], dict[str, Case]]] = {
    "one site": _sites,
    "one attention": _attention,
    "one dropout, add and norm": _add_norm,
    "BERT-base step": _steps,
    f"BERT-base step{_LOST}": partial(
        _lost, _bert, lambda model: model(torch.ones(3, 4, dtype=torch.int64)).logits
    ),
    f"a step of nn.TransformerEncoder{_LOST}": partial(
        _lost, _encoder, lambda model: model(torch.ones(3, 4, 8))
    ),
    f"a step of timm's ViT{_LOST}": partial(
        _lost, _vit, lambda model: model(torch.ones(1, 3, 32, 32))
    ),
    f"a step of LoRA on a Llama{_LOST}": partial(
        _lost, _lora, lambda model: model(torch.ones(3, 4, dtype=torch.int64)).last_hidden_state
    ),
    "a step of LoRA on a Llama": _lora_steps,
    "BERT-base KL": _kl,
}


def measure(group: str, preset: str) -> list[dict[str, Any]]:
    lbd.use_backend(None if group.endswith(_LOST) else "triton")
    cases = GROUPS[group]()
    counts = {name: stand_in.count_launches(case.call) for name, case in cases.items()}
    calls = {name: case.call for name, case in cases.items()}
    rounds = timing.measure_rounds(calls, torch.device("cpu"), preset)
    baseline = next(iter(rounds.values()))
    return [
        {
            "group": group,
            "case": name,
            "launches": counts[name],
            "most_launches": case.most_launches,
            "microseconds": round(float(np.median(rounds[name])), 1),
            "ratio": asdict(timing.Ratio.of(rounds[name], baseline)),
            "most_time": case.most_time,
        }
        for name, case in cases.items()
    ]


def main(path: str, preset: str, *groups: str) -> None:
    stand_in.install()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The outputs hold whatever their memory did.
    rows = [row for group in groups for row in measure(group, preset)]
    Path(path).write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
