"""What makes an ensemble as wide as its error, against distributions that are known."""

import dataclasses

import numpy as np
import pytest
import scoringrules
import torch
from launch import CPU, call, checkpoint, examples_of, normalization
from scipy import ndimage, stats

import common
import train_consistency
import train_fields
import train_gan
import train_score
from benchmarks import harness
from tools.metrics import scoring

QUICK = {"train_data": "x.npy", "run_dir": "run", "warmup": 5, "precision": "fp32"}


def block_means(x, factor):
    return x.reshape(*x.shape[:-2], -1, factor, x.shape[-1] // factor, factor).mean((-3, -1))


def detail_width(members, y, factor):
    """The deviation about the block means, over that of unit white noise."""
    detail = members - np.kron(y, np.ones((factor, factor)))
    return detail.std() / np.sqrt(1 - factor**-2)


# The scores


def test_the_score_of_cells_is_the_fair_crps_of_the_known_ones(rng, monkeypatch):
    monkeypatch.setattr(
        train_fields, "CRPS_WEIGHTS", dict.fromkeys(train_fields.CRPS_WEIGHTS, 0) | {"cells": 1}
    )
    fields = torch.randn(3, 4, 2, 6, 7)
    known = (torch.rand(4, 2, 6, 7) > 0.3).float()
    norm = normalization(rng.random((2, 2, 6, 7)))
    found = train_fields.crps(norm, fields, known, torch.randn(4, 2, 6, 7), 2.0)
    cells = scoringrules.crps_ensemble(fields[2].numpy(), fields[:2].numpy(), 0, estimator="fair")
    expected = (cells * known.numpy()).sum((1, 2, 3)) / known.sum((1, 2, 3)).numpy() / 2
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_summaries_are_means_of_areas_and_amplitudes_of_waves():
    x = torch.randn(2, 3, 1, 15, 30)
    found = train_fields.summaries(x, torch.ones(3, 1, 15, 30))
    for name, side in {"small areas": 5, "large areas": 15}.items():
        means = block_means(x, side).flatten(2)
        torch.testing.assert_close(found[name], means / means.shape[-1])
    amplitudes = abs(np.fft.rfft2(x.numpy(), norm="ortho")).reshape(2, 3, -1)
    np.testing.assert_allclose(found["spectrum"] * amplitudes.shape[-1], amplitudes, atol=1e-5)


@pytest.mark.parametrize("script", ["fields", "consistency"])
def test_the_whole_score_is_least_for_the_true_width_and_correlation(rng, script):
    def draw(count, width=1.0, blur=1.0):
        x = ndimage.gaussian_filter(rng.standard_normal((count, 400, 1, 16, 16)), blur, axes=(3, 4))
        return torch.tensor(width * x / x.std()).float()

    truth = draw(1)
    norm = normalization(truth[0].numpy())
    known = torch.ones_like(truth[0])

    def score(**wrong):
        fields = torch.cat([draw(2, **wrong), truth])
        if script == "fields":
            return train_fields.crps(norm, fields, known, 0 * known, 1.0).mean()
        return train_consistency.proper_score(norm, fields, known, 4).mean()

    mistakes = [{"width": 0.7}, {"width": 1.4}, {"blur": 0.3}, {"blur": 3}]
    assert score() < min(score(**wrong) for wrong in mistakes)


@pytest.mark.parametrize("script", [train_fields, train_consistency])
def test_the_score_across_channels_is_least_for_their_true_correlation(script):
    def covariance(correlation):
        return torch.tensor([[1, correlation], [correlation, 1]])

    def draw(correlation, count):
        root = torch.linalg.cholesky(covariance(correlation))
        return (torch.randn(count, 1, 128, 128, 2) @ root.T).movedim(-1, 2)

    whitening = script.whiten_differences(covariance(0.98))
    truth = draw(0.98, 1)
    true, *wrong = (
        script.channel_crps(draw(correlation, 2) - truth, torch.ones_like(truth[0]), whitening)
        for correlation in (0.98, 0.9, 0.998)
    )
    # One of two components counts, at 0.98; the CRPS of a unit Gaussian is 1 / √π.
    assert true.item() == pytest.approx(0.98 / 2 / np.sqrt(np.pi), rel=0.04)
    assert true < min(wrong)
    assert not script.whiten_differences(covariance(0.0)).any()


# train_fields.py


@pytest.mark.parametrize(
    ("keys", "criterion"),
    [({}, "CRPS"), ({"noise_channels": 0}, "MSELoss"), ({"criterion": "L1Loss"}, "L1Loss")],
)
def test_noise_brings_the_crps_unless_another_criterion_is_named(rng, keys, criterion):
    np.save("x.npy", rng.standard_normal((2, 1, 4, 4)))
    call("train_fields", **QUICK | keys, factor=2, widths=[4], steps=1)
    assert checkpoint("run")["config"]["criterion"] == criterion


def test_fine_fields_alone_train_as_their_block_means_would(rng):
    x = rng.standard_normal((6, 2, 8, 12)).cumsum(-1)
    np.save("x.npy", x)
    np.save("coarse.npy", block_means(x, 2))
    settings = QUICK | {"factor": 2, "widths": [8], "steps": 3, "crop": 4, "augment": True}
    settings["conserve"] = False
    call("train_fields", **settings)
    call("train_fields", **settings | {"train_input": "coarse.npy", "run_dir": "paired"})
    found, expected = (train_fields.load(run) for run in ("run", "paired"))
    a, b = (
        train_fields.generate(m, block_means(x, 2), common_noise=True) for m in (found, expected)
    )
    np.testing.assert_allclose(a, b, atol=1e-3)
    uneven = settings | {"factor": 5, "run_dir": "uneven"}
    assert "does not divide" in call("train_fields", **uneven, status=2).err
    paired = settings | {"train_input": "coarse.npy", "conserve": True, "run_dir": "refused"}
    assert "train_input=null" in call("train_fields", **paired, status=2).err


def test_conserved_fields_keep_each_block_in_any_tile_and_pass_gradients(rng):
    x = rng.standard_normal((6, 3, 12, 18)).cumsum(-1)
    x[:, 0] = np.expm1(x[:, 0] / 2).clip(0)
    x[:, 2] = 4
    x[:, :, :4, :5] = np.nan
    np.save("x.npy", x)
    keys = {"transform": ["log", "none", "none"], "log_epsilon": 0.1, "factor": 3, "conserve": True}
    call("train_fields", **QUICK | keys, widths=[8], steps=4, lr=0.05, patch=2)
    model = train_fields.load("run")

    def known_means(fine):
        counts = block_means(~np.isnan(fine), 3)
        return block_means(np.nan_to_num(fine), 3) / np.where(counts, counts, np.nan)

    y = known_means(x)
    whole = train_fields.generate(model, y, members=2, tile=None)
    np.testing.assert_allclose(known_means(whole), [y, y], atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(train_fields.generate(model, y, members=2, tile=4), whole, atol=1e-4)
    assert np.nanmin(whole[:, :, 0]) == 0 and (np.isnan(whole) == np.isnan(x)).all()

    given = torch.tensor(y, requires_grad=True)
    train_fields.generate(model, given)[:, 1].nansum().backward()
    np.testing.assert_allclose(given.grad[:, 1, 2:, 2:], 9, atol=1e-3)  # the cells in a block


@pytest.mark.parametrize(
    ("script", "keys"),
    [(train_fields, {"factor": 2, "conserve": True}), (train_consistency, {})],
    ids=["fields", "consistency"],
)
@pytest.mark.slow
def test_white_noise_is_downscaled_to_its_true_width(rng, script, keys):
    np.save("x.npy", rng.standard_normal((512, 1, 8, 8)))
    call(script.__name__, **QUICK | keys, widths=[16], steps=100, lr=0.01, periodic=True)
    truth = rng.standard_normal((64, 1, 8, 8))
    y = block_means(truth, 2)
    members = script.generate(script.load("run"), y, factor=2, members=4)
    assert detail_width(members, y, 2) == pytest.approx(1, abs=0.07)
    assert harness.spread_skill(members - truth) == pytest.approx(1, abs=0.07)


def test_input_noise_is_on_the_coarse_cells_and_only_in_training(rng):
    np.save("x.npy", rng.standard_normal((64, 1, 9, 9)))
    cfg = train_fields.Settings(train_data="x.npy", valid_data="x.npy", factor=3, widths=(4,))
    clean = train_fields.load_data(cfg, CPU, {}, {})[0]
    noisy, held_out = train_fields.load_data(dataclasses.replace(cfg, input_noise=0.2), CPU, {}, {})
    noise = (noisy.batch(0, range(64)).x - clean.batch(0, range(64)).x)[:, 0, 2:-2, 2:-2]
    assert noise[:, 1::3, 1::3].std() == pytest.approx(0.2, rel=0.07)  # at the blocks' centres
    torch.testing.assert_close(noise[:, 2, 1], noise[:, 1, 1].lerp(noise[:, 4, 1], 1 / 3))
    assert torch.equal(held_out.batch(None, [0]).x, clean.batch(None, [0]).x)


# Mixing


@pytest.mark.slow
def test_mixes_are_new_samples_with_the_mean_covariance_and_linear_relations_of_the_data(rng):
    numbers = rng.exponential(size=(200, 1))
    x = (numbers[..., None, None] + rng.standard_normal((200, 1, 2, 2))) * [[1, 2], [3, 4]]
    for name, array in {"x": x, "y": 5 - 2 * x, "p": x[:, :, 0, 0]}.items():
        np.save(f"{name}.npy", array)
    files = {"train_data": "x.npy", "train_input": "y.npy", "train_parameters": "p.npy"}

    def drawn(mixing, step=0):
        examples = examples_of(train_score, **files, mixing=mixing, batch_size=4000)
        return examples.batch(step, range(200 if step is None else 4000))

    plain, mixed = drawn(0), drawn(1)
    a, b = plain.x.flatten(1), mixed.x.flatten(1)
    assert len(b.unique(dim=0)) == 4000
    torch.testing.assert_close(b.mean(0), a.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(b.T.cov(), a.T.cov(), atol=0.02, rtol=0.08)
    torch.testing.assert_close(mixed.condition, -mixed.x, atol=1e-4, rtol=0)
    assert np.corrcoef(mixed.context.parameters[:, 0], b[:, 0])[0, 1] > 0.9999
    assert (drawn(0.25).x != plain.x).flatten(1).any(1).float().mean() == pytest.approx(0.25, 0.1)
    assert torch.equal(drawn(1, None).x, drawn(0, None).x)


@pytest.mark.parametrize(
    ("script", "keys"),
    [
        ("train_fields", {"mixing": 0.7, "input_noise": 0.1, "factor": 2, "conserve": True}),
        ("train_score", {"mixing": 0.7, "markov_order": 1, "static_channels": 1}),
    ],
)
def test_a_mixed_run_is_the_same_in_any_micro_batch(rng, script, keys):
    np.save("x.npy", rng.standard_normal((9, 1, 12, 12)))
    settings = QUICK | keys | {"widths": [8], "steps": 3, "batch_size": 3, "crop": 8}
    settings |= {"optimizer": "AdamW" if script == "train_score" else "SGD", "lr": 0.01}
    call(script, **settings)
    call(script, **settings | {"micro_batch": 1, "run_dir": "pieces"})
    a, b = (checkpoint(run)["model"] for run in ("run", "pieces"))
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)


# train_score.py


def test_sigma_max_from_the_data_gives_every_scale_of_a_gaussian_field_its_width(rng):
    side = 128
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side, 1 / side)] * 2))
    power = (k**2 + 0.25) ** -2
    power /= power.mean()
    white = np.fft.fft2(rng.standard_normal((64, 1, side, side)))
    np.save("x.npy", np.fft.ifft2(white * np.sqrt(power)).real)
    settings = QUICK | {"widths": [4], "steps": 1, "batch_size": 1, "periodic": True}
    call("train_score", **settings)
    cfg = train_score.load("run").cfg
    assert cfg.sigma_max == pytest.approx(8 * np.sqrt(power.max()), rel=0.15)

    def widths(cfg):
        """The exact denoiser is linear, so each mode comes out as a multiple of its noise."""

        def denoise(x, sigma):
            gain = torch.tensor(power / (power + sigma**2))
            return torch.fft.ifft2(torch.fft.fft2(x) * gain).real.float()

        like = torch.zeros(1, side, side)
        noise = train_score.noise_like(like, train_score.generators([0], like.device))
        drawn = train_score.sample(
            dataclasses.replace(cfg, sample_steps=96, stochasticity=0), denoise, like, [0]
        )
        gains = abs(np.fft.fft2(drawn[0]) / np.fft.fft2(noise[0])) / np.sqrt(power)
        return np.array([gains[k.round() == shell].mean() for shell in range(side // 4)])

    np.testing.assert_allclose(widths(cfg), 1, atol=0.02)
    assert widths(dataclasses.replace(cfg, sigma_max=80))[0] < 0.7

    call("train_score", **settings | {"steps": 2})
    call("train_score", **settings | {"run_dir": "child", "init_from": "run/checkpoint.pt"})
    call("train_score", **settings | {"run_dir": "given", "sigma_max": 80})
    found = [checkpoint(run)["config"]["sigma_max"] for run in ("run", "child", "given")]
    assert found == [cfg.sigma_max, cfg.sigma_max, 80]


@pytest.mark.parametrize("stochasticity", [0, 1])
def test_twelve_geometric_levels_give_any_gaussian_within_them_its_width(stochasticity):
    keys = {"sample_steps": 12, "sample_range": (15, 0.005), "stochasticity": stochasticity}
    deviations = torch.tensor([0.1, 0.2, 0.5, 1.0]).view(4, 1)

    def denoise(x, sigma):
        return 3 + (x - 3) * deviations**2 / (deviations**2 + sigma**2)

    cfg = train_score.Settings(**keys, sigma_max=500)
    x = train_score.sample(cfg, denoise, torch.zeros(4, 200_000), range(4))
    np.testing.assert_allclose(x.std(1), deviations[:, 0], rtol=0.02)


def test_held_out_rows_that_vary_more_widen_a_priors_members(rng):
    x = rng.standard_normal((200, 1, 16, 16))
    x[160:] *= 1.5
    np.save("x.npy", x)
    call("train_score", **QUICK, widths=[4], steps=1, lr=1e-9, holdout=0.2, sigma_max=80)
    model = train_score.load("run")  # untrained, so it is the exact denoiser of the first rows
    sigmas = train_score.inflation_levels(model.cfg) / x[:160].std() * x.std()
    expected = np.sqrt((1 + 1.5**2 * sigmas**2) / (1 + sigmas**2))
    np.testing.assert_allclose(model.inflation, expected, rtol=0.05)
    plain, wide = (train_score.generate(model, holdout=share).std() for share in (0, 0.2))
    assert plain == pytest.approx(1, abs=0.05) and 1.15 < wide < 1.5


def test_a_validation_row_does_not_tell_its_noise_level(rng):
    np.save("x.npy", rng.standard_normal((300, 1, 2, 2)))
    examples = examples_of(train_score, train_data="x.npy", sigma_distribution="loguniform")
    sigma = examples.batch(None, range(300)).sigma.numpy()
    assert abs(stats.spearmanr(np.arange(300), sigma).statistic) < 0.15
    quantiles = np.sort(np.log(sigma / 0.002) / np.log(80 / 0.002))
    np.testing.assert_allclose(quantiles, (np.arange(300) + 0.5) / 300, atol=0.51 / 300)


# train_gan.py


def smooth_scenes(rng, count):
    x = ndimage.gaussian_filter(rng.standard_normal((count, 2, 16, 16)), 1.2, axes=(2, 3))
    x = x / x.std()
    return np.stack([x[:, 0], x[:, 0] + 0.3 * x[:, 1]], axis=1)


def two_sensors(a, b, bands):
    np.save("a.npy", a)
    np.save("b.npy", b)
    return {name: {"train_data": f"{name}.npy", "bands": own} for name, own in bands.items()}


@pytest.mark.slow
def test_a_response_is_found_from_unpaired_scenes(rng):
    own, other = (smooth_scenes(rng, 400) for _ in "ab")
    other[:, 0] += 0.1
    other[:, 1] = ndimage.gaussian_filter(other[:, 1], 0.6, mode="nearest", axes=(1, 2))
    other[:, 1] += 0.03 * rng.standard_normal(other[:, 1].shape)
    scenes = (torch.tensor(x).float().movedim(1, -1) for x in (own, other))
    _, offset, blur, noise = train_gan.fit_response(*scenes, 0.1)[0]
    assert offset[0] - offset[1] == pytest.approx(0.1, abs=0.02)
    assert (4 * blur).tolist() == pytest.approx([0, 0.6**2], abs=0.07)  # two steps of diffusion
    assert abs(noise).tolist() == pytest.approx([0, 0.03], abs=0.012)


@pytest.mark.slow
def test_a_sensor_that_disagrees_is_translated_as_if_it_did_not(rng):
    def with_difference(x):
        return np.concatenate([x, 3 * (x[:, 1:] - x[:, :1])], axis=1)

    offset = np.reshape([0.15, 0], (2, 1, 1))
    bands = {"a": ["u", "v"], "b": ["u", "v", "difference"]}
    pair = two_sensors(
        smooth_scenes(rng, 200) + offset, with_difference(smooth_scenes(rng, 200)), bands
    )
    truth = with_difference(smooth_scenes(rng, 8))
    errors = []
    for doubt in (0, 0.1):
        keys = {"sensors": pair, "run_dir": str(doubt), "disagreement": doubt, "jitter": 0.001}
        call("train_gan", **keys, steps=2, widths=[8], batch_size=2, precision="fp32")
        model = train_gan.load(str(doubt))
        found = train_gan.generate(model, truth[:, :2] + offset, source="a", target="b")
        errors.append(abs(found - truth)[:, 2].mean())
    assert errors[0] == pytest.approx(0.45, abs=0.03) and errors[1] < 0.15


@pytest.mark.slow
def test_a_band_that_cannot_be_known_gets_its_spread_in_cells_and_scenes(rng):
    def scenes(count):
        u, cell = rng.standard_normal((2, count, 1, 6, 6))
        hidden = u + 0.5 * cell + 0.5 * rng.standard_normal((count, 1, 1, 1))
        return np.concatenate([u, hidden], axis=1)

    pair = two_sensors(scenes(64)[:, :1], scenes(1024), {"a": ["u"], "b": ["u", "hidden"]})
    off = dict.fromkeys(["reconstruction", "cycle", "latent_cycle", "adv"], 0)
    keys = {f"{term}_weight": weight for term, weight in off.items()} | {"precision": "fp32"}
    call(
        "train_gan", sensors=pair, run_dir="run", **keys, steps=150, lr=0.02, warmup=5, widths=[16]
    )
    truth = scenes(200)
    found = train_gan.generate(
        train_gan.load("run"), truth[:, :1], source="a", target="b", members=4
    )
    errors = (found - truth)[:, :, 1]
    assert harness.spread_skill(errors) == pytest.approx(1, abs=0.15)
    assert 0.8 < harness.spread_skill(errors.mean((2, 3))) < 1.35  # noise in cells alone gives 0.23


def test_means_that_are_conserved_have_no_spread_to_score(rng):
    fields = rng.standard_normal((5, 40, 1, 32, 32))
    fields = (280 + fields - fields.mean((-2, -1), keepdims=True)).astype(np.float32)
    np.save("truth.npy", fields[0])
    scores = scoring.score_channel(
        fields[1:], common.Fields("truth", "truth.npy", 2), 0, False, 0, 4
    )
    assert np.isnan(scores["domain_spread_skill"])
    assert scores["block_spread_skill"][0] == pytest.approx(1, abs=0.05)
