"""What the four scripts share: settings, data, normalization and files. It knows no method.

In order: settings; descriptions; sources; normalization; checks of the data; opening a run's data;
training samples; checkpoints and the run folder; prediction.
"""

import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import difflib
import fcntl
import functools
import glob
import importlib.util
import inspect
import io
import itertools
import json
import math
import mmap
import operator
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import types
import typing
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Any, Generic, Literal, NamedTuple, NoReturn, Self, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

FORMAT = 1  # of checkpoints
DESCRIPTION_FORMAT = 2
SNAPSHOTS = "snapshot_" + "[0-9]" * 7 + ".pt"
PAUSE = 60  # seconds between lines of progress in a batch log
SLAB = 2**22  # values that a pass over the data holds at once
MEMORY_SHARE = 0.7  # the share of a device's memory to plan for; the rest is for temporaries
CROP_TRIES = 100  # to find a crop that is not all missing
ORDER, TRAIN, VALID, PREDICT, MIXING = range(5)  # independent streams of random numbers
AUTO: Any = "auto"  # the default of a key of any type that the data will decide
QUIET = contextvars.ContextVar("quiet", default=False)  # true inside `generate`
LAZY_READS = threading.Lock()  # NetCDF and HDF5 crash if two threads read at once
CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = "/sys/fs/cgroup"

Array = np.ndarray
Json = dict[str, Any]  # settings, a description or a line of the log
Checkpoint = dict[str, Any]  # docs/training.md lists its keys
Cells = Sequence[Array]  # for each axis of a grid, the indices along it
Wraps = tuple[bool, ...]  # which axes wrap around
Split = dict[str, "Fields"]  # the training or validation data, by role or by sensor
Norms = dict[str, "Normalization"]  # likewise
Block = tuple[int, Tensor, Sequence[int]]  # a sample's number, a strip of it, and its first index

# The types of settings. Each is checked as it is given, and a message quotes its wording.
Count = Annotated[int, "a whole number from 1 to 1e15", lambda value: 1 <= value <= 10**15]
OneTo65536 = Annotated[int, "a whole number from 1 to 65536", lambda value: 1 <= value <= 65536]
OneTo1024 = Annotated[int, "a whole number from 1 to 1024", lambda value: 1 <= value <= 1024]
ZeroTo1024 = Annotated[int, "a whole number from 0 to 1024", lambda value: 0 <= value <= 1024]
Natural = Annotated[int, "a whole number from 0 to 2^64 - 1", lambda value: 0 <= value < 2**64]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Share = Annotated[float, "a number from 0 to 1", lambda value: 0 <= value <= 1]
Decay = Annotated[float, "a number from 0 and below 1", lambda value: 0 <= value < 1]
Widths = Annotated[tuple[OneTo65536, ...], "a list of whole numbers from 1 to 65536", len]
Transforms = Literal["none", "log"] | tuple[Literal["none", "log"], ...]
Vectors = tuple[tuple[Natural, ...], ...]
Bound = float | None
Bounds = tuple[tuple[Bound, Bound], ...] | tuple[Bound, Bound] | None
Epsilons = NonNegative | tuple[NonNegative, ...]
Source = Array | Tensor | str | Json | tuple[str | Json, ...]
Parameters = Source | tuple[float, ...] | tuple[tuple[float, ...], ...]
Encodings = dict[str, tuple[Transforms, Epsilons, Vectors]]  # for each role

T = TypeVar("T")
S = TypeVar("S", bound="RunSettings")
Values = TypeVar("Values", Array, Tensor)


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


def host_memory() -> int:
    """The machine's bytes of memory, or a lower cgroup limit, such as SLURM's --mem sets."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = CGROUPS.read_text().splitlines() if CGROUPS.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1, or v2
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # it may be absent, or "max"
                limits.append(int(Path(f"{CGROUP_ROOT}/{controller}{folder}/{name}").read_text()))
    return min(limits)


def device_memory(device: torch.device) -> float:
    """The bytes that this rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def require_memory(size: float, what: str, keys: str, limit: float | None = None) -> None:
    if not limit and size < SLAB:  # that surely fits, and `generate` may be called very often
        return
    if size > (limit or host_memory()):
        raise InputError(f"{what} does not fit in memory, at {size / 1e9:.3g} GB; lower {keys}")


def fit_into_memory(
    cfg: "RunSettings",
    networks: Iterable[nn.Module],
    sample: float,
    activations: float,
    device: torch.device,
) -> None:
    """Lower `micro_batch` to what fits, or refuse the run.

    The networks are on the meta device. One sample has so many values, and bytes of activations.
    """
    memory = device_memory(device)
    copies = 5  # the weights, their gradients, the optimizer's two moments and the EMA
    weights = copies * sum(weight.nbytes for network in networks for weight in network.parameters())
    require_memory(weights, "the network, with its gradients and averages,", "widths", memory)
    keys = "crop or blocks, or take fewer and smaller widths"
    require_memory(weights + activations, "a step with micro_batch=1", keys, memory)
    share = math.ceil(cfg.batch_size / count_ranks())
    batches = cfg.workers + 2  # one for each reader, one that waits and one in use
    data = batches * share * 4 * sample
    require_memory(data, "the data", "batch_size or crop", memory)
    most = max(int((MEMORY_SHARE * memory - weights - data) / activations), 1)
    if most < min(cfg.micro_batch or share, share):
        cfg.micro_batch = most
        say(f"micro_batch={most}: more would not fit in {memory / 1e9:.3g} GB")


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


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


def to_device(values: Array | Tensor | Sequence[float], device: torch.device | None) -> Tensor:
    """Copy to the device through pinned memory, so that the host does not wait."""
    x = torch.as_tensor(values)
    pinned = x.is_cpu and device is not None and device.type == "cuda"
    return (x.pin_memory() if pinned else x).to(device, non_blocking=True)


def cast_like(statistic: Tensor, x: Tensor) -> Tensor:
    """On the device of `x` and, unless it is a mask, in its precision."""
    dtype = x.dtype if statistic.is_floating_point() else None
    return statistic.to(x.device, dtype, non_blocking=True)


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
    if type(value) in (int, float, bool, str, types.NoneType):
        return value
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


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def restore(cls: type[T], stored: Json) -> T:
    """A dataclass from a checkpoint's values. What those lack is left to its defaults."""
    return cls(**{key: stored[key] for key in _annotations(cast(type, cls)) if key in stored})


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
    """A dataclass that notes which keys are given, and checks them by their annotations."""

    def __new__(cls, *_: object, **values: object) -> Self:
        settings = super().__new__(cls)
        settings.given = set(values)
        for key in values:
            _require_known(key, cls.__dataclass_fields__, "key")
        return settings

    def __post_init__(self) -> None:
        self.given: set[str]
        kinds = _annotations(cast(type, type(self)))
        for key, value in self.values(sorted(self.given)).items():
            default = getattr(type(self), key)
            may_be_auto = default == AUTO
            is_plain = type(value) is type(default) and not isinstance(value, tuple)
            if is_plain and value == default and not may_be_auto:
                continue  # most keys are so, and `generate` checks them all at every call
            try:
                setattr(self, key, _convert(value, kinds[key]))
            except ValueError as expected:
                if not (may_be_auto and isinstance(value, str) and value == AUTO):
                    shown = f"{key}={json.dumps(value, default=str)}"
                    other = ', or "auto"' if may_be_auto and "auto" not in str(expected) else ""
                    raise InputError(f"{shown}: expected {expected}{other}") from None
                setattr(self, key, AUTO)
                self.given.remove(key)  # to leave it to the data is the same as to leave it out

    def __deepcopy__(self, _: object) -> Self:
        return copy.copy(self)  # a copy of a network must not copy the arrays that its keys hold

    def values(self, keys: Iterable[str] | None = None) -> Json:
        return {k: getattr(self, k) for k in (self.__dataclass_fields__ if keys is None else keys)}


@dataclasses.dataclass
class RunSettings(Checked):
    """The keys of every script. Here and in the scripts, a key's comment is its entry in --help."""

    # The grid and the values
    ndim: Literal[2, 3] = 2  # axes of the grid
    periodic: bool | tuple[bool, ...] = AUTO  # whether the grid wraps: one flag, or one per axis
    crop: Count | None = AUTO  # side of the random training crops; null takes whole fields
    augment: bool = False  # train on random flips, turns and shifts; declare vectors first
    fixed_axis: Literal[0, 1, 2] | None = None  # an axis that augment leaves alone
    transform: Transforms = AUTO  # none or log: one, or one per channel
    log_epsilon: Epsilons = AUTO  # log means log(x + log_epsilon)
    bounds: Bounds = AUTO  # [low, high] for each channel, where either may be null; null: none

    # The run
    run_dir: str = "runs/NAME"  # the run folder; NAME is the experiment
    init_from: str | None = None  # a checkpoint whose weights and normalization start this run
    steps: Count = AUTO  # length of the run in optimizer steps
    samples: Count | None = None  # or its length in samples, such as 15Mi
    batch_size: Count = AUTO  # samples in a step, over all ranks
    micro_batch: Count | None = None  # most samples that a rank holds; null: all that fit
    seed: Natural = 0  # decides the weights, the order of samples and all noise
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if there is one
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: bf16 if native, else fp32
    compile: bool | Literal["auto"] = "auto"  # torch.compile for training; auto: on GPUs
    workers: OneTo1024 = 1  # threads on each rank that read batches ahead
    log_every: Count = 100  # steps between lines of metrics.jsonl
    valid_every: Count = 500  # steps between validations
    checkpoint_every: Count = 500  # steps between saves of checkpoint.pt
    snapshot_every: Count | None = None  # steps between numbered checkpoints, which are kept
    max_minutes: Positive | None = None  # save and stop after this long; the same command resumes
    accept_changed_data: bool = False  # resume even if the training data has other values now
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()  # any of tensorboard, wandb

    # Prediction
    checkpoint: str | None = None  # the model to use; null is run_dir/checkpoint.pt
    input: Source | None = None  # the fields to predict from
    output: str | None = None  # the .npy file to write; null is run_dir/prediction.npy
    members: Count | None = None  # size of the ensemble; null draws one, with no member axis
    common_noise: bool = False  # draw the same noise whatever the input, as gradients need
    tile: Count | None = None  # side of the tiles the network sees at once; null is whole fields
    script: str = ""  # leave it: it tells a copy which original it is from

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tuning: Json = {}  # what `choose` has settled without a word
        if self.samples:
            restored = "script" in self.given  # a run's own settings hold both
            require(restored or "steps" not in self.given, "give steps or samples, not both")
            if self.batch_size != AUTO:
                self.steps = math.ceil(self.samples / self.batch_size)

    @property
    def wraps(self) -> Wraps:
        periodic = False if self.periodic == AUTO else self.periodic
        return one_each(periodic, self.ndim, "periodic", "one for each axis")

    def choose(self, key: str, value: object, evidence: str = "") -> None:
        """Give a key this value if it is still "auto". With no evidence to show, it is tuning."""
        if getattr(self, key) == AUTO:
            setattr(self, key, value)
            if evidence:
                say(f"{key}={json.dumps(value)}: {evidence}")
            else:
                self.tuning[key] = value

    def over(self, stored: Json, fixed: Collection[str], where: str, fix: str) -> Self:
        """Given keys beat the `stored` ones, which beat the defaults. `fixed` keys must agree."""
        cls = type(self)
        assigned = {key for key, x in self.values().items() if x is not getattr(cls, key, None)}
        given = self.values(self.given | assigned)
        before = restore(cls, {key: stored[key] for key in stored.keys() - LAUNCH_KEYS}).values()
        if stored:
            require_same(before, {key: given.pop(key) for key in fixed if key in given}, where, fix)
        return cls(**_override(before, given))


@dataclasses.dataclass
class FieldSettings(RunSettings):
    """For a script that learns one set of fields, with any parameters and maps."""

    train_data: Source | None = None  # the fields to learn: a path, glob, object or list
    valid_data: Source | None = None  # held-out fields, for valid_loss and best.pt
    train_parameters: Source | None = None  # numbers for each sample, (N, P): a .npy or a table
    valid_parameters: Source | None = None  # those of valid_data
    parameters: Parameters | None = None  # in predict: a row for each sample, or one list for all
    static: Source | None = None  # maps that never change, (C, *grid), or "coordinates"
    vectors: Vectors = ()  # the vectors, each as its channels in the order of the axes: [[0,1]]

    @property
    def encodings(self) -> Encodings:
        """Each ROLE is read from train_ROLE and valid_ROLE. Further ones come in `Batch.extra`."""
        return {"data": (self.transform, self.log_epsilon, self.vectors)}


@dataclasses.dataclass
class PairSettings(FieldSettings):
    """For a script whose fields may each have an input."""

    train_input: Source | None = None  # the fields that train_data is predicted from
    valid_input: Source | None = None  # the same for valid_data
    input_vectors: Vectors | None = None  # the input's vectors; null is the same as vectors
    input_transform: Transforms = AUTO  # the input's transform
    input_epsilon: Epsilons = AUTO  # the input's log_epsilon

    @property
    def encodings(self) -> Encodings:
        """With no train_input, a script that makes its own treats it as it does the data."""
        transform = self.transform if self.train_input is None else self.input_transform
        epsilon = self.input_epsilon
        if epsilon == AUTO and transform != AUTO:
            epsilon = self.log_epsilon
        vectors = self.vectors if self.input_vectors is None else self.input_vectors
        return super().encodings | {"input": (transform, epsilon, vectors)}


# These never come from a checkpoint.
LAUNCH_KEYS = {"input", "output", "members", "parameters", "run_dir", "checkpoint", "device"}
LAUNCH_KEYS |= {"max_minutes", "accept_changed_data"}
# These say how fields become a network's values, so they are among every script's MODEL_KEYS.
ENCODING_KEYS = ("ndim", "periodic", "transform", "log_epsilon", "vectors")
INPUT_ENCODING_KEYS = ("input_transform", "input_epsilon", "input_vectors")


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


def _describe_keys(settings: type[RunSettings]) -> str:
    """For --help: each key with its default and its comment, the script's own first."""
    meanings: dict[str, str] = {}
    for cls in settings.__mro__[:-1]:
        for key, comment in re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(cls), re.M):
            meanings.setdefault(key, comment)
    lines = [
        f"  {key}={json.dumps(getattr(settings, key))}\n      {x}" for key, x in meanings.items()
    ]
    return "\n".join(["keys, with their defaults:", *lines])


@dataclasses.dataclass
class Script(Generic[S]):
    """Settles a script's settings from the command line, config.json and its checkpoints."""

    settings: type[S]
    file: str  # checkpoints record its name, so that a copy's weights never pass for the original's
    model_keys: Collection[str]  # `predict` takes these from the checkpoint; no resume alters them
    optimizer_keys: Collection[str]  # these have no effect on `predict`
    resume_keys: Collection[str] = ()  # a resume cannot alter these either
    retrainable_keys: Collection[str] = ("periodic",)  # model keys that `init_from` lets differ
    data_keys: Collection[str] = ("train_data", "train_input")  # these replace the demo's data

    @property
    def name(self) -> str:
        return Path(self.file).name

    def parse_command_line(self) -> tuple[str, S]:
        """Return "train" or "predict", and the settings: `key=value` over the experiment."""
        parser = argparse.ArgumentParser(formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.description = inspect.getmodule(self.settings).__doc__
        if any(word.startswith(("-h", "--h")) for word in sys.argv):  # it takes a second
            parser.epilog = _describe_keys(self.settings)
        parser.add_argument("words", nargs="*", metavar="[train|predict] key=value")
        parser.add_argument("--config", type=expand, metavar="FILE", help="default: ./config.json")
        parser.add_argument("--experiment", metavar="NAME", help="which of the file's experiments")
        args = parser.parse_intermixed_args()
        command = args.words.pop(0) if args.words[:1] in (["train"], ["predict"]) else "train"
        kinds = typing.get_type_hints(self.settings)
        given = {}
        for key, equals, text in (word.partition("=") for word in args.words):
            require(equals, f"'{key}': expected train or predict first, then key=value")
            given[key] = parse_value(text, kinds.get(key))

        name, run_dir, experiment = self._read_experiment(args.config, args.experiment)
        stored = expand(str((experiment | given).get("run_dir", run_dir))) / "config.json"
        run = read_json(stored) if command == "predict" and stored.exists() else {}
        data = {key: (run | given).get(key) for key in self.data_keys}
        if any(source not in (None, experiment.get(key)) for key, source in data.items()):
            experiment = experiment if args.experiment else {}  # a demo's keys are for its own data
            left = [
                key for key, value in experiment.items() if key not in given and files_in(value)
            ]
            if left and command == "train":
                warn(f"you gave other data, but {' and '.join(left)} still come from '{name}'")
        if command == "predict":
            experiment = {key: x for key, x in experiment.items() if key not in self.model_keys}
        return command, self.settings(**_override({"run_dir": run_dir} | experiment, given))

    def _read_experiment(self, file: Path | None, chosen: str | None) -> tuple[str, str, Json]:
        """Its name, its default run folder and its keys. A copy runs its original's experiments."""
        path = file or Path("config.json")
        config = read_json(path) if file or chosen or path.exists() else {}
        if not all(isinstance(each, dict) for each in config.values()):
            raise InputError(
                f'{path} must map names to settings, as in {{"mine": {{"steps": 100}}}}'
            )
        original = self.settings.script
        name = chosen or original.removeprefix("train_").removesuffix(".py")
        if chosen:
            _require_known(name, config, f"experiment in {path}:")
        experiment = config.get(name, {})
        program = Path(sys.argv[0])
        owner = experiment.pop("script", original)
        require(owner in (original, program.name), f"experiment '{name}' is for {owner}; run that")
        run_dir = f"runs/{name}" if program.name == owner else f"runs/{program.stem}_{name}"
        return name, run_dir, experiment

    def load_checkpoint(self, path: str | Path) -> Checkpoint:
        """A checkpoint, or a run folder's latest, that this script or its original wrote."""
        saved = read_checkpoint(path)
        writer = saved["program"]
        if writer != self.name:
            written = f"{saved['path']} was written by {writer}"
            require(writer == self.settings.script, f"{written}; run that, or change run_dir")
            warn(f"{written}, and is opened by its copy {self.name}")
        return saved

    def load_trained(self, path: str | Path) -> Checkpoint:
        """`load_checkpoint`, for a model that is to be used."""
        saved = self.load_checkpoint(path)
        config = saved["config"]
        unit = "samples" if config.get("samples") else "steps"
        done = saved["samples_seen" if unit == "samples" else "step"]
        if Path(saved["path"]).name == "checkpoint.pt" and done < config[unit]:
            warn(f"{saved['path']} is unfinished, at {done} of {config[unit]} {unit}; resume it")
        return saved

    def open_run(self, cfg: S) -> tuple[S, Checkpoint, Checkpoint]:
        """The run's settings, its latest checkpoint, and for a new run that of `init_from`."""
        latest = expand(cfg.run_dir) / "checkpoint.pt"
        saved = self.load_checkpoint(latest) if latest.exists() else {}
        fixed = (*self.model_keys, *self.resume_keys)
        cfg = cfg.over(
            saved.get("config", {}), fixed, cfg.run_dir, "restore it or use a new run_dir"
        )
        if cfg.batch_size != AUTO and cfg.batch_size < count_ranks():
            raise InputError(f"batch_size leaves some of the {count_ranks()} ranks idle; raise it")
        for name in cfg.trackers:
            require(importlib.util.find_spec(name), f"trackers: install {name} with pip")
        if saved or not cfg.init_from:
            return cfg, saved, {}
        parent = self.load_checkpoint(cfg.init_from)
        before = restore(self.settings, parent["config"]).values()
        now = cfg.values(key for key in self.model_keys if key not in self.retrainable_keys)
        require_same(before, now, cfg.init_from, "match it or drop init_from")
        for key in self.model_keys:
            cfg.choose(key, before[key])
        return cfg, saved, parent

    def predict_settings(self, cfg: S, trained: S) -> S:
        # The model itself holds training's maps. Training's micro_batch was for its crops.
        stored = trained.values() | {"static": None, "micro_batch": None}
        cfg = cfg.over(stored, self.model_keys, "training", "it defines the model, so leave it out")
        cfg.choose("bounds", trained.bounds)
        return cfg

    def generate_settings(self, x: object, keys: Json, trained: S) -> S:
        require(x is None or is_samples(x), "the input must be an array, a tensor or a Dataset")
        if refused := keys.keys() & {"input", "output", "checkpoint", "device"}:
            raise InputError(f"generate takes no {min(refused)}: give it an array, and use load")
        return self.predict_settings(self.settings(input=cast(Source, x), **keys), trained)

    def sampling_keys(self) -> list[str]:
        """A half-finished prediction goes on only under the same values of these."""
        keys = self.settings.__dataclass_fields__.keys()
        own = keys - PairSettings.__dataclass_fields__.keys() - {*self.optimizer_keys}
        return sorted(own - {*self.data_keys} | {"seed", "bounds", "common_noise", "tile"})


def one_each(value: T | tuple[T, ...] | list[T], count: int, key: str, what: str) -> tuple[T, ...]:
    """Spread a setting that is one value, or one for each channel or axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    require(len(values) == count, f"{key} has {len(values)} values; give 1, or {count}: {what}")
    return values


# Descriptions. NAME.about.json says what NAME.npy holds; docs/data.md has its keys.

DATE = r"-?\d{4,}-(0\d|1[012])(-[0-3]\d(T[\d:.]+)?)?"
MONTH = 30 * 86400  # seconds, roughly
DIRECTIONS = {
    "north": ("north", 1),
    "south": ("north", -1),
    "east": ("east", 1),
    "west": ("east", -1),
}
DESCRIPTION_RULES: dict[str, Callable[[Any, tuple[int, ...]], object]] = {
    "channels": lambda x, shape: len(x) in shape and all(map(_is_channel, x)),
    "sides": lambda x, shape: tuple(x) == shape[-len(x) :] or x == [1],
    "times": lambda x, shape: len(x) in (0, *shape) and all(re.fullmatch(DATE, t) for t in x if t),
    "step": lambda x, _: x is None or x >= 0,
    "gaps": lambda x, shape: all(0 <= row < max(shape) for row in x),
    "corners": lambda x, _: all(set(np.array(each, float).shape) == {2} for each in x.values()),
    "latitudes": lambda x, shape: np.size(x) in shape and np.abs(x).max() <= 90.001,
    "periodic": lambda x, shape: len(x) < len(shape) and all(type(flag) is bool for flag in x),
    "axes": lambda x, shape: len(x) < len(shape) and {*x} <= {*DIRECTIONS, None},
}


def _is_channel(about: Json) -> bool:
    low, high = np.array(about.get("bounds", [None, None]), float)
    named = not about or about["name"].strip()
    return named and not low > high and about.get("points", "east") in ("north", "east", "unknown")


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
    own |= {"format": DESCRIPTION_FORMAT, "stamp": _stamp(path)} | _checksums(path, whole=True)
    write_atomically(description_file(path), json.dumps(own).encode())


def read_description(path: str | Path) -> Json:
    """A file's description, or {}. The file is read whole only if it has been touched since."""
    side = description_file(path)
    if not (str(path).endswith(".npy") and side.exists()):
        return {}
    about = read_json(side)
    require("fingerprint" in about, f"{side} is not a description; remove it, or convert again")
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
    return _upgrade_description(about) | {"file": str(path)}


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


def refuse_angles(about: Json) -> None:
    """No mean, error or interpolation of such numbers is right across north."""
    for channel in about.get("channels", ()):
        if channel.get("angle"):
            cause = (
                f"{channel['name']} in {about['file']} is a direction, which jumps from 360 to 0"
            )
            raise InputError(f"{cause}; give the vector's components instead")


def describe_axes(corners: Json, ndim: int) -> Json:
    """From a grid's `corners`: which way each axis runs, and whether longitudes wrap around."""
    facts: Json = {"axes": [None] * ndim}
    ways = {("latitude", "Y"): ("north", "south"), ("longitude", "X"): ("east", "west")}
    for kinds, (rising, falling) in ways.items():
        if known := [corners[kind] for kind in kinds if kind in corners]:
            spans = [np.diff(known[0], axis=axis).mean() for axis in range(ndim)]
            axis = int(np.argmax(np.abs(spans)))
            facts["axes"][axis] = rising if spans[axis] > 0 else falling
    if "longitude" in corners:
        is_global = np.allclose(abs(np.diff(corners["longitude"])), 360, atol=0.05)
        facts["periodic"] = [False] * (ndim - 1) + [bool(is_global)]
    return facts


def _upgrade_description(about: Json, in_checkpoint: bool = False) -> Json:
    """Before format 2, facts were left to be parsed from names. No other code knows of that.

    A stored run keeps exactly the vectors that it was trained with.
    """
    if not about or about.get("format") == DESCRIPTION_FORMAT:
        return about
    components = {
        "north": r"northward|(^|_)y_|^(v|V)(a|as|o|wnd|\d+m?)?(_|$)",
        "east": r"eastward|(^|_)x_|^(u|U)(a|as|o|wnd|\d+m?)?(_|$)",
    }
    maxima = {"tasmin": "tasmax", "tmin": "tmax", "tn": "tx", "mn2t": "mx2t"}
    for channel in about["channels"]:
        name = channel.get("name", "")
        stem = name.partition("_")[0]
        if stem in maxima:
            channel["at_most"] = maxima[stem] + name.removeprefix(stem)
        label = channel.get("standard_name") or name
        if not in_checkpoint:
            label = name if label == "unknown" else label
            is_speed = channel.get("si", "m.s-1").endswith("m.s-1")
            label = "" if label.lower() in ("u", "v") and not is_speed else label
        for direction, pattern in components.items():
            if re.search(pattern, label):
                channel["points"] = direction
    about.setdefault("writer", "predict" if "checkpoint" in about else "convert")
    axes = describe_axes(about.get("corners", {}), len(about["sides"]))
    return about | axes | {"format": DESCRIPTION_FORMAT}


def row_latitudes(degrees: Sequence[float] | Array, rows: int) -> Array:
    """(rows, 1), from the latitudes of those rows or of coarser ones."""
    coarse = np.array(degrees, np.float64).ravel()
    places = (np.arange(rows) + 0.5) * len(coarse) / rows - 0.5
    extended = np.pad(coarse, 1, "reflect", reflect_type="odd")
    return np.interp(places, np.arange(-1, len(coarse) + 1), extended).clip(-90, 90)[:, None]


def cell_areas(about: Json, device: torch.device) -> Tensor:
    """The cosine of each row's latitude, or 1 if the description has none."""
    degrees = torch.tensor(about.get("latitudes", [[0.0]]), dtype=torch.float64)
    return to_device(degrees.deg2rad().cos().clamp(min=1e-9), device)


def following_dates(about: Json, count: int) -> Json:
    """The description of the `count` steps that follow the last sample."""
    if not (about.get("times") and about["times"][-1] and about.get("step")):
        return about | {"times": [], "gaps": [], "next": None} if about else {}
    last = about["times"][-1]
    leads = np.arange(1, count + 2)
    seconds = (leads * about["step"]).astype("m8[s]")
    calendar = about.get("calendar", "standard")
    if len(last) == len("2001-01"):
        dates = (np.datetime64(last) + leads * round(about["step"] / MONTH)).astype(str).tolist()
    elif calendar == "standard":
        dates = (np.datetime64(last) + seconds).astype(str).tolist()
    else:
        require(importlib.util.find_spec("cftime"), f"the {calendar} calendar needs cftime")
        num2date = importlib.import_module("cftime").num2date
        moments = num2date(seconds.astype(int), f"seconds since {last}", calendar)
        dates = [moment.isoformat() for moment in moments]
    *times, following = (date[: len(last)] for date in dates)
    return about | {"times": times, "gaps": [], "next": following}


# Sources

NUMBER = r"(?i)[-+]?[\d.,]+(e[-+]?\d+)?|nan?|#.*"  # or a spreadsheet's error, such as #N/A
EXCEL_SEPARATOR = r'\A"?sep=."?'  # a first line that tells Excel the delimiter
COMMENT = r"(?m)(^| )#(?!N/A|[A-Z/0]+[!?]).*"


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


def _has_decimal_commas(path: str, text: str) -> bool:
    """A spreadsheet saves a lone column with no semicolon, so 0,31 could be one number or two."""
    first, *rows = (line.strip() for line in text.strip().splitlines())
    if not all(re.fullmatch(r"-?\d+(,\d+([eE][-+]?\d+)?)?", row) for row in rows):
        return False
    if re.fullmatch(r"-?\d+,\d+", first):
        doubt = f"{path}, line 1: {first} could be two numbers, or one with a decimal comma"
        raise InputError(f"{doubt}; add a first line that names each column")
    return "," not in first and not re.fullmatch(NUMBER, first)


def open_table(path: str) -> tuple[Array, list[str]]:
    """The numbers of a text table, and the names of its columns if it has a header."""
    text = expand(path).read_text("utf-8-sig", errors="replace").rstrip(",;\t\r\n ")
    text = re.sub(EXCEL_SEPARATOR, "", text)
    body = re.sub(COMMENT, "", text)
    require(body.strip() and "\0" not in text, f"{path} holds no numbers; save it as UTF-8 text")
    delimiter = next((mark for mark in ";\t," if mark in body), None)
    if delimiter == "," and _has_decimal_commas(path, text):
        delimiter = ";"
    body = body.replace(",", ".") if delimiter == ";" else body
    lines = [line.strip(" ").rstrip(delimiter) or line.strip() for line in body.splitlines()]
    parse = functools.partial(
        np.loadtxt, delimiter=delimiter, quotechar='"', comments=None, ndmin=2
    )

    first = next(number for number, line in enumerate(lines) if line)
    names = [cell.strip() for cell in parse([lines[first]], str)[0]]
    if names[0] and any(re.fullmatch(NUMBER, cell) for cell in names):
        names = "".join(text.splitlines()[:first][-1:]).strip("# ").split(delimiter)  # as savetxt
    else:
        first += 1
    require(lines[first:], f"{path} holds no numbers; save it as UTF-8 text")
    # pandas and R begin each row with its label, whose column has an empty name or none.
    named_label = names[:1] in ([""], ["Unnamed: 0"]) and bool(lines[first - 1]) and first > 0
    labelled = named_label or (
        lines[-1][:1] == '"' and parse(lines[-1:], str).size == len(names) + 1
    )
    unread = iter(lines[first:])
    try:
        table = parse(unread, converters={0: len} if labelled else None)[:, int(labelled) :]
    except ValueError:
        number = len(lines) - operator.length_hint(unread)
        fix = "give each row a number for each column"
        if number == first + 1 and names and lines[first - 1]:
            fix += f", and begin any title above the columns' names, as in line {first}, with #"
        raise InputError(
            f"cannot read {path}, line {number}: '{lines[number - 1][:60]}'; {fix}"
        ) from None
    names = [name.strip() for name in names[int(named_label) :]]
    fits = len(names) == table.shape[1]
    require(
        fits or not (first and lines[first - 1]), f"{path}, line {first}: name each column once"
    )
    return table, names if fits and all(names) else []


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


@dataclasses.dataclass
class Selection(Checked):
    path: str = ""
    key: str | None = None
    rows: tuple[Natural, Natural] | tuple[Natural, Natural, Natural] | str | None = None
    channels: tuple[Natural, ...] | None = None
    layout: Literal["NX", "CX"] | None = None


def as_numbers(x: Any, where: str) -> Array:
    """An array of real numbers, with NaN where `x` is masked."""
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
        self.columns: list[str] = []
        if hasattr(source, "iloc"):  # pandas indexes by label, not by row
            self.columns = [x for x in getattr(source, "columns", ()) if isinstance(x, str)]
            self.array = np.asarray(source)
        self.lazy = self.array is not None and not isinstance(self.array, Array | Tensor)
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
        self.description = self._describe() if self.array is None or self.columns else {}

    def _open(self, file: int) -> Array:
        """A file as (N, C, *grid)."""
        path = self.paths[file]
        if self.lazy:  # only its shape
            count = len(self.array) if hasattr(self.array, "__len__") else self.array.shape[0]
            require(count, "the source has no samples")
            first = as_numbers(self.array[0], path)
            x = np.broadcast_to(first, (count, *first.shape))
        elif self.array is not None:
            x = as_numbers(self.array, path)
        elif self.ndim == 1 and not path.endswith((".npy", ".npz")):
            x, self.columns = open_table(path)
        else:
            x = as_numbers(open_array(path, self.chosen.key), path)
        x = np.atleast_2d(x)[..., None] if self.ndim == 1 and x.ndim < 3 else x
        if not (0 <= x.ndim - self.ndim <= 2 and x.size):
            shapes = f"{x.shape}, not (N, C, *grid) with ndim={self.ndim}"
            raise InputError(f"{path} has shape {shapes}; check ndim and the file")
        lacking = {0: (0, 1), 1: (1,) if self.layout == "NX" else (0,), 2: ()}
        return np.expand_dims(x, lacking[x.ndim - self.ndim])

    def sample(self, row: int) -> Array:
        file, position = self.rows[row].tolist()
        if self.lazy:
            with LAZY_READS:
                return as_numbers(self.array[position], "the source").reshape(self.shape)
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

    @property
    def is_table(self) -> bool:
        return len(self.grid) == 1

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


def window_starts(fields: Fields, length: int) -> Array:
    """The rows that begin `length` consecutive rows of one file, with no gap in time."""
    starts = np.arange(max(len(fields) - length + 1, 0))
    for part in fields.parts:
        gaps = np.isin(np.arange(len(fields)), part.description.get("gaps", ())).cumsum()
        ends = starts + length - 1
        consecutive = (part.rows[ends] - part.rows[starts] == (0, length - 1)).all(axis=1)
        starts = starts[consecutive & (gaps[ends] == gaps[starts])]
    return starts


# Coarse and fine grids


def divide(a: Tensor, b: Tensor) -> Tensor:
    """0 where `b` is 0."""
    return a / b.where(b != 0, math.inf)


def block_sums(x: Tensor, factor: int) -> Tensor:
    """(B, C, *grid) to (B, C, *grid / factor). The last block along an axis may be short."""
    pool = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
    return pool(x, [min(factor, side) for side in x.shape[2:]], ceil_mode=True, divisor_override=1)


def repeat_blocks(y: Tensor, factor: int) -> Tensor:
    for axis in range(2, y.ndim):
        y = y.repeat_interleave(factor, axis)
    return y


def block_means(x: Tensor, area: Tensor, factor: int) -> Tensor:
    """Weighted by each cell's `area`, and 0 where a block has none."""
    return divide(block_sums(x * area, factor), block_sums(area, factor))


def interpolate_cells(
    read: Callable[[Cells], Tensor], places: Cells, grid: Sequence[int], wraps: Wraps
) -> Tensor:
    """(..., *sides): linear interpolation at fractional `places` of the `grid` that `read` reads.

    Places beyond the grid wrap around a periodic axis, and take the edge's value on any other.
    """
    needed = []
    stencils = []
    for along, side, wrap in zip(places, grid, wraps, strict=True):
        nearest = np.ceil(along - 0.5).astype(int)
        pair = np.stack([nearest, nearest + np.sign(along - nearest).astype(int)])
        pair = pair % side if wrap else pair.clip(0, side - 1)
        cells, index = np.unique(pair, return_inverse=True)
        needed.append(cells)
        stencils.append((index.reshape(2, -1), abs(along - nearest).astype(np.float32)))
    x = read(needed)
    for axis, (index, weight) in enumerate(stencils, start=-len(grid)):
        own, neighbour = to_device(index, x.device)
        near = x.index_select(axis, own)
        if weight.any():  # towards a missing neighbour it stays flat
            slope = x.index_select(axis, neighbour) - near
            slope = slope.masked_fill(slope.isnan(), 0)
            near = near + slope * to_device(weight, x.device).view(-1, *[1] * (-1 - axis))
        x = near
    return x


def with_halo(own: range, side: int, wrap: bool, halo: int) -> tuple[Array, slice]:
    """The cells that a tile needs along an axis, and where its `own` lie among them."""
    before = halo if wrap else min(halo, own.start)
    after = halo if wrap else min(halo, side - own.stop)
    return np.arange(own.start - before, own.stop + after) % side, slice(before, before + len(own))


class BlockMeans(Fields):
    """Other fields, coarsened over the cells that are known."""

    def __init__(self, fine: Fields, factor: int) -> None:
        if any(side % factor for side in fine.grid):
            raise InputError(f"factor does not divide the grid {fine.grid} of {fine.name}; trim it")
        self.fine = fine
        self.factor = factor
        self.name = f"{fine.name} in block means"
        self.grid = tuple(side // factor for side in fine.grid)
        self.channels = fine.channels
        self.parts = fine.parts
        self.files = fine.files
        self.description = fine.description

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        fine = [np.add.outer(along * self.factor, range(self.factor)).ravel() for along in cells]
        x = self.fine.read(row, fine, device)[None]
        area = (~x.isnan()).double()
        if np.shape(self.description.get("latitudes", ()))[-1] == 1:  # one for each row
            areas = cell_areas(self.description, x.device).flatten()[:, None]
            area = area * (areas[to_device(fine[-2], x.device)] if cells else areas)
        return (block_sums(x.nan_to_num() * area, self.factor) / block_sums(area, self.factor))[0]


class History(Fields):
    """For each of some `rows` of other fields, the `count` rows before it, the latest first."""

    def __init__(self, steps: Fields, count: int, rows: Sequence[int]) -> None:
        self.steps = steps
        self.count = count
        self.rows = rows
        self.name = f"the history of {steps.name}"
        self.hidden = None  # `read` leaves that to the steps
        self.grid = steps.grid
        self.channels = count * steps.channels
        self.parts = steps.parts
        self.files = steps.files
        self.description = steps.description
        if about := steps.description:
            self.description = about | {"channels": about["channels"] * count}

    def __len__(self) -> int:
        return len(self.rows)

    def earlier(self, row: int) -> list[int]:
        return [max(self.rows[row] - lag, 0) for lag in range(1, self.count + 1)]

    def read(self, row: int, cells: Cells = (), device: torch.device | None = None) -> Tensor:
        return torch.cat([self.steps.read(each, cells, device) for each in self.earlier(row)])

    def locate(self, row: int, channel: int = 0) -> str:
        lag, own = divmod(channel, self.steps.channels)
        return self.steps.locate(self.earlier(row)[lag], own)


# Normalization


def _pool(moments: Tensor) -> Tensor:
    """Join (parts, 3, ...) counts, means and summed squares, with no difference of large sums."""
    counts, means, squares = moments.unbind(1)
    mean = (counts * means).sum(0) / counts.sum(0).clamp(min=1)
    return torch.stack([counts.sum(0), mean, (squares + counts * (means - mean) ** 2).sum(0)])


def _share_rows(work: Callable[[range], T], count: int, shared: bool) -> list[T]:
    """If `shared`, each rank works on a part of the rows, and all get every result."""
    ranks = count_ranks() if shared else 1
    rank = dist.get_rank() if ranks > 1 else 0
    results = [work(range(rank * count // ranks, (rank + 1) * count // ranks))] * ranks
    if ranks > 1:
        dist.all_gather_object(results, results[0])
    return results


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
    guessed_bounds: Tensor | None = None  # (2, C, 1, ..., 1), from `guess_bounds`; ±inf for none
    dry: Tensor | None = None  # true for a log variable that, like rain, is often at its floor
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
        scans = _share_rows(lambda rows: _scan(fields, rows, log, shift), len(fields), shared)
        *by_row, masks = zip(*(scan for scan in scans if len(scan[0])), strict=True)
        moments, lows, highs, checksums = map(torch.cat, by_row)
        count, mean, squares = _pool(moments).view(3, *shape)
        low = lows.amin(0).view(shape).where(count > 0, math.nan)
        high = highs.amax(0).view(shape).where(count > 0, math.nan)
        undated = {k: x for k, x in fields.description.items() if k not in ("times", "gaps")}
        return cls(
            log=log,
            epsilon=shift,
            mean=mean,
            std=(squares / count.clamp(min=1)).sqrt() * (high > low),
            sample_std=(moments[:, 2] / moments[:, 0]).sqrt().nanmean(0).nan_to_num().view(shape),
            minimum=low,
            maximum=high,
            missing=1 - count / (len(fields) * math.prod(fields.grid)),
            never_seen=functools.reduce(torch.logical_and, masks).expand(fields.shape[1:]),
            checksums=torch.tensor([zlib.crc32(x.int().numpy().tobytes()) for x in checksums.T]),
            empty=moments[:, 0] == 0,
            extreme_rows=torch.stack([lows.argmin(0), highs.argmax(0)]),
            description=json.dumps(undated),
        )

    @property
    def transforms(self) -> Transforms:
        return tuple("log" if log else "none" for log in self.log.flatten())

    @property
    def epsilons(self) -> Epsilons:
        return tuple(self.epsilon.flatten().tolist())

    @property
    def is_dry(self) -> Tensor:
        return torch.zeros_like(self.log) if self.dry is None else self.dry

    @property
    def log_floor(self) -> Tensor:
        """A log variable's least value: 0 for rain, but -log_epsilon for an overdensity."""
        signed = self.log & (self.minimum < -1e-3 * self.epsilon)  # by more than rounding
        return (-(1 - 1e-6) * self.epsilon).where(signed, 0)

    @property
    def physical_unit(self) -> Tensor:
        """One normalized unit in physical ones. For a log variable, that is at its typical mean."""
        typical = (self.log * (self.mean + self.std**2 / 2)).exp()
        return (typical * self.std).where(self.std > 0, math.inf)  # a constant counts for nothing

    def measure(self, fields: Fields, shared: bool = False) -> Self:
        """The statistics of other fields, but with all that defines this encoding."""
        other = self.fit(fields, self.transforms, self.epsilons, shared)
        kept = ("mean", "std", "description", "guessed_bounds", "dry")
        maps = None if self.maps is None else fields.read(0).float()
        return dataclasses.replace(other, maps=maps, **{key: getattr(self, key) for key in kept})

    def find_bounds(self, stated: Bounds, given: Tensor | None = None) -> Tensor:
        """(2, C, 1, ..., 1), with ±inf for none: those stated, or else the described and guessed.

        `given` is the range of an input of the same quantities, in that shape. Where it crosses a
        guessed bound, that bound moves out twice as far. A log variable's floor stays.
        """
        none = torch.tensor([-math.inf, math.inf], dtype=torch.float64).view(
            2, *[1] * self.mean.ndim
        )
        pairs = stated or (None, None)
        guessed = none
        if stated == AUTO:
            pairs = tuple(
                each.get("bounds", (None, None)) for each in self.about.get("channels", [{}])
            )
            guessed = none if self.guessed_bounds is None else self.guessed_bounds
        table = np.array(pairs, float).reshape(-1, 2)
        if len(table) not in (1, self.channels) or (table[:, 0] > table[:, 1]).any():
            raise InputError(f"bounds must be [low, high] for each of {self.channels} channels")
        if given is not None:
            crossed = (given - guessed) * none.sign() > ROUNDING * self.physical_unit
            crossed[0] &= ~self.log
            guessed = (2 * given - guessed).where(crossed, guessed)
        facts = torch.tensor(table).T.view(2, -1, *self.mean.shape[1:])
        return guessed.where(facts.isnan(), facts).expand(2, *self.mean.shape)

    @property
    def extremes(self) -> Tensor:
        """(2, C, 1, ..., 1): the minimum and the maximum."""
        return torch.stack([self.minimum, self.maximum])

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

    def decode_capped(self, x: Tensor) -> Tensor:
        """A log variable stops at 100 times its maximum, long before exp would overflow."""
        ceiling = self.encode(self.maximum) + math.log(100) / self.std.clamp(min=1e-30)
        return self.decode(x.minimum(cast_like(ceiling.where(self.log, math.inf), x)))

    def _statistics_on(self, device: torch.device) -> list[Tensor]:
        statistics = (self.log, self.epsilon, self.mean, self.std, self.minimum)
        return [each.to(device, non_blocking=True) for each in statistics]


def norms_in(saved: Checkpoint) -> Norms:
    return {name: restore(Normalization, state) for name, state in saved["normalization"].items()}


def count_channels(norms: Norms, role: str) -> int:
    return norms[role].channels if role in norms else 0


ROUNDING = 3e-4  # a value counts as at a bound if it is within this share of the channel's size
TRACE = 0.2  # where the data is often dry, values below this times log_epsilon become 0
LEAST_TIES = 10  # cells at an extreme that may make it a bound
TIE_RATIO = 3  # they must be this many times as many as the cells at the next value


def guess_bounds(norm: Normalization, fields: Fields, shared: bool = False) -> Tensor:
    """Set `norm.guessed_bounds` and `norm.dry` from all the data. Return the cells at each bound.

    An extreme is a bound if far more cells have it than have the next value. That is so for the
    zeros of rain, and not for the lowest of some rounded temperatures. A log variable that is never
    negative has the floor 0, and a ceiling of 10 times its maximum, so that exp cannot run away.
    """
    low, high = norm.extremes.flatten(1)
    only_rounding = (low < 0) & (low >= -ROUNDING * norm.physical_unit.flatten())
    low = low.masked_fill(only_rounding, 0)
    trace = low + TRACE * norm.epsilon.flatten()

    def count_cells(rows: range) -> Tensor:
        """(slabs, 2 ends, 4, C): cells at the end, the next value, cells at that, and traces."""
        counts = [torch.zeros(0, 2, 4, fields.channels, dtype=torch.float64)]
        for row, cells in itertools.product(progress_bar("finding bounds", rows), fields.slabs()):
            x = fields.read(row, cells).flatten(1).T
            traces = ((x > low) & (x <= trace)).sum(0)
            ends = []
            for heights in (x - low, high - x):
                nearest = heights.where(heights > 0, math.inf).amin(0)
                ends.append(
                    torch.stack(
                        [(heights <= 0).sum(0), nearest, (heights == nearest).sum(0), traces]
                    )
                )
            counts.append(torch.stack(ends)[None])
        return torch.cat(counts)

    at_end, nearest, at_nearest, traces = torch.cat(
        _share_rows(count_cells, len(fields), shared)
    ).unbind(2)
    ties = at_end.sum(0)
    neighbours = (at_nearest * (nearest == nearest.amin(0))).sum(0)
    two_valued = nearest.amin(0) == high - low
    is_bound = (ties >= LEAST_TIES) & ((ties >= TIE_RATIO * neighbours) | two_valued) & (high > low)
    log = norm.log.flatten()
    floor = torch.where(log & (low >= 0), 0, -math.inf).double()
    ceiling = (10 * high).where(log & (high > 0), math.inf)
    bounds = torch.stack([low, high]).where(is_bound, torch.stack([floor, ceiling]))
    norm.guessed_bounds = bounds.view(2, *norm.mean.shape)
    norm.dry = (log & is_bound[0] & (ties[0] >= traces.sum(0)[0])).view_as(norm.log)
    return ties * is_bound


def settle_bounds(stated: Bounds, norm: Normalization, fields: Fields) -> None:
    """For a new run: guess the bounds, check any that are stated, and say what will hold."""
    ties = guess_bounds(norm, fields, shared=True)
    bounds = norm.find_bounds(stated).flatten(1).T.tolist()
    channels = norm.about.get("channels", [{}] * norm.channels)
    for channel, pair in enumerate(bounds if stated == AUTO else ()):
        found = []
        for end, word in enumerate(("at least", "at most")):
            if channels[channel].get("bounds", (None, None))[end] is not None:
                found.append(f"{word} {pair[end]:g}, as described")
            elif ties[end, channel]:
                found.append(
                    f"{word} {pair[end]:g}, as {ties[end, channel]:,.0f} cells are at that"
                )
        if found:
            say(f"bounds: channel {channel} of {fields.name} is {', and '.join(found)}")


def range_as_output(target: Normalization, trained: Normalization, given: Normalization) -> Tensor:
    """For `find_bounds`: the range of an input, and NaN for channels of another quantity.

    A channel is the output's quantity if, in training, it was within the same range and at least
    a third as wide.
    """
    count = min(target.channels, trained.channels)
    low, high = target.extremes[:, :count]
    own_low, own_high = trained.extremes[:, :count]
    slack = (high - low) / 10
    within = (own_low > low - slack) & (own_high < high + slack)
    alike = within & (own_high - own_low > (high - low) / 3)
    extremes = torch.full_like(target.extremes, math.nan)
    extremes[:, :count] = given.extremes[:, :count].where(alike, math.nan)
    return extremes


def ordered_pairs(channels: Sequence[Json]) -> list[tuple[int, int]]:
    """Each described channel that is at most another, such as a day's minimum, with that other."""
    names = [channel.get("name", "") for channel in channels]
    limits = [channel.get("at_most") for channel in channels]
    return [(at, names.index(name)) for at, name in enumerate(limits) if name in names]


class Limits:
    """Keeps fields (B, C, *grid) physical: within `bounds`, and a minimum below its maximum."""

    def __init__(
        self, stated: Bounds, norm: Normalization, device: torch.device, given: Tensor | None = None
    ) -> None:
        low, high = norm.find_bounds(stated, given)
        trace = TRACE * norm.epsilon * (norm.is_dry & (norm.minimum <= low))
        self.has_low = bool(low.isfinite().any())
        self.has_high = bool(high.isfinite().any())
        self.low = to_device(low.float(), device)
        self.high = to_device(high.float(), device)
        self.trace = to_device(trace.float(), device)
        self.extremes = ordered_pairs(norm.about.get("channels", ()))

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    def apply(self, x: Tensor, area: Tensor | None = None, factor: int = 1) -> Tensor:
        """Given each cell's `area`, blocks of side `factor` keep the means that they have."""

        def means(x: Tensor, area: Tensor) -> Tensor:
            weights = area.narrow(1 - x.ndim, 0, x.shape[1]).expand_as(x).double()
            return repeat_blocks(block_means(x, weights, factor), factor).to(x.dtype)

        def lift(x: Tensor, floor: Tensor, trace: Tensor | float = 0.0) -> Tensor:
            """Cells below the floor, or within a `trace` of it, go onto it."""
            bounded = floor.isfinite()
            height = (x - floor.where(bounded, 0)) * bounded
            kept = height.where(height > trace, 0)
            if area is not None:  # the other cells of the block are scaled to make up for them
                kept = kept.where(means(kept, area) > 0, height.clamp(min=0))
                actual = means(kept, area)
                kept = kept * (means(height, area).clamp(min=0) / actual.where(actual > 0, 1))
            return (floor + kept).where((kept != height) & ~height.isnan(), x)

        if self.has_low:
            x = lift(x, self.low, self.trace)
        if self.has_high and area is not None:
            x = -lift(-x, -self.high)
        for least, most in self.extremes:
            channels = list(x.split(1, dim=1))
            span = channels[most] - channels[least]
            widening = (lift(span, span.new_zeros(())) - span) / 2
            channels[least] = channels[least] - widening
            channels[most] = (channels[most] + widening).maximum(channels[least])
            x = torch.cat(channels, dim=1)
        return self.clip(x)


# Checks of the data

FILL_VALUES = (
    99.99,
    999,
    999.9,
    9999,
    9999.9,
    99999,
    32767,
    32768,
    65535,
    9.99e8,
)  # of either sign
HUGE_FILL_VALUES = (1e15, 1e20, 1e21, 1e30, 9.99e33, 1e34, 1e35, 1e36, 9.9692e36, 3.4028e38)


def locate_extreme(norm: Normalization, fields: Fields, channel: int, upper: bool) -> str:
    value = (norm.maximum if upper else norm.minimum)[channel].item()
    where = fields.locate(int(norm.extreme_rows[int(upper), channel]), channel)
    return f"{where} holds {value:g} in channel {channel}"


def report_values(norm: Normalization, fields: Fields) -> None:
    """Say what these fields hold, and refuse what no model can take."""
    for part in fields.parts[1:]:
        require_paired(fields.parts[0], part)
    table = torch.stack([norm.minimum, norm.maximum, norm.missing]).flatten(1).T.tolist()
    ranges = [f"{low:.6g} to {high:.6g}" for low, high, _ in table[:4]] + ["..."] * (len(table) > 4)
    paths = [part.paths for part in fields.parts]
    files = [f"{first} to {others[-1]}" if others else first for first, *others in paths]
    size = (
        f"{len(fields)} samples, {fields.channels} channels, grid {'x'.join(map(str, fields.grid))}"
    )
    gaps = f"; {norm.missing.mean():.1%} missing" if norm.missing.any() else ""
    say(f"{fields.name}: {size}, from {' and '.join(files)}; range {', '.join(ranges)}{gaps}")
    sizes = np.abs(table)[:, :2, None]  # of each channel's two extremes
    is_huge = np.isclose(sizes, [math.inf, *HUGE_FILL_VALUES], rtol=2e-4).sum(2) > 0
    is_suspect = np.isclose(sizes, FILL_VALUES, rtol=1e-7).sum(2) > 0
    for channel, (low, high, missing) in enumerate(table):
        if fields.is_table:
            row = int(norm.empty[:, channel].int().argmax())
            finite = not missing and max(high, -low) < math.inf
            require(finite, f"{fields.locate(row)} must be finite")
        elif is_huge[channel].any():
            found = locate_extreme(norm, fields, channel, upper=is_huge[channel, 1])
            raise InputError(f"{found}; mark missing values with NaN")
        else:
            for end in np.flatnonzero(is_suspect[channel]):
                found = locate_extreme(norm, fields, channel, upper=end == 1)
                warn(f"{found}; if that means missing, make it NaN")
        if norm.log[channel] and low + norm.epsilon[channel] <= 0:
            lowest = locate_extreme(norm, fields, channel, upper=False)
            raise InputError(f"{lowest}, which has no log; raise log_epsilon or drop the log")


def check_range(norm: Normalization, fields: Fields, shared: bool = False) -> Normalization:
    """Measure the fields that a model is given, and warn if they are unlike those of training."""
    require_alike(norm.about, fields.description, "channels", "place", "step", slack=math.inf)
    other = norm.measure(fields, shared)
    report_values(other, fields)
    table = torch.stack([norm.minimum, norm.maximum, other.minimum, other.maximum]).flatten(1).T
    for channel, (low, high, new_low, new_high) in enumerate(table.tolist()):
        slack = high - low or 1e-3 * abs(high)  # the range's width, or for a constant its rounding
        narrow = 0 < new_high - new_low < (high - low) / 1000
        doubt = "are the units the same?"
        if fields.is_table:  # a network knows nothing of parameters beyond their range
            slack /= 100
            narrow = False
            doubt = "the model must extrapolate"
        if narrow or new_low < low - slack or new_high > high + slack:
            found = locate_extreme(other, fields, channel, upper=new_low >= low - slack)
            warn(f"{found}, but training saw {low:g} to {high:g}; {doubt}")
    return other


def require_predictors(trained: Normalization, given: Normalization, fields: Fields) -> None:
    """A network takes a missing channel for its mean, and its output would look as good as any."""
    lacking = given.empty & ~given.empty.all(1, keepdim=True)
    for channel in lacking.any(0).nonzero().flatten().tolist():
        if not (len(trained.empty) and trained.empty[:, channel].any()):
            where = fields.locate(int(lacking[:, channel].int().argmax()), channel)
            cause = f"{where} has no value in channel {channel}, which training always had"
            raise InputError(f"{cause}; fill it in, or make the whole sample NaN")


def warn_of_leak(train: Fields, valid: Fields) -> None:
    """A validation sample is trained on if it has the same date or row, and the same values."""

    def labels(fields: Fields) -> list[object]:
        part = fields.parts[0]
        dates = fields.description.get("times")
        return dates or [(os.path.realpath(part.paths[file]), row) for file, row in part.rows]

    trained = {label: row for row, label in enumerate(labels(train))}
    pairs = [(trained[label], row) for row, label in enumerate(labels(valid)) if label in trained]
    if pairs and train.grid == valid.grid:
        ours, theirs = pairs[len(pairs) // 2]
        slab = train.slabs()[0]
        if train.read(ours, slab).allclose(valid.read(theirs, slab), equal_nan=True):
            shared = f"{len(pairs)} of the {len(valid)} samples of {valid.name} are also in"
            warn(f"{shared} {train.name}, so its scores will be too good; keep the two apart")


def straddling_pairs(fields: Split) -> Array:
    """(N,): where the same files are paired by shifted rows, true for pairs that span two files."""
    data = fields["data"].parts[0]
    given = fields.get("input", fields["data"]).parts[0]
    apart = data.rows[:, 0] != given.rows[:, 0]
    apart &= data.paths == given.paths and not apart.all()  # all apart: a file per step
    if apart.any():
        warn(f"{apart.sum()} pairs join two files of {data.chosen.path}, and are left out")
    return apart


def file_labels(paths: Sequence[str]) -> list[tuple[int | str, ...]]:
    """What tells the files of a glob apart: the words and numbers that they do not all share."""
    names = [re.findall(r"\d+|[^\W\d_]+", path) for path in paths]
    for end in (0, -1):
        while all(names) and len({name[end] for name in names}) == 1:
            for name in names:
                del name[end]
    return [tuple(int(word) if word.isdecimal() else word for word in name) for name in names]


def require_paired(a: Part, b: Part, slack: float = 0.1) -> None:
    """Refuse partners of other lengths, places or dates, or whose files' names are out of step."""
    first = file_labels(a.paths)
    second = file_labels(b.paths)
    shared = set(first) & set(second)
    if len(a.rows) != len(b.rows):
        names = zip(a.paths + b.paths, first + second, strict=True)
        alone = [path for path, label in names if shared and label not in shared]
        counts = f"{a.chosen.path} has {len(a.rows)} samples, and {b.chosen.path} {len(b.rows)}"
        cause = f"{alone[0]} has no partner" if alone else "pairs must agree"
        raise InputError(f"{cause}: {counts}")
    require_alike(a.description, b.description, "place", slack=slack)
    if a.chosen.rows == b.chosen.rows:  # different rows mean that the user has paired them
        require_alike(a.description, b.description, "times")
        for file in np.unique(a.rows[:, 0]) if len(first) == len(second) else ():
            if first[file] != second[file] and shared & {first[file], second[file]}:
                pair = f"{a.paths[file]} is paired with {b.paths[file]}: does each lack a file?"
                if first[1:] == second[:-1] or first[:-1] == second[1:]:  # as in forecasting a step
                    return warn(pair)
                raise InputError(f'{pair} If the pairs are right, give one source its "rows"')


def require_refines(fine: Fields, coarse: Fields, factor: int) -> None:
    if fine.grid != tuple(side * factor for side in coarse.grid):
        grids = f"{coarse.locate(0)} has the grid {coarse.grid}, and {fine.name} {fine.grid}"
        raise InputError(f"pairs must agree; {grids}, whose sides must be {factor} times as long")


def hide_unseen(fields: Fields, norm: Normalization, factor: int = 1) -> None:
    """Cells that training never saw count as missing, whatever they hold now."""
    if norm.grid == tuple(side * factor for side in fields.grid) and norm.missing.any():
        blocks = [size for side in fields.grid for size in (side, factor)]
        unseen = norm.never_seen.numpy().reshape(-1, *blocks)
        fields.hidden = np.asarray(unseen.all(tuple(range(2, unseen.ndim, 2))))


def blank_rows(fields: Split, norms: Norms, whole_cells: bool = False) -> Array:
    """(N,): true for the samples that have no data in some field, and would have a loss of 0."""
    blank = np.zeros(1, bool)
    for name, each in fields.items():
        empty = norms[name].empty.any(1) if whole_cells else norms[name].empty.all(1)
        blank = blank | empty.numpy()
        require(not blank.all(), f"{each.locate(0)} is all NaN, and so are the others")
        if rows := empty.nonzero().flatten().tolist():
            warn(f"{each.locate(rows[0])} lacks data; such samples ({len(rows)}) are left out")
    return blank


def check_validation(valid: Split, norms: Norms) -> Norms:
    """The normalization of training, with the statistics of the validation data."""
    checked = dict(norms)
    for role, fields in valid.items():
        hide_unseen(fields, norms[role])
        checked[role] = check_range(norms[role], fields, shared=True)
    return checked


# Opening a run's data


def open_static(source: Source, grid: tuple[int, ...], wraps: Wraps) -> Fields:
    """One sample, (C, *grid). Coordinates run from -1 to 1, or if periodic round a circle."""
    if str(source) == "coordinates":
        lines = np.meshgrid(*[np.linspace(-1, 1, 2 * n + 1)[1::2] for n in grid], indexing="ij")
        circles = [[np.cos(np.pi * line), np.sin(np.pi * line)] for line in lines]
        axes = zip(lines, circles, wraps, strict=True)
        source = np.concatenate([circle if wrap else [line] for line, circle, wrap in axes])
    maps = Fields("static", source, len(grid))
    if len(maps) > 1 and maps.channels == len(maps.parts):  # a lone leading axis is C here
        maps = Fields("static", source, len(grid), len(maps) * len(maps.parts))
    require((len(maps), maps.grid) == (1, grid), f"static is {maps.shape}; give (C, *{grid})")
    return maps


def open_parameters(key: str, source: Parameters, like: Fields | Normalization | None) -> Fields:
    """A table. If its columns have names, they take the order that they had in training."""
    table = Fields(key, source, 1, like.channels if like else None)
    about = like.about if isinstance(like, Normalization) else like.description if like else {}
    wanted = [column.get("name") for column in about.get("channels", [{}])]
    names = [column.get("name") for column in table.description.get("channels", [{}])]
    if all(wanted) and all(names) and names != wanted:
        if {*names} != {*wanted} or len(table.parts) > 1:
            raise InputError(
                f"{key} has the columns {names}, but training had {wanted}; match them"
            )
        part = table.parts[0]
        part.channels = [part.channels[names.index(name)] for name in wanted]
        table.description["channels"] = about["channels"]
    return table


def open_split(cfg: FieldSettings, split: str, train: Split, slack: float = 0.1) -> Split:
    """The "train" fields; or, given those, any "valid" ones. Grids may be `slack` cells apart."""
    if train and all(getattr(cfg, f"{split}_{role}") is None for role in cfg.encodings):
        return {}
    fields = {}
    for role in (*cfg.encodings, "parameters"):
        key = f"{split}_{role}"
        source = getattr(cfg, key)
        if source is None:
            needed = role == "data" or getattr(cfg, f"train_{role}") is not None
            require(not needed, f"{key} is not set; give {key}=FILE or --experiment NAME")
            continue
        require(role in train or not train, f"{key} needs train_{role}; set that or drop it")
        if role == "parameters":
            fields[role] = open_parameters(key, source, train.get(role))
        else:
            fields[role] = Fields(key, source, cfg.ndim, train[role].channels if train else None)
        require_paired(fields["data"].parts[0], fields[role].parts[0], slack)
    if train:
        warn_of_leak(train["data"], fields["data"])
    else:
        data = fields["data"]
        choose_periodic(cfg, [data])
        if cfg.static is not None:
            fields["static"] = open_static(cfg.static, data.grid, cfg.wraps)
            require_alike(data.description, fields["static"].description, "place")
    return fields


def choose_periodic(cfg: RunSettings, data: Iterable[Fields]) -> None:
    described = [fields.description.get("periodic", [False] * cfg.ndim) for fields in data]
    periodic = tuple(map(all, zip(*described, strict=True)))
    cfg.choose("periodic", periodic, "as described" if any(periodic) else "")


def find_vectors(cfg: RunSettings, declared: Vectors, about: Json) -> tuple[Vectors, Array]:
    """The declared vectors and the described ones; and -1 for axes that run south or west."""
    if not cfg.augment:
        return declared, np.ones(cfg.ndim)
    axes = [DIRECTIONS.get(way, ("", 1)) for way in about.get("axes", [None] * cfg.ndim)]
    senses = np.array([sense for _, sense in axes], float)
    points = [channel.get("points") for channel in about.get("channels", ())]
    components = [[at for at, each in enumerate(points) if each == way] for way, _ in axes]
    described = {at for at, each in enumerate(points) if each and any(way for way, _ in axes)}
    vectors = declared
    if len({*map(len, components)}) == 1:  # each has its partners, which come in the same order
        whole = tuple(zip(*components, strict=True))
        taken = set(itertools.chain(*whole))
        vectors = (*(vector for vector in declared if taken.isdisjoint(vector)), *whole)
    if lone := sorted(described - set(itertools.chain(*vectors))):
        doubt = f"the channels {lone} may be components, but are not described as a whole vector"
        fix = 'set vectors, drop augment, or remove their "points" from the description'
        raise InputError(f"{doubt}; {fix}")
    return vectors, senses


def vectors_to_turn(
    cfg: RunSettings, declared: Vectors, norm: Normalization
) -> tuple[Vectors, Array]:
    """`find_vectors`, for normalized fields. Those need to have been normalized as vectors."""
    vectors, senses = find_vectors(cfg, declared, norm.about)
    for vector in map(list, vectors if cfg.augment else ()):
        if norm.mean[vector].any() or norm.std[vector].unique().numel() > 1:
            cause = f"the vector {vector} was normalized in a run without augment"
            raise InputError(f"{cause}; drop augment, or start a new run with it")
    return vectors, senses


def _suggest_logs(norm: Normalization, target: Normalization | None) -> tuple[Tensor, Tensor]:
    """Which channels are never negative and have a long tail, as rain has; and their log_epsilon.

    An input also follows a `target` that has as many channels.
    """
    low, mean, std, high = (x.flatten() for x in (norm.minimum, norm.mean, norm.std, norm.maximum))
    never_negative = low >= -ROUNDING * mean
    skewed = never_negative & (std > 0.75 * mean)
    long_tailed = skewed & (high > 6 * mean)  # an exponential has 1, and about 10
    # Channels of nearly one size, such as an image's bands, must not fall on both sides of that.
    sizes = torch.stack([mean, std], dim=1).log()
    alike = (sizes[:, None] - sizes[long_tailed]).abs().amax(2) < math.log(1.5)
    long_tailed = skewed & alike.any(1)
    floor = torch.where(never_negative, 0.0, -1.0).double()  # -1 is an overdensity's
    rounded = [float(f"{0.3 * x:.2g}") or 1e-4 for x in mean - floor]
    epsilons = mean.new_tensor(rounded) - floor
    if target and target.channels == norm.channels:
        logs = target.log.flatten()
        shifts = target.epsilon.flatten()
        long_tailed |= logs
        epsilons = shifts.where(logs & (shifts > -floor), epsilons)
    return long_tailed & never_negative, epsilons


def fit_norm(
    cfg: RunSettings,
    fields: Fields,
    transform: Transforms,
    epsilon: Epsilons,
    declared: Vectors,
    target: Normalization | None = None,
    turned: bool = True,  # whether augment acts on these fields' components
) -> Normalization:
    """A vector gets no shift and one scale, which commutes with every symmetry."""
    if turned:
        refuse_angles(fields.description)
    vectors, _ = find_vectors(cfg, declared, fields.description) if turned else ((), None)
    components = [channel for vector in vectors for channel in vector]
    distinct = len({*components} & {*range(fields.channels)})
    if distinct < len(components) or {*map(len, vectors)} - {cfg.ndim}:
        choice = f'the {fields.channels} of {fields.name} (for a lone sample, set "layout": "CX")'
        raise InputError(
            f"vectors must list {cfg.ndim} channels each, and none twice, from {choice}"
        )

    norm = Normalization.fit(fields, "none", 0.0, shared=True)
    long_tailed, epsilons = _suggest_logs(norm, target)
    long_tailed[components] = False
    is_guessed = transform == AUTO
    if is_guessed:
        transform = tuple("log" if log else "none" for log in long_tailed)
    names: Transforms = one_each(transform, fields.channels, "transform", f"for {fields.name}")
    if "log" in names:
        if epsilon == AUTO:
            epsilon = tuple((epsilons * torch.tensor([name == "log" for name in names])).tolist())
        norm = Normalization.fit(fields, names, epsilon, shared=True)
    report_values(norm, fields)
    require(norm.missing.max() < 1, f"{fields.name} has a channel that is all NaN; leave it out")
    require(not norm.log[components].any(), "vectors change sign, so they can have no log")
    if is_guessed and norm.has_log:
        logs = long_tailed.nonzero().flatten().tolist()
        say(f"logs: channels {logs} of {fields.name} are never negative, and have long tails")

    for vector in map(list, vectors):
        norm.std[vector] = (norm.std[vector] ** 2 + norm.mean[vector] ** 2).mean().sqrt()
        norm.mean[vector] = 0
        if tuple(vector) not in declared:
            say(f"vectors: channels {vector} of {fields.name} are one, as described")
    if cfg.augment and turned:
        warn_of_vectors(fields.name, norm, vectors)
    return norm


def warn_of_vectors(name: str, norm: Normalization, declared: Vectors) -> None:
    """Adjacent channels, one for each axis, that take both signs and are of one size."""
    signed = ((norm.minimum < 0) & (norm.maximum > 0) & ~norm.log).flatten()
    signed[[channel for vector in declared for channel in vector]] = False
    for first in range(norm.channels - len(norm.grid) + 1):
        group = list(range(first, first + len(norm.grid)))
        if signed[group].all() and norm.sample_std[group].max() < 2 * norm.sample_std[group].min():
            signed[group] = False
            warn(f"channels {group} of {name} look like a vector; if so, declare it for augment")


def resume_norms(saved: Checkpoint, train: Split, accept_changed_data: bool) -> Norms:
    """A run's own normalization. Its data is read again only if it was touched."""
    shapes = {f"the shape of {fields.name}": fields.shape for fields in train.values()}
    fix = "restore it or use a new run_dir"
    require_same(saved["shapes"], dict.fromkeys(saved["shapes"]) | shapes, saved["path"], fix)
    norms = norms_in(saved)
    for name, fields in train.items():
        old = new = norms[name]
        if not fields.files or fields.stamp() != saved["stamps"].get(name):
            new = norms[name] = old.measure(fields)  # alone: a node may have files of its own
        report_values(new, fields)
        a, b = (torch.stack([n.minimum, n.maximum, n.missing, n.sample_std]) for n in (old, new))
        same_checksums = not len(old.checksums) or torch.equal(old.checksums, new.checksums)
        if not (same_checksums and torch.allclose(a, b, atol=1e-9 * b[1].abs().max().item())):
            change = f"{fields.name} ({fields.parts[0].chosen.path}) has changed since it was read"
            require(accept_changed_data, f"{change}; {fix}, or set accept_changed_data=true")
            warn(f"{change}; the model keeps its old normalization")
    return norms


def inherit_norms(norms: Norms, parent: Norms) -> None:
    """For `init_from`: take the parent's means and deviations. Parameters and maps may be added."""
    for role in sorted({*parent, *norms}):
        before = count_channels(parent, role)
        now = count_channels(norms, role)
        if now < before or (now > before and role not in ("parameters", "static")):
            raise InputError(f"{role} has {now} channels, and had {before} in init_from; match it")
        if before:
            old = parent[role]
            norm = norms[role]
            require_alike(old.about, norm.about, "channels")
            mean = norm.mean[:before]
            shift = (mean - old.mean) * ~mean.isclose(old.mean)
            # A channel that was constant for the parent needs a deviation.
            norm.std[:before] = old.std.where(old.std > 0, norm.std[:before].hypot(shift))
            norm.mean[:before] = old.mean
    if not norms["data"].std.equal(parent["data"].std):
        raise InputError("a target was constant for the model of init_from; drop init_from")


def normalize(cfg: FieldSettings, train: Split, saved: Checkpoint, parent: Checkpoint) -> Norms:
    """The run's own normalization, or its parent's, or a new one."""
    if saved:
        norms = resume_norms(saved, train, cfg.accept_changed_data)
        norms["data"].find_bounds(cfg.bounds)  # so that bad ones are refused before training
        return norms
    norms = {}
    for role, fields in train.items():
        encoding = cfg.encodings.get(role, ("none", 0.0, ()))
        target = norms["data"] if role == "input" else None
        norms[role] = fit_norm(cfg, fields, *encoding, target, turned=role in cfg.encodings)
    if "static" in train:
        norms["static"].maps = train["static"].read(0).float()
    if parent:
        inherit_norms(norms, norms_in(parent))
    settle_bounds(cfg.bounds, norms["data"], train["data"])
    keys = {"data": ("transform", "log_epsilon"), "input": ("input_transform", "input_epsilon")}
    for role, (transform, epsilon) in keys.items():
        if norm := norms.get(role):
            cfg.choose(transform, norm.transforms)
            cfg.choose(epsilon, norm.epsilons)
            cfg.tuning.pop(transform, None)  # `fit_norm` has spoken of them
            cfg.tuning.pop(epsilon, None)
    return norms


def geography_share(fields: Fields, norm: Normalization) -> float:
    """The share of the fields' pattern, or of its fine detail, that is the same in every sample.

    It is the largest of any channel, in the middle of the grid. It is 0 if there are too few
    samples to learn maps from.
    """
    if len(fields) < 100 or min(fields.grid) < 3:
        return 0.0
    widest = {2: 64, 3: 16}[len(fields.grid)]
    cells = [np.arange(side)[max(side - widest, 0) // 2 :][:widest] for side in fields.grid]
    sums = [torch.zeros((), dtype=torch.float64)] * 2
    for row in spread_out(len(fields), 512):
        x = norm.encode(fields.read(row, cells)).double()
        pattern = x.flatten(1) - x.flatten(1).nanmean(1, keepdim=True)
        detail = torch.cat([x.diff(2, axis).flatten(1) for axis in range(1, x.ndim)], dim=1)
        for at, values in enumerate((pattern, detail)):
            sums[at] = sums[at] + torch.stack([~values.isnan(), values, values**2]).nan_to_num()
    shares = []
    for count, total, squares in sums:  # the mean product of two samples, over that of one
        shared = (total**2 - squares).sum(1) / (count * (count - 1)).sum(1)
        shares.append(shared / (squares.sum(1) / count.sum(1)))
    return torch.cat(shares).nan_to_num().max().item()


def evidence_for_maps(cfg: FieldSettings, train: Split, valid: Split, norms: Norms) -> str:
    """Why a network should learn maps of this place; or nothing, if it should not.

    A grid with no edges needs none, unless it is stepped in time: a forcing may vary over it.
    """
    data = train["data"]
    if cfg.static is not None or (valid and valid["data"].grid != data.grid):
        return ""
    if all(cfg.wraps) and not isinstance(train.get("input"), History):
        return ""
    share = geography_share(data, norms["data"])
    if share < 0.1:
        return ""
    return f"maps of this place are learned, as {share:.0%} of its pattern is in every sample"


def require_same_place(train: Split, valid: Split) -> None:
    """Maps, given or learned, hold for one place."""
    if valid:
        data = train["data"]
        require(
            valid["data"].grid == data.grid,
            f"with maps, valid_data must be on the grid {data.grid}",
        )
        require_alike(data.description, valid["data"].description, "place")


# Training samples. All that is random in one derives from the seed, the step and its position in
# the global batch, so it is the same on any number of ranks, and after a resume.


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

    @classmethod
    def unturned(cls, cells: Cells) -> Self:
        return cls(cells, np.ones(len(cells)), np.arange(len(cells)))

    def places(self, grid: Sequence[int], device: torch.device) -> Tensor:
        """(*sides): the flat index in the `grid` of each cell, under the symmetry."""
        places = torch.zeros((), dtype=torch.int64, device=device)
        for along, side in zip(self.cells, grid, strict=True):
            places = places[..., None] * side + to_device(along, device)
        return self.apply_symmetry(places)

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


class Context(NamedTuple):
    """What a network knows of some samples besides their fields, in normalized units."""

    parameters: Tensor | None = None  # (B, P)
    static: Tensor | None = None  # (maps, *grid), whole, and 0 where missing
    places: Tensor | None = None  # (B, *sides): each cell's flat index in that grid; None is all

    def maps(self, learned: Tensor | None, count: int) -> list[Tensor]:
        """The `learned` maps and the static ones, each (count, maps, *sides)."""
        whole = [x for x in (learned, self.static) if x is not None]
        if self.places is None:
            return [x.expand(count, *x.shape) for x in whole]
        cells = [x.flatten(1).index_select(1, self.places.flatten()) for x in whole]
        return [x.view(-1, *self.places.shape).transpose(0, 1) for x in cells]

    def select(self, rows: Sequence[int]) -> "Context":
        """The context of some of the samples, which may repeat."""

        def select(x: Tensor | None) -> Tensor | None:
            return None if x is None else x[to_device(rows, x.device)]

        return Context(select(self.parameters), self.static, select(self.places))

    def windows(self, starts: Iterable[int], length: int) -> "Context":
        """With parameters (starts, P * length), of consecutive rows. The last row repeats."""
        if self.parameters is None:
            return self
        rows = np.add.outer(list(starts), np.arange(length)).clip(max=len(self.parameters) - 1)
        table = self.parameters[to_device(rows, self.parameters.device)]
        return self._replace(parameters=table.mT.flatten(1))

    def within(self, norms: Norms) -> "Context":
        """With the parameters clipped to their range in training."""
        if self.parameters is None:
            return self
        norm = norms["parameters"]
        ends = norm.encode(norm.extremes)[..., 0]
        low, high = to_device(ends, self.parameters.device)
        return self._replace(parameters=self.parameters.clamp(low, high))


def read_context(table: Fields | None, norms: Norms, device: torch.device) -> Context:
    """The parameters of all the samples, and the static maps."""
    parameters = None
    if table:
        rows = torch.stack([table.read(row) for row in range(len(table))])
        parameters = norms["parameters"].encode(rows)[..., 0].to(device)
    static = None
    if "static" in norms:
        static = norms["static"].encode(cast(Tensor, norms["static"].maps)).nan_to_num().to(device)
    return Context(parameters, static)


class Mixture(NamedTuple):
    """The rows that make a training sample, and their weights. Most often there is one row."""

    rows: list[int]
    weights: Sequence[float] = (1.0,)

    def mix(self, x: Tensor) -> Tensor:
        """The weighted sum over the first axis, which has an entry for each row."""
        if len(x) == 1:
            return x[0]
        return sum(map(torch.mul, x, self.weights), torch.zeros_like(x[0]))


class Examples:
    """A base for a script's training or validation set: its rows, their order and their context.

    A sample is `window` consecutive rows that follow `history` others. A crop's sides are a
    multiple of `multiple`. The set has the samples between the two fractions of `part`.
    """

    def __init__(
        self,
        cfg: FieldSettings,
        fields: Split,
        norms: Norms,
        device: torch.device,
        window: int = 1,
        history: int = 0,
        multiple: int = 1,
        part: tuple[float, float] = (0, 1),
    ) -> None:
        self.cfg = cfg
        self.fields = fields
        self.norms = norms
        self.device = device
        self.window = window
        self.context = read_context(fields.get("parameters"), norms, device)
        starts = window_starts(fields["data"], history + window) + history
        unusable = blank_rows(fields, norms) | straddling_pairs(fields)
        blank = unusable[starts[:, None] + np.arange(window)].all(1)
        blank |= unusable[starts[:, None] - np.arange(1, history + 1)].any(1)
        rows = starts[~blank].tolist()
        if not rows:
            short = f"{fields['data'].name} has no file with {history + window} consecutive steps"
            raise InputError(f"{short}; lower markov_order or history, or stack them in one file")
        self.rows = rows[math.ceil(part[0] * len(rows)) : math.ceil(part[1] * len(rows))]
        self.grid = fields["data"].grid
        size = [math.ceil(min(side, cfg.crop or side) / multiple) * multiple for side in self.grid]
        seeds = [cfg.seed, ORDER]
        self.shuffler = Shuffler(len(self), seeds, self.grid, size, cfg.wraps, cfg.fixed_axis)
        self.vectors = {}
        for role, (*_, declared) in cfg.encodings.items():
            if role in fields:
                self.vectors[role] = vectors_to_turn(cfg, declared, norms[role])
        self.extra = [role for role in self.vectors if role not in ("data", "input")]
        # A crop with no data is drawn again. The host checks that, as asking a GPU means a wait.
        self.has_missing = bool(cfg.crop) and any(norm.missing.any() for norm in norms.values())
        self.reader = torch.device("cpu") if self.has_missing else device

    def __len__(self) -> int:
        return len(self.rows)

    def pick(
        self, step: int | None, position: int, mixing: float = 0.0, repeats: int = 1
    ) -> Mixture:
        """The sample at a position of a step's global batch, or of the whole set if `step` is None.

        A share `mixing` of the training samples are mixed from three. Their weights sum to 1, and
        so do their squares, so a mix has the data's mean and covariance. Each row is taken
        `repeats` times running.
        """
        if step is None:
            return Mixture([self.rows[position]])
        index = self.shuffler.pick((step * self.cfg.batch_size + position) // repeats)
        rng = np.random.default_rng([self.cfg.seed, MIXING, step, position])
        if len(self) < 3 or rng.random() >= mixing:
            return Mixture([self.rows[index]])
        others = (index + 1 + rng.choice(len(self) - 1, 2, replace=False)) % len(self)
        weights = (1 + 2 * np.cos(2 * np.pi * (rng.random() + np.arange(3) / 3))) / 3
        return Mixture([self.rows[each] for each in (index, *others)], weights.tolist())

    def read(self, role: str, rows: Iterable[int], cells: Cells = ()) -> Tensor:
        """(rows, C, *sides), normalized."""
        x = torch.stack([self.fields[role].read(row, cells, self.reader) for row in rows])
        return self.norms[role].encode(x)

    def read_crop(self, role: str, mixture: Mixture, crop: Crop) -> Tensor:
        """(C, *sides), normalized and under the crop's symmetry."""
        x = mixture.mix(self.read(role, mixture.rows, crop.cells))
        return crop.apply_symmetry(x, *self.vectors[role])

    def stack(self, samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Each role's batch, on the device."""
        stacks = {role: torch.stack([sample[role] for sample in samples]) for role in samples[0]}
        return {role: to_device(x, self.device) for role, x in stacks.items()}

    def context_of(self, mixtures: list[Mixture], crops: list[Crop], learned_maps: bool) -> Context:
        context = self.context
        if context.parameters is not None:
            tables = [context.windows(each.rows, self.window).parameters for each in mixtures]
            mixed = [each.mix(cast(Tensor, x)) for each, x in zip(mixtures, tables, strict=True)]
            context = context._replace(parameters=torch.stack(mixed))
        if learned_maps or context.static is not None:
            places = [crop.places(self.grid, self.device) for crop in crops]
            context = context._replace(places=torch.stack(places))
        return context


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


class BatchReader(Generic[T]):
    """Gives each step with what `read` returns for it, shows the progress and times the steps."""

    def __init__(self, cfg: RunSettings, read: Callable[[int], T], steps: range, done: int) -> None:
        self.cfg = cfg
        self.read = read
        self.steps = steps
        self.done = done
        self.waits: list[float] = []
        self.since = time.monotonic()

    def __iter__(self) -> Iterator[tuple[int, T]]:
        bar = progress_bar("training", self.steps, self.done)
        batches = prefetch(self.read, self.steps, self.cfg.workers)
        for step, (batch, waited) in zip(bar, batches, strict=True):
            self.waits.append(waited)
            yield step, batch

    def speed(self) -> dict[str, float]:
        """For the log: since the last call."""
        seconds = time.monotonic() - self.since
        line = {"samples_per_second": len(self.waits) * self.cfg.batch_size / seconds}
        line["data_wait_share"] = sum(self.waits) / seconds
        self.waits.clear()
        self.since = time.monotonic()
        return line


# Checkpoints and the run folder


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some space or choose a folder that you can write to, and run it again"
        raise InputError(f"cannot write {path}: {error.strerror}; {fix}") from None


def write_atomically(path: Path, content: bytes, folder: int | None = None) -> None:
    """At any moment, `path` holds all of the old content or all of the new.

    Given its `folder`'s descriptor, the file goes into that folder wherever it is by now.
    """
    name = str(path) if folder is None else path.name
    partial = f"{name}.partial"
    opener = functools.partial(os.open, mode=0o666, dir_fd=folder)
    with _writing(path), open(partial, "wb", opener=opener) as file:
        try:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(partial, dir_fd=folder)
            raise


def _lock(file: IO[bytes], busy: str) -> None:
    """Lock the file until it is closed, or its process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(busy) from None
    except OSError as error:  # some cluster file systems have no locks
        warn(f"this file system has no locks, so nothing stops a second job: {error}")


def read_checkpoint(path: str | Path) -> Checkpoint:
    """A checkpoint of any release, or a run folder's latest."""
    path = expand(path) / "checkpoint.pt" if expand(path).is_dir() else expand(path)
    require(path.is_file(), f"no checkpoint at {path}; train first, or set checkpoint or run_dir")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, "a bad checksum")
            checksum = zlib.crc32(repr([member.CRC for member in archive.infolist()]).encode())
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format"]
    except Exception:  # what a damaged archive raises depends on the damage
        raise InputError(f"{path} is damaged or not a checkpoint; use a snapshot") from None
    require(version <= FORMAT, f"{path} has the newer format {version}; update these scripts")
    return _upgrade(state) | {"path": str(path), "checksum": checksum}


def _upgrade(state: Checkpoint) -> Checkpoint:
    """Give a checkpoint of an earlier release what it lacks. No other code knows of those."""
    off = ("static_channels", "noise_numbers", "input_noise", "mixing", "jitter", "disagreement")
    lacking: Json = dict.fromkeys((*off, "shared_blocks"), 0) | {"optimizer": "AdamW"}
    lacking |= dict.fromkeys(("bounds", "adv_lr", "noise_channels"))
    lacking |= {"conserve": False, "linear_path": False}
    config = state["config"] = lacking | state["config"]
    config.setdefault("input_epsilon", config["log_epsilon"])
    if config["script"] == "train_fields.py":
        config |= dict.fromkeys({"linear_reach", "holdout", "channel_weight"} - config.keys(), 0)
        config.setdefault("hold_mean", False)
        config.setdefault("crps_fairness", 1.0)
    if config["script"] == "train_score.py":
        config.setdefault("fill_gaps", False)
        config.setdefault("detrend", 0)
        config.setdefault("holdout", 0.0)
    if config["script"] == "train_gan.py":
        config.setdefault("criterion", "SmoothL1Loss")
        config.setdefault("fade", 3.0)
        config.setdefault("shared_only", False)
    if config["script"] == "train_consistency.py":
        config.setdefault("crps_weight", 0.0)
        state.setdefault("roughness", torch.tensor([3.0, 0.0]).expand(3, 1, 2))  # of radar rain
        channels = len(state["normalization"]["data"]["mean"])
        state.setdefault("channel_whitening", torch.zeros(channels, channels))
    if isinstance(state["losses"], list):
        state["losses"] = {"loss": state["losses"]} if state["losses"] else {}
    unknown = dict.fromkeys(("checksums", "empty", "extreme_rows"), torch.empty(0))
    norms = state["normalization"] = {k: unknown | x for k, x in state["normalization"].items()}
    for norm in norms.values():
        about = _upgrade_description(json.loads(norm.get("description", "{}")), in_checkpoint=True)
        norm["description"] = json.dumps(about)
        norm.setdefault("dry", norm["log"])
    if "release" in state and "the shape of train_data in block means" in state["shapes"]:
        norms["input"]["checksums"] = torch.empty(0)  # their sums were rounded otherwise
    state["stamps"] = {} if "release" in state else state.get("stamps", {})
    state.setdefault("samples_seen", state["step"] * config["batch_size"])
    return {"folder": "", "program": config["script"]} | state


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = f"the checkpoint holds another network ({str(error).splitlines()[1].strip()})"
        raise InputError(f"{cause}; use the script that wrote it, or a new run_dir") from None


def inherit_weights(
    network: nn.Module, weights: dict[str, Tensor], own: Collection[str] = ()
) -> None:
    """For `init_from`. New layers stay as they are, and new inputs get weights of 0.

    The weights named in `own` belong to a data set, and stay as they are if their shape differs.
    """
    state = network.state_dict()
    for name, old in weights.items():
        new = state.get(name, old)
        if new.ndim == 2 and len(new) == len(old) and new.shape[1] > old.shape[1]:
            state[name] = F.pad(old, (0, new.shape[1] - old.shape[1]))
        elif new.shape == old.shape or name not in own:
            state[name] = old
    load_weights(network, state)


class StopRequest(contextlib.ExitStack):
    """True once `max_minutes` have passed or, after `listen`, a signal has come."""

    def __init__(self, max_minutes: float | None) -> None:
        super().__init__()
        self.deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self.signal = ""
        self.marker: Path | None = None  # if set, a signal is noted there at once

    def __bool__(self) -> bool:
        return bool(self.signal) or time.monotonic() > self.deadline

    def listen(self) -> None:
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                previous = signal.signal(number, self.note)
                self.callback(signal.signal, number, previous or signal.SIG_DFL)

    def note(self, number: int, _: object) -> None:
        self.signal = self.signal or signal.Signals(number).name
        if self.marker and number != signal.SIGTERM:  # torchrun sends that when a rank crashes too
            self.mark(self.marker)

    def mark(self, path: Path, folder: int | None = None) -> None:
        """Tell a job script that the work is saved but unfinished, and why."""
        cause = self.signal or "max_minutes, or another rank"
        write_atomically(path, f"{cause}\n".encode(), folder)


@functools.cache
def shield_compilers() -> None:
    """torchrun signals a rank's whole process group, and a compiler that dies would crash the job.

    Children inherit this thread's blocked signals. An idle thread still takes them for the rank.
    """
    if dist.is_torchelastic_launched():
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


def read_log(content: bytes) -> list[Json]:
    """The whole lines of metrics.jsonl. A crash can leave half of one, or a run of NUL bytes."""
    lines = []
    for line in content.split(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):
            lines.append(json.loads(line.rpartition(b"\0")[2]))
    return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]


class Trackers(contextlib.ExitStack):
    """TensorBoard and Weights & Biases. Each goes on across a resume."""

    def __init__(self, names: Collection[str], folder: Path, config: Json, step: int) -> None:
        super().__init__()
        self.board = None
        self.wandb = None
        if "tensorboard" in names:
            writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=step + 1))
        if "wandb" in names:
            identity = folder / "wandb_id"
            if not identity.exists():
                write_atomically(identity, os.urandom(16).hex().encode())
            name = folder.resolve().name
            same_run = {"id": identity.read_text(), "resume": "allow", "name": name, "group": name}
            run = importlib.import_module("wandb").init(dir=folder, config=config, **same_run)
            run.define_metric("*", step_metric="step")  # its own step cannot go back after a crash
            self.wandb = self.enter_context(run)

    def log(self, step: int, line: dict[str, float]) -> None:
        if self.board:
            for name, value in line.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()  # or a kill would lose points from before the checkpoint
        if self.wandb:
            self.wandb.log({"step": step} | line)

    def show(self, step: int, greys: Array) -> None:
        if self.board:
            self.board.add_image("validation", greys, step, dataformats="HW")
        if self.wandb:
            image = importlib.import_module("wandb").Image(greys)
            self.wandb.log({"step": step, "validation": image})


class RunFolder(contextlib.ExitStack):
    """A run's settings, log and checkpoints. The first rank alone writes, and locks the log.

    Nothing is written before `begin`, so a run that has no log yet is locked only then.
    """

    def __init__(self, run_dir: str) -> None:
        super().__init__()
        require(run_dir, "run_dir is empty; name a folder for the run")
        self.path = expand(run_dir)
        self.latest = self.path / "checkpoint.pt"
        self.best = self.path / "best.pt"
        self.metrics: IO[bytes] | None = None  # only the first rank has it
        self.descriptor: int | None = None  # files go through it, as the folder may be renamed
        on_first_rank(self._claim)

    def _claim(self) -> None:
        if (config := self.path.resolve() / "config.json").exists():
            foreign = [] if {"script", "run_dir"} <= read_json(config).keys() else [config]
        else:  # a checkpoint that was copied here is checked as it is opened
            found = self._find("metrics.jsonl", "best.pt", SNAPSHOTS, "stopped")
            foreign = [file for file in found if file.stat().st_size and not self.latest.exists()]
        for file in foreign:
            raise InputError(f"{file} was not written by a run, and would be lost; change run_dir")
        if (self.path / "metrics.jsonl").exists():
            self._open_log("r+b")

    def _find(self, *patterns: str) -> list[Path]:
        return [file for pattern in patterns for file in self.path.resolve().glob(pattern)]

    def _require_no_earlier_run(self) -> None:
        """With no checkpoint.pt, other checkpoints may stay only if this very run wrote them."""
        config = {k: x for k, x in self.constants["config"].items() if k not in LAUNCH_KEYS}
        for file in self._find("best.pt", SNAPSHOTS)[:1]:
            old = read_checkpoint(file)
            same_settings = config == {key: old["config"].get(key) for key in config}
            if not (same_settings and old["stamps"] == self.constants["stamps"]):
                raise InputError(f"{file} is from an earlier run; move it, or change run_dir")

    def _open_log(self, mode: str) -> IO[bytes]:
        log = self.path / "metrics.jsonl"
        require(log.exists() == (mode == "r+b"), f"another job has just trained in {self.path}")
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics = self.enter_context(log.open(mode, buffering=0))
        _lock(self.metrics, f"another job is training in {self.path}; set run_dir")
        self.descriptor = os.open(self.path, os.O_RDONLY)
        self.callback(os.close, self.descriptor)
        return self.metrics

    def begin(self, cfg: RunSettings, program: str, train: Split, norms: Norms, step: int) -> None:
        """Write the settings, and drop what was logged after the checkpoint of `step`."""
        config = map_leaves(lambda value: None if is_samples(value) else value, cfg.values())
        self.saved_step = step
        self.constants: Checkpoint = {  # of every checkpoint
            "format": FORMAT,
            "config": config,
            "program": program,
            "folder": os.getcwd(),  # from which the paths in the settings start
            "stamps": {name: fields.stamp() for name, fields in train.items()},
            "shapes": {f"the shape of {fields.name}": fields.shape for fields in train.values()},
            "normalization": {name: dataclasses.asdict(norm) for name, norm in norms.items()},
        }
        on_first_rank(self._write_first_files, config, step)
        if self.metrics:
            self.trackers = self.enter_context(Trackers(cfg.trackers, self.path, config, step))

    def _write_first_files(self, config: Json, step: int) -> None:
        if not (step or self.latest.exists()):
            self._require_no_earlier_run()
        metrics = self.metrics or self._open_log("x+b")
        text = json.dumps(config, indent=2) + "\n"
        write_atomically(self.path / "config.json", text.encode(), self.descriptor)
        (self.path / "stopped").unlink(missing_ok=True)
        old = metrics.read()
        new = "".join(json.dumps(line) + "\n" for line in read_log(old) if line["step"] <= step)
        same = sum(itertools.takewhile(bool, map(operator.eq, old, new.encode())))
        with _writing(self.path / "metrics.jsonl"):  # past the same bytes, so a kill costs no line
            metrics.truncate(metrics.seek(same))
            metrics.write(new.encode()[same:])

    def log(self, step: int, line: dict[str, float]) -> None:
        if not (self.metrics and line):
            return
        tqdm.write(f"step {step}  " + "  ".join(f"{name} {x:.4g}" for name, x in line.items()))
        sys.stdout.flush()
        finite = {name: value for name, value in line.items() if math.isfinite(value)}
        with _writing(self.path / "metrics.jsonl"):
            self.metrics.write(json.dumps({"step": step} | finite).encode() + b"\n")
            os.fsync(self.metrics.fileno())  # a checkpoint must never be ahead of the log
        self.trackers.log(step, line)

    def show(self, step: int, panels: Sequence[Tensor]) -> None:
        """Save normalized fields, or boxes' middle slices, side by side. That needs Pillow."""
        if not importlib.util.find_spec("PIL"):
            return
        planes = torch.stack([x[len(x) // 2] if x.ndim == 3 else x for x in panels]).float().cpu()
        planes = (128 + 42 * planes).clamp(1, 255).nan_to_num()  # ±3 deviations; black is missing
        zoom = max(192 // max(planes.shape[1:]), 1)  # small fields grow to about 192 pixels
        planes = F.pad(F.interpolate(planes[None], scale_factor=zoom)[0], (2, 2))
        greys = planes.transpose(0, 1).flatten(1).byte().numpy()
        png = io.BytesIO()
        importlib.import_module("PIL.Image").fromarray(greys).save(png, "PNG")
        with contextlib.suppress(FileExistsError):
            os.mkdir("pictures", dir_fd=self.descriptor)
        pictures = os.open("pictures", os.O_RDONLY, dir_fd=self.descriptor)
        write_atomically(self.path / f"pictures/{step:07d}.png", png.getvalue(), pictures)
        os.close(pictures)
        self.trackers.show(step, greys)

    def save(self, name: str, state: Checkpoint) -> None:
        if self.metrics:
            content = io.BytesIO()  # writing to the disk itself, torch would hide an error's cause
            torch.save(self.constants | state, content)
            write_atomically(self.path / name, content.getvalue(), self.descriptor)
        if name == self.latest.name:
            self.saved_step = state["step"]

    def end(self, step: int, finished: bool, stop: StopRequest) -> None:
        if finished:
            dist.barrier()  # torchrun ends all ranks when one ends, so none leaves before the save
            say(f"finished at step {step}: {self.latest}")
        else:
            on_first_rank(stop.mark, self.path / "stopped", self.descriptor)
            say(f"stopped at step {step}; the same command resumes")


# Prediction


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
        self.path = path
        self.partial = Path(f"{path}.partial")
        self.finishing = Path(f"{path}.finishing")  # it holds the note until all is in place
        if path.exists() and not self.finishing.exists():
            fix = "remove it, or choose another output"
            is_own = read_description(path).get("writer") == writer
            require(is_own, f"{path} is not what {writer} wrote; {fix}")
        self.marker = Path(f"{path}.stopped")
        self.shape = tuple(map(int, shape))
        self.description: Json = description | {"writer": writer}
        header = io.BytesIO()
        layout = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(header, layout)
        self.header = header.getvalue()
        self.size = len(self.header) + 4 * math.prod(self.shape)

    def create(self, work: bytes = b"") -> int:
        """Lock the partial file. If it holds some pieces of this very `work`, say how many."""
        if self.finishing.exists() and self.path.exists() and not self.partial.exists():
            self.path.replace(self.partial)  # its job was killed in `finish`
        held = 512 * self.partial.stat().st_blocks if self.partial.exists() else 0
        require_space(self.path, self.size - held)
        with _writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = os.fdopen(os.open(self.partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        busy = f"another job is writing {self.path}; wait for it, or choose another output"
        _lock(self.enter_context(self.file), busy)
        require(self._holds_partial(), busy)  # its last owner may just have renamed it
        opened = os.fstat(self.file.fileno())
        self.marker.unlink(missing_ok=True)
        if self.finishing.exists():
            if opened.st_size == self.size:
                self._put(self.size, self.finishing.read_bytes())
            self.finishing.unlink()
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

    def _holds_partial(self) -> bool:
        opened = os.fstat(self.file.fileno())
        return self.partial.exists() and os.path.samestat(opened, self.partial.stat())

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
            moved = f"{self.partial} has been moved or removed"
            require(self._holds_partial(), f"{moved}; put it back, and run the same command")
            self.file.seek(self.size)
            write_atomically(self.finishing, self.file.read())
            self.file.truncate(self.size)
            self.partial.replace(self.path)
            self.marker.unlink(missing_ok=True)
        write_description(self.path, self.description)
        self.finishing.unlink()
        say(f"wrote {self.path} {self.shape}")


class Conditions(NamedTuple):
    """What a prediction depends on, besides the weights and the input's values."""

    context: Context  # of all its samples
    absent: Tensor  # (C, *grid): true where the output is missing, as all training samples were
    checksums: list[int]  # of the input, its parameters and any new maps
    limits: Limits


def open_conditions(
    cfg: FieldSettings,
    trained: FieldSettings,
    norms: Norms,
    given: Fields | None,
    shape: Sequence[int],
    tied_by: Collection[str],
    device: torch.device,
) -> Conditions:
    """Check the input, the parameters and the maps for an output of the `shape` (N, *grid).

    `tied_by` names any keys by which the model has learned its own region's geography.
    """
    count = shape[0]
    grid = tuple(shape[1:])
    about = given.description if given else {}
    target = norms["data"]
    norms = dict(norms)
    checksums = []
    table = None
    if cfg.parameters is None:
        require("parameters" not in norms, "this model needs parameters: a file, or one list")
    else:
        require("parameters" in norms, "this model was trained with no parameters; drop them")
        table = open_parameters("parameters", cfg.parameters, norms["parameters"])
        require(len(table) in (1, count), f"parameters has {len(table)} rows; give 1 or {count}")
        if len(about.get("times", ())) == count == len(table) and not about.get("time_mean"):
            require_alike(about, table.description, "times")
        checksums += check_range(norms["parameters"], table).checksums.tolist()

    same_region = grid == target.grid
    as_trained = repr(cfg.static) == repr(trained.static) and not files_in(cfg.static)
    if cfg.static is not None and not as_trained:
        require("static" in norms, "this model was trained with no static maps; drop them")
        maps = open_static(cfg.static, grid, cfg.wraps)
        before = norms["static"]
        require(maps.channels == before.channels, "static has other channels than it had")
        require_alike(about, maps.description, "place", slack=0.6)
        norms["static"] = check_range(before, maps)
        if not norms["static"].checksums.equal(before.checksums):
            checksums += norms["static"].checksums.tolist()
            same_region = False
    elif "static" in norms and not same_region:
        require(str(trained.static) == "coordinates", f"give predict static=FILE on {grid}")
        norms["static"] = norms["static"].measure(open_static("coordinates", grid, cfg.wraps))
    if tied_by and not same_region:
        fix = f"train one without {' and '.join(tied_by)}"
        raise InputError(f"this model has learned its own region's geography; {fix}")
    follow_the_globe(cfg, target.about, about)

    masked = bool(target.never_seen.any())
    if same_region and (masked or tied_by or "static" in norms):
        require_alike(target.about, about, "place", slack=0.6)
    elif masked:
        say("this is not the region of training, so its mask is not applied")
    absent = target.never_seen if masked and same_region else torch.tensor(False)
    input_range = None
    if given:
        input_norm = norms.get("input", target)
        if cfg.static is None or absent.any():  # with other maps, this may be another region
            hide_unseen(given, input_norm, 1 if "input" in norms else grid[0] // given.grid[0])
        measured = check_range(input_norm, given)
        if "input" in norms:
            require_predictors(input_norm, measured, given)
        checksums = measured.checksums.tolist() + checksums
        input_range = range_as_output(target, input_norm, measured)
    context = read_context(table, norms, device)
    if context.parameters is not None:
        context = context._replace(parameters=context.parameters.expand(count, -1))
    absent = absent.to(device).expand(target.channels, *grid)
    return Conditions(context, absent, checksums, Limits(cfg.bounds, target, device, input_range))


def follow_the_globe(cfg: RunSettings, trained: Json, given: Json) -> None:
    """A model of the globe wraps no region around, and a model of a region wraps the globe."""
    if "periodic" in trained and "periodic" in given:
        axes = zip(cfg.wraps, trained["periodic"], given["periodic"], strict=True)
        cfg.periodic = tuple(wrap if before == now else now for wrap, before, now in axes)


def _restore_precision(kind: Any, precision: str) -> None:
    kind.fp32_precision = "none"  # so that it follows torch's general setting, if it did before
    if kind.fp32_precision != precision:
        kind.fp32_precision = precision


@contextlib.contextmanager
def as_a_library() -> Iterator[None]:
    """Print nothing, and compute as `predict` does. Both end with the block."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    with contextlib.ExitStack() as stack:
        stack.callback(QUIET.reset, QUIET.set(True))
        for name, value in {"benchmark": False, "deterministic": True}.items():
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        for kind in (torch.backends.cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv):
            if kind.fp32_precision in ("tf32", "bf16"):
                stack.callback(_restore_precision, kind, kind.fp32_precision)
                kind.fp32_precision = "ieee"
        yield


class Sampler:
    """A base for a script's sampler, which adds `draw_tile`. This lays out and stores the output.

    The output is drawn in pieces. A piece is one strip of tiles, of one member of one sample.
    """

    def __init__(
        self,
        cfg: RunSettings,
        norm: Normalization,  # of the output
        shape: Sequence[int],  # (N, *grid)
        about_input: Json,
        checksums: list[int],
        batch_size: int,  # of samples that are each one tile
        tile: int | None = None,
    ) -> None:
        self.cfg = cfg
        self.checksums = checksums
        self.count = shape[0]
        self.grid = tuple(shape[1:])
        members = [cfg.members] if cfg.members else []
        self.shape = (*members, self.count, norm.channels, *self.grid)

        self.description: Json = about_input | {
            "sides": list(self.grid),
            "command": shlex.join(sys.argv),
        }
        self.description["channels"] = norm.about.get("channels", [{}] * norm.channels)
        latitudes = self.description.pop("latitudes", ())
        if np.shape(latitudes)[-1] == 1:  # one for each row
            self.description["latitudes"] = row_latitudes(latitudes, self.grid[-2]).tolist()

        tile = tile or max(self.grid)
        cuts = [[range(side)[at : at + tile] for at in range(0, side, tile)] for side in self.grid]
        self.strips = list(itertools.product(*cuts[:-1]))  # each runs along the whole last axis
        self.last_cuts = cuts[-1]
        self.pieces = (cfg.members or 1) * self.count * len(self.strips)
        self.batch_size = batch_size if tile >= max(self.grid) else 1

    def round_size(self) -> int:
        """The pieces that all ranks together draw before they are written."""
        return self.batch_size * count_ranks()

    def resume(self, partial: Path, done: int) -> None:
        """For a sampler whose pieces depend on earlier ones: `done` of them are in this file."""

    def seed(self, sample: int) -> int:
        """For the noise of a sample, counted through all members. Other inputs get other noise."""
        checksums = [] if self.cfg.common_noise else self.checksums
        rng = np.random.default_rng([self.cfg.seed, PREDICT, sample, *checksums])
        return int(rng.integers(2**63))

    def draw_tile(self, rows: list[int], seeds: list[int], tile: list[range]) -> Tensor:
        """(rows, C, *sides), in physical units."""
        raise NotImplementedError

    def draw(self, pieces: range) -> Iterator[Block]:
        members = self.cfg.members or 1
        for first in pieces[:: self.batch_size]:
            start, strip = divmod(first, len(self.strips))
            batch = range(start, start + min(self.batch_size, pieces.stop - first))
            rows = [index // members for index in batch]  # members are adjacent, and share reads
            samples = [index % members * self.count + index // members for index in batch]
            seeds = [self.seed(sample) for sample in samples]
            across = self.strips[strip]
            tiles = [self.draw_tile(rows, seeds, [*across, last]) for last in self.last_cuts]
            corner = [0, *(cells.start for cells in across), 0]
            for sample, values in zip(samples, torch.cat(tiles, dim=-1), strict=True):
                yield sample, values, corner

    def collect(self, like: Values | None) -> Values:
        """The whole output: a tensor if `like` is one, and otherwise an array."""
        require_memory(4 * math.prod(self.shape), "the output", "members, or use predict")
        device = like.device if isinstance(like, Tensor) else "cpu"
        y = torch.empty(0)
        for sample, values, corner in self.draw(range(self.pieces)):
            if not len(y):  # made from a block, so that it works inside torch.func.vmap
                y = values.new_empty(self.shape, dtype=torch.float32, device=device)
            strip = tuple(map(slice, corner, np.add(corner, values.shape)))
            y.flatten(0, -values.ndim - 1)[sample][strip] = values.to(device)
        return cast(Values, y if isinstance(like, Tensor) else y.numpy(force=True))

    def write(
        self, script: Script, saved: Checkpoint, arithmetic: object, stop: StopRequest
    ) -> None:
        """Write the output in rounds, in each of which every rank draws some of its pieces.

        A half-written file is resumed only under the same `arithmetic`: the device and precision.
        """
        cfg = self.cfg
        path = expand(cfg.output or f"{cfg.run_dir}/prediction.npy")
        trained = saved["config"] | {"output": None}
        sources = files_in([cfg.values() | {"output": None}, trained])
        require_spared(
            path, sources + files_in(trained, saved["folder"]), "the run's data or the input"
        )
        output = Output(
            path, self.shape, self.description | {"checkpoint": saved["path"]}, "predict"
        )
        work = [saved["checksum"], self.checksums, self.shape, arithmetic]
        work.append(cfg.values(script.sampling_keys()))
        rank = dist.get_rank()
        with output, stop:
            stop.listen()
            done = on_first_rank(output.create, repr(work).encode())
            self.resume(output.partial, done)
            rounds = range(done, self.pieces, self.round_size())
            stops = [False] * count_ranks()
            for start in progress_bar("predicting", rounds):
                if any(stops):
                    on_first_rank(stop.mark, output.marker)
                    return say(f"stopped at {start} of {self.pieces}; the same command resumes")
                pieces = range(start, self.pieces)[: rounds.step]
                each = math.ceil(len(pieces) / count_ranks())
                _write_blocks(output, self.draw(pieces[rank * each :][:each]), pieces.stop)
                if rank == 0:  # only after some work, or a job could requeue for ever
                    stop.marker = output.marker
                dist.all_gather_object(stops, bool(stop))
            stop.marker = None
            on_first_rank(output.finish)


def _write_blocks(output: Output, blocks: Iterable[Block], done: int) -> None:
    """The first rank writes every rank's blocks: on NFS, nodes could undo each other's work."""
    parcels = [[(sample, x.numpy(force=True), corner) for sample, x, corner in blocks]]
    if dist.get_rank() > 0:
        return dist.send_object_list(parcels, dst=0)
    for rank in range(count_ranks()):
        if rank > 0:
            dist.recv_object_list(parcels, src=rank)
        for block in parcels[0]:
            output.write(*block)
    output.note_progress(done)
