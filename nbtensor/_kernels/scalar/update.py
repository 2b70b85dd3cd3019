"""A step of an optimizer as scalar code, from which each target generates one pass over a parameter."""

from __future__ import annotations

from typing import NamedTuple

from nbtensor._base.dtypes import DType, computed
from nbtensor._kernels.scalar.program import in_memory, loaded, stored


class Update(NamedTuple):
    """Lines of code that update the parameter p and the `states`, from the gradient g and the `numbers`.

    All of these have one type, which is float32 for a parameter of half precision. So the lines must hold no
    literals, which would widen it.
    """

    lines: tuple[str, ...]
    states: tuple[str, ...]
    numbers: tuple[str, ...]

    @property
    def arguments(self) -> str:
        """The kernel's parameter list: addresses, and then the numbers as the bits of float64s."""
        return ", ".join(f"{name}_" for name in ("p", "g", *self.states, *self.numbers))

    def preamble(self, dtype: DType) -> list[str]:
        """Return the lines that convert the numbers from their bits, for a parameter of `dtype`."""
        return [f"{name} = np.{computed(dtype)}(from_bits(0.0, {name}_))" for name in self.numbers]

    def statements(self, dtype: DType) -> list[str]:
        """Return the lines that load element i, update it and store it."""
        kinds = {"g": dtype, "p": dtype} | dict.fromkeys(self.states, computed(dtype))
        places = {name: f"pointer({name}_, np.{in_memory(kind)})[i]" for name, kind in kinds.items()}
        reads = [f"{name} = {loaded(kind, places[name])}" for name, kind in kinds.items()]
        writes = [f"{places[name]} = {stored(kind, name)}" for name, kind in kinds.items() if name != "g"]
        return [*reads, *self.lines, *writes]
