"""`njit` on a GPU: `prange` loops and whole-array expressions become kernels."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._njit import routine
from tests.njit import parallel_programs
from tests.njit.checks import check
from tests.njit.parallel_programs import PROGRAMS, arguments

pytestmark = pytest.mark.gpu


def on_gpu(count):
    return [nbt.Tensor(x, device="cuda") for x in arguments(count)]


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_and_gradients(function):
    check(function, *arguments(300), device="cuda")


def test_second_derivatives():
    check(parallel_programs.periodic, *arguments(9), device="cuda", order=2)


def test_a_thread_takes_several_iterations_of_a_long_reduction():
    check(parallel_programs.reductions, *arguments(9000), device="cuda", order=0)


def test_a_call_starts_again_when_its_threads_run_out_of_memory(monkeypatch):
    monkeypatch.setattr(routine, "INITIAL_GPU_ARENA", 64)
    check(parallel_programs.local_arrays, *arguments(300), device="cuda")


def test_a_fused_gradient():
    compiled = nbt.njit(parallel_programs.rows)
    slope = nbt.fuse(nbt.grad(lambda m, x: compiled(m, x).sum()), strict=True)
    for count in (40, 40):
        np.testing.assert_allclose(slope(*on_gpu(count)).to("cpu").numpy(), slope(*arguments(count)))


def test_an_index_out_of_range():
    with pytest.raises(IndexError, match="index 3 is out of bounds for an axis of size 3"):
        nbt.njit(parallel_programs.rows)(on_gpu(5)[0], nbt.ones(3, device="cuda"))


def test_a_serial_loop_is_refused():
    with pytest.raises(TypeError, match=r"(?s)must be a prange loop.*for i in prange"):
        nbt.njit(parallel_programs.rows, parallel=False)(*on_gpu(5))


def test_a_loop_whose_iterations_depend_on_each_other_is_refused():
    @nbt.njit
    def running(m, x):
        for i in nbt.prange(1, len(m)):
            m[i, 0] = m[i - 1, 0] * x[0]

    with pytest.raises(TypeError, match="cannot run on a GPU, because an iteration may use"):
        running(*on_gpu(5))
