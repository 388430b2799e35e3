"""The fitted first guess, the weight of the network beside it, and channels that vary together."""

import numpy as np
import pytest
import torch
from launch import call
from samples import blocks, smooth

import common
import train_fields
import train_score
from tools.metrics.channels import score_differences


@pytest.mark.parametrize("script", [train_fields, train_score])
def test_each_target_is_a_ridge_on_the_rows_that_it_has(script, rng, monkeypatch):
    monkeypatch.setattr(script, "RIDGES", (0.3,))
    design = rng.normal(size=(40, 3))
    y = design @ rng.normal(size=(3, 2)) + 0.1 * rng.normal(size=(40, 2))
    y[::3, 1] = np.nan
    folds = np.arange(40) // 8
    weights = script.fit_ridge(*map(torch.tensor, (design, y, folds)))
    for fold, target in np.ndindex(6, 2):
        rows = (folds != fold) & ~np.isnan(y[:, target])
        penalized = np.vstack([design[rows], np.sqrt(0.3 * rows.sum()) * np.eye(3)])
        wanted, *_ = np.linalg.lstsq(penalized, np.r_[y[rows, target], 0, 0, 0])
        np.testing.assert_allclose(weights[fold, :, target], wanted, atol=1e-5)


def test_a_barely_trained_model_has_the_filters_skill_in_tiles_and_in_a_warmer_climate(rng):
    """Each cell's detail is its own multiple of the coarse field's slope."""
    coarse = rng.normal(size=(140, 1, 4, 4))
    pattern = rng.normal(size=(16, 16))
    pattern -= np.kron(blocks(pattern), np.ones((4, 4)))
    slope = np.diff(coarse, append=coarse[..., -1:])
    detail = (np.kron(slope, np.ones((4, 4))) + 1) * pattern
    x = np.kron(coarse, np.ones((4, 4))) + detail
    np.save("x.npy", x[:120])
    call("train_fields", train_data="x.npy", factor=4, widths=[8], steps=3, run_dir="run")
    model = train_fields.load("run")
    for warming in (0, 5):
        y = train_fields.generate(model, coarse[120:] + warming)
        assert (y - x[120:] - warming).std() < 0.1 * detail.std()
    np.testing.assert_allclose(train_fields.generate(model, coarse[120:] + 5, tile=4), y, atol=1e-4)


def test_the_network_gets_the_weight_and_the_spread_that_held_out_errors_show():
    signal, error, *noises = torch.randn(4, 1, 10**5, dtype=torch.float64)
    wanted = (0.4 * signal + 0.6 * error).expand(2, 1, -1)
    found = train_fields.weigh_network(wanted, signal.expand(2, 1, -1), 0.3 * torch.stack(noises))
    assert [each.item() for each in found] == pytest.approx([0.4, 2], rel=0.03)


def test_the_score_across_channels_shows_independent_noise(rng):
    def bands(own):
        return np.sqrt(1 - own**2) * rng.normal(size=(8, 1, 32, 32)) + own * rng.normal(size=shape)

    shape = (8, 2, 32, 32)
    truth = common.Fields("truth", bands(0.1), 2)
    for own in (0.1, 0.7):
        first, _ = score_differences(bands(own)[None], truth)
        assert first == {"partner": 1, "difference_roughness": pytest.approx(own / 0.1, rel=0.05)}


@pytest.mark.slow
def test_the_bands_of_a_member_share_their_detail(rng):
    x = smooth(rng, 128) + 0.1 * smooth(rng, 256).reshape(128, 2, 16, 16)
    np.save("x.npy", x)
    call("train_fields", train_data="x.npy", factor=4, steps=200, run_dir="run")
    y = train_fields.generate(train_fields.load("run"), blocks(x))
    detail = y - np.kron(blocks(y), np.ones((4, 4)))
    assert np.corrcoef(detail.swapaxes(0, 1).reshape(2, -1))[0, 1] > 0.9


@pytest.mark.slow
def test_showers_keep_their_dry_cells(rng):
    x = 3 * (np.exp(0.7 * smooth(rng, 128) + 0.7 * rng.normal(size=(128, 1, 16, 16))) - 1.5).clip(0)
    np.save("x.npy", x)
    call("train_fields", train_data="x.npy", factor=4, steps=200, widths=[32], run_dir="run")
    y = train_fields.generate(train_fields.load("run"), blocks(x))
    assert (y == 0).mean() == pytest.approx((x == 0).mean(), rel=0.12)
