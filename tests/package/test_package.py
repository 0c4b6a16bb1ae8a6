"""The package as a user gets it: in each way, and run inside the checkout and outside it."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from setuptools import find_packages

import lbd
from lbd._cli.demo import load_digits
from tests.package.test_docs import code_in

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}


def python(*arguments, cwd, program=sys.executable, status=0, **env):
    env = os.environ | {"TRITON_INTERPRET": "0"} | env  # The tests turn it on, and a user does not.
    result = subprocess.run([program, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    """It sees the tests' own libraries, but not their editable lbd-kernels."""

    def __init__(self, folder):
        venv.create(folder)
        self.folder, self.program = folder, folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (self.packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))

    def run(self, *arguments, cwd=None, **options):
        return python(*arguments, cwd=cwd or self.folder, program=self.program, **options)

    def install(self, *what, **env):
        offline = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
        self.run("-m", "pip", "install", *offline, "--no-cache-dir", *what, **env)
        return self


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "checkout"
    junk = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "bench-out", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=junk)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def installed(checkout):
    """From a wheel that was built from an sdist, with torch unimportable."""
    folder = checkout.parent
    build = "import sys; sys.modules['torch'] = None; from setuptools import build_meta as b; "
    python("-c", build + "b.build_sdist('..')", cwd=checkout)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "sdist")
    python("-c", build + "b.build_wheel('../..')", cwd=next(folder.glob("sdist/*")))
    return Environment(folder / "venv").install(next(folder.glob("*-abi3-*.whl")))


@pytest.fixture(scope="module")
def from_git(checkout):
    return Environment(checkout.parent / "git-venv").install(f"git+{checkout.as_uri()}")


@pytest.mark.slow
def test_the_wheel_has_every_package_and_the_cuda_sources(installed):
    expected = {*find_packages(ROOT / "python_api"), *find_packages(ROOT, include=["lbd_k*"])}
    assert set(find_packages(installed.packages)) == expected
    code = "from lbd_kernels._runtime.cuda.build import sources; print(sources())"
    shipped = Path(installed.run("-c", code).stdout.strip())
    assert shipped.is_relative_to(installed.packages)
    for part in ("common", "cuda"):  # The CUDA kernels are built from these, on first use.
        assert set(os.listdir(shipped / part)) == set(os.listdir(ROOT / "csrc" / part))
    (found,) = metadata.distributions(name="lbd-kernels", path=[str(installed.packages)])
    assert (found.version, found.metadata["License-Expression"]) == (lbd.__version__, "Apache-2.0")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["installed", "from_git"])
def test_the_readme_and_both_commands_run_on_the_kernels_outside_the_checkout(way, request):
    installed = request.getfixturevalue(way)
    installed.run("-m", "lbd", "check")
    installed.run("-W", "error::UserWarning", "-c", code_in(ROOT / "README.md"))
    result = installed.run("-m", "lbd", "demo", "--device", "cpu")
    assert "Backend: cpu" in result.stdout
    assert "Ratio to stock" in result.stdout
    assert "The data raised the mean rate" in result.stdout
    scores = re.findall(r"test accuracy ([\d.]+)%", result.stdout)
    assert [float(score) > 85 for score in scores] == [True, True]
    assert "Training" not in result.stderr  # No progress bar, since that is not a terminal.


@pytest.mark.slow
def test_inside_the_checkout_the_installed_kernels_run(installed, checkout, tmp_path):
    code = "import lbd, lbd_kernels; print(lbd_kernels.__file__, lbd.backend())"
    found = installed.run("-c", code, cwd=checkout).stdout.split()
    assert found == [str(checkout / "lbd_kernels" / "__init__.py"), "cpu"]
    options = "--preset", "smoke", "--threads", "1", "--out", tmp_path
    installed.run("-m", "bench", "fused", *options, cwd=checkout)
    assert json.loads((tmp_path / "fused.json").read_text())["environment"]["backend"] == "cpu"


@pytest.mark.slow
def test_from_a_git_url_with_no_compiler_the_reference_runs_and_says_so(checkout, tmp_path):
    bare = Environment(tmp_path / "venv").install(f"git+{checkout.as_uri()}", **NO_COMPILER)
    code = (
        "import torch, lbd; d = lbd.LearnableDropout(); d(d(torch.ones(3))); print(lbd.backend())"
    )
    result = bare.run("-c", code)
    assert result.stdout == "reference\n"
    assert result.stderr.count("lbd is running its pure-PyTorch reference") == 1
    assert "No kernel loaded for cpu" in bare.run("-m", "lbd", "check", status=1).stdout


def test_importing_and_training_load_no_heavy_extras(tmp_path):
    code = (
        "import sys, torch, lbd; drop = lbd.LearnableDropout(); "
        "lbd.arm_loss(drop, lambda: drop(torch.ones(3))).backward(); "
        "extras = {'triton', 'matplotlib', 'sklearn', 'transformers', 'torch._dynamo'}; "
        "print(extras & set(sys.modules))"
    )
    assert python("-c", code, cwd=tmp_path).stdout == "set()\n"


def test_digits_is_whole():
    images, digits = load_digits()
    assert images.shape == (1797, 64)
    assert (images * 16).sum() + digits.sum() == 569788
