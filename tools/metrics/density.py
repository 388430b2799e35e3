"""Displacements of particles, scored as the density that they give."""

import math
from typing import Any

import numpy as np

from common import Array, Fields, Output, require

from .spectra import shells, spectra


def cloud_in_cell(displacement: Array, box_size: float, mesh: int | None = None) -> Array:
    """The density over its mean, of particles moved by (ndim, *grid) from their nodes.

    `mesh` is the count of the density's cells along the first axis: by default the particles'.
    """
    grid = displacement.shape[1:]
    refinement = (mesh or grid[0]) / grid[0]
    sides = [round(side * refinement) for side in grid]
    position = (np.indices(grid) + displacement * (grid[0] / box_size)) * refinement
    below = np.floor(position).astype(int)
    density = np.zeros(math.prod(sides))
    for corner in np.ndindex(*[2] * len(grid)):
        node = below + np.reshape(corner, (-1, *[1] * len(grid)))
        mass = (1 - abs(position - node)).prod(0)
        cells = np.ravel_multi_index(tuple(node), sides, mode="wrap")
        density += np.bincount(cells.ravel(), mass.ravel(), len(density))
    return density.reshape(sides) * (len(density) / math.prod(grid))


def physical_modes(density: Array) -> tuple[Array, Array]:
    """Of a cube: δ(k) without cloud-in-cell's window, and |k| in fundamentals."""
    lines = np.meshgrid(*map(np.fft.fftfreq, density.shape), indexing="ij", sparse=True)
    window = math.prod(np.sinc(line) ** 2 for line in lines)
    k = np.sqrt(sum(line**2 for line in lines)) * len(density)
    return np.fft.fftn(density - 1, norm="forward") / window, k + 1e-9  # whole numbers stay so


def physical_spectra(density: Array, box_size: float) -> tuple[Array, Array]:
    """As Pylians has them: (k, P) in shells from n to n + 1 fundamentals, and (k, B).

    The bispectrum is of equilateral triangles, with sides within one fundamental of k.
    """
    modes, k = physical_modes(density)
    side = len(density)
    volume = box_size**density.ndim
    shell = k.astype(int).ravel()
    sums = [np.bincount(shell, each.ravel()) for each in (k, volume * abs(modes) ** 2)]
    power = (np.array(sums) / np.bincount(shell).clip(1))[:, 1 : side // 2]
    centres = np.unique(np.geomspace(2, max(side // 3 - 1, 2), 12).round())  # or triangles alias
    bispectrum = np.array([centres, centres])
    for at, centre in enumerate(centres):
        ring = (centre - 1 <= k) & (k < centre + 1)
        field, count = (np.fft.ifftn(each * ring).real for each in (modes, 1))
        bispectrum[1, at] = volume**2 * (field**3).sum() / (count**3).sum()
    fundamental = np.array([[2 * np.pi / box_size], [1]])
    return power * fundamental, bispectrum * fundamental


def score_density(
    pred: Array,
    truth: Fields,
    box_size: float,
    mesh: int | None = None,
    output: Output | None = None,
) -> dict[str, Any]:
    """Compare the densities that the first `ndim` channels give; and write the members' own."""
    ndim = len(truth.grid)
    require(0 < box_size < math.inf, "--box-size must be above 0")
    require(truth.channels >= ndim, f"--box-size needs a displacement's {ndim} channels first")
    total = np.zeros(())
    physical: Any = [0, 0]  # the power and the bispectrum, of the members and of the truth
    for row in range(len(truth)):
        boxes = np.concatenate([pred[:, row, :ndim], truth.read(row).numpy()[None, :ndim]])
        require(np.isfinite(boxes).all(), f"--box-size: sample {row} has a missing displacement")
        *members, true = (cloud_in_cell(box, box_size, mesh) for box in boxes)
        total = total + spectra(np.array(members), true, periodic=True) / len(truth)
        if output:
            for member, density in enumerate(members):
                output.write(member * len(truth) + row, density)
        each = [physical_spectra(x, box_size) for x in (*members, true) if len({*x.shape}) == 1]
        for kind, curves in enumerate(zip(*each, strict=True)):
            physical[kind] += np.array([np.mean(curves[:-1], 0), curves[-1]]) / len(truth)
    power, true_power, cross = total
    scores = {"k": shells(true.shape)[1], "power": power, "true_power": true_power}
    scores["transfer"] = np.sqrt(power / true_power)
    scores["correlation"] = cross / np.sqrt(power * true_power)
    for name, curves in zip(
        ("physical_power", "bispectrum"), physical if each else (), strict=False
    ):
        (k, ours), (_, theirs) = curves
        scores |= {f"{name}_k": k, name: ours, f"true_{name}": theirs}
    return scores
