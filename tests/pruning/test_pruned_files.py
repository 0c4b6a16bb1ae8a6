import contextlib
import gzip
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import lbd
from tests.pruning.helpers import conv, kill, linear, trained_norm

FORMAT_1 = Path(__file__).parents[1] / "data" / "pruned-format-1.pt.gz"


def build(linear=linear, conv=conv):
    norm = trained_norm(nn.BatchNorm2d, 4)
    return nn.Sequential(conv(1, 4, 2), norm, nn.PReLU(4), nn.Flatten(), linear(16, 2, bias=False))


@pytest.fixture
def small():
    model = build()
    kill(model[0], outputs=[0, 3])
    return lbd.prune(model)[0]


@pytest.fixture
def path(small, tmp_path):
    lbd.save_pruned(small, tmp_path / "model.pt.gz")
    return tmp_path / "model.pt.gz"


@pytest.mark.parametrize("template", ["variational", "stock", "meta"])
def test_a_round_trip_is_exact_and_leaves_the_template_alone(small, path, template):
    model = build(nn.Linear, nn.Conv2d) if template == "stock" else build()
    model = model.to("meta") if template == "meta" else model
    before, loaded = repr(model), lbd.load_pruned(model, str(path))
    assert (repr(model), repr(loaded)) == (before, repr(small))
    torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)
    x = torch.randn(3, 1, 3, 3)
    assert torch.equal(loaded(x), small(x))
    assert all(p.requires_grad for p in loaded.parameters())


def test_a_file_of_format_1_still_opens():
    loaded = lbd.load_pruned(build(), FORMAT_1)
    output = loaded(torch.arange(9.0).view(1, 1, 3, 3))
    torch.testing.assert_close(output, torch.tensor([[-1.642625, -2.280255]]))


def test_zeros_take_almost_no_room(tmp_path):
    layer = linear(784, 100)
    layer.log_sigma2.data[torch.rand(100, 784) > 0.04] = 10
    small, report = lbd.prune(layer)
    lbd.save_pruned(small, tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 8 * report.layers[""].nonzero_weights


def test_ties_are_as_they_were_saved(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 3), linear(3, 3), nn.Linear(3, 4, bias=False))
        model[2].weight = model[0].weight
        return model

    for dead in ([], [1]):
        model = tied()
        kill(model[1], dead)
        lbd.save_pruned(lbd.prune(model)[0], tmp_path / "file")
        loaded = lbd.load_pruned(tied(), tmp_path / "file")
        assert loaded[2].weight is loaded[0].weight
        torch.testing.assert_close(loaded(torch.arange(4)), model.eval()(torch.arange(4)))


def test_a_failed_write_leaves_the_old_file_and_no_other(small, path, monkeypatch):
    def run_out_of_room(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", run_out_of_room)
    with pytest.raises(OSError, match="No space"):
        lbd.save_pruned(small, path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


class Noted(nn.Linear):
    def get_extra_state(self):
        return Path("a class that no safe load builds")


@pytest.mark.parametrize("fault", ["NaN", "extra state"])
def test_a_file_that_would_not_load_never_replaces_one(small, path, fault):
    before = path.read_bytes()
    if fault == "NaN":
        small[0].weight.data[0] = torch.nan
    else:
        small.append(Noted(2, 2))
    with pytest.raises(ValueError, match="Nothing was saved"):
        lbd.save_pruned(small, path)
    assert path.read_bytes() == before


def test_no_flipped_bit_gives_another_model(small, path):
    whole, template = path.read_bytes(), build()
    for place in [*range(12), *range(12, len(whole), 23), *range(len(whole) - 10, len(whole))]:
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        with contextlib.suppress(ValueError):
            loaded = lbd.load_pruned(template, path)
            torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)


def _packed(contents):
    torch.save(contents, file := io.BytesIO())
    return gzip.compress(file.getvalue())


def test_files_that_are_damaged_foreign_or_too_new(path):
    whole = path.read_bytes()
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    code = _packed({"format": 1, "state_dict": nn.ReLU()})
    for content in (b"", whole[:-9], flipped, gzip.decompress(whole), _packed(torch.ones(2)), code):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged, or did not come from lbd\.save_pruned"):
            lbd.load_pruned(build(), path)
    path.write_bytes(_packed({"format": 3}))
    with pytest.raises(ValueError, match="format 3, which is new"):
        lbd.load_pruned(build(), path)


@pytest.mark.parametrize("first", [lambda: conv(1, 1, 2), lambda: conv(1, 4, 3), nn.Identity])
def test_another_architecture_is_refused(path, first):
    model = build()
    model[0] = first()
    with pytest.raises(ValueError, match="was not pruned from this Sequential"):
        lbd.load_pruned(model, path)


def test_misuse(small, path):
    with pytest.raises(ValueError, match="holds VariationalConv2d '0'"):
        lbd.save_pruned(build(), path)
    with pytest.raises(TypeError, match="prune returns a pair"):
        lbd.save_pruned(lbd.prune(build()), path)
    with pytest.raises(TypeError, match=r"Call it as load_pruned\(model"):
        lbd.load_pruned(path, build())
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        lbd.save_pruned(small, path.parent / "missing" / "file")
