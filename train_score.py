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
import shlex
import signal
import statistics
import sys
import time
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
from common import require, say, to_device, warn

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
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    mixing: Share = 0.0  # of the samples, each mixed from three: for few, near-Gaussian fields
    vectors: Vectors = ()  # the vectors, each as its channels in the order of the axes: [[0,1]]
    input_vectors: Vectors | None = None  # the input's; null is the same as vectors
    transform: Transforms = "none"  # none or log: one, or one per channel
    input_transform: Transforms = "none"  # the same, for the input
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)
    input_noise: NonNegative = 0.0  # fresh noise on the training input, in normalized units
    holes: Decay = 0.0  # hide up to this share of each training input, and learn to fill its gaps
    standardize: bool = False  # scale each target on its own; outputs have the mean amplitude
    markov_order: FewOrZero = 0  # a sequence prior learns windows of 2 * markov_order + 1 steps

    # Model
    widths: tuple[Many, ...] = (32, 64, 128)  # channels at each level of the U-Net
    blocks: Few = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Few = 1  # side of the patches that the U-Net takes as cells; 2 is 2^ndim times faster
    static_channels: FewOrZero = 0  # learned maps, as of coasts; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive | Literal["auto"] = "auto"  # highest noise level; auto suits it to the data
    sigma_distribution: Literal["lognormal", "loguniform"] = "lognormal"  # of σ in training
    sigma_median: Positive = 0.3  # median of the log-normal
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples or windows a rank holds; null is batch_size
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW, which Muon keeps for the outer layers
    lr: Positive = 2e-3  # peak learning rate; it then falls linearly to 0
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = 100  # steps over which the learning rate rises
    weight_decay: NonNegative = 0.0  # decoupled, as in AdamW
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
    stochasticity: NonNegative = 0.0  # fresh noise in sampling: 0 is the ODE, 1 the reverse SDE
    length: Count = 16  # steps to draw from a prior that has no input
    factor: Few = 1  # an observation is the mean of this many cells along each axis
    time_factor: Few = 1  # observations are this many steps apart
    obs_noise: NonNegative | tuple[NonNegative, ...] = 0.0  # their error, in physical units
    solver_steps: Count = 4  # iterations of the guidance's linear solve at each noise level
    script: str = "train_score.py"  # the original, whose experiments and runs a copy opens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.widths, "widths is empty; give the channels, as in [32,64]")
        if self.samples:
            restored = "script" in self.given  # a run's own settings hold both
            require(restored or "steps" not in self.given, "give steps or samples, not both")
            self.steps = math.ceil(self.samples / self.batch_size)
        if self.sigma_max != "auto":
            require(self.sigma_min < self.sigma_max, "sigma_min must be below sigma_max")

    @property
    def window(self) -> int:
        return 2 * self.markov_order + 1

    @property
    def vectors_of_input(self) -> Vectors:
        return self.vectors if self.input_vectors is None else self.input_vectors

    @property
    def wraps(self) -> Wraps:
        return common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")


SCRIPT = Settings.script
DATA_KEYS = ("train_data", "train_input")  # given on the command line, they replace the demo
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS: tuple[str, ...] = ("ndim", "periodic", "transform", "input_transform", "log_epsilon")
MODEL_KEYS += ("vectors", "input_vectors", "standardize", "holes", "markov_order")
MODEL_KEYS += ("widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max")
RESUME_KEYS = ("optimizer",)  # nor these
RETRAINABLE_KEYS = ("periodic",)  # of the model's, those that may differ under `init_from`
KEYS = list(Settings.__dataclass_fields__)
# A half-finished prediction goes on only under the same values of these.
SAMPLING_KEYS = sorted({"seed", *KEYS[KEYS.index("trackers") + 1 :]} - common.LAUNCH_KEYS)
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # times a launch's first loss, or times 1 if that is less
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


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def noise_level(cfg: Settings, quantile: float) -> float:
    """The training distribution of σ, between sigma_min and sigma_max, by its inverse CDF."""
    low = math.log(cfg.sigma_min)
    high = math.log(float(cfg.sigma_max))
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
Linearized = tuple[Tensor, Callable[[Tensor], Tensor]]  # D(x), and v ↦ vᵀ ∂D/∂x


def sample(cfg: Settings, denoise: Denoise, like: Tensor, seeds: Sequence[int]) -> Tensor:
    """A second-order multistep solver on EDM's noise levels (equation 5).

    It is DPM-Solver++(2M) (Lu et al., arXiv 2211.01095) but for the weight of the correction,
    which agrees for short steps and fades for long ones, where the original inflates the spread.
    """
    roots = np.linspace(float(cfg.sigma_max) ** (1 / 7), cfg.sigma_min ** (1 / 7), cfg.sample_steps)
    sigmas = (roots**7).tolist()
    if cfg.sample_range:  # far above the data's scales, one long step does as well as many
        top, bottom = cfg.sample_range
        if not float(cfg.sigma_max) > top > bottom >= cfg.sigma_min:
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
    """Means of blocks in physical units, at every `time_factor`-th step; NaN is unobserved.

    The means are compared in normalized units. For a log variable that is the log of the mean,
    never the mean of the logs, and it stays close to linear however far off the estimate is.
    """

    def __init__(self, cfg: Settings, y: Tensor, norm: Normalization, present: Tensor) -> None:
        self.factor = cfg.factor
        self.ndim = cfg.ndim
        self.present = present
        self.axes = tuple(range(0 if cfg.markov_order else 1, y.ndim))  # those that share a solve
        self.times = slice(0, len(y) * cfg.time_factor, cfg.time_factor)
        noise = common.one_each(cfg.obs_noise, y.shape[1], "obs_noise", "one for each channel")
        self.y = norm.encode(y)
        self.error = norm.encode(y + y.new_tensor(noise).view(norm.mean.shape)) - self.y
        self.log = norm.log.to(self.y)
        self.std = norm.std.clamp(min=1e-6).to(self.y)
        self.cells = self.block_sums(present[None].float())
        self.seen = ~self.y.isnan() & (self.cells > 0)
        self.last_sigma = 0.0
        self.last_solution = torch.zeros_like(self.y)

    def block_sums(self, x: Tensor) -> Tensor:
        pool = F.avg_pool2d if self.ndim == 2 else F.avg_pool3d
        return pool(x, self.factor, divisor_override=1)

    def spread(self, blocks: Tensor) -> Tensor:
        for axis in range(2, blocks.ndim):
            blocks = blocks.repeat_interleave(self.factor, axis)
        return blocks

    def linearize(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """The misfit y - A(x₀), and the derivative of each block's A by each of its cells."""
        x0 = x0[self.times] * self.present
        cells = self.cells.clamp(min=1)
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
        by generalized conjugate residuals rather than conjugate gradients. It starts along the last
        level's solution, which has changed little.
        """
        x0, vjp = prior
        residual, slope = self.linearize(x0)
        total = functools.partial(torch.sum, dim=self.axes, keepdim=True)
        basis: list[tuple[Tensor, Tensor, Tensor]] = []
        solution = torch.zeros_like(residual)
        warm_start = iterations > 1 and sigma < self.last_sigma
        for index in range(iterations):
            direction = self.last_solution if warm_start and index == 0 else residual
            largest = direction.abs().amax(self.axes, keepdim=True)
            direction = direction / largest.clamp(min=1e-30)  # in range for fp16
            lifted = torch.zeros_like(x0)
            lifted[self.times] = slope * self.spread(direction)
            shift = sigma**2 * vjp(lifted)
            image = self.error**2 * direction + self.block_sums(slope * shift[self.times])
            image = image.where(self.seen, 0)
            size = total(image**2).sqrt()
            for old_direction, old_shift, old_image in basis:
                overlap = total(image * old_image)
                direction = direction - overlap * old_direction
                shift = shift - overlap * old_shift
                image = image - overlap * old_image
            length = total(image**2).sqrt()
            length = length.where(length > 1e-3 * size, math.inf)  # or rounding would swamp it
            if index and length.isinf().all():
                break
            basis.append((direction / length, shift / length, image / length))
            amount = total(residual * image / length) / length
            solution = solution + amount * direction
            x0 = x0 + amount * shift
            residual = residual - amount * image
        self.last_sigma = sigma
        self.last_solution = solution
        return x0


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
    if not dist.is_initialized():
        # In `predict`, a rank with little to do waits for as long as the others sample.
        timeout = datetime.timedelta(minutes=30) if training else datetime.timedelta(days=7)
        store: dist.Store = dist.HashStore()
        rank, size = 0, 1
        if dist.is_torchelastic_launched():
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            # The store outlives a restart, with dead ranks' addresses: each start gets new keys.
            store = dist.PrefixStore(f"start {(store.add('arrivals', 1) - 1) // size}", store)
        backend = "nccl" if training and device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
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


def maybe_compile(cfg: Settings, job: Job, network: Network) -> Network:
    if cfg.compile is False or (cfg.compile == "auto" and job.device.type != "cuda"):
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


class Trackers:
    """TensorBoard and Weights & Biases, on the first rank. Each goes on across a resume."""

    def __init__(self, cfg: Settings, job: Job, folder: common.RunFolder) -> None:
        self.board = self.wandb = None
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
    saved = common.load_checkpoint(latest, SCRIPT) if latest.exists() else {}
    fix = "restore it or use a new run_dir"
    cfg = cfg.over(saved.get("config", {}), (*MODEL_KEYS, *RESUME_KEYS), cfg.run_dir, fix)
    if cfg.batch_size < job.world_size:
        raise InputError(f"batch_size leaves some of the {job.world_size} ranks idle; raise it")
    for name in cfg.trackers:
        require(importlib.util.find_spec(name), f"trackers: install {name} with pip")
    parent = {}
    if cfg.init_from and not saved:
        parent = common.load_checkpoint(cfg.init_from, SCRIPT)
        before = common.restore(Settings, parent["config"]).values()
        now = cfg.values(key for key in MODEL_KEYS if key not in RETRAINABLE_KEYS)
        common.require_same(before, now, cfg.init_from, "match it or drop init_from")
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


def build_model(
    cfg: Settings, job: Job, train_set: "Examples", saved: Checkpoint, parent: Checkpoint
) -> Denoiser:
    with torch.device("meta"):  # count the weights before any is allocated
        size = sum(weight.nbytes for weight in Denoiser(cfg, train_set.norms).parameters())
    common.require_memory(5 * size, "the network, with its gradients and averages,", "widths")
    held = (cfg.workers + 2) * cfg.batch_size / job.world_size
    common.require_memory(held * train_set.batch(0, [0]).x.nbytes, "the data", "batch_size or crop")
    torch.manual_seed(cfg.seed)
    model = Denoiser(cfg, train_set.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg.wraps)
    if saved:
        load_weights(model, saved["model"])
    elif parent:
        inherit_weights(model, parent["ema"])
    else:
        model.fit_components(train_set)
    return model


def validate(cfg: Settings, job: Job, model: Denoiser, valid_set: "Examples") -> float:
    losses = functools.partial(denoising_loss, cfg, model, training=False)
    return mean_losses(cfg, job, losses, valid_set, None)["loss"]


def train(cfg: Settings, job: Job) -> None:
    """Start the run in `run_dir`, or resume it."""
    stop = StopRequest(cfg.max_minutes)
    with common.RunFolder(cfg.run_dir) as folder, stop:
        cfg, saved, parent = open_run(cfg, job, folder.latest)
        train_set, valid_set = load_data(cfg, job.device, saved, parent)
        if cfg.sigma_max == "auto":
            cfg.sigma_max = parent["config"]["sigma_max"] if parent else fit_sigma_max(train_set)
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
        folder.begin(cfg.values(), train_set.fields, train_set.norms, progress.step)
        trackers = Trackers(cfg, job, folder)
        if valid_set and (best := folder.path / "best.pt").exists():  # its data may have changed
            progress.best = validate(cfg, job, load(best, job.device), valid_set)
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
                with ema.average_parameters():
                    line["valid_loss"] = validate(cfg, job, model, valid_set)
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
            slope = (x.index_select(axis, neighbour) - near).nan_to_num()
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


class Examples:
    """The training or validation set: windows of the "data", each with its "input" if any."""

    def __init__(self, cfg: Settings, fields: Split, norms: Norms, device: torch.device) -> None:
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.device = device
        self.context = read_context(fields.get("parameters"), norms, device)
        starts = window_starts(fields["data"], cfg.window)
        blank = common.blank_rows(fields, norms)[starts[:, None] + np.arange(cfg.window)].all(1)
        self.rows = starts[~blank].tolist()
        if not self.rows:
            short = f"{fields['data'].name} has no file with {cfg.window} consecutive steps"
            raise InputError(f"{short}; lower markov_order, or stack the steps in one file")
        self.grid = fields["data"].grid
        size = [min(side, cfg.crop or side) for side in self.grid]
        self.shuffler = Shuffler(len(self), [cfg.seed, common.ORDER], self.grid, size, cfg.wraps)
        self.holed = bool(cfg.crop) and any(norm.missing.any() for norm in norms.values())
        self.amplitude = functools.cache(self.measure_amplitude)

    def __len__(self) -> int:
        return len(self.rows)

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
        x = self.norms["data"].encode(self.fields["data"].read(row, device=self.device))
        grid = tuple(range(1, x.ndim))
        mean = x.nanmean(grid, keepdim=True)
        return mean, (x - mean).square().nanmean(grid, keepdim=True).sqrt().clamp(min=1e-6)

    def read_window(self, row: int, cells: Cells) -> Tensor:
        """(window, C, *sides), normalized."""
        steps = range(row, row + self.cfg.window)
        x = torch.stack([self.fields["data"].read(step, cells, self.device) for step in steps])
        x = self.norms["data"].encode(x)
        if self.cfg.standardize:
            mean, std = self.amplitude(row)
            x = (x - mean) / std
        return x

    def draw(self, rows: list[int], weights: list[float], crop: Crop) -> list[Tensor]:
        """The target, (window * C, *sides), and any input."""
        cfg = self.cfg
        x = mix(torch.stack([self.read_window(row, crop.cells) for row in rows]), weights)
        drawn = [crop.apply_symmetry(x, cfg.vectors).flatten(0, 1)]
        if given := self.fields.get("input"):
            factor = self.grid[0] // given.grid[0]
            norm = self.norms["input"]
            y = read_input(given, norm, rows, crop.cells, factor, cfg.wraps, self.device)
            drawn.append(crop.apply_symmetry(mix(y, weights), cfg.vectors_of_input))
        return drawn

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        cfg = self.cfg
        samples, crops, sigmas, seeds, parameters = [], [], [], [], []
        for position in positions:
            rng = common.sample_rng(cfg.seed, step, position)
            rows, weights = self.mixture(step, position)
            for _ in range(CROP_TRIES):
                crop = self.shuffler.crop(rng, cfg.augment and step is not None)
                drawn = self.draw(rows, weights, crop)
                if not (self.holed and any(x.isnan().all() for x in drawn)):
                    break
            crops.append(crop)
            sigmas.append(noise_level(cfg, self.quantile(step, position, rng)))
            seeds.append(int(rng.integers(2**63)))
            if cfg.holes:
                holes = random_holes(cfg.holes, drawn[1].shape[1:], seeds[-1])
                drawn[1] = drawn[1].masked_fill(to_device(holes, self.device), math.nan)
            samples.append(drawn)
            if (table := self.context.parameters) is not None:
                parameters.append(mix(window_parameters(table, rows, cfg.window), weights))
        x, *given = (torch.stack(each) for each in zip(*samples, strict=True))
        context = self.context._replace(parameters=torch.stack(parameters) if parameters else None)
        if cfg.static_channels or context.static is not None:
            places = [places_of(crop, self.grid, self.device) for crop in crops]
            context = context._replace(places=torch.stack(places))
        sigma = to_device(sigmas, self.device)
        return Batch(x, given[0] if given else None, sigma, seeds, self.shuffler.wraps, context)

    def quantile(self, step: int | None, position: int, rng: np.random.Generator) -> float:
        """Of a noise level, stratified over the batch, which steadies the gradient."""
        if step is None:  # shuffled, or a level would go with a date
            return (self.shuffler.pick(position) + rng.random()) / len(self)
        return (position + rng.random()) / self.cfg.batch_size


def fit_sigma_max(train_set: Examples) -> float:
    """Sampling starts from noise alone. At 8 times a mode's amplitude, that is 0.8% too narrow."""
    train_set.cfg.sigma_max = least = 80.0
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


def open_split(cfg: Settings, split: str, like: Split) -> Split:
    """The "train" or "valid" fields, which pair up by row, with the channels of those `like`."""
    fields = {}
    for role in ("data", "input", "parameters"):
        key = f"{split}_{role}"
        if (source := getattr(cfg, key)) is None:
            needed = role == "data" or (role in like and getattr(cfg, f"train_{role}") is not None)
            require(not needed, f"{key} is not set; give {key}=FILE or --experiment NAME")
            continue
        require(role in like or not like, f"{key} needs train_{role}; set that or drop it")
        channels = like[role].channels if like else None
        fields[role] = Fields(key, source, 1 if role == "parameters" else cfg.ndim, channels)
        common.require_paired(fields["data"].parts[0], fields[role].parts[0])
    return fields


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    if cfg.train_input is None:
        for key in ("valid_input", "input_noise", "holes", "standardize"):
            require(not getattr(cfg, key), f"{key} needs train_input; set that or drop {key}")
    else:
        require(not cfg.markov_order, "markov_order is for a prior; drop it or train_input")
    train = open_split(cfg, "train", like={})
    validated = cfg.valid_data is not None or cfg.valid_input is not None
    valid = open_split(cfg, "valid", like=train) if validated else {}
    if "input" in train:
        factor = max(train["data"].grid[0] // train["input"].grid[0], 1)
        for split in filter(None, (train, valid)):
            require_refines(split["data"], split["input"], factor)
    encodings = {"data": (cfg.transform, cfg.vectors)}
    encodings["input"] = (cfg.input_transform, cfg.vectors_of_input)
    grid = train["data"].grid
    if valid and (cfg.static_channels or cfg.static is not None):
        require(valid["data"].grid == grid, f"with maps, valid_data must be on the grid {grid}")
    if cfg.static is not None:
        train["static"] = open_static(cfg.static, grid, cfg.wraps)
        common.require_alike(train["data"].description, train["static"].description, "place")

    if saved:
        norms = common.resume_norms(saved, train, cfg.accept_changed_data)
    else:
        norms = {}
        for role, fields in train.items():
            transform, vectors = encodings.get(role, ("none", ()))
            norms[role] = common.fit_norm(fields, transform, cfg.log_epsilon, vectors)
            if cfg.augment and role in encodings:
                common.warn_of_vectors(fields.name, norms[role], vectors)
        if parent:
            inherit_norms(norms, common.norms_in(parent))
    valid_norms = norms | {role: norms[role].check_range(valid[role], True) for role in valid}
    train_set = Examples(cfg, train, norms, device)
    return train_set, Examples(cfg, valid, valid_norms, device) if valid else None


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
        table = Fields("parameters", cfg.parameters, 1, norms["parameters"].channels)
        require(len(table) in (1, count), f"parameters has {len(table)} rows; give 1 or {count}")
        if len(about_input.get("times", ())) == count == len(table):
            common.require_alike(about_input, table.description, "times")
        checksums += norms["parameters"].check_range(table).checksums.tolist()

    same_region = grid == target.grid
    as_trained = repr(cfg.static) == repr(model.cfg.static) and not common.files_in(cfg.static)
    if cfg.static is not None and not as_trained:
        require("static" in norms, "this model was trained with no static maps; drop them")
        maps = open_static(cfg.static, grid, cfg.wraps)
        require(maps.channels == norms["static"].channels, "static has other channels than it had")
        common.require_alike(about_input, maps.description, "place", slack=0.6)
        norms["static"] = norms["static"].check_range(maps)
        if not norms["static"].checksums.equal(model.norms["static"].checksums):
            checksums += norms["static"].checksums.tolist()
            same_region = False
    elif "static" in norms and not same_region:
        require(str(model.cfg.static) == "coordinates", f"give predict static=FILE on {grid}")
        norms["static"] = norms["static"].measure(open_static("coordinates", grid, cfg.wraps))
    require(same_region or not cfg.static_channels, "static_channels ties a model to its region")

    masked = bool(target.never_seen.any())
    if same_region and (masked or cfg.static_channels or "static" in norms):
        common.require_alike(target.about, about_input, "place", slack=0.6)
    elif masked:
        say("this is not the region of training, so its mask is not applied")
    device = next(model.parameters()).device
    absent = (target.never_seen if masked and same_region else torch.tensor(False)).to(device)
    context = read_context(table, norms, device)
    if context.parameters is not None:
        context = context._replace(parameters=context.parameters.expand(count, -1))
    return context, absent.expand(target.channels, *grid), checksums


def describe_prediction(norm: Normalization, grid: Sequence[int], given: Json) -> Json:
    """The trained channels, at the place and the dates of the input that `given` describes."""
    kept = {key: x for key, x in given.items() if key != "latitudes" or given["sides"] == [*grid]}
    channels = norm.about.get("channels", [{}] * norm.channels)
    return kept | {"channels": channels, "sides": list(grid), "command": shlex.join(sys.argv)}


class Sampler:
    """Members for each input of a conditional model, or a prior's trajectories."""

    @torch.inference_mode(False)  # guidance needs gradients, whatever the caller has turned off
    def __init__(self, cfg: Settings, model: Denoiser) -> None:
        self.cfg = cfg
        self.model = model
        self.device = model.components.device
        self.norm = model.norms["data"]
        self.conditional = "input" in model.norms
        self.most = cfg.micro_batch or cfg.batch_size
        if cfg.tile:
            model.unet.check_tiles(cfg.wraps)
        if cfg.standardize:
            self.norm = dataclasses.replace(self.norm, std=self.norm.sample_std)
            say("standardize is on: outputs carry the mean amplitude of the training samples")
        if self.conditional:
            require(cfg.input is not None, "input is not set; give input=FILE")
            if cfg.factor > 1 or cfg.time_factor > 1 or np.any(cfg.obs_noise):
                raise InputError("factor, time_factor and obs_noise are for a prior; drop them")

        self.count = cfg.length
        self.checksums: list[int] = []
        grid = self.norm.grid
        about_input = {}
        if cfg.input is not None:
            input_norm = model.norms.get("input", self.norm)
            self.input = Fields("input", cfg.input, cfg.ndim, input_norm.channels)
            self.checksums = input_norm.check_range(self.input).checksums.tolist()
            self.factor = cfg.factor * grid[0] // input_norm.grid[0]
            self.count = (len(self.input) - 1) * cfg.time_factor + 1
            grid = tuple(side * self.factor for side in self.input.grid)
            about_input = self.input.description
            if cfg.time_factor > 1 and not cfg.markov_order:
                raise InputError("time_factor needs a model trained with markov_order of 1 or more")
            if cfg.markov_order and (gaps := [row for row in about_input.get("gaps", ()) if row]):
                raise InputError(f"input has gaps before the rows {gaps}; predict each part alone")
        held = min(self.count, self.most) if self.conditional else self.count
        size = 40 * held * self.norm.channels * math.prod(grid)  # the sampler's copies, in float32
        common.require_memory(size, f"sampling {held} of {grid}", "factor, time_factor or length")
        self.context, absent, checksums = open_conditions(cfg, model, self.count, grid, about_input)
        self.checksums += checksums
        self.present = ~absent

        members = [cfg.members] if cfg.members else []
        self.shape = (*members, self.count, self.norm.channels, *grid)
        self.pieces = (cfg.members or 1) * (self.count if self.conditional else 1)
        self.batch_size = self.most if self.conditional else 1
        about_output = refine_times(about_input, cfg.time_factor)
        self.description = describe_prediction(self.norm, grid, about_output)

    def seed(self, sample: int) -> int:
        """For the noise of a sample, counted through all members. Other inputs get other noise."""
        checksums = [] if self.cfg.common_noise else self.checksums
        rng = np.random.default_rng([self.cfg.seed, common.PREDICT, sample, *checksums])
        return int(rng.integers(2**63))

    def denoise(
        self, x: Tensor, sigma: float, rows: Iterable[int], y: Tensor | None = None
    ) -> Tensor:
        context = self.context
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

        def posterior(x: Tensor, sigma: float) -> Tensor:
            return self.denoise(x, sigma, rows, y).detach() * known  # missing cells had no loss

        x = sample(self.cfg, posterior, known, [self.seed(each) for each in samples])
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        return x.where(known, math.nan)

    @torch.inference_mode(False)
    def draw_trajectory(self, member: int) -> Tensor:
        cfg = self.cfg
        known = torch.cat([self.present] * cfg.window)
        observations = None
        if cfg.input is not None:
            y = torch.stack([self.input.read(row) for row in range(len(self.input))])
            observations = Observations(cfg, y.to(self.device), self.norm, self.present)

        def posterior(x: Tensor, sigma: float) -> Tensor:
            def denoise(windows: Tensor, starts: range) -> Tensor:
                return self.denoise(windows, sigma, starts) * known

            bar.update()
            prior = compose(denoise, x[0], cfg.markov_order, self.most)
            x0 = observations.guide(prior, sigma, cfg.solver_steps) if observations else prior[0]
            return x0.detach()[None]

        like = self.present.expand(1, max(self.count, cfg.window), *self.present.shape)
        with common.progress_bar("sampling", range(cfg.sample_steps)) as bar:
            x = sample(cfg, posterior, like, [self.seed(member)])[0, : self.count]
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        return x.where(self.present, math.nan)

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
                yield index, self.norm.decode(field), [0] * field.ndim


def refine_times(about: Json, time_factor: int) -> Json:
    """The description of observations, for steps of which only the observed ones have a date."""
    if not about.get("times"):
        return about
    times = [None] * ((len(about["times"]) - 1) * time_factor + 1)
    times[::time_factor] = about["times"]
    gaps = [row * time_factor for row in about["gaps"]]
    step = about["step"] / time_factor if about.get("step") else None
    return about | {"times": times, "gaps": gaps, "step": step}


@torch.inference_mode(False)
def averaged_model(saved: Checkpoint, device: str | torch.device) -> Denoiser:
    with torch.random.fork_rng(devices=[]):
        model = Denoiser(common.restore(Settings, saved["config"]), common.norms_in(saved))
    load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Denoiser:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(common.load_checkpoint(path, SCRIPT), device)


def sampling_settings(cfg: Settings, model: Denoiser) -> Settings:
    trained = model.cfg.values() | {"static": None}  # the model itself holds training's maps
    return cfg.over(trained, MODEL_KEYS, "training", "it defines the model, so leave it out")


def generate(model: Denoiser, x: Values | None = None, **keys: Any) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    require(x is None or isinstance(x, Array | Tensor), "the input must be an array or a tensor")
    if refused := keys.keys() & {"input", "output", "checkpoint", "device"}:
        raise InputError(f"generate takes no {min(refused)}: give it an array, and use load")
    with common.quiet():
        sampler = Sampler(sampling_settings(Settings(input=x, **keys), model), model)
        common.require_memory(4 * math.prod(sampler.shape), "the output", "members, or use predict")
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
    saved = common.load_checkpoint(cfg.checkpoint or f"{cfg.run_dir}/checkpoint.pt", SCRIPT)
    model = averaged_model(saved, job.device)
    cfg = sampling_settings(cfg, model)
    path = common.expand(cfg.output or f"{cfg.run_dir}/prediction.npy")
    named = [cfg.values() | {"output": None}, saved["config"] | {"output": None}]
    sources = common.files_in(named) + common.files_in(named[1], saved["folder"])
    common.require_spared(path, sources, "the run's data or the input")
    sampler = Sampler(cfg, model)
    output = common.Output(path, sampler.shape, sampler.description | {"checkpoint": saved["path"]})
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
