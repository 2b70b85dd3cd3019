"""Sparse matrices that share SciPy's CSR or CSC memory, with differentiable products and solves."""

from nbtensor.sparse._matrix import SparseMatrix, asarray, csr_array, solve

__all__ = ["SparseMatrix", "asarray", "csr_array", "solve"]
