"""A run folder that a release wrote opens, predicts the same and resumes in every later one.

releases/ holds tiny runs of each, stopped half way, with what that release went on to give. They
are never regenerated.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import ROOT, call, checkpoint, metrics

import common

RELEASES = ROOT / "tests/releases"
RUNS = [
    (release.name, name)
    for release in sorted(RELEASES.iterdir())
    for name in json.loads((release / "config.json").read_text())
]


@pytest.fixture(params=RUNS, ids="-".join)
def run(request):
    """The name of an experiment of ./config.json, and its script's."""
    release, name = request.param
    shutil.copytree(RELEASES / release, ".", dirs_exist_ok=True)
    script = json.loads(Path("config.json").read_text())[name]["script"]
    return name, script.removesuffix(".py")


def test_it_predicts_the_same(run):
    name, module = run
    keys = {}
    if Path("expected").exists():
        expected = np.load(f"expected/{name}.npy")
    else:  # 2bb9a26 drew the same noise for every input
        expected = np.load(f"{name}.npy")
        keys = {"input": "x.npy", "common_noise": True}
    experiment = json.loads(Path("config.json").read_text())[name]
    if experiment.get("time_factor"):  # its input's dates are not twice as far apart as training's
        Path("coarse.about.json").unlink()
    if name == "fields_eulerian":  # it has no noise, and its members were copies
        keys = {"members": 1}
        expected = expected[:1]
    call(module, "predict", "--experiment", name, **keys)
    np.testing.assert_allclose(np.load(f"{name}/prediction.npy"), expected, rtol=1e-3, atol=1e-3)

    experiment |= keys
    fields = common.Fields("input", experiment["input"], experiment.get("ndim", 2))
    x = np.stack([fields.read(row) for row in range(len(fields))])
    if (from_array := Path(f"expected/{name}_from_array.npy")).exists():
        expected = np.load(from_array)  # an array has no latitudes to weight its cells by
    given = {key: experiment[key] for key in ("members", "parameters", *keys) if key in experiment}
    given.pop("input", None)
    script = importlib.import_module(module)
    found = script.generate(script.load(name), x, **given)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("with_its_experiment", [True, False])
def test_it_resumes_to_the_same_losses(run, with_its_experiment):
    name, module = run
    if with_its_experiment:
        call(module, "--experiment", name)
    else:
        Path("config.json").unlink()
        call(module, run_dir=name)
    if Path("expected").exists():
        expected = map(json.loads, Path(f"expected/{name}.jsonl").read_text().splitlines())
        for found, line in zip(metrics(name), expected, strict=True):
            for key, value in line.items():
                # From one CPU to another, a release's own gradient norms differ by up to 1%.
                tolerance = 0.03 if key == "grad_norm" else 2e-3
                assert found[key] == pytest.approx(value, rel=tolerance), key
    else:
        (line,) = metrics(name)
        assert line["loss"] == pytest.approx(np.load(f"{name}_loss.npy"), rel=1e-3)
        assert checkpoint(name)["config"]["optimizer"] == "AdamW"


@pytest.mark.slow
def test_changed_data_and_a_newer_format_are_refused(run):
    name, module = run
    for path in Path().glob("*.npy"):
        np.save(path, np.load(path) + 273.15)
    assert "has changed since it was read" in call(module, "--experiment", name, status=2).err
    torch.save(checkpoint(name) | {"format": 2}, f"{name}/checkpoint.pt")
    assert "newer format 2" in call(module, "--experiment", name, status=2).err
