"""Modules whose layers have quantized weights, and loading them."""

import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, quant
from nbtensor.nn import functional
from tests.checks import assert_close, assert_same

TOKENS = np.array([[1, 5, 5], [0, 19, 2]])
X = np.random.default_rng(0).standard_normal((3, 32), np.float32)


class Tiny(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(20, 32, padding_idx=0)
        self.body = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
        self.norm, self.head = nn.RMSNorm(32), nn.Linear(32, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.body(self.embed(tokens))))


def schemes(model):
    return [getattr(x, "scheme", None) for x in model.state_dict().values() if x.ndim == 2]


def as_floats(model):
    twin, state = Tiny(), model.state_dict()
    twin.load_state_dict({k: x.dequantize() if hasattr(x, "codes") else x for k, x in state.items()})
    return twin


def near(a, b):
    np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-4)


def test_a_quantized_model_computes_and_learns_as_its_decoded_weights_do():
    model = Tiny()
    names, expected = list(model.state_dict()), quant.quantize(model.body[0].weight, "q4_0")
    assert nn.quantize(model, "q4_0") is model and model.head.weight is model.embed.weight
    assert list(model.state_dict()) == names and schemes(model) == ["q4_0"] * 4
    assert_same(model.body[0].weight.codes, expected.codes)
    twin = as_floats(model)
    near(model(TOKENS), twin(TOKENS))
    for each in (model, twin):
        each(TOKENS).square().mean().backward()
    assert [name for name, _ in model.named_parameters()] == ["body.0.bias", "body.2.bias", "norm.weight"]
    for name, x in model.named_parameters():
        near(x.grad, dict(twin.named_parameters())[name].grad)


def test_a_lone_layer_takes_the_options_of_quant():
    layer = nn.Linear(32, 4)
    codes = quant.quantize(layer.weight, "int8", block_size=16, symmetric=False, clip=0.9)
    assert nn.quantize(layer, "int8", block_size=16, symmetric=False, clip=0.9, activations="int8") is layer
    assert_same(layer(X), quant.linear(X, codes, layer.bias, "int8"))
    assert repr(layer).endswith("bias=True, scheme='int8', block_size=16, activations='int8')")
    assert "132 parameters" in layer._repr_html_()
    assert_same(nn.quantize(layer, None, activations="float")(X), quant.linear(X, codes, layer.bias))
    with pytest.raises(ValueError, match="'weight', quantized already"):
        nn.quantize(layer, "q4_0")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "head"}, [None, "q4_0", "q4_0", None]),
        ({"keep": ["body", "*norm*"]}, ["q4_0", None, None, "q4_0"]),
        ({"keep": ["*.0.weight"], "overrides": {"body.*": "q8_0"}}, ["q4_0", None, "q8_0", "q4_0"]),
        ({"overrides": {"head": "int8", "body.2": None, "*": "q8_0"}}, ["int8", "q8_0", None, "int8"]),
    ],
)
def test_patterns_name_weights_or_modules_and_reach_through_ties(options, expected):
    model = nn.quantize(Tiny(), "q4_0", **options)
    assert schemes(model) == expected and model.head.weight is model.embed.weight


def test_an_override_amends_the_options_unless_it_names_a_scheme():
    overrides = {"body.0": {"activations": "float"}, "head": {"scheme": "q8_0"}}
    model = nn.quantize(Tiny(), "int8", block_size=16, activations="int8", overrides=overrides)
    found = [(x.weight.block_size, x.activations) for x in (model.body[0], model.body[2], model.head)]
    assert found == [(16, "float"), (16, "int8"), (32, "int8")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "q3"}, "unknown scheme 'q3'"),
        ({"scheme": 4}, "a scheme must be a name"),
        ({"scheme": []}, "is empty"),
        ({"block_size": 8}, "blocks of 32"),
        ({"clip": 2}, "clip must be"),
        ({"activations": "int4"}, "activations must be"),
        ({"keep": ["body", "haed"]}, "keep 'haed' matches none"),
        ({"keep": [nn.ReLU()]}, "takes patterns"),
        ({"overrides": {"norm": "int8"}}, "'norm' matches no layer"),
        ({"overrides": {"head": {"bits": 3}}}, "unknown option 'bits'"),
        ({"overrides": ["head"]}, "must be a dict"),
        ({}, r"in 'body.2.weight', the value at \(1, 2\) is nan"),
    ],
)
def test_an_error_leaves_the_module_as_it_was(options, message):
    model = Tiny()
    model.body[2].weight.data[1, 2] = np.nan
    with pytest.raises((TypeError, ValueError), match=message):
        nn.quantize(model, **{"scheme": "q4_0", "activations": "int8"} | options)
    assert schemes(model) == [None] * 4 and model.head.activations == "float"


def test_a_width_that_does_not_fit_stays_float_and_says_so():
    model = nn.Sequential(nn.Linear(32, 10), nn.Linear(10, 2))
    with pytest.warns(nbt.NbtensorWarning, match="'1.weight', whose rows are not whole blocks of q8_0"):
        assert schemes(nn.quantize(model, "q8_0")) == ["q8_0", None]
    with pytest.raises(ValueError, match="no layer can be quantized"):
        nn.quantize(model[1], "q8_0")
    with pytest.raises(ValueError, match="no Linear or Embedding"):
        nn.quantize(nn.RMSNorm(32), "q8_0")


@pytest.mark.parametrize("hold", [lambda w: w, lambda w: [w], lambda w: {"w": w}, lambda w: w.T])
def test_a_weight_that_something_else_holds_stays_float(hold):
    model, state = Tiny(), nn.quantize(Tiny(), "q8_0").state_dict()
    model.norm.table = hold(model.embed.weight)
    with pytest.warns(nbt.NbtensorWarning, match="'embed.weight', also held by 'norm.table'"):
        nn.quantize(model, "q8_0")
    model.load_state_dict(state, strict=False)
    assert_same(model.head.weight, state["head.weight"].dequantize())


def test_breaking_a_tie_to_a_layer_outside_warns():
    model = Tiny()
    with pytest.warns(nbt.NbtensorWarning, match="outside this one shared 'weight'"):
        nn.quantize(model.head, "q8_0")
    model.embed.weight = model.head.weight
    assert schemes(model) == ["q8_0", None, None, "q8_0"]


def test_code_that_reads_a_quantized_weight_as_floats_raises():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = nn.quantize(Doubled(32, 32), "q8_0")
    assert_same(layer(X), 2 * quant.linear(X, layer.weight, layer.bias))
    x = nbt.asarray(X)
    for use in (lambda w: x @ w.T, lambda w: x @ w, lambda w: X @ w, lambda w: w[:3] * x, nbt.sum, np.sum):
        with pytest.raises((TypeError, AttributeError), match="QuantizedTensor"):
            use(layer.weight)
    with pytest.raises(TypeError, match="must stay a Parameter"):
        layer.weight = layer.weight.dequantize()


@pytest.mark.parametrize("options", [{}, {"axis": None}, {"axis": 0, "block_size": 8}])
def test_an_embedding_gives_rows_for_an_index_of_any_shape(options):
    layer = nn.quantize(nn.Embedding(20, 32, padding_idx=0), "int8", **options)
    table = layer.weight.dequantize()
    for index in (TOKENS, 3, [], np.uint8([7])):
        assert_same(layer(index), functional.embedding(index, table))
    assert not layer([0]).any()
    for index in (-1, 20):
        with pytest.raises(IndexError):
            layer([index])


def test_an_embedding_decodes_only_its_rows_under_fuse_too():
    layer = nn.quantize(nn.Embedding(20_000, 64), "q8_0")
    fused, tokens = nbt.fuse(layer, strict=True), nbt.asarray(TOKENS)
    assert_same(fused(tokens), layer(tokens))
    assert_same(fused(tokens + 1), layer(tokens + 1))
    assert "float32[20000" not in str(nbt.explain(fused, tokens).graph)
    assert_same(nbt.vmap(layer)(tokens), layer(tokens))
    with pytest.raises(IndexError):
        fused(tokens + 19_999)


def test_fuse_follows_a_model_that_is_quantized_and_then_loaded():
    model, tokens = Tiny(), nbt.asarray(TOKENS)
    fused = nbt.fuse(model, strict=True)
    for change in (
        lambda: None,
        lambda: nn.quantize(model, "q8_0"),
        lambda: model.load_state_dict(Tiny().state_dict()),
        lambda: nn.quantize(model, None, activations="int8"),
    ):
        change()
        with nbt.no_grad():
            near(fused(tokens), model(tokens))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_and_moves_keep_ties_and_the_float_type(clone):
    model = nn.quantize(Tiny().to(nbt.float64), "q8_0", activations="int8")
    twin = clone(model).to("cpu:1")
    assert twin.head.weight is twin.embed.weight and twin.head.weight.device == "cpu:1"
    assert_same(twin(TOKENS).to("cpu"), model(TOKENS))
    assert (twin(TOKENS).dtype, twin.to(nbt.float32)(TOKENS).dtype) == ("float64", "float32")


@pytest.mark.parametrize(
    ("make", "assign"),
    [
        (Tiny, True),
        *itertools.product(
            [nn.skip_init()(lambda: Tiny()), lambda: nn.quantize(Tiny(), "int8")], [False, True]
        ),
    ],
)
def test_a_quantized_checkpoint_loads_as_it_is(tmp_path, make, assign):
    model, fresh = nn.quantize(Tiny(), "q4_0", keep="body.2", overrides={"embed": "q8_0"}), make()
    nbt.save(tmp_path / "f", model.state_dict())
    state = nbt.load(tmp_path / "f", mmap=True)
    assert fresh.load_state_dict(state, assign=assign) == ([], [])
    assert fresh.head.weight is fresh.embed.weight and schemes(fresh)[:2] == ["q8_0", "q4_0"]
    assert np.shares_memory(fresh.head.weight.codes.numpy(), state["head.weight"].codes.numpy()) == assign
    assert np.shares_memory(fresh.norm.weight.numpy(), state["norm.weight"].numpy()) == assign
    if schemes(fresh)[2] is None:
        assert_same(fresh(TOKENS), model(TOKENS))


def test_assigning_keeps_parameters_and_takes_the_types_given():
    model, state = Tiny(), Tiny().to(nbt.float64).state_dict()
    weight, model.norm.weight.requires_grad = model.embed.weight, False
    model.load_state_dict(state, assign=True)
    assert model.head.weight is weight and weight.dtype == "float64"
    assert weight.requires_grad and not (
        model.norm.weight.requires_grad or state["head.weight"].requires_grad
    )
    with pytest.raises(RuntimeError, match="is int64"):
        model.load_state_dict(state | {"norm.weight": np.ones(32, int)}, assign=True)


def test_loading_floats_makes_no_copy_of_them():
    model, state = nn.Linear(512, 512), nn.Linear(512, 512).state_dict()
    model.load_state_dict(state)
    nbt.empty_cache()
    tracemalloc.start()
    model.load_state_dict(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes // 4


def test_a_state_dict_may_omit_num_batches_tracked():
    layer = nn.BatchNorm1d(32)
    layer(X)
    state = {name: x for name, x in nn.BatchNorm1d(32).state_dict().items() if "batches" not in name}
    assert layer.load_state_dict(state) == ([], [])
    assert (layer.num_batches_tracked.item(), layer.running_mean.any().item()) == (1, False)


def test_skipped_weights_draw_nothing_and_refuse_to_compute(tmp_path):
    before = nn.get_rng_state()
    with nn.skip_init():
        model = Tiny()
    assert nn.get_rng_state() == before and "4,864 parameters" in model._repr_html_()
    weight = model.body[0].weight
    for use in (
        lambda: model(TOKENS),
        lambda: nbt.fuse(model)(TOKENS),
        lambda: weight.data + 1,
        lambda: np.asarray(weight),
        lambda: weight.data.__setitem__(0, 1),
        lambda: nn.quantize(model, "int8"),
        lambda: nbt.save(tmp_path / "f", model.state_dict()),
        lambda: Tiny().load_state_dict(model.state_dict()),
    ):
        with pytest.raises(RuntimeError, match="skip_init"):
            use()


def test_a_constructor_may_set_weights_that_are_skipped():
    with nn.skip_init():
        weight = nn.Linear(3, 2).weight
        nn.init.xavier_uniform_(nn.init.zeros_(weight))
    with pytest.raises(RuntimeError, match="skip_init"):
        nn.init.zeros_(weight)
    weight.data = np.ones((2, 3))
    assert weight.sum().item() == 6


def test_skipped_weights_load_with_the_dtype_and_device_they_were_moved_to():
    with nn.skip_init():
        model = copy.deepcopy(Tiny()).to("cpu:1", nbt.float64)
    model.body.requires_grad_(False)
    source = Tiny()
    model.load_state_dict(source.state_dict())
    weight = model.head.weight
    assert weight is model.embed.weight and type(weight) is nn.Parameter and not vars(weight)
    assert (weight.dtype, weight.device) == ("float64", "cpu:1")
    assert weight.requires_grad and not model.body[0].weight.requires_grad
    assert_close(model(TOKENS).to("cpu"), source.to(nbt.float64)(TOKENS))


def test_loading_codes_into_one_side_of_a_tie_warns():
    model, other = (nn.quantize(Tiny(), "q8_0") for _ in range(2))
    with pytest.warns(
        nbt.NbtensorWarning, match="load_state_dict: a module outside this one shared 'weight'"
    ):
        model.embed.load_state_dict(other.embed.state_dict())


def test_a_weight_that_is_computed_may_be_set_at_each_call():
    layer = nn.Linear(4, 4, bias=False)
    del layer.weight
    assert repr(layer).startswith("Linear(")
    for gain in (1.0, 2.0):
        layer.weight = gain * nbt.eye(4)
        assert layer(nbt.ones(4)).tolist() == [gain] * 4
