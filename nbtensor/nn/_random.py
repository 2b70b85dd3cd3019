"""The global random generator, which initializes weights and draws dropout masks."""

from __future__ import annotations

from typing import Any

from nbtensor.random import Generator

generator = Generator()
generator._is_global = True


def manual_seed(seed: Any) -> None:
    """Seed the global generator for weight initialization and dropout. All devices draw the same values.

    Examples
    --------
    >>> nbt.nn.manual_seed(0)
    >>> nbt.nn.Linear(1, 1).weight
    Parameter([[0.7012484]], dtype=float32, requires_grad=True)
    """
    generator.state = Generator(seed).state


def get_rng_state() -> dict[str, Any]:
    """Return the state of the global generator, as plain Python values that a checkpoint can hold.

    Examples
    --------
    >>> nbt.nn.get_rng_state()["bit_generator"]
    'PCG64'
    """
    return generator.state


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore the global generator to a state from `get_rng_state`.

    Examples
    --------
    >>> state, first = nbt.nn.get_rng_state(), nbt.nn.Linear(1, 1)
    >>> nbt.nn.set_rng_state(state)
    >>> nbt.nn.Linear(1, 1).weight.item() == first.weight.item()
    True
    """
    generator.state = state
