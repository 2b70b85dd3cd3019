"""Functions that differentiate functions. They nest to any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._ops.creation import ones_like, zeros_like
from nbtensor._ops.join import stack
from nbtensor._ops.views import moveaxis
from nbtensor._tensor import Tensor
from nbtensor.autograd._evaluation import Evaluation

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives the gradient of `f`, whose result must have one element.

    Parameters
    ----------
    f
        A function of tensors. The arguments that are differentiated reach it as read-only tensors.
    argnums
        Which positional argument to differentiate by. Several give a tuple of gradients.

    Notes
    -----
    An argument may be a tensor, an array, a number, or nested lists, tuples and dicts of them, and its
    gradient has the same structure. A list of plain numbers counts as one array. What `f` does not use
    gets zeros. If none of these arguments holds a tensor, results are NumPy's arrays and scalars.

    Examples
    --------
    >>> nbt.grad(lambda p: (p["w"] ** 2).sum() * p["b"])({"w": np.array([1.0, 2.0]), "b": 3.0})
    {'w': array([ 6., 12.]), 'b': np.float64(5.0)}
    >>> nbt.grad(nbt.grad(lambda x: x**3))(nbt.Tensor(2.0))
    Tensor(12.)
    """
    return _transformed(f, argnums, "grad", _gradient)


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives both `f` and its `grad`, from one call of `f`.

    Examples
    --------
    >>> nbt.value_and_grad(lambda x: (x * x).sum())(np.array([1.0, 2.0]))
    (np.float64(5.0), array([2., 4.]))
    """
    return _transformed(f, argnums, "value_and_grad", lambda at, pick: (at.value(), _gradient(at, pick)))


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives the derivative of each element of `f` by each of its argument.

    The shape is the result's followed by the argument's, and a nested result holds the argument's
    structure at each leaf. `f` is called once. Then it takes one pass for each element of the argument
    or of the result, whichever has fewer. Arguments are as for `grad`.

    Examples
    --------
    >>> times = np.array([0.0, 1.0, 2.0])
    >>> nbt.jacobian(lambda p: p[0] + p[1] * times**2)(np.ones(2))
    array([[1., 0.],
           [1., 1.],
           [1., 4.]])
    """
    return _transformed(f, argnums, "jacobian", _jacobian)


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives the second derivatives of `f`: its `jacobian`, twice.

    Examples
    --------
    >>> nbt.hessian(lambda p: p[0] ** 2 * p[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return _transformed(_transformed(f, argnums, "hessian", _jacobian), argnums, "hessian", _jacobian)


def vjp(f: Function, /, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return ``f(*primals)``, and a function from weights on that result to the gradient of each primal.

    Examples
    --------
    >>> value, pull_back = nbt.vjp(lambda x, y: x * y, nbt.Tensor([1.0, 2.0]), 5.0)
    >>> pull_back([1.0, 10.0])
    (Tensor([ 5., 50.]), Tensor(21.))
    """
    at = Evaluation(f, primals, "vjp")

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        return at.over_inputs([*map(at.returned, at.pull_back(at.weights(cotangent, for_inputs=False)))])

    return at.value(), pull_back


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], /) -> tuple[Any, Any]:
    """Return ``f(*primals)``, and its rate of change as the primals move along `tangents`.

    Examples
    --------
    >>> nbt.jvp(lambda x: x * x, (nbt.Tensor([1.0, 2.0]),), (nbt.Tensor([1.0, 0.5]),))
    (Tensor([1., 4.]), Tensor([2., 2.]))
    """
    if not isinstance(primals, tuple | list):
        raise TypeError("jvp: primals must be a tuple of the function's arguments, such as (x,)")
    at = Evaluation(f, primals, "jvp")
    slopes = at.push_forward(at.weights(tangents, for_inputs=True))
    return at.value(), at.over_outputs([at.returned(slope.copy()) for slope in slopes])


def _transformed(
    f: Function, argnums: Argnums, op: str, finish: Callable[[Evaluation, Function], Any]
) -> Function:
    """`finish` gets the evaluation, and a function that nests one value for each input as they were."""
    if not callable(f):
        raise TypeError(
            f"{op}: needs a function, not {type(f).__name__}; for a tensor, use its gradient method"
        )
    numbers, several = shapes.as_ints(argnums, "argnums", op), isinstance(argnums, Sequence)

    @functools.wraps(f, updated=())
    def transformed(*arguments: Any, **options: Any) -> Any:
        places = [k % len(arguments) for k in numbers if -len(arguments) <= k < len(arguments)]
        if len(set(places)) < len(numbers):
            raise TypeError(
                f"{op}: argnums={argnums} must name distinct ones of {len(arguments)} positional arguments"
            )

        def chosen(*primals: Any) -> Any:
            given = dict(zip(places, primals, strict=True))
            return f(*[given.get(k, argument) for k, argument in enumerate(arguments)], **options)

        def arranged(values: Sequence[Tensor]) -> Any:
            trees = at.over_inputs([*map(at.returned, values)])
            return trees if several else trees[0]

        at = Evaluation(chosen, [arguments[k] for k in places], op)
        return finish(at, arranged)

    return transformed


def _gradient(at: Evaluation, arranged: Function) -> Any:
    if len(at.outputs) != 1 or at.outputs[0].size != 1:
        listed = " and ".join(str(out.shape) for out in at.outputs)
        raise RuntimeError(
            f"{at.op}: the result must have one element, not shape {listed}; sum it, or use jacobian"
        )
    (out,) = at.outputs
    if not dtypes.is_float(out.dtype):
        raise RuntimeError(f"{at.op}: the result has dtype {out.dtype}, and only real floats have gradients")
    return arranged(at.pull_back([ones_like(out)]))


def _jacobian(at: Evaluation, arranged: Function) -> Any:
    if sum(x.size for x in at.inputs) < sum(out.size for out in at.outputs):
        try:
            columns = _blocks(at.push_forward, at.inputs, at.outputs, transposed=True)
            return at.over_outputs([arranged(row) for row in zip(*columns, strict=True)])
        except NotImplementedError:  # hooks, and rules that cannot be differentiated, have no forward mode
            pass
    return at.over_outputs([*map(arranged, _blocks(at.pull_back, at.outputs, at.inputs, transposed=False))])


def _blocks(
    linear: Function, sources: list[Tensor], images: list[Tensor], transposed: bool
) -> list[list[Tensor]]:
    """The matrix of `linear` for each source and image. The source's axes lead, unless `transposed`."""
    blocks = []
    for k, source in enumerate(sources):
        passes = []
        for element in range(source.size):
            unit = Tensor(
                np.arange(source.size).reshape(source.shape) == element, source.dtype, device=source.device
            )
            passes.append(linear([unit if j == k else None for j in range(len(sources))]))
        row = []
        for j, image in enumerate(images):
            lines = stack([found[j] for found in passes]) if passes else zeros_like(image)[None][:0]
            lines = lines.astype(dtypes.promoted(source.dtype, image.dtype), copy=False)
            row.append(
                moveaxis(lines, 0, -1).reshape(image.shape + source.shape)
                if transposed
                else lines.reshape(source.shape + image.shape)
            )
        blocks.append(row)
    return blocks
