"""Ways to run a script as a user does, and to read what it wrote."""

import contextlib
import importlib
import importlib.util
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

import common

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}  # on loopback
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""  # or two ranks would be refused where there is one GPU
if sys.platform != "linux":
    del ENVIRONMENT["GLOO_SOCKET_IFNAME"]


CPU = torch.device("cpu")


class Terminal(io.StringIO):
    """A stream that a test can have pass for a terminal."""


def words(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def call(module, *arguments, status=0, **settings):
    """Run a module's `main` in this process, which is quick, and return what it printed."""
    argv = [f"{module}.py", *map(str, arguments), *words(settings)]
    out, err, code = Terminal(), Terminal(), 0
    try:
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.dict(os.environ, ENVIRONMENT),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            is_tool = (ROOT / f"tools/{module}.py").exists()
            importlib.import_module(f"tools.{module}" if is_tool else module).main()
    except SystemExit as stop:
        code = stop.code
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert code == status, out.getvalue() + err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


@contextlib.contextmanager
def running(script, *arguments, ranks=None, options=(), fork=False, **settings):
    """Start `python`, or `torchrun` on loopback if `ranks` is given, and leave nothing running.

    With `fork`, torchrun imports torch once for all its ranks, which saves most of a test's time.
    """
    launcher, environment = [sys.executable], ENVIRONMENT
    if ranks:
        if fork:
            launcher += ["-c", "import torch._dynamo, torch.distributed.run as run; run.main()"]
            launcher += ["--start-method=fork", "--run-path"]
            environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
        else:
            launcher += ["-m", "torch.distributed.run"]
        launcher += [f"--nproc_per_node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launcher += options
    command = [*launcher, str(ROOT / script), *arguments, *words(settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill(process)


def run(script, *arguments, status=0, **settings):
    with running(script, *arguments, **settings) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    return output


def workers(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return sorted(map(int, found.stdout.split()))


def kill(process):
    for pid in [*workers(process), process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


def metrics(run_dir):
    """The whole lines of a run's log, less the speed, which no two runs share."""
    path = Path(run_dir, "metrics.jsonl")
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    timed = ("samples_per_second", "data_wait_share")
    return [{k: v for k, v in line.items() if k not in timed} for line in lines]


def wait_until(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_step(process, run_dir, step):
    wait_until(process, lambda: any(line["step"] >= step for line in metrics(run_dir)))


def checkpoint(run_dir, name="checkpoint.pt"):
    return torch.load(Path(run_dir, name), weights_only=True)


def assert_same_run(first, second):
    """Bit for bit: the log, and all that the checkpoint holds but its settings."""
    assert metrics(first) and metrics(first) == metrics(second)
    a = checkpoint(first)
    b = checkpoint(second)
    assert a.pop("bands", None) == b.pop("bands", None)
    assert a["optimizer"] and a["ema"]
    for key in ("config", "folder", "program"):
        del a[key], b[key]
    for own, other in zip(a["normalization"].values(), b["normalization"].values(), strict=True):
        assert own.pop("description") == other.pop("description")
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_losses(first, second):
    assert metrics(first)
    for a, b in zip(metrics(first), metrics(second), strict=True):
        assert a == pytest.approx(b, rel=1e-4)


def intercept(case, monkeypatch, calls, change, training=True):
    """Pass the loss through `change` at some of its calls in training, or else outside it."""
    module = importlib.import_module(case.module)
    compute = getattr(module, case.loss)
    count = itertools.count(1)

    def intercepted(*args, **kwargs):
        loss = compute(*args, **kwargs)
        return (
            tree_map(change, loss)
            if torch.is_grad_enabled() == training and next(count) in calls
            else loss
        )

    monkeypatch.setattr(module, case.loss, intercepted)


def copy_of(script, name, *changes):
    """Write a script under another name, with each (old, new) text replaced, and import it."""
    text = Path(ROOT, script).read_text()
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(f"{name}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(name, f"{name}.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def examples_of(script, auto=False, **keys):
    """The training set, which holds its `cfg` and its `norms`: of whole fields, unless `auto`."""
    cfg = script.Settings(**keys if auto else {"crop": None, "batch_size": 16} | keys)
    return script.load_data(cfg, CPU, {}, {})[0]


def normalization(x, transform="none", epsilon=0.0):
    return common.Normalization.fit(common.Fields("data", x, x.ndim - 2), transform, epsilon, False)


def fit_norm(x):
    return common.fit_norm(common.RunSettings(), common.Fields("data", x, 2), "none", 0.0, ())


def encode(norm, x):
    return norm.encode(torch.as_tensor(x)).numpy()


def decode(norm, x):
    return norm.decode(torch.as_tensor(x)).numpy()
