"""The table of op samples, like PyTorch's OpInfo. Every public op needs a row, which `row.py` describes.

Each module here that has a list named `ROWS` adds it to `TABLE`. These tests run on every row:

- `tests/ops/test_samples.py`: values against the reference, half precision, finite differences and bad input.
- `tests/fusion/test_samples.py`: `fuse` against eager code.
- `tests/control/test_samples.py`: `vmap` and forward mode.
- `tests/cuda/test_table.py`: CUDA against the reference and the CPU.

Where an op calls NumPy's own loop, as most do on small arrays, NumPy is no independent reference: the row
then shows only that shapes, dtypes and options are handled correctly. So the values are also tested with the
thresholds of `tests/paths.py`, which send the same small arrays through our kernels.
"""

import importlib
import pkgutil

FAMILIES = [importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)]
TABLE = [row for family in FAMILIES for row in getattr(family, "ROWS", ())]
