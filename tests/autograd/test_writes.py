"""A write is differentiated, or raises. A gradient is never silently wrong."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import buffer_pool
from tests.checks import assert_gradients, assert_same, tracked


def view_taken_before_the_write(x, y):
    base = nbt.zeros((3, 3))
    row = base[1]
    base[:, 1] = x * y
    return row * row


def write_through_a_view(x, y):
    base = x[:, None] * y
    base.T[::-1][0] = y * y
    return base


def base_in_another_layout(x, y):
    base = nbt.asarray(np.zeros((6, 6))[::-2, 1::2].T)
    column = base[:, 2]
    base[[0, 2], 1:] = x[:2] * y[1:]
    return nbt.concat([column, base[0]])


def view_that_merges_transposed_axes(x, y):
    base = nbt.asarray(np.zeros((3, 4), order="F"))
    line = base.T.reshape(-1)[1::2]
    line[2:5] = x * y
    base[:, 0] = x
    return nbt.concat([line, base[1]])


def in_place_operators(x, y):
    z = x + 3
    z *= y
    z *= z
    z[1:] += z[:-1]
    z /= 1 + y * y
    z **= 2
    z[[0, 0]] -= x[:2]
    return z


def masked(x, y):
    z = x * y
    z[nbt.Tensor([True, False, True])] = 0
    return z + x


def time_steps(x, y):
    states = nbt.zeros((5, 3))
    states[0] = x
    for i in range(4):
        states[i + 1] = states[i] + 0.1 * nbt.sin(states[i] + y)
    return states


@pytest.mark.parametrize(
    "function",
    [
        view_taken_before_the_write,
        write_through_a_view,
        base_in_another_layout,
        view_that_merges_transposed_axes,
        in_place_operators,
        masked,
        time_steps,
    ],
)
def test_writes_differentiate(function, path):
    assert_gradients(function, list(np.random.default_rng(0).uniform(-1, 1, (2, 3))), order=2)


def test_a_leaf_can_be_written_only_under_no_grad():
    w = tracked([1.0, 2])
    head = w[:1]
    for target in (w, head):
        with pytest.raises(RuntimeError, match="leaf"):
            target[0] = 5
    with nbt.no_grad():
        w -= 1
    assert_same((head * 3).sum().gradient(w)[0], [3.0, 0])
    assert w.tolist() == [0, 1]


def test_backward_names_the_op_whose_value_was_overwritten_and_changes_no_grad():
    x, other = tracked([1.0, 2]), tracked(1.0)
    y = nbt.exp(x)
    loss = y.sum() + other
    y[0] = 0
    with pytest.raises(RuntimeError, match="exp needs its result"):
        loss.backward()
    assert other.grad is None


def test_an_unrecorded_write_to_a_computed_tensor_is_noticed():
    y = tracked([1.0, 2]) * 2
    y.detach()[0] = 0
    with pytest.raises(RuntimeError, match="no longer describes"):
        y.sum()


def test_numpy_cannot_write_a_tracked_tensor():
    assert not tracked([1.0]).numpy().flags.writeable
    assert not np.asarray(tracked([1.0])).flags.writeable


def test_memory_exported_after_it_was_saved_is_protected():
    w, batch = tracked([1.0, 1]), nbt.Tensor([1.0, 2])
    loss = (w * batch).sum()
    batch.numpy()[:] = 9
    assert_same(loss.gradient(w)[0], [1.0, 2])


def test_index_arrays_are_protected_too():
    x, index = tracked([1.0, 2, 3]), np.array([0, 0])
    loss = x[index].sum()
    index[:] = 99
    assert_same(loss.gradient(x)[0], [2.0, 0, 0])


def test_a_large_buffer_that_numpy_refills_raises():
    w, batch = tracked(1.0), np.ones(200_000)
    loss = (w * batch).sum()
    batch[:] = 2
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_a_large_index_that_numpy_corrupts_unnoticed_is_not_followed():
    x, index = tracked([1.0, 2]), np.zeros(200_000, np.int64)
    loss = x[index].sum()
    index[1] = 10**12
    with pytest.raises((IndexError, RuntimeError)):
        loss.backward()


@pytest.mark.parametrize(
    ("error", "write"),
    [
        (ValueError, lambda x: x.__setitem__(slice(None), [1, 2])),
        (ValueError, lambda x: x.__setitem__(x >= 0, [1, 2])),
        (IndexError, lambda x: x.__setitem__([True, False], 1)),
        (OverflowError, lambda x: x.__setitem__(..., 2**70)),
        (TypeError, lambda x: x.__iadd__(0.5)),
        (ValueError, lambda x: x.__iadd__(nbt.ones((2, 3), nbt.int64))),
        (ValueError, lambda x: x.__ipow__(nbt.Tensor([2, 2, -1]))),
        (ValueError, lambda x: x.__iadd__(nbt.arange(3, device="cpu:1"))),
    ],
)
def test_a_refused_write_changes_nothing(error, write, path):
    x = nbt.arange(3)
    with pytest.raises(error):
        write(x)
    assert_same(x, [0, 1, 2])


def test_a_target_may_index_itself(path):
    x = nbt.Tensor([2, 0, 1])
    x[x] = nbt.Tensor([70, 80, 90])
    assert_same(x, [80, 90, 70])


def stepped(steps, create_graph, layout):
    """A pendulum, written through views that were taken at the start."""
    rate, state = tracked(0.5), nbt.asarray(np.ones((steps + 1, 2), order=layout))
    position, speed = state.T
    for i in range(steps):
        position[i + 1] = position[i] + speed[i] / steps
        speed[i + 1] = speed[i] - rate * nbt.sin(state[[i, i], 0].mean()) / steps
    return state[-1].sum().gradient(rate, create_graph=create_graph)[0], rate


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("order", [1, 2])
def test_the_work_of_a_time_stepping_loop_is_linear_in_its_steps(order, layout, monkeypatch):
    monkeypatch.setattr(tuning, "small_size", 0)  # so that all memory comes from the pool
    allocated, empty = [], buffer_pool.empty
    monkeypatch.setattr(
        buffer_pool, "empty", lambda shape, dtype: allocated.append(np.prod(shape)) or empty(shape, dtype)
    )

    def elements(steps):
        allocated.clear()
        slope, rate = stepped(steps, order == 2, layout)
        assert (slope if order == 1 else slope.gradient(rate)[0]).item() != 0
        return sum(allocated)

    elements(200)  # the first launches also take scratch memory, which they keep
    assert elements(200) < 4.2 * elements(50)


def test_a_statement_may_read_what_it_overwrites(path):
    def diffuse(u, rate):
        u = u.copy()
        for _ in range(3):
            u[1:-1] += rate * nbt.sin(u[2:] - u[:-2]) * u[1:-1]
            u -= rate * u**3
            u[0] = nbt.cos(u[0])
        return u

    assert_gradients(diffuse, [np.linspace(0, 1, 6), np.array(0.3)], order=2)


def test_a_write_invalidates_only_the_saved_values_that_it_overlaps():
    w, table = tracked(1.0), nbt.Tensor([[1.0, 2], [3, 4]])
    left, right = (w * table[:, 0]).sum(), (w * table[:, 1]).sum()
    table[:, 1] = 0
    assert left.gradient(w)[0].item() == 4
    with pytest.raises(RuntimeError, match="multiply needs its input y"):
        right.backward()


def test_out_is_differentiated_and_must_be_a_tensor():
    x, out = tracked([1.0, 2]), nbt.zeros(3)
    nbt.exp(x, out=out[:2])
    nbt.sum(x, out=out[2])
    np.testing.assert_allclose(out.sum().gradient(x)[0], np.exp([1, 2]) + 1)
    with pytest.raises(TypeError, match="asarray"):
        nbt.exp(x, out=np.zeros(2))


def test_overwriting_all_of_a_buffer_drops_its_history():
    w, buffer = tracked([1.0, 2]), nbt.zeros(2)
    head = buffer[:1]
    for _ in range(2):
        buffer[...] = w * w
        head.sum().backward()
    buffer[...] = 0
    assert w.grad.tolist() == [4, 0] and not (head + 1).requires_grad
