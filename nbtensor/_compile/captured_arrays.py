"""Guards for the NumPy arrays that a function captures.

An array that goes straight to nbtensor's ops, and nowhere else, is an input that each replay reads afresh. If
NumPy or Python may have computed with its values, the trace holds what they computed, and so it is good only
while the values stay the same.
"""

from __future__ import annotations

import collections

from nbtensor._base.dtypes import Array
from nbtensor._compile.bytecode import span_at
from nbtensor._compile.guards import Guards
from nbtensor._graph.trace import Trace

MAX_COMPARED_BYTES = 1 << 24  # bytes
_TO_NUMBERS = {"bool", "float", "int", "item", "tolist"}


def contents_of(guards: Guards) -> dict[int, bytes]:
    """Before the function runs."""
    return {id(array): array.tobytes() for array in guards.arrays if array.nbytes <= MAX_COMPARED_BYTES}


def guard_values(guards: Guards, trace: Trace, contents: dict[int, bytes]) -> None:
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
    """Whether each expression that loads it handed it to an op."""
    sources, analysis = trace.sources, guards.analysis
    names = {origin.name for origin in guards.origins[id(array)]}
    loads = [load for name in names for load in analysis.loads.get(name or "", ())]
    if None in names or not loads or id(array) in sources.values_read:
        return False
    wanted = collections.Counter((load.code, load.consumer) for load in loads if load.consumer is not None)
    arrived: collections.Counter[object] = collections.Counter()
    for (code, offset), count in sources.arrivals.get(id(array), {}).items():
        arrived[code, span_at(code, offset)] += count
    # An expression in a helper may also have run with no tensor beside the array, and so in NumPy.
    in_numpy = sources.took_numpy_values or not _TO_NUMBERS.isdisjoint(analysis.globals | analysis.attributes)
    return not wanted or (not in_numpy and all(arrived[place] >= count for place, count in wanted.items()))
