"""CPU tensors that take a GPU's choices, on a clock that only the entrants move.

As a script, it prints the masks of one step, in a process where our kernels take the given time.
"""

import sys

import pytest
import torch
import torch.nn.functional as F

import lbd
from lbd_kernels._ops.attention.kernels import ATTENTION, Kernels
from lbd_kernels._runtime import choice, keys, race
from lbd_kernels._runtime.backend import Backend


class Gpu(Backend):
    """Its kernels are the reference's. Each takes `seconds`, where a call of torch's takes 1."""

    def __init__(self, monkeypatch):
        self.now, self.seconds, self.fault, self.calls = 0.0, {}, None, []
        self.usual = 0.01
        monkeypatch.setattr(keys, "is_gpu", lambda device: True)
        monkeypatch.setattr(keys, "_gpu_key_source", lambda device: keys._draw_cpu_key)
        monkeypatch.setattr(keys, "draw_visible_key", keys.draw_tensor_key)
        monkeypatch.setattr(choice, "load", lambda name: Backend() if name == "reference" else self)
        monkeypatch.setattr(race, "clock", lambda: self.now)
        monkeypatch.setattr(race, "_ROUNDS", 3)
        monkeypatch.setattr(race, "_decided", {})
        cost = race._cost

        def timed(step, calls, device):
            before = len(self.calls)
            return cost(lambda: (step(), self.calls[before:] or self.pass_time(1)), calls, device)

        monkeypatch.setattr(race, "_cost", timed)

    def pass_time(self, seconds):
        self.now += seconds

    def bind(self, entry, form, variant):
        tiling = getattr(form, "tiling", None)
        fault = self.fault.get(tiling) if isinstance(self.fault, dict) else self.fault
        if fault == "does not compile":
            raise RuntimeError("ptxas failed")

        def timed(kernel):
            def call(first, *rest):
                self.calls.append(tiling or entry.name)
                self.pass_time(self.seconds.get(entry.name, self.seconds.get(tiling, self.usual)))
                return kernel(first + 1 if fault == "wrong" else first, *rest)

            return call

        kernel = super().bind(entry, form, variant)
        return Kernels(*map(timed, kernel)) if entry is ATTENTION else timed(kernel)


def step(x, attend=lbd.functional.scaled_dot_product_attention, drop=None):
    drop = drop or lbd.LearnableDropout(0.5, learn=False)
    return torch.stack([drop(x), attend(x, x, x, dropout_p=0.5)])


def stock_step(x):
    return step(x, F.scaled_dot_product_attention, torch.nn.Dropout(0.5))


if __name__ == "__main__":
    Gpu(pytest.MonkeyPatch()).usual = float(sys.argv[1])
    torch.manual_seed(0)
    print(step(torch.ones(1, 1, 16, 16)).sum(-1).round(decimals=3).tolist())
