"""diffusers' models and their configs."""

from typing import Any

from lbd._common.libraries import is_diffusers_model
from lbd._conversion.configs import Configured


class Models(Configured):
    owns = staticmethod(is_diffusers_model)

    def values(self, model: Any) -> dict[str, Any]:
        return dict(model.config)

    def write(self, model: Any, field: str, value: Any) -> None:
        # from_config ignores the fields that are listed here.
        defaults = [key for key in model.config.get("_use_default_values", ()) if key != field]
        model.register_to_config(**{field: value}, _use_default_values=defaults)

    def build(self, model: Any, values: dict[str, Any]) -> Any:
        return type(model).from_config({**model.config, **values, "_use_default_values": []})
