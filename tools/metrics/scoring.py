"""A channel's scores, from one sample at a time. docs/scores.md defines each."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from common import Array, Fields, require

from ..conversion.grids import block_means
from .series import Series
from .spectra import shells, spectra

QUANTILES = (0.9, 0.99, 0.999)
MOST_VALUES = 2**25  # quantiles come from a random subset of about this many values, at most
MOST_PATCHES = 2**16  # likewise the sliced Wasserstein distance
BLOCKS = (4, 16)  # sides of the blocks whose means are checked for calibration
WINDOWS = (1, 5, 15)  # sides for the fractions skill score
ERRORS = ("mae", "rmse", "crps", "brier", "threshold_crps")  # which a missing member cannot lower
Scores = dict[str, Any]


def fair_crps(members: Array, truth: Array) -> Array:
    """E|X - y| - E|X - X'| / 2 for members (M, ...), unbiased for any M; the MAE for one."""
    m = len(members)
    weights = (2 * np.arange(m) - m + 1) / max(m * (m - 1), 1)
    return np.abs(members - truth).mean(0) - np.tensordot(weights, np.sort(members, axis=0), 1)


def rank_counts(members: Array, truth: Array, weights: Any = 1) -> Array:
    """How often the truth (n,) takes each rank among members (M, n); a tie is shared evenly."""
    below = (members < truth).sum(0)
    tied = (members == truth).sum(0)
    bins = len(members) + 2
    share = weights / (tied + 1)
    changes = np.bincount(below, share, bins) - np.bincount(below + tied + 1, share, bins)
    return changes.cumsum()[:-1]


def local_means(x: Array, sides: list[int]) -> Array:
    """Over every window that fits in the last axes."""
    for axis, side in enumerate(sides, start=-len(sides)):
        x = sliding_window_view(x, side, axis).mean(-1)
    return x


def ssim(a: Array, b: Array, data_range: float) -> Array:
    """Wang et al. (2004) in uniform windows of side 7: one value for each window with no NaN."""
    sides = [min(7, side) for side in b.shape]
    mean_a = local_means(a, sides)
    mean_b = local_means(b, sides)
    n = math.prod(sides)
    variances = (local_means(a * a + b * b, sides) - mean_a**2 - mean_b**2) * n / max(n - 1, 1)
    covariance = (local_means(a * b, sides) - mean_a * mean_b) * n / max(n - 1, 1)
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


def fraction_sums(members: Array, truth: Array, side: int) -> Array:
    """For the fractions skill score of events: its error and its worst."""
    sides = [min(side, n) for n in truth.shape]
    ours = local_means(members.astype(np.float32), sides)
    true = local_means(truth.astype(np.float32), sides)
    return np.array([((ours - true) ** 2).sum(dtype=float), (ours**2 + true**2).sum(dtype=float)])


def calibration_sums(members: Array, truth: Array, area: Array, side: int) -> Array:
    """The variance and the squared error of the means of blocks, each by its area."""
    sums = np.nan_to_num(np.concatenate([members - truth, np.ones_like(truth)[None]]) * area)
    for axis in range(1, sums.ndim):
        sums = np.add.reduceat(sums, range(0, sums.shape[axis], side), axis)
    areas = sums[-1]
    errors = sums[:-1, areas > 0] / areas[areas > 0]
    return np.asarray(np.array([variance(errors), errors.mean(0) ** 2]) @ areas[areas > 0])


def variance(members: Array) -> Array:
    """Raised by (M + 1) / M, so that it equals the mean's squared error if they are calibrated."""
    m = len(members)
    return np.asarray(members.var(0) * (m + 1) / (m - 1) if m > 1 else members[0] * np.nan)


@dataclasses.dataclass
class Options:
    area: Any = 1.0  # each cell's weight
    threshold: float | None = None  # of an event; None is the truth's 95th percentile
    skip_missing: bool = False  # leave out the cells that only the truth has
    baseline: Array | None = None  # another prediction, (M, N, C, *grid)
    series: bool = False  # whether the samples follow each other in time


def survey(pred: Array, truth: Fields, channel: int) -> tuple[Array, Array]:
    """The truth's range and the range of both, (2, 2); and a sample of the truth's values."""
    ranges = np.full((2, 2), np.nan)
    values = []
    rng = np.random.default_rng(0)
    keep = MOST_PATCHES * 16 / math.prod(pred.shape[3:], start=len(truth))
    for row in range(len(truth)):
        x = pred[:, row, channel]
        y = truth.read(row).numpy()[channel]
        require(not (np.isinf(x).any() or np.isinf(y).any()), f"sample {row} holds inf; use NaN")
        for end, extreme in enumerate((np.fmin, np.fmax)):
            ranges[0, end] = extreme(ranges[0, end], extreme.reduce(y, None))
            ranges[1, end] = extreme.reduce([*ranges[:, end], extreme.reduce(x, None)])
        values.append(y[~np.isnan(y) & (rng.random(y.shape) < keep)])
    return ranges, np.concatenate(values)


def error_sums(members: Array, truth: Array, area: Array) -> Array:
    """Over cells (n,): the area, and the sums that `error_means` takes."""
    error = members.mean(0) - truth
    terms = [np.ones_like(error), error, abs(error), error**2, fair_crps(members, truth)]
    return np.asarray(np.array([*terms, variance(members)]) @ area)


def error_means(sums: Array) -> Scores:
    _, bias, mae, squared, crps, spread = sums / sums[0]
    means = {"bias": bias, "mae": mae, "rmse": np.sqrt(squared), "crps": crps}
    return means | {"spread_skill": np.sqrt(spread / squared)}


def event_sums(x: Array, y: Array, area: Array, threshold: float) -> Scores:
    """Of exceeding a threshold. Like the CRPS, the Brier score is the fair one."""
    known = ~np.isnan(y)
    xs = x[:, known]
    ys = y[known]
    events = [(each > threshold).astype(float) for each in (xs, ys)]
    tails = [np.maximum(each, threshold) for each in (xs, ys)]
    return {
        "brier": fair_crps(events[0], events[1]) @ area[known],
        "threshold_crps": fair_crps(tails[0], tails[1]) @ area[known],
        "fractions": np.array([fraction_sums(x > threshold, y > threshold, n) for n in WINDOWS]),
    }


def score_channel(
    pred: Array,
    truth: Fields,
    channel: int,
    periodic: bool,
    wet: float,
    pool: int,
    options: Options | None = None,
) -> Scores:
    """Score members (M, N, C, *grid). Under "rows" are each sample's `error_sums`."""
    options = options or Options()
    rng = np.random.default_rng(0)
    ((low, high), (lowest, highest)), true_values = survey(pred, truth, channel)
    unknown = f"channel {channel} has no cell that is known in both truth and prediction"
    require(len(true_values), unknown)
    threshold = np.quantile(true_values, 0.95) if options.threshold is None else options.threshold
    series = Series(truth.description, wet) if options.series else None

    totals: dict[str, Any] = {}
    rows = np.zeros((3, len(truth), 6))  # ours; and ours and the baseline's, where that is known
    missing = 0
    values = []
    patches = []
    keep = MOST_VALUES / pred[:, :, channel].size
    for row in range(len(truth)):
        x = pred[:, row, channel].astype(np.float64)
        y = truth.read(row).numpy()[channel]
        lacking = np.isnan(x).any(0) & ~np.isnan(y)
        missing += int(lacking.sum())
        if options.skip_missing:
            y[lacking] = np.nan
        x[:, lacking] = np.where(y[lacking] < (lowest + highest) / 2, highest, lowest)
        known = ~np.isnan(y)
        x[:, ~known] = np.nan
        if series:
            series.add(row, np.concatenate([x, y[None]]))
        if not known.any():
            continue
        area = known * options.area
        xs = x[:, known]
        ys = y[known]
        rows[0, row] = error_sums(xs, ys, area[known])
        if options.baseline is not None:
            other = options.baseline[:, row, channel].astype(np.float64)
            both = known & np.isfinite(other).all(0)
            rows[1:, row] = [error_sums(each[:, both], y[both], area[both]) for each in (x, other)]
        similarity = ssim(x, y, high - low)
        sums = event_sums(x, y, area, threshold) | {
            "cells": len(ys),
            "ranks": rank_counts(xs, ys, area[known]),
            "spectra": spectra(x, y, periodic) * len(ys),
            "wet": np.array([(xs > wet).mean(0), ys > wet]) @ area[known],
            "pooled": pooled_moments(x - low, y - low, min(pool, *y.shape)),
            "blocks": np.array([calibration_sums(x, y, area, n) for n in (*BLOCKS, max(y.shape))]),
            "ssim": similarity.sum(),
            "windows": similarity.size,
        }
        totals = {name: totals.get(name, 0) + value for name, value in sums.items()}
        values.append(np.vstack([xs, ys])[:, rng.random(len(ys)) < keep].astype(np.float32))
        patches.append(patch_pairs(x, y, math.ceil(MOST_PATCHES / len(truth)), rng))
    require(totals and (options.skip_missing or missing < totals["cells"]), unknown)

    scores = summarize(totals, rows[0].sum(0), np.concatenate(values, axis=1))
    scores["sliced_wasserstein"] = sliced_wasserstein(*np.concatenate(patches, axis=1))
    scores |= series.scores(options.area) if series else {}
    if missing and not options.skip_missing:  # a stand-in could move any other score either way
        scores |= {
            k: math.nan for k, v in scores.items() if isinstance(v, float) and k not in ERRORS
        }
    facts = {"missing_cells": missing, "threshold": threshold, "k": shells(truth.grid)[1]}
    return scores | facts | {"intermittent": bool(np.mean(true_values == 0) > 0.05), "rows": rows}


def summarize(totals: Scores, errors: Array, sample: Array) -> Scores:
    area = errors[0]
    power, true_power, cross = totals["spectra"] / totals["cells"]
    moments = totals["pooled"] / totals["pooled"][0, 0]
    covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
    spread, squared = totals["blocks"].T
    conserved = squared < 1e-7 * errors[3]  # then both are only rounding
    *blocks, domain = np.sqrt(spread / np.where(conserved, np.nan, squared))
    return error_means(errors) | {
        "cells": totals["cells"],
        "block_sides": np.array(BLOCKS),
        "block_spread_skill": np.array(blocks),
        "domain_spread_skill": domain,
        "brier": totals["brier"] / area,
        "threshold_crps": totals["threshold_crps"] / area,
        "fss_windows": np.array(WINDOWS),
        "fss": 1 - np.divide(*totals["fractions"].T),
        "melr": np.abs(np.log(power / true_power)).mean(),
        "ssim": totals["ssim"] / totals["windows"],
        "pooled_correlation": covariance[0, 1] / np.sqrt(covariance.diagonal().prod()),
        "wet_fraction": totals["wet"][0] / area,
        "true_wet_fraction": totals["wet"][1] / area,
        "rank_histogram": totals["ranks"] / area,
        "quantile_levels": np.array(QUANTILES),
        "quantiles": np.quantile(sample[:-1], QUANTILES),
        "true_quantiles": np.quantile(sample[-1], QUANTILES),
        "power": power,
        "true_power": true_power,
        "transfer": np.sqrt(power / true_power),
        "correlation": cross / np.sqrt(power * true_power),
    }


def skill(ours: Array, theirs: Array, block: int, draws: int = 2000) -> Scores:
    """1 - ours / theirs, from each sample's `error_sums`; and its 95% interval.

    The bootstrap draws runs of `block` samples, round a circle, as neighbours in time are alike.
    """
    count = len(ours)
    starts = np.random.default_rng(0).integers(count, size=(draws, math.ceil(count / block), 1))
    picks = ((starts + np.arange(block)) % count).reshape(draws, -1)[:, :count]
    sums = np.array([[ours[each].sum(0), theirs[each].sum(0)] for each in (slice(None), *picks)])
    a, b = (error_means(each) for each in sums.transpose(1, 2, 0))
    scores: Scores = {"block": block}
    for name in ("crps", "mae", "rmse"):
        whole, *drawn = 1 - a[name] / b[name]
        interval = np.quantile(drawn, [0.025, 0.975]) if count > block else np.full(2, np.nan)
        scores |= {name: b[name][0], f"{name}_skill": whole, f"{name}_skill_interval": interval}
    return scores
