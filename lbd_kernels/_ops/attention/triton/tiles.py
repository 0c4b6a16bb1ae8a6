"""The tiles of each entrant in the race.

None has been timed. The large ones are the largest that the audit found to spill nothing. The small
ones leave room for more programs on a multiprocessor, and waste less on short sequences.
"""

from typing import NamedTuple

import torch
import triton

from lbd_kernels._ops.attention.form import TILINGS, Form


class Tile(NamedTuple):
    """Rows and columns are queries and keys, but the other way round in the keys' kernel."""

    rows: int
    columns: int
    dirty_columns: int
    threads: int
    stages: int
    passes: int = 1  # Of the keys' kernel.
    streams: bool = False  # The rows' own operands are read anew at each step.


# For forward, the queries' gradient and the keys'.
Tiles = tuple[Tile, Tile, Tile]


def _on_hopper(wide: bool, large: bool, plain: bool) -> Tiles:
    """``plain`` is without a learned rate or an additive mask, which both need registers."""
    if not wide and large:
        queries = Tile(128, 128, 32, 256, 2) if plain else Tile(128, 64, 32, 256, 3)
        return Tile(128, 128, 64, 256, 2), queries, Tile(64, 64, 32, 128, 3)
    if not wide:
        return Tile(64, 64, 64, 128, 3), Tile(64, 64, 32, 128, 2), Tile(64, 32, 32, 128, 3)
    if not large:
        return Tile(64, 32, 32, 128, 3), Tile(128, 32, 32, 256, 3), Tile(64, 32, 32, 128, 2, 2)
    if plain:
        return Tile(128, 64, 64, 256, 3), Tile(128, 64, 32, 256, 2), Tile(128, 64, 32, 256, 2, 2)
    return Tile(128, 64, 64, 256, 3), Tile(128, 32, 32, 256, 3), Tile(128, 32, 32, 256, 3, 2)


def _elsewhere(wide: bool, large: bool, plain: bool) -> Tiles:
    if not wide and large:
        return Tile(128, 64, 32, 256, 3), Tile(128, 64, 32, 256, 2), Tile(128, 32, 32, 256, 2)
    if not wide:
        return Tile(64, 64, 32, 128, 2), Tile(64, 32, 32, 128, 3), Tile(64, 32, 16, 128, 3)
    if large and plain:
        return Tile(128, 32, 32, 256, 2), Tile(128, 16, 16, 256, 2), Tile(64, 32, 16, 128, 2, 2)
    return Tile(64, 16, 16, 128, 3), Tile(64, 16, 16, 128, 2), Tile(64, 16, 16, 128, 1, 2)


def _in_float32(wide: bool, hopper: bool) -> Tiles:
    streamed = Tile(64, 16, 16, 128, 2, 2, streams=True)
    if wide:
        return streamed, streamed, streamed
    held = Tile(64, 16, 16, 128, 2)
    return Tile(64, 32, 32, 128, 2), held if hopper else streamed, held._replace(passes=1 + hopper)


def _is_hopper() -> bool:
    interpreted = triton.knobs.runtime.interpret
    return interpreted or triton.runtime.driver.active.get_current_target().arch == 90


def tiles_for(form: Form) -> Tiles:
    wide, hopper = max(form.width, form.value_width) > 64, _is_hopper()
    if form.dtype == torch.float32:
        return _in_float32(wide, hopper)
    plain = form.frozen and not form.additive
    return (_on_hopper if hopper else _elsewhere)(wide, form.tiling == TILINGS[0], plain)


def uses_assembly(form: Form) -> bool:
    """Only a GPU can test it, so one entrant does without."""
    return form.tiling == TILINGS[0] and not (torch.version.hip or triton.knobs.runtime.interpret)
