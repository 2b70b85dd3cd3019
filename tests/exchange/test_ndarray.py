"""A tensor has an ndarray's common attributes and methods, and can be made from nested lists."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked
from tests.exchange.transformed import assert_as_numpy, assert_transforms

X = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4))
LAYOUTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2)[::-1, :, ::2],
    lambda x: np.broadcast_to(x[0].T, (2, 4, 3)),
]


def after(change):
    """Return a call that applies `change` to a copy that is not in C order."""

    def call(x):
        x = x.copy().T
        change(x)
        return x

    return call


def add_to_diagonal(x):
    x.flat[::5] += x.flat[1]


def from_parts(x):
    z = np.zeros_like(x, complex, shape=(3, 4))
    z.real, z.imag = x[0], x[1, 0]
    return (z * z * (1 + 2j)).real


CALLS = [
    lambda x: x.diagonal(1, 2, 1),
    lambda x: x.trace(-1, 1, 2),
    lambda x: x.conjugate().view(),
    lambda x: x.compress([0, 1, 1], 2),
    lambda x: x.take([-3, 30], mode="clip"),
    lambda x: x.round(2) + (x * 100).round(-1) + x,
    lambda x: x.argsort(0, "stable"),
    lambda x: x.argpartition(1)[..., 1],
    lambda x: np.sort(x[0, 0]).searchsorted(x[1], "right"),
    lambda x: x.reshape(6, -1, order="F") * x.flatten("F").reshape(6, 4),
    lambda x: np.stack([*divmod(x, 0.3), *divmod(7, x)]),
    lambda x: x.T.flat[[[1, -1]]] + x.T.flat[-7] + sum(x[0, :2].flat),
    after(lambda x: x.sort(0)),
    after(lambda x: x[1].fill(x[0, 0, 0])),
    after(lambda x: x.put([0, 7, -1, 7, 30], x[0, 0] * 2, "wrap")),
    after(lambda x: x.T.put([3, 2], x[0, 0, 0])),
    after(lambda x: x.flat.__setitem__([1, 20], 3)),
    after(lambda x: setattr(x, "real", x[0] * 2)),
    after(add_to_diagonal),
    after(lambda x: np.copyto(x, x[0] * 2, where=x > 1)),
    after(lambda x: np.copyto(x, 2)),
    after(lambda x: np.fill_diagonal(x[:, 0], x[0, 1] * 2)),
    after(lambda x: np.fill_diagonal(x[:, 0], 5, wrap=True)),
    after(lambda x: np.fill_diagonal(x[:2, :2], [5, 6, 7])),
    after(lambda x: np.place(x, x > 1, x[0, 0] * 2)),
    after(lambda x: np.put(x, [1, 5], v=x[0, 0] * 2)),
    after(lambda x: np.put_along_axis(x, x.argmax(1, keepdims=True), x[:, :1] * 2, 1)),
    after(lambda x: np.putmask(x, x > 1, x[0, :, 0] * 2)),
    from_parts,
]


@pytest.mark.parametrize("call", CALLS)
def test_methods_have_numpys_values_and_a_gradient(call):
    assert_as_numpy(call, X)


def test_methods_fuse_and_batch():
    def call(x):
        y = nbt.array([[x[0, 0, 0], 1, x.itemsize], x.trace(0, 0, 2), np.ones(3)], order="F")
        add_to_diagonal(y)
        y.sort()
        return y.ravel("F") * x.strides[0] * x.flags.c_contiguous

    assert_transforms(call, X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", "CFAK")
def test_the_order_option_means_what_it_does_in_numpy(layout, order):
    theirs, ours = layout(X), layout(nbt.asarray(X))
    assert_same(ours.ravel(order), theirs.ravel(order))
    assert ours.tobytes(order) == theirs.tobytes(order)
    if order != "K":
        assert_same(ours.reshape(2, -1, order=order), theirs.reshape(2, -1, order=order))
        assert ours.astype("f4", order).strides == theirs.astype("f4", order).strides
    if 0 not in theirs.strides:
        assert ours.copy(order).strides == theirs.copy(order).strides
        assert nbt.array(ours, order=order).strides == np.array(theirs, order=order).strides


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attributes_describe_the_memory(layout):
    theirs, ours = layout(X), layout(nbt.asarray(X))
    assert (ours.itemsize, ours.strides, len(ours.flat)) == (8, theirs.strides, theirs.size)
    for key in ("C_CONTIGUOUS", "F", "WRITEABLE", "ALIGNED"):
        assert ours.flags[key] is theirs.flags[key]
    assert [ours.item(5), ours.item(1, 1, 0), ours.item((0, 1, 1))] == [
        theirs.item(index) for index in (5, (1, 1, 0), (0, 1, 1))
    ]


def test_base_tells_a_view_from_a_copy_also_when_fused():
    x = nbt.ones((2, 2))
    assert x[0][:1].base is x and x.base is x.flatten().base is x[[0]].base is None
    fused = nbt.fuse(lambda x: x * (x.base is None))
    with pytest.warns(nbt.PerformanceWarning, match="base"):
        assert [fused(y).tolist() for y in (nbt.ones(2), x[0])] == [[1, 1], [0, 0]]


def test_a_tensor_can_be_made_read_only():
    x = nbt.zeros(2)
    other = x.detach()
    x.flags.writeable = False
    other[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        x.fill(2)
    x.flags.writeable = True
    x[1] = 3
    assert other.tolist() == [1, 3]


@pytest.mark.parametrize("name", ["base", "flags", "flat", "itemsize", "strides", "view"])
def test_programs_may_use_these_names_for_their_own_attributes(name):
    x = nbt.ones(2)
    setattr(x, name, "mine")
    assert getattr(x, name) == "mine" and getattr(nbt.ones(2), name) != "mine"


def test_the_parts_of_complex_numbers_can_be_set():
    z = nbt.zeros(2, complex)
    z.real, z.imag = [1, 2], np.inf
    z.real += 1
    assert z.tolist() == [complex(2, np.inf), complex(3, np.inf)]


def test_setting_a_part_fuses_and_batches():
    def call(x):
        z = nbt.zeros(x.shape, complex)
        z.real, z.imag = x, x[0]
        return (z * z).imag

    assert_transforms(call, X)


def test_a_view_as_another_dtype_shares_bytes_but_corrupts_no_gradient():
    w, x = tracked([1.0]), nbt.Tensor([2.0])
    loss = (w * x).sum()
    x.view(np.uint8)[:] = 0
    assert x.tolist() == [0]
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()
    assert_same(w.view(np.int64), np.ones(1).view(np.int64))
    assert_same(nbt.Tensor([1 + 2j]).view(float), [1.0, 2])


def test_the_builtin_round_takes_a_0d_tensor():
    assert (round(nbt.Tensor(2.5)), round(nbt.Tensor(2.567), 1).item()) == (2, 2.6)


def test_an_object_that_is_not_a_number_is_never_in_a_tensor():
    assert None not in nbt.ones(1) and "one" not in nbt.ones(1)


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (IndexError, "put: index 24", lambda x: x.put([0, 24], 1)),
        (ValueError, "put: mode", lambda x: x.put([0], 1, "fold")),
        (IndexError, "flat: index 24", lambda x: x.flat[24]),
        (ValueError, "item: .* 3 indices", lambda x: x.item(0, 0)),
        (ValueError, "fill: needs one number", lambda x: x.fill(X[0, 0])),
        (IndexError, "out of bounds", lambda x: x.compress([0, 0, 1], 0)),
        (ValueError, "argpartition: kth 4", lambda x: x.argpartition(4)),
        (ValueError, "ravel: order", lambda x: x.ravel("Z")),
        (ValueError, "trace: an axis is repeated", lambda x: x.trace(0, 1, 1)),
        (TypeError, "astype: cannot cast", lambda x: x.astype(int, casting="safe")),
        (TypeError, "use reshape", lambda x: x.view(-1)),
        (TypeError, "view: .* drop the gradient", lambda x: x.view(complex)),
        (ValueError, "read-only", lambda x: x.view(int).fill(0)),
        (TypeError, "no imaginary part", lambda x: setattr(x, "imag", 1)),
        (ValueError, r"array: the list is ragged.*\(4,\) and \(\)", lambda x: nbt.array([[x[0, 0], 1]])),
        (ValueError, "array: copy=False", lambda x: nbt.array(x, copy=False, order="F")),
        (ValueError, "fill_diagonal: needs a matrix", lambda x: np.fill_diagonal(x, 0)),
        (ValueError, "putmask: the mask has 1", lambda x: np.putmask(x, [True], 0)),
        (ValueError, "place: there are no values", lambda x: np.place(x, x > 0, [])),
        (IndexError, "out of bounds", lambda x: np.put_along_axis(x, np.array([[[0, 4]]]), 0, 2)),
        (TypeError, "use nbt.array", lambda x: nbt.Tensor([x, x])),
    ],
)
def test_bad_input_raises_before_a_write(error, match, call):
    x = tracked(X).copy()
    with pytest.raises(error, match=match):
        call(x)
    assert_same(x, X)


@pytest.mark.parametrize("make", [nbt.array, nbt.asarray])
@pytest.mark.parametrize("wrap", [nbt.Tensor, tracked])
@pytest.mark.parametrize(
    "nest",
    [
        lambda x: [x[0], x[1]],
        lambda x: [x[0], 2],
        lambda x: [x[0], True, np.float16(2)],
        lambda x: [x[0], 1j],
        lambda x: ([[x[1], x[0]], x], (np.ones(2, "i1"), range(2))),
    ],
)
def test_nested_lists_promote_as_in_numpy(make, wrap, nest):
    values = np.float32([1.5, 2.5])
    assert_same(make(nest(wrap(values))), np.array(nest(values)))
    assert_same(make(nest(wrap(values)), complex), np.array(nest(values), complex))


def test_a_list_of_bfloat16_keeps_its_type():
    assert nbt.array([nbt.Tensor(1, nbt.bfloat16)] * 2).dtype == nbt.bfloat16


def test_array_copies_and_keeps_the_graph():
    x = tracked([1.0, 2])
    assert not np.shares_memory(nbt.array(X).numpy(), X) and nbt.array(x, copy=None) is x
    assert_close(nbt.array(x, "float32", ndmin=3).sum().gradient(x)[0], [1.0, 1])
    leaf = nbt.array([1.0], ndmin=2, requires_grad=True)
    leaf.sum().backward()
    assert leaf.grad.tolist() == [[1]]
