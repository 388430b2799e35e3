"""Turn a run's validation data into a test: what to give `predict`, and what it should return.

    python tools/holdout.py runs/score_t2m

It writes truth.npy and input.npy into the run folder. A conditional model's input is its
`valid_input`. Any other's is the truth's block means, over `factor` cells at every
`time_factor`-th step; interpolation.npy, their linear interpolation, is then the score to beat.
For train_gan.py they are the validation data of `target` and `source`, if those show one scene.
A model that takes parameters gets parameters.npy too.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, Fields, exit_on_bad_input, require

from .conversion.grids import block_means, interpolate
from .conversion.owned import save_arrays

MOST_VALUES = 2**27  # of the truth, unless one sample has more


def require_same_scenes(x: Array, y: Array, source: list[str], target: list[str]) -> None:
    unpaired = "the two sensors' valid_data show different scenes, so there is no truth to score by"
    require(x[:, 0].shape == y[:, 0].shape, unpaired)
    for band in set(source) & set(target):
        a = x[:, source.index(band)]
        b = y[:, target.index(band)]
        require(np.nanvar(a - b) <= 0.25 * np.nanvar(b), unpaired)


def first_break(fields: Fields) -> int:
    """The row before which a trajectory ends: with its file, or at a gap in time."""
    breaks = [len(fields)]
    for part in fields.parts:
        breaks += (np.flatnonzero((np.diff(part.rows, axis=0) != (0, 1)).any(1)) + 1).tolist()
        breaks += [row for row in part.description.get("gaps", ()) if row]
    return min(breaks)


def hold_out(config: dict[str, Any], rows: int) -> dict[str, Array]:
    def read(key: str, ndim: int = config["ndim"]) -> Array:
        fields = Fields(key, config[key], ndim)
        return np.stack([fields.read(row).numpy() for row in range(min(rows, len(fields)))])

    def with_parameters(arrays: dict[str, Array]) -> dict[str, Array]:
        count = len(arrays["truth"])
        if count < len(data):
            print(f"scoring only the first {count} of {len(data)} samples; holdout.py has --rows")
        if config.get("valid_parameters"):
            arrays["parameters"] = read("valid_parameters", 1)[:count, :, 0]
        return arrays

    if "sensors" in config:
        source, target = (config["sensors"].get(str(config[key])) for key in ("source", "target"))
        require(source and target, "the run names no source and target, so nothing is scored")
        config = config | {
            "valid_input": source.get("valid_data"),
            "valid_data": target.get("valid_data"),
        }
    require(config["valid_data"], "the run has no valid_data, so there is nothing to score")
    data = Fields("valid_data", config["valid_data"], config["ndim"])
    rows = min(rows, len(data), max(MOST_VALUES // math.prod(data.shape[1:]), 1))
    if config.get("markov_order"):
        rows = min(rows, first_break(data))
    truth = read("valid_data")
    if "sensors" in config:
        require_same_scenes(read("valid_input"), truth, source["bands"], target["bands"])
    if config.get("valid_input"):
        return with_parameters({"truth": truth, "input": read("valid_input")})
    factor = config["factor"]
    time_factor = config.get("time_factor", 1)
    require(factor <= min(truth.shape[2:]), f"factor={factor} exceeds the grid {truth.shape[2:]}")
    steps = (len(truth) - 1) // time_factor * time_factor + 1
    if config.get("time_mean"):
        steps = len(truth) // time_factor * time_factor
        require(steps, f"time_factor={time_factor} exceeds the {len(truth)} samples; raise --rows")
    truth = truth[:steps, :, *[slice(side - side % factor) for side in truth.shape[2:]]]
    observed = truth[::time_factor]
    if config.get("time_mean"):
        observed = truth.reshape(-1, time_factor, *truth.shape[1:]).mean(1)
    coarse = block_means(observed, factor)
    wraps = common.one_each(config["periodic"], config["ndim"], "periodic", "one for each axis")
    baseline = interpolate(coarse, factor, time_factor, wraps, config.get("time_mean", False))
    return with_parameters({"truth": truth, "input": coarse, "interpolation": baseline})


def describe(path: Path, fields: Fields, count: int) -> None:
    """As the first `count` samples of these fields."""
    common.description_file(path).unlink(missing_ok=True)
    if about := fields.description:
        gaps = [row for row in about["gaps"] if row < count]
        common.write_description(path, about | {"times": about["times"][:count], "gaps": gaps})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=common.expand, help="the run folder")
    parser.add_argument("--rows", type=int, help="the most to take: 25 for diffusion, else 256")
    parser.add_argument("--factor", type=int, help="default: the run's setting")
    parser.add_argument("--time-factor", type=int, help="default: the run's setting")
    args = parser.parse_args()
    with exit_on_bad_input():
        given = {key: value for key, value in vars(args).items() if isinstance(value, int)}
        require(
            min(given.values(), default=1) >= 1,
            "--rows, --factor and --time-factor must be at least 1",
        )
        config = common.read_json(args.run / "config.json")
        require("ndim" in config, f"{args.run} is not a run's folder")
        config |= given
        rows = args.rows or (25 if config["script"] == "train_score.py" else 256)
        arrays = {f"{name}.npy": x.astype(np.float32) for name, x in hold_out(config, rows).items()}
        data = common.files_in([x for key, x in config.items() if key not in common.LAUNCH_KEYS])
        for path in (args.run / name for name in arrays):
            clash = path.exists() and any(map(path.samefile, data))
            require(not clash, f"{path} is the run's own data; move it out of the run folder")
        save_arrays(args.run, arrays)
        for name, key in {"truth.npy": "valid_data", "input.npy": "valid_input"}.items():
            if config.get("valid_input"):  # these are as they were, so their descriptions hold
                describe(
                    args.run / name, Fields(key, config[key], config["ndim"]), len(arrays[name])
                )


if __name__ == "__main__":
    main()
