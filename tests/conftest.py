import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.harness.remote"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# `make test-slow` hands out whole files in order. With these first, no core is left to wait for a long one at the end.
_LONGEST_FIRST = ("notebooks", "test_strategies.py", "preemption", "pretrain_processes", "sharded", "install", "spawn")


def pytest_collection_modifyitems(items):
    def place(item):
        file = item.nodeid.partition("::")[0]
        return next((number for number, name in enumerate(_LONGEST_FIRST) if name in file), len(_LONGEST_FIRST))

    items.sort(key=place)


def pytest_collection_finish():
    """Every full collection would otherwise walk through all that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("LIGHTNING_LLM_TEST_DATA")
    if not folder:
        pytest.skip("LIGHTNING_LLM_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LLM_CACHE", str(tmp_path_factory.mktemp("cache")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
