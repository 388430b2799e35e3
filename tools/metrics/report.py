"""Scores as a table, as JSON and as a picture."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from common import Array, Fields, InputError

from .errors import Scores
from .series import DAYS, EXTREME


def suitable(s: Scores, rainy: bool) -> dict[str, float]:
    """The few scores that suit a channel."""
    named = {"bias": s["bias"], "RMSE": s["rmse"]}
    if len(s["rank_histogram"]) > 2:
        named |= {"fair CRPS": s["crps"], "spread/skill": s["spread_skill"]}
        if not np.isnan(s["domain_spread_skill"]):  # a conserved mean has none
            named["  of the domain's mean"] = s["domain_spread_skill"]
    else:
        named["MAE"] = s["mae"]
    if "baseline" in s:
        low, high = s["baseline"]["crps_skill_interval"]
        named["CRPS skill"] = s["baseline"]["crps_skill"]
        named |= {"  its 2.5% bound": low, "  its 97.5% bound": high}
    named["MELR"] = s["melr"]
    if "difference_roughness" in s:
        named["roughness across channels"] = s["difference_roughness"]
    pairs = {"lag-1 correlation": "lag1_correlation"}
    if rainy:
        pairs |= {"wet fraction": "wet_fraction", "mean dry spell": "dry_spell"}
        pairs["mean wet spell"] = "wet_spell"
        named |= {"99% quantile": s["quantiles"][1], "  the truth's 99%": s["true_quantiles"][1]}
    elif not s["missing_cells"]:
        named["largest |T(k) - 1|"] = np.abs(s["transfer"] - 1).max()
        named["r(k) at half Nyquist"] = s["correlation"][np.abs(s["k"] - 0.25).argmin()]
    for title, key in pairs.items():
        if key in s:
            named |= {
                title: s[key],
                f"  the truth's {title.removeprefix('mean ')}": s[f"true_{key}"],
            }
    for period in filter(s.get, DAYS):
        named[f"CRPS of {period} means"] = s[period]["crps"]
        named[f"  {period} spread/skill"] = s[period]["spread_skill"]
    for period, scores in s.get("periods", {}).items():
        named[f"CRPS in {period}"] = scores["crps"]
    return named


def table(channels: list[Scores]) -> str:
    columns = [suitable(scores, scores["intermittent"]) for scores in channels]
    titles = [scores.get("name", f"channel {index}") for index, scores in enumerate(channels)]
    lines = [" " * 32 + "".join(f" {title[-12:]:>12}" for title in titles)]
    for name in dict.fromkeys(name for column in columns for name in column):
        cells = (f"{column[name]:13.5g}" if name in column else " " * 13 for column in columns)
        lines.append(f"{name:32}{''.join(cells)}".rstrip())
    return "\n".join(lines)


def to_json(channels: list[Scores], members: int, density: Scores | None = None) -> str:
    """JSON has no NaN, so a score that does not exist is null."""
    channels = [{key: each[key] for key in each if key != "rows"} for each in channels]
    scores = {"members": members, "channels": channels} | ({"density": density} if density else {})
    text = json.dumps(scores, default=np.ndarray.tolist)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1) + "\n"


def draw(
    path: Path,
    pred: Array,
    truth: Fields,
    given: Fields | None,
    channel: int,
    scores: Scores,
    metrics: list[dict[str, float]],
    density: Scores | None = None,
) -> None:
    """The middle sample (of a box, its middle slice) above the scores of all samples."""
    try:
        from matplotlib.colors import PowerNorm
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib; install it with pip") from None

    def plane(x: Array) -> Array:
        return x[len(x) // 2] if x.ndim == 3 else x

    # Observations may be sparser in time: show a step that has one.
    every = (len(truth) - 1) // max(len(given) - 1, 1) if given else 1
    row = len(truth) // 2 // max(every, 1) * every
    members = np.array([plane(member) for member in pred[:, row, channel]], np.float64)
    true = plane(truth.read(row).numpy()[channel])
    low, high = np.nanquantile(true, [0.005, 0.995])
    alike: dict[str, Any] = {"vmin": low, "vmax": high, "cmap": "viridis"}
    if low == 0 < high:  # intermittent, like rain: keep the light values visible
        alike = {"norm": PowerNorm(0.5, 0, high), "cmap": "YlGnBu"}
    images = {"Truth": (true, alike), "One member": (members[0], alike)}
    if given:
        shown = plane(given.read(row // max(every, 1)).numpy()[min(channel, given.channels - 1)])
        images = {"Input": (shown, alike if given.grid != truth.grid else {})} | images
    if len(members) > 1:
        images["Spread of the members"] = (members.std(0, ddof=1), {"cmap": "magma"})
    else:
        images["Absolute error"] = (np.abs(members[0] - true), {"cmap": "magma"})

    maps = {
        "Bias of the mean": "mean_bias_map",
        f"Bias of the {EXTREME:.0%} quantile": "extreme_bias_map",
    }
    for title, key in maps.items():
        if key in scores:
            most = np.nanmax(abs(scores[key]))
            images[title] = (plane(scores[key]), {"cmap": "RdBu_r", "vmin": -most, "vmax": most})

    figure = Figure(figsize=(max(14, 3.2 * len(images)), 6.6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    for axes, (title, (image, style)) in zip(
        top.subplots(1, len(images)), images.items(), strict=True
    ):
        top.colorbar(axes.imshow(image, **style), shrink=0.75)
        axes.set(title=title, xticks=[], yticks=[])

    power, ratios, ranks, *rest = bottom.subplots(1, 3 + bool(metrics))
    k = scores["k"]
    label = "k, cycles per cell"
    power.loglog(k, scores["true_power"], "k", label="truth")
    power.loglog(k, scores["power"], "C1--", label="members")
    power.set(title="Power spectrum", xlabel=label)
    power.tick_params(axis="x", which="minor", labelbottom=False)
    ratios.axhline(1, color="0.7")
    ratios.plot(k, scores["transfer"], "C1", label="amplitude T(k)")
    ratios.plot(k, scores["correlation"], "C0", label="correlation r(k)")
    if density:
        ratios.plot(density["k"], density["transfer"], "C1:", label="T(k) of the density")
        ratios.plot(density["k"], density["correlation"], "C0:", label="r(k) of the density")
    ratios.set(title="Members against truth", xlabel=label)
    ranks.bar(range(len(pred) + 1), scores["rank_histogram"])
    ranks.axhline(1 / (len(pred) + 1), color="k", linestyle=":")
    ranks.set(title="Rank histogram (flat is calibrated)", xlabel="rank of the truth")
    for axes in rest:
        for name in ("loss", "valid_loss"):
            if points := [(line["step"], line[name]) for line in metrics if name in line]:
                axes.plot(*zip(*points, strict=True), ".-", label=name)
        axes.set(title="Training", xlabel="step")
    for axes in (power, ratios, *rest):
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
