"""Checks that test_distributed.py runs under torchrun. Each rank writes what each one raised."""

import contextlib
import copy
import datetime
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import lbd
from bench.vision import allow_torchvision
from lbd._common.sharding import whole
from lbd.integrations import clip_grad_norm_, drop_rates, keep_float32

CHECKS = {}
FLIP = {"estimator": "flip", "every": 2}


def check(**variants):
    def register(function):
        for variant, arguments in (variants or {"": {}}).items():
            name = f"{function.__name__} {variant}".strip()
            CHECKS[name] = lambda arguments=arguments: function(**arguments)

    return register


def gathered(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach().contiguous())
    return both


def batches(count, rows=6):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(count, rows, 5, generator=generator)


def build(*first):
    return nn.Sequential(
        nn.Sequential(
            nn.Linear(5, 7), *first, lbd.LearnableDropout(0.3, num_features=7, prior=0.5)
        ),
        nn.Sequential(lbd.VariationalLinear(7, 9), nn.Tanh(), lbd.LearnableDropout(0.2, prior=0.4)),
        nn.Sequential(lbd.VariationalLinear(9, 5, group_sparsity=True)),
        lbd.LearnableDropout(0.1, prior=0.3),
        lbd.VariationalLinear(5, 3),
    )


def objective(model, forward, x, **setting):
    loss = lbd.arm_loss(model, lambda: forward(x).float().square().sum(1), **setting)
    blocks = getattr(model, "module", model)
    return loss + lbd.kl_divergence(model, weights={blocks[0][-1]: blocks[1][0]}) / 50


def mean_gradients(model, xs, **setting):
    """What the ranks should agree on, from a model that does not communicate."""
    model.zero_grad()
    torch.manual_seed(1)
    for x in xs:
        objective(model, model, x, **setting).backward()
    return [sum(gathered(p.grad)) / 2 for p in model.parameters()]


@check()
def ranks_with_one_seed_draw_different_noise():
    layers = lbd.LearnableDropout(), lbd.LearnableDropout(learn=False), lbd.VariationalLinear(1, 1)
    compiled = torch.compile(layers[0], backend="eager", fullgraph=True)
    for layer in (*layers, compiled):
        torch.manual_seed(0)
        with torch.no_grad():
            noise = layer(torch.ones(4000, 1)).flatten()
        assert torch.corrcoef(torch.stack(gathered(noise)))[0, 1].abs() < 0.07


@check()
def ddp_sends_nothing_for_a_rate_in_the_forward_pass():
    assert not DistributedDataParallel(build()).will_sync_module_buffers()


@check()
def a_distributed_checkpoint_holds_each_prior_and_width():
    source, target = (fully_shard(build(), mesh=init_device_mesh("cpu", (2,))) for _ in range(2))
    source(batches(1)[0])
    source[3].prior_logit.fill_(0.5)
    dcp.save(get_model_state_dict(source), checkpoint_id=f"{sys.argv[1]}/dcp")
    dcp.load(state := get_model_state_dict(target), checkpoint_id=f"{sys.argv[1]}/dcp")
    set_model_state_dict(target, state)
    assert (target[3].prior_logit.item(), target[3].feature_count.item()) == (0.5, 5)


@check(
    plain={},
    inner={"inner": True},
    find_unused={"find_unused_parameters": True},
    static={"static_graph": True},
    compiled={"compiled": True},
    no_sync={"accumulate": 3},
    flip={"flip": True},
    flip_inner={"flip": True, "inner": True, "accumulate": 2},
    flip_find_unused={"flip": True, "find_unused_parameters": True},
    flip_static={"flip": True, "static_graph": True},
    flip_compiled={"flip": True, "compiled": True},
)
def ddp(inner=False, compiled=False, accumulate=1, flip=False, **options):
    model = build(nn.BatchNorm1d(7))
    twin, wrapper = copy.deepcopy(model), DistributedDataParallel(model, **options)
    forward = torch.compile(wrapper, backend="aot_eager") if compiled else wrapper
    optimizer = torch.optim.SGD(lbd.param_groups(wrapper), lr=0.01)
    # Only rank 0's shapes leave the batch dimension in doubt.
    for step, xs in enumerate(batches(3 * accumulate, rows=7 - dist.get_rank()).split(accumulate)):
        setting = {**FLIP, "step": step} if flip else {}
        state = {name: gathered(x)[0] for name, x in model.state_dict().items()}
        twin.load_state_dict(state)
        expected = mean_gradients(twin, xs, **setting)
        optimizer.zero_grad()
        torch.manual_seed(1)
        for i, x in enumerate(xs, 1):
            with wrapper.no_sync() if i < accumulate else contextlib.nullcontext():
                objective(model if inner else wrapper, forward, x, **setting).backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], expected)
        # As in stock DDP, each step starts from rank 0's statistics and updates them once.
        torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
        optimizer.step()
    assert all(torch.equal(*gathered(p)) for p in model.parameters())


@check(outer={"inner": False}, inner={"inner": True})
def flips_extra_pass_sees_the_buffers_that_ddp_sent_to_the_ordinary_one(inner):
    model, seen = nn.Sequential(nn.Linear(5, 5), lbd.LearnableDropout()), []
    model.register_buffer("mark", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: seen.append(module.mark.item()))
    wrapper = DistributedDataParallel(model)
    for i, x in enumerate(batches(4)):
        model.mark.fill_(dist.get_rank())
        with wrapper.no_sync() if i % 2 == 0 else contextlib.nullcontext():
            closure = lambda x=x: wrapper(x).sum()  # noqa: E731
            lbd.arm_loss(model if inner else wrapper, closure, estimator="flip").backward()
    assert seen == [0] + [0, 0, dist.get_rank(), dist.get_rank()] * 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused, self.used = nn.Linear(5, 5), nn.Dropout(0.1), nn.Dropout(0.1)

    def forward(self, x):
        return self.used(nn.functional.dropout(self.linear(x), self.unused.p, self.training))


@check()
def ddp_is_not_tripped_by_a_dropout_that_is_only_read():
    model = Attention()
    lbd.convert(model, "learnable")
    wrapper = DistributedDataParallel(model)
    for x in batches(3):
        wrapper(x).sum().backward()
    assert torch.equal(*gathered(model.used.keep_logit.grad))
    with pytest.raises(ValueError, match="Convert a model before"):
        lbd.convert(wrapper, "variational")


def shard(model, shape=(2,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for block in (*model[:3], model):
        fully_shard(block, mesh=mesh, **options)
    return model


@check(
    plain={},
    all_resharded={"reshard_after_forward": True},
    accumulated={"accumulate": 2},
    replicated={"shape": (2, 1)},
    flip={"flip": True},
    flip_resharded={"flip": True, "reshard_after_forward": True, "accumulate": 2},
)
def fsdp(accumulate=1, flip=False, **options):
    model = build()
    twin = copy.deepcopy(model)
    shard(model, **options)
    optimizers = [torch.optim.SGD(lbd.param_groups(net), lr=0.02) for net in (model, twin)]
    for step, xs in enumerate(batches(3 * accumulate).split(accumulate)):
        setting = {**FLIP, "step": step} if flip else {}
        for parameter, gradient in zip(
            twin.parameters(), mean_gradients(twin, xs, **setting), strict=True
        ):
            parameter.grad = gradient
        model.zero_grad()
        torch.manual_seed(1)
        for i, x in enumerate(xs, 1):
            model.set_requires_gradient_sync(i == accumulate)
            objective(model, model, x, **setting).backward()
        norms = [whole(clip_grad_norm_(net, 1.0)) for net in (model, twin)]
        torch.testing.assert_close(*norms)
        gradients = [[whole(p.grad) for p in net.parameters()] for net in (model, twin)]
        torch.testing.assert_close(*gradients)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(lbd.kl_divergence(model), lbd.kl_divergence(twin))
    assert drop_rates(model) == pytest.approx(drop_rates(twin))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(state, dict(twin.state_dict()))


@check(plain={}, float32_reduction={"reduce_dtype": torch.float32})
def fsdp_in_bfloat16(**options):
    twin = build().bfloat16()
    model = copy.deepcopy(twin).float()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, **options)
    careless = shard(build(), mp_policy=policy)
    keep_float32(shard(model, mp_policy=policy))
    keep_float32(model)
    seen = set()

    def note(module, args):
        seen.update((name, p.dtype) for name, p in module.named_parameters(recurse=False))

    for layer in (model[0][1], model[1][0], model[3], model[4]):
        layer.register_forward_pre_hook(note)
    for x in batches(2):
        for net in (model, twin):
            net.zero_grad()
            torch.manual_seed(1)
            loss = lbd.arm_loss(net, lambda: net(x.bfloat16()).float().square().sum(1))  # noqa: B023
            (loss + lbd.kl_divergence(net) / 50).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            a, b = gathered(theirs.grad.float())
            assert (2 * whole(ours.grad) - a - b).norm() < 0.01 * (a.norm() + b.norm())
    wide, narrow = ["keep_logit", "log_sigma2"], ["weight", "bias"]
    assert seen == {(n, torch.float32) for n in wide} | {(n, torch.bfloat16) for n in narrow}

    with pytest.raises(TypeError, match="keep_float32"):
        careless(x)
    with pytest.raises(RuntimeError, match="straight after fully_shard"):
        keep_float32(careless)
    with pytest.raises(ValueError, match="unwrapped copy"):
        lbd.revert(model)


@check(
    first={"order": "first"},
    later={},
    inner={"order": "inner"},
    static={"static_graph": True},
    unused={"find_unused_parameters": True},
)
def the_tuner(order="later", **options):
    """It is built before the wrapper, on it, or on what it wraps."""
    model, held_out = build(nn.BatchNorm1d(7)), list(batches(2, rows=5 + dist.get_rank()))

    def make(own):
        return lbd.RateTuner(
            own, lambda x: ddp(x).square().sum(1), held_out, score="average", total_steps=4, every=1
        )

    tuner = make(model) if order == "first" else None
    ddp = DistributedDataParallel(model, **options)
    tuner = tuner or make(model if order == "inner" else ddp)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.05, weight_decay=1)
    for step, x in enumerate(batches(6)):
        before = drop_rates(model)
        optimizer.zero_grad()
        ddp(x).square().mean().backward()
        optimizer.step()
        statistics = model[0][1].running_mean.clone()
        tuner.step()
        assert (drop_rates(model) == before) == (step >= 3)
        assert torch.equal(model[0][1].running_mean, statistics) or order != "later"
        assert ddp.require_backward_grad_sync
        assert all(torch.equal(*gathered(parameter)) for parameter in model.parameters())


@check(eval={"score": "eval"}, average={"score": "average"})
def the_tuner_moves_sharded_rates_as_it_does_under_ddp(score):
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(inner := build())
        held_out = list(batches(2, rows=5 + dist.get_rank()) * 1.2)
        options = {"score": score, "every": 1, "examples": None}
        tuner = lbd.RateTuner(model, lambda x: model(x).square().mean(1), held_out, **options)
        optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=1), []
        inner[1][2].register_forward_hook(lambda layer, *_: seen.append(layer.drop_prob.item()))
        for x in batches(1).expand(16, -1, -1):
            rate = drop_rates(inner)["1.2"]
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            assert seen[-1] == pytest.approx(rate)  # No stale copy of the rate was used.
            optimizer.step()
            tuner.step(loss)
        if not dist.get_rank():
            assert tuner.report().rows[0].last != pytest.approx(0.25, abs=1e-3)
            tuner.save_schedule(Path(sys.argv[1], "rates.schedule"))
        dist.barrier()
        rates = drop_rates(inner)
        lbd.RateSchedule(model, Path(sys.argv[1], "rates.schedule"), total_steps=1).step()
        assert drop_rates(inner) == pytest.approx(rates)
        dist.barrier()
        return rates

    def shard(model):
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert run(shard) == pytest.approx(run(DistributedDataParallel), abs=1e-4)


@check(weights={"groups": False}, groups={"groups": True})
def the_sparsifier_cuts_alike_on_every_rank(groups):
    model = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 1))
    lbd.convert(model, "variational", layer_options={"group_sparsity": groups})
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(ddp.parameters(), lr=0.05)
    sparsifier = lbd.Sparsifier(ddp, keep=0.4, total_steps=6)
    for x in batches(6):
        optimizer.zero_grad()
        ((ddp(x) - x[:, :1]).square().mean() + sparsifier.penalty()).backward()
        optimizer.step()
        sparsifier.step()
    assert all(torch.equal(*gathered(parameter)) for parameter in model.parameters())
    assert lbd.sparsity(model) == pytest.approx(0.6)


@check()
def the_trainers_tune():
    allow_torchvision()
    from tests.tuning import test_tuner_in_trainers as own

    trainer = own.hugging_face(sys.argv[1], ddp_backend="gloo", save_strategy="no")
    trainer.train()
    module = own.Module()
    own.fit(module, devices=2, strategy="ddp")
    for model in (trainer.model, module):
        rates = torch.tensor([*drop_rates(model).values()])
        assert torch.equal(*gathered(rates))
        assert rates.max() - rates.min() < 1e-6
        assert abs(rates[0] - 0.1) > 1e-3


@check()
def the_callback_tunes_and_resumes():
    allow_torchvision()
    from tests.tuning import test_callback as own

    options = {"save_strategy": "steps", "save_steps": 22, "max_steps": 40, "ddp_backend": "gloo"}
    (whole, _), (resumed, _) = (own.tuned(Path(sys.argv[1], name), **options) for name in "ab")
    whole.train()
    dist.barrier()
    resumed.train(str(Path(sys.argv[1], "a/checkpoint-22")))
    assert isinstance(whole.model_wrapped, DistributedDataParallel)
    assert torch.equal(*gathered(whole.model.net[2].keep_logit))
    assert own.rate(resumed) == own.rate(whole) > 0.2


@check()
def the_hugging_face_trainer():
    allow_torchvision()
    from tests.integrations import test_trainers

    def gradients(cls, **options):
        torch.manual_seed(0)
        model = test_trainers.models.gpt2()
        lbd.convert(model, "learnable")
        arguments = {"max_steps": 2, "max_grad_norm": 0, "learning_rate": 0, "ddp_backend": "gloo"}
        trainer = test_trainers.trainer_for(model, "words", sys.argv[1], cls, options, **arguments)
        found = test_trainers.gradients_in(trainer)
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        return test_trainers.split(found)

    weights, rates = gradients(test_trainers.Trainer, rate_lr=0)
    torch.testing.assert_close(weights, gradients(test_trainers.hf.Trainer)[0])
    assert len(rates) == 5
    assert all(torch.equal(*gathered(gradient)) for gradient in rates.values())


@check(frozen={"tuned": False}, tuned={"tuned": True})
def dropped_paths(tuned):
    """Each rank keeps other examples, and at times none."""
    allow_torchvision()
    import timm

    block = timm.models.vision_transformer.Block(5, 1, drop_path=0.7)
    lbd.convert(block, "learnable" if tuned else "frozen", learn="all" if tuned else None)
    model, sizes = DistributedDataParallel(block), set()
    held_out = [torch.ones(4, 2, 5)]
    tuner = tuned and lbd.RateTuner(
        model, lambda x: model(x).sum((1, 2)), held_out, score="average", total_steps=9
    )
    torch.manual_seed(dist.get_rank())
    for x in batches(9, 3):
        model.zero_grad()
        with FlopCounterMode(display=False) as counter:
            y = model(x[:, None])
        y.square().sum().backward()
        sizes.add(counter.get_total_flops())
        assert all(torch.equal(*gathered(p.grad)) for p in block.parameters())
        tuner and tuner.step()
    assert len(sizes) > 1


@check(ddp={"sharded": None}, layers={"sharded": "first"}, children={"sharded": "first.base_layer"})
def lora_layers(sharded):
    allow_torchvision()
    from tests.integrations import test_lora_layers as lora

    model, x = lora.converted(), batches(1, 8)[0].T.contiguous()
    twin = lora.without_blocks(model)
    lora.step(twin, x)
    if sharded:
        mesh, wrapped = init_device_mesh("cpu", (2,)), model
        fully_shard(model.base_model.model.get_submodule(sharded), mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        wrapped = DistributedDataParallel(model)
    for _ in range(2):
        lora.step(wrapped, x)
        for ours, alone in zip(model.parameters(), twin.parameters(), strict=True):
            if alone.requires_grad:
                torch.testing.assert_close(whole(ours.grad), sum(gathered(alone.grad)) / 2)
    assert model.second.lora_dropout["default"]._has_adapted
    assert lora.dropout_of(model)._has_adapted == (sharded != "first.base_layer")


@check()
def lightning():
    from tests.integrations import test_trainers

    model, data = test_trainers.Module(), torch.utils.data.DataLoader(torch.randn(24, 5), 4)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "log_every_n_steps": 1}
    trainer = test_trainers.lightning.Trainer(
        max_epochs=1, gradient_clip_val=1, **options, **test_trainers.QUIET
    )
    trainer.fit(model, data)
    assert torch.equal(*gathered(model.net[1].keep_logit))
    assert trainer.callback_metrics["drop_rate"] == model.net[1].drop_prob != 0.3


if __name__ == "__main__":
    warnings.filterwarnings("error", category=UserWarning, module="lbd")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    faults = {}
    for name, run in CHECKS.items():
        torch.manual_seed(0)
        try:
            run()
            faults[name] = ""
        except BaseException:
            faults[name] = traceback.format_exc()
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()
