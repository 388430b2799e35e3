"""Files that are easy to read wrongly give the right value, or a refusal that names the cause."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import eccodes
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from launch import ENVIRONMENT, ROOT, call

import common
from tools.conversion import clocks

LAMBERT = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": [30.0, 55.0]}
LAMBERT |= {"longitude_of_central_meridian": 10.0, "latitude_of_projection_origin": 45.0}


def save(name, x, start="2001", step="1D", lat=None, lon=None, variable="v", **attrs):
    x = np.asarray(x, float)
    coords = {"time": xr.date_range(start, periods=len(x), freq=step)}
    coords["lat"] = np.arange(x.shape[1]) * 0.01 if lat is None else lat
    coords["lon"] = np.arange(x.shape[2]) * 0.01 if lon is None else lon
    xr.DataArray(x, coords, name=variable, attrs=attrs).to_netcdf(name)


def convert(*words, output="x.npy", status=0):
    names = [] if "--variables" in words else ["--variables", "v"]
    error = call("convert", *words, *names, "--output", output, status=status).err
    return error if status else np.load(output)


def export(output, status=0):
    return call("convert", "x.npy", "--like", "x.npy", "--output", output, status=status).err


@pytest.mark.parametrize("how", [["--coarsen", 2], ["--onto", "grid.nc"]])
def test_directions_and_classes_are_not_averaged_as_numbers(how):
    save("grid.nc", np.zeros((1, 2, 2)), lat=[0.005, 0.025], lon=[0.005, 0.025])
    save("a.nc", np.tile([355, 15], (1, 4, 2)), units="degree", standard_name="wind_from_direction")
    np.testing.assert_allclose(convert("a.nc", *how), 5, atol=1e-3)
    save("b.nc", np.tile([[1, 7], [7, 7]], (1, 2, 2)), flag_values=[1, 7])
    assert (convert("b.nc", *how) == 7).all()


def test_terrain_is_no_rain():
    save("grid.nc", np.zeros((1, 2, 2)))
    save("a.nc", np.ones((1, 4, 4)), long_name="terrain height", units="m")
    words = ["a.nc", "--variables", "v", "--onto", "grid.nc", "--output", "x.npy"]
    assert "bilinearly" in call("convert", *words).out


def test_a_running_total_is_refused_and_hourly_amounts_are_not(rng):
    amounts = rng.random((48, 4, 4))
    save("a.nc", amounts, step="1h", GRIB_stepType="accum")
    np.testing.assert_allclose(convert("a.nc")[:, 0], amounts, rtol=1e-6)
    save("b.nc", amounts.reshape(2, 24, 4, 4).cumsum(1).reshape(48, 4, 4), GRIB_stepType="accum")
    assert "accumulates" in convert("b.nc", status=2)
    assert convert("b.nc", "--totals").max() > 10


def test_rows_on_the_poles_keep_their_values():
    globe = {"lat": np.linspace(90, -90, 7), "lon": np.arange(12) * 30.0}
    save("a.nc", np.ones((1, 7, 12)), **globe, units="mm/day")
    save("grid.nc", np.ones((1, 19, 24)), lat=np.linspace(90, -90, 19), lon=np.arange(24) * 15.0)
    np.testing.assert_allclose(convert("a.nc", "--onto", "grid.nc"), 1, rtol=1e-5)


@pytest.mark.parametrize("marker", [-9999, -99.9, 9999, 1e20])
def test_an_undeclared_marker_is_refused_in_grids_and_among_gauges(rng, marker):
    x = rng.random((2, 4, 4))
    x[0, 0, 0] = marker
    save("a.nc", x)
    assert "--missing" in convert("a.nc", "--coarsen", 2, status=2)
    assert convert("a.nc", "--coarsen", 2, f"--missing={marker}").max() < 1
    Path("s.csv").write_text(f"lon,lat,date,v\n0,0,2001-01-01,{marker}\n0.001,0,2001-01-01,2\n")
    assert "--missing" in convert("s.csv", "--onto", "a.nc", status=2)


@pytest.mark.filterwarnings("ignore")
def test_zarrs_default_fill_leaves_zeros_alone():
    import zarr

    group = zarr.open_group("a.zarr", zarr_format=2)
    array = group.create_array("v", shape=(2, 2), dtype="f4", fill_value=0)
    array[:] = [[0, 1], [2, 0]]
    array.attrs["_ARRAY_DIMENSIONS"] = ["y", "x"]
    assert convert("a.zarr").ravel().tolist() == [0, 1, 2, 0]


def geotiff(transform, **options):
    with rasterio.open("a.tif", "w", "GTiff", 4, 2, 2, "EPSG:32630", transform, "uint16") as file:
        file.write(np.full((2, 2, 4), 3000, "u2"))
        for key, value in options.items():
            setattr(file, key, value)
    return convert("a.tif", "--variables", "bands")


def test_each_band_has_its_own_packing():
    x = geotiff(rasterio.Affine(30, 0, 0, 0, -30, 0), scales=(1e-4, 1e-2), offsets=(0, -1))
    np.testing.assert_allclose(x[0, :, 0, 0], [0.3, 29])
    export("b.nc")
    np.testing.assert_allclose(xr.load_dataset("b.nc")["bands"][0, :, 0, 0], [0.3, 29])


def test_a_turned_scene_keeps_the_place_of_each_cell():
    transform = rasterio.Affine(24, 18, 4e5, 18, -24, 45e5)
    geotiff(transform)
    export("b.nc")
    back = xr.load_dataset("b.nc")
    assert (back["xc"][1, 3], back["yc"][1, 3]) == pytest.approx(transform * (3.5, 1.5))


def projected(mapping, units, names="yx", reference="crs"):
    prefix = "grid_l" if "degree" in units else ""
    standard = (
        ["grid_latitude", "grid_longitude"]
        if prefix
        else [f"projection_{a}_coordinate" for a in "yx"]
    )
    scale = 1e-4 if units == "rad" else 1
    coords = {
        a: (a, scale * (1.0 + np.arange(4)), {"units": units, "standard_name": s})
        for a, s in zip(names, standard, strict=True)
    }
    field = (list(names), np.ones((4, 4)), {"grid_mapping": reference})
    xr.Dataset({"v": field, "crs": ((), 0, mapping)}, coords).to_netcdf("a.nc")
    convert("a.nc")


GEOSTATIONARY = {"grid_mapping_name": "geostationary", "perspective_point_height": 3.5e7}
GEOSTATIONARY |= {"longitude_of_projection_origin": -75.0, "sweep_angle_axis": "x"}


@pytest.mark.parametrize(
    ("mapping", "units", "metres"), [(LAMBERT, "km", 1000), (GEOSTATIONARY, "rad", 3500)]
)
def test_the_axes_units_become_the_geotiffs(mapping, units, metres):
    projected(mapping, units, reference="crs: x y")
    export("b.tif")
    with rasterio.open("b.tif") as file:
        assert file.crs.is_projected and file.xy(0, 0) == pytest.approx((metres, metres))


def test_a_projection_that_a_geotiff_cannot_hold_is_refused_and_leaves_no_file():
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    projected(
        {"grid_mapping_name": "rotated_latitude_longitude"} | pole, "degrees", ("rlat", "rlon")
    )
    before = sorted(os.listdir())
    assert "write .nc" in export("b.tif", status=2) and sorted(os.listdir()) == before


def times_of(name="x.npy"):
    return common.read_description(name)["times"]


def test_dates_are_found_beside_a_counter_after_their_bounds_and_on_scan_lines():
    clock = {"units": "days since 2001-01-01", "calendar": "360_day"}
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, size in {"time_counter": 2, "ends": 2, "y": 3, "x": 3}.items():
            file.createDimension(name, size)
        file.createVariable("ends_of", "f8", ("time_counter", "ends"))[:] = [[0, 30], [30, 60]]
        file["ends_of"].setncatts(clock)
        file.createVariable("time_counter", "f8", ("time_counter",))[:] = 0
        file["time_counter"].axis = "T"
        file.createVariable("centred", "f8", ("time_counter",))[:] = [15, 45]
        file["centred"].setncatts(clock | {"bounds": "ends_of"})
        file.createVariable("v", "f4", ("time_counter", "y", "x"))[:] = 1
    assert len(convert("a.nc")) == 2 and times_of() == ["2001-01", "2001-02"]
    lines = {"scan_time": ("y", xr.date_range("2001-05-06T07", periods=3, freq="1s"))}
    xr.DataArray(np.ones((3, 4)), lines, ("y", "x"), name="v").to_netcdf("b.nc")
    assert convert("b.nc").shape == (1, 1, 3, 4) and times_of() == ["2001-05-06T07:00:00"]


def test_gaps_count_between_files_and_a_split_may_have_two_periods():
    save("a.nc", np.ones((12, 2, 2)))
    spans = {"p1": "/2001-01-03", "p2": "2001-01-04/2001-01-06", "p3": "2001-01-09/"}
    splits = [f"--split={name}={span}" for name, span in spans.items()]
    splits += ["--split=both=/2001-01-03", "--split=both=2001-01-09/"]
    call("convert", "a.nc", "--variables", "v", *splits, "--output", ".")
    assert common.Fields("x", {"path": "p?.npy"}, 2).description["gaps"] == [6]
    assert len(times_of("both.npy")) == 7


def test_unlike_quantities_do_not_convert_and_a_month_has_its_own_length():
    for old, new in (("kg kg-1", "g m-3"), ("s", "Hz")):
        save("a.nc", np.ones((1, 2, 2)), units=old)
        assert "does not convert" in convert("a.nc", "--to-units", f"v={new}", status=2)
    save("a.nc", np.full((3, 2, 2), 28), step="MS", units="mm month-1")
    x = convert("a.nc", "--to-units", "v=mm/day")
    np.testing.assert_allclose(x[:, 0, 0, 0], [28 / 31, 1, 28 / 31], rtol=1e-6)


def test_grib_may_follow_a_bulletins_line():
    import eccodes

    message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    eccodes.codes_set_values(message, np.full(eccodes.codes_get_size(message, "values"), 280.0))
    Path("a.grib2").write_bytes(b"YTXA50 EGRR 010000\r\r\n" + eccodes.codes_get_message(message))
    assert (convert("a.grib2", "--variables", eccodes.codes_get(message, "cfVarName")) == 280).all()


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("lon,lat,date,v,w\n0,0,2001-01-01,1,2\n0,0,2001-01-02,1\n", "line 3"),
        ("lon,lat,date,v\n0,0,2001-01-01,1\n0,0,2001-01-02,1,5\n", "line 3"),
        ("lon,lat,date,v,V\n0,0,2001-01-01,1,2\n", "line 1"),
    ],
)
def test_a_bad_row_of_stations_is_refused_by_its_line(rows, line):
    save("grid.nc", np.ones((1, 2, 2)))
    Path("s.csv").write_text(rows)
    assert line in convert("s.csv", "--onto", "grid.nc", status=2)


@pytest.mark.slow
def test_a_ships_reports_take_no_memory_for_each_pair_of_them(rng):
    save("grid.nc", np.ones((1, 2, 2)), start="1990")
    hours = np.datetime64("2001-01-01T00:00") + 60 * np.arange(3000)
    lines = [f"{0.01 * rng.random():.8f},0,{hour},{at % 7}\n" for at, hour in enumerate(hours)]
    Path("s.csv").write_text("".join(["lon,lat,date,v\n", *lines]))
    convert("grid.nc")  # so that imports do not count
    tracemalloc.start()
    x = convert("s.csv", "--onto", "grid.nc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 2
    np.testing.assert_array_equal(np.nanmax(x, (1, 2, 3)), np.arange(3000) % 7)


def test_a_change_in_the_middle_of_an_array_voids_its_description(rng, capsys):
    save("a.nc", rng.random((30, 64, 64)))
    convert("a.nc")
    shutil.copy("x.npy", "copy.npy")
    shutil.copy("x.about.json", "copy.about.json")
    np.load("x.npy", "r+")[15, 0, 0, 0] = 5
    os.utime("x.npy")
    assert common.read_description("copy.npy") and not common.read_description("x.npy")
    assert "does not fit" in export("b.nc", status=2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("channels", ["v"]),
        ("times", None),
        ("times", ["01/01/2001"] * 2),
        ("step", "1 day"),
        ("sides", [3, 3]),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_by_its_key(key, value):
    save("a.nc", np.ones((2, 2, 2)))
    convert("a.nc")
    side = Path("x.about.json")
    side.write_text(json.dumps(json.loads(side.read_text()) | {key: value}))
    with pytest.raises(common.InputError, match=f"x.about.json: '{key}'"):
        common.read_description("x.npy")


def test_edited_units_are_honoured_and_other_coordinates_are_refused():
    save("a.nc", np.ones((2, 2, 2)), units="K")
    convert("a.nc", output="kelvin.npy")
    convert("a.nc")
    side = Path("x.about.json")
    side.write_text(side.read_text().replace('"units": "K"', '"units": "degC"'))
    assert "in K and in degC" in call("change", "kelvin.npy", "x.npy", status=2).err
    export("b.nc")
    assert xr.load_dataset("b.nc")["v"].units == "degC"
    save("later.nc", np.ones((2, 2, 2)), start="2080")
    convert("later.nc", output="later.npy")
    shutil.copy("later.coords.nc", "x.coords.nc")
    assert "x.coords.nc" in export("c.nc", status=2)


def test_a_mask_that_runs_the_other_way_is_refused():
    save("a.nc", np.ones((2, 2, 2)))
    save("b.nc", np.ones((2, 2, 2)), lat=[0.01, 0])
    convert("a.nc")
    convert("b.nc", output="mask.npy")
    assert "latitude runs" in call("change", "x.npy", "x.npy", "--where", "mask.npy", status=2).err


def debias(observed, past, future, transform):
    for name, x in {"observed": observed, "past": past, "future": future}.items():
        np.save(f"{name}.npy", x)
    files = ["--reference", "observed.npy", "--historical", "past.npy", "--input", "future.npy"]
    call("debias", *files, "--transform", transform, "--output", "out.npy")
    return np.load("out.npy")


def test_bias_correction_keeps_limits_the_change_of_mean_rain_and_a_storm_in_bounds(rng):
    shape = (900, 1, 2, 2)
    cloud = [(mean + 0.3 * rng.standard_normal(shape)).clip(0, 1) for mean in (0.7, 0.4, 0.6)]
    x = debias(*cloud, "none")
    assert x.min() >= 0 and x.max() == 1

    def rain(wet, scale):
        return (rng.random(shape) < wet) * rng.gamma(0.7, scale, shape)

    observed, past, future = rain(0.3, 10), rain(0.9, 2), rain(0.7, 2.3)
    change = debias(observed, past, future, "log").mean(0) / debias(
        observed, past, past, "log"
    ).mean(0)
    np.testing.assert_allclose(change, future.mean(0) / past.mean(0), rtol=0.005)
    past, future = rain(0.1, 0.3), rain(0.1, 0.3)
    future[5] = 40
    assert debias(observed, past, future, "log").max() < 4 * observed.max()


def test_bias_correction_keeps_the_minimum_below_the_maximum(rng):
    for name, span in {"observed": 2, "model": 8}.items():
        mean, half = 4 * rng.standard_normal((120, 2, 2)), span * rng.random((120, 2, 2))
        save(f"{name}_min.nc", mean - half, variable="tasmin")
        save(f"{name}_max.nc", mean + half, variable="tasmax")
        convert(
            f"{name}_min.nc",
            f"{name}_max.nc",
            "--variables",
            "tasmin",
            "tasmax",
            output=f"{name}.npy",
        )
    files = ["--reference", "observed.npy", "--historical", "model.npy", "--output", "out.npy"]
    call("debias", *files, "--transform", "none")
    assert np.diff(np.load("out.npy"), axis=1).min() >= 0


def test_no_command_replaces_a_file_that_it_could_not_have_written(solo):
    save("a.nc", np.ones((2, 2, 2)))
    convert("a.nc")
    np.save("theirs.npy", np.arange(5))
    Path("notes.json").write_text('{"mine": 1}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    pair = ["--truth", "x.npy", "--pred", "x.npy"]
    for words in (
        ["convert", "a.nc", "--variables", "v", "--output", "theirs.npy"],
        [
            "debias",
            "--reference",
            "x.npy",
            "--historical",
            "x.npy",
            "--transform=none",
            "--output=theirs.npy",
        ],
        ["evaluate", *pair, "--json", "notes.json"],
        ["evaluate", *pair, "--plot", "theirs.npy"],
        ["change", "x.npy", "x.npy", "--json", "notes.json"],
        ["benchmark", "wiener", "--json", "notes.json"],
    ):
        assert "is not what" in call(*words, status=2).err
    for name in ("theirs.npy", "x.npy"):
        assert (
            "is not what"
            in call(solo.module, "predict", **solo.predicting, output=name, status=2).err
        )
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_neighbours_and_blocks_have_limits():
    save("a.nc", np.ones((2, 2, 2)))
    assert "0 to 64" in convert("a.nc", "--neighbours", 10**9, status=2)
    convert("a.nc")
    pair = ["--truth", "x.npy", "--pred", "x.npy", "--baseline", "x.npy"]
    assert "at most the 2" in call("evaluate", *pair, "--block", 10**12, status=2).err


@pytest.mark.slow
def test_any_name_stays_text_in_run_sh(rng):
    for name in ("run.sh", "common.py", "train_consistency.py"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "tools", "tools")
    np.save("y.npy", rng.standard_normal((4, 1, 8, 8)))
    name = "-a\nb\nc\nd\nname[$(touch marker)]"
    mine = {
        "script": "train_consistency.py",
        "train_data": "y.npy",
        "valid_data": "y.npy",
        "steps": 1,
    }
    Path("config.json").write_text(json.dumps({name: mine}))
    environment = ENVIRONMENT | {"PYTHON": sys.executable}
    subprocess.run(["./run.sh", name, "run_dir=-out"], env=environment, check=True)
    assert Path("-out/scores.json").exists() and not Path("marker").exists()


def test_a_mark_may_stand_for_a_real_value():
    save("a.nc", [[[-999, -99], [20, 30]]])
    assert "--replace -99" in convert("a.nc", "--missing=-999", status=2)
    x = convert("a.nc", "--missing=-999", "--replace", -99, 0)
    np.testing.assert_array_equal(x, [[[[np.nan, 0], [20, 30]]]])


@pytest.mark.parametrize("mark, usual", [(99.99, 0.5), (9999, 101300)])
def test_a_mark_is_refused_on_either_side_of_the_data(mark, usual):
    save("a.nc", [[[mark, usual], [usual, usual]]])
    assert f"--missing={mark}" in convert("a.nc", status=2)


@pytest.mark.parametrize(
    "attrs",
    [{"units_metadata": "temperature: difference"}, {"standard_name": "air_temperature_anomaly"}],
)
def test_a_difference_of_temperatures_has_no_offset(attrs):
    save("a.nc", np.ones((1, 2, 2)), units="K", **attrs)
    np.testing.assert_allclose(convert("a.nc", "--to-units", "v=degF"), 1.8, rtol=1e-6)


@pytest.mark.parametrize("hour, wanted", [(" 12", "12:00"), ("T06Z", "06:00"), (" 1230", "12:30")])
def test_an_origins_time_of_day_needs_no_colon(hour, wanted):
    (date,) = clocks.decode(np.array([24.0]), f"hours since 2001-02-30{hour}", "360_day")
    assert date.isoformat() == f"2001-03-01T{wanted}:00"


def test_a_region_across_greenwich_has_rising_longitudes():
    lon = np.arange(0, 360, 10.0)
    save("a.nc", np.tile(lon, (1, 2, 1)), lat=[40, 50], lon=lon)
    assert convert("a.nc", "--region", 30, 60, -10, 10)[0, 0, 0].tolist() == [350, 0, 10]
    export("b.nc")
    assert xr.load_dataset("b.nc")["lon"].values.tolist() == [-10, 0, 10]


def test_a_geotiff_in_degrees_has_latitudes():
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 44)}
    with rasterio.open("a.tif", "w", "GTiff", 2, 2, 1, dtype="float32", **place) as file:
        file.write(np.ones((1, 2, 2), np.float32))
    convert("a.tif", "--variables", "bands")
    about = common.read_description("x.npy")
    assert about["latitudes"] == [[43.5], [42.5]] and about["axes"] == ["south", "east"]


def write_grib(messages):
    with open("a.grib", "wb") as file:
        for keys, value in messages:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            for key, setting in keys.items():
                eccodes.codes_set(message, key, setting)
            eccodes.codes_set_values(
                message, np.full(eccodes.codes_get_size(message, "values"), value)
            )
            eccodes.codes_write(message, file)


def test_grib_fields_of_one_name_are_told_apart_by_their_steps():
    kinds = {"instant": ("6", 1.0), "avg": ("0-6", 3.0)}
    write_grib(
        ({"centre": "kwbc", "shortName": "prate", "stepType": kind, "stepRange": steps}, value)
        for kind, (steps, value) in kinds.items()
    )
    for kind, (_, value) in kinds.items():
        assert (convert("a.grib", "--variables", f"{kind}/prate") == value).all()


def test_forecasts_that_do_not_overlap_are_one_series():
    starts = [{"dataDate": 20010101, "dataTime": 600 * (hour // 6)} for hour in range(3, 14)]
    write_grib((start | {"step": at % 6}, float(at)) for at, start in enumerate(starts, start=3))
    assert convert("a.grib", "--variables", "t")[:, 0, 0, 0].tolist() == list(range(3, 14))
    assert common.read_description("x.npy")["times"][0] == "2001-01-01T03:00:00"


def test_unnamed_axes_are_not_guessed_to_be_a_box():
    data = (("phony_dim_0", "phony_dim_1", "phony_dim_2"), np.ones((5, 4, 4)))
    xr.Dataset({"v": data}).to_netcdf("a.nc")
    assert "--time phony_dim_0" in convert("a.nc", status=2)
    assert convert("a.nc", "--grid", *data[0]).shape == (1, 1, 5, 4, 4)
    xr.Dataset({"v": data, "times": (data[0][:1], np.arange(5) / 2)}).to_netcdf("b.nc")
    assert convert("b.nc").shape == (5, 1, 4, 4)


def test_tables_of_stations_are_joined():
    save("grid.nc", np.zeros((1, 2, 2)), lat=[40, 41], lon=[0, 1])
    Path("a.csv").write_text("lon,lat,date,v\n0,40,2001-01-01,5\n")
    Path("b.csv").write_text("sep=;\nlon;lat;date;v\n1;41;2001-01-01;6,5\n")
    x = convert("a.csv", "b.csv", "--onto", "grid.nc")
    np.testing.assert_array_equal(x, [[[[5, np.nan], [np.nan, 6.5]]]])
    Path("b.csv").write_text("lon,lat,date,v\n0,40,2001-01-01,7\n")
    assert "disagree" in convert("a.csv", "b.csv", "--onto", "grid.nc", status=2)
    Path("b.csv").write_text("Spring 2001\nlon,lat,date,v\n0,40,2001-01-01,7\n")
    assert "title" in convert("b.csv", "--onto", "grid.nc", status=2)


def test_units_with_dollar_signs_are_drawn_as_text(rng):
    save("a.nc", rng.random((24, 2, 2)), units="$ per ha, in 2020_$")
    convert("a.nc")
    call("change", "x.npy", "x.npy", "--plot", "change.png")
    assert Path("change.png").stat().st_size
