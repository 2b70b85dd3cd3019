import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import nbtensor as nbt
from nbtensor._core import conversions
from nbtensor._kernels.cpu import tuning
from tests.checks import ROOT
from tests.paths import PATHS

if importlib.util.find_spec("platformdirs") is None:  # as in a checkout that was not installed
    os.environ.setdefault("NBTENSOR_CACHE_DIR", str(ROOT / "build" / "kernels"))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sm90",
        action="store_true",
        help="run the GPU tests on the simulator, and compile each kernel that they reach for sm_90 as well",
    )


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """`-m gpu` spends its time compiling, so it takes every core unless told otherwise."""
    worker = "PYTEST_XDIST_WORKER" in os.environ
    if config.option.markexpr == "gpu" and getattr(config.option, "numprocesses", 0) is None and not worker:
        config.option.numprocesses, config.option.maxprocesses = "auto", 12
        config.option.dist = "worksteal"
    return (yield)


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only `tests/cuda`, since other tests need packages that a GPU machine may lack."""
    if config.option.markexpr == "gpu" and not collection_path.is_relative_to(Path(__file__).parent / "cuda"):
        return True
    return None


@pytest.fixture(autouse=True)
def _restore_settings():
    before = nbt.get_num_threads()
    yield
    conversions._notes.lines.clear()
    tuning.forget_plans()
    nbt.set_num_threads(before)


def _select_path(name, monkeypatch):
    sizes, threads = PATHS[name]
    for size, value in sizes.items():
        monkeypatch.setattr(tuning, size, value)
    tuning.forget_plans()
    nbt.set_num_threads(threads)
    return name


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Run the test on each of `PATHS`: with the default thresholds, on serial kernels, and in parallel."""
    return _select_path(request.param, monkeypatch)


@pytest.fixture
def parallel(monkeypatch):
    """Send even small arrays through the parallel kernels."""
    _select_path("parallel", monkeypatch)


@pytest.fixture(scope="module")
def client():
    """A Dask client of two worker processes on loopback."""
    from distributed import Client, LocalCluster

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster) as started:
        yield started
