"""The run folder: saving, resuming, signals, the lock, the log and the trackers."""

import contextlib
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
    intercept,
    metrics,
    run,
    running,
    wait_for_step,
    words,
    workers,
)

# The same command resumes.


def test_a_kill_in_mid_save_or_mid_line_loses_nothing(solo, monkeypatch):
    replace = os.replace

    def dying_save(partial, name, **folders):
        if name == "checkpoint.pt" and Path("run", name).exists():
            raise KeyboardInterrupt
        return replace(partial, name, **folders)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying_save)
        solo.train()
    assert checkpoint("run")["step"] == 5 and metrics("run")[-1]["step"] == 10
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 1')
    Path("run/checkpoint.pt.partial").write_bytes(b"half a checkpoint")
    solo.train()
    assert_same_run(solo.run_dir, "run")


def test_a_finished_run_says_so_and_goes_on_with_more_steps(solo):
    shutil.copytree(solo.run_dir, "run")
    written = {path: path.stat().st_mtime_ns for path in Path("run").iterdir()}
    assert "is finished" in solo.train().out
    assert written == {path: path.stat().st_mtime_ns for path in Path("run").iterdir()}
    solo.train(steps=16)
    assert [line["step"] for line in metrics("run")] == list(range(2, 17, 2))


def test_a_resumed_run_takes_new_settings_for_its_optimizer_and_its_average(solo):
    """Loaded whole, both would restore their old ones."""
    shutil.copytree(solo.run_dir, "run")
    solo.train(steps=13, ema_decay=0, betas=[0, 0.5])
    before = checkpoint(solo.run_dir)
    after = checkpoint("run")
    torch.testing.assert_close(after["ema"], after["model"])
    adamw = {index: each for index, each in after["optimizer"].items() if "exp_avg_sq" in each}
    assert adamw
    for index, moments in adamw.items():
        expected = (before["optimizer"][index]["exp_avg_sq"] + moments["exp_avg"] ** 2) / 2
        torch.testing.assert_close(moments["exp_avg_sq"], expected, rtol=1e-5, atol=0)


def test_a_damaged_checkpoint_is_named_and_left_alone(solo):
    shutil.copytree(solo.run_dir, "run")
    whole = Path("run/checkpoint.pt").read_bytes()
    weights = max(checkpoint("run")["ema"].values(), key=torch.numel)
    at = whole.index(weights.flatten()[:1].numpy().tobytes())
    for damaged in (whole[:1000], whole[:at] + bytes(4) + whole[at + 4 :]):
        Path("run/checkpoint.pt").write_bytes(damaged)
        assert "run/checkpoint.pt is damaged" in solo.train(status=2).err
        assert Path("run/checkpoint.pt").read_bytes() == damaged
    assert metrics("run") == metrics(solo.run_dir)


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(solo):
    solo.train(max_minutes=1e-9)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (os.path.getsize("run/checkpoint.pt") // 2, limits[1])
    )
    try:
        error = solo.train(status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write run/best.pt: File too large; free some space" in error
    assert sorted(os.listdir("run")) == [
        "checkpoint.pt",
        "config.json",
        "metrics.jsonl",
        "pictures",
    ]
    solo.train()
    assert_same_run(solo.run_dir, "run")


# Preemption and bad steps cost nothing.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_finishes_the_step_and_costs_nothing(solo, monkeypatch, number):
    with monkeypatch.context() as patch:
        intercept(solo, patch, [3], lambda loss: signal.raise_signal(number) or loss)
        solo.train()
    assert checkpoint("run")["step"] == 3 and Path("run/stopped").read_text() == f"{number.name}\n"
    solo.train()
    assert not Path("run/stopped").exists()
    assert_same_run(solo.run_dir, "run")


@pytest.mark.slow
def test_a_live_run_is_locked_and_a_signal_to_one_rank_stops_all(solo):
    settings = solo.settings | {"steps": 10**6, "checkpoint_every": 10**6, "log_every": 1}
    with running(solo.script, ranks=2, fork=True, **settings, run_dir="run") as process:
        wait_for_step(process, "run", 2)
        assert "another job is training" in solo.train(**settings, status=2).err
        os.kill(workers(process)[-1], signal.SIGUSR1)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "the same command resumes" in output
    assert checkpoint("run")["step"] == metrics("run")[-1]["step"]


def test_many_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(solo, monkeypatch):
    intercept(solo, monkeypatch, range(7, 100), lambda loss: loss * np.nan)
    assert "non-finite" in solo.train(steps=50, valid_every=50, status=2).err
    state = checkpoint("run")
    assert state["step"] == 5 and all(weight.isfinite().all() for weight in state["model"].values())


@pytest.mark.parametrize("crash", [False, True])
def test_train_gives_back_its_signals_and_its_lock(solo, monkeypatch, crash):
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    handlers = list(map(signal.getsignal, numbers))
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        intercept(solo, patch, [7] * crash, lambda _: 1 / 0)
        caught = stack.enter_context(pytest.raises(ZeroDivisionError)) if crash else None
        solo.train()
    assert list(map(signal.getsignal, numbers)) == handlers
    assert "resuming" in solo.train(steps=13).out
    assert not crash or caught.tb  # the traceback keeps the run alive, as a notebook's would


# The run folder.


def test_the_run_folder(solo):
    assert sorted(os.listdir(solo.run_dir)) == [
        "best.pt",
        "checkpoint.pt",
        "config.json",
        "metrics.jsonl",
        "pictures",
        "snapshot_0000006.pt",
        "snapshot_0000012.pt",
    ]
    config = json.loads((solo.run_dir / "config.json").read_text())
    assert config["script"] == solo.script and config["batch_size"] == 5 and "betas" in config
    lines = [json.loads(line) for line in (solo.run_dir / "metrics.jsonl").open()]
    assert all(
        {"step", "loss", "grad_norm", "lr", "samples_per_second"} <= line.keys() for line in lines
    )
    scores = {line["step"]: line["valid_loss"] for line in lines if "valid_loss" in line}
    assert list(scores) == [4, 8, 12]
    assert checkpoint(solo.run_dir, "best.pt")["step"] == min(scores, key=scores.get)
    needed = {"format", "step", "config", "normalization", "model", "ema"}
    assert needed <= checkpoint(solo.run_dir).keys()
    assert ": 11 samples, 2 channels, grid 11x13" in solo.printed
    assert "9.2% missing" in solo.printed  # 24 of 143 cells, in 6 of 11 samples


def test_tensorboard_continues_across_a_resume(solo):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    solo.train(trackers=["tensorboard"], max_minutes=1e-9, log_every=1)
    solo.train(trackers=["tensorboard"], log_every=1)
    board = events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [point.value for point in board] == pytest.approx([m["loss"] for m in metrics("run")])


@pytest.mark.slow
def test_wandb_goes_on_in_one_run_across_a_resume(solo, monkeypatch):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    for key, value in (settings | {f"{d}_DIR": os.getcwd() for d in ("CACHE", "CONFIG")}).items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    try:
        solo.train(trackers=["wandb"], max_minutes=1e-9, log_every=1)
        time.sleep(1)  # it names a launch's folder by the second
        solo.train(trackers=["wandb"], log_every=1)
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
            losses |= {row["step"]: row["loss"]} if "loss" in row else {}
    assert losses == {line["step"]: line["loss"] for line in metrics("run")}


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(solo, monkeypatch):
    monkeypatch.setattr("common.PAUSE", 1e-9)
    logged = solo.train(steps=3)
    assert re.search(r"^training: 2 of 3, +[\d.]+(it/s|s/it), 00:\d\d left$", logged.out, re.M)
    assert "\r" not in logged.out + logged.err
    monkeypatch.setattr(Terminal, "isatty", lambda _: True)
    assert re.search(r"\rtraining: .*\| \d/6 \[.*<", solo.train(steps=6, log_every=1).err)


# The launch.


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("feature", ["amx_bf16", "sse4a", "avx512_fp16"])
def test_auto_takes_bf16_only_where_it_is_native_and_fast(solo, monkeypatch, native, feature):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    chosen = "bfloat16" in solo.train(precision="auto", steps=1).out
    assert chosen == (native and feature != "avx512_fp16")


@pytest.mark.slow
def test_every_thread_flushes_denormals(solo):
    program = f"""import torch, {solo.module} as script
script.main()
least = torch.ones(2**20, dtype=torch.int32).view(torch.float32)
print("kept", int((2 * least).view(torch.int32).count_nonzero()))"""
    command = [sys.executable, "-c", program, *words(solo.settings | {"steps": 1})]
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    assert "kept 0\n" in subprocess.check_output(command, env=environment, text=True)


@pytest.mark.slow
def test_bad_input_under_torchrun_is_said_once(solo):
    output = run(
        solo.script, ranks=2, **with_files(solo.settings, lambda _: "absent.npy"), status=1
    )
    assert output.count("error: no file matches absent.npy") == 1
    assert "InputError" not in output and os.listdir() == []


def test_predict_keeps_its_input_and_names_no_half_written_file(solo, monkeypatch):
    shutil.copy(solo.predicting["input"], "in.npy")
    settings = solo.predicting | {"input": "in.npy"}
    assert "overwrite" in call(solo.module, "predict", **settings, output="./in.npy", status=2).err

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("common.Output.write", full_disk)
    assert "No space" in call(solo.module, "predict", **settings, output="out.npy", status=2).err
    assert not Path("out.npy").exists()
    huge = {"members": 10**13, "output": "huge.npy"}
    assert "GB are free" in call(solo.module, "predict", **settings, **huge, status=2).err


def test_the_wait_for_data_is_logged_as_a_share_of_the_time(solo, monkeypatch):
    """On a clock of the test's own, which gives each step 3 s of waiting and 1 s of work."""
    clock = [0.0]

    def slow(read, steps, _):
        for step in steps:
            clock[0] += 3
            yield read(step), 3

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("common.prefetch", slow)
    intercept(solo, monkeypatch, range(9), lambda loss: clock.append(clock.pop() + 1) or loss)
    solo.train(steps=4)
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [line["data_wait_share"] for line in lines] == [0.75, 0.75]


@pytest.mark.slow
def test_nul_bytes_in_the_log_cost_no_other_line(solo):
    for _ in range(4):
        solo.train(max_minutes=1e-9)
    first, second = Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    damaged = first + bytes(90) + second + b'{"step": 6, "lo' + bytes(4096) + b"}\n"
    Path("run/metrics.jsonl").write_bytes(damaged)
    x = solo.settings["valid_input"]
    call("evaluate", "--truth", x, "--pred", x, "--run", "run", "--plot", "report.png")
    solo.train()
    assert_same_run(solo.run_dir, "run")


def test_a_tilde_is_the_home_folder(solo, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "HOME", str(Path("home").resolve()))
    solo.train(run_dir="~/run", steps=1)
    call(solo.module, "predict", **solo.predicting | {"run_dir": "~/run"}, output="~/y.npy")
    call("evaluate", "--truth=~/y.npy", "--pred=~/y.npy", "--json=~/scores.json")
    assert os.listdir() == ["home"]
    assert sorted(os.listdir("home")) == ["run", "scores.json", "y.about.json", "y.npy"]


def test_a_run_in_a_folder_named_tilde_resumes():
    shutil.copytree(ROOT / "tests/releases/2bb9a26", ".", dirs_exist_ok=True)
    shutil.move("score", "~/score")
    assert "resuming" in call("train_score", run_dir="~/score").out
    assert json.loads(Path("~/score/config.json").read_text())["run_dir"] == "~/score"


def test_a_job_follows_its_folder_when_that_is_renamed(case, monkeypatch):
    def rename(loss):
        if not Path("moved").exists():
            Path("run").rename("moved")
            Path("run").mkdir()
        return loss

    intercept(case, monkeypatch, [2], rename)
    case.train()
    assert not list(Path("run").iterdir())
    assert_same_run("moved", case.run_dir)


def test_another_runs_best_is_not_taken_for_this_ones(solo):
    solo.train()
    Path("run/checkpoint.pt").unlink()
    assert "best.pt is from an earlier run" in solo.train(seed=1, status=2).err
    solo.train()
    assert_same_run("run", solo.run_dir)


def test_predict_says_that_a_run_is_unfinished(case):
    case.train(max_minutes=1e-9)
    stopped = call(case.module, "predict", **case.predicting | {"run_dir": "run"}).out
    assert "unfinished, at 1 of 12 steps" in stopped
    assert "unfinished" not in call(case.module, "predict", **case.predicting, output="y.npy").out


def test_auto_written_out_is_the_same_as_left_out(solo):
    auto = dict.fromkeys(("lr", "weight_decay", "transform", "patch", "bounds"), "auto")
    solo.train(**auto, max_minutes=1e-9)
    solo.train(**auto)
    assert_same_run("run", solo.run_dir)
