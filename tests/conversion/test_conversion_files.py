"""save_conversion and load_conversion."""

import pytest
import torch
from torch import nn

import lbd
from tests.conversion.helpers import X, mlp, picture


@pytest.fixture
def saved(tmp_path):
    model = mlp()
    lbd.convert(model, "learnable", per_feature=True, example_inputs=X, insert={"1": 0.1})
    lbd.convert(model, "variational", include="3", layer_options={"threshold": 2})
    for rate in lbd.param_groups(model)[1]["params"]:
        rate.data += torch.randn_like(rate)
    model[4].p = 0
    lbd.save_conversion(torch.compile(model), tmp_path / "lbd.pt")
    return model, tmp_path / "lbd.pt"


def test_a_conversion_loads_twice(saved):
    (model, path), fresh = saved, mlp()
    fresh.load_state_dict(model.state_dict(), strict=False)
    for _ in range(2):
        lbd.load_conversion(fresh, path)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert str(fresh) == str(model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.__delitem__(slice(4, None)), "'4', but there is no such module"),
        (lambda m: m.__setitem__(4, nn.Dropout2d()), "that is a Dropout2d"),
        (lambda m: m.__setitem__(3, nn.Linear(8, 7)), r"not shaped \(6, 8\)"),
        (lambda m: lbd.convert(m, "learnable"), "another num_features"),
    ],
)
def test_a_conversion_that_does_not_fit(saved, edit, message):
    model = mlp()
    edit(model)
    before = picture(model)
    with pytest.raises(ValueError, match=message):
        lbd.load_conversion(model, saved[1])
    assert picture(model) == before


def test_bad_conversion_files(saved):
    path = saved[1]
    with pytest.raises(ValueError, match="no lbd layer"):
        lbd.save_conversion(mlp(), path)
    with pytest.raises(TypeError, match=r"\(model, path\)"):
        lbd.load_conversion(path, mlp())
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        lbd.load_conversion(mlp(), path)
    for contents, message in ((mlp().state_dict(), "load_state_dict"), ({"format": 4}, "Upgrade")):
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            lbd.load_conversion(mlp(), path)
