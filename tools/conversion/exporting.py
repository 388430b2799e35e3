"""From a prediction to CF NetCDF or GeoTIFF, on the map of a file that was converted."""

import datetime
import importlib
import itertools
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray import Dataset

import common
from common import Array, InputError, Json, require

from . import clocks, quantities
from .describing import describe_channels, describe_grid, plain
from .grids import fine_centres, linear
from .reading import TIFF, kind_of


def refine(values: Array, axis: int, factor: int, circular: bool, corner: bool = False) -> Array:
    """The centres of `factor` cells in each, linearly. Longitudes may jump by 360.

    With `corner`, each coarse point is the first of its fine ones.
    """
    line = np.unwrap(values, period=360, axis=axis) if circular else values
    places = fine_centres(values.shape[axis], factor) + corner * (factor - 1) / (2 * factor)
    fine = linear(line.astype(np.float64), axis, places, "extend")
    if values.ndim == 1:  # CF wants an axis in order
        return fine
    return fine + (values - line).repeat(factor, axis)


def short_of_the_poles(fine: Array, factor: int) -> Array:
    """A cell that is centred on a pole ends there, so its fine cells share what is left of it."""
    if fine.ndim > 1 or factor == 1:
        return fine.clip(-90, 90)
    blocks = fine.reshape(-1, factor)
    half = (blocks[:, 1] - blocks[:, 0]) / 2
    first = (blocks[:, 0] - half).clip(-90, 90)
    last = (blocks[:, -1] + half).clip(-90, 90)
    squeezed = first[:, None] + np.outer(last - first, (np.arange(factor) + 0.5) / factor)
    return np.where((abs(blocks) > 90).any(1, keepdims=True), squeezed, blocks).ravel()


def refined(
    described: Dataset, factors: dict[str, int], time_factor: int, corner: bool = False
) -> Dataset:
    """The coordinates of a finer grid. Those that are no positions, such as areas, are dropped."""
    coords: dict[Any, Any] = {}
    for name, c in described.coords.items():
        values = c.values
        kind = kind_of(c, name)
        finer = [
            (axis, n) for axis, dim in enumerate(c.dims) if (n := factors.get(str(dim), 1)) > 1
        ]
        if finer and (values.dtype.kind not in "iuf" or not (kind or name in c.dims)):
            continue
        for axis, factor in finer:
            values = refine(values, axis, factor, kind == "longitude", corner)
            values = short_of_the_poles(values, factor) if kind == "latitude" else values
        coords[name] = (c.dims, values, plain(c.attrs))
    times = described["time"].values
    pairs = itertools.pairwise(times)
    between = [a + (b - a) * i / time_factor for a, b in pairs for i in range(time_factor)]
    coords["time"] = ("time", [*between, times[-1]], described["time"].attrs)
    return Dataset(coords=coords, attrs={"Conventions": "CF-1.8"})


def essentials(channels: list[Json]) -> list[tuple[object, ...]]:
    return [(each.get("name"), each.get("units"), each.get("long_name")) for each in channels]


def require_fitting(described: Dataset, template: Json, sidecar: Path) -> None:
    """Refuse coordinates that do not match the array's description."""
    unlike = f"{sidecar} does not fit its array or its description; convert the data again"
    sides = json.loads(described.attrs["layout"])["grid"]
    coords = {k: c for k, c in described.coords.items() if set(c.dims) <= set(sides)}
    grid = xr.DataArray(np.broadcast_to(0, [*sides.values()]), coords, [*sides])
    grid.encoding["grid"] = [*sides]
    own = describe_grid(grid) | {"file": str(sidecar)}
    require(own["sides"] == template.get("sides"), unlike)
    if described["time"].dtype.kind == "O":
        own["times"] = [date.isoformat() for date in described["time"].values]
    require(len(own.get("times", ())) == len(template.get("times", ())), unlike)
    common.require_alike(own, template, "place", "times")


def variables_of(about: Json, described: Dataset, count: int) -> Any:
    """Each variable's other axes and attributes: the prediction's own, or else those of --like."""
    names = json.loads(described.attrs["layout"])["names"]
    theirs = {name: (described[name].dims, plain(described[name].attrs)) for name in names}
    channels = about.get("channels", [{}] * count)
    alike = not any(channels) or essentials(channels) == essentials(describe_channels(described))
    if alike and count == sum(described[name].size for name in names):
        return theirs
    mapping = {k: v for k, v in theirs[names[0]][1].items() if k == "grid_mapping"}
    own = [channel.get("name", f"channel_{index}") for index, channel in enumerate(channels)]
    own = own if len(set(own)) == count else [f"{name}_{at}" for at, name in enumerate(own)]
    keys = ("units", "standard_name", "long_name")
    attrs = [{key: each[key] for key in keys if key in each} for each in channels]
    return {name: ((), each | mapping) for name, each in zip(own, attrs, strict=True)}


def provenance(about: Json) -> dict[str, str]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    commands = [about.get("command"), f"{now} {shlex.join(sys.argv)}"]
    history = {"history": "\n".join(filter(None, commands))}
    return history | ({"checkpoint": about["checkpoint"]} if "checkpoint" in about else {})


def write_netcdf(path: Path, x: Array, coordinates: Dataset, variables: Any, sides: Any) -> None:
    leading = ["member", "time"][len(sides) + 3 - x.ndim :]
    if "member" in leading:
        coordinates["member"] = ("member", np.arange(len(x)), {"standard_name": "realization"})
    partial = path.with_name(path.name + ".partial")
    no_fill = {name: {"_FillValue": None} for name in coordinates.coords}
    coordinates.to_netcdf(partial, engine="netcdf4", encoding=no_fill)
    with netCDF4.Dataset(partial, "a") as file:  # xarray would want all the values at once
        for dim in sides.keys() - file.dimensions.keys():
            file.createDimension(dim, sides[dim])
        start = 0
        for name, (others, attrs) in variables.items():
            dims = [*leading, *others, *sides]
            shape = [len(file.dimensions[dim]) for dim in dims[len(leading) :]]
            chunks = [1] * (len(dims) - 2) + shape[-2:]
            variable = file.createVariable(
                name, "f4", dims, "zlib", chunksizes=chunks, fill_value=np.nan
            )
            variable.setncatts(attrs)
            inside = [k for k, c in coordinates.coords.items() if set(c.dims) <= set(dims)]
            if own := [str(k) for k in inside if k not in (*dims, attrs.get("grid_mapping"))]:
                variable.coordinates = " ".join(own)
            count = int(np.prod(shape[: len(others)]))
            for index in common.progress_bar(name, list(np.ndindex(x.shape[: len(leading)]))):
                variable[index] = x[index][start : start + count].reshape(shape)
            start += count
    partial.replace(path)


def projection_and_unit(attrs: dict[str, Any], units: str | None) -> tuple[Any, float]:
    """A CF grid mapping as pyproj's CRS, and how many of its units one of the axes' is."""
    from_cf = importlib.import_module("pyproj").CRS.from_cf
    if not (units and from_cf(attrs).is_projected):
        return from_cf(attrs), 1.0
    if quantities.of_one_kind(units, "rad") and "perspective_point_height" in attrs:  # scan angles
        metres = (
            quantities.convert(np.ones(()), units, "rad", "x") * attrs["perspective_point_height"]
        )
    else:
        metres = quantities.convert(np.ones(()), units, "m", "the grid's x")
    shifts = {
        key: attrs[key] * metres for key in ("false_easting", "false_northing") if key in attrs
    }
    crs = from_cf(attrs | shifts)  # CF gives those in the axes' units
    return crs, float(metres) / crs.axis_info[0].unit_conversion_factor


def write_geotiffs(path: Path, x: Array, coordinates: Dataset, variables: Any, sides: Any) -> None:
    """A file for each sample and member, numbered if there are several."""
    importlib.import_module("rioxarray")
    rasterio = importlib.import_module("rasterio")
    placed = len(sides) == 2 and all(dim in coordinates for dim in sides)
    steps = [np.diff(coordinates[dim]) for dim in sides if placed]
    even = placed and all(np.allclose(step, step[0], rtol=1e-2) for step in steps)
    require(even, "a GeoTIFF needs a 2D grid with evenly spaced coordinates; write .nc instead")
    north, east = sides
    mapping = next(iter(variables.values()))[1].get("grid_mapping")
    degrees = kind_of(coordinates[north], north) == "latitude"
    require(mapping or degrees, "the file of --like names no projection; write .nc instead")
    upright = kind_of(coordinates[east], east) not in ("latitude", "Y")
    require(upright, "a GeoTIFF has rows of one northing, unlike this grid; write .nc instead")
    attrs = dict(coordinates[mapping].attrs) if mapping else {"crs_wkt": "EPSG:4326"}
    crs, scale = projection_and_unit(attrs, coordinates[east].attrs.get("units"))
    indices = list(np.ndindex(x.shape[:-3]))
    names = [
        path.stem + "".join(f"_{at:04d}" for at in index if len(indices) > 1) for index in indices
    ]
    for own in map(path.with_stem, names):
        require(not own.exists(), f"{own} exists; remove it, or choose another name")
    for index, own in zip(indices, map(path.with_stem, names), strict=True):
        axes = {"y": scale * coordinates[north].values, "x": scale * coordinates[east].values}
        scene = xr.DataArray(np.array(x[index], np.float32), axes, ("band", "y", "x"))
        if len(variables) == len(scene):
            scene.attrs["long_name"] = tuple(variables)
        scene = scene.rio.write_crs(crs).rio.write_nodata(np.nan)
        partial = own.with_name(own.name + ".partial")
        with rasterio.Env(GDAL_PAM_ENABLED="NO"):  # otherwise GDAL writes a second file
            scene.rio.to_raster(partial, driver="GTiff", tags=coordinates.attrs, compress="deflate")
            with rasterio.open(partial) as file:
                kept = file.crs and (file.crs.is_projected or not crs.is_derived)
        if not kept:
            partial.unlink()
            raise InputError("a GeoTIFF cannot hold this projection; write .nc instead")
        partial.replace(own)


def to_netcdf(source: Path, like: Path, path: Path) -> None:
    """Write NetCDF, or GeoTIFF if that is the suffix of `path`."""
    require(path and path.suffix in (".nc", *TIFF), "give --output FILE.nc or FILE.tif")
    require(not path.exists(), f"{path} exists; remove it, or choose another name")
    sidecar = like.with_suffix(".coords.nc")
    x = common.open_array(str(source))
    require(sidecar.exists(), f"no {sidecar}; --like takes a .npy file that this tool wrote")
    about = common.read_description(source)
    template = common.read_description(like)
    coder = xr.coders.CFDatetimeCoder(use_cftime=True)
    described = xr.load_dataset(sidecar, decode_times=coder, decode_timedelta=False)
    coarse = json.loads(described.attrs["layout"])["grid"]
    require_fitting(described, template, sidecar)
    if about.get("forecast"):  # it has its own dates, and takes only the grid of --like
        template = template | {"times": about.get("times", [])}
        leads = np.arange(1, x.shape[-2 - len(coarse)] + 1)
        if template["times"]:
            leads = clocks.from_labels(about["times"], about["calendar"])
        described = described.assign_coords(time=("time", leads, described["time"].attrs))
    steps = described.sizes["time"]
    unlike = f"{source} has the shape {x.shape}, which is no refinement of {like}'s"
    unlike += f" {steps} samples on {tuple(coarse.values())}"
    require(x.ndim - len(coarse) in (2, 3), unlike)
    count, channels, *grid = x.shape[-2 - len(coarse) :]
    means = bool(about.get("time_mean"))  # then the last date has its whole span too
    time_factor = max(count // steps if means else (count - 1) // max(steps - 1, 1), 1)
    sides = dict(zip(coarse, grid, strict=True))
    factors = {dim: sides[dim] // coarse[dim] for dim in sides}
    whole = all(sides[dim] == coarse[dim] * factors[dim] for dim in sides)
    require(whole and count == (steps - 1) * time_factor + (time_factor if means else 1), unlike)
    observed = about and about | {"times": about.get("times", [])[::time_factor]}
    common.require_alike(observed, template, "place", "times")
    common.require_space(path, 4 * x.size)

    coordinates = refined(described, factors, time_factor, about.get("alignment") == "corner")
    if means and about.get("step"):  # a day's mean begins at midnight, wherever it is stamped
        first = described["time"].values[0]
        first = first.replace(hour=0, minute=0) if len(about["times"][0]) == 10 else first
        times = [first + datetime.timedelta(seconds=row * about["step"]) for row in range(count)]
        coordinates["time"] = ("time", times, described["time"].attrs)
    coordinates.attrs |= provenance(about)
    variables = variables_of(about, described, channels)
    used = {"time", *sides, *(dim for others, _ in variables.values() for dim in others)}
    coordinates = coordinates.drop_dims([dim for dim in coordinates.dims if dim not in used])
    path.parent.mkdir(parents=True, exist_ok=True)
    (write_geotiffs if path.suffix in TIFF else write_netcdf)(
        path, x, coordinates, variables, sides
    )
    print(
        f"wrote {path}: {', '.join(variables)}, refined by {factors} and by {time_factor} in time"
    )
