"""Finding the AST of a function, and raising errors that point to its lines."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
from typing import NamedTuple


class CannotCompile(TypeError):
    """The user's code is not supported. The message already shows the line."""


class FunctionSource(NamedTuple):
    code: types.CodeType
    body: list[ast.stmt]
    lines: list[str]  # of the whole file
    op: str

    def location(self, node: ast.stmt | ast.expr) -> str:
        where = f'File "{self.code.co_filename}", line {node.lineno}, in {self.code.co_name}'
        return f"  {where}\n    {self.lines[node.lineno - 1].strip()}"

    def error(self, node: ast.stmt | ast.expr, reason: str) -> CannotCompile:
        return CannotCompile(f"{self.op}: {reason}\n{self.location(node)}")


def source_of(function: types.FunctionType, op: str) -> FunctionSource:
    try:
        return FunctionSource(
            function.__code__, *_parse(function.__code__, function.__code__.co_filename), op
        )
    except CannotCompile as error:
        raise CannotCompile(f"{op}: {error}") from None


@functools.lru_cache(maxsize=256)
def _parse(code: types.CodeType, filename: str) -> tuple[list[ast.stmt], list[str]]:
    """Return the function's body and its file's lines.

    `filename` is in the cache key, as code equality omits it.
    """
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)
    if not (found := [node for node in _definitions("".join(lines)) if _is_source_of(node, code)]):
        raise CannotCompile(
            f"the source of {code.co_name} cannot be found, and is needed to compile it; "
            "define the function in a file or a notebook"
        )
    if _fingerprint(code) not in [
        _fingerprint(x) for x in _compile_file("".join(lines)) if x.co_name == code.co_name
    ]:
        raise CannotCompile(
            f"{filename} has changed since {code.co_name} was defined, so its source is out of date; "
            "reload the module, or restart Python"
        )
    node = max(found, key=lambda node: (node.lineno, node.col_offset))  # the innermost
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node)], lines
    return node.body, lines


@functools.lru_cache(maxsize=4)
def _compile_file(text: str) -> list[types.CodeType]:
    return _nested_codes(compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))


def _nested_codes(code: types.CodeType) -> list[types.CodeType]:
    return [
        code,
        *(x for inner in code.co_consts if isinstance(inner, types.CodeType) for x in _nested_codes(inner)),
    ]


def _fingerprint(code: types.CodeType) -> set[tuple[object, ...]]:
    """Return the operators, names and constants of `code` with their positions, to detect an edited file.

    These do not depend on the context in which the source was compiled.
    """
    return {
        (x.positions, x.opname.replace("METHOD", "ATTR").replace("DEREF", "GLOBAL"), repr(x.argval))
        for x in dis.get_instructions(code)
        if x.opname.startswith(("LOAD_", "STORE_", "BINARY_", "UNARY_", "COMPARE_"))
        and not isinstance(x.argval, types.CodeType)
    }


@functools.lru_cache(maxsize=4)
def _definitions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    except SyntaxError:
        return []


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: types.CodeType) -> bool:
    """Return whether `code` was compiled from `node`.

    Columns matter, since several lambdas may share a line.
    """
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and code.co_firstlineno == min(
            [node.lineno, *(x.lineno for x in node.decorator_list)]
        )
    start, stop = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((top, left), (bottom, right)) for top, bottom, left, right in code.co_positions() if right]
    inside = [start <= first and last <= stop for first, last in spans]
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and all(inside[:-1] or inside)
