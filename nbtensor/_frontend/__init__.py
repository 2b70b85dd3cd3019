"""From the syntax of a scalar Python function to a graph."""
