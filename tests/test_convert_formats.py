"""Files as producers really write them: each gives the right numbers, or a message."""

import json
import shutil
from pathlib import Path

import eccodes
import numpy as np
import pytest
import rasterio
import xarray as xr
from launch import call

DAYS = "days since 1990-01-01"


def convert(words, status=0):
    return call("convert", *words.split(), status=status)


def series(values, times=None, units="K", name="v", dtype="f4", lat=(40, 41, 42), lon=(5, 6), **at):
    """A field that is flat at each time. `clock` holds the time's attributes."""
    clock = {"units": DAYS} | at.pop("clock", {})
    x = np.broadcast_to(np.reshape(values, (-1, 1, 1)), (len(values), len(lat), len(lon)))
    coords = {"time": ("time", np.arange(len(x)) if times is None else times, clock)}
    coords |= {"lat": np.array(lat, float), "lon": np.array(lon, float)}
    return xr.Dataset({name: (list(coords), x.astype(dtype), at | {"units": units})}, coords)


def converted(*datasets, options="", status=0):
    for index, dataset in enumerate(datasets):
        Path(f"{index}.nc").unlink(missing_ok=True)  # an earlier call may still have it open
        dataset.to_netcdf(f"{index}.nc")
    files = " ".join(f"{index}.nc" for index in range(len(datasets)))
    printed = convert(f"{files} --variables v --output x.npy {options}", status)
    return printed.err if status else np.load("x.npy")[:, 0, 0, 0].tolist()


def dates():
    return json.loads(Path("x.about.json").read_text())["times"]


HALVES = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0}


@pytest.mark.parametrize(
    ("stored", "attrs", "options", "expected"),
    [
        ([4, 90], HALVES | {"valid_max": np.int16(80)}, "", [12, np.nan]),
        ([4, 90], HALVES | {"valid_range": np.float32([13, 60])}, "", [np.nan, 55]),
        ([12, 4], HALVES, "--missing 12", [np.nan, 12]),
        ([5, 4], HALVES, "--missing 12.5", [np.nan, 12]),
        ([-32767, 4], HALVES, "", [np.nan, 12]),
        (
            [-7, -2],
            {"dtype": "i2", "_Unsigned": "true", "valid_max": np.int16(-6)},
            "",
            [65529, np.nan],
        ),
        ([1e20, 3], {"missing_value": 1e20}, "", [np.nan, 3]),
        ([-20, 0], HALVES | {"add_offset": 9.9}, "", [0, 9.9]),
        ([-1e-10, -1], {"units": "kg m-2 s-1", "standard_name": "precipitation_flux"}, "", [0, -1]),
    ],
)
def test_masks_are_of_the_stored_numbers(stored, attrs, options, expected):
    np.testing.assert_allclose(converted(series(stored, **attrs), options=options), expected, 1e-6)


def test_files_join_across_units_rounding_longitudes_and_an_equal_overlap():
    first = series([1, 2], units="hPa", lat=(0.1, 0.2), lon=(350, 355))
    second = series([200, 300], [1.5, 2.5], "Pa", lat=np.float32([0.1, 0.2]), lon=(-10, -5))
    assert converted(first, second.transpose("lon", "time", "lat")) == [1, 2, 3]
    assert dates() == ["1990-01-01", "1990-01-02", "1990-01-03"]


def curved(shift):
    data = series([1], [shift]).rename(lat="j", lon="i").drop_vars(["j", "i"])
    return data.assign_coords(lat=(("j", "i"), np.arange(6.0).reshape(3, 2) + shift))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (series([1]), series([1], [1], "m"), "1.nc is in 'm', which does not convert to 'K'"),
        (series([1]), series([2]), "twice, with other values"),
        (series([1]), series([1], [1], lat=(42, 41, 40)), "not on the grid"),
        (curved(0), curved(1), "not on the grid"),
        (series([1]), series([1], [1], clock={"calendar": "noleap"}), "noleap calendar in 1.nc"),
        (series([1] * 3), series([1] * 3, [40, 70, 100]), "steps of 24 h in 0.nc, and 720"),
        (series([1]).expand_dims(lev=[1, 2]), series([1], [1]).expand_dims(lev=[2, 1]), "grid"),
        (series([1]).assign_coords(height=2), series([1], [1]).assign_coords(height=10), "height"),
    ],
)
def test_files_that_disagree_are_refused(first, second, message):
    assert message in converted(first, second, status=2)
    assert not Path("x.npy").exists()


@pytest.mark.parametrize("change", [lambda x: x + 273, lambda x: x * 1000])
def test_units_that_change_unsaid_get_a_warning(rng, change):
    x = rng.exponential(size=60)
    series(x[:30]).to_netcdf("a.nc")
    series(x[30:], np.arange(30, 60)).to_netcdf("b.nc")
    assert not convert("a.nc b.nc --variables v --output x.npy").err
    series(change(x[30:]), np.arange(30, 60)).to_netcdf("b.nc")
    assert "sample 30, where b.nc begins" in convert("a.nc b.nc --variables v --output x.npy").err
    assert "sample 30" in convert("--check x.npy", status=1).out


@pytest.mark.parametrize("dim", ["expver", "member", "step", "soil_layer"])
def test_a_leftover_axis_is_no_third_dimension(dim):
    both = xr.concat([series([1, 2]), series([3, 4])], xr.DataArray([1, 5], dims=dim, name=dim))
    assert f"{dim} is no axis of space" in converted(both, status=2)
    assert converted(both, options=f"--select {dim}=5") == [3, 4]


def test_points_are_no_grid():
    points = series([1]).expand_dims(level=[1, 2]).stack(cell=["lat", "lon"]).reset_index("cell")
    assert "cell is a list of points" in converted(points, status=2)


@pytest.mark.parametrize(
    ("times", "clock", "expected"),
    [
        ([19991231, 20000101], {"units": "day as %Y%m%d.%f"}, ["1999-12-31", "2000-01-01"]),
        ([11.5, 12.5], {"units": "months since 1990-01-01"}, ["1990-12", "1991-01"]),
        ([0, 1], {"units": "months since 1990-01-31"}, ["1990-01", "1990-02"]),
        ([199012, 199101], {"units": "month as %Y%m.%f"}, ["1990-12", "1991-01"]),
        (
            [0, 864 * 10**11],
            {"units": "nanoseconds since 1990-01-01"},
            ["1990-01-01", "1990-01-02"],
        ),
        (["1990-01-02", "1990-01-01"], {"units": ""}, ["1990-01-01", "1990-01-02"]),
        ([0, 1], {"units": "days since 2400-02-28"}, ["2400-02-28", "2400-02-29"]),
        ([58, 59], {"calendar": "360_day"}, ["1990-02-29", "1990-02-30"]),
        (np.float32([1, 2]) / 24, {}, ["1990-01-01T01:00:00", "1990-01-01T02:00:00"]),
    ],
)
def test_clocks(times, clock, expected):
    converted(series([1, 2], times, clock=clock))
    assert dates() == expected


def test_dates_in_text_in_bounds_and_on_a_calendar_of_another_name():
    wrf = (
        series([1, 2])
        .drop_vars("time")
        .assign(Times=("time", [b"1990-01-01_00:00:00", b"1990-01-02_00:00:00"]))
    )
    converted(wrf)
    assert dates() == ["1990-01-01", "1990-01-02"]
    ends = series([1, 2], [31, 59], clock={"bounds": "edges"})
    converted(ends.assign(edges=(("time", "two"), [[0, 31], [31, 59]])))
    assert dates() == ["1990-01", "1990-02"]
    odd = series([1, 2], [58, 59], clock={"calendar": "thirty"})
    assert "--assume-calendar" in converted(odd, status=2)
    converted(odd, options="--assume-calendar 360_day")
    assert dates()[1] == "1990-02-30"


def test_the_way_back_says_nothing_that_a_finer_grid_makes_false():
    data = series([1], lat=(-90, -86), lon=(179, -179), cell_measures="area: a", grid_mapping="crs")
    data["a"] = (("lat", "lon"), np.ones((2, 2)))
    data["crs"] = (
        (),
        0,
        {"grid_mapping_name": "latitude_longitude", "GeoTransform": "0 2 0 0 0 4"},
    )
    converted(data, options="--scale 2")
    np.save("y.npy", np.ones((1, 1, 4, 4)))
    convert("y.npy --like x.npy --output y.nc")
    fine = xr.load_dataset("y.nc")
    assert fine.lat.values.tolist() == [-89.5, -88.5, -87, -85]
    assert (fine.lon.values % 360).tolist() == [178.5, 179.5, 180.5, 181.5]
    assert fine.v.attrs == {"grid_mapping": "crs"} and "a" not in fine.variables
    assert "GeoTransform" not in fine.crs.attrs and fine.v.encoding["zlib"]


def test_grib_is_read_at_the_times_that_it_is_valid(rng):
    x = 280 + rng.standard_normal((2, 31, 16))
    with Path("forecast").open("wb") as file:
        for step, values in zip((6, 12), x, strict=True):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            keys = {"dataDate": 20200101, "dataTime": 1200, "step": step, "bitsPerValue": 24}
            for key, value in keys.items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, values.ravel())
            eccodes.codes_write(message, file)
    convert("forecast --variables t --output x.npy")
    np.testing.assert_allclose(np.load("x.npy")[:, 0], x, atol=1e-3)
    assert dates() == ["2020-01-01T18:00:00", "2020-01-02T00:00:00"]
    assert not list(Path().glob("*.idx"))


def test_a_gans_bands_go_back_onto_the_geotiffs_map(rng):
    x = rng.integers(1, 999, (2, 8, 12), np.uint16)
    x[:, 0, 0] = 0
    place = {"crs": "EPSG:32630", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 44e5)}
    with rasterio.open("a.tif", "w", "GTiff", 12, 8, 2, dtype="uint16", nodata=0, **place) as file:
        file.write(x)
    convert("a.tif --variables bands --output x.npy")
    np.testing.assert_array_equal(np.load("x.npy")[0], np.where(x, x, np.nan))
    np.save("b.npy", rng.random((2, 3, 8, 8)) * 999)
    sensors = {"a": {"train_data": "x.npy", "bands": ["red", "nir"]}}
    sensors["b"] = {"train_data": "b.npy", "bands": ["blue", "red", "nir"]}
    call("train_gan", sensors=sensors, steps=1, widths=[4])
    call("train_gan", "predict", input="x.npy", source="a", target="b", output="y.npy")
    convert("y.npy --like x.npy --output y.tif")
    with rasterio.open("y.tif") as file:
        assert (file.crs, file.transform) == tuple(place.values())
        assert file.descriptions == ("blue", "red", "nir") and "checkpoint" in file.tags()
        np.testing.assert_array_equal(file.read(), np.load("y.npy")[0])


# Preparing a study


def globe(values, units, name="v"):
    lat = np.linspace(87.5, -87.5, 36)
    data = series([0, 0], [0.5, 1.5], units, name, lat=lat, lon=np.arange(2.5, 360, 5))
    return data.copy(data={name: np.broadcast_to(values, data[name].shape)})


def test_onto_conserves_fluxes_interpolates_the_rest_and_shares_the_dates(rng):
    rain = globe(rng.exponential(size=(2, 36, 72)) / 86400, "kg m-2 s-1")
    rain.to_netcdf("rain.nc")
    wave = globe(273.15 + rain.lat.values[:, None] + np.sin(np.radians(rain.lon.values)), "K", "t")
    wave.to_netcdf("t.nc")
    target = series([0, 0], [1, 2], lat=np.arange(-84, 90, 12), lon=np.arange(-174, 180, 12))
    target.to_netcdf("obs.nc")
    both = "rain.nc t.nc --variables v t --onto obs.nc --to-units v=mm/day t=degC"
    convert(f"{both} --output x.npy")
    ((v, t),) = np.load("x.npy")
    assert dates() == ["1990-01-02"]
    true = np.average(rain.v[1].mean("lon"), weights=np.cos(np.radians(rain.lat))) * 86400
    assert np.average(v.mean(1), weights=np.cos(np.radians(target.lat))) == pytest.approx(
        true, 1e-3
    )
    expected = target.lat.values[:, None] + np.sin(np.radians(target.lon.values))
    np.testing.assert_allclose(t, expected, atol=1e-3)

    convert(f"{both} --region -30 20 -20 20 --coarsen 2 --own-dates --output part.npy")
    part = np.load("part.npy")
    assert part.shape == (2, 2, 2, 2)
    np.testing.assert_allclose(
        part[1, 1], np.add.outer([-18, 6], np.sin(np.radians([-12, 12]))), atol=1e-3
    )


def test_a_region_may_cross_the_seam_and_coarsening_takes_block_means(rng):
    x = rng.random((2, 36, 72))
    converted(globe(x, "K"), options="--region 0 10 -10 10 --coarsen 2")
    blocks = x[:, 16:18][..., [70, 71, 0, 1]].reshape(2, 2, 2, 2).mean(3)
    blocks = np.average(blocks, 1, np.cos(np.radians([7.5, 2.5])))
    np.testing.assert_allclose(np.load("x.npy")[:, 0, 0], blocks, 1e-6)


def test_the_calendar_neighbours_and_windows_know_of_gaps():
    days = [0, 1, 2, 180, 181]
    converted(
        series(days, days, clock={"calendar": "360_day"}), options="--calendar --neighbours 1"
    )
    assert np.load("x.npy")[:, 1:, 0, 0].T.tolist() == [[0, 0, 1, 180, 180], [1, 2, 2, 181, 181]]
    angles = np.radians(np.add(days, 0.5))
    np.testing.assert_allclose(np.load("x.calendar.npy").T, [np.sin(angles), np.cos(angles)], 1e-5)
    assert call("train_score", train_data="x.npy", markov_order=1, widths=[4], steps=1)
    assert (
        "no file with 5"
        in call("train_score", train_data="x.npy", markov_order=2, run_dir="b", status=2).err
    )
    assert "gaps in time" in call("train_score", "predict", input="x.npy", status=2).err

    convert("x.npy --dates 1999-07-02/365D --calendar --drift 2000 2002 --output years.npy")
    np.testing.assert_allclose(
        np.load("years.npy")[:, 2], [2000, 2000.5, 2001.5, 2002, 2002], atol=0.01
    )
    convert("x.npy --dates 2000-01-01T06/3h --calendar --output hours.npy")
    np.testing.assert_allclose(np.load("hours.npy")[::2], [[1, 0], [0, -1], [-1, 0]], atol=1e-6)


STATIONS = """station,lon,lat,date,v
A,5.1,40.2,1990-01-01,1.5
B,4.9,39.9,1990-01-01,2.5
C,6.2,42.4,1990-01-01,
C,6.2,42.4,1990-01-02,7
D,9,41,1990-01-02,9
"""


@pytest.mark.parametrize(
    "saved",
    [STATIONS, "\ufeff" + STATIONS.replace("\n", "\r\n\r\n"), STATIONS.replace(",", ";").upper()],
)
def test_stations_become_sparse_observations(saved):
    series([0, 0]).to_netcdf("grid.nc")
    Path("s.csv").write_bytes(saved.encode())
    assert "1 of v's 4 points" in convert("s.csv --variables v --onto grid.nc --output x.npy").err
    expected = np.full((2, 1, 3, 2), np.nan)
    expected[0, 0, 0, 0] = 2
    expected[1, 0, 2, 1] = 7
    np.testing.assert_array_equal(np.load("x.npy"), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1990-01-02,7", "02/01/1990,7", "line 5: date is '02/01/1990'"),
        ("1.5", '"1,5"', "line 2: v is '1,5'"),
        ("B,4.9,39.9", "B,5.1,40.2", "only one report"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(old, new, message):
    series([0, 0]).to_netcdf("grid.nc")
    Path("s.csv").write_text(STATIONS.replace(old, new))
    assert message in convert("s.csv --variables v --onto grid.nc --output x.npy", 2).err


# Wherever two files meet


def pair(name, first="a", second="b", **changes):
    a = series([1, 2, 3], name=first, **changes)
    a.merge(series([3, 1, 2], name=second, **changes)).to_netcdf(f"{name}.nc")
    convert(f"{name}.nc --variables {first} {second} --output {name}.npy")


UNLIKE = {
    "units": ({"units": "degC"}, "in K and in degC"),
    "swapped": ({"first": "b", "second": "a"}, "['a', 'b'] and ['b', 'a']"),
    "flipped": ({"lat": (42, 41, 40)}, "latitude runs"),
    "shifted": ({"lon": (5.5, 6.5)}, "longitude runs"),
    "dates": ({"times": [1, 2, 3]}, "1990-01-01 and 1990-01-02"),
    "step": ({"times": [0, 30, 60]}, "24 and 720 hours"),
}
TINY = {"widths": [4], "steps": 1, "train_data": "x.npy", "train_input": "x.npy"}
DEBIASING = ["--reference=x.npy", "--historical=y.npy", "--transform=none", "--output=z.npy"]
MEETINGS = {
    "evaluate": lambda **k: call("evaluate", "--truth", "x.npy", "--pred", "y.npy", **k),
    "debias": lambda **k: call("debias", *DEBIASING, **k),
    "pairs": lambda **k: call(
        "train_fields", **TINY | {"train_input": "y.npy", "run_dir": "b"}, **k
    ),
    "predict": lambda **k: call("train_fields", "predict", input="y.npy", **k),
}
MATTERS = {
    "evaluate": ["units", "swapped", "flipped", "shifted", "dates"],
    "debias": ["units", "swapped", "flipped", "shifted", "step"],
    "pairs": ["flipped", "shifted", "dates"],
    "predict": ["units", "swapped", "flipped"],
}


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.slow
def test_files_that_do_not_belong_together_are_refused_where_they_meet(meeting):
    pair("x")
    call("train_fields", **TINY)
    for kind in MATTERS[meeting]:
        changes, message = UNLIKE[kind]
        pair("y", **changes)
        assert message in MEETINGS[meeting](status=2).err, kind
    pair("y", "first", "second", units="deg K", times=[0.5, 1.5, 2.5])
    MEETINGS[meeting]()


def test_a_description_that_is_stale_or_absent_is_no_obstacle():
    pair("x")
    pair("y", units="degC")
    np.save("y.npy", np.load("y.npy") + 1)
    assert "so that is ignored" in MEETINGS["evaluate"]().out
    shutil.move("y.about.json", "elsewhere")
    assert "warning" not in MEETINGS["evaluate"]().out


def test_a_prediction_has_the_targets_variables_and_the_inputs_dates():
    pair("x")
    series([1, 2, 4], units="mm", name="rain").to_netcdf("rain.nc")
    convert("rain.nc --variables rain --output rain.npy")
    call("train_fields", **TINY | {"train_data": "rain.npy"})
    pair("future", times=[36500, 36501, 36502])
    call("train_fields", "predict", input="future.npy", members=2, output="y.npy")
    assert "dates" in convert("y.npy --like x.npy --output y.nc", 2).err
    convert("y.npy --like future.npy --output y.nc")
    y = xr.load_dataset("y.nc")
    assert list(y) == ["rain"] and y.rain.units == "mm" and (y.time.dt.year == 2089).all()
    assert "train_fields.py predict" in y.history and y.checkpoint == "runs/fields/checkpoint.pt"
    np.testing.assert_array_equal(y.rain, np.load("y.npy")[:, :, 0])
