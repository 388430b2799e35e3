"""train_score.py beside other libraries' networks and samplers."""

import copy
import dataclasses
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
from tools.metrics.spectra import spectra

from .harness import ENDLESS, experiment, joined, now, peer

MakeUNet = Callable[[], nn.Module]

SECONDS = 20  # our training time
MULTIPLES = (1, 2, 4, 8)  # of that, for which a peer trains, each time with a whole schedule
RATES = (1e-3, 3e-3, 1e-2)
TRIAL = 5  # seconds of the short runs that choose a rate
FEW_LEVELS = (3, 0.05)  # the sample_range of the run `score`, chosen on its training boxes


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


def final_error(
    cfg: Any, peer_unet: MakeUNet | None, lr: float, seconds: float, split: str = "valid"
) -> float:
    """The EMA's loss on a `split`, after a run whose rate falls linearly to 0 at `seconds`."""
    cfg = copy.copy(cfg)
    cfg.warmup = 10
    rows = 8 if cfg.ndim == 3 else 96
    for role in ("data", "input"):
        if path := getattr(cfg, f"{split}_{role}"):
            setattr(cfg, f"valid_{role}", {"path": path, "rows": [0, rows]})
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
        start = now()
        for step, batches in common.BatchReader(cfg, read, range(cfg.steps), 0):
            cfg.lr = lr * (1 - (now() - start) / seconds)
            if cfg.lr <= 0:
                break
            trainer.step(batches, step)
        with trainer.ema.average_parameters():
            scores = train_score.validate(cfg, job, trainer.model, valid_set)
        del trainer  # if DDP outlives its process group, freeing it can deadlock with Gloo
    return float(scores["valid_loss"])


def errors_by_time(name: str, peer_unet: MakeUNet | None, goal: float) -> dict[int, float]:
    """Of ever longer runs until one reaches the `goal`, at the best rate of some short ones."""
    _, cfg = experiment(name, **ENDLESS)
    short = [final_error(cfg, peer_unet, lr, TRIAL, "train") for lr in RATES]
    errors = {}
    for seconds in (SECONDS * multiple for multiple in MULTIPLES):
        errors[seconds] = final_error(cfg, peer_unet, RATES[np.nanargmin(short)], seconds)
        if errors[seconds] <= goal:
            break
    return errors


def count_weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters() if weight.requires_grad)


def quality(_: Path) -> dict[str, Any]:
    """All train in train_score.py's loop, with Muon, so only the denoisers differ."""
    figures = {}
    for name, unet in {"score_mrms": diffusers_unet, "score": monai_unet}.items():
        script, cfg = experiment(name)
        weights = count_weights(
            script.Denoiser(cfg, script.load_data(cfg, torch.device("cpu"), {}, {})[0].norms)
        )
        sizes = {width: count_weights(unet(width)) for width in range(6, 26, 2)}
        width = min(sizes, key=lambda width: abs(sizes[width] - weights))
        ours = errors_by_time(name, None, math.inf)
        theirs = errors_by_time(name, functools.partial(unet, width), ours[SECONDS])
        figures[name] = {"weights": [weights, sizes[width]], "ours": ours, "peer": theirs}
        print(name, figures[name])
    return figures


# Sampling


def azula(
    name: str,
    order: int,
    levels: str,
    cfg: Any,
    denoise: train_score.Denoise,
    like: Tensor,
    steps: int,
) -> Tensor:
    """On Azula's geometric noise levels, on EDM's, or on those of the script's `sample_range`."""
    steps //= 2 if name == "Heun" else 1
    ends = np.array([cfg.sigma_min, cfg.sigma_max])
    roots = ends ** (1 / train_score.RHO)
    sigmas = {
        "geometric": ends,
        "EDM": np.linspace(roots[0], roots[1], 1000) ** train_score.RHO,
        "few": np.insert(ends, 1, np.geomspace(*FEW_LEVELS, steps - 1)[::-1]),
    }[levels]

    def schedule(t: Tensor) -> tuple[Tensor, Tensor]:
        logs = np.interp(t.numpy(force=True), np.linspace(0, 1, len(sigmas)), np.log(sigmas))
        return torch.ones_like(t), t.new_tensor(np.exp(logs))

    def denoiser(x: Tensor, t: Tensor) -> SimpleNamespace:
        return SimpleNamespace(mean=denoise(x, float(schedule(t)[1])))

    denoiser.schedule = schedule  # type: ignore[attr-defined]
    sampler = getattr(peer("azula.sample"), f"{name}Sampler")
    options = {"order": order} if name.endswith("AB") else {}
    solve = sampler(denoiser, steps=steps, silent=True, **options)
    return solve(cfg.sigma_max * torch.randn_like(like))


def own_sampler(
    keys: dict[str, Any], cfg: Any, denoise: train_score.Denoise, like: Tensor, steps: int
) -> Tensor:
    cfg = dataclasses.replace(cfg, **keys, sample_steps=steps)
    return train_score.sample(cfg, denoise, like, range(len(like)))


def sampling(_: Path) -> dict[str, Any]:
    """The run `score`, on its validation boxes: the largest error of T(k) in any shell."""
    model = train_score.load("runs/score", "cuda" if torch.cuda.is_available() else "cpu")
    cfg = model.cfg
    norms = model.norms
    truth, given = (np.load(str(path)).astype(float) for path in (cfg.valid_data, cfg.valid_input))
    condition = norms["input"].encode(torch.from_numpy(given)).to(model.components.device)

    def denoise(x: Tensor, sigma: float) -> Tensor:
        sigmas = condition.new_full((len(x),), sigma)
        with torch.no_grad(), train_score.autocast(cfg, x.device):
            return model(x.float(), sigmas, condition, cfg.wraps, common.Context())

    def transfer(sampler: Callable[..., Tensor], passes: int) -> Array:
        torch.manual_seed(0)
        x = norms["data"].decode(sampler(cfg, denoise, condition, passes)).numpy(force=True)
        pairs = zip(x.astype(np.float64), truth[:, 0], strict=True)
        power, true_power, _ = np.sum([spectra(*pair, True) for pair in pairs], 0)
        return np.asarray(np.sqrt(power / true_power))

    def errors(sampler: Callable[..., Tensor], counts: tuple[int, ...]) -> dict[int, float]:
        return {passes: float(abs(transfer(sampler, passes) - 1).max()) for passes in counts}

    few = functools.partial(own_sampler, {"sample_range": FEW_LEVELS})
    figures: dict[str, Any] = {
        "default": errors(functools.partial(own_sampler, {}), (8, 12, 32)),
        "sample_range": errors(few, (8, 12, 32)),
        "sample_range, 12 over 200": float(abs(transfer(few, 12) / transfer(few, 200) - 1).max()),
    }
    multistep = itertools.product(("zAB", "vAB", "zEAB", "xEAB", "REAB"), (2, 3))
    solvers = [("DDIM", 1), ("Heun", 2), *multistep]
    for (name, order), levels in itertools.product(solvers, ("geometric", "EDM", "few")):
        solver = functools.partial(azula, name, order, levels)
        figures[f"Azula {name}, order {order}, {levels} levels"] = errors(solver, (8, 12))
    return figures
