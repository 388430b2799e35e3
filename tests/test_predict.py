"""`predict` as a long job: it stops, resumes and locks its file, and each call has new noise."""

import contextlib
import importlib
import itertools
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from cases import CASES
from launch import (
    call,
    checkpoint,
    kill,
    run,
    running,
    wait_until,
)

import common


def predict(case, **changes):
    settings = case.predicting | {"members": 2, "micro_batch": 3, "output": "out.npy"}
    return call(case.module, "predict", **settings | changes)


@contextlib.contextmanager
def at_write(count, action):
    """Do something just before a piece's sample is handed in."""
    write = common.Output.write
    calls = itertools.count(1)

    def watched(*args):
        if next(calls) == count:
            action()
        write(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common.Output, "write", watched)
        yield calls


def crash(case, count, **changes):
    with at_write(count, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        predict(case, **changes)


def assert_same_file(first, second):
    assert Path(first).read_bytes() == Path(second).read_bytes()


def test_a_crash_loses_only_the_piece_in_hand(case):
    with at_write(0, None) as calls:
        predict(case, output="unbroken.npy")
    total = next(calls) - 1
    piece = 1 if case.module in ("train_fields", "train_gan") else 3  # a strip, or a micro-batch
    crash(case, 11)
    assert not Path("out.npy").exists()
    with at_write(0, None) as calls:
        assert "resuming at" in predict(case, log_every=7, lr=0.5).out
    assert next(calls) - 1 == total - 10 // piece * piece
    assert_same_file("out.npy", "unbroken.npy")
    assert not list(Path().glob("out.npy.*"))
    np.save("again.npy", np.load("out.npy"))
    assert_same_file("out.npy", "again.npy")  # the note of progress is gone


def test_max_minutes_stops_after_each_piece_and_changes_no_bit(solo):
    predict(solo, output="unbroken.npy")
    for done in (3, 6, 9, 12):
        assert f"stopped at {done} of 14" in predict(solo, max_minutes=1e-9).out
        assert Path("out.npy.stopped").read_text().startswith("max_minutes")
    predict(solo, max_minutes=1e-9)
    assert_same_file("out.npy", "unbroken.npy")
    assert not Path("out.npy.stopped").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_leaves_its_mark_at_once_and_then_stops(solo, number):
    def send():
        signal.raise_signal(number)
        # torchrun sends SIGTERM after a crash too, so it counts only once all ranks have stopped.
        assert Path("out.npy.stopped").exists() == (number != signal.SIGTERM)

    handler = signal.getsignal(number)
    with at_write(5, send):
        assert "stopped at 6 of 14" in predict(solo).out
    assert signal.getsignal(number) == handler and not Path("out.npy").exists()
    assert Path("out.npy.stopped").read_text() == f"{number.name}\n"


def test_a_priors_trajectories_resume(rng):
    np.save("x.npy", rng.standard_normal((6, 1, 4, 4)))
    tiny = {"widths": [4], "markov_order": 1, "steps": 1, "run_dir": "run", "sample_steps": 2}
    call("train_score", train_data="x.npy", **tiny)
    call("train_score", "predict", **tiny, input="x.npy", members=2, output="unbroken.npy")
    for _ in range(2):
        call("train_score", "predict", **tiny, input="x.npy", members=2, max_minutes=1e-9)
    assert_same_file("run/prediction.npy", "unbroken.npy")


@pytest.mark.parametrize("change", ["seed", "sample_steps", "precision", "input", "checkpoint"])
@pytest.mark.slow
def test_a_partial_file_of_other_work_is_never_mixed_in(solo, change):
    x = np.load(solo.predicting["input"])
    np.save("x.npy", x)
    shutil.copy(solo.run_dir / "checkpoint.pt", "model.pt")
    files = {"input": "x.npy", "checkpoint": "model.pt"}
    crash(solo, 8, **files)
    if change == "input":
        x[0, 0, 0, 0] += 0.1
        np.save("x.npy", x)
    if change == "checkpoint":
        shutil.copy(solo.run_dir / "snapshot_0000006.pt", "model.pt")
    other = {"seed": 1, "sample_steps": 3, "precision": "bf16"}
    files |= {key: value for key, value in other.items() if key == change}
    assert "starting afresh" in predict(solo, **files).out
    predict(solo, **files, output="clean.npy")
    assert_same_file("out.npy", "clean.npy")


def test_a_second_predict_on_one_output_is_refused(solo):
    predict(solo, output="alone.npy")

    def second():
        script = importlib.import_module(solo.module)
        cfg = script.Settings(**solo.predicting, output="out.npy")
        with pytest.raises(common.InputError, match=r"another job is writing out\.npy"):
            script.predict(cfg, script.join_job(cfg, training=False))

    with at_write(5, second):
        predict(solo)
    assert_same_file("out.npy", "alone.npy")


def test_a_file_that_was_finished_before_its_lock_was_won_is_left_alone(monkeypatch):
    first, second = (common.Output(Path("out.npy"), (2, 3), {}, "predict") for _ in range(2))
    first.create()
    first.write(0, np.ones((2, 3)))
    lock = common._lock
    monkeypatch.setattr(common, "_lock", lambda *args: first.finish() or lock(*args))
    with pytest.raises(common.InputError, match="another job"):
        second.create()
    assert np.load("out.npy").tolist() == [[1] * 3] * 2


@pytest.mark.slow
def test_kill_9_on_two_ranks_of_which_one_writes_and_a_resume_on_one(solo):
    many = {"members": 40, "micro_batch": 3, "output": "out.npy"}
    predict(solo, **many | {"output": "unbroken.npy"})
    Path("spy.py").write_text(
        "import os, sys, train_score\n"
        "def spy(event, args):\n"
        "    if event == 'open' and str(args[0]).endswith('.npy.partial'):\n"
        "        os.makedirs('opened by ' + os.environ['RANK'], exist_ok=True)\n"
        "sys.addaudithook(spy)\n"
        "train_score.main()\n"
    )

    def done():
        output = common.Output(Path("out.npy"), np.load("unbroken.npy", "r").shape, {}, "predict")
        note = output.partial.read_bytes()[output.size :][:8] if output.partial.exists() else b""
        return int.from_bytes(note, "little")

    spy = Path("spy.py").resolve()
    with running(spy, "predict", ranks=2, fork=True, **solo.predicting | many) as process:
        wait_until(process, lambda: done() >= 12)
        kill(process)
    assert Path("opened by 0").exists() and not Path("opened by 1").exists()
    assert f"resuming at {done()}," in predict(solo, **many).out
    np.testing.assert_allclose(np.load("out.npy"), np.load("unbroken.npy"), atol=1e-4)


@pytest.mark.slow
def test_one_rank_stops_and_three_go_on(case):
    predict(case, output="unbroken.npy")
    predict(case, max_minutes=1e-9)
    settings = case.predicting | {"members": 2, "micro_batch": 2, "output": "out.npy"}
    assert "resuming at" in run(case.script, "predict", ranks=3, fork=True, **settings)
    np.testing.assert_allclose(np.load("out.npy"), np.load("unbroken.npy"), atol=1e-3)


def test_separate_calls_draw_independent_noise_unless_it_is_common(case):
    script = importlib.import_module(case.module)
    model = script.load(case.run_dir)
    x = np.load(case.predicting["input"])[:1]

    def noise(x, **keys):
        """Of many members, as some noise is one draw for a whole field."""
        members = script.generate(model, x, members=48, **CASES[case.module][2], **keys)
        return (members - members.mean(0)).ravel()

    np.testing.assert_array_equal(noise(x), noise(x.copy(order="F")))
    assert abs(np.corrcoef(noise(x), noise(x + 1e-3))[0, 1]) < 0.2
    assert np.corrcoef(noise(x, common_noise=True), noise(x + 1e-3, common_noise=True))[0, 1] > 0.99


def test_the_output_may_not_name_the_runs_data_even_from_another_folder(case):
    for name in ("train", "valid", "train_input", "valid_input", "train_fine", "valid_fine"):
        shutil.copy(case.run_dir.parent / f"{name}.npy", ".")
    local = json.loads(json.dumps(case.settings).replace(f"{case.run_dir.parent}/", ""))
    call(case.module, **local | {"steps": 1, "run_dir": "run"})
    before = Path("train.npy").read_bytes()
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        for output in ("../train.npy", "../valid.npy"):
            error = predict(case, run_dir="../run", output=output, status=2).err
            assert "would overwrite the run's data" in error
    state = checkpoint("run")
    del state["folder"]  # as 2bb9a26 wrote it
    torch.save(state, "run/checkpoint.pt")
    assert "would overwrite" in predict(case, run_dir="run", output="train.npy", status=2).err
    assert Path("train.npy").read_bytes() == before


@pytest.mark.parametrize("moment", ["replace", "write_description"])
def test_a_kill_as_predict_ends_loses_nothing(solo, monkeypatch, moment):
    call(solo.module, "predict", **solo.predicting, output="whole.npy")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        owner = Path if moment == "replace" else common
        patch.setattr(owner, moment, mock.Mock(side_effect=KeyboardInterrupt))
        call(solo.module, "predict", **solo.predicting, output="y.npy")
    assert "resuming at 7" in call(solo.module, "predict", **solo.predicting, output="y.npy").out
    assert Path("y.npy").read_bytes() == Path("whole.npy").read_bytes()
    assert common.read_description("y.npy") and not Path("y.npy.finishing").exists()
