"""The front ends of `elementwise` and `njit`, which interpret a Python function's AST on symbolic values.

Start with `source`, which finds the AST, `syntax`, which inspects its loops, and `interpreter`, which both
front ends subclass. `messages` has the wording that their errors share. Then:

- For `elementwise`, the values are traced tensors, and the output is a graph for `fuse`. Read
  `scalar_function` (the decorator), `elementwise_frame` (control flow), `numbers` (arithmetic), and `loops`
  (the loop op and its derivative).
- For `njit`, the values and the output are the IR of `_njit`. Read `njit` (the decorator), then `typed/`.
"""
