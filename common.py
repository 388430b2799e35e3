"""The scripts' plumbing: settings, data, batches, the run folder and the prediction's file."""

import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import difflib
import fcntl
import functools
import glob
import hashlib
import importlib
import inspect
import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
import types
import typing
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch_ema import ExponentialMovingAverage
from tqdm import tqdm

FORMAT = 1  # of checkpoints
RELEASE = 2  # raise it when a default or an experiment is retuned: older runs then keep their own
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
DIVERGED = 100  # times a launch's first loss, or times 1 if that is less, on the same batch
PAUSE = 60  # seconds between lines of progress in a batch log
CROP_TRIES = 100  # for one that is not all missing
SLAB = 2**22  # values that a pass over the data holds at once
OPEN_FILES = 16  # of a source, as each map holds a file descriptor
ORDER, TRAIN, VALID, PREDICT, MIXING = range(5)  # independent streams of random numbers

Array = NDArray[Any]
Count = Annotated[int, "a whole number from 1 to 1e15", lambda value: 1 <= value <= 10**15]
Many = Annotated[int, "a whole number from 1 to 65536", lambda value: 1 <= value <= 65536]
Few = Annotated[int, "a whole number from 1 to 1024", lambda value: 1 <= value <= 1024]
FewOrZero = Annotated[int, "a whole number from 0 to 1024", lambda value: 0 <= value <= 1024]
Natural = Annotated[int, "a whole number from 0 to 2^64 - 1", lambda value: 0 <= value < 2**64]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Share = Annotated[float, "a number from 0 to 1", lambda value: 0 <= value <= 1]
Decay = Annotated[float, "a number from 0 and below 1", lambda value: 0 <= value < 1]
Transform = Literal["none", "log"]
Source = str | dict[str, Any] | tuple[str | dict[str, Any], ...]
Parameters = Source | tuple[float, ...]
Description = dict[str, Any]
Wraps = tuple[bool, ...]  # which axes wrap around
Vectors = tuple[tuple[Natural, ...], ...]
S = TypeVar("S")

DATA_KEYS: tuple[str, ...] = ("train_data", "train_input", "valid_data", "valid_input", "sensors")
DATA_KEYS += ("train_parameters", "valid_parameters", "static")
HELD_OUT_KEYS = ("valid_data", "valid_input", "valid_parameters", "input", "parameters")
CONTEXT = ("parameters", "static")  # the roles of the data that is no field of a sample
_QUIET = contextvars.ContextVar("quiet", default=False)  # inside `generate`


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_all(condition: Tensor, message: str) -> None:
    """Inside torch.func.vmap a tensor has no truth value, so this looks at its whole batch."""
    require(torch.func.debug_unwrap(condition.all()).all(), message)


def require_memory(size: float, what: str, keys: str) -> None:
    """Refuse at once what the system would otherwise kill without a word."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needs = f"{what} does not fit in memory: {size / 1e9:.3g} GB, of {memory / 1e9:.3g} GB"
    require(size <= memory, f"{needs}; lower {keys}")


def require_room_for(network: Callable[..., nn.Module], *arguments: Any) -> None:
    """Count a network's weights before any is allocated."""
    with torch.device("meta"):
        size = sum(weight.nbytes for weight in network(*arguments).parameters())
    require_memory(5 * size, "the network, with its gradients and averages,", "widths or patch")


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        message = str(error)
        if isinstance(error, MemoryError | RuntimeError):
            too_large = re.search(
                "allocate memory|out of memory|size calculation overflow", message
            )
            if isinstance(error, RuntimeError) and not too_large:
                raise
            message = f"out of memory ({message}); lower micro_batch, crop, tile or widths"
        if int(os.environ.get("LOCAL_RANK", 0)):
            # If the first rank fails too, torchrun ends this one before it repeats the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)


def say(message: str) -> None:
    """Print once for the whole job."""
    if not int(os.environ.get("RANK", 0)) and not _QUIET.get():
        print(message, flush=True)


def warn(message: str) -> None:
    """Of something that may well be wrong. Inside `generate`, it is a Python warning."""
    if _QUIET.get():
        warnings.warn(message, stacklevel=2)
    say(f"warning: {message}")


def expand(path: str | Path) -> Path:
    """With ~ as the home folder, which no shell expands in config.json. What exists goes first."""
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))


class _Lines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip():
            say(text.strip())
        return len(text)


def progress_bar(name: str, work: int | Sequence[Any], done: int = 0) -> "tqdm[Any]":
    """Over a count or a list: a bar on a terminal, and in a batch log a plain line each minute."""
    silent = int(os.environ.get("RANK", 0)) > 0 or _QUIET.get()
    style: dict[str, Any] = {"leave": False, "disable": silent}
    if not sys.stderr.isatty():
        line = "{desc}: {n} of {total}, {rate_fmt}, {remaining} left"
        style |= {"file": _Lines(), "bar_format": line, "delay": PAUSE, "mininterval": PAUSE}
        style |= {"maxinterval": math.inf}
    return tqdm(range(work) if isinstance(work, int) else work, name, initial=done, **style)


# Settings


def _convert(value: Any, kind: Any) -> Any:
    """Return a JSON value as the type `kind`, or raise a ValueError that says what it must be."""
    origin = typing.get_origin(kind) or kind
    args = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = []
        for option in args:
            try:
                return _convert(value, option)
            except ValueError as expected:
                options.append(str(expected))
        raise ValueError(", or ".join(options))
    if origin is Annotated:
        with contextlib.suppress(ValueError):
            if args[2](number := _convert(value, args[0])):
                return number
        raise ValueError(args[1])
    if origin is Literal:
        if value in args:
            return args[args.index(value)]
        raise ValueError(" or ".join(map(json.dumps, args)))
    if origin is tuple:
        if isinstance(value, list | tuple) and (args[-1] is ... or len(value) == len(args)):
            return tuple(_convert(item, args[0]) for item in value)
        raise ValueError("a list" if args[-1] is ... else f"a list of {len(args)}")
    if origin is int and (count := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG])i", str(value))):
        value = float(count[1]) * 1024 ** " KMG".index(count[2])
    if origin in (int, float):
        if type(value) in (int, float) and abs(value) < 1e308 and origin(value) == value:
            return origin(value)
    elif isinstance(value, origin):
        return value
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
    raise ValueError((names | {dict: "an object", type(None): "null"})[origin])


def _require_known(name: str, known: Sequence[str], what: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0) or ["none"]
        raise InputError(f"unknown {what} '{name}'; the nearest is '{nearest[0]}'")


def build(cls: type[S], values: dict[str, Any], what: str = "key") -> S:
    """Make a dataclass from JSON values, checked against its annotations."""
    kinds = typing.get_type_hints(cls, include_extras=True)
    checked = {}
    for key, value in values.items():
        _require_known(key, list(kinds), what)
        try:
            checked[key] = _convert(value, kinds[key])
        except ValueError as expected:
            raise InputError(
                f"{key}={json.dumps(value, default=repr)}: expected {expected}"
            ) from None
    return cls(**checked)


def parse_json(text: str | bytes, where: object) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in collections.Counter(key for key, _ in pairs).items():
            require(count == 1, f"{where}: '{key}' is given twice; keep one")
        return dict(pairs)

    def depth(value: Any) -> int:
        inner = list(value.values()) if isinstance(value, dict) else value
        return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0

    with contextlib.suppress(RecursionError):
        if depth(value := json.loads(text, object_pairs_hook=unique)) <= 32:
            return value
    raise InputError(f"{where} nests lists or objects more than 32 deep, as no setting does")


def read_json(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes(), path)
    except ValueError as error:
        raise InputError(f"{path}: {error}; JSON allows no trailing comma or comment") from None


def read_config(path: Path) -> dict[str, dict[str, Any]]:
    config = read_json(path)
    shaped = isinstance(config, dict) and all(isinstance(each, dict) for each in config.values())
    require(shaped, f'{path} must map names to settings, as in {{"mine": {{"steps": 100}}}}')
    return dict(config)


def parse_value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return parse_json(text, f"the value {text[:30]}")
    except ValueError:
        return text


def as_words(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def _inherit(values: dict[str, Any], given: dict[str, Any], name: str, chosen: bool) -> Any:
    """An experiment's settings beneath other data. Its held-out data stays if it was chosen."""
    data = [key for key in given if key in DATA_KEYS and key != "static" and given[key]]
    if all(given[key] == values.get(key) for key in data):
        return values
    if not chosen:
        values = {key: value for key, value in values.items() if key not in HELD_OUT_KEYS}
    if inherited := {key: value for key, value in values.items() if key not in given}:
        say(f"from the experiment '{name}': {as_words(inherited)}")
    if mixed := [key for key in inherited if key in DATA_KEYS and inherited[key]]:
        warn(f"you gave {' and '.join(data)}, but {' and '.join(mixed)} still come from '{name}'")
    return values


def parse_command_line(cls: type[S], script: str, usage: str | None) -> tuple[str, S]:
    """Return "train" or "predict", and the defaults under the experiment under `key=value`.

    `script` is the file's original name: a renamed copy still runs that file's experiments.
    """
    source = inspect.getsource(cls) if {"-h", "--help"} & set(sys.argv) else ""
    keys = re.findall(r"^    (\w+): .*  # (.*)$", source, re.MULTILINE)
    lines = [f"  {key}={json.dumps(getattr(cls, key))}\n      {meaning}" for key, meaning in keys]
    parser = argparse.ArgumentParser(
        description=usage,
        epilog="\n".join(["keys, with their defaults:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", metavar="[train|predict] key=value")
    parser.add_argument("--config", type=expand, metavar="FILE", help="default: ./config.json")
    parser.add_argument("--experiment", metavar="NAME", help="which of the file's experiments")
    args = parser.parse_intermixed_args()
    command = args.words.pop(0) if args.words[:1] in (["train"], ["predict"]) else "train"

    path = args.config or Path("config.json")
    program = Path(sys.argv[0])
    name = args.experiment or script.removeprefix("train_").removesuffix(".py")
    config = read_config(path) if args.config or args.experiment or path.exists() else {}
    if args.experiment:
        _require_known(name, list(config), f"experiment in {path}:")
    values = config.get(name, {})
    owner = values.pop("script", script)
    require(owner in (script, program.name), f"experiment '{name}' is for {owner}; run that")

    given = {}
    for word in args.words:
        key, equals, text = word.partition("=")
        require(equals, f"'{word}': expected train or predict first, then key=value")
        given[key] = parse_value(text)
    for layer in (values, given):
        both = layer.get("steps") and layer.get("samples")
        require(not both, "give steps or samples, not both")
    if "steps" in given:
        values.pop("samples", None)
    run_dir = f"runs/{name}" if program.name == owner else f"runs/{program.stem}_{name}"
    values = {"run_dir": run_dir} | _inherit(values, given, name, bool(args.experiment)) | given
    for key in values.keys() & {"run_dir", "checkpoint", "output", "init_from"}:
        if str(values[key]).startswith("~"):
            values[key] = str(expand(values[key]))
    cfg: Any = build(cls, values)
    apart = command == "predict" or Path(cfg.run_dir, "config.json").resolve() != path.resolve()
    clash = f"run_dir='{cfg.run_dir}' would write over {path}, where experiments are kept"
    require(apart, f"{clash}; give the run a folder of its own")
    return command, cfg


def command_line_keys() -> set[str]:
    return {word.partition("=")[0] for word in sys.argv[1:]}


def one_each(value: Any, count: int, key: str, what: str) -> tuple[Any, ...]:
    """Spread a setting that is one value, or one for each channel or axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    require(len(values) == count, f"{key} has {len(values)} values; give 1, or {count}: {what}")
    return values


def require_same(before: dict[str, Any], now: dict[str, Any], where: str, fix: str) -> None:
    for key in now:
        changed = f"{key} is {now[key]}, but was {before.get(key)} in {where}"
        require(now[key] == before.get(key), f"{changed}; {fix}")


# The launch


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


def claim_device(cfg: Any) -> torch.device:
    """This rank's GPU, or the CPU, set up for speed."""
    # Denormal gradients can slow a CPU tenfold. This is first, as only new threads inherit it.
    torch.set_flush_denormal(True)
    gpus = torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cfg.device == "cpu" or (cfg.device == "auto" and not gpus):
        if cfg.device == "auto" and os.environ.get("SLURM_JOB_GPUS"):
            warn(f"this job has GPUs, but torch {torch.__version__} finds none: it takes the CPU")
        _count_cores(local_ranks, 1)
        return torch.device("cpu")
    few = f"device: this node has {gpus} GPUs for {local_ranks} ranks"
    require(gpus >= local_ranks, f"{few}; lower --nproc_per_node or set device=cpu")
    _count_cores(local_ranks, 1 + cfg.workers)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:  # counting GPUs needs neither a recent driver nor kernels for them, but this does
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot run on this GPU ({str(error).splitlines()[0]})"
        wheel = f"torch=={torch.__version__.partition('+')[0]}+cu126"
        fix = f"For a V100 or older, or a driver before 580, install {wheel} as pytorch.org shows"
        raise InputError(f"{cause}. {fix}; or set device=cpu") from None
    torch.backends.cudnn.benchmark = True
    return device


def _count_cores(ranks: int, each: int) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
    if cores < ranks * each:
        fix = f"under SLURM, ask for --cpus-per-task={ranks * each}"
        warn(f"this node's {ranks} ranks need {ranks * each} CPUs, but have {cores}; {fix}")


def on_first_rank(job: Job, action: Callable[[], S]) -> S:
    """Do something once, and give every rank its result or its InputError."""
    outcome: list[Any] = [None, None]
    if job.rank == 0:
        try:
            outcome[0] = action()
        except InputError as error:
            outcome[1] = str(error)
    if job.ranks > 1:
        dist.broadcast_object_list(outcome)
    require(outcome[1] is None, outcome[1])
    return outcome[0]


@contextlib.contextmanager
def catching_signals(note: Callable[[int], None]) -> Iterator[None]:
    """Pass on the signals by which a person or a scheduler asks for a stop."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other can catch them
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                previous = signal.signal(number, lambda number, _: note(number))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def rendezvous(timeout: datetime.timedelta) -> tuple[dist.Store, int, int]:
    """The store where the ranks meet, this one's number and their count."""
    if not dist.is_torchelastic_launched():
        return dist.HashStore(), 0, 1
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    # The store outlives a restart, with dead ranks' addresses: each start gets its own keys.
    return dist.PrefixStore(f"start {(store.add('arrivals', 1) - 1) // ranks}", store), rank, ranks


def average_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A hook for DDP, which regroups the gradients after its first step, and so a ring's sums.

    With it their order is fixed, and a resumed run keeps even its last bits.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: functools.reduce(torch.add, parts) / len(parts))


def compile_network(network: nn.Module) -> Callable[..., Any]:
    """torch.compile would take the backward pass to run under autocast, fp32 regions and all."""
    importlib.import_module("torch._functorch.config").backward_pass_autocast = "off"  # type: ignore[attr-defined]
    return torch.compile(network, dynamic=False)


def choose_dtype(cfg: Any, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without AMX, Intel's bf16 is slower than its fp32; only AMD has SSE4a
        cpu = torch.cpu.get_capabilities()
        fast = cpu.get("amx_bf16") or cpu.get("sse4a")
        native_bf16 = bool(fast) and torch.cpu._is_avx512_bf16_supported()
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return dtypes.get(cfg.precision, torch.bfloat16 if native_bf16 else torch.float32)


# Descriptions. NAME.about.json says what NAME.npy holds; docs/data.md has its keys.


def description_file(path: str | Path) -> Path:
    return expand(path).with_suffix(".about.json")


def _fingerprint(path: str | Path) -> int:
    """Of a file's two ends: enough to tell that another has taken its name."""
    with expand(path).open("rb") as file:
        start = file.read(2**16)
        file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
        return zlib.crc32(start + file.read())


def write_description(path: Path, description: Description) -> None:
    own = {key: value for key, value in description.items() if key != "file"}
    _replace(description_file(path), json.dumps(own | {"fingerprint": _fingerprint(path)}).encode())


def read_description(path: str | Path) -> Description:
    """Empty for a file that has none."""
    about = description_file(path)
    if not (str(path).endswith(".npy") and about.exists()):
        return {}
    description = read_json(about)
    whole = isinstance(description, dict) and {"channels", "sides", "fingerprint"} <= {*description}
    require(whole, f"{about} is no description; remove it, or convert the data again")
    if description.pop("fingerprint") != _fingerprint(path):
        warn(f"{path} has changed since {about} described it, so that is ignored; remove it")
        return {}
    return dict(description, file=str(path))


def require_alike(a: Description, b: Description, *aspects: str, slack: float = 0.1) -> None:
    """Refuse files that differ in "channels", "orientation", "place", "times" or "step".

    Places may be `slack` of the coarser grid's cells apart. What either does not state passes.
    """
    if not (a and b):
        return
    checks = {"channels": _unlike_channels, "times": _unlike_times, "step": _unlike_step}
    checks["orientation"] = functools.partial(_unlike_grid, slack=math.inf)
    checks["place"] = functools.partial(_unlike_grid, slack=slack)
    for aspect in aspects:
        for difference in checks[aspect](a, b):
            raise InputError(f"{a['file']} and {b['file']} do not belong together: {difference}")


def _unlike_channels(a: Description, b: Description) -> Iterator[str]:
    """Names vary between producers, so one counts only if the other file has it elsewhere."""
    first, second = ([each.get("name") for each in file["channels"]] for file in (a, b))
    for index, (p, q) in enumerate(zip(a["channels"], b["channels"], strict=False)):
        if p and q and p["name"] != q["name"] and (p["name"] in second or q["name"] in first):
            yield f"their channels are {first} and {second}; convert them in one order"
        if p.get("si") and q.get("si") and p["si"] != q["si"]:
            units = f"channel {index} is in {p['units']} and in {q['units']}"
            yield f"{units}; convert one with --to-units"


def _unlike_grid(a: Description, b: Description, slack: float) -> Iterator[str]:
    for name in a.get("corners", {}).keys() & b.get("corners", {}).keys():
        p, q = (np.array(file["corners"][name]) for file in (a, b))
        if p.shape != q.shape:
            continue
        spans = np.array([[np.diff(x, axis=axis).mean() for axis in range(x.ndim)] for x in (p, q)])
        cell = abs(spans / [a["sides"], b["sides"]]).max()
        apart = (p - q + 180) % 360 - 180 if name == "longitude" else p - q
        if spans[0] @ spans[1] <= 0 or abs(apart).max() > slack * cell:
            runs = " and ".join(f"from {x.flat[0]:g} to {x.flat[-1]:g}" for x in (p, q))
            yield f"between their corners, {name} runs {runs}; convert one --onto the other"


def _unlike_times(a: Description, b: Description) -> Iterator[str]:
    """A date is like any hour of that day, and a month like any of its days."""
    for row, (p, q) in enumerate(zip(a.get("times", ()), b.get("times", ()), strict=False)):
        if p and q and not (p.startswith(q) or q.startswith(p)):
            yield f'the dates of sample {row} are {p} and {q}; line them up with --onto or "rows"'


def _unlike_step(a: Description, b: Description) -> Iterator[str]:
    if a.get("step") and b.get("step") and not math.isclose(a["step"], b["step"], rel_tol=0.15):
        steps = f"their steps in time are {a['step'] / 3600:g} and {b['step'] / 3600:g} hours"
        yield f"{steps}; average both to one step"


# Data


@dataclasses.dataclass(frozen=True)
class _Selection:
    path: str = ""
    key: str | None = None
    rows: tuple[Natural, Natural] | tuple[Natural, Natural, Natural] | str | None = None
    channels: tuple[Natural, ...] | None = None
    layout: Literal["NX", "CX"] | None = None


def open_array(path: str, key: str | None = None) -> Array:
    try:
        array = np.load(expand(path), mmap_mode="r")
        if not isinstance(array, np.ndarray):
            with array as archive:
                names = [name for name in archive.files if name != "split" or key == name]
                key = names[0] if key is None and len(names) == 1 else key
                require(key in names, f'{path} holds {names}, not {key}; pick one with "key"')
                return archive[key]
    except InputError:
        raise
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and mmap raise
        reason = str(error).split(". ")[0]  # what follows advises unpickling
        fix = "save it with numpy.save, or see tools/convert.py for NetCDF, Zarr and HDF5"
        raise InputError(f"cannot read {path}: {reason}; {fix}") from None
    require(key is None, f"{path} has no member '{key}': that needs a .npz archive")
    return array


def open_table(path: str) -> Array:
    """Numbers in text, separated by commas, semicolons or spaces, with or without a header."""
    try:
        lines = expand(path).read_text("utf-8-sig").splitlines()
        lines = [line for line in lines if line.partition("#")[0].strip()]
        require(lines, f"{path} holds no numbers")
        delimiter = next((mark for mark in ";\t," if mark in lines[-1]), None)
        read = functools.partial(np.loadtxt, delimiter=delimiter, quotechar='"', ndmin=2)
        header = not re.search(r'(^|[\s,;"])[-+]?\.?\d', lines[0])
        return read(lines[header:])
    except ValueError as error:
        fix = "save a table of numbers as UTF-8, with decimal points and no empty cell"
        raise InputError(f"cannot read {path}: {error}; {fix}") from None


def natural_order(path: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def library_of(x: Array | Tensor) -> Any:
    return torch if isinstance(x, Tensor) else np


def beside(x: Array | Tensor, array: Array) -> Any:
    """`array` as `x` is: for a tensor, one on its device, and of its precision."""
    if not isinstance(x, Tensor):
        return array
    values = torch.from_numpy(array)
    return values.to(x.device, x.dtype if values.is_floating_point() else None, non_blocking=True)


def _to_numpy(x: Array | Tensor) -> Array:
    if isinstance(x, Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return np.ma.filled(x.astype(np.float64), np.nan) if np.ma.is_masked(x) else np.asarray(x)


def matching(path: str) -> list[str]:
    """The file of this name, or else those of this glob."""
    path = str(expand(path)) if path.startswith("~") else path
    return [path] if os.path.exists(path) else sorted(glob.glob(path), key=natural_order)


def files_in(value: Any, folder: str = "") -> list[str]:
    """The files that a source, or any nest of sources, names from a folder. None is opened."""
    if isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return [path for each in inner for path in files_in(each, folder)]
    names = {value, *value.split(",")} if isinstance(value, str) else ()
    paths = [os.path.join(folder, os.path.expanduser(name)) for name in names]
    return [path for each in paths for path in matching(each)]


def require_spared(path: Path, files: Collection[str], what: str = "the input") -> None:
    clash = path.exists() and any(map(path.samefile, files))
    require(not clash, f"output {path} would overwrite {what}; choose another name")


def _header_and_size(path: str) -> tuple[bytes, int]:
    with open(path, "rb", buffering=0) as file:
        return file.read(256).partition(b"}")[0], file.seek(0, os.SEEK_END)


class _Files:
    """One path, glob, object or array of a source: which row of which file each sample is.

    With `ndim=1` it is a table of parameters, whose samples are (P, 1).
    """

    def __init__(self, source: Any, ndim: int, layout: str | None) -> None:
        self.array = source if isinstance(source, np.ndarray | Tensor) else None
        source = source if self.array is None else "the array"
        values = source if isinstance(source, dict) else {"path": source}
        self.pick = pick = build(_Selection, values, "key in a data source")
        require(pick.path, f'{json.dumps(source)} needs a "path"')
        path = os.path.expanduser(pick.path)
        single = self.array is not None or os.path.exists(path)
        self.paths = [path] if single else matching(path)
        fix = "run `python tools/demo_data.py`" if "data/demo/" in path else "check the path"
        require(self.paths, f"no file matches {path} from {Path.cwd()}; {fix}")
        self.ndim = ndim
        self.layout = pick.layout or layout or ("NX" if single else "CX")
        self.stack = functools.lru_cache(maxsize=OPEN_FILES)(self._stack)
        many = len(self.paths) > OPEN_FILES and self.paths[0].endswith(".npz")
        self.unpacked = tempfile.TemporaryDirectory() if many else None

        self.shape = self.stack(0).shape[1:]
        self.counts = []
        shapes: dict[object, tuple[int, ...]] = {}
        rows = []
        for file, name in enumerate(self.paths):
            kind = _header_and_size(name) if name.endswith(".npy") and not single else file
            if kind not in shapes:  # opening an array takes ten times as long as that look
                shapes[kind] = self.stack(file).shape
            count, *shape = shapes[kind]
            unlike = f"{name} has samples of {tuple(shape)}, but {self.paths[0]} of {self.shape}"
            require(tuple(shape) == self.shape, f"{unlike}; all must agree")
            self.counts.append(count)
            chosen = np.arange(count)
            if isinstance(pick.rows, str):
                split = open_array(name, "split").astype(str)
                require(split.shape == (count,), f"{name}: split must name each of {count} rows")
                chosen = chosen[split == pick.rows]
            rows.append(np.array([np.full(len(chosen), file), chosen]).T)
        self.rows = np.concatenate(rows)
        if isinstance(pick.rows, tuple):
            total = len(self.rows)
            require(pick.rows[1] <= total, f"{path}: rows {list(pick.rows)} pass its {total} rows")
            require(0 not in pick.rows[2:], f"{path}: the step of rows must be at least 1")
            self.rows = self.rows[slice(*pick.rows)]
        require(len(self.rows), f"{path}: rows={json.dumps(pick.rows)} selects no sample")
        self.channels = list(range(self.shape[0]) if pick.channels is None else pick.channels)
        inside = self.channels and max(self.channels) < self.shape[0]
        require(inside, f"{path}: channels {self.channels} must be from 0 to {self.shape[0] - 1}")
        self.follows_gap = np.zeros(len(self.rows), bool)
        self.description = self._describe() if self.array is None else {}

    def _describe(self) -> Description:
        """Of the chosen rows and channels, if every file has a description."""
        files = list(itertools.takewhile(bool, map(read_description, self.paths)))
        if len(files) < len(self.paths) or len(files[0]["channels"]) != self.shape[0]:
            return {}
        for other in files[1:]:
            require_alike(files[0], other, "channels", "orientation", "step")
        gaps = [set(file.get("gaps", ())) for file in files]
        self.follows_gap[:] = [row in gaps[file] for file, row in self.rows.tolist()]
        chosen = {"channels": [files[0]["channels"][channel] for channel in self.channels]}
        chosen["gaps"] = np.flatnonzero(self.follows_gap).tolist()
        dated = all("times" in file for file in files)
        chosen["times"] = [files[file]["times"][row] for file, row in self.rows] if dated else []
        return files[0] | chosen

    def _open(self, file: int) -> Array:
        """Archives too many to hold are unpacked once, or each sample would cost a whole one."""
        path = self.paths[file]
        if self.ndim == 1 and not path.endswith((".npy", ".npz")):
            return open_table(path)
        if not self.unpacked:
            return open_array(path, self.pick.key)
        plain = Path(self.unpacked.name, f"{file}.npy")
        if not plain.exists():  # the first pass, in __init__, comes before any thread
            with _writing(plain):
                np.save(plain, open_array(path, self.pick.key))
        return open_array(str(plain))

    def _stack(self, file: int) -> Array:
        path = self.paths[file]
        array = _to_numpy(self._open(file) if self.array is None else self.array)
        array = array[..., None] if self.ndim == 1 and array.ndim < 3 else array
        require(array.dtype.kind in "biuf", f"{path} holds {array.dtype}; save real numbers")
        leading = array.ndim - self.ndim
        problem = f"{path} has shape {array.shape}, not (N, C, *grid) with ndim={self.ndim}"
        require(0 <= leading <= 2 and array.size, f"{problem}; check ndim and the file")
        missing = {0: (0, 1), 1: (1,) if self.layout == "NX" else (0,), 2: ()}[leading]
        return np.expand_dims(array, missing)


def _runs(cells: Array) -> tuple[list[tuple[slice, slice]], Array]:
    """Where each run of consecutive cells comes from and goes to; and each cell's place in that.

    A cell that is repeated, as beyond an edge, is read once.
    """
    fresh = np.ones(len(cells), bool)
    fresh[1:] = cells[1:] != cells[:-1]
    kept = cells[fresh]
    ends = [0, *(np.flatnonzero(kept[1:] - kept[:-1] != 1) + 1).tolist(), len(kept)]
    spans = [slice(*pair) for pair in itertools.pairwise(ends) if len(kept)]
    return [(slice(kept[to.start], kept[to.stop - 1] + 1), to) for to in spans], fresh.cumsum() - 1


class Fields:
    """The samples (C, *grid) of a data source, read on demand.

    `channels`, where known, is enforced, and settles whether a lone leading axis is N or C.
    """

    def __init__(
        self,
        name: str,
        source: Source | Array | Tensor,
        ndim: int,
        channels: int | None = None,
        why: str = "the model needs",
    ) -> None:
        self.name = name
        counts = []
        if isinstance(source, str) and "," in source and not os.path.exists(source):
            source = source if glob.glob(source) else tuple(source.split(","))  # as map2map joins
        sources = source if isinstance(source, tuple | list) else (source,)
        require(sources, f"{name} is an empty list; name a file")
        for layout in (None, "NX", "CX"):
            self.parts = [_Files(each, ndim, layout) for each in sources]
            counts.append(sum(len(part.channels) for part in self.parts))
            if channels in (None, counts[-1]):
                break
        else:
            raise InputError(f"{name} has {counts[0]} channels; {why} {channels}")
        sizes = {part.pick.path: (len(part.rows), *part.shape[1:]) for part in self.parts}
        agree = len({(len(part.rows), part.shape[1:]) for part in self.parts}) == 1
        require(agree, f"{name}: joined sources must agree in (N, *grid), but are {sizes}")
        self.channels = counts[-1]
        self.grid = self.parts[0].shape[1:]
        self.shape = (len(self), self.channels, *self.grid)
        self.whole_cells = False  # whether a cell is of use only with all of its channels
        self.blank = np.zeros(len(self), bool)  # the samples with no such cell, once surveyed
        self.shared = False  # whether all ranks make its statistics together
        self.stamp = self._stamp()
        for part in self.parts[1:]:
            _require_in_step(self.parts[0], part)
        self.description = next((p.description for p in self.parts if p.description), {})
        if self.description:
            known = [p.description.get("channels", [{}] * len(p.channels)) for p in self.parts]
            self.description = self.description | {"channels": list(itertools.chain(*known))}

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    def read(
        self, row: int | range, cells: Sequence[Array] | slice | None = None, device: Any = None
    ) -> Any:
        """One sample in float64. `cells` holds indices for each axis, or a slice of the first.

        With a `device` it is a tensor there, and the host does no more than copy bytes. A range of
        rows is joined along the channels.
        """
        channels = []
        for at, part in itertools.product(row if isinstance(row, range) else [row], self.parts):
            file, position = part.rows[at].tolist()
            sample = np.asarray(part.stack(file))[position]
            channels += [sample[channel] for channel in part.channels]
        if not isinstance(cells, Sequence):
            index = slice(None) if cells is None else cells
            return np.array([each[index] for each in channels], np.float64, order="C")
        axes = zip(cells, self.grid, strict=True)
        runs, repeats = zip(*(_runs(np.arange(side)[along]) for along, side in axes), strict=True)
        stored = np.result_type(np.float32, *{each.dtype for each in channels})
        sides = [sum(to.stop - to.start for _, to in own) for own in runs]
        x: Any = np.empty((len(channels), *sides), stored if device else np.float64)
        for block in itertools.product(*runs):
            source, target = zip(*block, strict=True)
            for channel, values in enumerate(channels):
                x[channel][target] = values[source]
        x = torch.from_numpy(x).to(device).double() if device else x
        for axis, places in enumerate(repeats, start=1):
            if len(places) > x.shape[axis]:
                x = (
                    x.index_select(axis, torch.tensor(places, device=device))
                    if device
                    else x.take(places, axis)
                )
        return x

    def locate(self, row: int, channel: int = 0) -> str:
        """Where a sample is, for a message."""
        part = [part for part in self.parts for _ in part.channels][channel]
        file, position = part.rows[row].tolist()
        return part.paths[file] + (f", row {position}" if part.counts[file] > 1 else "")

    def describe(self, row: int, channel: int = 0) -> str:
        return f"{self.name} ({self.locate(row, channel)}), sample {row}"

    def files(self) -> list[str]:
        return [path for part in self.parts if part.array is None for path in part.paths]

    def _stamp(self) -> int | None:
        """A number that changes if a file is touched or other rows are chosen. Arrays have none."""
        if any(part.array is not None for part in self.parts):
            return None
        files = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, self.files())]
        return zlib.crc32(repr((files, [part.pick for part in self.parts])).encode())

    def slabs(self) -> list[slice]:
        """Slices for `read` that cover a sample, however large, in pieces of bounded size."""
        depth = max(SLAB // (self.channels * math.prod(self.grid[1:])), 1)
        return [slice(start, start + depth) for start in range(0, self.grid[0], depth)]

    def window_starts(self, length: int) -> Array:
        """The rows that begin `length` consecutive rows of one file, with no gap in time."""
        starts = np.arange(max(len(self) - length + 1, 0))
        for part in self.parts:
            span = part.rows[starts + length - 1] - part.rows[starts]
            starts = starts[(span == (0, length - 1)).all(axis=1)]
            gaps = part.follows_gap.cumsum()
            starts = starts[gaps[starts + length - 1] == gaps[starts]]
        return starts


class Coarsened(Fields):
    """The block means of other fields, over the cells that are known."""

    def __init__(self, fine: Fields, factor: int) -> None:
        uneven = f"{fine.name} has the grid {fine.grid}, which factor={factor} does not divide"
        require(not any(side % factor for side in fine.grid), f"{uneven}; trim it")
        vars(self).update(vars(fine))
        self.fine = fine
        self.blocks = Blocks(factor)
        self.name = f"{fine.name} in block means"
        self.grid = tuple(side // factor for side in fine.grid)
        self.shape = (len(self), self.channels, *self.grid)

    def read(self, row: Any, cells: Any = None, device: Any = None) -> Any:
        if not isinstance(cells, Sequence):
            first, *others = map(np.arange, self.grid)
            cells = [first[cells or slice(None)], *others]
        within = np.arange(self.blocks.factor)
        fine = [np.add.outer(along * len(within), within).ravel() for along in cells]
        x = self.fine.read(row, fine, device)[None]
        xp = library_of(x)
        counts = self.blocks.sums(xp.where(xp.isnan(x), 0.0, 1.0))
        return (self.blocks.sums(xp.nan_to_num(x)) / xp.where(counts > 0, counts, math.nan))[0]

    def slabs(self) -> list[slice]:
        depth = max(self.fine.slabs()[0].stop // self.blocks.factor, 1)
        return [slice(start, start + depth) for start in range(0, self.grid[0], depth)]


class _Differentiable(Fields):
    """A tensor's samples, read as tensors, so that gradients reach it."""

    def __init__(self, x: Tensor, norm: "Normalization", name: str = "input") -> None:
        require(not x.is_complex(), f"{name} holds {x.dtype}; give real numbers")
        super().__init__(name, np.broadcast_to(0, x.shape), norm.mean.ndim - 1, len(norm.mean))
        self.x = x.reshape(self.shape)

    def detached(self) -> Fields:
        """The values, which inside torch.func only DLPack can reach. Those of a vmap are joined."""
        values = np.from_dlpack(torch.func.debug_unwrap(self.x.detach().cpu().double()))
        return Fields(self.name, values.reshape(-1, *self.shape[1:]), len(self.grid))

    def read(self, row: Any, cells: Any = None, device: Any = None) -> Any:
        x = self.x[row][:, *np.ix_(*cells)].double()
        return x.where(~x.isnan(), math.nan)  # so that a missing cell's gradient is 0


def open_fields(
    cfg: Any, split: str, like: dict[str, Fields], factor: int | None = 1
) -> dict[str, Fields]:
    """The "data", "input", "parameters" and "static" of a split, where given.

    They have as many channels as those `like`. With no `factor`, the grids tell it.
    """
    fields = {}
    for role, ndim in {"data": cfg.ndim, "input": cfg.ndim, "parameters": 1}.items():
        if (source := getattr(cfg, f"{split}_{role}", None)) is not None:
            channels = like[role].channels if role in like else None
            fields[role] = Fields(f"{split}_{role}", source, ndim, channels)
            fields[role].shared = True
    unset = "train_data is not set; give train_data=FILE or --experiment NAME"
    require("data" in fields or split != "train", unset)
    if "data" not in fields:
        return {}
    data = fields["data"]
    both = not like or ("parameters" in like) == ("parameters" in fields)
    require(both, "give both train_parameters and valid_parameters, or neither")
    for other in list(fields.values())[1:]:
        fewer, more = sorted((data, other), key=len)
        if len(fewer) < len(more):
            counts = f"{more.name} has {len(more)} samples, but {fewer.name} has {len(fewer)}"
            unpaired = f"{first_unpaired(fewer, more)} has no partner"
            raise InputError(f"pairs must agree; {counts}: {unpaired}")
        corner = getattr(cfg, "alignment", None) == "corner"
        _require_in_step(data.parts[0], other.parts[0], slack=0.6 if corner else 0.1)
    if given := fields.get("input"):
        paired = like.get("input") and like["data"].grid[0] // like["input"].grid[0]
        factor = factor or paired or max(data.grid[0] // given.grid[0], 1)
        pair = f"{given.locate(0)} has the grid {given.grid}, and {data.locate(0)} {data.grid}"
        fits = data.grid == tuple(side * factor for side in given.grid)
        require(fits, f"pairs must agree; {pair}, whose sides must be {factor} times as long")
    if split == "train" and getattr(cfg, "static", None) is not None:
        fields["static"] = open_static(cfg, data.grid)
        require_alike(data.description, fields["static"].description, "place")
    return fields


def open_pairs(cfg: Any, split: str, like: dict[str, Fields]) -> dict[str, Fields]:
    """The targets and inputs of "train" or "valid"."""
    coarsens = cfg.train_input is None and cfg.factor > 1 and cfg.alignment == "centre"
    for key in (f"{split}_data", f"{split}_input")[: 1 if coarsens else 2]:
        require(getattr(cfg, key) is not None, f"{key} is not set; give {key}=FILE")
    require(coarsens or not cfg.conserve, "conserve needs a factor, and train_input=null")
    fields = open_fields(cfg, split, like, cfg.factor)
    if "input" not in fields:
        fields["input"] = Coarsened(fields["data"], cfg.factor)
    return fields


def open_static(cfg: Any, grid: tuple[int, ...]) -> Fields:
    """One sample, (C, *grid). Coordinates run from -1 to 1, or if periodic round a circle."""
    source = cfg.static
    if isinstance(source, str) and source == "coordinates":
        lines = np.meshgrid(*[np.linspace(-1, 1, 2 * n + 1)[1::2] for n in grid], indexing="ij")
        circles = [[np.cos(np.pi * line), np.sin(np.pi * line)] for line in lines]
        axes = zip(lines, circles, cfg.wraps, strict=True)
        source = np.concatenate([circle if wrap else [line] for line, circle, wrap in axes])
    maps = Fields("static", source, cfg.ndim)
    if len(maps) > 1 and maps.channels == len(maps.parts):  # a lone leading axis is C here
        maps = Fields("static", source, cfg.ndim, sum(part.counts[0] for part in maps.parts))
    wrong = f"static ({maps.locate(0)}) has the shape {maps.shape}"
    require(
        (len(maps), maps.grid) == (1, grid), f"{wrong}; it must be (C, *grid) on the grid {grid}"
    )
    return maps


def _shared_start(sequences: Sequence[Sequence[Any]]) -> int:
    """How many items they all begin with."""
    alike = itertools.takewhile(lambda items: len({*items}) == 1, zip(*sequences, strict=False))
    return sum(1 for _ in alike)


def _labels(paths: Sequence[str]) -> list[tuple[int | str, ...]]:
    """What tells the files of a glob apart: the words and numbers that they do not all share."""
    names = [re.findall(r"\d+|[^\W\d_]+", path) for path in paths]
    start = _shared_start(names)
    end = _shared_start([name[::-1] for name in names])
    own = [name[start : len(name) - end] for name in names]
    return [tuple(int(word) if word.isdecimal() else word for word in name) for name in own]


def _require_in_step(a: _Files, b: _Files, slack: float = 0.1) -> None:
    """Refuse partners of other places or dates, or of files whose names are out of step."""
    dates = ["times"] if a.pick.rows == b.pick.rows else []
    require_alike(a.description, b.description, "place", *dates, slack=slack)
    if a.pick.rows != b.pick.rows or len(a.paths) != len(b.paths):
        return  # the user has lined them up, or they are split into files in different ways
    first = _labels(a.paths)
    second = _labels(b.paths)
    shared = {*first} & {*second}
    for file in np.unique(a.rows[:, 0]):
        if first[file] != second[file] and shared & {first[file], second[file]}:
            pair = f"{a.paths[file]} is paired with {b.paths[file]}: is a file missing from each?"
            if first[1:] == second[:-1] or first[:-1] == second[1:]:  # as in forecasting a step
                return warn(pair)
            raise InputError(f'{pair} If the pairs are right, give one source its "rows"')


def first_unpaired(fewer: Fields, more: Fields) -> str:
    """The first sample left over, or an earlier one if the names of the files skip it."""
    present = set(_labels([fewer.locate(row) for row in range(len(fewer))]))
    labels = _labels([more.locate(row) for row in range(len(more))])
    skipped = [row for row, label in enumerate(labels) if label not in present]
    return more.locate(skipped[0] if len(skipped) == len(more) - len(fewer) else len(fewer))


def shapes(fields: dict[str, Fields]) -> dict[str, tuple[int, ...]]:
    return {f"the shape of {each.name}": each.shape for each in fields.values()}


# Normalization


def _pool(a: Array, b: Array) -> Array:
    """Join two stacks of count, mean and summed squares, with no difference of large sums."""
    share = b[0] / (a[0] + b[0]).clip(1)
    gap = b[1] - a[1]
    return np.stack([a[0] + b[0], a[1] + gap * share, a[2] + (b[2] + gap**2 * a[0] * share)])


class _Scan(NamedTuple):
    """What a pass finds in some rows."""

    moments: Array  # (rows, 3, C, 1, ..., 1): as `_pool` takes them
    ranges: Array  # (rows, 2, C, 1, ..., 1)
    checksums: Array  # (rows, C)
    octaves: Array  # (C, 2048): which binary exponents occur
    gaps: Array | None  # (C, *grid): true where all the rows are NaN; None is nowhere


@np.errstate(invalid="ignore", divide="ignore")  # `fit` names the sample that is at fault
def _scan(fields: Fields, rows: range, log: Array, epsilon: Array) -> _Scan:
    axes = tuple(range(1, log.ndim))
    moments = np.zeros((len(rows), 3, *log.shape))
    ranges = np.full((len(rows), 2, *log.shape), np.nan)
    checksums = np.zeros((len(rows), len(log)), np.uint32)
    octaves = np.zeros((len(log), 2048), bool)
    always = None
    for at, row in enumerate(progress_bar(f"reading {fields.name}", rows)):
        for slab in fields.slabs():
            x = fields.read(row, slab)
            gaps = np.isnan(x)
            x[gaps] = np.nan  # which has many patterns of bits
            for channel, values in enumerate(x):
                checksums[at, channel] = zlib.crc32(values, checksums[at, channel])
                octaves[channel, values.view(np.int64) >> 52 & 2047] = True
            ranges[at, 0] = np.fmin(ranges[at, 0], np.fmin.reduce(x, axes, keepdims=True))
            ranges[at, 1] = np.fmax(ranges[at, 1], np.fmax.reduce(x, axes, keepdims=True))
            np.log(x + epsilon, out=x, where=log)
            n = (~gaps).sum(axes, keepdims=True)
            mean = np.nansum(x, axes, keepdims=True) / n.clip(1)
            squares = np.nansum((x - mean) ** 2, axes, keepdims=True)
            moments[at] = _pool(moments[at], np.stack([n, mean, squares]))
            if at == 0 and always is None and gaps.any():
                always = np.zeros(fields.shape[1:], bool)
            if always is not None:
                always[:, slab] = gaps & (always[:, slab] | (at == 0))
    return _Scan(moments, ranges, checksums, octaves, always)


def _scan_together(fields: Fields, log: Array, epsilon: Array) -> _Scan:
    """Of all rows. Each rank reads its share, and their number changes nothing."""
    count = len(fields)
    ranks = dist.get_world_size() if fields.shared and dist.is_initialized() else 1
    if not 1 < ranks <= count:
        return _scan(fields, range(count), log, epsilon)
    rank = dist.get_rank()
    mine = range(rank * count // ranks, (rank + 1) * count // ranks)
    scans: list[Any] = [None] * ranks
    dist.all_gather_object(scans, _scan(fields, mine, log, epsilon))
    moments, ranges, checksums, octaves, gaps = zip(*scans, strict=True)
    always = None if any(each is None for each in gaps) else np.all(gaps, axis=0)
    by_row = [np.concatenate(each) for each in (moments, ranges, checksums)]
    return _Scan(by_row[0], by_row[1], by_row[2], np.any(octaves, axis=0), always)


@dataclasses.dataclass(frozen=True)
class Normalization:
    """An optional log, then (x - mean) / std. Each statistic has the shape (C, 1, ..., 1)."""

    log: Array
    epsilon: Array
    mean: Array
    std: Array  # 0 for a constant channel
    sample_std: Array  # the deviation within a sample, averaged over samples
    minimum: Array  # in physical units
    maximum: Array
    missing: Array  # the share of NaN
    never_seen: Array  # (C, *grid): true where every sample is NaN
    # The first release kept none of these.
    checksums: Any = None  # (C,): of the values, however their files store them
    empty: Any = None  # (N, C): true where a sample's channel is all NaN
    extreme_rows: Any = None  # (2, C): the samples that hold the minimum and the maximum
    description: Any = None  # of the data, as JSON and without its dates
    maps: Any = None  # (C, *grid): the values of "static", which a checkpoint thus keeps

    @classmethod
    def fit(
        cls, fields: Fields, transform: Any = "none", epsilon: Any = 0.0, wary: bool = True
    ) -> "Normalization":
        """Read every sample once, refusing what has no transform, and if `wary` fill values."""
        shape = (-1, *[1] * len(fields.grid))
        each = f"one for each channel of {fields.name}"
        log = np.reshape(one_each(transform, fields.channels, "transform", each), shape) == "log"
        epsilon = one_each(epsilon if log.any() else 0.0, fields.channels, "log_epsilon", each)
        epsilon = np.reshape(epsilon, shape)
        scan = _scan_together(fields, log, epsilon)
        lows, highs = scan.ranges.reshape(len(fields), 2, -1).swapaxes(0, 1)
        for row, channel in np.argwhere(np.isinf(lows) | np.isinf(highs)).tolist():
            where = fields.describe(row, channel)
            raise InputError(f"{where} holds inf; mark missing values with NaN")
        for row, channel in np.argwhere(log.ravel() & (lows + epsilon.ravel() <= 0)).tolist():
            where = fields.describe(row, channel)
            value = f"channel {channel} holds {lows[row, channel]:g}, which has no log"
            raise InputError(f"{where}: {value}; raise log_epsilon or drop the transform")
        low = np.fmin.reduce(scan.ranges[:, 0])
        high = np.fmax.reduce(scan.ranges[:, 1])
        count, mean, squares = functools.reduce(_pool, scan.moments)
        cells = scan.moments[:, 0]
        stds = functools.reduce(np.add, np.sqrt(scan.moments[:, 2] / cells.clip(1)))
        undated = {k: v for k, v in fields.description.items() if k not in ("times", "gaps")}
        norm = cls(
            log=log,
            epsilon=epsilon,
            mean=mean,
            std=np.sqrt(squares / count.clip(1)) * (high > low),
            sample_std=stds / (cells > 0).sum(0).clip(1),
            minimum=low,
            maximum=high,
            missing=1 - count / (len(fields) * math.prod(fields.grid)),
            never_seen=np.broadcast_to(False, fields.shape[1:]) if scan.gaps is None else scan.gaps,
            checksums=np.array([zlib.crc32(each.tobytes()) for each in scan.checksums.T]),
            empty=cells.reshape(len(fields), -1) == 0,
            extreme_rows=np.array([lows == low.ravel(), highs == high.ravel()]).argmax(1),
            description=json.dumps(undated) if undated else None,
        )
        if wary:
            norm._look_for_fill_values(fields, scan.octaves)
        return norm

    @property
    def about(self) -> Description:
        return dict(json.loads(self.description or "{}"))

    @property
    def grid(self) -> tuple[int, ...]:
        return self.never_seen.shape[1:]

    @property
    def floor(self) -> Array:
        """What a log variable is scaled about: 0 for rain, but -log_epsilon for an overdensity."""
        signed = self.log & (self.minimum < -1e-3 * self.epsilon)
        return np.where(signed, -(1 - 1e-6) * self.epsilon, 0)

    @property
    def unit(self) -> Array:
        """One normalized unit in physical ones. For a log variable that is at its typical mean."""
        typical = np.exp(self.log * (self.mean + self.std**2 / 2))
        return np.where(self.std > 0, typical * self.std, np.inf)  # a constant counts for nothing

    def _extreme(self, fields: Fields, channel: int, upper: bool) -> str:
        value = (self.maximum if upper else self.minimum).flat[channel]
        where = fields.describe(self.extreme_rows[int(upper), channel], channel)
        return f"{where} holds {value:g} in channel {channel}"

    def _look_for_fill_values(self, fields: Fields, octaves: Array) -> None:
        """A large value that stands apart from all the others would swamp the statistics."""
        for channel, seen in enumerate(octaves[:, 1:-1]):  # not 0, nor NaN
            gap = np.diff(np.flatnonzero(seen)[-4:]).max(initial=0)
            low = self.minimum.flat[channel]
            high = self.maximum.flat[channel]
            if gap >= 4 and (size := max(high, -low)) >= 999:
                odd = f"{self._extreme(fields, channel, high > -low)}, far beyond the other values"
                require(gap < 20 or size < 1e15, f"{odd}; mark missing values with NaN")
                warn(f"{odd}; if it means missing, make it NaN")

    def report(self, fields: Fields) -> None:
        grid = "x".join(map(str, fields.grid))
        size = "numbers each" if len(fields.grid) == 1 else f"channels, grid {grid}"
        say(f"{fields.name}: {len(fields)} samples, {fields.channels} {size}")
        for first, *others in (part.paths for part in fields.parts):
            say(
                f"  from {first}" + (f" to {others[-1]}, {len(others) + 1} files" if others else "")
            )
        rows = zip(self.minimum.flat, self.maximum.flat, self.missing.flat, strict=True)
        for channel, (low, high, missing) in enumerate(rows):
            say(f"  channel {channel}: range {low:.6g} to {high:.6g}, {missing:.1%} missing")

    def refit(self, fields: Fields) -> "Normalization":
        """The statistics of other fields, under this transform."""
        transform = np.where(self.log, "log", "none").ravel().tolist()
        return self.fit(fields, transform, self.epsilon.ravel().tolist())

    def survey(self, fields: Fields) -> "Normalization":
        """Describe fields for a model that was trained on these, and warn of other units."""
        require_alike(self.about, fields.description, "channels", "orientation")
        other = self.refit(fields)
        other.report(fields)
        span = self.maximum - self.minimum
        slack = np.where(span > 0, span, 1e-3 * abs(self.mean))
        table = len(fields.grid) == 1  # a network knows nothing of parameters beyond its range
        slack = slack / 100 if table else slack
        above = other.maximum > self.maximum + slack
        below = other.minimum < self.minimum - slack
        width = other.maximum - other.minimum
        narrow = (width > 0) & (width < span / 1000) & (not table)
        for channel in np.flatnonzero(above | below | narrow).tolist():
            found = other._extreme(fields, channel, not below.flat[channel])
            found += " at most" if narrow.flat[channel] and not below.flat[channel] else ""
            trained = f"{self.minimum.flat[channel]:g} to {self.maximum.flat[channel]:g}"
            doubt = "the model must extrapolate" if table else "are the units the same?"
            warn(f"{found}, but training saw {trained}; {doubt}")
        return other

    def _beside(self, x: Any) -> tuple[Any, ...]:
        """NumPy or torch, whichever `x` is of, and the statistics in that library."""
        xp = library_of(x)
        floor = np.where(self.minimum >= 0, 0, -np.inf)  # no negative rain
        arrays = (self.log, self.epsilon, self.mean, self.std, floor)
        if xp is np:
            return xp, *arrays
        return xp, *(torch.from_numpy(each).to(x.device, non_blocking=True) for each in arrays)

    def encode(self, x: Any) -> Any:
        """Physical units to normalized float32, for an array or a tensor (..., C, *grid)."""
        xp, log, epsilon, mean, std, _ = self._beside(x)
        if self.log.any():
            x = xp.where(log, xp.log(xp.where(log, x + epsilon, 1)), x)
        x = (x - mean) / xp.where(std > 0, std, math.inf)
        return x.float() if xp is torch else x.astype(np.float32)

    def decode(self, x: Any) -> Any:
        xp, log, epsilon, mean, std, floor = self._beside(x)
        x = x * std + mean
        if self.log.any():
            x = xp.where(log, xp.maximum(xp.exp(x * log) - epsilon, floor), x)
        return x.float() if xp is torch else x.astype(np.float32)

    def decode_safely(self, x: Tensor) -> Tensor:
        """For a loss: a log variable stops at 100 times its maximum, long before it overflows."""
        ceiling = self.encode(self.maximum) + math.log(100) / self.std.clip(1e-30)
        return self.decode(x.minimum(beside(x, np.where(self.log, ceiling, np.inf))))

    def moments(self, fields: Fields) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the normalized channels, over many samples' whole cells."""
        total = np.zeros(())
        for row, slab in itertools.product(spread_out(len(fields), 512), fields.slabs()):
            x = self.encode(fields.read(row, slab)).reshape(fields.channels, -1)
            x = np.vstack([np.ones(x.shape[1]), x])[:, ~np.isnan(x).any(0)]
            total = total + x @ x.T
        require(total[0, 0], f"{fields.name} has no cell with all its bands; drop the patchy one")
        mean, products = torch.from_numpy(total[1:] / total[0, 0]).split([1, fields.channels], 1)
        return mean[:, 0], products - mean * mean.T

    def absent(self, grid: Sequence[int], elsewhere: bool = False) -> Array:
        """(C, *grid): the cells that training never saw, if this is its grid."""
        if tuple(grid) == self.grid and not elsewhere:
            return self.never_seen
        if self.never_seen.any():
            say(f"the grid {tuple(grid)} is not the trained {self.grid}: its mask is not applied")
        return np.broadcast_to(False, (len(self.mean), *grid))

    def tie(self, vectors: Vectors) -> None:
        """Give a vector's components no shift and one scale, which commutes with every symmetry."""
        for vector in map(list, vectors):
            require(not self.log[vector].any(), "vectors change sign, so they can have no log")
            self.std[vector] = np.sqrt(np.mean(self.std[vector] ** 2 + self.mean[vector] ** 2))
            self.mean[vector] = 0

    def state_dict(self) -> dict[str, Any]:
        """A broadcast array stays one: a mask that hides nothing takes one byte at any size."""
        state = {name: x for name, x in vars(self).items() if x is not None}
        for name in state.keys() - {"description"}:
            x = np.asarray(state[name])
            state[name] = torch.tensor(x if any(x.strides) else x.flat[0]).expand(x.shape)
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Normalization":
        values = _known(cls, state).items()
        return cls(**{name: x.numpy() if isinstance(x, Tensor) else x for name, x in values})


def vectors_of(cfg: Any, role: str) -> Vectors:
    return cfg.vectors if role == "data" or cfg.input_vectors is None else cfg.input_vectors


def fit_normalization(cfg: Any, role: str, fields: Fields) -> Normalization:
    """The statistics of the "data" or the "input", under its transform and with its vectors."""
    if role in CONTEXT:
        return Normalization.fit(fields, wary=role == "static")
    prefix = "" if role == "data" else "input_"
    vectors = vectors_of(cfg, role)
    used = [channel for vector in vectors for channel in vector]
    fits = all(len(vector) == cfg.ndim for vector in vectors) and len(set(used)) == len(used)
    problem = f"{prefix}vectors must list {cfg.ndim} channels for each vector, and none twice"
    problem += f", from the {fields.channels} of {fields.name} (a lone file is a stack of samples,"
    require(fits and max(used, default=0) < fields.channels, f'{problem} unless "layout" is "CX")')
    norm = Normalization.fit(fields, getattr(cfg, f"{prefix}transform"), cfg.log_epsilon)
    norm.tie(vectors)
    return norm


def _recheck(cfg: Any, norm: Normalization, fields: Fields) -> Normalization:
    """Refuse data that has changed under a run, or if the user insists, keep the model's scales."""
    fields.shared = False  # a node with its own copy of the files may be the only one here
    now = norm.refit(fields)
    if norm.checksums is None:
        facts = [np.stack([n.minimum, n.maximum, n.missing, n.sample_std]) for n in (norm, now)]
        changed = ~np.isclose(facts[0], facts[1], rtol=1e-9, atol=0, equal_nan=True).all(0)
    else:
        changed = norm.checksums != now.checksums
    for channel in np.flatnonzero(changed).tolist():
        old, new = (
            f"{n.minimum.flat[channel]:g} to {n.maximum.flat[channel]:g}" for n in (norm, now)
        )
        paths = ", ".join(part.pick.path for part in fields.parts)
        change = f"{fields.name} ({paths}) has changed since {cfg.run_dir} was trained on it"
        change += f": channel {channel} ranged from {old}, and now from {new}"
        fix = "restore it, use a new run_dir, or insist with accept_changed_data=true"
        require(cfg.accept_changed_data, f"{change}; {fix}")
        warn(f"{change}; the model keeps its old normalization")
    return dataclasses.replace(now, mean=norm.mean, std=norm.std)


def _leave_out_blanks(fields: Fields, norm: Normalization) -> None:
    """A sample with no data would count as a loss of 0."""
    if len(fields.grid) == 1:
        for row, channel in np.argwhere(norm.empty).tolist():
            raise InputError(f"{fields.describe(row, channel)} is NaN; a parameter must be known")
    fields.blank = norm.empty.any(1) if fields.whole_cells else norm.empty.all(1)
    require(not fields.blank.all(), f"{fields.describe(0)} is all NaN, and so are the others")
    if rows := np.flatnonzero(fields.blank).tolist():
        what = "has a channel that is" if fields.whole_cells else "is"
        warn(f"{fields.describe(rows[0])} {what} all NaN; such samples ({len(rows)}) are left out")


def _look_for_vectors(fields: Fields, norm: Normalization, declared: Vectors) -> None:
    """Adjacent channels, one for each axis, that take both signs and are of one size."""
    ndim = len(fields.grid)
    signed = ((norm.minimum < 0) & (norm.maximum > 0) & ~norm.log).ravel()
    signed[list(itertools.chain(*declared))] = False
    for first in range(fields.channels - ndim + 1):
        group = list(range(first, first + ndim))
        spreads = norm.sample_std.ravel()[group]
        if signed[group].all() and spreads.max() < 2 * spreads.min():
            signed[group] = False
            key = "input_vectors" if fields.name == "train_input" else "vectors"
            look = f"channels {group} of {fields.name} look like a vector"
            warn(f"{look}, but augment turns them as scalars; if they are one, list it in {key}")


def normalize(
    cfg: Any,
    keys: Sequence[str],
    train: dict[str, Fields],
    valid: dict[str, Fields],
    saved: dict[str, Any],
    fitted: dict[str, Normalization] | None = None,
    vectors: dict[str, Vectors] | None = None,
    parent: dict[str, Any] | None = None,
) -> dict[str, Normalization]:
    """Check and describe the data. A resumed run keeps its scales, its data and its `keys`.

    A run that starts from a `parent` takes its scales.
    """
    if saved:
        now = {key: getattr(cfg, key) for key in keys}
        now |= dict.fromkeys(saved["shapes"]) | shapes(train)
        before = dataclasses.asdict(settings_in(saved, type(cfg))) | saved["shapes"]
        require_same(before, now, cfg.run_dir, "restore it or use a new run_dir")
        fitted = norms_in(saved)
    norms = fitted or {role: fit_normalization(cfg, role, train[role]) for role in train}
    for role, fields in train.items():
        untouched = fields.stamp and fields.stamp == saved.get("stamps", {}).get(role)
        if saved and not untouched:
            norms[role] = _recheck(cfg, norms[role], fields)
        norms[role].report(fields)
        empty = np.flatnonzero(norms[role].missing == 1).tolist()
        where = f"{fields.name} ({fields.parts[0].pick.path})"
        require(not empty, f"{where}: channels {empty} are all NaN; leave them out")
        _leave_out_blanks(fields, norms[role])
        if role == "static" and hasattr(cfg, "static"):
            norms[role] = dataclasses.replace(norms[role], maps=fields.read(0).astype(np.float32))
        elif cfg.augment and len(fields.grid) > 1:
            _look_for_vectors(
                fields, norms[role], vectors[role] if vectors else vectors_of(cfg, role)
            )
    for role, fields in valid.items():
        _leave_out_blanks(fields, norms[role].survey(fields))
    return inherit_scales(cfg, keys, norms, parent) if parent else norms


def require_like_parent(cfg: Any, keys: Collection[str], parent: dict[str, Any]) -> None:
    """For `init_from`: of the `keys`, all that shape the weights must be the parent's."""
    free = ("periodic", "optimizer", "adv", "criterion")
    now = {key: getattr(cfg, key) for key in sorted(keys) if not key.startswith(free)}
    before = vars(settings_in(parent, type(cfg)))
    require_same(before, now, cfg.init_from, "match it or drop init_from")


def inherit_scales(
    cfg: Any, keys: Collection[str], norms: dict[str, Normalization], parent: dict[str, Any]
) -> dict[str, Normalization]:
    """For `init_from`: the parent's means and deviations. Parameters and maps may be added."""
    require_like_parent(cfg, keys, parent)
    old = norms_in(parent)
    inherited = dict(norms)
    for role in sorted({*old, *norms}):
        before, now = (len(each[role].mean) if role in each else 0 for each in (old, norms))
        changed = f"channels of {role} is {now}, but was {before} in {cfg.init_from}"
        fits = now >= before if role in CONTEXT else now == before
        require(fits, f"{changed}; match it or drop init_from")
        if before:
            require_alike(old[role].about, norms[role].about, "channels")
            mean = np.concatenate([old[role].mean, norms[role].mean[before:]])
            std = np.concatenate([old[role].std, norms[role].std[before:]])
            inherited[role] = rescaled(norms[role], mean, std, learnt=role == "data")
    return inherited


def rescaled(norm: Normalization, mean: Array, std: Array, learnt: bool) -> Normalization:
    """With a parent's scales. What was constant there gets a deviation, unless it is `learnt`."""
    spread = np.hypot(norm.std, np.where(np.isclose(norm.mean, mean), 0, norm.mean - mean))
    for channel in np.flatnonzero((std == 0) & (spread > 0) & learnt).tolist():
        constant = f"channel {channel} of the target was constant for the model of init_from"
        raise InputError(f"{constant}, which cannot draw other values; drop init_from")
    return dataclasses.replace(norm, mean=mean, std=np.where(std > 0, std, spread))


def polynomials(parameters: Tensor) -> Tensor:
    """(B, P) to (B, terms): products by rising degree, up to the fourth or about 40 terms."""
    count = parameters.shape[1]
    degrees = [n for n in range(5) if n < 2 or math.comb(count + n, n) <= 40]
    terms = []
    for degree in degrees:
        for columns in itertools.combinations_with_replacement(parameters.unbind(1), degree):
            terms.append(math.prod(columns, start=torch.ones_like(parameters[:, 0])))
    return torch.stack(terms, dim=1)


def _fit_trends(terms: Tensor, moments: Tensor) -> Tensor:
    size = terms.shape[1]
    ridge = 1e-8 * torch.eye(2 * size, dtype=terms.dtype)
    weights = torch.ones_like(terms[:, 0])
    for _ in range(3):  # a sample whose error is small must be fitted closely
        products = torch.einsum("n,nab,ni,nj->aibj", weights / weights.sum(), moments, terms, terms)
        normal = products[:2, :, :2].reshape(2 * size, -1) + ridge
        line = torch.linalg.solve(normal, products[:2, :, 2, 0].flatten()).view(2, size).T
        logs = _squared_misfits(terms @ line, moments).log() / 2
        normal = terms.T @ terms / len(terms) + 100 * ridge[:size, :size]
        log_scale = torch.linalg.solve(normal, terms.T @ logs / len(terms))
        weights = (-2 * terms @ log_scale).exp()
    return torch.column_stack([line, log_scale])


def _squared_misfits(lines: Tensor, moments: Tensor) -> Tensor:
    misfit = F.pad(lines, (0, 1), value=-1.0)
    return torch.einsum("na,nab,nb->n", misfit, moments, misfit).clamp(min=1e-6)


def fit_trends(parameters: Tensor, moments: Tensor) -> Tensor:
    """Fit y = gain x + offset + scale ε, each a polynomial: (terms, 3), with the log of the scale.

    `moments` (N, 3, 3) are each sample's mean products of (x, 1, y). The degree is the one with
    which the samples best predict each other. Unless that halves the squared error, it is 0:
    a faint trend may be chance, and is better left to the network.
    """
    present = ~moments[:, 0, 0].isnan()
    moments = moments[present]
    terms = polynomials(parameters[present].double())
    count, most = terms.shape
    sizes = [math.comb(parameters.shape[1] + degree, degree) for degree in range(5)]
    sizes = [size for size in sizes if size == 1 or size <= min(most, count / 6)]
    folds = torch.arange(count) * 4 // count  # in runs, as neighbours may be alike

    def held_out_error(size: int) -> float:
        total = 0.0
        for out in (folds == fold for fold in range(4)):
            found = terms[out, :size] @ _fit_trends(terms[~out, :size], moments[~out])
            total += float(_squared_misfits(found[:, :2], moments[out]).log().sum())
        return total

    errors = {size: held_out_error(size) / count for size in sizes} if len(sizes) > 1 else {1: 0.0}
    size = min(errors, key=errors.__getitem__)
    size = size if errors[size] < errors[1] - math.log(2) else 1
    return F.pad(_fit_trends(terms[:, :size], moments), (0, 0, 0, most - size))


# Sensors, which share the bands of one name

Bands = dict[str, list[str]]  # of each sensor


def all_bands(bands: Bands) -> list[str]:
    """In order of first mention, which is that of a list of transforms."""
    return list(dict.fromkeys(itertools.chain(*bands.values())))


def band_vectors(cfg: Any, bands: Bands, name: str) -> Vectors:
    """A sensor's vectors, as channels. A number that names no band is a place in `all_bands`."""
    order = all_bands(bands)
    lookup = {str(place): band for place, band in enumerate(order)} | {band: band for band in order}
    vectors = [[lookup.get(str(band)) for band in vector] for vector in cfg.vectors]
    used = list(itertools.chain(*vectors))
    fits = all(len(vector) == cfg.ndim for vector in vectors) and len({*used} - {None}) == len(used)
    require(fits, f"vectors must list {cfg.ndim} of {order} for each vector, and none twice")
    own = [tuple(bands[name].index(b) for b in vector if b in bands[name]) for vector in vectors]
    require({*map(len, own)} <= {0, cfg.ndim}, f"vectors: sensor '{name}' has only a part of one")
    return tuple(vector for vector in own if vector)


def pool_bands(cfg: Any, bands: Bands, fields: dict[str, Fields]) -> dict[str, Normalization]:
    """Each band gets one mean and deviation, pooled over the sensors that have it."""
    norms = {name: survey_sensor(cfg, bands, name, each) for name, each in fields.items()}
    for band in all_bands(bands):
        places = [(norms[name], own.index(band)) for name, own in bands.items() if band in own]
        means, stds = np.array([(n.mean.flat[at], n.std.flat[at]) for n, at in places]).T
        for norm, at in places:
            norm.mean[at] = means.mean()
            norm.std[at] = np.sqrt(np.mean(stds**2) + means.var())
    for name, norm in norms.items():
        norm.tie(band_vectors(cfg, bands, name))
    return norms


def inherit_band_scales(
    cfg: Any, bands: Bands, norms: dict[str, Normalization], parent: Any
) -> None:
    """For `init_from`: a band that the parent knew keeps its scale, in a new sensor too."""
    known: dict[str, tuple[Array, Array]] = {}
    for name, norm in norms_in(parent).items():
        own = parent["bands"][name]
        changed = f"sensor '{name}' had the bands {own} in {cfg.init_from}"
        require(bands.get(name, own) == own, f"{changed}; match them, or give it another name")
        known |= {band: (norm.mean[at], norm.std[at]) for at, band in enumerate(own)}
    for name, norm in norms.items():
        scales = [
            known.get(band, (norm.mean[at], norm.std[at])) for at, band in enumerate(bands[name])
        ]
        mean, std = map(np.stack, zip(*scales, strict=True))
        norms[name] = rescaled(norm, mean, std, learnt=True)


def renumbered(weights: dict[str, Tensor], before: Bands, now: Bands) -> dict[str, Tensor]:
    """A parent's weights, under the places that its sensors now have. Others' are left out."""
    places = {str(at): str(list(now).index(name)) for at, name in enumerate(before) if name in now}
    moved = {}
    for name, weight in weights.items():
        kind, *rest = name.split(".")
        count = 2 if kind == "skips" else 1  # of the sensors that it belongs to
        if set(rest[:count]) <= set(places):
            moved[".".join([kind, *map(places.__getitem__, rest[:count]), *rest[count:]])] = weight
    return moved


def survey_sensor(cfg: Any, bands: Bands, name: str, fields: Fields) -> Normalization:
    """A sensor's own statistics."""
    order = all_bands(bands)
    each = f"one for each of {order}"
    transforms = one_each(cfg.transform, len(order), "transform", each)
    epsilons = one_each(cfg.log_epsilon, len(order), "log_epsilon", each)
    own = [order.index(band) for band in bands[name]]
    return Normalization.fit(fields, [transforms[at] for at in own], [epsilons[at] for at in own])


def respond(response: Tensor, x: Tensor, known: Tensor, noise: Tensor) -> Tensor:
    """The bands `x` as seen with another gain, offset, blur and noise, the rows of `response`."""
    gain, offset, blur, deviation = response
    for axis in [*range(1, x.ndim - 1)] * 2:  # diffusion, which stops at edges and missing cells
        links = known.narrow(axis, 1, x.shape[axis] - 1) * known.narrow(axis, 0, x.shape[axis] - 1)
        edge = torch.zeros_like(x.narrow(axis, 0, 1))
        x = x + blur * (x.diff(dim=axis) * links).diff(dim=axis, prepend=edge, append=edge)
    return x + gain * x + offset + deviation * noise


def _texture(x: Tensor, like: Tensor) -> Tensor:
    """For each scene (B, *grid, C), the first two moments of its cells and of their differences.

    Each is whitened as those of `like` would be, and bounded, so that no rare cloud decides.
    """
    moments = []
    for lag in (0, 1, 3):
        own, other = (_differences(each, lag) for each in (x, like))
        other = other[~other.isnan().any(-1)]
        variances, components = torch.linalg.eigh(torch.atleast_2d(other.T.cov()))
        w = (own - other.mean(0)) @ components * variances.clamp(min=1e-8).rsqrt()
        w = F.pad(w * (1 + w.square().mean(-1, keepdim=True)).rsqrt(), (0, 1), value=1)
        w = w.where(~w.isnan().any(-1, keepdim=True), 0)
        products = w.mT @ w
        rows, columns = torch.triu_indices(*[x.shape[-1] + (lag == 0)] * 2)
        moments.append((products / products[:, -1:, -1:])[:, rows, columns])
    each = torch.cat(moments, dim=1).double()
    return each[~each.isnan().any(1)]


def _differences(x: Tensor, lag: int) -> Tensor:
    """(B, values, C): between cells `lag` apart along each axis; for 0, the cells themselves."""
    if not lag:
        return x.flatten(1, -2)
    along = [x.movedim(axis, 1) for axis in range(1, x.ndim - 1)]
    return torch.cat([(each[:, lag:] - each[:, :-lag]).flatten(1, -2) for each in along], dim=1)


def match_textures(simulate: Callable[[Tensor], Tensor], real: Tensor, start: Tensor) -> Tensor:
    """The numbers, standard normal beforehand, with which simulated scenes look like `real` ones.

    It is the simulated method of moments (McFadden, Econometrica 57, 1989), by Gauss-Newton steps.
    Misfits count by how much they vary from scene to scene, so weather is not taken for a bias.
    """
    observed = _texture(real, real)
    numbers = start.double()
    identity = torch.eye(numbers.numel(), dtype=torch.float64)

    def simulated(numbers: Tensor) -> Tensor:
        return _texture(simulate(numbers.float()), real)

    def misfit(numbers: Tensor, doubt: Tensor) -> float:
        gap = observed.mean(0) - simulated(numbers).mean(0)
        return float(gap @ torch.linalg.solve(doubt, gap) + numbers.square().sum())

    for _ in range(6):
        now = simulated(numbers)
        doubt = observed.T.cov() / len(observed) + now.T.cov() / len(now)
        doubt += torch.diag(0.02 * doubt.diagonal() + 1e-12)  # few scenes leave it singular
        nudged = [simulated(numbers + 0.01 * each.view_as(numbers)).mean(0) for each in identity]
        slopes = (torch.stack(nudged) - now.mean(0)) / 0.01
        weighted = torch.linalg.solve(doubt, slopes.T).T
        pull = weighted @ (observed.mean(0) - now.mean(0)) - numbers.flatten()
        step = torch.linalg.solve(weighted @ slopes.T + identity, pull).view_as(numbers)
        tries = [numbers + share * step for share in (1, 0.3, 0.1, 0)]
        numbers = min(tries, key=functools.partial(misfit, doubt=doubt))
    return numbers.float()


def fit_response(x: Tensor, others: Tensor, doubt: float) -> tuple[Tensor, Tensor]:
    """The response with which scenes (B, *grid, C) look like another sensor's; and how they look.

    `doubt` is the likely size of its gains and offsets. Missing cells are NaN.
    """
    known = ~x.isnan().any(-1, keepdim=True)
    noise = torch.randn_like(x)
    likely = torch.tensor([[doubt], [doubt], [0.1], [0.3 * doubt]])  # that blur is 0.6 cells wide

    def simulate(numbers: Tensor) -> Tensor:
        return respond(numbers * likely, x.nan_to_num(), known, noise).where(known, math.nan)

    start = torch.zeros(4, x.shape[-1])
    start[-1] = 0.3  # at no noise, no moment depends on it
    numbers = match_textures(simulate, others, start)
    return numbers * likely, simulate(numbers)


# Grids: their edges, and their cells in patches


class WrapAround(torch.autograd.Function):
    """Circular padding of (B, C, *grid) on some axes. F.pad's own copies it many times over."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, wraps: tuple[bool, ...], cells: int = 1) -> Tensor:
        x = F.pad(x, [cells * wrap for wrap in reversed(wraps) for _ in range(2)])
        for axis in [axis for axis, wrap in enumerate(wraps, start=2) if wrap]:
            side = x.shape[axis] - 2 * cells
            for at in reversed(range(cells)):
                x.select(axis, at).copy_(x.select(axis, at + side))
                x.select(axis, -1 - at).copy_(x.select(axis, -1 - at - side))
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.axes = [axis for axis, wrap in enumerate(inputs[1], start=2) if wrap]
        ctx.cells = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.clone()
        for axis in ctx.axes:
            side = grad.shape[axis] - 2 * ctx.cells
            for at in range(ctx.cells):
                grad.select(axis, at + side).add_(grad.select(axis, at))
                grad.select(axis, -1 - at - side).add_(grad.select(axis, -1 - at))
            grad = grad.narrow(axis, ctx.cells, side)
        return grad, None, None


def centre(x: Tensor, grid: Sequence[int]) -> Tensor:
    """The middle of (B, C, *sides), with the sides `grid`."""
    for axis, side in enumerate(grid, start=2):
        x = x.narrow(axis, (x.shape[axis] - side) // 2, side) if side < x.shape[axis] else x
    return x


def widen(cells: Sequence[Array], margin: int, wraps: Sequence[bool]) -> list[Array]:
    """Runs of cells, with a margin at both ends of those that do not wrap around."""
    axes = zip(cells, wraps, strict=True)
    return [run if wrap else np.arange(run[0] - margin, run[-1] + 1 + margin) for run, wrap in axes]


def with_halo(own: range, side: int, wrap: bool, halo: int) -> tuple[Array, slice]:
    """The cells that a tile needs along an axis, and where its `own` lie among them."""
    before = halo if wrap else min(halo, own.start)
    after = halo if wrap else min(halo, side - own.stop)
    return np.arange(own.start - before, own.stop + after) % side, slice(before, before + len(own))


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


def extend(x: Tensor, stride: int, wraps: tuple[bool, ...]) -> tuple[Tensor, tuple[slice, ...]]:
    """Grow each side to a multiple of the stride, and say where the original lies in the result."""
    inside = [slice(None)] * x.ndim
    for axis, (side, wrap) in enumerate(zip(x.shape[2:], wraps, strict=True), start=2):
        if extra := -side % stride:
            margin = stride * wrap  # both ends of a periodic axis get their true neighbours
            cells = torch.arange(-margin, side + extra + margin, device=x.device)
            x = x.index_select(axis, cells % side if wrap else cells.clamp(max=side - 1))
            inside[axis] = slice(margin, margin + side)
    return x, tuple(inside)


def divide(a: Any, b: Any) -> Any:
    """0 where `b` is 0."""
    return a / library_of(b).where(b == 0, math.inf, b)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Between a grid and one `factor` times as coarse, for arrays or tensors (B, C, *grid)."""

    factor: int
    wraps: Sequence[bool] = ()  # which interpolation needs

    def sums(self, x: Any) -> Any:
        """The last block along an axis may be short."""
        if isinstance(x, Tensor):
            pool = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
            sides = [min(self.factor, side) for side in x.shape[2:]]
            return pool(x, sides, ceil_mode=True, divisor_override=1)
        for axis in range(2, x.ndim):
            x = np.add.reduceat(x, range(0, x.shape[axis], self.factor), axis)
        return x

    def means(self, x: Any, area: Any) -> Any:
        """Weighted by `area`, and 0 where a block has none."""
        return divide(self.sums(x * area), self.sums(area * 1.0))

    def repeat(self, y: Any) -> Any:
        """Coarse fields to fine ones that are flat within each block."""
        repeat: Any = torch.repeat_interleave if isinstance(y, Tensor) else np.repeat
        for axis in range(2, y.ndim):
            y = repeat(y, self.factor, axis)
        return y

    def interpolate(self, y: Any) -> Any:
        """Coarse fields to fine ones that are linear between the centres of the blocks."""
        xp = library_of(y)
        for axis, wrap in enumerate(self.wraps, start=2):
            side = y.shape[axis]
            place = (xp.arange(side * self.factor, device=y.device) + 0.5) / self.factor - 0.5
            below = xp.asarray(xp.floor(place), dtype=xp.int64, device=y.device)
            pair = [at % side if wrap else at.clip(0, side - 1) for at in (below, below + 1)]
            a, b = (y.take(at, axis) if xp is np else y.index_select(axis, at) for at in pair)
            y = a + (b - a) * (place - below).reshape(-1, *[1] * (y.ndim - axis - 1))
        return y

    def conserve(self, x: Any, y: Any, area: Any, norm: Normalization | None = None) -> Any:
        """Give `x` the block means `y`: by scaling a log variable, and by shifting any other.

        With `wraps`, smooth corrections come first, so that the exact one leaves no visible edges.
        """
        xp = library_of(x)
        log = beside(x, norm.log if norm else np.zeros(1, bool))
        floor = beside(x, norm.floor if norm else np.zeros(1))
        x = x - floor
        y = y - floor * (self.sums(area * 1.0) > 0)
        for refine in [self.interpolate] * 2 * bool(self.wraps) + [self.repeat]:
            means = self.means(x, area)
            even = y * (log & (means == 0))  # a block with no rain at all cannot be scaled up
            x = x + self.repeat(even)
            wanted = refine(y)
            actual = refine(means + even)
            x = xp.where(log, x * divide(wanted, actual), x + wanted - actual)
        return x + floor


def conserved(
    factor: int, norm: Normalization, fake: Tensor, real: Tensor, known: Tensor
) -> Tensor:
    """Normalized `fake` with the block means of `real`, in physical units."""
    blocks = Blocks(factor)
    truth = norm.decode(real)
    fixed = blocks.conserve(norm.decode_safely(fake), blocks.means(truth, known), known, norm)
    return norm.encode(fixed.where(known > 0, truth))


def conserve_strip(
    coarse: Fields, row: int, x: Any, known: Any, across: Sequence[slice], norm: Normalization
) -> Any:
    """Give a strip of whole blocks, (C, *sides), the means of one of the `coarse` samples."""
    xp = library_of(x)
    blocks = Blocks(x.shape[-1] // coarse.grid[-1])
    spans = [range(span.start // blocks.factor, span.stop // blocks.factor) for span in across]
    y = coarse.read(row, [np.array(span) for span in (*spans, range(coarse.grid[-1]))])[None]
    known = known & blocks.repeat(~xp.isnan(y))
    y = xp.where(beside(y, norm.log), xp.maximum(y, beside(y, norm.floor)), y)
    x = blocks.conserve(xp.where(known, x, 0), xp.nan_to_num(y), known, norm)
    return xp.where(known, x, math.nan)[0]


def summaries(x: Tensor, known: Tensor) -> dict[str, Tensor]:
    """What there is to compare in fields (M, B, C, *grid), each as (M, B, values).

    The values are so weighted that their sum is a mean over the cells that are `known`.
    """
    x = x * known
    cells = known.flatten(1).sum(1, keepdim=True).clamp(min=1)
    found = {"cells": x.flatten(2) / cells}
    for name, side in {"small areas": 5, "large areas": 15}.items():  # not those of a coarse input
        sums = Blocks(side).sums(x.flatten(0, 1))
        found[name] = sums.reshape(*x.shape[:2], -1) / cells
    amplitudes = torch.fft.rfftn(x, dim=tuple(range(3, x.ndim)), norm="ortho").abs().flatten(2)
    return found | {"spectrum": amplitudes / amplitudes.shape[-1]}


def power_spectrum(fields: Iterable[Array], wraps: tuple[bool, ...]) -> Array:
    """(2, shells): k in cycles per cell, and the mean power there. White noise has power σ²."""
    power = np.zeros(())
    count = 0
    for x in fields:
        axes = tuple(range(1, x.ndim))
        grid = x.shape[1:]
        known = ~np.isnan(x)
        sides = zip(grid, wraps, strict=True)
        tapers = [np.ones(n) if wrap else np.hanning(n + 2)[1:-1] for n, wrap in sides]
        window = functools.reduce(np.multiply.outer, tapers) * known
        mean = divide(np.nansum(x, axes, keepdims=True), known.sum(axes, keepdims=True))
        modes = np.fft.fftn(np.nan_to_num(x - mean) * window, axes=axes)
        power = power + (np.abs(modes) ** 2).sum(0)
        count += (window**2).sum()
    k = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0).ravel()
    shell = np.ceil(k * min(grid) - 0.5).astype(int)
    sums = [np.bincount(shell, each) for each in (k, power.ravel() / max(count, 1))]
    return (np.stack(sums) / np.bincount(shell))[:, 1 : 1 + max(min(grid) // 2, 1)]


def row_areas(cfg: Any, rows: int) -> Array:
    """The cosine of the latitude of each of the output's rows, shaped to weight its cells."""
    if cfg.latitudes is None:
        return np.ones(1)
    if isinstance(cfg.latitudes, str):
        degrees = open_array(cfg.latitudes).astype(np.float64)
    else:
        degrees = np.array(cfg.latitudes)
    coarse = rows // cfg.factor
    fits = degrees.shape in ((coarse,), (rows,)) and (abs(degrees) <= 90).all()
    require(fits, f"latitudes must be {coarse} or {rows} values from -90 to 90, one for each row")
    if len(degrees) < rows:
        places = (np.arange(rows) + 0.5) / cfg.factor - 0.5
        extended = np.pad(degrees, 1, "reflect", reflect_type="odd")
        degrees = np.interp(places, np.arange(-1, coarse + 1), extended)
    return np.cos(np.radians(degrees)).clip(1e-9)[:, None]


def cloud_in_cell(displacement: Tensor, mesh: Sequence[int] | None = None) -> Tensor:
    """(B, *mesh): the density over its mean, of particles moved by (B, ndim, *grid) cells."""
    particles = displacement.shape[2:]
    grid = mesh or particles
    lines = [torch.arange(side, device=displacement.device) for side in particles]
    position = displacement + torch.stack(torch.meshgrid(*lines, indexing="ij"))
    position = position * (grid[0] / particles[0])
    below = position.floor().detach()
    shares = (1 + below - position, position - below)
    density = displacement.new_zeros(len(displacement), math.prod(grid))
    for corner in itertools.product((0, 1), repeat=len(grid)):
        node: Any = 0
        mass: Any = 1
        for axis, (side, upper) in enumerate(zip(grid, corner, strict=True)):
            node = node * side + (below[:, axis].long() + upper) % side
            mass = mass * shares[upper][:, axis]
        density = density.scatter_add(1, node.flatten(1), mass.flatten(1))
    return density.view(-1, *grid) * (math.prod(grid) / math.prod(particles))


# Conditioning: numbers for each sample, and maps that are the same for all


class Context(NamedTuple):
    """What a network knows of a batch, besides its fields. Any part may be None."""

    parameters: Any = None  # (B, P * window), normalized
    static: Any = None  # (B or 1, maps, *grid), normalized, 0 where missing
    places: Any = None  # (B, *grid): each cell's flat index in the training grid; None is all of it

    def to(self, device: torch.device) -> "Context":
        return Context(*(x if x is None else x.to(device, non_blocking=True) for x in self))

    def repeat(self, times: int) -> "Context":
        """For a batch that holds all its samples several times over."""
        return Context(*(x if x is None else torch.cat([x] * times) for x in self))

    def as_keyword(self, device: torch.device) -> dict[str, "Context"]:
        """Nothing if it is empty, so that a network with no use for it need not take it."""
        return {"context": self.to(device)} if any(part is not None for part in self) else {}

    def maps(self, learned: Tensor | None, count: int) -> list[Tensor]:
        """The `learned` maps and the static ones, for `count` samples."""
        if learned is not None and self.places is not None:
            cells = learned.flatten(1).index_select(1, self.places.flatten())
            learned = cells.view(-1, *self.places.shape).transpose(0, 1)
        elif learned is not None:
            learned = learned[None]
        return [x.expand(count, *x.shape[1:]) for x in (learned, self.static) if x is not None]


NO_CONTEXT = Context()


def count_channels(norms: dict[str, Normalization], role: str) -> int:
    return len(norms[role].mean) if role in norms else 0


def learned_maps(cfg: Any, norms: dict[str, Normalization]) -> nn.Parameter | None:
    maps = torch.zeros(cfg.static_channels, *norms["data"].grid)
    return nn.Parameter(maps) if cfg.static_channels else None


def places_of(cfg: Any, grid: Sequence[int], cells: Sequence[Array]) -> Array:
    """(*sides): the flat index of each cell. Beyond an open edge, it is the edge's."""
    modes: Any = ["wrap" if wrap else "clip" for wrap in cfg.wraps]
    return np.asarray(np.ravel_multi_index(np.ix_(*cells), tuple(grid), modes))


class Conditions:
    """The parameters of all the samples on some grid, and its static maps."""

    def __init__(
        self,
        cfg: Any,
        norms: dict[str, Normalization],
        grid: tuple[int, ...],
        table: Fields | None,
        maps: Array | None = None,
    ) -> None:
        """`maps` are another region's, in the place of those of training."""
        self.cfg = cfg
        self.grid = grid
        self.parameters = self.static = None
        if table:
            rows = [torch.as_tensor(table.read(row, [np.arange(1)])) for row in range(len(table))]
            self.parameters = norms["parameters"].encode(torch.stack(rows))[..., 0]
        tied = f"static_channels ties this model to its region and its grid {norms['data'].grid}"
        at_home = grid == norms["data"].grid and maps is None
        require(at_home or not cfg.static_channels, f"{tied}; it cannot run on this {grid}")
        if "static" in norms:
            if maps is None and isinstance(cfg.static, str) and cfg.static == "coordinates":
                maps = open_static(cfg, grid).read(0)
            maps = norms["static"].maps if maps is None else maps
            other = f"static has the grid {maps.shape[1:]}, but the fields {grid}"
            require(maps.shape[1:] == grid, f"{other}; give predict static=FILE for that region")
            self.static = np.nan_to_num(norms["static"].encode(maps))
        self.mapped = bool(cfg.static_channels) or self.static is not None

    def at(self, rows: Sequence[int], places: Array | None = None, window: int = 1) -> Context:
        """For the windows that begin at `rows`, on `places` (B, *sides) or the whole grid."""
        parameters = static = None
        if self.parameters is not None:  # the last row stands for any beyond it
            steps = np.add.outer(rows, np.arange(window)).clip(max=len(self.parameters) - 1)
            parameters = self.parameters[torch.from_numpy(steps)].mT.flatten(1)
        if self.static is not None:
            flat = self.static.reshape(len(self.static), -1)
            chosen = self.static[None] if places is None else flat[:, places].swapaxes(0, 1)
            static = torch.from_numpy(np.ascontiguousarray(chosen))
        learns = places is not None and self.cfg.static_channels
        return Context(parameters, static, torch.from_numpy(places) if learns else None)

    def within(self, row: int, cells: Sequence[Array]) -> Context:
        """For some cells of one sample."""
        return self.at([row], places_of(self.cfg, self.grid, cells)[None] if self.mapped else None)


# Batches. All that is random in a sample derives from the seed, the step and its position in the
# global batch, so it is the same on any number of ranks, and after a resume.


def spread_out(count: int, most: int = 256) -> Array:
    """The few rows, evenly spaced, that a model's scales are fitted to."""
    return np.linspace(0, count - 1, min(count, most), dtype=int)


def noise_seed(cfg: Any, stream: int, index: int) -> int:
    return int(np.random.default_rng([cfg.seed, stream, index]).integers(2**63))


def sample_rng(cfg: Any, step: int | None, position: int) -> np.random.Generator:
    stream = [VALID, position] if step is None else [TRAIN, step, position]
    return np.random.default_rng([cfg.seed, *stream])


def generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def noise_like(x: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """Each sample has its own stream, so its noise is the same in any batch, on any rank."""
    return torch.stack([torch.randn(x.shape[1:], generator=g, device=x.device) for g in streams])


def _hash_cells(seed: int, cells: Sequence[Array], bits: int, device: Any = None) -> Any:
    """Random bits (SplitMix64) for each cell of an outer product, the same in any tile.

    The integers are signed, as torch can do little with others.
    """

    def shifted(z: Any, by: int) -> Any:
        return z >> by & (1 << 64 - by) - 1

    xp: Any = torch if device else np
    z = xp.asarray(np.array([seed], np.uint64).view(np.int64), device=device)
    for along in cells:
        along = xp.asarray(along.astype(np.int64), device=device)
        z = z[..., None] + along * (0x9E3779B97F4A7C15 - 2**64)
        z = (z ^ shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        z = (z ^ shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return xp.asarray(shifted(z[0], 64 - bits), dtype=xp.float32, device=device)


def uniform_noise(seed: int, channels: int, cells: Sequence[Array], device: Any = None) -> Any:
    """(channels, *sides), white with variance 1. Trained models depend on its being uniform."""
    bits = _hash_cells(seed, [np.arange(channels), *cells], 24, device)
    return (bits / 2**24 - 0.5) * math.sqrt(12)


def normal_noise(seed: int, channels: int, cells: Sequence[Array]) -> Tensor:
    """(*sides, channels), white and standard normal, for a variational latent."""
    bits = _hash_cells(seed, [*cells, np.arange(channels)], 23)
    return torch.special.ndtri(torch.from_numpy(bits + 0.5) / 2**23)


def read_finer(
    cfg: Any,
    fields: Fields,
    norm: Normalization,
    row: int,
    cells: Sequence[Array],
    factor: int,
    device: Any = None,
    error: float = 0.0,
    seed: int = 0,
) -> Any:
    """A normalized sample at some cells of a grid `factor` times as fine, linearly interpolated.

    Cells beyond the box wrap around a periodic axis, and take the edge's value on any other.
    Each of the sample's own cells first gets noise of the deviation `error`.
    """

    def read(own: list[Array]) -> Any:
        x = norm.encode(fields.read(row, own, device))
        if not error:
            return x
        noise = uniform_noise(seed, fields.channels, own, device)
        return x + error * library_of(x).asarray(noise, device=x.device)

    def fold(along: Array, side: int, wrap: bool) -> Array:
        return along % side if wrap else along.clip(0, side - 1)

    axes = list(zip(cells, fields.grid, cfg.wraps, strict=True))
    if factor == 1:
        return read([fold(*axis) for axis in axes])

    # From each cell's own coarse cell, towards the nearer neighbour.
    wanted = []
    stencils = []
    place = 0 if getattr(cfg, "alignment", None) == "corner" else (factor - 1) / 2
    for along, side, wrap in axes:
        own = along // factor
        offset = (along % factor - place) / factor
        pair = fold(np.stack([own, own + np.where(offset < 0, -1, 1)]), side, wrap)
        coarse, places = np.unique(pair, return_inverse=True)
        wanted.append(coarse)
        stencils.append((places.reshape(2, -1), abs(offset).astype(np.float32)))
    x = read(wanted)
    xp = library_of(x)
    for axis, (places, weight) in enumerate(stencils, start=1):
        a, b = (x[*[slice(None)] * axis, each] for each in xp.asarray(places, device=x.device))
        weight = xp.asarray(weight, device=x.device).reshape(-1, *[1] * (cfg.ndim - axis))
        x = a + xp.where(xp.isnan(b), 0, b - a) * weight
    return x


def count_noises(cfg: Any, norms: dict[str, Normalization]) -> int:
    """The channels of noise that `read_input` adds."""
    usual = len(norms["data"].mean) if cfg.factor > 1 else 0
    return usual if cfg.noise_channels is None else int(cfg.noise_channels)


def read_input(
    cfg: Any,
    fields: Fields,
    norms: dict[str, Normalization],
    row: int,
    cells: Sequence[Array],
    seed: int,
    device: Any = None,
    error: float = 0.0,
) -> Any:
    """A normalized input at some cells of the target's grid, and then any channels of noise."""
    x = read_finer(cfg, fields, norms["input"], row, cells, cfg.factor, device, error, seed ^ 1)
    if not (noises := count_noises(cfg, norms)):
        return x
    axes = zip(cells, fields.grid, cfg.wraps, strict=True)
    fine = [along % (side * cfg.factor) if wrap else along for along, side, wrap in axes]
    xp = library_of(x)
    noise = uniform_noise(seed, noises, fine, device)
    return xp.concatenate([x, xp.asarray(noise, device=x.device)])


def turn(x: Any, vectors: Vectors, axes: Array, signs: Array) -> Any:
    """A symmetry of the cube: reverse the axes whose sign is -1, then put them in a new order."""
    xp = library_of(x)
    x = xp.flip(x, tuple((np.flatnonzero(signs < 0) + 1).tolist()))
    x = xp.moveaxis(x, tuple((axes + 1).tolist()), tuple(range(1, x.ndim)))
    turned = x.copy() if xp is np else x.clone(memory_format=torch.contiguous_format)
    for vector in vectors:
        for channel, axis in zip(vector, axes, strict=True):
            turned[channel] = x[vector[axis]] * float(signs[axis])
    return turned


class Loader:
    """Samples of named fields that pair up row by row, under one crop and symmetry for them all.

    The first name sets the grid, and its samples are windows of `window` rows. Crops are multiples
    of `unit`, and start at multiples of `spacing`. Another `stream` gives another order.

    Samples are arrays, or once `device` is set, tensors that are normalized and turned there.
    """

    def __init__(
        self,
        cfg: Any,
        fields: dict[str, Fields],
        norms: dict[str, Normalization],
        *,
        window: int = 1,
        unit: int = 1,
        spacing: int = 1,
        stream: Sequence[int] = (),
        vectors: dict[str, Vectors] | None = None,
    ) -> None:
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.spacing = spacing
        self.stream = stream
        name, first = next(iter(fields.items()))
        self.device: torch.device | None = None
        self.window = window
        self.conditions = None
        if hasattr(cfg, "static"):
            self.conditions = Conditions(cfg, norms, first.grid, fields.get("parameters"))
            fields = {role: each for role, each in fields.items() if role not in CONTEXT}
        self.vectors = vectors or {name: vectors_of(cfg, name) for name in fields}
        self.windows = dict.fromkeys(fields, 1) | {name: window}
        self.whole_cells = first.whole_cells
        starts = first.window_starts(window)
        blank = np.any([each.blank for each in fields.values()], axis=0)
        self.starts = starts[~blank[starts[:, None] + np.arange(window)].all(1)]
        self.grid = first.grid
        self.size = [math.ceil(min(side, cfg.crop or side) / unit) * unit for side in self.grid]
        whole = np.equal(self.size, self.grid)  # a crop of a periodic axis is not periodic
        self.wraps = tuple((whole & cfg.wraps).tolist())
        self.order = functools.lru_cache(maxsize=2)(self._order)

    def __len__(self) -> int:
        return len(self.starts)

    def _order(self, epoch: int) -> Array:
        rng = np.random.default_rng([self.cfg.seed, ORDER, *self.stream, epoch])
        return rng.permutation(len(self))

    def pick(self, step: int | None, position: int) -> int:
        """The sample at a position of a step's global batch; in validation, `step` is None."""
        if step is None:
            return position
        visit = (step * self.cfg.batch_size + position) // getattr(self.cfg, "crops_per_file", 1)
        return self.order(visit // len(self))[visit % len(self)]

    def crop(self, axis: int, rng: np.random.Generator, augment: bool) -> Array:
        """A random crop's cells along an axis."""
        side = self.grid[axis]
        size = self.size[axis]
        anywhere = self.cfg.wraps[axis] and (augment or size < side)
        corners = side if anywhere else max(side - size, 0) + 1
        corner = rng.integers(math.ceil(corners / self.spacing)) * self.spacing
        return corner + np.arange(size)

    def cut(self, name: str, row: int, cells: Sequence[Array]) -> Any:
        """(C, *sides), normalized, NaN where missing. A coarser field is interpolated."""
        cells = [along % side for along, side in zip(cells, self.grid, strict=True)]
        fields = self.fields[name]
        factor = self.grid[0] // fields.grid[0]
        return read_finer(self.cfg, fields, self.norms[name], row, cells, factor, self.device)

    def cut_window(self, name: str, row: int, cells: Sequence[Array]) -> Any:
        """(window * C, *sides), read and normalized in one piece."""
        cells = [along % side for along, side in zip(cells, self.grid, strict=True)]
        x = self.fields[name].read(range(row, row + self.window), cells, self.device)
        return self.norms[name].encode(x.reshape(self.window, -1, *x.shape[1:])).reshape(x.shape)

    def places(self, cells: Sequence[Array], axes: Array, signs: Array) -> list[Array]:
        """Where the cells of a turned crop came from, if any maps need to know."""
        if not (self.conditions and self.conditions.mapped):
            return []
        return [turn(places_of(self.cfg, self.grid, cells)[None], (), axes, signs)[0]]

    def part(self, index: int, least: int, factor: int) -> tuple[int, list[Array], Wraps]:
        """A sample's row, a fixed part of it in whole blocks, and which of its axes wrap.

        It is the whole field unless `crop` is set, so that `crop` bounds all of a run's memory.
        """
        cfg = self.cfg
        most = max(cfg.crop, least, factor) if cfg.crop else math.inf
        sides = [int(min(side, most)) // factor * factor for side in self.grid]
        spare = np.where(np.greater(self.grid, most), np.subtract(self.grid, sides), 0)
        rng = sample_rng(cfg, None, index)
        row = self.starts[index]
        for _ in range(CROP_TRIES):
            corners = [rng.integers(cells + 1) for cells in spare]
            cells = [at + np.arange(side) for at, side in zip(corners, sides, strict=True)]
            if not (spare.any() and np.isnan(self.fields["data"].read(row, cells)).all()):
                break
        return row, cells, tuple(w and not cut for w, cut in zip(cfg.wraps, spare, strict=True))

    def context_of_parts(self, indices: Sequence[int], least: int, factor: int) -> Context:
        rows, cells, _ = zip(*(self.part(index, least, factor) for index in indices), strict=True)
        assert self.conditions
        places = [places_of(self.cfg, self.grid, each) for each in cells if self.conditions.mapped]
        return self.conditions.at(rows, np.stack(places) if places else None)

    def swap_axes(self, rng: np.random.Generator) -> Array:
        """A random order of the axes, in which only those of equal length and periodicity swap."""
        axes = np.arange(self.cfg.ndim)
        kinds = list(zip(self.size, self.cfg.wraps, self.wraps, strict=True))
        for kind in sorted(set(kinds)):
            alike = [axis for axis in range(self.cfg.ndim) if kinds[axis] == kind]
            axes[alike] = rng.permutation(alike)
        return axes

    def sample(self, index: int, rng: np.random.Generator, augment: bool) -> list[Array]:
        """(window * C, *size) for each name, and then the `places`."""
        cells = []
        signs = np.ones(self.cfg.ndim)
        for axis in range(self.cfg.ndim):
            cells.append(self.crop(axis, rng, augment))
            signs[axis] = -1 if augment and rng.random() < 0.5 else 1
        axes = self.swap_axes(rng) if augment else np.arange(self.cfg.ndim)
        arrays = []
        for name, window in self.windows.items():
            row = self.starts[index]
            x = self.cut(name, row, cells) if window == 1 else self.cut_window(name, row, cells)
            firsts = range(0, len(x), len(x) // window)
            vectors = tuple(tuple(at + c for c in v) for at in firsts for v in self.vectors[name])
            arrays.append(turn(x, vectors, axes, signs) if augment else x)
        return arrays + self.places(cells, axes, signs)

    def mixture(self, step: int | None, position: int) -> dict[int, float]:
        """The samples at a position, and their weights: one alone, or under `mixing` three.

        The weights sum to 1, and so do their squares, so a mix has the data's mean and covariance.
        """
        pick = self.pick(step, position)
        if step is None or not getattr(self.cfg, "mixing", 0) or len(self) < 3:
            return {pick: 1.0}
        rng = np.random.default_rng([self.cfg.seed, MIXING, step, position])
        if rng.random() >= self.cfg.mixing:
            return {pick: 1.0}
        others = (pick + 1 + rng.choice(len(self) - 1, 2, replace=False)) % len(self)
        weights = (1 + 2 * np.cos(2 * np.pi * (rng.random() + np.arange(3) / 3))) / 3
        return dict(zip([pick, *others], weights.tolist(), strict=True))

    def mix(self, mixture: dict[int, float], rng: np.random.Generator, augment: bool) -> list[Any]:
        """The weighted sum of samples that all get the same crop, symmetry and noise."""
        twins = [rng, *(copy.deepcopy(rng) for _ in range(len(mixture) - 1))]
        samples = [self.sample(at, twin, augment) for at, twin in zip(mixture, twins, strict=True)]
        arrays: list[Any] = samples[0]
        for name in range(len(self.windows)) if len(mixture) > 1 else ():
            terms = zip(mixture.values(), samples, strict=True)
            arrays[name] = sum(weight * each[name] for weight, each in terms)
        return arrays

    def sample_with_data(self, index: Any, rng: np.random.Generator, augment: bool) -> list[Array]:
        """Of one sample or a mixture. A crop with no data, a loss of 0, is drawn again."""
        for _ in range(CROP_TRIES if np.less(self.size, self.grid).any() else 1):
            arrays = self.mix(index if isinstance(index, dict) else {index: 1.0}, rng, augment)
            own = zip(self.windows, arrays, strict=False)
            holed = any(self.norms[name].missing.any() for name in self.windows)
            gaps = [library_of(x).isnan(x) for _, x in own if holed or self.device is None]
            if not any((each.any(0) if self.whole_cells else each).all() for each in gaps):
                break
        return arrays

    def draw(
        self, step: int | None, positions: Sequence[int]
    ) -> tuple[list[Any], Context, list[float], list[int]]:
        """Each name's stack of samples; their context; and for each, a quantile and a seed.

        The quantiles are stratified over the global batch, which steadies the gradient. Those of
        validation are shuffled, or a noise level would go with a date.
        """
        samples = []
        quantiles = []
        seeds = []
        augment = self.cfg.augment and step is not None
        strata = len(self) if step is None else self.cfg.batch_size
        mixtures = [self.mixture(step, position) for position in positions]
        for position, mixture in zip(positions, mixtures, strict=True):
            rng = sample_rng(self.cfg, step, position)
            samples.append(self.sample_with_data(mixture, rng, augment))
            stratum = self.order(0)[position] if step is None else position
            quantiles.append((stratum + rng.random()) / strata)
            seeds.append(int(rng.integers(2**63)))
        columns = zip(*samples, strict=True)
        stacks = [library_of(x[0]).stack(x) if len(x) > 1 else x[0][None] for x in columns]
        assert self.conditions
        places = stacks.pop() if self.conditions.mapped else None
        rows = [int(self.starts[next(iter(mixture))]) for mixture in mixtures]
        context = self.conditions.at(rows, places, self.window)
        for at, mixture in enumerate(mixtures):
            if context.parameters is not None and len(mixture) > 1:
                each = self.conditions.at(self.starts[[*mixture]].tolist(), window=self.window)
                context.parameters[at] = torch.tensor([*mixture.values()]) @ each.parameters
        return stacks, context, quantiles, seeds

    def largest_amplitude(self) -> float:
        """The RMS of the strongest Fourier mode of the normalized samples. White noise has 1."""
        power = np.zeros(())
        picks = spread_out(len(self), 32)
        for pick in picks:
            x = np.nan_to_num(self.draw(None, [pick])[0][0][0])
            modes = np.fft.rfftn(x, axes=range(1, x.ndim), norm="ortho")
            power = power + (abs(modes) ** 2).sum(0) / len(picks)  # the channels may move as one
        return math.sqrt(power.max())


class MarginLoader(Loader):
    """Crops of the "data", and of the "input" with a `margin` around them and its noise."""

    def __init__(self, cfg: Any, fields: Any, norms: Any, stride: int, margin: int) -> None:
        super().__init__(cfg, fields, norms, unit=math.lcm(stride, cfg.factor), spacing=cfg.factor)
        self.margin = margin
        self.input_noise = 0.0  # in normalized units; for the training set

    def sample(self, index: int, rng: np.random.Generator, augment: bool) -> list[Any]:
        """The input, 0 where missing; and the target, NaN where it or the whole input is."""
        cfg = self.cfg
        row = self.starts[index]
        cells = [self.crop(axis, rng, augment) for axis in range(cfg.ndim)]
        seed = int(rng.integers(2**62))
        signs = rng.choice([-1, 1], cfg.ndim) if augment else np.ones(cfg.ndim)
        if cfg.alignment == "corner":  # once reversed, a crop must still begin on a coarse point
            cells = [along + (sign < 0) for along, sign in zip(cells, signs, strict=True)]
        outer = widen(cells, self.margin, self.wraps)
        coarse = self.fields["input"]
        x = read_input(cfg, coarse, self.norms, row, outer, seed, self.device, self.input_noise)
        y = self.cut("data", row, cells)
        xp = library_of(x)  # on a CPU, torch would start a second team of threads here
        middle = [slice(0 if wrap else self.margin, None) for wrap in self.wraps]
        given = x[: self.fields["input"].channels, *middle][:, *map(slice, self.size)]
        unseen = xp.isnan(given).all(0)
        if xp is torch or unseen.any():
            y = xp.where(unseen, math.nan, y)
        for axis, along in enumerate(cells):  # what only fills the stride does not count
            inside = np.sum(along < self.grid[axis] + cfg.wraps[axis] * along[0])
            y.swapaxes(0, axis + 1)[inside:] = math.nan
        x[xp.isnan(x)] = 0
        axes = self.swap_axes(rng) if augment else np.arange(cfg.ndim)
        if augment:
            x = turn(x, self.vectors["input"], axes, signs)
            y = turn(y, cfg.vectors, axes, signs)
        return [x, y, *self.places(outer, axes, signs)]

    def moments(self, guess: bool) -> tuple[Tensor, Tensor]:
        """Many samples' parameters, and for each channel their mean products of (x, 1, y).

        x is the input's channel of y's number, counted round; or 0, if it is to be no `guess`.
        """
        given = self.norms["input"]
        wanted = self.norms["data"]
        channels = np.arange(len(wanted.mean)) % len(given.mean)
        useful = guess & (given.log[channels] == wanted.log)
        middle = [slice(0 if wrap else self.margin, None) for wrap in self.wraps]
        parameters = []
        moments = []
        for pick in spread_out(len(self), 512):
            (x, y), context, _, _ = self.draw(None, [pick])
            x = x[0, channels][:, *middle][:, *map(slice, self.size)] * useful
            known = ~np.isnan(y[0]).reshape(len(x), 1, -1)
            terms = np.stack([x, np.ones_like(x), np.nan_to_num(y[0])], 1).reshape(len(x), 3, -1)
            terms = terms.astype(np.float64) * known
            cells = known.sum(-1, keepdims=True)
            moments.append(terms @ terms.mT / np.where(cells, cells, np.nan))
            parameters.append(context.parameters[0])
        return torch.stack(parameters), torch.from_numpy(np.stack(moments))


def to_tensors(arrays: Sequence[Any], pin: bool) -> list[Tensor]:
    """In float32. What is a tensor already stays where it is."""

    def on_host(array: Any) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32))
        return tensor.pin_memory() if pin else tensor

    return [each.float() if isinstance(each, Tensor) else on_host(each) for each in arrays]


def prefetch(cfg: Any, job: Job, examples: Any, start: int) -> Iterator[list[Any]]:
    """This rank's micro-batches for each step from `start`, read ahead in threads."""
    pieces = job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size)

    def read(step: int) -> list[Any]:
        if job.device.type != "cuda":
            return [examples.batch(step, piece, pin=False) for piece in pieces]
        torch.cuda.set_device(job.device)  # or this thread would open a context on the first GPU
        with torch.cuda.stream(beside):  # so that reading and the step never wait for each other
            batches = [there.batch(step, piece, pin=True) for piece in pieces]
        beside.synchronize()
        for part in tree_leaves(batches):
            if isinstance(part, Tensor) and part.is_cuda:
                part.record_stream(torch.cuda.default_stream(job.device))
        return batches

    if job.device.type == "cuda":
        beside = torch.cuda.Stream(job.device)
        there = copy.copy(examples)
        there.device = job.device

    with ThreadPoolExecutor(cfg.workers) as pool:
        ahead: collections.deque[Future[list[Any]]] = collections.deque()
        for step in itertools.count(start):
            ahead.append(pool.submit(read, step))
            if len(ahead) > cfg.workers:
                yield ahead.popleft().result()


# Checkpoints


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some space or choose a folder that you can write to, and run it again"
        raise InputError(f"cannot write {path}: {error.strerror}; {fix}") from None


def _replace(path: Path, content: bytes) -> None:
    """At any moment, `path` holds all of the old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    with _writing(path), partial.open("wb") as file:
        try:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def load_checkpoint(path: Path, script: str) -> dict[str, Any]:
    require(path.is_file(), f"no checkpoint at {path}; train first, or set checkpoint or run_dir")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, "a bad checksum")
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format"]
        writer = state["config"]["script"]
    except Exception:  # what a damaged archive raises depends on the damage
        raise InputError(f"{path} is damaged or no checkpoint; use a snapshot instead") from None
    require(version <= FORMAT, f"{path} has the newer format {version}; update these scripts")
    require(writer == script, f"{path} was written by {writer}; run that, or change run_dir")
    return state


def _known(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The values that a dataclass takes. What an older checkpoint lacks is left to its defaults."""
    return {each.name: values[each.name] for each in dataclasses.fields(cls) if each.name in values}


def settings_in(saved: dict[str, Any], cls: type[S]) -> S:
    """A checkpoint that lacks one of these keys is from when there was no choice."""
    then = {"optimizer": "AdamW", "crps_weight": 0.0, "criterion": "SmoothL1Loss"}
    return cls(**_known(cls, then | saved["config"]))


def norms_in(saved: dict[str, Any]) -> dict[str, Normalization]:
    return {name: Normalization.from_state_dict(n) for name, n in saved["normalization"].items()}


def _checkpoint_file(path: str | Path) -> Path:
    return expand(path) / "checkpoint.pt" if expand(path).is_dir() else expand(path)


def open_checkpoint(path: str | Path, cls: Any) -> tuple[Any, dict[str, Any]]:
    """The settings and the content of a checkpoint, or of a run folder's latest."""
    saved = load_checkpoint(_checkpoint_file(path), cls.script)
    return settings_in(saved, cls), saved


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
        elif own.shape == old.shape or name not in ("static", "trends"):  # of other data
            state[name] = old
    load_weights(network, state)


def keep_earlier_settings(cfg: Any, earlier: Any, given: Collection[str] | None) -> Any:
    """An earlier release's run keeps how it learns, whatever the defaults and config.json now say.

    That is the keys before run_dir, less the data and those `given`, which are by default all that
    differ from their defaults. A run may be made longer, but not shorter.
    """
    now = dataclasses.asdict(cfg)
    if given is None:
        defaults = type(cfg)(ndim=cfg.ndim)
        given = [key for key in now if repr(now[key]) != repr(getattr(defaults, key))]
        if "criterion" in given:  # its default may depend on other keys
            usual = dataclasses.replace(cfg, criterion=type(cfg).criterion).criterion
            given = {*given} - {"criterion"} if cfg.criterion == usual else given
    free = {*given, *DATA_KEYS, "init_from", "micro_batch", "steps", "samples"}
    keys = itertools.takewhile("run_dir".__ne__, now)
    kept = {key: getattr(earlier, key) for key in keys if key not in free}
    if (
        not {"steps", "samples"} & {*given}
        and dataclasses.replace(cfg, **kept).steps < earlier.steps
    ):
        kept |= {"steps": earlier.steps, "samples": earlier.samples}
    if kept := {key: value for key, value in kept.items() if value != now[key]}:
        say(f"an earlier release began {cfg.run_dir}, so its checkpoint wins: {as_words(kept)}")
        return dataclasses.replace(cfg, **kept)
    return cfg


# The run


def _lock(file: IO[bytes], busy: str) -> None:
    """Until the file is closed, or its process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(busy) from None
    except OSError as error:  # some cluster file systems have no locks
        warn(f"this file system has no locks, so nothing stops a second job: {error}")


def _mark_stopped(path: Path, signals: Sequence[int]) -> None:
    """Tell a job script that the work is saved but unfinished, and why."""
    cause = signal.Signals(signals[0]).name if signals else "max_minutes, or another rank"
    _replace(path, f"{cause}\n".encode())


def read_log(content: bytes) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl. A crash can leave half of one, or a run of NUL bytes."""
    lines = []
    for line in content.split(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):
            lines.append(json.loads(line.rpartition(b"\0")[2]))
    return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]


def require_run_folder(path: Path) -> None:
    """Refuse a folder where a run would replace what no run wrote."""
    config = path / "config.json"
    if config.exists():
        with contextlib.suppress(InputError):
            if isinstance(values := read_json(config), dict) and {"script", "run_dir"} <= {*values}:
                return
        foreign = [config]
    else:  # a checkpoint that was copied here is checked as it is opened
        names = ["metrics.jsonl", "best.pt", "snapshot_" + "[0-9]" * 7 + ".pt", "stopped"]
        foreign = [file for name in names for file in path.glob(name) if file.stat().st_size]
        foreign = [] if (path / "checkpoint.pt").exists() else foreign
    for file in foreign:
        raise InputError(f"{file} is not a run's, but would be replaced; choose another run_dir")


class RunFolder:
    """Writes the settings, the log and the checkpoints. Only rank 0 makes one."""

    def __init__(self, config: dict[str, Any], step: int) -> None:
        """Open the folder at `step`, dropping what was logged after that checkpoint."""
        modules = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}
        try:
            found = {name: importlib.import_module(modules[name]) for name in config["trackers"]}
        except ImportError as error:
            raise InputError(f"trackers: {error}; install it with pip") from None
        self.path = Path(config["run_dir"])
        require_run_folder(self.path)
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics = (self.path / "metrics.jsonl").open("a+b")
        with contextlib.ExitStack() as unless_opened:
            unless_opened.enter_context(self.metrics)
            _lock(self.metrics, f"another job is training in {self.path}; set run_dir")
            latest = self.path / "checkpoint.pt"
            on_disk = load_checkpoint(latest, config["script"])["step"] if latest.exists() else 0
            require(on_disk == step, f"another job has just trained in {self.path}; run this again")
            (self.path / "stopped").unlink(missing_ok=True)
            _replace(self.path / "config.json", json.dumps(config, indent=2).encode() + b"\n")
            self._cut_log(step)
            unless_opened.pop_all()

        self.board = self.wandb = None
        if "tensorboard" in found:
            folder = self.path / "tensorboard"
            self.board = found["tensorboard"].SummaryWriter(folder, purge_step=step + 1)
        if "wandb" in found:
            name = self.path.resolve().name
            identity = self.path / "wandb_id"
            if not identity.exists():
                _replace(identity, uuid.uuid4().hex.encode())
            same_run = {"id": identity.read_text(), "resume": "allow", "name": name, "group": name}
            self.wandb = found["wandb"].init(dir=self.path, config=config, **same_run)
            # Its own step never goes back, so it would drop the steps done again after a crash.
            self.wandb.define_metric("*", step_metric="step")

    def _cut_log(self, step: int) -> None:
        """In place, as the lock is on this file; and only from where it changes."""
        self.metrics.seek(0)
        old = self.metrics.read()
        lines = [json.dumps(line) + "\n" for line in read_log(old) if line["step"] <= step]
        new = "".join(lines).encode()
        same = len(new) if old.startswith(new) else _shared_start([old, new])
        with _writing(self.path / "metrics.jsonl"):
            self.metrics.truncate(same)
            self.metrics.write(new[same:])
            self.metrics.flush()

    def log(self, step: int, values: dict[str, float]) -> None:
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        with _writing(self.path / "metrics.jsonl"):
            self.metrics.write(json.dumps({"step": step} | values).encode() + b"\n")
            self.metrics.flush()
            os.fsync(self.metrics.fileno())  # a checkpoint must never be ahead of the log
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()  # or a kill would lose points from before the checkpoint
        if self.wandb:
            self.wandb.log({"step": step} | values)

    def save(self, name: str, state: dict[str, Any]) -> None:
        content = io.BytesIO()  # writing to the disk itself, torch would hide the cause of an error
        torch.save({"format": FORMAT} | state, content)
        _replace(self.path / name, content.getvalue())

    def mark_stopped(self, signals: Sequence[int]) -> None:
        _mark_stopped(self.path / "stopped", signals)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `log` has reported what it could not write
            self.metrics.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()


@dataclasses.dataclass
class Progress:
    """The loop's own state, saved so that a resumed run logs what an unbroken one does."""

    step: int = 0
    best: float = math.inf  # the lowest valid_loss
    bad_steps: int = 0  # skipped in a row
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # since the last line


@dataclasses.dataclass
class PlateauProgress:
    """`Progress` for train_fields.py, whose learning rate may follow the validation loss."""

    step: int = 0
    best: float = math.inf  # the lowest valid_loss
    stale: int = 0  # validations since then, or since the last cut
    cuts: int = 0  # of the learning rate
    bad_steps: int = 0  # skipped in a row
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # since the last line

    def watch_for_plateau(self, cfg: Any, valid_loss: float) -> None:
        self.stale = 0 if valid_loss < self.best else self.stale + 1
        if cfg.schedule == "plateau" and self.stale > cfg.plateau_patience:
            self.stale = 0
            self.cuts += 1


@dataclasses.dataclass
class ListProgress(Progress):
    """`Progress` as train_score.py and train_consistency.py released it, with only one loss."""

    losses: Any = dataclasses.field(default_factory=list)


class Run:
    """One launch of training: all but the arithmetic of its steps."""

    def __init__(
        self, cfg: Any, job: Job, given: Collection[str] | None = None, progress: Any = Progress
    ) -> None:
        """Open the latest checkpoint, if there is one, as `saved`. Nothing is written yet."""
        self.deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
        require(cfg.run_dir, "run_dir is empty; name a folder for the run")
        if str(cfg.run_dir).startswith("~"):
            cfg = dataclasses.replace(cfg, run_dir=str(expand(cfg.run_dir)))
        self.latest = Path(cfg.run_dir, "checkpoint.pt")
        on_first_rank(job, self._require_free)
        self.saved: dict[str, Any] = {}
        self.release = RELEASE  # the one that began the run
        self.samples_seen = 0
        if self.latest.exists():
            earlier, self.saved = open_checkpoint(self.latest, type(cfg))
            self.release = self.saved.get("release", 1)
            self.samples_seen = self.saved.get(
                "samples_seen", self.saved["step"] * earlier.batch_size
            )
            cfg = keep_earlier_settings(cfg, earlier, given) if self.release < RELEASE else cfg
        self.parent: dict[str, Any] = {}  # the checkpoint that a new run starts from
        if getattr(cfg, "init_from", None) and not self.saved:
            _, self.parent = open_checkpoint(cfg.init_from, type(cfg))
        few = f"batch_size={cfg.batch_size} leaves some of the {job.ranks} ranks idle"
        require(cfg.batch_size >= job.ranks, f"{few}; raise it or launch fewer")
        self.cfg = cfg
        self.job = job
        self.progress = progress(**_known(progress, self.saved))
        if isinstance(losses := self.progress.losses, list):
            self.progress.losses = {"loss": losses} if losses else {}
        self.last_step = cfg.steps
        if cfg.samples:  # batch_size may have changed along the way
            self.last_step = self.step + math.ceil(
                (cfg.samples - self.samples_seen) / cfg.batch_size
            )
        self.first_step = self.saved_step = self.step
        self.first_batches: list[Any] = []  # on which weights are tried before they are saved
        self.first_loss = math.nan
        self.failed_trials = 0  # in a row
        self.waited = 0.0  # seconds for data, since the last line
        self.folder: RunFolder | None = None
        self.signals: list[int] = []
        self.stopping = False

    def _require_free(self) -> None:
        """Before the data is read, which takes long. RunFolder asks again, and keeps the lock."""
        folder = self.latest.parent
        require_run_folder(folder)
        with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("r+b") as log:
            _lock(log, f"another job is training in {folder}; set run_dir")

    @property
    def step(self) -> int:
        """The steps taken."""
        return self.progress.step

    @property
    def place(self) -> int:
        """The step for schedules: what it would be, had batch_size always been as it is now."""
        return self.step + self.cfg.steps - self.last_step

    @contextlib.contextmanager
    def training(
        self, examples: Any, state: dict[str, Any], loss: Callable[[Any], Any]
    ) -> Iterator[None]:
        """Restore `state`, and hold the folder and the stop signals until the block ends.

        `state` names what a checkpoint holds: "model", "optimizer", "scaler", "ema", any other
        networks, and constants. `loss` gives a batch's terms, to try weights before they are saved.
        """
        self.examples = examples
        self.state = state
        self.loss = loss
        if self.step >= self.last_step:
            say(f"{self.cfg.run_dir} is finished, at step {self.step}; raise steps to train on")
            yield
            return
        sample = sum(getattr(part, "nbytes", 0) for part in tree_leaves(examples.batch(0, [0])))
        held = (self.cfg.workers + 2) * self.cfg.batch_size / self.job.ranks
        require_memory(held * sample, "the data of the steps in hand", "batch_size or crop")
        self._restore()
        with contextlib.ExitStack() as stack:

            def open_folder() -> int:
                self.folder = RunFolder(self._config(), self.step)
                stack.callback(self.folder.close)
                return self.step

            overtaken = f"another job has just trained in {self.cfg.run_dir}; run this again"
            require(on_first_rank(self.job, open_folder) == self.step, overtaken)
            stack.enter_context(catching_signals(self.signals.append))
            weights = sum(parameter.numel() for parameter in state["model"].parameters())
            where = f"{self.job.ranks} ranks on {self.job.device.type}"
            say(f"{weights:,} weights, {where}, {self.job.dtype}")
            verb = "resuming" if self.step else "starting"
            say(f"{verb} at step {self.step} of {self.last_step}")
            self.bar = stack.enter_context(progress_bar("training", self.last_step, self.step))
            self.last_line = (self.step, time.monotonic())
            yield
            dist.barrier()  # torchrun ends all ranks when one fails, so none leaves before the save
        if self.step == self.last_step:
            say(f"finished at step {self.step}: {self.latest}")
        else:
            say(f"stopped at step {self.step}; the same command resumes")

    def batches(self) -> Iterator[list[Any]]:
        """This rank's micro-batches for each step, until the last step or a stop."""
        ahead = prefetch(self.cfg, self.job, self.examples, self.place)
        asked = time.monotonic()
        for batches in itertools.islice(ahead, max(self.last_step - self.step, 0)):
            self.waited += time.monotonic() - asked
            self.first_batches = self.first_batches or batches
            yield batches
            if self.stopping:
                return
            asked = time.monotonic()

    def agree(self, losses: dict[str, Tensor], norms: dict[str, Tensor]) -> bool:
        """Count a step, and say whether all is finite. This is the step's one wait on the device.

        Every rank learns the sums of the `losses`, the gradients' `norms`, and whether to stop.
        """
        terms = losses | {name: norm / self.job.ranks for name, norm in norms.items()}
        stop = bool(self.signals) or time.monotonic() > self.deadline
        shared = torch.stack([*terms.values(), torch.full_like(terms["loss"], stop)])
        if self.job.ranks > 1:
            dist.all_reduce(shared)
        *values, stops = shared.tolist()
        self.stopping = stops > 0
        if self.step == self.first_step:
            self.first_loss = sum(values[: len(losses)])
        self.progress.step += 1
        self.samples_seen += self.cfg.batch_size
        if math.isfinite(sum(values)):
            for name, value in zip(terms, values, strict=True):
                self.progress.losses.setdefault(name, []).append(value)
            self.progress.bad_steps = 0
            return True
        self.progress.bad_steps += 1
        say(f"step {self.step}: skipped, as the gradient is not finite")
        if self.progress.bad_steps >= MAX_BAD_STEPS:
            self._give_up(f"{MAX_BAD_STEPS} non-finite gradients in a row, up to step {self.step}")
        return False

    def _give_up(self, cause: str) -> typing.NoReturn:
        kept = f"{self.latest} is intact, at step {self.saved_step}"
        if not self.saved_step:
            kept = "no checkpoint was saved"
        elif self.saved_step == self.first_step and not self.first_loss < DIVERGED:
            kept = (
                f"{self.latest} may itself have diverged: if so, copy best.pt or a snapshot over it"
            )
        raise InputError(f"{cause}; {kept}. Lower lr, or try precision=fp32")

    @torch.no_grad()
    def _weights_work(self) -> bool:
        """A finite gradient can still wreck the weights, so try them on a batch from before."""
        with self.job.autocast():
            terms = tree_leaves([self.loss(batch) for batch in self.first_batches])
        total = torch.stack([term.sum() for term in terms]).sum() / self.cfg.batch_size
        dist.all_reduce(total)
        loss = total.item()
        usual = max(abs(self.first_loss), 1) if math.isfinite(self.first_loss) else 1
        self.failed_trials = 0 if abs(loss) < DIVERGED * usual else self.failed_trials + 1
        if self.failed_trials:
            cause = f"the loss has diverged, from {self.first_loss:.3g} to {loss:.3g}"
            if self.stopping or self.step == self.last_step or self.failed_trials == MAX_BAD_STEPS:
                self._give_up(f"{cause} at step {self.step}")
            say(f"step {self.step}: not saved, as {cause}")  # it may yet recover
        return not self.failed_trials

    def due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.last_step

    def finish_step(self, scores: dict[str, float]) -> None:
        """Log and save whatever is due. `scores` holds the step's validation, if it had one."""
        self.bar.update()
        line = (self._summary() if self.due(self.cfg.log_every) else {}) | scores
        if self.folder and line:
            self.folder.log(self.step, line)
            listed = "  ".join(f"{name} {value:.4g}" for name, value in line.items())
            self.bar.write(f"step {self.step}  {listed}")
            sys.stdout.flush()
        files = []
        if scores.get("valid_loss", math.inf) < self.progress.best:
            files.append("best.pt")
        if self.cfg.snapshot_every and self.step % self.cfg.snapshot_every == 0:
            files.append(f"snapshot_{self.step:07d}.pt")
        last = self.step == self.last_step
        periodic = self.due(self.cfg.checkpoint_every) or self.failed_trials
        # While steps fail, the weights may be the cause: keep the checkpoint from before.
        if last or self.stopping or (periodic and not self.progress.bad_steps):
            files.append("checkpoint.pt")
        if files and self._weights_work():
            self.progress.best = scores["valid_loss"] if "best.pt" in files else self.progress.best
            self.saved_step = self.step if "checkpoint.pt" in files else self.saved_step
            for file in files:
                self._save(file)
        if self.folder and self.stopping and not last:
            self.folder.mark_stopped(self.signals)

    def _summary(self) -> dict[str, float]:
        """The means since the last line."""
        line = {name: statistics.fmean(each) for name, each in self.progress.losses.items()}
        line["lr"] = self.state["optimizer"].param_groups[0]["lr"]
        step, then = self.last_line
        samples = (self.step - step) * self.cfg.batch_size
        seconds = time.monotonic() - then
        line["samples_per_second"] = samples / seconds
        line["data_wait_share"] = self.waited / seconds
        self.waited = 0.0
        self.progress.losses = {}
        self.last_line = (self.step, time.monotonic())
        return line

    def _config(self) -> dict[str, Any]:
        """An array in place of a file is not kept."""
        arrays = [key for key, x in vars(self.cfg).items() if isinstance(x, np.ndarray | Tensor)]
        return dataclasses.asdict(dataclasses.replace(self.cfg, **dict.fromkeys(arrays)))

    def _save(self, file: str) -> None:
        if not self.folder:
            return
        content = dataclasses.asdict(self.progress)
        content["release"] = self.release
        content["samples_seen"] = self.samples_seen
        content["config"] = self._config()
        content["folder"] = os.getcwd()  # from which its paths start
        content["stamps"] = {name: each.stamp for name, each in self.examples.fields.items()}
        content["shapes"] = shapes(self.examples.fields)
        content["normalization"] = {name: n.state_dict() for name, n in self.examples.norms.items()}
        for key, part in self.state.items():
            if isinstance(part, ExponentialMovingAverage):
                names = dict(self.state["model"].named_parameters())
                averages = dict(zip(names, part.shadow_params, strict=True))
                content[key] = self.state["model"].state_dict() | averages  # buffers have none
                content[f"{key}_updates"] = part.num_updates
            elif isinstance(part, torch.optim.Optimizer):
                content[key] = part.state_dict()["state"]
            else:
                content[key] = part.state_dict() if hasattr(part, "state_dict") else part
        self.folder.save(file, content)

    def _restore(self) -> None:
        """Of the optimizer and the EMA only the averages, so their settings stay the user's."""
        for key, part in self.state.items():
            if key not in self.saved:
                continue
            saved = self.saved[key]
            if isinstance(part, ExponentialMovingAverage):
                names = dict(self.state["model"].named_parameters())
                part.shadow_params = [saved[name].to(self.job.device) for name in names]
                part.num_updates = self.saved[f"{key}_updates"]
            elif isinstance(part, torch.optim.Optimizer):
                part.load_state_dict(part.state_dict() | {"state": saved})
            elif isinstance(part, nn.Module):
                load_weights(part, saved)
            elif hasattr(part, "load_state_dict") and saved:  # without fp16, a scaler saves nothing
                part.load_state_dict(saved)
        self.saved = self.parent = {}


# Prediction


def require_space(path: Path, size: int) -> None:
    free = shutil.disk_usage(next(each for each in path.absolute().parents if each.exists())).free
    short = f"output {path} needs {size / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free"
    require(size <= free, f"{short}; choose another disk, or fewer members or rows")


class Output:
    """A float32 .npy file that takes its name only when whole.

    Until then it is locked, and may end with a note: how much is done, and of what work.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], *inputs: Fields | None) -> None:
        self.path = path = expand(path)
        require_spared(path, [name for each in inputs if each for name in each.files()])
        require(path.suffix == ".npy" and not path.is_dir(), f"output {path} must be a .npy file")
        self.shape = shape = tuple(map(int, shape))
        self.partial = path.with_name(path.name + ".partial")
        header = io.BytesIO()
        layout = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, layout)
        self.header = header.getvalue()
        self.size = len(self.header) + 4 * math.prod(shape)
        self.description: Description = {}
        self.file: Any = None  # of the one process that creates it

    def create(self, work: dict[str, Any] | None = None) -> int:
        """Lock the partial file. If it holds some of this very `work`, say how much."""
        held = 512 * self.partial.stat().st_blocks if self.partial.exists() else 0
        require_space(self.path, self.size - held)
        with _writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = os.fdopen(os.open(self.partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
            busy = f"another job is writing {self.path}; wait for it, or choose another output"
            _lock(self.file, busy)
            opened = os.fstat(self.file.fileno())  # its last owner may just have renamed it
            require(self.partial.exists() and os.path.samestat(opened, self.partial.stat()), busy)
            note = json.dumps(work).encode() if work else b""
            self.file.seek(self.size)
            done = int.from_bytes(self.file.read(8), "little")
            if work and self.file.read(len(note) + 1) == note:
                return done
            if work and opened.st_size:
                say(f"{self.partial} is from other settings, input or weights: starting afresh")
            self.file.truncate(0)
            os.pwrite(self.file.fileno(), self.header, 0)
            os.pwrite(self.file.fileno(), bytes(8) + note, self.size)
        return 0

    def note_done(self, done: int) -> None:
        with _writing(self.path):
            os.fsync(self.file.fileno())  # the note must never be ahead of the data
            os.pwrite(self.file.fileno(), done.to_bytes(8, "little"), self.size)

    def write(self, index: int, block: Array) -> None:
        """Write the `index`-th of the equal blocks that make up the file."""
        with _writing(self.path), self.partial.open("r+b") as file:
            file.seek(len(self.header) + 4 * index * block.size)
            file.write(block.astype(np.float32).tobytes())

    def write_strip(self, corner: Sequence[int], strip: Array) -> None:
        """Write a part of a sample, (C, *sides), that spans the last axis of the grid.

        `corner` is the index of its first cell, with the sample counted through all members.
        """
        shape = (math.prod(self.shape[: -strip.ndim]), *self.shape[-strip.ndim :])
        with _writing(self.path), self.partial.open("r+b") as file:
            for plane in np.ndindex(strip.shape[:-2]):
                first = int(np.ravel_multi_index(np.add(corner, (0, *plane, 0, 0)), shape))
                file.seek(len(self.header) + 4 * first)
                file.write(strip[plane].astype(np.float32).tobytes())

    def finish(self) -> None:
        with _writing(self.path), self.file:
            os.fsync(self.file.fileno())
            self.partial.replace(self.path)
            self.file.truncate(self.size)  # the note goes last, so no moment loses the work
            description_file(self.path).unlink(missing_ok=True)
        if self.description:
            write_description(self.path, self.description)
        say(f"wrote {self.path} {self.shape}")

    def close(self) -> None:
        """Let go of the lock, and keep what is done."""
        if self.file:
            self.file.close()


class Prediction:
    """What a script's sampler works with: settings, an input, seeds, and room for the output."""

    def __init__(self, cfg: Any, job: Job) -> None:
        self.cfg = cfg
        self.job = job
        self.checksums: list[int] = []  # of the input
        self.output: Any = None
        self.given: Description = {}  # the input's
        self.elsewhere = False  # whether this is not the region of training

    def open_input(
        self, norm: Normalization, why: str = "the model needs", differentiable: bool = False
    ) -> Fields:
        source = self.cfg.input
        require(source is not None, "input is not set; give input=FILE")
        if differentiable and isinstance(source, Tensor):
            tensor = _Differentiable(source, norm)
            self.checksums = norm.survey(tensor.detached()).checksums.tolist()
            return tensor
        fields = Fields("input", source, self.cfg.ndim, len(norm.mean), why)
        self.checksums = norm.survey(fields).checksums.tolist()
        self.given = fields.description
        return fields

    def open_conditions(self, model: Any, count: int, grid: Sequence[int]) -> Conditions:
        """The parameters of `count` samples of the output, and the maps of its `grid`."""
        norms = model.norms
        source = self.cfg.parameters
        table: Any = None
        if "parameters" in norms:
            table = self._open_parameters(norms["parameters"], count)
        require(table or source is None, "this model was trained with no parameters; drop them")

        maps = None
        own = self.cfg.static is None or repr(self.cfg.static) == repr(model.cfg.static)
        if not own:
            require("static" in norms, "this model was trained with no static maps; drop them")
            fields = open_static(self.cfg, tuple(grid))
            expected = len(norms["static"].mean)
            counts = f"static has {fields.channels} channels; the model needs {expected}"
            require(fields.channels == expected, counts)
            require_alike(self.given, fields.description, "place", slack=0.6)
            checksums = norms["static"].survey(fields).checksums.tolist()
            if checksums != norms["static"].checksums.tolist():
                maps = fields.read(0)
                self.checksums += checksums
        self.elsewhere = maps is not None
        masked = norms["data"].never_seen.any() and tuple(grid) == norms["data"].grid
        if not self.elsewhere and (masked or "static" in norms or model.cfg.static_channels):
            require_alike(norms["data"].about, self.given, "place", slack=0.6)
        return Conditions(model.cfg, norms, tuple(grid), table, maps)

    def _open_parameters(self, norm: Normalization, count: int) -> Fields:
        source = self.cfg.parameters
        size = len(norm.mean)
        needs = (
            f"this model needs parameters: a file with a row for each sample, or a list of {size}"
        )
        require(source is not None, needs)
        if isinstance(source, tuple) and all(isinstance(each, float) for each in source):
            source = np.array([source])
        if isinstance(source, Tensor):
            table: Fields = _Differentiable(source, norm, "parameters")
            values = typing.cast(_Differentiable, table).detached()
        else:
            table = values = Fields("parameters", source, 1, size)
        rows = f"parameters has {len(table)} rows, but the output {count} samples"
        require(len(table) in (1, count), f"{rows}; give one for each, or one for all")
        if len(self.given.get("times", ())) == count == len(table):
            require_alike(self.given, table.description, "times")
        found = norm.survey(values)
        _leave_out_blanks(values, found)
        self.checksums += found.checksums.tolist()
        return table

    def seed(self, index: int) -> int:
        """For the noise of a sample, counted through all members. Other inputs get other noise."""
        if self.cfg.common_noise or not self.checksums:
            return noise_seed(self.cfg, PREDICT, index)
        rng = np.random.default_rng([self.cfg.seed, PREDICT, index, *self.checksums])
        return int(rng.integers(2**63))

    def begin(self, shape: tuple[int, ...]) -> None:
        """Make room for the members, each (N, C, *grid)."""
        x = self.cfg.input
        flat = ((self.cfg.members or 1) * shape[0], *shape[1:])
        require_memory(4 * math.prod(flat), f"an output of {flat}", "members, or use predict")
        if not isinstance(x, Tensor):
            self.output = np.empty(flat, np.float32)
            return
        if isinstance(parameters := getattr(self.cfg, "parameters", None), Tensor):
            x = x.new_zeros(()) + parameters.new_zeros(()).to(x.device)  # either may be in a vmap
        self.output = x.new_empty(flat, dtype=torch.float32)

    def write(self, index: int, x: Any, across: Sequence[slice] = ()) -> None:
        """Store a sample, counted through all members, or a strip of it."""
        convert = torch.as_tensor if torch.is_tensor(self.output) else _to_numpy
        self.output[index, :, *across] = convert(x)

    def pieces(self, count: int, most: int) -> Iterator[range]:
        """This rank's share of the work `range(count)`, at most `most` at a time."""
        yield from self.job.share(count, most)

    def strips(self, count: int, grid: Sequence[int], tile: int) -> Iterator[tuple[int, Any, Any]]:
        """This rank's rows of tiles: the sample, the row's slices, and each tile's cells."""
        *across, along = [[range(n)[at : at + tile] for at in range(0, n, tile)] for n in grid]
        rows = list(itertools.product(*across))
        for (strip,) in self.pieces((self.cfg.members or 1) * count * len(rows), 1):
            index, row = divmod(strip, len(rows))
            slices = [slice(cells.start, cells.stop) for cells in rows[row]]
            yield index, slices, [[*rows[row], cells] for cells in along]


class _FilePrediction(Prediction):
    """One that can stop and resume. The ranks work in rounds, and only the first one writes.

    NFS writes whole pages, so nodes that wrote their own pieces could undo each other's.
    """

    def __init__(self, cfg: Any, job: Job, model: Any) -> None:
        super().__init__(cfg, job)
        self.model = model
        self.deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
        self.path = expand(cfg.output or expand(cfg.run_dir) / "prediction.npy")
        self.marker = self.path.with_name(self.path.name + ".stopped")
        require_spared(self.path, files_in([cfg.input, getattr(cfg, "parameters", None)]))
        self.checkpoint = checkpoint = _checkpoint_file(cfg.checkpoint or cfg.run_dir)
        trained_in = torch.load(checkpoint, "cpu", weights_only=True, mmap=True).get("folder", "")
        for folder, settings in (("", cfg), ("", model.cfg), (trained_in, model.cfg)):
            sources = [getattr(settings, key, None) for key in (*DATA_KEYS, "latitudes")]
            require_spared(self.path, files_in(sources, folder), "the run's data")
        self.in_hand: list[tuple[int, Array, Sequence[slice]]] = []
        self.signals: list[int] = []
        self.advanced = False
        self.whole = False

    def _work(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """All that decides the result."""
        weights = hashlib.sha256()
        for state in (self.model, *self.model.norms.values()):
            for tensor in filter(torch.is_tensor, state.state_dict().values()):
                weights.update(_to_numpy(tensor).tobytes())
        free = {*DATA_KEYS, "run_dir", "checkpoint", "input", "output", "device", "precision"}
        free |= {"steps", "samples", "batch_size", "micro_batch", "workers", "max_minutes"}
        settings = {key: value for key, value in vars(self.cfg).items() if key not in free}
        for key, value in settings.items():
            if str(value).endswith(".npy") and expand(value).is_file():  # such as latitudes
                settings[key] = zlib.crc32(expand(value).read_bytes())
        return {
            "shape": shape,
            "input": self.checksums,
            "weights": weights.hexdigest(),
            "arithmetic": f"{self.job.device.type} {self.job.dtype}",
            "settings": repr(settings),
        }

    def _describe(self, count: int, channels: int, *sides: int) -> Description:
        """The variables that the model was trained on, at the input's place and dates."""
        target = self.model.norms[str(getattr(self.cfg, "target", "data"))]
        bands = getattr(self.model, "bands", {}).get(str(getattr(self.cfg, "target", "")), ())
        named = [{"name": band} for band in bands] or [{}] * channels
        description = {"channels": target.about.get("channels", named), "sides": sides}
        every = getattr(self.cfg, "time_factor", 1)
        if len(times := self.given.get("times", [])) == (count - 1) // every + 1:
            description["times"] = [
                None if row % every else times[row // every] for row in range(count)
            ]
            description["gaps"] = [row * every for row in self.given["gaps"]]
            description["step"] = self.given.get("step") and self.given["step"] / every
        if getattr(self.cfg, "alignment", None) == "corner":
            description["alignment"] = "corner"
        elif "corners" in self.given:
            description["corners"] = self.given["corners"]
            if "latitudes" in self.given and list(sides) == self.given["sides"]:
                description["latitudes"] = self.given["latitudes"]
        return description | {"command": shlex.join(sys.argv), "checkpoint": str(self.checkpoint)}

    def begin(self, shape: tuple[int, ...]) -> None:
        self.output = Output(self.path, (self.cfg.members, *shape) if self.cfg.members else shape)
        self.output.description = self._describe(*shape)
        shape = self.output.shape
        self.done = on_first_rank(self.job, lambda: self.output.create(self._work(shape)))
        if self.job.rank == 0:
            self.marker.unlink(missing_ok=True)

    def write(self, index: int, x: Any, across: Sequence[slice] = ()) -> None:
        self.in_hand.append((index, _to_numpy(x), across))

    def pieces(self, count: int, most: int) -> Iterator[range]:
        if self.done:
            say(f"resuming at {self.done} of {count}")
        with progress_bar("predicting", count, self.done) as bar:
            while work := range(self.done, count)[: most * self.job.ranks]:
                each = math.ceil(len(work) / self.job.ranks)
                if piece := work[self.job.rank * each :][:each]:
                    yield piece
                self._hand_in(work.stop)
                bar.update(len(work))
                stops = [False] * self.job.ranks
                dist.all_gather_object(
                    stops, bool(self.signals) or time.monotonic() > self.deadline
                )
                if any(stops) and self.done < count:
                    say(f"stopped at {self.done} of {count}; the same command resumes")
                    return
        self.whole = True

    def _hand_in(self, done: int) -> None:
        """The first rank stores every rank's piece, one at a time, and then notes them as done."""
        parcel = [self.in_hand]
        self.in_hand = []
        self.done = done
        if self.job.rank:
            dist.send_object_list(parcel, dst=0)
            return
        for rank in range(self.job.ranks):
            if rank:
                dist.recv_object_list(parcel, src=rank)
            for index, x, across in parcel[0]:
                if across:
                    self.output.write_strip((index, 0, *[cells.start for cells in across], 0), x)
                else:
                    self.output.write(index, x)
        self.output.note_done(done)
        self.advanced = True

    def note_signal(self, number: int) -> None:
        """The job may be killed before the pieces in hand are done, so leave the mark at once.

        Not so if this launch has done nothing yet, or it could be requeued for ever.
        """
        self.signals.append(number)
        if self.advanced and len(self.signals) == 1:
            _mark_stopped(self.marker, self.signals)

    def end(self) -> None:
        self.advanced = False
        if self.whole:
            self.output.finish()
            self.marker.unlink(missing_ok=True)
        else:
            _mark_stopped(self.marker, self.signals)


Sampler = Callable[[Any, Prediction], None]


def predict(sampler: Sampler, model: Any, keys: Sequence[str], cfg: Any, job: Job) -> None:
    """Run a sampler into its file. The `keys` come from the model, whatever `cfg` says."""
    cfg = dataclasses.replace(cfg, **{key: getattr(model.cfg, key) for key in keys})
    call = _FilePrediction(cfg, job, model)
    with catching_signals(call.note_signal):
        try:
            sampler(model, call)
            on_first_rank(job, call.end)  # torchrun ends all ranks when one ends, so they wait
        finally:
            if call.output:
                call.output.close()


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, np.ndarray | np.number | Tensor | int | float)


def generate(sampler: Sampler, model: Any, keys: Sequence[str], x: Any, changes: Any) -> Any:
    """Run a sampler into memory, in silence, with the model's own settings under the `changes`."""
    require(hasattr(model, "cfg"), "generate needs the model that load returns")
    require(x is None or isinstance(x, np.ndarray | Tensor), "the input must be an array or tensor")
    for key in changes.keys() & {"input", "output", "checkpoint", "device"}:
        raise InputError(f"generate takes no {key}: pass it an array, and a model from load")
    given = [key for key in CONTEXT if key in changes and hasattr(model.cfg, key)]
    arrays = {key: changes.pop(key) for key in given if _holds_numbers(changes[key])}
    changes = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in changes.items()}
    unset = dict.fromkeys({"members", "input", "parameters"} & vars(model.cfg).keys())
    cfg = build(type(model.cfg), vars(model.cfg) | unset | changes)
    for key, value in arrays.items():
        setattr(cfg, key, value if isinstance(value, Tensor) else np.asanyarray(value))
    now = {key: getattr(cfg, key) for key in keys}
    require_same(vars(model.cfg), now, "training", "it defines the model, so leave it out")
    cfg.input = x
    device = next(model.parameters()).device
    call = Prediction(cfg, Job(0, 1, device, choose_dtype(cfg, device)))
    quiet = contextvars.copy_context()
    quiet.run(_QUIET.set, True)
    quiet.run(sampler, model, call)
    y = call.output
    return y.reshape(cfg.members, -1, *y.shape[1:]) if cfg.members else y


def require_no_seam(
    run: Callable[..., Any], network: Any, shape: Sequence[int], tile: int, needed: object, fix: str
) -> None:
    """Check that `run(network, x, tile)` is `run(network, x, None)`: if not `needed`, only say so.

    The input has this `shape`. The weights are random, as a new network's head is 0 and hides all.
    """
    probe = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in probe.parameters():
        fan_in = weight[0].numel() if weight.ndim > 1 else 1
        weight.normal_(0, fan_in**-0.5, generator=generator)
    x = torch.randn(shape, generator=generator)
    try:
        whole = run(probe, x, None)
        difference = float((run(probe, x, tile) - whole).abs().max() / whole.abs().max())
    except RuntimeError as error:
        raise InputError(f"the network's shapes do not fit ({error}). {fix}") from None
    if not difference < 1e-5:
        seam = f"this network's tiles differ from the whole field by {difference:.2g} of its range"
        require(not needed, f"{seam}. {fix}; or set tile=null")
        say(f"{seam}, so keep tile=null. {fix}")


def check_tiles(
    generate: Callable[..., Any], model: Any, role: str, side: int, tile: int, needed: Any, fix: str
) -> None:
    """`require_no_seam` for all of a script's `generate`, on a box of the input `role`."""

    def run(probe: Any, x: Tensor, tile: int | None) -> Tensor:
        for name, norm in model.norms.items():  # physical units would round the difference away
            zeros = np.zeros_like(norm.mean)
            plain = {"log": zeros > 0, "never_seen": zeros > 0, "mean": zeros, "std": zeros + 1}
            plain |= {"minimum": zeros - 5, "maximum": zeros + 5}
            probe.norms[name] = dataclasses.replace(norm, **plain)
        keys: dict[str, Any] = {"tile": tile, "precision": "fp32"}
        if "parameters" in model.norms:
            keys["parameters"] = np.ones(len(model.norms["parameters"].mean)) / 10
        if hasattr(model.cfg, "static"):  # maps of this grid, in the place of the training grid's
            grid = [side * model.cfg.factor] * model.cfg.ndim
            rng = np.random.default_rng(0)
            probe.cfg.static = None
            nowhere = np.zeros((len(model.norms["data"].mean), *grid), bool)
            probe.norms["data"] = dataclasses.replace(probe.norms["data"], never_seen=nowhere)
            if model.cfg.static_channels:
                probe.static.data = torch.tensor(rng.random((len(probe.static), *grid), np.float32))
            if "static" in model.norms:
                maps = rng.random((len(model.norms["static"].mean), *grid))
                probe.norms["static"] = dataclasses.replace(probe.norms["static"], maps=maps)
        return generate(probe, x, **keys)

    shape = (1, len(model.norms[role].mean), *[side] * model.cfg.ndim)
    require_no_seam(run, model, shape, tile, needed, fix)
