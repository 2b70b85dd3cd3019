"""Reading the compile options of an `njit` function or a Numba dispatcher."""

from __future__ import annotations

import re
import types
from typing import Any

from nbtensor._compile.fuse import Fused

_FLOATS = {"double", "f4", "f8", "float32", "float64"}


def options_of(function: Any) -> dict[str, Any]:
    """Return the options that apply when `function` is inlined.

    An unknown wrapper raises TypeError, since inlining would lose what it adds, such as a derivative rule.
    """
    if isinstance(function, types.FunctionType | Fused):
        return {"floats": ()}
    if type(function).__module__.startswith("numba."):
        own = {name: bool(function.targetoptions.get(name)) for name in ("parallel", "fastmath")}
        return own | {"floats": float_positions([] if function._can_compile else function.signatures)}
    if not hasattr(type(function), "py_func"):
        raise TypeError(
            f"a {type(function).__name__} function would lose its own rules if it were inlined here; "
            "call it outside the compiled function, and pass in the result"
        )
    return function._options


def float_positions(signatures: Any) -> tuple[int, ...]:
    """Return the positions that are floats in all these Numba signatures, whether strings or objects."""
    found = []
    for signature in signatures if isinstance(signatures, list) else [signatures]:
        text = re.search(r"\((.*)\)$", _without_inner(str(signature).partition("->")[0].strip()))
        names = text[1].split(",") if text else []
        found.append({k for k, name in enumerate(names) if name.strip() in _FLOATS})
    return tuple(sorted(set.intersection(*found))) if found else ()


def _without_inner(text: str) -> str:
    """Return the text from the last top-level bracket on, without the contents of nested brackets."""
    kept, depth = "", 0
    for letter in text:
        depth -= letter in ")]"
        if not depth and letter in "([":
            kept = ""
        kept += letter if depth < 2 else ""
        depth += letter in "(["
    return kept
