"""The front end of `njit`: from Python and NumPy to a typed program over flat buffers."""
