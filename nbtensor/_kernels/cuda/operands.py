"""Source generation for loading a kernel's inputs into registers.

Each thread issues all its loads before it uses one, in vectors of up to 16 bytes where the layout allows.
Loads past the end are clamped to the last element, so that no branch comes between them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import trigonometric
from nbtensor._kernels.layout import Axis, Layouts
from nbtensor._kernels.scalar.program import define, in_memory, loaded
from nbtensor._runtime.cuda import intrinsics
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES
from nbtensor._runtime.cuda.kernel import direct
from nbtensor._runtime.jit import Function

# An operand is loaded in vectors, or as one element that is broadcast over a vector, or is passed by value.
DENSE, REPEATED, CONSTANT = "dense", "repeated", "constant"
MOST_LANES = 8  # the most elements in a vector; more would unroll long expressions too far

Operand: TypeAlias = "DeviceArray | Array"  # an array on the host is a 0-d constant
# What a plan depends on in an operand: its shape, its strides, and its address modulo 16 (None if by value).
Form: TypeAlias = tuple[Shape, Shape, int | None]


class Constant(DeviceArray):
    """A 0-d array that stays on the host, as `value`, until something needs its address."""

    __slots__ = ("value",)

    def __init__(self, gpu: Gpu, value: Array) -> None:
        self.gpu, self.dtype, self.writeable = gpu, value.dtype, True
        self.shape, self.strides, self.size = (), (), 1
        self.value: Array | None = value

    def __getattr__(self, name: str) -> Any:
        if name not in ("address", "owner"):
            raise AttributeError(name)
        if (value := self.value) is not None:
            memory = self.gpu.upload(value)
            self.owner, self.address, self.value = memory.owner, memory.address, None
        return getattr(self, name)


def forms_and_arguments(arrays: Sequence[Any], gpu: Gpu) -> tuple[tuple[Form, ...], list[Any]]:
    """The operands' forms, and the kernel's arguments for them. A real constant is passed as its bits."""
    forms: list[Form] = []
    words: list[Any] = []
    for x in arrays:
        if type(x) is not DeviceArray:
            value = x.value if type(x) is Constant else x
            if value is not None and value.dtype.kind != "c":
                forms.append(((), (), None))
                words.append(int.from_bytes(value.tobytes(), "little", signed=True))
                continue
            x = x if type(x) is Constant else gpu.upload(x)
        forms.append((x.shape, x.strides, x.address & VECTOR_BYTES - 1))
        words.append(x)
    return tuple(forms), words


def bits_of(parameter: float) -> int:
    """The bits of a float64 as an int64, since kernels take only integers."""
    return struct.unpack("q", struct.pack("d", parameter))[0]


def layouts_of(forms: Sequence[Form]) -> Layouts:
    return tuple((shape, strides) for shape, strides, _ in forms)


def vector_width(kinds: Sequence[DType], forms: Sequence[Form], inner: Axis, others: Sequence[Axis]) -> int:
    """The widest vector along `inner` that the strides and alignment allow, in elements.

    The caller must check that it divides the size of that axis.
    """
    arrays = [(k, kinds[k].itemsize, low) for k, (_, _, low) in enumerate(forms) if low is not None]
    width = min(MOST_LANES, VECTOR_BYTES // max(size for _, size, _ in arrays))
    for k, size, low in arrays:
        aligned = not any(step % (width * size) for step in (low, *(axis.strides[k] for axis in others)))
        if inner.strides[k] and not (inner.strides[k] == size and aligned):
            return 1
    return width


def in_vectors(axis: Axis, width: int) -> Axis:
    """`axis`, counted in vectors of `width` elements."""
    return axis._replace(size=axis.size // width, strides=tuple(stride * width for stride in axis.strides))


class Reader(NamedTuple):
    """Generates the source that loads the inputs a0, a1 and so on into a thread's registers.

    A thread holds `vectors` vectors of `width` elements of each input. The source indexes the vectors by `u`,
    and the elements of each by `e`.
    """

    kinds: tuple[DType, ...]
    modes: tuple[str, ...]
    width: int
    vectors: int

    @staticmethod
    def of(
        kinds: Sequence[DType], forms: Sequence[Form], inner: Axis | None, width: int, vectors: int
    ) -> Reader:
        def mode(k: int) -> str:
            if forms[k][2] is None:
                return CONSTANT
            return DENSE if width == 1 or inner is None or inner.strides[k] else REPEATED

        modes = tuple(map(mode, range(len(kinds))))
        return Reader(tuple(kinds), modes, width, vectors)

    @property
    def parameters(self) -> str:
        return ", ".join(f"a{k}" for k in range(len(self.kinds)))

    def declarations(self) -> list[str]:
        return [
            f"c{k} = from_bits(np.{in_memory(kind)}(0), a{k})"
            if self.modes[k] == CONSTANT
            else f"r{k} = registers(np.{in_memory(kind)}, {self.vectors * self._lanes(k)})"
            for k, kind in enumerate(self.kinds)
        ]

    def loads(self, offset: Callable[[int], str]) -> list[str]:
        """Source lines that load vector `u` of each input.

        `offset(k)` is source for its byte offset in input `k`.
        """
        return [
            f"load(r{k}, u * {self._lanes(k)}, a{k} + {offset(k)}, {self._lanes(k)})"
            for k, mode in enumerate(self.modes)
            if mode != CONSTANT
        ]

    def bytes(self, k: int) -> int:
        """The byte stride between the vectors of a contiguous input, or 0 if it is broadcast."""
        return self.width * self.kinds[k].itemsize if self.modes[k] == DENSE else 0

    def value(self, k: int) -> str:
        elements = {DENSE: f"r{k}[u * {self.width} + e]", REPEATED: f"r{k}[u]", CONSTANT: f"c{k}"}
        return loaded(self.kinds[k], elements[self.modes[k]])

    def values(self) -> list[str]:
        """Lines that set a program's inputs."""
        return [f"v{k} = {self.value(k)}" for k in range(len(self.kinds))]

    def _lanes(self, k: int) -> int:
        return self.width if self.modes[k] == DENSE else 1


def vectors_for(width: int) -> int:
    """How many vectors a thread loads at a time: enough bytes in flight to saturate memory bandwidth."""
    return 2 if width == MOST_LANES else 4


def compound(head: str, *lines: str) -> list[str]:
    """Source for a compound statement."""
    return [f"{head}:", *(f"    {line}" for line in lines)]


def loop(counter: str, count: int, *lines: str) -> list[str]:
    """Source for a loop that the compiler will unroll.

    A single iteration is written with no loop, which compiles sooner.
    """
    if count == 1:
        return [f"{counter} = 0", *lines]
    return compound(f"for {counter} in range({count})", *lines) if count and lines else []


def define_direct(signature: str, body: Sequence[str], **names: Any) -> Function:
    """Define a function for the direct compiler from source, with the GPU's intrinsics and trigonometry."""
    return direct(define(signature, body, **vars(intrinsics) | trigonometric.FUNCTIONS | names))


def unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} has no CUDA kernel; move the tensor with .to('cpu') for this step")
