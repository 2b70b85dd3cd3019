"""What every op is built on. Read `state` (a tensor's fields), `primitive` (an op), `node` (the autograd
graph) and `apply` (running an op) first. `storage` detects writes to values that a gradient needs.
"""
