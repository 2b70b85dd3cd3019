"""What depends on the operating system: threads, processes, shared memory and files."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from tests.platforms.check import check, normal, single, wide

X = normal(300, 257)


def _work(x):
    return nbt.exp(x).sum(0)


@check()
def threads():
    nbt.set_num_threads(1)
    alone = _work(X).numpy()
    yield alone, single(np.exp(wide(X)).sum(0))
    nbt.set_num_threads(4)
    with ThreadPoolExecutor(3) as pool:
        for total in pool.map(_work, [X] * 12):
            yield total, alone, 0


def _fill(table):
    table[1] = _work(X)


@check()
def worker_processes():
    """A child of a fork starts its own threads. Windows has neither forks nor shared tensors."""
    expected = _work(X).numpy()
    for method in ("spawn", "fork") if sys.platform == "linux" else ("spawn",):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            yield pool.submit(_work, Tensor(X)).result(), expected, 0
            if sys.platform != "win32":
                pool.submit(_fill, table := nbt.to_shared(nbt.zeros((2, 257), nbt.float32))).result()
                yield table, [np.zeros_like(expected), expected], 0


@check()
def files():
    with tempfile.TemporaryDirectory() as folder:
        path, quantized = Path(folder, "modèle.safetensors"), nbt.quant.quantize(X, "int8")
        nbt.save(path, {"x": Tensor(X), "q": quantized})
        yield nbt.load(path)["q"].dequantize(), quantized.dequantize().numpy(), 0
        mapped = nbt.load(path, mmap=True)["x"]
        nbt.save(path, {"x": mapped + 1})
        yield mapped.copy(), X, 0
        yield nbt.load(path)["x"], X + 1, 0
        del mapped
        np.savez(Path(folder, "arrays.npz"), x=X)
        yield nbt.load(Path(folder, "arrays.npz"), mmap=True)["x"].copy(), X, 0
        assert sorted(x.name for x in Path(folder).iterdir()) == ["arrays.npz", path.name]
