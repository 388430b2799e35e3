"""What a GPU would need, as far as a CPU can tell."""

import importlib
import os

import numpy as np
import pytest
import torch
from cases import CASES
from launch import ENVIRONMENT, call, copy_of
from second_device import DEVICE, SecondDevice

import common


@pytest.fixture
def device(monkeypatch):
    """A mode holds only in its own thread, so batches are read in the loop's."""
    for module in CASES:
        monkeypatch.setattr(f"{module}.claim_device", lambda _: DEVICE)
    with SecondDevice() as mode:
        mode.steps = {}

        def read_inline(read, steps, _):
            for step in steps:
                mode.waits.clear()
                yield read(step), 0.0
                mode.steps[step] = mode.waits.copy()

        monkeypatch.setattr(common, "prefetch", read_inline)
        yield mode


def test_a_script_keeps_its_devices_apart_and_waits_once_in_a_step(case, device):
    case.train(steps=4, max_minutes=1e-9)
    case.train(steps=4, micro_batch=3)
    assert device.steps[2] == ["tolist"]

    np.save("x.npy", np.load(case.predicting["input"])[:1])
    changes = {"input": "x.npy", "tile": 8, "members": 2}
    call(case.module, "predict", **case.predicting | changes, output="y.npy")
    script = importlib.import_module(case.module)
    keys = CASES[case.module][2] | {"tile": 8, "members": 2}
    x = torch.tensor(np.load("x.npy"), device=DEVICE)
    y = script.generate(script.load(case.run_dir, DEVICE), x, **keys)
    assert y.device == DEVICE
    np.testing.assert_allclose(y.cpu().numpy(), np.load("y.npy"), atol=1e-4)


def test_guided_and_unconditional_sampling_keep_their_devices_apart(device, rng):
    np.save("x.npy", rng.random((6, 1, 4, 4)))
    tiny = {"train_data": "x.npy", "widths": [4], "steps": 1, "transform": "log"}
    call("train_score", **tiny, markov_order=1, static_channels=2)
    np.save("coarse.npy", rng.random((3, 1, 2, 2)))
    guided = {"input": "coarse.npy", "factor": 2, "time_factor": 2, "sample_steps": 2}
    call("train_score", "predict", **guided, micro_batch=2)
    call("train_consistency", **tiny)
    call("train_consistency", "predict", length=5)
    for name in ("score", "consistency"):
        assert np.load(f"runs/{name}/prediction.npy").shape == (5, 1, 4, 4)


def test_a_planted_mix_up_is_caught(solo, device):
    mix_up = ("torch.arange(1, 9, device=x.device)", "torch.arange(1, 9)")
    copy_of(solo.script, "mixed", mix_up).claim_device = lambda _: DEVICE
    with pytest.raises(RuntimeError, match="mixes tensors"):
        call("mixed", **solo.settings)


@pytest.mark.parametrize(
    "cause",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "The NVIDIA driver on your system is too old (found version 12040).",
    ],
)
def test_a_gpu_that_this_torch_cannot_use_names_the_wheel(solo, monkeypatch, cause):
    def fail(_):
        raise RuntimeError(f"{cause}\nand pages of advice")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    error = solo.train(device="auto", status=2).err
    assert cause in error and "+cu126" in error and error.count("\n") == 1 and not os.listdir()


def test_too_few_cpus_and_unused_gpus_are_pointed_out(solo, monkeypatch):
    assert "CPUs" not in solo.train(steps=1).out
    for key, value in {"SLURM_CPUS_ON_NODE": 1, "LOCAL_WORLD_SIZE": 4, "SLURM_JOB_GPUS": 0}.items():
        monkeypatch.setitem(ENVIRONMENT, key, str(value))
    printed = solo.train(steps=2, device="auto").out
    assert "--cpus-per-task=4" in printed and "this job has GPUs" in printed
