"""NumPy's functions and SciPy's ufuncs, called on tensors."""

import collections

import numpy as np
import pytest
import scipy.special

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked

MATRIX = np.array([[2.0, 0.5, 0.25], [0.75, 3, 0.125], [0.375, 1, 4]])
CALLS = [
    np.exp,
    scipy.special.expit,
    lambda x: MATRIX @ x - np.float64(2) * x,
    lambda x: np.concatenate([x, MATRIX], axis=1),
    lambda x: np.sum(x, axis=0, dtype=None, keepdims=True),
    lambda x: np.std(x, 1, ddof=1),
    lambda x: np.clip(x, 0.3, a_max=2.5),
    lambda x: np.where(x > 1.5, x, 0),
    lambda x: np.percentile(x, [10, 70], axis=0),
    lambda x: np.einsum("ij,jk", x, x, optimize=True),
    lambda x: np.vstack([x, x[0]]),
    lambda x: np.hstack([x[0], x[1, 1]]),
    lambda x: np.column_stack([x, x[0]]),
    lambda x: np.append(np.ravel(x), np.atleast_1d(x[0, 0])),
    lambda x: np.trace(np.stack([x, x * x], -1)),
    lambda x: np.linalg.solve(x, np.diagonal(x)),
    lambda x: np.linalg.norm(np.transpose(x), 2),
    lambda x: np.cross(x, x[0]),
    lambda x: np.split(x, 3)[1],
    lambda x: np.quantile(a=x, q=0.4),
    lambda x: np.tile(np.reshape(x, 9, order="C"), reps=2),
    lambda x: np.sort(x, 0, kind="stable"),
    lambda x: np.sum(x, 0, None, None, True),
    lambda x: np.linalg.svd(x, compute_uv=False),
    lambda x: np.linalg.outer(x[0], x[1]),
    lambda x: np.sum(x, 0, where=MATRIX > 1),
    lambda x: np.max(x, 1, None, False, 2.5, MATRIX < 4),
    lambda x: np.take(x, [-1, 11], mode="wrap"),
    lambda x: np.array([[x[0, 0], 1], x[1, 1:]], like=x) + np.ones(2, like=x),
    lambda x: np.reshape(x, 9, order="F") * np.ravel(x.T, "K"),
    np.cumsum,
    np.linalg.pinv,
]


@pytest.mark.parametrize("call", CALLS)
def test_numpys_functions_give_tensors_and_keep_the_graph(call):
    assert_close(call(tracked(MATRIX)), call(MATRIX))
    assert nbt.autograd.gradcheck(call, MATRIX)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.add(x, x, order="F"),
        lambda x: scipy.special.struve(0, x),
        lambda x: np.pad(x, 1, "mean"),
        lambda x: np.var(x, 0, mean=MATRIX[:1]),
    ],
)
def test_an_unsupported_call_falls_back_to_numpy_unless_it_would_drop_a_gradient(call):
    x = tracked(MATRIX)
    with pytest.raises(TypeError, match="would drop the gradient"):
        call(x)
    with nbt.no_grad():
        found = call(x)
    assert_same(found, call(MATRIX))


def test_functions_with_no_gradient_accept_tracked_tensors():
    x = tracked(MATRIX)
    assert (np.shape(x), np.size(x, 0)) == ((3, 3), 3)
    assert np.array_equal(x, MATRIX) and not np.allclose(x, 0)
    assert_same(np.argpartition(x, 1), np.argpartition(MATRIX, 1))


def test_a_tracked_value_is_never_written_into_an_array():
    array = np.zeros(3)
    array += nbt.ones(3)
    for write in (
        lambda x: array.__iadd__(x),
        lambda x: np.copyto(array, x),
        lambda x: np.add.at(array, [0, 1, 2], x),
    ):
        with pytest.raises(TypeError, match="would drop the gradient"):
            write(tracked(np.ones(3)))
    assert type(array) is np.ndarray and array.tolist() == [1, 1, 1]


def test_an_error_in_a_supported_function_does_not_fall_back_to_numpy():
    with pytest.raises(ValueError, match="broadcast"):
        np.add(tracked([1.0, 2]), np.ones(3))
    with pytest.raises(ValueError, match="cpu:1"):
        np.add(nbt.ones(1), nbt.ones(1, device="cpu:1"))


def test_out_may_be_a_tensor():
    out = nbt.zeros(2)
    assert np.multiply([1, 2], 2.0, out=out) is out and out.tolist() == [2, 4]


def test_a_write_through_the_view_that_np_flipud_returns_is_differentiated():
    x, base = tracked([1.0, 2]), nbt.zeros(2)
    np.flipud(base)[...] = x * [3, 5]
    assert base[0].gradient(x)[0].tolist() == [0, 5]


def test_deques_and_partial_outs_work_and_out_cannot_drop_a_gradient():
    x, whole = nbt.Tensor([1.5]), nbt.zeros(1)
    assert np.dstack(collections.deque([x, x])).shape == (1, 1, 2)
    assert [part.tolist() for part in np.modf(x, out=(None, whole))] == [[0.5], [1]]
    with pytest.raises(TypeError, match="would drop"):
        np.var(tracked([[1.0], [5]]), 0, None, whole, mean=np.zeros((1, 1)))
    assert whole.tolist() == [1]


@pytest.mark.parametrize(
    "call",
    [
        np.average,
        lambda x: np.vdot(x, x),
        lambda x: np.digitize(1.5, x),
        lambda x: np.sum(x, where=[True, False, True]),
        lambda x: np.min(x, initial=1),
        lambda x: scipy.special.gamma(x[2]),
    ],
)
def test_a_call_that_falls_back_to_numpy_returns_numpys_scalar(call):
    array = np.array([1.0, 2.0, 4.0])
    found = call(nbt.asarray(array))
    assert (type(found), found) == (type(call(array)), call(array))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_scipys_ufuncs_keep_their_dtypes_on_untracked_tensors(dtype):
    array = np.array([10, 30], dtype)
    for call in (scipy.special.gamma, lambda x: scipy.special.gammainc(2, x)):
        assert_close(call(nbt.asarray(array)), call(array))


def test_flat_compares_by_element():
    x = nbt.arange(4).reshape(2, 2).T
    assert (x.flat == 2).tolist() == (x.flat > x.T.flat).tolist() == [False, True, False, False]
