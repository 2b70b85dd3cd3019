"""Exact search of a corpus, a chunk at a time."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, DType, float32, int64
from nbtensor._core.apply import apply_several, common_device
from nbtensor._core.grad_mode import is_recording, no_grad
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, device_of, is_tracked, wrap
from nbtensor._kernels.cpu.scores import FEW
from nbtensor._ops.creation import empty, zeros
from nbtensor._ops.data_types import finfo
from nbtensor._ops.index import gather_along, nonzero
from nbtensor._ops.join import concat
from nbtensor._ops.norm import normalize, vector_norm
from nbtensor._ops.selection import maximum
from nbtensor._ops.sort import argsort, top_k
from nbtensor._tensor import Tensor
from nbtensor.quant import QuantizedTensor, linear
from nbtensor.quant._quantized_tensor import made

Metric: TypeAlias = Literal["dot", "cosine", "l2"]
Corpus: TypeAlias = "Tensor | QuantizedTensor"

QUERIES = 1024  # that are searched for at a time
LARGEST_HEAP = 1 << 14  # a greater `k` is quicker to sort
HELD = {False: 1 << 20, True: 1 << 26}  # scores or values of the corpus, on the host and on a GPU


class Nearest(NamedTuple):
    """The result of `nearest`."""

    values: Tensor
    indices: Tensor


def nearest(
    queries: TensorLike, corpus: TensorLike | QuantizedTensor, k: int, metric: Metric = "dot"
) -> Nearest:
    """Return the values and indices of the `k` best rows of `corpus` for each query, best first.

    Queries lie along the last axis. The corpus is read a chunk at a time, so it may be memory-mapped, and the
    matrix of all scores never exists. A quantized one gives what its dequantized values would. Among ties the
    lowest index wins, and NaN comes last. Gradients flow through the values.

    Parameters
    ----------
    metric
        "dot" and "cosine" find the greatest, and a zero vector has cosine 0. "l2" finds the least distance.

    Examples
    --------
    >>> nbt.nearest([1.0, 0.0], [[4.0, 4.0], [1.0, 1.0], [3.0, 0.0]], 2, metric="l2")
    Nearest(values=Tensor([1., 2.]), indices=Tensor([1, 2]))
    """
    rows = (
        corpus if isinstance(corpus, QuantizedTensor) else as_tensor(corpus, "nearest", device_of([queries]))
    )
    form, parts = rows._checked() if isinstance(rows, QuantizedTensor) else (None, [rows])
    queries, k = as_tensor(queries, "nearest", parts[0]._device), shapes.as_int(k, "k", "nearest")
    common_device([queries, parts[0]], "nearest")
    shape, sizes, given = queries.shape, rows.shape, queries.dtype
    if metric not in ("dot", "cosine", "l2"):
        raise ValueError(f"nearest: metric must be 'dot', 'cosine' or 'l2', not {metric!r}")
    if len(sizes) != 2 or shape[-1:] != sizes[1:]:
        raise ValueError(
            f"nearest: needs queries (..., size) and a corpus (rows, size), not {shape} and {sizes}"
        )
    if not 0 <= k <= sizes[0]:
        raise ValueError(f"nearest: k must be from 0 to the {sizes[0]} rows of the corpus, not {k}")
    dtypes.require_real(given, "nearest")
    dtype = float32 if form else dtypes.floating(dtypes.promoted(given, parts[0].dtype))
    dtypes.require_real(dtype, "nearest")
    flat = queries if given == (working := dtypes.computed(dtype)) else queries.astype(working)
    flat = flat if len(shape) == 2 else flat.reshape(math.prod(shape[:-1]), sizes[1])
    flat = normalize(flat) if metric == "cosine" else flat
    with no_grad():
        values, indices = apply_several(_NEAREST, flat, *parts, form=form, k=k, metric=metric)
    if is_recording() and (is_tracked(flat) or (isinstance(rows, Tensor) and is_tracked(rows))):
        chosen = _decoded(rows[indices.copy()], flat.dtype)
        tracked = _scores(flat[:, None], normalize(chosen) if metric == "cosine" else chosen, metric)
        values = -tracked if metric == "l2" else tracked
    values = values if dtype == working else values.astype(dtype)
    if len(shape) == 2:
        return Nearest(values, indices)
    return Nearest(values.reshape(*shape[:-1], k), indices.reshape(*shape[:-1], k))


def _nearest(
    kernels: Any, queries: Array, *parts: Array, form: Any, k: int, metric: str
) -> tuple[Array, Array]:
    if len(queries) <= QUERIES and (found := _by_kernels(kernels, queries, parts, form, k, metric)):
        return found
    flat, *tensors = (wrap(array, sys.intern(array.device)) for array in (queries, *parts))
    values, indices = (empty((len(flat), k), kind, device=flat.device) for kind in (flat.dtype, int64))
    with observed_by():
        for start in range(0, len(flat) if k else 0, QUERIES):
            part = slice(start, start + QUERIES)
            if len(queries) > QUERIES:
                found = _nearest(kernels, queries[part], *parts, form=form, k=k, metric=metric)
                values[part], indices[part] = (wrap(array, flat.device) for array in found)
            else:
                scores, indices[part] = _search(
                    flat, tensors[0] if form is None else made(form, tensors), k, metric
                )
                values[part] = 0 - scores if metric == "l2" else scores
    return values._array, indices._array


def _by_kernels(
    kernels: Any, queries: Array, parts: Sequence[Array], form: Any, k: int, metric: str
) -> tuple[Array, Array] | None:
    """None unless one of the CPU's kernels can read the corpus where it lies, and finds `k` scores."""
    if (
        is_cuda(queries.device)
        or queries.dtype != float32
        or not (k and queries.size and parts[0].flags.c_contiguous)
    ):
        return None
    rows = form.as_rows(parts, to_read=True) if form else parts[0] if parts[0].dtype == float32 else None
    if rows is None or k > LARGEST_HEAP or (len(queries) > FEW and not form):
        return None
    kernel = kernels.nearest if len(queries) > FEW else kernels.streamed_search
    return kernel.search(kernels.elementwise.contiguous(queries), rows, k, metric)


_NEAREST = Primitive(
    "nearest",
    _nearest,
    results=...,
    shape=lambda x, *_, form, k, metric: [((len(x), k), x.dtype), ((len(x), k), int64)],
)


def _search(queries: Tensor, corpus: Corpus, k: int, metric: str) -> tuple[Tensor, Tensor]:
    """The highest scores and their indices. For "l2", a score is minus the distance."""
    if metric == "l2":
        return _by_distance(queries, corpus, k)
    if metric == "dot" and isinstance(corpus, QuantizedTensor):
        return _scan(corpus, k, len(queries), lambda chunk: linear(queries, chunk))

    def products(chunk: Corpus) -> Tensor:
        rows = _decoded(chunk, queries.dtype)
        return queries @ (normalize(rows) if metric == "cosine" else rows).T

    return _scan(corpus, k, max(queries.shape), products)


def _by_distance(queries: Tensor, corpus: Corpus, k: int) -> tuple[Tensor, Tensor]:
    """A shortlist by matrix products, whose distances are then taken directly.

    Those products lose digits where points are close for their size. A query for which that could have kept a
    row off the shortlist is searched again, directly.
    """
    centre, reach = (
        _decoded(corpus[:64], queries.dtype).mean(0),
        zeros((), queries.dtype, device=queries.device),
    )
    moved, count, size = queries - centre, min(len(corpus), 2 * k + 8), queries.shape[1]

    def estimates(chunk: Corpus) -> Tensor:
        rows = _decoded(chunk, queries.dtype) - centre
        norms = vector_norm(rows, axis=1)
        maximum(reach, norms.max(), out=reach)
        products = moved @ rows.T
        products -= norms * norms / 2
        return products

    rough, shortlist = _scan(corpus, count, max(queries.shape), estimates)
    exact, step = empty(rough.shape, rough.dtype, device=rough.device), _held(corpus, len(queries) * size)
    for start in range(0, count, step):
        rows = _decoded(corpus[shortlist[:, start : start + step]], queries.dtype)
        exact[:, start : start + step] = _scores(queries[:, None], rows, "l2")
    scores, indices = _best(exact, shortlist, k)
    norms, precision = vector_norm(moved, axis=1), finfo(queries.dtype)
    slack = (size + 8) * (precision.eps * (norms + reach) ** 2 + precision.smallest_normal)
    (doubtful,) = nonzero(~(norms * norms - 2 * rough[:, -1] - slack > scores[:, -1] ** 2))
    if count < len(corpus) and len(doubtful):
        again = queries[doubtful, None]
        directly = _scan(
            corpus, k, again.size, lambda chunk: _scores(again, _decoded(chunk, again.dtype), "l2")
        )
        scores[doubtful], indices[doubtful] = directly
    return scores, indices


def _scan(corpus: Corpus, k: int, width: int, score: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
    """The best by `score`, which takes `width` elements of memory for each row."""
    found: list[tuple[Tensor, Tensor]] = []
    step, waiting = _held(corpus, width), 0
    for start in range(0, len(corpus), step):
        scores = score(corpus[start : start + step])
        values, places = top_k(scores, min(k, scores.shape[1]))
        found.append((values, places + start))
        waiting += values.shape[1]
        if waiting >= 8 * k or start + step >= len(
            corpus
        ):  # equal scores still stand in the order of their rows
            scores, indices = (concat(parts, 1) for parts in zip(*found, strict=True))
            values, places = top_k(scores, k)
            found, waiting = [(values, gather_along(indices, places, 1))], k
    return found[0]


def _best(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Of candidates in any order."""
    order = argsort(indices)
    values, places = top_k(gather_along(scores, order, 1), k)
    return values, gather_along(gather_along(indices, order, 1), places, 1)


def _scores(queries: Tensor, rows: Tensor, metric: str) -> Tensor:
    """Of vectors that broadcast."""
    return -vector_norm(queries - rows, axis=-1) if metric == "l2" else (queries * rows).sum(-1)


def _held(corpus: Corpus, width: int) -> int:
    return max(1, HELD[is_cuda(corpus.device)] // max(1, width))


def _decoded(rows: Corpus, dtype: DType) -> Tensor:
    return rows.dequantize() if isinstance(rows, QuantizedTensor) else rows.astype(dtype, copy=False)
