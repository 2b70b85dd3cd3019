import gc
import sys
import tracemalloc
from xml.etree import ElementTree

import numba
import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.autograd import checkpoint, detect_anomaly, draw, gradcheck, leaves
from nbtensor.autograd._checkpoint import _CheckpointTape
from tests.checks import assert_close, assert_same, tracked


@numba.njit
def decayed(x, rate):
    y = x.copy()
    for i in range(1, len(y)):
        y[i] += rate * y[i - 1]
    return y


@nbt.custom_vjp
def smooth(x, rate):
    return decayed(x, float(rate))


def smooth_backward(residuals, g):
    y, rate = residuals
    later = decayed(g[::-1], float(rate))[::-1]
    return later, later[1:] @ y[:-1]


smooth.defvjp(lambda x, rate: (y := smooth(x, rate), (y, rate)), smooth_backward)


def test_a_compiled_loop_gets_its_derivative():
    assert gradcheck(lambda x, rate: nbt.sin(smooth(x * x, rate)), np.arange(4.0), 0.5)


def test_a_custom_rule_refuses_what_it_cannot_do_and_jacobian_works_around_it():
    x = np.ones(3)
    assert nbt.jacobian(lambda rate: smooth(nbt.asarray(x), rate))(0.5).tolist() == [0, 1, 2]
    with pytest.raises(NotImplementedError, match="smooth"):
        nbt.hessian(lambda x: smooth(x, 0.5).sum())(x)
    with pytest.raises(NotImplementedError, match="smooth"):
        nbt.jvp(lambda x: smooth(x, 0.5), (x,), (x,))
    with pytest.raises(TypeError, match="by position"):
        smooth(x, rate=tracked(0.5))


def test_a_differentiable_rule_with_several_results_nests():
    @nbt.custom_vjp
    def circle(p):
        return {"sin": nbt.sin(p[0]), "cos": nbt.cos(p[0]), "turns": (p[0] // 6).astype(nbt.int64)}

    circle.defvjp(
        lambda p: (out := circle(p), out),
        lambda out, g: ([g["sin"] * out["cos"] - g["cos"] * out["sin"], None],),
        differentiable=True,
    )
    assert gradcheck(lambda x: circle([x, "label"]), np.array([0.3, 2]), order=3)


def test_custom_residuals_are_guarded_and_results_checked():
    square = nbt.custom_vjp(lambda x: x * x)
    with pytest.raises(RuntimeError, match="defvjp"):
        square(tracked(1.0))
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    leaf = tracked([1.0, 2])
    x = leaf + 0
    y = square(x).sum()
    x[0] = 7
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g[:1],))
    with pytest.raises(ValueError, match="shape"):
        square(x).sum().backward()


def test_gradcheck_finds_a_wrong_derivative_at_each_order():
    assert gradcheck(lambda x: x * x.detach() ** 0, np.ones(2), order=2)
    with pytest.raises(AssertionError, match=r"order 1 .* is 2.0, but differences give 4.0|3.99"):
        gradcheck(lambda x: x * x.detach(), 2.0)
    cube = nbt.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * g * x * x.detach(),), differentiable=True)
    with pytest.raises(AssertionError, match="order 2"):
        gradcheck(cube, 2.0, order=2)


def test_hooks_see_the_whole_gradient_and_may_replace_it():
    x, seen = tracked([1.0, 2]), []
    y = x * 3
    y[:].register_hook(seen.append)  # on a view that nothing uses
    handle = y.register_hook(lambda g: seen.append(g.tolist()) or 2 * g)
    loss = y[0] + y.sum()
    del y
    loss.backward(retain_graph=True)
    assert (seen, x.grad.tolist()) == ([[2, 1]], [12, 6])
    handle.remove()
    x.register_hook(lambda g: g[:1])
    with pytest.raises(ValueError, match="shape"):
        loss.backward()


def test_leaves_are_those_that_the_output_came_from():
    a, b, _ = tracked(1.0), tracked([1.0]), tracked(1.0)
    assert [id(x) for x in leaves(b * a + a)] == [id(a), id(b)]
    assert leaves(nbt.ones(1)) == []


def test_a_checkpoint_gives_the_same_gradients_of_what_it_captures_draws_and_writes(path):
    def run(wrap):
        random, calls = nbt.random.default_rng(0), []
        w, x = (random.normal(size=(6, 6)).requires_grad_() for _ in range(2))

        def block(h):
            calls.append(1)
            h = nbt.tanh(h @ w).T * (random.random((6, 6)) < 0.8)
            row = h[2]
            h[1:] += nbt.sin(h[:-1])
            h[[0, 0]] = wrap(nbt.exp)(row) * smooth(h[1], 0.5)
            return nbt.softmax(h * h)

        loss = (wrap(block)(wrap(block)(x)) * x).sum()
        return [*loss.gradient(w, x), nbt.asarray(len(calls))]

    for ours, plain in zip(run(checkpoint), run(lambda f: f), strict=True):
        assert_close(ours, plain.numpy())


def test_a_checkpoint_differentiates_twice_and_notices_a_changed_input():
    block = checkpoint(lambda x: nbt.exp(nbt.sin(x + 1)))
    assert gradcheck(block, np.array([0.1, 0.2]), order=2)
    leaf = tracked([1.0])
    x = leaf * 2
    y = block(x)
    x[0] = 5
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()


@pytest.mark.parametrize("exported_first", [True, False])
def test_a_checkpoint_never_replays_an_index_that_numpy_has_changed(exported_first):
    index, w = nbt.zeros(2**17, nbt.int64), tracked(np.ones(3))
    outside = index.numpy() if exported_first else None
    y = checkpoint(lambda w: nbt.sin(w[index]).sum())(w)
    (outside if exported_first else index.numpy())[1] = 1 << 40  # which is not among the samples
    with pytest.raises(IndexError, match="backward: index 1099511627776 is out of bounds"):
        y.backward()


def peak_bytes(work):
    nbt.empty_cache()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_checkpoints_cut_the_memory_of_a_deep_graph():
    def eight(x):
        for _ in range(8):
            x = nbt.sin(x)
        return x

    def slope(block):
        def deep(x):
            for _ in range(8):
                x = block(x)
            return x.sum()

        return lambda: nbt.grad(deep)(nbt.ones(100_000))

    slope(eight)()
    assert peak_bytes(slope(checkpoint(eight))) < peak_bytes(slope(eight)) / 3


def test_ten_thousand_training_steps_hold_flat_memory_without_the_collector():
    w, data, losses = tracked(np.ones(4)), nbt.ones((8, 4)), nbt.zeros(1)

    def train(steps):
        for step in range(steps):
            hidden = nbt.tanh(data @ w) + 0
            hidden[1:] *= hidden[:-1]
            loss = (hidden * hidden).sum()
            loss.backward()
            with nbt.no_grad():
                w[...] -= 0.01 * (w.grad if step % 100 else nbt.grad(lambda w: (w * w).sum())(w))
                losses[0] = loss
            w.grad = None

    gc.disable()
    try:
        train(2500)  # until Python's free lists, of up to 2,000 tuples each, are full
        before = sys.getallocatedblocks()
        train(10_000)
        assert sys.getallocatedblocks() - before < 1000
    finally:
        gc.enable()


def test_an_anomaly_names_the_op_and_the_line():
    x = nbt.Tensor([1.0, 0])
    x / x  # outside the block, nothing is checked
    with (
        pytest.raises(FloatingPointError, match=r"divide made a NaN, at .*test_tools.py, line \d+: x /= x"),
        detect_anomaly(),
    ):
        nbt.exp(x * nbt.Tensor(nbt.nan))
        x /= x
    assert_same(x, [1.0, 0])


def test_an_anomaly_in_a_gradient_names_the_forward_line():
    x = tracked([-1.0, 2])
    with detect_anomaly():
        nbt.where(x < 5, x, nbt.sqrt(x * 0)).sum().backward()
        y = nbt.pow(x, x.detach().round() + 0 * x)
        with pytest.raises(FloatingPointError, match=r"gradient of pow .* y = nbt.pow"):
            y.sum().backward()


def test_a_picture_is_svg_with_a_box_for_each_op_up_to_the_limit(tmp_path):
    x = y = tracked([1.0])
    for _ in range(100):
        y = nbt.sin(y) + y
    picture = draw(nbt.exp(x) * x, {"<x>": x})
    picture.save(tmp_path / "graph.svg")
    labels = [text.text for text in ElementTree.parse(tmp_path / "graph.svg").iterfind("{*}text")]
    assert labels[::2] == ["multiply", "exp", "<x>"]
    assert draw(y, limit=9)._repr_svg_().count("<rect") == 9


def test_a_checkpoints_views_do_not_follow_later_writes():
    energy = checkpoint(lambda u: nbt.sin(u[1:]).sum())

    def descended(p):
        u = p * 1
        u -= nbt.grad(energy)(u)
        return u * u

    assert gradcheck(descended, np.array([1.0, 2, 3]))


def test_checkpoints_replay_each_op_once_when_nested_and_write_in_place(monkeypatch):
    replays, replay, step = [], _CheckpointTape.replay, checkpoint(lambda x: nbt.sin(2 * x))
    monkeypatch.setattr(_CheckpointTape, "replay", lambda tape: replays.append(tape) or replay(tape))

    def loop(start):
        y = nbt.zeros((101, 500))
        y[0] = start
        for i in range(100):
            y[i + 1] = step(y[i]) * y[i]
        return y[-1].sum()

    assert peak_bytes(lambda: nbt.grad(checkpoint(loop))(0.9)) < 20 * 101 * 500 * 8
    assert len(replays) == 101 and nbt.grad(checkpoint(loop))(0.9) == nbt.grad(loop)(0.9)


def test_hooks_keep_a_jacobian_in_reverse_mode():
    def clipped(p):
        p.register_hook(lambda g: g.clip(-2, 2))
        return p * np.arange(4)

    assert nbt.jacobian(clipped)(1.0).tolist() == [0, 1, 2, 2]
    with pytest.raises(NotImplementedError, match="hook"):
        nbt.jvp(clipped, (1.0,), (1.0,))


def test_a_custom_rule_takes_nothing_that_could_change_or_be_missed():
    square, k = nbt.custom_vjp(lambda x, shape: x * x), tracked(2.0)
    square.defvjp(lambda x, shape: (x * x, x.numpy()), lambda x, g: (2 * x * g, None))
    assert (nbt.grad(lambda p: (u := p * 1).__iadd__(square(u, (2, 3))).sum())(np.ones(200_000)) == 3).all()
    for forward, advice in [
        (lambda x, _: (x * k, None), "captured"),
        (lambda x, _: (x, object()), "residuals"),
    ]:
        square.defvjp(forward, lambda _, g: (g, None))
        with pytest.raises(TypeError, match=advice):
            square(tracked(1.0), ())


@pytest.mark.parametrize(
    "work",
    [
        lambda: nbt.jacobian(lambda p: (p[0] - 2) ** p[1] * np.ones(3))([1.0, 2]),
        lambda: nbt.grad(lambda x: nbt.sqrt(x) - nbt.sqrt(x))(0.0),
    ],
)
def test_anomalies_are_found_in_forward_mode_and_in_sums_of_gradients(work):
    with pytest.raises(FloatingPointError, match="the gradient of"), detect_anomaly():
        work()
