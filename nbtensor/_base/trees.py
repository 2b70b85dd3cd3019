"""Nested lists, tuples and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf. A list of plain numbers is one leaf, and None is none."""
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


def rebuilt(model: Any, leaves: Iterable[Any]) -> Any:
    """The tree that has the structure of `model`, and these leaves."""
    remaining = iter(leaves)
    return mapped(lambda _: next(remaining), model)


def paths_of(tree: Any) -> list[str]:
    """How each leaf is reached, such as "[0]['w']"."""
    if isinstance(tree, dict):
        return [f"[{key!r}]{path}" for key, value in tree.items() for path in paths_of(value)]
    if isinstance(tree, list | tuple) and not _is_array(tree):
        steps = [f".{name}" for name in getattr(tree, "_fields", ())] or [f"[{k}]" for k in range(len(tree))]
        return [step + path for step, value in zip(steps, tree, strict=True) for path in paths_of(value)]
    return [] if tree is None else [""]


def spread_over(model: Any, outline: Any, what: str) -> list[Any]:
    """For each leaf of `model`, what stands in `outline` at its place or above it."""
    if not isinstance(outline, list | tuple | dict):
        return [outline] * len(leaves_of(model))
    if isinstance(outline, dict) and isinstance(model, dict) and outline.keys() == model.keys():
        pairs = [(value, outline[key]) for key, value in model.items()]
    elif isinstance(outline, list | tuple) and isinstance(model, list | tuple) and len(outline) == len(model):
        pairs = [] if _is_array(model) else [*zip(model, outline, strict=True)]
    else:
        pairs = []
    if not pairs and (model or outline if isinstance(model, list | tuple | dict) else True):
        raise ValueError(f"{what} has {outline!r:.60} for something that is not nested like that")
    return [leaf for value, part in pairs for leaf in spread_over(value, part, what)]


def matching(model: Any, tree: Any, what: str) -> Iterator[Any]:
    """What stands in `tree` where `model` has its leaves. None stands for all those below it."""
    if tree is None:
        yield from (None for _ in leaves_of(model))
    elif isinstance(model, dict):
        if not isinstance(tree, dict) or tree.keys() != model.keys():
            raise ValueError(f"{what} must have a dict with the keys {list(model)}, not {tree!r:.60}")
        for key, value in model.items():
            yield from matching(value, tree[key], what)
    elif isinstance(model, list | tuple) and not _is_array(model):
        if not isinstance(tree, list | tuple) or len(tree) != len(model):
            raise ValueError(f"{what} must have a list or tuple of {len(model)}, not {tree!r:.60}")
        for value, other in zip(model, tree, strict=True):
            yield from matching(value, other, what)
    elif model is not None:
        yield tree


def _is_array(values: Any) -> bool:
    """Whether this is a list of numbers, or of such lists of one length."""
    if type(values) is not list or not values:
        return False
    if all(isinstance(value, int | float) for value in values):
        return True
    return all(_is_array(value) and len(value) == len(values[0]) for value in values)
