"""Loops, branches and batching of functions that are traced once."""
