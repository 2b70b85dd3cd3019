"""Reverse-mode differentiation. `backward` has the methods that users call, `walk` runs the rules in reverse
topological order, and `cotangents` adds up what they return.
"""
