"""Control flow and batching as Python loops over eager ops, for the compiled ones to be compared with."""

import types

import nbtensor as nbt
from nbtensor._base.trees import broadcast_prefix, leaves_of, mapped, rebuilt


def _tensors(tree, beside=()):
    device = next((x.device for x in leaves_of((tree, beside)) if isinstance(x, nbt.Tensor)), None)
    return mapped(lambda x: nbt.asarray(x, device=device), tree)


def _stacked(trees, axis=0):
    return rebuilt(trees[0], [nbt.stack(parts, axis) for parts in zip(*map(leaves_of, trees), strict=True)])


def scan(f, init, xs=None, length=None, reverse=False, checkpoint=False):
    carry, length = _tensors(init, xs), len(leaves_of(xs)[0]) if length is None else length
    ys = [None] * length
    for k in range(length)[:: -1 if reverse else 1]:
        carry, y = f(mapped(nbt.copy, carry), mapped(lambda x, k=k: x[k], xs))
        ys[k] = mapped(nbt.copy, y)
    return _tensors(carry), _stacked(ys)


def while_loop(cond, body, init):
    carry = _tensors(init)
    while cond(carry):
        carry = _tensors(body(mapped(nbt.copy, carry)))
    return carry


def cond(pred, if_true, if_false, *operands):
    return _tensors((if_true if pred else if_false)(*operands), pred)


def vmap(f, in_axes=0, out_axes=0):
    def batched(*arguments):
        pairs = zip(leaves_of(arguments), broadcast_prefix(arguments, in_axes, ""), strict=True)
        leaves = [(x if axis is None else nbt.moveaxis(x, axis, 0), axis) for x, axis in pairs]
        size = next(len(x) for x, axis in leaves if axis is not None)
        examples = [[x if axis is None else x[k] for x, axis in leaves] for k in range(size)]
        return _stacked([f(*rebuilt(arguments, example)) for example in examples], out_axes)

    return batched


PLAIN = types.SimpleNamespace(scan=scan, while_loop=while_loop, cond=cond, vmap=vmap)
