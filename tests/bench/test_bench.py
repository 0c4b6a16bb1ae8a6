import json
import math

import numpy as np
import pytest
import torch

import lbd
from bench.__main__ import main
from bench.papers import uci, uci_data
from bench.papers.uci_model import Recipe, score, train_and_score
from bench.report import BenchError
from bench.speed import memory, timing
from bench.speed.eager import EagerDropout
from lbd_kernels import reference


@pytest.fixture
def data(tmp_path):
    """A noisy line with a constant column, laid out as the UCI sets are."""
    folder = tmp_path / "uci" / "yacht" / "data"
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    np.savetxt(
        folder / "data.txt", np.c_[x, np.full(200, 0.998), 50 + 10 * x + rng.normal(size=200)]
    )
    np.savetxt(folder / "index_features.txt", [0, 1], fmt="%d")
    np.savetxt(folder / "index_target.txt", [2], fmt="%d")
    for i in range(2):
        order = rng.permutation(200)
        np.savetxt(folder / f"index_train_{i}.txt", order[:160], fmt="%d")
        np.savetxt(folder / f"index_test_{i}.txt", order[160:], fmt="%d")
    return folder


@pytest.mark.slow
def test_the_timing_benchmarks_write_a_table_json_and_a_plot(tmp_path):
    assert main(["--preset", "smoke", "--threads", "1", "--out", str(tmp_path)]) == 0
    for name in ("kernels", "steps"):
        document = json.loads((tmp_path / f"{name}.json").read_text())
        times = document["rows"][0]["microseconds"]
        assert (document["format"], document["rows"][0]["threads"]) == (1, 1)
        assert {"nn.Dropout", "lbd frozen"} < set(times)
        assert all(0 < t["p20"] <= t["median"] <= t["p80"] for t in times.values())
        assert "lbd frozen" in (tmp_path / f"{name}.md").read_text(encoding="utf-8")
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_very_short_time_is_not_rounded_to_zero():
    assert [timing.Time.of(np.array([t])).median for t in (0.04, 12.34)] == [0.04, 12.3]


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)], ids=str)
def test_the_eager_baseline_computes_arm(channels, order):
    layer = EagerDropout(0.25, (3, 1, 1), channels)
    x = torch.empty_permuted((5, 3, 4, 2), order).normal_().requires_grad_()
    upstream, layer.gap, layer.antithetic = torch.randn_like(x), torch.randn(5), True
    antithetic, layer.antithetic = layer(x), False
    y = layer(x)
    operands = x, layer.keep_logit, (layer.draws + 0.5) / 65536 + 0.5
    torch.testing.assert_close(y, reference.dropout_forward(*operands))
    torch.testing.assert_close(antithetic, reference.dropout_forward(*operands, antithetic=True))
    torch.testing.assert_close(
        torch.autograd.grad(y, [x, layer.keep_logit], upstream),
        reference.dropout_backward(upstream, *operands, gap=layer.gap.view(5, 1, 1, 1)),
    )


def test_uci_runs_and_resumes(data, tmp_path):
    out = tmp_path / "out"
    command = [
        "uci",
        "--data",
        str(tmp_path),
        "--out",
        str(out),
        "--preset",
        "smoke",
        "--only",
        "yacht",
    ]
    assert main(command) == 0
    first = json.loads((out / "uci.json").read_text())["scores"]
    assert list(first["Yacht"]) == list(uci.METHODS)
    lost, *kept = sorted((out / "uci-runs").iterdir())
    lost.unlink()
    written = [file.stat().st_mtime_ns for file in kept]
    assert main(command) == 0
    assert [file.stat().st_mtime_ns for file in kept] == written
    assert json.loads((out / "uci.json").read_text())["scores"] == first


@pytest.mark.parametrize("method", ["learned", "Concrete", "Gaussian"])
@pytest.mark.slow
def test_uci_training_finds_the_noise_floor(data, tmp_path, method):
    scores = train_and_score(uci_data.load(tmp_path, "yacht", 2), Recipe(), uci.METHODS[method])
    assert all(0.6 < rmse < 1.6 for rmse in scores["rmse"])
    assert all(abs(rate - 0.1) > 0.005 for rate in scores["rate_1"])


def test_scores_of_a_known_mixture():
    means, y = torch.tensor([[-10.0] * 3, [10.0] * 3]), torch.tensor([10.0, 11.6, 11.7])
    scores = {name: value.item() for name, value in score(means, torch.ones(()), y).items()}
    assert scores["coverage"] == pytest.approx(2 / 3)  # The interval ends at 10 + 1.645.
    assert scores["rmse"] == pytest.approx(math.sqrt((100 + 11.6**2 + 11.7**2) / 3))
    expected = math.log(0.5 / math.sqrt(2 * math.pi)) - (1.6**2 + 1.7**2) / 6
    assert scores["log_likelihood"] == pytest.approx(expected)


def test_the_loader_reads_windows_files(data, tmp_path):
    expected = uci_data.load(tmp_path, "yacht", 2)
    for file in data.iterdir():
        text = file.read_text().replace(" ", "\t").replace("\n", "\r\n")
        file.write_bytes((text + "\r\n").encode("utf-8-sig"))
    np.testing.assert_equal(uci_data.load(tmp_path / "uci", "yacht", 2), expected)


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " "])
@pytest.mark.parametrize("top", ["", "x{0}c{0}y\n", "Yacht data, 2024\n\nx{0}c{0}y\n{0}{0}\n"])
@pytest.mark.parametrize("numbered", [False, True])
def test_the_loader_reads_a_spreadsheets_forms(data, tmp_path, separator, top, numbered):
    expected = uci_data.load(tmp_path, "yacht", 2)
    lines = (data / "data.txt").read_text().splitlines()
    text = "\n".join(f"{i} " * numbered + line for i, line in enumerate(lines))
    text = text.replace(" ", separator).replace(".", "," if separator in ";\t" else ".")
    (data / "data.txt").write_text(top.format(separator) + text)
    np.testing.assert_equal(uci_data.load(tmp_path, "yacht", 2), expected)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("data.txt", None, "Cannot read .*data.txt"),
        ("data.txt", lambda text: "", "no line of numbers"),
        ("data.txt", lambda text: "#REF! 2 3\n" + text, "not a table of numbers"),
        ("data.txt", lambda text: text.replace("\n", " 7\n"), "do not match the 4 columns"),
        ("data.txt", lambda text: "7 " + text.replace("\n", "\n7 ")[:-2], "match the 4 columns"),
        ("data.txt", lambda text: "1,234;2;3\n" * 200, "decimals or thousands"),
        ("data.txt", lambda text: text[:-40], "not a table of numbers"),
        ("data.txt", lambda text: text.split("\n", 1)[1], "do not match the 199 rows"),
        ("index_test_1.txt", lambda text: text.split("\n", 1)[1], "do not match the 200 rows"),
        ("index_target.txt", lambda text: "0", "do not match the 3 columns"),
    ],
)
def test_the_loader_names_what_is_wrong(data, tmp_path, name, damage, message):
    file = data / name
    file.write_text(damage(file.read_text())) if damage else file.unlink()
    with pytest.raises(BenchError, match=f"{message}.*github.com/yaringal"):
        uci_data.load(tmp_path, "yacht", 2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["uci"], "needs --data"),
        (["kernels", "--only", "nonesuch"], "matches nothing"),
        (["steps", "--device", "abacus"], "Try --device cpu"),
    ],
)
def test_bad_arguments(command, message, capsys):
    assert main(command) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["fused", "grid"])
def test_a_timing_refuses_the_reference(name, tmp_path, capsys):
    with lbd.use_backend("reference"):
        assert main([name, "--preset", "smoke", "--out", str(tmp_path)]) == 2
    assert "pass --allow-reference" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_timing_of_the_reference_says_what_it_is(tmp_path):
    options = ["--preset", "smoke", "--threads", "1", "--out", str(tmp_path)]
    with lbd.use_backend("reference"):
        assert main(["fused", *options, "--allow-reference"]) == 0
    assert "backend reference" in (tmp_path / "fused.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("measure", [timing.measure, timing.measure_rounds])
def test_every_timing_first_stops_malloc_from_handing_memory_back(measure, monkeypatch):
    events = []
    monkeypatch.setattr(memory, "keep_freed_memory", lambda: events.append("keep"))
    measure({"one": lambda: events.append("call")}, torch.device("cpu"), "reduced")
    assert events[:2] == ["keep", "call"]
