"""The two parts of logsumexp, for cross entropy."""

from __future__ import annotations

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import rows
from nbtensor._kernels.cuda.row_kernel import powers
from nbtensor._kernels.scalar.fold import extreme_of, summing
from nbtensor._kernels.scalar.program import Program
from nbtensor._kernels.scalar.recipe import Recipe, Stage


def peak_and_log_sum(x: DeviceArray, axes: Shape) -> list[DeviceArray]:
    maximum, log_sum = extreme_of(Program((x.dtype,)), True), summing(powers(x.dtype), "log(x)", float64)
    return rows.run(Recipe((Stage(maximum, (0,)), Stage(log_sum, (0, 1))), kept=(1, 2)), [x], axes)
