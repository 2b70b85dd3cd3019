"""LSTM and GRU, against loops in NumPy."""

import copy
import pickle

import numpy as np
import pytest
from scipy.special import expit

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import _recurrence
from tests.checks import assert_close, assert_gradients, assert_same, run_python, tracked


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def stepped(module, suffix, x, h, c=None):
    own = {name.removesuffix(suffix): value.numpy() for name, value in module.state_dict().items()}
    new, old = (a @ own[f"weight_{k}"].T + own.get(f"bias_{k}", 0) for a, k in ((x, "ih"), (h, "hh")))
    if c is None:
        (reset, update, _), last = np.split(expit(new + old), 3, -1), slice(-h.shape[-1], None)
        return [(1 - update) * np.tanh(new[..., last] + reset * old[..., last]) + update * h]
    i, f, g, o = np.split(new + old, 4, -1)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return [expit(o) * np.tanh(c) @ own.get("weight_hr", np.eye(c.shape[-1])).T, c]


def looped(module, x, *firsts):
    lasts = []
    for layer in range(module.num_layers):
        outputs = []
        for suffix, way in [("", 1), ("_reverse", -1)][: 1 + module.bidirectional]:
            states = [[part[len(lasts)] for part in firsts]]
            for row in x[::way]:
                states.append(stepped(module, f"_l{layer}{suffix}", row, *states[-1]))
            outputs.append(np.stack([state[0] for state in states[1:]])[::way])
            lasts.append(states[-1])
        x = np.concatenate(outputs, -1)
    return x, *map(np.stack, zip(*lasts, strict=True))


def made(kind, **options):
    nn.manual_seed(0)
    return kind(3, 4, dtype="float64", **options)


def test_a_deep_lstm_in_both_directions_with_a_projection():
    layer = made(nn.LSTM, num_layers=2, bidirectional=True, proj_size=2, batch_first=True)
    x, h, c = normal(6, 2, 3), normal(4, 2, 2, seed=1), normal(4, 2, 4, seed=2)
    outputs, state = layer(x.swapaxes(0, 1), (h, c))
    for found, expected in zip((outputs.swapaxes(0, 1), *state), looped(layer, x, h, c), strict=True):
        assert_close(found, expected)


def test_a_gru_of_one_sequence_starts_from_zeros():
    layer, x = made(nn.GRU, batch_first=True), normal(6, 3)
    for found, expected in zip(layer(x), looped(layer, x, np.zeros((1, 4))), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("bias", [False, True])
def test_cells_take_one_step(bias):
    lstm, gru = made(nn.LSTMCell, bias=bias), made(nn.GRUCell, bias=bias)
    x, h, c = normal(2, 3), normal(2, 4), normal(2, 4, seed=1)
    assert_close(nbt.stack(lstm(x, (h, c))), np.stack(stepped(lstm, "", x, h, c)))
    assert_close(gru(x[0]), stepped(gru, "", x[0], np.zeros(4))[0])


def test_derivatives_match_finite_differences():
    layer = made(nn.GRU)

    def outputs(x, h, weight):
        vars(layer)["weight_hh_l0"] = weight
        return layer(x, h)[0]

    assert_gradients(outputs, [normal(6, 1, 3), normal(1, 1, 4), normal(12, 4) / 2], 2)


def test_fuse_and_vmap_give_the_eager_results():
    class Subclass(nn.LSTM):
        pass

    layer, xs = made(Subclass), nbt.Tensor(normal(2, 6, 3))

    def gradient_of(x):
        return layer(x)[0].sum().gradient(layer.weight_hh_l0)[0]

    fused = nbt.fuse(gradient_of, strict=True)
    for x in xs:
        assert_close(fused(x), gradient_of(x).numpy())
        layer.weight_hh_l0.data = normal(16, 4)
    assert_close(nbt.vmap(lambda x: layer(x)[0])(xs), layer(xs.swapaxes(0, 1))[0].swapaxes(0, 1).numpy())


def test_new_lengths_need_no_new_traces(monkeypatch):
    monkeypatch.setattr(_recurrence, "MAX_CHUNK_LENGTH", 4)
    layer = made(nn.GRU, batch_first=True)

    def train(length):
        x = tracked(normal(1, length, 3))
        layer(x)[0].backward(normal(1, length, 4))

    train(14), train(12)
    monkeypatch.setattr("nbtensor._compile.fuse.Fused._traced", None)
    train(18), train(40)


def test_dropout_acts_between_layers_while_training():
    layer, x = made(nn.GRU, num_layers=2, dropout=1.0), normal(4, 3)
    assert_same(layer(x)[0], layer(2 * x)[0].numpy())
    assert_close(layer(x)[1][0], layer.eval()(x)[1][0].numpy())
    assert_close(layer(x)[0], looped(layer, x, np.zeros((2, 4)))[0])


def test_half_precision_is_rounded_once():
    layer, x = made(nn.GRUCell).to("float16"), normal(2, 3).astype("float16")
    assert_same(layer(x), copy.deepcopy(layer).to("float32")(x).numpy().astype("float16"))


def test_a_layer_is_pickled_and_shown():
    layer, x = made(nn.GRU, bias=False), normal(4, 3)
    assert_same(pickle.loads(pickle.dumps(layer))(x)[0], layer(x)[0].numpy())
    assert repr(layer).startswith("GRU(input_size=3, hidden_size=4, bias=False, num_layers=1")


def test_importing_nn_leaves_the_compiler_unloaded():
    assert run_python("nbt.nn.LSTM(1, 1); print('nbtensor._compile.fuse' in sys.modules)") == "False"


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: nn.LSTM(3, 0)),
        (ValueError, lambda: nn.LSTM(3, 4, proj_size=4)),
        (ValueError, lambda: nn.LSTM(3, 4, dropout=2)),
        (ValueError, lambda: nn.GRU(3, 4, proj_size=2)),
        (ValueError, lambda: nn.GRU(3, 4)(np.ones((5, 2)))),
        (ValueError, lambda: nn.GRU(3, 4)(np.ones((0, 2, 3)))),
        (ValueError, lambda: nn.GRU(3, 4)(np.ones((5, 2, 3)), np.ones((2, 4)))),
        (ValueError, lambda: nn.GRUCell(3, 4)(np.ones((5, 2, 3)))),
        (TypeError, lambda: nn.LSTM(3, 4)(np.ones((5, 3)), np.ones((2, 1, 4)))),
        (TypeError, lambda: nn.LSTM(3, 4)(np.ones((5, 3)), (np.ones((1, 4)), None))),
    ],
)
def test_bad_input_raises(error, call):
    with pytest.raises(error, match=r"LSTM|GRU"):
        call()
