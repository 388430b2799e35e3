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
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint as recompute
from torch_ema import ExponentialMovingAverage

import common
from common import NO_CONTEXT, VALID, Array, Context, Count, Decay, Few, FewOrZero, Job, Many
from common import Natural, NonNegative, Normalization, Parameters, Positive, Source, Transform
from common import Vectors, WrapAround, Wraps, average_in_rank_order, count_channels, extend
from common import from_patches, generators, noise_like, noise_seed, require, say, spread_out
from common import Blocks, beside, divide, power_spectrum, row_areas, to_patches

# Names that programs import from here.
from common import MAX_BAD_STEPS, ORDER, PREDICT, TRAIN, Fields, prefetch, shapes  # noqa: F401
from common import ListProgress as Progress  # noqa: F401


@dataclasses.dataclass
class Settings:
    # Data
    train_data: Source | None = None  # the fine fields: a path, glob, object or list
    valid_data: Source | None = None  # held-out fine fields, whose downscaling picks best.pt
    train_parameters: Source | None = None  # numbers for each sample, (N, P): a .npy or a table
    valid_parameters: Source | None = None  # those of valid_data
    static: Source | None = None  # maps that never change, (C, *grid), or "coordinates"
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    vectors: Vectors = ()  # the vectors, each as its channels in the order of the axes: [[0,1]]
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: tuple[Many, ...] = (32, 64, 128)  # channels at each level of the U-Net
    blocks: Few = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Few = 1  # side of the patches that the U-Net takes as cells; 2 is 2^ndim times faster
    static_channels: FewOrZero = 0  # learned maps, as of coasts; they tie the model to its grid
    sigma_min: Positive = 0.002  # lowest noise level, in normalized units
    sigma_max: Positive = 80.0  # highest noise level
    sigma_median: Positive = 0.5  # median of the log-normal that weights the levels in training
    sigma_spread: Positive = 1.5  # deviation of log σ in the log-normal
    levels: tuple[Many, Many] = (10, 160)  # intervals of the noise grid, at the start and the end
    teacher_decay: Decay = 0.5  # the teacher's EMA decay at the start; it rises as the grid grows
    crps_weight: NonNegative = 20.0  # of the downscaling's own score, beside the consistency loss
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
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
    input: Source | None = None  # the coarse fields
    parameters: Parameters | None = None  # a row for each sample of the output, or one list for all
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = None  # side of the tiles the network sees at once; null is whole fields
    factor: Few = 4  # fine cells along each side of a coarse one; validation uses it too
    noise_level: Positive | Literal["auto"] = "auto"  # σ; auto takes it from the input's spectrum
    keep_scale: Positive | None = None  # or the shortest wavelength to preserve, in fine cells
    conserve: bool = True  # make each block's mean equal its coarse value
    latitudes: tuple[float, ...] | str | None = None  # of input or output rows: a list or a .npy
    length: Count = 16  # unconditional samples to draw when there is no input
    script: str = "train_consistency.py"  # the original, whose experiments and runs a copy opens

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


SCRIPT = Settings.script
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "log_epsilon", "vectors"),
    *("widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max"),
)
DROWNING = 2  # a scale is lost under noise of this many times its power
FACTORS = (2, 4, 8)  # at which downscaling is scored, and a log variable's roughness is fitted
SCORED = {"cells": 1, "small areas": 0.5, "large areas": 0.3, "spectrum": 0.5}  # with these weights
FAIRNESS = 0.99  # at 1, a member's wild peak would cost nothing (Lang et al., arXiv 2412.15832)
RADAR_ROUGHNESS = np.tile([3.0, 0.0], (len(FACTORS), 1, 1))  # for a checkpoint that has none
WINDOW = {2: 256, 3: 64}  # with a crop, the least side on which spectra and validation are taken


# The network. It has no normalization or attention, so a cell depends only on its neighbourhood:
# a model runs on grids larger than it was trained on, and tile by tile.


def convolve(layer: Any, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
    """A convolution of side 3 that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 2
    x = WrapAround.apply(x, wraps, 1) if any(wraps) else x
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        return conv(x.float() if unsafe else x, layer.weight, layer.bias, padding=padding)


class Level(nn.Module):
    """Residual blocks, modulated by the noise level and parameters. Each starts as the identity."""

    def __init__(self, cfg: Settings, width: int, embedding: int) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.first = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.second = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.modulation = nn.ModuleList(nn.Linear(embedding, 2 * width) for _ in range(cfg.blocks))
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)
        self.recompute = cfg.activation_checkpointing

    def block(self, index: int, x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        scale, shift = self.modulation[index](noise).view(len(x), -1, *[1] * len(wraps)).chunk(2, 1)
        h = torch.addcmul(shift, convolve(self.first[index], F.silu(x), wraps), 1 + scale)
        return x + convolve(self.second[index], F.silu(h), wraps)

    def forward(self, x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        for index in range(len(self.first)):
            if self.recompute:
                x = recompute(self.block, index, x, noise, wraps, use_reentrant=False)
            else:
                x = self.block(index, x, noise, wraps)
        return x


class UNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), where `stride` divides each side of the grid."""

    def __init__(
        self, cfg: Settings, inputs: int, outputs: int, embedding: int = 64, parameters: int = 0
    ) -> None:
        super().__init__()
        down = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        up = nn.ConvTranspose2d if cfg.ndim == 2 else nn.ConvTranspose3d
        pairs = list(itertools.pairwise(cfg.widths))
        self.embed = nn.Sequential(nn.Linear(16, embedding), nn.SiLU())
        self.stem = nn.Linear(inputs, cfg.widths[0])
        self.head = nn.Linear(cfg.widths[0], outputs)
        self.down = nn.ModuleList(down(fine, coarse, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(up(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(Level(cfg, width, embedding) for width in cfg.widths)
        self.decoder = nn.ModuleList(Level(cfg, width, embedding) for width in cfg.widths)
        self.stride = 2 ** len(pairs)
        self.halo = 8 * cfg.blocks * self.stride  # no cell sees further than this
        silent = [*self.head.parameters()]
        if parameters:  # they start with no effect, so they can be added to a trained model
            layers = nn.Linear(parameters, embedding), nn.SiLU(), nn.Linear(embedding, embedding)
            self.embed_parameters = nn.Sequential(*layers)
            silent += layers[-1].parameters()
        for weight in silent:
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, sigma: Tensor, wraps: Wraps, parameters: Any = None) -> Tensor:
        angles = sigma.log()[:, None] * torch.arange(1, 9, device=x.device) / 8
        noise = self.embed(torch.cat([angles.cos(), angles.sin()], dim=1))
        noise = noise if parameters is None else noise + self.embed_parameters(parameters)
        x = self.stem(x).movedim(-1, 1)  # the channels stay last in memory
        skips = []
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, noise, wraps))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, noise, wraps), noise, wraps)
        for depth, up in reversed(list(enumerate(self.up))):
            x = self.decoder[depth](up(x) + skips[depth], noise, wraps)
        return self.head(x.movedim(1, -1))

    def tiled(self, x: Tensor, sigma: Tensor, wraps: Wraps, tile: int, *parameters: Any) -> Tensor:
        """The same result as `forward`, holding the activations of one tile and its halo."""
        tile = math.ceil(tile / self.stride) * self.stride
        long = [axis for axis in range(1, x.ndim - 1) if x.shape[axis] > tile + 2 * self.halo]
        if not long:
            return self(x, sigma, wraps, *parameters)
        axis = long[0]
        side = x.shape[axis]
        cut = tuple(wrap and other != axis for other, wrap in enumerate(wraps, start=1))
        pieces = []
        for start in range(0, side, tile):
            own = range(start, min(start + tile, side))
            cells, inside = common.with_halo(own, side, wraps[axis - 1], self.halo)
            slab = x.index_select(axis, torch.as_tensor(cells, device=x.device))
            slab = self.tiled(slab, sigma, cut, tile, *parameters)
            pieces.append(slab.narrow(axis, inside.start, len(own)))
        return torch.cat(pieces, axis)

    def check_tiles(self, cfg: Settings) -> None:
        """Refuse a changed network that its tiles would not reproduce."""

        def run(probe: UNet, x: Tensor, tile: int | None) -> Tensor:
            return probe.tiled(x, torch.ones(1), cfg.wraps, tile or x.numel())

        grid = [self.stride] * (cfg.ndim - 1) + [3 * self.halo + self.stride]
        fix = "Pad through `convolve`, normalize each cell alone, and let `halo` cover the reach"
        common.require_no_seam(run, self, (1, *grid, self.stem.in_features), self.halo, True, fix)


class ConsistencyModel(nn.Module):
    """f(x; σ) = c_skip x + c_out UNet(c_in x; σ), with f(x; σ_min) = x (Song et al., equation 5).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    c_skip is the exact flow of a Gaussian, so the network learns only what is not Gaussian.
    """

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        self.patch = cfg.patch
        self.sigma_min = cfg.sigma_min
        self.spectrum = np.zeros((2, 0))  # of the training fields
        self.roughness = RADAR_ROUGHNESS  # (factors, C, 2): see Downscaler
        size = len(norms["data"].mean) * cfg.patch**cfg.ndim
        maps = (cfg.static_channels + count_channels(norms, "static")) * cfg.patch**cfg.ndim
        self.unet = UNet(cfg, size + maps, size, parameters=count_channels(norms, "parameters"))
        self.static = common.learned_maps(cfg, norms)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        self.components = nn.Parameter(torch.eye(size), requires_grad=False)
        self.sigma_data = nn.Parameter(torch.ones(size), requires_grad=False)

    def load_statistics(self, saved: dict[str, Any]) -> None:
        self.spectrum = saved["spectrum"].numpy()
        self.roughness = saved["roughness"].numpy() if "roughness" in saved else RADAR_ROUGHNESS

    def fit_components(self, examples: "Examples") -> None:
        picks = spread_out(len(examples), 128)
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
        self, x: Tensor, sigma: Tensor, wraps: Wraps, tile: Any = None, context: Any = NO_CONTEXT
    ) -> Tensor:
        """Fields (B, C, *grid) at noise levels (B,), to clean fields."""
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip = c_in / (torch.full_like(s, self.sigma_min) ** 2 + self.sigma_data**2).rsqrt()
        c_out = (s - self.sigma_min) * self.sigma_data * c_in

        h = torch.cat([x, *context.maps(self.static, len(x))], dim=1)
        h, inside = extend(h, self.patch * self.unet.stride, wraps)
        h, maps = to_patches(h, self.patch).tensor_split([len(self.components)], dim=-1)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = h @ self.components
        h = torch.cat([c_in * z, maps], dim=-1)
        if tile:
            h = self.unet.tiled(h, sigma, wraps, math.ceil(tile / self.patch), context.parameters)
        else:
            h = self.unet(h, sigma, wraps, context.parameters)
        with torch.autocast(x.device.type, enabled=False):
            change = ((c_skip - 1) * z + c_out * h) @ self.components.T
        return x + from_patches(change, self.patch)[inside]


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, C, *grid), normalized, NaN where missing
    sigmas: Tensor  # (B, 2): adjacent noise levels, the teacher's and then the student's
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: tuple[bool, ...]
    context: Context = NO_CONTEXT  # parameters and maps
    factor: int = 4  # of the downscaling that is scored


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
    low = normal.cdf(math.log(cfg.sigma_min))
    high = normal.cdf(math.log(cfg.sigma_max))
    sigma = math.exp(normal.inv_cdf((1 - quantile) * low + quantile * high))
    index = np.searchsorted(grid[1:-1] ** 7, sigma)
    return grid[index : index + 2] ** 7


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
    x0 = batch.x.to(device, non_blocking=True)
    low, high = batch.sigmas.to(device, non_blocking=True).T
    known = ~x0.isnan()
    x0 = x0.nan_to_num()
    noise = noise_like(x0, generators(batch.seeds, device))
    per_sample = (-1, *[1] * (x0.ndim - 1))
    context = batch.context.as_keyword(device)
    with torch.no_grad():
        target = teacher(x0 + low.view(per_sample) * noise, low, batch.wraps, **context)
    error = student(x0 + high.view(per_sample) * noise, high, batch.wraps, **context) - target
    distance = (error.abs() * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)
    return distance / (high - low)


def training_losses(
    model: ConsistencyModel, student: Any, teacher: Any, batch: Batch, device: torch.device
) -> dict[str, Tensor]:
    """The consistency loss, and the score of two members drawn from each field's block means.

    They are drawn as `predict` draws them, so that the score sees what conserving does to them.
    """
    cfg = dataclasses.replace(model.cfg, periodic=batch.wraps, factor=batch.factor)
    if not cfg.crps_weight:
        return {"loss": consistency_loss(student, teacher, batch, device)}
    norm = model.norms["data"]
    grid = batch.x.shape[2:]
    spare = [cells for side in reversed(grid) for cells in (0, -side % cfg.factor)]  # whole blocks
    x0 = F.pad(batch.x.to(device, non_blocking=True), spare, value=math.nan)
    known = (~x0.isnan()).float()
    truth = norm.decode(x0.nan_to_num())
    given = Downscaler(cfg, norm, block_means(cfg, truth, known), known, model.roughness)
    sigma = x0.new_full((len(x0),), level_for(cfg, model.spectrum, 0.5 / cfg.factor))
    streams = generators([seed ^ 1 for seed in batch.seeds], device)
    starts = [F.pad(given.noisy(sigma, streams), [-cells for cells in spare]) for _ in range(2)]
    drawn: list[Tensor] = []

    def student_and_members(x: Tensor, high: Tensor, wraps: Wraps, **_: Any) -> Tensor:
        """DDP allows one pass before each backward one."""
        context = batch.context.to(device).repeat(3).as_keyword(device)
        every = student(torch.cat([x, *starts]), torch.cat([high, sigma, sigma]), wraps, **context)
        denoised, *members = every.chunk(3)
        drawn.extend(norm.decode_safely(F.pad(member, spare)) for member in members)
        return denoised

    consistency = consistency_loss(student_and_members, teacher, batch, device)
    fields = torch.stack([*map(given.finish, drawn), truth]).where(known > 0, truth)
    score = proper_score(cfg, norm, fields, known)
    # Conserving hides the network's own block means from the score, and they would drift away.
    means = torch.stack([block_means(cfg, given.clip(member), known) for member in drawn])
    drift = (norm.encode(means) - norm.encode(given.y)).where(Blocks(cfg.factor).sums(known) > 0, 0)
    score = score + (0.3 * drift.abs() + 2 * drift**2).flatten(2).mean((0, 2))
    loss = (consistency + cfg.crps_weight * score) / (1 + cfg.crps_weight)
    return {"loss": loss, "crps": score.detach()}


def proper_score(cfg: Settings, norm: Normalization, fields: Tensor, known: Tensor) -> Tensor:
    """Nearly fair scores of two members, from physical (3, B, C, *grid) with the truth last.

    The CRPS of cells hardly sees rare peaks, which hold most of the variance. So the variance in
    each block is scored too, and the whole field's distance, by the energy score.
    """

    def fair(values: Tensor, distance: Callable[[Tensor], Tensor]) -> Tensor:
        a, b, y = values.flatten(2)
        return (distance(a - y) + distance(b - y) - FAIRNESS * distance(a - b)) / 2

    linear = fields / beside(fields, norm.unit) * known
    score = 0.5 * fair(linear, lambda gap: (gap.square().mean(1) + 1e-8).sqrt())
    means = [block_means(cfg, x, known) for x in linear]
    details = (x - repeat(cfg, mean) for x, mean in zip(linear, means, strict=True))
    variances = torch.stack([block_means(cfg, detail**2, known) for detail in details])
    roughness = variances / (0.1 + means[-1].abs() * beside(linear, norm.log))
    score = score + 2 * fair(roughness, lambda gap: gap.abs().mean(1))
    for view in (linear, norm.encode(fields)):
        for name, values in common.summaries(view, known).items():
            score = score + SCORED[name] * fair(values, lambda gap: gap.abs().sum(1))
    return score


# Training


class Examples(common.Loader):
    """The training or validation set: fine fields."""

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        arrays, context, quantiles, seeds = self.draw(step, positions)
        levels = [adjacent_levels(self.cfg, step or 0, quantile) for quantile in quantiles]
        x, sigmas = common.to_tensors([*arrays, levels], pin)
        factor = FACTORS[(step or 0) % len(FACTORS)]
        return Batch(x, sigmas, seeds, self.wraps, context, factor)

    def read(self, index: int, rng: np.random.Generator, augment: bool) -> Array:
        return self.sample(index, rng, augment)[0]

    def parts(self, indices: Iterable[int], factor: int = 1) -> tuple[Settings, Iterator[Array]]:
        """Parts of fields, in physical units and whole blocks; and settings that say which wrap."""
        windows = [self.part(index, WINDOW[self.cfg.ndim], factor) for index in indices]
        parts = (self.fields["data"].read(row, cells) for row, cells, _ in windows)
        return dataclasses.replace(self.cfg, periodic=windows[0][2], factor=factor), parts


def load_data(cfg: Settings, saved: Any, parent: Any = None) -> tuple[Examples, Examples | None]:
    train = common.open_fields(cfg, "train", like={})
    valid = common.open_fields(cfg, "valid", like=train)
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    if valid:
        small = f"valid_data's grid {valid['data'].grid} is smaller than one block; lower factor"
        require(min(valid["data"].grid) >= cfg.factor, small)
    norms = common.normalize(cfg, (*MODEL_KEYS, "optimizer"), train, valid, saved, parent=parent)
    return Examples(cfg, train, norms), Examples(cfg, valid, norms) if valid else None


def join_job(cfg: Settings, training: bool) -> Job:
    """Join torchrun's process group, or make one of one, unless this process is in one already."""
    device = common.claim_device(cfg)
    if not dist.is_initialized():
        backend = "nccl" if training and device.type == "cuda" else "gloo"
        # In `predict`, a rank with little to do waits for as long as the others sample.
        timeout = datetime.timedelta(minutes=30) if training else datetime.timedelta(days=7)
        store, rank, ranks = common.rendezvous(timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    return Job(dist.get_rank(), dist.get_world_size(), device, common.choose_dtype(cfg, device))


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum for the inner kernels, and AdamW for the rest of the named weights.

    The steps have AdamW's size, so the two share a learning rate (Liu et al., arXiv 2502.16982).
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        alike = collections.defaultdict(list)  # kernels of one shape go in one batch
        for name, weight in zip(group["param_names"], group["params"], strict=True):
            outer = weight.ndim < 2 or re.search("stem|head|embed|modulation|static", name)
            if weight.grad is not None and not outer:
                alike[weight.shape].append(weight)
        for weights in alike.values():
            directions = [self.look_ahead(weight, group["betas"][0]) for weight in weights]
            updates = orthogonalize(torch.stack(directions).flatten(2))
            size = 0.2 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(weight.shape), alpha=group["lr"] * size)
                weight.grad = None  # so that AdamW passes it by
        super().step()

    def look_ahead(self, weight: Any, decay: float) -> Tensor:
        """Nesterov's momentum."""
        if not self.state[weight]:
            self.state[weight] = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}
        return weight.grad.lerp(self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - decay), decay)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each near 1, by five of Muon's Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    x = F.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def learning_rate(cfg: Settings, step: int) -> float:
    """Linear warm-up times linear decay, for the steps from 0."""
    return cfg.lr * min(1, (step + 1) / (cfg.warmup + 1)) * (1 - step / cfg.steps)


def validate(
    cfg: Settings,
    job: Job,
    model: nn.Module,
    examples: Examples,
    sigma: float,
    roughness: Array | None = None,
) -> float:
    """The fair CRPS, in normalized units, of two members drawn from each field's block means.

    The consistency loss would be no guide: a constant f makes it vanish, and the grid rescales it.
    """
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    norm = examples.norms["data"]
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        within, parts = examples.parts(piece, cfg.factor)
        truth = np.stack(list(parts))
        known = ~np.isnan(truth)
        coarse = block_means(cfg, np.nan_to_num(truth), known)
        downscaler = Downscaler(within, norm, coarse, known, roughness)
        seeds = [[noise_seed(cfg, VALID, 2 * row + member) for row in piece] for member in (0, 1)]
        context = examples.context_of_parts(piece, WINDOW[cfg.ndim], cfg.factor)
        given = functools.partial(model, **context.as_keyword(job.device))
        a, b = (norm.encode(downscaler.sample(job, given, sigma, each)) for each in seeds)
        truth = norm.encode(truth)
        crps = (abs(a - truth) + abs(b - truth) - abs(a - b)).reshape(len(piece), -1) / 2
        total += divide(np.nansum(crps, axis=1), (~np.isnan(crps)).sum(axis=1)).sum()
    dist.all_reduce(total)
    return total.item() / len(examples)


def train(cfg: Settings, job: Job, given: Collection[str] | None = None) -> None:
    """Start the run, or resume it. The keys `given` hold even against an earlier release's run."""
    run = common.Run(cfg, job, given)
    cfg = run.cfg
    examples, held_out = load_data(cfg, run.saved, run.parent)
    common.require_room_for(ConsistencyModel, cfg, examples.norms)
    torch.manual_seed(cfg.seed)
    model = ConsistencyModel(cfg, examples.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg)
    if run.saved:
        model.load_statistics(run.saved)
    else:
        model.fit_components(examples)
        common.inherit_weights(model, run.parent.get("ema", {}))
        within, parts = examples.parts(spread_out(len(examples)))
        model.spectrum = power_spectrum(map(examples.norms["data"].encode, parts), within.wraps)
        model.roughness = np.stack([fit_roughness(examples, factor) for factor in FACTORS])
    sigma = level_for(cfg, model.spectrum, 0.5 / cfg.factor)  # of validation
    roughness = model.roughness
    teacher = copy.deepcopy(model).requires_grad_(False)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if job.device.type == "cpu" and job.ranks > 2:
        ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward = common.compile_network(ddp) if compiled else ddp
    teach = common.compile_network(teacher) if compiled else teacher
    optimizer = (Muon if cfg.optimizer == "Muon" else torch.optim.AdamW)(
        model.named_parameters(), cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    state |= {"teacher": teacher, "spectrum": torch.from_numpy(model.spectrum)}
    state["roughness"] = torch.from_numpy(roughness)
    trial = functools.partial(training_losses, model, model, teacher, device=job.device)

    with run.training(examples, state, trial):  # resumes, locks the folder and catches signals
        for batches in run.batches():
            optimizer.param_groups[0]["lr"] = learning_rate(cfg, run.place)
            loss = torch.zeros((), device=job.device)
            for batch in batches:
                sharing = batch is batches[-1] and job.ranks > 1
                with contextlib.nullcontext() if sharing else ddp.no_sync():
                    with job.autocast():
                        terms = training_losses(model, forward, teach, batch, job.device)
                    part = torch.stack(list(terms.values())).sum(1) / cfg.batch_size
                    scaler.scale(part.sum() * job.ranks).backward()  # DDP divides by the ranks
                loss = loss + part.detach()
            scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)

            losses = dict(zip(terms, loss, strict=True))
            finite = run.agree(losses, {"grad_norm": grad_norm})  # the one wait in a step
            if finite:
                scaler.step(optimizer)
                ema.update()
                follow = get_ema_multi_avg_fn(teacher_decay(cfg, run.place - 1))
                follow(list(teacher.parameters()), list(model.parameters()), None)
            scaler.update()
            optimizer.zero_grad()

            scores = {}
            if held_out and run.due(cfg.valid_every):
                with ema.average_parameters():
                    scores["valid_loss"] = validate(cfg, job, model, held_out, sigma, roughness)
            run.finish_step(scores)  # logs and saves when due


# Sampling


def block_means(cfg: Settings, x: Any, area: Any) -> Any:
    """Fine fields (B, C, *grid) to coarse ones, weighted by `area`."""
    return Blocks(cfg.factor).means(x, area)


def repeat(cfg: Settings, y: Any) -> Any:
    return Blocks(cfg.factor).repeat(y)


def interpolate(cfg: Settings, y: Any) -> Any:
    return Blocks(cfg.factor, cfg.wraps).interpolate(y)


def level_for(cfg: Settings, spectrum: Array, k: float) -> float:
    """The σ whose white noise drowns the training fields from k on."""
    sigma = np.sqrt(DROWNING * np.interp(k, *spectrum))
    return float(np.clip(sigma, cfg.sigma_min, cfg.sigma_max))


def parting_point(cfg: Settings, spectrum: Array, given: Array) -> float:
    """The k beyond which the input has under half the training power, or else its Nyquist limit.

    The ratio is relative to that at the largest scales, so a calm or stormy input is no different.
    """
    k, power = given
    nyquist = 0.5 / cfg.factor
    ratio = divide(power, np.interp(k, *spectrum))
    large = np.median(ratio[k <= max(nyquist / 3, k[0])])
    last = np.flatnonzero(ratio >= large / 2)[-1]
    return float(min(k[last : last + 2].mean(), nyquist))


class Downscaler:
    """Draws fine fields for the coarse fields `y`, (B, C, *grid / factor), in physical units.

    They are arrays, or in training tensors.
    """

    def __init__(
        self, cfg: Settings, norm: Normalization, y: Any, area: Any, roughness: Any = None
    ) -> None:
        """`area` is each fine cell's weight in its block, and 0 where the cell is missing."""
        xp = self.xp = common.library_of(y)
        self.cfg = cfg
        self.norm = norm
        self.area = area * repeat(cfg, ~xp.isnan(y))
        self.known = self.area > 0
        self.log = beside(y, norm.log)
        self.floor = beside(y, norm.floor)
        present = block_means(cfg, self.known, self.area)
        self.y = xp.where(present > 0, self.clip(y), 0)
        smooth = self.conserve(divide(interpolate(cfg, self.y), interpolate(cfg, present)))
        smooth = norm.encode(xp.where(self.known, smooth, math.nan))
        # Fine fields have a wider log gap than this one, and without the rest of it the model would
        # spread the rain too thin. It is taken to grow with this gap, and with the wetness squared.
        wetness = divide(self.y - self.floor, self.y + beside(y, norm.epsilon)) * present * self.log
        self.gap = self.log_gap(smooth)
        self.clues = xp.stack([self.gap, wetness**2], -1)
        roughness = RADAR_ROUGHNESS if roughness is None else roughness
        at_factor = functools.partial(np.interp, np.log(cfg.factor), np.log(FACTORS))
        weights = np.apply_along_axis(at_factor, 0, roughness).reshape(-1, *[1] * cfg.ndim, 2)
        start = smooth + interpolate(cfg, (self.clues * beside(y, weights)).sum(-1))
        self.start = xp.asarray(start, dtype=xp.float32, device=y.device)

    def clip(self, x: Any) -> Any:
        return self.xp.where(self.log, self.xp.maximum(x, self.floor), x)

    def log_gap(self, encoded: Any) -> Any:
        """The mean of each block's logs less the log of its mean: the rougher it is, the lower."""
        xp = self.xp
        present = block_means(self.cfg, self.known, self.area) > 0
        mean = block_means(self.cfg, xp.nan_to_num(encoded), self.area)
        return xp.where(present, mean - self.norm.encode(xp.where(present, self.y, math.nan)), 0)

    def rows(self, picks: Sequence[int]) -> "Downscaler":
        """The same for some of its fields, which may repeat."""
        chosen = copy.copy(self)
        for name in ("y", "area", "known", "start"):
            setattr(chosen, name, getattr(self, name)[list(picks)])
        return chosen

    def conserve(self, x: Any) -> Any:
        return Blocks(self.cfg.factor, self.cfg.wraps).conserve(x, self.y, self.area, self.norm)

    def noisy(self, sigma: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
        start = torch.as_tensor(self.start, device=sigma.device).nan_to_num()
        noise = noise_like(start, streams)
        return start + sigma.view(-1, *[1] * (start.ndim - 1)) * noise

    def finish(self, x: Any) -> Any:
        x = self.clip(x)
        return self.conserve(x) if self.cfg.conserve else x

    @torch.no_grad()
    def sample(self, job: Job, model: Any, sigma: float, seeds: Sequence[int]) -> Array:
        sigmas = torch.full((len(seeds),), sigma, device=job.device)
        x = self.noisy(sigmas, generators(seeds, job.device))
        with job.autocast():
            x = model(x, sigmas, self.cfg.wraps, self.cfg.tile)
        return np.where(self.known, self.finish(self.norm.decode(x.numpy(force=True))), np.nan)


def fit_roughness(examples: Examples, factor: int) -> Array:
    """(C, 2): the weights of a Downscaler's clues that give its start the fine fields' mean log."""
    norm = examples.norms["data"]
    if not norm.log.any() or min(examples.grid) < factor:
        return np.zeros((len(norm.mean), 2))
    cells = math.prod(min(side, WINDOW[examples.cfg.ndim]) for side in examples.grid)
    cfg, parts = examples.parts(spread_out(len(examples), max(2**20 // cells, 8)), factor)
    sums = np.zeros((len(norm.mean), 3))
    for fine in (each[None] for each in parts):
        known = ~np.isnan(fine)
        given = Downscaler(cfg, norm, block_means(cfg, np.nan_to_num(fine), known), known)
        rest = given.log_gap(norm.encode(fine)) - given.gap
        terms = np.concatenate([given.clues, rest[..., None]], axis=-1)
        sums += terms.reshape(len(sums), -1, 3).sum(1)
    gap, wetness, rest = sums.T * norm.log.ravel()
    times = divide(rest, gap).clip(0, 4)  # beyond that, the smooth field's gap is a poor guide
    return np.stack([times, divide(rest - times * gap, wetness)], axis=-1)


@torch.no_grad()
def one_pass(
    cfg: Settings, job: Job, model: Any, x: Array, sigma: float, seeds: Sequence[int]
) -> Array:
    clean = torch.from_numpy(x).to(job.device)
    noisy = clean + sigma * noise_like(clean, generators(seeds, job.device))
    with job.autocast():
        return model(noisy, clean.new_full((len(x),), sigma), cfg.wraps, cfg.tile).cpu().numpy()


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


def downscale(model: ConsistencyModel, call: common.Prediction) -> None:
    """Members for each coarse field of the input, or with none, unconditional samples."""
    cfg = call.cfg
    norm = model.norms["data"]
    if cfg.tile:
        model.unet.check_tiles(cfg)
    fields = None if cfg.input is None else call.open_input(norm)
    count = len(fields) if fields else cfg.length
    grid = tuple(side * cfg.factor for side in fields.grid) if fields else norm.grid
    require(min(grid) > 1, f"the output would have the grid {grid}; raise factor")
    most = cfg.micro_batch or cfg.batch_size
    size = 64 * min(count, most) * len(norm.mean) * math.prod(grid)  # copies in float64
    common.require_memory(size, f"a batch of fields of {grid}", "factor or micro_batch")
    conditions = call.open_conditions(model, count, grid)
    absent = norm.absent(grid, call.elsewhere)
    area = ~absent * (row_areas(cfg, grid[-2]) if fields else 1)

    def downscaler(rows: Iterable[int]) -> Downscaler:
        assert fields
        coarse = np.stack([fields.read(row) for row in rows])
        return Downscaler(cfg, norm, coarse, area, model.roughness)

    smooth = (downscaler([row]).start[0] for row in spread_out(count))
    sigma = choose_level(cfg, model.spectrum, smooth) if fields else cfg.sigma_max

    call.begin((count, *absent.shape))
    members = cfg.members or 1
    for piece in call.pieces(count * members, most):  # a field's members are adjacent
        rows = [each // members for each in piece]
        indices = [each % members * count + each // members for each in piece]
        seeds = [call.seed(index) for index in indices]
        network = functools.partial(model, context=conditions.at(rows).to(call.job.device))
        if fields:
            given = downscaler(range(rows[0], rows[-1] + 1)).rows([row - rows[0] for row in rows])
            x = given.sample(call.job, network, sigma, seeds)
        else:
            blank = np.zeros((len(piece), *absent.shape), np.float32)
            x = norm.decode(one_pass(cfg, call.job, network, blank, sigma, seeds))
            x[:, absent] = np.nan
        finite = np.isfinite(x) == (given.known if fields else ~absent)
        require(finite.all(), "sampling diverged; try precision=fp32 or an earlier checkpoint")
        for index, field in zip(indices, x, strict=True):
            call.write(index, field)


def load(path: str | Path, device: str | torch.device = "cpu") -> ConsistencyModel:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    cfg, saved = common.open_checkpoint(path, Settings)
    with torch.random.fork_rng(devices=[]):
        model = ConsistencyModel(cfg, common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    model.load_statistics(saved)
    return model.requires_grad_(False).eval().to(device)


def generate(model: ConsistencyModel, x: Any = None, **keys: Any) -> Any:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    return common.generate(downscale, model, MODEL_KEYS, x, keys)


def predict(cfg: Settings, job: Job) -> None:
    model = load(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"), job.device)
    common.predict(downscale, model, MODEL_KEYS, cfg, job)


def main() -> None:
    with common.exit_on_bad_input():
        command, cfg = common.parse_command_line(Settings, SCRIPT, __doc__)
        job = join_job(cfg, training=command == "train")
        if command == "train":
            train(cfg, job, common.command_line_keys())
        else:
            predict(cfg, job)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
