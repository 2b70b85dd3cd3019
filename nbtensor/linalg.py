"""Linear algebra. Functions of matrices take them in the last two axes."""

from numpy.linalg import LinAlgError

from nbtensor._ops.diagonals import diagonal, trace
from nbtensor._ops.factorizations import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from nbtensor._ops.matmul import matmul
from nbtensor._ops.norm import matrix_norm, norm, vector_norm
from nbtensor._ops.products import cross, outer, tensordot, vecdot
from nbtensor._ops.rank import det, matrix_rank, pinv, slogdet
from nbtensor._ops.solvers import inv, matrix_power, solve
from nbtensor._ops.views import matrix_transpose

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
