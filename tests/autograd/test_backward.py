import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked


def test_nothing_is_tracked_unless_asked():
    assert not (nbt.ones(2) * 2).requires_grad
    assert not (tracked([1.0]) > 0).requires_grad
    with pytest.raises(TypeError, match="only float and complex"):
        tracked([1])


def test_backward_accumulates_into_the_same_object():
    x = tracked([1.0, 2])
    x.sum().backward()
    first = x.grad
    (3 * x).sum().backward()
    assert x.grad is first
    assert_same(first, [4.0, 4])


def test_gradients_share_memory_with_nothing():
    x, y, seed = tracked([1.0, 2]), tracked([3.0, 4]), nbt.ones(2)
    z = x + y
    z.backward(seed)
    x.grad[0] = 9
    for other in (y.grad, z.grad, seed):
        assert_same(other, [1.0, 1])


def test_backward_fills_intermediates_that_are_still_held():
    x = tracked([1.0, 2])
    y = 2 * x
    (y * y + y).sum().backward()
    assert_same(y.grad, [5.0, 9])
    assert_same(x.grad, [10.0, 18])


def test_backward_frees_saved_values_unless_told_not_to():
    x = tracked(2.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 8


def test_gradient_touches_no_grad_and_frees_nothing():
    x = tracked(2.0)
    y = x * x
    z = y * x
    for _ in range(2):
        assert [slope.item() for slope in z.gradient(x, y, z)] == [12, 2, 1]
    assert x.grad is None


def test_gradient_needs_only_the_path_to_its_targets():
    x, w = tracked([1.0]), tracked([2.0])
    scale = nbt.ones(1)
    y = (w * scale + x).sum()
    scale[0] = 5
    assert_same(y.gradient(x)[0], [1.0])


def test_each_gradient_has_the_dtype_and_device_of_its_tensor():
    x = tracked([1.0, 2], nbt.float32)
    (x.astype(nbt.float64).to("cpu:1") * 2).sum().backward()
    assert (x.grad.dtype, x.grad.device, x.grad.tolist()) == (nbt.float32, "cpu", [2, 2])


def test_what_cannot_be_differentiated_says_what_to_do():
    x = tracked([1.0, 2])
    for target, advice in [
        (tracked(1.0), "not computed from"),
        (nbt.ones(2), "requires_grad"),
        (nbt.arange(2), "astype"),
    ]:
        with pytest.raises(RuntimeError, match=advice):
            x.sum().gradient(target)
    with pytest.raises(RuntimeError, match="gradient="):
        (x * 2).backward()
    with pytest.raises(ValueError, match="shape"):
        (x * 2).backward([1.0])


def test_no_grad_holds_in_its_own_thread_only():
    x, seen = tracked(1.0), []
    with nbt.no_grad():
        assert not (x * 2).requires_grad
        other = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        other.start()
        other.join()
    assert seen == [True] and (x * 2).requires_grad


def test_a_deep_graph_needs_no_recursion():
    x = y = tracked(0.0)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_a_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        y = nbt.exp(tracked([1.0]))
        memory = weakref.ref(y._array)
        del y
        assert memory() is None
    finally:
        gc.enable()


def test_the_fused_softmax_gradient_matches_the_rule(path):
    random = np.random.default_rng(0)
    x, weights = tracked(random.normal(size=(9, 70)), nbt.float32), random.normal(size=(9, 70))
    y = nbt.softmax(x)
    assert_close(
        y.gradient(x, gradient=weights)[0], y.gradient(x, gradient=weights, create_graph=True)[0].numpy()
    )


def test_a_seed_scales_the_gradient_and_broadcasting_is_summed_away():
    column, row = tracked([[1.0], [2]]), tracked([[1.0, 2, 3]])
    by_column, by_row = (column * row).sum().gradient(column, row, gradient=10)
    assert (by_column.tolist(), by_row.tolist()) == ([[60], [60]], [[30, 30, 30]])


def test_a_view_has_a_gradient_of_its_own_through_a_cast_to_half():
    x = tracked([2.0])
    spread = nbt.broadcast_to(x, (2, 2))
    (spread.astype(nbt.float16) * [1, 3]).sum().backward()
    assert (spread.grad.tolist(), x.grad.tolist()) == ([[1, 3], [1, 3]], [8])


def test_graphs_in_separate_threads_run_backward_at_once_into_a_shared_leaf():
    w, meeting = tracked(np.ones(50_000)), threading.Barrier(4, timeout=60)

    def work(_):
        for _ in range(10):
            y = w * 2
            y.register_hook(lambda g: meeting.wait() * 0 + g)
            y.sum().backward()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(work, range(4)))
    assert (w.grad == 80).all()


def test_the_gradient_of_a_summed_product_has_its_own_memory():
    x, y = nbt.ones(20_000, requires_grad=True), nbt.full(20_000, 2.0)
    ((x * y).sum() + (nbt.exp(x * 0) * y).sum() + (x * y).sum()).backward()
    (alone,) = (x * y).sum().gradient(x)
    alone += 1
    assert (x.grad == 4).all() and (alone == 3).all() and (y == 2).all()


def test_a_hook_that_updates_its_tensor_changes_no_other_gradient():
    x, w = nbt.full(20_000, 2.0, requires_grad=True), nbt.full(20_000, 3.0, requires_grad=True)

    def step(g):
        w[...] = w - g

    w.register_hook(step)
    (x * w).sum().backward()
    assert (x.grad == 3).all() and (w == 1).all()


@pytest.mark.parametrize("make", [nbt.Tensor, np.array])
def test_a_slice_keeps_the_bounds_that_it_was_given(make):
    w, start, loss = nbt.ones(4, requires_grad=True), make(0), 0
    for _ in range(2):
        loss = loss + w[start:][0]
        start += 1
    assert loss.gradient(w)[0].tolist() == [1, 1, 0, 0]
