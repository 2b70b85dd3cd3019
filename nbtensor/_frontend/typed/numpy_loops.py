"""NumPy functions that are written as Python loops.

They never run as Python. The front end inlines them as it does a user's functions, so they need no derivative
rules. `linalg_loops` has those of `np.linalg`.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import math

import numpy as np

__all__ = [
    "append", "arange", "argmax", "argmin", "argsort", "average", "bincount", "corrcoef", "count_nonzero",
    "cov", "cross", "cumprod", "cumsum", "diag", "diff", "eye", "fill_diagonal", "flatnonzero", "histogram",
    "identity", "inner", "interp", "isclose", "linspace", "median", "nonzero", "outer", "ptp", "repeat",
    "roll", "searchsorted", "sort", "std", "take", "trace", "tril", "triu", "var", "vdot",
]  # fmt: skip


def as_floats(a):
    return a if a.dtype.kind == "f" else a.astype(np.float64)


def require_rank(name, a, rank):
    if a.ndim != rank:
        refuse("{} can be compiled only for a {}-d array, not a {}-d one", name, rank, a.ndim)


def refuse(message: str, *details: object) -> None:
    """Raise at compile time, so call this only under a constant condition, such as one on a rank.

    The front end runs this function in Python rather than inlining it.
    """
    raise TypeError(message.format(*details))


# Making arrays


def arange(start, stop=None, step=1, dtype=None):
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ZeroDivisionError("the step of np.arange cannot be zero")
    out = np.empty(
        max(math.ceil((stop + 0 - start) / step), 0), (start + stop + step).dtype if dtype is None else dtype
    )
    for k in range(len(out)):
        out[k] = start + k * step
    return out


def linspace(start, stop, num=50):
    out, start, stop = np.empty(num), float(start), float(stop)
    for k in range(num):
        out[k] = stop if k == num - 1 and k > 0 else start + k * ((stop - start) / max(num - 1, 1))
    return out


def eye(N, M=None, k=0, dtype=None):
    out = np.zeros((N, N if M is None else M), dtype)
    for i in range(max(0, 0 - k), min(N, out.shape[1] - k)):
        out[i, i + k] = 1
    return out


def identity(n, dtype=None):
    return np.eye(n, dtype=dtype)


def diag(v, k=0):
    row, column = max(0 - k, 0), max(k, 0)  # `-k` would wrap if it is unsigned
    if v.ndim == 1:
        out = np.zeros((len(v) + abs(k), len(v) + abs(k)), v.dtype)
        for i in range(len(v)):
            out[row + i, column + i] = v[i]
        return out
    if v.ndim != 2:
        refuse("np.diag needs a 1-d or 2-d array, not a {}-d one", v.ndim)
    out = np.empty(max(min(v.shape[0] - row, v.shape[1] - column), 0), v.dtype)
    for i in range(len(out)):
        out[i] = v[row + i, column + i]
    return out


def fill_diagonal(a, val):
    require_rank("np.fill_diagonal", a, 2)
    values = np.atleast_1d(val).flatten()
    for i in range(min(a.shape)):
        a[i, i] = values[i % len(values)]


def triu(m, k=0):
    require_rank("np.triu", m, 2)
    out = m.copy()
    for i in range(len(m)):
        out[i, : max(i + k, 0)] = 0
    return out


def tril(m, k=0):
    require_rank("np.tril", m, 2)
    out = m.copy()
    for i in range(len(m)):
        out[i, max(i + k + 1, 0) :] = 0
    return out


def append(arr, values):
    return np.concatenate((np.atleast_1d(arr).ravel(), np.atleast_1d(values).ravel()))


def repeat(a, repeats):
    flat = np.atleast_1d(a).ravel()
    out = np.empty((len(flat), int(repeats)), flat.dtype)
    out[:] = flat[:, None]
    return out.ravel()


def roll(a, shift):
    flat = a.ravel()
    cut = (0 - shift) % max(len(flat), 1)  # `-shift` would wrap if it is unsigned
    return np.concatenate((flat[cut:], flat[:cut])).reshape(a.shape)


def take(a, indices):
    return a.ravel()[np.int64(indices)]


# Searching and sorting


def count_nonzero(a):
    return np.sum(a != 0)


def flatnonzero(a):
    flat, count = a.ravel(), 0
    out = np.empty(len(flat) + 1, np.int64)
    for k in range(len(flat)):
        out[count] = k
        count += flat[k] != 0
    return out[:count]


def nonzero(a):
    found, indices = np.flatnonzero(a), ()
    for size in a.shape[:0:-1]:
        found, indices = found // size, (found % size, *indices)
    return found, *indices


def _arg_extreme(flat, sign):
    if len(flat) == 0:
        raise ValueError("an empty array has no argmin or argmax")
    best, value = 0, flat[0]
    for k in range(len(flat)):
        if not (flat[k] <= value if sign > 0 else flat[k] >= value):
            best, value = k, flat[k]
            if value != value:
                break
    return best


def argmax(a):
    return _arg_extreme(a.ravel(), 1)


def argmin(a):
    return _arg_extreme(a.ravel(), -1)


def python_extreme(a, which):
    """Python's built-in `min` or `max`, which ignores a NaN unless it comes first."""
    if len(a) == 0:
        raise ValueError("an empty array has no min or max")
    found = a[0]
    for x in a:
        found = min(found, x) if which == "min" else max(found, x)
    return found


def _sorts_before(x, y):
    """The sort order, in which NaN comes last."""
    return (x < y) | ((y != y) & (x == x))


def argsort(a, kind=None):
    """A stable merge sort."""
    require_rank("np.argsort", a, 1)
    n, width = len(a), 1
    keys, order, next_keys, next_order = a.copy(), np.arange(n), np.empty_like(a), np.empty(n, np.int64)
    while width < n:
        for start in range(0, n, 2 * width):
            middle, stop = min(start + width, n), min(start + 2 * width, n)
            i, j = start, middle
            for k in range(start, stop):
                x, y = keys[min(j, stop - 1)], keys[min(i, middle - 1)]
                is_right = (i == middle) | ((j < stop) & _sorts_before(x, y))  # branchless
                source = j if is_right else i
                next_keys[k], next_order[k] = keys[source], order[source]
                i, j = i + 1 - is_right, j + is_right
        keys, order, next_keys, next_order, width = next_keys, next_order, keys, order, 2 * width
    return order


def sort(a):
    require_rank("np.sort", a, 1)
    return a[np.argsort(a)]


def _insertion_point(a, x, is_right):
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) >> 1
        if not _sorts_before(x, a[middle]) if is_right else _sorts_before(a[middle], x):
            low = middle + 1
        else:
            high = middle
    return low


def searchsorted(a, v, side="left"):
    require_rank("np.searchsorted", a, 1)
    if side not in ("left", "right"):
        raise ValueError("np.searchsorted needs side='left' or side='right'")
    if np.ndim(v) == 0:
        return _insertion_point(a, v, side == "right")
    flat, out = v.ravel(), np.empty(v.size, np.int64)
    for k in range(len(flat)):
        out[k] = _insertion_point(a, flat[k], side == "right")
    return out.reshape(v.shape)


def _interpolate(x, xp, fp):
    k = _insertion_point(xp, x, True)
    if x != x:
        return np.float64(x)
    if k == 0 or k == len(xp):
        return np.float64(fp[min(k, len(xp) - 1)])
    left, right = np.float64(fp[k - 1]), np.float64(fp[k])
    found = left + (x - np.float64(xp[k - 1])) * ((right - left) / (np.float64(xp[k]) - xp[k - 1]))
    return left if found != found and (x == xp[k - 1] or left == right) else found


def interp(x, xp, fp):
    if len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("np.interp needs xp and fp of the same length, and not empty")
    if np.ndim(x) == 0:
        return _interpolate(x, xp, fp)
    flat, out = x.ravel(), np.empty(x.size)
    for k in range(len(flat)):
        out[k] = _interpolate(flat[k], xp, fp)
    return out.reshape(x.shape)


# Statistics


def _accumulate(flat, multiplies):
    total = flat[:0].prod() if multiplies else flat[:0].sum()
    out = np.empty(len(flat), total.dtype)
    for k in range(len(flat)):
        out[k] = total = total * flat[k] if multiplies else total + flat[k]
    return out


def cumsum(a):
    return _accumulate(a.ravel(), False)


def cumprod(a):
    return _accumulate(a.ravel(), True)


def diff(a):
    return a[..., 1:] != a[..., :-1] if a.dtype.kind == "b" else a[..., 1:] - a[..., :-1]


def ptp(a):
    return a.max() - a.min()


def var(a, axis=None):
    return np.mean((a - (a.mean() if axis is None else a.mean(axis, keepdims=True))) ** 2, axis)


def std(a, axis=None):
    return np.sqrt(np.var(a, axis))


def average(a, *, weights=None):
    if weights is None:
        return a.mean()
    if a.shape != weights.shape:
        raise ValueError("np.average needs weights of the same shape as the array")
    if a.dtype.kind != "f" and weights.dtype.kind != "f":  # their products could overflow
        return np.sum(as_floats(a) * weights) / np.sum(as_floats(weights))
    return np.sum(a * weights) / np.sum(weights)


def _quickselect(keys, order, rank):
    """Hoare's quickselect: partition `keys`, and `order` with them, around the key of this rank."""
    low, high = 0, len(keys) - 1
    while low < high:
        pivot, i, j = keys[rank], low, high
        while i <= j:
            while keys[i] < pivot:
                i += 1
            while pivot < keys[j]:
                j -= 1
            if i <= j:
                keys[i], keys[j], order[i], order[j] = keys[j], keys[i], order[j], order[i]
                i, j = i + 1, j - 1
        low, high = i if j < rank else low, j if rank < i else high


def median(a):
    flat = as_floats(a).ravel()
    if len(flat) == 0 or np.isnan(flat).any():
        return flat.dtype.type(np.nan)
    keys, order, middle = flat.copy(), np.arange(len(flat)), len(flat) // 2
    _quickselect(keys, order, middle)
    upper = flat[order[middle]]
    return upper if len(flat) % 2 else (flat[order[keys[:middle].argmax()]] + upper) / flat.dtype.type(2)


def cov(m):
    x = np.atleast_2d(m).astype(np.float64)
    centred = x - x.mean(1, keepdims=True)
    found = centred @ centred.T / max(x.shape[1] - 1, 0)
    return found[0, 0] if m.ndim == 1 else found


def corrcoef(x):
    require_rank("np.corrcoef", x, 2)
    found = np.cov(x)
    scale = np.sqrt(np.diag(found))
    return found / scale / scale[:, None]


def bincount(x, weights=None, minlength=0):
    require_rank("np.bincount", x, 1)
    if np.any(x < 0) or (weights is not None and len(weights) != len(x)):
        raise ValueError("np.bincount needs nonnegative integers and, if it has weights, one for each")
    out = np.zeros(max(x.max() + 1 if len(x) else 0, minlength), np.int64 if weights is None else np.float64)
    for k in range(len(x)):
        out[x[k]] += 1 if weights is None else weights[k]
    return out


def histogram(a, bins=10, range=None):
    if np.ndim(bins) == 0:
        low, high = (a.min(), a.max()) if range is None else range
        if not -np.inf < low <= high < np.inf:
            raise ValueError("np.histogram needs a finite range, with its lower bound first")
        widening = 0.5 * (low == high)
        edges = np.linspace(low - widening, high + widening, bins + 1)
    else:
        edges = bins.copy()
        if np.any(edges[1:] < edges[:-1]):
            raise ValueError("np.histogram needs the edges of its bins in increasing order")
    counts = np.zeros(len(edges) - 1, np.int64)
    first, last, density = edges[0], edges[-1], len(counts) / (edges[-1] - edges[0])
    for x in a.ravel():
        if first <= x <= last:
            k = max(min(int((x - first) * density), len(counts) - 1), 0)  # a guess that assumes equal bins
            if not edges[k] <= x < edges[k + 1]:
                k = min(_insertion_point(edges, x, True), len(counts)) - 1
            counts[k] += 1
    return counts, edges


def isclose(a, b, rtol=1e-05, atol=1e-08):
    return (a == b) | ((np.abs(a * 1.0 - b) <= atol + rtol * np.abs(b * 1.0)) & np.isfinite(b))


# Products


def outer(a, b):
    return a.ravel()[:, None] * b.ravel()


def inner(a, b):
    return a @ b.T


def vdot(a, b):
    return a.ravel() @ b.ravel()


def trace(a, offset=0):
    require_rank("np.trace", a, 2)
    return np.diag(a, offset).sum()


def cross(a, b):
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError("np.cross needs arrays whose last axis has size 3")
    parts = (
        a[..., 1] * b[..., 2] - a[..., 2] * b[..., 1],
        a[..., 2] * b[..., 0] - a[..., 0] * b[..., 2],
        a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0],
    )
    if np.ndim(parts[0]) == 0:
        return np.array(parts, np.multiply(a[0], b[0]).dtype)  # operators widen scalars, and ufuncs do not
    return np.stack(parts, -1)
