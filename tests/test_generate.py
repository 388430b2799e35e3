"""`load` and `generate`, and the scripts' other functions, called from Python."""

import dataclasses
import importlib
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases import CASES
from launch import (
    ENVIRONMENT,
    ROOT,
    assert_same_run,
    call,
    checkpoint,
)

import common
import train_fields
import train_score
from common import InputError

TINY = {"widths": [8, 8], "steps": 3, "batch_size": 2, "warmup": 0, "lr": 0.03, "run_dir": "run"}


@pytest.fixture
def script(case):
    return importlib.import_module(case.module)


@pytest.fixture
def keys(case):
    return CASES[case.module][2]


@pytest.fixture
def x(case):
    x = np.load(case.predicting["input"])[:3]
    x[0, :, 2:4, 3] = np.nan
    return x


@pytest.mark.parametrize("members", [None, 2])
def test_generate_gives_what_predict_writes(case, script, keys, x, members):
    np.save("x.npy", x)
    changes = {"members": members, "seed": 5, "micro_batch": 4}
    call(case.module, "predict", **case.predicting | changes | {"input": "x.npy"}, output="y.npy")
    y = script.generate(script.load(case.run_dir), x, **keys, **changes)
    assert type(y) is np.ndarray and y.dtype == np.float32 and np.isnan(y).any()
    np.testing.assert_array_equal(y, np.load("y.npy"))
    model = script.load(str(case.run_dir / "snapshot_0000012.pt"), device="cpu")
    tensor = script.generate(model, torch.tensor(x), **keys, **changes)
    torch.testing.assert_close(tensor, torch.tensor(y), equal_nan=True)


def test_it_leaves_no_trace(case, script, keys, x, capfd, monkeypatch):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.is_grad_enabled(),
            (torch.tensor(1e-40) * 2).item(),  # 0 once denormals are flushed
            signal.getsignal(signal.SIGINT),
            dist.is_initialized(),
            os.listdir(),
            x.tobytes(),
        )

    monkeypatch.setattr("common.PAUSE", 1e-9)
    before = state()
    script.generate(script.load(case.run_dir), x, **keys, members=2)
    assert state() == before and capfd.readouterr() == ("", "")
    common.say("heard again")
    assert capfd.readouterr().out == "heard again\n"


def test_bad_input_raises(case, script, keys, x):
    model = script.load(case.run_dir)
    bad = [
        (x[:, :1], {}, "has 1 channels"),
        (x[None], {}, "has shape"),
        (x * np.inf, {}, "inf"),
        (x + 1j, {}, "complex"),
        ("x.npy", {}, "must be an array"),
        (x, {"member": 2}, "the nearest is 'members'"),
        (x, {"members": 0}, "a whole number from 1"),
        (x, {"members": 10**15}, "does not fit in memory"),
        (x, {"widths": [3]}, "it defines the model"),
        (x, {"output": "y.npy"}, "takes no output"),
    ]
    for given, changes, message in bad:
        for each in (given, given if isinstance(given, str) else torch.tensor(given)):
            with pytest.raises(InputError, match=message):
                script.generate(model, each, **keys | changes)
    with pytest.raises(InputError, match="no checkpoint at nowhere"):
        script.load("nowhere")
    other = train_fields if script is train_score else train_score
    with pytest.raises(InputError, match=f"written by {case.script}"):
        other.load(case.run_dir)


def test_a_masked_array_and_numpys_numbers_are_understood(solo):
    model = train_score.load(solo.run_dir)
    x = np.load(solo.predicting["input"])[:1]
    masked = np.ma.masked_array(x, x > 1)
    found = train_score.generate(model, masked, sample_steps=np.int64(2))
    expected = train_score.generate(model, np.where(x > 1, np.nan, x), sample_steps=2)
    np.testing.assert_array_equal(found, expected)


def test_settings_from_a_checkpoint_train_and_predict_in_one_process(case, script, keys, x):
    cfg = script.Settings(**checkpoint(case.run_dir)["config"])
    assert (
        script.Settings(**json.loads((case.run_dir / "config.json").read_text())).wraps == cfg.wraps
    )
    cfg = dataclasses.replace(cfg, run_dir="run", input=x)
    try:
        script.train(cfg, script.join_job(cfg, training=True))
        cfg = dataclasses.replace(cfg, **keys)
        script.predict(cfg, script.join_job(cfg, training=False))
    finally:
        dist.destroy_process_group()
    assert_same_run(case.run_dir, "run")
    expected = script.generate(script.load("run"), x, **keys)
    np.testing.assert_array_equal(np.load("run/prediction.npy"), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prior_needs_no_input_and_is_guided_with_gradients_off(rng, mode):
    np.save("x.npy", rng.standard_normal((6, 1, 4, 4)))
    call("train_score", train_data="x.npy", markov_order=1, sample_steps=8, **TINY)
    y = torch.randn(3, 1, 2, 2)
    with mode():
        model = train_score.load("run")
        assert train_score.generate(model, length=5).shape == (5, 1, 4, 4)
        fine = train_score.generate(model, y, factor=2)
    torch.testing.assert_close(torch.nn.functional.avg_pool2d(fine, 2), y, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"periodic": True, "activation_checkpointing": True},
        {"periodic": [False, True], "factor": 2, "tile": 4, "transform": ["log", "none"]},
        {"periodic": True, "input_transform": ["none", "log"], "log_epsilon": 0},
    ],
)
@pytest.mark.slow
def test_fields_are_differentiable_in_every_way(rng, settings):
    x = rng.random((2, 2, 6, 4)) + 0.5
    x[1, :, 2, 2] = np.nan
    x[0, 0, 0, 0] = 0
    factor = settings.get("factor", 1)
    np.save("x.npy", x)
    np.save("y.npy", np.kron(np.exp(np.roll(x, 1, -1)), np.ones((factor, factor))))
    call("train_fields", train_input="x.npy", train_data="y.npy", **TINY, **settings)
    model = train_fields.load("run")
    x = torch.tensor(x, requires_grad=True)
    direction = torch.randn_like(x)
    members = 2 if factor > 1 else 1
    weights = torch.randn(members, 2, 2, 6 * factor, 4 * factor)

    def f(x):
        return (
            train_fields.generate(model, x, members=members, common_noise=True).nan_to_num()
            * weights
        ).sum()

    f(x).backward()
    assert x.grad.isfinite().all()
    slope = (x.grad * direction).sum().item()
    difference = (f(x + 1e-3 * direction) - f(x - 1e-3 * direction)).item() / 2e-3
    assert slope == pytest.approx(difference, rel=0.01, abs=0.01)
    close = {"atol": 1e-4, "rtol": 1e-3}
    given = x.detach()
    torch.testing.assert_close(torch.func.grad(f)(given), x.grad, **close)
    torch.testing.assert_close(torch.func.jacrev(f)(given), x.grad, **close)
    assert torch.func.jvp(f, (given,), (direction,))[1].item() == pytest.approx(slope, rel=1e-3)
    batched = torch.func.vmap(torch.func.grad(f))(torch.stack([given, 2 * given]))
    torch.testing.assert_close(batched[0], x.grad, **close)

    bias = model.vnet.head.bias.requires_grad_()
    f(given).backward()
    with torch.no_grad():
        bias[0] += 1e-3
        above = f(given)
        bias[0] -= 2e-3
        assert bias.grad[0].item() == pytest.approx((above - f(given)).item() / 2e-3, rel=0.02)


def test_wrap_around_works_under_torch_func():
    x = torch.randn(3, 1, 2, 4, 5)

    def gradients(pad):
        return torch.func.vmap(torch.func.grad(lambda x: pad(x).sin().sum()))(x)

    ours = gradients(lambda x: train_fields.WrapAround.apply(x, (True, True), 1))
    torch.testing.assert_close(
        ours, gradients(lambda x: torch.nn.functional.pad(x, [1] * 4, "circular"))
    )


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
@pytest.mark.slow
def test_the_manuals_examples_run_as_written(rng, page):
    """On small boxes whose displacement is a known smoothing of the input."""
    x = rng.standard_normal((4, 3, 8, 8, 8)).astype(np.float32)
    Path("data/demo/cosmo").mkdir(parents=True)
    np.save("data/demo/cosmo/valid_zeldovich.npy", x)
    np.save("data/demo/cosmo/valid_displacement.npy", x + 0.2 * np.roll(x, 1, -1))
    files = {"train_input": "data/demo/cosmo/valid_zeldovich.npy"}
    files |= {"train_data": "data/demo/cosmo/valid_displacement.npy", "run_dir": "runs/fields"}
    call("train_fields", **TINY | files | {"widths": [16], "steps": 80}, ndim=3, periodic=True)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, names)
    assert names["y"].shape[-4:] == (3, 8, 8, 8)
    if page != "README.md":
        error = np.mean((names["initial"].detach().numpy() - x[:1]) ** 2)
        assert error < 0.3 * 0.2**2  # that of taking the displacement for the input


def test_importing_does_nothing():
    command = [sys.executable, "-c", f"import {', '.join(CASES)}"]
    done = subprocess.run(command, env=ENVIRONMENT | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr, os.listdir()) == (0, b"", b"", [])
