"""What a decoder's step needs of `fuse`: writes into a cache in place, and guards for many layers."""

import dataclasses

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, quant
from nbtensor.nn import functional
from tests.checks import assert_same
from tests.fusion.replays import assert_alike, replayed

T = nbt.Tensor
CAPACITY = 64


def normal(*shape, seed=0):
    return T(np.random.default_rng(seed).normal(size=shape), "float32")


def copies(function, *arguments):
    """Return the most elements that any step of the call loops over."""
    return max(np.prod(step.shape) for step in nbt.explain(function, *arguments).steps)


@pytest.mark.parametrize(("activations", "dtype"), [("float", "float32"), ("int8", "bfloat16")])
def test_a_step_needs_no_python_and_no_copy_of_its_cache(activations, dtype):
    table, bias = quant.quantize(normal(40, 32), "q4_0"), normal(32).astype(dtype)
    layers = [quant.quantize(normal(32, 32, seed=k) / 6, "q8_0") for k in range(2)]

    def step(token, position, cache):
        x, seen = table[token].dequantize().astype(dtype), nbt.arange(CAPACITY)[None] <= position
        for k, weights in enumerate(layers):
            cache[k, position] = quant.linear(functional.rms_norm(x, 32), weights, bias, activations)[0]
            x = x + functional.scaled_dot_product_attention(x, cache[k], cache[k], seen)
        return quant.linear(x, table, None, activations)

    fused, ours, theirs = (
        nbt.fuse(step, strict=True),
        *(nbt.zeros((2, CAPACITY, 32), dtype) for _ in range(2)),
    )
    for position, token in enumerate([3, 39, 7]):
        assert_alike(fused(T([token]), T(position), ours), step(T([token]), T(position), theirs), 8)
    assert_alike(ours, theirs, 8)
    arguments = T([0]), T(5), ours
    assert not any(step.in_python for step in nbt.explain(fused, *arguments).steps)
    assert copies(fused, *arguments) < ours.size // 2


def written_between_checks(cache, rows, position, first, second):
    cache[position] = rows[first]
    cache[3, 1::2] += 1
    cache[T([5, 9, 5]) + position] = cache[position] * 2
    total = cache[:, 0].sum() + rows[second]
    cache[position + 1] = total
    return total


@pytest.mark.parametrize("bad", [(CAPACITY, 0, 0), (3, 9, 0), (3, 0, 9), (CAPACITY - 7, 0, 0)])
def test_writes_in_place_are_undone_if_a_later_op_raises(bad):
    fused, rows = nbt.fuse(written_between_checks, strict=True), normal(4, 32, seed=1)
    ours, theirs = (normal(CAPACITY, 32) for _ in range(2))
    for numbers in ((3, 1, 2), bad, (-20, 0, 3)):
        if numbers is bad:
            with pytest.raises(IndexError):
                fused(ours, rows, *map(T, bad))
        else:
            assert_alike(
                fused(ours, rows, *map(T, numbers)), written_between_checks(theirs, rows, *map(T, numbers))
            )
        assert_alike(ours, theirs)
    assert copies(fused, ours, rows, T(0), T(0), T(0)) < ours.size


def test_writes_are_undone_if_a_library_op_raises_in_a_first_call_or_a_replay():
    weights = quant.quantize(normal(4, 32), "q8_0")

    @nbt.fuse(strict=True)
    def step(cache, x, position):
        cache[position] = x
        return quant.linear(cache[position], weights, None, "int8")

    memory = normal(CAPACITY, 64)
    cache, before = memory[::-1, ::2], memory.numpy().copy()
    for _ in range(2):
        with pytest.raises(ValueError, match="is nan"):
            step(cache, nbt.full(32, np.nan, "float32"), T(7))
        assert_same(memory, before)
        step(cache, cache[2].copy(), T(2))


class Layer(nn.Module):
    def __init__(self, seed):
        self.weight, self.gain = quant.quantize(normal(4, 4, seed=seed) / 2, "int8"), 1.0 + seed / 8
        self.options, self.total = {"v1": 0.5, "c2": "{'"}, nbt.zeros(4, "float32")

    def forward(self, x):
        self.total += x
        return nbt.tanh(
            quant.linear(x, self.weight) * self.gain + self.options["v1"] * len(self.options["c2"])
        )


CHANGES = {
    "nothing": lambda layer: None,
    "weights": lambda layer: setattr(layer, "weight", quant.quantize(normal(4, 4, seed=99), "int8")),
    "number": lambda layer: setattr(layer, "gain", -2.0),
    "key": lambda layer: layer.options.update(v1=3.0),
    "scheme": lambda layer: setattr(layer, "weight", quant.quantize(normal(4, 4), "int4")),
    "strides": lambda layer: setattr(
        layer, "weight", dataclasses.replace(layer.weight, codes=layer.weight.codes.T)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_of_many_similar_layers_is_noticed(change):
    ours, theirs = (nn.Sequential(*map(Layer, range(12))) for _ in range(2))
    fused, x = nbt.fuse(lambda model, x: model(x), strict=True), normal(4)
    assert_alike(fused(ours, x), theirs(x))
    for model in (ours, theirs):
        CHANGES[change](model[7])
    assert_alike(replayed(fused, ours, x) if change in ("nothing", "weights") else fused(ours, x), theirs(x))
    assert_alike([layer.total for layer in ours], [layer.total for layer in theirs])


def test_the_one_of_many_layers_that_changed_is_named():
    model, fused = nn.Sequential(*map(Layer, range(12))), nbt.fuse(lambda model, x: model(x))
    fused(model, normal(4))
    model[9].gain = 7.0
    assert "9.gain changed" in str(nbt.explain(fused, model, normal(4)).reasons)


def test_many_written_tensors_that_come_to_overlap_are_noticed():
    def bump(parts):
        for part in parts:
            part += 1

    fused, memory = nbt.fuse(bump), nbt.zeros(40)
    parts = [memory[k : k + 2] for k in range(0, 40, 2)]
    fused(parts)
    replayed(fused, parts)
    parts[5] = memory[1:3]
    with pytest.warns(nbt.PerformanceWarning):
        fused(parts)
    assert memory[:12].tolist() == [3, 4, 4, 3, 3, 3, 3, 3, 3, 3, 2, 2]
