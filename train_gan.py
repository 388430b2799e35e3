"""Synthesize the bands that a satellite lacks, from unpaired imagery of several sensors.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_gan.py
    python train_gan.py predict source=a target=b input=data/demo/sensors/valid_a.npy

Each sensor has an encoder, a decoder and a discriminator, around one variational latent space
(Vandal et al., arXiv 2010.06045). Nothing is downsampled, and the shared bands skip the latent as
a linear regression that the decoder corrects. Hiding the bands that the source lacks from the
target's own scenes gives the pairs that the data does not have.
"""

import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
import json
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
import torch
import torch._functorch.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch_ema import ExponentialMovingAverage

import common
from common import AUTO, Array, Bounds, Cells, Checkpoint, Count, Decay, Epsilons, Fields
from common import InputError, Json, Natural, NonNegative, Norms, OneTo65536, Positive, RunFolder
from common import Shuffler, Source, Split, Transforms, Values, Vectors, Widths, Wraps, ZeroTo1024
from common import require, say, to_device

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Network = TypeVar("Network", bound=nn.Module)
Bands = dict[str, list[str]]  # the names of each sensor's


@dataclasses.dataclass
class Sensor(common.Checked):
    train_data: Source | None = None
    valid_data: Source | None = None
    bands: tuple[str | int | float, ...] = ()


@dataclasses.dataclass
class Settings(common.RunSettings):
    """The method's keys. Those of data and of a run are inherited, and --help lists them all."""

    # Data
    sensors: Json | None = None  # each name's train_data, valid_data and names of bands
    vectors: tuple[tuple[str | Natural, ...], ...] = ()  # bands in the axes' order: [["v","u"]]
    transform: Transforms = "none"  # none or log: one, or one for each band
    log_epsilon: Epsilons = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: Widths = AUTO  # channels of each block of an encoder, and of a decoder
    shared_blocks: ZeroTo1024 = 1  # blocks that all encoders share, at their end
    latent: OneTo65536 = 8  # channels of the shared latent space
    adv_widths: tuple[OneTo65536, ...] = (32, 64)  # a discriminator's channels at each layer
    fade: Positive = 12.0  # the squared Mahalanobis distance per band that halves the correction
    disagreement: NonNegative = 0.0  # expected calibration error between sensors, normalized
    jitter: NonNegative = 0.0  # random offsets of each training scene's bands, in normalized units

    # Losses
    criterion: Literal["CRPS", "SmoothL1Loss"] = "CRPS"  # for hidden bands; only CRPS gives spread
    hidden_weight: NonNegative = 1.0  # a scene's bands are recovered from its shared bands
    shared_weight: NonNegative = AUTO  # a translation keeps the bands that both sensors have
    reconstruction_weight: NonNegative = 1.0  # a scene is recovered from its latent alone
    kl_weight: NonNegative = 0.01  # the latent stays near a standard normal
    cycle_weight: NonNegative = 0.1  # a scene translated there and back is unchanged
    latent_cycle_weight: NonNegative = 0.1  # a translation has the latent of its source
    adv_weight: NonNegative = 0.03  # a translation passes for a scene of the target

    # Optimization
    batch_size: Count = AUTO  # each sensor's samples in a step, over all ranks
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW; Muon uses that for the outer layers
    lr: Positive = AUTO  # peak learning rate
    adv_lr: Positive | None = AUTO  # the discriminators' learning rate; null is lr
    schedule: Literal["linear", "step"] = "linear"  # a linear fall to 0, or cuts at fixed steps
    decay_every: Count = 100000  # steps between the cuts
    decay_factor: Decay = 0.5  # each cut multiplies the learning rate by this
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = AUTO  # steps over which the learning rate rises
    weight_decay: NonNegative = AUTO  # decoupled, as in AdamW
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # decay of the weights' moving average, once it has warmed up

    # Prediction
    source: str | int | None = None  # the sensor that saw the input
    target: str | int | None = None  # the sensor whose bands to write
    input: Source | None = None  # scenes of any size, with the source's bands
    shared_only: bool = True  # ignore bands that the target lacks: unpaired scenes teach no use
    members: Count | None = None  # draws of the latent; null takes its mean, with no member axis
    tile: Count | None = 256  # side of the tiles; null is whole scenes
    script: str = "train_gan.py"  # leave it: it tells a copy which original it is from


# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = [*common.ENCODING_KEYS]
MODEL_KEYS += ["widths", "latent", "adv_widths", "disagreement", "criterion", "shared_blocks"]
MODEL_KEYS += ["fade"]
OPTIMIZER_KEYS = ("lr", "betas", "warmup", "weight_decay", "grad_clip", "ema_decay")
SCRIPT = common.Script(
    Settings,
    __file__,
    MODEL_KEYS,
    OPTIMIZER_KEYS,
    resume_keys=["optimizer"],
    retrainable_keys=["periodic", "adv_widths", "criterion"],
    data_keys=["sensors"],
)

MAX_BAD_STEPS = 10  # steps skipped in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # a loss has diverged at this many times its first value, or times 1 if that is more
BATCH_CELLS = 2**14  # `predict` batches small scenes up to this many cells
LEAST_STD = 0.01  # in a band's deviations: the smallest error that is scaled up to 1
FITTED_SCENES = 512  # scenes of each sensor that are used to fit regressions and responses
PATCH_SIDE = 16  # side of the part of each scene to which a response is fitted
SCENE_WEIGHT = 0.3  # weight of the CRPS of a scene's mean; that of its cells has 1


# The networks. Each cell is normalized by itself, so it depends only on its neighbourhood: a model
# runs on scenes of any size, tile by tile. Tensors are (B, *grid, C), with the channels last.


class WrapAround(torch.autograd.Function):
    """Circular padding of (B, C, *grid) on some axes. F.pad's own copies it many times over."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, wraps: Wraps, cells: int) -> Tensor:
        x = F.pad(x, [cells * wrap for wrap in reversed(wraps) for _ in range(2)])
        for axis in itertools.compress(range(2, x.ndim), wraps):
            side = x.shape[axis] - 2 * cells
            for at in reversed(range(cells)):
                x.select(axis, at).copy_(x.select(axis, at + side))
                x.select(axis, -1 - at).copy_(x.select(axis, -1 - at - side))
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Wraps, int], output: Tensor) -> None:
        _, ctx.wraps, ctx.cells = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.clone()
        for axis in itertools.compress(range(2, grad.ndim), ctx.wraps):
            side = grad.shape[axis] - 2 * ctx.cells
            for at in range(ctx.cells):
                grad.select(axis, at + side).add_(grad.select(axis, at))
                grad.select(axis, -1 - at - side).add_(grad.select(axis, -1 - at))
            grad = grad.narrow(axis, ctx.cells, side)
        return grad, None, None


def convolve(layer: nn.Conv2d | nn.Conv3d, x: Tensor, wraps: Wraps) -> Tensor:
    """A convolution that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    needs_fp32 = x.is_cpu and min(x.shape[1:-1]) <= 2
    x = x.movedim(-1, 1)
    x = WrapAround.apply(x, wraps, 1) if any(wraps) else x
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if needs_fp32 else contextlib.nullcontext():
        x = conv(x.float() if needs_fp32 else x, layer.weight, layer.bias, layer.stride, padding)
    return x.movedim(1, -1)


def with_random_weights(network: Network, generator: torch.Generator) -> Network:
    """A copy for checking tiles. An untrained network puts out about 0, which hides any seam."""
    probe = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    for weight in probe.parameters():
        weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
    return probe


class GatedBlock(nn.Module):
    """A gated residual block, which sees one cell further."""

    def __init__(self, cfg: Settings, stream: int, width: int) -> None:
        super().__init__()
        self.gather = (nn.Conv2d if cfg.ndim == 2 else nn.Conv3d)(stream, width, 3)
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.project = nn.Linear(width, stream)
        with torch.no_grad():  # a cell's own bands tell the most, so start from those
            self.gather.weight.mul_(0.3).add_(nn.init.dirac_(self.gather.weight.clone()))

    def forward(self, x: Tensor, wraps: Wraps) -> Tensor:
        h = F.layer_norm(convolve(self.gather, x, wraps), [self.gather.out_channels])
        return x + self.project(F.silu(self.gate(h)) * self.value(h))


class Coder(nn.Module):
    """An encoder or a decoder."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int) -> None:
        super().__init__()
        stream = cfg.widths[0]
        self.stem = nn.Linear(inputs, stream)
        self.head = nn.Linear(stream, outputs)
        self.blocks = nn.ModuleList(GatedBlock(cfg, stream, width) for width in cfg.widths)
        self.outer_layers: list[nn.Module] = [self.stem, self.head]  # not for Muon

    def forward(self, x: Tensor, wraps: Wraps, shared: Iterable[nn.Module] = ()) -> Tensor:
        h = self.stem(x.flatten(0, -2 - len(wraps)))  # the batch may have several axes
        for block in (*self.blocks, *shared):
            h = block(h, wraps)
        return self.head(h).float().view(*x.shape[:-1], -1)


def frozen(values: Tensor) -> nn.Parameter:
    """Not a buffer, which DDP would broadcast at every step and the EMA would leave out."""
    return nn.Parameter(values, requires_grad=False)


class Affine(nn.Module):
    """A fitted map of each cell's bands, in fp32: 16 bits would round their differences away."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.matrix = frozen(torch.zeros(inputs, outputs))
        self.shift = frozen(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x @ self.matrix + self.shift


class Skip(Affine):
    """The target's bands by regression on those that the source shares, and the error left."""

    response: nn.Parameter  # under `disagreement`: how the target sees the shared bands

    def __init__(self, source: list[str], target: list[str]) -> None:
        super().__init__(len(source), len(target))
        self.given = [source.index(band) for band in target if band in source]
        self.places = [place for place, band in enumerate(target) if band in source]
        self.shared = frozen(torch.tensor([float(band in source) for band in target]))
        self.scale = frozen(torch.ones(len(target)))

    def fit(self, mean: Tensor, covariance: Tensor, jitter: float = 0.0) -> None:
        """From the moments of the target's own scenes."""
        known = self.places
        identity = torch.eye(len(mean), dtype=mean.dtype)
        ridged = covariance + (1e-6 + jitter**2) * identity
        slopes = torch.linalg.solve(ridged[known][:, known], covariance[known])
        slopes[:, known] = identity[known][:, known]
        self.matrix[self.given] = slopes.float()
        self.shift.copy_(mean - mean[known] @ slopes)
        left = covariance.diagonal() - (covariance[known] * slopes).sum(0)
        self.scale.copy_(left.clamp(min=LEAST_STD**2).sqrt())

    def refit(self, seen: Tensor, x: Tensor, places: list[int], jitter: float) -> None:
        """From the target's cells `x`, and the source's bands at `places` as it would see them."""
        design = F.pad(seen + jitter * torch.randn_like(seen), (0, 1), value=1).double()
        normal = design.T @ design + 1e-6 * len(x) * torch.eye(design.shape[1])
        slopes = torch.linalg.solve(normal, design.T @ x.double())
        self.matrix[places] = slopes[:-1].float()
        self.shift.copy_(slopes[-1])
        self.scale.copy_((design @ slopes - x).std(0).clamp(min=LEAST_STD))


class Scenes(NamedTuple):
    """One sensor's part of a batch."""

    x: Tensor  # (B, *grid, bands), normalized, 0 where missing
    known: Tensor  # (B, *grid, 1): 0 where any band is missing, else 1
    noise: Tensor  # (B, *grid, latent), standard normal
    wraps: Wraps
    extra_noise: Tensor | None = None  # (B, *grid, latent + bands): a second member's; each band's


def average(errors: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean within each sample."""
    weights = weights.expand_as(errors).flatten(1)
    return (errors.flatten(1) * weights).sum(1) / weights.sum(1).clamp(min=1e-6)


def distance(a: Tensor, b: Tensor, unit: Tensor | float) -> Tensor:
    """Smooth L1. Under plain L1, a band that is already right still sends full-sized gradients."""
    return F.smooth_l1_loss(a / unit, b / unit, reduction="none")


def crps(errors: Tensor, known: Tensor) -> Tensor:
    """From the errors of two members and of the latent's mean, (3, B, *grid, bands).

    It is the members' fair CRPS, for each cell and for the scene's mean, and the third's own error.
    """
    a, b, central = errors * known
    gaps = torch.stack([a, b, a - b])
    means = gaps.mean(tuple(range(2, a.ndim)), keepdim=True)
    first, second, apart = gaps.abs() + SCENE_WEIGHT * means.abs()
    return (first + second - apart + central.abs()) / 2


def first_cell(x: Tensor) -> Tensor:
    """One value of white noise for each whole scene."""
    return x[:, *[slice(1)] * (x.ndim - 2)]


def scene_wide(cfg: Settings) -> int:
    """The number of latent channels whose noise is drawn once per scene.

    They model errors that a whole scene shares, such as calibration offsets.
    """
    return cfg.latent // 2 if cfg.criterion == "CRPS" else 0


def latent_noise(cfg: Settings, white: Tensor, whole: Tensor) -> Tensor:
    wide = scene_wide(cfg)
    return torch.cat([whole.expand_as(white)[..., :wide], white[..., wide:]], dim=-1)


# Sensors that disagree. One's response to another's bands is a gain, an offset, a blur and a noise.


def apply_response(response: Tensor, x: Tensor, known: Tensor, noise: Tensor) -> Tensor:
    """The bands `x` as a sensor with this response, (4, bands), would see them."""
    gain, offset, blur, deviation = response
    for axis in [*range(1, x.ndim - 1)] * 2:  # diffusion, which stops at edges and missing cells
        links = known.narrow(axis, 1, x.shape[axis] - 1) * known.narrow(axis, 0, x.shape[axis] - 1)
        edge = torch.zeros_like(x.narrow(axis, 0, 1))
        x = x + blur * (x.diff(dim=axis) * links).diff(dim=axis, prepend=edge, append=edge)
    return x + gain * x + offset + deviation * noise


def differences(x: Tensor, lag: int) -> Tensor:
    """(B, values, C): between cells `lag` apart along each axis; for 0, the cells themselves."""
    if not lag:
        return x.flatten(1, -2)
    along = [x.movedim(axis, 1) for axis in range(1, x.ndim - 1)]
    return torch.cat([(each[:, lag:] - each[:, :-lag]).flatten(1, -2) for each in along], dim=1)


def texture_moments(x: Tensor, like: Tensor) -> Tensor:
    """For each scene (B, *grid, C), the first two moments of its cells and of their differences.

    Each is whitened as those of `like` would be, and bounded, so that no rare cloud decides.
    """
    moments = []
    for lag in (0, 1, 3):  # the cells themselves, then two scales, which tell blur from noise
        other = differences(like, lag)
        other = other[~other.isnan().any(-1)]
        variances, components = torch.linalg.eigh(torch.atleast_2d(other.T.cov()))
        w = (differences(x, lag) - other.mean(0)) @ components * variances.clamp(min=1e-8).rsqrt()
        w = F.pad(w * (1 + w.square().mean(-1, keepdim=True)).rsqrt(), (0, 1), value=1)
        w = w.where(~w.isnan().any(-1, keepdim=True), 0)
        products = w.mT @ w
        size = x.shape[-1] if lag else x.shape[-1] + 1  # only the cells' own means count
        rows, columns = torch.triu_indices(size, size)
        moments.append((products / products[:, -1:, -1:])[:, rows, columns])
    each = torch.cat(moments, dim=1).double()
    return each[~each.isnan().any(1)]


def match_moments(simulate: Callable[[Tensor], Tensor], real: Tensor, start: Tensor) -> Tensor:
    """The numbers, standard normal a priori, with which simulated scenes look like `real` ones.

    It is the simulated method of moments (McFadden, Econometrica 57, 1989), by Gauss-Newton steps.
    Misfits count by how much they vary from scene to scene, so weather is not taken for a bias.
    """
    observed = texture_moments(real, real)
    numbers = start.double()
    identity = torch.eye(numbers.numel(), dtype=torch.float64)

    def simulated(numbers: Tensor) -> Tensor:
        return texture_moments(simulate(numbers.float()), real)

    def cost(numbers: Tensor, covariance: Tensor) -> float:
        gap = observed.mean(0) - simulated(numbers).mean(0)
        return float(gap @ torch.linalg.solve(covariance, gap) + numbers.square().sum())

    increment = 0.01  # of the finite differences
    for _ in range(6):  # each step is shortened until it lowers the cost
        now = simulated(numbers)
        covariance = observed.T.cov() / len(observed) + now.T.cov() / len(now)
        covariance += torch.diag(0.02 * covariance.diagonal() + 1e-12)  # or it may be singular
        moved = [
            simulated(numbers + increment * each.view_as(numbers)).mean(0) for each in identity
        ]
        jacobian = (torch.stack(moved) - now.mean(0)) / increment
        weighted = torch.linalg.solve(covariance, jacobian.T).T
        descent = weighted @ (observed.mean(0) - now.mean(0)) - numbers.flatten()
        step = torch.linalg.solve(weighted @ jacobian.T + identity, descent).view_as(numbers)
        candidates = [numbers + share * step for share in (1, 0.3, 0.1, 0)]
        numbers = min(candidates, key=functools.partial(cost, covariance=covariance))
    return numbers.float()


def fit_response(x: Tensor, others: Tensor, prior_std: float) -> tuple[Tensor, Tensor]:
    """The response with which scenes (B, *grid, C) look like another sensor's; and how they look.

    `prior_std` is that of the gains and the offsets. Missing cells are NaN.
    """
    known = ~x.isnan().any(-1, keepdim=True)
    noise = torch.randn_like(x)
    blur_std = 0.1  # a blur of about 0.6 cells
    noise_std = 0.3 * prior_std
    scales = torch.tensor([prior_std, prior_std, blur_std, noise_std])[:, None]

    def simulate(numbers: Tensor) -> Tensor:
        return apply_response(numbers * scales, x.nan_to_num(), known, noise).where(known, math.nan)

    start = torch.zeros(4, x.shape[-1])
    start[-1] = 0.3  # at no noise, no moment depends on it
    numbers = match_moments(simulate, others, start)
    return numbers * scales, simulate(numbers)


class Translator(nn.Module):
    """The generator: all the encoders and decoders. Sensors go by their place in `bands`."""

    def __init__(self, cfg: Settings, bands: Bands, norms: Norms) -> None:
        super().__init__()
        self.cfg = cfg
        self.bands = bands
        self.norms = norms
        counts = [len(each) for each in bands.values()]
        self.encoders = nn.ModuleList(Coder(cfg, n, 2 * cfg.latent) for n in counts)
        self.decoders = nn.ModuleList(Coder(cfg, cfg.latent + 2 * n, n) for n in counts)
        self.whiteners = nn.ModuleList(Affine(count, count) for count in counts)
        # Nothing skips from a sensor to itself, so the latent has to hold the whole scene.
        self.skips = nn.ModuleList(nn.ModuleList() for _ in bands)
        for (s, source), (t, target) in itertools.product(enumerate(bands.values()), repeat=2):
            skip = Skip(source if s != t else [""] * len(source), target)
            if cfg.disagreement and skip.places:
                skip.response = frozen(torch.zeros(4, len(skip.places)))  # of the target
            cast(nn.ModuleList, self.skips[s]).append(skip)
        stream = cfg.widths[0]
        self.shared = nn.ModuleList(
            GatedBlock(cfg, stream, stream) for _ in range(cfg.shared_blocks)
        )
        self.halo = 2 * len(cfg.widths) + cfg.shared_blocks  # no cell sees further than this
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.to(memory_format=layout)  # type: ignore[call-overload]
        with torch.no_grad():  # start near the regression
            for decoder in self.decoders:
                decoder.get_parameter("head.weight").mul_(0.1)

    def skip(self, s: int, t: int) -> Skip:
        return cast(Skip, cast(nn.ModuleList, self.skips[s])[t])

    def fit_skips(self, train_set: "Examples") -> None:
        """Bands are so alike that their differences, which tell the most, need scaling up."""
        for t, name in enumerate(self.bands):
            mean, covariance = train_set.moments(name)
            variances, components = torch.linalg.eigh(covariance)
            matrix = (
                components * (variances + LEAST_STD**2 + self.cfg.jitter**2).rsqrt() @ components.T
            )
            whitener = cast(Affine, self.whiteners[t])
            whitener.matrix.copy_(matrix)
            whitener.shift.copy_(-mean @ matrix)
            for s in range(len(self.bands)):
                self.skip(s, t).fit(mean, covariance, self.cfg.jitter)

    def fit_responses(self, train_set: "Examples", inherited: Bands) -> None:
        """Find how each sensor sees another's shared bands, and regress on what it sees."""
        scenes = [train_set.patches(name) for name in self.bands]
        for s, t in itertools.permutations(range(len(scenes)), 2):
            onward = self.skip(s, t)
            names = list(self.bands)
            if onward.given and not (names[s] in inherited and names[t] in inherited):
                shared = scenes[s][..., onward.given], scenes[t][..., onward.places]
                response, seen = fit_response(*shared, self.cfg.disagreement)
                onward.response.copy_(response)
                known = ~scenes[s].isnan().any(-1)
                self.skip(t, s).refit(seen[known], scenes[s][known], onward.places, self.cfg.jitter)

    def as_seen_by(self, s: int, t: int, scenes: Scenes, jitter: float = 0.0) -> Tensor:
        """Sensor s's scenes as t would see them. Of t's own bands, only the guess is known."""
        onward = self.skip(s, t)
        if scenes.extra_noise is None:
            return onward(scenes.x)
        noise = scenes.extra_noise[..., self.cfg.latent :]
        x = scenes.x + jitter * first_cell(noise)
        seen = onward(x)
        if self.cfg.disagreement and onward.places:
            shared = x[..., onward.given], scenes.known, noise[..., onward.given]
            seen[..., onward.places] = apply_response(onward.response, *shared)
        return seen

    def encode(self, s: int, x: Tensor, scenes: Scenes) -> tuple[Tensor, Tensor, Tensor]:
        """A draw of the latent, its mean and the log of its deviation."""
        w = self.whiteners[s](x) * scenes.known
        w = w * (1 + w.square().mean(-1, keepdim=True)).rsqrt()  # bounded, however odd the scene
        mean, spread = self.encoders[s](w, scenes.wraps, self.shared).chunk(2, dim=-1)
        log_std = F.logsigmoid(spread)  # never wider than the prior
        return mean + log_std.exp() * scenes.noise, mean, log_std

    def decode(self, s: int, t: int, x: Tensor, z: Tensor, scenes: Scenes) -> Tensor:
        """Sensor t's bands, from sensor s's bands `x` and the latent `z`."""
        skip = self.skip(s, t)
        guess = skip(x)
        w = self.whiteners[t](guess)
        mahalanobis_sq = w.square().sum(-1, keepdim=True) / max(len(skip.places), 1)  # mean 1
        h = torch.cat([z, w * (1 + mahalanobis_sq).rsqrt(), skip.shared.expand_as(guess)], dim=-1)
        change = self.decoders[t](h * scenes.known, scenes.wraps)
        # Far from the training scenes, the regression extrapolates better: fade to it.
        fade = 1 + (mahalanobis_sq / self.cfg.fade) ** 2
        change = change / fade
        if self.cfg.criterion == "CRPS" and scenes.noise.ndim:  # and to the regression's spread
            change = change + (1 - 1 / fade) ** 2 * scenes.noise[..., :1]
        return torch.addcmul(guess, skip.scale, change)

    def translate(self, s: int, t: int, x: Tensor, scenes: Scenes) -> Tensor:
        return self.decode(s, t, x, self.encode(s, x, scenes)[0], scenes)

    def translate_back(self, s: int, t: int, fake: Tensor, mean: Tensor, scenes: Scenes) -> Losses:
        """The terms that ask for sensor s's scenes back from t's bands, all in one pass.

        The cycles start from the translation `fake`, and `hidden` from the shared bands alone.
        """
        cfg = self.cfg
        onward = self.skip(s, t)
        back = self.skip(t, s)
        x = scenes.x
        cycles = cfg.cycle_weight or cfg.latent_cycle_weight
        hides = len(back.places) < x.shape[-1] or cfg.disagreement
        views = []
        if cycles:  # detached, or the translation would learn to smuggle the source's bands through
            views.append(fake.detach())
        if hides:
            white = scenes.noise.flip(1)[..., scene_wide(cfg), None]
            unknown = white * onward.scale * (1 - onward.shared)
            views.append(self.as_seen_by(s, t, scenes, cfg.jitter) + unknown)
        if not views:
            return {}
        seen = torch.stack(views)
        _, again, log_std = self.encode(t, seen, scenes)
        noises = [scenes.noise] * len(views)
        by_crps = hides and cfg.criterion == "CRPS"
        if by_crps:  # add another member, and the latent's mean
            noises += [cast(Tensor, scenes.extra_noise)[..., : cfg.latent], 0 * scenes.noise]
            seen, again, log_std = (torch.cat([h, h[-1:], h[-1:]]) for h in (seen, again, log_std))
        drawn = scenes._replace(noise=torch.stack(noises))
        found = self.decode(t, s, seen, again + log_std.exp() * drawn.noise, drawn)
        errors = distance(found, x.expand_as(found), back.scale)
        terms = {}
        if cycles:
            terms["cycle"] = average(errors[0], scenes.known)
            terms["latent_cycle"] = average((again[0] - mean).abs(), scenes.known)
        if hides:
            error = crps(found[-3:] - x, scenes.known) / back.scale if by_crps else errors[-1]
            asked = torch.ones_like(back.shared) if cfg.disagreement else 1 - back.shared
            terms["hidden"] = average(error, scenes.known * asked)
        return terms

    def forward(self, batch: list[Scenes]) -> tuple[Losses, list[Tensor]]:
        """The VAE's terms for each sample, and each ordered pair's translation, whitened.

        Each term is a mean over the sensors or the pairs. Errors are in units of the regression's,
        so that a band that it nearly gets counts as much as any other. Terms of weight 0 are not
        computed, where that saves a pass.
        """
        terms: dict[str, list[Tensor]] = collections.defaultdict(list)
        fakes = []
        for s, scenes in enumerate(batch):
            x = scenes.x
            known = scenes.known
            z, mean, log_std = self.encode(s, x, scenes)
            divergence = (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std
            terms["kl"].append(average(divergence, known))
            if self.cfg.reconstruction_weight:
                rebuilt = self.decode(s, s, x, z, scenes)
                terms["reconstruction"].append(average(distance(rebuilt, x, 1), known))
            for t in (other for other in range(len(batch)) if other != s):
                onward = self.skip(s, t)
                fake = self.decode(s, t, x, z, scenes)
                fakes.append(self.whiteners[t](fake) * known)
                change = distance(fake, onward(x), LEAST_STD)
                terms["shared"].append(average(change, known * onward.shared))
                for name, term in self.translate_back(s, t, fake, mean, scenes).items():
                    terms[name].append(term)
        return {name: torch.stack(each).mean(0) for name, each in terms.items()}, fakes

    def check_tiles(self, tile: int | None) -> None:
        """Refuse a changed network that its tiles would not reproduce, unless there are none."""
        fix = "Pad through `convolve`, normalize each cell alone, and let `halo` cover the reach"
        generator = torch.Generator().manual_seed(0)
        probe = with_random_weights(self, generator)

        def run(x: Tensor, wraps: Wraps) -> Tensor:
            return probe.translate(0, 1, x, to_scenes(x, torch.zeros(()), wraps))

        side = 2 * self.halo + 4
        bands = len(self.skip(0, 1).matrix)
        x = torch.randn(1, *[side] * self.cfg.ndim, bands, generator=generator)
        halos = [common.with_halo(range(2), side, wrap, self.halo) for wrap in self.cfg.wraps]
        cells, inside = zip(*halos, strict=True)
        try:
            whole = run(x, self.cfg.wraps)[0][(slice(2),) * self.cfg.ndim]
            first = run(x[0][np.ix_(*cells)][None], (False,) * self.cfg.ndim)[0][inside]
        except RuntimeError as error:
            raise InputError(f"the network's shapes do not fit ({error}). {fix}") from None
        if not (first - whole).abs().max() < 1e-5 * whole.abs().max():
            require(not tile, f"the network's tiles differ from the whole. {fix}; or set tile=null")
            say(f"the network's tiles differ from the whole, so keep tile=null. {fix}")


class Discriminators(nn.Module):
    """For each sensor, a score for each patch of its whitened bands."""

    def __init__(self, cfg: Settings, bands: Bands) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        widths = [[len(each), *cfg.adv_widths] for each in bands.values()]
        self.layers = nn.ModuleList(
            nn.ModuleList(conv(a, b, 3, 2) for a, b in itertools.pairwise(each)) for each in widths
        )
        self.heads = nn.ModuleList(nn.Linear(each[-1], 1) for each in widths)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.to(memory_format=layout)  # type: ignore[call-overload]

    def forward(self, entries: list[tuple[int, Tensor, Scenes, float]]) -> Tensor:
        """(entries, B): for each (sensor, fields, their scenes, label), the squared error."""
        losses = []
        for t, x, scenes, label in entries:
            known = scenes.known
            for layer in self.layers[t].children():
                x = F.leaky_relu(convolve(cast(nn.Conv2d, layer), x, scenes.wraps), 0.2)
                known = known[:, *[slice(None, None, 2)] * len(scenes.wraps)]
            losses.append(average((self.heads[t](x).float() - label) ** 2, known))
        return torch.stack(losses)


# The loss


class Batch(NamedTuple):
    x: list[Tensor]  # for each sensor (B, *grid, bands), normalized, NaN where missing
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: list[Wraps]


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def to_scenes(x: Tensor, noise: Tensor, wraps: Wraps) -> Scenes:
    known = ~x.isnan().any(-1, keepdim=True)
    return Scenes(x.where(known, 0), known.float(), noise, wraps)


class Networks(NamedTuple):
    """Each network, and the way to call it: in training, through DDP."""

    model: Translator
    forward: Callable[[list[Scenes]], tuple[Losses, list[Tensor]]]
    discriminator: Discriminators
    discriminate: Callable[..., Tensor]


def translation_losses(cfg: Settings, networks: Networks, batch: Batch) -> Losses:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    `loss` is the generator's weighted sum. Its step does not change what the discriminators have
    to learn from these translations, so one backward pass serves both steps.
    """
    model, forward, discriminator, discriminate = networks
    streams = generators(batch.seeds, batch.x[0].device)
    seen = []
    for x, wraps in zip(batch.x, batch.wraps, strict=True):
        white = noise_like(x.new_empty(*x.shape[:-1], cfg.latent), streams)
        scenes = to_scenes(x, latent_noise(cfg, white, first_cell(white)), wraps)
        if cfg.criterion == "CRPS" or cfg.disagreement or cfg.jitter:
            white = noise_like(torch.cat([white, x], dim=-1), streams)
            scenes = scenes._replace(extra_noise=latent_noise(cfg, white, first_cell(white)))
        seen.append(scenes)
    terms, translations = forward(seen)
    loss = torch.stack([getattr(cfg, f"{name}_weight") * x for name, x in terms.items()]).sum(0)
    logged = {name: term.detach() for name, term in terms.items()}
    if not cfg.adv_weight:
        return {"loss": loss, **logged}

    pairs = itertools.permutations(range(len(seen)), 2)
    fakes = [(t, fake, seen[s]) for (s, t), fake in zip(pairs, translations, strict=True)]
    fixed = {name: weight.detach() for name, weight in discriminator.named_parameters()}
    as_real = [(t, fake, scenes, 1) for t, fake, scenes in fakes]
    adversarial = torch.func.functional_call(discriminator, fixed, (as_real,)).mean(0)
    real = [(t, model.whiteners[t](each.x) * each.known, each, 1) for t, each in enumerate(seen)]
    errors = discriminate(real + [(t, fake.detach(), scenes, 0) for t, fake, scenes in fakes])
    return {
        "loss": loss + cfg.adv_weight * adversarial,
        **logged,
        "adv_generator": adversarial.detach(),
        "adv_real": errors[: len(real)].mean(0),
        "adv_fake": errors[len(real) :].mean(0),
    }


# The launch and the optimizer


class Job(NamedTuple):
    """This process's place in the launch."""

    rank: int
    world_size: int
    device: torch.device

    def share(self, count: int, size: int) -> list[range]:
        """This rank's part of `range(count)`, in pieces of at most `size`."""
        mine = range(self.rank, count, self.world_size)
        return [mine[start : start + size] for start in range(0, len(mine), size)]


def claim_device(cfg: Settings) -> torch.device:
    """This rank's GPU, or the CPU."""
    gpus = 0 if cfg.device == "cpu" else torch.cuda.device_count()
    if not gpus and cfg.device != "cuda":
        return torch.device("cpu")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    require(gpus >= ranks, f"device: {gpus} GPUs for {ranks} ranks; launch fewer or set device=cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def join_job(cfg: Settings, training: bool) -> Job:
    """Join torchrun's process group, or make one of one, unless this process is in one already."""
    torch.set_flush_denormal(True)  # they can slow a CPU tenfold; only later threads inherit this
    device = claim_device(cfg)
    torch.backends.cudnn.benchmark = training  # its choices vary, and `predict` must repeat
    torch.backends.cudnn.deterministic = not training
    torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions would keep only 10 bits
    if not dist.is_initialized():
        # In `predict`, a rank with little to do waits for as long as the others sample.
        timeout = datetime.timedelta(minutes=30) if training else datetime.timedelta(days=7)
        store: dist.Store = dist.HashStore()
        rank = 0
        size = 1
        if dist.is_torchelastic_launched():
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            # The store outlives a restart, with dead ranks' addresses: each start gets new keys.
            restarts = (store.add("arrivals", 1) - 1) // size
            store = dist.PrefixStore(f"start {restarts}", store)
        gpu = device if training and device.type == "cuda" else None
        backend = "nccl" if gpu else "gloo"
        dist.init_process_group(backend, None, timeout, size, rank, store, device_id=gpu)
    return Job(dist.get_rank(), dist.get_world_size(), device)


def average_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups its sums after a launch's first step. In a fixed order, a resume is exact."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: functools.reduce(torch.add, parts) / len(parts))


def distribute(cfg: Settings, job: Job, network: nn.Module) -> DistributedDataParallel:
    ddp = DistributedDataParallel(network, gradient_as_bucket_view=True)
    if job.device.type == "cpu" and job.world_size > 2:
        ddp.register_comm_hook(None, average_in_rank_order)
    return maybe_compile(cfg, job, ddp)


@functools.cache
def compiler_failure(device: torch.device) -> str:
    """Why torch.compile cannot run: Triton needs a C compiler, and a GPU of capability 7."""
    try:
        torch.compile(lambda x: 2 * x + 1)(torch.ones(2, device=device))
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return ""


def maybe_compile(cfg: Settings, job: Job, network: Network) -> Network:
    if cfg.compile is False or (cfg.compile == "auto" and job.device.type != "cuda"):
        return network
    common.shield_compilers()
    if failure := compiler_failure(job.device):
        require(cfg.compile == "auto", f"torch.compile fails here ({failure}); set compile=false")
        say(f"running uncompiled, as torch.compile fails here: {failure}")
        return network
    # By default the backward pass would be compiled under autocast, fp32 regions and all.
    torch._functorch.config.backward_pass_autocast = "off"
    return cast(Network, torch.compile(network, dynamic=False))


def compute_dtype(cfg: Settings, device: torch.device) -> torch.dtype:
    if cfg.precision != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[cfg.precision]
    if device.type == "cuda":
        fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without AMX, Intel's bf16 is slower than its fp32; only AMD has SSE4a
        cpu = torch.cpu.get_capabilities()
        native = torch.cpu._is_avx512_bf16_supported()
        fast_bf16 = native and bool(cpu.get("amx_bf16") or cpu.get("sse4a"))
    return torch.bfloat16 if fast_bf16 else torch.float32


def autocast(cfg: Settings, device: torch.device) -> torch.autocast:
    dtype = compute_dtype(cfg, device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum for the `hidden` weights, and AdamW for the others.

    The steps have AdamW's size, so the two share a learning rate (Liu et al., arXiv 2502.16982).
    """

    hidden: Sequence[nn.Parameter] = ()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        momentum = group["betas"][0]
        by_shape: dict[torch.Size, list[Tensor]] = collections.defaultdict(list)
        for weight in self.hidden:
            if weight.grad is not None:
                if not self.state[weight]:
                    self.state[weight] = {"step": torch.zeros(()), "exp_avg": 0 * weight}
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():  # kernels of one shape go in one batch
            grads = [cast(Tensor, weight.grad) for weight in weights]
            averages = [self.state[weight]["exp_avg"] for weight in weights]
            torch._foreach_lerp_(averages, grads, 1 - momentum)
            nesterov_directions = torch.stack(torch._foreach_lerp(grads, averages, momentum))
            updates = orthogonalize(nesterov_directions.flatten(2))
            size = 0.2 * math.sqrt(max(updates.shape[1:]))  # an RMS of 0.2, as AdamW's steps have
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            steps = updates.view_as(nesterov_directions).unbind()
            torch._foreach_sub_(weights, steps, alpha=group["lr"] * size)
        for weight in self.hidden:
            weight.grad = None  # so that AdamW passes it by
        super().step()


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    x = F.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(5):  # the coefficients are Jordan's, as in torch.optim.Muon
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class WeightAverage(ExponentialMovingAverage):
    """torch-ema's state and arithmetic, in three calls rather than three for each weight."""

    @torch.no_grad()
    def update(self) -> None:
        self.num_updates += 1
        decay = min(self.decay, (1 + self.num_updates) / (10 + self.num_updates))
        changes = torch._foreach_sub(self.shadow_params, self._get_parameters(None))
        torch._foreach_mul_(changes, 1 - decay)
        torch._foreach_sub_(self.shadow_params, changes)


def hidden_weights(network: nn.Module, outer_layers: list[nn.Module]) -> list[nn.Parameter]:
    outer = set(nn.ModuleList(outer_layers).parameters())
    return [weight for weight in network.parameters() if weight.ndim > 1 and weight not in outer]


def make_optimizer(cfg: Settings, model: Translator, discriminator: Discriminators) -> Muon:
    """One group of weights for each network. The discriminators are always trained by AdamW."""
    groups = [{"params": model.parameters(), "peak": cfg.lr}]
    groups.append({"params": discriminator.parameters(), "peak": cfg.adv_lr or cfg.lr})
    optimizer = Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    if cfg.optimizer == "Muon":
        coders = [each for each in model.modules() if isinstance(each, Coder)]
        hidden = [x for each in coders for x in hidden_weights(each, each.outer_layers)]
        optimizer.hidden = hidden + hidden_weights(model.shared, [])
    return optimizer


def schedule(cfg: Settings, step: int) -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the cuts."""
    cuts = cfg.decay_factor ** (step // cfg.decay_every)
    decay = cuts if cfg.schedule == "step" else 1 - step / cfg.steps
    return min(1, (step + 1) / (cfg.warmup + 1)) * decay


# The loop


@dataclasses.dataclass
class Progress:
    """The loop's own state. It is saved, so that a resumed run logs what an unbroken one does."""

    step: int = 0
    samples_seen: int = 0
    best: float = math.inf  # the lowest valid_loss
    bad_steps: int = 0  # skipped in a row
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # not yet logged

    def remaining_steps(self, cfg: Settings) -> range:
        """The schedule's steps that are left. These differ from `step` if batch_size changed."""
        if not cfg.samples:
            return range(self.step, cfg.steps)
        left = math.ceil((cfg.samples - self.samples_seen) / cfg.batch_size)
        return range(cfg.steps - left, cfg.steps)

    def pop_losses(self) -> dict[str, float]:
        """The losses' means since the log's last line."""
        means = {name: statistics.fmean(values) for name, values in self.losses.items()}
        self.losses.clear()
        return means


def seed_torch(cfg: Settings, job: Job, step: int) -> None:
    """For dropout and torch.rand: each rank and step has its own numbers, so a resume is exact."""
    seed = hash((cfg.seed, job.rank, step)) % 2**63
    torch.default_generator.manual_seed(seed)
    if job.device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def evaluating(cfg: Settings, job: Job, *networks: nn.Module | None) -> Iterator[None]:
    """Eval mode, no gradients, and the same random numbers each time."""
    seed_torch(cfg, job, 0)
    together = nn.ModuleList(filter(None, networks)).eval()
    with torch.no_grad():
        yield
    together.train()


def all_reduce_metrics(job: Job, metrics: Losses, stop: bool) -> tuple[dict[str, float], bool]:
    """Each metric's sum over the ranks, and whether any would stop. A step's one wait is here."""
    shared = torch.stack([*metrics.values(), torch.full_like(metrics["loss"], stop)])
    if job.world_size > 1:
        dist.all_reduce(shared)
    *sums, stops = shared.tolist()
    return dict(zip(metrics, sums, strict=True)), stops > 0


class DivergenceCheck:
    """A finite gradient can still wreck the weights, so they are tried before they are saved."""

    def __init__(self, trainer: "Trainer", data: "Examples", step: int, folder: RunFolder) -> None:
        self.trial = functools.partial(
            mean_losses, trainer.cfg, trainer.job, trainer.local_losses, data, step
        )
        self.folder = folder
        self.first_loss = sum(self.trial().values())
        self.first_step = folder.saved_step
        self.failures = 0  # in a row

    def passes(self, step: int, last_chance: bool) -> bool:
        loss = sum(self.trial().values())
        if abs(loss) < DIVERGED * max(1, abs(self.first_loss)):
            self.failures = 0
            return True
        self.failures += 1
        cause = f"the loss has diverged, from {self.first_loss:.3g} to {loss:.3g}"
        if last_chance or self.failures == MAX_BAD_STEPS:
            self.give_up(f"{cause} at step {step}")
        say(f"step {step}: not saved, as {cause}")  # it may yet recover
        return False

    def give_up(self, cause: str) -> NoReturn:
        kept = f"{self.folder.latest} is intact, at step {self.folder.saved_step}"
        if not self.folder.saved_step:
            kept = "no checkpoint was saved"
        elif self.folder.saved_step == self.first_step and not self.first_loss < DIVERGED:
            kept = f"{self.folder.latest} may itself have diverged: copy a snapshot over it"
        raise InputError(f"{cause}; {kept}. Lower lr, or try precision=fp32")


@torch.no_grad()
def mean_losses(
    cfg: Settings, job: Job, losses: Callable[[Batch], Losses], data: "Examples", step: int | None
) -> dict[str, float]:
    """Each term's mean over a step's global batch, or over all the `data` if `step` is None."""
    count = len(data) if step is None else cfg.batch_size
    sums: dict[str, float] = collections.defaultdict(float)
    for piece in job.share(count, cfg.micro_batch or math.ceil(cfg.batch_size / job.world_size)):
        batch = data.batch(step, piece)
        with autocast(cfg, job.device):
            for name, values in losses(batch).items():
                sums[name] += values.double().sum().item()
    ranks = [sums] * job.world_size
    dist.all_gather_object(ranks, sums)
    return {name: sum(each[name] for each in ranks) / count for name in ranks[0]}


def micro_batches(cfg: Settings, job: Job, data: "Examples", step: int) -> list[Batch]:
    """This rank's part of a step's global batch."""
    pieces = job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size)
    return [data.batch(step, piece) for piece in pieces]


def renumber_sensors(weights: dict[str, Tensor], before: Bands, now: Bands) -> dict[str, Tensor]:
    """A parent's weights, under the places that its sensors now have. Others' are left out."""
    places = {str(at): str(list(now).index(name)) for at, name in enumerate(before) if name in now}
    moved = {}
    for name, weight in weights.items():
        kind, *rest = name.split(".")
        count = {"skips": 2, "shared": 0}.get(kind, 1)  # sensors' places that follow in its name
        if set(rest[:count]) <= set(places):
            moved[".".join([kind, *[places[at] for at in rest[:count]], *rest[count:]])] = weight
    return moved


@torch.no_grad()
def validate(cfg: Settings, job: Job, networks: Networks, valid_set: "Examples") -> Json:
    """`valid_loss` is the error at the latent's mean: on hidden bands, and on the shared ones."""
    model = networks.model
    counts = [len(rows) for rows in valid_set.rows.values()]

    def losses(batch: Batch) -> Losses:
        terms = []
        for s, t in itertools.permutations(range(len(counts)), 2):
            x = batch.x[t]
            scenes = to_scenes(x, x.new_zeros(()), batch.wraps[t])
            noise = noise_like(F.pad(x, (cfg.latent, 0)), generators(batch.seeds, job.device))
            seen = model.as_seen_by(t, s, scenes._replace(extra_noise=noise))
            skip = model.skip(s, t)
            errors = (model.translate(s, t, seen, scenes) - scenes.x).abs()
            errors = errors / skip.scale.where(skip.shared == 0, 1)
            terms.append(average(errors, scenes.known) * len(valid_set) / counts[t])
        return translation_losses(cfg, networks, batch) | {"loss": torch.stack(terms).mean(0)}

    means = mean_losses(cfg, job, losses, valid_set, None)
    return {f"valid_{name}": mean for name, mean in means.items()}


def illustrate(cfg: Settings, model: Translator, valid_set: "Examples") -> list[Tensor]:
    """A band of the last sensor that the first lacks: its regression, its truth and a member."""
    batch = valid_set.batch(None, [0])
    t = len(batch.x) - 1
    x = batch.x[t]
    white = noise_like(x.new_empty(*x.shape[:-1], cfg.latent), generators(batch.seeds, x.device))
    scenes = to_scenes(x, latent_noise(cfg, white, first_cell(white)), batch.wraps[t])
    seen = model.as_seen_by(t, 0, scenes)
    with autocast(cfg, x.device):
        member = model.translate(0, t, seen, scenes)
    skip = model.skip(0, t)
    band = int(skip.shared.argmin())
    return [y.where(scenes.known > 0, math.nan)[0, ..., band] for y in (skip(seen), x, member)]


class Trainer:
    """All that a step changes: the weights under DDP, the optimizer, the EMA and the progress."""

    def __init__(
        self,
        cfg: Settings,
        job: Job,
        model: Translator,
        discriminator: Discriminators,
        saved: Checkpoint,
    ) -> None:
        self.cfg = cfg
        self.job = job
        self.model = model
        self.discriminator = discriminator
        self.ddps = [distribute(cfg, job, network) for network in (model, discriminator)]
        self.networks = Networks(model, self.ddps[0], discriminator, self.ddps[1])
        self.local_networks = Networks(model, model, discriminator, discriminator)
        self.optimizer = make_optimizer(cfg, model, discriminator)
        fp16 = compute_dtype(cfg, job.device) == torch.float16
        self.scaler = torch.GradScaler(job.device.type, enabled=fp16)
        self.ema = WeightAverage(model.parameters(), cfg.ema_decay)
        self.names = [name for name, _ in model.named_parameters()]
        self.progress = common.restore(Progress, saved)
        if saved:  # only the averages of the optimizer and the EMA, whose settings may change
            state = self.optimizer.state_dict() | {"state": saved["optimizer"]}
            self.optimizer.load_state_dict(state)
            self.scaler.load_state_dict(saved["scaler"] or self.scaler.state_dict())
            self.ema.shadow_params = [saved["ema"][name].to(job.device) for name in self.names]
            self.ema.num_updates = saved["ema_updates"]

    def state_dict(self) -> Checkpoint:
        averages = dict(zip(self.names, self.ema.shadow_params, strict=True))
        return dataclasses.asdict(self.progress) | {
            "model": self.model.state_dict(),
            "ema": self.model.state_dict() | averages,
            "ema_updates": self.ema.num_updates,
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "discriminator": self.discriminator.state_dict(),
            "bands": self.model.bands,
        }

    def local_losses(self, batch: Batch) -> Losses:
        """These bypass DDP, so they must not be trained on."""
        return translation_losses(self.cfg, self.local_networks, batch)

    def backward(self, batches: list[Batch]) -> Losses:
        """Accumulate and clip the gradients. Return this rank's share of each metric."""
        cfg = self.cfg
        job = self.job
        totals: Losses = {}
        for batch in batches:
            with contextlib.ExitStack() as accumulating:
                if batch is not batches[-1] or job.world_size == 1:
                    for ddp in self.ddps:
                        accumulating.enter_context(ddp.no_sync())
                with autocast(cfg, job.device):
                    losses = translation_losses(cfg, self.networks, batch)
                means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                self.scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
            for name, mean in zip(losses, means.detach(), strict=True):
                totals[name] = totals.get(name, 0) + mean
        self.scaler.unscale_(self.optimizer)
        limit = cfg.grad_clip or math.inf
        totals["grad_norm"] = clip_grad_norm_(self.model.parameters(), limit) / job.world_size
        if cfg.adv_weight:
            norm = clip_grad_norm_(self.discriminator.parameters(), limit)
            totals["adv_grad_norm"] = norm / job.world_size
        return totals

    def step(self, batches: list[Batch], schedule_step: int, stop: object = False) -> bool:
        """Train on one step's micro-batches. Return whether `stop` is true on any rank."""
        cfg = self.cfg
        progress = self.progress
        seed_torch(cfg, self.job, progress.step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(cfg, schedule_step)
        metrics, stopping = all_reduce_metrics(self.job, self.backward(batches), bool(stop))
        progress.step += 1
        progress.samples_seen += cfg.batch_size
        if math.isfinite(sum(metrics.values())):
            self.scaler.step(self.optimizer)
            self.ema.update()
            progress.bad_steps = 0
            for name, value in metrics.items():
                progress.losses.setdefault(name, []).append(value)
        else:
            progress.bad_steps += 1
            say(f"step {progress.step}: skipped, as the gradient is not finite")
        self.scaler.update()
        self.optimizer.zero_grad()
        return stopping

    def validate(self, valid_set: "Examples", folder: RunFolder) -> Json:
        """Score the averaged weights, and draw a picture."""
        with (
            self.ema.average_parameters(),
            evaluating(self.cfg, self.job, self.model, self.discriminator),
        ):
            scores = validate(self.cfg, self.job, self.local_networks, valid_set)
            if self.job.rank == 0:
                folder.show(self.progress.step, illustrate(self.cfg, self.model, valid_set))
        return scores

    def rescore_best(self, valid_set: "Examples", path: Path) -> None:
        """The validation data may have changed since best.pt was saved."""
        with evaluating(self.cfg, self.job):
            model = load(path, self.job.device)
            networks = self.local_networks._replace(model=model, forward=model)
            scores = validate(self.cfg, self.job, networks, valid_set)
        self.progress.best = scores["valid_loss"]

    def announce(self, steps: range, train_set: "Examples") -> None:
        weights = sum(weight.numel() for weight in self.model.parameters())
        dtype = compute_dtype(self.cfg, self.job.device)
        say(f"{weights:,} weights, {self.job.world_size} ranks on {self.job.device.type}, {dtype}")
        step = self.progress.step
        if tuning := {key: value for key, value in self.cfg.tuning.items() if value}:
            say("tuning: " + " ".join(f"{key}={json.dumps(x)}" for key, x in tuning.items()))
        values = sum(math.prod(fields.shape) for fields in train_set.fields.values())
        if values > VALUES_PER_WEIGHT * weights:
            say("this much data could feed a much larger network; see widths, crop and steps")
        say(f"{'resuming' if step else 'starting'} at step {step} of {step + len(steps)}")


def count_activations(cfg: Settings, scenes: Sequence[Tensor]) -> float:
    """The values that training holds for one scene of each sensor."""
    cells = sum(x[..., 0].numel() for x in scenes)
    passes = 4 * len(scenes)  # through a coder: each scene goes to every sensor and back
    blocks = len(cfg.widths) + cfg.shared_blocks
    return cells * passes * 6 * (1 + blocks) * max(cfg.widths)


def build_trainer(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> Trainer:
    """A trainer with a `saved` run's weights, a `parent`'s, or new ones that suit the data."""
    bands = train_set.bands
    with torch.device("meta"):  # count the weights before any is allocated
        empty = [Translator(cfg, bands, {}), Discriminators(cfg, bands)]
    scenes = train_set.batch(0, [0]).x
    sample = sum(x.numel() for x in scenes)
    activations = count_activations(cfg, scenes)
    activations *= compute_dtype(cfg, job.device).itemsize
    common.fit_into_memory(cfg, empty, sample, activations, job.device)
    torch.manual_seed(cfg.seed)
    model = Translator(cfg, bands, train_set.norms)
    discriminator = Discriminators(cfg, bands)
    model.check_tiles(cfg.tile)
    if saved:
        common.load_weights(model, saved["model"])
        common.load_weights(discriminator, saved["discriminator"])
    else:
        model.fit_skips(train_set)
        if parent:
            weights = renumber_sensors(parent["ema"], parent["bands"], bands)
            common.load_weights(model, model.state_dict() | weights)
        if parent and parent["config"]["adv_widths"] == cfg.adv_widths:
            weights = renumber_sensors(parent["discriminator"], parent["bands"], bands)
            common.load_weights(discriminator, discriminator.state_dict() | weights)
        if cfg.disagreement:
            model.fit_responses(train_set, parent.get("bands", {}))
    return Trainer(cfg, job, model.to(job.device), discriminator.to(job.device), saved)


def train(cfg: Settings, job: Job) -> None:
    """Start the run in `run_dir`, or resume it."""
    with RunFolder(cfg.run_dir) as folder, common.StopRequest(cfg.max_minutes) as stop:
        cfg, saved, parent = SCRIPT.open_run(cfg)
        train_set, valid_set = load_data(cfg, job.device, saved, parent)
        trainer = build_trainer(cfg, job, train_set, saved, parent)
        del saved, parent  # to free their memory
        progress = trainer.progress
        steps = progress.remaining_steps(cfg)
        if not steps:
            return say(f"{cfg.run_dir} is finished, at step {progress.step}; raise steps to go on")
        trainer.announce(steps, train_set)
        folder.begin(cfg, SCRIPT.name, train_set.fields, train_set.norms, progress.step)
        if valid_set and folder.best.exists():
            trainer.rescore_best(valid_set, folder.best)
        divergence = DivergenceCheck(trainer, train_set, steps[0], folder)
        read = functools.partial(micro_batches, cfg, job, train_set)
        reader = common.BatchReader(cfg, read, steps, progress.step)
        stop.listen()

        for schedule_step, batches in reader:
            stopping = trainer.step(batches, schedule_step, stop)
            if progress.bad_steps >= MAX_BAD_STEPS:
                divergence.give_up(f"{MAX_BAD_STEPS} non-finite gradients in a row")
            step = progress.step
            last = schedule_step == steps[-1]

            line = {}
            if step % cfg.log_every == 0 or last:
                line = progress.pop_losses() | reader.speed()
                line["lr"] = trainer.optimizer.param_groups[0]["lr"]
            if valid_set and (step % cfg.valid_every == 0 or last):
                line |= trainer.validate(valid_set, folder)
            folder.log(step, line)

            files = []
            valid_loss = line.get("valid_loss", math.inf)
            if valid_loss < progress.best:
                files.append("best.pt")
            if cfg.snapshot_every and step % cfg.snapshot_every == 0:
                files.append(f"snapshot_{step:07d}.pt")
            # A periodic save waits while steps are being skipped, as the weights may be the cause.
            due = step % cfg.checkpoint_every == 0 or divergence.failures
            if last or stopping or (due and not progress.bad_steps):
                files.append("checkpoint.pt")
            if files and divergence.passes(step, last_chance=last or stopping):
                progress.best = min(progress.best, valid_loss)
                for name in files:
                    folder.save(name, trainer.state_dict())
            if stopping:
                break
        folder.end(step, last, stop)


# The data


def read_sensors(cfg: Settings) -> tuple[dict[str, Sensor], Bands]:
    example = '{"a": {"train_data": "a.npy", "bands": ["red", "nir"]}, "b": {...}}'
    require(len(cfg.sensors or {}) > 1, f"sensors must name two or more, as in {example}")
    sensors = {}
    for name, values in sorted((cfg.sensors or {}).items()):  # editors may reorder the keys
        if not (isinstance(values, dict) and "train_data" in values and values.get("bands")):
            raise InputError(f"sensor '{name}' needs train_data and bands, as in {example}")
        sensors[name] = Sensor(**values)
    bands = {name: list(map(str, sensor.bands)) for name, sensor in sensors.items()}
    for name, own in bands.items():
        for band in own:
            require(own.count(band) == 1, f"sensor '{name}' names '{band}' twice; rename one")
        shared = any(set(own) & set(bands[other]) for other in bands if other != name)
        require(shared, f"sensor '{name}' shares no band with another; give like bands one name")
    return sensors, bands


def all_bands(bands: Bands) -> list[str]:
    """In order of first mention, which is that of a list of transforms."""
    return list(dict.fromkeys(itertools.chain(*bands.values())))


def band_vectors(cfg: Settings, bands: Bands, name: str) -> Vectors:
    """A sensor's vectors, as channels. A number that names no band is a place in `all_bands`."""
    order = all_bands(bands)
    lookup = {str(place): band for place, band in enumerate(order)} | {band: band for band in order}
    vectors = [[lookup.get(str(band)) for band in vector] for vector in cfg.vectors]
    used = list(itertools.chain(*vectors))
    if any(len(vector) != cfg.ndim for vector in vectors) or len({*used} - {None}) < len(used):
        raise InputError(f"vectors must list {cfg.ndim} of {order} for each vector, and none twice")
    own = [tuple(bands[name].index(b) for b in vector if b in bands[name]) for vector in vectors]
    require({*map(len, own)} <= {0, cfg.ndim}, f"vectors: sensor '{name}' has only a part of one")
    return tuple(vector for vector in own if vector)


def band_bounds(cfg: Settings, bands: Bands, name: str) -> Bounds:
    """A sensor's part of `bounds`, which has a pair for each of `all_bands`."""
    order = all_bands(bands)
    if not (cfg.bounds and isinstance(cfg.bounds[0], tuple)):
        return cfg.bounds
    require(len(cfg.bounds) == len(order), f"bounds must be [low, high] for each of {order}")
    return cast(Bounds, tuple(cfg.bounds[order.index(band)] for band in bands[name]))


def fit_band_norms(cfg: Settings, bands: Bands, train: Split) -> Norms:
    """Each band gets one mean and deviation, pooled over the sensors that have it."""
    order = all_bands(bands)
    transforms: Transforms = common.one_each(cfg.transform, len(order), "transform", f"for {order}")
    epsilons = common.one_each(cfg.log_epsilon, len(order), "log_epsilon", f"for {order}")
    norms = {}
    for name, fields in train.items():
        places = [order.index(band) for band in bands[name]]
        transform = cast(Transforms, tuple(transforms[at] for at in places))
        epsilon = tuple(epsilons[at] for at in places)
        vectors = band_vectors(cfg, bands, name)
        norms[name] = common.fit_norm(cfg, fields, transform, epsilon, vectors)
    for band in order:
        owners = [(norms[name], own.index(band)) for name, own in bands.items() if band in own]
        means = torch.stack([norm.mean[at] for norm, at in owners])
        stds = torch.stack([norm.std[at] for norm, at in owners])
        for norm, at in owners:
            norm.mean[at] = means.mean()
            norm.std[at] = (stds.square().mean() + means.var(correction=0)).sqrt()
    return norms


def inherit_band_norms(bands: Bands, norms: Norms, parent: Checkpoint) -> None:
    """For `init_from`: a band that the parent knew keeps its scale, in a new sensor too."""
    for old_name, old in common.norms_in(parent).items():
        old_bands = parent["bands"][old_name]
        if bands.get(old_name, old_bands) != old_bands:
            raise InputError(f"sensor '{old_name}' had the bands {old_bands}; match or rename it")
        for name, norm in norms.items():
            places = [at for at, band in enumerate(bands[name]) if band in old_bands]
            old_places = [old_bands.index(bands[name][at]) for at in places]
            if ((old.std[old_places] == 0) & (norm.std[places] > 0)).any():
                raise InputError("a band was constant for the model of init_from; drop init_from")
            norm.mean[places] = old.mean[old_places]
            norm.std[places] = old.std[old_places]


class Examples:
    """The training or validation set. The sensors' scenes are unpaired, so each has its order."""

    def __init__(
        self, cfg: Settings, bands: Bands, fields: Split, norms: Norms, device: torch.device
    ) -> None:
        self.cfg = cfg
        self.bands = bands
        self.fields = fields
        self.norms = norms
        self.device = device
        declared = {name: band_vectors(cfg, bands, name) for name in bands}
        self.vectors = {
            name: common.vectors_to_turn(cfg, declared[name], norms[name]) for name in bands
        }
        # A crop with no data is drawn again. The host checks that, as asking a GPU means a wait.
        self.has_missing = {
            name: bool(cfg.crop and norm.missing.any()) for name, norm in norms.items()
        }
        self.rows = {}
        self.shufflers = {}
        for place, (name, own) in enumerate(fields.items()):
            blank = common.blank_rows({name: own}, norms, whole_cells=True)
            self.rows[name] = np.flatnonzero(~blank).tolist()
            size = [min(side, cfg.crop or side) for side in own.grid]
            seeds = [cfg.seed, common.ORDER, place]
            self.shufflers[name] = Shuffler(
                len(self.rows[name]), seeds, own.grid, size, cfg.wraps, cfg.fixed_axis
            )

    def __len__(self) -> int:
        return max(map(len, self.rows.values()))

    def read(self, name: str, index: int, rng: np.random.Generator, augment: bool) -> Tensor:
        """(bands, *sides) in physical units. In validation, a sensor that has run out gives NaN."""
        rows = self.rows[name]
        device = None if self.has_missing[name] else self.device
        for _ in range(common.CROP_TRIES):
            crop = self.shufflers[name].crop(rng, augment)
            x = self.fields[name].read(rows[index % len(rows)], crop.cells, device)
            if not (self.has_missing[name] and x.isnan().any(0).all()):
                break
        if index >= len(rows):
            return x * math.nan
        return crop.apply_symmetry(x, *self.vectors[name])

    def encode(self, name: str, scenes: list[Tensor]) -> Tensor:
        x = to_device(torch.stack(scenes), self.device)
        return self.norms[name].encode(x).movedim(1, -1).contiguous()

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the whole set if `step` is None."""
        cfg = self.cfg
        scenes: dict[str, list[Tensor]] = {name: [] for name in self.bands}
        seeds = []
        for position in positions:
            rng = common.sample_rng(cfg.seed, step, position)
            for name, shuffler in self.shufflers.items():
                index = position
                if step is not None:
                    index = shuffler.pick(step * cfg.batch_size + position)
                scenes[name].append(self.read(name, index, rng, cfg.augment and step is not None))
            seeds.append(int(rng.integers(2**63)))
        x = [self.encode(name, own) for name, own in scenes.items()]
        return Batch(x, seeds, [shuffler.wraps for shuffler in self.shufflers.values()])

    def patches(self, name: str) -> Tensor:
        """(N, *sides, bands): small parts of many scenes."""
        parts = []
        for index in common.spread_out(len(self.rows[name]), FITTED_SCENES):
            x = self.read(name, index, common.sample_rng(self.cfg.seed, None, index), False)
            parts.append(x[:, *[slice(PATCH_SIDE)] * self.cfg.ndim].clone())
        return self.encode(name, parts).cpu()

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the normalized bands, over many scenes' whole cells."""
        fields = self.fields[name]
        total = torch.zeros((), dtype=torch.float64)
        for row, cells in itertools.product(
            common.spread_out(len(fields), FITTED_SCENES), fields.slabs()
        ):
            x = self.norms[name].encode(fields.read(row, cells)).flatten(1).double()
            x = F.pad(x[:, ~x.isnan().any(0)], (0, 0, 1, 0), value=1)
            total = total + x @ x.T
        require(total[0, 0], f"{fields.name} has no cell with all its bands; drop the patchy one")
        mean, products = (total[1:] / total[0, 0]).split([1, fields.channels], dim=1)
        return mean[:, 0], products - mean * mean.T


# Settings from the data. A key that is given always wins.

SMALL_DATA = 2**26  # values up to which a data set gets the smallest network
SMALL_BATCH = {2: 8, 3: 2}  # that network's batch size, by ndim
WORK = 8e11  # the most multiplications in its run's forward passes: a few minutes of one core
MOST_STEPS = 3000  # and the most steps
LEAST_STEPS = 200
PASSES = 25  # the most passes over the data; more would overfit
AUGMENTED_PASSES = 100
LR_OF_ONE_STEP = 0.33  # the rate falls as the root of the run's length
LR_WIDTH = 64  # and in proportion to the width, beyond this one
HIGHEST_LR = 0.02
MUON_GAIN = 3  # Muon does best at this many times AdamW's rate
VALUES_PER_WEIGHT = 1000  # beyond this, a run says that its network is small for its data


def data_scale(data: Fields) -> float:
    """From 1 to 4: how much wider a network the data can feed than a small set does."""
    return float(np.clip((math.prod(data.shape) / SMALL_DATA) ** (1 / 3), 1, 4))


def round_to(multiple: int, size: float) -> int:
    return multiple * max(round(size / multiple), 1)


def choose_schedule(cfg: Settings, data: Fields, products: float) -> None:
    """Choose the batch, the length and the rate. A cell costs `products` multiplications."""
    scale = data_scale(data)
    cfg.choose("batch_size", max(round(SMALL_BATCH[cfg.ndim] * scale**2), common.count_ranks()))
    if cfg.samples:
        cfg.steps = math.ceil(cfg.samples / cfg.batch_size)
    cells = cfg.batch_size * math.prod(min(side, cfg.crop or side) for side in data.grid)
    passes = AUGMENTED_PASSES if cfg.augment else PASSES
    before_overfitting = passes * len(data) * math.prod(data.grid) / cells
    # A step's work grows as scale^(4 + ndim), and the number of steps may grow as scale^3.
    affordable = WORK * scale ** (7 + cfg.ndim) / (products * cells)
    steps = min(before_overfitting, affordable, MOST_STEPS * scale**3)
    cfg.choose("steps", int(max(steps, LEAST_STEPS)))

    lr = min(LR_OF_ONE_STEP / math.sqrt(cfg.steps), HIGHEST_LR)
    lr *= min(LR_WIDTH / max(cfg.widths), 1)
    if cfg.optimizer != "Muon":
        lr /= MUON_GAIN
    cfg.choose("lr", float(f"{lr:.2g}"))
    cfg.choose("warmup", int(1.5 * math.sqrt(cfg.steps)))
    weight_decay = 0.02 if cfg.augment else max(0.2 / scale**2, 0.02)  # few samples overfit
    cfg.choose("weight_decay", round(weight_decay, 3))


def choose_settings(cfg: Settings, bands: Bands, train: Split) -> None:
    common.choose_periodic(cfg, train.values())
    cfg.choose("shared_weight", 0.0 if cfg.disagreement else 1.0)
    data = max(train.values(), key=lambda fields: math.prod(fields.shape))
    scale = data_scale(data)
    cfg.choose("crop", round_to(8, 16 * scale))  # a band depends on few cells
    blocks = 1 + int(math.log2(scale))
    growth = scale * math.sqrt(2 / (1 + blocks))  # so the weights grow smoothly, as scale squared
    cfg.choose("widths", (round_to(8, 32 * growth),) * blocks)
    pairs = len(bands) * (len(bands) - 1)
    kernels = 200  # about so many products of two widths, for each cell and ordered pair of sensors
    choose_schedule(cfg, data, kernels * pairs * sum(width**2 for width in cfg.widths))
    cfg.choose("adv_lr", float(f"{cfg.lr / MUON_GAIN:.2g}") if cfg.optimizer == "Muon" else None)
    say("this model draws ensembles")


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    sensors, bands = read_sensors(cfg)

    def open_sensors(key: str) -> Split:
        fields = {}
        for name, sensor in sensors.items():
            source = getattr(sensor, key)
            require(
                source is not None, f"sensor '{name}' has no {key}; give it for all or for none"
            )
            fields[name] = Fields(f"{key} of {name}", source, cfg.ndim, len(sensor.bands))
        return fields

    train = open_sensors("train_data")
    validated = any(sensor.valid_data is not None for sensor in sensors.values())
    valid = open_sensors("valid_data") if validated else {}
    for name, fields in valid.items():
        common.warn_of_leak(train[name], fields)
    if saved:
        common.require_same(saved, {"bands": bands}, cfg.run_dir, "restore it or use a new run_dir")
        norms = common.resume_norms(saved, train, cfg.accept_changed_data)
    else:
        norms = fit_band_norms(cfg, bands, train)
        if parent:
            inherit_band_norms(bands, norms, parent)
        for name, norm in norms.items():
            common.settle_bounds(band_bounds(cfg, bands, name), norm, train[name])
    choose_settings(cfg, bands, train)
    valid_norms = common.check_validation(valid, norms)
    train_set = Examples(cfg, bands, train, norms, device)
    return train_set, Examples(cfg, bands, valid, valid_norms, device) if valid else None


# Prediction, and the entry points


def hash_cells(seeds: Sequence[int], cells: Cells, bits: int, device: torch.device) -> Tensor:
    """(seeds, *sides): random integers (SplitMix64) that are the same for a cell in any tile."""

    def shifted(z: Tensor, by: int) -> Tensor:  # as if it were unsigned
        return z >> by & (1 << 64 - by) - 1

    z = to_device(seeds, device)
    for along in cells:  # the constants are SplitMix64's, as signed integers
        z = z[..., None] + to_device(along, device) * (0x9E3779B97F4A7C15 - 2**64)
        z = (z ^ shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        z = (z ^ shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return shifted(z, 64 - bits).float()


def normal_noise(seeds: Sequence[int], channels: int, cells: Cells, device: torch.device) -> Tensor:
    """(seeds, *sides, channels), white and standard normal."""
    bits = 23  # float32 holds these and the half
    integers = hash_cells(seeds, [*cells, np.arange(channels)], bits, device)
    return torch.special.ndtri((integers + 0.5) / 2**bits)


class Sampler(common.Sampler):
    """The target's bands for each scene of the input, in strips of tiles."""

    cfg: Settings

    def __init__(self, cfg: Settings, model: Translator) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        bands = model.bands
        self.source = str(cfg.source)
        self.target = str(cfg.target)
        for key, name in {"source": self.source, "target": self.target}.items():
            require(name in bands, f"{key} is {name}; set it to one of the sensors {list(bands)}")
        if not set(bands[self.source]) & set(bands[self.target]):
            say("source and target share no band: going through a third sensor is more accurate")
        if cfg.input is None:
            raise InputError("input is not set; give input=FILE")
        if not isinstance(cfg.input, Array | Tensor):  # `generate` may be called very often
            model.check_tiles(cfg.tile)
        self.input = Fields("input", cfg.input, cfg.ndim, len(bands[self.source]))
        common.hide_unseen(self.input, model.norms[self.source])
        common.follow_the_globe(cfg, model.norms[self.source].about, self.input.description)
        measured = common.check_range(model.norms[self.source], self.input)
        checksums = measured.checksums.tolist()
        say(f"writing the bands {', '.join(bands[self.target])}")

        norm = model.norms[self.target]
        skip = model.skip(list(bands).index(self.source), list(bands).index(self.target))
        shared_range = torch.full_like(norm.extremes, math.nan)
        shared_range[:, skip.places] = measured.extremes[:, skip.given]
        bounds = band_bounds(cfg, bands, self.target)
        self.limits = common.Limits(bounds, norm, self.device, shared_range)
        shape = (len(self.input), *self.input.grid)
        batch_size = cfg.micro_batch or max(BATCH_CELLS // math.prod(self.input.grid), 1)
        super().__init__(cfg, norm, shape, self.input.description, checksums, batch_size, cfg.tile)
        if not norm.about:
            self.description["channels"] = [{"name": band} for band in bands[self.target]]

    @torch.no_grad()
    def draw_tile(self, rows: list[int], seeds: list[int], tile: list[range]) -> Tensor:
        """(rows, bands, *sides) in physical units, as the whole scene would give them."""
        cfg = self.cfg
        model = self.model
        axes = list(zip(tile, self.input.grid, cfg.wraps, strict=True))
        wraps = tuple(wrap and len(own) == side for own, side, wrap in axes)
        halos = [
            common.with_halo(own, n, wrap and len(own) < n, model.halo) for own, n, wrap in axes
        ]
        cells, inside = zip(*halos, strict=True)
        x = torch.stack([self.input.read(row, cells, self.device) for row in rows])
        x = model.norms[self.source].encode(x).movedim(1, -1).contiguous()
        noise = x.new_zeros(())
        if cfg.members:
            white = normal_noise(seeds, cfg.latent, cells, self.device)
            whole = normal_noise(seeds, cfg.latent, [np.arange(1)] * cfg.ndim, self.device)
            noise = latent_noise(cfg, white, whole)
        s, t = (list(model.bands).index(name) for name in (self.source, self.target))
        back = model.skip(t, s)
        if cfg.shared_only and back.places:  # the others are guessed, as they were in `hidden`
            x = x.where(back.shared > 0, back(model.skip(s, t)(x)))
        scenes = to_scenes(x, noise, wraps)
        with autocast(cfg, self.device):
            y = model.translate(s, t, scenes.x, scenes)
        require(y.isfinite().all(), "the output is not finite; try precision=fp32")
        y = y.where(scenes.known > 0, math.nan)[:, *inside]
        return self.limits.apply(model.norms[self.target].decode(y.movedim(-1, 1)))


def averaged_model(saved: Checkpoint, device: str | torch.device) -> Translator:
    with torch.random.fork_rng(devices=[]):
        cfg = common.restore(Settings, saved["config"])
        model = Translator(cfg, saved["bands"], common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Translator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(SCRIPT.load_trained(path), device)


def generate(model: Translator, x: Values | None = None, **keys: object) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    with common.as_a_library():
        return Sampler(SCRIPT.generate_settings(x, keys, model.cfg), model).collect(like=x)


def predict(cfg: Settings, job: Job) -> None:
    """Write the prediction to `output`, or resume it."""
    stop = common.StopRequest(cfg.max_minutes)
    saved = SCRIPT.load_trained(cfg.checkpoint or f"{cfg.run_dir}/checkpoint.pt")
    model = averaged_model(saved, job.device)
    cfg = SCRIPT.predict_settings(cfg, model.cfg)
    arithmetic = (job.device.type, compute_dtype(cfg, job.device))
    Sampler(cfg, model).write(SCRIPT, saved, arithmetic, stop)


def main() -> None:
    with common.exit_on_bad_input():
        command, cfg = SCRIPT.parse_command_line()
        job = join_job(cfg, training=command == "train")
        if command == "train":
            train(cfg, job)
        else:
            predict(cfg, job)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
