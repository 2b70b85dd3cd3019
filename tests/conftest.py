import pytest
from hypothesis import HealthCheck, settings

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Sizes so small that arrays of a few dozen elements meet many tiles, tasks, segments, slabs and buckets.
MINIATURE = {
    "small_size": 0,
    "task_size": 8,
    "tile_bytes": 256,
    "slab_results": 6,
    "fused_rows": (4, 1000),
    "long_row": 40,
    "bucket_size": 8,
    "shared_products": (1, 1 << 32),
    "product_task": 1,
    "cache_bytes": lambda: 0,
}
PATHS = {"small": ({}, 2), "serial": ({"small_size": 0}, 1), "parallel": (MINIATURE, 3)}


@pytest.fixture(autouse=True)
def _restore_settings():
    before = nbt.get_num_threads()
    yield
    tuning.forget_plans()
    nbt.set_num_threads(before)


def _take(name, monkeypatch):
    sizes, threads = PATHS[name]
    for size, value in sizes.items():
        monkeypatch.setattr(tuning, size, value)
    tuning.forget_plans()
    nbt.set_num_threads(threads)
    return name


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Run the test as small arrays go by default, then on one thread's kernels, then in parallel."""
    return _take(request.param, monkeypatch)


@pytest.fixture
def parallel(monkeypatch):
    _take("parallel", monkeypatch)
