"""The experiments of the LBD paper: their loop, scores, objectives and commands."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.distributions import Independent, Normal, kl_divergence
from torchmetrics.functional import classification as metrics

import lbd
from bench.__main__ import main
from bench.models import dropouts
from bench.models.mlp import Mlp
from bench.models.sivae import MultVae
from bench.models.vgg import Vgg19
from bench.papers import ranking, ratings, scores, sivae, sivae_runs, toy, training, vgg_weights
from bench.papers.methods import METHODS
from bench.papers.training import Schedule, Training
from bench.report import BenchError
from tests.bench import datasets_on_disk as disk

CPU = torch.device("cpu")


def small_training(method="LBD", lr=0.01):
    torch.manual_seed(0)
    model, x = Mlp(METHODS[method].dropout, (4, 8, 2)), torch.randn(35, 4)

    def loss(rows, step):
        return METHODS[method].loss(model, x[rows], (x[rows, 0] > 0).long(), len(x))

    return Training(model, loss, len(x), Schedule(6, 10, lr, 0.03, cosine=True))


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_ends_as_a_whole_one_does(tmp_path, monkeypatch, method):
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)

    def run(own, file=None, stop=None):
        def interrupt():
            if own.steps == stop:
                raise KeyboardInterrupt

        history = own.run(file, validate=lambda: -abs(own.steps - 6), after_step=interrupt)
        return replace(history, seconds=0), own.model.state_dict()

    history, state = run(small_training(method))
    assert history.loss[-1] < history.loss[0]
    with pytest.raises(KeyboardInterrupt):
        run(small_training(method), tmp_path / "run.pt", stop=11)
    resumed = small_training(method)
    result = run(resumed, tmp_path / "run.pt", stop=5)  # Which a fresh start would reach.
    assert result[0] == history
    torch.testing.assert_close(result[1], state, atol=0, rtol=0)
    assert lbd.integrations.drop_rates(resumed.model) == history.rates[1]  # The best epoch's.
    assert METHODS[method].learns == (history.rates[1] != history.rates[-1])


def test_the_loop_names_what_is_wrong(tmp_path):
    (tmp_path / "run.pt").write_bytes(b"PK")
    with pytest.raises(BenchError, match=r"run\.pt is damaged"):
        small_training().run(tmp_path / "run.pt")
    with pytest.raises(BenchError, match="loss became"):
        small_training("MC", lr=1e30).run()


@pytest.mark.parametrize("name", toy.ESTIMATORS)
def test_only_concrete_is_biased_on_the_toy(name):
    errors = toy.errors(name, (0.6, 0.75), 200)
    z = (errors.mean(0) / errors.std(0) * math.sqrt(len(errors))).abs().max()
    if name != "Concrete 0.1":  # Whose small bias takes the whole grid to see.
        assert z > 10 if "Concrete" in name else z < 3.5
    assert errors.std(0).max() < 0.5


def test_scores_match_torchmetrics():
    probs, labels = (3 * torch.randn(500, 4)).softmax(1), torch.randint(4, (500,))
    assert scores.classification(probs, labels) == pytest.approx(
        {
            "accuracy": metrics.multiclass_accuracy(probs, labels, 4, average="micro").item(),
            "nll": torch.nn.functional.nll_loss(probs.log(), labels).item(),
            "ece": metrics.multiclass_calibration_error(probs, labels, 4).item(),
        },
        rel=1e-5,
    )


def test_iou_is_over_the_whole_set_and_leaves_out_void():
    target = torch.tensor([[0, 0, 0, 3], [1, 1, 0, 3]], dtype=torch.uint8)
    prediction = torch.tensor([[0, 0, 0, 2], [1, 0, 0, 1]], dtype=torch.uint8)
    expected = {"accuracy": 5 / 6, "iou": (4 / 5 + 1 / 2) / 2}
    assert scores.segmentation(prediction, target, 3) == pytest.approx(expected)


def test_ranking_metrics_of_a_known_order():
    given, hidden = np.zeros((2, 2, 200), np.float32)
    given[0, 0] = hidden[0, [1, 30, 150]] = hidden[1, :120] = 1
    users = ratings.HeldOut(sparse.csr_array(given), sparse.csr_array(hidden))
    result = ranking.score(lambda x: -torch.arange(200.0).expand_as(x), users)
    ndcg = (1 + 1 / math.log2(31)) / (1 + 1 / math.log2(3) + 1 / 2)
    expected = {"recall_20": [1 / 3, 1], "recall_50": [2 / 3, 1], "ndcg_100": [ndcg, 1]}
    torch.testing.assert_close(
        result, {k: [*map(float, v)] for k, v in expected.items()}, atol=1e-5, rtol=0
    )


def test_ease_is_ridge_regression_on_the_other_items():
    x = (torch.rand(30, 6) < 0.5).float()
    weights = ranking.ease(sparse.csr_array(x.numpy()), 2.0)(torch.eye(6))
    others = x[:, 1:]
    expected = torch.linalg.solve(others.T @ others + 2 * torch.eye(5), others.T @ x[:, 0])
    torch.testing.assert_close(weights[:, 0], torch.cat([torch.zeros(1), expected]))


def test_mult_vae_has_the_gaussian_kl():
    model, x = MultVae(dropouts.none, 7, hidden=5, latent=3), torch.rand(4, 7)
    mean, log_std = model.encoder(model.prefix(x)[0]).chunk(2, 1)
    kl = kl_divergence(*(Independent(Normal(s * mean, (s * log_std).exp()), 1) for s in (1, 0)))
    torch.testing.assert_close(model.losses(model.prefix(x), 0 * x), 0.25 * kl)


@pytest.mark.parametrize("name", ["SIVAE, LBD", "Mult-VAE", "EASE", "Popularity"])
def test_recommenders_learn_the_genres(tmp_path, name):
    (fold,) = ratings.folds(ratings.interactions(ratings.read(disk.movielens(tmp_path))), 1, 13)
    recipe = replace(sivae.PRESETS["smoke"], schedule=Schedule(12, 30, 0.03, 0.01), ramp=30)
    result = sivae_runs.run(fold, recipe, name, 30 if name == "EASE" else 0.5, CPU, tmp_path / "a")
    recall = np.mean(result["test"]["recall_20"])
    assert recall < 0.4 if name == "Popularity" else recall > 0.95


def test_pretrained_weights_land_in_their_layers(tmp_path):
    model, file = Vgg19(dropouts.learned, width=1, hidden=3), tmp_path / "vgg.pth"
    places = [f"features.{i}" for i in (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)]
    names = [
        f"{p}.{n}" for p in [*places, "classifier.0", "classifier.3"] for n in ("weight", "bias")
    ]
    weights = lbd.param_groups(model)[0]["params"][:-2]
    state = {name: torch.randn_like(w) for name, w in zip(names, weights, strict=True)}
    torch.save(state, file)
    vgg_weights.load(model, file)
    torch.testing.assert_close(weights, list(state.values()))
    with pytest.raises(BenchError, match=r"no classifier\.0\.weight of shape.*download"):
        vgg_weights.load(Vgg19(dropouts.learned, width=1, hidden=4), file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(BenchError, match="cut short"):
        vgg_weights.load(model, file)


@pytest.mark.parametrize(
    ("name", "write", "rows"),
    [
        ("toy", lambda folder: None, 6),
        ("cifar10", lambda folder: disk.cifar10(folder, "binary"), 4),
        ("camvid", disk.camvid, 4),
        ("sivae", disk.movielens, 7),
    ],
)
@pytest.mark.slow
def test_each_command_writes_its_results_and_resumes(tmp_path, name, write, rows):
    write(tmp_path)
    out = tmp_path / "out"
    command = [name, "--data", str(tmp_path), "--out", str(out), "--preset", "smoke"]
    assert main([*command, "--device", "cpu"]) == 0
    first = json.loads((out / f"{name}.json").read_text())["scores"]
    assert len(first) == rows
    assert "nan" not in (out / f"{name}.md").read_text(encoding="utf-8")
    assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    written = {file: file.stat().st_mtime_ns for file in (out / f"{name}-runs").iterdir()}
    assert main([*command, "--device", "cpu", "--only", "Concrete"]) == 0
    assert {file: file.stat().st_mtime_ns for file in (out / f"{name}-runs").iterdir()} == written
    assert json.loads((out / f"{name}.json").read_text())["scores"].items() <= first.items()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *(([name], "needs --data") for name in ("cifar10", "camvid", "sivae")),
        (["cifar10", "--data", "."], "vgg19-dcbb9e9d.pth"),
        (["cifar10", "--data", ".", "--preset", "reduced", "--weights", "a"], "Leave out"),
    ],
)
def test_bad_arguments(command, message, capsys):
    assert main(command) == 2
    assert message in capsys.readouterr().err
