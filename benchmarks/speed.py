"""The speed of each script's own `train`, beside a plain loop and a large matrix product."""

import copy
import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torch_ema import ExponentialMovingAverage

import common
from tools.conversion.grids import block_means

from .harness import (
    DEMOS,
    ROUNDS,
    TURN,
    experiment,
    joined,
    now,
    on_random_data,
    runs_of,
    stepping,
    turn,
)

# Each experiment's channels and side; then the side and the batch that a CPU takes instead.
PUBLISHED = {
    "score_quijote": (1, 128, 48, 2),
    "score_cosmo_rea": (4, 128, 64, 4),
    "consistency_era5": (1, 256, 64, 4),
    "fields_nbody": (3, 160, 20, 2),
    "gan_geostationary": (0, 64, 16, 4),
}
MATRIX = {"cpu": 2048, "cuda": 8192}  # side of the product that stands for the machine's limit
STEPS = 6  # in `gpu`: before the resume, and again after it


def plain_networks(
    script: Any, examples: Any
) -> tuple[list[nn.Module], Callable[..., dict[str, Tensor]]]:
    """A script's networks, those that train first, and its losses for a batch."""
    cfg = examples.cfg
    if cfg.script == "train_score.py":
        model = script.Denoiser(cfg, examples.norms)
        return [model], functools.partial(script.denoising_loss, cfg, model)
    if cfg.script == "train_consistency.py":
        model = script.ConsistencyModel(cfg, examples.norms)
        model.spectrum = np.array([[0.0, 0.5], [1.0, 1.0]])  # that of white noise
        teacher = copy.deepcopy(model).requires_grad_(False)
        return [model, teacher], functools.partial(script.compute_losses, model, model, teacher)
    if cfg.script == "train_fields.py":
        model = script.Emulator(cfg, examples.norms)
        return [model], functools.partial(script.field_losses, cfg, script.Networks(model, model))
    model = script.Translator(cfg, examples.bands, examples.norms)
    discriminator = script.Discriminators(cfg, examples.bands)
    model.fit_skips(examples)
    networks = script.Networks(model, model, discriminator, discriminator)
    return [model, discriminator], functools.partial(script.translation_losses, cfg, networks)


class PlainLoop:
    """The same network and loss in eager fp32, channels first, with the cheaper AdamW."""

    def __init__(self, script: Any, job: Any, examples: Any) -> None:
        self.cfg = cfg = examples.cfg
        self.job = job
        self.examples = examples
        self.steps = itertools.count()
        networks, self.losses = plain_networks(script, examples)
        together: Any = nn.ModuleList(networks).to(job.device)
        for module in together.to(memory_format=torch.contiguous_format).modules():
            if type(module).__name__ == "Level":  # after the first, there is nothing to copy
                module.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))
        self.weights = [weight for weight in together.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, cfg.lr / 10, cfg.betas)
        self.ema = ExponentialMovingAverage(networks[0].parameters(), cfg.ema_decay)

    def step(self) -> None:
        cfg = self.cfg
        step = next(self.steps)
        name = f"conv{self.cfg.ndim}d"
        convolve = getattr(F, name)

        def channels_first(x: Tensor, *args: Any, **options: Any) -> Tensor:
            return convolve(x.contiguous(), *args, **options)

        with mock.patch.object(F, name, channels_first):
            for piece in self.job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size):
                losses = self.losses(self.examples.batch(step, piece))
                loss = torch.stack(list(losses.values())).sum()
                (loss / cfg.batch_size).backward()
        nn.utils.clip_grad_norm_(self.weights, cfg.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ema.update()
        common.require(np.isfinite(loss.item()), "the plain loop's loss is not finite")


def race(script: Any, cfg: Any, rounds: int) -> dict[str, Any]:
    """The script's steps, the plain loop's and a matrix product take turns."""
    ours: list[float] = []
    theirs: list[float] = []
    product: list[float] = []
    with stepping(script, cfg) as training:
        device = training.job.device
        plain = PlainLoop(script, training.job, training.examples)
        dtype = script.compute_dtype(cfg, device)
        side = MATRIX[device.type]
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        with FlopCounterMode(display=False) as counter:
            plain.step()
        training.step(2)  # compilation, and DDP's regrouping
        contestants: list[tuple[Callable[[], None], list[float]]]
        contestants = [(plain.step, theirs), (training.step, ours)]
        for _ in range(rounds):
            for step, seconds in contestants:
                for _ in turn(seconds, TURN):
                    step()
            contestants.reverse()  # whoever follows the product finds the caches cold
            for _ in turn(product, TURN / 3):
                (matrix @ matrix)[0, 0].item()
    flops = counter.get_total_flops()
    peak = 2 * side**3
    return {
        "samples_per_second": cfg.batch_size / statistics.median(ours),
        "speedup": float(np.median(np.divide(theirs, ours))),
        "matmul_share": float(np.median(np.divide(product, ours)) * flops / peak),
        "plain_samples_per_second": cfg.batch_size / statistics.median(theirs),
        "matmul_gflops": peak / statistics.median(product) / 1e9,
        "gflop_per_sample": flops / cfg.batch_size / 1e9,
        "gradient_bytes": sum(weight.nbytes for weight in plain.weights),
        "precision": str(dtype),
    }


def throughput(folder: Path) -> dict[str, Any]:
    figures = {}
    for name, shape in DEMOS.items():
        figures[name] = race(*on_random_data(folder, name, *shape), ROUNDS)
    return figures | (published(folder) if torch.cuda.is_available() else {})


def published(folder: Path) -> dict[str, Any]:
    """On a GPU, one micro-batch of whole samples; on a CPU, a few small ones."""
    figures = {}
    for name, (channels, side, small_side, batch) in PUBLISHED.items():
        if torch.cuda.is_available():
            cfg = experiment(name)[1]
            batch = cfg.micro_batch or cfg.batch_size
        else:
            side = small_side
        script, cfg = on_random_data(
            folder, name, channels, side, batch_size=batch, micro_batch=None
        )
        if name == "fields_nbody" and side == small_side:
            cfg.crop = 16  # it trains on crops, which carry a margin
        shape = {"side": min(side, cfg.crop or side), "batch": batch}
        figures[name] = race(script, cfg, 12) | shape
    return figures


def prediction_keys(cfg: Any) -> dict[str, Any]:
    """One training sample as the input; for a downscaler, the block means of one window."""
    if hasattr(cfg, "sensors"):
        source, target, *_ = cfg.sensors
        sample = {"path": cfg.sensors[source]["train_data"], "rows": [0, 1]}
        return {"input": sample, "source": source, "target": target}
    if getattr(cfg, "train_input", None):
        return {"input": {"path": cfg.train_input, "rows": [0, 1]}}
    fine = np.load(cfg.train_data)[: getattr(cfg, "window", 1) : getattr(cfg, "time_factor", 1)]
    path = Path(cfg.run_dir, "coarse.npy")
    np.save(path, block_means(fine, cfg.factor))
    return {"input": str(path)}


def exercise(script: Any, cfg: Any, rounds: int) -> dict[str, Any]:
    """Train, resume and predict; then race the plain loop."""
    on_gpu = cfg.device == "cuda"
    torch.compiler.reset()
    for steps in (STEPS, 2 * STEPS):
        if on_gpu:  # of the second launch alone, as in the first cuDNN tries out its algorithms
            torch.cuda.reset_peak_memory_stats()
        short = dataclasses.replace(cfg, steps=steps, log_every=STEPS // 2)
        with joined(script, short) as job:
            script.train(short, job)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
    with joined(script, cfg, training=False) as job:
        start = time.monotonic()
        script.predict(dataclasses.replace(cfg, **prediction_keys(cfg)), job)
        seconds = time.monotonic() - start
    finite = np.isfinite(np.load(Path(cfg.run_dir, "prediction.npy"))).all()
    saved = common.read_checkpoint(cfg.run_dir)
    last = common.read_log(Path(cfg.run_dir, "metrics.jsonl").read_bytes())[-1]
    figures = race(script, cfg, rounds)
    return figures | {
        "peak_gigabytes": peak,
        "data_wait_share": last["data_wait_share"],
        "resumed_to_step": last["step"],
        "skipped_steps": saved["step"] - saved["ema_updates"],
        "prediction_seconds": seconds,
        "prediction_is_finite": bool(finite),
    }


def gpu(folder: Path, device: str = "cuda") -> dict[str, Any]:
    """On a CPU the sizes are tiny and no kernel is generated, which only exercises this code."""
    on_gpu = device == "cuda"
    common.require(not on_gpu or torch.cuda.is_available(), "no GPU here; try --device cpu")
    backend = None if on_gpu else "aot_eager"
    figures = {}
    for name, precision, compiled in itertools.product(PUBLISHED, ("bf16", "fp16"), (False, True)):
        channels, side, *_ = PUBLISHED[name]
        changes = {"device": device, "precision": precision, "compile": compiled}
        published = experiment(name)[1]
        changes |= {"batch_size": published.micro_batch or published.batch_size}
        if not on_gpu:
            side = 8
            changes |= {"widths": [4], "batch_size": 1, "workers": 1}
            changes |= {"sample_steps": 2} if name.startswith("score") else {}
            changes |= {"factor": 4} if name == "score_cosmo_rea" else {}
        count = getattr(published, "window", 1) + 1
        with (
            tempfile.TemporaryDirectory(dir=folder) as own,
            torch.compiler.set_stance(force_backend=backend),
        ):
            script, cfg = on_random_data(Path(own), name, channels, side, count, **changes)
            if name == "gan_geostationary" and not on_gpu:
                cfg.sensors.popitem()  # two sensors trace three times as fast
            title = f"{name}, {precision}, {'compiled' if compiled else 'eager'}"
            figures[title] = exercise(script, cfg, rounds=3 if on_gpu else 1)
            print(title, figures[title])
    return figures


def time_calls(networks: list[nn.Module]) -> list[float]:
    """A list that will sum to the seconds that are spent in these networks."""
    seconds: list[float] = []
    for network in networks:
        network.register_forward_pre_hook(lambda *_: seconds.append(-now()))
        network.register_forward_hook(lambda *_: seconds.append(now()))
    return seconds


def generating(folder: Path) -> dict[str, Any]:
    """For each run: repeated calls of `generate` on one sample, and the network's share."""
    cases: dict[str, dict[str, Any]] = {"fields": {}, "fields_atlantic": {"members": 8}}
    cases |= {name: {"members": 8} for name in ("fields_iberia", "gan_goes", "consistency_mrms")}
    cases["score_iberia"] = {"members": 8}
    figures = {}
    for name in filter(runs_of, cases):
        script, cfg = experiment(name)
        model = script.load(cfg.run_dir)
        keys = cases[name]
        if (parameters := Path(cfg.run_dir, "parameters.npy")).exists():  # as run.sh leaves them
            keys["parameters"] = np.load(parameters)[:1]
        if history := getattr(cfg, "history", 0):
            x = np.load(cfg.valid_data)[:history]
        else:
            x = np.load(f"{cfg.run_dir}/input.npy")[:1]
        script.generate(model, x, **keys)
        coders = [*model.encoders, *model.decoders] if name == "gan_goes" else []
        inside = time_calls(coders or [model])
        calls = 20
        start = now()
        for _ in range(calls):
            script.generate(model, x, **keys)
        seconds = now() - start
        figures[name] = {"ms": 1000 * seconds / calls, "network_share": sum(inside) / seconds}
    common.require(figures, f"no run of {', '.join(cases)} is in runs/; make one with run.sh")
    return figures
