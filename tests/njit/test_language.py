"""The Python that `njit` supports. Values must match Python's, and derivatives finite differences."""

import collections
import math
import sys

import numba
import numpy as np
import pytest

import nbtensor as nbt
from tests.njit.checks import check

RANDOM = np.random.default_rng(1)
X, Y, M = RANDOM.normal(size=7), RANDOM.normal(size=7), RANDOM.normal(size=(5, 6))
Pair = collections.namedtuple("Pair", "scale values")


def running_product(x):
    total = 1
    for value in x:
        total *= value
    return total


def squares_in_place(x):
    for i in range(len(x)):
        x[i] = x[i] * x[i]


def read_before_it_is_overwritten(x, y):
    total = 0.0
    for i in range(len(x)):
        old = x[i]
        x[i] = y[i]
        for j in range(len(x)):
            total += old * x[j] * x[j]
    return total


def newton(x):
    roots = np.empty_like(x)
    for i, value in enumerate(x):
        a = root = 1.0 + value * value
        while True:
            step = (root * root - a) / (2 * root)
            root -= step
            if abs(step) < 1e-14:
                break
        roots[i] = root
    return roots


def leaves_early(m):
    total = 0.0
    for i in range(m.shape[0]):
        for j in range(m.shape[1]):
            if m[i, j] < -0.5:
                continue
            if m[i, j] > 1.0 and i < 3:
                break
            total += m[i, j] * (1 + total)
            if i == 3 and j > 2:
                return total, m[i, j]
    return -total, 0


def follows_its_data(x, y):
    at, total = 0, 0.0
    for _ in range(12):
        at = int(abs(x[at]) * 10) % len(x)
        total = 0.5 * total + x[at] * y[at - 3]
        y[at] = total
    return total


def swaps_buffers(x, y):
    old, new = x.copy(), np.zeros(len(x), x.dtype)
    for _ in range(5):
        for i in range(1, len(x) - 1):
            new[i] = old[i] + 0.2 * y[i] * (old[i - 1] - 2 * old[i] + old[i + 1])
        old, new = new, old
    return old


def wide_stencil(x, y):
    out = np.zeros(len(x))
    for i in range(len(x) - 3, 1, -1):
        out[i] = x[i - 2] * x[i + 2] + y[0] * x[i + 1] + x[i]
    return out


def periodic(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = x[i - 1] * x[i] - x[(i + 1) % len(x)]
    return out


def rebinds_arrays(x):
    older, old = x, 2 * x
    for _ in range(6):
        older, old = old, np.sin(old * older)
    return older, old


def grows_an_array(x):
    found = x[:1] * 1.0
    for i in range(1, len(x)):
        found = np.concatenate((found * x[i], x[i : i + 1]))
    return found


def writes_through_views(m):
    row, column = m[1], m[:, 2]
    row[::2] *= column[:3]
    column += m.T[0] ** 2
    m[::-1, 0] = m[:, 0] * m[:, 1]
    return m[1:3].copy()


def _stepped(state, rate=0.1):
    position, speed = state
    return position + rate * speed, speed - rate * math.sin(position)


_DISPATCHED = numba.njit(lambda values, k: values[k] * values[k - 1])


def calls_others(x):
    state = x[0], x[1]
    for k in range(len(x)):
        state = _stepped(state, rate=_DISPATCHED(x, k))
    pair = Pair(state[0], x)
    return *_stepped(state), pair.scale * pair.values[2]


def uses_the_last_iteration(x):
    total = 0.0
    for i in range(len(x)):
        if i > 0:
            total += previous * x[i]  # noqa: F821
        previous = math.exp(x[i])
    return total * previous + i


def keeps_what_an_earlier_iteration_set(x):
    for value in x:
        if value > 0.5:
            large = value * value
    for i in range(len(x)):
        if i % 3 == 0:
            held = x[i]
        x[i] *= held
    return large


def large_constants(x):
    return (
        x[0] * (6.022 * 10**23) / 2**80,
        len(x) / 2**63 * 1e18 * x[1],
        math.log(10**30) * x[2],
        x[3] * sys.float_info.epsilon * 2**52,
    )


def adds_after_a_call_has_written(x):
    x[0] += squares_and_sums(x)
    return max(x) - min(x)


def squares_and_sums(x):
    squares_in_place(x)
    return x.sum()


def counts_by_hand(m):
    flat, k, total = m.ravel(), 0, 0.0
    for i in range(5):
        for j in range(i):
            total += flat[k] * m[i, j]
            k += 2
    return total * k


def iterates(x, y, m):
    total = 0.0
    for k, (a, b) in enumerate(zip(x, reversed(y)), 2):  # noqa: B905
        total += k * a * b * (0.5, 2, -1.0)[k % 3]
    for row in m:
        first, second = row[:2]
        total += first * second if k in (7, 8) and not -1 < first < 0 else 0
    for i, j in np.ndindex(m.shape):
        down, across = ((0, 1), (-1, 0), (-1, 1))[j % 3]
        total += m[i, j] * m[i + down, j - across]
    for part in (x, m):
        total *= part.mean()
    return total


def scalar_maths(x):
    total = 0.0
    for v in x:
        p = 0.1 + abs(v)
        total += (
            math.exp(v) * math.log(p) + math.atan2(v, p + 1) + math.erf(v) + p**v + p**-3 + p**0.5 + p**1.5
        )
        total += (
            np.tanh(v) + np.arcsinh(v) + math.hypot(v, 2.0) + math.log(p, 3) + np.log1p(p) + math.tan(v / 3)
        )
        total += (
            v % 0.3 + v // 0.3 + math.floor(v) * v + min(v, 0.2, p) + math.fmod(v, 0.3) + round(v, 1) + 2**v
        )
        total += math.lgamma(p) + math.lgamma(v - 3) + math.gamma(p)
    return total


def chooses_an_array(x, y):
    target = x if x[0] > y[0] else y
    target[1:] *= x[:-1]
    return target.sum()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (running_product, [X]), (squares_in_place, [X]), (read_before_it_is_overwritten, [X, Y]),
        (newton, [X]),
        (leaves_early, [M]), (follows_its_data, [X, Y]), (swaps_buffers, [X, Y]), (wide_stencil, [X, Y]),
        (periodic, [X]), (rebinds_arrays, [X]), (grows_an_array, [X]), (writes_through_views, [M]),
        (calls_others, [X]), (uses_the_last_iteration, [X]), (counts_by_hand, [M]), (iterates, [X, Y, M]),
        (scalar_maths, [X]), (chooses_an_array, [X, Y]), (keeps_what_an_earlier_iteration_set, [X]),
        (large_constants, [X]), (adds_after_a_call_has_written, [X]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)  # fmt: skip
def test_values_and_two_derivatives(function, arguments):
    check(function, *arguments, order=2)


@pytest.mark.parametrize("size", [0, 1, 2, 5, 6, 70])
@pytest.mark.parametrize("function", [swaps_buffers, wide_stencil])
def test_a_stencil_at_each_length(function, size):
    check(function, *np.random.default_rng(size).normal(size=(2, size)))


def test_a_running_product_through_zero():
    np.testing.assert_array_equal(nbt.grad(nbt.njit(running_product))(np.array([2.0, 0.0, 3.0])), [0, 6, 0])


def test_a_value_that_is_not_chosen_puts_no_nan_into_the_gradient():
    @nbt.njit
    def safe(x):
        total = 0.0
        for value in x:
            root = math.sqrt(value)
            total += root if value > 0 else 0.0
        return total + np.where(x > 0, np.log(x), 0.0).sum()

    np.testing.assert_array_equal(nbt.grad(safe)(np.array([4.0, 0.0, -1.0])), [0.5, 0, 0])


def typed(f, i, u):
    return (
        f[0] * 2, f[0] * 0.5, f[0] ** 2, f[0] / f[1], u[0] + u[1], u[0] - 9, i[0] // 2,
        math.exp(f[0]), i[0] > 0,
        f * 2, f * 0.5, f * i, i + i, u + u, i / i, f.sum(), u.sum(), np.maximum(f, 0), (i > 0) & (f > 0),
    )  # fmt: skip


def test_types_are_numbas():
    arguments = np.array([1.5, -2.5], np.float32), np.array([-7, 3], np.int32), np.array([3, 200], np.uint8)
    peer = numba.njit(typed)
    found, expected = nbt.njit(typed)(*arguments), peer(*arguments)
    for x, y, kind in zip(found, expected, peer.nopython_signatures[0].return_type, strict=True):
        assert x.dtype.name == str(getattr(kind, "dtype", kind))
        np.testing.assert_allclose(x, y, rtol=1e-6)


def test_float32_has_float32_gradients():
    x = nbt.Tensor(X, dtype="float32", requires_grad=True)
    (found,) = nbt.njit(swaps_buffers)(x, x * 2).sum().gradient(x)
    expected = nbt.grad(lambda x: nbt.njit(swaps_buffers)(x, x * 2).sum())(X)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-6)
