"""Input past a stated limit is refused quickly."""

import importlib
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from launch import CPU, assert_same_losses, call, checkpoint, intercept

import common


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


@pytest.mark.parametrize(
    "module, keys",
    [
        ("train_fields", {"widths": [8] * 14, "factor": 2}),
        ("train_fields", {"blocks": 1024, "factor": 2}),
        ("train_consistency", {"widths": [8] * 18}),
        ("train_score", {"widths": [8] * 20}),
    ],
)
def test_margins_and_padding_count_towards_the_memory(module, keys, rng):
    np.save("x.npy", rng.normal(size=(4, 1, 16, 16)))
    assert "micro_batch=1 does not fit" in call(module, **keys, train_data="x.npy", status=2).err


def test_micro_batch_follows_the_memory_and_holds_the_activations(case, monkeypatch):
    """Autograd itself says how much one more sample holds."""
    script = importlib.import_module(case.module)
    cfg = script.Settings(**case.settings)
    examples, _ = script.load_data(cfg, CPU, {}, {})
    job = script.join_job(cfg, training=True)
    monkeypatch.setattr(common, "fit_into_memory", fit := mock.Mock(wraps=common.fit_into_memory))
    trainer = script.build_trainer(cfg, job, examples, {}, {})
    torch.distributed.destroy_process_group()
    estimate = fit.call_args.args[3]

    def held(count):
        sizes = {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            trainer.local_losses(examples.batch(0, range(count)))
        return sum(sizes.values())

    assert 0.7 < estimate / (held(2) - held(1)) < 4
    monkeypatch.setattr(common, "device_memory", lambda _: 4.5 * estimate)
    case.train()
    assert checkpoint("run")["config"]["micro_batch"] in (1, 2, 3)
    assert_same_losses("run", case.run_dir)
