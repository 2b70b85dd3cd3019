"""Write docs/api and docs/numpy.md, and pin what has become public: `python -m tools.reference`."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from tools import numpy_coverage, pins
from tools.public_names import is_ours, members, modules, parameters

ROOT = Path(__file__).parents[1]


def description(value: Any) -> str:
    """The docstring as Markdown, without its examples."""
    documented = hasattr(value, "fget") or (callable(value) and is_ours(value))
    text = (inspect.getdoc(value) or "").partition("\n\nExamples\n")[0] if documented else ""
    prose, *sections = re.split(r"\n\n(\w+)\n-{3,}\n", text)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = re.sub(r"(?m)^(\S.*)\n    ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        prose += f"\n\n{title}:\n\n{items}"
    return prose


def page(module: str) -> str:
    parts = [f"# `{module}`", inspect.getdoc(importlib.import_module(module))]
    functions = [
        (name, value) for name, value in members(module) if inspect.isfunction(value) and "." not in name
    ]
    seen = {value: name for name, value in sorted(functions, key=lambda pair: pair[0] == pair[1].__name__)}
    for name, value in members(module):
        if inspect.ismodule(value):
            continue
        same = inspect.isfunction(value) and seen.get(value) != name and seen.get(value)
        level = "###" if "." in name else "##"
        parts += [f"{level} `{name}{parameters(value)}`", f"As `{same}`." if same else description(value)]
    return "\n\n".join(filter(None, parts)) + "\n"


def pages() -> dict[Path, str]:
    """The dialects follow their originals, so they have none."""
    names = [name for name in modules() if ".compat" not in name]
    links = "".join(f"- [`{name}`]({name}.md)\n" for name in names)
    head = "# API reference\n\n`make docs` builds this from the docstrings. `help` also shows their examples."
    texts = {"README": f"{head}\n\n{links}"} | {name: page(name) for name in names}
    return {ROOT / "docs" / "api" / f"{name}.md": text for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    numpy_coverage.PAGE.write_text(numpy_coverage.page(), encoding="utf-8")
    pins.add_new()
