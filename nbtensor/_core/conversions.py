"""Noticing that code which knows nothing of gradients has converted a tracked tensor to plain numbers.

The conversion itself is harmless, and printing and plotting do it all the time. It drops a term of the
gradient only if its result comes back into the graph, as a constant. So it is noted when it happens, and
`backward` warns if the graph that it walks has taken in a constant since.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections.abc import Sequence
from types import CodeType, FrameType

from nbtensor._base.diagnostics import (
    GradientWarning,
    Location,
    is_installed,
    package_of,
    user_location,
    warn,
)
from nbtensor._core.node import Node, next_number

# Called by these names in the user's own code, a conversion is as deliberate as `numpy()`.
DELIBERATE = {"array", "asanyarray", "asarray", "ascontiguousarray", "complex", "float"}
# What goes to functions of these names, or what these modules convert, is shown or logged.
PRINTERS = {"debug", "format", "info", "print", "set_description", "set_postfix", "warning", "write"}
REPORTERS = (
    "IPython.core.formatters", "PIL", "altair", "bokeh", "logging", "matplotlib", "mlflow", "numpy.testing",
    "pandas", "plotly", "rich", "seaborn", "sklearn.metrics", "tensorboard", "tensorboardX",
    "torch.utils.tensorboard", "tqdm", "wandb",
)  # fmt: skip
MOST_NOTED = 64  # lines, in a thread that never calls `backward`


class _Notes(threading.local):
    def __init__(self) -> None:
        self.lines: dict[tuple[str, int], tuple[int, Location]] = {}  # each with the next node's number
        self.walked = -1  # results up to this number belong to earlier steps


_notes = _Notes()


def note_conversion(node: Node) -> None:
    """The values of the tensor with this node are leaving the graph."""
    if (node.number <= _notes.walked and not node.is_leaf) or len(_notes.lines) >= MOST_NOTED:
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and package_of(frame) == "nbtensor":
        frame = frame.f_back
    if frame is None or _is_deliberate(frame.f_code, frame.f_lasti, node.is_leaf):
        return
    while frame is not None and is_installed(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{name}." for name in REPORTERS)):
            return
        frame = frame.f_back
    location = user_location()
    _notes.lines.setdefault(location[:2], (next_number(), location))


def warn_of_conversions(nodes: Sequence[Node]) -> None:
    """`nodes`, which have their parents first, are about to be walked."""
    _notes.walked = nodes[-1].number
    if not _notes.lines:
        return
    noted, _notes.lines = _notes.lines, {}
    last_constant = max((node.number for node in nodes if None in node.parents), default=-1)
    for number, location in noted.values():
        if number < last_constant:
            warn(
                "this line converted a tracked tensor to plain numbers, so the gradient lacks whatever "
                "was computed from them; use nbtensor's functions or nbt.custom_vjp, or pass "
                "tensor.detach() if that is meant",
                GradientWarning,
                location,
            )


@functools.lru_cache(maxsize=256)
def _is_deliberate(code: CodeType, offset: int, of_leaf: bool) -> bool:
    """Whether the instruction at `offset` is the user's own conversion, a leaf's record, or text."""
    if is_installed(code.co_filename):
        return False
    steps = list(dis.get_instructions(code))
    current = [step for step in steps if step.offset <= offset][-1]
    if _callee(current, steps) in DELIBERATE or (of_leaf and current.opname.startswith("STORE")):
        return True
    start, stop = _span(current)
    around = [s for s in steps if s.offset >= current.offset and _span(s)[0] <= start and stop <= _span(s)[1]]
    return any(
        s.opname.startswith("FORMAT") or s.argrepr == "%" or _callee(s, steps) in PRINTERS for s in around
    )


def _callee(call: dis.Instruction, steps: list[dis.Instruction]) -> str | None:
    """The last name in the expression that is called, whose source starts where the call's does."""
    loads = [s for s in steps if s.offset < call.offset and s.opname.startswith("LOAD")]
    names = [str(step.argval) for step in loads if _span(step)[0] == _span(call)[0]]
    return names[-1] if names and "CALL" in call.opname else None


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    top, bottom, left, right = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (top, left), (bottom, right)
