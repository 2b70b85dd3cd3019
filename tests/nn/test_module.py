"""Finding, saving and moving what a module holds."""

import copy
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from tests.checks import assert_close, assert_same


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.heads = nn.ModuleList([nn.Linear(3, 3, bias=False), nn.Linear(3, 2)])
        self.heads[0].weight = self.body[0].weight
        self.gain = nn.Parameter(np.float32(2))
        self.register_buffer("scratch", nbt.zeros(1), persistent=False)

    def forward(self, x):
        return self.heads[0](self.body(x)) * self.gain


X = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def values(module):
    return {name: x.tolist() for name, x in module.state_dict().items()}


def test_what_is_shared_is_listed_once_and_saved_under_each_name():
    model = Tied()
    names = [
        "gain",
        "body.0.weight",
        "body.0.bias",
        "body.1.weight",
        "body.1.bias",
        "heads.1.weight",
        "heads.1.bias",
    ]
    assert [name for name, _ in model.named_parameters()] == names
    assert [name for name, _ in model.named_buffers()][:2] == ["scratch", "body.1.running_mean"]
    assert "heads.0.weight" in model.state_dict() and "scratch" not in model.state_dict()
    assert (len(list(model.modules())), len(list(model.parameters(recurse=False)))) == (8, 1)


def test_a_module_cannot_hold_its_owner():
    model = Tied()
    with pytest.raises(ValueError, match="hold itself"):
        model.body[0].owner = model


def test_a_mismatched_state_dict_reports_every_problem_and_changes_nothing():
    model, state = Tied(), Tied().state_dict()
    before = values(model)
    del state["gain"], state["body.1.bias"]
    state |= {"more": X, "heads.1.bias": X, "body.0.bias": "text", "body.1.num_batches_tracked": 0.5}
    with pytest.raises(RuntimeError) as caught:
        model.load_state_dict(state)
    for fault in (
        "'gain' is missing",
        "'body.1.bias' is missing",
        "'more' is not in",
        "'heads.1.bias' has shape (5, 3)",
        "'body.0.bias' is a str",
        "tracked' is float64",
    ):
        assert fault in str(caught.value)
    with pytest.raises(RuntimeError, match="has shape"):
        model.load_state_dict(state, strict=False)
    assert values(model) == before


def test_loading_copies_and_takes_arrays_quantized_tensors_and_its_own_tensors_swapped():
    layers = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5))
    first, second = (layer.bias.tolist() for layer in layers)
    state = {"0.weight": X.astype(float), "1.weight": nbt.quant.quantize(X, "int8"), "other": 1}
    keys = layers.load_state_dict(state | {"0.bias": layers[1].bias, "1.bias": layers[0].bias}, strict=False)
    assert (keys, layers[0].bias.tolist(), layers[1].bias.tolist()) == (([], ["other"]), second, first)
    assert_same(layers[0].weight, X)
    assert_same(layers[1].weight, state["1.weight"].dequantize())


def test_moving_keeps_the_objects_their_gradients_and_their_hooks():
    model, seen = Tied(), []
    gain, optimizer = model.gain, nbt.optim.Adam(model.parameters())
    gain.register_hook(lambda g: seen.append(g.dtype))
    model(X).sum().backward()
    optimizer.step()
    assert model.to(nbt.float64).to("cpu:1") is model and model.gain is gain
    assert (gain.grad.dtype, gain.grad.device, model.body[1].num_batches_tracked.dtype) == (
        "float64",
        "cpu:1",
        "int64",
    )
    model(X).sum().backward()
    optimizer.step()
    assert (seen, optimizer.state[gain]["exp_avg"].dtype) == (["float32", "float64"], "float64")
    with pytest.raises(TypeError, match="float type"):
        model.to(nbt.int8)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_ties_and_modes(clone):
    model = Tied().eval()
    twin = clone(model)
    assert twin.heads[0].weight is twin.body[0].weight is not model.body[0].weight
    assert isinstance(twin.gain, nn.Parameter) and not twin.body[2].training
    assert_same(twin(X), model(X))


def test_a_parameter_cannot_be_lost_by_assignment():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="must stay a Parameter"):
        layer.weight = layer.weight * 2
    with nbt.no_grad():
        layer.weight *= 0
    layer.bias.data, layer.weight.data = [1.0, 2.0], layer.weight.data + 1
    assert layer([1.0, 1.0]).tolist() == [3, 4] and layer.bias.requires_grad


def test_containers():
    layers = nn.Sequential({"first": nn.Linear(3, 2), "bend": nn.ReLU()}).append(nn.Linear(2, 1))
    assert list(layers[::2].state_dict()) == ["first.weight", "first.bias", "2.weight", "2.bias"]
    layers[-1] = nn.Identity()
    assert_same(layers(X), layers.first(X).relu())
    with pytest.raises(IndexError, match="3 modules"):
        layers[3]
    with pytest.raises(TypeError, match="must be a Module"):
        nn.Sequential([nn.ReLU()])


def test_unused_parameters_are_found_from_the_graph():
    model = Tied()
    model.heads[1](X).sum().backward()
    model.heads[1].bias.requires_grad_(False)
    loss = model(X).sum()
    for _ in range(5000):
        loss = loss + 1
    assert list(nn.unused_parameters(loss, model)) == ["heads.1.weight"]


def test_batch_norm_tracks_running_statistics_and_uses_them_in_eval():
    layer = nn.BatchNorm1d(3, momentum=None, dtype=nbt.float64)
    x = X.astype(float)
    layer(x), layer(x + 2)
    assert_close(layer.eval()(x), (x - x.mean(0) - 1) / np.sqrt(x.var(0, ddof=1) + 1e-5))
    assert nbt.autograd.gradcheck(
        lambda x, *affine: nn.functional.batch_norm(x, layer.running_mean, layer.running_var, *affine),
        nbt.Tensor(x),
        layer.weight,
        layer.bias,
    )


def test_new_values_do_not_cut_a_parameter_out_of_its_graphs():
    layer = nn.Linear(3, 1, bias=False)
    first = layer(X).sum()
    layer.weight.data = layer.weight.data.clip(-0.1, 0.1)
    second = layer(X).sum()
    layer.to(nbt.ones(1))
    (first + second).backward()
    assert_close(layer.weight.grad.astype("float32")[0], 2 * X.sum(0))
    with pytest.raises(AttributeError, match="cannot be replaced"):
        layer.weight.grad.data = 0


def test_loading_works_when_state_dict_is_overridden_to_copy():
    class Copying(nn.Linear):
        def state_dict(self):
            return copy.deepcopy(super().state_dict())

    layer = Copying(3, 5, bias=False)
    layer.load_state_dict({"weight": X})
    assert_same(layer.weight, X)


class Quantized(nn.Module):
    def __init__(self, weights, scheme="int8", **options):
        super().__init__()
        self.inner = nn.Module()
        self.w = self.inner.w = nbt.quant.quantize(weights, scheme, **options)

    def forward(self, x):
        return nbt.quant.linear(x, self.w)


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_a_quantized_attribute_is_saved_and_loaded(tmp_path, scheme):
    trained, fresh = Quantized(X, scheme), Quantized(np.zeros_like(X))
    nbt.save(tmp_path / "f", trained.state_dict())
    state = nbt.load(tmp_path / "f")
    assert list(state) == ["w", "inner.w"] and fresh.load_state_dict(state) == ([], [])
    for saved in state.values():
        saved.codes[...] = 0
    assert fresh.w is fresh.inner.w and fresh.w.scheme == scheme
    assert_same(fresh(X), trained(X))


def test_a_quantized_attribute_quantizes_floats_in_its_own_format():
    options = {"axis": 0, "block_size": 2, "symmetric": False}
    model = Quantized(np.zeros_like(X), "int4", **options)
    model.load_state_dict({"w": X}, strict=False)
    assert_same(model.inner.w.dequantize(), nbt.quant.quantize(X, "int4", **options).dequantize())


def test_what_does_not_fit_a_quantized_attribute_changes_nothing():
    model = Quantized(X)
    before = model.w
    for state, fault in [
        ({"w": before[::-1]}, "'inner.w' is missing"),
        ({"w": before[::-1], "inner.w": before[:2]}, "'inner.w' has shape"),
        ({"w": before.codes, "inner.w": before}, "'w' is int8"),
    ]:
        with pytest.raises(RuntimeError, match=fault):
            model.load_state_dict(state)
    assert model.w is before


def test_a_quantized_attribute_moves_with_its_module():
    model = Quantized(X).to("cpu:1", nbt.float64)
    assert (model.w.device, model.w.scale.dtype) == ("cpu:1", "float32") and model.w is model.inner.w
    model.load_state_dict(Quantized(-X).state_dict())
    assert model.w.device == "cpu:1"
