"""No command replaces a file that it did not write."""

import fcntl
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from launch import (
    assert_same_run,
    call,
)

import common


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("run_dir", [".", "", "./runs/.."])
def test_a_run_keeps_out_of_the_folder_of_experiments(solo, run_dir):
    Path("config.json").write_text('{"mine": {"steps": 5}}')
    before = contents()
    assert "run_dir" in solo.train(run_dir=run_dir, status=2).err
    assert contents() == before


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "best.pt", "checkpoint.pt"])
def test_a_folder_with_anothers_file_is_refused(solo, name):
    Path("run").mkdir()
    Path("run", name).write_text('{"step": 100}\n')
    before = contents()
    assert f"error: run/{name} " in solo.train(status=2).err.replace(f"{Path.cwd()}/", "")
    assert contents() == before


def test_a_job_that_another_overtakes_while_it_reads_the_data_changes_nothing(solo, monkeypatch):
    fit_norm = common.fit_norm

    def slow(*args, **keys):
        shutil.copytree(solo.run_dir, "run", dirs_exist_ok=True)  # the first job ends
        return fit_norm(*args, **keys)

    monkeypatch.setattr(common, "fit_norm", slow)
    assert "another job has just trained in run" in solo.train(status=2).err
    assert_same_run(solo.run_dir, "run")


def test_a_live_run_is_refused_before_its_data_is_read(solo, monkeypatch):
    shutil.copytree(solo.run_dir, "run")
    monkeypatch.delattr(common.Fields, "read")
    with open("run/metrics.jsonl", "r+b") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert "another job is training" in solo.train(steps=20, status=2).err


def test_holdout_replaces_only_its_own_files(solo):
    shutil.copytree(solo.run_dir, "run")
    np.save("run/input.npy", np.ones(3))
    before = contents()
    assert "run/input.npy was not written by this tool" in call("holdout", "run", status=2).err
    assert contents() == before
    os.remove("run/input.npy")
    for rows in (2, 4):
        call("holdout", "run", f"--rows={rows}")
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
