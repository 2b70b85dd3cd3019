"""Looking at a graph."""

from __future__ import annotations

import collections
import html
import os
from pathlib import Path

from nbtensor._backward import tracked_node
from nbtensor._core.apply import node_of
from nbtensor._core.node import Node, ancestry
from nbtensor._tensor import Tensor

BOX, GAP = (132, 38), (20, 24)  # width and height, in pixels
LABEL_LENGTH = 19


def leaves(output: Tensor, /) -> list[Tensor]:
    """Return the tensors that asked for gradients and that `output` was computed from, oldest first.

    One that nothing refers to any longer is left out.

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
    rows = _rows(_nearest(tracked_node(output, "the output", "draw"), max(1, limit)))
    labels = {node_of(x): name for name, x in (names or {}).items()}
    across, down = BOX[0] + GAP[0], BOX[1] + GAP[1]
    width, height = max(map(len, rows)) * across + BOX[0], len(rows) * down
    centres = {
        node: (width / 2 + (column - (len(row) - 1) / 2) * across, height - (depth + 0.5) * down)
        for depth, row in enumerate(rows)
        for column, node in enumerate(row)
    }
    edges, boxes = "", ""
    for node, centre in centres.items():
        parents = [parent for parent in dict.fromkeys(node.parents) if parent]
        edges += "".join(_edge(*centres[parent], *centre) for parent in parents if parent in centres)
        boxes += _box(node, labels.get(node, node.name), *centre, cut=not centres.keys() >= set(parents))
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" text-anchor="middle">'
        f'<g fill="none" stroke="#889">{edges}</g>{boxes}</svg>'
    )


def _edge(x0: float, y0: float, x1: float, y1: float) -> str:
    """One that skips rows bows out, around the boxes between."""
    start, end = y0 + BOX[1] / 2, y1 - BOX[1] / 2
    bow = min(1.2 * BOX[0], 0.8 * BOX[0] + (end - start) / 20) * (end - start > GAP[1])
    return f'<path d="M{x0} {start}C{x0 + bow} {start + 12} {x1 + bow} {end - 12} {x1} {end}"/>'


def _box(node: Node, label: str, x: float, y: float, cut: bool) -> str:
    fill, kind = "#cde6fb" if node.is_leaf else "#f4f4f6", f"{node.dtype}{list(node.shape)}"
    return (
        f'<rect x="{x - BOX[0] / 2}" y="{y - BOX[1] / 2}" width="{BOX[0]}" height="{BOX[1]}" rx="6" '
        f'stroke="#556" stroke-dasharray="{4 * cut}" fill="{fill}"/>'
        f'<text x="{x}" y="{y - 3}" font-weight="bold">{_shortened(label)}</text>'
        f'<text x="{x}" y="{y + 12}" font-size="10">{_shortened(kind)}</text>'
    )


def _nearest(root: Node, limit: int) -> list[Node]:
    found, pending = {root: None}, collections.deque([root])
    while pending and len(found) < limit:
        for parent in pending.popleft().parents:
            if parent and parent not in found and len(found) < limit:
                found[parent] = None
                pending.append(parent)
    return list(found)


def _rows(nodes: list[Node]) -> list[list[Node]]:
    """From the output upward, with each node above all that use it."""
    depths = dict.fromkeys(nodes, 0)
    for node in sorted(nodes, key=lambda node: -node.number):
        for parent in node.parents:
            if parent in depths:
                depths[parent] = max(depths[parent], depths[node] + 1)
    return [[node for node in nodes if depths[node] == depth] for depth in range(max(depths.values()) + 1)]


def _shortened(label: str) -> str:
    return html.escape(label if len(label) <= LABEL_LENGTH else label[: LABEL_LENGTH - 1] + "…")
