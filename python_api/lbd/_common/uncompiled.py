"""Keeping a function out of ``torch.compile``."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from lbd_kernels import torch_private

P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Make ``function`` a graph break, as ``torch.compiler.disable`` does.

    That would import the compiler, a second or so, along with this package. Code that hands
    tokens to its caller needs this: a compiled backward turns a missing gap into a gap of zero.
    """
    disabled = torch_private.disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return wrapper
