"""Many files as one series of each variable, once they are shown to belong together."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from xarray import DataArray

from common import Array, InputError, require

from . import clocks, quantities
from .reading import Step, axis_of, positions, read_steps

# Coordinates that may differ from file to file.
FREE_LABELS = ("expver", "step", "spatial_ref", "band_scale", "band_offset")


def same_values(a: Array, b: Array, circular: bool = False) -> bool:
    """Whether they are equal, up to float32's rounding or a hundredth of their spacing."""
    if a.shape != b.shape or a.dtype.kind not in "iuf" or b.dtype.kind not in "iuf":
        return bool(np.array_equal(a, b))
    a = a.astype(float)
    steps = [np.nanmedian(abs(np.diff(a, axis=n))) for n in range(a.ndim) if a.shape[n] > 1]
    apart = (a - b + 180) % 360 - 180 if circular else a - b
    close = abs(apart) <= max(steps, default=0) / 100 + 3e-7 * abs(a)
    return bool((close | np.isnan(a) & np.isnan(b)).all())


def projection(variable: DataArray) -> dict[str, Any]:
    name = variable.encoding.get("grid_mapping", variable.attrs.get("grid_mapping"))
    attrs = variable[name].attrs if name in variable.coords else {}
    return {key: str(value) for key, value in attrs.items() if key != "GeoTransform"}


def same_grid(a: DataArray, b: DataArray) -> bool:
    grids = [each.encoding["grid"] for each in (a, b)]
    if [a.sizes[dim] for dim in grids[0]] != [b.sizes[dim] for dim in grids[1]]:
        return False
    first = positions(a)
    second = positions(b)
    kinds = first.keys() & second.keys()
    if not kinds:
        return all(same_values(a[p].values, b[q].values) for p, q in zip(*grids, strict=True))
    placed = (same_values(first[k].values, second[k].values, k == "longitude") for k in kinds)
    mappings = [projection(a), projection(b)]
    return all(placed) and all(mappings[1].get(key, v) == v for key, v in mappings[0].items())


def require_one_grid(found: dict[str, dict[Path, DataArray]]) -> None:
    first = next(iter(next(iter(found.values())).values()))
    for name, files in found.items():
        for path, variable in files.items():
            other = f"{name} in {path} is not on the grid of the first"
            require(same_grid(first, variable), f"{other}; put them --onto one grid, or drop it")


def in_order_of(first: DataArray, variable: DataArray) -> DataArray:
    """Axes whose names tell nothing of their order take that of the first variable."""
    grid = first.encoding["grid"]
    if set(grid) != set(variable.encoding["grid"]):
        return variable
    variable = variable.transpose(..., *grid)
    variable.encoding["grid"] = grid
    return variable


def _labels(variable: DataArray) -> dict[Any, Array]:
    """Its levels, bands and the like: all the coordinates that are neither place nor time."""
    used = {*variable.encoding["grid"], variable.encoding["time"]}
    others = {dim: variable[dim].values for dim in variable.dims if dim not in used}
    if not variable.encoding["time"]:  # each file is a sample, which its own labels tell apart
        return others
    scalars = {name: c.values for name, c in variable.coords.items() if not c.dims}
    kept = {name for name in scalars if axis_of(variable, name) not in ("T", "X", "Y")}
    kept -= {*used, *FREE_LABELS, variable.encoding.get("grid_mapping")}
    return others | {name: scalars[name] for name in kept}


def _require_one_variable(name: str, found: dict[Path, DataArray]) -> None:
    (leader, first), *others = found.items()
    labels = _labels(first)
    for path, variable in others:
        own = _labels(variable)
        for key in labels.keys() & own.keys():
            differ = f"{name} has {key} {own[key]} in {path}, but {labels[key]} in {leader}"
            fix = "convert them apart, and join the .npy files in a list"
            require(same_values(labels[key], own[key]), f"{differ}; {fix}")
        if "units" in first.attrs and "units" in variable.attrs:
            units = [str(each.attrs["units"]) for each in (variable, first)]
            quantities.convert(np.zeros(1), units[0], units[1], f"{name} in {path}")


def _require_one_clock(name: str, times: dict[Path, Array]) -> None:
    calendars = {getattr(each[0], "calendar", "no"): path for path, each in times.items()}
    found = " and ".join(f"{calendar} calendar in {path}" for calendar, path in calendars.items())
    require(len(calendars) == 1, f"{name} has {found}; convert them apart")
    steps = [(clocks.step_of(each), path) for path, each in times.items() if len(each) > 2]
    if steps and "no" not in calendars:
        (short, one), (long, other) = min(steps), max(steps)
        assert short is not None and long is not None
        differ = f"{name} has steps of {short / 3600:g} h in {one}, and {long / 3600:g} in {other}"
        require(long <= 1.5 * short or not short, f"{differ}; convert them apart")


def find_steps(
    name: str, found: dict[Path, DataArray], args: argparse.Namespace | None = None
) -> list[Step]:
    """The steps in order of time. One that two files hold counts once, if their values agree."""
    require(found, f"no file has the variable '{name}'; leave out --variables to list them")
    _require_one_variable(name, found)
    steps: list[Step] = []
    times = {}
    for path, variable in found.items():
        require("error" not in variable.encoding, variable.encoding.get("error", ""))
        time = variable.encoding["time"]
        clock = len(steps) + np.arange(variable.sizes.get(time, 1))
        if time in variable.coords and axis_of(variable, time) == "T":
            text = f"{time} in {path} is text, but not dates such as 2001-12-31T18:00"
            require(not isinstance(variable[time].values.flat[0], str | bytes), text)
            clock = variable[time].values.ravel()
        times[path] = np.sort(clock)
        for position, when in enumerate(clock):
            steps.append(Step(when, variable, position if time in variable.dims else None))
    require(steps, f"{name} has no samples")
    _require_one_clock(name, {path: each for path, each in times.items() if len(each)})
    steps.sort(key=lambda step: step.when)
    longest = max(times.values(), key=len)
    spacing = clocks.step_of(longest) if len(longest) > 1 else None
    labels = clocks.labels(np.array([step.when for step in steps]), spacing)
    args = args or argparse.Namespace(missing=[], replace=[], scale=1.0, offset=0.0)
    kept = []
    for _, group in itertools.groupby(zip(labels, steps, strict=True), lambda pair: pair[0]):
        first, *again = (step for _, step in group)
        for step in again:
            a, b = (
                read_in([each], first.variable.attrs.get("units"), args) for each in (first, step)
            )
            if a.shape != b.shape or not np.allclose(a, b, 1e-5, 0, equal_nan=True):
                files = " and ".join(
                    each.variable.encoding.get("path", "") for each in (first, step)
                )
                twice = f"{name} has the time {step.when} twice, with other values, in {files}"
                raise InputError(f"{twice}; drop one")
        kept.append(first)
    return kept


def units_of(variable: DataArray, args: argparse.Namespace) -> str | None:
    """After --scale and --offset, the file's own units no longer hold."""
    kept = args.scale == 1 and args.offset == 0
    return getattr(args, "units", None) or (variable.attrs.get("units") if kept else None)


def read_in(steps: list[Step], units: str | None, args: argparse.Namespace) -> Array:
    """`read_steps`, converted to the `units` if both they and the steps' own are known."""
    x = read_steps(steps, args)
    own = units_of(steps[0].variable, args)
    if not (own and units) or own == units:
        return x
    where = f"{steps[0].variable.name} in {steps[0].variable.encoding.get('path')}"
    pairs = [tuple(quantities.on_the_calendar(str(u), s.when) for u in (own, units)) for s in steps]
    for old, new in set(pairs):
        rows = [pair == (old, new) for pair in pairs]
        x[rows] = quantities.convert(x[rows], old, new, where)
        if quantities.is_difference(steps[0].variable.attrs):
            x[rows] -= quantities.convert(np.zeros(1), old, new, where)
    return x
