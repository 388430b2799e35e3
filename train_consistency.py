"""Downscaling in one network pass with a consistency model, at any factor, conserving each block.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_consistency.py
    python tools/holdout.py runs/consistency
    python train_consistency.py predict input=runs/consistency/input.npy factor=4 members=8

Training sees only fine fields. It teaches f(x₀ + σ ε; σ) to give the same clean field all along a
path of the probability flow (Song et al., arXiv 2303.01469). `predict` interpolates a coarse field,
adds just enough noise to drown the scales that it lacks, and lets f replace that noise with detail
(Hess et al., arXiv 2403.02774).
"""

import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
import math
import operator
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as recompute
from torch_ema import ExponentialMovingAverage

import common
from common import Array, Count, Decay, Fields, Natural, NonNegative, Normalization, Positive
from common import Source, Transform, require, say


@dataclasses.dataclass
class Settings:
    # Data
    train_data: Source | None = None  # the fine fields: a path, glob, object or list
    valid_data: Source | None = None  # held-out fine fields, whose downscaling picks best.pt
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; for scalar fields only
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: tuple[Count, ...] = (32, 64, 128)  # channels at each level of the U-Net
    blocks: Count = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Count = 1  # side of the patches that the U-Net takes as cells; 2 is 2^ndim times faster
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = 80.0  # highest noise level
    sigma_median: Positive = 0.5  # median of the log-normal that weights the levels in training
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    levels: tuple[Count, Count] = (10, 160)  # intervals of the noise grid, at the start and the end
    teacher_decay: Decay = 0.5  # the teacher's EMA decay at the start; it rises as the grid grows

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    lr: Positive = 2e-3  # peak learning rate of AdamW; it then falls linearly to 0
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of AdamW's two moments
    warmup: Natural = 100  # steps over which the learning rate rises
    weight_decay: NonNegative = 0.0  # AdamW's decoupled decay
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # limit of the weight average's decay, (1 + n) / (10 + n) at first

    # The run
    run_dir: str = "runs/NAME"  # the run folder; NAME is the experiment
    seed: Natural = 0  # decides the weights, the order of samples and all noise
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if there is one
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: bf16 if native, else fp32
    compile: bool | Literal["auto"] = "auto"  # torch.compile for training; auto: on GPUs
    activation_checkpointing: bool = False  # compute each block twice, to save memory
    workers: Count = 1  # threads on each rank that read batches ahead
    log_every: Count = 100  # steps between lines of metrics.jsonl
    valid_every: Count = 500  # steps between validations
    checkpoint_every: Count = 500  # steps between saves of checkpoint.pt
    snapshot_every: Count | None = None  # steps between numbered checkpoints, which are kept
    max_minutes: Positive | None = None  # save and stop after this long; the same command resumes
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()  # any of tensorboard, wandb

    # Prediction
    checkpoint: str | None = None  # the model to use; null is run_dir/checkpoint.pt
    input: Source | None = None  # the coarse fields
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    tile: Count | None = None  # side of the tiles the network sees at once; null is whole fields
    factor: Count = 4  # fine cells along each side of a coarse one; validation uses it too
    noise_level: Positive | Literal["auto"] = "auto"  # σ; auto takes it from the input's spectrum
    keep_scale: Positive | None = None  # or the shortest wavelength to preserve, in fine cells
    conserve: bool = True  # make each block's mean equal its coarse value
    latitudes: tuple[float, ...] | str | None = None  # of input or output rows: a list or a .npy
    length: Count = 16  # unconditional samples to draw when there is no input

    def __post_init__(self) -> None:
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each level, as in [32,64]")
        require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")
        require(self.noise_level == "auto" or not self.keep_scale, "drop noise_level or keep_scale")

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = "train_consistency.py"  # a renamed copy still opens this script's experiments and runs
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "log_epsilon"),
    *("widths", "blocks", "patch", "sigma_min", "sigma_max"),
)
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
DROWNING = 2  # a scale is lost under noise of this many times its power
AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
ORDER, TRAIN, VALID, PREDICT = range(4)  # independent streams of random numbers


# The network. It has no normalization or attention, so a cell depends only on its neighbourhood:
# a model runs on grids larger than it was trained on, and tile by tile.


class WrapAround(torch.autograd.Function):
    """One cell of circular padding on some axes. F.pad's own copies the field many times over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        ctx.axes = [axis for axis, wrap in enumerate(wraps, start=2) if wrap]
        x = F.pad(x, [int(wrap) for wrap in reversed(wraps) for _ in range(2)])
        for axis in ctx.axes:
            x.select(axis, 0).copy_(x.select(axis, -2))
            x.select(axis, -1).copy_(x.select(axis, 1))
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone()
        for axis in ctx.axes:
            grad.select(axis, -2).add_(grad.select(axis, 0))
            grad.select(axis, 1).add_(grad.select(axis, -1))
            grad = grad.narrow(axis, 1, grad.shape[axis] - 2)
        return grad, None


def convolve(layer: Any, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
    """A convolution of side 3 that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 2
    x = WrapAround.apply(x, wraps) if any(wraps) else x
    conv, padding = F.conv2d if len(wraps) == 2 else F.conv3d, [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        weight = layer.weight.contiguous() if x.is_contiguous() else layer.weight
        return conv(x.float() if unsafe else x, weight, layer.bias, padding=padding)


class Level(nn.Module):
    """Residual blocks, modulated by the noise level. Each starts as the identity."""

    def __init__(self, cfg: Settings, width: int, embedding: int) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.first = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.second = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.modulation = nn.ModuleList(nn.Linear(embedding, 2 * width) for _ in range(cfg.blocks))
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)
        # In fp32 with AVX2, a wide layer's weight gradient takes twice as long channels-last.
        self.channels_first = AVX2 and width >= 128
        again = functools.partial(recompute, use_reentrant=False)
        self.run: Any = again if cfg.activation_checkpointing else operator.call

    def block(self, index: int, x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        scale, shift = self.modulation[index](noise).view(len(x), -1, *[1] * len(wraps)).chunk(2, 1)
        h = torch.addcmul(shift, convolve(self.first[index], F.silu(x), wraps), 1 + scale)
        return x + convolve(self.second[index], F.silu(h), wraps)

    def forward(self, x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        if self.channels_first and x.dtype == torch.float32 and self.first[0].weight.requires_grad:
            x = x.contiguous() if x.is_cpu else x
        for index in range(len(self.first)):
            x = self.run(self.block, index, x, noise, wraps)
        return x


class UNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), where `stride` divides each side of the grid."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int, embedding: int = 64) -> None:
        super().__init__()
        down = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        up = nn.ConvTranspose2d if cfg.ndim == 2 else nn.ConvTranspose3d
        pairs = list(itertools.pairwise(cfg.widths))
        self.embed = nn.Sequential(nn.Linear(16, embedding), nn.SiLU())
        self.stem, self.head = nn.Linear(inputs, cfg.widths[0]), nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width, embedding) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width, embedding) for width in cfg.widths)
        self.stride = 2 ** len(pairs)
        self.halo = 8 * cfg.blocks * self.stride  # no cell sees further than this
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor, sigma: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        angles = sigma.log()[:, None] * torch.arange(1, 9, device=x.device) / 8
        noise = self.embed(torch.cat([angles.cos(), angles.sin()], dim=1))
        x, skips = self.stem(x).movedim(-1, 1), []  # the channels stay last in memory
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, noise, wraps))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, noise, wraps), noise, wraps)
        for depth, up in reversed(list(enumerate(self.up))):
            x = self.decoder[depth](up(x) + skips[depth], noise, wraps)
        return self.head(x.movedim(1, -1))

    def tiled(self, x: Tensor, sigma: Tensor, wraps: tuple[bool, ...], tile: int) -> Tensor:
        """The same result as `forward`, holding the activations of one tile and its halo."""
        tile = math.ceil(tile / self.stride) * self.stride
        long = [axis for axis in range(1, x.ndim - 1) if x.shape[axis] > tile + 2 * self.halo]
        if not long:
            return self(x, sigma, wraps)
        axis, side, pieces = long[0], x.shape[long[0]], []
        cut = tuple(wrap and other != axis for other, wrap in enumerate(wraps, start=1))
        for start in range(0, side, tile):
            size = min(tile, side - start)
            low, high = start - self.halo, start + size + self.halo
            low, high = (low, high) if wraps[axis - 1] else (max(low, 0), min(high, side))
            slab = x.index_select(axis, torch.arange(low, high, device=x.device) % side)
            pieces.append(self.tiled(slab, sigma, cut, tile).narrow(axis, start - low, size))
        return torch.cat(pieces, axis)


def to_patches(x: Tensor, patch: int) -> Tensor:
    """(B, C, *grid) to (B, *grid / patch, C * patch^ndim)."""
    ndim = x.ndim - 2
    for axis in range(2, 2 + ndim):
        x = x.unfold(axis, patch, patch)
    return x.movedim(1, 1 + ndim).flatten(1 + ndim)


def from_patches(x: Tensor, patch: int) -> Tensor:
    ndim = x.ndim - 2
    x = x.unflatten(-1, (-1, *[patch] * ndim)).movedim(1 + ndim, 1)
    for axis in range(2, 2 + ndim):
        x = x.movedim(2 + ndim, axis + 1).flatten(axis, axis + 1)
    return x


def extend(x: Tensor, stride: int, wraps: tuple[bool, ...]) -> tuple[Tensor, tuple[slice, ...]]:
    """Grow each side to a multiple of the stride, and say where the original lies in the result."""
    inside = [slice(None)] * x.ndim
    for axis, (side, wrap) in enumerate(zip(x.shape[2:], wraps, strict=True), start=2):
        if extra := -side % stride:
            margin = stride * wrap  # both ends of a periodic axis get their true neighbours
            cells = torch.arange(-margin, side + extra + margin, device=x.device)
            x = x.index_select(axis, cells % side if wrap else cells.clamp(max=side - 1))
            inside[axis] = slice(margin, margin + side)
    return x, tuple(inside)


class ConsistencyModel(nn.Module):
    """f(x; σ) = c_skip x + c_out UNet(c_in x; σ), with f(x; σ_min) = x (Song et al., equation 5).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    c_skip is the exact flow of a Gaussian, so the network learns only what is not Gaussian.
    """

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.patch, self.sigma_min = cfg.patch, cfg.sigma_min
        size = len(norms["data"].mean) * cfg.patch**cfg.ndim
        self.unet = UNet(cfg, size, size)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        self.components = nn.Parameter(torch.eye(size), requires_grad=False)
        self.sigma_data = nn.Parameter(torch.ones(size), requires_grad=False)

    def fit_components(self, examples: "Examples") -> None:
        picks = np.linspace(0, len(examples) - 1, min(len(examples), 128), dtype=int)
        # A slight ramp, and then a rule for the signs, make the components unique.
        ramp = torch.arange(1.0, len(self.sigma_data) + 1).double().sqrt()
        moments = torch.diag(1e-6 * ramp)
        for pick in picks:
            x = examples.batch(None, [pick]).x.nan_to_num().double()
            z = to_patches(extend(x, self.patch, examples.wraps)[0], self.patch).flatten(0, -2)
            moments += z.T @ z / (len(z) * len(picks))
        variances, components = torch.linalg.eigh(moments)
        self.components.copy_(components * (ramp @ components).sign())
        self.sigma_data.copy_(variances.sqrt().clamp(min=0.01))

    def forward(
        self, x: Tensor, sigma: Tensor, wraps: tuple[bool, ...], tile: int | None = None
    ) -> Tensor:
        """Fields (B, C, *grid) at noise levels (B,), to clean fields."""
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip = c_in / (torch.full_like(s, self.sigma_min) ** 2 + self.sigma_data**2).rsqrt()
        c_out = (s - self.sigma_min) * self.sigma_data * c_in

        h, inside = extend(x, self.patch * self.unet.stride, wraps)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = to_patches(h, self.patch) @ self.components
        h = c_in * z
        if tile:
            h = self.unet.tiled(h, sigma, wraps, math.ceil(tile / self.patch))
        else:
            h = self.unet(h, sigma, wraps)
        with torch.autocast(x.device.type, enabled=False):
            change = ((c_skip - 1) * z + c_out * h) @ self.components.T
        return x + from_patches(change, self.patch)[inside]


# Batches and the loss


class Batch(NamedTuple):
    x: Tensor  # (B, C, *grid), normalized, NaN where missing
    sigmas: Tensor  # (B, 2): adjacent noise levels, the teacher's and then the student's
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: tuple[bool, ...]


def noise_seed(cfg: Settings, stream: int, index: int) -> int:
    return int(np.random.default_rng([cfg.seed, stream, index]).integers(2**63))


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def intervals(cfg: Settings, step: int) -> int:
    """N(k): the noise grid grows geometrically, from low variance towards low bias."""
    first, last = cfg.levels
    return round(first * (last / first) ** (step / cfg.steps))


def teacher_decay(cfg: Settings, step: int) -> float:
    """μ(k) = μ₀^(N(0) / N(k)) (Song et al., appendix C)."""
    return cfg.teacher_decay ** (cfg.levels[0] / intervals(cfg, step))


def adjacent_levels(cfg: Settings, step: int, quantile: float) -> Array:
    """The interval of the Karras grid (arXiv 2206.00364, equation 5) around a log-normal σ."""
    grid = np.linspace(cfg.sigma_min ** (1 / 7), cfg.sigma_max ** (1 / 7), intervals(cfg, step) + 1)
    normal = statistics.NormalDist(math.log(cfg.sigma_median), cfg.sigma_spread)
    low, high = normal.cdf(math.log(cfg.sigma_min)), normal.cdf(math.log(cfg.sigma_max))
    sigma = math.exp(normal.inv_cdf((1 - quantile) * low + quantile * high))
    index = np.searchsorted(grid[1:-1] ** 7, sigma)
    return grid[index : index + 2] ** 7


class Examples:
    """The training or validation set: normalized fields."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        self.cfg, self.fields, self.norms = cfg, fields, norms
        data = fields["data"]
        self.size = [min(side, cfg.crop or side) for side in data.grid]
        # A crop of a periodic axis is not periodic.
        whole = [size == side for size, side in zip(self.size, data.grid, strict=True)]
        self.wraps = tuple(wrap and full for wrap, full in zip(cfg.wraps, whole, strict=True))
        self.order = functools.lru_cache(maxsize=2)(self._order)

    def __len__(self) -> int:
        return len(self.fields["data"])

    def _order(self, epoch: int) -> Array:
        return np.random.default_rng([self.cfg.seed, ORDER, epoch]).permutation(len(self))

    def read(self, index: int, rng: np.random.Generator, augment: bool) -> Array:
        """A field under a random crop and symmetry."""
        cfg, data = self.cfg, self.fields["data"]
        cells, axes = [], np.arange(cfg.ndim)
        for side, size, wrap in zip(data.grid, self.size, cfg.wraps, strict=True):
            corner = rng.integers(side if wrap and (augment or size < side) else side - size + 1)
            along = (corner + np.arange(size)) % side
            cells.append(along[::-1] if augment and rng.random() < 0.5 else along)
        if augment:
            kinds = list(zip(self.size, cfg.wraps, strict=True))
            for kind in sorted(set(kinds)):
                alike = [axis for axis in range(cfg.ndim) if kinds[axis] == kind]
                axes[alike] = rng.permutation(alike)
        region = cells if augment or cfg.crop else None
        return self.norms["data"].encode(data.read(index, region)).transpose(0, *axes + 1)

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        cfg, examples, sigmas, seeds = self.cfg, [], [], []
        for position in positions:
            if step is None:
                rng = np.random.default_rng([cfg.seed, VALID, position])
                index, strata = position, len(self)
            else:
                rng = np.random.default_rng([cfg.seed, TRAIN, step, position])
                epoch, place = divmod(step * cfg.batch_size + position, len(self))
                index, strata = self.order(epoch)[place], cfg.batch_size
            examples.append(self.read(index, rng, augment=cfg.augment and step is not None))
            # Stratified: every batch spans the noise levels, which steadies the gradient.
            sigmas.append(adjacent_levels(cfg, step or 0, (position + rng.random()) / strata))
            seeds.append(int(rng.integers(2**63)))
        arrays = [np.stack(examples), np.array(sigmas, np.float32)]
        x, levels = (t.pin_memory() if pin else t for t in map(torch.from_numpy, arrays))
        return Batch(x, levels, seeds, self.wraps)


def consistency_loss(
    student: Callable[..., Tensor],
    teacher: Callable[..., Tensor],
    batch: Batch,
    device: torch.device,
) -> Tensor:
    """|f(x₀ + σₙ₊₁ ε) - f⁻(x₀ + σₙ ε)| (Song et al., equation 10), over each sample's known cells.

    The weight 1 / (σₙ₊₁ - σₙ) (Song & Dhariwal, arXiv 2310.14189) favours the low levels, on which
    all the higher ones build.
    """
    x0, sigmas = batch.x.to(device, non_blocking=True), batch.sigmas.to(device, non_blocking=True)
    known, x0 = ~x0.isnan(), x0.nan_to_num()
    noise = noise_like(x0, generators(batch.seeds, device))
    (low, high), per_sample = sigmas.T, (-1, *[1] * (x0.ndim - 1))
    with torch.no_grad():
        target = teacher(x0 + low.view(per_sample) * noise, low, batch.wraps)
    error = student(x0 + high.view(per_sample) * noise, high, batch.wraps) - target
    distance = (error.abs() * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)
    return distance / (high - low)


# Downscaling


def divide(a: Array, b: Array) -> Array:
    """0 where `b` is 0."""
    return a / np.where(b == 0, np.inf, b)


def block_means(cfg: Settings, x: Array, area: Array) -> Array:
    """Fine fields (B, C, *grid) to coarse ones, weighted by `area`."""
    sums = np.stack([x * area, area])
    for axis in range(3, sums.ndim):
        sums = np.add.reduceat(sums, range(0, sums.shape[axis], cfg.factor), axis)
    return divide(sums[0], sums[1])


def repeat(cfg: Settings, y: Array) -> Array:
    """Coarse fields to fine ones that are flat within each block."""
    for axis in range(2, y.ndim):
        y = y.repeat(cfg.factor, axis)
    return y


def interpolate(cfg: Settings, y: Array) -> Array:
    """Coarse fields to fine ones that are linear between the centres of the blocks."""
    for axis, wrap in enumerate(cfg.wraps, start=2):
        place = (np.arange(y.shape[axis] * cfg.factor) + 0.5) / cfg.factor - 0.5
        below = np.floor(place).astype(int)
        a, b = (y.take(below + i, axis, mode="wrap" if wrap else "clip") for i in (0, 1))
        y = a + (b - a) * (place - below).reshape(-1, *[1] * (y.ndim - axis - 1))
    return y


def power_spectrum(fields: Iterable[Array], wraps: tuple[bool, ...]) -> Array:
    """(2, shells): k in cycles per cell, and the mean power there. White noise has power σ²."""
    power, count = np.zeros(()), 0
    for x in fields:
        axes, grid, known = tuple(range(1, x.ndim)), x.shape[1:], ~np.isnan(x)
        sides = zip(grid, wraps, strict=True)
        tapers = [np.ones(n) if wrap else np.hanning(n + 2)[1:-1] for n, wrap in sides]
        window = functools.reduce(np.multiply.outer, tapers) * known
        mean = divide(np.nansum(x, axes, keepdims=True), known.sum(axes, keepdims=True))
        modes = np.fft.fftn(np.nan_to_num(x - mean) * window, axes=axes)
        power, count = power + (np.abs(modes) ** 2).sum(0), count + (window**2).sum()
    k = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0).ravel()
    shell = np.ceil(k * min(grid) - 0.5).astype(int)
    sums = [np.bincount(shell, each) for each in (k, power.ravel() / max(count, 1))]
    return (np.stack(sums) / np.bincount(shell))[:, 1 : 1 + max(min(grid) // 2, 1)]


def spread_out(count: int) -> Array:
    """The rows that a spectrum is taken from."""
    return np.linspace(0, count - 1, min(count, 256), dtype=int)


def level_for(cfg: Settings, spectrum: Array, k: float) -> float:
    """The σ whose white noise drowns the training fields from k on."""
    sigma = np.sqrt(DROWNING * np.interp(k, *spectrum))
    return float(np.clip(sigma, cfg.sigma_min, cfg.sigma_max))


def parting_point(cfg: Settings, spectrum: Array, given: Array) -> float:
    """The k beyond which the input has under half the training power, or else its Nyquist limit.

    The ratio is relative to that at the largest scales, so a calm or stormy input is no different.
    """
    k, nyquist = given[0], 0.5 / cfg.factor
    ratio = divide(given[1], np.interp(k, *spectrum))
    large = np.median(ratio[k <= max(nyquist / 3, k[0])])
    last = np.flatnonzero(ratio >= large / 2)[-1]
    return float(min(k[last : last + 2].mean(), nyquist))


class Downscaler:
    """Draws fine fields for the coarse fields `y`, (B, C, *grid / factor), in physical units."""

    def __init__(self, cfg: Settings, norm: Normalization, y: Array, area: Array) -> None:
        """`area` is each fine cell's weight in its block, and 0 where the cell is missing."""
        self.cfg, self.norm, self.area = cfg, norm, area * repeat(cfg, ~np.isnan(y))
        self.known = self.area > 0
        present = block_means(cfg, self.known, self.area)
        y = np.where(present, y, 0)
        self.y = np.where(norm.log, y.clip(0), y)
        smooth = self.conserve(divide(interpolate(cfg, self.y), interpolate(cfg, present)))
        smooth = norm.encode(np.where(self.known, smooth, np.nan))
        # The mean of a block's logs falls short of the log of its mean, the more so the rougher it
        # is: for radar rain about 4 times as far as for this smooth field. Without the rest of that
        # gap, the model would spread the rain too thin. With no log there is no gap.
        mean = block_means(cfg, np.nan_to_num(smooth), self.area)
        gap = np.where(present, mean - norm.encode(np.where(present, self.y, np.nan)), 0)
        self.start = (smooth + 3 * interpolate(cfg, gap)).astype(np.float32)

    def conserve(self, x: Array) -> Array:
        """Give `x` the block means `y`: by scaling a log variable, and by shifting any other.

        Smooth corrections come first, so that the last and exact one leaves no visible edges.
        """
        cfg, log = self.cfg, self.norm.log
        for refine in (interpolate, interpolate, repeat):
            means = block_means(cfg, x, self.area)
            even = self.y * (log & (means == 0))  # a block with no rain at all cannot be scaled up
            x = x + repeat(cfg, even)
            wanted, actual = refine(cfg, self.y), refine(cfg, means + even)
            x = np.where(log, x * divide(wanted, actual), x + wanted - actual)
        return x

    def sample(self, job: "Job", model: nn.Module, sigma: float, seeds: Sequence[int]) -> Array:
        x = one_pass(self.cfg, job, model, np.nan_to_num(self.start), sigma, seeds)
        x = self.norm.decode(x)
        x = np.where(self.norm.log, x.clip(0), x)
        return np.where(self.known, self.conserve(x) if self.cfg.conserve else x, np.nan)


@torch.no_grad()
def one_pass(
    cfg: Settings, job: "Job", model: nn.Module, x: Array, sigma: float, seeds: Sequence[int]
) -> Array:
    clean = torch.from_numpy(x).to(job.device)
    noisy = clean + sigma * noise_like(clean, generators(seeds, job.device))
    with job.autocast():
        return model(noisy, clean.new_full((len(x),), sigma), cfg.wraps, cfg.tile).cpu().numpy()


# Training


@dataclasses.dataclass(frozen=True)
class Job:
    """This process's place in the launch."""

    rank: int
    ranks: int
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def share(self, count: int, most: int) -> list[range]:
        """This rank's part of `range(count)`, in pieces of at most `most`."""
        mine = range(self.rank, count, self.ranks)
        return [mine[start : start + most] for start in range(0, len(mine), most)]


def join_job(cfg: Settings, training: bool) -> Job:
    """Choose the device and the precision, and join torchrun's process group or make one of one."""
    # Denormal gradients can slow a CPU tenfold. This is first, as only new threads inherit it.
    torch.set_flush_denormal(True)
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cfg.device == "cuda" or (cfg.device == "auto" and gpus):
        few = f"device: this node has {gpus} GPUs for {local_ranks} ranks"
        require(gpus >= local_ranks, f"{few}; lower --nproc_per_node or set device=cpu")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, native_bf16 = torch.device("cpu"), torch.cpu._is_avx512_bf16_supported()
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    dtype = dtypes.get(cfg.precision, torch.bfloat16 if native_bf16 else torch.float32)

    backend = "nccl" if training and device.type == "cuda" else "gloo"
    # In `predict`, a rank with little to do waits for as long as the others sample.
    timeout = datetime.timedelta(minutes=30) if training else datetime.timedelta(days=7)
    if dist.is_torchelastic_launched():
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        # The store outlives a restart, with dead ranks' addresses: each start gets its own keys.
        store = dist.PrefixStore(f"start {(store.add('arrivals', 1) - 1) // ranks}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return Job(dist.get_rank(), dist.get_world_size(), device, dtype)


def load_data(cfg: Settings, saved: dict[str, Any]) -> tuple[Examples, Examples | None]:
    """Open, check and describe the data. A resumed run keeps its normalization."""
    require(cfg.train_data, "train_data is not set; give train_data=FILE or --experiment NAME")
    train, valid = {"data": Fields("train_data", cfg.train_data or "", cfg.ndim)}, {}
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    if cfg.valid_data is not None:
        valid = {"data": Fields("valid_data", cfg.valid_data, cfg.ndim, train["data"].channels)}
        small = f"valid_data's grid {valid['data'].grid} is smaller than one block; lower factor"
        require(min(valid["data"].grid) >= cfg.factor, small)

    if saved:
        before = {key: saved["config"][key] for key in MODEL_KEYS} | saved["shapes"]
        now = {key: getattr(cfg, key) for key in MODEL_KEYS} | shapes(train)
        for key in before | now:
            changed = f"{key} is {now.get(key)}, but was {before.get(key)} in {cfg.run_dir}"
            require(now.get(key) == before.get(key), f"{changed}; restore it or use a new run_dir")

    norms, transforms = {}, {"data": cfg.transform}
    for role, fields in train.items():
        if saved:
            norms[role] = Normalization.from_state_dict(saved["normalization"][role])
        else:
            norms[role] = Normalization.fit(fields, transforms[role], cfg.log_epsilon)
        norms[role].report(fields)
        empty = np.flatnonzero(norms[role].missing == 1).tolist()
        require(not empty, f"{fields.name}: channels {empty} are all NaN; leave them out")
    for role, fields in valid.items():
        Normalization.fit(fields, transforms[role], cfg.log_epsilon).report(fields)
    return Examples(cfg, train, norms), Examples(cfg, valid, norms) if valid else None


def shapes(fields: dict[str, Fields]) -> dict[str, tuple[int, ...]]:
    return {f"the shape of {each.name}": each.shape for each in fields.values()}


def prefetch(cfg: Settings, job: Job, examples: Examples, start: int) -> Iterator[list[Batch]]:
    """This rank's micro-batches for each step from `start`, read ahead in threads."""
    pieces = job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size)

    def read(step: int) -> list[Batch]:
        if job.device.type == "cuda":
            torch.cuda.set_device(job.device)  # or pinning would open a context on the first GPU
        return [examples.batch(step, piece, pin=job.device.type == "cuda") for piece in pieces]

    with ThreadPoolExecutor(cfg.workers) as pool:
        ahead: collections.deque[Future[list[Batch]]] = collections.deque()
        for step in itertools.count(start):
            ahead.append(pool.submit(read, step))
            if len(ahead) > cfg.workers:
                yield ahead.popleft().result()


def average_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups the gradients after its first step, which changes the order of a ring's sums.

    With this hook it does not, so a resumed run keeps even its last bits.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: functools.reduce(torch.add, parts) / len(parts))


def learning_rate(cfg: Settings, step: int) -> float:
    """Linear warm-up times linear decay, for the steps from 0."""
    return cfg.lr * min(1, (step + 1) / (cfg.warmup + 1)) * (1 - step / cfg.steps)


def validate(cfg: Settings, job: Job, model: nn.Module, examples: Examples, sigma: float) -> float:
    """The fair CRPS, in normalized units, of two members drawn from each field's block means.

    The consistency loss would be no guide: a constant f makes it vanish, and the grid rescales it.
    """
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    data, norm = examples.fields["data"], examples.norms["data"]
    whole_blocks = [np.arange(side - side % cfg.factor) for side in data.grid]
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        truth = np.stack([data.read(row, whole_blocks) for row in piece])
        known = ~np.isnan(truth)
        downscaler = Downscaler(cfg, norm, block_means(cfg, np.nan_to_num(truth), known), known)
        seeds = [[noise_seed(cfg, VALID, 2 * row + member) for row in piece] for member in (0, 1)]
        a, b = (norm.encode(downscaler.sample(job, model, sigma, each)) for each in seeds)
        truth = norm.encode(truth)
        crps = (abs(a - truth) + abs(b - truth) - abs(a - b)).reshape(len(piece), -1) / 2
        total += divide(np.nansum(crps, axis=1), (~np.isnan(crps)).sum(axis=1)).sum()
    dist.all_reduce(total)
    return total.item() / len(examples)


@dataclasses.dataclass
class Progress:
    """The loop's own state, saved so that a resumed run logs what an unbroken one does."""

    step: int = 0
    best: float = math.inf  # the lowest valid_loss
    bad_steps: int = 0  # skipped in a row
    losses: list[float] = dataclasses.field(default_factory=list)  # since the last log line


def train(cfg: Settings, job: Job) -> None:
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    few = f"batch_size={cfg.batch_size} leaves some of the {job.ranks} ranks idle"
    require(cfg.batch_size >= job.ranks, f"{few}; raise it or launch fewer")
    latest = Path(cfg.run_dir, "checkpoint.pt")
    saved = common.load_checkpoint(latest, SCRIPT) if latest.exists() else {}
    examples, held_out = load_data(cfg, saved)
    progress = Progress(**{key: saved[key] for key in vars(Progress()) if saved})
    if progress.step >= cfg.steps:
        say(f"{cfg.run_dir} is finished, at step {progress.step}; raise steps to train on")
        return

    torch.manual_seed(cfg.seed)
    model = ConsistencyModel(cfg, examples.norms).to(job.device)
    if not saved:
        model.fit_components(examples)
    data, encode = examples.fields["data"], examples.norms["data"].encode
    fine = (encode(data.read(row)) for row in spread_out(len(data)))
    spectrum = saved["spectrum"].numpy() if saved else power_spectrum(fine, cfg.wraps)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if job.device.type == "cpu" and job.ranks > 2:
        ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward = torch.compile(ddp) if compiled else ddp
    optimizer = torch.optim.AdamW(
        model.parameters(), cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    teacher = copy.deepcopy(model).requires_grad_(False)
    teach = torch.compile(teacher) if compiled else teacher
    names = [name for name, _ in model.named_parameters()]
    if saved:
        model.load_state_dict(saved["model"])
        teacher.load_state_dict(saved["teacher"])
        # Only the moments are restored, so the optimizer's settings stay the user's to change.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
        scaler.load_state_dict(saved["scaler"] or scaler.state_dict())
        ema.shadow_params = [saved["ema"][name].to(job.device) for name in names]
        ema.num_updates = saved["ema_updates"]
    del saved

    config = {"script": SCRIPT} | dataclasses.asdict(cfg)
    folder = common.RunFolder(config, progress.step) if job.rank == 0 else None

    def save(name: str) -> None:
        if folder:
            state = {
                "config": config,
                "shapes": shapes(examples.fields),
                "normalization": {role: n.state_dict() for role, n in examples.norms.items()},
                "spectrum": torch.from_numpy(spectrum),
                "model": model.state_dict(),
                "teacher": teacher.state_dict(),
                "ema": dict(zip(names, ema.shadow_params, strict=True)),
                "ema_updates": ema.num_updates,
                "optimizer": optimizer.state_dict()["state"],
                "scaler": scaler.state_dict(),
            }
            folder.save(name, dataclasses.asdict(progress) | state)

    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(number))

    weights = sum(parameter.numel() for parameter in model.parameters())
    say(f"{weights:,} weights, {job.ranks} ranks on {job.device.type}, {job.dtype}")
    say(f"{'resuming' if progress.step else 'starting'} at step {progress.step} of {cfg.steps}")
    bar = common.progress_bar("training", cfg.steps, progress.step)
    clock, clock_step = time.monotonic(), progress.step

    for batches in prefetch(cfg, job, examples, progress.step):
        lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg, progress.step)
        loss = torch.zeros((), device=job.device)
        for batch in batches:
            sharing = batch is batches[-1] and job.ranks > 1
            with contextlib.nullcontext() if sharing else ddp.no_sync():
                with job.autocast():
                    losses = consistency_loss(forward, teach, batch, job.device)
                part = losses.sum() / cfg.batch_size
                scaler.scale(part * job.ranks).backward()  # DDP divides by the number of ranks
            loss += part.detach()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)

        # The step's one wait on the device: every rank learns the same three things.
        stopping = torch.full_like(loss, bool(signals) or time.monotonic() > deadline)
        shared = torch.stack([loss, norm, stopping])
        if job.ranks > 1:
            dist.all_reduce(shared)
        batch_loss, norms, stop = shared.tolist()

        step = progress.step = progress.step + 1
        if math.isfinite(batch_loss + norms):
            scaler.step(optimizer)
            ema.update()
            follow = torch.optim.swa_utils.get_ema_multi_avg_fn(teacher_decay(cfg, step - 1))
            follow(list(teacher.parameters()), list(model.parameters()), None)
            progress.losses.append(batch_loss)
            progress.bad_steps = 0
        else:
            progress.bad_steps += 1
            say(f"step {step}: skipped, as the gradient is not finite")
            if progress.bad_steps >= MAX_BAD_STEPS:
                break
        scaler.update()
        optimizer.zero_grad()
        bar.update()

        last, line = step == cfg.steps, {}
        if step % cfg.log_every == 0 or last:
            rate = (step - clock_step) * cfg.batch_size / (time.monotonic() - clock)
            line = {"loss": statistics.fmean(progress.losses)} if progress.losses else {}
            line |= {"lr": lr, "samples_per_second": rate}
            progress.losses, clock, clock_step = [], time.monotonic(), step
        if held_out and (step % cfg.valid_every == 0 or last):
            with ema.average_parameters():
                sigma = level_for(cfg, spectrum, 0.5 / cfg.factor)
                line["valid_loss"] = validate(cfg, job, model, held_out, sigma)
        if folder and line:
            folder.log(step, line)
            bar.write(f"step {step}  " + "  ".join(f"{k} {v:.4g}" for k, v in line.items()))
            sys.stdout.flush()
        if line.get("valid_loss", math.inf) < progress.best:
            progress.best = line["valid_loss"]
            save("best.pt")
        if cfg.snapshot_every and step % cfg.snapshot_every == 0:
            save(f"snapshot_{step:07d}.pt")
        # While steps fail, the weights may be the cause: keep the checkpoint from before.
        if last or stop or (step % cfg.checkpoint_every == 0 and not progress.bad_steps):
            save("checkpoint.pt")
        if folder and stop and not last:
            folder.mark_stopped(signals)
        if last or stop:
            break

    bar.close()
    if folder:
        folder.close()
    dist.barrier()  # torchrun ends all ranks when one fails, so none leaves before the save
    failed = f"{MAX_BAD_STEPS} non-finite gradients in a row, up to step {progress.step}"
    advice = "the last checkpoint is intact: lower lr, or try precision=fp32"
    require(progress.bad_steps < MAX_BAD_STEPS, f"{failed}; {advice}")
    if progress.step == cfg.steps:
        say(f"finished at step {progress.step}: {latest}")
    else:
        say(f"stopped at step {progress.step}; the same command resumes")


# Prediction


def row_areas(cfg: Settings, rows: int) -> Array:
    """The cosine of the latitude of each of the output's rows, shaped to weight its cells."""
    if cfg.latitudes is None:
        return np.ones(1)
    if isinstance(cfg.latitudes, str):
        degrees = common.open_array(cfg.latitudes).astype(np.float64)
    else:
        degrees = np.array(cfg.latitudes)
    coarse = rows // cfg.factor
    fits = degrees.shape in ((coarse,), (rows,)) and (abs(degrees) <= 90).all()
    require(fits, f"latitudes must be {coarse} or {rows} values from -90 to 90, one for each row")
    if len(degrees) < rows:
        places = (np.arange(rows) + 0.5) / cfg.factor - 0.5
        extended = np.pad(degrees, 1, "reflect", reflect_type="odd")
        degrees = np.interp(places, np.arange(-1, coarse + 1), extended)
    return np.cos(np.radians(degrees)).clip(1e-9)[:, None]


def choose_level(cfg: Settings, spectrum: Array, smooth: Iterable[Array]) -> float:
    """The noise level: as given, or for `keep_scale`, or from the interpolated input's spectrum."""
    if cfg.noise_level != "auto":
        sigma = cfg.noise_level
        trained = f"the model's range, {cfg.sigma_min} to {cfg.sigma_max}"
        require(cfg.sigma_min <= sigma <= cfg.sigma_max, f"noise_level must be in {trained}")
        ks, power = spectrum[:, ::-1]
        k = np.interp(sigma**2 / DROWNING, np.maximum.accumulate(power), ks)
    else:
        if cfg.keep_scale:
            k = np.clip(1 / cfg.keep_scale, spectrum[0, 0], spectrum[0, -1])
        else:
            k = parting_point(cfg, spectrum, power_spectrum(smooth, cfg.wraps))
        sigma = level_for(cfg, spectrum, k)
    say(f"noise level {sigma:.3g} keeps wavelengths above {1 / k:.1f} fine cells")
    return sigma


def predict(cfg: Settings, job: Job) -> None:
    path = Path(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"))
    saved = common.load_checkpoint(path, SCRIPT)
    cfg = dataclasses.replace(cfg, **{key: saved["config"][key] for key in MODEL_KEYS})
    norms = {role: Normalization.from_state_dict(n) for role, n in saved["normalization"].items()}
    model = ConsistencyModel(cfg, norms).to(job.device).requires_grad_(False)
    model.load_state_dict(saved["ema"])
    norm = norms["data"]

    fields, count, (channels, *grid) = None, cfg.length, norm.never_seen.shape
    if cfg.input is not None:
        fields = Fields("input", cfg.input, cfg.ndim, channels)
        Normalization.fit(fields, cfg.transform, cfg.log_epsilon).report(fields)
        count, grid = len(fields), [side * cfg.factor for side in fields.grid]
        require(min(grid) > 1, f"the output would have the grid {tuple(grid)}; raise factor")
    absent = norm.never_seen
    if absent.shape != (channels, *grid):
        other = f"input and factor give a grid of {tuple(grid)}, not the trained {absent.shape[1:]}"
        if absent.any():
            say(f"{other}: the training data's mask is not applied")
        absent = np.zeros((channels, *grid), bool)
    area = ~absent * (row_areas(cfg, grid[-2]) if fields else 1)

    def downscaler(rows: Iterable[int]) -> Downscaler:
        assert fields
        return Downscaler(cfg, norm, np.stack([fields.read(row) for row in rows]), area)

    smooth = (downscaler([row]).start[0] for row in spread_out(count))
    sigma = choose_level(cfg, saved["spectrum"].numpy(), smooth) if fields else cfg.sigma_max

    members = cfg.members or 1
    shape = (*([members] if cfg.members else []), count, channels, *grid)
    output = common.Output(Path(cfg.output or Path(cfg.run_dir, "prediction.npy")), shape, fields)
    if job.rank == 0:
        output.create()
    dist.barrier()

    pieces = job.share(count, cfg.micro_batch or cfg.batch_size)
    for piece in common.progress_bar("sampling", pieces):
        given = downscaler(piece) if fields else None
        for member in range(members):
            indices = [member * count + row for row in piece]
            seeds = [noise_seed(cfg, PREDICT, index) for index in indices]
            if given:
                x = given.sample(job, model, sigma, seeds)
            else:
                blank = np.zeros((len(piece), channels, *grid), np.float32)
                x = norm.decode(one_pass(cfg, job, model, blank, sigma, seeds))
                x[:, absent] = np.nan
            finite = np.isfinite(x) == (given.known if given else ~absent)
            require(finite.all(), "sampling diverged; try precision=fp32 or an earlier checkpoint")
            for index, block in zip(indices, x, strict=True):
                output.write(index, block)

    dist.barrier()
    if job.rank == 0:
        output.finish()


def main() -> None:
    with common.exit_on_bad_input():
        command, cfg = common.parse_command_line(Settings, SCRIPT, __doc__)
        job = join_job(cfg, training=command == "train")
        (train if command == "train" else predict)(cfg, job)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
