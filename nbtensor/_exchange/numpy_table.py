"""Which of our functions serves each of NumPy's. By default it is the one of the same name.

A lambda adapts NumPy's parameters where ours differ. A call that does not fit its entry is left to NumPy.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._exchange import numpy_writers
from nbtensor._exchange.numpy_dispatch import needs_our_ops
from nbtensor._ops import formulas, polynomials, rearrangement
from nbtensor._ops.elementwise import RECORDS
from nbtensor._ops.layout import permute_to_order

# The module that gathers all the ops is above this one, and is complete before any tensor reaches NumPy.
nbt: Any = importlib.import_module("nbtensor")

_NOT_DISPATCHED = ("can_cast", "matrix_rank", "save")  # NumPy's run, although we have these names too
_SPLITS = "array_split dsplit hsplit split vsplit"

# NumPy serves these functions where it can, since it returns scalars, and has its own dtypes and order for
# ties. An elementwise op says the same with `numpy_first` in its record.
_NUMPY_FIRST = {
    nbt: "average convolve corrcoef correlate cov digitize divmod fix float_power inner kron linspace "
    "nan_to_num polyval select vdot",
    numpy_writers: " ".join(numpy_writers.WRITERS),
    formulas: "ediff1d matvec ptp unwrap vecmat",
    polynomials: "poly polyadd polyder polyfit polyint polymul polysub vander",
    rearrangement: "apply_along_axis apply_over_axes choose compress delete diagflat extract insert "
    "partition piecewise resize rollaxis trim_zeros union1d unique",
}

SCIPY_UFUNCS = {name: getattr(nbt.special, name) for name in nbt.special.__all__}

# Those of SciPy's ufuncs that are also in our main namespace serve every dtype.
_MAIN = {inspect.unwrap(x) for x in vars(nbt).values() if inspect.isfunction(x)}
SCIPY_ALWAYS_OURS = {name for name, ours in SCIPY_UFUNCS.items() if inspect.unwrap(ours) in _MAIN}


def _if_needed(ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ours` to serve only tensors that are tracked, traced or on a GPU, and leave others to NumPy."""

    @functools.wraps(ours)
    def call(*arguments: Any, **options: Any) -> Any:
        if not needs_our_ops([*arguments, *options.values()]):
            raise TypeError(f"{ours.__name__}: NumPy serves these tensors")
        return ours(*arguments, **options)

    call.defers = True  # type: ignore[attr-defined]  # for the page that lists these
    return call


def _namesakes(theirs: Any, ours: Any) -> dict[Any, Callable[..., Any]]:
    """Pair each function of a NumPy module that dispatches with our public function of the same name."""
    pairs = {}
    for name in ours.__all__:
        function = vars(theirs).get(name)
        if isinstance(function, np.ufunc | type(np.sum)) and name not in _NOT_DISPATCHED:
            own = getattr(ours, name)
            record = RECORDS.get(own.__name__)
            pairs[function] = _if_needed(own) if record and record.numpy_first else own
    return pairs


def _as_list(ours: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(ours)(lambda *arguments, **options: list(ours(*arguments, **options)))


def _real_if_all_are(a: Any, values: Any, *rest: Any) -> list[Any]:
    """Return real results if a real matrix has only real eigenvalues, as NumPy does."""
    is_real = a.dtype.kind != "c" and not values.imag.any()
    return [x.real if is_real else x for x in (values, *rest)]


def _eig(a: Any) -> Any:
    found = nbt.linalg.eig(a)
    return found._make(_real_if_all_are(a, *found))


def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    """NumPy gives no residuals at less than full rank."""
    fit = nbt.linalg.lstsq(a, b, rcond)
    return fit if fit.rank == np.shape(a)[-1] else fit._replace(residuals=fit.residuals[:0])


TABLE: dict[Any, Callable[..., Any]] = {
    **_namesakes(np, nbt),
    **_namesakes(np.linalg, nbt.linalg),
    **{getattr(np.fft, name): getattr(nbt.fft, name) for name in nbt.fft.__all__},
    **{getattr(np, name): _as_list(getattr(nbt, name)) for name in _SPLITS.split()},
    **{
        getattr(np, name): _if_needed(getattr(home, name))
        for home, names in _NUMPY_FIRST.items()
        for name in names.split()
        if hasattr(np, name)  # matvec and vecmat need NumPy 2.2
    },
    np.clip: lambda a, a_min=None, a_max=None, **rest: nbt.clip(a, **{"min": a_min, "max": a_max, **rest}),
    np.lib.stride_tricks.sliding_window_view: nbt.sliding_window_view,
    np.linalg.cond: _if_needed(nbt.linalg.cond),
    np.linalg.eig: _if_needed(_eig),
    np.linalg.eigvals: _if_needed(lambda a: _real_if_all_are(a, nbt.linalg.eigvals(a))[0]),
    np.linalg.lstsq: _if_needed(_lstsq),
    np.linalg.multi_dot: _if_needed(nbt.linalg.multi_dot),
    np.linalg.outer: lambda x1, x2, /: nbt.outer(nbt.reshape(x1, len(x1)), nbt.reshape(x2, len(x2))),
    np.linalg.pinv: lambda a, *, rtol=1e-15: nbt.linalg.pinv(a, rtol=rtol),
    np.linalg.svd: lambda a, full_matrices=True, compute_uv=True: (
        nbt.linalg.svd(a, full_matrices) if compute_uv else nbt.linalg.svdvals(a)
    ),
    np.linalg.tensorinv: _if_needed(formulas.tensorinv),
    np.linalg.tensorsolve: _if_needed(formulas.tensorsolve),
    np.ndim: lambda a: a.ndim,
    np.ravel: lambda a, order="C": nbt.ravel(permute_to_order(a, order, "ravel")),
    np.reshape: lambda a, /, shape, order="C", *, copy=None: a.reshape(shape, order=order, copy=copy),
    np.shape: lambda a: a.shape,
    np.size: lambda a: a.size,
    np.where: lambda condition, *choices: (
        nbt.where(condition, *choices) if choices else nbt.nonzero(condition)
    ),
}
