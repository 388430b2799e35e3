"""The speed and memory of training, for benchmark.py. It times each script's own `train`."""

import contextlib
import copy
import dataclasses
import importlib
import itertools
import json
import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torch_ema import ExponentialMovingAverage

import common

# Each experiment's channels and grid, and for the published sizes the side and batch for a CPU.
DEMOS = {"score": (1, 32), "consistency": (1, 64), "fields": (3, 32), "gan": (0, 32)}
PUBLISHED = {
    "score_quijote": (1, 128, 48, 2),
    "score_cosmo_rea": (4, 128, 64, 4),
    "consistency_era5": (1, 256, 64, 4),
    "fields_nbody": (3, 160, 20, 2),
    "gan_geostationary": (0, 64, 16, 4),
}
ROUNDS, TURN = 40, 0.25  # each contestant's turns, and the least seconds in one: speeds drift
MATRIX = {"cpu": 2048, "cuda": 8192}  # side of the product that stands for the machine's limit
ENDLESS = dict.fromkeys(("steps", "log_every", "checkpoint_every"), 10**9)


def experiment(name: str, **changes: Any) -> tuple[Any, Any]:
    """A script, as a module, and the settings of one of its experiments."""
    beside = Path(common.__file__).with_name("config.json")
    config = common.read_config(beside if beside.exists() else Path("config.json"))
    common.require(name in config, f"config.json has no experiment '{name}'; use the shipped one")
    script = importlib.import_module(config[name].pop("script").removesuffix(".py"))
    return script, common.build(
        script.Settings, {"run_dir": f"runs/{name}"} | config[name] | changes
    )


def on_random_data(
    folder: Path, name: str, channels: int, side: int, count: int = 16, **changes: Any
) -> tuple[Any, Any]:
    """An experiment with no end, validation or saving, on files of the right shape."""
    script, cfg = experiment(name, **ENDLESS | {"samples": None, "snapshot_every": None} | changes)
    rng = np.random.default_rng(0)

    def written(key: str, channels: int) -> str:
        np.save(
            folder / f"{key}.npy", rng.random((count, channels, *[side] * cfg.ndim), np.float32)
        )
        return str(folder / f"{key}.npy")

    for key in ("train_data", "train_input", "valid_data", "valid_input"):
        if getattr(cfg, key, None):
            setattr(cfg, key, written(key, channels) if key.startswith("train") else None)
    for key, sensor in getattr(cfg, "sensors", {}).items():
        sensor.update(train_data=written(key, len(sensor["bands"])), valid_data=None)
    if getattr(cfg, "schedule", None) == "plateau":
        cfg.schedule = "linear"
    return script, dataclasses.replace(cfg, run_dir=str(folder / name))


@contextlib.contextmanager
def joined(script: Any, cfg: Any, training: bool = True) -> Iterator[Any]:
    try:
        yield script.join_job(cfg, training)
    finally:
        dist.destroy_process_group()


def drive(script: Any, cfg: Any, director: Callable[..., Iterator[Any]]) -> None:
    """Run `train`, on what `director(job, examples, batches)` passes on. Each yield is a step."""
    prefetch = script.prefetch

    def directed(cfg: Any, job: Any, examples: Any, start: int) -> Iterator[Any]:
        return director(job, examples, prefetch(cfg, job, examples, start))

    with joined(script, cfg) as job, mock.patch.object(script, "prefetch", directed):
        script.train(cfg, job)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def turn(seconds: list[float], least: float) -> Iterator[None]:
    """Repeat for at least `least` seconds, and add the mean time of a repeat to `seconds`."""
    start, count = now(), 0
    while not count or time.perf_counter() - start < least:
        yield
        count += 1
    seconds.append((now() - start) / count)


def plain_networks(
    script: Any, cfg: Any, examples: Any
) -> tuple[list[nn.Module], Callable[..., Any]]:
    """A script's networks, those that train first, and its loss for a batch and a device."""
    if script.SCRIPT == "train_score.py":
        model = script.Denoiser(cfg, examples.norms)
        return [model], lambda *batch: script.denoising_loss(model, *batch, cfg.input_noise)
    if script.SCRIPT == "train_consistency.py":
        model = script.ConsistencyModel(cfg, examples.norms)
        teacher = copy.deepcopy(model).requires_grad_(False)
        return [model, teacher], lambda *batch: script.consistency_loss(model, teacher, *batch)
    if script.SCRIPT == "train_fields.py":
        model = script.Emulator(cfg, examples.norms)
        players = script.Players(model, model)
        return [model], lambda *batch: script.field_losses(cfg, players, *batch)["loss"]
    bands = script.read_sensors(cfg)[1]
    model, critic = script.Translator(cfg, bands), script.Discriminators(cfg, bands)
    model.fit_skips(examples)
    players = script.Players(model, model, critic, critic)
    return [model, critic], lambda *batch: sum(
        script.translation_losses(cfg, players, *batch).values()
    )


class PlainLoop:
    """The same training in eager fp32, channels first, unfused, reading each batch and loss."""

    def __init__(self, script: Any, cfg: Any, job: Any, examples: Any) -> None:
        self.cfg, self.job, self.examples, self.steps = cfg, job, examples, itertools.count()
        networks, self.loss = plain_networks(script, cfg, examples)
        together: Any = nn.ModuleList(networks).to(job.device)
        for module in together.to(memory_format=torch.contiguous_format).modules():
            if type(module).__name__ == "Level":  # after the first, there is nothing to copy
                module.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))
        self.weights = [weight for weight in together.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, cfg.lr / 10, cfg.betas)
        self.ema = ExponentialMovingAverage(networks[0].parameters(), cfg.ema_decay)

    def step(self) -> None:
        cfg, step, name = self.cfg, next(self.steps), f"conv{self.cfg.ndim}d"
        convolve = getattr(F, name)

        def channels_first(x: Tensor, *args: Any, **options: Any) -> Tensor:
            return convolve(x.contiguous(), *args, **options)

        with mock.patch.object(F, name, channels_first):
            for piece in self.job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size):
                loss = self.loss(self.examples.batch(step, piece), self.job.device).sum()
                (loss / cfg.batch_size).backward()
        nn.utils.clip_grad_norm_(self.weights, cfg.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ema.update()
        common.require(np.isfinite(loss.item()), "the plain loop's loss is not finite")


def race(script: Any, cfg: Any, rounds: int) -> dict[str, Any]:
    """The script's loop, the plain one and a matrix product take turns."""
    figures: dict[str, Any] = {}

    def director(job: Any, examples: Any, batches: Iterator[Any]) -> Iterator[Any]:
        plain, side = (
            PlainLoop(script, cfg, job, examples),
            MATRIX[job.device.type],
        )
        matrix = torch.randn(side, side, device=job.device, dtype=job.dtype)
        with FlopCounterMode(display=False) as counter:
            plain.step()
        yield from itertools.islice(batches, 2)  # compilation, and DDP's regrouping
        ours: list[float] = []
        theirs: list[float] = []
        product: list[float] = []
        for index in range(rounds):
            for own in (index % 2, 1 - index % 2):  # whoever follows the product finds caches cold
                for _ in turn(ours if own else theirs, TURN):
                    if own:
                        yield next(batches)
                    else:
                        plain.step()
            for _ in turn(product, TURN / 3):
                (matrix @ matrix)[0, 0].item()
        flops, peak = counter.get_total_flops(), 2 * side**3
        figures.update(
            samples_per_second=cfg.batch_size / statistics.median(ours),
            speedup=float(np.median(np.divide(theirs, ours))),
            matmul_share=float(np.median(np.divide(product, ours)) * flops / peak),
            plain_samples_per_second=cfg.batch_size / statistics.median(theirs),
            matmul_gflops=peak / statistics.median(product) / 1e9,
            gflop_per_sample=flops / cfg.batch_size / 1e9,
            gradient_bytes=sum(weight.nbytes for weight in plain.weights),
            precision=str(job.dtype),
        )

    drive(script, cfg, director)
    return figures


def throughput(folder: Path) -> dict[str, Any]:
    figures = {
        name: race(*on_random_data(folder, name, *shape), ROUNDS) for name, shape in DEMOS.items()
    }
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
        figures[name] = race(script, cfg, 4) | {"side": min(side, cfg.crop or side), "batch": batch}
    return figures


def pipeline(folder: Path) -> dict[str, Any]:
    """Each demo's crop, from as many samples as it has, of ten times the cells."""
    figures = {}
    for (name, (channels, side)), count in zip(DEMOS.items(), (128, 1024, 128, 256), strict=True):
        cfg, shares = experiment(name)[1], list[float]()

        def director(*given: Any, shares: list[float] = shares) -> Iterator[Any]:
            yield from itertools.islice(batches := given[-1], 2)
            for _ in range(ROUNDS):
                start, waited = now(), 0.0
                for _ in turn([], TURN):
                    asked = time.perf_counter()
                    batch = next(batches)
                    waited += time.perf_counter() - asked
                    yield batch
                shares.append(waited / (now() - start))

        large = int(np.ceil(side * 10 ** (1 / cfg.ndim)))
        drive(
            *on_random_data(folder, name, channels, large, count, crop=cfg.crop or side), director
        )
        figures[name] = {"share_waiting": statistics.median(shares), "side": large}
    return figures


def ranks(folder: Path) -> dict[str, Any]:
    """Under torchrun, with the demo's batch on each rank. The first third of a run warms up."""
    figures = {}
    for (name, shape), steps in zip(DEMOS.items(), (4, 12, 9, 6), strict=True):
        script, cfg = on_random_data(
            folder, name, *shape, steps=3 * steps, log_every=steps, device="cpu"
        )
        rates: dict[int, list[float]] = {1: [], 2: []}
        for attempt, count in itertools.product(range(3), rates):
            run = folder / f"{name}_{attempt}_{count}"
            settings = dataclasses.asdict(cfg) | {
                "run_dir": str(run),
                "batch_size": count * cfg.batch_size,
            }
            (folder / "config.json").write_text(json.dumps({name: settings}))
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={count}"]
            command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", script.__file__]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run(command, cwd=folder, env=one_thread, check=True, stdout=sys.stderr)
            lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines()[1:])
            rates[count].append(statistics.harmonic_mean([m["samples_per_second"] for m in lines]))
        figures[name] = {
            "samples_per_second": [statistics.median(each) for each in rates.values()],
            "ratio": float(np.median(np.divide(rates[2], rates[1]))),
        }
    return figures


def peak_of_a_step(folder: Path, checkpointing: bool) -> dict[str, float]:
    changes = {"batch_size": 1, "activation_checkpointing": checkpointing, "compile": False}
    seconds: list[float] = []
    with contextlib.redirect_stdout(sys.stderr):
        script, cfg = on_random_data(folder, "score_quijote", 1, 128, 1, **changes)
        drive(script, cfg, lambda _, __, batches: (next(batches) for _ in turn(seconds, 0)))
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else resident
    return {"gigabytes": peak / 1e9, "seconds": seconds[0]}


def activations(folder: Path) -> dict[str, Any]:
    """One box, each way in a new process: its whole peak on a CPU, the tensors' on a GPU."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        off, on = pool.map(peak_of_a_step, [folder] * 2, [False, True])
    return {"without": off, "with": on, "ratio": on["gigabytes"] / off["gigabytes"]}


def peak_anonymous(command: list[str], folder: Path) -> int:
    """The peak of a process's RssAnon in bytes, which leaves out mapped files."""
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return 1024 * peak


def memory(folder: Path) -> dict[str, float]:
    """Over an epoch of the larger set."""
    peaks, rng, script = [], np.random.default_rng(0), experiment("score")[0].__file__
    for count in (400, 4000):
        np.save(folder / "x.npy", rng.random((count, 1, 256, 256), np.float32))
        train = f"train_data=x.npy run_dir=run{count} crop=32 widths=[16,32] samples=4000"
        peaks.append(peak_anonymous([sys.executable, script, *train.split()], folder) / 2**20)
    return {"mib_for_100_mib": peaks[0], "mib_for_1000_mib": peaks[1], "ratio": peaks[1] / peaks[0]}
