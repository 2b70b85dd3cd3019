"""Look up PyTorch's spellings by name, and show them in the errors for names that we lack."""

from __future__ import annotations

from typing import Any, NoReturn

from nbtensor._pytorch.spellings import SPELLINGS

# How the table writes each of our modules and classes.
PREFIXES = {
    "nbtensor": "torch",
    "nbtensor.autograd": "torch.autograd",
    "nbtensor.cuda": "torch.cuda",
    "nbtensor.nn": "nn",
    "nbtensor.nn.functional": "F",
    "Module": "model",
    "Tensor": "x",
}


def _place(row: str) -> tuple[str, str]:
    """Return the prefix and the name under which a row of the table is filed."""
    head, _, rest = row.partition("(")
    prefix, _, name = head.rpartition(".")
    if prefix not in PREFIXES.values():  # it is in a module that we lack
        prefix, name = head.split(".")[:2]
    last = rest.rpartition(").")[2]
    return prefix, last if last.isidentifier() else name


_ROWS: dict[tuple[str | None, str], list[str]] = {}
for _row in SPELLINGS:
    _ROWS.setdefault(_place(_row), []).append(_row)


def rows_of(owner: str, name: str) -> list[str]:
    """Return PyTorch's spellings that use this name of a module or class."""
    return _ROWS.get((PREFIXES.get(owner), name), [])


def advice(rows: list[str]) -> str:
    """Return the end of an error message, which says what to write for each row."""
    text = "".join(f"; for PyTorch's `{row}`, write `{SPELLINGS[row]}`" for row in rows)
    return f"{text}, with `rng = nbt.random.default_rng(seed)`" if "rng." in text else text


def _missing(message: str, name: str, rows: list[str]) -> AttributeError:
    """Pass `name` with no object, so that Python adds no guess such as `squeeze` for `unsqueeze`."""
    return AttributeError(message + advice(rows), name=name) if rows else AttributeError(message)


def refuse_name(module: str, name: str) -> NoReturn:
    """Raise for a missing name. Most of PyTorch's methods are functions too, so one row serves both."""
    rows = rows_of(module, name) or (rows_of("Tensor", name) if module == "nbtensor" else [])
    raise _missing(f"module {module!r} has no attribute {name!r}", name, rows)


class _Unlisted(type):
    """A class that shows no attributes to `dir`, `help` or `inspect`, which all read `__dict__`."""

    __dict__ = property(lambda cls: {})  # type: ignore[misc]


class _Absent:
    """An attribute that raises when read, unless the instance or another base class defines it."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def __set_name__(self, base: Any, name: str) -> None:
        self.base, self.name = base, name

    def __get__(self, instance: Any, kind: type) -> Any:
        try:
            return getattr(super(self.base, kind if instance is None else instance), self.name)
        except AttributeError:
            message = f"{kind.__name__!r} object has no attribute {self.name!r}"
            raise _missing(message, self.name, rows_of(self.owner, self.name)) from None


class Hinted:
    """A base for a class that would have none, since Python lets no child of `object` change its bases."""

    __slots__ = ()


def hint_attributes(kind: type) -> None:
    """Make the attributes that `kind` lacks, and that the table has, raise with their rows.

    A `__getattr__` would slow down every other attribute, so they go in a base of their own. That is added
    afterwards, so that its metaclass does not pass to `kind`, where it would slow down `isinstance`.
    """
    owner = kind.__name__
    names = [name for prefix, name in _ROWS if prefix == PREFIXES[owner] and not hasattr(kind, name)]
    scope = {"__module__": __name__, "__slots__": (), **{name: _Absent(owner) for name in names}}
    kind.__bases__ += (_Unlisted("Hints", (), scope),)
