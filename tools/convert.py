"""Turn NetCDF, Zarr and HDF5 into the .npy layout, and predictions back into CF NetCDF.

    python tools/convert.py era5_*.nc                                 # list the variables
    python tools/convert.py era5_*.nc --variables u10 v10 --output data/wind \\
        --split train=2000/2018 --split valid=2019-01/2019-06
    python tools/convert.py --check data/wind/train.npy
    python tools/convert.py prediction.npy --like data/wind/valid.npy --output wind.nc

Each NAME.npy is float32 (N, C, *grid), in order of time, with NaN where it is missing. Beside it,
NAME.coords.nc keeps the names, units and coordinates for the way back. See docs/tools.md.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from grids import fine_centres, linear

import common
from common import Array, Fields, InputError, Normalization, require

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

UNWRITTEN = 9.969209968386869e36  # NetCDF's own fill value, which needs no attribute
FILL_VALUES = (-999, -999.9, -9999, -99999, -32767, -32768, 32767, 65535, 1e20, -1e30, UNWRITTEN)
AXES = {"Z": ("z", "lev", "level", "plev", "depth"), "Y": ("y", "lat", "latitude", "rlat")}
AXES |= {"X": ("x", "lon", "longitude", "rlon"), "T": ("t", "time", "valid_time")}


def load_xarray() -> Any:
    try:
        import netCDF4  # noqa: F401
        import xarray
    except ImportError as error:
        raise InputError(f"{error}; run `pip install xarray netCDF4 zarr`") from None
    return xarray


# From people's files to .npy


def open_variables(path: Path) -> dict[str, DataArray]:
    """Lazily, by name. One in a group is called group/name."""
    require(path.exists(), f"no file {path}; check the path")
    xarray = load_xarray()
    engine = "zarr" if path.is_dir() else "netcdf4"
    try:
        groups = xarray.open_groups(
            path, engine=engine, cache=False, decode_coords="all", decode_timedelta=False
        )
    except Exception as error:  # each back end raises its own
        raise InputError(f"cannot read {path} as NetCDF, Zarr or HDF5: {error}") from None
    return {
        f"{group}/{name}".lstrip("/"): variable
        for group, dataset in groups.items()
        for name, variable in dataset.data_vars.items()
    }


def list_variables(paths: list[Path]) -> None:
    first = {name: v for path in reversed(paths) for name, v in open_variables(path).items()}
    for name, variable in first.items():
        sizes = ", ".join(f"{dim} {size}" for dim, size in variable.sizes.items())
        about = [variable.attrs.get(key) for key in ("long_name", "units")]
        print(f"{name}  ({sizes})  {', '.join(map(str, filter(None, about)))}")
    print("Choose with --variables NAME ... --output FILE.npy")


def axis_of(variable: DataArray, name: Any) -> str:
    """T, Z, Y or X, by the CF attribute or a usual name."""
    usual = [axis for axis, names in AXES.items() if str(name).lower() in names]
    return str(variable[name].attrs.get("axis", "".join(usual)))


def arrange(variable: DataArray, args: argparse.Namespace) -> DataArray:
    """([time,] *others, *grid), still unread."""
    names = dict.fromkeys([*variable.dims, *variable.coords])
    times = [n for n in names if n == args.time or (not args.time and axis_of(variable, n) == "T")]
    time = [name for name in times if name in variable.dims][:1]
    variable = variable.squeeze([d for d, n in variable.sizes.items() if n == 1 and d not in time])
    rest = [dim for dim in variable.dims if dim not in time]
    if all(axis_of(variable, dim) for dim in rest):
        rest.sort(key=lambda dim: axis_of(variable, dim), reverse=True)
    grid = args.grid or rest
    problem = f"{variable.name} has the dimensions {dict(variable.sizes)}"
    fits = len(grid) in (2, 3) and set(grid) <= set(rest)
    require(fits, f"{problem}; name 2 or 3 with --grid, and the samples' with --time")
    variable = variable.transpose(*time, *[dim for dim in rest if dim not in grid], *grid)
    variable.encoding |= {"grid": grid, "time": (time or times or [None])[0]}
    return variable


class Step(NamedTuple):
    """One sample of one variable, or of a static one."""

    when: Any  # its time, or else its place among the files
    variable: DataArray
    position: int | None  # along the variable's first axis


def find_steps(name: str, found: dict[Path, DataArray]) -> list[Step]:
    require(found, f"no file has the variable '{name}'; leave out --variables to list them")
    steps: list[Step] = []
    for variable in found.values():
        time = variable.encoding["time"]
        for position in range(variable.sizes.get(time, 1)):
            dated = time in variable.coords and variable[time].dtype.kind in "MO"
            numbered = time in variable.coords and not dated and axis_of(variable, time) == "T"
            when = variable[time].values.flat[position] if dated or numbered else len(steps)
            steps.append(Step(when, variable, position if time in variable.dims else None))
    steps.sort(key=lambda step: step.when)
    for a, b in itertools.pairwise(steps):
        require(
            a.when != b.when, f"{name} has the time {a.when} twice; drop the file that overlaps"
        )
    return steps


def require_one_grid(found: dict[str, dict[Path, DataArray]]) -> None:
    first = next(iter(next(iter(found.values())).values()))
    for name, files in found.items():
        for path, variable in files.items():
            grids = [
                [each[dim].values for dim in each.encoding["grid"]] for each in (first, variable)
            ]
            same = len(grids[0]) == len(grids[1]) and all(map(np.array_equal, *grids))
            require(
                same, f"{name} in {path} is not on the grid of the first; regrid it, or drop it"
            )


def choose_rows(times: Array, span: str) -> Array:
    """START/END: dates, both included, or for undated samples the rows from START and below END."""
    start, slash, end = span.partition("/")
    require(slash, f"--split {span}: expected NAME=START/END, as in train=2000-01/2018-12")
    rows = load_xarray().DataArray(np.arange(len(times)), {"time": times})
    try:
        if times.dtype.kind in "MO":
            rows = rows.sel(time=slice(start or None, end or None))
        else:
            rows = rows[int(start or 0) : int(end or len(times))]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"--split {span}: {error}; the data is {times[0]}/{times[-1]}") from None
    require(len(rows), f"--split {span} selects nothing; the data is {times[0]}/{times[-1]}")
    return np.asarray(rows)


def warn_of_gaps(times: Array) -> None:
    spacings = np.diff(times)
    gaps = np.flatnonzero(spacings > 1.5 * spacings.min()) if len(spacings) else spacings
    if len(gaps):
        first = f"the first from {times[gaps[0]]} to {times[gaps[0] + 1]}"
        advice = "for a sequence prior, --split there and give a glob"
        print(f"warning: {len(gaps)} gaps in time, {first}; {advice}", file=sys.stderr)


def read_step(step: Step, args: argparse.Namespace) -> Array:
    """(channels, *grid), in physical units."""
    variable = step.variable if step.position is None else step.variable[step.position]
    x = variable.values
    ndim = len(step.variable.encoding["grid"])
    require(x.dtype.kind in "biuf", f"{variable.name} holds {x.dtype}, not real numbers")
    missing = np.isin(x.astype(np.float32), np.array([UNWRITTEN, *args.missing], np.float32))
    x = np.where(missing, np.nan, x) * args.scale + args.offset
    return x.reshape(-1, *x.shape[-ndim:])


def describe(steps: dict[str, list[Step]], times: Array, units: str | None) -> Dataset:
    """The coordinates, and for each variable a stand-in with its attributes and other axes."""
    first = next(iter(steps.values()))[0].variable
    grid = first.encoding["grid"]
    described = load_xarray().Dataset()
    for name, (step, *_) in steps.items():
        variable = step.variable if step.position is None else step.variable[0]
        others = variable.dims[: -len(grid)]
        attrs = variable.attrs | ({"units": units} if units else {})
        if "grid_mapping" in variable.encoding:
            attrs["grid_mapping"] = variable.encoding["grid_mapping"]
        stand_in = np.zeros(variable.shape[: -len(grid)])
        described[name.replace("/", "_")] = (others, stand_in, plain(attrs))
        for key, c in variable.coords.items():
            if c.dims or (key != step.variable.encoding["time"] and c.dtype.kind not in "MOm"):
                described.coords[key] = (c.dims, c.values, plain(c.attrs))
    dated = times.dtype.kind in "MO"
    about = {"standard_name": "time", "axis": "T"} if dated else {"long_name": "sample"}
    described.coords["time"] = ("time", times, about)
    sides = {dim: first.sizes[dim] for dim in grid}
    return described.assign_attrs(layout=json.dumps({"names": list(described), "grid": sides}))


def plain(attrs: dict[str, Any]) -> dict[str, Any]:
    """Without what describes the old file's storage, values or cells."""
    stale = ("_", "valid_", "actual_", "bounds", "missing_value")
    return {
        k: v for k, v in attrs.items() if not k.startswith(stale) and not isinstance(v, dict | bool)
    }


def to_npy(args: argparse.Namespace) -> None:
    require(args.output, "give --output FILE.npy, or with --split a folder")
    files = {path: open_variables(path) for path in args.files}
    found = {
        name: {path: arrange(each[name], args) for path, each in files.items() if name in each}
        for name in args.variables
    }
    steps = {name: find_steps(name, each) for name, each in found.items()}
    require_one_grid(found)
    timed = any(each[0].variable.encoding["time"] for each in steps.values())
    require(timed or not args.time, f"--time {args.time}: no variable has that dimension")
    static = [
        name for name, each in steps.items() if timed and not each[0].variable.encoding["time"]
    ]
    clocks = {
        name: np.array([s.when for s in each]) for name, each in steps.items() if name not in static
    }
    leader, times = next(iter(clocks.items()))
    for name, clock in clocks.items():
        differ = f"{name} has {len(clock)} times and {leader} {len(times)}, and they differ"
        require(np.array_equal(clock, times), f"{differ}; convert them apart")
    steps |= {name: steps[name][:1] * len(times) for name in static}

    splits = {args.output: np.arange(len(times))}
    if args.split:
        named = [each.partition("=") for each in args.split]
        splits = {args.output / f"{name}.npy": choose_rows(times, span) for name, _, span in named}
    for (a, rows), (b, others) in itertools.combinations(splits.items(), 2):
        if shared := len(np.intersect1d(rows, others)):
            print(f"warning: {a} and {b} share {shared} samples", file=sys.stderr)
    shapes = [read_step(each[0], args).shape for each in steps.values()]
    starts = np.cumsum([0, *(shape[0] for shape in shapes)]).tolist()
    for path, rows in splits.items():
        warn_of_gaps(times[rows])
        output = common.Output(path, (len(rows), starts[-1], *shapes[0][1:]))
        output.create()
        for index in common.progress_bar(path.name, len(rows)):
            for (name, each), start, shape in zip(steps.items(), starts, shapes, strict=False):
                x = read_step(each[rows[index]], args)
                require(x.shape == shape, f"{name} changes its levels at {times[rows[index]]}")
                output.write_strip((index, start, *[0] * (x.ndim - 1)), x)
        describe(steps, times[rows], args.units).to_netcdf(path.with_suffix(".coords.nc"))
        output.finish()
    print(
        "channels: "
        + ", ".join(f"{name} from {at}" for name, at in zip(steps, starts, strict=False))
    )


# From a prediction to NetCDF


def refine(values: Array, axis: int, factor: int, circular: bool) -> Array:
    """The centres of `factor` cells in each, linearly. Longitudes may jump by 360."""
    line = np.unwrap(values, period=360, axis=axis) if circular else values
    fine = linear(line.astype(np.float64), axis, fine_centres(values.shape[axis], factor), "extend")
    return fine + (values - line).repeat(factor, axis)


def refined(described: Dataset, factors: dict[str, int], time_factor: int) -> Dataset:
    coords: dict[Any, Any] = {}
    for name, c in described.coords.items():
        values = c.values
        for axis, dim in enumerate(map(str, c.dims)):
            if factors.get(dim, 1) > 1:
                circular = str(c.attrs.get("units")).startswith(("degrees_e", "degree_e"))
                values = refine(values, axis, factors[dim], circular)
        coords[name] = (c.dims, values, c.attrs)
    times = described["time"].values
    between = [
        a + (b - a) * i / time_factor
        for a, b in itertools.pairwise(times)
        for i in range(time_factor)
    ]
    coords["time"] = ("time", [*between, times[-1]], described["time"].attrs)
    return load_xarray().Dataset(coords=coords, attrs={"Conventions": "CF-1.8"})


def to_netcdf(source: Path, like: Path, path: Path) -> None:
    require(path and path.suffix == ".nc", "give --output FILE.nc")
    require(not path.exists(), f"{path} exists; remove it, or choose another name")
    sidecar = like.with_suffix(".coords.nc")
    x = common.open_array(str(source))
    require(sidecar.exists(), f"no {sidecar}; --like takes a .npy file that this tool wrote")
    described = load_xarray().load_dataset(sidecar, decode_timedelta=False)
    names, sides = json.loads(described.attrs["layout"]).values()
    starts = np.cumsum([0, *(described[name].size for name in names)]).tolist()
    shape = (described.sizes["time"], starts[-1], *sides.values())
    unlike = f"{source} has the shape {x.shape}, which is no refinement of {like}'s {shape}"
    require(x.ndim - len(shape) in (0, 1), unlike)
    count, channels, *grid = x.shape[-len(shape) :]
    time_factor = max((count - 1) // max(shape[0] - 1, 1), 1)
    factors = {dim: fine // side for (dim, side), fine in zip(sides.items(), grid, strict=True)}
    whole = grid == [side * factors[dim] for dim, side in sides.items()]
    require(whole and (count, channels) == ((shape[0] - 1) * time_factor + 1, shape[1]), unlike)
    common.require_space(path, 4 * x.size)

    coordinates = refined(described, factors, time_factor)
    leading = ["time"]
    if x.ndim > len(shape):
        leading.insert(0, "member")
        coordinates["member"] = ("member", np.arange(len(x)), {"standard_name": "realization"})
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    coordinates.to_netcdf(
        partial,
        engine="netcdf4",
        encoding={name: {"_FillValue": None} for name in coordinates.coords},
    )
    import netCDF4

    with netCDF4.Dataset(partial, "a") as file:  # xarray would want all the values at once
        sizes = dict(described.sizes) | dict(zip(sides, grid, strict=True))
        for dim in sizes.keys() - file.dimensions.keys():
            file.createDimension(str(dim), sizes[dim])
        for name, (start, stop) in zip(names, itertools.pairwise(starts), strict=True):
            dims = [*leading, *described[name].dims, *sides]
            variable = file.createVariable(name, "f4", dims, fill_value=np.nan)
            variable.setncatts(described[name].attrs)
            own = [
                k
                for k, c in coordinates.coords.items()
                if k not in dims and set(c.dims) <= set(dims)
            ]
            if own:
                variable.coordinates = " ".join(map(str, own))
            for index in common.progress_bar(name, list(np.ndindex(x.shape[: len(leading)]))):
                variable[index] = x[index][start:stop].reshape(variable.shape[len(leading) :])
    partial.replace(path)
    print(f"wrote {path}: {', '.join(names)}, refined by {factors} and by {time_factor} in time")


# Looking a data set over


def suspicions(fields: Fields) -> list[str]:
    norm = Normalization.fit(fields, wary=False)
    found = []
    norm.report(fields)
    *sides, last = fields.grid
    if last <= 16 and 2 * last <= min(fields.channels, *sides):
        shape = f"{fields.channels} channels on a grid of {fields.grid}"
        found.append(f"{shape} looks like channels-last; save numpy.moveaxis(x, -1, 1)")
    elif fields.channels >= 8 and np.ptp(norm.mean) + np.ptp(norm.std) < norm.std.mean():
        alike = f"the {fields.channels} channels are so alike that they may be steps in time"
        found.append(f'{alike}; if so, give "layout": "NX", or save (T, 1, *grid)')

    # The range that is left without each channel's lowest and highest value.
    axes = tuple(range(1, 1 + len(fields.grid)))
    low, high = np.full((2, *norm.mean.shape), np.nan)
    for row, slab in itertools.product(range(len(fields)), fields.slabs()):
        x = fields.read(row, slab)
        x[(x == norm.minimum) | (x == norm.maximum)] = np.nan
        low = np.fmin(low, np.fmin.reduce(x, axes, keepdims=True))
        high = np.fmax(high, np.fmax.reduce(x, axes, keepdims=True))
    for ends, gaps in ((norm.minimum, low - norm.minimum), (norm.maximum, norm.maximum - high)):
        for channel, (value, far) in enumerate(
            zip(ends.flat, (gaps > 5 * (high - low)).flat, strict=True)
        ):
            if far or any(map(functools.partial(math.isclose, value, rel_tol=1e-6), FILL_VALUES)):
                fix = f"set it to NaN, or convert with --missing={value:.9g}"
                found.append(
                    f"channel {channel} holds {value:g}, which looks like a fill value; {fix}"
                )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=common.expand,
        help="NetCDF, Zarr or HDF5; with --like, one prediction",
    )
    add("--variables", nargs="+", metavar="NAME", help="the channels, in this order")
    add("--output", type=common.expand, help="FILE.npy, a folder for the splits, or FILE.nc")
    add("--split", action="append", metavar="NAME=START/END", help="dates, both included; or rows")
    add("--time", metavar="DIM", help="the dimension of the samples, if it is not time")
    add("--grid", nargs="+", metavar="DIM", help="the grid's dimensions; others become channels")
    add("--missing", type=float, action="append", default=[], help="a stored value that means NaN")
    add("--scale", type=float, default=1.0, help="multiply by this, where the file is not CF")
    add("--offset", type=float, default=0.0, help="and then add this")
    add("--units", help="of the result, where the file does not say")
    add(
        "--like",
        type=common.expand,
        metavar="FILE.npy",
        help="write NetCDF, with this file's coordinates",
    )
    add("--check", type=common.parse_value, metavar="SOURCE", help="look for the usual mistakes")
    add("--ndim", type=int, choices=[2, 3], default=2, help="axes of the grid, for --check")
    args = parser.parse_intermixed_args()
    with common.exit_on_bad_input():
        if args.check:
            found = suspicions(Fields("--check", args.check, args.ndim))
            print("\n".join(f"warning: {each}" for each in found) or "nothing looks wrong")
            sys.exit(1 if found else 0)
        require(args.files, "name a file; see --help")
        args.files.sort(key=lambda path: common.natural_order(str(path)))
        if args.like:
            require(len(args.files) == 1, "--like takes one prediction")
            to_netcdf(args.files[0], args.like, args.output)
        elif args.variables:
            to_npy(args)
        else:
            list_variables(args.files)


if __name__ == "__main__":
    main()
