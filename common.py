"""All that the training scripts share: settings, data, normalization and the run folder."""

import argparse
import contextlib
import dataclasses
import difflib
import fcntl
import functools
import glob
import importlib
import inspect
import io
import json
import math
import os
import re
import shutil
import signal
import sys
import time
import types
import typing
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

FORMAT = 1  # of checkpoints
PAUSE = 60  # seconds between lines of progress in a batch log
SLAB = 2**22  # values that a pass over the data holds at once

Array = NDArray[Any]
Count = Annotated[int, "a whole number from 1", lambda value: value >= 1]
Natural = Annotated[int, "a whole number from 0", lambda value: value >= 0]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Decay = Annotated[float, "a number from 0 and below 1", lambda value: 0 <= value < 1]
Transform = Literal["none", "log"]
Source = str | dict[str, Any] | tuple[str | dict[str, Any], ...]
S = TypeVar("S")


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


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
    if not int(os.environ.get("RANK", 0)):
        print(message, flush=True)


class _Lines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip():
            say(text.strip())
        return len(text)


def progress_bar(name: str, work: int | Sequence[Any], done: int = 0) -> "tqdm[Any]":
    """Over a count or a list: a bar on a terminal, and in a batch log a plain line each minute."""
    style: dict[str, Any] = {"leave": False, "disable": int(os.environ.get("RANK", 0)) > 0}
    if not sys.stderr.isatty():
        line = "{desc}: {n} of {total}, {rate_fmt}, {remaining} left"
        style |= {"file": _Lines(), "bar_format": line, "delay": PAUSE, "mininterval": PAUSE}
        style |= {"maxinterval": math.inf}
    return tqdm(range(work) if isinstance(work, int) else work, name, initial=done, **style)


# Settings


def _convert(value: Any, kind: Any) -> Any:
    """Return a JSON value as the type `kind`, or raise a ValueError that says what it must be."""
    origin, args = typing.get_origin(kind) or kind, typing.get_args(kind)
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
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0) or ["none"]
    require(name in known, f"unknown {what} '{name}'; the nearest is '{nearest[0]}'")


def build(cls: type[S], values: dict[str, Any], what: str = "key") -> S:
    """Make a dataclass from JSON values, checked against its annotations."""
    kinds, checked = typing.get_type_hints(cls, include_extras=True), {}
    for key, value in values.items():
        _require_known(key, list(kinds), what)
        try:
            checked[key] = _convert(value, kinds[key])
        except ValueError as expected:
            raise InputError(f"{key}={json.dumps(value)}: expected {expected}") from None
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

    path, program = args.config or Path("config.json"), Path(sys.argv[0])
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
        require(
            not (layer.get("steps") and layer.get("samples")), "give steps or samples, not both"
        )
    if "steps" in given:
        values.pop("samples", None)
    run_dir = f"runs/{name}" if program.name == owner else f"runs/{program.stem}_{name}"
    return command, build(cls, {"run_dir": run_dir} | values | given)


def one_each(value: Any, count: int, key: str, what: str) -> tuple[Any, ...]:
    """Spread a setting that is one value, or one for each channel or axis."""
    values = value if isinstance(value, tuple) else (value,) * count
    require(len(values) == count, f"{key} has {len(values)} values; give 1, or {count}: {what}")
    return values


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


class _Files:
    """One path, glob or object of a source: which row of which file each sample is."""

    def __init__(self, source: str | dict[str, Any], ndim: int, layout: str | None) -> None:
        values = source if isinstance(source, dict) else {"path": source}
        self.pick = pick = build(_Selection, values, "key in a data source")
        require(pick.path, f'{json.dumps(source)} needs a "path"')
        path = os.path.expanduser(pick.path)
        single = os.path.exists(path)
        self.paths = [path] if single else sorted(glob.glob(path), key=natural_order)
        fix = "run `python tools/demo_data.py`" if "data/demo/" in path else "check the path"
        require(self.paths, f"no file matches {path} from {Path.cwd()}; {fix}")
        self.ndim, self.layout = ndim, pick.layout or layout or ("NX" if single else "CX")
        # Each map holds a file descriptor, so only a few stay open.
        self.stack = functools.lru_cache(maxsize=16)(self._stack)

        self.shape, rows = self.stack(0).shape[1:], []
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
        array = np.asarray(open_array(path, self.pick.key))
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
        source: Source,
        ndim: int,
        channels: int | None = None,
        why: str = "the model needs",
    ) -> None:
        self.name, counts = name, []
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
        self.channels, self.grid = counts[-1], self.parts[0].shape[1:]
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


def _pool(a: Array, b: Array) -> Array:
    """Join two stacks of count, mean and summed squares, with no difference of large sums."""
    share, gap = b[0] / (a[0] + b[0]).clip(1), b[1] - a[1]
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
        axes, shape = tuple(range(1, 1 + len(fields.grid))), (-1, *[1] * len(fields.grid))
        each = f"one for each channel of {fields.name}"
        log = np.reshape(one_each(transform, fields.channels, "transform", each), shape) == "log"
        epsilon = one_each(epsilon if log.any() else 0.0, fields.channels, "log_epsilon", each)
        epsilon = np.reshape(epsilon, shape)
        total, (stds, present) = np.zeros((3, *log.shape)), np.zeros((2, *log.shape))
        low, high = np.full((2, *log.shape), np.nan)
        never_seen: Array = np.broadcast_to(False, fields.shape[1:])
        for row in range(len(fields)):
            where, sample = f"{fields.name}, sample {row}", np.zeros_like(total)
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
            total, present = _pool(total, sample), present + (sample[0] > 0)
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

    def encode(self, x: Array) -> Array:
        """Physical units to normalized float32, for any shape (..., C, *grid)."""
        if self.log.any():
            x = np.log(x + self.epsilon, out=x.astype(np.float64), where=self.log)
        return ((x - self.mean) / np.where(self.std > 0, self.std, np.inf)).astype(np.float32)

    def decode(self, x: Array) -> Array:
        x = x * self.std + self.mean
        if self.log.any():
            floor = np.where(self.minimum >= 0, 0, -np.inf)  # no negative rain
            x = np.where(self.log, np.maximum(np.exp(x * self.log) - self.epsilon, floor), x)
        return x.astype(np.float32)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A broadcast array stays one: a mask that hides nothing takes one byte at any size."""
        return {
            name: torch.tensor(x if any(x.strides) else x.flat[0]).expand(x.shape)
            for name, x in vars(self).items()
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, torch.Tensor]) -> "Normalization":
        return cls(**{name: value.numpy() for name, value in state.items()})


# The run folder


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
        version, writer = state["format"], state["config"]["script"]
    except Exception:  # what a damaged archive raises depends on the damage
        raise InputError(f"{path} is damaged or no checkpoint; use a snapshot instead") from None
    require(version <= FORMAT, f"{path} has the newer format {version}; update these scripts")
    require(writer == script, f"{path} was written by {writer}; run that, or change run_dir")
    return state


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
            name, identity = self.path.resolve().name, self.path / "wandb_id"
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
        self.metrics.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()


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
        self.path, self.shape = path, shape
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
