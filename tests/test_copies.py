"""What happens to a person who copies a script and changes it."""

import ast
import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES
from launch import (
    ENVIRONMENT,
    ROOT,
    assert_same_run,
    call,
    checkpoint,
    copy_of,
    metrics,
)

import common

TINY = {"train_data": "y.npy", "train_input": "x.npy", "widths": [4, 4], "steps": 2, "warmup": 0}
TINY |= {"batch_size": 2, "run_dir": "run", "log_every": 1, "lr": 0.05}
STEM = "        self.stem = nn.Linear(inputs, cfg.widths[0])\n"
HEAD = "        return self.head(x.movedim(1, -1))\n"
KERNEL_OF_5 = ("conv(width, width, 3)", "conv(width, width, 5)")


@pytest.fixture
def pairs(rng):
    x = rng.standard_normal((4, 2, 8, 8))
    np.save("x.npy", x)
    np.save("y.npy", x + 0.3 * rng.standard_normal(x.shape))


def with_layer(layer):
    return [
        (STEM, f"{STEM}        self.extra = {layer}\n"),
        (HEAD, f"        x = self.extra(x)\n{HEAD}"),
    ]


@pytest.mark.parametrize("module", CASES)
def test_a_script_imports_only_common(module):
    text = (ROOT / f"{module}.py").read_text()
    tree = ast.parse(text)
    imported = {a.name for node in ast.walk(tree) if type(node) is ast.Import for a in node.names}
    imported |= {node.module for node in ast.walk(tree) if type(node) is ast.ImportFrom}
    foreign = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert foreign == {"common", "numpy", "torch", "torch_ema"}


def test_a_renamed_copy_trains_alike_in_a_folder_of_its_own(case):
    copy_of(case.script, "my_idea")
    call("my_idea", **case.settings)
    (run_dir,) = Path("runs").iterdir()
    assert run_dir.name.startswith("my_idea")
    assert_same_run(case.run_dir, run_dir)


def checkout_with_copy(case):
    shutil.copytree(ROOT / "tools", "tools")
    for name in ("run.sh", "common.py"):
        shutil.copy(ROOT / name, ".")
    shutil.copy(ROOT / case.script, "my idea-2.py")
    experiment = case.settings | CASES[case.module][2] | {"script": "my idea-2.py", "steps": 2}
    if "sensors" in experiment:  # both see the same scenes, so there is a truth
        a = experiment["sensors"]["a"]
        experiment["sensors"] = {"a": a, "b": a | {"bands": ["u", "w"]}}
    Path("config.json").write_text(json.dumps({"mine": experiment}))


def test_run_sh_plans_a_renamed_copy(case):
    checkout_with_copy(case)
    plan = call("plan", "mine").out.split("\0")
    assert plan[:4] == ["my idea-2.py", "runs/mine", "runs/mine/prediction.npy", "4"]
    assert plan[6:8] == ["1", str(int(case.module == "train_gan"))]


@pytest.mark.slow
def test_run_sh_trains_and_scores_a_renamed_copy(case):
    checkout_with_copy(case)
    environment = ENVIRONMENT | {"PYTHON": sys.executable}
    done = subprocess.run(["./run.sh", "mine"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(Path("runs/mine/scores.json").read_text())["members"] == 4


def test_a_copy_with_new_keys_and_state_opens_an_older_checkpoint(case, monkeypatch):
    @dataclasses.dataclass
    class Normalization(common.Normalization):
        offset: float = 0.0

    monkeypatch.setattr(common, "Normalization", Normalization)
    setting = ("    # Model\n", "    # Model\n    dropout: float = 0.0  # new\n")
    key = ("\nOPTIMIZER_KEYS =", '\nMODEL_KEYS += ("dropout",)\nOPTIMIZER_KEYS =')
    counter = ("    samples_seen: int = 0\n", "    samples_seen: int = 0\n    epochs: int = 7\n")
    script = copy_of(case.script, "my_idea", setting, key, counter)
    shutil.copytree(case.run_dir, "run")
    assert script.load("run").cfg.dropout == 0
    settings = case.settings | {"run_dir": "run", "steps": 13}
    assert "dropout is 0.5, but was 0.0" in call("my_idea", **settings, dropout=0.5, status=2).err
    assert "resuming at step 12" in call("my_idea", **settings).out
    saved = checkpoint("run")
    assert saved["epochs"] == 7 and saved["config"]["dropout"] == 0
    assert all(norm["offset"] == 0 for norm in saved["normalization"].values())


def test_a_copy_with_a_new_layer_is_told_that_the_checkpoint_lacks_it(pairs):
    call("train_fields", **TINY)
    copy_of("train_fields.py", "my_idea", *with_layer("nn.Conv2d(4, 4, 1)"))
    for words in (["steps=3"], ["predict", "input=x.npy"]):
        error = call("my_idea", *words, **{k: TINY[k] for k in TINY if k != "steps"}, status=2).err
        assert "holds another network" in error and "vnet.extra.weight" in error


def test_a_copy_with_buffers_predicts(pairs):
    script = copy_of("train_fields.py", "my_idea", *with_layer("nn.BatchNorm2d(4)"))
    call("my_idea", **TINY)
    kept = checkpoint("run")["model"]["vnet.extra.running_mean"]
    assert kept.any() and torch.equal(script.load("run").vnet.extra.running_mean, kept)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        ("nn.Conv2d(4, 4, 3, padding=1)", {"periodic": True}),
        ("nn.Conv2d(4, 4, (1, 3), padding=(0, 1))", {"widths": [4]}),
        ("nn.Conv2d(4, 4, 3, padding=1)", {"widths": [4], "blocks": 3, "patch": 2}),
        ("nn.GroupNorm(2, 4)", {}),
    ],
)
@pytest.mark.slow
def test_a_layer_that_would_leave_seams_is_refused_unless_there_are_no_tiles(
    pairs, layer, settings
):
    copy_of("train_fields.py", "my_idea", *with_layer(layer))
    error = call("my_idea", **TINY | settings, status=2).err
    assert "tiles differ" in error and "margin()" in error and not Path("run").exists()
    assert "keep tile=null" in call("my_idea", **TINY | settings, tile=None).out
    error = call("my_idea", "predict", run_dir="run", input="x.npy", tile=64, status=2).err
    assert "tiles differ" in error


@pytest.mark.parametrize("periodic", [False, True])
def test_a_wider_kernel_gets_advice_that_works(pairs, periodic):
    copy_of("train_fields.py", "my_idea", KERNEL_OF_5)
    error = call("my_idea", **TINY, periodic=periodic, status=2).err
    assert "shapes do not fit" in error and "WrapAround" in error and "margin()" in error

    wider = ("pad(x, wraps, 1)", "pad(x, wraps, 2)")
    reach = ("    reach = cfg.blocks ", "    reach = 2 * cfg.blocks ")
    script = copy_of("train_fields.py", "mended", KERNEL_OF_5, wider, reach)
    call("mended", **TINY, periodic=periodic)
    model = script.load("run")
    tiled, whole = (script.generate(model, np.load("x.npy"), tile=tile) for tile in (4, None))
    np.testing.assert_allclose(tiled, whole, atol=1e-5)


def test_every_script_refuses_tiles_that_its_network_cannot_have(case):
    if case.module == "train_gan":
        changes = [("h = block(h, wraps)", "h = block(h - h.mean(1, keepdim=True), wraps)")]
    else:
        changes = with_layer("nn.GroupNorm(2, 8)")
    copy_of(case.script, "my_idea", *changes)
    assert "tiles differ" in call("my_idea", **case.settings, tile=4, status=2).err
    call("my_idea", **case.settings | {"steps": 1}, tile=None, run_dir="run")
    predicting = case.predicting | {"run_dir": "run", "tile": 4}
    assert "tiles differ" in call("my_idea", "predict", **predicting, status=2).err


def test_the_manuals_experiment_works_as_written(pairs):
    """Each diff there is one line of context and one new line."""
    diffs = re.findall(r"```diff\n (.*\n)\+(.*\n)", (ROOT / "docs/python.md").read_text())
    copy_of("train_fields.py", "weighted", *[(old, old + new) for old, new in diffs])
    call("train_fields", **TINY)
    call("weighted", **TINY | {"emphasis": 2, "run_dir": "weighted"})
    x = np.load("x.npy")
    y = np.load("y.npy")
    expected = 1 + 2 * np.average((y / y.std()).clip(0), weights=(y - x) ** 2)
    ratio = metrics("weighted")[0]["loss"] / metrics("run")[0]["loss"]
    assert ratio == pytest.approx(expected, 0.15)
