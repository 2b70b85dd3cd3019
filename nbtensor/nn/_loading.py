"""Putting a state dict into a module: all is checked first, and then each tensor is stored in turn."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes
from nbtensor._core.state import as_tensor, storage_of
from nbtensor._core.targets import empty_cache
from nbtensor._exchange.dlpack import from_dlpack
from nbtensor._tensor import Tensor
from nbtensor.nn._parameter import UninitializedParameter, replace
from nbtensor.nn._ties import Entry, entries_of, warn_of_broken_ties
from nbtensor.quant import QuantizedTensor, quantize
from nbtensor.quant._quantized_tensor import made

if TYPE_CHECKING:
    from nbtensor.nn._module import Module

OPTIONAL = ("num_batches_tracked",)  # which many checkpoints leave out


def load(module: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> tuple[list[str], list[str]]:
    """Return the missing names and the unexpected ones."""
    entries = {name: entry for entry in entries_of(module) for name in entry.names}
    missing = [name for name in entries if name not in state and name.rpartition(".")[2] not in OPTIONAL]
    unexpected = [name for name in state if name not in entries]
    faults = [f"{name!r} is missing" for name in missing if strict]
    faults += [f"{name!r} is not in the module" for name in unexpected if strict]
    ready: dict[Entry, Tensor | QuantizedTensor] = {}
    for name in (name for name in entries if name in state):
        try:
            ready[entries[name]] = _fitted(state[name], entries[name].value, assign)
        except (TypeError, ValueError) as error:
            faults.append(f"{name!r} {error}")
    if faults:
        raise RuntimeError(
            "\n  ".join([f"load_state_dict: this does not fit the {type(module).__name__}:", *faults])
        )
    if not assign:
        _copy_aliases(ready)
    before = {entry: weakref.ref(entry.value) for entry in ready}
    for entry, value in ready.items():
        _store(entry, value, assign)
    replaced = {entry: reference for entry, reference in before.items() if reference() is not entry.value}
    warn_of_broken_ties(replaced, "load_state_dict", "the old values")
    if any(isinstance(value, QuantizedTensor) for value in ready.values()):
        empty_cache()  # or it would hold on to the floats that were replaced
    return missing, unexpected


def _fitted(value: Any, target: Tensor | QuantizedTensor, assign: bool) -> Tensor | QuantizedTensor:
    """`value`, as something that can be stored without an error."""
    try:
        if hasattr(value, "__dlpack__") and hasattr(value, "detach") and not isinstance(value, Tensor):
            value = from_dlpack(value.detach())  # as PyTorch's has, even for bfloat16
        x = value if isinstance(value, QuantizedTensor) else as_tensor(value, "reading it").detach()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"is a {type(value).__name__} ({error})") from None
    if isinstance(x, UninitializedParameter):
        raise ValueError("has no values, as it was made under skip_init")
    if x.shape != target.shape:
        raise ValueError(f"has shape {x.shape}, but the module's has {target.shape}")
    if isinstance(target, QuantizedTensor):
        return x if isinstance(x, QuantizedTensor) else _quantized_like(x, target)
    dtype = dtypes.float32 if isinstance(x, QuantizedTensor) else x.dtype
    changes_kind = assign and dtypes.is_inexact(dtype) != dtypes.is_inexact(target.dtype)
    if changes_kind or not dtypes.same_kind(dtype, target.dtype):
        raise TypeError(f"is {dtype}, but the module's is {target.dtype}")
    if not (assign or isinstance(target, UninitializedParameter) or target._array.flags.writeable):
        raise ValueError("is read-only in the module; assign=True replaces it")
    return x


def _quantized_like(x: Tensor, target: QuantizedTensor) -> QuantizedTensor:
    if not dtypes.is_float(x.dtype):  # such as bare codes, which would be taken for values
        raise TypeError(f"is {x.dtype}, but the module's is quantized, and needs floats or a QuantizedTensor")
    return quantize(x.to(target.device), target.scheme, target.axis, target.block_size, target.offset is None)


def _copy_aliases(ready: dict[Entry, Tensor | QuantizedTensor]) -> None:
    """Copy the values that an earlier store could change, as when a module's own tensors are swapped."""
    targets = (entry.value for entry in ready)
    written = {storage_of(x) for x in targets if not isinstance(x, QuantizedTensor | UninitializedParameter)}
    is_exposed = any(storage.exposed for storage in written)  # so that it may come back from another library
    for entry, x in ready.items():
        if isinstance(x, Tensor) and (storage_of(x) in written or (is_exposed and storage_of(x).exposed)):
            ready[entry] = x.copy()


def _store(entry: Entry, value: Tensor | QuantizedTensor, assign: bool) -> None:
    target = entry.value
    if isinstance(value, QuantizedTensor):
        # A float weight that is written to stays a parameter, which an optimizer may already hold.
        if entry.takes_codes and (assign or isinstance(target, QuantizedTensor | UninitializedParameter)):
            parts = (x.detach() if assign else Tensor(x, device=target.device) for x in value._parts)
            return entry.set(made(value._format, list(parts)))
        value = value.dequantize().astype(target.dtype, copy=False)
    if assign:
        replace(target, value.detach())
    elif isinstance(target, UninitializedParameter):
        replace(target, Tensor(value, target.dtype, device=target.device))
    else:
        target.detach()[...] = value.to(target.device)
    return None
