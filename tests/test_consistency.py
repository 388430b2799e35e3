"""train_consistency.py's method, against answers known in closed form."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import call, checkpoint, examples_of, metrics

import train_consistency as cm

TINY = {"widths": [8, 8], "steps": 5, "batch_size": 4, "warmup": 0, "run_dir": "run"}


def examples(x, **settings):
    return examples_of(cm, train_data=x, ndim=x.ndim - 2, **settings)


def train(x, **settings):
    np.save("x.npy", x)
    call("train_consistency", train_data="x.npy", **TINY | settings)


def predict(y=None, **settings):
    if y is not None:
        np.save("y.npy", y)
    given = {} if y is None else {"input": "y.npy"}
    printed = call("train_consistency", "predict", run_dir="run", **given | settings)
    return printed.err if settings.get("status") else np.load("run/prediction.npy")


def block_means(x, factor, weights=1.0):
    weights = ~np.isnan(x) * weights
    sums = [
        a.reshape(*a.shape[:-2], -1, factor, a.shape[-1] // factor, factor).sum((-3, -1))
        for a in (np.nan_to_num(x) * weights, weights)
    ]
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def gaussian(rng, count, side, power):
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
    white = rng.standard_normal((count, 1, side, side))
    return np.fft.ifft2(np.fft.fft2(white) * np.sqrt(power(k))).real


def red(k):
    return (k**2 + 0.05**2) ** -1.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_boundary_condition_is_exact(rng, dtype):
    data = examples(rng.random((9, 2, 7, 10)), patch=2, widths=(4, 4))
    model, x = cm.ConsistencyModel(data.cfg, data.norms), torch.randn(2, 2, 7, 10)
    model.fit_components(data)
    for parameter in model.unet.parameters():
        torch.nn.init.normal_(parameter)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        y = model(x, torch.tensor([0.002, 0.1]), (False, True), cm.Context())
    assert torch.equal(y[0], x[0]) and not torch.allclose(y[1], x[1], atol=0.01)


def test_the_untrained_model_is_the_exact_flow_of_white_noise(rng):
    data = examples(rng.standard_normal((4, 1, 32, 32)), widths=(4,))
    x, sigma = torch.randn(3, 1, 8, 8), torch.tensor([0.1, 1, 80])
    y = cm.ConsistencyModel(data.cfg, data.norms)(x, sigma, data.shuffler.wraps, cm.Context())
    torch.testing.assert_close(y, x / (1 + sigma**2).sqrt().view(3, 1, 1, 1), rtol=0, atol=1e-4)


def test_levels_are_adjacent_on_a_karras_grid_that_grows():
    cfg = cm.Settings(levels=(4, 16), steps=100, sigma_spread=4, teacher_decay=0.81)
    for step, count, decay in ((0, 4, 0.81), (50, 8, 0.9), (100, 16, 0.9**0.5)):
        ends = 0.002 ** (1 / 7), 80 ** (1 / 7)
        grid = [(ends[0] + i / count * (ends[1] - ends[0])) ** 7 for i in range(count + 1)]
        drawn = [cm.adjacent_levels(cfg, step, q) for q in np.linspace(0, 1, 500)]
        np.testing.assert_allclose(np.unique(drawn, axis=0), list(itertools.pairwise(grid)))
        assert cm.teacher_decay(cfg, step) == pytest.approx(decay)


def test_student_and_teacher_see_the_same_noise_and_missing_cells_do_not_count(rng):
    x = rng.standard_normal((4, 1, 64, 64))
    x[:2, :, :40] = np.nan
    data = examples(x, batch_size=4, crps_weight=0)
    batch, seen = data.batch(0, range(4)), []

    def identity(x, sigma, *_):
        seen.append((sigma, torch.is_grad_enabled()))
        return x + 100 * sigma.view(4, 1, 1, 1) * batch.x.isnan()

    losses = cm.compute_losses(
        cm.ConsistencyModel(data.cfg, data.norms), identity, identity, batch
    )["loss"]
    assert losses.tolist() == pytest.approx([np.sqrt(2 / np.pi)] * 4, rel=0.06)  # E|ε|
    (low, teacher_learns), (high, student_learns) = seen
    assert (low < high).all() and student_learns and not teacher_learns


def test_the_teacher_is_its_own_average(rng):
    train(rng.random((8, 1, 8, 8)), snapshot_every=1, levels=[4, 4], teacher_decay=0.75, lr=0.1)
    before, after = (checkpoint("run", f"snapshot_000000{step}.pt") for step in (2, 3))
    expected = {k: 0.75 * before["teacher"][k] + 0.25 * v for k, v in after["model"].items()}
    torch.testing.assert_close(after["teacher"], expected)
    assert not torch.allclose(
        after["teacher"]["unet.head.weight"], after["ema"]["unet.head.weight"]
    )


@pytest.mark.slow
def test_training_learns_a_distribution_that_is_not_gaussian(rng):
    """Every cell is -1 or 1, for which the exact flow is the sign."""
    settings = {"widths": [16], "steps": 600, "batch_size": 16, "lr": 0.01, "sigma_max": 10}
    train(rng.choice([-1, 1], (256, 1, 6, 6)), **settings, periodic=True, crps_weight=0)
    x = predict(length=64)
    assert x.shape == (64, 1, 6, 6)
    assert (abs(abs(x) - 1) < 0.3).mean() > 0.7  # 0.29 for a Gaussian
    assert (x > 0).mean() == pytest.approx(0.5, abs=0.1)


def test_interpolation_matches_torch_and_wraps_in_longitude_only(rng):
    y = rng.random((1, 1, 4, 5))
    three_worlds = F.interpolate(torch.tensor(y).tile(3), scale_factor=3, mode="bilinear")
    np.testing.assert_allclose(
        cm.interpolate_blocks(torch.tensor(y), 3, (False, True)),
        three_worlds[..., 15:30],
        atol=1e-7,
    )


@pytest.mark.parametrize("factor", [1, 2, 3, 6])
def test_blocks_are_conserved_at_any_factor_with_land_and_latitudes(rng, factor):
    x = rng.standard_normal((6, 3, 12, 18)).cumsum(-1)
    x[:, 0], x[:, 1], x[:, 2] = 1e-5 * np.expm1(x[:, 0] / 2).clip(0), 280 + x[:, 1], 4
    x[:, :, :7, :8] = np.nan
    settings = {
        "transform": ["log", "none", "none"],
        "log_epsilon": 1e-6,
        "periodic": [False, True],
    }
    train(x, **settings, crop=8, valid_data="x.npy", lr=0.03)
    latitudes = np.linspace(82.5, -82.5, 12)
    np.save("latitudes.npy", latitudes)
    cases = [(None, 1.0), ("latitudes.npy", np.cos(np.radians(latitudes))[:, None])]
    cases.append((latitudes.reshape(-1, factor).mean(1).tolist(), cases[1][1]))
    for given, weights in cases:
        y = block_means(x, factor, weights)
        y[0, :, -1, -1] = np.nan
        y[1, 0, -1] = 0
        fine = predict(y, factor=factor, members=2, latitudes=given, noise_level=1)
        assert fine.shape == (2, *x.shape) and np.nanmin(fine[:, :, 0]) == 0
        missing = np.isnan(x) | np.isnan(y).repeat(factor, 2).repeat(factor, 3)
        assert (np.isnan(fine) == missing).all()
        # With no absolute tolerance, a dry block must be exactly dry.
        np.testing.assert_allclose(block_means(fine, factor, weights), [y, y], rtol=1e-6)
    free = predict(y, factor=factor, conserve=False, noise_level=1)
    assert np.nanmax(abs(block_means(free, factor) - y)[:, 1]) > 0.1 and np.nanmin(free[:, 0]) >= 0
    assert (np.isnan(predict(length=2)) == np.isnan(x[:2])).all()


def test_boxes_are_conserved_and_tiles_change_nothing(rng):
    train(rng.random((4, 1, 6, 6, 6)), ndim=3, widths=[4], lr=0.1, periodic=[True, False, True])
    y = rng.random((1, 1, 13, 3, 14))
    whole = predict(y, factor=2)
    np.testing.assert_allclose(F.avg_pool3d(torch.tensor(whole), 2), y, atol=1e-6)
    np.testing.assert_allclose(predict(y, factor=2, tile=7), whole, atol=1e-5)


@pytest.mark.slow
def test_the_noise_level_follows_the_scale_that_the_input_resolves(rng):
    x = gaussian(rng, 200, 64, red)
    train(x, periodic=True, steps=1)

    def chosen(y, **settings):
        np.save("y.npy", y[:20])
        out = call("train_consistency", "predict", run_dir="run", input="y.npy", **settings).out
        return map(float, re.search(r"noise level (\S+) keeps .* above (\S+)", out).groups())

    def exact_level(wavelength):
        return pytest.approx(np.sqrt(2 * red(1 / wavelength) / x.var()), rel=0.06)

    for factor in (2, 4, 8):
        sigma, scale = chosen(block_means(x, factor), factor=factor)
        assert 2 * factor <= scale < 2.7 * factor and sigma == exact_level(scale)

    # A model that has half the true power at a wavelength of 10, at any overall amplitude.
    blurred = gaussian(rng, 20, 64, lambda k: red(k) / (1 + (10 * k) ** 8))
    for amplitude in (1, 0.3):
        sigma, scale = chosen(amplitude * blurred, factor=1)
        assert scale == pytest.approx(10, rel=0.1) and sigma == exact_level(scale)

    sigma, scale = chosen(x, factor=1, keep_scale=16)
    assert scale == 16 and sigma == exact_level(16)
    assert list(chosen(x, factor=1, noise_level=sigma)) == pytest.approx([sigma, 16], rel=0.01)


def test_a_lower_level_keeps_more_of_the_input(rng):
    x = gaussian(rng, 16, 16, red)
    train(x, periodic=True)
    errors = [abs(predict(x, factor=1, conserve=False, noise_level=s) - x) for s in (0.002, 0.1, 1)]
    assert errors[0].mean() < 0.003 * x.std() < errors[1].mean() < errors[2].mean()


def test_valid_loss_is_the_crps_of_the_downscaled_fields(rng):
    """Untrained, on white noise: each residual from a block's mean is an independent Gaussian."""
    x = 5 * rng.standard_normal((32, 1, 32, 32))
    train(x, valid_data="x.npy", lr=1e-9, factor=2, periodic=True)
    a, b = predict(block_means(x, 2), factor=2, members=2, keep_scale=4)
    crps = (abs(a - x) + abs(b - x) - abs(a - b)).mean() / 2 / x.std()
    assert metrics("run")[-1]["valid_loss"] == pytest.approx(crps, rel=0.02)


def test_a_dry_input_and_bad_settings(rng):
    train(rng.exponential(size=(4, 1, 8, 8)), transform="log")
    y = np.zeros((1, 1, 3, 3))
    assert (predict(y) == 0).all() and (predict(y - 1e-20) == 0).all()
    assert "has no log" in predict(y - 1, status=2)
    assert "3 or 12 values" in predict(y, latitudes=[0, 1], status=2)
    assert "model's range" in predict(y, noise_level=100, status=2)
    assert "drop noise_level or keep_scale" in predict(y, noise_level=1, keep_scale=4, status=2)
    error = call("train_score", "predict", run_dir="run", status=2).err
    assert "written by train_consistency.py" in error
