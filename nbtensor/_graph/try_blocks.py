"""Detecting that an op is traced inside a user's `try` block.

A compiled op raises only after the Python function has returned, which is too late for its `except` clause.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from nbtensor._base.diagnostics import package_of

_IGNORED_PACKAGES = ("nbtensor", "contextlib", "numpy")  # packages whose own `try` blocks are ignored

# No op raises these on account of a tensor's values.
_UNRELATED = {
    "AttributeError", "ImportError", "KeyError", "KeyboardInterrupt", "ModuleNotFoundError", "NameError",
    "StopIteration", "TypeError",
}  # fmt: skip


def is_within_try(outermost: FrameType | None) -> bool:
    """Whether a user's frame between here and `outermost` is in a `try` that could catch an op's error."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        may_catch = frame.f_code.co_exceptiontable and package_of(frame) not in _IGNORED_PACKAGES
        if may_catch and any(frame.f_lasti in block for block in _caught_ranges(frame.f_code)):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _caught_ranges(code: CodeType) -> list[range]:
    """Return the bytecode offsets from which an error reaches an `except`, even via `with` or `finally`."""
    bytecode = dis.Bytecode(code)
    steps, entries = list(bytecode), bytecode.exception_entries  # type: ignore[attr-defined]
    targets = {range(entry.start, entry.end): entry.target for entry in entries}

    def catches(offset: int | None) -> bool:
        for _ in targets:  # each block is passed at most once
            if offset is None or _is_except(steps, offset):
                break
            offset = next((target for block, target in targets.items() if offset in block), None)
        return offset is not None

    return [block for block, target in targets.items() if catches(target)]


def _is_except(steps: list[dis.Instruction], offset: int) -> bool:
    """Whether the handler at `offset` has a clause that is bare, or may match the error of an op."""
    first, *rest = (step for step in steps if step.offset >= offset and step.opname != "EXTENDED_ARG")
    while first.opname == "PUSH_EXC_INFO":
        loads = list(itertools.takewhile(lambda step: step.opname.startswith(("LOAD_", "BUILD_")), rest))
        if rest[len(loads)].opname != "CHECK_EXC_MATCH":
            return rest[0].opname == "POP_TOP"
        if any(step.argval not in _UNRELATED for step in loads if step.opname != "BUILD_TUPLE"):
            return True
        following = rest[len(loads) + 1].argval  # where it jumps if this clause does not match
        rest = [step for step in rest if step.offset >= following]
    return False
