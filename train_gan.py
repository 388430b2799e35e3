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
import importlib.util
import itertools
import math
import os
import re
import shlex
import signal
import statistics
import struct
import sys
import time
import zlib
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
from common import Array, Cells, Checkpoint, Count, Decay, Few, FewOrZero
from common import Fields, InputError, Json, Many, Natural, NonNegative, Normalization, Norms
from common import Positive, Shuffler, Source, Split, Transforms, Vectors, Wraps
from common import AUTO, Bound, Bounds, Epsilons, require, say, to_device, warn

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Block = tuple[int, Tensor, Sequence[int]]  # a sample's number, a strip of it, and its first index
Network = TypeVar("Network", bound=nn.Module)
Values = TypeVar("Values", Array, Tensor)
Bands = dict[str, list[str]]  # the names of each sensor's


@dataclasses.dataclass
class Sensor(common.Checked):
    train_data: Source | None = None
    valid_data: Source | None = None
    bands: tuple[str | int | float, ...] = ()


@dataclasses.dataclass
class Settings(common.Checked):
    # Data
    sensors: Json | None = None  # each name's train_data, valid_data and names of bands
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = AUTO  # one flag, or one for each axis; auto: the globe's
    crop: Count | None = AUTO  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    fixed_axis: Literal[0, 1, 2] | None = None  # an axis that augment spares: a line of sight
    vectors: tuple[tuple[str | Natural, ...], ...] = ()  # bands in the axes' order: [["v","u"]]
    transform: Transforms = "none"  # none or log: one, or one for each band
    log_epsilon: Epsilons = 1e-4  # log means log(x + log_epsilon)
    bounds: Bounds = AUTO  # [low, high] for each band, where either may be null; null: none

    # Model
    widths: tuple[Many, ...] = AUTO  # channels of each block of an encoder, and of a decoder
    shared_blocks: FewOrZero = 1  # further blocks, which end all the sensors' encoders alike
    latent: Many = 8  # channels of the shared latent space
    adv_widths: tuple[Many, ...] = (32, 64)  # a discriminator's layers, which each halve the grid
    disagreement: NonNegative = AUTO  # fit each sensor's response; likely offsets, normalized
    jitter: NonNegative = AUTO  # random offsets of each training scene's bands, in normalized units
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Losses
    criterion: Literal["CRPS", "SmoothL1Loss"] = "CRPS"  # of the hidden bands; CRPS earns a spread
    hidden_weight: NonNegative = 1.0  # a scene's own bands, hidden from the source and asked back
    shared_weight: NonNegative = AUTO  # a translation keeps the bands that both sensors have
    reconstruction_weight: NonNegative = 1.0  # a scene, from its latent alone
    kl_weight: NonNegative = 0.01  # the latent stays near a standard normal
    cycle_weight: NonNegative = 0.1  # a scene, translated there and back
    latent_cycle_weight: NonNegative = 0.1  # a translation has the latent of its source
    adv_weight: NonNegative = 0.03  # a translation passes for a scene of the target

    # Optimization
    steps: Count = AUTO  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = AUTO  # each sensor's samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW, which Muon keeps for the outer layers
    lr: Positive = AUTO  # peak learning rate
    adv_lr: Positive | None = AUTO  # the discriminators', which take AdamW; null is lr
    schedule: Literal["linear", "step"] = "linear"  # a linear fall to 0, or cuts at fixed steps
    decay_every: Count = 100000  # steps between the cuts
    decay_factor: Decay = 0.5  # each cut multiplies the learning rate by this
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = AUTO  # steps over which the learning rate rises
    weight_decay: NonNegative = AUTO  # decoupled, as in AdamW
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # limit of the weight average's decay, (1 + n) / (10 + n) at first

    # The run
    run_dir: str = "runs/NAME"  # the run folder; NAME is the experiment
    seed: Natural = 0  # decides the weights, the order of samples and all noise
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if there is one
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: bf16 if native, else fp32
    compile: bool | Literal["auto"] = "auto"  # torch.compile for training; auto: on GPUs
    workers: Few = 1  # threads on each rank that read batches ahead
    log_every: Count = 100  # steps between lines of metrics.jsonl
    valid_every: Count = 500  # steps between validations
    checkpoint_every: Count = 500  # steps between saves of checkpoint.pt
    snapshot_every: Count | None = None  # steps between numbered checkpoints, which are kept
    max_minutes: Positive | None = None  # save and stop after this long; the same command resumes
    accept_changed_data: bool = False  # resume even if the training data has other values now
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()  # any of tensorboard, wandb

    # Prediction
    checkpoint: str | None = None  # the model to use; null is run_dir/checkpoint.pt
    source: str | int | None = None  # the sensor that saw the input
    target: str | int | None = None  # the sensor whose bands to write
    input: Source | None = None  # scenes of any size, with the source's bands
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # draws of the latent; null takes its mean, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = 256  # side of the tiles; null is whole scenes
    script: str = "train_gan.py"  # the original, whose experiments and runs a copy opens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.widths, "widths is empty; give the channels, as in [32,64]")
        if self.samples:
            restored = "script" in self.given  # a run's own settings hold both
            require(restored or "steps" not in self.given, "give steps or samples, not both")
            if self.batch_size != AUTO:
                self.steps = math.ceil(self.samples / self.batch_size)

    @property
    def wraps(self) -> Wraps:
        periodic = False if self.periodic == AUTO else self.periodic
        return common.one_each(periodic, self.ndim, "periodic", "one for each axis")


SCRIPT = Settings.script
PROGRAM = Path(__file__).name  # checkpoints record it, so a copy's weights never pass for these
DATA_KEYS = ("sensors",)  # given on the command line, they replace the demo
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS: tuple[str, ...] = ("ndim", "periodic", "transform", "log_epsilon", "vectors")
MODEL_KEYS += ("widths", "latent", "adv_widths", "disagreement", "criterion", "shared_blocks")
RESUME_KEYS = ("optimizer",)  # nor these
RETRAINABLE_KEYS = ("periodic", "adv_widths", "criterion")  # may differ under `init_from`
KEYS = list(Settings.__dataclass_fields__)
# A half-finished prediction goes on only under the same values of these.
SAMPLING_KEYS = sorted({"seed", *KEYS[KEYS.index("trackers") + 1 :]} - common.LAUNCH_KEYS)
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # times a launch's first loss, or times 1 if that is less
FILL_VALUES = (999, 999.9, 9999, 99999, 32767, 32768, 65535, 9.99e8)  # of either sign
HUGE_FILL_VALUES = (1e15, 1e20, 1e21, 1e30, 9.99e33, 1e34, 1e35, 1e36, 9.9692e36, 3.4028e38)
HIGHEST_LR = 0.02  # that "auto" takes
PASSES = 25  # over the data, in a run with no given length; more would overfit
WORK = 8e11  # multiplications in such a run's forward passes: a few minutes of one core
TRACE = 0.2  # of log_epsilon: where the data has exact zeros, less than this becomes 0
DAILY_EXTREMES = (("tasmin", "tasmax"), ("tmin", "tmax"), ("tn", "tx"), ("mn2t", "mx2t"))
COMPONENTS = {  # for each coordinate, the names of a vector's component along it
    ("latitude", "Y"): r"northward|(^|_)y_|^(v|V)(a|as|o|wnd|\d+m?)?(_|$)",
    ("longitude", "X"): r"eastward|(^|_)x_|^(u|U)(a|as|o|wnd|\d+m?)?(_|$)",
}
CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = "/sys/fs/cgroup"
CROP_TRIES = 100  # for one that is not all missing
BATCH_CELLS = 2**14  # of small scenes, that `predict` takes at once
FLOOR = 0.01  # the least deviation that is scaled up to 1, in units of a band's own
SCENE_WEIGHT = 0.3  # of the CRPS of a scene's mean, beside that of its cells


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
    unsafe = x.is_cpu and min(x.shape[1:-1]) <= 2
    x = x.movedim(-1, 1)
    x = WrapAround.apply(x, wraps, 1) if any(wraps) else x
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        x = conv(x.float() if unsafe else x, layer.weight, layer.bias, layer.stride, padding)
    return x.movedim(1, -1)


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
        self.scale.copy_(left.clamp(min=FLOOR**2).sqrt())

    def refit(self, seen: Tensor, x: Tensor, places: list[int], jitter: float) -> None:
        """From the target's cells `x`, and the source's bands at `places` as it would see them."""
        design = F.pad(seen + jitter * torch.randn_like(seen), (0, 1), value=1).double()
        normal = design.T @ design + 1e-6 * len(x) * torch.eye(design.shape[1])
        slopes = torch.linalg.solve(normal, design.T @ x.double())
        self.matrix[places] = slopes[:-1].float()
        self.shift.copy_(slopes[-1])
        self.scale.copy_((design @ slopes - x).std(0).clamp(min=FLOOR))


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
    """Of white noise, one draw for each whole scene."""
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
    for lag in (0, 1, 3):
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

    for _ in range(6):
        now = simulated(numbers)
        covariance = observed.T.cov() / len(observed) + now.T.cov() / len(now)
        covariance += torch.diag(0.02 * covariance.diagonal() + 1e-12)  # or it may be singular
        nudged = [simulated(numbers + 0.01 * each.view_as(numbers)).mean(0) for each in identity]
        jacobian = (torch.stack(nudged) - now.mean(0)) / 0.01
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
    scales = torch.tensor([prior_std, prior_std, 0.1, 0.3 * prior_std])[:, None]  # 0.1 is 0.6 cells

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
            matrix = components * (variances + FLOOR**2 + self.cfg.jitter**2).rsqrt() @ components.T
            whitener = cast(Affine, self.whiteners[t])
            whitener.matrix.copy_(matrix)
            whitener.shift.copy_(-mean @ matrix)
            for s in range(len(self.bands)):
                self.skip(s, t).fit(mean, covariance, self.cfg.jitter)

    def fit_responses(self, train_set: "Examples", inherited: Bands) -> None:
        """Find how each sensor sees another's shared bands, and regress on what it sees."""
        scenes = [train_set.patches(name) for name in self.bands]
        for s, t in itertools.permutations(range(len(scenes)), 2):
            there = self.skip(s, t)
            names = list(self.bands)
            if there.given and not (names[s] in inherited and names[t] in inherited):
                shared = scenes[s][..., there.given], scenes[t][..., there.places]
                response, seen = fit_response(*shared, self.cfg.disagreement)
                there.response.copy_(response)
                known = ~scenes[s].isnan().any(-1)
                self.skip(t, s).refit(seen[known], scenes[s][known], there.places, self.cfg.jitter)

    def as_seen_by(self, s: int, t: int, scenes: Scenes, jitter: float = 0.0) -> Tensor:
        """Sensor s's scenes as t would see them. Of t's own bands, only the guess is known."""
        there = self.skip(s, t)
        if scenes.extra_noise is None:
            return there(scenes.x)
        noise = scenes.extra_noise[..., self.cfg.latent :]
        x = scenes.x + jitter * first_cell(noise)
        seen = there(x)
        if self.cfg.disagreement and there.places:
            shared = x[..., there.given], scenes.known, noise[..., there.given]
            seen[..., there.places] = apply_response(there.response, *shared)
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
        # Far from the training scenes, a line extrapolates better than a network: fade to it.
        fade = 1 + (mahalanobis_sq / 3) ** 2
        change = change / fade
        if self.cfg.criterion == "CRPS" and scenes.noise.ndim:  # and to the line's own uncertainty
            change = change + (1 - 1 / fade) ** 2 * scenes.noise[..., :1]
        return torch.addcmul(guess, skip.scale, change)

    def translate(self, s: int, t: int, x: Tensor, scenes: Scenes) -> Tensor:
        return self.decode(s, t, x, self.encode(s, x, scenes)[0], scenes)

    def translate_back(self, s: int, t: int, fake: Tensor, mean: Tensor, scenes: Scenes) -> Losses:
        """The terms that ask for sensor s's scenes back from t's bands, all in one pass.

        The cycles start from the translation `fake`, and `hidden` from the shared bands alone.
        """
        cfg = self.cfg
        there = self.skip(s, t)
        back = self.skip(t, s)
        x = scenes.x
        cycles = cfg.cycle_weight or cfg.latent_cycle_weight
        hides = len(back.places) < x.shape[-1] or cfg.disagreement
        views = []
        if cycles:  # detached, or the translation would learn to smuggle the source's bands through
            views.append(fake.detach())
        if hides:
            white = scenes.noise.flip(1)[..., scene_wide(cfg), None]
            unknown = white * there.scale * (1 - there.shared)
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
                there = self.skip(s, t)
                fake = self.decode(s, t, x, z, scenes)
                fakes.append(self.whiteners[t](fake) * known)
                change = distance(fake, there(x), FLOOR)
                terms["shared"].append(average(change, known * there.shared))
                for name, term in self.translate_back(s, t, fake, mean, scenes).items():
                    terms[name].append(term)
        return {name: torch.stack(each).mean(0) for name, each in terms.items()}, fakes

    def check_tiles(self, tile: int | None) -> None:
        """Refuse a changed network that its tiles would not reproduce, unless there are none."""
        fix = "Pad through `convolve`, normalize each cell alone, and let `halo` cover the reach"
        probe = copy.deepcopy(self).cpu().eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for weight in probe.parameters():  # a head near 0 would hide a seam
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)

        def run(x: Tensor, wraps: Wraps) -> Tensor:
            return probe.translate(0, 1, x, to_scenes(x, torch.zeros(()), wraps))

        side = 2 * self.halo + 4
        bands = len(self.skip(0, 1).matrix)
        x = torch.randn(1, *[side] * self.cfg.ndim, bands, generator=generator)
        halos = [with_halo(range(2), side, wrap, self.halo) for wrap in self.cfg.wraps]
        cells, inside = zip(*halos, strict=True)
        try:
            whole = run(x, self.cfg.wraps)[0][(slice(2),) * self.cfg.ndim]
            first = run(x[0][np.ix_(*cells)][None], (False,) * self.cfg.ndim)[0][inside]
        except RuntimeError as error:
            raise InputError(f"the network's shapes do not fit ({error}). {fix}") from None
        if not (first - whole).abs().max() < 1e-5 * whole.abs().max():
            require(not tile, f"the network's tiles differ from the whole. {fix}; or set tile=null")
            say(f"the network's tiles differ from the whole, so keep tile=null. {fix}")


def with_halo(own: range, side: int, wrap: bool, halo: int) -> tuple[Array, slice]:
    """The cells that a tile needs along an axis, and where its `own` lie among them."""
    before = halo if wrap else min(halo, own.start)
    after = halo if wrap else min(halo, side - own.stop)
    return np.arange(own.start - before, own.stop + after) % side, slice(before, before + len(own))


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

    def forward(self, shown: list[tuple[int, Tensor, Scenes, float]]) -> Tensor:
        """(entries, B): for each (sensor, fields, their scenes, label), the squared error."""
        losses = []
        for t, x, scenes, label in shown:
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
    fooling = torch.func.functional_call(discriminator, fixed, (as_real,)).mean(0)
    real = [(t, model.whiteners[t](each.x) * each.known, each, 1) for t, each in enumerate(seen)]
    errors = discriminate(real + [(t, fake.detach(), scenes, 0) for t, fake, scenes in fakes])
    return {
        "loss": loss + cfg.adv_weight * fooling,
        **logged,
        "adv_generator": fooling.detach(),
        "adv_real": errors[: len(real)].mean(0),
        "adv_fake": errors[len(real) :].mean(0),
    }


# The launch and the optimizer


class Job(NamedTuple):
    """This process's place in the launch."""

    rank: int
    world_size: int
    device: torch.device

    def share(self, count: int, most: int) -> list[range]:
        """This rank's part of `range(count)`, in pieces of at most `most`."""
        mine = range(self.rank, count, self.world_size)
        return [mine[start : start + most] for start in range(0, len(mine), most)]


def require_memory(size: float, what: str, keys: str) -> None:
    """Within the machine's memory, and within any cgroup's limit, such as SLURM's --mem sets."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = CGROUPS.read_text().splitlines() if CGROUPS.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1, or v2
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # it may be absent, or "max"
                limits.append(int(Path(f"{CGROUP_ROOT}/{controller}{folder}/{name}").read_text()))
    if size > min(limits):
        raise InputError(f"{what} does not fit in memory, at {size / 1e9:.3g} GB; lower {keys}")


def claim_device(cfg: Settings) -> torch.device:
    """This rank's GPU, or the CPU."""
    gpus = 0 if cfg.device == "cpu" else torch.cuda.device_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else math.inf
    needed = ranks * (1 + cfg.workers) if gpus else ranks
    if min(cores, float(os.environ.get("SLURM_CPUS_ON_NODE", cores))) < needed:
        warn(f"this node's ranks lack CPUs; under SLURM, ask for --cpus-per-task={needed}")
    if not gpus and cfg.device != "cuda":
        if cfg.device == "auto" and os.environ.get("SLURM_JOB_GPUS"):
            warn(f"this job has GPUs, but torch {torch.__version__} finds none: it takes the CPU")
        return torch.device("cpu")
    require(gpus >= ranks, f"device: {gpus} GPUs for {ranks} ranks; launch fewer or set device=cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:  # counting GPUs needs neither a recent driver nor kernels for them, but this does
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot run on this GPU ({str(error).splitlines()[0]})"
        fix = "For a V100 or older, or a driver before 580, install its +cu126 build"
        raise InputError(f"{cause}. {fix}; or set device=cpu") from None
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
        rank, size = 0, 1
        if dist.is_torchelastic_launched():
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            # The store outlives a restart, with dead ranks' addresses: each start gets new keys.
            store = dist.PrefixStore(f"start {(store.add('arrivals', 1) - 1) // size}", store)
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
        by_shape = collections.defaultdict(list)  # kernels of one shape go in one batch
        for weight in self.hidden:
            if weight.grad is not None:
                if not self.state[weight]:
                    self.state[weight] = {"step": torch.zeros(()), "exp_avg": 0 * weight}
                average = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - momentum)
                by_shape[weight.shape].append((weight, weight.grad.lerp(average, momentum)))
                weight.grad = None  # so that AdamW passes it by
        for pairs in by_shape.values():
            weights, nesterov_directions = zip(*pairs, strict=True)
            updates = orthogonalize(torch.stack(nesterov_directions).flatten(2))
            size = 0.2 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(weight.shape), alpha=group["lr"] * size)
        super().step()


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    x = F.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def hidden_weights(network: nn.Module, outer_layers: list[nn.Module]) -> list[nn.Parameter]:
    outer = set(nn.ModuleList(outer_layers).parameters())
    return [weight for weight in network.parameters() if weight.ndim > 1 and weight not in outer]


def make_optimizer(cfg: Settings, model: Translator, discriminator: Discriminators) -> Muon:
    """One group of weights for each network. The discriminators are always trained by AdamW."""
    groups = [{"params": model.parameters()}, {"params": discriminator.parameters()}]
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


class StopRequest(contextlib.ExitStack):
    """True once `max_minutes` have passed or, after `listen`, a signal has come."""

    def __init__(self, max_minutes: float | None) -> None:
        super().__init__()
        self.deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self.signal = ""
        self.marker: Path | None = None  # if set, a signal is noted there at once

    def __bool__(self) -> bool:
        return bool(self.signal) or time.monotonic() > self.deadline

    def listen(self) -> None:
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                previous = signal.signal(number, self.note)
                self.callback(signal.signal, number, previous or signal.SIG_DFL)

    def note(self, number: int, _: object) -> None:
        self.signal = self.signal or signal.Signals(number).name
        if self.marker:
            self.mark(self.marker)

    def mark(self, path: Path) -> None:
        """Tell a job script that the work is saved but unfinished, and why."""
        path.write_text(f"{self.signal or 'max_minutes, or another rank'}\n")


def to_png(panels: Sequence[Tensor]) -> bytes:
    """Normalized fields, or the middle slices of boxes, in greys from -3 to 3. Black is missing."""
    planes = torch.stack([x[len(x) // 2] if x.ndim == 3 else x for x in panels]).float().cpu()
    greys = (128 + 42 * planes).clamp(1, 255).nan_to_num()
    greys = F.interpolate(greys[None], scale_factor=max(192 // max(greys.shape[1:]), 1))[0]
    rows = F.pad(greys, (4, 0)).transpose(0, 1).flatten(1).byte()  # a row's first 0 is its filter
    header = struct.pack(">2I5B", rows.shape[1] - 1, len(rows), 8, 0, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows.numpy().tobytes()), b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png


class Trackers:
    """TensorBoard and Weights & Biases, on the first rank. Each goes on across a resume."""

    def __init__(self, cfg: Settings, job: Job, folder: common.RunFolder) -> None:
        self.board = self.wandb = None
        self.pictures = folder.path / "pictures"
        if "tensorboard" in cfg.trackers and job.rank == 0:
            writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
            board = writer(folder.path / "tensorboard", purge_step=folder.saved_step + 1)
            self.board = folder.enter_context(board)
        if "wandb" in cfg.trackers and job.rank == 0:
            if not (identity := folder.path / "wandb_id").exists():
                common.write_atomically(identity, os.urandom(16).hex().encode())
            name = folder.path.resolve().name
            same_run = {"id": identity.read_text(), "resume": "allow", "name": name, "group": name}
            wandb = importlib.import_module("wandb")
            run = wandb.init(dir=folder.path, config=folder.constants["config"], **same_run)
            run.define_metric("*", step_metric="step")  # its own step cannot go back after a crash
            self.wandb = folder.enter_context(run)

    def log(self, step: int, line: dict[str, float]) -> None:
        if self.board and line:
            for name, value in line.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()  # or a kill would lose points from before the checkpoint
        if self.wandb and line:
            self.wandb.log({"step": step} | line)

    def show(self, step: int, panels: Sequence[Tensor]) -> None:
        """Save a picture of some fields (*grid) side by side: an input, the truth and a member."""
        path = self.pictures / f"{step:07d}.png"
        self.pictures.mkdir(exist_ok=True)
        common.write_atomically(path, png := to_png(panels))
        if self.board:
            summary = importlib.import_module("tensorboard.compat.proto.summary_pb2").Summary()
            summary.value.add(tag="validation").image.encoded_image_string = png
            self.board.file_writer.add_summary(summary, step)
        if self.wandb and importlib.util.find_spec("PIL"):  # wandb reads images with it
            image = importlib.import_module("wandb").Image(str(path))
            self.wandb.log({"step": step, "validation": image})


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

    def __init__(self, trial: Callable[[], dict[str, float]], folder: common.RunFolder) -> None:
        self.trial = trial
        self.folder = folder
        self.first_loss = sum(trial().values())
        self.first_step = folder.saved_step
        self.failures = 0  # in a row

    def passes(self, step: int, last_chance: bool) -> bool:
        loss = sum(self.trial().values())
        diverged = not abs(loss) < DIVERGED * max(1, abs(self.first_loss))
        self.failures = self.failures + 1 if diverged else 0
        if diverged:
            cause = f"the loss has diverged, from {self.first_loss:.3g} to {loss:.3g}"
            if last_chance or self.failures == MAX_BAD_STEPS:
                self.give_up(f"{cause} at step {step}")
            say(f"step {step}: not saved, as {cause}")  # it may yet recover
        return not diverged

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


def summarize(cfg: Settings, progress: Progress, waits: list[float], since: float) -> Json:
    """The means since the log's last line, from when the time is counted too."""
    line = {name: statistics.fmean(values) for name, values in progress.losses.items()}
    seconds = time.monotonic() - since
    line["samples_per_second"] = len(waits) * cfg.batch_size / seconds
    line["data_wait_share"] = sum(waits) / seconds
    progress.losses.clear()
    waits.clear()
    return line


def open_run(cfg: Settings, job: Job, latest: Path) -> tuple[Settings, Checkpoint, Checkpoint]:
    """The run's settings, its latest checkpoint, and for a new run that of `init_from`."""
    saved = common.load_checkpoint(latest, SCRIPT, PROGRAM) if latest.exists() else {}
    fix = "restore it or use a new run_dir"
    cfg = cfg.over(saved.get("config", {}), (*MODEL_KEYS, *RESUME_KEYS), cfg.run_dir, fix)
    if cfg.batch_size != AUTO and cfg.batch_size < job.world_size:
        raise InputError(f"batch_size leaves some of the {job.world_size} ranks idle; raise it")
    for name in cfg.trackers:
        require(importlib.util.find_spec(name), f"trackers: install {name} with pip")
    parent = {}
    if cfg.init_from and not saved:
        parent = common.load_checkpoint(cfg.init_from, SCRIPT, PROGRAM)
        before = common.restore(Settings, parent["config"]).values()
        now = cfg.values(key for key in MODEL_KEYS if key not in RETRAINABLE_KEYS)
        common.require_same(before, now, cfg.init_from, "match it or drop init_from")
        for key in MODEL_KEYS:
            cfg.choose(key, before[key], "as in init_from")
    return cfg, saved, parent


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = f"the checkpoint holds another network ({str(error).splitlines()[1].strip()})"
        raise InputError(f"{cause}; use the script that wrote it, or a new run_dir") from None


def renumber_sensors(weights: dict[str, Tensor], before: Bands, now: Bands) -> dict[str, Tensor]:
    """A parent's weights, under the places that its sensors now have. Others' are left out."""
    places = {str(at): str(list(now).index(name)) for at, name in enumerate(before) if name in now}
    moved = {}
    for name, weight in weights.items():
        kind, *rest = name.split(".")
        count = {"skips": 2, "shared": 0}.get(kind, 1)  # of the sensors that it belongs to
        if set(rest[:count]) <= set(places):
            moved[".".join([kind, *[places[at] for at in rest[:count]], *rest[count:]])] = weight
    return moved


def build_networks(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> tuple[Translator, Discriminators]:
    bands = train_set.bands
    with torch.device("meta"):  # count the weights before any is allocated
        both = nn.ModuleList([Translator(cfg, bands, {}), Discriminators(cfg, bands)])
    size = sum(weight.nbytes for weight in both.parameters())
    require_memory(5 * size, "the network, with its gradients and averages,", "widths")
    sample = sum(x.nbytes for x in train_set.batch(0, [0]).x)
    held = (cfg.workers + 2) * cfg.batch_size / job.world_size
    require_memory(held * sample, "the data", "batch_size or crop")
    torch.manual_seed(cfg.seed)
    model = Translator(cfg, bands, train_set.norms)
    discriminator = Discriminators(cfg, bands)
    model.check_tiles(cfg.tile)
    if saved:
        load_weights(model, saved["model"])
        load_weights(discriminator, saved["discriminator"])
    else:
        model.fit_skips(train_set)
        if parent:
            weights = renumber_sensors(parent["ema"], parent["bands"], bands)
            load_weights(model, model.state_dict() | weights)
        if parent and parent["config"]["adv_widths"] == cfg.adv_widths:
            weights = renumber_sensors(parent["discriminator"], parent["bands"], bands)
            load_weights(discriminator, discriminator.state_dict() | weights)
        if cfg.disagreement:
            model.fit_responses(train_set, parent.get("bands", {}))
    return model.to(job.device), discriminator.to(job.device)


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


def train(cfg: Settings, job: Job) -> None:
    """Start the run in `run_dir`, or resume it."""
    stop = StopRequest(cfg.max_minutes)
    with common.RunFolder(cfg.run_dir) as folder, stop:
        cfg, saved, parent = open_run(cfg, job, folder.latest)
        train_set, valid_set = load_data(cfg, job.device, saved, parent)
        model, discriminator = build_networks(cfg, job, train_set, saved, parent)
        ddps = [distribute(cfg, job, network) for network in (model, discriminator)]
        networks = Networks(model, ddps[0], discriminator, ddps[1])
        optimizer = make_optimizer(cfg, model, discriminator)
        dtype = compute_dtype(cfg, job.device)
        scaler = torch.GradScaler(job.device.type, enabled=dtype == torch.float16)
        ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
        names = [name for name, _ in model.named_parameters()]
        progress = common.restore(Progress, saved)
        if saved:  # only the averages of the optimizer and the EMA, whose settings may change
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
            scaler.load_state_dict(saved["scaler"] or scaler.state_dict())
            ema.shadow_params = [saved["ema"][name].to(job.device) for name in names]
            ema.num_updates = saved["ema_updates"]
        del saved, parent

        def training_state() -> Checkpoint:
            return dataclasses.asdict(progress) | {
                "model": model.state_dict(),
                "ema": model.state_dict() | dict(zip(names, ema.shadow_params, strict=True)),
                "ema_updates": ema.num_updates,
                "optimizer": optimizer.state_dict()["state"],
                "scaler": scaler.state_dict(),
                "discriminator": discriminator.state_dict(),
                "bands": model.bands,
            }

        def read_batches(step: int) -> list[Batch]:
            pieces = job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size)
            return [train_set.batch(step, piece) for piece in pieces]

        steps = range(progress.step, cfg.steps)  # on the schedule
        if cfg.samples:  # batch_size may have changed along the way
            left = math.ceil((cfg.samples - progress.samples_seen) / cfg.batch_size)
            steps = range(cfg.steps - left, cfg.steps)
        if not steps:
            return say(f"{cfg.run_dir} is finished, at step {progress.step}; raise steps to go on")
        weights = sum(weight.numel() for weight in model.parameters())
        say(f"{weights:,} weights, {job.world_size} ranks on {job.device.type}, {dtype}")
        verb = "resuming" if progress.step else "starting"
        say(f"{verb} at step {progress.step} of {progress.step + len(steps)}")
        folder.begin(cfg.values(), PROGRAM, train_set.fields, train_set.norms, progress.step)
        trackers = Trackers(cfg, job, folder)
        if valid_set and (best := folder.path / "best.pt").exists():  # its data may have changed
            with evaluating(cfg, job):
                averaged = load(best, job.device)
                earlier = Networks(averaged, averaged, discriminator, discriminator)
                progress.best = validate(cfg, job, earlier, valid_set)["valid_loss"]
        unwrapped = Networks(model, model, discriminator, discriminator)
        trial_losses = functools.partial(translation_losses, cfg, unwrapped)
        trial = functools.partial(mean_losses, cfg, job, trial_losses, train_set, steps[0])
        divergence = DivergenceCheck(trial, folder)
        reader = common.prefetch(read_batches, steps, cfg.workers)
        bar = common.progress_bar("training", steps, progress.step)
        waits = []
        since = time.monotonic()
        stop.listen()

        for schedule_step, (batches, waited) in zip(bar, reader, strict=True):
            waits.append(waited)
            seed_torch(cfg, job, progress.step + 1)
            optimizer.param_groups[0]["lr"] = cfg.lr * schedule(cfg, schedule_step)
            optimizer.param_groups[1]["lr"] = (cfg.adv_lr or cfg.lr) * schedule(cfg, schedule_step)
            totals: Losses = {}
            for batch in batches:
                sync_gradients = batch is batches[-1] and job.world_size > 1
                with contextlib.ExitStack() as accumulating:
                    if not sync_gradients:
                        for ddp in ddps:
                            accumulating.enter_context(ddp.no_sync())
                    with autocast(cfg, job.device):
                        losses = translation_losses(cfg, networks, batch)
                    means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                    scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
                for name, mean in zip(losses, means.detach(), strict=True):
                    totals[name] = totals.get(name, 0) + mean
            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
            totals["grad_norm"] = grad_norm / job.world_size
            if cfg.adv_weight:
                grad_norm = clip_grad_norm_(discriminator.parameters(), cfg.grad_clip or math.inf)
                totals["adv_grad_norm"] = grad_norm / job.world_size

            metrics, stopping = all_reduce_metrics(job, totals, bool(stop))
            step = progress.step = progress.step + 1
            progress.samples_seen += cfg.batch_size
            if math.isfinite(sum(metrics.values())):
                scaler.step(optimizer)
                ema.update()
                progress.bad_steps = 0
                for name, value in metrics.items():
                    progress.losses.setdefault(name, []).append(value)
            else:
                progress.bad_steps += 1
                say(f"step {step}: skipped, as the gradient is not finite")
                if progress.bad_steps >= MAX_BAD_STEPS:
                    divergence.give_up(f"{MAX_BAD_STEPS} non-finite gradients in a row")
            scaler.update()
            optimizer.zero_grad()

            last = schedule_step == steps[-1]
            line = {}
            if step % cfg.log_every == 0 or last:
                line = summarize(cfg, progress, waits, since)
                line["lr"] = optimizer.param_groups[0]["lr"]
                since = time.monotonic()
            if valid_set and (step % cfg.valid_every == 0 or last):
                with ema.average_parameters(), evaluating(cfg, job, model, discriminator):
                    line |= validate(cfg, job, unwrapped, valid_set)
                    if job.rank == 0:
                        trackers.show(step, illustrate(cfg, model, valid_set))
            folder.log(step, line)
            trackers.log(step, line)

            valid_loss = line.get("valid_loss", math.inf)
            files = ["best.pt"] if valid_loss < progress.best else []
            if cfg.snapshot_every and step % cfg.snapshot_every == 0:
                files.append(f"snapshot_{step:07d}.pt")
            due = step % cfg.checkpoint_every == 0 or divergence.failures
            if last or stopping or (due and not progress.bad_steps):  # the weights may be the cause
                files.append("checkpoint.pt")
            if files and divergence.passes(step, last_chance=last or stopping):
                progress.best = min(progress.best, valid_loss)
                for name in files:
                    folder.save(name, training_state())
            if stopping:
                break
        if last:
            dist.barrier()  # torchrun ends all ranks when one ends, so none leaves before the save
            say(f"finished at step {step}: {folder.latest}")
        else:
            common.on_first_rank(stop.mark, folder.path / "stopped")
            say(f"stopped at step {step}; the same command resumes")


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
        norms[name] = fit_norm(cfg, fields, transform, epsilon, vectors)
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


def locate_extreme(norm: Normalization, fields: Fields, channel: int, upper: bool) -> str:
    value = (norm.maximum if upper else norm.minimum)[channel].item()
    where = fields.locate(int(norm.extreme_rows[int(upper), channel]), channel)
    return f"{where} holds {value:g} in channel {channel}"


def report_values(norm: Normalization, fields: Fields) -> None:
    """Say what these fields hold, and refuse what no model can take."""
    for part in fields.parts[1:]:
        require_paired(fields.parts[0], part)
    grid = "x".join(map(str, fields.grid))
    say(f"{fields.name}: {len(fields)} samples, {fields.channels} channels, grid {grid}")
    for first, *others in (part.paths for part in fields.parts):
        say(f"  from {first} to {others[-1]}" if others else f"  from {first}")
    table = torch.stack([norm.minimum, norm.maximum, norm.missing]).flatten(1).T
    for channel, (low, high, missing) in enumerate(table.tolist()):
        say(f"  channel {channel}: range {low:.6g} to {high:.6g}, {missing:.1%} missing")
        size = max(high, -low)
        largest = locate_extreme(norm, fields, channel, upper=high > -low)
        if len(fields.grid) == 1:  # a table of parameters
            row = int(norm.empty[:, channel].int().argmax())
            require(not missing and size < math.inf, f"{fields.locate(row)} must be finite")
        elif np.isclose(size, [math.inf, *HUGE_FILL_VALUES], rtol=2e-4).any():
            raise InputError(f"{largest}; mark missing values with NaN")
        elif np.isclose(size, FILL_VALUES, rtol=1e-7).any():
            warn(f"{largest}; if that means missing, make it NaN")
        if norm.log[channel] and low + norm.epsilon[channel] <= 0:
            lowest = locate_extreme(norm, fields, channel, upper=False)
            raise InputError(f"{lowest}, which has no log; raise log_epsilon or drop the log")


def resume_norms(saved: Checkpoint, train: Split, accept_changed_data: bool) -> Norms:
    """A run's own normalization. Its data is read again only if it was touched."""
    shapes = {f"the shape of {fields.name}": fields.shape for fields in train.values()}
    fix = "restore it or use a new run_dir"
    common.require_same(
        saved["shapes"], dict.fromkeys(saved["shapes"]) | shapes, saved["path"], fix
    )
    norms = common.norms_in(saved)
    for name, fields in train.items():
        old = new = norms[name]
        if not fields.files or fields.stamp() != saved["stamps"].get(name):
            new = norms[name] = old.measure(fields)  # alone: a node may have files of its own
        report_values(new, fields)
        a, b = (torch.stack([n.minimum, n.maximum, n.missing, n.sample_std]) for n in (old, new))
        same_checksums = not len(old.checksums) or torch.equal(old.checksums, new.checksums)
        if not (same_checksums and torch.allclose(a, b, atol=1e-9 * b[1].abs().max().item())):
            change = f"{fields.name} ({fields.parts[0].chosen.path}) has changed since it was read"
            require(accept_changed_data, f"{change}; {fix}, or set accept_changed_data=true")
            warn(f"{change}; the model keeps its old normalization")
    return norms


def check_range(norm: Normalization, fields: Fields, shared: bool = False) -> Normalization:
    """Measure the fields that a model is given, and warn if they are unlike those of training."""
    common.require_alike(
        norm.about, fields.description, "channels", "place", "step", slack=math.inf
    )
    other = norm.measure(fields, shared)
    report_values(other, fields)
    is_table = len(fields.grid) == 1  # a network knows nothing of parameters beyond their range
    table = torch.stack([norm.minimum, norm.maximum, other.minimum, other.maximum]).flatten(1).T
    for channel, (low, high, new_low, new_high) in enumerate(table.tolist()):
        slack = (high - low or 1e-3 * abs(high)) / (100 if is_table else 1)
        narrow = not is_table and 0 < new_high - new_low < (high - low) / 1000
        if narrow or new_low < low - slack or new_high > high + slack:
            found = locate_extreme(other, fields, channel, upper=new_low >= low - slack)
            doubt = "the model must extrapolate" if is_table else "are the units the same?"
            warn(f"{found}, but training saw {low:g} to {high:g}; {doubt}")
    return other


def file_labels(paths: Sequence[str]) -> list[tuple[int | str, ...]]:
    """What tells the files of a glob apart: the words and numbers that they do not all share."""
    names = [re.findall(r"\d+|[^\W\d_]+", path) for path in paths]
    for end in (0, -1):
        while all(names) and len({name[end] for name in names}) == 1:
            for name in names:
                del name[end]
    return [tuple(int(word) if word.isdecimal() else word for word in name) for name in names]


def require_paired(a: common.Part, b: common.Part, slack: float = 0.1) -> None:
    """Refuse partners of other lengths, places or dates, or whose files' names are out of step."""
    first = file_labels(a.paths)
    second = file_labels(b.paths)
    shared = set(first) & set(second)
    if len(a.rows) != len(b.rows):
        names = zip(a.paths + b.paths, first + second, strict=True)
        alone = [path for path, label in names if shared and label not in shared]
        counts = f"{a.chosen.path} has {len(a.rows)} samples, and {b.chosen.path} {len(b.rows)}"
        cause = f"{alone[0]} has no partner" if alone else "pairs must agree"
        raise InputError(f"{cause}: {counts}")
    common.require_alike(a.description, b.description, "place", slack=slack)
    if a.chosen.rows == b.chosen.rows:  # or else the user has lined them up
        common.require_alike(a.description, b.description, "times")
        for file in np.unique(a.rows[:, 0]) if len(first) == len(second) else ():
            if first[file] != second[file] and shared & {first[file], second[file]}:
                pair = f"{a.paths[file]} is paired with {b.paths[file]}: does each lack a file?"
                if first[1:] == second[:-1] or first[:-1] == second[1:]:  # as in forecasting a step
                    return warn(pair)
                raise InputError(f'{pair} If the pairs are right, give one source its "rows"')


def circles_the_globe(about: Json) -> bool:
    """Whether a description's longitudes go once around, along the last axis."""
    spans = np.diff(about.get("corners", {}).get("longitude", [0, 0]))
    return bool(np.allclose(abs(spans), 360, atol=0.05))


def find_vectors(cfg: Settings, declared: Vectors, about: Json) -> tuple[Vectors, Array]:
    """The declared vectors and the described ones; and -1 for axes that run south or west."""
    senses = np.ones(cfg.ndim)
    components: dict[int, list[int]] = {}  # for each axis, the channels that point along it
    for kinds, pattern in COMPONENTS.items():
        corners = [about["corners"][kind] for kind in kinds if kind in about.get("corners", {})]
        if corners and cfg.augment:
            spans = [np.diff(corners[0], axis=axis).mean() for axis in range(cfg.ndim)]
            axis = int(np.argmax(np.abs(spans)))
            senses[axis] = np.sign(spans[axis])
            names = [
                each.get("standard_name") or each.get("name", "") for each in about["channels"]
            ]
            components[axis] = [at for at, name in enumerate(names) if re.search(pattern, name)]
    described = set(itertools.chain(*components.values()))
    if len(components) == cfg.ndim and len({*map(len, components.values())}) == 1:
        kept = [vector for vector in declared if described.isdisjoint(vector)]
        return (*kept, *zip(*[components[axis] for axis in range(cfg.ndim)], strict=True)), senses
    if lone := sorted(described - set(itertools.chain(*declared))):
        raise InputError(
            f"augment cannot turn the components {lone} alone; set vectors, or drop it"
        )
    return declared, senses


def fit_norm(
    cfg: Settings,
    fields: Fields,
    transform: Transforms,
    epsilon: Epsilons,
    declared: Vectors,
    target: Normalization | None = None,
) -> Normalization:
    """A vector gets no shift and one scale, which commutes with every symmetry.

    "auto" takes logs of the channels that are never negative and have a long tail, as rain has,
    and of an input whose `target` has logs in the same channels.
    """
    vectors, _ = find_vectors(cfg, declared, fields.description)
    used = [channel for vector in vectors for channel in vector]
    if len({*used} & {*range(fields.channels)}) < len(used) or {*map(len, vectors)} - {cfg.ndim}:
        choice = f'the {fields.channels} of {fields.name} (for a lone sample, set "layout": "CX")'
        raise InputError(
            f"vectors must list {cfg.ndim} channels each, and none twice, from {choice}"
        )
    norm = Normalization.fit(fields, "none", 0.0, shared=True)
    low, mean, std, high = (x.flatten() for x in (norm.minimum, norm.mean, norm.std, norm.maximum))
    long_tailed = (std > 0.75 * mean) & (high > 6 * mean)
    # An overdensity has its floor at -1. A hair below 0 is only rounding.
    floor = torch.where(low < -3e-4 * mean, -1.0, 0.0).double()
    epsilons = mean.new_tensor([float(f"{0.3 * x:.2g}") or 1e-4 for x in mean - floor]) - floor
    if target and target.channels == fields.channels:
        logs, shifts = target.log.flatten(), target.epsilon.flatten()
        long_tailed |= logs
        epsilons = shifts.where(logs & (shifts > -floor), epsilons)
    long_tailed[used] = False
    if transform == AUTO:
        transform = tuple("log" if log else "none" for log in long_tailed & (floor == 0))
    names: Transforms = common.one_each(
        transform, fields.channels, "transform", f"for {fields.name}"
    )
    if "log" in names:
        epsilons *= torch.tensor([name == "log" for name in names])
        epsilon = tuple(epsilons.tolist()) if epsilon == AUTO else epsilon
        norm = Normalization.fit(fields, names, epsilon, shared=True)
    report_values(norm, fields)
    require(norm.missing.max() < 1, f"{fields.name} has a channel that is all NaN; leave it out")
    require(not norm.log[used].any(), "vectors change sign, so they can have no log")
    for vector in map(list, vectors):
        norm.std[vector] = (norm.std[vector] ** 2 + norm.mean[vector] ** 2).mean().sqrt()
        norm.mean[vector] = 0
    if cfg.augment and len(fields.grid) > 1 and fields.name != "static":
        warn_of_vectors(fields.name, norm, vectors)
    return norm


def warn_of_vectors(name: str, norm: Normalization, declared: Vectors) -> None:
    """Adjacent channels, one for each axis, that take both signs and are of one size."""
    signed = ((norm.minimum < 0) & (norm.maximum > 0) & ~norm.log).flatten()
    signed[[channel for vector in declared for channel in vector]] = False
    for first in range(norm.channels - len(norm.grid) + 1):
        group = list(range(first, first + len(norm.grid)))
        if signed[group].all() and norm.sample_std[group].max() < 2 * norm.sample_std[group].min():
            signed[group] = False
            warn(f"channels {group} of {name} look like a vector; if so, declare it for augment")


def hide_unseen(fields: Fields, norm: Normalization, factor: int = 1) -> None:
    """Cells that training never saw count as missing, whatever they hold now."""
    if norm.grid == tuple(side * factor for side in fields.grid) and norm.missing.any():
        blocks = [size for side in fields.grid for size in (side, factor)]
        unseen = norm.never_seen.numpy().reshape(-1, *blocks)
        fields.hidden = np.asarray(unseen.all(tuple(range(2, unseen.ndim, 2))))


def blank_rows(fields: Split, norms: Norms, whole_cells: bool = False) -> Array:
    """(N,): true for the samples that have no data in some field, and would have a loss of 0."""
    blank = np.zeros(1, bool)
    for name, each in fields.items():
        empty = norms[name].empty.any(1) if whole_cells else norms[name].empty.all(1)
        blank = blank | empty.numpy()
        require(not blank.all(), f"{each.locate(0)} is all NaN, and so are the others")
        if rows := empty.nonzero().flatten().tolist():
            warn(f"{each.locate(rows[0])} lacks data; such samples ({len(rows)}) are left out")
    return blank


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
            name: find_vectors(cfg, declared[name], norms[name].about) for name in bands
        }
        # A crop with no data is drawn again. The host checks that, as asking a GPU means a wait.
        self.holed = {name: bool(cfg.crop and norm.missing.any()) for name, norm in norms.items()}
        self.rows = {}
        self.shufflers = {}
        for place, (name, own) in enumerate(fields.items()):
            blank = blank_rows({name: own}, norms, whole_cells=True)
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
        device = None if self.holed[name] else self.device
        for _ in range(CROP_TRIES):
            crop = self.shufflers[name].crop(rng, augment)
            x = self.fields[name].read(rows[index % len(rows)], crop.cells, device)
            if not (self.holed[name] and x.isnan().any(0).all()):
                break
        return crop.apply_symmetry(x, *self.vectors[name]) if index < len(rows) else x * math.nan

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
        for index in common.spread_out(len(self.rows[name]), 512):
            x = self.read(name, index, common.sample_rng(self.cfg.seed, None, index), False)
            parts.append(x[:, *[slice(16)] * self.cfg.ndim].clone())
        return self.encode(name, parts).cpu()

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the normalized bands, over many scenes' whole cells."""
        fields = self.fields[name]
        total = torch.zeros((), dtype=torch.float64)
        for row, cells in itertools.product(common.spread_out(len(fields), 512), fields.slabs()):
            x = self.norms[name].encode(fields.read(row, cells)).flatten(1).double()
            x = F.pad(x[:, ~x.isnan().any(0)], (0, 0, 1, 0), value=1)
            total = total + x @ x.T
        require(total[0, 0], f"{fields.name} has no cell with all its bands; drop the patchy one")
        mean, products = (total[1:] / total[0, 0]).split([1, fields.channels], dim=1)
        return mean[:, 0], products - mean * mean.T


# Settings from the data. A key that is given always wins.


def glance(fields: Fields) -> Tensor:
    """(N, C, *sides): the middles of up to 128 samples, in physical units."""
    most = 64 if len(fields.grid) == 2 else 16
    cells = [np.arange(side)[max(side - most, 0) // 2 :][:most] for side in fields.grid]
    return torch.stack([fields.read(row, cells) for row in common.spread_out(len(fields), 128)])


def find_bounds(norm: Normalization, sample: Tensor) -> list[tuple[Bound, Bound]]:
    """An extreme that many cells share is a bound, and so is 0 for what is never negative."""
    bounds = []
    for channel, values in enumerate(sample.transpose(0, 1)):
        low, high, mean = (
            norm.minimum[channel].item(),
            norm.maximum[channel].item(),
            values.nanmean(),
        )
        many = max(0.005 * (~values.isnan()).sum().item(), 8) if high > low else math.inf
        units = norm.about.get("channels", [{}] * norm.channels)[channel].get("si", "")
        floor = 0.0 if low >= -3e-4 * mean and "@" not in units else None  # °C may turn negative
        ceiling = (
            float(f"{10 * high:.2g}") if norm.log[channel] and high > 0 else None
        )  # or exp would run away
        floor = low if (values == low).sum() >= many else floor
        bounds.append((floor, high if (values == high).sum() >= many else ceiling))
    return bounds


def data_scale(cfg: Settings, data: Fields) -> int:
    """1, 2 or 4: how much larger a network the data can feed, in a run of the given length."""
    values: float = math.prod(data.shape)
    if cfg.samples or cfg.steps != AUTO:
        values = min(values, 2**10 * cfg.samples if cfg.samples else 2**14 * cfg.steps)
    return 1 if values < 2**27 else 2 if values < 2**31 else 4


def choose_schedule(cfg: Settings, data: Fields, products: float) -> None:
    """The batch, the length and the rate, where a step takes `products` for each cell."""
    scale = data_scale(cfg, data)
    cells = math.prod(min(side, cfg.crop or side) for side in data.grid)
    batch_size = scale**2 * (2 if cfg.ndim == 3 else 16 if 256 < cells < 1024 else 8)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    cfg.choose("batch_size", max(batch_size, ranks), f"for samples of {cells} cells")
    if cfg.samples:
        cfg.steps = math.ceil(cfg.samples / cfg.batch_size)
    passes = PASSES * (4 if cfg.augment else 1)
    before_overfitting = passes * len(data) * math.prod(data.grid) / (cells * cfg.batch_size)
    affordable = WORK / (products * cells * cfg.batch_size) if scale == 1 else math.inf
    steps = int(max(min(before_overfitting, affordable, 3000 * scale**3), 200))
    cfg.choose("steps", steps, f"at most {passes} passes over the data, and minutes if it is small")
    lr = min(0.33 / math.sqrt(cfg.steps), HIGHEST_LR) * min(64 / max(cfg.widths), 1)
    lr = lr if cfg.optimizer == "Muon" else lr / 3
    cfg.choose("lr", float(f"{lr:.2g}"), "lower for longer runs and wider networks")
    cfg.choose("warmup", int(1.5 * math.sqrt(cfg.steps)), "1.5 times the root of the steps")
    weight_decay = 0.02 if cfg.augment or scale > 1 else 0.2
    cfg.choose("weight_decay", weight_decay, "higher for small data with no symmetries")


def compare_sensors(a: Tensor, b: Tensor) -> tuple[float, float]:
    """Of two sensors' shared bands (cells, C), normalized: how unlike their scenes and they are.

    The first is the RMS difference of the bands' means and deviations. The second is the mean
    squared Mahalanobis distance of one's cells among the other's, which is 1 for like sensors.
    """
    a, b = (x[~x.isnan().any(1)].double() for x in (a, b))
    if min(len(a), len(b)) < 2:
        return 0.0, 1.0
    gap = ((a.mean(0) - b.mean(0)) ** 2 + (a.std(0) - b.std(0)) ** 2).mean().sqrt()
    precision = (torch.atleast_2d(b.T.cov()) + FLOOR**2 * torch.eye(b.shape[1])).inverse()
    distances = [((x - b.mean(0)) @ precision * (x - b.mean(0))).sum(1).median() for x in (a, b)]
    return gap.item(), (distances[0] / distances[1]).item()


def choose_settings(cfg: Settings, bands: Bands, train: Split, norms: Norms) -> None:
    globes = all(circles_the_globe(fields.description) for fields in train.values())
    periodic = (False,) * (cfg.ndim - 1) + (globes,)
    cfg.choose("periodic", periodic, "only longitudes that circle the globe wrap around")
    samples = {name: glance(fields) for name, fields in train.items()}
    found = collections.defaultdict(list)
    for name, sample in samples.items():
        for band, pair in zip(bands[name], find_bounds(norms[name], sample), strict=True):
            found[band].append(pair)
    bounds = []
    for band in all_bands(bands):
        lows, highs = zip(*found[band], strict=True)
        bounds.append((None if None in lows else min(lows), None if None in highs else max(highs)))
    cfg.choose("bounds", tuple(bounds), "from the data's extremes")
    for name, norm in norms.items():  # so bad bounds are refused before any training
        Limits(band_bounds(cfg, bands, name), norm, torch.device("cpu"))

    def cells(name: str, shared: list[str]) -> Tensor:
        x = norms[name].encode(samples[name])[:, [bands[name].index(band) for band in shared]]
        return x.movedim(1, -1).flatten(0, -2)

    comparisons = []
    for source, target in itertools.permutations(bands, 2):
        if shared := [band for band in bands[source] if band in bands[target]]:
            comparisons.append(compare_sensors(cells(source, shared), cells(target, shared)))
    gap, distance = (max(each) for each in zip(*comparisons, strict=True))
    other_scenes = gap > 0.4
    jitter = round(min(gap / 5, 0.2), 3) if other_scenes else 0.0
    cfg.choose("jitter", jitter, f"the sensors' scenes differ by {gap:.2g} deviations")
    disagreement = 0.05 if distance > 1.5 and not other_scenes else 0.0
    cfg.choose("disagreement", disagreement, f"like scenes look {distance:.2g} times as far apart")
    cfg.choose("shared_weight", float(not cfg.disagreement), "0 if the sensors disagree")

    data = max(train.values(), key=lambda fields: math.prod(fields.shape))
    scale = data_scale(cfg, data)
    cfg.choose("crop", 16 * scale, "a band depends on few cells")
    cfg.choose("widths", (32 * scale,) * scale, "for the amount of data")
    pairs = len(bands) * (len(bands) - 1)
    choose_schedule(cfg, data, 200 * pairs * sum(width**2 for width in cfg.widths))
    adv_lr = float(f"{cfg.lr / 3:.2g}") if cfg.optimizer == "Muon" else None
    cfg.choose("adv_lr", adv_lr, "AdamW needs a lower rate than Muon")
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
    if saved:
        common.require_same(saved, {"bands": bands}, cfg.run_dir, "restore it or use a new run_dir")
        norms = resume_norms(saved, train, cfg.accept_changed_data)
    else:
        norms = fit_band_norms(cfg, bands, train)
        if parent:
            inherit_band_norms(bands, norms, parent)
    choose_settings(cfg, bands, train, norms)
    for name, fields in valid.items():
        hide_unseen(fields, norms[name])
    valid_norms = {name: check_range(norms[name], valid[name], shared=True) for name in valid}
    train_set = Examples(cfg, bands, train, norms, device)
    return train_set, Examples(cfg, bands, valid, valid_norms, device) if valid else None


# Prediction, and the entry points


def hash_cells(seeds: Sequence[int], cells: Cells, bits: int, device: torch.device) -> Tensor:
    """(seeds, *sides): random integers (SplitMix64) that are the same for a cell in any tile."""

    def shifted(z: Tensor, by: int) -> Tensor:  # as if it were unsigned
        return z >> by & (1 << 64 - by) - 1

    z = to_device(seeds, device)
    for along in cells:
        z = z[..., None] + to_device(along, device) * (0x9E3779B97F4A7C15 - 2**64)
        z = (z ^ shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        z = (z ^ shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return shifted(z, 64 - bits).float()


def normal_noise(seeds: Sequence[int], channels: int, cells: Cells, device: torch.device) -> Tensor:
    """(seeds, *sides, channels), white and standard normal."""
    bits = hash_cells(seeds, [*cells, np.arange(channels)], 23, device)
    return torch.special.ndtri((bits + 0.5) / 2**23)


class Limits:
    """Keeps fields (..., C, *grid) physical: within `bounds`, and a minimum below its maximum."""

    def __init__(self, bounds: Bounds, norm: Normalization, device: torch.device) -> None:
        pairs = np.array(bounds or (None, None), float).reshape(-1, 2)
        if len(pairs) not in (1, norm.channels) or (pairs[:, 0] > pairs[:, 1]).any():
            raise InputError(f"bounds must be [low, high] for each of {norm.channels} channels")
        low, high = torch.tensor(pairs).T.view(2, -1, *norm.mean.shape[1:])
        low = low.nan_to_num(-math.inf, neginf=-math.inf)
        high = high.nan_to_num(math.inf, posinf=math.inf)
        trace = TRACE * norm.epsilon * (norm.log & (norm.minimum <= low))  # less than this is dry
        self.has_low, self.has_high = (bool(x.isfinite().any()) for x in (low, high))
        self.low, self.high, self.trace = (to_device(x.float(), device) for x in (low, high, trace))
        names = [channel.get("name") for channel in norm.about.get("channels", ())]
        pairs_named = [pair for pair in DAILY_EXTREMES if {*pair} <= {*names}]
        self.extremes = [(names.index(least), names.index(most)) for least, most in pairs_named]
        self.axis = -norm.mean.ndim

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    def apply(self, x: Tensor, means: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`means` gives each cell its block's mean. With it, blocks keep the means they have."""

        def lift(x: Tensor, floor: Tensor, trace: Tensor | float = 0.0) -> Tensor:
            bounded = floor.isfinite()
            room = (x - floor.where(bounded, 0)) * bounded
            kept = room.where(room > trace, 0)
            if means:  # the cells that have room pay for those that are raised
                kept = kept.where(means(kept) > 0, room.clamp(min=0))
                have = means(kept)
                kept = kept * (means(room).clamp(min=0) / have.where(have > 0, 1))
            return (floor + kept).where((kept != room) & ~room.isnan(), x)

        x = lift(x, self.low, self.trace) if self.has_low else x
        x = -lift(-x, -self.high) if self.has_high and means else x
        for least, most in self.extremes:
            channels = list(x.split(1, self.axis))
            span = channels[most] - channels[least]
            widening = (lift(span, span.new_zeros(())) - span) / 2
            channels[least] = channels[least] - widening
            channels[most] = (channels[most] + widening).maximum(channels[least])
            x = torch.cat(channels, self.axis)
        return self.clip(x)


def row_latitudes(degrees: Sequence[float] | Array, rows: int) -> Array:
    """(rows, 1), from the latitudes of those rows or of coarser ones."""
    coarse = np.array(degrees, np.float64).ravel()
    places = (np.arange(rows) + 0.5) * len(coarse) / rows - 0.5
    extended = np.pad(coarse, 1, "reflect", reflect_type="odd")
    return np.interp(places, np.arange(-1, len(coarse) + 1), extended).clip(-90, 90)[:, None]


def describe_prediction(norm: Normalization, grid: Sequence[int], given: Json) -> Json:
    """The trained channels, at the place and the dates of the input that `given` describes."""
    about: Json = given | {"sides": list(grid), "command": shlex.join(sys.argv)}
    about["channels"] = norm.about.get("channels", [{}] * norm.channels)
    if np.shape(latitudes := about.pop("latitudes", ()))[-1] == 1:  # one for each row
        about["latitudes"] = row_latitudes(latitudes, grid[-2]).tolist()
    return about


def follow_the_globe(cfg: Settings, trained: Json, given: Json) -> None:
    """A model of the globe wraps no region around, and a model of a region wraps the globe."""
    placed = all("longitude" in about.get("corners", ()) for about in (trained, given))
    if placed and circles_the_globe(trained) != circles_the_globe(given):
        cfg.periodic = (*cfg.wraps[:-1], circles_the_globe(given))


class Sampler:
    """The target's bands for each scene of the input, in strips of tiles."""

    def __init__(self, cfg: Settings, model: Translator) -> None:
        self.cfg = cfg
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
        hide_unseen(self.input, model.norms[self.source])
        follow_the_globe(cfg, model.norms[self.source].about, self.input.description)
        self.checksums = check_range(model.norms[self.source], self.input).checksums.tolist()
        self.count = len(self.input)
        grid = self.input.grid
        say(f"writing the bands {', '.join(bands[self.target])}")

        norm = model.norms[self.target]
        self.limits = Limits(band_bounds(cfg, bands, self.target), norm, self.device)
        members = [cfg.members] if cfg.members else []
        self.shape = (*members, self.count, norm.channels, *grid)
        self.description = describe_prediction(norm, grid, self.input.description)
        if not norm.about:
            self.description["channels"] = [{"name": band} for band in bands[self.target]]
        tile = cfg.tile or max(grid)
        *across, self.along = [[range(n)[at : at + tile] for at in range(0, n, tile)] for n in grid]
        self.strips = list(itertools.product(*across))  # rows of tiles along the last axis
        self.pieces = (cfg.members or 1) * self.count * len(self.strips)
        self.batch_size = 1
        if len(self.strips) == len(self.along) == 1:  # small fields go in batches
            self.batch_size = cfg.micro_batch or max(BATCH_CELLS // math.prod(grid), 1)

    def seed(self, sample: int) -> int:
        """For the noise of a sample, counted through all members. Other inputs get other noise."""
        checksums = [] if self.cfg.common_noise else self.checksums
        rng = np.random.default_rng([self.cfg.seed, common.PREDICT, sample, *checksums])
        return int(rng.integers(2**63))

    @torch.no_grad()
    def draw_tile(self, samples: range, tile: list[range]) -> Tensor:
        """(samples, bands, *sides) in physical units, as the whole scene would give them."""
        cfg = self.cfg
        model = self.model
        axes = list(zip(tile, self.input.grid, cfg.wraps, strict=True))
        wraps = tuple(wrap and len(own) == side for own, side, wrap in axes)
        halos = [with_halo(own, n, wrap and len(own) < n, model.halo) for own, n, wrap in axes]
        cells, inside = zip(*halos, strict=True)
        x = torch.stack([self.input.read(at % self.count, cells, self.device) for at in samples])
        x = model.norms[self.source].encode(x).movedim(1, -1).contiguous()
        noise = x.new_zeros(())
        if cfg.members:
            seeds = [self.seed(sample) for sample in samples]
            white = normal_noise(seeds, cfg.latent, cells, self.device)
            whole = normal_noise(seeds, cfg.latent, [np.arange(1)] * cfg.ndim, self.device)
            noise = latent_noise(cfg, white, whole)
        scenes = to_scenes(x, noise, wraps)
        s, t = (list(model.bands).index(name) for name in (self.source, self.target))
        with autocast(cfg, self.device):
            y = model.translate(s, t, scenes.x, scenes)
        require(y.isfinite().all(), "the output is not finite; try precision=fp32")
        y = y.where(scenes.known > 0, math.nan)[:, *inside]
        return self.limits.apply(model.norms[self.target].decode(y.movedim(-1, 1)))

    def draw(self, pieces: range) -> Iterator[Block]:
        """A piece is one strip of one member of one sample."""
        for first in pieces[:: self.batch_size]:
            sample, strip = divmod(first, len(self.strips))
            samples = range(sample, sample + min(self.batch_size, pieces.stop - first))
            across = self.strips[strip]
            tiles = [self.draw_tile(samples, [*across, along]) for along in self.along]
            corner = [0, *(cells.start for cells in across), 0]
            for sample, values in zip(samples, torch.cat(tiles, dim=-1), strict=True):
                yield sample, values, corner


def averaged_model(saved: Checkpoint, device: str | torch.device) -> Translator:
    with torch.random.fork_rng(devices=[]):
        cfg = common.restore(Settings, saved["config"])
        model = Translator(cfg, saved["bands"], common.norms_in(saved))
    load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Translator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(common.load_checkpoint(path, SCRIPT, PROGRAM), device)


def sampling_settings(cfg: Settings, model: Translator) -> Settings:
    trained = model.cfg.values()
    cfg = cfg.over(trained, MODEL_KEYS, "training", "it defines the model, so leave it out")
    cfg.choose("bounds", model.cfg.bounds, "as in training")
    return cfg


@contextlib.contextmanager
def as_a_library() -> Iterator[None]:
    """Print nothing, and convolve as `predict` does. Both end with the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(common.QUIET.reset, common.QUIET.set(True))
        stack.enter_context(torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False))
        yield


def generate(model: Translator, x: Values | None = None, **keys: Any) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    require(x is None or common.is_samples(x), "the input must be an array, a tensor or a Dataset")
    if refused := keys.keys() & {"input", "output", "checkpoint", "device"}:
        raise InputError(f"generate takes no {min(refused)}: give it an array, and use load")
    with as_a_library():
        sampler = Sampler(sampling_settings(Settings(input=x, **keys), model), model)
        require_memory(4 * math.prod(sampler.shape), "the output", "members, or use predict")
        device = x.device if isinstance(x, Tensor) else "cpu"
        y = torch.empty(0)
        for sample, values, corner in sampler.draw(range(sampler.pieces)):
            if not len(y):  # made from a block, so that it works inside torch.func.vmap
                y = values.new_empty(sampler.shape, dtype=torch.float32, device=device)
            strip = tuple(map(slice, corner, np.add(corner, values.shape)))
            y.flatten(0, -values.ndim - 1)[sample][strip] = values.to(device)
    return cast(Values, y if isinstance(x, Tensor) else y.numpy(force=True))


def write_blocks(job: Job, output: common.Output, blocks: Iterable[Block], done: int) -> None:
    """The first rank writes every rank's blocks: on NFS, nodes could undo each other's work."""
    parcels = [[(sample, x.numpy(force=True), corner) for sample, x, corner in blocks]]
    if job.rank > 0:
        return dist.send_object_list(parcels, dst=0)
    for rank in range(job.world_size):
        if rank > 0:
            dist.recv_object_list(parcels, src=rank)
        for block in parcels[0]:
            output.write(*block)
    output.note_progress(done)


def predict(cfg: Settings, job: Job) -> None:
    """Write the prediction in rounds, in each of which every rank draws some of its pieces."""
    stop = StopRequest(cfg.max_minutes)
    saved = common.load_checkpoint(
        cfg.checkpoint or f"{cfg.run_dir}/checkpoint.pt", SCRIPT, PROGRAM
    )
    model = averaged_model(saved, job.device)
    cfg = sampling_settings(cfg, model)
    path = common.expand(cfg.output or f"{cfg.run_dir}/prediction.npy")
    named = [cfg.values() | {"output": None}, saved["config"] | {"output": None}]
    sources = common.files_in(named) + common.files_in(named[1], saved["folder"])
    common.require_spared(path, sources, "the run's data or the input")
    sampler = Sampler(cfg, model)
    about = sampler.description | {"checkpoint": saved["path"]}
    output = common.Output(path, sampler.shape, about, "predict")
    work = [saved["checksum"], sampler.checksums, sampler.shape, cfg.values(SAMPLING_KEYS)]
    work += [job.device.type, compute_dtype(cfg, job.device)]
    with output, stop:
        stop.listen()
        done = common.on_first_rank(output.create, repr(work).encode())
        rounds = range(done, sampler.pieces, sampler.batch_size * job.world_size)
        stops = [False] * job.world_size
        for start in common.progress_bar("predicting", rounds):
            if any(stops):
                common.on_first_rank(stop.mark, output.marker)
                return say(f"stopped at {start} of {sampler.pieces}; the same command resumes")
            pieces = range(start, sampler.pieces)[: rounds.step]
            each = math.ceil(len(pieces) / job.world_size)
            write_blocks(job, output, sampler.draw(pieces[job.rank * each :][:each]), pieces.stop)
            if job.rank == 0:  # only after some work, or a job could requeue for ever
                stop.marker = output.marker
            dist.all_gather_object(stops, bool(stop))
        stop.marker = None
        common.on_first_rank(output.finish)


def main() -> None:
    with common.exit_on_bad_input():
        command, cfg = common.parse_command_line(Settings, SCRIPT, MODEL_KEYS, DATA_KEYS)
        job = join_job(cfg, training=command == "train")
        if command == "train":
            train(cfg, job)
        else:
            predict(cfg, job)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
