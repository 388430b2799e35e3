"""A prior fills the gaps of a scene, and meets noisy rain gauges."""

import numpy as np
import pytest
import torch
from launch import call
from samples import blocks, smooth

import common
import train_score

TINY = {"widths": [8], "steps": 2, "run_dir": "run", "train_data": "x.npy"}


def test_the_trend_follows_a_plane_and_is_as_wide_as_its_errors_in_gaps(rng):
    rows, columns = np.indices((32, 32))
    hidden = (columns >= 8) & (columns < 24)
    stream = torch.Generator().manual_seed(0)
    errors = []
    for field in smooth(rng, 24, 32)[:, 0]:
        x = field + 0.3 * rows - 0.2 * columns
        seen = torch.tensor(np.where(hidden, np.nan, x))
        trend = train_score.Trend(seen, 4, (False, False))
        assert abs(blocks(trend.draw().numpy() - x)[:, 3:5]).mean() < 2
        truth = torch.tensor(blocks(x)).flatten()
        members = trend.mean[:, None] + trend.spread @ torch.randn(64, 8, generator=stream).double()
        errors.append((members - truth[:, None]).view(8, 8, 8)[:, 2:6].flatten(0, 1))
    errors = torch.cat(errors)
    assert errors.var(1).mean() * 9 / 8 / errors.mean(1).square().mean() == pytest.approx(
        1, abs=0.4
    )


def test_one_scene_is_filled_with_no_key(rng):
    truth = np.float32(0.2 * smooth(rng, 1, 32) + np.arange(32))
    x = truth.copy()
    x[..., 12:] = np.nan
    np.save("x.npy", x)
    assert "are filled" in call("train_score", **TINY).out
    call("train_score", "predict", run_dir="run", input="x.npy", members=2, sample_steps=8)
    y = np.load("run/prediction.npy")
    np.testing.assert_allclose(y[..., :12], [x[..., :12]] * 2, atol=1e-5)
    assert abs(y - truth)[..., 12:].mean() < 1.5 and (y[0] != y[1])[..., 12:].all()
    land = train_score.generate(train_score.load("run"), x, fill_gaps=False, sample_steps=2)
    np.testing.assert_array_equal(np.isnan(land), np.isnan(x))


def test_what_ten_samples_lack_is_land_unless_asked(rng):
    x = smooth(rng, 10, 8)
    x[..., :2] = np.nan
    np.save("x.npy", x)
    assert "stay NaN" in call("train_score", **TINY).out
    model = train_score.load("run")
    assert np.isnan(train_score.generate(model, x[:1], sample_steps=2)[..., :2]).all()
    assert np.isfinite(train_score.generate(model, x[:1], sample_steps=2, fill_gaps=True)).all()


def test_rain_gauges_are_met_and_dry_ones_stay_dry(rng):
    np.save("x.npy", 3 * (np.exp(smooth(rng, 32, 8)) - 1.5).clip(0))
    call("train_score", **TINY)
    model = train_score.load("run")
    gauges = np.full((1, 1, 8, 8), np.nan)
    gauges[0, 0, 4, ::2] = [60, 0, -0.9, 5]
    y = train_score.generate(model, gauges, obs_noise=0.3, members=4, sample_steps=8)
    assert abs(y[:, 0, 0, 4, ::6] - [60, 5]).max() < 3 * 0.3
    assert not y[:, 0, 0, 4, 2:5:2].any()
    with pytest.raises(common.InputError, match="-9"):
        train_score.generate(model, gauges * 10, obs_noise=0.3)
