"""Errors for a call that has our name and PyTorch's arguments.

Python refuses an unknown keyword before any code of the function runs, so only a wrapper can say more. One is
generated with the function's own parameters, which costs a fraction of passing on `*args` and `**kwargs`.
Only the public name is bound to it, so the library's own calls go straight to the function.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from nbtensor._core.state import TensorState
from nbtensor._pytorch.hints import PREFIXES, advice, refuse_name, rows_of
from nbtensor._pytorch.spellings import KEYWORDS

_AXES = {"axis", "axes", "axis1", "start_axis", "keepdims"}
_TRIANGLES = ("diag", "tril", "triu")  # whose `k` is a diagonal

# By function: the parameter of ours in which one of PyTorch's arguments lands, and a test for that.
_MISPLACED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(["empty", "ones", "zeros"], ("dtype", lambda value: type(value) is int)),
    **dict.fromkeys(["max", "min"], ("axis", lambda value: isinstance(value, TensorState))),
    **dict.fromkeys(["mean", "sum"], ("dtype", lambda value: type(value) is bool)),
    "flatten": ("order", lambda value: type(value) is int),
    "to": ("device", lambda value: not isinstance(value, str)),
}

_SOURCE = """
def wrapper({parameters}, **_unknown):
    if {mismatches}:
        _refuse(_unhinted, locals())
    try:
        return _unhinted({arguments})
    except (TypeError, ValueError) as _error:
        _explain(_unhinted, locals())
        raise
"""
_MISSING = object()  # the default of each required keyword, whose absence would hide an unknown one

_wrappers: dict[FunctionType, FunctionType] = {}
_rows: dict[FunctionType, list[str]] = {}  # under all of a function's public names


def hint_module(scope: dict[str, Any]) -> None:
    """Make a public module, with the classes that it exports, answer PyTorch's spellings."""
    module = scope["__name__"]
    if module in PREFIXES:
        scope.setdefault("__getattr__", lambda name: refuse_name(module, name))
    exported = {name: scope[name] for name in scope["__all__"] if name in scope}
    for name in sorted(exported, key=lambda name: name != getattr(exported[name], "__name__", "")):
        scope[name] = _hinted(exported[name], rows_of(module, name), module, name)  # aliases come last
    for kind in (value for value in exported.values() if isinstance(value, type)):
        for name, method in list(vars(kind).items()):
            if name == "__init__" or not name.startswith("_"):
                path = f"{kind.__name__}.{name}"
                found = _hinted(method, rows_of(kind.__name__, name), kind.__module__, path)
                if found is not method:
                    setattr(kind, name, found)


def _hinted(function: Any, rows: list[str], module: str, path: str) -> Any:
    """Return the single wrapper of `function`, if it needs one. Pickles find it at `path` in `module`."""
    if type(function) is not FunctionType or function.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return function
    if function not in _wrappers:
        if not (rows or path in _TRIANGLES or _AXES.intersection(_keywords(function.__code__))):
            return function
        wrapper = _wrappers[function] = _wrapped(function)
        wrapper.__module__, wrapper.__qualname__ = module, path
    _rows.setdefault(function, []).extend(rows)
    return _wrappers[function]


def _keywords(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]


def _wrapped(function: FunctionType) -> FunctionType:
    """Generate the wrapper. It has no closure, so the guards of `fuse` treat it as constant."""
    code, defaults, options = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
    positional = code.co_varnames[: code.co_argcount]
    named = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    needed = positional[code.co_posonlyargcount : len(positional) - len(defaults)]
    required = (*needed, *(name for name in named if name not in options))
    template = _compiled(
        positional, code.co_posonlyargcount, bool(code.co_flags & inspect.CO_VARARGS), named, required
    )
    scope = {"_unhinted": function, "_refuse": _refuse, "_explain": _explain, "_MISSING": _MISSING}
    wrapper = FunctionType(template.replace(co_name=function.__name__), scope | {"__name__": __name__})
    wrapper.__defaults__ = (_MISSING,) * len(needed) + defaults
    wrapper.__kwdefaults__ = dict.fromkeys(named, _MISSING) | options
    functools.update_wrapper(wrapper, function)
    return wrapper


@functools.cache
def _compiled(
    positional: tuple[str, ...],
    slash: int,
    takes_more: bool,
    named: tuple[str, ...],
    required: tuple[str, ...],
) -> CodeType:
    parameters = [*positional, "*_extra", *named]
    if slash:
        parameters.insert(slash, "/")
    mismatches = ["_unknown"] if takes_more else ["_unknown", "_extra"]
    mismatches += [f"{name} is _MISSING" for name in required]
    arguments = [*positional, "*_extra"] if takes_more else [*positional]
    arguments += [f"{name}={name}" for name in named]
    source = _SOURCE.format(
        parameters=", ".join(parameters), mismatches=" or ".join(mismatches), arguments=", ".join(arguments)
    )
    return compile(source, "<nbtensor's check of arguments>", "exec").co_consts[0]


def _refuse(function: FunctionType, given: dict[str, Any]) -> None:
    """Make the call that does not fit, and append our spelling to Python's own error."""
    code, extra, unknown = function.__code__, given["_extra"], given["_unknown"]
    positional = code.co_varnames[: code.co_argcount if extra else code.co_posonlyargcount]
    keywords = {name: given[name] for name in _keywords(code) if not extra and given[name] is not _MISSING}
    try:
        function(*map(given.get, positional), *extra, **keywords, **unknown)
    except TypeError as error:
        renames, known = _renames(code, unknown), _rows[function]
        # If renaming alone would silently change the result, as for `std`, a row with `dim=` says so.
        names = [*unknown, "dim"] if renames else [*unknown]
        rows = [row for row in known if any(f"{name}=" in row for name in names)]
        if not (rows or renames) and (extra or KEYWORDS.keys() & unknown):
            rows = known
        raise TypeError(f"{error}{renames}{advice(rows)}") from None


def _renames(code: CodeType, unknown: dict[str, Any]) -> str:
    free, text = list(_keywords(code)), ""
    for theirs in sorted(unknown):
        if ours := next((ours for ours in KEYWORDS.get(theirs, ()) if ours in free), None):
            free.remove(ours)
            text += f"; for PyTorch's `{theirs}=`, write `{ours}=`"
    return text


def _explain(function: FunctionType, given: dict[str, Any]) -> None:
    """Add to the function's own error, if one of PyTorch's arguments took the place of one of ours."""
    if _rows[function] and function.__name__ in _MISPLACED:
        (parameter, is_theirs), error = _MISPLACED[function.__name__], given["_error"]
        if is_theirs(given[parameter]):
            error.args = (f"{error}{advice([row for row in _rows[function] if '=' not in row])}",)
