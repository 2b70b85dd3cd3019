"""Scalar Python as an op."""

import gc
import linecache
import math

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_gradients, assert_same, tracked
from tests.fusion import functions
from tests.fusion.functions import CASES, COLUMN, ROW, in_python

cases = pytest.mark.parametrize(
    ("function", "arrays"), CASES, ids=[function.__name__ for function, _ in CASES]
)


@cases
def test_values_are_those_of_python(function, arrays, parallel):
    assert_close(nbt.elementwise(function)(*arrays), in_python(function, *arrays), 200)


@cases
def test_gradients(function, arrays):
    op, floats = nbt.elementwise(function), [a[:7] for a in arrays if a.dtype.kind == "f"]
    order = 2 if function in (functions.kepler, functions.series) else 1
    assert_gradients(lambda *inputs: op(*inputs, *(a[:7] for a in arrays[len(floats) :])), floats, order)


def test_types_follow_the_tensors():
    series, x = nbt.elementwise(functions.series), COLUMN.astype(np.float32)
    assert_close(series(x, terms=5), in_python(functions.series, x.astype(float), 5).astype(np.float32))
    assert [series(*pair).dtype for pair in ((x.astype(np.float16), 2), (x[:0], np.int8(2)), (1, 2))] == [
        "float16",
        "float32",
        "float64",
    ]
    steps, many = nbt.elementwise(functions.steps_to_one)(np.uint8([1, 27, 6]))
    assert_same(steps, [0, 111, 8])
    assert_same(many, [False, True, False])


def test_the_branch_not_taken_leaks_no_nan():
    x = tracked([-1.0, 0.0, 4.0])
    assert nbt.elementwise(lambda x: math.sqrt(x) if x > 0 else 0)(x).sum().gradient(x)[0].tolist() == [
        0,
        0,
        0.25,
    ]


def test_it_fuses_with_its_neighbours():
    kepler = nbt.elementwise(functions.kepler)
    loss = nbt.fuse(lambda x, y: ((kepler(2 * x, y) - 1) ** 2).sum())
    x, y = tracked(COLUMN), tracked(ROW)
    steps = nbt.explain(lambda: loss(x, y).gradient(x, y)).steps
    assert [step.shape for step in steps if "loop" in step.ops] == [(5, 270)] * 2
    assert_close(loss(x, y), ((in_python(functions.kepler, 2 * COLUMN, ROW) - 1) ** 2).sum(), 200)


def test_a_closure_sees_new_values_and_captured_tensors_get_gradients():
    shift, gain = 1.0, tracked(3.0)
    op, other = nbt.elementwise(lambda x: gain * x + shift), nbt.elementwise(lambda x: -x)
    assert (op(2.0), other(2.0)) == (7, -2)
    shift = 5.0
    assert op(2.0) == 11 and op([1.0, 2.0]).sum().gradient(gain)[0] == 3


def test_a_cell_of_a_notebook(monkeypatch):
    cell, scope = "@nbt.elementwise\ndef twice(x):\n    return 2 * x\n", {"nbt": nbt}
    with pytest.raises(TypeError, match="source of twice cannot be found"):
        exec(compile(cell, "<lost>", "exec"), scope)
    monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), scope)
    assert scope["twice"]([1.5]).tolist() == [3]


def with_a_list(x):
    return sum([x, x])


def with_print(x):
    print(x)
    return x


def with_no_return(x):
    if x > 0:
        return x


def with_a_typo(x):
    return math.sine(x)


def with_recursion(x):
    return x if x < 1 else with_recursion(x / 2)


def with_a_raise(x):
    if x < 0:
        raise ValueError
    return x


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (with_a_list, "return sum"),
        (with_print, "print"),
        (with_no_return, "if x > 0"),
        (with_a_typo, "return math.sine"),
        (with_recursion, "return x if"),
        (with_a_raise, "raise ValueError"),
    ],
)
def test_what_cannot_compile_points_at_its_line(function, line):
    with pytest.raises(TypeError) as caught:
        nbt.elementwise(function)(ROW)
    _, place, shown = str(caught.value).splitlines()
    assert __file__ in place and shown.strip().startswith(line) and caught.value.__cause__ is None


def counts_down(n):
    count = 0
    while (n := n - 1) > 0:
        count += 1
    return count


def halvings(n):
    total = 0.0
    for k in range(4):
        total += n * 2**-k + (3 ** (k + 1) & n) + n**-2 + n ** (1 - n)
    return total


def backwards(n):
    total = 0
    for k in reversed(range(1, n)):
        total = total * 3 + k + (1, 2)[-1]
    for k in range(5):
        total += math.factorial(k) * n
    return total + (np.power(n, 2) & 1) + (1 if (n > 1) is True else 0)


def far_from_zero(n):
    x = n * 1e19
    return x - math.floor(x) + (x - int(x)) + math.hypot(n, 2, 6)


@pytest.mark.parametrize("function", [counts_down, halvings, backwards, far_from_zero])
def test_integers_act_as_in_python(function):
    assert_close(nbt.elementwise(function)([1, 3, 5]), np.array([function(n) for n in (1, 3, 5)]))


def test_no_loop_runs_for_an_empty_tensor():
    @nbt.elementwise
    def doubled(x):
        while x * x < 2:
            x *= 2
        return x

    assert doubled(nbt.zeros(0)).shape == (0,)


def test_a_float_that_was_not_assigned_is_nan():
    @nbt.elementwise
    def unset(x):
        if x > 0:
            y = x * 2
        return y

    assert_same(unset([1.0, -1.0]), [2.0, np.nan])


def test_a_lambda_from_a_lambda():
    assert_same(nbt.elementwise((lambda a: lambda x: x * a)(3.0))([2.0]), [6.0])


def test_second_derivatives_take_no_nan_from_a_branch_not_taken_or_a_zeroth_power():
    def powers(x):
        total = 0.0
        for k in range(4):
            total += x**k
        return total

    for function, point in ((lambda x: math.sqrt(x) * x if x > 0 else x * x, -1.0), (powers, 0.0)):
        assert nbt.grad(nbt.grad(nbt.elementwise(function)))(nbt.Tensor(point)).item() == 2


def test_a_jacobian_of_a_fitted_model_agrees_with_reverse_mode():
    @nbt.elementwise
    def curve(t, rate, height, unused):
        x = height
        while x > 0.5:
            x = x * math.exp(-rate * t)
        return x * height, math.floor(t) + 1.0

    def model(p):
        first, second = curve(np.linspace(1, 2, 9), p[0], p[1], p[1])
        return first + second + curve(1.5, p[0], p[0], p[2])[0] * p[np.arange(9) % 3]

    p = nbt.Tensor([0.7, 2.0, 3.0], requires_grad=True)
    rows = nbt.stack([y.gradient(p)[0] for y in model(p)])
    for _ in range(2):  # traced, and then replayed
        assert_close(nbt.jacobian(model)(p.detach()), rows, 100)


def test_what_is_fused_does_not_depend_on_the_garbage_collector():
    op, x = nbt.elementwise(functions.kepler), nbt.Tensor(COLUMN)
    gc.disable()
    try:
        steps = nbt.explain(lambda: op(x, ROW)).steps
    finally:
        gc.enable()
    assert len([step for step in steps if step.source]) == 1
