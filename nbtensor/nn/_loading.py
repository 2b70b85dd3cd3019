"""Loading a state dict into a module. Every entry is validated before any is stored."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes
from nbtensor._core.state import as_tensor, storage_of
from nbtensor._core.targets import empty_cache
from nbtensor._exchange.dlpack import from_dlpack
from nbtensor._tensor import Tensor
from nbtensor.nn._parameter import UninitializedParameter, replace_data
from nbtensor.nn._ties import StateEntry, entries_of, warn_of_broken_ties
from nbtensor.quant import QuantizedTensor, quantize
from nbtensor.quant._quantized_tensor import from_parts

if TYPE_CHECKING:
    from nbtensor.nn._module import Module

OPTIONAL_KEYS = ("num_batches_tracked",)  # many checkpoints leave these keys out


def load(module: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> tuple[list[str], list[str]]:
    """Load `state` into `module`, and return the missing keys and the unexpected keys."""
    entries = {name: entry for entry in entries_of(module) for name in entry.names}
    missing = [name for name in entries if name not in state and name.rpartition(".")[2] not in OPTIONAL_KEYS]
    unexpected = [name for name in state if name not in entries]
    problems = [f"{name!r} is missing" for name in missing if strict]
    problems += [f"{name!r} is not in the module" for name in unexpected if strict]
    ready: dict[StateEntry, Tensor | QuantizedTensor] = {}
    for name in (name for name in entries if name in state):
        try:
            ready[entries[name]] = _validate(state[name], entries[name].value, assign)
        except (TypeError, ValueError) as error:
            problems.append(f"{name!r} {error}")
    if problems:
        heading = f"load_state_dict: the state dict does not match the {type(module).__name__}:"
        raise RuntimeError("\n  ".join([heading, *problems]))
    if not assign:
        _copy_aliases(ready)
    before = {entry: weakref.ref(entry.value) for entry in ready}
    for entry, value in ready.items():
        _store(entry, value, assign)
    replaced = {entry: reference for entry, reference in before.items() if reference() is not entry.value}
    warn_of_broken_ties(replaced, "load_state_dict", "the old values")
    if any(isinstance(value, QuantizedTensor) for value in ready.values()):
        empty_cache()  # releases the memory of the replaced float weights
    return missing, unexpected


def _validate(value: Any, target: Tensor | QuantizedTensor, assign: bool) -> Tensor | QuantizedTensor:
    """Convert `value` to a tensor that can be stored in `target`, or raise if it does not match."""
    try:
        if hasattr(value, "__dlpack__") and hasattr(value, "detach") and not isinstance(value, Tensor):
            value = from_dlpack(value.detach())  # a PyTorch tensor, which NumPy cannot read if it is bfloat16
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
    if not dtypes.is_float(x.dtype):  # raw integer codes would be mistaken for values
        raise TypeError(f"is {x.dtype}, but the module's is quantized, and needs floats or a QuantizedTensor")
    return quantize(x.to(target.device), target.scheme, target.axis, target.block_size, target.offset is None)


def _copy_aliases(ready: dict[StateEntry, Tensor | QuantizedTensor]) -> None:
    """Copy the values that alias a target, as when a module's own tensors are swapped."""
    targets = (entry.value for entry in ready)
    written = {storage_of(x) for x in targets if not isinstance(x, QuantizedTensor | UninitializedParameter)}
    is_exposed = any(storage.exposed for storage in written)  # another library may alias exposed memory
    for entry, x in ready.items():
        if isinstance(x, Tensor) and (storage_of(x) in written or (is_exposed and storage_of(x).exposed)):
            ready[entry] = x.copy()


def _store(entry: StateEntry, value: Tensor | QuantizedTensor, assign: bool) -> None:
    target = entry.value
    if isinstance(value, QuantizedTensor):
        # Copying into a float weight keeps it a parameter, since an optimizer may already hold it.
        if entry.can_be_quantized and (
            assign or isinstance(target, QuantizedTensor | UninitializedParameter)
        ):
            parts = (x.detach() if assign else Tensor(x, device=target.device) for x in value._parts)
            return entry.set(from_parts(value._format, list(parts)))
        value = value.dequantize().astype(target.dtype, copy=False)
    if assign:
        replace_data(target, value.detach())
    elif isinstance(target, UninitializedParameter):
        replace_data(target, Tensor(value, target.dtype, device=target.device))
    else:
        target.detach()[...] = value.to(target.device)
    return None
