"""Power spectra in shells of |k|."""

import functools

import numpy as np

from common import Array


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
