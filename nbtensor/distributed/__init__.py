"""Search, quantization and gradients over shards on a Dask cluster. It needs the `dask` extra."""

import importlib.util as _util

if not (_util.find_spec("dask") and _util.find_spec("distributed")):
    raise ImportError('nbtensor.distributed needs Dask: pip install "nbtensor[dask]"')

from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.distributed._chunks import as_tensor_chunks
from nbtensor.distributed._gradients import value_and_grad
from nbtensor.distributed._quantize import quantize
from nbtensor.distributed._search import nearest, top_k

__all__ = ["as_tensor_chunks", "nearest", "quantize", "top_k", "value_and_grad"]

_hint_module(globals())
