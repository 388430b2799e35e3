"""Input past a stated limit is refused quickly."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import call, intercept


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
