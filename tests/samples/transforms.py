import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import FLOATS, INEXACT, Call, Row
from tests.samples.shapes import new, on


def along(make):
    return [Call(make(12)), Call(make(3, 4), 6, 0, "ortho"), Call(make(3, 8), 5, norm="forward")]


def over(make):
    return [Call(make(3, 4)), Call(make(2, 3, 4), (4, 3), (2, 0), "ortho")]


def planes(make):
    return [Call(make(2, 4, 6))]


def transform(name, calls, dtypes=None):
    real = name in ("rfft", "rfft2", "rfftn", "ihfft")
    bad = [(ValueError, Call(np.ones(4), norm="both")), *[(TypeError, Call([1j]))] * real]
    return Row(
        getattr(nbt.fft, name),
        getattr(np.fft, name),
        calls,
        dtypes or (FLOATS if real else INEXACT),
        2,
        bad,
        halves=False,
    )


ROWS = [
    *(transform(name, along) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(transform(name, over) for name in ("fftn", "ifftn", "rfftn", "irfftn")),
    *(transform(name, planes, ("float64",)) for name in ("fft2", "ifft2", "rfft2", "irfft2")),
    new(nbt.fft.fftfreq, np.fft.fftfreq, Call(5), Call(4, 0.1), bad=[(ValueError, Call(0))]),
    new(nbt.fft.rfftfreq, np.fft.rfftfreq, Call(5), Call(4, 0.1)),
    on(nbt.fft.fftshift, np.fft.fftshift, (3, 4), [], [0], bad=[(AxisError, 2)]),
    on(nbt.fft.ifftshift, np.fft.ifftshift, (3, 4), [], [0]),
]
