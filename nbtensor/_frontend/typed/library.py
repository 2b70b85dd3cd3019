"""Python's operators, attributes, built-in functions and `math`, on typed values."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtensor._base.dtypes import bool_, float64, int64, uint64
from nbtensor._frontend.messages import check_arguments, type_name
from nbtensor._frontend.typed.arithmetic import Arithmetic, ufunc_name, widened
from nbtensor._frontend.typed.arrays import (
    ARRAYS,
    ArrayBuilder,
    ArrayView,
    dtype_of,
    number,
    shape_of,
    size_of,
    static,
    tuple_like,
)
from nbtensor._frontend.typed.indexing import Indexing, range_length
from nbtensor._frontend.typed.numpy_functions import NumPy, supported_dtype
from nbtensor._njit import scalar_ops
from nbtensor._njit.program import ONE, ZERO, Value
from nbtensor.special import gamma

NUMBERS = (Value, bool, int, float, complex, np.number, np.bool_)
MAX_FOLDED_EXPONENT = 4096  # an integer power or shift is not folded beyond this, as the result would be huge
_FIXED_MODULES = ("math", "nbtensor", "numba", "numpy")  # their attributes are assumed never to change


@dataclass(frozen=True)
class Items:
    """An iterable other than a tuple: its length, and a function that emits the item at a position."""

    count: Value
    item: Callable[[Value], Any]
    is_parallel: bool = False


@dataclass(frozen=True)
class BoundMethod:
    owner: Any
    name: str


class Library:
    """Dispatches operators and calls. The method `_builtin_name` implements Python's built-in `name`.

    `captured` returns the symbolic value of a Python object, and `inline` inlines a function of
    `numpy_loops`.
    """

    def __init__(
        self,
        arrays: ArrayBuilder,
        checks: bool,
        captured: Callable[[Hashable, Callable[[], Any]], Any],
        inline: Callable[..., Any],
    ) -> None:
        self.b, self.arrays, self.captured = arrays.b, arrays, captured
        self.arithmetic = Arithmetic(arrays)
        self.indexing = Indexing(arrays, checks, lambda mask: self.numpy.call("nonzero", [mask], {}))
        self.numpy = NumPy(arrays, self.arithmetic, self.indexing, inline)
        self.array = self.numpy.array

    def truth(self, x: Any) -> Any:
        if not isinstance(x, (*NUMBERS, *ARRAYS)):
            return bool(x)
        found = self.b.cast(number(x), bool_)
        return found if found.constant is None else bool(found.constant)

    def negated(self, x: Any) -> Any:
        return self.truth(self.b.negated(number(self.truth(x))))

    def operate(self, function: Callable[..., Any], *values: Any) -> Any:
        if function is operator.not_:
            return self.negated(*values)
        if function is operator.matmul:
            return self.numpy.call("matmul", values, {})
        is_numeric = [isinstance(x, (*NUMBERS, *ARRAYS)) for x in values]
        if function in (operator.is_, operator.is_not):
            if not all(is_numeric):
                return function(*values)
            if any(isinstance(x, ARRAYS) or dtype_of(x) != bool_ for x in values):
                raise TypeError("`is` can compare only with None, True or False; use `==` for numbers")
            function = operator.eq if function is operator.is_ else operator.ne
        elif function in (operator.eq, operator.ne) and all(isinstance(x, tuple) for x in values):
            pairs = [self.operate(operator.eq, *pair) for pair in zip(*values, strict=False)]
            same = self._all(pairs, len(values[0]) == len(values[1]))
            return same if function is operator.eq else self.negated(same)
        elif not any(is_numeric) and (function is operator.add or not isinstance(values[0], tuple)):
            return function(*values)
        elif (
            function is operator.mul
            and any(isinstance(x, tuple) for x in values)
            and not any(isinstance(x, ARRAYS) for x in values)
        ):
            return function(*(x if isinstance(x, tuple) else static(x) for x in values))
        if (found := _folded(function, values)) is not None:
            return found
        if function is operator.truediv or any(
            type(x) is not int and dtype_of(x).kind == "f" for x in values
        ):
            values = tuple(map(_within_64_bits, values))
        return self.arithmetic.operate(function, *values)

    def _all(self, truths: Sequence[Any], first: bool = True) -> Value:
        return functools.reduce(operator.and_, (number(self.truth(x)) for x in truths), number(first))

    def contains(self, x: Any, items: Any) -> Any:
        if isinstance(items, ARRAYS):
            return self.numpy.call("any", [self.operate(operator.eq, items, x)], {})
        if not isinstance(items, tuple):
            raise TypeError(
                "`in` needs a tuple or an array on its right; for a range, compare with its bounds"
            )
        return self.negated(self._all([self.operate(operator.ne, x, y) for y in items]))

    # Attributes and items

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, (*ARRAYS, *NUMBERS)):
            if name in ("shape", "size", "ndim", "dtype"):
                shape, dtype = shape_of(self.arrays.materialized(owner)), dtype_of(owner)
                return {"shape": shape, "size": size_of(shape), "ndim": len(shape), "dtype": dtype}[name]
            if name in ("T", "flat"):
                return self.numpy.call("transpose" if name == "T" else "ravel", [owner], {})
            if not callable(getattr(np.ndarray, name, None)):
                raise AttributeError(
                    f"the attribute `{name}` cannot be compiled; an array has shape, size, ndim, dtype, T "
                    "and flat here, besides its methods"
                )
            return BoundMethod(owner, name)
        is_fixed = isinstance(owner, types.ModuleType) and owner.__name__.partition(".")[0] in _FIXED_MODULES
        if isinstance(owner, tuple) and callable(getattr(owner, name, callable)):
            raise AttributeError(
                f"a list or tuple has no `{name}` here, since lists are compiled as tuples; "
                "allocate an array with np.empty, and fill it"
            )
        if is_fixed or isinstance(owner, tuple | np.dtype | np.finfo | np.iinfo):
            return getattr(owner, name)
        return self.captured((id(owner), ".", name), lambda: getattr(owner, name))

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, ArrayView):
            return self.indexing.read(self.indexing.subscript(owner, key))
        if isinstance(owner, NUMBERS):
            raise TypeError("a number or a 0-d array cannot be indexed; use it as it is")
        if isinstance(key, slice):
            key = slice(*static((key.start, key.stop, key.step)))
        if not isinstance(owner, tuple):
            return self.captured((id(owner), "[]", repr(key := static(key))), lambda: owner[key])
        if not isinstance(key, Value) or key.constant is not None:
            return owner[static(key)]
        return self._item_at_run_time(owner, self.indexing.position(key, number(len(owner))))

    def _item_at_run_time(self, items: Sequence[Any], position: Value) -> Any:
        """Index a tuple of numbers, or of equally long tuples, at run time with a chain of selects."""
        if all(isinstance(x, tuple) for x in items) and len({*map(len, items)}) == 1:
            return tuple_like(
                items[0], [self._item_at_run_time(column, position) for column in zip(*items, strict=True)]
            )
        if not all(isinstance(x, NUMBERS) for x in items):
            raise TypeError(
                "a tuple of anything but numbers needs a constant index, and this one is known only at run "
                "time; loop over the tuple itself, or stack its arrays"
            )
        dtype = np.result_type(*map(dtype_of, items))
        found, *others = (self.b.cast(number(x), dtype) for x in items)
        for k, other in enumerate(others, 1):
            found = self.b.select(self.b.equal(position, k), other, found)
        return found

    def items(self, x: Any) -> Items | tuple[Any, ...]:
        if isinstance(x := self.arrays.materialized(x), ArrayView):
            return Items(x.shape[0], functools.partial(self.item, x))
        if not isinstance(x, Items | tuple):
            given = "a number" if isinstance(x, NUMBERS) else type_name(x)
            raise TypeError(f"a range, an array or a tuple is needed here, not {given}")
        return x

    # Calls

    def call(self, function: Any, values: list[Any], options: dict[str, Any]) -> Any:
        """Emit a call of a built-in, or of a function of `math`, NumPy or nbtensor.

        Return NotImplemented for any other function, and for one of those that is not supported.
        """
        if isinstance(function, BoundMethod):
            return self.numpy.method(function.name, function.owner, values, options)
        name = getattr(function, "__name__", "")
        if name == "prange" and function.__module__.partition(".")[0] in ("nbtensor", "numba"):
            return replace(self._builtin_range(*values), is_parallel=True)
        if getattr(builtins, name, None) is function:
            if (own := getattr(self, f"_builtin_{name}", None)) is None:
                return NotImplemented
            check_arguments(name, own, values, options)
            return own(*values, **options)
        if isinstance(function, type) and hasattr(function, "_fields"):
            return function(*values, **options)
        if function is np.ndindex:
            return self._all_indices(*(values[0] if values and isinstance(values[0], tuple) else values))
        if function in (np.finfo, np.iinfo, np.dtype):
            return function(*values)
        if _is_scalar_type(function):
            if len(values) != 1:
                raise TypeError(f"a scalar type converts one value, not {len(values)}")
            return self.numpy.cast(values[0], supported_dtype(function))
        if getattr(math, name, None) is function:
            return NotImplemented if options or not values else self._call_math(name, *values)
        if getattr(np, name, None) is function or getattr(np.linalg, name, None) is function:
            return self.numpy.call(name, values, options)
        if ufunc_name(name) and scalar_ops.BY_NAME.get(name) is function and not options:
            return self.arithmetic.ufunc(name, *values)
        return NotImplemented

    def _call_math(self, name: str, *values: Any) -> Any:
        values = tuple(map(_within_64_bits, values))
        dtype = widened(*map(number, values))
        operands = [self.b.cast(number(x), dtype if dtype.kind == "f" else float64) for x in values]
        if name in ("ceil", "floor", "trunc"):
            return self._builtin_int(self.arithmetic.ufunc(name, *values))
        if name == "log" and len(values) == 2:
            return self.operate(operator.truediv, *(self._call_math(name, x) for x in values))
        if name == "hypot":
            return functools.reduce(
                functools.partial(self.arithmetic.ufunc, name), operands if operands[1:] else [*operands, 0]
            )
        if name == "gamma":
            return self.b.call(gamma, *operands)
        if name in ("factorial", "comb"):
            return getattr(math, name)(*static(values))
        own = ufunc_name(name)
        return NotImplemented if own in (None, "remainder") else self.arithmetic.ufunc(str(own), *operands)

    def _builtin_range(self, *values: Any) -> Items:
        bounds = [*map(self.arrays.integer, values)]
        if not 1 <= len(bounds) <= 3:
            raise TypeError(f"range takes one to three integers, not {len(bounds)}")
        if len(bounds) == 1:
            bounds = [ZERO, *bounds]
        start, stop, step = [*bounds, ONE][:3]
        self.arrays.require(self.b.not_equal(step, 0), "the step of a range cannot be zero")
        return Items(range_length(self.arrays, start, stop, step), lambda k: start + k * step)

    def _all_indices(self, *given: Any) -> Items:
        shape = tuple(self._builtin_range(size).count for size in given)

        def indices(k: Value) -> tuple[Value, ...]:
            return tuple(
                self.b.call(scalar_ops.remainder, k // size_of(shape[j + 1 :]), n)
                for j, n in enumerate(shape)
            )

        return Items(size_of(shape), indices)

    def _builtin_enumerate(self, items: Any, start: Any = 0) -> Any:
        first = self.arrays.integer(start)
        if isinstance(own := self.items(items), tuple):
            return tuple((first + k, x) for k, x in enumerate(own))
        return Items(own.count, lambda k: (first + k, own.item(k)))

    def _builtin_zip(self, *values: Any, strict: bool = False) -> Any:
        parts = [*map(self.items, values)]
        if all(isinstance(x, tuple) for x in parts):
            return tuple(zip(*parts, strict=strict))
        own = [
            Items(number(len(x)), functools.partial(self.item, x)) if isinstance(x, tuple) else x
            for x in parts
        ]
        for other in own[1:] if strict else ():
            self.arrays.require(
                self.b.equal(own[0].count, other.count),
                "zip with strict=True needs equal lengths, not {} and {}",
                own[0].count,
                other.count,
            )
        return Items(
            functools.reduce(self.b.minimum, (x.count for x in own)), lambda k: tuple(x.item(k) for x in own)
        )

    def _builtin_reversed(self, items: Any) -> Any:
        own = self.items(items)
        return (
            own[::-1] if isinstance(own, tuple) else Items(own.count, lambda k: own.item(own.count - 1 - k))
        )

    def _builtin_len(self, x: Any) -> Any:
        own = self.items(x)
        return len(own) if isinstance(own, tuple) else own.count

    def _builtin_tuple(self, x: Any) -> Any:
        return x if isinstance(x, tuple) else NotImplemented

    def _builtin_abs(self, x: Any) -> Any:
        return self.arithmetic.ufunc("abs", x)

    def _builtin_bool(self, x: Any) -> Any:
        return self.truth(x)

    def _builtin_int(self, x: Any) -> Value:
        return number(x) if number(x).dtype == uint64 else self.b.cast(number(x), int64)

    def _builtin_float(self, x: Any) -> Any:
        if isinstance(x, str | int):
            return float(x)
        return x if number(x).dtype.kind == "f" else self.b.cast(number(x), float64)

    def _builtin_pow(self, x: Any, y: Any) -> Any:
        return self.operate(operator.pow, x, y)

    def _builtin_divmod(self, x: Any, y: Any) -> Any:
        x, y = self.arrays.materialized((x, y))
        return self.operate(operator.floordiv, x, y), self.operate(operator.mod, x, y)

    def _builtin_round(self, x: Any, ndigits: Any = None) -> Any:
        found = self.numpy.call("round", [number(x), 0 if ndigits is None else ndigits], {})
        return self._builtin_int(found) if ndigits is None else found

    def _builtin_min(self, *values: Any) -> Any:
        return self._extreme("min", values)

    def _builtin_max(self, *values: Any) -> Any:
        return self._extreme("max", values)

    def _extreme(self, name: str, values: Sequence[Any]) -> Any:
        """Emit Python's `min` or `max`, in which the first of equal values wins."""
        if len(values) == 1 and not isinstance(values[0], tuple):
            return self._python_reduction("python_extreme", values[0], name)
        given = [*map(number, values[0] if len(values) == 1 else values)]
        dtype = np.result_type(*(x.dtype for x in given))
        return functools.reduce(
            self.b.minimum if name == "min" else self.b.maximum, (self.b.cast(x, dtype) for x in given)
        )

    def _builtin_sum(self, items: Any, start: Any = 0) -> Any:
        terms = items if isinstance(items, tuple) else [self._python_reduction("sum", items)]
        return functools.reduce(functools.partial(self.operate, operator.add), terms, start)

    def _builtin_any(self, items: Any) -> Any:
        return self._python_reduction("any", self.array(items) if isinstance(items, tuple) else items)

    def _builtin_all(self, items: Any) -> Any:
        return self._python_reduction("all", self.array(items) if isinstance(items, tuple) else items)

    def _python_reduction(self, name: str, x: Any, *rest: Any) -> Any:
        if len(shape_of(x)) != 1:
            raise TypeError(
                "the built-in sum, min, max, any and all need a tuple or a 1-d array here; "
                "use NumPy's function of the same name"
            )
        return self.numpy.call(name, [x, *rest], {})


def _folded(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Fold constants in Python, whose integers are unbounded. Return None if that gives no real number."""
    if not all(type(x) in (int, float) for x in values):
        return None
    if (
        function in (operator.pow, operator.lshift)
        and type(values[0]) is int
        and values[1] > MAX_FOLDED_EXPONENT
    ):
        return None
    try:
        found = function(*values)
    except (ArithmeticError, TypeError, ValueError):
        return None
    return None if type(found) is complex else found


def _within_64_bits(x: Any) -> Any:
    """Convert a Python integer beyond int64 to a float, for an operand that will become a float anyway."""
    return float(x) if type(x) is int and abs(x) >= 2**63 else x


def _is_scalar_type(function: Any) -> bool:
    """Return whether `function` is a scalar type of NumPy or Numba, such as `np.float32`."""
    is_numbas = type(function).__module__.startswith("numba.core.types")
    return is_numbas or (isinstance(function, type) and issubclass(function, np.generic))
