"""Correct a model's coarse output by quantile delta mapping, before it is downscaled.

    python tools/debias.py --reference train.npy --historical model_past.npy \\
        --input model_future.npy --transform log --output corrected.npy

In each cell, a value at quantile τ of the input becomes the reference's quantile τ, changed as the
model changes that quantile from its historical run (Cannon et al. 2015, J. Climate 28, 6938).
The change is a ratio for a `log` variable, such as rain, and a difference for any other.
The reference is the fine training data, averaged here over the model's cells. Files that
tools/convert.py dated are corrected month by month and hour by hour, and a long run in moving
windows of years.
"""

import argparse
import itertools
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
from common import (
    Array,
    Fields,
    InputError,
    Normalization,
    Output,
    exit_on_bad_input,
    expand,
    one_each,
    open_array,
    parse_value,
    refuse_angles,
    require,
    require_alike,
    require_spared,
)

from .conversion.checking import FILL_VALUES
from .conversion.grids import block_means
from .conversion.owned import require_own
from .metrics.limits import bounds_of, order_extremes

MOST_VALUES = 2**23  # values of a series in memory; the grid is read in strips
HOUR = 3600
DAY = 24 * HOUR
MONTH_STARTS = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30])


def quantiles(series: Array, levels: Array) -> Array:
    """Each cell's quantiles of a series (T, ...) at its own levels (n, ...), without NaN."""
    ordered = np.sort(series, axis=0)
    count = (~np.isnan(series)).sum(0)
    last = (count - 1).clip(0)
    place = (levels * count - 0.5).clip(0, last)
    below = place.astype(int)
    a, b = (np.take_along_axis(ordered, np.minimum(below + i, last), axis=0) for i in (0, 1))
    return a + (b - a) * (place - below)


def quantile_delta_mapping(
    reference: Array, historical: Array, projected: Array, trace: float | None, noise: Array
) -> Array:
    """Series (T, ...) of any three lengths. The change is a ratio if `trace` is given.

    Values under `trace` are dry. Ties, and so dry days, are ranked by `noise`: where a model is too
    often dry, the days that become wet are a random choice.
    """
    if trace is not None:
        reference, historical, projected = (
            np.where(x < trace, 0, x) for x in (reference, historical, projected)
        )
    ranks = np.lexsort([noise, projected], axis=0).argsort(axis=0)
    levels = (ranks + 0.5) / (~np.isnan(projected)).sum(0).clip(1)
    observed = quantiles(reference, levels)
    past = quantiles(historical, levels)
    if trace is None:
        return observed + projected - past
    ratio = np.maximum(projected, trace / 2) / np.maximum(past, trace / 2)
    drizzle = past < 10 * trace  # which says little of change
    ratio = np.where(drizzle, np.minimum(ratio, 2), ratio)
    # A large ratio rests on a small denominator, so beyond 2 the change is at most the difference.
    corrected = np.minimum(observed * ratio, np.maximum(2 * observed, observed + projected - past))
    dry = (corrected < trace) | ((projected == 0) & (past >= trace))
    return np.where(dry, 0 * corrected, corrected)


def known_mean(series: Array) -> Array:
    return np.asarray(np.nansum(series, 0) / (~np.isnan(series)).sum(0).clip(1))


def keep_mean_change(corrected: Array, sums: Array) -> Array:
    """Scale a series of rain to the model's relative change of the mean.

    The quantiles' ratios do not add up to that (Pierce et al. 2015, J. Hydrometeor. 16, 2421).
    `sums` are the totals of the reference, the historical run and the input, over its seasons.
    """
    observed, past, future = sums
    actual = np.nansum(corrected, 0, float) * past
    factor = np.divide(observed * future, actual, out=np.ones_like(actual), where=actual > 0)
    return corrected * factor.clip(2 / 3, 1.5)


def calendar_of(fields: Fields) -> tuple[Array, Array, Array]:
    """Each sample's year, month, and day of a year of 365."""
    dates = fields.description.get("times", [])
    undated = f"{fields.name} has no dates; make it with tools/convert.py, or give --group none"
    require(dates and all(dates), undated)
    year, month, day = np.array([f"{date[:10]}-15".split("-")[:3] for date in dates], int).T
    if fields.description.get("calendar") == "360_day":
        return year, month, ((30 * month + day - 30.5) * 365 / 360).astype(int)
    return year, month, np.minimum(MONTH_STARTS[month - 1] + day - 1, 364)


def seasons(group: str, series: list[Fields]) -> Iterator[tuple[list[Array], Array]]:
    """For each part of the year: which samples of each series it pools, and which it corrects."""
    if group == "none":
        yield [np.ones(len(each), bool) for each in series], np.ones(len(series[-1]), bool)
        return
    _, months, days = zip(*map(calendar_of, series), strict=True)
    by_group: dict[str, Sequence[Array]] = {
        "month": months,
        "season": [x % 12 // 3 for x in months],
    }
    keys = by_group.get(group, list(days))
    reach = int(group) // 2 if group.isdecimal() else 0
    for key in np.unique(keys[-1]):
        pooled = [abs((each - key + 182) % 365 - 182) <= reach for each in keys]
        own = keys[-1] == key
        for fields, rows in zip(series, pooled, strict=True):
            date = series[-1].description["times"][own.argmax()]
            require(rows.any(), f"{fields.name} has no sample at the time of year of {date}")
        yield pooled, own


def times_of_day(series: list[Fields]) -> Iterator[list[Array]]:
    """For each step of the day, each series' samples of it. A model's bias has a daily cycle."""
    step = series[-1].description.get("step") or DAY
    if step >= DAY or not all(each.description.get("times") for each in series):
        yield [np.ones(len(each), bool) for each in series]
        return
    slots = []
    for each in series:
        minutes = [60 * int(date[11:13]) + int(date[14:16]) for date in each.description["times"]]
        slots.append(60 * np.array(minutes) // max(step, HOUR))
    for slot in np.unique(slots[-1]):
        yield [each == slot for each in slots]


def groups(group: str, series: list[Fields]) -> Iterator[tuple[list[Array], Array]]:
    """`seasons`, each at one time of day."""
    for (pooled, own), hour in itertools.product(seasons(group, series), times_of_day(series)):
        if (own & hour[-1]).any():
            both = [a & b for a, b in zip(pooled, hour, strict=True)]
            for fields, rows in zip(series, both, strict=True):
                if not rows.any():
                    date = series[-1].description["times"][(own & hour[-1]).argmax()]
                    raise InputError(f"{fields.name} has no sample at the time of day of {date}")
            yield both, own & hour[-1]


def periods(span: int | None, historical: Fields, projected: Fields) -> list[tuple[Array, Array]]:
    """For each year of the input: the window of `span` years that ranks it, and its own samples.

    Ranked in one piece, a run's trend would count as weather, and be stretched with it.
    """
    everything = np.ones(len(projected), bool)
    if not span and not all(each.description.get("times") for each in (historical, projected)):
        return [(everything, everything)]
    years = calendar_of(projected)[0]
    span = span or int(np.ptp(calendar_of(historical)[0])) + 1
    firsts = (years - span // 2).clip(max=years.max() - span + 1).clip(years.min())
    return [((first <= years) & (years < first + span), firsts == first) for first in set(firsts)]


def debias(args: argparse.Namespace) -> None:
    reference = Fields("--reference", args.reference, 2)
    historical = Fields("--historical", args.historical, 2, reference.channels)
    projected = Fields("--input", args.input or args.historical, 2, reference.channels)
    rows, columns = projected.grid
    factor = reference.grid[0] // projected.grid[0]
    nested = historical.grid == projected.grid and reference.grid == (
        rows * factor,
        columns * factor,
    )
    grids = {each.name: each.grid for each in (reference, historical, projected)}
    require(nested, f"the model's cells must be square blocks of the reference's; regrid: {grids}")
    sources = [reference, historical, projected]
    for a, b in itertools.combinations(sources, 2):
        require_alike(a.description, b.description, "channels", "place", "step")
    refuse_angles(reference.description or projected.description)
    dated = all(each.description.get("times") for each in sources)
    group = args.group or ("month" if dated else "none")
    known = group in ("none", "month", "season") or (group.isdecimal() and 0 < int(group) < 366)
    require(known, "--group must be none, month, season or a number of days up to 365")
    parts = list(groups(group, sources))
    windows = periods(args.years, historical, projected)
    print(f"{len(parts)} groups of dates (--group {group}), and {len(windows)} windows of years")
    given = args.transform if len(args.transform) > 1 else args.transform[0]
    transforms = one_each(given, reference.channels, "--transform", "one for each channel")
    summaries = [Normalization.fit(each, "none", 0, shared=False) for each in sources]
    named = reference.description.get("channels", [{}] * reference.channels)
    for channel in range(reference.channels):
        ranges = [(x.minimum[channel].item(), x.maximum[channel].item()) for x in summaries]
        for each, (low, high) in zip(sources, ranges, strict=True):
            found = f"{each.name} holds {low:g} to {high:g} in channel {channel}"
            require(not max(high, -low) >= 1e15, f"{found}; mark missing values with NaN")
            require(low not in FILL_VALUES, f"{found}, a fill value; mark missing values with NaN")
    model = np.stack([each.extremes.flatten(1) for each in summaries[1:]])
    model_range = np.stack([np.fmin.reduce(model[:, 0]), np.fmax.reduce(model[:, 1])])
    limits = bounds_of(reference, summaries[0], model_range)
    traces = [
        (args.trace or max(0.01 * mean, 1e-30)) if transform == "log" else None
        for transform, mean in zip(transforms, summaries[0].mean.flatten().tolist(), strict=True)
    ]
    print(f"dry below: {[trace and float(f'{trace:.3g}') for trace in traces]}")

    require_spared(args.output, [path for each in sources for path in each.files])
    about = {"channels": named, "sides": list(projected.grid)} | projected.description
    output = Output(args.output, projected.shape, about, "debias")
    require_own(args.output.with_suffix(".coords.nc"), rb"layout", "debias")
    output.create()
    # Through the descriptor that holds the lock: on SMB, no other could write.
    corrected = np.memmap(output.file, np.float32, "r+", len(output.header), projected.shape)
    longest = max(map(len, (reference, historical, projected)))
    height = max(1, MOST_VALUES // (longest * reference.channels * columns))
    for top in tqdm(range(0, rows, height), "strips", disable=None):
        strip = np.arange(top, min(top + height, rows))
        series = [read_strip(each, strip, rows) for each in (reference, historical, projected)]
        # Drawn row by row, so that the result does not depend on the height of the strips.
        rngs = [np.random.default_rng([args.seed, row]) for row in strip]
        noise = np.stack([rng.random((len(projected), columns)) for rng in rngs], axis=1)
        sums = np.zeros((reference.channels, 3, len(strip), columns))
        for (pooled, in_season), (window, in_years) in itertools.product(parts, windows):
            ranked = pooled[2] & window
            own = in_season & in_years
            chosen = [x[rows] for x, rows in zip(series, [*pooled[:2], ranked], strict=True)]
            for channel, trace in enumerate(traces if own.any() else ()):
                observed, past, future = (each[:, channel] for each in chosen)
                mapped = quantile_delta_mapping(observed, past, future, trace, noise[ranked])
                corrected[own, channel, top : top + height] = mapped[own[ranked]]
                if trace is not None:
                    now = future[own[ranked]]
                    means = map(known_mean, (np.where(observed < trace, 0, observed), past, now))
                    sums[channel] += (~np.isnan(now)).sum(0) * np.array([*means])
        for channel, trace in enumerate(traces):
            x = corrected[:, channel, top : top + height]
            x[:] = (x if trace is None else keep_mean_change(x, sums[channel])).clip(
                *limits[channel]
            )
        order_extremes(corrected[:, :, top : top + height], about["channels"], axis=1)
    corrected.flush()
    output.finish()
    coordinates = Path(projected.parts[0].paths[0]).with_suffix(".coords.nc")
    whole = len(projected.files) == 1 and open_array(projected.files[0]).shape == projected.shape
    args.output.with_suffix(".coords.nc").unlink(missing_ok=True)
    if whole and projected.description and coordinates.exists():  # for convert.py --like
        shutil.copy(coordinates, args.output.with_suffix(".coords.nc"))


def read_strip(fields: Fields, strip: Array, rows: int) -> Array:
    """The series (T, C, strip, columns) of some rows of the model's grid, which has `rows`."""
    factor = fields.grid[0] // rows
    cells = [np.arange(strip[0] * factor, (strip[-1] + 1) * factor), np.arange(fields.grid[1])]
    latitudes = fields.description.get("latitudes", 0)
    area = (
        np.broadcast_to(np.cos(np.radians(latitudes)), fields.grid)[cells[0]] if factor > 1 else 1.0
    )
    series = np.empty((len(fields), fields.channels, len(strip), fields.grid[1] // factor))
    for step in range(len(fields)):
        x = fields.read(step, cells).numpy()
        series[step] = block_means(x[None], factor, area)[0] if factor > 1 else x
    return series


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--reference", type=parse_value, required=True, help="the fine training data"
    )
    parser.add_argument(
        "--historical", type=parse_value, required=True, help="the model in the reference's period"
    )
    parser.add_argument(
        "--input", type=parse_value, help="the run to correct; default: the historical"
    )
    parser.add_argument("--output", type=expand, required=True, help="the .npy file to write")
    parser.add_argument(
        "--transform",
        nargs="+",
        choices=["none", "log"],
        required=True,
        help="one, or one for each channel",
    )
    parser.add_argument("--trace", type=float, help="dry below this; default: 1%% of the mean")
    parser.add_argument("--group", help="month, season, a window's days or none; default: month")
    parser.add_argument(
        "--years", type=int, help="years in a window; default: as the historical run"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the order of ties")
    args = parser.parse_args()
    with exit_on_bad_input():
        require(args.trace is None or 0 < args.trace < math.inf, "--trace must be above 0")
        require(args.seed >= 0, "--seed must be at least 0")
        require(args.years is None or args.years >= 1, "--years must be at least 1")
        debias(args)


if __name__ == "__main__":
    main()
