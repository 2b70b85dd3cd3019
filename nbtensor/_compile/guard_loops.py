"""Rerolling straight-line guards into loops, one for each set of objects that are checked alike.

A model has hundreds of layers of a few kinds. Straight-line code for them is slow to compile, and too long to
stay in the CPU's cache while the program streams its weights through.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

MIN_OBJECTS = 8  # fewer objects than this are not worth a loop
MIN_LINES = 100  # fewer lines than this are not worth searching for loops

# For each variable, the list that a loop has put it in, and its index there.
_Places = dict[str, tuple[str, int]]

_VARIABLE = re.compile(r"\bv\d+(?:_array)?\b")
# A string literal, a variable or constant with any assignment that follows it, or a brace.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b(v\d+(?:_array)?|c\d+)\b( :?= )?|[{}]""")


class _ObjectChecks(NamedTuple):
    """The lines that check one object, as a format string whose numbered fields stand for `names`."""

    template: str
    names: list[str]
    defined: set[str]

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.names if name[0] == "v" and name not in self.defined]


def reroll(
    lines: Sequence[str], later: Iterable[str], scope: dict[str, Any], constant: Callable[[Any], str]
) -> list[str]:
    """Return lines that make the same checks as `lines`, and set the variables that the `later` lines use.

    The checks may come in another order, but no object is inspected before its own type has been checked.
    """
    if len(lines) < MIN_LINES:
        return list(lines)
    groups = _groups(_blocks(lines))
    needed = {name for line in later for name in _VARIABLE.findall(line)}
    needed.update(
        name for group in groups if len(group) < MIN_OBJECTS for block in group for name in block.inputs
    )
    listed = needed.union(name for group in groups for block in group for name in block.inputs)
    source_lines, places = list[str](), _Places()

    def varying(names: Sequence[str]) -> str:
        values = tuple(scope[name] for name in names)
        return names[0] if all(value is values[0] for value in values) else f"{constant(values)}[row]"

    for group in groups:
        if len(group) < MIN_OBJECTS:
            source_lines += [
                line for block in group for line in block.template.format(*block.names).split("\n")
            ]
            continue
        group.sort(key=lambda block: [places.get(name, ("", 0)) for name in block.inputs])
        lines, outputs = _loop(group, places, listed, varying)
        source_lines += lines
        for column, names in outputs.items():
            places |= {name: (column, row) for row, name in enumerate(names)}
            source_lines += [] if needed.isdisjoint(names) else [f"{', '.join(names)} = {column}"]
    return source_lines


def _loop(
    group: Sequence[_ObjectChecks], places: _Places, listed: set[str], varying: Callable[[Sequence[str]], str]
) -> tuple[list[str], dict[str, Sequence[str]]]:
    """Return the lines of one loop, and the lists that it fills, each with the variables that it replaces."""
    first = group[0]
    fields: list[str] = []
    appends: list[str] = []
    inputs: dict[str, str] = {}
    outputs: dict[str, Sequence[str]] = {}
    for k, names in enumerate(zip(*(block.names for block in group), strict=True)):
        fields.append(varying(names) if names[0][0] == "c" else f"x{k}")
        if names[0] in first.inputs:
            inputs[f"x{k}"] = _column(names, places)
        elif not listed.isdisjoint(names):
            outputs[column := f"{names[0]}_list"] = names
            appends.append(f"{column}.append(x{k})")
    head = f"for row, {', '.join(inputs)} in zip(range({len(group)}), {', '.join(inputs.values())}):"
    body = [*first.template.format(*fields).split("\n"), *appends]
    return [*(f"{column} = []" for column in outputs), head, *(f"    {line}" for line in body)], outputs


def _blocks(lines: Sequence[str]) -> list[_ObjectChecks]:
    """Group the lines by the latest variable that each reads, which is the one with the highest number."""
    owned = collections.defaultdict(list)
    for line in lines:
        tokens = _TOKEN.findall(line)
        defined = {name for name, sets in tokens if sets}
        read = (name for name, _ in tokens if name[:1] == "v" and name not in defined)
        owned[max((int(name[1:].removesuffix("_array")) for name in read), default=-1)].append(line)
    return [_block("\n".join(owned[owner])) for owner in sorted(owned)]


def _block(text: str) -> _ObjectChecks:
    numbers, defined = dict[str, int](), set[str]()

    def field(token: re.Match[str]) -> str:
        name, sets = token.groups("")
        if not name:
            return token[0].replace("{", "{{").replace("}", "}}")
        if sets:
            defined.add(name)
        return f"{{{numbers.setdefault(name, len(numbers))}}}{sets}"

    return _ObjectChecks(_TOKEN.sub(field, text), list(numbers), defined)


def _groups(blocks: Sequence[_ObjectChecks]) -> list[list[_ObjectChecks]]:
    """Group the blocks that differ only in their names. Each group follows those that define its inputs."""
    depths = dict[str, int]()
    groups = collections.defaultdict[tuple[int, str, str], list[_ObjectChecks]](list)
    for block in blocks:
        depth = 1 + max((depths[name] for name in block.inputs), default=0)
        depths |= dict.fromkeys(block.defined, depth)
        groups[depth, block.template, "".join(name[0] for name in block.names)].append(block)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _column(names: Sequence[str], places: _Places) -> str:
    """Return source for a list of these variables, with slices for runs that an earlier list holds."""
    parts = []
    steps = ((places.get(name, (None, 0)), k, name) for k, name in enumerate(names))
    for (column, _), run in itertools.groupby(steps, lambda step: (step[0][0], step[0][1] - step[1])):
        ((_, first), _, name), *rest = run
        parts.append(name if column is None else f"*{column}[{first}:{first + 1 + len(rest)}]")
    return f"[{', '.join(parts)}]"
