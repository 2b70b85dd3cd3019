"""An `njit` function as an op: its arguments, its writes and the transforms."""

import concurrent.futures
import functools
import pickle
import types

import numba
import numpy as np
import pytest

import nbtensor as nbt
from tests.njit.examples import RANDOM, X, Y, assert_same, plain_smooth, smooth


def smooth_by_ops(x, rate):
    levels = [0.0]
    for i in range(len(x)):
        levels.append(levels[-1] + rate * (nbt.sin(x[i]) - levels[-1]))
    return nbt.stack(levels[1:])


@nbt.njit
def scale_into(target, source):
    for i in range(len(target)):
        target[i] = source[i] * (target[i] + 1)


def scale_into_by_ops(target, source):
    for i in range(len(target)):
        target[i] = source[i] * (target[i] + 1)


# Arguments and results


def test_arrays_give_arrays_and_tensors_give_tensors():
    assert type(smooth(X, 0.5)) is np.ndarray
    assert type(smooth(X, nbt.Tensor(0.5))) is nbt.Tensor
    assert type(nbt.njit(lambda a, b=2: a * b)(1.5)) is np.float64
    assert_same(smooth(rate=np.float32(0.5), x=X.tolist()), plain_smooth(X, 0.5))


@pytest.mark.parametrize("x", [X[::-2], X.astype(">f8"), np.broadcast_to(0.5, 4), X[:0]])
def test_any_layout(x):
    assert_same(smooth(x, 0.3), plain_smooth(x, 0.3))


def test_an_argument_that_is_returned_is_the_same_object():
    x = nbt.Tensor(X)
    assert nbt.njit(lambda a, b: (b, a))(x, 2)[1] is x


def test_results_share_no_memory():
    @nbt.njit
    def twice(x):
        doubled = 2 * x
        return doubled, doubled, x[:-1]

    x = np.ones(100_000)
    found = [x, *twice(x), *twice(x)]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(found) for b in found[:k])


def test_the_ways_to_decorate():
    decorators = (
        nbt.njit(),
        nbt.njit("f8[:](f8[:], f8)", cache=True, fastmath=True),
        lambda f: nbt.njit(numba.njit(f)),
    )
    for decorate in decorators:
        assert_same(decorate(plain_smooth)(X, 0.5), plain_smooth(X, 0.5))
    assert (smooth.__doc__, smooth.py_func) == (plain_smooth.__doc__, plain_smooth)
    with pytest.raises(TypeError, match="no option paralel"):
        nbt.njit(paralel=True)


@pytest.mark.parametrize(
    "signature", ["f8(f8[:, ::1], f8)", ["(int64[:], float64)"], numba.f8(numba.f8[:], numba.f8)]
)
def test_a_signature_makes_an_integer_a_float(signature):
    assert nbt.njit(signature)(lambda _, x: x**30)(X, 10) == pytest.approx(1e30)


def test_a_wrapper_is_compiled_with_what_it_wraps():
    @functools.wraps(smooth)
    def doubled(x, rate):
        return 2 * smooth(x, rate)

    assert_same(nbt.njit(lambda x: doubled(x, 0.5))(X), 2 * plain_smooth(X, 0.5))


def test_a_custom_rule_is_not_dropped():
    custom = nbt.custom_vjp(lambda x: x * 2)
    with pytest.raises(TypeError, match="custom_vjp function would lose its own rules"):
        nbt.njit(lambda x: custom(x))(X)


def test_a_captured_object_may_be_new_at_each_read():
    class Model:
        settings = property(lambda _: types.SimpleNamespace(rate=3.0))

    model = Model()
    scaled = nbt.njit(lambda x: model.settings.rate * x)
    assert scaled(1.0) == scaled(1.0) == 3


def test_it_pickles():
    assert pickle.loads(pickle.dumps(scale_into)) is scale_into
    assert_same(pickle.loads(pickle.dumps(smooth))(X, 0.5), plain_smooth(X, 0.5))


def test_what_it_captures_is_read_at_each_call():
    settings, table, offset = types.SimpleNamespace(power=2), np.ones(6), [1]
    weight = nbt.Tensor(2.0, requires_grad=True)
    total = nbt.njit(lambda x: (weight * table * x**settings.power).sum() + offset[0])
    assert_same(total(X), 2 * (X**2).sum() + 1)
    settings.power, table[:], offset[0] = 3, 5, 0
    assert_same(total(X).gradient(weight), [5 * (X**3).sum()])
    table = np.ones((2, 1), np.int32)
    assert_same(total(X), 4 * (X**3).sum())


# Writes


def test_a_write_reaches_an_array_in_any_layout():
    m, expected = np.arange(12.0).reshape(6, 2), np.arange(12.0).reshape(6, 2)
    scale_into(m[::-1, 1], X)
    scale_into_by_ops(expected[::-1, 1], X)
    assert_same(m, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda z, y: (z, y), lambda z, y: (z, z), lambda z, y: (z[1:], z[:-1]), lambda z, y: (z[::-1], z),
        lambda z, y: (z[::2], z[1::2]), lambda z, y: (z[:3], nbt.broadcast_to(z[1], (3,))),
        lambda z, y: (nbt.ones(6), z),
    ],
)  # fmt: skip
def test_a_write_is_tracked_whatever_it_overlaps(views):
    def loss(x, y, write):
        z = x * x
        earlier, (target, source) = z[1:], views(z, y)
        write(target, source)
        return (z * y).sum() + earlier.sum() + (target**2).sum()

    gradient = nbt.value_and_grad(loss, (0, 1))
    assert_same(gradient(X, Y, scale_into), gradient(X, Y, scale_into_by_ops))
    assert_same(
        nbt.fuse(lambda x, y: gradient(x, y, scale_into), strict=True)(X, Y),
        gradient(X, Y, scale_into_by_ops),
    )


def test_arrays_that_overlap():
    found, expected = X.copy(), X.copy()
    scale_into(found[1:], found[:-1])
    scale_into_by_ops(expected[1:], expected[:-1])
    assert_same(found, expected)


def test_a_write_that_cannot_be_made_changes_nothing():
    @nbt.njit
    def both(a, b):
        a[0], b[0] = b[0] + 1, 7

    a, leaf = nbt.zeros(2), nbt.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot write to a leaf"):
        both(a, leaf)
    with pytest.raises(ValueError, match=r"(?s)writes to `b`, which is read-only.*a\[0\], b\[0\] = "):
        both(a, [1.0, 2.0])
    assert a.tolist() == [0, 0]
    with nbt.no_grad():
        both(a, leaf)
    assert leaf.tolist() == [7, 1]


def test_a_write_is_seen_by_the_graph_that_saved_its_target():
    w, x = nbt.Tensor(X, requires_grad=True), nbt.Tensor(Y)
    loss = (w * x).sum()
    scale_into(x, Y)
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_tracked_values_in_a_numpy_array_give_a_warning():
    with pytest.warns(nbt.GradientWarning, match="`target`"):
        scale_into(np.ones(6), nbt.Tensor(X, requires_grad=True))


def test_an_array_may_change_between_the_sweeps():
    product = nbt.njit(lambda x, y: (x * y).sum())
    x, y = nbt.Tensor(X, requires_grad=True), Y.copy()
    loss = product(x, y)
    y[:] = 0
    assert_same(loss.gradient(x), [Y])


# Transforms

TRANSFORMS = {
    "grad": lambda f: nbt.grad(lambda x, r: f(x, r) @ Y, (0, 1)),
    "jvp": lambda f: lambda x, r: nbt.jvp(f, (x, r), (Y, 2.0)),
    "jacobian": lambda f: nbt.jacobian(f, (0, 1)),
    "reverse jacobian": lambda f: nbt.jacobian(lambda x, r: f(x, r)[-2:]),
    "hessian": lambda f: nbt.hessian(lambda x, r: (f(x, r) ** 2).sum(), (0, 1)),
    "third order": lambda f: lambda x, r: nbt.grad(nbt.grad(nbt.grad(lambda r: f(x, r) @ Y)))(r),
    "vmap": lambda f: lambda x, r: nbt.vmap(f, (None, 0))(x, r * x),
    "vmap of grad": lambda f: lambda x, r: nbt.vmap(nbt.grad(lambda x: f(x, r) @ Y))(x[:, None] * x),
    "grad of vmap": lambda f: nbt.grad(lambda x, r: nbt.vmap(f)(x[:, None] * x, r * x).sum()),
    "nested vmap": lambda f: (
        lambda x, r: nbt.vmap(nbt.vmap(nbt.grad(lambda r: f(x, r) @ Y)))(r * x[:, None] * x)
    ),
    "grad of scan": lambda f: nbt.grad(
        lambda x, r: nbt.scan(lambda c, _: (f(c, r), None), x, length=3)[0] @ Y, 1
    ),
    "grad of fuse": lambda f: nbt.grad(lambda x, r: nbt.fuse(f, strict=True)(x, r) @ Y),
    "checkpoint": lambda f: nbt.grad(lambda x, r: nbt.autograd.checkpoint(lambda x: f(f(x, r), r))(x) @ Y),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    ours = TRANSFORMS[name](smooth)
    fused = nbt.fuse(ours, strict=True)
    for x, rate in ((X, 0.3), (Y, 0.6)):
        arguments = nbt.Tensor(x), nbt.Tensor(rate)
        expected = TRANSFORMS[name](smooth_by_ops)(*arguments)
        assert_same(ours(*arguments), expected)
        if name != "checkpoint":
            assert_same(fused(*arguments), expected)


def test_vmap_of_a_function_that_writes_and_multiplies():
    @nbt.njit
    def turned(v, m):
        for _ in range(3):
            v[:] = np.sin(m @ v)
        return v[0]

    rows, m = RANDOM.normal(size=(70, 6)), nbt.Tensor(RANDOM.normal(size=(6, 6)) / 3)
    gradient = nbt.value_and_grad(lambda m, v: turned(v * 1, m))
    expected = [gradient(m, nbt.Tensor(v)) for v in rows]
    assert_same(
        nbt.vmap(gradient, (None, 0))(m, rows), [nbt.stack(part) for part in zip(*expected, strict=True)]
    )


def test_a_graph_can_be_walked_twice():
    x = nbt.Tensor(X, requires_grad=True)
    loss = smooth(x, 0.5) @ Y
    assert_same(loss.gradient(x), loss.gradient(x))


def test_fuse_replays_a_function_that_names_numba():
    scale = 2.0

    @nbt.njit
    def padded(x, extra):
        out = np.zeros(len(x) + extra)
        for _ in range(extra):
            out = out * 0.5
        for i in numba.prange(len(x)):
            out[i] = scale * x[i]
        return out

    fused = nbt.fuse(lambda x: padded(x, 2) + 1, strict=True)
    assert fused(nbt.ones(2)).tolist() == [3, 3, 1, 1]
    scale = 3.0
    assert fused(nbt.ones(2)).tolist() == [4, 4, 1, 1]


def test_fuse_keeps_a_function_that_only_checks():
    @nbt.njit
    def validate(x):
        if x[0] < 0:
            raise ValueError("negative")
        return x

    fused = nbt.fuse(lambda x: validate(x) + 1, strict=True)
    assert fused(nbt.ones(1)).tolist() == [2]
    with pytest.raises(ValueError, match="negative"):
        fused(-nbt.ones(1))


def test_fuse_runs_plainly_if_a_shape_depends_on_values():
    positive = nbt.njit(lambda x: x[x > 0])
    with pytest.warns(nbt.PerformanceWarning, match="depends on values"):
        assert_same(nbt.fuse(lambda x: 2 * positive(x))(X), 2 * X[X > 0])


def test_threads_share_one_function():
    gradient = nbt.grad(lambda x: smooth(x, 0.1).sum())
    inputs = RANDOM.normal(size=(16, 20_000))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(gradient, inputs)], [*map(gradient, inputs)])


@pytest.mark.parametrize("x", [0.5, 800.0])
def test_exp_in_a_loop_that_cannot_be_vectorized(x):
    def iterate(x, steps):
        for _ in range(steps):
            x = np.exp(-x)
        return x

    assert float(nbt.njit(iterate)(x, 3)) == pytest.approx(iterate(x, 3))
