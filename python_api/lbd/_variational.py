"""Where pickled models of format 1 look for the variational layers."""

from lbd._layers.variational import (
    TransposedVariationalLinear,
    VariationalConv1d,
    VariationalConv2d,
    VariationalLinear,
)

__all__ = [
    "TransposedVariationalLinear",
    "VariationalConv1d",
    "VariationalConv2d",
    "VariationalLinear",
]
