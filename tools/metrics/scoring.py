"""A channel's scores, from a few samples at a time. docs/scores.md defines each."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from common import Array, Fields, InputError, require

from .errors import Scores, error_means, error_sums, fair_crps, variance
from .series import Series
from .spectra import shells, summed_spectra

QUANTILES = (0.9, 0.99, 0.999)
MOST_VALUES = 2**25  # quantiles come from a random subset of about this many values, at most
MOST_PATCHES = 2**16  # likewise the sliced Wasserstein distance
BLOCKS = (4, 16)  # sides of the blocks whose means are checked for calibration
WINDOWS = (1, 5, 15)  # sides for the fractions skill score
ERRORS = ("mae", "rmse", "crps", "brier", "threshold_crps")  # which a missing member cannot lower
CHUNK = 2**17  # values that are scored at once, unless one sample has more


def rank_counts(members: Array, truth: Array, weights: Any = 1) -> Array:
    """How often the truth (n,) takes each rank among members (M, n); a tie is shared evenly."""
    below = (members < truth).sum(0)
    tied = (members == truth).sum(0)
    bins = len(members) + 2
    share = weights / (tied + 1)
    changes = np.bincount(below, share, bins) - np.bincount(below + tied + 1, share, bins)
    return changes.cumsum()[:-1]


def local_means(x: Array, sides: list[int]) -> Array:
    """Over every window that fits in the last axes, from sums over 1, 2, 4 and more cells."""
    for axis, side in enumerate(sides, start=-len(sides)):
        sums = x.swapaxes(0, axis)
        count = len(sums) - side + 1
        parts = []
        for bit in range(side.bit_length()):
            if bit:
                sums = sums[: -(2 ** (bit - 1))] + sums[2 ** (bit - 1) :]
            if side >> bit & 1:
                parts.append(sums[side % 2**bit :][:count])
        x = functools.reduce(np.add, parts).swapaxes(0, axis)
    return x / math.prod(sides)


def ssim(a: Array, b: Array, data_range: float) -> Array:
    """Wang et al. (2004) in uniform windows of side 7: one value for each window with no NaN."""
    sides = [min(7, side) for side in b.shape[1:]]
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
    lines = np.random.default_rng(0).standard_normal((directions, a.shape[1])).astype(np.float32)
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    if not len(a):
        return math.nan
    centre = b.mean(0)  # without it, float32 would round small differences away
    a, b = (np.asarray(x - centre, np.float32) for x in (a, b))
    return float(
        np.mean([abs(np.sort(a @ line) - np.sort(b @ line)).mean(dtype=float) for line in lines])
    )


def patch_pairs(fields: Array, count: int, rng: np.random.Generator) -> Array:
    """(2, up to count, d): whole patches of side 4, of random members and of the last field."""
    sides = [min(4, side) for side in fields.shape[1:]]
    views = sliding_window_view(fields, (1, *sides))
    where = [rng.integers(n, size=count) for n in views.shape[1 : fields.ndim]]
    pairs = np.stack([views[rng.integers(len(fields) - 1, size=count), *where], views[-1, *where]])
    pairs = pairs.reshape(2, count, -1)
    return pairs[:, ~np.isnan(pairs).any(axis=(0, 2))]


def block_sums(x: Array, side: int) -> Array:
    """Of (M, N, *grid). The last block along an axis may be short."""
    pool = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
    sides = [min(side, n) for n in x.shape[2:]]
    return pool(torch.from_numpy(x), sides, ceil_mode=True, divisor_override=1).numpy()


def pooled_moments(members: Array, truth: Array, side: int) -> Array:
    """The sums of products of (1, a, b), where a and b are block means of members and truth."""
    whole: Any = (..., *[slice(n - n % side) for n in truth.shape[1:]])
    fields = np.concatenate([members, [truth, ~np.isnan(truth)]])[whole]
    sums = block_sums(np.where(np.isnan(fields), 0, fields), side)
    means = sums[:-1] / sums[-1]
    terms = np.stack(np.broadcast_arrays(1, means[:-1], means[-1:])).reshape(3, -1)
    terms = terms[:, ~np.isnan(terms).any(0)]
    return terms @ terms.T


def fraction_sums(members: Array, truth: Array, side: int) -> Array:
    """For the fractions skill score of events: its error and its worst."""
    sides = [min(side, n) for n in truth.shape[1:]]
    ours = local_means(members.astype(np.float32), sides)
    true = local_means(truth.astype(np.float32), sides)
    return np.array([((ours - true) ** 2).sum(dtype=float), (ours**2 + true**2).sum(dtype=float)])


def calibration_sums(weighted: Array, side: int) -> Array:
    """The variance and the squared error of blocks' means, from errors times areas, and areas."""
    sums = block_sums(weighted, side)
    areas = sums[-1]
    errors = sums[:-1, areas > 0] / areas[areas > 0]
    return np.asarray(np.array([variance(errors), errors.mean(0) ** 2]) @ areas[areas > 0])


@dataclasses.dataclass
class Options:
    area: Any = 1.0  # each cell's weight
    threshold: float | None = None  # of an event; None is the truth's 95th percentile
    skip_missing: bool = False  # leave out the cells that only the truth has
    baseline: Array | None = None  # another prediction, (M, N, C, *grid)
    series: bool = False  # whether the samples follow each other in time


def chunks(pred: Array, truth: Fields, channel: int) -> Iterator[tuple[slice, Array, Array]]:
    """Some rows at a time, with their members (M, n, *grid) and their truth."""
    count = max(CHUNK // pred[:, 0, channel].size, 1)
    for first in range(0, len(truth), count):
        rows = slice(first, min(first + count, len(truth)))
        y = np.stack([truth.read(row).numpy()[channel] for row in range(rows.start, rows.stop)])
        yield rows, pred[:, rows, channel], y


def survey(pred: Array, truth: Fields, channel: int) -> tuple[Array, Array]:
    """The truth's range and the range of both, (2, 2); and a sample of the truth's values."""
    ranges = np.full((2, 2), np.nan)
    values = []
    rng = np.random.default_rng(0)
    keep = MOST_PATCHES * 16 / math.prod(pred.shape[3:], start=len(truth))
    for rows, x, y in chunks(pred, truth, channel):
        for row in np.nonzero(np.isinf(x).any(0) | np.isinf(y))[0][:1]:
            raise InputError(f"sample {rows.start + row} holds inf; use NaN")
        for end, extreme in enumerate((np.fmin, np.fmax)):
            ranges[0, end] = extreme(ranges[0, end], extreme.reduce(y, None))
            ranges[1, end] = extreme.reduce([*ranges[:, end], extreme.reduce(x, None)])
        values.append(y[~np.isnan(y) & (rng.random(y.shape) < keep)])
    return ranges, np.concatenate(values)


def sample_sums(x: Array, y: Array, area: Array) -> Array:
    """Each sample's `error_sums`."""
    return error_sums(x.reshape(*x.shape[:2], -1), y.reshape(len(y), -1), area.reshape(len(y), -1))


def event_sums(x: Array, y: Array, area: Array, threshold: float) -> Scores:
    """Of exceeding a threshold. Like the CRPS, the Brier score is the fair one."""
    ours = x > threshold
    true = y > threshold
    share = ours.mean(0)
    brier = (share - true) ** 2 - share * (1 - share) / max(len(x) - 1, 1)
    near = (ours.any(0) | true) & (area > 0)  # elsewhere the tail's score is 0
    tail = fair_crps(np.maximum(x[:, near], threshold), np.maximum(y[near], threshold))
    return {
        "brier": (brier * area).sum(),
        "threshold_crps": tail @ area[near],
        "fractions": np.array([fraction_sums(ours, true, side) for side in WINDOWS]),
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
    series = Series(truth, len(pred), wet, options.area) if options.series else None

    totals: dict[str, Any] = {}
    rows = np.zeros((3, len(truth), 6))  # ours; and ours and the baseline's, where that is known
    missing = 0
    values = []
    patches = []
    keep = MOST_VALUES / pred[:, :, channel].size
    for own, members, y in chunks(pred, truth, channel):
        x = members.astype(np.float64)
        lacking = np.isnan(x).any(0) & ~np.isnan(y)
        missing += int(lacking.sum())
        if options.skip_missing:
            y[lacking] = np.nan
        x[:, lacking] = np.where(y[lacking] < (lowest + highest) / 2, highest, lowest)
        known = ~np.isnan(y)
        x[:, ~known] = np.nan
        area = known * np.float64(options.area)
        if series:
            series.add(own.start, np.concatenate([x, y[None]]))
        if not known.any():
            continue
        rows[0, own] = sample_sums(x, y, area)
        if options.baseline is not None:
            other = options.baseline[:, own, channel].astype(np.float64)
            both = area * np.isfinite(other).all(0)
            rows[1:, own] = [sample_sums(each, y, both) for each in (x, other)]
        xs = x.reshape(len(x), -1).compress(known.ravel(), axis=1)
        ys = y[known]
        similarity = ssim(x, y, high - low)
        weighted = np.concatenate([np.where(known, (x - y) * area, 0), area[None]])
        sums = event_sums(x, y, area, threshold) | {
            "cells": len(ys),
            "ranks": rank_counts(xs, ys, area[known]),
            "spectra": summed_spectra(x, y, periodic),
            "wet": np.array([(xs > wet).mean(0), ys > wet]) @ area[known],
            "pooled": pooled_moments(x - low, y - low, min(pool, *truth.grid)),
            "blocks": np.array([calibration_sums(weighted, n) for n in (*BLOCKS, max(truth.grid))]),
            "ssim": similarity.sum(),
            "windows": similarity.size,
        }
        totals = {name: totals.get(name, 0) + value for name, value in sums.items()}
        for row in np.flatnonzero(known.reshape(len(y), -1).any(1)):
            chosen = np.flatnonzero(known[row])
            chosen = chosen[rng.random(len(chosen)) < keep]
            both = np.concatenate([x[:, row], y[row, None]])
            values.append(both.reshape(len(both), -1).astype(np.float32).take(chosen, axis=1))
            patches.append(patch_pairs(both, math.ceil(MOST_PATCHES / len(truth)), rng))
    require(totals and (options.skip_missing or missing < totals["cells"]), unknown)

    scores = summarize(totals, rows[0].sum(0), np.concatenate(values, axis=1))
    scores["sliced_wasserstein"] = sliced_wasserstein(*np.concatenate(patches, axis=1))
    scores |= series.scores() if series else {}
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
