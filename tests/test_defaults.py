"""What a run decides for itself, and that its result is physical."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import ROOT, call, checkpoint, examples_of, normalization
from samples import blocks, convert, smooth

import common
import train_consistency
import train_fields
import train_gan
import train_score

TINY = {"widths": [8], "steps": 2, "batch_size": 2, "run_dir": "run"}
DOWNSCALERS = ["train_score", "train_consistency", "train_fields"]


def downscale(module, train, coarse, **keys):
    call(module, **TINY | keys, train_data=train, factor=4)
    extra = {"sample_steps": 6} if module == "train_score" else {}
    call(module, "predict", run_dir="run", input=coarse, **extra)
    return np.load("run/prediction.npy")


def test_the_small_experiments_state_little_but_facts():
    facts = {"script", "ndim", "periodic", "vectors", "input_vectors", "augment", "fixed_axis"}
    facts |= {
        "factor",
        "time_factor",
        "markov_order",
        "sensors",
        "source",
        "target",
        "input",
        "steps",
    }
    experiments = json.loads((ROOT / "config.json").read_text()).values()
    small = [each for each in experiments if "snapshot_every" not in each]
    keys = [key for each in small for key in each if not key.startswith(("train_", "valid_"))]
    assert len(small) > 20 and len([key for key in keys if key not in facts]) <= 12


def test_every_choice_is_printed_and_stored_and_a_given_value_wins(case):
    config = checkpoint(case.run_dir)["config"]
    assert {key for key, value in config.items() if value == "auto"} <= {
        "precision", "compile", "noise_level", "residual", "bounds", "tile",
    }  # fmt: skip
    (tuning,) = (line for line in case.printed.splitlines() if line.startswith("tuning:"))
    assert f" lr={config['lr']} " in tuning and " steps=" not in tuning
    assert "this model draws ensembles" in case.printed


def test_rain_gets_a_log_and_bounds_and_temperature_neither(rng):
    z = smooth(rng, 64)
    x = np.concatenate([(np.exp(z) - 1.5).clip(0), 5 * z, (0.5 + 0.7 * z).clip(0, 1)], axis=1)
    examples = examples_of(train_consistency, train_data=x)
    cfg = examples.cfg
    assert cfg.transform == ("log", "none", "none")
    assert cfg.log_epsilon[0] == pytest.approx(0.3 * x[:, 0].mean(), rel=0.05)
    bounds = examples.norms["data"].find_bounds(cfg.bounds).flatten(1).T
    np.testing.assert_allclose(bounds, [(0, 10 * x[:, 0].max()), (-np.inf, np.inf), (0, 1)])


def test_maps_are_learned_only_where_there_is_a_geography(rng):
    x = smooth(rng, 128)
    assert examples_of(train_score, train_data=x).cfg.static_channels == 0
    assert examples_of(train_score, train_data=x + smooth(rng, 1)).cfg.static_channels > 0


def test_a_run_with_no_length_makes_few_passes(rng):
    cfg = examples_of(train_score, auto=True, train_data=smooth(rng, 256)).cfg
    assert cfg.steps * cfg.batch_size == 25 * 256


def decided(script, x):
    """What a new run settles for these fields; and their bounds, in normalized units."""
    keys = {"train_data": x, "factor": 2}
    if script is train_gan:
        bands = list(range(x.shape[1]))
        keys = {"sensors": {name: {"train_data": x, "bands": bands} for name in "ab"}}
    examples = examples_of(script, auto=True, **keys)
    norm = next(iter(examples.norms.values()))
    settings = examples.cfg.values()
    for key in (*keys, *common.ENCODING_KEYS, *common.INPUT_ENCODING_KEYS):
        settings.pop(key, None)
    return settings, norm


def unlike_ours(rng, count, geography):
    """Showers, a mild temperature rounded to 0.1, a saturating fraction, two phases, a tracer."""
    patterns = smooth(rng, 5, 8)
    z = [smooth(rng, count, 8) + geography * (each - each.mean()) for each in patterns]
    temperature = (2 * z[1] - 2 * z[1].min() + 0.2).round(1)
    fields = [(np.exp(z[0]) - 2).clip(0), temperature, (0.5 + z[2]).clip(0, 1), np.sign(z[3])]
    return np.concatenate([*fields, np.exp(1.5 * z[4])], axis=1)


@pytest.mark.parametrize("module", [*DOWNSCALERS, "train_gan"])
@pytest.mark.parametrize("seed", [0, 1])
def test_units_order_and_one_more_sample_change_no_decision(module, seed):
    rng = np.random.default_rng(seed)
    script = importlib.import_module(module)
    more = unlike_ours(rng, 121, geography=seed)
    x = more[:-1]
    settings, norm = decided(script, x)
    assert bool(settings.get("static_channels", seed)) == bool(seed)
    assert not any(settings.get(key) for key in ("mixing", "input_noise", "jitter", "disagreement"))
    bounded = norm.find_bounds("auto").isfinite().flatten(1).T
    assert bounded[:4, 0].tolist() == [True, False, True, True]

    gains = 10.0 ** rng.integers(-6, 6, (5, 1, 1))
    offsets = gains * np.reshape([0, 273.15, -7, 3, 0], (5, 1, 1))  # an amount has no other zero
    same = list(range(5))
    order = rng.permutation(5).tolist()
    variants = [(gains * x + offsets, same), (x[:, order], order)]
    variants += [(rng.permutation(x), same), (more, same)]
    for variant, channels in variants:
        other_settings, other = decided(script, variant)
        for key, value in settings.items():
            slack = 0.2 if key == "sigma_max" else 0.03  # that is estimated from 32 samples
            close = pytest.approx(value, rel=slack) if type(value) in (int, float) else value
            assert other_settings[key] == close, key
        assert other.log.equal(norm.log[channels]) and other.dry.equal(norm.dry[channels])
        assert other.find_bounds("auto").isfinite().flatten(1).T.equal(bounded[channels])


@pytest.mark.parametrize("script", [train_score, train_fields])
def test_the_network_grows_smoothly_with_the_data_and_never_with_the_length(script):
    def weights(values, **keys):
        data = common.Fields("data", np.broadcast_to(np.float32(0), (1, 1, 512, 512)), 2)
        data.parts[0].rows = np.zeros((round(values / 512**2), 2))
        cfg = script.Settings(**keys)
        script.choose_network(cfg, data, *([1] if script is train_score else []))
        return cfg.blocks * sum(width**2 for width in cfg.widths)

    sizes = np.array([weights(values) for values in np.geomspace(2**20, 2**34, 200)])
    assert (sizes[1:] / sizes[:-1]).max() < 1.5
    assert sizes[-1] / sizes[0] == pytest.approx(16, rel=0.2)
    assert weights(2**30, steps=10) == weights(2**30, steps=10**6) == weights(2**30)


def test_a_run_says_when_its_data_could_feed_a_larger_network(rng):
    np.save("x.npy", rng.integers(255, size=(2, 1, 1024, 1024), dtype=np.uint8))
    keys = TINY | {"train_data": "x.npy", "factor": 2}
    assert "much larger network" in call("train_fields", **keys | {"widths": [2]}).out
    assert "much larger" not in call("train_fields", **keys | {"widths": [64], "run_dir": "b"}).out


def test_bands_of_one_size_all_get_a_log_if_one_does(rng):
    band = rng.exponential(size=(8, 1, 8, 8)).clip(max=4)
    bright = band.copy()
    bright[0, 0, 0, 0] = 7
    x = np.concatenate([band, bright, 100 * band, band - 1], axis=1)
    examples = examples_of(train_score, train_data=x)
    assert examples.cfg.transform == ("log", "log", "none", "none")


@pytest.mark.parametrize(
    ("script", "keys"), [(train_score, {"markov_order": 47}), (train_fields, {"history": 95})]
)
def test_a_series_with_few_windows_keeps_none_back(rng, script, keys):
    x = rng.normal(size=(100, 1, 8, 8)) + 3 * rng.normal(size=(8, 8))
    assert examples_of(script, train_data=x, **keys).cfg.holdout == 0


def test_a_long_tail_keeps_its_total(rng):
    """One best guess in logs would have exp(-σ² / 2) of it: 0.55."""
    x = smooth(rng, 64)
    np.save("x.npy", x)
    np.save("y.npy", y := np.exp(0.6 * x + 1.1 * rng.normal(size=x.shape)))
    keys = {"train_input": "x.npy", "train_data": "y.npy", "widths": [16], "steps": 100}
    for noise in ("auto", 0):
        call("train_fields", **keys, noise_channels=noise, run_dir=f"run_{noise}")
        found = train_fields.generate(train_fields.load(f"run_{noise}"), x)
        assert found.sum() / y.sum() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("module", DOWNSCALERS)
def test_a_fraction_stays_one_and_keeps_its_block_means(rng, module):
    x = (0.5 + 0.7 * smooth(rng, 20)).clip(0, 1)
    np.save("x.npy", x)
    np.save("coarse.npy", blocks(x[:2]))
    y = downscale(module, "x.npy", "coarse.npy")
    assert y.min() == 0 and y.max() == 1
    np.testing.assert_allclose(blocks(y), blocks(x[:2]), atol=0.02 if "score" in module else 1e-5)


def test_limits_keep_means_zeros_and_the_order_of_extremes(rng):
    norm = normalization(np.abs(rng.normal(size=(4, 2, 8, 8))))
    norm.about = {"channels": [{"name": "tasmax"}, {"name": "tasmin", "at_most": "tasmax"}]}
    x = torch.tensor(rng.normal(size=(3, 2, 8, 8)) + np.array([2, 0])[:, None, None]).float()
    y = common.Limits(None, norm, x.device).apply(x, torch.ones(2, 8, 8), 4)
    assert (x[:, 1] > x[:, 0]).any() and (y[:, 1] <= y[:, 0]).all()
    np.testing.assert_allclose(blocks(y.numpy()), blocks(x.numpy()), atol=1e-6)


def test_a_guess_in_logs_cannot_run_away(rng):
    rain = (np.exp(smooth(rng, 8)) - 1).clip(0)
    np.save("x.npy", rain)
    call("train_fields", **TINY, train_data="x.npy", train_input="x.npy")
    model = train_fields.load("run")
    model.offset += 30
    assert train_fields.generate(model, rain).max() == pytest.approx(10 * rain.max())


def test_members_of_a_model_with_no_noise_are_refused(rng):
    np.save("x.npy", smooth(rng, 4))
    printed = call("train_fields", **TINY, train_data="x.npy", train_input="x.npy").out
    error = call("train_fields", "predict", run_dir="run", input="x.npy", members=2, status=2).err
    assert "noise_channels=1" in printed and "noise_channels=1" in error


@pytest.mark.parametrize("module", DOWNSCALERS)
def test_what_the_input_holds_on_land_changes_nothing(rng, module):
    x = 288 + smooth(rng, 10)
    x[..., :4] = np.nan
    np.save("x.npy", x)
    np.save("masked.npy", blocks(x[:2]))
    np.save("filled.npy", np.nan_to_num(blocks(x[:2]), nan=1e20))
    np.testing.assert_array_equal(
        *(downscale(module, "x.npy", f"{name}.npy") for name in ("masked", "filled"))
    )


@pytest.mark.parametrize("module", DOWNSCALERS)
def test_the_globe_wraps_around_and_its_blocks_are_weighted_by_area(rng, module):
    x = smooth(rng, 8)
    lat, lon = np.arange(16) * 5.0 + 2.5, np.arange(16) * 22.5
    area = np.cos(np.radians(lat))[:, None]
    convert("x", {"v": x[:, 0]}, lat, lon)
    call("convert", "x.nc", "--variables", "v", "--coarsen", 4, "--output", "coarse.npy")
    np.testing.assert_allclose(np.load("coarse.npy"), blocks(x, area), atol=1e-5)
    y = downscale(module, "x.npy", "coarse.npy")
    assert checkpoint("run")["config"]["periodic"] == (False, True)
    np.testing.assert_allclose(
        blocks(y, area), blocks(x, area), atol=5e-3 if "score" in module else 1e-4
    )


@pytest.mark.parametrize("declared", [[], [[1, 2]], [[2, 1]]])
@pytest.mark.parametrize("north", [1, -1])
def test_a_described_wind_stays_the_gradient_under_every_symmetry(rng, declared, north):
    slopes = rng.normal(size=(8, 2, 1, 1))
    lat, lon = north * np.arange(8.0), np.arange(8.0)
    height = slopes[:, 0] * lon + slopes[:, 1] * lat[:, None]
    convert(
        "x",
        {"z": height, "u10": slopes[:, 0] + 0 * height, "v10": slopes[:, 1] + 0 * height},
        lat,
        lon,
    )
    data = examples_of(
        train_score, train_data="x.npy", augment=True, vectors=declared, batch_size=32
    )
    z, u, v = data.norms["data"].decode(data.batch(0, range(32)).x).unbind(1)
    torch.testing.assert_close(z.diff(dim=2), u[:, :, 1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(north * z.diff(dim=1), v[:, 1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("module", DOWNSCALERS)
def test_the_line_of_sight_is_neither_reversed_nor_swapped(module):
    x = np.arange(4.0) + np.zeros((2, 1, 4, 4, 1))
    keys = {"train_input": x} if module == "train_fields" else {}
    script = importlib.import_module(module)
    for fixed, spared in ((2, True), (None, False)):
        data = examples_of(
            script, train_data=x, ndim=3, augment=True, fixed_axis=fixed, widths=[4], **keys
        )
        batches = [data.batch(step, [0, 1]) for step in range(8)]
        assert all((getattr(b, "y", b.x).diff(dim=-1) > 0).all() for b in batches) == spared


def test_another_step_in_time_and_another_region_are_refused(rng):
    x = {"v": (smooth(rng, 100) + 3 * smooth(rng, 1))[:, 0]}
    axis = np.arange(16.0)
    convert("daily", x, axis, axis)
    convert("hourly", x, axis, axis, step="1h")
    convert("elsewhere", x, axis + 30, axis)
    keys = TINY | {"train_data": "daily.npy", "markov_order": 1}
    assert "latitude runs" in call("train_score", **keys, valid_data="elsewhere.npy", status=2).err
    call("train_score", **keys)
    error = call("train_score", "predict", run_dir="run", input="hourly.npy", status=2).err
    assert "steps in time are 24 and 1 hours" in error


@pytest.mark.parametrize("module", ["train_fields", "train_score"])
def test_the_linear_path_carries_a_trend_beyond_training_and_leaves_no_seam(rng, module):
    weather = rng.normal(size=(120, 1, 1, 1))
    x = weather + 0.1 * rng.normal(size=(120, 2, 16, 16))
    pattern = 1 + 0.3 * smooth(rng, 1)
    np.save("x.npy", x)
    np.save("y.npy", pattern * weather + 3 * pattern + 0.01 * rng.normal(size=(120, 1, 16, 16)))
    asked = {"linear_path": True} if module == "train_score" else {}
    call(module, **TINY | asked, train_data="y.npy", train_input="x.npy", bounds=None)
    script = importlib.import_module(module)
    model = script.load("run")
    keys = {"common_noise": True} | ({"sample_steps": 4} if module == "train_score" else {})
    now, warm = (script.generate(model, x[:2] + shift, **keys) for shift in (0, 4))
    np.testing.assert_allclose(warm - now, 4 * pattern + 0 * now, rtol=0.05, atol=0.05)
    np.testing.assert_allclose(script.generate(model, x[:2], tile=4, **keys), now, atol=1e-4)
    with pytest.raises(common.InputError, match="own region"):
        script.generate(model, x[:1, :, :8])


@pytest.mark.parametrize("module", DOWNSCALERS)
@pytest.mark.parametrize("parent_has", [0, 1, 2])
def test_a_child_starts_at_its_parents_output_whatever_it_adds(rng, module, parent_has):
    x = smooth(rng, 32, 8)
    p = rng.random((32, 3))
    for name, array in {
        "x": x,
        "y": 1 + (p[:, :1, None, None] - 2) * x,
        "p": p,
        "maps": x[0],
    }.items():
        np.save(f"{name}.npy", array)
    keys = TINY | {"train_data": "y.npy", "lr": 0.05, "warmup": 0, "bounds": None}
    keys |= {} if module == "train_consistency" else {"train_input": "x.npy"}
    old = np.column_stack([p[:, 0], np.full(32, 0.5)])[:, :parent_has]  # the second is constant
    np.save("old.npy", old)
    call(module, **keys | {"run_dir": "parent"}, train_parameters="old.npy" if parent_has else None)
    call(
        module,
        **keys | {"lr": 1e-12},
        init_from="parent",
        train_parameters="p.npy",
        static="maps.npy",
    )
    script = importlib.import_module(module)
    same = {"common_noise": True} | (
        {"factor": 1, "noise_level": 1, "conserve": False} if "consistency" in module else {}
    )
    before = script.generate(
        script.load("parent"), x[:2], parameters=old[:2] if parent_has else None, **same
    )
    after = script.generate(script.load("run"), x[:2], parameters=p[:2], **same)
    np.testing.assert_allclose(after, before, atol=1e-3)


def test_columns_go_by_their_names(rng):
    np.save("x.npy", x := smooth(rng, 6))
    p = rng.random((6, 2))
    np.savetxt("p.csv", p, delimiter=",", header="h,sigma 8")
    np.savetxt("swapped.csv", p[:, ::-1], delimiter=",", header="sigma 8,h", comments="")
    Path("other.csv").write_text("h,n_s\n0.5,0.5\n")
    call("train_fields", **TINY, train_data="x.npy", factor=2, train_parameters="p.csv")
    model = train_fields.load("run")
    a, b = (train_fields.generate(model, x, parameters=f"{name}.csv") for name in ("p", "swapped"))
    np.testing.assert_array_equal(a, b)
    with pytest.raises(common.InputError, match="n_s"):
        train_fields.generate(model, x, parameters="other.csv")


@pytest.mark.parametrize(("holes", "patch"), [(0, 2), (0.5, 1)])
def test_an_input_with_holes_is_seen_cell_by_cell(rng, holes, patch):
    x = smooth(rng, 8)
    assert examples_of(train_score, train_data=x, train_input=x, holes=holes).cfg.patch == patch
