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
import importlib
import inspect
import io
import itertools
import json
import math
import os
import re
import shutil
import signal
import statistics
import sys
import time
import types
import typing
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch_ema import ExponentialMovingAverage
from tqdm import tqdm

FORMAT = 1  # of checkpoints
RELEASE = 2  # raise it when a default or an experiment is retuned: older runs then keep their own
MAX_BAD_STEPS = 10  # in a row; fp16 needs a few to find its loss scale
PAUSE = 60  # seconds between lines of progress in a batch log
SLAB = 2**22  # values that a pass over the data holds at once
ORDER, TRAIN, VALID, PREDICT = range(4)  # independent streams of random numbers

Array = NDArray[Any]
Count = Annotated[int, "a whole number from 1", lambda value: value >= 1]
Natural = Annotated[int, "a whole number from 0", lambda value: value >= 0]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Decay = Annotated[float, "a number from 0 and below 1", lambda value: 0 <= value < 1]
Transform = Literal["none", "log"]
Source = str | dict[str, Any] | tuple[str | dict[str, Any], ...]
Vectors = tuple[tuple[Natural, ...], ...]
S = TypeVar("S")

_QUIET = contextvars.ContextVar("quiet", default=False)  # inside `generate`


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_all(condition: Tensor, message: str) -> None:
    """Inside torch.func.vmap a tensor has no truth value, so this looks at its whole batch."""
    require(torch.func.debug_unwrap(condition.all()).all(), message)


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        if int(os.environ.get("LOCAL_RANK", 0)):
            # If the first rank fails too, torchrun ends this one before it repeats the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def say(message: str) -> None:
    """Print once for the whole job."""
    if not int(os.environ.get("RANK", 0)) and not _QUIET.get():
        print(message, flush=True)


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
        if type(value) in (int, float) and math.isfinite(value) and origin(value) == value:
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


def read_config(path: Path) -> dict[str, dict[str, Any]]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            require(keys.count(key) == 1, f"{path}: '{key}' is given twice; keep one")
        return dict(pairs)

    try:
        config = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except ValueError as error:
        raise InputError(f"{path}: {error}; JSON allows no trailing comma or comment") from None
    shaped = isinstance(config, dict) and all(isinstance(each, dict) for each in config.values())
    require(shaped, f'{path} must map names to settings, as in {{"mine": {{"steps": 100}}}}')
    return dict(config)


def parse_value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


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
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: ./config.json")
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
    return command, build(cls, {"run_dir": run_dir} | values | given)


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
    if cfg.device == "cpu" or (cfg.device == "auto" and not gpus):
        return torch.device("cpu")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    few = f"device: this node has {gpus} GPUs for {local_ranks} ranks"
    require(gpus >= local_ranks, f"{few}; lower --nproc_per_node or set device=cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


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


def choose_dtype(cfg: Any, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native_bf16 = torch.cpu._is_avx512_bf16_supported()
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return dtypes.get(cfg.precision, torch.bfloat16 if native_bf16 else torch.float32)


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
        array = np.load(path, mmap_mode="r")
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


def natural_order(path: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def library_of(x: Array | Tensor) -> Any:
    return torch if isinstance(x, Tensor) else np


def _to_numpy(x: Array | Tensor) -> Array:
    if isinstance(x, Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return np.ma.filled(x.astype(np.float64), np.nan) if np.ma.is_masked(x) else np.asarray(x)


class _Files:
    """One path, glob, object or array of a source: which row of which file each sample is."""

    def __init__(self, source: Any, ndim: int, layout: str | None) -> None:
        self.array = source if isinstance(source, np.ndarray | Tensor) else None
        source = source if self.array is None else "the array"
        values = source if isinstance(source, dict) else {"path": source}
        self.pick = pick = build(_Selection, values, "key in a data source")
        require(pick.path, f'{json.dumps(source)} needs a "path"')
        path = os.path.expanduser(pick.path)
        single = self.array is not None or os.path.exists(path)
        self.paths = [path] if single else sorted(glob.glob(path), key=natural_order)
        fix = "run `python tools/demo_data.py`" if "data/demo/" in path else "check the path"
        require(self.paths, f"no file matches {path} from {Path.cwd()}; {fix}")
        self.ndim = ndim
        self.layout = pick.layout or layout or ("NX" if single else "CX")
        # Each map holds a file descriptor, so only a few stay open.
        self.stack = functools.lru_cache(maxsize=16)(self._stack)

        self.shape = self.stack(0).shape[1:]
        rows = []
        for file, name in enumerate(self.paths):
            count, *shape = self.stack(file).shape
            unlike = f"{name} has samples of {tuple(shape)}, but {self.paths[0]} of {self.shape}"
            require(tuple(shape) == self.shape, f"{unlike}; all must agree")
            chosen = np.arange(count)
            if isinstance(pick.rows, str):
                split = open_array(name, "split").astype(str)
                require(split.shape == (count,), f"{name}: split must name each of {count} rows")
                chosen = chosen[split == pick.rows]
            rows.append(np.stack([np.full_like(chosen, file), chosen], axis=1))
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

    def _stack(self, file: int) -> Array:
        path = self.paths[file]
        array = _to_numpy(open_array(path, self.pick.key) if self.array is None else self.array)
        require(array.dtype.kind in "biuf", f"{path} holds {array.dtype}; save real numbers")
        leading = array.ndim - self.ndim
        problem = f"{path} has shape {array.shape}, not (N, C, *grid) with ndim={self.ndim}"
        require(0 <= leading <= 2 and array.size, f"{problem}; check ndim and the file")
        missing = {0: (0, 1), 1: (1,) if self.layout == "NX" else (0,), 2: ()}[leading]
        return np.expand_dims(array, missing)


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

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    def read(self, row: int, cells: Sequence[Array] | slice | None = None) -> Array:
        """One sample in float64. `cells` holds indices for each axis, or a slice of the first."""
        index: Any = ... if cells is None else cells
        columns = None
        if isinstance(cells, Sequence):  # copying runs of a row is 3 times as fast as picking cells
            columns = np.arange(self.grid[-1])[cells[-1]]
            first = columns.min(initial=self.grid[-1])
            index = (*np.ix_(*cells[:-1]), slice(first, columns.max(initial=0) + 1))
            columns = columns - first
        channels = []
        for part in self.parts:
            file, position = part.rows[row].tolist()
            channels += [part.stack(file)[position, channel][index] for channel in part.channels]
        if columns is not None:
            channels = [each.take(columns, -1) for each in channels]
        return np.array(channels, dtype=np.float64, order="C")

    def locate(self, row: int) -> str:
        """Where a sample is, for a message."""
        part = self.parts[0]
        file, position = part.rows[row].tolist()
        return part.paths[file] + (f", row {position}" if len(part.stack(file)) > 1 else "")

    def slabs(self) -> list[slice]:
        """Slices for `read` that cover a sample, however large, in pieces of bounded size."""
        depth = max(SLAB // (self.channels * math.prod(self.grid[1:])), 1)
        return [slice(start, start + depth) for start in range(0, self.grid[0], depth)]

    def window_starts(self, length: int) -> Array:
        """The rows that begin `length` consecutive rows of one file."""
        starts = np.arange(max(len(self) - length + 1, 0))
        for part in self.parts:
            span = part.rows[starts + length - 1] - part.rows[starts]
            starts = starts[(span == (0, length - 1)).all(axis=1)]
        return starts


class _Differentiable(Fields):
    """A tensor's samples, read as tensors, so that gradients reach it."""

    def __init__(self, x: Tensor, norm: "Normalization") -> None:
        require(not x.is_complex(), f"input holds {x.dtype}; give real numbers")
        super().__init__("input", np.broadcast_to(0, x.shape), norm.mean.ndim - 1, len(norm.mean))
        self.x = x.reshape(self.shape)
        usable = norm.encode(self.x.detach()).isfinite() | self.x.isnan()
        require_all(usable, "input holds inf, or a value that has no log; mark those with NaN")

    def read(self, row: int, cells: Any = None) -> Any:
        x = self.x[row][:, *np.ix_(*cells)].double()
        return x.where(~x.isnan(), math.nan)  # so that a missing cell's gradient is 0


def open_fields(
    cfg: Any, split: str, like: dict[str, Fields], factor: int = 1
) -> dict[str, Fields]:
    """The "data" and "input" of a split, where given, with as many channels as those `like`."""
    fields = {}
    for role in ("data", "input"):
        if (source := getattr(cfg, f"{split}_{role}", None)) is not None:
            channels = like[role].channels if role in like else None
            fields[role] = Fields(f"{split}_{role}", source, cfg.ndim, channels)
    unset = "train_data is not set; give train_data=FILE or --experiment NAME"
    require("data" in fields or split != "train", unset)
    if len(fields) == 2:
        fewer, more = sorted(fields.values(), key=len)
        if len(fewer) < len(more):
            counts = f"{more.name} has {len(more)} samples, but {fewer.name} has {len(fewer)}"
            unpaired = f"{first_unpaired(fewer, more)} has no partner"
            raise InputError(f"pairs must agree; {counts}: {unpaired}")
        data, given = fields.values()
        pair = f"{given.locate(0)} has the grid {given.grid}, and {data.locate(0)} {data.grid}"
        fits = data.grid == tuple(side * factor for side in given.grid)
        require(fits, f"pairs must agree; {pair}, whose sides must be {factor} times as long")
    return fields


def first_unpaired(fewer: Fields, more: Fields) -> str:
    """The first sample left over, or an earlier one if the numbers in the names skip it."""

    def number(fields: Fields, row: int) -> tuple[str, ...]:
        return tuple(re.findall(r"\d+", fields.locate(row))[-1:])

    present = {number(fewer, row) for row in range(len(fewer))}
    skipped = [row for row in range(len(more)) if number(more, row) not in present]
    return more.locate(skipped[0] if len(skipped) == len(more) - len(fewer) else len(fewer))


def shapes(fields: dict[str, Fields]) -> dict[str, tuple[int, ...]]:
    return {f"the shape of {each.name}": each.shape for each in fields.values()}


# Normalization


def _pool(a: Array, b: Array) -> Array:
    """Join two stacks of count, mean and summed squares, with no difference of large sums."""
    share = b[0] / (a[0] + b[0]).clip(1)
    gap = b[1] - a[1]
    return np.stack([a[0] + b[0], a[1] + gap * share, a[2] + (b[2] + gap**2 * a[0] * share)])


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

    @classmethod
    def fit(cls, fields: Fields, transform: Any = "none", epsilon: Any = 0.0) -> "Normalization":
        """Read every sample once, refusing what the transform cannot take."""
        axes = tuple(range(1, 1 + len(fields.grid)))
        shape = (-1, *[1] * len(fields.grid))
        each = f"one for each channel of {fields.name}"
        log = np.reshape(one_each(transform, fields.channels, "transform", each), shape) == "log"
        epsilon = one_each(epsilon if log.any() else 0.0, fields.channels, "log_epsilon", each)
        epsilon = np.reshape(epsilon, shape)
        total = np.zeros((3, *log.shape))
        stds, present = np.zeros((2, *log.shape))
        low, high = np.full((2, *log.shape), np.nan)
        never_seen: Array = np.broadcast_to(False, fields.shape[1:])
        for row in range(len(fields)):
            where = f"{fields.name}, sample {row}"
            sample = np.zeros_like(total)
            for slab in fields.slabs():
                x = fields.read(row, slab)
                require(not np.isinf(x).any(), f"{where} holds inf; mark missing values with NaN")
                low = np.fmin(low, np.fmin.reduce(x, axes, keepdims=True))
                high = np.fmax(high, np.fmax.reduce(x, axes, keepdims=True))
                for channel in np.flatnonzero(log & (low + epsilon <= 0)):
                    value = f"channel {channel} holds {low.flat[channel]:g}, which has no log"
                    raise InputError(f"{where}: {value}; raise log_epsilon or drop the transform")
                np.log(x + epsilon, out=x, where=log)
                gaps = np.isnan(x)
                n = (~gaps).sum(axes, keepdims=True)
                mean = np.nansum(x, axes, keepdims=True) / n.clip(1)
                squares = np.nansum((x - mean) ** 2, axes, keepdims=True)
                sample = _pool(sample, np.stack([n, mean, squares]))
                if row == 0 and gaps.any() and not never_seen.flags.writeable:
                    never_seen = never_seen.copy()
                if never_seen.flags.writeable:
                    never_seen[:, slab] = gaps & (never_seen[:, slab] | (row == 0))
            total = _pool(total, sample)
            present += sample[0] > 0
            stds += np.sqrt(sample[2] / sample[0].clip(1))
        count, mean, squares = total
        std = np.sqrt(squares / count.clip(1)) * (high > low)
        missing = 1 - count / (len(fields) * math.prod(fields.grid))
        return cls(log, epsilon, mean, std, stds / present.clip(1), low, high, missing, never_seen)

    def report(self, fields: Fields) -> None:
        grid = "x".join(map(str, fields.grid))
        say(f"{fields.name}: {len(fields)} samples, {fields.channels} channels, grid {grid}")
        rows = zip(self.minimum.flat, self.maximum.flat, self.missing.flat, strict=True)
        for channel, (low, high, missing) in enumerate(rows):
            say(f"  channel {channel}: range {low:.6g} to {high:.6g}, {missing:.1%} missing")

    def survey(self, fields: Fields) -> None:
        """Describe other fields, refusing what this transform cannot take."""
        transform = np.where(self.log, "log", "none").ravel().tolist()
        Normalization.fit(fields, transform, self.epsilon.ravel().tolist()).report(fields)

    def _beside(self, x: Any) -> tuple[Any, ...]:
        """NumPy or torch, whichever `x` is of, and the statistics in that library."""
        xp = library_of(x)
        floor = np.where(self.minimum >= 0, 0, -np.inf)  # no negative rain
        arrays = (self.log, self.epsilon, self.mean, self.std, floor)
        return xp, *(xp.asarray(array, device=x.device) for array in arrays)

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

    def absent(self, grid: Sequence[int]) -> Array:
        """(C, *grid): the cells that training never saw, if this is its grid."""
        trained = self.never_seen.shape[1:]
        if tuple(grid) == trained:
            return self.never_seen
        if self.never_seen.any():
            say(f"the grid is {tuple(grid)}, not the trained {trained}: its mask is not applied")
        return np.broadcast_to(False, (len(self.mean), *grid))

    def tie(self, vectors: Vectors) -> None:
        """Give a vector's components no shift and one scale, which commutes with every symmetry."""
        for vector in map(list, vectors):
            require(not self.log[vector].any(), "vectors change sign, so they can have no log")
            self.std[vector] = np.sqrt(np.mean(self.std[vector] ** 2 + self.mean[vector] ** 2))
            self.mean[vector] = 0

    def state_dict(self) -> dict[str, Tensor]:
        """A broadcast array stays one: a mask that hides nothing takes one byte at any size."""
        arrays = {name: np.asarray(x) for name, x in vars(self).items() if x is not None}
        return {
            name: torch.tensor(x if any(x.strides) else x.flat[0]).expand(x.shape)
            for name, x in arrays.items()
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> "Normalization":
        return cls(**{name: value.numpy() for name, value in _known(cls, state).items()})


def vectors_of(cfg: Any, role: str) -> Vectors:
    return cfg.vectors if role == "data" or cfg.input_vectors is None else cfg.input_vectors


def fit_normalization(cfg: Any, role: str, fields: Fields) -> Normalization:
    """The statistics of the "data" or the "input", under its transform and with its vectors."""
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


def normalize(
    cfg: Any,
    keys: Sequence[str],
    train: dict[str, Fields],
    valid: dict[str, Fields],
    saved: dict[str, Any],
    fitted: dict[str, Normalization] | None = None,
) -> dict[str, Normalization]:
    """Check and describe the data. A resumed run keeps its statistics, shapes and `keys`."""
    if saved:
        now = {key: getattr(cfg, key) for key in keys}
        now |= dict.fromkeys(saved["shapes"]) | shapes(train)
        before = dataclasses.asdict(settings_in(saved, type(cfg))) | saved["shapes"]
        require_same(before, now, cfg.run_dir, "restore it or use a new run_dir")
        fitted = norms_in(saved)
    norms = fitted or {role: fit_normalization(cfg, role, train[role]) for role in train}
    for role, fields in train.items():
        norms[role].report(fields)
        empty = np.flatnonzero(norms[role].missing == 1).tolist()
        require(not empty, f"{fields.name}: channels {empty} are all NaN; leave them out")
    for role, fields in valid.items():
        norms[role].survey(fields)
    return norms


def inherit_scales(
    cfg: Any, keys: Collection[str], norms: dict[str, Normalization], parent: dict[str, Any]
) -> dict[str, Normalization]:
    """For `init_from`: the parent's means and deviations, if its `keys` and channels are ours."""
    old = norms_in(parent)
    before = vars(settings_in(parent, type(cfg)))
    before |= {f"channels of {role}": len(norm.mean) for role, norm in old.items()}
    now = {key: getattr(cfg, key) for key in sorted(keys)}
    now |= {f"channels of {role}": len(norm.mean) for role, norm in norms.items()}
    require_same(before, now, cfg.init_from, "match it or drop init_from")
    return {r: dataclasses.replace(norms[r], mean=old[r].mean, std=old[r].std) for r in norms}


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


def _hash_cells(seed: int, cells: Sequence[Array]) -> Array:
    """64 random bits (SplitMix64) for each cell of an outer product, the same in any tile."""
    z = np.array([seed], np.uint64)
    for along in cells:
        z = z[..., None] + along.astype(np.uint64) * 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z[0]


def uniform_noise(seed: int, channels: int, cells: Sequence[Array]) -> Array:
    """(channels, *sides), white with variance 1. Trained models depend on its being uniform."""
    bits = _hash_cells(seed, [np.arange(channels), *cells])
    return ((bits >> 40).astype(np.float32) / 2**24 - 0.5) * math.sqrt(12)


def normal_noise(seed: int, channels: int, cells: Sequence[Array]) -> Tensor:
    """(*sides, channels), white and standard normal, for a variational latent."""
    bits = _hash_cells(seed, [*cells, np.arange(channels)])
    return torch.special.ndtri(torch.from_numpy((bits >> 41).astype(np.float32) + 0.5) / 2**23)


def read_input(
    cfg: Any,
    fields: Fields,
    norms: dict[str, Normalization],
    row: int,
    cells: Sequence[Array],
    seed: int,
) -> Any:
    """A normalized input at some cells of the target's grid; if that is finer, with noise too.

    Cells beyond the box wrap around a periodic axis, and take the edge's value on any other.
    """

    def fold(along: Array, side: int, wrap: bool) -> Array:
        return along % side if wrap else along.clip(0, side - 1)

    axes = list(zip(cells, fields.grid, cfg.wraps, strict=True))
    if cfg.factor == 1:
        return norms["input"].encode(fields.read(row, [fold(*axis) for axis in axes]))

    # Linear interpolation, from each cell's own coarse cell towards the nearer neighbour.
    wanted = []
    stencils = []
    for along, side, wrap in axes:
        own = along // cfg.factor
        offset = (along % cfg.factor + 0.5) / cfg.factor - 0.5
        pair = fold(np.stack([own, own + np.where(offset < 0, -1, 1)]), side, wrap)
        coarse, places = np.unique(pair, return_inverse=True)
        wanted.append(coarse)
        stencils.append((places.reshape(2, -1), abs(offset).astype(np.float32)))
    x = norms["input"].encode(fields.read(row, wanted))
    xp = library_of(x)
    for axis, (places, weight) in enumerate(stencils, start=1):
        a, b = (x[*[slice(None)] * axis, each] for each in places)
        weight = xp.asarray(weight, device=x.device).reshape(-1, *[1] * (cfg.ndim - axis))
        x = a + xp.where(xp.isnan(b), 0, b - a) * weight
    fine = [along % (side * cfg.factor) if wrap else along for along, side, wrap in axes]
    noise = uniform_noise(seed, len(norms["data"].mean), fine)
    return xp.concatenate([x, xp.asarray(noise, device=x.device)])


def turn(x: Array, vectors: Vectors, axes: Array, signs: Array) -> Array:
    """A symmetry of the cube: reverse the axes whose sign is -1, then put them in a new order."""
    x = np.flip(x, tuple(np.flatnonzero(signs < 0) + 1)).transpose(0, *axes + 1)
    turned = x.copy()
    for vector in vectors:
        for channel, axis in zip(vector, axes, strict=True):
            turned[channel] = x[vector[axis]] * float(signs[axis])
    return turned


class Loader:
    """Samples of named fields that pair up row by row, under one crop and symmetry for them all.

    The first name sets the grid, and its samples are windows of `window` rows. Crops are multiples
    of `unit`, and start at multiples of `spacing`. Another `stream` gives another order.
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
        self.vectors = vectors or {name: vectors_of(cfg, name) for name in fields}
        name, first = next(iter(fields.items()))
        self.windows = dict.fromkeys(fields, 1) | {name: window}
        self.starts = first.window_starts(window)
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

    def cut(self, name: str, row: int, cells: Sequence[Array]) -> Array:
        """(C, *sides), normalized, NaN where missing."""
        cells = [along % side for along, side in zip(cells, self.grid, strict=True)]
        return self.norms[name].encode(self.fields[name].read(row, cells))

    def swap_axes(self, rng: np.random.Generator) -> Array:
        """A random order of the axes, in which only those of equal length and periodicity swap."""
        axes = np.arange(self.cfg.ndim)
        kinds = list(zip(self.size, self.cfg.wraps, self.wraps, strict=True))
        for kind in sorted(set(kinds)):
            alike = [axis for axis in range(self.cfg.ndim) if kinds[axis] == kind]
            axes[alike] = rng.permutation(alike)
        return axes

    def sample(self, index: int, rng: np.random.Generator, augment: bool) -> list[Array]:
        """(window * C, *size) for each name."""
        cells = []
        signs = np.ones(self.cfg.ndim)
        for axis in range(self.cfg.ndim):
            cells.append(self.crop(axis, rng, augment))
            signs[axis] = -1 if augment and rng.random() < 0.5 else 1
        axes = self.swap_axes(rng) if augment else np.arange(self.cfg.ndim)
        arrays = []
        for name, window in self.windows.items():
            steps = [self.cut(name, self.starts[index] + time, cells) for time in range(window)]
            steps = [turn(x, self.vectors[name], axes, signs) if augment else x for x in steps]
            arrays.append(np.concatenate(steps))
        return arrays

    def draw(
        self, step: int | None, positions: Sequence[int]
    ) -> tuple[list[Array], list[float], list[int]]:
        """Each name's stack of samples; and for each sample, a quantile and a seed for its noise.

        The quantiles are stratified over the global batch, which steadies the gradient.
        """
        samples = []
        quantiles = []
        seeds = []
        augment = self.cfg.augment and step is not None
        strata = len(self) if step is None else self.cfg.batch_size
        for position in positions:
            rng = sample_rng(self.cfg, step, position)
            samples.append(self.sample(self.pick(step, position), rng, augment))
            quantiles.append((position + rng.random()) / strata)
            seeds.append(int(rng.integers(2**63)))
        return [np.stack(each) for each in zip(*samples, strict=True)], quantiles, seeds


def to_tensors(arrays: Sequence[Any], pin: bool) -> list[Tensor]:
    tensors = [torch.from_numpy(np.ascontiguousarray(each, np.float32)) for each in arrays]
    return [tensor.pin_memory() for tensor in tensors] if pin else tensors


def prefetch(cfg: Any, job: Job, examples: Any, start: int) -> Iterator[list[Any]]:
    """This rank's micro-batches for each step from `start`, read ahead in threads."""
    pieces = job.share(cfg.batch_size, cfg.micro_batch or cfg.batch_size)

    def read(step: int) -> list[Any]:
        if job.device.type == "cuda":
            torch.cuda.set_device(job.device)  # or pinning would open a context on the first GPU
        return [examples.batch(step, piece, pin=job.device.type == "cuda") for piece in pieces]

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


def _replace(path: Path, content: bytes | memoryview) -> None:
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
    return cls(**_known(cls, saved["config"]))


def norms_in(saved: dict[str, Any]) -> dict[str, Normalization]:
    return {name: Normalization.from_state_dict(n) for name, n in saved["normalization"].items()}


def open_checkpoint(path: str | Path, cls: Any) -> tuple[Any, dict[str, Any]]:
    """The settings and the content of a checkpoint, or of a run folder's latest."""
    path = Path(path, "checkpoint.pt") if Path(path).is_dir() else Path(path)
    saved = load_checkpoint(path, cls.script)
    return settings_in(saved, cls), saved


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = f"the checkpoint holds another network ({str(error).splitlines()[1].strip()})"
        raise InputError(f"{cause}; use the script that wrote it, or a new run_dir") from None


def keep_earlier_settings(cfg: Any, earlier: Any, given: Collection[str] | None) -> Any:
    """An earlier release's run keeps how it learns, whatever the defaults and config.json now say.

    That is the keys before run_dir, less the data and those `given`, which are by default all that
    differ from their defaults. A run may be made longer, but not shorter.
    """
    now = dataclasses.asdict(cfg)
    if given is None:
        defaults = type(cfg)(ndim=cfg.ndim)
        given = [key for key in now if repr(now[key]) != repr(getattr(defaults, key))]
    free = re.compile("train_.*|valid_.*|sensors|init_from|micro_batch|steps|samples")
    keys = itertools.takewhile("run_dir".__ne__, now)
    kept = {key: getattr(earlier, key) for key in keys if key not in given and not free.match(key)}
    if (
        not {"steps", "samples"} & {*given}
        and dataclasses.replace(cfg, **kept).steps < earlier.steps
    ):
        kept |= {"steps": earlier.steps, "samples": earlier.samples}
    if kept := {key: value for key, value in kept.items() if value != now[key]}:
        listed = " ".join(f"{key}={json.dumps(value)}" for key, value in kept.items())
        say(f"an earlier release began {cfg.run_dir}, so its checkpoint wins: {listed}")
        return dataclasses.replace(cfg, **kept)
    return cfg


# The run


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
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics = (self.path / "metrics.jsonl").open("a+b")
        try:
            fcntl.flock(self.metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is training in {self.path}; set run_dir") from None
        except OSError as error:  # some cluster file systems have no locks
            say(f"{self.path} cannot be locked against a second job: {error}")
        (self.path / "stopped").unlink(missing_ok=True)
        _replace(self.path / "config.json", json.dumps(config, indent=2).encode() + b"\n")
        self.metrics.seek(0)
        whole = (line for line in self.metrics if line.endswith(b"}\n"))
        self.metrics.truncate(sum(len(line) for line in whole if json.loads(line)["step"] <= step))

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
            self.wandb.log(values, step=step, commit=True)

    def save(self, name: str, state: dict[str, Any]) -> None:
        content = io.BytesIO()  # writing to the disk itself, torch would hide the cause of an error
        torch.save({"format": FORMAT} | state, content)
        _replace(self.path / name, content.getbuffer())

    def mark_stopped(self, signals: Sequence[int]) -> None:
        """Tell a job script that the run is saved but unfinished, and why."""
        cause = signal.Signals(signals[0]).name if signals else "max_minutes, or another rank"
        _replace(self.path / "stopped", f"{cause}\n".encode())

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
        self.latest = Path(cfg.run_dir, "checkpoint.pt")
        self.saved: dict[str, Any] = {}
        self.release = RELEASE  # the one that began the run
        if self.latest.exists():
            earlier, self.saved = open_checkpoint(self.latest, type(cfg))
            self.release = self.saved.get("release", 1)
            cfg = keep_earlier_settings(cfg, earlier, given) if self.release < RELEASE else cfg
        few = f"batch_size={cfg.batch_size} leaves some of the {job.ranks} ranks idle"
        require(cfg.batch_size >= job.ranks, f"{few}; raise it or launch fewer")
        self.cfg = cfg
        self.job = job
        self.progress = progress(**_known(progress, self.saved))
        if isinstance(losses := self.progress.losses, list):
            self.progress.losses = {"loss": losses} if losses else {}
        self.folder: RunFolder | None = None
        self.signals: list[int] = []
        self.stopping = False

    @property
    def step(self) -> int:
        """The steps taken."""
        return self.progress.step

    @contextlib.contextmanager
    def training(self, examples: Any, state: dict[str, Any]) -> Iterator[None]:
        """Restore `state`, and hold the folder and the stop signals until the block ends.

        `state` names what a checkpoint holds: "model", "optimizer", "scaler", "ema", any other
        networks, and constants.
        """
        self.examples = examples
        self.state = state
        if self.step >= self.cfg.steps:
            say(f"{self.cfg.run_dir} is finished, at step {self.step}; raise steps to train on")
            yield
            return
        self._restore()
        with contextlib.ExitStack() as stack:
            if self.job.rank == 0:
                self.folder = RunFolder(self._config(), self.step)
                stack.callback(self.folder.close)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                previous = signal.signal(number, lambda number, _: self.signals.append(number))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            weights = sum(parameter.numel() for parameter in state["model"].parameters())
            where = f"{self.job.ranks} ranks on {self.job.device.type}"
            say(f"{weights:,} weights, {where}, {self.job.dtype}")
            say(
                f"{'resuming' if self.step else 'starting'} at step {self.step} of {self.cfg.steps}"
            )
            self.bar = stack.enter_context(progress_bar("training", self.cfg.steps, self.step))
            self.last_line = (self.step, time.monotonic())
            yield
            dist.barrier()  # torchrun ends all ranks when one fails, so none leaves before the save
        if self.step == self.cfg.steps:
            say(f"finished at step {self.step}: {self.latest}")
        else:
            say(f"stopped at step {self.step}; the same command resumes")

    def batches(self) -> Iterator[list[Any]]:
        """This rank's micro-batches for each step, until the last step or a stop."""
        ahead = prefetch(self.cfg, self.job, self.examples, self.step)
        for batches in itertools.islice(ahead, max(self.cfg.steps - self.step, 0)):
            yield batches
            if self.stopping:
                return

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
        self.progress.step += 1
        if math.isfinite(sum(values)):
            for name, value in zip(terms, values, strict=True):
                self.progress.losses.setdefault(name, []).append(value)
            self.progress.bad_steps = 0
            return True
        self.progress.bad_steps += 1
        say(f"step {self.step}: skipped, as the gradient is not finite")
        failed = f"{MAX_BAD_STEPS} non-finite gradients in a row, up to step {self.step}"
        advice = "the last checkpoint is intact: lower lr, or try precision=fp32"
        require(self.progress.bad_steps < MAX_BAD_STEPS, f"{failed}; {advice}")
        return False

    def due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.cfg.steps

    def finish_step(self, scores: dict[str, float]) -> None:
        """Log and save whatever is due. `scores` holds the step's validation, if it had one."""
        self.bar.update()
        line = (self._summary() if self.due(self.cfg.log_every) else {}) | scores
        if self.folder and line:
            self.folder.log(self.step, line)
            listed = "  ".join(f"{name} {value:.4g}" for name, value in line.items())
            self.bar.write(f"step {self.step}  {listed}")
            sys.stdout.flush()
        if scores.get("valid_loss", math.inf) < self.progress.best:
            self.progress.best = scores["valid_loss"]
            self._save("best.pt")
        if self.cfg.snapshot_every and self.step % self.cfg.snapshot_every == 0:
            self._save(f"snapshot_{self.step:07d}.pt")
        last = self.step == self.cfg.steps
        # While steps fail, the weights may be the cause: keep the checkpoint from before.
        periodic = self.due(self.cfg.checkpoint_every) and not self.progress.bad_steps
        if last or self.stopping or periodic:
            self._save("checkpoint.pt")
        if self.folder and self.stopping and not last:
            self.folder.mark_stopped(self.signals)

    def _summary(self) -> dict[str, float]:
        """The means since the last line."""
        line = {name: statistics.fmean(each) for name, each in self.progress.losses.items()}
        line["lr"] = self.state["optimizer"].param_groups[0]["lr"]
        step, then = self.last_line
        samples = (self.step - step) * self.cfg.batch_size
        line["samples_per_second"] = samples / (time.monotonic() - then)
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
        content["config"] = self._config()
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
        self.saved = {}


# Prediction


def require_space(path: Path, size: int) -> None:
    free = shutil.disk_usage(next(each for each in path.absolute().parents if each.exists())).free
    short = f"output {path} needs {size / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free"
    require(size <= free, f"{short}; choose another disk, or fewer members or rows")


class Output:
    """A float32 .npy file that all ranks fill, and that takes its name only when whole."""

    def __init__(self, path: Path, shape: tuple[int, ...], *inputs: Fields | None) -> None:
        read = [name for each in inputs if each for part in each.parts for name in part.paths]
        clash = path.exists() and any(map(path.samefile, read))
        require(not clash, f"output {path} would overwrite the input; choose another name")
        require(path.suffix == ".npy" and not path.is_dir(), f"output {path} must be a .npy file")
        self.path = path
        self.shape = shape
        self.partial = path.with_name(path.name + ".partial")

    def create(self) -> None:
        self.partial.unlink(missing_ok=True)
        require_space(self.path, 4 * math.prod(self.shape))
        with _writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            np.lib.format.open_memmap(self.partial, "w+", np.float32, self.shape)

    def write(self, index: int, block: Array) -> None:
        """Write the `index`-th of the equal blocks that make up the file."""
        # Not through a map: on a shared disk, nodes would overwrite each other's part of a page.
        with _writing(self.path), self.partial.open("r+b") as file:
            file.seek(4 * (index * block.size - math.prod(self.shape)), os.SEEK_END)
            file.write(block.astype(np.float32).tobytes())

    def write_strip(self, corner: Sequence[int], strip: Array) -> None:
        """Write a part of a sample, (C, *sides), that spans the last axis of the grid.

        `corner` is the index of its first cell, with the sample counted through all members.
        """
        shape = (math.prod(self.shape[: -strip.ndim]), *self.shape[-strip.ndim :])
        with _writing(self.path), self.partial.open("r+b") as file:
            for plane in np.ndindex(strip.shape[:-2]):
                first = int(np.ravel_multi_index(np.add(corner, (0, *plane, 0, 0)), shape))
                file.seek(4 * (first - math.prod(shape)), os.SEEK_END)
                file.write(strip[plane].astype(np.float32).tobytes())

    def finish(self) -> None:
        self.partial.replace(self.path)
        say(f"wrote {self.path} {self.shape}")


class Prediction:
    """What a script's sampler works with: settings, an input, and a file that all ranks fill."""

    def __init__(self, cfg: Any, job: Job) -> None:
        self.cfg = cfg
        self.job = job
        self.input: Fields | None = None
        self.output: Any = None

    def open_input(
        self, norm: Normalization, why: str = "the model needs", differentiable: bool = False
    ) -> Fields:
        require(self.cfg.input is not None, "input is not set; give input=FILE")
        if differentiable and isinstance(self.cfg.input, Tensor):
            return _Differentiable(self.cfg.input, norm)
        self.input = Fields("input", self.cfg.input, self.cfg.ndim, len(norm.mean), why)
        norm.survey(self.input)
        return self.input

    def begin(self, shape: tuple[int, ...]) -> None:
        """Make room for the members, each (N, C, *grid)."""
        path = Path(self.cfg.output or Path(self.cfg.run_dir, "prediction.npy"))
        members = [self.cfg.members] if self.cfg.members else []
        self.output = Output(path, (*members, *shape), self.input)
        if self.job.rank == 0:
            self.output.create()
        dist.barrier()

    def write(self, index: int, x: Any, across: Sequence[slice] = ()) -> None:
        """Store a sample, counted through all members, or a strip of it."""
        if across:
            corner = (index, 0, *[cells.start for cells in across], 0)
            self.output.write_strip(corner, _to_numpy(x))
        else:
            self.output.write(index, x)

    def strips(self, count: int, grid: Sequence[int], tile: int) -> Iterator[tuple[int, Any, Any]]:
        """This rank's rows of tiles: the sample, the row's slices, and each tile's cells."""
        *across, along = [[range(n)[at : at + tile] for at in range(0, n, tile)] for n in grid]
        strips = list(itertools.product(range((self.cfg.members or 1) * count), *across))
        for index, *row in progress_bar("predicting", strips[self.job.rank :: self.job.ranks]):
            slices = [slice(cells.start, cells.stop) for cells in row]
            yield index, slices, [[*row, cells] for cells in along]


class _InMemory(Prediction):
    def begin(self, shape: tuple[int, ...]) -> None:
        x = self.cfg.input
        flat = ((self.cfg.members or 1) * shape[0], *shape[1:])
        try:
            tensor = isinstance(x, Tensor)
            self.output = x.new_empty(flat, dtype=torch.float32) if tensor else np.empty(flat, "f4")
        except (MemoryError, RuntimeError, ValueError):
            raise InputError(f"an output of {flat} does not fit in memory; use predict") from None

    def write(self, index: int, x: Any, across: Sequence[slice] = ()) -> None:
        self.output[index, :, *across] = torch.as_tensor(x) if torch.is_tensor(self.output) else x


Sampler = Callable[[Any, Prediction], None]


def predict(sampler: Sampler, model: Any, keys: Sequence[str], cfg: Any, job: Job) -> None:
    """Run a sampler into its file. The `keys` come from the model, whatever `cfg` says."""
    call = Prediction(dataclasses.replace(cfg, **{k: getattr(model.cfg, k) for k in keys}), job)
    sampler(model, call)
    dist.barrier()
    if job.rank == 0:
        call.output.finish()


def generate(sampler: Sampler, model: Any, keys: Sequence[str], x: Any, changes: Any) -> Any:
    """Run a sampler into memory, in silence, with the model's own settings under the `changes`."""
    require(hasattr(model, "cfg"), "generate needs the model that load returns")
    require(x is None or isinstance(x, np.ndarray | Tensor), "the input must be an array or tensor")
    for key in changes.keys() & {"input", "output", "checkpoint", "device"}:
        raise InputError(f"generate takes no {key}: pass it an array, and a model from load")
    changes = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in changes.items()}
    cfg = build(type(model.cfg), vars(model.cfg) | {"members": None, "input": None} | changes)
    now = {key: getattr(cfg, key) for key in keys}
    require_same(vars(model.cfg), now, "training", "it defines the model, so leave it out")
    cfg.input = x
    device = next(model.parameters()).device
    call = _InMemory(cfg, Job(0, 1, device, choose_dtype(cfg, device)))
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
            probe.norms[name] = dataclasses.replace(norm, **plain)
        return generate(probe, x, tile=tile, precision="fp32")

    shape = (1, len(model.norms[role].mean), *[side] * model.cfg.ndim)
    require_no_seam(run, model, shape, tile, needed, fix)
