"""Noticing that code which knows nothing of gradients has converted a tracked tensor to plain numbers.

The conversion itself is harmless, and printing and plotting do it all the time. It drops a term of the
gradient only if its result comes back into the graph, as a constant. So it is noted when it happens, and
`backward` warns if a constant has entered its graph since. Conversions that are plainly deliberate, or for
display, are recognized from the caller's bytecode and left out.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import threading
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from nbtensor._base.diagnostics import (
    GradientWarning,
    Location,
    is_installed,
    package_of,
    user_location,
    warn,
)
from nbtensor._core.node import Node, ancestry, next_number

# Called by these names in the user's own code, a conversion is as deliberate as `numpy()`.
DELIBERATE = {"array", "asanyarray", "asarray", "ascontiguousarray", "complex", "float", "float32", "float64"}
PREDICATES = {"isclose", "isfinite", "isinf", "isnan"}  # their results have no gradient to lose
# A value that is passed to a function with one of these names is only displayed or logged.
PRINTERS = {"debug", "dumps", "format", "info", "print", "set_description", "set_postfix", "warning", "write"}
# These names may also be mathematical functions, so they count only if the result is discarded.
LOGGERS = {"add_scalar", "critical", "dump", "error", "log", "set_title", "title", "writerow"}
# These modules convert values only to display or log them.
REPORTERS = (
    "IPython.core.formatters", "PIL", "altair", "bokeh", "logging", "matplotlib", "mlflow", "numpy.testing",
    "pandas", "plotly", "rich", "seaborn", "sklearn.metrics", "tensorboard", "tensorboardX",
    "torch.utils.tensorboard", "tqdm", "wandb",
)  # fmt: skip
ARITHMETIC = ("_arith_method", "dot")  # where pandas computes with a tensor, rather than keeping it
MOST_NOTED = 64  # the most lines that are remembered, for a thread that never calls `backward`


class _Note(NamedTuple):
    number: int  # nodes from this number on were made after the conversion
    location: Location
    leaves: frozenset[Node]  # their gradients may lack a term

    def has_living_leaf(self) -> bool:
        return any(leaf.tensor() is not None for leaf in self.leaves)


class _Notes(threading.local):
    def __init__(self) -> None:
        self.lines: dict[tuple[str, int], _Note] = {}
        self.walked = -1  # nodes up to this number belong to earlier training steps


_notes = _Notes()


def note_conversion(node: Node) -> None:
    """Note that the tensor with this node is being converted to plain numbers."""
    if (node.number <= _notes.walked and not node.is_leaf) or len(_notes.lines) >= MOST_NOTED:
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and package_of(frame) == "nbtensor":
        frame = frame.f_back
    libraries = []
    while frame is not None and (is_installed(frame.f_code.co_filename) or package_of(frame) == "nbtensor"):
        libraries.append(frame)
        frame = frame.f_back
    if _is_reported(libraries):
        return
    if frame is not None:
        place = frame.f_code, frame.f_lasti
        if _is_text(*place) or (not libraries and _is_deliberate(*place, node.is_leaf)):
            return
    location = user_location()
    if (earlier := _notes.lines.get(location[:2])) is None or not earlier.has_living_leaf():
        leaves = frozenset(ancestor for ancestor in ancestry([node]) if ancestor.is_leaf)
        _notes.lines[location[:2]] = _Note(next_number(), location, leaves)


def warn_of_conversions(nodes: Sequence[Node], ends_step: bool = True) -> None:
    """Warn before a backward pass over `nodes`, which are in topological order.

    A pass with `create_graph` does not end the training step, so the notes that it does not warn of are kept.
    """
    if ends_step:
        _notes.walked = nodes[-1].number
    if not _notes.lines:
        return
    noted, _notes.lines = _notes.lines, {}
    last_constant = max((node.number for node in nodes if None in node.parents), default=-1)
    for line, note in noted.items():
        if not note.has_living_leaf() and note.leaves.isdisjoint(ancestry(nodes)):
            continue  # its graph is gone, and has nothing to do with this one
        if note.number < last_constant:
            warn(
                "this line converted a tracked tensor to plain numbers, so the gradient lacks whatever "
                "was computed from them; use nbtensor's functions or nbt.custom_vjp, or pass "
                "tensor.detach() if that is meant",
                GradientWarning,
                note.location,
            )
        elif not ends_step:
            _notes.lines[line] = note


def _is_reported(libraries: Sequence[FrameType]) -> bool:
    """Whether a conversion under these frames is for showing or logging."""
    if any(package_of(frame) == "pandas" and frame.f_code.co_name in ARITHMETIC for frame in libraries):
        return False
    modules = tuple(f"{name}." for name in REPORTERS)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(modules) for frame in libraries)


@functools.lru_cache(maxsize=256)
def _is_deliberate(code: CodeType, offset: int, of_leaf: bool) -> bool:
    """Whether the instruction at `offset` is an explicit conversion or a predicate, or stores a leaf."""
    steps, current = _instructions(code, offset)
    if (callee := _callee(current, steps)) in DELIBERATE:  # but a list of tensors is a computation
        return not any(step.opname in ("BUILD_LIST", "BUILD_TUPLE") for step in _argument(current, steps))
    names = [step.argval for step in steps if _contains(current, step) and step.opname.startswith("LOAD")]
    return (
        callee in PREDICATES
        or ("map", "float") in itertools.pairwise(names)
        or (of_leaf and current.opname.startswith("STORE"))
    )


@functools.lru_cache(maxsize=256)
def _is_text(code: CodeType, offset: int) -> bool:
    """Whether what the instruction at `offset` computes is formatted or printed."""
    steps, current = _instructions(code, offset)
    return any(
        step.opname.startswith("FORMAT")
        or (step.argrepr == "%" and (step is current or _contains(previous, current)))  # its right operand
        or _callee(step, steps) in PRINTERS
        or (following.opname == "POP_TOP" and _callee(step, steps) in LOGGERS)
        for previous, step, following in zip(steps, steps[1:], steps[2:], strict=False)
        if step.offset >= current.offset and _contains(step, current)
    )


def _instructions(code: CodeType, offset: int) -> tuple[list[dis.Instruction], dis.Instruction]:
    """All the instructions of `code`, and the one at `offset`."""
    steps = list(dis.get_instructions(code))
    return steps, [step for step in steps if step.offset <= offset][-1]


def _argument(call: dis.Instruction, steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """The instructions whose source is the whole first argument of `call`."""
    inside = [step for step in steps if _contains(call, step) and _span(step)[0] > _span(call)[0]]
    start = min((_span(step)[0] for step in inside), default=None)
    widest = max((_span(step) for step in inside if _span(step)[0] == start), default=None)
    return [step for step in inside if _span(step) == widest]


def _callee(call: dis.Instruction, steps: list[dis.Instruction]) -> str | None:
    """The last name in the expression that is called, whose source starts where the call's does."""
    loads = [s for s in steps if s.offset < call.offset and s.opname.startswith("LOAD")]
    names = [str(step.argval) for step in loads if _span(step)[0] == _span(call)[0]]
    return names[-1] if names and "CALL" in call.opname else None


def _contains(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    """Whether the source text of `outer` contains that of `inner`."""
    return _span(outer)[0] <= _span(inner)[0] and _span(inner)[1] <= _span(outer)[1]


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    top, bottom, left, right = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (top, left), (bottom, right)
