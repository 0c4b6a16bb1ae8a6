"""Leaving alone the units whose number the model's code fixes, which prune could not remove."""

import math

import torch
from torch import nn

from lbd._conversion.edits import snapshot
from lbd._pruning.narrowing import FIXED_IN_CODE, Blocks, cut
from lbd._pruning.running import Example
from lbd._pruning.units import Units


@torch.no_grad()
def pin_fixed_widths(model: nn.Module, units: Units, example: Example) -> None:
    """Try the model without one unit of each block, and put it back."""
    numbers = example.run(model, math.inf).numbers

    def runs_without(*plan: Blocks) -> bool:
        undo = snapshot(model)
        try:
            cut(model, units, plan)
            return example.run(model, math.inf).numbers == numbers
        except Exception:  # The model's own code may raise anything at a new width.
            return False
        finally:
            undo()

    def can_narrow(blocks: Blocks) -> bool:
        for attributes in blocks.choices:
            blocks.attributes = attributes
            if runs_without(blocks):
                return True
        return False

    sets, firsts = units.alike(False), torch.zeros_like(units.free)
    for family in units.families():
        firsts[family[0]] = True
    every = [Blocks(model, units, own, firsts) for own in sets]
    if every and not runs_without(*every):
        for blocks, own in zip(every, sets, strict=True):
            if not can_narrow(blocks):
                units.free[members := torch.cat(own)] = False
                units.pins |= dict.fromkeys(members.tolist(), FIXED_IN_CODE)
