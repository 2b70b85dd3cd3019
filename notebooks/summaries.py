"""Real text that needs no download: the first sentence of SciPy's documentation for each public function."""

import importlib
import inspect

TOPICS = ["integrate", "interpolate", "linalg", "ndimage", "optimize", "signal", "special", "stats"]


def load():
    """Return (topic, name, sentence) for each. The text is by the SciPy developers, under BSD-3-Clause."""
    found = {}
    for topic in TOPICS:
        module = importlib.import_module(f"scipy.{topic}")
        for name in sorted(module.__all__):
            value = vars(module).get(name)
            paragraphs = (inspect.getdoc(value) or "").split("\n\n") if callable(value) else []
            prose = next((text for text in paragraphs if not text.startswith(f"{name}(")), "")
            sentence = " ".join(prose.split()).partition(". ")[0].rstrip(".")
            if 4 <= len(sentence.split()) <= 24 and not set(sentence) & set("`\\=:"):
                found.setdefault(sentence, (topic, name, sentence))
    return list(found.values())
