"""Random tensors. A `Generator` wraps one of NumPy's, and draws the same numbers that it would."""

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
from nbtensor._core.apply import check, raiser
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
_STATE_ACCESS = "it reads or sets the state of a generator; do that outside"


class Generator:
    """A seeded random number generator, like `numpy.random.Generator`. This module has no global state.

    In each method, `size` is the output's shape, and defaults to the broadcast shape of the distribution's
    parameters. `dtype` defaults to float64 for floats and int64 for integers, but `normal`, `uniform` and
    `exponential` follow the float dtype of their parameters. `device` defaults to that of the parameters.

    Gradients flow to the parameters of those three by reparameterization, and through `choice` and
    `permutation`. A generator can be pickled and copied.

    Parameters
    ----------
    seed
        Anything that `numpy.random.default_rng` accepts. None seeds from the operating system's entropy.

    Examples
    --------
    >>> random = nbt.random.Generator(0)
    >>> state = random.state
    >>> first = random.normal(size=3)
    >>> random.state = state
    >>> (random.normal(size=3) == first).all()
    Tensor(True)
    """

    _has_state = True  # each replay of a traced draw advances the state
    _is_global = False  # True for the generator of `nn`, which a trace can reach without a guard

    def __init__(self, seed: Any = None) -> None:
        self._numpy: np.random.Generator = (
            seed._numpy if isinstance(seed, Generator) else np.random.default_rng(seed)
        )

    @property
    def state(self) -> dict[str, Any]:
        """The generator's state, as a JSON-serializable dict. Assign to it to restore a state."""
        leave_trace(_STATE_ACCESS)
        return _jsonable(self._numpy.bit_generator.state)

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        leave_trace(_STATE_ACCESS)
        self._numpy.bit_generator.state = state

    def spawn(self, count: int, /) -> list[Generator]:
        """Return `count` independent child generators, such as one for each worker."""
        leave_trace(_STATE_ACCESS)
        return [Generator(child) for child in self._numpy.spawn(count)]

    def random(
        self, size: Size = None, dtype: DTypeLike | None = None, *, device: str | None = None
    ) -> Tensor:
        """Draw floats from the uniform distribution over ``[0, 1)``."""
        wanted = _float_type(dtype, "random")
        if not dtypes.is_half(wanted):
            return self._standard("random", size, wanted, device)
        steps = int(2 / finfo(wanted).eps)  # rounding a finer draw could give 1
        return (self.integers(steps, size=size, device=device) / steps).astype(wanted)

    def standard_normal(
        self, size: Size = None, dtype: DTypeLike | None = None, *, device: str | None = None
    ) -> Tensor:
        """Draw from the normal distribution with mean 0 and standard deviation 1."""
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
        """Draw from the normal distribution with mean `loc` and standard deviation `scale`."""
        return self._location_scale("normal", "standard_normal", loc, scale, size, dtype, device)

    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the uniform distribution over ``[low, high)``. As in NumPy, rounding can give `high`."""
        wanted = dtype or dtypes.averaged(result_type(low, high))
        place = device or device_of((low, high))
        start, stop = (convert(end, dtypes.float64, place, None, False, "uniform") for end in (low, high))
        values = self._location_scale("uniform", "random", start, stop - start, size, dtype, place)
        return values.astype(wanted, copy=False)

    def exponential(
        self,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the exponential distribution with mean `scale`."""
        return self._location_scale("exponential", "standard_exponential", 0.0, scale, size, dtype, device)

    def integers(
        self,
        low: TensorLike,
        high: TensorLike | None = None,
        size: Size = None,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
    ) -> Tensor:
        """Draw integers uniformly from ``[low, high)``, or from ``[0, low)`` if `high` is None."""
        wanted = dtypes.as_dtype(dtype or dtypes.int64, "integers")
        bounds = (0, low) if high is None else (low, high)
        return self._sample("integers", bounds, size, wanted, device, options={"dtype": wanted})

    def binomial(
        self,
        n: TensorLike,
        p: TensorLike,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the binomial distribution, with `n` trials and success probability `p`."""
        return self._sample("binomial", (n, p), size, dtype, device)

    def poisson(
        self,
        lam: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the Poisson distribution with mean `lam`."""
        return self._sample("poisson", (lam,), size, dtype, device)

    def gamma(
        self,
        shape: TensorLike,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the gamma distribution with the given shape and scale parameters."""
        return self._sample("gamma", (shape, scale), size, dtype, device)

    def beta(
        self,
        a: TensorLike,
        b: TensorLike,
        size: Size = None,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Draw from the beta distribution with parameters `a` and `b`."""
        return self._sample("beta", (a, b), size, dtype, device)

    def permutation(self, x: TensorLike, /, axis: int = 0) -> Tensor:
        """Return a copy of `x` shuffled along `axis`. An integer `x` means ``arange(x)``."""
        x = _population(x, "permutation")
        count = x.shape[shapes.as_axis(axis, x.ndim, "permutation")]
        shuffled = functools.partial(buffer_pool.reclaiming, self._numpy.permutation)
        return take(x, self._draw("permutation", shuffled, [count], (count,), dtypes.int64, x.device), axis)

    def shuffle(self, x: Tensor, /, axis: int = 0) -> None:
        """Shuffle `x` in place along `axis`."""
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
        """Sample from `x` along `axis`, with or without replacement.

        An integer `x` means ``arange(x)``. `p` gives each entry's probability, and is uniform by default.
        In the result, the shape `size` takes the place of `axis`. By default one entry is drawn.
        """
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
        leave_trace(_STATE_ACCESS)
        return vars(self)

    def _guarded(self, attributes: Collection[str], uses_reflection: bool) -> Any:
        """Have `fuse` guard no state, since each replay draws anew, unless NumPy's generator is exposed."""
        return () if type(self) is Generator and "_numpy" not in attributes else None

    def __repr__(self) -> str:
        return f"Generator({type(self._numpy.bit_generator).__name__})"

    def _choose(self, *arguments: Any) -> Any:
        """Call NumPy's `choice`. It can run out of memory after it has drawn, so a failure rewinds it."""

        def choose() -> Any:
            state = self._numpy.bit_generator.state
            try:
                return self._numpy.choice(*arguments)
            except MemoryError:
                self._numpy.bit_generator.state = state
                raise

        return buffer_pool.reclaiming(choose)

    def _standard(self, name: str, size: Size, dtype: DType, device: str | None) -> Tensor:
        return self._sample(name, (), size, dtype, device, {"dtype": dtypes.computed(dtype)})

    def _location_scale(
        self,
        op: str,
        standard: str,
        shift: Any,
        scale: Any,
        size: Size,
        dtype: DTypeLike | None,
        device: str | None,
    ) -> Tensor:
        """Return `shift` plus `scale` times a draw from the `standard` distribution.

        Without `dtype`, the draw is in float64 as in NumPy, and is cast to the parameters' float dtype.
        """
        wanted = _float_type(dtype or dtypes.averaged(result_type(shift, scale)), op)
        place = device or device_of((shift, scale))
        working = dtypes.computed(wanted) if dtype else dtypes.float64
        shift, scale = (convert(value, working, place, None, False, op) for value in (shift, scale))
        parameter_shape = shapes.broadcast(op, shift.shape, scale.shape)
        shape = parameter_shape if size is None else shapes.as_shape(size, op)
        if not shapes.broadcasts_to(parameter_shape, shape):
            raise ValueError(f"{op}: parameters of shape {parameter_shape} do not broadcast to size {shape}")
        problem = "high is below low" if op == "uniform" else "the scale is negative"
        check(scale < 0, raiser(ValueError, f"{op}: {problem}"))
        values = shift + scale * self._standard(standard, shape, shift.dtype, place)
        return values.astype(wanted, copy=False)

    def _sample(
        self,
        op: str,
        parameters: Sequence[Any],
        size: Size,
        dtype: DTypeLike | None,
        device: str | None,
        options: dict[str, Any] | None = None,
    ) -> Tensor:
        """Draw by calling the method `op` of NumPy's generator."""
        place = devices.as_device(device or device_of(parameters), op)
        shape = None if size is None else shapes.as_shape(size, op)

        def draw(*arguments: Any) -> Any:
            try:
                return buffer_pool.reclaiming(
                    getattr(self._numpy, op), *arguments, size=shape, **options or {}
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"{op}: {error}") from None

        default_dtype = dtypes.int64 if op in ("binomial", "poisson") else dtypes.float64
        drawn = self._draw(op, draw, parameters, shape, (options or {}).get("dtype", default_dtype), place)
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
        """Call `draw` with the parameters on the host. A trace defers the call, so each replay draws anew."""
        given = [_parameter(value, op) for value in parameters]
        tensors = [x for x in given if isinstance(x, Tensor)]
        numbers = [None if isinstance(x, Tensor) else x for x in given]

        def drawn(*arrays: Any) -> Any:
            rest = map(targets.on_host, arrays)
            return targets.placed(
                np.asarray(draw(*[next(rest) if x is None else x for x in numbers])), device
            )

        if (trace := tracing_with(*tensors)) is not None:
            sizes = shapes.broadcast(op, (), *(x.shape for x in tensors)) if shape is None else shape
            if deferred := trace.defer(
                op, [] if self._is_global else [self], drawn, tensors, [(sizes, dtype)], device
            ):
                return deferred[0]
        return wrap(drawn(*[x._array for x in tensors]), device)


def default_rng(seed: Any = None) -> Generator:
    """Return a new `Generator` seeded with `seed`, like `numpy.random.default_rng`.

    Examples
    --------
    >>> nbt.random.default_rng(0).integers(10, size=4)
    Tensor([8, 6, 5, 2])
    """
    return Generator(seed)


def _float_type(dtype: DTypeLike | None, op: str) -> DType:
    wanted = dtypes.as_dtype(dtype or dtypes.float64, op)
    if not dtypes.is_float(wanted):
        raise TypeError(f"{op}: dtype must be a real float type, not {wanted}")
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


def _jsonable(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _jsonable(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


_hint_module(globals())
