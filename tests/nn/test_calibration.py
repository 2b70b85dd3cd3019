"""Calibrated quantization of a module, size budgets, and the quantization report."""

import copy
import itertools
import types

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import _budget, _calibration, functional
from tests.checks import assert_same
from tests.nn.test_quantize import Tiny, schemes

RANDOM = np.random.default_rng(0)
MIXING = RANDOM.standard_normal((32, 32), np.float32) * 0.85 ** np.arange(32, dtype=np.float32)[:, None]
X, UNSEEN = RANDOM.standard_normal((2, 512, 32), np.float32) @ MIXING
TOKENS = RANDOM.integers(20, size=(8, 128))


@pytest.fixture(autouse=True)
def seeded():
    nn.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 32)).eval()


def mse(model, other, x=UNSEEN):
    return (model(x) - other(x)).square().mean().item()


def quantized(model, *arguments, **options):
    return nn.quantize(copy.deepcopy(model), *arguments, **options)


class Branches(nn.Module):
    """Two layers alike, of which the second matters far more."""

    def __init__(self):
        self.faint, self.loud = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)

    def forward(self, x, gain=30):
        return self.faint(x) + gain * self.loud(x)


def test_calibration_lowers_the_error_on_unseen_inputs_and_estimates_it():
    model = mlp()
    calibrated = quantized(model, "q4_0", calibration=np.split(X, 4))
    assert mse(calibrated, model) < 0.5 * mse(quantized(model, "q4_0"), model)
    report = nn.quantization_report(calibrated)
    assert report.metric == "mse" and report.cost == pytest.approx(mse(calibrated, model), rel=0.3)


@pytest.mark.parametrize("tied", [True, False])
def test_the_cost_of_a_language_model_estimates_its_kl(tied):
    model = Tiny()
    model.embed.weight.data[...] *= 0.3
    if not tied:
        model.head.weight = nn.Parameter(model.head.weight[::-1])
    small = quantized(model, "q4_0", calibration=TOKENS)
    exact, rough = (each(TOKENS).log_softmax(-1) for each in (model, small))
    kl, report = (exact.exp() * (exact - rough)).sum(-1).mean().item(), nn.quantization_report(small)
    assert report.metric == "kl" and kl / 2 < report.cost < kl * 2
    assert (small.head.weight is small.embed.weight) == tied


@pytest.mark.parametrize("batch", [X, (X, 30), {"x": X}], ids=["one", "tuple", "dict"])
def test_a_budget_goes_to_the_layer_that_matters(batch):
    model = nn.quantize(Branches(), ["q4_0", "q8_0"], budget=576 + 1088, calibration=iter([batch]))
    assert schemes(model) == ["q4_0", "q8_0"]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1152, ["q4_0"] * 2), (1663.9, ["q4_0"] * 2), (2176, ["q8_0"] * 2), (1e30, [None] * 2)],
)
def test_a_budget_is_used_and_never_exceeded_without_calibration(budget, expected):
    model = nn.quantize(Branches(), [None, "q8_0", "q4_0"], budget=budget)
    assert schemes(model) == expected and nn.quantization_report(model).nbytes <= budget


def test_a_budget_counts_all_the_state_and_ties_once():
    least = 360 + 1152 + 4 * (64 * 32 + 64 + 32 + 32)
    with pytest.raises(ValueError, match=f"need {least:,}"):
        nn.quantize(Tiny(), ["q4_0", "q8_0"], keep="body.2", budget=least - 1)
    model = nn.quantize(Tiny(), ["q4_0", "q8_0"], keep="body.2", budget=least)
    assert nn.quantization_report(model).nbytes == least


def test_without_a_budget_a_layer_takes_the_first_scheme_that_fits():
    model = nn.Sequential(nn.Linear(32, 10), nn.Linear(10, 2))
    assert schemes(nn.quantize(model, ["q4_0", "int8"])) == ["q4_0", "int8"]


@pytest.mark.parametrize("states", [1 << 14, 16])
def test_the_knapsack_is_optimal_and_still_fits_with_few_states(monkeypatch, states):
    monkeypatch.setattr(_budget, "MAX_STATES", states)
    sizes, costs = RANDOM.integers(1, 100, (6, 3)), RANDOM.random((6, 3))
    totals = {
        picks: (sizes[range(6), picks].sum(), costs[range(6), picks].sum())
        for picks in itertools.product(range(3), repeat=6)
    }
    for budget in range(sizes.min(1).sum(), 600, 23):
        size, cost = totals[tuple(_budget.cheapest(sizes.tolist(), costs.tolist(), budget))]
        best = min(cost for size, cost in totals.values() if size <= budget)
        assert size <= budget and (cost == pytest.approx(best) or states == 16)


def test_a_large_model_is_calibrated_in_parts_to_the_same_codes(monkeypatch):
    model = Tiny().requires_grad_(False)
    whole = quantized(model, "q4_0", calibration=TOKENS)
    monkeypatch.setattr(_calibration, "GRAM_BYTES", 1)
    parts = quantized(model, "q4_0", calibration=iter([TOKENS]))
    assert_same(parts(TOKENS), whole(TOKENS))


@pytest.mark.parametrize("last", [X, X[:, :5], X * np.nan], ids=["fine", "misshapen", "nan"])
def test_calibration_leaves_all_else_as_it_was(last):
    model, modes, state = mlp().train(), [], nn.get_rng_state()
    model[1].eval(), model[3].requires_grad_(False), model[0](X).sum().backward()
    model[2].register_forward_hook(lambda module, *_: modes.append(module.training))
    model.register_buffer("cache", nbt.zeros(32, nbt.float32))
    model.register_forward_hook(lambda module, args, y: module.cache.__setitem__(..., y[0]))
    weight, grad = model[0].weight, model[0].bias.grad.copy()
    if last is X:
        with nbt.no_grad():
            nn.quantize(model, "q8_0", calibration=[X, last])
    else:
        with pytest.raises(ValueError, match=r"linear: the input|must be finite"):
            nn.quantize(model, "q8_0", calibration=[X, last])
        assert model[0].weight is weight and weight.requires_grad and not model[3].weight.requires_grad
    assert [layer.training for layer in model] == [True, False, True, True] and modes[0] is False
    assert_same(model[0].bias.grad, grad)
    assert nn.get_rng_state() == state and not model.cache.requires_grad


class Indirect(nn.Module):
    def __init__(self, how):
        self.layer, self.how = nn.Linear(32, 32, bias=False), how

    def forward(self, x):
        return self.how(self.layer, nbt.Tensor(x))


def overwriting(layer, x):
    x += layer(x).relu()
    return x


@pytest.mark.parametrize(
    "how",
    [
        lambda layer, x: functional.linear(x, layer.weight[:16]),
        lambda layer, x: nbt.fuse(layer)(x),
        lambda layer, x: nbt.autograd.checkpoint(layer)(x),
        lambda layer, x: layer(x.astype(nbt.float64)),
        lambda layer, x: {"parts": [layer(x), None], "count": 3},
        lambda layer, x: layer(x).argmax(-1),
        nbt.no_grad()(lambda layer, x: layer(x)),
        overwriting,
    ],
)
def test_calibration_sees_a_product_however_it_is_made(how):
    model = Indirect(how)
    calibrated, plain = quantized(model, "q4_0", calibration=X), quantized(model, "q4_0")
    assert mse(calibrated.layer, model.layer) < 0.5 * mse(plain.layer, model.layer)


def test_a_layer_that_calibration_misses_uses_round_to_nearest_and_warns():
    model = Branches()
    model.spare = nn.Linear(32, 32)
    with pytest.warns(nbt.NbtensorWarning, match="did not reach 'spare.weight'"):
        small = quantized(model, "q4_0", calibration=X)
    assert_same(small.spare.weight.codes, nbt.quant.quantize(model.spare.weight, "q4_0").codes)
    assert [x.cost is None for x in nn.quantization_report(small).layers] == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "no batches"),
        ({"calibration": 3}, "must be batches"),
        ({"calibration": X, "axis": 0}, "groups along its last axis"),
        ({"calibration": X, "metric": "l1"}, "'kl' or 'mse'"),
        ({"metric": "kl"}, "needs calibration"),
        ({"budget": "1MB"}, "number of bytes"),
        ({"budget": np.nan}, "number of bytes"),
        ({"budget": -1}, "the smallest of these schemes need"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = Branches()
    with pytest.raises((TypeError, ValueError), match=message):
        nn.quantize(model, "int8", **options)
    assert schemes(model) == [None, None]


def test_a_report_follows_copies_and_moves_and_forgets_replaced_weights():
    model = Tiny()
    small = quantized(model, "q4_0", keep="body.2", calibration=TOKENS)
    report = nn.quantization_report(small)
    assert [layer[:4] for layer in report.layers] == [
        ("embed.weight", (20, 32), "q4_0", 360),
        ("body.0.weight", (64, 32), "q4_0", 1152),
        ("body.2.weight", (32, 64), "float32", 8192),
    ]
    error = nbt.quant.error(model.embed.weight, small.embed.weight).relative
    assert report.layers[0].error == pytest.approx(error, rel=1e-4)
    assert repr(report).splitlines()[0].split()[-1] == "KL" and "body.2.weight" in report._repr_html_()
    assert nn.quantization_report(copy.deepcopy(small).to("cpu:1")) == report
    small.load_state_dict(Tiny().state_dict())
    assert {layer[4:] for layer in nn.quantization_report(small).layers} == {(None, None)}


@pytest.mark.parametrize("kdim", [32, 64])
def test_attention_is_quantized_with_all_its_projections(kdim):
    layer, keys = nn.MultiheadAttention(32, 2, kdim=kdim, vdim=kdim), np.tile(X[:9], kdim // 32)
    batches = [(X[9:20], keys, keys)] + [(keys,) * 3] * (kdim == 32)
    small = quantized(layer, "q8_0", calibration=batches)
    report, state = nn.quantization_report(small), small.state_dict()
    assert all(x.scheme == "q8_0" and x.cost for x in report.layers) and len(report.layers) == kdim // 16
    layer.load_state_dict({name: x.dequantize() if x.ndim == 2 else x for name, x in state.items()})
    for batch in batches:
        np.testing.assert_allclose(small(*batch)[0].numpy(), layer(*batch)[0].numpy(), atol=1e-4)
    assert_same(functional.linear(X, small.out_proj.weight, small.out_proj.bias), small.out_proj(X))


class Stepped(nn.Module):
    def __init__(self, between):
        self.first, self.second, self.between = nn.Linear(32, 32, bias=False), nn.Linear(32, 32), between

    def forward(self, x, *rest):
        return self.second(self.between(self.first(x), *rest))


def test_a_cache_in_an_object_does_not_require_gradients_afterwards():
    def remember(x, cache):
        cache.rows[...], cache.last = x, x[-1]
        return x + cache.rows.mean(0)

    cache = types.SimpleNamespace(rows=nbt.zeros(X.shape, nbt.float32))
    nn.quantize(Stepped(remember), "q8_0", calibration=[(X, cache)])
    assert not (cache.rows.requires_grad or cache.last.requires_grad)


def test_a_module_with_no_usable_gradient_is_still_calibrated():
    def overwrite(x):
        x = x.tanh()
        x *= 2
        return x

    model = Stepped(overwrite).requires_grad_(False)
    with pytest.warns(nbt.NbtensorWarning, match="inputs alone"):
        small = nn.quantize(copy.deepcopy(model), "q4_0", calibration=X)
    assert mse(model, small) < mse(model, nn.quantize(copy.deepcopy(model), "q4_0"))
    padded, model = np.concatenate([X, 0 * X[:1]]), Stepped(lambda x: (x**2).sqrt())
    small = nn.quantize(copy.deepcopy(model), "q4_0", calibration=padded)
    assert mse(model, small) < mse(model, nn.quantize(copy.deepcopy(model), "q4_0"))
