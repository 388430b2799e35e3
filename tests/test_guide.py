"""The commands of docs/guide.md."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from launch import ROOT, call, checkpoint
from samples import smooth


def run_python_lines(block):
    printed = ""
    for line in block.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line)
        if program == "python":
            printed += call(Path(words[0]).stem, *words[1:]).out
    return printed


@pytest.mark.slow
def test_its_commands_run_as_written(rng):
    page = (ROOT / "docs/guide.md").read_text()
    first, large = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    Path("data").mkdir()
    for name in ("train", "valid", "data/train_0", "data/valid"):
        np.save(f"{name}.npy", 280 + smooth(rng, 32, 8))
    skill = re.search(r"CRPS skill +(\S+)", run_python_lines(first))
    assert float(skill[1]) > 0.1 and Path("runs/first/report.png").exists()

    (experiment,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    Path("config.json").write_text(json.dumps(json.loads(f"{{{experiment}}}")))
    run_python_lines(large.replace("max_minutes=1", "max_minutes=1e-9"))
    assert checkpoint("runs/mine")["step"] == 1
