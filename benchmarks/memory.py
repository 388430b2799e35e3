"""The peak memory of training, and of the tools."""

import contextlib
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .harness import TOOLS, experiment, on_random_data, peak_anonymous, peer, stepping, turn


def peak_of_a_step(folder: Path, checkpointing: bool) -> dict[str, float]:
    changes = {"batch_size": 1, "activation_checkpointing": checkpointing, "compile": False}
    seconds: list[float] = []
    with contextlib.redirect_stdout(sys.stderr):
        script, cfg = on_random_data(folder, "score_quijote", 1, 128, 1, **changes)
        with stepping(script, cfg) as training:
            for _ in turn(seconds, 0):
                training.step()
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else resident
    return {"gigabytes": peak / 1e9, "seconds": seconds[0]}


def activations(folder: Path) -> dict[str, Any]:
    """One box, each way in a new process: its whole peak on a CPU, the tensors' on a GPU."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        off, on = pool.map(peak_of_a_step, [folder] * 2, [False, True])
    return {"without": off, "with": on, "ratio": on["gigabytes"] / off["gigabytes"]}


def memory(folder: Path) -> dict[str, float]:
    """Over an epoch of the larger set."""
    peaks = []
    rng = np.random.default_rng(0)
    script = str(experiment("score")[0].__file__)
    for count in (400, 4000):
        np.save(folder / "x.npy", rng.random((count, 1, 256, 256), np.float32))
        train = f"train_data=x.npy run_dir=run{count} crop=32 widths=[16,32] samples=4000"
        peaks.append(peak_anonymous([sys.executable, script, *train.split()], folder) / 2**20)
    return {"mib_for_100_mib": peaks[0], "mib_for_1000_mib": peaks[1], "ratio": peaks[1] / peaks[0]}


def tools(folder: Path) -> dict[str, list[float]]:
    """MiB of anonymous memory, for a NetCDF file of 50 MiB and for one of 500."""
    xarray = peer("xarray")
    commands = {
        "convert": "convert x.nc --variables pr --output x.npy",
        "regrid": "convert x.nc --variables pr --onto grid.nc --to-units pr=mm/h --output y.npy",
        "back": "convert x.npy --like x.npy --output back.nc",
        "debias": "debias --reference x.npy --historical x.npy --transform log --output z.npy",
        "evaluate": "evaluate --truth y.npy --pred y.npy",
    }
    peaks: dict[str, list[float]] = {name: [] for name in commands}
    for count in (200, 2000):
        coords = {"time": xarray.date_range("2000", periods=count)}
        coords |= {"lat": np.linspace(30, 60, 256), "lon": np.linspace(0, 30, 256)}
        values = np.random.default_rng(0).random((count, 256, 256), np.float32)
        rain = xarray.DataArray(values, coords, name="pr", attrs={"units": "mm/day"})
        rain.to_netcdf(folder / "x.nc")
        rain[:, 2::5, 2::5].to_netcdf(folder / "grid.nc")
        (folder / "back.nc").unlink(missing_ok=True)
        for name, command in commands.items():
            tool, *words = command.split()
            launch = [sys.executable, str(TOOLS / f"{tool}.py"), *words]
            peaks[name].append(peak_anonymous(launch, folder) / 2**20)
    return peaks
