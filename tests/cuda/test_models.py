"""Quantizing, moving and loading modules on a GPU."""

import copy

import numpy as np
import pytest

from nbtensor import nn

pytestmark = pytest.mark.gpu

TOKENS = np.array([1, 5, 5, 0, 7])


def tied():
    nn.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_quantized_model_moves_loads_and_runs():
    model = nn.quantize(tied(), "q8_0")
    with nn.skip_init():
        loaded = tied().to("cuda")
    loaded.load_state_dict(model.state_dict())
    for twin in (loaded, copy.deepcopy(model).to("cuda")):
        assert twin[0].weight is twin[1].weight and twin[0].weight.device == "cuda"
        np.testing.assert_allclose(twin(TOKENS).to("cpu"), model(TOKENS), atol=1e-4)


def test_calibration_estimates_what_it_does_on_the_cpu():
    found = [
        nn.quantization_report(nn.quantize(tied().to(device), "q8_0", calibration=TOKENS, metric="mse"))
        for device in ("cuda", "cpu")
    ]
    assert found[0].cost == pytest.approx(found[1].cost, rel=0.05)
