"""Einstein summation, as a chain of batched matrix products in the order that NumPy's planner picks."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.diagonals import diagonal
from nbtensor._ops.matmul import matmul
from nbtensor._ops.reduction import sum
from nbtensor._ops.views import moveaxis, permute_dims

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class _Term(NamedTuple):
    tensor: Tensor
    labels: str  # one for each axis

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """Return the tensor with the axes of each group of labels merged into one, in the groups' order."""
        places = [[self.labels.index(label) for label in group] for group in groups]
        moved = permute_dims(self.tensor, [axis for group in places for axis in group])
        return moved.reshape([math.prod(self.tensor.shape[axis] for axis in group) for group in places])

    def summed_to(self, wanted: Iterable[str]) -> _Term:
        """Return the term summed over the labels that are not `wanted`."""
        dropped = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        if not dropped:
            return self
        labels = "".join(label for label in self.labels if label in wanted)
        return _Term(sum(self.tensor, dropped, dtype=self.tensor.dtype), labels)


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """Return the sum of products that `subscripts` describes, as in NumPy.

    Each operand's axes are named by letters, or by ``...``, which broadcasts. Letters that are not after
    ``->`` are summed over. Without an arrow, the result has the letters that appear once, in order.

    Examples
    --------
    >>> nbt.einsum("ij,j->i", [[1, 2], [3, 4]], [1, 10])
    Tensor([21, 43])
    """
    if not isinstance(subscripts, str):
        raise TypeError(
            f"einsum: the subscripts must be a string such as 'ij,jk->ik', not {type(subscripts).__name__}"
        )
    tensors = as_tensors(operands, "einsum")
    inputs, output = _parse(subscripts, [x.ndim for x in tensors])
    dtype, sizes = dtypes.promoted(*(x.dtype for x in tensors)), _sizes(inputs, tensors)
    terms = [
        _simple_term(x.astype(dtypes.computed(dtype), copy=False), labels, sizes)
        for x, labels in zip(tensors, inputs, strict=True)
    ]
    for step in _path(terms, output):
        merged, *others = [terms.pop(k) for k in sorted(step, reverse=True)][::-1]
        while others:
            other = others.pop()
            merged = _product(merged, other, output + "".join(term.labels for term in terms + others), sizes)
        terms.append(merged)
    return terms[0].summed_to(output).grouped(*output).astype(dtype, copy=False)


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with unused letters in place of an ellipsis."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*inputs, output)):
        raise ValueError(
            f"einsum: {subscripts!r} may hold only letters, commas, '->', and one '...' per operand"
        )
    if len(inputs) != len(ranks):
        raise ValueError(f"einsum: {subscripts!r} names {len(inputs)} operands, but got {len(ranks)}")
    spans = [rank - len(part.replace("...", "")) for part, rank in zip(inputs, ranks, strict=True)]
    for part, span, rank in zip(inputs, spans, ranks, strict=True):
        if span < 0 or (span and "..." not in part):
            raise ValueError(
                f"einsum: {part!r} does not fit an operand with {rank} axes; give each axis one letter"
            )
    unused = "".join(sorted(set(string.ascii_letters) - set(subscripts)))[: max(spans)]
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        )
    if len(unused) < max(spans) or (unused and "..." not in output):
        raise ValueError(
            f"einsum: the result of {subscripts!r} has no place for the axes of '...'; add '...' to it"
        )
    inputs = [
        part.replace("...", unused[len(unused) - span :]) for part, span in zip(inputs, spans, strict=True)
    ]
    output = output.replace("...", unused)
    if len(set(output)) < len(output) or not set(output) <= set("".join(inputs)):
        raise ValueError(f"einsum: the result of {subscripts!r} must name letters of the operands, once each")
    return inputs, output


def _sizes(inputs: list[str], tensors: list[Tensor]) -> dict[str, int]:
    """Return the size of each label's axes, among which a size of 1 broadcasts."""
    sizes: dict[str, int] = {}
    for labels, x in zip(inputs, tensors, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != x.shape[labels.index(label)]:
                listed = " and ".join(str(x.shape) for x in tensors)
                raise ValueError(f"einsum: axes with the same label differ in size, among shapes {listed}")
    return sizes


def _simple_term(x: Tensor, labels: str, sizes: dict[str, int]) -> _Term:
    """Return a term with no repeated labels, by taking diagonals, and without the axes that broadcast."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            x = diagonal(moveaxis(x, (labels.index(label), labels.rindex(label)), (-2, -1)))
            labels = "".join(labels.replace(label, "", 1).rsplit(label, 1)) + label
    return _Term(x, labels).summed_to(
        [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    )


def _path(terms: list[_Term], output: str) -> list[Any]:
    """Return the order of the products: for each step, the positions of the terms that it joins."""
    if len(terms) <= 2:
        return [range(len(terms))]
    placeholders = [np.broadcast_to(0.0, term.tensor.shape) for term in terms]
    subscripts = ",".join(term.labels for term in terms) + "->" + output
    return np.einsum_path(subscripts, *placeholders, optimize=("greedy", 2**62))[0][1:]


def _product(a: _Term, b: _Term, later: str, sizes: dict[str, int]) -> _Term:
    """Multiply two terms, and sum over the labels that are not needed `later`."""
    a, b = a.summed_to(later + b.labels), b.summed_to(later + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in later]
    inner = [label for label in a.labels if label in b.labels and label not in later]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    labels = "".join(batch + rows + columns)
    return _Term(
        (matmul(left, right) if inner else left * right).reshape([sizes[label] for label in labels]), labels
    )
