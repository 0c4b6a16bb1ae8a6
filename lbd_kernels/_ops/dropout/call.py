"""One call of dropout, with its key drawn. Each route has a subclass."""

from torch import Tensor

from lbd_kernels._ops.dropout.form import Form
from lbd_kernels._runtime.keys import Key


class Call:
    """Every method uses the same noise. ``keep_logit`` is a float, or flat and in memory order."""

    can_redraw = True  # For ``redrawing_linear``.

    def __init__(
        self,
        form: Form,
        key: Key,
        keep_logit: Tensor | float,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        estimator: str,
    ) -> None:
        self.form = form
        self.key = key
        self.keep_logit = keep_logit
        self.x = x
        self.bias = bias
        self.residual = residual
        self.estimator = estimator

    def masked(self) -> Tensor:
        """Return the output. The logits get the part of the estimator that needs no second pass."""
        raise NotImplementedError

    def with_token(self) -> tuple[Tensor, Tensor]:
        """Return the output and a token. If that gets no gradient, the estimator is one pass."""
        raise NotImplementedError

    def pair(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the antithetic output and a token."""
        y, token = self.with_token()
        return y, self.antithetic(), token

    def antithetic(self) -> Tensor:
        """Return the output under the antithetic mask, without a gradient."""
        raise NotImplementedError

    def flipped(self, flips: Tensor) -> Tensor:
        """Return the output with each example's entry in ``flips`` inverted, without a gradient."""
        raise NotImplementedError

    def pick_flips(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Return the entry that the flip estimator inverts for each example, or -1, and its weight.

        An entry whose input is large is worth more tests than one whose input is small, and one
        whose input is zero has no effect at all. So the pick is among a window of entries, in
        proportion to their inputs' sizes. After a ReLU that cuts the variance of flip's correction
        to under a half. Channel masks take the entry at the window's start.

        ``draws`` is int64, with three numbers for each example: the window's start, which is
        uniform in the row or -1 to flip nothing; a uniform number below ``PICK_LEVELS``; and the
        weight that a uniform pick would have.
        """
        raise NotImplementedError
