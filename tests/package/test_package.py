"""The package as a user gets it: built from a source archive, and run outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from lbd._cli.demo import load_digits
from tests.package.test_docs import code_in

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd, **env):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def install(folder, **env):
    """Build an sdist and a wheel from that, with torch unimportable, and unpack the wheel."""
    junk = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "bench-out", "__pycache__")
    shutil.copytree(ROOT, folder / "checkout", ignore=junk)
    build = "import sys; sys.modules['torch'] = None; from setuptools import build_meta as b; "
    python("-c", build + "b.build_sdist('..')", cwd=folder / "checkout", **env)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "source")
    python("-c", build + "b.build_wheel('../..')", cwd=next(folder.glob("source/*")), **env)
    wheel = next(folder.glob("*-abi3-*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.mark.slow
def test_the_demo_and_the_readme_run_on_the_kernels_from_a_wheel(tmp_path):
    site = install(tmp_path)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"lbd", "lbd_kernels"}
    assert str(site) in python("-c", "import lbd_kernels._C as c; print(c)", cwd=site).stdout
    code = "from lbd_kernels._backends.cuda.build import sources; print(sources())"
    shipped = Path(python("-c", code, cwd=site).stdout.strip())
    assert shipped.is_relative_to(site)
    for part in ("common", "cuda"):  # The CUDA kernels are built from these, on first use.
        assert set(os.listdir(shipped / part)) == set(os.listdir(ROOT / "csrc" / part))
    python("-W", "error::UserWarning", "-c", code_in(ROOT / "README.md"), cwd=site)
    result = python("-m", "lbd", "demo", "--device", "cpu", cwd=site)
    assert "Backend: cpu" in result.stdout
    assert "Training by ARM" in result.stderr
    assert float(re.search(r"Test accuracy: ([\d.]+)%", result.stdout)[1]) > 95
    assert "x nn.Dropout's time" in result.stdout
    pixels = [float(rate) for rate in re.findall(r" (0\.\d\d)(?= |$)", result.stdout, re.M)[:64]]
    margins, middle = pixels[::8], pixels[2::8] + pixels[5::8]
    assert sum(middle) / 16 < sum(margins) / 8 - 0.1


@pytest.mark.slow
def test_with_no_compiler_the_wheel_builds_and_the_reference_runs(tmp_path):
    site = install(tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    code = (
        "import sys, torch; "
        "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]; "
        "import lbd; drop = lbd.LearnableDropout(); drop(drop(torch.ones(3))); print(lbd.backend())"
    )
    result = python("-c", code, cwd=site)
    assert result.stdout == "reference\n"
    assert result.stderr.count("lbd is running its pure-PyTorch reference") == 1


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
