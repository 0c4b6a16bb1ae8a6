"""The dispatcher: it chooses a call's route, tries it, and falls back.

Every op has three routes, which give the same result for the same key.

* ``DIRECT``: the kernels, on raw pointers.
* ``REGISTERED``: the same kernels inside a registered op, for whatever intercepts torch's calls:
  dispatch modes, tensor subclasses, meta tensors, and the compiler.
* ``COMPOSED``: the reference's torch operations, for ``torch.func``, forward-mode derivatives and
  tensors that only wrap others. Compiled for a GPU, most ops take it too, so as to be fused.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from lbd_kernels._runtime import keys
from lbd_kernels._runtime.gate import PLAIN, Wrapped, is_wrapper, require_memory
from lbd_kernels._runtime.torch_private import count_dispatch_modes, is_transforming

DIRECT, REGISTERED, COMPOSED = "direct", "registered", "composed"
_R = TypeVar("_R")
Route = Callable[[Any, Any], _R]


def is_accelerated(tensor: Tensor) -> bool:
    return keys.is_gpu(tensor.device) or not (tensor.is_cpu or tensor.is_meta)


def route(operands: Sequence[Any], fuses: bool = True) -> str:
    """The first operand is a tensor. The gate may still find a wrapper among them."""
    if is_transforming():
        return COMPOSED
    if is_dynamo_compiling():
        return COMPOSED if fuses and is_accelerated(operands[0]) else REGISTERED
    if not (count_dispatch_modes() or operands[0].is_meta):
        for operand in operands:
            if type(operand) not in PLAIN:
                break
        else:
            return DIRECT
    return _intercepted(operands)


def _intercepted(operands: Sequence[Any]) -> str:
    tensors = [t for t in operands if isinstance(t, Tensor) and type(t) in PLAIN]
    return COMPOSED if any(map(is_wrapper, tensors)) else REGISTERED


def dispatcher(
    names: Sequence[str],
    direct: Route[_R],
    registered: Route[_R],
    composed: Route[_R],
    *,
    with_graph: Route[_R] | None = None,
    fuses: bool = True,
) -> Callable[[Sequence[Any], Any], _R]:
    """Return a function of the operands and a value.

    Args:
        names: Of the operands, for error messages. The last serves for any that follow it.
        direct: Takes the value and the operands, which it passes through the gate. That may raise
            ``Wrapped``.
        registered: Takes the same, once each operand is known to have memory, as do the next two.
        composed: The fallback.
        with_graph: For a backward pass, what runs under ``create_graph``.
        fuses: Whether the compiler's own code for a GPU is better than the kernels.
    """

    def dispatch(operands: Sequence[Any], value: Any) -> _R:
        if with_graph is not None and is_grad_enabled():
            slower = with_graph
        elif (way := route(operands, fuses)) == DIRECT:
            try:
                return direct(value, operands)
            except Wrapped:
                slower = composed
        else:
            slower = registered if way == REGISTERED else composed
        for i, operand in enumerate(operands):
            require_memory(operand, names[min(i, len(names) - 1)])
        return slower(value, operands)

    return dispatch
