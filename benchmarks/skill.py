"""The skill of trained models, beside exact answers and simple methods."""

import itertools
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import train_consistency
import train_score
from common import Array, Fields
from tools.conversion import grids
from tools.metrics.density import cloud_in_cell
from tools.metrics.errors import fair_crps
from tools.metrics.scoring import score_channel

from .harness import (
    TOOLS,
    experiment,
    isotropic_filter,
    joined,
    mean_spectra,
    peak_anonymous,
    runs_of,
    spread_skill,
    trained,
)

SCORE = [sys.executable, train_score.__file__]


def wiener(folder: Path) -> dict[str, float]:
    """A periodic Gaussian field with a red spectrum, seen through a blur and white noise."""
    side = 16
    noise = 0.3
    members = 128
    rng = np.random.default_rng(0)
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
    power = 1 / (k**2 + 0.1**2)
    power = power / power.mean()
    blur = np.exp(-((k / 0.3) ** 2))

    def filtered(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return np.fft.ifft2(np.fft.fft2(x) * gain).real

    x = filtered(rng.standard_normal((8192 + 8, 1, side, side)), np.sqrt(power))
    y = filtered(x, blur) + noise * rng.standard_normal(x.shape)
    for name, array in {"x": x[8:], "y": y[8:], "unseen": y[:8]}.items():
        np.save(folder / f"{name}.npy", array)
    train = "train_data=x.npy train_input=y.npy periodic=true augment=true"
    start = time.monotonic()
    subprocess.run([*SCORE, *train.split()], cwd=folder, check=True, stdout=sys.stderr)
    seconds = time.monotonic() - start
    predict = f"predict input=unseen.npy output=out.npy members={members} micro_batch=64"
    subprocess.run([*SCORE, *predict.split()], cwd=folder, check=True, stdout=sys.stderr)

    gain = power * blur / (power * blur**2 + noise**2)
    variance = (power * (1 - gain * blur)).mean()
    draws = np.load(folder / "out.npy")
    spread = draws.var(0, ddof=1).mean()
    error = np.mean((draws.mean(0) - filtered(y[:8], gain)) ** 2) - spread / members
    return {
        "mean_offset_in_deviations": float(np.sqrt(max(error, 0) / variance)),
        "width_ratio": float(np.sqrt(spread / variance)),
        "training_seconds": seconds,
    }


def rain(folder: Path) -> dict[str, Any]:
    """Downscale radar rain: at three factors, unconserved, biased, and beside diffusion."""
    reference, valid = (Path(f"data/precip_mrms/{split}.npy") for split in ("train", "valid"))
    truth = np.load(valid).astype(np.float64)
    job = train_score.join_job(train_score.Settings(), training=False)

    def saved(name: str, array: Array) -> str:
        np.save(folder / f"{name}.npy", array)
        return str(folder / f"{name}.npy")

    def scores(pred: Array) -> dict[str, float]:
        rows = Fields("truth", {"path": str(valid), "rows": [0, pred.shape[1]]}, 2)
        s = score_channel(pred, rows, channel=0, periodic=False, wet=0.1, pool=4)
        named = {key: s[key] for key in ("crps", "melr", "bias", "spread_skill", "wet_fraction")}
        untapered = score_channel(pred, rows, channel=0, periodic=True, wet=0.1, pool=4)
        named["melr_untapered"] = untapered["melr"]
        named["tail_ratio"] = s["quantiles"][-1] / s["true_quantiles"][-1]
        return {key: value for key, value in named.items() if np.isfinite(value)}

    def downscale(script: ModuleType, y: Array, members: int = 8, **changes: Any) -> dict[str, Any]:
        factor = truth.shape[-1] // y.shape[-1]
        output = folder / "out.npy"
        run_dir = f"runs/{script.__name__.removeprefix('train_')}_mrms"
        files = {"run_dir": run_dir, "input": saved("y", y), "output": str(output)}
        start = time.monotonic()
        script.predict(
            script.Settings(**files, factor=factor, members=members, micro_batch=64, **changes), job
        )
        seconds = time.monotonic() - start
        pred = np.load(output).astype(np.float64)
        means = np.stack([grids.block_means(member, factor) for member in pred])
        return scores(pred) | {
            "largest_block_error": float((abs(means - y) / np.where(y > 0, y, 1)).max()),
            "ms_per_field": 1000 * seconds / (members * len(y)),
        }

    figures = {}
    for factor in (2, 4, 8):
        y = grids.block_means(truth, factor)
        figures[f"bilinear {factor}x"] = scores(grids.interpolate(y, factor, 1, [False] * 2)[None])
        figures[f"consistency {factor}x"] = downscale(train_consistency, y)
    y = grids.block_means(truth, 4)
    figures["conserve off"] = downscale(train_consistency, y, conserve=False)

    def biased(x: Array) -> Array:
        """Like many climate models: drizzle everywhere, and extremes that are too weak."""
        return 0.05 + 0.8 * x**0.7

    past = saved("past", biased(grids.block_means(np.load(reference).astype(np.float64), 4)))
    files = ["--reference", reference, "--historical", past, "--input", saved("biased", biased(y))]
    correct = [*files, "--transform", "log", "--output", folder / "corrected.npy"]
    subprocess.run(
        [sys.executable, TOOLS / "debias.py", *map(str, correct)], check=True, stdout=sys.stderr
    )
    figures["biased"] = downscale(train_consistency, biased(y))
    figures["biased, corrected"] = downscale(train_consistency, np.load(folder / "corrected.npy"))

    for script in (train_consistency, train_score):
        figures[f"{script.__name__}, 64 fields"] = downscale(script, y[:64], members=4)
    return figures


def predicted(folder: Path, name: str, **changes: Any) -> Array:
    """(members, N, C, *grid), mapped, from an experiment's run."""
    script, cfg = experiment(name, output=str(folder / "out.npy"), **changes)
    with joined(script, cfg, training=False) as job:
        script.predict(cfg, job)
    y = np.load(cfg.output, mmap_mode="r")
    return y if cfg.members else y[None]


def boxes(folder: Path) -> dict[str, Any]:
    """Copies of a validation box, side by side, whose exact answer is copies of its own."""
    script, cfg = experiment("fields")
    box = np.load(cfg.input)[:1]
    path = folder / "box.npy"
    np.save(path, box)
    whole = np.array(predicted(folder, "fields", input=str(path), tile=None, precision="fp32"))

    def error(tiled: Array) -> float:
        copies = np.tile(whole, [tiled.shape[-1] // box.shape[-1]] * 3)
        return float(np.abs(tiled - copies).max() / whole.std())

    figures = {
        "error_of_tile_12": error(
            predicted(folder, "fields", input=str(path), tile=12, precision="fp32")
        )
    }
    seconds: dict[int, list[float]] = {128: [], 256: []}
    for _, side in itertools.product(range(3), seconds):
        np.save(path, np.tile(box, [side // box.shape[-1]] * 3))
        start = time.monotonic()
        tiled = predicted(folder, "fields", input=str(path))
        seconds[side].append(time.monotonic() - start)
        figures[f"error_{side}"] = error(tiled)
    figures |= {f"seconds_{side}": float(np.median(each)) for side, each in seconds.items()}
    figures["time_per_cell_ratio"] = figures["seconds_256"] / figures["seconds_128"] / 8
    words = ["predict", f"input={path}", f"run_dir={Path(cfg.run_dir).resolve()}", "output=out.npy"]
    peak = peak_anonymous([sys.executable, str(script.__file__), *words], folder)
    return figures | {"anonymous_gigabytes_256": peak / 1e9}


def eulerian(folder: Path) -> dict[str, Any]:
    """The experiment `fields` with and without the density's loss, on whole boxes and on crops."""
    figures = {}
    for crop, cell in itertools.product((None, 16), (None, 250 / 32)):
        keys = {"crop": crop, "eulerian": cell, "run_dir": f"{folder}/{crop}_{cell}"}
        script, cfg = experiment("fields", **keys)
        given, truth = np.load(cfg.valid_input), np.load(cfg.valid_data)
        found = script.generate(trained(script, cfg)[0], given)
        ours, true = (
            np.stack([cloud_in_cell(box.astype(float), 250) for box in x])[:, None]
            for x in (found, truth)
        )
        figures[f"crop={crop}, eulerian={cell}"] = {
            "displacement_error": np.mean((found - truth) ** 2) / np.mean((given - truth) ** 2),
            "density_rmse": np.sqrt(np.mean((ours - true) ** 2)),
        }
    return figures


def superres(folder: Path) -> dict[str, Any]:
    """The new scales are the shells beyond the coarse Nyquist, up to the fine one."""
    truth = np.load(experiment("fields_superres")[1].valid_data)
    figures = {}
    nyquist = truth.shape[-1] // 4
    for run in runs_of("fields_superres"):
        pred = predicted(folder, "fields_superres", run_dir=str(run), members=2)
        power, true_power, cross = mean_spectra(pred, truth, periodic=True)
        figures[run.name] = {
            "crps": fair_crps(pred, truth).mean(),
            "spread_skill": spread_skill(pred - truth),
            "melr_on_new_scales": np.abs(np.log(power / true_power))[nyquist:].mean(),
            "least_r_to_half_coarse_nyquist": (cross / np.sqrt(power * true_power))[
                : nyquist // 2
            ].min(),
        }
    return figures


def t2m(folder: Path) -> dict[str, Any]:
    """fields_t2m, from 4x block means of each hour, with and without a discriminator."""
    truth = Fields("truth", experiment("fields_t2m")[1].valid_data, 2)
    coarse = grids.block_means(np.stack([truth.read(row) for row in range(len(truth))]), 4)

    def scores(pred: Array) -> dict[str, float]:
        s = score_channel(pred, truth, channel=0, periodic=False, wet=0.1, pool=4)
        return {k: s[k] for k in ("rmse", "crps", "melr", "spread_skill") if np.isfinite(s[k])}

    bicubic = torch.nn.functional.interpolate(torch.tensor(coarse), scale_factor=4, mode="bicubic")
    figures = {"bicubic": scores(bicubic.numpy()[None])}
    for adversarial in (False, True):
        keys = {"adversarial": True, "adv_weight": 0.5, "betas": [0.5, 0.99]} if adversarial else {}
        script, cfg = experiment("fields_t2m", run_dir=str(folder / str(adversarial)), **keys)
        model, seconds = trained(script, cfg)
        pred = script.generate(model, coarse, members=8)
        figures[f"adversarial={adversarial}"] = scores(pred) | {"training_seconds": seconds}
    return figures


def filtered_density(density: Array) -> Array:
    """Two members: a Wiener filter of the density and its powers, plus random training errors."""
    cfg = experiment("score")[1]
    past, linear = (np.load(path).astype(float) for path in (cfg.train_input, cfg.train_data))

    def predictors(x: Array) -> Array:
        x = x - past.min()
        return np.concatenate([x, np.sqrt(x.clip(0)), np.log(x.clip(0) + 0.1)], axis=1)

    both = predictors(np.concatenate([density, past]))
    guesses = isotropic_filter(predictors(past), linear[:, 0], both)[:, None]
    errors = (linear - guesses[len(density) :])[: 2 * len(density)]
    return np.asarray(guesses[: len(density)] + errors.reshape(2, *density.shape))


def shells(folder: Path) -> dict[str, Any]:
    """The amplitude of the initial conditions that runs of `score` draw for new simulations."""
    simulate = [str(TOOLS / "demo_data.py"), "cosmo", "--seed", "2", "--out", str(folder)]
    subprocess.run([sys.executable, *simulate], check=True, stdout=sys.stderr)
    density, truth = (np.load(folder / f"cosmo/valid_{name}.npy") for name in ("density", "linear"))
    drawn = {"wiener filter": filtered_density(density)}
    for run in runs_of("score"):
        drawn[run.name] = train_score.generate(train_score.load(run), density, members=2)
    figures = {}
    for name, members in drawn.items():
        power, true_power, cross = mean_spectra(members, truth, periodic=True)
        transfer = np.sqrt(power / true_power)
        figures[name] = {
            "crps": fair_crps(members, truth).mean(),
            "transfer": transfer.tolist(),
            "largest_error": abs(transfer - 1).max(),
            "r_at_half_nyquist": (cross / np.sqrt(power * true_power))[len(power) // 2 - 1],
            "spread_skill": spread_skill(members - truth),
        }
    return figures
