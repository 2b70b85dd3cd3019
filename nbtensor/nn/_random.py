"""The one stream from which layers draw their first weights, and dropout its masks."""

from __future__ import annotations

from typing import Any

from nbtensor.random import Generator

generator = Generator()
generator._is_global = True


def manual_seed(seed: Any) -> None:
    """Restart the stream of first weights and dropout masks. It is the same on every device.

    Examples
    --------
    >>> nbt.nn.manual_seed(0)
    >>> nbt.nn.Linear(1, 1).weight
    Parameter([[0.7012484]], dtype=float32, requires_grad=True)
    """
    generator.state = Generator(seed).state


def get_rng_state() -> dict[str, Any]:
    """Return where that stream stands, as plain values for a checkpoint.

    Examples
    --------
    >>> nbt.nn.get_rng_state()["bit_generator"]
    'PCG64'
    """
    return generator.state


def set_rng_state(state: dict[str, Any]) -> None:
    """Go on from what `get_rng_state` gave.

    Examples
    --------
    >>> state, first = nbt.nn.get_rng_state(), nbt.nn.Linear(1, 1)
    >>> nbt.nn.set_rng_state(state)
    >>> nbt.nn.Linear(1, 1).weight.item() == first.weight.item()
    True
    """
    generator.state = state
