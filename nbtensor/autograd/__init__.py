"""Tools for inspecting and checking gradients. The transforms, such as `grad`, are in `nbtensor` itself."""

# For a reader of the source: the backward pass itself is in `_reverse`. Here, start with `_transforms`
# (`grad`, `vjp`, `jvp`), which are thin wrappers of `_evaluation`, and go on to `_sweep`, which is forward
# mode. `_custom`, `_checkpoint`, `_anomaly`, `_gradcheck` and `_inspection` each hold one independent tool.

from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.autograd._anomaly import detect_anomaly
from nbtensor.autograd._checkpoint import checkpoint
from nbtensor.autograd._gradcheck import gradcheck
from nbtensor.autograd._inspection import draw, leaves

__all__ = ["checkpoint", "detect_anomaly", "draw", "gradcheck", "leaves"]

_hint_module(globals())
