"""Time to the first release's held-out error, in physical units."""

import json
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import common

ROOT = Path(__file__).resolve().parents[1]
EXPERIMENTS = ("gan", "fields", "score", "consistency", "fields_superres", "score_weather")


def train_and_score(scripts: Path, name: str, run: Path) -> dict[str, Any]:
    """The whole training command's time, and the scores of 4 members as run.sh would give them."""
    config = common.read_config(scripts / "config.json")[name]
    tools = ROOT / "tools"

    def python(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)

    command = [scripts / config["script"], "--config", scripts / "config.json"]
    command += ["--experiment", name]
    start = time.monotonic()
    python(*command, "train", f"run_dir={run}")
    seconds = time.monotonic() - start
    python(tools / "holdout.py", run)
    members = [] if name in ("fields", "gan") else ["members=4"]  # those two are scored by a mean
    python(*command, "predict", f"run_dir={run}", f"input={run}/input.npy", *members)
    files = ["--truth", run / "truth.npy", "--pred", run / "prediction.npy"]
    grid = ["--ndim", config.get("ndim", 2), *["--periodic"] * bool(config.get("periodic"))]
    python(tools / "evaluate.py", *files, *grid, "--json", run / "scores.json")
    channels = json.loads((run / "scores.json").read_text())["channels"]
    shutil.rmtree(run)
    errors = [each["rmse"] ** 2 if name == "fields" else each["crps"] for each in channels]
    melr = np.mean([each["melr"] for each in channels])
    return {"seconds": seconds, "error": np.mean(errors), "melr": melr}


def unpack_release(folder: Path) -> Path:
    archive = ROOT / "tests/release_1.tar.xz"
    common.require(archive.exists(), "this needs the checkout, which holds the first release")
    with tarfile.open(archive) as release:
        release.extractall(folder / "release", filter="data")
    return folder / "release"


def sooner(folder: Path) -> dict[str, Any]:
    """A `ratio` counts only where today's experiment has `reached` the released one's error."""
    release = unpack_release(folder)
    figures = {}
    for name in EXPERIMENTS:
        old = train_and_score(release, name, folder / "old")
        new = train_and_score(ROOT, name, folder / "new")
        figures[name] = {
            "release": old,
            "today": new,
            "ratio": old["seconds"] / new["seconds"],
            "reached": bool(new["error"] <= old["error"]),
        }
        print(name, figures[name], file=sys.stderr)
    return figures
