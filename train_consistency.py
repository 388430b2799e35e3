"""Downscaling in one network pass with a consistency model, at any factor, conserving each block.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_consistency.py
    python tools/holdout.py runs/consistency
    python train_consistency.py predict input=runs/consistency/input.npy factor=4 members=8

Training sees only fine fields. It teaches f(x₀ + σ ε; σ) to give the same clean field all along a
path of the probability flow (Song et al., arXiv 2303.01469). `predict` interpolates a coarse field,
adds just enough noise to drown the scales that it lacks, and lets f replace that noise with detail
(Hess et al., arXiv 2403.02774). Training scores that downscaling too, which calibrates its spread.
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
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar, cast

import numpy as np
import torch
import torch._functorch.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint as recompute
from torch_ema import ExponentialMovingAverage

import common
from common import AUTO, Array, Checkpoint, Context, Count, Crop, Decay, Fields, InputError, Json
from common import Natural, NonNegative, Normalization, Norms, OneTo1024, OneTo65536, Positive
from common import RunFolder, Source, Split, Values, Widths, Wraps, ZeroTo1024
from common import block_means, block_sums, cast_like, count_channels, divide, repeat_blocks
from common import require, say, to_device

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Network = TypeVar("Network", bound=nn.Module)


@dataclasses.dataclass
class Settings(common.FieldSettings):
    """The method's keys. Those of data and of a run are inherited, and --help lists them all."""

    # Model
    widths: Widths = AUTO  # channels at each level of the U-Net
    blocks: OneTo1024 = 1  # residual blocks at each level, on the way down and on the way up
    patch: OneTo1024 = AUTO  # the U-Net sees squares of this side as one cell; larger is faster
    static_channels: ZeroTo1024 = AUTO  # learned maps of the region; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = 80.0  # highest noise level
    sigma_median: Positive = 0.5  # median of the log-normal that weights the levels in training
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    levels: tuple[OneTo65536, OneTo65536] = (10, 160)  # noise intervals, at the start and the end
    schedule: Literal["improved", "original"] = "improved"  # of the noise levels in training
    teacher_decay: Decay = 0.5  # the teacher's EMA decay at the start; it then rises
    crps_weight: NonNegative = 20.0  # weight of the downscaling's score; the consistency loss has 1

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
    input: Source | None = None  # the coarse fields
    factor: OneTo1024 = 4  # fine cells along each side of a coarse one; validation uses it too
    noise_level: Positive | Literal["auto"] = "auto"  # σ; auto takes it from the input's spectrum
    keep_scale: Positive | None = None  # or the shortest wavelength to preserve, in fine cells
    conserve: bool = True  # make each block's mean equal its coarse value
    latitudes: tuple[float, ...] | str | None = None  # the rows' latitudes, in degrees
    sample_steps: OneTo1024 = 1  # network passes; each further one renews finer detail
    length: Count = 16  # unconditional samples to draw when there is no input
    script: str = "train_consistency.py"  # leave it: it tells a copy which original it is from

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")
        require(self.noise_level == "auto" or not self.keep_scale, "drop noise_level or keep_scale")


# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = [*common.ENCODING_KEYS]
MODEL_KEYS += ["widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max"]
OPTIMIZER_KEYS = ("lr", "betas", "warmup", "weight_decay", "grad_clip", "ema_decay")
SCRIPT = common.Script(Settings, __file__, MODEL_KEYS, OPTIMIZER_KEYS, resume_keys=["optimizer"])

MAX_BAD_STEPS = 10  # steps skipped in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # a loss has diverged at this many times its first value, or times 1 if that is more
BATCH_CELLS = 2**14  # `predict` batches small fields up to this many cells
PASSES_WITH_GRADIENTS = 3  # for each sample: the consistency term, and two members for the CRPS
SAMPLER_COPIES = 8  # copies of the fields that the sampler holds at once
SPECTRUM_SAMPLES = 256  # samples used to measure a spectrum
EMBEDDING = 64  # numbers that carry the noise level and the parameters to each block
FREQUENCIES = 8  # sines and cosines of log σ, from which those numbers are made
COMPONENT_SAMPLES = 128  # samples used to fit the principal components of a patch
RHO = 7  # noise levels are evenly spaced in σ^(1/ρ) (EDM, equation 5)
NOISE_TO_SIGNAL = 2  # a scale counts as lost under noise of this many times its power
FACTORS = (2, 4, 8)  # at which downscaling is scored, and a log variable's roughness is fitted
CRPS_WEIGHTS = {"cells": 1, "small areas": 0.5, "large areas": 0.3, "spectrum": 0.5}
ENERGY_WEIGHT = 0.5  # the weight of the whole field's energy score
VARIANCE_WEIGHT = 2  # that of the CRPS of the variance within each block
CHANNEL_WEIGHT = 0.3  # that of the CRPS across channels
DRIFT_WEIGHTS = (0.3, 2)  # those of the absolute and squared errors of the raw block means
FAIRNESS = 0.99  # at 1, a member's wild peak would cost nothing (Lang et al., arXiv 2412.15832)
WINDOW = {2: 256, 3: 64}  # with a crop, the least side on which spectra and validation are taken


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


class ConsistencyModel(nn.Module):
    """f(x; σ) = c_skip x + c_out UNet(c_in x; σ), with f(x; σ_min) = x (Song et al., equation 5).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    c_skip is the exact flow of a Gaussian, so the network learns only what is not Gaussian.
    """

    def __init__(self, cfg: Settings, norms: Norms) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        self.spectrum = np.zeros((2, 0))  # of the training fields: k, and the power there
        self.roughness = np.zeros((len(FACTORS), norms["data"].channels, 2))  # see Downscaler
        self.channel_whitening = torch.zeros(2 * [norms["data"].channels])  # for `channel_crps`
        size = norms["data"].channels * cfg.patch**cfg.ndim
        maps = (cfg.static_channels + count_channels(norms, "static")) * cfg.patch**cfg.ndim
        self.unet = UNet(cfg, size + maps, size, count_channels(norms, "parameters"))
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        learned_maps = torch.zeros(cfg.static_channels, *norms["data"].grid)
        self.static = nn.Parameter(learned_maps) if cfg.static_channels else None
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        self.components = nn.Parameter(torch.eye(size), requires_grad=False)
        self.sigma_data = nn.Parameter(torch.ones(size), requires_grad=False)

    def load_saved(self, saved: Checkpoint, weights: str) -> None:
        common.load_weights(self, saved[weights])
        self.spectrum = saved["spectrum"].numpy()
        self.roughness = saved["roughness"].numpy()
        self.channel_whitening = saved["channel_whitening"]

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
        self, x: Tensor, sigma: Tensor, wraps: Wraps, context: Context, tile: int | None = None
    ) -> Tensor:
        """Fields (B, C, *grid) at noise levels (B,), to clean fields."""
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        s_min = torch.full_like(s, self.cfg.sigma_min)
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip = c_in / (s_min**2 + self.sigma_data**2).rsqrt()
        c_out = (s - s_min) * self.sigma_data * c_in

        patch = self.cfg.patch
        h = torch.cat([x, *context.maps(self.static, len(x))], dim=1)
        h, inside = pad_to_stride(h, patch * self.unet.stride, wraps)
        h, maps = to_patches(h, patch).tensor_split([len(self.components)], dim=-1)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = h @ self.components
        h = torch.cat([c_in * z, maps], dim=-1)
        if tile:
            h = self.unet.tiled(h, sigma, wraps, context.parameters, math.ceil(tile / patch))
        else:
            h = self.unet(h, sigma, wraps, context.parameters)
        with torch.autocast(x.device.type, enabled=False):
            change = ((c_skip - 1) * z + c_out * h) @ self.components.T
        return x + from_patches(change, patch)[inside]


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, C, *grid), normalized, NaN where missing
    sigmas: Tensor  # (B, 2): adjacent noise levels, the teacher's and then the student's
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: Wraps
    context: Context
    factor: int  # of the downscaling that is scored
    extra: dict[str, Tensor]  # any further fields of `Settings.encodings`, on the cells of x


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def intervals(cfg: Settings, step: int) -> int:
    """N(k): the noise grid grows geometrically, from low variance towards low bias."""
    first, last = cfg.levels
    if cfg.schedule == "original":  # Song et al., appendix C, but counted in intervals
        return math.ceil(math.sqrt(first**2 + step / cfg.steps * (last**2 - first**2)))
    return round(first * (last / first) ** (step / cfg.steps))


def teacher_decay(cfg: Settings, step: int) -> float:
    """μ(k) = μ₀^(N(0) / N(k)) (Song et al., appendix C)."""
    return cfg.teacher_decay ** (cfg.levels[0] / intervals(cfg, step))


def adjacent_levels(cfg: Settings, step: int, quantile: float) -> Array:
    """The interval of the Karras grid (arXiv 2206.00364, equation 5) around a log-normal σ."""
    grid = np.linspace(
        cfg.sigma_min ** (1 / RHO), cfg.sigma_max ** (1 / RHO), intervals(cfg, step) + 1
    )
    if cfg.schedule == "original":  # each interval is as likely as any other
        index = int(quantile * (len(grid) - 1))
        return grid[index : index + 2] ** RHO
    normal = statistics.NormalDist(math.log(cfg.sigma_median), cfg.sigma_spread)
    low = normal.cdf(math.log(cfg.sigma_min))
    high = normal.cdf(math.log(cfg.sigma_max))
    sigma = math.exp(normal.inv_cdf((1 - quantile) * low + quantile * high))
    index = int(np.searchsorted(grid[1:-1] ** RHO, sigma))
    return grid[index : index + 2] ** RHO


def compute_losses(
    model: ConsistencyModel,
    student: Callable[..., Tensor],
    teacher: Callable[..., Tensor],
    batch: Batch,
) -> Losses:
    """The consistency loss, and under `crps_weight` the score of a downscaling.

    The first is |f(x₀ + σₙ₊₁ ε) - f⁻(x₀ + σₙ ε)| (Song et al., equation 10). Its weight
    1 / (σₙ₊₁ - σₙ) favours the low levels, on which the others build (Song & Dhariwal, arXiv
    2310.14189). For the second, two members are drawn from each field's block means.
    """
    cfg = model.cfg
    low, high = batch.sigmas.T
    known = ~batch.x.isnan()
    x0 = batch.x.nan_to_num()
    noise = noise_like(x0, generators(batch.seeds, x0.device))
    per_sample = (-1, *[1] * (x0.ndim - 1))
    with torch.no_grad():
        target = teacher(x0 + low.view(per_sample) * noise, low, batch.wraps, batch.context)
    inputs = [x0 + high.view(per_sample) * noise]
    levels = [high]
    if cfg.crps_weight:
        padding = [cells for side in reversed(x0.shape[2:]) for cells in (0, -side % batch.factor)]
        area = F.pad(known.float(), padding)  # of whole blocks
        truth = model.norms["data"].decode(F.pad(x0, padding))
        coarse = block_means(truth, area, batch.factor)
        downscaler = Downscaler(model, coarse, area, batch.factor, batch.wraps)
        sigma = level_for(cfg, model.spectrum, 0.5 / batch.factor)
        streams = generators([seed ^ 1 for seed in batch.seeds], x0.device)
        for _ in range(2):
            start = downscaler.start + sigma * noise_like(downscaler.start, streams)
            inputs.append(F.pad(start, [-cells for cells in padding]))
            levels.append(torch.full_like(high, sigma))

    # All go in one pass, as DDP allows no more before a backward one.
    context = batch.context.select([*range(len(x0))] * len(inputs))
    outputs = student(torch.cat(inputs), torch.cat(levels), batch.wraps, context)
    denoised, *members = outputs.split(len(x0))
    distance = ((denoised - target).abs() * known).flatten(1).sum(1)
    consistency = distance / known.flatten(1).sum(1).clamp(min=1)
    if cfg.schedule == "improved":
        consistency = consistency / (high - low)
    if not members:
        return {"loss": consistency}
    score = downscaling_score(model, downscaler, [F.pad(x, padding) for x in members], truth)
    loss = (consistency + cfg.crps_weight * score) / (1 + cfg.crps_weight)
    return {"loss": loss, "crps": score.detach()}


def downscaling_score(
    model: ConsistencyModel, downscaler: "Downscaler", members: list[Tensor], truth: Tensor
) -> Tensor:
    """Two normalized members are finished as `predict` would, so that conserving is scored too."""
    norm = downscaler.norm
    known = downscaler.area
    factor = downscaler.factor
    drawn = [downscaler.clip(norm.decode_capped(x)) for x in members]
    finished = [downscaler.conserve(x) for x in drawn] if model.cfg.conserve else drawn
    fields = torch.stack([*finished, truth]).where(known > 0, truth)
    # Conserving hides the network's own block means from the score, and they would drift away.
    means = torch.stack([block_means(x, known, factor) for x in drawn])
    drift = (norm.encode(means) - norm.encode(downscaler.y)).where(downscaler.present, 0)
    absolute, squared = DRIFT_WEIGHTS
    penalty = (absolute * drift.abs() + squared * drift**2).flatten(2).mean((0, 2))
    score = proper_score(norm, fields, known, factor) + penalty
    if norm.channels > 1:
        errors = norm.encode(fields[:2]) - norm.encode(truth)
        whitening = cast_like(model.channel_whitening, errors)
        score = score + CHANNEL_WEIGHT * channel_crps(errors, known, whitening)
    return score


def whiten_differences(moments: Tensor) -> Tensor:
    """(C, C): from the channels' covariance, their principal components at about unit variance.

    A component counts only as far as the channels cancel in it, so unrelated channels give 0.
    """
    variances, components = torch.linalg.eigh(moments)
    if_unrelated = moments.diagonal() @ components**2
    cancellation = (1 - divide(variances, if_unrelated)).clamp(0, 1)
    return components * cancellation * variances.clamp(min=1e-4).rsqrt()


def channel_crps(errors: Tensor, known: Tensor, whitening: Tensor) -> Tensor:
    """The fair CRPS of principal components across channels, from two members' errors.

    Scored alone, each channel would get noise of its own, and their differences would be too rough.
    """
    whole = known.amin(1, keepdim=True)
    with torch.autocast(errors.device.type, enabled=False):
        a, b = (errors * whole).movedim(2, -1) @ whitening
    score = (abs(a) + abs(b) - abs(a - b)).mean(-1) / 2
    return score.flatten(1).sum(1) / whole.flatten(1).sum(1).clamp(min=1)


def proper_score(norm: Normalization, fields: Tensor, known: Tensor, factor: int) -> Tensor:
    """Nearly fair scores of two members, from physical (3, B, C, *grid) with the truth last.

    The CRPS of cells hardly sees rare peaks, which hold most of the variance. So the variance in
    each block is scored too, and the whole field's distance, by the energy score.
    """

    def fair(values: Tensor, distance: Callable[[Tensor], Tensor]) -> Tensor:
        a, b, y = values.flatten(2)
        return (distance(a - y) + distance(b - y) - FAIRNESS * distance(a - b)) / 2

    linear = fields / cast_like(norm.physical_unit, fields) * known
    score = ENERGY_WEIGHT * fair(linear, lambda gap: (gap.square().mean(1) + 1e-8).sqrt())
    means = [block_means(x, known, factor) for x in linear]
    details = [x - repeat_blocks(mean, factor) for x, mean in zip(linear, means, strict=True)]
    variances = torch.stack([block_means(detail**2, known, factor) for detail in details])
    # A log variable's variance grows with its mean. The 0.1 keeps dry blocks from dividing by 0.
    roughness = variances / (0.1 + means[-1].abs() * cast_like(norm.log, linear))
    score = score + VARIANCE_WEIGHT * fair(roughness, lambda gap: gap.abs().mean(1))
    for view in (linear, norm.encode(fields)):
        for name, values in summaries(view, known).items():
            score = score + CRPS_WEIGHTS[name] * fair(values, lambda gap: gap.abs().sum(1))
    return score


# The sampler


def summaries(x: Tensor, known: Tensor) -> dict[str, Tensor]:
    """What there is to compare in fields (M, B, C, *grid), each as (M, B, values).

    The values are so weighted that their sum is a mean over the cells that are `known`.
    """
    x = x * known
    cells = known.flatten(1).sum(1, keepdim=True).clamp(min=1)
    found = {"cells": x.flatten(2) / cells}
    for name, side in {"small areas": 5, "large areas": 15}.items():  # never conserved
        found[name] = block_sums(x.flatten(0, 1), side).reshape(*x.shape[:2], -1) / cells
    amplitudes = torch.fft.rfftn(x, dim=tuple(range(3, x.ndim)), norm="ortho").abs().flatten(2)
    return found | {"spectrum": amplitudes / amplitudes.shape[-1]}


def interpolate_blocks(y: Tensor, factor: int, wraps: Wraps) -> Tensor:
    """Coarse fields to fine ones that are linear between the centres of the blocks."""
    for axis, wrap in enumerate(wraps, start=2):
        side = y.shape[axis]
        place = (torch.arange(side * factor, device=y.device, dtype=y.dtype) + 0.5) / factor - 0.5
        below = place.floor().long()
        pair = [at % side if wrap else at.clamp(0, side - 1) for at in (below, below + 1)]
        a, b = (y.index_select(axis, at) for at in pair)
        y = a + (b - a) * (place - below).view(-1, *[1] * (y.ndim - axis - 1))
    return y


class Downscaler:
    """Draws fine fields for the coarse fields `y`, (B, C, *grid / factor), in physical units.

    `area` is each fine cell's weight in its block, and 0 where the cell is missing.
    """

    def __init__(
        self, model: ConsistencyModel, y: Tensor, area: Tensor, factor: int, wraps: Wraps
    ) -> None:
        norm = model.norms["data"]
        self.norm = norm
        self.factor = factor
        self.wraps = wraps
        self.log = cast_like(norm.log, y)
        self.floor = cast_like(norm.log_floor, y)
        self.area = area * repeat_blocks(~y.isnan(), factor)
        self.present = block_sums(self.area, factor) > 0
        self.y = self.clip(y).where(self.present, 0)
        smooth = divide(self.interpolate(self.y), self.interpolate(self.present.to(y.dtype)))
        smooth = norm.encode(self.conserve(smooth).where(self.area > 0, math.nan))
        # The mean of a block's logs is below the log of its mean, the more so if it is rough.
        # So the start is lowered, by a regression (`fit_roughness`) on two predictors: that gap in
        # the smooth field, and the square of the wetness y / (y + log_epsilon).
        wetness = divide(self.y - self.floor, self.y + cast_like(norm.epsilon, y)) * self.present
        self.predictors = torch.stack([self.log_gap(smooth), (wetness * self.log) ** 2], dim=-1)
        at_factor = functools.partial(np.interp, np.log(factor), np.log(FACTORS))
        weights = torch.tensor(np.apply_along_axis(at_factor, 0, model.roughness))
        weights = cast_like(weights, y).view(-1, *[1] * len(wraps), 2)
        self.smooth = (smooth + self.interpolate((self.predictors * weights).sum(-1))).float()
        self.start = self.smooth.nan_to_num()

    @classmethod
    def of_truth(cls, model: ConsistencyModel, fine: Tensor, factor: int, wraps: Wraps) -> Self:
        """For the block means of fine fields, in which missing cells are NaN."""
        known = (~fine.isnan()).double()
        return cls(model, block_means(fine.nan_to_num(), known, factor), known, factor, wraps)

    def select(self, rows: Tensor) -> "Downscaler":
        chosen = copy.copy(self)
        for name in ("y", "area", "present", "predictors", "smooth", "start"):
            setattr(chosen, name, getattr(self, name)[rows])
        return chosen

    def interpolate(self, y: Tensor) -> Tensor:
        return interpolate_blocks(y, self.factor, self.wraps)

    def clip(self, x: Tensor) -> Tensor:
        return x.maximum(self.floor).where(self.log, x)

    def log_gap(self, encoded: Tensor) -> Tensor:
        """The mean of each block's logs less the log of its mean: the rougher it is, the lower."""
        mean = block_means(encoded.nan_to_num(), self.area, self.factor)
        return (mean - self.norm.encode(self.y)).where(self.present, 0)

    def conserve(self, x: Tensor) -> Tensor:
        """Give `x` the block means `y`: by scaling a log variable, and by shifting any other."""
        repeat = functools.partial(repeat_blocks, factor=self.factor)
        x = x - self.floor
        y = self.y - self.floor * self.present
        # Smooth corrections come first, so that the exact one leaves no visible edges.
        for upsample in (self.interpolate, self.interpolate, repeat):
            means = block_means(x, self.area, self.factor)
            even = y * (self.log & (means == 0))  # a block with no rain at all cannot be scaled up
            x = x + repeat(even)
            wanted = upsample(y)
            actual = upsample(means + even)
            x = (x * divide(wanted, actual)).where(self.log, x + wanted - actual)
        return x + self.floor

    def finish(self, x: Tensor, conserve: bool) -> Tensor:
        """The network's output in physical units, and NaN where it is missing."""
        x = self.clip(self.norm.decode(x))
        return (self.conserve(x) if conserve else x).where(self.area > 0, math.nan)


@torch.no_grad()
def one_pass(
    cfg: Settings,
    model: ConsistencyModel,
    start: Tensor,
    sigma: float,
    seeds: list[int],
    wraps: Wraps,
    context: Context,
) -> Tensor:
    noisy = start + sigma * noise_like(start, generators(seeds, start.device))
    with autocast(cfg, start.device):
        return model(noisy, start.new_full((len(start),), sigma), wraps, context, cfg.tile)


def power_spectrum(fields: Iterable[Tensor], wraps: Wraps) -> Array:
    """(2, shells): k in cycles per cell, and the mean power there. White noise has power σ²."""
    power = torch.zeros((), dtype=torch.float64)
    weight = torch.zeros((), dtype=torch.float64)
    for x in fields:
        grid = x.shape[1:]
        axes = tuple(range(1, x.ndim))
        window = (~x.isnan()).double()
        for axis, (side, wrap) in enumerate(zip(grid, wraps, strict=True)):
            if not wrap:  # or the edges would leak power to small scales
                taper = to_device(np.hanning(side + 2)[1:-1], x.device)
                window = window * taper.view(-1, *[1] * (len(grid) - 1 - axis))
        anomaly = (x - x.double().nanmean(axes, keepdim=True)).nan_to_num()
        power = power + torch.fft.fftn(anomaly * window, dim=axes).abs().square().sum(0)
        weight = weight + window.square().sum()
    k = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0).ravel()
    shell = np.ceil(k * min(grid) - 0.5).astype(int)
    mode_power = (power / weight.clamp(min=1)).flatten().numpy(force=True)
    sums = np.stack([np.bincount(shell, k), np.bincount(shell, mode_power)])
    return (sums / np.bincount(shell))[:, 1 : 1 + max(min(grid) // 2, 1)]


def level_for(cfg: Settings, spectrum: Array, k: float) -> float:
    """The σ whose white noise drowns the training fields from k on."""
    sigma = np.sqrt(NOISE_TO_SIGNAL * np.interp(k, *spectrum))
    return float(np.clip(sigma, cfg.sigma_min, cfg.sigma_max))


def resolved_wavenumber(spectrum: Array, given: Array, factor: int) -> float:
    """The k beyond which the input has under half the training power, or else its Nyquist limit.

    The ratio is relative to that at the largest scales, so a calm or stormy input is no different.
    """
    k, power = given
    nyquist = 0.5 / factor
    trained = np.interp(k, *spectrum)
    ratio = power / np.where(trained == 0, np.inf, trained)
    large = np.median(ratio[k <= max(nyquist / 3, k[0])])  # scales that interpolation leaves whole
    last = np.flatnonzero(ratio >= large / 2)[-1]
    return float(min(k[last : last + 2].mean(), nyquist))


def choose_level(cfg: Settings, spectrum: Array, smooth: Iterable[Tensor]) -> float:
    """The noise level: as given, or for `keep_scale`, or from the interpolated input's spectrum."""
    if cfg.noise_level != "auto":
        sigma = cfg.noise_level
        if not cfg.sigma_min <= sigma <= cfg.sigma_max:
            raise InputError(f"noise_level must be in the model's range, up to {cfg.sigma_max}")
        ks, power = spectrum[:, ::-1]
        k = float(np.interp(sigma**2 / NOISE_TO_SIGNAL, np.maximum.accumulate(power), ks))
    else:
        if cfg.keep_scale:
            k = np.clip(1 / cfg.keep_scale, spectrum[0, 0], spectrum[0, -1])
        else:
            k = resolved_wavenumber(spectrum, power_spectrum(smooth, cfg.wraps), cfg.factor)
        sigma = level_for(cfg, spectrum, k)
    say(f"noise level {sigma:.3g} keeps wavelengths above {1 / k:.1f} fine cells")
    return sigma


def fit_roughness(model: ConsistencyModel, train_set: "Examples", factor: int) -> Array:
    """(C, 2): the weights of a Downscaler's predictors that give its start the true mean log."""
    norm = train_set.norms["data"]
    if not norm.has_log or min(train_set.grid) < factor:
        return np.zeros((norm.channels, 2))
    cells = math.prod(min(side, WINDOW[model.cfg.ndim]) for side in train_set.grid)
    sums = torch.zeros(norm.channels, 3, dtype=torch.float64)
    count = max(2**20 // cells, 8)  # samples that hold about a million cells
    for index in common.spread_out(len(train_set), count):
        fine, wraps, _ = train_set.windows([index], factor)
        given = Downscaler.of_truth(model, fine, factor, wraps)
        rest = given.log_gap(norm.encode(fine)) - given.predictors[..., 0]
        sums += torch.cat([given.predictors, rest[..., None]], -1)[0].flatten(1, -2).sum(1).cpu()
    gap, wetness, rest = sums.T * norm.log.flatten()
    gain = divide(rest, gap).clamp(0, 4)  # beyond that, the smooth field's gap is a poor guide
    return torch.stack([gain, divide(rest - gain * gap, wetness)], dim=-1).numpy()


def fit_channel_whitening(train_set: "Examples") -> Tensor:
    """For `channel_crps`, from the fields' changes between neighbouring cells."""
    norm = train_set.norms["data"]
    moments = torch.zeros(norm.channels, norm.channels, dtype=torch.float64)
    count = 0
    for index in common.spread_out(len(train_set), COMPONENT_SAMPLES):
        fine, _, _ = train_set.windows([index], 1)
        changes = norm.encode(fine[0]).diff().flatten(1).double().cpu()
        changes = changes[:, ~changes.isnan().any(0)]
        moments += changes @ changes.T
        count += changes.shape[1]
    return whiten_differences(moments / max(count, 1)).float()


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


def make_optimizer(cfg: Settings, model: ConsistencyModel) -> torch.optim.Optimizer:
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
def ignore_new_inputs(model: ConsistencyModel, parent: Norms) -> None:
    """For `init_from`: what was constant for the parent starts with no effect."""
    cells = model.cfg.patch**model.cfg.ndim
    stem = model.unet.stem.weight
    if "static" in parent:
        zero_constant_channels(
            stem[:, -model.norms["static"].channels * cells :], parent["static"], cells
        )
    if "parameters" in parent:
        weight = model.unet.embed_parameters.get_parameter("0.weight")
        zero_constant_channels(weight, parent["parameters"], 1)


def validate(cfg: Settings, job: Job, model: ConsistencyModel, valid_set: "Examples") -> Json:
    """`valid_loss` is the fair CRPS, in normalized units, of two members from block means.

    The consistency loss would be no guide: a constant f makes it vanish, and the grid rescales it.
    """
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    encode = model.norms["data"].encode
    sigma = level_for(cfg, model.spectrum, 0.5 / cfg.factor)
    most = cfg.micro_batch or math.ceil(cfg.batch_size / job.world_size)
    for piece in job.share(len(valid_set), most):
        truth, wraps, context = valid_set.windows(piece, cfg.factor)
        downscaler = Downscaler.of_truth(model, truth, cfg.factor, wraps)
        errors = []
        for member in range(2):
            rngs = [common.sample_rng(cfg.seed, None, 2 * index + member) for index in piece]
            seeds = [int(rng.integers(2**63)) for rng in rngs]
            x = one_pass(cfg, model, downscaler.start, sigma, seeds, wraps, context)
            errors.append(encode(downscaler.finish(x, cfg.conserve)) - encode(truth))
        a, b = errors
        total += ((a.abs() + b.abs() - (a - b).abs()) / 2).flatten(1).nanmean(1).nansum()
    dist.all_reduce(total)
    losses = functools.partial(compute_losses, model, model, model)
    terms = mean_losses(cfg, job, losses, valid_set, None)
    terms["loss"] = total.item() / len(valid_set)
    return {f"valid_{name}": mean for name, mean in terms.items()}


def illustrate(cfg: Settings, model: ConsistencyModel, valid_set: "Examples") -> list[Tensor]:
    """The first channel of one sample's block means, of the sample and of a member."""
    truth, wraps, context = valid_set.windows([0], cfg.factor)
    downscaler = Downscaler.of_truth(model, truth, cfg.factor, wraps)
    sigma = level_for(cfg, model.spectrum, 0.5 / cfg.factor)
    x = one_pass(cfg, model, downscaler.start, sigma, [0], wraps, context)
    panels = repeat_blocks(downscaler.y, cfg.factor), truth, downscaler.finish(x, cfg.conserve)
    return [model.norms["data"].encode(x)[0, 0] for x in panels]


class Trainer:
    """All that a step changes: the weights under DDP, the optimizer, the EMA and the progress."""

    def __init__(self, cfg: Settings, job: Job, model: ConsistencyModel, saved: Checkpoint) -> None:
        self.cfg = cfg
        self.job = job
        self.model = model
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.compiled_teacher = maybe_compile(cfg, job, self.teacher)
        self.ddp = distribute(cfg, job, model)
        self.optimizer = make_optimizer(cfg, model)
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
            common.load_weights(self.teacher, saved["teacher"])

    def state_dict(self) -> Checkpoint:
        averages = dict(zip(self.names, self.ema.shadow_params, strict=True))
        return dataclasses.asdict(self.progress) | {
            "model": self.model.state_dict(),
            "ema": self.model.state_dict() | averages,
            "ema_updates": self.ema.num_updates,
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "teacher": self.teacher.state_dict(),
            "spectrum": torch.from_numpy(self.model.spectrum),
            "roughness": torch.from_numpy(self.model.roughness),
            "channel_whitening": self.model.channel_whitening,
        }

    def local_losses(self, batch: Batch) -> Losses:
        """These bypass DDP, so they must not be trained on."""
        return compute_losses(self.model, self.model, self.teacher, batch)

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
                    losses = compute_losses(self.model, self.ddp, self.compiled_teacher, batch)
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
            follow = get_ema_multi_avg_fn(teacher_decay(cfg, schedule_step))
            follow(list(self.teacher.parameters()), list(self.model.parameters()), None)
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
        empty = ConsistencyModel(cfg, train_set.norms)
    sides = train_set.shuffler.size
    channels = empty.unet.stem.in_features // cfg.patch**cfg.ndim
    activations = PASSES_WITH_GRADIENTS * count_activations(cfg, sides, channels)
    activations *= compute_dtype(cfg, job.device).itemsize
    common.fit_into_memory(cfg, [empty], channels * math.prod(sides), activations, job.device)
    torch.manual_seed(cfg.seed)
    model = ConsistencyModel(cfg, train_set.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg.wraps)
    if saved:
        model.load_saved(saved, "model")
        return Trainer(cfg, job, model, saved)
    if parent:
        common.inherit_weights(model, parent["ema"], own=["static"])
        ignore_new_inputs(model, common.norms_in(parent))
    else:
        model.fit_components(train_set)
    windows = (
        train_set.windows([at], 1)[0][0]
        for at in common.spread_out(len(train_set), SPECTRUM_SAMPLES)
    )
    _, wraps, _ = train_set.windows([0], 1)
    model.spectrum = power_spectrum(map(train_set.norms["data"].encode, windows), wraps)
    model.roughness = np.stack([fit_roughness(model, train_set, factor) for factor in FACTORS])
    model.channel_whitening = fit_channel_whitening(train_set)
    return Trainer(cfg, job, model, saved)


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


class Examples(common.Examples):
    """The training or validation set: fine fields."""

    cfg: Settings

    def find_crop(self, row: int, draw_crop: Callable[[], Crop]) -> tuple[Tensor, Crop]:
        """A crop that has some data, and its values in physical units."""
        for _ in range(common.CROP_TRIES):
            crop = draw_crop()
            x = self.fields["data"].read(row, crop.cells, self.reader)
            if not (self.has_missing and x.isnan().all()):
                break
        return to_device(x, self.device), crop

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the whole set if `step` is None."""
        cfg = self.cfg
        picks = [self.pick(step, position) for position in positions]
        samples = []
        crops = []
        levels = []
        seeds = []
        for position, pick in zip(positions, picks, strict=True):
            rng = common.sample_rng(cfg.seed, step, position)
            draw_crop = functools.partial(self.shuffler.crop, rng, cfg.augment and step is not None)
            x, crop = self.find_crop(pick.rows[0], draw_crop)
            x = crop.apply_symmetry(self.norms["data"].encode(x), *self.vectors["data"])
            samples.append(
                {"data": x} | {role: self.read_crop(role, pick, crop) for role in self.extra}
            )
            crops.append(crop)
            quantile = (position % cfg.batch_size + rng.random()) / cfg.batch_size  # stratified
            levels.append(adjacent_levels(cfg, step or 0, quantile))
            seeds.append(int(rng.integers(2**63)))
        fields = self.stack(samples)
        x = fields.pop("data")
        sigmas = to_device(np.array(levels, np.float32), self.device)
        factor = FACTORS[(step or 0) % len(FACTORS)]
        context = self.context_of(picks, crops, learned_maps=bool(cfg.static_channels))
        return Batch(x, sigmas, seeds, self.shuffler.wraps, context, factor, extra=fields)

    def windows(self, indices: Sequence[int], factor: int) -> tuple[Tensor, Wraps, Context]:
        """A fixed window of each sample, in whole blocks and physical units; and which axes wrap.

        It is the whole field unless `crop` is set, so that `crop` bounds all of a run's memory.
        """
        cfg = self.cfg
        most = max(cfg.crop, WINDOW[cfg.ndim], factor) if cfg.crop else max(self.grid)
        sides = [min(side, most) // factor * factor for side in self.grid]
        spare = np.where(np.greater(self.grid, most), np.subtract(self.grid, sides), 0)

        def draw_crop(rng: np.random.Generator) -> Crop:
            axes = zip(spare, sides, strict=True)
            return Crop.unturned([rng.integers(room + 1) + np.arange(side) for room, side in axes])

        picks = [self.pick(None, index) for index in indices]
        samples = []
        crops = []
        for index, pick in zip(indices, picks, strict=True):
            rng = common.sample_rng(cfg.seed, None, index)
            x, crop = self.find_crop(pick.rows[0], functools.partial(draw_crop, rng))
            samples.append(x)
            crops.append(crop)
        wraps = tuple(((spare == 0) & cfg.wraps).tolist())
        context = self.context_of(picks, crops, learned_maps=bool(cfg.static_channels))
        return torch.stack(samples), wraps, context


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


def choose_settings(cfg: Settings, train: Split, valid: Split, norms: Norms) -> None:
    data = train["data"]
    choose_maps(cfg, train, valid, norms, 8)
    choose_crop(cfg, data)
    # The student has one pass, or three with the score. The teacher's has no gradient to take.
    passes = 3.25 if cfg.crps_weight else 1.25
    choose_schedule(cfg, data, passes * choose_network(cfg, data, data.channels))
    say("this model draws ensembles")


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    """Read the data, and settle the keys that are "auto"."""
    train = common.open_split(cfg, "train", {})
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    valid = common.open_split(cfg, "valid", train)
    if valid:
        require(min(valid["data"].grid) >= cfg.factor, "valid_data is too small; lower factor")
    norms = common.normalize(cfg, train, saved, parent)
    choose_settings(cfg, train, valid, norms)
    train_set = Examples(cfg, train, norms, device)
    valid_set = None
    if valid:
        valid_set = Examples(cfg, valid, common.check_validation(valid, norms), device)
    return train_set, valid_set


# Prediction, and the entry points


def given_latitudes(cfg: Settings, rows: int) -> Json:
    """The key `latitudes`, as a description of the output would have them."""
    if cfg.latitudes is None:
        return {}
    given = common.open_array(cfg.latitudes) if isinstance(cfg.latitudes, str) else cfg.latitudes
    degrees = np.array(given, np.float64)
    coarse = rows // cfg.factor
    if degrees.shape not in ((coarse,), (rows,)) or not (abs(degrees) <= 90).all():
        raise InputError(f"latitudes must be {coarse} or {rows} values from -90 to 90, one a row")
    return {"latitudes": common.row_latitudes(degrees, rows).tolist()}


class Sampler(common.Sampler):
    """Members for each coarse field of the input, or with none, unconditional samples."""

    cfg: Settings

    def __init__(self, cfg: Settings, model: ConsistencyModel) -> None:
        self.model = model
        self.device = model.components.device
        norm = model.norms["data"]
        if cfg.tile:
            model.unet.check_tiles(cfg.wraps)
        count = cfg.length
        grid = norm.grid
        given = None
        if cfg.input is not None:
            given = self.input = Fields("input", cfg.input, cfg.ndim, norm.channels)
            count = len(given)
            grid = tuple(side * cfg.factor for side in given.grid)
        require(min(grid) > 1, f"the output would have the grid {grid}; raise factor")
        batch_size = cfg.micro_batch or max(BATCH_CELLS // math.prod(grid), 1)
        size = SAMPLER_COPIES * 8 * min(count, batch_size) * norm.channels * math.prod(grid)
        common.require_memory(size, f"a batch of fields of {grid}", "factor or micro_batch")

        shape = (count, *grid)
        tied_by = ["static_channels"] if cfg.static_channels else []
        self.context, absent, checksums, self.limits = common.open_conditions(
            cfg, model.cfg, model.norms, given, shape, tied_by, self.device
        )
        super().__init__(
            cfg, norm, shape, given.description if given else {}, checksums, batch_size
        )
        self.area = (~absent).double()
        self.sigma = cfg.sigma_max
        if given:
            about = given_latitudes(cfg, grid[-2]) or self.description
            self.area = self.area * common.cell_areas(about, self.device)
            self.sigma = choose_level(cfg, model.spectrum, self.smooth_fields())

    def smooth_fields(self) -> Iterator[Tensor]:
        """Interpolated and normalized, from all through the input."""
        rows = common.spread_out(self.count, SPECTRUM_SAMPLES)
        for at in range(0, len(rows), self.batch_size):
            yield from self.downscaler(rows[at : at + self.batch_size]).smooth

    def downscaler(self, rows: list[int]) -> Downscaler:
        distinct, places = np.unique(rows, return_inverse=True)  # members share their start
        coarse = torch.stack([self.input.read(row, device=self.device) for row in distinct])
        given = Downscaler(self.model, coarse, self.area, self.cfg.factor, self.cfg.wraps)
        return given.select(to_device(places, self.device))

    def denoise(self, x: Tensor, seeds: list[int], context: Context) -> Tensor:
        """Each further pass has a third of the last σ, at most 1 (Song et al., algorithm 1)."""
        cfg = self.cfg
        sigma = self.sigma
        for step in range(cfg.sample_steps):
            own = [seed ^ step for seed in seeds]
            x = one_pass(cfg, self.model, x, sigma, own, cfg.wraps, context) * (self.area > 0)
            sigma = max(min(sigma / 3, 1.0), cfg.sigma_min)
        return x

    def draw_tile(self, rows: list[int], seeds: list[int], tile: list[range]) -> Tensor:
        """The tile is the whole field, which the U-Net may split."""
        cfg = self.cfg
        decode = self.model.norms["data"].decode
        context = self.context.select(rows)
        if cfg.input is None:
            area = self.area
            start = torch.zeros(len(rows), *area.shape, device=self.device)
            x = self.limits.apply(decode(self.denoise(start, seeds, context)))
        else:
            given = self.downscaler(rows)
            area = given.area
            x = decode(self.denoise(given.start, seeds, context))
            if cfg.conserve:
                x = given.conserve(given.clip(self.limits.clip(x)))
            x = self.limits.apply(given.clip(x), area if cfg.conserve else None, cfg.factor)
        require((x.isfinite() | (area == 0)).all(), "sampling diverged; try precision=fp32")
        return x.where(area > 0, math.nan)


def averaged_model(saved: Checkpoint, device: str | torch.device) -> ConsistencyModel:
    with torch.random.fork_rng(devices=[]):
        model = ConsistencyModel(common.restore(Settings, saved["config"]), common.norms_in(saved))
    model.load_saved(saved, "ema")
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> ConsistencyModel:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(SCRIPT.load_trained(path), device)


def generate(model: ConsistencyModel, x: Values | None = None, **keys: object) -> Values:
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
