"""A prior fills the gaps of a scene, and meets noisy rain gauges."""

import numpy as np
import pytest
import torch
from launch import call
from samples import smooth
from scipy import ndimage

import common
import train_score
from benchmarks import harness

TINY = {"widths": [8], "steps": 2, "run_dir": "run", "train_data": "x.npy"}


def test_the_trend_follows_a_plane_and_is_as_wide_as_its_errors_in_gaps(rng):
    rows, columns = np.indices((64, 64))
    hidden = (rows % 32 >= 20) & (columns >= 8) & (columns < 56)
    stream = torch.Generator().manual_seed(0)
    errors = []
    for field in ndimage.gaussian_filter(rng.normal(size=(4, 64, 64)), (0, 2, 1)):
        x = field / field.std() + 0.3 * rows - 0.2 * columns
        trend = train_score.Trend(torch.tensor(np.where(hidden, np.nan, x)), 0, (False, False))
        members = np.stack([trend.draw(stream).numpy() for _ in range(3)])
        assert (members - x)[:, ~hidden].std() < 0.05
        errors.append((members - x)[:, hidden])
    errors = np.concatenate(errors, axis=1)
    assert abs(errors.mean()) < 0.2
    assert harness.spread_skill(errors) == pytest.approx(1, abs=0.2)


def test_the_fitted_covariance_and_kriging_are_those_of_a_known_field(rng):
    side = 96
    lags = np.stack(np.meshgrid(*[np.fft.fftfreq(side, 1 / side)] * 2, indexing="ij"))
    true = np.exp(-np.hypot(lags[0], lags[1] / 4) / 2)
    x = np.fft.ifft2(np.fft.fft2(rng.normal(size=true.shape)) * np.fft.fft2(true) ** 0.5).real
    x[rng.random(x.shape) < 0.8] = np.nan
    trend = train_score.Trend(torch.tensor(x), 8, (True, True))
    fitted = np.fft.irfft2(trend.power.numpy())
    np.testing.assert_allclose(fitted[:3, :9:4], true[:3, :9:4], atol=0.15)

    rows, columns = np.nonzero(~np.isnan(x))
    matrix = fitted[rows[:, None] - rows, columns[:, None] - columns]
    exact = np.linalg.solve(matrix, x[rows, columns] - np.nanmean(x))
    found = trend.kriging_weights(trend.anomaly).numpy()[rows, columns]
    assert (found - exact).std() < 0.03 * exact.std()


@pytest.mark.parametrize("scene", [np.ones((6, 6)), np.pad([[2.0]], 2, constant_values=np.nan)])
def test_a_scene_with_no_variation_has_its_value_for_a_trend(scene):
    trend = train_score.Trend(torch.tensor(scene), 8, (False, False))
    np.testing.assert_allclose(trend.draw(torch.Generator()), np.nanmax(scene), atol=1e-4)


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
