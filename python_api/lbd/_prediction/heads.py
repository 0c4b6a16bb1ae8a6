"""Finding out what a model's outputs are, where their values do not show it."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lbd._common.libraries import is_config

_BY_PROBLEM = {"multi_label_classification": "binary_logits", "regression": "regression"}
_MAKERS = {
    **dict.fromkeys(["sigmoid", "sigmoid_", "special_expit", "hardsigmoid"], "binary_probs"),
    **dict.fromkeys(["linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d"], "logits"),
}
_COPIES = {"clone", "contiguous", "to", "float", "double", "half", "cpu", "reshape", "flatten"}


def declared_kind(model: nn.Module) -> str | None:
    """Return what a Hugging Face model's config says that its logits are."""
    config = getattr(model, "config", None)
    return _BY_PROBLEM.get(getattr(config, "problem_type", "")) if is_config(config) else None


def _address(value: object) -> int | None:
    plain = type(value) is Tensor and not (value.is_sparse or value.is_nested)
    return value.untyped_storage().data_ptr() if plain else None  # type: ignore[attr-defined]


class Makers(TorchFunctionMode):
    """Notes what kind of function last wrote to each piece of memory."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: dict[int | None, str | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        source, address = _address(args[0] if args else None), _address(result)
        is_in_place = name.removesuffix("__").endswith("_") or name.startswith("__i")
        if address is not None and (address != source or is_in_place):
            self._kinds[address] = self._kinds.get(source) if name in _COPIES else _MAKERS.get(name)
        return result

    def kind_of(self, output: Tensor) -> str | None:
        return self._kinds.get(_address(output))
