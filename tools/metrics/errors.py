"""An ensemble's errors in single values."""

from typing import Any

import numpy as np

from common import Array

Scores = dict[str, Any]


def fair_crps(members: Array, truth: Array) -> Array:
    """E|X - y| - E|X - X'| / 2 for members (M, ...), unbiased for any M; the MAE for one."""
    m = len(members)
    weights = (2 * np.arange(m) - m + 1) / max(m * (m - 1), 1)
    ordered = np.moveaxis(members, 0, -1).copy()
    ordered.sort()
    return np.asarray(np.abs(members - truth).mean(0) - ordered @ weights)


def variance(members: Array) -> Array:
    """Raised by (M + 1) / M, so that it equals the mean's squared error if they are calibrated."""
    m = len(members)
    return np.asarray(members.var(0) * (m + 1) / (m - 1) if m > 1 else members[0] * np.nan)


def error_sums(members: Array, truth: Array, area: Array) -> Array:
    """Over the last axis: the area, and the sums that `error_means` takes. NaN has no area."""
    error = members.mean(0) - truth
    terms = [np.ones_like(error), error, abs(error), error**2, fair_crps(members, truth)]
    return np.stack([(x * area).sum(-1, where=area > 0) for x in (*terms, variance(members))], -1)


def error_means(sums: Array) -> Scores:
    _, bias, mae, squared, crps, spread = sums / sums[0]
    means = {"bias": bias, "mae": mae, "rmse": np.sqrt(squared), "crps": crps}
    return means | {"spread_skill": np.sqrt(spread / squared)}
