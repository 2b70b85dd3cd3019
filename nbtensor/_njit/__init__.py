"""The programs behind `njit`: loops over flat buffers, their derivatives, and their machine code."""
