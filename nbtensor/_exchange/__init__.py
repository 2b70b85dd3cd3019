"""How tensors meet other libraries: NumPy's dispatch and methods, DLPack, Arrow, Numba and notebooks."""
