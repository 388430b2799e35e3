"""What is given from Python is read and checked as a file is."""

import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from launch import call

import common
import train_fields
import train_score

TINY = {"widths": [4], "steps": 3, "run_dir": "run", "train_data": "x.npy"}


@pytest.fixture
def x(rng):
    np.save("x.npy", x := rng.normal(280, 1, (8, 2, 8, 8)).astype(np.float32))
    return x


def test_a_masked_observation_is_nan(x):
    call("train_score", **TINY)
    y = np.ma.masked_equal([[280.0, 0.0]], 0)
    keys = {"observe": lambda z: z[:, 0, ::4, 0], "length": 1, "sample_steps": 3}
    model = train_score.load("run")
    masked, filled = (train_score.generate(model, each, **keys) for each in (y, y.filled(np.nan)))
    np.testing.assert_array_equal(masked, filled)


def test_a_dataframe_goes_by_its_columns_names_and_not_by_its_index(x, rng):
    table = pd.DataFrame(rng.random((8, 2)), columns=["a", "b"], index=range(8, 0, -1))
    table.to_csv("p.csv", index=False)
    call("train_fields", **TINY, train_input="x.npy", train_parameters="p.csv", residual=False)
    model = train_fields.load("run")
    wanted = train_fields.generate(model, x, parameters=table.to_numpy())
    np.testing.assert_allclose(
        train_fields.generate(model, x, parameters=table[["b", "a"]]), wanted
    )


class OneReader:
    """As a NetCDF variable: it cannot be copied, or be read by two threads."""

    def __init__(self, x):
        self.x = x
        self.shape = x.shape
        self.ndim = x.ndim
        self.busy = threading.Lock()

    def __getitem__(self, row):
        assert self.busy.acquire(blocking=False)
        time.sleep(0.001)
        self.busy.release()
        return self.x[row]


def test_a_lazy_array_is_read_by_one_thread_and_never_copied(x):
    for name, source in {"lazy": OneReader(x), "plain": x}.items():
        keys = TINY | {"train_data": source, "factor": 2, "run_dir": name, "workers": 3}
        cfg = train_fields.Settings(**keys)
        train_fields.train(cfg, train_fields.join_job(cfg, training=True))
    torch.distributed.destroy_process_group()
    lazy, plain = (train_fields.generate(train_fields.load(name), x) for name in ("lazy", "plain"))
    np.testing.assert_array_equal(lazy, plain)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_generate_takes_fp32_in_full_and_restores_the_callers_setting(monkeypatch, precision):
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(torch.backends, "fp32_precision", precision)
    with common.as_a_library():
        assert matmul.fp32_precision == "ieee"
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert matmul.fp32_precision == precision
    torch.backends.fp32_precision = "none"
    assert matmul.fp32_precision == "none"  # it still follows the general setting


def test_guidance_asks_a_gpu_for_repeatable_gradients():
    with train_score.repeatable_gradients(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
