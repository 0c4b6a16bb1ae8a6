"""Picking a model's output, and finding out what it is where its values do not show that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lbd._common.libraries import is_config
from lbd._prediction.operations import storage_of

Output = str | int | Callable[[Any], Tensor] | None
_USUAL_OUTPUTS = ("logits", "out", "last_hidden_state")
_BY_PROBLEM = {"multi_label_classification": "binary_logits", "regression": "regression"}
_LINEAR = "linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d", "sample_layer"
_MAKERS = {
    **dict.fromkeys(["sigmoid", "sigmoid_", "special_expit", "hardsigmoid"], "binary_probs"),
    **dict.fromkeys(_LINEAR, "logits"),
}
_COPIES = {"clone", "contiguous", "to", "float", "double", "half", "cpu", "reshape", "flatten"}


def pick(result: Any, output: Output) -> Tensor:
    picked = result
    if callable(output):
        picked = output(result)
    elif output is not None or not isinstance(result, Tensor):
        for key in _USUAL_OUTPUTS if output is None else [output]:
            if isinstance(result, Mapping) and key in result:
                picked = result[key]
            elif isinstance(key, str):
                picked = None if isinstance(result, Tensor) else getattr(result, key, None)
            else:
                items = list(result.values()) if isinstance(result, Mapping) else result
                fits = isinstance(items, Sequence) and -len(items) <= key < len(items)
                picked = items[key] if fits else None
            if picked is not None:
                break
    if not isinstance(picked, Tensor) or not picked.is_floating_point():
        kind = f"{result.dtype} tensor" if isinstance(result, Tensor) else type(result).__name__
        keys = f" with {', '.join(map(repr, result))}" if isinstance(result, Mapping) else ""
        raise TypeError(
            f"mc_predict needs one floating-point tensor, but the model returned a {kind}{keys}"
            f"{'' if output is None else f', and output={output!r} did not give one'}. "
            "Pass output= a key, an index, or a function of the result."
        )
    return picked


def declared_kind(model: nn.Module) -> str | None:
    """Return what a Hugging Face model's config says that its logits are."""
    config = getattr(model, "config", None)
    return _BY_PROBLEM.get(getattr(config, "problem_type", "")) if is_config(config) else None


class Makers:
    """Notes which memory a sigmoid or a linear map was the last to write to."""

    def __init__(self) -> None:
        self._kinds: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()

    def note(self, name: str, args: Any, result: Any, targets: list[Tensor]) -> None:
        for target in targets:
            self._set(target, None)
        if name in _MAKERS:
            self._set(result, _MAKERS[name])
        elif name in _COPIES and args:
            self._set(result, self.kind_of(args[0]))

    def _set(self, tensor: Tensor, kind: str | None) -> None:
        if (storage := storage_of(tensor)) is not None and (kind or storage in self._kinds):
            self._kinds[storage] = kind

    def kind_of(self, tensor: Tensor) -> str | None:
        storage = storage_of(tensor)
        return None if storage is None else self._kinds.get(storage)
