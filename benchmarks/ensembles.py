"""Whether ensembles are as wide as their errors, for cells and for areas, over several seeds."""

from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Array
from tools.conversion import grids
from tools.metrics.errors import fair_crps

from .harness import experiment, mean_spectra, runs_of, spread_skill

# Each experiment's factors in space and time.
CASES = {
    "consistency_mrms": [(2, 1), (4, 1), (8, 1)],
    "fields_mrms": [(4, 1)],
    "fields_t2m": [(4, 1)],
    "score_t2m": [(4, 3), (8, 4)],
}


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
