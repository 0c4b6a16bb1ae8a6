"""A file is checked whole before anything changes, and in little memory."""

import contextlib
import gzip
import io
import itertools
import math
import os
import random
import tracemalloc
import zipfile

import pytest
import torch
from torch import nn

import lbd
from tests import models
from tests.conversion.helpers import X, mlp, picture


@pytest.fixture
def saved(tmp_path):
    model = mlp()
    lbd.convert(model, "learnable", per_feature=True, example_inputs=X)
    lbd.convert(model, "variational", include="3")
    for rate in lbd.param_groups(model)[1]["params"]:
        rate.data += torch.randn_like(rate)
    lbd.save_conversion(model, tmp_path / "lbd.pt")
    return model, tmp_path / "lbd.pt"


def test_no_flipped_bit_gives_a_wrong_rate(saved):
    (model, path), refused = saved, 0
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(150):
        raw = bytearray(whole)
        raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
        path.write_bytes(raw)
        target = mlp()
        target.load_state_dict(model.state_dict(), strict=False)
        try:
            lbd.load_conversion(target, path)
        except ValueError:
            refused += 1
        else:
            torch.testing.assert_close(target.state_dict(), model.state_dict(), rtol=0, atol=0)
            assert str(target) == str(model)
    assert refused > 50


@pytest.mark.parametrize("checksums", [True, False])
def test_no_flipped_bit_in_a_tensors_entries_gives_a_wrong_rate(tmp_path, checksums):
    """That is, in its data or in its record of the archive's index."""
    model, path = nn.Sequential(lbd.LearnableDropout(0.37)), tmp_path / "lbd.pt"
    torch.serialization.set_crc32_options(checksums)
    try:
        lbd.save_conversion(model, path)
    finally:
        torch.serialization.set_crc32_options(True)
    whole = path.read_bytes()
    record = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"/data/0"))
    data = whole.index(model[0].keep_logit.detach().numpy().tobytes())
    for place, bit in itertools.product([*range(record, record + 46), data], range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with contextlib.suppress(ValueError):
            lbd.load_conversion(target := nn.Sequential(nn.Dropout()), path)
            torch.testing.assert_close(target.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model[4].keep_logit.data.fill_(math.nan),
        lambda model: model[4].keep_logit.data.fill_(math.inf),
        lambda model: model[3].log_sigma2.data.fill_(math.nan),
        lambda model: setattr(model.append(nn.Dropout())[-1], "p", 7.0),
    ],
)
def test_a_file_that_would_not_load_never_replaces_one(saved, spoil):
    (model, path), before = saved, saved[1].read_bytes()
    spoil(model)
    with pytest.raises(ValueError, match="Nothing was saved"):
        lbd.save_conversion(model, path)
    assert path.read_bytes() == before


def test_save_pretrained_refuses_before_it_replaces_any_file(tmp_path):
    lbd.convert(model := models.bert(), "learnable")
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.dropout.keep_logit.data.fill_(math.nan)
    with pytest.raises(ValueError, match="Nothing was saved"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


HUGE = 2**40


def expanded(record):
    record["options"]["num_features"] = HUGE
    record["state"] |= dict.fromkeys(["keep_logit", "prior_logit"], torch.zeros(1).expand(HUGE))


EDITS = {
    "wrong shape": lambda r: r["state"].update(keep_logit=torch.zeros(7)),
    "shape that broadcasts": lambda r: r["state"].update(keep_logit=torch.zeros(1)),
    "NaN": lambda r: r["state"]["keep_logit"].fill_(math.nan),
    "infinite prior": lambda r: r["state"]["prior_logit"].fill_(math.inf),
    "integers": lambda r: r["state"].update(keep_logit=torch.zeros(6).long()),
    "negative width": lambda r: r["state"]["feature_count"].fill_(-1),
    "a tensor missing": lambda r: r["state"].pop("keep_logit"),
    "another tensor": lambda r: r["state"].update(weight=torch.zeros(1)),
    "many features": lambda r: r["options"].update(num_features=HUGE),
    "a tensor without data": expanded,
    "a rate of 7": lambda r: r["options"].update(p=7),
    "an option missing": lambda r: r["options"].pop("batch_dim"),
    "another option": lambda r: r["options"].update(device="meta"),
    "another kind": lambda r: r.update(kind="Linear"),
    "another origin": lambda r: r.update(origin=3),
    "bytes from nowhere": lambda r: r.update(note=bytearray(3)),
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_absurd_contents_change_nothing(saved, edit, converted):
    contents, target = torch.load(saved[1]), mlp()
    EDITS[edit](contents["layers"]["4"])
    torch.save(contents, saved[1])
    if converted:
        lbd.convert(target, "learnable", per_feature=True, example_inputs=X)
    before = picture(target)
    with pytest.raises(ValueError, match="damaged"):
        lbd.load_conversion(target, saved[1])
    assert picture(target) == before


def deflated_zeros(size):
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data/0", bytes(size))
    return contents.getvalue()


@pytest.mark.parametrize(
    ("load", "make"),
    [
        (lbd.load_pruned, lambda: gzip.compress(bytes(2**20), 1) * 2000),
        (lbd.load_pruned, lambda: gzip.compress(deflated_zeros(2**26))),
        (lbd.load_conversion, lambda: deflated_zeros(2**26)),
    ],
)
def test_a_small_file_cannot_take_much_memory(tmp_path, load, make):
    (path := tmp_path / "file").write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            load(mlp(), path)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["0.weight"].fill_(math.nan),
        lambda state: state.update({"0.bias": torch.zeros(3)}),
        lambda state: state.update({"0.weight": torch.zeros(8, 5).long()}),
        lambda state: state.update({"0.weight": "text"}),
    ],
)
def test_a_pruned_file_with_absurd_weights(tmp_path, edit):
    state, contents = mlp().state_dict(), io.BytesIO()
    edit(state)
    torch.save({"format": 1, "state_dict": state}, contents)
    (path := tmp_path / "file").write_bytes(gzip.compress(contents.getvalue()))
    with pytest.raises(ValueError, match="damaged"):
        lbd.load_pruned(mlp(), path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["rule"].update(means=[math.nan, 0.0]),
        lambda state: state["rule"].update(squares=[-1.0, 0.0]),
        lambda state: state["rule"].update(means=["a", "b"]),
        lambda state: state.update(steps=math.inf),
        lambda state: state.update(steps=-1),
        lambda state: state.update(place=[0, 0, 10**15, 0]),
    ],
)
def test_a_tuners_absurd_state(edit):
    model = lbd.LearnableDropout()
    tuner = lbd.RateTuner(model, lambda x: model(x).sum(1), [X], score="average")
    before, state = tuner.state_dict(), tuner.state_dict()
    edit(state)
    with pytest.raises(ValueError, match="damaged"):
        tuner.load_state_dict(state)
    assert tuner.state_dict() == before


@pytest.mark.parametrize("save", [lbd.save_conversion, lbd.save_pruned])
def test_saving_over_a_file_keeps_its_permissions(saved, save):
    model, path = saved
    model = lbd.prune(model)[0] if save is lbd.save_pruned else model
    path.chmod(0o600)
    save(model, path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="not an ordinary file"):
        save(model, pipe)


def test_the_file_keeps_an_activation_and_will_not_pass_one_kind_of_noise_for_another(tmp_path):
    path, target = tmp_path / "lbd.pt", nn.Sequential(nn.Dropout()).eval()
    lbd.save_conversion(nn.Sequential(lbd.baselines.GaussianDropout()), path)
    with pytest.raises(ValueError, match="not a GaussianDropout"):
        lbd.load_conversion(target, path)
    lbd.save_conversion(nn.Sequential(lbd.LearnableDropout(activation="relu")), path)
    lbd.load_conversion(target, path)
    assert not target(-X).any()


def test_rates_are_not_loaded_onto_the_meta_device(saved):
    with pytest.raises(ValueError, match="Load the model's weights first"):
        lbd.load_conversion(mlp().to("meta"), saved[1])
