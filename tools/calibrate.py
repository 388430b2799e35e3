"""Correct an ensemble's bias, its spread at several scales and its memory in time.

    python tools/calibrate.py --reference truth.npy --historical held_out_members.npy \\
        --input new_members.npy --output calibrated.npy

It learns from predictions for data that the model was not trained on, and from their truth. What
those cannot tell from chance is left as it is. docs/tools.md has the method.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, Json, require

from .evaluate import as_npy, open_pair
from .metrics.calibration import Calibration, Ensemble
from .metrics.limits import bounds_of, order_extremes


def gaps_of(about: Json, series: bool) -> list[int] | None:
    """The rows that follow a gap in time, or None if the samples are not a series."""
    return about.get("gaps", []) if series or about.get("times") else None


def range_of(*ensembles: Array) -> Array:
    """Each channel's minimum and maximum, (2, C), over ensembles (members, N, C, *grid)."""
    lows = [np.fmin.reduce(x, (0, 1, *range(3, x.ndim))) for x in ensembles]
    highs = [np.fmax.reduce(x, (0, 1, *range(3, x.ndim))) for x in ensembles]
    return np.stack([np.fmin.reduce(lows), np.fmax.reduce(highs)])


def calibrate(args: argparse.Namespace, scratch: Path) -> None:
    files = {}
    for key in ("reference", "historical", "input"):
        files[key] = as_npy(getattr(args, key), args.variables, scratch / f"{key}.npy")
    past, truth = open_pair(files["reference"], Path(files["historical"]), args.ndim)
    new = common.open_array(str(files["input"]))
    shape = truth.shape[1:]
    require(new.shape[2:] == shape, f"--input is {new.shape}, not (members, N, *{shape})")
    require(
        min(len(past), len(new)) > 1, "a spread needs 2 members or more; predict with members=8"
    )
    require(len(truth) >= 16, f"--reference has {len(truth)} samples; give 16 or more")
    about = common.read_description(files["input"])
    dated = truth.description or common.read_description(files["historical"])
    common.require_alike(dated, about, "channels", "place", "step")
    require(not about.get("time_mean"), "calibrating would undo the means in time of --input")
    common.require_spared(args.output, [*truth.files, str(args.historical), str(args.input)])
    channels = dated.get("channels", [{}] * truth.channels)
    about = {"channels": channels, "sides": list(truth.grid)} | about
    output = common.Output(args.output, new.shape, about, "calibrate")

    latitudes = (dated | about).get("latitudes", 0)
    area = np.broadcast_to(np.cos(np.radians(latitudes)), truth.grid)
    past_gaps = gaps_of(dated, args.series)
    gaps = gaps_of(about, args.series)
    norm = common.Normalization.fit(truth, "none", 0, shared=False)
    norm.about = {"channels": channels}
    bounds = bounds_of(truth, norm, range_of(past, new))
    streams = []
    for index, channel in enumerate(channels):
        fitted = Calibration(
            Ensemble(past[:, :, index], area, past_gaps), truth, index, bounds[index]
        )
        print(f"{channel.get('name', f'channel {index}')}: {fitted}")
        streams.append(fitted.correct(Ensemble(new[:, :, index], area, gaps)))
    with output:
        output.create()
        for row in common.progress_bar("calibrating", range(new.shape[1])):
            members = np.stack([next(stream) for stream in streams], axis=1)
            order_extremes(members, channels, axis=1)
            for member, x in enumerate(members):
                output.write(member * new.shape[1] + row, x)
        output.finish()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    path = common.expand
    add("--reference", type=common.parse_value, required=True, help="the truth, (N, C, *grid)")
    add("--historical", type=path, required=True, help="its prediction, (members, N, C, *grid)")
    add("--input", type=path, required=True, help="the ensemble to correct, of the same model")
    add("--output", type=path, required=True, help="the .npy file to write")
    add("--variables", nargs="+", metavar="NAME", help="the channels of any NetCDF file")
    add("--series", action="store_true", help="undated samples follow each other in time")
    add("--ndim", type=int, choices=[2, 3], help="default: from (N, C, *grid)")
    args = parser.parse_args()
    with common.exit_on_bad_input(), tempfile.TemporaryDirectory() as scratch:
        calibrate(args, Path(scratch))


if __name__ == "__main__":
    main()
