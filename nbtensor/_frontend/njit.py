"""`njit`: a function of loops over arrays as an op."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.diagnostics import GradientWarning, warn
from nbtensor._base.disturbances import undisturbed
from nbtensor._core.apply import common_device
from nbtensor._core.observers import observers
from nbtensor._core.state import TensorState, as_tensor, device_of, wrap
from nbtensor._core.tracing import traced_by, tracing
from nbtensor._frontend.interpreter import unwrapped
from nbtensor._frontend.overlaps import Overlaps
from nbtensor._frontend.source import source_of
from nbtensor._frontend.typed.frame import options_of
from nbtensor._frontend.typed.signatures import kind_of, still_hold
from nbtensor._frontend.typed.translation import Settings, Translation, translated
from nbtensor._njit.op import called, tracked_among
from nbtensor._ops import write
from nbtensor._runtime import native
from nbtensor._tensor import Tensor

STACK_BUDGET = 512 << 20
_IGNORED = {"cache", "debug", "error_model", "forceinline", "inline", "nogil", "nopython"}


class Compiled:
    """What `njit` returns."""

    def __init__(self, function: types.FunctionType, settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        source_of(function, "njit")  # now, before its file can change
        self._function, self._settings = function, settings
        self._options = {"parallel": settings.parallel, "fastmath": settings.fastmath}
        self._signature = inspect.signature(function, follow_wrapped=False)
        kinds = {x.kind for x in self._signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            raise TypeError(f"njit: {function.__name__} takes **keywords; name its parameters")
        is_simple = kinds <= {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD}
        self._count = len(self._signature.parameters) if is_simple else -1
        self._translations: dict[Any, Translation] = {}

    @property
    def py_func(self) -> Callable[..., Any]:
        """The Python function, as for a Numba dispatcher."""
        return self._function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        key, arrays, numbers = self._taken_apart(arguments, options)
        device = device_of(arrays)
        translation = self._translation(key, device, arrays, numbers)
        tensors = [x for x in arrays if isinstance(x, TensorState)]
        is_watched = arrays and (tracing() is not None or observers() or (tensors and tracked_among(tensors)))
        if device is CPU and not is_watched:
            data = [x._array if isinstance(x, TensorState) else x for x in arrays] if tensors else arrays
            if _are_plain(data, translation.routine.written):
                found = self._in_place(translation, arrays, data, numbers)
                return translation.returned(
                    [wrap(x) if tensors else x if x.ndim else x[()] for x in found], arrays
                )
        found = self._as_op(key, device, translation, arrays, numbers)
        if not tensors and tracing() is None:
            found = [x._array if x.ndim else x._array[()] for x in found]
        return translation.returned(found, arrays)

    def source(self, *arguments: Any, **options: Any) -> str:
        """Return the code that is generated for these arguments, without running it.

        It has the forward sweep, and the reverse sweep by the tensors that require gradients. If none does,
        that is by all the arrays of floats.
        """
        key, arrays, numbers = self._taken_apart(arguments, options)
        routine = self._translation(key, device_of(arrays), arrays, numbers).routine
        tensors = [as_tensor(x, "njit") for x in arrays]
        positions = tracked_among(tensors) or tuple(k for k, x in enumerate(tensors) if x.dtype.kind == "f")
        return (
            routine.gradient(positions, False, is_cuda(routine.device)).code if positions else routine.plain()
        ).text

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it has one, as functions are."""
        home: Any = sys.modules.get(self.__module__)
        found = functools.reduce(
            lambda owner, part: getattr(owner, part, None), self._function.__qualname__.split("."), home
        )
        return (
            self._function.__qualname__
            if found is self and self.__module__ != "__main__"
            else (Compiled, (self._function, self._settings))
        )

    def __repr__(self) -> str:
        return f"<njit {self._function.__qualname__}>"

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        return self._function

    def _taken_apart(
        self, arguments: Sequence[Any], options: dict[str, Any]
    ) -> tuple[Any, list[Any], list[Any]]:
        if options or len(arguments) != self._count:
            try:
                bound = self._signature.bind(*arguments, **options)
            except TypeError as error:
                raise TypeError(f"{self._function.__name__}: {error}") from None
            bound.apply_defaults()
            arguments = [*bound.arguments.values()]
        arrays: list[Any] = []
        numbers: list[Any] = []
        return tuple([kind_of(x, arrays, numbers) for x in arguments]), arrays, numbers

    def _translation(
        self,
        kinds: Any,
        device: str,
        arrays: list[Any],
        numbers: list[Any],
        leaders: tuple[tuple[int, int], ...] = (),
    ) -> Translation:
        """It adds what the function captures to `arrays` and `numbers`."""
        key, counts = (kinds, device, leaders), (len(arrays), len(numbers))
        found = self._translations.get(key)
        while found is None or not still_hold(found.captures, arrays, numbers):
            del arrays[counts[0] :], numbers[counts[1] :]
            named = dict(zip(self._signature.parameters, kinds, strict=True))
            with undisturbed(), native.compiling, traced_by(None):
                found = self._translations[key] = translated(
                    self._function, named, device, self._settings, dict(leaders)
                )
        return found

    def _require_writable(self, translation: Translation, arrays: Sequence[Any]) -> None:
        for k, place in translation.routine.written.items():
            if not (arrays[k]._array if isinstance(arrays[k], TensorState) else arrays[k]).flags.writeable:
                raise ValueError(
                    f"njit: {self._function.__name__} writes to `{translation.names[k]}`, which is read-only, "
                    f"as a list or the argument of a transform is; pass a copy in an array or a tensor\n{place}"
                )

    def _in_place(
        self, translation: Translation, arrays: Sequence[Any], data: list[Any], numbers: list[Any]
    ) -> list[Any]:
        if translation.routine.written:
            self._require_writable(translation, arrays)
            targets = [arrays[k] for k in translation.routine.written if isinstance(arrays[k], Tensor)]
            write.overwrite(targets, lambda: None, "njit")
        return translation.routine.run_in_place(data, numbers, translation.count)

    def _as_op(
        self, kinds: Any, device: str, translation: Translation, arrays: list[Any], numbers: list[Any]
    ) -> Sequence[Any]:
        """The op works on copies of what the function writes, which are then assigned."""
        self._require_writable(translation, arrays)
        written = [*translation.routine.written]
        inputs = [as_tensor(x, "njit", device) for x in arrays]
        common_device(inputs, "njit")
        for k in (k for k in written if not isinstance(arrays[k], Tensor)):
            if is_cuda(device) or not (arrays[k].dtype.isnative and arrays[k].flags.aligned):
                raise TypeError(
                    f"njit: a write to the array `{translation.names[k]}` would go to a copy; pass a tensor on {device}"
                )
        targets, overlaps = [inputs[k] for k in written], Overlaps(inputs, written, translation.names)
        if overlaps.leaders:
            count = len(arrays) - sum(1 for x in translation.captures for _ in _arrays_in(x.kind))
            translation = self._translation(
                kinds, device, arrays[:count], [], tuple(overlaps.leaders.items())
            )
            inputs, numbers = overlaps.joined(), numbers + overlaps.numbers
        inputs = [x.copy() if k in written and k not in overlaps.leaders else x for k, x in enumerate(inputs)]
        routine, tracked = translation.routine, tracked_among(inputs)
        found = called(routine, inputs, tuple(numbers))
        if written:
            varies = routine.varied_results(tracked)[translation.count :]
            ends = {
                k: x if moves else x.detach()
                for k, x, moves in zip(routine.written, found[translation.count :], varies, strict=True)
            }
            sources = [overlaps.part(k, ends) for k in written]
            for k, x in zip(written, sources, strict=True):
                if x.requires_grad and not isinstance(arrays[k], Tensor):
                    warn(
                        f"njit: {self._function.__name__} writes tracked values to the NumPy array "
                        f"`{translation.names[k]}`, so no gradient flows on from there; pass a tensor",
                        GradientWarning,
                    )
            write.replace(targets, sources, "njit")
        return found


def _arrays_in(kind: Any) -> list[Any]:
    return (
        [kind]
        if kind[0] == "array"
        else [x for part in kind[3:] for x in _arrays_in(part)]
        if kind[0] == "tuple"
        else []
    )


def _are_plain(data: Sequence[Any], written: Collection[int]) -> bool:
    """Whether the machine code can work on these arrays where they are."""
    for x in data:
        if type(x) is not np.ndarray or not (
            (flags := x.flags).c_contiguous and flags.aligned and x.dtype.isnative
        ):
            return False
    return not (
        written
        and any([np.may_share_memory(data[k], x) for k in written for j, x in enumerate(data) if j != k])
    )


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
    """Return a function of loops over arrays as a compiled op that has derivatives.

    It takes the code that Numba does: loops, branches, indexing, slices, writes, whole-array arithmetic,
    reductions, products, and calls to other such functions. A write to an argument is a write to that tensor.
    If no argument is a tensor, the results are NumPy's arrays and numbers.

    Parameters
    ----------
    function
        A Python function, or a Numba dispatcher. Without one, or with a Numba signature in its place, this
        gives a decorator. Types always come from the arguments of each call.
    parallel
        Whether `prange` loops use all threads. By default they do, unless a dispatcher's did not.
    fastmath
        Whether a sum that a loop takes with ``+=`` may be added in any order, and so in vectors.
    boundscheck
        With False, an index out of range goes unnoticed, and may corrupt memory.
    stack_budget
        The bytes that a call may save for its gradient. Beyond them it takes checkpoints.
    **numba_options
        Those that change nothing here, such as `cache` and `nogil`, are accepted.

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
    if unknown := sorted(numba_options.keys() - _IGNORED):
        raise TypeError(f"njit: there is no option {unknown[0]}")
    if not isinstance(stack_budget, int | float) or not stack_budget > 0:
        raise ValueError(f"njit: stack_budget must be a positive number of bytes, not {stack_budget!r}")
    if function is None or isinstance(function, str | list | tuple) or type(function).__name__ == "Signature":
        return functools.partial(
            njit, parallel=parallel, fastmath=fastmath, boundscheck=boundscheck, stack_budget=stack_budget
        )
    if not isinstance(plain := unwrapped(function), types.FunctionType):
        raise TypeError(f"njit: needs a Python function or a Numba dispatcher, not {type(function).__name__}")
    own = {"parallel": True, "fastmath": False} | options_of(function)
    chosen = [
        own[name] if x is None else bool(x) for name, x in (("parallel", parallel), ("fastmath", fastmath))
    ]
    return Compiled(plain, Settings(chosen[0], chosen[1], boundscheck is not False, stack_budget))


def prange(*bounds: int) -> range:
    """Return a `range`. Within `njit`, the iterations of a loop over it run in parallel, as with Numba's.

    They must not depend on each other, except through sums, products, minima and maxima.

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
