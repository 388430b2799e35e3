"""What the four scripts share: settings, data loading, normalization and I/O."""

import argparse
import collections
import contextlib
import contextvars
import csv
import dataclasses
import difflib
import fcntl
import functools
import glob
import inspect
import io
import itertools
import json
import math
import mmap
import operator
import os
import re
import shutil
import sys
import time
import types
import typing
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, NoReturn, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

FORMAT = 1  # of checkpoints
PAUSE = 60  # seconds between lines of progress in a batch log
SLAB = 2**22  # values that a pass over the data holds at once
LAZY_SAMPLES = 256  # of a Dataset or a lazy array, that give its statistics
ORDER, TRAIN, VALID, PREDICT, MIXING = range(5)  # independent streams of random numbers
LAUNCH_KEYS = {"input", "output", "members", "parameters", "run_dir", "checkpoint", "device"}
LAUNCH_KEYS |= {"max_minutes", "accept_changed_data"}  # none ever comes from a checkpoint
AUTO: Any = "auto"  # the default of a key of any type that the data will decide
QUIET = contextvars.ContextVar("quiet", default=False)  # true inside `generate`

Array = np.ndarray
Json = dict[str, Any]  # settings, a description or a line of the log
Checkpoint = dict[str, Any]  # docs/training.md lists its keys
Cells = Sequence[Array]  # for each axis of a grid, the indices along it
Wraps = tuple[bool, ...]  # which axes wrap around
Split = dict[str, "Fields"]  # the training or validation data, by role or by sensor
Norms = dict[str, "Normalization"]
Count = Annotated[int, "a whole number from 1 to 1e15", lambda value: 1 <= value <= 10**15]
Many = Annotated[int, "a whole number from 1 to 65536", lambda value: 1 <= value <= 65536]
Few = Annotated[int, "a whole number from 1 to 1024", lambda value: 1 <= value <= 1024]
FewOrZero = Annotated[int, "a whole number from 0 to 1024", lambda value: 0 <= value <= 1024]
Natural = Annotated[int, "a whole number from 0 to 2^64 - 1", lambda value: 0 <= value < 2**64]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Share = Annotated[float, "a number from 0 to 1", lambda value: 0 <= value <= 1]
Decay = Annotated[float, "a number from 0 and below 1", lambda value: 0 <= value < 1]
Transforms = Literal["none", "log"] | tuple[Literal["none", "log"], ...]
Vectors = tuple[tuple[Natural, ...], ...]
Bound = float | None
Bounds = tuple[tuple[Bound, Bound], ...] | tuple[Bound, Bound] | None
Epsilons = NonNegative | tuple[NonNegative, ...]
Source = Array | Tensor | str | Json | tuple[str | Json, ...]
Parameters = Source | tuple[float, ...] | tuple[tuple[float, ...], ...]
T = TypeVar("T")
S = TypeVar("S", bound="Checked")


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        message = str(error)
        if re.search("(to|n't|not) allocate|out of memory|size calculation overflow", message):
            message = f"out of memory ({message}); lower micro_batch, crop, tile or widths"
        elif isinstance(error, RuntimeError):
            raise
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(10)  # if the first rank says the same, torchrun ends this one meanwhile
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)


def say(message: str) -> None:
    """Print once for the whole job."""
    if message.strip() and not QUIET.get() and not int(os.environ.get("RANK", 0)):
        print(message.strip("\r"), flush=True)


def warn(message: str) -> None:
    if QUIET.get():
        warnings.warn(message, stacklevel=2)
    say(f"warning: {message}")


def progress_bar(name: str, work: Collection[T], done: int = 0) -> "tqdm[T]":
    """A bar on a terminal, and in a batch log a plain line each minute."""
    style: Json = {"leave": False, "disable": QUIET.get() or int(os.environ.get("RANK", 0)) > 0}
    if not sys.stderr.isatty():
        style["file"] = types.SimpleNamespace(write=say)
        style["bar_format"] = "{desc}: {n} of {total}, {rate_fmt}, {remaining} left"
        style |= {"delay": PAUSE, "mininterval": PAUSE, "maxinterval": math.inf}
    return tqdm(work, name, total=done + len(work), initial=done, **style)


# Settings
def is_samples(value: object) -> bool:
    """An array, a torch Dataset or anything else that gives samples by their index."""
    sized = hasattr(value, "__len__") or getattr(value, "ndim", 0) > 0  # Zarr has no __len__
    plain = isinstance(value, str | dict | list | tuple)
    return sized and hasattr(value, "__getitem__") and not plain


def map_leaves(change: Callable[[Any], object], nest: Json) -> Json:
    return {k: map_leaves(change, x) if isinstance(x, dict) else change(x) for k, x in nest.items()}


def _as_json(value: object) -> Any:
    """NumPy's numbers become Python's, and a Path its text."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)()))


def _convert(value: Any, kind: Any) -> Any:
    """Return `value` as the annotated type, or raise a ValueError that says what it must be."""
    origin = typing.get_origin(kind) or kind
    args = typing.get_args(kind)
    if origin is Array and is_samples(value):
        return value
    if origin is dict and isinstance(value, dict):
        return map_leaves(lambda leaf: leaf if is_samples(leaf) else _as_json(leaf), value)
    if origin in (typing.Union, types.UnionType):
        expected = []
        for option in args:
            try:
                return _convert(value, option)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(", or ".join(dict.fromkeys(expected)))
    if origin is Annotated:
        base, wording, holds = args
        with contextlib.suppress(ValueError):
            if holds(number := _convert(value, base)):
                return number
        raise ValueError(wording)
    value = value if origin in (Array, Tensor) else _as_json(value)
    if origin is Literal:
        if value in args:
            return args[args.index(value)]
        raise ValueError(" or ".join(map(json.dumps, args)))
    if origin is tuple:
        if isinstance(value, list) and (args[-1] is ... or len(value) == len(args)):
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
    raise ValueError((names | {dict: "an object", types.NoneType: "null"}).get(origin, "an array"))


def _require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0) or ["none"]
        raise InputError(f"unknown {what} '{name}'; the nearest is '{nearest[0]}'")


def restore(cls: type[T], stored: Json) -> T:
    """A dataclass from a checkpoint's values. What those lack is left to its defaults."""
    return cls(**{key: stored[key] for key in typing.get_type_hints(cls) if key in stored})


def require_same(before: Json, now: Json, where: str, fix: str) -> None:
    """One value equals a list of its repeats, and "auto" takes any value."""
    for key, value in now.items():
        old = before.get(key)
        repeats = [{*a} == {b} for a, b in ((old, value), (value, old)) if isinstance(a, tuple)]
        if value not in (old, "auto") and not any(repeats):
            raise InputError(f"{key} is {value}, but was {old} in {where}; {fix}")


def _override(lower: Json, upper: Json) -> Json:
    if upper.get("steps") or upper.get("samples"):  # either replaces the run's length
        lower = {key: value for key, value in lower.items() if key not in ("steps", "samples")}
    return lower | upper


@dataclasses.dataclass
class Checked:
    """A base for settings. It notes which keys are given, and checks them by their annotations."""

    def __new__(cls, *_: object, **values: object) -> Self:
        settings = super().__new__(cls)
        settings.given = set(values)
        for key in values:
            _require_known(key, cls.__dataclass_fields__, "key")
        return settings

    def __post_init__(self) -> None:
        self.given: set[str]
        kinds = typing.get_type_hints(type(self), include_extras=True)
        for key, value in self.values(sorted(self.given)).items():
            kind = kinds[key] | Literal["auto"] if getattr(type(self), key) == AUTO else kinds[key]
            try:
                setattr(self, key, _convert(value, kind))
            except ValueError as expected:
                shown = json.dumps(value, default=str)
                raise InputError(f"{key}={shown}: expected {expected}") from None

    def values(self, keys: Iterable[str] | None = None) -> Json:
        return {k: getattr(self, k) for k in (self.__dataclass_fields__ if keys is None else keys)}

    def choose(self, key: str, value: object, why: str) -> None:
        """Give a key this value if it is still "auto"."""
        if getattr(self, key) == AUTO:
            setattr(self, key, value)
            say(f"auto: {key}={json.dumps(value)}, {why}")

    def over(self, stored: Json, fixed: Collection[str], where: str, fix: str) -> Self:
        """Given keys beat the `stored` ones, which beat the defaults. `fixed` keys must agree."""
        cls = type(self)
        assigned = {key for key, x in self.values().items() if x is not getattr(cls, key, None)}
        given = self.values(self.given | assigned)
        before = restore(cls, {key: stored[key] for key in stored.keys() - LAUNCH_KEYS}).values()
        if stored:
            require_same(before, {key: given.pop(key) for key in fixed if key in given}, where, fix)
        return cls(**_override(before, given))


def expand(path: str | Path) -> Path:
    """With ~ as the home folder, which no shell expands in config.json. What exists goes first."""
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))


def _parse_json(text: str | bytes, where: object) -> Any:
    def unique(pairs: list[tuple[str, object]]) -> Json:
        for key, count in collections.Counter(key for key, _ in pairs).items():
            require(count == 1, f"{where}: '{key}' is given twice; keep one")
        return dict(pairs)

    def depth(value: object) -> int:
        inner = list(value.values()) if isinstance(value, dict) else value
        return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0

    with contextlib.suppress(RecursionError):
        if depth(value := json.loads(text, object_pairs_hook=unique)) <= 32:
            return value
    raise InputError(f"{where} nests lists or objects more than 32 deep, as no setting does")


def read_json(path: Path) -> Json:
    try:
        values = _parse_json(path.read_bytes(), path)
    except ValueError as error:
        raise InputError(f"{path}: {error}; JSON allows no trailing comma or comment") from None
    require(isinstance(values, dict), f"{path} must hold a JSON object, in braces")
    return values


def parse_value(text: str, kind: object = Source) -> Any:
    """JSON, or else the text itself. A number where only a name will do, as 2026, is a name."""
    try:
        value = _parse_json(text, f"the value {text[:30]}")
    except ValueError:
        return text
    options = typing.get_args(kind) or (kind,)
    return text if type(value) in (int, float) and str in options and int not in options else value


def parse_command_line(
    cls: type[S], script: str, model_keys: Collection[str], data_keys: Collection[str]
) -> tuple[str, S]:
    """Return "train" or "predict", and the settings: `key=value` over the experiment.

    `script` is the file's original name: a renamed copy still runs that file's experiments.
    """
    parser = argparse.ArgumentParser(formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = inspect.getmodule(cls).__doc__
    parser.epilog = "keys, with their defaults:"
    for key, meaning in re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(cls), re.M):
        parser.epilog += f"\n  {key}={json.dumps(getattr(cls, key, None))}\n      {meaning}"
    parser.add_argument("words", nargs="*", metavar="[train|predict] key=value")
    parser.add_argument("--config", type=expand, metavar="FILE", help="default: ./config.json")
    parser.add_argument("--experiment", metavar="NAME", help="which of the file's experiments")
    args = parser.parse_intermixed_args()
    command = args.words.pop(0) if args.words[:1] in (["train"], ["predict"]) else "train"
    given = {}
    for key, equals, text in (word.partition("=") for word in args.words):
        require(equals, f"'{key}': expected train or predict first, then key=value")
        given[key] = parse_value(text, typing.get_type_hints(cls).get(key))

    path = args.config or Path("config.json")
    config = read_json(path) if args.config or args.experiment or path.exists() else {}
    if not all(isinstance(each, dict) for each in config.values()):
        raise InputError(f'{path} must map names to settings, as in {{"mine": {{"steps": 100}}}}')
    name = args.experiment or script.removeprefix("train_").removesuffix(".py")
    if args.experiment:
        _require_known(name, config, f"experiment in {path}:")
    experiment = config.get(name, {})
    program = Path(sys.argv[0])
    owner = experiment.pop("script", script)
    require(owner in (script, program.name), f"experiment '{name}' is for {owner}; run that")
    run_dir = f"runs/{name}" if program.name == owner else f"runs/{program.stem}_{name}"
    stored = expand(str((experiment | given).get("run_dir", run_dir))) / "config.json"
    run = read_json(stored) if command == "predict" and stored.exists() else {}
    if any((run | given).get(key) not in (None, experiment.get(key)) for key in data_keys):
        experiment = experiment if args.experiment else {}  # a demo's keys are for its own data
        left = [key for key, value in experiment.items() if key not in given and files_in(value)]
        if left and command == "train":
            warn(f"you gave other data, but {' and '.join(left)} still come from '{name}'")
    if command == "predict":
        experiment = {key: value for key, value in experiment.items() if key not in model_keys}
    return command, cls(**_override({"run_dir": run_dir} | experiment, given))


def one_each(value: T | tuple[T, ...] | list[T], count: int, key: str, what: str) -> tuple[T, ...]:
    """Spread a setting that is one value, or one for each channel or axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    require(len(values) == count, f"{key} has {len(values)} values; give 1, or {count}: {what}")
    return values


# Descriptions. NAME.about.json says what NAME.npy holds; docs/data.md has its keys.

CELL = r"(?i)[-+]?[\d.,]+(e[-+]?\d+)?|nan?|#.*"  # of a table, and not of its header
DATE = r"-?\d{4,}-(0\d|1[012])(-[0-3]\d(T[\d:.]+)?)?"
DESCRIPTION_RULES: dict[str, Callable[[Any, tuple[int, ...]], object]] = {
    "channels": lambda x, shape: len(x) in shape and all(not c or c["name"].strip() for c in x),
    "sides": lambda x, shape: tuple(x) == shape[-len(x) :] or x == [1],
    "times": lambda x, shape: len(x) in (0, *shape) and all(re.fullmatch(DATE, t) for t in x if t),
    "step": lambda x, _: x is None or x >= 0,
    "gaps": lambda x, shape: all(0 <= row < max(shape) for row in x),
    "corners": lambda x, _: all(set(np.array(each, float).shape) == {2} for each in x.values()),
    "latitudes": lambda x, shape: np.size(x) in shape and np.abs(x).max() <= 90.001,
}


def description_file(path: str | Path) -> Path:
    return expand(path).with_suffix(".about.json")


def _stamp(path: str | Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _checksums(path: Path, whole: bool) -> Json:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        ends = {"fingerprint": zlib.crc32(content[: 2**16] + content[-(2**16) :])}
        return ends | {"checksum": zlib.crc32(content)} if whole else ends


def write_description(path: Path, description: Json) -> None:
    own = {key: value for key, value in description.items() if key != "file"}
    own |= _checksums(path, whole=True) | {"stamp": _stamp(path)}
    write_atomically(description_file(path), json.dumps(own).encode())


def read_description(path: str | Path) -> Json:
    """Empty for a file that has none. The file is read whole only if it was touched since."""
    side = description_file(path)
    if not (str(path).endswith(".npy") and side.exists()):
        return {}
    about = read_json(side)
    require("fingerprint" in about, f"{side} is no description; remove it, or convert again")
    touched = about.pop("stamp", None) != _stamp(expand(path))
    if not _checksums(expand(path), touched and "checksum" in about).items() <= about.items():
        warn(f"{path} has changed since {side} described it, so that is ignored; remove it")
        return {}
    shape = open_array(str(path)).shape
    for key, holds in DESCRIPTION_RULES.items():
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
            if (key not in about and key not in ("channels", "sides")) or holds(about[key], shape):
                continue
        raise InputError(f"{side}: '{key}' does not fit its array or docs/data.md; put it right")
    for channel in about["channels"]:
        if channel.get("si_of", channel.get("units")) != channel.get("units"):  # edited since
            channel["si"] = channel.get("units")
    return about | {"file": str(path)}


def require_alike(a: Json, b: Json, *aspects: str, slack: float = 0.1) -> None:
    """Refuse files that differ in "channels", "place", "times" or "step", if both state it.

    Places may be `slack` cells of the coarser grid apart. At inf, only the axes' directions count.
    """
    if not (a and b):
        return

    def refuse(difference: str) -> NoReturn:
        raise InputError(f"{a['file']} and {b['file']} do not belong together: {difference}")

    if "channels" in aspects:
        first, second = ([each.get("name") for each in file["channels"]] for file in (a, b))
        for index, (p, q) in enumerate(zip(a["channels"], b["channels"], strict=False)):
            # Names vary between producers, so one counts only if the other file has it elsewhere.
            if p and q and p["name"] != q["name"] and (p["name"] in second or q["name"] in first):
                refuse(f"their channels are {first} and {second}; convert them in one order")
            if p.get("si") and q.get("si") and p["si"] != q["si"] and p["units"] != q["units"]:
                refuse(f"channel {index} is in {p['units']} and in {q['units']}; use --to-units")
    for name in a.get("corners", {}).keys() & b.get("corners", {}).keys():
        p, q = (np.array(file["corners"][name]) for file in (a, b))
        if "place" in aspects and p.shape == q.shape:
            spans = np.array([[np.diff(x, axis=n).mean() for n in range(x.ndim)] for x in (p, q)])
            cell = abs(spans / [a["sides"], b["sides"]]).max()
            apart = (p - q + 180) % 360 - 180 if name == "longitude" else p - q
            if spans[0] @ spans[1] <= 0 or abs(apart).max() > slack * cell:
                runs = " and ".join(f"from {x.flat[0]:g} to {x.flat[-1]:g}" for x in (p, q))
                refuse(f"between their corners, {name} runs {runs}; convert one --onto the other")
    if "times" in aspects:
        for row, (p, q) in enumerate(zip(a.get("times", ()), b.get("times", ()), strict=False)):
            if p and q and not (p.startswith(q) or q.startswith(p)):  # a day matches its hours
                refuse(f'the dates of sample {row} are {p} and {q}; match them by --onto or "rows"')
    p, q = (file.get("step") for file in (a, b))
    if "step" in aspects and p and q and not math.isclose(p, q, rel_tol=0.15):
        refuse(f"their steps in time are {p / 3600:g} and {q / 3600:g} hours; give both one step")


# Sources
def open_array(path: str, key: str | None = None) -> Array:
    try:
        array = np.load(expand(path), mmap_mode="r")
        if not isinstance(array, Array):
            with array as archive:
                names = [name for name in archive.files if name != "split" or key == name]
                key = names[0] if key is None and len(names) == 1 else key
                require(key in names, f'it holds {names}, not {key}, so pick one with "key"')
                return archive[key]
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and mmap raise
        reason = str(error).split(". ")[0]  # what follows advises unpickling
        fix = "save arrays with numpy.save, or see tools/convert.py for NetCDF, Zarr and HDF5"
        raise InputError(f"cannot read {path}: {reason}; {fix}") from None
    require(key is None, f"{path} has no member '{key}': that needs a .npz archive")
    return array


def open_table(path: str) -> tuple[Array, list[str]]:
    """The numbers of a text table, and the names of its columns if it has a header."""
    text = expand(path).read_text("utf-8-sig", errors="replace").rstrip(",;\t\r\n ")
    comment = re.compile(r"(?m)(^| )#(?!N/A|[A-Z/0]+[!?]).*")  # but no error of a spreadsheet
    delimiter = next((mark for mark in ";\t," if mark in comment.sub("", text)), " ")
    lines = [
        line.strip(" ").rstrip(delimiter) or line.strip()
        for line in comment.sub("", text).splitlines()
    ]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {at: [cell.strip() for cell in row] for at, row in enumerate(reader, start=1) if row}
    require(len(rows) and "\0" not in text, f"{path} holds no numbers; save it as UTF-8 text")
    first = rows[min(rows)]
    has_header = not (first[0] and any(re.fullmatch(CELL, cell) for cell in first))
    names = rows.pop(min(rows)) if has_header else first
    start = int(names[0] in ("", "Unnamed: 0"))  # pandas and R begin each row with its label
    table = []
    for number, cells in rows.items():
        cells = cells[start or (lines[number - 1][0] == '"' and len(cells) == len(names) + 1) :]
        with contextlib.suppress(ValueError):
            if len(cells) == len(names) - start:
                table.append([float(x.replace(",", ".") if delimiter == ";" else x) for x in cells])
                continue
        fix = f"give each row {len(names) - start} numbers, like the header or the first row"
        raise InputError(f"cannot read {path}, line {number}: '{lines[number - 1][:60]}'; {fix}")
    if not has_header:  # numpy.savetxt writes it as a comment
        names = "".join(text.splitlines()[: min(rows) - 1][-1:]).strip("# ").split(delimiter)
    names = [name.strip() for name in names[start:]]
    return np.array(table), names if table and len(names) == len(table[0]) and all(names) else []


def natural_order(path: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def matching(path: str) -> list[str]:
    """The file of this name, or else those of this glob."""
    path = os.path.expanduser(path)
    return [path] if os.path.exists(path) else sorted(glob.glob(path), key=natural_order)


def files_in(value: object, folder: str = "") -> list[str]:
    """The files that a source, or any nest of sources, names from a folder. None is opened."""
    if isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return [path for each in inner for path in files_in(each, folder)]
    names = {value, *value.split(",")} if isinstance(value, str) else ()
    paths = [os.path.join(folder, os.path.expanduser(name)) for name in names]
    return [path for each in paths for path in matching(each)]


def require_spared(path: Path, files: Collection[str], what: str = "the input") -> None:
    if path.exists() and any(map(path.samefile, files)):
        raise InputError(f"output {path} would overwrite {what}; choose another name")


def to_device(values: Array | Tensor | Sequence[float], device: torch.device | None) -> Tensor:
    """From pinned memory, the host does not wait for the copy."""
    x = torch.as_tensor(values)
    pinned = x.is_cpu and device is not None and device.type == "cuda"
    return (x.pin_memory() if pinned else x).to(device, non_blocking=True)


@dataclasses.dataclass
class Selection(Checked):
    path: str = ""
    key: str | None = None
    rows: tuple[Natural, Natural] | tuple[Natural, Natural, Natural] | str | None = None
    channels: tuple[Natural, ...] | None = None
    layout: Literal["NX", "CX"] | None = None


def _numbers(x: Any, where: str) -> Array:
    if isinstance(x, Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    require(not isinstance(x, tuple | dict), f"{where} must give one array for each sample")
    x = np.asarray(np.ma.filled(x.astype(float), np.nan) if np.ma.is_masked(x) else x)
    require(x.dtype.kind in "biuf", f"{where} holds {x.dtype}; save real numbers")
    return x


class Part:
    """One path, glob or array of a source. With `ndim=1` it is a table, of samples (P, 1)."""

    def __init__(self, source: Source, ndim: int, layout: str | None) -> None:
        self.array: Any = source if is_samples(source) else None
        self.lazy = is_samples(source) and not isinstance(source, Array | Tensor)
        self.columns: list[str] = []
        keys = source if isinstance(source, dict) else {"path": source}
        self.chosen = chosen = Selection(**keys) if self.array is None else Selection("the array")
        self.paths = matching(chosen.path) if self.array is None else [chosen.path]
        if not self.paths:
            fix = "run `python tools/demo_data.py`" if "data/demo/" in chosen.path else "check it"
            raise InputError(f"no file matches {chosen.path or source} from {Path.cwd()}; {fix}")
        is_glob = self.paths != [os.path.expanduser(chosen.path)]
        self.layout = chosen.layout or layout or ("CX" if is_glob else "NX")
        self.ndim = ndim
        self.stack = functools.lru_cache(16)(self._open)  # each map holds a file descriptor
        self.shape = self.stack(0).shape[1:]
        self.rows = np.concatenate([self._rows_of(file) for file in range(len(self.paths))])
        if isinstance(chosen.rows, tuple):
            if chosen.rows[1] > len(self.rows) or 0 in chosen.rows[2:]:
                rows = f"{chosen.path}: rows {list(chosen.rows)}"
                raise InputError(f"{rows} pass its {len(self.rows)} rows, or have a step of 0")
            self.rows = self.rows[slice(*chosen.rows)]
        require(len(self.rows), f"{chosen.path}: rows={json.dumps(chosen.rows)} selects no sample")
        self.channels = list(range(self.shape[0]) if chosen.channels is None else chosen.channels)
        if not self.channels or max(self.channels) >= self.shape[0]:
            raise InputError(f"{chosen.path}: channels must be from 0 to {self.shape[0] - 1}")
        self.description = self._describe() if self.array is None else {}

    def _open(self, file: int) -> Array:
        """A file as (N, C, *grid)."""
        path = self.paths[file]
        if self.lazy:  # only its shape
            count = len(self.array) if hasattr(self.array, "__len__") else self.array.shape[0]
            require(count, "the source has no samples")
            first = _numbers(self.array[0], path)
            x = np.broadcast_to(first, (count, *first.shape))
        elif self.array is not None:
            x = _numbers(self.array, path)
        elif self.ndim == 1 and not path.endswith((".npy", ".npz")):
            x, self.columns = open_table(path)
        else:
            x = _numbers(open_array(path, self.chosen.key), path)
        x = np.atleast_2d(x)[..., None] if self.ndim == 1 and x.ndim < 3 else x
        if not (0 <= x.ndim - self.ndim <= 2 and x.size):
            shapes = f"{x.shape}, not (N, C, *grid) with ndim={self.ndim}"
            raise InputError(f"{path} has shape {shapes}; check ndim and the file")
        lacking = {0: (0, 1), 1: (1,) if self.layout == "NX" else (0,), 2: ()}
        return np.expand_dims(x, lacking[x.ndim - self.ndim])

    def sample(self, row: int) -> Array:
        file, position = self.rows[row].tolist()
        if self.lazy:
            return _numbers(self.array[position], "the source").reshape(self.shape)
        return self.stack(file)[position]

    def _rows_of(self, file: int) -> Array:
        """(samples, 2): the file's number, and each sample's row in it."""
        path = self.paths[file]
        count, *shape = self.stack(file).shape
        if tuple(shape) != self.shape:
            raise InputError(f"{path} has samples of {shape}, but {self.paths[0]} of {self.shape}")
        rows = np.arange(count)
        if isinstance(self.chosen.rows, str):
            split = open_array(path, "split").astype(str)
            require(split.shape == (count,), f"{path}: split must name each of {count} rows")
            rows = rows[split == self.chosen.rows]
        return np.column_stack([np.full_like(rows, file), rows])

    def _describe(self) -> Json:
        """The description of the chosen rows and channels, if every file has one."""
        files = list(itertools.takewhile(bool, map(read_description, self.paths)))
        if named := [{"name": name} for name in self.columns]:
            files = [{"channels": named, "sides": [1], "file": path} for path in self.paths]
        if len(files) < len(self.paths) or len(files[0]["channels"]) != self.shape[0]:
            return {}
        gaps = {(file, row) for file, each in enumerate(files) for row in each.get("gaps", ())}
        for file, (earlier, later) in enumerate(itertools.pairwise(files), start=1):
            require_alike(files[0], later, "channels", "place", "step", slack=math.inf)
            if later.get("times") and later["times"][0] != earlier.get("next"):
                gaps.add((file, 0))
        places = sorted(file << 40 | row for file, row in gaps)
        runs = np.searchsorted(places, self.rows @ [2**40, 1], side="right")
        dated = all(file.get("times") for file in files)
        return files[0] | {
            "channels": [files[0]["channels"][channel] for channel in self.channels],
            "next": None if self.chosen.rows else files[-1].get("next"),
            "gaps": (np.flatnonzero(np.diff(runs)) + 1).tolist(),
            "times": [files[file]["times"][row] for file, row in self.rows] if dated else [],
        }


def _runs(cells: Array) -> list[tuple[slice, slice]]:
    """For each run of consecutive cells, where it is in the file and where in the result."""
    ends = [0, *((cells[1:] - cells[:-1] != 1).nonzero()[0] + 1).tolist(), len(cells)]
    return [(slice(cells[a], cells[b - 1] + 1), slice(a, b)) for a, b in itertools.pairwise(ends)]


class Fields:
    """The samples (C, *grid) of a source, read on demand. `channels`, if given, is enforced."""

    def __init__(
        self, name: str, source: Parameters, ndim: int, channels: int | None = None
    ) -> None:
        if isinstance(source, str) and "," in source and not matching(source):
            source = tuple(source.split(","))  # as map2map joins files
        elif isinstance(source, tuple) and source and not isinstance(source[0], str | dict):
            source = np.array(source)  # a list of numbers
        sources: Sequence[Any] = source if isinstance(source, tuple | list) else (source,)
        require(sources, f"{name} is an empty list; name a file")
        counts = []
        for layout in (None, "NX", "CX"):  # `channels` settles whether a lone axis is N or C
            self.parts = [Part(each, ndim, layout) for each in sources]
            counts.append(sum(len(part.channels) for part in self.parts))
            if channels in (None, counts[-1]):
                break
        else:
            raise InputError(f"{name} has {counts[0]} channels; the model needs {channels}")
        self.name = name
        self.hidden: Array | None = None  # (C, *grid): true for cells that count as missing
        self.channels = counts[-1]
        self.grid = self.parts[0].shape[1:]
        self.files = [path for part in self.parts if part.array is None for path in part.paths]
        for part in self.parts[1:]:
            require(part.shape[1:] == self.grid, f"{name}: the grids that it joins must agree")
            require(len(part.rows) == len(self), f"{name} joins sources of unequal lengths")
            require_alike(self.parts[0].description, part.description, "place")
        self.description = next((part.description for part in self.parts if part.description), {})
        if self.description:
            named = [p.description.get("channels", [{}] * len(p.channels)) for p in self.parts]
            self.description = self.description | {"channels": list(itertools.chain(*named))}

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), self.channels, *self.grid)

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        """Some cells of a sample, or all, in float64. The host only copies their bytes."""
        cells = cells or [np.arange(side) for side in self.grid]
        planes: list[Array] = []
        for part in self.parts:
            planes += map(part.sample(row).__getitem__, part.channels)
        narrow = all(plane.dtype.itemsize <= 2 or plane.dtype == np.float32 for plane in planes)
        x = np.empty((len(planes), *map(len, cells)), np.float32 if narrow else np.float64)
        for block in itertools.product(*map(_runs, cells)):
            source, target = zip(*block, strict=True)
            for channel, plane in enumerate(planes):
                x[channel][target] = plane[source]
        if self.hidden is not None:
            x[self.hidden[np.ix_(np.arange(len(x)), *cells)]] = np.nan
        return to_device(x, device).double()

    def slabs(self) -> list[Cells]:
        """Cells for `read` that cover a sample, however large, in pieces of bounded size."""
        first, *others = (np.arange(side) for side in self.grid)
        depth = max(SLAB // math.prod(self.parts[0].shape[2:], start=self.channels), 1)
        return [[first[at : at + depth], *others] for at in range(0, len(first), depth)]

    def locate(self, row: int, channel: int = 0) -> str:
        """Where a sample is, for a message."""
        part = [part for part in self.parts for _ in part.channels][channel]
        file, position = part.rows[row].tolist()
        return f"{self.name} ({part.paths[file]}, row {position}), sample {row}"

    def stamp(self) -> int | None:
        """A number that changes if a file is touched or other rows are chosen. Arrays have none."""
        times = [tuple(_stamp(path)) for path in self.files]
        chosen = [part.chosen for part in self.parts]
        return zlib.crc32(repr((times, chosen)).encode()) if self.files else None


# Normalization
def _pool(moments: Tensor) -> Tensor:
    """Join (parts, 3, ...) counts, means and summed squares, with no difference of large sums."""
    counts, means, squares = moments.unbind(1)
    mean = (counts * means).sum(0) / counts.sum(0).clamp(min=1)
    return torch.stack([counts.sum(0), mean, (squares + counts * (means - mean) ** 2).sum(0)])


def _scan(fields: Fields, rows: Sequence[int], log: Tensor, epsilon: Tensor) -> list[Tensor]:
    """Each row's moments, lows, highs and checksums; and the cells that are NaN in all the rows."""
    slabs = fields.slabs()
    table = torch.zeros(len(slabs), 5, len(rows), fields.channels, dtype=torch.float64)
    checksums = np.zeros((len(rows), fields.channels), np.int64)
    never_seen = np.zeros(fields.shape[1:], bool)  # it takes no memory until it is written to
    for at, row in enumerate(progress_bar(f"reading {fields.name}", rows)):
        for slab, cells in enumerate(slabs):
            x = fields.read(row, cells)
            gaps = x.isnan()
            unseen = never_seen[:, cells[0][0] : cells[0][-1] + 1]
            if (unseen if at else gaps).any():
                unseen[:] = gaps.numpy() & (unseen if at else True)
            for channel, values in enumerate(x.masked_fill_(gaps, math.nan).numpy()):  # one NaN
                checksums[at, channel] = zlib.crc32(values, int(checksums[at, channel]))
            low = x.masked_fill(gaps, math.inf).flatten(1).amin(1)
            high = x.masked_fill(gaps, -math.inf).flatten(1).amax(1)
            x = ((x + epsilon).log().where(log, x) if log.any() else x).flatten(1)
            count = (~gaps).flatten(1).sum(1)
            mean = x.nansum(1) / count.clamp(min=1)
            squares = (x - mean[:, None]).square().nansum(1)
            table[slab, :, at] = torch.stack([count, mean, squares, low, high])
    by_row = [_pool(table[:, :3]).transpose(0, 1), table[:, 3].amin(0), table[:, 4].amax(0)]
    return [*by_row, torch.tensor(checksums), torch.tensor(never_seen.any() and never_seen)]


@dataclasses.dataclass
class Normalization:
    """An optional log, then (x - mean) / std. Each statistic has the shape (C, 1, ..., 1)."""

    log: Tensor
    epsilon: Tensor
    mean: Tensor
    std: Tensor  # 0 for a constant channel
    sample_std: Tensor  # the deviation within a sample, averaged over samples
    minimum: Tensor  # in physical units
    maximum: Tensor
    missing: Tensor  # the share of NaN
    never_seen: Tensor  # (C, *grid): true where every sample is NaN
    checksums: Tensor  # (C,): of the values, however their files store them
    empty: Tensor  # (N, C): true where a sample's channel is all NaN
    extreme_rows: Tensor  # (2, C): the samples that hold the minimum and the maximum
    description: str = "{}"  # of the data, as JSON and without its dates
    maps: Tensor | None = None  # the values of static maps, which a checkpoint thus keeps

    def __post_init__(self) -> None:
        self.channels = len(self.mean)
        self.grid = tuple(self.never_seen.shape[1:])
        self.has_log = bool(self.log.any())
        self.about = json.loads(self.description)

    @classmethod
    def fit(cls, fields: Fields, transform: Transforms, epsilon: Epsilons, shared: bool) -> Self:
        """Read every sample once. If `shared`, each rank reads a part, and all get the same."""
        shape = (-1, *[1] * len(fields.grid))
        each = f"one for each channel of {fields.name}"
        transforms: tuple[str, ...] = one_each(transform, fields.channels, "transform", each)
        log = torch.tensor([name == "log" for name in transforms]).view(shape)
        epsilons = one_each(epsilon if log.any() else 0.0, fields.channels, "log_epsilon", each)
        shift = torch.tensor(epsilons, dtype=torch.float64).view(shape)
        ranks = dist.get_world_size() if shared and dist.is_initialized() else 1
        rank = dist.get_rank() if ranks > 1 else 0
        lazy = any(part.lazy for part in fields.parts)
        rows = spread_out(len(fields), LAZY_SAMPLES if lazy else len(fields))
        mine = rows[rank * len(rows) // ranks : (rank + 1) * len(rows) // ranks]
        scans = [_scan(fields, mine, log, shift)] * ranks
        if ranks > 1:
            dist.all_gather_object(scans, scans[0])
        *by_row, masks = zip(*(scan for scan in scans if len(scan[0])), strict=True)
        moments, lows, highs, checksums = map(torch.cat, by_row)
        count, mean, squares = _pool(moments).view(3, *shape)
        low = lows.amin(0).view(shape).where(count > 0, math.nan)
        high = highs.amax(0).view(shape).where(count > 0, math.nan)
        empty = torch.zeros(len(fields), fields.channels, dtype=torch.bool)
        empty[rows] = moments[:, 0] == 0
        undated = {k: x for k, x in fields.description.items() if k not in ("times", "gaps")}
        return cls(
            log=log,
            epsilon=shift,
            mean=mean,
            std=(squares / count.clamp(min=1)).sqrt() * (high > low),
            sample_std=(moments[:, 2] / moments[:, 0]).sqrt().nanmean(0).nan_to_num().view(shape),
            minimum=low,
            maximum=high,
            missing=1 - count / (len(rows) * math.prod(fields.grid)),
            never_seen=functools.reduce(torch.logical_and, masks).expand(fields.shape[1:]),
            checksums=torch.tensor([zlib.crc32(x.int().numpy().tobytes()) for x in checksums.T]),
            empty=empty,
            extreme_rows=torch.tensor(rows)[torch.stack([lows.argmin(0), highs.argmax(0)])],
            description=json.dumps(undated),
            maps=fields.read(0).float() if fields.name == "static" else None,
        )

    def measure(self, fields: Fields, shared: bool = False) -> Self:
        """The statistics of other fields, but with this transform, mean and deviation."""
        transforms: Transforms = tuple("log" if log else "none" for log in self.log.flatten())
        other = self.fit(fields, transforms, tuple(self.epsilon.flatten().tolist()), shared)
        return dataclasses.replace(other, mean=self.mean, std=self.std)

    def encode(self, x: Tensor) -> Tensor:
        """Physical units to normalized float32, for (..., C, *grid)."""
        log, epsilon, mean, std, _ = self._statistics_on(x.device)
        if self.has_log:
            x = (x + epsilon).where(log, 1).log().where(log, x)
        return ((x - mean) / std.where(std > 0, math.inf)).float()

    def decode(self, x: Tensor) -> Tensor:
        log, epsilon, mean, std, minimum = self._statistics_on(x.device)
        x = x * std + mean
        if self.has_log:
            floor = torch.where(minimum >= 0, 0, -math.inf)  # no negative rain
            x = ((x * log).exp() - epsilon).maximum(floor).where(log, x)
        return x.float()

    def _statistics_on(self, device: torch.device) -> list[Tensor]:
        statistics = (self.log, self.epsilon, self.mean, self.std, self.minimum)
        return [each.to(device, non_blocking=True) for each in statistics]


def norms_in(saved: Checkpoint) -> Norms:
    return {name: restore(Normalization, state) for name, state in saved["normalization"].items()}


# Batches. All that is random in a sample derives from the seed, the step and its position in the
# global batch, so it is the same on any number of ranks, and after a resume.


def sample_rng(seed: int, step: int | None, position: int) -> np.random.Generator:
    stream = [VALID, position] if step is None else [TRAIN, step, position]
    return np.random.default_rng([seed, *stream])


def spread_out(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, most, dtype=int).tolist() if count > most else [*range(count)]


class Crop(NamedTuple):
    """Some cells, and a symmetry: reverse the axes whose sign is -1, then reorder the axes."""

    cells: Cells
    signs: Array
    axes: Array

    def apply_symmetry(self, x: Tensor, vectors: Vectors = (), senses: Array | int = 1) -> Tensor:
        """For (..., C, *sides). `vectors` turn too; `senses` is -1 where one opposes its axis."""
        ndim = len(self.axes)
        signs = (self.signs * senses)[self.axes] * senses
        x = x.flip((np.flatnonzero(self.signs < 0) - ndim).tolist())
        x = x.movedim((self.axes - ndim).tolist(), list(range(-ndim, 0)))
        turned = x.clone() if vectors else x
        for vector in vectors:
            for channel, axis, sign in zip(vector, self.axes, signs.tolist(), strict=True):
                component = x.select(-ndim - 1, vector[axis]) * sign
                turned.select(-ndim - 1, channel).copy_(component)
        return turned


@dataclasses.dataclass
class Shuffler:
    """The order of `count` samples in each epoch, and their crops, of `size`, and symmetries."""

    count: int
    seeds: list[int]
    grid: Sequence[int]
    size: list[int]
    periodic: Wraps
    fixed_axis: int | None = None  # it is neither reversed nor swapped

    def __post_init__(self) -> None:
        require((self.fixed_axis or 0) < len(self.grid), "fixed_axis must be below ndim")
        self.wraps = tuple((np.equal(self.size, self.grid) & self.periodic).tolist())  # if whole
        self.order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([*self.seeds, epoch]).permutation(self.count)
        )

    def pick(self, visit: int) -> int:
        return int(self.order(visit // self.count)[visit % self.count])

    def cut(self, axis: int, rng: np.random.Generator, augment: bool, spacing: int = 1) -> Array:
        """A random crop's cells along an axis. They start at a multiple of `spacing`."""
        spare = self.grid[axis] - self.size[axis]
        anywhere = self.periodic[axis] and (augment or spare > 0)
        corners = self.grid[axis] if anywhere else max(spare, 0) + 1
        return rng.integers(math.ceil(corners / spacing)) * spacing + np.arange(self.size[axis])

    def swap_axes(self, rng: np.random.Generator, augment: bool) -> Array:
        """A random order of the axes, in which only those of equal length and periodicity swap."""
        axes = np.arange(len(self.grid))
        kinds = list(
            zip(self.size, self.periodic, self.wraps, axes == self.fixed_axis, strict=True)
        )
        if augment:
            for kind in sorted(set(kinds)):
                alike = [axis for axis, each in enumerate(kinds) if each == kind]
                axes[alike] = rng.permutation(alike)
        return axes

    def crop(self, rng: np.random.Generator, augment: bool) -> Crop:
        cells = []
        signs = []
        for axis, side in enumerate(self.grid):
            cells.append(self.cut(axis, rng, augment) % side)
            signs.append(-1 if augment and axis != self.fixed_axis and rng.random() < 0.5 else 1)
        return Crop(cells, np.array(signs), self.swap_axes(rng, augment))


def prefetch(read: Callable[[int], T], steps: range, workers: int) -> Iterator[tuple[T, float]]:
    """`read(step)` for each step, read ahead in threads; and the seconds spent waiting for it."""
    with contextlib.ExitStack() as stack:
        # One core for each reader: a second team of OpenMP threads slows the loop's by a sixth.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        pool = stack.enter_context(ThreadPoolExecutor(workers, "", torch.set_num_threads, (1,)))
        ahead = collections.deque(pool.submit(read, step) for step in steps[:workers])
        for step in steps:
            if step + workers in steps:
                ahead.append(pool.submit(read, step + workers))
            asked = time.monotonic()
            yield ahead.popleft().result(), time.monotonic() - asked


# Checkpoints and the run folder
@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some space or choose a folder that you can write to, and run it again"
        raise InputError(f"cannot write {path}: {error.strerror}; {fix}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """At any moment, `path` holds all of the old content or all of the new."""
    partial = Path(f"{path}.partial")
    with _writing(path), partial.open("wb") as file, contextlib.ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


def _lock(file: IO[bytes], busy: str) -> None:
    """Until the file is closed, or its process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(busy) from None
    except OSError as error:  # some cluster file systems have no locks
        warn(f"this file system has no locks, so nothing stops a second job: {error}")


def on_first_rank(action: Callable[..., T], *arguments: object) -> T:
    """Do something once, and give every rank its result or its InputError."""
    try:
        outcome: list[Any] = [None if dist.get_rank() else action(*arguments)]
    except InputError as error:
        outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def load_checkpoint(path: str | Path, script: str, program: str) -> Checkpoint:
    """A checkpoint, or a run folder's latest, for `program`, which is `script` or a copy of it."""
    path = expand(path) / "checkpoint.pt" if expand(path).is_dir() else expand(path)
    require(path.is_file(), f"no checkpoint at {path}; train first, or set checkpoint or run_dir")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, "a bad checksum")
            checksum = zlib.crc32(repr([member.CRC for member in archive.infolist()]).encode())
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format"]
        writer = state.get("program", state["config"]["script"])
    except Exception:  # what a damaged archive raises depends on the damage
        raise InputError(f"{path} is damaged or no checkpoint; use a snapshot instead") from None
    require(version <= FORMAT, f"{path} has the newer format {version}; update these scripts")
    if writer not in (script, program):
        raise InputError(f"{path} was written by {writer}; run that, or change run_dir")
    if writer != program:
        warn(f"{path} was written by {writer}, and is opened by its copy {program}")
    return _upgrade(state) | {"path": str(path), "checksum": checksum}


def _upgrade(state: Checkpoint) -> Checkpoint:
    """Give a checkpoint of an earlier release what it lacks. No other code knows of those."""
    off = ("static_channels", "noise_numbers", "input_noise", "mixing", "jitter", "disagreement")
    lacking: Json = dict.fromkeys((*off, "shared_blocks"), 0) | {"optimizer": "AdamW"}
    lacking |= dict.fromkeys(("bounds", "adv_lr", "noise_channels"))
    lacking |= {"conserve": False, "linear_path": False}
    config = state["config"] = lacking | state["config"]
    config.setdefault("input_epsilon", config["log_epsilon"])
    if config["script"] == "train_gan.py":
        config.setdefault("criterion", "SmoothL1Loss")
    if config["script"] == "train_consistency.py":
        config.setdefault("crps_weight", 0.0)
        state.setdefault("roughness", torch.tensor([3.0, 0.0]).expand(3, 1, 2))  # of radar rain
    if isinstance(state["losses"], list):
        state["losses"] = {"loss": state["losses"]} if state["losses"] else {}
    unknown = dict.fromkeys(("checksums", "empty", "extreme_rows"), torch.empty(0))
    norms = state["normalization"] = {k: unknown | x for k, x in state["normalization"].items()}
    if "release" in state and "the shape of train_data in block means" in state["shapes"]:
        norms["input"]["checksums"] = torch.empty(0)  # their sums were rounded otherwise
    state["stamps"] = {} if "release" in state else state.get("stamps", {})
    return {"samples_seen": state["step"] * config["batch_size"], "folder": ""} | state


def read_log(content: bytes) -> list[Json]:
    """The whole lines of metrics.jsonl. A crash can leave half of one, or a run of NUL bytes."""
    lines = []
    for line in content.split(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):
            lines.append(json.loads(line.rpartition(b"\0")[2]))
    return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]


class RunFolder(contextlib.ExitStack):
    """A run's settings, log and checkpoints. The first rank alone writes, and locks the log.

    Nothing is written before `begin`, so a run that has no log yet is locked only then.
    """

    def __init__(self, run_dir: str) -> None:
        super().__init__()
        require(run_dir, "run_dir is empty; name a folder for the run")
        self.path = expand(run_dir)
        self.latest = self.path / "checkpoint.pt"
        self.metrics: IO[bytes] | None = None
        on_first_rank(self._claim)

    def _claim(self) -> None:
        if (config := self.path.resolve() / "config.json").exists():
            foreign = [] if {"script", "run_dir"} <= read_json(config).keys() else [config]
        else:  # a checkpoint that was copied here is checked as it is opened
            names = ["metrics.jsonl", "best.pt", "snapshot_" + "[0-9]" * 7 + ".pt", "stopped"]
            found = [file for name in names for file in self.path.resolve().glob(name)]
            foreign = [file for file in found if file.stat().st_size and not self.latest.exists()]
        for file in foreign:
            raise InputError(f"{file} is not a run's, but would be replaced; change run_dir")
        if (self.path / "metrics.jsonl").exists():
            self._open_log("r+b")

    def _open_log(self, mode: str) -> IO[bytes]:
        log = self.path / "metrics.jsonl"
        require(log.exists() == (mode == "r+b"), f"another job has just trained in {self.path}")
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics = self.enter_context(log.open(mode, buffering=0))
        _lock(self.metrics, f"another job is training in {self.path}; set run_dir")
        return self.metrics

    def begin(self, config: Json, program: str, train: Split, norms: Norms, step: int) -> None:
        """Write the settings, and drop what was logged after the checkpoint of `step`."""
        config = map_leaves(lambda value: None if is_samples(value) else value, config)
        self.saved_step = step
        self.constants = {  # of every checkpoint
            "format": FORMAT,
            "config": config,
            "program": program,
            "folder": os.getcwd(),  # from which the paths in the settings start
            "stamps": {name: fields.stamp() for name, fields in train.items()},
            "shapes": {f"the shape of {fields.name}": fields.shape for fields in train.values()},
            "normalization": {name: dataclasses.asdict(norm) for name, norm in norms.items()},
        }
        on_first_rank(self._write_first_files, config, step)

    def _write_first_files(self, config: Json, step: int) -> None:
        metrics = self.metrics or self._open_log("x+b")
        write_atomically(self.path / "config.json", json.dumps(config, indent=2).encode() + b"\n")
        (self.path / "stopped").unlink(missing_ok=True)
        old = metrics.read()
        new = "".join(json.dumps(line) + "\n" for line in read_log(old) if line["step"] <= step)
        same = sum(itertools.takewhile(bool, map(operator.eq, old, new.encode())))
        with _writing(self.path / "metrics.jsonl"):  # past the same bytes, so a kill costs no line
            metrics.truncate(metrics.seek(same))
            metrics.write(new.encode()[same:])

    def log(self, step: int, values: dict[str, float]) -> None:
        if not (self.metrics and values):
            return
        tqdm.write(f"step {step}  " + "  ".join(f"{name} {x:.4g}" for name, x in values.items()))
        sys.stdout.flush()
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        with _writing(self.path / "metrics.jsonl"):
            self.metrics.write(json.dumps({"step": step} | values).encode() + b"\n")
            os.fsync(self.metrics.fileno())  # a checkpoint must never be ahead of the log

    def save(self, name: str, state: Checkpoint) -> None:
        if self.metrics:
            content = io.BytesIO()  # writing to the disk itself, torch would hide an error's cause
            torch.save(self.constants | state, content)
            write_atomically(self.path / name, content.getvalue())
        if name == self.latest.name:
            self.saved_step = state["step"]


# The output file
def require_space(path: Path, size: int) -> None:
    free = shutil.disk_usage(next(each for each in path.absolute().parents if each.exists())).free
    require(size <= free, f"{path} needs {size / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free")


class Output(contextlib.ExitStack):
    """A float32 .npy file that takes its name only when whole.

    Until then it is locked, and ends with a note: how many pieces are done, and of what work.
    """

    def __init__(self, path: Path, shape: Sequence[int], description: Json, writer: str) -> None:
        super().__init__()
        require(path.suffix == ".npy" and not path.is_dir(), f"output {path} must be a .npy file")
        if path.exists():
            old = read_description(path)
            ours = (
                old and old.get("writer", "predict" if "checkpoint" in old else "convert") == writer
            )
            require(ours, f"{path} is not what {writer} wrote; remove it, or choose another output")
        self.path = path
        self.partial = Path(f"{path}.partial")
        self.marker = Path(f"{path}.stopped")
        self.shape = tuple(map(int, shape))
        self.description = description | {"writer": writer}
        header = io.BytesIO()
        layout = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(header, layout)
        self.header = header.getvalue()
        self.size = len(self.header) + 4 * math.prod(self.shape)

    def create(self, work: bytes = b"") -> int:
        """Lock the partial file. If it holds some pieces of this very `work`, say how many."""
        held = 512 * self.partial.stat().st_blocks if self.partial.exists() else 0
        require_space(self.path, self.size - held)
        with _writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = os.fdopen(os.open(self.partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        busy = f"another job is writing {self.path}; wait for it, or choose another output"
        _lock(self.enter_context(self.file), busy)
        opened = os.fstat(self.file.fileno())  # its last owner may just have renamed it
        require(self.partial.exists() and os.path.samestat(opened, self.partial.stat()), busy)
        self.marker.unlink(missing_ok=True)
        note = os.pread(self.file.fileno(), len(work) + 9, self.size)
        if work and note[8:] == work:
            say(f"resuming at {int.from_bytes(note[:8], 'little')}, in {self.partial}")
            return int.from_bytes(note[:8], "little")
        if work and opened.st_size:
            say(f"{self.partial} is from other settings, input or weights: starting afresh")
        self.file.truncate(0)
        self._put(0, self.header)
        self._put(self.size, bytes(8) + work)
        return 0

    def _put(self, position: int, content: bytes) -> None:
        with _writing(self.path):
            self.file.seek(position)
            self.file.write(content)
            self.file.flush()

    def write(self, sample: int, values: Array, corner: Sequence[int] | int = 0) -> None:
        """Store a sample, counted through all members, or a strip that spans its last axis."""
        shape = self.shape[-values.ndim :]
        for plane in np.ndindex(values.shape[:-2]):
            first = int(np.ravel_multi_index(np.add(corner, (*plane, 0, 0)), shape))
            position = len(self.header) + 4 * (sample * math.prod(shape) + first)
            self._put(position, values[plane].astype(np.float32).tobytes())

    def note_progress(self, done: int) -> None:
        os.fsync(self.file.fileno())  # the note must never be ahead of the data
        self._put(self.size, done.to_bytes(8, "little"))

    def finish(self) -> None:
        with _writing(self.path), self.file:
            os.fsync(self.file.fileno())
            self.partial.replace(self.path)
            self.file.truncate(self.size)  # the note goes last, so no moment loses the work
            description_file(self.path).unlink(missing_ok=True)
            self.marker.unlink(missing_ok=True)
        write_description(self.path, self.description)
        say(f"wrote {self.path} {self.shape}")
