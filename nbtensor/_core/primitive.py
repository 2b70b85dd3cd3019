"""An op as the graph knows it: a forward function on arrays, and a derivative rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Rule: TypeAlias = Callable[..., Any]
"""Takes the result's gradient, and returns one input's in tensor ops. It may leave it broadcast.

Its other parameters name what it needs, and nothing else is saved: an input, an option, `out`,
`shapes` (of the inputs) or `position` (of its own input).
"""


class Primitive:
    """`forward(kernels, *arrays, **options)` must return new memory, or with `view`, a view of its input.

    Inputs take their names from `forward` unless `inputs` gives them. A starred one takes all the rest,
    which share the last rule. A rule of None, or a missing one, means that no gradient flows.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        *rules: Rule | None,
        view: bool = False,
        inputs: Sequence[str] | None = None,
    ) -> None:
        self.name, self.forward, self.view = name, forward, view
        code = forward.__code__
        inputs = code.co_varnames[1 : code.co_argcount] if inputs is None else inputs
        self.places: dict[str, int | slice] = {name: k for k, name in enumerate(inputs)}
        self.rules = [*rules, *[None] * (len(inputs) - len(rules))]
        if code.co_flags & _STARRED and len(inputs) == code.co_argcount - 1:
            self.places[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = slice(
                len(inputs), None
            )
            self.rules += [None] * (len(rules) <= len(inputs))
        self.needs = [_parameters(rule) for rule in self.rules]

    def slot(self, position: int) -> int:
        """Which rule serves the input at `position`."""
        return min(position, len(self.rules) - 1)


_STARRED = 0x04  # the flag on the code of a function that takes *arguments


def _parameters(rule: Rule | None) -> tuple[str, ...]:
    return () if rule is None else rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
