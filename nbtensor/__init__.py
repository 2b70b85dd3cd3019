"""NumPy-backed tensors on parallel Numba kernels, with autograd."""

__version__ = "0.1.0"
