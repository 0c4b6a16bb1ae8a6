"""Every private name of torch that lbd relies on. Importing this checks that each still exists."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

# What a subclass of nn.Module, or code that edits one, has to override or reach into.
_MODULE_MEMBERS = (
    "_apply",
    "_buffers",
    "_compiled_call_impl",
    "_conv_forward",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_load_from_state_dict",
    "_modules",
    "_parameters",
    "_reversed_padding_repeated_twice",
    "_save_to_state_dict",
)

try:
    from torch import _disable_dynamo as disable_dynamo
    from torch._C import _are_functorch_transforms_active as _functorch_is_active
    from torch._C import _is_fwd_grad_enabled as outside_custom_forward
    from torch._C import _is_torch_function_mode_enabled as in_function_mode
    from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
    from torch.nn.common_types import _size_1_t as Size1d
    from torch.nn.common_types import _size_2_t as Size2d
    from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
    from torch.nn.modules.conv import _ConvNd as AnyConv
    from torch.nn.modules.dropout import _DropoutNd as AnyDropout
    from torch.nn.modules.module import _has_any_global_hook as has_global_hooks
    from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes

    _PROXY = torch._C._TorchDispatchModeKey.PROXY
    _dispatch_mode = torch._C._get_dispatch_mode
    graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
    _interpreter_stack = torch._C._functorch.get_interpreter_stack
    _enter_vmap = torch._C._functorch._vmap_increment_nesting
    _leave_vmap = torch._C._functorch._vmap_decrement_nesting
    _warn_of_vmap_loops = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    _hide_dim = torch._C._functorch._add_batch_dim
    _show_dim = torch._C._functorch._remove_batch_dim  # type: ignore[attr-defined]
    _c10d = torch.distributed.distributed_c10d if torch.distributed.is_available() else None
    _graph_task = torch._C._current_graph_task_id
    attention_kernel = torch._fused_sdp_choice  # The SDPBackend that torch would run, as a number.
    is_zero_tensor = Tensor._is_zerotensor
    version_of = operator.attrgetter("_version")
    for _owner, _names in (
        (Tensor, ["_version"]),
        (forward_ad, ["_current_level"]),
        (parametrize, ["_cache"]),
        (_c10d, ["_world"] * (_c10d is not None)),
        (Function, ["_backward_cls"]),
        (torch.utils.data.DataLoader(torch.utils.data.Subset(None, [])), ["_iterator"]),  # type: ignore[arg-type]
        (DistributedDataParallel, ["_active_ddp_module"]),
        (torch._C, ["_cuda_getCurrentRawStream"] * torch.backends.cuda.is_built()),
        (nn.Conv1d(1, 1, 1, device="meta"), _MODULE_MEMBERS),
    ):
        for _name in _names:
            getattr(_owner, _name)
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"lbd-kernels relies on a part of torch that version {torch.__version__} lacks ({error}). "
        "Upgrade lbd-kernels, or install an earlier torch."
    ) from error

EXTENSION_FILE = torch._C.__file__
# What the forward methods of torch's recurrent layers call.
RECURRENT_CALLS = frozenset(("_VF", name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"))
COMPILER_MODULE = "torch._dynamo"
COMPILED_CHILD = "_orig_mod"  # Where the result of torch.compile keeps the module that it wraps.
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module")


def is_transforming() -> bool:
    """Whether ``torch.func`` or a forward-mode derivative is in force."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_making_graph() -> bool:
    """Whether ``make_fx`` is recording."""
    return _dispatch_mode(_PROXY) is not None


def functorch_transforms() -> list[str]:
    """Return those in force: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [interpreter.key().name for interpreter in _interpreter_stack() or ()]


def vmapped(function: Callable[..., list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    """Return ``torch.vmap(function)(*tensors)``, for a tenth of its time in Python.

    It gives no warning for an operator that torch can only run in a loop.
    """
    size = len(tensors[0])
    level = _enter_vmap(size, "error")
    try:
        _warn_of_vmap_loops(False)
        results = function(*[_hide_dim(tensor, 0, level) for tensor in tensors])
        return [_show_dim(result, level, size, 0) for result in results]
    finally:
        _warn_of_vmap_loops(True)
        _leave_vmap()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` with no gradient, in a build of torch that has oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def in_backward() -> bool:
    return _graph_task() != -1


def has_process_group() -> bool:
    """As ``torch.distributed.is_initialized()``, but four times faster."""
    return _c10d is not None and _c10d._world.default_pg is not None


def active_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def parametrization_cache() -> dict[Any, Any]:
    return parametrize._cache


def stream_getter() -> Callable[[int], int]:
    """Return the function that gives the address of a GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream


def bare_apply(function: type[Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without the Python wrappers of forward and backward.

    They are there for ``torch.func``, and for functions that define other methods.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(Function, function).apply  # type: ignore[misc]


def with_workers_of_its_own(loader: Any) -> Any:
    """A loader with persistent workers has one iterator, which a second reader would restart."""
    if loader.persistent_workers:
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


def is_assigning(metadata: dict[str, Any]) -> bool:
    """Whether the ``load_state_dict`` that gave a module this metadata has ``assign=True``."""
    return bool(metadata.get("assign_to_params_buffers"))


def is_compiled(module: nn.Module) -> bool:
    return COMPILED_CHILD in module._modules or module._compiled_call_impl is not None


def is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")
