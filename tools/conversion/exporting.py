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
from common import Array, Json, require

from .describing import plain
from .grids import fine_centres, linear
from .reading import TIFF, kind_of


def refine(values: Array, axis: int, factor: int, circular: bool, corner: bool = False) -> Array:
    """The centres of `factor` cells in each, linearly. Longitudes may jump by 360.

    With `corner`, each coarse point is the first of its fine ones.
    """
    line = np.unwrap(values, period=360, axis=axis) if circular else values
    places = fine_centres(values.shape[axis], factor) + corner * (factor - 1) / (2 * factor)
    fine = linear(line.astype(np.float64), axis, places, "extend")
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


def variables_of(about: Json, like: Json, described: Dataset, count: int) -> Any:
    """Each variable's other axes and attributes: the prediction's own, or else those of --like."""
    names = json.loads(described.attrs["layout"])["names"]
    theirs = {name: (described[name].dims, plain(described[name].attrs)) for name in names}
    channels = about.get("channels", [{}] * count)
    alike = not any(channels) or channels == like.get("channels")
    if alike and count == sum(described[name].size for name in names):
        return theirs
    mapping = {k: v for k, v in theirs[names[0]][1].items() if k == "grid_mapping"}
    own = [channel.get("name", f"channel_{index}") for index, channel in enumerate(channels)]
    own = own if len(set(own)) == count else [f"{name}_{at}" for at, name in enumerate(own)]
    attrs = [{k: v for k, v in each.items() if k not in ("name", "si")} for each in channels]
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


def write_geotiffs(path: Path, x: Array, coordinates: Dataset, variables: Any, sides: Any) -> None:
    """A file for each sample and member, numbered if there are several."""
    importlib.import_module("rioxarray")
    placed = len(sides) == 2 and all(dim in coordinates for dim in sides)
    steps = [np.diff(coordinates[dim]) for dim in sides if placed]
    even = placed and all(np.allclose(step, step[0], rtol=1e-2) for step in steps)
    require(even, "a GeoTIFF needs a 2D grid with evenly spaced coordinates; write .nc instead")
    north, east = sides
    mapping = next(iter(variables.values()))[1].get("grid_mapping")
    crs = "EPSG:4326"
    if mapping:
        crs = importlib.import_module("pyproj").CRS.from_cf(coordinates[mapping].attrs).to_wkt()
    degrees = kind_of(coordinates[north], north) == "latitude"
    require(mapping or degrees, "the file of --like names no projection; write .nc instead")
    indices = list(np.ndindex(x.shape[:-3]))
    names = [
        path.stem + "".join(f"_{at:04d}" for at in index if len(indices) > 1) for index in indices
    ]
    for own in map(path.with_stem, names):
        require(not own.exists(), f"{own} exists; remove it, or choose another name")
    for index, own in zip(indices, map(path.with_stem, names), strict=True):
        axes = {"y": coordinates[north].values, "x": coordinates[east].values}
        scene = xr.DataArray(np.array(x[index], np.float32), axes, ("band", "y", "x"))
        if len(variables) == len(scene):
            scene.attrs["long_name"] = tuple(variables)
        scene = scene.rio.write_crs(crs).rio.write_nodata(np.nan)
        partial = own.with_name(own.name + ".partial")
        scene.rio.to_raster(partial, driver="GTiff", tags=coordinates.attrs, compress="deflate")
        partial.replace(own)


def to_netcdf(source: Path, like: Path, path: Path) -> None:
    """Or to GeoTIFF, if that is the suffix of `path`."""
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
    steps = described.sizes["time"]
    unlike = f"{source} has the shape {x.shape}, which is no refinement of {like}'s"
    unlike += f" {steps} samples on {tuple(coarse.values())}"
    require(x.ndim - len(coarse) in (2, 3), unlike)
    count, channels, *grid = x.shape[-2 - len(coarse) :]
    time_factor = max((count - 1) // max(steps - 1, 1), 1)
    sides = dict(zip(coarse, grid, strict=True))
    factors = {dim: sides[dim] // coarse[dim] for dim in sides}
    whole = all(sides[dim] == coarse[dim] * factors[dim] for dim in sides)
    require(whole and count == (steps - 1) * time_factor + 1, unlike)
    observed = about and about | {"times": about.get("times", [])[::time_factor]}
    common.require_alike(observed, template, "place", "times")
    common.require_space(path, 4 * x.size)

    coordinates = refined(described, factors, time_factor, about.get("alignment") == "corner")
    coordinates.attrs |= provenance(about)
    variables = variables_of(about, template, described, channels)
    used = {"time", *sides, *(dim for others, _ in variables.values() for dim in others)}
    coordinates = coordinates.drop_dims([dim for dim in coordinates.dims if dim not in used])
    path.parent.mkdir(parents=True, exist_ok=True)
    (write_geotiffs if path.suffix in TIFF else write_netcdf)(
        path, x, coordinates, variables, sides
    )
    print(
        f"wrote {path}: {', '.join(variables)}, refined by {factors} and by {time_factor} in time"
    )
