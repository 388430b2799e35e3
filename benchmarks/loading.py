"""The speed of reading batches."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .harness import DEMOS, ROUNDS, TURN, experiment, on_random_data, stepping, turn


def pipeline(folder: Path) -> dict[str, Any]:
    """Each demo's crop, from as many samples as it has, of ten times the cells."""
    figures = {}
    for (name, (channels, side)), count in zip(DEMOS.items(), (128, 1024, 128, 256), strict=True):
        cfg = experiment(name)[1]
        large = int(np.ceil(side * 10 ** (1 / cfg.ndim)))
        script, cfg = on_random_data(folder, name, channels, large, count, crop=cfg.crop or side)
        shares = []
        with stepping(script, cfg) as training:
            for _ in range(ROUNDS):
                for _ in turn([], TURN):
                    training.step()
                shares.append(training.reader.speed()["data_wait_share"])
        figures[name] = {"share_waiting": statistics.median(shares), "side": large}
    return figures


def loading(folder: Path) -> dict[str, Any]:
    """Samples a second on one thread, at the published sizes.

    For a GPU, the host's part is timed with the meta device, which takes the work and does none.
    """
    torch.set_num_threads(1)
    cases = {
        "fields_nbody": (3, 256, 2),
        "score_cosmo_rea": (4, 128, 64),
        "score_quijote": (1, 128, 4),
    }
    figures: dict[str, Any] = {name: {} for name in cases}
    for name, shape in cases.items():
        script, cfg = on_random_data(folder, name, *shape)
        if name.startswith("score"):
            cfg.sigma_max = 80
        for title, device in {"cpu": "cpu", "host_for_a_gpu": "meta"}.items():
            examples, _ = script.load_data(cfg, torch.device(device), {}, {})
            for step in range(8):  # to warm the caches
                examples.batch(step, [0])
            seconds: list[float] = []
            for step, _ in enumerate(turn(seconds, 3)):
                examples.batch(step, [0])
            figures[name][title] = 1 / seconds[0]
    return figures
