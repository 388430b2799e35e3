"""People's files as lazy arrays: NetCDF, Zarr, HDF5, GRIB, GeoTIFF and tables of stations."""

import argparse
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cf_xarray  # noqa: F401
import netCDF4
import numpy as np
import xarray as xr
from xarray import DataArray, Dataset

from common import Array, InputError, require

from . import clocks, quantities, stations
from .checking import marker_in

UNWRITTEN = 9.969209968386869e36  # NetCDF's own fill value, which needs no attribute
AXES: dict[str, tuple[str, ...]] = {
    "Z": ("z", "lev", "level", "plev", "depth", "height", "pressure_level", "bottom_top"),
    "Y": ("y", "lat", "latitude", "rlat", "south_north"),
    "X": ("x", "lon", "longitude", "rlon", "west_east"),
    "T": ("t", "time", "times", "valid_time"),
}
MEMBERS = ("member", "number", "realization", "ensemble")
NOT_SPACE = (*MEMBERS, "expver", "step", "lead_time", "band", "channel", "month", "season")
TIFF = (".tif", ".tiff")


def _open_scene(path: Path) -> Dataset:
    """Each band keeps its own packing, and a turned scene gets the place of each cell."""
    with importlib.import_module("rasterio").open(path) as file:
        packing = {"band_scale": ("band", [*file.scales]), "band_offset": ("band", [*file.offsets])}
        transform = file.transform
        in_degrees = bool(file.crs and file.crs.is_geographic)
    scene = importlib.import_module("rioxarray").open_rasterio(path, masked=True, cache=False)
    for key in ("long_name", "scale_factor", "add_offset", "scales", "offsets"):  # of each band
        scene.attrs.pop(key, None)
    if not transform.is_rectilinear or transform.b:
        centres = np.meshgrid(*(np.arange(scene.sizes[dim]) + 0.5 for dim in "xy"))
        scene = scene.drop_vars(["x", "y", "xc", "yc"], errors="ignore")
        for axis, values in zip("xy", transform * tuple(centres), strict=True):
            attrs = {"standard_name": f"projection_{axis}_coordinate"}
            scene.coords[f"{axis}c"] = (("y", "x"), values, attrs)
    for axis, kind, way in (("y", "latitude", "north"), ("x", "longitude", "east")):
        for name in {axis, f"{axis}c"} & scene.coords.keys() if in_degrees else ():
            scene[name].attrs = {"standard_name": kind, "units": f"degrees_{way}"}
    return Dataset({"bands": scene.assign_coords(packing)})


def _open_groups(path: Path) -> dict[str, Dataset]:
    options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}
    if path.suffix.lower() in TIFF:
        return {"": _open_scene(path)}
    if path.is_dir():
        raw: dict[str, Any] = options | {"mask_and_scale": False, "decode_coords": False}
        groups = xr.open_groups(path, engine="zarr", cache=False, **raw)
        version_2 = not (path / "zarr.json").exists()  # which has a fill of 0 unless told
        for dataset in groups.values():
            for variable in dataset.variables.values():
                if version_2 and variable.attrs.get("_FillValue") == 0:
                    del variable.attrs["_FillValue"]
        return {k: xr.decode_cf(x, decode_coords="all", **options) for k, x in groups.items()}
    with path.open("rb") as file:
        if re.match(rb"(?!CDF|\x89HDF)[\0-\x7f]*?GRIB", file.read(512)):  # maybe after a bulletin
            cfgrib = importlib.import_module("cfgrib")
            options["backend_kwargs"] = {"indexpath": ""}
            return _name_grib_parts(cfgrib.open_datasets(path, cache=False, **options))
    try:
        return xr.open_groups(path, engine="netcdf4", decode_coords="all", cache=False, **options)
    except AttributeError:  # netCDF4 looks for a variable's dimensions only in the groups above it
        cause = f"{path} keeps its dimension scales in another group, as Dedalus does"
        raise InputError(f"{cause}; read it with h5py, and save it with numpy.save") from None


def _name_grib_parts(parts: list[Dataset]) -> dict[str, Dataset]:
    """A name that is on several kinds of level, or of step, goes into a group for each."""
    fields = [(name, part) for part in parts for name in part.data_vars]
    groups: dict[str, Dataset] = {}
    for index, (name, part) in enumerate(fields):
        namesakes = [each[name].attrs for other, each in fields if other == name]
        keys = ("GRIB_typeOfLevel", "GRIB_stepType")
        words = [part[name].attrs[key] for key in keys if len({x[key] for x in namesakes}) > 1]
        label = "/".join(words)
        if any(group.startswith(f"{label}#") and name in x for group, x in groups.items()):
            label += f"part{index}"
        groups[f"{label}#{index}{name}"] = part[[name]]
    return groups


def _with_coordinates(variable: DataArray, datasets: list[Dataset]) -> DataArray:
    """Add those of the groups above it, and those of length one that xarray leaves behind."""
    named = str(variable.encoding.get("coordinates", "")).split()
    for dataset in datasets:
        for name, c in dataset.coords.items():
            fits = all(variable.sizes.get(dim) == size for dim, size in c.sizes.items())
            if name not in variable.coords and (fits or (name in named and c.size == 1)):
                variable.coords[name] = c.variable if fits else c.variable.squeeze()
    return variable


def open_files(paths: list[Path], calendar: str | None) -> dict[Path, dict[str, DataArray]]:
    """Each file's variables. All tables of stations count as one, under the first one's name."""
    tables = [path for path in paths if path.suffix.lower() in stations.SUFFIXES]
    for path in tables:
        require(path.exists(), f"no file {path}; check the path")
    own = [path for path in paths if path not in tables[1:]]
    return {path: open_variables(path, calendar, tables[1:]) for path in own}


def open_variables(
    path: Path, calendar: str | None = None, more_tables: Sequence[Path] = ()
) -> dict[str, DataArray]:
    """Open the variables lazily, by name. One in a group is called group/name."""
    require(path.exists(), f"no file {path}; check the path")
    try:
        table = path.suffix.lower() in stations.SUFFIXES
        groups = {"": stations.read_stations(path, *more_tables)} if table else _open_groups(path)
    except (InputError, ImportError):
        raise
    except Exception as error:  # each back end raises its own
        formats = "NetCDF, Zarr, HDF5, GRIB, GeoTIFF or a table"
        raise InputError(f"cannot read {path} as {formats}: {error}") from None
    groups = {group: clocks.decode_times(each, path, calendar) for group, each in groups.items()}
    variables = {}
    for group, dataset in groups.items():
        for name, x in dataset.data_vars.items():  # plain HDF5 marks no coordinates
            if x.ndim == 1 and name in AXES["T"]:
                dataset = dataset.set_coords(name)
        above = [
            groups[other] for other in groups if f"{group}/".startswith(other.rstrip("/") + "/")
        ]
        for name, variable in dataset.data_vars.items():
            variable = _with_coordinates(variable, above[::-1])
            variable.encoding["path"] = str(path)
            mappings = re.findall(r"(\w+): *(\w+)", variable.encoding.get("grid_mapping", ""))
            if mappings:  # CF's long form, "crs: x y"; that of the grid's own axes goes first
                variable.encoding["grid_mapping"] = min(
                    mappings, key=lambda m: m[1] not in variable.dims
                )[0]
            variables[f"{group.partition('#')[0]}/{name}".lstrip("/")] = variable
    return variables


def list_variables(paths: list[Path], calendar: str | None = None) -> None:
    opened = (open_variables(path, calendar) for path in reversed(paths))
    for name, variable in {name: v for each in opened for name, v in each.items()}.items():
        sizes = ", ".join(f"{dim} {size}" for dim, size in variable.sizes.items())
        about = [variable.attrs.get(key) for key in ("long_name", "units")]
        print(f"{name}  ({sizes})  {', '.join(map(str, filter(None, about)))}")
    print("Choose with --variables NAME ... --output FILE.npy")


def kind_of(variable: DataArray, name: Any) -> str:
    """For a coordinate, "latitude" or "longitude" if it is one, and else its axis or ""."""
    c = variable[name]
    known = DataArray(0, {"c": ((), 0, c.attrs)}).cf.coordinates
    for kind in ("latitude", "longitude"):
        if kind in known or str(name).lower() in (kind, kind[:3], f"x{kind[:4].rstrip('i')}"):
            return kind
    return axis_of(variable, name)


def axis_of(variable: DataArray, name: Any) -> str:
    """T, Z, Y or X, by CF's attributes, by holding dates or by a usual name."""
    c = variable[name]
    cf = DataArray(0, {"c": ((), 0, c.attrs)}).cf
    by_kind = {"latitude": "Y", "longitude": "X", "vertical": "Z"}
    found = [*cf.axes, *(by_kind[kind] for kind in cf.coordinates if kind in by_kind)]
    found += [axis for axis, names in AXES.items() if str(name).lower() in names]
    found += ["T"] if c.size and hasattr(c.values.flat[0], "calendar") else []
    unit = quantities.parse(str(c.attrs.get("units", "")))
    found += ["Z"] if unit is not None and unit.is_convertible("Pa") else []
    return str(found[0]) if found else ""


def positions(variable: DataArray) -> dict[str, DataArray]:
    """The coordinates that say where the grid's cells are, by their kind."""
    grid = set(variable.encoding["grid"])
    on_grid = [name for name, c in variable.coords.items() if c.dims and set(c.dims) <= grid]
    numeric = [name for name in on_grid if variable[name].dtype.kind in "iuf"]
    return {kind: variable[name] for name in numeric if (kind := kind_of(variable, name))}


def _select(variable: DataArray, choices: list[str]) -> DataArray:
    for dim, _, value in (choice.partition("=") for choice in choices):
        if dim in variable.dims:
            labels = variable[dim].values
            names = [f"{label:g}" if labels.dtype.kind == "f" else str(label) for label in labels]
            require(value in names, f"--select {dim}={value}: {variable.name} has {names}")
            variable = variable.isel({dim: names.index(value)})
    return variable


def _chain_forecasts(variable: DataArray) -> DataArray:
    """Forecasts that do not overlap, as ERA5's of rain, are one series."""
    present = np.ones(variable["valid_time"].shape, bool)
    for end in (0, -1):  # cfgrib fills up the first and the last with NaN
        others = [dim for dim in variable.dims if dim not in ("time", "step")]
        present[end] = variable.isel(time=end).notnull().any(others).values
    start, step = (DataArray(index, dims="valid") for index in np.nonzero(present))
    series = variable.isel(time=start, step=step).swap_dims(valid="valid_time")
    return series.drop_vars(["time", "step"])


def _follow_valid_time(variable: DataArray) -> DataArray:
    """A forecast is of the time at which it is valid, not that at which it began."""
    if "valid_time" in variable.coords and "time" in variable.coords:
        valid = variable["valid_time"]
        if valid.ndim < 2:
            variable = variable.swap_dims(dict.fromkeys(valid.dims, "valid_time"))
            return variable.drop_vars(["time", "step"], errors="ignore")
        if valid.dims == ("time", "step") and len(set(valid.values.flat)) == valid.size:
            return _chain_forecasts(variable)
    return variable


def _choose_grid(variable: DataArray, rest: list[Any], args: argparse.Namespace) -> list[Any]:
    """The axes that are space. Any other must be named, or it would pass for the third."""
    problem = f"{variable.name} has the dimensions {dict(variable.sizes)}"
    axes = {dim: axis_of(variable, dim) for dim in rest}
    placed = [c.dims for name, c in variable.coords.items() if kind_of(variable, name)[:1] == "l"]
    for (dim,) in {dims for dims in placed if len(dims) == 1 and placed.count(dims) > 1}:
        points = f"{problem}, but {dim} is a list of points and no grid"
        require(getattr(args, "onto", None), f"{points}; put them --onto another file's grid")
        return [dim]
    if args.grid:
        return list(args.grid)
    if "band" in rest and len(rest) == 3:
        return [dim for dim in rest if dim != "band"]
    flat = {dim for dims in placed for dim in dims} | {
        dim for dim in rest if axes[dim] in ("X", "Y")
    }
    for dim in rest:
        odd = str(dim).lower() in NOT_SPACE or axes[dim] == "T"
        if odd or (len(flat) == 2 and dim not in flat and axes[dim] != "Z"):
            fix = f"pick one with --select {dim}=VALUE, or name the grid's axes with --grid"
            raise InputError(f"{problem}, and {dim} is no axis of space; {fix}, or --time {dim}")
    return sorted(rest, key=axes.__getitem__, reverse=True) if all(axes.values()) else rest


def arrange(variable: DataArray, args: argparse.Namespace) -> DataArray:
    """([time,] *others, *grid), still unread."""
    variable = _select(variable, getattr(args, "select", []))
    single = [d for d, n in variable.sizes.items() if n == 1 and d in ("step", "time")]
    if "valid_time" in variable.coords and variable["valid_time"].ndim == 2:
        variable = variable.squeeze(single[:1])
    variable = variable if args.time else _follow_valid_time(variable)
    names = dict.fromkeys([*variable.dims, *variable.coords])
    times = [n for n in names if n == args.time or (not args.time and axis_of(variable, n) == "T")]
    times.sort(key=lambda name: variable[name].attrs.get("standard_name", "time") != "time")
    times.sort(key=lambda name: not clocks.is_dated(variable[name]))  # dates go before a counter
    for name in [name for name in times if name not in variable.dims and variable[name].ndim]:
        dims = variable[name].dims
        in_space = variable.ndim == 2 or axis_of(variable, dims[0]) in ("X", "Y")
        if in_space:  # a time for each scan line: the scene has its first
            variable = variable.assign_coords({name: ((), variable[name].values.min())})
        elif len(dims) == 1 and name == times[0]:  # dates along an axis of another name
            variable = variable.swap_dims({dims[0]: name}).drop_vars(dims, errors="ignore")
    time = [name for name in times if name in variable.dims][:1]
    lone = [d for d, n in variable.sizes.items() if n == 1 and d not in (*time, "station")]
    variable = variable.squeeze(lone)
    rest = [dim for dim in variable.dims if dim not in time]
    grid = _choose_grid(variable, rest, args)
    problem = f"{variable.name} has the dimensions {dict(variable.sizes)}"
    unnamed = all(str(dim).startswith("phony_dim") for dim in grid)
    if unnamed and len(grid) == 3 and not (time or args.grid or len({*variable.shape}) == 1):
        fix = f"give --time {grid[0]} for a trajectory, or --grid {' '.join(grid)} for a box"
        raise InputError(f"{problem}, whose names do not say if one is time; {fix}")
    fits = len(grid) in (2, 3) or (len(grid) == 1 and getattr(args, "onto", None))
    advice = "name 2 or 3 with --grid, and the samples' with --time"
    require(fits and set(grid) <= set(rest), f"{problem}; {advice}")
    variable = variable.transpose(*time, *[dim for dim in rest if dim not in grid], *grid)
    variable.encoding |= {"grid": grid, "time": (time or times or [None])[0]}
    return variable


class Step(NamedTuple):
    """One sample of one variable, or of a static one."""

    when: Any  # its time, or else its place among the files
    variable: DataArray
    position: int | None  # along the variable's first axis


def _mask(x: Array, variable: DataArray, missing: list[float]) -> Array:
    """CF's ranges and fill values are of the stored numbers, before any unpacking."""
    encoding = variable.encoding
    kind = np.dtype(encoding.get("dtype", x.dtype))
    packed = kind.kind in "iu" and bool({"scale_factor", "add_offset"} & encoding.keys())
    scale = float(np.ravel(encoding.get("scale_factor", 1))[0])
    stored = (x - float(np.ravel(encoding.get("add_offset", 0))[0])) / scale
    stored = stored.round() if packed else stored
    if str(encoding.get("_Unsigned")).lower() == "true":
        kind = np.dtype(f"u{kind.itemsize}")

    fills: list[Any] = [UNWRITTEN]
    fills += np.ravel(encoding.get("missing_value", [])).tolist()  # it may be of another type
    if kind.kind == "i" and kind.itemsize > 1 and "_FillValue" not in encoding:
        fills.append(netCDF4.default_fillvals[kind.str[1:]])
    bad = np.isin(stored.astype(np.float32), np.array([*fills, *missing], np.float32))
    if packed:  # a number that cannot have been stored means an unpacked one
        limits = np.iinfo(kind)
        unpacked = [v for v in missing if v % 1 or not limits.min <= v <= limits.max]
        bad |= np.isin(x.astype(np.float32), np.array(unpacked, np.float32))

    attrs = variable.attrs
    ends = attrs.get("valid_range", (attrs.get("valid_min"), attrs.get("valid_max")))
    for end, beyond in zip(ends, (np.less, np.greater), strict=False):
        if isinstance(end, int | np.integer):
            bad |= beyond(stored, np.array(end).astype(kind) if kind.kind == "u" else end)
        elif isinstance(end, float | np.floating):
            bad |= beyond(x, end)
    x = np.where(abs(x) < abs(scale) / 2, 0, x) if packed else x  # 0 is seldom on a packing's steps
    return np.where(bad, np.nan, x)


def read_steps(steps: list[Step], args: argparse.Namespace) -> Array:
    """(steps, channels, *grid), in physical units, of steps that share their file."""
    variable = steps[0].variable
    if steps[0].position is None:
        x = np.stack([variable.values] * len(steps))
    else:
        positions, order = np.unique([step.position or 0 for step in steps], return_inverse=True)
        unbroken = np.ptp(positions) < len(positions)
        x = variable.variable[
            slice(positions[0], positions[-1] + 1) if unbroken else positions
        ].values[order]
    require(x.dtype.kind in "biuf", f"{variable.name} holds {x.dtype}, not real numbers")
    x = _mask(x.astype(np.float64), variable, args.missing)
    replaced = [x.astype(np.float32) == np.float32(old) for old, _ in args.replace]
    marker = marker_in(np.where(np.any(replaced, axis=0), np.nan, x))
    if marker is not None and quantities.nature(variable.attrs) != "class":
        found = f"{variable.name} in {variable.encoding.get('path')} holds {marker:g}"
        real = f"if it stands for a real value, as no echo does, --replace {marker:.9g} VALUE"
        fix = f"give --missing={marker:.9g}, or {real}"
        raise InputError(f"{found}, which looks like a fill value; {fix}")
    for cells, (_, new) in zip(replaced, args.replace, strict=True):
        x[cells] = new
    if "band_scale" in variable.coords:
        scale, offset = (
            variable[key].values[..., None, None] for key in ("band_scale", "band_offset")
        )
        x = x * scale + offset
    x = quantities.without_negative_traces(x, variable.attrs) * args.scale + args.offset
    return x.reshape(len(x), -1, *x.shape[-len(variable.encoding["grid"]) :])
