"""The code that talks to a real GPU, against the stand-in library of `stand_in.c`. It needs a C compiler."""

import concurrent.futures
import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import tuning
from nbtensor._runtime.cuda import blas, discovery, gpu, images, nvidia
from nbtensor._runtime.cuda import driver as bindings
from tests.cuda.checks import Interface
from tests.runtime.cuda import stand_in
from tests.runtime.cuda.stand_in import CONTEXTS

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler and mprotect"
)

SOURCE = Path(__file__).with_name("stand_in.c")
MATRIX = np.arange(36.0).reshape(6, 6) % 7 + 9 * np.eye(6)


def forget_functions():
    for cached in (bindings.function, nvidia._context_getter, nvidia._blas_function):
        cached.cache_clear()
    tuning.forget_plans()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """In place of NVIDIA's compiler, a kernel's image is its name, and the simulator has its code."""
    path = tmp_path_factory.mktemp("driver") / "stand_in.so"
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", headers, SOURCE, "-o", path], check=True
    )
    library = ctypes.CDLL(str(path))
    driver, load = stand_in.Driver(library), nvidia.Nvidia.load

    def load_both(self, *arguments):
        driver.thread.kernel = driver.simulator.load(*arguments).handle
        return load(self, *arguments)

    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=str(path)))
    with pytest.MonkeyPatch.context() as patch:
        for name, module in {**stand_in.cupy_modules(driver), "cuda.pathfinder": finder}.items():
            patch.setitem(sys.modules, name, module)
        patch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
        patch.setattr(discovery, "opened", {})
        patch.setattr(bindings, "library", lambda: library)
        patch.setattr(nvidia, "PACKAGES", ())
        patch.setattr(nvidia.Nvidia, "load", load_both)
        patch.setattr(images, "ptx", lambda function, name, threads, capability: name)
        patch.setattr(images, "assembled", lambda code, capability: code.encode())
        forget_functions()
        yield driver
    forget_functions()


@pytest.fixture
def driver(installed):
    installed.thread.context = 0
    for notes in (installed.calls, installed.waits, installed.misuses):
        notes.clear()
    yield installed
    assert not installed.misuses
    assert not installed.failures


def on_host(x):
    return x.to("cpu").numpy()


def test_the_stand_in_has_each_function_that_we_call():
    defined = re.findall(r"(?m)^(?:CUresult|cublasStatus_t) (\w+)\(", SOURCE.read_text())
    assert sorted(defined) == sorted({*bindings.PARAMETERS, *blas.PARAMETERS})


def test_gpus_are_counted_and_named(driver):
    assert (nbt.cuda.device_count(), nbt.cuda.device_name("cuda:1")) == (2, "Stand-in 1")
    assert discovery.gpu_for("cuda").capability == tuple(stand_in.CAPABILITY.values())


@pytest.mark.parametrize(("size", "copy"), [(5, "cuMemcpyHtoDAsync_v2"), (10_000, "cuMemcpyHtoD_v2")])
def test_data_goes_there_through_a_kernel_and_back(driver, size, copy):
    a = np.arange(float(size))
    for _ in range(2):  # the first call also sends the layout
        driver.calls.clear()
        np.testing.assert_array_equal(on_host(-nbt.asarray(a, device="cuda")), -a)
    work = [name for name in driver.calls if name.startswith(("cuMemcpy", "cuLaunch"))]
    assert work == [copy, "cuLaunchKernel", "cuMemcpyDtoH_v2"]


@pytest.mark.parametrize(
    ("device", "before", "after"),
    [
        ("cuda", 0, CONTEXTS[0]),
        ("cuda:1", 0, 0),
        ("cuda", CONTEXTS[1], CONTEXTS[1]),
        ("cuda:1", CONTEXTS[0], CONTEXTS[0]),
    ],
)
def test_another_library_keeps_the_gpu_that_it_chose(driver, device, before, after):
    x = nbt.asarray(MATRIX, device=device)
    product = -x @ x
    np.testing.assert_array_equal(on_host(product), -MATRIX @ MATRIX)
    driver.thread.context = before
    nbt.cuda.synchronize(device)
    assert (driver.waits, driver.thread.context) == ([("host", discovery.gpu_for(device).number)], after)


def test_each_thread_finds_its_context_and_all_share_one_handle(driver):
    def work(k):
        x = nbt.asarray(MATRIX + k, device=f"cuda:{k % 2}")
        return on_host(-x @ x)

    nbt.empty_cache()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(8)))
    np.testing.assert_array_equal(found, [-(MATRIX + k) @ (MATRIX + k) for k in range(8)])
    assert len(driver.math_modes) == 2


@pytest.fixture(scope="module")
def step():
    return nbt.fuse(lambda x: -(x @ x), strict=True)


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_fused_call_outlives_the_handle_that_empty_cache_frees(driver, step, device):
    a = np.tile(MATRIX, (8, 8))
    for k in range(3):
        np.testing.assert_array_equal(on_host(step(nbt.asarray(a + k, device=device))), -((a + k) @ (a + k)))
        assert driver.math_modes
        nbt.empty_cache()
        assert not driver.math_modes
    assert "free_all_blocks" in driver.calls


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("function", "status", "error", "message"),
    [
        ("cuLaunchKernel", stand_in.ILLEGAL_ADDRESS, RuntimeError, "CUDA error 700 in .*: an illegal memory"),
        ("cuLaunchKernel", stand_in.OUT_OF_MEMORY, MemoryError, "CUDA error 2 in .*: out of memory"),
        ("cublasCreate_v2", 3, MemoryError, "cuBLAS error 3 on cuda"),
        ("cublasSetMathMode", 7, RuntimeError, "cuBLAS error 7 on cuda"),
        (blas.MULTIPLY, 13, RuntimeError, "cuBLAS error 13 on cuda"),
    ],
)
def test_a_failure_raises_and_the_next_call_works(driver, step, fused, function, status, error, message):
    a, call = np.tile(MATRIX, (8, 8)), step if fused else lambda x: -(x @ x)
    x = nbt.asarray(a, device="cuda")
    call(x), call(x), nbt.empty_cache()
    driver.failures[function] = status
    with pytest.raises(error, match=message):
        call(x)
    np.testing.assert_array_equal(on_host(call(x)), -(a @ a))
    assert len(driver.math_modes) == 1


def test_running_out_of_memory_says_how_much_was_wanted(driver):
    with pytest.raises(MemoryError, match=r"cuda:1 is out of memory: no room for 128\.0 MiB"):
        nbt.empty(2**24, device="cuda:1")


def test_cupy_factorizes_on_the_tensors_gpu(driver):
    q, r = nbt.linalg.qr(nbt.asarray(MATRIX, device="cuda:1"))
    np.testing.assert_allclose(on_host(q @ r), MATRIX, atol=1e-13)
    with pytest.raises(np.linalg.LinAlgError, match="inv: a matrix is singular"):
        nbt.linalg.inv(nbt.asarray(np.ones((2, 2)), device="cuda"))


def test_an_imported_array_is_found_on_its_gpu_and_its_stream_is_waited_for(driver):
    x, stream = nbt.asarray(MATRIX, device="cuda:1"), 0x7D00_0000_1000
    taken = nbt.asarray(Interface(x.__cuda_array_interface__["data"][0], x.shape, "<f8", x, stream=stream))
    assert (taken.device, driver.waits, driver.events) == ("cuda:1", [(gpu.OUR_STREAM, stream)], {})
    np.testing.assert_array_equal(on_host(taken), MATRIX)
