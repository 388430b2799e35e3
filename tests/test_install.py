import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from launch import (
    ENVIRONMENT,
    ROOT,
    checkpoint,
    words,
)

COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def shell(*command):
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel():
    """From a copy, so that the build leaves nothing in the checkout."""
    for folder in ("tools", "benchmarks"):
        shutil.copytree(ROOT / folder, f"source/{folder}")
    for path in (*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"):
        shutil.copy(path, "source")
    shell(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source")
    return next(Path().glob("*.whl"))


def test_the_wheel_holds_every_script_and_every_command():
    names = set(zipfile.ZipFile(build_wheel()).namelist())
    assert {f"{module}.py" for module in (*CASES, "common")} <= names
    assert {entry.split(":")[0].replace(".", "/") + ".py" for entry in COMMANDS.values()} <= names
    assert "field_emulator_tools/benchmarks/speed.py" in names


@pytest.mark.slow
def test_an_installed_copy_runs_outside_the_checkout(rng):
    shell(sys.executable, "-m", "venv", "env")
    install = ("env/bin/pip", "install", "--no-compile", "-c", ROOT / "requirements.txt")
    shell(*install, f"git+{ROOT.as_uri()}")
    for command in COMMANDS:  # with no extras
        assert "usage:" in shell(f"env/bin/{command}", "--help")
    shell("env/bin/pip", "uninstall", "--yes", "field-emulators")
    shell(*install, f"{build_wheel()}[convert]")
    shutil.rmtree("source")
    np.save("x.npy", rng.random((4, 2, 8, 8)))
    sensors = {name: {"train_data": "x.npy", "bands": ["u", name]} for name in "ab"}
    own = {
        "train_gan": {"sensors": sensors},
        "train_fields": {"train_data": "x.npy", "train_input": "x.npy"},
    }
    for module in CASES:
        settings = own.get(module, {"train_data": "x.npy"}) | {"steps": 2, "widths": [4]}
        shell(
            "env/bin/torchrun",
            "--standalone",
            "--local-addr=127.0.0.1",
            "-m",
            module,
            *words(settings),
        )
        assert checkpoint(f"runs/{module.removeprefix('train_')}")["step"] == 2
    assert "RMSE" in shell("env/bin/field-evaluate", "--truth", "x.npy", "--pred", "x.npy")
    assert "nothing looks wrong" in shell("env/bin/field-convert", "--check", "x.npy")
    shutil.rmtree("env")
