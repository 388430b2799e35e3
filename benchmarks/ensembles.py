"""Whether ensembles are as wide as their errors, for cells and for areas, over several seeds."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import common
from common import Array
from tools.conversion import grids
from tools.metrics.calibration import Calibration, Ensemble
from tools.metrics.channels import score_differences
from tools.metrics.errors import fair_crps

from .harness import experiment, mean_spectra, peer, ridge_ensemble, runs_of, spread_skill, trained

STATIONS = 40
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


def local_ridge(train: Array, coarse: Array) -> Array:
    """For each block of 4, a ridge on the differences to its 5x5 neighbours, with its errors."""

    def neighbours(x: Array) -> Array:
        padded = np.pad(x[:, 0], [(0, 0), (2, 2), (2, 2)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))
        return np.asarray(windows.reshape(*windows.shape[:3], -1) - x[:, 0, ..., None])

    means = grids.block_means(train, 4)
    past = neighbours(means)
    now = neighbours(coarse)
    members = np.empty((16, len(coarse), *train.shape[1:]))
    for row, column in np.ndindex(coarse.shape[2:]):
        block = np.s_[..., 4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        detail = train[block].reshape(-1, 16) - means[:, :, row, column]
        drawn = ridge_ensemble(past[:, row, column], detail, now[:, row, column])
        members[block] = (drawn + coarse[:, :, row, column]).reshape(members[block].shape)
    return members


def dressed_bicubic(train: Array, coarse: Array) -> Array:
    """Each cell draws the truth of training cells that had nearly its interpolated value.

    That value is never negative, and keeps the mean of its block.
    """

    def bicubic(y: Array) -> Array:
        x = F.interpolate(torch.tensor(y), scale_factor=4, mode="bicubic").numpy().clip(1e-9)
        return np.asarray(x * np.kron(y / grids.block_means(x, 4), np.ones((4, 4))))

    past = bicubic(grids.block_means(train, 4)).ravel()
    order = past.argsort(kind="stable")
    now = bicubic(coarse)
    first, last = (np.searchsorted(past[order], now, side) for side in ("left", "right"))
    near = 100  # cells on either side, in order of value
    places = np.random.default_rng(0).integers(first - near, last + near, (8, *now.shape))
    return np.asarray(train.ravel()[order][places.clip(0, len(order) - 1)])


def rivals(_: Path) -> dict[str, Any]:
    """Fitted, probabilistic methods for the downscalings at 4x."""
    figures = {}
    for name, method in {"fields_t2m": local_ridge, "fields_mrms": dressed_bicubic}.items():
        cfg = experiment(name)[1]
        train, truth = (np.load(path).astype(float) for path in (cfg.train_data, cfg.valid_data))
        figures[method.__name__] = scores(method(train, grids.block_means(truth, 4)), truth, 4)
    return figures


def warmer(folder: Path) -> dict[str, Any]:
    """A regional model's temperature at 4x: trained on its past, and scored on its scenario."""
    files = {f"{split}_data": f"data/cordex_iberia/{split}.npy" for split in ("train", "valid")}
    train, truth = (np.load(path).astype(float) for path in files.values())
    keys = files | {"valid_data": None, "steps": "auto", "run_dir": str(folder)}
    script, cfg = experiment("fields_t2m", **keys)
    model, seconds = trained(script, cfg)
    coarse = grids.block_means(truth, 4)
    return {
        "model": scores(script.generate(model, coarse, members=8), truth, 4),
        "local_ridge": scores(local_ridge(train, coarse), truth, 4),
        "training_seconds": seconds,
    }


def calibrated(past: Array, truth: Array, new: Array, gaps: list[int] | None = None) -> Array:
    """Members (M, N, C, *grid), by a calibration that is fitted to `past` ones and their truth."""
    area = np.ones(truth.shape[2:])
    corrected = np.empty_like(new)
    for channel in range(truth.shape[1]):
        fields = common.Fields("truth", truth, 2)
        fitted = Calibration(Ensemble(past[:, :, channel], area, gaps), fields, channel)
        samples = fitted.correct(Ensemble(new[:, :, channel], area, gaps))
        corrected[:, :, channel] = np.stack(list(samples), axis=1)
    return corrected


def calibrated_by_halves(members: Array, truth: Array, gaps: list[int] | None = None) -> Array:
    first, second = np.array_split(np.arange(len(truth)), 2)
    halves = [
        calibrated(members[:, other], truth[other], members[:, own], gaps)
        for own, other in ((first, second), (second, first))
    ]
    return np.concatenate(halves, axis=1)


def colours(folder: Path) -> dict[str, Any]:
    """Visible and near-infrared bands at 4x, by each script that downscales."""
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "fields": ("fields_mrms", {}),
        "fields, channel_weight=0": ("fields_mrms", {"channel_weight": 0}),
        "consistency": ("consistency_mrms", {}),
        "score": ("score_mrms", {}),
    }
    figures = {}
    for sensor, bands in {"sentinel2_msi": [1, 2, 3, 7], "landsat8_oli": [1, 2, 3, 4]}.items():
        train, truth = (
            np.load(f"data/sat_{sensor}/{split}.npy")[:, bands].astype(float)
            for split in ("train", "valid")
        )
        drawn = {}
        for title, (name, keys) in cases.items():
            keys = keys | {"train_data": train, "valid_data": None, "steps": 600}
            script, cfg = experiment(name, **keys, run_dir=f"{folder}/{sensor} {title}")
            model, _ = trained(script, cfg)
            drawn[title] = script.generate(model, grids.block_means(truth, 4), members=4)
        drawn["fields, calibrated"] = calibrated_by_halves(drawn["fields"], truth)
        for title, members in drawn.items():
            across = score_differences(members, common.Fields("truth", truth, 2))
            figures[f"{sensor}, {title}"] = {
                "crps": fair_crps(members, truth).mean(),
                "difference_roughness": [each["difference_roughness"] for each in across],
            }
    return figures


def calibration(_: Path) -> dict[str, Any]:
    """Each half of the validation data, by a calibration that is fitted to the other half."""
    figures = {}
    cases = [("fields_t2m", 4), ("consistency_mrms", 4), ("consistency_mrms", 8)]
    for name, factor in (case for case in cases if runs_of(case[0])):
        script, cfg = experiment(name)
        truth = np.load(cfg.valid_data)
        y = grids.block_means(truth, factor)
        raw = script.generate(script.load(runs_of(name)[0]), y, factor=factor, members=8)
        gaps: list[int] | None = [] if "t2m" in name else None
        found = {"raw": raw, "calibrated": calibrated_by_halves(raw, truth, gaps)}
        figures[f"{name}, {factor}x"] = {key: scores(x, truth, factor) for key, x in found.items()}
        if gaps is not None:
            smooth = grids.interpolate(y, factor, 1, cfg.wraps)
            details = {key: x - smooth for key, x in (found | {"truth": truth[None]}).items()}
            figures[f"{name}, {factor}x"]["detail_lag1"] = {
                key: np.corrcoef(x[:, 1:].ravel(), x[:, :-1].ravel())[0, 1]
                for key, x in details.items()
            }
    common.require(figures, "no run of fields_t2m or consistency_mrms is in runs/; train one")
    return figures


def observing(_: Path) -> dict[str, Any]:
    """The first two validation days, beside interpolation, whose CRPS is its absolute error."""
    script, cfg = experiment("score_t2m")
    model = script.load(cfg.run_dir)
    truth = np.load(cfg.valid_data)[12:60]  # from midnight
    daily = grids.block_means(truth.reshape(2, 24, *truth.shape[1:]).mean(1), 4)
    keys = {"factor": 4, "time_factor": 24, "time_mean": True}
    drawn = {"daily means": script.generate(model, daily, **keys, members=4)}
    interpolated = {"daily means": grids.interpolate(daily, 4, 24, cfg.wraps, time_mean=True)}

    places = 2 * torch.rand(1, 1, STATIONS, 2, generator=torch.Generator().manual_seed(0)) - 1

    def at_stations(x: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(x, places.expand(len(x), -1, -1, -1), align_corners=True)[:, 0, 0]

    y = at_stations(torch.from_numpy(truth)).numpy()
    drawn["stations"] = script.generate(model, y, observe=at_stations, length=len(truth), members=4)
    sides = np.array(truth.shape[2:])
    points = (places[0, 0].numpy()[:, ::-1] + 1) / 2 * (sides - 1)
    spline = peer("scipy.interpolate").RBFInterpolator(points, y.T, kernel="linear")
    interpolated["stations"] = spline(np.indices(truth.shape[2:]).reshape(2, -1).T).T.reshape(
        truth.shape
    )
    figures = {
        name: {
            "crps": fair_crps(x, truth).mean(),
            "spread_skill": spread_skill(x - truth),
            "interpolation": abs(interpolated[name] - truth).mean(),
        }
        for name, x in drawn.items()
    }
    train = np.load(cfg.train_data)
    past = at_stations(torch.from_numpy(train)).numpy()

    def predictors(x: Array) -> Array:
        return np.asarray(x - x.mean(1, keepdims=True), float)

    anomalies = train.reshape(len(train), -1) - past.mean(1, keepdims=True)
    ridge = ridge_ensemble(predictors(past), anomalies, predictors(y)) + y.mean(1, keepdims=True)
    figures["stations"]["ridge"] = fair_crps(ridge, truth.reshape(len(truth), -1)).mean()
    return figures
