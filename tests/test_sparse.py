"""Sparse matrices: shared memory, what SciPy may do to it, threads, and the compiler."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import nbtensor as nbt
from nbtensor import sparse
from tests.checks import assert_close, assert_same, guarded, tracked
from tests.fusion.replays import assert_alike, replayed


def scrambled(rows=4, columns=5, count=9, dtype=np.float64, index=np.int32):
    """Return a CSR matrix with unsorted indices, duplicates, and rows of very different lengths."""
    random = np.random.default_rng(0)
    indptr = np.searchsorted(np.sort(random.random(count) ** 2 * rows), np.arange(rows + 1))
    places = random.integers(columns, size=count).astype(index), indptr.astype(index)
    return scipy.sparse.csr_array((random.uniform(1, 9, count).astype(dtype), *places), (rows, columns))


def stencil(size=6):
    return scipy.sparse.diags_array([-1.0, 4, -1], offsets=[-1, 0, 1], shape=(size, size), format="csr")


def numbers(*shape):
    return np.random.default_rng(1).normal(size=shape)


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_memory_is_shared_and_later_values_are_seen(index):
    matrix, x = scrambled(index=index), numbers(5)
    a = sparse.asarray(matrix)
    assert (a.shape, a.T.shape, a.nnz, a.dtype, a.requires_grad) == ((4, 5), (5, 4), 9, np.float64, False)
    assert np.shares_memory(a.data.numpy(), matrix.data)
    matrix *= 2
    matrix.indices[0] = 3
    matrix.check_format()
    assert_close(a @ x, matrix @ x)
    matrix.sort_indices()
    assert_close(a @ x, matrix @ x)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia", "lil", "dok", "bsr"])
def test_every_scipy_format_makes_a_round_trip(form):
    dense = scrambled().toarray()
    a = sparse.asarray(scipy.sparse.csr_matrix(dense).asformat(form))
    assert_same(a.toarray(), dense)
    assert_same(pickle.loads(pickle.dumps(a.T)).toarray(), dense.T)
    assert np.array_equal(a.T.to_scipy().toarray(), dense.T)


@pytest.mark.parametrize("shape", [(), (3,), (2, 19)])
def test_products_match_and_have_the_same_bits_at_any_thread_count(shape, parallel):
    for matrix in (scrambled(700, 40, 2000), stencil(600), scrambled(3, 900, 50)):
        a, dense = sparse.asarray(matrix), matrix.toarray()
        x, y = numbers(*shape[:-1], a.shape[1], *shape[-1:]), numbers(*shape, a.shape[0])
        found = []
        for threads in (1, 3):
            nbt.set_num_threads(threads)
            data = tracked(matrix.data)
            found.append([a @ x, y @ a, *(a.with_data(data) @ x).sum().gradient(data)])
        slopes = np.moveaxis(x, max(-2, -x.ndim), 0).reshape(a.shape[1], -1).sum(1)[matrix.indices]
        for one, many, expected in zip(*found, [dense @ x, y @ dense, slopes], strict=True):
            assert_same(one, many.numpy())
            assert_close(one, expected, 1e4)


@pytest.mark.parametrize(
    ("left", "right"), [("int8", "int8"), ("bool", "bool"), ("int64", "float64"), ("float32", "float16")]
)
def test_dtypes_promote_as_in_numpy(left, right):
    matrix, x = scrambled(dtype=left), (20 * numbers(5)).astype(right)
    assert_close(sparse.asarray(matrix) @ x, matrix.toarray() @ x)
    assert_close(sparse.asarray(matrix).toarray(), matrix.toarray())


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_a_matrix_may_be_empty(shape):
    a = sparse.asarray(scipy.sparse.csr_array(shape), requires_grad=True)
    assert_same(a @ np.ones(shape[1]), np.zeros(shape[0]))
    assert_same(np.ones(shape[0]) @ a, np.zeros(shape[1]))
    assert_same(a.toarray(), np.zeros(shape))
    assert (a @ np.ones(shape[1])).sum().gradient(a.data)[0].shape == (0,)


def test_scaling_takes_scalars_and_passes_gradients():
    matrix, scale = scrambled(dtype=np.float32), tracked(3.0)
    a = sparse.asarray(matrix)
    assert_close((-(np.float32(3) * a * 2) / 4).toarray(), -1.5 * matrix.toarray())
    assert_close((scale * a).data.sum().gradient(scale)[0], matrix.data.sum(dtype=np.float64))


def test_bad_arguments_are_refused():
    a, arrays = sparse.asarray(scrambled()), ([1.0], [0], [0, 1])
    for error, message, call in [
        (ValueError, "inner sizes", lambda: a @ 2.0),
        (ValueError, "inner sizes", lambda: np.ones(5) @ a),
        (TypeError, "must be dense", lambda: a @ a.T),
        (TypeError, "scalar", lambda: a * np.ones(9)),
        (TypeError, "toarray", lambda: nbt.exp(a)),
        (ValueError, "9 values", lambda: a.with_data(np.ones(8))),
        (TypeError, "needs a sparse matrix", lambda: sparse.asarray(np.eye(2))),
        (ValueError, "two axes", lambda: sparse.asarray(scipy.sparse.coo_array([1.0, 0.0]))),
        (ValueError, "indptr a vector of length 3", lambda: sparse.csr_array(arrays, (2, 2))),
        (ValueError, "no room", lambda: sparse.csr_array(([1.0], [0], [0]), (0, 2))),
        (ValueError, "index 2 is out of bounds", lambda: sparse.csr_array(([1.0], [2], [0, 1]), (1, 2))),
        (TypeError, "integers", lambda: sparse.csr_array(([1.0], [0.0], [0, 1]), (1, 2))),
        (np.linalg.LinAlgError, "square", lambda: sparse.solve(a, np.ones(4))),
    ]:
        with pytest.raises(error, match=message):
            call()


# Each is the array to damage (0 for indices, 1 for indptr), a position in it, and the bad value.
DAMAGE = [(0, 7, 6), (0, 0, -1), (0, 15, 2**31 - 1), (1, 0, 1), (1, 3, -(2**31)), (1, 2, 99), (1, 6, 15)]
USES = [
    lambda a, x: a @ x,
    lambda a, x: x @ a,
    lambda a, x: a.toarray(),
    lambda a, x: sparse.solve(a, x),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("at_end", [False, True])
def test_a_damaged_pattern_raises_eagerly_and_in_a_replay(use, at_end, parallel):
    matrix, fused, x = stencil(), nbt.fuse(use, strict=True), nbt.asarray(guarded(numbers(6), at_end))
    data, *pattern = (guarded(x, at_end) for x in (matrix.data, matrix.indices, matrix.indptr))
    a = sparse.csr_array((data, *pattern), (6, 6))
    expected = fused(a, x)
    for which, place, value in DAMAGE:
        before, pattern[which][place] = pattern[which][place], value
        for function in (use, fused):
            with pytest.raises(ValueError, match="the pattern is damaged"):
                function(a, x)
        pattern[which][place] = before
    assert_alike(replayed(fused, a, x), expected)


def drop_an_entry(matrix):
    matrix.data[0] = 0
    matrix.eliminate_zeros()


@pytest.mark.parametrize(
    "change",
    [
        drop_an_entry,
        lambda matrix: matrix.sum_duplicates(),
        lambda matrix: matrix.T.sort_indices(),
        lambda matrix: matrix.resize((4, 9)),
        lambda matrix: setattr(matrix, "data", 2 * matrix.data),
    ],
)
def test_what_scipy_rearranges_raises_rather_than_going_stale(change):
    matrix, x = scrambled(), nbt.ones(5)
    a = sparse.asarray(matrix)
    values = a.data.copy()

    def product(values):
        return a.with_data(values) @ x

    fused = nbt.fuse(product)
    fused(values)
    change(matrix)
    for function in (product, fused):
        with pytest.raises(ValueError, match="wrap it again"):
            function(values)
    assert_close(sparse.asarray(matrix) @ np.ones(matrix.shape[1]), matrix.sum(1))


def test_a_gradient_is_of_the_pattern_that_the_product_saw():
    matrix, x = scrambled(), tracked(numbers(5))
    expected, loss = matrix.sum(0), (sparse.asarray(matrix) @ x).sum()
    matrix.indices[:] = 0
    assert_close(loss.gradient(x)[0], expected)


def test_a_fused_function_reads_each_matrix_afresh():
    matrix, x = scrambled(), nbt.asarray(numbers(5))
    captured = sparse.asarray(matrix, requires_grad=True)
    fused = nbt.fuse(lambda given, x: (captured @ x) @ given, strict=True)
    fused(sparse.asarray(matrix.copy()), x)
    other = matrix.copy()
    matrix.data *= 2
    other.indices[:] = other.indices[::-1].copy()
    found = replayed(fused, sparse.asarray(other), x)
    assert_close(found, (matrix @ x.numpy()) @ other)
    assert_alike(*(y.sum().gradient(captured.data) for y in (found, (captured @ x) @ sparse.asarray(other))))


def test_conjugate_gradients_compile_with_no_step_in_python():
    matrix, b = stencil(30), numbers(30)

    @nbt.fuse(strict=True)
    def solve(a, b):
        def step(state):
            x, r, p = state
            q = a @ p
            alpha = (r @ r) / (p @ q)
            left = r - alpha * q
            return x + alpha * p, left, left + (left @ left) / (r @ r) * p

        return nbt.while_loop(lambda state: state[1] @ state[1] > 1e-26, step, (0 * b, b, b))[0]

    assert_close(solve(sparse.asarray(matrix), b), np.linalg.solve(matrix.toarray(), b), 1e4)
    assert "Python" not in str(nbt.explain(solve, sparse.asarray(matrix), b))


def test_gradients_compile_with_no_step_in_python():
    a = sparse.asarray(stencil())
    slopes = nbt.fuse(nbt.grad(lambda data, x: (a.with_data(data) @ x).sum(), (0, 1)), strict=True)
    steps = str(nbt.explain(slopes, a.data.copy(), nbt.ones(6)))
    assert "sparse.sampled_matmul" in steps and "sparse.matmul" in steps and "Python" not in steps


def test_gradients_flow_through_a_scan():
    a, x = sparse.asarray(stencil(), requires_grad=True), tracked(numbers(6))
    last = nbt.scan(lambda x, _: (a @ x, None), x, None, length=3)[0]
    assert_alike(*(y.sum().gradient(a.data, x) for y in (last, a @ (a @ (a @ x)))))


def test_one_factorization_serves_gradients_and_later_solves_until_the_values_change(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda matrix: calls.append(1) or splu(matrix))
    matrix, b = stencil(), numbers(6)
    matrix.data += numbers(16) / 4
    a = sparse.asarray(matrix, requires_grad=True)
    (slope,) = sparse.solve(a, b).sum().gradient(a.data, create_graph=True)
    slope.sum().backward()
    assert_close(sparse.solve(a.T, b), np.linalg.solve(matrix.toarray().T, b))
    assert len(calls) == 1
    fused = nbt.fuse(nbt.value_and_grad(lambda data: sparse.solve(a.with_data(data), b).sum()), strict=True)
    for count, scale in enumerate([1, 2, 3], 2):
        value, _ = fused(nbt.Tensor(scale * matrix.data))
        assert_close(value, np.linalg.solve(scale * matrix.toarray(), b).sum())
        assert len(calls) == count
    matrix.data *= 2
    assert_close(sparse.solve(a, b), np.linalg.solve(matrix.toarray(), b))


def test_solve_leaves_scipys_indices_alone_and_adds_duplicates():
    matrix, b = scrambled(4, 4, 30, np.int64, np.int64), numbers(2, 4, 3)
    indices = matrix.indices.copy()
    assert_close(sparse.solve(matrix, b), np.linalg.solve(matrix.toarray(), b), 1e3)
    assert np.array_equal(matrix.indices, indices)


def test_solve_refuses_a_singular_matrix_and_gives_nan_for_one_that_is_not_finite():
    for dense in ([[1.0, 2], [2, 4]], [[1.0, 2], [0, 0]], [[0.0, 0], [0, 0]]):
        with pytest.raises(np.linalg.LinAlgError, match="singular"):
            sparse.solve(scipy.sparse.csr_array(dense), np.ones(2))
    assert_same(sparse.solve(scipy.sparse.csr_array([[0, 2], [1, 0]]), [2, 3]), [3.0, 1.0])
    assert_same(sparse.solve(scipy.sparse.csr_array([[np.inf, 2], [1, 0]]), [2, 3]), [np.nan, np.nan])


def test_a_shallow_copy_notices_scipys_sort():
    matrix = scipy.sparse.csr_array(([1.0, 2.0], [1, 0], [0, 2]), (1, 2))
    doubled = copy.copy(2 * sparse.asarray(matrix))
    matrix.sort_indices()
    with pytest.raises(ValueError, match="sorted the indices"):
        doubled @ [1.0, 10.0]
