"""Real text that needs no download, of two kinds: one to calibrate on, and one to measure on."""

from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np

PASSAGE = 1200  # characters from each topic, so that a few thousand tokens cover many


def calibration():
    """Return the starts of the topics in Python's `help`, by the Python Software Foundation."""
    return "\n\n".join(topics[name][:PASSAGE] for name in sorted(topics)[::3])


def held_out():
    """Return the paragraphs in scikit-learn's descriptions of its data sets, which are under BSD-3-Clause."""
    pages = sorted(files("sklearn.datasets.descr").iterdir(), key=lambda page: page.name)
    texts = [page.read_text("utf-8") for page in pages if page.name.endswith(".rst")]
    parts = (part for text in texts for part in text.split("\n\n"))
    return "\n\n".join(" ".join(part.split()) for part in parts if part[:1].isalpha() and len(part) > 150)


def rows(tokenizer, text, count, length):
    """Return the text's first tokens, in `count` rows of `length`."""
    return np.reshape(tokenizer.encode(text).ids[: count * length], (count, length))
