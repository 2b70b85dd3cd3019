"""Random programs of slice assignments, which run unchanged on NumPy's arrays and on tensors."""

import itertools
import random

import numpy as np

import nbtensor as nbt

SIDE, NAMES = 7, "abc"


def _span(rng, length):
    """Source for an index that picks `length` elements, or that drops its axis if that is None."""
    if length is None:
        return f"({rng.randrange(SIDE)} + t) % {SIDE}"
    step = rng.choice([n for n in (1, 1, 1, 1, 2) if (length - 1) * n < SIDE])
    start = rng.randrange(SIDE - (length - 1) * step)
    return f"{start}:{start + (length - 1) * step + 1}:{step}"


def _part(rng, shape):
    lengths = list(shape)
    while len(lengths) < 2:
        lengths.insert(rng.randrange(len(lengths) + 1), None)
    name = rng.choice(NAMES) + rng.choice(["", "", "", "", ".T", "[::-1]", "[:, ::-1]"])
    return f"{name}[{', '.join(_span(rng, n) for n in lengths)}]"


def _statement(rng, earlier):
    """It often reads or writes a window that an earlier one wrote."""
    shape = rng.choice([(SIDE, SIDE), (6, 6), (6, 6), (6, 7), (3, 2), (SIDE,), (5,), ()])
    known = earlier.setdefault(shape, [])
    target, x, y = (
        rng.choice(known) if known and rng.random() < 0.4 else _part(rng, shape) for _ in range(3)
    )
    known.append(target)
    first, second = rng.sample(NAMES, 2)
    return rng.choice(
        [
            f"{target} = read({x})",
            f"{target} = 0.5 * ({x} + {y})",
            f"{target} = 0.5 * ({x} + {y})",
            f"{target} -= 0.25 * {x}",
            f"{target} *= 0.75",
            f"{target} = t + 3.0",
            f"{target} = {x} - {y}.sum() / 64",
            f"d = {x} / 3 - {y}; {target} = d * d / (d * d + 1); kept.append(d)",
            f"d = {first} / 3 + {second}; {first}[1:] = d[1:] - d[:-1]",
            f"d = {first}.copy(); {first}[1:-1, 1:] = d[2:, 1:] - d[:-2, :-1]; {second}[0] += d[3]",
            f"{first}[...] = {second}",
            f"{first} = {first} * 0.5",
            f"kept.append({x}.copy())",
        ]
    )


def source_for(seed):
    rng, earlier = random.Random(seed), {}
    body = [f"        {_statement(rng, earlier)}" for _ in range(rng.randrange(1, 6))]
    head = ["def program(a, b, c):", "    kept = []", f"    for t in range({rng.randrange(1, 4)}):"]
    return "\n".join([*head, *body, f"    return kept[::2]{rng.choice(['', ' + [a]'])}"])


def assert_like_numpy(seed, device="cpu"):
    """Compare a random program's results and final arguments with NumPy's, when traced and when replayed."""
    exec(source := source_for(seed), traced := {"read": lambda x: x})
    exec(source, plain := {"read": np.copy})  # NumPy misses that a row and a column overlap
    fused, rng = nbt.fuse(traced["program"], strict=True), np.random.default_rng(seed)
    for _ in range(2):
        arrays = list(rng.normal(size=(len(NAMES), SIDE, SIDE)))
        tensors = [nbt.Tensor(x.copy(), device=device) for x in arrays]
        ours, theirs = fused(*tensors), plain["program"](*arrays)
        for x, y in zip(itertools.chain(ours, tensors), itertools.chain(theirs, arrays), strict=True):
            np.testing.assert_allclose(x.to("cpu").numpy(), y, 1e-12, 1e-12, err_msg=source)
