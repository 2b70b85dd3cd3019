"""MMEngine's `OptimizerHook`, for a runner whose model and optimizer are nbtensor's."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from nbtensor import Tensor, nn

__all__ = ["OptimizerHook"]


class OptimizerHook:
    """A hook that takes an optimizer step after each training iteration.

    Parameters
    ----------
    grad_clip
        The keyword arguments of `nn.utils.clip_grad_norm_`.
    detect_anomalous_params
        Log the parameters that the loss was not computed from.
    """

    priority = "HIGH"

    def __init__(
        self, grad_clip: dict[str, Any] | None = None, detect_anomalous_params: bool = False
    ) -> None:
        self.grad_clip, self.detect_anomalous_params = grad_clip, detect_anomalous_params

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Differentiate ``runner.outputs["loss"]``, clip and step.

        Log the learning rate and the gradient norm.
        """
        loss = runner.outputs["loss"]
        runner.optimizer.zero_grad()
        runner.message_hub.update_scalar("train/lr", runner.optimizer.param_groups[0]["lr"])
        if self.detect_anomalous_params:
            self.detect_anomalous_parameters(loss, runner)
        loss.backward()
        if self.grad_clip is not None and (norm := self.clip_grads(runner.model.parameters())) is not None:
            if hasattr(runner, "log_buffer"):
                runner.log_buffer.update({"grad_norm": norm.item()}, runner.outputs["num_samples"])
            else:  # MMEngine's own runner has no `log_buffer`
                runner.message_hub.update_scalar("train/grad_norm", norm.item())
        runner.optimizer.step()

    def clip_grads(self, params: Iterable[Tensor]) -> Tensor | None:
        """Clip the gradients, and return their earlier norm, or None if no parameter has a gradient."""
        learning = [x for x in params if x.requires_grad and x.grad is not None]
        return nn.utils.clip_grad_norm_(learning, **self.grad_clip or {}) if learning else None

    def detect_anomalous_parameters(self, loss: Tensor, runner: Any) -> None:
        """Log an error for each parameter that `loss` was not computed from."""
        for name, x in nn.unused_parameters(loss, runner.model).items():
            message = f"{name} with shape {x.shape} is not in the computational graph \n"
            runner.logger.log(level=logging.ERROR, msg=message)
