"""A call of each of NumPy's functions that has a derivative, as evidence for `numpy_coverage`.

Each call takes the function and `MATRIX`, as an array or a tensor. Step functions such as `floor` have no
call, since their gradient of zero would show nothing. Where NumPy leaves a sign or an order unspecified, the
call normalizes it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# Its values are distinct and between 0 and 1, and its eigenvalues are real and well separated.
MATRIX = np.array([[0.93, 0.12, 0.27], [0.21, 0.68, 0.16], [0.35, 0.08, 0.44]])
MASK = MATRIX > 0.3


def _in_place(call: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt the call of a function that works in place, so that it returns the array that was written."""

    def written(f: Any, x: Any) -> Any:
        call(f, square := x * x, x)
        return square

    return written


_GROUPS = {
    """
    absolute amax amin arccos arcsin arcsinh arctan arctanh atleast_1d atleast_2d atleast_3d average cbrt
    conjugate copy corrcoef cos cosh cov cumprod cumsum deg2rad degrees diag diagflat diagonal diff ediff1d
    exp exp2 expm1 fabs flip fliplr flipud frexp gradient i0 log log10 log1p log2 matrix_transpose max mean
    median min modf nan_to_num nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum
    nanvar negative positive prod ptp rad2deg radians ravel reciprocal rot90 sin sinc sinh sort sqrt square
    std sum tan tanh trace transpose trapezoid tril triu unique unique_all unique_counts unique_inverse
    unstack var
    fft.fft fft.fft2 fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.ihfft
    fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn
    linalg.cond linalg.det linalg.diagonal linalg.inv linalg.matrix_norm linalg.matrix_transpose linalg.norm
    linalg.pinv linalg.qr linalg.slogdet linalg.svdvals linalg.trace linalg.vector_norm
    """: lambda f, x: f(x),
    """
    add append arctan2 broadcast_arrays copysign cross divide divmod dot float_power fmax fmin fmod hypot
    inner kron logaddexp logaddexp2 matmul matvec maximum minimum multiply power remainder subtract vecdot
    linalg.cross linalg.matmul linalg.solve linalg.vecdot
    """: lambda f, x: f(x, x[1] + 0.13),
    """
    convolve correlate meshgrid outer polyadd polydiv polymul polysub polyval union1d vdot linalg.outer
    """: lambda f, x: f(x[0], x[1]),
    "poly polyder polyint trim_zeros vander": lambda f, x: f(x[0]),
    "tensordot vecmat linalg.tensordot": lambda f, x: f(x, x * x),
    "block column_stack concatenate dstack hstack stack vstack linalg.multi_dot": lambda f, x: f([x, x * x]),
    "array_split hsplit repeat roll split tile vsplit linalg.matrix_power": lambda f, x: f(x, 3),
    "delete expand_dims nanpercentile pad percentile rollaxis": lambda f, x: f(x, 1),
    "reshape resize": lambda f, x: f(x, (9, 1)),
    "nanquantile quantile": lambda f, x: f(x, 0.3),
    "moveaxis swapaxes": lambda f, x: f(x, 0, 1),
    "cumulative_prod cumulative_sum": lambda f, x: f(x, axis=1),
    "geomspace linspace logspace": lambda f, x: f(x[0], x[1, 0], 4),
    "angle imag real": lambda f, x: f(x + 1j * x.T),
    "dsplit": lambda f, x: f(x[None], 3),
    "squeeze": lambda f, x: f(x[None]),
    "apply_along_axis": lambda f, x: f(lambda line: line[1:] * line[0], 0, x),
    "apply_over_axes": lambda f, x: f(np.prod, x, [0, 1]),
    "arccosh": lambda f, x: f(x + 1),
    "astype": lambda f, x: f(x, np.complex128),
    "bincount": lambda f, x: f([0, 2, 0], x[0]),
    "broadcast_to": lambda f, x: f(x, (2, 3, 3)),
    "choose": lambda f, x: f([2, 0, 1], x),
    "clip": lambda f, x: f(x, 0.2, 0.5),
    "compress": lambda f, x: f([True, False, True], x, 1),
    "copyto": _in_place(lambda f, out, x: f(out, x[0], where=MASK)),
    "einsum": lambda f, x: f("ij,kj", x, x),
    "extract": lambda f, x: f(MASK, x),
    "fill_diagonal": _in_place(lambda f, out, x: f(out, x[0])),
    "full_like": lambda f, x: f(x, x[0]),
    "heaviside": lambda f, x: f([-1.0, 0.0, 1.0], x),
    "histogram": lambda f, x: f(MATRIX, [0.0, 0.3, 1.0], weights=x),
    "insert": lambda f, x: f(x, 1, x[0], 1),
    "interp": lambda f, x: f(x[0], [0.0, 0.5, 1.0], x[1]),
    "ldexp": lambda f, x: f(x, [1, -2, 3]),
    "nextafter": lambda f, x: f(x, 2.0),
    "partition": lambda f, x: f(x, 1)[:, 1],
    "piecewise": lambda f, x: f(x, [MASK], [np.sin, np.square]),
    "polyfit": lambda f, x: f(x[0], x[1], 1),
    "put": _in_place(lambda f, out, x: f(out, [7, 0, 2], x[0])),
    "put_along_axis": _in_place(lambda f, out, x: f(out, np.array([[2, 0, 1]]), x[0], 0)),
    "place putmask": _in_place(lambda f, out, x: f(out, MASK, x[0])),
    "select": lambda f, x: f([MASK, MASK.T], [x, x * x]),
    "take": lambda f, x: f(x, [4, 0, 4]),
    "take_along_axis": lambda f, x: f(x, np.array([[2], [0], [1]]), 1),
    "unique_values": lambda f, x: np.sort(f(x)),
    "unwrap": lambda f, x: f(x * 9),
    "where": lambda f, x: f(MASK, x, x * x),
    "lib.stride_tricks.sliding_window_view": lambda f, x: f(x, (2, 2)),
    "linalg.cholesky linalg.eigvalsh": lambda f, x: f(x @ x.T),
    "linalg.eig": lambda f, x: np.real(f(x)[0]),
    "linalg.eigh": lambda f, x: [abs(part) for part in f(x @ x.T)],
    "linalg.eigvals": lambda f, x: np.real(f(x)),
    "linalg.lstsq": lambda f, x: f(x[:, :2], x[:, 2])[0],
    "linalg.svd": lambda f, x: [abs(part) for part in f(x)],
    "linalg.tensorinv": lambda f, x: f(x[..., None], 1),
    "linalg.tensorsolve": lambda f, x: f(x[..., None], x[0]),
}
CALLS = {name: call for names, call in _GROUPS.items() for name in names.split()}


def inexact_parts(result: Any) -> list[Any]:
    """Return the float and complex arrays or tensors in a result, which may be a list or a tuple."""
    parts = result if isinstance(result, list | tuple) else [result]
    return [part for part in parts if part.dtype.kind in "fc"]
