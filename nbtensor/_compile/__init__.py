"""From a graph to a native program, and `fuse`, which keeps such programs behind guards."""
