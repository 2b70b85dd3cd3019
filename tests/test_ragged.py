"""`Ragged`, segments at full size, and attention over them."""

import pickle

import numpy as np
import pytest
import scipy.special

import nbtensor as nbt
from nbtensor import ragged
from nbtensor.ragged import Ragged
from tests.checks import assert_close, assert_gradients, assert_same, tracked
from tests.quant.references import normal


def to_lists(batch):
    return [part.tolist() for part in batch]


def test_lists_padded_arrays_and_pickles_make_round_trips():
    batch = Ragged.from_list([[[1, 2], [3, 4]], [], np.array([[5, 6]])])
    assert (batch.data.dtype, batch.lengths.tolist(), len(batch)) == ("int64", [2, 0, 1], 3)
    assert batch.to_padded(-1, 3)[:, :, 0].tolist() == [[1, 3, -1], [-1, -1, -1], [5, -1, -1]]
    assert (
        to_lists(Ragged.from_padded(batch.to_padded(), batch.lengths))
        == to_lists(pickle.loads(pickle.dumps(batch)))
        == to_lists(batch)
    )
    assert Ragged.from_list([]).to_padded().shape == (0, 0)


def test_indexing_takes_sequences():
    sequences = [[1], [2, 3], [], [4]]
    batch = Ragged.from_list(sequences)
    assert batch[-3].tolist() == [2, 3] and to_lists(batch[::-1]) == sequences[::-1]
    assert to_lists(batch[[3, 1, 1]]) == [[4], [2, 3], [2, 3]]
    assert to_lists(batch[batch.lengths == 1]) == [[1], [4]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ragged([1, 2], [3, -1]),
        lambda: Ragged([1, 2], [1]),
        lambda: Ragged.from_list([[1], [[2]]]),
        lambda: Ragged.from_padded(np.ones((1, 2)), [3]),
        lambda: Ragged([1, 2], [2]).to_padded(length=1),
        lambda: Ragged([1, 2], [2]).lengths.__setitem__(0, 5),
    ],
)
def test_lengths_that_disagree_with_the_data_are_refused(make):
    with pytest.raises(ValueError):
        make()


def test_gradients_flow_through_the_conversions():
    def round_trip(x, y):
        return Ragged.from_padded(Ragged.from_list([x, y])[::-1].to_padded(1.0) ** 2, [2, 3]).data

    assert_gradients(round_trip, [normal(3, 2).astype(float), normal(1, 2).astype(float)], 2)


@pytest.mark.parametrize("width", [1, 700])
def test_skewed_sums_are_accurate_and_the_same_at_any_thread_count(width):
    lengths = np.array([1, 0, 3_000_000 // width, *[2] * 50])
    x = normal(lengths.sum(), width) + 100
    one, many = (nbt.set_num_threads(count) or ragged.segment_sum(x, lengths) for count in (1, 5))
    assert_same(many, one)
    assert_close(one, np.float32([part.sum(0, float) for part in np.split(x, lengths.cumsum()[:-1])]), 1)


def test_ties_share_a_gradient_and_non_finite_values_stay_in_their_segment():
    x, lengths = tracked([2, 2, 1, np.nan, -np.inf, -np.inf, np.inf, 0]), [2, 2, 2, 0, 2]
    assert ragged.segment_argmax(x, lengths).tolist() == [0, 1, 0, -1, 0]
    (gradient,) = ragged.segment_max(x, lengths).gradient(x, gradient=np.ones(5))
    assert gradient.tolist() == [0.5, 0.5, 0, 1, 0.5, 0.5, 1, 0]
    totals = ragged.segment_logsumexp(x, lengths)
    assert_close(totals, [2 + np.log(2), np.nan, -np.inf, -np.inf, np.inf])
    assert totals[0].gradient(x)[0].tolist() == [0.5, 0.5, 0, 0, 0, 0, 0, 0]


def test_parametric_attention_is_a_true_softmax():
    layer = nbt.nn.ParametricAttention(2, dtype=nbt.float64)
    batch = Ragged([[25.0, 1], [30, 2], [-5, 3]], [2, 0, 1])
    assert_gradients(lambda x: layer(x, batch.lengths), [batch.data.numpy() / 10], 2)
    layer.query.data = [[1.0], [0.0]]
    weights = np.append(scipy.special.softmax([25, 30]), 1)
    assert_close(layer.weights(batch).data, weights)
    assert_close(layer(batch).data, batch.data * weights[:, None])
