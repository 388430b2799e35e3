"""Sensor-to-sensor translation, beside regression and gradient boosting."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

import common
import train_gan
from common import Array, Fields
from tools.metrics.errors import fair_crps

from .harness import experiment, mean_spectra, peer, runs_of, spread_skill, trained

DISAGREEING = Path("data/sat_goes16_disagreeing")
SCORED_INSTRUMENT = 2  # the settings were chosen with instrument 1


def disagreeing(x: Array, instrument: int, seed: int) -> Array:
    """Brightness temperatures (N, C, *grid) through another, simulated, instrument.

    Each band gets an offset of 0.5 K and a gain of 2% about 260 K, both RMS, a blur of 0.4 to 0.8
    cells and noise of 0.05 to 0.2 K. The `seed` is that of the noise.
    """
    rng = np.random.default_rng(instrument)
    offsets, gains = rng.normal(0, [[0.5], [0.02]], (2, x.shape[1]))
    blurs, noises = rng.uniform([[0.4], [0.05]], [[0.8], [0.2]], (2, x.shape[1]))
    noise = np.random.default_rng(seed).standard_normal(x.shape)
    blur = functools.partial(peer("scipy.ndimage").gaussian_filter, mode="nearest", axes=(1, 2))
    bands = []
    for at in range(x.shape[1]):
        blurred = blur(x[:, at], blurs[at])
        seen = blurred + gains[at] * (blurred - 260) + offsets[at]
        bands.append(seen + noises[at] * noise[:, at])
    return np.stack(bands, axis=1).astype(np.float32)


def unmodelled(x: Array, seed: int) -> Array:
    """Through a simulated instrument with faults that `disagreement` has no term for.

    Each band takes 5% from the next, bends by up to 1 K over 40 K, lies up to 0.3 cells off, and
    has stripes of 0.2 K.
    """
    rng = np.random.default_rng(SCORED_INSTRUMENT)
    x = x + 0.05 * (np.roll(x, -1, axis=1) - x)
    x = x + rng.uniform(-1, 1, (x.shape[1], 1, 1)) * ((x - 260) / 40) ** 2
    shift = functools.partial(peer("scipy.ndimage").shift, order=1, mode="nearest")
    x = np.stack([shift(band, [0, *rng.uniform(-0.3, 0.3, 2)]) for band in x.swapaxes(0, 1)], 1)
    return np.asarray(x + np.random.default_rng(seed).normal(0, 0.2, (*x.shape[:3], 1)))


def load(source: Any) -> Array:
    fields = Fields("data", source, 2)
    return np.stack([fields.read(row) for row in range(len(fields))])


def disagree(_: Path) -> dict[str, Any]:
    """Write the data of gan_disagreeing: the sensor A of gan_goes, through another instrument."""
    sensor = experiment("gan_goes")[1].sensors["A"]
    DISAGREEING.mkdir(exist_ok=True)
    figures = {}
    for seed, split in enumerate(("train", "valid")):
        x = load(sensor[f"{split}_data"])
        seen = disagreeing(x, SCORED_INSTRUMENT, seed)
        np.save(DISAGREEING / f"{split}.npy", seen)
        figures[split] = {"mean_absolute_change": abs(seen - x).mean((0, 2, 3)).tolist()}
    return figures


def cells(x: Array, own: list[str], wanted: list[str]) -> Array:
    """(cells, wanted), from scenes with the bands `own`."""
    return np.moveaxis(x[:, [own.index(band) for band in wanted]], 1, -1).reshape(-1, len(wanted))


def baselines(a: dict[str, Any], b: dict[str, Any], truth: dict[str, Array]) -> dict[str, Any]:
    """Each cell's new bands from its shared ones, fitted to the target's training scenes.

    Boosting learns what regression leaves, from whitened bands, and its members add the errors of
    random training cells. "Matched" first gives each of the source's bands the target's mean and
    deviation, over the training scenes.
    """
    shared = [band for band in a["bands"] if band in b["bands"]]
    x, y = (cells(load(b["train_data"]), b["bands"], bands) for bands in (shared, list(truth)))
    past, now = (cells(load(a[key]), a["bands"], shared) for key in ("train_data", "valid_data"))
    wanted = np.stack(list(truth.values()), -1).reshape(-1, len(truth))
    variances, components = np.linalg.eigh(np.cov(x.T))

    def design(rows: Array) -> Array:
        whitened = (rows - x.mean(0)) @ components / np.sqrt(variances)
        return np.column_stack([whitened, np.ones(len(rows))])

    slopes = np.linalg.lstsq(design(x), y)[0]
    booster = peer("sklearn.ensemble").HistGradientBoostingRegressor
    boosters = [
        booster("absolute_error", max_iter=200, random_state=0).fit(design(x), left)
        for left in (y - design(x) @ slopes).T
    ]
    fitted = design(x) @ slopes + np.column_stack([each.predict(design(x)) for each in boosters])
    past_errors = y - fitted
    rng = np.random.default_rng(0)
    matched = (now - past.mean(0)) / past.std(0) * x.std(0) + x.mean(0)
    figures = {}
    for title, given in {"": design(now), "matched_": design(matched)}.items():
        error = given @ slopes - wanted
        boost = np.column_stack([each.predict(given) for each in boosters])
        figures[f"{title}linear_mae"] = abs(error).mean(0).tolist()
        figures[f"{title}boosting_mae"] = abs(error + boost).mean(0).tolist()
        members = error + boost + past_errors[rng.integers(len(x), size=(8, len(error)))]
        figures[f"{title}boosting_crps"] = fair_crps(members, 0 * error).mean(0).tolist()
    return figures


@dataclasses.dataclass
class Case:
    """A translation of an experiment's validation scenes, and the true bands that it lacked."""

    sensors: dict[str, Any]
    source: str
    target: str
    truth: dict[str, Array] = dataclasses.field(default_factory=dict)  # by default the target's

    def __post_init__(self) -> None:
        self.a = self.sensors[self.source]
        self.b = self.sensors[self.target]
        if not self.truth:
            every = zip(self.b["bands"], load(self.b["valid_data"]).swapaxes(0, 1), strict=True)
            self.truth = {band: x for band, x in every if band not in self.a["bands"]}
        self.y = np.stack(list(self.truth.values()), 1)

    @functools.cached_property
    def baselines(self) -> dict[str, Any]:
        return baselines(self.a, self.b, self.truth)

    def translate(self, run: Path, **keys: Any) -> Array:
        keys |= {"source": self.source, "target": self.target}
        pred = train_gan.generate(train_gan.load(run), load(self.a["valid_data"]), **keys)
        return np.asarray(pred[..., [self.b["bands"].index(band) for band in self.truth], :, :])

    def mae(self, run: Path) -> Array:
        return np.asarray(abs(self.translate(run) - self.y).mean((0, 2, 3)))

    def scores(self, run: Path) -> dict[str, Any]:
        """For each band: of the latent's mean, and then of 8 members."""
        pred = self.translate(run)[None]
        each = range(len(self.truth))
        spectra = [mean_spectra(pred[:, :, [at]], self.y[:, [at]], False) for at in each]
        errors = np.moveaxis(self.translate(run, members=8) - self.y, 2, 0)
        return {
            "bands": list(self.truth),
            "mae": self.mae(run).tolist(),
            "transfer_error_to_half_nyquist": [
                np.abs(np.sqrt(p / q) - 1)[: len(p) // 2].max() for p, q, _ in spectra
            ],
            "crps": [fair_crps(band, 0 * band[0]).mean() for band in errors],
            "spread_skill": [spread_skill(band) for band in errors],
            "scene_spread_skill": [spread_skill(band.mean((2, 3))) for band in errors],
        }


def tracking(run: Path, cases: list[Case]) -> dict[str, Any]:
    """Whether valid_loss, which needs no pairs, follows the true error over a run's snapshots."""
    snapshots = sorted(run.glob("snapshot_*.pt"))
    steps = [int(path.stem[-7:]) for path in snapshots]
    log = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    scores = [line["valid_loss"] for line in log if line["step"] in steps]
    true = [
        np.mean([(case.mae(path) / case.baselines["linear_mae"]).mean() for case in cases])
        for path in snapshots
    ]
    correlation = np.corrcoef(scores, true)[0, 1]
    return {"valid_loss": scores, "true_error_over_linear": true, "correlation": correlation}


def bands(folder: Path) -> dict[str, Any]:
    """The bands that the source lacks, in each run that there is."""
    figures: dict[str, Any] = {}
    for name in filter(runs_of, ("gan_goes", "gan_disagreeing", "gan_landsat")):
        cfg = experiment(name)[1]
        truth = {}
        if name == "gan_landsat":  # the scenes are unpaired, but the source has this band too
            truth["green"] = load("data/sat_landsat8_oli/valid.npy")[:, 2]
        case = Case(cfg.sensors, cfg.source, cfg.target, truth)
        figures |= {run.name: case.scores(run) | case.baselines for run in runs_of(name)}
        if truth:
            blue_and_red = load(case.a["valid_data"])[:, 1:3].mean(1)
            figures["mean of blue and red"] = {"mae": abs(blue_and_red - truth["green"]).mean()}
    if (run := Path("runs/gan")).exists():
        sensors = experiment("gan")[1].sensors
        cases = {f"{s} to {t}": Case(sensors, s, t) for s, t in itertools.permutations("abc", 2)}
        figures["gan"] = {title: case.scores(run) | case.baselines for title, case in cases.items()}
        if any(run.glob("snapshot_*.pt")):
            figures["tracking"] = tracking(run, list(cases.values()))
    common.require(figures, "no run of gan, gan_goes or gan_landsat is in runs/; train one")
    return figures


def instrument(folder: Path) -> dict[str, Any]:
    """gan_disagreeing, but through an instrument of another form than the model fits."""
    sensors = experiment("gan_goes")[1].sensors
    for seed, key in enumerate(("train_data", "valid_data")):
        np.save(folder / f"{key}.npy", unmodelled(load(sensors["A"][key]), seed))
        sensors["A"][key] = str(folder / f"{key}.npy")
    trained(*experiment("gan_disagreeing", sensors=sensors, run_dir=str(folder / "run")))
    case = Case(sensors, "A", "B")
    return case.scores(folder / "run") | case.baselines
