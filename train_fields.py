"""Map cheap fields to expensive ones, or coarse ones to fine, on boxes of any size.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_fields.py
    python train_fields.py predict input=data/demo/cosmo/valid_zeldovich.npy tile=64
    python train_fields.py --experiment fields_superres

A V-Net learns the target from the input, on crops that carry just the margin it needs (Jamieson et
al., arXiv 2206.04594). For super-resolution it sees the interpolated input and white noise, and a
discriminator asks for realistic detail (Li et al., arXiv 2010.06608).
"""

import collections
import contextlib
import dataclasses
import datetime
import functools
import glob
import inspect
import itertools
import math
import operator
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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

Criterion = Literal["MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"]
AdversarialCriterion = Literal["BCEWithLogitsLoss", "MSELoss", "L1Loss", "HuberLoss"]
Optimizer = Literal["AdamW", "Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "SGD"]
Vectors = tuple[tuple[Natural, ...], ...]


@dataclasses.dataclass
class Settings:
    # Data
    train_data: Source | None = None  # the fields to predict: a path, glob, object or list
    train_input: Source | None = None  # the fields to predict them from, paired in order
    valid_data: Source | None = None  # held-out targets, which pick best.pt
    valid_input: Source | None = None  # their inputs
    factor: Count = 1  # cells of the target along each side of a cell of the input
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the target's random crops; null takes whole fields
    crops_per_file: Count = 1  # crops in a row from one sample, for data beyond the page cache
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    vectors: Vectors = ()  # the target's vectors, as their channels in axis order: [[0,1,2]]
    input_vectors: Vectors | None = None  # the input's; null is the same as vectors
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    input_transform: Transform | tuple[Transform, ...] = "none"  # the same for the input
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: tuple[Count, ...] = (32, 64)  # channels at each level of the V-Net
    blocks: Count = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Count = 1  # side of the patches that the V-Net takes as cells; 2 is 2^ndim times faster
    residual: bool | Literal["auto"] = "auto"  # add input to output; auto: where it is a good guess
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Losses
    criterion: Criterion = "MSELoss"  # or L1Loss, SmoothL1Loss, HuberLoss
    adversarial: bool = False  # add a patch discriminator
    adv_widths: tuple[Count, ...] = (32, 64)  # channels of its layers, which each halve the grid
    adv_conditional: bool = True  # it also sees the interpolated input
    adv_criterion: AdversarialCriterion = "BCEWithLogitsLoss"  # or MSELoss, L1Loss, HuberLoss
    adv_weight: NonNegative = 1.0  # of the adversarial term, beside the content loss
    adv_balance: bool = True  # first scale that term's gradient to the size of the content loss's
    adv_lr: Positive | None = None  # the discriminator's peak learning rate; null is lr
    adv_weight_decay: NonNegative | None = None  # its weight decay; null is weight_decay
    adv_start: Natural = 0  # steps of the content loss alone, before the discriminator joins

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    optimizer: Optimizer = "AdamW"  # or Adam, NAdam, RAdam, Adamax, RMSprop, SGD
    lr: Positive = 2e-3  # peak learning rate
    schedule: Literal["linear", "plateau"] = "linear"  # a linear fall to 0, or cuts on a plateau
    plateau_patience: Natural = 2  # validations in a row that may miss the best before a cut
    plateau_factor: Decay = 0.3  # each cut multiplies the learning rate by this
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = 100  # steps over which the learning rate rises
    weight_decay: NonNegative = 0.0  # as the optimizer defines it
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
    input: Source | None = None  # the fields to predict from
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    tile: Count | None = 64  # side of the output's tiles; null is whole fields

    def __post_init__(self) -> None:
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each level, as in [32,64]")
        for key in ("train_data", "train_input", "valid_data", "valid_input", "input"):
            source = getattr(self, key)  # map2map joins its patterns with commas
            if isinstance(source, str) and "," in source and not os.path.exists(source):
                setattr(self, key, source if glob.glob(source) else tuple(source.split(",")))

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = "train_fields.py"  # a renamed copy still opens this script's experiments and runs
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "input_transform", "log_epsilon"),
    *("vectors", "input_vectors", "factor", "widths", "blocks", "patch", "residual"),
)
CRITIC_KEYS = ("adversarial", "adv_widths", "adv_conditional")
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
FAIRNESS = 0.95  # under 1, so that noise with no use dies out (Lang et al., arXiv 2412.15832)
ORDER, TRAIN, VALID, PREDICT = range(4)  # independent streams of random numbers


# The networks. The V-Net pads nothing but a whole periodic axis, and normalizes each cell by
# itself. So no cell that it puts out can tell a crop or a tile from the whole box.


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


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **options: int) -> Tensor:
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 4
    conv = F.conv2d if x.ndim == 4 else F.conv3d
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        return conv(x.float() if unsafe else x, weight, bias, **options)


def centre(x: Tensor, grid: Sequence[int]) -> Tensor:
    """The middle of (B, C, *sides), with the sides `grid`."""
    for axis, side in enumerate(grid, start=2):
        x = x.narrow(axis, (x.shape[axis] - side) // 2, side) if side < x.shape[axis] else x
    return x


class Level(nn.Module):
    """Gated residual blocks. Each loses a cell at both ends of the axes that do not wrap."""

    def __init__(self, cfg: Settings, width: int) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.gather = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.gate = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.value = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.project = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(cfg.blocks))
        for parameter in self.project.parameters():
            nn.init.zeros_(parameter)
        again = functools.partial(recompute, use_reentrant=False)
        self.run: Any = again if cfg.activation_checkpointing else operator.call

    def block(self, index: int, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        h = WrapAround.apply(x, wraps) if any(wraps) else x
        h = convolve(h, *self.gather[index].parameters())
        z = F.layer_norm(h.movedim(1, -1), [h.shape[1]])  # or products of products blow up
        z = F.silu(self.gate[index](z)) * self.value[index](z)
        return centre(x, h.shape[2:]) + self.project[index](z).movedim(-1, 1)

    def forward(self, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        for index in range(len(self.gather)):
            x = self.run(self.block, index, x, wraps)
        return x


class VNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), less `margin` at each end that does not wrap."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int) -> None:
        super().__init__()
        down = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        up = nn.ConvTranspose2d if cfg.ndim == 2 else nn.ConvTranspose3d
        pairs = list(itertools.pairwise(cfg.widths))
        self.stem, self.head = nn.Linear(inputs, cfg.widths[0]), nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        if cfg.factor == 1:  # noise must show from the start, or nothing asks for more of it
            nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        x, skips = self.stem(x).movedim(-1, 1), []  # the channels stay last in memory
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, wraps))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, wraps), wraps)
        for depth, up in reversed(list(enumerate(self.up))):
            x = up(x)
            x = self.decoder[depth](x + centre(skips[depth], x.shape[2:]), wraps)
        return self.head(x.movedim(1, -1))


def stride(cfg: Settings) -> int:
    """The network commutes with translations by this many cells of the target."""
    return cfg.patch * 2 ** (len(cfg.widths) - 1)


def margin(cfg: Settings) -> int:
    """The cells that the network needs beyond each end of its output, traced back through it."""
    cells = 0
    for _ in cfg.widths[1:]:  # the decoder, from the top down
        cells = math.ceil((cells + cfg.blocks) / 2)
    cells += 2 * cfg.blocks
    for _ in cfg.widths[1:]:  # the encoder, from the bottom up
        cells = 2 * cells + cfg.blocks
    return cells * cfg.patch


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


class Emulator(nn.Module):
    """guess + scale * VNet(input, noise). The guess is the input where it is the same quantity."""

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.patch, self.margin = cfg.patch, margin(cfg)
        self.inputs, outputs = len(norms["input"].mean), len(norms["data"].mean)
        cells, noises = cfg.patch**cfg.ndim, outputs if cfg.factor > 1 else 0
        size = (self.inputs + noises) * cells
        self.vnet = VNet(cfg, size, outputs * cells)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.vnet.to(memory_format=layout)  # type: ignore[call-overload]
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        shape = norms["data"].mean.shape
        self.gain = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.offset = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(shape), requires_grad=False)
        self.whitening = nn.Parameter(torch.eye(size), requires_grad=False)

    def fit_whitening(self, examples: "Examples") -> None:
        """A smooth field's gradients are slight beside its values: give both unit variance."""
        moments, picks = torch.zeros_like(self.whitening).double(), examples.spread_out()
        for pick in picks:
            z = to_patches(examples.batch(None, [pick]).x, self.patch).flatten(0, -2).double()
            moments += z.T @ z / (len(z) * len(picks))
        variances, components = torch.linalg.eigh(moments)
        self.whitening.copy_(components * variances.clamp(min=1e-4).rsqrt() @ components.T)

    def fit_guess(self, cfg: Settings, examples: "Examples") -> None:
        """Add input channel c to output channel c, in physical units, unless the mean is closer."""
        given, wanted = examples.norms["input"], examples.norms["data"]
        n, std = min(self.inputs, len(self.gain)), np.where(wanted.std > 0, wanted.std, np.inf)
        alike = given.log[:n] == wanted.log[:n]
        require(alike.all() or cfg.residual is not True, "residual=true needs equal transforms")
        self.gain[:n] = torch.from_numpy(alike * given.std[:n] / std[:n])
        self.offset[:n] = torch.from_numpy(alike * (given.mean[:n] - wanted.mean[:n]) / std[:n])

        squares, counts = torch.zeros(2, len(self.gain)), torch.zeros(len(self.gain))
        for pick in examples.spread_out():
            batch = examples.batch(None, [pick])
            errors = torch.cat([batch.y - self.guess(batch.x, batch.y.shape[2:]), batch.y])
            squares += errors.square().flatten(2).nansum(2)
            counts += (~batch.y[0].isnan()).flatten(1).sum(1)
        variances = squares / counts.clamp(min=1)
        for vector in map(list, cfg.vectors):
            variances[:, vector] = variances[:, vector].mean(1, keepdim=True)
        keep = (variances[0] < variances[1]) & (cfg.residual == "auto") | (cfg.residual is True)
        self.scale.view(-1).copy_(variances[0].where(keep, 1).sqrt().clamp(min=1e-3))
        self.gain.view(-1).mul_(keep)
        self.offset.view(-1).mul_(keep)
        say(f"the input is added to the channels {self.gain.view(-1).nonzero().view(-1).tolist()}")

    def guess(self, x: Tensor, grid: Sequence[int]) -> Tensor:
        channels = torch.arange(len(self.gain), device=x.device) % self.inputs
        return torch.addcmul(self.offset, self.gain, centre(x, grid).index_select(1, channels))

    def forward(self, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        """(B, inputs + noises, *grid) to (B, outputs, *grid less the margins), normalized."""
        sides = zip(x.shape[2:], wraps, strict=True)
        grid = [side if wrap else side - 2 * self.margin for side, wrap in sides]
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = to_patches(x, self.patch) @ self.whitening
        change = from_patches(self.vnet(z, wraps), self.patch)
        return torch.addcmul(self.guess(x, grid), self.scale, centre(change, grid).float())


class Discriminator(nn.Module):
    """A score for each patch, from layers of spectral norm 1 (Miyato et al., arXiv 1802.05957)."""

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        widths = [len(norms["data"].mean) + cfg.adv_conditional * len(norms["input"].mean)]
        widths += cfg.adv_widths
        layers = [*(conv(a, b, 4) for a, b in itertools.pairwise(widths)), nn.Linear(widths[-1], 1)]
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.layout, self.layers = layout, nn.ModuleList(layers)
        self.layers.to(memory_format=layout)  # type: ignore[call-overload]
        # Each layer's first left singular vector. torch's own spectral norm would iterate it at
        # every call, so the result would depend on micro_batch.
        vectors = [nn.Parameter(torch.randn(len(each.weight)), False) for each in layers]
        self.singular = nn.ParameterList(vectors)
        for _ in range(20):
            self.iterate()

    @torch.no_grad()
    def iterate(self) -> None:
        """One power iteration."""
        for layer, u in zip(self.layers, self.singular, strict=True):
            matrix = layer.get_parameter("weight").flatten(1)
            u.copy_(F.normalize(matrix @ (u @ matrix), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=self.layout)
        layer: Any
        for layer, u in zip(self.layers, self.singular, strict=True):
            with torch.autocast(x.device.type, enabled=False):
                weight = layer.weight / (u @ layer.weight.flatten(1)).norm()
            if layer is self.layers[-1]:
                break
            x = F.leaky_relu(convolve(x, weight, layer.bias, stride=2, padding=2), 0.2)
        return F.linear(x.movedim(1, -1), weight, layer.bias).float()


# Batches and the loss


class Batch(NamedTuple):
    x: Tensor  # (B, inputs + noises, *grid plus the margins), normalized, 0 where missing
    y: Tensor  # (B, outputs, *grid), normalized, NaN where it or the whole input is missing
    wraps: tuple[bool, ...]  # the axes that are periodic and whole, and so have no margin


def noise_seed(cfg: Settings, stream: int, index: int) -> int:
    return int(np.random.default_rng([cfg.seed, stream, index]).integers(2**63))


def white_noise(seed: int, channels: int, cells: Sequence[Array]) -> Array:
    """Uniform with variance 1, and a hash (SplitMix64) of the cell, so that all tiles agree."""
    z = np.array([seed], np.uint64)
    for along in (np.arange(channels), *cells):
        z = z[..., None] + along.astype(np.uint64) * 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z[0] >> 40).astype(np.float32) / 2**24 - 0.5) * math.sqrt(12)


def read_input(
    cfg: Settings,
    fields: Fields,
    norms: dict[str, Normalization],
    row: int,
    cells: Sequence[Array],
    seed: int,
) -> Array:
    """The network's input at some cells of the target's grid, NaN where it is missing.

    Cells beyond the box wrap around a periodic axis, and take the edge's value on any other.
    """

    def fold(along: Array, side: int, wrap: bool) -> Array:
        return along % side if wrap else along.clip(0, side - 1)

    axes = list(zip(cells, fields.grid, cfg.wraps, strict=True))
    if cfg.factor == 1:
        return norms["input"].encode(fields.read(row, [fold(*axis) for axis in axes]))

    # Linear interpolation, from each cell's own coarse cell towards the nearer neighbour.
    wanted, stencils = [], []
    for along, side, wrap in axes:
        own, offset = along // cfg.factor, (along % cfg.factor + 0.5) / cfg.factor - 0.5
        pair = fold(np.stack([own, own + np.where(offset < 0, -1, 1)]), side, wrap)
        coarse, places = np.unique(pair, return_inverse=True)
        wanted.append(coarse)
        stencils.append((places.reshape(2, -1), abs(offset).astype(np.float32)))
    x = norms["input"].encode(fields.read(row, wanted))
    for axis, (places, weight) in enumerate(stencils, start=1):
        a, b = x.take(places[0], axis), x.take(places[1], axis)
        x = a + np.where(np.isnan(b), 0, b - a) * weight.reshape(-1, *[1] * (cfg.ndim - axis))
    fine = [along % (side * cfg.factor) if wrap else along for along, side, wrap in axes]
    return np.concatenate([x, white_noise(seed, len(norms["data"].mean), fine)])


def turn(x: Array, vectors: Vectors, axes: Array, signs: Array) -> Array:
    """A symmetry of the cube: reverse the axes whose sign is -1, then put them in a new order."""
    channels, factors = np.arange(len(x)), np.ones(len(x), np.float32)
    for vector in map(np.array, vectors):
        channels[vector], factors[vector] = vector[axes], signs[axes]
    x = np.flip(x, tuple(np.flatnonzero(signs < 0) + 1)).transpose(0, *axes + 1)
    return x[channels] * factors.reshape(-1, *[1] * len(axes))


def vectors_of(cfg: Settings, role: str) -> Vectors:
    return cfg.vectors if role == "data" or cfg.input_vectors is None else cfg.input_vectors


def fit_normalization(cfg: Settings, role: str, fields: Fields) -> Normalization:
    """A vector's components get no shift and one scale, which commutes with every symmetry."""
    vectors, key = vectors_of(cfg, role), "vectors" if role == "data" else "input_vectors"
    used = [channel for vector in vectors for channel in vector]
    fits = all(len(vector) == cfg.ndim for vector in vectors) and len(set(used)) == len(used)
    problem = f"{key} must list {cfg.ndim} channels for each vector, and none twice"
    problem += f", from the {fields.channels} of {fields.name} (a lone file is a stack of samples,"
    require(fits and max(used, default=0) < fields.channels, f'{problem} unless "layout" is "CX")')
    transform = cfg.transform if role == "data" else cfg.input_transform
    norm = Normalization.fit(fields, transform, cfg.log_epsilon)
    require(not norm.log[used].any(), f"{key}: a component changes sign, so it can have no log")
    for vector in map(list, vectors):
        norm.std[vector] = np.sqrt(np.mean(norm.std[vector] ** 2 + norm.mean[vector] ** 2))
        norm.mean[vector] = 0
    return norm


class Examples:
    """The training or validation set: normalized pairs of fields."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        self.cfg, self.fields, self.norms = cfg, fields, norms
        data, unit = fields["data"], math.lcm(stride(cfg), cfg.factor)
        self.size = [math.ceil(min(side, cfg.crop or side) / unit) * unit for side in data.grid]
        # A crop of a periodic axis is not periodic.
        whole = [size == side for size, side in zip(self.size, data.grid, strict=True)]
        self.wraps = tuple(wrap and full for wrap, full in zip(cfg.wraps, whole, strict=True))
        self.order = functools.lru_cache(maxsize=2)(self._order)

    def __len__(self) -> int:
        return len(self.fields["data"])

    def spread_out(self) -> Array:
        """The few samples that the model's scales are fitted to."""
        return np.linspace(0, len(self) - 1, min(len(self), 32), dtype=int)

    def _order(self, epoch: int) -> Array:
        return np.random.default_rng([self.cfg.seed, ORDER, epoch]).permutation(len(self))

    def read(self, index: int, rng: np.random.Generator, augment: bool) -> list[Array]:
        """An input and its target under a random crop and symmetry."""
        cfg, data, given = self.cfg, self.fields["data"], self.fields["input"]
        inner, outer, masks = [], [], []
        each_axis = zip(data.grid, self.size, cfg.wraps, self.wraps, strict=True)
        for side, size, periodic, wrap in each_axis:
            corners = side if periodic and (augment or size < side) else max(side - size, 0) + 1
            corner = rng.integers(math.ceil(corners / cfg.factor)) * cfg.factor
            beyond = 0 if wrap else margin(cfg)
            inner.append((corner + np.arange(size)) % side)
            outer.append(corner + np.arange(-beyond, size + beyond))
            masks.append(np.arange(size) >= side)  # what only fills the stride does not count
        x = read_input(cfg, given, self.norms, index, outer, int(rng.integers(2**62)))
        y = self.norms["data"].encode(data.read(index, inner))
        # In numpy: torch would start a second team of threads here, and slow the step's own.
        middle = centre(torch.from_numpy(x)[None], self.size).numpy()[0, : given.channels]
        y[:, np.isnan(middle).all(0) | functools.reduce(np.logical_or.outer, masks)] = np.nan
        x[np.isnan(x)] = 0
        if not augment:
            return [x, y]
        axes, signs = np.arange(cfg.ndim), rng.choice([-1, 1], cfg.ndim)
        kinds = list(zip(self.size, cfg.wraps, self.wraps, strict=True))
        for kind in sorted(set(kinds)):
            alike = [axis for axis in range(cfg.ndim) if kinds[axis] == kind]
            axes[alike] = rng.permutation(alike)
        return [turn(x, vectors_of(cfg, "input"), axes, signs), turn(y, cfg.vectors, axes, signs)]

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        cfg, examples = self.cfg, []
        for position in positions:
            if step is None:
                rng, index = np.random.default_rng([cfg.seed, VALID, position]), position
            else:
                rng = np.random.default_rng([cfg.seed, TRAIN, step, position])
                visit = (step * cfg.batch_size + position) // cfg.crops_per_file
                index = self.order(visit // len(self))[visit % len(self)]
            examples.append(self.read(index, rng, cfg.augment and step is not None))
        arrays = map(np.stack, zip(*examples, strict=True))
        x, y = (t.pin_memory() if pin else t for t in map(torch.from_numpy, arrays))
        return Batch(x, y, self.wraps)


class Fork(torch.autograd.Function):
    """Gives the output to the content and the adversarial term, and weights the latter's gradient.

    Balancing equates the gradients' norms (after Esser et al., arXiv 2012.09841, equation 7) for
    each sample, so it does not depend on the batch.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: float, balance: bool) -> tuple[Tensor, Tensor]:
        ctx.weight, ctx.balance = weight, balance
        return y.clone(), y.clone()

    @staticmethod
    def backward(ctx: Any, content: Tensor, adversarial: Tensor) -> tuple[Tensor, None, None]:
        if ctx.balance:
            axes = tuple(range(1, content.ndim))
            a, b = (torch.linalg.vector_norm(g, 2, axes, True) for g in (content, adversarial))
            adversarial = adversarial / b.clamp(min=1e-30) * a
        return content + ctx.weight * adversarial, None, None


class Players(NamedTuple):
    """The networks, and the ways to call them: in training, through DDP."""

    model: Emulator
    generate: Callable[..., Tensor]
    critic: Discriminator | None = None
    judge: Callable[..., Tensor] | None = None


def field_losses(
    cfg: Settings, players: Players, batch: Batch, device: torch.device
) -> dict[str, Tensor]:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    Distances are in units of the guess's error, so the content loss, `loss`, starts near 1. With
    noise it scores two members, and credits their distance so as not to punish a fair spread: it is
    then nearly the squared error of the ensemble's mean, or under L1Loss the CRPS.
    """
    model, generate, critic, judge = players
    x, y = batch.x.to(device, non_blocking=True), batch.y.to(device, non_blocking=True)
    known, real = (~y.isnan()).float(), y.nan_to_num()
    given, noise = x[:, : model.inputs], x[:, model.inputs :]
    if cfg.factor > 1:  # reversed, the noise is another draw
        x = torch.cat([x, torch.cat([given, noise.flip(list(range(2, x.ndim)))], dim=1)])
    fakes = generate(x, batch.wraps).unflatten(0, (-1, len(y))).transpose(0, 1)  # (B, members, ...)

    def distance(a: Tensor, b: Tensor) -> Tensor:
        errors = getattr(nn, cfg.criterion)(reduction="none")(a / model.scale, b / model.scale)
        return (errors * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)

    def content(members: Tensor) -> Tensor:
        if cfg.factor == 1:
            return distance(members[:, 0], real)
        a, b = members.unbind(1)
        return (distance(a, real) + distance(b, real) - FAIRNESS * distance(a, b)) / 2

    if critic is None or judge is None:
        return {"loss": content(fakes)}
    guess = model.guess(given, y.shape[2:])

    def shown(field: Tensor) -> Tensor:
        """Beside the input, the discriminator gets the detail that is new, at unit scale."""
        if not cfg.adv_conditional:
            return field * known
        return torch.cat([(field - guess) / model.scale * known, centre(given, y.shape[2:])], dim=1)

    def against(scores: Tensor, label: float) -> Tensor:
        criterion = getattr(nn, cfg.adv_criterion)(reduction="none")
        return criterion(scores, torch.full_like(scores, label)).flatten(1).mean(1)

    fakes, forged = Fork.apply(fakes, cfg.adv_weight, cfg.adv_balance)
    fake = shown(forged[:, 0])
    frozen = {name: weight.detach() for name, weight in critic.named_parameters()}
    on_real, on_fake = judge(torch.cat([shown(real), fake.detach()])).chunk(2)
    return {
        "loss": content(fakes),
        "adv_generator": against(torch.func.functional_call(critic, frozen, fake), 1),
        "adv_real": against(on_real, 1),
        "adv_fake": against(on_fake, 0),
    }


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


def open_pairs(cfg: Settings, split: str, like: dict[str, Fields]) -> dict[str, Fields]:
    """The targets and inputs of "train" or "valid", which must pair up."""
    fields = {}
    for role in ("data", "input"):
        key, channels = f"{split}_{role}", like[role].channels if like else None
        require(getattr(cfg, key), f"{key} is not set; give {key}=FILE or --experiment NAME")
        fields[role] = Fields(key, getattr(cfg, key), cfg.ndim, channels)
    data, given = fields.values()
    fewer, more = sorted((data, given), key=len)
    if len(fewer) < len(more):
        counts = f"{more.name} has {len(more)} samples, but {fewer.name} has {len(fewer)}"
        # In two folders of equal names, a gap shifts every later pair.
        raise common.InputError(f"{counts}: {first_unpaired(fewer, more)} has no partner")
    pair = f"{given.locate(0)} has the grid {given.grid}, and {data.locate(0)} {data.grid}"
    fits = data.grid == tuple(side * cfg.factor for side in given.grid)
    require(fits, f"{pair}; a target's sides must be factor={cfg.factor} times its input's")
    require(min(data.grid) > 1, f"{data.name} has a side of one cell; check ndim")
    return fields


def first_unpaired(fewer: Fields, more: Fields) -> str:
    """The first sample left over, or an earlier one if the numbers in the names skip it."""
    numbers = [
        [re.findall(r"\d+", each.locate(row))[-1:] for row in range(len(each))]
        for each in (fewer, more)
    ]
    skipped = [row for row, number in enumerate(numbers[1]) if number not in numbers[0]]
    return more.locate(skipped[0] if len(skipped) == len(more) - len(fewer) else len(fewer))


def require_same(before: dict[str, Any], now: dict[str, Any], where: str, fix: str) -> None:
    for key in now:
        changed = f"{key} is {now[key]}, but was {before.get(key)} in {where}"
        require(now[key] == before.get(key), f"{changed}; {fix}")


def load_data(
    cfg: Settings, saved: dict[str, Any], parent: dict[str, Any]
) -> tuple[Examples, Examples | None]:
    """Open, check and describe the data. A model that exists keeps its normalization."""
    train = open_pairs(cfg, "train", {})
    valid = open_pairs(cfg, "valid", train) if cfg.valid_data or cfg.valid_input else {}
    require(valid or cfg.schedule != "plateau", "schedule=plateau needs valid_data and valid_input")

    now = {key: getattr(cfg, key) for key in MODEL_KEYS}
    if saved:
        now |= {key: getattr(cfg, key) for key in (*CRITIC_KEYS, "optimizer")} | shapes(train)
        fix = "restore it or use a new run_dir"
        require_same(saved["config"] | saved["shapes"], now, cfg.run_dir, fix)
    elif parent:
        fitted = parent["normalization"]
        before = parent["config"] | {f"channels of {r}": len(fitted[r]["mean"]) for r in fitted}
        now |= {f"channels of {role}": fields.channels for role, fields in train.items()}
        del now["periodic"]  # the weights do not depend on it
        require_same(before, now, f"{cfg.init_from}", "match it or drop init_from")

    norms = {}
    for role, fields in train.items():
        if saved:
            norms[role] = Normalization.from_state_dict(saved["normalization"][role])
        else:
            norms[role] = fit_normalization(cfg, role, fields)
        norms[role].report(fields)
        empty = np.flatnonzero(norms[role].missing == 1).tolist()
        require(not empty, f"{fields.name}: channels {empty} are all NaN; leave them out")
        if parent:
            old = Normalization.from_state_dict(parent["normalization"][role])
            norms[role] = dataclasses.replace(norms[role], mean=old.mean, std=old.std)
    for role, fields in valid.items():
        fit_normalization(cfg, role, fields).report(fields)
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


def make_optimizer(cfg: Settings, model: nn.Module, critic: nn.Module | None) -> Any:
    """One group of weights for each network, with the options that this optimizer has."""
    groups = [{"params": model.parameters(), "peak": cfg.lr, "weight_decay": cfg.weight_decay}]
    if critic:
        decay = cfg.weight_decay if cfg.adv_weight_decay is None else cfg.adv_weight_decay
        peak = cfg.adv_lr or cfg.lr
        groups.append({"params": critic.parameters(), "peak": peak, "weight_decay": decay})
    kind = getattr(torch.optim, cfg.optimizer)
    offered = {"betas": cfg.betas, "momentum": cfg.betas[0], "alpha": cfg.betas[1], "fused": True}
    accepted = inspect.signature(kind).parameters
    return kind(groups, **{key: value for key, value in offered.items() if key in accepted})


def schedule(cfg: Settings, progress: "Progress") -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the plateaus' cuts."""
    step = progress.step
    decay = cfg.plateau_factor**progress.cuts if cfg.schedule == "plateau" else 1 - step / cfg.steps
    return min(1, (step + 1) / (cfg.warmup + 1)) * decay


@torch.no_grad()
def validate(cfg: Settings, job: Job, players: Players, examples: Examples) -> dict[str, float]:
    """The mean of each term of the loss."""
    names = ["loss", *(["adv_generator", "adv_real", "adv_fake"] if players.critic else [])]
    totals = torch.zeros(len(names), dtype=torch.float64, device=job.device)
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        with job.autocast():
            terms = field_losses(cfg, players, examples.batch(None, piece), job.device)
        totals += torch.stack([terms[name].double().sum() for name in names])
    dist.all_reduce(totals)
    means = (totals / len(examples)).tolist()
    return {f"valid_{name}": mean for name, mean in zip(names, means, strict=True)}


@dataclasses.dataclass
class Progress:
    """The loop's own state, saved so that a resumed run logs what an unbroken one does."""

    step: int = 0
    best: float = math.inf  # the lowest valid_loss
    stale: int = 0  # validations since then, or since the last cut
    cuts: int = 0  # of the learning rate
    bad_steps: int = 0  # skipped in a row
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # since the last line


def train(cfg: Settings, job: Job) -> None:
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    few = f"batch_size={cfg.batch_size} leaves some of the {job.ranks} ranks idle"
    require(cfg.batch_size >= job.ranks, f"{few}; raise it or launch fewer")
    latest = Path(cfg.run_dir, "checkpoint.pt")
    saved = common.load_checkpoint(latest, SCRIPT) if latest.exists() else {}
    parent = {}
    if cfg.init_from and not saved:
        parent = common.load_checkpoint(Path(cfg.init_from), SCRIPT)
    examples, held_out = load_data(cfg, saved, parent)
    progress = Progress(**{key: saved[key] for key in vars(Progress()) if saved})
    if progress.step >= cfg.steps:
        say(f"{cfg.run_dir} is finished, at step {progress.step}; raise steps to train on")
        return

    torch.manual_seed(cfg.seed)
    model = Emulator(cfg, examples.norms)
    critic = Discriminator(cfg, examples.norms).to(job.device) if cfg.adversarial else None
    if parent:
        model.load_state_dict(parent["ema"])
        if critic and all(parent["config"][key] == getattr(cfg, key) for key in CRITIC_KEYS):
            critic.load_state_dict(parent["discriminator"])
    elif not saved:
        model.fit_whitening(examples)
        model.fit_guess(cfg, examples)
    networks = [model.to(job.device), *([critic] if critic else [])]
    ddps = [DistributedDataParallel(each, gradient_as_bucket_view=True) for each in networks]
    if job.device.type == "cpu" and job.ranks > 2:
        for ddp in ddps:
            ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward, *judge = [torch.compile(ddp) if compiled else ddp for ddp in ddps]
    optimizer = make_optimizer(cfg, model, critic)
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    names = [name for name, _ in model.named_parameters()]
    if saved:
        model.load_state_dict(saved["model"])
        if critic:
            critic.load_state_dict(saved["discriminator"])
        # Only the moments are restored, so the optimizer's settings stay the user's to change.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
        scaler.load_state_dict(saved["scaler"] or scaler.state_dict())
        ema.shadow_params = [saved["ema"][name].to(job.device) for name in names]
        ema.num_updates = saved["ema_updates"]
    del saved, parent

    config = {"script": SCRIPT} | dataclasses.asdict(cfg)
    folder = common.RunFolder(config, progress.step) if job.rank == 0 else None

    def save(name: str) -> None:
        if folder:
            state = {
                "config": config,
                "shapes": shapes(examples.fields),
                "normalization": {role: n.state_dict() for role, n in examples.norms.items()},
                "model": model.state_dict(),
                "discriminator": critic.state_dict() if critic else {},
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
    say(f"stride {stride(cfg)}, margin {margin(cfg)}, crops of {examples.size}")
    say(f"{'resuming' if progress.step else 'starting'} at step {progress.step} of {cfg.steps}")
    bar = common.progress_bar("training", cfg.steps, progress.step)
    clock, clock_step = time.monotonic(), progress.step

    for batches in prefetch(cfg, job, examples, progress.step):
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(cfg, progress)
        rival = critic if progress.step >= cfg.adv_start else None
        players, loss = Players(model, forward, rival, *judge), torch.zeros((), device=job.device)
        for batch in batches:
            sharing = batch is batches[-1] and job.ranks > 1
            with contextlib.ExitStack() as accumulating:
                for ddp in () if sharing else ddps:
                    accumulating.enter_context(ddp.no_sync())
                with job.autocast():
                    terms = field_losses(cfg, players, batch, job.device)
                part = torch.stack(list(terms.values())).sum(1) / cfg.batch_size
                scaler.scale(part.sum() * job.ranks).backward()  # DDP divides by the ranks
            loss = loss + part.detach()
        scaler.unscale_(optimizer)
        limit = cfg.grad_clip or math.inf
        sizes = [nn.utils.clip_grad_norm_(n.parameters(), limit).to(job.device) for n in networks]
        norm = torch.stack(sizes).sum()

        # The step's one wait on the device: every rank learns the same things.
        stopping = torch.full_like(norm, bool(signals) or time.monotonic() > deadline)
        shared = torch.stack([*loss, norm, stopping])
        if job.ranks > 1:
            dist.all_reduce(shared)
        *values, norms, stop = shared.tolist()

        step = progress.step = progress.step + 1
        if math.isfinite(sum(values) + norms):
            scaler.step(optimizer)
            ema.update()
            if rival:
                rival.iterate()
            for name, value in zip(terms, values, strict=True):
                progress.losses.setdefault(name, []).append(value)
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
            line = {name: statistics.fmean(each) for name, each in progress.losses.items()}
            line |= {"lr": optimizer.param_groups[0]["lr"], "samples_per_second": rate}
            progress.losses, clock, clock_step = {}, time.monotonic(), step
        if held_out and (step % cfg.valid_every == 0 or last):
            with ema.average_parameters():
                line |= validate(cfg, job, Players(model, model, rival, rival), held_out)
            progress.stale = 0 if line["valid_loss"] < progress.best else progress.stale + 1
            if cfg.schedule == "plateau" and progress.stale > cfg.plateau_patience:
                progress.stale, progress.cuts = 0, progress.cuts + 1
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


def predict_strip(
    cfg: Settings,
    job: Job,
    model: Emulator,
    read: Callable[..., Array],
    spans: list[list[range]],
    grid: list[int],
) -> Array:
    """Join the tiles along the last axis. `spans` holds each tile's cells, for each axis."""
    tiles = []
    for span in spans:
        sizes = [math.ceil(len(cells) / stride(cfg)) * stride(cfg) for cells in span]
        axes = list(zip(span, sizes, grid, cfg.wraps, strict=True))
        wraps = tuple(wrap and len(cells) == size == side for cells, size, side, wrap in axes)
        beyond = [0 if wrap else margin(cfg) for wrap in wraps]
        cells = [
            at.start + np.arange(-m, size + m)
            for at, size, m in zip(span, sizes, beyond, strict=True)
        ]
        x = torch.from_numpy(read(cells)).to(job.device)[None]
        with job.autocast():
            y = model(x.nan_to_num(), wraps)
        require(y.isfinite().all(), "the output is not finite; try precision=fp32")
        y = y.masked_fill(centre(x, sizes)[:, : model.inputs].isnan().all(1), math.nan)
        tiles.append(y[0, :, *[slice(len(cells)) for cells in span]].cpu().numpy())
    return np.concatenate(tiles, axis=-1)


def predict(cfg: Settings, job: Job) -> None:
    path = Path(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"))
    saved = common.load_checkpoint(path, SCRIPT)
    cfg = dataclasses.replace(cfg, **{key: saved["config"][key] for key in MODEL_KEYS})
    norms = {role: Normalization.from_state_dict(n) for role, n in saved["normalization"].items()}
    model = Emulator(cfg, norms).to(job.device).requires_grad_(False)
    model.load_state_dict(saved["ema"])
    norm = norms["data"]

    require(cfg.input, "input is not set; give input=FILE")
    fields = Fields("input", cfg.input or "", cfg.ndim, model.inputs)
    Normalization.fit(fields, cfg.input_transform, cfg.log_epsilon).report(fields)
    count, channels, grid = len(fields), len(norm.mean), [side * cfg.factor for side in fields.grid]
    absent = norm.never_seen
    if absent.shape != (channels, *grid):
        other = f"input and factor give a grid of {tuple(grid)}, not the trained {absent.shape[1:]}"
        if absent.any():
            say(f"{other}: the training data's mask is not applied")
        absent = np.broadcast_to(False, (channels, *grid))

    members = cfg.members or 1
    if members > 1 and cfg.factor == 1:
        say("with factor=1 the network takes no noise, so all members are equal")
    shape = (*([members] if cfg.members else []), count, channels, *grid)
    output = common.Output(Path(cfg.output or Path(cfg.run_dir, "prediction.npy")), shape, fields)
    if job.rank == 0:
        output.create()
    dist.barrier()

    # Tiles start at multiples of the stride, so that each sees its cells as the whole box does.
    tile = math.ceil((cfg.tile or max(grid)) / stride(cfg)) * stride(cfg)
    *across, along = [[range(side)[at : at + tile] for at in range(0, side, tile)] for side in grid]
    strips = list(itertools.product(range(members * count), *across))[job.rank :: job.ranks]
    for index, *span in common.progress_bar("predicting", strips):
        seed = noise_seed(cfg, PREDICT, index)
        read = functools.partial(read_input, cfg, fields, norms, index % count, seed=seed)
        tiles = [[*span, last] for last in along]
        y = norm.decode(predict_strip(cfg, job, model, read, tiles, grid))
        y[absent[:, *[slice(cells.start, cells.stop) for cells in span]]] = np.nan
        output.write_strip((index, 0, *[cells.start for cells in span], 0), y)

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
