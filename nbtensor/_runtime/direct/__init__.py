"""Compiling Python straight to LLVM IR, for code whose types follow from its text.

Numba spends seconds on inferring the types of a generated kernel, and LLVM then more on vectorizing it. Here
each expression is typed once, as it is read, by Numba's rules. A value may be a vector of lanes, so the same
scalar maths serves Numba's kernels and ours, and gives the same bits.
"""
