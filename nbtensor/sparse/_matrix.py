"""`SparseMatrix`, the ways to make one, and `solve`."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.disturbances import imported
from nbtensor._base.dtypes import DType
from nbtensor._core.apply import common_device
from nbtensor._core.state import TensorLike, as_tensor, as_tensors
from nbtensor._core.tracing import tracing
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange, ones, zeros
from nbtensor._ops.index import index_add
from nbtensor._tensor import Tensor
from nbtensor.sparse._pattern import Origin, Pattern, require_sound
from nbtensor.sparse._products import product, sampled
from nbtensor.sparse._superlu import Factors, solved

_DENSE = (Tensor, np.ndarray, list, tuple, int, float, complex, np.generic)


class SparseMatrix:
    """A matrix in compressed rows, or columns, whose stored values are a tensor.

    `asarray` and `csr_array` make one. ``A @ x`` and ``x @ A`` follow `matmul`, and give dense tensors.
    ``A * s``, ``A / s`` and ``-A`` scale the stored values. Entries at the same place add up.

    Examples
    --------
    >>> A = nbt.sparse.csr_array(([1.0, 2.0], [2, 0], [0, 1, 2]), (2, 3))
    >>> [1.0, 10.0] @ (2 * A)
    Tensor([40.,  0.,  2.])
    """

    __slots__ = ("_data", "_factors", "_origin", "_pattern", "_shares_data")

    _data: Tensor
    _pattern: Pattern
    _origin: Origin | None  # of the pattern, if that is SciPy's memory
    _shares_data: bool  # with that SciPy matrix
    _factors: Factors

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a SparseMatrix is made by sparse.asarray or sparse.csr_array")

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        """Always 2."""
        return 2

    @property
    def nnz(self) -> int:
        """The number of stored values, with any zeros and duplicates."""
        return len(self._data)

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self._data.dtype

    @property
    def device(self) -> str:
        """Where the values and the pattern are."""
        return self._data.device

    @property
    def requires_grad(self) -> bool:
        """Whether gradients are tracked for `data`."""
        return self._data.requires_grad

    @property
    def data(self) -> Tensor:
        """The stored values. Their gradient is ``data.grad``."""
        return self._data

    @property
    def T(self) -> SparseMatrix:
        """The transpose, over the same memory."""
        return _made(self._data, self._pattern.T, self._origin, self._shares_data, self._factors)

    def with_data(self, data: TensorLike, /) -> SparseMatrix:
        """Return the matrix with this pattern and other stored values, to which gradients flow."""
        values = as_tensor(data, "with_data", self.device)
        common_device([self._data, values], "with_data")
        if values.shape != self._data.shape:
            raise ValueError(f"with_data: needs a vector of {self.nnz} values, not shape {values.shape}")
        return _made(values, self._pattern, self._origin)

    def to(self, device: str, /) -> SparseMatrix:
        """Return the matrix on `device`. Gradients flow back."""
        return asarray(self, device=device)

    def toarray(self) -> Tensor:
        """Return it as a dense tensor, through which gradients flow."""
        pattern, device = self._current("toarray"), self.device
        rows, columns = len(pattern.indptr) - 1, pattern.columns
        owners = sampled(
            pattern._replace(transposed=False),
            arange(rows, device=device),
            ones(columns, dtypes.int64, device=device),
            -1,
            "toarray",
        )
        down, across = (1, rows) if pattern.transposed else (columns, 1)
        places = owners * down + pattern.indices.astype(dtypes.int64, copy=False) * across
        total = zeros(rows * columns, dtypes.int64 if self.dtype.kind == "b" else self.dtype, device=device)
        return index_add(total, places, self._data).astype(self.dtype, copy=False).reshape(self.shape)

    def to_scipy(self) -> Any:
        """Return a copy as SciPy's `csr_array`, or for compressed columns its `csc_array`."""
        pattern, scipy = self._current("to_scipy"), imported("scipy.sparse")
        data, indices, indptr = (Tensor(x, device=CPU).numpy() for x in (self._data, *pattern[:2]))
        require_sound(indices, indptr, pattern.columns, "to_scipy")
        data = data.astype(dtypes.computed(data.dtype), copy=False)  # SciPy has no half precision
        return (scipy.csc_array if pattern.transposed else scipy.csr_array)(
            (data, indices, indptr), self.shape
        )

    def __matmul__(self, other: TensorLike) -> Tensor:
        if not isinstance(other, _DENSE):
            return _unless_sparse(other)
        x = as_tensor(other, "sparse.matmul", self.device)
        axis = max(-2, -x.ndim)
        if not x.ndim or x.shape[axis] != self.shape[1]:
            _mismatch(self.shape, x.shape)
        return product(self._data, self._current("sparse.matmul"), x, axis)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        if not isinstance(other, _DENSE):
            return _unless_sparse(other)
        x = as_tensor(other, "sparse.matmul", self.device)
        if x.shape[-1:] != self.shape[:1]:
            _mismatch(x.shape, self.shape)
        return product(self._data, self._current("sparse.matmul").T, x, -1)

    def __mul__(self, other: TensorLike) -> SparseMatrix:
        return self.with_data(self._data * _scalar(other, "sparse.multiply"))

    def __truediv__(self, other: TensorLike) -> SparseMatrix:
        return self.with_data(self._data / _scalar(other, "sparse.divide"))

    def __neg__(self) -> SparseMatrix:
        return self.with_data(-self._data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a SparseMatrix is no dense array; use its data, @, sparse.solve or toarray()")

    def __copy__(self) -> SparseMatrix:
        return _made(self._data, self._pattern, self._origin, self._shares_data, self._factors)

    def __reduce__(self) -> tuple[Any, ...]:
        indices, indptr, columns, transposed = self._current("pickle")
        return _rebuild, (self._data, indices, indptr, columns, transposed)

    def __repr__(self) -> str:
        device = f", device={self.device!r}" * (self.device != CPU)
        tracked = ", requires_grad=True" * self.requires_grad
        return f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}{device}{tracked})"

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that an ndarray on the left gives way

    def _current(self, op: str) -> Pattern:
        needs_order = not self._shares_data or self._data.requires_grad
        if self._origin is not None and (change := self._origin.change(needs_order)):
            raise ValueError(f"{op}: since it was wrapped, {change}; wrap it again, or wrap a copy")
        return self._pattern

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        """What a traced function depends on. After a change it is traced again, and so raises."""
        return self._data, *self._pattern, self._shares_data, self._origin and self._origin.change(True)


def _made(
    data: Tensor,
    pattern: Pattern,
    origin: Origin | None = None,
    shares_data: bool = False,
    factors: Factors | None = None,
) -> SparseMatrix:
    matrix = object.__new__(SparseMatrix)
    matrix._data, matrix._pattern, matrix._origin = data, pattern, origin
    matrix._shares_data, matrix._factors = shares_data, factors or Factors()
    return matrix


def _rebuild(data: Tensor, indices: Tensor, indptr: Tensor, columns: int, transposed: bool) -> SparseMatrix:
    """Pickles name this function, so its place and parameters must stay."""
    return _made(data, Pattern(indices, indptr, columns, transposed))


def _is_scipy(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and imported("scipy.sparse").issparse(value)


def _unless_sparse(other: Any) -> Any:
    if isinstance(other, SparseMatrix) or _is_scipy(other):
        raise TypeError("sparse.matmul: one operand must be dense; multiply sparse matrices in SciPy")
    return NotImplemented


def _mismatch(left: shapes.Shape, right: shapes.Shape) -> NoReturn:
    raise ValueError(
        f"sparse.matmul: cannot multiply shapes {left} and {right}; their inner sizes must agree"
    )


def _scalar(value: Any, op: str) -> Any:
    if not isinstance(value, _DENSE) or isinstance(value, list | tuple) or getattr(value, "shape", ()) != ():
        raise TypeError(f"{op}: a sparse matrix can be scaled only by a scalar; use @, or with_data")
    return value


def _assembled(arrays: Sequence[Any], shape: Any, op: str) -> SparseMatrix:
    """Where the pattern cannot be read now, the kernels alone check it."""
    sizes = shapes.as_shape(shape, op)
    if len(sizes) != 2:
        raise ValueError(f"{op}: a sparse matrix has two axes, not shape {sizes}")
    data, indices, indptr = tensors = as_tensors(arrays, op)
    if data.ndim != 1 or indices.shape != data.shape or indptr.shape != (sizes[0] + 1,):
        raise ValueError(
            f"{op}: data and indices must be vectors of one length, and indptr one of {sizes[0] + 1}, "
            f"but their shapes are {data.shape}, {indices.shape} and {indptr.shape}"
        )
    if data.size and 0 in sizes:
        raise ValueError(f"{op}: a matrix of shape {sizes} has no room for {data.size} stored values")
    if any(x.size and x.dtype.kind not in "iu" for x in (indices, indptr)):
        raise TypeError(f"{op}: indices and indptr must be integers, not {indices.dtype} and {indptr.dtype}")
    indices, indptr = (
        x if x.dtype == np.int32 else x.astype(np.int64, copy=False) for x in (indices, indptr)
    )
    if not is_cuda(common_device(tensors, op)) and tracing() is None:
        require_sound(indices._array, indptr._array, sizes[1], op)
    return _made(data, Pattern(indices, indptr, sizes[1], False))


def _wrapped(matrix: Any, op: str) -> SparseMatrix:
    if isinstance(matrix, SparseMatrix):
        return matrix
    if not _is_scipy(matrix):
        raise TypeError(
            f"{op}: needs a sparse matrix, not a {type(matrix).__name__}; scipy.sparse.csr_array makes one"
        )
    if matrix.ndim != 2:
        raise ValueError(f"{op}: a sparse matrix has two axes, not shape {matrix.shape}")
    source = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    by_columns = source.format == "csc"
    made = _assembled((source.data, source.indices, source.indptr), source.shape[:: 1 - 2 * by_columns], op)
    if source is matrix and tracing() is None:  # a trace finds SciPy's arrays anew at each call
        made._origin, made._shares_data = Origin(matrix), np.may_share_memory(made.data._array, matrix.data)
    return made.T if by_columns else made


def asarray(
    matrix: Any, /, dtype: DTypeLike | None = None, *, device: str | None = None, requires_grad: bool = False
) -> SparseMatrix:
    """Return a SciPy matrix as a `SparseMatrix`. CSR and CSC share their memory, and others are converted.

    Later writes to SciPy's values are seen. If SciPy replaces its arrays or drops entries, the next op raises
    ValueError. So it does after SciPy has sorted the indices, if the values are tracked or are not SciPy's.

    Parameters
    ----------
    matrix
        Any of SciPy's sparse matrices and 2-D arrays, or a `SparseMatrix`.
    dtype, device
        Another dtype copies the values, and a GPU copies the pattern too.
    requires_grad
        Track gradients for the stored values.

    Examples
    --------
    >>> import scipy.sparse
    >>> A = nbt.sparse.asarray(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 3.0]]), requires_grad=True)
    >>> (A @ [1.0, 10.0]).sum().backward()
    >>> A.data.grad
    Tensor([ 1.,  1., 10.])
    """
    op = "sparse.asarray"
    given = _wrapped(matrix, op)
    pattern, data = given._current(op), convert(given.data, dtype, device, None, requires_grad, op)
    if data is given.data:
        return given
    if data.device == given.device:
        return _made(data, pattern, given._origin)
    indices, indptr = (x.to(data.device) for x in pattern[:2])
    return _made(data, pattern._replace(indices=indices, indptr=indptr))


def csr_array(arrays: tuple[TensorLike, TensorLike, TensorLike], /, shape: Sequence[int]) -> SparseMatrix:
    """Return the matrix whose compressed rows are ``(data, indices, indptr)``, over the same memory.

    Row `i` holds ``data[indptr[i]:indptr[i + 1]]``, in the columns at those places of `indices`, which may be
    in any order. Gradients flow to `data`.

    Examples
    --------
    >>> nbt.sparse.csr_array(([1, 2, 3], [2, 0, 0], [0, 1, 3]), (2, 3)).toarray()
    Tensor([[0, 0, 1],
            [5, 0, 0]])
    """
    if not isinstance(arrays, tuple | list) or len(arrays) != 3:
        raise TypeError(
            "sparse.csr_array: needs (data, indices, indptr); sparse.asarray takes SciPy's matrices"
        )
    return _assembled(arrays, shape, "sparse.csr_array")


def solve(matrix: Any, b: TensorLike, /) -> Tensor:
    """Return the `x` for which ``matrix @ x == b``, where `b` is one vector, or matrices. It needs the CPU.

    SuperLU factorizes the matrix, which keeps the factors until its values change. Gradients and later solves
    reuse them. A singular matrix raises LinAlgError, and one that is not finite gives NaN.

    Examples
    --------
    >>> A = nbt.sparse.csr_array(([2.0, 1.0, 1.0], [0, 0, 1], [0, 1, 3]), (2, 2))
    >>> nbt.sparse.solve(A, [2.0, 3.0])
    Tensor([1., 2.])
    """
    op = "sparse.solve"
    a = _wrapped(matrix, op)
    b = as_tensor(b, op, a.device)
    axis, (rows, columns) = max(-2, -b.ndim), a.shape
    if rows != columns:
        raise np.linalg.LinAlgError(f"{op}: needs a square matrix, got shape {a.shape}")
    if not b.ndim or b.shape[axis] != rows:
        raise ValueError(f"{op}: a right side of shape {b.shape} does not fit a matrix of shape {a.shape}")
    if is_cuda(common_device([a.data, b], op)):
        raise NotImplementedError(f"{op} has no CUDA kernel; move both with .to('cpu') for this step")
    dtype = dtypes.averaged(dtypes.promoted(a.dtype, b.dtype))
    data, b = (x.astype(dtypes.computed(dtype), copy=False) for x in (a.data, b))
    return solved(data, a._current(op), b, axis, a._factors).astype(dtype, copy=False)
