"""What a conversion did."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class ConversionReport:
    converted: dict[str, str]  # From each site's name to what it now is.
    skipped: dict[str, str]  # From each site's name to the reason.
    notes: tuple[str, ...] = ()  # From revert: where it wrote the rates, and where it could not.

    def __repr__(self) -> str:
        lines = [f"Sites: {len(self.converted)} converted, {len(self.skipped)} skipped."]
        lines += [f"  {name or '(model)'}: {what}" for name, what in self.converted.items()]
        for reason in dict.fromkeys(self.skipped.values()):
            lines.append(f"Skipped, because {reason}:")
            lines += [
                f"  {name or '(model)'}" for name, why in self.skipped.items() if why == reason
            ]
        return "\n".join([*lines, *self.notes])
