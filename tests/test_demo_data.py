import itertools

import numpy as np
import pytest
import torch
from launch import SHARED, call
from scipy.integrate import solve_ivp

from tools import demo_data


@pytest.mark.skipif(not SHARED.exists(), reason="needs the table from CAMB")
def test_the_linear_spectrum_matches_camb(rng):
    k, power = np.loadtxt(SHARED / "linear_pk_quijote_z0.txt").T
    used = (k > 0.02) & (k < 0.7)
    np.testing.assert_allclose(demo_data.linear_power(k[used]), power[used], rtol=0.045)

    axes = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(32, 250 / 32)] * 3, indexing="ij")
    modes = np.linalg.norm(axes, axis=0)
    boxes = np.stack([demo_data.linear_field(rng) for _ in range(64)])
    measured = (np.abs(np.fft.fftn(boxes, axes=(1, 2, 3))) ** 2).mean(0) * 250**3 / 32**6
    for low, high in itertools.pairwise([0.02, 0.1, 0.2, 0.4, 0.7]):
        band = (low < modes) & (modes <= high)
        ratio = measured[band] / np.interp(modes[band], k, power)
        assert ratio.mean() == pytest.approx(1, abs=0.04)


def test_growth_solves_the_growth_equation():
    def expansion(a):
        return np.sqrt(0.3175 / a**3 + 0.6825)

    def slopes(a, state):
        return state[1] / (a**3 * expansion(a)), 1.5 * 0.3175 * state[0] / (a**2 * expansion(a))

    times, start = [0.1, 0.5, 1], [1e-3, 1e-9 * expansion(1e-3)]
    solved = solve_ivp(slopes, (1e-3, 1), start, t_eval=times, rtol=1e-9, atol=1e-14).y
    np.testing.assert_allclose([demo_data.growth(a) for a in times], solved.T / solved[0, -1], 1e-4)


@pytest.mark.parametrize(("amplitude", "tolerance"), [(0.01, 0.015), (1, 0.06)])
def test_large_scales_grow_linearly(rng, amplitude, tolerance):
    run = demo_data.nbody(amplitude * demo_data.linear_field(rng))
    k = demo_data.wavevectors(32).norm(dim=0)
    large = (k > 0) & (k < 2 * np.pi * 1.5 / 32)
    for evolved, first_order in (("density", "linear"), ("displacement", "zeldovich")):
        a, b = (torch.fft.rfftn(run[n], dim=(1, 2, 3))[:, large] for n in (evolved, first_order))
        assert (a * b.conj()).real.sum() / b.abs().square().sum() == pytest.approx(1, abs=tolerance)
    assert run["density"].mean() == pytest.approx(1) and run["density"].min() >= 0


def test_a_plane_wave_follows_zeldovich_until_shells_cross():
    phase = 2 * torch.pi * torch.arange(32.0)[:, None, None].expand(32, 32, 32) / 32
    run = demo_data.nbody(0.5 * phase.cos())
    exact = -0.5 * 250 / (2 * np.pi) * phase.sin()
    torch.testing.assert_close(run["zeldovich"][0], exact, rtol=0, atol=1e-3)
    assert (run["displacement"][0] - exact).std() < 0.05 * exact.std()
    assert run["displacement"][1:].abs().max() < 0.01


def test_a_taylor_green_vortex_decays_at_its_exact_rate():
    x = 2 * torch.pi * torch.arange(32.0) / 32
    flow = demo_data.kolmogorov_flow(2 * (x.sin()[:, None] * x.sin())[None], forcing=0)
    u = next(itertools.islice(flow, 5, None))[0, 0]
    exact = x.sin()[:, None] * x.cos() * float(np.exp(-(2 * 0.005 + 0.1)))
    torch.testing.assert_close(u, exact, rtol=0, atol=1e-5)


def test_the_files_are_seeded_and_validation_is_apart():
    call("demo_data", "cosmo", "--boxes", 1, "--out", "first")
    call("demo_data", "cosmo", "--boxes", 1, "--out", "second")
    first = np.load("first/cosmo/train_density.npy")
    assert first.shape == (1, 1, 32, 32, 32)
    np.testing.assert_array_equal(first, np.load("second/cosmo/train_density.npy"))
    assert abs(np.corrcoef(first.flat, np.load("first/cosmo/valid_density.npy").flat)[0, 1]) < 0.1


def test_the_rain_is_intermittent_and_heavy_tailed(rng):
    rain = np.stack([demo_data.rain_field(rng) for _ in range(200)])
    assert (rain == 0).mean() == pytest.approx(0.758, abs=0.03)  # Φ(0.7)
    assert np.quantile(rain, 0.99) == pytest.approx(np.expm1(1.5 * (2.326 - 0.7)), rel=0.2)


def test_the_coarse_run_keeps_long_waves_at_the_blocks_centres_and_drops_short_ones():
    def wave(places, cycles):
        x, y, z = np.meshgrid(*[places] * 3, indexing="ij")
        return np.cos(2 * np.pi * (cycles * x + y - 2 * z) / 16 + 0.3)

    fine = torch.from_numpy(wave(np.arange(16), 3) + wave(np.arange(16), 5)).float()
    expected = wave(np.arange(0.5, 16, 2), 3)
    np.testing.assert_allclose(demo_data.halve_resolution(fine), expected, atol=1e-5)


def test_the_sensors_share_their_validation_scenes_alone():
    call("demo_data", "sensors", "--out", ".")
    for split, alike in (("train", 0), ("valid", 1)):
        red = [
            np.load(f"sensors/{split}_{name}.npy")[:, bands.index("red")].ravel()
            for name, bands in demo_data.SENSORS.items()
        ]
        assert np.corrcoef(red)[np.triu_indices(3, 1)] == pytest.approx([alike] * 3, abs=0.05)


def test_a_faint_box_of_any_cosmology_moves_as_linear_theory_says(rng):
    cosmology = demo_data.Cosmology(omega_m=1.0)  # where D = a, and the velocity is 100 √a ψ
    wave = 1e-3 * torch.cos(2 * torch.pi * torch.arange(16) / 16).expand(16, 16, 16)
    box = demo_data.snapshots(wave, cosmology, np.array([0.36, 0.81]))
    for x, y, a in zip(box["zeldovich"], box["displacement"], (0.36, 0.81), strict=True):
        gains = (y.view(2, -1) @ x.flatten() / x.square().sum()).tolist()
        assert gains == pytest.approx([a, 100 * a**0.5], rel=0.03)
