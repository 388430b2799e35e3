"""For run.sh: resolve an experiment as its script will, so that a mistake stops the launch early.

    python tools/plan.py NAME [predict] [key=value ...]

It prints what run.sh needs to know, each thing ended by a NUL, which no name or path can hold.
"""

import contextlib
import importlib.util
import io
import json
import os
import re
import sys
import types
from pathlib import Path

import torch

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

DEMO = "train_score.py"


def import_script(path: str) -> types.ModuleType:
    """Import a script by its path, as a copy may have any name."""
    spec = importlib.util.spec_from_file_location("planned_script", path)
    if not (spec and spec.loader and Path(path).is_file()):
        raise common.InputError(f"config.json names {path}, which is not here or no Python script")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def plan(name: str, words: list[str]) -> dict[str, object]:
    experiment = common.read_json(Path("config.json")).get(name)
    path = str(experiment.get("script", DEMO)) if isinstance(experiment, dict) else DEMO
    script = import_script(path)
    sys.argv = [path, f"--experiment={name}", *words]
    command, cfg = script.SCRIPT.parse_command_line()
    latest = common.expand(cfg.run_dir) / "checkpoint.pt"
    if command == "train" and latest.exists():
        saved = script.SCRIPT.load_checkpoint(latest)
        cfg = cfg.over(saved["config"], (), "", "")

    ranks = 0 if cfg.device == "cpu" else torch.cuda.device_count()
    if command == "train" and cfg.batch_size != common.AUTO:
        ranks = min(ranks, cfg.batch_size // int(os.environ.get("SLURM_JOB_NUM_NODES", 1)))
    unpaired = script.Settings.script == "train_gan.py"
    noiseless = script.Settings.script == "train_fields.py" and not cfg.noisy
    sources = json.dumps(cfg.sensors if unpaired else cfg.train_data)
    demo = 2 if "data/demo/cosmologies/" in sources else int("data/demo/" in sources)
    demo = 3 if "data/demo/cosmo/train_redshift" in str(getattr(cfg, "train_input", "")) else demo
    scoring = f"--ndim {cfg.ndim}"
    if all(cfg.wraps):
        scoring += " --periodic"
    if re.search("data/demo/cosmo.*/train_displacement", sources):
        scoring += " --box-size 250"
    return {
        "script": as_operand(path),
        "run_dir": as_operand(cfg.run_dir),
        "output": as_operand(cfg.output or f"{cfg.run_dir}/prediction.npy"),
        "members": cfg.members or (1 if noiseless else 4),
        "ranks": ranks or 1,
        "demo": demo,
        "scored": int("valid_data" in sources if unpaired else cfg.valid_data is not None),
        "unpaired": int(unpaired),
        "stepped": int(bool(getattr(cfg, "history", 0))),
        "scoring": scoring,
    }


def as_operand(path: str) -> str:
    """The path, written so that no command takes it for an option."""
    return f"./{path}" if path.startswith("-") else str(common.expand(path))


def main() -> None:
    # What the script prints must not be taken for the plan, and it will print it again.
    with common.exit_on_bad_input(), contextlib.redirect_stdout(io.StringIO()):
        common.require(sys.argv[1:], "give the name of an experiment in config.json")
        facts = plan(sys.argv[1], sys.argv[2:])
    print(*facts.values(), sep="\0", end="\0")


if __name__ == "__main__":
    main()
