"""Forks, process pools and shared memory."""

import copy
import multiprocessing
import os
import pickle
import textwrap

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_same, run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")

FORKING = """
    import os, signal, threading, time

    def forked(work):
        if not (child := os.fork()):
            signal.alarm(200)
            os._exit(int(not work()))
        return child

    def statuses(children):
        return {os.waitpid(child, 0)[1] for child in children}
"""


def test_a_child_forked_during_kernels_has_a_pool_of_its_own():
    code = """
    x, square, done = nbt.ones(500_000), nbt.eye(300), threading.Event()

    def busy():
        while not done.is_set():
            (x + x).sum(), square @ square, nbt.linalg.inv(square)

    square @ square
    threading.Thread(target=busy).start()
    found = statuses(forked(lambda: (x + x).sum() == 1e6) for _ in range(10))
    done.set()
    print(found)
    """
    assert run_python(FORKING + code, NBTENSOR_NUM_THREADS=3) == "{0}"


def test_a_child_forked_during_a_first_import_or_compile_can_do_the_same(tmp_path):
    code = """
    def work():
        x = nbt.asarray(np.ones(50_000))
        return nbt.nn.functional.relu(x).numpy().all() and nbt.fft.fft(x[:4])[0] == 4

    (thread := threading.Thread(target=work)).start()
    children = []
    while thread.is_alive() and len(children) < 8:
        children.append(forked(work))
        time.sleep(0.005)
    print(statuses(children))
    """
    assert run_python(FORKING + code, NBTENSOR_CACHE_DIR=tmp_path) == "{0}"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_pool_of_processes_computes_into_shared_memory(method, tmp_path):
    job = """
        import nbtensor as nbt

        def fill(row):
            x = nbt.ones(row.shape, requires_grad=True)
            row += (x * x).sum().gradient(x)[0]
            return row[::-2]
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(job))
    code = f"""
        import multiprocessing
        sys.path.append({str(tmp_path)!r})
        import job

        table = nbt.to_shared(nbt.ones((4, 200_000)))
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            views = pool.map(job.fill, table)
        print(nbt.unique_values(table), np.shares_memory(views[3].numpy(), table[3].numpy()))
    """
    assert run_python(code) == "Tensor([3.]) True"


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex64"])
def test_other_copies_of_a_shared_tensor_hold_its_values(dtype):
    x = nbt.to_shared(nbt.ones((2, 3), getattr(nbt, dtype))).T
    for clone in (
        pickle.loads(pickle.dumps(x, 4)),
        pickle.loads(pickle.dumps(x, 5)),
        copy.deepcopy(x),
        copy.copy(x),
    ):
        assert nbt.is_shared(x) and not nbt.is_shared(clone)
        assert_same(clone, x.numpy())


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
def test_shared_memory_is_freed_with_its_last_view():
    before = len(os.listdir("/proc/self/fd"))
    view = nbt.to_shared(np.zeros((0, 3))).T
    assert len(os.listdir("/proc/self/fd")) > before
    del view
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_shared_tensor_and_all_its_views_take_one_descriptor():
    code = """
        import pickle, resource
        from multiprocessing.reduction import ForkingPickler

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tables = [nbt.to_shared(np.full(300, k)) for k in range(220)]
        views = pickle.loads(ForkingPickler.dumps([tables[-1][k:] for k in range(300)]))
        views[-1] += 1
        print(tables[-1][-2:].tolist())
    """
    assert run_python(code) == "[219, 220]"


def test_a_spawned_process_takes_two_views_of_one_shared_tensor():
    code = """
        import multiprocessing, operator

        table = nbt.to_shared(np.array([[1, 2], [10, 20]]))
        child = multiprocessing.get_context("spawn").Process(target=operator.iadd, args=tuple(table))
        child.start()
        child.join()
        print(table.tolist())
    """
    assert run_python(code) == "[[11, 22], [10, 20]]"


def test_joblib_limits_its_workers():
    code = """
        import joblib
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            print(joblib.Parallel(2)(joblib.delayed(nbt.get_num_threads)() for _ in range(2)))
    """
    assert run_python(code) == "[1, 1]"
