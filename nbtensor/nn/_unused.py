"""Finding the parameters that a loss does not depend on."""

from __future__ import annotations

from nbtensor._tensor import Tensor
from nbtensor.autograd import leaves
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import Parameter


def unused_parameters(loss: Tensor, module: Module) -> dict[str, Parameter]:
    """Return the parameters that require gradients but that `loss` does not depend on, by name.

    This inspects the autograd graph and not `.grad`, so it works both before and after `backward`.

    Examples
    --------
    >>> heads = nbt.nn.ModuleList([nbt.nn.Linear(2, 1), nbt.nn.Linear(2, 1)])
    >>> list(nbt.nn.unused_parameters(heads[0]([1.0, 2.0]), heads))
    ['1.weight', '1.bias']
    """
    reached = set(leaves(loss))
    return {name: x for name, x in module.named_parameters() if x.requires_grad and x not in reached}
