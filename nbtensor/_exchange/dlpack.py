"""DLPack, both ways, on NumPy's implementation.

NumPy has no bfloat16, so that travels through it as uint16, and the type code is changed in the capsule.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.state import TensorState, is_tracked
from nbtensor._ops.conversion import convert

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


HOST = (1, 0)  # DLPack's device type and number
UNSIGNED, BFLOAT = 1, 4  # its type codes

# Where the type's code and bits are, in the structure that each kind of capsule points to.
_TYPE_FIELD = {b"dltensor": 20, b"dltensor_versioned": 52}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_dlpack(
    x: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[Any, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Return a DLPack capsule over the same memory."""
    if is_tracked(x) and not copy:
        raise BufferError("a tracked tensor cannot be exported, as its gradient would be lost; detach() it")
    array: Any = x._data if copy else x.numpy()
    brain = x.dtype.kind == "V"
    capsule = (array.view(np.uint16) if brain else array).__dlpack__(
        stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
    )
    if brain:
        _type_in(capsule)[0] = BFLOAT
    return capsule


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Return a tensor over the memory of any array that supports DLPack, such as PyTorch's.

    ``copy=True`` always copies, and False never does.

    Examples
    --------
    >>> nbt.from_dlpack(np.arange(3))
    Tensor([0, 1, 2])
    """
    if isinstance(x, TensorState):
        return convert(x, None, device, copy, False, "from_dlpack")
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    source = _Source(x)
    array = np.from_dlpack(source, device="cpu" if device else None, copy=False if copy is False else None)
    return convert(
        array.view(dtypes.bfloat16()) if source.brain else array, None, device, copy, False, "from_dlpack"
    )


class _Source:
    """Shows NumPy another library's bfloat16 as uint16."""

    def __init__(self, array: Any) -> None:
        self.array, self.brain = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        if _name_of(capsule) in _TYPE_FIELD and (field := _type_in(capsule))[:] == [BFLOAT, 16]:
            field[0], self.brain = UNSIGNED, True
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def _type_in(capsule: Any) -> Any:
    name = _name_of(capsule)
    return (ctypes.c_uint8 * 2).from_address(_pointer_in(capsule, name) + _TYPE_FIELD[name])
