"""What is physical for a channel, as its values and its description show."""

import math
from collections.abc import Sequence

import numpy as np

from common import Array, Json

DAILY_EXTREMES = {"tasmin": "tasmax", "tmin": "tmax", "tn": "tx", "mn2t": "mx2t"}


def limits_of(ranges: Sequence[tuple[float, float]], channel: Json) -> tuple[float, float]:
    """From the lowest and highest value of several series, of which the first is observed.

    An extreme that they all share is a limit. So are 0, and 1 or 100 for a fraction that nears it.
    """
    lows, highs = zip(*ranges, strict=True)
    si = channel.get("si", "")
    never_negative = min(lows) >= 0 and "@" not in si  # °C may turn negative
    low = lows[0] if len({*lows}) == 1 and lows[0] == round(lows[0], 2) else -math.inf
    high = highs[0] if len({*highs}) == 1 and highs[0] == round(highs[0], 2) else math.inf
    for whole in (1, 100):
        is_fraction = never_negative and si in ("", "1", "0.01 1") and min(lows) < 0.5 * whole
        if is_fraction and 0.97 * whole < highs[0] <= max(highs) <= whole:
            high = whole
    return max(low, 0 if never_negative else low), high


def order_extremes(x: Array, channels: Sequence[Json], axis: int) -> None:
    """Where a day's minimum has passed its maximum, swap them. That keeps the values there are."""
    names = [channel.get("name", "") for channel in channels]
    for least, name in enumerate(names):
        stem = name.partition("_")[0]  # as in tasmin_before1
        if (partner := DAILY_EXTREMES.get(stem, "?") + name.removeprefix(stem)) in names:
            a, b = (np.moveaxis(x, axis, 0)[at] for at in (least, names.index(partner)))
            crossed = a > b
            a[crossed], b[crossed] = b[crossed], a[crossed]
