"""Programs over control flow `c`, each a function of a float vector of 4 elements."""

import functools
import math

import nbtensor as nbt
from nbtensor._base.trees import leaves_of
from tests.control.plain import PLAIN
from tests.fusion.replays import assert_alike


def table(p, *shape):
    numbers = nbt.arange(1, math.prod(shape) + 1, device=p.device).reshape(shape)
    return nbt.sin(numbers * numbers * 0.7 + len(shape)) * 1.3


def recurrence(c, p):
    def step(state, x):
        u, count = state["u"], state["count"]
        u = nbt.stack([u[1] * p[0] + x["a"], nbt.tanh(u[0] - p[1] * x["b"][0])])
        return {"count": count + 1, "u": u}, (u * count, None, [x["b"] * 2])

    state, ys = c.scan(step, {"u": p[2:], "count": 0}, {"a": table(p, 5) * p[3], "b": table(p, 5, 2)})
    return nbt.concat([state["u"], ys[0], ys[2][0]], None)


def backwards_with_a_swap(c, p):
    (a, b), ys = c.scan(lambda s, x: ((s[1], s[0] * x + s[1]), s[0]), (p, p), table(p, 4, 4), reverse=True)
    return a * b + ys


def wide_state(c, p):
    weights = table(p, 70, 70) * p[0] / 9

    def step(state, x):
        old, u = state
        return (u, nbt.tanh(weights @ u + x) - p[1] * old), u[:3].sum()

    start = table(p, 70) * p[2]
    (_, last), ys = c.scan(step, (start, start), table(p, 4, 70))
    return last[:4] + ys


def checkpointed(c, p):
    last, ys = c.scan(lambda u, x: (nbt.sin(u * p + x), u[0]), p, table(p, 11), checkpoint=True)
    again = c.scan(lambda u, x: (u * x + p[1], u), p[0], ys, reverse=True, checkpoint=True)[1]
    return nbt.concat([last, again])


def writes_and_indices(c, p):
    source = table(p, 100) * p[0]

    def step(state, k):
        state[k % 3] = state[(k + 1) % 3] * source[k * 7] + p[k % 4]
        state[3:5] *= p[1]
        return state, None

    steps = nbt.arange(6, device=p.device)
    return nbt.concat([c.scan(step, table(p, size), steps)[0][:5] for size in (5, 90)])


def small_matrices(c, p):
    def step(spread, y):
        s = spread @ spread.T + nbt.eye(3, dtype=p.dtype, device=p.device) * p[0] ** 2
        cost = y @ nbt.linalg.solve(s - 3 * spread, y) + nbt.linalg.slogdet(spread)[1]
        return nbt.linalg.cholesky(s) * p[1] + nbt.linalg.inv(s + s.T) + y, cost

    return c.scan(step, table(p, 3, 3) * p[2], table(p, 3, 3))[1]


def library_calls(c, p):
    def step(u, x):
        return nbt.sort(u * x).cumsum(0) / 4 + nbt.linalg.eigvalsh(u[:, None] * x), nbt.top_k(u, 2).values

    return c.scan(step, p, table(p, 3, 4))[1]


def newton(c, p):
    a = p * p + 1
    root, steps = c.while_loop(
        lambda s: (abs(s[0] * s[0] - a) > 1e-6).any(), lambda s: ((s[0] + a / s[0]) / 2, s[1] + 1), (a, 0)
    )
    return root * steps


def no_iterations(c, p):
    return c.while_loop(lambda u: u.sum() > 99, lambda u: u * p, p * 2) * p


def branches(c, p):
    def step(u, x):
        u = c.cond(x > 0, lambda u: u * nbt.sqrt(x * p[0] ** 2), lambda u: u + nbt.log(-x) * p, u)
        return u, c.cond(u[0] > u[1], lambda: p[2], lambda: 1)

    last, ys = c.scan(step, p, table(p, 6))
    return nbt.concat([last, ys])


def nested_loops(c, p):
    def step(total, x):
        shrunk = c.while_loop(lambda u: u > 0.3, lambda u: u * 0.6 * nbt.cos(p[0]), abs(x) + total**2)
        return c.scan(lambda u, w: (u * w + shrunk, None), total, p)[0], shrunk

    return c.scan(step, p[3], table(p, 4))[1]


def gradient_within(c, p):
    force = nbt.grad(lambda q: (nbt.cos(q) * p).sum() + (q @ q) ** 2 / 9)
    return c.scan(lambda q, _: (q - 0.1 * force(q), None), p[::-1], length=3)[0]


def batched_layers(c, p):
    weights = table(p, 40, 30) * p[0]

    def layers(x, pick):
        hidden = nbt.tanh(x @ weights) + p[1]
        return nbt.stack([nbt.softmax(weights @ hidden)[pick], hidden[pick], p[pick]])

    return c.vmap(layers, (1, 0), 1)(table(p, 40, 3) * p[2], nbt.arange(3, device=p.device))


def batched_loops(c, p):
    def settle(u, limit):
        u = c.while_loop(lambda u: u < limit, lambda u: u * 1.5 + p[0] ** 2, abs(u) + 0.1)
        u = c.cond(u > 3, lambda: nbt.sqrt(u - 3), lambda: nbt.log(3 - u))
        return c.scan(lambda total, w: (total * w + u, total), p[1], p)[1]

    return c.vmap(c.vmap(settle, (0, None)), (None, 0))(p, nbt.Tensor([1.0, 4.0], p.dtype, device=p.device))


def gradients_of_examples(c, p):
    def loss(w, x):
        return nbt.tanh(c.while_loop(lambda u: (u * u).sum() < 9, lambda u: u * (1.5 + w * w), x)).sum()

    return c.vmap(nbt.grad(loss), (None, 0))(p, table(p, 3, 4))


PROGRAMS = [
    recurrence, backwards_with_a_swap, wide_state, checkpointed, writes_and_indices, small_matrices,
    library_calls, newton, no_iterations, branches, nested_loops, gradient_within, batched_layers,
    batched_loops, gradients_of_examples,
]  # fmt: skip


def total_of(function):
    return lambda p: nbt.sin(function(p)).sum()


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: nbt.value_and_grad(total_of(f)),
    "jvp": lambda f: lambda p: nbt.jvp(f, (p,), (nbt.cos(p),)),
    "second": lambda f: nbt.grad(total_of(nbt.grad(total_of(f)))),
    "jacobian": nbt.jacobian,
}


def assert_as_unrolled(program, transform, device="cpu", is_fused=True):
    ours, theirs = (TRANSFORMS[transform](functools.partial(program, c)) for c in (nbt, PLAIN))
    ours = nbt.fuse(ours, strict=True) if is_fused else ours
    for values in ([0.5, -0.7, 0.9, 0.3], [0.8, 0.4, -0.6, 1.1]):
        p = nbt.Tensor(values, device=device)
        expected = theirs(p)
        assert all(nbt.isfinite(x).all() and x.any() for x in leaves_of(expected))
        assert_alike(ours(p), expected, 1e7)
