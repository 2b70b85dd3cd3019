"""Functions that differentiate functions. They nest to any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nbtensor._base import dtypes, old_names, shapes
from nbtensor._ops.creation import ones_like
from nbtensor._tensor import Tensor
from nbtensor.autograd._evaluation import Evaluation

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes the gradient of `f`, whose result must have one element.

    Parameters
    ----------
    f
        A function of tensors. The arguments that are differentiated reach it as read-only tensors.
    argnums
        The positional argument to differentiate with respect to. Several give a tuple of gradients.
    has_aux
        If true, `f` returns ``(result, aux)``, where `aux` is anything that is not to be differentiated. The
        new function then returns ``(gradient, aux)``.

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

    def finish(evaluation: Evaluation, unflatten: Function) -> Any:
        return evaluation.with_aux(_gradient(evaluation, unflatten))

    return transformed(f, argnums, has_aux, "grad", finish)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes both the value of `f` and its `grad`, from one call of `f`.

    With `has_aux`, the new function returns ``((value, aux), gradient)``.

    Examples
    --------
    >>> nbt.value_and_grad(lambda x: (x * x).sum())(np.array([1.0, 2.0]))
    (np.float64(5.0), array([2., 4.]))
    """

    def finish(evaluation: Evaluation, unflatten: Function) -> Any:
        return evaluation.with_aux(evaluation.value()), _gradient(evaluation, unflatten)

    return transformed(f, argnums, has_aux, "value_and_grad", finish)


def vjp(f: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return ``f(*primals)``, and a function from a cotangent of that result to each primal's gradient.

    With `has_aux`, `f` returns ``(result, aux)``, and this returns ``(result, pull_back, aux)``.

    Examples
    --------
    >>> value, pull_back = nbt.vjp(lambda x, y: x * y, nbt.Tensor([1.0, 2.0]), 5.0)
    >>> pull_back([1.0, 10.0])
    (Tensor([ 5., 50.]), Tensor(21.))
    """
    evaluation = Evaluation(f, primals, "vjp", has_aux)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        gradients = evaluation.pull_back(evaluation.weights(cotangent, for_inputs=False))
        return evaluation.over_inputs([*map(evaluation.returned, gradients)])

    return evaluation.value(), pull_back, *evaluation.aux


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], /, has_aux: bool = False
) -> tuple[Any, ...]:
    """Return ``f(*primals)``, and its Jacobian-vector product: the derivative along `tangents`.

    With `has_aux`, `f` returns ``(result, aux)``, and this returns ``(result, tangent, aux)``.

    Examples
    --------
    >>> nbt.jvp(lambda x: x * x, (nbt.Tensor([1.0, 2.0]),), (nbt.Tensor([1.0, 0.5]),))
    (Tensor([1., 4.]), Tensor([2., 2.]))
    """
    if not isinstance(primals, tuple | list):
        raise TypeError(
            "jvp: primals must be a tuple of the function's arguments, such as (x,), "
            f"not {type(primals).__name__}"
        )
    evaluation = Evaluation(f, primals, "jvp", has_aux)
    output_tangents = evaluation.push_forward(evaluation.weights(tangents, for_inputs=True))
    return (
        evaluation.value(),
        evaluation.over_outputs([evaluation.returned(x.copy()) for x in output_tangents]),
        *evaluation.aux,
    )


def transformed(
    f: Function, argnums: Argnums, has_aux: bool, op: str, finish: Callable[[Evaluation, Function], Any]
) -> Function:
    """Return the function that evaluates `f`, and then returns `finish(evaluation, unflatten)`.

    `unflatten` nests one value for each input leaf in the structure of the arguments that `argnums` names.
    """
    if not callable(f):
        raise TypeError(
            f"{op}: needs a function, not {type(f).__name__}; for a tensor, use its gradient method"
        )
    numbers, several = shapes.as_ints(argnums, "argnums", op), isinstance(argnums, Sequence)

    @functools.wraps(f, updated=())
    def function(*arguments: Any, **options: Any) -> Any:
        places = [k % len(arguments) for k in numbers if -len(arguments) <= k < len(arguments)]
        if len(set(places)) < len(numbers):
            raise TypeError(
                f"{op}: argnums={argnums} must name distinct positional arguments, "
                f"and the call has {len(arguments)}"
            )

        def chosen(*primals: Any) -> Any:
            given = dict(zip(places, primals, strict=True))
            return f(*[given.get(k, argument) for k, argument in enumerate(arguments)], **options)

        def unflatten(values: Sequence[Tensor]) -> Any:
            trees = evaluation.over_inputs([*map(evaluation.returned, values)])
            return trees if several else trees[0]

        evaluation = Evaluation(chosen, [arguments[k] for k in places], op, has_aux)
        return finish(evaluation, unflatten)

    return function


def _gradient(evaluation: Evaluation, unflatten: Function) -> Any:
    if len(evaluation.outputs) != 1 or evaluation.outputs[0].size != 1:
        listed = " and ".join(str(out.shape) for out in evaluation.outputs)
        raise RuntimeError(
            f"{evaluation.op}: the result must have one element, not shape {listed}; sum it, or use jacobian"
        )
    (out,) = evaluation.outputs
    if not dtypes.is_float(out.dtype):
        raise RuntimeError(f"{evaluation.op}: the result must be a real float, not {out.dtype}")
    return unflatten(evaluation.pull_back([ones_like(out)]))


old_names.forward(globals(), {"_control.jacobians": ("hessian", "jacobian")})
