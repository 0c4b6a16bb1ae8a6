"""Running a model on example inputs, as it would be served and leaving no trace."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lbd._common.modes import eagerly, modes
from lbd._common.replay import keeping_attributes, traceless
from lbd._layers.variational import VariationalLayer
from lbd._pruning import functions
from lbd._pruning.flow import Flow
from lbd._pruning.functions import mapped, tensors_in
from lbd._pruning.units import Units


class Run(TorchFunctionMode):
    """One call without dropout. It notes the Python numbers that go into the arithmetic.

    With ``jitter``, each layer's inputs and outputs move at random, as rounding might move them.
    """

    outputs: list[Tensor]

    def __init__(self, jitter: torch.Generator | None) -> None:
        super().__init__()
        self.numbers: list[str] = []
        self._jitter = jitter

    def _moved(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        noise = torch.randn(x.shape, generator=self._jitter, device="cpu").to(x.device)
        return (x + x * (rounding(dtype, x.device) * noise)).to(x.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, functions.name_of(func)
        if args and name in functions.DROPOUTS:
            return args[0]
        # Elsewhere an integer is a size, which a cut may change.
        kinds = (float, int) if name.endswith("tensor") or functions.is_pointwise(name) else float
        if numbers := [x for x in (*args, *kwargs.values()) if isinstance(x, kinds)]:
            self.numbers.append(f"{name}{numbers}")
        if name in functions.CHECKED and not all(x.is_cpu for x in tensors_in([args, kwargs])):
            # A bad index raises on a CPU. On a GPU it would end the process's use of the device.
            func(*mapped(Tensor.cpu, args), **mapped(Tensor.cpu, kwargs))
        y, place = func(*args, **kwargs), int(name == "addmm")
        if self._jitter is None or name not in functions.LAYERS or len(args) <= place:
            return y
        args = *args[:place], self._moved(args[place], y.dtype), *args[place + 1 :]
        return self._moved(func(*args, **kwargs), y.dtype)


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """Return the relative error to expect of a layer. GPUs may multiply float32 in TF32."""
    return max(torch.finfo(dtype).eps, 1e-5 if device.type == "cpu" else 1e-3)


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    invented: str | None = None  # A keyword whose tensor stands in for one of unknown shape.

    @classmethod
    def of(cls, inputs: Any) -> "Example":
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(inputs if isinstance(inputs, tuple) else (inputs,), {})

    @classmethod
    def every(cls, inputs: Any) -> list["Example"]:
        """A list of tuples or dicts is several examples. Any other list is one argument."""
        several = isinstance(inputs, list) and all(isinstance(x, tuple | Mapping) for x in inputs)
        return [*map(cls.of, inputs if several and inputs else [inputs])]

    def map(self, function: Any) -> "Example":
        return Example(mapped(function, self.args), mapped(function, self.kwargs), self.invented)

    def run(self, model: nn.Module, threshold: float | None = None, jitter: Any = None) -> Run:
        args, kwargs, _ = self.map(Tensor.clone)  # A model may overwrite its input.
        with _serving(model, threshold), Run(jitter) as run:
            run.outputs = [*tensors_in(model(*args, **kwargs), objects=True)]
        return run

    def suits(self, model: nn.Module) -> bool:
        try:
            return not any(x.isnan().any() for x in self.run(model).outputs)
        except Exception:  # The model's own code may raise anything at an input.
            return False

    def units(self, model: nn.Module, others: Sequence["Example"] = ()) -> Units:
        """Return what holds for all of these examples. The work is counted on this one."""
        flow = Flow(model)
        for example in (self, *others):
            # With no threshold, a variational layer uses its own weight and not a copy.
            with _serving(model, math.inf):
                flow.call(*example.map(Tensor.clone), counted=example is self)
                if example is self:
                    with suppress(Exception):  # A second call shows what the first has stored.
                        flow.call(*example.map(Tensor.clone), counted=False)
        return flow.finish()


@contextmanager
def _serving(model: nn.Module, threshold: float | None) -> Iterator[None]:
    modules = list(model.modules())
    with modes(dict.fromkeys(modules, False)), keeping_attributes(modules), traceless(modules):
        for layer in modules:
            if isinstance(layer, VariationalLayer) and threshold is not None:
                layer.threshold = threshold
        with eagerly(), warnings.catch_warnings():
            # Any warning would be about inputs that the user never gave.
            warnings.simplefilter("ignore")
            yield
