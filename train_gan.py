"""Synthesize the bands that a satellite lacks, from unpaired imagery of several sensors.

    python tools/demo_data.py
    torchrun --nproc_per_node=4 train_gan.py
    python train_gan.py predict source=a target=b input=data/demo/sensors/valid_a.npy

Each sensor has an encoder, a decoder and a discriminator, around one variational latent space
(Vandal et al., arXiv 2010.06045). Nothing is downsampled, and the shared bands skip the latent as
a linear regression that the decoder corrects. Hiding the bands that the source lacks from the
target's own scenes gives the pairs that the data does not have.
"""

import collections
import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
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
from torch_ema import ExponentialMovingAverage

import common
from common import Array, Count, Decay, Fields, Natural, NonNegative, Normalization, Positive
from common import Source, Transform, require, say


@dataclasses.dataclass
class Sensor:
    train_data: Source | None = None
    valid_data: Source | None = None
    bands: tuple[str | int | float, ...] = ()


@dataclasses.dataclass
class Settings:
    # Data
    sensors: dict[str, Any] | None = None  # each name's train_data, valid_data and names of bands
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = False  # one flag, or one for each axis
    crop: Count | None = None  # side of the random training crops; null takes whole fields
    augment: bool = False  # flip, swap like axes and shift periodic ones; for scalar fields only
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one for each band
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: tuple[Count, ...] = (32,)  # channels of each block of an encoder, and of a decoder
    latent: Count = 8  # channels of the shared latent space
    adv_widths: tuple[Count, ...] = (32, 64)  # a discriminator's layers, which each halve the grid

    # Losses
    hidden_weight: NonNegative = 1.0  # a scene's own bands, hidden from the source and asked back
    shared_weight: NonNegative = 1.0  # a translation keeps the bands that both sensors have
    reconstruction_weight: NonNegative = 1.0  # a scene, from its latent alone
    kl_weight: NonNegative = 0.01  # the latent stays near a standard normal
    cycle_weight: NonNegative = 0.1  # a scene, translated there and back
    latent_cycle_weight: NonNegative = 0.1  # a translation has the latent of its source
    adv_weight: NonNegative = 0.03  # a translation passes for a scene of the target

    # Optimization
    steps: Count = 4000  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = 16  # each sensor's samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null is batch_size
    lr: Positive = 2e-3  # peak learning rate of AdamW
    adv_lr: Positive | None = None  # the discriminators'; null is lr
    schedule: Literal["linear", "step"] = "linear"  # a linear fall to 0, or cuts at fixed steps
    decay_every: Count = 100000  # steps between the cuts
    decay_factor: Decay = 0.5  # each cut multiplies the learning rate by this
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
    workers: Count = 1  # threads on each rank that read batches ahead
    log_every: Count = 100  # steps between lines of metrics.jsonl
    valid_every: Count = 500  # steps between validations
    checkpoint_every: Count = 500  # steps between saves of checkpoint.pt
    snapshot_every: Count | None = None  # steps between numbered checkpoints, which are kept
    max_minutes: Positive | None = None  # save and stop after this long; the same command resumes
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()  # any of tensorboard, wandb

    # Prediction
    checkpoint: str | None = None  # the model to use; null is run_dir/checkpoint.pt
    source: str | int | None = None  # the sensor that saw the input
    target: str | int | None = None  # the sensor whose bands to write
    input: Source | None = None  # scenes of any size, with the source's bands
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # draws of the latent; null takes its mean, with no member axis
    tile: Count | None = 256  # side of the tiles; null is whole scenes

    def __post_init__(self) -> None:
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each block, as in [32,32]")

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = "train_gan.py"  # a renamed copy still opens this script's experiments and runs
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = ("ndim", "periodic", "transform", "log_epsilon", "widths", "latent", "adv_widths")
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
FLOOR = 0.01  # the least deviation that is scaled up to 1, in units of a band's own
ORDER, TRAIN, VALID, PREDICT = range(4)  # independent streams of random numbers

Bands = dict[str, list[str]]  # of each sensor


def read_sensors(cfg: Settings) -> tuple[dict[str, Sensor], Bands]:
    example = '{"a": {"train_data": "a.npy", "bands": ["red", "nir"]}, "b": {...}}'
    require(len(cfg.sensors or {}) > 1, f"sensors must name two or more, as in {example}")
    sensors = {}
    for name, values in sorted((cfg.sensors or {}).items()):  # editors may reorder the keys
        whole = isinstance(values, dict) and values.get("train_data") and values.get("bands")
        require(whole, f"sensor '{name}' needs train_data and bands, as in {example}")
        sensors[name] = common.build(Sensor, values, f"key of sensor '{name}':")
    bands = {name: list(map(str, sensor.bands)) for name, sensor in sensors.items()}
    for name, own in bands.items():
        for band in own:
            require(own.count(band) == 1, f"sensor '{name}' names '{band}' twice; rename one")
        shared = any(set(own) & set(bands[other]) for other in bands if other != name)
        require(shared, f"sensor '{name}' shares no band with another; give like bands one name")
    return sensors, bands


# The networks. Each cell is normalized by itself, so it depends only on its neighbourhood: a model
# runs on scenes of any size, tile by tile. Tensors are (B, *grid, C), with the channels last.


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
    """A convolution that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe, x = x.is_cpu and min(x.shape[1:-1]) <= 2, x.movedim(-1, 1)
    x = WrapAround.apply(x, wraps) if any(wraps) else x
    conv, padding = F.conv2d if len(wraps) == 2 else F.conv3d, [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        x = conv(x.float() if unsafe else x, layer.weight, layer.bias, layer.stride, padding)
    return x.movedim(1, -1)


class Block(nn.Module):
    """A gated residual block, which sees one cell further."""

    def __init__(self, cfg: Settings, stream: int, width: int) -> None:
        super().__init__()
        self.gather = (nn.Conv2d if cfg.ndim == 2 else nn.Conv3d)(stream, width, 3)
        self.gate, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.project = nn.Linear(width, stream)
        with torch.no_grad():  # a cell's own bands tell the most, so start from those
            self.gather.weight.mul_(0.3).add_(nn.init.dirac_(self.gather.weight.clone()))

    def forward(self, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        h = F.layer_norm(convolve(self.gather, x, wraps), [self.gather.out_channels])
        return x + self.project(F.silu(self.gate(h)) * self.value(h))


class Coder(nn.Module):
    """An encoder or a decoder."""

    def __init__(self, cfg: Settings, inputs: int, outputs: int) -> None:
        super().__init__()
        stream = cfg.widths[0]
        self.stem, self.head = nn.Linear(inputs, stream), nn.Linear(stream, outputs)
        self.blocks = nn.ModuleList(Block(cfg, stream, width) for width in cfg.widths)

    def forward(self, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
        h = self.stem(x.flatten(0, -2 - len(wraps)))  # the batch may have several axes
        for block in self.blocks:
            h = block(h, wraps)
        return self.head(h).float().view(*x.shape[:-1], -1)


def frozen(values: Tensor) -> nn.Parameter:
    """Not a buffer, which DDP would broadcast at every step and the EMA would leave out."""
    return nn.Parameter(values, requires_grad=False)


class Affine(nn.Module):
    """A fitted map of each cell's bands, in fp32: 16 bits would round their differences away."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.matrix, self.shift = frozen(torch.zeros(inputs, outputs)), frozen(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x @ self.matrix + self.shift


class Skip(Affine):
    """The target's bands by regression on those that the source shares, and the error left."""

    def __init__(self, source: list[str], target: list[str]) -> None:
        super().__init__(len(source), len(target))
        self.given = [source.index(band) for band in target if band in source]
        self.places = [place for place, band in enumerate(target) if band in source]
        self.shared = frozen(torch.tensor([float(band in source) for band in target]))
        self.scale = frozen(torch.ones(len(target)))

    def fit(self, mean: Tensor, covariance: Tensor) -> None:
        """From the moments of the target's own scenes."""
        known, identity = self.places, torch.eye(len(mean), dtype=mean.dtype)
        ridged = covariance + 1e-6 * identity
        slopes = torch.linalg.solve(ridged[known][:, known], covariance[known])
        slopes[:, known] = identity[known][:, known]
        self.matrix[self.given] = slopes.float()
        self.shift.copy_(mean - mean[known] @ slopes)
        left = covariance.diagonal() - (covariance[known] * slopes).sum(0)
        self.scale.copy_(left.clamp(min=FLOOR**2).sqrt())


class Scenes(NamedTuple):
    """One sensor's part of a batch."""

    x: Tensor  # (B, *grid, bands), normalized, 0 where missing
    known: Tensor  # (B, *grid, 1): 0 where any band is missing, else 1
    noise: Tensor  # (B, *grid, latent), standard normal
    wraps: tuple[bool, ...]


def average(errors: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean within each sample."""
    weights = weights.expand_as(errors).flatten(1)
    return (errors.flatten(1) * weights).sum(1) / weights.sum(1).clamp(min=1e-6)


def distance(a: Tensor, b: Tensor, unit: Tensor | float) -> Tensor:
    """Smooth L1. Under plain L1, a band that is already right still sends full-sized gradients."""
    return F.smooth_l1_loss(a / unit, b / unit, reduction="none")


class Translator(nn.Module):
    """The generator: all the encoders and decoders. Sensors go by their place in `bands`."""

    def __init__(self, cfg: Settings, bands: Bands) -> None:
        super().__init__()
        counts, latent = [len(each) for each in bands.values()], cfg.latent
        self.encoders = nn.ModuleList(Coder(cfg, count, 2 * latent) for count in counts)
        self.decoders = nn.ModuleList(Coder(cfg, latent + 2 * count, count) for count in counts)
        self.whiteners: Any = nn.ModuleList(Affine(count, count) for count in counts)
        # Nothing skips from a sensor to itself, so the latent has to hold the whole scene.
        self.skips: Any = nn.ModuleList(
            nn.ModuleList(
                Skip(bands[s] if s != t else [""] * len(bands[s]), bands[t]) for t in bands
            )
            for s in bands
        )
        self.halo = 2 * len(cfg.widths)  # no cell sees further than this
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.to(memory_format=layout)  # type: ignore[call-overload]
        with torch.no_grad():  # start near the regression
            for decoder in self.decoders:
                decoder.get_parameter("head.weight").mul_(0.1)

    def fit_skips(self, examples: "Examples") -> None:
        """Bands are so alike that their differences, which tell the most, need scaling up."""
        for t, (name, whitener) in enumerate(zip(examples.fields, self.whiteners, strict=True)):
            mean, covariance = examples.moments(name)
            variances, components = torch.linalg.eigh(covariance)
            matrix = components * (variances + FLOOR**2).rsqrt() @ components.T
            whitener.matrix.copy_(matrix)
            whitener.shift.copy_(-mean @ matrix)
            for skips in self.skips:
                skips[t].fit(mean, covariance)

    def encode(self, s: int, x: Tensor, scenes: Scenes) -> tuple[Tensor, Tensor, Tensor]:
        """A draw of the latent, its mean and the log of its deviation."""
        w = self.whiteners[s](x) * scenes.known
        w = w * (1 + w.square().mean(-1, keepdim=True)).rsqrt()  # bounded, however odd the scene
        mean, spread = self.encoders[s](w, scenes.wraps).chunk(2, dim=-1)
        log_std = F.logsigmoid(spread)  # never wider than the prior
        return mean + log_std.exp() * scenes.noise, mean, log_std

    def decode(self, s: int, t: int, x: Tensor, z: Tensor, scenes: Scenes) -> Tensor:
        """Sensor t's bands, from sensor s's bands `x` and the latent `z`."""
        skip = self.skips[s][t]
        guess = skip(x)
        w = self.whiteners[t](guess)
        oddness = w.square().sum(-1, keepdim=True) / max(len(skip.places), 1)  # 1 on average
        h = torch.cat([z, w * (1 + oddness).rsqrt(), skip.shared.expand_as(guess)], dim=-1)
        change = self.decoders[t](h * scenes.known, scenes.wraps)
        # Far from the training scenes, a line extrapolates better than a network: fade to it.
        return torch.addcmul(guess, skip.scale, change / (1 + (oddness / 3) ** 2))

    def translate(self, s: int, t: int, x: Tensor, scenes: Scenes) -> Tensor:
        return self.decode(s, t, x, self.encode(s, x, scenes)[0], scenes)

    def forward(self, batch: list[Scenes]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The VAE's terms for each sample, and each ordered pair's translation, whitened.

        Each term is a mean over the sensors or the pairs. Errors are in units of the regression's,
        so that a band that it nearly gets counts as much as any other.
        """
        terms: dict[str, list[Tensor]] = collections.defaultdict(list)
        fakes = []
        for s, scenes in enumerate(batch):
            x, known = scenes.x, scenes.known
            z, mean, log_std = self.encode(s, x, scenes)
            divergence = (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std
            terms["kl"].append(average(divergence, known))
            rebuilt = self.decode(s, s, x, z, scenes)
            terms["reconstruction"].append(average(distance(rebuilt, x, 1), known))
            for t in (other for other in range(len(batch)) if other != s):
                there, back = self.skips[s][t], self.skips[t][s]
                fake, guess = self.decode(s, t, x, z, scenes), there(x)
                fakes.append(self.whiteners[t](fake) * known)
                terms["shared"].append(average(distance(fake, guess, FLOOR), known * there.shared))

                # Detached, or the translation would learn to smuggle the source's bands through.
                views = [fake.detach()]
                if len(back.places) < x.shape[-1]:  # t lacks some of these bands: hide them
                    # The scene as t would see it. Of t's own bands, nothing is known but the guess.
                    unknown = scenes.noise.flip(1)[..., :1] * there.scale * (1 - there.shared)
                    views.append(guess + unknown)
                seen = torch.stack(views)  # both go back in one pass
                z_again, again, _ = self.encode(t, seen, scenes)
                cycled, *found = self.decode(t, s, seen, z_again, scenes)
                terms["cycle"].append(average(distance(cycled, x, back.scale), known))
                terms["latent_cycle"].append(average((again[0] - mean).abs(), known))
                if found:
                    errors = distance(found[0], x, back.scale)
                    terms["hidden"].append(average(errors, known * (1 - back.shared)))
        return {name: torch.stack(each).mean(0) for name, each in terms.items()}, fakes


class Discriminators(nn.Module):
    """For each sensor, a score for each patch of its whitened bands."""

    def __init__(self, cfg: Settings, bands: Bands) -> None:
        super().__init__()
        conv = nn.Conv2d if cfg.ndim == 2 else nn.Conv3d
        widths = [[len(each), *cfg.adv_widths] for each in bands.values()]
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(conv(a, b, 3, 2) for a, b in itertools.pairwise(each)) for each in widths
        )
        self.heads = nn.ModuleList(nn.Linear(each[-1], 1) for each in widths)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.to(memory_format=layout)  # type: ignore[call-overload]

    def forward(self, shown: list[tuple[int, Tensor, Scenes, float]]) -> Tensor:
        """(entries, B): for each (sensor, fields, their scenes, label), the squared error."""
        losses = []
        for t, x, scenes, label in shown:
            known = scenes.known
            for layer in self.layers[t]:
                x = F.leaky_relu(convolve(layer, x, scenes.wraps), 0.2)
                known = known[:, *[slice(None, None, 2)] * len(scenes.wraps)]
            losses.append(average((self.heads[t](x).float() - label) ** 2, known))
        return torch.stack(losses)


# Batches and the loss


class Batch(NamedTuple):
    x: list[Tensor]  # for each sensor (B, *grid, bands), normalized, NaN where missing
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: list[tuple[bool, ...]]


def noise_seed(cfg: Settings, stream: int, index: int) -> int:
    return int(np.random.default_rng([cfg.seed, stream, index]).integers(2**63))


def white_noise(seed: int, channels: int, cells: Sequence[Array]) -> Tensor:
    """(*sides, channels), standard normal: a hash (SplitMix64) of the cell, so that tiles agree."""
    z = np.array([seed], np.uint64)
    for along in (*cells, np.arange(channels)):
        z = z[..., None] + along.astype(np.uint64) * 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return torch.special.ndtri(torch.from_numpy((z[0] >> 41).astype(np.float32) + 0.5) / 2**23)


def to_scenes(x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Scenes:
    known = ~x.isnan().any(-1, keepdim=True)
    return Scenes(x.where(known, 0), known.float(), noise, wraps)


def fit_normalization(
    cfg: Settings, bands: Bands, fields: dict[str, Fields]
) -> dict[str, Normalization]:
    """Each band gets one mean and deviation, pooled over the sensors that have it."""
    norms = {name: survey(cfg, bands, name, each) for name, each in fields.items()}
    for band in dict.fromkeys(itertools.chain(*bands.values())):
        places = [(norms[name], own.index(band)) for name, own in bands.items() if band in own]
        means, stds = np.array([(n.mean.flat[at], n.std.flat[at]) for n, at in places]).T
        for norm, at in places:
            norm.mean[at], norm.std[at] = means.mean(), np.sqrt(np.mean(stds**2) + means.var())
    return norms


def survey(cfg: Settings, bands: Bands, name: str, fields: Fields) -> Normalization:
    """A sensor's own statistics. A list of transforms has the bands in order of first mention."""
    order = list(dict.fromkeys(itertools.chain(*bands.values())))
    transform, epsilon = (
        common.one_each(getattr(cfg, key), len(order), key, f"one for each of {order}")
        for key in ("transform", "log_epsilon")
    )
    own = [order.index(band) for band in bands[name]]
    transform, epsilon = (tuple(each[at] for at in own) for each in (transform, epsilon))
    return Normalization.fit(fields, transform, epsilon)


class Examples:
    """The training or validation set: normalized scenes of each sensor, in no relation."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        self.cfg, self.fields, self.norms = cfg, fields, norms
        self.order = functools.lru_cache(maxsize=2 * len(fields))(self._order)

    def __len__(self) -> int:
        return max(map(len, self.fields.values()))

    def _order(self, name: str, epoch: int) -> Array:
        rng = np.random.default_rng([self.cfg.seed, ORDER, list(self.fields).index(name), epoch])
        return rng.permutation(len(self.fields[name]))

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and covariance of a sensor's bands, over the whole cells of many samples."""
        fields, total = self.fields[name], np.zeros(())
        for row in np.linspace(0, len(fields) - 1, min(len(fields), 512), dtype=int):
            for slab in fields.slabs():
                x = self.norms[name].encode(fields.read(row, slab)).reshape(fields.channels, -1)
                x = np.vstack([np.ones(x.shape[1]), x])[:, ~np.isnan(x).any(0)]
                total = total + x @ x.T
        require(total[0, 0], f"{fields.name} has no cell with all its bands; drop the patchy one")
        mean, products = torch.from_numpy(total[1:] / total[0, 0]).split([1, fields.channels], 1)
        return mean[:, 0], products - mean * mean.T

    def wraps(self, name: str) -> tuple[bool, ...]:
        """A crop of a periodic axis is not periodic."""
        axes = zip(self.fields[name].grid, self.cfg.wraps, strict=True)
        return tuple(wrap and side <= (self.cfg.crop or side) for side, wrap in axes)

    def read(self, name: str, index: int, rng: np.random.Generator, augment: bool) -> Array:
        """(*grid, bands), under a random crop and symmetry."""
        cfg, fields = self.cfg, self.fields[name]
        sizes = [min(side, cfg.crop or side) for side in fields.grid]
        cells, axes = [], np.arange(cfg.ndim)
        for side, size, wrap in zip(fields.grid, sizes, cfg.wraps, strict=True):
            corner = rng.integers(side if wrap and (augment or size < side) else side - size + 1)
            along = (corner + np.arange(size)) % side
            cells.append(along[::-1] if augment and rng.random() < 0.5 else along)
        if augment:
            kinds = list(zip(sizes, self.wraps(name), cfg.wraps, strict=True))
            for kind in sorted(set(kinds)):
                alike = [axis for axis in range(cfg.ndim) if kinds[axis] == kind]
                axes[alike] = rng.permutation(alike)
        x = self.norms[name].encode(fields.read(index % len(fields), cells))
        # In validation, a sensor with fewer samples has run out: none may count twice.
        return x.transpose(*axes + 1, 0) * (1 if index < len(fields) else np.nan)

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        cfg, examples, seeds = self.cfg, [], []
        for position in positions:
            stream = [VALID, position] if step is None else [TRAIN, step, position]
            rng, scenes = np.random.default_rng([cfg.seed, *stream]), []
            for name, fields in self.fields.items():
                epoch, place = divmod((step or 0) * cfg.batch_size + position, len(fields))
                index = position if step is None else self.order(name, epoch)[place]
                scenes.append(self.read(name, index, rng, cfg.augment and step is not None))
            examples.append(scenes)
            seeds.append(int(rng.integers(2**63)))
        arrays = (np.array(each, order="C") for each in zip(*examples, strict=True))
        x = [t.pin_memory() if pin else t for t in map(torch.from_numpy, arrays)]
        return Batch(x, seeds, [self.wraps(name) for name in self.fields])


class Players(NamedTuple):
    """The networks, and the ways to call them: in training, through DDP."""

    model: Translator
    generate: Callable[..., Any]
    critic: Discriminators
    judge: Callable[..., Tensor]


def translation_losses(
    cfg: Settings, players: Players, batch: Batch, device: torch.device
) -> dict[str, Tensor]:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    `loss` is the generator's weighted sum. Its step does not change what the discriminators have
    to learn from these translations, so one backward pass serves both steps.
    """
    model, generate, critic, judge = players
    streams, seen = [torch.Generator(device).manual_seed(seed) for seed in batch.seeds], []
    for x, wraps in zip(batch.x, batch.wraps, strict=True):
        shape = (*x.shape[1:-1], cfg.latent)
        noise = torch.stack([torch.randn(shape, generator=g, device=device) for g in streams])
        seen.append(to_scenes(x.to(device, non_blocking=True), noise, wraps))
    terms, fakes = generate(seen)

    pairs = itertools.permutations(range(len(seen)), 2)
    forged = [(t, fake, seen[s]) for (s, t), fake in zip(pairs, fakes, strict=True)]
    fixed = {name: weight.detach() for name, weight in critic.named_parameters()}
    fooled = torch.func.functional_call(critic, fixed, ([(*each, 1) for each in forged],))
    terms["adv"] = fooled.mean(0)
    real = [(t, model.whiteners[t](each.x) * each.known, each, 1) for t, each in enumerate(seen)]
    judged = judge(real + [(t, fake.detach(), scenes, 0) for t, fake, scenes in forged])
    loss = sum(getattr(cfg, f"{name}_weight") * term for name, term in terms.items())
    terms["adv_generator"] = terms.pop("adv")
    return {
        "loss": loss,
        **{name: term.detach() for name, term in terms.items()},
        "adv_real": judged[: len(real)].mean(0),
        "adv_fake": judged[len(real) :].mean(0),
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


def open_sensors(cfg: Settings, sensors: dict[str, Sensor], key: str) -> dict[str, Fields]:
    fields = {}
    for name, sensor in sensors.items():
        require(getattr(sensor, key), f"sensor '{name}' has no {key}; give it for all or for none")
        count, title = len(sensor.bands), f"{key} of {name}"
        fields[name] = Fields(title, getattr(sensor, key), cfg.ndim, count, "its bands name")
    return fields


def load_data(cfg: Settings, saved: dict[str, Any]) -> tuple[Bands, Examples, Examples | None]:
    """Open, check and describe the data. A resumed run keeps its normalization."""
    sensors, bands = read_sensors(cfg)
    train = open_sensors(cfg, sensors, "train_data")
    validated = any(sensor.valid_data for sensor in sensors.values())
    valid = open_sensors(cfg, sensors, "valid_data") if validated else {}

    if saved:
        before = {key: saved["config"][key] for key in MODEL_KEYS} | saved["shapes"]
        now = {key: getattr(cfg, key) for key in MODEL_KEYS} | shapes(train)
        before["bands"], now["bands"] = list(saved["bands"].items()), list(bands.items())
        for key in before | now:
            changed = f"{key} is {now.get(key)}, but was {before.get(key)} in {cfg.run_dir}"
            require(now.get(key) == before.get(key), f"{changed}; restore it or use a new run_dir")
        fitted = saved["normalization"]
        norms = {name: Normalization.from_state_dict(state) for name, state in fitted.items()}
    else:
        norms = fit_normalization(cfg, bands, train)
    for name, fields in train.items():
        norms[name].report(fields)
        empty = np.flatnonzero(norms[name].missing == 1).tolist()
        require(not empty, f"{fields.name}: channels {empty} are all NaN; leave them out")
    for name, fields in valid.items():
        survey(cfg, bands, name, fields).report(fields)
    return bands, Examples(cfg, train, norms), Examples(cfg, valid, norms) if valid else None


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


def schedule(cfg: Settings, step: int) -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the cuts."""
    cuts = cfg.decay_factor ** (step // cfg.decay_every)
    decay = cuts if cfg.schedule == "step" else 1 - step / cfg.steps
    return min(1, (step + 1) / (cfg.warmup + 1)) * decay


@torch.no_grad()
def validate(cfg: Settings, job: Job, model: Translator, examples: Examples) -> float:
    """The error on hidden bands, and on shared ones in normalized units, at the latent's mean."""
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    counts = [len(fields) for fields in examples.fields.values()]
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        batch = examples.batch(None, piece)
        for s, t in itertools.permutations(range(len(counts)), 2):
            x = batch.x[t].to(job.device)
            scenes = to_scenes(x, x.new_zeros(()), batch.wraps[t])
            with job.autocast():
                found = model.translate(s, t, model.skips[t][s](scenes.x), scenes)
            skip = model.skips[s][t]
            errors = (found - scenes.x).abs() / skip.scale.where(skip.shared == 0, 1)
            total += average(errors, scenes.known).sum() / counts[t]
    dist.all_reduce(total)
    return total.item() / math.perm(len(counts), 2)


@dataclasses.dataclass
class Progress:
    """The loop's own state, saved so that a resumed run logs what an unbroken one does."""

    step: int = 0
    best: float = math.inf  # the lowest valid_loss
    bad_steps: int = 0  # skipped in a row
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # since the last line


def train(cfg: Settings, job: Job) -> None:
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    few = f"batch_size={cfg.batch_size} leaves some of the {job.ranks} ranks idle"
    require(cfg.batch_size >= job.ranks, f"{few}; raise it or launch fewer")
    latest = Path(cfg.run_dir, "checkpoint.pt")
    saved = common.load_checkpoint(latest, SCRIPT) if latest.exists() else {}
    bands, examples, held_out = load_data(cfg, saved)
    progress = Progress(**{key: saved[key] for key in vars(Progress()) if saved})
    if progress.step >= cfg.steps:
        say(f"{cfg.run_dir} is finished, at step {progress.step}; raise steps to train on")
        return

    torch.manual_seed(cfg.seed)
    model, critic = Translator(cfg, bands), Discriminators(cfg, bands)
    if not saved:
        model.fit_skips(examples)
    networks = [model.to(job.device), critic.to(job.device)]
    ddps = [DistributedDataParallel(each, gradient_as_bucket_view=True) for each in networks]
    if job.device.type == "cpu" and job.ranks > 2:
        for ddp in ddps:
            ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward, judge = (torch.compile(ddp) if compiled else ddp for ddp in ddps)
    players = Players(model, forward, critic, judge)
    peaks = {model: cfg.lr, critic: cfg.adv_lr or cfg.lr}
    groups = [{"params": each.parameters(), "peak": peak} for each, peak in peaks.items()]
    optimizer = torch.optim.AdamW(
        groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    names = [name for name, _ in model.named_parameters()]
    if saved:
        model.load_state_dict(saved["model"])
        critic.load_state_dict(saved["discriminator"])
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
                "bands": bands,
                "shapes": shapes(examples.fields),
                "normalization": {role: n.state_dict() for role, n in examples.norms.items()},
                "model": model.state_dict(),
                "discriminator": critic.state_dict(),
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
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(cfg, progress.step)
        loss = torch.zeros((), device=job.device)
        for batch in batches:
            sharing = batch is batches[-1] and job.ranks > 1
            with contextlib.ExitStack() as accumulating:
                for ddp in () if sharing else ddps:
                    accumulating.enter_context(ddp.no_sync())
                with job.autocast():
                    terms = translation_losses(cfg, players, batch, job.device)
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


# Prediction


def translate_tile(
    cfg: Settings,
    job: Job,
    model: Translator,
    pair: list[int],
    read: Callable[[list[Array]], Array],
    span: list[range],
    grid: tuple[int, ...],
    seed: int,
) -> Array:
    """(bands, *sides), normalized: the cells in `span`, as the whole scene would give them."""
    cells, wraps, inside = [], [], []
    for own, side, wrap in zip(span, grid, cfg.wraps, strict=True):
        low, high = own.start - model.halo, own.stop + model.halo
        wraps.append(wrap and len(own) == side)
        if wraps[-1] or not wrap:
            low, high = max(low, 0), min(high, side)
        cells.append(np.arange(low, high) % side)
        inside.append(slice(own.start - low, own.stop - low))
    x = torch.from_numpy(read(cells)).movedim(0, -1)[None].to(job.device)
    noise = white_noise(seed, cfg.latent, cells) if cfg.members else torch.zeros(())
    scenes = to_scenes(x.contiguous(), noise.to(job.device), tuple(wraps))
    with job.autocast():
        y = model.translate(pair[0], pair[1], scenes.x, scenes)
    require(y.isfinite().all(), "the output is not finite; try precision=fp32")
    return y.where(scenes.known > 0, math.nan)[0][tuple(inside)].movedim(-1, 0).cpu().numpy()


def predict(cfg: Settings, job: Job) -> None:
    path = Path(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"))
    saved = common.load_checkpoint(path, SCRIPT)
    cfg = dataclasses.replace(cfg, **{key: saved["config"][key] for key in MODEL_KEYS})
    norms = {role: Normalization.from_state_dict(n) for role, n in saved["normalization"].items()}
    bands, source, target = saved["bands"], str(cfg.source), str(cfg.target)
    model = Translator(cfg, bands).to(job.device).requires_grad_(False)
    model.load_state_dict(saved["ema"])
    for key, name in {"source": source, "target": target}.items():
        require(name in bands, f"{key} is {name}; set it to one of the sensors {list(bands)}")
    if not set(bands[source]) & set(bands[target]):
        say(f"{source} and {target} share no band: going through a third sensor is more accurate")

    require(cfg.input, "input is not set; give input=FILE")
    fields = Fields("input", cfg.input or "", cfg.ndim, len(bands[source]), f"{source} has")
    survey(cfg, bands, source, fields).report(fields)
    say(f"writing the bands {', '.join(bands[target])}")

    members, count, grid = cfg.members or 1, len(fields), fields.grid
    shape = (*([members] if cfg.members else []), count, len(bands[target]), *grid)
    output = common.Output(Path(cfg.output or Path(cfg.run_dir, "prediction.npy")), shape, fields)
    if job.rank == 0:
        output.create()
    dist.barrier()

    def read(row: int, cells: list[Array]) -> Array:
        return norms[source].encode(fields.read(row, cells))

    tile, pair = cfg.tile or max(grid), [list(bands).index(name) for name in (source, target)]
    *across, along = [[range(side)[at : at + tile] for at in range(0, side, tile)] for side in grid]
    strips = list(itertools.product(range(members * count), *across))[job.rank :: job.ranks]
    for index, *span in common.progress_bar("predicting", strips):
        seed, scene = noise_seed(cfg, PREDICT, index), functools.partial(read, index % count)
        tiles = [
            translate_tile(cfg, job, model, pair, scene, [*span, last], grid, seed)
            for last in along
        ]
        y = norms[target].decode(np.concatenate(tiles, axis=-1))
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
