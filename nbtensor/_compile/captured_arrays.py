"""Guards for the NumPy arrays that a function captures.

An array that is passed only to nbtensor's ops is an input, which each replay reads afresh. But if NumPy or
Python may have computed with its values, the results are constants in the trace. The trace is then valid only
while the values stay the same, so a guard compares them at every call.
"""

from __future__ import annotations

import collections

from nbtensor._base.dtypes import Array
from nbtensor._compile.bytecode import span_at
from nbtensor._compile.guards import Guards
from nbtensor._graph.trace import Trace

MAX_COMPARED_BYTES = 1 << 24  # a larger array would cost too much to compare, so the trace is not cached
_TO_NUMBERS = {"bool", "float", "int", "item", "tolist"}  # these may turn an array's values into constants


def contents_of(guards: Guards) -> dict[int, bytes]:
    """Copy the bytes of each captured array that is small enough. Call this before the function runs."""
    return {id(array): array.tobytes() for array in guards.arrays if array.nbytes <= MAX_COMPARED_BYTES}


def guard_values(guards: Guards, trace: Trace, contents: dict[int, bytes]) -> None:
    """Guard the `contents` of each array that is more than an input, or mark the trace uncacheable."""
    for array in guards.arrays:
        if _is_only_an_input(array, guards, trace):
            continue
        origin = guards.origins[id(array)][0]
        if id(array) not in contents:
            reason = f"NumPy may compute with `{origin.path}`, which is too large to compare at each call"
            trace.mark_uncacheable(f"{reason}; make it a tensor with nbt.asarray, outside", origin.location)
        elif array.tobytes() != contents[id(array)]:
            reason = f"it changes the NumPy array `{origin.path}`"
            trace.mark_uncacheable(f"{reason}; make it a tensor with nbt.asarray, outside", origin.location)
        else:
            guards.check(
                f"{guards.variables[id(array)]}.tobytes() != {guards.constant(contents[id(array)])}", origin
            )


def _is_only_an_input(array: Array, guards: Guards, trace: Trace) -> bool:
    """Whether every expression that loads `array` was seen to pass it to an op during the trace."""
    sources, analysis = trace.sources, guards.analysis
    names = {origin.name for origin in guards.origins[id(array)]}
    loads = [load for name in names for load in analysis.loads.get(name or "", ())]
    if None in names or not loads or id(array) in sources.values_read:
        return False
    wanted = collections.Counter((load.code, load.consumer) for load in loads if load.consumer is not None)
    arrived: collections.Counter[object] = collections.Counter()
    for (code, offset), count in sources.arrivals.get(id(array), {}).items():
        arrived[code, span_at(code, offset)] += count
    # An expression in a helper function may also have run with no tensor operand, and so in NumPy.
    in_numpy = sources.took_numpy_values or not _TO_NUMBERS.isdisjoint(analysis.globals | analysis.attributes)
    return not wanted or (not in_numpy and all(arrived[place] >= count for place, count in wanted.items()))
