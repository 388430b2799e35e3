"""Data that is not what the user thinks gives the right result, or a message that names it."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES, with_files
from launch import call, checkpoint, decode, examples_of, fit_norm, metrics
from samples import convert

import common
import train_consistency
import train_fields
from common import Fields, Normalization

TINY = {"widths": [4], "steps": 2, "batch_size": 2, "run_dir": "run"}


def own_copy(case, change=lambda name, x: x):
    """The case's settings, on files in this folder that have been through `change`."""

    def copied(path):
        name = Path(path).name
        np.save(name, change(name, np.load(path)))
        return name

    return with_files(case.settings, copied)


def test_data_on_the_command_line_gets_no_keys_of_the_demo(rng):
    for name in ("demo", "demo_valid", "mine", "also_mine"):
        np.save(f"{name}.npy", rng.random((3, 1, 8, 8)))
    demo = dict.fromkeys(("train_data", "train_input"), "demo.npy")
    demo |= dict.fromkeys(("valid_data", "valid_input", "input"), "demo_valid.npy")
    Path("config.json").write_text(json.dumps({"fields": demo | TINY | {"valid_every": 1}}))
    mine = {"train_input": "mine.npy", "train_data": "also_mine.npy"}
    printed = call("train_fields", **mine, **TINY).out
    assert "from mine.npy" in printed and "from also_mine.npy" in printed and "demo" not in printed
    config = checkpoint("run")["config"]
    assert config["valid_data"] is None and config["valid_every"] != 1
    assert "input is not set" in call("train_fields", "predict", run_dir="run", status=2).err

    chosen = call("train_fields", "--experiment", "fields", **mine, run_dir="chosen").out
    assert "valid_data and valid_input and input still come from 'fields'" in chosen
    assert "from demo_valid.npy" in chosen and Path("chosen/best.pt").exists()


@pytest.mark.slow
def test_a_resume_refuses_changed_data_unless_the_user_insists(case):
    settings = own_copy(case)
    case.train(**settings, max_minutes=1e-9)
    x = np.load("train.npy")
    for changed in (x[::-1], x - 273.15):
        np.save("train.npy", changed)
        error = case.train(**settings, status=2).err
        assert "(train.npy) has changed" in error and "accept_changed_data=true" in error
    shutil.copytree("run", "insisted")
    insisted = settings | {"run_dir": "insisted", "max_minutes": 1e-9, "lr": 1e-9}
    assert "range -2" in case.train(**insisted, accept_changed_data=True).out
    assert "changed" not in case.train(**insisted).out
    for role, old in checkpoint("run")["normalization"].items():
        assert torch.equal(checkpoint("insisted")["normalization"][role]["mean"], old["mean"])

    np.save("train.npy", np.asfortranarray(x).astype(">f8"))  # the same values, saved otherwise
    case.train(**settings)
    assert metrics("run") == metrics(case.run_dir)


def test_a_resume_does_not_read_untouched_data_again(solo, monkeypatch):
    shutil.copytree(solo.run_dir, "run")
    monkeypatch.delattr(Normalization, "fit")
    assert "resuming" in solo.train(steps=13, valid_data=None, valid_input=None).out


def write_globs(inputs, targets):
    for pattern, names in {"sims/{}/lin.npy": inputs, "dis_{}.npy": targets}.items():
        for name in names:
            Path(pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
            np.save(pattern.format(name), np.random.default_rng(0).random((1, 4, 4)))
    return {"train_input": "sims/*/lin.npy", "train_data": "dis_*.npy"}


@pytest.mark.parametrize("module", ["train_score", "train_fields"])
@pytest.mark.parametrize("names", [range(6), ["a", "b", "c", "d", "e", "f"]])
def test_globs_that_each_lack_another_file_are_refused(module, names):
    globs = write_globs(np.delete(names, 2), np.delete(names, 4))
    error = call(module, **globs, **TINY, status=2).err
    assert f"dis_{names[2]}.npy is paired with sims/{names[3]}/lin.npy" in error
    joined = {"train_data": [*globs.values()], "train_input": globs["train_data"]}
    assert "is paired with" in call(module, **joined, **TINY, status=2).err
    globs["train_data"] = {"path": "dis_*.npy", "rows": [0, 5]}
    assert "paired" not in call(module, **globs, **TINY).out


@pytest.mark.parametrize(
    ("inputs", "targets", "warned"),
    [
        ([0, 1, 2], [1, 2, 3], True),
        ([1, 2, 3], ["001", "002", "003"], False),
        ("abc", "xyz", False),
    ],
)
def test_other_numberings_train(inputs, targets, warned):
    printed = call("train_fields", **write_globs(inputs, targets), **TINY).out
    assert ("dis_1.npy is paired with sims/0/lin.npy" in printed) == ("paired" in printed) == warned


def test_one_huge_cell_is_refused_by_file_and_sample(case):
    def spoil(name, x):
        x[3, 1, 5, 7] = 1e30 if name == "train.npy" else x[3, 1, 5, 7]
        return x

    error = case.train(**own_copy(case, spoil), status=2).err
    assert "(train.npy, row 3), sample 3 holds 1e+30 in channel 1" in error
    x = np.load(case.predicting["input"])
    x[2, 0, 0, 0] = -9.97e36
    np.save("x.npy", x)
    error = call(case.module, "predict", **case.predicting | {"input": "x.npy"}, status=2).err
    assert "(x.npy, row 2), sample 2 holds -9.97e+36" in error


def test_a_likely_fill_value_is_pointed_out_and_a_heavy_tail_is_not(rng, capsys):
    x = 280 + rng.standard_normal((4, 1, 32, 32))
    for honest in (x * 1e40, np.exp(3 * x - 840), np.exp(x - 280) * (x > 281) * 1e3):
        fit_norm(honest)
    assert "warning" not in capsys.readouterr().out
    x[1, 0, :20] = -9999
    fit_norm(x)
    assert "sample 1 holds -9999" in capsys.readouterr().out


def test_samples_with_no_data_are_left_out(case):
    def add_blanks(_, x):
        return np.concatenate([np.full_like(x[:2], np.nan), x])

    printed = case.train(**own_copy(case, add_blanks) | {"steps": 4}, run_dir="blanks").out
    assert "(valid.npy, row 0), sample 0" in printed and "(2) are left out" in printed
    case.train(steps=4)
    for with_blanks, without in zip(metrics("blanks"), metrics("run"), strict=True):
        assert with_blanks == pytest.approx(without, rel=1e-3)


def test_a_crop_with_no_data_is_drawn_again(case, monkeypatch):
    def mostly_sea(name, x):
        x[..., x.shape[-2] // 4 :, :] = np.nan
        return np.nan_to_num(x) if "input" in name else x

    script = importlib.import_module(case.module)
    losses = []
    compute = getattr(script, case.loss)

    def watched(*args, **keys):
        loss = compute(*args, **keys)
        losses.append(loss["loss"])
        return loss

    monkeypatch.setattr(script, case.loss, watched)
    case.train(**own_copy(case, mostly_sea) | {"crop": 4, "steps": 4})
    assert len(losses) > 4 and torch.cat(losses).min() > 0


@pytest.mark.parametrize("convert", [lambda x: x - 273.15, lambda x: x / 3600])
def test_an_input_in_other_units_is_pointed_out(case, convert):
    x = np.load(case.predicting["input"])
    np.save("x.npy", convert(x))
    usual = call(case.module, "predict", **case.predicting, output="y.npy").out
    odd = call(case.module, "predict", **case.predicting | {"input": "x.npy"}, output="y.npy").out
    assert "warning" not in usual and "input (x.npy, row" in odd and "are the units the same" in odd
    script = importlib.import_module(case.module)
    with pytest.warns(UserWarning, match="are the units the same"):
        script.generate(script.load(case.run_dir), convert(x[:1]), **CASES[case.module][2])


def test_augmenting_an_undeclared_vector_is_pointed_out(case):
    assert "look like a vector" in case.printed
    declared = [["u", "v"]] if case.module == "train_gan" else [[0, 1]]
    settings = {"vectors": declared, "steps": 1}
    if case.module == "train_gan":
        settings["sensors"] = dict.fromkeys("ab", case.settings["sensors"]["a"])
    assert "look like" not in case.train(**settings).out
    assert "look like" not in case.train(augment=False, steps=1, run_dir="plain").out
    positive = own_copy(case, lambda _, x: x + 100)
    assert "look like" not in case.train(**positive | {"steps": 1}, run_dir="positive").out


def test_a_velocity_joined_to_a_declared_displacement_is_pointed_out(rng):
    for name in ("lin", "vel", "dis"):
        np.save(f"{name}.npy", rng.standard_normal((2, 3, 4, 4, 4)))
    settings = TINY | {"train_input": "lin.npy,vel.npy", "train_data": "dis.npy", "ndim": 3}
    printed = call("train_fields", **settings, augment=True, vectors=[[0, 1, 2]]).out
    assert printed.count("look like") == 1 and "channels [3, 4, 5] of train_input" in printed


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("factor", [2, 3])
def test_coarse_points_on_the_corners_stay_there_under_every_symmetry(rng, factor, periodic):
    fine = rng.standard_normal((3, 1, 12, 12))
    np.save("fine.npy", fine)
    np.save("coarse.npy", fine[..., ::factor, ::factor])
    files = {"train_data": "fine.npy", "train_input": "coarse.npy", "factor": factor}
    keys = {"alignment": "corner", "periodic": periodic, "augment": True, "widths": [4]}
    for crop in (None, 6):
        examples = examples_of(train_fields, **files, **keys, crop=crop)
        batch = examples.batch(0, range(16))
        x = examples.norms["input"].decode(train_fields.centre(batch.x, batch.y.shape[2:])[:, :1])
        y = examples.norms["data"].decode(batch.y)
        known = ~y.isnan()
        same = (x - y).abs() < 1e-5
        corners = torch.zeros_like(known)
        corners[..., ::factor, ::factor] = True
        assert torch.equal(same, corners & known) and known.float().mean() > 0.8


def test_an_overdensity_keeps_its_mean_and_its_voids(rng):
    delta = np.exp(rng.standard_normal((8, 1, 16, 16)) - 0.5) - 1
    np.save("delta.npy", delta)
    call("train_consistency", train_data="delta.npy", transform="log", log_epsilon=1, **TINY)
    coarse = delta.reshape(8, 1, 8, 2, 8, 2).mean((3, 5))
    fine = train_consistency.generate(train_consistency.load("run"), coarse, factor=2)
    np.testing.assert_allclose(fine.reshape(8, 1, 8, 2, 8, 2).mean((3, 5)), coarse, atol=1e-5)
    assert -1 <= fine.min() < coarse.min() < -0.5


def test_each_log_variable_starts_with_its_own_mean_log(rng):
    """For white log-normal noise that is 0, where the log of the mean is σ² / 2."""
    ramp = np.sin(np.arange(32) * np.pi / 8)
    smooth = np.exp(ramp[:, None] + ramp + 0.01 * rng.standard_normal((16, 32, 32)))
    x = np.stack([np.exp(rng.standard_normal((16, 32, 32))), smooth], axis=1)
    np.save("x.npy", x)
    call("train_consistency", train_data="x.npy", transform="log", log_epsilon=0, **TINY)
    model = train_consistency.load("run")
    norm = model.norms["data"]
    y = x.reshape(16, 2, 8, 4, 8, 4).mean((3, 5))

    def offsets():
        area = torch.ones(2, 32, 32).double()
        given = train_consistency.Downscaler(model, torch.tensor(y), area, 4, (False, False))
        return abs(np.log(decode(norm, given.start)).mean((0, 2, 3)))

    assert offsets().max() < 0.02
    model.roughness = 0 * model.roughness
    assert offsets()[0] > 0.1


def test_crop_bounds_what_a_consistency_run_reads_at_once(rng, monkeypatch):
    monkeypatch.setattr(common, "SLAB", 2**16)
    np.save("x.npy", rng.integers(1, 200, (1, 1, 600, 600), np.uint8))
    sizes, read = [], Fields.read
    monkeypatch.setattr(Fields, "read", lambda *a: sizes.append(read(*a).numel()) or read(*a))
    files = {"train_data": "x.npy", "valid_data": "x.npy"}
    call("train_consistency", **TINY | files, crop=16, transform="log")
    assert max(sizes) == 256**2


SMALL = {"widths": [4], "steps": 1, "run_dir": "run"}


def test_a_predictor_that_is_absent_is_refused_but_a_blank_sample_is_not(rng):
    np.save("x.npy", x := rng.normal(size=(4, 2, 8, 8)))
    call("train_fields", **SMALL, train_data="x.npy", train_input="x.npy")
    x[2, 1] = np.nan
    np.save("new.npy", x)
    error = call("train_fields", "predict", run_dir="run", input="new.npy", status=2).err
    assert "row 2" in error and "no value in channel 1" in error
    x[2] = np.nan
    np.save("new.npy", x)
    call("train_fields", "predict", run_dir="run", input="new.npy")
    assert np.isnan(np.load("run/prediction.npy")).all((1, 2, 3)).tolist() == [0, 0, 1, 0]


def test_validation_on_training_samples_is_told_from_another_member(rng, capsys):
    axis = np.arange(4.0)
    x = rng.normal(size=(6, 4, 4))
    for name, values in {"train": x, "same": x[:2], "member": x[:2] + 1}.items():
        convert(name, {"tas": values}, axis, axis)
    later = {"path": "train.npy", "rows": [3, 6]}
    for source, count in (("same.npy", 2), ("member.npy", 0), (later, 3)):
        common.warn_of_leak(common.Fields("a", "train.npy", 2), common.Fields("b", source, 2))
        said = capsys.readouterr().out
        assert f"{count} of the" in said if count else not said


@pytest.mark.parametrize("fill", [-9999, 9999])
def test_a_fill_value_is_noticed_below_the_data_too(rng, fill):
    x = rng.normal(101300, 800, (4, 1, 8, 8))
    x[2, 0, 0, 0] = fill
    np.save("x.npy", x)
    assert f"holds {fill} in channel 0; if" in call("train_score", **SMALL, train_data="x.npy").out


def test_shifted_rows_pair_no_two_files(rng):
    for number in range(3):
        np.save(f"x_{number}.npy", rng.normal(size=(3, 1, 4, 4)))
    now, following = ({"path": "x_*.npy", "rows": [first, first + 8]} for first in (0, 1))
    assert examples_of(train_fields, train_input=now, train_data=following).rows == [
        0,
        1,
        3,
        4,
        6,
        7,
    ]
