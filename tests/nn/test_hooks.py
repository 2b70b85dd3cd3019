"""Functions that run before and after a module's forward."""

import copy
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn

X = nbt.asarray(np.array([-1.0, 2.0]))


class Scaled(nn.Module):
    def forward(self, x, by=1):
        return x * by


def doubled(module, args, output):
    return output * 2


def test_hooks_run_in_order_and_replace_what_they_return():
    layer, seen = Scaled(), []
    layer.register_forward_hook(doubled)
    layer.register_forward_hook(lambda module, args, output: seen.append((module, args, output)))
    layer.register_forward_hook(lambda module, args, output: output + 1, prepend=True)
    layer.register_forward_pre_hook(lambda module, args: (args[0], 10))
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1, prepend=True)
    assert (layer(2), seen, layer.forward(2)) == (62, [(layer, (3, 10), 62)], 2)


def test_hooks_with_kwargs_see_and_replace_them():
    layer = Scaled()
    layer.register_forward_pre_hook(
        lambda m, args, kwargs: (args, {"by": kwargs["by"] + 1}), with_kwargs=True
    )
    layer.register_forward_hook(lambda m, args, kwargs, output: (output, kwargs), with_kwargs=True)
    assert layer(2, by=3) == (8, {"by": 4})
    layer.register_forward_pre_hook(lambda m, args, kwargs: args, with_kwargs=True)
    with pytest.raises(RuntimeError, match=r"None or \(args, kwargs\)"):
        layer(2, by=3)
    with pytest.raises(TypeError, match="register_forward_hook: the hook must be a function"):
        layer.register_forward_hook(None)


def test_a_handle_removes_its_own_hook_even_while_that_runs():
    layer = Scaled()
    first, second = layer.register_forward_hook(doubled), layer.register_forward_hook(doubled)
    once = layer.register_forward_pre_hook(lambda module, args: once.remove() or 5)
    assert (layer(1), layer(1)) == (20, 4)
    first.remove(), first.remove()
    with second:
        assert layer(1) == 2
    assert (layer(1), vars(layer)) == (1, {})


def test_only_a_hook_that_asks_runs_after_an_error():
    layer, seen = Scaled(), []
    layer.register_forward_hook(lambda *_: seen.append("plain"))
    layer.register_forward_hook(lambda module, args, output: seen.append(output), always_call=True)
    with pytest.raises(TypeError):
        layer(None)
    assert (layer(3), seen) == (3, [None, "plain", 3])


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_hooks_of_its_own(clone):
    layer = Scaled()
    handle = layer.register_forward_hook(doubled)
    twin = clone(layer)
    twin.register_forward_hook(doubled)
    handle.remove()
    assert (layer(1), twin(1)) == (1, 4)
    if clone is not copy.copy:
        layer.handle = layer.register_forward_hook(doubled)
        twin = clone(layer)
        twin.handle.remove()
        assert (layer(1), twin(1)) == (2, 1)


def test_a_pickle_from_before_there_were_hooks_takes_them():
    layer = pickle.loads(b"\x80\x02cnbtensor.nn._plain\nIdentity\n)\x81.")
    layer.register_forward_hook(doubled)
    assert layer(X).tolist() == [-2, 4]


def test_fuse_sees_hooks_come_go_and_change():
    model, gain = nn.Sequential(nn.ReLU()), 3
    fused = nbt.fuse(lambda x: model(x), strict=True)
    assert fused(X).tolist() == [0, 2]
    with model[0].register_forward_hook(lambda module, args, output: output * gain):
        assert fused(X).tolist() == fused(X).tolist() == [0, 6]
        gain = 4
        assert fused(X).tolist() == [0, 8]
        with model.register_forward_pre_hook(lambda module, args: -args[0]):
            assert fused(X).tolist() == [4, 0]
    assert fused(X).tolist() == [0, 2]
    with model[0].register_forward_hook(doubled):
        assert fused(X).tolist() == [0, 4]


@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_a_hook_that_keeps_outputs_gets_them_all_under_fuse():
    layer, every, last = nn.ReLU(), [], {}
    for hook in (lambda m, args, y: every.append(y), lambda m, args, y: last.update(y=y)):
        fused = nbt.fuse(layer)
        with layer.register_forward_hook(hook):
            for k in range(3):
                fused(X * k)
    assert [y.tolist() for y in (*every, last["y"])] == [[0, 0], [0, 2], [0, 4], [0, 4]]
