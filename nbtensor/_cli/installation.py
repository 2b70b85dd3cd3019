"""`nbtensor info` and `nbtensor warm`."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import stat
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

import nbtensor as nbt
from nbtensor._runtime import disk_cache, progress, thread_count, versions
from nbtensor._runtime.cuda import discovery

PACKAGES = ("numpy", "numba", "llvmlite", "scipy", "numba-cuda", "dask", "gguf")
FEATURES = ("avx", "avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512vnni", "neon", "dotprod", "sve")

# Each function takes a matrix. Kernels are not specialized by shape, but reducing or sorting along columns
# uses different ones.
COMMON: dict[str, Callable[[Any], Any]] = {
    "arithmetic": lambda x: (x + x.T) * (x - 1) / -x,
    "powers": lambda x: nbt.sqrt(abs(x)) + x**2 + nbt.square(x),
    "exp and log": lambda x: nbt.log(nbt.exp(x)),
    "activations": lambda x: x.relu() + x.tanh() + x.sigmoid(),
    "comparisons": lambda x: nbt.where((x > 0) & (x < 1) | (x == 2), nbt.maximum(x, 0), x.clip(0, 1)),
    "casts": lambda x: x.astype(nbt.float32) + x.T.copy().astype(nbt.float64),
    "sums": lambda x: x.sum() + x.sum(0) + x.sum(1) + x.mean() + x.mean(0) + x.mean(1),
    "max and min": lambda x: x.max() + x.min() + x.max(0) + x.max(1) + x.min(1) + x.argmax(1),
    "variance": lambda x: x.std() + x.std(0) + x.std(1),
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax() + x.log_softmax() + x.logsumexp(1),
    "norms": lambda x: nbt.normalize(x) + nbt.linalg.vector_norm(x, axis=1),
    "indexing": lambda x: x[x > 0].sum() + x[nbt.arange(len(x), device=x.device)],
    "sorting": lambda x: nbt.sort(x) + x.argsort() + nbt.sort(x.ravel())[0] + x.ravel().argsort()[0],
    "top-k": lambda x: x.top_k(5).values,
    "products": lambda x: x @ x + x @ x[0],
    "search": lambda x: nbt.nearest(x, x, 5).values + nbt.nearest(x[0], x, 5, "cosine").values,
    "int8": lambda x: (
        nbt.quant.linear(x, q := nbt.quant.quantize(x, "int8"))[:, :5]
        + nbt.nearest(x, q, 5).values
        + q.dequantize()[:, :5]
    ),
}
SIDE = 512  # the matrix is large enough to take the compiled kernels, and not NumPy's loops


def info() -> None:
    name, features = disk_cache.processor()
    rows = {
        "nbtensor": nbt.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "Packages": ", ".join(filter(None, map(_version, PACKAGES))),
        "CPU": " ".join([name, *(known for known in FEATURES if f"+{known}" in features.split(","))]),
        "Threads": f"{nbt.get_num_threads()} of {thread_count.available_cores()} cores",
        "Cache": _cache(),
        "GPU": _gpus(),
    }
    if mismatch := versions.mismatch(*versions.BOUNDS):
        rows["Problem"] = mismatch
    for label, text in rows.items():
        print(f"{label:10}{text}")


def warm(dtypes: Sequence[str], device: str) -> None:
    """Compile the common ops and their gradients, and make the cached kernels readable by all users."""
    device = nbt.empty(0, device=device).device
    folder = disk_cache.directory()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written; set NBTENSOR_CACHE_DIR to a directory that can")
    values = np.random.default_rng(0).standard_normal((SIDE, SIDE))
    progress.silence()  # the progress bar replaces those messages
    with tqdm([(dtype, name) for dtype in dtypes for name in COMMON], unit="op", disable=None) as bar:
        for dtype, name in bar:
            bar.set_description(f"{dtype} {name}")
            x = nbt.Tensor(values, getattr(nbt, dtype), device=device)
            COMMON[name](x)
            COMMON[name](x.requires_grad_()).sum().backward()
    for path, status in [(folder, folder.stat()), *disk_cache.files()]:
        if not hasattr(os, "geteuid") or status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) | (0o055 if path == folder else 0o044))
    print(_cache())


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _cache() -> str:
    try:
        folder, sizes = disk_cache.directory(), [status.st_size for _, status in disk_cache.files()]
    except disk_cache.CACHE_ERRORS as error:
        return f"none ({error}); set NBTENSOR_CACHE_DIR"
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    remark = "" if existing.is_dir() and os.access(existing, os.W_OK) else ", not writable"
    used = f"{sum(sizes) / 1e6:.1f} of {disk_cache.limit() / 1e6:,.0f} MB"
    return f"{folder}: {len(sizes):,} kernels, {used}{remark}"


def _gpus() -> str:
    try:
        nbt.empty(0, device="cuda")
    except (ImportError, RuntimeError) as error:
        return f"none ({error})"
    names = [nbt.cuda.device_name(f"cuda:{k}") for k in range(discovery.count())]
    return ", ".join(names)
