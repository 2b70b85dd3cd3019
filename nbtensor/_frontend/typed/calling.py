"""Running a translation on the caller's arrays: directly and in place where possible, and else as an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base.devices import is_cuda
from nbtensor._base.diagnostics import GradientWarning, warn
from nbtensor._core.apply import check, common_device
from nbtensor._core.observers import observers
from nbtensor._core.state import as_tensor, wrap
from nbtensor._core.tracing import tracing
from nbtensor._frontend.typed.overlaps import Overlaps
from nbtensor._frontend.typed.translation import Translation
from nbtensor._njit.op import apply_routine, tracked_among
from nbtensor._ops import write
from nbtensor._tensor import Tensor

Retranslate: TypeAlias = Callable[[tuple[tuple[int, int], ...]], Translation]


def call(translation: Translation, arrays: list[Any], numbers: list[Any], retranslate: Retranslate) -> Any:
    """Run `translation`, and return the function's result. `retranslate` is called if arguments overlap."""
    routine, tensors = translation.routine, [x for x in arrays if isinstance(x, Tensor)]
    is_observed = arrays and (tracing() is not None or observers() or (tensors and tracked_among(tensors)))
    data = [x._array if isinstance(x, Tensor) else x for x in arrays] if tensors else arrays
    for k, location in routine.written.items():
        if not data[k].flags.writeable:
            raise ValueError(
                f"njit: the function writes to `{translation.names[k]}`, which is read-only; pass a copy, as "
                "an array or a tensor. Lists are read-only here, as are the arguments of transforms such as "
                f"grad\n{location}"
            )
    if not is_observed and _can_run_in_place(data, routine.written):
        if tensors and routine.written:
            write.announce([x for k in routine.written if isinstance(x := arrays[k], Tensor)], "njit")
        found = routine.run_in_place(data, numbers, translation.count)
        return translation.returned([wrap(x) if tensors else x if x.ndim else x[()] for x in found], arrays)
    results: Sequence[Any] = _as_op(translation, arrays, numbers, retranslate)
    if not tensors and tracing() is None:
        results = [x._array if x.ndim else x._array[()] for x in results]
    return translation.returned(results, arrays)


def _can_run_in_place(data: Sequence[Any], written: Collection[int]) -> bool:
    """Return whether the machine code can work on these arrays directly, with no copies."""
    for x in data:
        if type(x) is not np.ndarray:
            return False
        if not ((flags := x.flags).c_contiguous and flags.aligned and x.dtype.isnative):
            return False
    for k in written:
        for j, x in enumerate(data):
            if j != k and np.may_share_memory(data[k], x):
                return False
    return True


def _as_op(
    translation: Translation, arrays: list[Any], numbers: list[Any], retranslate: Retranslate
) -> Sequence[Tensor]:
    """Run the function as an op on copies of the arrays that it writes, and then assign those copies back."""
    names, written, device = translation.names, [*translation.routine.written], translation.routine.device
    inputs = [as_tensor(x, "njit", device) for x in arrays]
    common_device(inputs, "njit")
    in_numpy = [k for k in written if not isinstance(arrays[k], Tensor)]
    for k in in_numpy:
        if is_cuda(device) or not (arrays[k].dtype.isnative and arrays[k].flags.aligned):
            raise TypeError(
                f"njit: the function writes to the NumPy array `{names[k]}`, which has to be copied for this "
                f"call, so the write would be lost; pass a tensor on {device}"
            )
    targets, overlaps = [inputs[k] for k in written], Overlaps(inputs, written, names)
    if overlaps.leaders:
        translation = retranslate(tuple(overlaps.leaders.items()))
        inputs, numbers = overlaps.merged_inputs(), numbers + overlaps.numbers
    inputs = [x.copy() if k in written and k not in overlaps.leaders else x for k, x in enumerate(inputs)]
    routine, count = translation.routine, translation.count
    found = apply_routine(routine, inputs, tuple(numbers))
    if translation.only_checks:
        check(found[0], lambda: None)
    if written:
        ends = zip(
            routine.written, found[count:], routine.varied_results(tracked_among(inputs))[count:], strict=True
        )
        buffers = {k: x if varies else x.detach() for k, x, varies in ends}
        sources = {k: overlaps.part(k, buffers) for k in written}
        for k in (k for k in in_numpy if sources[k].requires_grad):
            warn(
                f"njit: the function writes values that require gradients to the NumPy array `{names[k]}`, "
                "which cannot carry a gradient; wrap it with nbt.asarray",
                GradientWarning,
            )
        write.replace(targets, [*sources.values()], "njit")
    return found
