"""The speed of training. It times each script's own `train`."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.util
import itertools
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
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
from benchmarks.sooner import unpack_release

# Each experiment's channels and grid, and for the published sizes the side and batch for a CPU.
DEMOS = {"score": (1, 32), "consistency": (1, 64), "fields": (3, 32), "gan": (0, 32)}
PUBLISHED = {
    "score_quijote": (1, 128, 48, 2),
    "score_cosmo_rea": (4, 128, 64, 4),
    "consistency_era5": (1, 256, 64, 4),
    "fields_nbody": (3, 160, 20, 2),
    "gan_geostationary": (0, 64, 16, 4),
}
ROUNDS = 40  # each contestant's turns, as speeds drift
TURN = 0.25  # the least seconds in one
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

    owner = common if prefetch is common.prefetch else script  # a first-release script has its own
    with joined(script, cfg) as job, mock.patch.object(owner, "prefetch", directed):
        script.train(cfg, job)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def turn(seconds: list[float], least: float) -> Iterator[None]:
    """Repeat for at least `least` seconds, and add the mean time of a repeat to `seconds`."""
    start = now()
    count = 0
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
        common.require(not cfg.crps_weight, "the plain loop has only the consistency loss")
        model = script.ConsistencyModel(cfg, examples.norms)
        teacher = copy.deepcopy(model).requires_grad_(False)
        return [model, teacher], lambda *batch: script.consistency_loss(model, teacher, *batch)
    if script.SCRIPT == "train_fields.py":
        model = script.Emulator(cfg, examples.norms)
        networks = (model, model, None, None)
        return [model], lambda *batch: script.field_losses(cfg, networks, *batch)["loss"]
    bands = script.read_sensors(cfg)[1]
    model = script.Translator(cfg, bands)
    discriminator = script.Discriminators(cfg, bands)
    model.fit_skips(examples)
    networks = (model, model, discriminator, discriminator)
    return [model, discriminator], lambda *batch: sum(
        script.translation_losses(cfg, networks, *batch).values()
    )


class PlainLoop:
    """The same training in eager fp32, channels first, unfused, reading each batch and loss."""

    def __init__(self, script: Any, cfg: Any, job: Any, examples: Any) -> None:
        self.cfg = cfg
        self.job = job
        self.examples = examples
        self.steps = itertools.count()
        networks, self.loss = plain_networks(script, cfg, examples)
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
        plain = PlainLoop(script, cfg, job, examples)
        side = MATRIX[job.device.type]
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
        flops = counter.get_total_flops()
        peak = 2 * side**3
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


def in_full(folder: Path, name: str, *shape: int, **changes: Any) -> tuple[Any, Any]:
    """With AdamW, as the plain loop has, and with every term of the GAN."""
    script, cfg = on_random_data(folder, name, *shape, **changes, optimizer="AdamW")
    weights = {k: v for k, v in vars(script.Settings()).items() if k.endswith("_weight")}
    return script, dataclasses.replace(cfg, **weights) if script.SCRIPT == "train_gan.py" else cfg


def throughput(folder: Path) -> dict[str, Any]:
    figures = {}
    for name, shape in DEMOS.items():
        figures[name] = race(*in_full(folder, name, *shape), ROUNDS)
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
            folder, name, channels, side, batch_size=batch, micro_batch=None, optimizer="AdamW"
        )
        if name == "fields_nbody" and side == small_side:
            cfg.crop = 16  # it trains on crops, which carry a margin
        shape = {"side": min(side, cfg.crop or side), "batch": batch}
        figures[name] = race(script, cfg, 12) | shape
    return figures


def pipeline(folder: Path) -> dict[str, Any]:
    """Each demo's crop, from as many samples as it has, of ten times the cells."""
    figures = {}
    for (name, (channels, side)), count in zip(DEMOS.items(), (128, 1024, 128, 256), strict=True):
        cfg = experiment(name)[1]
        shares = list[float]()

        def director(*given: Any, shares: list[float] = shares) -> Iterator[Any]:
            yield from itertools.islice(batches := given[-1], 2)
            for _ in range(ROUNDS):
                start = now()
                waited = 0.0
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


def loading(folder: Path) -> dict[str, Any]:
    """Samples a second on one thread, at the published sizes: the first release's, and today's.

    For a GPU, the host's part is timed with the meta device, which takes the work and does none.
    """
    figures = {}
    release = unpack_release(folder)
    cases = {
        "fields_nbody": (3, 256, 2),
        "score_cosmo_rea": (4, 128, 64),
        "score_quijote": (1, 128, 4),
    }
    for name, shape in cases.items():
        script, cfg = on_random_data(folder, name, *shape, device="cpu")
        with mock.patch.dict(
            sys.modules, common=load_module("released_common", release / "common.py")
        ):
            old = load_module("released", release / script.SCRIPT)
        rates = {}
        for title, module in {"release": old, "cpu": script, "host_for_a_gpu": script}.items():
            examples = module.load_data(cfg, {}, *[{}] * name.startswith("fields"))[0]
            examples.device = torch.device("meta") if title == "host_for_a_gpu" else None
            for step in range(8):  # to warm the caches
                examples.batch(step, [0])
            seconds: list[float] = []
            for step, _ in enumerate(turn(seconds, 3)):
                examples.batch(step, [0])
            rates[title] = 1 / seconds[0]
        figures[name] = rates
    return figures


def load_module(name: str, path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def take_turns(
    name: str, cfg: Any, environment: dict[str, str], steps: int, orders: Connection
) -> None:
    """One rank on one thread. At each order, it takes `steps` steps and says how long they took."""
    os.environ.update(environment)
    torch.set_num_threads(1)

    def director(_: Any, __: Any, batches: Iterator[Any]) -> Iterator[Any]:
        while orders.recv():
            start = now()
            yield from itertools.islice(batches, steps)
            orders.send(now() - start)

    with contextlib.redirect_stdout(sys.stderr):
        drive(experiment(name)[0], cfg, director)


def scaling(name: str, cfg: Any, steps: int, rounds: int) -> dict[str, Any]:
    """A lone rank, two ranks of one run, and two separate runs take turns."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    torchrun = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    torchrun |= {"TORCHELASTIC_RUN_ID": name, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    double = dataclasses.replace(cfg, batch_size=2 * cfg.batch_size)
    launches: list[tuple[Any, dict[str, str]]]
    launches = [(dataclasses.replace(cfg, run_dir=f"{cfg.run_dir}_{n}"), {}) for n in (0, 1)]
    launches += [(double, torchrun | {"RANK": rank}) for rank in "01"]
    spawn = multiprocessing.get_context("spawn")
    pipes = []
    processes = []
    for launch in launches:
        ours, theirs = spawn.Pipe()
        pipes.append(ours)
        arguments = (name, *launch, steps, theirs)
        processes.append(spawn.Process(target=take_turns, args=arguments))
        processes[-1].start()
        theirs.close()  # so that a rank's death is an error here, and not a wait

    def rate(pipes: list[Connection]) -> float:
        """Samples a second, until the slowest is done."""
        for pipe in pipes:
            pipe.send(True)
        return len(pipes) * steps * cfg.batch_size / max([pipe.recv() for pipe in pipes])

    try:
        rate(pipes)  # to warm up
        teams = pipes[:1], pipes[2:], pipes[:2]
        one, two, separate = np.array([[rate(team) for team in teams] for _ in range(rounds)]).T
    finally:
        for process in processes:
            process.kill()
            process.join()
    return {
        "samples_per_second": [np.median(one), np.median(two)],
        "ratio": np.median(two / one),
        "ratio_of_separate_runs": np.median(separate / one),
    }


def ranks(folder: Path) -> dict[str, Any]:
    """Each rank has the demo's batch. Two separate runs show what the machine allows."""
    return {
        name: scaling(name, on_random_data(folder, name, *shape, device="cpu")[1], steps, ROUNDS)
        for (name, shape), steps in zip(DEMOS.items(), (2, 6, 4, 2), strict=True)
    }
