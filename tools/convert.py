"""Turn NetCDF, Zarr, HDF5, GRIB, GeoTIFF and stations into .npy, and predictions back.

    python tools/convert.py era5_*.nc                                 # list the variables
    python tools/convert.py era5_*.nc --variables u10 v10 --output data/wind \\
        --split train=2000/2018 --split valid=2019-01/2019-06
    python tools/convert.py gcm.nc --variables pr --onto obs.nc --to-units pr=mm/day --output x.npy
    python tools/convert.py --check data/wind/train.npy
    python tools/convert.py prediction.npy --like data/wind/valid.npy --output wind.nc

Each NAME.npy is float32 (N, C, *grid), in order of time, with NaN where it is missing. Beside it,
NAME.about.json and NAME.coords.nc keep its names, units, dates and place. See docs/tools.md.
"""

import argparse
import importlib
import sys
import types
from pathlib import Path

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Fields, InputError, require

from .conversion.checking import suspicions

EXTRA = 'run `pip install ".[convert]"` in the checkout'


def load(module: str) -> types.ModuleType:
    """Import a part of the converter late, so that --help and --check work without its extra."""
    try:
        return importlib.import_module(f"{__package__}.conversion.{module}")
    except ImportError as error:
        raise InputError(f"{error}; {EXTRA}") from None


def to_npy(args: argparse.Namespace) -> None:
    """The options that `args` lacks take their defaults."""
    load("importing").to_npy(argparse.Namespace(**vars(make_parser().parse_args([])) | vars(args)))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    path = common.expand
    add = parser.add_argument
    add("files", nargs="*", type=path, help="with --like, one prediction")
    add("--variables", nargs="+", metavar="NAME", help="the channels, in this order")
    add("--output", type=path, help="FILE.npy, a folder for the splits, FILE.nc or FILE.tif")
    add("--split", action="append", metavar="NAME=START/END", help="dates, both included; or rows")

    add = parser.add_argument_group("preparing").add_argument
    add("--onto", type=path, metavar="FILE", help="take its grid, and the dates shared with it")
    add("--own-dates", action="store_true", help="with --onto, keep the dates that it lacks")
    add("--method", choices=["conservative", "bilinear"], help="default: conservative for fluxes")
    add("--coarsen", type=int, default=1, metavar="N", help="average over blocks of N cells")
    add("--region", type=float, nargs=4, metavar=("SOUTH", "NORTH", "WEST", "EAST"))
    add("--to-units", nargs="+", default=[], metavar="NAME=UNITS", help="as in pr=mm/day")
    add("--totals", action="store_true", help="keep running totals, which are otherwise refused")
    add("--neighbours", type=int, default=0, metavar="N", help="add N steps before and after")
    add("--calendar", action="store_true", help="also write NAME.calendar.npy: season and hour")
    add("--drift", type=float, nargs=2, metavar="YEAR", help="add the year, clipped to this range")
    add("--dates", metavar="START/STEP", help="a .npy file's dates, for --calendar")

    add = parser.add_argument_group("for files that do not follow the CF conventions").add_argument
    add("--time", metavar="DIM", help="the dimension of the samples, if it is not time")
    add("--grid", nargs="+", metavar="DIM", help="the grid's dimensions; others become channels")
    add("--select", nargs="+", default=[], metavar="DIM=VALUE", help="take one level or member")
    add("--missing", type=float, action="append", default=[], help="a stored value that means NaN")
    add(
        "--replace",
        type=float,
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="a mark that stands for a real value, as -99 may for no echo",
    )
    add("--scale", type=float, default=1.0, help="multiply by this")
    add("--offset", type=float, default=0.0, help="and then add this")
    add("--units", help="the result's units")
    add("--assume-calendar", metavar="NAME", help="CF's name for it, such as 360_day")

    add = parser.add_argument_group("the way back, and checking").add_argument
    add("--like", type=path, metavar="FILE.npy", help="write with this file's coordinates")
    add("--check", type=common.parse_value, metavar="SOURCE", help="look for the usual mistakes")
    add("--ndim", type=int, choices=[2, 3], default=2, help="axes of the grid, for --check")
    return parser


def convert(args: argparse.Namespace) -> None:
    require(args.files, "name a file; see --help")
    args.files.sort(key=lambda path: common.natural_order(str(path)))
    if args.like:
        require(len(args.files) == 1, "--like takes one prediction")
        load("exporting").to_netcdf(args.files[0], args.like, args.output)
    elif args.dates:
        load("importing").calendar_alone(args)
    elif args.variables:
        to_npy(args)
    else:
        load("reading").list_variables(args.files, args.assume_calendar)


def main() -> None:
    args = make_parser().parse_intermixed_args()
    with common.exit_on_bad_input():
        if args.check:
            found = suspicions(Fields("--check", args.check, args.ndim))
            print("\n".join(f"warning: {each}" for each in found) or "nothing looks wrong")
            sys.exit(1 if found else 0)
        try:
            convert(args)
        except ImportError as error:  # of a library that only some files need
            raise InputError(f"{error}; {EXTRA}") from None


if __name__ == "__main__":
    main()
