"""Reading a function's bytecode: which names it can load, and what it does next with each."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

SourceSpan: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # the line and column of a start and a stop

_IGNORED_OPCODES = {
    "CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL",
}  # fmt: skip
_VARIABLES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "STORE_ATTR", "DELETE_ATTR"}
_FIELD = re.compile(r"\{\w*(\[[^]]*\])*\.\w")  # a format field such as "{0.name}" or "{0[1].name}"
_CONVERSION = re.compile(r"%(\([^)]*\))?[-+#*\d.]*[sra]")  # "%s", "%r" or "%a", which calls `str` or `repr`
_LAYOUT, _TRANSPOSES = {"dtype", "itemsize", "nbytes", "ndim", "shape", "size"}, {"T", "mT"}


class LoadSite(NamedTuple):
    """One place where a global, a captured variable, an attribute or an item is loaded."""

    code: CodeType
    line: int
    # The attribute that is read from the loaded value at once, or "[key]" for an item with a constant key.
    attribute: str | None
    # The expression that receives the value or a view of it. None if only its layout is read.
    consumer: SourceSpan | None


class NameUsage(NamedTuple):
    """The names that a function uses, including those in the functions that are defined within it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]
    loads: dict[str, list[LoadSite]]


class _Instruction(NamedTuple):
    name: str
    argument: Any
    span: SourceSpan


@functools.lru_cache(maxsize=1024)
def usage_of(code: CodeType, file: str) -> NameUsage:
    """Analyse `code`. `file` is only part of the cache key, since code from different files can be equal."""
    names: dict[str, None] = {}
    attributes: set[str] = set()
    imports: list[str] = []
    loads: dict[str, list[LoadSite]] = {}
    for part in _nested_code(code):
        steps = _instructions(part)
        for k, (name, argument, span) in enumerate(steps):
            if name.endswith(("_GLOBAL", "_NAME")) and name != "IMPORT_NAME":
                names[argument] = None
            elif name in _ATTRIBUTES:
                attributes.add(argument)
            elif name == "IMPORT_NAME":
                imports.append(argument)
            elif name == "LOAD_CONST" and formats_attributes(argument):
                attributes.add("__getattribute__")
            elif name.startswith(("FORMAT_", "CONVERT_")) or (
                name == "LOAD_CONST" and is_percent_format(argument)
            ):
                attributes.add("format")
            elif name == "MATCH_CLASS":  # which reads attributes whose names are constants
                attributes.add("__match_args__")
            if name in _VARIABLES or name in _ATTRIBUTES or name in ("STORE_GLOBAL", "STORE_DEREF"):
                follows = (
                    steps[k + 1].argument
                    if name.startswith("LOAD") and steps[k + 1].name in _ATTRIBUTES
                    else None
                )
                loads.setdefault(argument, []).append(
                    LoadSite(part, span[0][0], follows, _consumer(steps, k))
                )
    return NameUsage(tuple(names), frozenset(attributes), tuple(imports), loads)


def names_in(code: CodeType) -> set[str]:
    """Return the attribute and global names in `code` together, which is far faster than `usage_of`."""
    return {name for part in _nested_code(code) for name in part.co_names}


def formats_attributes(value: object) -> bool:
    """Whether `value` is or holds a string whose `format` method would read an attribute of an argument."""
    return any(map(_FIELD.search, _strings_in(value)))


def is_percent_format(value: object) -> bool:
    """Whether `value` is or holds a string whose `%` operator would call `str` or `repr`."""
    return any(map(_CONVERSION.search, _strings_in(value)))


def _strings_in(value: Any) -> Iterator[str]:
    """Yield `value` if it is a string, or else the strings within a tuple or a frozenset."""
    kind = type(value)
    if issubclass(kind, str):
        yield value
    elif kind is tuple or kind is frozenset:
        for item in value:
            yield from _strings_in(item)


def span_at(code: CodeType, offset: int) -> SourceSpan:
    return _span(list(code.co_positions())[offset // 2])


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _span(positions: Any) -> SourceSpan:
    top, bottom, left, right = (number or 0 for number in positions)
    return (top, left), (bottom, right)


def _instructions(code: CodeType) -> list[_Instruction]:
    """Return the instructions that matter, with `x["key"]` rewritten as a load of the attribute "[key]"."""
    steps: list[_Instruction] = []
    for step in (step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES):
        name, span = step.opname, _span(step.positions)
        if name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, step.argrepr) == ("BINARY_OP", "[]"):
            if steps[-1].name == "LOAD_CONST" and type(steps[-1].argument) is str and not step.is_jump_target:
                steps[-1] = _Instruction("LOAD_ATTR", f"[{steps[-1].argument}]", span)
                continue
            name = "SUBSCRIPT"
        steps.append(_Instruction(name, step.argval, span))
    return steps


def _consumer(steps: list[_Instruction], k: int) -> SourceSpan | None:
    """Return the span of the expression that uses what instruction `k` loads, past transposes and slices.

    Returns None if that expression reads only the layout, as `len(x)` and `x.shape` do.
    """
    start, stop = span = steps[k].span
    if k and steps[k - 1][:2] == ("LOAD_GLOBAL", "len") and steps[k + 1][:2] == ("CALL", 1):
        return None
    for name, argument, around in steps[k + 1 : k + 200]:
        if around != span and around[0] <= start and stop <= around[1]:
            if name == "LOAD_ATTR" and argument in _LAYOUT:
                return None
            is_view = name == "SUBSCRIPT" or (name == "LOAD_ATTR" and argument in _TRANSPOSES)
            if not (is_view and around[0] == start):
                return around
            start, stop = span = around
    return span
