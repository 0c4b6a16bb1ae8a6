"""The GPU command's own logic, on the CPU."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest
import torch

from bench.__main__ import main
from bench.gpu import command, ops, stages, tables, timings
from bench.gpu.stages import Stage
from lbd_kernels._ops.dropout.stock import DropoutContest
from lbd_kernels._runtime.ops import Op

REHEARSAL = ["gpu", "--device", "cpu", "--preset", "smoke"]


def script(name, code):
    return Stage(name, (sys.executable, "-c", code))


def suite(name, folder, code):
    (folder / f"test_{name}.py").write_text(f"import pytest\n{code}\n")
    options = "-c", "/dev/null", "--disable-plugin-autoload", str(folder / f"test_{name}.py")
    return Stage(name, (*command._PYTEST, *options), tests=True)


def test_one_failure_does_not_stop_the_rest(tmp_path, monkeypatch):
    checks = [
        script("crash", "import os; print('last words', flush=True); os._exit(3)"),
        Stage("no program", (str(tmp_path / "absent"),)),
        suite("wrong", tmp_path, "def test_a(): pass\ndef test_b(): assert 1 == 2"),
        suite("empty", tmp_path, ""),
        suite("idle", tmp_path, "def test_a(): pytest.skip('needs two GPUs')"),
        Stage("tool", (), skip="it is not installed"),
        suite("right", tmp_path, "def test_a(): pass"),
    ]
    monkeypatch.setattr(command, "checks", lambda on_gpu: checks)
    monkeypatch.setattr(ops, "stages", lambda *arguments: [])
    with pytest.raises(SystemExit, match="1"):
        main([*REHEARSAL, "--out", str(tmp_path), "--only", *(stage.name for stage in checks)])
    found = {s["name"]: s for s in json.loads((tmp_path / "gpu.json").read_text())["stages"]}
    assert [(s["status"], s["detail"][:26]) for s in found.values()] == [
        ("failed", "exit status 3"),
        ("failed", "[Errno 2] No such file or "),
        ("failed", "1 failed, 1 passed"),
        ("failed", "exit status 5"),
        ("skipped", "1 skipped (needs two GPUs)"),
        ("skipped", "it is not installed"),
        ("passed", "1 passed"),
    ]
    assert found["crash"]["output"] == "last words\n"
    assert found["wrong"]["failures"] == ["test_b: assert 1 == 2"]
    assert "nothing here ran on a GPU" in (tmp_path / "gpu.md").read_text(encoding="utf-8")


def test_a_stage_that_hangs_is_ended_with_its_workers(tmp_path):
    code = "import subprocess as s; p = s.Popen(['sleep', '99']); print(p.pid); p.wait()"
    outcome = stages.run(script("hang", code), tmp_path / "first", time.monotonic() + 3)
    assert outcome.status == "timed out"
    if psutil.pid_exists(worker := int(outcome.output)):
        assert psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    late = stages.run(script("late", ""), tmp_path / "second", time.monotonic())
    assert (late.status, late.bad) == ("timed out", True)
    assert max(command.DEADLINES.values()) < 600


def test_attention_and_whole_steps_come_in_three_minutes_and_the_sanitizer_last(tmp_path):
    phases, gpu = [*command.DEADLINES], torch.device("cuda", 0)
    everything = [*command.checks(True), *ops.stages(gpu, ["triton", "cuda"], tmp_path)]
    assert [*command.DEADLINES.values()] == sorted(command.DEADLINES.values())
    assert {stage.phase for stage in everything} | {*timings.GROUPS, "real models"} == {*phases}
    early = [phase for phase in phases if command.DEADLINES[phase] <= 180]
    assert early == [ops.FIRST, timings.ATTENTION, timings.MODEL_STEPS]
    assert phases[-1] == "sanitizer"


def test_the_races_stage_writes_a_row_for_each_contest(tmp_path, monkeypatch):
    contest = DropoutContest(torch.device("cpu"), torch.float32, 64)
    monkeypatch.setattr(ops, "every_op", lambda: {"own": Op(None, None, lambda _: [contest])})
    assert ops.races(contest.device, tmp_path / "rows") is None
    (row,) = command._read_rows(tmp_path / "rows")
    assert list(row["microseconds"]) == ["torch", "lbd"]
    assert "Race: dropout, float32, from 64 elements. Winner: " in tables.times_table([row])


@pytest.mark.slow
def test_the_stages_leave_out_no_test_that_needs_a_gpu():
    def collect(*arguments):
        found = subprocess.check_output([*arguments, "--collect-only"], cwd=stages.ROOT, text=True)
        return set(re.findall(r"::(test_.*)", found))

    own = [stage.command for stage in command.checks(True) if "-k" in stage.command]
    expressions = list(dict.fromkeys(arguments[-1] for arguments in own))
    everything = " or ".join(f"({words})" for words in expressions)
    names = collect(*command._PYTEST, "tests/backends/test_gpu.py", "-k", everything)
    source = (stages.ROOT / "tests/backends/test_gpu.py").read_text()
    assert {name.split("[")[0] for name in names} == set(re.findall(r"def (test_\w+)", source))
    assert {re.search(r"\[(\w+)", name)[1] for name in names} == {"triton", "cuda"}


@pytest.mark.slow
def test_a_rehearsal_checks_and_times(tmp_path):
    assert (
        main(
            [
                *REHEARSAL,
                "--out",
                str(tmp_path),
                "--only",
                "host syncs",
                "timings",
                "attention, cpu, bfloat16",
            ]
        )
        == 0
    )
    document = json.loads((tmp_path / "gpu.json").read_text())
    assert [stage["status"] for stage in document["stages"]] == ["passed"] * 7
    assert all(target["measured"]["raced"] > 0 for target in document["targets"])
    assert all(row["baseline"] in row["microseconds"] for row in document["timings"])
    text = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "lbd flip (cpu)" in text
    assert re.search(r"torch's cuDNN +\| refuses this case", text)


def test_a_contender_that_fails_leaves_the_others_timed():
    calls = {"nn.Dropout": lambda: None, "lbd frozen": lambda: None}
    row = timings.measure(lambda *_: calls, torch.device("cpu"), "smoke", ["cpu", "absent"])
    assert list(row["microseconds"]) == ["nn.Dropout", "lbd frozen (cpu)"]
    assert "failed: ValueError: Unknown backend" in tables.times_table([row | {"case": ""}])
    row = timings.measure(lambda *_: 1 / 0, torch.device("cpu"), "smoke", ["cpu"])
    assert row["errors"] == {"the case": "ZeroDivisionError: division by zero"}


def test_times_against_the_targets():
    times = {"nn.Dropout": 121, "two copies": 90, "lbd frozen (a)": 100, "lbd learned (a)": 150}
    row = {"case": timings.LARGE, "microseconds": {k: {"median": t} for k, t in times.items()}}
    table = tables.targets_table(tables.against_targets([row], ["a"]))
    assert [line.split("|")[3].strip() for line in table.splitlines()[-6:]] == [
        "0.90, met",
        "0.75, missed",  # It moves five tensors to the copies' four.
        "1.21, met",
        "0.81, missed",
        *["not measured"] * 2,
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_it_says_so(tmp_path, capsys):
    assert main(["gpu", "--out", str(tmp_path / "out")]) == 2
    assert "pass --device cpu" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
