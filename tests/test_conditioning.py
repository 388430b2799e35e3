"""Parameters, maps, coarser inputs, holes, ensembles in one pass, and init_from."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import (
    assert_same_losses,
    assert_same_run,
    call,
    checkpoint,
    encode,
    examples_of,
    metrics,
    run,
)

import common
import train_fields
import train_gan
import train_score
from tools.metrics.errors import fair_crps

TINY = {"widths": [8], "steps": 4, "batch_size": 4, "warmup": 0, "lr": 0.01, "log_every": 2}
TINY |= {"train_data": "y.npy", "run_dir": "run"}
PAIRED = {"train_input": "x.npy"}
NOISY = {"criterion": "CRPS", "noise_channels": 1, "noise_numbers": 2}
# Each way to train, and its keys for sampling.
MODES = {
    "posterior": ("train_score", PAIRED, {"sample_steps": 3}),
    "prior": (
        "train_score",
        {"markov_order": 1},
        {"sample_steps": 3, "solver_steps": 1, "obs_noise": 9},
    ),
    "consistency": ("train_consistency", {"factor": 1}, {"conserve": False, "factor": 1}),
    "fields": ("train_fields", PAIRED | NOISY, {}),
}
GIVEN = {"train_parameters": "p.npy", "static": "maps.npy"}


@pytest.fixture
def files(rng):
    x = rng.standard_normal((12, 1, 8, 12))
    np.save("x.npy", x)
    np.save("y.npy", x + rng.standard_normal(x.shape))
    np.save("p.npy", rng.random((12, 2)))
    np.save("maps.npy", rng.random((2, 8, 12)))


@pytest.fixture(params=MODES)
def mode(request, files):
    module, settings, keys = MODES[request.param]
    script = importlib.import_module(module)

    class Mode:
        def train(**changes):
            return call(module, **TINY | settings | changes)

        def predict(**changes):
            return call(module, "predict", run_dir="run", input="x.npy", **keys | changes)

        def generate(folder="run", x=None, **changes):
            x = np.load("x.npy") if x is None else x
            return script.generate(
                script.load(folder), x, **keys | {"common_noise": True} | changes
            )

    return Mode


def test_conditioned_runs_resume_exactly_on_any_micro_batch(mode):
    settings = GIVEN | {"static_channels": 2, "crop": 6, "augment": True}
    settings |= {"valid_data": "y.npy", "valid_parameters": "p.npy"}
    if "train_input" in mode.train(steps=1, run_dir="probe").out:
        settings["valid_input"] = "x.npy"
    mode.train(**settings, run_dir="unbroken")
    mode.train(**settings, max_minutes=1e-9)
    assert "train_parameters" in mode.train(status=2, train_parameters=None).err
    mode.train(**settings)
    assert_same_run("unbroken", "run")
    mode.train(**settings, micro_batch=3, run_dir="pieces")
    assert_same_losses("unbroken", "pieces")
    assert checkpoint("run")["ema"]["static"].any()


def test_each_sample_gets_its_own_parameters_and_the_checkpoint_keeps_the_maps(mode, rng):
    mode.train(**GIVEN)
    p = np.load("p.npy")
    maps = np.load("maps.npy")
    Path("maps.npy").unlink()
    mode.predict(parameters="p.npy", common_noise=True)
    y = mode.generate(parameters=p)
    np.testing.assert_allclose(np.load("run/prediction.npy"), y, atol=1e-5)
    np.testing.assert_allclose(mode.generate(parameters=p, tile=4, static=maps), y, atol=1e-4)

    changed = abs(mode.generate(parameters=np.r_[p[:-1], p[:1]]) - y).max((1, 2, 3)) > 1e-6
    assert changed[-1] and not changed[:4].any()
    for_all = mode.generate(parameters=p[0].tolist())
    np.testing.assert_allclose(for_all, mode.generate(parameters=p[[0] * 12]), atol=1e-5)
    assert abs(mode.generate(parameters=p, static=maps[::-1]) - y).max() > 1e-6
    wide = np.tile(np.load("x.npy"), 2)
    assert mode.generate(x=wide, parameters=p, static=np.tile(maps, 2)).shape == wide.shape

    with pytest.raises(common.InputError, match="give predict static="):
        mode.generate(x=wide, parameters=p)
    assert "needs parameters" in mode.predict(status=2).err
    assert "3 rows" in mode.predict(parameters={"path": "p.npy", "rows": [0, 3]}, status=2).err
    assert "must extrapolate" in mode.predict(parameters=[0.5, 1.1]).out
    assert "must extrapolate" not in mode.predict(parameters=[0.5, 0.5]).out


def test_a_parameter_that_was_constant_for_the_parent_has_an_effect(mode, rng):
    np.save("fixed.npy", np.full((12, 2), 0.3175))
    mode.train(train_parameters="fixed.npy", run_dir="parent")
    mode.train(train_parameters="p.npy", init_from="parent")
    assert (
        abs(mode.generate(parameters=[0.2, 0.5]) - mode.generate(parameters=[0.8, 0.5])).max()
        > 1e-5
    )


@pytest.mark.slow
def test_an_input_channel_that_was_constant_starts_ignored_and_is_then_learnt(files, rng):
    x = np.load("x.npy")
    omega = rng.uniform(0.1, 0.5, (12, 1, 1, 1)) + 0 * x
    np.save("fixed.npy", np.concatenate([x, 0.3 + 0 * x], 1))
    np.save("varied.npy", varied := np.concatenate([x, omega], 1))
    call("train_fields", **TINY | {"run_dir": "parent"}, train_input="fixed.npy")
    tuning = TINY | {"train_input": "varied.npy", "init_from": "parent"}
    call("train_fields", **tuning | {"lr": 1e-30, "run_dir": "start"})
    parent = train_fields.generate(train_fields.load("parent"), np.load("fixed.npy"))
    np.testing.assert_allclose(
        train_fields.generate(train_fields.load("start"), varied), parent, atol=1e-4
    )
    np.save("y.npy", x + 10 * (omega - 0.3))
    call("train_fields", **tuning | {"steps": 100, "lr": 0.03})
    error = train_fields.generate(train_fields.load("run"), varied) - np.load("y.npy")
    assert error.std() < 0.3 * (10 * omega).std()


def test_a_gan_takes_on_a_third_sensor_and_keeps_what_it_knew(rng):
    for name in "abc":
        np.save(f"{name}.npy", rng.random((4, 2, 8, 8)) + ord(name))
    sensors = {name: {"train_data": f"{name}.npy", "bands": ["shared", name]} for name in "abc"}
    tiny = {"widths": [4], "adv_widths": [4], "steps": 3, "warmup": 0}
    call("train_gan", **tiny, sensors={name: sensors[name] for name in "bc"}, run_dir="parent")
    call("train_gan", **tiny, sensors=sensors, init_from="parent", lr=1e-30, run_dir="run")
    keys = {"x": np.load("b.npy"), "source": "b", "target": "c"}
    parent, child = (train_gan.generate(train_gan.load(name), **keys) for name in ("parent", "run"))
    np.testing.assert_allclose(child, parent, rtol=1e-6)


@pytest.mark.parametrize("script", [train_score, train_fields])
def test_maps_are_cropped_and_turned_with_the_sample(rng, script):
    np.save("y.npy", y := rng.random((1, 2, 8, 8)))
    keys = {"train_data": "y.npy", "train_input": "y.npy", "static": "y.npy", "static_channels": 2}
    examples = examples_of(script, **keys, crop=4, augment=True, periodic=(True, False), widths=[4])
    batch = examples.batch(0, range(16))
    learned = torch.from_numpy(encode(examples.norms["data"], y[0]))
    for maps in batch.context.maps(learned, 16):
        torch.testing.assert_close(maps, batch.x)


@pytest.mark.parametrize(
    "text",
    [
        "0.1 2\n0.3 4\n",
        "\ufeffa,s8\r\n0.1,2\r\n\r\n.3,4e0\r\n",
        "# a b\n0.1\t2\n0.3\t4",
        '"a";"b"\n"0.1";2\n0.3;4',
        ",a,b\n0,0.1,2\n1,0.3,4\n",  # pandas
        '"";"a";"b"\n"1";0,1;2\n"2";0,3;4\n',  # R's write.csv2
        '"a" "b"\n"1" 0.1 2\n"2" 0.3 4\n',  # R's write.table
        "Omega m,sigma 8,\n0.1,2,\n0.3,4,\n,,\n",  # a spreadsheet, with empty cells beyond
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text):
    Path("p.txt").write_bytes(text.encode())
    table = common.Fields("p", {"path": "p.txt", "channels": [1, 0], "rows": [1, 2]}, 1)
    assert len(table) == 1 and table.read(0).tolist() == [[4], [0.3]]


@pytest.mark.parametrize(
    "text",
    ["a,b\n0,1\n#N/A,2\n", "a,b\nNA,NA\n1,2\n", "1,2\n,\n3,4\n", "1,2\n3,\n", "1 nan\n" * 12],
)
def test_a_bad_table_is_named(files, text):
    Path("p.txt").write_text(text)
    assert "p.txt" in call("train_score", **TINY, train_parameters="p.txt", status=2).err


def test_the_guess_and_its_scale_follow_the_parameters_and_have_gradients(rng):
    a = rng.uniform(0.3, 1, (96, 1))
    x = rng.standard_normal((96, 1, 16, 16))
    np.save("x.npy", x)
    np.save("p.npy", a)
    np.save("y.npy", (a**2)[..., None, None] * (x + 0.1 * rng.standard_normal(x.shape)))
    call("train_fields", **TINY | PAIRED | {"lr": 1e-30}, train_parameters="p.npy")
    assert metrics("run")[0]["loss"] == pytest.approx(1, abs=0.1)
    model = train_fields.load("run")
    given = torch.from_numpy(x[:1])

    def gain(parameters):
        return (
            train_fields.generate(model, given, parameters=parameters) * given
        ).sum() / given.square().sum()

    half = torch.tensor([0.5])
    assert gain(half) == pytest.approx(0.25, abs=0.005)
    assert torch.func.grad(gain)(half) == pytest.approx(1, abs=0.03)
    assert torch.func.jacfwd(gain)(half) == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(
        torch.func.vmap(gain)(torch.tensor([[0.4], [0.9]])), [0.16, 0.81], atol=0.005
    )


def test_a_coarser_input_is_interpolated(files):
    coarse = F.avg_pool2d(torch.from_numpy(np.load("x.npy")), 2)
    np.save("coarse.npy", coarse)
    examples = examples_of(train_score, train_data="y.npy", train_input="coarse.npy")
    expected = F.interpolate(
        examples.norms["input"].encode(coarse), scale_factor=2, mode="bilinear"
    )
    torch.testing.assert_close(examples.batch(None, range(12)).condition, expected)
    call("train_score", **TINY, train_input="coarse.npy")
    assert train_score.generate(train_score.load("run"), coarse, sample_steps=2).shape[2:] == (
        8,
        12,
    )


def test_holes_are_drawn_shown_and_filled(files):
    keys = {"train_data": "y.npy", "train_input": "x.npy", "holes": 0.6, "batch_size": 200}
    batch = examples_of(train_score, **keys).batch(0, range(200))
    shares = batch.condition.isnan().flatten(1).float().mean(1)
    assert shares.max() < 0.62 and shares.mean() == pytest.approx(0.3, abs=0.04)
    assert not batch.x.isnan().any()
    call("train_score", **TINY | PAIRED, holes=0.6)
    model = train_score.load("run")
    x = np.load("x.npy")
    filled = []
    for value in (np.nan, x.mean()):  # the network can tell a hole from the mean
        x[..., :4] = value
        filled.append(train_score.generate(model, x, sample_steps=3, common_noise=True))
    assert np.isfinite(filled).all() and abs(filled[0] - filled[1]).max() > 1e-4


@pytest.mark.slow
def test_one_pass_learns_a_known_spread(rng):
    x = rng.standard_normal((256, 1, 8, 8))
    np.save("x.npy", x)
    np.save("y.npy", x + 0.5 * rng.standard_normal(x.shape))
    call("train_fields", **TINY | PAIRED | NOISY | {"steps": 150, "batch_size": 16})
    members = train_fields.generate(train_fields.load("run"), x[:4], members=16)
    truth = x[:4] + 0.5 * rng.standard_normal((64, *x[:4].shape))
    crps = np.mean([fair_crps(members, each) for each in truth])
    assert crps == pytest.approx(
        0.5 / np.pi**0.5, rel=0.05
    )  # the least possible; 0.4 with no spread


def test_the_eulerian_loss_is_the_log_of_both_errors(rng):
    x = np.zeros((1, 2, 8, 8))
    y = x.copy()
    y[0, 0, 3, 3] = 1  # half a cell, so one cell loses half a particle and the next gains it
    np.save("x.npy", x)
    np.save("y.npy", y)
    settings = (
        TINY | PAIRED | {"periodic": True, "vectors": [[0, 1]], "lr": 1e-30, "residual": False}
    )
    call("train_fields", **settings, eulerian=2)
    assert metrics("run")[0]["loss"] == pytest.approx(
        3 * np.log(1) + np.log(2 * 0.25 / 64), abs=1e-3
    )


@pytest.mark.slow
def test_ranks_share_the_statistics_and_find_the_same(files):
    y = np.load("y.npy")
    y[:, :, 0] = y[:6, :, 1] = np.nan
    np.save("y.npy", y)
    call("train_score", **TINY | {"steps": 1, "run_dir": "alone"})
    run("train_score.py", ranks=2, fork=True, **TINY | {"steps": 1})
    alone, shared = (checkpoint(name)["normalization"] for name in ("alone", "run"))
    assert shared["data"].pop("description") == alone["data"].pop("description")
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    assert alone["data"]["never_seen"].sum() == 12


def test_twelve_geometric_levels_give_a_gaussian_its_width():
    widths = torch.logspace(-1, 0.3, 8)
    cfg = train_score.Settings(
        sigma_max=80, sample_steps=12, sample_range=(15, 0.005), stochasticity=0
    )
    like = torch.zeros(1, 8)
    x = train_score.sample(cfg, lambda x, sigma: x * widths**2 / (widths**2 + sigma**2), like, [0])
    noise = train_score.noise_like(like, train_score.generators([0], like.device))
    torch.testing.assert_close(x / noise, widths[None], rtol=0.013, atol=0)


@pytest.mark.slow
def test_a_child_starts_at_its_parent_and_moves_to_the_trend_of_an_added_parameter(rng):
    x = rng.standard_normal((64, 1, 8, 8))
    p = rng.uniform(0.2, 1, (64, 1))
    y = p[..., None, None] * x + 0.01 * rng.standard_normal(x.shape)
    for name, array in {"x": x, "y": y, "p": p, "same": x + 0.1 * x**2}.items():
        np.save(f"{name}.npy", array)
    keys = {"train_input": "x.npy", "widths": [4], "batch_size": 4, "steps": 12}
    call("train_fields", **keys, train_data="same.npy", run_dir="parent")
    keys |= {"train_data": "y.npy", "train_parameters": "p.npy", "init_from": "parent"}
    call("train_fields", **keys, lr=1e-12, run_dir="still")
    call("train_fields", **keys, run_dir="child")
    call("train_fields", **keys, run_dir="resumed", max_minutes=1e-9)
    assert checkpoint("resumed")["step"] == 1
    call("train_fields", **keys, run_dir="resumed")

    def predicted(run):
        return train_fields.generate(train_fields.load(run), x, parameters=p)

    parent = train_fields.generate(train_fields.load("parent"), x)
    np.testing.assert_allclose(predicted("still"), parent, atol=1e-4)
    assert (predicted("child") - y).std() < 0.05 < 0.3 < (parent - y).std()
    np.testing.assert_array_equal(predicted("resumed"), predicted("child"))
