"""Weight initialization gives the same values on a GPU."""

import pytest

import nbtensor as nbt
from nbtensor import nn
from tests.cuda.checks import assert_as_on_cpu, sample

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["dirac_", "kaiming_uniform_", "normal_", "orthogonal_", "trunc_normal_"])
def test_a_view_of_a_parameter_is_filled_as_on_the_cpu(name):
    def fill(x):
        nn.manual_seed(0)
        weight = nn.Parameter(x)
        getattr(nn.init, name)(weight[::2])
        return weight.detach()

    assert_as_on_cpu(fill, sample(nbt.float32, 6, 2, 3), ulps=4)
