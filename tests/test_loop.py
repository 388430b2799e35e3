"""The promises that every script's loop makes."""

import gc
import importlib
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import with_files
from launch import (
    ENVIRONMENT,
    ROOT,
    Terminal,
    assert_same_run,
    call,
    checkpoint,
    kill,
    metrics,
    run,
    running,
    wait_for_step,
    words,
    workers,
)
from torch.utils._pytree import tree_map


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
        return tree_map(change, loss) if next(count) in calls else loss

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


def test_activation_checkpointing_changes_nothing(case):
    if case.module == "train_gan":
        pytest.skip("it trains on small tiles, and has no such key")
    case.train(activation_checkpointing=True)
    assert_same_run(case.run_dir, "run")


def test_the_layout_for_avx2_changes_nothing(case, monkeypatch):
    module = importlib.import_module(case.module)
    if not hasattr(module, "AVX2"):
        pytest.skip("its blocks are always channels-last")
    for avx2 in (False, True):
        monkeypatch.setattr(module, "AVX2", avx2)
        case.train(widths=[8, 128], steps=4, run_dir=f"run_{avx2}")
    assert metrics("run_True")[-1] == pytest.approx(metrics("run_False")[-1], rel=1e-4)


def test_another_seed_gives_another_run(case):
    case.train(seed=1)
    assert metrics("run")[0]["loss"] != pytest.approx(metrics(case.run_dir)[0]["loss"], rel=1e-3)


def test_ranks_change_nothing_even_across_a_resume(case):
    """1 rank, then 4, then 2."""
    case.train(max_minutes=1e-9)
    run(case.script, ranks=4, fork=True, **case.settings, run_dir="run", max_minutes=1e-9)
    assert checkpoint("run")["step"] == 2
    run(case.script, ranks=2, fork=True, **case.settings, run_dir="run", micro_batch=2)
    assert_same_losses(case.run_dir, "run")
    expected = checkpoint(case.run_dir)["ema"]
    torch.testing.assert_close(checkpoint("run")["ema"], expected, rtol=0, atol=1e-4)
    critics = [checkpoint(each).get("discriminator", {}) for each in ("run", case.run_dir)]
    torch.testing.assert_close(*critics, rtol=0, atol=1e-4)


def test_predict_does_not_depend_on_the_launch(case):
    call(case.module, "predict", **case.predicting, members=3, output="one.npy")
    run(
        case.script,
        "predict",
        ranks=2,
        fork=True,
        **case.predicting,
        members=3,
        micro_batch=2,
        output="two.npy",
    )
    single = {"members": 1} if case.module == "train_gan" else {}  # or it takes the latent's mean
    call(case.module, "predict", **case.predicting, **single, output="single.npy")
    one = np.load("one.npy")
    assert one.dtype == np.float32 and len(one) == 3 and np.isfinite(one).all()
    np.testing.assert_allclose(np.load("two.npy"), one, atol=1e-3)
    np.testing.assert_allclose(np.load("single.npy").squeeze(), one[0], atol=1e-3)
    assert np.abs(one[0] - one[1]).mean() > 0.005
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
    settings = case.settings | {"ranks": 3, "fork": True, "steps": 21, "log_every": 3}
    run(case.script, **settings, run_dir="unbroken")
    with running(case.script, **settings, run_dir="run") as process:
        wait_for_step(process, "run", 12)
        kill(process)
    assert 10 <= checkpoint("run")["step"] < 21
    assert "resuming" in run(case.script, **settings, run_dir="run")
    assert_same_run("unbroken", "run")


def test_a_kill_in_mid_save_or_mid_line_loses_nothing(case, monkeypatch):
    replace = Path.replace

    def dying_save(partial, path):
        if path.name == "checkpoint.pt" and path.exists():
            raise KeyboardInterrupt
        return replace(partial, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying_save)
        case.train()
    gc.collect()  # a real kill would release the lock
    assert checkpoint("run")["step"] == 5 and metrics("run")[-1]["step"] == 10
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 1')
    Path("run/checkpoint.pt.partial").write_bytes(b"half a checkpoint")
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
    narrower = with_files(case.settings, lambda path: {"path": path, "rows": [0, 6]})
    assert "shape of train_data" in case.train(**narrower | {"steps": 20}, status=2).err
    assert Path("run/config.json").read_text() == before
    assert_same_run(case.run_dir, "run")


def test_a_damaged_checkpoint_is_named_and_left_alone(case):
    shutil.copytree(case.run_dir, "run")
    whole = Path("run/checkpoint.pt").read_bytes()
    weights = max(checkpoint("run")["ema"].values(), key=torch.numel)
    at = whole.index(weights.flatten()[:1].numpy().tobytes())
    for damaged in (whole[:1000], whole[:at] + bytes(4) + whole[at + 4 :]):
        Path("run/checkpoint.pt").write_bytes(damaged)
        assert "run/checkpoint.pt is damaged" in case.train(status=2).err
        assert Path("run/checkpoint.pt").read_bytes() == damaged
    assert metrics("run") == metrics(case.run_dir)


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(case):
    case.train(max_minutes=1e-9)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (os.path.getsize("run/checkpoint.pt") // 2, limits[1])
    )
    try:
        error = case.train(status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write run/best.pt: File too large; free some space" in error
    assert sorted(os.listdir("run")) == ["checkpoint.pt", "config.json", "metrics.jsonl"]
    gc.collect()  # the end of the process would release the lock
    case.train()
    assert_same_run(case.run_dir, "run")


# 3. Preemption costs nothing.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_finishes_the_step_and_costs_nothing(case, monkeypatch, number):
    with monkeypatch.context() as patch:
        intercept(case, patch, [3], lambda loss: signal.raise_signal(number) or loss)
        case.train()
    assert checkpoint("run")["step"] == 3 and Path("run/stopped").read_text() == f"{number.name}\n"
    case.train()
    assert not Path("run/stopped").exists()
    assert_same_run(case.run_dir, "run")


def test_a_live_run_is_locked_and_a_signal_to_one_rank_stops_all(case):
    settings = case.settings | {"steps": 10**6, "checkpoint_every": 10**6, "log_every": 1}
    with running(case.script, ranks=2, fork=True, **settings, run_dir="run") as process:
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
    loss = good_loss(*args, **kwargs)
    return torch.utils._pytree.tree_map(lambda term: term * (math.nan if bad else 1), loss)
""",
    )
    output = run(copy, ranks=2, fork=True, **case.settings, run_dir="run", snapshot_every=1)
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
    assert ": 11 samples, 2 channels, grid 11x13" in case.printed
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


def test_wandb_goes_on_in_one_run_across_a_resume(case, monkeypatch):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    for key, value in (settings | {f"{d}_DIR": os.getcwd() for d in ("CACHE", "CONFIG")}).items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    try:
        case.train(trackers=["wandb"], max_minutes=1e-9, log_every=1)
        time.sleep(1)  # it names a launch's folder by the second
        case.train(trackers=["wandb"], log_every=1)
    finally:
        importlib.import_module("wandb").teardown()
    logs, losses = sorted(Path("run/wandb").glob("offline-*/*.wandb")), {}
    assert [log.stem for log in logs] == [f"run-{Path('run/wandb_id').read_text()}"] * 2
    for log in logs:  # LevelDB's log format, here with every record in the first block
        rest = log.read_bytes()[7:]
        while rest:
            size = int.from_bytes(rest[4:6], "little")
            record, rest = records.Record.FromString(rest[7 : 7 + size]), rest[7 + size :]
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            losses |= {row["_step"]: row["loss"]} if row else {}
    assert losses == {line["step"]: line["loss"] for line in metrics("run")}


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(case, monkeypatch):
    monkeypatch.setattr("common.PAUSE", 1e-9)
    logged = case.train(steps=3)
    assert re.search(r"^training: 2 of 3, +[\d.]+(it/s|s/it), 00:\d\d left$", logged.out, re.M)
    assert "\r" not in logged.out + logged.err
    monkeypatch.setattr(Terminal, "isatty", lambda _: True)
    assert re.search(r"\rtraining: .*\| \d/6 \[.*<", case.train(steps=6, log_every=1).err)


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
        if min(x.shape[2:]) > 4:  # tiny grids stay in fp32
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


def test_every_thread_flushes_denormals(case):
    program = f"""import torch, {case.module} as script
script.main()
least = torch.ones(2**20, dtype=torch.int32).view(torch.float32)
print("kept", int((2 * least).view(torch.int32).count_nonzero()))"""
    command = [sys.executable, "-c", program, *words(case.settings | {"steps": 1})]
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    assert "kept 0\n" in subprocess.check_output(command, env=environment, text=True)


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
    output = run(
        case.script, ranks=2, **with_files(case.settings, lambda _: "absent.npy"), status=1
    )
    assert output.count("error: no file matches absent.npy") == 1
    assert "InputError" not in output and os.listdir() == []


def test_predict_keeps_its_input_and_names_no_half_written_file(case, monkeypatch):
    shutil.copy(case.predicting["input"], "in.npy")
    settings = case.predicting | {"input": "in.npy"}
    assert "overwrite" in call(case.module, "predict", **settings, output="./in.npy", status=2).err

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("common.Output.write", full_disk)
    monkeypatch.setattr("common.Output.write_strip", full_disk)
    assert "No space" in call(case.module, "predict", **settings, output="out.npy", status=2).err
    assert not Path("out.npy").exists()
    huge = {"members": 10**13, "output": "huge.npy"}
    assert "GB are free" in call(case.module, "predict", **settings, **huge, status=2).err
