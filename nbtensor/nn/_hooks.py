"""Functions that run before and after a module's `forward`.

A module holds its hooks in a tuple that is replaced as a whole. So the guards of `fuse` see each change, a
hook may remove itself while it runs, and a shallow copy of the module has hooks of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from nbtensor.nn._module import Module


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False


class RemovableHandle:
    """The handle of a registered hook. As a context manager, it removes the hook on exit."""

    def __init__(self, module: Module, attribute: str, hook: Hook) -> None:
        self._module, self._attribute, self._hook = module, attribute, hook

    def remove(self) -> None:
        """Stop calling the hook."""
        attributes = vars(self._module)
        if others := tuple(hook for hook in attributes.get(self._attribute, ()) if hook is not self._hook):
            attributes[self._attribute] = others
        else:
            attributes.pop(self._attribute, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register(module: Module, attribute: str, hook: Hook, prepend: bool, op: str) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"{op}: the hook must be a function, not {hook.function!r:.60}")
    others = getattr(module, attribute)
    vars(module)[attribute] = (hook, *others) if prepend else (*others, hook)
    return RemovableHandle(module, attribute, hook)


def call_with_hooks(module: Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def run_forward_hook(hook: Hook) -> Any:
        kwargs = (options,) if hook.with_kwargs else ()
        result = hook.function(module, arguments, *kwargs, output)
        return output if result is None else result

    output, started = None, set[int]()
    try:
        for hook in module._hooks_before_forward:
            arguments, options = _run_pre_hook(hook, module, arguments, options)
        output = module.forward(*arguments, **options)
        for hook in module._hooks_after_forward:
            started.add(id(hook))
            output = run_forward_hook(hook)
    except Exception:
        for hook in module._hooks_after_forward:
            if hook.always_call and id(hook) not in started:
                output = run_forward_hook(hook)
        raise
    return output


def _run_pre_hook(
    hook: Hook, module: Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs = (options,) if hook.with_kwargs else ()
    result = hook.function(module, arguments, *kwargs)
    if result is None:
        return arguments, options
    if not hook.with_kwargs:
        return result if isinstance(result, tuple) else (result,), options
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], tuple | list)):
        raise RuntimeError(
            f"{type(module).__name__}: a forward pre-hook that has with_kwargs=True must return None or "
            f"(args, kwargs), not {result!r:.60}"
        )
    return tuple(result[0]), result[1]
