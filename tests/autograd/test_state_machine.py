"""Random programs of views, writes and ops. Each gradient matches finite differences, or a clear error comes.

The same steps are replayed on NumPy arrays, which is the oracle for values and for the differences.
"""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import nbtensor as nbt

RANDOM = np.random.default_rng(0)
START = RANDOM.uniform(-1, 1, (2, 3, 3))
DIRECTION = RANDOM.normal(size=START.shape)
CLEAR_ERRORS = ("overwritten", "leaf", "read-only", "not tracked")

VIEWS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[1:],
    lambda x: x[0] if x.ndim > 1 else x[:2],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: np.broadcast_to(x, (2, *x.shape)),
]
OPS = [
    lambda x, y: np.sin(x),
    lambda x, y: np.tanh(x),
    lambda x, y: x * y.mean(),
    lambda x, y: x + x[::-1] * x,
    lambda x, y: x[[0, -1, 0]],
    lambda x, y: np.zeros_like(x),
]
KEYS = [
    lambda x: ...,
    lambda x: -1,
    lambda x: (..., slice(1)),
    lambda x: [0, -1, 0],
    lambda x: (..., [-1]),
    lambda x: np.arange(x.size).reshape(x.shape) % 2 == 0,
]


def assign(x, key, y):
    x[key] = y.mean()


def assign_each(x, key, y):
    x[key] = np.cos(x[key] * y.mean())[::-1] if x[key].ndim else y.sum()


def copy_within(x, key, y):
    x[key] = x[::-1][key]


def add(x, key, y):
    x[key] += np.sin(y).sum()


def multiply(x, key, y):
    x[key] *= x[key]


def clear(x, key, y):
    x[key] = 0.5


WRITES = [assign, assign_each, copy_within, add, multiply, clear]
PICK = st.integers(0, 99)


def fresh(leaves, zeros):
    return [*leaves, leaves[0] * 1, leaves[1].T * 1, zeros]


def replayed(steps, start):
    pool = fresh(list(start.copy()), np.zeros((3, 3)))
    for step in steps:
        step(pool)
    return pool


class Program(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.leaves = [nbt.Tensor(start, requires_grad=True) for start in START]
        self.pool, self.steps, self.checked = fresh(self.leaves, nbt.zeros((3, 3))), [], 0

    def take(self, step):
        try:
            step(self.pool)
        except (RuntimeError, ValueError) as error:
            assert any(words in str(error) for words in CLEAR_ERRORS), error
        else:
            self.steps.append(step)

    def place(self, pick):
        usable = [k for k, x in enumerate(self.pool) if x.size and x.ndim < 5]
        return usable[-1 - pick % len(usable)]

    @rule(pick=PICK, view=st.sampled_from(VIEWS))
    def view(self, pick, view):
        k = self.place(pick)
        self.take(lambda pool: pool.append(view(pool[k])))

    @rule(pick=PICK, other=PICK, op=st.sampled_from(OPS))
    def compute(self, pick, other, op):
        k, j = self.place(pick), self.place(other)
        self.take(lambda pool: pool.append(op(pool[k], pool[j])))

    @rule(pick=PICK, other=PICK, write=st.sampled_from(WRITES), key=st.sampled_from(KEYS))
    def write(self, pick, other, write, key):
        k, j = self.place(pick), self.place(other)
        self.take(lambda pool: write(pool[k], key(pool[k]), pool[j]))

    @precondition(lambda self: len(self.steps) > self.checked)
    @rule(pick=PICK, second=st.booleans())
    def backward(self, pick, second):
        k, self.checked = self.place(pick), len(self.steps)
        weights = np.random.default_rng(pick).normal(size=self.pool[k].shape)

        def along(gradients):
            return sum((slope * way).sum() for slope, way in zip(gradients, DIRECTION, strict=True))

        def loss(pool):
            return (pool[k] * weights).sum() + (pool[0] ** 2).sum() + (pool[1] ** 2).sum()

        try:
            if second:
                slope = along(loss(self.pool).gradient(*self.leaves, create_graph=True))
                curvature = along(slope.gradient(*self.leaves))
            else:
                for leaf in self.leaves:
                    leaf.grad = None
                loss(self.pool).backward(retain_graph=True)
                slope = along([leaf.grad for leaf in self.leaves])
        except RuntimeError as error:
            assert "overwritten" in str(error)
            return
        step = 1e-4
        ends = [loss(replayed(self.steps, START + n * step * DIRECTION)) for n in (-2, -1, 0, 1, 2)]
        np.testing.assert_allclose(slope.item(), np.dot(ends, [1, -8, 0, 8, -1]) / (12 * step), 1e-6, 1e-6)
        if second:
            expected = np.dot(ends, [-1, 16, -30, 16, -1]) / (12 * step**2)
            np.testing.assert_allclose(curvature.item(), expected, 1e-4, 1e-4)

    @invariant()
    def values_are_numpys(self):
        for ours, theirs in zip(self.pool, replayed(self.steps, START), strict=True):
            np.testing.assert_allclose(ours.tolist(), theirs.tolist(), 1e-9, 1e-9)


TestProgram = Program.TestCase
TestProgram.settings = settings(settings.default, max_examples=120, stateful_step_count=20)
