"""Linear algebra."""

from nbtensor._ops.matmul import matmul
from nbtensor._ops.norm import matrix_norm, norm, vector_norm
from nbtensor._ops.views import matrix_transpose

__all__ = ["matmul", "matrix_norm", "matrix_transpose", "norm", "vector_norm"]
