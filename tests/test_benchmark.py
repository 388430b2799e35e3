"""That the benchmarks measure what they say. No test here looks at a time."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import ensembles, harness, peers, scaling, sensors, speed


@pytest.mark.parametrize("name", speed.PUBLISHED)
def test_a_published_size_builds_and_has_a_gradient_for_every_weight(name, monkeypatch):
    """On the meta device, which computes shapes alone."""
    channels, _, side, _ = speed.PUBLISHED[name]
    script, cfg = harness.on_random_data(Path(), name, channels, side, 13 if "rea" in name else 1)
    cfg.crop = None
    cfg.sigma_max = 80
    examples = script.load_data(cfg, torch.device("meta"), {}, {})[0]
    networks, losses = speed.plain_networks(script, examples)
    together = torch.nn.ModuleList(networks).to("meta")
    monkeypatch.setattr(script, "generators", lambda *_: [None])  # the meta device has none
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    sum(losses(examples.batch(0, [0])).values()).sum().backward()
    weights = [weight for weight in together.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in weights)
    megabytes = {"score_quijote": 39, "score_cosmo_rea": 235, "consistency_era5": 52}
    megabytes |= {"fields_nbody": 3.8, "gan_geostationary": 24}
    assert sum(w.nbytes for w in weights) / 1e6 == pytest.approx(megabytes[name], rel=0.1)


@pytest.mark.parametrize("name", harness.DEMOS)
def test_the_plain_loop_trains_the_same_weights_channels_first(name, monkeypatch):
    monkeypatch.setattr(speed, "TURN", 0)
    monkeypatch.setattr(speed, "MATRIX", {"cpu": 8})
    script, cfg = harness.on_random_data(
        Path(), name, harness.DEMOS[name][0], 12, widths=[8], optimizer="AdamW"
    )
    layouts, convolve = set(), getattr(torch.nn.functional, conv := f"conv{cfg.ndim}d")

    def watched(x, *args, **options):
        if min(x.shape[1:]) > 1:
            layouts.add(x.is_contiguous())
        return convolve(x, *args, **options)

    monkeypatch.setattr(torch.nn.functional, conv, watched)
    sizes, step = set(), torch.optim.AdamW.step

    def counted(optimizer):
        weights = [w for group in optimizer.param_groups for w in group["params"]]
        sizes.add(
            (optimizer.defaults["fused"], sum(w.grad.nbytes for w in weights if w.requires_grad))
        )
        return step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", counted)
    figures = speed.race(script, cfg, 1)
    assert sizes == {(fused, figures["gradient_bytes"]) for fused in (None, True)}
    assert layouts == {False, True}
    assert {"samples_per_second", "speedup", "matmul_share"} <= set(figures)


@pytest.mark.slow
def test_scaling_sets_one_run_of_two_ranks_beside_two_of_one(capfd):
    small = {"widths": [8], "batch_size": 3, "device": "cpu", "precision": "fp32"}
    cfg = harness.on_random_data(Path(), "consistency", 1, 8, **small)[1]
    scaling.scaling("consistency", cfg, steps=1, rounds=1)
    assert sorted(re.findall(r"(\d) ranks on cpu", capfd.readouterr().err)) == ["1", "1", "2"]


class StandInPeer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_out = torch.nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x, _):
        return self.conv_out(x)


@pytest.mark.parametrize("of_a_peer", [False, True])
def test_a_timed_run_ends_by_the_clock_and_learns(monkeypatch, rng, of_a_peer):
    """On a clock of the test's own, which runs out rather than let the run go on for ever."""
    monkeypatch.setattr(peers, "now", iter(range(99)).__next__)
    np.save("x.npy", (rng.random((96, 1, 1, 1)) > 0.5) + np.zeros((4, 4)))
    tiny = {"train_data": "x.npy", "valid_data": "x.npy", "widths": [4]}
    _, cfg = harness.experiment("score_mrms", **harness.ENDLESS | tiny)
    unet = StandInPeer if of_a_peer else None
    short, long = (peers.final_error(cfg, unet, 0.01, seconds) for seconds in (2, 30))
    assert long < short


@pytest.mark.slow
def test_the_gpu_benchmark_goes_through_every_case_on_a_cpu(monkeypatch):
    monkeypatch.setattr(speed, "TURN", 0)
    monkeypatch.setattr(speed, "MATRIX", {"cpu": 8})
    figures = speed.gpu(Path(), "cpu")
    assert len(figures) == 20
    for title, each in figures.items():
        assert each["prediction_is_finite"] and each["resumed_to_step"] == 12
        assert ("bfloat16" in each["precision"]) == ("bf16" in title)


def test_straddling_blocks_share_a_quarter_with_each_of_four_coarse_ones(rng):
    y = rng.standard_normal((2, 3, 1, 4, 5))
    expected = (y[..., 1:, 1:] + y[..., 1:, :-1] + y[..., :-1, 1:] + y[..., :-1, :-1]) / 4
    np.testing.assert_allclose(ensembles.straddling_means(np.kron(y, np.ones((4, 4))), 4), expected)


def test_the_isotropic_filter_finds_a_linear_relation(rng):
    x, new = rng.standard_normal((2, 4, 2, 8, 8, 8))
    found = harness.isotropic_filter(x, 2 * x[:, 0] - x[:, 1], new)
    np.testing.assert_allclose(found, 2 * new[:, 0] - new[:, 1], atol=1e-9)


def test_runs_of_an_experiment_leave_out_those_of_another():
    Path("config.json").write_text(json.dumps({"a": {}, "a_hourly": {}}))
    for name in ("a", "a_1", "a_hourly", "a_hourly_1", "ab"):
        Path("runs", name).mkdir(parents=True)
        Path("runs", name, "checkpoint.pt").touch()
    assert [run.name for run in harness.runs_of("a")] == ["a", "a_1"]


def test_the_simulated_instrument_is_the_same_for_any_scenes():
    flat = np.full((4, 40, 16, 16), 260.0)
    a, b = (sensors.disagreeing(flat, 1, seed) - 260 for seed in (0, 1))
    np.testing.assert_allclose(a.mean((0, 2, 3)), b.mean((0, 2, 3)), atol=0.04)
    assert a.mean((0, 2, 3)).std() == pytest.approx(0.5, rel=0.3)
    assert 0.04 < a.std((0, 2, 3)).min() < a.std((0, 2, 3)).max() < 0.21
