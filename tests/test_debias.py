import numpy as np
import pytest
import samples
import xarray as xr
from launch import call

from tools import debias

LEVELS = [0.1, 0.5, 0.9, 0.99]


def correct(reference, historical, projected, *flags, status=0):
    arguments = ["--output", "out.npy", *flags]
    for name, array in {
        "reference": reference,
        "historical": historical,
        "input": projected,
    }.items():
        np.save(f"{name}.npy", array)
        arguments += [f"--{name}", f"{name}.npy"]
    error = call("debias", *arguments, status=status).err
    return error if status else np.load("out.npy")


def fine(coarse):
    """A field twice as fine, with those block means."""
    return np.kron(coarse, [[0.5, 1.5], [1.2, 0.8]])


def rain(rng, wet, scale, steps=4000):
    shape = (steps, 1, 1, 2)
    return (rng.random(shape) < wet) * scale * (0.2 + rng.exponential(size=shape))


def test_a_known_bias_is_undone_cell_by_cell_and_the_change_is_kept(rng, monkeypatch):
    true = np.stack([280 + rng.standard_normal((200, 3, 2)), 1 + rng.gamma(2, size=(200, 3, 2))], 1)
    bias = 1 + rng.random((3, 2))
    historical = np.stack([2 * true[:, 0] + bias, bias * true[:, 1] ** 2], axis=1)
    future = np.stack([historical[:, 0] + 3, 1.2 * historical[:, 1]], axis=1)[::-1]
    corrected = correct(fine(true), historical, future, "--transform", "none", "log")
    expected = np.stack([true[:, 0] + 3, 1.2 * true[:, 1]], axis=1)[::-1]
    np.testing.assert_allclose(corrected, expected, rtol=1e-6)
    monkeypatch.setattr(debias, "MOST_VALUES", 1)
    by_rows = correct(fine(true), historical, future, "--transform", "none", "log")
    np.testing.assert_array_equal(by_rows, corrected)


@pytest.mark.parametrize("model_wet", [0.1, 0.9])
@pytest.mark.slow
def test_a_model_that_is_too_dry_or_drizzles(rng, model_wet):
    reference, historical = rain(rng, 0.3, 5, steps=3000), rain(rng, model_wet, 2)
    corrected = correct(fine(reference), historical, historical, "--transform", "log")
    assert (corrected > 0).mean() == pytest.approx((reference > 0).mean(), abs=0.002)
    np.testing.assert_allclose(np.quantile(corrected, LEVELS), np.quantile(reference, LEVELS), 0.01)
    assert (corrected[:2000] > 0).mean() == pytest.approx((corrected[2000:] > 0).mean(), abs=0.04)


def test_a_projected_change_in_extremes_and_in_dry_days_is_kept(rng):
    reference = rain(rng, 0.5, 5)
    historical = 0.4 * rng.permutation(reference)
    future = np.where(historical > 1.5, 1.3 * historical, 0)
    corrected = correct(fine(reference), historical, future, "--transform", "log")
    assert np.quantile(corrected, 0.99) / np.quantile(reference, 0.99) == pytest.approx(1.3, 0.01)
    assert (corrected > 0).mean() == pytest.approx((future > 0).mean(), abs=0.002)


@pytest.mark.parametrize("transform", ["none", "log"])
def test_missing_values_stay_missing_and_bias_no_quantile(rng, transform):
    reference = 1 + rng.random((50, 1, 2, 2))
    reference[..., 0, 0] = np.nan
    model = np.concatenate([2 * reference, np.full((9, 1, 2, 2), np.nan)])
    corrected = correct(fine(reference), model, model, "--transform", transform)
    np.testing.assert_allclose(corrected, model / 2, rtol=1e-6)


def test_grids_that_do_not_nest_are_refused():
    model = np.ones((3, 1, 2, 2))
    assert "regrid" in correct(np.ones((3, 1, 4, 5)), model, model, "--transform", "log", status=2)


def dated(name, x, start, calendar="noleap"):
    """(T, 2, 2) as a converted file, and as xsdba takes it."""
    coords = {"time": xr.date_range(start, periods=len(x), calendar=calendar, use_cftime=True)}
    data = xr.DataArray(x, coords | {"y": [0, 1], "x": [0, 1]}, name="v", attrs={"units": "K"})
    data.to_netcdf(f"{name}.nc")
    call("convert", f"{name}.nc", "--variables", "v", "--output", f"{name}.npy")
    return data


def correct_dated(*flags):
    files = ["--reference", "obs.npy", "--historical", "past.npy", "--input", "future.npy"]
    call("debias", *files, "--output", "out.npy", *flags)
    return np.load("out.npy")[:, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "group", "window"),
    [("none", "month", 1), ("log", "month", 1), ("none", "31", 31)],
)
@pytest.mark.slow
def test_seasons_are_corrected_as_xsdba_does(rng, transform, group, window):
    import xsdba

    season = np.cos(np.arange(3650) * 2 * np.pi / 365)[:, None, None]
    obs = dated("obs", 30 + 8 * season + rng.standard_normal((3650, 2, 2)), "1990")
    past = dated("past", 25 - 3 * season + 2 * rng.standard_normal(obs.shape), "1990")
    future = dated("future", 28 - 3 * season + 2 * rng.standard_normal(obs.shape), "2090")
    grouper = xsdba.Grouper("time.month" if window == 1 else "time.dayofyear", window=window)
    kind = "*" if transform == "log" else "+"
    trained = xsdba.QuantileDeltaMapping.train(obs, past, nquantiles=100, group=grouper, kind=kind)
    theirs = trained.adjust(future, interp="nearest").transpose(*future.dims).values
    if transform == "log":  # we go on to keep the model's relative change of each cell's mean
        change = future.values.mean(0) / past.values.mean(0)
        theirs *= change * obs.values.mean(0) / theirs.mean(0)
    ours = correct_dated("--transform", transform, "--group", group)
    # xsdba has only 100 quantiles, and with a window it ranks a value among its own day's ten.
    assert np.median(abs(ours - theirs)) < (0.05 if window == 1 else 0.3)
    assert abs(ours.mean() - theirs.mean()) < 0.02
    assert (
        np.sqrt(np.mean((correct_dated("--transform", transform, "--group", "none") - theirs) ** 2))
        > 3
    )


@pytest.mark.slow
def test_a_century_keeps_its_trend(rng):
    dated("obs", 5 * rng.standard_normal((1800, 2, 2)), "1990", "360_day")
    dated("past", rng.standard_normal((1800, 2, 2)), "1990", "360_day")
    trend = np.linspace(0, 4, 18000)[:, None, None]
    future = dated("future", trend + rng.standard_normal((18000, 2, 2)), "2000", "360_day").values

    def warming(x):
        return x[-5400:-1800].mean() - x[1800:5400].mean()

    assert warming(correct_dated("--transform", "none")) == pytest.approx(warming(future), rel=0.05)
    assert warming(correct_dated("--transform", "none", "--years", 50)) > 2 * warming(future)


def test_a_bias_that_depends_on_the_hour_is_removed(rng):
    hours = np.arange(8 * 20)[:, None, None] * 3
    axis = np.arange(2.0)
    for name, peak in {"observed": 15, "model": 12}.items():
        x = 5 * np.cos(2 * np.pi * (hours - peak) / 24) + rng.normal(size=(len(hours), 2, 2))
        samples.convert(name, {"tas": x}, axis, axis, step="3h")
    files = ["--reference=observed.npy", "--historical=model.npy", "--output=y.npy"]
    call("debias", *files, "--transform=none")
    bias = (np.load("y.npy") - np.load("observed.npy")).reshape(20, 8, -1).mean((0, 2))
    assert abs(bias).max() < 1e-3
