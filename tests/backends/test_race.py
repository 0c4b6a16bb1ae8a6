"""The choice between our kernels and torch's on a GPU, with a pretended one and a fake clock."""

import copy
import json
import os
import re
import subprocess
import sys

import pytest
import timm
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd.__main__ import main
from lbd._layers import attention as attention_layer
from lbd.functional import scaled_dot_product_attention as attention
from lbd_kernels import TORCH, watch_races
from lbd_kernels._ops.attention import choosing
from lbd_kernels._ops.attention.form import TILINGS
from lbd_kernels._ops.dropout.stock import DropoutContest
from lbd_kernels._runtime import choice, keys, ops, race, results, survey
from tests.backends.pretend_gpu import Gpu, step, stock_step
from tests.conftest import ROOT
from tests.conversion.test_add_norm_blocks import Output
from tests.conversion.test_heads import bert, block, multi_head

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def forget():
    """As a new process would have."""
    race._decided.clear()
    choice.left_to_torch.clear()
    for cache in (
        choice._unfit,
        choice._failure,
        choice.bind,
        choosing._best_stored,
        race._warn_once,
    ):
        cache.cache_clear()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("LBD_CACHE_DIR", str(tmp_path))
    yield Gpu(monkeypatch)
    forget()
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(1, 2, 16, 16, requires_grad=True)


def seeded(call, *arguments):
    torch.manual_seed(1)
    return call(*arguments)


def raced(call, *arguments):
    """Return the call's result, and those of its races."""
    with watch_races() as seen:
        return seeded(call, *arguments), list(seen.values())


def is_stock(y, x):
    return torch.equal(y, seeded(stock_step, x))


def test_a_faster_kernel_wins_and_is_not_timed_again(gpu, x):
    gpu.seconds = {TILINGS[0]: 0.2, TILINGS[1]: 0.1}
    y, (dropout, attended) = raced(step, x)
    assert (dropout.winner, attended.winner) == ("lbd", TILINGS[1])
    assert attended.seconds == pytest.approx({TORCH: 2, TILINGS[0]: 0.8, TILINGS[1]: 0.4})
    assert str(attended) == "lbd won, and lbd took 0.20 of torch's time"
    gpu.calls.clear()
    assert torch.equal(seeded(step, x), y)  # So the race drew nothing from the generator.
    assert gpu.calls == ["dropout_forward", TILINGS[1]]
    assert not is_stock(y, x)


@pytest.mark.parametrize("seconds", [3, 0.5, 0.48], ids=["slow", "level", "barely ahead"])
def test_a_kernel_that_does_not_clearly_win_loses(gpu, x, seconds):
    gpu.usual = seconds
    y, found = raced(step, x)
    assert [result.winner for result in found] == [TORCH, TORCH]
    assert is_stock(y, x)


@pytest.mark.parametrize(
    ("fault", "reason"), [("wrong", "(differs|is off)"), ("does not compile", "ptxas failed")]
)
def test_a_kernel_that_fails_loses_and_says_why(gpu, x, fault, reason):
    gpu.fault = fault
    with pytest.warns(UserWarning, match="could not run") as caught:
        y, found = raced(step, x)
    assert (is_stock(y, x), len(caught), results.load(CPU)) == (True, 1, {})
    for result in found:
        assert list(result.seconds) == [TORCH]
        assert re.match(f"torch won; .* failed: .*{reason}", str(result))


def test_one_faulty_tiling_leaves_the_other(gpu, x):
    gpu.fault, gpu.seconds = {TILINGS[0]: "wrong"}, {TILINGS[0]: 0.001}
    _, (_, result) = raced(step, x)
    assert (result.winner, list(result.faults)) == (TILINGS[1], [TILINGS[0]])


def test_the_hosts_time_counts_even_while_the_gpu_is_busier(monkeypatch):
    def cost(host, device):
        now = [0.0, 0.0]  # When each is next free.

        def call():
            now[:] = now[0] + host, max(now) + device

        monkeypatch.setattr(race, "clock", lambda: now[0])
        monkeypatch.setattr(torch.cpu, "synchronize", lambda _: now.__setitem__(0, max(now)))
        return race._cost(call, 10, CPU)

    assert cost(host=1, device=10) == pytest.approx(11)
    assert cost(host=5, device=8) == pytest.approx(13)


def test_a_named_backend_is_forced_without_a_race(gpu, x):
    gpu.usual = 3
    with lbd.use_backend("triton"):
        y, found = raced(step, x)
    assert (found, is_stock(y, x), gpu.calls[-1]) == ([], False, TILINGS[0])


def test_a_learned_rate_in_attention_never_races_torch(gpu, x):
    gpu.seconds, logit = {TILINGS[0]: 9, TILINGS[1]: 5}, torch.ones(1, requires_grad=True)
    _, (result,) = raced(lambda: attention(x, x, x, keep_logit=logit))
    assert (result.winner, list(result.seconds)) == (TILINGS[1], list(TILINGS))
    gpu.fault = "wrong"
    forget()
    with pytest.warns(UserWarning, match="running torch's own"):
        attention(x.half(), x.half(), x.half(), keep_logit=logit).sum().backward()
    assert logit.grad != 0


@pytest.mark.parametrize("seconds", [0.01, 3], ids=["won", "lost"])
def test_the_variational_ops_race_too(gpu, seconds):
    gpu.usual, layer = seconds, lbd.VariationalLinear(4, 3)

    def both():
        (layer(torch.ones(2, 4)).sum() + lbd.kl_divergence(layer)).backward()

    _, found = raced(both)
    gpu.calls.clear()
    both()
    assert [result.winner for result in found] == ["lbd" if seconds < 1 else TORCH] * 2
    assert set(gpu.calls) == ({"sample", "variational_kl"} if seconds < 1 else set())
    assert layer.log_sigma2.grad.abs().min() > 0


@pytest.mark.parametrize("seconds", [0.01, 3], ids=["won", "lost"])
@pytest.mark.parametrize("layer", ["LearnableDropout", "LearnableDropout1d", "LearnableDropPath"])
def test_every_kind_of_frozen_layer_is_right_whoever_wins(gpu, layer, seconds):
    gpu.usual, path = seconds, layer == "LearnableDropPath"
    drop = getattr(lbd, layer)(0.25, learn=False, **({} if path else {"activation": "relu"}))
    x, residual = 1 + torch.rand(600, 4, 4).bfloat16(), torch.randn(600, 4, 4)
    y, (result,) = raced(lambda: drop(x, residual=residual, bias=None if path else torch.zeros(4)))
    kept = y != residual
    assert (result.winner == TORCH, result.faults) == (seconds > 1, {})
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.06)
    assert kept.all(2).eq(kept.any(2)).all() == (layer != "LearnableDropout")
    assert kept.all(1).eq(kept.any(1)).all() == path
    torch.testing.assert_close(y, x.float() * kept / 0.75 + residual, atol=0.02, rtol=0)


@pytest.mark.parametrize("build", [bert, block, multi_head])
def test_where_torch_wins_a_converted_model_is_the_stock_one_and_soon_stops_asking(
    gpu, build, monkeypatch
):
    gpu.usual, (model, run) = 3, build()
    model.train()
    expected = seeded(run)
    lbd.convert(model, "frozen")
    assert torch.equal(seeded(run), expected)
    with monkeypatch.context() as later:
        later.setattr(race, "result_of", None)
        later.setattr(attention_layer, "attention", None)
        assert torch.equal(seeded(run), expected)
    with lbd.use_backend("triton"):
        run(), gpu.calls.clear(), run()
    assert gpu.calls.count(TILINGS[0]) == 1


@pytest.mark.parametrize("seconds", [0.01, 3], ids=["won", "lost"])
@pytest.mark.parametrize("way", ["sdpa", "eager", "weights", "no weights"])
def test_a_recomputation_saves_what_a_models_first_call_did(gpu, way, seconds):
    gpu.usual, x = seconds, torch.randn(2, 8, 16, requires_grad=True)
    multi = torch.nn.MultiheadAttention(16, 2, 0.1, batch_first=True)
    model = multi if "weights" in way else tiny_bert(attn_implementation=way)[0]
    lbd.convert(model, "frozen")

    def run(x):
        if model is multi:
            return multi(x, x, x, need_weights=way == "weights")[0].sin().sum()
        return model(inputs_embeds=x).last_hidden_state.sin().sum()

    first = torch.autograd.grad(seeded(lambda: checkpoint(run, x, use_reentrant=False)), x)
    torch.testing.assert_close(first, torch.autograd.grad(seeded(run, x), x))


def test_eager_attention_drops_when_it_is_sampled(gpu):
    model, _ = tiny_bert(attn_implementation="eager", hidden_dropout_prob=0.0)
    gpu.usual, tokens = 3, torch.arange(8)[None]
    lbd.convert(model.eval(), "frozen")
    samples = lbd.mc_predict(model, tokens, samples=4, output="last_hidden_state").samples
    assert len(samples.unique(dim=0)) == 4


def test_where_torch_wins_drop_path_is_timms(gpu, x):
    gpu.usual, x = 3, torch.randn(50, 3, 2)
    expected = seeded(timm.layers.DropPath(0.3), x)
    for _ in range(2):
        assert torch.equal(seeded(lbd.LearnableDropPath(0.3, learn=False), x), expected)


@pytest.mark.parametrize(("width", "skips"), [(2**14 - 1, False), (2**14, True)])
def test_a_gpu_skips_dropped_examples_only_in_a_large_batch(gpu, width, skips):
    layer, sizes = lbd.LearnableDropPath(0.5, learn=False), []
    gpu.usual = 3
    layer.residual(lambda x: sizes.append(len(x)) or x.neg(), torch.ones(64, width))
    assert (sizes[-1] < 64) == skips


def test_a_lost_race_leaves_other_layers_on_such_inputs_alone(gpu):
    gpu.usual, x = 3, torch.ones(40, 4)
    lbd.LearnableDropout(learn=False)(x)
    (learned := lbd.LearnableDropout())(x).sum().backward()
    assert learned.keep_logit.grad is not None
    assert not lbd.LearnableDropout(learn=False, activation="relu")(-x).any()
    assert lbd.LearnableDropPath(0.5, learn=False)(x).std(1).max() == 0
    assert lbd.LearnableDropPath(0.5)(x).requires_grad
    assert not lbd.LearnableDropPath(1.0, learn=False)(x).any()
    assert lbd.LearnableDropout2d(0.5, learn=False)(x).std(1).max() > 0
    with pytest.raises(ValueError, match="num_features=3"):
        lbd.LearnableDropout(learn=False, num_features=3)(x)


@pytest.mark.parametrize("seconds", [0.01, 3], ids=["won", "lost"])
@pytest.mark.parametrize("tool", ["checkpoint", "reentrant", "mode", "inference", "autocast"])
def test_a_race_at_first_use_leaves_the_callers_tools_alone(gpu, x, tool, seconds):
    def run():
        x.grad = None
        if tool in ("checkpoint", "reentrant"):
            y = checkpoint(step, x, use_reentrant=tool == "reentrant")
        else:
            modes = {"mode": counter, "inference": torch.inference_mode()}
            with modes.get(tool, torch.autocast("cpu")):
                y = step(x)
        if y.requires_grad:
            y.sum().backward()
        return y, x.grad, counter.get_total_flops()

    gpu.usual, counter = seconds, FlopCounterMode(display=False)
    first, found = raced(run)
    assert [(result.winner == TORCH, result.faults) for result in found] == [(seconds > 1, {})] * 2
    torch.testing.assert_close(first, seeded(run))
    if tool in ("checkpoint", "reentrant", "mode"):
        torch.testing.assert_close(first[1:2], torch.autograd.grad(seeded(step, x).sum(), x))


@pytest.fixture(params=["deterministic", "capturing"])
def untimed(request, monkeypatch):
    def start():
        if request.param == "capturing":
            monkeypatch.setattr(keys, "is_capturing", lambda: True)
        else:
            monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)

    return start


def test_where_nothing_may_be_timed_torch_runs_and_no_choice_is_stored(gpu, x, untimed):
    untimed()
    y, found = raced(step, x)
    assert (is_stock(y, x), gpu.calls, results.load(CPU)) == (True, [], {})
    assert all(str(result).startswith("no race, because") for result in found)


def test_where_nothing_may_be_timed_a_stored_choice_holds(gpu, x, untimed):
    expected = seeded(step, x)
    race._decided.clear()
    untimed()
    assert torch.equal(seeded(step, x), expected)


@pytest.mark.parametrize("first", ["0.01", "3"], ids=["won", "lost"])
def test_a_second_process_gets_the_same_masks_whatever_it_would_have_timed(tmp_path, first):
    def masks(seconds, folder):
        command = [sys.executable, "-m", "tests.backends.pretend_gpu", seconds]
        env = os.environ | {"LBD_CACHE_DIR": str(tmp_path / folder)}
        return subprocess.check_output(command, cwd=ROOT, env=env)

    second = "3" if first == "0.01" else "0.01"
    assert masks(first, "kept") == masks(second, "kept") != masks(second, "new")


def test_of_two_processes_that_race_at_once_the_first_to_finish_decides(gpu, x, monkeypatch):
    run = race.run

    def overtaken(contest):
        results.keep(CPU, str(contest), results.Result(TORCH, {TORCH: 1.0}))
        return run(contest)

    monkeypatch.setattr(race, "run", overtaken)
    assert is_stock(seeded(step, x), x)


def test_another_card_or_version_races_again(gpu, x, monkeypatch):
    step(x)
    assert len(results.load(CPU)) == 2
    for name, other in (("card_of", lambda device: "another"), ("_versions", lambda: "later")):
        with monkeypatch.context() as changed:
            changed.setattr(results, name, other)
            assert results.load(CPU) == {}


@pytest.mark.parametrize("text", ["", "{", "[1]", '{"a": 1}', '{"a": {"b": 1}}', "\xff"])
def test_a_damaged_file_is_raced_for_again(gpu, x, text):
    results.path_for(CPU).write_bytes(text.encode("latin-1"))
    assert not is_stock(seeded(step, x), x)
    assert len(json.loads(results.path_for(CPU).read_text())) == 2


def test_a_choice_that_cannot_be_kept_is_not_made(gpu, x, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LBD_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="Set LBD_CACHE_DIR"):
        assert is_stock(seeded(step, x), x)
    assert not gpu.calls


def test_a_race_without_memory_is_not_stored(gpu, x, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Gpu, "bind", full)
    assert (is_stock(seeded(step, x), x), results.load(CPU)) == (True, {})


def test_the_compiler_takes_stored_winners_and_two_graphs_for_any_lengths(gpu):
    def attend(length):
        x = torch.randn(1, 2, length, 16, requires_grad=True)
        return attention(x, x, x, dropout_p=0.1)

    for length, gpu.usual in ((8, 3), (16, 0.01), (64, 0.01)):
        attend(length)
    stored, graphs = results.load(CPU), []

    def backend(graph, inputs):
        graphs.append("lbd.attention" in graph.code)
        return graph

    compiled = torch.compile(
        lambda x: attention(x, x, x, dropout_p=0.1), backend=backend, fullgraph=True, dynamic=True
    )
    ran = []
    for length in (9, 17, 31, 33, 70, 127, 130):
        gpu.calls.clear()
        compiled(torch.randn(1, 2, length, 16, requires_grad=True))
        ran.append(bool(gpu.calls))
    assert ran == [False, True, True, False, True, True, False]
    assert (graphs, results.load(CPU)) == ([False, True], stored)


def tiny_bert(**options):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, vocab_size=8, intermediate_size=8, **options)
    return transformers.BertModel(config).train(), torch.ones(2, 8, dtype=torch.int64)


@pytest.mark.parametrize("to", ["frozen", "learnable"])
def test_a_converted_model_compiles_whole_with_our_attention(gpu, to):
    model, tokens = tiny_bert()
    lbd.convert(model, to, **({"learn": "all"} if to == "learnable" else {}))
    padded = tokens, tokens.tril(5)  # Without padding, only the compiled model may pass a mask.
    model(*padded)
    gpu.calls.clear()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(*padded).pooler_output.sum().backward()
    assert gpu.calls == [TILINGS[0]] * 2


def test_compare_speed_says_who_won(gpu):
    gpu.seconds, (model, tokens) = {None: 3}, tiny_bert()
    model(tokens)
    report = lbd.compare_speed(model, lambda model: model(tokens).pooler_output.sum(), rounds=5)
    verdicts = [(call.split(",")[0], text.split(",")[0]) for call, text in report.races.items()]
    lost = [(name, "torch won") for name in ("dropout", "dropout and LayerNorm")]
    assert set(verdicts) == {*lost, ("attention", "lbd won")}
    assert verdicts.count(("attention", "lbd won")) == 2
    assert "256 elements: torch won, and lbd took 6.00 of torch's time" in str(report)


def test_the_check_says_who_won_and_why(gpu, x, monkeypatch, capsys):
    gpu.fault = {TILINGS[1]: "does not compile"}
    step(x)
    op = ops.Op(None, None, lambda device: [DropoutContest(device, torch.float16, 64)])
    monkeypatch.setattr(survey, "every_op", lambda: {"dropout": op})
    monkeypatch.setattr(survey, "gpus", lambda: [CPU])
    monkeypatch.setattr(survey, "_candidates", list)
    assert main(["check"]) == 0
    usual, dropout, attended = capsys.readouterr().out.splitlines()[-3:]
    assert "dropout, float16, from 64 elements: lbd won" in usual
    assert "from 512 elements: lbd won" in dropout
    assert re.search(f"attention.*lbd won.*{TILINGS[1]} failed.*ptxas failed", attended)


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("ours", ["quick", "slow", "wrong"])
@pytest.mark.filterwarnings("ignore:lbd is running")
def test_a_norm_is_fused_only_where_that_wins(gpu, x, monkeypatch, learn, ours):
    bind = gpu.bind

    def timed(entry, form, variant):
        gpu.fault = "wrong" if (entry.op, ours) == ("add_norm", "wrong") else None
        kernel, extra = bind(entry, form, variant), (entry.op == "add_norm") == (ours == "slow")
        return lambda *operands: (gpu.pass_time(3 * extra), kernel(*operands))

    monkeypatch.setattr(gpu, "bind", timed)
    drop, norm = lbd.LearnableDropout(0.5, learn=learn), torch.nn.LayerNorm(16)
    y = seeded(lambda: drop(x, residual=x, norm=norm))
    assert (type(y.grad_fn).__name__ == "_AddNormBackward") == (ours == "quick")
    if ours != "quick":
        assert torch.equal(y, seeded(lambda: norm(drop(x, residual=x))))
        monkeypatch.setattr(race, "result_of", lambda contest: race._decided[contest])
        race._decided.pop(next(own for own in race._decided if "LayerNorm" in str(own)))
        drop(x, residual=x, norm=norm)  # A call that has lost does not ask again.


@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_block_that_loses_every_race_is_the_stock_one(gpu, x, kind):
    gpu.usual, stock = 3, Output(kind)
    lbd.convert(model := copy.deepcopy(stock), "frozen")
    for _ in range(2):
        assert torch.equal(
            seeded(model, x[..., :8], x[..., 8:]), seeded(stock, x[..., :8], x[..., 8:])
        )
    with pytest.raises(ValueError, match="residual must have the input's shape"):
        model.drop(x[..., :8].contiguous(), residual=x[0, 0, :, :8], norm=model.ln)
