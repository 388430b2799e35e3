"""What a cluster does to a job, done to real processes. It needs --slow."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from launch import (
    ENVIRONMENT,
    ROOT,
    assert_same_losses,
    assert_same_run,
    checkpoint,
    kill,
    metrics,
    run,
    running,
    wait_for_step,
    wait_until,
    words,
    workers,
)

pytestmark = pytest.mark.slow


def saved_step():
    return checkpoint("run")["step"] if Path("run/checkpoint.pt").exists() else 0


def test_kill_9_on_three_ranks_ends_bit_for_bit(case):
    settings = case.settings | {"ranks": 3, "fork": True, "steps": 21, "log_every": 3}
    run(case.script, **settings, run_dir="unbroken")
    with running(case.script, **settings, run_dir="run") as process:
        wait_for_step(process, "run", 12)
        kill(process)
    assert 10 <= checkpoint("run")["step"] < 21
    assert "resuming" in run(case.script, **settings, run_dir="run")
    assert_same_run("unbroken", "run")


def test_one_rank_then_four_then_two(solo):
    solo.train(max_minutes=1e-9)
    run(solo.script, ranks=4, fork=True, **solo.settings, run_dir="run", max_minutes=1e-9)
    assert checkpoint("run")["step"] == 2
    run(solo.script, ranks=2, fork=True, **solo.settings, run_dir="run")
    assert_same_losses(solo.run_dir, "run")


def test_25_kills_at_random_moments(solo):
    settings = solo.settings | {"steps": 300, "log_every": 1, "checkpoint_every": 3}
    settings |= {"valid_every": 6}
    solo.train(**settings, run_dir="unbroken")
    chance, partial, mid_save, lost = random.Random(0), Path("run/checkpoint.pt.partial"), 0, []
    for attempt in range(25):
        partial.unlink(missing_ok=True)
        before = saved_step()
        with running(solo.script, **settings, run_dir="run") as process:
            wait_for_step(process, "run", before + 4)  # past what the last launch logged
            time.sleep(chance.uniform(0, 0.04))
            while attempt % 3 == 0 and not partial.exists():
                assert process.poll() is None
            process.kill()
        assert process.returncode == -signal.SIGKILL
        mid_save += partial.exists()
        lost.append(max([0, *(line["step"] for line in metrics("run"))]) - saved_step())
    print(f"\n{solo.script}: {mid_save} kills in mid-save, at most {max(lost)} steps lost")
    assert mid_save and min(lost) >= 0 and max(lost) <= 3 and 75 <= saved_step() < 300
    solo.train(**settings)
    assert_same_run("unbroken", "run")


def test_a_dead_rank_ends_the_job_and_a_restart_carries_it_on(solo):
    settings = solo.settings | {"steps": 80, "ranks": 2}
    run(solo.script, **settings, run_dir="unbroken")
    for restarts, steps in ((0, [10]), (3, [20, 34, 48])):
        options = [f"--max-restarts={restarts}"]
        with running(solo.script, **settings, options=options, run_dir="run") as process:
            for count, step in enumerate(steps):
                wait_for_step(process, "run", step)
                os.kill(workers(process)[count % 2], signal.SIGKILL)
            start = time.monotonic()
            output = process.communicate(timeout=120)[0]
        assert process.returncode == (0 if restarts else 1), output
        assert output.count(" at step") >= restarts + 1 and not Path("run/stopped").exists()
        if not restarts:
            print(f"\n{solo.script}: the job ended {time.monotonic() - start:.1f} s after its rank")
    assert_same_run("unbroken", "run")


def test_two_nodes_train_as_one_and_outlive_a_rank(solo):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--nnodes=2",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-id=test",
        "--max-restarts=1",
    ]
    settings = solo.settings | {"ranks": 1, "options": options, "run_dir": "run"}
    with running(solo.script, **settings) as first, running(solo.script, **settings) as second:
        wait_for_step(first, "run", 2)
        os.kill(workers(second)[0], signal.SIGKILL)
        output = "".join(agent.communicate(timeout=120)[0] for agent in (first, second))
    assert first.returncode == second.returncode == 0 and output.count("2 ranks on cpu") == 2, (
        output
    )
    for a, b in zip(metrics("run"), metrics(solo.run_dir), strict=True):
        assert a == pytest.approx(b, rel=1e-4)


@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="needs root on Linux")
def test_a_full_disk_and_a_read_only_one(solo):
    solo.train(max_minutes=1e-9)
    script = """
        mkdir disk && mount -t tmpfs -o size=2m none disk && cp -r run disk || exit
        head -c 2M /dev/zero >disk/filler 2>/dev/null; truncate -s -20K disk/filler
        "$@"; echo "exit $?"
        mount -o remount,ro disk
        "$@"; echo "exit $?"
        cp -r disk/run after
    """
    train = [sys.executable, ROOT / solo.script, *words(solo.settings), "run_dir=disk/run"]
    command = ["unshare", "--mount", "bash", "-c", script, "bash", *train]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    full, read_only = done.stderr.splitlines()
    assert "cannot write disk/run/best.pt: No space left on device" in full
    assert "cannot write disk/run: Read-only file system" in read_only
    assert done.stdout.count("exit 2") == 2
    solo.train(run_dir="after")
    assert_same_run(solo.run_dir, "after")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
def test_a_sigusr1_during_compilation_stops_the_run_cleanly(monkeypatch, rng):
    """torchrun passes it on to the compilers too. This one waits, so that it surely gets it."""
    np.save("x.npy", rng.random((4, 1, 8, 8)))
    compiler = Path("g++").resolve()
    pause = "if [ -f run/config.json ] && mkdir compiling; then sleep 5; fi"
    compiler.write_text(f'#!/bin/bash\ncd "{Path.cwd()}" && {pause}\ncd "$OLDPWD"\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setitem(ENVIRONMENT, "CXX", str(compiler))
    monkeypatch.setitem(ENVIRONMENT, "TORCHINDUCTOR_CACHE_DIR", str(Path("cache").resolve()))
    keys = {"train_data": "x.npy", "widths": [4], "compile": True, "run_dir": "run"}
    options = ["--signals-to-handle=SIGUSR1", "--shutdown-timeout=500"]
    with running("train_score.py", ranks=1, options=options, **keys) as process:
        wait_until(process, Path("compiling").exists)
        process.send_signal(signal.SIGUSR1)
        output = process.communicate(timeout=600)[0]
    assert Path("run/stopped").exists(), output
    assert checkpoint("run")["step"] in (1, 2)
