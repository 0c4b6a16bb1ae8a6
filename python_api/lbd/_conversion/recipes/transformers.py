"""transformers: its way into attention, GPT-2's ``Conv1D``, and its models' configs."""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Any

from lbd._common.libraries import is_config, is_pretrained, is_transposed_class
from lbd._conversion.configs import Configured
from lbd._conversion.finding import FINDERS, Found
from lbd._conversion.source import Source, argument, dotted
from lbd._layers.attention import AttentionDropout
from lbd._layers.variational import TransposedVariationalLinear

PRODUCTS: dict[Callable[[type], bool], Any] = {is_transposed_class: TransposedVariationalLinear}


def _attention(source: Source, call: ast.Call) -> Found | None:
    """Find the call of whichever function ``AttentionInterface`` has given the module."""
    own = source.definition.args.args[0].arg
    if not (call.args and dotted(call.args[0]) == (own,) and isinstance(call.func, ast.Name)):
        return None
    rate = argument(call, -1, "dropout")
    in_a_dict = any(getattr(node, "value", 0) == "dropout" for node in ast.walk(source.definition))
    unpacks = in_a_dict and any(keyword.arg is None for keyword in call.keywords)
    return Found(AttentionDropout, rate) if rate or unpacks else None


FINDERS["ALL_ATTENTION_FUNCTIONS"] = _attention


def _holder(config: Any, field: str) -> tuple[Any, str]:
    head, _, rest = field.partition(".")
    return _holder(getattr(config, head), rest) if rest else (config, head)


def _flat(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in vars(config).items():
        yield from _flat(value, f"{prefix}{key}.") if is_config(value) else [(prefix + key, value)]


def _takes_rates(config: Any, field: str) -> bool:
    holder, name = _holder(config, field)
    try:
        setattr(copy.copy(holder), name, 0.125)
    except Exception:  # A few declare a rate as an int, and check it.
        return False
    return True


class Models(Configured):
    owns = staticmethod(is_pretrained)

    def values(self, model: Any) -> dict[str, Any]:
        return {
            k: v for k, v in _flat(model.config) if "drop" in k and _takes_rates(model.config, k)
        }

    def write(self, model: Any, field: str, value: Any) -> None:
        setattr(*_holder(model.config, field), value)

    def build(self, model: Any, values: dict[str, Any]) -> Any:
        config = copy.deepcopy(model.config)
        for field, value in values.items():
            setattr(*_holder(config, field), value)
        return type(model)(config)
