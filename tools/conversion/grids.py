"""Between grids: block means and linear interpolation."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from common import Array


def block_means(x: Array, factor: int, area: Array | float = 1.0) -> Array:
    """(N, C, *grid) to (N, C, *grid / factor): the mean of each block's known cells, by area."""
    shape = (*x.shape[:2], *[n for side in x.shape[2:] for n in (side // factor, factor)])
    within = tuple(range(3, len(shape), 2))
    weights = ~np.isnan(x) * area
    with np.errstate(invalid="ignore"):  # a block with no known cell is NaN
        return np.nansum((x * area).reshape(shape), within) / weights.reshape(shape).sum(within)


def fine_centres(side: int, factor: int) -> Array:
    """The centres of `factor` cells in each of `side` cells, counted in those."""
    return (np.arange(side * factor) + 0.5) / factor - 0.5


def linear(x: Array, axis: int, places: Array, ends: Literal["wrap", "clip", "extend"]) -> Array:
    """The values at fractional `places` along an axis. "extend" continues the outermost slopes."""
    below = np.floor(places).astype(int)
    if ends == "extend":
        below = below.clip(0, x.shape[axis] - 2)
    left = x.take(below, axis, mode="wrap" if ends == "wrap" else "clip")
    right = x.take(below + 1, axis, mode="wrap" if ends == "wrap" else "clip")
    return left + (right - left) * (places - below).reshape(-1, *[1] * (x.ndim - axis - 1))


def interpolate(
    y: Array, factor: int, time_factor: int, periodic: Sequence[bool], time_mean: bool = False
) -> Array:
    """Linear between the observed steps and the centres of the blocks, from the known ones."""
    stack = np.stack([np.nan_to_num(y), ~np.isnan(y)])
    steps = np.arange((len(y) - 1) * time_factor + 1) / time_factor
    stack = linear(stack, 1, fine_centres(len(y), time_factor) if time_mean else steps, "clip")
    for axis, (side, wrap) in enumerate(zip(y.shape[2:], periodic, strict=True), start=3):
        stack = linear(stack, axis, fine_centres(side, factor), "wrap" if wrap else "clip")
    with np.errstate(invalid="ignore"):
        return stack[0] / stack[1]
