"""What lbd knows of the models of transformers, peft, diffusers and accelerate. It imports none.

The private methods of transformers' ``Trainer`` are in ``integrations/_trainer_private.py``.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

INITIALISED = "_is_hf_initialized"  # transformers' mark on what it has loaded or initialised.
# The fields of a config that give the width of its feed-forward blocks, and of a head.
FEED_FORWARD_FIELDS = (
    "d_ff",
    "decoder_ffn_dim",
    "encoder_ffn_dim",
    "ffn_dim",
    "hidden_dim",
    "intermediate_size",
    "n_inner",
)
HEAD_WIDTH_FIELDS = frozenset({"d_kv", "head_dim"})
MASK_ARGUMENT = "attention_mask"


def is_instance(value: object, module: str, name: str) -> bool:
    """Test against a class of a library that may not be loaded."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_cache(value: object) -> bool:
    return is_instance(value, "transformers.cache_utils", "Cache")


def selects_outputs(argument: str) -> bool:
    """Whether this argument of a transformers model only asks for inner results, or their form."""
    return argument in ("output_attentions", "output_hidden_states", "return_dict", "use_cache")


def generators(model: nn.Module) -> list[nn.Module]:
    """Return the decoder-only models in it that have ``generate``."""
    every: Any = filter(is_pretrained, model.modules())
    return [m for m in every if m.can_generate() and not m.config.is_encoder_decoder]


def size_caches_lazily(model: nn.Module) -> None:
    """Have ``generate`` size a static cache by the first keys, and not by the config's heads."""
    for generator in generators(model):
        # Calling NoneType returns None, and a model that holds it unpickles without lbd.
        vars(generator)["_get_static_cache_init_shape"] = type(None)


def is_diffusers_model(module: nn.Module) -> bool:
    return is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_prepared_loader(value: object) -> bool:
    """Such a loader tells accelerate when it starts and ends, which decides when gradients sync."""
    return is_instance(value, "accelerate.data_loader", "DataLoaderStateMixin")


def execution_device(module: nn.Module) -> torch.device | None:
    """Return where accelerate runs a module whose weights it has offloaded."""
    hooks = (vars(part).get("_hf_hook") for part in module.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return next((torch.device(device) for device in devices if device is not None), None)


def is_config(value: object) -> bool:
    return is_instance(value, "transformers.configuration_utils", "PreTrainedConfig")


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is GPT-2's ``Conv1D``, converted or not. Its weight is (inputs, outputs)."""
    return is_transposed_class(getattr(module, "_stock_class", None) or type(module))


def is_transposed_class(cls: type) -> bool:
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_sdpa_function(function: object) -> bool:
    """Whether this is transformers' call of torch's attention, which then merges the heads."""
    return getattr(function, "__module__", None) == "transformers.integrations.sdpa_attention"


def records_nothing(module: Any, hook: Any) -> bool:
    """Whether this is transformers' hook for attention's weights, on a module that has none.

    A model keeps such hooks from the first time that it is asked for any inner output.
    """
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    fused = getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
    return fused and any(cell.cell_contents == "attentions" for cell in hook.__closure__ or ())


def is_peft_tuner(module: object) -> bool:
    """Whether this is what ``get_peft_model`` puts round a model, and keeps as ``base_model``."""
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTuner")


def is_peft_layer(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_lora_linear(module: nn.Module) -> bool:
    """Whether this is peft's own LoRA layer for a product. Quantised layers have other classes."""
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def adapter_dropouts(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yield the attribute, adapter and dropout of a peft layer. One at rate 0 is an Identity."""
    for attribute, held in module._modules.items() if is_peft_layer(module) else ():
        if attribute.endswith("_dropout") and isinstance(held, nn.ModuleDict):
            for adapter, dropout in held.items():
                yield attribute, adapter, dropout


def adapter_owner(model: nn.Module) -> Any:
    """Return the outermost module that has adapters' configs, or None."""
    owners = (m for m in model.modules() if "peft_config" in vars(m) or _wraps_a_tuner(m))
    return next(owners, None)


def _wraps_a_tuner(module: nn.Module) -> bool:
    return is_peft_tuner(module._modules.get("base_model"))
