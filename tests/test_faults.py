"""What a cluster does to a job, done to real processes. Most of it needs --slow."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launch import (
    ENVIRONMENT,
    ROOT,
    assert_same_run,
    checkpoint,
    metrics,
    run,
    running,
    wait_for_step,
    words,
    workers,
)


def saved_step():
    return checkpoint("run")["step"] if Path("run/checkpoint.pt").exists() else 0


@pytest.mark.slow
def test_25_kills_at_random_moments(case):
    settings = case.settings | {"steps": 300, "log_every": 1, "checkpoint_every": 3}
    settings |= {"valid_every": 6}
    case.train(**settings, run_dir="unbroken")
    chance, partial, mid_save, lost = random.Random(0), Path("run/checkpoint.pt.partial"), 0, []
    for attempt in range(25):
        partial.unlink(missing_ok=True)
        before = saved_step()
        with running(case.script, **settings, run_dir="run") as process:
            wait_for_step(process, "run", before + 4)  # past what the last launch logged
            time.sleep(chance.uniform(0, 0.04))
            while attempt % 3 == 0 and not partial.exists():
                assert process.poll() is None
            process.kill()
        assert process.returncode == -signal.SIGKILL
        mid_save += partial.exists()
        lost.append(max([0, *(line["step"] for line in metrics("run"))]) - saved_step())
    print(f"\n{case.script}: {mid_save} kills in mid-save, at most {max(lost)} steps lost")
    assert mid_save and min(lost) >= 0 and max(lost) <= 3 and 75 <= saved_step() < 300
    case.train(**settings)
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_a_restart_carries_it_on(case):
    settings = case.settings | {"steps": 80, "ranks": 2}
    run(case.script, **settings, run_dir="unbroken")
    for restarts, steps in ((0, [10]), (3, [20, 34, 48])):
        options = [f"--max-restarts={restarts}"]
        with running(case.script, **settings, options=options, run_dir="run") as process:
            for count, step in enumerate(steps):
                wait_for_step(process, "run", step)
                os.kill(workers(process)[count % 2], signal.SIGKILL)
            start = time.monotonic()
            output = process.communicate(timeout=120)[0]
        assert process.returncode == (0 if restarts else 1), output
        assert output.count(" at step") >= restarts + 1 and not Path("run/stopped").exists()
        if not restarts:
            print(f"\n{case.script}: the job ended {time.monotonic() - start:.1f} s after its rank")
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_two_nodes_train_as_one_and_outlive_a_rank(case):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--nnodes=2",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-id=test",
        "--max-restarts=1",
    ]
    settings = case.settings | {"ranks": 1, "options": options, "run_dir": "run"}
    with running(case.script, **settings) as first, running(case.script, **settings) as second:
        wait_for_step(first, "run", 2)
        os.kill(workers(second)[0], signal.SIGKILL)
        output = "".join(agent.communicate(timeout=120)[0] for agent in (first, second))
    assert first.returncode == second.returncode == 0 and output.count("2 ranks on cpu") == 2, (
        output
    )
    for a, b in zip(metrics("run"), metrics(case.run_dir), strict=True):
        assert a == pytest.approx(b, rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="needs root on Linux")
def test_a_full_disk_and_a_read_only_one(case):
    case.train(max_minutes=1e-9)
    script = """
        mkdir disk && mount -t tmpfs -o size=2m none disk && cp -r run disk || exit
        head -c 2M /dev/zero >disk/filler 2>/dev/null; truncate -s -20K disk/filler
        "$@"; echo "exit $?"
        mount -o remount,ro disk
        "$@"; echo "exit $?"
        cp -r disk/run after
    """
    train = [sys.executable, ROOT / case.script, *words(case.settings), "run_dir=disk/run"]
    command = ["unshare", "--mount", "bash", "-c", script, "bash", *train]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    full, read_only = done.stderr.splitlines()
    assert "cannot write disk/run/best.pt: No space left on device" in full
    assert "cannot write disk/run: Read-only file system" in read_only
    assert done.stdout.count("exit 2") == 2
    case.train(run_dir="after")
    assert_same_run(case.run_dir, "after")
