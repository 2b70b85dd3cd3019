"""An op as the graph knows it: a forward function on arrays, and a derivative rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Rule: TypeAlias = Callable[..., Any]
"""Takes the result's gradient, and returns one input's in tensor ops: a `Part`, or a tensor that may be
left broadcast. It must be linear in that gradient, since forward mode is its derivative.

Its other parameters name what it needs, and nothing else is saved: an input, an option, `out`,
`shapes` (of the inputs), or `spent` (whether it may overwrite the gradient). A rule that names `positions`
serves all those inputs at once, with a list.
"""


Saves: TypeAlias = tuple[tuple[str, int | slice | None], ...]
"""Names, each with its place among the inputs. None is the result, and `~k` is number `k` of several."""


class Part(NamedTuple):
    """A gradient that is zero but for `values`. It is added in place, at a cost of its own size alone.

    `steps` are the view ops that lead there from the input. `indices` then pick from `axis` on.
    """

    values: Tensor
    steps: tuple[tuple[Primitive, dict[str, Any]], ...] = ()
    axis: int = 0
    indices: Sequence[Tensor] = ()


class Share(NamedTuple):
    """The cotangent of one of the `total` results of an op."""

    values: Tensor
    position: int
    total: int


class Derivative(NamedTuple):
    """A rule, the names of its parameters, and the place among the inputs of each that must be saved."""

    rule: Rule
    needs: tuple[str, ...]
    saves: Saves


class Primitive:
    """`forward(kernels, *arrays, **options)` must return new memory, or with `view`, a view of its input.

    Inputs take their names from `forward` unless `inputs` gives them. A starred one takes all the rest,
    which share the last rule. A rule of None, or a missing one, means that no gradient flows.

    A view is `one_to_one` if it shows no element twice and exists in every layout. With `consumes`, the
    rules get a gradient of their own in C order, and the last may write to it. Without `replays`, the result
    was computed elsewhere, and `forward` only names the inputs. With `copies_on_write`, a later write to what
    the rules saved makes a copy of it, and so does not stop the gradient.

    With `results`, `forward` gives several arrays, which rules can ask for by these names. An ellipsis leaves
    them unnamed. A rule then takes a list of cotangents, with None for zero. With `auxiliary`, only the first
    result has a gradient, and rules take its cotangent alone.

    A trace first tries `lowering(trace, *tensors, **options)`, which writes the op in simpler ones, or gives
    None. Else the program calls `forward`, and `shape(*arrays, **options)` gives the shape and dtype of the
    result, or a list of them, from layouts alone. Without that, the op can be traced only on constants.

    With `stacks`, `forward` takes more leading axes on all its inputs, once its options `axis` and `axes` are
    moved along. Or `batching(flags, size, **options)` is told which inputs hold examples, and gives which
    must, and the options that then change. With neither, `vmap` makes a loop of the calls.

    Forward mode needs no `tangent`, but may be quicker with one. It takes a dict of tangents by position, and
    a function that gives what the rules name, or "zero" in the type of the result. For several results it
    gives a list.

    `on_arrays(g, positions, **named)` may be set to the rules in terms of NumPy's arrays, for a small op on
    the CPU whose gradient is not recorded. It gets the options and what the rules name. It gives a list, or
    None to leave the work to those rules.
    """

    on_arrays: Callable[..., Sequence[Any] | None] | None = None
    custom: tuple[Any, ...] = ()  # the user's own functions that its rules call, and values that those get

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
        self.stacks, self.batching, code = stacks, batching, forward.__code__
        inputs = code.co_varnames[1 : code.co_argcount] if inputs is None else inputs
        places: dict[str, int | slice | None] = {name: k for k, name in enumerate(inputs)}
        if code.co_flags & _STARRED and len(inputs) == code.co_argcount - 1:
            places[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = slice(len(inputs), None)
        made = {name: ~k for k, name in enumerate(results)} if isinstance(results, tuple) else {}
        self.rules = [_described(rule, {**places, "out": None, **made}) if rule else None for rule in rules]
        self.rules += [None] * (len(places) - len(rules))
        self.last_bit = 1 << len(self.rules) >> 1
        self.saves = _SavesByInputs(self.rules)
        self.needs_shapes = any("shapes" in rule.needs for rule in self.rules if rule)


class _SavesByInputs(dict[int, Saves]):
    """What must be saved, by the inputs that are tracked: a bit for each rule."""

    def __init__(self, rules: list[Derivative | None]) -> None:
        self._rules = rules

    def __missing__(self, tracked: int) -> Saves:
        rules = [rule for k, rule in enumerate(self._rules) if rule and tracked >> k & 1]
        return self.setdefault(tracked, tuple(dict(pair for rule in rules for pair in rule.saves).items()))


def like_first(x: Any, *_: Any, **__: Any) -> tuple[tuple[int, ...], Any]:
    """The shape rule of an op whose result has the shape and dtype of its first input."""
    return x.shape, x.dtype


def narrowing(name: str, forward: Callable[..., Any]) -> Primitive:
    """A view op that shows some elements of its input, once each. Its one option is `key`."""
    primitive: Primitive = Primitive(
        name, forward, lambda g, key: Part(g, ((primitive, {"key": key}),)), one_to_one=True
    )
    return primitive


_STARRED = 0x04  # the flag on the code of a function that takes *arguments


def _described(rule: Rule, places: dict[str, int | slice | None]) -> Derivative:
    needs = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
    return Derivative(rule, needs, tuple((name, places[name]) for name in needs if name in places))


LINK = Primitive("argument", lambda _, x: x, lambda g: g, tangent=lambda given, _: given[0])
"""Gives a tensor a node of its own, as a function's argument has within a transform."""
