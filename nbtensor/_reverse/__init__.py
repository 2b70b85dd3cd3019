"""Reverse-mode differentiation: the walk from a result back to its inputs, and the methods that start it."""
