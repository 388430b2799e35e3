"""Muon, torch.compile, and what else is there for speed."""

import functools
import importlib
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import assert_same_losses, assert_same_run, call, checkpoint, intercept
from torch._dynamo.utils import counters

import common
import train_score


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (12, 5)])
def test_muon_steps_as_torchs_does_on_a_matrix_and_as_adamw_elsewhere(case, shape):
    names = ("net.block.weight", "net.other.weight", "net.stem.weight")
    ours = {name: torch.randn(shape, requires_grad=True) for name in names}
    start = {name: weight.detach().flatten(1).clone() for name, weight in ours.items()}
    theirs = {name: weight.clone().requires_grad_() for name, weight in start.items()}
    *kernels, stem = theirs.values()
    options = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        importlib.import_module(case.module).Muon(ours.items(), betas=(0.9, 0.99), **options),
        torch.optim.Muon(kernels, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([stem], betas=(0.9, 0.99), **options),
    ]
    for _ in range(3):
        for name in names:
            ours[name].grad = torch.randn(shape)
            theirs[name].grad = ours[name].grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for name in names:  # torch's iterates in bf16
        error = (ours[name].flatten(1) - theirs[name]).norm()
        assert error < 0.03 * (theirs[name] - start[name]).norm()


def test_muon_resumes_exactly_on_any_micro_batch_and_keeps_to_itself(case):
    short = {"optimizer": "Muon", "steps": 4}
    case.train(**short, run_dir="unbroken")
    case.train(**short, max_minutes=1e-9)
    assert "optimizer is AdamW, but was Muon" in case.train(optimizer="AdamW", status=2).err
    case.train(**short)
    assert_same_run("unbroken", "run")
    case.train(**short, micro_batch=2, run_dir="pieces")
    assert_same_losses("unbroken", "pieces")
    kinds = {"exp_avg_sq" in state for state in checkpoint("run")["optimizer"].values()}
    assert kinds == {False, True}


@pytest.mark.slow
def test_each_network_compiles_once_and_whole_and_has_the_eager_gradients(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    graphs = []
    finish_step = common.Run.finish_step

    def counted(run, scores):
        graphs.append(counters["stats"]["unique_graphs"])
        finish_step(run, scores)

    # With no memory, AdamW's first moment is the gradient.
    settings = {"precision": "bf16", "steps": 6, "betas": [0, 0.9], "widths": [8, 8, 16]}
    settings |= {"optimizer": "AdamW"}
    settings |= {"adv_start": 0} if case.module == "train_fields" else {}
    case.train(**settings, run_dir="eager")
    monkeypatch.setattr(common.Run, "finish_step", counted)
    case.train(**settings, compile=True)
    assert graphs == [1 if case.module == "train_score" else 2] * 6, dict(counters["graph_break"])
    eager, compiled = (
        torch.cat([state["exp_avg"].flatten() for state in checkpoint(name)["optimizer"].values()])
        for name in ("eager", "run")
    )
    # The GAN uses a weight several times in a pass, and eager mode sums those gradients in bf16.
    tolerance = 1e-2 if case.module == "train_gan" else 1e-5
    assert (compiled - eager).norm() < tolerance * eager.norm()


def test_the_wait_for_data_is_logged_as_a_share_of_the_time(solo, monkeypatch):
    """On a clock of the test's own, which gives each step 3 s of waiting and 1 s of work."""
    clock = [0.0]
    prefetch = common.prefetch

    def slow(*args):
        for batches in prefetch(*args):
            clock[0] += 3
            yield batches

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(common, "prefetch", slow)
    intercept(solo, monkeypatch, range(9), lambda loss: clock.append(clock.pop() + 1) or loss)
    solo.train(steps=4)
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [line["data_wait_share"] for line in lines] == [0.75, 0.75]


def test_independent_rows_are_guided_independently(rng):
    np.save("x.npy", np.exp(rng.standard_normal((6, 1, 8, 8))))
    call("train_score", train_data="x.npy", transform="log", widths=[8], steps=5, warmup=0, lr=0.02)
    model = train_score.load("runs/score")
    y = np.exp(rng.standard_normal((2, 1, 4, 4)))
    keys = {"factor": 2, "sample_steps": 4, "solver_steps": 2, "common_noise": True}
    first = train_score.generate(model, y, **keys)
    y[1] *= 3
    second = train_score.generate(model, y, **keys)
    np.testing.assert_allclose(second[0], first[0], rtol=1e-4)
    assert second[1].mean() > 2 * first[1].mean()
