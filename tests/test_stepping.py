"""Forecasts, by `history` and `length`, on a pattern that moves by one cell in each step."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from launch import call, examples_of, run
from samples import convert, smooth

import common
import train_fields

KEYS = {"history": 2, "widths": [16], "blocks": 1, "patch": 1, "run_dir": "run"}


def drifting(rng, count, side=8):
    first = smooth(rng, 1, side)[0] + rng.normal()
    return np.stack([np.roll(first, step, -1) for step in range(count)]).astype(np.float32)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepping")
    rng = np.random.default_rng(0)
    for number in range(8):
        np.save(folder / f"run_{number}.npy", drifting(rng, 6))
    files = {"train_data": folder / "run_[1-7].npy", "valid_data": folder / "run_0.npy"}
    keys = KEYS | files | {"run_dir": folder / "run", "periodic": True, "precision": "fp32"}
    call("train_fields", **keys, steps=120, batch_size=4)
    return folder / "run"


def test_a_forecast_follows_the_motion_and_keeps_the_mean(trained, rng):
    x = drifting(rng, 6)
    y = train_fields.generate(train_fields.load(trained), x[:2], length=4, members=3)
    assert y.shape == (3, 4, 1, 8, 8)
    assert (y - x[2:]).std() < 0.3 * (x[1] - x[2:]).std()
    np.testing.assert_allclose(y.mean((3, 4)), x.mean(), atol=1e-5)
    assert len({member.tobytes() for member in y}) == 3


def test_only_the_last_rows_count_and_a_longer_run_begins_the_same(trained, rng):
    model = train_fields.load(trained)
    x = drifting(rng, 5)
    short = train_fields.generate(model, x[-2:], length=2)
    np.testing.assert_array_equal(train_fields.generate(model, x, length=4)[:2], short)
    with pytest.raises(common.InputError, match="2 consecutive steps"):
        train_fields.generate(model, x[:1])


def test_gradients_pass_through_the_steps(trained, rng):
    model = train_fields.load(trained)
    x, change = (torch.tensor(drifting(rng, 2)) for _ in range(2))

    def last(x):
        return train_fields.generate(model, x, length=3, common_noise=True)[-1, 0, 2, 3]

    (gradient,) = torch.autograd.grad(last(x.requires_grad_()), x)
    with torch.no_grad():
        slope = (last(x + 0.01 * change) - last(x - 0.01 * change)) / 0.02
    assert (gradient * change).sum().item() == pytest.approx(slope.item(), rel=0.02)


@pytest.mark.parametrize("members", [None, 3])
def test_a_stopped_forecast_resumes_from_its_file(trained, rng, members):
    np.save("x.npy", x := drifting(rng, 2))
    keys = {"length": 4, "members": members}
    launches = 0
    while not Path("y.npy").exists():
        call("train_fields", "predict", **keys, **files(trained), max_minutes=1e-9)
        launches += 1
    assert launches == 4
    whole = train_fields.generate(train_fields.load(trained), x, **keys)
    np.testing.assert_array_equal(np.load("y.npy"), whole)


def files(trained):
    return {"run_dir": trained, "input": "x.npy", "output": "y.npy"}


@pytest.mark.slow
def test_two_ranks_share_the_members(trained, rng):
    np.save("x.npy", x := drifting(rng, 2))
    run("train_fields.py", "predict", ranks=2, **files(trained), length=3, members=3)
    whole = train_fields.generate(train_fields.load(trained), x, length=3, members=3)
    np.testing.assert_allclose(np.load("y.npy"), whole, atol=1e-4)


def test_a_runaway_names_its_step_and_keeps_the_earlier_ones(trained, rng):
    saved = torch.load(trained / "checkpoint.pt", weights_only=True)
    saved["ema"]["offset"] += 4
    torch.save(saved, "bad.pt")
    np.save("x.npy", drifting(rng, 2))
    keys = files(trained) | {"checkpoint": "bad.pt", "hold_mean": False}
    error = call("train_fields", "predict", **keys, length=50, status=2).err
    step = int(error.split("at step ")[1].split(";")[0])
    written = np.load("y.npy.partial").any((1, 2, 3))
    assert step > 1 and written.tolist() == [row < step - 1 for row in range(50)]


def test_no_example_spans_two_files_and_parameters_are_the_targets(rng):
    for number in range(2):
        np.save(f"x_{number}.npy", 10 * number + np.arange(4.0).reshape(4, 1, 1, 1) + np.eye(4))
    times = np.array([0, 1, 2, 3, 10, 11, 12, 13.0])[:, None]
    keys = {"train_data": "x_*.npy", "train_parameters": times, "input_noise": 0}
    examples = examples_of(train_fields, **KEYS, **keys)
    assert examples.rows == [2, 3, 6, 7]
    assert examples.cfg.hold_mean is False
    assert examples.fields["input"].read(6)[:, 0, 1].tolist() == [11, 10]
    context = examples.batch(None, [2]).context
    assert examples.norms["parameters"].decode(context.parameters[..., None]).item() == 12


def test_a_held_mean_respects_bounds_and_land(rng):
    x = (drifting(rng, 8) - 0.2).clip(0, 1)
    x[:, :, :2] = np.nan
    np.save("x.npy", x)
    call("train_fields", **KEYS, train_data="x.npy", steps=2, bounds=[0, 1])
    y = train_fields.generate(train_fields.load("run"), x, length=3)
    assert np.isnan(y[:, :, :2]).all() and y[:, :, 2:].min() >= 0 and y[:, :, 2:].max() <= 1
    np.testing.assert_allclose(y[:, :, 2:].mean((2, 3)), np.nanmean(x), atol=1e-5)


def test_dates_go_on_and_reach_netcdf(rng):
    convert("x", {"tas": smooth(rng, 6, 8)[:, 0]}, np.arange(8.0), np.arange(8.0), step="6h")
    call("train_fields", **KEYS, train_data="x.npy", steps=2)
    call("train_fields", "predict", **files("run"), length=3)
    call("convert", "y.npy", "--like", "x.npy", "--output", "y.nc")
    wanted = xr.date_range("2000-01-02T12", periods=3, freq="6h")
    np.testing.assert_array_equal(xr.load_dataset("y.nc")["time"], wanted)


@pytest.mark.parametrize(
    "calendar, last, step, following",
    [
        ("standard", "2000-02-28", 1, "2000-02-29"),
        ("noleap", "2000-02-28", 1, "2000-03-01"),
        ("360_day", "2000-02-29", 1, "2000-02-30"),
        ("standard", "2000-12", 31, "2001-01"),
    ],
)
def test_dates_follow_their_calendar(calendar, last, step, following):
    about = {"times": [last], "step": 86400 * step, "calendar": calendar}
    assert common.following_dates(about, 1)["times"] == [following]


def test_leads_scores_persistence_by_its_absolute_error(trained):
    call("leads", trained, "--members=2")
    scores = json.loads((trained / "leads.json").read_text())
    x = np.load(trained.parent / "run_0.npy")
    wanted = abs(x[2:] - x[1]).mean((2, 3))
    np.testing.assert_allclose(scores["persistence"]["crps"], wanted, rtol=1e-5)
    assert (np.array(scores["model"]["crps"]) < wanted / 2).all()
    assert (trained / "leads.png").exists()


def test_each_step_of_the_history_has_the_vectors_and_a_child_may_start_from_it(rng):
    np.save("x.npy", np.concatenate([drifting(rng, 6) for _ in range(3)], axis=1))
    keys = KEYS | {"train_data": "x.npy", "vectors": [[1, 2]], "augment": True, "steps": 2}
    assert examples_of(train_fields, **keys).vectors["input"][0] == ((1, 2), (4, 5))
    call("train_fields", **keys)
    assert "finished" in call("train_fields", **keys | {"run_dir": "child"}, init_from="run").out
