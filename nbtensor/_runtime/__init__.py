"""Compiling, caching and running kernels. This layer knows nothing of what they compute."""
