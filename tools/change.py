"""The mean change from one period to another, as numbers and as a map.

    python tools/change.py past.npy future.npy --plot change.png

Each is a .npy file on one 2D grid, (N, C, *grid) with or without a leading axis of members.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, InputError, Json, require


def mean_field(path: Path) -> Array:
    """(C, *grid): over the members and samples in which a cell is known."""
    x = common.open_array(str(path))
    require(
        x.ndim in (4, 5), f"{path} has the shape {x.shape}, not ([members,] N, C, rows, columns)"
    )
    sums = np.zeros((2, *x.shape[-3:]))
    for index in np.ndindex(x.shape[:-3]):
        sums += [np.nan_to_num(x[index]), ~np.isnan(x[index])]
    return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))


def draw(path: Path, change: Array, titles: list[str], about: Json) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with pip") from None
    style: dict[str, Any] = {}
    if "latitudes" in about and "longitude" in about["corners"]:
        north, east = (np.array(about["corners"][kind]) for kind in ("latitude", "longitude"))
        style = {"extent": (*east[0], *north[:, 0]), "origin": "lower"}
    figure = Figure(figsize=(6 * len(change), 4), layout="constrained")
    panels = figure.subplots(1, len(change), squeeze=False)[0]
    for axes, image, title in zip(panels, change, titles, strict=True):
        both_signs = np.nanmin(image) < 0 < np.nanmax(image)
        most = np.nanmax(abs(image))
        one_sign = "YlOrRd" if np.nanmin(image) >= 0 else "YlOrBr_r"
        colours = (
            {"cmap": "BrBG", "vmin": -most, "vmax": most} if both_signs else {"cmap": one_sign}
        )
        figure.colorbar(axes.imshow(image, **style | colours), shrink=0.8)
        axes.set(title=f"Change of {title}")
        if style:
            axes.set(ylim=sorted(axes.get_ylim()), xlabel="longitude", ylabel="latitude")
    figure.savefig(path, dpi=100)


def compare(args: argparse.Namespace) -> None:
    about = common.read_description(args.past)
    common.require_alike(about, common.read_description(args.future), "channels", "place")
    past = mean_field(args.past)
    future = mean_field(args.future)
    require(past.shape == future.shape, f"the samples differ: {past.shape} and {future.shape}")
    if args.where:
        mask = np.isnan(mean_field(args.where)).any(0)
        require(
            mask.shape == past.shape[1:], f"--where has the grid {mask.shape}, not {past.shape[1:]}"
        )
        past[:, mask] = np.nan
    read = common.files_in([str(path) for path in (args.past, args.future, args.where)])
    for path in filter(None, (args.json, args.plot)):
        common.require_spared(path, [*read, *common.files_in("config.json")])

    channels = about.get("channels", [{}] * len(past))
    names = [each.get("name", f"channel {index}") for index, each in enumerate(channels)]
    titles = [
        f"{name}, {each['units']}" if "units" in each else name
        for name, each in zip(names, channels, strict=True)
    ]
    area = np.cos(np.radians(about.get("latitudes", 0))) * ~np.isnan(future - past)
    require(area.any((1, 2)).all(), "a channel has no cell that is known in both periods")
    means = [np.nansum(x * area, (1, 2)) / area.sum((1, 2)) for x in (past, future)]
    figures = {}
    for name, title, before, after in zip(names, titles, *means, strict=True):
        figures[name] = {"past": before, "future": after, "change": after - before}
        print(f"{title}: {before:.4g} to {after:.4g}, a change of {after - before:+.4g}")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1) + "\n")
    if args.plot:
        draw(args.plot, future - past, titles, about)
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
    with common.exit_on_bad_input():
        compare(parser.parse_args())


if __name__ == "__main__":
    main()
