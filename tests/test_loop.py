"""The promises that every script's loop makes. A new script adds one entry to CASES."""

import contextlib
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from launch import (
    ENVIRONMENT,
    ROOT,
    assert_same_run,
    call,
    checkpoint,
    kill,
    metrics,
    run,
    running,
    wait_for_step,
    workers,
)

# For each script: its loss function, its settings for training, and those for `predict`.
# A name that ends in .npy is a file that the `case` fixture writes.
CASES = {
    "train_score": (
        "denoising_loss",
        {"train_input": "train_input.npy", "valid_input": "valid_input.npy", "input_noise": 0.1},
        {"input": "valid_input.npy", "sample_steps": 4, "stochasticity": 0.5},
    ),
    "train_consistency": ("consistency_loss", {}, {"input": "valid_input.npy", "factor": 2}),
}
# Nothing divides evenly: 5 samples in a step, 7 to validate, and odd sides.
COMMON = {
    "train_data": "train.npy",
    "valid_data": "valid.npy",
    "periodic": [False, True],
    "crop": 10,
    "augment": True,
    "widths": [8, 8],
    "batch_size": 5,
    "steps": 12,
    "warmup": 2,
    "log_every": 2,
    "valid_every": 4,
    "checkpoint_every": 5,
    "device": "cpu",
    "precision": "fp32",
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A script, its settings, and one finished run of them."""
    folder, rng = tmp_path_factory.mktemp("loop"), np.random.default_rng(0)
    for split, count in (("train", 11), ("valid", 7)):
        x = rng.standard_normal((count, 2, 11, 13)).cumsum(-1)
        np.save(folder / f"{split}_input.npy", x + rng.standard_normal(x.shape))
        x[::2, :, :4, :6] = np.nan  # samples differ in how many cells count
        np.save(folder / f"{split}.npy", x)

    def located(settings):
        return {k: str(folder / v) if str(v).endswith(".npy") else v for k, v in settings.items()}

    loss, training, predicting = CASES[request.param]
    case = SimpleNamespace(
        module=request.param,
        script=f"{request.param}.py",
        loss=loss,
        settings=located(COMMON | training),
        predicting=located(predicting) | {"run_dir": folder / "run", "precision": "fp32"},
        run_dir=folder / "run",
    )
    case.train = lambda **changes: call(case.module, **case.settings | {"run_dir": "run"} | changes)
    with contextlib.chdir(folder):
        case.printed = case.train(run_dir=case.run_dir, snapshot_every=6).out
    return case


def assert_same_losses(first, second):
    assert len(metrics(first)) == 6
    for a, b in zip(metrics(first), metrics(second), strict=True):
        assert a == pytest.approx(b, rel=1e-4)


def intercept(case, monkeypatch, calls, change):
    """Pass the loss through `change` at some of its calls."""
    module, count = importlib.import_module(case.module), iter(range(1, 10**6))
    compute = getattr(module, case.loss)

    def intercepted(*args, **kwargs):
        loss = compute(*args, **kwargs)
        return change(loss) if next(count) in calls else loss

    monkeypatch.setattr(module, case.loss, intercepted)


def edited_copy(case, addition):
    """The script under another name, with some code run just before `main`."""
    guard = 'if __name__ == "__main__":'
    text = (ROOT / case.script).read_text()
    assert guard in text
    Path("my_idea.py").write_text(text.replace(guard, f"{addition}\n{guard}"))
    shutil.copy(ROOT / "common.py", ".")
    return Path("my_idea.py").resolve()


# 1. The result does not depend on the launch.


def test_micro_batch_and_reader_threads_change_nothing(case):
    case.train(micro_batch=2, workers=3)
    assert_same_losses(case.run_dir, "run")


def test_another_seed_gives_another_run(case):
    case.train(seed=1)
    assert metrics("run")[0]["loss"] != pytest.approx(metrics(case.run_dir)[0]["loss"], rel=1e-3)


def test_ranks_change_nothing_even_across_a_resume(case):
    """1 rank, then 2, then 4."""
    case.train(max_minutes=1e-9)
    run(case.script, ranks=2, **case.settings, run_dir="run", micro_batch=2, max_minutes=1e-9)
    assert checkpoint("run")["step"] == 2
    run(case.script, ranks=4, **case.settings, run_dir="run")
    assert_same_losses(case.run_dir, "run")
    expected = checkpoint(case.run_dir)["ema"]
    torch.testing.assert_close(checkpoint("run")["ema"], expected, rtol=0, atol=1e-4)


def test_predict_does_not_depend_on_the_launch(case):
    call(case.module, "predict", **case.predicting, members=3, output="one.npy")
    run(
        case.script,
        "predict",
        ranks=2,
        **case.predicting,
        members=3,
        micro_batch=2,
        output="two.npy",
    )
    call(case.module, "predict", **case.predicting, output="single.npy")
    one = np.load("one.npy")
    assert one.dtype == np.float32 and len(one) == 3 and np.isfinite(one).all()
    np.testing.assert_allclose(np.load("two.npy"), one, atol=1e-3)
    np.testing.assert_allclose(np.load("single.npy"), one[0], atol=1e-3)
    assert np.abs(one[0] - one[1]).mean() > 0.01
    assert sorted(os.listdir()) == ["one.npy", "single.npy", "two.npy"]


def test_predict_uses_the_averaged_weights_alone(case):
    state = checkpoint(case.run_dir)
    torch.save(state | {"model": {}}, "averaged.pt")
    torch.save(state | {"ema": state["model"]}, "raw.pt")
    for name in ("averaged", "raw"):
        call(
            case.module, "predict", **case.predicting, checkpoint=f"{name}.pt", output=f"{name}.npy"
        )
    call(case.module, "predict", **case.predicting, output="usual.npy", widths=[64])
    np.testing.assert_array_equal(np.load("averaged.npy"), np.load("usual.npy"))
    assert not np.array_equal(np.load("raw.npy"), np.load("usual.npy"))


def test_validation_has_fixed_noise_and_does_not_disturb_training(case):
    case.train(valid_every=1)
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint(case.run_dir)["model"])
    case.train(run_dir="frozen", lr=1e-30)
    scores = [line["valid_loss"] for line in metrics("frozen") if "valid_loss" in line]
    assert scores == pytest.approx([scores[0]] * 3, rel=1e-3)


def test_validation_is_of_the_averaged_weights(case):
    case.train(ema_decay=0)
    averaged, raw = metrics(case.run_dir)[-1], metrics("run")[-1]
    assert raw["loss"] == averaged["loss"] and raw["valid_loss"] != averaged["valid_loss"]


# 2. The same command resumes.


def test_kill_9_on_three_ranks_ends_bit_for_bit(case):
    settings = case.settings | {"ranks": 3, "steps": 30, "log_every": 3}
    run(case.script, **settings, run_dir="unbroken")
    with running(case.script, **settings, run_dir="run") as process:
        wait_for_step(process, "run", 12)
        kill(process)
    assert 10 <= checkpoint("run")["step"] < 30
    assert "resuming" in run(case.script, **settings, run_dir="run")
    assert_same_run("unbroken", "run")


def test_a_kill_in_mid_save_or_mid_line_loses_nothing(case, monkeypatch):
    save = torch.save

    def dying_save(state, file):
        if state["step"] == 10:
            file.write(b"half a checkpoint")
            raise KeyboardInterrupt
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", dying_save)
        case.train()
    gc.collect()  # a real kill would release the lock
    assert checkpoint("run")["step"] == 5 and metrics("run")[-1]["step"] == 10
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 1')
    case.train()
    assert_same_run(case.run_dir, "run")


def test_a_finished_run_says_so_and_goes_on_with_more_steps(case):
    shutil.copytree(case.run_dir, "run")
    assert "is finished" in case.train().out
    assert_same_run(case.run_dir, "run")
    case.train(steps=16, ema_decay=0, betas=[0, 0.5])
    assert [line["step"] for line in metrics("run")] == list(range(2, 17, 2))
    state = checkpoint("run")  # the new decay holds, though torch-ema would restore the old
    torch.testing.assert_close(state["ema"], state["model"])


def test_a_changed_network_or_data_shape_is_refused_by_name(case):
    shutil.copytree(case.run_dir, "run")
    before = Path("run/config.json").read_text()
    assert "widths" in case.train(widths=[8, 16], steps=20, status=2).err
    narrower = {
        key: {"path": path, "channels": [0]}
        for key, path in case.settings.items()
        if key.endswith("_data")
    }
    assert "shape of train_data" in case.train(**narrower, steps=20, status=2).err
    assert Path("run/config.json").read_text() == before
    assert_same_run(case.run_dir, "run")


def test_a_damaged_checkpoint_is_named_and_left_alone(case):
    shutil.copytree(case.run_dir, "run")
    os.truncate("run/checkpoint.pt", 1000)
    assert "run/checkpoint.pt is damaged" in case.train(status=2).err
    assert metrics("run") == metrics(case.run_dir)


# 3. Preemption costs nothing.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_finishes_the_step_and_costs_nothing(case, monkeypatch, number):
    with monkeypatch.context() as patch:
        intercept(case, patch, [3], lambda loss: signal.raise_signal(number) or loss)
        case.train()
    assert checkpoint("run")["step"] == 3
    case.train()
    assert_same_run(case.run_dir, "run")


def test_a_live_run_is_locked_and_a_signal_to_one_rank_stops_all(case):
    settings = case.settings | {"steps": 10**6, "checkpoint_every": 10**6, "log_every": 1}
    with running(case.script, ranks=2, **settings, run_dir="run") as process:
        wait_for_step(process, "run", 2)
        assert "another job is training" in case.train(**settings, status=2).err
        os.kill(workers(process)[-1], signal.SIGUSR1)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "the same command resumes" in output
    assert checkpoint("run")["step"] == metrics("run")[-1]["step"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_stopping_at_max_minutes_after_every_step_changes_no_bit(case, precision):
    case.train(run_dir="unbroken", precision=precision)
    for step in range(1, 13):
        case.train(max_minutes=1e-9, precision=precision)
        assert checkpoint("run")["step"] == step
    assert_same_run("unbroken", "run")
    final = metrics("run")[-1]["valid_loss"]
    assert final == pytest.approx(metrics(case.run_dir)[-1]["valid_loss"], rel=0.1)
    assert (final == metrics(case.run_dir)[-1]["valid_loss"]) == (precision == "fp32")


# 4. A bad step cannot poison a run.


def test_a_bad_gradient_on_one_rank_is_skipped_by_all(case):
    copy = edited_copy(
        case,
        f"""
good_loss, calls = {case.loss}, itertools.count(1)
def {case.loss}(*args, **kwargs):
    bad = next(calls) == 3 and dist.get_rank() == 1
    return good_loss(*args, **kwargs) * (math.nan if bad else 1)
""",
    )
    output = run(copy, ranks=2, **case.settings, run_dir="run", snapshot_every=1)
    assert output.count("skipped") == 1
    before, after, later = (checkpoint("run", f"snapshot_{step:07d}.pt") for step in (2, 3, 4))
    for key in ("model", "ema", "optimizer"):
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(later[key], before[key], rtol=0, atol=0)
    assert np.isfinite(metrics("run")[-1]["valid_loss"])


def test_many_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(case, monkeypatch):
    intercept(case, monkeypatch, range(7, 100), lambda loss: loss * np.nan)
    assert "non-finite" in case.train(steps=50, valid_every=50, status=2).err
    state = checkpoint("run")
    assert state["step"] == 5 and all(weight.isfinite().all() for weight in state["model"].values())


# 5. The run folder.


def test_the_run_folder(case):
    assert sorted(os.listdir(case.run_dir)) == [
        "best.pt",
        "checkpoint.pt",
        "config.json",
        "metrics.jsonl",
        "snapshot_0000006.pt",
        "snapshot_0000012.pt",
    ]
    config = json.loads((case.run_dir / "config.json").read_text())
    assert config["script"] == case.script and config["batch_size"] == 5 and "betas" in config
    lines = [json.loads(line) for line in (case.run_dir / "metrics.jsonl").open()]
    assert all({"step", "loss", "lr", "samples_per_second"} <= line.keys() for line in lines)
    scores = {line["step"]: line["valid_loss"] for line in lines if "valid_loss" in line}
    assert list(scores) == [4, 8, 12]
    assert checkpoint(case.run_dir, "best.pt")["step"] == min(scores, key=scores.get)
    needed = {"format", "step", "config", "normalization", "model", "ema"}
    assert needed <= checkpoint(case.run_dir).keys()
    assert "train_data: 11 samples, 2 channels, grid 11x13" in case.printed
    assert "9.2% missing" in case.printed  # 24 of 143 cells, in 6 of 11 samples


def test_the_learning_rate_warms_up_and_falls_linearly(case):
    case.train(log_every=1, steps=10, warmup=1, lr=0.01)
    rates = [line["lr"] for line in metrics("run")]
    assert rates == pytest.approx([0.005, *(0.001 * n for n in range(9, 0, -1))])


def test_tensorboard_continues_across_a_resume(case):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    case.train(trackers=["tensorboard"], max_minutes=1e-9, log_every=1)
    case.train(trackers=["tensorboard"], log_every=1)
    board = events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [point.value for point in board] == pytest.approx([m["loss"] for m in metrics("run")])


def test_format_1_still_predicts_and_resumes(case):
    """tests/format_1 is never regenerated: a later format must go on reading it."""
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True)
    name = case.module.removeprefix("train_")
    call(case.module, "predict", run_dir=name, input="x.npy", device="cpu", precision="fp32")
    np.testing.assert_allclose(np.load(f"{name}/prediction.npy"), np.load(f"{name}.npy"), atol=1e-3)
    call(case.module)
    assert [line["step"] for line in metrics(name)] == [4]
    assert metrics(name)[0]["loss"] == pytest.approx(np.load(f"{name}_loss.npy"), rel=1e-3)

    torch.save(checkpoint(name) | {"format": 2}, f"{name}/checkpoint.pt")
    assert "newer format 2" in call(case.module, status=2).err


# 6. The fast path is the default.


def test_the_fast_path_and_one_wait_in_a_step(case, monkeypatch):
    waits, layouts, optimizers = [], [], []
    for name in ("item", "tolist", "__bool__", "__float__", "cpu"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, m=method: waits.append(1) or m(t))
    convolve, step = torch.nn.functional.conv2d, torch.optim.AdamW.step

    def watched_convolve(x, *args, **kwargs):
        y = convolve(x, *args, **kwargs)
        layouts.append((y.dtype, y.is_contiguous(memory_format=torch.channels_last)))
        return y

    def watched_step(optimizer):
        optimizers.append((optimizer.defaults["fused"], len(waits)))
        return step(optimizer)

    monkeypatch.setattr(torch.nn.functional, "conv2d", watched_convolve)
    monkeypatch.setattr(torch.optim.AdamW, "step", watched_step)
    case.train(precision="bf16", micro_batch=2, valid_every=100, checkpoint_every=100)
    fused, waited = zip(*optimizers, strict=True)
    assert all(fused) and set(np.diff(waited)) == {1}
    assert set(layouts) == {(torch.bfloat16, True)}


@pytest.mark.parametrize("native", [False, True])
def test_auto_takes_bf16_only_where_it_is_native(case, monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert ("bfloat16" in case.train(precision="auto", steps=1).out) == native


# A script stands alone, and bad input gets one message.


def test_a_renamed_copy_trains_with_common_alone(case):
    run(edited_copy(case, ""), **case.settings)
    (run_dir,) = Path("runs").iterdir()
    assert run_dir.name.startswith("my_idea")
    assert_same_run(case.run_dir, run_dir)


def test_importing_does_nothing(case):
    command = [sys.executable, "-c", f"import {case.module}"]
    done = subprocess.run(command, env=ENVIRONMENT | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr, os.listdir()) == (0, b"", b"", [])


def test_help_lists_every_key_with_its_default(case):
    text = call(case.module, "--help").out
    for key in importlib.import_module(case.module).Settings.__annotations__:
        assert f"\n  {key}=" in text
    assert "seed=0\n      decides the weights" in text


def test_bad_input_under_torchrun_is_said_once(case):
    output = run(case.script, ranks=2, **case.settings | {"train_data": "absent.npy"}, status=1)
    assert output.count("error: no file matches absent.npy") == 1
    assert "InputError" not in output and os.listdir() == []


def test_predict_keeps_its_input_and_names_no_half_written_file(case, monkeypatch):
    shutil.copy(case.predicting["input"], "in.npy")
    settings = case.predicting | {"input": "in.npy"}
    assert "overwrite" in call(case.module, "predict", **settings, output="./in.npy", status=2).err

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("common.Output.write", full_disk)
    assert "No space" in call(case.module, "predict", **settings, output="out.npy", status=2).err
    assert not Path("out.npy").exists()
