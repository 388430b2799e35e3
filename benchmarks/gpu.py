"""Each script at its published size, in every precision that a GPU has, compiled and not."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import common
from benchmarks import speed

EXPERIMENTS = tuple(speed.PUBLISHED)
STEPS = 6  # before the resume, and again after it


def prediction_keys(cfg: Any) -> dict[str, Any]:
    """One training sample as the input; for a downscaler, the block means of one window."""
    if hasattr(cfg, "sensors"):
        source, target, *_ = cfg.sensors
        sample = {"path": cfg.sensors[source]["train_data"], "rows": [0, 1]}
        return {"input": sample, "source": source, "target": target}
    if getattr(cfg, "train_input", None):
        return {"input": {"path": cfg.train_input, "rows": [0, 1]}}
    fine = np.load(cfg.train_data)[: getattr(cfg, "window", 1) : getattr(cfg, "time_factor", 1)]
    path = Path(cfg.run_dir, "coarse.npy")
    np.save(path, common.Blocks(cfg.factor).means(fine, np.ones_like(fine)))
    return {"input": str(path)}


def exercise(script: Any, cfg: Any, rounds: int) -> dict[str, Any]:
    """Train, resume and predict; then race the plain loop."""
    on_gpu = cfg.device == "cuda"
    torch.compiler.reset()
    for steps in (STEPS, 2 * STEPS):
        if on_gpu:  # of the second launch alone, as in the first cuDNN tries out its algorithms
            torch.cuda.reset_peak_memory_stats()
        short = dataclasses.replace(cfg, steps=steps, log_every=STEPS // 2)
        with speed.joined(script, short) as job:
            script.train(short, job)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
    with speed.joined(script, cfg, training=False) as job:
        start = time.monotonic()
        script.predict(dataclasses.replace(cfg, **prediction_keys(cfg)), job)
        seconds = time.monotonic() - start
    finite = np.isfinite(np.load(Path(cfg.run_dir, "prediction.npy"))).all()
    saved = common.load_checkpoint(Path(cfg.run_dir, "checkpoint.pt"), script.SCRIPT)
    last = common.read_log(Path(cfg.run_dir, "metrics.jsonl").read_bytes())[-1]
    figures = speed.race(script, dataclasses.replace(cfg, run_dir=f"{cfg.run_dir}_race"), rounds)
    return figures | {
        "peak_gigabytes": peak,
        "data_wait_share": last["data_wait_share"],
        "resumed_to_step": last["step"],
        "skipped_steps": saved["step"] - saved["ema_updates"],
        "prediction_seconds": seconds,
        "prediction_is_finite": bool(finite),
    }


def gpu(folder: Path, device: str = "cuda") -> dict[str, Any]:
    """On a CPU the sizes are tiny and no kernel is generated, which only exercises this code."""
    on_gpu = device == "cuda"
    common.require(not on_gpu or torch.cuda.is_available(), "no GPU here; try --device cpu")
    traced = functools.partial(torch.compile, backend="aot_eager")
    figures = {}
    for name, precision, compiled in itertools.product(
        EXPERIMENTS, ("bf16", "fp16"), (False, True)
    ):
        channels, side, *_ = speed.PUBLISHED[name]
        changes = {"device": device, "precision": precision, "compile": compiled}
        published = speed.experiment(name)[1]
        changes |= {"batch_size": published.micro_batch or published.batch_size}
        if not on_gpu:
            side = 8
            changes |= {"widths": [4], "batch_size": 1, "workers": 1}
            changes |= {"sample_steps": 2} if name.startswith("score") else {}
            changes |= {"factor": 4} if name == "score_cosmo_rea" else {}
        count = getattr(published, "window", 1) + 1
        with (
            tempfile.TemporaryDirectory(dir=folder) as own,
            contextlib.nullcontext() if on_gpu else mock.patch.object(torch, "compile", traced),
        ):
            script, cfg = speed.on_random_data(Path(own), name, channels, side, count, **changes)
            if name == "gan_geostationary" and not on_gpu:
                cfg.sensors.popitem()  # two sensors trace three times as fast
            title = f"{name}, {precision}, {'compiled' if compiled else 'eager'}"
            figures[title] = exercise(script, cfg, rounds=3 if on_gpu else 1)
            print(title, figures[title])
    return figures
