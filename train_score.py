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
import re
import statistics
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
from common import Vectors, WrapAround, Wraps, average_in_rank_order, count_channels, extend
from common import Share, from_patches, generators, noise_like, require, say, to_patches

# Names that programs import from here.
from common import MAX_BAD_STEPS, ORDER, PREDICT, TRAIN, VALID, noise_seed  # noqa: F401
from common import open_fields, prefetch, shapes  # noqa: F401
from common import ListProgress as Progress  # noqa: F401


@dataclasses.dataclass
class Settings:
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
    transform: Transform | tuple[Transform, ...] = "none"  # none or log: one, or one per channel
    input_transform: Transform | tuple[Transform, ...] = "none"  # the same, for the input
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
    sigma_max: Positive = 80.0  # highest noise level; unless given, it rises to suit the data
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


SCRIPT = Settings.script
# What a model is: `predict` takes these from the checkpoint, and a resumed run cannot change them.
MODEL_KEYS = (
    *("ndim", "periodic", "transform", "input_transform", "log_epsilon", "standardize"),
    *("markov_order", "widths", "blocks", "patch", "static_channels", "sigma_min", "sigma_max"),
    *("vectors", "input_vectors", "holes"),
)
HEADROOM = 8  # sigma_max over the strongest mode, whose samples are then 0.8% narrow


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
            return recompute(self, x, sigma, wraps, *parameters, use_reentrant=False)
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


class Denoiser(nn.Module):
    """D(x; σ) = c_skip x + c_out UNet(c_in x; σ) ≈ E[x₀ | x, condition] (EDM, equation 7).

    The coefficients apply to each principal component of a patch, with its own deviation as σ_data.
    Fields are smooth in space and time, so one σ_data for all would bury the detail under the mean.
    """

    def __init__(self, cfg: Settings, norms: dict[str, Normalization]) -> None:
        super().__init__()
        self.cfg = cfg
        self.norms = norms
        self.patch = cfg.patch
        cells = cfg.patch**cfg.ndim
        size = cfg.window * count_channels(norms, "data") * cells
        conditions = count_channels(norms, "input") * (2 if cfg.holes else 1)
        maps = cfg.static_channels + count_channels(norms, "static")
        parameters = cfg.window * count_channels(norms, "parameters")
        self.unet = UNet(cfg, size + (conditions + maps) * cells, size, parameters=parameters)
        layout = torch.channels_last if cfg.ndim == 2 else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        self.static = common.learned_maps(cfg, norms)
        # Not buffers, which DDP would broadcast at every step and the EMA would leave out.
        self.components = nn.Parameter(torch.eye(size), requires_grad=False)
        self.sigma_data = nn.Parameter(torch.ones(size), requires_grad=False)

    def fit_components(self, examples: "Examples") -> None:
        picks = common.spread_out(len(examples), 128)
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
        condition: Tensor | None,  # (B, input channels, *grid), NaN where missing
        wraps: tuple[bool, ...],
        tile: int | None = None,
        context: Context = NO_CONTEXT,
    ) -> Tensor:
        s = sigma.view(-1, *[1] * (x.ndim - 1))
        c_in = (s**2 + self.sigma_data**2).rsqrt()
        c_skip = (self.sigma_data * c_in) ** 2
        c_out = s * self.sigma_data * c_in

        given = [] if condition is None else [condition.nan_to_num()]
        given += [condition.isnan()] if self.cfg.holes and condition is not None else []
        h = torch.cat([x, *given, *context.maps(self.static, len(x))], dim=1)
        h, inside = extend(h, self.patch * self.unet.stride, wraps)
        h = to_patches(h, self.patch)
        size = len(self.components)
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would round the detail away
            z = h[..., :size] @ self.components
        h = torch.cat([c_in * z, h[..., size:]], dim=-1)
        if tile:
            h = self.unet.tiled(h, sigma, wraps, math.ceil(tile / self.patch), context.parameters)
        else:
            h = self.unet(h, sigma, wraps, context.parameters)
        with torch.autocast(x.device.type, enabled=False):
            x0 = (c_skip * z + c_out * h) @ self.components.T
        return from_patches(x0, self.patch)[inside]


# The loss


class Batch(NamedTuple):
    x: Tensor  # (B, window * C, *grid), normalized, NaN where missing
    condition: Tensor | None  # (B, input channels, *grid), likewise
    sigma: Tensor  # (B,)
    seeds: list[int]  # of each sample's noise, which is drawn on the device
    wraps: tuple[bool, ...]
    context: Context = NO_CONTEXT  # parameters and maps


def noise_level(cfg: Settings, quantile: float) -> float:
    """The training distribution of σ, between sigma_min and sigma_max, by its inverse CDF."""
    low = math.log(cfg.sigma_min)
    high = math.log(cfg.sigma_max)
    if cfg.sigma_distribution == "loguniform":
        return math.exp(low + quantile * (high - low))
    normal = statistics.NormalDist(math.log(cfg.sigma_median), cfg.sigma_spread)
    return math.exp(normal.inv_cdf((1 - quantile) * normal.cdf(low) + quantile * normal.cdf(high)))


def random_holes(cfg: Settings, grid: Sequence[int], seed: int) -> Array:
    """A Gaussian field under a threshold: specks or wide gaps, in up to `holes` of the cells."""
    rng = np.random.default_rng(seed)
    k = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0)
    width = np.exp(rng.uniform(0, np.log(2 * max(grid))))  # in cells
    field = np.fft.ifftn(np.fft.fftn(rng.standard_normal(grid)) * np.exp(-((k * width) ** 2))).real
    return np.asarray(field < np.quantile(field, rng.uniform(0, cfg.holes)))


def denoising_loss(
    model: Callable[..., Tensor],
    batch: Batch,
    device: torch.device,
    input_noise: float = 0.0,
    holes: float = 0.0,
) -> Tensor:
    """λ(σ) |D(x₀ + σ ε; σ) - x₀|² (EDM, equation 8), averaged over each sample's known cells."""
    x0 = batch.x.to(device, non_blocking=True)
    sigma = batch.sigma.to(device, non_blocking=True)
    known = ~x0.isnan()
    x0 = x0.nan_to_num()
    streams = generators(batch.seeds, device)
    x = x0 + sigma.view(-1, *[1] * (x0.ndim - 1)) * noise_like(x0, streams)
    condition = batch.condition
    if condition is not None:
        condition = condition.to(device, non_blocking=True)
        if input_noise:
            condition = condition + input_noise * noise_like(condition, streams)
        condition = condition if holes else condition.nan_to_num()
    denoised = model(x, sigma, condition, batch.wraps, **batch.context.as_keyword(device))
    error = (denoised - x0).square() * known
    return (1 + sigma**-2) * error.flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)


# Training


class Examples(common.Loader):
    """The training or validation set: windows of the "data", each with its "input" if any."""

    def __init__(self, cfg: Settings, fields: dict[str, Fields], norms: dict[str, Normalization]):
        super().__init__(cfg, fields, norms, window=cfg.window)
        self.amplitudes: dict[int, tuple[Array, Array]] = {}  # each row's, for `standardize`
        short = f"{fields['data'].name} has no file with {cfg.window} consecutive steps"
        require(len(self), f"{short}; lower markov_order, or stack the steps in one file")

    def cut(self, name: str, row: int, cells: Sequence[Array]) -> Any:
        x = super().cut(name, row, cells)
        if name == "input" or not self.cfg.standardize:
            return x
        if row not in self.amplitudes:
            whole = np.ma.masked_invalid(self.norms[name].encode(self.fields[name].read(row)))
            grid = tuple(range(1, whole.ndim))
            std = whole.std(grid, keepdims=True).filled(1).clip(1e-6)
            self.amplitudes[row] = (whole.mean(grid, keepdims=True).filled(0), std)
        mean, std = (common.library_of(x).asarray(a, device=x.device) for a in self.amplitudes[row])
        return (x - mean) / std

    def batch(self, step: int | None, positions: Sequence[int], pin: bool = False) -> Batch:
        """Some positions of a step's global batch, or of the validation set if `step` is None."""
        arrays, context, quantiles, seeds = self.draw(step, positions)
        sigmas = [noise_level(self.cfg, quantile) for quantile in quantiles]
        for given, seed in zip(arrays[-1], seeds, strict=True) if self.cfg.holes else ():
            given[:, random_holes(self.cfg, given.shape[1:], seed)] = math.nan
        sigma, x, *condition = common.to_tensors([sigmas, *arrays], pin)
        return Batch(x, condition[0] if condition else None, sigma, seeds, self.wraps, context)

    read = common.Loader.sample


def load_data(cfg: Settings, saved: Any, parent: Any = None) -> tuple[Examples, Examples | None]:
    if cfg.train_input is None:
        for key in ("valid_input", "input_noise", "holes", "standardize"):
            require(not getattr(cfg, key), f"{key} needs train_input; set that or drop {key}")
    else:
        require(not cfg.markov_order, "markov_order is for a prior; drop it or train_input")
        paired = (cfg.valid_data is None) == (cfg.valid_input is None)
        require(paired, "with train_input, give both valid_data and valid_input, or neither")
    train = common.open_fields(cfg, "train", like={}, factor=None)
    valid = common.open_fields(cfg, "valid", like=train, factor=None)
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


@torch.no_grad()
def validate(cfg: Settings, job: Job, model: Denoiser, examples: Examples) -> float:
    total = torch.zeros((), dtype=torch.float64, device=job.device)
    for piece in job.share(len(examples), cfg.micro_batch or math.ceil(cfg.batch_size / job.ranks)):
        with job.autocast():
            batch = examples.batch(None, piece)
            total += denoising_loss(model, batch, job.device, holes=cfg.holes).sum()
    dist.all_reduce(total)
    return total.item() / len(examples)


def train(cfg: Settings, job: Job, given: Collection[str] | None = None) -> None:
    """Start the run, or resume it. The keys `given` hold even against an earlier release's run."""
    run = common.Run(cfg, job, given)
    cfg = run.cfg = dataclasses.replace(run.cfg)
    automatic = cfg.sigma_max == Settings.sigma_max and "sigma_max" not in (given or ())
    if automatic and (earlier := run.saved or run.parent):
        cfg.sigma_max = earlier["config"]["sigma_max"]
    examples, held_out = load_data(cfg, run.saved, run.parent)
    if automatic and not earlier:  # sampling starts from noise alone, which must drown every mode
        cfg.sigma_max = max(cfg.sigma_max, float(round(HEADROOM * examples.largest_amplitude())))
        say(f"sigma_max is {cfg.sigma_max:g}")
    common.require_room_for(Denoiser, cfg, examples.norms)
    torch.manual_seed(cfg.seed)
    model = Denoiser(cfg, examples.norms).to(job.device)
    if cfg.tile:
        model.unet.check_tiles(cfg)
    if run.parent:
        common.inherit_weights(model, run.parent["ema"])
    elif not run.saved:
        model.fit_components(examples)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if job.device.type == "cpu" and job.ranks > 2:
        ddp.register_comm_hook(None, average_in_rank_order)
    compiled = job.device.type == "cuda" if cfg.compile == "auto" else cfg.compile
    forward = common.compile_network(ddp) if compiled else ddp
    optimizer = (Muon if cfg.optimizer == "Muon" else torch.optim.AdamW)(
        model.named_parameters(), cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    scaler = torch.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    ema = ExponentialMovingAverage(model.parameters(), cfg.ema_decay)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    damage = {"input_noise": cfg.input_noise, "holes": cfg.holes}  # to the input
    trial = functools.partial(denoising_loss, model, device=job.device, **damage)

    with run.training(examples, state, trial):  # resumes, locks the folder and catches signals
        for batches in run.batches():
            optimizer.param_groups[0]["lr"] = learning_rate(cfg, run.place)
            loss = torch.zeros((), device=job.device)
            for batch in batches:
                sharing = batch is batches[-1] and job.ranks > 1
                with contextlib.nullcontext() if sharing else ddp.no_sync():
                    with job.autocast():
                        losses = denoising_loss(forward, batch, job.device, **damage)
                    part = losses.sum() / cfg.batch_size
                    scaler.scale(part * job.ranks).backward()  # DDP divides by the number of ranks
                loss += part.detach()
            scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)

            finite = run.agree({"loss": loss}, {"grad_norm": grad_norm})  # the one wait in a step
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

Denoise = Callable[[Tensor, float], Tensor]  # (x, σ) to an estimate of x₀
Linearized = tuple[Tensor, Callable[[Tensor], Tensor]]  # D(x), and v ↦ vᵀ ∂D/∂x


def sample(cfg: Settings, denoise: Denoise, like: Tensor, seeds: Sequence[int]) -> Tensor:
    """A second-order multistep solver on EDM's noise levels (equation 5).

    It is DPM-Solver++(2M) (Lu et al., arXiv 2211.01095) but for the weight of the correction,
    which agrees for short steps and fades for long ones, where the original inflates the spread.
    """
    roots = np.linspace(cfg.sigma_max ** (1 / 7), cfg.sigma_min ** (1 / 7), cfg.sample_steps)
    sigmas = (roots**7).tolist()
    if cfg.sample_range:  # far above the data's scales, one long step does as well as many
        sigmas[1:] = np.geomspace(*cfg.sample_range, cfg.sample_steps - 1).tolist()
        falling = cfg.sigma_max > cfg.sample_range[0] > cfg.sample_range[1] >= cfg.sigma_min
        require(falling, "sample_range must fall, from below sigma_max to sigma_min or above")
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
    denoise: Any, x: Tensor, sigma: float, order: int, most: int, contexts: Any = None
) -> Linearized:
    """Denoise a trajectory (T, C, *grid) by windows (Rozet & Louppe, arXiv 2306.10574).

    Each step comes from the window centred on it, or from the nearest one at the two ends. The
    graph of only `most` windows is kept, and the others are computed again when they are needed.
    `contexts`, if given, has a third argument of `denoise` for a range of windows.
    """
    count = len(x) - 2 * order
    times = torch.arange(len(x))
    owner = (times - order).clamp(0, count - 1)

    def run(first: int) -> tuple[Tensor, Tensor, Tensor]:
        last = min(first + most, count)
        stretch = x[first : last + 2 * order].detach().requires_grad_()
        windows = stretch.unfold(0, 2 * order + 1, 1).movedim(-1, 1)
        context = [contexts(range(first, last))] if contexts else []
        denoised = denoise(windows.flatten(1, 2), sigma, *context).view(windows.shape)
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
        self.factor = cfg.factor
        self.ndim = cfg.ndim
        self.present = present
        self.axes = tuple(range(0 if cfg.markov_order else 1, y.ndim))  # those that share a solve
        self.times = slice(0, len(y) * cfg.time_factor, cfg.time_factor)
        noise = common.one_each(cfg.obs_noise, y.shape[1], "obs_noise", "one for each channel")
        error = norm.encode(y + np.reshape(noise, norm.mean.shape)) - norm.encode(y)
        tensor = functools.partial(torch.tensor, dtype=torch.float32, device=present.device)
        self.y = tensor(norm.encode(y))
        self.error = tensor(error)
        self.log = tensor(norm.log)
        self.std = tensor(norm.std.clip(1e-6))
        self.cells = self.block_sums(present[None].float())
        self.seen = ~self.y.isnan() & (self.cells > 0)
        self.last = (0.0, torch.zeros_like(self.y))  # the level of the last solve, and its solution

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
        warm = iterations > 1 and sigma < self.last[0]
        for index in range(iterations):
            direction = self.last[1] if warm and index == 0 else residual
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
            new = total(image**2).sqrt()
            new = new.where(new > 1e-3 * size, math.inf)  # or rounding would swamp what is left
            if index and new.isinf().all():
                break
            basis.append((direction / new, shift / new, image / new))
            stride = total(residual * image / new) / new
            solution = solution + stride * direction
            x0 = x0 + stride * shift
            residual = residual - stride * image
        self.last = (sigma, solution)
        return x0


def trajectory_denoiser(
    cfg: Settings, denoise: Any, given: Observations | None, contexts: Any = None
) -> Denoise:
    """From a denoiser of windows, one of a trajectory (1, T, C, *grid) given observations."""
    most = cfg.micro_batch or cfg.batch_size

    def posterior(x: Tensor, sigma: float) -> Tensor:
        prior = compose(denoise, x[0], sigma, cfg.markov_order, most, contexts)
        return (given.guide(prior, sigma, cfg.solver_steps) if given else prior[0])[None]

    return posterior


@torch.inference_mode(False)  # guidance needs gradients, whatever the caller has turned off
def draw_ensemble(model: Denoiser, call: common.Prediction) -> None:
    """Members for each input of a conditional model, or a prior's trajectories."""
    cfg = call.cfg
    norm = model.norms["data"]
    conditional = "input" in model.norms
    if cfg.tile:
        model.unet.check_tiles(cfg)
    if cfg.standardize:
        norm = dataclasses.replace(norm, std=norm.sample_std)
        say("standardize is on: outputs carry the mean amplitude of the training samples")

    fields = None
    count = cfg.length
    grid = norm.grid
    factor = grid[0] // model.norms["input"].grid[0] if conditional else cfg.factor
    if conditional:
        plain = cfg.factor == cfg.time_factor == 1 and not np.any(cfg.obs_noise)
        require(plain, "factor, time_factor and obs_noise are for a sequence prior; drop them")
    if conditional or cfg.input is not None:
        fields = call.open_input(model.norms.get("input", norm))
        linked = cfg.markov_order or cfg.time_factor == 1
        require(linked, "time_factor needs a model trained with markov_order of 1 or more")
        count = (len(fields) - 1) * cfg.time_factor + 1
        grid = tuple(side * factor for side in fields.grid)
        gaps = cfg.markov_order and fields.description.get("gaps")
        require(not gaps, f"input has gaps in time before the rows {gaps}; predict each part alone")
    held = min(count, cfg.micro_batch or cfg.batch_size) if conditional else count
    size = 40 * held * len(norm.mean) * math.prod(grid)  # the sampler's copies, in float32
    common.require_memory(size, f"sampling {held} of {grid}", "factor, time_factor or length")
    conditions = call.open_conditions(model, count, grid)
    present = torch.from_numpy(~norm.absent(grid, call.elsewhere)).to(call.job.device)
    observations = None
    if fields and not conditional:
        y = np.stack([fields.read(row) for row in range(len(fields))])
        observations = Observations(cfg, y, norm, present)

    def contexts(rows: Sequence[int]) -> Context:
        return conditions.at(rows, window=cfg.window).to(call.job.device)

    def denoise(x: Tensor, sigma: float, context: Context, known: Tensor, y: Any = None) -> Tensor:
        with call.job.autocast():
            x0 = model(x, x.new_full((len(x),), sigma), y, cfg.wraps, cfg.tile, context)
        return x0 * known  # missing cells were 0 in training, and had no loss

    def draw(denoiser: Denoise, like: Tensor, piece: range) -> Tensor:
        with common.progress_bar("sampling", cfg.sample_steps) as bar:

            def counted(x: Tensor, sigma: float) -> Tensor:
                bar.update()
                return denoiser(x, sigma).detach()

            return sample(cfg, counted, like, [call.seed(index) for index in piece])

    call.begin((count, *present.shape))
    members = cfg.members or 1
    most = cfg.micro_batch or cfg.batch_size
    for piece in call.pieces(members * count, most) if conditional else call.pieces(members, 1):
        if fields and conditional:
            rows = [index % count for index in piece]
            cells = list(map(np.arange, grid))
            read = functools.partial(common.read_finer, cfg, fields, model.norms["input"])
            given = torch.from_numpy(np.stack([read(row, cells, factor) for row in rows]))
            given = given.to(present.device)
            known = present & (~given.isnan().all(dim=1, keepdim=True) | bool(cfg.holes))
            posterior = functools.partial(denoise, context=contexts(rows), known=known, y=given)
            x = draw(posterior, known, piece)
        else:
            known = present
            like = present.expand(1, max(count, cfg.window), *present.shape)
            prior = functools.partial(denoise, known=torch.cat([present] * cfg.window))
            guided = trajectory_denoiser(cfg, prior, observations, contexts)
            x = draw(guided, like, piece)[0, :count]
            piece = range(piece.start * count, (piece.start + 1) * count)
        require(x.isfinite().all(), "sampling diverged; try precision=fp32 or more sample_steps")
        for index, field in zip(piece, x.where(known, math.nan).cpu().numpy(), strict=True):
            call.write(index, norm.decode(field))


@torch.inference_mode(False)
def load(path: str | Path, device: str | torch.device = "cpu") -> Denoiser:
    """The averaged model of a run folder or a checkpoint, for `generate`."""
    cfg, saved = common.open_checkpoint(path, Settings)
    with torch.random.fork_rng(devices=[]):
        model = Denoiser(cfg, common.norms_in(saved))
    common.load_weights(model, saved["ema"])
    return model.requires_grad_(False).eval().to(device)


def generate(model: Denoiser, x: Any = None, **keys: Any) -> Any:
    """What `predict` writes for the input `x`, (N, C, *grid) in physical units, and these keys."""
    return common.generate(draw_ensemble, model, MODEL_KEYS, x, keys)


def predict(cfg: Settings, job: Job) -> None:
    model = load(cfg.checkpoint or Path(cfg.run_dir, "checkpoint.pt"), job.device)
    common.predict(draw_ensemble, model, MODEL_KEYS, cfg, job)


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
