"""From people's files to .npy: which samples, on which grid, in which units."""

import argparse
import dataclasses
import itertools
import math
import re
from pathlib import Path

import numpy as np
from xarray import DataArray

import common
from common import Array, require

from . import clocks, quantities, regridding
from .checking import is_running_total, jumps
from .describing import describe, describe_channels, describe_grid, describe_times
from .facts import drop_false_bounds
from .joining import find_steps, in_order_of, read_in, require_one_grid, same_grid, units_of
from .owned import require_own
from .reading import Step, arrange, open_files, open_variables

ACCUMULATED = r"(?i)ccum|cumulat|integral_of|: sum"
MOST_NEIGHBOURS = 64
BLOCK = 2**18  # values of one variable that are read and regridded at once


@dataclasses.dataclass
class Series:
    """One variable of the output."""

    steps: list[Step]  # one for each sample
    units: str | None
    regrid: regridding.Regridder

    def read(self, rows: Array, args: argparse.Namespace) -> Array:
        files = itertools.groupby((self.steps[row] for row in rows), lambda step: id(step.variable))
        stacks = [read_in(list(steps), self.units, args) for _, steps in files]
        name = self.steps[0].variable.name
        require(len({x.shape[1:] for x in stacks}) == 1, f"{name} changes its levels between files")
        return self.regrid(np.concatenate(stacks))


def open_target(args: argparse.Namespace) -> DataArray:
    """The variable of --onto with the most cells."""
    variables = open_variables(args.onto, args.assume_calendar).values()
    largest = max(variables, key=lambda variable: (variable.ndim > 1, variable.size), default=None)
    require(largest is not None, f"--onto {args.onto} holds no variable")
    assert largest is not None
    extra = {dim: 0 for dim in largest.dims[:-2] if not clocks.is_dated(largest[dim])}
    plain = argparse.Namespace(time=None, grid=None)
    return arrange(largest.isel(extra), plain)


def shared_times(steps: dict[str, list[Step]], onto: DataArray | None) -> dict[str, list[Step]]:
    """Each variable's steps at the same times. Only with `onto` may any be dropped."""
    timed = any(each[0].variable.encoding["time"] for each in steps.values())
    moving = {
        n: each for n, each in steps.items() if each[0].variable.encoding["time"] or not timed
    }
    times = {name: np.array([step.when for step in each]) for name, each in moving.items()}
    labels = {name: clocks.labels(each, clocks.step_of(each)) for name, each in times.items()}
    leader = next(iter(times))
    for name, clock in times.items():
        calendars = [getattr(each[0], "calendar", "no") for each in (clock, times[leader])]
        differ = f"{name} has {len(clock)} times and {leader} {len(times[leader])}, and they differ"
        unlike = f"{name} has the {calendars[0]} calendar, and {leader} the {calendars[1]}"
        require(calendars[0] == calendars[1], f"{unlike}; convert them apart")
        fix = "convert them apart, or --onto one of the files for the dates that they share"
        require(onto is not None or labels[name] == labels[leader], f"{differ}; {fix}")
    shared = set.intersection(*map(set, labels.values()))
    require(shared, f"{', '.join(times)} share no date, or have other steps; convert them apart")
    if onto is not None and onto.encoding["time"] and clocks.is_dated(times[leader]):
        theirs = np.sort(onto[onto.encoding["time"]].values.ravel())
        alike = getattr(theirs[0], "calendar", None) == times[leader][0].calendar
        both = shared & set(clocks.labels(theirs, clocks.step_of(theirs))) if alike else set()
        print(f"{len(both)} of {len(shared)} dates are --onto's too: keeping {len(both or shared)}")
        shared = both or shared
    chosen = {
        name: [step for step, label in zip(each, labels[name], strict=True) if label in shared]
        for name, each in moving.items()
    }
    return {name: chosen.get(name, each[:1] * len(shared)) for name, each in steps.items()}


def gather(args: argparse.Namespace) -> tuple[dict[str, Series], Array, DataArray]:
    """The output's variables, times and grid. Nothing is read yet."""
    files = open_files(args.files, args.assume_calendar)
    found = {
        name: {path: arrange(each[name], args) for path, each in files.items() if name in each}
        for name in args.variables
    }
    for name, each in found.items():
        require(each, f"no file has the variable '{name}'; leave out --variables to list them")
    for dim in (choice.partition("=")[0] for choice in args.select):
        used = any(dim in v.dims for each in files.values() for v in each.values())
        require(used, f"--select {dim}: no variable has that dimension")
    whole = open_target(args) if args.onto else next(iter(found[args.variables[0]].values()))
    fine = regridding.crop(whole, args.region) if args.region else whole
    for each in found.values():
        for path, variable in each.items():
            variable = in_order_of(whole, variable)
            cropped = args.region and same_grid(variable, whole)
            each[path] = regridding.crop(variable, args.region) if cropped else variable
    for group in [{name: each} for name, each in found.items()] if args.onto else [found]:
        require_one_grid(group)

    steps = {name: find_steps(name, each, args) for name, each in found.items()}
    timed = [name for name, each in steps.items() if each[0].variable.encoding["time"]]
    require(timed or not args.time, f"--time {args.time}: no variable has that dimension")
    onto = None if not args.onto else regridding.empty_grid(fine, 1) if args.own_dates else fine
    steps = shared_times(steps, onto)
    times = np.array([step.when for step in steps[(timed or args.variables)[0]]])

    wanted = dict(pair.partition("=")[::2] for pair in args.to_units)
    require(wanted.keys() <= steps.keys() and all(wanted.values()), "--to-units takes NAME=UNITS")
    series = {}
    for name, own in steps.items():
        first = own[0].variable
        units = units_of(first, args)
        require(units or name not in wanted, f"--to-units: {name} has no units; give --units")
        nature = quantities.nature(first.attrs)
        conserve = args.method == "conservative" if args.method else nature == "flux"
        regrid = regridding.regridder(first, fine, args.coarsen, conserve)
        if args.coarsen > 1 or not same_grid(first, fine):
            regrid = regridding.by_nature(regrid, nature)
        if (
            len(own) > 1
            and re.search(ACCUMULATED, str([*first.attrs.values()]))
            and not args.totals
        ):
            start = np.concatenate([read_in([step], units, args) for step in own[:25]])
            fix = "take its differences first, as `cdo deltat` does, or keep it with --totals"
            require(not is_running_total(start), f"{name} accumulates from step to step; {fix}")
        if not same_grid(first, fine) and len(first.encoding["grid"]) > 1:
            print(f"{name}: regridded {'conservatively' if conserve else 'bilinearly'}")
        series[name] = Series(own, wanted.get(name, units), regrid)
    for count in range(1, args.neighbours + 1):
        for word, lag in {"before": -count, "after": count}.items():
            for name in timed:
                lagged = [steps[name][row] for row in clocks.neighbours(times, lag)]
                series[f"{name}_{word}{count}"] = dataclasses.replace(series[name], steps=lagged)
    return series, times, regridding.empty_grid(fine, args.coarsen)


def write_series(
    output: common.Output,
    name: str,
    series: Series,
    start: int,
    rows: Array,
    args: argparse.Namespace,
) -> None:
    """Write one variable's channels, and warn of values that contradict its metadata."""
    first = series.steps[0]
    size = first.variable.size // (1 if first.position is None else len(first.variable))
    depth = max(BLOCK // max(size, math.prod(output.shape[2:])), 1)
    summaries = np.full((4, len(rows)), np.nan)
    for top in common.progress_bar(name, range(0, len(rows), depth)):
        stack = series.read(rows[top : top + depth], args)
        for index, x in enumerate(stack, top):
            output.write(index, x, (start, *[0] * (x.ndim - 1)))
        known = np.ma.masked_invalid(stack.reshape(len(stack), -1))
        found = [known.mean(1), known.std(1), known.min(1), known.max(1)]
        summaries[:, top : top + depth] = np.ma.stack(found).filled(np.nan)
    means, spreads, lowest, highest = summaries
    for channel in output.description["channels"][start : start + stack.shape[1]]:
        drop_false_bounds(channel, np.fmin.reduce(lowest), np.fmax.reduce(highest))
    if np.isnan(means).all():
        clocks.warn(f"{name} has no value; check its valid range, --missing and the grid")
    if series.units and quantities.in_si(series.units) == "K" and (lowest < -100).any():
        cause = "its packing may not be CF's: see --scale and --offset"
        clocks.warn(f"{name} has values below 0 K, down to {np.nanmin(lowest):g}; {cause}")
    files = [series.steps[row].variable.encoding.get("path") for row in rows]
    for index in jumps(means, spreads):
        if files[index] != files[index - 1]:
            jump = f"{name} jumps by {means[index] - means[index - 1]:.3g} at sample {index}"
            clocks.warn(f"{jump}, where {files[index]} begins; are its units what it says?")


def write_calendar(path: Path, features: dict[str, Array], rows: Array, dates: common.Json) -> None:
    description = dates | {"channels": [{"name": name} for name in features], "sides": [1]}
    output = common.Output(path, (len(rows), len(features)), description, "convert")
    output.create()
    output.write(0, np.column_stack(list(features.values()))[rows])
    output.finish()
    print(f"its columns: {', '.join(features)}")


def calendar_alone(args: argparse.Namespace) -> None:
    """Write only the calendar features, for a .npy file that came with no dates."""
    require(args.calendar and args.output, "--dates goes with --calendar and --output FILE.npy")
    common.require_spared(args.output, list(map(str, args.files)))
    count = sum(len(common.open_array(str(path))) for path in args.files)
    times = clocks.regular(args.dates, count)
    dates = describe_times(times, clocks.step_of(times))
    write_calendar(
        args.output, clocks.calendar_features(times, args.drift), np.arange(count), dates
    )


def to_npy(args: argparse.Namespace) -> None:
    require(args.output, "give --output FILE.npy, or with --split a folder")
    require(args.coarsen >= 1, "--coarsen must be at least 1")
    require(0 <= args.neighbours <= MOST_NEIGHBOURS, f"--neighbours is from 0 to {MOST_NEIGHBOURS}")
    require(args.calendar or not args.drift, "--drift goes with --calendar")
    series, times, grid = gather(args)
    splits = {} if args.split else {args.output: np.arange(len(times))}
    for name, _, span in (each.partition("=") for each in args.split or ()):
        path = args.output / f"{name}.npy"  # a name may have several periods
        rows = clocks.choose_rows(times, span)
        splits[path] = np.union1d(splits.get(path, rows), rows)
    for (a, rows), (b, others) in itertools.combinations(splits.items(), 2):
        if shared := len(np.intersect1d(rows, others)):
            clocks.warn(f"{a} and {b} share {shared} samples")
    for path in splits:
        require_own(path.with_suffix(".coords.nc"), rb"layout", "convert")
    features = clocks.calendar_features(times, args.drift) if args.calendar else {}
    counts = [each.read(np.arange(1), args).shape[1] for each in series.values()]
    starts = np.cumsum([0, *counts]).tolist()
    own = next(iter(series.values())).steps[0].variable  # one date has no step, but its file may
    whole = (
        own[own.encoding["time"]].values.ravel() if own.encoding["time"] in own.coords else times
    )
    step = clocks.step_of(times) or clocks.step_of(np.sort(whole))
    steps = {name: each.steps for name, each in series.items()}
    units = {name: each.units for name, each in series.items()}
    for path, rows in splits.items():
        clocks.warn_of_gaps(times[rows])
        described = describe(steps, times[rows], units, grid)
        dates = describe_times(times[rows], step)
        description = {"channels": describe_channels(described)} | describe_grid(grid) | dates
        output = common.Output(path, (len(rows), starts[-1], *grid.shape), description, "convert")
        output.create()
        for (name, each), start in zip(series.items(), starts, strict=False):
            write_series(output, name, each, start, rows, args)
        described.to_netcdf(path.with_suffix(".coords.nc"))
        output.finish()
        if features:
            write_calendar(path.with_suffix(".calendar.npy"), features, rows, dates)
    listed = (f"{name} from {start}" for name, start in zip(series, starts, strict=False))
    print(f"channels: {', '.join(listed)}")
