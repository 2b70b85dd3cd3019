"""Optimizers that are given parameters with their names."""

import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from tests.checks import assert_same


def trained(listed, wrap=lambda step: step):
    nn.manual_seed(0)
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(listed(model), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        (model(x) ** 2).sum().backward()
        optimizer.step()

    for run in [wrap(step)] * 3:
        run(nbt.ones(3, nbt.float32))
    return model, optimizer


def test_names_change_no_step():
    (named, optimizer), (plain, _) = trained(nn.Module.named_parameters), trained(nn.Module.parameters)
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    assert_same(named.weight, plain.weight.numpy())


def test_a_step_with_names_is_fused():
    _, optimizer = trained(nn.Module.named_parameters, nbt.fuse(strict=True))
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


def test_states_load_with_and_without_names(tmp_path):
    (_, named), (_, plain) = trained(nn.Module.named_parameters), trained(nn.Module.parameters)
    named.load_state_dict(plain.state_dict())
    nbt.save(tmp_path / "state.safetensors", named.state_dict())
    plain.load_state_dict(nbt.load(tmp_path / "state.safetensors"))
    assert named.param_groups[0]["param_names"] == plain.param_groups[0]["param_names"] == ["weight", "bias"]


def test_all_groups_have_names_or_none():
    weight, bias = nn.Linear(1, 1).named_parameters()
    optimizer = optim.SGD([{"params": [weight]}, {"params": []}, {"params": [bias], "lr": 0.5}])
    assert [group.get("param_names") for group in optimizer.param_groups] == [["weight"], None, ["bias"]]
    with pytest.raises(ValueError, match="SGD: name the parameters of all groups"):
        optimizer.add_param_group({"params": nn.Parameter(1.0)})
    with pytest.raises(ValueError, match="SGD: name all the parameters of a group"):
        optim.SGD([weight, bias[1]])
