"""Fourier transforms.

The frequencies come from NumPy itself, and a transform that does not suit our kernel goes to pocketfft, as
NumPy's does. There a row shows only that the options are handled correctly. `tests/test_complex.py` has the
shapes that reach each radix of the kernel.
"""

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import FLOATS, INEXACT, Call, Row
from tests.samples.shapes import array_row, creation_row


def one_axis_calls(make):
    return [Call(make(12)), Call(make(3, 4), 6, 0, "ortho"), Call(make(3, 8), 5, norm="forward")]


def axes_calls(make):
    return [Call(make(3, 4)), Call(make(2, 3, 4), (4, 3), (2, 0), "ortho")]


def two_axes_calls(make):
    return [Call(make(2, 4, 6))]


def fft_row(name, calls, dtypes=None):
    takes_reals = name in ("rfft", "rfft2", "rfftn", "ihfft")
    bad = [(ValueError, Call(np.ones(4), norm="both"))]
    if takes_reals:
        bad.append((TypeError, Call([1j])))
    return Row(
        getattr(nbt.fft, name),
        getattr(np.fft, name),
        calls,
        dtypes or (FLOATS if takes_reals else INEXACT),
        order=2,
        bad=bad,
        halves=False,
    )


ROWS = [
    *(fft_row(name, one_axis_calls) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(fft_row(name, axes_calls) for name in ("fftn", "ifftn", "rfftn", "irfftn")),
    *(fft_row(name, two_axes_calls, ("float64",)) for name in ("fft2", "ifft2", "rfft2", "irfft2")),
    creation_row(nbt.fft.fftfreq, np.fft.fftfreq, Call(5), Call(4, 0.1), bad=[(ValueError, Call(0))]),
    creation_row(nbt.fft.rfftfreq, np.fft.rfftfreq, Call(5), Call(4, 0.1)),
    array_row(nbt.fft.fftshift, np.fft.fftshift, (3, 4), [], [0], bad=[(AxisError, 2)]),
    array_row(nbt.fft.ifftshift, np.fft.ifftshift, (3, 4), [], [0]),
]
