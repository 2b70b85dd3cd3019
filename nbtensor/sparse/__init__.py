"""Sparse matrices over SciPy's CSR memory: products with dense tensors, and a solve."""

from nbtensor.sparse._matrix import SparseMatrix, asarray, csr_array, solve

__all__ = ["SparseMatrix", "asarray", "csr_array", "solve"]
