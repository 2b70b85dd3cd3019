"""Write docs/numpy.md, which says what each of NumPy's numerical functions does with tensors."""

import inspect
import operator
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor._exchange.numpy_table import TABLE
from tools.numpy_calls import CALLS, MATRIX, inexact_parts

PAGE = Path(__file__).parents[1] / "docs" / "numpy.md"
MODULES = {"": np, "fft.": np.fft, "linalg.": np.linalg, "lib.stride_tricks.": np.lib.stride_tricks}
DIFFERENTIABLE, NATIVE, PASSED = "Differentiable", "Native", "Passed to NumPy"

# Functions for text, files, dates, dtypes and memory, and those that NumPy 2.5 has dropped.
NOT_NUMERICAL = """
    array2string array_repr array_str base_repr binary_repr broadcast_shapes busday_count busday_offset
    can_cast common_type datetime_as_string datetime_data einsum_path format_float_positional
    format_float_scientific from_dlpack frombuffer fromfile frompyfunc fromregex fromstring genfromtxt
    get_include get_printoptions getbufsize geterr geterrcall info is_busday iscomplexobj isdtype isfortran
    isnat isrealobj isscalar issubdtype iterable load loadtxt may_share_memory min_scalar_type mintypecode
    nested_iters printoptions promote_types result_type row_stack save savetxt savez savez_compressed
    set_printoptions setbufsize seterr seterrcall shares_memory show_config show_runtime test typename
"""

TEXT = """# NumPy's functions

You can call NumPy's functions on a tensor, as in `np.sum(t)`, and most of them are differentiable. This page
lists what each one does. `make docs` generates it by trying the calls.

| Status | Functions | Meaning |
|---|---|---|
| Differentiable | {0} | Gives tensors and keeps the graph. A test checks a call against NumPy, and its \
gradient against finite differences |
| Native | {1} | Runs in nbtensor too, but gives no gradient. Step functions such as `floor` give zeros |
| Passed to NumPy | {2} | Runs on the tensor's memory, on the CPU only. If that would drop a gradient, it \
raises TypeError |

Aliases share a row, and count once. A call with an option that nbtensor lacks, such as
`order="F"`, is passed to NumPy as well. See also [Other libraries](exchange.md#numpys-functions) and
[Coming from NumPy](differences.md).

A star means that NumPy runs the function itself if the tensors need no gradient, are on the CPU and are not
being traced. Otherwise nbtensor runs it, and then `partition` sorts fully, `polymul` keeps leading zeros, and
8-bit integers give float32, not float16.

The shapes within `compress`, `extract`, `piecewise`, `trim_zeros`, `union1d` and the `unique` family depend
on values. Where a tensor decides them, [`fuse`](fusion.md) runs the function eagerly, and `vmap` raises.

## Functions that take tensors

| NumPy | Status | In `nbtensor` |
|---|---|---|
{rows}

## Functions that NumPy does not dispatch

These return NumPy arrays, whatever they are passed. To get a tensor, call the same name in `nbtensor`:

{twins}

These have no counterpart in `nbtensor`, so wrap the result in `nbt.asarray`:

{others}
"""


def functions() -> Iterator[tuple[str, Any]]:
    for prefix, module in MODULES.items():
        for name in sorted({*getattr(module, "__all__", vars(module))} - {*NOT_NUMERICAL.split()}):
            value = getattr(module, name)
            if callable(value) and not inspect.isclass(value) and not name.startswith("_"):
                yield prefix + name, value


def dispatches(function: Any) -> bool:
    return isinstance(function, np.ufunc) or type(function) is type(np.sum)


def gives_gradient(name: str) -> bool:
    """Return whether a nonzero gradient flows through the function's call in `CALLS`."""
    x = nbt.Tensor(MATRIX, requires_grad=True)
    try:
        parts = inexact_parts(CALLS[name](operator.attrgetter(name)(np), x))
        return bool(nbt.sin(nbt.concat(parts, None)).real.sum().gradient(x)[0].any())
    except (TypeError, RuntimeError):
        return False


def synonyms() -> list[list[str]]:
    """Return the names that NumPy dispatches, grouped by the function that implements them."""
    groups: dict[Any, list[str]] = {}
    for name, function in functions():
        if dispatches(function):
            groups.setdefault(inspect.unwrap(TABLE.get(function)) or function, []).append(name)
    return list(groups.values())


def status(names: list[str]) -> str:
    if any(gives_gradient(name) for name in names if name in CALLS):
        return DIFFERENTIABLE
    return NATIVE if operator.attrgetter(names[0])(np) in TABLE else PASSED


def namesakes(names: list[str]) -> list[str]:
    """Return the names that nbtensor exports too, in its own spelling."""
    own = [name.removeprefix("lib.stride_tricks.") for name in names]
    homes = [getattr(nbt, name.rpartition(".")[0], nbt) for name in own]
    return [name for name, home in zip(own, homes, strict=True) if name.rpartition(".")[2] in home.__all__]


def row(names: list[str], label: str) -> str:
    ours = TABLE.get(operator.attrgetter(names[0])(np))
    numpy_may_run_it = ours is None or hasattr(ours, "defers")
    star = "*" if label != PASSED and numpy_may_run_it else ""
    return f"| {_code_list(names)} | {label}{star} | {_code_list(namesakes(names))} |"


def _code_list(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    statuses = [(names, status(names)) for names in synonyms()]
    totals = Counter(label for _, label in statuses)
    rest = [name for name, function in functions() if not dispatches(function)]
    twins = namesakes(rest)
    return TEXT.format(
        *(totals[label] for label in (DIFFERENTIABLE, NATIVE, PASSED)),
        rows="\n".join(row(*pair) for pair in statuses),
        twins=textwrap.fill(_code_list(twins), 110),
        others=textwrap.fill(_code_list([name for name in rest if name not in twins]), 110),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
