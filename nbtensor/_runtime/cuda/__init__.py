"""Compiling and launching CUDA kernels, on a GPU or on the simulator.

`gpu` is the interface that kernels use, `nvidia` and `simulator` implement it, and `discovery` picks one. A
kernel goes through one of two compilers: Numba, or the direct compiler if it is marked `direct`. For a GPU
those are `compiler` and `direct_compiler`, and for the simulator `simulator_numba` and `simulator_direct`.
What a GPU and the simulator share is in `lowering` and `scalar_lowering` for Numba, and in `direct_lowering`
and `byte_lowering` for the direct compiler.
"""
