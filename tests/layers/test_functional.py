"""The checks of lbd.functional. test_parity and test_unbiased cover its values."""

import pytest
import torch

from lbd.functional import dropout, dropout_pair, pair_loss

X = torch.ones(4, 3)


def test_not_training_is_the_identity():
    assert dropout(X, torch.zeros(1), training=False) is X


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_logits_of_any_dtype_and_strides(dtype):
    base = torch.randn(3, 2).bfloat16().to(dtype).requires_grad_()
    plain, results = base.detach()[:, 1].float().contiguous().requires_grad_(), []
    for logit in (base[:, 1], plain):
        torch.manual_seed(1)
        y = dropout(X, logit)
        results.append((y, torch.autograd.grad(y.square().sum(), logit)[0].to(dtype)))
    torch.testing.assert_close(*results)


def test_an_antithetic_input_may_lie_differently_in_memory():
    x = torch.randn(4, 3)
    y, antithetic, _ = dropout_pair(x, torch.zeros(1), antithetic_input=x.T.contiguous().T)
    assert torch.equal(y + antithetic, 2 * x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dropout(X, 0.5), TypeError, r"got float.*torch\.logit"),
        (lambda: dropout(X, torch.zeros(3).long()), TypeError, "int64"),
        (lambda: dropout(X, torch.zeros(4)), ValueError, "does not broadcast"),
        (lambda: dropout(X, torch.zeros(1, 4, 3)), ValueError, "does not broadcast"),
        (lambda: dropout(X[0], torch.zeros(1), channels=True), ValueError, r"\(N, C, \.\.\.\)"),
        (lambda: dropout_pair(X, X, antithetic_input=X[:2]), ValueError, "input's shape"),
        (lambda: dropout_pair(X, X, antithetic_input=X.half()), ValueError, "float16"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bad_arguments_of_pair_loss():
    y, antithetic, token = dropout_pair(torch.ones(4), torch.zeros(1, requires_grad=True))
    for tokens in ([], token, [y], [token, token]):
        with pytest.raises(ValueError, match="third result"):
            pair_loss(y, antithetic, tokens)
    with pytest.raises(ValueError, match="one loss per example"):
        pair_loss(y[:2], antithetic[:2], [token])
    with pytest.raises(ValueError, match="same way"):
        pair_loss(y, antithetic.mean(), [token])
