"""evaluate.py's weights, events, series, baselines and densities, against other libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from launch import call
from scores.probability import (
    brier_score_for_ensemble,
    crps_for_ensemble,
    tail_tw_crps_for_ensemble,
)
from scores.spatial import fss_2d
from test_evaluate import score

from tools.metrics import density


@pytest.fixture
def rain(rng):
    """Members and truth over two winters, as NetCDF."""
    days = np.r_[xr.date_range("2000-12-20", periods=20), xr.date_range("2001-12-20", periods=20)]
    coords = {"member": range(4), "time": days, "lat": np.linspace(0, 75, 16), "lon": range(16)}
    x = (rng.standard_normal((5, 40, 16, 16)).cumsum(1) / 3).clip(0)
    pred = xr.DataArray(x[1:], coords, name="pr", attrs={"units": "mm"}).astype("f4")
    truth = pred[0].drop_vars("member").copy(data=x[0].astype("f4"))
    pred.to_netcdf("pred.nc")
    truth.to_netcdf("truth.nc")
    return pred.astype(float), truth.astype(float)


def scored(*flags):
    files = ["--truth", "truth.nc", "--pred", "pred.nc", "--variables", "pr", "--json", "s.json"]
    call("evaluate", *files, *flags)
    return json.loads(Path("s.json").read_text())["channels"][0]


def test_weighted_scores_events_and_months_match_the_scores_library(rain):
    pred, truth = rain
    ours = scored("--area-weights", "--threshold", 0.5, "--by", "month")
    weights = np.cos(np.radians(truth.lat))

    def mean(x):
        return float(x.weighted(weights).mean())

    each = {"preserve_dims": "all"}
    crps = crps_for_ensemble(pred, truth, "member", method="fair", **each)
    tail = tail_tw_crps_for_ensemble(pred, truth, "member", 0.5, method="fair", **each)
    brier = brier_score_for_ensemble(pred, truth, "member", 0.5, **each)
    assert [ours[key] for key in ("crps", "threshold_crps", "brier")] == pytest.approx(
        [mean(crps), mean(tail), mean(brier)]
    )
    assert ours["periods"]["Jan"]["crps"] == pytest.approx(
        mean(crps.sel(time=crps.time.dt.month == 1))
    )
    for side, fss in zip(ours["fss_windows"], ours["fss"], strict=True):
        plane = {"window_size": (side, side), "spatial_dims": ("lat", "lon")}
        theirs = fss_2d(pred, truth.broadcast_like(pred), event_threshold=0.5, **plane)
        assert fss == pytest.approx(float(theirs), 1e-5)


def test_series_and_areas_match_xarray(rain):
    pred, truth = rain
    ours = scored("--area-weights", "equal")
    for prefix, x in {"": pred, "true_": truth}.items():
        assert ours[f"{prefix}yearly_maximum"] == pytest.approx(
            float(x.groupby("time.year").max("time").mean())
        )
        before = x.shift(time=1).where(x.time != x.time[20])
        assert ours[f"{prefix}lag1_correlation"] == pytest.approx(
            float(xr.corr(x, before, "time").mean()), 1e-3
        )
        days = "".join(
            " ".join(["".join(map(str, winter)) for winter in cell.reshape(2, 20)]) + " "
            for cell in (x.transpose(..., "time").values <= 0.1).astype(int).reshape(-1, 40)
        )
        spells = days.replace("0", " ").split()
        assert ours[f"{prefix}dry_spell"] == pytest.approx(np.mean(list(map(len, spells))))
    for side, ratio in ((4, ours["block_spread_skill"][0]), (16, ours["domain_spread_skill"])):
        errors = (pred - truth).coarsen(lat=side, lon=side).mean()
        squares = 1.25 * errors.var("member", ddof=1).mean() / (errors.mean("member") ** 2).mean()
        assert ratio == pytest.approx(float(squares) ** 0.5)


def test_a_missing_member_is_counted_and_improves_nothing(rng):
    truth = rng.standard_normal((6, 1, 8, 8))
    pred = rng.standard_normal((4, *truth.shape))
    (whole,) = score(pred, truth)
    pred[0][abs(truth) > 0.5] = np.nan
    (holed,) = score(pred, truth)
    assert holed["missing_cells"] == (abs(truth) > 0.5).sum() and holed["spread_skill"] is None
    assert all(holed[key] > whole[key] for key in ("crps", "mae", "rmse", "brier"))
    assert score(pred, truth, "--skip-missing")[0]["crps"] < whole["crps"]


def test_skill_has_an_interval_that_widens_with_persistent_errors(rng):
    truth = np.zeros((400, 1, 2, 2))
    errors = 1 + rng.random(40).repeat(10).reshape(-1, 1, 1, 1) + truth
    baseline = truth + 3
    baseline[:, 0, 0, 0] = np.nan  # which must not count against it
    np.save("other.npy", baseline)
    widths = []
    for block in (1, 20):
        skill = score(errors, truth, "--baseline", "other.npy", "--block", block)[0]["baseline"]
        assert skill["crps_skill"] == pytest.approx(1 - errors.mean() / 3)
        widths.append(np.diff(skill["crps_skill_interval"])[0])
    assert widths[0] == pytest.approx(2 * 1.96 * errors.std() / 3 / 20, rel=0.1)
    assert widths[1] == pytest.approx(widths[0] * 10**0.5, rel=0.3)


def test_the_table_shows_what_suits_the_data(rng):
    for x, wet in (
        (rng.random((3, 1, 8, 8)) + 0.01, False),
        (rng.normal(size=(3, 1, 8, 8)).clip(0), True),
    ):
        np.save("x.npy", x)
        printed = call("evaluate", "--truth", "x.npy", "--pred", "x.npy").out
        assert ("wet" in printed) == wet and "pooled" not in printed and "spread" not in printed


def test_a_small_wave_of_displacement_has_its_linear_power_on_any_mesh():
    """ψ = A sin(k q) gives δ = -A k cos(k q), whose two modes each have the power V (A k / 2)²."""
    k = 2 * np.pi * 3 / 100
    x = np.zeros((1, 3, 32, 32, 32)) + 100 / 64  # between the nodes, where the deposit is smooth
    x[0, 0] += 0.01 * np.sin(k * np.arange(32) * 100 / 32)[:, None, None]
    lengths = np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0)
    expected = 2 * 100**3 * (0.01 * k / 2) ** 2 / ((lengths >= 3) & (lengths < 4)).sum()
    score(x, x, "--ndim", 3, "--box-size", 100, "--mesh", 16, "--density-output", "rho.npy")
    found = json.loads(Path("s.json").read_text())["density"]
    assert found["physical_power"][2] == pytest.approx(expected, rel=0.08)
    assert 3 < found["physical_power_k"][2] * 100 / (2 * np.pi) < 4
    assert np.load("rho.npy").shape == (1, 1, 1, 16, 16, 16) and np.load(
        "rho.npy"
    ).mean() == pytest.approx(1)


def test_the_bispectrum_is_the_mean_over_its_triangles(rng):
    field = 1 + rng.standard_normal((12, 12, 12)) ** 2
    modes, k = density.physical_modes(field)
    ring = np.argwhere((k >= 1) & (k < 3))
    first, second = (each.reshape(-1, 3) for each in np.broadcast_arrays(ring[:, None], ring))
    third = -(first + second) % 12
    closed = (k[*third.T] >= 1) & (k[*third.T] < 3)
    expected = 50**6 * (modes[*first.T] * modes[*second.T] * modes[*third.T])[closed].mean().real
    assert density.physical_spectra(field, 50)[1][:, 0] == pytest.approx([4 * np.pi / 50, expected])


def test_the_change_is_a_mean_by_area_over_the_known_cells(rain):
    truth = rain[1]
    truth.where(truth.lon > 3).to_netcdf("past.nc")
    (truth + truth.lat.values[:, None]).to_netcdf("future.nc")
    for name in ("past", "future"):
        call("convert", f"{name}.nc", "--variables", "pr", "--output", f"{name}.npy")
    call("change", "past.npy", "future.npy", "--json", "c.json", "--plot", "c.png")
    expected = np.average(truth.lat, weights=np.cos(np.radians(truth.lat)))
    assert json.loads(Path("c.json").read_text())["pr"]["change"] == pytest.approx(expected)
    assert Path("c.png").stat().st_size > 1000
