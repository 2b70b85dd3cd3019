"""Pytrees: nested lists, tuples and dicts, which are flattened into their leaves and rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf. A list of plain numbers is one leaf, and None has none."""
    if isinstance(tree, dict):
        items = {key: mapped(function, value) for key, value in tree.items()}
        return items if hasattr(tree, "default_factory") else type(tree)(items)
    if isinstance(tree, list | tuple) and not _is_array(tree):
        parts = [mapped(function, value) for value in tree]
        return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)
    return None if tree is None else function(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def rebuilt(template: Any, leaves: Iterable[Any]) -> Any:
    """The tree that has the structure of `template`, and these leaves."""
    remaining = iter(leaves)
    return mapped(lambda _: next(remaining), template)


def paths_of(tree: Any) -> list[str]:
    """How each leaf is reached, such as "[0]['w']"."""
    if isinstance(tree, dict):
        return [f"[{key!r}]{path}" for key, value in tree.items() for path in paths_of(value)]
    if isinstance(tree, list | tuple) and not _is_array(tree):
        steps = [f".{name}" for name in getattr(tree, "_fields", ())] or [f"[{k}]" for k in range(len(tree))]
        return [step + path for step, value in zip(steps, tree, strict=True) for path in paths_of(value)]
    return [] if tree is None else [""]


def broadcast_prefix(template: Any, prefix: Any, what: str) -> list[Any]:
    """Broadcast `prefix`, which is a prefix of the tree `template`, to one value for each leaf."""
    if not isinstance(prefix, list | tuple | dict):
        return [prefix] * len(leaves_of(template))
    if isinstance(prefix, dict) and isinstance(template, dict) and prefix.keys() == template.keys():
        pairs = [(value, prefix[key]) for key, value in template.items()]
    elif (
        isinstance(prefix, list | tuple)
        and isinstance(template, list | tuple)
        and len(prefix) == len(template)
    ):
        pairs = [] if _is_array(template) else [*zip(template, prefix, strict=True)]
    else:
        pairs = []
    both_are_empty = isinstance(template, list | tuple | dict) and not template and not prefix
    if not pairs and not both_are_empty:
        raise ValueError(f"{what} has {prefix!r:.60} for a value that is not nested in the same way")
    return [leaf for value, part in pairs for leaf in broadcast_prefix(value, part, what)]


def matching(template: Any, tree: Any, what: str) -> Iterator[Any]:
    """The values of `tree` at the leaves of `template`. A None in `tree` stands for each leaf below it."""
    if tree is None:
        yield from (None for _ in leaves_of(template))
    elif isinstance(template, dict):
        if not isinstance(tree, dict) or tree.keys() != template.keys():
            raise ValueError(f"{what} must have a dict with the keys {[*template]}, not {tree!r:.60}")
        for key, value in template.items():
            yield from matching(value, tree[key], what)
    elif isinstance(template, list | tuple) and not _is_array(template):
        if not isinstance(tree, list | tuple) or len(tree) != len(template):
            raise ValueError(f"{what} must have a list or tuple of {len(template)}, not {tree!r:.60}")
        for value, other in zip(template, tree, strict=True):
            yield from matching(value, other, what)
    elif template is not None:
        yield tree


def _is_array(values: Any) -> bool:
    """Whether this is a list of numbers, or of such lists of one length."""
    if type(values) is not list or not values:
        return False
    if all(isinstance(value, int | float) for value in values):
        return True
    return all(_is_array(value) and len(value) == len(values[0]) for value in values)
