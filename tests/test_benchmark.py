"""That the benchmarks measure what they say. No test here looks at a time."""

import json
import re
from pathlib import Path

import bench_peers
import bench_speed
import pytest
import torch

import train_score


@pytest.mark.parametrize("name", bench_speed.PUBLISHED)
def test_a_published_size_builds_and_takes_a_step(name):
    channels = bench_speed.PUBLISHED[name][0]
    one = {"steps": 1, "batch_size": 1, "micro_batch": None, "warmup": 0, "precision": "fp32"}
    script, cfg = bench_speed.on_random_data(Path(), name, channels, 16, 13, **one)
    with bench_speed.joined(script, cfg) as job:
        script.train(cfg, job)
    state = torch.load(Path(cfg.run_dir, "checkpoint.pt"), mmap=True)
    assert state["step"] == state["ema_updates"] == 1
    Path(cfg.run_dir, "checkpoint.pt").unlink()  # up to a gigabyte


@pytest.mark.parametrize("name", bench_speed.DEMOS)
def test_the_plain_loop_trains_the_same_weights_channels_first(name, monkeypatch):
    monkeypatch.setattr(bench_speed, "TURN", 0)
    monkeypatch.setattr(bench_speed, "MATRIX", {"cpu": 8})
    script, cfg = bench_speed.on_random_data(
        Path(), name, bench_speed.DEMOS[name][0], 12, widths=[8]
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
    figures = bench_speed.race(script, cfg, 1)
    assert sizes == {(fused, figures["gradient_bytes"]) for fused in (None, True)}
    assert layouts == {False, True}
    assert {"samples_per_second", "speedup", "matmul_share"} <= set(figures)


def test_scaling_sets_one_run_of_two_ranks_beside_two_of_one(capfd):
    small = {"widths": [8], "batch_size": 3, "device": "cpu", "precision": "fp32"}
    cfg = bench_speed.on_random_data(Path(), "consistency", 1, 8, **small)[1]
    bench_speed.scaling("consistency", cfg, steps=1, rounds=1)
    assert sorted(re.findall(r"(\d) ranks on cpu", capfd.readouterr().err)) == ["1", "1", "2"]
    configs = [json.loads(path.read_text()) for path in Path().glob("*/config.json")]
    assert sorted(config["batch_size"] for config in configs) == [3, 3, 6]


def test_euler_maruyama_draws_a_known_gaussian():
    def denoise(x, sigma):
        return 3 + (x - 3) * 0.25 / (0.25 + sigma**2)

    x = bench_peers.euler_maruyama(train_score.Settings(), denoise, torch.zeros(20000), 1000)
    assert (x.mean(), x.std()) == pytest.approx((3, 0.5), rel=0.02)
