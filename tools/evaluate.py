"""Score a prediction against the truth, for each channel.

    python tools/evaluate.py --truth truth.npy --pred pred.npy --json scores.json --plot report.png
    python tools/evaluate.py --truth obs.nc --pred fine.nc --variables pr --by month

The truth is a data source as in config.json. The prediction is a .npy file of the same shape, with
or without a leading axis of members. Either may be NetCDF. docs/scores.md defines each score.
"""

import argparse
import calendar
import contextlib
import dataclasses
import io
import math
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, Fields, InputError, Json, exit_on_bad_input, parse_value, require

from . import convert
from .conversion.owned import PICTURE, require_own
from .metrics.channels import score_differences
from .metrics.density import score_density
from .metrics.errors import Scores, error_means
from .metrics.report import draw, table, to_json
from .metrics.scoring import CHUNK, Options, score_channel, skill

MOST_THREADS = 4  # each scores one channel, and holds a sample of its values
NETCDF = (".nc", ".nc4", ".zarr")
SEASONS = ("DJF", "MAM", "JJA", "SON")


def open_pair(truth_source: Any, path: Path, ndim: int | None) -> tuple[Array, Fields]:
    """The members as (M, N, C, *grid), and the truth.

    With no `ndim`, the grid is 2D if the truth can be read so, and otherwise 3D.
    """
    try:
        truth = Fields("--truth", truth_source, ndim or 2)
    except InputError:
        if ndim:
            raise
        truth = Fields("--truth", truth_source, 3)
    try:
        pred = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}; give a .npy or NetCDF file") from None
    flat = (len(truth), *truth.grid)
    fits = truth.shape in (pred.shape, pred.shape[1:])
    fits |= truth.channels == 1 and flat in (pred.shape, pred.shape[1:])
    unlike = f"{path} has shape {pred.shape}, but the truth {truth.shape}"
    require(fits, f"{unlike}; only an axis of members may differ (for 3D stacks, give --ndim 3)")
    about = common.read_description(path)
    common.require_alike(truth.description, about, "channels", "place", "times", "step")
    common.refuse_angles(truth.description or about)
    return pred.reshape(-1, *truth.shape), truth


def as_npy(source: Any, names: list[str] | None, output: Path) -> Any:
    """A NetCDF file's variables, with any members first. Any other source stays as it is."""
    if not str(source).endswith(NETCDF):
        return source
    require(names, f"{source} is NetCDF, so name the channels with --variables")
    reading = convert.load("reading")
    path = common.expand(source)
    variables = reading.open_variables(path)
    dims = [
        (dim, v[dim].values)
        for name, v in variables.items()
        if name in (names or ())
        for dim in v.dims
    ]
    members = next(
        ([f"{dim}={at}" for at in each] for dim, each in dims if dim in reading.MEMBERS), []
    )
    for index, member in enumerate(members or [None]):
        one = output.with_name(f"one_{output.name}") if member else output
        select = [member] if member else []
        with contextlib.redirect_stdout(io.StringIO()):
            convert.to_npy(
                argparse.Namespace(files=[path], variables=names, output=one, select=select)
            )
        if member:
            x = common.open_array(str(one))
            mode = "r+" if index else "w+"
            np.lib.format.open_memmap(output, mode, x.dtype, (len(members), *x.shape))[index] = x
            common.write_description(output, common.read_description(one))
    return str(output)


def areas(choice: str | None, truth: Fields) -> Any:
    if choice == "equal" or (choice is None and "latitudes" not in truth.description):
        return 1.0
    if choice:
        area = np.array(common.open_array(choice), float)
        fits = area.shape == truth.grid and np.isfinite(area).all() and area.min() >= 0
        require(fits, f"--area-weights must be numbers from 0, on the grid {truth.grid}")
        return area
    known = "latitudes" in truth.description
    require(known, "the truth has no rows of latitude; give --area-weights a .npy file of areas")
    return np.cos(np.radians(truth.description["latitudes"]))


def periods(description: Json, kind: str) -> dict[str, Array]:
    """Which samples are of each month or season."""
    dates = description.get("times")
    require(dates and all(dates), f"--by {kind} needs dates; make the truth with tools/convert.py")
    months = np.array([int(date[5:7]) for date in dates or ()])
    names = (
        np.array(SEASONS)[months % 12 // 3]
        if kind == "season"
        else np.array(calendar.month_abbr)[months]
    )
    return {name: names == name for name in dict.fromkeys(names.tolist())}


def wet_threshold(channel: Json) -> float:
    """0.1 for rain in millimetres or unknown units; otherwise 0.1 mm, or mm/day, in its units."""
    units = channel.get("units", "mm")
    names = f"{channel.get('standard_name')} {channel.get('long_name')}".lower()
    if units.startswith("mm") or not re.search(r"precipitation|\brain", names):
        return 0.1
    for usual in ("mm/day", "mm"):
        with contextlib.suppress(InputError):
            return float(convert.load("quantities").convert(np.array(0.1), usual, units, "--wet"))
    raise InputError(f"the rain is in '{units}'; give --wet, the least that counts as wet")


def score(args: argparse.Namespace, pred: Array, truth: Fields, baseline: Any) -> list[Scores]:
    in_time = args.series or bool(truth.description.get("times"))
    options = Options(areas(args.area_weights, truth), None, args.skip_missing, baseline, in_time)
    groups = periods(truth.description, args.by) if args.by else {}
    given = args.threshold if len(args.threshold) > 1 else args.threshold[0]
    thresholds = common.one_each(given, truth.channels, "--threshold", "one for each channel")
    named = truth.description.get("channels", [{}] * truth.channels)
    wet = [wet_threshold(channel) if args.wet is None else args.wet for channel in named]

    @np.errstate(divide="ignore", invalid="ignore")  # each thread has its own
    def score(channel: int) -> Scores:
        own = dataclasses.replace(options, threshold=thresholds[channel])
        return score_channel(pred, truth, channel, args.periodic, wet[channel], args.pool, own)

    small = math.prod(pred.shape[3:], start=len(pred)) <= CHUNK  # large samples go one at a time
    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS) if small else 1) as pool:
        channels = list(pool.map(score, range(truth.channels)))
    across = score_differences(pred, truth) if truth.channels > 1 else [{}]
    for channel, scores in enumerate(channels):
        scores |= across[channel]
        scores |= {key: value for key, value in named[channel].items() if key in ("name", "units")}
        rows, ours, theirs = scores["rows"]
        if groups:
            scores["periods"] = {
                name: error_means(rows[own].sum(0)) for name, own in groups.items()
            }
        if baseline is not None:
            scores["baseline"] = skill(ours, theirs, args.block or round(len(truth) ** (1 / 3)))
        if count := scores["missing_cells"]:
            fate = "each is scored as the worst value; --skip-missing leaves them out instead"
            fate = "they are left out, which may flatter" if args.skip_missing else fate
            print(f"warning: channel {channel} lacks {count} cells that the truth has: {fate}")
    return channels


def score_displacements(args: argparse.Namespace, pred: Array, truth: Fields) -> Scores:
    output = None
    if args.density_output:
        sides = [round(side * (args.mesh or truth.grid[0]) / truth.grid[0]) for side in truth.grid]
        about = {"channels": [{"name": "density"}], "sides": sides}
        output = common.Output(args.density_output, (*pred.shape[:2], 1, *sides), about, "evaluate")
        output.create()
    density = score_density(pred, truth, args.box_size, args.mesh, output)
    if output:
        output.finish()
    return density


def evaluate(args: argparse.Namespace, scratch: Path) -> None:
    sources = {key: getattr(args, key) for key in ("truth", "pred", "baseline")}
    files = {
        key: as_npy(each, args.variables, scratch / f"{key}.npy") for key, each in sources.items()
    }
    pred, truth = open_pair(files["truth"], Path(files["pred"]), args.ndim)
    baseline = (
        open_pair(files["truth"], Path(files["baseline"]), args.ndim)[0] if args.baseline else None
    )
    require(0 <= args.channel < truth.channels, f"--channel must be below {truth.channels}")
    given = Fields("--input", args.input, len(truth.grid)) if args.input else None
    metrics = common.read_log((args.run / "metrics.jsonl").read_bytes()) if args.run else []
    read = common.files_in(
        [args.truth, args.input, *map(str, (args.pred, args.baseline, args.area_weights))]
    )
    read += [
        str(common.description_file(path))
        for path in read
        if common.description_file(path).exists()
    ]
    run = [str(args.run / name) for name in ("config.json", "metrics.jsonl")] if args.run else []
    for path in filter(None, (args.json, args.plot, args.density_output)):
        common.require_spared(path, read)
        common.require_spared(path, common.files_in([*run, "config.json"]), "settings or a log")
    for path, mark in ((args.json, rb'\A\{\s*"members": '), (args.plot, PICTURE)):
        if path:
            require_own(path, mark, "evaluate")
            path.parent.mkdir(parents=True, exist_ok=True)
    require((args.block or 1) <= len(truth), f"--block must be at most the {len(truth)} samples")
    counts = (args.pool, args.block, args.mesh)
    require(
        all(n is None or n >= 1 for n in counts), "--pool, --block and --mesh must be at least 1"
    )
    require(min(truth.grid) > 1, f"the grid {truth.grid} has a side of 1; check --ndim")
    boxed = args.box_size is not None
    require(boxed or not (args.mesh or args.density_output), "a density needs --box-size")

    with np.errstate(divide="ignore", invalid="ignore"):  # a constant channel has no ratios
        channels = score(args, pred, truth, baseline)
        density = score_displacements(args, pred, truth) if boxed else None
    print(f"{len(pred)} members, {len(truth)} samples\n{table(channels)}")
    if density:
        errors = np.abs(density["transfer"] ** 2 - 1)[: max(len(density["k"]) // 2, 1)]
        print(f"largest error of the density's power, up to half Nyquist: {errors.max():.2%}")
    if args.json:
        args.json.write_text(to_json(channels, len(pred), density))
    if args.plot:
        draw(args.plot, pred, truth, given, args.channel, channels[args.channel], metrics, density)
        print(f"picture: {args.plot}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    path = common.expand
    add("--truth", type=parse_value, required=True, help="a path, glob or JSON source")
    add("--pred", type=path, required=True, help="([members,] N, C, *grid)")
    add("--variables", nargs="+", metavar="NAME", help="the channels of any NetCDF file")
    add("--baseline", type=path, help="another prediction, for skill scores and their intervals")
    add("--block", type=int, help="samples in the bootstrap's runs; default: the cube root of N")
    add("--by", choices=["month", "season"], help="also score each period")
    add("--series", action="store_true", help="undated samples follow each other in time")
    add(
        "--area-weights",
        nargs="?",
        const="",
        metavar="FILE",
        help="a .npy file, or equal; default: cos(latitude)",
    )
    add("--skip-missing", action="store_true", help="leave out cells that only the truth has")
    add("--ndim", type=int, choices=[2, 3], help="default: from (N, C, *grid)")
    add("--periodic", action="store_true", help="take spectra without a taper")
    add("--wet", type=float, help="a cell above this is wet; default: 0.1 mm, in a day")
    add("--threshold", type=float, nargs="+", default=[None], help="default: the truth's 95%%")
    add("--pool", type=int, default=4, help="block side for pooled correlation (4)")
    add("--box-size", type=float, help="the first axis's length: score displacements as density")
    add("--mesh", type=int, help="the density's cells along that axis; default: the particles'")
    add("--density-output", type=path, metavar="FILE.npy", help="write the members' density")
    add("--json", type=path, help="write every score and curve here")
    add("--plot", type=path, help="draw the picture here; needs matplotlib")
    add("--input", type=parse_value, help="the model's input, for the picture")
    add("--run", type=path, help="a run folder, for the picture's loss curve")
    add("--channel", type=int, default=0, help="the channel in the picture")
    args = parser.parse_args()
    with exit_on_bad_input(), tempfile.TemporaryDirectory() as scratch:
        evaluate(args, Path(scratch))


if __name__ == "__main__":
    main()
