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
import dataclasses
import datetime
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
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
from common import NO_CONTEXT, Array, Context, Count, Decay, Few, FewOrZero, Fields, Job, Many
from common import Natural, NonNegative, Normalization, Parameters, Positive, Source, Transform
from common import Vectors, WrapAround, Wraps, average_in_rank_order, count_channels, from_patches
from common import Share, centre, conserved, noise_like, open_pairs, read_input, require, say
from common import PlateauProgress as Progress, to_patches

# Names that programs import from here.
from common import MAX_BAD_STEPS, ORDER, PREDICT, TRAIN, VALID, first_unpaired  # noqa: F401
from common import fit_normalization, noise_seed, prefetch, require_same, shapes  # noqa: F401
from common import turn, uniform_noise as white_noise, vectors_of  # noqa: F401

Criterion = Literal["auto", "MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "CRPS"]
AdversarialCriterion = Literal["BCEWithLogitsLoss", "MSELoss", "L1Loss", "HuberLoss"]
Optimizer = Literal["AdamW", "Muon", "Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "SGD"]


@dataclasses.dataclass
class Settings:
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
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the target's random crops; null takes whole fields
    crops_per_file: Count = 1  # crops in a row from one sample, for data beyond the page cache
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    mixing: Share = 0.0  # of the samples, each mixed from three: for few, near-Gaussian fields
    vectors: Vectors = ()  # the target's vectors, as their channels in axis order: [[0,1,2]]
    input_vectors: Vectors | None = None  # the input's; null is the same as vectors
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    input_transform: Transform | tuple[Transform, ...] = "none"  # the same for the input
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)
    input_noise: NonNegative = 0.0  # fresh noise on the training input, in normalized units

    # Model
    widths: tuple[Many, ...] = (32, 64)  # channels at each level of the V-Net
    blocks: Few = 1  # residual blocks at each level, on the way down and again on the way up
    patch: Few = 1  # side of the patches that the V-Net takes as cells; 2 is 2^ndim times faster
    residual: bool | Literal["auto"] = "auto"  # add input to output; auto: where it is a good guess
    static_channels: FewOrZero = 0  # learned maps, as of coasts; they tie the model to its grid
    noise_channels: FewOrZero | None = None  # of white noise; null: 1 for each output if factor > 1
    noise_numbers: FewOrZero = 0  # random numbers that modulate a whole sample, as parameters do
    conserve: bool = False  # give each block of the output its coarse mean; needs no train_input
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
    adv_lr: Positive | None = None  # the discriminator's peak learning rate; null is lr
    adv_weight_decay: NonNegative | None = None  # its weight decay; null is weight_decay
    adv_start: Natural = 0  # steps of the content loss alone, before the discriminator joins

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    optimizer: Optimizer = "Muon"  # or AdamW, Adam, NAdam, RAdam, Adamax, RMSprop, SGD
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
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each level, as in [32,64]")
        if self.criterion == "auto":
            self.criterion = "CRPS" if self.noisy else "MSELoss"
        if self.train_data is not None and self.train_input is None:
            self.input_transform = self.transform

    @property
    def noisy(self) -> bool:
        return self.factor > 1 if self.noise_channels is None else self.noise_channels > 0

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = Settings.script
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "input_transform", "log_epsilon"),
    *("vectors", "input_vectors", "factor", "alignment", "residual", "conserve"),
    *("widths", "blocks", "patch", "static_channels", "noise_channels", "noise_numbers"),
)
DISCRIMINATOR_KEYS = CRITIC_KEYS = ("adversarial", "adv_widths", "adv_conditional")
FAIRNESS = 0.95  # for torch's criteria: noise with no use dies out (Lang et al., arXiv 2412.15832)
SCORED = {"cells": 0.7, "small areas": 0.2, "large areas": 0.1, "spectrum": 0.3}  # by the CRPS
EMBEDDING = 64  # numbers that carry a sample's parameters to each block


# The networks. The V-Net pads nothing but a whole periodic axis, and normalizes each cell by
# itself. So no cell that it puts out can tell a crop or a tile from the whole box.


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **options: int) -> Tensor:
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[2:]) <= 4
    conv = F.conv2d if x.ndim == 4 else F.conv3d
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        return conv(x.float() if unsafe else x, weight, bias, **options)


class Level(nn.Module):
    """Gated residual blocks. Each loses a cell at both ends of the axes that do not wrap."""

    def __init__(self, cfg: Settings, width: int, modulated: bool = False) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        self.gather = nn.ModuleList(conv(width, width, 3) for _ in range(cfg.blocks))
        self.gate = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.value = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(cfg.blocks))
        self.project = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(cfg.blocks))
        count = cfg.blocks * modulated
        self.modulation = nn.ModuleList(nn.Linear(EMBEDDING, 2 * width) for _ in range(count))
        for parameter in (*self.project.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(parameter)
        self.recompute = cfg.activation_checkpointing

    def block(self, index: int, x: Tensor, wraps: Wraps, style: Any = None) -> Tensor:
        pad = WrapAround.apply if self.training else WrapAround.forward  # which jvp can follow too
        h = convolve(pad(x, wraps, 1) if any(wraps) else x, *self.gather[index].parameters())
        z = F.layer_norm(h.movedim(1, -1), [h.shape[1]])  # or products of products blow up
        if style is not None:
            scale, shift = self.modulation[index](style).chunk(2, dim=-1)
            z = torch.addcmul(shift, z, 1 + scale)
        z = F.silu(self.gate[index](z)) * self.value[index](z)
        return centre(x, h.shape[2:]) + self.project[index](z).movedim(-1, 1)

    def forward(self, x: Tensor, wraps: Wraps, style: Any = None) -> Tensor:
        for index in range(len(self.gather)):
            if self.recompute and self.training:
                x = recompute(self.block, index, x, wraps, style, use_reentrant=False)
            else:
                x = self.block(index, x, wraps, style)
        return x


class VNet(nn.Module):
    """(B, *grid, inputs) to (B, *grid, outputs), less `margin` at each end that does not wrap."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int, numbers: int = 0) -> None:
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
        if numbers:
            layers = nn.Linear(numbers, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING)
            self.embed = nn.Sequential(*layers, nn.SiLU())
        if cfg.factor == 1 and not cfg.noise_channels:  # noise must show, or nothing asks for more
            nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor, wraps: Wraps, numbers: Any = None) -> Tensor:
        style = None if numbers is None else self.embed(numbers)[:, *[None] * len(wraps)]
        x = self.stem(x).movedim(-1, 1)  # the channels stay last in memory
        skips = []
        for depth, down in enumerate(self.down):
            skips.append(self.encoder[depth](x, wraps, style))
            x = down(skips[-1])
        x = self.decoder[-1](self.encoder[-1](x, wraps, style), wraps, style)
        for depth, up in reversed(list(enumerate(self.up))):
            x = up(x)
            x = self.decoder[depth](x + centre(skips[depth], x.shape[2:]), wraps, style)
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


class Emulator(nn.Module):
    """guess + scale * VNet(input, noise). The guess is the input where it is the same quantity.

    With parameters, the guess's gain and offset and the scale's log are polynomials of them.
    """

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        self.patch = cfg.patch
        self.margin = margin(cfg)
        self.inputs = len(norms["input"].mean)
        outputs = len(norms["data"].mean)
        self.noises = common.count_noises(cfg, norms)
        cells = cfg.patch**cfg.ndim
        size = (self.inputs + self.noises) * cells
        maps = (cfg.static_channels + count_channels(norms, "static")) * cells
        parameters = count_channels(norms, "parameters")
        self.vnet = VNet(cfg, size + maps, outputs * cells, cfg.noise_numbers + parameters)
        self.static = common.learned_maps(cfg, norms)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.vnet.to(memory_format=layout)  # type: ignore[call-overload]
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        shape = norms["data"].mean.shape
        self.gain = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.offset = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(shape), requires_grad=False)
        self.whitening = nn.Parameter(torch.eye(size), requires_grad=False)
        if parameters:
            terms = common.polynomials(torch.zeros(1, parameters)).shape[1]
            self.trends = nn.Parameter(torch.zeros(terms, 3, *shape), requires_grad=False)

    def fit_whitening(self, examples: "Examples") -> None:
        """A smooth field's gradients are slight beside its values: give both unit variance."""
        moments = torch.zeros_like(self.whitening).double()
        picks = examples.spread_out()
        for pick in picks:
            z = to_patches(examples.batch(None, [pick]).x, self.patch).flatten(0, -2).double()
            moments += z.T @ z / (len(z) * len(picks))
        variances, components = torch.linalg.eigh(moments)
        self.whitening.copy_(components * variances.clamp(min=1e-4).rsqrt() @ components.T)

    def wake_inputs(self, examples: "Examples", before: Normalization) -> None:
        """A parent never learnt what to do with a constant input, so start by ignoring it."""
        if asleep := np.flatnonzero(before.std == 0).tolist():
            old = self.whitening.clone()
            old.view(self.inputs + self.noises, -1)[asleep] = 0
            self.fit_whitening(examples)
            stem = self.vnet.stem.weight.data[:, : len(old)]
            stem.copy_(stem @ torch.linalg.solve(self.whitening, old).T)

    def fit_guess(self, cfg: Settings, examples: "Examples") -> None:
        """Add input channel c to output channel c, in physical units, unless the mean is closer."""
        given = examples.norms["input"]
        wanted = examples.norms["data"]
        n = min(self.inputs, len(self.gain))
        std = np.where(wanted.std > 0, wanted.std, np.inf)
        alike = given.log[:n] == wanted.log[:n]
        require(alike.all() or cfg.residual is not True, "residual=true needs equal transforms")
        self.gain[:n] = torch.from_numpy(alike * given.std[:n] / std[:n])
        self.offset[:n] = torch.from_numpy(alike * (given.mean[:n] - wanted.mean[:n]) / std[:n])

        squares = torch.zeros(2, len(self.gain))  # of the guess's error, and of the mean's
        counts = torch.zeros(len(self.gain))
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

    def fit_trends(self, examples: "Examples") -> None:
        parameters, moments = examples.moments(self.cfg.residual is not False)
        for channel in range(len(self.gain)):
            alike = next((list(each) for each in self.cfg.vectors if channel in each), [channel])
            trends = common.fit_trends(parameters, moments[:, alike].nanmean(1))
            self.trends[:, :, channel] = trends[..., *[None] * self.cfg.ndim]

    def trend(self, parameters: Tensor | None) -> Sequence[Tensor]:
        """The gain, the offset and the scale, for each sample or for all."""
        if parameters is None:
            return self.gain, self.offset, self.scale
        with torch.autocast(parameters.device.type, enabled=False):
            trends = torch.tensordot(common.polynomials(parameters), self.trends, 1)
        return trends[:, 0], trends[:, 1], trends[:, 2].clamp(-8, 3).exp()

    def guess(self, x: Tensor, grid: Sequence[int], parameters: Tensor | None = None) -> Tensor:
        gain, offset, _ = self.trend(parameters)
        channels = torch.arange(len(self.gain), device=x.device) % self.inputs
        return torch.addcmul(offset, gain, centre(x, grid).index_select(1, channels))

    def forward(
        self, x: Tensor, wraps: Wraps, context: Context = NO_CONTEXT, draws: Any = None
    ) -> Tensor:
        """(B, inputs + noises, *grid) to (B, outputs, *grid less the margins), normalized."""
        sides = zip(x.shape[2:], wraps, strict=True)
        grid = [side if wrap else side - 2 * self.margin for side, wrap in sides]
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = to_patches(x, self.patch) @ self.whitening
        if maps := context.maps(self.static, len(x)):
            z = torch.cat([z, to_patches(torch.cat(maps, dim=1), self.patch)], dim=-1)
        numbers = [each for each in (draws, context.parameters) if each is not None]
        change = self.vnet(z, wraps, torch.cat(numbers, dim=1) if numbers else None)
        change = centre(from_patches(change, self.patch), grid).float()
        *_, scale = self.trend(context.parameters)
        return torch.addcmul(self.guess(x, grid, context.parameters), scale, change)


class Discriminator(nn.Module):
    """A score for each patch, from layers of spectral norm 1 (Miyato et al., arXiv 1802.05957)."""

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        widths = [len(norms["data"].mean) + cfg.adv_conditional * len(norms["input"].mean)]
        widths += cfg.adv_widths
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
        layer: Any
        for layer, u in zip(self.layers, self.singular, strict=True):
            with torch.autocast(x.device.type, enabled=False):
                weight = layer.weight / (u @ layer.weight.flatten(1)).norm()
            if layer is self.layers[-1]:
                break
            x = F.leaky_relu(convolve(x, weight, layer.bias, stride=2, padding=2), 0.2)
        return F.linear(x.movedim(1, -1), weight, layer.bias).float()


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, inputs + noises, *grid plus the margins), normalized, 0 where missing
    y: Tensor  # (B, outputs, *grid), normalized, NaN where it or the whole input is missing
    wraps: tuple[bool, ...]  # the axes that are periodic and whole, and so have no margin
    context: Context = NO_CONTEXT  # parameters and maps
    seeds: Sequence[int] = ()  # of each sample's noise that is drawn on the device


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
            a, b = (torch.linalg.vector_norm(g, 2, axes, True) for g in (content, adversarial))
            adversarial = adversarial / b.clamp(min=1e-30) * a
        return content + ctx.weight * adversarial, None, None


# The model and the way to call it (in training, through DDP); and the same for the discriminator.
Networks = tuple[Emulator, Callable[..., Tensor], Discriminator | None, Any]
# The first release's name for them.
Players = collections.namedtuple("Players", "model generate critic judge", defaults=[None, None])


def two_members(cfg: Settings, model: Emulator, x: Tensor, batch: Batch) -> tuple[Any, ...]:
    """The model's input and keywords for each sample twice, with other noise the second time."""
    streams = common.generators(batch.seeds, x.device)
    given, noise = x.tensor_split([model.inputs], dim=1)
    other = noise.flip(list(range(2, x.ndim)))  # reversed, it is another draw for each cell
    if cfg.criterion == "CRPS":  # but not for an area; this one is uniform too, with variance 1
        other = math.sqrt(3) * (noise_like(noise, streams) / math.sqrt(2)).erf()
    keys: dict[str, Any] = batch.context.to(x.device).repeat(2).as_keyword(x.device)
    if cfg.noise_numbers:
        draws = noise_like(x.new_empty(len(x), 2, cfg.noise_numbers), streams)
        keys["draws"] = torch.cat(draws.unbind(1))
    return torch.cat([x, torch.cat([given, other], dim=1)]), keys


def crps(norm: Normalization, fields: Tensor, known: Tensor, guess: Tensor, scale: Any) -> Tensor:
    """The fair CRPS of two members, from (3, B, C, *grid) with the truth last.

    Cells alone would leave areas uncalibrated and detail smooth, so blocks and spectra count too.
    A log variable is scored in physical units as well, where its extremes count.
    """
    views = [fields - guess]
    if norm.log.any():
        physical = norm.decode_safely(fields) - norm.decode_safely(guess)
        views.append(physical / common.beside(fields, norm.unit))
    total: Any = 0
    for view in views:
        for name, (a, b, y) in common.summaries(view / scale, known).items():
            total = total + SCORED[name] * (abs(a - y) + abs(b - y) - abs(a - b)).sum(1) / 2
    return total / len(views)


def eulerian_error(cfg: Settings, model: Emulator, fake: Tensor, real: Tensor) -> Tensor:
    """The squared error of the density, if the first channels are a displacement."""
    moves = (model.norms["data"].decode(y)[:, : cfg.ndim] / cfg.eulerian for y in (fake, real))
    density, true_density = map(common.cloud_in_cell, moves)
    return (density - true_density).square().flatten(1).mean(1)


def field_losses(
    cfg: Settings, players: Networks, batch: Batch, device: torch.device
) -> dict[str, Tensor]:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    Distances are in units of the guess's error, so the content loss, `loss`, starts near 1. With
    noise it scores two members, and credits their distance so as not to punish a fair spread: it is
    then their CRPS, or under MSELoss nearly the squared error of the ensemble's mean.
    """
    model, forward, discriminator, discriminate = players
    x = batch.x.to(device, non_blocking=True)
    y = batch.y.to(device, non_blocking=True)
    known = (~y.isnan()).float()
    real = y.nan_to_num()
    context = batch.context.to(device)
    x, keys = two_members(cfg, model, x, batch) if model.noises else (x, context.as_keyword(device))
    members: Any = forward(x, batch.wraps, **keys).split(len(y))
    if cfg.conserve:
        members = [conserved(cfg.factor, model.norms["data"], m, real, known) for m in members]
    fakes = torch.stack(members, dim=1)
    given = centre(x[: len(y), : model.inputs], y.shape[2:])
    guess = model.guess(given, y.shape[2:], context.parameters)
    *_, scale = model.trend(context.parameters)

    def distance(a: Tensor, b: Tensor) -> Tensor:
        errors = getattr(nn, cfg.criterion)(reduction="none")(a / scale, b / scale)
        return (errors * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)

    def content(members: Tensor) -> Tensor:
        if cfg.eulerian:  # log(Lagrangian³ Eulerian), as in map2map
            density_error = eulerian_error(cfg, model, members[:, 0] * known, real)
            return 3 * (distance(members[:, 0], real) + 1e-12).log() + (density_error + 1e-12).log()
        if not model.noises:
            return distance(members[:, 0], real)
        a, b = members.unbind(1)
        if cfg.criterion == "CRPS":
            return crps(model.norms["data"], torch.stack([a, b, real]), known, guess, scale)
        return (distance(a, real) + distance(b, real) - FAIRNESS * distance(a, b)) / 2

    if discriminator is None:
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


# Training


class Examples(common.MarginLoader):
    """The training or validation set: crops of the target, and of the input with its margin."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        super().__init__(cfg, fields, norms, stride(cfg), margin(cfg))

    def spread_out(self) -> Array:
        return common.spread_out(len(self), 32)

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        arrays, context, _, seeds = self.draw(step, positions)
        x, y = common.to_tensors(arrays, pin)
        return Batch(x, y, self.wraps, context, seeds)

    read = common.MarginLoader.sample


def load_data(
    cfg: Settings, saved: dict[str, Any], parent: dict[str, Any]
) -> tuple[Examples, Examples | None]:
    """A model that starts from a `parent` keeps its scales."""
    train = open_pairs(cfg, "train", {})
    validated = cfg.valid_data is not None or cfg.valid_input is not None
    valid = open_pairs(cfg, "valid", train) if validated else {}
    require(valid or cfg.schedule != "plateau", "schedule=plateau needs valid_data and valid_input")
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    needs_noise = cfg.criterion == "CRPS" or cfg.noise_numbers
    require(cfg.noisy or not needs_noise, "criterion=CRPS and noise_numbers need noise_channels")
    moves = tuple(range(cfg.ndim)) in cfg.vectors and not cfg.noisy
    require(moves or not cfg.eulerian, "eulerian needs no noise, and the first channels a vector")
    keys = (*MODEL_KEYS, *DISCRIMINATOR_KEYS, "optimizer")
    norms = common.normalize(cfg, keys, train, valid, saved, parent=parent)
    examples = Examples(cfg, train, norms)
    examples.input_noise = cfg.input_noise
    return examples, Examples(cfg, valid, norms) if valid else None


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


def make_optimizer(cfg: Settings, model: nn.Module, critic: nn.Module | None) -> Any:
    """One group of weights for each network, with the options that this optimizer has."""
    groups = [
        {"params": model.named_parameters(), "peak": cfg.lr, "weight_decay": cfg.weight_decay}
    ]
    if critic:  # the discriminator
        decay = cfg.weight_decay if cfg.adv_weight_decay is None else cfg.adv_weight_decay
        peak = cfg.adv_lr or cfg.lr
        groups.append({"params": critic.named_parameters(), "peak": peak, "weight_decay": decay})
    kind: Any = Muon if cfg.optimizer == "Muon" else getattr(torch.optim, cfg.optimizer)
    offered = {"betas": cfg.betas, "momentum": cfg.betas[0], "alpha": cfg.betas[1], "fused": True}
    accepted = inspect.signature(kind).parameters
    return kind(groups, **{key: value for key, value in offered.items() if key in accepted})


def schedule(cfg: Settings, progress: Progress) -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the plateaus' cuts."""
    step = progress.step
    decay = cfg.plateau_factor**progress.cuts if cfg.schedule == "plateau" else 1 - step / cfg.steps
    return min(1, (step + 1) / (cfg.warmup + 1)) * decay


@torch.no_grad()
def validate(cfg: Settings, job: Job, players: Networks, examples: Examples) -> dict[str, float]:
    """The mean of each term of the loss."""
    _, _, discriminator, _ = players
    names = ["loss", *(["adv_generator", "adv_real", "adv_fake"] if discriminator else [])]
    totals = torch.zeros(len(names), dtype=torch.float64, device=job.device)
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        with job.autocast():
            terms = field_losses(cfg, players, examples.batch(None, piece), job.device)
        totals += torch.stack([terms[name].double().sum() for name in names])
    dist.all_reduce(totals)
    means = (totals / len(examples)).tolist()
    return {f"valid_{name}": mean for name, mean in zip(names, means, strict=True)}


def build_networks(cfg: Settings, examples: Examples, saved: Any, parent: Any) -> tuple[Any, Any]:
    for network in (Emulator, Discriminator) if cfg.adversarial else (Emulator,):
        common.require_room_for(network, cfg, examples.norms)
    torch.manual_seed(cfg.seed)
    model = Emulator(cfg, examples.norms)
    discriminator = Discriminator(cfg, examples.norms) if cfg.adversarial else None
    check_tiles(model, cfg.tile)
    if parent:
        common.inherit_weights(model, parent["ema"])
        model.wake_inputs(examples, common.norms_in(parent)["input"])
        alike = all(parent["config"].get(key) == getattr(cfg, key) for key in DISCRIMINATOR_KEYS)
        if discriminator and alike:
            common.load_weights(discriminator, parent["discriminator"])
    elif not saved:
        model.fit_whitening(examples)
        model.fit_guess(cfg, examples)
    if "parameters" in examples.norms and not saved:
        model.fit_trends(examples)
    if not (any(cfg.wraps) or "static" in examples.norms or cfg.static_channels):
        say("the network cannot tell where a cell is; if edges or places matter, set static")
    say(f"stride {stride(cfg)}, margin {margin(cfg)}, crops of {examples.size}")
    if cfg.factor > 1:
        say(f"alignment={cfg.alignment}: each coarse point is at the {cfg.alignment} of its block")
    return model, discriminator


def train(cfg: Settings, job: Job, given: Collection[str] | None = None) -> None:
    """Start the run, or resume it. The keys `given` hold even against an earlier release's run."""
    run = common.Run(cfg, job, given, Progress)
    cfg = run.cfg
    examples, held_out = load_data(cfg, run.saved, run.parent)
    model, discriminator = build_networks(cfg, examples, run.saved, run.parent)
    modules = [each.to(job.device) for each in (model, discriminator) if each]
    ddps = [DistributedDataParallel(each, gradient_as_bucket_view=True) for each in modules]
    if job.device.type == "cpu" and job.ranks > 2:
        for ddp in ddps:
            ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    calls = [common.compile_network(ddp) if compiled else ddp for ddp in ddps]
    optimizer = make_optimizer(cfg, model, discriminator)
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    state["discriminator"] = discriminator or {}
    plain = (model, model, discriminator, discriminator)
    trial = functools.partial(field_losses, cfg, plain, device=job.device)

    with run.training(examples, state, trial):  # resumes, locks the folder and catches signals
        for batches in run.batches():
            share = schedule(cfg, Progress(run.place, cuts=run.progress.cuts))
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * share
            active = discriminator if run.step >= cfg.adv_start else None
            networks = (model, calls[0], active, calls[-1])
            loss = torch.zeros((), device=job.device)
            for batch in batches:
                sharing = batch is batches[-1] and job.ranks > 1
                with contextlib.ExitStack() as accumulating:
                    for ddp in () if sharing else ddps:
                        accumulating.enter_context(ddp.no_sync())
                    with job.autocast():
                        terms = field_losses(cfg, networks, batch, job.device)
                    part = torch.stack(list(terms.values())).sum(1) / cfg.batch_size
                    scaler.scale(part.sum() * job.ranks).backward()  # DDP divides by the ranks
                loss = loss + part.detach()
            scaler.unscale_(optimizer)
            limit = cfg.grad_clip or math.inf
            norms = {"grad_norm": nn.utils.clip_grad_norm_(model.parameters(), limit)}
            if active:
                norms["adv_grad_norm"] = nn.utils.clip_grad_norm_(active.parameters(), limit)

            finite = run.agree(dict(zip(terms, loss, strict=True)), norms)  # the one wait in a step
            if finite:
                scaler.step(optimizer)
                ema.update()
                if active:
                    active.iterate()
            scaler.update()
            optimizer.zero_grad()

            scores = {}
            if held_out and run.due(cfg.valid_every):
                with ema.average_parameters():
                    scores = validate(cfg, job, (model, model, active, active), held_out)
                run.progress.watch_for_plateau(cfg, scores["valid_loss"])
            run.finish_step(scores)  # logs and saves when due


# Sampling


def predict_strip(
    cfg: Settings,
    job: Job,
    model: Emulator,
    read: Callable[..., Any],
    spans: list[list[range]],
    grid: list[int],
    context: Callable[..., Context] = lambda cells: NO_CONTEXT,
    draws: Tensor | None = None,
) -> Any:
    """Join the tiles along the last axis. `spans` holds each tile's cells, for each axis."""
    tiles = []
    for span in spans:
        sizes = [math.ceil(len(own) / stride(cfg)) * stride(cfg) for own in span]
        axes = zip(span, sizes, grid, cfg.wraps, strict=True)
        wraps = tuple(wrap and len(own) == size == side for own, size, side, wrap in axes)
        cells = [own.start + np.arange(size) for own, size in zip(span, sizes, strict=True)]
        cells = common.widen(cells, margin(cfg), wraps)
        given = read(cells)
        x = torch.as_tensor(given, device=job.device)[None]
        with job.autocast():
            y = model(x.masked_fill(x.isnan(), 0), wraps, context(cells).to(job.device), draws)
        common.require_all(y.isfinite(), "the output is not finite; try precision=fp32")
        y = y.masked_fill(centre(x, sizes)[:, : model.inputs].isnan().all(1), math.nan)
        tiles.append(y[0, :, *[slice(len(own)) for own in span]])
    strip = torch.cat(tiles, dim=-1)
    return strip.to(given.device) if isinstance(given, Tensor) else strip.numpy(force=True)


def check_tiles(model: Emulator, needed: object) -> None:
    """Refuse a changed network that its tiles would not reproduce."""
    fix = "Give no convolution padding and normalize each cell alone. For a kernel of side 2n + 1, "
    fix += "first pad with WrapAround.apply(x, wraps, n), and count its n cells in margin()"
    side = math.lcm(2 * stride(model.cfg), model.cfg.factor)
    common.check_tiles(generate, model, "input", side // model.cfg.factor, side // 2, needed, fix)


def emulate(model: Emulator, call: common.Prediction) -> None:
    """Members for each field of the input, in strips of tiles."""
    cfg = call.cfg
    fields = call.open_input(model.norms["input"], differentiable=True)
    grid = [side * cfg.factor for side in fields.grid]
    conditions = call.open_conditions(model, len(fields), grid)
    absent = model.norms["data"].absent(grid, call.elsewhere)
    if (cfg.members or 1) > 1 and not model.noises:
        say("the network has no noise_channels, so all members are equal")
    call.begin((len(fields), *absent.shape))
    # Tiles start at multiples of the stride, so that each sees its cells as the whole box does.
    unit = math.lcm(stride(cfg), cfg.factor if cfg.conserve else 1)
    tile = math.ceil((cfg.tile or max(grid)) / unit) * unit
    for index, across, spans in call.strips(len(fields), grid, tile):
        row = index % len(fields)
        seed = call.seed(index)
        read = functools.partial(read_input, cfg, fields, model.norms, row, seed=seed)
        context = functools.partial(conditions.within, row)
        numbers = np.random.default_rng(seed).standard_normal((1, cfg.noise_numbers), np.float32)
        draws = torch.from_numpy(numbers).to(call.job.device) if cfg.noise_numbers else None
        y = predict_strip(cfg, call.job, model, read, spans, grid, context, draws)
        y = model.norms["data"].decode(y)
        xp = common.library_of(y)
        missing = xp.isnan(y) | xp.asarray(absent[:, *across].copy(), device=y.device)
        if cfg.conserve:
            y = common.conserve_strip(fields, row, y, ~missing, across, model.norms["data"])
        call.write(index, xp.where(missing, math.nan, y), across)  # whose derivatives are then 0


def load(path: str | Path, device: str | torch.device = "cpu") -> Emulator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    cfg, saved = common.open_checkpoint(path, Settings)
    with torch.random.fork_rng(devices=[]):
        model = Emulator(cfg, common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def generate(model: Emulator, x: Any, **keys: Any) -> Any:
    """What `predict` writes for `x`, (N, C, *grid) in physical units. Gradients reach a tensor."""
    return common.generate(emulate, model, MODEL_KEYS, x, keys)


def predict(cfg: Settings, job: Job) -> None:
    model = load(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"), job.device)
    check_tiles(model, cfg.tile)
    common.predict(emulate, model, MODEL_KEYS, cfg, job)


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
