"""train_score.py's method, against answers known in closed form."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import (
    SHARED,
    call,
    checkpoint,
    decode,
    encode,
    examples_of,
    metrics,
    normalization,
)
from scipy import stats

import common
import train_score as score

PLAIN = common.Context()
TINY = {"widths": [8, 8], "steps": 5, "batch_size": 4, "warmup": 0, "run_dir": "run"}


def examples(x, condition=None, **settings):
    return examples_of(score, train_data=x, train_input=condition, ndim=x.ndim - 2, **settings)


def random_model(grid, **settings):
    cfg = score.Settings(ndim=len(grid), **{"widths": (4, 4), "patch": 1} | settings)
    cfg.static_channels = cfg.linear_path = 0
    model = score.Denoiser(cfg, {"data": normalization(np.ones((1, 1, *grid)))})
    for parameter in model.unet.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def predict(**settings):
    call("train_score", "predict", **{"run_dir": "run", "sample_steps": 6} | settings)
    return np.load("run/prediction.npy")


# The network


@pytest.mark.parametrize("wraps", [(True, True), (False, True), (True, False, True)])
def test_wrap_around_is_circular_padding(wraps):
    x = torch.randn(2, 2, *(3, 1, 2)[: len(wraps)], dtype=torch.float64, requires_grad=True)
    pads = [int(wrap) for wrap in wraps[::-1] for _ in "ab"]
    torch.testing.assert_close(score.WrapAround.apply(x, wraps, 1), F.pad(x, pads, "circular"))
    assert torch.autograd.gradcheck(score.WrapAround.apply, (x, wraps, 1))
    wider = np.pad(x.detach(), [(0, 0)] * 2 + [(2 * wrap,) * 2 for wrap in wraps], "wrap")
    np.testing.assert_array_equal(score.WrapAround.apply(x, wraps, 2).detach(), wider)
    assert torch.autograd.gradcheck(score.WrapAround.apply, (x, wraps, 2))


def test_the_network_commutes_with_shifts_along_periodic_axes_only():
    model, x = random_model((8, 8, 8), patch=2), torch.randn(1, 1, 8, 8, 8)
    for axis, commutes in ((2, True), (3, False), (4, True)):
        a, b = (
            model(v, torch.ones(1), None, (True, False, True), PLAIN) for v in (x, x.roll(4, axis))
        )
        assert torch.allclose(a.roll(4, axis), b, atol=1e-4) == commutes


@pytest.mark.parametrize("wraps", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("grid", "patch"), [((48, 64), 1), ((79, 83), 2)])
def test_tiled_equals_whole_with_its_gradient(grid, patch, wraps):
    model, x = random_model(grid, patch=patch), torch.randn(2, 1, *grid, requires_grad=True)
    whole = model(x, torch.ones(2), None, wraps, PLAIN)
    sides = []
    model.unet.register_forward_pre_hook(lambda _, args: sides.extend(args[0].shape[1:-1]))
    tiled = model(x, torch.ones(2), None, wraps, PLAIN, tile=11)
    assert patch * max(sides) == 12 + 2 * patch * model.unet.halo < min(grid)
    torch.testing.assert_close(tiled, whole, rtol=0, atol=1e-5 * whole.std().item())
    a, b = (torch.autograd.grad(y.square().sum(), x)[0] for y in (tiled, whole))
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * b.std().item())


@pytest.mark.parametrize("ndim", [2, 3])
def test_the_untrained_denoiser_is_the_wiener_filter_of_a_patch(rng, ndim):
    mixing = rng.standard_normal((2 * 2**ndim,) * 2)
    x = (rng.standard_normal((100, len(mixing))) @ mixing).reshape(100, 2, *[2] * ndim)
    data = examples(x, patch=2, widths=(4,))
    model = score.Denoiser(data.cfg, data.norms)
    model.fit_components(data)
    x = data.batch(None, range(100)).x
    covariance = x.flatten(1).T @ x.flatten(1) / 100
    wiener = torch.linalg.solve(covariance + 0.25 * torch.eye(len(mixing)), covariance)
    denoised = model(x, torch.full((100,), 0.5), None, data.shuffler.wraps, PLAIN)
    torch.testing.assert_close(denoised.flatten(1), x.flatten(1) @ wiener, rtol=0, atol=1e-3)


def test_bf16_gradients_are_finite_on_a_grid_of_side_2():
    conv, x = torch.nn.Conv3d(32, 32, 3), torch.randn(4, 32, 2, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        y = score.convolve(conv, x.bfloat16(), (False,) * 3)
    y.square().sum().backward()
    assert y.dtype == torch.float32  # the fault shows on some CPUs only, so check the remedy too
    assert conv.weight.grad.isfinite().all()


# Batches and the loss


@pytest.mark.parametrize("distribution", ["lognormal", "loguniform"])
def test_noise_levels_follow_their_distribution(rng, distribution):
    settings = {"sigma_min": 0.1, "sigma_max": 3.0, "sigma_median": 1.0, "sigma_spread": 2.0}
    data = examples(rng.random((4, 1, 2, 2)), sigma_distribution=distribution, **settings)
    logs = torch.cat([data.batch(step, range(16)).sigma for step in range(50)]).log()
    low, high = np.log(0.1), np.log(3)
    laws = {
        "lognormal": stats.truncnorm(low / 2, high / 2, scale=2),
        "loguniform": stats.uniform(low, high - low),
    }
    assert stats.kstest(logs, laws[distribution].cdf).statistic < 0.02


def test_each_epoch_holds_each_window_once_and_none_spans_two_files():
    for file, (start, stop) in enumerate([(0, 5), (5, 7), (7, 11)]):
        np.save(f"{file}.npy", np.arange(start, stop).reshape(-1, 1, 1, 1) * np.ones((2, 2)))
    data = examples_of(score, train_data="*.npy", markov_order=1, batch_size=2)
    x = torch.cat([data.batch(step, range(2)).x for step in range(5)])
    windows = decode(data.norms["data"], x.numpy())[:, :, 0, 0].round().tolist()
    expected = [[t, t + 1, t + 2] for t in (0, 1, 2, 7, 8)]
    assert sorted(windows[:5]) == sorted(windows[5:]) == expected and windows[:5] != windows[5:]


@pytest.mark.parametrize(
    ("grid", "settings", "count"),
    [
        ((3, 3, 3), {"augment": True}, 48),
        ((3, 4), {"augment": True}, 4),
        ((3, 3), {"augment": True, "periodic": True}, 8 * 9),
        ((3, 3), {"augment": True, "periodic": (False, True)}, 4 * 3),
        ((4, 5), {"crop": 3}, 2 * 3),
        ((4, 5), {"crop": 3, "periodic": True}, 4 * 5),
        ((4, 5), {"periodic": True}, 1),
    ],
)
def test_every_symmetry_and_crop_occurs_and_keeps_the_pair_aligned(rng, grid, settings, count):
    x = rng.random((1, 1, *grid))
    data = examples(x, -x, batch_size=800, **settings)
    batch = data.batch(0, range(800))
    assert len(batch.x.unique(dim=0)) == count
    torch.testing.assert_close(batch.condition, -batch.x)
    assert "crop" not in settings or not any(batch.wraps)


def test_the_untrained_loss_is_1_at_every_noise_level_whatever_is_missing(rng):
    x = 1e5 + 30 * rng.standard_normal((8, 1, 128, 128))
    x[:4, :, :64] = np.nan
    data = examples(x, sigma_distribution="loguniform", widths=(4,))
    model = score.Denoiser(data.cfg, data.norms)
    losses = score.denoising_loss(data.cfg, model, data.batch(None, range(8)))["loss"]
    torch.testing.assert_close(losses, torch.ones(8), rtol=0, atol=0.05)


def test_the_loss_of_a_large_box_does_not_overflow_fp16():
    batch = score.Batch(
        torch.ones(1, 1, 128, 128, 128), None, torch.ones(1), [0], (True,) * 3, PLAIN, {}
    )
    with torch.autocast("cpu", torch.float16):
        loss = score.denoising_loss(score.Settings(), lambda x, *_: (0 * x).half(), batch)["loss"]
    assert loss.item() == pytest.approx(2)


def test_input_noise_is_fresh_at_each_step_and_apart_from_the_diffusion(rng):
    x, seen = rng.standard_normal((1, 1, 64, 64)), []
    data = examples(x, x, input_noise=0.3)
    for step in range(2):
        batch = data.batch(step, [0])
        model = lambda x, _, c, *__, b=batch: seen.extend([x - b.x, c - b.condition]) or x  # noqa: E731
        score.denoising_loss(data.cfg, model, batch)
    assert seen[1].std() == pytest.approx(0.3, rel=0.05)
    assert (torch.stack(seen).flatten(1).corrcoef() - torch.eye(4)).abs().max() < 0.06


# Sampling


def sampled_gaussian(**settings):
    """Samples over their exact deviations, for three deviations."""
    deviation = torch.tensor([0.1, 1, 5])

    def denoise(x, sigma):
        return x * deviation**2 / (deviation**2 + sigma**2)

    return (
        score.sample(
            score.Settings(sigma_max=80, **settings), denoise, torch.empty(1, 10**5, 3), [0]
        )
        / deviation
    )


@pytest.mark.parametrize("stochasticity", [0, 0.5, 1])
def test_the_sampler_gives_a_gaussian_its_width(stochasticity):
    widths = sampled_gaussian(stochasticity=stochasticity).std(1)
    torch.testing.assert_close(widths, torch.ones(1, 3), rtol=0, atol=0.02)


def test_the_sampler_is_second_order():
    coarse, middle, fine = (
        sampled_gaussian(sample_steps=steps, stochasticity=0) for steps in (32, 64, 128)
    )
    assert (coarse - middle).norm() / (middle - fine).norm() == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("most", [1, 3, 100])
def test_windows_compose_in_bounded_batches(most):
    mixing, x, sizes = torch.randn(10, 10), torch.randn(11, 2, 1, 1), []

    def denoise(windows, _):
        sizes.append(len(windows))
        return (windows.flatten(1) @ mixing).tanh().view(windows.shape)

    def by_hand(x):
        windows = [denoise(x[t : t + 5].view(1, 10, 1, 1), 0).view(5, 2, 1, 1) for t in range(7)]
        return torch.cat([windows[0][:2], *(window[2:3] for window in windows), windows[-1][3:]])

    mean, vjp = score.compose(denoise, x, 2, most)
    for vector in torch.randn(2, *x.shape):
        torch.testing.assert_close(
            (mean, vjp(vector)), torch.autograd.functional.vjp(by_hand, x, vector)
        )
    assert max(sizes) == min(most, 7)


@pytest.mark.slow
@pytest.mark.parametrize("general", [False, True])
def test_guidance_with_the_exact_denoiser_gives_the_wiener_filter(rng, general):
    """An AR(1) process in time, for which windows of 3 are nearly exact, with smooth fields."""
    steps, side, noise, members = 5, 4, 0.2, 200

    def covariance(length):
        lags = [np.abs(np.subtract.outer(np.arange(n), np.arange(n))) for n in (length, side)]
        return np.kron(0.5 ** lags[0], np.kron(0.7 ** lags[1], 0.7 ** lags[1]))

    values, vectors = (torch.tensor(a).float() for a in np.linalg.eigh(covariance(3)))

    def denoise(x, sigma):
        return (x.flatten(1) @ vectors * (values / (values + sigma**2)) @ vectors.T).view(x.shape)

    prior, pairs = covariance(steps), np.kron(np.eye(side // 2), [0.5, 0.5])
    operator = np.kron(np.eye(steps)[::2], np.kron(pairs, pairs))
    y = operator @ rng.multivariate_normal(np.zeros(len(prior)), prior) + noise * rng.normal(
        size=12
    )
    y[5] = np.nan
    a = operator[~np.isnan(y)]
    gain = prior @ a.T @ np.linalg.inv(a @ prior @ a.T + noise**2 * np.eye(len(a)))
    mean, variance = gain @ y[~np.isnan(y)], np.diag(prior - gain @ a @ prior)

    # In physical units of 280 + 10 x, with the default sampler and solver.
    cfg = score.Settings(
        sigma_max=80, markov_order=1, factor=2, time_factor=2, obs_noise=10 * noise
    )
    norm = normalization(np.array([270.0, 290]).reshape(2, 1, 1, 1))
    like = torch.ones(steps, 1, side, side, dtype=torch.bool)
    y = torch.tensor(280 + 10 * y)
    if general:  # the same operator as a matrix, which the sampler knows nothing about
        matrix = torch.tensor(operator).float()
        given = score.Observed(y, lambda x: matrix @ x.flatten(), torch.tensor(10 * noise))
        observed = score.observe_anything(given, norm, like)
    else:
        observed = score.observe_blocks(cfg, y.view(3, 1, 2, 2), norm, like[0].double())

    def posterior(x, sigma):
        prior = score.compose(lambda windows, _: denoise(windows, sigma), x[0], 1, 16)
        return observed.guide(prior, sigma, cfg.solver_steps).detach()[None]

    draws = [score.sample(cfg, posterior, like[None], [seed]) for seed in range(members)]
    x = torch.stack(draws).flatten(1).numpy()
    offset = np.sqrt(max(np.mean((x.mean(0) - mean) ** 2 / variance) - 1 / members, 0))
    width = np.sqrt(np.mean(x.var(0, ddof=1) / variance))
    print(f"offset {offset:.3f} deviations, width {width:.3f}")
    assert offset < 0.15 and abs(width - 1) < 0.05


def test_the_observation_of_a_log_variable_and_its_derivative(rng):
    x = np.exp(2 * rng.standard_normal((1, 2, 4, 6)))
    norm, present = normalization(x, ("log", "none"), 0.1), torch.rand(2, 4, 6) > 0.2
    y = np.nanmean(np.where(present, x, np.nan).reshape(1, 2, 2, 2, 3, 2), (3, 5))
    x0 = torch.tensor(encode(norm, x)).double()
    blocks = score.observe_blocks(score.Settings(factor=2), torch.tensor(y), norm, present.double())
    assert (blocks.operator(x0) - blocks.y).abs().max() < 1e-5
    change = torch.randn_like(x0)
    exact = torch.autograd.functional.jvp(blocks.operator, x0, change)[1]
    torch.testing.assert_close(blocks.derivative(x0, change), exact.float())


# From files to files


@pytest.mark.slow
def test_a_conditional_model_learns_and_samples_larger_boxes(rng):
    """x = y + 0.3 ε, cell by cell."""
    y = rng.standard_normal((256, 1, 8, 8))
    np.save("x.npy", 1e5 + 100 * (y + 0.3 * rng.standard_normal(y.shape)))
    np.save("y.npy", 1e-5 * y)
    settings = {"widths": [16], "steps": 500, "batch_size": 16, "lr": 0.01, "periodic": True}
    call("train_score", train_data="x.npy", train_input="y.npy", run_dir="run", **settings)
    larger = rng.standard_normal((2, 21, 30))
    larger[0, :3] = np.nan
    np.save("larger.npy", 1e-5 * larger)
    x = predict(input="larger.npy", members=8, sample_steps=32)
    assert x.shape == (8, 2, 1, 21, 30)
    residual = (x[:, :, 0] - 1e5) / 100 - larger
    assert (np.isnan(residual) == np.isnan(larger)).all()
    assert abs(np.nanmean(residual)) < 0.03 and np.nanstd(residual) == pytest.approx(0.3, rel=0.1)
    np.testing.assert_array_equal(
        predict(input="larger.npy", members=8, sample_steps=32, input_noise=9), x
    )
    assert "give input=FILE" in call("train_score", "predict", run_dir="run", status=2).err


def test_standardized_samples_come_out_with_the_mean_amplitude(rng):
    x = rng.standard_normal((2, 1, 64, 64)) * np.reshape([1, 9], (2, 1, 1, 1))
    batch = examples(x, x, standardize=True).batch(None, range(2))
    torch.testing.assert_close(batch.x.std((1, 2, 3), correction=0), torch.ones(2))
    np.save("input.npy", x)
    files = {"train_data": "input.npy", "train_input": "input.npy"}
    call("train_score", **files, **TINY, standardize=True, lr=1e-9)
    assert predict(input="input.npy", sample_steps=64).std() == pytest.approx(
        5, rel=0.04
    )  # RMS: 6.4


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.slow
def test_a_prior_meets_observations_in_physical_units_and_keeps_the_land(rng, ndim):
    x = rng.standard_normal((12, 3, *[6] * (ndim - 1), 10))
    x[:, 0], x[:, 1], x[:, 2] = np.exp(x[:, 0]), 1e5 + 1e3 * x[:, 1], 7
    x[..., :2, :3] = np.nan
    np.save("x.npy", x)
    transform = ["log", "none", "none"]
    call("train_score", train_data="x.npy", ndim=ndim, markov_order=1, transform=transform, **TINY)

    def coarse(x):
        blocks = np.ma.masked_invalid(x).reshape(len(x), 3, *[3, 2] * (ndim - 1), 5, 2)
        return blocks.mean(tuple(range(3, blocks.ndim, 2))).filled(np.nan)

    y = coarse(x[:7:3])
    y[1, ..., 4] = np.nan
    np.save("y.npy", y)
    fine = predict(input="y.npy", factor=2, time_factor=3, micro_batch=2, sample_steps=16)
    assert (np.isnan(fine) == np.isnan(x[:7])).all() and np.nanstd(fine[:, 2]) == 0
    seen = ~np.isnan(y)
    np.testing.assert_allclose(coarse(fine[::3])[seen], y[seen], rtol=1e-3)

    stations = np.where(rng.random(x[:1].shape) < 0.1, x[:1], np.nan)
    np.save("stations.npy", stations[0])  # one step: shorter than a window, and with no N axis
    filled, seen = predict(input="stations.npy"), ~np.isnan(stations)
    assert (np.isnan(filled) == np.isnan(x[:1])).all()
    np.testing.assert_allclose(filled[seen], stations[seen], rtol=1e-3)

    free = predict(length=20, members=2)
    assert free.shape == (2, 20, *x.shape[1:]) and (np.isnan(free) == np.isnan(x[0])).all()


@pytest.mark.slow
def test_static_channels_learn_a_place_and_refuse_another_grid(rng):
    np.save("x.npy", rng.standard_normal((64, 1, 12, 12)) * 0.1 + rng.standard_normal((12, 12)))
    settings = TINY | {"train_data": "x.npy", "steps": 150, "lr": 0.02, "periodic": True}
    call("train_score", **settings, static_channels=2)
    pattern = np.load("x.npy").mean(0)
    assert np.corrcoef(predict(sample_steps=16).mean(0).flat, pattern.flat)[0, 1] > 0.95
    error = call("train_score", "predict", run_dir="run", input="x.npy", factor=2, status=2).err
    assert "static_channels" in error


@pytest.mark.skipif(not SHARED.exists(), reason="needs ERA5")
@pytest.mark.slow
def test_the_defaults_learn_on_real_weather_with_far_apart_scales():
    files = {
        f"{split}_data": SHARED / f"weather_era5_atlantic/{split}.npy"
        for split in ("train", "valid")
    }
    call("train_score", **files | TINY | {"steps": 100, "valid_every": 5, "lr": 0.01})
    first, *_, last = (line["valid_loss"] for line in metrics("run"))
    assert last < 0.8 * first
    deviations = checkpoint("run")["normalization"]["data"]["std"].flatten()
    assert deviations.tolist() == pytest.approx([1.1e3, 5.5e-5], rel=0.05)


def test_independent_rows_are_guided_independently(rng):
    np.save("x.npy", np.exp(rng.standard_normal((6, 1, 8, 8))))
    call("train_score", train_data="x.npy", transform="log", widths=[8], steps=5, warmup=0, lr=0.02)
    model = score.load("runs/score")
    y = np.exp(rng.standard_normal((2, 1, 4, 4)))
    keys = {"factor": 2, "sample_steps": 4, "solver_steps": 2, "common_noise": True}
    first = score.generate(model, y, **keys)
    y[1] *= 3
    second = score.generate(model, y, **keys)
    np.testing.assert_allclose(second[0], first[0], rtol=1e-4)
    assert second[1].mean() > 2 * first[1].mean()
