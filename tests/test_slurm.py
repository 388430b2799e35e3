"""`sbatch run.sh` on a real SLURM: tests/slurm.sh ./run.sh test -k slurm"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from launch import (
    ENVIRONMENT,
    ROOT,
    checkpoint,
    metrics,
)

pytestmark = pytest.mark.skipif(
    "ClusterName=test" not in Path(os.environ.get("SLURM_CONF", os.devnull)).read_text(),
    reason="needs tests/slurm.sh",
)
RUN = Path("my checkout/runs/a run")


def slurm(*command):
    environment = ENVIRONMENT | {"PYTHON": sys.executable}
    del environment["GLOO_SOCKET_IFNAME"]  # run.sh must find the card itself
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout


def submit(options, *settings):
    """From outside a checkout whose path has a space."""
    shutil.copytree(ROOT / "tools", "my checkout/tools")
    for name in ("run.sh", "common.py", "train_consistency.py"):
        shutil.copy(ROOT / name, "my checkout")
    np.save("my checkout/x.npy", np.random.default_rng(0).random((8, 1, 8, 8)))
    tiny = {"script": "train_consistency.py", "train_data": "x.npy", "valid_data": "x.npy"}
    tiny |= {"widths": [4], "batch_size": 2, "log_every": 10, "checkpoint_every": 10**6}
    tiny |= {"steps": 10**6}
    Path("my checkout/config.json").write_text(json.dumps({"tiny": tiny}))
    return submit_again(options, *settings)


def submit_again(options, *words):
    script = ["my checkout/run.sh", "tiny", *words, "run_dir=runs/a run"]
    return slurm("sbatch", "--parsable", "--output=job.log", *options.split(), *script).strip()


def describe(job):
    return dict(w.split("=", 1) for w in slurm("scontrol", "show", "job", job).split() if "=" in w)


def wait(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, Path("job.log").read_text()
        time.sleep(0.3)


def outcome(job):
    wait(lambda: describe(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
    return describe(job)["JobState"], int(describe(job)["Restarts"])


def newest_process(job, node):
    """That is the rank."""
    listed = slurm("scontrol", "listpids", f"{job}.0", node).splitlines()[1:]
    return max(int(line.split()[0]) for line in listed)


def test_two_nodes_save_before_the_time_limit_and_requeue_until_done():
    job = submit("--nodes=2 --time=3")
    wait(lambda: int(describe(job)["Restarts"]))
    assert (RUN / "stopped").read_text() == "SIGUSR1\n"
    slurm("scontrol", "hold", job)
    stopped = checkpoint(RUN)["step"]
    config = Path("my checkout/config.json")  # shorten the run, so that this launch finishes it
    config.write_text(config.read_text().replace('"steps": 1000000', f'"steps": {stopped + 50}'))
    slurm("scontrol", "release", job)
    assert outcome(job) == ("COMPLETED", 1), Path("job.log").read_text()
    log = Path("job.log").read_text()
    assert log.count("2 ranks on cpu") == 2 and f"resuming at step {stopped} " in log
    assert [line["step"] for line in metrics(RUN)] == [*range(10, stopped + 50, 10), stopped + 50]
    assert (RUN / "report.png").exists() and not (RUN / "stopped").exists()


def test_scancel_saves_and_does_not_requeue():
    job = submit("--time=60")
    wait(lambda: metrics(RUN))
    slurm("scancel", job)
    assert outcome(job) == ("CANCELLED", 0)
    assert checkpoint(RUN)["step"] >= metrics(RUN)[-1]["step"]


@pytest.mark.parametrize("mistake", ["stpes=1", "train_data=absent.npy"])
def test_an_error_in_the_settings_does_not_requeue(mistake):
    RUN.mkdir(parents=True)
    (RUN / "stopped").write_text("SIGUSR1\n")  # from an earlier launch
    assert outcome(submit("--time=60", mistake)) == ("FAILED", 0)
    assert "error: " in Path("job.log").read_text()


def test_a_crash_does_not_requeue():
    job = submit("--nodes=2 --time=60")
    wait(lambda: metrics(RUN))
    os.kill(newest_process(job, "two"), signal.SIGKILL)
    assert outcome(job) == ("FAILED", 0)


def test_a_crash_ends_a_node_that_would_go_on_waiting():
    """A stopped rank stands for one that NCCL keeps waiting for its dead peer."""
    job = submit("--nodes=2 --time=60")
    wait(lambda: metrics(RUN))
    for node, number in {"one": signal.SIGSTOP, "two": signal.SIGKILL}.items():
        os.kill(newest_process(job, node), number)
    assert outcome(job) == ("FAILED", 0)


def test_predict_requeues_until_its_file_is_whole():
    assert outcome(submit("--time=60", "steps=2")) == ("COMPLETED", 0)
    words = ["predict", "input=x.npy", "members=2000", "micro_batch=2"]
    job = submit_again("--nodes=2 --time=60", *words, "output=long.npy")
    partial = Path("my checkout/long.npy.partial")
    wait(lambda: partial.exists() and partial.stat().st_blocks > 1000)
    slurm("scancel", "--signal=USR1", job)  # as at the time limit
    assert outcome(job) == ("COMPLETED", 1), Path("job.log").read_text()
    assert "Stopped by SIGUSR1" in (log := Path("job.log").read_text()) and "resuming at" in log
    assert outcome(submit_again("--time=60", *words, "output=whole.npy")) == ("COMPLETED", 0)
    resumed, whole = (np.load(f"my checkout/{name}.npy") for name in ("long", "whole"))
    np.testing.assert_allclose(resumed, whole, atol=1e-5)


def test_inside_salloc_the_ranks_are_counted_on_a_node():
    """This stand-in for torch's count finds two GPUs on the nodes, and none where salloc runs."""
    assert outcome(submit("--time=60", "steps=2")) == ("COMPLETED", 0)
    plan = Path("my checkout/tools/plan.py")
    count = '2 * ("SLURMD_NODENAME" in os.environ)'
    plan.write_text(plan.read_text().replace("torch.cuda.device_count()", count))
    assert "2 ranks on cpu" in slurm("salloc", "my checkout/run.sh", "tiny", "steps=2")
