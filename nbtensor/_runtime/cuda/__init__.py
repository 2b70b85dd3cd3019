"""Compiling and launching CUDA kernels, on a GPU or on the simulator."""
