"""What the first release, commit 2bb9a26, promised. Its fixtures are never regenerated.

format_1/ holds a run folder of each script, and release_1.tar.xz its source and config.json.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch import ROOT, assert_same_run, call, checkpoint, copy_of, metrics

import common
import train_score

with tarfile.open(ROOT / "tests/release_1.tar.xz") as archive:
    RELEASED = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
MODULES = [name for name in RELEASED if name.endswith(".py")]


@pytest.fixture
def old_script(case):
    """The name of a copy of the released script, which imports today's common.py."""
    Path("source.txt").write_bytes(RELEASED[case.script])
    copy_of(Path("source.txt").resolve(), "released")
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield "released"
    for number, handler in handlers.items():  # it does not give them back
        signal.signal(number, handler)


@pytest.fixture
def old_run(case):
    """The name of an experiment in ./config.json, whose run the first release began."""
    shutil.copytree(ROOT / "tests/releases/2bb9a26", ".", dirs_exist_ok=True)
    return case.module.removeprefix("train_")


def retune(name, **changes):
    config = json.loads(Path("config.json").read_text())
    config[name] |= changes
    Path("config.json").write_text(json.dumps(config))


def assert_callable_as_released(node, function):
    """The same arguments in the same order, and a default for each that had one or is new."""
    names = [argument.arg for argument in node.args.args if argument.arg != "self"]
    names = names[1:] if inspect.ismethod(function) else names  # a class method is bound
    now = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    assert [p.name for p in now[: len(names)]] == names, function
    optional = now[len(names) - len(node.args.defaults) :]
    assert all(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in optional)


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_is_where_it_was_with_its_signature(path):
    module = importlib.import_module(Path(path).stem)
    for node in ast.parse(RELEASED[path]).body:
        if isinstance(node, ast.Assign):
            names = [n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name)]
            assert all(hasattr(module, name) for name in names if name != "AVX2"), names
        if getattr(node, "name", "_").startswith("_"):
            continue
        thing = getattr(module, node.name)
        if isinstance(node, ast.FunctionDef):
            assert_callable_as_released(node, thing)
            continue
        fields = [member.target.id for member in node.body if isinstance(member, ast.AnnAssign)]
        if fields:
            assert [key for key in inspect.signature(thing).parameters if key in fields] == fields
        for member in node.body:
            name = getattr(member, "name", "_")
            if name == "__init__" or not name.startswith("_"):
                method = getattr(thing, name)
                if not isinstance(method, property) and node.name != "WrapAround":  # by `apply`
                    assert_callable_as_released(member, method)


def test_every_released_experiment_is_still_there_and_its_keys_still_parse():
    today = json.loads((ROOT / "config.json").read_text())
    for name, values in json.loads(RELEASED["config.json"]).items():
        assert today[name]["script"] == values["script"]
        common.build(importlib.import_module(values["script"][:-3]).Settings, values)


def test_a_released_script_runs_on_this_common_and_hands_its_run_over(case, old_script):
    settings = case.settings | {"run_dir": "old"}
    call(old_script, **settings, max_minutes=1e-9)
    shutil.copytree("old", "handed_over")
    call(old_script, **settings)
    case.train(run_dir="handed_over")
    for old, new in zip(metrics("old"), metrics("handed_over"), strict=True):
        if case.module == "train_score":  # that release tied each row to a level of noise
            assert old.pop("valid_loss", 0) == pytest.approx(new.get("valid_loss", 0), rel=0.2)
        assert old == pytest.approx({key: new[key] for key in old}, rel=1e-5)
    torch.testing.assert_close(checkpoint("handed_over")["ema"], checkpoint("old")["ema"])

    predicting = case.predicting | {"run_dir": "old", "members": 2}
    call(old_script, "predict", **predicting, output="old.npy")
    call(case.module, "predict", **predicting, output="new.npy", common_noise=True)
    np.testing.assert_allclose(np.load("new.npy"), np.load("old.npy"), atol=1e-4)


def test_format_1_still_predicts_and_resumes(case, old_run):
    call(case.module, "predict", input="x.npy", common_noise=True)
    expected = np.load(f"{old_run}.npy")
    np.testing.assert_allclose(np.load(f"{old_run}/prediction.npy"), expected, atol=1e-3)
    script = importlib.import_module(case.module)
    y = script.generate(script.load(old_run), np.load("x.npy"), common_noise=True)
    np.testing.assert_allclose(y, expected, atol=1e-3)
    assert script.Settings(**checkpoint(old_run)["config"]).lr == 0.02

    call(case.module)
    assert checkpoint(old_run)["config"]["optimizer"] == "AdamW"
    assert [line["step"] for line in metrics(old_run)] == [4]
    assert metrics(old_run)[0]["loss"] == pytest.approx(np.load(f"{old_run}_loss.npy"), rel=1e-3)
    torch.save(checkpoint(old_run) | {"format": 2}, f"{old_run}/checkpoint.pt")
    assert "newer format 2" in call(case.module, status=2).err


def test_an_old_run_outlives_a_retuned_experiment_and_new_defaults(case, old_run):
    shutil.copytree(old_run, "untouched")
    call(case.module, run_dir="untouched")
    retune(old_run, widths=[5], lr=0.5, batch_size=3, steps=3, log_every=2)
    copy_of(case.script, "later", ("ema_decay: Decay = 0.999", "ema_decay: Decay = 0.01"))
    for _ in range(2):  # also once this release has saved the run
        printed = call("later", run_dir=old_run, max_minutes=1e-9).out
        notice = next(line for line in printed.splitlines() if "checkpoint wins" in line)
        assert all(word in notice for word in ("widths=[", "lr=0.02", "ema_decay=0.999", "steps=4"))
    assert "log_every" not in notice
    call("later", run_dir=old_run)
    assert_same_run("untouched", old_run)


def test_the_command_line_still_has_its_say_in_an_old_run(case, old_run):
    assert "widths is (5,), but was" in call(case.module, widths=[5], status=2).err
    retune(old_run, steps=5, lr=0.5)  # a run may always be made longer
    call(case.module, lr=0.05)
    assert metrics(old_run)[-1]["step"] == 5
    assert metrics(old_run)[-1]["lr"] == pytest.approx(0.05 / 5)


def test_a_run_of_this_release_follows_config_json(case, old_run):
    call(case.module, run_dir="new", max_minutes=1e-9)
    retune(old_run, lr=0.4)
    call(case.module, run_dir="new")
    assert metrics("new")[-1]["lr"] == pytest.approx(0.4 / 4)
    retune(old_run, widths=[5])
    assert "widths is (5,), but was" in call(case.module, run_dir="new", status=2).err


def test_from_python_an_old_run_keeps_what_is_left_to_the_defaults():
    shutil.copytree(ROOT / "tests/releases/2bb9a26", ".", dirs_exist_ok=True)
    cfg = train_score.Settings(train_data="x.npy", train_input="x.npy", run_dir="score", steps=5)
    job = train_score.join_job(cfg, training=True)
    try:
        with pytest.raises(common.InputError, match="widths is"):
            train_score.train(dataclasses.replace(cfg, widths=(5,)), job)
        train_score.train(cfg, job)
    finally:
        dist.destroy_process_group()
    saved = checkpoint("score")
    assert (saved["step"], saved["config"]["widths"], saved["config"]["lr"]) == (5, (2, 2), 0.02)
