import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import nbtensor as nbt
from nbtensor._runtime import thread_count
from nbtensor._runtime.kernel import Kernel
from tests.checks import run_python, tracked


def test_many_threads_compute_and_differentiate_at_once():
    def work(seed):
        array = np.random.default_rng(seed).normal(size=100_000)
        for _ in range(20):
            x = tracked(array)
            (slope,) = (x * x).sum().gradient(x)
            if not np.array_equal(nbt.sort(slope).numpy(), np.sort(2 * array)):
                return False
        return True

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(work, range(6)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_kernels_has_a_pool_of_its_own():
    code = """
        import os, threading

        x, square, done = nbt.ones(500_000), nbt.eye(300), threading.Event()

        def busy():
            while not done.is_set():
                (x + x).sum(), square @ square, nbt.linalg.inv(square)

        square @ square
        threading.Thread(target=busy).start()
        statuses = []
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(int((x + x).sum().item() != 1e6))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        print(set(statuses))
    """
    assert run_python(code, NBTENSOR_NUM_THREADS=3) == "{0}"


@Kernel
def tally(task, counts):
    counts[task] += 1


@pytest.mark.parametrize("tasks", [0, 1, 3, 1000])
def test_each_task_runs_once(tasks):
    nbt.set_num_threads(4)
    counts = np.zeros(tasks + 1, np.int64)
    for _ in range(200):
        tally.run(tasks, counts)
    assert counts.tolist() == [200] * tasks + [0]


def test_the_environment_sets_the_count():
    assert run_python("print(nbt.get_num_threads())", NBTENSOR_NUM_THREADS=7) == "7"


def test_bad_counts_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="from 1 to"):
        nbt.set_num_threads(0)
    with monkeypatch.context() as patch:
        patch.setenv("NBTENSOR_NUM_THREADS", "many")
        patch.setattr(thread_count, "_count", None)
        with pytest.raises(ValueError, match="NBTENSOR_NUM_THREADS"):
            nbt.get_num_threads()


def test_a_container_quota_limits_the_count(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("50000 100000")
    monkeypatch.delenv("NBTENSOR_NUM_THREADS", raising=False)
    monkeypatch.setattr(thread_count, "CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr(thread_count, "_count", None)
    assert nbt.get_num_threads() == 1


def test_matrix_products_leave_blas_as_they_found_it():
    before, x = threadpoolctl.threadpool_info(), nbt.ones((300, 300))
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(lambda _: bool((x @ x == 300).all()), range(40)))
    assert threadpoolctl.threadpool_info() == before
