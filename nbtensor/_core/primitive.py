"""A primitive op: a forward function on arrays, and a derivative rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Rule: TypeAlias = Callable[..., Any]
"""A vector-Jacobian product: it takes the result's cotangent, and returns one input's.

It is written in tensor ops, so it can be differentiated itself. It returns a tensor, which may still be
broadcast, or an `IndexedCotangent`. It must be linear in the cotangent, since forward mode is
derived from it.

Its other parameters name what it needs, and nothing else is saved: an input, an option, `out`, `shapes` (of
the inputs), or `may_overwrite` (whether it may write to the cotangent). A rule that names `positions` serves
all the inputs at those positions in one call, and returns a list.
"""


Saves: TypeAlias = tuple[tuple[str, int | slice | None], ...]
"""The values to save, each as its name and its position among the inputs.

A slice stands for a starred input, None for the result, and `~k` for result `k` of several.
"""


class IndexedCotangent(NamedTuple):
    """A cotangent that is zero except at a slice or at indices, where it has `values`.

    It is added in place, so it costs its own size and not the input's. `steps` are the view ops that lead
    from the input to the slice. `indices` then apply to the axes from `axis` on.
    """

    values: Tensor
    steps: tuple[tuple[Primitive, dict[str, Any]], ...] = ()
    axis: int = 0
    indices: Sequence[Tensor] = ()


class ResultCotangent(NamedTuple):
    """The cotangent of one of the `total` results of an op."""

    values: Tensor
    position: int
    total: int


class Derivative(NamedTuple):
    """A rule, the names of its parameters, and which of those are saved values."""

    rule: Rule
    needs: tuple[str, ...]
    saves: Saves


class Primitive:
    """An op. Only `name`, `forward` and the `rules` are needed for eager code.

    Parameters
    ----------
    forward
        `forward(kernels, *arrays, **options)` computes the result with the package of `kernels` for the
        arrays' device. It must return new memory, unless the op is a `view`.
    rules
        A `Rule` for each input. With None, or with no rule, no gradient flows to that input.
    inputs
        The names by which rules ask for inputs. By default they are the parameters of `forward`, where a
        starred one takes all the remaining inputs, which share the last rule.
    view, one_to_one
        The result is a view of the first input. A one-to-one view shows no element twice, and can be made of
        an array in any layout.
    consumes
        The rules get a C-contiguous cotangent that nothing else refers to, and the last may write to it.
    replays
        Whether `forward` can compute the result again. If the caller computes the result itself, this is
        False, and `forward` only names the inputs.
    copies_on_write
        A later write to a saved value copies it first, and so does not make the gradient raise.
    results, auxiliary
        `forward` returns several arrays, which rules can ask for by these names. An ellipsis leaves them
        unnamed. A rule then takes a list of cotangents, with None for zero. If the later results are
        `auxiliary`, only the first has a gradient, and rules take its cotangent alone.
    lowering, shape
        For the compiler, which first tries `lowering(trace, *tensors, **options)`. That expresses the op in
        simpler ones, or returns None. Otherwise the compiled program calls `forward`, and
        `shape(*arrays, **options)` must give the shape and dtype of the result, or a list of them, without
        reading any element. An op with neither can be traced only on constants.
    stacks, batching
        For `vmap`, which loops over the batch if it has neither. With `stacks`, `forward` accepts more
        leading axes on all its inputs, once its options `axis` and `axes` are shifted. Or else
        `batching(flags, size, **options)` is told which inputs are batched, and returns which must be, and
        the options that change.
    tangent
        A Jacobian-vector product, which is optional but may make forward mode quicker. In
        `tangent(given, named)`, `given` has the inputs' tangents by position, and `named(name)` returns any
        value that a rule could ask for, or for "zero", zeros like the result. With several results,
        `tangent` returns a list.

    Attributes
    ----------
    on_arrays
        An optional fast path, `on_arrays(g, positions, **named)`: the rules in terms of NumPy's arrays, for
        a small op on the CPU without `create_graph`. It gets the options and what the rules name. It returns
        a list, or None to fall back to the rules.
    """

    on_arrays: Callable[..., Sequence[Any] | None] | None = None
    custom: tuple[Any, ...] = ()  # the user's functions that its rules call, and their extra arguments

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        *rules: Rule | None,
        inputs: Sequence[str] | None = None,
        view: bool = False,
        one_to_one: bool = False,
        consumes: bool = False,
        replays: bool = True,
        copies_on_write: bool = False,
        results: tuple[str, ...] | EllipsisType = (),
        auxiliary: bool = False,
        stacks: bool = False,
        batching: Callable[..., Any] | None = None,
        shape: Callable[..., Any] | None = None,
        lowering: Callable[..., Any] | None = None,
        tangent: Callable[[dict[int, Tensor], Callable[[str], Any]], Any] | None = None,
    ) -> None:
        self.name, self.forward, self.replays, self.tangent = name, forward, replays, tangent
        self.view, self.one_to_one, self.consumes = view or one_to_one, one_to_one, consumes
        self.results, self.auxiliary, self.shape, self.lowering = results, auxiliary, shape, lowering
        self.copies_on_write = copies_on_write
        self.stacks, self.batching = stacks, batching
        code = forward.__code__
        inputs = code.co_varnames[1 : code.co_argcount] if inputs is None else inputs
        places: dict[str, int | slice | None] = {name: k for k, name in enumerate(inputs)}
        if code.co_flags & _STARRED and len(inputs) == code.co_argcount - 1:
            places[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = slice(len(inputs), None)
        by_result = {name: ~k for k, name in enumerate(results)} if isinstance(results, tuple) else {}
        self.rules = [
            _derivative_of(rule, {**places, "out": None, **by_result}) if rule else None for rule in rules
        ]
        self.rules += [None] * (len(places) - len(rules))
        self.last_bit = 1 << len(self.rules) >> 1  # the last rule's bit in the keys of `saves`
        self.saves = _SavesByInputs(self.rules)
        self.needs_shapes = any("shapes" in rule.needs for rule in self.rules if rule)


class _SavesByInputs(dict[int, Saves]):
    """A cache of the values to save, whose key has a bit set for each input that needs a gradient."""

    def __init__(self, rules: list[Derivative | None]) -> None:
        self._rules = rules

    def __missing__(self, tracked: int) -> Saves:
        rules = [rule for k, rule in enumerate(self._rules) if rule and tracked >> k & 1]
        return self.setdefault(tracked, tuple(dict(pair for rule in rules for pair in rule.saves).items()))


def like_first(x: Any, *_: Any, **__: Any) -> tuple[tuple[int, ...], Any]:
    """The shape rule of an op whose result has the shape and dtype of its first input."""
    return x.shape, x.dtype


def slicing_primitive(name: str, forward: Callable[..., Any]) -> Primitive:
    """Return a view op that shows some elements of its input, once each. Its one option is `key`."""
    primitive: Primitive = Primitive(
        name, forward, lambda g, key: IndexedCotangent(g, ((primitive, {"key": key}),)), one_to_one=True
    )
    return primitive


_STARRED = 0x04  # the flag on the code of a function that takes *arguments


def _derivative_of(rule: Rule, places: dict[str, int | slice | None]) -> Derivative:
    needs = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
    return Derivative(rule, needs, tuple((name, places[name]) for name in needs if name in places))


LINK = Primitive("argument", lambda _, x: x, lambda g: g, tangent=lambda given, _: given[0])
"""The identity. A transform applies it to give each argument of its function a node of its own."""
