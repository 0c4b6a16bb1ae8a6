"""What ``compare_speed`` found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median of the rounds.
    ratio: float  # To the stock step: the median of the ratios within each round.
    interval: tuple[float, float]  # The ratio's, at 95%.
    saved_bytes: int  # What backward keeps, apart from the model's own tensors.


@dataclass(frozen=True, repr=False)
class SpeedReport:
    timings: dict[str, Timing]  # For "stock", "no dropout", "frozen" and "learnable".
    rounds: int
    sites: int
    races: dict[str, str] = field(default_factory=dict)  # Who won each kind of call, on a GPU.

    def __repr__(self) -> str:
        lines = [
            f"Forward and backward, with {self.sites} dropout sites, over {self.rounds} rounds:",
            f"{'':12}{'ms':>10}   {'Ratio to stock (95%)':22}{'Saved MB':>9}",
        ]
        for name, t in self.timings.items():
            ratio = f"{t.ratio:.2f} ({t.interval[0]:.2f}-{t.interval[1]:.2f})" * (name != "stock")
            lines.append(
                f"{name:12}{t.seconds * 1e3:10,.2f}   {ratio:22}{t.saved_bytes / 1e6:9,.1f}"
            )
        low, high = self.timings["frozen"].interval
        verdict = "faster than" if high < 1 else "slower than" if low > 1 else "within the noise of"
        lines.append(f"With frozen rates, the step is {verdict} the stock one.")
        if self.races:
            lines.append("Races against torch's own kernels:")
        return "\n".join([*lines, *(f"  {call}: {result}" for call, result in self.races.items())])
