"""Machine code on demand: from memory, else from the disk cache, else from the compiler."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Hashable
from typing import Any

from nbtensor._base.critical_sections import uninterrupted
from nbtensor._runtime import progress
from nbtensor._runtime.jit import Function

# The two CPU compilers: one for scalar loops that LLVM is to vectorize, and a quicker one for code that has
# explicit vectors or needs none.
VECTORIZER, DIRECT = "nbtensor._runtime.direct.vectorizer", "nbtensor._runtime.direct.compiler"

compiling = threading.RLock()  # held while code is made or loaded
_addresses: dict[str, int] = {}


def native(factory: Callable[..., Function], compiler: str = VECTORIZER) -> Callable[..., int]:
    """Turn a factory of functions into one that compiles them and returns the address of their machine code.

    The functions take 64-bit integers, and return one or nothing. The factory's name and the repr of its
    arguments are the cache key, so they must cover everything that the code depends on.
    """

    @functools.cache
    def address(*variant: Hashable) -> int:
        description = f"{factory.__module__}.{factory.__qualname__}{variant!r}"
        return load(description, lambda: factory(*variant), compiler)

    return functools.update_wrapper(address, factory)


def direct(factory: Callable[..., Function]) -> Callable[..., int]:
    """Like `native`, but with no vectorizer, and variables keep their types across loops and branches."""
    return native(factory, DIRECT)


def load(description: str, make: Callable[[], Function], compiler: str = VECTORIZER) -> int:
    """The address of the function that `description` identifies and `make` would return.

    `compiler` names a module with `object_code`, which is imported only if the code is not on disk.
    """
    with uninterrupted(), compiling:
        if description not in _addresses:
            _addresses[description] = _link(description, make, compiler)
        return _addresses[description]


def loaded() -> list[str]:
    """The descriptions of all the code that this process has compiled or read from disk."""
    return list(_addresses)


def _link(description: str, make: Callable[[], Function], compiler: str) -> int:
    from llvmlite import binding as llvm

    from nbtensor._runtime import disk_cache, symbols, versions

    versions.require("llvmlite")
    engine = _engine()
    key = disk_cache.key_for(description)
    symbol = f"nbtensor_{key}"
    code = disk_cache.load(key)
    if code is None:
        with progress.reported():
            code = importlib.import_module(compiler).object_code(make(), symbol)
        disk_cache.store(key, code)
    if missing := sorted(name for name in symbols.undefined(code) if not _bind(name)):
        raise RuntimeError(
            f"a kernel cannot be loaded: it calls {', '.join(missing)}, which the C library of this "
            f"{llvm.get_process_triple()} system lacks. Please report this, with the output of "
            f"`nbtensor info`. The kernel is {description:.300}"
        )
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


@functools.cache
def _bind(name: str) -> bool:
    """Map a function of the C library into our JIT engine, and return whether it exists.

    The engine then looks nowhere else for that name. Other engines, such as Numba's, are not affected.
    """
    from llvmlite import binding as llvm

    from nbtensor._runtime import symbols

    if address := symbols.address(name):
        module = llvm.parse_assembly(f'declare void @"{name}"()')
        _engine().add_global_mapping(module.get_function(name), address)
    return bool(address)


@functools.cache
def _engine() -> Any:
    import ctypes

    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed: workers may still be running its code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
