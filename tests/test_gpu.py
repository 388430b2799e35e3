"""The scripts under CUDA and NCCL, beside the same on a CPU. Without a GPU, all is skipped."""

import functools
import importlib
import itertools
import signal
import warnings

import numpy as np
import pytest
import torch
from cases import CASES
from launch import (
    ENVIRONMENT,
    call,
    checkpoint,
    metrics,
    run,
    running,
    wait_for_step,
)

import common
import train_score
from tools.conversion.grids import block_means

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

RAIN = {"train_data": "rain.npy", "valid_data": "rain.npy", "transform": "log", "log_epsilon": 0.1}
PAIRS = {"train_data": "x.npy", "train_input": "y.npy", "input": "y.npy"}
BOXES = {"train_data": "box.npy", "ndim": 3, "periodic": True, "vectors": [[0, 1, 2]]}
CONTEXT = {"train_parameters": "numbers.npy", "static": "coordinates", "static_channels": 2}
CONTEXT |= {"parameters": [0.5, 0.5]}
COARSE = {"input": "coarse.npy", "factor": 4, "members": 2}
SENSORS = {
    "a": {"train_data": "x.npy", "valid_data": "x.npy", "bands": ["u", "v"]},
    "b": {"train_data": "y.npy", "valid_data": "y.npy", "bands": ["v", "w"]},
}
TRANSLATION = {"sensors": SENSORS, "source": "a", "target": "b", "input": "x.npy", "members": 2}
# What the four cases of tests/cases.py leave out.
FEATURES = {
    "guided": ("train_score", RAIN | COARSE | {"markov_order": 1, "time_factor": 2, "mixing": 1}),
    "holes": ("train_score", PAIRS | CONTEXT | {"holes": 0.3, "standardize": True, "crop": 8}),
    "posterior in 3D": ("train_score", BOXES | {"train_input": "box.npy", "input": "box.npy"}),
    "recomputed": ("train_score", PAIRS | {"activation_checkpointing": True, "patch": 2}),
    "rain": ("train_consistency", RAIN | COARSE),
    "maps": ("train_consistency", {"train_data": "rain.npy", "crop": 8} | CONTEXT | COARSE),
    "unconditional": ("train_consistency", BOXES | {"length": 2, "crps_weight": 0}),
    "conserved": ("train_fields", RAIN | COARSE | {"conserve": True, "input_noise": 0.1}),
    "numbers": ("train_fields", PAIRS | CONTEXT | {"noise_channels": 1, "noise_numbers": 2}),
    "eulerian": (
        "train_fields",
        BOXES | {"train_input": "box.npy", "input": "box.npy", "eulerian": 2, "mixing": 1},
    ),
    "disagreeing": ("train_gan", TRANSLATION | {"disagreement": 0.05, "jitter": 0.01}),
}


@pytest.fixture(autouse=True)
def on_a_plain_cpu(monkeypatch):
    """In the place of conftest's, which hides the GPU."""
    monkeypatch.delitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES")
    torch.compiler.reset()


@pytest.fixture
def same_noise(monkeypatch):
    """Draw on the CPU, as each kind of device has generators of its own."""
    generators, noise_like = train_score.generators, train_score.noise_like
    stand_ins = {
        "generators": lambda seeds, _: generators(seeds, "cpu"),
        "noise_like": lambda x, streams: noise_like(x.cpu(), streams).to(x.device),
    }
    for module, name in itertools.product(CASES, stand_ins):
        monkeypatch.setattr(f"{module}.{name}", stand_ins[name])


def assert_close_losses(first, second, tolerance):
    assert metrics(first)
    for a, b in zip(metrics(first), metrics(second), strict=True):
        for name in a.keys() & {"loss", "valid_loss"}:
            assert b[name] == pytest.approx(a[name], rel=tolerance), (a, b)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_on_a_gpu_learns_as_on_a_cpu(
    case, same_noise, precision, compiled, monkeypatch
):
    low = functools.partial(torch.GradScaler, init_scale=64)  # so that fp16 skips no step
    monkeypatch.setattr(torch, "GradScaler", low)
    case.train(run_dir="cpu", lr=5e-4)
    there = {"device": "cuda", "precision": precision, "compile": compiled, "lr": 5e-4}
    assert "1 ranks on cuda" in case.train(**there, max_minutes=1e-9).out
    assert "resuming at step 1" in case.train(**there).out
    assert checkpoint("run")["ema_updates"] == 12
    assert_close_losses("cpu", "run", 2e-3 if precision == "fp32" else 2e-2)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_trains_and_predicts_as_on_a_cpu(feature, same_noise, rng):
    x = rng.standard_normal((6, 2, 16, 16)).cumsum(-1)
    rain = np.exp(x[:, :1] / 3)
    files = {"x": x, "y": x + rng.standard_normal(x.shape), "numbers": rng.random((6, 2))}
    files |= {"rain": rain, "coarse": block_means(rain[:3], 4)}
    files |= {"box": rng.standard_normal((4, 3, 8, 8, 8))}
    for name, values in files.items():
        np.save(name, values)
    module, settings = FEATURES[feature]
    settings = settings | {"widths": [8, 8], "batch_size": 3, "augment": True, "compile": False}
    settings |= {"steps": 4, "warmup": 0, "log_every": 1, "precision": "fp32"}
    settings |= {"sample_steps": 4} if module == "train_score" else {}
    for device in ("cpu", "cuda"):
        call(module, **settings, device=device, run_dir=device)
        call(module, "predict", **settings, device=device, run_dir="cpu", output=f"{device}.npy")
    assert_close_losses("cpu", "cuda", 2e-3)
    expected = np.load("cpu.npy")
    np.testing.assert_allclose(np.load("cuda.npy"), expected, atol=2e-3 * expected.std())
    for precision in ("bf16", "fp16"):
        call(module, "predict", **settings | {"precision": precision}, run_dir="cuda")
        assert (np.load("cuda/prediction.npy") - expected).std() < 0.05 * expected.std()


def test_generate_keeps_a_tensor_on_its_gpu(case, same_noise):
    script = importlib.import_module(case.module)
    x = torch.tensor(np.load(case.predicting["input"])[:2])
    keys = CASES[case.module][2] | {"precision": "fp32"}
    y = script.generate(script.load(case.run_dir, "cuda"), x.cuda(), **keys)
    expected = script.generate(script.load(case.run_dir), x, **keys)
    torch.testing.assert_close(y, expected.cuda(), rtol=1e-3, atol=1e-3, equal_nan=True)


def test_a_step_waits_once_for_the_gpu(case, monkeypatch):
    waits = []

    def watched(read, steps, _):
        for step in steps:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn" if step == 2 else "default")
                yield read(step), 0.0
            waits.extend(each for each in caught if "called a synchronizing" in str(each.message))

    monkeypatch.setattr(common, "prefetch", watched)
    case.train(device="cuda", precision="bf16", compile=False, valid_every=9, log_every=9)
    assert len(waits) == 1, [f"{each.filename}:{each.lineno}" for each in waits]


def test_torchrun_stops_at_a_signal_and_a_cpu_goes_on(case):
    settings = case.settings | {"run_dir": "run", "steps": 10**6}
    there = {"device": "auto", "precision": "auto", "compile": False}
    with running(case.script, ranks=1, **settings | there) as process:
        wait_for_step(process, "run", 4)
        process.send_signal(signal.SIGTERM)
        printed = process.communicate(timeout=120)[0]
    assert "1 ranks on cuda" in printed and "Warning" not in printed, printed
    step = checkpoint("run")["step"]
    assert f"stopped at step {step}" in printed
    assert f"resuming at step {step}" in case.train(steps=step + 1).out
    run(case.script, "predict", ranks=1, **case.predicting | {"run_dir": "run"})
    assert np.nanstd(np.load("run/prediction.npy")) > 0
