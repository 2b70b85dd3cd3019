"""The typed graph of a program, and tracing a Python function into one."""
