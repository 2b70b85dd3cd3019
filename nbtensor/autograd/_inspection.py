"""Inspecting an autograd graph: listing its leaves, and drawing it."""

from __future__ import annotations

import collections
import html
import itertools
import os
from pathlib import Path

from nbtensor._core.apply import node_of
from nbtensor._core.node import Node, ancestry
from nbtensor._reverse.backward import tracked_node
from nbtensor._tensor import Tensor

BOX, GAP = (132, 38), (20, 24)  # width and height, in pixels
LABEL_LENGTH = 19  # characters that fit in a box


def leaves(output: Tensor, /) -> list[Tensor]:
    """Return the leaf tensors that require gradients and that `output` was computed from, oldest first.

    A leaf that has been garbage-collected is left out.

    Examples
    --------
    >>> w, unused = nbt.ones(2, requires_grad=True), nbt.ones(3, requires_grad=True)
    >>> nbt.autograd.leaves((w * 2).sum())
    [Tensor([1., 1.], requires_grad=True)]
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"leaves: needs a Tensor, not {type(output).__name__}")
    root = node_of(output)
    nodes = [node for node in ancestry([root] if root else []) if node.is_leaf]
    return [x for node in nodes if (x := node.tensor()) is not None and x._node is node]


class Picture:
    """An SVG image, which a notebook displays. `svg` is its source."""

    def __init__(self, svg: str) -> None:
        self.svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file."""
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<picture of a graph; display it in a notebook, or save it as SVG>"


def draw(output: Tensor, /, names: dict[str, Tensor] | None = None, *, limit: int = 60) -> Picture:
    """Return a picture of the ops that led to `output`, with the leaves in colour.

    Parameters
    ----------
    names
        Labels for tensors in the graph.
    limit
        Show only this many ops, those nearest to `output`. A dashed box has inputs that are not shown.

    Examples
    --------
    >>> w = nbt.ones(2, requires_grad=True)
    >>> picture = nbt.autograd.draw(nbt.exp(w).sum(), {"w": w})
    >>> ">exp<" in picture.svg
    True
    """
    depths = _depths(_nearest(tracked_node(output, "the output", "draw"), max(1, limit)))
    labels = {node_of(x): name for name, x in (names or {}).items()}
    rows: list[dict[Node, float]] = []  # from the output up: the centre of each box, or of a line passing by
    links: list[list[tuple[Node, Node]]] = []  # from each row to the next
    members = list(depths)[:1]
    while members:
        depth = len(rows)
        spans = [(BOX[0] if depths[node] == depth else 0) + GAP[0] for node in members]
        ends = zip(members, spans, itertools.accumulate(spans), strict=True)
        rows.append({node: end - span / 2 - sum(spans) / 2 for node, span, end in ends})
        above = {node: node.parents if depths[node] == depth else [node] for node in members}
        links.append([(node, other) for node in members for other in above[node] if other in depths])
        members = list(dict.fromkeys(other for _, other in links[-1]))
    down = BOX[1] + GAP[1]
    width, height = 2 * max(max(row.values()) for row in rows) + BOX[0] + GAP[0], len(rows) * down
    edges, boxes = "", ""
    for depth, row in enumerate(rows):
        y = height - (depth + 0.5) * down
        edges += "".join(
            _edge(rows[depth + 1][other], y - down, row[node], y) for node, other in links[depth]
        )
        for node in (node for node in row if depths[node] == depth):
            cut = any(parent and parent not in depths for parent in node.parents)
            boxes += _box(node, labels.get(node, node.name), row[node], y, cut)
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="{-width / 2} 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">'
        f'<g fill="none" stroke="#889">{edges}</g>{boxes}</svg>'
    )


def _edge(x0: float, y0: float, x1: float, y1: float) -> str:
    """Return an SVG path between two centres, which is straight within each row and curved between them."""
    start, middle, end = y0 + BOX[1] / 2, (y0 + y1) / 2, y1 - BOX[1] / 2
    return f'<path d="M{x0} {y0}V{start}C{x0} {middle} {x1} {middle} {x1} {end}V{y1}"/>'


def _box(node: Node, label: str, x: float, y: float, cut: bool) -> str:
    fill, kind = "#cde6fb" if node.is_leaf else "#f4f4f6", f"{node.dtype}{list(node.shape)}"
    return (
        f'<rect x="{x - BOX[0] / 2}" y="{y - BOX[1] / 2}" width="{BOX[0]}" height="{BOX[1]}" rx="6" '
        f'stroke="#556" stroke-dasharray="{4 if cut else 0}" fill="{fill}"/>'
        f'<text x="{x}" y="{y - 3}" font-weight="bold">{_shorten(label)}</text>'
        f'<text x="{x}" y="{y + 12}" font-size="10">{_shorten(kind)}</text>'
    )


def _nearest(root: Node, limit: int) -> list[Node]:
    """Return the `limit` nodes that are nearest to `root`, by breadth-first search."""
    found, pending = {root: None}, collections.deque([root])
    while pending and len(found) < limit:
        for parent in pending.popleft().parents:
            if parent and parent not in found and len(found) < limit:
                found[parent] = None
                pending.append(parent)
    return list(found)


def _depths(nodes: list[Node]) -> dict[Node, int]:
    """Return each node's row, counted up from the output, so that it lies above all the nodes that use it."""
    depths = dict.fromkeys(nodes, 0)
    for node in sorted(nodes, key=lambda node: -node.number):
        for parent in node.parents:
            if parent in depths:
                depths[parent] = max(depths[parent], depths[node] + 1)
    return depths


def _shorten(label: str) -> str:
    return html.escape(label if len(label) <= LABEL_LENGTH else label[: LABEL_LENGTH - 1] + "…")
