"""Sparse matrices that move to the GPU, and the checks of their patterns there."""

import numpy as np
import pytest
import scipy.sparse

import nbtensor as nbt
from nbtensor import sparse
from tests.checks import assert_close

pytestmark = pytest.mark.gpu


def test_gradients_come_back_from_the_gpu():
    random = np.random.default_rng(0)
    matrix = scipy.sparse.csr_array(random.random((300, 290)) * (random.random((300, 290)) < 0.02))
    a, x = sparse.asarray(matrix, requires_grad=True), random.normal(size=300)
    found = x @ a.to("cuda")
    found.sum().backward()
    assert_close(found.to("cpu"), x @ matrix)
    assert_close(a.data.grad, x[matrix.tocoo().row])
    with pytest.raises(ValueError, match="move one"):
        a @ nbt.ones(290, device="cuda")


@pytest.mark.parametrize(
    ("indices", "indptr"),
    [([0, 2], [0, 1, 2]), ([-1, 0], [0, 1, 2]), ([0, 1], [0, 3, 2]), ([0, 1], [0, 1, 1])],
)
def test_a_damaged_pattern_raises(indices, indptr):
    x = nbt.ones(2, device="cuda")
    a = sparse.csr_array((x, np.int32(indices), np.int32(indptr)), (2, 2))
    for use in (lambda: a @ x, lambda: x @ a, a.toarray, nbt.fuse(lambda: a @ x)):
        with pytest.raises(ValueError, match="the pattern is damaged"):
            use()
