"""Whether a new signature accepts every call that an old one did, and binds its arguments the same way."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple


class Parameter(NamedTuple):
    name: str
    position: int | None  # None if it is keyword-only
    by_keyword: bool
    default: str | None  # as source text, or None if it is required


class Signature(NamedTuple):
    named: list[Parameter]
    var_positional: bool
    var_keyword: bool


def parse(text: str) -> Signature:
    """Read what `inspect.Signature` prints. A default such as `<class 'int'>` is taken as a string."""
    source = re.sub(r"(?<==)<[^<>]*>", lambda match: repr(match[0]), text)
    arguments = ast.parse(f"def f{source}: ...").body[0].args
    positional = arguments.posonlyargs + arguments.args
    defaults = (
        [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    )
    named = [
        Parameter(
            argument.arg,
            k if k < len(positional) else None,
            k >= len(arguments.posonlyargs),
            default and ast.unparse(default),
        )
        for k, (argument, default) in enumerate(zip(positional + arguments.kwonlyargs, defaults, strict=True))
    ]
    return Signature(named, bool(arguments.vararg), bool(arguments.kwarg))


def breaks(old_text: str, new_text: str) -> Iterator[str]:
    """Yield each way in which a call may fail or change its meaning.

    `*args` and `**kwargs` do not stand in for a named parameter, since they would hide any later break.
    """
    old, new = parse(old_text), parse(new_text)
    by_name = {parameter.name: parameter for parameter in new.named}
    by_position = {parameter.position: parameter for parameter in new.named}
    matched = []
    for before in old.named:
        after = by_name.get(before.name) or (None if before.by_keyword else by_position.get(before.position))
        if after is None or after in matched:
            yield f"{before.name} is gone"
            continue
        matched.append(after)
        if before.position not in (None, after.position):
            yield f"{before.name} is no longer argument {before.position + 1}"
        if before.by_keyword and not after.by_keyword:
            yield f"{before.name} is no longer taken by keyword"
        if old.var_keyword and after.by_keyword and not before.by_keyword:
            yield f"{after.name} takes a keyword from **kwargs"
        if before.default not in (None, after.default):
            yield f"{before.name} no longer defaults to {before.default}"
    for after in new.named:
        if after not in matched and after.default is None:
            yield f"{after.name} is new and has no default"
    if old.var_positional and not (new.var_positional and _positions(new) == _positions(old)):
        yield "*args no longer takes the same arguments"
    if old.var_keyword and not new.var_keyword:
        yield "**kwargs is gone"


def _positions(signature: Signature) -> int:
    return sum(parameter.position is not None for parameter in signature.named)
