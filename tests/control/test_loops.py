"""Control flow beside the rest of the library: draws, custom rules, Ctrl-C, long loops and empty ones."""

import functools
import signal
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import ROOT
from tests.control.plain import PLAIN
from tests.fusion.replays import assert_alike

P = nbt.Tensor([0.5, -0.7, 0.9])


def assert_as_eager(program, transform=nbt.value_and_grad, x=P):
    """Compare `program` with eager Python loops, both within `fuse` and outside."""
    ours, theirs = (transform(functools.partial(program, c)) for c in (nbt, PLAIN))
    for function in (ours, nbt.fuse(ours)):
        nbt.nn.manual_seed(0)
        found = [function(x), function(x)]
        nbt.nn.manual_seed(0)
        assert_alike(found, [theirs(x), theirs(x)], 1e5)


def test_each_step_draws_anew_from_the_same_stream():
    def program(c, p):
        return c.scan(lambda u, _: (nbt.nn.functional.dropout(u * p + 1), u), p, length=6)[1].sum()

    assert_as_eager(program)


def test_a_custom_rule_and_a_checkpoint_serve_within_a_body():
    @nbt.custom_vjp
    def rounded(x):
        return nbt.round(x)

    rounded.defvjp(lambda x: (rounded(x), x), lambda x, g: (g * x,))

    def program(c, p):
        inner = nbt.autograd.checkpoint(nbt.sin)
        return c.scan(lambda u, _: (rounded(u * 4) * inner(u * p), None), p, length=3)[0].sum()

    assert_as_eager(program)


def test_a_complex_carry():
    def program(c, p):
        last, ys = c.scan(lambda z, x: (z * z * 0.5 + x, z), nbt.Tensor([0.1j, 0.2]), p)
        return abs(ys.sum() + last.sum())

    assert_as_eager(program, lambda f: f)


def test_backward_reaches_the_parameters_of_a_layer():
    layer, found = nbt.nn.Linear(3, 3).to(nbt.float64), []
    for c in (nbt, nbt, PLAIN):
        layer.zero_grad()
        c.scan(lambda h, x: (nbt.tanh(layer(h) + x), None), P, P)[0].sum().backward()
        found.append([x.grad for x in layer.parameters()])
    assert_alike(found[:2], [found[2]] * 2, 1e3)


def test_captured_values_are_read_at_each_call():
    scale, shift = np.ones(3), nbt.zeros(3)

    def run(rate):
        return nbt.scan(lambda u, _: (u * scale * rate + shift, None), P, length=1)[0]

    for value in (1.0, 2.0, 3.0):
        scale[:], shift[:] = value, value
        assert_alike(run(value), P * value * value + value)


@pytest.mark.parametrize("size", [3, 300])
def test_a_branch_may_be_the_first_to_use_a_tensor(size):
    first, second = nbt.arange(1.0, size + 1), np.ones(size)
    choose = nbt.fuse(lambda x: nbt.cond(x > 0, lambda: first * x, lambda: x + second), strict=True)
    assert_alike([choose(P[0]), choose(P[1])], [first * P[0], P[1] + second])


def test_no_steps_and_no_examples():
    def total(p):
        last, ys = nbt.scan(lambda u, x: (u * x, u), p, nbt.zeros((0, 3)))
        assert ys.shape == nbt.vmap(lambda x: x * p)(ys).shape == (0, 3)
        return last.sum() + ys.sum()

    assert nbt.grad(total)(P).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("steps", "size"), [(1, 1), (5000, 1), (300, 2000)])
def test_the_gradient_of_a_while_loop_with_more_steps_than_checkpoints(steps, size):
    def step(u, p):
        return u + nbt.cos(u * p[0]) * p[1] / steps

    def looped(p):
        start = 0, nbt.linspace(0, 1, size) + p[2]
        return nbt.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1], p)), start)[1].sum()

    def scanned(p):
        return nbt.scan(lambda u, _: (step(u, p), None), nbt.linspace(0, 1, size) + p[2], length=steps)[
            0
        ].sum()

    assert_alike(nbt.grad(looped)(P), nbt.grad(scanned)(P), 1e5)


def test_checkpoints_keep_the_memory_of_a_gradient_near_the_square_root_of_its_steps():
    steps, start = 2500, nbt.linspace(0, 1, 4000)

    def total(rate, checkpoint):
        return nbt.scan(lambda u, _: (u + rate * u * u, None), start, length=steps, checkpoint=checkpoint)[
            0
        ].sum()

    found, peaks = [], []
    for checkpoint in (False, True):
        nbt.empty_cache()
        tracemalloc.start()
        found.append(nbt.grad(total)(nbt.Tensor(1e-4), checkpoint))
        peaks.append(tracemalloc.get_traced_memory()[1] / start.nbytes)
        tracemalloc.stop()
    assert_alike(*found, 1e4)
    assert peaks[0] > steps > 5 * peaks[1]


def test_the_code_of_a_loop_does_not_depend_on_its_length():
    def sources(steps):
        slope = nbt.grad(lambda p: nbt.scan(lambda u, _: (nbt.sin(u) * p, None), p, length=steps)[0].sum())
        return [step.source for step in nbt.explain(nbt.fuse(slope), P).steps]

    assert sources(1000) == sources(100_000) and any("while" in (source or "") for source in sources(1000))


@pytest.mark.parametrize("size", [1, 1000], ids=["scalar code", "kernels"])
def test_ctrl_c_stops_an_endless_loop(size):
    script = f"""
        import signal, nbtensor as nbt
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        start = nbt.zeros({size})
        run = lambda limit: nbt.while_loop(lambda x: x[0] < limit, lambda x: nbt.sin(x) + 1, start)
        run(nbt.Tensor(1.0))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            run(nbt.Tensor(9.0))
        except KeyboardInterrupt:
            print(run(nbt.Tensor(1.0))[0].item())
    """
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs a timer signal")
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120).stdout == "1.0\n"


def test_a_tangent_passes_through_the_branch_not_taken_without_nan():
    def root(x):
        return nbt.cond(x > 0, nbt.sqrt, lambda x: x * x, x)

    x = nbt.Tensor([4.0, -1.0, 0.0])
    for gradients in (
        nbt.vmap(nbt.grad(root)),
        nbt.grad(lambda x: nbt.vmap(root)(x).sum()),
        lambda x: nbt.jvp(nbt.vmap(root), (x,), (nbt.ones(3),))[1],
    ):
        assert gradients(x).tolist() == [0.25, -2, 0]


@pytest.mark.parametrize("shape", [(70, 90), (90, 70)], ids=["reverse", "forward"])
def test_an_eager_jacobian_of_many_passes(shape):
    weights = np.random.default_rng(0).normal(size=shape) / 9
    x = np.linspace(-1, 1, shape[1])
    expected = weights / np.cosh(weights @ x)[:, None] ** 2
    np.testing.assert_allclose(nbt.jacobian(lambda x: nbt.tanh(weights @ x))(x), expected, 1e-12)


def test_has_aux():
    def f(x):
        return (x**3).sum(), {"double": x * 2, "name": "cube"}

    aux, x = {"double": P * 2, "name": "cube"}, P
    assert_alike(nbt.grad(f, has_aux=True)(x), (3 * x * x, aux))
    assert_alike(nbt.value_and_grad(f, has_aux=True)(x), (((x**3).sum(), aux), 3 * x * x))
    assert_alike(nbt.jacobian(f, has_aux=True)(x), (3 * x * x, aux))
    assert_alike(nbt.hessian(f, has_aux=True)(x), (nbt.diag(6 * x), aux))
    assert_alike(nbt.jvp(f, (x,), (x,), has_aux=True)[1:], (3 * (x**3).sum(), aux))
    assert_alike(nbt.vjp(f, x, has_aux=True)[2], aux)
