"""The change from one period to another: of means and quantiles, and where it is significant.

    python tools/change.py past.npy future.npy --plot change.png

Each is a .npy file on one 2D grid, (N, C, *grid) with or without a leading axis of members.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, InputError, Json, require

from .conversion.owned import PICTURE, require_own
from .debias import quantiles

LEVELS = (0.05, 0.5, 0.95, 0.99)
SIGNIFICANCE = 0.05
MOST_VALUES = 2**24  # values of a series in memory; the grid is read in strips


class Period:
    """A file's statistics for each cell, (C, *grid), over its members and samples."""

    def __init__(self, path: Path) -> None:
        x = common.open_array(str(path))
        require(x.ndim in (4, 5), f"{path} is {x.shape}, not ([members,] N, C, rows, columns)")
        x = x.reshape(-1, *x.shape[-4:])
        self.about = common.read_description(path)
        starts = year_starts(self.about, x.shape[1])
        self.mean = np.empty(x.shape[2:])
        self.years = np.empty((len(starts), *x.shape[2:]))
        self.quantiles = np.empty((len(LEVELS), *x.shape[2:]))
        self.lowest = np.empty(x.shape[2:])
        height = max(MOST_VALUES // x[..., 0, :].size, 1)
        for top in range(0, x.shape[3], height):
            strip: Any = (..., slice(top, top + height), slice(None))
            values = np.array(x[strip], np.float64)
            sums, counts = np.nansum(values, 0), (~np.isnan(values)).sum(0)
            self.mean[strip] = sums.sum(0) / counts.sum(0)
            self.years[strip] = np.add.reduceat(sums, starts) / np.add.reduceat(counts, starts)
            pooled = values.reshape(-1, *values.shape[2:])
            self.quantiles[strip] = quantiles(pooled, np.reshape(LEVELS, (-1, 1, 1, 1)))
            self.lowest[strip] = np.fmin.reduce(pooled)


def year_starts(about: Json, count: int) -> Array:
    """The rows that begin a year, counted from the first month; with no dates, 20 equal parts."""
    dates = about.get("times")
    if not (dates and all(dates)):
        return np.unique(np.arange(20) * count // 20)
    months = np.array([12 * int(date[:4]) + int(date[5:7]) for date in dates])
    return np.unique((months - months[0]) // 12, return_index=True)[1]


def significant(past: Array, future: Array, draws: int = 2000) -> Array:
    """Where the means of years (n, ...) differ, by a two-sided permutation test.

    Days follow each other closely and members share their weather, so only years count as samples.
    """
    years = np.concatenate([past, future])
    years = np.nan_to_num(years - np.nanmean(years, 0))
    contrast = np.r_[np.full(len(past), -1 / len(past)), np.full(len(future), 1 / len(future))]
    found = abs(np.tensordot(contrast, years, 1))
    rng = np.random.default_rng(0)
    as_large = np.ones(found.shape)
    for _ in range(draws):
        as_large += abs(np.tensordot(rng.permutation(contrast), years, 1)) >= found * (1 - 1e-9)
    return np.asarray(as_large / (draws + 1) < SIGNIFICANCE)


def draw(path: Path, maps: list[tuple[str, Array, Array]], about: Json) -> None:
    """Each map has its title, its change and where that is significant."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with pip") from None
    rows, columns = maps[0][1].shape
    edges = [-0.5, columns - 0.5, -0.5, rows - 0.5]
    placed = np.shape(about.get("latitudes", ())) == (rows, 1) and "longitude" in about["corners"]
    if placed:
        north, east = (np.array(about["corners"][kind]) for kind in ("latitude", "longitude"))
        edges = [*east[0], *north[:, 0]]
    x = np.linspace(edges[0], edges[1], 2 * columns + 1)[1::2]
    y = np.linspace(edges[2], edges[3], 2 * rows + 1)[1::2]
    figure = Figure(figsize=(6 * len(maps), 4.4), layout="constrained")
    panels = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, (title, image, clear) in zip(panels, maps, strict=True):
        most = np.nanmax(abs(image))
        colours: dict[str, Any] = {"cmap": "YlOrRd" if np.nanmin(image) >= 0 else "YlOrBr_r"}
        if np.nanmin(image) < 0 < np.nanmax(image) or title.endswith("%"):
            colours = {"cmap": "BrBG", "vmin": -most, "vmax": most}
        figure.colorbar(axes.pcolormesh(x, y, image, **colours), shrink=0.8)
        row, column = np.nonzero(~clear & ~np.isnan(image))
        axes.plot(x[column], y[row], ".", color="0.3", markersize=min(100 / columns, 3))
        axes.set_title(f"Change of {title}", parse_math=False)  # units may hold dollar signs
        axes.set_aspect(1 / np.cos(np.radians(y.mean() * placed)))
        if placed:
            axes.set(xlabel="longitude", ylabel="latitude")
        else:
            axes.invert_yaxis()
    figure.supxlabel(f"Dots: not significant at {SIGNIFICANCE:.0%}", fontsize="medium")
    figure.savefig(path, dpi=100)


def compare(args: argparse.Namespace) -> None:
    for path, mark in ((args.json, rb'\A\{\s*".*": \{\s*"past": '), (args.plot, PICTURE)):
        if path:
            require_own(path, mark, "change")
    past = Period(args.past)
    future = Period(args.future)
    about = past.about
    common.require_alike(about, future.about, "channels", "place", "step")
    common.refuse_angles(about)
    shape = past.mean.shape
    require(shape == future.mean.shape, f"the samples differ: {shape} and {future.mean.shape}")
    known = ~np.isnan(future.mean - past.mean)
    if args.where:
        where = Period(args.where)
        common.require_alike(about, where.about, "place")
        grid = where.mean.shape[1:]
        require(grid == shape[1:], f"--where has the grid {grid}, not {shape[1:]}")
        known &= ~np.isnan(where.mean).any(0)
    require(known.any((1, 2)).all(), "a channel has no cell that is known in both periods")
    areas = np.cos(np.radians(about.get("latitudes", 0))) * known
    clear = significant(past.years, future.years)

    figures = {}
    maps = []
    for index, channel in enumerate(about.get("channels", [{}] * len(known))):
        name = channel.get("name", f"channel {index}")
        title = f"{name}, {channel['units']}" if "units" in channel else name
        weights = areas[index][known[index]] / areas[index].sum()
        before, after = (x.mean[index][known[index]] @ weights for x in (past, future))
        own = figures[name] = {"past": before, "future": after, "change": after - before}
        change = np.where(known[index], future.mean[index] - past.mean[index], np.nan)
        words = f"{title}: {before:.4g} to {after:.4g}, a change of {after - before:+.4g}"
        names = f"{channel.get('standard_name')} {channel.get('long_name')}"
        if before > 0 and ("precipitation" in names or np.nanmin(past.lowest[index]) == 0):
            own["percent"] = 100 * (after / before - 1)
            words += f", or {own['percent']:+.1f}%"
            change = 100 * change / np.where(past.mean[index] > 0, past.mean[index], np.nan)
            title = f"{name}, %"
        own["significant_share"] = clear[index][known[index]] @ weights
        print(f"{words}; significant in {own['significant_share']:.0%} of the area")
        own["quantiles"] = {}
        for level, a, b in zip(LEVELS, past.quantiles, future.quantiles, strict=True):
            low, high = (x[index][known[index]] @ weights for x in (a, b))
            own["quantiles"][level] = {"past": low, "future": high, "change": high - low}
            print(f"  the cells' {level:.0%} quantile: {low:.4g} to {high:.4g}")
        maps.append((title, change, clear[index]))
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1) + "\n")
    if args.plot:
        draw(args.plot, maps, about)
        print(f"picture: {args.plot}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("past", type=common.expand)
    parser.add_argument("future", type=common.expand)
    parser.add_argument("--where", type=common.expand, help="count only the cells that this has")
    parser.add_argument("--json", type=common.expand, help="write the means here")
    parser.add_argument("--plot", type=common.expand, help="draw the maps here; needs matplotlib")
    with common.exit_on_bad_input(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a cell of the sea has no mean
        compare(parser.parse_args())


if __name__ == "__main__":
    main()
