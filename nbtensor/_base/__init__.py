"""Dtypes, shapes, indices and devices: the rules that every layer shares."""
