"""People's files as lazy arrays: NetCDF, Zarr, HDF5, GRIB, GeoTIFF and tables of stations."""

import argparse
import importlib
from pathlib import Path
from typing import Any, NamedTuple

import cf_xarray  # noqa: F401
import netCDF4
import numpy as np
import xarray as xr
from xarray import DataArray, Dataset

from common import Array, InputError, require

from . import clocks, quantities, stations

UNWRITTEN = 9.969209968386869e36  # NetCDF's own fill value, which needs no attribute
AXES: dict[str, tuple[str, ...]] = {
    "Z": ("z", "lev", "level", "plev", "depth", "height", "pressure_level", "bottom_top"),
    "Y": ("y", "lat", "latitude", "rlat", "south_north"),
    "X": ("x", "lon", "longitude", "rlon", "west_east"),
    "T": ("t", "time", "valid_time"),
}
MEMBERS = ("member", "number", "realization", "ensemble")
NOT_SPACE = (*MEMBERS, "expver", "step", "lead_time", "band", "channel", "month", "season")
TIFF = (".tif", ".tiff")


def _open_groups(path: Path) -> dict[str, Dataset]:
    options: dict[str, Any] = {"cache": False, "decode_times": False, "decode_timedelta": False}
    if path.suffix.lower() in TIFF:
        scene = importlib.import_module("rioxarray").open_rasterio(
            path, mask_and_scale=True, cache=False
        )
        scene.attrs.pop("long_name", None)  # one for each band
        return {"": scene.to_dataset(name="bands")}
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GRIB":
                cfgrib = importlib.import_module("cfgrib")
                parts = cfgrib.open_datasets(path, backend_kwargs={"indexpath": ""}, **options)
                return _name_grib_parts(parts)
    engine = "zarr" if path.is_dir() else "netcdf4"
    return xr.open_groups(path, engine=engine, decode_coords="all", **options)


def _name_grib_parts(parts: list[Dataset]) -> dict[str, Dataset]:
    """A name that is on several kinds of level goes into a group for each."""
    names = [name for part in parts for name in part.data_vars]
    groups = {}
    for index, part in enumerate(parts):
        for name, variable in part.data_vars.items():
            level = variable.attrs["GRIB_typeOfLevel"] if names.count(name) > 1 else ""
            groups[f"{level}#{index}{name}"] = part[[name]]
            if variable.attrs.get("GRIB_stepType") == "accum" and variable["step"].size > 1:
                clocks.warn(f"{name} accumulates, perhaps over the whole forecast so far")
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


def open_variables(path: Path, calendar: str | None = None) -> dict[str, DataArray]:
    """Lazily, by name. One in a group is called group/name."""
    require(path.exists(), f"no file {path}; check the path")
    try:
        table = path.suffix.lower() in stations.SUFFIXES
        groups = {"": stations.read_stations(path)} if table else _open_groups(path)
    except (InputError, ImportError):
        raise
    except Exception as error:  # each back end raises its own
        formats = "NetCDF, Zarr, HDF5, GRIB, GeoTIFF or a table"
        raise InputError(f"cannot read {path} as {formats}: {error}") from None
    groups = {group: clocks.decode_times(each, path, calendar) for group, each in groups.items()}
    variables = {}
    for group, dataset in groups.items():
        above = [
            groups[other] for other in groups if f"{group}/".startswith(other.rstrip("/") + "/")
        ]
        for name, variable in dataset.data_vars.items():
            variable = _with_coordinates(variable, above[::-1])
            variable.encoding["path"] = str(path)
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


def _follow_valid_time(variable: DataArray) -> DataArray:
    """A forecast is of the time at which it is valid, not that at which it began."""
    if "valid_time" in variable.coords and "time" in variable.coords:
        valid = variable["valid_time"]
        if valid.ndim < 2:
            variable = variable.swap_dims(dict.fromkeys(valid.dims, "valid_time"))
            return variable.drop_vars(["time", "step"], errors="ignore")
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
    for name in times:  # dates along an axis of another name
        if variable[name].ndim == 1 and not {*times} & {*variable.dims} & {*variable.coords}:
            variable = variable.swap_dims({variable[name].dims[0]: name})
    time = [name for name in times if name in variable.dims][:1]
    lone = [d for d, n in variable.sizes.items() if n == 1 and d not in (*time, "station")]
    variable = variable.squeeze(lone)
    rest = [dim for dim in variable.dims if dim not in time]
    grid = _choose_grid(variable, rest, args)
    problem = f"{variable.name} has the dimensions {dict(variable.sizes)}"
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


def read_step(step: Step, args: argparse.Namespace) -> Array:
    """(channels, *grid), in physical units."""
    variable = step.variable
    x = (variable.variable if step.position is None else variable.variable[step.position]).values
    require(x.dtype.kind in "biuf", f"{variable.name} holds {x.dtype}, not real numbers")
    x = _mask(x.astype(np.float64), variable, args.missing)
    x = quantities.without_negative_traces(x, variable.attrs) * args.scale + args.offset
    return x.reshape(-1, *x.shape[-len(variable.encoding["grid"]) :])
