"""What goes beside NAME.npy: NAME.about.json for any reader, NAME.coords.nc for the way back."""

import datetime
import json
from typing import Any

import numpy as np
from xarray import DataArray, Dataset

from common import Array, Json, describe_axes

from . import clocks, quantities
from .facts import add_facts
from .grids import linear
from .reading import Step, positions

STALE: tuple[str, ...] = ("_", "valid_", "actual_", "bounds", "missing_value", "GRIB_")
STALE += ("GeoTransform",)
STALE += ("cell_measures", "ancillary_variables", "coordinates", "resolution", "STATISTICS_")


def plain(attrs: dict[str, Any]) -> dict[str, Any]:
    """Drop what describes the old file's storage, values or cells."""
    kept = {key: value for key, value in attrs.items() if not key.startswith(STALE)}
    return {key: value for key, value in kept.items() if not isinstance(value, dict | bool)}


def describe(
    steps: dict[str, list[Step]], times: Array, units: Any, grid: DataArray | None = None
) -> Dataset:
    """The coordinates, and for each variable a stand-in with its attributes and other axes.

    `units` replace the files' own: one text for all, or a dictionary with each variable's or None.
    """
    first = next(iter(steps.values()))[0].variable if grid is None else grid
    dims = first.encoding["grid"]
    mapping = first.encoding.get("grid_mapping")
    described = Dataset()
    for key in [*(c.name for c in positions(first).values()), *dims, mapping]:
        if key in first.coords:
            described.coords[key] = (first[key].dims, first[key].values, plain(first[key].attrs))
    for name, (step, *_) in steps.items():
        variable = step.variable if step.position is None else step.variable[0]
        attrs = plain(variable.attrs)
        old = attrs.pop("units", None)
        if new := units[name] if isinstance(units, dict) else units or old:
            attrs["units"] = new
        if old and not quantities.of_one_kind(str(old), str(new)):
            attrs.pop("standard_name", None)  # each has its kind of unit
        attrs.pop("grid_mapping", None)
        if mapping in first.coords:
            attrs["grid_mapping"] = mapping
        name = name.replace("/", "_")
        others = []
        for dim in variable.dims[: -len(step.variable.encoding["grid"])]:
            levels = variable[dim]
            taken = dim in described.coords and not np.array_equal(described[dim], levels)
            others.append(f"{dim}_{name}" if taken else dim)
            described.coords[others[-1]] = (others[-1], levels.values, plain(levels.attrs))
        described[name] = (others, np.zeros(variable.shape[: len(others)]), attrs)
    about = (
        {"standard_name": "time", "axis": "T"}
        if clocks.is_dated(times)
        else {"long_name": "sample"}
    )
    described.coords["time"] = ("time", times, about)
    layout = {"names": list(described), "grid": {dim: first.sizes[dim] for dim in dims}}
    return described.assign_attrs(layout=json.dumps(layout))


def describe_times(times: Array, step: float | None) -> Json:
    description: Json = {"gaps": clocks.gaps_in(times, step)}
    if clocks.is_dated(times):
        description |= {"times": clocks.labels(times, step), "step": step}
        description["calendar"] = times[0].calendar
        last = times[-1].replace(day=15) if len(description["times"][0]) == 7 else times[-1]
        following = last + datetime.timedelta(seconds=step or 0)
        description["next"] = following.isoformat()[: len(description["times"][0])]
    return description


def describe_grid(grid: DataArray) -> Json:
    """Each coordinate at the outer corners of the grid, which all its resolutions share."""
    dims = grid.encoding["grid"]
    sides = [grid.sizes[dim] for dim in dims]
    description: Json = {"sides": sides, "corners": {}}
    for kind, c in positions(grid).items():
        values = c.variable.set_dims(dims).values.astype(float)
        if kind == "latitude" and c.ndim == 1:
            description["latitudes"] = values.tolist()  # shaped to broadcast against the grid
        for axis, side in enumerate(values.shape):
            values = np.unwrap(values, period=360, axis=axis) if kind == "longitude" else values
            ends = np.array([-0.5, side - 0.5])
            values = linear(values, axis, ends, "extend") if side > 1 else values.repeat(2, axis)
        if np.isfinite(values).all() and np.ptp(values):
            description["corners"][kind] = values.tolist()
    return description | describe_axes(description["corners"], len(sides))


def describe_channels(described: Dataset) -> list[Json]:
    channels = []
    for name in json.loads(described.attrs["layout"])["names"]:
        variable = described[name]
        keys = ("units", "standard_name", "long_name")
        about = {key: str(variable.attrs[key]) for key in keys if key in variable.attrs}
        if "units" in about:
            about["si"] = quantities.in_si(about["units"])
            about["si_of"] = about["units"]  # which shows if the units are edited later
        for index in np.ndindex(variable.shape):
            levels = [
                variable[dim].values[at] for dim, at in zip(variable.dims, index, strict=True)
            ]
            words = [f"{level:g}" if isinstance(level, np.number) else level for level in levels]
            channels.append({"name": "_".join(map(str, [name, *words]))} | about)
    add_facts(channels)
    return channels
