"""Turn a run's validation data into a test: what to give `predict`, and what it should return.

    python tools/holdout.py runs/score_t2m

It writes truth.npy and input.npy into the run folder. A conditional model's input is its
`valid_input`. Any other's is the truth's block means, over `factor` cells at every
`time_factor`-th step; interpolation.npy, their linear interpolation, is then the score to beat.
For train_gan.py they are the validation data of `target` and `source`, if those show one scene.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from grids import block_means, interpolate
from owned import RECORD, save_arrays

import common
from common import Array, Fields, exit_on_bad_input, require

MOST_VALUES = 2**27  # of the truth, unless one sample has more


def require_same_scenes(x: Array, y: Array, source: list[str], target: list[str]) -> None:
    unpaired = "the two sensors' valid_data show different scenes, so there is no truth to score by"
    require(x[:, 0].shape == y[:, 0].shape, unpaired)
    for band in set(source) & set(target):
        a = x[:, source.index(band)]
        b = y[:, target.index(band)]
        require(np.nanvar(a - b) <= 0.25 * np.nanvar(b), unpaired)


def hold_out(config: dict[str, Any], rows: int) -> dict[str, Array]:
    def read(key: str) -> Array:
        fields = Fields(key, config[key], config["ndim"])
        count = min(rows, len(fields))
        while config.get("markov_order") and 0 not in fields.window_starts(count):
            count -= 1  # a trajectory ends with its file
        return np.stack([fields.read(row) for row in range(count)])

    if "sensors" in config:
        source, target = (config["sensors"].get(str(config[key])) for key in ("source", "target"))
        require(source and target, "the run names no source and target, so nothing is scored")
        config = config | {
            "valid_input": source.get("valid_data"),
            "valid_data": target.get("valid_data"),
        }
    require(config["valid_data"], "the run has no valid_data, so there is nothing to score")
    grid = Fields("valid_data", config["valid_data"], config["ndim"]).shape[1:]
    rows = min(rows, max(MOST_VALUES // math.prod(grid), 1))
    truth = read("valid_data")
    if "sensors" in config:
        require_same_scenes(read("valid_input"), truth, source["bands"], target["bands"])
    if config.get("valid_input"):
        return {"truth": truth, "input": read("valid_input")}
    factor = config["factor"]
    time_factor = config.get("time_factor", 1)
    require(factor <= min(truth.shape[2:]), f"factor={factor} exceeds the grid {truth.shape[2:]}")
    steps = (len(truth) - 1) // time_factor * time_factor + 1
    truth = truth[:steps, :, *[slice(side - side % factor) for side in truth.shape[2:]]]
    coarse = block_means(truth[::time_factor], factor)
    baseline = interpolate(coarse, factor, time_factor, config["periodic"])
    return {"truth": truth, "input": coarse, "interpolation": baseline}


def held_out_before(run: Path, truth: Array) -> bool:
    """Whether the first release wrote a test here: its truth begins as this one does."""
    if (run / RECORD).exists() or not (run / "truth.npy").exists():
        return False
    old = common.open_array(str(run / "truth.npy"))
    both = tuple(slice(min(sides)) for sides in zip(old.shape, truth.shape, strict=False))
    return old.ndim == truth.ndim and np.array_equal(old[both], truth[both], equal_nan=True)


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
        require(isinstance(config, dict) and "ndim" in config, f"{args.run} is not a run's folder")
        config |= given
        rows = args.rows or (25 if config["script"] == "train_score.py" else 256)
        arrays = {f"{name}.npy": x.astype(np.float32) for name, x in hold_out(config, rows).items()}
        data = common.files_in([config.get(key) for key in common.DATA_KEYS])
        for path in (args.run / name for name in arrays):
            clash = path.exists() and any(map(path.samefile, data))
            require(not clash, f"{path} is the run's own data; move it out of the run folder")
        save_arrays(args.run, arrays, held_out_before(args.run, arrays["truth.npy"]))


if __name__ == "__main__":
    main()
