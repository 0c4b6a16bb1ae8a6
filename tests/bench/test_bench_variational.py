import gzip
import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from bench.__main__ import main
from bench.papers import mnist, vd_figures, vd_linear
from bench.report import BenchError
from bench.speed import eager_variational as eager
from lbd_kernels import reference


def idx(array):
    return np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()


@pytest.fixture
def data(tmp_path):
    """Class k lights row k of the image."""
    folder = tmp_path / "mnist"
    folder.mkdir()
    for part, count in (("train", 60), ("t10k", 30)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), labels] = 255
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    return folder


@pytest.mark.slow
def test_vd_ard_runs_and_resumes(data, tmp_path):
    out = tmp_path / "out"
    command = ["vd-ard", "--data", str(tmp_path), "--out", str(out), "--preset", "smoke"]
    assert main([*command, "--jobs", "2"]) == 0
    results = json.loads((out / "vd-ard.json").read_text())["results"]
    assert results["MNIST, linear"]["VD-ARD"][0]["accuracy"] == 1
    assert results["DIGITS + noise"]["VD-ARD"][0]["sparsity"] > 0.8
    assert results["LeNet-300-100"]["weights"][0]["weights_before"] == 266200
    assert results["LeNet-5"]["dense"][0]["weights"] == 430500
    assert "| DIGITS + noise | RVM      | not run" in (out / "vd-ard.md").read_text("utf-8")
    assert (out / "vd-ard.png").read_bytes().startswith(b"\x89PNG")

    stamps = {path: path.stat().st_mtime_ns for path in (out / "vd-ard-runs").iterdir()}
    assert main([*command, "--only", "Regression", "LeNet-300"]) == 0
    assert stamps == {path: path.stat().st_mtime_ns for path in (out / "vd-ard-runs").iterdir()}


def test_mnist_is_read_as_downloads_leave_it(data):
    expected = mnist.load(data)
    assert [array.shape for array in expected] == [(60, 784), (60,), (30, 784), (30,)]
    assert expected.train_x[3].nonzero()[0].tolist() == list(range(84, 112))
    raw = data.parent / "torchvision" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    renames = [(".gz", ""), ("", ""), ("-idx3-ubyte.gz", ".idx3-ubyte"), (".gz", "")]
    for path, rename in zip(sorted(data.iterdir()), renames, strict=True):
        (raw / path.name.replace(*rename)).write_bytes(gzip.decompress(path.read_bytes()))
    assert all(map(np.array_equal, mnist.load(data.parent / "torchvision"), expected))


LABELS = np.arange(60, dtype=np.uint8) % 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no train-labels-idx1-ubyte.gz"),
        (b"", "cut short or damaged"),
        (gzip.compress(idx(LABELS))[:-12], "cut short or damaged"),
        (b"<!DOCTYPE html><html>", "does not hold MNIST's labels"),
        (idx(LABELS)[:-1], "has 59 values, but its header says 60"),
        (idx(LABELS[1:]), "60 images, and 59 labels"),
        (idx(LABELS + 1), "labels up to 10"),
    ],
    ids=range(7),
)
def test_a_bad_mnist_file_is_named_with_its_cure(data, content, message):
    path = data / "train-labels-idx1-ubyte.gz"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(BenchError, match=f"{message}.*Get them from"):
        mnist.load(data)


def test_vd_ard_without_data_says_what_needs_none(tmp_path, capsys):
    assert main(["vd-ard", "--out", str(tmp_path / "out")]) == 2
    assert "--only DIGITS Regression" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_l1_baseline_finds_scikit_learns_solution():
    x, y = (array[:300] for array in vd_linear.digits(0, False)[:2])
    x = (x - x.mean(0)) / 5
    ((weights, _),) = vd_linear.l1_path(x, y, np.array([1 / (300 * 0.1)]))
    options = {"l1_ratio": 1, "solver": "saga", "tol": 1e-5, "max_iter": 5000, "random_state": 0}
    expected = LogisticRegression(C=0.1, **options).fit(x, y).coef_
    np.testing.assert_allclose(weights, expected, atol=0.02)
    assert np.mean((weights == 0) != (expected == 0)) < 0.01


def test_quadrature_has_the_kls_limits():
    assert vd_figures.exact_kl(10) == pytest.approx(np.exp(-10) / 2, rel=1e-3)
    assert vd_figures.exact_kl(-6) == pytest.approx(3 + 0.63518 - np.exp(-6) / 2, abs=1e-4)


def test_the_eager_baseline_computes_what_the_reference_does():
    weight, log_sigma2 = torch.randn(2, 50, dtype=torch.float64).requires_grad_()
    kl = eager.kl(weight, log_sigma2)
    torch.testing.assert_close(kl, reference.kl_forward(weight, log_sigma2).sum())
    gradients = torch.autograd.grad(kl, [weight, log_sigma2])
    torch.testing.assert_close(gradients, reference.kl_backward(weight, log_sigma2))
    y = eager.sample(torch.full((100_000,), 2.0), torch.full((100_000,), 9.0))
    assert (y.mean().item(), y.std().item()) == pytest.approx((2, 3), abs=0.04)


def test_the_variational_timings(tmp_path):
    assert main(["variational", "--preset", "smoke", "--threads", "1", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "variational.json").read_text())["rows"]
    assert [row["case"].split()[0] for row in rows] == ["sampling", "KL", "LeNet-5,"]
    assert all(list(row["microseconds"])[:2] == ["eager PyTorch", "lbd"] for row in rows)
