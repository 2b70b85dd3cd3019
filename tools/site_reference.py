"""A Griffe extension that shows mkdocstrings the public API as Python sees it.

Reading the source is not enough. Some names are loaded lazily, some functions and docstrings are generated,
and nearly all are defined in private modules, whose paths the reference must not show.
"""

import functools
import inspect
from typing import Any

import griffe

from tools import public_names

CONSTANT_TYPES = (bool, int, float, str, type(None))


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name in public_names.modules():
            _replace_members(pkg.modules_collection[name])


def _replace_members(module: griffe.Module) -> None:
    module.members = {name: member for name, member in module.members.items() if _is_submodule(member)}
    module.imports.clear()
    members = dict(public_names.members(module.path))
    main_names = _main_names(members)
    for name, value in members.items():
        if inspect.ismodule(value) and value.__name__ == f"{module.path}.{name}":
            continue  # a submodule has its own page
        class_name, _, own_name = name.rpartition(".")
        # A method's first parameter is the instance, whatever it is called.
        is_method = bool(class_name) and inspect.isfunction(
            inspect.getattr_static(members[class_name], own_name)
        )
        member = _describe(own_name, value, is_method)
        main_name = main_names.get(value, name) if inspect.isfunction(value) else name
        if main_name == name:
            text = _docstring(value)
        else:
            relation = "The method form of" if is_method else "An alias of"
            text = f"{relation} [`{main_name}`][{module.path}.{main_name}]."
        member.docstring = griffe.Docstring(
            text, parent=member, parser="numpy", parser_options={"warnings": False}
        )
        module.set_member(name, member)


def _is_submodule(member: griffe.Object | griffe.Alias) -> bool:
    return not member.is_alias and member.is_module


def _main_names(members: dict[str, Any]) -> dict[Any, str]:
    """Return the name under which each function is documented: its own, if it is exported under several."""
    names = {}
    for name, value in members.items():
        if inspect.isfunction(value) and "." not in name and (value not in names or name == value.__name__):
            names[value] = name
    return names


def _describe(name: str, value: Any, is_method: bool) -> griffe.Object:
    if not callable(value) or not public_names.is_ours(value):
        return griffe.Attribute(name, value=repr(value) if isinstance(value, CONSTANT_TYPES) else None)
    if not inspect.isclass(value):
        return griffe.Function(name, parameters=_parameters(value, skip_first=is_method))
    described = griffe.Class(name, bases=_public_base(value))
    if not issubclass(value, Exception):
        described.set_member("__init__", griffe.Function("__init__", parameters=_parameters(value)))
    return described


def _public_base(cls: type) -> list[str]:
    """Return the nearest public base class, if any, whose entry lists the inherited methods."""
    bases = (base for base in cls.__mro__[1:] if base in _public_classes() or base.__module__ == "builtins")
    return [base.__name__ for base in bases if base is not object][:1]


@functools.cache
def _public_classes() -> set[type]:
    members = (value for module in public_names.modules() for _, value in public_names.members(module))
    return {value for value in members if inspect.isclass(value)}


def _parameters(function: Any, skip_first: bool = False) -> griffe.Parameters:
    """Leave out the annotations, which name private type aliases."""
    parameters = list(inspect.signature(function).parameters.values())
    if skip_first and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return griffe.Parameters(
        *(
            griffe.Parameter(p.name, kind=griffe.ParameterKind[p.kind.name.lower()], default=_default(p))
            for p in parameters
        )
    )


def _default(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return parameter.default.__name__ if inspect.isclass(parameter.default) else repr(parameter.default)


def _docstring(value: Any) -> str:
    """Return our own docstring, and never that of a constant's type or of another library's object."""
    if inspect.ismodule(value):
        return f"An alias of [`{value.__name__}`][]."
    if inspect.isfunction(value) and not value.__doc__:
        return ""  # `getdoc` would repeat the base class's text under every override
    if hasattr(value, "fget") or (callable(value) and public_names.is_ours(value)):
        return inspect.getdoc(value) or ""
    return ""
