"""Saving and loading."""

from nbtensor.io._trees import load, save

__all__ = ["load", "save"]
