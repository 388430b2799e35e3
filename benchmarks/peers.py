"""train_score.py beside other libraries' networks and samplers."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import common
import train_score
from common import Array
from tools.conversion import grids
from tools.metrics import scoring
from tools.metrics.spectra import spectra

from .harness import ENDLESS, experiment, joined, now, peer

MakeUNet = Callable[[], nn.Module]

SECONDS = 60  # our training time
PATIENCE = 6  # how many times as long a peer may take
RATES = (1e-3, 3e-3, 1e-2)
FEW_LEVELS = (15, 0.005)
TRIAL = 10  # seconds of the short runs that choose a rate


# Time to quality


def diffusers_unet(width: int) -> nn.Module:
    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    sizes = {"block_out_channels": [width, 2 * width, 2 * width], "layers_per_block": 1}
    return peer("diffusers").UNet2DModel(
        in_channels=1, out_channels=1, norm_num_groups=2, add_attention=False, **blocks, **sizes
    )


def monai_unet(width: int) -> nn.Module:
    sizes = {"channels": [width, 2 * width, 2 * width], "num_head_channels": 2 * width}
    return peer("monai.networks.nets").DiffusionModelUNet(
        3, 2, 1, num_res_blocks=1, attention_levels=[False] * 3, norm_num_groups=2, **sizes
    )


class PeerDenoiser(nn.Module):
    """A peer's network under EDM's preconditioning, in the place of train_score.Denoiser."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        layers = unet.named_children()
        unet.outer_layers = [x for name, x in layers if name in ("conv_in", "conv_out", "out")]
        self.unet = unet

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor | None, *_: Any) -> Tensor:
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + 1).rsqrt()
        h = c_in * x if condition is None else torch.cat([c_in * x, condition], dim=1)
        h = self.unet(h, 10 * sigma.log())  # their embeddings are made for steps up to 1,000
        return c_in**2 * x + s * c_in * getattr(h, "sample", h)


def learning_curve(
    cfg: Any, peer_unet: MakeUNet | None, lr: float, seconds: float, split: str = "valid"
) -> Array:
    """(points, 2): training time, less that of validation, and the EMA's loss on a `split`.

    The rate falls linearly, to 0 at `seconds`.
    """
    cfg = copy.copy(cfg)
    cfg.warmup = 10
    rows = 8 if cfg.ndim == 3 else 96
    for role in ("data", "input"):
        if path := getattr(cfg, f"{split}_{role}"):
            setattr(cfg, f"valid_{role}", {"path": path, "rows": [0, rows]})
    pause = seconds if seconds <= TRIAL else seconds / 24
    curve = [(0.0, math.inf)]
    with joined(train_score, cfg) as job:
        train_set, valid_set = train_score.load_data(cfg, job.device, {}, {})
        assert valid_set
        if peer_unet:
            torch.manual_seed(cfg.seed)
            denoiser: Any = PeerDenoiser(peer_unet()).to(job.device)
            trainer = train_score.Trainer(cfg, job, denoiser, {})
        else:
            trainer = train_score.build_trainer(cfg, job, train_set, {}, {})
        read = functools.partial(train_score.micro_batches, cfg, job, train_set)
        elapsed = 0.0
        start = now()
        for step, batches in common.BatchReader(cfg, read, range(cfg.steps), 0):
            cfg.lr = lr * (1 - elapsed / seconds)
            trainer.step(batches, step)
            elapsed = now() - start
            if elapsed >= min(curve[-1][0] + pause, seconds):
                with trainer.ema.average_parameters():
                    scores = train_score.validate(cfg, job, trainer.model, valid_set)
                curve.append((elapsed, scores["valid_loss"]))
                start = now() - elapsed
            if elapsed >= seconds:
                break
    return np.array(curve[1:])


def tuned_curve(
    name: str, peer_unet: MakeUNet | None, optimizer: str, seconds: float
) -> tuple[Array, Array]:
    """Each rate's error on training data after a short run, and a long run's curve at the best."""
    _, cfg = experiment(name, **ENDLESS, optimizer=optimizer)
    short = [learning_curve(cfg, peer_unet, lr, TRIAL, "train")[-1, 1] for lr in RATES]
    best = RATES[np.nanargmin(short)]
    return np.array(short), learning_curve(cfg, peer_unet, best, seconds)


def count_weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters() if weight.requires_grad)


def time_to(curves: list[Array], error: float) -> float | None:
    return min((t for curve in curves for t, loss in curve if loss <= error), default=None)


def compare_curves(ours: Array, theirs: Array) -> dict[str, Any]:
    error, peers_error = (curve[:, 1].min() for curve in (ours, theirs))
    times = [[time_to([each], e) for each in (ours, theirs)] for e in (error, peers_error)]
    ratios = [b / a if a and b else None for a, b in times]
    figures = {"error": error, "seconds": times[0], "ratio": ratios[0], "peers_error": peers_error}
    return figures | {"seconds_to_peers_error": times[1], "ratio_at_peers_error": ratios[1]}


def quality(_: Path) -> dict[str, Any]:
    """All train in train_score.py's loop, so only the denoisers and their optimizers differ.

    The error to reach is the script's after SECONDS. A peer that has not reached it in PATIENCE
    times as long has a null `ratio`; `ratio_at_peers_error` then compares at its own best.
    """
    figures = {}
    for name, unet in {"score_mrms": diffusers_unet, "score": monai_unet}.items():
        script, cfg = experiment(name)
        weights = count_weights(
            script.Denoiser(cfg, script.load_data(cfg, torch.device("cpu"), {}, {})[0].norms)
        )
        sizes = {width: count_weights(unet(width)) for width in range(6, 26, 2)}
        width = min(sizes, key=lambda width: abs(sizes[width] - weights))
        peer_unet = functools.partial(unet, width)
        our_rates, ours = tuned_curve(name, None, "Muon", SECONDS)
        their_rates, theirs = tuned_curve(name, peer_unet, "AdamW", PATIENCE * SECONDS)
        muon_rates, with_muon = tuned_curve(name, peer_unet, "Muon", PATIENCE * SECONDS / 2)
        figures[name] = compare_curves(ours, theirs) | {
            "weights": [weights, sizes[width]],
            "errors_by_rate": [each.tolist() for each in (our_rates, their_rates, muon_rates)],
            "peer_with_muon": compare_curves(ours, with_muon),
        }
        print(name, figures[name])
    return figures


# Sampling


def euler_maruyama(cfg: Any, denoise: train_score.Denoise, like: Tensor, steps: int) -> Tensor:
    """The reverse SDE on geometric noise levels (Song et al., arXiv 2011.13456)."""
    x = cfg.sigma_max * torch.randn_like(like)
    for sigma, lower in itertools.pairwise(np.geomspace(cfg.sigma_max, cfg.sigma_min, steps + 1)):
        variance = 2 * sigma**2 * math.log(sigma / lower)
        x = x + variance * (denoise(x, sigma) - x) / sigma**2 + variance**0.5 * torch.randn_like(x)
    return x


def azula(
    name: str,
    order: int,
    rho: int | None,
    cfg: Any,
    denoise: train_score.Denoise,
    like: Tensor,
    steps: int,
) -> Tensor:
    """On Azula's geometric noise levels, or with `rho` on EDM's, which the script uses."""

    def edm(t: Tensor) -> tuple[Tensor, Tensor]:
        assert rho
        low = cfg.sigma_min ** (1 / rho)
        high = cfg.sigma_max ** (1 / rho)
        return torch.ones_like(t), (low + t * (high - low)) ** rho

    schedule = edm if rho else peer("azula.noise").VESchedule(cfg.sigma_min, cfg.sigma_max)

    def denoiser(x: Tensor, t: Tensor) -> SimpleNamespace:
        return SimpleNamespace(mean=denoise(x, float(schedule(t)[1])))

    denoiser.schedule = schedule  # type: ignore[attr-defined]
    sampler = getattr(peer("azula.sample"), f"{name}Sampler")
    options = {"order": order} if name.endswith("AB") else {}
    solve = sampler(denoiser, steps=steps // (2 if name == "Heun" else 1), silent=True, **options)
    return solve(cfg.sigma_max * torch.randn_like(like))


def own_sampler(
    eta: float, cfg: Any, denoise: train_score.Denoise, like: Tensor, steps: int
) -> Tensor:
    cfg.sample_steps = steps
    cfg.stochasticity = eta
    return train_score.sample(cfg, denoise, like, range(len(like)))


def sampling(_: Path) -> dict[str, Any]:
    """The run `score`, on 8 boxes: the largest error of T(k) in any shell, and when it is 3%."""
    model = train_score.load("runs/score", "cuda" if torch.cuda.is_available() else "cpu")
    cfg = model.cfg
    norms = model.norms
    truth, given = (
        np.load(str(path))[:8].astype(float) for path in (cfg.valid_data, cfg.valid_input)
    )
    samplers = {}
    multistep = itertools.product(("zAB", "vAB", "zEAB", "xEAB", "REAB"), (2, 3))
    for (name, order), rho in itertools.product([("DDIM", 1), ("Heun", 2), *multistep], (None, 7)):
        title = f"Azula {name}, order {order}, {'EDM' if rho else 'geometric'} levels"
        samplers[title] = functools.partial(azula, name, order, rho)

    with torch.no_grad():
        condition = norms["input"].encode(torch.from_numpy(given)).to(model.components.device)
        calls = []

        def denoise(x: Tensor, sigma: float) -> Tensor:
            calls.append(sigma)
            sigmas = condition.new_full((len(x),), sigma)
            with train_score.autocast(cfg, x.device):
                return model(x.float(), sigmas, condition, cfg.wraps, common.Context())

        def ladder(sampler: Callable[..., Tensor], rungs: tuple[int, ...]) -> dict[str, Any]:
            errors = {}
            for steps in rungs:
                calls.clear()
                torch.manual_seed(0)
                x = norms["data"].decode(sampler(cfg, denoise, condition, steps)).numpy(force=True)
                pairs = zip(x.astype(np.float64), truth[:, 0], strict=True)
                power, true_power, _ = np.sum([spectra(*pair, True) for pair in pairs], 0)
                errors[len(calls)] = float(np.abs(np.sqrt(power / true_power) - 1).max())
            first = min((count for count, error in errors.items() if error <= 0.03), default=None)
            return {"evaluations": first, "errors": errors}

        figures = {name: ladder(each, (6, 8, 10, 12, 16)) for name, each in samplers.items()}
        for eta in (0, 1):
            own = functools.partial(own_sampler, eta)
            figures[f"stochasticity={eta}"] = ladder(own, (6, 8, 10, 12, 16, 20, 32))
        return figures | {"Euler-Maruyama": ladder(euler_maruyama, (1000,))}


def shortcuts(_: Path) -> dict[str, Any]:
    """Few evaluations beside many, for the runs `score` and `score_mrms`, from the same start."""

    def drawn(name: str, x: Array, truth: Array, **keys: Any) -> dict[str, Any]:
        model = train_score.load(experiment(name)[1].run_dir)
        start = now()
        members = train_score.generate(model, x, **keys)
        figures = {"ms_per_field": 1000 * (now() - start) / (len(members) * len(x))}
        fields = common.Fields("truth", truth, truth.ndim - 2)
        scores = scoring.score_channel(members, fields, 0, truth.ndim == 5, 0.1, 4)
        figures |= {key: scores[key] for key in ("crps", "spread_skill")}
        return figures | {"spread": float(members.std(0).mean()), "transfer": scores["transfer"]}

    cfg = experiment("score")[1]
    given, boxes = (np.load(path)[:4] for path in (cfg.valid_input, cfg.valid_data))
    ode = {"members": 2, "stochasticity": 0}
    many = drawn("score", given, boxes, **ode, sample_steps=64)
    few = drawn("score", given, boxes, **ode, sample_steps=12, sample_range=FEW_LEVELS)
    figures: dict[str, Any] = {"conditional": {"spread_ratio": few["spread"] / many["spread"]}}
    figures["conditional"]["amplitude_error"] = abs(few["transfer"] / many["transfer"] - 1).max()

    cfg = experiment("score_mrms")[1]
    rain = np.load(cfg.valid_data)[:32].astype(np.float64)
    slow = {"sample_steps": 32, "solver_steps": 4, "sample_range": None, "stochasticity": 0}
    fast = {key: getattr(cfg, key) for key in slow}
    for title, keys in {"guided, 32 levels of 4": slow, "guided, as shipped": fast}.items():
        figures[title] = drawn("score_mrms", grids.block_means(rain, 4), rain, members=4, **keys)
        del figures[title]["transfer"]
    return figures
