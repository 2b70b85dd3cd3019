"""Linear algebra. Matrix functions act on the last two axes, and treat any others as batch axes."""

from numpy.linalg import LinAlgError

from nbtensor._ops.banded import solve_banded, solve_tridiagonal
from nbtensor._ops.cholesky import cho_factor, cho_solve, cholesky
from nbtensor._ops.diagonals import diagonal, trace
from nbtensor._ops.eigen import eig, eigh, eigvals, eigvalsh
from nbtensor._ops.factorizations import qr, svd, svdvals
from nbtensor._ops.least_squares import lstsq
from nbtensor._ops.lu import lu_factor, lu_solve
from nbtensor._ops.matmul import matmul
from nbtensor._ops.matrix_exponential import expm
from nbtensor._ops.multi_dot import multi_dot
from nbtensor._ops.norm import matrix_norm, norm, vector_norm
from nbtensor._ops.products import cross, outer, tensordot, vecdot
from nbtensor._ops.rank import cond, det, matrix_rank, pinv, slogdet
from nbtensor._ops.solvers import inv, matrix_power, solve
from nbtensor._ops.triangular import solve_triangular
from nbtensor._ops.views import matrix_transpose
from nbtensor._pytorch.calls import hint_module as _hint_module

__all__ = [
    "LinAlgError",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_banded",
    "solve_triangular",
    "solve_tridiagonal",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_hint_module(globals())
