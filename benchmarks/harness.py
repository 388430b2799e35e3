"""What the benchmarks share: experiments, ways to drive and time a script, and a few scores."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import common
from common import Array, InputError
from tools import demo_data
from tools.metrics.errors import variance
from tools.metrics.spectra import spectra

TOOLS = Path(demo_data.__file__).parent
DEMOS = {"score": (1, 32), "consistency": (1, 64), "fields": (3, 32), "gan": (0, 32)}  # C, side
ROUNDS = 40  # each contestant's turns, as speeds drift
TURN = 0.25  # the least seconds in one
ENDLESS = dict.fromkeys(("steps", "log_every", "checkpoint_every"), 10**9)


def experiment(name: str, **changes: Any) -> tuple[ModuleType, Any]:
    """A script, as a module, and the settings of one of its experiments."""
    beside = Path(common.__file__).with_name("config.json")
    config = common.read_json(beside if beside.exists() else Path("config.json"))
    common.require(name in config, f"config.json has no experiment '{name}'; use the shipped one")
    script = importlib.import_module(config[name]["script"].removesuffix(".py"))
    return script, script.Settings(**{"run_dir": f"runs/{name}"} | config[name] | changes)


def runs_of(name: str) -> list[Path]:
    """The trained runs/NAME and runs/NAME_ANYTHING, but for those of other experiments."""
    config = common.read_json(Path("config.json")) if Path("config.json").exists() else {}
    others = tuple(other for other in config if other.startswith(f"{name}_"))
    folders = [Path("runs", name), *sorted(Path("runs").glob(f"{name}_*"))]
    trained = [run for run in folders if (run / "checkpoint.pt").exists()]
    return [run for run in trained if not run.name.startswith(others)]


def peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f'{error}; run `pip install ".[bench]"` in the checkout') from None


def on_random_data(
    folder: Path, name: str, channels: int, side: int, count: int = 16, **changes: Any
) -> tuple[ModuleType, Any]:
    """An experiment with no end, validation or saving, on files of the right shape."""
    script, cfg = experiment(name, **ENDLESS | {"samples": None, "snapshot_every": None} | changes)
    rng = np.random.default_rng(0)

    def written(key: str, channels: int) -> str:
        np.save(
            folder / f"{key}.npy", rng.random((count, channels, *[side] * cfg.ndim), np.float32)
        )
        return str(folder / f"{key}.npy")

    for key in ("train_data", "train_input", "valid_data", "valid_input"):
        if getattr(cfg, key, None):
            setattr(cfg, key, written(key, channels) if key.startswith("train") else None)
    for key, sensor in getattr(cfg, "sensors", {}).items():
        sensor.update(train_data=written(key, len(sensor["bands"])), valid_data=None)
    if getattr(cfg, "schedule", None) == "plateau":
        cfg.schedule = "linear"
    cfg = dataclasses.replace(cfg, run_dir=str(folder / name))
    with contextlib.redirect_stdout(None):
        script.load_data(cfg, torch.device("cpu"), {}, {})  # which settles the keys that are "auto"
    return script, cfg


@contextlib.contextmanager
def joined(script: ModuleType, cfg: Any, training: bool = True) -> Iterator[Any]:
    try:
        yield script.join_job(cfg, training)
    finally:
        dist.destroy_process_group()


def trained(script: ModuleType, cfg: Any) -> tuple[Any, float]:
    """The model, and the seconds that it took."""
    start = time.monotonic()
    with joined(script, cfg) as job:
        script.train(cfg, job)
    return script.load(cfg.run_dir), time.monotonic() - start


class Stepper:
    """A script's training, a step at a time. It neither logs nor saves."""

    def __init__(self, script: ModuleType, cfg: Any, job: Any) -> None:
        self.job = job
        self.examples, _ = script.load_data(cfg, job.device, {}, {})
        self.trainer = script.build_trainer(cfg, job, self.examples, {}, {})
        self.trainer.announce(range(cfg.steps), self.examples)
        read = functools.partial(script.micro_batches, cfg, job, self.examples)
        self.reader = common.BatchReader(cfg, read, range(cfg.steps), 0)
        self.batches = iter(self.reader)

    def step(self, count: int = 1) -> None:
        for schedule_step, batches in itertools.islice(self.batches, count):
            self.trainer.step(batches, schedule_step)


@contextlib.contextmanager
def stepping(script: ModuleType, cfg: Any) -> Iterator[Stepper]:
    with joined(script, cfg) as job:
        stepper = Stepper(script, cfg, job)
        yield stepper
        del stepper.batches  # which ends its reading threads


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def turn(seconds: list[float], least: float) -> Iterator[None]:
    """Repeat for at least `least` seconds, and add the mean time of a repeat to `seconds`."""
    start = now()
    count = 0
    while not count or time.perf_counter() - start < least:
        yield
        count += 1
    seconds.append((now() - start) / count)


def peak_anonymous(command: list[str], folder: Path) -> int:
    """The peak of a process's RssAnon in bytes, which leaves out mapped files."""
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return 1024 * peak


def spread_skill(errors: Array) -> float:
    """From the members less the truth, (M, ...). It is 1 for a calibrated ensemble of any size."""
    return float(np.sqrt(np.nanmean(variance(errors)) / np.nanmean(errors.mean(0) ** 2)))


def mean_spectra(pred: Array, truth: Array, periodic: bool) -> Array:
    """`spectra` over all samples and channels."""
    fields = np.ndindex(truth.shape[:2])
    each = [spectra(pred[:, *at].astype(float), truth[at].astype(float), periodic) for at in fields]
    return np.asarray(np.mean(each, axis=0))


def ridge_ensemble(x: Array, y: Array, new: Array, members: int = 16) -> Array:
    """(members, len(new), targets): a ridge regression, plus the errors of random training rows.

    The ridge is chosen, and the errors are taken, on five consecutive folds.
    """

    def predict(known: Array, rows: Array, ridge: float) -> Array:
        centre = x[known].mean(0)
        u, s, vt = np.linalg.svd(x[known] - centre, full_matrices=False)
        gains = s / (s**2 + ridge * (s**2).mean())
        mean = y[known].mean(0)
        return np.asarray(((rows - centre) @ vt.T * gains) @ (u.T @ (y[known] - mean)) + mean)

    folds = np.arange(len(x)) * 5 // len(x)
    errors = {}
    for ridge in np.geomspace(1e-3, 30, 10):
        guesses = [predict(folds != fold, x[folds == fold], ridge) for fold in range(5)]
        errors[ridge] = y - np.concatenate(guesses)
    best = min(errors, key=lambda ridge: (errors[ridge] ** 2).mean())
    picks = np.random.default_rng(0).integers(len(x), size=(members, len(new)))
    return np.asarray(predict(folds >= 0, new, best) + errors[best][picks])


def isotropic_filter(x: Array, y: Array, new: Array) -> Array:
    """Boxes (N, *grid) from predictors (N, K, *grid), by least squares in each Fourier shell."""
    x, y, new = (np.fft.rfftn(each, axes=(-3, -2, -1)) for each in (x, y, new))
    side = y.shape[1]
    k = np.meshgrid(*[np.fft.fftfreq(side)] * 2, np.fft.rfftfreq(side), indexing="ij")
    shells = np.round(side * np.linalg.norm(k, axis=0))
    found = np.zeros_like(new[:, 0])
    for shell in np.unique(shells):
        modes = shells == shell
        own = x[..., modes]
        normal = np.einsum("nam,nbm->ab", own, own.conj()).real
        weights = np.linalg.lstsq(normal, np.einsum("nam,nm->a", own, y[:, modes].conj()).real)[0]
        found[:, modes] = weights @ new[..., modes]
    return np.fft.irfftn(found, axes=(-3, -2, -1))
