"""Simulate the demo data: seeded, with no download, in about a minute.

    python tools/demo_data.py                  # everything, into data/demo
    python tools/demo_data.py cosmo --boxes 512
    python tools/demo_data.py cosmologies      # which is made only when it is named

cosmo/{train,valid}_*.npy, from a particle-mesh N-body code, all at redshift 0:
    linear        (N, 1, 32, 32, 32)  linear overdensity δ
    density       (N, 1, 32, 32, 32)  evolved density 1 + δ, by cloud-in-cell
    zeldovich     (N, 3, 32, 32, 32)  first-order displacement of each particle, in Mpc/h
    displacement  (N, 3, 32, 32, 32)  evolved displacement, in Mpc/h
    lowres        (N, 3, 16, 16, 16)  the same from a run of the same modes with 1/8 the particles

cosmologies/{train,valid}_*.npy, with another cosmology in each box, seen at 3 random times:
    zeldovich     (N, 3, 32, 32, 32)  first-order displacement at redshift 0, in Mpc/h
    displacement  (N, 6, 32, 32, 32)  evolved displacement in Mpc/h, and peculiar velocity in km/s
    parameters    (N, 6)              Ωm, Ωb, h, ns, σ8, and the scale factor from 0.3 to 1

flow/{train_*,valid}.npy, one trajectory of a forced periodic 2D flow in each file:
    (T, 3, 32, 32)  the velocity along each axis, and a temperature that the flow stirs

rain/{train,valid}.npy, independent draws of a statistical model of rain:
    (N, 1, 64, 64)  in mm/h: mostly dry, with a heavy tail

sensors/{train,valid}_{a,b,c}.npy, three imagers that view vegetation, soil, water and cloud:
    (N, bands, 32, 32)  reflectance. No training scene is seen twice; all see the validation scenes.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
from common import exit_on_bad_input, expand, open_table, require

from .conversion.owned import save_arrays

Array = NDArray[np.float64]

# The fiducial cosmology of the Quijote simulations (arXiv 1909.05273), and their 128³ cell size.
OMEGA_M = 0.3175
OMEGA_B = 0.049
HUBBLE = 0.6711
N_S = 0.9624
SIGMA_8 = 0.834
CELL = 1000 / 128  # Mpc/h
SIDE = 32
RANGES = np.array([[0.1, 0.03, 0.5, 0.8, 0.6], [0.5, 0.07, 0.9, 1.2, 1.0]])  # its Latin hypercube's
SNAPSHOTS = 3  # of each box, among the cosmologies


class Cosmology(NamedTuple):
    omega_m: float = OMEGA_M
    omega_b: float = OMEGA_B
    hubble: float = HUBBLE
    n_s: float = N_S
    sigma_8: float = SIGMA_8


FIDUCIAL = Cosmology()


def transfer_function(k: Array, cosmology: Cosmology = FIDUCIAL) -> Array:
    """Eisenstein & Hu (astro-ph/9709112, equations 2 to 24), with baryon wiggles; k in h/Mpc."""
    k = k * cosmology.hubble
    matter = cosmology.omega_m * cosmology.hubble**2
    baryons = cosmology.omega_b * cosmology.hubble**2
    theta = 2.7255 / 2.7
    f_b = cosmology.omega_b / cosmology.omega_m
    f_c = 1 - f_b

    z_eq = 2.5e4 * matter / theta**4
    k_eq = 7.46e-2 * matter / theta**2
    b1 = 0.313 * matter**-0.419 * (1 + 0.607 * matter**0.674)
    b2 = 0.238 * matter**0.223
    z_drag = 1291 * matter**0.251 / (1 + 0.659 * matter**0.828) * (1 + b1 * baryons**b2)
    r_drag, r_eq = (31.5e3 * baryons / theta**4 / z for z in (z_drag, z_eq))
    growth = (math.sqrt(1 + r_drag) + math.sqrt(r_drag + r_eq)) / (1 + math.sqrt(r_eq))
    horizon = 2 / (3 * k_eq) * math.sqrt(6 / r_eq) * math.log(growth)
    k_silk = 1.6 * baryons**0.52 * matter**0.73 * (1 + (10.4 * matter) ** -0.95)
    q = k / (13.41 * k_eq)
    ks = k * horizon

    def pressureless(alpha: float, beta: float) -> Array:
        log = np.log(math.e + 1.8 * beta * q)
        return log / (log + (14.2 / alpha + 386 / (1 + 69.9 * q**1.08)) * q**2)

    a1 = (46.9 * matter) ** 0.670 * (1 + (32.1 * matter) ** -0.532)
    a2 = (12.0 * matter) ** 0.424 * (1 + (45.0 * matter) ** -0.582)
    alpha_c = a1**-f_b * a2 ** -(f_b**3)
    exponent = (0.395 * matter) ** -0.0266
    beta_c = 1 / (1 + 0.944 / (1 + (458 * matter) ** -0.708) * (f_c**exponent - 1))
    blend = 1 / (1 + (ks / 5.4) ** 4)
    cold = blend * pressureless(1, beta_c) + (1 - blend) * pressureless(alpha_c, beta_c)

    y = (1 + z_eq) / (1 + z_drag)
    root = math.sqrt(1 + y)
    suppression = y * (-6 * root + (2 + 3 * y) * math.log((root + 1) / (root - 1)))
    alpha_b = 2.07 * k_eq * horizon * (1 + r_drag) ** -0.75 * suppression
    beta_b = 0.5 + f_b + (3 - 2 * f_b) * math.sqrt((17.2 * matter) ** 2 + 1)
    phase = ks / (1 + (8.41 * matter**0.435 / ks) ** 3) ** (1 / 3)
    damped = alpha_b / (1 + (beta_b / ks) ** 3) * np.exp(-((k / k_silk) ** 1.4))
    acoustic = (pressureless(1, 1) / (1 + (ks / 5.2) ** 2) + damped) * np.sin(phase) / phase
    return f_c * cold + f_b * acoustic


def linear_power(k: Array, cosmology: Cosmology = FIDUCIAL) -> Array:
    """The linear matter spectrum at redshift 0 in (Mpc/h)³, normalized to σ8."""
    q = np.geomspace(1e-4, 1e2, 4000)
    top_hat = 3 * (np.sin(8 * q) - 8 * q * np.cos(8 * q)) / (8 * q) ** 3
    integrand = (
        q ** (3 + cosmology.n_s)
        * (transfer_function(q, cosmology) * top_hat) ** 2
        / (2 * math.pi**2)
    )
    return (
        cosmology.sigma_8**2
        / np.trapezoid(integrand, np.log(q))
        * k**cosmology.n_s
        * transfer_function(k, cosmology) ** 2
    )


def growth(a: float, cosmology: Cosmology = FIDUCIAL) -> tuple[float, float]:
    """The linear growth D(a), 1 today, and the momentum G = a³ E dD/da of the growing mode."""

    def expansion(a: Array | float) -> Array:
        return np.sqrt(cosmology.omega_m / np.asarray(a) ** 3 + 1 - cosmology.omega_m)

    def integral(end: float) -> float:
        past = np.linspace(1e-6, end, 2000)
        return float(np.trapezoid((past * expansion(past)) ** -3, past))

    d = float(expansion(a)) * integral(a)
    g = float(1 / expansion(a)) - 1.5 * cosmology.omega_m * integral(a) / a
    return d / integral(1), g / integral(1)


def wavevectors(side: int) -> Tensor:
    """(3, side, side, side // 2 + 1), in radians per cell."""
    full = torch.fft.fftfreq(side)
    half = torch.fft.rfftfreq(side)
    return 2 * math.pi * torch.stack(torch.meshgrid(full, full, half, indexing="ij"))


def linear_field(
    rng: np.random.Generator, side: int = SIDE, cosmology: Cosmology = FIDUCIAL
) -> Tensor:
    """A Gaussian overdensity (side, side, side) with the linear spectrum."""
    k = wavevectors(side).norm(dim=0).double().numpy() / CELL
    amplitude = np.zeros_like(k)
    amplitude[k > 0] = np.sqrt(linear_power(k[k > 0], cosmology) / CELL**3)
    white = torch.from_numpy(rng.standard_normal((side,) * 3))
    return torch.fft.irfftn(torch.fft.rfftn(white) * torch.from_numpy(amplitude)).float()


def halve_resolution(linear: Tensor) -> Tensor:
    """The modes that a grid of half the side can hold, sampled at the centres of 2³ blocks."""
    k = wavevectors(len(linear))
    held = (k.abs() < math.pi / 2 - 1e-4).all(0)
    half_cell = torch.exp(0.5j * k.sum(0))
    return torch.fft.irfftn(torch.fft.rfftn(linear) * held * half_cell)[::2, ::2, ::2]


def inverse_divergence(side: int, smooth: bool = False) -> Tensor:
    """The Fourier kernel that takes δ to the curl-free ψ with ∇·ψ = -δ, in cells.

    `smooth` takes a fourth-order finite difference, which does not ring around a point mass.
    """
    k = wavevectors(side)
    gradient = (8 * k.sin() - (2 * k).sin()) / 6 if smooth else k * (k.abs() < 3.14)
    return 1j * gradient / k.square().sum(0).clamp(min=1e-12)


def cloud_in_cell(position: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The flat indices and the weights, both (8, P), of the nodes around positions (3, P)."""
    below = position.floor()
    x, y, z = (torch.stack([below, below + 1], dim=1).int() % side).unbind()
    u, v, w = torch.stack([1 + below - position, position - below], dim=1).unbind()
    nodes = (x[:, None, None] * side + y[:, None]) * side + z
    return nodes.flatten(0, 2).long(), (u[:, None, None] * v[:, None] * w).flatten(0, 2)


def deposit(nodes: Tensor, weights: Tensor, side: int) -> Tensor:
    """The density over its mean, (side, side, side)."""
    mass = torch.bincount(nodes.flatten(), weights.flatten(), side**3)
    return (mass / mass.mean()).view(side, side, side)


def evolve(linear: Tensor, times: Array, cosmology: Cosmology) -> Iterator[tuple[Tensor, ...]]:
    """One particle for each cell: the Zel'dovich field, displacement and momentum at times[1:].

    The kicks and drifts are FastPM's (arXiv 1603.00476): linear growth is exact at any step size.
    """
    side = len(linear)
    mesh = 2 * side
    gravity = inverse_divergence(mesh, smooth=True)
    lattice = torch.cartesian_prod(*[torch.arange(float(side))] * 3).T

    def pull(displacement: Tensor) -> Tensor:
        # Particles start midway between the force mesh's nodes, away from the weights' kink.
        nodes, weights = cloud_in_cell(2 * (lattice + displacement) + 0.5, mesh)
        spectrum = torch.fft.rfftn(deposit(nodes, weights, mesh))
        force = torch.fft.irfftn(gravity * spectrum, dim=(1, 2, 3))
        return torch.stack([(component.take(nodes) * weights).sum(0) for component in force]) / 2

    spectrum = inverse_divergence(side) * torch.fft.rfftn(linear)
    zeldovich = torch.fft.irfftn(spectrum, dim=(1, 2, 3)).flatten(1)
    d, g = growth(times[0], cosmology)
    displacement = d * zeldovich
    momentum = g * zeldovich
    force = pull(displacement)
    for start, end in itertools.pairwise(times):
        d_next, g_end = growth(end, cosmology)
        g_next = growth((start + end) / 2, cosmology)[1]
        momentum = momentum + (g_next - g) / d * force
        displacement = displacement + (d_next - d) / g_next * momentum
        force = pull(displacement)
        d = d_next
        g = g_next
        yield zeldovich, displacement, momentum + (g_end - g) / d * force  # kicked on to this time


def nbody(linear: Tensor, steps: int = 10) -> dict[str, Tensor]:
    """From a = 0.1 to today."""
    side = len(linear)
    *_, (zeldovich, displacement, momentum) = evolve(
        linear, np.linspace(0.1, 1, steps + 1), FIDUCIAL
    )
    lattice = torch.cartesian_prod(*[torch.arange(float(side))] * 3).T
    apparent = lattice + displacement
    apparent[2] += momentum[2]  # today that is v / H, and the last axis is the line of sight
    return {
        "linear": linear[None],
        "redshift_density": deposit(*cloud_in_cell(apparent, side), side)[None],
        "density": deposit(*cloud_in_cell(lattice + displacement, side), side)[None],
        "zeldovich": CELL * zeldovich.view(3, side, side, side),
        "displacement": CELL * displacement.view(3, side, side, side),
    }


def snapshots(linear: Tensor, cosmology: Cosmology, moments: Array) -> dict[str, Tensor]:
    """A box at some scale factors. The momentum is a² dx/dt over H₀, which is 100 h km/s/Mpc."""
    times = np.union1d(np.arange(0.1, moments.max(), 0.09), moments)
    found: dict[str, list[Tensor]] = {"zeldovich": [], "displacement": [], "parameters": []}
    for a, state in zip(times[1:], evolve(linear, times, cosmology), strict=True):
        if a in moments:
            zeldovich, displacement, momentum = (CELL * x.view(3, *linear.shape) for x in state)
            found["zeldovich"].append(zeldovich)
            found["displacement"].append(torch.cat([displacement, 100 * momentum / a]))
            found["parameters"].append(torch.tensor([*cosmology, a], dtype=torch.float32))
    return {name: torch.stack(each) for name, each in found.items()}


def kolmogorov_flow(vorticity: Tensor, forcing: float = 1.0) -> Iterator[Tensor]:
    """Yield (B, 3, n, n) frames, 0.2 time units apart, from a vorticity (B, n, n) on [0, 2π)².

    Navier-Stokes with a sin(4y) body force, viscosity 0.005 and drag 0.1. The temperature relaxes
    to a cosine in y. Pseudo-spectral, with the two-thirds rule and fourth-order Runge-Kutta.
    """
    n = vorticity.shape[-1]
    dt = 0.02
    kx = n * torch.fft.fftfreq(n)[:, None]
    ky = n * torch.fft.rfftfreq(n)[None]
    k2 = kx**2 + ky**2
    resolved = (kx.abs() < n / 3) & (ky < n / 3)
    y = (2 * math.pi * torch.arange(n) / n).expand(n, n)
    source = torch.fft.rfft2(torch.stack([-4 * forcing * (4 * y).cos(), y.cos()]))
    to_velocity = torch.stack([1j * ky / k2, -1j * kx / k2])
    to_velocity[:, 0, 0] = 0

    def tendency(state: Tensor) -> Tensor:
        u, v = torch.fft.irfft2(to_velocity * state[:, :1]).split(1, dim=1)
        field = torch.fft.irfft2(state)
        advection = 1j * (kx * torch.fft.rfft2(u * field) + ky * torch.fft.rfft2(v * field))
        return resolved * (source - advection - (0.005 * k2 + 0.1) * state)

    state = resolved * torch.fft.rfft2(torch.stack([vorticity, 0 * vorticity], dim=1))
    while True:
        velocity = torch.fft.irfft2(to_velocity * state[:, :1])
        yield torch.cat([velocity, 288 + torch.fft.irfft2(state[:, 1:])], dim=1)
        for _ in range(10):
            a = tendency(state)
            b = tendency(state + dt / 2 * a)
            c = tendency(state + dt / 2 * b)
            d = tendency(state + dt * c)
            state = state + dt / 6 * (a + 2 * b + 2 * c + d)


def rain_field(rng: np.random.Generator, side: int = 64) -> Tensor:
    """(1, side, side): a log-normal field less a threshold, drawn out along a random front."""
    ky, kx = np.meshgrid(*[np.fft.fftfreq(2 * side)] * 2, indexing="ij")
    angle = rng.uniform(0, math.pi)
    along = kx * np.cos(angle) + ky * np.sin(angle)
    across = ky * np.cos(angle) - kx * np.sin(angle)
    amplitude = ((1.5 * along) ** 2 + across**2 + 0.02**2) ** -0.9
    modes = np.fft.fft2(rng.standard_normal(kx.shape)) * amplitude / np.sqrt(np.mean(amplitude**2))
    gaussian = np.fft.ifft2(modes).real[None, :side, :side]  # a corner, so it is not periodic
    return torch.from_numpy(np.expm1(1.5 * (gaussian - 0.7)).clip(0)).float()


# Each band's centre in µm, and each simulated sensor's bands.
BANDS = {"blue": 0.47, "green": 0.55, "red": 0.65, "edge": 0.72, "nir": 0.86, "vapour": 0.94}
BANDS |= {"swir1": 1.6, "swir2": 2.2}
SENSORS = {
    "a": ["blue", "red", "nir", "swir1"],
    "b": ["edge", "swir2", "red", "nir", "swir1"],
    "c": ["green", "vapour", "blue", "red", "edge", "nir"],
}


def scene(rng: np.random.Generator, side: int = 32) -> dict[str, Array]:
    """Each band's reflectance: a mixed surface, under a cloud and absorbing water vapour."""
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(2 * side)] * 2))
    amplitude = (k**2 + 0.03**2) ** -0.9
    modes = np.fft.fft2(rng.standard_normal((6, *k.shape))) * amplitude
    maps = np.fft.ifft2(modes).real[:, :side, :side] / np.sqrt(np.mean(amplitude**2))
    leaves, lakes, clouds, greenness, dampness, humidity = maps
    cover = 1 / (1 + np.exp(-2 * leaves))
    water = 1 / (1 + np.exp(6 - 6 * lakes))
    depth = np.expm1(1.5 * (clouds - 0.3)).clip(0)
    um = np.array([*BANDS.values()])[:, None, None]

    def bump(centre: float, width: float) -> Array:
        return np.exp(-(((um - centre) / width) ** 2))

    liquid = 0.6 * bump(1.5, 0.3) + 1.2 * bump(2.1, 0.35)  # absorption by water in leaves and drops
    edge = 1 / (1 + np.exp((0.70 + 0.03 * cover + 0.004 * greenness - um) / 0.015))
    leaf = 0.03 + 0.07 * bump(0.55, 0.04) + 0.45 * edge * np.exp(-(1 + cover) * liquid)
    soil = 0.35 * np.tanh(um - 0.3) * np.exp(0.1 * dampness * (1 + liquid))
    ground = water * 0.06 * bump(0.45, 0.2) + (1 - water) * (cover * leaf + (1 - cover) * soil)
    cloud = depth / (depth + 2) * np.exp(-0.4 * liquid * np.sqrt(depth))  # after two-stream theory
    seen = cloud + (2 / (depth + 2)) ** 2 * ground / (1 - cloud * ground)
    seen *= np.exp(-bump(0.94, 0.03) * np.exp(0.1 * humidity) / (1 + depth))
    return dict(zip(BANDS, seen, strict=True))


def save(path: Path, fields: Tensor) -> None:
    save_arrays(path.parent, {path.name: fields.numpy()})


def make_cosmo(folder: Path, seed: int, boxes: int) -> None:
    for stream, (split, count) in enumerate({"train": boxes, "valid": -(-boxes // 8)}.items()):
        rng = np.random.default_rng([seed, stream])
        runs = [nbody(linear_field(rng)) for _ in tqdm(range(count), "N-body", disable=None)]
        for run in runs:  # its cells are twice as long
            run["lowres"] = 2 * nbody(halve_resolution(run["linear"][0]))["displacement"]
        for name in runs[0]:
            save(folder / f"{split}_{name}.npy", torch.stack([run[name] for run in runs]))


def make_cosmologies(folder: Path, seed: int, boxes: int, table: Path | None) -> None:
    counts = {"train": boxes, "valid": -(-boxes // 8)}
    total = sum(counts.values())
    rng = np.random.default_rng([seed, 5])
    strata = rng.permuted(np.tile(np.arange(total), (5, 1)), axis=1).T + rng.random((total, 5))
    rows = open_table(str(table))[0] if table else RANGES[0] + np.ptp(RANGES, 0) * strata / total
    fits = len(rows) >= total and rows.shape[1] == 5 and (rows > 0).all() and rows[:, 0].max() <= 1
    require(fits, f"--table needs {total} rows of Ωm, Ωb, h, ns and σ8")
    cosmologies = itertools.starmap(Cosmology, rows.tolist())
    for split, count in counts.items():
        runs = []
        for cosmology in tqdm(itertools.islice(cosmologies, count), "N-body", count, disable=None):
            moments = 0.3 + 0.7 * (np.arange(SNAPSHOTS) + rng.random(SNAPSHOTS)) / SNAPSHOTS
            runs.append(snapshots(linear_field(rng, SIDE, cosmology), cosmology, moments))
        for name in runs[0]:
            save(folder / f"{split}_{name}.npy", torch.cat([run[name] for run in runs]))


def make_flow(folder: Path, seed: int, frames: int) -> None:
    names = [*(f"train_{index}" for index in range(8)), "valid"]
    start = np.random.default_rng([seed, 2]).standard_normal((len(names), 64, 64), np.float32)
    spun_up = itertools.islice(kolmogorov_flow(5 * torch.from_numpy(start)), 75, 75 + frames)
    coarse = [
        torch.nn.functional.avg_pool2d(frame, 2)
        for frame in tqdm(spun_up, "flow", frames, disable=None)
    ]
    for name, trajectory in zip(names, torch.stack(coarse, dim=1), strict=True):
        save(folder / f"{name}.npy", trajectory)


def make_rain(folder: Path, seed: int) -> None:
    rng = np.random.default_rng([seed, 3])
    for split, count in {"train": 1024, "valid": 128}.items():
        save(folder / f"{split}.npy", torch.stack([rain_field(rng) for _ in range(count)]))


def make_sensors(folder: Path, seed: int) -> None:
    rng = np.random.default_rng([seed, 4])
    held_out = [scene(rng) for _ in range(64)]
    for name, bands in SENSORS.items():
        for split, scenes in {"train": [scene(rng) for _ in range(256)], "valid": held_out}.items():
            x = np.array([[each[band] for band in bands] for each in scenes])
            noisy = x + 0.001 * rng.standard_normal(x.shape)
            save(folder / f"{split}_{name}.npy", torch.from_numpy(noisy).float())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    kinds = ["cosmo", "flow", "rain", "sensors", "cosmologies"]
    parser.add_argument("which", nargs="?", choices=kinds, help="default: all but the last")
    parser.add_argument("--table", type=expand, help="of cosmologies; default: a Latin hypercube")
    parser.add_argument("--out", type=expand, default=Path("data/demo"), help="default: data/demo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--boxes", type=int, default=128, help="for training; 1/8 more validate")
    parser.add_argument("--frames", type=int, default=128, help="in each trajectory of the flow")
    args = parser.parse_args()
    if min(args.boxes, args.frames) < 1 or args.seed < 0:
        parser.error("--boxes and --frames must be at least 1, and --seed at least 0")
    with exit_on_bad_input():
        if args.which in (None, "cosmo"):
            make_cosmo(args.out / "cosmo", args.seed, args.boxes)
        if args.which == "cosmologies":
            make_cosmologies(args.out / "cosmologies", args.seed, args.boxes, args.table)
        if args.which in (None, "flow"):
            make_flow(args.out / "flow", args.seed, args.frames)
        if args.which in (None, "rain"):
            make_rain(args.out / "rain", args.seed)
        if args.which in (None, "sensors"):
            make_sensors(args.out / "sensors", args.seed)


if __name__ == "__main__":
    main()
