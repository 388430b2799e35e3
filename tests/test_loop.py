"""The promises that each script's own loop keeps."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import with_files
from launch import (
    assert_same_losses,
    assert_same_run,
    call,
    checkpoint,
    intercept,
    metrics,
    run,
    words,
)

# The result does not depend on the launch.


def test_micro_batch_and_reader_threads_change_nothing(case, monkeypatch):
    sizes = []
    intercept(case, monkeypatch, range(1, 4), lambda loss: sizes.append(len(loss)) or loss)
    case.train(micro_batch=2, workers=3)
    assert set(sizes) == {2, 1}
    assert_same_losses(case.run_dir, "run")


def test_activation_checkpointing_keeps_less_and_changes_nothing(case):
    if case.module == "train_gan":
        pytest.skip("it trains on small tiles, and has no such key")

    def kept_for_backward(**changes):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            case.train(**changes)
        return sum(sizes)

    assert kept_for_backward(activation_checkpointing=True) < 0.7 * kept_for_backward(run_dir="all")
    assert_same_run(case.run_dir, "run")


@pytest.mark.slow
def test_the_seed_decides_the_weights_and_the_batches(case):
    for seed in (0, 1):
        case.train(seed=seed, steps=1, lr=1e-30, run_dir=f"seed{seed}")
    first, second = (checkpoint(f"seed{seed}")["model"] for seed in (0, 1))
    stem = next(name for name in first if name.endswith("stem.weight"))
    assert not torch.allclose(first[stem], second[stem])
    for seed in (0, 1):  # the same weights, from here on
        shutil.copytree(case.run_dir, f"on{seed}")
        case.train(seed=seed, steps=13, run_dir=f"on{seed}")
    a, b = ([metrics(run)[-1][key] for key in ("loss", "grad_norm")] for run in ("on0", "on1"))
    assert a != pytest.approx(b, rel=1e-3)  # one number alone may agree by chance


@pytest.fixture(scope="module")
def two_ranks(case, tmp_path_factory):
    """The folder of one launch: a resumed run, a run with a bad step, and two predictions."""
    folder = tmp_path_factory.mktemp("two_ranks")
    first = {"path": case.predicting["input"], "rows": [0, 1]}
    lone = {"input": first, "members": 1, "tile": None, "output": folder / "lone.npy"}
    bad = {"run_dir": folder / "bad", "steps": 4, "snapshot_every": 1}
    many = {"members": 3, "micro_batch": 2, "output": folder / "many.npy"}
    commands = [
        words(case.settings | {"run_dir": folder / "resumed", "micro_batch": 2}),
        ["POISON", *words(case.settings | bad)],
        ["predict", *words(case.predicting | many)],
        ["predict", *words(case.predicting | lone)],
    ]
    arguments = (case.module, case.loss, json.dumps(commands))
    with contextlib.chdir(folder):
        case.train(run_dir="resumed", max_minutes=1e-9)
        output = run("tests/ranks.py", *arguments, ranks=2, fork=True)
    (folder / "output").write_text(output)
    return folder


def test_ranks_change_nothing_even_across_a_resume(case, two_ranks):
    assert "2 ranks on cpu, torch.float32\n" in (output := (two_ranks / "output").read_text())
    assert output.count("resuming at step 1 ") == 1
    assert_same_losses(case.run_dir, two_ranks / "resumed")
    one = checkpoint(case.run_dir)
    two = checkpoint(two_ranks / "resumed")
    for key in one.keys() & {"model", "ema", "teacher", "discriminator"}:
        torch.testing.assert_close(two[key], one[key], rtol=0, atol=1e-4)
    held = [checkpoint(two_ranks, f"resumed.rank{rank}") for rank in (0, 1)]
    torch.testing.assert_close(*held, rtol=0, atol=0)


def test_a_bad_gradient_on_one_rank_is_skipped_by_all(two_ranks):
    assert (two_ranks / "output").read_text().count("skipped") == 1
    before, after, later = (
        checkpoint(two_ranks / "bad", f"snapshot_{step:07d}.pt") for step in (2, 3, 4)
    )
    for key in before.keys() & {"model", "ema", "optimizer", "teacher", "discriminator"}:
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(later[key], before[key], rtol=0, atol=0)
    held = [checkpoint(two_ranks, f"bad.rank{rank}") for rank in (0, 1)]
    torch.testing.assert_close(*held, rtol=0, atol=0)


def test_predict_does_not_depend_on_the_launch_even_with_fewer_members_than_ranks(case, two_ranks):
    call(case.module, "predict", **case.predicting, members=3, output="one.npy")
    one = np.load("one.npy")
    assert one.dtype == np.float32 and len(one) == 3 and np.isfinite(one).all()
    assert np.abs(one[0] - one[1]).mean() > 0.005
    np.testing.assert_allclose(np.load(two_ranks / "many.npy"), one, atol=1e-3)
    first = {"path": case.predicting["input"], "rows": [0, 1]}
    call(case.module, "predict", **case.predicting | {"input": first}, members=1, output="lone.npy")
    np.testing.assert_allclose(np.load(two_ranks / "lone.npy"), np.load("lone.npy"), atol=1e-3)
    assert sorted(os.listdir()) == ["lone.about.json", "lone.npy", "one.about.json", "one.npy"]


def test_predict_uses_the_averaged_weights_alone(case):
    state = checkpoint(case.run_dir)
    torch.save(state | {"model": {}}, "averaged.pt")
    torch.save(state | {"ema": state["model"]}, "raw.pt")
    for name in ("averaged", "raw"):
        call(
            case.module, "predict", **case.predicting, checkpoint=f"{name}.pt", output=f"{name}.npy"
        )
    call(case.module, "predict", **case.predicting, output="usual.npy")
    np.testing.assert_array_equal(np.load("averaged.npy"), np.load("usual.npy"))
    assert not np.array_equal(np.load("raw.npy"), np.load("usual.npy"))


def test_validation_has_fixed_noise_and_does_not_disturb_training(case):
    case.train(valid_every=3)
    expected = checkpoint(case.run_dir)["model"]
    torch.testing.assert_close(checkpoint("run")["model"], expected, rtol=0, atol=0)
    case.train(run_dir="frozen", lr=1e-30, steps=3, valid_every=1)
    scores = [line["valid_loss"] for line in metrics("frozen")]
    assert scores == pytest.approx([scores[0]] * 3, rel=1e-5)


def test_validation_is_of_the_averaged_weights(case):
    case.train(ema_decay=0)
    averaged, raw = metrics(case.run_dir)[-1], metrics("run")[-1]
    assert raw["loss"] == averaged["loss"] and raw["valid_loss"] != averaged["valid_loss"]


# The same command resumes.


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_stopping_after_every_step_changes_no_bit(case, precision):
    short = {"precision": precision, "steps": 3, "valid_every": 2}
    case.train(**short, run_dir="unbroken")
    for step in range(1, 4):
        case.train(**short, max_minutes=1e-9)
        assert checkpoint("run")["step"] == step
    assert_same_run("unbroken", "run")
    assert bool(checkpoint("run")["scaler"]) == (precision == "fp16")
    case.train(**short | {"precision": "fp32"}, run_dir="exact")
    final, exact = (metrics(each)[-1]["valid_loss"] for each in ("run", "exact"))
    assert final == pytest.approx(exact, rel=0.1) and (final == exact) == (precision == "fp32")


def test_a_changed_network_or_data_shape_is_refused_by_name(case):
    shutil.copytree(case.run_dir, "run")
    before = Path("run/config.json").read_text()
    assert "widths is (8, 16), but was" in case.train(widths=[8, 16], steps=20, status=2).err
    narrower = with_files(case.settings, lambda path: {"path": path, "rows": [0, 6]})
    assert "shape of train_data" in case.train(**narrower | {"steps": 20}, status=2).err
    assert Path("run/config.json").read_text() == before
    assert_same_run(case.run_dir, "run")


# What the loop logs, and its fast path.


def test_the_learning_rate_warms_up_and_falls_linearly(case):
    case.train(log_every=1, steps=10, warmup=1, lr=0.01)
    rates = [line["lr"] for line in metrics("run")]
    assert rates == pytest.approx([0.005, *(0.001 * n for n in range(9, 0, -1))])


def test_grad_norm_is_that_of_the_gradient_before_clipping(case):
    """AdamW's first moment, with no memory, is the gradient that it was given."""
    for name, limit in {"free": None, "clipped": 1e-4}.items():
        case.train(run_dir=name, steps=2, log_every=1, betas=[0, 0.9], grad_clip=limit, lr=1e-30)
        state = checkpoint(name)
        own = [each["exp_avg"] for at, each in state["optimizer"].items() if at < len(state["ema"])]
        applied = torch.nn.utils.get_total_norm(own).item()
        assert applied == pytest.approx(limit or metrics(name)[-1]["grad_norm"], rel=1e-3)
    assert metrics("clipped")[-1]["grad_norm"] == pytest.approx(metrics("free")[-1]["grad_norm"])
    assert ("adv_grad_norm" in metrics("free")[-1]) == ("discriminator" in state)


def test_the_fast_path_and_one_wait_in_a_step(case, monkeypatch):
    waits, layouts, optimizers = [], [], []

    def note_wait():
        if threading.current_thread() is threading.main_thread():
            waits.append(1)

    for name in ("item", "tolist", "__bool__", "__float__", "cpu"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, m=method: note_wait() or m(t))
    convolve, step = torch.nn.functional.conv2d, torch.optim.AdamW.step

    def watched_convolve(x, *args, **kwargs):
        y = convolve(x, *args, **kwargs)
        if y.requires_grad and min(x.shape[2:]) > 4:  # tiny grids stay in fp32
            layouts.append((y.dtype, y.is_contiguous(memory_format=torch.channels_last)))
        return y

    def watched_step(optimizer):
        optimizers.append((optimizer.defaults["fused"], len(waits)))
        return step(optimizer)

    monkeypatch.setattr(torch.nn.functional, "conv2d", watched_convolve)
    monkeypatch.setattr(torch.optim.AdamW, "step", watched_step)
    case.train(precision="bf16", micro_batch=2, steps=4, valid_every=100)
    fused, waited = zip(*optimizers, strict=True)
    assert all(fused) and set(np.diff(waited)) == {1}
    assert set(layouts) == {(torch.bfloat16, True)}


def test_help_lists_every_key_with_its_default(case):
    text = call(case.module, "--help").out
    for key in importlib.import_module(case.module).Settings.__dataclass_fields__:
        assert f"\n  {key}=" in text
    assert "seed=0\n      decides the weights" in text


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
