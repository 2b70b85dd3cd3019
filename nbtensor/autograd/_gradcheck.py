"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, float64, is_inexact
from nbtensor._base.trees import leaves_of, rebuilt
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.state import as_tensor
from nbtensor._ops.join import concat, stack
from nbtensor._tensor import Tensor
from nbtensor.autograd._evaluation import Evaluation
from nbtensor.autograd._transforms import vjp


def gradcheck(
    f: Callable[..., Any],
    /,
    *arguments: Any,
    order: int = 1,
    step: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> bool:
    """Return True if the derivatives of `f` match central differences, or raise AssertionError.

    Every float among `arguments` is differentiated, as float64, and may be nested as for `grad`. Each of
    their elements costs two calls of `f`, and each element of the result a backward pass, so keep them few.
    A complex number counts as two floats, along a last axis.

    Parameters
    ----------
    order
        Check derivatives up to this order. Higher orders are checked along random directions.
    step, rtol, atol
        The finite-difference step, and the error allowed: ``atol + rtol * abs(numerical)``.

    Examples
    --------
    >>> nbt.autograd.gradcheck(lambda x, y: nbt.sin(x) * y, np.array([0.5, 1.0]), 2.0, order=2)
    True
    """
    if order < 1 or not step > 0:
        raise ValueError(f"gradcheck: order and step must be positive, not {order} and {step}")
    leaves = leaves_of(arguments)
    chosen = {k: Tensor(leaf) for k, leaf in enumerate(leaves) if _is_floating(leaf)}
    floats = {k: _as_floats(x) for k, x in chosen.items()}

    def flat(*inputs: Tensor) -> Tensor:
        given = {
            k: x[..., 0] + 1j * x[..., 1] if chosen[k].dtype.kind == "c" else x
            for k, x in zip(floats, inputs, strict=True)
        }
        result = f(*rebuilt(arguments, [given.get(k, leaf) for k, leaf in enumerate(leaves)]))
        return concat([_as_floats(as_tensor(out, "gradcheck")) for out in leaves_of(result)], None)

    function: Callable[..., Tensor] = flat
    for level in range(1, order + 1):
        for k, analytic, numerical in zip(
            floats, *_jacobians(function, [*floats.values()], step), strict=True
        ):
            wrong = np.argwhere(~(np.abs(analytic - numerical) <= atol + rtol * np.abs(numerical)))
            if len(wrong):
                index = tuple(map(int, wrong[0]))
                raise AssertionError(
                    f"gradcheck: the order {level} derivative of result element {index[0]} by input {k} "
                    f"at {index[1:]} is {analytic[index]}, but differences give {numerical[index]}; "
                    f"{len(wrong)} of {analytic.size} differ"
                )
        function = _weighted_gradient(function, level)
    return True


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic | float | complex | list) and is_inexact(
        as_tensor(leaf, "gradcheck").dtype
    )


def _as_floats(x: Tensor) -> Tensor:
    return (stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x).astype(float64)


def _weighted_gradient(f: Callable[..., Tensor], seed: int) -> Callable[..., Tensor]:
    """Return the VJP of `f` for a fixed random cotangent. Its Jacobian holds the next order's derivatives."""

    def gradient(*inputs: Tensor) -> Tensor:
        value, pull_back = vjp(f, *inputs)
        return concat(pull_back(np.random.default_rng(seed).normal(size=value.shape)), None)

    return gradient


def _jacobians(
    f: Callable[..., Tensor], inputs: list[Tensor], step: float
) -> tuple[list[Array], list[Array]]:
    """Return the Jacobians with respect to each input: by reverse mode, and by central differences."""
    with no_grad():
        evaluation = Evaluation(f, inputs, "gradcheck")
        size = evaluation.outputs[0].size
        analytic, numerical = ([np.empty((size, *x.shape)) for x in inputs] for _ in range(2))
        for row in range(size):
            unit = Tensor(np.arange(size) == row, float64, device=evaluation.outputs[0].device)
            for matrix, gradient in zip(analytic, evaluation.pull_back([unit]), strict=True):
                matrix[row] = gradient.to("cpu")
        for k, x in enumerate(inputs):
            for element in np.ndindex(x.shape):
                ends = [x.copy(), x.copy()]
                ends[0][element] += step
                ends[1][element] -= step
                above, below = (f(*inputs[:k], end, *inputs[k + 1 :]) for end in ends)
                width = (ends[0][element] - ends[1][element]).item()
                numerical[k][:, *element] = (above - below).to("cpu") / width
    return analytic, numerical
