"""How tensors meet other libraries: NumPy's functions, DLPack, and Numba."""
