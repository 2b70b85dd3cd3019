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
            (grad,) = (x * x).sum().gradient(x)
            if not np.array_equal(nbt.sort(grad).numpy(), np.sort(2 * array)):
                return False
        return True

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(work, range(8)))


def test_idle_workers_use_no_processor_and_do_not_hold_up_the_exit():
    code = """
        import threading, time

        x = nbt.ones(1_000_000)
        x + x
        time.sleep(1)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before < 0.05)
        threading.Thread(target=lambda: any(x + x is None for _ in iter(int, 1)), daemon=True).start()
        time.sleep(0.05)
    """
    assert run_python(code, NBTENSOR_NUM_THREADS=4) == "True"


def test_threadpoolctl_sees_the_pool_and_limits_it():
    nbt.set_num_threads(3)
    assert [
        pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "nbtensor"
    ] == [3]
    for api, expected in ((None, 1), ("nbtensor", 1), ("blas", 3)):
        with threadpoolctl.threadpool_limits(1, api):
            assert nbt.get_num_threads() == expected
    assert nbt.get_num_threads() == 3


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
    assert run_python("print(nbt.get_num_threads())", NBTENSOR_NUM_THREADS=7, OMP_NUM_THREADS=1) == "7"
    assert run_python("print(nbt.get_num_threads())", NBTENSOR_NUM_THREADS="", OMP_NUM_THREADS="1,4") == "1"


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
