"""Map cheap fields to expensive ones, coarse ones to fine, or the last steps to the next.

    python tools/demo_data.py
    torchrun --nproc_per_node=2 train_fields.py
    python train_fields.py predict input=data/demo/cosmo/valid_zeldovich.npy tile=64
    python train_fields.py --experiment fields_superres
    python train_fields.py --experiment fields_flow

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
import itertools
import json
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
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
from common import AUTO, Array, Cells, Checkpoint, Context, Count, Crop, Decay, Fields, InputError
from common import Json, Mixture, Natural, NonNegative, Normalization, Norms, OneTo1024, OneTo65536
from common import Positive, RunFolder, Share, Source, Split, Values, Widths, Wraps, ZeroTo1024
from common import block_means, block_sums, cast_like, count_channels, divide, repeat_blocks
from common import require, say, to_device

Losses = dict[str, Tensor]  # each term of a loss, by the name that it is logged under
Network = TypeVar("Network", bound=nn.Module)
T = TypeVar("T")
Criterion = Literal["auto", "MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "CRPS"]
AdversarialCriterion = Literal["BCEWithLogitsLoss", "MSELoss", "L1Loss", "HuberLoss"]
Optimizer = Literal["AdamW", "Muon", "Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "SGD"]


@dataclasses.dataclass
class Settings(common.PairSettings):
    """The method's keys. Those of data and of a run are inherited, and --help lists them all."""

    # Data
    train_input: Source | None = None  # the inputs; with null, the block means of train_data
    history: ZeroTo1024 = 0  # for forecasts: learn each row from this many rows before it
    factor: OneTo1024 = 1  # cells of the target along each side of a cell of the input
    alignment: Literal["centre", "corner"] = "centre"  # a coarse point's place among its fine cells
    crops_per_file: Count = 1  # crops in a row from one sample, for data that exceeds the memory
    mixing: Share = 0.0  # share of samples replaced by mixes of three; for Gaussian fields
    input_noise: NonNegative = AUTO  # fresh noise on the training input, in normalized units

    # Model
    widths: Widths = AUTO  # channels at each level of the V-Net
    blocks: OneTo1024 = AUTO  # residual blocks at each level, on the way down and on the way up
    patch: OneTo1024 = AUTO  # the V-Net sees squares of this side as one cell; larger is faster
    residual: bool | Literal["auto"] = "auto"  # learn output minus input; auto: where it helps
    static_channels: ZeroTo1024 = AUTO  # learned maps of the region; they tie the model to its grid
    noise_channels: ZeroTo1024 | None = AUTO  # noise inputs, which make an ensemble; 0: none
    noise_numbers: ZeroTo1024 = AUTO  # random numbers per sample, to give its mean a spread
    conserve: bool = AUTO  # give each block of the output its coarse mean; needs no train_input
    hold_mean: bool | tuple[bool, ...] = AUTO  # with history: channels that keep their domain mean
    linear_path: bool = AUTO  # a ridge regression on the input makes the first guess
    linear_reach: ZeroTo1024 = AUTO  # cells that the regression sees on each side; 0: all
    holdout: Decay = AUTO  # share of the training rows that are kept back to calibrate the spread

    # Losses
    criterion: Criterion = "auto"  # CRPS, MSELoss, L1Loss, SmoothL1Loss or HuberLoss
    channel_weight: NonNegative = AUTO  # weight of the CRPS that ties the channels together
    crps_fairness: Share = AUTO  # weight of the CRPS's spread term; 1 is the fair CRPS
    eulerian: Positive | None = None  # a cell's side, to score a displacement's density too
    adversarial: bool = False  # add a patch discriminator
    adv_widths: tuple[OneTo65536, ...] = (32, 64)  # the discriminator's channels at each layer
    adv_conditional: bool = True  # the discriminator also sees the input
    adv_criterion: AdversarialCriterion = "BCEWithLogitsLoss"  # or MSELoss, L1Loss, HuberLoss
    adv_weight: NonNegative = 1.0  # weight of the adversarial term
    adv_balance: bool = True  # first scale that term's gradient to the size of the content loss's
    adv_lr: Positive | None = AUTO  # the discriminator's peak learning rate; null is lr
    adv_weight_decay: NonNegative | None = None  # the discriminator's; null is weight_decay
    adv_start: Natural = 0  # steps of the content loss alone, before the discriminator joins

    # Optimization
    optimizer: Optimizer = "Muon"  # or AdamW, Adam, NAdam, RAdam, Adamax, RMSprop, SGD
    lr: Positive = AUTO  # peak learning rate
    schedule: Literal["linear", "plateau"] = "linear"  # a linear fall to 0, or cuts on a plateau
    plateau_patience: Natural = 2  # validations in a row that may miss the best before a cut
    plateau_factor: Decay = 0.3  # each cut multiplies the learning rate by this
    betas: tuple[Decay, Decay] = (0.9, 0.99)  # decay of the two moments; the first is momentum
    warmup: Natural = AUTO  # steps over which the learning rate rises
    weight_decay: NonNegative = AUTO  # as the optimizer defines it
    grad_clip: Positive | None = 1.0  # largest norm of the gradient; null does not clip
    ema_decay: Decay = 0.999  # decay of the weights' moving average, once it has warmed up
    activation_checkpointing: bool = False  # compute each block twice, to save memory

    # Prediction
    length: Count = 16  # with history: steps to go forward from the last rows of input
    tile: Count | None = AUTO  # side of the output's tiles; null is whole fields; auto: what fits
    script: str = "train_fields.py"  # leave it: it tells a copy which original it is from

    step_channels = 0  # no key: with history, `open_pairs` notes the data's channels here

    @property
    def noisy(self) -> bool:
        if self.noise_channels in (None, AUTO):
            return self.factor > 1 or self.history > 0
        return bool(self.noise_channels)

    @property
    def encodings(self) -> common.Encodings:
        """With `history`, each of the input's steps is encoded as the data is."""
        encodings = super().encodings
        if self.history:
            transform = self.transform
            epsilon = self.log_epsilon
            firsts = [lag * self.step_channels for lag in range(self.history)]
            encodings["input"] = (
                transform * self.history if isinstance(transform, tuple) else transform,
                epsilon * self.history if isinstance(epsilon, tuple) else epsilon,
                tuple(tuple(first + at for at in v) for first in firsts for v in self.vectors),
            )
        return encodings


# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = [*common.ENCODING_KEYS, *common.INPUT_ENCODING_KEYS]
MODEL_KEYS += ["factor", "alignment", "residual", "conserve", "linear_path", "linear_reach"]
MODEL_KEYS += ["widths", "blocks", "patch", "static_channels", "noise_channels", "noise_numbers"]
MODEL_KEYS += ["channel_weight", "history"]
DISCRIMINATOR_KEYS = ("adversarial", "adv_widths", "adv_conditional")
OPTIMIZER_KEYS = ("lr", "betas", "warmup", "weight_decay", "grad_clip", "ema_decay")
SCRIPT = common.Script(
    Settings,
    __file__,
    MODEL_KEYS,
    OPTIMIZER_KEYS,
    resume_keys=["optimizer", "holdout", *DISCRIMINATOR_KEYS],
)

MAX_BAD_STEPS = 10  # steps skipped in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # a loss has diverged at this many times its first value, or times 1 if that is more
TREND_RATE = 50  # under init_from, each step moves the trends a fraction 50 * lr towards a new fit
TREND_DEGREE = 4  # the highest degree of a trend, which is a polynomial in the parameters
TREND_TERMS = 40  # a degree above 1 is left out if it would take a trend past this many terms
TREND_SAMPLES = 512  # samples used to fit the trends
CORRECTION_SAMPLES = 128  # samples used to fit the trained network's correction
HOLDOUT = 0.15  # the default share of the training rows that is kept back for that
MOST_INFLATION = 3  # the largest factor on the network's spread
GUESS_SAMPLES = 32  # samples used to fit the whitening and the first guess
FOLDS = 5  # cross-validation folds of the linear path
RIDGES = (0.003, 0.03, 0.3, 3.0)  # its candidate penalties
FITTED_ROWS = 4096  # the most samples to which it is fitted
RUNAWAY = 2.5  # a forecast stops this many widths of the data's range from that range's middle
MOST_TILE_BYTES = 2**31  # larger tiles are no faster, and a stop must wait for a whole strip
BATCH_CELLS = 2**14  # `predict` batches small fields up to this many cells
FAIRNESS = 0.95  # below 1, so that useless noise dies out (Lang et al., arXiv 2412.15832)
CRPS_WEIGHTS = {"cells": 0.7, "small areas": 0.2, "large areas": 0.1, "spectrum": 0.3}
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
    needs_fp32 = x.is_cpu and min(x.shape[2:]) <= 4
    conv = F.conv2d if x.ndim == 4 else F.conv3d
    with torch.autocast("cpu", enabled=False) if needs_fp32 else contextlib.nullcontext():
        return conv(x.float() if needs_fp32 else x, weight, bias, **options)


def with_random_weights(network: Network, generator: torch.Generator) -> Network:
    """A copy for checking tiles. An untrained network puts out about 0, which hides any seam."""
    probe = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    for weight in probe.parameters():
        weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
    return probe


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
        pad = WrapAround.apply if self.training else WrapAround.forward  # jvp needs the latter
        h = convolve(pad(x, wraps, 1) if any(wraps) else x, *self.gather[index].parameters())
        z = F.layer_norm(h.movedim(1, -1), [h.shape[1]])  # or the gated products would blow up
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


def count_activations(cfg: Settings, cells: int, channels: int, training: bool) -> float:
    """The values that the network holds for one sample of so many `cells`."""
    levels = sum(width / 2 ** (cfg.ndim * depth) for depth, width in enumerate(cfg.widths))
    copies = 14  # within one block
    if training:
        copies += (2 if cfg.activation_checkpointing else 24) * cfg.blocks
    return cells * (copies * levels / cfg.patch**cfg.ndim + 24 * channels)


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


def polynomial_terms(parameters: Tensor) -> Tensor:
    """(B, P) to (B, terms): 1, and then the products of parameters by rising degree."""
    count = parameters.shape[1]
    terms = [torch.ones_like(parameters[:, 0])]
    newest = [(0, terms[0])]  # of the last degree, each with the last parameter in it
    for degree in range(1, TREND_DEGREE + 1):
        if degree > 1 and len(terms) + sum(count - last for last, _ in newest) > TREND_TERMS:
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
    sizes = [
        math.comb(parameters.shape[1] + degree, degree) for degree in range(1, TREND_DEGREE + 1)
    ]
    sizes = [size for size in sizes if size <= min(most, count / 6)]  # 6 samples for each term
    fold_count = 4
    folds = torch.arange(count) * fold_count // count  # in runs, as neighbours may be alike

    def held_out_log_error(size: int) -> float:
        total = 0.0
        for out in (folds == fold for fold in range(fold_count)):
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


class LocalRegression(Regression):
    """For an input that is the target made coarser: its value, plus a filter of its neighbours.

    Each coarse cell has its own filter, on the differences to the cells within `linear_reach`. So
    adding a constant to the input, as a warmer climate does, adds that constant to the guess.
    """

    def __init__(self, cfg: Settings, norms: Norms) -> None:
        nn.Module.__init__(self)
        self.cfg = cfg
        given = norms["input"]
        wanted = norms["data"]
        require(given.channels == wanted.channels, "linear_reach needs as many inputs as targets")
        self.coarse = given.grid
        self.offsets = list(
            itertools.product(range(-cfg.linear_reach, cfg.linear_reach + 1), repeat=cfg.ndim)
        )
        size = 1 + given.channels * len(self.offsets) + count_channels(norms, "parameters")
        self.weights = nn.Parameter(
            torch.zeros(size, *wanted.never_seen.shape), requires_grad=False
        )
        self.held_out = self.weights[None][:0]
        # Of the differences, so that they have unit variance; and of the cell's own value.
        self.scale = nn.Parameter(torch.ones(given.channels, 1, 1), requires_grad=False)
        self.gain = nn.Parameter(torch.ones(given.channels, 1), requires_grad=False)
        with torch.no_grad():
            self.gain.copy_(divide(given.std, wanted.std).view(-1, 1))

    def features(self, x: Tensor, parameters: Tensor | None) -> Tensor:
        """(B, C * coarse cells + P)."""
        return x.flatten(1) if parameters is None else torch.cat([x.flatten(1), 10 * parameters], 1)

    def design(self, features: Tensor, blocks: Cells) -> tuple[Tensor, Tensor]:
        """For some coarse cells: the predictors (B, K, cells), and the own values (B, C, cells)."""
        x, parameters = features.tensor_split([len(self.gain) * math.prod(self.coarse)], dim=1)
        x = x.unflatten(1, (len(self.gain), -1))
        places = []
        for offset in self.offsets:
            moved = [along + by for along, by in zip(blocks, offset, strict=True)]
            mesh = np.ix_(*within_grid(moved, self.coarse, self.cfg.wraps))
            places.append(np.ravel_multi_index(mesh, self.coarse).ravel())
        around = x[..., to_device(np.stack(places), x.device)]
        own = around[:, :, len(places) // 2]
        differences = (around - own[:, :, None]) * self.scale
        differences = differences.where(~differences.isnan(), 0).flatten(1, 2)
        constants = F.pad(parameters, (1, 0), value=1e3)  # so large that it is not shrunk
        design = torch.cat([constants[..., None].expand(-1, -1, own.shape[2]), differences], dim=1)
        return design, own.where(~own.isnan(), 0) * self.gain

    def fit_projection(self, features: Tensor) -> None:
        rows = common.spread_out(len(features), GUESS_SAMPLES)
        design, _ = self.design(features[rows], [np.arange(side) for side in self.coarse])
        differences = design[:, -len(self.gain) * len(self.offsets) :]
        variances = differences.var(0).view(len(self.gain), -1).mean(1)
        self.scale.copy_(variances.clamp(min=1e-12).rsqrt().view_as(self.scale))

    def problems(self, features: Tensor, y: Tensor, cells: Cells) -> Iterator[Problem]:
        blocks = (
            np.stack(np.meshgrid(*cells, indexing="ij")).reshape(len(cells), -1) // self.cfg.factor
        )
        distinct, block_of = np.unique(blocks, axis=1, return_inverse=True)
        for index, block in enumerate(distinct.T):
            design, own = self.design(features, block[:, None])
            places = torch.tensor(np.flatnonzero(block_of == index))
            yield design[..., 0], y[..., places] - own, places

    def forward(self, features: Tensor, cells: Cells, fold: int | None = None) -> Tensor:
        weights = self.weights if fold is None else self.held_out[fold]
        for axis, along in enumerate(cells, start=2):
            weights = weights.index_select(axis, to_device(along, weights.device))
        design, own = self.design(features, [along // self.cfg.factor for along in cells])
        y = own + (design[:, :, None] * weights.flatten(2)).sum(1)
        return y.unflatten(2, weights.shape[2:])


def make_regression(cfg: Settings, norms: Norms) -> Regression:
    return LocalRegression(cfg, norms) if cfg.linear_reach else Regression(norms)


class Correction(NamedTuple):
    """Each channel's adjustment of a trained network's output. See `fit_correction`."""

    weight: Tensor  # of what the network adds to the guess, but for its noise
    spread: Tensor  # the factor on what its noise adds
    trace: Tensor  # rain of less than this is dry, in physical units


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
        self.inputs = norms["input"].channels + outputs * cfg.linear_path  # the guess comes first
        self.noises = count_noises(cfg, norms)
        with torch.device("cpu"):
            self.bounds = norms["data"].encode(norms["data"].find_bounds(cfg.bounds))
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
        if cfg.channel_weight:
            self.channel_whitening = nn.Parameter(torch.eye(outputs), requires_grad=False)
        self.regression = make_regression(cfg, norms) if cfg.linear_path else None
        self.correction: Correction | None = None  # a checkpoint has it, if the run needs one

    def fit_whitening(self, train_set: "Examples") -> None:
        """A smooth field's gradients are slight beside its values: give both unit variance."""
        moments = torch.zeros_like(self.whitening).double()
        picks = common.spread_out(len(train_set), GUESS_SAMPLES)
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
        if self.cfg.linear_path:  # a regression in logs guesses rain poorly, so it is not added
            given = wanted
            n = wanted.channels
            alike = ~wanted.log
        else:
            given = self.norms["input"]
            n = min(given.channels, wanted.channels)
            alike = given.log[:n] == wanted.log[:n]
            require(alike.all() or residual is not True, "residual=true needs equal transforms")
        std = wanted.std.where(wanted.std > 0, math.inf)
        self.gain[:n].copy_(alike * given.std[:n] / std[:n])
        self.offset[:n].copy_(alike * (given.mean[:n] - wanted.mean[:n]) / std[:n])

        squares = self.gain.new_zeros(2, wanted.channels)  # of the guess's error, and of the mean's
        counts = self.gain.new_zeros(wanted.channels)
        for pick in common.spread_out(len(train_set), GUESS_SAMPLES):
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
        for pick in common.spread_out(len(train_set), TREND_SAMPLES):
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

    def fit_channel_whitening(self, train_set: "Examples") -> None:
        """For `channel_crps`, from the guess's errors."""
        moments = torch.zeros_like(self.channel_whitening).double()
        count = 0
        for pick in common.spread_out(len(train_set), GUESS_SAMPLES):
            batch = train_set.batch(None, [pick])
            parameters = batch.context.parameters
            errors = batch.y - self.guess(batch.x, batch.y.shape[2:], parameters)
            errors = (errors / self.trend(parameters)[2])[0].flatten(1).double()
            errors = errors[:, ~errors.isnan().any(0)]
            moments += errors @ errors.T
            count += errors.shape[1]
        self.channel_whitening.copy_(whiten_differences(moments / max(count, 1)))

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
        return trends[:, 0], trends[:, 1], trends[:, 2].clamp(-8, 3).exp()  # so none runs away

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

    def corrected(self, x: Tensor, wraps: Wraps, context: Context, draws: Tensor | None) -> Tensor:
        """`forward`, with the network and its noise weighted as the held-out rows have shown."""
        if not (self.correction and self.cfg.holdout):
            return self(x, wraps, context, draws)
        guess, even, odd = self.parts(x, wraps, context, draws)
        weight = cast_like(self.correction.weight, guess)
        spread = cast_like(self.correction.spread, guess)
        return guess + weight * even + spread * odd

    def parts(
        self, x: Tensor, wraps: Wraps, context: Context, draws: Tensor | None
    ) -> list[Tensor]:
        """The output as a sum: the guess, what is even in the noise, and what is odd in it.

        The odd part has a mean of 0, so scaling it changes the spread alone.
        """
        member = self(x, wraps, context, draws)
        opposite = torch.cat([x[:, : self.inputs], -x[:, self.inputs :]], dim=1)
        mirror = self(opposite, wraps, context, None if draws is None else -draws)
        guess = self.guess(x, member.shape[2:], context.parameters)
        return [guess, (member + mirror) / 2 - guess, (member - mirror) / 2]

    def check_tiles(self, tile: int | None) -> None:
        """Refuse a changed network that its tiles would not reproduce, unless there are none."""
        fix = "Give no convolution padding, and normalize each cell alone. For a kernel of side "
        fix += "2n + 1, first pad with WrapAround.apply(x, wraps, n), and count n in margin()"
        generator = torch.Generator().manual_seed(0)
        probe = with_random_weights(self, generator)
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


def conserve_blocks(x: Tensor, y: Tensor, area: Tensor, factor: int, norm: Normalization) -> Tensor:
    """Give `x` the block means `y`: by scaling a log variable, and by shifting any other."""
    log = cast_like(norm.log, x)
    floor = cast_like(norm.log_floor, x)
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
    fixed = conserve_blocks(norm.decode_capped(fake), means, known, cfg.factor, norm)
    return norm.encode(fixed.where(known > 0, truth))


def censored(bounds: Tensor, fake: Tensor, real: Tensor) -> Tensor:
    """Where the truth is exactly at a bound, a prediction beyond that bound counts as right.

    It will be clipped to the bound, so dry cells come out exactly 0.
    """
    low, high = cast_like(bounds, fake)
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


def paired_inputs(
    cfg: Settings, model: Emulator, batch: Batch
) -> tuple[Tensor, Wraps, Context, Tensor | None]:
    """The network's arguments for two members of each sample, one batch after the other."""
    count = len(batch.x)
    streams = generators(batch.seeds, batch.x.device)
    given, noise = batch.x.tensor_split([model.inputs], dim=1)
    if cfg.criterion == "CRPS":  # fresh, and uniform with variance 1 like the first
        other = math.sqrt(3) * (noise_like(noise, streams) / math.sqrt(2)).erf()
    else:  # these criteria see only cells, for which the reversed noise is another draw
        other = noise.flip(list(range(2, noise.ndim)))
    draws = None
    if cfg.noise_numbers:
        pairs = noise_like(noise.new_empty(count, 2, cfg.noise_numbers), streams)
        draws = torch.cat(pairs.unbind(1))
    x = torch.cat([batch.x, torch.cat([given, other], dim=1)])
    context = batch.context.select([*range(count)] * 2)
    return x, batch.wraps, context, draws


def draw_members(cfg: Settings, networks: Networks, batch: Batch) -> Sequence[Tensor]:
    """The output for each sample; with noise, two of them."""
    if not networks.model.noises:
        return [networks.forward(batch.x, batch.wraps, batch.context, None)]
    return networks.forward(*paired_inputs(cfg, networks.model, batch)).split(len(batch.x))


def crps(
    norm: Normalization,
    fields: Tensor,
    known: Tensor,
    guess: Tensor,
    scale: Tensor,
    fairness: float = 1.0,
) -> Tensor:
    """The fair CRPS of two members, from (3, B, C, *grid) with the truth last.

    Cells alone would leave areas uncalibrated and detail smooth, so blocks and spectra count too.
    A log variable is scored in physical units as well, where its extremes count.
    """
    views = [fields - guess]
    if norm.has_log:
        physical = norm.decode_capped(fields) - norm.decode_capped(guess)
        views.append(physical / cast_like(norm.physical_unit, fields))
    total = fields.new_zeros(())
    for view in views:
        for name, (a, b, y) in summaries(view / scale, known).items():
            score = abs(a - y) + abs(b - y) - fairness * abs(a - b)
            total = total + CRPS_WEIGHTS[name] * score.sum(1) / 2
    return total / len(views)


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
        members = [censored(model.bounds, member, real) for member in members]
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
        if cfg.criterion != "CRPS":
            return (distance(a, real) + distance(b, real) - FAIRNESS * distance(a, b)) / 2
        score = crps(norm, torch.stack([a, b, real]), known, guess, scale, cfg.crps_fairness)
        if cfg.channel_weight:
            errors = (torch.stack([a, b]) - real) / scale
            across = channel_crps(errors, known, model.channel_whitening)
            score = score + cfg.channel_weight * across
        return score

    if discriminator is None or discriminate is None:
        return {"loss": content(fakes)}

    def discriminator_input(field: Tensor) -> Tensor:
        """Beside the input, the discriminator gets the detail that is new, at unit scale."""
        if not cfg.adv_conditional:
            return field * known
        return torch.cat([(field - guess) / scale * known, given], dim=1)

    def label_loss(scores: Tensor, label: float) -> Tensor:
        criterion = getattr(nn, cfg.adv_criterion)(reduction="none")
        return criterion(scores, torch.full_like(scores, label)).flatten(1).mean(1)

    fakes, adversarial = Fork.apply(fakes, cfg.adv_weight, cfg.adv_balance)
    fake = discriminator_input(adversarial[:, 0])
    frozen = {name: weight.detach() for name, weight in discriminator.named_parameters()}
    on_real, on_fake = discriminate(torch.cat([discriminator_input(real), fake.detach()])).chunk(2)
    return {
        "loss": content(fakes),
        "adv_generator": label_loss(torch.func.functional_call(discriminator, frozen, fake), 1),
        "adv_real": label_loss(on_real, 1),
        "adv_fake": label_loss(on_fake, 0),
    }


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

    def watch_for_plateau(self, cfg: Settings, valid_loss: float) -> None:
        self.stale = 0 if valid_loss < self.best else self.stale + 1
        if cfg.schedule == "plateau" and self.stale > cfg.plateau_patience:
            self.stale = 0
            self.cuts += 1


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


def validate(cfg: Settings, job: Job, networks: Networks, valid_set: "Examples") -> Json:
    losses = mean_losses(cfg, job, functools.partial(field_losses, cfg, networks), valid_set, None)
    return {f"valid_{name}": mean for name, mean in losses.items()}


def illustrate(cfg: Settings, model: Emulator, valid_set: "Examples") -> list[Tensor]:
    """The first channel of one sample's input, of its truth and of a member."""
    batch = valid_set.batch(None, [0])
    with autocast(cfg, batch.x.device):
        member = draw_members(cfg, Networks(model, model), batch)[0]
    member = member.where(~batch.y.isnan(), math.nan)
    return [x[0, 0] for x in (centre(batch.x, batch.y.shape[2:]), batch.y, member)]


def weigh_network(wanted: Tensor, even: Tensor, odd: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the two parts that are added to the guess. Each is (2 members, C, cells).

    The first is the regression of what is `wanted` on the even part's mean, from 0 to 1. The second
    makes the ensemble's variance equal to the squared error of its mean. A product of two members
    gives the square of their mean, without their own noise.
    """
    weight = divide((wanted * even).mean(0).nansum(1), even.prod(0).nansum(1)).clamp(0, 1)
    errors = wanted - weight[:, None] * even
    even_variance = (errors[0] - errors[1]).square().nansum(1) / 2
    lacking = (errors.prod(0).nansum(1) - even_variance).clamp(min=0)
    spread = divide(lacking, odd.square().mean(0).nansum(1)).sqrt()
    return weight, spread.clamp(max=MOST_INFLATION)


def fit_trace(norm: Normalization, truth: Tensor, member: Tensor) -> Tensor:
    """(C,): the height above the floor under which members are as often as the truth is at it."""
    traces = torch.zeros(norm.channels, dtype=torch.float64)
    floor = norm.encode(norm.minimum).flatten()
    for channel in norm.is_dry.flatten().nonzero().flatten().tolist():
        known = ~truth[:, channel].isnan()
        dry_share = (truth[:, channel][known] <= floor[channel] + 1e-6).double().mean()
        traces[channel] = np.quantile(member[:, channel][known], dry_share.nan_to_num().item())
    heights = norm.decode(traces.view_as(norm.mean)) - norm.minimum
    return heights.clamp(min=0).minimum(norm.epsilon).where(norm.is_dry, 0).flatten()


def fit_correction(cfg: Settings, model: Emulator, examples: "Examples") -> Correction:
    """Calibrate the network's weight, its spread and its dry cells, on two members a sample."""
    norm = model.norms["data"]
    samples = []
    for pick in common.spread_out(len(examples), CORRECTION_SAMPLES):
        batch = examples.batch(None, [pick])
        with autocast(cfg, examples.device):
            guess, even, odd = model.parts(*paired_inputs(cfg, model, batch))
        truth = batch.y.expand_as(guess)
        known = ~truth.isnan()
        fields = [guess, guess + even, guess + even + odd]
        if cfg.conserve:
            fields = [conserved(cfg, norm, x, truth.nan_to_num(), known.float()) for x in fields]
        samples.append(torch.stack([truth, *fields]).where(known, math.nan).flatten(3).cpu())
    truth, guess, central, member = torch.cat(samples, dim=3).double()  # each (2, C, cells)
    weight, spread = weigh_network(truth - guess, central - guess, member - central)
    is_linear = ~norm.log.flatten()  # least squares in logs says little of rain
    fitted = weight.where(is_linear, 1), spread.where(is_linear, 1), fit_trace(norm, truth, member)
    return Correction(*(x.float().view_as(norm.mean) for x in fitted))


class Trainer:
    """All that a step changes: the weights under DDP, the optimizer, the EMA and the progress."""

    def __init__(
        self,
        cfg: Settings,
        job: Job,
        model: Emulator,
        discriminator: Discriminator | None,
        saved: Checkpoint,
    ) -> None:
        self.cfg = cfg
        self.job = job
        self.model = model
        self.discriminator = discriminator
        self.ddps = [distribute(cfg, job, network) for network in (model, discriminator) if network]
        self.optimizer = make_optimizer(cfg, model, discriminator)
        self.correction_set: Examples | None = None  # for `fit_correction`, if it is needed
        self.adversary: Discriminator | None = None  # the discriminator, once it has joined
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
        correction = {}
        if self.correction_set:
            with self.ema.average_parameters(), evaluating(self.cfg, self.job, self.model):
                correction = fit_correction(self.cfg, self.model, self.correction_set)._asdict()
        averages = dict(zip(self.names, self.ema.shadow_params, strict=True))
        return dataclasses.asdict(self.progress) | {
            "model": self.model.state_dict(),
            "ema": self.model.state_dict() | averages,
            "ema_updates": self.ema.num_updates,
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "discriminator": self.discriminator.state_dict() if self.discriminator else {},
            "correction": correction,
        }

    def local_losses(self, batch: Batch) -> Losses:
        """These bypass DDP, so they must not be trained on."""
        networks = Networks(self.model, self.model, self.discriminator, self.discriminator)
        return field_losses(self.cfg, networks, batch)

    def backward(self, batches: list[Batch]) -> Losses:
        """Accumulate and clip the gradients. Return this rank's share of each metric."""
        cfg = self.cfg
        job = self.job
        networks = Networks(self.model, self.ddps[0], self.adversary, self.ddps[-1])
        totals: Losses = {}
        for batch in batches:
            with contextlib.ExitStack() as accumulating:
                if batch is not batches[-1] or job.world_size == 1:
                    for ddp in self.ddps:
                        accumulating.enter_context(ddp.no_sync())
                with autocast(cfg, job.device):
                    losses = field_losses(cfg, networks, batch)
                means = torch.stack(list(losses.values())).sum(1) / cfg.batch_size
                self.scaler.scale(means.sum() * job.world_size).backward()  # DDP takes the mean
            for name, mean in zip(losses, means.detach(), strict=True):
                totals[name] = totals.get(name, 0) + mean
        self.scaler.unscale_(self.optimizer)
        limit = cfg.grad_clip or math.inf
        totals["grad_norm"] = clip_grad_norm_(self.model.parameters(), limit) / job.world_size
        if self.adversary:
            norm = clip_grad_norm_(self.adversary.parameters(), limit)
            totals["adv_grad_norm"] = norm / job.world_size
        return totals

    def step(self, batches: list[Batch], schedule_step: int, stop: object = False) -> bool:
        """Train on one step's micro-batches. Return whether `stop` is true on any rank."""
        cfg = self.cfg
        progress = self.progress
        seed_torch(cfg, self.job, progress.step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(cfg, schedule_step, progress.cuts)
        if progress.step >= cfg.adv_start:
            self.adversary = self.discriminator
        metrics, stopping = all_reduce_metrics(self.job, self.backward(batches), bool(stop))
        progress.step += 1
        progress.samples_seen += cfg.batch_size
        if math.isfinite(sum(metrics.values())):
            self.scaler.step(self.optimizer)
            if progress.fitted_trends is not None:
                share = min(TREND_RATE * self.optimizer.param_groups[0]["lr"], 1)
                self.model.trends.lerp_(to_device(progress.fitted_trends, self.job.device), share)
            self.ema.update()
            if self.adversary:
                self.adversary.iterate()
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
        networks = Networks(self.model, self.model, self.adversary, self.adversary)
        with (
            self.ema.average_parameters(),
            evaluating(self.cfg, self.job, self.model, self.adversary),
        ):
            scores = validate(self.cfg, self.job, networks, valid_set)
            if self.job.rank == 0:
                folder.show(self.progress.step, illustrate(self.cfg, self.model, valid_set))
        self.progress.watch_for_plateau(self.cfg, scores["valid_loss"])
        return scores

    def rescore_best(self, valid_set: "Examples", path: Path) -> None:
        """The validation data may have changed since best.pt was saved."""
        best = SCRIPT.load_checkpoint(path)
        if self.cfg.schedule == "plateau" and best["step"] > self.progress.step:
            return  # a score from beyond the checkpoint would move the cuts
        model = averaged_model(best, self.job.device)
        with evaluating(self.cfg, self.job):
            scores = validate(self.cfg, self.job, Networks(model, model), valid_set)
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
    kinds = (Emulator, Discriminator) if cfg.adversarial else (Emulator,)
    with torch.device("meta"):  # count the weights before any is allocated
        empty = [kind(cfg, train_set.norms) for kind in kinds]
    axes = zip(train_set.shuffler.size, train_set.shuffler.wraps, strict=True)
    cells = math.prod(side if wrap else side + margin(cfg) for side, wrap in axes)  # in mid-network
    channels = sum(count_channels(train_set.norms, role) for role in ("data", "input"))
    activations = (1 + cfg.noisy) * count_activations(cfg, cells, channels, training=True)
    activations *= compute_dtype(cfg, job.device).itemsize
    common.fit_into_memory(cfg, empty, channels * cells, activations, job.device)
    torch.manual_seed(cfg.seed)
    model = Emulator(cfg, train_set.norms).to(job.device)
    discriminator = Discriminator(cfg, train_set.norms).to(job.device) if cfg.adversarial else None
    model.check_tiles(cfg.tile)
    if saved:
        common.load_weights(model, saved["model"])
    elif parent:
        common.inherit_weights(model, parent["ema"], own=["static", "trends"])
        model.zero_new_inputs(train_set, common.norms_in(parent)["input"])
    else:
        model.fit_whitening(train_set)
        model.fit_guess(train_set)
        if "parameters" in train_set.norms:
            model.fit_trends(train_set)
        if cfg.channel_weight:
            model.fit_channel_whitening(train_set)
        if model.regression and train_set.regression:
            model.regression.load_state_dict(train_set.regression.state_dict())
    if discriminator and (earlier := saved or parent):
        before = common.restore(Settings, earlier["config"]).values(DISCRIMINATOR_KEYS)
        if before == cfg.values(DISCRIMINATOR_KEYS):
            common.load_weights(discriminator, earlier["discriminator"])
    if not (any(cfg.wraps) or "static" in train_set.norms or cfg.static_channels):
        say("the network cannot tell where a cell is; if edges or places matter, set static")
    say(f"stride {stride(cfg)}, margin {margin(cfg)}, crops of {train_set.shuffler.size}")
    if cfg.factor > 1:
        say(f"alignment={cfg.alignment}: each coarse point is at the {cfg.alignment} of its block")
    fitted_trends = None
    if parent and "parameters" in train_set.norms:
        fitted_trends = model.inherit_trends(train_set, averaged_model(parent, "cpu"))
    trainer = Trainer(cfg, job, model, discriminator, saved)
    if parent:
        trainer.progress.fitted_trends = fitted_trends
    if cfg.holdout or (model.noises and train_set.norms["data"].is_dry.any()):
        trainer.correction_set = train_set.held_out or train_set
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


def hash_cells(seeds: Sequence[int], cells: Cells, bits: int, device: torch.device) -> Tensor:
    """(seeds, *sides): random integers (SplitMix64) that are the same for a cell in any tile."""

    def shifted(z: Tensor, by: int) -> Tensor:  # as if it were unsigned
        return z >> by & (1 << 64 - by) - 1

    z = to_device(seeds, device)
    for along in cells:  # the constants are SplitMix64's, as signed integers
        z = z[..., None] + to_device(along, device) * (0x9E3779B97F4A7C15 - 2**64)
        z = (z ^ shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        z = (z ^ shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return shifted(z, 64 - bits).float()


def uniform_noise(
    seeds: Sequence[int], channels: int, cells: Cells, device: torch.device
) -> Tensor:
    """(seeds, channels, *sides): white, with variance 1. Trained models need it uniform."""
    bits = 24  # as many as float32 holds
    integers = hash_cells(seeds, [np.arange(channels), *cells], bits, device)
    return (integers / 2**bits - 0.5) * 12**0.5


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
    x = common.interpolate_cells(
        read, [(x - origin) / cfg.factor for x in cells], fields.grid, cfg.wraps
    )
    if len(rows) > 1:
        x = x.index_select(0, to_device(places, device))
    if noises := count_noises(cfg, norms):
        axes = zip(cells, fields.grid, cfg.wraps, strict=True)
        fine = [along % (side * cfg.factor) if wrap else along for along, side, wrap in axes]
        x = torch.cat([x, uniform_noise(seeds, noises, fine, device)], dim=1)
    return x


def add_margin(cfg: Settings, cells: Cells, wraps: Wraps) -> Cells:
    """Extend the cells by the network's margin, along the axes that do not wrap around."""
    extra = [0 if wrap else margin(cfg) for wrap in wraps]
    return [np.arange(run[0] - n, run[-1] + 1 + n) for run, n in zip(cells, extra, strict=True)]


def within_grid(cells: Cells, grid: Sequence[int], wraps: Wraps) -> Cells:
    """Cells beyond the grid wrap around a periodic axis, and are the edge's on any other."""
    axes = zip(cells, grid, wraps, strict=True)
    return [along % side if wrap else along.clip(0, side - 1) for along, side, wrap in axes]


class Examples(common.Examples):
    """The training or validation set: crops of the target, and of the input with its margin."""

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
        multiple = math.lcm(stride(cfg), cfg.factor)
        super().__init__(cfg, fields, norms, device, 1, cfg.history, multiple, part)
        self.held_out: Examples | None = None  # the rows that `holdout` keeps from the network
        self.training = training
        self.regression: Regression | None = None
        self.features = functools.cache(self.read_features)
        table = self.context.parameters
        self.table = None if table is None else table.to(self.reader)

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

    def draw(
        self, mixture: Mixture, rng: np.random.Generator, augment: bool
    ) -> tuple[dict[str, Tensor], Crop]:
        """Each role's field, and the crop. The input is 0 where missing, and the target NaN."""
        cfg = self.cfg
        rows = mixture.rows
        cells = [self.shuffler.cut(axis, rng, augment, cfg.factor) for axis in range(cfg.ndim)]
        seeds = [int(rng.integers(2**62))] * len(rows)
        signs = rng.choice([-1, 1], cfg.ndim) if augment else np.ones(cfg.ndim)
        signs[np.arange(cfg.ndim) == cfg.fixed_axis] = 1
        if cfg.alignment == "corner":  # once reversed, a crop must still begin on a coarse point
            cells = [along + (sign < 0) for along, sign in zip(cells, signs, strict=True)]
        outer = add_margin(cfg, cells, self.shuffler.wraps)
        axes = self.shuffler.swap_axes(rng, augment)
        crop = Crop(within_grid(outer, self.grid, cfg.wraps), signs, axes)

        given = self.fields["input"]
        input_noise = cfg.input_noise if self.training else 0.0
        x = read_input(cfg, given, self.norms, rows, seeds, outer, self.reader, input_noise)
        inner = [along % side for along, side in zip(cells, self.grid, strict=True)]
        y = self.read("data", rows, inner)
        unseen = centre(x[:, : given.channels], y.shape[2:]).isnan().all(1, keepdim=True)
        y = mixture.mix(y.masked_fill(unseen, math.nan))
        for axis, along in enumerate(cells):  # cells that only fill up the stride do not count
            end = self.grid[axis] + (along[0] if cfg.wraps[axis] else 0)
            y.swapaxes(0, axis + 1)[np.sum(along < end) :] = math.nan
        if self.regression:
            x = torch.cat([self.guess(rows, crop.cells), x], dim=1)
        drawn = {"input": mixture.mix(x.nan_to_num()), "data": y}
        drawn |= {role: mixture.mix(self.read(role, rows, inner)) for role in self.extra}
        turned = {role: crop.apply_symmetry(z, *self.vectors[role]) for role, z in drawn.items()}
        return turned, crop

    def batch(self, step: int | None, positions: Sequence[int]) -> Batch:
        """Some positions of a step's global batch, or of the whole set if `step` is None."""
        cfg = self.cfg
        mixtures = [self.pick(step, at, cfg.mixing, cfg.crops_per_file) for at in positions]
        samples = []
        crops = []
        seeds = []
        for position, mixture in zip(positions, mixtures, strict=True):
            rng = common.sample_rng(cfg.seed, step, position)
            for _ in range(common.CROP_TRIES):
                drawn, crop = self.draw(mixture, rng, cfg.augment and step is not None)
                if not (self.has_missing and drawn["data"].isnan().all()):
                    break
            samples.append(drawn)
            crops.append(crop)
            seeds.append(int(rng.integers(2**63, size=2)[1]))  # as stored runs drew it
        fields = self.stack(samples)
        x = fields.pop("input")
        y = fields.pop("data")
        context = self.context_of(mixtures, crops, learned_maps=bool(cfg.static_channels))
        return Batch(x, y, self.shuffler.wraps, context, seeds, extra=fields)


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
HIGHEST_LR = 0.03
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
    regression = make_regression(cfg, train_set.norms)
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


def choose_maps(cfg: Settings, train: Split, valid: Split, norms: Norms, count: int) -> None:
    if cfg.static_channels == AUTO:
        evidence = common.evidence_for_maps(cfg, train, valid, norms)
        cfg.choose("static_channels", count if evidence else 0, evidence)
    if cfg.static_channels or cfg.static is not None:
        common.require_same_place(train, valid)


def choose_linear_path(cfg: Settings, train: Split, norm: Normalization) -> None:
    """It needs a fixed geography, and enough samples to fit a regression for each cell."""
    data = train["data"]
    suits = cfg.static_channels and not cfg.augment and len(data) >= 100
    small = math.prod(data.shape[1:]) <= 2**15  # values: each has up to 200 weights, for each fold
    refines = cfg.conserve and not norm.has_log
    if suits and small and refines:
        cfg.choose("linear_path", True, "a filter for each coarse cell gives the first guess")
    elif suits and small and train["input"].channels > data.channels:
        cfg.choose("linear_path", True, "a regression on all the predictors gives the first guess")
    cfg.choose("linear_path", False)
    reach = {2: 2, 3: 1}[cfg.ndim]  # about 25 neighbours
    cfg.choose("linear_reach", reach if cfg.linear_path and refines else 0)


def choose_noise(cfg: Settings, data: Fields, norm: Normalization) -> None:
    """Whether the model draws ensembles, and from what noise."""
    if cfg.factor > 1:
        cfg.choose("noise_channels", data.channels, "fine detail is uncertain")
    elif cfg.eulerian:
        cfg.choose("noise_channels", 0)
    elif norm.has_log:
        cfg.choose("noise_channels", 1, "one best guess in logs would lose part of the total")
    elif data.description.get("times"):
        cfg.choose("noise_channels", 1, "the samples are dated, and weather is uncertain")
    cfg.choose("noise_channels", int(cfg.criterion == "CRPS"))
    cfg.choose("criterion", "CRPS" if cfg.noisy else "MSELoss")
    cfg.choose("channel_weight", 0.12 if cfg.criterion == "CRPS" and data.channels > 1 else 0.0)
    # At full credit, one member's wild peak costs nothing, and exp would make it huge.
    cfg.choose("crps_fairness", 0.98 if norm.has_log and not cfg.conserve else 1.0)
    # Noise in each cell averages out over an area, whose mean needs a spread unless it is fixed.
    cfg.choose("noise_numbers", 4 if cfg.noisy and not (cfg.conserve or all(cfg.wraps)) else 0)
    if cfg.noisy:
        say("this model draws ensembles")
    else:
        say("this model gives one field for each input; for ensembles, set noise_channels=1")


def choose_network(cfg: Settings, data: Fields) -> float:
    """Choose the network's size. Return the multiplications per cell of a step's forward passes."""
    patch = min(max(cfg.factor, 2), 4) if cfg.ndim == 2 else 2  # about a coarse cell
    fits = cfg.widths == AUTO or 2 * data.channels * patch**cfg.ndim <= cfg.widths[0]
    cfg.choose("patch", patch if fits and min(data.grid) >= 8 else 1)
    overfits_sooner = cfg.noisy and not (cfg.augment and cfg.ndim == 2)
    given_levels = cfg.widths != AUTO and len(cfg.widths) > 1
    cfg.choose("blocks", 1 if overfits_sooner or given_levels else 2)
    in_patch = data.channels * cfg.patch**cfg.ndim
    least = 48 if cfg.noisy and in_patch <= 24 and cfg.patch < 4 else 64
    width = max(16 * math.ceil(in_patch / 16), least)
    scale = data_scale(data)
    levels = 1 + int(math.log2(scale))
    growth = scale / math.sqrt(levels)  # so the weights grow smoothly, as the square of scale
    cfg.choose("widths", (round_to(8, growth * width),) * levels)
    squares = sum(width**2 / 2 ** (cfg.ndim * depth) for depth, width in enumerate(cfg.widths))
    kernels = 6 if cfg.noisy else 2.5  # in a block, with its gates; an ensemble draws two members
    return kernels * cfg.blocks * squares * (3 / cfg.patch) ** cfg.ndim


def measure_changes(data: Fields, norm: Normalization) -> tuple[Tensor, Tensor]:
    """(C,) each: the typical change in a step, normalized; and whether the domain mean is fixed.

    It is fixed if no step changes it by 1% of what independent changes of the cells would.
    """
    area = common.cell_areas(data.description, torch.device("cpu")).expand(data.grid)
    steps = []
    for row in common.progress_bar("reading the steps", common.window_starts(data, 2).tolist()):
        before = data.read(row)
        after = data.read(row + 1)
        weights = (area * ~(after - before).isnan()).flatten(1)
        change = (after - before).nan_to_num().flatten(1) * weights
        normalized = (norm.encode(after) - norm.encode(before)).flatten(1).square().nanmean(1)
        steps.append(torch.stack([change.sum(1).abs(), change.norm(dim=1), normalized]))
    require(steps, f"{data.name} has no file with two consecutive steps; stack them in one file")
    drifts, chances, squares = torch.stack(steps).unbind(1)
    return squares.nanmean(0).sqrt(), drifts.amax(0) < 0.01 * chances.mean(0)


def choose_stepping(cfg: Settings, data: Fields, norm: Normalization) -> None:
    """What keeps a long run stable."""
    if AUTO in (cfg.input_noise, cfg.hold_mean):
        changes, fixed = measure_changes(data, norm)
        # A network that has seen noisy inputs damps its own errors. It must not drown a step.
        smallest = min(changes[changes > 0].tolist(), default=0.0)
        cfg.choose("input_noise", float(f"{min(0.2 * smallest, 0.04):.2g}"))
        evidence = "no step changes those channels' domain means" if fixed.any() else ""
        cfg.choose("hold_mean", tuple(fixed.tolist()) if fixed.any() else False, evidence)
    common.one_each(cfg.hold_mean, data.channels, "hold_mean", "one for each channel")
    cfg.choose("noise_channels", 1, "the next step is uncertain")
    cfg.choose("linear_path", False)
    cfg.choose("blocks", 2)
    windows = len(common.window_starts(data, cfg.history + 1))
    cfg.choose("holdout", HOLDOUT if cfg.noisy and windows >= 100 else 0.0)


def choose_settings(cfg: Settings, train: Split, valid: Split, norms: Norms) -> None:
    data = train["data"]
    choose_maps(cfg, train, valid, norms, 4 if cfg.factor > 1 else 8)
    if cfg.history:
        choose_stepping(cfg, data, norms["data"])
    cfg.choose("input_noise", 0.0)
    cfg.choose("hold_mean", False)
    coarsened = isinstance(train["input"], common.BlockMeans)
    if coarsened:
        cfg.choose("conserve", True, "the input is the target's block means")
    cfg.choose("conserve", False)
    choose_linear_path(cfg, train, norms["data"])
    choose_noise(cfg, data, norms["data"])
    cfg.choose("holdout", HOLDOUT if cfg.linear_reach and cfg.noisy else 0.0)
    if cfg.ndim == 3 and cfg.factor > 1:  # the new detail depends on few coarse cells
        cfg.choose("crop", round(8 * data_scale(data)) * cfg.factor)
    choose_crop(cfg, data)
    choose_schedule(cfg, data, choose_network(cfg, data))
    by_adamw = cfg.adversarial and cfg.optimizer == "Muon"  # as a discriminator then is
    cfg.choose("adv_lr", cfg.lr / MUON_GAIN if by_adamw else None)


def open_pairs(cfg: Settings, split: str, train: Split) -> Split:
    slack = 0.6 if cfg.alignment == "corner" else 0.1  # in cells, between the two grids' edges
    fields = common.open_split(cfg, split, train, slack)
    if fields:
        if cfg.history:
            steps = fields["data"]
            fields["input"] = common.History(steps, cfg.history, range(len(steps)))
            cfg.step_channels = steps.channels
        elif "input" not in fields:
            fields["input"] = common.BlockMeans(fields["data"], cfg.factor)
        common.require_refines(fields["data"], fields["input"], cfg.factor)
    return fields


def load_data(
    cfg: Settings, device: torch.device, saved: Checkpoint, parent: Checkpoint
) -> tuple[Examples, Examples | None]:
    """Read the data, and settle the keys that are "auto"."""
    coarsened = cfg.train_input is None and cfg.factor > 1 and cfg.alignment == "centre"
    require(coarsened or cfg.conserve is not True, "conserve needs a factor, and train_input=null")
    if cfg.history:
        require(
            cfg.train_input is None and cfg.factor == 1, "history takes no train_input or factor"
        )
    elif not coarsened:
        require(cfg.train_input is not None, "train_input is not set; give it a file, or history")
    train = open_pairs(cfg, "train", {})
    valid = open_pairs(cfg, "valid", train)
    require(valid or cfg.schedule != "plateau", "schedule=plateau needs valid_data and valid_input")
    require(min(train["data"].grid) > 1, "train_data has a side of one cell; check ndim")
    if cfg.noise_channels == 0 or cfg.eulerian or cfg.criterion not in (AUTO, "CRPS"):
        cfg.choose("transform", "none")  # the best guess of a log is below the mean
    norms = common.normalize(cfg, train, saved, parent)
    choose_settings(cfg, train, valid, norms)
    if (cfg.criterion == "CRPS" or cfg.noise_numbers) and not cfg.noisy:
        raise InputError("criterion=CRPS and noise_numbers need noise_channels")
    require(cfg.noisy or not cfg.holdout, "holdout needs noise_channels; set it to 0")
    if cfg.eulerian and (cfg.noisy or tuple(range(cfg.ndim)) not in cfg.vectors):
        raise InputError("eulerian needs no noise, and the first channels to be a vector")
    kept = 1 - cfg.holdout
    train_set = Examples(cfg, train, norms, device, training=True, part=(0, kept))
    if cfg.holdout:  # the last rows, as neighbours in time would be too alike
        train_set.held_out = Examples(cfg, train, norms, device, training=True, part=(kept, 1))
        require(
            len(train_set.held_out), "holdout is less than one sample; raise it, or set it to 0"
        )
    valid_set = None
    if valid:
        valid_norms = common.check_validation(valid, norms)
        valid_set = Examples(cfg, valid, valid_norms, device, training=False)
    if cfg.linear_path:
        add_linear_path(train_set, valid_set, saved or parent)
    return train_set, valid_set


# Prediction, and the entry points


class TensorFields(Fields):
    """Fields that are read from a tensor, so that gradients reach it."""

    def __init__(self, x: Tensor, hidden: Array | None = None) -> None:
        self.channels = x.shape[1]
        self.grid = tuple(x.shape[2:])
        self.x = x if hidden is None else x.masked_fill(to_device(hidden, x.device), math.nan)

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


def read_features(sampler: "Sampler", regression: Regression, rows: list[int]) -> Tensor:
    """The linear path's predictors, for some rows of the input."""
    distinct, places = np.unique(rows, return_inverse=True)  # members share their input
    x = torch.stack([sampler.input.read(row, device=sampler.device) for row in distinct])
    parameters = sampler.context.select(distinct.tolist()).parameters
    features = regression.features(sampler.model.norms["input"].encode(x), parameters)
    return features[to_device(places, features.device)]


def block_peaks(x: Tensor, factor: int) -> Tensor:
    """True for the highest cell of each block."""
    pool = F.max_pool2d if x.ndim == 4 else F.max_pool3d
    return x == repeat_blocks(pool(x, factor), factor)


def cut_out(x: Tensor, tile: list[range]) -> Tensor:
    for axis, own in enumerate(tile, start=-len(tile)):
        x = x.narrow(axis, own.start, len(own))
    return x


def largest_tile(cfg: Settings, model: Emulator, grid: Sequence[int]) -> int:
    """The longest side, halved until a tile fits. Larger tiles spend less on their margins."""
    budget = min(common.device_memory(model.gain.device) / 4, MOST_TILE_BYTES)
    tile = max(grid)
    while tile > stride(cfg):
        cells = math.prod(min(side, tile) + 2 * model.margin for side in grid)
        if 4 * count_activations(cfg, cells, model.inputs, training=False) < budget:
            break
        tile = math.ceil(tile / 2)
    return tile


class Sampler(common.Sampler):
    """Members for each field of the input, in strips of tiles."""

    cfg: Settings

    def __init__(self, cfg: Settings, model: Emulator) -> None:
        if cfg.input is None:
            raise InputError("input is not set; give input=FILE")
        if (cfg.members or 1) > 1 and not model.noises:
            raise InputError("this model has no noise, so no members; train with noise_channels=1")
        self.model = model
        self.device = model.gain.device
        norms = model.norms
        with torch._C._DisableFuncTorch():  # the checks read values, which torch.func hides
            if not isinstance(cfg.input, Array | Tensor):  # `generate` may be called very often
                model.check_tiles(cfg.tile)
            given = self.open_input(cfg, plain_values(cfg.input))
            grid = tuple(side * cfg.factor for side in given.grid)
            count = cfg.length if cfg.history else len(given)
            shape = (count, *grid)
            cfg = copy.copy(cfg)
            parameters = cfg.parameters
            cfg.parameters = plain_values(parameters)
            tied_by = [key for key in ("static_channels", "linear_path") if getattr(cfg, key)]
            self.context, self.absent, checksums, self.limits = common.open_conditions(
                cfg, model.cfg, norms, given, shape, tied_by, self.device
            )
        self.input = given
        if isinstance(cfg.input, Tensor) and not cfg.history:
            self.input = TensorFields(cfg.input.reshape(given.shape), given.hidden)
        if isinstance(parameters, Tensor):  # read again, so that gradients reach them
            table = parameters.reshape(-1, norms["parameters"].channels, 1).to(self.device)
            table = norms["parameters"].encode(table)[..., 0].expand(count, -1)
            self.context = self.context._replace(parameters=table)

        if model.correction:
            usual = self.limits.trace
            self.limits.trace = cast_like(model.correction.trace, usual).where(usual > 0, 0)

        # Tiles start at multiples of the stride, so that each sees its cells as the whole box does.
        unit = math.lcm(stride(cfg), cfg.factor if cfg.conserve else 1)
        if cfg.tile == AUTO:
            cfg.tile = largest_tile(cfg, model, grid)
        tile = math.ceil((cfg.tile or max(grid)) / unit) * unit
        batch_size = cfg.micro_batch or max(BATCH_CELLS // math.prod(grid), 1)
        super().__init__(cfg, norms["data"], shape, given.description, checksums, batch_size, tile)
        if cfg.alignment == "corner":  # so the fine grid's edges are not the coarse one's
            self.description.pop("corners", None)
            self.description["alignment"] = "corner"
        self.areas = common.cell_areas(self.description, self.device).expand(grid)

    def open_input(self, cfg: Settings, source: Source) -> Fields:
        return Fields("input", source, cfg.ndim, self.model.norms["input"].channels)

    def draw_tile(self, rows: list[int], seeds: list[int], tile: list[range]) -> Tensor:
        """(rows, C, *sides) in physical units, as the whole box would give them."""
        cfg = self.cfg
        sizes = [math.ceil(len(own) / stride(cfg)) * stride(cfg) for own in tile]
        axes = zip(tile, sizes, self.grid, cfg.wraps, strict=True)
        wraps = tuple(wrap and len(own) == size == side for own, size, side, wrap in axes)
        cells = [own.start + np.arange(size) for own, size in zip(tile, sizes, strict=True)]
        outer = add_margin(cfg, cells, wraps)
        x = read_input(cfg, self.input, self.model.norms, rows, seeds, outer, self.device)
        unseen = centre(x, sizes)[:, : self.input.channels].isnan().all(1, keepdim=True)
        crop = Crop.unturned(within_grid(outer, self.grid, cfg.wraps))
        context = self.context.select(rows)
        if regression := self.model.regression:
            guess = regression(read_features(self, regression, rows), crop.cells)
            x = torch.cat([guess, x], dim=1)
            context = context.within(self.model.norms)  # only the regression extrapolates in them
        if cfg.static_channels or context.static is not None:
            context = context._replace(places=crop.places(self.grid, self.device)[None])
        draws = None
        if cfg.noise_numbers:
            rngs = map(np.random.default_rng, seeds)
            numbers = [rng.standard_normal(cfg.noise_numbers, np.float32) for rng in rngs]
            draws = to_device(np.stack(numbers), self.device)
        with autocast(cfg, self.device):
            y = self.model.corrected(x.masked_fill(x.isnan(), 0), wraps, context, draws)
        finite = torch.func.debug_unwrap(y.isfinite().all()).all()  # over a vmap's batch too
        require(finite, "the output is not finite; try precision=fp32")

        own_cells = (slice(None), slice(None), *[slice(len(own)) for own in tile])
        known = ~unseen[own_cells] & ~cut_out(self.absent, tile)
        if cfg.conserve:
            y, known = self.conserve(y[own_cells], known, rows, tile)
        else:
            y = self.limits.apply(self.model.norms["data"].decode(y[own_cells]))
        return y.where(known, math.nan)  # whose derivatives are then 0

    def conserve(
        self, normalized: Tensor, known: Tensor, rows: list[int], tile: list[range]
    ) -> tuple[Tensor, Tensor]:
        """Decode a tile, and give its blocks the input's means. One that has none is missing."""
        factor = self.cfg.factor
        norm = self.model.norms["data"]
        blocks = [np.arange(own.start // factor, own.stop // factor) for own in tile]
        y = torch.stack([self.input.read(row, blocks, self.device) for row in rows])
        known = known & repeat_blocks(~y.isnan(), factor)
        y = y.maximum(cast_like(norm.log_floor, y)).where(cast_like(norm.log, y), y).nan_to_num()
        area = known * cut_out(self.areas, tile)
        x = self.limits.clip(norm.decode(normalized))
        if self.model.correction and norm.is_dry.any():
            # If the network leaves a wet block dry, its rain falls in one cell, and not as drizzle.
            wettest = block_peaks(normalized.where(known, -math.inf), factor)
            x = x + 1e-20 * (wettest & cast_like(norm.is_dry, x))
        x = conserve_blocks(x.where(known, 0), y, area, factor, norm)
        return self.limits.apply(x, area, factor), known


class Forecaster(Sampler):
    """Steps each member forward from the input's last rows. A piece is one step of one member."""

    def __init__(self, cfg: Settings, model: Emulator) -> None:
        super().__init__(cfg, model)
        history = cast(common.History, self.input)
        steps = history.steps
        if isinstance(cfg.input, Tensor):  # read again, so that gradients reach it
            steps = TensorFields(cfg.input.reshape(steps.shape))
        rows = history.earlier(0)
        self.start = torch.cat([steps.read(row, device=self.device) for row in rows]).float()
        if history.hidden is not None:
            self.start = self.start.masked_fill(to_device(history.hidden, self.device), math.nan)
        self.states: dict[int, Tensor] = {}  # each member's last steps, the latest first
        self.written: Path | None = None
        self.schedule = self.context  # with the parameters of every step
        self.members = cfg.members or 1
        self.pieces = self.members * cfg.length
        self.description["forecast"] = True

        norm = model.norms["data"]
        held = common.one_each(cfg.hold_mean, norm.channels, "hold_mean", "one for each channel")
        self.held = to_device(held, self.device).view_as(norm.log)
        first = norm.encode(self.start[: norm.channels].detach()).nan_to_num().flatten(1)
        trained = cast_like(norm.encode(norm.extremes).flatten(1), first)
        low = trained[0].minimum(first.amin(1))
        high = trained[1].maximum(first.amax(1))
        self.centre = ((low + high) / 2).view_as(norm.mean)
        self.reach = (RUNAWAY * (high - low)).view_as(norm.mean)

    def open_input(self, cfg: Settings, source: Source) -> Fields:
        steps = Fields("input", source, cfg.ndim, self.model.norms["data"].channels)
        if len(steps) - cfg.history not in common.window_starts(steps, cfg.history):
            raise InputError(f"input must end with {cfg.history} consecutive steps of one file")
        history = common.History(steps, cfg.history, [len(steps)])
        history.description = common.following_dates(history.description, cfg.length)
        return history

    def round_size(self) -> int:
        return self.members  # so each rank has the same members at every step

    def resume(self, partial: Path, done: int) -> None:
        self.written = partial

    def state(self, member: int, step: int) -> Tensor:
        """(history * C, *grid). After a resume it is read from the output."""
        if member in self.states or not step:
            return self.states.get(member, self.start)
        written = common.open_array(str(self.written))
        own = written[member] if self.cfg.members else written
        latest = np.concatenate(own[:step][::-1][: self.cfg.history])
        return torch.cat([to_device(latest, self.device), self.start])[: len(self.start)]

    def hold_means(self, x: Tensor, before: Tensor) -> Tensor:
        """Restore the domain means, by a shift or, to stay within a bound, by scaling about it."""
        known = ~x.isnan()
        area = self.areas * known
        side = max(self.grid)
        x = x.where(known, 0)
        actual = block_means(x, area, side)
        wanted = block_means(before.where(known, 0).nan_to_num(), area, side)
        low = self.limits.low
        high = self.limits.high.where(~cast_like(self.model.norms["data"].log, x), math.inf)
        bound = high.where(high.isfinite() & ((wanted > actual) | low.isinf()), low)
        pivot = bound.where(bound.isfinite(), 0)
        scaled = pivot + (x - pivot) * divide(wanted - pivot, actual - pivot)
        fixed = scaled.where(bound.isfinite(), x + wanted - actual)
        return fixed.where(self.held, x).float().where(known, math.nan)

    def advance(self, members: list[int], step: int) -> Tensor:
        """(members, C, *grid): their next step."""
        norm = self.model.norms["data"]
        states = torch.stack([self.state(member, step) for member in members])
        self.input = TensorFields(states)
        self.context = self.schedule.select([step] * len(members))
        rows = list(range(len(members)))
        seeds = [self.seed(step << 32 | member) for member in members]
        x = states.new_empty(len(members), norm.channels, *self.grid)
        for across, last in itertools.product(self.strips, self.last_cuts):
            tile = [*across, last]
            cut_out(x, tile).copy_(self.draw_tile(rows, seeds, tile))
        if self.cfg.hold_mean:
            x = self.hold_means(x, self.start[: norm.channels].expand_as(x))
        if ((norm.encode(x) - self.centre).abs() > self.reach).any():
            kept = f"the steps before it are in {self.written}" if self.written else "lower length"
            cause = f"the forecast has left the physical range at step {step + 1}"
            raise InputError(f"{cause}; {kept}. Train for longer, or with more input_noise")
        for member, latest, earlier in zip(members, x, states, strict=True):
            self.states[member] = torch.cat([latest, earlier])[: len(earlier)]
        return x

    def draw(self, pieces: range) -> Iterator[common.Block]:
        for step, own in itertools.groupby(pieces, lambda piece: piece // self.members):
            members = [piece % self.members for piece in own]
            for first in range(0, len(members), self.batch_size):
                batch = members[first : first + self.batch_size]
                for member, x in zip(batch, self.advance(batch, step), strict=True):
                    yield member * self.count + step, x, [0] * x.ndim


def make_sampler(cfg: Settings, model: Emulator) -> Sampler:
    return Forecaster(cfg, model) if cfg.history else Sampler(cfg, model)


def averaged_model(saved: Checkpoint, device: str | torch.device) -> Emulator:
    with torch.random.fork_rng(devices=[]):
        model = Emulator(common.restore(Settings, saved["config"]), common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    if saved.get("correction"):
        model.correction = Correction(**saved["correction"])
    return model.requires_grad_(False).eval().to(device)


def load(path: str | Path, device: str | torch.device = "cpu") -> Emulator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    return averaged_model(SCRIPT.load_trained(path), device)


def generate(model: Emulator, x: Values | None = None, **keys: object) -> Values:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    with common.as_a_library():
        return make_sampler(SCRIPT.generate_settings(x, keys, model.cfg), model).collect(like=x)


def predict(cfg: Settings, job: Job) -> None:
    """Write the prediction to `output`, or resume it."""
    stop = common.StopRequest(cfg.max_minutes)
    saved = SCRIPT.load_trained(cfg.checkpoint or f"{cfg.run_dir}/checkpoint.pt")
    model = averaged_model(saved, job.device)
    cfg = SCRIPT.predict_settings(cfg, model.cfg)
    arithmetic = (job.device.type, compute_dtype(cfg, job.device))
    make_sampler(cfg, model).write(SCRIPT, saved, arithmetic, stop)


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
