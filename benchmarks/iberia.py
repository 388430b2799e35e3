"""Downscaling Iberian winters, beside the classical methods. docs/iberia.md makes the files."""

import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Array, Fields
from tools.metrics.calibration import Calibration, Ensemble
from tools.metrics.errors import fair_crps

from .harness import TOOLS, experiment, spread_skill, trained

MEMBERS = 16
FOLDS = 4
FOLDER = Path("data/iberia_npy")
COMPONENTS = 60  # of the predictors, for both classical methods
RIDGE = 0.03  # beside the variance of one standardized predictor


def principal_components(train: Array, valid: Array) -> tuple[Array, Array]:
    """Of the standardized predictors. Rain, the first of every five, is taken by its root."""
    both = np.nan_to_num(np.concatenate([train, valid]).astype(np.float64))
    both[:, ::5] = np.sqrt(both[:, ::5].clip(0))
    both = both.reshape(len(both), -1)
    both = (both - both[: len(train)].mean(0)) / both[: len(train)].std(0).clip(1e-12)
    axes = np.linalg.svd(both[: len(train)], full_matrices=False)[2][:COMPONENTS]
    scores = both @ axes.T / np.sqrt(both.shape[1])
    return scores[: len(train)], scores[len(train) :]


def analogues(past: Array, now: Array, observed: Array) -> Array:
    """The observations of the training days with the nearest predictors."""
    distances = np.linalg.norm(now[:, None] - past, axis=-1)
    return np.asarray(observed[distances.argsort(1)[:, :MEMBERS].T])


def regression(past: Array, now: Array, observed: Array) -> Array:
    """Ridge regression for each cell, with the residuals of training days of a like prediction."""
    rng = np.random.default_rng(0)
    y = np.ma.masked_invalid(observed.reshape(len(observed), -1))
    mean = y.mean(0).filled(np.nan)
    y = (y - mean).filled(0)
    normal = past.T @ past + RIDGE * np.eye(past.shape[1])
    fitted, predicted = (x @ np.linalg.solve(normal, past.T @ y) for x in (past, now))
    members = np.empty((MEMBERS, *predicted.shape))
    for cell, order in enumerate(fitted.argsort(0).T):
        rank = np.searchsorted(fitted[order, cell], predicted[:, cell])
        near = rank.clip(50, len(past) - 50) + rng.integers(-50, 50, (MEMBERS, len(now)))
        members[..., cell] = predicted[:, cell] + (y - fitted)[order[near], cell]
    members = (members + mean).reshape(MEMBERS, len(now), *observed.shape[1:])
    members[:, :, 0] = members[:, :, 0].clip(0)
    return members


def scores(members: Array, truth: Array, winters: Array) -> dict[str, Any]:
    """For each channel. `winters` numbers each day's winter."""
    figures = {}
    for channel, name in enumerate(("rain", "temperature")):
        known = ~np.isnan(truth[:, channel]).any(0)
        x = members[:, :, channel][..., known].astype(np.float64)
        y = truth[:, channel][:, known]
        errors = x - y
        apart = [errors[:, winters == winter] for winter in np.unique(winters)]
        weeks = [each[:, :84].reshape(len(x), 12, 7, -1).mean(2) for each in apart]
        views = {"days": errors, "domain": errors.mean(2), "weeks": np.concatenate(weeks, 1)}
        views["winters"] = np.stack([each.mean(1) for each in apart], 1)
        crps = fair_crps(x, y).mean(1)
        own = {"crps": crps.mean(), "bias": errors.mean()}
        own["crps_of_folds"] = [
            crps[winters // 5 == fold].mean() for fold in np.unique(winters // 5)
        ]
        own["spread_skill"] = {title: spread_skill(view) for title, view in views.items()}
        if name == "rain":
            own["relative_bias"] = errors.mean() / y.mean()
            own["zeros"] = [(x == 0).mean(), (y == 0).mean()]
            own["percentile_99"] = [np.quantile(x, 0.99), float(np.quantile(y, 0.99))]
        figures[name] = own
    return figures


def calibrated(members: Array, truth: Array, winters: Array) -> Array:
    """Each fold, by a calibration that is fitted to the three others."""
    corrected = np.empty_like(members)
    area = np.ones(truth.shape[2:])
    for fold, channel in itertools.product(range(FOLDS), range(truth.shape[1])):
        own = winters // 5 == fold
        past, new = (
            Ensemble(
                members[:, rows, channel],
                area,
                (np.flatnonzero(np.diff(winters[rows])) + 1).tolist(),
            )
            for rows in (~own, own)
        )
        fitted = Calibration(past, Fields("truth", truth[~own], 2), channel)
        corrected[:, own, channel] = np.stack(list(fitted.correct(new)), axis=1)
    return corrected


def classical(own: Array, arrays: list[Array]) -> dict[str, Array]:
    """Each method's members for the days `own`, from the other days."""
    observed, predictors, calendar = arrays
    past, now = principal_components(predictors[~own], predictors[own])
    when = (calendar - calendar[~own].mean(0)) / calendar[~own].std(0)
    members = {}
    for method, weight in ((analogues, 0.05), (regression, 1)):
        given = np.hstack([past, weight * when[~own]]), np.hstack([now, weight * when[own]])
        members[method.__name__] = method(*given, observed[~own])
    return members


def network(name: str, fold: int, own: Array, arrays: list[Array], size: int = MEMBERS) -> Array:
    """A fold's members, from a run on the other folds, which resumes if it is there."""
    observed, predictors, calendar = arrays
    run = Path(f"runs/folds/{name}_{fold}")
    if not (run / "members.npy").exists():
        keys = {"train_data": observed, "train_input": predictors, "train_parameters": calendar}
        keys = {key: x[~own] for key, x in keys.items()}
        unset = dict.fromkeys(("valid_data", "valid_input", "valid_parameters"))
        script, cfg = experiment(name, **keys, **unset, run_dir=str(run))
        model, _ = trained(script, cfg)
        members = script.generate(model, predictors[own], parameters=calendar[own], members=size)
        np.save(run / "members.npy", members)
    return np.asarray(np.load(run / "members.npy"))


def twenty_winters() -> tuple[list[Array], Array]:
    """The observations, predictors and parameters; and the number of each day's winter."""
    arrays = [
        np.concatenate([np.load(FOLDER / name.format(split)) for split in ("train", "valid")])
        for name in ("observed/{}.npy", "ncep/{}.npy", "ncep/{}.calendar.npy")
    ]
    dates = [
        common.read_description(FOLDER / f"observed/{split}.npy")["times"]
        for split in ("train", "valid")
    ]
    winters = np.array([int(date[:4]) + (date[5:7] == "12") for date in itertools.chain(*dates)])
    return arrays, winters - winters[0]


def iberia(_: Path) -> dict[str, Any]:
    """Four folds of five winters. Every method has the same predictors, drift and calibration."""
    arrays, winters = twenty_winters()
    observed = arrays[0]
    folds: dict[str, list[Array]] = {"analogues": [], "regression": [], "fields_iberia": []}
    for fold in range(FOLDS):
        own = winters // 5 == fold
        for name, members in classical(own, arrays).items():
            folds[name].append(members)
        folds["fields_iberia"].append(network("fields_iberia", fold, own, arrays))
    figures = {}
    for name, each in folds.items():
        members = np.concatenate(each, axis=1).astype(np.float32)
        figures[name] = scores(members, observed, winters)
        figures[f"{name}, calibrated"] = scores(
            calibrated(members, observed, winters), observed, winters
        )
    return figures


def diffusion(_: Path) -> dict[str, Any]:
    """score_iberia on the first fold, with 4 members, beside the classical methods."""
    arrays, winters = twenty_winters()
    own = winters < 5
    drawn = classical(own, arrays) | {"score_iberia": network("score_iberia", 0, own, arrays, 4)}
    observed = arrays[0]
    truth = np.where(np.isnan(observed).any(0), np.nan, observed[own])  # the cells of `iberia`
    return {name: scores(x, truth, winters[own]) for name, x in drawn.items()}


def correction(folder: Path) -> dict[str, Any]:
    """tools/debias.py, fitted to the first 15 winters and scored on the last 5.

    The model's weather is not the observed one, so chance alone leaves a difference. That between
    the reanalysis's own two periods shows its size.
    """

    def monthly(x: Array, path: Path) -> Array:
        """Each cell's mean temperature in each month."""
        months = np.array([date[5:7] for date in common.read_description(path)["times"]])
        return np.array([x[months == month, 1].mean(0) for month in sorted(set(months))])

    model = FOLDER / "historical.npy"
    about = common.read_description(model)
    files = {split: FOLDER / f"ncep/{split}.npy" for split in ("train", "valid")}
    first = len(common.open_array(str(files["train"])))
    for name, rows in {"past": slice(first), "later": slice(first, None)}.items():
        files[name] = folder / f"{name}.npy"
        np.save(files[name], np.load(model)[rows])
        common.write_description(files[name], about | {"times": about["times"][rows], "gaps": []})
    files["corrected"] = folder / "corrected.npy"
    roles = {"reference": "train", "historical": "past", "input": "later", "output": "corrected"}
    options = [f"--{option}={files[name]}" for option, name in roles.items()]
    options += ["--transform", *["log", "none", "none", "none", "none"] * 3]  # rain, on each day
    subprocess.run([sys.executable, TOOLS / "debias.py", *options], check=True, stdout=sys.stderr)
    means = {name: monthly(np.load(path).astype(float), path) for name, path in files.items()}
    titles = {"raw": "later", "corrected": "corrected", "earlier_reanalysis": "train"}
    return {
        f"rms_monthly_bias_{title}": np.sqrt(np.nanmean((means[name] - means["valid"]) ** 2))
        for title, name in titles.items()
    }
