"""The C function through which running machine code calls Python, such as for more memory."""

from __future__ import annotations

import ctypes
from typing import Protocol

from nbtensor._base.dtypes import Array
from nbtensor._runtime import workspace


class RequestHandler(Protocol):
    """What the callback needs of a `memory.CallMemory`."""

    state: Array
    error: BaseException | None

    def serve(self, request: int, first: int, second: int) -> int: ...


running_calls: dict[int, RequestHandler] = {}  # by the address of the call's state


def _service(state: int, request: int, first: int, second: int) -> None:
    """Serve a request. An exception cannot unwind through machine code, so it is stored for the caller."""
    memory = running_calls[state]
    try:
        memory.state[workspace.ANSWER] = memory.serve(request, first, second)
        memory.state[workspace.DONE] = 1
    except BaseException as error:
        memory.error = error


_callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(_service)
CALLBACK_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value or 0
