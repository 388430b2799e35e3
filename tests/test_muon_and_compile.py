"""Muon, and torch.compile."""

import functools
import importlib
import itertools
import re
import shutil

import pytest
import torch
from launch import (
    checkpoint,
)
from torch._dynamo.utils import counters
from torch_ema import ExponentialMovingAverage

import train_score


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (12, 5)])
def test_muon_steps_as_torchs_does_on_a_matrix_and_as_adamw_elsewhere(shape):
    names = ("net.block.weight", "net.other.weight", "net.stem.weight")
    ours = {name: torch.randn(shape, requires_grad=True) for name in names}
    start = {name: weight.detach().flatten(1).clone() for name, weight in ours.items()}
    theirs = {name: weight.clone().requires_grad_() for name, weight in start.items()}
    *kernels, stem = theirs.values()
    options = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        train_score.Muon(ours.values(), betas=(0.9, 0.99), **options),
        torch.optim.Muon(kernels, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([stem], betas=(0.9, 0.99), **options),
    ]
    optimizers[0].hidden = list(ours.values())[:2]
    for _ in range(3):
        for name in names:
            ours[name].grad = torch.randn(shape)
            theirs[name].grad = ours[name].grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for name in names:  # torch's iterates in bf16
        error = (ours[name].flatten(1) - theirs[name]).norm()
        assert error < 0.03 * (theirs[name] - start[name]).norm()


def test_muon_takes_the_inner_kernels_and_a_run_keeps_its_optimizer(case):
    state = checkpoint(case.run_dir)
    moments = zip(state["ema"], map(state["optimizer"].get, itertools.count()), strict=False)
    by_muon = [name for name, each in moments if each and "exp_avg_sq" not in each]
    assert by_muon and not re.search("stem|head|embed|modulation|bias", " ".join(by_muon))
    shutil.copytree(case.run_dir, "run")
    assert "optimizer is AdamW, but was Muon" in case.train(optimizer="AdamW", status=2).err


@pytest.mark.slow
def test_each_network_compiles_once_and_whole_and_has_the_eager_gradients(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    graphs = []
    script = importlib.import_module(case.module)
    monkeypatch.setattr(script, "compiler_failure", lambda _: "")  # its trial is a graph too
    reduce = script.all_reduce_metrics

    def counted(*arguments):
        graphs.append(counters["stats"]["unique_graphs"])
        return reduce(*arguments)

    # With no memory, AdamW's first moment is the gradient.
    settings = {"precision": "bf16", "steps": 6, "betas": [0, 0.9], "widths": [8, 8, 16]}
    settings |= {"optimizer": "AdamW"}
    settings |= {"adv_start": 0} if case.module == "train_fields" else {}
    case.train(**settings, run_dir="eager")
    monkeypatch.setattr(script, "all_reduce_metrics", counted)
    case.train(**settings, compile=True)
    assert graphs == [1 if case.module == "train_score" else 2] * 6, dict(counters["graph_break"])
    eager, compiled = (
        torch.cat([state["exp_avg"].flatten() for state in checkpoint(name)["optimizer"].values()])
        for name in ("eager", "run")
    )
    # The GAN uses a weight several times in a pass, and eager mode sums those gradients in bf16.
    tolerance = 2e-2 if case.module == "train_gan" else 1e-5
    assert (compiled - eager).norm() < tolerance * eager.norm()


def test_the_weight_average_is_torch_emas(case):
    script = importlib.import_module(case.module)
    weights = [torch.nn.Parameter(torch.randn(3, 2)), torch.nn.Parameter(torch.randn(4), False)]
    ours, theirs = (kind(weights, 0.6) for kind in (script.WeightAverage, ExponentialMovingAverage))
    for _ in range(20):
        for weight in weights:
            weight.data.normal_()
        ours.update()
        theirs.update()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
