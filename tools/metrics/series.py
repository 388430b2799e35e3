"""Scores of how a field behaves in time: persistence, dry spells and yearly maxima."""

from typing import Any

import numpy as np

from common import Array, Json


class Series:
    """Takes the samples in order, each as its members and then the truth. Gaps break the series."""

    def __init__(self, description: Json, wet: float) -> None:
        self.wet = wet
        self.gaps = set(description.get("gaps", ()))
        self.dates = description.get("times", [])
        self.origin: Any = None  # each cell's first value, which keeps the sums small
        self.previous: Any = None
        self.pairs: Any = 0  # sums over adjacent steps a and b, of 1, a, b, a², b² and a b
        self.dry: Any = 0  # counts of dry steps, and of dry spells
        self.year = ""
        self.highest: Any = np.nan  # so far in this year
        self.maxima: Any = 0  # sums over the years before, of 1 and of the maximum

    def add(self, row: int, x: Array) -> None:
        if self.origin is None or row in self.gaps:
            self.previous = np.full_like(x, np.nan)
        self.origin = x if self.origin is None else np.where(np.isnan(self.origin), x, self.origin)
        a = self.previous - self.origin
        b = x - self.origin
        terms = np.stack([np.ones_like(a), a, b, a * a, b * b, a * b])
        self.pairs = self.pairs + np.where(np.isnan(a + b), 0, terms)
        dry = x <= self.wet
        self.dry = self.dry + np.stack([dry, dry & ~(self.previous <= self.wet)])
        self.previous = x
        if self.dates and self.dates[row] and self.dates[row][:4] != self.year:
            self.close_year()
            self.year = self.dates[row][:4]
        self.highest = np.fmax(self.highest, x)

    def close_year(self) -> None:
        if self.year:
            self.maxima = self.maxima + np.stack(
                [~np.isnan(self.highest), np.nan_to_num(self.highest)]
            )
        self.highest = np.nan

    def scores(self, area: Any) -> dict[str, Any]:
        """Means over the cells, of the members and of the truth."""
        self.close_year()
        n, a, b, aa, bb, ab = self.pairs
        correlation = (n * ab - a * b) / np.sqrt((n * aa - a * a) * (n * bb - b * b))
        defined = np.isfinite(correlation)
        ratios = {"lag1_correlation": (np.where(defined, correlation, 0), defined)}
        ratios["dry_spell"] = tuple(self.dry)
        if self.dates:
            ratios["yearly_maximum"] = tuple(self.maxima[::-1])
        scores = {}
        for name, (above, below) in ratios.items():
            for prefix, part in {"": slice(-1), "true_": slice(-1, None)}.items():
                scores[prefix + name] = (above[part] * area).sum() / (below[part] * area).sum()
        return scores
