"""What pruning did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One linear, convolution or embedding layer. Outputs are numbered as in the original model."""

    shape_before: tuple[int, ...]
    shape_after: tuple[int, ...]
    nonzero_weights: int
    removed_outputs: tuple[int, ...]
    stuck_outputs: tuple[int, ...]  # They have no weights, but had to stay.
    reason: str | None  # Why outputs could not be removed.
    unused_inputs: int  # No weight reads them, but they are still passed in.


@dataclass(frozen=True)
class PruneReport:
    layers: dict[str, LayerReport]
    parameters_before: int  # Without log_sigma2 and drop rates: those of the dense stock model.
    parameters_after: int
    advice: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.parameters_before:,} parameters became {self.parameters_after:,}."]
        for name, layer in self.layers.items():
            before, after = (
                " x ".join(map(str, s)) for s in (layer.shape_before, layer.shape_after)
            )
            facts = [
                f"{before} -> {after}, with {layer.nonzero_weights:,} nonzero",
                f"{len(layer.removed_outputs)} outputs removed",
            ]
            if layer.stuck_outputs:
                facts.append(f"{len(layer.stuck_outputs)} dead outputs kept")
            if layer.unused_inputs:
                facts.append(f"{layer.unused_inputs} inputs unused")
            lines.append(f"{name or '(model)'}: {'; '.join(facts)}")
            if layer.reason:
                lines.append(f"  Not narrowed further: {layer.reason}.")
        return "\n".join([*lines, *self.advice])
