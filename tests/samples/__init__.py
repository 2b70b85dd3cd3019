"""The table of op samples, which drives the generic tests in `tests/ops`. Every public op needs a row."""

import importlib
import pkgutil

FAMILIES = [importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)]
TABLE = [row for family in FAMILIES for row in getattr(family, "ROWS", ())]
