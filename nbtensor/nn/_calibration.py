"""Measuring, on sample inputs, how much an error in each weight changes a module's output.

An error `e` in row `i` of a weight adds `(g[i] * (e @ x)) ** 2` to the metric for a layer input `x`. Here `g`
is the gradient of a random projection of the module's output, with respect to the layer's output. Assuming
that each row gets the same fraction of `g` for all inputs, a weight needs only one Gram matrix: that of its
inputs, weighted by the norms of `g`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor._base import dtypes, trees
from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._base.dtypes import float32
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import no_grad, recording
from nbtensor._core.node import Node, ancestry
from nbtensor._core.observers import Observer, observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.creation import eye, zeros
from nbtensor._ops.index import index_add
from nbtensor._ops.selection import where
from nbtensor._reverse.walk import Walk
from nbtensor._tensor import Tensor
from nbtensor.nn._linear import Embedding
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import UninitializedParameter
from nbtensor.nn._ties import StateEntry, tensors_in
from nbtensor.random import Generator

# The most memory for Gram matrices at one time. A model that needs more reruns its batches for each group.
GRAM_BYTES = 1 << 30
# The fraction of a Gram matrix that weights all inputs equally, since one projection's gradient is noisy.
UNIFORM_FRACTION = 0.1


class Sensitivity(NamedTuple):
    """An error `e` in row `i` of a weight is estimated to cost ``rows[i] * e @ gram @ e``."""

    gram: Tensor
    rows: Tensor | None  # None if no gradient came from the output


def batches_of(calibration: Any) -> list[Any]:
    if hasattr(calibration, "shape") or isinstance(calibration, Mapping):
        return [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str):
        raise TypeError(f"quantize: calibration must be batches of inputs, not {calibration!r:.60}")
    if not (batches := list(calibration)):
        raise ValueError("quantize: calibration has no batches")
    return batches


def groups_of(entries: Iterable[StateEntry]) -> Iterator[list[StateEntry]]:
    """Split the weights into consecutive groups whose Gram matrices fit in `GRAM_BYTES`."""
    group, used = list[StateEntry](), 0
    for entry in entries:
        size = float32.itemsize * entry.value.shape[1] ** 2
        if group and used + size > GRAM_BYTES:
            yield group
            group, used = [], 0
        group.append(entry)
        used += size
    yield group


def measure_sensitivities(
    module: Module, entries: Sequence[StateEntry], batches: Sequence[Any], metric: str | None
) -> tuple[dict[StateEntry, Sensitivity], str | None]:
    """Return the sensitivity of each of `entries` that the batches use, and the metric.

    If `metric` is None, it is inferred from the module's output.
    """
    accumulators, random, count = dict[StateEntry, _Accumulator](), Generator(0), 0
    with _calibrating(module, entries, batches):
        for batch in batches:
            with recording(True), observed_by(observer := _UseObserver(entries)):
                outputs = _outputs(module, batch)
            metric = metric or (_metric_for(module, outputs[0]) if outputs else None)
            with no_grad():
                seeds, terms = _seeds(outputs, metric, random)
                count += terms
                nodes = {use.node for use in observer.uses if use.node}
                gradients = _gradients(seeds, nodes)
                del outputs, seeds
                while observer.uses:
                    entry, x, node = observer.uses.pop()
                    if entry not in accumulators:
                        accumulators[entry] = _Accumulator(entry.value)
                    accumulators[entry].add(x, gradients.pop(node, None))  # type: ignore[arg-type]
    return {entry: accumulators.pop(entry).sensitivity(count) for entry in list(accumulators)}, metric


@contextlib.contextmanager
def _calibrating(module: Module, entries: Sequence[StateEntry], batches: Sequence[Any]) -> Iterator[None]:
    """Put the module in eval mode, and make its weights require gradients so the graph reaches each layer.

    On exit, tensors that did not require gradients before are detached again. That includes any cache that
    the module has written.
    """
    training = [inner for inner in module.modules() if inner.training]
    held = [*batches, *map(vars, module.modules())]
    required_grad = {x for x in tensors_in(held, in_objects=True) if x.requires_grad}
    try:
        for inner in training:
            inner.training = False
        for entry in entries:
            entry.value.requires_grad_()
        yield
    finally:
        for inner in training:
            inner.training = True
        for x in tensors_in(held, in_objects=True):
            if x.requires_grad and x not in required_grad and not isinstance(x, UninitializedParameter):
                x._node = None
                if x._base is not None and x._base not in required_grad:  # the view would inherit it
                    x._base._node = None


def _outputs(module: Module, batch: Any) -> list[Tensor]:
    if isinstance(batch, Mapping):
        result = module(**batch)
    else:
        result = module(*batch) if isinstance(batch, tuple) else module(batch)
    leaves = trees.leaves_of(getattr(result, "logits", result))
    return [x for x in leaves if isinstance(x, Tensor) and x.requires_grad and dtypes.is_float(x.dtype)]


def _gradients(seeds: dict[Node, Tensor], nodes: set[Node]) -> dict[Node, Tensor]:
    """Backpropagate to `nodes`. An inference-only module that overwrites saved values gives no gradients."""
    try:
        return Walk(ancestry(list(seeds)), nodes).run(seeds, free=True) if seeds else {}
    except RuntimeError as error:
        warn(
            f"quantize: calibration uses the layers' inputs alone, since the backward pass failed: {error}",
            NbtensorWarning,
        )
        return {}


def _metric_for(module: Module, output: Tensor) -> str:
    """Return "kl" if the output looks like a language model's logits, with one value per embedding row."""
    sizes = [(inner.num_embeddings,) for inner in module.modules() if isinstance(inner, Embedding)]
    return "kl" if output.shape[-1:] in sizes else "mse"


def _seeds(outputs: list[Tensor], metric: str | None, random: Generator) -> tuple[dict[Node, Tensor], int]:
    """Return random cotangents whose covariance is half the metric's Hessian, and the metric's term count.

    For KL, the gradient at a sampled label would also work, but random signs on all the classes have far
    lower variance.
    """
    seeds, terms = {}, 0
    for x in outputs[: 1 if metric == "kl" else None]:
        seed = where(
            random.random(x.shape, dtype=float32, device=x.device) < 0.5, float32.type(-1), float32.type(1)
        )
        if metric == "kl":
            if not x.ndim or x.shape[-1] < 2:
                raise ValueError(f"quantize: metric='kl' needs logits along a last axis, not shape {x.shape}")
            probabilities = x.astype(float32, copy=False).softmax(-1)
            seed *= (probabilities / 2).sqrt()
            seed -= probabilities * seed.sum(-1, keepdims=True)
        if (node := node_of(x)) is not None and node not in seeds:
            seeds[node] = seed.astype(x.dtype, copy=False)
            terms += x.size // x.shape[-1] if metric == "kl" else x.size
    return seeds, terms


class _UseObserver(Observer):
    """An observer that records every `linear` and `embedding` op on the weights, in whichever module."""

    def __init__(self, entries: Sequence[StateEntry]) -> None:
        self.weights = {entry.value: entry for entry in entries}
        self.uses: list[_Use] = []

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if primitive.name in ("linear", "embedding"):
            weight, x = inputs[:2] if primitive.name == "embedding" else (inputs[1], inputs[0])
            if weight in self.weights and weight.size and x.size:
                with no_grad(), observed_by():  # a copy, since the module may go on to overwrite it
                    self.uses.append(_Use(self.weights[weight], x.copy(), node))
        elif (
            (primitive.view or primitive.name == "copy")
            and inputs[0] in self.weights
            and out.shape[1:] == inputs[0].shape[1:]
        ):  # a subset of the weight's rows, or a cast
            self.weights[out] = self.weights[inputs[0]]


class _Use(NamedTuple):
    entry: StateEntry
    x: Tensor  # the layer's inputs, or an embedding's indices
    node: Node | None


class _Accumulator:
    """Accumulates one weight's statistics. Uses without a gradient count only if no use has one."""

    def __init__(self, weight: Tensor) -> None:
        (rows, width), device = weight.shape, weight.device
        self.gram, self.rows = zeros((width, width), float32, device=device), zeros(rows, device=device)
        self.is_weighted = False

    def add(self, x: Tensor, g: Tensor | None) -> None:
        is_product, width = dtypes.is_float(x.dtype), len(self.gram)
        if is_product:
            x = x.reshape(-1, width)
            g = None if g is None else g.reshape(-1, g.shape[-1])
        if g is None:
            if is_product and not self.is_weighted:
                x = x.astype(float32, copy=False)
                self.gram += x.T @ x
            return
        if not self.is_weighted:
            self.gram[...] = 0
            self.is_weighted = True
        squares = g.astype(float32, copy=False).square()
        # A non-finite gradient, as at a singular point, says nothing about the other inputs.
        squares = where(isfinite(squares), squares, 0)
        norms = squares.sum(-1)
        if is_product:
            x = x * ((1 - UNIFORM_FRACTION) * norms + UNIFORM_FRACTION * norms.mean()).sqrt()[:, None]
            x = x.astype(float32, copy=False)
            self.gram += x.T @ x
            self.rows += squares.sum(0) if g.shape[1] == len(self.rows) else norms.sum() / len(self.rows)
        else:  # a lookup passes errors on unchanged, like a product with uncorrelated inputs
            self.gram += eye(width, dtype=float32, device=g.device) * (norms.sum() / width)
            self.rows = index_add(self.rows, x.ravel(), norms.ravel())

    def sensitivity(self, count: int) -> Sensitivity:
        total = self.rows.sum().item()
        return Sensitivity(self.gram, (self.rows / (total * count)).astype(float32) if total else None)
