"""Float matrix products on our own kernels. Small integers keep the sums exact in any order."""

import itertools
import platform
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn import functional
from tests.checks import assert_close, assert_same, guarded, run_python

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype="float32"):
    return RANDOM.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1, 2100, 131), (5, 2100, 131), (17, 131, 2100), (101, 300, 523)])
def test_every_arrangement_of_sizes_and_layouts(sizes, dtype):
    for rows, depth, columns in (np.roll(sizes, shift) for shift in range(3)):
        a, b = integers(rows, depth, dtype=dtype), integers(depth, columns, dtype=dtype)
        for left, right in itertools.product("CF", repeat=2):
            assert_same(nbt.matmul(a.copy(left), b.copy(right)), a @ b)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["float32", nbt.bfloat16])
def test_the_edges_of_tiles_stay_within_their_operands(parallel, dtype, at_end):
    for rows, depth, columns in itertools.product((1, 4, 7, 25), (2, 9, 37), (1, 9, 16, 83)):
        a, b, bias = integers(rows, depth), integers(columns, depth), integers(columns)
        lefts = guarded(a, at_end), guarded(a.T, at_end).T
        rights = guarded(b.astype(dtype), at_end), guarded(b.T.astype(dtype), at_end).T
        for left, right in itertools.product(lefts, rights):
            assert_same(functional.linear(left, right, guarded(bias, at_end)), a @ b.T + bias)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 7), ()), ((), (3,)), ((2, 1, 7), (3,)), ((2, 3, 1), (2, 1)), ((3, 1), ()), ((2, 3, 20), (2, 3))],
)
def test_stacks_broadcast_and_may_be_strided(parallel, left, right):
    a, b = integers(*(left or (7,)), 40), integers(*right, 40, 18)
    assert_same(nbt.matmul(a, b), a @ b)
    assert_same(nbt.matmul(a[::-1, ..., :35], b[..., 5:, ::2]), a[::-1, ..., :35] @ b[..., 5:, ::2])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rows", [1, 7])
def test_stacks_may_have_any_memory_order(parallel, rows, dtype):
    a, b = integers(3, rows + 1, 34), integers(3, 34, 20, dtype=dtype)

    def with_memory_order(x, order):
        return x.transpose(order).copy().transpose(np.argsort(order))

    for first, second in itertools.product(itertools.permutations(range(3)), repeat=2):
        left, right = with_memory_order(a, first)[:, :rows], with_memory_order(b, second)
        for x, y in [
            (left, right),
            (left, right[0]),
            (right.mT, left.mT),
            (with_memory_order(left, first), right),
        ]:
            assert_same(nbt.matmul(x, y), x @ y)


def test_nan_and_infinity_reach_only_their_own_sums(parallel):
    a, b = integers(20, 33), integers(33, 21)
    a[-1, -1], b[3, -1], b[-1, 2] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    for rows, order in itertools.product((slice(None), slice(-2, None)), "CF"):
        np.testing.assert_array_equal(nbt.matmul(a[rows], b.copy(order)).numpy(), expected[rows])


def test_results_are_bitwise_equal_at_any_thread_count():
    a, b = RANDOM.standard_normal((2, 400, 700), np.float32)
    found = []
    for threads in (1, 2, 5):
        nbt.set_num_threads(threads)
        found.append([nbt.matmul(a[:rows], b.T).numpy().tobytes() for rows in (1, 12)])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("dtype", [nbt.float16, nbt.bfloat16])
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("transform", [lambda f: f, nbt.fuse])
def test_half_weights_are_never_converted_whole(dtype, rows, transform):
    x, w = integers(rows, 1000), integers(4000, 1000)
    halves, vectors = nbt.asarray(w.astype(dtype)), nbt.asarray(x)
    for product, expected in [
        (lambda: functional.linear(vectors, halves), x @ w.T),
        (lambda: functional.linear(vectors.astype(dtype), halves), (x @ w.T).astype(dtype)),
        (lambda: halves @ vectors.T, w @ x.T),
    ]:
        transform(product)()
        nbt.empty_cache()
        tracemalloc.start()
        found, (_, peak) = transform(product)(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_same(found, expected)
        assert peak < halves.nbytes


def test_gradients_of_mixed_weights_keep_their_dtypes():
    x, w, bias = integers(3, 8), integers(5, 8, dtype=nbt.bfloat16), integers(5)
    found = nbt.grad(lambda *parts: functional.linear(*parts).sum(), (0, 1, 2))(
        *map(nbt.asarray, (x, w, bias))
    )
    ones = np.ones((3, 5), np.float32)
    for ours, expected in zip(
        found, (ones @ w.astype("float32"), (ones.T @ x).astype(w.dtype), ones.sum(0)), strict=True
    ):
        assert_same(ours, expected)


@pytest.mark.parametrize("batch", [(2,), (3, 9)])
def test_a_bias_and_an_activation_join_a_fused_product(parallel, batch):
    def layer(x, w, bias):
        return functional.gelu(functional.linear(x, w, bias))

    arguments = [
        nbt.asarray(RANDOM.standard_normal(shape, np.float32)) for shape in ((*batch, 40), (21, 40), 21)
    ]
    assert [step.ops for step in nbt.explain(nbt.fuse(layer), *arguments).steps] == [
        ("linear", "linear", "gelu")
    ]
    assert_close(nbt.fuse(layer)(*arguments), layer(*arguments).numpy())


def overwritten(x, w):
    x[...] = nbt.tanh(x @ w)
    return x.copy()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (y := x @ w, nbt.tanh(y))[1] * y.sum(),
        lambda x, w: nbt.tanh(x @ w + w[:, :1]),
        lambda x, w: nbt.tanh(x @ w + w[:, 0]),
        lambda x, w: nbt.tanh(x @ w) + w[0],
        lambda x, w: nbt.tanh((x @ w).T + w[0]),
        lambda x, w: (y := x @ w) + y[0],
        lambda x, w: x @ w + 2 * w[0],
        lambda x, w: nbt.scan(lambda h, _: (nbt.tanh(h @ w + w[0]), None), x, None, length=3)[0],
        overwritten,
    ],
)
def test_what_only_resembles_an_activation_keeps_its_meaning(parallel, function):
    x, w = RANDOM.standard_normal((2, 24, 24)) / 4
    assert_close(
        nbt.fuse(function)(nbt.Tensor(x), nbt.Tensor(w)), function(nbt.Tensor(x), nbt.Tensor(w)).numpy()
    )


@pytest.mark.parametrize("transform", [lambda f: f, nbt.fuse])
def test_a_half_precision_product_is_rounded_only_after_its_bias(transform):
    x, w, bias = (
        nbt.full(shape, value, nbt.float16) for shape, value in [((4, 64), 32), ((8, 64), 32), (8, -1024)]
    )
    assert_same(transform(functional.linear)(x, w, bias), np.full((4, 8), 64512, np.float16))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64", "bool"])
@pytest.mark.parametrize("name", ["matmul", "dot", "inner", "vdot", "outer"])
def test_small_operands_may_be_strided_reversed_or_empty(name, dtype):
    square = integers(6, 6, dtype=dtype) * (1 + 2j if dtype == "complex128" else True)
    for n in (0, 1, 3):
        vectors = [square[1, :n], square[:n, 2], square[3, ::-2][:n], np.broadcast_to(square[0, 0], n)]
        matrices = [square[:n, :n], square[:n, :n].T, square[::-2, ::2][:n, :n]]
        for a, b in itertools.product(vectors + matrices * (name != "vdot"), repeat=2):
            assert_same(getattr(nbt, name)(a, b), getattr(np, name)(a, b))


@pytest.mark.filterwarnings("error")
def test_small_products_do_not_warn_and_propagate_zero_times_infinity():
    for left, right in [((1,), (1,)), ((1,), (1, 3)), ((3, 1), (1, 1)), ((2,), (2, 3)), ((3, 2), (2,))]:
        assert nbt.isnan(nbt.zeros(left) @ nbt.full(right, np.inf)).all()
        assert nbt.isnan(nbt.full(left, np.inf) @ nbt.zeros(right)).all()
        assert nbt.isinf(nbt.full(left, 1e300) @ nbt.full(right, 1e300)).all()


def test_an_unused_part_of_an_outer_product_leaks_no_nan():
    assert_same(nbt.grad(lambda x: nbt.outer(x, [np.inf, 2.0])[:, 1].sum())(nbt.ones(2)), [2.0, 2.0])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_with_a_vector_stay_within_their_operands(parallel, dtype, at_end):
    for stack, rows, depth in itertools.product([(), (3,)], (1, 3, 9, 150), (2, 37, 700)):
        a, v = integers(*stack, rows, depth, dtype=dtype), integers(*stack, 1, depth, dtype=dtype)
        for x in guarded(a, at_end), guarded(a.mT, at_end).mT:
            for y in guarded(v, at_end), v[..., ::-1], v[(0,) * len(stack)]:
                assert_same(nbt.matmul(x, y.mT), x @ y.mT)
                assert_same(nbt.matmul(y, x.mT), y @ x.mT)
                assert_same(nbt.vecdot(x, y), np.vecdot(x, y))
            assert_same(nbt.vecdot(x, x), np.vecdot(x, x))
            assert_same(nbt.vecdot(x[..., ::-1, :], x), np.vecdot(x[..., ::-1, :], x))


def test_long_sums_with_a_vector_are_accurate_at_any_thread_count():
    a = RANDOM.random((3 << 20,), np.float32)
    pairs = [(a, a), (a.reshape(3, -1), a[: 1 << 20]), (a[: 1 << 20], a.reshape(-1, 3))]
    for x, y in [
        *pairs,
        (a[:3000], a[:3_000_000].reshape(3000, -1)),
        (a[:300], a[:300_000].reshape(300, -1)),
    ]:
        found = set()
        for threads in (1, 2, 5):
            nbt.set_num_threads(threads)
            found.add(nbt.matmul(x, y).tobytes())
        assert len(found) == 1
        np.testing.assert_allclose(nbt.matmul(x, y).numpy(), x.astype(float) @ y.astype(float), rtol=2e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_an_x86_python_on_arm_windows_gets_x86_tiles():
    code = """
        import platform
        from nbtensor._kernels.cpu import tuning

        platform.machine = lambda: "ARM64"  # Windows names the hardware, even to an emulated process
        print(tuning.is_arm())
    """
    assert run_python(code) == "False"
