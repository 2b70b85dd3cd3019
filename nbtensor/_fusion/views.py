"""Views of symbols. Those that only move axes are symbols too, and slices pass down to the tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeAlias

from nbtensor._base.graphs import ordered
from nbtensor._base.shapes import Shape
from nbtensor._fusion.symbols import Kind, Symbol
from nbtensor._ops.views import broadcast_to, permute_dims

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Cuts: TypeAlias = tuple[range | None, ...]  # what is taken along each axis, or None for all


def moved(x: Symbol, places: list[Any], shape: Shape, records: bool) -> Symbol:
    detail = tuple(None if size == 1 else place for size, place in zip(x.shape, places, strict=True))
    return Symbol(Kind.VIEW, shape, x.dtype, x.device, (x,), detail, records=records)


def view_of(
    x: Symbol,
    name: str,
    options: dict[str, Any],
    records: bool,
    known: Collection[Symbol],
    cut: Callable[..., Symbol],
) -> Symbol | None:
    """The view op of this name, or None if it needs memory. `cut` slices a known symbol, or a loop's."""
    ndim = len(x.shape)
    if name == "permute_dims":
        order = options["axes"]
        return moved(x, [*map(order.index, range(ndim))], tuple(x.shape[k] for k in order), records)
    if name == "broadcast_to" and 0 not in (shape := options["shape"]):
        return moved(x, [*range(len(shape) - ndim, len(shape))], shape, records)
    if name == "reshape":
        return _reshaped(x, options["shape"], records)
    if name != "getitem":
        return None
    key, sizes, cuts = options["key"], list[int](), list[range]()
    for item in key:
        for part in (
            [slice(None)] * (ndim - len([k for k in key if k is not None]) + 1) if item is ... else [item]
        ):
            taken = None if part is None else range(x.shape[len(cuts)])[part]
            sizes += [] if isinstance(taken, int) else [1 if taken is None else len(taken)]
            cuts += [] if taken is None else [range(taken, taken + 1) if isinstance(taken, int) else taken]
    if 0 in sizes:
        return None
    wanted = tuple(None if taken == range(size) else taken for taken, size in zip(cuts, x.shape, strict=True))
    return _reshaped(_sliced(x, wanted, known, cut), tuple(sizes), records)


def taken(x: Tensor, *, view: Symbol) -> Tensor:
    """The view that a symbol stands for."""
    order = sorted(range(x.ndim), key=lambda k: view.detail[k] or 0)
    sizes = [size if k in view.detail else 1 for k, size in enumerate(view.shape)]
    out = permute_dims(x if view.records else x.detach(), order).reshape(sizes)
    return out if out.shape == view.shape else broadcast_to(out, view.shape)


def _reshaped(x: Symbol, shape: Shape, records: bool) -> Symbol | None:
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        return None
    places = iter([k for k, size in enumerate(shape) if size != 1])
    return moved(x, [None if size == 1 else next(places) for size in x.shape], shape, records)


def _sliced(root: Symbol, cuts: Cuts, known: Collection[Symbol], cut: Callable[..., Symbol]) -> Symbol:
    def sources(use: tuple[Symbol, Cuts]) -> list[tuple[Symbol, Cuts]]:
        x, own = use
        if x in known or x.kind is Kind.FINAL or not any(own):
            return []
        if x.kind is Kind.VIEW:
            return [(x.inputs[0], tuple(None if k is None else own[k] for k in x.detail))]
        if x.kind is Kind.FOLD:
            (_, reduced, stay), ndim = x.detail, len(x.inputs[0].shape)
            others = iter(own)
            return [
                (
                    x.inputs[0],
                    own if stay else tuple(None if k in reduced else next(others) for k in range(ndim)),
                )
            ]
        ends = [zip(source.shape, own[len(own) - len(source.shape) :], strict=True) for source in x.inputs]
        return [
            (s, tuple(None if size == 1 else part for size, part in end))
            for s, end in zip(x.inputs, ends, strict=True)
        ]

    found: dict[tuple[Symbol, Cuts], Symbol] = {}
    for x, own in ordered([(root, cuts)], sources):
        shape = tuple(len(part) if part else size for part, size in zip(own, x.shape, strict=True))
        if not any(own):
            found[x, own] = x
        elif x in known or x.kind is Kind.FINAL:
            found[x, own] = cut(x, tuple(_as_slice(part) for part in own))
        else:
            inputs = tuple(found[use] for use in sources((x, own)))
            found[x, own] = dataclasses.replace(x, shape=shape, inputs=inputs, room=1)
            if x.kind is Kind.VIEW:
                found[x, own] = moved(inputs[0], list(x.detail), shape, x.records)
    return found[root, cuts]


def _as_slice(part: range | None) -> slice:
    return slice(part.start, None if part.stop < 0 else part.stop, part.step) if part else slice(None)
