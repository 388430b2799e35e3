"""A run that diverges can be recovered."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from launch import call, checkpoint, intercept, metrics

import common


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
    intercept(solo, monkeypatch, [2], lambda loss: loss * 1e6, training=False)  # after step 5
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
