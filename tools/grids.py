"""Between grids, for all the tools: block means, linear interpolation and power spectra."""

import functools
from typing import Literal

import numpy as np

from common import Array


def block_means(x: Array, factor: int) -> Array:
    """(N, C, *grid) to (N, C, *grid / factor): the mean of each block's known cells."""
    blocks = x.reshape(*x.shape[:2], *[n for side in x.shape[2:] for n in (side // factor, factor)])
    within = tuple(range(3, blocks.ndim, 2))
    with np.errstate(invalid="ignore"):  # a block with no known cell is NaN
        return np.nansum(blocks, within) / (~np.isnan(blocks)).sum(within)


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


def interpolate(y: Array, factor: int, time_factor: int, periodic: list[bool]) -> Array:
    """Linear between the observed steps and the centres of the blocks, from the known ones."""
    stack = np.stack([np.nan_to_num(y), ~np.isnan(y)])
    stack = linear(stack, 1, np.arange((len(y) - 1) * time_factor + 1) / time_factor, "clip")
    for axis, (side, wrap) in enumerate(zip(y.shape[2:], periodic, strict=True), start=3):
        stack = linear(stack, axis, fine_centres(side, factor), "wrap" if wrap else "clip")
    with np.errstate(invalid="ignore"):
        return stack[0] / stack[1]


@functools.cache
def shells(grid: tuple[int, ...]) -> tuple[Array, Array]:
    """Each Fourier mode's shell, and the shells' mean |k| in cycles per cell, up to Nyquist.

    Shells are one fundamental of the shortest side wide. Shell 0 holds the modes that go unused.
    """
    k = np.sqrt(sum(f**2 for f in np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"))).ravel()
    shell = np.floor(k * min(grid) + 0.5).astype(int)
    shell[shell > min(grid) // 2] = 0
    return shell, (np.bincount(shell, k) / np.bincount(shell))[1:]


def spectra(members: Array, truth: Array, periodic: bool) -> Array:
    """The power of the members, of the truth, and their cross power: (3, shells).

    White noise of variance 1 has power 1. NaN cells take the mean, and a field that is not periodic
    is tapered by a Hann window, so that its edges leak no power to small scales.
    """
    axes = tuple(range(1, members.ndim))
    known = ~np.isnan(truth)
    tapers = [np.ones(n) if periodic else np.hanning(n + 2)[1:-1] for n in truth.shape]
    window = functools.reduce(np.multiply.outer, tapers) * known
    fields = np.concatenate([members, truth[None]])
    anomaly = np.nan_to_num(fields - np.nanmean(fields, axes, keepdims=True))
    modes = np.fft.fftn(anomaly * window, axes=axes) / np.sqrt((window**2).sum())
    a = modes[:-1]
    b = modes[-1]
    shell = shells(truth.shape)[0]
    products = (np.abs(a) ** 2).mean(0), np.abs(b) ** 2, (a * b.conj()).real.mean(0)
    return np.array([(np.bincount(shell, p.ravel()) / np.bincount(shell))[1:] for p in products])
