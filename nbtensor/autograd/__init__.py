"""Tools for graphs and gradients. The transforms, such as `grad`, are in `nbtensor` itself."""

from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.autograd._anomaly import detect_anomaly
from nbtensor.autograd._checkpoint import checkpoint
from nbtensor.autograd._gradcheck import gradcheck
from nbtensor.autograd._inspection import draw, leaves

__all__ = ["checkpoint", "detect_anomaly", "draw", "gradcheck", "leaves"]

_hint_module(globals())
