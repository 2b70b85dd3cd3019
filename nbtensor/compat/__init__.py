"""Dialects: other libraries' APIs as thin wrappers over nbtensor, with the names of their originals.

Each is independent of the others, and must be imported by name. `tinygrad` and `mxnet` wrap a tensor in their
own array class, `mediapipe` and `thinc` work on NumPy arrays, and `mmengine` is a training hook.
"""
