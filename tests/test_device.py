"""What a GPU would need, as far as a CPU can tell."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from cases import CASES
from launch import call, copy_of, examples_of
from second_device import DEVICE, SecondDevice

import common
from tools import address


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
    case.train(steps=4, crop=None, run_dir="whole")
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


@pytest.mark.parametrize(
    ("script", "keys"),
    [
        ("train_score", {"train_input": "x.npy"}),
        ("train_fields", {"train_input": "x.npy"}),
        ("train_fields", {"factor": 2}),
    ],
)
def test_the_linear_path_waits_once_in_a_step(device, rng, script, keys):
    np.save("x.npy", rng.normal(size=(24, 1, 4, 4)))
    tiny = {"train_data": "x.npy", "widths": [4], "steps": 4, "batch_size": 3}
    call(script, **tiny, **keys, linear_path=True)
    assert device.steps[2] == ["tolist"]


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
    mix_up = ("FREQUENCIES + 1, device=x.device)", "FREQUENCIES + 1)")
    copy_of(solo.script, "mixed", mix_up).claim_device = lambda _: DEVICE
    with pytest.raises(RuntimeError, match="mixes tensors"):
        call("mixed", **solo.settings)


def test_auto_runs_uncompiled_where_compiling_fails(case, monkeypatch, capsys):
    script = importlib.import_module(case.module)

    def fail(_):
        raise RuntimeError("Failed to find C compiler.\nand pages of advice")

    monkeypatch.setattr(torch, "compile", lambda _: fail)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    network = torch.nn.Identity()
    job = script.Job(0, 1, torch.device("cuda"))
    assert script.maybe_compile(script.Settings(), job, network) is network
    assert "running uncompiled" in capsys.readouterr().out
    with pytest.raises(common.InputError, match="C compiler"):
        script.maybe_compile(script.Settings(compile=True), job, network)


@pytest.mark.parametrize("training", [True, False])
def test_nccl_gets_its_device_and_fp32_is_fp32(case, monkeypatch, training):
    script = importlib.import_module(case.module)
    gpu = torch.device("cuda", 1)
    monkeypatch.setattr(script, "claim_device", lambda _: gpu)
    monkeypatch.setattr(script, "dist", dist := mock.create_autospec(torch.distributed))
    dist.is_initialized.return_value = dist.is_torchelastic_launched.return_value = False
    with torch.backends.cudnn.flags(allow_tf32=True, benchmark=True):
        script.join_job(script.Settings(), training)
        cudnn = torch.backends.cudnn
        assert (cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic) == (
            False,
            training,
            not training,
        )
    called = dist.init_process_group.call_args
    assert (called.args[0], called.kwargs["device_id"]) == (
        ("nccl", gpu) if training else ("gloo", None)
    )


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("7:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_cgroup_above_this_one_counts(solo, monkeypatch, line, file):
    Path("groups").write_text(f"{line}\n")
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("1000\n")
    monkeypatch.setattr("common.CGROUPS", Path("groups"))
    monkeypatch.setattr("common.CGROUP_ROOT", ".")
    assert "does not fit in memory" in solo.train(status=2).err


def test_a_network_with_parameters_compiles_to_one_graph(rng):
    script = importlib.import_module("train_fields")
    x = rng.standard_normal((4, 1, 8, 8))
    data = examples_of(
        script, train_data=x, factor=2, widths=[4], train_parameters=rng.random((4, 2))
    )
    model = script.Emulator(data.cfg, data.norms)
    batch = data.batch(0, [0, 1])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    arguments = (batch.x, batch.wraps, batch.context, None)
    torch.testing.assert_close(compiled(*arguments), model(*arguments))


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM is Linux's")
def test_a_node_finds_its_address_and_card():
    assert address.route_to("127.0.0.1") == ("127.0.0.1", "lo")
