"""`SparseMatrix`, its constructors, and `solve`."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.critical_sections import imported
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import DType
from nbtensor._core.apply import common_device
from nbtensor._core.state import TensorLike, as_tensor, as_tensors
from nbtensor._core.tracing import tracing
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange, ones, zeros
from nbtensor._ops.index import index_add
from nbtensor._tensor import Tensor
from nbtensor.sparse._pattern import SharedMatrix, SparsityPattern, require_valid
from nbtensor.sparse._products import product, sampled_product
from nbtensor.sparse._superlu import FactorizationCache, superlu_solve

_DENSE = (Tensor, np.ndarray, list, tuple, int, float, complex, np.generic)


class SparseMatrix:
    """A sparse matrix in CSR or CSC format, whose stored values are a tensor.

    Create one with `asarray` or `csr_array`. ``A @ x`` and ``x @ A`` follow `matmul`, and return dense
    tensors. ``A * s``, ``A / s`` and ``-A`` scale the stored values. Duplicate entries are summed.

    Examples
    --------
    >>> A = nbt.sparse.csr_array(([1.0, 2.0], [2, 0], [0, 1, 2]), (2, 3))
    >>> [1.0, 10.0] @ (2 * A)
    Tensor([40.,  0.,  2.])
    """

    __slots__ = ("_data", "_factors", "_origin", "_pattern", "_shares_data")

    _data: Tensor
    _pattern: SparsityPattern
    _origin: SharedMatrix | None  # the SciPy matrix whose index arrays are shared, if any
    _shares_data: bool  # whether the values are shared with that matrix too
    _factors: FactorizationCache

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
        """The number of stored values, including explicit zeros and duplicates."""
        return len(self._data)

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        return self._data.dtype

    @property
    def device(self) -> str:
        """The device that holds the values and the indices."""
        return self._data.device

    @property
    def requires_grad(self) -> bool:
        """Whether `data` requires gradients."""
        return self._data.requires_grad

    @property
    def data(self) -> Tensor:
        """The stored values. Their gradient is ``data.grad``."""
        return self._data

    @property
    def T(self) -> SparseMatrix:
        """The transpose, which shares this matrix's memory."""
        return _new_matrix(self._data, self._pattern.T, self._origin, self._shares_data, self._factors)

    def with_data(self, data: TensorLike, /) -> SparseMatrix:
        """Return a matrix with the same sparsity pattern and the stored values `data`, differentiably."""
        values = as_tensor(data, "with_data", self.device)
        common_device([self._data, values], "with_data")
        if values.shape != self._data.shape:
            raise ValueError(f"with_data: needs a vector of {self.nnz} values, not shape {values.shape}")
        return _new_matrix(values, self._pattern, self._origin)

    def to(self, device: str, /) -> SparseMatrix:
        """Return the matrix on `device`. The transfer is differentiable."""
        return asarray(self, device=device)

    def toarray(self) -> Tensor:
        """Return the matrix as a dense tensor. The conversion is differentiable."""
        pattern, device = self._checked_pattern("toarray"), self.device
        rows, columns = len(pattern.indptr) - 1, pattern.columns
        # Each entry's row is the sampled outer product of the row numbers and ones.
        row_indices = sampled_product(
            pattern._replace(transposed=False),
            arange(rows, device=device),
            ones(columns, dtypes.int64, device=device),
            -1,
            "toarray",
        )
        row_stride, column_stride = (1, rows) if pattern.transposed else (columns, 1)
        flat_indices = (
            row_indices * row_stride + pattern.indices.astype(dtypes.int64, copy=False) * column_stride
        )
        total = zeros(rows * columns, dtypes.int64 if self.dtype.kind == "b" else self.dtype, device=device)
        return index_add(total, flat_indices, self._data).astype(self.dtype, copy=False).reshape(self.shape)

    def to_scipy(self) -> Any:
        """Return a copy as a SciPy `csr_array`, or as a `csc_array` if the matrix is in CSC format."""
        pattern, scipy = self._checked_pattern("to_scipy"), imported("scipy.sparse")
        data, indices, indptr = (Tensor(x, device=CPU).numpy() for x in (self._data, *pattern[:2]))
        require_valid(indices, indptr, pattern.columns, "to_scipy")
        data = data.astype(dtypes.computed(data.dtype), copy=False)  # SciPy has no half precision
        return (scipy.csc_array if pattern.transposed else scipy.csr_array)(
            (data, indices, indptr), self.shape
        )

    def __matmul__(self, other: TensorLike) -> Tensor:
        if not isinstance(other, _DENSE):
            return _unsupported_operand(other)
        x = as_tensor(other, "sparse.matmul", self.device)
        axis = max(-2, -x.ndim)
        if not x.ndim or x.shape[axis] != self.shape[1]:
            _mismatch(self.shape, x.shape)
        return product(self._data, self._checked_pattern("sparse.matmul"), x, axis)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        if not isinstance(other, _DENSE):
            return _unsupported_operand(other)
        x = as_tensor(other, "sparse.matmul", self.device)
        if x.shape[-1:] != self.shape[:1]:
            _mismatch(x.shape, self.shape)
        return product(self._data, self._checked_pattern("sparse.matmul").T, x, -1)

    def __mul__(self, other: TensorLike) -> SparseMatrix:
        return self.with_data(self._data * _scalar(other, "sparse.multiply"))

    def __truediv__(self, other: TensorLike) -> SparseMatrix:
        return self.with_data(self._data / _scalar(other, "sparse.divide"))

    def __neg__(self) -> SparseMatrix:
        return self.with_data(-self._data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a SparseMatrix is not a dense array; use its data, @, sparse.solve or toarray()")

    def __copy__(self) -> SparseMatrix:
        return _new_matrix(self._data, self._pattern, self._origin, self._shares_data, self._factors)

    def __reduce__(self) -> tuple[Any, ...]:
        indices, indptr, columns, transposed = self._checked_pattern("pickle")
        return _rebuild, (self._data, indices, indptr, columns, transposed)

    def __repr__(self) -> str:
        device = "" if self.device == CPU else f", device={self.device!r}"
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}{device}{tracked})"

    __rmul__ = __mul__
    __array_ufunc__ = None  # makes an ndarray on the left defer to the reflected operators

    def _checked_pattern(self, op: str) -> SparsityPattern:
        """Return the sparsity pattern, or raise if SciPy has changed it since it was wrapped."""
        needs_order = not self._shares_data or self._data.requires_grad
        if self._origin is not None and (change := self._origin.change(needs_order)):
            raise ValueError(f"{op}: since it was wrapped, {change}; wrap it again, or wrap a copy")
        return self._pattern

    def _guarded(self, attributes: Collection[str], uses_reflection: bool) -> Any:
        """Return the values that `fuse` must guard. A change by SciPy forces a new trace, which raises."""
        return self._data, *self._pattern, self._shares_data, self._origin and self._origin.change(True)


def _new_matrix(
    data: Tensor,
    pattern: SparsityPattern,
    origin: SharedMatrix | None = None,
    shares_data: bool = False,
    factors: FactorizationCache | None = None,
) -> SparseMatrix:
    matrix = object.__new__(SparseMatrix)
    matrix._data, matrix._pattern, matrix._origin = data, pattern, origin
    matrix._shares_data, matrix._factors = shares_data, factors or FactorizationCache()
    return matrix


def _rebuild(data: Tensor, indices: Tensor, indptr: Tensor, columns: int, transposed: bool) -> SparseMatrix:
    """Unpickle a matrix. Pickles name this function, so its module, name and parameters must not change."""
    return _new_matrix(data, SparsityPattern(indices, indptr, columns, transposed))


def _is_scipy(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and imported("scipy.sparse").issparse(value)


def _unsupported_operand(other: Any) -> Any:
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


def _from_csr_arrays(arrays: Sequence[Any], shape: Any, op: str) -> SparseMatrix:
    """Build a CSR matrix. On a GPU or in a trace, validating the indices is left to the kernels."""
    sizes = shapes.as_shape(shape, op)
    if len(sizes) != 2:
        raise ValueError(f"{op}: a sparse matrix has two axes, not shape {sizes}")
    data, indices, indptr = tensors = as_tensors(arrays, op)
    if data.ndim != 1 or indices.shape != data.shape or indptr.shape != (sizes[0] + 1,):
        raise ValueError(
            f"{op}: data and indices must be vectors of equal length, and indptr a vector of length "
            f"{sizes[0] + 1}, but their shapes are {data.shape}, {indices.shape} and {indptr.shape}"
        )
    if data.size and 0 in sizes:
        raise ValueError(f"{op}: a matrix of shape {sizes} has no room for {data.size} stored values")
    if any(x.size and x.dtype.kind not in "iu" for x in (indices, indptr)):
        raise TypeError(f"{op}: indices and indptr must be integers, not {indices.dtype} and {indptr.dtype}")
    indices, indptr = (
        x if x.dtype == np.int32 else x.astype(np.int64, copy=False) for x in (indices, indptr)
    )
    if not is_cuda(common_device(tensors, op)) and tracing() is None:
        require_valid(indices._array, indptr._array, sizes[1], op)
    return _new_matrix(data, SparsityPattern(indices, indptr, sizes[1], False))


def _as_sparse(matrix: Any, op: str) -> SparseMatrix:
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
    shape = source.shape[::-1] if by_columns else source.shape
    csr = _from_csr_arrays((source.data, source.indices, source.indptr), shape, op)
    if source is matrix and tracing() is None:  # a trace looks up SciPy's arrays again on each call
        csr._origin = SharedMatrix(matrix)
        csr._shares_data = np.may_share_memory(csr.data._array, matrix.data)
    return csr.T if by_columns else csr


def asarray(
    matrix: Any, /, dtype: DTypeLike | None = None, *, device: str | None = None, requires_grad: bool = False
) -> SparseMatrix:
    """Wrap a SciPy sparse matrix as a `SparseMatrix`.

    CSR and CSC matrices share their memory, so later writes to their values are visible. Other formats are
    converted. If SciPy replaces its arrays or drops entries, the next op raises ValueError. It also raises
    after SciPy sorts the indices, if the values require gradients or are not shared with SciPy.

    Parameters
    ----------
    matrix
        Any of SciPy's sparse matrices and 2-D arrays, or a `SparseMatrix`.
    dtype, device
        A different dtype copies the values, and a different device copies the indices too.
    requires_grad
        Whether the stored values require gradients.

    Examples
    --------
    >>> import scipy.sparse
    >>> A = nbt.sparse.asarray(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 3.0]]), requires_grad=True)
    >>> (A @ [1.0, 10.0]).sum().backward()
    >>> A.data.grad
    Tensor([ 1.,  1., 10.])
    """
    op = "sparse.asarray"
    given = _as_sparse(matrix, op)
    pattern, data = given._checked_pattern(op), convert(given.data, dtype, device, None, requires_grad, op)
    if data is given.data:
        return given
    if data.device == given.device:
        return _new_matrix(data, pattern, given._origin)
    indices, indptr = (x.to(data.device) for x in pattern[:2])
    return _new_matrix(data, pattern._replace(indices=indices, indptr=indptr))


def csr_array(arrays: tuple[TensorLike, TensorLike, TensorLike], /, shape: Sequence[int]) -> SparseMatrix:
    """Create a CSR matrix of shape (rows, columns) from ``(data, indices, indptr)``, without copying them.

    Row `i` holds the values ``data[indptr[i]:indptr[i + 1]]``, in the columns
    ``indices[indptr[i]:indptr[i + 1]]``, which need not be sorted. Gradients flow to `data`.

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
    return _from_csr_arrays(arrays, shape, "sparse.csr_array")


def solve(matrix: Any, b: TensorLike, /) -> Tensor:
    """Solve ``matrix @ x == b`` for `x`, on the CPU. `b` is a vector, a matrix or a stack of matrices.

    `matrix` is a square `SparseMatrix` or SciPy sparse matrix. Gradients flow to `b` and to the stored
    values.

    SuperLU computes an LU factorization, which a `SparseMatrix` caches until its values change. Gradients and
    later solves reuse it. A singular matrix raises LinAlgError, and a matrix that is not finite gives NaN.

    Examples
    --------
    >>> A = nbt.sparse.csr_array(([2.0, 1.0, 1.0], [0, 0, 1], [0, 1, 3]), (2, 2))
    >>> nbt.sparse.solve(A, [2.0, 3.0])
    Tensor([1., 2.])
    """
    op = "sparse.solve"
    a = _as_sparse(matrix, op)
    b = as_tensor(b, op, a.device)
    axis, (rows, columns) = max(-2, -b.ndim), a.shape
    if rows != columns:
        raise np.linalg.LinAlgError(f"{op}: needs a square matrix, got shape {a.shape}")
    if not b.ndim or b.shape[axis] != rows:
        raise ValueError(
            f"{op}: a right-hand side of shape {b.shape} does not fit a matrix of shape {a.shape}"
        )
    if is_cuda(common_device([a.data, b], op)):
        raise NotImplementedError(f"{op} has no CUDA kernel; move both with .to('cpu') for this step")
    dtype = dtypes.averaged(dtypes.promoted(a.dtype, b.dtype))
    data, b = (x.astype(dtypes.computed(dtype), copy=False) for x in (a.data, b))
    return superlu_solve(data, a._checked_pattern(op), b, axis, a._factors).astype(dtype, copy=False)
