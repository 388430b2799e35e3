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
from torch_ema import ExponentialMovingAverage

import common
from common import Array, Count, Decay, Few, Fields, Job, Loader, Many, Natural, NonNegative
from common import Normalization, Positive, Source, Transform, WrapAround
from common import Bands, average_in_rank_order, band_vectors, normal_noise, require, say

# Names that programs import from here.
from common import MAX_BAD_STEPS, ORDER, PREDICT, TRAIN, VALID, Progress, noise_seed  # noqa: F401
from common import all_bands, prefetch, shapes, survey_sensor as survey  # noqa: F401
from common import band_vectors as vectors_of, pool_bands as fit_normalization  # noqa: F401
from common import normal_noise as white_noise  # noqa: F401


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
    augment: bool = False  # flip, swap like axes and shift periodic ones; declare vectors first
    vectors: tuple[tuple[str | Natural, ...], ...] = ()  # bands in the axes' order: [["v","u"]]
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one for each band
    log_epsilon: NonNegative | tuple[NonNegative, ...] = 1e-4  # log means log(x + log_epsilon)

    # Model
    widths: tuple[Many, ...] = (32,)  # channels of each block of an encoder, and of a decoder
    latent: Many = 8  # channels of the shared latent space
    adv_widths: tuple[Many, ...] = (32, 64)  # a discriminator's layers, which each halve the grid
    disagreement: NonNegative = 0.0  # fit each sensor's response; likely offsets, normalized
    jitter: NonNegative = 0.0  # random offsets of each training scene's bands, in normalized units
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run

    # Losses
    criterion: Literal["CRPS", "SmoothL1Loss"] = "CRPS"  # of the hidden bands; CRPS earns a spread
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
    optimizer: Literal["Muon", "AdamW"] = "Muon"  # or AdamW, which Muon keeps for the outer layers
    lr: Positive = 2e-3  # peak learning rate
    adv_lr: Positive | None = None  # the discriminators'; null is lr
    schedule: Literal["linear", "step"] = "linear"  # a linear fall to 0, or cuts at fixed steps
    decay_every: Count = 100000  # steps between the cuts
    decay_factor: Decay = 0.5  # each cut multiplies the learning rate by this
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
    source: str | int | None = None  # the sensor that saw the input
    target: str | int | None = None  # the sensor whose bands to write
    input: Source | None = None  # scenes of any size, with the source's bands
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # draws of the latent; null takes its mean, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = 256  # side of the tiles; null is whole scenes
    script: str = "train_gan.py"  # the original, whose experiments and runs a copy opens

    def __post_init__(self) -> None:
        self.periodic = common.one_each(self.periodic, self.ndim, "periodic", "one for each axis")
        if self.samples:
            self.steps = math.ceil(self.samples / self.batch_size)
        require(self.widths, "widths is empty; give the channels of each block, as in [32,32]")

    @property
    def wraps(self) -> tuple[bool, ...]:
        assert isinstance(self.periodic, tuple)
        return self.periodic


SCRIPT = Settings.script
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS: tuple[str, ...] = ("ndim", "periodic", "transform", "log_epsilon", "vectors")
MODEL_KEYS += ("widths", "latent", "adv_widths", "disagreement", "criterion")
FLOOR = 0.01  # the least deviation that is scaled up to 1, in units of a band's own
SCENE_WEIGHT = 0.3  # of the CRPS of a scene's mean, beside that of its cells


# The networks. Each cell is normalized by itself, so it depends only on its neighbourhood: a model
# runs on scenes of any size, tile by tile. Tensors are (B, *grid, C), with the channels last.


def convolve(layer: Any, x: Tensor, wraps: tuple[bool, ...]) -> Tensor:
    """A convolution that wraps around the periodic axes and sees 0 beyond the others."""
    # On CPUs, torch 2.13 has given non-finite bf16 weight gradients on a grid of side 2.
    unsafe = x.is_cpu and min(x.shape[1:-1]) <= 2
    x = x.movedim(-1, 1)
    x = WrapAround.apply(x, wraps, 1) if any(wraps) else x
    conv = F.conv2d if len(wraps) == 2 else F.conv3d
    padding = [int(not wrap) for wrap in wraps]
    with torch.autocast("cpu", enabled=False) if unsafe else contextlib.nullcontext():
        x = conv(x.float() if unsafe else x, layer.weight, layer.bias, layer.stride, padding)
    return x.movedim(1, -1)


class Block(nn.Module):
    """A gated residual block, which sees one cell further."""

    def __init__(self, cfg: Settings, stream: int, width: int) -> None:
        super().__init__()
        self.gather = (nn.Conv2d if cfg.ndim == 2 else nn.Conv3d)(stream, width, 3)
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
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
        self.stem = nn.Linear(inputs, stream)
        self.head = nn.Linear(stream, outputs)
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
        self.matrix = frozen(torch.zeros(inputs, outputs))
        self.shift = frozen(torch.zeros(outputs))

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

    def fit(self, mean: Tensor, covariance: Tensor, jitter: float = 0.0) -> None:
        """From the moments of the target's own scenes."""
        known = self.places
        identity = torch.eye(len(mean), dtype=mean.dtype)
        ridged = covariance + (1e-6 + jitter**2) * identity
        slopes = torch.linalg.solve(ridged[known][:, known], covariance[known])
        slopes[:, known] = identity[known][:, known]
        self.matrix[self.given] = slopes.float()
        self.shift.copy_(mean - mean[known] @ slopes)
        left = covariance.diagonal() - (covariance[known] * slopes).sum(0)
        self.scale.copy_(left.clamp(min=FLOOR**2).sqrt())

    def refit(self, seen: Tensor, x: Tensor, places: list[int], jitter: float) -> None:
        """From the target's cells `x`, and the source's bands at `places` as it would see them."""
        design = F.pad(seen + jitter * torch.randn_like(seen), (0, 1), value=1).double()
        normal = design.T @ design + 1e-6 * len(x) * torch.eye(design.shape[1])
        slopes = torch.linalg.solve(normal, design.T @ x.double())
        self.matrix[places] = slopes[:-1].float()
        self.shift.copy_(slopes[-1])
        self.scale.copy_((design @ slopes - x).std(0).clamp(min=FLOOR))


class Scenes(NamedTuple):
    """One sensor's part of a batch."""

    x: Tensor  # (B, *grid, bands), normalized, 0 where missing
    known: Tensor  # (B, *grid, 1): 0 where any band is missing, else 1
    noise: Tensor  # (B, *grid, latent), standard normal
    wraps: tuple[bool, ...]
    spare: Any = None  # (B, *grid, latent + bands): noise for a second member, and for each band


def average(errors: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean within each sample."""
    weights = weights.expand_as(errors).flatten(1)
    return (errors.flatten(1) * weights).sum(1) / weights.sum(1).clamp(min=1e-6)


def distance(a: Tensor, b: Tensor, unit: Tensor | float) -> Tensor:
    """Smooth L1. Under plain L1, a band that is already right still sends full-sized gradients."""
    return F.smooth_l1_loss(a / unit, b / unit, reduction="none")


def crps(errors: Tensor, known: Tensor) -> Tensor:
    """From the errors of two members and of the latent's mean, (3, B, *grid, bands).

    It is the members' fair CRPS, for each cell and for the scene's mean, and the third's own error.
    """
    a, b, central = errors * known
    gaps = torch.stack([a, b, a - b])
    means = gaps.mean(tuple(range(2, a.ndim)), keepdim=True)
    first, second, apart = gaps.abs() + SCENE_WEIGHT * means.abs()
    return (first + second - apart + central.abs()) / 2


def first_cell(x: Tensor) -> Tensor:
    """Of white noise, one draw for each whole scene."""
    return x[:, *[slice(1)] * (x.ndim - 2)]


def scene_wide(cfg: Settings) -> int:
    """Errors of calibration or of the air are alike all over a scene, as are these many latents."""
    return cfg.latent // 2 if cfg.criterion == "CRPS" else 0


def latent_noise(cfg: Settings, white: Tensor, whole: Tensor) -> Tensor:
    wide = scene_wide(cfg)
    return torch.cat([whole.expand_as(white)[..., :wide], white[..., wide:]], dim=-1)


class Translator(nn.Module):
    """The generator: all the encoders and decoders. Sensors go by their place in `bands`."""

    def __init__(self, cfg: Settings, bands: Bands, norms: dict[str, Normalization] | None = None):
        super().__init__()
        self.cfg = cfg
        self.bands = bands
        self.norms = norms or {}  # of each sensor, for `generate`
        counts = [len(each) for each in bands.values()]
        self.encoders = nn.ModuleList(Coder(cfg, n, 2 * cfg.latent) for n in counts)
        self.decoders = nn.ModuleList(Coder(cfg, cfg.latent + 2 * n, n) for n in counts)
        self.whiteners: Any = nn.ModuleList(Affine(count, count) for count in counts)
        # Nothing skips from a sensor to itself, so the latent has to hold the whole scene.
        self.skips: Any = nn.ModuleList(
            nn.ModuleList(
                Skip(bands[s] if s != t else [""] * len(bands[s]), bands[t]) for t in bands
            )
            for s in bands
        )
        for skip in itertools.chain(*self.skips):
            if cfg.disagreement and skip.places:
                skip.response = frozen(torch.zeros(4, len(skip.places)))  # of the target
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
            matrix = components * (variances + FLOOR**2 + self.cfg.jitter**2).rsqrt() @ components.T
            whitener.matrix.copy_(matrix)
            whitener.shift.copy_(-mean @ matrix)
            for skips in self.skips:
                skips[t].fit(mean, covariance, self.cfg.jitter)

    def fit_responses(self, examples: "Examples") -> None:
        """Find how each sensor sees another's shared bands, and regress on what it sees."""
        scenes = [examples.patches(name) for name in self.bands]
        for s, t in itertools.permutations(range(len(scenes)), 2):
            there = self.skips[s][t]
            if there.given:
                shared = scenes[s][..., there.given], scenes[t][..., there.places]
                response, seen = common.fit_response(*shared, self.cfg.disagreement)
                there.response.copy_(response)
                known = ~scenes[s].isnan().any(-1)
                self.skips[t][s].refit(seen[known], scenes[s][known], there.places, self.cfg.jitter)

    def view(self, s: int, t: int, scenes: Scenes, jitter: float = 0.0) -> Tensor:
        """Sensor s's scenes as t would see them. Of t's own bands, only the guess is known."""
        there = self.skips[s][t]
        noise = scenes.x * 0 if scenes.spare is None else scenes.spare[..., self.cfg.latent :]
        x = scenes.x + jitter * first_cell(noise)
        seen = there(x)
        if self.cfg.disagreement and there.places:
            shared = x[..., there.given], scenes.known, noise[..., there.given]
            seen[..., there.places] = common.respond(there.response, *shared)
        return seen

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
        fade = 1 + (oddness / 3) ** 2
        change = change / fade
        if self.cfg.criterion == "CRPS" and scenes.noise.ndim:  # and to the line's own uncertainty
            change = change + (1 - 1 / fade) ** 2 * scenes.noise[..., :1]
        return torch.addcmul(guess, skip.scale, change)

    def translate(self, s: int, t: int, x: Tensor, scenes: Scenes) -> Tensor:
        return self.decode(s, t, x, self.encode(s, x, scenes)[0], scenes)

    def forward(self, batch: list[Scenes]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The VAE's terms for each sample, and each ordered pair's translation, whitened.

        Each term is a mean over the sensors or the pairs. Errors are in units of the regression's,
        so that a band that it nearly gets counts as much as any other. Terms of weight 0 are not
        computed, where that saves a pass.
        """
        cycles = self.cfg.cycle_weight or self.cfg.latent_cycle_weight
        terms: dict[str, list[Tensor]] = collections.defaultdict(list)
        fakes = []
        for s, scenes in enumerate(batch):
            x = scenes.x
            known = scenes.known
            z, mean, log_std = self.encode(s, x, scenes)
            divergence = (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std
            terms["kl"].append(average(divergence, known))
            if self.cfg.reconstruction_weight:
                rebuilt = self.decode(s, s, x, z, scenes)
                terms["reconstruction"].append(average(distance(rebuilt, x, 1), known))
            for t in (other for other in range(len(batch)) if other != s):
                there = self.skips[s][t]
                back = self.skips[t][s]
                fake = self.decode(s, t, x, z, scenes)
                guess = there(x)
                fakes.append(self.whiteners[t](fake) * known)
                terms["shared"].append(average(distance(fake, guess, FLOOR), known * there.shared))

                # Detached, or the translation would learn to smuggle the source's bands through.
                views = [fake.detach()] if cycles else []
                asked = torch.ones_like(back.shared) if self.cfg.disagreement else 1 - back.shared
                hides = len(back.places) < x.shape[-1] or self.cfg.disagreement
                if hides:
                    white = scenes.noise.flip(1)[..., scene_wide(self.cfg), None]
                    unknown = white * there.scale * (1 - there.shared)
                    views.append(self.view(s, t, scenes, self.cfg.jitter) + unknown)
                if not views:
                    continue
                seen = torch.stack(views)  # all go back in one pass
                _, again, log_std = self.encode(t, seen, scenes)
                noises = [scenes.noise] * len(views)
                if scored := hides and self.cfg.criterion == "CRPS":  # another member, and the mean
                    noises += [scenes.spare[..., : self.cfg.latent], 0 * scenes.noise]
                    thrice = (torch.cat([h, h[-1:], h[-1:]]) for h in (seen, again, log_std))
                    seen, again, log_std = thrice
                drawn = scenes._replace(noise=torch.stack(noises))
                found = self.decode(t, s, seen, again + log_std.exp() * drawn.noise, drawn)
                errors = distance(found, x.expand_as(found), back.scale)
                if cycles:
                    terms["cycle"].append(average(errors[0], known))
                    terms["latent_cycle"].append(average((again[0] - mean).abs(), known))
                if hides:
                    error = crps(found[-3:] - x, known) / back.scale if scored else errors[-1]
                    terms["hidden"].append(average(error, known * asked))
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


# The loss


class Batch(NamedTuple):
    x: list[Tensor]  # for each sensor (B, *grid, bands), normalized, NaN where missing
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: list[tuple[bool, ...]]


def to_scenes(x: Tensor, noise: Tensor, wraps: tuple[bool, ...]) -> Scenes:
    known = ~x.isnan().any(-1, keepdim=True)
    return Scenes(x.where(known, 0), known.float(), noise, wraps)


# The model and the way to call it (in training, through DDP); and the same for the discriminators.
Networks = tuple[Translator, Callable[..., Any], Discriminators, Callable[..., Tensor]]
Players = collections.namedtuple("Players", "model generate critic judge")  # released


def translation_losses(
    cfg: Settings, players: Networks, batch: Batch, device: torch.device
) -> dict[str, Tensor]:
    """Each term for each sample. The gradient of their sum trains each network on its own terms.

    `loss` is the generator's weighted sum. Its step does not change what the discriminators have
    to learn from these translations, so one backward pass serves both steps.
    """
    model, forward, discriminator, discriminate = players
    streams = common.generators(batch.seeds, device)
    seen = []
    for x, wraps in zip(batch.x, batch.wraps, strict=True):
        x = x.to(device, non_blocking=True)
        white = common.noise_like(x.new_empty(*x.shape[:-1], cfg.latent), streams)
        scenes = to_scenes(x, latent_noise(cfg, white, first_cell(white)), wraps)
        if cfg.criterion == "CRPS" or cfg.disagreement or cfg.jitter:
            white = common.noise_like(torch.cat([white, x], dim=-1), streams)
            scenes = scenes._replace(spare=latent_noise(cfg, white, first_cell(white)))
        seen.append(scenes)
    terms, translations = forward(seen)
    loss: Any = sum(getattr(cfg, f"{name}_weight") * term for name, term in terms.items())
    logged = {name: term.detach() for name, term in terms.items()}
    if not cfg.adv_weight:
        return {"loss": loss, **logged}

    pairs = itertools.permutations(range(len(seen)), 2)
    fakes = [(t, fake, seen[s]) for (s, t), fake in zip(pairs, translations, strict=True)]
    fixed = {name: weight.detach() for name, weight in discriminator.named_parameters()}
    as_real = [(t, fake, scenes, 1) for t, fake, scenes in fakes]
    fooling = torch.func.functional_call(discriminator, fixed, (as_real,)).mean(0)
    real = [(t, model.whiteners[t](each.x) * each.known, each, 1) for t, each in enumerate(seen)]
    errors = discriminate(real + [(t, fake.detach(), scenes, 0) for t, fake, scenes in fakes])
    return {
        "loss": loss + cfg.adv_weight * fooling,
        **logged,
        "adv_generator": fooling.detach(),
        "adv_real": errors[: len(real)].mean(0),
        "adv_fake": errors[len(real) :].mean(0),
    }


# Training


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


def open_sensors(cfg: Settings, sensors: dict[str, Sensor], key: str) -> dict[str, Fields]:
    fields = {}
    for name, sensor in sensors.items():
        source = getattr(sensor, key)
        require(source, f"sensor '{name}' has no {key}; give it for all or for none")
        title = f"{key} of {name}"
        fields[name] = Fields(title, source, cfg.ndim, len(sensor.bands), "its bands name")
        fields[name].whole_cells = fields[name].shared = True
    return fields


class Examples:
    """The training or validation set. Scenes are in no relation, so each sensor has a loader."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.loaders = {}
        for place, (name, own) in enumerate(fields.items()):
            vectors = {name: band_vectors(cfg, read_sensors(cfg)[1], name) if cfg.vectors else ()}
            self.loaders[name] = Loader(cfg, {name: own}, norms, stream=[place], vectors=vectors)

    def __len__(self) -> int:
        return max(map(len, self.loaders.values()))

    def order(self, name: str, epoch: int) -> Array:
        return self.loaders[name].order(epoch)

    def wraps(self, name: str) -> tuple[bool, ...]:
        return self.loaders[name].wraps

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        return self.norms[name].moments(self.fields[name])

    def patches(self, name: str) -> Tensor:
        """(N, *sides, bands): small parts of many scenes."""
        picks = common.spread_out(len(self.loaders[name]), 512)
        scenes = (self.read(name, at, common.sample_rng(self.cfg, None, at), False) for at in picks)
        return torch.tensor(np.stack([x[*[slice(16)] * self.cfg.ndim] for x in scenes])).float()

    def read(self, name: str, index: int, rng: np.random.Generator, augment: bool) -> Array:
        """(*grid, bands). In validation a sensor with fewer samples runs out, and gives NaN."""
        loader = self.loaders[name]
        (x,) = loader.sample_with_data(index % len(loader), rng, augment)
        return np.moveaxis(x, 0, -1) * (1 if index < len(loader) else np.nan)

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        augment = self.cfg.augment and step is not None
        scenes: dict[str, list[Array]] = {name: [] for name in self.loaders}
        seeds = []
        for position in positions:
            rng = common.sample_rng(self.cfg, step, position)
            for name, loader in self.loaders.items():
                scenes[name].append(self.read(name, loader.pick(step, position), rng, augment))
            seeds.append(int(rng.integers(2**63)))
        x = common.to_tensors(list(scenes.values()), pin)
        return Batch(x, seeds, [self.wraps(name) for name in scenes])


def load_data(
    cfg: Settings, saved: dict[str, Any], parent: Any = None
) -> tuple[Bands, Examples, Examples | None]:
    sensors, bands = read_sensors(cfg)
    train = open_sensors(cfg, sensors, "train_data")
    validated = any(sensor.valid_data for sensor in sensors.values())
    valid = open_sensors(cfg, sensors, "valid_data") if validated else {}
    if saved:
        common.require_same(saved, {"bands": bands}, cfg.run_dir, "restore it or use a new run_dir")
    fitted = None if saved else common.pool_bands(cfg, bands, train)
    if parent and fitted:
        common.require_like_parent(cfg, MODEL_KEYS, parent)
        common.inherit_band_scales(cfg, bands, fitted, parent)
    vectors = {name: band_vectors(cfg, bands, name) for name in bands}
    norms = common.normalize(cfg, (*MODEL_KEYS, "optimizer"), train, valid, saved, fitted, vectors)
    return bands, Examples(cfg, train, norms), Examples(cfg, valid, norms) if valid else None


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
            outer = weight.ndim < 2 or re.search("stem|head", name)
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


def schedule(cfg: Settings, step: int) -> float:
    """The learning rate over its peak: linear warm-up, times linear decay or the cuts."""
    cuts = cfg.decay_factor ** (step // cfg.decay_every)
    decay = cuts if cfg.schedule == "step" else 1 - step / cfg.steps
    return min(1, (step + 1) / (cfg.warmup + 1)) * decay


@torch.no_grad()
def validate(cfg: Settings, job: Job, model: Translator, examples: Examples) -> float:
    """The error on hidden bands, and on shared ones in normalized units, at the latent's mean."""
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    counts = [len(loader) for loader in examples.loaders.values()]
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        batch = examples.batch(None, piece)
        for s, t in itertools.permutations(range(len(counts)), 2):
            x = batch.x[t].to(job.device)
            scenes = to_scenes(x, x.new_zeros(()), batch.wraps[t])
            streams = common.generators(batch.seeds, job.device)
            spare = common.noise_like(F.pad(x, (cfg.latent, 0)), streams)
            seen = model.view(t, s, scenes._replace(spare=spare))
            with job.autocast():
                found = model.translate(s, t, seen, scenes)
            skip = model.skips[s][t]
            errors = (found - scenes.x).abs() / skip.scale.where(skip.shared == 0, 1)
            total += average(errors, scenes.known).sum() / counts[t]
    dist.all_reduce(total)
    return total.item() / math.perm(len(counts), 2)


def train(cfg: Settings, job: Job, given: Collection[str] | None = None) -> None:
    """Start the run, or resume it. The keys `given` hold even against an earlier release's run."""
    run = common.Run(cfg, job, given)
    cfg = run.cfg
    bands, examples, held_out = load_data(cfg, run.saved, run.parent)
    common.require_room_for(Translator, cfg, bands)
    common.require_room_for(Discriminators, cfg, bands)
    torch.manual_seed(cfg.seed)
    model = Translator(cfg, bands, examples.norms)
    discriminator = Discriminators(cfg, bands)
    check_tiles(model, cfg.tile)
    if not run.saved:
        model.fit_skips(examples)
    if parent := run.parent:
        common.inherit_weights(model, common.renumbered(parent["ema"], parent["bands"], bands))
        if parent["config"]["adv_widths"] == cfg.adv_widths:
            weights = common.renumbered(parent["discriminator"], parent["bands"], bands)
            common.inherit_weights(discriminator, weights)
    if cfg.disagreement and not run.saved:
        model.fit_responses(examples)
    modules = [model.to(job.device), discriminator.to(job.device)]
    ddps = [DistributedDataParallel(each, gradient_as_bucket_view=True) for each in modules]
    if job.device.type == "cpu" and job.ranks > 2:
        for ddp in ddps:
            ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward, discriminate = (common.compile_network(ddp) if compiled else ddp for ddp in ddps)
    networks = (model, forward, discriminator, discriminate)
    optimizer = (Muon if cfg.optimizer == "Muon" else torch.optim.AdamW)(
        model.named_parameters(), cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    optimizer.add_param_group({"params": discriminator.named_parameters()})
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    state |= {"discriminator": discriminator, "bands": bands}
    plain = (model, model, discriminator, discriminator)
    trial = functools.partial(translation_losses, cfg, plain, device=job.device)

    with run.training(examples, state, trial):  # resumes, locks the folder and catches signals
        for batches in run.batches():
            optimizer.param_groups[0]["lr"] = cfg.lr * schedule(cfg, run.place)
            optimizer.param_groups[1]["lr"] = (cfg.adv_lr or cfg.lr) * schedule(cfg, run.place)
            loss = torch.zeros((), device=job.device)
            for batch in batches:
                sharing = batch is batches[-1] and job.ranks > 1
                with contextlib.ExitStack() as accumulating:
                    for ddp in () if sharing else ddps:
                        accumulating.enter_context(ddp.no_sync())
                    with job.autocast():
                        terms = translation_losses(cfg, networks, batch, job.device)
                    part = torch.stack(list(terms.values())).sum(1) / cfg.batch_size
                    scaler.scale(part.sum() * job.ranks).backward()  # DDP divides by the ranks
                loss = loss + part.detach()
            scaler.unscale_(optimizer)
            limit = cfg.grad_clip or math.inf
            norms = {"grad_norm": nn.utils.clip_grad_norm_(model.parameters(), limit)}
            if cfg.adv_weight:
                norms["adv_grad_norm"] = nn.utils.clip_grad_norm_(discriminator.parameters(), limit)

            finite = run.agree(dict(zip(terms, loss, strict=True)), norms)  # the one wait in a step
            if finite:
                scaler.step(optimizer)
                ema.update()
            scaler.update()
            optimizer.zero_grad()

            scores = {}
            if held_out and run.due(cfg.valid_every):
                with ema.average_parameters():
                    scores["valid_loss"] = validate(cfg, job, model, held_out)
            run.finish_step(scores)  # logs and saves when due


# Sampling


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
    axes = list(zip(span, grid, cfg.wraps, strict=True))
    wraps = tuple(wrap and len(own) == side for own, side, wrap in axes)
    halos = [common.with_halo(own, n, wrap and len(own) < n, model.halo) for own, n, wrap in axes]
    cells, inside = map(list, zip(*halos, strict=True))
    x = torch.from_numpy(read(cells)).movedim(0, -1)[None].to(job.device)
    white = normal_noise(seed, cfg.latent, cells)
    whole = normal_noise(seed, cfg.latent, [np.zeros(1)] * cfg.ndim)
    noise = latent_noise(cfg, white, whole) if cfg.members else torch.zeros(())
    scenes = to_scenes(x.contiguous(), noise.to(job.device), wraps)
    with job.autocast():
        y = model.translate(pair[0], pair[1], scenes.x, scenes)
    require(y.isfinite().all(), "the output is not finite; try precision=fp32")
    return y.where(scenes.known > 0, math.nan)[0, *inside].movedim(-1, 0).numpy(force=True)


def check_tiles(model: Translator, needed: object) -> None:
    """Refuse a changed network that its tiles would not reproduce."""
    source, target, *_ = model.bands
    fix = "Pad through `convolve`, normalize each cell alone, and let `halo` cover the reach"
    translate = functools.partial(generate, source=source, target=target)
    common.check_tiles(translate, model, source, 2 * model.halo + 4, model.halo + 2, needed, fix)


def synthesize(model: Translator, call: common.Prediction) -> None:
    """The target's bands for each scene of the input, in strips of tiles."""
    cfg = call.cfg
    bands = model.bands
    source = str(cfg.source)
    target = str(cfg.target)
    for key, name in {"source": source, "target": target}.items():
        require(name in bands, f"{key} is {name}; set it to one of the sensors {list(bands)}")
    if not set(bands[source]) & set(bands[target]):
        say(f"{source} and {target} share no band: going through a third sensor is more accurate")
    fields = call.open_input(model.norms[source], f"{source} has")
    grid = fields.grid
    say(f"writing the bands {', '.join(bands[target])}")

    def read(row: int, cells: list[Array]) -> Array:
        return model.norms[source].encode(fields.read(row, cells))

    call.begin((len(fields), len(bands[target]), *grid))
    pair = [list(bands).index(name) for name in (source, target)]
    for index, across, spans in call.strips(len(fields), grid, cfg.tile or max(grid)):
        seed = call.seed(index)
        scene = functools.partial(read, index % len(fields))
        tiles = [translate_tile(cfg, call.job, model, pair, scene, s, grid, seed) for s in spans]
        call.write(index, model.norms[target].decode(np.concatenate(tiles, axis=-1)), across)


def load(path: str | Path, device: str | torch.device = "cpu") -> Translator:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    cfg, saved = common.open_checkpoint(path, Settings)
    with torch.random.fork_rng(devices=[]):
        model = Translator(cfg, saved["bands"], common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def generate(model: Translator, x: Any, **keys: Any) -> Any:
    """What `predict` writes for the scenes `x`, (N, C, *grid) in physical units, and these keys."""
    return common.generate(synthesize, model, MODEL_KEYS, x, keys)


def predict(cfg: Settings, job: Job) -> None:
    model = load(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"), job.device)
    check_tiles(model, cfg.tile)
    common.predict(synthesize, model, MODEL_KEYS, cfg, job)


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
