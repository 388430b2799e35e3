"""Calibration, scores in time and scores of change, on processes whose statistics are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from launch import call
from scipy.signal import lfilter
from scipy.stats import ttest_ind

import common
from benchmarks.harness import spread_skill
from tools.metrics.calibration import Calibration, Ensemble


def remembering(rng, shape, phi):
    """AR(1) along the first axis, with variance 1."""
    return lfilter([np.sqrt(1 - phi**2)], [1, -phi], rng.standard_normal(shape), axis=0)


def calibrated(truth, past, new, *flags):
    for name, x in {"truth": truth, "past": past, "new": new}.items():
        np.save(f"{name}.npy", x)
    files = ["--reference", "truth.npy", "--historical", "past.npy", "--input", "new.npy"]
    call("calibrate", *files, "--output", "out.npy", *flags)
    return np.load("out.npy")


def weekly(errors):
    return errors.reshape(len(errors), -1, 7, *errors.shape[2:]).mean(2)


def test_bias_spread_at_each_scale_and_memory_are_put_right(rng):
    shape = (1400, 1, 8, 8)
    truth = remembering(rng, shape, 0.6) + remembering(rng, (1400, 1, 1, 1), 0.6)
    members = (
        1.5 + 0.6 * rng.standard_normal((8, *shape)) + 0.4 * rng.standard_normal((8, 1400, 1, 1, 1))
    )
    members[..., 0, 0] = np.nan
    assert spread_skill(weekly(members - 1.5 - truth)) < 0.4
    x = calibrated(truth[:700], members[:, :700], members[:, 700:], "--series")
    errors = x - truth[700:]
    assert np.isnan(x[..., 0, 0]).all() and np.isnan(x).sum() == 8 * 700
    assert abs(np.nanmean(errors)) < 0.3
    for view in (errors, np.nanmean(errors, (3, 4)), weekly(errors)):
        assert spread_skill(view) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("rain", [False, True])
def test_an_ensemble_that_is_right_is_left_nearly_alone(rng, rain):
    draws = rng.standard_normal((200, 1, 8, 8)) + rng.standard_normal((9, 200, 1, 8, 8))
    draws = (np.exp(draws / 2) - 1).clip(0) if rain else draws
    x = calibrated(draws[0], draws[1:], draws[1:], "--series")
    assert (x - draws[1:]).std() < 0.05 * draws.std()


def test_rain_loses_its_bias_and_keeps_its_dry_cells(rng):
    draws = (np.exp(rng.standard_normal((9, 200, 1, 8, 8))) - 1).clip(0)
    x = calibrated(draws[0], 1.3 * draws[1:], 1.3 * draws[1:], "--series")
    assert x.mean() == pytest.approx(draws[0].mean(), rel=0.03)
    np.testing.assert_array_equal(x == 0, draws[1:] == 0)


@pytest.mark.parametrize("limits", [(-np.inf, np.inf), (0, 1)])
def test_conserved_block_means_and_bounds_are_kept(rng, limits):
    def blocks(x):
        return x.reshape(*x.shape[:-2], 4, 2, 4, 2).mean((-3, -1))

    def detail(shape):
        x = rng.uniform(-1, 1, shape)
        return x - np.kron(blocks(x), np.ones((2, 2)))

    coarse = np.kron(rng.uniform(0.2, 0.8, (64, 1, 4, 4)), np.ones((2, 2)))
    truth = (coarse + 0.4 * detail(coarse.shape)).clip(*limits)
    members = coarse + 0.1 * detail((8, *coarse.shape))
    x = calibrated(truth, members, members)
    np.testing.assert_allclose(blocks(x), blocks(members), atol=1e-6)
    assert x.std(0).mean() > 2 * members.std(0).mean()
    assert limits[0] <= x.min() and x.max() <= limits[1]


def dated(name, x, days, **attrs):
    """([members,] T, 4, 4) as NetCDF."""
    coords = {"time": days, "lat": 20.0 * np.arange(4), "lon": np.arange(4.0)}
    xr.DataArray(x, coords, ["member", *coords][-x.ndim :], name="v", attrs=attrs).to_netcdf(name)


def winters(count, first=2000):
    return np.concatenate([xr.date_range(f"{first + n}-12-01", periods=90) for n in range(count)])


def test_the_filter_restarts_at_a_gap(rng):
    dated("truth.nc", remembering(rng, (360, 4, 4), 0.9), winters(4))
    dated("members.nc", rng.standard_normal((4, 360, 4, 4)), winters(4))
    files = ["--reference", "truth.nc", "--historical", "members.nc", "--input", "members.nc"]
    call("calibrate", *files, "--variables", "v", "--output", "out.npy")
    x = np.load("out.npy")
    anomalies = x - x.mean(0)
    products = (anomalies[:, 1:] * anomalies[:, :-1]).mean((0, 2, 3, 4)) / anomalies.var()
    assert products.mean() > 0.8 and abs(products[89::90].mean()) < 0.3


@pytest.mark.slow
def test_means_of_periods_spells_and_maps_match_xarray(rng):
    days = winters(2)
    truth, members = rng.random((180, 4, 4)), 0.1 + rng.random((3, 180, 4, 4))
    dated("truth.nc", truth, days)
    dated("members.nc", members, days)
    files = ["--truth", "truth.nc", "--pred", "members.nc", "--variables", "v", "--wet", 0.5]
    call("evaluate", *files, "--area-weights", "equal", "--json", "s.json", "--plot", "s.png")
    (scores,) = json.loads(Path("s.json").read_text())["channels"]
    errors = xr.DataArray(members - truth, {"time": days}, ["member", "time", "y", "x"])
    means = {"monthly": errors.resample(time="MS"), "seasonal": errors.resample(time="QS-DEC")}
    means = {name: each.mean().dropna("time").values for name, each in means.items()}
    means["weekly"] = weekly(errors.values[:, np.r_[:84, 90:174]])
    for name, each in means.items():
        assert scores[name]["spread_skill"] == pytest.approx(spread_skill(each), rel=1e-4)
        assert scores[name]["rmse"] == pytest.approx(np.sqrt((each.mean(0) ** 2).mean()), rel=1e-4)
    assert scores["true_wet_spell"] == pytest.approx(2, rel=0.07)  # of a fair coin
    np.testing.assert_allclose(scores["mean_bias_map"], errors.mean(("member", "time")), atol=1e-6)
    ours, true = (np.quantile(x, 0.98, -3, method="nearest") for x in (members, truth))
    np.testing.assert_allclose(scores["extreme_bias_map"], ours.mean(0) - true, atol=1e-6)

    call("evaluate", *files, "--json", "s.json")
    by_area = errors.weighted(xr.DataArray(np.cos(np.radians(20.0 * np.arange(4))), dims="y"))
    assert json.loads(Path("s.json").read_text())["channels"][0]["bias"] == pytest.approx(
        by_area.mean().item(), rel=1e-5
    )


def test_change_gives_percentages_quantiles_and_significance(rng):
    past, future = rng.exponential(size=(2, 900, 4, 4))
    future[..., :2] *= 1.5
    for name, x, year in (("past", past, 2000), ("future", future, 2080)):
        dated(f"{name}.nc", x, winters(10, year), standard_name="precipitation_amount")
        call("convert", f"{name}.nc", "--variables", "v", "--output", f"{name}.npy")
    call("change", "past.npy", "future.npy", "--json", "c.json", "--plot", "c.png")
    found = json.loads(Path("c.json").read_text())["v"]
    assert found["percent"] == pytest.approx(25, abs=4)
    assert found["quantiles"]["0.95"]["past"] == pytest.approx(-np.log(0.05), rel=0.05)
    clear = ttest_ind(*(x.reshape(10, 90, 4, 4).mean(1) for x in (past, future))).pvalue < 0.05
    assert found["significant_share"] == pytest.approx(clear.mean(), abs=0.07)


def test_one_day_gets_the_spread_that_it_has_in_a_long_file(rng):
    slow = rng.normal(size=(160, 1, 6, 6)).cumsum(0)
    truth = 0.7 * (slow - slow.mean(0)) / slow.std(0) + 0.7 * rng.normal(size=slow.shape)
    area = np.ones((6, 6))
    past = Ensemble(rng.normal(size=(8, 160, 6, 6)), area, [])
    fitted = Calibration(past, common.Fields("truth", truth, 2), 0)
    assert fitted.lasting.any()
    new = rng.normal(size=(32, 10, 6, 6))
    alone, first = (next(fitted.correct(Ensemble(x, area, []))) for x in (new[:, :1], new))
    np.testing.assert_array_equal(alone, first)
    assert alone.std(0, ddof=1).mean() == pytest.approx(1, abs=0.15)


def test_conserved_blocks_are_found_after_a_dry_spell(rng):
    x = rng.normal(size=(4, 40, 8, 8))
    x -= np.kron(x.reshape(4, 40, 2, 4, 2, 4).mean((3, 5)), np.ones((4, 4)))
    x[:, :30] = 0
    assert Ensemble(x, np.ones((8, 8)), None).factor == 4
