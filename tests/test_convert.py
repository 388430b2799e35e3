import os
import tracemalloc
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from launch import SHARED, call

RAW = SHARED / "raw"
needs_raw = pytest.mark.skipif(not RAW.exists(), reason="needs the real data")


def convert(*words, status=0):
    return call("convert", *words, status=status)


@pytest.fixture
def weather(rng):
    """Ten days of u on two levels, stored in an odd order; t on one level; and a static z."""
    coords = {
        "time": xr.date_range("2001-01-27", periods=10),
        "lat": ("lat", [50.0, 48, 46], {"units": "degrees_north"}),
        "lon": ("lon", [356.0, 358, 0, 2], {"units": "degrees_east"}),
        "level": [500, 850],
        "height": [2.0],
    }
    variables = {
        "u": (("lon", "level", "time", "lat"), rng.normal(size=(4, 2, 10, 3)), {"units": "m s-1"}),
        "t": (("time", "height", "lon", "lat"), rng.normal(280, 5, (10, 1, 4, 3)), {"units": "K"}),
        "z": (("lat", "lon"), rng.random((3, 4))),
    }
    return xr.Dataset(variables, coords)


def stacked(weather):
    u = weather.u.values.transpose(2, 1, 3, 0)
    t = weather.t.values.transpose(0, 1, 3, 2)
    return np.concatenate([u, t, np.broadcast_to(weather.z.values, t.shape)], axis=1)


ALL = ["--variables", "u", "t", "z", "--grid", "lat", "lon"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_variables_and_times_come_from_any_files_in_any_order(weather):
    weather[["u", "z"]].isel(time=slice(6, None)).to_netcdf("a.nc", format="NETCDF3_CLASSIC")
    weather[["u", "z"]].isel(time=slice(6)).to_netcdf("b.nc")
    weather[["t"]].to_zarr("c.zarr")
    printed = convert("a.nc", "b.nc", "c.zarr", *ALL, "--output", "x.npy")
    np.testing.assert_allclose(np.load("x.npy"), stacked(weather), rtol=1e-6)
    assert "u from 0, t from 2, z from 3" in printed.out and "gaps" not in printed.err
    convert("a.nc", "b.nc", "--variables", "u", "--output", "box.npy")
    np.testing.assert_array_equal(np.load("box.npy")[:, 0], np.load("x.npy")[:, :2])
    assert "u  (lon 4, level 2, time 4, lat 3)  m s-1" in convert("a.nc", "c.zarr").out


def test_packing_and_fill_values(weather):
    weather.t[3, 0, 1, 2] = np.nan
    weather.u[0, 0, 0, 0] = netCDF4.default_fillvals["f8"]
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -999}
    weather.to_netcdf("a.nc", encoding={"t": packed})
    convert("a.nc", *ALL, "--output", "x.npy")
    expected = stacked(weather)
    expected[0, 0, 0, 0] = np.nan
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=0.0051)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_splits_include_their_ends_and_gaps_are_named(weather, calendar):
    weather = weather.assign_coords(time=xr.date_range("2001-01-27", periods=10, calendar=calendar))
    weather.drop_isel(time=7).to_netcdf("a.nc")
    splits = ["--split", "train=/2001-01", "--split", "valid=2001-02-02/2001-02-05"]
    warned = convert("a.nc", *ALL, "--output", "data", *splits).err
    np.testing.assert_allclose(np.load("data/train.npy"), stacked(weather)[:5], rtol=1e-6)
    np.testing.assert_allclose(np.load("data/valid.npy"), stacked(weather)[[6, 8, 9]], rtol=1e-6)
    assert "1 gaps in time, the first from 2001-02-02" in warned


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_prediction_goes_back_with_refined_coordinates(weather, rng, calendar):
    weather = weather.assign_coords(time=xr.date_range("2001-01-27", periods=10, calendar=calendar))
    weather.to_netcdf("a.nc")
    convert("a.nc", *ALL, "--output", "x.npy")
    np.save("y.npy", y := rng.random((5, 19, 4, 6, 8), np.float32))
    convert("y.npy", "--like", "x.npy", "--output", "y.nc")
    fine = xr.load_dataset("y.nc")
    assert fine.u.dims == ("member", "time", "level", "lat", "lon") and fine.t.units == "K"
    np.testing.assert_array_equal(fine.u, y[:, :, :2])
    np.testing.assert_array_equal(fine.z, y[:, :, 3])
    np.testing.assert_allclose(fine.lat, np.arange(50.5, 45, -1))
    np.testing.assert_allclose(fine.lon % 360, np.arange(355.5, 363) % 360)
    assert fine.time.dt.hour.values.tolist() == [0, 12] * 9 + [0]
    assert (fine.time[::2].values == weather.time.values).all() and fine.Conventions == "CF-1.8"

    assert "exists" in convert("y.npy", "--like", "x.npy", "--output", "a.nc", status=2).err
    np.save("odd.npy", y[..., :7])
    assert (
        "no refinement" in convert("odd.npy", "--like", "x.npy", "--output", "z.nc", status=2).err
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.nc --variables w", "no file has the variable 'w'"),
        ("a.nc late.nc --variables t", "twice"),
        ("a.nc shifted.nc --variables t", "not on the grid of the first"),
        ("late.nc u.nc --variables t u --grid lat lon", "they differ"),
        ("a.nc --variables t --grid lat x", "name 2 or 3 with --grid"),
        ("a.nc --variables t --split train=1990/1991", "selects nothing"),
        ("a.nc --variables t --split train=soon/later", "the data is 2001-01-27"),
        ("text.nc --variables t", "cannot read text.nc"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(weather, words, message):
    weather.to_netcdf("a.nc")
    weather[["u"]].to_netcdf("u.nc")
    (weather[["t"]] + 1).isel(time=[9]).to_netcdf("late.nc")
    later = weather.time + np.timedelta64(10, "D")
    weather.assign_coords(lat=weather.lat + 1, time=later).to_netcdf("shifted.nc")
    Path("text.nc").write_text("1,2,3")
    before = os.listdir()
    assert message in convert(*words.split(), "--output", "x.npy", status=2).err
    assert os.listdir() == before


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file():
    peaks = []
    for count in (8, 40, 200):  # the first only imports
        x = np.ones((count, 256, 256), np.float32)
        xr.Dataset({"x": (("time", "y", "z"), x)}).to_netcdf("a.nc")
        tracemalloc.start()
        convert("a.nc", "--variables", "x", "--output", "x.npy")
        convert("x.npy", "--like", "x.npy", "--output", f"{count}.nc")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1] and (xr.load_dataset("200.nc").x == 1).all()


def test_check_finds_the_usual_mistakes(rng):
    x = rng.normal(280, 5, (12, 3, 24, 24)).astype(np.float32)
    np.save("good.npy", x)
    np.save("last.npy", np.moveaxis(x, 1, -1))
    np.save("year_1.npy", x[:, 0])
    x[0, 1, 0, 0], x[1, 2, :5] = 9.97e36, 0
    np.save("filled.npy", x)
    assert "nothing looks wrong" in convert("--check", "good.npy").out
    assert "channels-last" in convert("--check", "last.npy", status=1).out
    assert "steps in time" in convert("--check", "year_*.npy", status=1).out
    found = convert("--check", "filled.npy", status=1).out
    assert "channel 1 holds 9.97e+36" in found and "channel 2 holds 0," in found


@needs_raw
@pytest.mark.parametrize("name", ["precip_mrms", "sat_goes16_abi", "weather_era5_atlantic"])
def test_check_passes_real_data(name):
    assert "nothing looks wrong" in convert("--check", SHARED / name / "valid.npy").out


def stored(path, name):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        return file[name][...]


@needs_raw
def test_the_radar_file():
    path, name = RAW / "RAD_NL25_RAP_5min_201008260400.h5", "image1/image_data"
    assert name in convert(path).out
    convert(path, "--variables", name, "--scale", 0.01, "--missing", 65535, "--output", "x.npy")
    raw = stored(path, name)[None, None]
    np.testing.assert_allclose(np.load("x.npy"), np.where(raw == 65535, np.nan, raw / 100), 1e-6)
    convert("x.npy", "--like", "x.npy", "--output", "x.nc")
    assert xr.load_dataset("x.nc").image1_image_data.shape == (1, 765, 700)


TINY = {"widths": [8], "steps": 3, "crop": 32, "batch_size": 2}


@needs_raw
def test_sea_temperature_keeps_its_land_through_training_and_predict():
    convert(RAW / "reduced.nc", "--variables", "sst", "--output", "sst.npy")
    raw = stored(RAW / "reduced.nc", "sst")
    np.testing.assert_allclose(np.load("sst.npy"), np.where(raw == -999, np.nan, raw / 100), 1e-6)
    call("train_consistency", train_data="sst.npy", periodic=[False, True], **TINY)
    call("train_consistency", "predict", output="drawn.npy", length=1)
    convert("drawn.npy", "--like", "sst.npy", "--output", "drawn.nc")
    drawn = xr.load_dataset("drawn.nc").sst
    np.testing.assert_array_equal(drawn.isnull(), raw[0] == -999)
    assert drawn.units == "degree_C" and str(drawn.time.values[0]).startswith("1981-12-31")


@needs_raw
def test_stage_iv_goes_to_a_downscaled_netcdf():
    path, name = RAW / "test_stageiv_xyt.nc", "Total_precipitation_surface_1_Hour_Accumulation"
    splits = ["--split", "train=/2018-09-14T13", "--split", "valid=2018-09-14T14/"]
    convert(path, "--variables", name, "--output", "rain", *splits)
    joined = np.concatenate([np.load(f"rain/{split}.npy") for split in ("train", "valid")])
    np.testing.assert_array_equal(joined[:, 0], stored(path, name))
    call("train_consistency", train_data="rain/train.npy", transform="log", **TINY)
    call(
        "train_consistency", "predict", input="rain/valid.npy", factor=2, members=2, output="y.npy"
    )
    convert("y.npy", "--like", "rain/valid.npy", "--output", "fine.nc")
    fine, coarse = xr.load_dataset("fine.nc")[name], xr.load_dataset(path)[name][-4:]
    assert fine.shape == (2, 4, 236, 174) and fine.units == "kg m^-2"
    means = fine.coarsen(y=2, x=2).mean()
    np.testing.assert_allclose(means[1], coarse, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(means.lat, coarse.lat, atol=1e-3)
    np.testing.assert_allclose(means.lon, coarse.lon, atol=1e-3)
    np.testing.assert_array_equal(means.time, coarse.time)
