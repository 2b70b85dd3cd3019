"""Write the API reference in docs/api, and the list of public names that a test holds us to."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbtensor

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "public_api.txt"


def modules() -> list[str]:
    inner = (module.name for module in pkgutil.walk_packages(nbtensor.__path__, "nbtensor."))
    return ["nbtensor", *sorted(name for name in inner if "._" not in name)]


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("nbtensor")


def members(module: str) -> Iterator[tuple[str, Any]]:
    """What it exports, and the attributes that each class does not inherit from a public one."""
    for name in sorted(getattr(owner := importlib.import_module(module), "__all__", [])):
        yield name, (value := getattr(owner, name))
        if inspect.isclass(value) and is_ours(value):
            exported = {*owner.__all__, *nbtensor.__all__}
            bases = [base for base in value.__mro__[1:] if not is_ours(base) or base.__name__ in exported]
            for key in (key for key in dir(value) if not key.startswith("_")):
                if key in vars(value) or not any(hasattr(base, key) for base in bases):
                    yield f"{name}.{key}", getattr(value, key)


def parameters(value: Any) -> str:
    """With no annotations."""
    if not callable(value) or not is_ours(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    bare = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def description(value: Any) -> str:
    """The docstring as Markdown, without its examples."""
    documented = isinstance(value, property) or (callable(value) and is_ours(value))
    text = (inspect.getdoc(value) or "").partition("\n\nExamples\n")[0] if documented else ""
    prose, *sections = re.split(r"\n\n(\w+)\n-{3,}\n", text)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = re.sub(r"(?m)^(\S.*)\n    ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        prose += f"\n\n{title}:\n\n{items}"
    return prose


def page(module: str) -> str:
    parts = [f"# `{module}`", inspect.getdoc(importlib.import_module(module))]
    seen = {value: name for name, value in members(module) if inspect.isfunction(value) and "." not in name}
    for name, value in members(module):
        if inspect.ismodule(value):
            continue
        same = "." in name and inspect.isfunction(value) and seen.get(value)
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


def public_names() -> list[str]:
    return [f"{module}.{name}{parameters(value)}" for module in modules() for name, value in members(module)]


if __name__ == "__main__":
    for path, text in (pages() | {PINNED: "\n".join([*public_names(), ""])}).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
