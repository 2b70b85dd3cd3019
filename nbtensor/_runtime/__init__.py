"""Compiling, caching and running kernels. Knows nothing of what they compute."""
