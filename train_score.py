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


@dataclasses.dataclass
class Settings:
    # Data
    train_data: Source | None = None  # the fields to generate: a path, glob, object or list
    valid_data: Source | None = None  # held-out fields, for valid_loss and best.pt
    train_input: Source | None = None  # the fields to condition on; null learns a sequence prior
    valid_input: Source | None = None  # the fields that valid_data is conditioned on
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; for scalar fields only
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    input_transform: Transform | tuple[Transform, ...] = "none"  # the same, for the input
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)
    input_noise: NonNegative = 0.0  # fresh noise on the training input, in normalized units
    standardize: bool = False  # scale each target on its own; outputs have the mean amplitude
    markov_order: Natural = 0  # a sequence prior learns windows of 2 * markov_order + 1 steps

    # Model
    widths: tuple[Count, ...] = (32, 64, 128)  # channels at each level of the U-Net
    blocks: Count = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Count = 1  # side of the patches that the U-Net takes as cells; 2 is 2^ndim times faster
    static_channels: Natural = 0  # learned maps, as of coasts; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = 80.0  # highest noise level
    sigma_distribution: Literal["lognormal", "loguniform"] = "lognormal"  # of σ in training
    sigma_median: Positive = 0.3  # median of the log-normal
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples or windows a rank holds; null is batch_size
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
    input: Source | None = None  # fields to condition on, or a prior's observations
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    tile: Count | None = None  # side of the tiles the network sees at once; null is whole fields
    sample_steps: Count = 32  # noise levels that the sampler visits
    stochasticity: NonNegative = 0.0  # fresh noise in sampling: 0 is the ODE, 1 the reverse SDE
    length: Count = 16  # steps to draw from a prior that has no input
    factor: Count = 1  # an observation is the mean of this many cells along each axis
    time_factor: Count = 1  # observations are this many steps apart
    obs_noise: NonNegative | tuple[NonNegative, ...] = 0.0  # their error, in physical units
    solver_steps: Count = 4  # iterations of the guidance's linear solve at each noise level

    def __post_init__(self) -> None:
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each level, as in [32,64]")
        require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")

    @property
    def window(self) -> int:
        return 2 * self.markov_order + 1

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = "train_score.py"  # a renamed copy still opens this script's experiments and runs
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "input_transform", "log_epsilon", "standardize"),
    *("markov_order", "widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max"),
)
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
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
            return recompute(self, x, sigma, wraps, use_reentrant=False)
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


class Denoiser(nn.Module):
    """D(x; σ) = c_skip x + c_out UNet(c_in x; σ) ≈ E[x₀ | x, condition] (EDM, equation 7).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    Fields are smooth in space and time, so one σ_data for all would bury the detail under the mean.
    """

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.patch, cells = cfg.patch, cfg.patch**cfg.ndim
        variables, *grid = norms["data"].never_seen.shape
        size = cfg.window * variables * cells
        conditions = len(norms["input"].mean) if "input" in norms else 0
        self.unet = UNet(cfg, size + (conditions + cfg.static_channels) * cells, size)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        maps = torch.zeros(cfg.static_channels, *grid)
        self.static = nn.Parameter(maps) if cfg.static_channels else None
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
        self,
        x: Tensor,  # (B, window * C, *grid)
        sigma: Tensor,  # (B,)
        condition: Tensor | None,  # (B, input channels, *grid)
        wraps: tuple[bool, ...],
        tile: int | None = None,
    ) -> Tensor:
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip, c_out = (self.sigma_data * c_in) ** 2, s * self.sigma_data * c_in

        static = None if self.static is None else self.static.expand(len(x), *self.static.shape)
        h = torch.cat([each for each in (x, condition, static) if each is not None], dim=1)
        h, inside = extend(h, self.patch * self.unet.stride, wraps)
        h, size = to_patches(h, self.patch), len(self.components)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = h[..., :size] @ self.components
        h = torch.cat([c_in * z, h[..., size:]], dim=-1)
        if tile:
            h = self.unet.tiled(h, sigma, wraps, math.ceil(tile / self.patch))
        else:
            h = self.unet(h, sigma, wraps)
        with torch.autocast(x.device.type, enabled=False):
            x0 = (c_skip * z + c_out * h) @ self.components.T
        return from_patches(x0, self.patch)[inside]


# Batches and the loss


class Batch(NamedTuple):
    x: Tensor  # (B, window * C, *grid), normalized, NaN where missing
    condition: Tensor | None  # (B, input channels, *grid), likewise
    sigma: Tensor  # (B,)
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: tuple[bool, ...]


def noise_seed(cfg: Settings, stream: int, index: int) -> int:
    return int(np.random.default_rng([cfg.seed, stream, index]).integers(2**63))


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def noise_level(cfg: Settings, quantile: float) -> float:
    """The training distribution of σ, between sigma_min and sigma_max, by its inverse CDF."""
    low, high = math.log(cfg.sigma_min), math.log(cfg.sigma_max)
    if cfg.sigma_distribution == "loguniform":
        return math.exp(low + quantile * (high - low))
    normal = statistics.NormalDist(math.log(cfg.sigma_median), cfg.sigma_spread)
    return math.exp(normal.inv_cdf((1 - quantile) * normal.cdf(low) + quantile * normal.cdf(high)))


class Examples:
    """The training or validation set: normalized windows, each with its condition."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        self.cfg, self.fields, self.norms = cfg, fields, norms
        data = fields["data"]
        self.starts = data.window_starts(cfg.window)
        short = f"{data.name} has no file with {cfg.window} consecutive steps"
        require(len(self.starts), f"{short}; lower markov_order, or stack the steps in one file")
        self.size = [min(side, cfg.crop or side) for side in data.grid]
        # A crop of a periodic axis is not periodic.
        whole = [size == side for size, side in zip(self.size, data.grid, strict=True)]
        self.wraps = tuple(wrap and full for wrap, full in zip(cfg.wraps, whole, strict=True))
        self.order = functools.lru_cache(maxsize=2)(self._order)

    def __len__(self) -> int:
        return len(self.starts)

    def _order(self, epoch: int) -> Array:
        return np.random.default_rng([self.cfg.seed, ORDER, epoch]).permutation(len(self))

    def read(self, index: int, rng: np.random.Generator, augment: bool) -> list[Array]:
        """A window and then its condition, if any, under the same crop and symmetry."""
        cfg, data, row = self.cfg, self.fields["data"], int(self.starts[index])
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

        window = np.stack([data.read(row + t, region) for t in range(cfg.window)])
        x = self.norms["data"].encode(window)
        if cfg.standardize:
            whole = np.ma.masked_invalid(self.norms["data"].encode(data.read(row)))
            grid = tuple(range(1, whole.ndim))
            mean, std = whole.mean(grid, keepdims=True), whole.std(grid, keepdims=True)
            x = (x - mean.filled(0)) / std.filled(1).clip(1e-6)
        arrays = [x.reshape(-1, *self.size).astype(np.float32, copy=False)]
        if "input" in self.fields:
            arrays.append(self.norms["input"].encode(self.fields["input"].read(row, region)))
        return [array.transpose(0, *axes + 1) for array in arrays]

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
            sigmas.append(noise_level(cfg, (position + rng.random()) / strata))
            seeds.append(int(rng.integers(2**63)))
        arrays = [np.array(sigmas, np.float32), *map(np.stack, zip(*examples, strict=True))]
        sigma, x, *rest = (t.pin_memory() if pin else t for t in map(torch.from_numpy, arrays))
        return Batch(x, rest[0] if rest else None, sigma, seeds, self.wraps)


def denoising_loss(
    model: Callable[..., Tensor], batch: Batch, device: torch.device, input_noise: float = 0.0
) -> Tensor:
    """λ(σ) |D(x₀ + σ ε; σ) - x₀|² (EDM, equation 8), averaged over each sample's known cells."""
    x0, sigma = batch.x.to(device, non_blocking=True), batch.sigma.to(device, non_blocking=True)
    known, x0, streams = ~x0.isnan(), x0.nan_to_num(), generators(batch.seeds, device)
    x = x0 + sigma.view(-1, *[1] * (x0.ndim - 1)) * noise_like(x0, streams)
    condition = batch.condition
    if condition is not None:
        condition = condition.to(device, non_blocking=True)
        if input_noise:
            condition = condition + input_noise * noise_like(condition, streams)
        condition = condition.nan_to_num()
    error = (model(x, sigma, condition, batch.wraps) - x0).square() * known
    return (1 + sigma**-2) * error.flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)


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


def open_fields(cfg: Settings, split: str, like: dict[str, Fields]) -> dict[str, Fields]:
    """The "data" and "input" of a split, where given, with as many channels as those `like`."""
    fields = {}
    for role in ("data", "input"):
        if (source := getattr(cfg, f"{split}_{role}")) is not None:
            channels = like[role].channels if role in like else None
            fields[role] = Fields(f"{split}_{role}", source, cfg.ndim, channels)
    sizes = {each.name: (len(each), *each.grid) for each in fields.values()}
    require(len(set(sizes.values())) <= 1, f"pairs must agree in (N, *grid), but are {sizes}")
    return fields


def load_data(cfg: Settings, saved: dict[str, Any]) -> tuple[Examples, Examples | None]:
    """Open, check and describe the data. A resumed run keeps its normalization."""
    require(cfg.train_data, "train_data is not set; give train_data=FILE or --experiment NAME")
    if cfg.train_input is None:
        for key in ("valid_input", "input_noise", "standardize"):
            require(not getattr(cfg, key), f"{key} needs train_input; set that or drop {key}")
    else:
        require(not cfg.markov_order, "markov_order is for a prior; drop it or train_input")
        paired = (cfg.valid_data is None) == (cfg.valid_input is None)
        require(paired, "with train_input, give both valid_data and valid_input, or neither")
    train = open_fields(cfg, "train", like={})
    valid = open_fields(cfg, "valid", like=train)
    grids = {each.grid for each in (*train.values(), *valid.values())}
    fixed = len(grids) == 1 and not (cfg.crop or cfg.augment)
    require(fixed or not cfg.static_channels, "static_channels needs one grid, no crop, no augment")

    if saved:
        before = {key: saved["config"][key] for key in MODEL_KEYS} | saved["shapes"]
        now = {key: getattr(cfg, key) for key in MODEL_KEYS} | shapes(train)
        for key in before | now:
            changed = f"{key} is {now.get(key)}, but was {before.get(key)} in {cfg.run_dir}"
            require(now.get(key) == before.get(key), f"{changed}; restore it or use a new run_dir")

    norms, transforms = {}, {"data": cfg.transform, "input": cfg.input_transform}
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


@torch.no_grad()
def validate(cfg: Settings, job: Job, model: Denoiser, examples: Examples) -> float:
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        with job.autocast():
            total += denoising_loss(model, examples.batch(None, piece), job.device).sum()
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
    model = Denoiser(cfg, examples.norms).to(job.device)
    if not saved:
        model.fit_components(examples)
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
    names = [name for name, _ in model.named_parameters()]
    if saved:
        model.load_state_dict(saved["model"])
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
                "model": model.state_dict(),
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
                    losses = denoising_loss(forward, batch, job.device, cfg.input_noise)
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
                line["valid_loss"] = validate(cfg, job, model, held_out)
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


# Sampling

Denoise = Callable[[Tensor, float], Tensor]  # (x, σ) to an estimate of x₀
Linearized = tuple[Tensor, Callable[[Tensor], Tensor]]  # D(x), and v ↦ vᵀ ∂D/∂x


def sample(cfg: Settings, denoise: Denoise, like: Tensor, seeds: Sequence[int]) -> Tensor:
    """A second-order multistep solver on EDM's noise levels (equation 5).

    It is DPM-Solver++(2M) (Lu et al., arXiv 2211.01095) but for the weight of the correction,
    which agrees for short steps and fades for long ones, where the original inflates the spread.
    """
    ends = cfg.sigma_max ** (1 / 7), cfg.sigma_min ** (1 / 7)
    sigmas = (np.linspace(*ends, cfg.sample_steps) ** 7).tolist()
    streams, eta = generators(seeds, like.device), cfg.stochasticity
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
        x0, previous, h_previous = denoise(x, lower), x0, h
    return x0


def compose(denoise: Denoise, x: Tensor, sigma: float, order: int, most: int) -> Linearized:
    """Denoise a trajectory (T, C, *grid) by windows (Rozet & Louppe, arXiv 2306.10574).

    Each step comes from the window centred on it, or from the nearest one at the two ends. The
    graph of only `most` windows is kept, and the others are computed again when they are needed.
    """
    count, times = len(x) - 2 * order, torch.arange(len(x))
    owner = (times - order).clamp(0, count - 1)

    def run(first: int) -> tuple[Tensor, Tensor, Tensor]:
        last = min(first + most, count)
        stretch = x[first : last + 2 * order].detach().requires_grad_()
        windows = stretch.unfold(0, 2 * order + 1, 1).movedim(-1, 1)
        denoised = denoise(windows.flatten(1, 2), sigma).view(windows.shape)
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
    """Means of blocks in physical units, at every `time_factor`-th step; NaN is unobserved.

    The means are compared in normalized units. For a log variable that is the log of the mean,
    never the mean of the logs, and it stays close to linear however far off the estimate is.
    """

    def __init__(self, cfg: Settings, y: Array, norm: Normalization, present: Tensor) -> None:
        self.factor, self.ndim, self.present = cfg.factor, cfg.ndim, present
        self.times = slice(0, len(y) * cfg.time_factor, cfg.time_factor)
        noise = common.one_each(cfg.obs_noise, y.shape[1], "obs_noise", "one for each channel")
        error = norm.encode(y + np.reshape(noise, norm.mean.shape)) - norm.encode(y)
        self.y, self.error, self.log, self.std = (
            torch.tensor(array, dtype=torch.float32, device=present.device)
            for array in (norm.encode(y), error, norm.log, norm.std.clip(1e-6))
        )
        self.cells = self.block_sums(present[None].float())
        self.seen = ~self.y.isnan() & (self.cells > 0)

    def block_sums(self, x: Tensor) -> Tensor:
        pool = F.avg_pool2d if self.ndim == 2 else F.avg_pool3d
        return pool(x, self.factor, divisor_override=1)

    def spread(self, blocks: Tensor) -> Tensor:
        for axis in range(2, blocks.ndim):
            blocks = blocks.repeat_interleave(self.factor, axis)
        return blocks

    def linearize(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """The misfit y - A(x₀), and the derivative of each block's A by each of its cells."""
        x0, cells = x0[self.times] * self.present, self.cells.clamp(min=1)
        mean = self.block_sums(x0) / cells
        exponent = self.log * self.std * (x0 - self.spread(mean))
        ratio = exponent.clamp(max=60).exp() * self.present  # 1 where there is no log
        total = self.block_sums(ratio).clamp(min=1)
        misfit = self.y - mean - self.log * (total / cells).log() / self.std
        return misfit.where(self.seen, 0), ratio / self.spread(total)

    def guide(self, prior: Linearized, sigma: float, iterations: int) -> Tensor:
        """E[x₀ | x, y] by moment matching (Rozet et al., arXiv 2405.13712).

        With p(x₀ | x) taken as N(D, Σ), where Σ = σ² ∂D/∂x by Tweedie's formula, this is
        D + Σ Aᵀ (R + A Σ Aᵀ)⁻¹ (y - A(D)). A network's Σ is not quite symmetric, so the solve is
        by generalized conjugate residuals rather than conjugate gradients.
        """
        x0, vjp = prior
        residual, slope = self.linearize(x0)
        basis: list[tuple[Tensor, Tensor]] = []
        for _ in range(iterations):
            direction = residual / residual.abs().max().clamp(min=1e-30)  # in range for fp16
            lifted = torch.zeros_like(x0)
            lifted[self.times] = slope * self.spread(direction)
            shift = sigma**2 * vjp(lifted)
            image = self.error**2 * direction + self.block_sums(slope * shift[self.times])
            image = image.where(self.seen, 0)
            size = image.norm()
            for old_shift, old_image in basis:
                overlap = (image * old_image).sum()
                shift, image = shift - overlap * old_shift, image - overlap * old_image
            if (new := image.norm()) <= 1e-3 * size:
                break  # nothing left that rounding would not swamp
            shift, image = shift / new, image / new
            basis.append((shift, image))
            stride = (residual * image).sum()
            x0, residual = x0 + stride * shift, residual - stride * image
        return x0


def trajectory_denoiser(cfg: Settings, denoise: Denoise, given: Observations | None) -> Denoise:
    """From a denoiser of windows, one of a trajectory (1, T, C, *grid) given observations."""

    def posterior(x: Tensor, sigma: float) -> Tensor:
        prior = compose(denoise, x[0], sigma, cfg.markov_order, cfg.micro_batch or cfg.batch_size)
        return (given.guide(prior, sigma, cfg.solver_steps) if given else prior[0])[None]

    return posterior


def predict(cfg: Settings, job: Job) -> None:
    path = Path(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"))
    saved = common.load_checkpoint(path, SCRIPT)
    cfg = dataclasses.replace(cfg, **{key: saved["config"][key] for key in MODEL_KEYS})
    norms = {role: Normalization.from_state_dict(n) for role, n in saved["normalization"].items()}
    model = Denoiser(cfg, norms).to(job.device).requires_grad_(False)
    model.load_state_dict(saved["ema"])
    norm, conditional = norms["data"], "input" in norms
    if cfg.standardize:
        norm = dataclasses.replace(norm, std=norm.sample_std)
        say("standardize is on: outputs carry the mean amplitude of the training samples")

    fields, count, (channels, *grid) = None, cfg.length, norm.never_seen.shape
    require(cfg.input or not conditional, "this model is conditional; give input=FILE")
    if cfg.input is not None:
        role, transform = ("input", cfg.input_transform) if conditional else ("data", cfg.transform)
        fields = Fields("input", cfg.input, cfg.ndim, len(norms[role].mean))
        Normalization.fit(fields, transform, cfg.log_epsilon).report(fields)
        count, grid = len(fields), list(fields.grid)
        if conditional:
            plain = cfg.factor == cfg.time_factor == 1 and not np.any(cfg.obs_noise)
            require(plain, "factor, time_factor and obs_noise are for a sequence prior; drop them")
        else:
            linked = cfg.markov_order or cfg.time_factor == 1
            require(linked, "time_factor needs a model trained with markov_order of 1 or more")
            count, grid = (count - 1) * cfg.time_factor + 1, [side * cfg.factor for side in grid]
    absent = norm.never_seen
    if absent.shape != (channels, *grid):
        other = f"input and factor give a grid of {tuple(grid)}, not the trained {absent.shape[1:]}"
        require(not cfg.static_channels, f"{other}, which static_channels ties this model to")
        if absent.any():
            say(f"{other}: the training data's mask is not applied")
        absent = np.zeros((channels, *grid), bool)
    present = torch.from_numpy(~absent).to(job.device)
    observations = None
    if fields and not conditional:
        y = np.stack([fields.read(row) for row in range(len(fields))])
        observations = Observations(cfg, y, norm, present)

    def denoise(x: Tensor, sigma: float, known: Tensor, condition: Tensor | None = None) -> Tensor:
        with job.autocast():
            x0 = model(x, x.new_full((len(x),), sigma), condition, cfg.wraps, cfg.tile)
        return x0 * known  # missing cells were 0 in training, and had no loss

    def draw(denoiser: Denoise, like: Tensor, piece: range) -> Tensor:
        def counted(x: Tensor, sigma: float) -> Tensor:
            bar.update()
            return denoiser(x, sigma)

        return sample(cfg, counted, like, [noise_seed(cfg, PREDICT, index) for index in piece])

    members = cfg.members or 1
    shape = (*([members] if cfg.members else []), count, channels, *grid)
    output = common.Output(Path(cfg.output or Path(cfg.run_dir, "prediction.npy")), shape, fields)
    if job.rank == 0:
        output.create()
    dist.barrier()

    most = cfg.micro_batch or cfg.batch_size
    pieces = job.share(members * count, most) if conditional else job.share(members, 1)
    bar = common.progress_bar("sampling", len(pieces) * cfg.sample_steps)
    for piece in pieces:
        if fields and conditional:
            rows = norms["input"].encode(np.stack([fields.read(index % count) for index in piece]))
            condition = torch.from_numpy(rows).to(job.device)
            known = present & ~condition.isnan().all(dim=1, keepdim=True)
            given = functools.partial(denoise, known=known, condition=condition.nan_to_num())
            x = draw(given, known, piece)
        else:
            known, like = present, present.expand(1, max(count, cfg.window), *present.shape)
            prior = functools.partial(denoise, known=torch.cat([present] * cfg.window))
            x = draw(trajectory_denoiser(cfg, prior, observations), like, piece)[:, :count]
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        for index, block in zip(piece, x.where(known, math.nan).cpu().numpy(), strict=True):
            output.write(index, norm.decode(block))

    bar.close()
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
