"""Quantizing shards to the same codes that they would have as one tensor.

A scale that spans shards depends only on their minima and maxima, so only those are transferred.
"""

from __future__ import annotations

from typing import Any, Literal

import dask.array
from distributed import Client, Future, wait

import nbtensor as nbt
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.state import TensorLike
from nbtensor.distributed._shards import Lazy, Shards, client_for, lazy, row_shards, task, tree_reduce
from nbtensor.quant._coding import CLIP_RATIOS
from nbtensor.quant._format import Format

Options = dict[str, Any]


def quantize(
    x: Shards,
    scheme: str,
    axis: Axes = -1,
    block_size: int | None = None,
    symmetric: bool = True,
    *,
    clip: float | Literal["mse"] = 1.0,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    client: Client | None = None,
) -> list[Future]:
    """Quantize a Dask array or a list of shards, and return a future for each shard.

    The codes are those that `quant.quantize` gives for all the rows together. The results stay on their
    workers, where `nearest` can search them. Once they are gathered, `quant.concat` joins them. A given
    `scale` and `offset` apply to every shard.

    Parameters
    ----------
    x
        A Dask array, which is split along its first axis, or a list of futures, delayed values or tensors.
    scheme, axis, block_size, symmetric, clip, scale, offset
        See `quant.quantize`.
    client
        The Dask client to run on. The default is the current one.

    Examples
    --------
    >>> shards = nbt.distributed.quantize([nbt.Tensor([1.0, 2.0]), nbt.Tensor([127.0])], "int8", axis=None)
    >>> nbt.quant.concat(shard.result() for shard in shards).codes
    Tensor([  1,   2, 127], dtype=int8)
    """
    dask_client, shards = client_for("quantize", client), row_shards(x, "quantize")
    if isinstance(x, dask.array.Array):
        shapes = [(rows, *x.shape[1:]) for rows in x.chunks[0]]
    else:
        shapes = dask_client.gather(dask_client.compute([task(_shape, shard) for shard in shards]))
    if len({shape[1:] for shape in shapes}) > 1 or not all(shapes):
        raise ValueError(
            "quantize: the shards must have at least one axis, and differ only in their number of rows, "
            f"but their shapes are {shapes!r:.200}"
        )
    form = Format.of(scheme, shapes[0], axis, block_size, not symmetric or offset is not None, "quantize")
    if 0 in form.axes and any(shape[0] % (form.block_size or 1) for shape in shapes[:-1]):
        raise ValueError(
            f"quantize: each shard but the last must end with a whole block of {form.block_size} rows, but "
            f"the shards have {[shape[0] for shape in shapes]!r:.200} rows; rechunk them"
        )
    options = lazy(
        {"scheme": scheme, "axis": form.axes, "block_size": block_size, "symmetric": symmetric}
        | {"clip": clip, "scale": scale, "offset": offset}
    )
    nonempty = [shard for shard, shape in zip(shards, shapes, strict=True) if 0 not in shape]
    if 0 in form.axes and form.block_size is None and scale is None and offset is None and nonempty:
        options = _with_scales(nonempty, options, clip == "mse")
    futures = dask_client.compute([task(_quantize_shard, shard, options) for shard in shards])
    wait(futures)
    failed = [future for future in futures if future.status == "error"]
    dask_client.gather(failed)  # raises any worker's exception
    return futures


def _with_scales(shards: list[Lazy], options: Lazy, search_clip: bool) -> Lazy:
    """Return `options` with scales that span all the shards. If `search_clip`, try every clipping ratio."""
    extremes = tree_reduce(_extremes, [task(_extremes, [shard], options) for shard in shards], options)
    if not search_clip:
        return task(_with_measured_scales, extremes, options)
    choices = task(_choices, extremes, options)
    return task(_best_choice, choices, tree_reduce(sum, [task(_errors, shard, choices) for shard in shards]))


def _shape(shard: Any) -> Shape:
    return nbt.asarray(shard).shape


def _quantize_shard(shard: Any, options: Options) -> nbt.quant.QuantizedTensor:
    return nbt.quant.quantize(shard, **options)


def _extremes(parts: list[Any], options: Options) -> nbt.Tensor:
    """Return two rows: the minimum and the maximum of each group."""
    extremes = [
        extreme(part, options["axis"], keepdims=True) for part in parts for extreme in (nbt.min, nbt.max)
    ]
    bounds = nbt.concat(extremes).astype(nbt.float32)
    if not nbt.isfinite(bounds).all():
        raise ValueError("quantize: every value must be finite as a float32, and one in a shard is not")
    return nbt.stack([bounds.min(0), bounds.max(0)])


def _with_measured_scales(extremes: nbt.Tensor, options: Options) -> Options:
    measured = _quantize_shard(extremes, options)
    return options | {"clip": 1.0, "scale": measured.scale, "offset": measured.offset}


def _choices(extremes: nbt.Tensor, options: Options) -> list[Options]:
    return [_with_measured_scales(extremes, options | {"clip": ratio}) for ratio in CLIP_RATIOS]


def _errors(shard: Any, choices: list[Options]) -> nbt.Tensor:
    x = nbt.asarray(shard).astype(nbt.float32, copy=False).astype(nbt.float64)
    differences = (_quantize_shard(shard, options).dequantize() - x for options in choices)
    return nbt.stack(
        [(difference * difference).sum(choices[0]["axis"], keepdims=True) for difference in differences]
    )


def _best_choice(choices: list[Options], errors: nbt.Tensor) -> Options:
    best = errors.argmin(0, keepdims=True)
    names = [name for name in ("scale", "offset") if choices[0][name] is not None]
    return choices[0] | {
        name: nbt.take_along_axis(nbt.stack([options[name] for options in choices]), best, 0)[0]
        for name in names
    }
