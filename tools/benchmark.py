"""Measure what is too slow, or too dependent on the machine, for a test.

    python tools/benchmark.py wiener    # a trained posterior against the exact one
    python tools/benchmark.py memory    # training's anonymous memory against the size of the data

Each runs the scripts as a user would, in a temporary folder. `memory` needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SCORE = [sys.executable, str(Path(__file__).resolve().parents[1] / "train_score.py")]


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


def main() -> None:
    benchmarks = {"wiener": wiener, "memory": memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = json.dumps(benchmarks[args.name](Path(folder)), indent=2)
    print(figures)
    if args.json:
        args.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
