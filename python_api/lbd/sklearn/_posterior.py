"""What a solver returns."""

from typing import NamedTuple

from lbd.sklearn._features import Array


class Posterior(NamedTuple):
    """Gaussian weights on standardised features. Matrices are ``(features, outputs)``."""

    weight: Array
    log_alpha: Array
    bias: Array
    iterations: int
    converged: bool
