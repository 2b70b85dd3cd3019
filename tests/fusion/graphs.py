"""Random expressions, to run both fused and eagerly."""

import numpy as np
from hypothesis import strategies

import nbtensor as nbt

SHAPES = [(4, 1, 3), (19, 3), (4, 19, 1), (3,), ()]
DTYPES = ["float64", "float64", "float32", "int16"]


def along(name, keepdims):
    return lambda x, y: (
        getattr(x, name)(-1 - y.ndim % x.ndim, keepdims=keepdims or x.ndim > 1) if x.ndim else x
    )


OPS = {
    "add": nbt.add,
    "subtract": nbt.subtract,
    "multiply": nbt.multiply,
    "divide": lambda x, y: x / (1 + abs(y)),
    "maximum": nbt.maximum,
    "where": lambda x, y: nbt.where(y > 0.25, x, -y),
    "tanh": lambda x, y: nbt.tanh(x) * 2,
    "sin": lambda x, y: nbt.sin(x) + y,
    "bell": lambda x, y: nbt.exp(-(x**2)),
    "cast": lambda x, y: x.astype(nbt.float32) + y.detach(),
    "sum": along("sum", False),
    "mean": along("mean", True),
    "max": along("max", True),
    "total": lambda x, y: x.sum() / x.size,
    "flip": lambda x, y: x[..., ::-1] if x.ndim else x,
    "first": lambda x, y: x[..., 0, None] if x.ndim else x,
    "transposed": lambda x, y: (x.T * 0.5).T,
    "softmax": lambda x, y: nbt.softmax(x * y) if x.ndim else x,
    "sort": lambda x, y: nbt.sort(x) if x.ndim else x,
}

STEPS = strategies.tuples(
    strategies.sampled_from(list(OPS)), strategies.integers(1, 3), strategies.integers(1, 6)
)
GRAPHS = strategies.tuples(
    strategies.lists(
        strategies.tuples(strategies.sampled_from(SHAPES), strategies.sampled_from(DTYPES)),
        min_size=2,
        max_size=3,
    ),
    strategies.lists(STEPS, min_size=3, max_size=9),
)


def assert_fuses(graph, device):
    """Compare fused with eager values, dtypes and gradients, when traced and when replayed."""
    operands, steps = graph

    def function(*values):
        values = list(values)
        for name, first, second in steps:
            values.append(OPS[name](values[-min(first, len(values))], values[-min(second, len(values))]))
        return values[-1] + values[-2], values[-3]

    fused = nbt.fuse(function)
    for seed in range(2):
        random = np.random.default_rng(seed)
        inputs = [
            nbt.Tensor(2 * random.normal(size=shape), dtype, device=device) for shape, dtype in operands
        ]
        leaves = [x.requires_grad_() for x in inputs if x.dtype.kind == "f"]
        found = []
        for results in (fused(*inputs), function(*inputs)):
            loss = sum(nbt.cos(x.astype(float)).sum() for x in (*results, *leaves))
            found.append([*results, *(loss.gradient(*leaves) if leaves else ())])
        narrow = any(dtype != "float64" for _, dtype in operands) or any(step[0] == "cast" for step in steps)
        for ours, theirs in zip(*found, strict=True):
            assert (ours.shape, ours.dtype, ours.requires_grad) == (
                theirs.shape,
                theirs.dtype,
                theirs.requires_grad,
            )
            ours, theirs = (x.detach().to("cpu").numpy() for x in (ours, theirs))
            tolerance = 1e-3 if narrow else 1e-11
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * max(1, np.abs(theirs).max()))
