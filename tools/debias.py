"""Correct a model's coarse output by quantile delta mapping, before it is downscaled.

    python tools/debias.py --reference train.npy --historical model_past.npy \\
        --input model_future.npy --transform log --output corrected.npy

In each cell, a value at quantile τ of the input becomes the reference's quantile τ, changed as the
model changes that quantile from its historical run (Cannon et al. 2015, J. Climate 28, 6938).
The change is a ratio for a `log` variable, such as rain, and a difference for any other.
The reference is the fine training data, averaged here over the model's cells.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from grids import block_means

from common import (
    Array,
    Fields,
    Normalization,
    Output,
    exit_on_bad_input,
    expand,
    one_each,
    parse_value,
    require,
)

MOST_VALUES = 2**23  # of one series in memory; the grid is taken in strips of rows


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
    ratio = np.where(
        past < 10 * trace, np.minimum(ratio, 2), ratio
    )  # drizzle says little of change
    corrected = observed * ratio
    return np.where(
        (corrected < trace) | ((projected == 0) & (past >= trace)), 0 * corrected, corrected
    )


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
    given = tuple(args.transform) if len(args.transform) > 1 else args.transform[0]
    transforms = one_each(given, reference.channels, "--transform", "one for each channel")
    summaries = [Normalization.fit(each) for each in (reference, historical, projected)]
    for each, summary in zip((reference, historical, projected), summaries, strict=True):
        summary.report(each)
    traces = [
        (args.trace or max(0.01 * mean, 1e-30)) if transform == "log" else None
        for transform, mean in zip(transforms, summaries[0].mean.flat, strict=True)
    ]
    print(f"dry below: {[trace and float(f'{trace:.3g}') for trace in traces]}")

    output = Output(args.output, projected.shape, reference, historical, projected)
    output.create()
    corrected = np.lib.format.open_memmap(output.partial, "r+")
    longest = max(map(len, (reference, historical, projected)))
    height = max(1, MOST_VALUES // (longest * reference.channels * columns))
    for top in tqdm(range(0, rows, height), "strips", disable=None):
        strip = np.arange(top, min(top + height, rows))
        series = [read_strip(each, strip, rows) for each in (reference, historical, projected)]
        # Drawn row by row, so that the result does not depend on the height of the strips.
        rngs = [np.random.default_rng([args.seed, row]) for row in strip]
        noise = np.stack([rng.random((len(projected), columns)) for rng in rngs], axis=1)
        for channel, trace in enumerate(traces):
            observed, past, future = (each[:, channel] for each in series)
            corrected[:, channel, strip] = quantile_delta_mapping(
                observed, past, future, trace, noise
            )
    corrected.flush()
    output.finish()


def read_strip(fields: Fields, strip: Array, rows: int) -> Array:
    """The series (T, C, strip, columns) of some rows of the model's grid, which has `rows`."""
    factor = fields.grid[0] // rows
    cells = [np.arange(strip[0] * factor, (strip[-1] + 1) * factor), np.arange(fields.grid[1])]
    steps = [block_means(fields.read(step, cells)[None], factor) for step in range(len(fields))]
    return np.concatenate(steps)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--reference", type=parse_value, required=True, help="the fine training data"
    )
    parser.add_argument(
        "--historical", type=parse_value, required=True, help="the model in its period"
    )
    parser.add_argument(
        "--input", type=parse_value, help="the run to correct; default: the historical"
    )
    parser.add_argument("--output", type=expand, required=True, help="the .npy file to write")
    parser.add_argument(
        "--transform", nargs="+", choices=["none", "log"], required=True, help="one, or one each"
    )
    parser.add_argument("--trace", type=float, help="dry below this; default: 1%% of the mean")
    parser.add_argument("--seed", type=int, default=0, help="for the order of ties")
    args = parser.parse_args()
    with exit_on_bad_input():
        require(args.trace is None or 0 < args.trace < math.inf, "--trace must be above 0")
        require(args.seed >= 0, "--seed must be at least 0")
        debias(args)


if __name__ == "__main__":
    main()
