"""The launches that a GPU call makes, counted through Triton's real launcher."""

import importlib.util
import json
import sys

import pytest

from bench.__main__ import main
from bench.launches import cases, command
from tests.conftest import missing


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="so is Triton")
def test_the_counts(tmp_path):
    if not importlib.util.find_spec("triton"):
        missing("Triton is not installed")
    assert main(["launches", "--preset", "smoke", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "launches.json").read_text())["rows"]
    site, attention, norm, step, *lost, lora, kl = (
        {row["case"]: row["launches"] for row in rows if row["group"] == group}
        for group in cases.GROUPS
    )
    assert list(site.values()) == [2, 2, 2, 2, 3, 3, 3, 6]
    assert list(attention.values()) == [2, 4, 5, 7]
    assert step["stock"] == step["no dropout"] + 2 * 26
    assert list(norm.values()) == [5, 3, 3]
    # Each attention adds the mask's kernel, and a second in backward. Each fused norm saves two.
    assert step["frozen"] == step["stock"] + 2 * 12 - 2 * 24
    assert step["one pass"] == step["frozen"]
    assert [own["frozen"] <= own["stock"] for own in lost] == [True] * 4
    assert lora["frozen"] <= lora["one pass"] < lora["no dropout"] < lora["stock"]
    assert kl["one call"] < 8
    assert "These are not GPU timings" in (tmp_path / "launches.md").read_text(encoding="utf-8")


def test_too_many_launches_fail_but_too_much_time_is_only_reported(tmp_path):
    times = {"microseconds": 9, "ratio": {"median": 3, "low": 2, "high": 4}, "most_time": 2}
    rows = [
        {"group": "a", "case": str(most), "launches": 3, "most_launches": most, **times}
        for most in (None, 2, 3)
    ]
    assert command.write(tmp_path, rows) == ["2"]
    assert (tmp_path / "launches.md").read_text(encoding="utf-8").count("2, missed") == 4
