"""The GPU command's timings as tables, and against the speeds that a GPU should reach."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bench import report
from bench.gpu import headline
from bench.gpu.timings import COMPILED_STEPS, FUSED, GROUPS, LARGE, MODEL_STEPS, VARIATIONAL
from bench.speed.attention import OURS, WITH
from bench.speed.results import STOCK
from bench.speed.variational import EAGER

_Row = dict[str, Any]
_COPY = "two copies"


class Target(NamedTuple):
    name: str
    case: str
    ours: str
    other: str
    least: float  # Of the other's time over ours.
    bytes_moved: float = 1  # As a multiple of the other's.


TARGETS = (
    *(
        Target(f"Speed-up of {name}", name, OURS, WITH, 2 if case.mask else 1.3)
        for name, case in headline.ATTENTION_CASES.items()
        if case.shape[2] >= 512
    ),
    *(
        Target(f"Frozen: speed-up of a step of {name}", name, "lbd frozen", "stock", 1 / 1.02)
        for name in (*GROUPS[MODEL_STEPS], *GROUPS[COMPILED_STEPS])
    ),
    *(
        Target(f"Aim: speed-up of a step of {name}", name, "lbd frozen", "stock", 1 / share)
        for name, share in ((headline.STEP_CASES[0], 0.85), (headline.STEP_CASES[2], 0.75))
    ),
    Target("Frozen: share of a copy's bandwidth", LARGE, "lbd frozen", _COPY, 0.85),
    Target("Learned: share of a copy's bandwidth", LARGE, "lbd learned", _COPY, 0.85, 5 / 4),
    Target(f"Frozen: speed-up over {STOCK}", LARGE, "lbd frozen", STOCK, 1.15),
    Target(f"Learned: speed-up over {STOCK}", LARGE, "lbd learned", STOCK, 1 / 1.1),
    Target("Fused: speed-up over the stock ops", FUSED, "lbd fused", "all stock", 1.5),
    Target("Variational: speed-up over eager", VARIATIONAL, "lbd", EAGER, 1.5),
)


def _speed_up(row: _Row, who: str, other: str) -> float | None:
    times = row["microseconds"]
    return times[other]["median"] / times[who]["median"] if {who, other} <= times.keys() else None


def against_targets(rows: Sequence[_Row], backends: Sequence[str]) -> list[_Row]:
    results = []
    for target in TARGETS:
        row: _Row = next((row for row in rows if row["case"] == target.case), {"microseconds": {}})
        ratios = {b: _speed_up(row, f"{target.ours} ({b})", target.other) for b in backends}
        found = {backend: ratio and ratio * target.bytes_moved for backend, ratio in ratios.items()}
        results.append({"name": target.name, "least": target.least, "measured": found})
    return results


def targets_table(results: Sequence[_Row]) -> str:
    def cell(value: float | None, least: float) -> str:
        if value is None:
            return "not measured"
        return f"{value:.2f}, {'met' if value >= least else 'missed'}"

    cells = [
        [r["name"], f"{r['least']:.2f}", *(cell(v, r["least"]) for v in r["measured"].values())]
        for r in results
    ]
    return report.table(["Target", "At least", *results[0]["measured"]], cells)


def times_table(rows: Sequence[_Row]) -> str:
    cells = []
    for row in rows:
        own = [
            [who, f"failed: {error.splitlines()[0]}", ""] for who, error in row["errors"].items()
        ]
        for who, time in row["microseconds"].items():
            speed_up = _speed_up(row, who, row["baseline"])
            own.append([who, f"{time['median']:,.0f}", f"{speed_up:.2f}" if speed_up else ""])
        own += [[who, "refuses this case", ""] for who in row.get("refused", ())]
        cells += [[row["case"] * (i == 0), *line] for i, line in enumerate(own)]
    return report.table(["Case", "Contender", "µs", "Speed-up over the first"], cells)
