"""Measure what is too slow, or too dependent on the machine, for a test.

    python tools/benchmark.py wiener    # a trained posterior against the exact one
    python tools/benchmark.py memory    # training's anonymous memory against the size of the data
    python tools/benchmark.py rain      # the runs consistency_mrms and score_mrms, side by side

Each works in a temporary folder. `memory` needs Linux; `rain` needs those two runs trained.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import debias
import evaluate
import holdout

import train_consistency
import train_score
from common import Array, Fields, exit_on_bad_input

SCORE = [sys.executable, train_score.__file__]


def wiener(folder: Path) -> dict[str, float]:
    """A periodic Gaussian field with a red spectrum, seen through a blur and white noise."""
    side, noise, members, rng = 16, 0.3, 128, np.random.default_rng(0)
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
    power = 1 / (k**2 + 0.1**2)
    power, blur = power / power.mean(), np.exp(-((k / 0.3) ** 2))

    def filtered(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return np.fft.ifft2(np.fft.fft2(x) * gain).real

    x = filtered(rng.standard_normal((8192 + 8, 1, side, side)), np.sqrt(power))
    y = filtered(x, blur) + noise * rng.standard_normal(x.shape)
    for name, array in {"x": x[8:], "y": y[8:], "unseen": y[:8]}.items():
        np.save(folder / f"{name}.npy", array)
    train = (
        "train_data=x.npy train_input=y.npy periodic=true augment=true widths=[32,32] steps=3000"
    )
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


def memory(folder: Path) -> dict[str, float]:
    """The peak of RssAnon, which leaves out the mapped file, over an epoch of the larger set."""
    peaks, rng = [], np.random.default_rng(0)
    for count in (400, 4000):
        np.save(folder / "x.npy", rng.random((count, 1, 256, 256), np.float32))
        train = f"train_data=x.npy run_dir=run{count} crop=32 widths=[16,32] samples=4000"
        peak = 0
        with subprocess.Popen([*SCORE, *train.split()], cwd=folder, stdout=sys.stderr) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
                time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        peaks.append(peak / 1024)
    return {"mib_for_100_mib": peaks[0], "mib_for_1000_mib": peaks[1], "ratio": peaks[1] / peaks[0]}


def rain(folder: Path) -> dict[str, Any]:
    """Downscale radar rain: at three factors, unconserved, biased, and beside diffusion."""
    reference, valid = (Path(f"data/precip_mrms/{split}.npy") for split in ("train", "valid"))
    truth = np.load(valid).astype(np.float64)
    job = train_score.join_job(train_score.Settings(), training=False)
    print(f"on {job.device}, in {job.dtype}")

    def saved(name: str, array: Array) -> str:
        np.save(folder / f"{name}.npy", array)
        return str(folder / f"{name}.npy")

    def scores(pred: Array) -> dict[str, float]:
        rows = Fields("truth", {"path": str(valid), "rows": [0, pred.shape[1]]}, 2)
        s = evaluate.score_channel(pred, rows, channel=0, periodic=False, wet=0.1, pool=4)
        named = {key: s[key] for key in ("crps", "melr", "bias", "spread_skill", "wet_fraction")}
        untapered = evaluate.score_channel(pred, rows, channel=0, periodic=True, wet=0.1, pool=4)
        named["melr_untapered"] = untapered["melr"]
        named["tail_ratio"] = s["quantiles"][-1] / s["true_quantiles"][-1]
        return {key: value for key, value in named.items() if np.isfinite(value)}

    def downscale(script: ModuleType, y: Array, members: int = 8, **changes: Any) -> dict[str, Any]:
        factor, output = truth.shape[-1] // y.shape[-1], folder / "out.npy"
        run_dir = f"runs/{script.__name__.removeprefix('train_')}_mrms"
        files = {"run_dir": run_dir, "input": saved("y", y), "output": str(output)}
        start = time.monotonic()
        script.predict(
            script.Settings(**files, factor=factor, members=members, micro_batch=64, **changes), job
        )
        seconds, pred = time.monotonic() - start, np.load(output).astype(np.float64)
        means = np.stack([holdout.block_means(member, factor) for member in pred])
        return scores(pred) | {
            "largest_block_error": float((abs(means - y) / np.where(y > 0, y, 1)).max()),
            "ms_per_field": 1000 * seconds / (members * len(y)),
        }

    figures = {}
    for factor in (2, 4, 8):
        y = holdout.block_means(truth, factor)
        figures[f"bilinear {factor}x"] = scores(
            holdout.interpolate(y, factor, 1, [False] * 2)[None]
        )
        figures[f"consistency {factor}x"] = downscale(train_consistency, y)
    y = holdout.block_means(truth, 4)
    figures["conserve off"] = downscale(train_consistency, y, conserve=False)

    def biased(x: Array) -> Array:
        """Like many climate models: drizzle everywhere, and extremes that are too weak."""
        return 0.05 + 0.8 * x**0.7

    past = saved("past", biased(holdout.block_means(np.load(reference).astype(np.float64), 4)))
    files = ["--reference", reference, "--historical", past, "--input", saved("biased", biased(y))]
    correct = [*files, "--transform", "log", "--output", folder / "corrected.npy"]
    subprocess.run(
        [sys.executable, debias.__file__, *map(str, correct)], check=True, stdout=sys.stderr
    )
    figures["biased"] = downscale(train_consistency, biased(y))
    figures["biased, corrected"] = downscale(train_consistency, np.load(folder / "corrected.npy"))

    for script in (train_consistency, train_score):
        figures[f"{script.__name__}, 64 fields"] = downscale(script, y[:64], members=4)
    return figures


def main() -> None:
    benchmarks = {"wiener": wiener, "memory": memory, "rain": rain}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    with (
        exit_on_bad_input(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
    ):
        figures = json.dumps(benchmarks[args.name](Path(folder)), indent=2)
    print(figures)
    if args.json:
        args.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
