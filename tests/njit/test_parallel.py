"""`prange` on the pool, in both sweeps."""

import numba
import numpy as np
import pytest

import nbtensor as nbt
from tests.njit import parallel_programs
from tests.njit.checks import check, defined, outcome
from tests.njit.parallel_programs import PROGRAMS, arguments


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_and_gradients(function):
    for count in (1, 3, 150):
        check(function, *arguments(count))


@pytest.mark.parametrize("function", [parallel_programs.reductions, parallel_programs.stencil])
def test_second_derivatives(function):
    check(function, *arguments(20), order=2)


@pytest.mark.parametrize("function", PROGRAMS)
def test_the_bits_do_not_depend_on_the_threads(function):
    compiled, found = nbt.njit(function), set()
    for threads in (1, 2, 5):
        nbt.set_num_threads(threads)
        leaves = [nbt.Tensor(x, requires_grad=True) for x in arguments(3001)]
        loss = sum((x * x).sum() for x in outcome(compiled, leaves))
        found.add(tuple(x.numpy().tobytes() for x in (loss, *loss.gradient(*leaves))))
    assert len(found) == 1


def test_both_sweeps_launch_tasks():
    forward, reverse = nbt.njit(parallel_programs.stencil).source(*arguments(9)).split("def ")[1:3]
    assert "launch(" in forward
    assert "launch(" in reverse


def test_a_loop_may_be_empty():
    check(parallel_programs.histogram, *arguments(0))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = t * 0.5 + m[i, 0]", "`t` is carried between iterations"),
        ("t += m[i, 0]\nm[i, 1] = t", "`t` is carried between iterations"),
        ("t = m[i, 0]", "`t` is carried between iterations"),
        ("m[i, 0] = m[i - 1, 0] * x[0]", "elements of `m` that another writes"),
        ("m[-i, 0] = m[1 - i, 0] * x[0]", "elements of `m` that another writes"),
        ("x[i % 5] *= 1 + m[i, 0] / 9", "elements of `x` that another writes"),
        ("x[:] = m[i] * m[i]\nt += x.max()", "the same elements of `x`"),
        ("t += m[i, 0]\nif m[i, 1] > 1:\n    break", "end early"),
    ],
)
def test_iterations_that_depend_on_each_other_run_in_order(body, reason):
    lines = body.replace("\n", "\n        ")
    function = defined(
        f"def f(m, x):\n    t = 0.0\n    for i in prange(len(m)):\n        {lines}\n    return t\n"
    )
    with pytest.warns(nbt.PerformanceWarning, match=f"(?s){reason}.*line 3"):
        check(function, *arguments(200))


def test_a_loop_may_start_anywhere():
    def scale(m, x, start):
        for i in nbt.prange(start, len(m)):
            m[i] *= x

    check(scale, *arguments(200), 7)


def test_an_error_within_a_task_is_raised():
    with pytest.raises(IndexError, match="index 3 is out of bounds for an axis of size 3"):
        nbt.njit(parallel_programs.rows)(np.ones((500, 5)), np.ones(3))


def test_a_dispatcher_keeps_its_own_setting():
    def total(x):
        found = 0.0
        for i in numba.prange(len(x)):
            found += x[i]
        return found

    assert "launch(" in nbt.njit(numba.njit(parallel=True)(total)).source(np.ones(3))
    assert "launch(" not in nbt.njit(numba.njit(total)).source(np.ones(3))
    assert "launch(" not in nbt.njit(parallel=False)(total).source(np.ones(3))
