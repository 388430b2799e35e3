"""Parameters, maps, holes and fine-tuning, each beside an exact answer or another method."""

import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import common
import train_score
from common import Array
from tools import demo_data
from tools.conversion import grids
from tools.metrics.density import cloud_in_cell
from tools.metrics.errors import fair_crps
from tools.metrics.spectra import spectra

from .harness import experiment, isotropic_filter, peer, trained


def cosmology_scores(script: Any, model: Any, folder: Path, split: str = "valid") -> dict[str, Any]:
    """Squared errors over those of Zel'dovich's approximation, grown to each box's time."""
    names = ("zeldovich", "displacement", "parameters")
    first_order, truth, parameters = (np.load(folder / f"{split}_{name}.npy") for name in names)
    found = script.generate(model, first_order, parameters=parameters[:, [0, 5]])
    ratios = []
    powers = []
    for x, y, ours, (*cosmology, a) in zip(
        first_order, truth, found, parameters.tolist(), strict=True
    ):
        growth, momentum = demo_data.growth(a, demo_data.Cosmology(*cosmology))
        guess = np.concatenate([growth * x, 100 * momentum / a * x])
        errors = [((each - y) ** 2).reshape(2, -1).mean(1) for each in (ours, guess)]
        ratios.append(errors[0] / errors[1])
        density, true = (cloud_in_cell(each[:3].astype(float), 250) for each in (ours, y))
        power, true_power, _ = spectra(density[None], true, periodic=True)
        powers.append(abs(power / true_power - 1))
    displacement, velocity = np.median(ratios, 0).tolist()
    worst = np.maximum.accumulate(powers, 1)[:, [7, -1]]
    figures = {"displacement": displacement, "velocity": velocity}
    return figures | {"density_power_error_to_half_and_whole_nyquist": np.median(worst, 0).tolist()}


def filtered_zeldovich(folder: Path) -> float:
    """The median error of a filter of Zel'dovich's field that is cubic in that field's RMS."""

    def read(split: str, stride: int) -> tuple[Array, Array]:
        names = ("zeldovich", "displacement", "parameters")
        x, y, parameters = (np.load(folder / f"{split}_{name}.npy")[::stride] for name in names)
        growth = [demo_data.growth(a, demo_data.Cosmology(*rest))[0] for *rest, a in parameters]
        grown = x[:, :1] * np.reshape(growth, (-1, 1, 1, 1, 1))
        size = grown.std((2, 3, 4), keepdims=True)
        return np.concatenate([grown * size**power for power in range(4)], axis=1), y[:, 0]

    new, truth = read("valid", 1)
    found = isotropic_filter(*read("train", 2), new)
    ours, theirs = (((x - truth) ** 2).mean((1, 2, 3)) for x in (found, new[:, 0]))
    return float(np.median(ours / theirs))


def cosmologies(_: Path) -> dict[str, Any]:
    """Each run of fields_cosmologies, beside a fitted linear filter."""
    script, cfg = experiment("fields_cosmologies")
    runs = sorted(Path(cfg.run_dir).parent.glob("fields_cosmologies*"))
    common.require(runs, "first run ./run.sh fields_cosmologies")
    data = Path(cfg.valid_data).parent
    figures = {run.name: cosmology_scores(script, script.load(run), data) for run in runs}
    return figures | {"fitted filter": {"displacement": filtered_zeldovich(data)}}


def holes(folder: Path) -> dict[str, Any]:
    """A periodic Gaussian field, seen through white noise except in a square and a stripe."""
    side = 16
    noise = 0.3
    rng = np.random.default_rng(0)
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
    power = 1 / (k**2 + 0.1**2)
    power = power / power.mean()
    x = np.fft.ifft2(np.fft.fft2(rng.standard_normal((8192 + 4, 1, side, side))) * power**0.5).real
    y = x + noise * rng.standard_normal(x.shape)
    settings: dict[str, Any] = {"train_data": x[4:], "train_input": y[4:], "holes": 0.6}
    settings |= {"periodic": True, "steps": 1500}
    model, seconds = trained(train_score, train_score.Settings(**settings, run_dir=str(folder)))

    hidden = np.zeros((side, side), bool)
    hidden[2:8, 3:9] = hidden[12:14] = True
    seen = ~hidden.ravel()
    cells = np.eye(side**2).reshape(-1, side, side)
    prior = np.fft.ifft2(np.fft.fft2(cells) * power).real.reshape(side**2, -1)
    gain = prior[:, seen] @ np.linalg.inv(prior[seen][:, seen] + noise**2 * np.eye(seen.sum()))
    variance = np.diag(prior - gain @ prior[seen])
    mean = y[:4].reshape(4, -1)[:, seen] @ gain.T
    draws = train_score.generate(
        model, np.where(hidden, np.nan, y[:4]), members=128, micro_batch=64
    )
    draws = draws.reshape(128, 4, -1).astype(float)
    figures = {"training_seconds": seconds}
    for name, where in {"inside": ~seen, "outside": seen}.items():
        spread = draws[..., where].var(0, ddof=1).mean()
        error = np.mean((draws.mean(0) - mean)[:, where] ** 2) - spread / len(draws)
        figures[f"width_ratio_{name}"] = np.sqrt(spread / variance[where].mean())
        figures[f"mean_offset_{name}"] = np.sqrt(max(error, 0) / variance[where].mean())
    return figures


def finetune(folder: Path) -> dict[str, Any]:
    """Held-out errors by a run's steps: from scratch, and from a model that knew less."""

    def short_run(script: Any, cfg: Any, **changes: Any) -> tuple[Any, float]:
        run_dir = tempfile.mkdtemp(dir=folder)
        model, _ = trained(script, dataclasses.replace(cfg, run_dir=run_dir, warmup=10, **changes))
        return model, common.read_log(Path(run_dir, "metrics.jsonl").read_bytes())[-1]["valid_loss"]

    script, fiducial = experiment("fields")
    common.require(Path(fiducial.run_dir).exists(), "first run ./run.sh fields")
    wider = experiment("fields_cosmologies")[1]
    data: dict[str, Any] = {}
    for split in ("train", "valid"):
        data |= {key: getattr(wider, key) for key in (f"{split}_input", f"{split}_parameters")}
        data[f"{split}_data"] = {"path": getattr(wider, f"{split}_data"), "channels": [0, 1, 2]}
    cfg = dataclasses.replace(fiducial, **data)
    truth = np.load(wider.valid_data)[:, :3]

    def squared_error(**changes: Any) -> float:
        """In physical units, as a child's valid_loss is in its parent's."""
        model, _ = short_run(script, cfg, **changes)
        found = script.generate(model, np.load(cfg.valid_input), parameters=cfg.valid_parameters)
        return float(np.mean((found - truth) ** 2))

    fields = {"from_scratch": {n: squared_error(steps=n) for n in (50, 200)}}
    tuning = {"init_from": fiducial.run_dir}
    fields["fine_tuned"] = {n: squared_error(steps=n, **tuning) for n in (50, 200)}

    script, cfg = experiment("gan")
    parent, _ = short_run(script, cfg, sensors={name: cfg.sensors[name] for name in "ab"})
    scenes = {name: np.load(sensor["valid_data"]) for name, sensor in cfg.sensors.items()}
    gan: dict[str, Any] = {"from_scratch": {}, "fine_tuned": {}}
    for steps in (25, 50, 100):
        for title, start in {"from_scratch": None, "fine_tuned": parent.cfg.run_dir}.items():
            model, loss = short_run(script, cfg, steps=steps, init_from=start)
            gan[title][steps] = {"valid_loss": loss}
            for source, target in ("ab", "cb", "ac"):
                found = script.generate(model, scenes[source], source=source, target=target)
                gan[title][steps][f"{source}_to_{target}"] = abs(found - scenes[target]).mean()
    return {"fields": fields, "gan": gan}


def hourly(_: Path) -> dict[str, Any]:
    """The run score_t2m_hourly beside score_t2m, on all validation hours."""
    script, cfg = experiment("score_t2m_hourly")
    truth = np.load(cfg.valid_data).astype(float)
    truth = truth[: (len(truth) - 1) // cfg.time_factor * cfg.time_factor + 1]
    y = grids.block_means(truth[:: cfg.time_factor], cfg.factor)
    hours = cfg.valid_parameters | {"rows": [0, len(truth)]}
    runs = {"no_hour": ("runs/score_t2m", {}), "hourly": (cfg.run_dir, {"parameters": hours})}
    figures = {}
    for name, (run, keys) in runs.items():
        members = script.generate(script.load(run), y, members=4, micro_batch=96, **keys)
        spread = members.var(0, ddof=1).mean() * 5 / 4
        figures[name] = {"crps": fair_crps(members.astype(float), truth).mean()}
        figures[name]["spread_skill"] = np.sqrt(spread / ((members.mean(0) - truth) ** 2).mean())
    return figures


def geography(folder: Path) -> dict[str, Any]:
    """The detail that consistency_t2m adds to block means, with its maps and without."""
    script, cfg = experiment("consistency_t2m")
    truth = np.load(cfg.valid_data).astype(float)
    y = grids.block_means(truth, cfg.factor)
    smooth = grids.interpolate(y, cfg.factor, 1, [False, False])

    def persistence(detail: Array) -> float:
        return float(np.corrcoef(detail[1:].ravel(), detail[:-1].ravel())[0, 1])

    true = truth - smooth
    figures = {
        "truth": {"lag1": persistence(true), "lag1_of_anomalies": persistence(true - true.mean(0))}
    }
    for name, maps in {"maps": cfg.static_channels, "no_maps": 0}.items():
        own = dataclasses.replace(cfg, static_channels=maps, run_dir=str(folder / name))
        model, seconds = trained(script, own)
        members = script.generate(model, y, members=4).astype(float)
        detail = members[0] - smooth
        figures[name] = {
            "pattern_correlation": np.corrcoef(detail.mean(0).ravel(), true.mean(0).ravel())[0, 1],
            "lag1": persistence(detail),
            "lag1_of_anomalies": persistence(detail - detail.mean(0)),
            "crps": fair_crps(members, truth).mean(),
            "training_seconds": seconds,
        }
    return figures


def relative_l2(found: Any, truth: Any) -> Any:
    return (((found - truth) ** 2).sum((1, 2, 3)) / (truth**2).sum((1, 2, 3))) ** 0.5


def train_fno(x: torch.Tensor, y: torch.Tensor, seconds: float) -> Any:
    """On the relative error itself, with a rate that falls to 0 as the time runs out."""
    torch.manual_seed(0)
    model = peer("neuralop.models").FNO((16, 16), in_channels=1, out_channels=1, hidden_channels=32)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    start = time.monotonic()
    while (left := 1 - (time.monotonic() - start) / seconds) > 0:
        optimizer.param_groups[0]["lr"] = 8e-3 * left
        batch = torch.randint(len(x), (32,))
        relative_l2(model(2 * x[batch] - 1), y[batch]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def darcy(folder: Path) -> dict[str, Any]:
    """fields_darcy, and neuraloperator's FNO for as long."""
    script, cfg = experiment("fields_darcy", run_dir=str(folder))
    paths = (cfg.train_input, cfg.train_data, cfg.valid_input, cfg.valid_data)
    x, y, new_x, new_y = (torch.from_numpy(np.load(path)).float() for path in paths)
    model, seconds = trained(script, cfg)
    found = {
        "fields_darcy": script.generate(model, new_x),
        "fno": train_fno(x, y, seconds)(2 * new_x - 1),
    }
    errors = {name: relative_l2(each, new_y).mean().item() for name, each in found.items()}
    return errors | {"training_seconds": seconds}
