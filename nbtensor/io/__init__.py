"""Saving and loading tensors: safetensors, GGUF, and NumPy's and MXNet's formats."""

from nbtensor.io._trees import load, load_metadata, save, save_gguf

__all__ = ["load", "load_metadata", "save", "save_gguf"]
