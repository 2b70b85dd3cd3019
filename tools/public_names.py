"""The package's public modules, their names, and the signatures of those."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import nbtensor


def modules() -> list[str]:
    inner = (module.name for module in pkgutil.walk_packages(nbtensor.__path__, "nbtensor."))
    return ["nbtensor", *sorted(name for name in inner if "._" not in name)]


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("nbtensor")


def members(module: str) -> Iterator[tuple[str, Any]]:
    """Yield a module's exports, and the attributes that its classes do not inherit from a public class."""
    owner = importlib.import_module(module)
    for name in sorted(getattr(owner, "__all__", [])):
        value = getattr(owner, name)
        yield name, value
        if inspect.isclass(value) and is_ours(value):
            exported = {*owner.__all__, *nbtensor.__all__}
            bases = [base for base in value.__mro__[1:] if not is_ours(base) or base.__name__ in exported]
            for key in (key for key in dir(value) if not key.startswith("_")):
                if key in vars(value) or not any(hasattr(base, key) for base in bases):
                    yield f"{name}.{key}", getattr(value, key)


def parameters(value: Any) -> str:
    """Return the signature without annotations, or "" if `value` is not a callable of ours."""
    if not callable(value) or not is_ours(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    bare = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def find(name: str) -> Any:
    """Return the value of a dotted name, which may be inherited. Raise AttributeError if it is not public."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        try:
            module = importlib.import_module(".".join(parts[:cut]))
        except ModuleNotFoundError:
            continue
        if parts[cut] in getattr(module, "__all__", []):
            return functools.reduce(getattr, parts[cut:], module)
        break
    raise AttributeError(f"{name} is not exported")


def lines() -> list[str]:
    return [f"{module}.{name}{parameters(value)}" for module in modules() for name, value in members(module)]
