"""Diffusion models of physical fields: posterior sampling, and sequences guided by observations.

    python tools/demo_data.py
    torchrun --nproc_per_node=2 train_score.py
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
import itertools
import json
import math
import os
import statistics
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
from common import AUTO, Array, Block, Cells, Checkpoint, Context, Count, Crop, Decay, Fields
from common import InputError, Json, Mixture, Natural, NonNegative, Normalization, Norms, OneTo1024
from common import OneTo65536, Positive, RunFolder, Share, Source, Split, Values, Widths, Wraps
from common import ZeroTo1024
from common import block_means, block_sums, count_channels, repeat_blocks, require, say, to_device

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Network = TypeVar("Network", bound=nn.Module)


@dataclasses.dataclass
class Settings(common.PairSettings):
    """The method's keys. Those of data and of a run are inherited, and --help lists them all."""

    # Data
    train_input: Source | None = None  # fields to condition on; with null, it learns a prior
    mixing: Share = 0.0  # share of samples replaced by mixes of three; for Gaussian fields
    input_noise: NonNegative = 0.0  # fresh noise on the training input, in normalized units
    holes: Decay = 0.0  # hide up to this share of each training input, and learn to fill its gaps
    standardize: bool = False  # give each target unit variance; outputs lose their own amplitude
    markov_order: ZeroTo1024 = 0  # a prior learns windows of 2 * markov_order + 1 steps
    fill_gaps: bool = AUTO  # fill cells that every training sample lacks, or leave them NaN
    detrend: ZeroTo1024 = AUTO  # wavelengths above so many cells are kriged, not learned

    # Model
    widths: Widths = AUTO  # channels at each level of the U-Net
    blocks: OneTo1024 = 1  # residual blocks at each level, on the way down and on the way up
    patch: OneTo1024 = AUTO  # the U-Net sees squares of this side as one cell; larger is faster
    static_channels: ZeroTo1024 = AUTO  # learned maps of the region; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = AUTO  # highest noise level; auto suits it to the data
    sigma_distribution: Literal["lognormal", "loguniform"] = "lognormal"  # of σ in training
    sigma_median: Positive = 0.4  # median of the log-normal
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    linear_path: bool = False  # a ridge regression on the whole input makes the first guess
    holdout: Decay = AUTO  # share of the training rows that are kept back to calibrate the spread

    # Optimization
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW; Muon uses that for the outer layers
    lr: Positive = AUTO  # peak learning rate; it then falls linearly to 0
    betas: tuple[Decay, Decay] = (0.9, 0.95)  # decay of the two moments; the first is momentum
    warmup: Natural = AUTO  # steps over which the learning rate rises
    weight_decay: NonNegative = AUTO  # decoupled, as in AdamW
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # decay of the weights' moving average, once it has warmed up
    activation_checkpointing: bool = False  # compute each block twice, to save memory

    # Prediction
    input: Source | None = None  # fields to condition on, or a prior's observations
    sample_steps: OneTo65536 = 32  # noise levels that the sampler visits
    sample_range: tuple[Positive, Positive] | None = None  # [high,low] σ, for few steps
    stochasticity: NonNegative = 1.0  # fresh noise in sampling: 0 is the ODE, 1 the reverse SDE
    length: Count = 16  # steps to draw from a prior that has no input
    factor: OneTo1024 = 1  # an observation is the mean of this many cells along each axis
    time_factor: OneTo1024 = 1  # observations are this many steps apart
    time_mean: bool = False  # an observation is the mean of those steps, as a daily mean is
    obs_noise: NonNegative | tuple[NonNegative, ...] = 0.0  # the observations' error
    solver_steps: Count = 4  # iterations of the guidance's linear solve at each noise level
    script: str = "train_score.py"  # leave it: it tells a copy which original it is from

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma_max != AUTO:
            require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")

    @property
    def window(self) -> int:
        return 2 * self.markov_order + 1


# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = [*common.ENCODING_KEYS, *common.INPUT_ENCODING_KEYS]
MODEL_KEYS += ["standardize", "holes", "markov_order", "linear_path", "detrend"]
MODEL_KEYS += ["widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max"]
OPTIMIZER_KEYS = ("lr", "betas", "warmup", "weight_decay", "grad_clip", "ema_decay")
SCRIPT = common.Script(
    Settings, __file__, MODEL_KEYS, OPTIMIZER_KEYS, resume_keys=["optimizer", "holdout"]
)

MAX_BAD_STEPS = 10  # steps skipped in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # a loss has diverged at this many times its first value, or times 1 if that is more
FOLDS = 5  # cross-validation folds of the linear path
RIDGES = (0.003, 0.03, 0.3, 3.0)  # its candidate penalties
FITTED_ROWS = 4096  # the most samples to which it is fitted
BATCH_CELLS = 2**16  # `predict` batches small fields up to this many cells
SAMPLER_COPIES = 10  # copies of the fields that the sampler holds at once
EMBEDDING = 64  # numbers that carry the noise level and the parameters to each block
FREQUENCIES = 8  # sines and cosines of log σ, from which those numbers are made
COMPONENT_SAMPLES = 128  # samples used to fit the principal components of a patch
HOLDOUT = 0.15  # the default share of the rows that calibrate the spread
INFLATION_SAMPLES = 16  # samples from those rows that are used
INFLATION_LEVELS = 10  # at so many noise levels
MOST_INFLATION = 1.5  # beyond this, the network gets inputs too unlike those of training
LAND_SAMPLES = 10  # a cell that so many samples all lack is taken for land
DETAIL_WAVELENGTH = 8  # in cells, up to which the network learns a single scene
MOST_MISS = 2  # a member may miss an observed cell by this many times obs_noise
RHO = 7  # noise levels are evenly spaced in σ^(1/ρ) (EDM, equation 5)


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
    needs_fp32 = x.is_cpu and min(x.shape[2:]) <= 2
    if any(wraps):
        x = WrapAround.apply(x, wraps, 1)
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    weight, bias = layer.parameters()
    with torch.autocast("cpu", enabled=False) if needs_fp32 else contextlib.nullcontext():
        return conv(x.float() if needs_fp32 else x, weight, bias, padding=padding)


def with_random_weights(network: Network, generator: torch.Generator) -> Network:
    """A copy for checking tiles. An untrained network puts out about 0, which hides any seam."""
    probe = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    for weight in probe.parameters():
        weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
    return probe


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
        self.embed = nn.Sequential(nn.Linear(2 * FREQUENCIES, EMBEDDING), nn.SiLU())
        self.stem = nn.Linear(inputs, cfg.widths[0])
        self.head = nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width) for width in cfg.widths)
        self.stride = 2 ** len(pairs)
        # No cell sees further: a level's 4 * blocks kernels each reach one of its cells, and the
        # sizes of those cells sum to under 2 * stride.
        self.halo = 8 * cfg.blocks * self.stride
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
        frequencies = torch.arange(1, FREQUENCIES + 1, device=x.device)
        angles = sigma.log()[:, None] * frequencies / FREQUENCIES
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
            cells, own = common.with_halo(range(start, stop), side, wraps[axis - 1], self.halo)
            slab = x.index_select(axis, to_device(cells, x.device))
            slab = self.tiled(slab, sigma, slab_wraps, parameters, tile)
            pieces.append(slab.narrow(axis, own.start, stop - start))
        return torch.cat(pieces, axis)

    def check_tiles(self, wraps: Wraps) -> None:
        """Refuse a changed network that its tiles would not reproduce."""
        generator = torch.Generator().manual_seed(0)
        probe = with_random_weights(self, generator)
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


def count_activations(cfg: Settings, sides: Sequence[int], channels: int) -> float:
    """The values that training holds for a sample of so many `channels`, which is padded."""
    stride = cfg.patch * 2 ** (len(cfg.widths) - 1)
    cells = 1
    for side, wrap in zip(sides, cfg.wraps, strict=True):
        extra = -side % stride
        cells *= side + extra + (2 * stride if extra and wrap else 0)
    levels = sum(width / 2 ** (cfg.ndim * depth) for depth, width in enumerate(cfg.widths))
    copies = 10 + 2 * cfg.blocks if cfg.activation_checkpointing else 4 + 12 * cfg.blocks
    return cells * (copies * levels / cfg.patch**cfg.ndim + 12 * channels)


Problem = tuple[Tensor, Tensor, Tensor]  # a design (N, K), targets (N, C, M), and their M places


def fit_ridge(design: Tensor, y: Tensor, folds: Tensor) -> Tensor:
    """(FOLDS + 1, K, M): the weights without each fold, and then with all, for targets (N, M).

    The ridge is the one that does best on the folds that were left out. Each target is fitted to
    the rows in which it is known.
    """
    ridges = torch.tensor(RIDGES, dtype=torch.float64).view(-1, 1, 1, 1)
    identity = torch.eye(design.shape[1], dtype=torch.float64)
    weights = torch.zeros(len(RIDGES), FOLDS + 1, design.shape[1], y.shape[1])
    errors = torch.zeros(len(RIDGES), dtype=torch.float64)
    patterns, pattern_of = (~y.isnan()).unique(dim=1, return_inverse=True)
    for index, known in enumerate(patterns.T):
        z = design[known].double()
        targets = y[known][:, pattern_of == index].double()
        used = folds[known] != torch.arange(FOLDS + 1)[:, None]
        z_used = z.T * used[:, None]
        penalty = ridges * used.sum(1).clamp(min=1).view(-1, 1, 1) * identity
        found = torch.linalg.solve(z_used @ z + penalty, (z_used @ targets)[None])
        for fold, left_out in enumerate(~used[:FOLDS]):
            errors += (z[left_out] @ found[:, fold] - targets[left_out]).square().sum((1, 2))
        weights[..., pattern_of == index] = found.float()
    return weights[errors.argmin()]


class Regression(nn.Module):
    """The linear path: each cell of the target, by ridge regression on the whole input.

    A network flattens what lies beyond its training range, such as a warmer climate, and a line
    does not. The network learns the rest (after Mardani et al., arXiv 2309.15214).
    """

    POOLED_VALUES = 1024  # the input is averaged down to about this many
    COMPONENTS = 192  # the principal components of those that are regressed on
    SLAB_CELLS = 1024

    def __init__(self, norms: Norms) -> None:
        super().__init__()
        given = norms["input"]
        side = max(int((self.POOLED_VALUES / given.channels) ** (1 / len(given.grid))), 1)
        self.pooled = [min(each, side) for each in given.grid]
        features = given.channels * math.prod(self.pooled)
        size = min(features, self.COMPONENTS) + 1  # with the intercept
        projection = torch.zeros(size, 1 + features + count_channels(norms, "parameters"))
        self.projection = nn.Parameter(projection, requires_grad=False)
        weights = torch.zeros(size, *norms["data"].never_seen.shape)
        self.weights = nn.Parameter(weights, requires_grad=False)
        self.held_out = weights[None][:0]  # the weights that are fitted without each fold

    def features(self, x: Tensor, parameters: Tensor | None) -> Tensor:
        """(B, 1 + pooled cells + P), from the normalized input."""
        columns = [F.interpolate(x.nan_to_num(), self.pooled, mode="area").flatten(1)]
        if parameters is not None:
            columns.append(10 * parameters)  # scaled up, so that the ridge shrinks them less
        return F.pad(torch.cat(columns, dim=1), (1, 0), value=1.0)

    def fit_projection(self, features: Tensor) -> None:
        x = features[:, 1:].double()
        _, components = torch.linalg.eigh(torch.atleast_2d(x.T.cov()))
        components = components[:, 1 - len(self.weights) :].T
        self.projection[0, 0] = 1e3  # so large that the ridge does not shrink the intercept
        self.projection[1:] = torch.column_stack([-components @ x.mean(0), components])

    def problems(self, features: Tensor, y: Tensor, cells: Cells) -> Iterator[Problem]:
        """The regressions that give the targets `y`, (N, C, cells). Here all share one design."""
        yield features @ self.projection.T, y, torch.arange(y.shape[2])

    def fit(self, features: Tensor, read: Callable[[Cells], Tensor], folds: Tensor) -> None:
        """`read` gives some cells of all the targets. They are fitted a slab at a time."""
        self.fit_projection(features)
        _, channels, first, *others = self.weights.shape
        fitted = torch.zeros(FOLDS + 1, *self.weights.shape)
        depth = max(self.SLAB_CELLS // math.prod(others), 1)
        for top in range(0, first, depth):
            cells = [np.arange(first)[top : top + depth], *map(np.arange, others)]
            slab = fitted[:, :, :, top : top + depth].flatten(3)
            for design, y, places in self.problems(features, read(cells).flatten(2), cells):
                for channel in range(channels):
                    slab[:, :, channel, places] = fit_ridge(design, y[:, channel], folds)
        self.held_out = fitted[:FOLDS]
        self.weights.copy_(fitted[FOLDS])

    def forward(self, features: Tensor, cells: Cells, fold: int | None = None) -> Tensor:
        """(B, C, *sides), normalized. A training sample's guess is fitted without its `fold`."""
        weights = self.weights if fold is None else self.held_out[fold]
        y = torch.tensordot(features @ self.projection.T, weights, 1)
        for axis, along in enumerate(cells, start=2):
            y = y.index_select(axis, to_device(along, y.device))
        return y


def correlation(lags: Tensor, direction: Tensor, reach: float, smooth: bool) -> Tensor:
    """Matérn's of order 1/2 or 3/2, at lags (..., ndim). It reaches further along `direction`."""
    along = lags @ F.normalize(direction, dim=0)
    distance = (lags.square().sum(-1) - 15 / 16 * along**2).sqrt() / reach  # 4 times as far
    return (1 + smooth * distance) * (-distance).exp()


class Trend:
    """The large scales of one channel of a scene, by kriging. They bridge gaps of any width.

    The scene is taken for a plane plus a stationary Gaussian field, whose covariance is applied by
    FFT. The trend is the plane plus the part of that field with wavelengths above `wavelength`.
    """

    ITERATIONS = 200  # of conjugate gradients, at most
    TOLERANCE = 0.01  # of the misfit to the known cells, in deviations
    NUGGET = 1e-3  # of the variance; it keeps the solve well conditioned

    def __init__(self, x: Tensor, wavelength: int, wraps: Wraps) -> None:
        self.known = ~x.isnan()
        require(self.known.any(), "with detrend, each channel of each scene needs some known cells")
        # An axis that does not wrap is doubled, so that its ends do not meet in an FFT.
        self.padded = [n if wrap else 2 * n for n, wrap in zip(x.shape, wraps, strict=True)]
        common.require_memory(128 * math.prod(self.padded), "the trend", "the input's size")
        self.plane = self.fit_plane(x.double(), wraps)
        self.anomaly = (x - self.plane).nan_to_num()
        lines = [torch.fft.fftfreq(n, device=x.device).double() for n in self.padded]
        frequencies = torch.stack(torch.meshgrid(*lines, indexing="ij"), dim=-1)
        covariance = self.fit_covariance(
            (frequencies * frequencies.new_tensor(self.padded)).round()
        )
        self.variance = covariance.flatten()[0].item()
        self.power = torch.fft.rfftn(covariance).real.clamp(min=self.NUGGET * self.variance + 1e-12)
        k = frequencies.norm(dim=-1)[..., : self.power.shape[-1]]
        self.trend_power = self.power * (-((k * wavelength) ** 2)).exp()

    def fit_plane(self, x: Tensor, wraps: Wraps) -> Tensor:
        lines = [torch.linspace(-1, 1, n).to(x) for n in x.shape]
        places = torch.meshgrid(*lines, indexing="ij")
        slopes = [along for along, wrap in zip(places, wraps, strict=True) if not wrap]
        design = torch.stack([torch.ones_like(x), *slopes], dim=-1)
        return design @ (torch.linalg.pinv(design[self.known]) @ x[self.known])

    def fit_covariance(self, lags: Tensor) -> Tensor:
        """A sum of correlations of many reaches and directions, fitted to the variogram."""
        fields = (self.known.double(), self.anomaly, self.anomaly**2)
        mask, values, squares = (torch.fft.rfftn(x, self.padded) for x in fields)
        pairs = torch.fft.irfftn(mask.abs() ** 2, self.padded)
        sums = torch.fft.irfftn((squares * mask.conj()).real - values.abs() ** 2, self.padded)
        longest = max(max(self.known.shape) / 3, 2)
        steps = lags.new_tensor([0, *np.geomspace(1, longest, 14).round()])
        used = torch.isin(lags.abs(), steps).all(-1) & (pairs > 0.5) & (sums > 1e-9 * pairs)
        variogram = (sums / pairs)[used]

        offsets = itertools.product((-1, 0, 1), repeat=self.known.ndim)
        directions = [lags.new_tensor(x) for x in offsets if x >= (0,) * self.known.ndim]
        reaches = 2.0 ** np.arange(-1, math.log2(longest / 2))
        kinds = list(itertools.product(directions, reaches.tolist(), (False, True)))
        design = torch.stack([(1 - correlation(lags[used], *kind)) / variogram for kind in kinds])
        normal = design @ design.T
        wanted = design.sum(1)
        weights = torch.ones_like(wanted)
        for _ in range(5000):  # least relative squares, by steps that keep each weight positive
            weights = weights * wanted / (normal @ weights + 1e-30)
        covariance = torch.zeros_like(pairs)
        for index in (weights > 1e-3 * weights.max()).nonzero().flatten().tolist():
            covariance += weights[index] * correlation(lags, *kinds[index])
        return covariance

    def filter(self, x: Tensor, gain: Tensor) -> Tensor:
        filtered = torch.fft.irfftn(torch.fft.rfftn(x, self.padded) * gain, self.padded)
        return filtered[tuple(map(slice, self.known.shape))]

    def kriging_weights(self, misfit: Tensor) -> Tensor:
        """The inverse of the known cells' covariance times `misfit`, by conjugate gradients."""
        weights = torch.zeros_like(misfit)
        direction = torch.zeros_like(misfit)
        previous = torch.ones(()).to(misfit)
        for _ in range(self.ITERATIONS):
            if misfit[self.known].square().mean() <= self.TOLERANCE**2 * self.variance + 1e-12:
                break
            whitened = self.filter(misfit, 1 / self.power) * self.known  # the preconditioner
            product = (misfit * whitened).sum()
            direction = whitened + product / previous * direction
            image = self.filter(direction, self.power) * self.known
            step = product / (direction * image).sum()
            weights = weights + step * direction
            misfit = misfit - step * image
            previous = product
        return weights

    def draw(self, stream: torch.Generator) -> Tensor:
        """From the posterior: a draw from the prior, plus the kriging of what that misses."""
        white = torch.randn(2, *self.padded, generator=stream, device=self.known.device).double()
        trend = self.filter(white[0], self.trend_power.sqrt())
        detail = self.filter(white[1], (self.power - self.trend_power).sqrt())
        weights = self.kriging_weights((self.anomaly - trend - detail) * self.known)
        return (self.plane + trend + self.filter(weights, self.trend_power)).float()


def added_guess(guess: Tensor, norm: Normalization) -> Tensor:
    """The guess, but 0 for a log variable: a regression in logs is a poor guess of rain."""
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
        self.inflation = [1.0] * INFLATION_LEVELS  # see `fit_inflation`; a checkpoint has it

    def fit_components(self, train_set: "Examples") -> None:
        picks = common.spread_out(len(train_set), COMPONENT_SAMPLES)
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
        self.sigma_data.copy_(variances.sqrt().clamp(min=0.01))  # c_in must stay bounded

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


def solve(
    denoise: Denoise, noise: Callable[[], Tensor], sigmas: list[float], eta: float, gain: float
) -> Tensor:
    """A second-order multistep solver, from noise at the first level to x₀.

    It is DPM-Solver++(2M) (Lu et al., arXiv 2211.01095), with another weight on the correction.
    The two agree for short steps. For long ones the original inflates the spread.
    """
    x = sigmas[0] * noise()
    x0 = previous = denoise(x, sigmas[0])
    h_previous = math.inf  # the first step has no history, and is first order
    for sigma, lower in itertools.pairwise(sigmas):
        h = math.log(sigma / lower)
        decay = math.exp(-(1 + eta) * h)
        weight = gain * ((1 - decay) / (1 + eta) - h * decay)
        x = torch.lerp(x0, x, decay) + weight * (x0 - previous) / h_previous
        if eta:
            x += lower * math.sqrt(1 - math.exp(-2 * eta * h)) * noise()
        previous = x0
        h_previous = h
        x0 = denoise(x, lower)
    return x0


@functools.cache
def exact_gain(h: float, eta: float) -> float:
    """The gain with which `solve` gives a Gaussian its width, on levels that are h apart in log σ.

    On such levels the solver treats all scales alike, so one gain serves every Gaussian.
    """
    sigmas = np.exp(np.arange(6, -6, -h)).tolist()
    low = 0.0
    high = 4.0
    for _ in range(16):  # by bisection
        gain = (low + high) / 2
        # The solver is linear here. With a unit vector for each draw, the width is a norm.
        draws = iter(torch.eye(len(sigmas), dtype=torch.float64, device="cpu"))
        x0 = solve(lambda x, sigma: x / (1 + sigma**2), draws.__next__, sigmas, eta, gain)
        if x0.norm() < 1:
            low = gain
        else:
            high = gain
    return gain


def sample(cfg: Settings, denoise: Denoise, like: Tensor, seeds: Sequence[int]) -> Tensor:
    """On EDM's noise levels (equation 5), or on geometric ones over `sample_range`."""
    roots = np.linspace(cfg.sigma_max ** (1 / RHO), cfg.sigma_min ** (1 / RHO), cfg.sample_steps)
    sigmas = (roots**RHO).tolist()
    gain = 1.0
    if cfg.sample_range:  # far above the data's scales, one long step does as well as many
        top, bottom = cfg.sample_range
        if not cfg.sigma_max > top > bottom >= cfg.sigma_min:
            raise InputError("sample_range must fall, from below sigma_max to sigma_min or above")
        sigmas[1:] = np.geomspace(top, bottom, cfg.sample_steps - 1).tolist()
        h = math.log(top / bottom) / max(cfg.sample_steps - 2, 1)
        if 0.1 < h < 2:  # shorter steps need no gain, and for longer ones no gain is right
            gain = exact_gain(h, cfg.stochasticity)
    noise = functools.partial(noise_like, like, generators(seeds, like.device))
    return solve(denoise, noise, sigmas, cfg.stochasticity, gain)


def compose(
    denoise: Callable[[Tensor, range], Tensor], x: Tensor, order: int, batch_size: int
) -> Linearized:
    """Denoise a trajectory (T, C, *grid) by windows (Rozet & Louppe, arXiv 2306.10574).

    `denoise` takes some windows and their first steps. Each step comes from the window centred on
    it, or from the nearest one at the two ends. The graph of only one batch of windows is kept,
    so any others are computed again when they are needed.
    """
    count = len(x) - 2 * order
    times = torch.arange(len(x))
    window_of = (times - order).clamp(0, count - 1)

    def denoise_from(first: int) -> tuple[Tensor, Tensor, Tensor]:
        """A batch of windows: the steps that it gives, those that it reads, and their result."""
        last = min(first + batch_size, count)
        stretch = x[first : last + 2 * order].detach().requires_grad_()
        windows = stretch.unfold(0, 2 * order + 1, 1).movedim(-1, 1)
        denoised = denoise(windows.flatten(1, 2), range(first, last)).view(windows.shape)
        own = times[(first <= window_of) & (window_of < last)]
        return own, stretch, denoised[window_of[own] - first, own - window_of[own]]

    firsts = range(0, count, batch_size)
    only_batch = denoise_from(0) if len(firsts) == 1 else None
    with torch.no_grad():
        mean = torch.cat([(only_batch or denoise_from(first))[2] for first in firsts])

    def vjp(vector: Tensor) -> Tensor:
        product = torch.zeros_like(x)
        for first in firsts:
            own, stretch, denoised = only_batch or denoise_from(first)
            (part,) = torch.autograd.grad(
                denoised, stretch, vector[own], retain_graph=bool(only_batch)
            )
            product[first : first + len(stretch)] += part
        return product

    return mean, vjp


class Observations:
    """y = A(x₀) + noise of deviation `error`, for a differentiable operator A; NaN is unobserved.

    A takes a normalized trajectory (T, C, *grid) in float64, and its values are of the order of 1.
    """

    def __init__(
        self, operator: Operator, y: Tensor, error: Tensor, increment: float, by_row: bool = False
    ) -> None:
        self.operator = operator
        self.y = y
        self.error = error
        self.increment = increment  # of a finite difference, in normalized units
        self.by_row = by_row  # each step has a solve of its own
        self.seen = ~y.isnan()
        self.last_sigma = 0.0
        self.last_solution = torch.zeros_like(y)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(1, x.ndim)), keepdim=True) if self.by_row else x.sum()

    def largest(self, x: Tensor) -> Tensor:
        axes = tuple(range(int(self.by_row), x.ndim))
        return x.abs().amax(axes, keepdim=self.by_row).clamp(min=1e-30)

    def derivative(self, x0: Tensor, change: Tensor) -> Tensor:
        """A v, by central differences: some of torch's functions have no forward derivative."""
        size = self.largest(change) / self.increment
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
            length = length.where(length > 1e-3 * size, math.inf)  # skip pure rounding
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
        # In physical units but for a constant factor, and within the range of float64.
        physical = (log * std * x0).clamp(-600, 600).exp()
        return (means(physical).clamp(min=1e-300).log() / std).where(log, means(x0))

    noise = common.one_each(cfg.obs_noise, y.shape[1], "obs_noise", "one for each channel")
    encoded = norm.encode(y).where(block_sums(area[None], cfg.factor) > 0, math.nan)
    error = norm.encode(y + y.new_tensor(noise).view(norm.mean.shape)) - encoded
    return Observations(operator, encoded, error, increment=1e-4, by_row=not cfg.markov_order)


class Observed(NamedTuple):
    """What `generate` is given: y = observe(trajectory) + noise, all in physical units."""

    y: Tensor
    observe: Operator
    noise: Tensor


def observe_anything(given: Observed, norm: Normalization, like: Tensor) -> Observations:
    """Each observation is divided by its response to a change of the fields, so units cancel."""
    change = 0.1  # in normalized units
    probes = 16  # random changes; a uniform one is tried too

    def physical(x0: Tensor) -> Tensor:
        return given.observe(norm.decode(x0)).double()

    origin = torch.zeros_like(like, dtype=torch.float64)
    usual = physical(origin.requires_grad_())
    if usual.shape != given.y.shape or not usual.requires_grad:
        wanted = f"a tensor of the observations' shape {tuple(given.y.shape)}"
        raise InputError(f"observe must give {wanted}, by differentiable torch functions")
    with torch.no_grad():
        usual = usual.detach()
        noise = noise_like(like.expand(probes, *like.shape), generators(range(probes), like.device))
        to_noise = torch.stack([(physical(change * x) - usual).square() for x in noise]).mean(0)
        to_shift = (physical(origin + change) - usual) ** 2
        unit = (1 / change) * (to_noise + to_shift).sqrt()
        unit = unit.where(unit > 0, 1)
    y = ((given.y.to(like.device) - usual) / unit).float()
    error = (given.noise.to(like.device) / unit).float()
    return Observations(lambda x0: (physical(x0) - usual) / unit, y, error, increment=change)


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


def zero_constant_channels(weight: Tensor, norm: Normalization, columns: int) -> None:
    """Zero a layer's weights for constant channels, each of which has this many `columns`."""
    for channel in (norm.std == 0).flatten().nonzero().flatten().tolist():
        weight[:, channel * columns : (channel + 1) * columns] = 0


@torch.no_grad()
def ignore_new_inputs(model: Denoiser, parent: Norms) -> None:
    """For `init_from`: what was constant for the parent starts with no effect."""
    cfg = model.cfg
    cells = cfg.patch**cfg.ndim
    stem = model.unet.stem.weight
    if "input" in parent:  # it follows the noisy fields, and any guess of them
        first = len(model.components) * (1 + cfg.linear_path)
        zero_constant_channels(stem[:, first:], parent["input"], cells)
    if "static" in parent:
        zero_constant_channels(
            stem[:, -model.norms["static"].channels * cells :], parent["static"], cells
        )
    if "parameters" in parent:
        weight = model.unet.embed_parameters.get_parameter("0.weight")
        zero_constant_channels(weight, parent["parameters"], cfg.window)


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
    truth = batch.x[0, 0]
    member = sample(quick, denoise, batch.x, batch.seeds).where(known, math.nan)[0, 0]
    if batch.condition is None:
        return [truth, member]
    given = batch.condition[0, 0]
    if cfg.linear_path and not model.norms["data"].log[0]:  # both are residuals: add the guess
        return [given, given + truth, given + member]
    return [given, truth, member]


def inflation_levels(cfg: Settings) -> Array:
    return np.geomspace(cfg.sigma_min, cfg.sigma_max, INFLATION_LEVELS)


def fit_inflation(cfg: Settings, model: Denoiser, held_out: "Examples") -> list[float]:
    """At each noise level, the denoiser's RMS error on new data over the error that it expects.

    It expects the variance σ² ∂D/∂x (Tweedie's formula), which a pair of opposite noises measures.
    A network that has overfitted expects too little, so its ensembles are too narrow.
    """
    sigmas = inflation_levels(cfg).tolist()
    actual = torch.zeros(len(sigmas), device=held_out.device)
    expected = torch.zeros_like(actual)
    for pick in common.spread_out(len(held_out), INFLATION_SAMPLES):
        batch = held_out.batch(None, [pick])
        x0 = batch.x.nan_to_num()
        known = ~batch.x.isnan()
        streams = generators(batch.seeds, x0.device)
        for level, sigma in enumerate(sigmas):
            noise = sigma * noise_like(x0, streams)
            given = x0.new_full((1,), sigma), batch.condition, batch.wraps, batch.context
            with autocast(cfg, x0.device):
                above = (model(x0 + noise, *given) - x0) * known
                below = (model(x0 - noise, *given) - x0) * known
            actual[level] += (above**2 + below**2).sum()
            expected[level] += ((above - below) * noise).sum()
    ratios = common.divide(actual, expected).clamp(1, MOST_INFLATION**2).sqrt()
    return ratios.cummax(0).values.tolist()  # at the highest levels, rounding hides ∂D/∂x


class Trainer:
    """All that a step changes: the weights under DDP, the optimizer, the EMA and the progress."""

    def __init__(self, cfg: Settings, job: Job, model: Denoiser, saved: Checkpoint) -> None:
        self.cfg = cfg
        self.job = job
        self.model = model
        self.ddp = distribute(cfg, job, model)
        self.optimizer = make_optimizer(cfg, model)
        self.held_out: Examples | None = None  # for `fit_inflation`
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
        inflation = self.model.inflation
        if self.held_out:
            with self.ema.average_parameters(), evaluating(self.cfg, self.job, self.model):
                inflation = fit_inflation(self.cfg, self.model, self.held_out)
        averages = dict(zip(self.names, self.ema.shadow_params, strict=True))
        return dataclasses.asdict(self.progress) | {
            "model": self.model.state_dict(),
            "ema": self.model.state_dict() | averages,
            "ema_updates": self.ema.num_updates,
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "inflation": inflation,
        }

    def local_losses(self, batch: Batch) -> Losses:
        """These bypass DDP, so they must not be trained on."""
        return denoising_loss(self.cfg, self.model, batch)

    def backward(self, batches: list[Batch]) -> Losses:
        """Accumulate and clip the gradients. Return this rank's share of each metric."""
        cfg = self.cfg
        job = self.job
        totals: Losses = {}
        for batch in batches:
            with contextlib.ExitStack() as accumulating:
                if batch is not batches[-1] or job.world_size == 1:
                    accumulating.enter_context(self.ddp.no_sync())
                with autocast(cfg, job.device):
                    losses = denoising_loss(cfg, self.ddp, batch)
                means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                self.scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
            for name, mean in zip(losses, means.detach(), strict=True):
                totals[name] = totals.get(name, 0) + mean
        self.scaler.unscale_(self.optimizer)
        limit = cfg.grad_clip or math.inf
        totals["grad_norm"] = clip_grad_norm_(self.model.parameters(), limit) / job.world_size
        return totals

    def step(self, batches: list[Batch], schedule_step: int, stop: object = False) -> bool:
        """Train on one step's micro-batches. Return whether `stop` is true on any rank."""
        cfg = self.cfg
        progress = self.progress
        seed_torch(cfg, self.job, progress.step + 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate(cfg, schedule_step)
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
        with self.ema.average_parameters(), evaluating(self.cfg, self.job, self.model):
            scores = validate(self.cfg, self.job, self.model, valid_set)
            if self.job.rank == 0:
                folder.show(self.progress.step, illustrate(self.cfg, self.model, valid_set))
        return scores

    def rescore_best(self, valid_set: "Examples", path: Path) -> None:
        """The validation data may have changed since best.pt was saved."""
        with evaluating(self.cfg, self.job):
            scores = validate(self.cfg, self.job, load(path, self.job.device), valid_set)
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


def build_trainer(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> Trainer:
    """A trainer with a `saved` run's weights, a `parent`'s, or new ones that suit the data."""
    with torch.device("meta"):  # count the weights before any is allocated
        empty = Denoiser(cfg, train_set.norms)
    sides = train_set.shuffler.size
    channels = empty.unet.stem.in_features // cfg.patch**cfg.ndim
    activations = count_activations(cfg, sides, channels)
    activations *= compute_dtype(cfg, job.device).itemsize
    common.fit_into_memory(cfg, [empty], channels * math.prod(sides), activations, job.device)
    torch.manual_seed(cfg.seed)
    model = Denoiser(cfg, train_set.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg.wraps)
    if saved:
        common.load_weights(model, saved["model"])
    elif parent:
        common.inherit_weights(model, parent["ema"], own=["static"])
        ignore_new_inputs(model, common.norms_in(parent))
    else:
        model.fit_components(train_set)
        if model.regression and train_set.regression:
            model.regression.load_state_dict(train_set.regression.state_dict())
    trainer = Trainer(cfg, job, model, saved)
    trainer.held_out = train_set.held_out
    return trainer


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
    return common.interpolate_cells(
        read, [(x + 0.5) / factor - 0.5 for x in cells], fields.grid, wraps
    )


class Examples(common.Examples):
    """The training or validation set: windows of the "data", each with its "input" if any."""

    cfg: Settings

    def __init__(
        self,
        cfg: Settings,
        fields: Split,
        norms: Norms,
        device: torch.device,
        training: bool,
        part: tuple[float, float] = (0, 1),
    ) -> None:
        super().__init__(cfg, fields, norms, device, window=cfg.window, part=part)
        self.held_out: Examples | None = None  # the rows that `holdout` keeps from the network
        self.training = training
        self.regression: Regression | None = None
        self.features = functools.cache(self.read_features)
        table = self.context.parameters
        self.table = None if table is None else table.to(self.reader)
        self.amplitude = functools.cache(self.measure_amplitude)
        self.trend = functools.cache(self.draw_trend)

    def read_features(self, row: int) -> Tensor:
        parameters = None if self.table is None else self.table[row, None]
        return cast(Regression, self.regression).features(self.read("input", [row]), parameters)

    def guess(self, rows: list[int], cells: Cells) -> Tensor:
        """The linear path's guess. In training it is out of fold, so its errors are realistic."""
        regression = cast(Regression, self.regression)
        guesses = []
        for row in rows:
            fold = row * FOLDS // len(self.fields["data"])
            out_of_fold = self.training and len(regression.held_out)
            guesses.append(regression(self.features(row), cells, fold if out_of_fold else None))
        return torch.cat(guesses)

    def measure_amplitude(self, row: int) -> tuple[Tensor, Tensor]:
        """A whole sample's own mean and deviation, for `standardize`."""
        x = self.read("data", [row])[0]
        grid = tuple(range(1, x.ndim))
        mean = x.nanmean(grid, keepdim=True)
        return mean, (x - mean).square().nanmean(grid, keepdim=True).sqrt().clamp(min=1e-6)

    def draw_trend(self, row: int) -> Tensor:
        """A draw and not the mean, so that the rest is as wide as it will be in sampling."""
        (stream,) = generators([(self.cfg.seed + row) % 2**64], self.reader)
        trends = [Trend(x, self.cfg.detrend, self.cfg.wraps) for x in self.read("data", [row])[0]]
        return torch.stack([trend.draw(stream) for trend in trends])

    def read_window(self, row: int, cells: Cells) -> Tensor:
        """(window, C, *sides), normalized."""
        x = self.read("data", range(row, row + self.window), cells)
        if self.cfg.standardize:
            mean, std = self.amplitude(row)
            x = (x - mean) / std
        if self.cfg.detrend:
            places = Crop.unturned(cells).places(self.grid, x.device)
            x = x - self.trend(row).flatten(1)[:, places]
        return x

    def draw(self, mixture: Mixture, crop: Crop) -> dict[str, Tensor]:
        """The "data", (window * C, *sides), and any "input"."""
        x = mixture.mix(torch.stack([self.read_window(row, crop.cells) for row in mixture.rows]))
        drawn = {"data": crop.apply_symmetry(x, *self.vectors["data"]).flatten(0, 1)}
        if given := self.fields.get("input"):
            factor = self.grid[0] // given.grid[0]
            norm = self.norms["input"]
            y = read_input(
                given, norm, mixture.rows, crop.cells, factor, self.cfg.wraps, self.reader
            )
            drawn["input"] = crop.apply_symmetry(mixture.mix(y), *self.vectors["input"])
        if self.regression:  # diffuse what it leaves, and condition on it too
            guess = mixture.mix(self.guess(mixture.rows, crop.cells))
            drawn["data"] = drawn["data"] - added_guess(guess, self.norms["data"])
            drawn["input"] = torch.cat([guess, drawn["input"]])
        return drawn

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the whole set if `step` is None."""
        cfg = self.cfg
        mixtures = [self.pick(step, position, cfg.mixing) for position in positions]
        samples = []
        crops = []
        sigmas = []
        seeds = []
        for position, mixture in zip(positions, mixtures, strict=True):
            rng = common.sample_rng(cfg.seed, step, position)
            for _ in range(common.CROP_TRIES):
                crop = self.shuffler.crop(rng, cfg.augment and step is not None)
                drawn = self.draw(mixture, crop)
                if not (self.has_missing and any(x.isnan().all() for x in drawn.values())):
                    break
            crops.append(crop)
            sigmas.append(noise_level(cfg, self.quantile(step, position, rng)))
            seeds.append(int(rng.integers(2**63)))
            if cfg.holes:
                holes = random_holes(cfg.holes, drawn["input"].shape[1:], seeds[-1])
                drawn["input"] = drawn["input"].masked_fill(to_device(holes, self.reader), math.nan)
            samples.append(
                drawn | {role: self.read_crop(role, mixture, crop) for role in self.extra}
            )
        fields = self.stack(samples)
        x = fields.pop("data")
        condition = fields.pop("input", None)
        sigma = to_device(sigmas, self.device)
        context = self.context_of(mixtures, crops, learned_maps=bool(cfg.static_channels))
        return Batch(x, condition, sigma, seeds, self.shuffler.wraps, context, extra=fields)

    def quantile(self, step: int | None, position: int, rng: np.random.Generator) -> float:
        """The quantile of a sample's noise level. Stratifying it steadies the gradient."""
        if step is None:  # shuffled, so that the level is independent of the date
            return (self.shuffler.pick(position) + rng.random()) / len(self)
        return (position + rng.random()) / self.cfg.batch_size


def fit_sigma_max(train_set: Examples) -> float:
    """8 times the amplitude of the strongest Fourier mode, and at least EDM's 80.

    Sampling starts from noise alone, which leaves even that mode only 0.8% too narrow.
    """
    least = 80.0
    train_set.cfg.sigma_max = least  # a batch cannot be drawn without one
    train_set = copy.copy(train_set)  # sampling takes whole fields, so look beyond the crops
    widest = {2: 256, 3: 64}[len(train_set.grid)]
    size = np.maximum(np.minimum(train_set.grid, widest), train_set.shuffler.size).tolist()
    train_set.shuffler = dataclasses.replace(train_set.shuffler, size=size)
    picks = common.spread_out(len(train_set), 32)
    power = torch.zeros((), device=train_set.device)
    for pick in picks:
        x = train_set.batch(None, [pick]).x[0].nan_to_num()
        modes = torch.fft.rfftn(x, dim=tuple(range(1, x.ndim)), norm="ortho")
        power = power + modes.abs().square().sum(0) / len(picks)  # the channels may move as one
    sigma_max = max(least, float(round(8 * power.max().sqrt().item())))
    require(train_set.cfg.sigma_min < sigma_max, "sigma_min must be below sigma_max")
    return sigma_max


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
HIGHEST_LR = 0.01  # a U-Net with no normalization diverges above this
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


def add_linear_path(train_set: Examples, valid_set: Examples | None, earlier: Checkpoint) -> None:
    """Fit the regression. Under `init_from` it stays the parent's, which never saw this data."""
    cfg = train_set.cfg
    require(not cfg.augment, "linear_path is for a fixed geography; drop it or augment")
    require(len(train_set) >= 4 * FOLDS, f"linear_path needs {4 * FOLDS} samples; set it to false")
    same_grid = not valid_set or valid_set.grid == train_set.grid
    require(same_grid, "with linear_path, valid_data must be on the grid of train_data")
    regression = Regression(train_set.norms)
    train_set.regression = regression
    if cfg.init_from:
        weights = {name: earlier["ema"][f"regression.{name}"] for name in regression.state_dict()}
        common.inherit_weights(regression, weights)
    else:
        rows = train_set.rows + (train_set.held_out.rows if train_set.held_out else [])
        rows = [rows[at] for at in common.spread_out(len(rows), FITTED_ROWS)]
        features = torch.cat([train_set.features(row) for row in rows]).cpu()
        folds = torch.tensor(rows) * FOLDS // len(train_set.fields["data"])
        regression.fit(features, lambda cells: train_set.read("data", rows, cells).cpu(), folds)
        for key in ("model", "ema") if earlier else ():  # the data may have changed since
            earlier[key] |= regression.state_dict(prefix="regression.")
    if train_set.held_out:
        train_set.held_out.regression = regression
    if valid_set:
        valid_set.regression = copy.deepcopy(regression).to(valid_set.reader)
    regression.to(train_set.reader)
    regression.held_out = regression.held_out.to(train_set.reader)


def choose_crop(cfg: Settings, data: Fields) -> None:
    """A crop spans at least 8 coarse cells. A field up to twice its size is taken whole."""
    side = max(round_to(16, 32 * data_scale(data)), 8 * cfg.factor)
    cfg.choose("crop", side if math.prod(data.grid) > 2 * side**cfg.ndim else None)


def choose_network(cfg: Settings, data: Fields, channels: int) -> float:
    """Choose the network's size. Return the multiplications per cell of a forward pass."""
    in_patch = channels * 2**cfg.ndim
    widest_patch = 96 if cfg.widths == AUTO else cfg.widths[0] // 2  # values that the stem can hold
    cfg.choose("patch", 2 if in_patch <= widest_patch and min(data.grid) >= 8 else 1)
    in_patch = channels * cfg.patch**cfg.ndim
    first = 48 if in_patch <= 24 else max(16 * math.ceil(in_patch / 16), 64)
    deeper = max(first, 64) if cfg.ndim == 2 else first
    scale = data_scale(data)
    levels = 2 + int(math.log2(scale))
    growth = scale * math.sqrt(2 / levels)  # so the weights grow smoothly, as the square of scale
    cfg.choose(
        "widths", (round_to(8, growth * first), *[round_to(8, growth * deeper)] * (levels - 1))
    )
    squares = sum(width**2 / 2 ** (cfg.ndim * depth) for depth, width in enumerate(cfg.widths))
    return 4 * cfg.blocks * squares * (3 / cfg.patch) ** cfg.ndim


def choose_maps(cfg: Settings, train: Split, valid: Split, norms: Norms, count: int) -> None:
    if cfg.static_channels == AUTO:
        evidence = common.evidence_for_maps(cfg, train, valid, norms)
        cfg.choose("static_channels", count if evidence else 0, evidence)
    if cfg.static_channels or cfg.static is not None:
        common.require_same_place(train, valid)


def choose_gaps(cfg: Settings, data: Fields, norm: Normalization) -> None:
    """Whether cells that no sample has are under cloud, or are land."""
    is_prior = cfg.train_input is None
    if norm.never_seen.any():
        if is_prior and len(data) < LAND_SAMPLES:
            cfg.choose(
                "fill_gaps", True, "cells that no sample has are filled; for land, set false"
            )
        cfg.choose("fill_gaps", False, "cells that no sample has stay NaN, as land does")
    cfg.choose("fill_gaps", False)
    if is_prior and cfg.fill_gaps and len(data) == 1:
        evidence = "one scene teaches only detail, so longer wavelengths are kriged"
        cfg.choose("detrend", DETAIL_WAVELENGTH, evidence)
    cfg.choose("detrend", 0)
    if cfg.detrend and (cfg.markov_order or not is_prior):
        raise InputError("detrend is for a prior with markov_order=0; set it to 0")


def norms_to_fill(cfg: Settings, norms: Norms) -> Norms:
    """With `fill_gaps`, no cell counts as land."""
    if not cfg.fill_gaps:
        return norms
    no_land = torch.tensor(False).expand_as(norms["data"].never_seen)
    return norms | {"data": dataclasses.replace(norms["data"], never_seen=no_land)}


def choose_settings(cfg: Settings, train: Split, valid: Split, norms: Norms) -> None:
    data = train["data"]
    choose_maps(cfg, train, valid, norms, 8)
    choose_gaps(cfg, data, norms["data"])
    # A small series of one place is soon learnt by heart. Inflating a log would add rain.
    memorable = cfg.static_channels and cfg.train_input is None and data_scale(data) == 1
    windows = len(common.window_starts(data, cfg.window))
    calibrated = memorable and windows >= 100 and not norms["data"].has_log
    cfg.choose("holdout", HOLDOUT if calibrated else 0.0)
    choose_crop(cfg, data)
    if cfg.holes:  # the holes' edges would cut through patches
        cfg.choose("patch", 1)
    choose_schedule(cfg, data, choose_network(cfg, data, data.channels * cfg.window))
    say("this model draws ensembles")


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    """Read the data, and settle the keys that are "auto"."""
    if cfg.train_input is None:
        for key in ("valid_input", "input_noise", "holes", "standardize", "linear_path"):
            require(getattr(cfg, key) in (None, 0), f"{key} needs train_input; or drop it")
    else:
        require(not cfg.markov_order, "markov_order is for a prior; drop it or train_input")
    if cfg.linear_path and (cfg.holes or cfg.standardize):
        raise InputError("linear_path goes with neither holes nor standardize; drop one")
    train = common.open_split(cfg, "train", {})
    valid = common.open_split(cfg, "valid", train)
    if "input" in train:
        factor = max(train["data"].grid[0] // train["input"].grid[0], 1)
        for split in filter(None, (train, valid)):
            common.require_refines(split["data"], split["input"], factor)
    norms = common.normalize(cfg, train, saved, parent)
    choose_settings(cfg, train, valid, norms)
    kept = 1 - cfg.holdout
    train_set = Examples(cfg, train, norms, device, training=True, part=(0, kept))
    if cfg.holdout:  # the last rows, as neighbours in time would be too alike
        train_set.held_out = Examples(cfg, train, norms, device, training=True, part=(kept, 1))
        require(
            len(train_set.held_out), "holdout is less than one sample; raise it, or set it to 0"
        )
    valid_set = None
    if valid:
        valid_norms = common.check_validation(valid, norms_to_fill(cfg, norms))
        valid_set = Examples(cfg, valid, valid_norms, device, training=False)
    if cfg.linear_path:
        add_linear_path(train_set, valid_set, saved or parent)
    if cfg.sigma_max == AUTO:
        cfg.sigma_max = fit_sigma_max(train_set)
        cfg.tuning["sigma_max"] = cfg.sigma_max
    return train_set, valid_set


# Prediction, and the entry points


def read_features(sampler: "Sampler", regression: Regression, rows: list[int]) -> Tensor:
    """The linear path's predictors, for some rows of the input."""
    distinct, places = np.unique(rows, return_inverse=True)  # members share their input
    x = torch.stack([sampler.input.read(row, device=sampler.device) for row in distinct])
    parameters = sampler.context.select(distinct.tolist()).parameters
    features = regression.features(sampler.model.norms["input"].encode(x), parameters)
    return features[to_device(places, features.device)]


def check_sampling_keys(cfg: Settings, model: Denoiser) -> None:
    if cfg.tile:
        model.unet.check_tiles(cfg.wraps)
    if "input" in model.norms:
        require(cfg.input is not None, "input is not set; give input=FILE")
        if cfg.factor > 1 or cfg.time_factor > 1 or cfg.time_mean or np.any(cfg.obs_noise):
            raise InputError("factor, time_factor and obs_noise are for a prior; drop them")
    require(cfg.input is not None or not cfg.detrend, "a model with detrend needs input=FILE")
    if cfg.input is not None and cfg.time_factor > 1 and not cfg.markov_order:
        raise InputError("time_factor needs a model trained with markov_order of 1 or more")


def count_steps(cfg: Settings, observations: int) -> int:
    """The length of the trajectory that so many observations cover."""
    if cfg.time_mean:
        return observations * cfg.time_factor
    return (observations - 1) * cfg.time_factor + 1


def refine_times(cfg: Settings, given: Fields) -> Json:
    """The observations' description, for steps of which only the observed ones have a date."""
    about = given.description
    if not about.get("times"):
        return about
    times = [None] * count_steps(cfg, len(given))
    times[:: cfg.time_factor] = about["times"]
    rows = given.parts[0].chosen.rows
    stride = math.prod(rows[2:]) if isinstance(rows, tuple) and cfg.markov_order else 1
    step = about["step"] * stride / cfg.time_factor if about.get("step") else None
    gaps = [row * cfg.time_factor for row in about["gaps"]]
    return about | {"times": times, "gaps": gaps, "step": step, "time_mean": cfg.time_mean}


class NoisyFields(Fields):
    """Observations. One that its noise may have taken below the `floor` is read as the floor."""

    def __init__(self, cfg: Settings, norm: Normalization) -> None:
        super().__init__("input", cast(Source, cfg.input), cfg.ndim, norm.channels)
        noise = common.one_each(cfg.obs_noise, self.channels, "obs_noise", "one for each channel")
        self.noise = torch.tensor(noise, dtype=torch.float64).view_as(norm.mean)
        self.floor = norm.log_floor.where(norm.log, -math.inf)

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        x = super().read(row, cells, device)
        floor = common.cast_like(self.floor, x)
        is_noise = (x < floor) & (x > floor - 6 * common.cast_like(self.noise, x))
        return floor.where(is_noise, x)


@contextlib.contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """On a GPU, the backward pass of index_select would add in any order."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


class Sampler(common.Sampler):
    """Members for each input of a conditional model, or a prior's trajectories."""

    cfg: Settings

    @torch.inference_mode(False)  # guidance needs gradients, whatever the caller has turned off
    def __init__(self, cfg: Settings, model: Denoiser, observed: Observed | None = None) -> None:
        cfg.choose("fill_gaps", model.cfg.fill_gaps)
        self.model = model
        self.observed = observed
        self.trends: list[Trend] = []
        self.device = model.components.device
        self.conditional = "input" in model.norms
        self.norm = model.norms["data"]
        check_sampling_keys(cfg, model)
        if cfg.standardize:
            self.norm = dataclasses.replace(self.norm, std=self.norm.sample_std)
            say("standardize is on: outputs carry the mean amplitude of the training samples")

        count = cfg.length
        grid = self.norm.grid
        given = None
        if cfg.input is not None:
            input_norm = model.norms.get("input", self.norm)
            given = self.input = NoisyFields(cfg, input_norm)
            self.factor = cfg.factor * grid[0] // input_norm.grid[0]
            count = count_steps(cfg, len(given))
            grid = tuple(side * self.factor for side in given.grid)
            if cfg.markov_order and (gaps := given.description.get("gaps")):
                raise InputError(
                    f"input has gaps in time before the rows {gaps}; predict each part"
                )
            given.description = refine_times(cfg, given)

        # A prior's windows are computed twice unless they all fit in one batch.
        cells = BATCH_CELLS if self.conditional else 4 * BATCH_CELLS
        self.micro_batch = cfg.micro_batch or max(cells // math.prod(grid), 1)
        held = min(count, self.micro_batch) if self.conditional else count
        size = SAMPLER_COPIES * 4 * held * self.norm.channels * math.prod(grid)
        common.require_memory(size, f"sampling {held} of {grid}", "factor, time_factor or length")

        shape = (count, *grid)
        tied_by = [key for key in ("static_channels", "linear_path") if getattr(cfg, key)]
        self.context, absent, checksums, self.limits = common.open_conditions(
            cfg, model.cfg, norms_to_fill(cfg, model.norms), given, shape, tied_by, self.device
        )
        if observed:
            checksums = [zlib.crc32(observed.y.numpy(force=True).tobytes()), *checksums]
        about = given.description if given else {}
        super().__init__(cfg, self.norm, shape, about, checksums, self.micro_batch)
        if not self.conditional:  # a piece is one member's whole trajectory
            self.pieces = cfg.members or 1
            self.batch_size = 1
        self.present = ~absent
        self.area = self.present * common.cell_areas(self.description, self.device)

    def denoise(
        self, x: Tensor, sigma: float, rows: Iterable[int], y: Tensor | None = None
    ) -> Tensor:
        context = self.context
        if self.model.regression:  # only the regression extrapolates in the parameters
            context = context.within(self.model.norms)
        context = context.windows(rows, self.cfg.window)
        # Told of less noise than there is, the network keeps more of it, so the members widen.
        if self.cfg.holdout:
            # The error at a level is mostly that of scales of about half its amplitude.
            amplitudes = np.log(inflation_levels(self.cfg) / 2)
            sigma /= float(np.interp(math.log(sigma), amplitudes, self.model.inflation))
        with autocast(self.cfg, self.device):
            sigmas = x.new_full((len(x),), sigma)
            return self.model(x, sigmas, y, self.cfg.wraps, context, self.cfg.tile)

    def draw_tile(self, rows: list[int], seeds: list[int], tile: list[range]) -> Tensor:
        """A conditional model's samples. The tile is the whole field, which the U-Net may split."""
        cells = [np.array(along) for along in tile]
        norm = self.model.norms["input"]
        y = read_input(self.input, norm, rows, cells, self.factor, self.cfg.wraps, self.device)
        known = self.present & (~y.isnan().all(dim=1, keepdim=True) | bool(self.cfg.holes))
        guess = y.new_zeros(())
        if regression := self.model.regression:
            guess = regression(read_features(self, regression, rows), cells)
            y = torch.cat([guess, y], dim=1)

        def posterior(x: Tensor, sigma: float) -> Tensor:
            return self.denoise(x, sigma, rows, y).detach() * known  # missing cells had no loss

        x = sample(self.cfg, posterior, known, seeds)
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        x = self.norm.decode(x + added_guess(guess, self.norm))
        return self.limits.apply(x).where(known, math.nan)

    @torch.inference_mode(False)
    def draw_trajectory(self, member: int) -> Tensor:
        cfg = self.cfg
        known = torch.cat([self.present] * cfg.window)
        like = self.present.expand(1, max(self.count, cfg.window), *self.present.shape)
        observations = None
        means = None
        trend = torch.zeros((), device=self.device)
        if self.observed:
            observations = observe_anything(self.observed, self.norm, like[0])
        elif cfg.input is not None:
            means = torch.stack([self.input.read(row) for row in range(len(self.input))])
            means = means.to(self.device)
            observations = observe_blocks(cfg, means, self.norm, self.area)
            if cfg.detrend:
                trend = self.draw_trend(repeat_blocks(observations.y, cfg.factor), member)

        def posterior(x: Tensor, sigma: float) -> Tensor:
            def denoise(windows: Tensor, starts: range) -> Tensor:
                return self.denoise(windows, sigma, starts) * known

            bar.update()
            x0, vjp = compose(denoise, x[0] - trend, cfg.markov_order, self.micro_batch)
            x0 = x0 + trend
            if observations:
                x0 = observations.guide((x0, vjp), sigma, cfg.solver_steps)
            return x0.detach()[None]

        bar = common.progress_bar("sampling", range(cfg.sample_steps))
        with bar, repeatable_gradients(self.device):
            x = sample(cfg, posterior, like, [self.seed(member)])[0, : self.count]
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        if means is not None and cfg.bounds:
            x = self.decode_keeping_means(x, means)
        else:
            x = self.limits.apply(self.norm.decode(x).nan_to_num())
        if means is not None and cfg.factor == 1 and not cfg.time_mean:
            x[:: cfg.time_factor] = self.meet_observations(x[:: cfg.time_factor], means)
        return x.where(self.present, math.nan)

    def draw_trend(self, scenes: Tensor, member: int) -> Tensor:
        if not self.trends:
            self.trends = [Trend(x, self.cfg.detrend, self.cfg.wraps) for x in scenes.flatten(0, 1)]
        (stream,) = generators([self.seed(member) ^ 1], self.device)
        return torch.stack([trend.draw(stream) for trend in self.trends]).view_as(scenes)

    def meet_observations(self, x: Tensor, y: Tensor) -> Tensor:
        """Move members to observed cells. The guidance is linear, so it falls short of extremes."""
        slack = MOST_MISS * common.cast_like(self.input.noise, y)
        met = x.double().clamp(y - slack, y + slack).where(y > self.limits.low, self.limits.low)
        return self.limits.clip(met.to(x.dtype)).where(~y.isnan(), x)

    def decode_keeping_means(self, x: Tensor, means: Tensor) -> Tensor:
        """In physical units and within the bounds, with the block means that `x` has."""
        cfg = self.cfg
        # `decode` would raise a log variable to 0, and so change the means.
        minimum = self.norm.minimum.masked_fill(self.limits.low.isfinite().cpu(), -math.inf)
        x = dataclasses.replace(self.norm, minimum=minimum).decode(x)
        if not np.any(cfg.obs_noise):  # a mean at the lower bound leaves no cell above it
            dry = repeat_blocks(means <= self.limits.low, cfg.factor)
            for step in range(cfg.time_factor if cfg.time_mean else 1):
                x[step :: cfg.time_factor] = self.limits.low.where(dry, x[step :: cfg.time_factor])
        return self.limits.apply(x.nan_to_num(), self.area, cfg.factor)

    def draw(self, pieces: range) -> Iterator[Block]:
        if self.conditional:
            yield from super().draw(pieces)
            return
        for member in pieces:
            for index, field in enumerate(self.draw_trajectory(member), start=member * self.count):
                yield index, field, [0] * field.ndim


@torch.inference_mode(False)
def averaged_model(saved: Checkpoint, device: str | torch.device) -> Denoiser:
    with torch.random.fork_rng(devices=[]):
        model = Denoiser(common.restore(Settings, saved["config"]), common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    model.inflation = saved.get("inflation", model.inflation)
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Denoiser:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(SCRIPT.load_trained(path), device)


def generate(
    model: Denoiser, x: Values | None = None, observe: Operator | None = None, **keys: object
) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys.

    With `observe`, a prior draws `length` steps for which observe(trajectory) is `x`, to within
    `obs_noise`. It may be any differentiable function of (T, C, *grid) in physical units.
    """
    with common.as_a_library():
        if not observe:
            return Sampler(SCRIPT.generate_settings(x, keys, model.cfg), model).collect(like=x)
        require(
            common.is_samples(x) and "input" not in model.norms, "observe needs a prior, and its x"
        )
        with torch.inference_mode(False):
            noise = torch.as_tensor(keys.pop("obs_noise", 0.0))
            y = x if isinstance(x, Tensor) else torch.tensor(common.as_numbers(x, "x"))
            require(not y.isinf().any(), "x holds inf; mark what is not observed with NaN")
            observed = Observed(y.detach().clone(), observe, noise)
        cfg = SCRIPT.generate_settings(None, keys, model.cfg)
        require(cfg.length >= cfg.window, f"length must be at least {cfg.window}")
        return Sampler(cfg, model, observed).collect(like=x)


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
