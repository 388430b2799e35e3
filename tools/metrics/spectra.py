"""Power spectra in shells of |k|."""

import functools

import numpy as np
import torch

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


def summed_spectra(members: Array, truth: Array, periodic: bool) -> Array:
    """(3, shells): the power of members (M, N, *grid), of the truth, and their cross power.

    They are summed over the samples, each times its known cells. NaN cells take the mean, and a
    field that is not periodic is tapered by a Hann window, so its edges leak no power.
    """
    grid = truth.shape[1:]
    axes = tuple(range(-len(grid), 0))
    known = ~np.isnan(truth)
    cells = known.sum(axes, keepdims=True)
    tapers = [np.ones(n) if periodic else np.hanning(n + 2)[1:-1] for n in grid]
    window = functools.reduce(np.multiply.outer, tapers) * known
    window *= np.sqrt(cells / (window**2).sum(axes, keepdims=True).clip(1e-300))
    fields = np.concatenate([members, truth[None]])
    fields[np.isnan(fields)] = 0
    fields -= (fields * known).sum(axes, keepdims=True) / cells.clip(1)
    modes = torch.fft.rfftn(torch.from_numpy(fields * window), dim=axes).numpy()
    power = (modes.real**2 + modes.imag**2).sum(1)
    cross = (modes[:-1].mean(0) * modes[-1].conj()).real.sum(0)
    # A real field's modes come in pairs, of which these are one half.
    columns = np.arange(modes.shape[-1])
    copies = np.where((columns == 0) | (2 * columns == grid[-1]), 1, 2)
    shell = shells(grid)[0]
    own = shell.reshape(grid)[..., columns].ravel()
    sums = [np.bincount(own, (p * copies).ravel()) for p in (power[:-1].mean(0), power[-1], cross)]
    return (np.array(sums) / np.bincount(shell))[:, 1:]


def spectra(members: Array, truth: Array, periodic: bool) -> Array:
    """The same for one sample, (M, *grid). White noise of variance 1 has power 1."""
    return summed_spectra(members[:, None], truth[None], periodic) / (~np.isnan(truth)).sum()
