"""Dialects of other libraries. Each is a thin wrapper that holds a tensor, and is imported by name."""
