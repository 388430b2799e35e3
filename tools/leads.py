"""Score a run's forecasts by lead time, beside persistence and climatology.

    python tools/leads.py runs/fields_flow

The run must have `history` and `valid_data`. Forecasts start all through the validation data.
Persistence repeats the last step, and climatology is an ensemble of training fields. It writes
leads.json and leads.png into the run folder.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
import common
from common import Array, Fields, InputError, Json, require

from .conversion.owned import PICTURE, require_own
from .metrics.errors import error_means, error_sums
from .plan import import_script

METHODS = ("model", "persistence", "climatology")
CLIMATE_MEMBERS = 32


def read_rows(fields: Fields, rows: range | list[int]) -> Array:
    return np.stack([fields.read(row).numpy() for row in rows])


def score_leads(run: Path, length: int, starts: int, members: int) -> Json:
    """For each method, each score as (lead, channel)."""
    program = common.read_checkpoint(run)["program"]
    beside = Path(common.__file__).with_name(program)
    script = import_script(program if Path(program).exists() else str(beside))
    model = script.load(run, "cuda" if torch.cuda.is_available() else "cpu")
    cfg = model.cfg
    require(getattr(cfg, "history", 0) and cfg.valid_data, f"{run} needs history and valid_data")
    train = Fields("train_data", cfg.train_data, cfg.ndim)
    valid = Fields("valid_data", cfg.valid_data, cfg.ndim, train.channels)
    table = None
    if cfg.valid_parameters is not None:
        table = common.open_parameters(
            "parameters", cfg.valid_parameters, model.norms["parameters"]
        )
    while not len(firsts := common.window_starts(valid, cfg.history + length)):
        length -= 1
        require(length, f"valid_data has no {cfg.history + 1} consecutive steps")
    source = train if train.grid == valid.grid else valid
    climate = read_rows(source, common.spread_out(len(source), CLIMATE_MEMBERS))
    area = common.cell_areas(valid.description, torch.device("cpu")).expand(valid.grid).numpy()

    sums = np.zeros((len(METHODS), length, valid.channels, 6))
    chosen = firsts[common.spread_out(len(firsts), starts)].tolist()
    for first in common.progress_bar("forecasting", chosen):
        past = read_rows(valid, range(first, first + cfg.history))
        future = range(first + cfg.history, first + cfg.history + length)
        keys: Json = {"length": length, "members": members if model.noises else 1}
        if table:
            keys["parameters"] = read_rows(table, future)[..., 0]
        forecast = script.generate(model, past, **keys)
        for lead, row in enumerate(future):
            truth = valid.read(row).numpy()
            ensembles = (forecast[:, lead].astype(float), past[-1:], climate)
            for index, x in enumerate(ensembles):
                known = area * ~np.isnan(x.sum(0) + truth + forecast[0, lead])
                flat = (each.reshape(*each.shape[: -cfg.ndim], -1) for each in (x, truth, known))
                sums[index, lead] += error_sums(*flat)
    scores = {
        name: error_means(np.moveaxis(x, -1, 0)) for name, x in zip(METHODS, sums, strict=True)
    }
    channels = valid.description.get("channels", [{}] * valid.channels)
    names = [each.get("name", f"channel {index}") for index, each in enumerate(channels)]
    return {"starts": len(chosen), "channels": names} | scores


def show(scores: Json) -> None:
    length = len(scores["model"]["crps"])
    print(f"fair CRPS over {scores['starts']} starts")
    for channel, name in enumerate(scores["channels"]):
        print(f"{name[-16:]:16}" + "".join(f"{x:>13}" for x in (*METHODS, "spread/skill")))
        for lead in sorted({1, 2, 4, 10, 20, length} & {*range(1, length + 1)}):
            row = [scores[method]["crps"][lead - 1, channel] for method in METHODS]
            row.append(scores["model"]["spread_skill"][lead - 1, channel])
            print(f"  step {lead:<9}" + "".join(f"{x:13.4g}" for x in row))


def draw(path: Path, scores: Json) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("the picture needs matplotlib; install it with pip") from None
    names = scores["channels"][:6]
    figure = Figure(figsize=(4.5 * len(names), 3.6), layout="constrained")
    for channel, axes in enumerate(figure.subplots(1, len(names), squeeze=False)[0]):
        for method in METHODS:
            crps = scores[method]["crps"][:, channel]
            axes.plot(np.arange(1, len(crps) + 1), crps, ".-", label=method)
        axes.set_title(names[channel], parse_math=False)
        axes.set(xlabel="lead, in steps", ylabel="CRPS", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
    print(f"picture: {path}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=common.expand, help="the run folder")
    parser.add_argument("--length", type=int, default=20, help="the longest lead, in steps (20)")
    parser.add_argument("--starts", type=int, default=24, help="the most forecasts (24)")
    parser.add_argument("--members", type=int, default=8, help="in each forecast (8)")
    args = parser.parse_args()
    with common.exit_on_bad_input(), np.errstate(divide="ignore", invalid="ignore"):
        counts = (args.length, args.starts, args.members)
        require(min(counts) >= 1, "--length, --starts and --members must be at least 1")
        require_own(args.run / "leads.json", rb'\A\{"starts": ', "leads")
        require_own(args.run / "leads.png", PICTURE, "leads")
        scores = score_leads(args.run, *counts)
        show(scores)
        text = json.dumps(scores, default=np.ndarray.tolist)
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))  # JSON has no NaN
        (args.run / "leads.json").write_text(text + "\n")
        draw(args.run / "leads.png", scores)


if __name__ == "__main__":
    main()
