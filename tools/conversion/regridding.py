"""From one grid to another: a region of it, its blocks, or another file's cells."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.interpolate import NdBSpline
from xarray import DataArray, Dataset

from common import Array, InputError, require

from . import clocks, quantities
from .describing import describe_grid
from .grids import block_means
from .joining import projection, same_grid
from .reading import positions

Regridder = Callable[[Array], Array]  # of stacks (N, C, *grid)


def horizontal(variable: DataArray, why: str) -> tuple[DataArray, DataArray, bool]:
    """Its northward and eastward coordinates, and whether they are degrees."""
    found = positions(variable)
    for north, east in (("latitude", "longitude"), ("Y", "X")):
        if north in found and east in found:
            return found[north], found[east], north == "latitude"
    where = f"{variable.name} in {variable.encoding.get('path')}"
    raise InputError(f"{why} needs coordinates, and {where} has none")


def crop(variable: DataArray, region: Sequence[float]) -> DataArray:
    """The rows and columns with a cell in SOUTH NORTH WEST EAST, which may cross the date line."""
    south, north, west, east = region
    y, x, degrees = horizontal(variable, "--region")
    eastward = (x - west) % 360 if degrees else x - west
    width = (east - west) % 360 or 360 if degrees else east - west
    inside = (south <= y) & (y <= north) & (eastward >= 0) & (eastward <= width)
    require(inside.any(), f"--region {list(region)} holds no cell of {variable.name}")
    chosen = {}
    for dim in inside.dims:
        cells = np.flatnonzero(inside.any([other for other in inside.dims if other != dim]))
        if x.dims != (dim,):
            cells = np.arange(cells[0], cells[-1] + 1)
        elif (np.diff(cells) > 1).any():  # the file's seam runs through the region
            cells = np.roll(cells, -1 - np.diff(cells).argmax())
        chosen[dim] = cells
    variable = variable.isel(chosen)
    longitudes = variable[x.name]
    if degrees and x.ndim == 1 and (abs(np.diff(longitudes)) > 180).any():  # CF wants them in order
        steady = west + (longitudes.values - west) % 360
        variable = variable.assign_coords({x.name: (x.dims, steady, x.attrs)})
    return variable


def empty_grid(variable: DataArray, factor: int) -> DataArray:
    """Its grid alone, coarsened by `factor`. Cells that fill no block are dropped."""
    grid = variable.encoding["grid"]
    coords = {}
    for name, c in variable.coords.items():
        values = c.variable
        if name == variable.encoding.get("grid_mapping") or (c.dims and set(c.dims) <= set(grid)):
            if factor > 1 and c.dims:
                if positions(variable).get("longitude", DataArray()).name == name:
                    values = values.to_base_variable().copy(data=np.unwrap(c.values, period=360))
                values = values.coarsen(dict.fromkeys(c.dims, factor), "mean", "trim")
            coords[name] = (c.dims, values.values, c.attrs)
    sides = [variable.sizes[dim] // factor for dim in grid]
    require(min(sides), f"--coarsen {factor} is more than a side of {variable.name}'s grid")
    empty = DataArray(np.broadcast_to(0, sides), coords, grid, name=variable.name)
    empty.encoding = variable.encoding | {"time": None}
    return empty


def _around(x: Array, centre: float) -> Array:
    return np.asarray((x - centre + 180) % 360 - 180 + centre)


def _padded(line: Array, centre: float | None) -> tuple[Array, Array]:
    """A rising coordinate with one more cell at each end, and where each comes from: -1 is nowhere.

    Longitudes move to within 180 degrees of the `centre`, and wrap around if they circle the globe.
    """
    if centre is not None:
        line = np.unwrap(line, period=360)
        if np.ptp(line) + 1.5 * abs(line[1] - line[0]) > 360:
            line, cells = np.unique(_around(line, centre).round(6), return_index=True)
            return np.r_[line[-1] - 360, line, line[0] + 360], np.r_[cells[-1], cells, cells[0]]
        line = line + _around(line.mean(), centre) - line.mean()
    cells = np.argsort(line)
    return np.pad(line[cells], 1, "reflect", reflect_type="odd"), np.r_[-1, cells, -1]


def _scatter(source: DataArray, target: DataArray) -> Regridder:
    """Each point goes to the cell that holds it. A cell has the mean of its points, or NaN."""
    points = []
    for each in (source, target):
        y, x, _ = horizontal(each, "--onto")
        dims = each.encoding["grid"]
        lat, lon = (np.radians(c.broadcast_like(y + x).transpose(*dims).values) for c in (y, x))
        points.append(
            np.stack([np.sin(lat), np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon)], -1)
        )
    require(horizontal(target, "--onto")[2], "stations need a grid with latitudes and longitudes")
    centres = np.pad(points[1], [(1, 1), (1, 1), (0, 0)], "reflect", reflect_type="odd")
    tree = importlib.import_module("scipy.spatial").KDTree(centres.reshape(-1, 3))
    numbers = np.pad(np.arange(target.size).reshape(target.shape), 1, constant_values=-1)
    cells = numbers.ravel()[tree.query(points[0])[1]]  # nearest to the added rim is outside
    require((cells >= 0).any(), f"no point of {source.name} lies on the grid of --onto")
    if outside := int((cells < 0).sum()):
        clocks.warn(
            f"{outside} of {source.name}'s {len(cells)} points are off the grid, and left out"
        )

    def scatter(x: Array) -> Array:
        sums = np.zeros((2, *x.shape[:2], target.size + 1))  # the last is for those outside
        *reports, points = np.nonzero(~np.isnan(x))
        np.add.at(sums[0], (*reports, cells[points]), x[*reports, points])
        np.add.at(sums[1], (*reports, cells[points]), 1)
        with np.errstate(invalid="ignore"):
            return np.asarray((sums[0] / sums[1])[..., :-1].reshape(*x.shape[:2], *target.shape))

    return scatter


def by_nature(regrid: Regridder, nature: str) -> Regridder:
    """Directions are averaged as unit vectors, and a cell takes its most widespread class."""

    def directions(x: Array) -> Array:
        east, north = (regrid(part(np.radians(x))) for part in (np.sin, np.cos))
        return np.asarray(np.degrees(np.arctan2(east, north)).round(6) % 360)

    def classes(x: Array) -> Array:
        most = regrid(0 * x)
        winner = most.copy()
        for label in np.unique(x[~np.isnan(x)]):
            share = regrid((x == label) + 0 * x)
            winner[share > most] = label
            most = np.fmax(most, share)
        return winner

    return {"direction": directions, "class": classes}.get(nature, regrid)


def regridder(source: DataArray, fine: DataArray, factor: int, conserve: bool) -> Regridder:
    """Onto the grid of `fine`, in blocks of `factor`. Beyond the source it gives NaN."""
    target = empty_grid(fine, factor)
    if len(source.encoding["grid"]) == 1:
        return _scatter(source, target)
    if same_grid(source, fine):
        whole: Any = (..., *[slice(side * factor) for side in target.shape])
        latitudes = describe_grid(fine).get("latitudes", 0)
        area = np.broadcast_to(np.cos(np.radians(latitudes)), fine.shape[-target.ndim :])[whole]
        return lambda x: block_means(x[whole], factor, area) if factor > 1 else x
    y, x, degrees = horizontal(source, "--onto")
    new_y, new_x, also_degrees = horizontal(target, "--onto")
    name = f"{source.name} in {source.encoding.get('path')}"
    plain = y.ndim == x.ndim == 1 and len(source.encoding["grid"]) == target.ndim == 2
    require(plain, f"--onto needs a 2D grid with 1D coordinates, unlike {name}; use CDO or xESMF")
    alike = degrees == also_degrees and (degrees or projection(source) == projection(target))
    require(alike, f"{name} is in another projection than --onto's; reproject it with gdalwarp")
    straight = new_y.ndim == 1
    require(straight or not conserve, f"{name}: a curved grid takes only --method bilinear")

    if not degrees and "units" in y.attrs and "units" in new_y.attrs:  # kilometres, or metres
        y, x = (
            c.copy(data=quantities.convert(c.values, c.units, new_y.units, name)) for c in (y, x)
        )
    eastings = np.unwrap(new_x.values, period=360) if degrees else new_x.values
    north, rows = _padded(y.values.astype(float), None)
    east, columns = _padded(x.values.astype(float), eastings.mean() if degrees else None)
    upright = y.dims[0] == source.encoding["grid"][0]
    new_x = new_x.copy(data=eastings)
    if conserve:
        method = _conservative(north, east, new_y, new_x, target.dims, degrees)
    else:
        places = [c.variable.set_dims(dict(target.sizes)).values for c in (new_y, new_x)]
        method = _bilinear(north, east, np.stack(places, axis=-1))

    def regrid(stack: Array) -> Array:
        stack = stack if upright else stack.swapaxes(2, 3)
        stack = np.pad(stack, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
        return method(stack[:, :, rows][..., columns])

    return regrid


def _bilinear(north: Array, east: Array, places: Array) -> Regridder:
    """At `places` (*grid, 2), from the known neighbours, where they have half of the weight."""
    knots = tuple(np.pad(line, 1, "edge") for line in (north, east))
    points = np.fmin(np.fmax(places, [north[0], east[0]]), [north[-1], east[-1]]).reshape(-1, 2)
    weights = NdBSpline.design_matrix(points, knots, 1)
    weights.resize(len(points), len(north) * len(east))

    def interpolate(stack: Array) -> Array:
        cells = stack.reshape(-1, weights.shape[1]).T
        known = weights @ ~np.isnan(cells)
        new = weights @ np.nan_to_num(cells) / np.where(known > 0.499, known, np.nan)
        return np.asarray(new.T.reshape(*stack.shape[:2], *places.shape[:-1]))

    return interpolate


def _conservative(
    north: Array, east: Array, y: DataArray, x: DataArray, dims: Sequence[Any], degrees: bool
) -> Regridder:
    """Each cell at `y` and `x` is the mean of the known cells that it overlaps, by area."""
    importlib.import_module("xarray_regrid")
    cells = Dataset(coords={"y": np.sort(y.values), "x": np.sort(x.values)})
    # A row on a pole has an area, which xarray-regrid's own weights would make 0.
    pole = 90 - np.diff(north).min() / 8
    widths = np.cos(np.radians(north.clip(-pole, pole)))[:, None] if degrees else 1.0

    def average(stack: Array) -> Array:
        both = widths * np.stack([np.nan_to_num(stack), ~np.isnan(stack)])
        sums = DataArray(both, {"y": north, "x": east}, ("sum", "n", "c", "y", "x"))
        sums = sums.regrid.conservative(cells, None, skipna=False, time_dim=None)
        new = sums[0] / sums[1].where(sums[1] > 1e-12)
        new = new.sel(y=y.values, x=x.values).rename(y=y.dims[0], x=x.dims[0])
        return np.asarray(new.transpose("n", "c", *dims).as_numpy().values)

    return average
