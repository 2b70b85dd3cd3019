"""Random programs with views, writes, transforms and captured state, to run both fused and eagerly."""

import types

import numpy as np
from hypothesis import strategies

import nbtensor as nbt
from tests.fusion.replays import assert_alike, replayed

SIZE = 6


def _written(x, y, state):
    x = x * 1
    x[1:, ::2] += y[:-1, 1::2]
    x[0] = x[-1]
    return x


def _shifted_in_place(x, y, state):
    x = x + y
    x[1:] = x[:-1]
    x.T[2] *= 2
    return x


def _scattered(x, y, state):
    x = x.copy()
    x[state.index] = y[: len(state.index)]
    x[y > 0.5] = 0.25
    return x


def _stored(x, y, state):
    with nbt.no_grad():
        state.buffer[::2] += nbt.tanh(x.detach()[1::2])
        state.buffer *= 0.5
    return y + state.buffer


def _accumulated(x, y, state):
    (state.weight * x.detach()).sum().backward()
    return y + state.weight.grad


# Each takes two matrices and the state, and gives a matrix.
STEPS = {
    "arithmetic": lambda x, y, state: nbt.tanh(x * y - state.scale),
    "views": lambda x, y, state: x.T[::-1] + y[:, :1],
    "alias": lambda x, y, state: x[::-1],
    "reshape": lambda x, y, state: x.T.reshape(4, -1)[::-1].reshape(SIZE, SIZE) - y.mean(0),
    "joined": lambda x, y, state: nbt.concat([x[:, 2:], y[:, :2]], 1),
    "product": lambda x, y, state: nbt.sin(x @ y),
    "weight": lambda x, y, state: x * state.weight,
    "array": lambda x, y, state: x + state.array,
    "gather": lambda x, y, state: x[state.index].sum(0) * y / 4,
    "index_add": lambda x, y, state: nbt.index_add(x, state.index, y[0]),
    "pairs": lambda x, y, state: nbt.exp(-((x[:, None] - y) ** 2).sum(2)),
    "softmax": lambda x, y, state: nbt.softmax(x, 0) + nbt.cumsum(y, 1) / SIZE,
    "draw": lambda x, y, state: x + state.generator.normal(size=SIZE, device=x.device),
    "grad": lambda x, y, state: nbt.grad(lambda x: nbt.sin(x[1:] * y[:-1]).sum())(x),
    "jvp": lambda x, y, state: nbt.jvp(lambda x: nbt.tanh(x) * x.T, [x], [y])[1],
    "written": _written,
    "shifted": _shifted_in_place,
    "scattered": _scattered,
    "stored": _stored,
    "accumulated": _accumulated,
}
CHANGES = ["nothing", "scale", "array", "index", "weight", "buffer"]
PROGRAMS = strategies.tuples(
    strategies.lists(
        strategies.tuples(strategies.sampled_from(list(STEPS)), *[strategies.integers(1, 4)] * 2),
        min_size=2,
        max_size=7,
    ),
    strategies.lists(strategies.sampled_from(CHANGES), min_size=2, max_size=3),
)


def _program(steps, device):
    random = np.random.default_rng(0)
    state = types.SimpleNamespace(
        scale=0.5,
        array=random.normal(size=SIZE),
        index=nbt.Tensor([4, 1, 4, -1], device=device),
        weight=nbt.Tensor(random.normal(size=SIZE), device=device, requires_grad=True),
        buffer=nbt.zeros((SIZE, SIZE), device=device),
        generator=nbt.random.default_rng(1),
    )
    functions = tuple((STEPS[name], first, second) for name, first, second in steps)

    def program(*values):
        values = list(values)
        for step, first, second in functions:
            values.append(step(values[-min(first, len(values))], values[-min(second, len(values))], state))
        return values[-1], values[-2]

    return program, state


def _change(state, change):
    if change == "scale":
        state.scale += 1
    elif change == "array":
        state.array *= -2
    elif change == "index":
        state.index[...] = (state.index + 3) % SIZE
    elif change == "weight":
        state.weight = (state.weight.detach() + 1).requires_grad_()
    elif change == "buffer":
        state.buffer = state.buffer + 1


def assert_runs_alike(description, device):
    """Compare results, gradients and the state, which changes between calls. The last call must replay."""
    steps, changes = description
    (plain, plain_state), (program, state) = _program(steps, device), _program(steps, device)
    fused, calls = nbt.fuse(program, strict=True), [*changes, "nothing", "nothing"]
    for seed, change in enumerate(calls):
        found = []
        last = (lambda *inputs: replayed(fused, *inputs)) if seed == len(calls) - 1 else fused
        for function, own in ((last, state), (plain, plain_state)):
            _change(own, change)
            arrays = np.random.default_rng(seed).normal(size=(2, SIZE, SIZE))
            inputs = [nbt.Tensor(array, device=device, requires_grad=True) for array in arrays]
            results = function(*inputs)
            loss = sum(nbt.cos(x).sum() for x in (*results, *inputs, own.weight))
            gradients = loss.gradient(*inputs, own.weight)
            found.append([results, gradients, own.buffer, own.weight.grad, own.generator.state])
        assert_alike(*found, ulps=1e4)
