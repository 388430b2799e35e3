"""That the benchmarks measure what they say. No test here looks at a time."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import common
import train_score
from benchmarks import gpu, peers, speed


@pytest.mark.parametrize("name", speed.PUBLISHED)
def test_a_published_size_builds_and_has_a_gradient_for_every_weight(name, monkeypatch):
    """On the meta device, which computes shapes alone."""
    channels, _, side, _ = speed.PUBLISHED[name]
    script, cfg = speed.on_random_data(Path(), name, channels, side, 13 if "rea" in name else 1)
    cfg.crop = None
    if name.startswith("gan"):
        examples = script.load_data(cfg, {})[1]
    else:
        examples = script.load_data(cfg, {}, *[{}] * name.startswith("fields"))[0]
    networks, loss = speed.plain_networks(script, cfg, examples)
    together = torch.nn.ModuleList(networks).to("meta")
    for module in (common, script):  # the meta device has no generators of its own
        monkeypatch.setattr(module, "generators", lambda *_: [None], raising=False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    loss(examples.batch(0, [0]), torch.device("meta")).sum().backward()
    weights = [weight for weight in together.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in weights)
    megabytes = {"score_quijote": 39, "score_cosmo_rea": 235, "consistency_era5": 52}
    megabytes |= {"fields_nbody": 3.8, "gan_geostationary": 24}
    assert sum(w.nbytes for w in weights) / 1e6 == pytest.approx(megabytes[name], rel=0.1)


@pytest.mark.parametrize("name", speed.DEMOS)
def test_the_plain_loop_trains_the_same_weights_channels_first(name, monkeypatch):
    monkeypatch.setattr(speed, "TURN", 0)
    monkeypatch.setattr(speed, "MATRIX", {"cpu": 8})
    script, cfg = speed.in_full(Path(), name, speed.DEMOS[name][0], 12, widths=[8])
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
    cfg = speed.on_random_data(Path(), "consistency", 1, 8, **small)[1]
    speed.scaling("consistency", cfg, steps=1, rounds=1)
    assert sorted(re.findall(r"(\d) ranks on cpu", capfd.readouterr().err)) == ["1", "1", "2"]
    configs = [json.loads(path.read_text()) for path in Path().glob("*/config.json")]
    assert sorted(config["batch_size"] for config in configs) == [3, 3, 6]


def test_a_learning_curve_validates_by_the_clock_and_ends(monkeypatch, rng):
    """On a clock of the test's own, which runs out rather than let the run go on for ever."""
    monkeypatch.setattr(peers, "now", iter(range(99)).__next__)
    np.save("x.npy", rng.random((96, 1, 4, 4)))
    tiny = {"train_data": "x.npy", "valid_data": "x.npy", "widths": [4]}
    monkeypatch.setattr(
        peers, "experiment", lambda name, **keys: speed.experiment(name, **keys | tiny)
    )
    seconds, losses = peers.learning_curve(Path(), "score_mrms", 0.01, 20).T
    assert len(seconds) > 2 and seconds[-2] < 20 <= seconds[-1]
    assert losses[-1] < losses[0]


def test_euler_maruyama_draws_a_known_gaussian():
    def denoise(x, sigma):
        return 3 + (x - 3) * 0.25 / (0.25 + sigma**2)

    x = peers.euler_maruyama(train_score.Settings(), denoise, torch.zeros(20000), 1000)
    assert (x.mean(), x.std()) == pytest.approx((3, 0.5), rel=0.02)


@pytest.mark.slow
def test_the_gpu_benchmark_goes_through_every_case_on_a_cpu(monkeypatch):
    monkeypatch.setattr(speed, "TURN", 0)
    monkeypatch.setattr(speed, "MATRIX", {"cpu": 8})
    figures = gpu.gpu(Path(), "cpu")
    assert len(figures) == 20
    for title, each in figures.items():
        assert each["prediction_is_finite"] and each["resumed_to_step"] == 12
        assert ("bfloat16" in each["precision"]) == ("bf16" in title)
