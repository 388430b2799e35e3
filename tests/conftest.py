import collections

import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("launch")
from cases import case, solo  # noqa: E402, F401

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(items):
    """A test of every script runs on one of them, in turn, unless --slow asks for all."""
    tests = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        for key in params.keys() & {"case", "module", "mode"}:
            tests[item.originalname][params[key]].append(item)
    for turn, scripts in enumerate(tests.values()):
        for place, own in enumerate(scripts.values()):
            if place != turn % len(scripts):
                for item in own:
                    item.add_marker("slow")


def pytest_runtest_setup(item):
    if "slow" in item.keywords and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def with_denormals():
    """A script that ran in this process has turned them off, and hypothesis draws them."""
    torch.set_flush_denormal(False)


@pytest.fixture(autouse=True)
def on_a_plain_cpu(monkeypatch):
    """The tolerances are fp32's, so `auto` must mean the same on every machine."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
