"""The functions of `np.linalg`, written as Python loops like those of `numpy_loops`."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import numpy as np

from nbtensor._frontend.typed.numpy_loops import as_floats, refuse, require_rank

__all__ = ["cholesky", "det", "inv", "norm", "slogdet", "solve"]


def norm(x, ord=None, axis=None):
    """The elements are scaled before they are squared, so the squares neither overflow nor underflow."""
    size = np.abs(as_floats(x))
    if ord is not None and axis is None:
        require_rank("np.linalg.norm with ord and no axis", x, 1)
    if ord is not None and axis is not None and np.size(axis) > 1:
        refuse("np.linalg.norm with ord and two axes is a matrix norm, which cannot be compiled")
    if ord is None or ord == 2:
        largest = np.max(size, axis, keepdims=True) if size.size else np.sum(size, axis, keepdims=True)
        scale = np.exp2(
            np.floor(np.log2(np.where((largest > 0) & (largest < np.inf), largest, size.dtype.type(1))))
        )
        total = np.sum((size / scale) ** 2, axis)
        root = np.where(total == 0, total, np.sqrt(total))
        return root * (scale.item() if np.ndim(total) == 0 else scale.reshape(total.shape))
    if abs(ord) == np.inf:
        return size.max(axis) if ord > 0 else size.min(axis)
    if ord == 0:
        return np.sum((size != 0).astype(size.dtype), axis)
    return (np.sum(size**ord, axis) ** (1 / ord)).astype(size.dtype)


def _square_copy(a):
    require_rank("this function of np.linalg", a, 2)
    if a.shape[0] != a.shape[1]:
        raise np.linalg.LinAlgError("the matrix must be square")
    return as_floats(a).copy()


def cholesky(a):
    """Only the lower triangle of `a` is read."""
    low = _square_copy(a)
    for i in range(len(low)):
        for j in range(i):
            low[i, j] = (low[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        pivot = low[i, i] - low[i, :i] @ low[i, :i]
        if not pivot > 0:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        low[i, i], low[i, i + 1 :] = np.sqrt(pivot), 0
    return low


def _lu_factor(a):
    """LU with partial pivoting. Return L and U in one matrix, the row permutation, and its sign."""
    lu, order, sign = _square_copy(a), np.arange(len(a)), 1
    for k in range(len(lu)):
        for i in range(k, len(lu)):
            lu[i, k] -= lu[i, :k] @ lu[:k, k]
        best = k + np.argmax(np.abs(lu[k:, k]))
        if best != k:
            for j in range(len(lu)):
                lu[k, j], lu[best, j] = lu[best, j], lu[k, j]
            order[k], order[best], sign = order[best], order[k], -sign
        for j in range(k + 1, len(lu)):
            lu[k, j] -= lu[k, :k] @ lu[:k, j]
            if lu[k, k] != 0:
                lu[j, k] /= lu[k, k]
    return lu, order, sign


def solve(a, b):
    lu, order, _ = _lu_factor(a)
    if len(b) != len(lu):
        raise ValueError("np.linalg.solve needs as many rows on the right-hand side as the matrix has")
    x = b[order].astype((lu[:0, :0].sum() + as_floats(b)[:0].sum()).dtype)
    for i in range(len(lu)):
        if lu[i, i] == 0:
            raise np.linalg.LinAlgError("the matrix is singular")
        x[i] -= lu[i, :i] @ x[:i]
    for i in range(len(lu) - 1, -1, -1):
        x[i] = (x[i] - lu[i, i + 1 :] @ x[i + 1 :]) / lu[i, i]
    return x


def inv(a):
    return np.linalg.solve(a, np.eye(len(a), dtype=as_floats(a).dtype))


def det(a):
    """The derivative at a singular matrix does not follow from the pivots, so the `sqrt` makes it NaN."""
    lu, _, sign = _lu_factor(a)
    found = np.diag(lu).prod()
    return lu.dtype.type(sign * found + (np.sqrt(found) if found == 0 else 0))


def slogdet(a):
    lu, _, sign = _lu_factor(a)
    return lu.dtype.type(sign * np.sign(np.diag(lu)).prod()), np.log(np.abs(np.diag(lu))).sum()
