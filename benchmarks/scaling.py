"""Two ranks of one run, beside one rank and beside two separate runs."""

import contextlib
import dataclasses
import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .harness import DEMOS, ROUNDS, experiment, now, on_random_data, stepping


def take_turns(
    name: str, cfg: Any, environment: dict[str, str], steps: int, orders: Connection
) -> None:
    """One rank on one thread. At each order, it takes `steps` steps and says how long they took."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr), stepping(experiment(name)[0], cfg) as training:
        while orders.recv():
            start = now()
            training.step(steps)
            orders.send(now() - start)


def scaling(name: str, cfg: Any, steps: int, rounds: int) -> dict[str, Any]:
    """A lone rank, two ranks of one run, and two separate runs take turns."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    torchrun = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    torchrun |= {"TORCHELASTIC_RUN_ID": name, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    double = dataclasses.replace(cfg, batch_size=2 * cfg.batch_size)
    launches: list[tuple[Any, dict[str, str]]] = [(cfg, {})] * 2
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
