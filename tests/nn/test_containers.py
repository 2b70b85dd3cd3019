"""Lists and dicts of modules and of parameters."""

import collections
import copy
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from tests.checks import assert_same


def test_a_module_dict_keeps_its_order_through_changes():
    a, b, c = nn.Linear(1, 1, bias=False), nn.ReLU(), nn.Linear(1, 1)
    held = nn.ModuleDict({"z": a, "b": b})
    held.update([("a", c), ("z", c)])
    assert list(held.items()) == [("z", c), ("b", b), ("a", c)]
    assert (held.pop("b"), len(held), held.a) == (b, 2, c)
    del held["z"]
    held["z"] = a
    assert list(held.state_dict()) == ["a.weight", "a.bias", "z.weight"]
    for clone in (nn.ModuleDict(held), copy.deepcopy(held), pickle.loads(pickle.dumps(held))):
        assert list(clone) == list(clone.keys()) == ["a", "z"]
    held.clear()
    assert list(held.values()) == list(held.parameters()) == []


def test_a_module_dict_holds_only_modules():
    held = nn.ModuleDict().eval()
    assert "training" not in held
    with pytest.raises(KeyError, match="training"):
        held["training"]
    with pytest.raises(TypeError, match="ModuleDict: each item must be a Module"):
        held["f"] = nbt.relu
    for name in ("keys", "a.b", "", 0):
        with pytest.raises(ValueError, match=r"ModuleDict: (a name must be|the name .* is taken)"):
            held[name] = nn.ReLU()


def test_inserting_renumbers_a_module_list():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    held = nn.ModuleList([a])
    held.insert(0, b)
    held.insert(-1, c)
    with pytest.raises(TypeError, match="must be a Module"):
        held.insert(0, None)
    assert list(held.named_children()) == [("0", b), ("1", c), ("2", a)]


def test_a_parameter_list():
    first = nn.Parameter([1.0])
    held = nn.ParameterList([first]).append(nbt.zeros(2))
    held += [nn.Parameter(3.0)]
    held[-1] = nbt.ones(3)
    assert [(name, x.shape) for name, x in held.named_parameters()] == [("0", (1,)), ("1", (2,)), ("2", (3,))]
    assert held[0] is first is held[:1][0]
    assert type(held[1:]) is nn.ParameterList
    with pytest.raises(TypeError, match="ParameterList: each item must be a Parameter"):
        held.append(nn.ReLU())


def test_a_parameter_dict_sorts_a_plain_dict_as_pytorch_does():
    items = {"b": nbt.ones(1), "a": nbt.ones(2)}
    assert list(nn.ParameterDict(items).state_dict()) == ["a", "b"]
    assert list(nn.ParameterDict(collections.OrderedDict(items)).state_dict()) == ["b", "a"]


def test_a_fused_function_sees_items_change():
    layers, gains = nn.ModuleDict({"f": nn.ReLU()}), nn.ParameterList([nbt.ones(2)])
    run = nbt.fuse(lambda x: layers["f"](x) * sum(gains), strict=True)
    x = nbt.Tensor([-1.0, 2.0])
    for _ in range(2):
        assert_same(run(x), np.array([0.0, 2.0]))
    layers["f"] = nn.Identity()
    assert_same(run(x), np.array([-1.0, 2.0]))
    gains.append(nbt.ones(2))
    assert_same(run(x), np.array([-2.0, 4.0]))
