"""Whether ensembles are as wide as their errors, for cells and for areas, over several seeds."""

from pathlib import Path
from typing import Any

import grids
import numpy as np
from scoring import fair_crps, variance

import common
from benchmarks.speed import experiment
from common import Array

# Each experiment's factors in space and time.
CASES = {
    "consistency_mrms": [(2, 1), (4, 1), (8, 1)],
    "fields_mrms": [(4, 1)],
    "fields_t2m": [(4, 1)],
    "score_t2m": [(4, 3), (8, 4)],
}


def runs_of(name: str) -> list[Path]:
    """The trained runs/NAME and runs/NAME_ANYTHING, but for those of other experiments."""
    config = common.read_config(Path("config.json")) if Path("config.json").exists() else {}
    others = tuple(other for other in config if other.startswith(f"{name}_"))
    folders = [Path("runs", name), *sorted(Path("runs").glob(f"{name}_*"))]
    trained = [run for run in folders if (run / "checkpoint.pt").exists()]
    return [run for run in trained if not run.name.startswith(others)]


def spread_skill(errors: Array) -> float:
    """From the members less the truth, (M, ...). It is 1 for a calibrated ensemble of any size."""
    return float(np.sqrt(np.nanmean(variance(errors)) / np.nanmean(errors.mean(0) ** 2)))


def mean_spectra(pred: Array, truth: Array, periodic: bool) -> Array:
    """`grids.spectra` over all samples and channels."""
    fields = np.ndindex(truth.shape[:2])
    each = [
        grids.spectra(pred[:, *at].astype(float), truth[at].astype(float), periodic)
        for at in fields
    ]
    return np.asarray(np.mean(each, axis=0))


def straddling_means(x: Array, factor: int) -> Array:
    """Of (M, N, C, H, W), the means of blocks centred on the corners of the input's blocks."""
    inner = x[..., factor // 2 : -factor // 2, factor // 2 : -factor // 2]
    return np.stack([grids.block_means(member, factor) for member in inner])


def scores(members: Array, truth: Array, factor: int, time_factor: int = 1) -> dict[str, float]:
    errors = members.astype(float) - truth
    figures = {"crps": fair_crps(errors, 0 * truth).mean()}
    for title, periodic in {"melr": False, "melr_untapered": True}.items():
        power, true_power, _ = mean_spectra(members, truth, periodic)
        figures[title] = abs(np.log(power / true_power)).mean()
    if truth.min() == 0:
        figures["tail_ratio"] = np.quantile(members, 0.999) / np.quantile(truth, 0.999)
    if len(members) > 1:
        figures["spread_skill"] = spread_skill(errors)
        figures["area_spread_skill"] = spread_skill(straddling_means(errors, factor))
    if len(members) > 1 and time_factor > 1:  # the observed steps' errors are 0, and add nothing
        figures["domain_spread_skill"] = spread_skill(errors.mean((-2, -1)))
    return figures


def downscale(name: str, run: Path | None, factor: int, time_factor: int) -> dict[str, float]:
    """All of the validation data, from its block means; with no run, by linear interpolation."""
    script, cfg = experiment(name)
    truth = np.load(cfg.valid_data).astype(float)
    truth = truth[: (len(truth) - 1) // time_factor * time_factor + 1]
    y = grids.block_means(truth[::time_factor], factor)
    if run is None:
        return scores(grids.interpolate(y, factor, time_factor, cfg.wraps)[None], truth, factor)
    keys = {"factor": factor, "members": 8, "micro_batch": 96}
    if time_factor > 1:
        keys |= {"time_factor": time_factor, "members": 4}
    return scores(script.generate(script.load(run), y, **keys), truth, factor, time_factor)


def spread(_: Path) -> dict[str, Any]:
    """Each run that there is of the downscalers of real data."""
    figures: dict[str, Any] = {}
    for name in filter(runs_of, CASES):
        for factors in CASES[name]:
            runs = {"interpolation": None} | {run.name: run for run in runs_of(name)}
            title = "{}, {}x in space, {}x in time".format(name, *factors)
            figures[title] = {key: downscale(name, run, *factors) for key, run in runs.items()}
    common.require(figures, f"no run of {', '.join(CASES)} is in runs/; train one")
    return figures
