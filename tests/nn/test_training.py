"""End-to-end training on handwritten digits, and through the MMEngine and Thinc compatibility layers."""

import logging
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import sklearn.datasets

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compat import mmengine, thinc
from nbtensor.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from tests.quant.references import normal

PIXELS, LABELS = sklearn.datasets.load_digits(return_X_y=True)
IMAGES = (PIXELS / 16).astype(np.float32).reshape(-1, 1, 8, 8)
HELD_OUT = np.arange(len(LABELS)) % 4 == 0


class Run:
    def __init__(self, seed, steps):
        nn.manual_seed(seed)
        self.batches = nbt.random.default_rng(seed)
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10)),
        )
        self.optimizer = adam = optim.AdamW(self.model.parameters(), 0.01)
        self.schedule = SequentialLR(adam, [LinearLR(adam, 0.1), CosineAnnealingLR(adam, steps - 5)], [5])

    def train(self, steps):
        for _ in range(steps):
            batch = self.batches.choice(np.flatnonzero(~HELD_OUT), 64).numpy()
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(IMAGES[batch]), LABELS[batch]).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.schedule.step()
        return {name: x.numpy().tobytes() for name, x in self.model.state_dict().items()}


def test_a_conv_net_learns_digits():
    run = Run(0, 200)
    run.train(200)
    assert (run.model.eval()(IMAGES[HELD_OUT]).argmax(1) == LABELS[HELD_OUT]).mean() >= 0.97


@pytest.mark.parametrize("saved_at", [3, 8])
def test_a_resumed_run_gives_the_same_bits(tmp_path, saved_at):
    expected, run = Run(0, 12).train(12), Run(0, 12)
    run.train(saved_at)
    parts = {name: getattr(run, name).state_dict() for name in ("schedule", "optimizer", "model")}
    nbt.save(tmp_path / "run", [parts, nn.get_rng_state(), run.batches.state])
    run = Run(1, 12)
    parts, masks, run.batches.state = nbt.load(tmp_path / "run", mmap=True)
    nn.set_rng_state(masks)
    for name, state in parts.items():
        getattr(run, name).load_state_dict(state)
    assert run.train(12 - saved_at) == expected


def test_mmengines_hook_reports_clips_and_steps():
    model = nn.ModuleList([nn.Linear(2, 1, bias=False), nn.Linear(2, 1, bias=False)])
    before, loss = model[0].weight.detach().copy(), model[0]([3.0, 4.0]).sum()
    runner = SimpleNamespace(model=model, optimizer=optim.SGD(model.parameters(), 1), outputs={"loss": loss})
    runner.logger, runner.message_hub = Mock(), Mock()
    mmengine.OptimizerHook({"max_norm": 1}, True).after_train_iter(runner, 0)
    np.testing.assert_allclose(before - model[0].weight.detach(), [[0.6, 0.8]], 1e-5)
    assert [call.args for call in runner.message_hub.update_scalar.mock_calls] == [
        ("train/lr", 1),
        ("train/grad_norm", 5),
    ]
    runner.logger.log.assert_called_once_with(
        level=logging.ERROR, msg="1.weight with shape (1, 2) is not in the computational graph \n"
    )


def test_thincs_layer_adds_up_its_gradient_and_hands_it_to_sgd():
    layer, rows, cotangent = thinc.ParametricAttention(nO=3, hard=True), normal(4, 3), normal(4, 3, seed=1)
    best, before = (rows @ layer.Q).argmax(), layer.Q.copy()
    _, backward = layer.begin_update((rows, np.array([4], np.int32)))
    grad = rows[best] @ cotangent[best]
    np.testing.assert_allclose(backward(cotangent)[best], cotangent[best] + grad * layer.Q[:, 0], 1e-5)
    backward(cotangent, sgd=lambda weights, gradient, key: np.subtract(weights, gradient, weights))
    np.testing.assert_allclose((before - layer.Q)[:, 0], 2 * grad * rows[best], 1e-4)
    with pytest.raises(ValueError, match="empty"):
        layer((rows, [4, 0]))
