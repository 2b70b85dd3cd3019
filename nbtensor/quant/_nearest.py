"""Exact nearest-neighbour search, which scans the corpus in chunks."""

from __future__ import annotations

import math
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
from nbtensor.quant._quantized_tensor import from_parts, wrap_array

Metric: TypeAlias = Literal["dot", "cosine", "l2"]
Corpus: TypeAlias = "Tensor | QuantizedTensor"

QUERY_BATCH = 1024  # how many queries share one scan of the corpus. More means fewer scans, in shorter chunks
LARGEST_HEAP = 1 << 14  # above this `k`, sorting is faster than a heap
# How many scores or corpus values are held at a time, by whether the corpus is on a GPU.
CHUNK_ELEMENTS = {False: 1 << 20, True: 1 << 26}


class Nearest(NamedTuple):
    """The result of `nearest`."""

    values: Tensor
    indices: Tensor


def nearest(
    queries: TensorLike, corpus: TensorLike | QuantizedTensor, k: int, metric: Metric = "dot"
) -> Nearest:
    """Return the scores and indices of the `k` nearest rows of `corpus` to each query, nearest first.

    The search is exact. It reads the corpus in chunks, so the corpus may be memory-mapped, and the full score
    matrix is never materialized. Ties go to the lowest index, and NaN ranks last. Gradients flow through the
    scores.

    Parameters
    ----------
    queries
        Vectors of shape (..., size).
    corpus
        A matrix of shape (rows, size). A `QuantizedTensor` gives the results of its dequantized values.
    k
        The number of neighbours, which is at most the number of rows.
    metric
        "dot" and "cosine" find the largest similarity, and "l2" the smallest Euclidean distance. A zero
        vector has a cosine of 0.

    Returns
    -------
    Nearest
        A named tuple of `values` and `indices`, each of shape (..., k). For "l2", the values are distances.

    Examples
    --------
    >>> nbt.nearest([1.0, 0.0], [[4.0, 4.0], [1.0, 1.0], [3.0, 0.0]], 2, metric="l2")
    Nearest(values=Tensor([1., 2.]), indices=Tensor([1, 2]))
    """
    rows = (
        corpus if isinstance(corpus, QuantizedTensor) else as_tensor(corpus, "nearest", device_of([queries]))
    )
    form, parts = rows._format_and_parts() if isinstance(rows, QuantizedTensor) else (None, [rows])
    queries, k = as_tensor(queries, "nearest", parts[0]._device), shapes.as_int(k, "k", "nearest")
    common_device([queries, parts[0]], "nearest")
    shape, corpus_shape, given = queries.shape, rows.shape, queries.dtype
    if metric not in ("dot", "cosine", "l2"):
        raise ValueError(f"nearest: metric must be 'dot', 'cosine' or 'l2', not {metric!r}")
    if len(corpus_shape) != 2 or shape[-1:] != corpus_shape[1:]:
        raise ValueError(
            "nearest: the queries and the corpus must have shapes (..., size) and (rows, size), "
            f"not {shape} and {corpus_shape}"
        )
    if not 0 <= k <= corpus_shape[0]:
        raise ValueError(f"nearest: k must be from 0 to the {corpus_shape[0]} rows of the corpus, not {k}")
    dtypes.require_real(given, "nearest")
    dtype = float32 if form else dtypes.floating(dtypes.promoted(given, parts[0].dtype))
    dtypes.require_real(dtype, "nearest")
    flat = queries if given == (working := dtypes.computed(dtype)) else queries.astype(working)
    flat = flat if len(shape) == 2 else flat.reshape(math.prod(shape[:-1]), corpus_shape[1])
    flat = normalize(flat) if metric == "cosine" else flat
    with no_grad():
        values, indices = apply_several(_NEAREST, flat, *parts, form=form, k=k, metric=metric)
    if is_recording() and (is_tracked(flat) or (isinstance(rows, Tensor) and is_tracked(rows))):
        # The search records no gradient, so the chosen rows are scored again by differentiable ops.
        chosen = _float_rows(rows[indices.copy()], flat.dtype)
        tracked = _scores(flat[:, None], normalize(chosen) if metric == "cosine" else chosen, metric)
        values = -tracked if metric == "l2" else tracked
    values = values if dtype == working else values.astype(dtype)
    if len(shape) == 2:
        return Nearest(values, indices)
    return Nearest(values.reshape(*shape[:-1], k), indices.reshape(*shape[:-1], k))


def _nearest(
    kernels: Any, queries: Array, *parts: Array, form: Any, k: int, metric: str
) -> tuple[Array, Array]:
    """Search in batches of queries, each by a kernel if one applies, and otherwise by tensor ops."""
    if len(queries) <= QUERY_BATCH and (found := _search_by_kernel(kernels, queries, parts, form, k, metric)):
        return found
    flat, *tensors = map(wrap_array, (queries, *parts))
    values, indices = (empty((len(flat), k), kind, device=flat.device) for kind in (flat.dtype, int64))
    with observed_by():
        for start in range(0, len(flat) if k else 0, QUERY_BATCH):
            part = slice(start, start + QUERY_BATCH)
            if len(queries) > QUERY_BATCH:
                found = _nearest(kernels, queries[part], *parts, form=form, k=k, metric=metric)
                values[part], indices[part] = (wrap(array, flat.device) for array in found)
            else:
                scores, indices[part] = _search(
                    flat, tensors[0] if form is None else from_parts(form, tensors), k, metric
                )
                values[part] = 0 - scores if metric == "l2" else scores
    return values._array, indices._array


def _search_by_kernel(
    kernels: Any, queries: Array, parts: Sequence[Array], form: Any, k: int, metric: str
) -> tuple[Array, Array] | None:
    """Search with a CPU kernel that reads the corpus in place, or return None if none finds `k` results."""
    if (
        is_cuda(queries.device)
        or queries.dtype != float32
        or not (k and queries.size and parts[0].flags.c_contiguous)
    ):
        return None
    if form:
        rows = form.as_rows(parts, to_read=True)
    elif parts[0].dtype == float32:
        rows = parts[0]
    else:
        return None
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
    """Return the highest scores and their indices. For "l2", a score is the negative distance."""
    if metric == "l2":
        return _search_by_distance(queries, corpus, k)
    if metric == "dot" and isinstance(corpus, QuantizedTensor):
        return _scan(corpus, k, len(queries), lambda chunk: linear(queries, chunk))

    def products(chunk: Corpus) -> Tensor:
        rows = _float_rows(chunk, queries.dtype)
        return queries @ (normalize(rows) if metric == "cosine" else rows).T

    return _scan(corpus, k, max(queries.shape), products)


def _search_by_distance(queries: Tensor, corpus: Corpus, k: int) -> tuple[Tensor, Tensor]:
    """Shortlist rows by matrix products, and then rerank them by their exact distances.

    The products suffer from cancellation when points are close relative to their norms. If the error bound
    could have kept a row off a query's shortlist, that query is searched again with exact distances.
    """
    # Distances do not depend on the origin, and moving it near the data makes the norms smaller.
    centre = _float_rows(corpus[:64], queries.dtype).mean(0)
    max_norm = zeros((), queries.dtype, device=queries.device)
    centred, count, size = queries - centre, min(len(corpus), 2 * k + 8), queries.shape[1]

    def estimates(chunk: Corpus) -> Tensor:
        rows = _float_rows(chunk, queries.dtype) - centre
        norms = vector_norm(rows, axis=1)
        maximum(max_norm, norms.max(), out=max_norm)
        products = centred @ rows.T
        products -= norms * norms / 2
        return products

    approximate, shortlist = _scan(corpus, count, max(queries.shape), estimates)
    exact = empty(approximate.shape, approximate.dtype, device=approximate.device)
    step = _chunk_rows(corpus, len(queries) * size)
    for start in range(0, count, step):
        rows = _float_rows(corpus[shortlist[:, start : start + step]], queries.dtype)
        exact[:, start : start + step] = _scores(queries[:, None], rows, "l2")
    scores, indices = _best(exact, shortlist, k)
    norms, precision = vector_norm(centred, axis=1), finfo(queries.dtype)
    error_bound = (size + 8) * (precision.eps * (norms + max_norm) ** 2 + precision.smallest_normal)
    (uncertain,) = nonzero(~(norms * norms - 2 * approximate[:, -1] - error_bound > scores[:, -1] ** 2))
    if count < len(corpus) and len(uncertain):
        again = queries[uncertain, None]
        directly = _scan(
            corpus, k, again.size, lambda chunk: _scores(again, _float_rows(chunk, again.dtype), "l2")
        )
        scores[uncertain], indices[uncertain] = directly
    return scores, indices


def _scan(corpus: Corpus, k: int, width: int, score: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the top `k` rows by `score`, which needs `width` elements of memory for each row."""
    candidates: list[tuple[Tensor, Tensor]] = []
    step, pending = _chunk_rows(corpus, width), 0
    for start in range(0, len(corpus), step):
        scores = score(corpus[start : start + step])
        values, positions = top_k(scores, min(k, scores.shape[1]))
        candidates.append((values, positions + start))
        pending += values.shape[1]
        if pending >= 8 * k or start + step >= len(corpus):
            # The candidates are in row order among equal scores, so ties still go to the lowest index.
            scores, indices = (concat(parts, 1) for parts in zip(*candidates, strict=True))
            values, positions = top_k(scores, k)
            candidates, pending = [(values, gather_along(indices, positions, 1))], k
    return candidates[0]


def _best(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the top `k` of candidates that are in any order, breaking ties by index."""
    order = argsort(indices)
    values, positions = top_k(gather_along(scores, order, 1), k)
    return values, gather_along(gather_along(indices, order, 1), positions, 1)


def _scores(queries: Tensor, rows: Tensor, metric: str) -> Tensor:
    """Return the score of each pair of vectors, with broadcasting."""
    return -vector_norm(queries - rows, axis=-1) if metric == "l2" else (queries * rows).sum(-1)


def _chunk_rows(corpus: Corpus, width: int) -> int:
    return max(1, CHUNK_ELEMENTS[is_cuda(corpus.device)] // max(1, width))


def _float_rows(rows: Corpus, dtype: DType) -> Tensor:
    return rows.dequantize() if isinstance(rows, QuantizedTensor) else rows.astype(dtype, copy=False)
