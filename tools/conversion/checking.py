"""Look a data set over for the usual mistakes."""

import functools
import itertools
import math
import re

import numpy as np

from common import Array, Fields, Normalization, require

FILL_VALUES: tuple[float, ...] = (-999, -999.9, -9999, -99999, -32767, -32768, 32767, 65535)
FILL_VALUES += (1e20, -1e30, 9.969209968386869e36)
MARKS = r"-?((9{3,}|8{4})(\.9+)?|3276[78]|65535|99\.99+)|-99(\.9)?"


def marker_in(x: Array) -> float | None:
    """A usual mark of missing values, such as -99.9 or 9999, that lies far from all the others."""
    for extreme in (np.fmin, np.fmax):
        value = float(extreme.reduce(x, None))
        if re.fullmatch(MARKS, f"{value:.6g}") or abs(value) >= 1e15:
            others = x[(x != value) & ~np.isnan(x)]
            is_far = abs(others - value).min() > abs(value) / 2 if others.size else value < 0
            if is_far:
                return value
    return None


def is_running_total(x: Array) -> bool:
    """Whether, from most steps of (T, ...) to the next, some cells grow and none shrinks."""
    changes = np.nan_to_num(np.diff(abs(x), axis=0)).reshape(len(x) - 1, -1)
    rounding = 1e-3 * np.nanmax(abs(x), initial=0)
    changes = changes[(abs(changes) > rounding).any(1)]
    return bool(len(changes) and (changes >= -rounding).all(1).mean() > 0.6)


def jumps(means: Array, spreads: Array) -> list[int]:
    """The samples from which on a series seems to be in other units: shifted, or scaled."""
    rows = np.flatnonzero(~np.isnan(means))
    if len(rows) < 4:
        return []
    steps = abs(np.diff(means[rows]))
    usual = max(np.quantile(steps, 0.75, method="lower"), np.median(spreads[rows]))
    shifted = (steps > 20 * usual) & (usual > 0)
    sizes = np.hypot(means[rows], spreads[rows])
    count = np.arange(1, len(rows))
    before = sizes.cumsum()[:-1] / count
    after = sizes[::-1].cumsum()[-2::-1] / count[::-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        contrast = np.nan_to_num(abs(np.log(before / after)), posinf=0)
    contrast *= np.minimum(count, count[::-1]) >= max(
        20, len(rows) / 10
    )  # a run of dry steps is normal
    shifted[contrast.argmax()] |= contrast.max() > np.log(20)
    return list(rows[1:][shifted].tolist())


def sudden_changes(fields: Fields) -> list[str]:
    """Report sudden changes. The samples must be known to follow each other in time."""
    if not fields.description.get("times"):
        return []
    means, spreads = np.full((2, fields.channels, len(fields)), np.nan)
    for row in range(len(fields)):
        for channel, x in enumerate(fields.read(row, fields.slabs()[0]).numpy()):
            if (known := x[~np.isnan(x)]).size:
                means[channel, row] = known.mean()
                spreads[channel, row] = known.std()
    found = []
    for channel, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        for row in jumps(mean, spread)[:3]:
            jump = f"channel {channel} jumps by {mean[row] - mean[row - 1]:.3g} at sample {row}"
            found.append(f"{jump}; are the units the same before and after?")
    return found


def suspicions(fields: Fields) -> list[str]:
    norm = Normalization.fit(fields, "none", 0, shared=False)
    minimum, maximum, mean, std = (
        x.numpy() for x in (norm.minimum, norm.maximum, norm.mean, norm.std)
    )
    print(f"{len(fields)} samples, {fields.channels} channels, grid {fields.grid}")
    found = []
    for channel, missing in enumerate(norm.missing.flatten().tolist()):
        span = f"{minimum.flat[channel]:.6g} to {maximum.flat[channel]:.6g}"
        print(f"  channel {channel}: range {span}, {missing:.1%} missing")
        require("inf" not in span, f"channel {channel} holds inf; mark missing values with NaN")
        if missing == 1:
            found.append(f"channel {channel} has no value")
    *sides, last = fields.grid
    if last <= 16 and 2 * last <= min(fields.channels, *sides):
        shape = f"{fields.channels} channels on a grid of {fields.grid}"
        found.append(f"{shape} looks like channels-last; save numpy.moveaxis(x, -1, 1)")
    elif fields.channels >= 8 and np.ptp(mean) + np.ptp(std) < std.mean():
        alike = f"the {fields.channels} channels are so alike that they may be steps in time"
        found.append(f'{alike}; if so, give "layout": "NX", or save (T, 1, *grid)')

    # The range that is left without each channel's lowest and highest value.
    axes = tuple(range(1, 1 + len(fields.grid)))
    low, high = np.full((2, *mean.shape), np.nan)
    for row, slab in itertools.product(range(len(fields)), fields.slabs()):
        x = fields.read(row, slab).numpy()
        x[(x == minimum) | (x == maximum)] = np.nan
        low = np.fmin(low, np.fmin.reduce(x, axes, keepdims=True))
        high = np.fmax(high, np.fmax.reduce(x, axes, keepdims=True))
    for ends, gaps in ((minimum, low - minimum), (maximum, maximum - high)):
        for channel, (value, far) in enumerate(
            zip(ends.flat, (gaps > 5 * (high - low)).flat, strict=True)
        ):
            if far or any(map(functools.partial(math.isclose, value, rel_tol=1e-6), FILL_VALUES)):
                fix = f"set it to NaN, or convert with --missing={value:.9g}"
                found.append(
                    f"channel {channel} holds {value:g}, which looks like a fill value; {fix}"
                )
    return found + sudden_changes(fields)
