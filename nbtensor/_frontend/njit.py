"""The `njit` decorator, which compiles a function of loops over arrays into a differentiable op."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbtensor._base.critical_sections import uninterrupted
from nbtensor._base.devices import is_cuda
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import traced_by
from nbtensor._frontend.interpreter import unwrapped
from nbtensor._frontend.messages import type_name
from nbtensor._frontend.source import CannotCompile, source_of
from nbtensor._frontend.typed import calling
from nbtensor._frontend.typed.options import float_positions, options_of
from nbtensor._frontend.typed.signatures import FIXED, captures_are_valid, type_of
from nbtensor._frontend.typed.translation import Settings, Translation, translate
from nbtensor._njit.op import tracked_among
from nbtensor._runtime import native, progress

STACK_BUDGET = 512 << 20  # in bytes. A call that would save more runs its forward sweep twice instead
_IGNORED_OPTIONS = {"cache", "debug", "error_model", "forceinline", "inline", "nogil", "nopython"}


class Compiled:
    """What `njit` returns: a dispatcher that keeps one translation for each combination of argument types."""

    def __init__(self, function: types.FunctionType, settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        source_of(function, "njit")  # read the source now, before its file can change
        self._function, self._settings = function, settings
        self._options = settings.options
        self._signature = inspect.signature(function, follow_wrapped=False)
        kinds = {x.kind for x in self._signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            raise TypeError(f"njit: {function.__name__} takes **kwargs; list its parameters by name")
        is_simple = kinds <= {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD}
        self._count = len(self._signature.parameters) if is_simple else -1
        self._translations: dict[Any, Translation] = {}

    @property
    def py_func(self) -> Callable[..., Any]:
        """The Python function, as for a Numba dispatcher."""
        return self._function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        kinds, arrays, numbers = self._flatten_arguments(arguments, options)
        device, count = device_of(arrays), len(arrays)
        translation = self._translation(kinds, device, arrays, numbers)
        return calling.call(
            translation,
            arrays,
            numbers,
            lambda leaders: self._translation(kinds, device, arrays[:count], [], leaders),
        )

    def source(self, *arguments: Any, **options: Any) -> str:
        """Return the code that is generated for these arguments, without running it.

        The code has the forward sweep, and the reverse sweep with respect to the tensors that require
        gradients. If none does, the reverse sweep is with respect to all float arrays.
        """
        key, arrays, numbers = self._flatten_arguments(arguments, options)
        routine = self._translation(key, device_of(arrays), arrays, numbers).routine
        tensors = [as_tensor(x, "njit") for x in arrays]
        positions = tracked_among(tensors) or tuple(k for k, x in enumerate(tensors) if x.dtype.kind == "f")
        if not positions:
            return routine.primal().text
        return routine.gradient(positions, False, is_cuda(routine.device)).code.text

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle by name if the function can be imported by name, as Python does, and else by value."""
        home: Any = sys.modules.get(self.__module__)
        found = functools.reduce(
            lambda owner, part: getattr(owner, part, None), self._function.__qualname__.split("."), home
        )
        if found is self and self.__module__ != "__main__":
            return self._function.__qualname__
        return Compiled, (self._function, self._settings)

    def __repr__(self) -> str:
        return f"<njit {self._function.__qualname__}>"

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        """Return what the guards of `fuse` should inspect in place of this object."""
        return self._function

    def _flatten_arguments(
        self, arguments: Sequence[Any], options: dict[str, Any]
    ) -> tuple[Any, list[Any], list[Any]]:
        """Return the types of the arguments, and the arrays and scalars that the program takes."""
        if options or len(arguments) != self._count:
            try:
                bound = self._signature.bind(*arguments, **options)
            except TypeError as error:
                raise TypeError(f"{self._function.__name__}: {error}") from None
            bound.apply_defaults()
            arguments = [*bound.arguments.values()]
        arrays: list[Any] = []
        numbers: list[Any] = []
        return tuple([type_of(x, arrays, numbers) for x in arguments]), arrays, numbers

    def _translation(
        self,
        kinds: Any,
        device: str,
        arrays: list[Any],
        numbers: list[Any],
        leaders: tuple[tuple[int, int], ...] = (),
    ) -> Translation:
        """Return the translation for these types, cached or new.

        The arrays that the function captures are appended to `arrays`, and their sizes to `numbers`.
        """
        key, counts = (kinds, device, leaders), (len(arrays), len(numbers))
        found = self._translations.get(key)
        if found is None or not captures_are_valid(found.captures, arrays, numbers):
            del arrays[counts[0] :], numbers[counts[1] :]
            named = dict(zip(self._signature.parameters, kinds, strict=True))
            with uninterrupted(), native.compiling, progress.reported(), traced_by(None):
                try:
                    found = translate(self._function, named, device, self._settings, dict(leaders))
                except CannotCompile as error:
                    raise error.with_traceback(None) from None  # the traceback would bury the user's line
            self._translations[key] = found
            if not captures_are_valid([x for x in found.captures if x.kind[0] != FIXED], arrays, numbers):
                raise TypeError(
                    f"njit: {self._function.__name__} uses a global, closure variable or attribute whose "
                    "type differs each time it is read; pass the value as an argument"
                )
        return found


def njit(
    function: Any = None,
    /,
    *,
    parallel: bool | None = None,
    fastmath: Any = None,
    boundscheck: bool | None = True,
    stack_budget: int = STACK_BUDGET,
    **numba_options: Any,
) -> Any:
    """Compile a function of loops over arrays into a differentiable op.

    The function may use what Numba code does: loops, branches, indexing, slices, writes, whole-array
    arithmetic, reductions, matrix products, and calls to other such functions. A write to an argument changes
    that tensor. If no argument is a tensor, the results are NumPy arrays and scalars.

    Parameters
    ----------
    function
        A Python function, or a Numba dispatcher. Without one, or with a Numba signature in its place, this
        returns a decorator. Types are inferred at each call. A signature's only effect is to convert an
        integer argument that it declares as a float.
    parallel
        Whether `prange` loops use all threads. The default is True, or a Numba dispatcher's own setting.
    fastmath
        Whether a sum that a loop accumulates with ``+=`` may be reordered, which lets it be vectorized.
    boundscheck
        With False, an index out of range goes unnoticed, and may corrupt memory.
    stack_budget
        The number of bytes that a call may save for its gradient. Beyond that, it uses checkpointing.
    **numba_options
        Numba's options that have no effect here, such as `cache` and `nogil`, are accepted and ignored.

    Raises
    ------
    TypeError
        At the first call, if the code cannot be compiled or differentiated. The message shows the line.

    Examples
    --------
    >>> @nbt.njit
    ... def running_product(x):
    ...     total = 1.0
    ...     for i in range(len(x)):
    ...         total *= x[i]
    ...     return total
    >>> nbt.grad(running_product)(np.array([2.0, 3.0, 4.0]))
    array([12.,  8.,  6.])
    """
    if unknown := sorted(numba_options.keys() - _IGNORED_OPTIONS):
        raise TypeError(
            f"njit: there is no option {unknown[0]}; the options are parallel, fastmath, boundscheck and "
            f"stack_budget, and Numba's {', '.join(sorted(_IGNORED_OPTIONS))} are accepted and ignored"
        )
    if not isinstance(stack_budget, int | float) or not stack_budget > 0:
        raise ValueError(f"njit: stack_budget must be a positive number of bytes, not {stack_budget!r}")
    given: dict[str, Any] = {"boundscheck": boundscheck is not False, "stack_budget": stack_budget}
    given |= {name: bool(x) for name, x in (("parallel", parallel), ("fastmath", fastmath)) if x is not None}
    if function is None or isinstance(function, str | list | tuple) or type(function).__name__ == "Signature":
        return functools.partial(_decorate, given | {"floats": float_positions(function) or None})
    return _decorate(given, function)


def _decorate(given: dict[str, Any], function: Any) -> Compiled:
    if not isinstance(python_function := unwrapped(function), types.FunctionType):
        raise TypeError(f"njit: needs a Python function or a Numba dispatcher, not {type_name(function)}")
    settings: dict[str, Any] = {"parallel": True, "fastmath": False} | options_of(function)
    return Compiled(
        python_function, Settings(**settings | {name: x for name, x in given.items() if x is not None})
    )


def prange(*bounds: int) -> range:
    """Return a `range` whose iterations run in parallel within `njit`, as those of `numba.prange` do.

    The iterations must not depend on each other, except through sums, products, minima and maxima.

    Examples
    --------
    >>> @nbt.njit
    ... def squares(x):
    ...     total = 0.0
    ...     for i in nbt.prange(len(x)):
    ...         total += x[i] ** 2
    ...     return total
    >>> nbt.grad(squares)(np.arange(3.0))
    array([0., 2., 4.])
    """
    return range(*bounds)
