"""The `Linear` and `Embedding` layers."""

from __future__ import annotations

from typing import Literal

from numpy.typing import DTypeLike

from nbtensor import quant
from nbtensor._base import shapes
from nbtensor._core.state import TensorLike
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import normal_parameter, uniform_parameter
from nbtensor.nn.functional._arguments import as_type
from nbtensor.nn.functional._linear import padding_row


class Linear(Module):
    """A fully connected layer, which computes ``input @ weight.T + bias``.

    `weight` has shape (out_features, in_features). It and `bias` are initialized uniformly within
    ``1 / sqrt(in_features)`` of zero.

    After `quantize`, `weight` is a `QuantizedTensor`, and the layer calls `quant.linear` with its
    `activations` attribute.

    Parameters
    ----------
    in_features, out_features
        The size of the last axis of the input and of the output. Any other axes are batch axes.
    bias
        Whether to add a learnable bias.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> nbt.nn.Linear(4, 2)(nbt.ones((5, 4), nbt.float32)).shape
    (5, 2)
    """

    activations: Literal["float", "int8"] = "float"
    _repr_fields = ("in_features", "out_features", "bias")
    _quantizable = ("weight",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.out_features, self.in_features = shapes.as_shape((out_features, in_features), "Linear")
        self.weight = uniform_parameter((out_features, in_features), in_features, device, dtype)
        self.bias = uniform_parameter((out_features,), in_features, device, dtype) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        if isinstance(self.weight, quant.QuantizedTensor):
            return quant.linear(input, self.weight, self.bias, self.activations)
        return functional.linear(input, self.weight, self.bias)


class Embedding(Module):
    """A lookup table that maps integer indices to learned vectors.

    `weight` has shape (num_embeddings, embedding_dim), and is initialized from the standard normal
    distribution. Row `padding_idx` is initialized to zero, and gets no gradient.

    After `quantize`, `weight` is a `QuantizedTensor`, and a call dequantizes only the rows that it looks up.

    Parameters
    ----------
    num_embeddings
        The number of rows. Indices run from 0 to ``num_embeddings - 1``.
    embedding_dim
        The size of each vector. The output has the shape of the indices, followed by this size.
    padding_idx
        The index of the padding token, if there is one.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> nbt.nn.Embedding(10, 3, padding_idx=0)([0])
    Tensor([[0., 0., 0.]], dtype=float32, requires_grad=True)
    """

    _repr_fields = ("num_embeddings", "embedding_dim", "padding_idx")
    _quantizable = ("weight",)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = shapes.as_shape(
            (num_embeddings, embedding_dim), "Embedding"
        )
        self.padding_idx = padding_row(padding_idx, num_embeddings, "Embedding")
        self.weight = normal_parameter((num_embeddings, embedding_dim), 1.0, device, dtype)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def forward(self, input: TensorLike) -> Tensor:
        rows = functional.embedding(input, self.weight, self.padding_idx)
        return as_type(rows, self._weight_dtype) if isinstance(self.weight, quant.QuantizedTensor) else rows
