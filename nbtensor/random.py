"""Seeded random tensors. A generator wraps one of NumPy's, and gives the numbers that it would."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes, shapes
from nbtensor._base.dtypes import DType
from nbtensor._core import targets
from nbtensor._core.apply import check, refusal
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorLike, as_tensor, device_of, is_tracked, wrap
from nbtensor._core.tracing import leave_trace, tracing_with
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange
from nbtensor._ops.data_types import finfo, result_type
from nbtensor._ops.index import take
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor

__all__ = ["Generator", "default_rng"]

Size = int | Sequence[int] | None
_STATE = "it reads or sets the state of a generator; do that outside"


class Generator:
    """A stream of random tensors. There is no global one.

    `size` is the shape to draw, and by default that of the parameters. `dtype` is float64 for floats and
    int64 for counts. Gradients flow to the parameters of `normal`, `uniform` and `exponential`, and through
    `choice` and `permutation`. A generator can be pickled and copied.

    Parameters
    ----------
    seed
        Anything that `numpy.random.default_rng` takes. None takes fresh entropy.

    Examples
    --------
    >>> random = nbt.random.Generator(0)
    >>> state = random.state
    >>> first = random.normal(size=3)
    >>> random.state = state
    >>> (random.normal(size=3) == first).all()
    Tensor(True)
    """

    _has_state = True  # which a replay moves on
    _is_global = False  # and so is found with no guard

    def __init__(self, seed: Any = None) -> None:
        self._numpy: np.random.Generator = (
            seed._numpy if isinstance(seed, Generator) else np.random.default_rng(seed)
        )

    @property
    def state(self) -> dict[str, Any]:
        """Where the stream stands, as a dict that JSON can hold. Assign one to go on from there."""
        leave_trace(_STATE)
        return _plain(self._numpy.bit_generator.state)

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        leave_trace(_STATE)
        self._numpy.bit_generator.state = state

    def spawn(self, count: int, /) -> list[Generator]:
        """Return independent generators, such as one for each worker."""
        leave_trace(_STATE)
        return [Generator(child) for child in self._numpy.spawn(count)]

    def random(
        self, size: Size = None, dtype: DTypeLike | None = None, *, device: str | None = None
    ) -> Tensor:
        """Return floats spread evenly from 0 up to, but without, 1."""
        wanted = _float_type(dtype, "random")
        if not dtypes.is_half(wanted):
            return self._standard("random", size, wanted, device)
        steps = int(2 / finfo(wanted).eps)  # rounding a finer draw could give 1
        return (self.integers(steps, size=size, device=device) / steps).astype(wanted)

    def standard_normal(
        self, size: Size = None, dtype: DTypeLike | None = None, *, device: str | None = None
    ) -> Tensor:
        """Return normal floats with mean 0 and standard deviation 1."""
        return self._standard("standard_normal", size, _float_type(dtype, "standard_normal"), device)

    def normal(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return normal floats with mean `loc` and standard deviation `scale`."""
        return self._scaled("normal", "standard_normal", loc, scale, size, dtype, device)

    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return floats spread evenly from `low` to `high`, which rounding can reach, as in NumPy."""
        wanted, place = dtype or dtypes.averaged(result_type(low, high)), device or device_of((low, high))
        start, stop = (convert(end, dtypes.float64, place, None, False, "uniform") for end in (low, high))
        return self._scaled("uniform", "random", start, stop - start, size, dtype, place).astype(
            wanted, copy=False
        )

    def exponential(
        self,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return waiting times with mean `scale`."""
        return self._scaled("exponential", "standard_exponential", 0.0, scale, size, dtype, device)

    def integers(
        self,
        low: TensorLike,
        high: TensorLike | None = None,
        size: Size = None,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
    ) -> Tensor:
        """Return integers from `low` up to, but without, `high`. One bound alone is the high one."""
        wanted = dtypes.as_dtype(dtype or dtypes.int64, "integers")
        return self._drawn(
            "integers",
            (0, low) if high is None else (low, high),
            size,
            wanted,
            device,
            options={"dtype": wanted},
        )

    def binomial(
        self,
        n: TensorLike,
        p: TensorLike,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return how many of `n` trials succeed, each with chance `p`."""
        return self._drawn(
            "binomial",
            (
                n,
                p,
            ),
            size,
            dtype,
            device,
        )

    def poisson(
        self,
        lam: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return counts of independent events, with mean `lam`."""
        return self._drawn("poisson", (lam,), size, dtype, device)

    def gamma(
        self,
        shape: TensorLike,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return floats from the gamma distribution."""
        return self._drawn(
            "gamma",
            (
                shape,
                scale,
            ),
            size,
            dtype,
            device,
        )

    def beta(
        self,
        a: TensorLike,
        b: TensorLike,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Return floats from the beta distribution."""
        return self._drawn(
            "beta",
            (
                a,
                b,
            ),
            size,
            dtype,
            device,
        )

    def permutation(self, x: TensorLike, /, axis: int = 0) -> Tensor:
        """Return `x` shuffled along `axis`. An integer stands for its range."""
        x = _population(x, "permutation")
        count = x.shape[shapes.as_axis(axis, x.ndim, "permutation")]
        shuffled = functools.partial(buffer_pool.reclaiming, self._numpy.permutation)
        return take(x, self._draw("permutation", shuffled, [count], (count,), dtypes.int64, x.device), axis)

    def shuffle(self, x: Tensor, /, axis: int = 0) -> None:
        """Write `permutation` of `x` into it."""
        x[...] = self.permutation(x, axis)

    def choice(
        self,
        x: TensorLike,
        /,
        size: Size = None,
        replace: bool = True,
        p: TensorLike | None = None,
        axis: int = 0,
    ) -> Tensor:
        """Return slices of `x` along `axis`, picked with the chances `p`. An integer stands for its range."""
        if not isinstance(x, int):
            x = _population(as_tensor(x, "choice", device_of([p])), "choice")
            count = x.shape[shapes.as_axis(axis, x.ndim, "choice")]
            return take(x, self.choice(count, size, replace, p).to(x.device), axis)
        shape = () if size is None else shapes.as_shape(size, "choice")
        choose = functools.partial(self._choose, x, None if size is None else shape, replace)
        return self._draw("choice", choose, [] if p is None else [p], shape, dtypes.int64, device_of([p]))

    def __copy__(self) -> Generator:
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        leave_trace(_STATE)
        return vars(self)

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        return () if type(self) is Generator and "_numpy" not in taken else None

    def __repr__(self) -> str:
        return f"Generator({type(self._numpy.bit_generator).__name__})"

    def _choose(self, *arguments: Any) -> Any:
        """NumPy's `choice` can run out of memory after it has drawn, so a failure rewinds the stream."""

        def choose() -> Any:
            state = self._numpy.bit_generator.state
            try:
                return self._numpy.choice(*arguments)
            except MemoryError:
                self._numpy.bit_generator.state = state
                raise

        return buffer_pool.reclaiming(choose)

    def _standard(self, name: str, size: Size, dtype: DType, device: str | None) -> Tensor:
        return self._drawn(name, (), size, dtype, device, {"dtype": dtypes.computed(dtype)})

    def _scaled(
        self,
        op: str,
        standard: str,
        shift: Any,
        scale: Any,
        size: Size,
        dtype: DTypeLike | None,
        device: str | None,
    ) -> Tensor:
        """Without `dtype`, drawn in float64 as NumPy would, and given the float type of the parameters."""
        wanted = _float_type(dtype or dtypes.averaged(result_type(shift, scale)), op)
        place, working = (
            device or device_of((shift, scale)),
            dtypes.computed(wanted) if dtype else dtypes.float64,
        )
        shift, scale = (convert(value, working, place, None, False, op) for value in (shift, scale))
        least = shapes.broadcast(op, shift.shape, scale.shape)
        shape = least if size is None else shapes.as_shape(size, op)
        if not shapes.broadcasts_to(least, shape):
            raise ValueError(f"{op}: parameters of shape {least} do not fit size {shape}")
        fault = "high is below low" if op == "uniform" else "the scale is negative"
        check(scale < 0, refusal(ValueError, f"{op}: {fault}"))
        return (shift + scale * self._standard(standard, shape, shift.dtype, place)).astype(
            wanted, copy=False
        )

    def _drawn(
        self,
        op: str,
        parameters: Sequence[Any],
        size: Size,
        dtype: DTypeLike | None,
        device: str | None,
        options: dict[str, Any] | None = None,
    ) -> Tensor:
        place = devices.as_device(device or device_of(parameters), op)
        shape = None if size is None else shapes.as_shape(size, op)

        def draw(*arguments: Any) -> Any:
            try:
                return buffer_pool.reclaiming(
                    getattr(self._numpy, op), *arguments, size=shape, **options or {}
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"{op}: {error}") from None

        natural = dtypes.int64 if op in ("binomial", "poisson") else dtypes.float64
        drawn = self._draw(op, draw, parameters, shape, (options or {}).get("dtype", natural), place)
        return convert(drawn, dtype, None, None, False, op)

    def _draw(
        self,
        op: str,
        draw: Callable[..., Any],
        parameters: Sequence[Any],
        shape: Any,
        dtype: DType,
        device: str,
    ) -> Tensor:
        """`draw` gets the parameters on the host. A replay calls it again, and so the stream is the same."""
        given = [_parameter(value, op) for value in parameters]
        tensors, numbers = (
            [x for x in given if isinstance(x, Tensor)],
            [None if isinstance(x, Tensor) else x for x in given],
        )

        def drawn(*arrays: Any) -> Any:
            rest = map(targets.on_host, arrays)
            return targets.placed(
                np.asarray(draw(*[next(rest) if x is None else x for x in numbers])), device
            )

        if (trace := tracing_with(*tensors)) is not None:
            sizes = shapes.broadcast(op, (), *(x.shape for x in tensors)) if shape is None else shape
            if found := trace.defer(
                op, [] if self._is_global else [self], drawn, tensors, [(sizes, dtype)], device
            ):
                return found[0]
        return wrap(drawn(*[x._array for x in tensors]), device)


def default_rng(seed: Any = None) -> Generator:
    """Return ``Generator(seed)``.

    Examples
    --------
    >>> nbt.random.default_rng(0).integers(10, size=4)
    Tensor([8, 6, 5, 2])
    """
    return Generator(seed)


def _float_type(dtype: DTypeLike | None, op: str) -> DType:
    wanted = dtypes.as_dtype(dtype or dtypes.float64, op)
    if not dtypes.is_float(wanted):
        raise TypeError(f"{op}: draws real floats, not {wanted}")
    return wanted


def _parameter(value: Any, op: str) -> Any:
    if type(value) in dtypes.WEAK:
        return value
    x = as_tensor(value, op)
    if is_recording() and is_tracked(x):
        raise TypeError(f"{op}: no gradient flows to its parameters; detach() them")
    return x


def _population(x: TensorLike, op: str) -> Tensor:
    x = as_tensor(x, op)
    return arange(x.item(), device=x.device) if not x.ndim and x.dtype.kind in "iu" else x


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


_hint_module(globals())
