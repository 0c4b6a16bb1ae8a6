"""DDP and FSDP2, in two gloo processes on loopback. The checks are in two_ranks.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.integrations import two_ranks

pytestmark = pytest.mark.slow


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [*launcher, *address, *arguments],
        cwd=ROOT,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=400,
    )


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = torchrun("--module", two_ranks.__name__, folder)
    return [json.loads(path.read_text()) for path in folder.glob("*.json")], run.stderr


@pytest.mark.parametrize("name", two_ranks.CHECKS)
def test_on_two_ranks(outcome, name):
    ranks, log = outcome
    assert [name in faults for faults in ranks] == [True, True], log
    fault = "\n".join(faults[name] for faults in ranks).strip()
    assert not fault, fault
