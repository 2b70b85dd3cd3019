"""Random shapes, layouts, keys and special values, compared with NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nbtensor as nbt
from tests.checks import assert_same
from tests.samples import indexing

SIZES = st.sampled_from([0, 1, 1, 2, 3, 3, 5, 5, 33, 70])
SHAPES = st.lists(SIZES, max_size=4).map(tuple).filter(lambda shape: np.prod(shape) < 20_000)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]


@st.composite
def arrays(draw, shape, dtype, special=False):
    """Small whole numbers, so that sums are exact and ties are common, in a random layout."""
    random = np.random.default_rng(draw(st.integers(0, 99)))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    memory = np.empty([shape[axis] * abs(steps[axis]) for axis in order], dtype).transpose(np.argsort(order))
    array = memory[(*(slice(None, None, step) for step in steps), ...)]
    reach = draw(st.sampled_from([2, 100]))
    array[...] = random.integers(-reach, reach, shape)
    if special and array.dtype.kind == "f" and draw(st.booleans()):
        np.copyto(array, random.choice(SPECIAL, shape), "same_kind", random.random(shape) < 0.2)
    return array


@st.composite
def keys(draw, shape):
    random, key, axis = np.random.default_rng(draw(st.integers(0, 99))), [], 0
    picks, elided = draw(hnp.array_shapes(min_dims=0, max_dims=2, max_side=6)), False
    while axis < len(shape) and draw(st.integers(0, 5)):
        kind, size, used = (
            draw(st.sampled_from(["slice", "slice", "int", "array", "array", "mask", "new", "...", "bool"])),
            shape[axis],
            1,
        )
        if kind == "int" and size:
            key.append(draw(st.integers(-size, size - 1)))
        elif kind == "array" and size:
            own = [n if draw(st.booleans()) else 1 for n in picks]
            key.append(
                np.asarray(random.integers(-size, size, own), draw(st.sampled_from(["int64", "int8"])))
            )
        elif kind == "mask":
            used = draw(st.integers(1, len(shape) - axis))
            key.append(random.random(shape[axis : axis + used]) < 0.6)
        elif kind in ("new", "bool"):
            key.append(None if kind == "new" else draw(st.booleans()))
            used = 0
        elif kind == "..." and not elided:
            key.append(...)
            used, elided = draw(st.integers(0, len(shape) - axis)), True
        else:
            key.append(draw(st.slices(size)))
        axis += used
    return (*key, *[slice(None)] * (len(shape) - axis if elided else 0))


def assert_same_bits(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    assert tensor.numpy().tobytes() == expected.tobytes()


@given(st.data(), SHAPES, st.sampled_from(["float32", "int64", "int16", "bool"]))
def test_getitem(path, data, shape, dtype):
    array, key = data.draw(arrays(shape, dtype)), data.draw(keys(shape))
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            nbt.asarray(array)[key]
    else:
        result = nbt.asarray(array)[key]
        assert_same(result, expected)
        if isinstance(expected, np.ndarray):
            assert np.shares_memory(result.numpy(), array) == np.shares_memory(expected, array)


@given(st.data(), SHAPES, st.sampled_from(["float32", "int64", "int16"]))
def test_setitem(path, data, shape, dtype):
    array, key = data.draw(arrays(shape, dtype)), data.draw(keys(shape))
    expected, x = array.copy(), nbt.asarray(array)
    try:
        positions = np.arange(array.size).reshape(shape)[key]
    except IndexError:
        with pytest.raises(IndexError):
            x[key] = 1
    else:
        own = [n if data.draw(st.integers(0, 3)) else 1 for n in positions.shape]
        values = data.draw(
            arrays(own[data.draw(st.integers(0, len(own))) :], data.draw(st.sampled_from([dtype, "int64"])))
        )
        expected.put(positions, np.broadcast_to(values, positions.shape))  # in order, so the last write wins
        x[key] = values
    assert_same(x, expected)


@given(st.data(), SHAPES, st.sampled_from([operator.add, operator.floordiv, operator.mod, operator.lt]))
def test_broadcasting(path, data, shape, op):
    dtypes = data.draw(st.sampled_from([("float32", "float32"), ("int8", "float64"), ("uint16", "int32")]))
    a, b = (
        data.draw(
            arrays(
                [n if data.draw(st.booleans()) else 1 for n in shape[data.draw(st.integers(0, 1)) :]],
                dtype,
                True,
            )
        )
        for dtype in dtypes
    )
    with np.errstate(all="ignore"):
        assert_same(op(nbt.asarray(a), nbt.asarray(b)), op(a, b))


@given(st.data(), st.sampled_from([(70, 70), (5, 5)]))
def test_in_place_with_overlap(path, data, shape):
    array = data.draw(arrays(shape, "float32"))
    other = data.draw(
        st.sampled_from([lambda x: x, lambda x: x.T, lambda x: x[0], lambda x: x[::-1], lambda x: x[1, 1]])
    )
    expected, x = array + other(array), nbt.asarray(array)
    x += other(x)
    assert_same(x, expected)


@given(
    st.data(),
    SHAPES.filter(all),
    st.sampled_from(["float32", "int16"]),
    st.sampled_from(["sum", "max", "min", "argmax", "argmin"]),
)
def test_reductions(path, data, shape, dtype, name):
    array = data.draw(arrays(shape, dtype, True))
    axis = data.draw(
        st.sampled_from([None, *range(len(shape))]) if "arg" in name else hnp.valid_tuple_axes(len(shape))
    )
    with np.errstate(all="ignore"):
        assert_same(getattr(nbt, name)(array, axis), getattr(np, name)(array, axis))


@given(
    st.data(), SHAPES.filter(len), st.sampled_from(["float32", "float64", "uint64", "int16"]), st.booleans()
)
def test_ordering(path, data, shape, dtype, descending):
    array, axis = data.draw(arrays(shape, dtype, True)), data.draw(st.integers(0, len(shape) - 1))
    order, k = indexing.argsort(array, axis, descending), data.draw(st.integers(0, shape[axis]))
    assert_same(nbt.argsort(array, axis, descending=descending), order)
    assert_same_bits(nbt.sort(array, axis, descending=descending), np.take_along_axis(array, order, axis))
    mode = "largest" if descending else "smallest"
    assert_same(nbt.top_k(array, k, axis, mode=mode).indices, order.take(range(k), axis))
