"""Nothing of the user's is replaced, a diverged run is recoverable, and limits are met quickly."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import ENVIRONMENT, ROOT, assert_same_run, call, checkpoint, intercept, metrics

import common


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


# Never replace what we did not write.


@pytest.mark.parametrize("run_dir", [".", "", "./runs/.."])
def test_a_run_keeps_out_of_the_folder_of_experiments(solo, run_dir):
    Path("config.json").write_text('{"mine": {"steps": 5}}')
    before = contents()
    assert "would write over config.json" in solo.train(run_dir=run_dir, status=2).err
    assert contents() == before


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "best.pt", "checkpoint.pt"])
def test_a_folder_with_anothers_file_is_refused(solo, name):
    Path("run").mkdir()
    Path("run", name).write_text('{"step": 100}\n')
    before = contents()
    assert f"run/{name} is" in solo.train(status=2).err
    assert contents() == before


def test_a_job_that_another_overtakes_while_it_reads_the_data_changes_nothing(solo, monkeypatch):
    normalize = common.normalize

    def slow(*args, **keys):
        shutil.copytree(solo.run_dir, "run")  # the first job ends
        return normalize(*args, **keys)

    monkeypatch.setattr(common, "normalize", slow)
    assert "another job has just trained in run" in solo.train(status=2).err
    assert_same_run(solo.run_dir, "run")


def test_a_live_run_is_refused_before_its_data_is_read(solo, monkeypatch):
    shutil.copytree(solo.run_dir, "run")
    monkeypatch.delattr(common, "Fields")
    with open("run/metrics.jsonl", "r+b") as log:
        common._lock(log, "")
        assert "another job is training" in solo.train(steps=20, status=2).err


def test_holdout_replaces_only_its_own_files(solo):
    shutil.copytree(solo.run_dir, "run")
    np.save("run/input.npy", np.ones(3))
    before = contents()
    assert "run/input.npy was not written by this tool" in call("holdout", "run", status=2).err
    assert contents() == before
    os.remove("run/input.npy")
    for rows in (2, 3):
        call("holdout", "run", f"--rows={rows}")
    os.remove("run/.written.json")  # as the first release left it
    call("holdout", "run", "--rows=4")
    assert len(np.load("run/truth.npy")) == 4

    solo.train(train_data="run/truth.npy", train_input="run/input.npy", run_dir="other", steps=1)
    shutil.copy("other/config.json", "run")
    before = contents()
    assert "is the run's own data" in call("holdout", "run", status=2).err
    assert contents() == before


def test_demo_data_and_evaluate_replace_only_their_own_files(rng):
    Path("data/rain").mkdir(parents=True)
    np.save("data/rain/train.npy", rng.random((2, 1, 8, 8)))
    Path("config.json").write_text("{}")
    before = contents()
    assert "was not written" in call("demo_data", "rain", "--out", "data", status=2).err
    pair = ["--truth", "data/rain/train.npy", "--pred", "data/rain/train.npy"]
    for path in ("data/rain/train.npy", "config.json"):
        assert "would overwrite" in call("evaluate", *pair, "--json", path, status=2).err
    assert contents() == before


# A diverged run can be recovered.


@pytest.mark.parametrize("every", [1, 1000])
def test_a_diverged_run_exits_with_2_and_keeps_a_checkpoint_that_works(case, every):
    shutil.copytree(case.run_dir, "run")
    wild = {"steps": 18, "warmup": 0, "lr": 100, "checkpoint_every": every, "snapshot_every": every}
    printed = case.train(**wild, status=2)
    assert "run/checkpoint.pt is intact, at step 12" in printed.err
    assert "finished" not in printed.out
    assert sorted(os.listdir("run")) == sorted(os.listdir(case.run_dir))
    call(case.module, "predict", **case.predicting | {"run_dir": "run"})
    case.train(steps=18)
    assert metrics("run")[-1]["valid_loss"] < 2 * metrics(case.run_dir)[-1]["valid_loss"]


def test_a_stop_does_not_save_weights_that_have_diverged(solo):
    shutil.copytree(solo.run_dir, "run")
    assert "has diverged" in solo.train(steps=50, warmup=0, lr=100, max_minutes=1e-9, status=2).err
    assert checkpoint("run")["step"] == 12 and not Path("run/stopped").exists()


def test_a_spike_only_puts_the_save_off(solo, monkeypatch):
    intercept(
        solo, monkeypatch, [1], lambda loss: loss * 1e6, training=False
    )  # the trial after step 5
    saves = []
    save = common.RunFolder.save
    monkeypatch.setattr(common.RunFolder, "save", lambda *a: saves.append(a[2]["step"]) or save(*a))
    assert "step 5: not saved" in solo.train(valid_data=None, valid_input=None).out
    assert saves == [6, 10, 12]


def test_intact_is_said_only_where_it_is_true(solo):
    error = solo.train(warmup=0, lr=100, status=2).err
    assert "no checkpoint was saved" in error and "intact" not in error
    state = checkpoint(solo.run_dir)
    wrecked = {name: 1e9 * weight for name, weight in state["model"].items()}
    torch.save(state | {"model": wrecked}, "run/checkpoint.pt")
    error = solo.train(steps=30, status=2).err
    assert "may itself have diverged" in error and "intact" not in error


@pytest.mark.parametrize(("batch_size", "last"), [(10, 7), (3, 14)])
def test_samples_are_counted_across_a_change_of_batch_size(case, monkeypatch, batch_size, last):
    settings = {key: value for key, value in case.settings.items() if key != "steps"}
    settings |= {"samples": 50, "run_dir": "run", "log_every": 1, "warmup": 0, "lr": 0.01}
    with monkeypatch.context() as patch:
        intercept(case, patch, [4], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        call(case.module, **settings)
    call(case.module, **settings | {"batch_size": batch_size})
    rates = [line["lr"] for line in metrics("run")]
    assert len(rates) == last and checkpoint("run")["samples_seen"] == 50
    assert rates[4] == pytest.approx(0.01 * (1 - 20 / 50), rel=0.02)
    assert "is finished" in call(case.module, **settings | {"batch_size": 4}).out


# Limits


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("steps=1e19", "from 1 to 1e15"),
        ("steps=1" + "0" * 400, "from 1 to 1e15"),
        ("batch_size=1e12", "lower batch_size"),
        ("workers=1e6", "from 1 to 1024"),
        ("widths=" + "[" * 500 + "]" * 500, "more than 32 deep"),
        ("widths=" + "[" * 100_000, "more than 32 deep"),
    ],
    ids=lambda text: text[:20],
)
def test_a_size_past_the_limits_is_refused_before_anything_is_written(solo, word, message):
    settings = {k: v for k, v in solo.settings.items() if k != word.partition("=")[0]}
    error = call(solo.module, word, **settings, status=2).err
    assert message in error and error.count("\n") == 1 and os.listdir() == []


def test_a_network_too_large_for_memory_is_refused_before_it_is_built(case):
    assert "the network, with its gradients" in case.train(widths=[60000] * 4, status=2).err
    assert "from 1 to 65536" in case.train(widths=[100000], status=2).err


def test_a_prediction_too_large_for_memory_is_refused(rng):
    np.save("x.npy", rng.random((2, 1, 8, 8)))
    np.save("large.npy", np.zeros((1, 1, 1000, 1000), np.uint8))
    for module in ("train_score", "train_consistency"):
        call(module, train_data="x.npy", widths=[4], steps=1)
        assert "from 1 to 1024" in call(module, "predict", input="x.npy", factor=1e5, status=2).err
        error = call(module, "predict", input="large.npy", factor=1000, status=2).err
        assert "does not fit in memory" in error and "factor" in error


def test_running_out_of_memory_is_one_line_and_other_crashes_are_not(solo, monkeypatch):
    with monkeypatch.context() as patch:
        intercept(solo, patch, [1], lambda _: torch.empty(2**50))
        assert "out of memory" in solo.train(status=2).err
    intercept(solo, monkeypatch, [1], lambda loss: loss.view(7, 7))
    with pytest.raises(RuntimeError, match="invalid for input"):
        solo.train()


def test_deep_json_in_a_file_is_named():
    Path("config.json").write_text('{"score": ' + '{"a": ' * 5000 + "1" + "}" * 5001)
    assert "config.json nests" in call("train_score", status=2).err
    assert "config.json nests" in call("holdout", ".", status=2).err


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


def test_a_run_that_the_first_release_put_in_a_folder_named_tilde_resumes():
    shutil.copytree(ROOT / "tests/releases/2bb9a26", ".", dirs_exist_ok=True)
    shutil.move("score", "~/score")
    assert "resuming" in call("train_score", run_dir="~/score").out
    assert json.loads(Path("~/score/config.json").read_text())["run_dir"] == "~/score"
