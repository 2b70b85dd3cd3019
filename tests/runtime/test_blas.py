"""Which BLAS is limited to one thread, and where products go if it cannot be."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

import nbtensor as nbt
from nbtensor._kernels.cpu import library_product, tuning
from nbtensor._runtime import blas_threads
from tests.checks import run_python

NARROW = (60_000, 20, 5)  # rows, depth and columns that BLAS gets on any processor, if it can be limited


def factors(rows, depth, columns):
    rng = np.random.default_rng(0)
    return [nbt.asarray(rng.normal(size=shape)) for shape in ((rows, depth), (depth, columns))]


@pytest.fixture
def fresh(monkeypatch):
    """A `monkeypatch`, with the cached choice of BLAS and the cached plans cleared before and after."""
    forget = blas_threads._called_by.cache_clear
    forget(), tuning.forget_plans()
    yield monkeypatch
    forget(), tuning.forget_plans()


def test_matrix_products_leave_blas_as_they_found_it():
    before, (a, b) = threadpoolctl.threadpool_info(), factors(*NARROW)
    expected = a.numpy() @ b.numpy()
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(lambda _: np.allclose((a @ b).numpy(), expected), range(12)))
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.skipif(sys.platform == "win32", reason="Windows goes by folders")
def test_the_blas_of_another_package_is_ignored(fresh):
    if not blas_threads.can_limit():
        pytest.skip("needs a BLAS that can be limited")
    controller = threadpoolctl.ThreadpoolController()
    foreign = SimpleNamespace(user_api="blas", threading_layer="openmp", check_symbols=("set_threads",))
    foreign.dynlib = SimpleNamespace(set_threads=ctypes.pythonapi.Py_IncRef)
    foreign.info = lambda: vars(foreign)
    before = blas_threads.with_one_thread(int)
    controller.lib_controllers.append(foreign)
    fresh.setattr(threadpoolctl.ThreadpoolController, "__init__", lambda x: vars(x).update(vars(controller)))
    blas_threads._called_by.cache_clear()
    assert blas_threads.can_limit() and blas_threads.with_one_thread(int) == before


def test_on_windows_a_wheel_has_its_own_blas_or_else_the_environments():
    paths = "numpy.libs/a.dll", "faiss_cpu.libs/b.dll", "Library/bin/c.dll"
    own, _, shared = loaded = [SimpleNamespace(filepath=path) for path in paths]
    assert blas_threads._by_folder(loaded, "numpy") == [own]
    assert blas_threads._by_folder(loaded, "scipy") == [shared]


@pytest.mark.parametrize("sizes", [NARROW, (101, 300, 133)])
def test_where_blas_cannot_be_limited_products_are_ours_with_the_same_bits_on_any_threads(fresh, sizes):
    fresh.setattr(blas_threads, "_called_by", lambda _: [SimpleNamespace(threading_layer="openmp")])
    fresh.setattr(tuning, "tiles_match_blas", lambda: False)
    fresh.delattr(library_product, "multiply")
    assert blas_threads.with_one_thread(int) == 1
    (a, b), found = factors(*sizes), []
    for threads in (1, 2, 3):
        nbt.set_num_threads(threads)
        found.append((a @ b).numpy())
    np.testing.assert_allclose(found[0], a.numpy() @ b.numpy(), 0, 1e-12)
    assert all(np.array_equal(x, found[0]) for x in found)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_accelerate_keeps_large_matrices_until_a_fork():
    code = """
        import os, types
        from nbtensor._kernels.cpu import library_product, matmul, tuning
        from nbtensor._runtime import blas_threads

        def goes_to_blas(*shape):
            x, calls = nbt.ones(shape), []
            library_product.multiply = lambda a, b, *_: calls.append(1) or a @ b
            assert (x @ x == shape[-1]).all()
            return bool(calls)

        matmul.tuning = types.SimpleNamespace(**vars(tuning) | {"is_arm": lambda: True})
        blas_threads.sys, blas_threads._called_by = types.SimpleNamespace(platform="darwin"), lambda _: []
        print(goes_to_blas(100, 64, 64), goes_to_blas(200, 200), flush=True)
        if not os.fork():
            print(goes_to_blas(200, 200), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code).split() == ["False", "True", "False"]
