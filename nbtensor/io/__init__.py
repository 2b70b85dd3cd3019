"""Saving and loading."""

from nbtensor.io._trees import load, load_metadata, save, save_gguf

__all__ = ["load", "load_metadata", "save", "save_gguf"]
