"""The loop of a scalar program over the rows of one tile, in explicit vectors."""

from __future__ import annotations

from nbtensor._base.dtypes import computed
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.tiles import AT, COLUMN_STEP, PITCH, SLOT
from nbtensor._kernels.scalar.cost import Cost, expression_cost
from nbtensor._kernels.scalar.program import Program, define, in_memory, loaded, stored
from nbtensor._runtime import lanes
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.native import direct

REGISTERS = 4  # per vector: more give the processor independent work, and take longer to compile
MAX_LANES = 64  # more would be wasted on short rows


def is_light(program: Program) -> bool:
    """Return whether the program does so little arithmetic that memory sets its speed."""
    return not any(
        step.ufunc or step.shortcut or expression_cost(step.expression).level > Cost.TRIVIAL
        for step in program.steps
    )


def width_of(program: Program) -> int:
    """Return the lanes in a vector: as many of the widest dtype as fill `REGISTERS` registers."""
    kinds = (*program.inputs, *(step.dtype for step in program.steps))
    return min(MAX_LANES, REGISTERS * tuning.register_bytes() // max(computed(x).itemsize for x in kinds))


@direct
def loop(program: Program) -> Function:
    """Generate the loop over one tile. A row's last vector overlaps the one before, unless it is in place.

    The loop tries any shortcuts first, and recomputes a vector in which one did not hold. An input's
    COLUMN_STEP is a mask for the column, so a broadcast input stays at its only vector. The result's
    COLUMN_STEP says whether the op is in place.
    """
    kinds, names = (*program.inputs, program.dtype), [f"v{k}" for k in range(len(program.inputs))]
    width = width_of(program)
    exact = define(f"exact({', '.join(names)})", [*program.statements(), f"return {program.result}"])

    def masked_if_partial(access: str, is_full: bool) -> str:
        """Mask only partial vectors: out of cache, AMD's masked accesses are several times as slow."""
        full, part = access.format(count=width), access.format(count="count")
        return full if is_full else f"({full}) if count == {width} else ({part})"

    def vector(is_full: bool) -> list[str]:
        loads = "".join(f"load_lanes(p{k}, i & step{k}, {{count}}, {width}), " for k in range(len(names)))
        lines = [f"{', '.join(names)}, = {masked_if_partial(loads, is_full)}"]
        lines += [
            f"{name} = {loaded(dtype, name)}" for name, dtype in zip(names, program.inputs, strict=True)
        ]
        if any(step.shortcut for step in program.steps):
            lines += ["valid = True", *program.statements(shortcuts=True), "if any_lane(not valid):"]
            lines.append(f"    {program.result} = exact({', '.join(names)})")
        else:
            lines += program.statements()
        lines.append(f"result = splat({stored(program.dtype, program.result)}, {width})")
        lines.append(masked_if_partial(f"store_lanes(p{len(names)}, i, {{count}}, result)", is_full))
        return [f"        {line}" for line in lines]

    is_split = is_light(program)  # tests for a partial vector would then cost more than a second loop
    body = [
        "frame = pointer(at, np.int64)",
        *(
            f"{name}{k} = frame[{SLOT * k + field}]"
            for k in range(len(kinds))
            for name, field in (("at", AT), ("pitch", PITCH), ("step", COLUMN_STEP))
        ),
        f"last = select(step{len(names)} != 0, columns, max(0, columns - {width}))",
        f"bulk = columns & -{width}" if is_split else "bulk = 0",
        "for row in range(rows):",
        *(f"    p{k} = pointer(at{k} + row * pitch{k}, np.{in_memory(x)})" for k, x in enumerate(kinds)),
        *([f"    for i in range(0, bulk, {width}):", *vector(True)] if is_split else []),
        f"    for start in range(bulk, columns, {width}):",
        "        i = min(start, last)",
        f"        count = min(columns - i, {width})",
        *vector(False),
    ]
    return define("loop(at, rows, columns)", body, exact=jitable(exact), **vars(lanes))
