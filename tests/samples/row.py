"""A row of the sample table, and the random arrays from which its calls are made."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import nbtensor as nbt

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "uint8", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")
INEXACT = (*FLOATS, "complex128")
DOUBLE = ("float64", "complex128")  # the dtypes in which derivatives are checked


class Call:
    """Arguments for an op. Arrays among them become tensors, and the float ones are differentiated."""

    def __init__(self, *arguments, **options):
        self.arguments, self.options = arguments, options


@dataclass
class Row:
    """One op's samples: the calls to make, and a NumPy reference to compare them with."""

    function: Callable  # the op, whose `__name__` is the row's name
    reference: Callable  # the same call on NumPy arrays
    calls: Callable  # takes a `Make`, and returns a list of `Call`
    dtypes: tuple = FLOATS  # `calls` gets a `Make` of each in turn
    order: int = 2  # the highest order of derivative to check, or 0 for none
    bad: tuple = ()  # pairs of an exception type and a `Call`, whose error must name the op
    domain: tuple = (-2, 2)  # the range of the random floats; that of the integers is five times as large
    halves: bool = True  # whether to test half precision against float32, if that is among `dtypes`

    @property
    def differentiated(self):
        """The dtypes in which the op's derivatives are checked."""
        if not self.order:
            return []
        return [dtype for dtype in DOUBLE if dtype in self.dtypes] or ["float64"]

    @property
    def name(self):
        return self.function.__name__


class Make:
    """A source of seeded random arrays of one dtype: `make(3, 4)` returns one of that shape."""

    def __init__(self, dtype, domain):
        self.dtype, self.domain, self.random = np.dtype(dtype), domain, np.random.default_rng(1)

    def __call__(self, *shape):
        if self.dtype.kind == "c":
            return np.asarray(self.random.uniform(*self.domain, (*shape, 2)) @ [1, 1j], self.dtype)
        if self.dtype.kind in "fV":  # bfloat16 has the kind "V"
            return np.asarray(self.random.uniform(*self.domain, shape), self.dtype)
        if self.dtype.kind == "b":
            return self.mask(*shape)
        low, high = self.domain
        return np.asarray(self.random.integers(5 * low, 5 * high, shape)).astype(self.dtype)

    def with_nans(self, *shape):
        """Return random values with NaN in about a fifth of the positions, if they are real floats."""
        values = self(*shape)
        if self.dtype.kind in "fV":
            values[self.random.random(shape) < 0.2] = np.nan
        return values

    def mask(self, *shape):
        return np.asarray(self.random.random(shape) < 0.5)

    def indices(self, size, *shape):
        """Return valid indices into an axis of length `size`, both negative and positive."""
        return np.asarray(self.random.integers(-size, size, shape))


def as_real_function(row, call):
    """Return the call as a real function of real arrays, and those arrays. A complex array counts as two."""
    places = [k for k, a in enumerate(call.arguments) if isinstance(a, np.ndarray) and a.dtype.kind in "fc"]

    def parts(values):
        return [part for x in values for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]

    def function(*inputs):
        arguments, inputs = list(call.arguments), iter(inputs)
        for k in places:
            arguments[k] = (
                next(inputs) + 1j * next(inputs) if arguments[k].dtype.kind == "c" else next(inputs)
            )
        results = row.function(*arguments, **call.options)
        floats = parts(
            x for x in (results if isinstance(results, tuple) else [results]) if x.dtype.kind in "fc"
        )
        return floats[0] if len(floats) == 1 else nbt.concat(floats, None)

    return function, parts(call.arguments[k] for k in places)


def in_float64(reference, result=lambda dtype: dtype if dtype.kind == "f" else np.float64):
    """Wrap `reference` to compute in float64, and cast its result to `result(x.dtype)`."""

    def run(x, *arguments, **options):
        return np.asarray(reference(x.astype(np.float64), *arguments, **options)).astype(result(x.dtype))

    return run


def narrowest_float(dtype):
    """Return the dtype of a float function's result: float32 for small integers, as for float32 itself."""
    return np.promote_types(dtype, np.float32)
