"""Random nests of control flow and transforms. Each is a function of control flow `c` and a vector."""

import random

import nbtensor as nbt
from tests.control.plain import PLAIN
from tests.fusion.replays import assert_alike

LEAVES = [
    lambda x, w: nbt.sin(x) * w,
    lambda x, w: nbt.tanh(x[::-1] + w) - x * 0.5,
    lambda x, w: nbt.softmax(x * w) + x.mean(),
    lambda x, w: nbt.cos(nbt.cumsum(x) * 0.1 + w[0]),
    lambda x, w: nbt.tanh(nbt.outer(x, w) @ x / len(x)),
    lambda x, w: nbt.concat([x[1:] * w[:-1], nbt.exp(-(x[:1] ** 2))]),
    lambda x, w: nbt.sin(x[nbt.argmax(w * nbt.arange(1, len(w) + 1, device=w.device))] + x),
]


def nest(seed, depth):
    """Return a random function of `c`, a vector, and another of that size which inner ones capture."""
    choose = random.Random(seed)

    def build(depth):
        if not depth:
            leaf = choose.choice(LEAVES)
            return lambda c, x, w: leaf(x, w)
        f, g, flag = build(depth - 1), build(choose.randrange(depth)), choose.random() < 0.5

        def scanned(c, x, w):
            def step(u, row):
                return f(c, u, row * w), g(c, row, u)

            last, ys = c.scan(step, x, nbt.stack([w, x, w * x]), reverse=flag, checkpoint=seed % 3 == 0)
            return nbt.sin(last + ys[1] - ys[0])

        def looped(c, x, w):
            def step(state):
                return state[0] + 0.4 + state[1][0] ** 2, nbt.tanh(f(c, state[1], w))

            return c.while_loop(lambda state: state[0] < 1, step, (w[0] ** 2 / 2, x))[1]

        def branched(c, x, w):
            return c.cond(x[0] > w[1] + 0.01, lambda u: f(c, u, w), lambda u: g(c, w, u), x)

        def batched(c, x, w):
            rows = c.vmap(lambda u, v: f(c, u, v), (1, None if flag else 1))
            pairs = nbt.stack([x, -w * x], 1)
            return rows(pairs, w if flag else nbt.cos(pairs)).mean(0)

        def pulled(c, x, w):
            return nbt.tanh(nbt.grad(lambda u: (f(c, u, w * u if flag else w) * x).sum())(x) + w)

        def pushed(c, x, w):
            return nbt.tanh(sum(nbt.jvp(lambda u: f(c, u, w), (x,), (g(c, w, x),))))

        def chained(c, x, w):
            return f(c, g(c, x, w), x)

        return choose.choice([scanned, scanned, looped, branched, batched, batched, pulled, pushed, chained])

    return build(depth)


def assert_nest_agrees(seed, depth, device="cpu"):
    """Short vectors make scalar code, and longer ones make kernels."""
    program, size = nest(seed, depth), (2, 3, 70)[seed % 4 % 3]

    def gradients(c):
        return nbt.value_and_grad(lambda x, w: (program(c, x, w) * w).sum(), (0, 1))

    ours = nbt.fuse(gradients(nbt), strict=True) if seed % 2 else gradients(nbt)
    for start in (seed, seed + 0.5):
        x, w = nbt.sin(nbt.arange(2 * size, device=device) ** 2 * 0.7 + start + 1).reshape(2, size)
        assert_alike(ours(x, w), gradients(PLAIN)(x, w), 1e7)
