"""A guessed bound needs evidence and gives way. A stated or described one holds."""

import importlib

import numpy as np
import pytest
import torch
from launch import call, examples_of
from samples import blocks, convert, smooth

import train_consistency
import train_gan

TINY = {"widths": [8], "steps": 2, "batch_size": 2, "run_dir": "run"}
DOWNSCALERS = ["train_score", "train_consistency", "train_fields"]


def guessed(x):
    norm = examples_of(train_consistency, train_data=x).norms["data"]
    return norm.find_bounds("auto").flatten().tolist(), norm.dry.item()


def test_data_that_only_happens_to_be_positive_has_no_floor(rng):
    x = smooth(rng, 64)
    mild = x - x.min()
    for values in (mild, mild.round(1), mild.repeat(4, 2).repeat(4, 3)):
        assert guessed(values) == ([-np.inf, np.inf], False)


def test_evidence_counts_wherever_it_lies(rng):
    ice = np.zeros((600, 1, 128, 16))
    ice[1::200, :, :8] = (1 + smooth(rng, 3)[..., :8, :]).clip(0, 1)
    for source in (ice, torch.utils.data.Subset(torch.tensor(ice), range(600))):
        assert guessed(source)[0] == [0, 1]


def test_a_few_empty_cells_bound_an_overdensity(rng):
    density = np.exp(smooth(rng, 64))
    density = (density - np.quantile(density, 0.002)).clip(0)
    assert guessed(density / density.mean() - 1)[0] == [-1, np.inf]


@pytest.mark.parametrize("zeros", [1, 20])
def test_a_few_zeros_do_not_make_a_tracer_dry_as_rain_is(rng, zeros):
    tracer = np.exp(1.5 * smooth(rng, 64))
    tracer.flat[:zeros] = 0
    assert not guessed(tracer)[1]
    rain = (tracer - 2).clip(0)
    hair_below = np.where(rain > 0, rain, -1e-10 * rng.random(rain.shape))
    for values in (rain, hair_below):
        (floor, _), dry = guessed(values)
        assert floor == 0 and dry


@pytest.mark.parametrize("module", DOWNSCALERS)
def test_only_a_guessed_bound_gives_way_to_the_input(rng, module):
    x = (2 + 2 * smooth(rng, 16)).clip(0)
    axis = np.arange(16.0)
    np.save("bare.npy", x)
    convert("described", {"w": x[:, 0]}, axis, axis, w={"standard_name": "wind_speed"})
    script = importlib.import_module(module)
    keys = {"sample_steps": 8} if module == "train_score" else {}
    for name in ("bare", "described"):
        call(module, **TINY | {"run_dir": name}, train_data=f"{name}.npy", factor=4)
    bare, described = script.load("bare"), script.load("described")
    assert script.generate(bare, blocks(x[:2]), **keys).min() == 0
    cold = blocks(x[:2]) - 2
    np.testing.assert_allclose(blocks(script.generate(bare, cold, **keys)), cold, atol=0.05)
    assert script.generate(bare, cold, bounds=[0, None], **keys).min() == 0
    assert script.generate(described, cold, **keys).min() == 0


def test_an_input_of_another_quantity_moves_no_bound(rng):
    x = smooth(rng, 16)
    np.save("celsius.npy", 10 * x)
    np.save("snow.npy", (-x).clip(0, 1))
    call("train_fields", **TINY, train_input="celsius.npy", train_data="snow.npy", lr=0.1, warmup=0)
    call("train_fields", "predict", run_dir="run", input="celsius.npy")
    y = np.load("run/prediction.npy")
    assert y.min() >= 0 and y.max() <= 1


def test_a_bands_bound_gives_way_to_the_source(rng):
    x = smooth(rng, 8).clip(-1) + np.zeros((2, 1, 1))
    np.save("x.npy", x)
    sensors = {name: {"train_data": "x.npy", "bands": ["shared", name]} for name in "ab"}
    call("train_gan", **TINY, sensors=sensors)
    model = train_gan.load("run")
    usual, lower = (train_gan.generate(model, x - by, source="a", target="b") for by in (0, 1))
    assert usual.min() >= -1 and lower[:, 0].min() < -1.9 and lower[:, 1].min() >= -1


def calibrated(truth, members, new):
    for name, x in {"truth": truth, "members": members, "new": new}.items():
        np.save(f"{name}.npy", x)
    files = ["--reference=truth.npy", "--historical=members.npy", "--input=new.npy"]
    call("calibrate", *files, "--output=out.npy")
    return np.load("out.npy")


def narrow_ensemble(rng):
    known = smooth(rng, 32, 8)
    return known + 0.6 * smooth(rng, 32, 8), known + 0.3 * smooth(rng, 256, 8).reshape(
        8, 32, 1, 8, 8
    )


def test_calibration_keeps_frost_after_a_mild_period(rng):
    truth, members = narrow_ensemble(rng)
    frost = calibrated(8 + truth, 8 + members, members) < 0
    assert frost.mean() == pytest.approx((truth < 0).mean(), abs=0.05)


def test_calibration_takes_rain_a_hair_below_zero_for_dry(rng):
    truth, members = (np.maximum(np.exp(x) - 1.5, -1e-10) for x in narrow_ensemble(rng))
    found = calibrated(truth, members, members)
    assert found.min() == 0 and (found == 0).mean() == pytest.approx((members < 0).mean())
