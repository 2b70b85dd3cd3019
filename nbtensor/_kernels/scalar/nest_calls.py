"""Call NumPy's loop from a generated CPU kernel, for a step that would call the C library for each lane.

NumPy's loop is often vectorized. Scalars use it too, so that a value has the same bits wherever it is
recomputed, as the gradient of a maximum needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbtensor._kernels.scalar.program import ScalarStep
from nbtensor._runtime.numpy_loops import ufunc_loop


def is_for_numpy(step: ScalarStep) -> bool:
    """Return whether a step is on floats, and names a ufunc whose loop should run it."""
    return step.dtype.kind == "f" and hasattr(np, step.ufunc or "")


def through_numpy(
    step: ScalarStep, operands: Sequence[str], lanes: int, name: str, word: Callable[[int], str]
) -> tuple[list[str], str]:
    """Return the lines that make the call, and source for its result. Variables start with `name`."""
    count, size = len(operands) + 1, step.dtype.itemsize
    data, table = f"{name}_data", f"{name}_table"
    loop, extra = map(word, ufunc_loop(getattr(np, str(step.ufunc)), *[step.dtype] * count))
    pitch = 2 * lanes  # NumPy treats adjacent arrays as overlapping, and would then not vectorize
    entries = [*(f"address_of({data}) + {k * pitch * size}" for k in range(count)), lanes, *[size] * count]
    lines = [f"{data} = on_stack(np.{step.dtype}, {count * pitch})"]
    lines.append(f"{table} = on_stack(np.int64, {len(entries)})")
    lines += [f"{table}[{k}] = {entry}" for k, entry in enumerate(entries)]
    for k, x in enumerate(operands):
        lines.append(
            f"store_lanes({data}, {k * pitch}, {lanes}, splat({x}, {lanes}))"
            if lanes > 1
            else f"{data}[{k * pitch}] = {x}"
        )
    pointers, sizes, strides = (f"address_of({table}) + {8 * k}" for k in (0, count, count + 1))
    lines.append(f"call({loop}, {pointers}, {sizes}, {strides}, {extra})")
    last = len(operands) * pitch
    return lines, f"load_lanes({data}, {last}, {lanes}, {lanes})" if lanes > 1 else f"{data}[{last}]"
