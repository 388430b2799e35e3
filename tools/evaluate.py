"""Score a prediction against the truth, for each channel.

    python tools/evaluate.py --truth truth.npy --pred pred.npy --json scores.json --plot report.png

The truth is a data source as in config.json. The prediction is a .npy file of the same shape, with
or without a leading axis of members. Cells that are NaN in either are left out of both.
docs/tools.md defines each score.
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from grids import block_means, shells, spectra

import common
from common import Array, Fields, InputError, exit_on_bad_input, parse_value, require

QUANTILES = (0.9, 0.99, 0.999)
MOST_VALUES = 2**25  # quantiles come from a random subset of about this many values, at most
MOST_PATCHES = 2**16  # likewise the sliced Wasserstein distance
Scores = dict[str, Any]


def fair_crps(members: Array, truth: Array) -> Array:
    """E|X - y| - E|X - X'| / 2 for members (M, ...), unbiased for any M; the MAE for one."""
    m = len(members)
    weights = (2 * np.arange(m) - m + 1) / max(m * (m - 1), 1)
    return np.abs(members - truth).mean(0) - np.tensordot(weights, np.sort(members, axis=0), 1)


def rank_counts(members: Array, truth: Array) -> Array:
    """How often the truth (n,) takes each rank among members (M, n); a tie is shared evenly."""
    below = (members < truth).sum(0)
    tied = (members == truth).sum(0)
    bins = len(members) + 2
    share = 1 / (tied + 1)
    changes = np.bincount(below, share, bins) - np.bincount(below + tied + 1, share, bins)
    return changes.cumsum()[:-1]


def ssim(a: Array, b: Array, data_range: float) -> Array:
    """Wang et al. (2004) in uniform windows of side 7: one value for each window with no NaN."""
    sides = [min(7, side) for side in b.shape]

    def local_mean(x: Array) -> Array:
        for axis, side in enumerate(sides, start=-len(sides)):
            x = sliding_window_view(x, side, axis).mean(-1)
        return x

    mean_a = local_mean(a)
    mean_b = local_mean(b)
    n = math.prod(sides)
    variances = (local_mean(a * a + b * b) - mean_a**2 - mean_b**2) * n / max(n - 1, 1)
    covariance = (local_mean(a * b) - mean_a * mean_b) * n / max(n - 1, 1)
    c1 = (0.01 * data_range) ** 2
    c2 = (0.03 * data_range) ** 2
    luminance = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    index = luminance * (2 * covariance + c2) / (variances + c2)
    return index[~np.isnan(index)]


def sliced_wasserstein(a: Array, b: Array, directions: int = 128) -> float:
    """The 1-Wasserstein distance of two sets of points (n, d), averaged over random directions."""
    lines = np.random.default_rng(0).standard_normal((directions, a.shape[1]))
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    return float(np.abs(np.sort(lines @ a.T) - np.sort(lines @ b.T)).mean()) if len(a) else math.nan


def patch_pairs(members: Array, truth: Array, count: int, rng: np.random.Generator) -> Array:
    """(2, up to count, d): patches of side 4, from random members and the truth, with no NaN."""
    sides = [min(4, side) for side in truth.shape]
    views = sliding_window_view(np.concatenate([members, truth[None]]), (1, *sides))
    where = [rng.integers(n, size=count) for n in views.shape[1 : members.ndim]]
    pairs = np.stack([views[rng.integers(len(members), size=count), *where], views[-1, *where]])
    pairs = pairs.reshape(2, count, -1)
    return pairs[:, ~np.isnan(pairs).any(axis=(0, 2))]


def pooled_moments(members: Array, truth: Array, side: int) -> Array:
    """The sums of products of (1, a, b), where a and b are block means of members and truth."""
    whole: Any = (..., *[slice(n - n % side) for n in truth.shape])
    a = block_means(members[None][whole], side)
    b = block_means(truth[None, None][whole], side)
    terms = np.stack(np.broadcast_arrays(1, a, b)).reshape(3, -1)
    terms = terms[:, ~np.isnan(terms).any(0)]
    return terms @ terms.T


def score_channel(
    pred: Array, truth: Fields, channel: int, periodic: bool, wet: float, pool: int
) -> Scores:
    """Score members (M, N, C, *grid), one sample at a time."""
    m = len(pred)
    rng = np.random.default_rng(0)
    low = math.nan
    high = math.nan
    for row in range(len(truth)):
        y = truth.read(row)[channel]
        low = np.fmin(low, np.fmin.reduce(y, None))
        high = np.fmax(high, np.fmax.reduce(y, None))

    totals: dict[str, Any] = {}
    values = []
    patches = []
    keep = MOST_VALUES / pred[:, :, channel].size
    for row in range(len(truth)):
        x = pred[:, row, channel].astype(np.float64)
        y = truth.read(row)[channel]
        require(not (np.isinf(x).any() or np.isinf(y).any()), f"sample {row} holds inf; use NaN")
        known = ~np.isnan(y) & ~np.isnan(x).any(0)
        if not known.any():
            continue
        x[:, ~known] = y[~known] = np.nan
        xs = x[:, known]
        ys = y[known]
        similarity = ssim(x, y, high - low)
        error = xs.mean(0) - ys
        sums = {
            "cells": len(ys),
            "bias": error.sum(),
            "absolute": np.abs(error).sum(),
            "squared": (error**2).sum(),
            "crps": fair_crps(xs, ys).sum(),
            "variance": xs.var(0).sum() * m / (m - 1) if m > 1 else math.nan,
            "ranks": rank_counts(xs, ys),
            "spectra": spectra(x, y, periodic) * len(ys),
            "wet": np.array([(xs > wet).sum() / m, (ys > wet).sum()]),
            "pooled": pooled_moments(x - low, y - low, min(pool, *y.shape)),
            "ssim": similarity.sum(),
            "windows": similarity.size,
        }
        totals = {name: totals.get(name, 0) + value for name, value in sums.items()}
        values.append(np.vstack([xs, ys])[:, rng.random(len(ys)) < keep].astype(np.float32))
        patches.append(patch_pairs(x, y, math.ceil(MOST_PATCHES / len(truth)), rng))
    require(totals, f"channel {channel} has no cell that is known in both truth and prediction")

    mean = {name: total / totals["cells"] for name, total in totals.items()}
    power, true_power, cross = mean["spectra"]
    sample = np.concatenate(values, axis=1)
    moments = totals["pooled"] / totals["pooled"][0, 0]
    covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
    return {
        "cells": totals["cells"],
        "bias": mean["bias"],
        "mae": mean["absolute"],
        "rmse": np.sqrt(mean["squared"]),
        "crps": mean["crps"],
        "spread_skill": np.sqrt((m + 1) / m * mean["variance"] / mean["squared"]),
        "melr": np.abs(np.log(power / true_power)).mean(),
        "ssim": totals["ssim"] / totals["windows"],
        "sliced_wasserstein": sliced_wasserstein(*np.concatenate(patches, axis=1)),
        "pooled_correlation": covariance[0, 1] / np.sqrt(covariance.diagonal().prod()),
        "wet_fraction": mean["wet"][0],
        "true_wet_fraction": mean["wet"][1],
        "rank_histogram": mean["ranks"],
        "quantile_levels": np.array(QUANTILES),
        "quantiles": np.quantile(sample[:-1], QUANTILES),
        "true_quantiles": np.quantile(sample[-1], QUANTILES),
        "k": shells(truth.grid)[1],
        "power": power,
        "true_power": true_power,
        "transfer": np.sqrt(power / true_power),
        "correlation": cross / np.sqrt(power * true_power),
    }


def cloud_in_cell(displacement: Array, box_size: float) -> Array:
    """The density over its mean, of particles moved by (ndim, *grid) from the cells' centres."""
    grid = displacement.shape[1:]
    position = np.indices(grid) + displacement * (grid[0] / box_size)
    below = np.floor(position).astype(int)
    density = np.zeros(math.prod(grid))
    shares = (1 + below - position, position - below)
    for corner in itertools.product((0, 1), repeat=len(grid)):
        nodes = np.ravel_multi_index(
            [b + c for b, c in zip(below, corner, strict=True)], grid, "wrap"
        )
        weights = math.prod(shares[c][axis] for axis, c in enumerate(corner))
        density += np.bincount(nodes.ravel(), np.ravel(weights), density.size)
    return density.reshape(grid)


def score_density(pred: Array, truth: Fields, box_size: float) -> Scores:
    """Compare the densities that the first `ndim` channels give, as displacements."""
    ndim = len(truth.grid)
    total = np.zeros(())
    require(0 < box_size < math.inf, "--box-size must be above 0")
    require(truth.channels >= ndim, f"--box-size needs a displacement's {ndim} channels first")
    for row in range(len(truth)):
        boxes = np.concatenate([pred[:, row, :ndim], truth.read(row)[None, :ndim]])
        require(np.isfinite(boxes).all(), f"--box-size: sample {row} has a missing displacement")
        *members, true = (cloud_in_cell(box, box_size) for box in boxes)
        total = total + spectra(np.array(members), true, periodic=True) / len(truth)
    power, true_power, cross = total
    return {
        "k": shells(truth.grid)[1],
        "power": power,
        "true_power": true_power,
        "transfer": np.sqrt(power / true_power),
        "correlation": cross / np.sqrt(power * true_power),
    }


def table(channels: list[Scores]) -> str:
    def rows(s: Scores) -> dict[str, float]:
        named = {
            "bias": s["bias"],
            "MAE": s["mae"],
            "RMSE": s["rmse"],
            "fair CRPS": s["crps"],
            "spread/skill": s["spread_skill"],
            "largest |T(k) - 1|": np.abs(s["transfer"] - 1).max(),
            "r(k) at half Nyquist": s["correlation"][np.abs(s["k"] - 0.25).argmin()],
            "MELR": s["melr"],
            "SSIM": s["ssim"],
            "sliced Wasserstein": s["sliced_wasserstein"],
            "pooled correlation": s["pooled_correlation"],
            "wet fraction": s["wet_fraction"],
            "  the truth's wet": s["true_wet_fraction"],
        }
        for level, ours, true in zip(QUANTILES, s["quantiles"], s["true_quantiles"], strict=True):
            named |= {f"{level:.1%} quantile": ours, f"  the truth's {level:.1%}": true}
        return named

    columns = [rows(scores) for scores in channels]
    lines = [" " * 22 + "".join(f"{f'channel {index}':>13}" for index in range(len(columns)))]
    lines += [f"{name:22}" + "".join(f"{c[name]:13.5g}" for c in columns) for name in columns[0]]
    return "\n".join(lines)


def to_json(channels: list[Scores], members: int, density: Scores | None = None) -> str:
    """JSON has no NaN, so a score that does not exist is null."""
    scores = {"members": members, "channels": channels} | ({"density": density} if density else {})
    text = json.dumps(scores, default=np.ndarray.tolist)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1) + "\n"


def draw(
    path: Path,
    pred: Array,
    truth: Fields,
    given: Fields | None,
    channel: int,
    scores: Scores,
    metrics: list[dict[str, float]],
    density: Scores | None = None,
) -> None:
    """The middle sample (of a box, its middle slice) above the scores of all samples."""
    try:
        from matplotlib.colors import PowerNorm
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with pip") from None

    def plane(x: Array) -> Array:
        return x[len(x) // 2] if x.ndim == 3 else x

    # Observations may be sparser in time: show a step that has one.
    every = (len(truth) - 1) // max(len(given) - 1, 1) if given else 1
    row = len(truth) // 2 // max(every, 1) * every
    members = np.array([plane(member) for member in pred[:, row, channel]], np.float64)
    true = plane(truth.read(row)[channel])
    low, high = np.nanquantile(true, [0.005, 0.995])
    alike: dict[str, Any] = {"vmin": low, "vmax": high, "cmap": "viridis"}
    if low == 0 < high:  # intermittent, like rain: keep the light values visible
        alike = {"norm": PowerNorm(0.5, 0, high), "cmap": "YlGnBu"}
    images = {"Truth": (true, alike), "One member": (members[0], alike)}
    if given:
        shown = plane(given.read(row // max(every, 1))[min(channel, given.channels - 1)])
        images = {"Input": (shown, alike if given.grid != truth.grid else {})} | images
    if len(members) > 1:
        images["Spread of the members"] = (members.std(0, ddof=1), {"cmap": "magma"})
    else:
        images["Absolute error"] = (np.abs(members[0] - true), {"cmap": "magma"})

    figure = Figure(figsize=(14, 6.6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    for axes, (title, (image, style)) in zip(
        top.subplots(1, len(images)), images.items(), strict=True
    ):
        top.colorbar(axes.imshow(image, **style), shrink=0.75)
        axes.set(title=title, xticks=[], yticks=[])

    power, ratios, ranks, *rest = bottom.subplots(1, 3 + bool(metrics))
    k = scores["k"]
    label = "k, cycles per cell"
    power.loglog(k, scores["true_power"], "k", label="truth")
    power.loglog(k, scores["power"], "C1--", label="members")
    power.set(title="Power spectrum", xlabel=label)
    power.tick_params(axis="x", which="minor", labelbottom=False)
    ratios.axhline(1, color="0.7")
    ratios.plot(k, scores["transfer"], "C1", label="amplitude T(k)")
    ratios.plot(k, scores["correlation"], "C0", label="correlation r(k)")
    if density:
        ratios.plot(k, density["transfer"], "C1:", label="T(k) of the density")
        ratios.plot(k, density["correlation"], "C0:", label="r(k) of the density")
    ratios.set(title="Members against truth", xlabel=label)
    ranks.bar(range(len(pred) + 1), scores["rank_histogram"])
    ranks.axhline(1 / (len(pred) + 1), color="k", linestyle=":")
    ranks.set(title="Rank histogram (flat is calibrated)", xlabel="rank of the truth")
    for axes in rest:
        for name in ("loss", "valid_loss"):
            if points := [(line["step"], line[name]) for line in metrics if name in line]:
                axes.plot(*zip(*points, strict=True), ".-", label=name)
        axes.set(title="Training", xlabel="step")
    for axes in (power, ratios, *rest):
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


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
        raise InputError(f"cannot read {path}: {error}; --pred takes a .npy file") from None
    flat = (len(truth), *truth.grid)
    fits = truth.shape in (pred.shape, pred.shape[1:])
    fits |= truth.channels == 1 and flat in (pred.shape, pred.shape[1:])
    unlike = f"{path} has shape {pred.shape}, but the truth {truth.shape}"
    require(fits, f"{unlike}; only an axis of members may differ (for 3D stacks, give --ndim 3)")
    return pred.reshape(-1, *truth.shape), truth


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--truth", type=parse_value, required=True, help="a path, glob or JSON source"
    )
    parser.add_argument(
        "--pred", type=common.expand, required=True, help="([members,] N, C, *grid)"
    )
    parser.add_argument("--ndim", type=int, choices=[2, 3], help="default: from (N, C, *grid)")
    parser.add_argument("--periodic", action="store_true", help="take spectra without a taper")
    parser.add_argument("--wet", type=float, default=0.1, help="a cell above this is wet (0.1)")
    parser.add_argument("--pool", type=int, default=4, help="block side for pooled correlation (4)")
    parser.add_argument(
        "--box-size", type=float, help="the first axis's length: score displacements as density too"
    )
    parser.add_argument("--json", type=common.expand, help="write every score and curve here")
    parser.add_argument(
        "--plot", type=common.expand, help="draw the picture here; needs matplotlib"
    )
    parser.add_argument("--input", type=parse_value, help="the model's input, for the picture")
    parser.add_argument(
        "--run", type=common.expand, help="a run folder, for the picture's loss curve"
    )
    parser.add_argument("--channel", type=int, default=0, help="the channel in the picture")
    args = parser.parse_args()
    with exit_on_bad_input():
        pred, truth = open_pair(args.truth, args.pred, args.ndim)
        require(0 <= args.channel < truth.channels, f"--channel must be below {truth.channels}")
        given = Fields("--input", args.input, len(truth.grid)) if args.input else None
        metrics = common.read_log((args.run / "metrics.jsonl").read_bytes()) if args.run else []
        read = [str(args.pred), *truth.files(), *(given.files() if given else [])]
        run = [args.run / name for name in ("config.json", "metrics.jsonl")] if args.run else []
        for path in filter(None, (args.json, args.plot)):
            common.require_spared(path, read)
            common.require_spared(
                path, common.files_in([*map(str, run), "config.json"]), "settings or a log"
            )
        require(args.pool >= 1, "--pool must be at least 1")
        require(min(truth.grid) > 1, f"the grid {truth.grid} has a side of 1; check --ndim")
        with np.errstate(divide="ignore", invalid="ignore"):  # a constant channel has no ratios
            channels = [
                score_channel(pred, truth, channel, args.periodic, args.wet, args.pool)
                for channel in range(truth.channels)
            ]
            density = None if args.box_size is None else score_density(pred, truth, args.box_size)
        print(f"{len(pred)} members, {len(truth)} samples\n{table(channels)}")
        if density:
            errors = np.abs(density["transfer"] ** 2 - 1)[: max(min(truth.grid) // 4, 1)]
            print(f"largest error of the density's power, up to half Nyquist: {errors.max():.2%}")
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(to_json(channels, len(pred), density))
        if args.plot:
            args.plot.parent.mkdir(parents=True, exist_ok=True)
            shown = channels[args.channel]
            draw(args.plot, pred, truth, given, args.channel, shown, metrics, density)
            print(f"picture: {args.plot}")


if __name__ == "__main__":
    main()
