"""Diffusion models of physical fields: posterior sampling, and sequences guided by observations.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_score.py
    python train_score.py predict input=data/demo/cosmo/valid_density.npy members=8
    python train_score.py --experiment score_weather steps=200 'widths=[32,64]'

With `train_input`, it learns p(data | input), and `predict` draws an ensemble for each input
(Legin et al., arXiv 2304.03788). Without, it learns a prior over short windows of a time series,
and `predict` draws whole trajectories that agree with coarse or sparse observations (Schmidt et
al., arXiv 2412.15361). The diffusion is variance exploding, x = x₀ + σ ε, with the
preconditioning of EDM (Karras et al., arXiv 2206.00364).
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


@dataclasses.dataclass
class Settings(common.Checked):
    # Data
    train_data: Source | None = None  # the fields to generate: a path, glob, object or list
    valid_data: Source | None = None  # held-out fields, for valid_loss and best.pt
    train_input: Source | None = None  # fields to condition on, maybe coarser; null: a prior
    valid_input: Source | None = None  # the fields that valid_data is conditioned on
    train_parameters: Source | None = None  # numbers for each sample, (N, P): a .npy or a table
    valid_parameters: Source | None = None  # those of valid_data
    static: Source | None = None  # maps that never change, (C, *grid), or "coordinates"
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = AUTO  # one flag, or one for each axis; auto: the globe's
    crop: Count | None = AUTO  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    mixing: Share = AUTO  # of the samples, each mixed from three: for few, near-Gaussian fields
    fixed_axis: Literal[0, 1, 2] | None = None  # an axis that augment spares: a line of sight
    vectors: Vectors = ()  # the vectors, each as its channels in the order of the axes: [[0,1]]
    input_vectors: Vectors | None = None  # the input's; null is the same as vectors
    transform: Transforms = AUTO  # none or log: one, or one per channel
    input_transform: Transforms = AUTO  # the same, for the input
    log_epsilon: Epsilons = AUTO  # log means log(x + log_epsilon)
    input_epsilon: Epsilons = AUTO  # the input's; with an input_transform, auto is log_epsilon
    bounds: Bounds = AUTO  # [low, high] for each channel, where either may be null; null: none
    input_noise: NonNegative = AUTO  # fresh noise on the training input, in normalized units
    holes: Decay = 0.0  # hide up to this share of each training input, and learn to fill its gaps
    standardize: bool = False  # scale each target on its own; outputs have the mean amplitude
    markov_order: FewOrZero = 0  # a sequence prior learns windows of 2 * markov_order + 1 steps

    # Model
    widths: tuple[Many, ...] = AUTO  # channels at each level of the U-Net
    blocks: Few = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Few = AUTO  # side of the patches that the U-Net takes as cells; 2 is 2^ndim times faster
    static_channels: FewOrZero = AUTO  # learned maps, as of coasts; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = AUTO  # highest noise level; auto suits it to the data
    sigma_distribution: Literal["lognormal", "loguniform"] = "lognormal"  # of σ in training
    sigma_median: Positive = 0.4  # median of the log-normal
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    linear_path: bool = False  # a regression on the whole input carries the mean and the trend
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Optimization
    steps: Count = AUTO  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = AUTO  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples or windows a rank holds; null is batch_size
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW, which Muon keeps for the outer layers
    lr: Positive = AUTO  # peak learning rate; it then falls linearly to 0
    betas: tuple[Decay, Decay] = (0.9, 0.95)  # decay of the two moments; the first is momentum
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
    input: Source | None = None  # fields to condition on, or a prior's observations
    parameters: Parameters | None = None  # a row for each sample of the output, or one list for all
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = None  # side of the tiles the network sees at once; null is whole fields
    sample_steps: Many = 32  # noise levels that the sampler visits
    sample_range: tuple[Positive, Positive] | None = None  # geometric levels, as [15,0.005]
    stochasticity: NonNegative = 1.0  # fresh noise in sampling: 0 is the ODE, 1 the reverse SDE
    length: Count = 16  # steps to draw from a prior that has no input
    factor: Few = 1  # an observation is the mean of this many cells along each axis
    time_factor: Few = 1  # observations are this many steps apart
    time_mean: bool = False  # an observation is the mean of those steps, as a daily mean is
    obs_noise: NonNegative | tuple[NonNegative, ...] = 0.0  # their error, in physical units
    solver_steps: Count = 4  # iterations of the guidance's linear solve at each noise level
    script: str = "train_score.py"  # the original, whose experiments and runs a copy opens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.widths, "widths is empty; give the channels, as in [32,64]")
        if self.samples:
            restored = "script" in self.given  # a run's own settings hold both
            require(restored or "steps" not in self.given, "give steps or samples, not both")
            if self.batch_size != AUTO:
                self.steps = math.ceil(self.samples / self.batch_size)
        if self.sigma_max != AUTO:
            require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")

    @property
    def window(self) -> int:
        return 2 * self.markov_order + 1

    @property
    def encodings(self) -> dict[str, tuple[Transforms, Epsilons, Vectors]]:
        """Each ROLE is read from train_ROLE and valid_ROLE. Further ones come in `Batch.extra`."""
        epsilon = self.input_epsilon
        if epsilon == AUTO and self.input_transform != AUTO:
            epsilon = self.log_epsilon
        vectors = self.vectors if self.input_vectors is None else self.input_vectors
        return {
            "data": (self.transform, self.log_epsilon, self.vectors),
            "input": (self.input_transform, epsilon, vectors),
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
MODEL_KEYS += ("vectors", "input_vectors", "standardize", "holes", "markov_order")
MODEL_KEYS += ("widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max")
RESUME_KEYS = ("optimizer",)  # nor these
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
HIGHEST_LR = 0.01  # that "auto" takes; with no normalization, the U-Net bears no more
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
BATCH_CELLS = 2**16  # of small fields, that `predict` takes at once
CROP_TRIES = 100  # for one that is not all missing
EMBEDDING = 64  # numbers that carry the noise level and the parameters to each block


# The network. It has no normalization or attention, so a cell depends only on its neighbourhood:
# a model runs on grids larger than it was trained on, and tile by tile.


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


def convolve(layer: nn.Module, x: Tensor, wraps: Wraps) -> Tensor:
    """A convolution of side 3 that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 2
    x = WrapAround.apply(x, wraps, 1) if any(wraps) else x
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    weight, bias = layer.parameters()
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        return conv(x.float() if unsafe else x, weight, bias, padding=padding)


class Level(nn.Module):
    """Residual blocks, modulated by the noise level and parameters. Each starts as the identity."""

    def __init__(self, cfg: Settings, width: int) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.first = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.second = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.modulation = nn.ModuleList(nn.Linear(EMBEDDING, 2 * width) for _ in range(cfg.blocks))
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)
        self.recompute = cfg.activation_checkpointing

    def block(self, index: int, x: Tensor, embedding: Tensor, wraps: Wraps) -> Tensor:
        modulation = self.modulation[index](embedding).view(len(x), -1, *[1] * len(wraps))
        scale, shift = modulation.chunk(2, dim=1)
        h = torch.addcmul(shift, convolve(self.first[index], F.silu(x), wraps), 1 + scale)
        return x + convolve(self.second[index], F.silu(h), wraps)

    def forward(self, x: Tensor, embedding: Tensor, wraps: Wraps) -> Tensor:
        for index in range(len(self.first)):
            if self.recompute:
                x = recompute(self.block, index, x, embedding, wraps, use_reentrant=False)
            else:
                x = self.block(index, x, embedding, wraps)
        return x


class UNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), where `stride` divides each side of the grid."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int, parameters: int) -> None:
        super().__init__()
        down = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        up = nn.ConvTranspose2d if cfg.ndim == 2 else nn.ConvTranspose3d
        pairs = list(itertools.pairwise(cfg.widths))
        self.embed = nn.Sequential(nn.Linear(16, EMBEDDING), nn.SiLU())
        self.stem = nn.Linear(inputs, cfg.widths[0])
        self.head = nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        self.stride = 2 ** len(pairs)
        self.halo = 8 * cfg.blocks * self.stride  # no cell sees further than this
        zeroed = [*self.head.parameters()]
        self.outer_layers: list[nn.Module] = [self.embed, self.stem, self.head]  # not for Muon
        self.outer_layers += [each.modulation for each in self.modules() if isinstance(each, Level)]
        if parameters:  # they start with no effect, so they can be added to a trained model
            layers = nn.Linear(parameters, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING)
            self.embed_parameters = nn.Sequential(*layers)
            self.outer_layers += layers
            zeroed += layers[-1].parameters()
        for weight in zeroed:
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, sigma: Tensor, wraps: Wraps, parameters: Tensor | None) -> Tensor:
        angles = sigma.log()[:, None] * torch.arange(1, 9, device=x.device) / 8
        embedding = self.embed(torch.cat([angles.cos(), angles.sin()], dim=1))
        if parameters is not None:
            embedding = embedding + self.embed_parameters(parameters)
        x = self.stem(x).movedim(-1, 1)  # the channels stay last in memory
        skips = []
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, embedding, wraps))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, embedding, wraps), embedding, wraps)
        for depth, up in reversed(list(enumerate(self.up))):
            x = self.decoder[depth](up(x) + skips[depth], embedding, wraps)
        return self.head(x.movedim(1, -1))

    def tiled(
        self, x: Tensor, sigma: Tensor, wraps: Wraps, parameters: Tensor | None, tile: int
    ) -> Tensor:
        """The same result as `forward`, holding the activations of one tile and its halo."""
        tile = math.ceil(tile / self.stride) * self.stride
        long_axes = [axis for axis in range(1, x.ndim - 1) if x.shape[axis] > tile + 2 * self.halo]
        if not long_axes:
            return recompute(self, x, sigma, wraps, parameters, use_reentrant=False)
        axis = long_axes[0]
        side = x.shape[axis]
        slab_wraps = tuple(wrap and other != axis for other, wrap in enumerate(wraps, start=1))
        pieces = []
        for start in range(0, side, tile):
            stop = min(start + tile, side)
            before = self.halo if wraps[axis - 1] else min(self.halo, start)
            after = self.halo if wraps[axis - 1] else min(self.halo, side - stop)
            cells = torch.arange(start - before, stop + after, device=x.device) % side
            slab = self.tiled(x.index_select(axis, cells), sigma, slab_wraps, parameters, tile)
            pieces.append(slab.narrow(axis, before, stop - start))
        return torch.cat(pieces, axis)

    def check_tiles(self, wraps: Wraps) -> None:
        """Refuse a changed network that its tiles would not reproduce."""
        probe = copy.deepcopy(self).cpu().eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for weight in probe.parameters():  # a new network's head is 0, and would hide all
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
        grid = [self.stride] * (len(wraps) - 1) + [3 * self.halo + self.stride]
        x = torch.randn(1, *grid, self.stem.in_features, generator=generator)
        fix = "Pad through `convolve`, normalize each cell alone, and let `halo` cover the reach"
        try:
            whole = probe(x, torch.ones(1), wraps, None)
            seam = (probe.tiled(x, torch.ones(1), wraps, None, self.halo) - whole).abs().max()
        except RuntimeError as error:
            raise InputError(f"the network's shapes do not fit ({error}). {fix}") from None
        if not seam < 1e-5 * whole.abs().max():
            raise InputError(f"this network's tiles differ from the whole. {fix}; or set tile=null")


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


def pad_to_stride(x: Tensor, stride: int, wraps: Wraps) -> tuple[Tensor, tuple[slice, ...]]:
    """Grow each side to a multiple of the stride, and say where the original lies in the result."""
    inside = [slice(None)] * x.ndim
    for axis, (side, wrap) in enumerate(zip(x.shape[2:], wraps, strict=True), start=2):
        if extra := -side % stride:
            margin = stride if wrap else 0  # both ends of a periodic axis get their true neighbours
            cells = torch.arange(-margin, side + extra + margin, device=x.device)
            x = x.index_select(axis, cells % side if wrap else cells.clamp(max=side - 1))
            inside[axis] = slice(margin, margin + side)
    return x, tuple(inside)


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


def carried(guess: Tensor, norm: Normalization) -> Tensor:
    """What is added of the guess. A line in logs is a poor guess of rain, and only an input."""
    return guess * ~to_device(norm.log, guess.device)


class Denoiser(nn.Module):
    """D(x; σ) = c_skip x + c_out UNet(c_in x; σ) ≈ E[x₀ | x, condition] (EDM, equation 7).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    Fields are smooth in space and time, so one σ_data for all would bury the detail under the mean.
    """

    def __init__(self, cfg: Settings, norms: Norms) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        cells = cfg.patch**cfg.ndim
        size = cfg.window * norms["data"].channels * cells
        conditions = count_channels(norms, "input") * (2 if cfg.holes else 1)
        conditions += norms["data"].channels if cfg.linear_path else 0
        maps = cfg.static_channels + count_channels(norms, "static")
        parameters = cfg.window * count_channels(norms, "parameters")
        self.unet = UNet(cfg, size + (conditions + maps) * cells, size, parameters)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        learned_maps = torch.zeros(cfg.static_channels, *norms["data"].grid)
        self.static = nn.Parameter(learned_maps) if cfg.static_channels else None
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        self.components = nn.Parameter(torch.eye(size), requires_grad=False)
        self.sigma_data = nn.Parameter(torch.ones(size), requires_grad=False)
        self.regression = Regression(norms) if cfg.linear_path else None

    def fit_components(self, train_set: "Examples") -> None:
        picks = common.spread_out(len(train_set), 128)
        # A slight ramp, and then a rule for the signs, make the components unique.
        ramp = torch.arange(1.0, len(self.sigma_data) + 1).double().sqrt()
        moments = torch.diag(1e-6 * ramp)
        for pick in picks:
            batch = train_set.batch(None, [pick])
            x, _ = pad_to_stride(batch.x.nan_to_num().double(), self.cfg.patch, batch.wraps)
            z = to_patches(x, self.cfg.patch).flatten(0, -2)
            moments += (z.T @ z).cpu() / (len(z) * len(picks))
        variances, components = torch.linalg.eigh(moments)
        self.components.copy_(components * (ramp @ components).sign())
        self.sigma_data.copy_(variances.sqrt().clamp(min=0.01))

    def forward(
        self,
        x: Tensor,  # (B, window * C, *grid)
        sigma: Tensor,  # (B,)
        condition: Tensor | None,  # (B, input channels, *grid), NaN where missing
        wraps: Wraps,
        context: Context,
        tile: int | None = None,
    ) -> Tensor:
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip = (self.sigma_data * c_in) ** 2
        c_out = s * self.sigma_data * c_in

        patch = self.cfg.patch
        given = []
        if condition is not None:
            given.append(condition.nan_to_num())
            if self.cfg.holes:
                given.append(condition.isnan())
        h = torch.cat([x, *given, *context.maps(self.static, len(x))], dim=1)
        h, inside = pad_to_stride(h, patch * self.unet.stride, wraps)
        h = to_patches(h, patch)
        size = len(self.components)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = h[..., :size] @ self.components
        h = torch.cat([c_in * z, h[..., size:]], dim=-1)
        if tile:
            h = self.unet.tiled(h, sigma, wraps, context.parameters, math.ceil(tile / patch))
        else:
            h = self.unet(h, sigma, wraps, context.parameters)
        with torch.autocast(x.device.type, enabled=False):
            x0 = (c_skip * z + c_out * h) @ self.components.T
        return from_patches(x0, patch)[inside]


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, window * C, *grid), normalized, NaN where missing
    condition: Tensor | None  # (B, input channels, *grid), likewise
    sigma: Tensor  # (B,)
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: Wraps
    context: Context
    extra: dict[str, Tensor]  # any further fields of `Settings.encodings`, on the cells of x


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def noise_level(cfg: Settings, quantile: float) -> float:
    """The training distribution of σ, between sigma_min and sigma_max, by its inverse CDF."""
    low = math.log(cfg.sigma_min)
    high = math.log(cfg.sigma_max)
    if cfg.sigma_distribution == "loguniform":
        return math.exp(low + quantile * (high - low))
    normal = statistics.NormalDist(math.log(cfg.sigma_median), cfg.sigma_spread)
    return math.exp(normal.inv_cdf((1 - quantile) * normal.cdf(low) + quantile * normal.cdf(high)))


def random_holes(most: float, grid: Sequence[int], seed: int) -> Array:
    """A Gaussian field under a threshold: specks or wide gaps, in up to `most` of the cells."""
    rng = np.random.default_rng(seed)
    k = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0)
    width = np.exp(rng.uniform(0, np.log(2 * max(grid))))  # in cells
    field = np.fft.ifftn(np.fft.fftn(rng.standard_normal(grid)) * np.exp(-((k * width) ** 2))).real
    return field < np.quantile(field, rng.uniform(0, most))


def denoising_loss(
    cfg: Settings, model: Callable[..., Tensor], batch: Batch, training: bool = True
) -> Losses:
    """λ(σ) |D(x₀ + σ ε; σ) - x₀|² (EDM, equation 8), averaged over each sample's known cells."""
    known = ~batch.x.isnan()
    x0 = batch.x.nan_to_num()
    streams = generators(batch.seeds, x0.device)
    x = x0 + batch.sigma.view(-1, *[1] * (x0.ndim - 1)) * noise_like(x0, streams)
    condition = batch.condition
    if condition is not None and cfg.input_noise and training:
        condition = condition + cfg.input_noise * noise_like(condition, streams)
    denoised = model(x, batch.sigma, condition, batch.wraps, batch.context)
    error = ((denoised - x0).square() * known).flatten(1).sum(1)
    return {"loss": (1 + batch.sigma**-2) * error / known.flatten(1).sum(1).clamp(min=1)}


# The sampler

Denoise = Callable[[Tensor, float], Tensor]  # (x, σ) to an estimate of x₀
Operator = Callable[[Tensor], Tensor]
Linearized = tuple[Tensor, Callable[[Tensor], Tensor]]  # D(x), and v ↦ vᵀ ∂D/∂x


def sample(cfg: Settings, denoise: Denoise, like: Tensor, seeds: Sequence[int]) -> Tensor:
    """A second-order multistep solver on EDM's noise levels (equation 5).

    It is DPM-Solver++(2M) (Lu et al., arXiv 2211.01095) but for the weight of the correction,
    which agrees for short steps and fades for long ones, where the original inflates the spread.
    """
    roots = np.linspace(cfg.sigma_max ** (1 / 7), cfg.sigma_min ** (1 / 7), cfg.sample_steps)
    sigmas = (roots**7).tolist()
    if cfg.sample_range:  # far above the data's scales, one long step does as well as many
        top, bottom = cfg.sample_range
        if not cfg.sigma_max > top > bottom >= cfg.sigma_min:
            raise InputError("sample_range must fall, from below sigma_max to sigma_min or above")
        sigmas[1:] = np.geomspace(top, bottom, cfg.sample_steps - 1).tolist()
    streams = generators(seeds, like.device)
    eta = cfg.stochasticity
    x = sigmas[0] * noise_like(like, streams)
    x0 = previous = denoise(x, sigmas[0])
    h_previous = math.inf  # the first step has no history, and is first order
    for sigma, lower in itertools.pairwise(sigmas):
        h = math.log(sigma / lower)
        decay = math.exp(-(1 + eta) * h)
        weight = (1 - decay) / (1 + eta) - h * decay
        x = torch.lerp(x0, x, decay) + weight * (x0 - previous) / h_previous
        if eta:
            x += lower * math.sqrt(1 - math.exp(-2 * eta * h)) * noise_like(x, streams)
        previous = x0
        h_previous = h
        x0 = denoise(x, lower)
    return x0


def compose(
    denoise: Callable[[Tensor, range], Tensor], x: Tensor, order: int, most: int
) -> Linearized:
    """Denoise a trajectory (T, C, *grid) by windows (Rozet & Louppe, arXiv 2306.10574).

    `denoise` takes some windows and their first steps. Each step comes from the window centred on
    it, or from the nearest one at the two ends. The graph of only `most` windows is kept, and the
    others are computed again when they are needed.
    """
    count = len(x) - 2 * order
    times = torch.arange(len(x))
    owner = (times - order).clamp(0, count - 1)

    def run(first: int) -> tuple[Tensor, Tensor, Tensor]:
        last = min(first + most, count)
        stretch = x[first : last + 2 * order].detach().requires_grad_()
        windows = stretch.unfold(0, 2 * order + 1, 1).movedim(-1, 1)
        denoised = denoise(windows.flatten(1, 2), range(first, last)).view(windows.shape)
        own = times[(first <= owner) & (owner < last)]
        return own, stretch, denoised[owner[own] - first, own - owner[own]]

    firsts = range(0, count, most)
    kept = run(0) if len(firsts) == 1 else None
    with torch.no_grad():
        mean = torch.cat([(kept or run(first))[2] for first in firsts])

    def vjp(vector: Tensor) -> Tensor:
        product = torch.zeros_like(x)
        for first in firsts:
            own, stretch, denoised = kept or run(first)
            (part,) = torch.autograd.grad(denoised, stretch, vector[own], retain_graph=bool(kept))
            product[first : first + len(stretch)] += part
        return product

    return mean, vjp


class Observations:
    """y = A(x₀) + noise of deviation `error`, for a differentiable operator A; NaN is unobserved.

    A takes a normalized trajectory (T, C, *grid) in float64, and its values are of the order of 1.
    """

    def __init__(
        self, operator: Operator, y: Tensor, error: Tensor, nudge: float, by_row: bool = False
    ) -> None:
        self.operator = operator
        self.y = y
        self.error = error
        self.nudge = nudge  # the step of a finite difference, in normalized units
        self.by_row = by_row  # each step has a solve of its own
        self.seen = ~y.isnan()
        self.last_sigma = 0.0
        self.last_solution = torch.zeros_like(y)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(1, x.ndim)), keepdim=True) if self.by_row else x.sum()

    def largest(self, x: Tensor) -> Tensor:
        size = x.abs().amax(tuple(range(1, x.ndim)), keepdim=True) if self.by_row else x.abs().max()
        return size.clamp(min=1e-30)

    def derivative(self, x0: Tensor, change: Tensor) -> Tensor:
        """A v, by central differences: some of torch's functions have no forward derivative."""
        size = self.largest(change) / self.nudge
        step = change.double() / size
        return ((self.operator(x0 + step) - self.operator(x0 - step)) * size / 2).float()

    def guide(self, prior: Linearized, sigma: float, iterations: int) -> Tensor:
        """E[x₀ | x, y] by moment matching (Rozet et al., arXiv 2405.13712).

        With p(x₀ | x) taken as N(D, Σ), where Σ = σ² ∂D/∂x by Tweedie's formula, this is
        D + Σ Aᵀ (R + A Σ Aᵀ)⁻¹ (y - A(D)). A network's Σ is not quite symmetric, so the solve is
        by generalized conjugate residuals rather than conjugate gradients. It starts along the last
        level's solution, which has changed little.
        """
        x0, vjp = prior
        point = x0.detach().double().requires_grad_()
        observed = self.operator(point)
        residual = (self.y - observed.detach().float()).where(self.seen, 0)
        basis: list[tuple[Tensor, Tensor, Tensor]] = []
        solution = torch.zeros_like(residual)
        warm_start = iterations > 1 and sigma < self.last_sigma
        for index in range(iterations):
            direction = self.last_solution if warm_start and index == 0 else residual
            direction = direction / self.largest(direction)  # in range for fp16
            (lifted,) = torch.autograd.grad(observed, point, direction.double(), retain_graph=True)
            shift = sigma**2 * vjp(lifted.float())
            image = self.error**2 * direction + self.derivative(point.detach(), shift)
            image = image.where(self.seen, 0)
            size = self.total(image**2).sqrt()
            for old_direction, old_shift, old_image in basis:
                overlap = self.total(image * old_image)
                direction = direction - overlap * old_direction
                shift = shift - overlap * old_shift
                image = image - overlap * old_image
            length = self.total(image**2).sqrt()
            length = length.where(length > 1e-3 * size, math.inf)  # or rounding would swamp it
            if index and length.isinf().all():
                break
            basis.append((direction / length, shift / length, image / length))
            amount = self.total(residual * image / length) / length
            solution = solution + amount * direction
            x0 = x0 + amount * shift
            residual = residual - amount * image
        self.last_sigma = sigma
        self.last_solution = solution
        return x0


def divide(a: Tensor, b: Tensor) -> Tensor:
    """0 where `b` is 0."""
    return a / b.where(b != 0, math.inf)


def block_sums(x: Tensor, factor: int) -> Tensor:
    """(B, C, *grid) to (B, C, *grid / factor). The last block along an axis may be short."""
    pool = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
    return pool(x, [min(factor, side) for side in x.shape[2:]], ceil_mode=True, divisor_override=1)


def repeat_blocks(y: Tensor, factor: int) -> Tensor:
    for axis in range(2, y.ndim):
        y = y.repeat_interleave(factor, axis)
    return y


def block_means(x: Tensor, area: Tensor, factor: int) -> Tensor:
    """Weighted by each cell's `area`, and 0 where a block has none."""
    return divide(block_sums(x * area, factor), block_sums(area, factor))


def observe_blocks(cfg: Settings, y: Tensor, norm: Normalization, area: Tensor) -> Observations:
    """Means of blocks in physical units: at every `time_factor`-th step, or over those steps.

    They are compared in normalized units. For a log variable that is the log of the mean, never
    the mean of the logs, and it stays close to linear however far off the estimate is.
    """
    log = to_device(norm.log, y.device)
    std = to_device(norm.std.clamp(min=1e-6), y.device)

    def means(x: Tensor) -> Tensor:
        x = x[: len(y) * cfg.time_factor]
        x = x.unflatten(0, (len(y), -1)).mean(1) if cfg.time_mean else x[:: cfg.time_factor]
        return block_means(x, area[None], cfg.factor)

    def operator(x0: Tensor) -> Tensor:
        if not norm.has_log:
            return means(x0)
        physical = (log * std * x0).clamp(-600, 600).exp()  # but for a constant factor
        return (means(physical).clamp(min=1e-300).log() / std).where(log, means(x0))

    noise = common.one_each(cfg.obs_noise, y.shape[1], "obs_noise", "one for each channel")
    encoded = norm.encode(y).where(block_sums(area[None], cfg.factor) > 0, math.nan)
    error = norm.encode(y + y.new_tensor(noise).view(norm.mean.shape)) - encoded
    return Observations(operator, encoded, error, 1e-4, by_row=not cfg.markov_order)


class Observed(NamedTuple):
    """What `generate` is given: y = observe(trajectory) + noise, all in physical units."""

    y: Tensor
    observe: Operator
    noise: Tensor


def observe_anything(given: Observed, norm: Normalization, like: Tensor) -> Observations:
    """Each observation is divided by its response to a change of the fields, so units cancel."""

    def physical(x0: Tensor) -> Tensor:
        return given.observe(norm.decode(x0)).double()

    origin = torch.zeros_like(like, dtype=torch.float64)
    usual = physical(origin.requires_grad_())
    if usual.shape != given.y.shape or not usual.requires_grad:
        wanted = f"a tensor of the observations' shape {tuple(given.y.shape)}"
        raise InputError(f"observe must give {wanted}, by differentiable torch functions")
    with torch.no_grad():
        probes = noise_like(like.expand(16, *like.shape), generators(range(16), like.device))
        responses = [(physical(0.1 * x) - usual).square() for x in probes]
        unit = 10 * (torch.stack(responses).mean(0) + (physical(origin + 0.1) - usual) ** 2).sqrt()
        unit = unit.where(unit > 0, 1)
        usual = usual.detach()
    y = ((given.y.to(like.device) - usual) / unit).float()
    error = (given.noise.to(like.device) / unit).float()
    return Observations(lambda x0: (physical(x0) - usual) / unit, y, error, nudge=0.1)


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


def make_optimizer(cfg: Settings, model: Denoiser) -> torch.optim.Optimizer:
    weights = model.parameters()
    optimizer = Muon(weights, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    if cfg.optimizer == "Muon":
        optimizer.hidden = hidden_weights(model.unet, model.unet.outer_layers)
    return optimizer


def learning_rate(cfg: Settings, step: int) -> float:
    """Linear warm-up times linear decay, for the steps from 0."""
    return cfg.lr * min(1, (step + 1) / (cfg.warmup + 1)) * (1 - step / cfg.steps)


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


@torch.no_grad()
def ignore_new_inputs(model: Denoiser, parent: Norms) -> None:
    """For `init_from`: what was constant for the parent starts with no effect."""
    cfg = model.cfg
    cells = cfg.patch**cfg.ndim
    stem = model.unet.stem.weight
    static = count_channels(model.norms, "static")
    layers = {"static": (stem, stem.shape[1] - static * cells, cells)}
    layers["input"] = (stem, len(model.components) * (1 + cfg.linear_path), cells)
    if "parameters" in parent:
        layers["parameters"] = (
            model.unet.embed_parameters.get_parameter("0.weight"),
            0,
            cfg.window,
        )
    for role in layers.keys() & parent.keys():
        weight, start, width = layers[role]
        for channel in (parent[role].std == 0).flatten().nonzero().flatten().tolist():
            weight[:, start + channel * width :][:, :width] = 0


def build_model(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> Denoiser:
    with torch.device("meta"):  # count the weights before any is allocated
        size = sum(weight.nbytes for weight in Denoiser(cfg, train_set.norms).parameters())
    require_memory(5 * size, "the network, with its gradients and averages,", "widths")
    held = (cfg.workers + 2) * cfg.batch_size / job.world_size
    require_memory(held * train_set.batch(0, [0]).x.nbytes, "the data", "batch_size or crop")
    torch.manual_seed(cfg.seed)
    model = Denoiser(cfg, train_set.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg.wraps)
    if saved:
        load_weights(model, saved["model"])
    elif parent:
        inherit_weights(model, parent["ema"])
        ignore_new_inputs(model, common.norms_in(parent))
    else:
        model.fit_components(train_set)
        if model.regression and train_set.regression:
            model.regression.load_state_dict(train_set.regression.state_dict())
    return model


def validate(cfg: Settings, job: Job, model: Denoiser, valid_set: "Examples") -> Json:
    losses = functools.partial(denoising_loss, cfg, model, training=False)
    means = mean_losses(cfg, job, losses, valid_set, None)
    return {f"valid_{name}": mean for name, mean in means.items()}


def illustrate(cfg: Settings, model: Denoiser, valid_set: "Examples") -> list[Tensor]:
    """The first channel of one sample's input if it has one, of its truth and of a member."""
    batch = valid_set.batch(None, [0])
    known = ~batch.x.isnan()

    def denoise(x: Tensor, sigma: float) -> Tensor:
        with autocast(cfg, x.device):
            sigmas = x.new_full((1,), sigma)
            return known * model(x, sigmas, batch.condition, batch.wraps, batch.context)

    quick = dataclasses.replace(cfg, sample_steps=min(cfg.sample_steps, 12), sample_range=None)
    panels = [
        batch.x[0, 0],
        sample(quick, denoise, batch.x, batch.seeds).where(known, math.nan)[0, 0],
    ]
    if batch.condition is None:
        return panels
    guess = batch.condition[0, 0] if cfg.linear_path and not model.norms["data"].log[0] else 0
    return [batch.condition[0, 0], *(x + guess for x in panels)]


def train(cfg: Settings, job: Job) -> None:
    """Start the run in `run_dir`, or resume it."""
    stop = StopRequest(cfg.max_minutes)
    with common.RunFolder(cfg.run_dir) as folder, stop:
        cfg, saved, parent = open_run(cfg, job, folder.latest)
        train_set, valid_set = load_data(cfg, job.device, saved, parent)
        model = build_model(cfg, job, train_set, saved, parent)
        ddp = distribute(cfg, job, model)
        optimizer = make_optimizer(cfg, model)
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
                progress.best = validate(cfg, job, load(best, job.device), valid_set)["valid_loss"]
        trial_losses = functools.partial(denoising_loss, cfg, model)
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
            optimizer.param_groups[0]["lr"] = learning_rate(cfg, schedule_step)
            totals: Losses = {}
            for batch in batches:
                sync_gradients = batch is batches[-1] and job.world_size > 1
                with contextlib.nullcontext() if sync_gradients else ddp.no_sync():
                    with autocast(cfg, job.device):
                        losses = denoising_loss(cfg, ddp, batch)
                    means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                    scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
                for name, mean in zip(losses, means.detach(), strict=True):
                    totals[name] = totals.get(name, 0) + mean
            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
            totals["grad_norm"] = grad_norm / job.world_size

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
                with ema.average_parameters(), evaluating(cfg, job, model):
                    line |= validate(cfg, job, model, valid_set)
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


def read_input(
    fields: Fields,
    norm: Normalization,
    rows: list[int],
    cells: Cells,
    factor: int,
    wraps: Wraps,
    device: torch.device,
) -> Tensor:
    """(rows, C, *sides), normalized, at some cells of a grid `factor` times as fine."""

    def read(own: Cells) -> Tensor:
        return norm.encode(torch.stack([fields.read(row, own, device) for row in rows]))

    if factor == 1:
        return read(cells)
    return interpolate_cells(read, [(x + 0.5) / factor - 0.5 for x in cells], fields.grid, wraps)


def window_starts(fields: Fields, length: int) -> Array:
    """The rows that begin `length` consecutive rows of one file, with no gap in time."""
    starts = np.arange(max(len(fields) - length + 1, 0))
    for part in fields.parts:
        gaps = np.isin(np.arange(len(fields)), part.description.get("gaps", ())).cumsum()
        ends = starts + length - 1
        consecutive = (part.rows[ends] - part.rows[starts] == (0, length - 1)).all(axis=1)
        starts = starts[consecutive & (gaps[ends] == gaps[starts])]
    return starts


def window_parameters(table: Tensor, starts: Iterable[int], window: int) -> Tensor:
    """(windows, P * window), from (N, P). The last row stands for any beyond it."""
    steps = np.add.outer(list(starts), np.arange(window)).clip(max=len(table) - 1)
    return table[to_device(steps, table.device)].mT.flatten(1)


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
    """The training or validation set: windows of the "data", each with its "input" if any."""

    def __init__(self, cfg: Settings, fields: Split, norms: Norms, device: torch.device) -> None:
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.device = device
        self.context = read_context(fields.get("parameters"), norms, device)
        starts = window_starts(fields["data"], cfg.window)
        blank = blank_rows(fields, norms)[starts[:, None] + np.arange(cfg.window)].all(1)
        self.rows = starts[~blank].tolist()
        if not self.rows:
            short = f"{fields['data'].name} has no file with {cfg.window} consecutive steps"
            raise InputError(f"{short}; lower markov_order, or stack the steps in one file")
        self.grid = fields["data"].grid
        size = [min(side, cfg.crop or side) for side in self.grid]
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
        self.amplitude = functools.cache(self.measure_amplitude)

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
        pick = self.shuffler.pick(step * self.cfg.batch_size + position)
        rng = np.random.default_rng([self.cfg.seed, common.MIXING, step, position])
        if len(self) < 3 or rng.random() >= self.cfg.mixing:
            return [self.rows[pick]], [1.0]
        others = (pick + 1 + rng.choice(len(self) - 1, 2, replace=False)) % len(self)
        weights = (1 + 2 * np.cos(2 * np.pi * (rng.random() + np.arange(3) / 3))) / 3
        return [self.rows[each] for each in (pick, *others)], weights.tolist()

    def measure_amplitude(self, row: int) -> tuple[Tensor, Tensor]:
        """A whole sample's own mean and deviation, for `standardize`."""
        x = self.norms["data"].encode(self.fields["data"].read(row, device=self.reader))
        grid = tuple(range(1, x.ndim))
        mean = x.nanmean(grid, keepdim=True)
        return mean, (x - mean).square().nanmean(grid, keepdim=True).sqrt().clamp(min=1e-6)

    def read_window(self, row: int, cells: Cells) -> Tensor:
        """(window, C, *sides), normalized."""
        steps = range(row, row + self.cfg.window)
        x = torch.stack([self.fields["data"].read(step, cells, self.reader) for step in steps])
        x = self.norms["data"].encode(x)
        if self.cfg.standardize:
            mean, std = self.amplitude(row)
            x = (x - mean) / std
        return x

    def draw(self, rows: list[int], weights: list[float], crop: Crop) -> list[Tensor]:
        """The target, (window * C, *sides), and any input."""
        cfg = self.cfg
        x = mix(torch.stack([self.read_window(row, crop.cells) for row in rows]), weights)
        drawn = [crop.apply_symmetry(x, *self.vectors["data"]).flatten(0, 1)]
        if given := self.fields.get("input"):
            factor = self.grid[0] // given.grid[0]
            norm = self.norms["input"]
            y = read_input(given, norm, rows, crop.cells, factor, cfg.wraps, self.reader)
            drawn.append(crop.apply_symmetry(mix(y, weights), *self.vectors["input"]))
        if self.regression:  # diffuse what it leaves, and condition on it too
            guess = mix(self.guess(rows, crop.cells), weights)
            drawn = [drawn[0] - carried(guess, self.norms["data"]), torch.cat([guess, drawn[1]])]
        return drawn

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        cfg = self.cfg
        samples, crops, sigmas, seeds, parameters, mixtures = [], [], [], [], [], []
        for position in positions:
            rng = common.sample_rng(cfg.seed, step, position)
            rows, weights = self.mixture(step, position)
            for _ in range(CROP_TRIES):
                crop = self.shuffler.crop(rng, cfg.augment and step is not None)
                drawn = self.draw(rows, weights, crop)
                if not (self.holed and any(x.isnan().all() for x in drawn)):
                    break
            crops.append(crop)
            mixtures.append((rows, weights, crop))
            sigmas.append(noise_level(cfg, self.quantile(step, position, rng)))
            seeds.append(int(rng.integers(2**63)))
            if cfg.holes:
                holes = random_holes(cfg.holes, drawn[1].shape[1:], seeds[-1])
                drawn[1] = drawn[1].masked_fill(to_device(holes, self.reader), math.nan)
            samples.append(drawn)
            if (table := self.context.parameters) is not None:
                parameters.append(mix(window_parameters(table, rows, cfg.window), weights))
        x, *given = (to_device(torch.stack(x), self.device) for x in zip(*samples, strict=True))
        context = self.context._replace(parameters=torch.stack(parameters) if parameters else None)
        if cfg.static_channels or context.static is not None:
            places = [places_of(crop, self.grid, self.device) for crop in crops]
            context = context._replace(places=torch.stack(places))
        sigma = to_device(sigmas, self.device)
        condition = given[0] if given else None
        extra = {role: self.read_extra(role, mixtures) for role in self.extra}
        return Batch(x, condition, sigma, seeds, self.shuffler.wraps, context, extra)

    def read_extra(self, role: str, mixtures: list[tuple[list[int], list[float], Crop]]) -> Tensor:
        samples = []
        for rows, weights, crop in mixtures:
            x = torch.stack([self.fields[role].read(row, crop.cells, self.device) for row in rows])
            x = mix(self.norms[role].encode(x), weights)
            samples.append(crop.apply_symmetry(x, *self.vectors[role]))
        return torch.stack(samples)

    def quantile(self, step: int | None, position: int, rng: np.random.Generator) -> float:
        """Of a noise level, stratified over the batch, which steadies the gradient."""
        if step is None:  # shuffled, or a level would go with a date
            return (self.shuffler.pick(position) + rng.random()) / len(self)
        return (position + rng.random()) / self.cfg.batch_size


def fit_sigma_max(train_set: Examples) -> float:
    """Sampling starts from noise alone. At 8 times a mode's amplitude, that is 0.8% too narrow."""
    train_set.cfg.sigma_max = least = 80.0
    train_set = copy.copy(train_set)  # sampling takes whole fields, so look beyond the crops
    window = np.minimum(train_set.grid, 256 if len(train_set.grid) == 2 else 64)
    size = np.maximum(window, train_set.shuffler.size).tolist()
    train_set.shuffler = dataclasses.replace(train_set.shuffler, size=size)
    picks = common.spread_out(len(train_set), 32)
    power = torch.zeros((), device=train_set.device)
    for pick in picks:
        x = train_set.batch(None, [pick]).x[0].nan_to_num()
        modes = torch.fft.rfftn(x, dim=tuple(range(1, x.ndim)), norm="ortho")
        power = power + modes.abs().square().sum(0) / len(picks)  # the channels may move as one
    amplitude = power.max().sqrt().item()
    sigma_max = max(least, float(round(8 * amplitude)))
    say(f"sigma_max is {sigma_max:g}: 8 times the strongest Fourier mode, or at least {least:g}")
    require(train_set.cfg.sigma_min < sigma_max, "sigma_min must be below sigma_max")
    return sigma_max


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
    choose_maps(cfg, train, valid, geography, 8)
    smooth = not (norms["data"].has_log or cfg.augment) and cfg.train_input is None
    mixing = float(geography and smooth and 3 <= len(data) < 2000)
    cfg.choose("mixing", mixing, "for few and near-Gaussian fields of one place")
    input_noise = 0.25 if geography and "input" in train and not cfg.augment else 0.0
    cfg.choose("input_noise", input_noise, "against overfitting one place's few samples")
    choose_crop(cfg, data, 8 * cfg.factor)
    values = data.channels * cfg.window * 2**cfg.ndim  # in a patch of side 2
    fits = values <= 96 if cfg.widths == AUTO else 2 * values <= cfg.widths[0]
    patched = fits and min(data.grid) >= 8 and not cfg.holes  # holes' edges cut through patches
    cfg.choose("patch", 2 if patched else 1, "2 if the first width holds it, and without holes")
    values = values // 2**cfg.ndim * cfg.patch**cfg.ndim
    width = 48 if values <= 24 else max(16 * math.ceil(values / 16), 64)
    scale = data_scale(cfg, data)
    deeper = max(width, 64) if cfg.ndim == 2 else width
    widths = (scale * width, *[scale * deeper] * scale.bit_length())
    cfg.choose("widths", widths, f"for {values} values in a patch, and the amount of data")
    levels = sum(width**2 / 2 ** (cfg.ndim * at) for at, width in enumerate(cfg.widths))
    products = 4 * cfg.blocks * levels * (3 / cfg.patch) ** cfg.ndim
    choose_schedule(cfg, data, products)
    say("this model draws ensembles")


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    """Read the data, and settle the keys that are "auto"."""
    if cfg.train_input is None:
        for key in ("valid_input", "input_noise", "holes", "standardize", "linear_path"):
            require(getattr(cfg, key) in (None, 0, AUTO), f"{key} needs train_input; or drop it")
    else:
        require(not cfg.markov_order, "markov_order is for a prior; drop it or train_input")
    if cfg.linear_path and (cfg.holes or cfg.standardize):
        raise InputError("linear_path goes with neither holes nor standardize; drop one")
    train = open_split(cfg, "train", like={})
    validated = cfg.valid_data is not None or cfg.valid_input is not None
    valid = open_split(cfg, "valid", like=train) if validated else {}
    if "input" in train:
        factor = max(train["data"].grid[0] // train["input"].grid[0], 1)
        for split in filter(None, (train, valid)):
            require_refines(split["data"], split["input"], factor)
    norms = normalize(cfg, train, saved, parent)
    choose_settings(cfg, train, valid, norms)
    train_set, valid_set = make_sets(cfg, train, valid, norms, device)
    if cfg.linear_path:
        add_linear_path(train_set, valid_set, saved or parent)
    if cfg.sigma_max == AUTO:
        cfg.sigma_max = fit_sigma_max(train_set)
    return train_set, valid_set


# Prediction, and the entry points


def open_conditions(
    cfg: Settings, model: Denoiser, count: int, grid: tuple[int, ...], about_input: Json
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


def within_training(context: Context, model: Denoiser) -> Context:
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


class Sampler:
    """Members for each input of a conditional model, or a prior's trajectories."""

    @torch.inference_mode(False)  # guidance needs gradients, whatever the caller has turned off
    def __init__(self, cfg: Settings, model: Denoiser, observed: Observed | None = None) -> None:
        self.cfg = cfg
        self.observed = observed
        self.model = model
        self.device = model.components.device
        self.norm = model.norms["data"]
        self.conditional = "input" in model.norms
        self.limits = Limits(cfg.bounds, self.norm, self.device)
        if cfg.tile:
            model.unet.check_tiles(cfg.wraps)
        if cfg.standardize:
            self.norm = dataclasses.replace(self.norm, std=self.norm.sample_std)
            say("standardize is on: outputs carry the mean amplitude of the training samples")
        if self.conditional:
            require(cfg.input is not None, "input is not set; give input=FILE")
            if cfg.factor > 1 or cfg.time_factor > 1 or cfg.time_mean or np.any(cfg.obs_noise):
                raise InputError("factor, time_factor and obs_noise are for a prior; drop them")

        self.count = cfg.length
        grid = self.norm.grid
        input_norm = model.norms.get("input", self.norm)
        about_input = {}
        if cfg.input is not None:
            self.input = Fields("input", cfg.input, cfg.ndim, input_norm.channels)
            self.factor = cfg.factor * grid[0] // input_norm.grid[0]
            self.count = len(self.input) * cfg.time_factor
            self.count -= 0 if cfg.time_mean else cfg.time_factor - 1
            grid = tuple(side * self.factor for side in self.input.grid)
            about_input = self.input.description
            if cfg.time_factor > 1 and not cfg.markov_order:
                raise InputError("time_factor needs a model trained with markov_order of 1 or more")
            if cfg.markov_order and (gaps := about_input.get("gaps")):
                raise InputError(
                    f"input has gaps in time before the rows {gaps}; predict each part"
                )
        cells = BATCH_CELLS if self.conditional else 4 * BATCH_CELLS  # or a prior computes twice
        self.most = cfg.micro_batch or max(cells // math.prod(grid), cfg.batch_size)
        held = min(self.count, self.most) if self.conditional else self.count
        size = 40 * held * self.norm.channels * math.prod(grid)  # the sampler's copies, in float32
        require_memory(size, f"sampling {held} of {grid}", "factor, time_factor or length")
        self.context, absent, checksums = open_conditions(cfg, model, self.count, grid, about_input)
        self.present = ~absent
        self.checksums = [zlib.crc32(observed.y.numpy(force=True).tobytes())] if observed else []
        about_output = about_input
        if cfg.input is not None:
            if cfg.static is None or absent.any():  # or else this may be another region
                hide_unseen(self.input, input_norm, cfg.factor)
            about_output = self.input.description = refine_times(cfg, self.input)
            self.checksums = check_range(input_norm, self.input).checksums.tolist()
        self.checksums += checksums

        members = [cfg.members] if cfg.members else []
        self.shape = (*members, self.count, self.norm.channels, *grid)
        self.pieces = (cfg.members or 1) * (self.count if self.conditional else 1)
        self.batch_size = self.most if self.conditional else 1
        self.description = describe_prediction(self.norm, grid, about_output)
        self.area = self.present * cell_areas(self.description, self.device)

    def seed(self, sample: int) -> int:
        """For the noise of a sample, counted through all members. Other inputs get other noise."""
        checksums = [] if self.cfg.common_noise else self.checksums
        rng = np.random.default_rng([self.cfg.seed, common.PREDICT, sample, *checksums])
        return int(rng.integers(2**63))

    def denoise(
        self, x: Tensor, sigma: float, rows: Iterable[int], y: Tensor | None = None
    ) -> Tensor:
        context = within_training(self.context, self.model)
        if context.parameters is not None:
            parameters = window_parameters(context.parameters, rows, self.cfg.window)
            context = context._replace(parameters=parameters)
        with autocast(self.cfg, self.device):
            sigmas = x.new_full((len(x),), sigma)
            return self.model(x, sigmas, y, self.cfg.wraps, context, self.cfg.tile)

    def draw_conditional(self, samples: range) -> Tensor:
        rows = [each % self.count for each in samples]
        cells = [np.arange(side) for side in self.present.shape[1:]]
        norm = self.model.norms["input"]
        y = read_input(self.input, norm, rows, cells, self.factor, self.cfg.wraps, self.device)
        known = self.present & (~y.isnan().all(dim=1, keepdim=True) | bool(self.cfg.holes))
        guess = y.new_zeros(())
        if regression := self.model.regression:
            guess = regression(read_features(self, regression, rows), cells)
            y = torch.cat([guess, y], dim=1)

        def posterior(x: Tensor, sigma: float) -> Tensor:
            return self.denoise(x, sigma, rows, y).detach() * known  # missing cells had no loss

        x = sample(self.cfg, posterior, known, [self.seed(each) for each in samples])
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        return self.limits.apply(self.norm.decode(x + carried(guess, self.norm))).where(
            known, math.nan
        )

    @torch.inference_mode(False)
    def draw_trajectory(self, member: int) -> Tensor:
        cfg = self.cfg
        known = torch.cat([self.present] * cfg.window)
        like = self.present.expand(1, max(self.count, cfg.window), *self.present.shape)
        observations = None
        if self.observed:
            observations = observe_anything(self.observed, self.norm, like[0])
        elif cfg.input is not None:
            y = torch.stack([self.input.read(row) for row in range(len(self.input))])
            observations = observe_blocks(cfg, y.to(self.device), self.norm, self.area)

        def posterior(x: Tensor, sigma: float) -> Tensor:
            def denoise(windows: Tensor, starts: range) -> Tensor:
                return self.denoise(windows, sigma, starts) * known

            bar.update()
            prior = compose(denoise, x[0], cfg.markov_order, self.most)
            x0 = observations.guide(prior, sigma, cfg.solver_steps) if observations else prior[0]
            return x0.detach()[None]

        with common.progress_bar("sampling", range(cfg.sample_steps)) as bar:
            x = sample(cfg, posterior, like, [self.seed(member)])[0, : self.count]
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        norm = self.norm
        means = None
        if cfg.input is not None and cfg.bounds:  # the limits keep the means, and a floor would not
            means = block_means_of(self.area, cfg.factor)
            bounded = self.limits.low.isfinite().cpu()
            norm = dataclasses.replace(norm, minimum=norm.minimum.masked_fill(bounded, -math.inf))
        x = norm.decode(x)
        if means and not np.any(cfg.obs_noise):  # a mean at the lower bound leaves no cell above it
            dry = repeat_blocks(y.to(self.device) <= self.limits.low, cfg.factor)
            for step in range(cfg.time_factor if cfg.time_mean else 1):
                x[step :: cfg.time_factor] = self.limits.low.where(dry, x[step :: cfg.time_factor])
        return self.limits.apply(x.nan_to_num(), means).where(self.present, math.nan)

    def draw(self, pieces: range) -> Iterator[Block]:
        """A piece is one sample of a conditional model, or one member's whole trajectory."""
        for start in pieces[:: self.batch_size]:
            if self.conditional:
                first = start
                x = self.draw_conditional(range(start, min(start + self.batch_size, pieces.stop)))
            else:
                first = start * self.count
                x = self.draw_trajectory(start)
            for index, field in enumerate(x, start=first):
                yield index, field, [0] * field.ndim


def refine_times(cfg: Settings, given: Fields) -> Json:
    """The observations' description, for steps of which only the observed ones have a date."""
    about = given.description
    if not about.get("times"):
        return about
    times = [None] * (len(given) * cfg.time_factor)
    if not cfg.time_mean:
        times = times[: len(times) + 1 - cfg.time_factor]
    times[:: cfg.time_factor] = about["times"]
    rows = given.parts[0].chosen.rows
    stride = math.prod(rows[2:]) if isinstance(rows, tuple) and cfg.markov_order else 1
    step = about["step"] * stride / cfg.time_factor if about.get("step") else None
    gaps = [row * cfg.time_factor for row in about["gaps"]]
    return about | {"times": times, "gaps": gaps, "step": step, "time_mean": cfg.time_mean}


@torch.inference_mode(False)
def averaged_model(saved: Checkpoint, device: str | torch.device) -> Denoiser:
    with torch.random.fork_rng(devices=[]):
        model = Denoiser(common.restore(Settings, saved["config"]), common.norms_in(saved))
    load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Denoiser:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(common.load_checkpoint(path, SCRIPT, PROGRAM), device)


def sampling_settings(cfg: Settings, model: Denoiser) -> Settings:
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


def generate(
    model: Denoiser, x: Values | None = None, observe: Operator | None = None, **keys: Any
) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys.

    With `observe`, a prior draws `length` steps for which observe(trajectory) is `x`, to within
    `obs_noise`. It may be any differentiable function of (T, C, *grid) in physical units.
    """
    require(x is None or common.is_samples(x), "the input must be an array, a tensor or a Dataset")
    if refused := keys.keys() & {"input", "output", "checkpoint", "device"}:
        raise InputError(f"generate takes no {min(refused)}: give it an array, and use load")
    with as_a_library():
        observed = None
        if observe:
            require(
                x is not None and "input" not in model.norms, "observe needs a prior, and its x"
            )
            with torch.inference_mode(False):
                noise = torch.as_tensor(keys.pop("obs_noise", 0.0))
                observed = Observed(torch.as_tensor(x).detach().clone(), observe, noise)
        cfg = sampling_settings(Settings(input=None if observe else x, **keys), model)
        require(not observe or cfg.length >= cfg.window, f"length must be at least {cfg.window}")
        sampler = Sampler(cfg, model, observed)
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
