"""Forecasts, long runs and filled gaps."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Array
from tools.metrics.errors import fair_crps

from .harness import experiment, ridge_ensemble, spread_skill, trained


def kuramoto_sivashinsky(count: int, steps: int, side: int = 32, length: float = 32) -> Array:
    """(count, steps, 1, side, side): u' = -|∇u|²/2 - ∇²u - ∇⁴u less its mean, each half unit."""
    dt = 0.025
    ky = 2 * np.pi / length * side * np.fft.fftfreq(side)[:, None]
    kx = 2 * np.pi / length * side * np.fft.rfftfreq(side)
    k2 = kx**2 + ky**2
    kept = (k2 > 0) & (k2 < (2 * np.pi / length * side / 3) ** 2)
    decay = np.exp(dt * (k2 - k2**2))

    def tendency(u: Array) -> Array:
        slopes = np.fft.irfft2(1j * kx * u) ** 2 + np.fft.irfft2(1j * ky * u) ** 2
        return np.asarray(-0.5 * kept * np.fft.rfft2(slopes))

    u = kept * np.fft.rfft2(np.random.default_rng(0).normal(size=(count, 1, side, side)))
    frames = []
    spin_up = 200
    for _ in range(spin_up + steps):
        for _ in range(20):  # Heun's method, with the linear part exact
            first = tendency(u)
            u = decay * (u + dt / 2 * first) + dt / 2 * tendency(decay * (u + dt * first))
        frames.append(np.fft.irfft2(u))
    return np.stack(frames[spin_up:], axis=1).astype(np.float32)


def climate(x: Array) -> Array:
    """For each channel of (N, C, H, W): its deviation, and its power above half Nyquist."""
    k = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, x.shape[2:]), indexing="ij"))
    power = abs(np.fft.fft2(x - x.mean((2, 3), keepdims=True))) ** 2
    return np.stack([x.std((0, 2, 3)), power[..., k > 0.25].mean((0, 2))])


def long_run(script: Any, model: Any, valid: Array, reference: Array) -> dict[str, Any]:
    firsts = range(0, len(valid) - 12, 8)
    errors = np.zeros((3, valid.shape[1]))
    for first in firsts:
        members = script.generate(model, valid[first : first + 2], length=10, members=8)[:, -1]
        guesses = np.stack([members.mean(0), members[0], valid[first + 1]])
        errors += ((guesses - valid[first + 11]) ** 2).mean((2, 3))
    late = script.generate(model, valid[:2], length=1000, members=2)[:, 500:]
    deviation, fine_power = climate(np.concatenate(late)) / climate(reference)
    return {
        "mean_error_at_step_10_over_persistence": np.sqrt(errors[0] / errors[2]).tolist(),
        "member_error_at_step_10_over_persistence": np.sqrt(errors[1] / errors[2]).tolist(),
        "deviation": deviation.tolist(),
        "fine_power": fine_power.tolist(),
    }


def flow(_: Path) -> dict[str, Any]:
    script, cfg = experiment("fields_flow")
    reference = np.concatenate([np.load(path) for path in common.files_in(cfg.train_data)])
    return long_run(script, script.load(cfg.run_dir), np.load(cfg.valid_data), reference)


def flames(folder: Path) -> dict[str, Any]:
    valid, *runs = kuramoto_sivashinsky(9, 128)
    for number, x in enumerate(runs):
        np.save(folder / f"run_{number}.npy", x)
    keys = {"train_data": f"{folder}/run_*.npy", "valid_data": None, "run_dir": f"{folder}/run"}
    script, cfg = experiment("fields_flow", **keys)
    model, seconds = trained(script, cfg)
    return long_run(script, model, valid, np.concatenate(runs)) | {"seconds": seconds}


def atlantic(_: Path) -> dict[str, Any]:
    """A ridge from the last two steps to pressure at each lead, from the starts of leads.py."""
    cfg = experiment("fields_atlantic")[1]
    train, valid = (np.load(path).astype(float) for path in (cfg.train_data, cfg.valid_data))
    scale = train.std((0, 2, 3), keepdims=True)

    def predictors(x: Array, count: int) -> Array:
        steps = (x / scale)[:, :1].reshape(len(x), -1)  # vorticity only adds noise
        return np.hstack([steps[1:], 3 * np.diff(steps, axis=0)])[:count]

    starts = len(valid) - 21
    figures = {}
    for lead in (1, 4, 8, 20):
        count = len(train) - 1 - lead
        later = train[1 + lead :, 0].reshape(count, -1)
        now = train[1 : 1 + count, 0].reshape(count, -1)
        start, truth = (valid[1 + at :][:starts, 0].reshape(starts, -1) for at in (0, lead))
        scores = []
        for kept in (0, 0.5, 1):  # the share of persistence that the ridge leaves alone
            members = ridge_ensemble(
                predictors(train, count), later - kept * now, predictors(valid, starts)
            )
            scores.append(fair_crps(members + kept * start, truth).mean())
        figures[f"ridge_crps_at_{6 * lead}_h"] = min(scores)
    return figures


def gaps(folder: Path) -> dict[str, Any]:
    scene = Path("data/lst_modis_gaps")
    observed, truth = (common.open_array(f"{scene}/{name}.npy") for name in ("observed", "truth"))
    keys = {"train_data": f"{scene}/observed.npy", "run_dir": str(folder)}
    script, cfg = experiment("score_gaps", **keys)
    started = time.process_time()
    members = script.generate(trained(script, cfg)[0], np.array(observed), members=16)
    seconds = time.process_time() - started
    scored = np.isnan(observed) & ~np.isnan(truth)
    errors = members[:, scored].astype(float) - truth[scored]
    return {
        "crps": fair_crps(errors, 0 * errors[0]).mean(),
        "rmse": np.sqrt((errors.mean(0) ** 2).mean()),
        "spread_skill": spread_skill(errors),
        "core_seconds": seconds,
    }
