"""Downscaling Iberian winters, beside the classical methods. docs/iberia.md makes the files."""

from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Array
from tools.metrics.errors import fair_crps

from .harness import experiment, runs_of

MEMBERS = 16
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


def scores(members: Array, truth: Array) -> dict[str, Any]:
    figures = {}
    for channel, name in enumerate(("rain", "temperature")):
        known = ~np.isnan(truth[:, channel]) & ~np.isnan(members[:, :, channel]).any(0)
        x = members[:, :, channel][:, known].astype(np.float64)
        y = truth[:, channel][known]
        means = np.nanmean(
            np.where(known, members[:, :, channel] - truth[:, channel], np.nan), (2, 3)
        )
        own = {"crps": fair_crps(x, y).mean(), "bias": (x - y).mean()}
        for title, errors in {"spread_skill": x - y, "domain_spread_skill": means}.items():
            spread = errors.var(0, ddof=1).mean() * (len(x) + 1) / len(x)
            own[title] = np.sqrt(spread / (errors.mean(0) ** 2).mean())
        if name == "rain":
            own["wet_days"] = [(x > 1).mean(), (y > 1).mean()]
            own["percentile_99"] = [np.quantile(x, 0.99), float(np.quantile(y, 0.99))]
        figures[name] = own
    return figures


def iberia(_: Path) -> dict[str, Any]:
    """The runs score_iberia and fields_iberia, where they exist, on the five held-out winters."""

    def load(name: str) -> Array:
        return np.array(common.open_array(str(FOLDER / f"{name}.npy")))

    observed, truth, past, now = (
        load(f"{a}/{b}") for a in ("observed", "ncep") for b in ("train", "valid")
    )
    days = np.random.default_rng(0).integers(len(observed), size=(MEMBERS, len(truth)))
    figures = {"climatology": scores(observed[days], truth)}
    for title, channels in {"": 5, ", with neighbouring days": None}.items():
        components = principal_components(past[:, :channels], now[:, :channels])
        for method in (analogues, regression):
            figures[method.__name__ + title] = scores(method(*components, observed), truth)
    for name in ("fields_iberia", "score_iberia"):
        script = experiment(name)[0]
        for run in runs_of(name):
            keys = {"members": MEMBERS, "parameters": load("ncep/valid.calendar")}
            figures[run.name] = scores(script.generate(script.load(run), now, **keys), truth)
    return figures


def correction(_: Path) -> dict[str, Any]:
    """Near-surface temperature, in K, before and after tools/debias.py."""

    def monthly(name: str) -> tuple[Array, Array]:
        """Each cell's mean in each month, and over all."""
        path = FOLDER / f"{name}.npy"
        x = common.open_array(str(path))[:, 1].astype(float)
        months = np.array([date[5:7] for date in common.read_description(path)["times"]])
        return np.array([x[months == month].mean(0) for month in sorted(set(months))]), x.mean(0)

    reference = monthly("ncep/train")[0]
    figures = {}
    for title, suffix in {"raw": "", "corrected": "_corrected"}.items():
        by_month, past = monthly(f"historical{suffix}")
        future = monthly(f"rcp85{suffix}")[1]
        figures[title] = {"largest_monthly_bias": np.nanmax(abs(by_month - reference))}
        figures[title]["mean_warming"] = np.nanmean(future - past)
    return figures
