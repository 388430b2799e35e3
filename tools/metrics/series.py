"""Scores of how a field behaves in time: its means over periods, spells and extremes."""

import itertools
import math
from typing import Any

import numpy as np

from common import Array, Fields, Json

from .errors import Scores, error_means, error_sums

DAYS = {"weekly": 7, "monthly": 30, "seasonal": 90}
EXTREME = 0.98  # the quantile whose bias is mapped


def periods(description: Json, count: int) -> dict[str, Array]:
    """For each kind of period, the number of each sample's; -1 if under 90% of it is there.

    Weeks count from the start of each unbroken run. Undated samples are taken for days.
    """
    rows = np.arange(count)
    starts = np.array([0, *description.get("gaps", ())])
    run = np.searchsorted(starts, rows, "right") - 1
    dates = description.get("times")
    dated = bool(dates and all(dates))
    step = (description.get("step") or 86400) / 86400 if dated else 1
    found = {}
    for name, days in DAYS.items():
        keys = (rows - starts[run]) // max(round(days / step), 1)
        if dates and dated and days > 7:
            months = np.array([12 * int(date[:4]) + int(date[5:7]) for date in dates])
            keys = months if name == "monthly" else months // 3  # December goes with January
        numbers = np.r_[0, np.cumsum((np.diff(keys) != 0) | (np.diff(run) != 0))]
        whole = np.bincount(numbers)[numbers] * step >= 0.9 * days
        if days >= 2 * step and whole.any():
            found[name] = np.where(whole, numbers, -1)
    return found


class Series:
    """Takes the samples in order, as the members and then the truth. Gaps break the series."""

    def __init__(self, truth: Fields, members: int, wet: float, area: Any) -> None:
        self.wet = wet
        self.area = np.broadcast_to(area, truth.grid)
        self.gaps = truth.description.get("gaps", [])
        self.periods = periods(truth.description, len(truth))
        years = [int((date or "-1")[:4]) for date in truth.description.get("times", ())]
        self.years = np.maximum.accumulate(np.array(years, int))  # undated rows go with the last
        shape = (members + 1, *truth.grid)
        self.origin = np.full(shape, np.nan)  # a value of each cell, which keeps the sums small
        self.previous = np.full(shape, np.nan)
        self.pairs = np.zeros((6, *shape))  # over adjacent steps a and b: 1, a, b, a², b² and a b
        self.spells = np.zeros((2, 2, *shape))  # dry and wet: counts of steps, and of spells
        self.totals = np.zeros((2, *shape))  # the sum and the count
        self.running = {name: np.zeros((2, *shape)) for name in self.periods}  # the same, so far
        self.errors = {name: np.zeros(6) for name in self.periods}
        self.highest = np.full(shape, np.nan)  # so far in this year
        self.maxima = np.zeros((2, *shape))  # over the years: the sum and the count
        self.largest: list[Array] = []  # each cell's highest values
        self.tail = math.ceil((1 - EXTREME) * len(truth)) + 1

    def add(self, first: int, x: Array) -> None:
        """The samples from the row `first` on, (M + 1, n, *grid)."""
        rows = first + np.arange(x.shape[1])
        known = ~np.isnan(x)
        before = np.concatenate([self.previous[:, None], x[:, :-1]], axis=1)
        before[:, np.isin(rows, self.gaps)] = np.nan
        self.previous = x[:, -1]
        self.origin = np.where(np.isnan(self.origin), np.fmax.reduce(x, 1), self.origin)
        both = known & ~np.isnan(before)
        a, b = (np.where(both, each - self.origin[:, None], 0) for each in (before, x))
        self.pairs += [each.sum(1) for each in (both, a, b, a * a, b * b, a * b)]
        for spells, test in zip(self.spells, (np.less_equal, np.greater), strict=True):
            now = test(x, self.wet)
            spells += [now.sum(1), (now & ~test(before, self.wet)).sum(1)]

        terms = np.stack([np.where(known, x, 0), known])
        self.totals += terms.sum(2)
        for name, numbers in self.periods.items():
            for own, ends in stretches(numbers, rows):
                self.running[name] += terms[:, :, own].sum(2)
                if ends:
                    self.close_period(name)
        for own, ends in stretches(self.years, rows):
            self.highest = np.fmax(self.highest, np.fmax.reduce(x[:, own], 1))
            if ends:
                self.maxima += [np.nan_to_num(self.highest), ~np.isnan(self.highest)]
                self.highest[:] = np.nan
        self.largest.append(np.where(known, x, -np.inf).astype(np.float32))
        if sum(each.shape[1] for each in self.largest) > 4 * self.tail:
            self.largest = [self.sorted_tail()]

    def sorted_tail(self) -> Array:
        values = np.moveaxis(np.concatenate(self.largest, axis=1), 1, -1).copy()
        values.sort()
        return np.moveaxis(values[..., -self.tail :], -1, 1).copy()

    def close_period(self, name: str) -> None:
        sums, counts = self.running[name].reshape(2, -1, self.area.size)
        means = sums / counts
        self.errors[name] += error_sums(means[:-1], means[-1], self.area.ravel() * (counts[-1] > 0))
        self.running[name][:] = 0

    def scores(self) -> Scores:
        """Means over the cells, of the members and of the truth; and two maps."""
        n, a, b, aa, bb, ab = self.pairs
        correlation = (n * ab - a * b) / np.sqrt((n * aa - a * a) * (n * bb - b * b))
        defined = np.isfinite(correlation)
        ratios = {"lag1_correlation": (np.where(defined, correlation, 0), defined)}
        ratios |= {"dry_spell": tuple(self.spells[0]), "wet_spell": tuple(self.spells[1])}
        if len(self.years):
            ratios["yearly_maximum"] = tuple(self.maxima)
        scores: Scores = {name: error_means(sums) for name, sums in self.errors.items()}
        for name, (above, below) in ratios.items():
            for prefix, part in {"": slice(-1), "true_": slice(-1, None)}.items():
                total = (above[part] * self.area).sum()
                scores[prefix + name] = total / (below[part] * self.area).sum()
        sums, counts = self.totals
        rank = np.round((1 - EXTREME) * (counts - 1).clip(0)).astype(int)  # from the top
        extremes = np.take_along_axis(self.sorted_tail()[:, ::-1], rank[:, None], 1)[:, 0]
        for name, x in {"mean_bias_map": sums / counts, "extreme_bias_map": extremes}.items():
            scores[name] = x[:-1].mean(0) - x[-1]
        return scores


def stretches(numbers: Array, rows: Array) -> list[tuple[slice, bool]]:
    """The parts of `rows` that share a number from 0, and whether that number ends with each."""
    if not len(numbers):
        return []
    edges = [0, *(np.flatnonzero(np.diff(numbers[rows])) + 1), len(rows)]
    parts = []
    for start, stop in itertools.pairwise(edges):
        last = rows[stop - 1]
        if numbers[last] >= 0:
            parts.append((slice(start, stop), numbers[last] not in numbers[last + 1 : last + 2]))
    return parts
