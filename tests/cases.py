"""A tiny experiment for each script. A new script adds one entry to CASES."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from launch import call

DATA = {"train_data": "train.npy", "valid_data": "valid.npy"}
INPUTS = {"train_input": "train_input.npy", "valid_input": "valid_input.npy"}
# For each script: its loss function, its settings for training, and those for `predict`.
# A name that ends in .npy is a file that the `case` fixture writes.
CASES = {
    "train_score": (
        "denoising_loss",
        DATA | INPUTS | {"input_noise": 0.1},
        {"sample_steps": 4, "stochasticity": 0.5},
    ),
    "train_consistency": ("compute_losses", DATA, {"factor": 2}),
    "train_fields": (
        "field_losses",
        {"train_data": "train_fine.npy", "valid_data": "valid_fine.npy", "factor": 2}
        | {"train_input": "train.npy", "valid_input": "valid.npy", "crop": 16}
        | {"adversarial": True, "adv_widths": [4, 4], "adv_start": 1},
        {"tile": 16},
    ),
    "train_gan": (
        "translation_losses",
        {
            "sensors": {
                "a": DATA | {"bands": ["u", "v"]},
                "b": {"train_data": "train_fine.npy", "valid_data": "valid_fine.npy"}
                | {"bands": ["v", "w"]},
            },
            "widths": [8],
            "adv_widths": [4, 4],
        },
        {"source": "a", "target": "b", "tile": 8},
    ),
}
# Nothing divides evenly: 5 samples in a step, 7 to validate, and odd sides.
COMMON = {
    "periodic": [False, True],
    "crop": 10,
    "augment": True,
    "widths": [8, 8],
    "batch_size": 5,
    "steps": 12,
    "warmup": 2,
    "log_every": 2,
    "valid_every": 4,
    "checkpoint_every": 5,
    "device": "cpu",
    "precision": "fp32",
}


def with_files(settings, change):
    """The settings, with each .npy file passed through `change`."""
    if isinstance(settings, dict):
        return {key: with_files(value, change) for key, value in settings.items()}
    return change(settings) if str(settings).endswith(".npy") else settings


@pytest.fixture(scope="session", params=CASES)
def case(request, tmp_path_factory):
    """Each script, its settings, and one finished run of them."""
    return prepare(request.param, tmp_path_factory.mktemp("case"))


@pytest.fixture(scope="session")
def solo(tmp_path_factory):
    """One script, for what common.py does alike for all."""
    return prepare("train_score", tmp_path_factory.mktemp("solo"))


def prepare(module, folder):
    rng = np.random.default_rng(0)
    for split, count in (("train", 11), ("valid", 7)):
        x = rng.standard_normal((count, 2, 11, 13)).cumsum(-1)
        np.save(folder / f"{split}_input.npy", x + rng.standard_normal(x.shape))
        fine = np.kron(x, np.ones((2, 2)))
        np.save(folder / f"{split}_fine.npy", fine + rng.standard_normal(fine.shape))
        x[::2, :, :4, :6] = np.nan  # samples differ in how many cells count
        np.save(folder / f"{split}.npy", x)

    def located(settings):
        return with_files(settings, lambda name: str(folder / name))

    loss, training, predicting = CASES[module]
    case = SimpleNamespace(
        module=module,
        script=f"{module}.py",
        loss=loss,
        settings=located(COMMON | training),
        predicting=located(predicting | {"input": "valid_input.npy"})
        | {"run_dir": folder / "run", "precision": "fp32"},
        run_dir=folder / "run",
    )
    case.train = lambda **changes: call(case.module, **case.settings | {"run_dir": "run"} | changes)
    with contextlib.chdir(folder):
        case.printed = case.train(run_dir=case.run_dir, snapshot_every=6).out
    return case
