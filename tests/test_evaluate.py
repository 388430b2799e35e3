import json
from pathlib import Path

import numpy as np
import pytest
import scoringrules
from launch import call
from matplotlib.image import imread
from scipy.stats import wasserstein_distance
from skimage.metrics import structural_similarity

from tools.metrics.scoring import rank_counts, sliced_wasserstein
from tools.metrics.spectra import shells, spectra


def score(pred, truth, *flags):
    np.save("pred.npy", pred)
    np.save("truth.npy", truth)
    call("evaluate", "--truth", "truth.npy", "--pred", "pred.npy", "--json", "s.json", *flags)
    return json.loads(Path("s.json").read_text(), parse_constant=pytest.fail)["channels"]


def test_pointwise_scores_match_scoringrules_and_leave_out_nan(rng):
    pred, truth = rng.gamma(2, size=(5, 3, 2, 9, 11)), rng.gamma(2, size=(3, 2, 9, 11))
    truth[:, :, :2] = truth[1] = pred[2, 0, :, 5, 5] = np.nan
    for channel, scores in enumerate(score(pred, truth, "--skip-missing")):
        known = ~np.isnan(pred[:, :, channel].sum(0) + truth[:, channel])
        x, y = pred[:, :, channel][:, known], truth[:, channel][known]
        crps = scoringrules.crps_ensemble(y, x.T, estimator="fair")
        assert scores["crps"] == pytest.approx(crps.mean())
        assert scores["mae"] == pytest.approx(np.abs(x.mean(0) - y).mean())
        assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((x.mean(0) - y) ** 2)))
        assert scores["quantiles"] == pytest.approx(np.quantile(x, [0.9, 0.99, 0.999]))
        assert scores["true_quantiles"] == pytest.approx(np.quantile(y, [0.9, 0.99, 0.999]))
        assert np.isfinite(np.hstack(list(scores.values())).astype(float)).all()


def test_a_calibrated_gaussian_ensemble_has_its_closed_form_scores(rng):
    signal = rng.standard_normal((8, 1, 32, 32, 32))
    fields = signal + 2 * rng.standard_normal((4, *signal.shape))
    (scores,) = score(fields[1:], fields[0], "--periodic")
    assert scores["crps"] == pytest.approx(2 / np.sqrt(np.pi), rel=0.01)
    assert scores["spread_skill"] == pytest.approx(1, rel=0.01)
    assert scores["rank_histogram"] == pytest.approx([0.25] * 4, rel=0.02)
    assert scores["power"][8:] == pytest.approx([5] * 8, rel=0.05)
    assert scores["correlation"][8:] == pytest.approx([1 / 5] * 8, abs=0.03)


@pytest.mark.parametrize("flags", [[], ["--periodic"]])
def test_a_scaled_copy_has_exact_spectral_ratios(rng, flags):
    truth = rng.standard_normal((2, 1, 15, 24))
    (scores,) = score(300 - 2 * truth, truth, *flags)
    assert scores["transfer"] == pytest.approx([2] * 7)
    assert scores["correlation"] == pytest.approx([-1] * 7)
    assert scores["melr"] == pytest.approx(np.log(4))
    assert scores["crps"] == pytest.approx(scores["mae"]) and scores["spread_skill"] is None


def test_a_wave_lands_in_the_same_shell_along_either_side_of_a_rectangle():
    y, x = np.mgrid[:16, :32]
    for wave in (np.cos(2 * np.pi * y / 4), np.cos(2 * np.pi * x / 4)):
        power = spectra(wave[None], wave, periodic=True)[0]
        (shell,) = np.flatnonzero(power > 1e-20)
        assert shells((16, 32))[1][shell] == pytest.approx(0.25, rel=0.02)


def test_the_taper_keeps_edges_out_of_the_small_scales():
    ramp = np.mgrid[:64, :64][0].astype(float)
    tapered, raw = (spectra(ramp[None], ramp, wrap)[0, -1] for wrap in (False, True))
    assert tapered < 1e-4 * raw


def test_ties_share_their_ranks():
    counts = rank_counts(np.array([[0.0, 1], [0, 2], [5, 3]]), np.array([0.0, 9]))
    assert counts == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1])


@pytest.mark.parametrize("grid", [(20, 17), (9, 10, 11)])
def test_ssim_matches_scikit_image(rng, grid):
    truth = rng.standard_normal(grid).cumsum(0)
    pred = truth + rng.standard_normal(grid)
    expected = structural_similarity(pred, truth, data_range=np.ptp(truth))
    assert score(pred[None, None], truth[None, None])[0]["ssim"] == pytest.approx(expected)


def test_sliced_wasserstein(rng):
    a, b = rng.gamma(2, size=(2, 500, 1))
    assert sliced_wasserstein(a, b) == pytest.approx(wasserstein_distance(a[:, 0], b[:, 0]))
    # A shift by 1 moves a patch of 16 cells by 4, and a random direction takes 0.2026 of that.
    truth = rng.standard_normal((2, 1, 16, 16))
    assert score(truth + 1, truth)[0]["sliced_wasserstein"] == pytest.approx(0.81, rel=0.15)


def test_a_mismatch_is_named(rng):
    np.save("a.npy", rng.random((3, 1, 8, 8)))
    np.save("b.npy", rng.random((2, 4, 1, 8, 8)))
    error = call("evaluate", "--truth", "a.npy", "--pred", "b.npy", status=2).err
    assert "(2, 4, 1, 8, 8)" in error and "(3, 1, 8, 8)" in error


def test_from_a_run_to_a_picture_and_a_baseline(rng):
    t, y, x = np.mgrid[:9, :8, :13]
    linear = (t + 2 * y - x)[:, None].astype(float)
    np.save("linear.npy", linear)
    data = {"train_data": "linear.npy", "valid_data": "linear.npy", "markov_order": 1}
    settings = data | {"run_dir": "run", "factor": 2, "time_factor": 3, "widths": [4], "steps": 2}
    call("train_score", **settings)
    call("holdout", "run")
    truth = np.load("run/truth.npy")
    np.testing.assert_array_equal(truth, linear[:7, :, :, :12])
    np.testing.assert_array_equal(np.load("run/input.npy"), truth[::3, :, ::2, ::2] + 0.5)
    inner = np.s_[..., 1:-1, 1:-1]
    baseline = np.load("run/interpolation.npy")
    np.testing.assert_allclose(baseline[inner], truth[inner], atol=1e-5)
    assert abs(baseline - truth).max() == pytest.approx(1.5)  # the edges are held, not wrapped

    call("train_score", "predict", **settings, input="run/input.npy", members=2, sample_steps=3)
    files = "--truth run/truth.npy --pred run/prediction.npy --input run/input.npy --run run"
    assert "fair CRPS" in call("evaluate", *files.split(), "--plot", "report.png").out
    assert imread("report.png")[..., :3].std() > 0.1


def test_wet_fraction_and_pooled_correlation(rng):
    truth = rng.exponential(size=(6, 1, 9, 12))
    pred = truth + rng.standard_normal((3, *truth.shape))
    (scores,) = score(pred, truth, "--wet", 1, "--pool", 3)
    assert scores["wet_fraction"] == pytest.approx((pred > 1).mean())
    assert scores["true_wet_fraction"] == pytest.approx((truth > 1).mean())
    a, b = (x.reshape(3, 6, 3, 3, 4, 3).mean((3, 5)) for x in np.broadcast_arrays(pred, truth))
    assert scores["pooled_correlation"] == pytest.approx(np.corrcoef(a.flat, b.flat)[0, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_channels_score_the_same_in_threads(rng, monkeypatch):
    pred, truth = rng.random((3, 4, 3, 8, 8)), rng.random((4, 3, 8, 8))
    pred[:, :, 1] = truth[:, 1] = 0  # whose ratios are 0 / 0
    flags = ("--threshold", "0.2", "0.5", "0.8")
    alone = score(pred, truth, *flags)
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    assert score(pred, truth, *flags) == alone
    assert [channel["threshold"] for channel in alone] == [0.2, 0.5, 0.8]
