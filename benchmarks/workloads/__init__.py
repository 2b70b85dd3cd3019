"""The workloads for nbtensor, NumPy, PyTorch and JAX. Importing each module registers its rows."""

from benchmarks.workloads import arrays, fusion, loops, quantized, training  # noqa: F401
