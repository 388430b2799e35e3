"""Map cheap fields to expensive ones, or coarse ones to fine, on boxes of any size.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_fields.py
    python train_fields.py predict input=data/demo/cosmo/valid_zeldovich.npy tile=64
    python train_fields.py --experiment fields_superres

A V-Net learns the target from the input, on crops that carry just the margin it needs (Jamieson et
al., arXiv 2206.04594). For super-resolution it sees the interpolated input and noise, and learns an
ensemble by its CRPS. A discriminator can ask for more realism (Li et al., arXiv 2010.06608).
"""

import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import inspect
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
from torch.utils.checkpoint import checkpoint as recompute
from torch_ema import ExponentialMovingAverage

import common
from common import Array, Cells, Checkpoint, Count, Crop, Decay, Few, FewOrZero
from common import Fields, InputError, Json, Many, Natural, NonNegative, Normalization, Norms
from common import Parameters, Positive, Share, Shuffler, Source, Split, Transforms, Vectors, Wraps
from common import AUTO, Bound, Bounds, Epsilons, require, say, to_device, warn

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Block = tuple[int, Tensor, Sequence[int]]  # a sample's number, a strip of it, and its first index
Network = TypeVar("Network", bound=nn.Module)
Values = TypeVar("Values", Array, Tensor)
T = TypeVar("T")
Criterion = Literal["auto", "MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "CRPS"]
AdversarialCriterion = Literal["BCEWithLogitsLoss", "MSELoss", "L1Loss", "HuberLoss"]
Optimizer = Literal["AdamW", "Muon", "Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "SGD"]


@dataclasses.dataclass
class Settings(common.Checked):
    # Data
    train_data: Source | None = None  # the fields to predict: a path, glob, object or list
    train_input: Source | None = None  # the fields to predict them from; null: their block means
    valid_data: Source | None = None  # held-out targets, which pick best.pt
    valid_input: Source | None = None  # their inputs
    factor: Few = 1  # cells of the target along each side of a cell of the input
    alignment: Literal["centre", "corner"] = "centre"  # a coarse point's place among its fine cells
    train_parameters: Source | None = None  # numbers for each sample, (N, P): a .npy or a table
    valid_parameters: Source | None = None  # those of valid_data
    static: Source | None = None  # maps that never change, (C, *grid), or "coordinates"
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = AUTO  # one flag, or one for each axis; auto: the globe's
    crop: Count | None = AUTO  # side of the target's random crops; null takes whole fields
    crops_per_file: Count = 1  # crops in a row from one sample, for data beyond the page cache
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    mixing: Share = AUTO  # of the samples, each mixed from three: for few, near-Gaussian fields
    fixed_axis: Literal[0, 1, 2] | None = None  # an axis that augment spares: a line of sight
    vectors: Vectors = ()  # the target's vectors, as their channels in axis order: [[0,1,2]]
    input_vectors: Vectors | None = None  # the input's; null is the same as vectors
    transform: Transforms = AUTO  # none or log: one, or one per channel
    input_transform: Transforms = AUTO  # the same for the input
    log_epsilon: Epsilons = AUTO  # log means log(x + log_epsilon)
    input_epsilon: Epsilons = AUTO  # the input's; with an input_transform, auto is log_epsilon
    bounds: Bounds = AUTO  # [low, high] for each channel, where either may be null; null: none
    input_noise: NonNegative = AUTO  # fresh noise on the training input, in normalized units

    # Model
    widths: tuple[Many, ...] = AUTO  # channels at each level of the V-Net
    blocks: Few = AUTO  # residual blocks at each level, on the way down and again on the way up
    patch: Few = AUTO  # side of the patches that the V-Net takes as cells; 2 is 2^ndim times faster
    residual: bool | Literal["auto"] = "auto"  # add input to output; auto: where it is a good guess
    static_channels: FewOrZero = AUTO  # learned maps, as of coasts; they tie the model to its grid
    noise_channels: FewOrZero | None = AUTO  # of white noise, which makes an ensemble; 0 for none
    noise_numbers: FewOrZero = AUTO  # random numbers that modulate a whole sample, as parameters do
    conserve: bool = AUTO  # give each block of the output its coarse mean; needs no train_input
    linear_path: bool = AUTO  # a regression on the whole input carries the mean and the trend
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Losses
    criterion: Criterion = "auto"  # with noise CRPS, else MSELoss; L1Loss, SmoothL1Loss, HuberLoss
    eulerian: Positive | None = None  # a cell's side, to score a displacement's density too
    adversarial: bool = False  # add a patch discriminator
    adv_widths: tuple[Many, ...] = (32, 64)  # channels of its layers, which each halve the grid
    adv_conditional: bool = True  # it also sees the interpolated input
    adv_criterion: AdversarialCriterion = "BCEWithLogitsLoss"  # or MSELoss, L1Loss, HuberLoss
    adv_weight: NonNegative = 1.0  # of the adversarial term, beside the content loss
    adv_balance: bool = True  # first scale that term's gradient to the size of the content loss's
    adv_lr: Positive | None = AUTO  # the discriminator's peak learning rate; null is lr
    adv_weight_decay: NonNegative | None = None  # its weight decay; null is weight_decay
    adv_start: Natural = 0  # steps of the content loss alone, before the discriminator joins

    # Optimization
    steps: Count = AUTO  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = AUTO  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    optimizer: Optimizer = "Muon"  # or AdamW, Adam, NAdam, RAdam, Adamax, RMSprop, SGD
    lr: Positive = AUTO  # peak learning rate
    schedule: Literal["linear", "plateau"] = "linear"  # a linear fall to 0, or cuts on a plateau
    plateau_patience: Natural = 2  # validations in a row that may miss the best before a cut
    plateau_factor: Decay = 0.3  # each cut multiplies the learning rate by this
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = AUTO  # steps over which the learning rate rises
    weight_decay: NonNegative = AUTO  # as the optimizer defines it
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # limit of the weight average's decay, (1 + n) / (10 + n) at first

    # The run
    run_dir: str = "runs/NAME"  # the run folder; NAME is the experiment
    seed: Natural = 0  # decides the weights, the order of samples and all noise
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if there is one
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: bf16 if native, else fp32
    compile: bool | Literal["auto"] = "auto"  # torch.compile for training; auto: on GPUs
    activation_checkpointing: bool = False  # compute each block twice, to save memory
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
    input: Source | None = None  # the fields to predict from
    parameters: Parameters | None = None  # a row for each sample of the output, or one list for all
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = 64  # side of the output's tiles; null is whole fields
    script: str = "train_fields.py"  # the original, whose experiments and runs a copy opens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.widths, "widths is empty; give the channels, as in [32,64]")
        if self.samples:
            restored = "script" in self.given  # a run's own settings hold both
            require(restored or "steps" not in self.given, "give steps or samples, not both")
            if self.batch_size != AUTO:
                self.steps = math.ceil(self.samples / self.batch_size)

    @property
    def noisy(self) -> bool:
        return self.factor > 1 if self.noise_channels in (None, AUTO) else bool(self.noise_channels)

    @property
    def encodings(self) -> dict[str, tuple[Transforms, Epsilons, Vectors]]:
        """Each ROLE is read from train_ROLE and valid_ROLE. Further ones come in `Batch.extra`."""
        transform = self.transform if self.train_input is None else self.input_transform
        epsilon = self.input_epsilon
        if epsilon == AUTO and transform != AUTO:
            epsilon = self.log_epsilon
        vectors = self.vectors if self.input_vectors is None else self.input_vectors
        return {
            "data": (self.transform, self.log_epsilon, self.vectors),
            "input": (transform, epsilon, vectors),
        }

    @property
    def wraps(self) -> Wraps:
        periodic = False if self.periodic == AUTO else self.periodic
        return common.one_each(periodic, self.ndim, "periodic", "one for each axis")


SCRIPT = Settings.script
PROGRAM = Path(__file__).name  # checkpoints record it, so a copy's weights never pass for these
DATA_KEYS = ("train_data", "train_input")  # given on the command line, they replace the demo
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS: tuple[str, ...] = ("ndim", "periodic", "transform", "input_transform", "log_epsilon")
MODEL_KEYS += ("input_epsilon", "linear_path")
MODEL_KEYS += ("vectors", "input_vectors", "factor", "alignment", "residual", "conserve")
MODEL_KEYS += ("widths", "blocks", "patch", "static_channels", "noise_channels", "noise_numbers")
DISCRIMINATOR_KEYS = ("adversarial", "adv_widths", "adv_conditional")
RESUME_KEYS = ("optimizer", *DISCRIMINATOR_KEYS)  # nor these
RETRAINABLE_KEYS = ("periodic",)  # of the model's, those that may differ under `init_from`
TRANSFORM_KEYS = {
    "data": ("transform", "log_epsilon"),
    "input": ("input_transform", "input_epsilon"),
}
KEYS = list(Settings.__dataclass_fields__)
# A half-finished prediction goes on only under the same values of these.
SAMPLING_KEYS = sorted({"seed", *KEYS[KEYS.index("trackers") + 1 :]} - common.LAUNCH_KEYS)
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # times a launch's first loss, or times 1 if that is less
FILL_VALUES = (999, 999.9, 9999, 99999, 32767, 32768, 65535, 9.99e8)  # of either sign
HUGE_FILL_VALUES = (1e15, 1e20, 1e21, 1e30, 9.99e33, 1e34, 1e35, 1e36, 9.9692e36, 3.4028e38)
HIGHEST_LR = 0.02  # that "auto" takes
TREND_RATE = 50  # times lr: the share of the way to a child's own trends that a step takes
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
FOLDS = 5  # of the training data, for the linear path
CROP_TRIES = 100  # for one that is not all missing
BATCH_CELLS = 2**14  # of small fields, that `predict` takes at once
FAIRNESS = 0.95  # for torch's criteria: noise with no use dies out (Lang et al., arXiv 2412.15832)
SCORED = {"cells": 0.7, "small areas": 0.2, "large areas": 0.1, "spectrum": 0.3}  # by the CRPS
EMBEDDING = 64  # numbers that carry a sample's parameters to each block


# The networks. The V-Net pads nothing but a whole periodic axis, and normalizes each cell by
# itself. So no cell that it puts out can tell a crop or a tile from the whole box.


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


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **options: int) -> Tensor:
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 4
    conv = F.conv2d if x.ndim == 4 else F.conv3d
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        return conv(x.float() if unsafe else x, weight, bias, **options)


def centre(x: Tensor, grid: Sequence[int]) -> Tensor:
    """The middle of (B, C, *sides), with the sides `grid`."""
    for axis, side in enumerate(grid, start=2):
        if side < x.shape[axis]:
            x = x.narrow(axis, (x.shape[axis] - side) // 2, side)
    return x


class Level(nn.Module):
    """Gated residual blocks. Each loses a cell at both ends of the axes that do not wrap."""

    def __init__(self, cfg: Settings, width: int, modulated: bool) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.gather = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.gate = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.value = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.project = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(cfg.blocks))
        count = cfg.blocks if modulated else 0
        self.modulation = nn.ModuleList(nn.Linear(EMBEDDING, 2 * width) for _ in range(count))
        for parameter in (*self.project.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(parameter)
        self.recompute = cfg.activation_checkpointing

    def block(self, index: int, x: Tensor, wraps: Wraps, embedding: Tensor | None) -> Tensor:
        pad = WrapAround.apply if self.training else WrapAround.forward  # which jvp can follow too
        h = convolve(pad(x, wraps, 1) if any(wraps) else x, *self.gather[index].parameters())
        z = F.layer_norm(h.movedim(1, -1), [h.shape[1]])  # or products of products blow up
        if embedding is not None:
            scale, shift = self.modulation[index](embedding).chunk(2, dim=-1)
            z = torch.addcmul(shift, z, 1 + scale)
        z = F.silu(self.gate[index](z)) * self.value[index](z)
        return centre(x, h.shape[2:]) + self.project[index](z).movedim(-1, 1)

    def forward(self, x: Tensor, wraps: Wraps, embedding: Tensor | None) -> Tensor:
        for index in range(len(self.gather)):
            if self.recompute and self.training:
                x = recompute(self.block, index, x, wraps, embedding, use_reentrant=False)
            else:
                x = self.block(index, x, wraps, embedding)
        return x


class VNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), less `margin` at each end that does not wrap."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int, numbers: int) -> None:
        super().__init__()
        down = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        up = nn.ConvTranspose2d if cfg.ndim == 2 else nn.ConvTranspose3d
        pairs = list(itertools.pairwise(cfg.widths))
        self.stem = nn.Linear(inputs, cfg.widths[0])
        self.head = nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width, numbers > 0) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width, numbers > 0) for width in cfg.widths)
        self.outer_layers: list[nn.Module] = [self.stem, self.head]  # not for Muon
        self.outer_layers += [each.modulation for each in self.modules() if isinstance(each, Level)]
        if numbers:
            layers = nn.Linear(numbers, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING)
            self.embed = nn.Sequential(*layers, nn.SiLU())
            self.outer_layers += layers
        if cfg.factor == 1 and not cfg.noise_channels:  # with noise, a head of 0 would stay so
            nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor, wraps: Wraps, numbers: Tensor | None) -> Tensor:
        embedding = None if numbers is None else self.embed(numbers)[:, *[None] * len(wraps)]
        x = self.stem(x).movedim(-1, 1)  # the channels stay last in memory
        skips = []
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, wraps, embedding))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, wraps, embedding), wraps, embedding)
        for depth, up in reversed(list(enumerate(self.up))):
            x = up(x)
            x = self.decoder[depth](x + centre(skips[depth], x.shape[2:]), wraps, embedding)
        return self.head(x.movedim(1, -1))


def stride(cfg: Settings) -> int:
    """The network commutes with translations by this many cells of the target."""
    return cfg.patch * 2 ** (len(cfg.widths) - 1)


def margin(cfg: Settings) -> int:
    """The cells that the network needs beyond each end of its output, traced back through it."""
    reach = cfg.blocks  # of one level: each of its kernels loses a cell at each end
    cells = 0
    for _ in cfg.widths[1:]:  # the decoder, from the top down
        cells = math.ceil((cells + reach) / 2)
    cells += 2 * reach
    for _ in cfg.widths[1:]:  # the encoder, from the bottom up
        cells = 2 * cells + reach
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


class Context(NamedTuple):
    """What the network knows of some samples besides their fields, in normalized units."""

    parameters: Tensor | None = None  # (B, P)
    static: Tensor | None = None  # (maps, *grid), whole, and 0 where missing
    places: Tensor | None = None  # (B, *sides): each cell's flat index in that grid; None is all

    def maps(self, learned: Tensor | None, count: int) -> list[Tensor]:
        """The `learned` maps and the static ones, each (count, maps, *sides)."""
        whole = [x for x in (learned, self.static) if x is not None]
        if self.places is None:
            return [x.expand(count, *x.shape) for x in whole]
        cells = [x.flatten(1).index_select(1, self.places.flatten()) for x in whole]
        return [x.view(-1, *self.places.shape).transpose(0, 1) for x in cells]


def count_channels(norms: Norms, role: str) -> int:
    return norms[role].channels if role in norms else 0


def select_samples(context: Context, rows: Sequence[int]) -> Context:
    """The context of some of the samples, which may repeat."""

    def select(x: Tensor | None) -> Tensor | None:
        return None if x is None else x[to_device(rows, x.device)]

    return Context(select(context.parameters), context.static, select(context.places))


def polynomial_terms(parameters: Tensor) -> Tensor:
    """(B, P) to (B, terms): products by rising degree, up to the fourth or about 40 terms."""
    count = parameters.shape[1]
    terms = [torch.ones_like(parameters[:, 0])]
    newest = [(0, terms[0])]  # of the last degree, each with the last parameter in it
    for degree in range(1, 5):
        if degree > 1 and len(terms) + sum(count - last for last, _ in newest) > 40:
            break
        newest = [(at, x * parameters[:, at]) for last, x in newest for at in range(last, count)]
        terms += [x for _, x in newest]
    return torch.stack(terms, dim=1)


def squared_misfits(lines: Tensor, moments: Tensor) -> Tensor:
    """(N,): the mean of (gain x + offset - y)², from (N, 2) lines and moments of (x, 1, y)."""
    misfit = F.pad(lines, (0, 1), value=-1.0)
    return torch.einsum("na,nab,nb->n", misfit, moments, misfit).clamp(min=1e-6)


def fit_polynomials(terms: Tensor, moments: Tensor) -> Tensor:
    """(terms, 3): the coefficients of the gain, the offset and the log of the error."""
    size = terms.shape[1]
    ridge = 1e-8 * torch.eye(2 * size, dtype=terms.dtype)
    weights = torch.ones_like(terms[:, 0])
    for _ in range(3):  # reweighted, as a sample whose error is small must be fitted closely
        products = torch.einsum("n,nab,ni,nj->aibj", weights / weights.sum(), moments, terms, terms)
        normal = products[:2, :, :2].reshape(2 * size, -1) + ridge
        line = torch.linalg.solve(normal, products[:2, :, 2, 0].flatten()).view(2, size).T
        logs = squared_misfits(terms @ line, moments).log() / 2
        normal = terms.T @ terms / len(terms) + 100 * ridge[:size, :size]
        log_scale = torch.linalg.solve(normal, terms.T @ logs / len(terms))
        weights = (-2 * terms @ log_scale).exp()
    return torch.column_stack([line, log_scale])


def fit_trend(parameters: Tensor, moments: Tensor) -> Tensor:
    """`fit_polynomials` at the degree that cross-validation picks, for moments (N, 3, 3).

    The degree is 0 unless another halves the squared error: a faint trend may be chance.
    """
    present = ~moments[:, 0, 0].isnan()
    moments = moments[present]
    terms = polynomial_terms(parameters[present].double())
    count, most = terms.shape
    sizes = [math.comb(parameters.shape[1] + degree, degree) for degree in range(1, 5)]
    sizes = [size for size in sizes if size <= min(most, count / 6)]
    folds = torch.arange(count) * 4 // count  # in runs, as neighbours may be alike

    def held_out_log_error(size: int) -> float:
        total = 0.0
        for out in (folds == fold for fold in range(4)):
            found = terms[out, :size] @ fit_polynomials(terms[~out, :size], moments[~out])
            total += float(squared_misfits(found[:, :2], moments[out]).log().sum())
        return total / count

    size = min(sizes, key=held_out_log_error, default=1)
    if size > 1 and held_out_log_error(size) >= held_out_log_error(1) - math.log(2):
        size = 1
    return F.pad(fit_polynomials(terms[:, :size], moments), (0, 0, 0, most - size))


def count_noises(cfg: Settings, norms: Norms) -> int:
    if cfg.noise_channels is not None:
        return cfg.noise_channels
    return norms["data"].channels if cfg.factor > 1 else 0


class Regression(nn.Module):
    """The linear path: each cell of the target, by ridge regression on the whole input.

    A network flattens what lies beyond its training range, such as a warmer climate, and a line
    does not. The network learns the rest (after Mardani et al., arXiv 2309.15214).
    """

    def __init__(self, norms: Norms) -> None:
        super().__init__()
        given = norms["input"]
        most = max(int((1024 / given.channels) ** (1 / len(given.grid))), 1)
        self.pooled = [min(side, most) for side in given.grid]
        features = given.channels * math.prod(self.pooled)
        size = min(features, 192) + 1  # principal components, and the intercept
        projection = torch.zeros(size, 1 + features + count_channels(norms, "parameters"))
        self.projection = nn.Parameter(projection, requires_grad=False)
        weights = torch.zeros(size, *norms["data"].never_seen.shape)
        self.weights = nn.Parameter(weights, requires_grad=False)
        self.held_out = weights[None][:0]  # the weights that are fitted without each fold

    def features(self, x: Tensor, parameters: Tensor | None) -> Tensor:
        """(B, 1 + pooled cells + P). The parameters are scaled up, so the ridge spares them."""
        columns = [F.interpolate(x.nan_to_num(), self.pooled, mode="area").flatten(1)]
        if parameters is not None:
            columns.append(10 * parameters.to(x.device))
        return F.pad(torch.cat(columns, dim=1), (1, 0), value=1.0)

    def fit(self, features: Tensor, y: Tensor, folds: Tensor) -> None:
        """Each channel takes the ridge that does best on the folds that were held out."""
        x = features[:, 1:].double()
        components = torch.linalg.eigh(torch.atleast_2d(x.T.cov()))[1][:, 1 - len(self.weights) :].T
        self.projection[0, 0] = 1e3  # so large that the ridge spares the intercept
        self.projection[1:] = torch.column_stack([-components @ x.mean(0), components])
        z = (features @ self.projection.T).double()
        y = y.nan_to_num().flatten(2).double()
        identity = torch.eye(z.shape[1], dtype=z.dtype)

        def solve(rows: Tensor, channel: int, ridge: float) -> Tensor:
            normal = z[rows].T @ z[rows] + ridge * rows.sum() * identity
            return torch.linalg.solve(normal, z[rows].T @ y[rows, channel])

        def error(channel: int, ridge: float) -> float:
            errors = [z[out] @ solve(~out, channel, ridge) - y[out, channel] for out in outs]
            return torch.cat(errors).square().sum().item()

        outs = [folds == fold for fold in range(FOLDS)]
        self.held_out = self.weights.new_zeros(FOLDS, *self.weights.shape)
        for channel in range(y.shape[1]):
            ridge = min((0.003, 0.03, 0.3, 3.0), key=functools.partial(error, channel))
            for weights, out in zip(
                [*self.held_out, self.weights], [*outs, folds < 0], strict=True
            ):
                weights[:, channel] = solve(~out, channel, ridge).view_as(weights[:, channel])

    def forward(self, features: Tensor, cells: Cells, fold: int | None = None) -> Tensor:
        """(B, C, *sides), normalized. A training sample's guess is fitted without its `fold`."""
        weights = self.weights if fold is None else self.held_out[fold].to(features.device)
        y = torch.tensordot(features @ self.projection.T, weights, 1)
        for axis, along in enumerate(cells, start=2):
            y = y.index_select(axis, to_device(along, y.device))
        return y


class Emulator(nn.Module):
    """gain * input + offset + scale * VNet(input, noise), where the first two terms are the guess.

    Gain, offset and scale are fitted before training. With parameters p, the gain, the offset and
    the log of the scale are polynomials of p.
    """

    def __init__(self, cfg: Settings, norms: Norms) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        self.margin = margin(cfg)
        outputs = norms["data"].channels
        self.inputs = norms["input"].channels + outputs * cfg.linear_path  # whose guess comes first
        self.noises = count_noises(cfg, norms)
        cells = cfg.patch**cfg.ndim
        size = (self.inputs + self.noises) * cells
        maps = (cfg.static_channels + count_channels(norms, "static")) * cells
        parameters = count_channels(norms, "parameters")
        self.vnet = VNet(cfg, size + maps, outputs * cells, cfg.noise_numbers + parameters)
        learned_maps = torch.zeros(cfg.static_channels, *norms["data"].grid)
        self.static = nn.Parameter(learned_maps) if cfg.static_channels else None
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.vnet.to(memory_format=layout)  # type: ignore[call-overload]
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        shape = norms["data"].mean.shape
        self.gain = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.offset = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(shape), requires_grad=False)
        self.whitening = nn.Parameter(torch.eye(size), requires_grad=False)
        if parameters:
            terms = polynomial_terms(torch.zeros(1, parameters)).shape[1]
            self.trends = nn.Parameter(torch.zeros(terms, 3, *shape), requires_grad=False)
        self.regression = Regression(norms) if cfg.linear_path else None

    def fit_whitening(self, train_set: "Examples") -> None:
        """A smooth field's gradients are slight beside its values: give both unit variance."""
        moments = torch.zeros_like(self.whitening).double()
        picks = common.spread_out(len(train_set), 32)
        for pick in picks:
            z = to_patches(train_set.batch(None, [pick]).x, self.cfg.patch).flatten(0, -2).double()
            moments += z.T @ z / (len(z) * len(picks))
        variances, components = torch.linalg.eigh(moments)
        self.whitening.copy_(components * variances.clamp(min=1e-4).rsqrt() @ components.T)

    def zero_new_inputs(self, train_set: "Examples", parent: Normalization) -> None:
        """For `init_from`: whiten afresh, but start by ignoring inputs that were constant."""
        if constant := (parent.std == 0).flatten().nonzero().flatten().tolist():
            old = self.whitening.clone()
            old.view(self.inputs + self.noises, -1)[self.inputs - parent.channels :][constant] = 0
            self.fit_whitening(train_set)
            stem = self.vnet.stem.weight.data[:, : len(old)]
            stem.copy_(stem @ torch.linalg.solve(self.whitening, old).T)

    def fit_guess(self, train_set: "Examples") -> None:
        """Add input channel c to output channel c, in physical units, unless the mean is closer."""
        residual = self.cfg.residual
        wanted = self.norms["data"]
        given = wanted if self.cfg.linear_path else self.norms["input"]
        n = min(given.channels, wanted.channels)
        std = wanted.std.where(wanted.std > 0, math.inf)
        alike = given.log[:n] == wanted.log[:n]
        if self.cfg.linear_path:  # a line in logs is a poor guess of rain, so it is only an input
            alike = ~wanted.log
        require(
            alike.all() or residual is not True or self.cfg.linear_path,
            "residual=true needs equal transforms",
        )
        self.gain[:n].copy_(alike * given.std[:n] / std[:n])
        self.offset[:n].copy_(alike * (given.mean[:n] - wanted.mean[:n]) / std[:n])

        squares = self.gain.new_zeros(2, wanted.channels)  # of the guess's error, and of the mean's
        counts = self.gain.new_zeros(wanted.channels)
        for pick in common.spread_out(len(train_set), 32):
            batch = train_set.batch(None, [pick])
            errors = torch.cat([batch.y - self.guess(batch.x, batch.y.shape[2:], None), batch.y])
            squares += errors.square().flatten(2).nansum(2)
            counts += (~batch.y[0].isnan()).flatten(1).sum(1)
        variances = squares / counts.clamp(min=1)
        for vector in map(list, train_set.vectors["data"][0]):
            variances[:, vector] = variances[:, vector].mean(1, keepdim=True)
        keep = ((variances[0] < variances[1]) & (residual == "auto")) | (residual is True)
        self.scale.view(-1).copy_(variances[0].where(keep, 1).sqrt().clamp(min=1e-3))
        self.gain.view(-1).mul_(keep)
        self.offset.view(-1).mul_(keep)
        say(f"the input is added to the channels {self.gain.view(-1).nonzero().view(-1).tolist()}")

    def fit_trends(self, train_set: "Examples") -> None:
        """Every output channel gets a guess, from the input's channels in turn."""
        wanted = self.norms["data"]
        channels = [channel % self.inputs for channel in range(wanted.channels)]
        given = self.norms["input"]
        alike = ~wanted.log if self.cfg.linear_path else given.log[channels] == wanted.log
        useful = alike & (self.cfg.residual is not False)
        parameters = []
        moments = []  # for each sample and channel, the mean products of (x, 1, y)
        for pick in common.spread_out(len(train_set), 512):
            batch = train_set.batch(None, [pick])
            y = batch.y[0].cpu()
            x = centre(batch.x, y.shape[1:])[0].cpu()[channels] * useful
            known = ~y.isnan().flatten(1)[:, None]
            terms = torch.stack([x, torch.ones_like(x), y.nan_to_num()], dim=1)
            terms = terms.flatten(2).double() * known
            moments.append(terms @ terms.mT / known.sum(-1, keepdim=True))
            parameters.append(cast(Tensor, batch.context.parameters)[0].cpu())
        for channel in range(wanted.channels):
            vectors, _ = train_set.vectors["data"]
            vector = next((list(each) for each in vectors if channel in each), [channel])
            trend = fit_trend(torch.stack(parameters), torch.stack(moments)[:, vector].nanmean(1))
            self.trends[:, :, channel].copy_(trend[..., *[None] * self.cfg.ndim])

    def inherit_trends(self, train_set: "Examples", parent: "Emulator") -> Tensor | None:
        """For `init_from`: start with the parent's gain, offset and scale.

        If added parameters have a trend, it is returned, and training moves towards it.
        """
        table = cast(Tensor, train_set.context.parameters).cpu()
        known = None
        if "parameters" in parent.norms:
            varied = (parent.norms["parameters"].std > 0).flatten()
            known = table[:, : len(varied)] * varied
            columns = self.vnet.embed.get_parameter("0.weight").data[:, self.cfg.noise_numbers :]
            columns[:, : len(varied)] *= varied.to(columns.device)
            if varied.all() and len(varied) == table.shape[1]:
                return None
        self.fit_trends(train_set)
        fitted = self.trends.clone()
        gain, offset, scale = parent.trend(known)
        wanted = torch.stack([gain, offset, scale.log()], dim=-2 - self.cfg.ndim).double()
        wanted = wanted.expand(len(table), *self.trends.shape[1:]).flatten(1)
        mean = wanted.mean(0)
        trends = torch.linalg.pinv(polynomial_terms(table).double()) @ (wanted - mean)
        trends[0] += mean
        self.trends.copy_(trends.view_as(self.trends))
        return fitted if fitted[1:].any() else None

    def trend(self, parameters: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The gain, the offset and the scale, for each sample or for all."""
        if parameters is None:
            return self.gain, self.offset, self.scale
        with torch.autocast(parameters.device.type, enabled=False):
            trends = torch.tensordot(polynomial_terms(parameters), self.trends, 1)
        return trends[:, 0], trends[:, 1], trends[:, 2].clamp(-8, 3).exp()

    def guess(self, x: Tensor, grid: Sequence[int], parameters: Tensor | None) -> Tensor:
        gain, offset, _ = self.trend(parameters)
        channels = torch.arange(len(self.gain), device=x.device) % self.inputs
        return torch.addcmul(offset, gain, centre(x, grid).index_select(1, channels))

    def forward(self, x: Tensor, wraps: Wraps, context: Context, draws: Tensor | None) -> Tensor:
        """(B, inputs + noises, *grid) to (B, outputs, *grid less the margins), normalized.

        `draws`, (B, noise_numbers), modulate the network as parameters do.
        """
        patch = self.cfg.patch
        sides = zip(x.shape[2:], wraps, strict=True)
        grid = [side if wrap else side - 2 * self.margin for side, wrap in sides]
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = to_patches(x, patch) @ self.whitening
        if maps := context.maps(self.static, len(x)):
            patches = to_patches(torch.cat(maps, dim=1), patch)
            z = torch.cat([z, patches.expand(*z.shape[:-1], -1)], dim=-1)  # samples may share them
        numbers = [each for each in (draws, context.parameters) if each is not None]
        change = self.vnet(z, wraps, torch.cat(numbers, dim=1) if numbers else None)
        change = centre(from_patches(change, patch), grid).float()
        *_, scale = self.trend(context.parameters)
        return torch.addcmul(self.guess(x, grid, context.parameters), scale, change)

    def check_tiles(self, tile: int | None) -> None:
        """Refuse a changed network that its tiles would not reproduce, unless there are none."""
        fix = "Give no convolution padding, and normalize each cell alone. For a kernel of side "
        fix += "2n + 1, first pad with WrapAround.apply(x, wraps, n), and count n in margin()"
        probe = copy.deepcopy(self).cpu().eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for weight in probe.parameters():  # a new network's head is 0, and would hide all
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
        count = count_channels(self.norms, "parameters")
        parameters = torch.full((1, count), 0.1) if count else None
        static = torch.ones(self.norms["static"].channels, 1) if "static" in self.norms else None

        def run(x: Tensor, wraps: Wraps) -> Tensor:
            places = torch.zeros_like(x[:, 0], dtype=torch.int64)
            draws = torch.ones(1, self.cfg.noise_numbers) if self.cfg.noise_numbers else None
            return probe(x, wraps, Context(parameters, static, places), draws)

        step = stride(self.cfg)
        for axis, wrap in enumerate(self.cfg.wraps):  # two tiles along each axis in turn
            sides = [step + (0 if each else 2 * self.margin) for each in self.cfg.wraps]
            sides[axis] += step
            x = torch.randn(1, self.inputs + self.noises, *sides, generator=generator)
            cells = torch.arange(step, 2 * (step + self.margin)) - (self.margin if wrap else 0)
            wraps = tuple(each and other != axis for other, each in enumerate(self.cfg.wraps))
            try:
                whole = run(x, self.cfg.wraps).narrow(axis + 2, step, step)
                second = run(x.index_select(axis + 2, cells % sides[axis]), wraps)
                seamless = (second - whole).abs().max() < 1e-5 * whole.abs().max()
            except RuntimeError as error:
                raise InputError(f"the network's shapes do not fit ({error}). {fix}") from None
            if not seamless:
                require(not tile, f"its tiles differ from the whole. {fix}; or set tile=null")
                return say(f"the network's tiles differ from the whole, so keep tile=null. {fix}")


class Discriminator(nn.Module):
    """A score for each patch, from layers of spectral norm 1 (Miyato et al., arXiv 1802.05957)."""

    def __init__(self, cfg: Settings, norms: Norms) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        given = norms["input"].channels + norms["data"].channels * cfg.linear_path
        inputs = norms["data"].channels + (given if cfg.adv_conditional else 0)
        widths = [inputs, *cfg.adv_widths]
        layers = [*(conv(a, b, 4) for a, b in itertools.pairwise(widths)), nn.Linear(widths[-1], 1)]
        self.layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.layers = nn.ModuleList(layers)
        self.layers.to(memory_format=self.layout)  # type: ignore[call-overload]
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
        for layer, u in zip(self.layers, self.singular, strict=True):
            weight, bias = layer.parameters()
            with torch.autocast(x.device.type, enabled=False):
                weight = weight / (u @ weight.flatten(1)).norm()
            if layer is not self.layers[-1]:
                x = F.leaky_relu(convolve(x, weight, bias, stride=2, padding=2), 0.2)
        return F.linear(x.movedim(1, -1), weight, bias).float()


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, inputs + noises, *grid plus the margins), normalized, 0 where missing
    y: Tensor  # (B, outputs, *grid), normalized, NaN where it or the whole input is missing
    wraps: Wraps  # the axes that are periodic and whole, and so have no margin
    context: Context
    seeds: list[int]  # of each sample's noise that is drawn in the loss
    extra: dict[str, Tensor]  # any further fields of `Settings.encodings`, on the cells of y


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def beside(x: Tensor, statistic: Tensor) -> Tensor:
    """A statistic of the normalization, on the device of `x` and in its precision."""
    dtype = x.dtype if statistic.is_floating_point() else None
    return statistic.to(x.device, dtype, non_blocking=True)


def log_floor(norm: Normalization) -> Tensor:
    """What a log variable is scaled about: 0 for rain, but -log_epsilon for an overdensity."""
    signed = norm.log & (norm.minimum < -1e-3 * norm.epsilon)
    return (-(1 - 1e-6) * norm.epsilon).where(signed, 0)


def physical_unit(norm: Normalization) -> Tensor:
    """One normalized unit in physical ones. For a log variable that is at its typical mean."""
    typical = (norm.log * (norm.mean + norm.std**2 / 2)).exp()
    return (typical * norm.std).where(norm.std > 0, math.inf)  # a constant counts for nothing


def decode_safely(norm: Normalization, x: Tensor) -> Tensor:
    """For a loss: a log variable stops at 100 times its maximum, long before it overflows."""
    ceiling = norm.encode(norm.maximum) + math.log(100) / norm.std.clamp(min=1e-30)
    return norm.decode(x.minimum(beside(x, ceiling.where(norm.log, math.inf))))


def divide(a: Tensor, b: Tensor) -> Tensor:
    """0 where `b` is 0."""
    return a / b.where(b != 0, math.inf)


def block_sums(x: Tensor, factor: int) -> Tensor:
    """(B, C, *grid) to (B, C, *grid / factor). The last block along an axis may be short."""
    pool = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
    return pool(x, [min(factor, side) for side in x.shape[2:]], ceil_mode=True, divisor_override=1)


def block_means(x: Tensor, area: Tensor, factor: int) -> Tensor:
    """Weighted by each cell's `area`, and 0 where a block has none."""
    return divide(block_sums(x * area, factor), block_sums(area, factor))


def repeat_blocks(y: Tensor, factor: int) -> Tensor:
    for axis in range(2, y.ndim):
        y = y.repeat_interleave(factor, axis)
    return y


def summaries(x: Tensor, known: Tensor) -> dict[str, Tensor]:
    """What there is to compare in fields (M, B, C, *grid), each as (M, B, values).

    The values are so weighted that their sum is a mean over the cells that are `known`.
    """
    x = x * known
    cells = known.flatten(1).sum(1, keepdim=True).clamp(min=1)
    found = {"cells": x.flatten(2) / cells}
    for name, side in {"small areas": 5, "large areas": 15}.items():  # not those of a coarse input
        found[name] = block_sums(x.flatten(0, 1), side).reshape(*x.shape[:2], -1) / cells
    amplitudes = torch.fft.rfftn(x, dim=tuple(range(3, x.ndim)), norm="ortho").abs().flatten(2)
    return found | {"spectrum": amplitudes / amplitudes.shape[-1]}


def conserve_blocks(x: Tensor, y: Tensor, area: Tensor, factor: int, norm: Normalization) -> Tensor:
    """Give `x` the block means `y`: by scaling a log variable, and by shifting any other."""
    log = beside(x, norm.log)
    floor = beside(x, log_floor(norm))
    x = x - floor
    y = y - floor * (block_sums(area, factor) > 0)
    means = block_means(x, area, factor)
    even = y * (log & (means == 0))  # a block with no rain at all cannot be scaled up
    x = x + repeat_blocks(even, factor)
    wanted = repeat_blocks(y, factor)
    actual = repeat_blocks(means + even, factor)
    return (x * divide(wanted, actual)).where(log, x + wanted - actual) + floor


def conserved(
    cfg: Settings, norm: Normalization, fake: Tensor, real: Tensor, known: Tensor
) -> Tensor:
    """Normalized `fake`, with the block means that `real` has in physical units."""
    truth = norm.decode(real)
    means = block_means(truth, known, cfg.factor)
    fixed = conserve_blocks(decode_safely(norm, fake), means, known, cfg.factor, norm)
    return norm.encode(fixed.where(known > 0, truth))


def censored(cfg: Settings, norm: Normalization, fake: Tensor, real: Tensor) -> Tensor:
    """Where the truth is at a bound, anything beyond it is right too. So dry cells come out 0."""
    bounds = torch.tensor(np.array(cfg.bounds, float)).view(-1, 2).T.view(2, -1, *[1] * cfg.ndim)
    low, high = beside(fake, norm.encode(bounds))  # NaN where there is none
    fake = low.where((real <= low + 1e-6) & (fake < low), fake)
    return high.where((real >= high - 1e-6) & (fake > high), fake)


class Fork(torch.autograd.Function):
    """Gives the output to the content and the adversarial term, and weights the latter's gradient.

    Balancing equates the gradients' norms (after Esser et al., arXiv 2012.09841, equation 7) for
    each sample, so it does not depend on the batch.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: float, balance: bool) -> tuple[Tensor, Tensor]:
        ctx.weight = weight
        ctx.balance = balance
        return y.clone(), y.clone()

    @staticmethod
    def backward(ctx: Any, content: Tensor, adversarial: Tensor) -> tuple[Tensor, None, None]:
        if ctx.balance:
            axes = tuple(range(1, content.ndim))
            wanted = torch.linalg.vector_norm(content, dim=axes, keepdim=True)
            actual = torch.linalg.vector_norm(adversarial, dim=axes, keepdim=True)
            adversarial = adversarial / actual.clamp(min=1e-30) * wanted
        return content + ctx.weight * adversarial, None, None


class Networks(NamedTuple):
    """Each network, and the way to call it: in training, through DDP."""

    model: Emulator
    forward: Callable[..., Tensor]
    discriminator: Discriminator | None = None
    discriminate: Callable[..., Tensor] | None = None


def draw_members(cfg: Settings, networks: Networks, batch: Batch) -> Sequence[Tensor]:
    """The output for each sample; with noise, two of them."""
    if not networks.model.noises:
        return [networks.forward(batch.x, batch.wraps, batch.context, None)]
    count = len(batch.x)
    streams = generators(batch.seeds, batch.x.device)
    given, noise = batch.x.tensor_split([networks.model.inputs], dim=1)
    if cfg.criterion == "CRPS":  # fresh, and uniform with variance 1 like the first
        other = math.sqrt(3) * (noise_like(noise, streams) / math.sqrt(2)).erf()
    else:  # these criteria see only cells, for which the reversed noise is another draw
        other = noise.flip(list(range(2, noise.ndim)))
    draws = None
    if cfg.noise_numbers:
        pairs = noise_like(noise.new_empty(count, 2, cfg.noise_numbers), streams)
        draws = torch.cat(pairs.unbind(1))
    x = torch.cat([batch.x, torch.cat([given, other], dim=1)])
    context = select_samples(batch.context, [*range(count)] * 2)
    return networks.forward(x, batch.wraps, context, draws).split(count)


def crps(
    norm: Normalization, fields: Tensor, known: Tensor, guess: Tensor, scale: Tensor
) -> Tensor:
    """The fair CRPS of two members, from (3, B, C, *grid) with the truth last.

    Cells alone would leave areas uncalibrated and detail smooth, so blocks and spectra count too.
    A log variable is scored in physical units as well, where its extremes count.
    """
    views = [fields - guess]
    if norm.has_log:
        physical = decode_safely(norm, fields) - decode_safely(norm, guess)
        views.append(physical / beside(fields, physical_unit(norm)))
    total = fields.new_zeros(())
    for view in views:
        for name, (a, b, y) in summaries(view / scale, known).items():
            total = total + SCORED[name] * (abs(a - y) + abs(b - y) - abs(a - b)).sum(1) / 2
    return total / len(views)


def cloud_in_cell(displacement: Tensor) -> Tensor:
    """(B, cells): the density over its mean, of particles moved by (B, ndim, *grid) cells."""
    grid = displacement.shape[2:]
    lines = [torch.arange(side, device=displacement.device) for side in grid]
    position = (displacement + torch.stack(torch.meshgrid(*lines, indexing="ij"))).flatten(2)
    below = position.floor().detach()
    shares = (1 + below - position, position - below)
    density = torch.zeros_like(position[:, 0])
    for corner in itertools.product((0, 1), repeat=len(grid)):
        node = torch.zeros_like(density, dtype=torch.int64)
        mass = torch.ones_like(density)
        for axis, (side, upper) in enumerate(zip(grid, corner, strict=True)):
            node = node * side + (below[:, axis].long() + upper) % side
            mass = mass * shares[upper][:, axis]
        density = density.scatter_add(1, node, mass)
    return density


def field_losses(cfg: Settings, networks: Networks, batch: Batch) -> Losses:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    Distances are in units of the guess's error, so the content loss, `loss`, starts near 1. With
    noise it scores two members, and credits their distance so as not to punish a fair spread: it is
    then their CRPS, or under MSELoss nearly the squared error of the ensemble's mean.
    """
    model, _, discriminator, discriminate = networks
    norm = model.norms["data"]
    known = (~batch.y.isnan()).float()
    real = batch.y.nan_to_num()
    members = draw_members(cfg, networks, batch)
    if cfg.conserve:
        members = [conserved(cfg, norm, member, real, known) for member in members]
    elif cfg.bounds and model.noises:
        members = [censored(cfg, norm, member, real) for member in members]
    fakes = torch.stack(list(members), dim=1)
    given = centre(batch.x[:, : model.inputs], real.shape[2:])
    guess = model.guess(given, real.shape[2:], batch.context.parameters)
    *_, scale = model.trend(batch.context.parameters)

    def distance(a: Tensor, b: Tensor) -> Tensor:
        errors = getattr(nn, cfg.criterion)(reduction="none")(a / scale, b / scale)
        return (errors * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)

    def content(members: Tensor) -> Tensor:
        if cfg.eulerian:  # log(Lagrangian³ Eulerian), as in map2map
            fake = members[:, 0] * known
            moves = [norm.decode(y)[:, : cfg.ndim] / cfg.eulerian for y in (fake, real)]
            density_error = (cloud_in_cell(moves[0]) - cloud_in_cell(moves[1])).square().mean(1)
            return 3 * (distance(members[:, 0], real) + 1e-12).log() + (density_error + 1e-12).log()
        if not model.noises:
            return distance(members[:, 0], real)
        a, b = members.unbind(1)
        if cfg.criterion == "CRPS":
            return crps(norm, torch.stack([a, b, real]), known, guess, scale)
        return (distance(a, real) + distance(b, real) - FAIRNESS * distance(a, b)) / 2

    if discriminator is None or discriminate is None:
        return {"loss": content(fakes)}

    def shown(field: Tensor) -> Tensor:
        """Beside the input, the discriminator gets the detail that is new, at unit scale."""
        if not cfg.adv_conditional:
            return field * known
        return torch.cat([(field - guess) / scale * known, given], dim=1)

    def against(scores: Tensor, label: float) -> Tensor:
        criterion = getattr(nn, cfg.adv_criterion)(reduction="none")
        return criterion(scores, torch.full_like(scores, label)).flatten(1).mean(1)

    fakes, adversarial = Fork.apply(fakes, cfg.adv_weight, cfg.adv_balance)
    fake = shown(adversarial[:, 0])
    frozen = {name: weight.detach() for name, weight in discriminator.named_parameters()}
    on_real, on_fake = discriminate(torch.cat([shown(real), fake.detach()])).chunk(2)
    return {
        "loss": content(fakes),
        "adv_generator": against(torch.func.functional_call(discriminator, frozen, fake), 1),
        "adv_real": against(on_real, 1),
        "adv_fake": against(on_fake, 0),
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


def make_optimizer(
    cfg: Settings, model: Emulator, discriminator: Discriminator | None
) -> torch.optim.Optimizer:
    """One group of weights for each network. Under Muon, a discriminator is trained by AdamW."""
    groups = [{"params": model.parameters(), "peak": cfg.lr, "weight_decay": cfg.weight_decay}]
    if discriminator:
        decay = cfg.weight_decay if cfg.adv_weight_decay is None else cfg.adv_weight_decay
        peak = cfg.adv_lr or cfg.lr
        groups.append({"params": discriminator.parameters(), "peak": peak, "weight_decay": decay})
    kind = Muon if cfg.optimizer == "Muon" else getattr(torch.optim, cfg.optimizer)
    offered: Json = {"betas": cfg.betas, "momentum": cfg.betas[0], "alpha": cfg.betas[1]}
    offered["fused"] = True
    accepted = inspect.signature(kind).parameters
    optimizer = kind(groups, **{key: value for key, value in offered.items() if key in accepted})
    if isinstance(optimizer, Muon):
        optimizer.hidden = hidden_weights(model.vnet, model.vnet.outer_layers)
    return optimizer


def schedule(cfg: Settings, step: int, cuts: int) -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the plateaus' cuts."""
    decay = cfg.plateau_factor**cuts if cfg.schedule == "plateau" else 1 - step / cfg.steps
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
    stale: int = 0  # validations since the best, or since the last cut
    cuts: int = 0  # of the learning rate
    fitted_trends: Tensor | None = None  # under `init_from`: where the model's trends are heading

    def watch_for_plateau(self, cfg: Settings, valid_loss: float) -> None:
        self.stale = 0 if valid_loss < self.best else self.stale + 1
        if cfg.schedule == "plateau" and self.stale > cfg.plateau_patience:
            self.stale = 0
            self.cuts += 1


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


def inherit_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """For `init_from`. New layers stay as they are, and new inputs get weights of 0."""
    state = network.state_dict()
    for name, old in weights.items():
        own = state.get(name, old)
        if own.ndim == 2 and len(own) == len(old) and own.shape[1] > old.shape[1]:
            state[name] = F.pad(old, (0, own.shape[1] - old.shape[1]))
        elif own.shape == old.shape or name not in ("static", "trends"):  # of another data set
            state[name] = old
    load_weights(network, state)


def build_networks(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> tuple[Emulator, Discriminator | None]:
    kinds = (Emulator, Discriminator) if cfg.adversarial else (Emulator,)
    with torch.device("meta"):  # count the weights before any is allocated
        size = sum(x.nbytes for kind in kinds for x in kind(cfg, train_set.norms).parameters())
    require_memory(5 * size, "the network, with its gradients and averages,", "widths")
    held = (cfg.workers + 2) * cfg.batch_size / job.world_size
    require_memory(held * train_set.batch(0, [0]).x.nbytes, "the data", "batch_size or crop")
    torch.manual_seed(cfg.seed)
    model = Emulator(cfg, train_set.norms).to(job.device)
    discriminator = Discriminator(cfg, train_set.norms).to(job.device) if cfg.adversarial else None
    model.check_tiles(cfg.tile)
    if saved:
        load_weights(model, saved["model"])
    elif parent:
        inherit_weights(model, parent["ema"])
        model.zero_new_inputs(train_set, common.norms_in(parent)["input"])
    else:
        model.fit_whitening(train_set)
        model.fit_guess(train_set)
        if "parameters" in train_set.norms:
            model.fit_trends(train_set)
        if model.regression and train_set.regression:
            model.regression.load_state_dict(train_set.regression.state_dict())
    if discriminator and (earlier := saved or parent):
        before = common.restore(Settings, earlier["config"]).values(DISCRIMINATOR_KEYS)
        if before == cfg.values(DISCRIMINATOR_KEYS):
            load_weights(discriminator, earlier["discriminator"])
    if not (any(cfg.wraps) or "static" in train_set.norms or cfg.static_channels):
        say("the network cannot tell where a cell is; if edges or places matter, set static")
    say(f"stride {stride(cfg)}, margin {margin(cfg)}, crops of {train_set.shuffler.size}")
    if cfg.factor > 1:
        say(f"alignment={cfg.alignment}: each coarse point is at the {cfg.alignment} of its block")
    return model, discriminator


def validate(cfg: Settings, job: Job, networks: Networks, valid_set: "Examples") -> Json:
    losses = mean_losses(cfg, job, functools.partial(field_losses, cfg, networks), valid_set, None)
    return {f"valid_{name}": mean for name, mean in losses.items()}


def illustrate(cfg: Settings, model: Emulator, valid_set: "Examples") -> list[Tensor]:
    """The first channel of one sample's input, of its truth and of a member."""
    batch = valid_set.batch(None, [0])
    with autocast(cfg, batch.x.device):
        member = draw_members(cfg, Networks(model, model), batch)[0].where(
            ~batch.y.isnan(), math.nan
        )
    return [x[0, 0] for x in (centre(batch.x, batch.y.shape[2:]), batch.y, member)]


def train(cfg: Settings, job: Job) -> None:
    """Start the run in `run_dir`, or resume it."""
    stop = StopRequest(cfg.max_minutes)
    with common.RunFolder(cfg.run_dir) as folder, stop:
        cfg, saved, parent = open_run(cfg, job, folder.latest)
        train_set, valid_set = load_data(cfg, job.device, saved, parent)
        model, discriminator = build_networks(cfg, job, train_set, saved, parent)
        progress = common.restore(Progress, saved)
        if parent and "parameters" in train_set.norms:
            progress.fitted_trends = model.inherit_trends(train_set, averaged_model(parent, "cpu"))
        if progress.fitted_trends is not None:
            progress.fitted_trends = progress.fitted_trends.to(job.device)
        ddps = [distribute(cfg, job, network) for network in (model, discriminator) if network]
        optimizer = make_optimizer(cfg, model, discriminator)
        dtype = compute_dtype(cfg, job.device)
        scaler = torch.GradScaler(job.device.type, enabled=dtype == torch.float16)
        ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
        names = [name for name, _ in model.named_parameters()]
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
                "discriminator": discriminator.state_dict() if discriminator else {},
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
            earlier = common.load_checkpoint(best, SCRIPT, PROGRAM)
            if cfg.schedule != "plateau" or earlier["step"] <= progress.step:  # or cuts would move
                averaged = averaged_model(earlier, job.device)
                with evaluating(cfg, job):
                    scores = validate(cfg, job, Networks(averaged, averaged), valid_set)
                progress.best = scores["valid_loss"]
        unwrapped = Networks(model, model, discriminator, discriminator)
        trial_losses = functools.partial(field_losses, cfg, unwrapped)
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
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule(cfg, schedule_step, progress.cuts)
            adversary = discriminator if progress.step >= cfg.adv_start else None
            networks = Networks(model, ddps[0], adversary, ddps[-1])
            totals: Losses = {}
            for batch in batches:
                sync_gradients = batch is batches[-1] and job.world_size > 1
                with contextlib.ExitStack() as accumulating:
                    if not sync_gradients:
                        for ddp in ddps:
                            accumulating.enter_context(ddp.no_sync())
                    with autocast(cfg, job.device):
                        losses = field_losses(cfg, networks, batch)
                    means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                    scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
                for name, mean in zip(losses, means.detach(), strict=True):
                    totals[name] = totals.get(name, 0) + mean
            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
            totals["grad_norm"] = grad_norm / job.world_size
            if adversary:
                grad_norm = clip_grad_norm_(adversary.parameters(), cfg.grad_clip or math.inf)
                totals["adv_grad_norm"] = grad_norm / job.world_size

            metrics, stopping = all_reduce_metrics(job, totals, bool(stop))
            step = progress.step = progress.step + 1
            progress.samples_seen += cfg.batch_size
            if math.isfinite(sum(metrics.values())):
                scaler.step(optimizer)
                if progress.fitted_trends is not None:
                    share = min(TREND_RATE * optimizer.param_groups[0]["lr"], 1)
                    model.trends.lerp_(progress.fitted_trends, share)
                ema.update()
                if adversary:
                    adversary.iterate()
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
                unwrapped = Networks(model, model, adversary, adversary)
                with ema.average_parameters(), evaluating(cfg, job, model, adversary):
                    line |= validate(cfg, job, unwrapped, valid_set)
                    if job.rank == 0:
                        trackers.show(step, illustrate(cfg, model, valid_set))
                progress.watch_for_plateau(cfg, line["valid_loss"])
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


def open_static(source: Source, grid: tuple[int, ...], wraps: Wraps) -> Fields:
    """One sample, (C, *grid). Coordinates run from -1 to 1, or if periodic round a circle."""
    if str(source) == "coordinates":
        lines = np.meshgrid(*[np.linspace(-1, 1, 2 * n + 1)[1::2] for n in grid], indexing="ij")
        circles = [[np.cos(np.pi * line), np.sin(np.pi * line)] for line in lines]
        axes = zip(lines, circles, wraps, strict=True)
        source = np.concatenate([circle if wrap else [line] for line, circle, wrap in axes])
    maps = Fields("static", source, len(grid))
    if len(maps) > 1 and maps.channels == len(maps.parts):  # a lone leading axis is C here
        maps = Fields("static", source, len(grid), len(maps) * len(maps.parts))
    require((len(maps), maps.grid) == (1, grid), f"static is {maps.shape}; give (C, *{grid})")
    return maps


def read_context(table: Fields | None, norms: Norms, device: torch.device) -> Context:
    """The parameters of all the samples, and the static maps."""
    parameters = static = None
    if table:
        rows = torch.stack([table.read(row) for row in range(len(table))])
        parameters = norms["parameters"].encode(rows)[..., 0].to(device)
    if "static" in norms:
        static = norms["static"].encode(cast(Tensor, norms["static"].maps)).nan_to_num().to(device)
    return Context(parameters, static)


def places_of(crop: Crop, grid: Sequence[int], device: torch.device) -> Tensor:
    """(*sides): the flat index in the `grid` of each cell of a crop, under its symmetry."""
    places = torch.zeros((), dtype=torch.int64, device=device)
    for along, side in zip(crop.cells, grid, strict=True):
        places = places[..., None] * side + to_device(along, device)
    return crop.apply_symmetry(places)


def inherit_norms(norms: Norms, parent: Norms) -> None:
    """For `init_from`: take the parent's means and deviations. Parameters and maps may be added."""
    for role in sorted({*parent, *norms}):
        before = count_channels(parent, role)
        now = count_channels(norms, role)
        if now < before or (now > before and role not in ("parameters", "static")):
            raise InputError(f"{role} has {now} channels, and had {before} in init_from; match it")
        if before:
            old = parent[role]
            norm = norms[role]
            common.require_alike(old.about, norm.about, "channels")
            mean = norm.mean[:before]
            shift = (mean - old.mean) * ~mean.isclose(old.mean)
            # A channel that was constant for the parent needs a deviation.
            norm.std[:before] = old.std.where(old.std > 0, norm.std[:before].hypot(shift))
            norm.mean[:before] = old.mean
    if not norms["data"].std.equal(parent["data"].std):
        raise InputError("a target was constant for the model of init_from; drop init_from")


def mix(x: Tensor, weights: list[float]) -> Tensor:
    """The weighted sum over the first axis."""
    return x[0] if len(x) == 1 else sum(map(torch.mul, x, weights), torch.zeros_like(x[0]))


def interpolate_cells(
    read: Callable[[Cells], Tensor], places: Cells, grid: Sequence[int], wraps: Wraps
) -> Tensor:
    """(..., *sides): linear interpolation at fractional `places` of the `grid` that `read` reads.

    Places beyond the grid wrap around a periodic axis, and take the edge's value on any other.
    """
    needed = []
    stencils = []
    for along, side, wrap in zip(places, grid, wraps, strict=True):
        nearest = np.ceil(along - 0.5).astype(int)
        pair = np.stack([nearest, nearest + np.sign(along - nearest).astype(int)])
        pair = pair % side if wrap else pair.clip(0, side - 1)
        cells, index = np.unique(pair, return_inverse=True)
        needed.append(cells)
        stencils.append((index.reshape(2, -1), abs(along - nearest).astype(np.float32)))
    x = read(needed)
    for axis, (index, weight) in enumerate(stencils, start=-len(grid)):
        own, neighbour = to_device(index, x.device)
        near = x.index_select(axis, own)
        if weight.any():  # towards a missing neighbour it stays flat
            slope = x.index_select(axis, neighbour) - near
            slope = slope.masked_fill(slope.isnan(), 0)
            near = near + slope * to_device(weight, x.device).view(-1, *[1] * (-1 - axis))
        x = near
    return x


def require_refines(fine: Fields, coarse: Fields, factor: int) -> None:
    if fine.grid != tuple(side * factor for side in coarse.grid):
        grids = f"{coarse.locate(0)} has the grid {coarse.grid}, and {fine.name} {fine.grid}"
        raise InputError(f"pairs must agree; {grids}, whose sides must be {factor} times as long")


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


def uniform_noise(
    seeds: Sequence[int], channels: int, cells: Cells, device: torch.device
) -> Tensor:
    """(seeds, channels, *sides): white, with variance 1. Trained models need it uniform."""
    return (hash_cells(seeds, [np.arange(channels), *cells], 24, device) / 2**24 - 0.5) * 12**0.5


def read_input(
    cfg: Settings,
    fields: Fields,
    norms: Norms,
    rows: Sequence[int],
    seeds: Sequence[int],
    cells: Cells,
    device: torch.device,
    input_noise: float = 0.0,
) -> Tensor:
    """(rows, inputs + noises, *sides): the normalized input at some cells of the target's grid."""

    distinct, places = np.unique(rows, return_inverse=True)  # members share their input

    def read(own: Cells) -> Tensor:
        x = norms["input"].encode(torch.stack([fields.read(row, own, device) for row in distinct]))
        if input_noise:
            other_seeds = [seeds[0] ^ 1]  # the rows that are mixed share their noise
            x = x + input_noise * uniform_noise(other_seeds, fields.channels, own, device)
        return x

    origin = 0 if cfg.alignment == "corner" else (cfg.factor - 1) / 2  # of the first coarse point
    x = interpolate_cells(read, [(x - origin) / cfg.factor for x in cells], fields.grid, cfg.wraps)
    x = x.index_select(0, to_device(places, device)) if len(rows) > 1 else x
    if noises := count_noises(cfg, norms):
        axes = zip(cells, fields.grid, cfg.wraps, strict=True)
        fine = [along % (side * cfg.factor) if wrap else along for along, side, wrap in axes]
        x = torch.cat([x, uniform_noise(seeds, noises, fine, device)], dim=1)
    return x


def add_margin(cfg: Settings, cells: Cells, wraps: Wraps) -> Cells:
    """At both ends of the runs of cells that do not wrap around."""
    extra = [0 if wrap else margin(cfg) for wrap in wraps]
    return [np.arange(run[0] - n, run[-1] + 1 + n) for run, n in zip(cells, extra, strict=True)]


def fold(cells: Cells, grid: Sequence[int], wraps: Wraps) -> Cells:
    """Cells beyond the grid wrap around a periodic axis, and are the edge's on any other."""
    axes = zip(cells, grid, wraps, strict=True)
    return [along % side if wrap else along.clip(0, side - 1) for along, side, wrap in axes]


class BlockMeans(Fields):
    """Other fields, coarsened over the cells that are known."""

    def __init__(self, fine: Fields, factor: int) -> None:
        if any(side % factor for side in fine.grid):
            raise InputError(f"factor does not divide the grid {fine.grid} of {fine.name}; trim it")
        vars(self).update(vars(fine))
        self.fine = fine
        self.factor = factor
        self.name = f"{fine.name} in block means"
        self.grid = tuple(side // factor for side in fine.grid)

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        fine = [np.add.outer(along * self.factor, range(self.factor)).ravel() for along in cells]
        x = self.fine.read(row, fine, device)[None]
        area = (~x.isnan()).double()
        if np.shape(self.description.get("latitudes", ()))[-1] == 1:
            areas = cell_areas(self.description, x.device).flatten()[:, None]
            area = area * (areas[to_device(fine[-2], x.device)] if cells else areas)
        return (block_sums(x.nan_to_num() * area, self.factor) / block_sums(area, self.factor))[0]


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
    """The training or validation set: crops of the target, and of the input with its margin."""

    def __init__(self, cfg: Settings, fields: Split, norms: Norms, device: torch.device) -> None:
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.device = device
        self.context = read_context(fields.get("parameters"), norms, device)
        self.rows = np.flatnonzero(~blank_rows(fields, norms)).tolist()
        self.grid = fields["data"].grid
        unit = math.lcm(stride(cfg), cfg.factor)
        size = [math.ceil(min(side, cfg.crop or side) / unit) * unit for side in self.grid]
        seeds = [cfg.seed, common.ORDER]
        self.shuffler = Shuffler(len(self), seeds, self.grid, size, cfg.wraps, cfg.fixed_axis)
        declared = {
            role: vectors for role, (*_, vectors) in cfg.encodings.items() if role in fields
        }
        self.vectors = {
            role: find_vectors(cfg, x, norms[role].about) for role, x in declared.items()
        }
        self.regression: Regression | None = None
        self.features = functools.cache(self.read_features)
        self.extra = [role for role in declared if role not in ("data", "input")]
        # A crop with no data is drawn again. The host checks that, as asking a GPU means a wait.
        self.holed = bool(cfg.crop) and any(norm.missing.any() for norm in norms.values())
        self.reader = torch.device("cpu") if self.holed else device
        self.input_noise = cfg.input_noise if fields["data"].name == "train_data" else 0.0

    def __len__(self) -> int:
        return len(self.rows)

    def read_features(self, row: int) -> Tensor:
        x = self.norms["input"].encode(self.fields["input"].read(row, device=self.reader))
        table = self.context.parameters
        parameters = None if table is None else table[row, None]
        return cast(Regression, self.regression).features(x[None], parameters)

    def guess(self, rows: list[int], cells: Cells) -> Tensor:
        """The linear path's. In training it is out of fold, so it is as wrong as on new data."""
        regression = cast(Regression, self.regression)
        training = self.fields["data"].name == "train_data" and len(regression.held_out)
        folds = [row * FOLDS // len(self.fields["data"]) if training else None for row in rows]
        return torch.cat(
            [regression(self.features(r), cells, f) for r, f in zip(rows, folds, strict=True)]
        )

    def mixture(self, step: int | None, position: int) -> tuple[list[int], list[float]]:
        """The rows of the sample at a position, and their weights: one, or under `mixing` three.

        The weights sum to 1, and so do their squares, so a mix has the data's mean and covariance.
        """
        if step is None:
            return [self.rows[position]], [1.0]
        visit = (step * self.cfg.batch_size + position) // self.cfg.crops_per_file
        pick = self.shuffler.pick(visit)
        rng = np.random.default_rng([self.cfg.seed, common.MIXING, step, position])
        if len(self) < 3 or rng.random() >= self.cfg.mixing:
            return [self.rows[pick]], [1.0]
        others = (pick + 1 + rng.choice(len(self) - 1, 2, replace=False)) % len(self)
        weights = (1 + 2 * np.cos(2 * np.pi * (rng.random() + np.arange(3) / 3))) / 3
        return [self.rows[each] for each in (pick, *others)], weights.tolist()

    def draw(
        self, rows: list[int], weights: list[float], rng: np.random.Generator, augment: bool
    ) -> tuple[dict[str, Tensor], Crop]:
        """Each role's field, and the crop. The input is 0 where missing, and the target NaN."""
        cfg = self.cfg
        cells = [self.shuffler.cut(axis, rng, augment, cfg.factor) for axis in range(cfg.ndim)]
        seeds = [int(rng.integers(2**62))] * len(rows)
        signs = rng.choice([-1, 1], cfg.ndim) if augment else np.ones(cfg.ndim)
        signs[np.arange(cfg.ndim) == cfg.fixed_axis] = 1
        if cfg.alignment == "corner":  # once reversed, a crop must still begin on a coarse point
            cells = [along + (sign < 0) for along, sign in zip(cells, signs, strict=True)]
        outer = add_margin(cfg, cells, self.shuffler.wraps)
        crop = Crop(fold(outer, self.grid, cfg.wraps), signs, self.shuffler.swap_axes(rng, augment))

        given = self.fields["input"]
        x = read_input(cfg, given, self.norms, rows, seeds, outer, self.reader, self.input_noise)
        inner = [along % side for along, side in zip(cells, self.grid, strict=True)]
        y = torch.stack([self.fields["data"].read(row, inner, self.reader) for row in rows])
        unseen = centre(x[:, : given.channels], y.shape[2:]).isnan().all(1, keepdim=True)
        y = mix(self.norms["data"].encode(y).masked_fill(unseen, math.nan), weights)
        for axis, along in enumerate(cells):  # what only fills the stride does not count
            end = self.grid[axis] + (along[0] if cfg.wraps[axis] else 0)
            y.swapaxes(0, axis + 1)[np.sum(along < end) :] = math.nan
        if self.regression:
            x = torch.cat([self.guess(rows, crop.cells), x], dim=1)
        drawn = {"input": mix(x.nan_to_num(), weights), "data": y}
        for role in self.extra:
            values = torch.stack([self.fields[role].read(row, inner, self.reader) for row in rows])
            drawn[role] = mix(self.norms[role].encode(values), weights)
        return {k: crop.apply_symmetry(z, *self.vectors[k]) for k, z in drawn.items()}, crop

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the whole set if `step` is None."""
        cfg = self.cfg
        samples, places, parameters, seeds = [], [], [], []
        for position in positions:
            rng = common.sample_rng(cfg.seed, step, position)
            rows, weights = self.mixture(step, position)
            for _ in range(CROP_TRIES):
                drawn, crop = self.draw(rows, weights, rng, cfg.augment and step is not None)
                if not (self.holed and drawn["data"].isnan().all()):
                    break
            samples.append(drawn)
            seeds.append(int(rng.integers(2**63, size=2)[1]))  # the draw that stored runs took
            if (table := select_samples(self.context, rows).parameters) is not None:
                parameters.append(mix(table, weights))
            if cfg.static_channels or self.context.static is not None:
                places.append(places_of(crop, self.grid, self.device))
        context = self.context._replace(parameters=torch.stack(parameters) if parameters else None)
        context = context._replace(places=torch.stack(places) if places else None)
        stacks = {k: to_device(torch.stack([x[k] for x in samples]), self.device) for k in drawn}
        x = stacks.pop("input")
        y = stacks.pop("data")
        return Batch(x, y, self.shuffler.wraps, context, seeds, stacks)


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


def has_geography(x: Tensor, wraps: Wraps) -> bool:
    """Whether two halves of the samples (N, C, *sides) share a pattern, or its fine detail."""
    if len(x) < 100 or min(x.shape[2:]) < 3 or all(wraps):
        return False
    pattern = x.flatten(2) - x.flatten(2).nanmean(2, keepdim=True)
    detail = torch.cat([x.diff(2, axis).flatten(2) for axis in range(2, x.ndim)], dim=2)
    shares = []
    for values in (pattern, detail):
        first, second = (half.nanmean(0) for half in values.chunk(2))
        shares.append((first * second).nanmean(1) / values.square().nanmean((0, 2)))
    return bool((torch.cat(shares) > 0.1).any())


def choose_maps(cfg: Settings, train: Split, valid: Split, geography: bool, count: int) -> None:
    """Learned maps, if the detail has a geography. Validation must then be of the same place."""
    data = train["data"]
    same_grid = not valid or valid["data"].grid == data.grid
    learned = count if geography and same_grid and cfg.static is None else 0
    cfg.choose("static_channels", learned, "maps are learned if the data has a geography")
    if valid and (cfg.static_channels or cfg.static is not None):
        require(same_grid, f"with maps, valid_data must be on the grid {data.grid}")
        common.require_alike(data.description, valid["data"].description, "place")


def open_parameters(key: str, source: Parameters, like: Fields | Normalization | None) -> Fields:
    """A table. If its columns have names, they take the order that they had in training."""
    table = Fields(key, source, 1, like.channels if like else None)
    about = like.about if isinstance(like, Normalization) else like.description if like else {}
    wanted = [column.get("name") for column in about.get("channels", [{}])]
    names = [column.get("name") for column in table.description.get("channels", [{}])]
    if all(wanted) and all(names) and names != wanted:
        if {*names} != {*wanted} or len(table.parts) > 1:
            raise InputError(
                f"{key} has the columns {names}, but training had {wanted}; match them"
            )
        part = table.parts[0]
        part.channels = [part.channels[names.index(name)] for name in wanted]
        table.description["channels"] = about["channels"]
    return table


def open_split(cfg: Settings, split: str, like: Split, slack: float = 0.1) -> Split:
    """The "train" or "valid" fields, which pair up by row, with the channels of those `like`."""
    fields = {}
    for role in (*cfg.encodings, "parameters"):
        key = f"{split}_{role}"
        if (source := getattr(cfg, key)) is None:
            needed = role == "data" or (role in like and getattr(cfg, f"train_{role}") is not None)
            require(not needed, f"{key} is not set; give {key}=FILE or --experiment NAME")
            continue
        require(role in like or not like, f"{key} needs train_{role}; set that or drop it")
        if role == "parameters":
            fields[role] = open_parameters(key, source, like.get(role))
        else:
            fields[role] = Fields(key, source, cfg.ndim, like[role].channels if like else None)
        require_paired(fields["data"].parts[0], fields[role].parts[0], slack)
    if not like:
        periodic = (False,) * (cfg.ndim - 1) + (circles_the_globe(fields["data"].description),)
        cfg.choose("periodic", periodic, "only longitudes that circle the globe wrap around")
        if cfg.static is not None:
            fields["static"] = open_static(cfg.static, fields["data"].grid, cfg.wraps)
            common.require_alike(fields["data"].description, fields["static"].description, "place")
    return fields


def normalize(cfg: Settings, train: Split, saved: Checkpoint, parent: Checkpoint) -> Norms:
    """The run's own normalization, or its parent's, or a new one."""
    if saved:
        return resume_norms(saved, train, cfg.accept_changed_data)
    norms: Norms = {}
    for role, fields in train.items():
        encoding = cfg.encodings.get(role, ("none", 0.0, ()))
        norms[role] = fit_norm(cfg, fields, *encoding, norms["data"] if role == "input" else None)
    if parent:
        inherit_norms(norms, common.norms_in(parent))
    for role, keys in TRANSFORM_KEYS.items():
        if norm := norms.get(role):
            transform = tuple("log" if log else "none" for log in norm.log.flatten())
            cfg.choose(keys[0], transform, "logs of what is never negative and has a long tail")
            cfg.choose(keys[1], tuple(norm.epsilon.flatten().tolist()), "0.3 of a log's mean")
    return norms


def make_sets(
    cfg: Settings, train: Split, valid: Split, norms: Norms, device: torch.device
) -> tuple[Examples, Examples | None]:
    Limits(cfg.bounds, norms["data"], device)  # so bad bounds are refused before any training
    valid_norms = dict(norms)
    for role, fields in valid.items():
        hide_unseen(fields, norms[role])
        valid_norms[role] = check_range(norms[role], fields, shared=True)
    train_set = Examples(cfg, train, norms, device)
    return train_set, Examples(cfg, valid, valid_norms, device) if valid else None


def add_linear_path(train_set: Examples, valid_set: Examples | None, earlier: Checkpoint) -> None:
    """Fit the regression. Under `init_from` it stays the parent's, which never saw this data."""
    cfg = train_set.cfg
    require(not cfg.augment, "linear_path is for a fixed geography; drop it or augment")
    require(len(train_set) >= 4 * FOLDS, f"linear_path needs {4 * FOLDS} samples; set it to false")
    same_grid = not valid_set or valid_set.grid == train_set.grid
    require(same_grid, "with linear_path, valid_data must be on the grid of train_data")
    regression = train_set.regression = Regression(train_set.norms)
    if cfg.init_from:
        inherit_weights(
            regression, {k: earlier["ema"][f"regression.{k}"] for k in regression.state_dict()}
        )
    else:
        data = train_set.fields["data"]
        rows = [train_set.rows[at] for at in common.spread_out(len(train_set), 4096)]
        y = train_set.norms["data"].encode(torch.stack([data.read(row) for row in rows]))
        features = torch.cat([train_set.features(row) for row in rows]).cpu()
        regression.fit(features, y, torch.tensor(rows) * FOLDS // len(data))
    regression.to(train_set.reader)
    if valid_set:
        valid_set.regression = copy.deepcopy(regression).to(valid_set.reader)


def choose_linear_path(cfg: Settings, train: Split, geography: bool) -> None:
    data = train["data"]
    predictors = "input" in train and train["input"].channels > data.channels
    small = math.prod(data.shape[1:]) <= 2**15 and len(data) >= 100
    suits = predictors and small and geography and bool(cfg.static_channels) and not cfg.augment
    cfg.choose("linear_path", suits, "for a small region with more predictors than targets")


def choose_crop(cfg: Settings, data: Fields, least: int) -> None:
    scale = data_scale(cfg, data)
    side = max(32 * scale, least)
    whole = math.prod(data.grid) <= 2 * side**cfg.ndim
    cfg.choose("crop", None if whole else side, "large fields are taken in parts")


def choose_settings(cfg: Settings, train: Split, valid: Split, norms: Norms) -> None:
    data = train["data"]
    sample = glance(data)
    cfg.choose("bounds", tuple(find_bounds(norms["data"], sample)), "from the data's extremes")
    geography = has_geography(norms["data"].encode(sample), cfg.wraps)
    choose_maps(cfg, train, valid, geography, 4 if cfg.factor > 1 else 8)
    choose_linear_path(cfg, train, geography)
    smooth = not (norms["data"].has_log or cfg.augment) and cfg.train_input is None
    mixing = float(geography and smooth and 3 <= len(data) < 2000)
    cfg.choose("mixing", mixing, "for few and near-Gaussian fields of one place")
    coarsened = isinstance(train["input"], BlockMeans)
    cfg.choose("conserve", coarsened, "if the input is the target's block means")

    dry_cells = (norms["data"].log & (norms["data"].minimum == 0)).any()
    weather = bool(dry_cells or data.description.get("times")) and not cfg.eulerian
    noises = data.channels if cfg.factor > 1 else int(weather or cfg.criterion == "CRPS")
    cfg.choose("noise_channels", noises, "for finer fields, rain or dated weather")
    cfg.choose("criterion", "CRPS" if cfg.noisy else "MSELoss", "CRPS for an ensemble")
    numbers = 4 if cfg.noisy and not cfg.conserve and not all(cfg.wraps) else 0
    cfg.choose("noise_numbers", numbers, "they spread the means of areas that nothing fixes")
    few = cfg.noisy and geography and not cfg.augment
    cfg.choose("input_noise", 0.1 * few, "against overfitting one place's few samples")
    if cfg.noisy:
        say("this model draws ensembles")
    else:
        say("this model gives one field for each input; for ensembles, set noise_channels=1")

    scale = data_scale(cfg, data)
    if cfg.ndim == 3 and cfg.factor > 1:
        cfg.choose("crop", 8 * cfg.factor * scale, "the new detail depends on few coarse cells")
    choose_crop(cfg, data, 8 * cfg.factor)
    patch = min(max(cfg.factor, 2), 4 if cfg.ndim == 2 else 2)
    fits = cfg.widths == AUTO or 2 * data.channels * patch**cfg.ndim <= cfg.widths[0]
    cfg.choose("patch", patch if fits and min(data.grid) >= 8 else 1, "about a coarse cell")
    values = data.channels * cfg.patch**cfg.ndim
    width = max(
        16 * math.ceil(values / 16), 48 if cfg.noisy and values <= 24 and cfg.patch < 4 else 64
    )
    cfg.choose("widths", (scale * width,) * scale.bit_length(), "for the amount of data")
    deep = len(cfg.widths) == 1 and (not cfg.noisy or (cfg.augment and cfg.ndim == 2))
    cfg.choose("blocks", 2 if deep else 1, "an ensemble overfits sooner")
    levels = sum(width**2 / 2 ** (cfg.ndim * at) for at, width in enumerate(cfg.widths))
    products = (6 if cfg.noisy else 2.5) * cfg.blocks * levels * (3 / cfg.patch) ** cfg.ndim
    choose_schedule(cfg, data, products)
    adv_lr = cfg.lr / 3 if cfg.optimizer == "Muon" and cfg.adversarial else None
    cfg.choose("adv_lr", adv_lr, "a discriminator takes AdamW, which needs a lower rate than Muon")


def open_pairs(cfg: Settings, split: str, like: Split) -> Split:
    slack = 0.6 if cfg.alignment == "corner" else 0.1  # in cells, between the two grids' edges
    fields = open_split(cfg, split, like, slack)
    if "input" not in fields:
        fields["input"] = BlockMeans(fields["data"], cfg.factor)
    require_refines(fields["data"], fields["input"], cfg.factor)
    return fields


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    """Read the data, and settle the keys that are "auto"."""
    coarsened = cfg.train_input is None and cfg.factor > 1 and cfg.alignment == "centre"
    require(coarsened or cfg.conserve is not True, "conserve needs a factor, and train_input=null")
    require(coarsened or cfg.train_input is not None, "train_input is not set; give it a file")
    train = open_pairs(cfg, "train", like={})
    validated = cfg.valid_data is not None or cfg.valid_input is not None
    valid = open_pairs(cfg, "valid", like=train) if validated else {}
    require(valid or cfg.schedule != "plateau", "schedule=plateau needs valid_data and valid_input")
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    norms = normalize(cfg, train, saved, parent)
    choose_settings(cfg, train, valid, norms)
    if (cfg.criterion == "CRPS" or cfg.noise_numbers) and not cfg.noisy:
        raise InputError("criterion=CRPS and noise_numbers need noise_channels")
    if cfg.eulerian and (cfg.noisy or tuple(range(cfg.ndim)) not in cfg.vectors):
        raise InputError("eulerian needs no noise, and the first channels to be a vector")
    train_set, valid_set = make_sets(cfg, train, valid, norms, device)
    if cfg.linear_path:
        add_linear_path(train_set, valid_set, saved or parent)
    return train_set, valid_set


# Prediction, and the entry points


def open_conditions(
    cfg: Settings, model: Emulator, count: int, grid: tuple[int, ...], about_input: Json
) -> tuple[Context, Tensor, list[int]]:
    """The context of `count` samples; the cells that training never saw; and checksums of both."""
    norms = dict(model.norms)
    target = norms["data"]
    checksums = []
    table = None
    if cfg.parameters is None:
        require("parameters" not in norms, "this model needs parameters: a file, or one list")
    else:
        require("parameters" in norms, "this model was trained with no parameters; drop them")
        table = open_parameters("parameters", cfg.parameters, norms["parameters"])
        require(len(table) in (1, count), f"parameters has {len(table)} rows; give 1 or {count}")
        if len(about_input.get("times", ())) == count == len(table):
            common.require_alike(about_input, table.description, "times")
        checksums += check_range(norms["parameters"], table).checksums.tolist()

    same_region = grid == target.grid
    as_trained = repr(cfg.static) == repr(model.cfg.static) and not common.files_in(cfg.static)
    if cfg.static is not None and not as_trained:
        require("static" in norms, "this model was trained with no static maps; drop them")
        maps = open_static(cfg.static, grid, cfg.wraps)
        require(maps.channels == norms["static"].channels, "static has other channels than it had")
        common.require_alike(about_input, maps.description, "place", slack=0.6)
        norms["static"] = check_range(norms["static"], maps)
        if not norms["static"].checksums.equal(model.norms["static"].checksums):
            checksums += norms["static"].checksums.tolist()
            same_region = False
    elif "static" in norms and not same_region:
        require(str(model.cfg.static) == "coordinates", f"give predict static=FILE on {grid}")
        norms["static"] = norms["static"].measure(open_static("coordinates", grid, cfg.wraps))
    if (cfg.static_channels or cfg.linear_path) and not same_region:
        fix = "train one with static_channels=0 and linear_path=false"
        raise InputError(f"this model has learned its own region's geography; {fix}")
    follow_the_globe(cfg, target.about, about_input)

    masked = bool(target.never_seen.any())
    if same_region and (masked or cfg.static_channels or cfg.linear_path or "static" in norms):
        common.require_alike(target.about, about_input, "place", slack=0.6)
    elif masked:
        say("this is not the region of training, so its mask is not applied")
    device = next(model.parameters()).device
    absent = (target.never_seen if masked and same_region else torch.tensor(False)).to(device)
    context = read_context(table, norms, device)
    if context.parameters is not None:
        context = context._replace(parameters=context.parameters.expand(count, -1))
    return context, absent.expand(target.channels, *grid), checksums


class TensorFields(Fields):
    """Fields that are read from a tensor, so that gradients reach it."""

    def __init__(self, checked: Fields, x: Tensor) -> None:
        vars(self).update(vars(checked))
        self.x = x.reshape(self.shape)
        if self.hidden is not None:
            self.x = self.x.masked_fill(to_device(self.hidden, x.device), math.nan)

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        x = self.x[row].to(device, torch.float64)
        for axis, along in enumerate(cells, start=1):
            x = x.index_select(axis, to_device(along, device))
        return x.where(~x.isnan(), math.nan)  # so that a missing cell's gradient is 0


def plain_values(source: T) -> T | Tensor:
    """A tensor as it is outside torch.func; of a vmap's batch, the first."""
    if not isinstance(source, Tensor):
        return source
    return torch.func.debug_unwrap(source).detach().reshape(-1, *source.shape)[0]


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


def cell_areas(about: Json, device: torch.device) -> Tensor:
    """The cosine of each row's latitude, or 1 if the description has none."""
    degrees = torch.tensor(about.get("latitudes", [[0.0]]), dtype=torch.float64)
    return to_device(degrees.deg2rad().cos().clamp(min=1e-9), device)


def block_means_of(area: Tensor, factor: int) -> Callable[[Tensor], Tensor]:
    """For `Limits`: gives each cell of (B, C, *grid) its block's mean."""

    def means(x: Tensor) -> Tensor:
        weights = area.narrow(1 - x.ndim, 0, x.shape[1]).expand_as(x).double()
        return repeat_blocks(block_means(x, weights, factor), factor).to(x.dtype)

    return means


def within_training(context: Context, model: Emulator) -> Context:
    """With a linear path, that alone extrapolates in the parameters, and the network does not."""
    if context.parameters is None or not model.regression:
        return context
    norm = model.norms["parameters"]
    ends = norm.encode(torch.stack([norm.minimum, norm.maximum]))[..., 0]
    low, high = to_device(ends, context.parameters.device)
    return context._replace(parameters=context.parameters.clamp(low, high))


def read_features(sampler: "Sampler", regression: Regression, rows: list[int]) -> Tensor:
    """What the linear path takes of some samples of the input."""
    distinct, places = np.unique(rows, return_inverse=True)
    x = torch.stack([sampler.input.read(row, device=sampler.device) for row in distinct])
    table = sampler.context.parameters
    parameters = None if table is None else table[to_device(distinct, table.device)]
    features = regression.features(sampler.model.norms["input"].encode(x), parameters)
    return features[to_device(places, features.device)]


def cut_out(x: Tensor, tile: list[range]) -> Tensor:
    for axis, own in enumerate(tile, start=-len(tile)):
        x = x.narrow(axis, own.start, len(own))
    return x


def in_turn(turn: int, members: int, count: int) -> int:
    """The sample's number through all members. A field's members follow each other."""
    row, member = divmod(turn, members)
    return member * count + row


class Sampler:
    """Members for each field of the input, in strips of tiles."""

    def __init__(self, cfg: Settings, model: Emulator) -> None:
        if cfg.input is None:
            raise InputError("input is not set; give input=FILE")
        self.cfg = cfg
        self.model = model
        self.device = model.gain.device
        norms = model.norms
        with torch._C._DisableFuncTorch():  # the checks read values, which torch.func hides
            if not isinstance(cfg.input, Array | Tensor):  # `generate` may be called very often
                model.check_tiles(cfg.tile)
            self.input = Fields("input", plain_values(cfg.input), cfg.ndim, norms["input"].channels)
            self.count = len(self.input)
            self.grid = grid = tuple(side * cfg.factor for side in self.input.grid)
            about_input = self.input.description
            plain = dataclasses.replace(cfg, parameters=plain_values(cfg.parameters))
            conditions = open_conditions(plain, model, self.count, grid, about_input)
            self.context, self.absent, checksums = conditions
            if cfg.static is None or self.absent.any():  # or else this may be another region
                hide_unseen(self.input, norms["input"])
            self.checksums = check_range(norms["input"], self.input).checksums.tolist() + checksums
        if isinstance(cfg.input, Tensor):
            self.input = TensorFields(self.input, cfg.input)
        if isinstance(cfg.parameters, Tensor):
            table = cfg.parameters.reshape(-1, norms["parameters"].channels, 1).to(self.device)
            table = norms["parameters"].encode(table)[..., 0].expand(self.count, -1)
            self.context = self.context._replace(parameters=table)
        if (cfg.members or 1) > 1 and not model.noises:
            raise InputError("this model has no noise, so no members; train with noise_channels=1")
        self.limits = Limits(cfg.bounds, norms["data"], self.device)

        members = [cfg.members] if cfg.members else []
        self.shape = (*members, self.count, norms["data"].channels, *grid)
        self.description = describe_prediction(norms["data"], grid, about_input)
        if cfg.alignment == "corner":  # so the fine grid's edges are not the coarse one's
            self.description.pop("corners", None)
            self.description["alignment"] = "corner"
        self.areas = cell_areas(self.description, self.device).expand(grid)
        # Tiles start at multiples of the stride, so that each sees its cells as the whole box does.
        unit = math.lcm(stride(cfg), cfg.factor if cfg.conserve else 1)
        tile = math.ceil((cfg.tile or max(grid)) / unit) * unit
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

    def draw_tile(self, samples: list[int], tile: list[range]) -> Tensor:
        """(samples, C, *sides) in physical units, as the whole box would give them."""
        cfg = self.cfg
        rows = [sample % self.count for sample in samples]
        seeds = [self.seed(sample) for sample in samples]
        sizes = [math.ceil(len(own) / stride(cfg)) * stride(cfg) for own in tile]
        axes = zip(tile, sizes, self.grid, cfg.wraps, strict=True)
        wraps = tuple(wrap and len(own) == size == side for own, size, side, wrap in axes)
        cells = [own.start + np.arange(size) for own, size in zip(tile, sizes, strict=True)]
        outer = add_margin(cfg, cells, wraps)
        x = read_input(cfg, self.input, self.model.norms, rows, seeds, outer, self.device)
        unseen = centre(x, sizes)[:, : self.input.channels].isnan().all(1, keepdim=True)
        if regression := self.model.regression:
            features = read_features(self, regression, rows)
            x = torch.cat([regression(features, fold(outer, self.grid, cfg.wraps)), x], dim=1)
        context = within_training(select_samples(self.context, rows), self.model)
        if cfg.static_channels or context.static is not None:
            crop = Crop(fold(outer, self.grid, cfg.wraps), np.ones(cfg.ndim), np.arange(cfg.ndim))
            context = context._replace(places=places_of(crop, self.grid, self.device)[None])
        draws = None
        if cfg.noise_numbers:
            rngs = map(np.random.default_rng, seeds)
            numbers = [rng.standard_normal(cfg.noise_numbers, np.float32) for rng in rngs]
            draws = to_device(np.stack(numbers), self.device)
        with autocast(cfg, self.device):
            y = self.model(x.masked_fill(x.isnan(), 0), wraps, context, draws)
        finite = torch.func.debug_unwrap(y.isfinite().all()).all()  # over a vmap's batch too
        require(finite, "the output is not finite; try precision=fp32")

        own_cells = (slice(None), slice(None), *[slice(len(own)) for own in tile])
        y = self.model.norms["data"].decode(y[own_cells])
        known = ~unseen[own_cells] & ~cut_out(self.absent, tile)
        if cfg.conserve:
            y, known = self.conserve(self.limits.clip(y), known, rows, tile)
        else:
            y = self.limits.apply(y)
        return y.where(known, math.nan)  # whose derivatives are then 0

    def conserve(
        self, x: Tensor, known: Tensor, rows: list[int], tile: list[range]
    ) -> tuple[Tensor, Tensor]:
        """Give a tile of whole blocks the input's means. A block that has none is missing."""
        factor = self.cfg.factor
        norm = self.model.norms["data"]
        blocks = [np.arange(own.start // factor, own.stop // factor) for own in tile]
        y = torch.stack([self.input.read(row, blocks, self.device) for row in rows])
        known = known & repeat_blocks(~y.isnan(), factor)
        y = y.maximum(beside(y, log_floor(norm))).where(beside(y, norm.log), y).nan_to_num()
        area = known * cut_out(self.areas, tile)
        x = conserve_blocks(x.where(known, 0), y, area, factor, norm)
        return self.limits.apply(x, block_means_of(area, factor)), known

    def draw(self, pieces: range) -> Iterator[Block]:
        """A piece is one strip of one member of one sample."""
        for first in pieces[:: self.batch_size]:
            turn, strip = divmod(first, len(self.strips))
            turns = range(turn, turn + min(self.batch_size, pieces.stop - first))
            samples = [in_turn(each, self.cfg.members or 1, self.count) for each in turns]
            across = self.strips[strip]
            tiles = [self.draw_tile(samples, [*across, along]) for along in self.along]
            corner = [0, *(cells.start for cells in across), 0]
            for sample, values in zip(samples, torch.cat(tiles, dim=-1), strict=True):
                yield sample, values, corner


def averaged_model(saved: Checkpoint, device: str | torch.device) -> Emulator:
    with torch.random.fork_rng(devices=[]):
        model = Emulator(common.restore(Settings, saved["config"]), common.norms_in(saved))
    load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Emulator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(common.load_checkpoint(path, SCRIPT, PROGRAM), device)


def sampling_settings(cfg: Settings, model: Emulator) -> Settings:
    trained = model.cfg.values() | {"static": None}  # the model itself holds training's maps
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


def generate(model: Emulator, x: Values | None = None, **keys: Any) -> Values:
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
